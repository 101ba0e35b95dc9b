"""Time this trainer beside its peers on the same work. They take turns, because machines drift.

python tools/benchmark.py --photos my-photos --peer ../diffusers --peer ../sd-scripts --variant=--compile
python tools/benchmark.py --job                          # the work of the README's job, on the simulated device
python tools/benchmark.py --counts --peer ../diffusers   # a step's kernels and traffic, on the simulated device
python tools/benchmark.py --memory 7 11                  # what fits these budgets in GiB, on the simulated device
"""

import argparse
import json
import os
import re
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from itertools import pairwise
from pathlib import Path

from simulated_tables import print_counts, print_jobs, print_memory

TRAINER = Path(__file__).resolve().parent.parent / "train_dreambooth_lora.py"
PROMPT, CLASS_PROMPT = "a photo of sks dog", "a photo of dog"
WARM_UP_STEPS = 2  # left out of the time per step: they page the weights in, grow the heap and compile


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--photos", type=Path, help="Folder of photos. Required for timing.")
    add("--job", action="store_true", help="Count the work of a whole job, and time nothing.")
    add("--counts", action="store_true", help="Count a step's work, and time nothing.")
    add("--memory", type=float, nargs="+", metavar="GIB", help="Fit each family into these budgets, and time nothing.")
    add("--shapes", nargs="+", default=[], help="For those three, only these models of tools/real_shapes.py.")
    add("--peer", type=Path, action="append", default=[], help="A checkout of diffusers or sd-scripts. Repeatable.")
    add("--variant", action="append", default=[], help="Also run this trainer with these flags. Repeatable.")
    add("--model", help="An SD 1 or 2 pipeline. Default: random weights of SD 1.5's shapes.")
    add("--resolution", type=int, default=512)
    add("--batch_size", type=int, default=1)
    add("--rank", type=int, default=4)
    add("--steps", type=int, default=6, help="On a GPU, take 200 or more.")
    add("--rounds", type=int, default=3)
    add("--mixed_precision", choices=["no", "fp16", "bf16"], default="no")
    add("--class_images", type=int, default=0, help="Train with prior preservation, drawing this many each time.")
    args = parser.parse_args()
    if not (args.photos or args.job or args.counts or args.memory):
        parser.error("give --photos, --job, --counts or --memory")
    if args.steps <= WARM_UP_STEPS:
        parser.error(f"--steps must be above {WARM_UP_STEPS}")
    return args


def python_of(checkout: Path) -> str:
    """A peer runs in the .venv of its checkout if it has one, since peers pin their own versions."""
    return str(own) if (own := checkout.resolve() / ".venv" / "bin" / "python").exists() else sys.executable


def shared_flags(args: argparse.Namespace, scratch: Path) -> dict[str, object]:
    """The flags that all three trainers spell alike."""
    return {
        "pretrained_model_name_or_path": args.model,
        "output_dir": scratch / "output",
        "resolution": args.resolution,
        "train_batch_size": args.batch_size,
        "max_train_steps": args.steps,
        "mixed_precision": args.mixed_precision,
        "learning_rate": 1e-4,
        "seed": 0,
    }


def diffusers_flags(args: argparse.Namespace, scratch: Path) -> list[str]:
    """The job, for this trainer and for diffusers' script."""
    flags = shared_flags(args, scratch) | {"instance_data_dir": args.photos, "instance_prompt": PROMPT}
    flags["rank"] = args.rank
    if args.class_images:
        flags |= {"class_data_dir": scratch / "class", "class_prompt": CLASS_PROMPT}
        flags["num_class_images"] = args.class_images
    switches = ["--with_prior_preservation"] if args.class_images else []
    return [*(f"--{name}={value}" for name, value in flags.items()), *switches]


def sd_scripts_flags(args: argparse.Namespace, scratch: Path) -> list[str]:
    """The job, for sd-scripts with its cache on. It always adapts the feed-forward and projection layers as well."""
    shutil.copytree(args.photos, scratch / "data" / f"100_{PROMPT}")
    flags = shared_flags(args, scratch) | {"train_data_dir": scratch / "data", "network_module": "networks.lora"}
    flags |= {"network_dim": args.rank, "network_alpha": args.rank, "max_data_loader_n_workers": 0}
    if (tokenizer := Path(args.model, "tokenizer")).is_dir():  # or it asks the Hub for CLIP's
        shutil.copytree(tokenizer, scratch / "openai_clip-vit-large-patch14")
        flags["tokenizer_cache_dir"] = scratch
    switches = ["--network_train_unet_only", "--cache_latents", "--sdpa"]
    return [*(f"--{name}={value}" for name, value in flags.items()), *switches]


