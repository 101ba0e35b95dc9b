"""Train the miniatures with the README's command, under several captions and seeds, and have the judge compare them.

python tools/compare_demo.py
python tools/compare_demo.py --miniatures transformer --captions none --seeds 0 --variant="--timestep_shift 2"
python tools/compare_demo.py --style
"""

import argparse
import contextlib
import itertools
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from demo_judge import CLASS_PROMPT, MINIATURES, PROMPT, STYLE_PROMPT, judge, judge_style  # noqa: E402
from demo_world import SUBJECT_PLACES  # noqa: E402

import train_dreambooth_lora as trainer  # noqa: E402
from dreambooth_tools import caption  # noqa: E402

CAPTIONS = ("none", "all", "written")
STYLE_STEPS = 600


def lay_out_photos(miniature: str, captions: str, folder: Path, caption_model: str) -> Path:
    """The subject's photos: without captions, each with its place, or with those of dreambooth-caption."""
    photos = shutil.copytree(
        MINIATURES[miniature].pictures / "subject", folder, ignore=shutil.ignore_patterns("*.txt")
    )
    if captions == "all":
        for path, place in zip(sorted(photos.iterdir()), itertools.cycle(SUBJECT_PLACES)):
            path.with_suffix(".txt").write_text(f"{PROMPT} {place}")
    elif captions == "written":
        words = ["--instance_data_dir", str(photos), "--instance_prompt", PROMPT, "--model", caption_model]
        with contextlib.redirect_stdout(sys.stderr):
            caption.main(caption.parse_args(words))
    return photos


def train(miniature: str, photos: Path, output: Path, flags: str) -> trainer.Run:
    base, _, _, guidance, rate = MINIATURES[miniature]
    words = ["--pretrained_model_name_or_path", base, "--instance_data_dir", photos, "--output_dir", output]
    words += ["--learning_rate", rate, "--validation_guidance_scale", guidance]
    words += ["--report_to", "none", *shlex.split(flags)]
    with contextlib.redirect_stdout(sys.stderr):
        return trainer.main(trainer.parse_args([str(word) for word in words]))


def judged_run(miniature: str, photos: Path, output: Path, flags: str) -> list[float]:
    """The last step and the best one, with the result's subject, leak and new places."""
    prompts = shlex.join(["--preset", "subject", "--instance_prompt", PROMPT, "--class_prompt", CLASS_PROMPT])
    progress = train(miniature, photos, output, f"{prompts} {flags}").progress
    best_step = progress.best["step"] if progress.best else progress.step
    return [progress.step, best_step, *judge(output, miniature)]


def print_row(labels: list[str], rows: list[list[float]]) -> None:
    cells = [", ".join(f"{value:.0f}" for value in column) for column in zip(*rows, strict=True)]
    print(f"| {' | '.join([*labels, *cells])} |", flush=True)


def compare_subjects(args: argparse.Namespace, folder: Path) -> None:
    print("| Miniature | Captions | Flags | Last step | Best step | Subject | Leak | New places |")
    for miniature, captions in itertools.product(args.miniatures, args.captions):
        photos = lay_out_photos(miniature, captions, folder / f"{miniature}-{captions}", args.caption_model)
        for flags in args.variant or [""]:
            rows = [judged_run(miniature, photos, folder / "run", f"--seed {seed} {flags}") for seed in args.seeds]
            print_row([miniature, captions, flags], rows)


def compare_styles(args: argparse.Namespace, folder: Path) -> None:
    print("| Flags | Best step | Cones in the style | The style without its trigger |")
    photos = MINIATURES["transformer"].pictures / "style"
    for flags in args.variant or [""]:
        rows = []
        for seed in args.seeds:
            words = f"--preset style --instance_prompt '{STYLE_PROMPT}' --max_train_steps {STYLE_STEPS}"
            progress = train("transformer", photos, folder, f"{words} --seed {seed} {flags}").progress
            step = (progress.best or {"step": progress.step})["step"]
            rows.append([step, *judge_style(folder / "best" if progress.best else folder)])
        print_row([flags], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--miniatures", nargs="+", choices=MINIATURES, default=list(MINIATURES))
    parser.add_argument("--captions", nargs="+", choices=CAPTIONS, default=CAPTIONS)
    parser.add_argument("--caption_model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--variant", action="append", help="Flags to add. Repeatable.")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--style", action="store_true", help="Train the style in place of the subject.")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        (compare_styles if args.style else compare_subjects)(args, Path(folder))


if __name__ == "__main__":
    main()
