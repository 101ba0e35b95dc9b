"""Try the trainer on this machine's GPU, and print one report to paste into a bug report. It needs no network.

python tools/gpu_check.py [PART...]
"""

# ruff: noqa: E402
import argparse
import gc
import importlib.metadata
import importlib.util
import multiprocessing
import os
import platform
import shlex
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from functools import cache, partial
from pathlib import Path
from unittest import mock

from dreambooth_tools.utils.devices import release_memory

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")  # read when the libraries are imported

import diffusers
import safetensors.torch
import simulated_device
import torch
from gpu_check_runs import (
    CLASS_PROMPT,
    PROMPT,
    Result,
    Setting,
    Skipped,
    agrees,
    described,
    device,
    distance,
    learnt,
    train,
)
from gpu_check_speed import prefetched_at_real_shapes, prefetched_job, real_shapes, whole_job

import train_dreambooth_lora as trainer
from dreambooth_tools.memory.plan import can_limit_memory
from dreambooth_tools.training.folder import checkpoints_in
from dreambooth_tools.utils.basics import DTYPES, GIB
from dreambooth_tools.utils.devices import why_no_gpu
from dreambooth_tools.utils.errors import is_out_of_device_memory

PACKAGES = ("torch", "diffusers", "transformers", "peft", "accelerate", "bitsandbytes", "xformers")
THREE_STEPS = (
    f"--pretrained_model_name_or_path data/base --instance_data_dir data/subject --instance_prompt '{PROMPT}' "
    "--resolution 32 --train_batch_size 2 --max_train_steps 3 --seed 0 "
    # Adam would turn rounding noise in a gradient near zero into a whole step; a large epsilon keeps it linear.
    "--adam_epsilon 1e-2 --learning_rate 1e-2 "
)
SHORT_RUN = THREE_STEPS + "--mixed_precision no --train_text_encoder "
SAMPLED = "--validation_prompt ball --validation_steps 2 --validation_inference_steps 2 --num_validation_images 1"
SWAPPED = f"--blocks_to_swap 3 {SAMPLED}"
GRAPHS = "--compile --compile_mode reduce-overhead"
PRESERVED = f"--class_prompt '{CLASS_PROMPT}' --output_preservation_weight 100"  # so that three steps show its term


# The demo


def demo(precision: str, setting: Setting) -> Result:
    """Train the demo, and have the judge look at what it draws on the device."""
    from demo_judge import draw, place_of, subject_share

    flags = f"--config data/demo.yaml --mixed_precision {precision} "
    if setting.small:
        flags += f"--max_train_steps 2 {SAMPLED}"
    run = train(flags, setting)
    if run.family.device.type != device().type:
        return False, f"it trained on {run.family.device}"
    pictures = partial(draw, lora=run.folder, device=device(), dtype=DTYPES[precision])
    if setting.small:
        (snowy,) = pictures([f"{PROMPT} in the snow"], count=4)
        placed = sum(place_of(picture) == "in the snow" for picture in snowy)
        return placed >= 3, f"{placed} of 4 pictures are in the place asked for (too short a run for the subject)"
    plain, snowy, others = pictures([PROMPT, f"{PROMPT} in the snow", CLASS_PROMPT])
    subject, moved, leak = subject_share(plain), subject_share(snowy, "in the snow"), subject_share(others)
    figures = f"subject {subject:.0%}, in a new place {moved:.0%}, leak into the class {leak:.0%}"
    return subject >= 0.75 and moved >= 0.5 and leak <= 0.1, figures


# Each path that only a device takes, against the plain one


@cache
def plain_result(flags: str, setting: Setting) -> torch.Tensor:
    return learnt(train(SHORT_RUN + flags, setting))


def against_plain(flags: str, limit: float, setting: Setting, both: str = "", needs: str = "") -> Result:
    """A short run with these flags, against one without."""
    if needs and not importlib.util.find_spec(needs):
        raise Skipped(f"needs pip install {needs}")
    return agrees(train(f"{SHORT_RUN}{both} {flags}", setting), plain_result(both, setting), limit)


def cpu_result(flags: str, setting: Setting) -> torch.Tensor:
    with mock.patch.dict(os.environ, ACCELERATE_USE_CPU="true", ACCELERATE_TORCH_DEVICE="cpu"):
        return learnt(train(flags, setting))