def command_for(entrant: str | Path, args: argparse.Namespace, scratch: Path) -> list[str]:
    """The command of a peer's checkout, or of this trainer with more flags."""
    if isinstance(entrant, str):
        return [sys.executable, str(TRAINER), *diffusers_flags(args, scratch), *shlex.split(entrant)]
    if (script := entrant / "examples" / "dreambooth" / TRAINER.name).exists():
        return [python_of(entrant), str(script), *diffusers_flags(args, scratch)]
    if (script := entrant / "train_network.py").exists() and not args.class_images:
        return [python_of(entrant), str(script), *sd_scripts_flags(args, scratch)]
    sys.exit(f"--peer {entrant} is no checkout of diffusers, or of sd-scripts (which draws no class images).")


def watch_gpu(readings: list[float], done: threading.Event) -> None:
    """Note the GiB in use on the fullest GPU, five times a second."""
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    while shutil.which(query[0]) and not done.wait(0.2):
        readings += [
            float(word) / 1024 for word in subprocess.run(query, capture_output=True).stdout.split() if word.isdigit()
        ]


def measure(command: list[str], steps: int) -> dict[str, float]:
    """Run one job, and time it from outside by its progress bar."""
    reached: dict[int, float] = {}
    gpu: list[float] = []
    done, output, started = threading.Event(), b"", time.perf_counter()
    threading.Thread(target=watch_gpu, args=(gpu, done), daemon=True).start()
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    assert process.stdout is not None
    while chunk := os.read(process.stdout.fileno(), 65536):
        output = output[-3000:] + chunk
        for step in re.findall(rb"[Ss]teps: .*?\| (\d+)/%d \[" % steps, output):
            reached.setdefault(int(step), time.perf_counter() - started)
    _, status, usage = os.wait4(process.pid, 0)
    done.set()
    if status or steps not in reached:
        sys.exit(f"{shlex.join(command)} failed:\n{output.decode(errors='replace')}")
    steady = sorted(step for step in reached if step >= WARM_UP_STEPS)
    return {
        "s/step": statistics.median((reached[b] - reached[a]) / (b - a) for a, b in pairwise(steady)),
        "first step done, s": reached[min(step for step in reached if step)],
        "whole job, s": time.perf_counter() - started,
        "peak RAM, GiB": usage.ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20),
    } | ({"peak GPU, GiB": max(gpu)} if gpu else {})


def table(results: dict[str, list[dict[str, float]]]) -> str:
    """Markdown, with the median and the range of each figure over the rounds."""
    columns = list(next(iter(results.values()))[0])
    rows = [["", *columns], ["---"] * (len(columns) + 1)]
    for name, rounds in results.items():
        figures = [[result[column] for result in rounds] for column in columns]
        rows.append([name, *(f"{statistics.median(x):.3g} ({min(x):.3g} to {max(x):.3g})" for x in figures)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def print_times(args: argparse.Namespace) -> None:
    entrants: dict[str, str | Path] = {f"this trainer {flags}".strip(): flags for flags in ["", *args.variant]}
    entrants |= {str(peer): peer for peer in args.peer}
    results: dict[str, list[dict[str, float]]] = {name: [] for name in entrants}
    with tempfile.TemporaryDirectory() as folder:
        if not args.model:  # built in another process, as a child's peak memory starts from its parent's
            args.model = str(Path(folder, "model"))
            builder = Path(__file__).with_name("random_sd15.py")
            subprocess.run([sys.executable, builder, args.model, str(args.resolution)], check=True)
        for _ in range(args.rounds):
            for name, entrant in entrants.items():
                with tempfile.TemporaryDirectory() as scratch:
                    results[name].append(measure(command_for(entrant, args, Path(scratch)), args.steps))
                print(name, json.dumps(results[name][-1]), file=sys.stderr, flush=True)
    print(table(results))


def main() -> None:
    args = parse_args()
    with tempfile.TemporaryDirectory() as folder:  # diffusers' scripts take every file for a photo
        photos = args.photos or Path(shutil.copy(TRAINER.parent / "data" / "subject" / "0.png", folder)).parent
        if args.job:
            print_jobs(args.shapes, args.variant)
        if args.counts:
            print_counts(args.shapes, photos, {peer: python_of(peer) for peer in args.peer}, args.variant)
        if args.memory:
            print_memory(args.shapes, photos, args.memory, args.variant)
    if not (args.job or args.counts or args.memory):
        print_times(args)


if __name__ == "__main__":
    main()
