"""The benchmark's tables that need no GPU: what a job and a step ask of a device, and what fits a GPU."""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from PIL import Image

ROOT = Path(__file__).resolve().parent.parent
TRAINER = ROOT / "train_dreambooth_lora.py"
JOB = "--instance_prompt sks --train_batch_size 1 --mixed_precision bf16 --max_train_steps 2 --seed 0 --center_crop"
COUNTED = {  # model: (the end of its script's name in diffusers, the flags for both)
    "sd15": ("", "--resolution 512"),
    "sdxl": ("_sdxl", "--resolution 1024"),
    "flux": ("_flux", "--resolution 512 --guidance_scale 1"),
}
ATTENTION, JOINT = "to_q,to_k,to_v,to_out.0", "add_q_proj,add_k_proj,add_v_proj,to_add_out"
LAYERS = {  # attention and feed-forward
    "sdxl": f"{ATTENTION},net.0.proj,net.2",
    "sd35": f"{ATTENTION},{JOINT},net.0.proj,net.2",
    "flux": f"{ATTENTION},{JOINT},net.0.proj,net.2,proj_mlp,proj_out",
    "z_image": f"{ATTENTION},w1,w2,w3",
    "z_image_turbo": f"{ATTENTION},w1,w2,w3",
    "klein": f"{ATTENTION},{JOINT},linear_in,linear_out,to_qkv_mlp_proj,attn.to_out",
    "qwen_image": f"{ATTENTION},{JOINT},net.0.proj,net.2",
    "flux2": f"{ATTENTION},{JOINT},linear_in,linear_out,to_qkv_mlp_proj,attn.to_out",
    "chroma": f"{ATTENTION},{JOINT},net.0.proj,net.2,proj_mlp,proj_out",
    "krea2": f"{ATTENTION},to_gate,gate,up,down",
    "qwen21": f"{ATTENTION},img_mlp.gate_layer,img_mlp.proj,img_mlp.out",
    "anima": f"{ATTENTION},net.0.proj,net.2",
    "flux3": f"{ATTENTION},linear_in,linear_out",
}
LAYERS |= dict.fromkeys(["wan_small", "wan", "wan_5b", "wan22"], f"{ATTENTION},net.0.proj,net.2")
EDITORS = {"kontext": "flux", "qwen_edit": "qwen_image"}  # these train on pairs, in the other's layers
LAYERS |= {name: LAYERS[other] for name, other in EDITORS.items()}

JOB_MODELS = [name for name in ("sd15", *LAYERS) if name not in EDITORS]
JOB_BUDGET = 11
WITH_AN_ADAPTER = ("z_image_turbo", "qwen21")  # which is on the Hub, and so is left out


def peers_jobs(name: str) -> dict[str, dict[str, Any]]:
    """The jobs of ai-toolkit's example configs, and of OneTrainer's presets on 20 photos, of August 2026."""
    side = {"sd15": 512, "sdxl": 1024}.get(name)
    ai_toolkit = {
        "examples": 2000,
        "sides": [side] if side else [512, 768, 1024],
        "pictures": 90,
        "sampling_steps": 20,
    }
    one_trainer = {"examples": 2000, "sides": [side or {"sd35": 1024, "flux": 768}.get(name, 512)], "pictures": 0}
    if name == "flux":
        ai_toolkit["text_tokens"] = 512
        one_trainer["text_tokens"] = 77
    return {"ai-toolkit": ai_toolkit, "OneTrainer": one_trainer}


def counted(command: list[Any], base: Path, photos: Path, flags: str) -> dict[str, Any]:
    """The figures of tools/counts.py for one run, and what the run printed."""
    with tempfile.TemporaryDirectory() as output:
        paths: list[Any] = ["--pretrained_model_name_or_path", base, "--instance_data_dir", photos]
        paths += ["--output_dir", output]
        result = subprocess.run([*command, *paths, *JOB.split(), *flags.split()], capture_output=True, text=True)
    if result.returncode:
        return {"error": result.stderr.strip().splitlines()[-1]}
    return json.loads(result.stdout.splitlines()[-1]) | {"printed": result.stdout}


def hollow_bases(names: list[str]) -> Iterator[tuple[str, Path]]:
    os.environ["HF_HUB_OFFLINE"] = "1"  # or importing bitsandbytes may fetch a kernel, here and in each script
    from real_shapes import save_sparse_base

    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            yield name, save_sparse_base(name, Path(folder, name))  # the name tells a distilled base


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_counts(models: list[str], photos: Path, peers: dict[Path, str], variants: list[str]) -> None:
    """`peers` has the Python of each checkout of diffusers."""
    row("Model", "Trainer", "Kernels", "Traffic, GB", "Reads", "Peak of a step, GiB")
    row(*["---"] * 6)
    tool = ROOT / "tools" / "counts.py"
    for name, base in hollow_bases(models or list(COUNTED)):
        ending, flags = COUNTED.get(name, (None, "--resolution 512"))
        entrants = {
            f"this trainer {more}".strip(): ([sys.executable, tool, TRAINER], more) for more in ["", *variants]
        }
        for peer, python in peers.items() if ending is not None else []:
            script = peer / "examples" / "dreambooth" / f"train_dreambooth_lora{ending}.py"
            entrants[peer.name] = [python, tool, script], ""
        for entrant, (command, more) in entrants.items():
            if "error" in (figures := counted(command, base, photos, f"{flags} {more}")):
                row(name, entrant, figures["error"])
            else:
                sizes = f"{figures['GB']:.1f}", figures["reads"], f"{figures['step GiB']:.1f}"
                row(name, entrant, f"{figures['kernels']:,}", *sizes)