def against_cpu(flags: str, limit: float, setting: Setting) -> Result:
    """A run on the device, with its kernels, its fused AdamW and copies that do not block, against the CPU."""
    return agrees(train(flags, setting), cpu_result(flags, setting), limit)


def with_training_adapter(setting: Setting) -> Result:
    """A frozen LoRA that is swapped with its blocks and turned off for the samples."""
    helper = train(f"{THREE_STEPS} --learning_rate 1 --max_train_steps 1", setting).folder
    return against_cpu(f"{SHORT_RUN} {SWAPPED} --training_adapter {shlex.quote(str(helper))}", 0.02, setting)


def each_family(edits: bool, limit: float, setting: Setting) -> Result:
    """Tiny random pipelines against the CPU, since each family asks other things of the attention kernels.

    Both train in bf16: most transformers round the time to it, which random weights answer with another LoRA.
    """
    import tiny

    flags = f"{THREE_STEPS} --resolution 16 --rank 4 --mixed_precision bf16 "
    if setting.small:
        flags += "--max_train_steps 1 "
    if edits:
        flags += "--reference_dir data/second_subject "
    errors, failures = {}, []
    for name in tiny.EDITORS if edits else tiny.PIPELINES:
        tiny.save(name, base := Path(tempfile.mkdtemp(dir=setting.folder)))
        own = f"{flags} --pretrained_model_name_or_path {shlex.quote(str(base))}"
        if name == "qwen21":
            own += " --resolution 32 --training_adapter none"
        try:
            errors[name] = distance(train(own, setting), cpu_result(own, setting))
        except Exception as error:
            failures.append(f"{name} raised {described(error)}")
    figures = ", ".join(f"{name} {error:.1e}" for name, error in errors.items())
    passed = not failures and all(error <= limit for error in errors.values())
    return passed, "; ".join([*failures, f"the LoRAs differ by {figures} (limit {limit:g})"])


def wans_experts(setting: Setting) -> Result:
    """A tiny Wan 2.2 against the CPU. Its experts change places at every step, swap blocks, and keep the motion."""
    import tiny

    tiny.save("wan22", base := Path(tempfile.mkdtemp(dir=setting.folder)))
    flags = f"{THREE_STEPS} {SAMPLED} --pretrained_model_name_or_path {shlex.quote(str(base))} --expert_steps 1 "
    flags += "--blocks_to_swap 1 --validation_frames 5 "
    flags += "--motion_preservation_weight 10 --motion_clips 1 --motion_clip_frames 5"
    with mock.patch("dreambooth_tools.training.motion.SIDE", 32):
        return against_cpu(flags, 0.02, setting)


def resumed(setting: Setting) -> Result:
    """A run that goes on from a checkpoint, against the unbroken one."""
    flags = SHORT_RUN + "--mixed_precision fp16 --checkpointing_steps 2 --ema_decay 0.5 "
    whole = train(flags, setting)
    resume = shlex.join(["--resume_from_checkpoint", str(whole.folder / "checkpoint-2")])
    return agrees(train(flags + resume, setting), learnt(whole), 0.02)


def fitted(setting: Setting) -> Result:
    """A run that is held to three quarters of the memory that it would take, against the free one."""
    if not can_limit_memory(device()):
        raise Skipped(f"torch cannot limit the memory of {device().type}")
    # Large enough to stand out from the libraries' own workspaces.
    flags, peaks = f"{SHORT_RUN} --max_train_steps 2 --train_batch_size {16 if setting.small else 512} ", []

    def note_peak(memory: trainer.TorchTracemalloc) -> str:
        peaks.append(memory.usage["GPU"]["peak"])
        return ""

    with mock.patch.object(trainer.TorchTracemalloc, "report", note_peak):
        expected = learnt(train(flags, setting))
        budget = 0.75 * peaks[-1]
        passed, figures = agrees(train(f"{flags} --gpu_memory_gb {budget / GIB}", setting), expected, 0.02)
    return passed and peaks[-1] <= budget, f"it took {peaks[-1] / budget:.0%} of its budget, and {figures}"


