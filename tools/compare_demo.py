"""Train the demo under several settings and seeds, and have the judge compare the LoRAs.

python tools/compare_demo.py --variant= --variant="--mask_dir data/masks" --variant="--ema_decay 0.98"
"""

import argparse
import json
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from demo_judge import NEW_PLACES, PROMPT, judge, shows_subject
from PIL import Image

ROOT = Path(__file__).parent.parent


def agreement(output: Path) -> list[tuple[int, float, float]]:
    """For each validation: its step, its subject score, and the share of its samples that the judge accepts."""
    rows = []
    for line in map(json.loads, (output / "metrics.jsonl").read_text().splitlines()):
        if "subject_score" in line:
            images = [Image.open(path) for path in output.glob(f"samples/step-{line['step']:06d}-*")]
            counted = [shows_subject(image) for image in images if float(image.info["lora_scale"])]
            rows.append((line["step"], round(line["subject_score"], 3), round(float(np.mean(counted)), 2)))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--variant", action="append", required=True, help="Flags to add to the demo's. Repeatable.")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--scorer", default="facebook/dinov2-small", help="Chooses the best step.")
    args = parser.parse_args()
    common = [f"--subject_score_model={args.scorer}", "--validation_steps=50", "--num_validation_images=4"]
    common += ["--max_train_steps=400", "--ema_decay=0"]  # long enough to overfit, and plain unless a variant says
    common += [f"--validation_prompt={PROMPT}", f"--validation_prompt={PROMPT} {NEW_PLACES[0]}"]
    print("| Flags | Step | Subject | Leak | New place | s |\n| --- | --- | --- | --- | --- | --- |")
    for flags in args.variant:
        results: dict[str, list[list[float]]] = {"last": [], "best": []}
        for seed in args.seeds:
            with tempfile.TemporaryDirectory() as folder:
                command = [sys.executable, "train_dreambooth_lora.py", "--config=data/demo.yaml", f"--seed={seed}"]
                command += [
                    f"--output_dir={folder}",
                    f"--class_data_dir={folder}/class",
                    *common,
                    *shlex.split(flags),
                ]
                started = time.perf_counter()
                if (result := subprocess.run(command, cwd=ROOT, capture_output=True, text=True)).returncode:
                    sys.exit(result.stderr[-2000:])
                seconds = time.perf_counter() - started
                results["last"].append([*judge(Path(folder)), seconds])
                results["best"].append([*judge(Path(folder, "best")), seconds])
                best = [line for line in result.stdout.splitlines() if "best step" in line]
                print(flags, seed, *best, *agreement(Path(folder)), file=sys.stderr, flush=True)
        for step, rows in results.items():
            cells = [", ".join(f"{value:.0f}" for value in column) for column in zip(*rows, strict=True)]
            print(f"| `{flags}` | {step} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