def print_memory(models: list[str], photos: Path, budgets: list[float], variants: list[str]) -> None:
    """A whole run of two steps, with samples, for each model and budget."""
    row("Model", "Budget", "Peak", "Copied in a step", "Swapped weights", "Private main memory", "Memory options")
    row(*["---"] * 7)
    command = [sys.executable, ROOT / "tools" / "counts.py", "--whole", TRAINER]
    for name, base in hollow_bases(models or list(LAYERS)):
        flags = f"--resolution 1024 --rank 16 --lora_layers {LAYERS.get(name, ATTENTION)} --report_to none"
        flags += " --training_adapter none" if name in WITH_AN_ADAPTER else ""
        flags += " --final_validation_prompt sks --validation_inference_steps 2"
        if name in EDITORS:  # any other picture will do as a reference
            for photo in (path for path in photos.iterdir() if path.suffix != ".txt"):
                Image.new("RGB", Image.open(photo).size).save(reference := base / f"{photo.stem}.png")
            flags += f" --reference_dir {base} --validation_image {reference}"
        for budget, more in ((budget, more) for budget in budgets for more in variants or [""]):
            figures = counted(command, base, photos, f"{flags} --gpu_memory_gb {budget} {more}")
            if "error" in figures:
                row(f"{name} {more}".strip(), f"{budget:g}", figures["error"])
                continue
            (options,) = re.findall(r"fitted into .* with: (.*)", figures["printed"])
            options += "; no room for the clip" if "Generating the clip" in figures["printed"] else ""
            swapped = re.search(r"(\S+) GiB of weights wait in main memory", figures["printed"])
            waiting = float(swapped[1]) if swapped else 0
            sizes = figures["peak GiB"], figures["copied GiB"], waiting, figures["private GiB"]
            row(f"{name} {more}".strip(), f"{budget:g}", *(f"{size:.1f}" for size in sizes), f"`{options}`")


def counted_job(base: Path, flags: list[str], peers: dict[str, Any]) -> dict[str, Any]:
    """The figures of tools/job_counts.py for the README's command, on five square photos of 1,200 px."""
    import tiny

    with tempfile.TemporaryDirectory() as folder:
        (photos := Path(folder, "photos")).mkdir()
        for number in range(5):
            Image.new("RGB", (1200, 1200), (50 * number, 0, 0)).save(photos / f"{number}.png")
        words: list[Any] = [sys.executable, ROOT / "tools" / "job_counts.py", f"--peers={json.dumps(peers)}"]
        words += ["--pretrained_model_name_or_path", base, "--instance_data_dir", photos, "--preset", "subject"]
        words += ["--instance_prompt", "a photo of sks dog", "--class_prompt", "a photo of dog", "--seed", "0"]
        words += ["--output_dir", Path(folder, "output"), "--gpu_memory_gb", str(JOB_BUDGET)]
        words += ["--report_to", "none", "--subject_score_model", Path(folder, "scorer")]
        tiny.save("dino", Path(folder, "scorer"))  # whose scores are never read
        result = subprocess.run([*words, *flags], capture_output=True, text=True)
    if result.returncode:
        return {"error": result.stderr.strip().splitlines()[-1]}
    return json.loads(result.stdout.splitlines()[-1])


def job_cells(job: dict[str, int]) -> list[str]:
    cells = [f"{job['steps']:,}", f"{job['operations'] / 1e15:,.1f}"]
    cells += [f"{job['operations_of_samples'] / job['operations']:.0%}", f"{job['traffic'] / 1e12:,.0f}"]
    return [*cells, f"{job['launches'] / 1e6:.1f}", f"{job.get('copied', 0) / job['steps'] / 2**30:.1f}"]


def print_jobs(models: list[str], variants: list[str]) -> None:
    """The README's job on each model, as it is and with each variant's flags: where it levels off, and in full."""
    peers = [f"{peer}, PFLOP" for peer in peers_jobs("")]
    work = ["PFLOP", "Samples' share", "Traffic, TB", "Launches, millions", "Copied in a step, GiB"]
    row("Model", "The job", "Steps", *work, *peers)
    row(*["---"] * 10)
    for name, base in hollow_bases(models or JOB_MODELS):
        for more in ["", *variants]:
            bare = ["--training_adapter", "none"] if name in WITH_AN_ADAPTER else []
            figures = counted_job(base, [*more.split(), *bare], {} if more else peers_jobs(name))
            title = f"{name} {more}".strip()
            if "error" in figures:
                row(title, figures["error"])
                continue
            theirs = [f"{total / 1e15:.0f}" for total in figures["peers"].values()] or ["", ""]
            if figures["levelled"] != figures["in full"]:
                row(title, "levels off", *job_cells(figures["levelled"]), *theirs)
            row(title, "in full", *job_cells(figures["in full"]), *theirs)