def quantized_flux(setting: Setting) -> Result:
    """FLUX.1's starting flags on a tiny pipeline, as a folder and as one file, against the unquantized run."""
    import tiny

    if not importlib.util.find_spec("bitsandbytes"):
        raise Skipped("needs pip install bitsandbytes")
    tiny.save("flux", base := Path(tempfile.mkdtemp(dir=setting.folder)))
    folder = shlex.quote(str(base))
    file = shlex.quote(str(base / "transformer" / "diffusion_pytorch_model.safetensors"))
    flags = f"{THREE_STEPS} {SAMPLED} --mixed_precision bf16 --train_batch_size 1 --gradient_checkpointing "
    flags += "--guidance_scale 1 --pretrained_model_name_or_path"
    expected = learnt(train(f"{flags} {folder}", setting))
    sources = (folder, f"{file} --single_file_config {folder}")
    errors = [distance(train(f"{flags} {source} --quantize 4bit", setting), expected) for source in sources]
    return max(errors) <= 0.7, f"the LoRAs differ by {errors[0]:.1e} and {errors[1]:.1e} of their size (limit 0.7)"


def command(flags: str, output: str, setting: Setting) -> list[str]:
    """The script and its flags, for a process of its own."""
    simulator = ["tools/simulated_device.py"] if setting.simulated else []
    return [*simulator, "train_dreambooth_lora.py", *shlex.split(flags), "--output_dir", output, "--report_to", "none"]


def distributed(setting: Setting) -> Result:
    """Swapped blocks under DDP and NCCL, on two GPUs if there are two, against one plain process."""
    processes, output = min(2, torch.cuda.device_count()), tempfile.mkdtemp(dir=setting.folder)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local_addr", "127.0.0.1"]
    flags = f"{SHORT_RUN} {SWAPPED} --train_batch_size {2 // processes}"
    words = [*launcher, "--nproc_per_node", str(processes), *command(flags, output, setting)]
    result = subprocess.run(words, capture_output=True, text=True)
    if result.returncode:
        return False, next(line for line in [*result.stderr.splitlines(), "Error"] if "Error" in line)
    halves = []
    for folder in (Path(output), train(SHORT_RUN, setting).folder):
        lora = safetensors.torch.load_file(folder / "pytorch_lora_weights.safetensors")
        halves.append(torch.cat([lora[key].flatten() for key in sorted(lora) if "lora_B" in key]))
    error = (halves[0] - halves[1]).norm() / halves[1].norm()
    return bool(error <= 0.02), f"on {processes} of the GPUs, the LoRA differs by {error:.1e} (limit 0.02)"


