"""Where the rule of --early_stopping ends 30 real runs, and what that costs them.

    python tools/likeness_curves.py

likeness_curves.csv has the results of peft's public benchmark (github.com/huggingface/peft, method_comparison/image-
gen, Apache 2.0, August 2026): FLUX.2 klein base 4B learning one plush toy, with a row for each kind of adapter. Each
figure is DINOv2-base's likeness of two samples after that many examples. The benchmark gives no yardstick, so several
are tried.
"""

import csv
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from dreambooth_tools.training.schedules import ScheduleOptions  # noqa: E402
from train_dreambooth_lora import has_levelled_off  # noqa: E402

Curve = dict[int, float]  # the score after so many examples

BASE_SCORE = 0.23
YARDSTICK = 0.8  # about that of the DreamBooth data set's dog
YARDSTICKS = (0.7, 0.75, YARDSTICK, 0.85, 0.9)
PLAIN = ("lora", "lora-rank64", "dora-rank64")
HARM = 0.05  # a run is cut short if its best score so far is this much below its last


def read_curves() -> dict[str, Curve]:
    with Path(__file__).with_suffix(".csv").open(newline="") as file:
        (_, *examples), *rows = csv.reader(file)
    counts = [0, *map(int, examples)]
    return {name: dict(zip(counts, [BASE_SCORE, *map(float, scores)], strict=True)) for name, *scores in rows}


def stop_of(curve: Curve, yardstick: float) -> int | None:
    """The examples after which the rule first holds."""
    so_far: Curve = {}
    for examples, score in curve.items():
        so_far[examples] = score
        if has_levelled_off(so_far, yardstick, ScheduleOptions.early_stopping_patience):
            return examples
    return None


def is_cut_short(curve: Curve, stop: int) -> bool:
    return max(score for examples, score in curve.items() if examples <= stop) < curve[max(curve)] - HARM


def main() -> None:
    curves = read_curves()
    print("| Yardstick | The plain runs stop after | Runs that stop | Of those, cut short |")
    for yardstick in YARDSTICKS:
        stops = {name: stop_of(curve, yardstick) for name, curve in curves.items()}
        are_cut = [is_cut_short(curves[name], stop) for name, stop in stops.items() if stop]
        print(f"| {yardstick} | {', '.join(str(stops[name]) for name in PLAIN)} | {len(are_cut)} | {sum(are_cut)} |")


if __name__ == "__main__":
    main()
