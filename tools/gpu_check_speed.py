"""The parts of gpu_check.py that run at the real models' shapes, for time, memory and races between streams."""

import shlex
import statistics
import tempfile
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import simulated_device
import torch
from gpu_check_runs import CLASS_PROMPT, PROMPT, Result, Setting, Skipped, agrees, device, learnt, train
from job_steps import in_place_of_the_loop, kinds_of_steps
from PIL import Image
from real_shapes import fill_in_main_memory, random_pipeline, weightless_pipeline

import train_dreambooth_lora as trainer
from dreambooth_tools.memory.int8 import quantize_layer
from dreambooth_tools.models.quantization import layers_to_quantize
from dreambooth_tools.utils.basics import GIB
from dreambooth_tools.utils.errors import is_out_of_device_memory


def pipeline_in_main_memory(name: str, in_int8: bool, setting: Setting) -> Any:
    pipe = weightless_pipeline(name, torch.bfloat16)
    models = [part for part in pipe.components.values() if isinstance(part, torch.nn.Module)]
    size = sum(weight.nbytes for model in models for weight in model.parameters())
    if not setting.simulated and size > psutil.virtual_memory().available:
        raise Skipped(f"needs {size / GIB:.0f} GiB of free main memory")
    for model in models:
        fill_in_main_memory(model, device())
    for layer in layers_to_quantize(pipe.transformer).values() if in_int8 else ():
        quantize_layer(layer, device())
        layer.cpu()
    return pipe


def train_at_real_shapes(name: str, flags: str, setting: Setting) -> trainer.Run:
    """One run on random weights, which are the same each time."""
    with simulated_device.without_values() if setting.simulated else nullcontext():
        try:
            torch.manual_seed(0)
            if "--gpu_memory_gb" in flags:  # a loaded base starts in main memory, and the budget counts from there
                pipe = pipeline_in_main_memory(name, "--quantize int8" in flags, setting)
            else:
                pipe = random_pipeline(name, device(), torch.bfloat16)
            pipe.save_config(base := tempfile.mkdtemp(dir=setting.folder))
            if hasattr(pipe, "transformer"):
                pipe.transformer.save_config(Path(base, "transformer"))
                pipe.tokenizer_2.save_pretrained(Path(base, "tokenizer_2"))  # with which the preset measures captions
            usual = f"--pretrained_model_name_or_path {shlex.quote(base)}"
            usual += "" if "--instance_data_dir" in flags else " --instance_data_dir data/subject"
            usual += " --instance_prompt sks --mixed_precision bf16 --center_crop --seed 0"
            # Real weights are read from files, as they are in the parts above. A step does not depend on that.
            loading: Any = {"load_pipeline": lambda *_: pipe, "quantizing_to_int8": lambda *_: nullcontext()}
            with mock.patch.multiple("dreambooth_tools.models.loading", **loading):
                return train(f"{usual} {flags}", setting)
        except RuntimeError as error:
            if is_out_of_device_memory(error):
                raise Skipped("does not fit this GPU") from None
            raise


def real_shapes(name: str, flags: str, setting: Setting) -> Result:
    """The time and the memory of a step."""
    backend: Any = torch.get_device_module(device())
    if not hasattr(backend, "max_memory_allocated"):
        raise Skipped(f"torch keeps no peak for {device().type}")
    moments: list[float] = []
    peaks: list[int] = []

    def note(*_: object) -> None:
        backend.synchronize()
        moments.append(time.perf_counter())
        peaks.append(backend.max_memory_allocated())

    steps = 2 if setting.small else 6 if "--gpu_memory_gb" in flags else 15
    with mock.patch.object(trainer, "after_step", note):
        train_at_real_shapes(name, f"{flags} --train_batch_size 1 --max_train_steps {steps}", setting)
    figures = f"peak {peaks[-1] / GIB:.2f} GiB while training"
    if not setting.simulated:  # the first steps choose kernels and grow the allocator's pool
        seconds = [later - earlier for earlier, later in zip(moments, moments[1:], strict=False)][-10:]
        figures = f"{statistics.median(seconds):.3f} s a step, {figures}"
    return True, f"{figures} (bf16, batch 1, rank 4, {flags})"


def job_flags(setting: Setting) -> str:
    """The README's command, on photos that fill every resolution."""
    photos = Path(tempfile.mkdtemp(dir=setting.folder))
    for path in Path("data/subject").glob("*.png"):
        Image.open(path).resize((1200, 1200)).save(photos / path.name)
    flags = f"--preset subject --instance_data_dir {shlex.quote(str(photos))} --subject_score_model none "
    return flags + f"--instance_prompt '{PROMPT}' --class_prompt '{CLASS_PROMPT}'"


def mean_step(run: trainer.Run, _: object, signals: Any, rounds: int) -> tuple[float, int]:
    """The seconds of a run's mean step, from the median of each kind, and the number of kinds."""
    backend = torch.get_device_module(device())
    kinds, step_of = kinds_of_steps(run, signals)
    medians = {}
    for kind, step in step_of.items():
        seconds = []
        for _ in range(1 + rounds):  # the first chooses kernels, and compiles
            started = time.perf_counter()
            step()
            backend.synchronize()
            seconds.append(time.perf_counter() - started)
        medians[kind] = statistics.median(seconds[1:])
    return statistics.fmean(medians[kind] for kind in kinds), len(medians)


def whole_job(flags: str, setting: Setting) -> Result:
    """The mean step of the README's job on FLUX.1's shapes, fitted to this GPU. --small takes the miniature."""
    with in_place_of_the_loop(partial(mean_step, rounds=1 if setting.small else 3)) as results:
        if setting.small:
            train(f"{job_flags(setting)} --pretrained_model_name_or_path data/flow_base {flags}", setting)
        else:
            train_at_real_shapes("flux", f"{job_flags(setting)} --gpu_memory_gb auto {flags}", setting)
    seconds, kinds = results[0]
    figures = f"{kinds} kinds of step"
    if not setting.simulated:
        minutes = f"{660 * seconds / 60:.0f} to {2000 * seconds / 60:.0f} minutes"  # as early stopping ends it
        figures = f"{seconds:.3f} s the mean step, so {minutes} without samples; {figures}"
    return True, figures


def prefetched_job(setting: Setting) -> Result:
    """FLUX.1 with and without --swap_prefetch, where steps of each size swap other blocks and modulation layers."""
    flags = (
        f"{job_flags(setting)} --max_train_steps 12 --validation_steps 12 --skip_final_inference --gpu_memory_gb 7 "
    )
    flags += "--adam_epsilon 1e-2 --learning_rate 1e-2 "
    expected = learnt(train_at_real_shapes("flux", flags, setting))
    return agrees(train_at_real_shapes("flux", flags + "--swap_prefetch", setting), expected, 0.05)


def prefetched_at_real_shapes(setting: Setting) -> Result:
    """SDXL with and without --swap_prefetch. Tiny blocks are copied too soon for a race between streams to show."""
    flags = "--resolution 1024 --train_batch_size 2 --max_train_steps 4 --gradient_checkpointing --blocks_to_swap 70 "
    flags += "--adam_epsilon 1e-2 --learning_rate 1e-2 "
    expected = learnt(train_at_real_shapes("sdxl", flags, setting))
    run = train_at_real_shapes("sdxl", flags + "--swap_prefetch", setting)
    passed, figures = agrees(run, expected, 0.05)
    pinned = torch.cuda.host_memory_stats()["allocated_bytes.current"] / GIB
    return passed, f"{figures}; {pinned:.2f} GiB of main memory is pinned"