def stopped(setting: Setting) -> Result:
    """SIGTERM in the midst of a step saves a checkpoint. On a Mac, a save from a second thread would crash."""
    if platform.system() == "Windows":
        raise Skipped("Windows has no SIGTERM to catch")
    output = Path(tempfile.mkdtemp(dir=setting.folder))
    words = command(f"{SHORT_RUN} --max_train_steps 2000 --logging_steps 1", str(output), setting)
    with subprocess.Popen([sys.executable, *words], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not any(path.stat().st_size for path in output.glob("metrics.jsonl")):
            time.sleep(0.05)
        process.terminate()
    steps = [trainer.read_checkpoint(folder).progress.step for folder in checkpoints_in(output).values()]
    passed = bool(steps) and process.returncode == 128 + signal.SIGTERM
    return passed, f"exit code {process.returncode}, with whole checkpoints of the steps {steps}"


def on_a_full_gpu(setting: Setting) -> Result:
    """Whatever torch, cuBLAS and cuDNN raise on a GPU that is full is taken for running out of memory."""
    x = torch.ones(1, 8, 8, 8, device=device())
    release_memory()
    ballast = []
    for size in (2**30, 2**25, 2**21):
        while torch.cuda.mem_get_info()[0] > 2 * size:
            try:
                ballast.append(torch.empty(size, dtype=torch.uint8, device=device()))
            except torch.OutOfMemoryError:
                break
    work = [lambda: x.new_empty(2**28), lambda: x @ x, lambda: torch.conv2d(x, x)]
    with ThreadPoolExecutor(1) as thread:  # the libraries allocate their handles anew in each thread
        errors = [error for each in work if (error := thread.submit(each).exception())]
    ballast.clear()
    release_memory()
    words = "; ".join(f"{type(error).__name__}: {str(error).splitlines()[0][:50]}" for error in errors)
    return all(map(is_out_of_device_memory, errors)), words or "nothing failed, as memory spilt over"


def only_on_nvidia(part: Callable[[Setting], Result], setting: Setting) -> Result:
    if device().type != "cuda":
        raise Skipped("needs an NVIDIA GPU")
    return part(setting)


# A limit is a guess at what rounding can do, far below the 1 or so of a LoRA that learnt something else.
PARTS: dict[str, Callable[[Setting], Result]] = {
    "demo-fp16": partial(demo, "fp16"),
    "demo-bf16": partial(demo, "bf16"),
    "cpu": partial(against_cpu, SHORT_RUN, 0.02),
    "fp16": partial(against_plain, "--mixed_precision fp16", 0.1),
    "bf16": partial(against_plain, "--mixed_precision bf16", 0.3),
    "tf32": partial(only_on_nvidia, partial(against_plain, "--allow_tf32", 0.05)),
    "tuned-layers": partial(against_plain, "--no_tuned_layers", 0.1, both="--mixed_precision bf16"),
    "checkpointing": partial(against_plain, "--gradient_checkpointing", 0.02),
    "offload": partial(against_plain, f"--offload --no_cache_latents {SAMPLED}", 0.02),
    "splits": partial(
        against_plain, "--batch_splits 2 --gradient_checkpointing --gradient_checkpointing_share 0.5", 0.02
    ),
    "swap": partial(against_plain, SWAPPED, 0.02),
    "prefetch": partial(against_plain, f"{SWAPPED} --swap_prefetch", 0.02),
    "prefetch-race": partial(only_on_nvidia, prefetched_at_real_shapes),
    "joint": partial(against_plain, f"{SWAPPED} --joint_preservation", 0.02, both=PRESERVED),
    "ddp": partial(only_on_nvidia, distributed),
    "signal": stopped,
    "fit": fitted,
    "full-card": partial(only_on_nvidia, on_a_full_gpu),
    "resume": resumed,
    "preservation": partial(against_cpu, f"{SHORT_RUN} {PRESERVED} --gradient_checkpointing", 0.02),
    "training-adapter": with_training_adapter,
    "preset": partial(against_cpu, f"{THREE_STEPS} {SAMPLED} --class_prompt ball --preset subject", 0.3),
    "families": partial(each_family, False, 0.1),
    "editing": partial(each_family, True, 0.1),
    "experts": wans_experts,
    "int8": partial(against_plain, f"--quantize int8 --offload {SAMPLED}", 0.3),
    "int8-weights": partial(against_plain, f"--quantize int8_weight_only --offload {SAMPLED}", 0.3),
    "int8-swap": partial(against_plain, SWAPPED, 0.1, both="--quantize int8 --mixed_precision fp16"),
    "4bit": partial(against_plain, f"--quantize 4bit --offload {SAMPLED}", 0.7, needs="bitsandbytes"),
    "4bit-swap": partial(against_plain, SWAPPED, 0.02, both="--quantize 4bit", needs="bitsandbytes"),
    "4bit-flux": quantized_flux,
    "8bit": partial(against_plain, f"--quantize 8bit --offload {SAMPLED}", 0.3, needs="bitsandbytes"),
    "adamw8bit": partial(against_plain, "--use_8bit_adam", 0.1, both="--rank 96", needs="bitsandbytes"),
    "xformers": partial(against_plain, "--enable_xformers_memory_efficient_attention", 0.02, needs="xformers"),
    "sd15": partial(real_shapes, "sd15", "--resolution 512"),
    "sdxl": partial(real_shapes, "sdxl", "--resolution 1024"),
    "flux": partial(real_shapes, "flux", "--resolution 1024 --gradient_checkpointing"),
    "flux-swap": partial(real_shapes, "flux", "--resolution 1024 --gpu_memory_gb 7"),
    "flux-prefetch": partial(
        only_on_nvidia, partial(real_shapes, "flux", "--resolution 1024 --gpu_memory_gb 7 --swap_prefetch")
    ),
    "job": partial(whole_job, ""),
    "job-int8": partial(whole_job, "--quantize int8"),
    "job-compiled": partial(only_on_nvidia, partial(whole_job, "--compile")),
    "job-int8-compiled": partial(only_on_nvidia, partial(whole_job, "--quantize int8 --compile")),
    "job-prefetch-race": partial(only_on_nvidia, prefetched_job),
    "int8-compile": partial(only_on_nvidia, partial(against_plain, "--compile", 0.1, both="--quantize int8")),
    "compile": partial(only_on_nvidia, partial(against_plain, "--compile", 0.02)),
    "graphs": partial(only_on_nvidia, partial(against_plain, GRAPHS, 0.02, both="--gradient_accumulation_steps 2")),
}


# The report


def start_worker(setting: Setting) -> None:
    os.chdir(ROOT)
    if setting.simulated:
        simulated_device.install()
    # The trainer collects garbage often, which is slow while every imported module has to be walked.
    for family in trainer.FAMILIES:
        getattr(diffusers, family.pipeline, None)
    gc.freeze()


def describe_machine() -> str:
    """The report's head."""
    if not torch.accelerator.is_available():
        raise trainer.UserError(f"{why_no_gpu()} Or try the check itself with --simulated --small.")
    backend = torch.get_device_module(device())
    gpu_name = backend.get_device_name() if hasattr(backend, "get_device_name") else device().type
    if device().type == "cuda":
        gpu_name += f", {torch.cuda.mem_get_info()[1] / GIB:.0f} GiB, CUDA {torch.version.cuda}"
    versions = [f"{name} {importlib.metadata.version(name)}" for name in PACKAGES if importlib.util.find_spec(name)]
    return f"Device: {gpu_name}\n\nPython {platform.python_version()} on {platform.system()}; {', '.join(versions)}"


def run_part(name: str, setting: Setting) -> tuple[str, str]:
    """A part's verdict and figures. What the trainer prints goes to the part's log, and not into the report."""
    path = setting.logs / f"{name}.log"
    with path.open("w", buffering=1, encoding="utf-8") as log, redirect_stdout(log), redirect_stderr(log):
        try:
            passed, figures = PARTS[name](setting)
        except Skipped as reason:
            return "skipped", str(reason)
        except Exception as error:
            traceback.print_exc()
            return "FAILED", described(error)
    return "ok" if passed else "FAILED", figures


def report(names: list[str], setting: Setting, patience: float) -> int:
    """Print the report, and return the number of failures. After one, a new process takes over the device."""
    new_worker = partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"), start_worker, (setting,))
    worker, failures = new_worker(), 0
    print(worker.submit(describe_machine).result(), "\n\n| Part | Result | Figures | s |\n| --- | --- | --- | --- |")
    for name in names:
        started = time.perf_counter()
        try:
            verdict, figures = worker.submit(run_part, name, setting).result(patience * (4 if "job" in name else 1))
        except (TimeoutError, RuntimeError) as error:
            verdict, figures = "FAILED", "it hung" if isinstance(error, TimeoutError) else "its process died"
        figures = " ".join(figures.replace("|", "/").split())
        print(f"| {name} | {verdict} | {figures} | {time.perf_counter() - started:.0f} |", flush=True)
        if verdict == "FAILED":
            for process in multiprocessing.active_children():
                process.kill()
            worker, failures = new_worker(), failures + 1
    worker.shutdown()
    return failures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"Default: all, which are {', '.join(PARTS)}.")
    parser.add_argument("--simulated", action="store_true", help="Use the simulated device, which gives no times.")
    parser.add_argument("--small", action="store_true", help="A few steps of each part.")
    parser.add_argument(
        "--patience", type=float, default=600, help="Seconds until a part counts as hung; for a job, 4 times."
    )
    parser.add_argument("--logs", type=Path, help="A folder that keeps what each part prints, with any traceback.")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"{', '.join(sorted(unknown))} is not a part. Choose from {', '.join(PARTS)}.")
    with tempfile.TemporaryDirectory() as folder:
        logs = Path(args.logs or folder).resolve()
        logs.mkdir(parents=True, exist_ok=True)
        setting = Setting(Path(folder), logs, args.simulated, args.small)
        try:
            failures = report(args.parts or list(PARTS), setting, args.patience)
        except trainer.UserError as error:
            sys.exit(f"Error: {error}")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
