#!/usr/bin/env python
"""Teach a diffusion model a subject from a few photos (DreamBooth), and save what it learnt as a LoRA.

    accelerate launch train_dreambooth_lora.py --instance_data_dir photos --instance_prompt "a photo of sks dog" \\
        --pretrained_model_name_or_path stable-diffusion-v1-5/stable-diffusion-v1-5
    python train_dreambooth_lora.py --config lora-dreambooth-model/config.yaml --resume_from_checkpoint latest

The first section is the whole algorithm. The others are its details, in the order that a photo travels. One rule holds
them together: a training example (photo, crop, prompt, time, noise) is a pure function of the seed and its position in
the run. That is why a resume is exact, why sampling cannot disturb training, and why the cache knows what to encode.

    To change                          Edit                                   In the section
    the loss                           compute_loss                           The algorithm
    what trains, or more in the loop   the hooks                              The algorithm
    a flag, or any of its rules        build_parser                           Options
    what --preset sets                 _subject_preset, Family._preset        The preset, Models
    an optimizer, schedule or sampler  OPTIMIZERS, SCHEDULES, SAMPLERS        Options
    how a file is read                 decode, to_srgb, folder_photos         Data
    what a step sees                   DreamBoothDataset.example, View.load   Data
    a model family                     a subclass of Family, FAMILIES         Models
    how a reference picture enters     View.reference, _with_reference        Data, Models
    where its parts come from          load_pipeline                          Loading a base
    what a machine must have           _check_machine                         The machine
    the time, the noise or its weight  DDPM, FlowMatching, collate_fn         Objectives
    the adapter, or its layers         add_adapters, Family.targets           Adapter
    the files that are exported        export_files, loading_the_result       Adapter, Reports
    a score, or which step is best     Scorer, merit                          Validation
    the picture or the card            draw_progress, model_card              Reports
    which savings fit a run to a card  _savings                               Appendix B
"""

from __future__ import annotations

import argparse
import ast
import copy
import csv
import difflib
import hashlib
import importlib
import importlib.metadata
import inspect
import io
import itertools
import json
import logging
import math
import mmap
import operator
import os
import platform
import re
import secrets
import shutil
import signal
import socket
import sys
import tempfile
import textwrap
import threading
import time
import traceback
import unicodedata
import warnings
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stderr, redirect_stdout, suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import timedelta
from functools import lru_cache, partial, wraps
from pathlib import Path
from statistics import NormalDist, fmean
from typing import IO, Any, ClassVar, Literal, NoReturn, ParamSpec, Self, TypeVar
from unittest import mock
from urllib.parse import unquote

# diffusers and transformers load their classes on first use, and peft, datasets and matplotlib are imported where
# they are needed, so --help and a refused flag do not wait for them.
import accelerate
import diffusers
import filelock
import huggingface_hub
import numpy as np
import psutil
import safetensors.torch
import torch
import torch.nn.functional as F
import transformers
import yaml
from packaging.version import Version
from PIL import Image, ImageCms, ImageOps, PngImagePlugin
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint as checkpoint_activations
from tqdm import tqdm

Args = argparse.Namespace
Tensors = dict[str, Tensor]
Size = tuple[int, int]  # (height, width)
P = ParamSpec("P")
T = TypeVar("T")
U = TypeVar("U")

# =====================================================================================================================
# The algorithm
# =====================================================================================================================


def compute_loss(model: nn.Module, objective: Objective, batch: Batch) -> Tensor:
    """Each example's loss, as (batch,): DreamBooth's equation 2 (Ruiz et al. 2023).

    Class images are examples like any other, which the caller weighs. For a term of your own, the options are in
    `batch.args`, and whatever you put in `batch.metrics` is logged.
    """
    # DDPM:           noisy = sqrt(a) latents + sqrt(1 - a) noise,  and the target is the noise or the velocity.
    # Flow matching:  noisy = (1 - time) latents + time noise,      and the target is noise - latents.
    noisy, target, weight = objective.add_noise(batch.latents, batch.noise, batch.time)
    prediction = model(noisy, batch.time, batch.text, batch.examples)  # (batch, channels, height, width), in fp32
    error = batch.mask * (prediction - target) ** 2
    return weight * error.mean(dim=(1, 2, 3))


def _preservation_loss(model: nn.Module, objective: Objective, batch: Batch) -> Tensor:
    """How far the LoRA moves the prediction for the class. The batch is the photos', under their class's prompt."""
    noisy, _, _ = objective.add_noise(batch.latents, batch.noise, batch.time)
    with torch.no_grad(), lora_strength(model, 0):
        before = model(noisy, batch.time, batch.text, batch.examples)
    prediction = model(noisy, batch.time, batch.text, batch.examples)
    batch.metrics["preservation_loss"] = losses = ((prediction - before) ** 2).mean(dim=(1, 2, 3))
    return losses


def accumulate_gradients(run: Run, model: nn.Module, batches: Iterator[Any]) -> Tensor:
    """One step's forward and backward passes. Returns its total, instance and prior loss, still on the device."""
    args, accelerator = run.args, run.accelerator
    tallies, photos_per_pass = [], args.train_batch_size / _passes_per_batch(args)
    for examples, images in itertools.islice(batches, args.gradient_accumulation_steps * _passes_per_batch(args)):
        batch = collate_fn(examples, images, run.cache, run.objective)  # draws each example's time and noise
        torch.manual_seed(hash_of(examples[0].seed, "dropout"))
        loss_function = _preservation_loss if examples[0].preserves_class else compute_loss
        with accelerator.accumulate(model):  # the processes share their gradients on the last pass only
            losses = loss_function(model, run.objective, batch) / photos_per_pass
            loss = (losses * batch.weight).sum()  # the photos' mean, plus the weighted mean of each other kind
            accelerator.backward(loss)
        tallies.append(_tally(run, batch, losses.detach()))
    return torch.stack(tallies).mean(dim=0)


def train_step(run: Run, model: nn.Module, batches: Iterator[Any], signals: SaveOnSignal) -> dict[str, Any]:
    """The first half of a step: the gradients. Returns its metrics."""
    losses = accumulate_gradients(run, model, batches)
    grad_norm = run.optimizer.clip()  # to --max_grad_norm, over all that trains
    return _read_metrics(run, losses, grad_norm, signals)


def commit_step(run: Run, metrics: dict[str, Any], started: float, is_logged: bool) -> None:
    """The second half: the change to the weights."""
    progress = run.progress
    with _as_one_change(run, metrics, is_logged):
        rates = run.optimizer.set_rates(progress.step)
        run.optimizer.update(overflowed=metrics["grad_norm"] is None)  # the optimizer's step, then zero_grad
        progress.step += 1
        progress.position += run.plan.photos_per_step
        run.weights.update_average(progress.step)
        metrics |= _rate_metrics(rates, started)
        after_step(run, metrics)


def train(run: Run, validation: Validation, signals: SaveOnSignal) -> None:
    """The loop over optimizer steps. An epoch is only a count of them."""
    first, last = run.progress.step + 1, run.plan.steps
    model = _prepare(run)
    batches = _batches_ahead(run)
    before_training(run)
    _check_nothing_was_unfrozen(run)
    with progress_bar("Steps", initial=first - 1, total=last, mininterval=0, miniters=1) as bar:
        for step in range(first, last + 1):
            _export_step(run, validation)
            log_validation(run, validation)  # samples and scores of the weights so far, when they are due
            started = time.perf_counter()
            metrics = train_step(run, model, batches, signals)
            commit_step(run, metrics, started, _is_logged(run, validation, step))
            _show_step(bar, metrics)
            if step % run.args.checkpointing_steps == 0:
                _on_main_process(save_checkpoint, run)
    _on_main_process(_save_and_export, run)  # before the last samples, which may run out of memory
    _export_step(run, validation)
    log_validation(run, validation)


def main(args: Args, is_command: bool = False) -> Run:
    """Train with these options. Ctrl-C saves, and then raises KeyboardInterrupt or, in the command, exits."""
    args = _as_parsed(args)
    job = check_job(args, start_accelerator(args))  # finds the photos, and every mistake that needs no model
    if _is_finished(job):
        return _nothing_to_do(job, is_command)
    _check_machine(job.args, job.family, job.accelerator.device)  # before the base is downloaded
    if job.args.dry_run:
        return _dry_run(job)
    accelerator = job.accelerator
    with _holding_the_folder(job), _reporting(job) as repo_id:
        run = build_run(job, accelerator)  # loads the base, adds the LoRA, fills the cache, restores a checkpoint
        _take_over_folder(run, job.checkpoint)
        with SaveOnSignal(run, exits=is_command) as signals:
            with TorchTracemalloc(accelerator.device) as memory:
                train(run, job.validation, signals)
            say(memory.report())
            _on_main_process(partial(save_results, validation=job.validation), run)
            accelerator.wait_for_everyone()
        _finish(run, repo_id)  # uploads, and says how to use the result
    accelerator.end_training()
    return run


# The hooks. Fill them in, or replace them from a program of your own that imports this file and calls `cli`.


def add_flags(parser: Parser) -> None:
    """Hook: declare flags of your own, as `build_parser` does. They are checked and recorded like any other."""


def before_load(args: Args) -> None:
    """Hook: the options are complete, and nothing is loaded. What is changed counts as if the user had given it."""


def add_trainable_parameters(model: TrainedModel) -> None:
    """Hook: attach or unfreeze parameters, in the denoiser or in any text encoder of `model.family.pipe`.

    Whatever then requires a gradient is optimised, saved and resumed. `model.optimise_apart` gives it its own rate.
    """


def before_training(run: Run) -> None:
    """Hook: everything is built or restored, and the loop is about to start."""


def after_step(run: Run, metrics: dict[str, float]) -> None:
    """Hook: the optimizer has stepped. What is added to `metrics` is logged. Be quick: a save on a signal waits."""


# =====================================================================================================================
# Messages and files
# =====================================================================================================================

KIB, MIB, GIB = 2**10, 2**20, 2**30
_TRACEBACK = "DREAMBOOTH_TRACEBACK"  # set this variable to 1 to see the traceback behind a UserError
_SIGNATURE = "train_dreambooth_lora.py"  # in the header of each file of tensors
PARTIAL = ".partial-"  # starts the name of whatever is still being written
_MORE_SWAP = "Add swap (on Windows, enlarge the page file), or give the model as a pipeline with smaller files."


class UserError(Exception):
    """A mistake that the user can mend. It is printed as one line: the file or flag, and the remedy."""


class _Console:
    """Stands in for stdout or stderr, so that a closed one, or one that lacks a letter, ends no run."""

    def __init__(self, stream: Any, other: Any) -> None:
        self.stream, self.other, self.works = stream, other, stream is not None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def isatty(self) -> bool:
        return self.works and self.stream.isatty()

    def flush(self) -> None:
        """Each write has flushed."""

    def write(self, text: str) -> int:
        try:
            if self.works:
                encoding = getattr(self.stream, "encoding", None) or "utf-8"
                self.stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
                self.stream.flush()
        except (OSError, ValueError) as error:
            self.works = False
            with suppress(OSError, ValueError), open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self.stream.fileno())  # or Python's last flush would set the exit code
            _Console(self.other, None).write(f"Warning: The console failed ({error}). The run goes on.\n")
        return len(text)


@contextmanager
def _tolerant_console() -> Iterator[None]:
    out: Any = _Console(sys.stdout, sys.stderr)
    err: Any = _Console(sys.stderr, sys.stdout)
    with redirect_stdout(out), redirect_stderr(err):
        yield


def say(message: str) -> None:
    """Print once, however many processes there are, without tearing a progress bar."""
    if os.environ.get("RANK", "0") == "0":
        tqdm.write(message)
        sys.stdout.flush()


def warn(message: str) -> None:
    """Tell of something that the run can go on with."""
    say(f"Warning: {message}")


def progress_bar(label: str, items: Iterable[Any] | None = None, **options: Any) -> tqdm:
    """A bar that only the main process draws."""
    return tqdm(items, desc=label, disable=os.environ.get("RANK", "0") != "0", dynamic_ncols=True, **options)


def some(names: Sequence[object]) -> str:
    """The first few of a list, for a message."""
    return ", ".join(map(str, names[:3])) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _causes(error: BaseException | None) -> list[BaseException]:
    """An error and those behind it, the innermost last."""
    chain: list[BaseException] = []
    while error and error not in chain:
        chain.append(error)
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return chain


def _broken_package(error: BaseException) -> str | None:
    """The package that was being imported when an error arose, if any was."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__) if frame.f_code.co_name == "<module>"]
    if not frames:
        return None
    missing = error.name if isinstance(error, ImportError) else None
    return (missing or frames[-1].f_globals["__name__"]).partition(".")[0]


def _is_a_fault(error: BaseException) -> bool:
    """Whether an error is a slip in code, such as a mistyped name in this file, and not in the user's input."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    is_ours = bool(frames) and frames[-1].f_globals is globals()
    return isinstance(error, NameError) or (is_ours and isinstance(error, AttributeError | TypeError))


def _is_out_of_device_memory(error: BaseException) -> bool:
    """Only torch's own allocator has a class of error for it. CUDA, cuBLAS, cuDNN and MPS say it in words."""
    words = "out of memory|_STATUS_ALLOC_FAILED|cuDNN error: CUDNN_STATUS_NOT_SUPPORTED"
    is_worded = isinstance(error, RuntimeError) and re.search(words, str(error))
    return bool(is_worded) or isinstance(error, torch.OutOfMemoryError)


def _is_out_of_memory(error: BaseException) -> bool:
    """On the device or in main memory."""
    is_worded = isinstance(error, RuntimeError) and re.search("DefaultCPUAllocator|bad_alloc", str(error))
    return bool(is_worded) or isinstance(error, MemoryError) or _is_out_of_device_memory(error)


def _is_a_refused_mapping(error: BaseException) -> bool:
    """Linux maps no file that is larger than main memory and swap together, and Windows none beyond its page file."""
    return bool(re.search(r"unable to mmap.*\(12\)|(os error|error code:?) <?1455", str(error)))


def _shows_tracebacks() -> bool:
    return os.environ.get(_TRACEBACK, "0") not in ("", "0")


@contextmanager
def blame(problem: str, remedy: str) -> Iterator[None]:
    """Turn whatever a library raises over the user's input into a UserError that shows the innermost cause."""
    try:
        yield
    except Exception as error:
        if isinstance(error, UserError) or _is_out_of_memory(error) or _is_a_fault(error):
            raise
        innermost = _causes(error)[-1]
        reason, cause = (" ".join(str(each).split())[:300] for each in (error, innermost))
        if package := _broken_package(innermost):
            problem, reason = f"The package {package} cannot be imported", cause
            remedy = f"Install a {package} that fits torch {torch.__version__}, or uninstall it if it is optional."
        elif any(map(_is_a_refused_mapping, _causes(error))):
            reason, remedy = "it is too large to map into main memory and swap", _MORE_SWAP
        elif cause not in reason:
            reason += f" Cause: {cause}"
        raise UserError(f"{problem} ({reason}). {remedy}") from error


_failed_side_jobs: set[str] = set()  # in this run


@contextmanager
def _side_job(name: str) -> Iterator[None]:
    """Work that the weights do not depend on. If it fails, there is one warning, and the run goes on."""
    try:
        yield
    except Exception as error:
        if name not in _failed_side_jobs:
            _failed_side_jobs.add(name)
            warn(f"{name} failed ({' '.join(str(error).split())[:300] or type(error).__name__}). The run goes on.")
            if _is_a_fault(error) or _shows_tracebacks():
                traceback.print_exc()


def _is_text(text: str) -> bool:
    """False if it holds bytes that were not UTF-8, or half of an escaped pair. No tokenizer takes those."""
    return not re.search("[\ud800-\udfff]", text)


def require(module: str, package: str, purpose: str) -> Any:
    """Import an optional package, or say how to install it."""
    with blame(f"{purpose} needs {package}", f"Install it with: pip install {package}"):
        return importlib.import_module(module)


def read_text(path: Path, limit: int) -> str:
    """The text of a UTF-8 or UTF-16 file of at most `limit` bytes, with Unix line ends."""
    with blame(f"Cannot read {path}", "Check the path."), path.open("rb") as file:
        data = file.read(limit + 1)
    if len(data) > limit:
        raise UserError(f"{path} is over the limit of {limit // KIB:,} KiB. Check that it is the right file.")
    encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    with blame(f"{path} is not UTF-8 or UTF-16 text", "Save it as UTF-8."):
        text = data.decode(encoding)
    if "\0" in text:
        raise UserError(f"{path} is binary, or UTF-16 without a byte order mark. Save it as UTF-8.")
    return re.sub(r"\r+\n|\r", "\n", text)


def _retried(operation: Callable[P, T], *given: P.args, **more: P.kwargs) -> T:
    """Try a file operation for three seconds. Windows refuses it while a virus scanner or a viewer holds the file."""
    for pause in (0.05, 0.1, 0.2, 0.4, 0.8, 1.6):
        with suppress(PermissionError):
            return operation(*given, **more)
        time.sleep(pause)
    return operation(*given, **more)


def remove(path: Path) -> None:
    """Delete a file or a folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        _retried(shutil.rmtree, path)
    else:
        _retried(path.unlink, missing_ok=True)


@contextmanager
def written_aside(path: Path) -> Iterator[Path]:
    """Yield a hidden path for a file or folder, which takes the name `path` only once it is whole and on disk."""
    aside = path.with_name(PARTIAL + secrets.token_hex(4))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield aside
        for written in filter(Path.is_file, [aside, *aside.rglob("*")]):
            with _retried(open, written, "r+b") as file:
                os.fsync(file.fileno())
        _retried(aside.replace, path)
    except Exception as error:
        if not any(isinstance(cause, OSError | safetensors.SafetensorError) for cause in _causes(error)):
            raise  # a fault in the code that writes
        with blame(f"Cannot write {path}", "Check the free space and the permissions there."):
            raise
    finally:
        with suppress(OSError):
            remove(aside)


def write_file(path: Path, content: str | bytes) -> None:
    """Replace a file in one move."""
    with written_aside(path) as aside:
        aside.write_bytes(content.encode() if isinstance(content, str) else content)


# =====================================================================================================================
# Options
# =====================================================================================================================

MAX_CONFIG_BYTES = MIB
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
OPTIMIZERS = {  # name: (module, class, pip package)
    "adamw": ("torch.optim", "AdamW", "torch"),
    "adamw8bit": ("bitsandbytes.optim", "AdamW8bit", "bitsandbytes"),
    "lion": ("lion_pytorch", "Lion", "lion-pytorch"),
    "prodigy": ("prodigyopt", "Prodigy", "prodigyopt"),
    "dadaptation": ("dadaptation", "DAdaptAdam", "dadaptation"),
}
SAMPLERS: dict[str, tuple[str, dict[str, Any]]] = {  # name: (scheduler class, changes to the model's config)
    "dpmpp_2m": ("DPMSolverMultistepScheduler", {}),
    "dpmpp_2m_karras": ("DPMSolverMultistepScheduler", {"use_karras_sigmas": True}),
    "unipc": ("UniPCMultistepScheduler", {}),
    "euler": ("EulerDiscreteScheduler", {}),
    "euler_a": ("EulerAncestralDiscreteScheduler", {}),
    "ddim": ("DDIMScheduler", {"clip_sample": False}),
}
CURVES: dict[str, Callable[[float], float]] = {  # each climbs from (0, 0) to (1, 1)
    "linear": lambda x: x,
    "cosine": lambda x: (1 - math.cos(math.pi * x)) / 2,
    "half_cosine": lambda x: math.sin(math.pi * x / 2),
}
SCHEDULES: dict[str, Callable[[float, Args, int], float]] = {  # (share done after warm-up, args, cycles): multiplier
    "constant": lambda x, args, cycles: 1.0,
    "constant_with_warmup": lambda x, args, cycles: 1.0,
    "linear": lambda x, args, cycles: 1 - x,
    "cosine": lambda x, args, cycles: CURVES["cosine"](1 - x),
    "cosine_with_restarts": lambda x, args, cycles: CURVES["cosine"](1 - x * cycles % 1) if x < 1 else 0.0,
    "polynomial": lambda x, args, cycles: (1 - x) ** args.lr_power,
    "piecewise_constant": lambda x, args, cycles: 1.0,  # times the rules, in Schedule
    "one_cycle": lambda x, args, cycles: CURVES[args.lr_fall_shape](1 - x) ** args.lr_fall_exponent,
}
UNSUPPORTED = {
    "do_edm_style_training": "EDM training",
    "enable_npu_flash_attention": "NPU attention",
    "fsdp_text_encoder": "FSDP",
}
_EQUIVALENTS = {  # other trainers' flags, mostly sd-scripts', and what does the same here
    "ae": "--pretrained_vae_model_name_or_path",
    "assistant_lora_path": "--training_adapter",
    "cache_latents_to_disk": "--disk_cache_dir",
    "cache_text_encoder_outputs_to_disk": "--disk_cache_dir",
    "caption_dropout_rate": "--caption_dropout",
    "config_file": "--config, with a YAML or JSON file",
    "conditioning_data_dir": "--mask_dir",
    "dataset_config": "--concepts_list, with a YAML or JSON file",
    "dataset_repeats": "--repeats",
    "discrete_flow_shift": "--timestep_shift",
    "enable_bucket": "--use_aspect_ratio_buckets",
    "flip_aug": "--random_flip",
    "huggingface_repo_id": "--hub_model_id",
    "huggingface_token": "--hub_token",
    "log_with": "--report_to",
    "lora_rank": "--rank",
    "lr": "--learning_rate",
    "lr_scheduler_num_cycles": "--lr_num_cycles",
    "lr_scheduler_power": "--lr_power",
    "max_data_loader_n_workers": "--dataloader_num_workers",
    "max_token_length": "--tokenizer_max_length",
    "max_train_epochs": "--num_train_epochs",
    "min_snr_gamma": "--snr_gamma",
    "network_alpha": "--lora_alpha",
    "network_dim": "--rank",
    "network_train_text_encoder_only": "--no_train_unet --train_text_encoder",
    "network_train_unet_only": "--no_train_text_encoder",
    "network_weights": "--init_lora",
    "optimizer_type": "--optimizer",
    "resume": "--resume_from_checkpoint",
    "sample_every_n_epochs": "--validation_epochs",
    "sample_every_n_steps": "--validation_steps",
    "sample_prompts": "--validation_prompt, once for each prompt",
    "sample_sampler": "--validation_sampler",
    "save_every_n_steps": "--checkpointing_steps",
    "save_precision": "--save_dtype",
    "t5xxl_max_token_length": "--max_sequence_length",
    "torch_compile": "--compile",
    "unet_lr": "--learning_rate",
    "v_parameterization": "--prediction_type v_prediction",
    "vae": "--pretrained_vae_model_name_or_path",
    "xformers": "--enable_xformers_memory_efficient_attention",
}
_NEEDLESS = (  # those that ask for what happens anyway
    "use_lora network_module sdpa v2 no_half_vae save_state save_model_as caption_extension dim_from_weights "
    "cache_text_encoder_outputs sample_at_first random_crop masked_loss"
)


def number(kind: type, wanted: str, allowed: Callable[[Any], bool]) -> Callable[[str], Any]:
    """A flag type that takes finite numbers within a range."""

    def convert(text: str) -> Any:
        with suppress(ValueError, OverflowError):
            value = float(text)
            if math.isfinite(value) and allowed(value) and (kind is float or value.is_integer()):
                return int(text) if kind is int and text.isdecimal() else kind(value)
        raise argparse.ArgumentTypeError(f"expected {wanted}, not {text!r}")

    return convert


COUNT = number(int, "a whole number of 1 or more", lambda x: x >= 1)
WHOLE = number(int, "a whole number of 0 or more", lambda x: x >= 0)
SEED = number(int, "a whole number from 0 to 2^62", lambda x: 0 <= x <= 2**62)
REAL = number(float, "a number", lambda x: True)
POSITIVE = number(float, "a number above 0", lambda x: x > 0)
AMOUNT = number(float, "a number of 0 or more", lambda x: x >= 0)
SHARE = number(float, "a number from 0 to 1", lambda x: 0 <= x <= 1)
FRACTION = number(float, "a number from 0 to below 1", lambda x: 0 <= x < 1)


def _up_to(limit: int) -> Callable[[str], int]:
    """A count with a limit, which is above what people use and keeps a typo from hanging the run."""
    return number(int, f"a whole number of 1 or more, up to {limit:,}", lambda x: 1 <= x <= limit)


_SIDE, _BATCH, _SAMPLING_STEPS = _up_to(8192), _up_to(4096), _up_to(1000)


def count_or_auto(text: str) -> int | str:
    """The type of --lr_num_cycles."""
    return "auto" if text.lower() == "auto" else COUNT(text)


def _or_auto(kind: type, wanted: str) -> Callable[[str], Any]:
    """A flag type that takes a number above 0, or the word auto."""
    convert = number(kind, f"{wanted}, or auto", lambda x: x > 0)
    return lambda text: "auto" if text.lower() == "auto" else convert(text)


def _sides(text: str) -> str:
    """One word of --resolutions, which may hold several."""
    return ",".join(str(_SIDE(side)) for side in text.strip(", ").split(","))


def path_text(text: str) -> str:
    """A path with ~ expanded, since no shell does so in a config file."""
    if not text.strip():
        raise argparse.ArgumentTypeError("expected a path, not empty text")
    return os.path.expanduser(text)


class Switch(argparse.Action):
    """A flag that is turned on by `--x` or `--x true`, and off by `--no_x` or `--x false`."""

    def __call__(self, parser: Any, namespace: Args, values: Any, option_string: str | None = None) -> None:
        word = (values or "true").strip().lower()
        if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
            raise argparse.ArgumentError(self, f"expected true or false, not {values!r}")
        setattr(namespace, self.dest, (word in ("true", "yes", "on", "1")) == (option_string == f"--{self.dest}"))


_Conditions = dict[str, Callable[[Args], object]]  # the words for a case, and the test for it


@dataclass(frozen=True)
class _Flag:
    """A flag and all its rules. `needs`, `excludes` and `idle` hold once it is not at its default."""

    name: str
    section: str
    default: Any
    is_path: bool
    needs: Sequence[str] = ()  # other flags, without their dashes; "a or b" if either will do
    excludes: Sequence[str] = ()
    refused: _Conditions = field(default_factory=dict)  # the run stops: "--flag <words>."
    idle: _Conditions = field(default_factory=dict)  # the run warns: "--flag has no effect <words>."
    # A change on a resume is reported, refused, accepted, or starts the search for the best step again.
    # A flag that is "unrecorded" is written nowhere.
    resume: Literal["report", "refuse", "accept", "rescore", "unrecorded"] = "report"


def _without(flag: str) -> _Conditions:
    return {f"without --{flag}": lambda args: not getattr(args, flag)}


def _beside(flag: str) -> _Conditions:
    return {f"with --{flag}": lambda args: getattr(args, flag)}


def _unless(flag: str, value: str) -> _Conditions:
    return {f"without --{flag} {value}": lambda args: value not in _choices(args, flag)}


def _missing(flag: str) -> _Conditions:
    words = "is required. Give it on the command line or in --config"
    return {words: lambda args: not (getattr(args, flag) or "").strip()}


def _choices(args: Args, flag: str) -> set[str]:
    """A flag's value, and the text encoder's where that has a flag of its own."""
    return {getattr(args, flag), getattr(args, f"text_encoder_{flag}", None) or getattr(args, flag)}


def _names_a_file(name: str) -> bool:
    """Whether a path or an address is that of one file of weights, and not of a pipeline."""
    return bool(re.search(r"(?i)\.(safetensors|sft|ckpt|pth?|bin|gguf)(\?.*)?$", name)) and not os.path.isdir(name)


def _is_single_file(args: Args) -> bool:
    return _names_a_file(args.pretrained_model_name_or_path)


def _lists_subjects(args: Args) -> bool:
    """Whether the subjects bring their own prompts."""
    return bool(args.concepts_list or args.train_data_dir)


def _has_pairs(args: Args) -> bool:
    """Whether each photo is the result of editing a reference."""
    return bool(args.reference_dir or args.cond_image_column)


def _resolutions(args: Args) -> list[int]:
    """The sides that the run trains at, the largest first."""
    listed = split_commas([str(word) for word in args.resolutions or []])
    return sorted(set(map(int, listed)), reverse=True) or [args.resolution]


def _uses_graphs(args: Args) -> bool:
    return args.compile_mode in ("reduce-overhead", "max-autotune")


def _draws_classes(args: Args) -> bool:
    """Whether the class images that are missing are drawn."""
    return args.with_prior_preservation and not args.reg_data_dir


def _draws_samples(args: Args) -> bool:
    return bool(args.validation_prompt or (args.final_validation_prompt and not args.skip_final_inference))


def _writes_over_base(args: Args) -> bool:
    output, base = Path(args.output_dir).resolve(), Path(args.pretrained_model_name_or_path).resolve()
    return args.full_finetune and (output.is_relative_to(base) or (base.parent == output and base.is_dir()))


def _is_bad_name(name: str) -> bool:
    return not re.fullmatch(r"[^./\\][^/\\]*", name) or "checkpoint" in name


def _has_bad_encoder_layers(args: Args) -> bool:
    """diffusers loads no others into a text encoder, and none without attention."""
    if not args.text_encoder_lora_layers:
        return False
    names = set(split_commas(args.text_encoder_lora_layers)) - {"fc1", "fc2", "text_projection"}
    return not names or not names <= set(CLIP_TARGETS)


class Parser(argparse.ArgumentParser):
    """Declares a flag in one call, and parses only what is given, so that the sources of options can be layered."""

    def __init__(self) -> None:
        about = "Train a DreamBooth LoRA. A switch --x is turned off by --no_x."
        super().__init__(usage="%(prog)s [--config FILE] [flags]", description=about, allow_abbrev=False)
        self.defaults: dict[str, Any] = {}
        self.lists: set[str] = set()
        self._flags: dict[str, _Flag] = {}

    def section(self, title: str, **shared: Any) -> Callable[..., None]:
        """Open a group of flags, and return the function that adds one.

        Its `kind` is a type, or the choices. Its keywords are the rules of `_Flag`, which override the section's
        `shared` ones, and otherwise argparse's.
        """
        group = self.add_argument_group(title)

        def add(flag: str, kind: Any, default: Any, text: str, **options: Any) -> None:
            name, flags = flag[2:], [flag]
            rules = {
                key: options.pop(key) for key in ("needs", "excludes", "refused", "idle", "resume") if key in options
            }
            self._flags[name] = _Flag(name, title, default, path_text in (kind, options.get("type")), **shared | rules)
            self.defaults[name] = default
            if kind is bool:
                flags.append(f"--no_{name}")
                options = {"action": Switch, "nargs": "?", "metavar": "BOOL"}
            elif kind is list:
                options = {"action": "extend", "nargs": "+", "metavar": "X"} | options
                self.lists.add(name)
            elif callable(kind):
                options = {"type": kind, "metavar": {str: "TEXT", path_text: "PATH"}.get(kind, "N")}
            else:
                options = {"type": lambda word: word.strip().lower(), "choices": list(kind)}
            shown = "" if default is None or default is False else f" Default: {default!r}."
            group.add_argument(*flags, default=argparse.SUPPRESS, help=text + shown, **options)

        return add

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message[0].upper()}{message[1:]}. See --help.")

    def _advice(self, name: str) -> str:
        """For an unknown flag: its equivalent, or a spelling that is off by a letter or two, but never a guess."""
        if name in _EQUIVALENTS:
            return f"Did you mean {_EQUIVALENTS[name]}?"
        if name in _NEEDLESS.split():
            return "It is not needed here. Remove it."
        for known in difflib.get_close_matches(name, self.defaults, cutoff=0.75):
            if sum(change[0] != " " for change in difflib.ndiff(name, known)) <= 2:
                return f"Did you mean --{known}?"
        return "Remove it, or see --help."

    def parse_given(self, words: Sequence[str] | None) -> dict[str, Any]:
        """The options that these words set. An unknown flag is refused."""
        given, unknown = self.parse_known_args(words)
        if unknown and unknown[0].startswith("-"):
            name = unknown[0].lstrip("-").partition("=")[0]
            raise UserError(f"Unknown option --{name}. {self._advice(name.lower().replace('-', '_'))}")
        if unknown:
            raise UserError(f"The word {unknown[0]!r} belongs to no flag. Put quotes around a value with spaces.")
        for name, value in vars(given).items():
            text = "".join(map(str, value if name in self.lists else [value]))
            if not self._flags[name].is_path and not _is_text(text):
                raise UserError(f"--{name} is not valid text. Check the encoding of the terminal or the script.")
        return vars(given)


def build_parser() -> Parser:
    """Every flag, with its rules. A default of None often means that it depends on the family or on other flags."""
    parser = Parser()

    # fmt: off
    add = parser.section("Model")
    add("--config", path_text, None, "YAML or JSON file keyed by flag name. The command line overrides it.",
        resume="unrecorded")
    add("--preset", ["subject"], None, "Set what you leave out as practitioners would for this base, and say what.",
        excludes=["full_finetune"], resume="unrecorded")
    add("--pretrained_model_name_or_path", path_text, None, "Hub id, folder, or .safetensors path or Hub address.",
        refused=_missing("pretrained_model_name_or_path"))
    add("--revision", str, None, "Branch, tag or commit of a Hub model.",
        idle={"on a local model": lambda args: Path(args.pretrained_model_name_or_path).exists()})
    add("--variant", str, None, "Variant of the weight files, such as fp16; '' insists on the plain ones.",
        idle={"on a .safetensors base": _is_single_file})
    add("--cache_dir", path_text, None, "Where downloaded models and data sets are kept.", resume="accept")
    add("--single_file_config", path_text, None, "Folder or Hub id with the configs and parts that a file lacks.",
        idle={"unless the base is a .safetensors file": lambda args: not _is_single_file(args)})
    add("--pretrained_vae_model_name_or_path", path_text, None, "Another VAE: Hub id, folder or file.")
    add("--training_adapter", list, None, "A frozen LoRA that is on only in training: a file, or a Hub id and a file.",
        type=path_text, metavar="PATH")
    add("--tokenizer_name", path_text, None, "A tokenizer to use in place of the model's first.")
    add("--prediction_type", ["epsilon", "v_prediction"], None, "What the model predicts. Default: as it says.")
    add("--clip_skip", WHOLE, None, "CLIP layers to skip, as diffusers counts: 1 here is 2 in A1111.")
    add("--tokenizer_max_length", _up_to(8192), None, "Prompt length in tokens; SD and SDXL take 225. Default: 77.")
    add("--text_encoder_use_attention_mask", bool, False, "Hide padding from the text encoder (SD; IF always does).")
    add("--max_sequence_length", _up_to(8192), None, "Prompt length in tokens (flow models). Default: the pipeline's.")
    add("--text_encoder_out_layers", list, None, "Layers that FLUX.2 reads. Default: 10 20 30; klein 9 18 27.",
        type=WHOLE)
    add("--guidance_scale", AMOUNT, 3.5, "Guidance that a distilled FLUX is told of while it trains.")
    add("--vae_encode_mode", ["mode", "sample"], "mode", "Whether Kontext's targets are the VAE's mode or a sample.")
    add("--class_labels_conditioning", ["timesteps"], None, "What IF stage II gets as labels; always the timesteps.")

    add = parser.section("Photos and captions")
    sources = ["instance_data_dir", "dataset_name", "concepts_list", "train_data_dir"]
    add("--instance_data_dir", path_text, None, "Folder of the subject's photos.", excludes=sources[1:],
        refused={"is required, or else --dataset_name, --concepts_list or --train_data_dir. Give one":
                 lambda args: not any(getattr(args, name) for name in sources)})
    add("--instance_prompt", str, None, "Names the subject or the edit, and captions the photos that have none.",
        refused={"is required. Give it on the command line or in --config":
                 lambda args: not ((args.instance_prompt or "").strip() or _lists_subjects(args) or _has_pairs(args))},
        idle=_beside("concepts_list") | _beside("train_data_dir"))
    add("--concepts_list", path_text, None, "JSON or YAML list of subjects, each with its folder, prompt and class.",
        excludes=["dataset_name", "train_data_dir"])
    add("--train_data_dir", path_text, None, "Folder of subjects as sd-scripts has them: '10_ohwx dog' and so on.",
        excludes=["dataset_name"])
    add("--dataset_name", path_text, None, "A data set of the datasets library: Hub id or folder.")
    add("--dataset_config_name", str, None, "Which configuration of that data set.", idle=_without("dataset_name"))
    add("--image_column", str, "image", "Column of the images, or of their file names.")
    add("--caption_column", str, None, "Column of the captions, in the data set or the metadata file.")
    add("--mask_dir", path_text, None, "Folder of masks named like the photos: white is learnt, black is not.")
    add("--resolution", _SIDE, None, "Side of the training crops. Default: 1024 for SDXL, otherwise 512.")
    add("--resolutions", list, None, "Several of those, such as 512,768,1024. Samples take the largest.", type=_sides,
        excludes=["resolution", "aspect_ratio_buckets"])
    add("--center_crop", bool, False, "Crop at the centre, not at random.")
    add("--crop_variants", _up_to(1000), 8, "Random crops that each photo is seen in.", idle=_beside("center_crop"))
    add("--random_flip", bool, False, "Mirror half of the examples.")
    add("--repeats", _up_to(10_000), 1, "Times that each photo counts in an epoch, times its subject's own.")
    add("--caption_dropout", SHARE, 0.0, "Share of the subject's examples that get an empty prompt.")
    add("--prepend_trigger", bool, False, "Put the trigger before each caption that lacks it.")
    no_tags: _Conditions = {"without --shuffle_caption or --caption_tag_dropout_rate":
                            lambda args: not (args.shuffle_caption or args.caption_tag_dropout_rate)}
    add("--shuffle_caption", bool, False, "Shuffle the tags of a caption, which commas separate.")
    add("--caption_tag_dropout_rate", SHARE, 0.0, "Chance that a tag is left out.")
    add("--keep_tokens", WHOLE, 0, "Tags at the start that are neither shuffled nor left out.", idle=no_tags)
    add("--caption_variants", _up_to(1000), 16, "Arrangements that a caption's tags are seen in.", idle=no_tags)
    add("--use_aspect_ratio_buckets", bool, False, "Keep the photos' shapes, at the area of --resolution.")
    add("--aspect_ratio_buckets", str, None, "Your own buckets, as 'height,width;height,width'. Turns them on.")
    add("--image_interpolation_mode", [mode.name.lower() for mode in Image.Resampling], "lanczos", "Resize filter.")

    add = parser.section("Editing (FLUX.1 Kontext, FLUX.2, Qwen-Image-Edit)")
    classes = ["with_prior_preservation", "reg_data_dir"]
    add("--reference_dir", path_text, None, "Folder of the pictures before the edit, named like the photos.",
        excludes=["cond_image_column", *classes])
    add("--cond_image_column", str, None, "Column of those references in a data set.",
        needs=["dataset_name"], excludes=classes)
    add("--validation_image", list, None, "Pictures that each --validation_prompt is to edit.", type=path_text,
        metavar="PATH", idle={"without --validation_prompt": lambda args: not _draws_samples(args)}, resume="rescore",
        refused={"is required to sample an edit. Give it a picture to edit":
                 lambda args: _has_pairs(args) and _draws_samples(args) and not args.validation_image})
    add("--validation_reference_dir", path_text, None, "Folder of the references of --validation_data_dir.",
        needs=["validation_data_dir"], resume="rescore",
        refused={"is required for held-out pairs. Give it their references, named like them":
                 lambda args: _has_pairs(args) and args.validation_data_dir and not args.validation_reference_dir})

    add = parser.section("Keeping the class")
    no_prior = _without("with_prior_preservation") | _beside("reg_data_dir")
    listed = "concepts_list or reg_data_dir"
    add("--output_preservation_weight", AMOUNT, 0.0, "Hold the class to the base's prediction, with no images. Try 1.",
        needs=[f"class_prompt or {listed}"], excludes=["full_finetune"])
    add("--with_prior_preservation", bool, False, "Train on class images too, so that the class stays as it was.",
        needs=[f"class_data_dir or {listed}", f"class_prompt or {listed}"])
    add("--class_data_dir", path_text, None, "Folder of class images. Those that are missing are generated.",
        idle=_without("with_prior_preservation"))
    add("--reg_data_dir", path_text, None, "Folder of classes as sd-scripts has them: '1_dog'. Nothing is generated.",
        excludes=["class_data_dir"])
    add("--class_prompt", str, None, "Names the class, such as 'a photo of dog'.",
        idle={"without --with_prior_preservation, --output_preservation_weight or --prompt_score_model":
              lambda args: not (_draws_classes(args) or args.output_preservation_weight or args.prompt_score_model)})
    add("--num_class_images", _up_to(100_000), 100, "Class images to train on, for each class.", idle=no_prior)
    add("--prior_loss_weight", AMOUNT, 1.0, "Weight of the loss on class images.",
        idle={"without --with_prior_preservation or --reg_data_dir":
              lambda args: not (args.with_prior_preservation or args.reg_data_dir)})
    add("--class_inference_steps", _SAMPLING_STEPS, 25, "Sampling steps for a class image.", idle=no_prior)
    add("--class_guidance_scale", AMOUNT, None, "Guidance for a class image. Default: the pipeline's.", idle=no_prior)
    add("--prior_generation_precision", ["no", *DTYPES], None, "Precision for class images. Default: the run's.",
        idle=no_prior)

    add = parser.section("What trains")
    no_lora, no_encoder = _beside("full_finetune"), _without("train_text_encoder")
    no_denoiser: _Conditions = {"with --no_train_unet": lambda args: not args.train_unet}
    add("--rank", _up_to(4096), 4, "Rank of the LoRA; for Krea 2 the default is 32.", idle=no_lora, resume="refuse")
    add("--lora_alpha", POSITIVE, None, "The LoRA is scaled by alpha / rank. Default: the rank.",
        idle=no_lora, resume="refuse")
    add("--lora_dropout", FRACTION, 0.0, "Dropout on the LoRA's input.", idle=no_lora)
    add("--lora_layers", list, None, "Ends of layer names, such as to_q,to_v,conv1. Default: the family's.",
        idle=no_denoiser | no_lora, resume="refuse")
    add("--lora_blocks", list, None, "Only these blocks: numbers, or names such as up_blocks.1,mid_block.",
        idle=no_denoiser | no_lora, resume="refuse")
    add("--text_encoder_lora_layers", list, None, "The encoders' layers. Default: q_proj,k_proj,v_proj,out_proj.",
        refused={"takes one or more of q_proj, k_proj, v_proj and out_proj, and perhaps fc1 and fc2. Mend it":
                 _has_bad_encoder_layers},
        idle=no_encoder | no_lora, resume="refuse")
    add("--use_dora", bool, False, "Also learn each layer's magnitude (DoRA).",
        excludes=["full_finetune"], resume="refuse")
    add("--init_lora", path_text, None, "Start from a LoRA, with its rank and layers: a file, or a run's folder.",
        excludes=["full_finetune"])
    add("--train_unet", bool, True, "Train the denoiser, be it a UNet or a transformer.",
        needs=["train_text_encoder"], resume="refuse")
    add("--train_text_encoder", bool, False, "Train the CLIP text encoders.", resume="refuse")
    add("--full_finetune", bool, False, "Train the weights themselves, and save a whole pipeline.",
        refused={"could overwrite its base. Choose another --output_dir": _writes_over_base}, resume="refuse")
    add("--ema_decay", FRACTION, 0.0, "Sample and export a moving average of the weights, with this decay.")

    add = parser.section("Length and batch")
    add("--seed", SEED, None, "Default: drawn at random, printed and saved.")
    add("--max_train_steps", COUNT, None, "Optimizer steps. Default: 500, unless epochs are given.", resume="accept")
    add("--num_train_epochs", COUNT, None, "Passes over the images.", idle=_beside("max_train_steps"), resume="accept")
    add("--train_batch_size", _BATCH, 4, "Photos per process and forward pass.")
    add("--gradient_accumulation_steps", _BATCH, 1, "Forward passes per optimizer step.")

    add = parser.section("Loss")
    add("--noise_offset", AMOUNT, 0.0, "Extra noise per channel, for very dark and bright pictures. Try 0.05.")
    add("--snr_gamma", POSITIVE, None, "Min-SNR weighting (SD, SDXL, IF). Try 5.")
    schemes = ["none", "logit_normal", "mode", "sigma_sqrt", "cosmap"]
    add("--weighting_scheme", schemes, None, "For flow matching. Default: logit_normal for SD3, otherwise none.")
    add("--logit_mean", REAL, 0.0, "Mean of logit_normal. Higher means less noise.",
        idle=_unless("weighting_scheme", "logit_normal"))
    add("--logit_std", POSITIVE, 1.0, "Deviation of logit_normal.", idle=_unless("weighting_scheme", "logit_normal"))
    add("--mode_scale", REAL, 1.29, "Scale of the mode scheme.", idle=_unless("weighting_scheme", "mode"))
    add("--precondition_outputs", bool, None, "Take the flow loss on the clean image. Default: on for SD3.")
    add("--timestep_shift", _or_auto(float, "a number above 0"), None,
        "Above 1 favours noisy times; auto is what the pipeline takes for each size. Default: the static shift, or 1.")

    add = parser.section("Optimizer (what you do not set takes that optimizer's own default)")
    no_prodigy = _unless("optimizer", "prodigy")
    add("--optimizer", OPTIMIZERS, "adamw", "Optimizer.")
    add("--use_8bit_adam", bool, False, "The same as --optimizer adamw8bit.",
        refused={"contradicts --optimizer. Remove one":
                 lambda args: args.use_8bit_adam and "adamw" not in args.optimizer})
    add("--optimizer_args", list, None, "More arguments for the optimizer.", metavar="KEY=VALUE")
    add("--learning_rate", POSITIVE, None, "AdamW's default: 5e-4 for SD and IF, 3e-4 for Krea 2, otherwise 1e-4.")
    add("--scale_lr", bool, False, "Multiply the rates by batch size, accumulation and processes.")
    add("--adam_beta1", FRACTION, None, "First beta. AdamW's default: 0.9.")
    add("--adam_beta2", FRACTION, None, "Second beta. AdamW's default: 0.999.")
    add("--adam_epsilon", POSITIVE, None, "Epsilon. AdamW's default: 1e-8.",
        idle={"on Lion": lambda args: _choices(args, "optimizer") == {"lion"}})
    add("--adam_weight_decay", AMOUNT, None, "AdamW's default: 1e-2 for SD and IF, otherwise 1e-4.")
    add("--prodigy_beta3", FRACTION, None, "Prodigy's beta3.", idle=no_prodigy)
    add("--prodigy_decouple", bool, None, "Prodigy's decoupled weight decay.", idle=no_prodigy)
    add("--prodigy_use_bias_correction", bool, None, "Prodigy's bias correction.", idle=no_prodigy)
    add("--prodigy_safeguard_warmup", bool, None, "Keep a warm-up out of Prodigy's estimate.", idle=no_prodigy)
    add("--max_grad_norm", AMOUNT, 1.0, "Clip the gradients' joint norm to this; 0 turns clipping off.")
    add("--text_encoder_optimizer", OPTIMIZERS, None, "Default: the denoiser's.", idle=no_encoder)
    add("--text_encoder_optimizer_args", list, None, "Default: the denoiser's.", metavar="KEY=VALUE", idle=no_encoder)
    add("--text_encoder_lr", POSITIVE, None, "Default: the denoiser's, but 5e-6 under AdamW for SDXL and later.",
        excludes=["text_encoder_lr_scale"], idle=no_encoder)
    add("--text_encoder_lr_scale", POSITIVE, None, "The encoder's rate as a multiple of the denoiser's.",
        idle=no_encoder)
    add("--adam_weight_decay_text_encoder", AMOUNT, None, "Default: the denoiser's, but 1e-3 in that same case.",
        idle=no_encoder)

    add = parser.section("Schedule (counted in optimizer steps)")
    constant, no_cycle = {"constant", "piecewise_constant"}, _unless("lr_scheduler", "one_cycle")
    no_warm_up: _Conditions = {
        "on a constant or one_cycle schedule":
        lambda args: args.lr_warmup_steps != 0 and _choices(args, "lr_scheduler") <= {*constant, "one_cycle"}
    }
    add("--lr_scheduler", SCHEDULES, "constant", "Schedule of the rate.")
    add("--text_encoder_lr_scheduler", SCHEDULES, None, "Default: the denoiser's.", idle=no_encoder)
    add("--lr_warmup_steps", WHOLE, None, "Default: 500, or 1/50 of --lr_decay_steps.",
        excludes=["lr_warmup_epochs"], idle=no_warm_up)
    add("--lr_warmup_epochs", AMOUNT, None, "The warm-up in epochs.", idle=no_warm_up)
    add("--lr_decay_steps", COUNT, None, "Length of the schedule. Default: the run's.",
        idle={"on a constant schedule": lambda args: _choices(args, "lr_scheduler") <= constant})
    add("--lr_num_cycles", count_or_auto, 1, "Cycles of cosine_with_restarts, or auto.",
        idle=_unless("lr_scheduler", "cosine_with_restarts"))
    add("--lr_power", POSITIVE, 1.0, "Power of polynomial.", idle=_unless("lr_scheduler", "polynomial"))
    add("--lr_step_rules", str, None, "For piecewise_constant: '1:100,0.1' is 1 until step 100, then 0.1.",
        idle=_unless("lr_scheduler", "piecewise_constant"))
    add("--min_lr", AMOUNT, None, "Rate that one_cycle starts at. Default: 0.04 of the peak.", idle=no_cycle)
    add("--lr_rise_shape", CURVES, "cosine", "Shape of one_cycle's rise.", idle=no_cycle)
    add("--lr_rise_exponent", POSITIVE, 1.0, "Power that the rise is raised to.", idle=no_cycle)
    add("--lr_fall_shape", CURVES, "cosine", "Shape of one_cycle's fall.", idle=no_cycle)
    add("--lr_fall_exponent", POSITIVE, 1.0, "Power that the fall is raised to.", idle=no_cycle)

    add = parser.section("Validation", resume="accept")
    no_samples: _Conditions = {"without --validation_prompt": lambda args: not _draws_samples(args)}
    no_validation: _Conditions = {
        "with nothing to validate": lambda args: not (args.validation_prompt or args.validation_data_dir)
    }
    add("--validation_prompt", list, None, "Repeatable. May end in ' --n negative' and other settings of its own.",
        nargs=1, resume="rescore")
    add("--final_validation_prompt", str, None, "Sampled only at the end, if there is no --validation_prompt.",
        idle=_beside("validation_prompt") | _beside("skip_final_inference"))
    add("--skip_final_inference", bool, False, "Do not validate at the last step.")
    add("--num_validation_images", _up_to(1000), 4, "Samples per prompt.", idle=no_samples)
    add("--sample_batch_size", _BATCH, 4, "Samples or class images drawn at once.",
        idle={"when nothing is sampled": lambda args: not (_draws_samples(args) or _draws_classes(args))})
    add("--validation_epochs", COUNT, 50, "Epochs between validations.",
        idle=no_validation | _beside("validation_steps"))
    add("--validation_steps", COUNT, None, "Steps between validations, in place of epochs.", idle=no_validation)
    add("--validation_negative_prompt", str, "", "Negative prompt of the samples.", idle=no_samples)
    add("--validation_lora_scale", REAL, 1.0, "Strength of the LoRA in the samples.", idle=no_samples)
    add("--validation_sampler", ["model", *SAMPLERS], None, "Default: dpmpp_2m for SD and SDXL, else the model's.",
        idle=no_samples)
    add("--validation_inference_steps", _SAMPLING_STEPS, 25, "Sampling steps.", idle=no_samples)
    add("--validation_guidance_scale", AMOUNT, None, "Default: the pipeline's.", idle=no_samples)
    add("--validation_height", _SIDE, None, "Default: --resolution.", idle=no_samples)
    add("--validation_width", _SIDE, None, "Default: --resolution.", idle=no_samples)
    add("--validation_seed", SEED, None, "Seed of the first sample. Default: --seed.", idle=no_samples)
    add("--validation_seed_walk", bool, False, "Give each prompt new seeds, not the same ones.", idle=no_samples)
    add("--validation_images", list, None, "Small pictures for IF stage II to enlarge.", type=path_text,
        idle=no_samples)
    add("--validation_data_dir", path_text, None, "Folder of held-out photos, for val_loss.", resume="rescore")
    no_edits = "means nothing for an edit. For a best step, hold pairs out with --validation_data_dir"
    add("--subject_score_model", path_text, None, "Scores samples against the photos: facebook/dinov2-small.",
        refused={no_edits: lambda args: args.subject_score_model and _has_pairs(args)},
        idle=no_samples, resume="rescore")
    add("--prompt_score_model", path_text, None, "A CLIP model that scores samples against their prompts.",
        refused={no_edits: lambda args: args.prompt_score_model and _has_pairs(args)},
        needs=[f"class_prompt or {listed}"], idle=no_samples)

    add = parser.section("Output", resume="accept")
    add("--output_dir", path_text, "lora-dreambooth-model", "Where everything is written.")
    add("--output_name", str, "pytorch_lora_weights", "Name of the LoRA file, without .safetensors.",
        refused={"must be a plain file name, without the word 'checkpoint'. Choose another":
                 lambda args: _is_bad_name(args.output_name)},
        idle=no_lora)
    add("--save_dtype", DTYPES, "fp32", "Precision of the exported weights.")
    add("--upcast_before_saving", bool, False, "Insist on --save_dtype fp32.", excludes=["save_dtype"])
    add("--output_kohya_format", bool, None, "Also write the file for ComfyUI and A1111. Default: for SD and SDXL.",
        idle=no_lora)
    add("--export_steps", _or_auto(int, "a whole number of 1 or more"), None,
        "Steps between the LoRAs that are kept in steps/; auto keeps one at each validation.",
        excludes=["full_finetune"],
        idle={"with nothing to validate":
              lambda args: args.export_steps == "auto" and not (args.validation_prompt or args.validation_data_dir)})
    add("--checkpointing_steps", COUNT, 500, "Steps between checkpoints.")
    add("--checkpoints_total_limit", COUNT, None, "Checkpoints to keep. Default: all.")
    add("--resume_from_checkpoint", path_text, None, "A checkpoint's name or path, or latest.", resume="unrecorded")
    add("--logging_steps", COUNT, 10, "Steps between lines of metrics.")
    add("--logging_dir", path_text, "logs", "The trackers' folder, within --output_dir.")
    add("--report_to", str, "tensorboard", "Trackers, with commas between: tensorboard, wandb; or all, or none.")
    add("--push_to_hub", bool, False, "Upload the LoRA, the card and the samples. A new repository is private.")
    add("--hub_public", bool, False, "Upload to a repository that anyone can see.", idle=_without("push_to_hub"))
    add("--hub_model_id", str, None, "Repository to upload to. Default: the name of --output_dir.",
        idle=_without("push_to_hub"))
    add("--hub_token", str, None, "Prefer HF_TOKEN: the launcher prints its command line when a run fails.",
        resume="unrecorded")

    add = parser.section("Speed and memory")
    add("--mixed_precision", ["no", "fp16", "bf16"], None, "Default: as accelerate is configured.")
    add("--grad_scaler_schedule", bool, False, "For fp16: grow the loss scale quickly at first, then gently.",
        idle=_unless("mixed_precision", "fp16"))
    add("--allow_tf32", bool, False, "Allow TF32 matrix products on NVIDIA GPUs.",
        idle={"without an NVIDIA GPU": lambda args: not torch.cuda.is_available()})
    add("--do_fp8_training", bool, False, "Accepted, so that diffusers' commands run.",
        idle={"here: the arithmetic stays in the run's precision. --quantize saves memory": lambda args: True})
    add("--remote_text_encoder", bool, False, "Accepted, so that diffusers' commands run.",
        idle={"here: no prompt leaves the machine. --gpu_memory_gb auto fits the encoder": lambda args: True})
    add("--compile", bool, False, "Compile the denoiser's blocks with torch.compile.")
    modes = ["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"]
    add("--compile_mode", modes, "default", "torch's mode. The second and third use CUDA graphs.", needs=["compile"],
        refused={"uses CUDA graphs, which need every block in its place. Remove it, or --blocks_to_swap":
                 lambda args: _uses_graphs(args) and args.blocks_to_swap})
    no_gpu: _Conditions = {"without a GPU": lambda args: not has_gpu()}
    add("--gpu_memory_gb", _or_auto(float, "a number of GiB"), None,
        "Fit the run into this many GiB, or auto, by the flags below.", resume="accept")
    add("--dry_run", bool, False, "Rehearse, print the memory and the time that the run needs, and write nothing.",
        resume="unrecorded")
    add("--tuned_layers", bool, True, "Use leaner forms of some frozen layers. Turn it off for torch.func.")
    add("--gradient_checkpointing", bool, False, "Recompute activations in the backward pass, to save memory.",
        resume="accept")
    add("--gradient_checkpointing_share", SHARE, 1.0, "Share of the denoiser's blocks that are recomputed.",
        needs=["gradient_checkpointing"], resume="accept")
    add("--batch_splits", _BATCH, 1, "Passes that each batch is split into. The result stays the same.",
        resume="accept")
    add("--blocks_to_swap", WHOLE, 0, "Blocks of the denoiser that wait in main memory. They are recomputed.",
        excludes=["full_finetune"], idle=no_gpu, resume="accept")
    add("--swap_prefetch", bool, False, "Copy the next of those blocks in while this one computes.",
        needs=["blocks_to_swap or gpu_memory_gb or preset"], idle=no_gpu, resume="accept")
    add("--swap_text_encoders", bool, None, "The same for the frozen encoders. Default: when swapping, or to fit.",
        idle=no_gpu, resume="accept")
    add("--cache_latents", bool, True, "Encode each crop and prompt once, then take the encoders off the device.",
        resume="accept")
    no_cache: _Conditions = {
        "with --no_cache_latents": lambda args: not (args.cache_latents or args.pre_compute_text_embeddings)
    }
    add("--cache_budget_gb", AMOUNT, 4.0, "Main memory for that cache. The rest is on disk, or encoded on the fly.",
        idle=no_cache, resume="accept")
    add("--disk_cache_dir", path_text, None, "Keep that cache between runs too. Any number of them may share it.",
        idle=no_cache, resume="accept")
    add("--pre_compute_text_embeddings", bool, False, "Cache the prompts even under --no_cache_latents.",
        excludes=["train_text_encoder"], resume="accept")
    add("--offload", bool, False, "Keep only one of text encoders, VAE and denoiser on the device at a time.",
        resume="accept")
    add("--quantize", ["4bit", "8bit"], None, "Quantize the frozen denoiser with bitsandbytes.",
        excludes=["full_finetune", "bnb_quantization_config_path"])
    add("--bnb_quantization_config_path", path_text, None, "JSON arguments of BitsAndBytesConfig, for the same.",
        excludes=["full_finetune"])
    add("--enable_xformers_memory_efficient_attention", bool, False, "Use xformers in place of torch's attention.")
    add("--dataloader_num_workers", WHOLE, 0, "Threads that decode photos ahead of their use.", resume="accept")
    add("--local_rank", number(int, "a rank", lambda x: x >= -1), -1, "Set by old launchers; LOCAL_RANK overrides it.",
        resume="accept")

    add = parser.section("Refused")
    for name, feature in UNSUPPORTED.items():
        add(f"--{name}", bool, False, f"{feature} is not supported.",
            refused={"is not supported. Remove it": operator.attrgetter(name)})
    add("--validation_model_path", str, None, "A run samples on its own base; dreambooth-compare takes another.",
        refused={"is not supported. Remove it, add --export_steps auto, and afterwards run: dreambooth-compare "
                 "OUTPUT_DIR --pretrained_model_name_or_path THAT_MODEL": lambda args: args.validation_model_path})
    add("--validation_num_inference_steps", COUNT, None, "The steps on that other base.",
        refused={"is not supported. For the run's own base, give --validation_inference_steps":
                 lambda args: args.validation_num_inference_steps})
    # fmt: on

    add_flags(parser)
    return parser


def _read_tree(path: Path, flag: str, json_form: str, yaml_form: str) -> Any:
    """A JSON or YAML file, two levels deep. A mapping is a tuple of pairs; scalars stay text, for a flag to read."""

    def unwrap(node: yaml.Node | None, depth: int = 0) -> Any:
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag.endswith(":null") else node.value
        if isinstance(node, yaml.MappingNode) and depth < 2:
            return tuple((unwrap(key, 2), unwrap(value, depth + 1)) for key, value in node.value)
        if isinstance(node, yaml.SequenceNode) and depth < 2:
            return [unwrap(item, depth + 1) for item in node.value]
        return {}  # nested too deeply: refused by the caller

    text = read_text(path, MAX_CONFIG_BYTES)
    if path.suffix.lower() == ".json":
        remedy = f"Write {json_form}, with no comments or trailing commas, and with each backslash doubled."
        with blame(f"Cannot parse {flag} {path}", remedy):
            return json.loads(text, object_pairs_hook=tuple, parse_float=str, parse_int=str)
    with blame(f"Cannot parse {flag} {path}", f"Write {yaml_form}; quote text that has a colon."):
        return unwrap(yaml.compose(text, yaml.SafeLoader))


def _keyed_by_flag(pairs: Iterable[tuple[Any, Any]]) -> list[tuple[str, Any]]:
    return [(re.sub(r"[-\s]", "_", str(key).strip().lstrip("-").lower()), value) for key, value in pairs]


def read_config(path: Path) -> list[tuple[str, Any]]:
    """The (key, value) pairs of a config. Scalars stay text, so that each flag decides what `1e-4` or `no` is."""
    if not isinstance(pairs := _read_tree(path, "--config", "one JSON object", "a 'flag: value' to a line"), tuple):
        raise UserError(f"--config {path} holds no options. Write one 'flag: value' to a line.")
    return _keyed_by_flag(pairs)


def _parse_pairs(parser: Parser, pairs: list[tuple[str, Any]], where: str) -> dict[str, Any]:
    """The options that a file sets, checked by the same parser as the command line."""
    words: list[str] = []
    seen: dict[str, Any] = {}
    for key, value in pairs:
        values = value if isinstance(value, list) and key in parser.lists else [value]
        if not all(isinstance(item, str | bool | float | None) for item in values):
            wanted = "a flat list" if key in parser.lists else "one plain value"
            raise UserError(f"{where}: the value of {key} is nested. Give it {wanted}.")
        if key == "config" or seen.setdefault(key, value) is not value:
            raise UserError(f"{where}: {key} is given twice. Keep one.")
        if value is not None or key not in parser.defaults:
            words += [f"--{key}={item}" for item in values]
    try:
        return parser.parse_given(words)
    except UserError as error:
        raise UserError(f"{where}: {error}") from None


def parse_config(parser: Parser, path: Path) -> dict[str, Any]:
    """The options that a config sets."""
    return _parse_pairs(parser, read_config(path), f"--config {path}")


class _Options(Args):
    """Options that know which of them the user gave, even at the default. That is no option, so `vars` omits it."""

    __slots__ = ("_given",)


def _options(values: dict[str, Any], given: Iterable[str]) -> Args:
    args = _Options(**values)
    args._given = frozenset(given)
    return args


def _given(args: Args) -> set[str]:
    """The flags that the user or a program has set."""
    return changed_flags(args) | set(getattr(args, "_given", ()))


def parse_args(argv: Sequence[str] | None = None) -> Args:
    """The defaults, overridden by --config, overridden by the command line."""
    parser = build_parser()
    given = parser.parse_given(argv)
    from_file = parse_config(parser, Path(given["config"])) if "config" in given else {}
    args = _options(parser.defaults | from_file | given, from_file | given)
    check_args(args)
    return args


def _completed(args: Args) -> Args:
    """A copy of the options, in which those that are missing have their defaults."""
    return _options(build_parser().defaults | vars(args), getattr(args, "_given", ()))


def _as_parsed(args: Args) -> Args:
    """Options that a program has built or changed, with each value read and checked as its flag's would be."""
    parser, args = build_parser(), _completed(args)
    for name, value in vars(args).copy().items():
        if name not in parser.defaults:  # a program may keep values of its own here
            for meant in difflib.get_close_matches(name, parser.defaults, n=1, cutoff=0.85):
                warn(f"args.{name} is not an option. Did you mean args.{meant}?")
        elif value != parser.defaults[name] and value is not None:
            items = value if name in parser.lists and isinstance(value, list | tuple) else [value]
            setattr(args, name, parser.parse_given([f"--{name}={item}" for item in items]).get(name))
    check_args(args)
    return args


def changed_flags(args: Args) -> set[str]:
    """The flags that are not at their default."""
    return {name for name, default in build_parser().defaults.items() if getattr(args, name, default) != default}


def check_args(args: Args) -> None:
    """Refuse what cannot work with any model."""
    args, changed = _completed(args), changed_flags(args)
    for name, flag in build_parser()._flags.items():
        for words, applies in flag.refused.items():
            if applies(args):
                raise UserError(f"--{name} {words}.")
        if name not in changed:
            continue
        if lacking := [need.split()[0] for need in flag.needs if changed.isdisjoint(need.split(" or "))]:
            raise UserError(f"--{'no_' if flag.default is True else ''}{name} needs --{lacking[0]}. Add it.")
        if clashing := [other for other in flag.excludes if other in changed]:
            raise UserError(f"--{name} and --{clashing[0]} cannot be used together. Remove one.")


def warn_of_idle_flags(changed: set[str], args: Args) -> None:
    """Name each of the changed flags that does nothing beside the others."""
    for name, flag in build_parser()._flags.items():
        if name in changed and (cases := [words for words, applies in flag.idle.items() if applies(args)]):
            warn(f"--{name} has no effect {cases[0]}.")


def _flags_that_resume(*ways: str) -> list[str]:
    """The flags that a resume treats in one of these ways."""
    return [name for name, flag in build_parser()._flags.items() if flag.resume in ways]


def recorded_options(args: Args) -> dict[str, Any]:
    """The options that may be written down: never the token, nor what only says how this launch began."""
    unrecorded = _flags_that_resume("unrecorded")
    return {name: value for name, value in vars(args).items() if name not in unrecorded}


def hub_options(args: Args) -> dict[str, Any]:
    """What every download needs."""
    return {"token": args.hub_token, "cache_dir": args.cache_dir}


def to_yaml(values: dict[str, Any]) -> str:
    """YAML that reads back as it was. Text is left unescaped unless it holds characters that YAML would fold."""
    plain = not re.search("[\x85\u2028\u2029\ufeff]", json.dumps(values, ensure_ascii=False))
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=plain, width=math.inf)


# =====================================================================================================================
# The preset
# =====================================================================================================================

_NEW_PLACES = ("in the snow", "on a city street at night", "in a library")


def _native_side(args: Args, family: type[Family]) -> int:
    """The size in pixels that a UNet was made for."""
    config = _config_of(args, family.denoiser_name)
    if "vae" not in _index(args):
        return config["sample_size"]
    is_misstated = Version(config.get("_diffusers_version", "1")) < Version("0.9")  # the pipeline corrects these too
    side = max(config["sample_size"], 64) if is_misstated else config["sample_size"]
    return side * 2 ** (len(_config_of(args, "vae")["block_out_channels"]) - 1)


def _best_precision(family: type[Family], device: torch.device) -> str:
    """bf16 where the device has it, or else the fastest precision that the family works in."""
    if device.type == "cpu":
        return "no"
    if device.type == "mps":
        is_native = is_possible = torch.backends.mps.is_macos_or_newer(14, 0)
    else:
        has_bf16 = getattr(torch.get_device_module(device), "is_bf16_supported", lambda **_: True)
        is_native, is_possible = has_bf16(including_emulation=False), has_bf16(including_emulation=True)
    if not is_native and family.works_in_fp16:
        return "fp16"
    return "bf16" if is_possible else "no"


def _subject_preset(args: Args, family: type[Family], device: torch.device) -> dict[str, Any]:
    """The values of --preset subject. Some follow what the user has given."""
    denoiser: Any = _hollow(args, family.denoiser_name)
    rank, values = args.rank if "rank" in _given(args) else 16, dict[str, Any]()
    if not args.init_lora:
        layers = [
            ending for ending in family.targets + family._more_targets if _matching(_adaptable(denoiser), ending)
        ]
        values |= {"rank": rank, "lora_alpha": float(rank), "lora_layers": [",".join(layers)]}
    if "adamw" in args.optimizer and "lr" not in parse_optimizer_args(args.optimizer_args, "--optimizer_args"):
        values["learning_rate"] = 1e-4
    values |= {
        "max_train_steps": 2000,
        "train_batch_size": 1,
        "use_aspect_ratio_buckets": not args.aspect_ratio_buckets,
    }
    if family.flow_matching:
        values |= {"resolutions": ["512,768,1024"], "weighting_scheme": "logit_normal", "timestep_shift": "auto"}
    else:
        values["resolution"] = _native_side(args, family)
    if denoiser.config.get("guidance_embeds"):
        values["guidance_scale"] = 1.0
    if all(subject.class_prompt and not subject.classes for subject in _subjects(args)):
        values["output_preservation_weight"] = 1.0
    values["mixed_precision"] = _best_precision(family, device)
    if args.variant is None and _prefers_fp16_files(args, family, args.mixed_precision or values["mixed_precision"]):
        values["variant"] = "fp16"
    if _can_limit(device):
        values["gpu_memory_gb"] = "auto"
    elif device.type != "cpu":  # nothing tells how much it has
        values |= {"gradient_checkpointing": True, "sample_batch_size": 1}
    return values | family._preset | _preset_validation(args, family)


def _preset_validation(args: Args, family: type[Family]) -> dict[str, Any]:
    """Eight looks at the subject in places that its photos are unlikely to show, each scored and kept."""
    values: dict[str, Any] = {}
    if _has_pairs(args):  # then at the edit itself
        if instructions := [subject.prompt for subject in _subjects(args) if subject.prompt]:
            values["validation_prompt"] = instructions
    elif "validation_images" not in family.flags or args.validation_images:
        values["validation_prompt"] = [f"a photo of [trigger] {place}" for place in _NEW_PLACES]
    values |= {"num_validation_images": 2, "subject_score_model": "facebook/dinov2-small"}
    if distilled := family._distillation(args):
        values |= {"validation_inference_steps": distilled.steps, "validation_guidance_scale": distilled.guidance}
    if args.num_train_epochs and not args.max_train_steps:
        values["validation_epochs"] = math.ceil(args.num_train_epochs / 8)
    elif "validation_epochs" not in _given(args):
        values["validation_steps"] = math.ceil((args.max_train_steps or 2000) / 8)
    return values | {"export_steps": args.validation_steps or values.get("validation_steps", "auto")}


def _gets_in_the_way(name: str, args: Args, before: Args) -> bool:
    """Whether a flag that has just been set is idle, is refused, or idles one that the user gave."""
    flags = build_parser()._flags

    def is_idle(name: str, args: Args) -> bool:
        return any(applies(args) for applies in flags[name].idle.values())

    try:
        check_args(args)
    except UserError:
        return True
    return is_idle(name, args) or any(is_idle(own, args) and not is_idle(own, before) for own in changed_flags(before))


def _can_score(name: str, args: Args) -> bool:
    try:
        Embedder(name, torch.device("cpu"), **hub_options(args))
    except Exception:  # the Hub's client and transformers have many kinds for it
        warn(f"Cannot load {name} from the Hub, so the samples go unscored. --subject_score_model takes a folder too.")
        return False
    return True


def _with_preset(given: Args, family: type[Family], checkpoint: Checkpoint | None, device: torch.device) -> Args:
    """The options with the preset laid under them. A resumed run keeps the values that it began with."""
    stored = checkpoint.options.get("preset_values") if checkpoint else None
    args, chosen = given, {}
    for name, value in (stored or _subject_preset(given, family, device)).items():
        trial = _options(vars(args) | {name: value}, {*_given(args), name})
        if name in _given(given) or _gets_in_the_way(name, trial, args):
            continue
        if name != "subject_score_model" or _can_score(value, args):
            args, chosen[name] = trial, value
    say(f"--preset {given.preset} sets:\n{textwrap.indent(to_yaml(chosen), '  ').rstrip()}")
    args.preset_values = stored or chosen  # for the checkpoints
    return args


# =====================================================================================================================
# Data
# =====================================================================================================================

MAX_PIXELS = 250_000_000  # above the 200 million of the largest phone sensors
MAX_CAPTION_BYTES = 64 * KIB
MAX_METADATA_BYTES = 64 * MIB
HEIC_SUFFIXES = {".heic", ".heif", ".hif"}
IMAGE_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".tif", ".tiff", ".bmp", ".gif", *HEIC_SUFFIXES}
METADATA_NAMES = {"metadata.jsonl", "metadata.csv"}
FILE_COLUMNS = ["file_name", "filename", "file", "image", "path"]
CAPTION_COLUMNS = ["text", "caption", "prompt"]
FILLER_WORDS = {"a", "an", "the", "of", "in", "my", "photo", "photograph", "picture", "image", "portrait", "style"}
_CAPTION_SUFFIXES = (".txt", ".caption")
_CONCEPT_KEYS = ("instance_prompt", "instance_data_dir", "class_prompt", "class_data_dir", "repeats")
_COUNTED_FOLDER = re.compile(r"(\d{1,4})_(.*\S.*)")  # sd-scripts' "<repeats>_<prompt>"
_SIDE_FOLDERS = {  # the names of folders that people keep beside their photos, and what those hold
    "regs?|regulari[sz]ations?|class|priors?": "class images (see --class_data_dir and --reg_data_dir)",
    "val|valid|validation|eval|test|held.?out": "held-out photos (see --validation_data_dir)",
    "masks?": "masks (see --mask_dir)",
    "thumbs|thumbnails|controls?|conditioning|edges|depth": "by-products",
}


def hash_of(*keys: object) -> int:
    """A 63-bit number that depends on the keys alone. It stands in for a random generator with a state."""
    return int.from_bytes(hashlib.blake2b(repr(keys).encode(), digest_size=8).digest(), "big") >> 1


def uniform(*keys: object) -> float:
    """A number in [0, 1) that depends on the keys alone."""
    return (hash_of(*keys) >> 10) / 2**53


@lru_cache(maxsize=64)
def shuffled(count: int, *keys: object) -> list[int]:
    """A permutation of range(count) that depends on the keys alone."""
    return sorted(range(count), key=lambda index: hash_of(*keys, index))


def prefetched(function: Callable[[T], U], items: Iterable[T], workers: int) -> Iterator[U]:
    """`map`, with threads working a few items ahead. Pillow releases the GIL, and threads outlive no signal."""
    if not workers:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(workers) as pool:
        pending: deque[Future[U]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > workers:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def _mentions(text: str, phrase: str) -> bool:
    """Whether a text has the phrase, and not only within a longer word as "desks" has "sks"."""
    return bool(re.search(rf"(?<![a-z0-9]){re.escape(phrase.casefold())}(?![a-z0-9])", text.casefold()))


@dataclass(frozen=True)
class Subject:
    """What a folder of images shows. A class is such a record too."""

    prompt: str
    folder: str = ""
    flag: str = "--instance_data_dir"  # the one that names the folder
    repeats: int = 1
    class_prompt: str | None = None
    classes: tuple[Subject, ...] = ()  # those whose images are trained beside its own

    @property
    def trigger(self) -> str:
        """The prompt without the filler that it opens with: "sks dog"."""
        words = itertools.dropwhile(lambda word: word.casefold() in FILLER_WORDS, self.prompt.split())
        return " ".join(words) or self.prompt

    @property
    def _identifier(self) -> str:
        """The first word that is neither filler nor the class's: "sks"."""
        common = FILLER_WORDS | set(re.findall(r"\w+", (self.class_prompt or "").casefold()))
        return next((word for word in re.findall(r"\w+", self.prompt.casefold()) if word not in common), "")

    def _is_named_in(self, text: str) -> bool:
        return not self._identifier or _mentions(text, self._identifier)

    def _filled(self, text: str) -> str:
        """The text with the trigger in place of [trigger]. "[trigger] dog" does not become "sks dog dog"."""
        rest = re.escape(self.trigger.partition(" ")[2])
        doubled = rf"(?: {rest}\b)?" if rest else ""
        return re.sub(rf"(?i)\[trigger\]{doubled}", lambda _: self.trigger, text)

    def _as_its_class(self, text: str) -> str:
        """The text with the class in the subject's place."""
        kind = Subject(self.class_prompt or "")
        bare = "" if _mentions(text, kind.trigger) else kind.trigger  # "sks red dog" becomes "red dog"
        whole = kind.trigger if text != self.prompt == self.trigger else kind.prompt  # no "a a dog" of "a sks dog"
        for own, general in ((self.prompt, whole), (self.trigger, kind.trigger), (self._identifier, bare)):
            pieces = re.split(rf"(?i)(?<![a-z0-9]){re.escape(own)}(?![a-z0-9])", text) if own else [text]
            text = general.join(pieces)
        return " ".join(text.split()).strip(", ")


def _without_subjects(text: str, subjects: Sequence[Subject]) -> str:
    """The text with each subject's class in its place. Those that it names in full go first: they may share a word."""
    for subject in sorted(subjects, key=lambda subject: not _mentions(text, subject.trigger)):
        text = subject._as_its_class(text)
    return text


def _concepts(args: Args) -> list[Subject]:
    """The subjects of --concepts_list. The class flags serve those that name no class of their own."""
    path, parser, subjects = Path(args.concepts_list), build_parser(), []
    entries = _read_tree(path, "--concepts_list", "a JSON list of objects", "a '- instance_prompt: ...' per subject")
    entries = [entries] if isinstance(entries, tuple) else entries
    if not entries or not isinstance(entries, list) or not all(isinstance(entry, tuple) for entry in entries):
        raise UserError(f"--concepts_list {path} is not a list of subjects. Give each {', '.join(_CONCEPT_KEYS)}.")
    for number, entry in enumerate(entries, 1):
        where, pairs = f"--concepts_list {path}, subject {number}", _keyed_by_flag(entry)
        if unknown := [key for key, _ in pairs if key not in _CONCEPT_KEYS]:
            raise UserError(f"{where}, has the key {unknown[0]}. Use only {', '.join(_CONCEPT_KEYS)}.")
        given = _parse_pairs(parser, [(key, value) for key, value in pairs if value != ""], where)
        given = {"class_prompt": args.class_prompt, "class_data_dir": args.class_data_dir, "repeats": 1} | given
        needed = ["instance_prompt", "instance_data_dir"]
        needed += ["class_prompt"] if given["class_data_dir"] and _draws_classes(args) else []
        if lacking := [key for key in needed if not (given.get(key) or "").strip()]:
            raise UserError(f"{where}, has no {lacking[0]}. Add it.")
        given |= {key: " ".join(given[key].split()) for key in ("instance_prompt", "class_prompt") if given[key]}
        prompt, folder, class_prompt, class_folder, repeats = (given[key] for key in _CONCEPT_KEYS)
        classes = (Subject(class_prompt, class_folder, "--class_data_dir"),) if class_folder else ()
        subjects.append(Subject(prompt, folder, "instance_data_dir", repeats, class_prompt, classes))
    return subjects


def _counted_folders(root: str, flag: str) -> list[Subject]:
    """The subjects or classes of sd-scripts' layout, in which a folder is named by its repeats and its prompt."""
    with blame(f"Cannot list {flag} {root}", "Check the path."):
        folders = [path for path in sorted(Path(root).iterdir()) if path.is_dir()]
    matches = {path: match for path in folders if (match := _COUNTED_FOLDER.fullmatch(path.name)) and int(match[1])}
    if not matches:
        deeper = sorted({str(path.parent) for path in Path(root).glob("*/[0-9]*_*/")})
        plain = "--class_data_dir" if flag == "--reg_data_dir" else "--instance_data_dir"
        remedy = f"Give it {' or '.join(deeper)}" if deeper else f"Give a plain folder of images to {plain}"
        raise UserError(f"{flag} {root} holds no folder named like '10_ohwx dog'. {remedy}.")
    if unreadable := [path for path in matches if not _is_text(path.name)]:
        raise UserError(f"The name of {unreadable[0]} is not valid text, and so is no prompt. Rename it.")
    prompts = {path: unicodedata.normalize("NFC", match[2].strip()) for path, match in matches.items()}
    return [Subject(prompts[path], str(path), flag, int(match[1])) for path, match in matches.items()]


def _with_reg_folders(subjects: list[Subject], args: Args) -> list[Subject]:
    """Give each subject the classes that its prompt names, or else those that no prompt names."""
    classes = _counted_folders(args.reg_data_dir, "--reg_data_dir")
    named = {each: [kind for kind in classes if _mentions(each.prompt, kind.trigger)] for each in subjects}
    spare = [kind for kind in classes if not any(kind in kinds for kinds in named.values())]
    result = []
    for subject in subjects:
        kinds = tuple(named[subject] or spare)
        class_prompt = subject.class_prompt or (kinds[0].prompt if kinds else None)
        result.append(replace(subject, classes=kinds, class_prompt=class_prompt))
    return result


def _subjects(args: Args) -> list[Subject]:
    """What the run learns, however the options say it."""
    if args.concepts_list:
        subjects = _concepts(args)
    else:
        flag = "--dataset_name" if args.dataset_name else "--instance_data_dir"
        only = Subject(args.instance_prompt or "", args.dataset_name or args.instance_data_dir, flag)
        subjects = _counted_folders(args.train_data_dir, "--train_data_dir") if args.train_data_dir else [only]
        classes = (Subject(args.class_prompt, args.class_data_dir, "--class_data_dir"),)
        subjects = [replace(subject, class_prompt=args.class_prompt, classes=classes) for subject in subjects]
    if args.reg_data_dir:
        return _with_reg_folders(subjects, args)
    return subjects if args.with_prior_preservation else [replace(subject, classes=()) for subject in subjects]


def _classes(args: Args) -> list[Subject]:
    """The classes whose images are trained on, each once."""
    return list(dict.fromkeys(kind for subject in _subjects(args) for kind in subject.classes))


def _check_subjects(args: Args) -> None:
    """Refuse folders that clash, and name what the options hold that will not be used."""
    subjects, classes = _subjects(args), _classes(args)
    owners = {Path(subject.folder).resolve(): subject for subject in subjects}
    for kind in classes:
        owner = owners.setdefault(Path(kind.folder).resolve(), kind)
        if owner in subjects or owner.prompt != kind.prompt:
            shown = "the subject's photos" if owner in subjects else f"the class {owner.prompt!r} too"
            raise UserError(f"{kind.flag} {kind.folder} is the folder of {shown}. Give it a folder of its own.")
    if often := [subject.folder for subject in subjects if subject.repeats * args.repeats > 10_000]:
        raise UserError(f"With --repeats, {often[0]} is repeated over 10,000 times. Lower either.")
    for subject in subjects if args.output_preservation_weight else []:
        if (subject.class_prompt or "").strip().casefold() in ("", subject.prompt.strip().casefold()):
            remedy = "Give it a class_prompt without the trigger, such as 'a photo of dog'."
            raise UserError(f"--output_preservation_weight needs the class of {subject.prompt!r}. {remedy}")
    bare = [repr(subject.prompt) for subject in subjects if not subject.classes]
    if bare and (args.reg_data_dir or args.with_prior_preservation) and not args.output_preservation_weight:
        warn(f"There is no folder of class images for {some(bare)}, so nothing preserves that class.")
    if args.concepts_list and not _draws_classes(args) and any(subject.classes for subject in _concepts(args)):
        case = "with --reg_data_dir" if args.reg_data_dir else "without --with_prior_preservation"
        warn(f"The class_data_dir in --concepts_list has no effect {case}.")
    for root in filter(None, [args.train_data_dir, args.reg_data_dir]):
        images = images_in(list_files(Path(root), "--train_data_dir", args))
        unused = {Path(root, path.relative_to(root).parts[0]) for path in images}
        if unused := {path for path in unused if path.resolve() not in owners}:
            warn(f"Left out, as no folder of a subject or its class (like '10_ohwx dog'): {some(sorted(unused))}.")


@dataclass(frozen=True, eq=False)
class Photo:
    """An image that can be opened again, and what is known of it."""

    name: str  # its path, or its place in a data set
    caption: str = ""
    opener: Callable[[], IO[bytes] | str] | None = None  # for an image that is no file
    size: Size = (0, 0)  # as a viewer shows it
    mask: Photo | None = None
    _digest: str = ""  # of its bytes
    subject: Subject | None = None  # None stands for the one that the flags name
    reference: Photo | None = None  # the picture that it is an edit of


def _subject_of(photo: Photo, args: Args, is_class: bool = False) -> Subject:
    return photo.subject or Subject(args.class_prompt if is_class else args.instance_prompt or "")


def _subjects_of(photos: Iterable[Photo], args: Args) -> list[Subject]:
    return list(dict.fromkeys(_subject_of(photo, args) for photo in photos))


def _prompts_of(photos: Sequence[Photo], args: Args) -> list[str]:
    """What calls the LoRA up: each subject's prompt or, for pairs that have none, the first one's instruction."""
    prompts = dict.fromkeys(subject.prompt for subject in _subjects_of(photos, args) or _subjects(args))
    return [prompt for prompt in prompts if prompt] or [photos[0].caption if photos else ""]


def decode(photo: Photo, side: int) -> tuple[Image.Image, Size]:
    """The upright image, shrunk cheaply while its short side stays above `side`, and its full size."""
    if Path(photo.name).suffix.lower() in HEIC_SUFFIXES:
        require("pillow_heif", "pillow-heif", photo.name).register_heif_opener()
    Image.MAX_IMAGE_PIXELS = None  # MAX_PIXELS takes its place
    with (
        blame(f"Cannot decode {photo.name}", "Replace the image or remove it."),
        Image.open(photo.opener() if photo.opener else photo.name) as file,
    ):
        if file.width * file.height > MAX_PIXELS:
            raise UserError(f"{photo.name} has over {MAX_PIXELS // 10**6} million pixels. Save a smaller copy.")
        short, long = sorted(file.size)
        file.draft(None, (side, side))  # JPEG decodes at 1/2, 1/4 or 1/8 scale for nearly nothing
        image = ImageOps.exif_transpose(file)
    return image, (long, short) if image.height > image.width else (short, long)


def to_srgb(image: Image.Image) -> Image.Image:
    """The image as a viewer shows it on a white page: 8 bits, sRGB, nothing transparent."""
    profile = image.info.get("icc_profile")
    if image.mode == "F" or image.mode.startswith("I"):  # `convert` would clip these, not scale them
        values = np.asarray(image, dtype=np.float32)
        grey = np.clip(values * (255 if image.mode == "F" else 1 / 257), 0, 255).round()
        image = Image.fromarray(np.where(values == image.info.get("transparency"), 255, grey).astype(np.uint8))
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    if image.mode not in ("RGB", "L", "CMYK"):
        image = image.convert("L") if image.mode in ("1", "LA") else image.convert("RGBA").convert("RGB")
    if profile:
        with suppress(ImageCms.PyCMSError):  # viewers pass over a broken profile too
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    image = image.convert("RGB")
    return Image.composite(image, Image.new("RGB", image.size, "white"), alpha) if alpha else image


def to_mask(image: Image.Image) -> Image.Image:
    """A mask's weights: the opacity of a cut-out, otherwise the brightness."""
    if image.has_transparency_data and np.asarray(alpha := image.convert("RGBA").getchannel("A")).min() < 255:
        return alpha
    return to_srgb(image).convert("L")


@lru_cache(maxsize=4)  # the crops of one photo are encoded in a row
def load_image(photo: Photo, side: int, convert: Callable[[Image.Image], Image.Image] = to_srgb) -> Image.Image:
    """The photo as a viewer shows it, at no less than twice `side`, which leaves the last resize its quality."""
    image = convert(decode(photo, 2 * side)[0])
    return image.reduce(max(1, min(image.size) // (2 * side)))


def _measured(photo: Photo) -> Photo:
    size, source = decode(photo, 64)[1], photo.opener() if photo.opener else photo.name
    digest = sha256(Path(source)) if isinstance(source, str) else hashlib.sha256(source.read()).hexdigest()
    return replace(photo, size=size, _digest=digest)


def measure(photos: Sequence[Photo]) -> list[Photo]:
    """The photos with their sizes. Each is decoded to its end, so a truncated one is found before the model loads."""
    measured = prefetched(_measured, photos, min(4, os.cpu_count() or 1))
    with progress_bar("Checking images", measured, total=len(photos), delay=2) as bar:
        return list(bar)


def _png_text(path: Path) -> dict[Any, Any]:
    """What a PNG says of itself before its pixels; nothing if it cannot be read."""
    with suppress(OSError, Image.DecompressionBombError), Image.open(path) as image:
        return image.info
    return {}


def _is_our_picture(path: Path, below: Path, flag: str) -> bool:
    """Whether a file in a folder of images is a picture that some run of this script left there."""
    if "wandb" in path.parts and path.match("media/images/validation_*.png"):
        return True
    is_sample = path.match("samples/step-*.png")
    is_class_image = path.match("class-*.png") and path.parent != below and flag != "--class_data_dir"
    return (is_sample or is_class_image or path.name == "progress.png") and _is_ours(path)


def _concept_folders(args: Args) -> list[str]:
    """The folders that --concepts_list names, while it can be read."""
    with suppress(UserError):
        subjects = _concepts(args) if args.concepts_list else []
        return [each.folder for subject in subjects for each in (subject, *subject.classes)]
    return []


def list_files(folder: Path, flag: str, args: Args | None = None) -> list[Path]:
    """The visible files below a folder, sorted. The run's other folders are left out, and what any run has drawn."""
    if not folder.is_dir():
        raise UserError(f"{flag} {folder} is not a folder. Check the path.")

    def refuse(error: OSError) -> None:
        raise UserError(f"Cannot list {error.filename} ({error.strerror}). Check its permissions.")

    flags = ["instance_data_dir", "class_data_dir", "reg_data_dir", "validation_data_dir", "mask_dir"]
    flags += ["reference_dir", "validation_reference_dir", "output_dir", "disk_cache_dir"]
    others = [*(getattr(args, name, None) for name in flags), *_concept_folders(args)] if args else []
    seen = {Path(other).resolve() for other in (folder, *others) if other}
    files = []
    for root, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        visible = sorted(name for name in folders if not name.startswith((".", "__MACOSX", "@eaDir")))
        folders[:] = [name for name in visible if Path(root, name).resolve() not in seen]
        seen.update(Path(root, name).resolve() for name in folders)  # a link may lead in a circle
        files += [Path(root, name) for name in names if not name.startswith(".")]
    return sorted((path for path in files if not _is_our_picture(path, folder, flag)), key=lambda path: path.parts)


def images_in(files: Sequence[Path]) -> list[Path]:
    """Those of the files that are images."""
    return [path for path in files if path.suffix.lower() in IMAGE_SUFFIXES]


def column_key(name: str) -> str:
    """A column's name, whatever its case and spacing."""
    return re.sub(r"[-\s]+", "_", name.strip().lower())


def read_csv(path: Path, text: str, file_columns: Sequence[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    """The numbered rows below the header, which is the first line that has a file column under some separator."""
    lines = text.split("\n")
    for start, separator in ((start, mark) for start in range(min(len(lines), 20)) for mark in ",;\t|"):
        header = [column_key(cell) for cell in next(csv.reader([lines[start]], delimiter=separator), [])]
        header = [name.strip('"') for name in header]
        if set(header) & set(file_columns) and len(set(header) - {""}) > 1:
            break
    else:
        raise UserError(f"{path} has no header that names its columns. Begin it with the line: file_name,text")
    if repeated := [name for name, count in Counter(header).items() if name and count > 1]:
        raise UserError(f"{path} has two columns called {repeated[0]}. Rename one.")
    body = io.StringIO("\n".join(lines[start + 1 :]))
    rows = csv.reader(body, delimiter=separator, skipinitialspace=True, strict=True)
    for cells in rows:
        line = start + 1 + rows.line_num
        if "".join(cells[len(header) :]).strip():
            raise UserError(f"{path}, line {line}, has more cells than the header. Put quotes around the caption.")
        if "".join(cells).strip():
            yield line, {name: cells[index] if index < len(cells) else "" for index, name in enumerate(header) if name}


def read_jsonl(path: Path, text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """The numbered objects of a JSON Lines file."""
    for line, content in enumerate(text.split("\n"), 1):
        if content.strip():
            with blame(f"Cannot parse {path}, line {line}", 'Write each line as {"file_name": "...", "text": "..."}.'):
                if not isinstance(row := json.loads(content, parse_int=str), dict):
                    raise ValueError("it is not an object")
            yield line, {column_key(key): value for key, value in row.items()}


def read_metadata(path: Path, args: Args) -> dict[Path, str]:
    """The captions of a metadata file, by the path of their image."""
    text = read_text(path, MAX_METADATA_BYTES)
    file_columns = FILE_COLUMNS if args.image_column == "image" else [column_key(args.image_column), "file_name"]
    with blame(f"Cannot parse {path}", "Check its quotes and the length of its captions."):
        rows = list(read_csv(path, text, file_columns) if path.suffix.lower() == ".csv" else read_jsonl(path, text))
    columns = {column for _, row in rows for column in row}
    if args.caption_column:
        found = columns & {column_key(args.caption_column)}
    else:
        found = columns & set(CAPTION_COLUMNS) or columns - set(file_columns)
    if rows and len(found) != 1:
        raise UserError(f"{path} has the columns {sorted(columns)}. Choose the captions with --caption_column.")
    captions: dict[Path, str] = {}
    for line, row in rows:
        name = next((row[column] for column in file_columns if row.get(column)), None)
        caption = row.get(min(found)) or ""
        if not isinstance(name, str) or not isinstance(caption, str) or len(caption) > MAX_CAPTION_BYTES:
            raise UserError(f"{path}, line {line}: give a file_name and a caption, both plain text under 64 KiB.")
        if not _is_text(caption):
            raise UserError(f"{path}, line {line}: the caption is not valid text. Mend its \\u escapes.")
        if captions.setdefault(path.parent / name.strip().replace("\\", "/"), caption) != caption:
            raise UserError(f"{path}, line {line}, gives {name} a second caption. Keep one.")
    if not any(captions.values()):
        warn(f"{path} holds no captions.")
    return captions


def loose(path: Path) -> str:
    """A path as macOS and Windows compare it."""
    return unicodedata.normalize("NFC", os.path.abspath(path)).casefold()


def read_captions(files: Sequence[Path], args: Args, only_listed: bool = False) -> dict[Path, str]:
    """Each image's caption: from the file beside it, or else the metadata. `only_listed` drops what that omits."""
    images = images_in(files)
    exact, spellings = set(files), {loose(path): path for path in files}
    listed: dict[Path, str] = {}
    for metadata in (path for path in files if path.name.lower() in METADATA_NAMES):
        for path, caption in read_metadata(metadata, args).items():
            image = path if path in exact else spellings.get(loose(path), path)
            if listed.setdefault(image, caption) != caption:
                raise UserError(f"{metadata} gives {image} a second caption. Keep one.")
    if absent := sorted(path for path in set(listed) - set(images) if not path.exists()):
        warn(f"The metadata names images that are not there: {some(absent)}.")
    captions, disputed = {}, []
    for image in images:
        paths = [path for end in _CAPTION_SUFFIXES for path in (image.with_suffix(end), Path(f"{image}{end}"))]
        sidecars = filter(None, (path if path in exact else spellings.get(loose(path)) for path in paths))
        texts = [*(read_text(path, MAX_CAPTION_BYTES) for path in sidecars), listed.get(image, "")]
        texts = [" ".join(text.split()) for text in texts if text.strip()]
        captions[image] = texts[0] if texts else ""
        disputed += [image] if len(set(texts)) > 1 else []
    if disputed:
        warn(f"Of two captions, that of the .txt (or else the .caption) file is used for {some(disputed)}.")
    unlisted = [image for image in images if image not in listed and not captions[image]]
    if unlisted and not listed.keys().isdisjoint(images):
        warn(f"Not in the metadata, and {'left out' if only_listed else 'trained with no caption'}: {some(unlisted)}.")
        for image in unlisted if only_listed else []:
            del captions[image]
    return captions


def _masks_beside(files: Sequence[Path]) -> tuple[list[Path], dict[str, Path]]:
    """The files without the masks among them, and each mask by its photo's `loose` path without a suffix."""
    stems, masks, strays = {loose(path.with_suffix("")) for path in images_in(files)}, {}, []
    for path in images_in(files):
        if match := re.fullmatch(r"(?i)(.+)[-_. ](masklabel|condlabel|mask)", path.stem):
            stem, ending = loose(path.with_name(match[1])), match[2].lower()
            if stem in stems and (ending == "masklabel" or (ending == "mask" and _is_plain(path))):
                masks[stem] = path
            elif ending != "mask":  # OneTrainer's endings leave no doubt
                strays.append(path)
            elif stem in stems:
                warn(f"{path} is trained as a photo, since it has colours. If it is a mask, move it to --mask_dir.")
    if strays:
        warn(f"Left out, as neither a photo nor the mask of one: {some(strays)}.")
    taken = {*masks.values(), *strays}
    return [path for path in files if path not in taken], masks


def _is_plain(path: Path) -> bool:
    """Whether an image is grey or a cut-out, as a mask is."""
    image = decode(Photo(str(path)), 64)[0].convert("RGBA")
    pixels = np.asarray(image)
    return bool(pixels[..., 3].min() < 255 or np.ptp(pixels[..., :3], axis=2).max() < 16)


def _what_else(path: Path, folder: Path, has_train_split: bool) -> tuple[Path, str] | None:
    """The folder or picture that a file belongs to, and what that is, if its name says that it is not the subject."""
    parts = path.relative_to(folder).parts
    for depth, name in enumerate(parts[:-1], 1):
        for pattern, content in _SIDE_FOLDERS.items():
            if re.fullmatch(rf"(?i)_?({pattern})([-_ ]?(images|imgs?|photos|pics|data|set|dir))?", name):
                return Path(folder, *parts[:depth]), content
    if not images_in([path]):
        return None
    if has_train_split and "train" not in parts[:-1]:
        return Path(folder, parts[0]), "something other than the train split"
    if re.fullmatch(r"(?i)(dataset[-_ ])?(cover|banner|thumbnail|preview|teaser)([-_ ]image)?\.\w+", "/".join(parts)):
        return path, "a cover picture"
    return None


def _only_the_subject(files: list[Path], folder: Path, flag: str) -> list[Path]:
    """The files without those that are there for another purpose. Those, and the doubtful ones, are named."""
    folders = {parent for path in images_in(files) for parent in path.relative_to(folder).parents}
    if counted := sorted(folder / path for path in folders if _COUNTED_FOLDER.fullmatch(path.name)):
        layout = f"{counted[0]} is named as in sd-scripts' layout, but {flag} reads no prompt or repeats from that"
        warn(f"{layout}. For those, give --train_data_dir {counted[0].parent}.")
    has_train_split = flag == "--dataset_name" and any(path.name == "train" for path in folders)
    others = {path: other for path in files if (other := _what_else(path, folder, has_train_split))}
    if not images_in(kept := [path for path in files if path not in others]):
        return files  # then the names mean something else
    for place, content in dict.fromkeys(others[path] for path in images_in(list(others))):
        warn(f"{place} is left out, since its name suggests {content}. To train on it, rename it.")
    if drawn := sorted(folder / path for path in folders if re.fullmatch("(?i)samples?|outputs?", path.name)):
        warn(f"If {some(drawn)} holds what another trainer drew, move it away, or it is trained on.")
    card = (folder / "README.md").read_bytes() if folder / "README.md" in files else b""
    if shown := [path for path in images_in(kept) if os.fsencode(path.relative_to(folder).as_posix()) in card]:
        warn(f"README.md shows {some(shown)}. Remove what is no photo of the subject, or it is trained on.")
    return kept


def folder_photos(folder: Path, flag: str, args: Args) -> list[Photo]:
    """The images below a folder, with their captions and the masks that lie beside them."""
    files = list_files(folder, flag, args)
    files, masks = _masks_beside(files if flag == "--validation_data_dir" else _only_the_subject(files, folder, flag))
    if not images_in(files):
        raise UserError(f"{flag} {folder} holds no images. Put JPEG, PNG, WebP, AVIF, TIFF, BMP or HEIC files in it.")
    others = [path for path in files if path.suffix.lower() not in (*IMAGE_SUFFIXES, *_CAPTION_SUFFIXES)]
    if skipped := [path for path in others if path.name.lower() not in METADATA_NAMES]:
        warn(f"Skipped, as not images of a known kind: {some(skipped)}.")
    if args.caption_column and skipped == others:
        warn("--caption_column has no effect on a folder without metadata.jsonl or metadata.csv.")
    photos = []
    for path, caption in read_captions(files, args, only_listed=flag == "--dataset_name").items():
        mask = masks.get(loose(path.with_suffix("")))
        photos.append(Photo(str(path), caption, mask=Photo(str(mask)) if mask else None))
    return photos


def _dataset_rows(args: Args, files: Sequence[Path]) -> Any:
    """The rows of the train split. `files` are those of a local data set."""
    datasets, name = require("datasets", "datasets", "--dataset_name"), args.dataset_name
    tables = [path for path in files if path.suffix == ".parquet" and path.stem != "metadata"]
    tables = [path for path in tables if _mentions(str(path.relative_to(name)), "train")] or tables
    with blame(f"Cannot load --dataset_name {name}", "Check the name and --dataset_config_name."):
        if any(Path(name, mark).is_file() for mark in ("dataset_dict.json", "state.json")):
            splits = datasets.load_from_disk(name)
        elif tables and images_in(files) and not args.dataset_config_name:  # it might go by the cover's format
            splits = datasets.load_dataset("parquet", data_files=list(map(str, tables)), **hub_options(args))
        else:
            splits = datasets.load_dataset(name, args.dataset_config_name, **hub_options(args))
    if isinstance(splits, datasets.Dataset):
        return splits
    split = "train" if "train" in splits else next(iter(splits))
    if len(splits) > 1:
        warn(f"Of the splits of --dataset_name ({', '.join(splits)}), only {split} is trained on.")
    return splits[split]


def dataset_photos(args: Args) -> list[Photo]:
    """The images of --dataset_name."""
    local = Path(args.dataset_name)
    files = list_files(local, "--dataset_name", args) if local.is_dir() else []
    has_tables = any(path.suffix in (".parquet", ".arrow", ".tar") for path in files)
    if images_in(files) and not (has_tables or args.dataset_config_name or args.cond_image_column):
        return folder_photos(local, "--dataset_name", args)  # `datasets` would drop some by their names or formats
    rows = _dataset_rows(args, files)
    for flag in ("image_column", "caption_column", "cond_image_column"):
        if getattr(args, flag) not in (None, *rows.column_names):
            raise UserError(f"--{flag} {getattr(args, flag)} is not in the data set. Choose from {rows.column_names}.")
    if not args.caption_column and set(rows.column_names) & set(CAPTION_COLUMNS):
        warn("The data set's captions are not used without --caption_column.")
    captions = list(rows[args.caption_column]) if args.caption_column else [""] * len(rows)
    if not captions or not all(isinstance(caption, str | None) for caption in captions):
        raise UserError("--dataset_name is empty, or its --caption_column is not plain text. Choose another.")
    photos = _column_photos(rows, "image_column", "row", args)
    if args.cond_image_column:
        references = _column_photos(rows, "cond_image_column", "the reference in row", args)
        photos = [replace(photo, reference=other) for photo, other in zip(photos, references, strict=True)]
    return [
        replace(photo, caption=" ".join((text or "").split())) for photo, text in zip(photos, captions, strict=True)
    ]


def _column_photos(rows: Any, flag: str, label: str, args: Args) -> list[Photo]:
    """The images in the column that a flag names."""
    import datasets
    from datasets.utils.file_utils import DownloadConfig, xopen

    column = getattr(args, flag)
    with blame(f"--{flag} {column} holds no images", "Name another column."):
        rows = rows.select_columns(column).cast_column(column, datasets.Image(decode=False))

    def open_row(index: int) -> IO[bytes] | str:
        if not (cell := rows[index][column]):
            raise UserError(f"Row {index} of {args.dataset_name} has no image in --{flag} {column}. Fill or drop it.")
        if cell["bytes"]:
            return io.BytesIO(cell["bytes"])
        if "://" not in cell["path"]:
            return cell["path"]
        with xopen(cell["path"], "rb", download_config=DownloadConfig(token=args.hub_token)) as file:  # as in a zip
            return io.BytesIO(file.read())

    return [Photo(f"{label} {n} of {args.dataset_name}", opener=partial(open_row, n)) for n in range(len(rows))]


def _has_shape(size: Size, other: Size) -> bool:
    return math.isclose(size[0] / size[1], other[0] / other[1], rel_tol=0.02)


def _masked(photo: Photo, mask: Photo) -> Photo:
    """The photo with its mask, once that is checked."""
    image, size = decode(mask, 64)
    if not _has_shape(size, photo.size):
        raise UserError(f"{mask.name} has another shape than {photo.name}. Draw the mask over the whole photo.")
    if not to_mask(image).getbbox():
        raise UserError(f"{mask.name} is all black, so nothing would be learnt. Paint the subject white.")
    return replace(photo, mask=replace(mask, _digest=sha256(Path(mask.name))))


def _namesakes(photos: Sequence[Photo], flag: str, noun: str, args: Args) -> list[Photo]:
    """For each photo, the image in a flag's folder that has its name. Another suffix will do."""
    folder, by_stem, found = Path(getattr(args, flag)), dict[str, list[Path]](), []
    for path in images_in(list_files(folder, f"--{flag}", args)):
        by_stem.setdefault(loose(path.with_suffix("")), []).append(path)
    for index, photo in enumerate(photos):
        source = Path(_subject_of(photo, args).folder or args.instance_data_dir or args.dataset_name)
        if flag == "validation_reference_dir":
            source = Path(args.validation_data_dir)
        elif _lists_subjects(args):  # then each subject has a folder of them
            source = source.parent
        stem = folder / (str(index) if photo.opener else Path(photo.name).relative_to(source).with_suffix(""))
        if not (paths := by_stem.get(loose(stem))):
            raise UserError(f"--{flag} has no {noun} for {photo.name}. Add {stem}.png.")
        paths = [path for path in paths if path.suffix == Path(photo.name).suffix] or paths
        if len(paths) > 1:
            warn(f"Of {some(paths)}, the last is taken as the {noun} of {photo.name}. Remove the others.")
        found.append(Photo(str(paths[-1])))
    return found


def with_masks(photos: Sequence[Photo], args: Args) -> list[Photo]:
    """Give each photo the image in --mask_dir that has its name, whatever the suffix."""
    if beside := [photo.mask.name for photo in photos if photo.mask]:
        warn(f"--mask_dir is used in place of {some(beside)}.")
    return list(map(_masked, photos, _namesakes(photos, "mask_dir", "mask", args)))


def _paired(photos: Sequence[Photo], flag: str, args: Args) -> list[Photo]:
    """The photos with their references, checked: those in a flag's folder, or else those of their data set."""
    found = [photo.reference for photo in photos if photo.reference] or _namesakes(photos, flag, "reference", args)
    pairs = list(zip(photos, measure(found), strict=True))
    if all(photo._digest == reference._digest for photo, reference in pairs):
        source = flag if getattr(args, flag) else "cond_image_column"
        raise UserError(f"--{source} gives each photo as its own reference. Give the pictures from before the edit.")
    if unlike := [other.name for photo, other in pairs if not _has_shape(other.size, photo.size)]:
        warn(f"Of another shape than its photo, and cropped to match, so the two may not line up: {some(unlike)}.")
    bare = [photo.name for photo in photos if not (photo.caption or _subject_of(photo, args).prompt.strip())]
    if bare and not _lists_subjects(args):
        remedy = "Give --instance_prompt, --caption_column, or a .txt file beside each"
        raise UserError(f"There is no instruction for {some(bare)}. {remedy}.")
    texts = [path for path in (Path(other.name).with_suffix(".txt") for other in found) if path.is_file()]
    if texts and not any(photo.caption for photo in photos):
        warn(f"Captions beside the references are not read: {some(texts)}. Move them beside the edited photos.")
    return [replace(photo, reference=reference) for photo, reference in pairs]


def _as_photo_of(subject: Subject, photo: Photo, prepends: bool) -> Photo:
    """The photo with its subject, and with the trigger in its caption."""
    caption = subject._filled(photo.caption)
    if prepends and caption and not subject._is_named_in(caption):
        caption = f"{subject.trigger}, {caption}"
    return replace(photo, caption=caption, subject=subject)


def find_photos(args: Args) -> list[Photo]:
    """The subjects' photos, checked, each with its caption, mask and reference."""
    photos = []
    for subject in _subjects(args):
        found = dataset_photos(args) if args.dataset_name else folder_photos(Path(subject.folder), subject.flag, args)
        found = [_as_photo_of(subject, photo, args.prepend_trigger) for photo in found]
        lacking = [photo.name for photo in found if photo.caption and not subject._is_named_in(photo.caption)]
        if lacking and not _has_pairs(args):  # an instruction needs no trigger
            source = repr(subject.prompt) if _lists_subjects(args) else "--instance_prompt"
            problem = f"The trigger {subject._identifier!r} of {source} is not in the caption of {some(lacking)}"
            warn(f"{problem}. --prepend_trigger adds it.")
        photos += found
    for name in ("prepend_trigger", "shuffle_caption", "caption_tag_dropout_rate"):
        if getattr(args, name) and not any(photo.caption for photo in photos):
            warn(f"--{name} has no effect on photos without captions.")
    photos = _paired(measure(photos), "reference_dir", args) if _has_pairs(args) else measure(photos)
    lowest = min(_resolutions(args))
    if small := [photo.name for photo in photos if min(photo.size) < lowest]:
        warn(f"Smaller than --resolution {lowest}, and may train blurred: {some(small)}.")
    if args.mask_dir:
        return with_masks(photos, args)
    return [_masked(photo, photo.mask) if photo.mask else photo for photo in photos]


def _class_files(kind: Subject, args: Args) -> list[Path]:
    """A class's captions and its images: all of --reg_data_dir, otherwise up to the number asked for."""
    if not Path(kind.folder).exists():
        return []
    files, _ = _masks_beside(list_files(Path(kind.folder), kind.flag, args))
    spare = set() if args.reg_data_dir else set(images_in(files)[args.num_class_images :])
    return [path for path in files if path not in spare]


def class_image_paths(args: Args) -> list[Path]:
    """The class images that exist and are trained on."""
    return [path for kind in _classes(args) for path in images_in(_class_files(kind, args))]


def find_class_photos(args: Args) -> list[Photo]:
    """Those class images, checked, each with its caption and its class."""
    photos = []
    for kind in _classes(args):
        if not (captions := read_captions(_class_files(kind, args), args)) and args.reg_data_dir:
            raise UserError(f"{kind.folder} holds no images, and none are drawn into --reg_data_dir. Add some.")
        photos += [_as_photo_of(kind, Photo(str(path), caption), False) for path, caption in captions.items()]
    return measure(photos)


def _warn_of_other_class_prompts(photos: Sequence[Photo], args: Args) -> None:
    """The class images that this script drew say for which prompt."""
    for kind in _subjects_of(photos, args) if _draws_classes(args) else []:
        paths = [Path(photo.name) for photo in photos if photo.subject == kind and not photo.caption]
        texts = {path.name: _png_text(path) for path in paths}
        others = {name: text["prompt"] for name, text in texts.items() if text.keys() >= {"prompt", "lora_scale"}}
        if others := {name: prompt for name, prompt in others.items() if prompt != kind.prompt}:
            prompts = some(sorted({repr(prompt) for prompt in others.values()}))
            problem = f"{some(list(others))} in {kind.folder}: drawn for {prompts}, not {kind.prompt!r}"
            warn(f"{problem}. Give each --class_prompt a --class_data_dir of its own.")


def make_buckets(args: Args, multiple: int) -> list[Size]:
    """The sizes that photos are cropped to: the user's, or each resolution's square or shapes from 1:2 to 2:1."""
    if args.aspect_ratio_buckets:
        with blame("Cannot read --aspect_ratio_buckets", "Write it as 'height,width;height,width'."):
            pairs = [pair.split(",") for pair in args.aspect_ratio_buckets.strip("; ").split(";")]
            buckets = [(_SIDE(height), _SIDE(width)) for height, width in pairs]
        if any(side % multiple for bucket in buckets for side in bucket):
            raise UserError(f"--aspect_ratio_buckets: this model needs multiples of {multiple}. Round each side.")
        return buckets
    ratios = [1, 4 / 5, 5 / 4, 3 / 4, 4 / 3, 2 / 3, 3 / 2, 9 / 16, 16 / 9, 1 / 2, 2]

    def side(resolution: int, ratio: float) -> int:
        return max(1, round(resolution * math.sqrt(ratio) / multiple)) * multiple

    shapes = itertools.product(_resolutions(args), ratios if args.use_aspect_ratio_buckets else [1])
    return [(side(resolution, ratio), side(resolution, 1 / ratio)) for resolution, ratio in shapes]


def nearest_bucket(size: Size, buckets: Sequence[Size]) -> Size:
    """The bucket that crops the least away."""
    return min(buckets, key=lambda bucket: abs(math.log(bucket[0] * size[1] / (bucket[1] * size[0]))))


def covering_size(size: Size, bucket: Size) -> Size:
    """The least size, in a photo's own shape, that covers a bucket."""
    scale = max(bucket[0] / size[0], bucket[1] / size[1])
    return round(size[0] * scale), round(size[1] * scale)


def _sizes_of(photo: Photo, buckets: Sequence[Size], args: Args) -> list[Size]:
    """A photo's bucket at each resolution. In place of one that it is too small for, it gets the next lower."""
    count = len(buckets) // len(_resolutions(args))
    sizes = [nearest_bucket(photo.size, buckets[start : start + count]) for start in range(0, len(buckets), count)]
    filled = [size for size in sizes if covering_size(photo.size, size)[0] <= 1.1 * photo.size[0]] or sizes[-1:]
    return [size if size in filled else filled[0] for size in sizes]


@dataclass(frozen=True)
class View:
    """One crop of a photo, after it is resized to cover `size` and perhaps mirrored. It keys the latent cache."""

    photo: Photo
    size: Size
    top: int
    left: int
    flip: bool

    @classmethod
    def at(cls, photo: Photo, size: Size, share: float = 0.5, flip: bool = False) -> Self:
        """The crop that lies `share` of the way along the side that has room to spare."""
        height, width = covering_size(photo.size, size)
        return cls(photo, size, int(share * (height - size[0] + 1)), int(share * (width - size[1] + 1)), flip)

    @property
    def reference(self) -> View | None:
        """The same crop and flip of the photo's reference. One of another shape is cropped as far along."""
        if not (other := self.photo.reference):
            return None
        own, its = (np.subtract(covering_size(each.size, self.size), self.size) for each in (self.photo, other))
        shares = [start / room if room else 0.5 for start, room in zip((self.top, self.left), own, strict=True)]
        return replace(self, photo=other, top=round(shares[0] * its[0]), left=round(shares[1] * its[1]))

    def crop(self, image: Image.Image, resampling: Image.Resampling) -> Tensor:
        """This view of the photo or its mask, as (channels, height, width) in [0, 1]."""
        (height, width), (full_height, full_width) = self.size, covering_size(self.photo.size, self.size)
        box = (
            self.left * image.width / full_width,
            self.top * image.height / full_height,
            (self.left + width) * image.width / full_width,
            (self.top + height) * image.height / full_height,
        )
        image = (ImageOps.mirror(image) if self.flip else image).resize((width, height), resampling, box)
        return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1).contiguous() / 255

    def load(self, interpolation: str) -> tuple[Tensor, Tensor | None]:
        """The pixels in [-1, 1], and the mask if the photo has one."""
        pixels = self.crop(load_image(self.photo, max(self.size)), Image.Resampling[interpolation.upper()]) * 2 - 1
        if not self.photo.mask:
            return pixels, None
        return pixels, self.crop(load_image(self.photo.mask, max(self.size), to_mask), Image.Resampling.BILINEAR)


@dataclass(frozen=True)
class _Instruction:
    """A prompt for an encoder that looks at the reference too. It takes the prompt's place as a key of the cache."""

    reference: View
    prompt: str


_Text = str | _Instruction


@dataclass(frozen=True)
class Example:
    """All that decides one term of the loss."""

    view: View
    prompt: str
    seed: int  # of its timestep and noise
    weight: float = 1.0
    is_class: bool = False
    preserves_class: bool = False  # then it repeats a photo's example under the class's prompt


@dataclass(frozen=True)
class Plan:
    """How long the run is."""

    steps: int
    steps_per_epoch: int
    photos_per_step: int

    @classmethod
    def of(cls, args: Args, photos: int, processes: int) -> Self:
        """An epoch is a count of steps: enough to see the photos, or a class's images if those are more, once."""
        per_step = args.train_batch_size * args.gradient_accumulation_steps * processes
        images = max(photos * args.repeats, args.num_class_images if _draws_classes(args) else 0)
        per_epoch = math.ceil(images / per_step)
        steps = args.num_train_epochs * per_epoch if args.num_train_epochs else 500
        return cls(args.max_train_steps or steps, per_epoch, per_step)


class DreamBoothDataset:
    """An endless stream of examples that can be entered at any position. Epochs run on, so every batch is full."""

    def __init__(self, args: Args, photos: list[Photo], class_photos: list[Photo], buckets: list[Size]) -> None:
        self.args, self.photos, self.class_photos = args, photos, class_photos
        self.members: dict[Size, list[int]] = {}
        for index, photo in enumerate(photos):
            repeats = args.repeats * _subject_of(photo, args).repeats
            for size in _sizes_of(photo, buckets, args):
                self.members.setdefault(size, []).extend([index] * repeats)
        self.turns = [(size, turn) for size, members in self.members.items() for turn in range(len(members))]
        self._subjects = _subjects_of(photos, args)
        self._class_members: dict[Subject, list[int]] = {subject: [] for subject in self._subjects}
        for subject, members in self._class_members.items():
            for index, photo in enumerate(class_photos):
                if photo.subject is None or photo.subject in subject.classes or not subject.folder:
                    members += [index] * _subject_of(photo, args, is_class=True).repeats

    def pick(self, count: int, position: int, stream: object) -> int:
        """The item at a position of a stream that is shuffled anew on each pass."""
        epoch, offset = divmod(position, count)
        return shuffled(count, self.args.seed, stream, epoch)[offset]

    def example(self, index: int, size: Size, position: int, is_class: bool) -> Example:
        """Draw the crop, flip and prompt for one use of a photo."""
        args, key = self.args, (self.args.seed, is_class, position)
        photo = (self.class_photos if is_class else self.photos)[index]
        variant = hash_of(*key, "crop") % args.crop_variants
        # Each variant lies in its own stretch of the photo, so a few of them still cover it.
        along = (variant + uniform(args.seed, is_class, index, variant, "offset")) / args.crop_variants
        flip = args.random_flip and uniform(*key, "flip") < 0.5
        view = View.at(photo, size, 0.5 if args.center_crop else along, flip)
        prompt = self._prompt(index, is_class, hash_of(*key, "tags") % args.caption_variants)
        if is_class:
            return Example(view, prompt, hash_of(*key), args.prior_loss_weight, is_class=True)
        dropped = uniform(*key, "caption") < args.caption_dropout
        return Example(view, "" if dropped else prompt, hash_of(*key))

    def _prompt(self, index: int, is_class: bool, variant: int) -> str:
        """A photo's prompt. Its tags come in a few fixed arrangements, so that the cache can hold them all."""
        args, key = self.args, (self.args.seed, is_class, index, variant)
        photo = (self.class_photos if is_class else self.photos)[index]
        subject = _subject_of(photo, args, is_class)
        if not (photo.caption and (args.shuffle_caption or args.caption_tag_dropout_rate)):
            return photo.caption or subject.prompt
        tags = [tag.strip() for tag in re.split("[,，、]", photo.caption) if tag.strip()]
        fixed = max(args.keep_tokens, 1 if args.prepend_trigger and tags[:1] == [subject.trigger] else 0)
        free = [n for n in range(fixed, len(tags)) if uniform(*key, n, "drop") >= args.caption_tag_dropout_rate]
        if args.shuffle_caption:
            free.sort(key=lambda n: hash_of(*key, n, "order"))
        return ", ".join([*tags[:fixed], *(tags[n] for n in free)])

    def _class_prompt(self, photo: Photo, prompt: str) -> str:
        """What output preservation asks for. A prompt that names no subject is being trained, so it will not do."""
        subject = _subject_of(photo, self.args)
        general = _without_subjects(prompt, [subject, *self._subjects])
        return general if general != prompt.strip(", ") else subject.class_prompt or ""

    def _twin(self, example: Example) -> Example:
        """The same crop, time and noise, for output preservation."""
        prompt, weight = self._class_prompt(example.view.photo, example.prompt), self.args.output_preservation_weight
        return replace(example, prompt=prompt, weight=weight, preserves_class=True)

    def batch(self, position: int) -> list[Example]:
        """The batch that starts at a position: photos from one bucket, each with an image of its class."""
        batch_size = self.args.train_batch_size
        number, rest = divmod(position, batch_size)
        # Each bucket gets a turn per photo in a round, and goes on along its own stream, so no photo is favoured.
        slot = self.pick(len(self.turns), number, "turns") if len(self.members) > 1 else number % len(self.turns)
        size, turn = self.turns[slot]
        members = self.members[size]
        start = (number // len(self.turns) * len(members) + turn) * batch_size + rest
        examples = []
        for offset in range(batch_size):
            index = members[self.pick(len(members), start + offset, size)]
            examples.append(self.example(index, size, position + offset, is_class=False))
            if of_its_class := self._class_members[_subject_of(self.photos[index], self.args)]:
                index = of_its_class[self.pick(len(of_its_class), position + offset, "class")]
                examples.append(self.example(index, size, position + offset, is_class=True))
        if self.args.output_preservation_weight:
            examples += [self._twin(example) for example in examples if not example.is_class]
        return examples

    def batches(self, position: int, steps: int, process: int, processes: int) -> Iterator[list[Example]]:
        """One process's share of the batches of the next steps."""
        for number in range(process, steps * self.args.gradient_accumulation_steps * processes, processes):
            yield self.batch(position + number * self.args.train_batch_size)

    def _every_prompt(self) -> set[str]:
        """All that `example` can give, however long the run."""
        photos = [(n, False) for n in range(len(self.photos))] + [(n, True) for n in range(len(self.class_photos))]
        prompts = {""} if self.args.caption_dropout else set()
        for (index, is_class), variant in itertools.product(photos, range(self.args.caption_variants)):
            prompts.add(prompt := self._prompt(index, is_class, variant))
            if self.args.output_preservation_weight and not is_class:
                prompts |= {self._class_prompt(self.photos[index], text) for text in (prompt, "")}
        return prompts

    def _unseen(self, steps: int, processes: int) -> list[Photo]:
        """The photos that a run of this length never comes to."""
        unseen = dict.fromkeys(self.photos)
        for batch in self.batches(0, steps * processes, 0, 1):
            for example in batch:
                unseen.pop(example.view.photo, None)
            if not unseen:
                break
        return list(unseen)


# =====================================================================================================================
# Models
# =====================================================================================================================

QKVO = ("to_q", "to_k", "to_v", "to_out.0")
_TEXT_STREAM = ("add_q_proj", "add_k_proj", "add_v_proj", "to_add_out")
JOINT_ATTENTION = tuple(f"attn.{name}" for name in (*QKVO, *_TEXT_STREAM))
_FEED_FORWARD = ("net.0.proj", "net.2")
_JOINT_FEED_FORWARD = ("ff.net.0.proj", "ff.net.2", "ff_context.net.0.proj", "ff_context.net.2")
DDPM_FLAGS = {"snr_gamma", "prediction_type"}
FLOW_FLAGS = {"weighting_scheme", "logit_mean", "logit_std", "mode_scale", "precondition_outputs", "timestep_shift"}
FLOW_FLAGS |= {"max_sequence_length", "pretrained_vae_model_name_or_path"}
CFG_FLAGS = {"validation_negative_prompt"}
SD_FLAGS = {"clip_skip", "pretrained_vae_model_name_or_path", "output_kohya_format", "validation_sampler"}
_EDITING_FLAGS = {"reference_dir", "cond_image_column", "validation_image", "validation_reference_dir"}


@dataclass(frozen=True)
class Sample:
    """How a prompt's pictures are drawn."""

    prompt: str
    negative_prompt: str
    lora_scale: float
    sampler: str
    steps: int
    guidance_scale: float
    height: int
    width: int
    seed: int | None = None  # of the first, if it is not the flags'
    reference: View | None = None  # the picture that it edits

    def _record(self) -> dict[str, Any]:
        """As JSON would hold it."""
        settings = {name: value for name, value in vars(self).items() if name != "reference"}
        return settings | ({"reference": self.reference.photo.name} if self.reference else {})


@dataclass(frozen=True)
class _Distilled:
    """A base that samples in a few steps, which plain training undoes."""

    remedy: str
    steps: int
    guidance: float


def _fingerprint(weight: Tensor) -> tuple[object, ...]:
    """Enough to tell that a hook has rescaled, cast or merged into a weight."""
    return weight.dtype, weight.shape, float(weight.sum(dtype=torch.float32))


def _bring(tensor: Tensor, device: torch.device | str) -> None:
    """Put a tensor on the device. A frozen weight that was mapped from its file remembers that mapping."""
    original, tensor.data = tensor.data, tensor.to(device)
    is_frozen_weight = type(tensor) is nn.Parameter and not tensor.requires_grad
    if is_frozen_weight and original.is_cpu and not original.untyped_storage().resizable():
        vars(tensor)["_mapped"] = original, _fingerprint(tensor)


def _mapped_or_itself(tensor: Tensor) -> Tensor:
    """What a tensor leaves the device as: its file's mapping if it is unchanged, since a copy fills main memory."""
    original, fingerprint = vars(tensor).pop("_mapped", (tensor, None))
    return original if fingerprint and fingerprint == _fingerprint(tensor) else tensor


def _move(model: nn.Module, device: torch.device | str, trained_too: bool = False) -> None:
    """Move a model's frozen tensors. One that trains must not go and come back: DDP's hook on it would be lost."""
    layer: Any
    for layer in model.modules():
        for tensor in (*layer.parameters(recurse=False), *layer.buffers(recurse=False)):
            if (tensor.requires_grad and not trained_too) or getattr(tensor, "_is_swapped", False):
                continue
            if torch.device(device).type == "cpu":
                tensor.data = _mapped_or_itself(tensor).to(device)
            else:
                _bring(tensor, device)
        if hasattr(layer, "init_8bit_state"):  # bitsandbytes holds such a weight a second time, with its scales
            if layer.weight.CB is not None:
                layer.init_8bit_state()
            layer.state.CB, layer.state.SCB = layer.weight.data, layer.state.SCB.to(device)


def _has_trainable(model: nn.Module | None) -> bool:
    return model is not None and any(parameter.requires_grad for parameter in model.parameters())


def _check_channels(wanted: float, given: int) -> None:
    """Refuse a denoiser that takes more than a picture's latents, or other latents."""
    if wanted != given:
        kind = (
            "an inpainting model" if wanted in (2 * given + 1, 2 * given + 64) else "an editing model or another VAE's"
        )
        problem = f"The base takes {wanted:g} channels where the VAE gives {given}, so it is {kind}"
        raise UserError(f"{problem}. Train on the text-to-image base that it was made from, with that one's VAE.")


class Family:
    """A loaded pipeline, and all that differs between model families.

    A subclass states its facts, and overrides `encode_prompt`, `predict` and, if need be, `encode_image` and
    `sample_kwargs`. Text is a dict of tensors with a batch axis, named as the pipeline's `__call__` names them.
    In editing, the text that `predict` gets also holds the reference's latents: see `_with_reference`.
    """

    pipeline: ClassVar[str]  # the class named in model_index.json
    flow_matching: ClassVar[bool] = True
    denoiser_name: ClassVar[str] = "transformer"
    clip_names: ClassVar[tuple[str, ...]] = ()  # the encoders that the stock loader takes a LoRA for
    targets: ClassVar[tuple[str, ...]] = QKVO
    blocks: ClassVar[str] = "transformer_blocks"  # what a number in --lora_blocks counts
    multiple: ClassVar[int] = 16  # of each side of a picture
    flags: ClassVar[set[str]] = FLOW_FLAGS | CFG_FLAGS  # of the flags that only some families read
    defaults: ClassVar[dict[str, Any]] = {}
    adamw: ClassVar[dict[str, float]] = {"lr": 1e-4, "weight_decay": 1e-4}
    adamw_for_text: ClassVar[dict[str, float]] = {"lr": 5e-6, "weight_decay": 1e-3}
    guidance: ClassVar[float] = 4.0  # the pipeline's own default
    guidance_name: ClassVar[str] = "guidance_scale"
    fork_alpha: ClassVar[int | None] = 4  # the default in diffusers' script for this family, if not the rank
    kohya_prefixes: ClassVar[dict[str, str]] = {}
    left_out: ClassVar[dict[str, Any]] = {}  # safety checkers and watermarks would spoil the class images
    works_in_fp16: ClassVar[bool] = True
    _rank: ClassVar[int | None] = None  # the default in diffusers' script for this family, if not the flag's
    _more_targets: ClassVar[tuple[str, ...]] = ()  # the rest of the attention and feed-forward layers, for --preset
    _preset: ClassVar[dict[str, Any]] = {}  # where it departs from the other families
    _is_host_bound: ClassVar[bool] = False  # whether one picture leaves a GPU idle, so that a batch comes cheap
    _has_windows: ClassVar[bool] = False  # whether a long prompt is encoded in pieces
    _references: ClassVar[Literal["none", "optional", "required"]] = "none"  # pictures that it edits
    _draws_singly: ClassVar[bool] = False  # whether its pipeline refuses a batch
    _has_processor: ClassVar[bool] = False  # for pictures; transformers loads none without torchvision
    _text_input: ClassVar[str | None] = None  # the key of the denoiser's config for the width of the text
    _cells_per_input: ClassVar[int | None] = None  # latent pixels that the denoiser takes side by side

    def __init__(self, pipe: Any, args: Args, device: torch.device, dtype: torch.dtype) -> None:
        self.pipe, self.args, self.device, self.dtype = pipe, args, device, dtype
        self.denoiser = getattr(pipe, self.denoiser_name)
        self.scheduler = pipe.scheduler  # the model's own; sampling swaps others in
        models = [name for name, part in pipe.components.items() if isinstance(part, nn.Module)]
        self.encoder_names = [name for name in models if name.startswith("text_encoder")]
        self.vae_names = [name for name in models if name == "vae"]
        self.on_device: set[str] = set()
        self._weight_bytes = sum(weight.nbytes for name in models for weight in getattr(pipe, name).parameters())
        self._unloaded = {name for name in models if getattr(getattr(pipe, name), "_is_hollow", False)}
        self._swappers: dict[str, _Swapper] = {}
        self._is_sampling = False  # which switches --training_adapter off
        self._peaks: dict[str, dict[str, int]] = {}  # by phase and kind of memory, if the run is rehearsed
        for name in models:
            self._adopt(name)
        # In 8 bits, bitsandbytes loads straight onto the device, where its model would be in the others' way.
        self.place([name for name in models if getattr(getattr(pipe, name), "is_quantized", False)], False)
        # A pipeline would work where its first component is, which may be waiting in main memory.
        pipe.__class__ = type(type(pipe).__name__, (type(pipe),), {"_execution_device": device})

    def _adopt(self, name: str) -> None:
        """Freeze a component that has been loaded, and tune it."""
        part = getattr(self.pipe, name).requires_grad_(False)
        if self.args.tuned_layers:
            use_lean_layers(part)
        if name in self.vae_names:
            part.enable_slicing()
            part.decode = partial(self.decode_latents, part.decode)

    def _load(self, names: set[str]) -> None:
        """Load components that were left hollow in the hope that the disk cache would do their work."""
        others = {name: part for name, part in self.pipe.components.items() if name not in names}
        loaded = load_pipeline(self.args, type(self), self.dtype, others)
        self.pipe.register_modules(**{name: getattr(loaded, name) for name in names})
        self._unloaded -= names
        for name in names:
            self._adopt(name)
        _set_swapping(self)

    @classmethod
    def check_options(cls, args: Args) -> None:
        """Refuse what this family cannot do, before anything is loaded. `args` is as the user gave it."""
        if cls.pipeline not in dir(diffusers):
            problem = f"diffusers {diffusers.__version__} is too old for a {cls.pipeline}"
            raise UserError(f"{problem}. Run: pip install --upgrade diffusers")
        if cls._references == "none" and (editing := sorted(changed_flags(args) & _EDITING_FLAGS)):
            remedy = "Remove it, or train on FLUX.1 Kontext, FLUX.2 or Qwen-Image-Edit."
            raise UserError(f"--{editing[0]} is for editing, which a {cls.pipeline} cannot do. {remedy}")
        if cls._references == "required" and not _has_pairs(args):
            raise UserError(f"A {cls.pipeline} only edits. Give it pairs, by --reference_dir or --cond_image_column.")
        if cls._has_processor:
            require("torchvision", "torchvision", f"A {cls.pipeline}")
        for name in ("resolution", "validation_height", "validation_width"):
            if (getattr(args, name) or 0) % cls.multiple:
                raise UserError(f"--{name} must be a multiple of {cls.multiple} for a {cls.pipeline}. Round it.")
        if args.resolutions and any(side % cls.multiple for side in _resolutions(args)):
            raise UserError(f"--resolutions must be multiples of {cls.multiple} for a {cls.pipeline}. Round them.")
        if cls._has_windows and (args.tokenizer_max_length or 0) > 225:
            raise UserError(f"--tokenizer_max_length is over the limit of 225 for a {cls.pipeline}. Lower it.")
        if "sample_batch_size" in changed_flags(args) and args.sample_batch_size > 1 and cls._draws_singly:
            warn(f"--sample_batch_size has no effect on a {cls.pipeline}, which draws one picture at a time.")
        if args.train_text_encoder and not cls.clip_names:
            raise UserError(f"A {cls.pipeline} cannot load a text encoder's LoRA. Remove --train_text_encoder.")
        for name in ("mixed_precision", "prior_generation_precision"):
            if getattr(args, name) == "fp16" and not cls.works_in_fp16:
                warn(f"A {cls.pipeline} can give NaN in fp16. Use --{name} bf16.")
        if not args.training_adapter and (distilled := cls._distillation(args)):
            warn(f"This base is distilled, and trained bare it loses its few-step sampling. {distilled.remedy}.")
        if cls.fork_alpha not in (None, args.rank) and args.lora_alpha is None:
            case = "Only if this command was tuned for diffusers' script for this family"
            say(f"Note: alpha is the rank, as is usual. {case}, --lora_alpha {cls.fork_alpha} keeps its scale.")

    @classmethod
    def _distillation(cls, args: Args) -> _Distilled | None:
        """What is known of the base, if it is known to be distilled."""
        return None

    def check_base(self) -> None:
        """Refuse what only the loaded base can rule out."""
        args, encoder = self.args, self.pipe.text_encoder.config
        for name, part in self.pipe.components.items():
            part = getattr(part, "tokenizer", part)  # a processor holds one
            if name.startswith("tokenizer") and part is not None and len(part) <= len(part.all_special_tokens):
                remedy = "Restore its files in the base, or check --tokenizer_name."
                raise UserError(f"The {name} has no vocabulary. {remedy}")
        if self._cells_per_input:
            vae = self.pipe.vae.config
            _check_channels(
                self.denoiser.config.in_channels / self._cells_per_input, vae.get("z_dim") or vae.latent_channels
            )
        for key, width in self._text_widths().items():
            if (wanted := self.denoiser.config[key]) != width:
                problem = f"The {self.denoiser_name}'s {key} is {wanted}, but its text encoders give {width}"
                raise UserError(f"{problem}. Give a base whose parts belong together.")
        if args.clip_skip and args.clip_skip >= encoder.num_hidden_layers:
            raise UserError(f"--clip_skip must be below the encoder's {encoder.num_hidden_layers} layers. Lower it.")
        if "guidance_scale" in changed_flags(args) and not self.denoiser.config.get("guidance_embeds"):
            warn("--guidance_scale has no effect on a base without a guidance embedding.")

    def _text_widths(self) -> dict[str, int]:
        """What the encoders give, by the key of the denoiser's config that must equal it."""
        last = getattr(self.pipe, max(self.encoder_names)).config.get_text_config()
        return {self._text_input: last.hidden_size} if self._text_input else {}

    def encode_prompt(self, prompt: str) -> Tensors:
        """One prompt, as inference would encode it."""
        raise NotImplementedError

    def _text_for(self, prompt: str, reference: View | None) -> _Text:
        """All that the encoding of a prompt depends on."""
        return prompt

    def _encode(self, text: Any) -> Tensors:
        """Encode what `_text_for` has given."""
        return self.encode_prompt(text)

    def encode_with_trained_clip(self, prompts: list[str], frozen: Tensors) -> Tensors:
        """A batch of prompts, with gradients. `frozen` is their cached encoding, if some encoder does not train."""
        return self._join([self.encode_prompt(prompt) for prompt in prompts])

    def _join(self, texts: Sequence[Tensors]) -> Tensors:
        """Encoded prompts as a batch."""
        return stack_text(self._of_one_length(texts))

    def _of_one_length(self, texts: Sequence[Tensors]) -> Sequence[Tensors]:
        """Repeat prompts of fewer windows up to a common length, as ComfyUI does. Attention gives the same."""
        lengths = {text["prompt_embeds"].shape[1] for text in texts if text} if self._has_windows else set()
        if len(lengths) < 2:
            return texts
        tiled = (
            text["prompt_embeds"].repeat(1, math.lcm(*lengths) // text["prompt_embeds"].shape[1], 1) for text in texts
        )
        return [text | {"prompt_embeds": embeds} for text, embeds in zip(texts, tiled, strict=True)]

    def encode_image(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and deviation of the normalised latents, each (batch, channels, height, width)."""
        posterior, config = self.pipe.vae.encode(pixels).latent_dist, self.pipe.vae.config
        shift, scale = config.get("shift_factor") or 0.0, config.scaling_factor
        if config.get("latents_mean") and config.get("latents_std"):
            shift = posterior.mean.new_tensor(config.latents_mean).view(1, -1, 1, 1)
            scale = scale / posterior.mean.new_tensor(config.latents_std).view(1, -1, 1, 1)
        return (posterior.mean.float() - shift) * scale, posterior.std.float() * scale

    def predict(self, noisy: Tensor, time: Tensor, text: Tensors, views: Sequence[View]) -> Tensor:
        """The denoiser's output, shaped like `noisy`. Under flow matching, time is the share of noise."""
        raise NotImplementedError

    def _module(self) -> Any:
        """The pipeline's module, for its helper functions."""
        return importlib.import_module(getattr(diffusers, self.pipeline).__module__)

    def _mu(self, height: int, width: int) -> float:
        """The shift that the pipeline asks its scheduler for, at this size of the latents."""
        keys = ("base_image_seq_len", "max_image_seq_len", "base_shift", "max_shift")
        return self._module().calculate_shift(height * width // 4, *(self.scheduler.config[key] for key in keys))

    def sample_kwargs(self, text: Tensors, negative: Tensors, sample: Sample, numbers: range) -> dict[str, Any]:
        """The pipeline's arguments for a batch of pictures, other than size, steps and generators."""
        negatives = {f"negative_{name}": value for name, value in negative.items()}
        return {**text, **negatives, self.guidance_name: sample.guidance_scale}

    def _call_options(self, sample: Sample) -> dict[str, Any]:
        """What a user's own call needs, beside size, steps and guidance, to draw as the run does."""
        return {}

    @contextmanager
    def _editing(self, reference: Tensor, sample: Sample) -> Iterator[dict[str, Any]]:
        """Hand the pipeline a reference's latents, as training has them. It would resize it, and want the VAE."""
        with mock.patch.object(self.pipe, "_encode_vae_image", lambda **_: reference[:1]):
            yield {"image": Image.new("RGB", (64, 64))}  # a stand-in, of the least size that FLUX.2 takes

    def tokenize(self, prompts: list[str]) -> Any:
        """Padded token ids and their mask, on the device."""
        padding = {"padding": "max_length", "max_length": self.args.tokenizer_max_length, "truncation": True}
        return self.pipe.tokenizer(prompts, return_tensors="pt", **padding).to(self.device)

    def _window_count(self) -> int:
        """Into how many windows a prompt may run. Each is the tokenizer's length: 75 tokens between two marks."""
        length, window = self.args.tokenizer_max_length or 0, self.pipe.tokenizer.model_max_length
        return math.ceil(length / (window - 2)) if self._has_windows and length > window else 1

    def _windows(self, tokenizer: Any, prompt: str) -> Any:
        """A prompt's token ids and their mask, as (windows, length), with no more windows than it fills."""
        ids = tokenizer(prompt, add_special_tokens=False, verbose=False).input_ids
        room = tokenizer.model_max_length - 2
        starts = range(0, len(ids) or 1, room)[: self._window_count()]
        rows = [[tokenizer.bos_token_id, *ids[start : start + room], tokenizer.eos_token_id] for start in starts]
        return tokenizer.pad({"input_ids": rows}, padding="max_length", return_tensors="pt").to(self.device)

    def spare_tokens(self, prompt: str) -> int:
        """How many more tokens the prompt could have; negative if it is cut short."""
        tokenizer, windows = self.pipe.tokenizer, self._window_count()
        limit = self.args.tokenizer_max_length or tokenizer.model_max_length
        limit = windows * (tokenizer.model_max_length - 2) + 2 if windows > 1 else limit
        return limit - len(tokenizer(prompt, verbose=False).input_ids)

    def kohya_name(self, component: str, layer: str) -> str:
        """A layer's name in the file for ComfyUI and A1111."""
        return f"{self.kohya_prefixes[component]}_{layer.replace('.', '_')}"

    def kohya_header(self) -> dict[str, str]:
        """What tells A1111 which models the LoRA is for."""
        return {}

    def _live_encoders(self) -> list[str]:
        """The encoders that run at every step, since something in one of them trains. The CLIPs run together."""
        trained = {name for name in self.encoder_names if _has_trainable(getattr(self.pipe, name))}
        if not trained <= set(self.clip_names):
            return list(self.encoder_names)
        return list(self.clip_names) if trained or self.args.train_text_encoder else []

    def place(self, names: Iterable[str], on_device: bool) -> None:
        """Move components to the device, or their frozen tensors off it. Nothing is ever cast."""
        names = list(names)
        if on_device and (wanted := self._unloaded.intersection(names)):
            self._load(wanted)
        for name in names:
            (self.on_device.add if on_device else self.on_device.discard)(name)
            if name in self._swappers and not on_device:
                self._swappers[name].release()
            _move(getattr(self.pipe, name), self.device if on_device else "cpu", trained_too=on_device)

    def _drop(self, names: Sequence[str]) -> None:
        """Let go of components for good, wherever they are."""
        self.pipe.register_modules(**dict.fromkeys(names))
        self.on_device.difference_update(names)
        self._swappers = {name: swapper for name, swapper in self._swappers.items() if name not in names}
        release_memory()

    @contextmanager
    def _room_for(self, names: Iterable[str]) -> Iterator[None]:
        """Under --offload, keep the denoiser off the device while these components come and go."""
        is_in_the_way = self.args.offload and not self.on_device.issuperset(names)
        evicted = self.on_device & {self.denoiser_name} if is_in_the_way else set()
        self.place(evicted, False)
        yield
        self.place(evicted, True)

    @contextmanager
    def using(self, names: Iterable[str]) -> Iterator[None]:
        """Bring components to the device for a while."""
        guests = set(names) - self.on_device
        with self._room_for(guests):
            try:
                self.place(guests, True)
                yield
            finally:
                self.place(guests & self.on_device, False)  # unless they were dropped

    def decode_latents(self, decode: Callable[..., Any], latents: Tensor, **options: Any) -> Any:
        """Stands in for the VAE's `decode`, since pipelines neither fetch the VAE nor cast to its precision."""
        with self.using(["vae"]), torch.autocast(self.device.type, enabled=False):
            return decode(latents.to(self.device, self.pipe.vae.dtype), **options)


def stack_text(texts: Sequence[Tensors]) -> Tensors:
    """Join encoded prompts into a batch. Where lengths differ, the padding is zero and so is its mask."""
    rows = {name: [text[name][0] for text in texts] for name in texts[0]}
    return {name: nn.utils.rnn.pad_sequence(values, batch_first=True) for name, values in rows.items()}


def pack(latents: Tensor) -> Tensor:
    """(batch, channels, height, width) as a sequence of 2 x 2 patches."""
    return F.pixel_unshuffle(latents, 2).flatten(2).transpose(1, 2)


def unpack(patches: Tensor, like: Tensor) -> Tensor:
    """The inverse of `pack`."""
    return F.pixel_shuffle(patches.transpose(1, 2).unflatten(2, (like.shape[2] // 2, -1)), 2)


def _with_reference(noisy: Tensor, text: Tensors, tokenize: Callable[[Tensor], Tensor]) -> tuple[Tensor, int]:
    """The picture's tokens, then those of its reference, which is as large and has no noise; and how many pictures."""
    if "reference" not in text:
        return tokenize(noisy), 1
    return torch.cat([tokenize(noisy), tokenize(text["reference"].to(noisy.dtype))], dim=1), 2


class StableDiffusion(Family):
    """Stable Diffusion 1 and 2."""

    pipeline = "StableDiffusionPipeline"
    flow_matching = False
    denoiser_name = "unet"
    multiple = 8
    guidance = 7.5
    fork_alpha = None
    clip_names = ("text_encoder",)
    flags = DDPM_FLAGS | CFG_FLAGS | SD_FLAGS | {"tokenizer_max_length", "text_encoder_use_attention_mask"}
    defaults = {"validation_sampler": "dpmpp_2m", "output_kohya_format": True}
    adamw = {"lr": 5e-4, "weight_decay": 1e-2}
    adamw_for_text = {}
    kohya_prefixes = {"unet": "lora_unet", "text_encoder": "lora_te"}
    left_out = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
    _more_targets = _FEED_FORWARD
    _is_host_bound = True
    _has_windows = True
    _text_input = "cross_attention_dim"
    _cells_per_input = 1

    def encode_prompt(self, prompt: str) -> Tensors:
        return self.encode_with_trained_clip([prompt], {})

    def encode_with_trained_clip(self, prompts: list[str], frozen: Tensors) -> Tensors:
        if self._window_count() == 1:
            return {"prompt_embeds": self._states(self.tokenize(prompts))}
        windows = [self._states(self._windows(self.pipe.tokenizer, prompt)) for prompt in prompts]
        return self._join([{"prompt_embeds": states.flatten(0, 1)[None]} for states in windows])

    def _states(self, tokens: Any) -> Tensor:
        """Not the pipeline's `encode_prompt`, which has no length or mask option and fails on clip_skip."""
        args, encoder = self.args, self.pipe.text_encoder
        masked = args.text_encoder_use_attention_mask or getattr(encoder.config, "use_attention_mask", False)
        output = encoder(tokens.input_ids, tokens.attention_mask if masked else None, output_hidden_states=True)
        if args.clip_skip:
            return encoder.final_layer_norm(output.hidden_states[-1 - args.clip_skip])
        return output.last_hidden_state

    def predict(self, noisy: Tensor, time: Tensor, text: Tensors, views: Sequence[View]) -> Tensor:
        return self.denoiser(noisy, time, text["prompt_embeds"]).sample

    def kohya_header(self) -> dict[str, str]:
        version = 2 if self.denoiser.config.cross_attention_dim == 1024 else 1
        velocity = self.scheduler.config.get("prediction_type") == "v_prediction"
        architecture = "v1" if version == 1 else "v2-768-v" if velocity else "v2-512"
        return {
            "ss_v2": str(version == 2),
            "ss_base_model_version": f"sd_v{version}{'_v' if velocity else ''}",
            "ss_clip_skip": str((self.args.clip_skip or 0) + 1),
            "modelspec.architecture": f"stable-diffusion-{architecture}/lora",
        }


class DeepFloydIF(Family):
    """DeepFloyd IF stage I, which works on pixels."""

    pipeline = "IFPipeline"
    flow_matching = False
    denoiser_name = "unet"
    multiple = 8
    guidance = 7.0
    fork_alpha = None
    targets = (*QKVO, "add_k_proj", "add_v_proj")
    flags = DDPM_FLAGS | CFG_FLAGS | {"tokenizer_max_length", "text_encoder_use_attention_mask"}
    defaults = {"tokenizer_max_length": 77}
    adamw = StableDiffusion.adamw
    left_out = StableDiffusion.left_out | {"watermarker": None}
    _is_host_bound = True
    _text_input = "encoder_hid_dim"

    def encode_prompt(self, prompt: str) -> Tensors:
        can_clean = diffusers.utils.is_bs4_available() and diffusers.utils.is_ftfy_available()
        tokens = self.tokenize(self.pipe._text_preprocessing(prompt, clean_caption=can_clean))  # as `__call__` does
        return {"prompt_embeds": self.pipe.text_encoder(tokens.input_ids, attention_mask=tokens.attention_mask)[0]}

    def encode_image(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        return pixels, torch.zeros_like(pixels)

    def predict(self, noisy: Tensor, time: Tensor, text: Tensors, views: Sequence[View]) -> Tensor:
        return self.denoiser(noisy, time, text["prompt_embeds"]).sample[:, :3]  # the rest is the variance


class DeepFloydIFStage2(DeepFloydIF):
    """DeepFloyd IF stage II, which enlarges a picture. In training, that picture is the noisy input itself."""

    pipeline = "IFSuperResolutionPipeline"
    guidance = 4.0
    flags = DeepFloydIF.flags | {"class_labels_conditioning", "validation_images"}

    @classmethod
    def check_options(cls, args: Args) -> None:
        super().check_options(args)
        if (args.validation_prompt or args.final_validation_prompt) and not args.validation_images:
            raise UserError("IF stage II samples by enlarging pictures. Give some with --validation_images.")
        if missing_class_images(args):
            raise UserError("IF stage II cannot draw class images. Fill --class_data_dir up to --num_class_images.")
        measure([Photo(path) for path in args.validation_images or []])

    def predict(self, noisy: Tensor, time: Tensor, text: Tensors, views: Sequence[View]) -> Tensor:
        return self.denoiser(noisy.repeat(1, 2, 1, 1), time, text["prompt_embeds"], class_labels=time).sample[:, :3]

    def sample_kwargs(self, text: Tensors, negative: Tensors, sample: Sample, numbers: range) -> dict[str, Any]:
        paths = self.args.validation_images
        images = [load_image(Photo(paths[number % len(paths)]), sample.width) for number in numbers]
        images = [image.resize(images[0].size) for image in images]
        return super().sample_kwargs(text, negative, sample, numbers) | {"image": images}


class StableDiffusionXL(Family):
    """SDXL, which is also told each photo's size and where it was cropped."""

    pipeline = "StableDiffusionXLPipeline"
    flow_matching = False
    denoiser_name = "unet"
    multiple = 8
    guidance = 5.0
    fork_alpha = None
    clip_names = ("text_encoder", "text_encoder_2")
    flags = DDPM_FLAGS | CFG_FLAGS | SD_FLAGS | {"tokenizer_max_length"}
    defaults = StableDiffusion.defaults | {"resolution": 1024}
    kohya_prefixes = {"unet": "lora_unet", "text_encoder": "lora_te1", "text_encoder_2": "lora_te2"}
    left_out = {"add_watermarker": False}
    _more_targets = _FEED_FORWARD
    _is_host_bound = True
    _has_windows = True
    _cells_per_input = 1
    original_names: ClassVar[dict[str, str]] = {
        "conv_in": "input_blocks.0.0",
        "conv_out": "out.2",
        "time_embedding.linear_1": "time_embed.0",
        "time_embedding.linear_2": "time_embed.2",
        "add_embedding.linear_1": "label_emb.0.0",
        "add_embedding.linear_2": "label_emb.0.2",
        "conv1": "in_layers.2",
        "conv2": "out_layers.3",
        "time_emb_proj": "emb_layers.1",
        "conv_shortcut": "skip_connection",
    }

    def check_base(self) -> None:
        super().check_base()
        if (self.args.tokenizer_max_length or math.inf) < (window := self.pipe.tokenizer.model_max_length - 2):
            warn(f"--tokenizer_max_length has no effect on SDXL below one window of {window} tokens.")

    def _text_widths(self) -> dict[str, int]:
        first, second = self.pipe.text_encoder.config, self.pipe.text_encoder_2.config
        sizes = 6 * self.denoiser.config.addition_time_embed_dim  # the numbers of `predict`, embedded
        return {
            "cross_attention_dim": first.hidden_size + second.hidden_size,
            "projection_class_embeddings_input_dim": second.projection_dim + sizes,
        }

    def encode_prompt(self, prompt: str) -> Tensors:
        pipe, states = self.pipe, []
        for tokenizer, encoder in ((pipe.tokenizer, pipe.text_encoder), (pipe.tokenizer_2, pipe.text_encoder_2)):
            output = encoder(self._windows(tokenizer, prompt).input_ids, output_hidden_states=True)
            states.append(output.hidden_states[-2 - (self.args.clip_skip or 0)].flatten(0, 1))
        pooled = output.text_embeds[:1]  # the second encoder's, of the first window
        return {"prompt_embeds": torch.cat(states, dim=1)[None], "pooled_prompt_embeds": pooled}

    def spare_tokens(self, prompt: str) -> int:
        room = self._window_count() * (self.pipe.tokenizer.model_max_length - 2)
        return room - len(self.pipe.tokenizer(prompt, add_special_tokens=False, verbose=False).input_ids)

    def predict(self, noisy: Tensor, time: Tensor, text: Tensors, views: Sequence[View]) -> Tensor:
        sizes = torch.tensor([(*view.photo.size, view.top, view.left, *view.size) for view in views]).float()
        added = {"text_embeds": text["pooled_prompt_embeds"], "time_ids": sizes.to(self.device, non_blocking=True)}
        return self.denoiser(noisy, time, text["prompt_embeds"], added_cond_kwargs=added).sample

    def sample_kwargs(self, text: Tensors, negative: Tensors, sample: Sample, numbers: range) -> dict[str, Any]:
        if not sample.negative_prompt and self.pipe.config.force_zeros_for_empty_prompt:
            negative = {name: torch.zeros_like(value) for name, value in negative.items()}
        return super().sample_kwargs(text, negative, sample, numbers) | {"callback_on_step_end": self._match_vae}

    @staticmethod
    def _match_vae(pipe: Any, step: int, time: Tensor, tensors: Tensors) -> Tensors:
        """Give the finished latents the VAE's precision. On MPS the pipeline would round the VAE to theirs."""
        return {"latents": tensors["latents"].to(pipe.vae.dtype)} if step == pipe.num_timesteps - 1 else tensors

    def kohya_name(self, component: str, layer: str) -> str:
        """For SDXL, sd-scripts knows the layers only by their names in the original UNet."""
        stride = self.denoiser.config.layers_per_block + 1
        if match := re.fullmatch(r"(down|mid|up)_blocks?\.?(\d*)\.(\w+)\.(\d+)\.(.+)", layer):
            side, level = match[1], int(match[2] or 0)
            kind, index = match[3], int(match[4])
            rest = self.original_names.get(match[5], match[5])
            slot = 1 if kind == "attentions" else 0  # its place in the original's block, which a resnet opens
            if kind == "downsamplers":
                layer = f"input_blocks.{(level + 1) * stride}.0.op"
            elif kind == "upsamplers":
                slot = 2 if hasattr(self.denoiser.up_blocks[level], "attentions") else 1
                layer = f"output_blocks.{(level + 1) * stride - 1}.{slot}.conv"
            elif side == "down":
                layer = f"input_blocks.{level * stride + index + 1}.{slot}.{rest}"
            elif side == "up":
                layer = f"output_blocks.{level * stride + index}.{slot}.{rest}"
            else:
                layer = f"middle_block.{slot or 2 * index}.{rest}"
        return super().kohya_name(component, self.original_names.get(layer, layer))

    def kohya_header(self) -> dict[str, str]:
        return {
            "ss_v2": "False",
            "ss_base_model_version": "sdxl_base_v1-0",
            "modelspec.architecture": "stable-diffusion-xl-v1-base/lora",
        }


class StableDiffusion3(Family):
    """Stable Diffusion 3 and 3.5."""

    pipeline = "StableDiffusion3Pipeline"
    guidance = 7.0
    fork_alpha = None
    clip_names = ("text_encoder", "text_encoder_2")
    targets = JOINT_ATTENTION
    flags = Family.flags | {"clip_skip"}
    defaults = {"weighting_scheme": "logit_normal", "precondition_outputs": True, "max_sequence_length": 256}
    _more_targets = (*(f"attn2.{name}" for name in QKVO), *_FEED_FORWARD)
    _text_input = "joint_attention_dim"
    _cells_per_input = 1

    def _text_widths(self) -> dict[str, int]:
        pooled = sum(getattr(self.pipe, name).config.projection_dim for name in self.clip_names)
        return {"pooled_projection_dim": pooled} | (super()._text_widths() if self.pipe.text_encoder_3 else {})

    def check_base(self) -> None:
        super().check_base()
        config = self.denoiser.config
        longest = config.pos_embed_max_size * config.patch_size * self.pipe.vae_scale_factor
        if max(map(max, make_buckets(self.args, self.multiple))) > longest:
            raise UserError(f"This base takes no side over {longest} px. Lower --resolution or the buckets.")

    def encode_prompt(self, prompt: str) -> Tensors:
        options = {"clip_skip": self.args.clip_skip, "max_sequence_length": self.args.max_sequence_length}
        embeds, _, pooled, _ = self.pipe.encode_prompt(
            prompt, None, None, device=self.device, do_classifier_free_guidance=False, **options
        )
        return {"prompt_embeds": embeds, "pooled_prompt_embeds": pooled}

    def encode_with_trained_clip(self, prompts: list[str], frozen: Tensors) -> Tensors:
        encode = partial(self.pipe._get_clip_prompt_embeds, prompts, device=self.device, clip_skip=self.args.clip_skip)
        states, pooled = zip(encode(clip_model_index=0), encode(clip_model_index=1), strict=True)
        clip = torch.cat(states, dim=2)
        if frozen:
            t5 = frozen["prompt_embeds"][:, clip.shape[1] :]
        else:  # a pipeline without T5 puts zeros in its place
            t5 = clip.new_zeros(len(prompts), self.args.max_sequence_length, self.denoiser.config.joint_attention_dim)
        embeds = torch.cat([F.pad(clip, (0, t5.shape[2] - clip.shape[2])), t5], dim=1)
        return {"prompt_embeds": embeds, "pooled_prompt_embeds": torch.cat(pooled, dim=1)}

    def predict(self, noisy: Tensor, time: Tensor, text: Tensors, views: Sequence[View]) -> Tensor:
        return self.denoiser(noisy, text["prompt_embeds"], text["pooled_prompt_embeds"], 1000 * time).sample

    def spare_tokens(self, prompt: str) -> int:
        if self.pipe.tokenizer_3 is None:
            return super().spare_tokens(prompt)
        return self.args.max_sequence_length - len(self.pipe.tokenizer_3(prompt, verbose=False).input_ids)


class Flux(Family):
    """FLUX.1."""

    pipeline = "FluxPipeline"
    guidance = 3.5
    clip_names = ("text_encoder",)
    targets: ClassVar[tuple[str, ...]] = (*JOINT_ATTENTION, *_JOINT_FEED_FORWARD)
    flags = FLOW_FLAGS | {"guidance_scale"}
    _more_targets: ClassVar[tuple[str, ...]] = ("proj_mlp", "proj_out")
    _text_input = "joint_attention_dim"
    _cells_per_input = 4

    @classmethod
    def _distillation(cls, args: Args) -> _Distilled | None:
        if re.search(r"(?i)flux[^/\\]*schnell", args.pretrained_model_name_or_path):
            return _Distilled("Add --training_adapter ostris/FLUX.1-schnell-training-adapter", steps=4, guidance=0.0)
        return None

    def _text_widths(self) -> dict[str, int]:
        return super()._text_widths() | {"pooled_projection_dim": self.pipe.text_encoder.config.hidden_size}

    def encode_prompt(self, prompt: str) -> Tensors:
        length = self.args.max_sequence_length
        embeds, pooled, _ = self.pipe.encode_prompt(prompt, device=self.device, max_sequence_length=length)
        return {"prompt_embeds": embeds, "pooled_prompt_embeds": pooled}

    def encode_with_trained_clip(self, prompts: list[str], frozen: Tensors) -> Tensors:
        return frozen | {"pooled_prompt_embeds": self.pipe._get_clip_prompt_embeds(prompts, device=self.device)}

    def predict(self, noisy: Tensor, time: Tensor, text: Tensors, views: Sequence[View]) -> Tensor:
        rows, columns = noisy.shape[2] // 2, noisy.shape[3] // 2
        tokens, pictures = _with_reference(noisy, text, pack)
        patches = self.denoiser(
            hidden_states=tokens,
            timestep=time,
            guidance=torch.full_like(time, self.args.guidance_scale) if self.denoiser.config.guidance_embeds else None,
            encoder_hidden_states=text["prompt_embeds"],
            pooled_projections=text["pooled_prompt_embeds"],
            txt_ids=time.new_zeros(text["prompt_embeds"].shape[1], 3),
            img_ids=grid_ids(pictures, rows, columns, device=self.device),
        ).sample
        return unpack(patches[:, : rows * columns], noisy)

    def spare_tokens(self, prompt: str) -> int:
        return self.args.max_sequence_length - len(self.pipe.tokenizer_2(prompt, verbose=False).input_ids)


class FluxKontext(Flux):
    """FLUX.1 Kontext, which is FLUX.1 that has learnt to edit."""

    pipeline = "FluxKontextPipeline"
    targets = (*Flux.targets, "proj_mlp")
    flags = Flux.flags | {"vae_encode_mode"}
    _more_targets = ("proj_out",)
    _references = "optional"

    def encode_image(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        mean, std = super().encode_image(pixels)
        return mean, std if self.args.vae_encode_mode == "sample" else torch.zeros_like(std)

    def _call_options(self, sample: Sample) -> dict[str, Any]:
        return {"max_area": sample.height * sample.width, "_auto_resize": False}  # or it works at 1024 px

    def sample_kwargs(self, text: Tensors, negative: Tensors, sample: Sample, numbers: range) -> dict[str, Any]:
        return super().sample_kwargs(text, negative, sample, numbers) | self._call_options(sample)


class Chroma(Family):
    """Chroma: FLUX.1 with T5 alone, true guidance, and a mask over the text."""

    pipeline = "ChromaPipeline"
    guidance = 5.0
    fork_alpha = None
    targets = (*Flux.targets, "proj_mlp")
    _more_targets = ("proj_out",)
    _preset = {"timestep_shift": 1.0}
    _text_input = "joint_attention_dim"
    _cells_per_input = 4

    def encode_prompt(self, prompt: str) -> Tensors:
        options = {"do_classifier_free_guidance": False, "max_sequence_length": self.args.max_sequence_length}
        embeds, _, mask, *_ = self.pipe.encode_prompt(prompt, device=self.device, **options)
        return {"prompt_embeds": embeds, "prompt_attention_mask": mask}

    def predict(self, noisy: Tensor, time: Tensor, text: Tensors, views: Sequence[View]) -> Tensor:
        rows, columns = noisy.shape[2] // 2, noisy.shape[3] // 2
        # A float, as in the pipeline, so attention adds it: the padding is weighed down, and not hidden.
        mask = F.pad(text["prompt_attention_mask"], (0, rows * columns), value=1)
        recompute = self.denoiser._gradient_checkpointing_func

        def with_mask(block: nn.Module, *inputs: Any) -> Any:  # diffusers drops it for a recomputed single block
            return recompute(block, *inputs, mask) if len(inputs) == 3 else recompute(block, *inputs)

        with mock.patch.object(self.denoiser, "_gradient_checkpointing_func", with_mask):
            patches = self.denoiser(
                hidden_states=pack(noisy),
                timestep=time,
                encoder_hidden_states=text["prompt_embeds"],
                attention_mask=mask,
                txt_ids=time.new_zeros(text["prompt_embeds"].shape[1], 3),
                img_ids=grid_ids(1, rows, columns, device=self.device),
            ).sample
        return unpack(patches, noisy)

    def spare_tokens(self, prompt: str) -> int:
        return self.args.max_sequence_length - len(self.pipe.tokenizer(prompt, verbose=False).input_ids)


def grid_ids(*sides: int, device: torch.device) -> Tensor:
    """The coordinates of each cell of a grid, as (cells, axes), for rotary embeddings."""
    return torch.cartesian_prod(*(torch.arange(side, device=device) for side in sides))


def chat_tokens(tokenizer: Any, prompt: str, thinking: bool) -> int:
    """The length of a prompt once it is wrapped as a chat message."""
    chat = [{"role": "user", "content": prompt}]
    wrapped = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True, enable_thinking=thinking)
    return len(tokenizer(wrapped, verbose=False).input_ids)


class ZImage(Family):
    """Z-Image, which takes lists of unpadded tensors and runs time and its output the other way round."""

    pipeline = "ZImagePipeline"
    blocks = "layers"
    guidance = 5.0
    works_in_fp16 = False
    _more_targets = ("w1", "w2", "w3")
    _preset = {"timestep_shift": 2.0}
    _text_input = "cap_feat_dim"
    _cells_per_input = 1

    @classmethod
    def _distillation(cls, args: Args) -> _Distilled | None:
        if re.search(r"(?i)z.?image.?turbo", args.pretrained_model_name_or_path):
            adapter = "ostris/zimage_turbo_training_adapter zimage_turbo_training_adapter_v2.safetensors"
            return _Distilled(f"Add --training_adapter {adapter}", steps=9, guidance=0.0)
        return None

    def encode_prompt(self, prompt: str) -> Tensors:
        length = self.args.max_sequence_length
        (embeds,), _ = self.pipe.encode_prompt(prompt, self.device, False, max_sequence_length=length)
        return {"prompt_embeds": embeds[None], "lengths": torch.tensor([[len(embeds)]])}

    def encode_image(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        mean, _ = super().encode_image(pixels)
        return mean, torch.zeros_like(mean)

    def predict(self, noisy: Tensor, time: Tensor, text: Tensors, views: Sequence[View]) -> Tensor:
        prompts = [text["prompt_embeds"][row, :length] for row, (length,) in enumerate(text["lengths"].tolist())]
        frames = self.denoiser(list(noisy.unsqueeze(2)), 1 - time, prompts, return_dict=False)[0]
        return -torch.stack(frames).squeeze(2)

    def sample_kwargs(self, text: Tensors, negative: Tensors, sample: Sample, numbers: range) -> dict[str, Any]:
        return {
            "prompt_embeds": list(text["prompt_embeds"]),
            "negative_prompt_embeds": list(negative["prompt_embeds"]),
            "guidance_scale": sample.guidance_scale,
        }

    def spare_tokens(self, prompt: str) -> int:
        return self.args.max_sequence_length - chat_tokens(self.pipe.tokenizer, prompt, thinking=True)


class QwenImage(Family):
    """Qwen-Image, whose VAE is one for video and whose prompts vary in length."""

    pipeline = "QwenImagePipeline"
    guidance_name = "true_cfg_scale"
    works_in_fp16 = False  # its activations outgrow fp16 (ComfyUI's issue 10751); what derives from it is untried
    _more_targets: ClassVar[tuple[str, ...]] = (*_TEXT_STREAM, *_FEED_FORWARD)
    _text_input = "joint_attention_dim"
    _cells_per_input = 4

    def encode_prompt(self, prompt: str) -> Tensors:
        embeds, _ = self.pipe.encode_prompt(prompt, self.device, max_sequence_length=self.args.max_sequence_length)
        return {"prompt_embeds": embeds, "prompt_embeds_mask": torch.ones_like(embeds[..., 0], dtype=torch.long)}

    def _join(self, texts: Sequence[Tensors]) -> Tensors:
        text = super()._join(texts)
        if text and len({each["prompt_embeds"].shape[1] for each in texts}) == 1:
            text.pop("prompt_embeds_mask", None)  # even a mask of all ones keeps attention off its fastest kernel
        return text

    def encode_image(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        posterior, config = self.pipe.vae.encode(pixels.unsqueeze(2)).latent_dist, self.pipe.vae.config
        shift, spread = torch.tensor([config.latents_mean, config.latents_std], device=self.device)[..., None, None]
        return (posterior.mean.squeeze(2) - shift) / spread, posterior.std.squeeze(2) / spread

    def predict(self, noisy: Tensor, time: Tensor, text: Tensors, views: Sequence[View]) -> Tensor:
        rows, columns = noisy.shape[2] // 2, noisy.shape[3] // 2
        tokens, pictures = _with_reference(noisy, text, pack)
        patches = self.denoiser(
            hidden_states=tokens,
            timestep=time,
            encoder_hidden_states=text["prompt_embeds"],
            encoder_hidden_states_mask=text.get("prompt_embeds_mask"),
            img_shapes=[[(1, rows, columns)] * pictures] * len(noisy),
        ).sample
        return unpack(patches[:, : rows * columns], noisy)

    def _call_options(self, sample: Sample) -> dict[str, Any]:
        return {"negative_prompt": sample.negative_prompt}  # without one it draws unguided

    def sample_kwargs(self, text: Tensors, negative: Tensors, sample: Sample, numbers: range) -> dict[str, Any]:
        length = {"max_sequence_length": self.args.max_sequence_length}
        return super().sample_kwargs(text, negative, sample, numbers) | length

    def spare_tokens(self, prompt: str) -> int:
        tokens = self.pipe.tokenizer(self.pipe.prompt_template_encode.format(prompt), verbose=False).input_ids
        return self.args.max_sequence_length + self.pipe.prompt_template_encode_start_idx - len(tokens)


class QwenImageEdit(QwenImage):
    """Qwen-Image-Edit, whose text encoder looks at the reference too."""

    pipeline = "QwenImageEditPipeline"
    flags = QwenImage.flags - {"max_sequence_length"}  # its pipeline cuts no prompt
    defaults = {"resolution": 1024}
    fork_alpha = None
    _preset = {"resolutions": ["1024"]}
    _references = "required"
    _has_processor = True
    _area_seen: ClassVar[int] = 1024**2  # of the reference, by the encoder

    def check_base(self) -> None:
        super().check_base()
        if self.args.resolution != 1024:
            warn("This model's pipeline enlarges a reference to about 1024 px, so draw with the LoRA at that size.")

    def _text_for(self, prompt: str, reference: View | None) -> _Text:
        return _Instruction(reference, prompt) if reference else prompt

    def _encode(self, text: _Instruction) -> Tensors:
        pixels, _ = text.reference.load(self.args.image_interpolation_mode)
        picture = Image.fromarray(((pixels + 1) * 127.5).round().byte().permute(1, 2, 0).numpy())
        return self.encode_prompt(text.prompt, picture)

    def encode_prompt(self, prompt: str, reference: Image.Image | None = None) -> Tensors:
        if reference:
            ratio = reference.width / reference.height
            width, height, *_ = self._module().calculate_dimensions(self._area_seen, ratio)
            reference = self.pipe.image_processor.resize(reference, height, width)
        embeds, _ = self.pipe.encode_prompt(prompt, image=reference, device=self.device)
        return {"prompt_embeds": embeds, "prompt_embeds_mask": torch.ones_like(embeds[..., 0], dtype=torch.long)}

    def _call_options(self, sample: Sample) -> dict[str, Any]:
        return super()._call_options(sample) | {"height": None, "width": None}  # the size that it gives the reference

    @contextmanager
    def _editing(self, reference: Tensor, sample: Sample) -> Iterator[dict[str, Any]]:
        size = sample.width, sample.height, *self._module().calculate_dimensions(1, 1)[2:]  # Edit's has a third value
        with (
            mock.patch.object(self._module(), "calculate_dimensions", lambda *_: size),
            super()._editing(reference.unsqueeze(2), sample) as settings,
        ):
            yield settings

    def spare_tokens(self, prompt: str) -> int:
        return self.pipe.tokenizer.model_max_length - len(self.pipe.tokenizer(prompt, verbose=False).input_ids)


class QwenImageEditPlus(QwenImageEdit):
    """Qwen-Image-Edit from 2509 on."""

    pipeline = "QwenImageEditPlusPipeline"
    _area_seen = 384**2
    _draws_singly = True


class Krea2(QwenImage):
    """Krea 2, which has Qwen-Image's latents and reads twelve layers of its encoder. Its guidance counts from 0."""

    pipeline = "Krea2Pipeline"
    guidance = 4.5
    guidance_name = "guidance_scale"
    fork_alpha = _rank = 32
    adamw = Family.adamw | {"lr": 3e-4}
    _outside_blocks = ("img_in", "projector", "linear_1", "linear_2", "time_mod_proj", "final_layer.linear")
    targets = (*QKVO, "to_gate", "ff.up", "ff.down", *_outside_blocks)
    _more_targets = ("ff.gate",)
    _text_input = "text_hidden_dim"

    @classmethod
    def _distillation(cls, args: Args) -> _Distilled | None:
        remedy = "Train on Krea 2 Raw, whose LoRAs load here, or add --training_adapter "
        remedy += "ostris/krea2_turbo_training_adapter and the name of its file"
        return _Distilled(remedy, steps=8, guidance=0.0) if _index(args).get("is_distilled") else None

    def encode_prompt(self, prompt: str) -> Tensors:
        embeds, mask = self.pipe.encode_prompt(prompt, self.device, max_sequence_length=self.args.max_sequence_length)
        # Text has no positions here, so the padding, which lies in the middle, can go. It is most of the 512 tokens.
        return {"prompt_embeds": embeds[:, mask[0]], "prompt_embeds_mask": mask[:, mask[0]]}

    def predict(self, noisy: Tensor, time: Tensor, text: Tensors, views: Sequence[View]) -> Tensor:
        ids = grid_ids(1, noisy.shape[2] // 2, noisy.shape[3] // 2, device=self.device)
        patches = self.denoiser(
            hidden_states=pack(noisy),
            timestep=time,
            encoder_hidden_states=text["prompt_embeds"],
            encoder_attention_mask=text.get("prompt_embeds_mask"),
            position_ids=F.pad(ids, (0, 0, text["prompt_embeds"].shape[1], 0)),  # a row of zeros for each word
        ).sample
        return unpack(patches, noisy)

    def _of_one_length(self, texts: Sequence[Tensors]) -> Sequence[Tensors]:
        """Padded alike, since the pipeline gives the negative prompt the other's table of positions."""
        batch = stack_text(texts)
        return [{name: value[row, None] for name, value in batch.items()} for row in range(len(texts))]

    def _mu(self, height: int, width: int) -> float:
        return 1.15 if self.pipe.config.is_distilled else super()._mu(height, width)

    def spare_tokens(self, prompt: str) -> int:
        pipe = self.pipe
        added = pipe.prompt_template_encode_start_idx - pipe.prompt_template_encode_num_suffix_tokens
        tokens = pipe.tokenizer(pipe.prompt_template_encode_prefix + prompt, verbose=False).input_ids
        return self.args.max_sequence_length + added - len(tokens)


class Flux2Klein(Family):
    """FLUX.2 klein, whose latents are normalised after they are cut into patches."""

    pipeline = "Flux2KleinPipeline"
    targets = (*QKVO, "to_qkv_mlp_proj", "attn.to_out")
    flags = Family.flags | {"guidance_scale", "text_encoder_out_layers"}
    defaults = {"text_encoder_out_layers": [9, 18, 27]}
    _more_targets = (*_TEXT_STREAM, "linear_in", "linear_out")
    _preset = {"timestep_shift": 2.3}
    _references = "optional"
    _text_input = "joint_attention_dim"
    _cells_per_input = 4

    @classmethod
    def _distillation(cls, args: Args) -> _Distilled | None:
        remedy = "Train on the klein of its size that has 'base' in its name, whose LoRAs load here too"
        return _Distilled(remedy, steps=4, guidance=1.0) if _index(args).get("is_distilled") else None

    def _text_widths(self) -> dict[str, int]:
        return {key: width * len(self.args.text_encoder_out_layers) for key, width in super()._text_widths().items()}

    def check_base(self) -> None:
        super().check_base()
        depth = self.pipe.text_encoder.config.get_text_config().num_hidden_layers
        if max(self.args.text_encoder_out_layers) > depth:
            raise UserError(f"--text_encoder_out_layers goes past this encoder's {depth} layers. Choose lower ones.")
        if self.pipe.config.get("is_distilled"):
            warn("A distilled base samples without guidance: guidance scales and negative prompts have no effect.")

    def encode_prompt(self, prompt: str) -> Tensors:
        length, layers = self.args.max_sequence_length, self.args.text_encoder_out_layers
        embeds, _ = self.pipe.encode_prompt(
            prompt, self.device, max_sequence_length=length, text_encoder_out_layers=layers
        )
        return {"prompt_embeds": embeds}

    def encode_image(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        vae = self.pipe.vae
        patches = F.pixel_unshuffle(vae.encode(pixels).latent_dist.mean.float(), 2)
        mean = F.batch_norm(
            patches, vae.bn.running_mean.float(), vae.bn.running_var.float(), eps=vae.config.batch_norm_eps
        )
        return mean, torch.zeros_like(mean)

    def predict(self, noisy: Tensor, time: Tensor, text: Tensors, views: Sequence[View]) -> Tensor:
        rows, columns = noisy.shape[2:]
        tokens, pictures = _with_reference(noisy, text, lambda latents: latents.flatten(2).transpose(1, 2))
        ids = grid_ids(pictures, rows, columns, 1, device=self.device)
        ids[:, 0] *= 10  # the reference's mark
        tokens = self.denoiser(
            hidden_states=tokens,
            timestep=time,
            guidance=torch.full_like(time, self.args.guidance_scale) if self.denoiser.config.guidance_embeds else None,
            encoder_hidden_states=text["prompt_embeds"],
            txt_ids=grid_ids(1, 1, 1, text["prompt_embeds"].shape[1], device=self.device),
            img_ids=ids,
        ).sample
        return tokens[:, : rows * columns].transpose(1, 2).reshape(noisy.shape)

    def _mu(self, height: int, width: int) -> float:
        return self._module().compute_empirical_mu(height * width, 50)  # at its default number of steps

    def spare_tokens(self, prompt: str) -> int:
        return self.args.max_sequence_length - chat_tokens(self.pipe.tokenizer, prompt, thinking=False)


class Flux2(Flux2Klein):
    """FLUX.2 dev: klein with Mistral for an encoder, and embedded guidance in place of a negative prompt."""

    pipeline = "Flux2Pipeline"
    flags = Flux2Klein.flags - CFG_FLAGS
    defaults = {"text_encoder_out_layers": [10, 20, 30]}
    _has_processor = True

    def sample_kwargs(self, text: Tensors, negative: Tensors, sample: Sample, numbers: range) -> dict[str, Any]:
        return super().sample_kwargs(text, {}, sample, numbers)

    def spare_tokens(self, prompt: str) -> int:
        chats = self._module().format_input([prompt])
        return self.args.max_sequence_length - len(self.pipe.tokenizer.apply_chat_template(chats, tokenize=True)[0])


FAMILIES: list[type[Family]] = [
    StableDiffusion,
    DeepFloydIF,
    DeepFloydIFStage2,
    StableDiffusionXL,
    StableDiffusion3,
    Flux,
    ZImage,
    QwenImage,
    Flux2Klein,
    Flux2,
    Chroma,
    Krea2,
    FluxKontext,
    QwenImageEdit,
    QwenImageEditPlus,
]


# =====================================================================================================================
# Loading a base
# =====================================================================================================================

_BASE = "--pretrained_model_name_or_path"
_DENOISER = "model.diffusion_model."  # how its tensors' names begin in a file that holds other parts too
_OTHER_PARTS = {
    "vae": ("first_stage_model.",),
    "text_encoder": ("cond_stage_model.", "conditioner.embedders.0."),
    "text_encoder_2": ("conditioner.embedders.1.",),
}
_UNQUANTIZED = "Give the model's bf16 or fp16 file, with --quantize if memory is short"
_MISREAD_FILES = {  # a tensor's name that gives away a kind of file, and what to say of that
    r"(scaled_fp8|\.scale_weight|\.weight_scale|\.comfy_quant)$": f"is scaled FP8, or quantized alike. {_UNQUANTIZED}",
    r"\.(absmax|qweight)$|\.quant_state\.": f"is quantized already (NF4 or SVDQuant). {_UNQUANTIZED}",
    r"^edm_": "is an EDM model, which is not supported. Choose another base",
    r"^conditioner\.embedders\.0\.model\.": "is an SDXL refiner. Train on the SDXL base",
}
_NO_BASES = {  # the same, for a file without a text encoder
    r"lora[._]|\.lokr_|\.hada_": "is a LoRA. Give it to --init_lora, and its base here",
    r"^(control_model|controlnet_|zero_convs)": "is a ControlNet. Give the base that it steers",
    r"^decoder\.(conv_in|conv1)\.": "is a VAE. Give it to --pretrained_vae_model_name_or_path",
}


def _still_published(repo_id: str) -> str:
    """Stability has withdrawn its repositories of SD 2, which diffusers still names. A community keeps copies."""
    return re.sub("^stabilityai/(?=stable-diffusion-2)", "sd2-community/", repo_id)


def blame_model(args: Args) -> Any:
    """Report a failure to load the base as the user's to mend."""
    remedy = "Check the path or Hub id, --revision and --variant. If it is gated, accept its terms and set HF_TOKEN."
    if _is_single_file(args):
        remedy = "Give --single_file_config a folder or Hub id of the same family, with the parts that the file lacks."
    source = args.single_file_config or args.pretrained_model_name_or_path
    if _still_published(source) != source:
        remedy = f"{source} has been withdrawn. Give its copy, {_still_published(source)}."
    return blame(f"Cannot load {_BASE} {args.pretrained_model_name_or_path}", remedy)


def _on_the_hub(address: str) -> dict[str, str] | None:
    """The repository, revision and name of a file, from the address of its page or of its download."""
    hosts = rf"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co|{re.escape(huggingface_hub.constants.ENDPOINT)}"
    rest = r"/(?P<repo_id>[^/]+/[^/]+)/(?:blob|resolve)/(?P<revision>[^/]+)/(?P<filename>[^?]+)"
    match = re.match(f"(?:{hosts}){rest}", address)
    return {key: unquote(value) for key, value in match.groupdict().items()} if match else None


def _blame_fetching(address: str, flag: str) -> Any:
    remedy = "Check the address. If it is gated, accept its terms and set HF_TOKEN."
    return blame(f"Cannot fetch {flag} {address}", remedy)


def _local_file(name: str, flag: str, args: Args) -> str:
    """A path as it is, or the downloaded copy of a file on the Hub."""
    if file := _on_the_hub(name):
        with _blame_fetching(name, flag):
            return huggingface_hub.hf_hub_download(**file, **hub_options(args))
    if re.match("https?://", name):
        remedy = "Download the file and give its path, or give a Hub id such as owner/name."
        raise UserError(f"{flag} {name} is not the address of a file on the Hub. {remedy}")
    return name


def _check_format(name: str, flag: str) -> None:
    if re.search(r"(?i)\.(ckpt|pth?|bin)(\?.*)?$", name):
        raise UserError(f"{flag} {name} is a pickle, which could run code. Give the model as a .safetensors file.")
    if re.search(r"(?i)\.gguf(\?.*)?$", name):
        raise UserError(f"{flag} {name} is GGUF, which does not train here. {_UNQUANTIZED}.")


def _open_weights(name: str, flag: str, args: Args) -> tuple[Tensors, dict[str, str]]:
    """A file's tensors, which are mapped and not yet read, and its header."""
    _check_format(name, flag)
    remedy = "Check the path. If the file is cut short, a web page or a Git LFS pointer, download it again."
    with (
        blame(f"Cannot read {flag} {name}", remedy),
        safetensors.safe_open(_local_file(name, flag, args), "pt") as file,
    ):
        return {key: file.get_tensor(key) for key in file.offset_keys()}, file.metadata() or {}


@dataclass(frozen=True)
class _WeightFile:
    """What can be known of a file of weights without downloading or reading it."""

    name: str
    size: int
    tensors: Tensors  # only their shapes and types count; none for a pickle, which has no header
    is_downloaded: bool = True


@lru_cache(maxsize=64)
def _remote_tensors(repo_id: str, filename: str, commit: str, token: str | None) -> Tensors:
    """Meta tensors for those of a file on the Hub, from its header."""
    header = huggingface_hub.parse_safetensors_file_metadata(repo_id, filename, revision=commit, token=token)
    floats = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "F8_E4M3": torch.float8_e4m3fn}
    return {
        name: torch.empty(entry.shape, dtype=floats.get(entry.dtype, torch.uint8), device="meta")
        for name, entry in header.tensors.items()
    }


def _inspect_local(path: Path, args: Args) -> _WeightFile:
    tensors = _open_weights(str(path), "the base's file", args)[0] if path.suffix != ".bin" else {}
    return _WeightFile(str(path), path.stat().st_size, tensors)


def _inspect_remote(args: Args, repo_id: str, filename: str, revision: str | None) -> _WeightFile:
    path = huggingface_hub.try_to_load_from_cache(repo_id, filename, args.cache_dir, revision)
    if isinstance(path, str):
        return _inspect_local(Path(path), args)
    remote = huggingface_hub.hf_hub_download(repo_id, filename, revision=revision, dry_run=True, **hub_options(args))
    has_header = not filename.endswith(".bin")
    tensors = _remote_tensors(repo_id, filename, remote.commit_hash, args.hub_token) if has_header else {}
    return _WeightFile(f"{repo_id}/{filename}", remote.file_size, tensors, remote.is_cached)


def _inspect_single_file(args: Args) -> _WeightFile:
    """The base, if it is one file."""
    base = args.pretrained_model_name_or_path
    _check_format(base, _BASE)
    if address := _on_the_hub(base):
        with _blame_fetching(base, _BASE):
            return _inspect_remote(args, **address)
    tensors, _ = _open_weights(base, _BASE, args)
    return _WeightFile(base, os.path.getsize(base), tensors)


def single_file_keys(args: Args) -> set[str]:
    """The tensor names of a base that is one file; none if it is a pipeline."""
    return set(_inspect_single_file(args).tensors) if _is_single_file(args) else set()


def _family_of_file(args: Args) -> type[Family] | None:
    """The family of a whole SD or SDXL model, or None for a denoiser that takes its other parts from elsewhere."""
    base = args.pretrained_model_name_or_path
    tensors = _inspect_single_file(args).tensors
    is_whole = any(key.startswith(_OTHER_PARTS["text_encoder"]) for key in tensors)
    for pattern, words in (_MISREAD_FILES | ({} if is_whole else _NO_BASES)).items():
        if any(re.search(pattern, key) for key in tensors if not key.startswith("text_encoders.")):
            raise UserError(f"{base} {words}.")
    if (first_layer := tensors.get(f"{_DENOISER}input_blocks.0.0.weight")) is not None:
        _check_channels(first_layer.shape[1], 4)
    if is_whole:
        is_xl = any(key.startswith(_OTHER_PARTS["text_encoder_2"]) for key in tensors)
        return StableDiffusionXL if is_xl else StableDiffusion
    if not args.single_file_config:
        remedy = "Give --single_file_config the folder or Hub id of its family, for the other parts."
        raise UserError(f"{base} is not a whole SD or SDXL model; it may be a transformer alone. {remedy}")
    return None


def _pipeline_source(args: Args) -> tuple[str, dict[str, Any]]:
    """The folder or Hub id with the configs and whatever no file replaces, and the options that fetch from it."""
    base = args.pretrained_model_name_or_path
    if not _is_single_file(args):
        return _local_file(base, _BASE, args), hub_options(args) | {"revision": args.revision}
    from diffusers.loaders.single_file_utils import fetch_diffusers_config as guess

    if args.single_file_config:
        return args.single_file_config, hub_options(args)
    guessed = guess(_inspect_single_file(args).tensors)["pretrained_model_name_or_path"]
    return _still_published(guessed), hub_options(args)


def _index(args: Args) -> dict[str, Any]:
    """The pipeline's model_index.json."""
    source, options = _pipeline_source(args)
    if not Path(source, "model_index.json").exists() and (files := sorted(Path(source).glob("*.safetensors"))):
        raise UserError(f"{source} has no model_index.json. If its model is one file, name that: {some(files)}.")
    with blame_model(args):
        return diffusers.DiffusionPipeline.load_config(source, **options)


def find_family(args: Args) -> type[Family]:
    """Which family the base belongs to, from its index or its tensor names. No weights are read."""
    if _is_single_file(args) and (family := _family_of_file(args)):
        return family
    base, index = _pipeline_source(args)[0], _index(args)
    if "EDM" in str(index.get("scheduler")):
        raise UserError(f"{base} is an EDM model, which is not supported. Choose another base.")
    families = {family.pipeline: family for family in FAMILIES}
    if (name := index.get("_class_name")) not in families:
        kind = f"an inpainting model ({name})" if re.search("Inpaint|Fill", str(name)) else f"a {name}"
        raise UserError(f"{base} is {kind}, which is not supported. Choose a base among {', '.join(families)}.")
    return families[name]


def _class_and_config(args: Args, name: str) -> tuple[Any, str]:
    """A component's class, and a local folder with its config."""
    source, options = _pipeline_source(args)
    with blame_model(args):
        library, kind = _index(args)[name]
        config = Path(source, name, "config.json")
        if not Path(source).is_dir():
            config = Path(huggingface_hub.hf_hub_download(source, f"{name}/config.json", **options))
        return getattr(transformers if library == "transformers" else diffusers, kind), str(config.parent)


def _config_of(args: Args, name: str) -> dict[str, Any]:
    """The config of one of diffusers' components."""
    kind, folder = _class_and_config(args, name)
    with blame_model(args):
        return kind.load_config(folder)


def _hollow(args: Args, name: str, dtype: torch.dtype = torch.float32) -> nn.Module:
    """A component of the right shapes that takes no memory: each weight is a view of one zero."""
    kind, folder = _class_and_config(args, name)
    with blame_model(args), accelerate.init_empty_weights():
        if issubclass(kind, transformers.PreTrainedModel):
            model = kind(kind.config_class.from_pretrained(folder))
        else:
            model = kind.from_config(kind.load_config(folder))
    zeros = {key: torch.zeros((), dtype=dtype).expand(value.shape) for key, value in model.named_parameters()}
    model.load_state_dict(zeros, strict=False, assign=True)
    model._is_hollow = True
    return model.requires_grad_(False)


def _foreign_flags(family: type[Family]) -> set[str]:
    """The flags that only other families read."""
    return set().union(*(other.flags for other in FAMILIES)) - family.flags


def _with_defaults(args: Args, family: type[Family]) -> Args:
    """The options with the defaults filled in that depend on the family or on each other."""
    args = _completed(args)
    defaults = {
        "resolution": 512,
        "lora_alpha": args.rank,
        "weighting_scheme": "none",
        "precondition_outputs": False,
        "max_sequence_length": 512,
        "output_kohya_format": False,
        "validation_sampler": "model",
        "validation_guidance_scale": family.guidance,
        "class_guidance_scale": family.guidance,
    } | family.defaults
    if args.resolutions:
        defaults["resolution"] = _resolutions(args)[0]
    foreign = _foreign_flags(family)
    values = vars(args) | {name: value for name, value in build_parser().defaults.items() if name in foreign}
    return Args(**values | {name: value for name, value in defaults.items() if values[name] is None})


def with_family_defaults(args: Args, family: type[Family]) -> Args:
    """The complete options, with a warning for each that this family does not read."""
    for name in sorted(_foreign_flags(family) & changed_flags(args)):
        warn(f"--{name} has no effect on a {family.pipeline}.")
    return _with_defaults(args, family)


def check_family(args: Args, family: type[Family]) -> None:
    """Refuse what this family cannot do, or this machine."""
    family.check_options(args)
    if (args.lora_layers or args.lora_blocks) and args.train_unet and not args.full_finetune:
        find_targets(_hollow(args, family.denoiser_name), args, family)
    if args.blocks_to_swap and args.blocks_to_swap > (count := len(_blocks(_hollow(args, family.denoiser_name)))):
        raise UserError(f"--blocks_to_swap is over the {count} blocks that this base can swap. Lower it.")
    if settings := quantization(args, torch.float32):
        remedy = "Remove --quantize or --bnb_quantization_config_path."
        if accelerate.PartialState().device.type == "cpu":
            raise UserError(f"diffusers quantizes only on a GPU. {remedy}")
        with blame("diffusers cannot quantize so on this machine", remedy):
            diffusers.quantizers.DiffusersAutoQuantizer.from_config(settings).validate_environment()
    if settings and settings.load_in_8bit and (args.blocks_to_swap or _is_single_file(args)):
        other = "--blocks_to_swap" if args.blocks_to_swap else "A base in one file"
        raise UserError(f"{other} cannot be had in 8 bits. Use --quantize 4bit, or no quantizing.")
    if _names_a_file(vae := args.pretrained_vae_model_name_or_path or ""):
        _open_weights(vae, "--pretrained_vae_model_name_or_path", args)
    if args.use_dora:
        warn("--use_dora loads exactly in diffusers alone; ComfyUI and A1111 draw it differently.")
    if args.enable_xformers_memory_efficient_attention:
        require("xformers", "xformers", "--enable_xformers_memory_efficient_attention")


def quantization(args: Args, dtype: torch.dtype) -> Any:
    """The bitsandbytes settings for the denoiser, or None."""
    if not (args.quantize or args.bnb_quantization_config_path):
        return None
    require("bitsandbytes", "bitsandbytes", "A quantized base")
    path = args.bnb_quantization_config_path
    with blame(f"Cannot use --bnb_quantization_config_path {path}", 'Write it like {"load_in_4bit": true}.'):
        simple = {f"load_in_{args.quantize}": True, "bnb_4bit_quant_type": "nf4"}
        settings = json.loads(read_text(Path(path), MAX_CONFIG_BYTES)) if path else simple
        if not isinstance(settings, dict):
            raise ValueError("it is not an object")
        known = {
            "quant_method",
            "_load_in_4bit",
            "_load_in_8bit",
            *inspect.signature(diffusers.BitsAndBytesConfig).parameters,
        }
        if set(settings) - known or not (settings.get("load_in_4bit") or settings.get("load_in_8bit")):
            raise ValueError(f"unknown keys {sorted(set(settings) - known)}, or neither 4 nor 8 bits")
        return diffusers.BitsAndBytesConfig(**{"bnb_4bit_compute_dtype": dtype} | settings)


def _parts_in_file(keys: Iterable[str], family: type[Family]) -> list[str]:
    """The components that are taken from a base in one file. Of a transformer's family, that is the transformer."""
    others = [name for name, starts in _OTHER_PARTS.items() if any(key.startswith(starts) for key in keys)]
    return [family.denoiser_name, *([] if family.flow_matching else others)]


def _denoiser_tensors(tensors: Tensors) -> Tensors:
    """The denoiser's share of a file, under the names that diffusers' converter for it expects."""
    start = next((start for start in (_DENOISER, "diffusion_model.") if any(k.startswith(start) for k in tensors)), "")
    own = {key.removeprefix(start): value for key, value in tensors.items() if key.startswith(start)}
    return {_DENOISER + key: value for key, value in own.items()} if "input_blocks.0.0.weight" in own else own


def _from_file(name: str, tensors: Tensors, file: str, args: Args, **options: Any) -> nn.Module:
    """One component, converted by diffusers and checked to be whole."""
    from diffusers.loaders import single_file_utils as converters

    kind, config = _class_and_config(args, name)
    remedy = f"Check that the file is whole, and that {_pipeline_source(args)[0]} is of the same family and size."
    with blame(f"The {name} in {file} did not load whole", remedy):
        if name.startswith("text_encoder"):
            older = r"^(cond_stage_model\.transformer\.)(?!text_model\.)"  # as transformers once saved CLIP
            tensors = {re.sub(older, r"\1text_model.", key): value for key, value in tensors.items()}
            model = converters.create_diffusers_clip_model_from_ldm(kind, tensors, config=config, **options)
        elif name == "vae" and kind is not diffusers.AutoencoderKL:  # diffusers has converters, but calls none
            if any(key.startswith("encoder.down.") for key in tensors):
                raise UserError(f"{file} has the original's names, unknown to {kind.__name__}. Give a diffusers VAE.")
            model = kind.from_config(kind.load_config(config))
            is_wan = "decoder.middle.0.residual.0.gamma" in tensors
            model.load_state_dict(converters.convert_wan_vae_to_diffusers(tensors) if is_wan else tensors)
            nn.Module.to(model.eval(), options["torch_dtype"])
        else:
            if name != "vae":  # diffusers would drop a guidance embedding or a block that the config lacks
                tensors = _denoiser_tensors(tensors)
                has = sum(map(Tensor.numel, tensors.values()))
                needs = sum(map(Tensor.numel, _hollow(args, name).state_dict().values()))
                if not needs <= has < 1.0001 * needs:
                    raise ValueError(f"it has {has:,} weights, and the config asks for {needs:,}")
            quantizers = diffusers.quantizers.DiffusersAutoQuantizer  # it would take the file for a quantized one
            with mock.patch.object(quantizers, "from_config", partial(quantizers.from_config, pre_quantized=False)):
                model = kind.from_single_file(dict(tensors), config=config, **options)
            for key, weight in model.named_parameters():  # from a file, diffusers casts even those that it must not
                if not set(key.split(".")).isdisjoint(model._keep_in_fp32_modules or ()):
                    weight.data = weight.float()
        if missing := [key for key, value in model.named_parameters() if value.is_meta]:
            raise ValueError(f"it lacks {some(missing)}")
    return model


@contextmanager
def _refusing_missing_tensors() -> Iterator[None]:
    """Have `from_pretrained` fail where it would leave weights at random. A pipeline drops its models' reports."""

    def checked(load: Any, kind: type, folder: str, *given: Any, **more: Any) -> Any:
        problem, remedy = f"The component {folder} did not load whole", "Download it again, or convert it anew."
        with blame(problem, f"{remedy} If its files have a variant's name, check --variant."):
            model, report = load(kind, folder, *given, **more | {"output_loading_info": True})
        if missing := sorted(report["missing_keys"]):
            raise UserError(f"{problem}: {len(missing)} of its tensors are missing ({some(missing)}). {remedy}")
        return model

    with ExitStack() as stack:
        for base in (diffusers.ModelMixin, transformers.PreTrainedModel):
            stand_in = classmethod(partial(checked, base.from_pretrained.__func__))
            stack.enter_context(mock.patch.object(base, "from_pretrained", stand_in))
        yield


@contextmanager
def _quantizing_in_main_memory() -> Iterator[None]:
    """Have each 4-bit weight visit the GPU only to be quantized. diffusers would gather the whole model there."""
    from diffusers.quantizers.bitsandbytes import BnB4BitDiffusersQuantizer as Quantizer

    create, gpu = Quantizer.create_quantized_param, torch.accelerator.current_accelerator(check_available=True)

    def visit(quantizer: Any, model: nn.Module, value: Tensor, name: str, _: Any, *given: Any, **more: Any) -> None:
        create(quantizer, model, value, name, gpu or "cpu", *given, **more)
        weight = model.get_parameter(name)
        weight.data = weight.to("cpu")

    with mock.patch.multiple(Quantizer, create_quantized_param=visit, update_device_map=lambda *_: {"": "cpu"}):
        yield


def _swapped_parts(args: Args, vae_dtype: torch.dtype) -> dict[str, Any]:
    """The components that the user gives in place of the base's."""
    parts, flag = {}, "--pretrained_vae_model_name_or_path"
    if name := args.tokenizer_name:
        with blame(f"Cannot load --tokenizer_name {name}", "Check the path or Hub id."):
            parts["tokenizer"] = transformers.AutoTokenizer.from_pretrained(name, **hub_options(args))
    if _names_a_file(name := args.pretrained_vae_model_name_or_path or ""):
        parts["vae"] = _from_file("vae", _open_weights(name, flag, args)[0], name, args, torch_dtype=vae_dtype)
    elif name:
        with blame(f"Cannot load {flag} {name}", "Check the path or Hub id."):
            kind = getattr(diffusers, diffusers.AutoencoderKL.load_config(name, **hub_options(args))["_class_name"])
            with _refusing_missing_tensors():
                parts["vae"] = kind.from_pretrained(name, torch_dtype=vae_dtype, **hub_options(args))
    return parts


def _hollow_parts(args: Args, family: type[Family], dtype: torch.dtype) -> dict[str, Any]:
    """Stand-ins for the encoders whose work the disk cache may hold. `Family.place` loads one that is needed."""
    has_hook = getattr(getattr(add_trainable_parameters, "__code__", None), "co_names", True)  # it may read any part
    if not args.disk_cache_dir or args.full_finetune or has_hook:
        return {}
    live = family.clip_names if args.train_text_encoder else ()
    present = [name for name, entry in _index(args).items() if isinstance(entry, list) and entry[0]]
    names = [name for name in present if name.startswith("text_encoder") and name not in live]
    decodes = _draws_samples(args) or missing_class_images(args)
    names += ["vae"] if "vae" in present and not (decodes or args.pretrained_vae_model_name_or_path) else []
    return {name: _hollow(args, name, dtype) for name in names}


def load_pipeline(args: Args, family: type[Family], dtype: torch.dtype, ready: dict[str, Any] | None = None) -> Any:
    """The base, on the CPU: the parts that are ready or swapped in, those of its file, and its pipeline's."""
    dtypes = {"default": dtype, "vae": torch.float32 if dtype == torch.float16 else dtype}  # SDXL's overflows in fp16
    parts = dict(ready) if ready else _hollow_parts(args, family, dtype) | _swapped_parts(args, dtypes["vae"])
    source, options = _pipeline_source(args)
    settings, base = quantization(args, dtype), args.pretrained_model_name_or_path
    if settings and settings.load_in_4bit:
        settings.llm_int8_enable_fp32_cpu_offload = True  # or diffusers refuses a model that rests in main memory
    if _is_single_file(args):
        tensors, _ = _open_weights(base, _BASE, args)
        for name in set(_parts_in_file(tensors, family)) - parts.keys():
            quantized = {"quantization_config": settings} if settings and name == family.denoiser_name else {}
            with _quantizing_in_main_memory():
                parts[name] = _from_file(name, tensors, base, args, torch_dtype=dtypes.get(name, dtype), **quantized)
        if rest := [name for name in _index(args) if name.startswith(("vae", "text_encoder")) and name not in parts]:
            say(f"  from {source}: {', '.join(rest)}")
    else:
        options["variant"] = args.variant or None
        if settings:
            mapping = {family.denoiser_name: settings}
            options["quantization_config"] = diffusers.PipelineQuantizationConfig(quant_mapping=mapping)
    pipeline = getattr(diffusers, family.pipeline)
    # `torch_dtype` is the older name, but diffusers 0.39 takes `dtype` and loads fp32.
    with blame_model(args), _refusing_missing_tensors(), _quantizing_in_main_memory():
        return pipeline.from_pretrained(source, torch_dtype=dtypes, **options | family.left_out | parts)


def _velocity_by_yaml(args: Args) -> bool | None:
    """Whether the original config that lies beside a file, where A1111 looks for it, says v-prediction."""
    base = args.pretrained_model_name_or_path
    for suffix in (".yaml", ".yml"):
        path = Path()
        with suppress(UserError):  # most files on the Hub have none
            path = Path(_local_file(re.sub(r"\.\w+(\?.*)?$", suffix, base), _BASE, args))
        if path.is_file():
            with blame(f"Cannot parse {path}", "Mend it, or say what the base predicts with --prediction_type."):
                config = yaml.safe_load(read_text(path, MAX_CONFIG_BYTES))
            with suppress(KeyError, TypeError, AttributeError):  # then it is some other tool's file
                model = config["model"]["params"]
                if "denoiser_config" in model and "parameterization" not in model:  # SDXL's form
                    return "VScaling" in model["denoiser_config"]["params"]["scaling_config"]["target"]
                return model.get("parameterization") == "v"
    return None


def _what_the_file_says(args: Args) -> dict[str, Any]:
    """The scheduler's settings that a single file records in its markers, its header or its YAML file."""
    tensors, header = _open_weights(args.pretrained_model_name_or_path, _BASE, args)
    header = {key: value.strip().lower() for key, value in header.items()}
    settings: dict[str, Any] = {}
    if "ztsnr" in tensors or header.get("ss_zero_terminal_snr") == "true":
        settings["rescale_betas_zero_snr"] = True
    if args.prediction_type:
        return settings
    keys = ("modelspec.prediction_type", "ss_v_parameterization", "modelspec.architecture")
    said = next(
        (header[key] for key in keys if re.search(r"^(v|eps|true|false)|v2-(512|768-v)", header.get(key, ""))), ""
    )
    claims = {  # whether it predicts the velocity, the most deliberate first
        "its v_pred marker": True if "v_pred" in tensors else None,
        "its YAML file": _velocity_by_yaml(args),
        "its header": bool(re.search("^v|^true|768-v", said)) if said else None,
    }
    if claims := {source: is_velocity for source, is_velocity in claims.items() if is_velocity is not None}:
        source, is_velocity = next(iter(claims.items()))
        settings["prediction_type"] = "v_prediction" if is_velocity else "epsilon"
        if len(set(claims.values())) > 1:
            problem = f"The base's records disagree, and {source} is followed: {settings['prediction_type']}"
            warn(f"{problem}. If that is wrong, give --prediction_type.")
    elif not args.single_file_config and any(key.startswith("cond_stage_model.model.") for key in tensors):
        warn("This SD 2 file does not say what it predicts. If it is a 512 px model, add --prediction_type epsilon.")
    return settings


def correct_scheduler(pipe: Any, args: Args) -> None:
    """Apply --prediction_type and what a single file says of itself, which diffusers does not read."""
    changes = _what_the_file_says(args) if _is_single_file(args) and "prediction_type" in pipe.scheduler.config else {}
    if args.prediction_type:
        changes["prediction_type"] = args.prediction_type
    if changes.get("rescale_betas_zero_snr") or pipe.scheduler.config.get("rescale_betas_zero_snr"):
        changes |= {"rescale_betas_zero_snr": True, "timestep_spacing": "trailing"}
    if changes:
        # PNDM, the usual scheduler of SD 1, knows nothing of zero terminal SNR.
        takes_all = set(changes) <= set(inspect.signature(type(pipe.scheduler)).parameters)
        kind = type(pipe.scheduler) if takes_all else diffusers.EulerDiscreteScheduler
        pipe.scheduler = kind.from_config(pipe.scheduler.config, **changes)


def load_family(args: Args, family: type[Family], device: torch.device, dtype: torch.dtype) -> Family:
    """Load the base, and refuse the options that only its configs can rule out."""
    peaks: dict[str, dict[str, int]] = {}
    with _phase("loading", args, device, peaks):
        pipe = load_pipeline(args, family, dtype)
    pipe.set_progress_bar_config(disable=True)
    correct_scheduler(pipe, args)
    loaded = family(pipe, args, device, dtype)
    loaded._peaks = peaks
    loaded.check_base()
    if args.enable_xformers_memory_efficient_attention:
        with blame("Cannot use --enable_xformers_memory_efficient_attention", "Remove it; torch's is as lean."):
            loaded.denoiser.enable_xformers_memory_efficient_attention()
    return loaded


# =====================================================================================================================
# The machine: what it must have, found before the base is downloaded
# =====================================================================================================================

_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_QUANTIZED_BYTES = {4: 0.5 + 4 / 64, 8: 1.0}  # of a weight, by its bits; NF4 has an fp32 scale for each 64


def has_gpu() -> bool:
    """Whether there is a GPU of any make."""
    return torch.accelerator.is_available()


def _installing_torch(build: str) -> str:
    return f"pip install --force-reinstall torch torchvision --index-url https://download.pytorch.org/whl/{build}"


def _why_no_gpu() -> str:
    """The likely reason that a run is on the CPU, and the remedy."""
    if has_gpu():
        return "torch sees a GPU, so accelerate was told not to use it: check --cpu and `accelerate config`."
    if not (shutil.which("nvidia-smi") or Path("/proc/driver/nvidia/version").exists()):
        return "No GPU was found. In Colab, choose one under Runtime > Change runtime type."
    if not torch.version.cuda:
        problem = f"There is an NVIDIA card, but torch {torch.__version__} is built without CUDA"
        return f"{problem}. Run: {_installing_torch('cu130')}"
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return f"There is an NVIDIA card, but CUDA_VISIBLE_DEVICES={visible!r} may hide it. Unset that."
    return f"There is an NVIDIA card, but its driver may be too old for torch's CUDA {torch.version.cuda}. Update it."


def _check_kernels(device: torch.device) -> None:
    """Refuse an NVIDIA card that this build of torch has no code for. torch only warns, and fails at its first use."""
    if device.type != "cuda" or not torch.version.cuda:
        return
    major, minor = torch.cuda.get_device_capability(device)
    capability = 10 * major + minor
    builds = [(kind, int(number)) for kind, number in re.findall(r"(\w+)_(\d+)", " ".join(torch.cuda.get_arch_list()))]
    # Machine code ("sm") runs on later cards of its own generation, and PTX ("compute") on every later card.
    usable = [number for kind, number in builds if number <= capability and (kind != "sm" or number // 10 == major)]
    if usable or not builds:
        return
    card = f"{torch.cuda.get_device_name(device)} (compute capability {major}.{minor})"
    remedy = f"Run: {_installing_torch('cu126' if capability < 75 else 'cu130')}"
    if capability < 50:
        remedy = "No current build has. Use a newer card."
    raise UserError(f"torch {torch.__version__} has no kernels for the {card}. {remedy}")


def _file_names(source: str, revision: str | None, args: Args) -> list[str]:
    """The files in a pipeline's folders. Without a connection to the Hub, those that were downloaded."""
    folder = Path(source)
    if not folder.is_dir():
        with suppress(Exception):  # the Hub's client has many kinds for it
            return huggingface_hub.list_repo_files(source, revision=revision, token=args.hub_token)
        index = huggingface_hub.hf_hub_download(source, "model_index.json", revision=revision, **hub_options(args))
        folder = Path(index).parent
    return [path.relative_to(folder).as_posix() for path in folder.glob("*/*") if path.is_file()]


def _weights_named(names: list[str], part: str, variant: str | None) -> list[str]:
    """A part's files in one variant, or in none. As in diffusers, a pickle is taken only where there is no other."""
    mark, shard = re.escape(f".{variant}" if variant else ""), r"-\d+(-of-\d+)?"
    stem = rf"{part}/(diffusion_pytorch_|pytorch_)?model({mark}({shard})?|{shard}{mark})"
    safe = [name for name in names if re.fullmatch(rf"{stem}\.safetensors", name)]
    return safe or [name for name in names if re.fullmatch(rf"{stem}\.bin", name)]


class _BaseFiles:
    """The files of weights that loading a base takes, in a variant or in none, and each part's tensors."""

    def __init__(self, args: Args, family: type[Family], variant: str | None) -> None:
        self.family = family
        self.files: list[_WeightFile] = []
        self.parts: dict[str, Tensors] = {}
        self.is_complete = True  # whether every part has this variant
        if _is_single_file(args):
            self.add_single_file(_inspect_single_file(args))
        source, options = _pipeline_source(args)
        wanted = [name for name, entry in _index(args).items() if isinstance(entry, list) and entry[0]]
        wanted = [name for name in wanted if name.startswith((family.denoiser_name, "text_encoder", "vae"))]
        replaced = {*self.parts, *(["vae"] if args.pretrained_vae_model_name_or_path else [])}
        with blame_model(args):
            names = _file_names(source, options.get("revision"), args)
            for part in (name for name in wanted if name not in replaced):
                own = _weights_named(names, part, variant)
                self.is_complete &= bool(own)
                for name in own or _weights_named(names, part, None):
                    if Path(source).is_dir():
                        self.files.append(_inspect_local(Path(source, name), args))
                    else:
                        self.files.append(_inspect_remote(args, source, name, options.get("revision")))
                    self.parts[part] = self.parts.get(part, {}) | self.files[-1].tensors

    def add_single_file(self, file: _WeightFile) -> None:
        self.files.append(file)
        denoiser, *others = _parts_in_file(file.tensors, self.family)
        self.parts[denoiser] = _denoiser_tensors(file.tensors)
        for part in others:
            self.parts[part] = {
                key: value for key, value in file.tensors.items() if key.startswith(_OTHER_PARTS[part])
            }

    def to_download(self) -> int:
        return sum(file.size for file in self.files if not file.is_downloaded)

    def private_bytes(self, dtype: torch.dtype, bits: int | None = None) -> float:
        """The main memory of the weights that are cast or quantized. The others stay mapped from their files."""
        total = 0.0
        for part, tensors in self.parts.items():
            for key, tensor in tensors.items():
                keeps_fp32 = dtype == torch.float16 and (part == "vae" or ".wo." in key)  # T5 keeps that layer so
                wanted = torch.float32 if keeps_fp32 else dtype
                if bits and part == self.family.denoiser_name and tensor.ndim == 2:
                    total += tensor.numel() * _QUANTIZED_BYTES[bits]
                elif tensor.is_floating_point() and tensor.dtype != wanted:
                    total += tensor.numel() * wanted.itemsize
        return total


def _prefers_fp16_files(args: Args, family: type[Family], precision: str) -> bool:
    """Whether every part has an fp16 variant, and that saves main memory, or else some of the download."""
    if precision not in DTYPES or _is_single_file(args):
        return False
    halves = _BaseFiles(args, family, "fp16")
    if not halves.is_complete:
        return False
    usual = _BaseFiles(args, family, None)
    costs = [(files.private_bytes(DTYPES[precision]), files.to_download()) for files in (halves, usual)]
    return not usual.is_complete or costs[0] < costs[1]


def _cgroup_folders() -> Iterator[Path]:
    """The control groups that may limit this process's memory, in either of Linux's two versions of them."""
    lines = _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []
    for _, controllers, name in (line.split(":", 2) for line in lines):
        if controllers in ("", "memory"):
            own = Path(name.lstrip("/"))
            yield from (_CGROUPS / controllers / folder for folder in (own, *own.parents))


def _cgroup_limit(*paths: Path) -> float:
    """The bytes in the first of these files that sets a limit."""
    texts = [path.read_text().strip() for path in paths if path.exists()]
    return next((int(text) for text in texts if text.isdigit()), math.inf)


def _free_main_memory() -> float:
    """The bytes that this process can yet take before Linux kills it: within any container's limit, and with swap."""
    swap = psutil.swap_memory().free
    free: float = psutil.virtual_memory().available + swap
    for folder in _cgroup_folders():
        limit = _cgroup_limit(folder / "memory.max", folder / "memory.limit_in_bytes")
        limit += min(swap, _cgroup_limit(folder / "memory.swap.max"))
        limit = min(limit, _cgroup_limit(folder / "memory.memsw.limit_in_bytes"))
        if limit < math.inf:
            usage = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            free = min(free, limit - int(usage.get("anon") or usage.get("total_rss") or 0))  # cached files give way
    return free


def _leaner_loadings(files: _BaseFiles, args: Args, device: torch.device) -> dict[str, float]:
    """Flags that change how the base is loaded, each with the main memory that it would then take."""
    if args.full_finetune:
        return {}
    precisions = ["bf16", "fp16"] if files.family.works_in_fp16 else ["bf16"]
    needs = {f"--mixed_precision {name}": files.private_bytes(DTYPES[name], _bits(args)) for name in precisions}
    if "fp16" in precisions and not (args.variant or _is_single_file(args)):
        halves = _BaseFiles(args, files.family, "fp16")
        if halves.is_complete:
            needs["--mixed_precision fp16 --variant fp16"] = halves.private_bytes(torch.float16, _bits(args))
    for name in precisions:
        if _bits(args):
            needs[f"--mixed_precision {name} and no quantizing"] = files.private_bytes(DTYPES[name])
        elif device.type != "cpu":
            needs[f"--mixed_precision {name} --quantize 4bit"] = files.private_bytes(DTYPES[name], 4)
    return needs


def _bits(args: Args) -> int | None:
    """What the denoiser is quantized to."""
    settings = quantization(args, torch.float32)
    if settings is None:
        return None
    return 4 if settings.load_in_4bit else 8


def _check_main_memory(files: _BaseFiles, args: Args, device: torch.device, dtype: torch.dtype) -> None:
    """Refuse a base whose loading Linux would end without a word. Windows and macOS enlarge their swap instead."""
    if platform.system() != "Linux":
        return
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    needed, free = processes * files.private_bytes(dtype, _bits(args)), max(0, _free_main_memory())
    if needed <= free:
        return
    others = {flags: processes * size for flags, size in _leaner_loadings(files, args, device).items()}
    fitting = [f"{flags} ({size / GIB:.3g} GiB)" for flags, size in others.items() if size <= 0.9 * free]
    remedy = f"What would fit: {', or '.join(fitting)}" if fitting else "Add memory or swap, or take a smaller model"
    way = f"in {str(dtype).removeprefix('torch.')}" + (f" in {processes} processes" if processes > 1 else "")
    problem = f"Loading {args.pretrained_model_name_or_path} {way} takes {needed / GIB:.3g} GiB of main memory"
    raise UserError(f"{problem}, and {free / GIB:.3g} GiB is free. {remedy}.")


def _check_mapping(files: _BaseFiles, args: Args, dtype: torch.dtype) -> None:
    """Ask the system for a mapping as large as the weights will need. Linux judges each file alone."""
    size = max((file.size for file in files.files), default=1)
    if platform.system() == "Windows" and not _bits(args):  # it reserves room for all of them, mapped or not
        tensors = [tensor for part in files.parts.values() for tensor in part.values()]
        size = max(size, sum(tensor.numel() for tensor in tensors) * dtype.itemsize)
    try:
        mmap.mmap(-1, size).close()
    except OSError:
        problem = f"{args.pretrained_model_name_or_path} needs {size / GIB:.3g} GiB of main memory and swap"
        raise UserError(f"{problem} to be mapped, which the system refuses. {_MORE_SWAP}") from None


def _check_disk(files: _BaseFiles, args: Args) -> None:
    """Refuse a download that has no room. The Hub's client would only warn, file by file."""
    folder = Path(args.cache_dir or huggingface_hub.constants.HF_HUB_CACHE).absolute()
    free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free
    if files.to_download() > free:
        problem = f"{args.pretrained_model_name_or_path} has {files.to_download() / GIB:.3g} GiB yet to download"
        remedy = "Make room, or give --cache_dir a folder on another disk."
        raise UserError(f"{problem}, and {folder} has {free / GIB:.3g} GiB free. {remedy}")


def _loaded_dtypes(args: Args) -> tuple[torch.dtype, torch.dtype]:
    """The precision that the base is loaded in to train, and to draw class images."""
    dtype = torch.float32 if args.full_finetune else DTYPES.get(args.mixed_precision, torch.float32)
    if args.prior_generation_precision:
        return dtype, DTYPES.get(args.prior_generation_precision, torch.float32)
    return dtype, dtype


def _check_machine(args: Args, family: type[Family], device: torch.device, draws_classes: bool = True) -> None:
    """Say what this machine lacks for the base, from the headers of its files."""
    files = _BaseFiles(args, family, None if _is_single_file(args) else args.variant)
    if device.type == "cpu" and sum(file.size for file in files.files) > GIB:
        warn(f"This model is about to train on the CPU, which takes hours or days. {_why_no_gpu()}")
    if args.disk_cache_dir and any(Path(args.disk_cache_dir).glob("*.entry")):  # then only the denoiser may be loaded
        files.parts = {family.denoiser_name: files.parts.get(family.denoiser_name, {})}
    dtype, prior_dtype = _loaded_dtypes(args)
    _check_main_memory(files, args, device, dtype)
    if draws_classes and prior_dtype != dtype and missing_class_images(args):
        _check_main_memory(files, args, device, prior_dtype)
    _check_mapping(files, args, dtype)
    _check_disk(files, args)


# =====================================================================================================================
# Objectives
# =====================================================================================================================


class DDPM:
    """noisy = sqrt(a) x + sqrt(1 - a) noise, at integer times (Ho et al. 2020)."""

    def __init__(self, args: Args, config: Any, device: torch.device) -> None:
        self.prediction_type, self.snr_gamma = config.get("prediction_type", "epsilon"), args.snr_gamma
        if self.prediction_type not in ("epsilon", "v_prediction"):
            raise UserError(f"The base predicts {self.prediction_type!r}, which is not supported. Choose another.")
        self.alphas = diffusers.DDPMScheduler.from_config(config).alphas_cumprod.to(device)

    def time_at(self, quantile: float) -> float:
        """The time that a uniform number in [0, 1) stands for."""
        return int(quantile * len(self.alphas))

    def add_noise(self, clean: Tensor, noise: Tensor, time: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The noisy input, the target, and each example's weight."""
        alpha = self.alphas[time]
        signal, spread = alpha.sqrt().view(-1, 1, 1, 1), (1 - alpha).sqrt().view(-1, 1, 1, 1)
        velocity = self.prediction_type == "v_prediction"
        weight = torch.ones_like(alpha)
        if self.snr_gamma:  # Hang et al. 2023, in a form that stays finite where the SNR is zero
            snr = alpha / (1 - alpha)
            weight = snr.clamp(max=self.snr_gamma) / (snr + 1) if velocity else (self.snr_gamma / snr).clamp(max=1)
        noisy = signal * clean + spread * noise
        target = signal * noise - spread * clean if velocity else noise
        return noisy, target, weight


def _shifted(time: float, shift: float) -> float:
    return shift * time / (1 + (shift - 1) * time)


class FlowMatching:
    """noisy = (1 - s) x + s noise, and the target is noise - x (Esser et al. 2024)."""

    def __init__(self, args: Args, config: Any, device: torch.device) -> None:
        self.args = args
        static = 1.0 if config.get("use_dynamic_shifting") else config.get("shift", 1.0)
        self.shift = static if args.timestep_shift in (None, "auto") else args.timestep_shift

    def time_at(self, quantile: float) -> float:
        """The share of noise that a uniform number in [0, 1) stands for."""
        args, unshifted = self.args, quantile
        if args.weighting_scheme == "logit_normal":  # the mean is negated, as in diffusers' scripts
            logit = NormalDist(-args.logit_mean, args.logit_std).inv_cdf(max(quantile, 1e-12))
            unshifted = (1 + math.tanh(logit / 2)) / 2
        elif args.weighting_scheme == "mode":
            unshifted = quantile + args.mode_scale * (math.cos(math.pi * quantile / 2) ** 2 - 1 + quantile)
        return _shifted(min(max(unshifted, 1e-3), 1.0), self.shift)

    def add_noise(self, clean: Tensor, noise: Tensor, time: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The noisy input, the target, and each example's weight."""
        weight = torch.ones_like(time)
        if self.args.weighting_scheme == "sigma_sqrt":
            weight = time**-2
        elif self.args.weighting_scheme == "cosmap":
            weight = 2 / (math.pi * (time**2 + (1 - time) ** 2))
        if self.args.precondition_outputs:  # the error in the clean image is s times the error in the velocity
            weight = weight * time**2
        noisy = torch.lerp(clean, noise, time.view(-1, 1, 1, 1))
        return noisy, noise - clean, weight


Objective = DDPM | FlowMatching


def make_objective(args: Args, family: Family) -> Objective:
    """The objective that the base was trained with."""
    return (FlowMatching if family.flow_matching else DDPM)(args, family.scheduler.config, family.device)


def _time_for(quantile: float, shape: Sequence[int], objective: Objective, family: Family) -> float:
    """The objective's time. Under --timestep_shift auto, larger latents get noisier ones, as they do in sampling."""
    time = objective.time_at(quantile)
    if family.args.timestep_shift == "auto" and family.scheduler.config.get("use_dynamic_shifting"):
        mu = family._mu(*shape[-2:])
        return _shifted(time, mu if family.scheduler.config.get("time_shift_type") == "linear" else math.exp(mu))
    return time


@dataclass
class Batch:
    """A batch on the device. Each tensor has a row per example."""

    examples: list[Example]
    latents: Tensor
    noise: Tensor
    time: Tensor
    mask: Tensor  # (batch, 1, height, width), with a mean of 1 in each row
    weight: Tensor
    is_class: Tensor
    text: Tensors  # from the frozen encoders, unless they all train; in editing, with the reference's latents
    args: Args = field(default_factory=Args, repr=False)  # the run's options, for a loss that needs them
    metrics: Tensors = field(default_factory=dict)  # the mean of whatever a loss puts here is logged


def collate_fn(examples: list[Example], images: dict[View, Any], cache: Cache, objective: Objective) -> Batch:
    """Make a batch of the examples, and draw each one's latent, noise and time from its own seed."""
    move = partial(to_device, device=cache.family.device)
    encoded, text = cache._gather(examples, images)
    shape = encoded["mean"].shape[1:]  # (channels, height, width)
    generators = [torch.Generator().manual_seed(example.seed) for example in examples]
    times = [_time_for(uniform(example.seed, "time"), shape, objective, cache.family) for example in examples]

    def normal(*shape: int) -> Tensor:
        return move(torch.stack([torch.randn(shape, generator=generator) for generator in generators]))

    return Batch(
        examples=examples,
        latents=encoded["mean"] + encoded["std"] * normal(*shape),
        noise=normal(*shape) + cache.args.noise_offset * normal(shape[0], 1, 1),
        time=move(torch.tensor(times)),
        mask=encoded["mask"],
        weight=move(torch.tensor([example.weight for example in examples])),
        is_class=move(torch.tensor([example.is_class for example in examples])),
        text=text,
        args=cache.args,
    )


# =====================================================================================================================
# Caches
# =====================================================================================================================


def _version_of(name: str, index: str, folders: str, args: Args, **options: Any) -> object:
    """What tells a model from any other: on the Hub its commit, and otherwise its files' sizes, times and a sample."""
    if _on_the_hub(name):
        return Path(_local_file(name, _BASE, args)).resolve().name  # its checksum
    if not (path := Path(name)).exists():
        return Path(huggingface_hub.hf_hub_download(name, index, **hub_options(args) | options)).parent.name
    files = [path] if path.is_file() else sorted(file for pattern in folders.split() for file in path.glob(pattern))
    marks = []
    for file in filter(Path.is_file, files):
        with file.open("rb") as opened:
            opened.seek(max(0, (status := file.stat()).st_size // 2 - MIB))
            marks.append((file.name, status.st_size, status.st_mtime_ns, hash_of(opened.read(2 * MIB))))
    return marks


def _code_of(*functions: Any) -> list[str]:
    """So that an edit of the code that encodes is no hit in the disk cache."""
    try:
        return [inspect.getsource(function) for function in functions if function]
    except (OSError, TypeError):  # typed at a prompt
        return [secrets.token_hex()]


class _DiskCache:
    """A file for each entry, named by all that decides its content, and opening with a checksum."""

    def __init__(self, args: Args, family: Family) -> None:
        self.folder = Path(args.disk_cache_dir)
        with blame(f"Cannot write in --disk_cache_dir {self.folder}", "Choose a folder that you may write in."):
            self.folder.mkdir(parents=True, exist_ok=True)
        source, options = _pipeline_source(args)
        file = args.pretrained_model_name_or_path if _is_single_file(args) and not family.flow_matching else None

        def made_by(folders: str, other: str | None, index: str) -> list[object]:
            versions = [_version_of(source, "model_index.json", folders, args, **options)]
            versions += [_version_of(name, index, "*", args) for name in (file, other) if name]
            return [*versions, family.pipeline, args.variant, family.dtype]

        flags = ["clip_skip", "tokenizer_max_length", "text_encoder_use_attention_mask", "max_sequence_length"]
        flags += ["text_encoder_out_layers"]
        methods = ("encode_prompt", "_encode", "encode_with_trained_clip", "tokenize", "_windows", "_states")
        self.for_text = hash_of(
            made_by("text_encoder*/* tokenizer*/* processor/*", args.tokenizer_name, "tokenizer_config.json"),
            [getattr(args, flag) for flag in flags],
            family._live_encoders(),
            _code_of(*(getattr(family, method, None) for method in methods)),
        )
        self.for_views = hash_of(
            made_by("vae/*", args.pretrained_vae_model_name_or_path, "config.json"),
            (args.image_interpolation_mode, args.tuned_layers, args.vae_encode_mode),
            _code_of(
                decode, to_srgb, to_mask, load_image, View.crop, View.load, Cache.encode_view, family.encode_image
            ),
        )

    def facts(self, key: _Text | View) -> object:
        if isinstance(key, _Instruction):
            return self.facts(key.prompt), self.facts(key.reference)
        if isinstance(key, View):  # a photo counts by its bytes, whatever its name or caption
            photos = [photo._digest or sha256(Path(photo.name)) for photo in (key.photo, key.photo.mask) if photo]
            return self.for_views, vars(key) | {"photo": photos}
        return self.for_text, key

    def path(self, key: _Text | View) -> Path:
        return self.folder / f"{hashlib.sha256(repr(self.facts(key)).encode()).hexdigest()[:32]}.entry"

    def read(self, key: _Text | View) -> Tensors:
        """The entry; nothing if it is missing or damaged."""
        with suppress(OSError):
            data = (path := self.path(key)).read_bytes()
            if hashlib.sha256(path.name.encode() + data[32:]).digest() == data[:32]:
                return safetensors.torch.load(data[32:])
        return {}

    def write(self, key: _Text | View, entry: Tensors) -> bool:
        """Whether the entry could be stored."""
        data = safetensors.torch.save({name: value.to("cpu", copy=True).contiguous() for name, value in entry.items()})
        with _side_job("Writing to --disk_cache_dir"):
            write_file(path := self.path(key), hashlib.sha256(path.name.encode() + data).digest() + data)
            return True
        return False


class Cache:
    """Encodes prompts and crops, and keeps the results in main memory up to a budget, and on disk if asked.

    Each is encoded alone, so that it does not depend on its neighbours and a cached run equals an uncached one.
    """

    def __init__(self, args: Args, family: Family) -> None:
        self.args, self.family = args, family
        self.entries: dict[_Text | View, Tensors] = {}
        self.room = args.cache_budget_gb * GIB
        self._keeps_text = args.cache_latents or args.pre_compute_text_embeddings
        live = family._live_encoders()
        self.frozen_encoders = [name for name in family.encoder_names if name not in live]
        self._disk = _DiskCache(args, family) if args.disk_cache_dir else None
        self._on_disk: set[_Text | View] = set()
        self._resident: list[str] = []  # the encoders that each step needs
        self._largest: Example | None = None  # the one that takes the most memory, for a rehearsal

    def keep(self, key: _Text | View, entry: Tensors) -> bool:
        """Store an entry. False if it found no room, in main memory or on disk."""
        if self._disk and key not in self._on_disk and self._disk.write(key, entry):
            self._on_disk.add(key)
        self.room -= sum(value.nbytes for value in entry.values())
        if self.room >= 0:
            self.entries[key] = {name: value.to("cpu", copy=True) for name, value in entry.items()}
        return self._has(key)

    def _has(self, key: _Text | View) -> bool:
        return key in self.entries or key in self._on_disk

    def _stored(self, key: _Text | View) -> Tensors:
        return self.entries.get(key) or (self._disk.read(key) if self._disk and key in self._on_disk else {})

    def _lacking(self, keys: Iterable[Any]) -> list[Any]:
        """Take in what earlier runs have left on disk, and return the keys that remain to be encoded."""
        keys = [key for key in keys if not self._has(key)]
        with progress_bar("Reading the cache", keys if self._disk else [], delay=2) as bar:
            for key in bar:
                if self._disk and (entry := self._disk.read(key)):
                    self._on_disk.add(key)
                    self.keep(key, entry)
        return [key for key in keys if not self._has(key)]

    @torch.no_grad()
    def text(self, prompt: _Text) -> Tensors:
        """A prompt as the frozen encoders give it."""
        if (stored := self._stored(prompt)) or not self.frozen_encoders:
            return stored
        with self.family.using(self.family.encoder_names):
            return self.family._encode(prompt)

    def _text_on_device(self, prompt: _Text) -> Tensors:
        """All but the lengths, which the host would have to read back."""
        text, device = self.text(prompt), self.family.device
        return {name: value if name == "lengths" else to_device(value, device) for name, value in text.items()}

    def _encoders_for(self, prompts: Iterable[_Text]) -> list[str]:
        """The components that must be on the device to give these prompts: none if they are cached."""
        is_cached = not self.frozen_encoders or all(map(self._has, prompts))
        return [] if is_cached else self.family.encoder_names

    @torch.no_grad()
    def encode_view(self, pixels: Tensor, mask: Tensor | None) -> Tensors:
        """A crop's latent distribution, and its mask at that size."""
        family = self.family
        with family.using(family.vae_names):
            dtype = family.pipe.vae.dtype if family.vae_names else torch.float32
            mean, std = family.encode_image(pixels[None].to(family.device, dtype))
        size = mean.shape[2], mean.shape[3]
        weights = torch.ones(1, 1, *size) if mask is None else F.adaptive_avg_pool2d(mask[None], size)
        # A mean of 1 keeps the loss on its usual scale; the floor keeps a sliver of subject from shouting.
        return {"mean": mean, "std": std, "mask": weights / weights.mean().clamp(min=0.05)}

    def _latents(self, view: View) -> Tensor:
        """One crop's most likely latents."""
        return (self._stored(view) or self.encode_view(*view.load(self.args.image_interpolation_mode)))["mean"]

    def fill_text(self, prompts: Iterable[_Text]) -> bool:
        """Encode the prompts. True if the frozen encoders are then no longer needed."""
        if not self.frozen_encoders or not self._keeps_text:
            return False
        if not (prompts := self._lacking(sorted(prompts, key=str))):
            return True
        with self.family.using(self.family.encoder_names), progress_bar("Encoding prompts", prompts) as bar:
            return all(self.keep(prompt, self.text(prompt)) for prompt in bar)

    def fill_latents(self, views: Iterable[View]) -> bool:
        """Encode the crops. True if the VAE's encoder is then no longer needed."""
        if not self.args.cache_latents:
            return False
        if not (views := self._lacking(sorted(views, key=lambda view: view.photo.name))):
            return True
        load = partial(View.load, interpolation=self.args.image_interpolation_mode)
        images = prefetched(load, views, self.args.dataloader_num_workers)
        with self.family.using(self.family.vae_names), progress_bar("Encoding images", views) as bar:
            return all(self.keep(view, self.encode_view(*image)) for view, image in zip(bar, images, strict=True))

    def load_missing(self, examples: list[Example]) -> tuple[list[Example], dict[View, Any]]:
        """The examples, with what main memory lacks: an entry from disk, or else pixels. Loader threads do this."""
        views = {view for example in examples for view in (example.view, example.view.reference) if view}
        missing = {view for view in views if view not in self.entries}
        return examples, {
            view: self._stored(view) or view.load(self.args.image_interpolation_mode) for view in missing
        }

    def _gather(self, examples: list[Example], images: dict[View, Any]) -> tuple[Tensors, Tensors]:
        """The examples' encoded crops and their text, on the device. What is not cached is encoded now."""
        family, move = self.family, partial(to_device, device=self.family.device)
        prompts = [family._text_for(example.prompt, example.view.reference) for example in examples]
        pixels = {view: image for view, image in images.items() if isinstance(image, tuple)}
        vae, encoders = family.vae_names if pixels else [], self._encoders_for(prompts)
        with family._room_for([*vae, *encoders]):
            with family.using(vae):
                fresh = images | {view: self.encode_view(*image) for view, image in pixels.items()}
            with family.using(encoders):
                texts = {prompt: self._text_on_device(prompt) for prompt in set(prompts)}

        def joined(views: list[View], name: str) -> Tensor:
            return torch.cat([move((fresh.get(view) or self.entries[view])[name]) for view in views])

        views, text = [example.view for example in examples], family._join([texts[prompt] for prompt in prompts])
        if references := [view.reference for view in views if view.reference]:
            text = text | {"reference": joined(references, "mean")}
        return {name: joined(views, name) for name in fresh.get(views[0]) or self.entries[views[0]]}, text


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy without making the CPU wait for a GPU."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


# =====================================================================================================================
# Adapter
# =====================================================================================================================

CLIP_TARGETS = ["q_proj", "k_proj", "v_proj", "out_proj"]
_EXTRA = "extra_parameters.safetensors"


def _cast_at_use(layer: Any, dtype: torch.dtype) -> None:
    """Have a layer work in half precision on casts of its fp32 weights. Autocast does so for some layers only."""
    forward = layer.forward

    def cast_forward(*given: Any, **more: Any) -> Any:
        own = layer._parameters
        layer._parameters = {name: None if value is None else value.to(dtype) for name, value in own.items()}
        try:
            return forward(*given, **more)
        finally:
            layer._parameters = own

    layer.forward = cast_forward


class TrainedModel(nn.Module):
    """All that trains, behind one `forward`, so that DDP, accumulation and autocast cover the text encoders too."""

    def __init__(self, args: Args, family: Family) -> None:
        super().__init__()
        self.args, self.family = args, family
        self.encoder_names = list(family.clip_names) if args.train_text_encoder else []  # these run at every step
        denoiser = [family.denoiser_name] if args.train_unet else []
        self.trained_names = denoiser + self.encoder_names  # these get an adapter
        for name in (family.denoiser_name, *self.encoder_names):
            self.add_module(name, getattr(family.pipe, name))
        self._apart: dict[str, tuple[set[Tensor], dict[str, Any]]] = {}
        self._exported_names: list[str] = []  # from the trial export
        self._prompts: list[str] = [args.instance_prompt]  # the subjects', for the headers

    def optimise_apart(self, name: str, parameters: Iterable[Tensor], **settings: Any) -> None:
        """Give parameters an optimizer of their own, such as with lr=1e-3. Its rate is logged as <name>_lr."""
        self._apart[name] = set(parameters), settings

    def _take_in_what_trains(self) -> None:
        """After the hook: an encoder in which anything trains runs live, and all that trains is fp32."""
        family = self.family
        if any(_has_trainable(getattr(family.pipe, name)) for name in family.vae_names):
            raise UserError("The VAE has no part in the loss, so it cannot train. Leave it frozen.")
        self.encoder_names = family._live_encoders()
        for name in self.encoder_names:
            self.add_module(name, getattr(family.pipe, name))
        if self.args.pre_compute_text_embeddings and self.encoder_names:
            raise UserError("--pre_compute_text_embeddings cannot be used while a text encoder trains. Remove it.")
        trainable = set(self.trainable().values())
        for name, (parameters, _) in self._apart.items():
            if not parameters or not parameters <= trainable:
                raise UserError(f"The parameters of {name!r} do not train. Attach and unfreeze them.")
        owners = set()
        for name, parameter in self.trainable().items():
            if parameter.dtype != torch.float32 and not is_lora(name):
                owners.add(self.get_submodule(name.rpartition(".")[0]))
        for owner in owners:
            _cast_at_use(owner, family.dtype)
        for parameter in trainable:
            parameter.data = parameter.data.float()

    def _place(self) -> None:
        """Bring the model to the device, with what a hook has attached to it."""
        self.family.place([self.family.denoiser_name, *self.encoder_names], True)
        _move(self, self.family.device, trained_too=True)

    def _trains_bare_weights(self) -> bool:
        """Whether anything trains that is not a LoRA."""
        return not all(map(is_lora, self.trainable()))

    def encode(self, prompts: list[Any], frozen: Tensors) -> Tensors:
        """The text that the denoiser gets: the frozen encoding, with the part of the live encoders made anew."""
        if not self.encoder_names:
            return frozen
        if set(self.encoder_names) == set(self.family.clip_names):
            return frozen | self.family.encode_with_trained_clip(prompts, frozen)
        return frozen | self.family._join([self.family._encode(prompt) for prompt in prompts])

    def forward(self, noisy: Tensor, time: Tensor, text: Tensors, examples: list[Example]) -> Tensor:
        text = self.encode([self.family._text_for(each.prompt, each.view.reference) for each in examples], text)
        views = [example.view for example in examples]
        return self.family.predict(noisy.to(self.family.dtype), time, text, views).float()

    def trainable(self) -> dict[str, nn.Parameter]:
        """The parameters that learn, by name."""
        return {name: parameter for name, parameter in self.named_parameters() if parameter.requires_grad}

    def lora_configs(self) -> dict[str, dict[str, Any]]:
        """The PEFT config of each trained component, as JSON would hold it."""
        configs = {name: getattr(self, name).peft_config["default"].to_dict() for name in self.trained_names}
        for config in configs.values():
            config["base_model_name_or_path"] = None  # peft notes the folder that an encoder was loaded from
        return json.loads(json.dumps(configs, default=sorted))


def split_commas(words: Sequence[str] | None) -> list[str]:
    """The names in a flag that may separate them by spaces or by commas."""
    return [name.strip() for word in words or [] for name in word.split(",") if name.strip()]


def _ending(layer: str, count: int) -> str:
    """The last words of a layer's name, each with the numbers that follow it: to_out.0."""
    return ".".join(re.split(r"\.(?=[A-Za-z_])", layer)[-count:])


def _matching(layers: Sequence[str], ending: str) -> list[str]:
    return [name for name in layers if f".{name}".endswith(f".{ending}")]


def _adaptable(model: nn.Module) -> list[str]:
    return [name for name, module in model.named_modules() if isinstance(module, nn.Linear | nn.Conv2d)]


def find_targets(denoiser: nn.Module, args: Args, family: type[Family]) -> list[str]:
    """The full names of the denoiser's layers that get a LoRA. A name of the user's must match something."""
    layers, endings = _adaptable(denoiser), split_commas(args.lora_layers)
    if unmatched := ", ".join(ending for ending in endings if not _matching(layers, ending)):
        known = sorted({_ending(name, 1) for name in layers})
        raise UserError(f"--lora_layers {unmatched} matches no linear or convolution layer. Try {', '.join(known)}.")
    targets = sorted({name for ending in endings or family.targets for name in _matching(layers, ending)})
    blocks = split_commas(args.lora_blocks)
    prefixes = [f"{family.blocks}.{block}." if block.isdigit() else f"{block}." for block in blocks]
    for prefix in prefixes:
        if not any(name.startswith(prefix) for name in targets):
            if _matching(layers, prefix[:-1]):
                raise UserError(f"--lora_blocks {prefix[:-1]} names layers, not a block. Give it to --lora_layers.")
            known = sorted({".".join(name.split(".")[:2]) for name in targets})
            raise UserError(f"--lora_blocks {prefix[:-1]} holds none of the target layers. Try {', '.join(known)}.")
    return [name for name in targets if name.startswith(tuple(prefixes) or "")]


def _tolerate_old_torchao() -> None:
    """peft 0.20 adds no LoRA beside an old torchao, and Colab has that pair."""
    from peft import import_utils

    try:
        import_utils.is_torchao_available()
    except ImportError:
        with _hidden("torchao"):
            import_utils.is_torchao_available()  # it remembers the answer


def add_adapters(model: TrainedModel, args: Args) -> None:
    """Give each trained component its LoRA, or unfreeze it."""
    from peft import LoraConfig

    _tolerate_old_torchao()
    torch.manual_seed(hash_of(args.seed, "adapters"))
    for name in model.trained_names:
        component: Any = model.get_submodule(name)
        if args.full_finetune:
            component.requires_grad_(True)
            continue
        if name in model.encoder_names:
            targets = split_commas(args.text_encoder_lora_layers) or CLIP_TARGETS
        else:
            targets = find_targets(component, args, type(model.family))
        config = LoraConfig(
            r=args.rank,
            lora_alpha=args.lora_alpha,
            lora_dropout=args.lora_dropout,
            use_dora=args.use_dora,
            target_modules=targets,
            init_lora_weights="gaussian",
        )
        component.add_adapter(config)


def is_lora(name: str) -> bool:
    """Whether a parameter belongs to an adapter."""
    return ".lora_" in name


def export_name(name: str) -> str:
    """A parameter's key in the LoRA file."""
    name = name.replace(".default.weight", ".weight")
    if name.startswith("text_encoder"):  # ComfyUI and A1111 need the `text_model` that some CLIP classes have dropped
        return re.sub(r"^(\w+)\.(text_model\.)?", r"\1.text_model.", name)
    return name.replace("lora_magnitude_vector.weight", "lora_magnitude_vector")


def export_scale(name: str, args: Args) -> float:
    """The file has alpha / rank multiplied into lora_B, so that it is right in a reader that ignores the header."""
    return args.lora_alpha / args.rank if ".lora_B." in name else 1.0


def _init_lora_file(args: Args) -> Path:
    """The file that --init_lora means: in a folder, the one that its run named, or else the only one."""
    if not (path := Path(_local_file(args.init_lora, "--init_lora", args))).is_dir():
        return path
    configs = [_earlier_config(folder / name) for folder in (path, path.parent) for name in _CONFIG_NAMES]
    stems = [*(config.get("output_name") for config in configs), "pytorch_lora_weights", args.output_name]
    found = sorted(file for file in path.glob("*.safetensors") if file.name != _EXTRA)
    named = [file for stem in stems for file in found if file.stem == stem]
    found = named[:1] or [file for file in found if not file.stem.endswith("_kohya")] or found
    if len(found) != 1:
        raise UserError(f"--init_lora {path} holds {some([file.name for file in found]) or 'no LoRA'}. Name one file.")
    return found[0]


def _through_the_stock_loader(file: Path, args: Args, family: type[Family]) -> Tensors:
    """A LoRA in any form that diffusers takes, under our names and with its strength multiplied into lora_B."""
    from peft import LoraConfig

    def config_for_this_peft(**settings: Any) -> Any:  # a newer one writes settings into the header that it refuses
        known = inspect.signature(LoraConfig).parameters
        return LoraConfig(**{name: value for name, value in settings.items() if name in known or value})

    parts = {name: _hollow(args, name) for name in (family.denoiser_name, *family.clip_names)}
    pipeline = getattr(diffusers, family.pipeline)
    pipe = pipeline(**dict.fromkeys(pipeline._get_signature_keys(pipeline)[0]) | family.left_out | parts)
    _tolerate_old_torchao()
    with mock.patch("peft.LoraConfig", config_for_this_peft):
        pipe.load_lora_weights(file.parent, weight_name=file.name, adapter_name="default", low_cpu_mem_usage=False)
    tensors = {}
    for name, parameter in nn.ModuleDict(parts).named_parameters():
        if is_lora(name) and (parameter.any() or "magnitude" not in name):  # else it is the hollow base's
            layer: Any = nn.ModuleDict(parts).get_submodule(name.partition(".lora_")[0])
            tensors[export_name(name)] = parameter.data * (layer.scaling["default"] if ".lora_B." in name else 1)
    return tensors


def _read_lora(file: Path, flag: str, args: Args, family: type[Family]) -> Tensors:
    """That LoRA, once it is known to fit the base."""
    with blame(f"Cannot read {flag} {file}", f"Give the file of a LoRA for this base, a {family.pipeline}."):
        stored = diffusers.models.model_loading_utils.load_state_dict(str(file))  # it runs no pickled code
        if other := re.search(r"lokr|hada|oft_|lora_B\.bias", " ".join(stored)):
            raise UserError(f"{flag} {file} has {other[0]} tensors, which a LoRA cannot hold. Give a plain LoRA.")
        if not (tensors := _through_the_stock_loader(file, args, family)):
            raise ValueError("diffusers finds none of the base's layers in it")
    in_file = sum(value.numel() for key, value in stored.items() if not key.endswith(".alpha"))
    if (lost := in_file - sum(value.numel() for value in tensors.values())) > 0:
        warn(f"diffusers' loader leaves out {lost:,} of the {in_file:,} weights of {file}, and so does {flag}.")
    return tensors


def read_init_lora(args: Args) -> Tensors:
    """The tensors of --init_lora as our export would have them, and the extra parameters that were saved with it."""
    file = _init_lora_file(args)
    with blame(f"Cannot read --init_lora {file}", "Give a LoRA's file, or the folder of an earlier run."):
        file.stat()
    tensors = _read_lora(file, "--init_lora", args, find_family(args))
    if (extra := file.with_name(_EXTRA)).is_file() and _is_ours(file):
        with blame(f"Cannot read {extra}", "Restore it, or remove it."):
            tensors |= {export_name(name): value for name, value in safetensors.torch.load_file(extra).items()}
    return tensors


def _naming(layers: set[str], model: nn.Module, usual: Sequence[str]) -> list[str] | None:
    """The shortest endings that name these layers of a model and no others; None if the usual ones do."""
    known = _adaptable(model)
    for endings in (usual, *({_ending(layer, count) for layer in layers} for count in (1, 2))):
        if {name for ending in endings for name in _matching(known, ending)} == layers:
            return None if endings is usual else sorted(endings)
    return sorted(layers)


def _options_of_lora(tensors: Tensors, args: Args, family: type[Family]) -> dict[str, Any]:
    """The options that would have made this LoRA."""
    downs = {key.partition(".lora_")[0]: value for key, value in tensors.items() if ".lora_A." in key}
    in_denoiser = {name.partition(".")[2] for name in downs if name.startswith(family.denoiser_name)}
    in_encoders = {_ending(name, 1) for name in downs if name.startswith("text_encoder")}
    return {
        "rank": max(map(len, downs.values())),
        "lora_layers": _naming(in_denoiser, _hollow(args, family.denoiser_name), family.targets) or None,
        "train_text_encoder": bool(in_encoders),
        "text_encoder_lora_layers": None if in_encoders <= set(CLIP_TARGETS) else sorted(in_encoders),
        "use_dora": any("magnitude" in key for key in tensors),
    }


def _with_init_lora(given: Args, family: type[Family], checkpoint: Checkpoint | None) -> tuple[Args, Tensors]:
    """The options with the rank and layers of --init_lora, unless they are given. A resume needs no file."""
    if not given.init_lora:
        return given, {}
    tensors = {} if checkpoint else read_init_lora(given)
    found = checkpoint.options if checkpoint else _options_of_lora(tensors, given, family)
    names = {"rank", "lora_layers", "train_text_encoder", "text_encoder_lora_layers", "use_dora"} - _given(given)
    args = _options(vars(given) | {name: found[name] for name in names & found.keys()}, _given(given))
    if tensors and args.rank < found["rank"]:
        raise UserError(f"--rank {args.rank} cannot hold --init_lora, whose rank is {found['rank']}. Leave it out.")
    check_args(args)
    return args, tensors


def load_init_lora(model: TrainedModel, tensors: Tensors, args: Args) -> None:
    """Start from a LoRA. The layers and the ranks that it lacks start afresh, and so add nothing yet."""
    parameters = {export_name(name): parameter for name, parameter in model.trainable().items()}
    if extra := [key for key in tensors if key not in parameters and not is_lora(key)]:
        warn(f"--init_lora comes with {some(extra)}, which no hook of this run trains. It is left out.")
    for key, value in tensors.items():
        if key in extra:
            continue
        if key not in parameters:
            flags = "--lora_layers, --lora_blocks, --no_use_dora, --no_train_unet and --no_train_text_encoder"
            raise UserError(f"--init_lora has {key}, which this run does not train. Leave out {flags}.")
        target = parameters[key].data
        if ".lora_A." in key:
            target = target[: len(value)]
        elif ".lora_B." in key:
            target = target[:, : value.shape[1]]
        if value.shape != target.shape:
            raise UserError(f"--init_lora has {key} as {tuple(value.shape)}. Use the --rank and base that made it.")
        target.copy_(value.float() / export_scale(key, args))


def _training_adapter_file(args: Args) -> Path:
    """The file that --training_adapter means. A folder or a Hub id alone stands for its file of the usual name."""
    name = _local_file("/".join(args.training_adapter), "--training_adapter", args)
    path = Path(name) if _names_a_file(name) else Path(name, "pytorch_lora_weights.safetensors")
    with blame(f"Cannot find --training_adapter {name}", "Give a LoRA's file, or a Hub id and the file's name."):
        if path.exists() or path.is_absolute() or len(path.parts) < 3:
            path.stat()
            return path
        owner, repository, *rest = path.parts
        return Path(huggingface_hub.hf_hub_download(f"{owner}/{repository}", "/".join(rest), **hub_options(args)))


def _read_training_adapter(args: Args, family: type[Family]) -> Tensors:
    """Its tensors, by their names within the denoiser."""
    tensors = _read_lora(file := _training_adapter_file(args), "--training_adapter", args, family)
    if others := [key for key in tensors if "magnitude" in key or not key.startswith(family.denoiser_name)]:
        raise UserError(f"--training_adapter {file} has {others[0]}. Give a plain LoRA of the denoiser alone.")
    return {key.partition(".")[2]: value for key, value in tensors.items()}


def _add_training_adapter(family: Family, tensors: Tensors) -> None:
    """Add that LoRA to the layers' outputs. As buffers that peft knows nothing of, it neither trains nor is saved."""

    def add(layer: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        if family._is_sampling:
            return output
        x, base = inputs[0].to(family.dtype), getattr(layer, "base_layer", layer)
        if isinstance(base, nn.Conv2d):
            return output + F.conv2d(F.conv2d(x, layer._helper_A, None, base.stride, base.padding), layer._helper_B)
        return output + F.linear(F.linear(x, layer._helper_A), layer._helper_B)

    for key, value in tensors.items():
        name, half = key.removesuffix(".weight").split(".lora_")
        layer = family.denoiser.get_submodule(name)
        layer.register_buffer(f"_helper_{half}", value.to(family.dtype), persistent=False)
        if half == "A":
            layer.register_forward_hook(add)


def serialize(tensors: Tensors, header: dict[str, str], args: Args) -> bytes:
    """A safetensors file in --save_dtype. Copies are cast, never the live weights."""
    if not tensors:
        raise UserError("A file of the export would hold no tensors. Change `export_files` to save what trains.")
    kinds = {key: torch.float32 if key.endswith(".alpha") else DTYPES[args.save_dtype] for key in tensors}
    cast = {key: value.to("cpu", kinds[key]).contiguous() for key, value in tensors.items()}
    if not all(value.isfinite().all() for value in cast.values()):
        raise UserError(f"The weights are too large for --save_dtype {args.save_dtype}. Choose fp32 or bf16.")
    return safetensors.torch.save(cast, {"format": "pt", "written_by": _SIGNATURE, **header})


def _trigger_header(prompts: Sequence[str]) -> dict[str, str]:
    tags = json.dumps({"subject": dict.fromkeys(prompts, 1)})  # where A1111 looks for triggers
    return {"modelspec.trigger_phrase": ", ".join(prompts), "ss_tag_frequency": tags}


def _hub_id(name: str) -> str | None:
    """The repository that a model's id or a file's address names. None for a local path."""
    if file := _on_the_hub(name):
        return file["repo_id"]
    is_id = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) and not _names_a_file(name)
    return name if is_id and not os.path.exists(name) else None


def _public_name(name: str) -> str:
    """A model or a file as others may be told of it: its place on the Hub, or else its name without the path."""
    if _hub_id(name):
        return name.partition("?")[0]
    return Path(os.path.abspath(name)).name


def _base_header(args: Args) -> dict[str, str]:
    """The base's Hub id, and its bare name."""
    base = args.pretrained_model_name_or_path
    name = _public_name(base).rpartition("/")[2]
    return {"base_model": _hub_id(base) or name, "ss_sd_model_name": name}


def kohya_file(weights: Tensors, family: Family, header: dict[str, str], args: Args) -> bytes:
    """The LoRA as ComfyUI, A1111 and sd-scripts name it, with its true alpha."""
    parts = {"A": "lora_down.weight", "B": "lora_up.weight", "magnitude_vector": "dora_scale"}
    tensors = {}
    for name, value in weights.items():
        path, part = export_name(name).removesuffix(".weight").split(".lora_")
        layer = family.kohya_name(*path.split(".", 1))
        if part == "magnitude_vector":  # shaped to broadcast over the layer's weight
            value = value.view(-1, *[1] * (weights[name.replace("magnitude_vector", "A")].ndim - 1))
        tensors[f"{layer}.{parts[part]}"] = value
        tensors[f"{layer}.alpha"] = torch.tensor(float(args.lora_alpha))
    title = Path(args.output_dir).resolve().name if args.output_name == "pytorch_lora_weights" else args.output_name
    velocity = family.scheduler.config.get("prediction_type") == "v_prediction"
    about = {
        "ss_network_module": "networks.lora",
        "ss_network_dim": str(args.rank),
        "ss_network_alpha": str(args.lora_alpha),
        "ss_output_name": title,
        "modelspec.sai_model_spec": "1.0.1",
        "modelspec.implementation": "diffusers",
        "modelspec.title": title,
        "modelspec.resolution": f"{args.resolution}x{args.resolution}",
        "modelspec.prediction_type": "v" if velocity else "epsilon",
    }
    header = _trigger_header([args.instance_prompt or ""]) | _base_header(args) | header
    return serialize(tensors, header | about | family.kohya_header(), args)


def export_names(args: Args) -> list[str]:
    """The names that `export_files` may give, unless it was changed."""
    return [f"{args.output_name}.safetensors", f"{args.output_name}_kohya.safetensors", _EXTRA, "lora_config.json"]


def export_files(model: TrainedModel, weights: Tensors, step: int) -> dict[str, bytes]:
    """The content of each file that holds the result, by name."""
    args = model.args
    lora = {name: value for name, value in weights.items() if is_lora(name)}
    for component in model.trained_names:
        if not any(name.startswith(f"{component}.") for name in lora):
            raise UserError(f"The {component} has no LoRA to export. For another adapter, change `export_files` too.")
    lora_name, kohya_name, extra_name, config_name = export_names(args)
    header = {"training_info": json.dumps({"step": step})} | _trigger_header(model._prompts) | _base_header(args)
    configs = model.lora_configs()
    for_inference = {"lora_alpha": args.rank, "lora_dropout": 0.0}  # diffusers would leave dropout switched on
    metadata = {f"{name}.{key}": value for name in configs for key, value in (configs[name] | for_inference).items()}
    scaled = {export_name(name): value * export_scale(name, args) for name, value in lora.items()}
    files = {
        lora_name: serialize(scaled, header | {"lora_adapter_metadata": json.dumps(metadata)}, args),
        config_name: json.dumps(configs, indent=2).encode(),
    }
    if args.output_kohya_format:
        files[kohya_name] = kohya_file(lora, model.family, header, args)
    if extra := {name: value for name, value in weights.items() if not is_lora(name)}:
        files[extra_name] = serialize(extra, header, args)
    return files


def export_lora(folder: Path, model: TrainedModel, weights: Tensors, step: int) -> None:
    """Write those files. All are whole on disk before the first takes its name."""
    with ExitStack() as stack:
        for name, content in export_files(model, weights, step).items():
            stack.enter_context(written_aside(folder / name)).write_bytes(content)


def _try_export(model: TrainedModel) -> list[str]:
    """Export the untrained weights, so that an export that cannot work costs no training. Returns the files' names."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:  # a virus scanner may hold a file
        export_lora(Path(folder), model, {name: value.data for name, value in model.trainable().items()}, 0)
        if not (names := sorted(os.listdir(folder))):
            raise UserError("The export writes no file. Change `export_files` to save what trains.")
        return names


def _remove_origins(folder: Path) -> None:
    """Take out of a saved pipeline's configs the paths that its parts were loaded from."""
    for path in [folder / "model_index.json", *folder.glob("*/*config.json")]:
        config = json.loads(path.read_bytes(), object_pairs_hook=_without_origin)
        path.write_bytes(json.dumps(config, indent=2).encode())


def _without_origin(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    return {key: value for key, value in pairs if not key.endswith(("name_or_path", "_file"))}


def export_pipeline(folder: Path, family: Family, args: Args) -> None:
    """Write the fine-tuned pipeline. Its index comes last, so a folder that has one is whole."""
    pipe, dtype = family.pipe, DTYPES[args.save_dtype]

    def cast(model: nn.Module, state: Tensors, *_: object) -> None:  # what is saved, and never the live weights
        state.update({key: value.to("cpu", dtype) for key, value in state.items() if value.is_floating_point()})

    pipe.scheduler = family.scheduler
    with ExitStack() as hooks, written_aside(staging := folder / f"{PARTIAL}pipeline") as aside:
        for part in pipe.components.values():
            if isinstance(part, nn.Module):
                hooks.enter_context(part.register_state_dict_post_hook(cast))
        pipe.save_pretrained(aside)
        _remove_origins(aside)
    for path in sorted(staging.iterdir(), key=lambda path: path.name == "model_index.json"):
        _retried(path.rename, folder / path.name)
    remove(staging)


# =====================================================================================================================
# Optimisation
# =====================================================================================================================

# From this step on: the factor that the fp16 loss scale grows by, and the steps between two growths.
SCALER_STAGES = {0: (2.0, 25), 500: (1.8, 50), 1000: (1.6, 50), 2000: (1.3, 100), 4000: (1.15, 100)}


class Schedule:
    """The multiplier of the rate, as a plain function of the optimizer steps done."""

    def __init__(self, name: str, args: Args, plan: Plan, peak: float) -> None:
        self.name, self.args, self.length = name, args, args.lr_decay_steps or plan.steps
        self.start = 0.04 if args.min_lr is None else args.min_lr / peak
        self.end = 1e-7 / peak if name == "polynomial" else 0.0  # as in diffusers
        if name in ("constant", "piecewise_constant"):
            self.warmup: float = 0
        elif name == "one_cycle":
            self.warmup = 0.3 * self.length
        elif args.lr_warmup_epochs is not None:
            self.warmup = round(args.lr_warmup_epochs * plan.steps_per_epoch)
        elif args.lr_warmup_steps is not None:
            self.warmup = args.lr_warmup_steps
        else:
            self.warmup = self.length // 50 if args.lr_decay_steps else 500
        epochs = max(self.length - self.warmup, 1) / plan.steps_per_epoch
        self.cycles = math.ceil(math.sqrt(epochs)) if args.lr_num_cycles == "auto" else args.lr_num_cycles
        self.rules = self.read_rules(args.lr_step_rules or "") if name == "piecewise_constant" else [(math.inf, 1.0)]
        if name == "one_cycle" and self.start > 1:
            raise UserError(f"--min_lr is above the peak rate of {peak:g}. Lower it.")

    @staticmethod
    def read_rules(text: str) -> list[tuple[float, float]]:
        """Pairs of (the step that it holds until, multiplier)."""
        with blame("piecewise_constant needs --lr_step_rules", "Write multiplier:step,...,multiplier."):
            *rules, (last,) = [rule.split(":") for rule in text.split(",")]
            return [*sorted((COUNT(until), AMOUNT(value)) for value, until in rules), (math.inf, AMOUNT(last))]

    def __call__(self, step: int) -> float:
        args = self.args
        if step < self.warmup and self.name == "one_cycle":
            risen = CURVES[args.lr_rise_shape](step / self.warmup) ** args.lr_rise_exponent
            return self.start + (1 - self.start) * risen
        if step < self.warmup:
            return step / self.warmup
        done = min((step - self.warmup) / max(self.length - self.warmup, 1e-9), 1.0)
        rule = next(value for until, value in self.rules if step < until)
        return rule * (self.end + (1 - self.end) * SCHEDULES[self.name](done, args, self.cycles))


@dataclass
class Recipe:
    """How one part of the model is optimised."""

    name: str
    settings: dict[str, Any]
    schedule: Schedule


def optimizer_class(name: str) -> Any:
    """An optimizer from its own package."""
    module, kind, package = OPTIMIZERS[name]
    return getattr(require(module, package, f"The optimizer {name}"), kind)


def make_optimizer(name: str, settings: dict[str, Any], parameters: Sequence[Tensor]) -> torch.optim.Optimizer:
    """The optimizer, fused where torch has a fused one."""
    fused = {"fused": True} if name == "adamw" and "foreach" not in settings else {}
    with blame(f"{name} refuses its settings", "Check --optimizer_args and --text_encoder_optimizer_args."):
        return optimizer_class(name)(parameters, **fused | settings)


def parse_optimizer_args(words: Sequence[str] | None, flag: str) -> dict[str, Any]:
    """key=value pairs, apart or in one word, bare or as a quoted list. A value is a literal, a truth or else text."""
    filler, settings = " ,;\"'“”‘’\\\n\t", dict[str, Any]()
    line = " ".join(words or []).strip(filler)
    line = line[1:-1] if line.startswith("[") and line.endswith("]") else line
    before, *parts = (part.strip(filler) for part in re.split(r"\b([A-Za-z_]\w*)\s*=", line))
    if before or not all(parts):
        raise UserError(f"{flag}: {before or line!r} is not key=value. Write it like betas=0.9,0.99 eps=1e-8.")
    for key, text in zip(parts[::2], parts[1::2], strict=True):
        settings[key] = {"true": True, "false": False, "none": None, "inf": math.inf}.get(text.lower(), text)
        with suppress(ValueError, SyntaxError, TypeError):
            settings[key] = ast.literal_eval(text)
    return settings


def _as_its_type(value: Any, parameter: inspect.Parameter, flag: str) -> Any:
    """An optimizer's argument, if it is of the kind that its default or its annotation shows."""
    default, numbers = parameter.default, (int, float)
    if value is None and default is None:
        return None
    kind: type
    if isinstance(default, bool) or (default is None and "bool" in str(parameter.annotation)):
        wanted, kind, fits = "true or false", bool, value in (0, 1)
    elif isinstance(default, tuple):
        is_list = isinstance(value, tuple | list) and all(type(item) in numbers for item in value)
        wanted, kind, fits = f"{len(default)} numbers, with commas", tuple, is_list and len(value) == len(default)
    elif isinstance(default, int) and default:  # 0 is how some packages write a real number
        wanted, kind, fits = "a whole number", int, type(value) in numbers and value % 1 == 0
    elif isinstance(default, str):
        wanted, kind, fits = "a word", str, isinstance(value, str)
    else:
        wanted, kind, fits = "a number", type(value), type(value) in numbers
    if not fits:
        raise UserError(f"--{flag}: {parameter.name} cannot be {value!r}. Give it {wanted}.")
    return kind(value)


def optimizer_settings(
    name: str, base: dict[str, Any], flags: dict[str, Any], flag: str, args: Args
) -> dict[str, Any]:
    """The optimizer's own defaults, under `base`, under the `flags` that are set, under the key=value of `flag`."""
    signature = inspect.signature(optimizer_class(name)).parameters
    own = {key: value.default for key, value in signature.items() if value.default is not value.empty}
    if name == "prodigy":
        names = {"beta3", "decouple", "use_bias_correction", "safeguard_warmup"} - set(base)
        flags = flags | {key: getattr(args, f"prodigy_{key}") for key in sorted(names)}
    chosen = {key: value for key, value in flags.items() if key in own and value not in (None, (None, None))}
    if "betas" in chosen:
        chosen["betas"] = tuple(own["betas"][i] if beta is None else beta for i, beta in enumerate(chosen["betas"]))
    extra = parse_optimizer_args(getattr(args, flag), f"--{flag}")
    for key in extra:
        if key not in own or key in chosen:
            problem = "is also set by its own flag" if key in chosen else f"is not an argument of {name}"
            raise UserError(f"--{flag}: {key} {problem}. Remove it.")
        extra[key] = _as_its_type(extra[key], signature[key], flag)
    return {key: own[key] for key in ("lr", "betas", "eps", "weight_decay") if key in own} | base | chosen | extra


def denoiser_recipe(args: Args, family: type[Family], plan: Plan) -> Recipe:
    """The family's defaults hold for AdamW alone."""
    name = "adamw8bit" if args.use_8bit_adam else args.optimizer
    betas = args.adam_beta1, args.adam_beta2
    flags = {
        "lr": args.learning_rate,
        "betas": betas,
        "eps": args.adam_epsilon,
        "weight_decay": args.adam_weight_decay,
    }
    settings = optimizer_settings(name, family.adamw if "adamw" in name else {}, flags, "optimizer_args", args)
    make_optimizer(name, settings, [nn.Parameter(torch.zeros(1))])  # a trial
    return Recipe(name, settings, Schedule(args.lr_scheduler, args, plan, settings["lr"]))


def text_recipe(args: Args, family: type[Family], plan: Plan, denoiser: Recipe) -> Recipe:
    """The text encoder inherits the denoiser's settings only if it has the same optimizer."""
    name, peak = args.text_encoder_optimizer or denoiser.name, denoiser.settings["lr"]
    base = denoiser.settings if name == denoiser.name else {}
    if "adamw" in name:
        base = family.adamw | base | family.adamw_for_text
    rate = peak * args.text_encoder_lr_scale if args.text_encoder_lr_scale else args.text_encoder_lr
    flags = {"lr": rate, "weight_decay": args.adam_weight_decay_text_encoder}
    settings = optimizer_settings(name, base, flags, "text_encoder_optimizer_args", args)
    make_optimizer(name, settings, [nn.Parameter(torch.zeros(1))])  # a trial
    return Recipe(name, settings, Schedule(args.text_encoder_lr_scheduler or args.lr_scheduler, args, plan, peak))


def make_recipes(args: Args, family: type[Family], plan: Plan) -> dict[str, Recipe]:
    """A recipe for each part that trains. This needs no model, so its errors come early."""
    denoiser = denoiser_recipe(args, family, plan)
    recipes = {"denoiser": denoiser} if args.train_unet else {}
    if args.train_text_encoder:
        recipes["text_encoder"] = text_recipe(args, family, plan, denoiser)
    for part, recipe in recipes.items():
        rate, warmup = recipe.settings["lr"], recipe.schedule.warmup
        if recipe.name in ("prodigy", "dadaptation") and rate <= 0.1:
            warn(f"{recipe.name} finds its own rate, which {rate:g} scales down. Leave the {part}'s rate unset.")
        if warmup > plan.steps / 2:
            warn(f"The {part}'s warm-up takes {warmup:g} of {plan.steps} steps. Lower --lr_warmup_steps.")
        if args.scale_lr:
            recipe.settings["lr"] *= plan.photos_per_step
    return recipes


def _usual_part(name: str, recipes: dict[str, Recipe]) -> str:
    """The part whose optimizer has a parameter, unless that is optimised apart."""
    if name.startswith("text_encoder") and "text_encoder" in recipes:
        return "text_encoder"
    return "denoiser" if "denoiser" in recipes else "text_encoder"


def _share_out(
    model: TrainedModel, recipes: dict[str, Recipe], plan: Plan
) -> tuple[dict[str, Recipe], dict[str, str]]:
    """The recipes with those of the parameters that are optimised apart, and each parameter's part."""
    trainable, all_recipes = model.trainable(), dict(recipes)
    parts = {name: _usual_part(name, recipes) for name in trainable}
    for part, (parameters, settings) in model._apart.items():
        names = [name for name, parameter in trainable.items() if parameter in parameters]
        usual = recipes[_usual_part(names[0], recipes)]
        scaled = {"lr": settings["lr"] * plan.photos_per_step} if model.args.scale_lr and "lr" in settings else {}
        all_recipes[part] = replace(usual, settings=usual.settings | settings | scaled)
        parts |= dict.fromkeys(names, part)
    return {part: recipe for part, recipe in all_recipes.items() if part in parts.values()}, parts


class JointOptimizer:
    """The parts' optimizers as one, so that gradients are unscaled once, clipped together and skipped together."""

    def __init__(
        self,
        recipes: dict[str, Recipe],
        parameters: dict[str, Any],
        scaler: Any,
        args: Args,
        parts: dict[str, str] | None = None,  # by a parameter's name, the key of its recipe
    ) -> None:
        self.recipes, self.scaler, self.args = recipes, scaler, args
        self.parameters = list(parameters.values())
        owned: dict[str, list[Tensor]] = {part: [] for part in recipes}
        for name, parameter in parameters.items():
            owned[parts[name] if parts else _usual_part(name, recipes)].append(parameter)
        self.optimizers = {
            part: make_optimizer(recipe.name, recipe.settings, owned[part]) for part, recipe in recipes.items()
        }

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """Where the scaler finds the gradients."""
        return [group for optimizer in self.optimizers.values() for group in optimizer.param_groups]

    def set_rates(self, step: int) -> dict[str, float]:
        """Apply the schedules, and return each component's rate: for an adaptive optimizer, d times lr."""
        rates = {}
        for part, recipe in self.recipes.items():
            (group,) = self.optimizers[part].param_groups
            group["lr"] = recipe.settings["lr"] * recipe.schedule(step)
            rates[part] = float(group["lr"] * group.get("d", 1.0))
        if self.args.grad_scaler_schedule:
            factor, interval = SCALER_STAGES[max(start for start in SCALER_STAGES if start <= step)]
            self.scaler.set_growth_factor(factor)
            self.scaler.set_backoff_factor(1 / factor)
            self.scaler.set_growth_interval(interval)
        return rates

    def clip(self) -> Tensor:
        """Unscale and clip the gradients, and return their joint norm from before the clipping."""
        self.scaler.unscale_(self)
        return nn.utils.clip_grad_norm_(self.parameters, self.args.max_grad_norm or math.inf)

    def step(self) -> None:
        """Step each part's optimizer."""
        for optimizer in self.optimizers.values():
            optimizer.step()

    def update(self, overflowed: bool | None = None) -> None:
        """Change the weights, and clear the gradients. Unless told, the scaler asks the device if they overflowed."""
        if overflowed is None:
            self.scaler.step(self)
        elif not overflowed:
            self.step()
        self.scaler.update()
        for optimizer in self.optimizers.values():
            optimizer.zero_grad()

    def state_dict(self) -> dict[str, Any]:
        """The state of the scaler, and that of each optimizer under a key that says which kind it is."""
        states = {f"{part}/{self.recipes[part].name}": value.state_dict() for part, value in self.optimizers.items()}
        return states | {"scaler": self.scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what was learnt, and keep this run's settings. An optimizer of another kind starts afresh."""
        for part, recipe in self.recipes.items():
            if saved := state.get(f"{part}/{recipe.name}"):
                optimizer = self.optimizers[part]
                learnt = ("params", "d", "d_max", "d_numerator", "numerator_weighted", "k")  # by the adaptive ones
                settings = {key: value for key, value in optimizer.param_groups[0].items() if key not in learnt}
                optimizer.load_state_dict(saved | {"param_groups": [saved["param_groups"][0] | settings]})
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])


def make_scaler(accelerator: Any, args: Args) -> Any:
    """The loss scaler, which is a no-op outside fp16. accelerate makes none on the CPU, where fp16 underflows too."""
    start = 2**17.5 if args.grad_scaler_schedule else 2.0**16
    scaler = torch.GradScaler(accelerator.device.type, start, enabled=accelerator.mixed_precision == "fp16")
    accelerator.scaler = scaler if scaler.is_enabled() else None  # `accelerator.backward` scales with it
    return scaler


# =====================================================================================================================
# Checkpoints
# =====================================================================================================================

CHECKPOINT_FORMAT = 2
_LAST = "last-step"  # with a number, the folder of the state at a run's end. The rotation leaves it alone
# For programs to read. It is each flag's own `resume` rule that decides.
FIXED_ON_RESUME = "|".join(_flags_that_resume("refuse"))
FREE_ON_RESUME = "|".join(_flags_that_resume("accept", "rescore"))
CHOOSES_THE_BEST = tuple(_flags_that_resume("rescore"))


@dataclass
class Progress:
    """How far a run has come, and what it has recorded."""

    step: int = 0
    position: int = 0  # photos seen, over all processes
    metrics: list[dict[str, Any]] = field(default_factory=list)
    validations: list[dict[str, Any]] = field(default_factory=list)  # each: step, scores, samples, memorised
    best: dict[str, Any] | None = None  # one of those
    losses: list[float] = field(default_factory=list)  # of every step up to `step`; an old checkpoint lacks its own


class Weights:
    """The trained weights: as they are, as their moving average, and as they were at the best step."""

    def __init__(self, parameters: dict[str, nn.Parameter], ema_decay: float) -> None:
        self.parameters, self.ema_decay = parameters, ema_decay
        self.average = {name: value.detach().clone() for name, value in parameters.items() if ema_decay}
        self.best: Tensors = {}
        self.parked: Tensors = {}

    def live(self) -> Tensors:
        """What the optimizer works on, even while the average stands in for it."""
        return self.parked or {name: value.data for name, value in self.parameters.items()}

    def exported(self) -> Tensors:
        """What is sampled and exported."""
        return self.average or self.live()

    def update_average(self, step: int) -> None:
        """Move the average. Dividing by 1 - decay^step, as Adam does, keeps the untrained start out of it."""
        if self.average:
            pull = (1 - self.ema_decay) / (1 - self.ema_decay**step)
            torch._foreach_lerp_(list(self.average.values()), list(self.live().values()), pull)

    @contextmanager
    def averaged(self, lock: Any) -> Iterator[None]:
        """Let the model run on the average, if there is one."""
        with lock:
            self.parked = self.live() if self.average else {}
            for name, value in self.average.items():
                self.parameters[name].data = value
        try:
            yield
        finally:
            with lock:
                for name, value in self.parked.items():
                    self.parameters[name].data = value
                self.parked = {}

    def state_dict(self) -> dict[str, Tensors]:
        """All three, for a checkpoint."""
        return {"live": self.live(), "average": self.average, "best": self.best}

    def load_state_dict(self, state: dict[str, Tensors]) -> None:
        """Copy a checkpoint's weights in. An average that it lacks starts from them."""
        saved, own = ({name: value.shape for name, value in part.items()} for part in (state["live"], self.live()))
        if saved != own:
            raise UserError("The checkpoint was trained on other layers. Use its --pretrained_model_name_or_path.")
        for name, parameter in self.parameters.items():
            parameter.data.copy_(state["live"][name])
            if self.average:
                self.average[name].copy_((state["average"] or state["live"])[name])
        self.best = state["best"]


@dataclass
class Run:
    """A run under way. This is what the hooks are given."""

    args: Args  # with every default filled in
    config: dict[str, Any]  # the options as the user gave them
    accelerator: Any
    plan: Plan
    dataset: DreamBoothDataset
    objective: Objective
    cache: Cache
    model: TrainedModel
    weights: Weights
    optimizer: JointOptimizer
    progress: Progress
    lock: Any = field(default_factory=threading.RLock)  # held while the state is not that of a whole step
    sound: bool = True  # false once the state must not be saved
    _is_exported: bool = False
    _terms: dict[str, list[Tensor]] = field(default_factory=dict)  # what the loss has logged in the step under way

    def __repr__(self) -> str:
        prompts = some([repr(prompt) for prompt in self.model._prompts])
        return f"<Run of {prompts}: step {self.progress.step} of {self.plan.steps}, in {self.folder}>"

    @property
    def family(self) -> Family:
        """The base."""
        return self.model.family

    @property
    def folder(self) -> Path:
        """The output folder."""
        return Path(self.args.output_dir)


@dataclass
class Checkpoint:
    """A checkpoint that has been found whole."""

    folder: Path
    options: dict[str, Any]
    photos: int
    progress: Progress
    _contents: int | None = None  # like `photos`, for their bytes
    _results: list[str] | None = None  # the exported names, if the run ended at this step with nothing left to do


def _numbered(folder: Path, stem: str) -> dict[int, Path]:
    """The folders called <stem>-<number>, by rising number."""
    paths = [path for path in folder.glob(f"{stem}-*") if re.fullmatch(rf"{stem}-(0|[1-9][0-9]*)", path.name)]
    return dict(sorted((int(path.name.rpartition("-")[2]), path) for path in paths if path.is_dir()))


def checkpoints_in(folder: Path) -> dict[int, Path]:
    """The folders called checkpoint-<number>, by rising step."""
    return _numbered(folder, "checkpoint")


def _states_in(folder: Path) -> list[tuple[int, Path]]:
    """All that a run could go on from, with its step. The latest comes last."""
    return sorted([*checkpoints_in(folder).items(), *_numbered(folder, _LAST).items()])


def sha256(path: Path) -> str:
    """A file's checksum."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def fingerprint(photos: Sequence[Photo]) -> int:
    """Changes when photos are added, removed, resized or captioned anew."""
    return hash_of([(photo.size, photo.caption) for photo in photos])


def _contents(photos: Sequence[Photo], args: Args) -> int:
    """Changes when a photo is replaced by another too, and with what a list of subjects says of it."""
    subjects = [_subject_of(photo, args) for photo in photos] if _lists_subjects(args) else []
    pictures = [*photos, *(photo.reference for photo in photos if photo.reference)]
    return hash_of([photo._digest for photo in pictures] + [(each.prompt, each.repeats) for each in subjects])


def check_finite(weights: Tensors, step: int) -> None:
    """Refuse to save weights that have diverged."""
    if not all(value.isfinite().all() for value in weights.values()):
        raise UserError(f"Training diverged: the weights are not finite at step {step}. Lower --learning_rate.")


def _write_state(run: Run, folder: Path, with_lora: bool) -> None:
    """Write all that a resume needs."""
    check_finite(run.weights.live(), run.progress.step)
    with written_aside(folder) as aside:
        aside.mkdir()
        with (aside / "state.pt").open("wb") as file:  # given a path, torch would hide the OSError of a full disk
            torch.save({"weights": run.weights.state_dict(), "optimizer": run.optimizer.state_dict()}, file)
        if with_lora:
            with _side_job("Exporting a checkpoint's LoRA"):
                export_lora(aside, run.model, run.weights.exported(), run.progress.step)
        (aside / "config.yaml").write_bytes(to_yaml(run.config).encode())
        state = {
            "format_version": CHECKPOINT_FORMAT,
            "sha256": sha256(aside / "state.pt"),
            "options": recorded_options(run.args),
            "photos": fingerprint(run.dataset.photos),
            "contents": _contents(run.dataset.photos, run.args),
            "progress": asdict(run.progress),
            "results": None,
        }
        (aside / "state.json").write_text(json.dumps(state))


def _update_states(run: Run, results: list[str] | None = None) -> None:
    """Add what has happened since this step was saved: its validation, or the end of the run."""
    accepted = {name: getattr(run.args, name) for name in _flags_that_resume("accept", "rescore")}
    for step, folder in _states_in(run.folder):
        if step == run.progress.step:
            with _side_job(f"Updating {folder}"):  # a resume would only do that work again
                state = json.loads((folder / "state.json").read_bytes())
                state |= {"format_version": CHECKPOINT_FORMAT, "progress": asdict(run.progress), "results": results}
                write_file(folder / "state.json", json.dumps(state | {"options": state["options"] | accepted}))


def _discard(folders: Iterable[Path], args: Args) -> None:
    """Delete saved states, unless they are somebody else's or hold an input. A kill leaves no half of one."""
    for folder in folders:
        if _is_ours(folder) and not _input_within(folder, _inputs(args)):
            with _side_job("Deleting an old checkpoint"):  # the next rotation tries again
                remove(_retried(folder.rename, folder.with_name(PARTIAL + secrets.token_hex(4))))


def save_checkpoint(run: Run) -> Path:
    """Write checkpoint-<step>, unless it is there, and only then rotate the older ones away."""
    if not (folder := run.folder / f"checkpoint-{run.progress.step}").exists():
        _write_state(run, folder, with_lora=not run.args.full_finetune)
        if limit := run.args.checkpoints_total_limit:
            _discard(list(filter(_is_ours, checkpoints_in(run.folder).values()))[:-limit], run.args)
    return folder


def _last_state(run: Run) -> Path:
    return run.folder / f"{_LAST}-{run.progress.step}"


def _save_and_export(run: Run) -> None:
    """At the last step: the state, from which the run can be made longer, and the result. Neither needs the other."""
    check_finite(run.weights.exported(), run.progress.step)
    if not (folder := _last_state(run)).exists():
        with _side_job("Saving the last step's state"):
            _write_state(run, folder, with_lora=False)
            _discard([path for path in _numbered(run.folder, _LAST).values() if path != folder], run.args)
    if run.args.full_finetune:
        with run.weights.averaged(run.lock):
            export_pipeline(run.folder, run.family, run.args)
    else:
        export_lora(run.folder, run.model, run.weights.exported(), run.progress.step)
    run._is_exported = True


class DamagedCheckpoint(UserError):
    """A checkpoint that `latest` passes over."""


def read_checkpoint(folder: Path) -> Checkpoint:
    """Check a checkpoint, and read all of it but the tensors."""
    try:
        state = json.loads((folder / "state.json").read_bytes())
        if state["format_version"] > CHECKPOINT_FORMAT:
            raise UserError(f"{folder} was written by a later version of this script. Update the script.")
        if sha256(folder / "state.pt") != state["sha256"]:
            raise ValueError("state.pt does not match its checksum")
        options, progress = state["options"], Progress(**state["progress"])
        if state["format_version"] == 1:  # it does not say whether its run finished, but the card, written last, does
            card = card_path(folder.parent)
            is_finished = card.is_file() and f"Trained for {progress.step} steps".encode() in card.read_bytes()
            main_file = "model_index.json" if options["full_finetune"] else f"{options['output_name']}.safetensors"
            state["results"] = [main_file] if is_finished else None
        return Checkpoint(folder, options, state["photos"], progress, state.get("contents"), state["results"])
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise DamagedCheckpoint(f"{folder} is damaged, or not from this script ({error}).") from error


def find_checkpoint(args: Args) -> Checkpoint | None:
    """What --resume_from_checkpoint means."""
    wanted, output = args.resume_from_checkpoint, Path(args.output_dir)
    if wanted == "latest":
        for _, folder in reversed(_states_in(output)):
            try:
                return read_checkpoint(folder)
            except DamagedCheckpoint as error:
                warn(f"{error} Passing over it.")
        say(f"There is no checkpoint to resume in {output}; starting afresh.")
    elif wanted:
        folder = output / wanted if len(Path(wanted).parts) == 1 and (output / wanted).is_dir() else Path(wanted)
        if not folder.is_dir():
            raise UserError(f"--resume_from_checkpoint {wanted} is not a folder, here or in {output}. Try latest.")
        try:
            return read_checkpoint(folder)
        except DamagedCheckpoint as error:
            raise UserError(f"{error} Give --resume_from_checkpoint another, or latest.") from error
    return None


def check_resume(
    checkpoint: Checkpoint, args: Args, plan: Plan, photos: Sequence[Photo], family: type[Family] = Family
) -> None:
    """Refuse the changes that the weights cannot take, and report the others."""
    flags, folder = build_parser()._flags, checkpoint.folder
    is_same_photos = checkpoint.photos == fingerprint(photos)
    is_same_photos &= checkpoint._contents in (None, _contents(photos, args))
    is_same_subject = is_same_photos and checkpoint.options["instance_prompt"] == args.instance_prompt
    if not is_same_subject and (args.resume_from_checkpoint == "latest" or checkpoint.progress.step >= plan.steps):
        other = "another --instance_prompt" if is_same_photos else "other photos or captions"
        has_ended = checkpoint._results is not None or folder.name.startswith(_LAST)
        remedy = "For a new run, choose another --output_dir, or leave out --resume_from_checkpoint."
        if checkpoint.progress.step < plan.steps:
            remedy += f" To train on from it all the same, give that flag {folder.name}."
        raise UserError(f"{folder} is {'the end' if has_ended else 'part'} of a run on {other}. {remedy}")
    # A flag that is newer than the checkpoint was at its default.
    earlier = vars(_with_defaults(Args(**checkpoint.options), family)) | checkpoint.options
    for name, now in recorded_options(args).items():
        before, rule = earlier.get(name, now), flags[name].resume if name in flags else "report"
        if before == now:
            continue
        if rule == "refuse":
            raise UserError(f"--{name} is {now}, but {checkpoint.folder} was trained with {before}. Set it back.")
        if rule == "report":
            warn(f"--{name} has changed since the checkpoint, from {before!r} to {now!r}.")
        if rule == "rescore" and checkpoint.progress.best:
            warn(f"--{name} has changed, so the search for the best step starts again.")
            checkpoint.progress.best = None
    if not is_same_photos:
        warn("The photos or their captions have changed since the checkpoint.")
    if checkpoint.progress.step > plan.steps:
        raise UserError(f"{checkpoint.folder} is past this run's {plan.steps} steps. Raise --max_train_steps.")


def load_checkpoint(checkpoint: Checkpoint, run: Run) -> None:
    """Restore weights and optimizer. `weights_only` keeps a checkpoint from running code."""
    with blame(f"Cannot load {checkpoint.folder}", "Give --resume_from_checkpoint another."):
        state = torch.load(checkpoint.folder / "state.pt", map_location="cpu", weights_only=True)
    weights, best = state["weights"], checkpoint.progress.best
    if best and best["step"] == checkpoint.progress.step and not run.args.full_finetune:
        weights["best"] = weights["average"] or weights["live"]  # the tensors were saved before that validation
    run.weights.load_state_dict(weights)
    run.optimizer.load_state_dict(state["optimizer"])


def close_trackers(accelerator: Any, exit_code: int = 0) -> None:
    """Flush and close the trackers. Unlike `end_training`, this waits for no other process."""
    while accelerator.trackers:
        tracker = accelerator.trackers.pop()
        with _side_job(f"The tracker {tracker.name}"):
            if tracker.name == "wandb" and accelerator.is_main_process:
                tracker.run.finish(exit_code=exit_code)  # accelerate would report every run as finished
            else:
                tracker.finish()


class SaveOnSignal:
    """Saves the last whole step on SIGTERM, SIGHUP, Ctrl-C or a crash.

    SIGKILL may follow in less time than a step takes, and Python runs no handler during a backward pass. So a thread
    hears of the signal through the wake-up socket, and saves at once: weights change only under the run's lock.
    Without `exits`, as in a notebook, Ctrl-C is the usual KeyboardInterrupt, and the save is made on its way out.
    On a device that takes operators from one thread only, the main thread saves, between two of its operators.
    """

    _SINGLE_THREADED = ("mps",)  # two threads' operators crash it (PyTorch's issue 197805)

    def __init__(self, run: Run, exits: bool = True) -> None:
        self.run, self.received, self._exits = run, 0, exits
        self._ending = {signal.SIGTERM, signal.SIGINT} if exits else {signal.SIGTERM}  # these end the process
        if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as nohup leaves it
            self._ending.add(signal.SIGHUP)
        self._interrupted = False
        self._saves_in_a_thread = run.accelerator.device.type not in self._SINGLE_THREADED
        self.handlers: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is not threading.main_thread():  # the only one that gets signals
            return self
        self.reader, self.writer = socket.socketpair()
        self.writer.setblocking(False)
        self.wakeup = signal.set_wakeup_fd(self.writer.fileno())
        self.handlers = {number: signal.signal(number, self._handle) for number in {signal.SIGINT, *self._ending}}
        self.listener = threading.Thread(target=self.listen, daemon=True)
        self.listener.start()
        return self

    def _handle(self, number: int, frame: object) -> None:
        """Raise an interrupt, unless it is the first and would tear a step, a save or the processes apart."""
        if number not in self._ending:
            must_wait = self.run.lock._is_owned() or self.run.accelerator.num_processes > 1
            if self._interrupted or not must_wait:
                self._interrupted = True
                raise KeyboardInterrupt
            self._interrupted, self.received = True, self.received or number  # for the next step to find
        elif not self._saves_in_a_thread:
            self.received = self.received or number
            if not self.run.lock._is_owned():
                self.stop()

    def listen(self) -> None:
        """Act on the first signal that ends the process, and on a second Ctrl-C."""
        heard: list[int] = []
        with self.reader:
            for (number,) in iter(partial(self.reader.recv, 1), b""):
                if number not in self._ending:
                    continue
                if number == signal.SIGINT and number in heard:
                    os._exit(128 + number)
                if not heard:
                    self.received = number
                if not heard and self._saves_in_a_thread:
                    # The others work on and pass the word: were they to leave, the main GPU would hang waiting.
                    threading.Timer(0 if self.run.accelerator.is_main_process else 25, self.stop).start()
                heard.append(number)

    def save(self) -> None:
        """Save, if there is anything to save, and say so."""
        run = self.run
        if run.accelerator.is_main_process and run.progress.step and run.sound:
            try:
                saved = _last_state(run) if _last_state(run).exists() else save_checkpoint(run)
                say(f"Stopped. Saved {saved}; go on with --resume_from_checkpoint latest.")
            except UserError as error:
                say(f"Stopped, and could not save: {error}")

    def stop(self) -> NoReturn:
        """Save and leave, from any thread; or raise the interrupt that had to wait."""
        if not self._exits and self.received not in self._ending:
            raise KeyboardInterrupt
        exit_code = 128 + (self.received or signal.SIGTERM)
        with self.run.lock:
            try:
                self.save()
                close_trackers(self.run.accelerator, exit_code)
                if self.run.accelerator.is_main_process:
                    _unlock(self.run.folder / _LOCK)
            finally:
                os._exit(exit_code)

    def __exit__(self, kind: type[BaseException] | None, *error: object) -> None:
        try:
            if self.received in self._ending:
                self.stop()
            if kind or self.received:
                with self.run.lock:
                    self.save()
        finally:
            if self.handlers:
                for number, handler in self.handlers.items():
                    signal.signal(number, signal.SIG_DFL if handler is None else handler)
                signal.set_wakeup_fd(self.wakeup)
                self.writer.close()
                self.listener.join()
        if self.received and not kind:
            raise KeyboardInterrupt


# =====================================================================================================================
# Sampling
# =====================================================================================================================


def parse_sample(text: str, args: Args) -> Sample:
    """A validation prompt, with the settings that it ends in (sd-scripts') and the flags' for the rest."""
    kinds: dict[str, Any] = {"n": str, "m": REAL, "w": _SIDE, "h": _SIDE, "d": SEED, "l": AMOUNT, "s": _SAMPLING_STEPS}
    prompt, *rest = re.split(r"(?:^|\s)--([A-Za-z]+)(?=\s|$)", text)
    remedy = "It may end in --n negative text, --m strength, --w width, --h height, --d seed, --l guidance, --s steps."
    with blame(f"Cannot read --validation_prompt {text!r}", remedy):
        keys = [key.lower() for key in rest[::2]]
        if wrong := [key for key in keys if key not in kinds or keys.count(key) > 1]:
            raise ValueError(f"--{wrong[0]} is unknown or repeated")
        given: dict[str, Any] = {key: kinds[key](value.strip()) for key, value in zip(keys, rest[1::2], strict=True)}
    if args.full_finetune and given.get("m", args.validation_lora_scale) != 1:
        raise UserError("--full_finetune has no LoRA to scale. Remove ' --m' and --validation_lora_scale.")
    return Sample(
        prompt=prompt.strip(),
        negative_prompt=given.get("n", args.validation_negative_prompt),
        lora_scale=given.get("m", args.validation_lora_scale),
        sampler=args.validation_sampler,
        steps=given.get("s", args.validation_inference_steps),
        guidance_scale=given.get("l", args.validation_guidance_scale),
        height=given.get("h", args.validation_height or args.resolution),
        width=given.get("w", args.validation_width or args.resolution),
        seed=given.get("d"),
    )


def _samples_of(texts: Sequence[str], args: Args, family: type[Family]) -> list[Sample]:
    """How these prompts are drawn. In editing, each is for each --validation_image, in the bucket nearest to that."""
    paths, samples = [_local_file(path, "--validation_image", args) for path in args.validation_image or []], []
    for photo in measure([Photo(path) for path in paths if texts]):
        height, width = _sizes_of(photo, make_buckets(args, family.multiple), args)[0]
        size = {
            "validation_height": args.validation_height or height,
            "validation_width": args.validation_width or width,
        }
        for sample in (parse_sample(text, Args(**vars(args) | size)) for text in texts):
            samples.append(replace(sample, reference=View.at(photo, (sample.height, sample.width))))
    return samples or [parse_sample(text, args) for text in texts]


@torch.no_grad()
def generate(family: Family, sample: Sample, texts: Sequence[Tensors], seeds: list[int]) -> Iterator[Image.Image]:
    """A picture for each seed. `texts` is the encoded prompt and negative prompt."""
    kind, changes = SAMPLERS.get(sample.sampler, (type(family.scheduler).__name__, {}))
    family.pipe.scheduler = getattr(diffusers, kind).from_config(family.scheduler.config, **changes)
    problem = f"Cannot draw {sample.width} x {sample.height} px in {sample.steps} steps of {kind}"
    remedy = "Change that with --validation_width, --validation_inference_steps or their like."

    def repeated(text: Tensors, count: int) -> Tensors:
        rows = {name: value.to(family.device) for name, value in stack_text([text] * count).items()}
        return {name: value.to(family.dtype) if value.is_floating_point() else value for name, value in rows.items()}

    at_once = 1 if family._draws_singly else family.args.sample_batch_size
    for start in range(0, len(seeds), at_once):
        numbers = range(len(seeds))[start : start + at_once]
        text, negative = (repeated(part, len(numbers)) for part in family._of_one_length(texts))
        editing: Any = family._editing(text.pop("reference"), sample) if sample.reference else nullcontext({})
        settings = family.sample_kwargs(text, negative, sample, numbers)
        settings |= {"height": sample.height, "width": sample.width, "num_inference_steps": sample.steps}
        generators = [torch.Generator().manual_seed(seeds[number]) for number in numbers]
        with blame(problem, remedy), mock.patch.object(family, "_is_sampling", True), editing as reference:
            images = family.pipe(generator=generators, **settings, **reference).images
        yield from images


def _answering_once(denoiser: Any) -> Any:
    """Have a denoiser repeat its first answer for a while, so that a whole sampling costs one step."""
    forward, answers = denoiser.forward, list[Any]()

    def repeat(*given: Any, **more: Any) -> Any:
        if not answers:
            answers.append(forward(*given, **more))
        return answers[0]

    return mock.patch.object(denoiser, "forward", repeat)


def save_png(path: Path, image: Image.Image, sample: Sample, seed: int) -> None:
    """Write a picture with its prompt and settings as text."""
    info = PngImagePlugin.PngInfo()
    for key, value in (sample._record() | {"seed": seed}).items():
        text = str(value)
        info.add_text(key, Path(text).name if key == "reference" else text)  # a shared picture shows no path
    with written_aside(path) as aside:
        image.save(aside, "PNG", pnginfo=info)


def missing_class_images(args: Args) -> list[Path]:
    """Free names for the class images that have yet to be drawn."""
    paths: list[Path] = []
    for kind in _classes(args) if _draws_classes(args) else []:
        names = (Path(kind.folder, f"class-{number:05d}.png") for number in itertools.count())
        free = (path for path in names if not path.exists())
        paths += itertools.islice(free, args.num_class_images - len(images_in(_class_files(kind, args))))
    return list(dict.fromkeys(paths))


def _class_sample(prompt: str, family: Family, args: Args) -> tuple[Sample, list[Tensors]]:
    """How a class image is drawn, and its encoded prompts. No validation flag bears on it: it is training data."""
    sampler = family.defaults.get("validation_sampler", "model")
    steps, guidance, size = args.class_inference_steps, args.class_guidance_scale, args.resolution
    with torch.no_grad(), family.using(family.encoder_names):
        texts = [family.encode_prompt(text) for text in (prompt, "")]
    return Sample(prompt, "", 0.0, sampler, steps, guidance, size, size), texts


def generate_class_images(paths: Sequence[Path], family: Family, args: Args) -> None:
    """Draw class images with the untouched base."""
    prompts = {Path(kind.folder): kind.prompt for kind in _classes(args)}
    for prompt, group in itertools.groupby(paths, lambda path: prompts.get(path.parent) or args.class_prompt):
        sample, texts = _class_sample(prompt, family, args)
        seeds = {path: hash_of(args.seed, path.name) for path in group}
        with family.using([family.denoiser_name]), progress_bar("Class images", seeds) as bar:
            for path, image in zip(bar, generate(family, sample, texts, list(seeds.values())), strict=True):
                save_png(path, image, sample, seeds[path])


@contextmanager
def lora_strength(model: nn.Module, scale: float) -> Iterator[None]:
    """Scale the adapters for a while. At 0 they are switched off, which takes DoRA's magnitudes out too."""
    from peft.helpers import rescale_adapter_scale
    from peft.tuners.tuners_utils import BaseTunerLayer

    switched_off: list[Any] = [layer for layer in model.modules() if isinstance(layer, BaseTunerLayer) and scale == 0]
    with ExitStack() as stack:
        if scale not in (0, 1):
            stack.enter_context(rescale_adapter_scale(model, scale))
        for layer in switched_off:
            layer._disable_adapters = True  # `enable_adapters` would freeze them, and frozen tensors get moved
            stack.callback(setattr, layer, "_disable_adapters", False)
        yield


def _texts_of(sample: Sample, family: Family) -> list[_Text]:
    return [family._text_for(prompt, sample.reference) for prompt in (sample.prompt, sample.negative_prompt)]


def _draw(model: TrainedModel, cache: Cache, sample: Sample, seeds: list[int]) -> Iterator[Image.Image]:
    """One prompt's pictures, from the model that trains."""
    family, prompts = model.family, _texts_of(sample, model.family)
    # A pipeline takes a model's precision from its first weight, which may be one that trains in fp32.
    is_mixed = family.dtype != torch.float32 and model._trains_bare_weights()
    casting = torch.autocast(family.device.type, family.dtype) if is_mixed else nullcontext()
    reference = {"reference": cache._latents(sample.reference)} if sample.reference else {}
    with casting, lora_strength(model, sample.lora_scale):
        with family.using(cache._encoders_for(prompts)):
            texts = [model.encode([prompt], cache._text_on_device(prompt)) for prompt in prompts]
        yield from generate(family, sample, [texts[0] | reference, texts[1]], seeds)


# =====================================================================================================================
# Validation
# =====================================================================================================================

HELD_OUT_QUANTILES = (0.1, 0.3, 0.5, 0.7, 0.9)


class Embedder:
    """A DINO or CLIP model that turns pictures or texts into unit vectors. It is on the device only while it works."""

    def __init__(self, name: str, device: torch.device, texts: bool = False, **hub: Any) -> None:
        # Under its short name, transformers 5.15 hands this out only where torchvision is installed.
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        self.device = device
        self.model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32, **hub).requires_grad_(False)
        self.processor = AutoImageProcessor.from_pretrained(name, **hub)
        self.has_text = hasattr(self.model, "get_text_features")
        if texts and not self.has_text:
            raise ValueError("it is not a CLIP model")
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name, **hub) if texts else None

    def embed(self, items: Iterable[T], features: Callable[[list[T]], Tensor]) -> Tensor:
        """Run `features` over the items, a few at a time."""
        _move(self.model, self.device)
        try:
            stream = iter(items)
            chunks = iter(lambda: list(itertools.islice(stream, 8)), [])
            return F.normalize(torch.cat([features(chunk).cpu() for chunk in chunks]), dim=1)
        finally:
            _move(self.model, "cpu")

    def images(self, images: Iterable[Image.Image]) -> Tensor:
        """CLIP's image embedding, or else the class token."""

        def features(chunk: list[Image.Image]) -> Tensor:
            pixels = self.processor(chunk, return_tensors="pt").pixel_values.to(self.device)
            if self.has_text:
                return self.model.get_image_features(pixels).pooler_output
            return self.model(pixels).last_hidden_state[:, 0]

        return self.embed(images, features)

    def texts(self, texts: Iterable[str]) -> Tensor:
        """CLIP's text embedding."""

        def features(chunk: list[str]) -> Tensor:
            assert self.tokenizer is not None
            tokens = self.tokenizer(chunk, padding=True, truncation=True, return_tensors="pt").to(self.device)
            return self.model.get_text_features(tokens.input_ids, tokens.attention_mask).pooler_output

        return self.embed(texts, features)


class Scorer:
    """Scores samples as the DreamBooth paper does (Ruiz et al. 2023), and tells when they copy the photos."""

    def __init__(self, args: Args, photos: Sequence[Photo], device: torch.device) -> None:
        self.args, self.subject, self.clip = args, None, None
        self._subjects = _subjects_of(photos, args)
        self.yardstick: float | None = None  # this and the next are means over the subjects
        self.copy_limit = 0.95  # for a single photo, which has no neighbour to go by
        self._own_photos: dict[str, Tensor] = {}  # this and the next are by trigger
        self._copy_limits: dict[str, float] = {}
        if name := args.prompt_score_model:
            if bare := [each.prompt for each in self._subjects if not (each.class_prompt or args.class_prompt)]:
                raise UserError(f"--prompt_score_model needs the class of {bare[0]!r}. Give it a class_prompt.")
            with blame(f"Cannot load --prompt_score_model {name}", "Give a CLIP model's Hub id or folder."):
                self.clip = Embedder(name, device, texts=True, **hub_options(args))
        if name := args.subject_score_model:
            with blame(f"Cannot load --subject_score_model {name}", "Give a DINO model's Hub id or folder."):
                self.subject = Embedder(name, device, **hub_options(args))
                self.photos = self.subject.images(load_image(photo, 256) for photo in photos)
            self._set_yardsticks([_subject_of(photo, args).trigger for photo in photos])

    def _set_yardsticks(self, triggers: list[str]) -> None:
        """Score each subject's photos against each other."""
        yardsticks = []
        for trigger in dict.fromkeys(triggers):
            own = self._own_photos[trigger] = self.photos[[other == trigger for other in triggers]]
            self._copy_limits[trigger] = self.copy_limit
            if len(own) > 1:
                others = (own @ own.T).fill_diagonal_(math.nan)
                yardsticks.append(yardstick := others.nanmean().item())
                # A copy is twice as near to a photo as the photos are to their nearest neighbours.
                limit = self._copy_limits[trigger] = (1 + others.nan_to_num(-1).amax(dim=1).mean().item()) / 2
                whose = f" of {trigger!r}" if len(own) < len(triggers) else ""
                say(f"The photos{whose} score {yardstick:.3f} against each other: the yardstick for subject_score.")
                say(f"A copy_score above {limit:.3f} counts as memorising.")
        self.yardstick = fmean(yardsticks) if yardsticks else None
        self.copy_limit = fmean(self._copy_limits.values())

    def _triggers_in(self, prompt: str) -> set[str]:
        """The subjects that a sample is scored against: those that its prompt names, or the only one."""
        triggers = {subject.trigger for subject in self._subjects}
        in_full = {trigger for trigger in triggers if len(triggers) == 1 or _mentions(prompt, trigger)}
        return in_full or {subject.trigger for subject in self._subjects if subject._is_named_in(prompt)}

    def _likeness(self, prompts: list[str], samples: Tensor) -> dict[str, float]:
        """The subject and copy scores: the means over the subjects and, if there are several, each one's."""
        apart: dict[str, dict[str, float]] = {"subject_score": {}, "copy_score": {}}
        for trigger, photos in self._own_photos.items():
            is_named = [trigger in self._triggers_in(prompt) for prompt in prompts] or [True] * len(samples)
            if any(is_named):
                cosines = samples[is_named] @ photos.T  # (samples, photos)
                apart["subject_score"][trigger] = cosines.mean().item()
                apart["copy_score"][trigger] = cosines.amax(dim=1).mean().item()
        scores = {name: fmean(values.values()) for name, values in apart.items() if values}
        if len(self._own_photos) > 1:
            scores |= {f"{name}/{trigger}": value for name in apart for trigger, value in apart[name].items()}
        return scores

    def _is_memorised(self, scores: dict[str, float]) -> bool:
        if len(self._own_photos) > 1:
            return any(scores.get(f"copy_score/{name}", 0) > limit for name, limit in self._copy_limits.items())
        return scores.get("copy_score", 0) > self.copy_limit

    def _as_its_class(self, prompt: str) -> str:
        """CLIP does not know an identifier, so it is asked about the class."""
        subjects = [replace(each, class_prompt=each.class_prompt or self.args.class_prompt) for each in self._subjects]
        return _without_subjects(prompt, subjects)

    def __call__(self, prompts: list[str], images: list[Image.Image]) -> dict[str, float]:
        scores = self._likeness(prompts, self.subject.images(images)) if self.subject else {}
        if self.clip:
            texts = self.clip.texts(map(self._as_its_class, prompts))
            scores["prompt_score"] = (self.clip.images(images) * texts).sum(dim=1).mean().item()
        return scores


@dataclass
class Drawn:
    """A sample that has been drawn."""

    file: str  # within the output folder
    sample: Sample
    image: Image.Image


def _held_out(args: Args, subjects: list[Subject], buckets: list[Size]) -> list[Example]:
    """The examples of --validation_data_dir. One that needs its subject lies in a folder named like that one's."""
    photos, examples = measure(folder_photos(Path(args.validation_data_dir), "--validation_data_dir", args)), []
    if args.validation_reference_dir:
        photos = _paired(photos, "validation_reference_dir", args)
    for index, photo in enumerate(photos):
        owners = [each for each in subjects if Path(each.folder).name in Path(photo.name).parts] or subjects
        prompts = {each._filled(photo.caption) or each.prompt for each in owners}
        if len(prompts) > 1:
            remedy = "Give it a caption, or put it in a folder named like its subject's"
            raise UserError(
                f"Nothing tells which subject {photo.name} shows. {remedy}: {Path(subjects[0].folder).name}."
            )
        view = View.at(replace(photo, mask=None), _sizes_of(photo, buckets, args)[0])
        examples.append(Example(view, prompts.pop(), seed=index))
    return examples


class Validation:
    """What is looked at while the run goes on: samples, their scores, and the loss on held-out photos."""

    def __init__(self, args: Args, family: type[Family], plan: Plan, photos: list[Photo], accelerator: Any) -> None:
        self.args, self.last_step, subjects = args, plan.steps, _subjects_of(photos, args)
        self.interval = args.validation_steps or args.validation_epochs * plan.steps_per_epoch
        texts = args.validation_prompt or ([args.final_validation_prompt] if args.final_validation_prompt else [])
        texts = [filled for text in texts for filled in dict.fromkeys(each._filled(text) for each in subjects)]
        self.samples = _samples_of(texts, args, family)
        for sample in self.samples:
            if sample.height % family.multiple or sample.width % family.multiple:
                raise UserError(
                    f"' --w' and ' --h' of {sample.prompt!r} must be multiples of {family.multiple}. Round them."
                )
        if "validation_negative_prompt" not in family.flags and any(sample.negative_prompt for sample in self.samples):
            warn(f"' --n' in --validation_prompt has no effect on a {family.pipeline}.")
        self.held_out = (
            _held_out(args, subjects, make_buckets(args, family.multiple)) if args.validation_data_dir else []
        )
        scoring = self.samples and accelerator.is_main_process
        self.scorer = Scorer(args, photos, accelerator.device) if scoring else None
        self.is_scored = bool(self.held_out or args.subject_score_model or args.prompt_score_model)
        if self.scorer:
            named = {trigger for sample in self.samples for trigger in self.scorer._triggers_in(sample.prompt)}
            if unnamed := [repr(trigger) for trigger in self.scorer._own_photos if trigger not in named]:
                warn(f"No --validation_prompt names {some(unnamed)}, so that is not scored.")

    def prompts(self) -> set[str]:
        """Every text that validation will need encoded."""
        sampled = {text for sample in self.samples for text in (sample.prompt, sample.negative_prompt)}
        return sampled | {example.prompt for example in self.held_out}

    def is_due(self, step: int) -> bool:
        """Before training, at each interval, and at the end."""
        if step == self.last_step:
            return bool(self.samples or self.held_out) and not self.args.skip_final_inference
        return bool(self.args.validation_prompt or self.held_out) and step % self.interval == 0

    def held_out_loss(self, run: Run) -> float:
        """The plain error at fixed crops, times and noise, so that it depends on the weights alone."""
        errors = []
        with progress_bar("Held-out loss", self.held_out, leave=False, delay=2) as bar:
            for example in bar:
                batch = collate_fn(*run.cache.load_missing([example]), run.cache, run.objective)
                generator = torch.Generator().manual_seed(example.seed)
                for quantile in HELD_OUT_QUANTILES:
                    noise = torch.randn(batch.noise.shape, generator=generator).to(batch.noise)
                    time = batch.time.new_full([1], _time_for(quantile, noise.shape, run.objective, run.family))
                    noisy, target, _ = run.objective.add_noise(batch.latents, noise, time)
                    errors.append(F.mse_loss(run.model(noisy, time, batch.text, batch.examples), target))
        return torch.stack(errors).mean().item()

    def _rehearse(self, run: Run) -> None:
        """Go through one batch of samples of each size and length, so that what cannot work costs no training."""
        if not _draws_samples(self.args) or run.progress.step >= self.last_step:
            return
        seeds = list(range(min(self.args.num_validation_images, self.args.sample_batch_size)))
        kinds = {(each.height, each.width, each.steps, each.guidance_scale): each for each in self.samples}
        for sample in kinds.values():
            with torch.no_grad(), torch.compiler.set_stance("force_eager"), _answering_once(run.family.denoiser):
                images = list(_draw(run.model, run.cache, sample, seeds))
            if self.scorer and self.args.gpu_memory_gb:  # its model needs room too
                self.scorer([sample.prompt] * len(images), images)

    def draw_samples(self, run: Run) -> list[Drawn]:
        """Draw and save the samples. Their seeds are the same at every step, so only the weights differ."""
        args, step, drawn = self.args, run.progress.step, []
        count, first = args.num_validation_images, args.seed if args.validation_seed is None else args.validation_seed
        samples = self.samples if args.validation_prompt or step == self.last_step else []
        with progress_bar("Samples", total=len(samples) * count, leave=False, delay=2) as bar:
            for index, sample in enumerate(samples):
                start = first + index * count if args.validation_seed_walk else first
                start = start if sample.seed is None else sample.seed
                seeds = list(range(start, start + count))
                for number, image in enumerate(_draw(run.model, run.cache, sample, seeds)):
                    drawn.append(Drawn(f"samples/step-{step:06d}-prompt-{index}-{number}.png", sample, image))
                    with _side_job("Saving a sample"):
                        save_png(run.folder / drawn[-1].file, image, sample, seeds[number])
                    bar.update()
        return drawn

    def __call__(self, run: Run) -> tuple[dict[str, Any], list[Drawn]]:
        """The record of one validation, and its pictures."""
        step = run.progress.step
        run.model.eval()
        with torch.no_grad(), torch.compiler.set_stance("force_eager"), run.weights.averaged(run.lock):
            scores = {"val_loss": self.held_out_loss(run)} if self.held_out else {}
            drawn = self.draw_samples(run)
        run.model.train()
        if not all(map(math.isfinite, scores.values())):
            raise UserError(f"Training diverged: val_loss is not finite at step {step}. Lower --learning_rate.")
        if self.scorer and (counted := [each for each in drawn if each.sample.lora_scale]):
            with _side_job("Scoring"):
                scored = self.scorer([each.sample.prompt for each in counted], [each.image for each in counted])
                if not all(map(math.isfinite, scored.values())):
                    raise ValueError("a score is not finite")
                scores |= scored
        memorised = bool(self.scorer and self.scorer._is_memorised(scores))
        samples = [{"file": each.file, **each.sample._record()} for each in drawn]
        return {"step": step, "scores": scores, "samples": samples, "memorised": memorised}, drawn


def merit(record: dict[str, Any]) -> tuple[bool, float] | None:
    """What the best step has most of: not memorising, then the subject score or else a low held-out loss."""
    scores = record["scores"]
    if record["step"] == 0 or not scores.keys() & {"subject_score", "val_loss"}:
        return None
    return not record["memorised"], scores["subject_score"] if "subject_score" in scores else -scores["val_loss"]


def verdict(progress: Progress) -> str:
    """Which step is best, why, and what to do about it."""
    if not (best := progress.best):
        return ""
    scores, passed_over = best["scores"], any(record["memorised"] for record in progress.validations)
    if "subject_score" in scores:
        why = f"the highest subject_score ({scores['subject_score']:.3f})"
        why += " of those that do not memorise" if passed_over and not best["memorised"] else ""
    else:
        why = f"the lowest val_loss ({scores['val_loss']:.4f})"
    if best["memorised"]:
        advice = "Every step memorises: train shorter or at a lower rate."
    elif best["step"] == progress.validations[-1]["step"]:
        advice = "It is the latest, so training longer may help."
    else:
        advice = "Later steps were no better, so a shorter run would do."
    return f"The best step is {best['step']}, with {why}. {advice}"


# =====================================================================================================================
# Reports
# =====================================================================================================================

CARD_MARK = "<!-- Written by train_dreambooth_lora.py, which replaces this file on its next run. -->"


def chosen_trackers(args: Args) -> list[str]:
    """The trackers of --report_to. accelerate would drop one that is not installed without a word."""
    names = [name for name in split_commas([args.report_to.lower()]) if name != "none"]
    installed = [str(name) for name in accelerate.tracking.get_available_trackers()]
    for name in set(names) - {"all", *installed}:
        if name not in (known := accelerate.tracking.LOGGER_TYPE_TO_CLASS):
            raise UserError(f"--report_to {name} is not a tracker. Choose from {', '.join(known)}, all and none.")
        raise UserError(f"--report_to {name} is not installed. Install it with: pip install {name}")
    return installed if "all" in names else names


def _hyperparameters(args: Args) -> dict[str, Any]:
    """The options as trackers take them, and without the user's paths."""
    flags, values = build_parser()._flags, {}
    for name, value in recorded_options(args).items():
        if value and name in flags and flags[name].is_path:
            value = [_public_name(each) for each in value] if isinstance(value, list) else _public_name(value)
        values[name] = value if isinstance(value, int | float | str) else str(value)
    return values


def open_trackers(accelerator: Any, args: Args) -> None:
    """Start the trackers, with the options as their hyperparameters."""
    logs = Path(args.output_dir, args.logging_dir)
    with blame(f"Cannot write in --output_dir {args.output_dir}", "Choose a folder that you may write in."):
        logs.mkdir(parents=True, exist_ok=True)
    # wandb would upload the command line, the working folder and the console, with their paths and any token.
    wandb = {"dir": str(logs), "settings": {"x_disable_meta": True, "disable_git": True, "console": "off"}}
    if getattr(args, "wandb_run_id", None):
        wandb |= {"id": args.wandb_run_id, "resume": "allow"}
    with blame(f"Cannot start --report_to {args.report_to}", "Log in to it, or set WANDB_MODE=offline."):
        accelerator.init_trackers("dreambooth-lora", _hyperparameters(args), init_kwargs={"wandb": wandb})


def _wandb_run_id(args: Args, checkpoint: Checkpoint | None) -> str:
    """A run that goes on where it stopped is the same run in wandb. One that branches off is a new one."""
    if checkpoint and _is_continued(checkpoint, args) and "wandb_run_id" in checkpoint.options:
        goes_back = any(step > checkpoint.progress.step for step, _ in _states_in(Path(args.output_dir)))
        if not goes_back:  # wandb takes no step twice
            return checkpoint.options["wandb_run_id"]
    return secrets.token_hex(4)


def _tell_trackers(accelerator: Any, tell: Callable[[Any], None]) -> None:
    for tracker in accelerator.trackers:
        with _side_job(f"The tracker {tracker.name}"):
            tell(tracker)


def log_images(accelerator: Any, drawn: list[Drawn], step: int) -> None:
    """Send samples to tensorboard and wandb. Other trackers get the numbers alone."""

    def send(tracker: Any) -> None:
        if tracker.name == "tensorboard":
            size = max(each.image.width for each in drawn), max(each.image.height for each in drawn)
            pictures = np.stack([np.asarray(each.image.crop((0, 0, *size))) for each in drawn])  # padded alike
            tracker.log_images({"validation": pictures}, step=step, dataformats="NHWC")
        elif tracker.name == "wandb":
            wandb = importlib.import_module("wandb")
            captioned = [wandb.Image(each.image, caption=each.sample.prompt) for each in drawn]
            tracker.log({"validation": captioned}, step=step)

    if drawn:
        _tell_trackers(accelerator, send)


def metric_lines(progress: Progress) -> list[dict[str, Any]]:
    """The logged steps, each once, with the scores of its validation."""
    lines = {line["step"]: line for line in progress.metrics}
    for record in progress.validations:
        if record["scores"]:
            lines[record["step"]] = lines.get(record["step"], {"step": record["step"]}) | record["scores"]
    return [lines[step] for step in sorted(lines)]


def metrics_text(progress: Progress) -> str:
    """What metrics.jsonl holds."""
    return "".join(json.dumps(line) + "\n" for line in metric_lines(progress))


def evenly(items: Sequence[T], count: int) -> list[T]:
    """At most `count` of the items, evenly spread, with the first and the last."""
    return [items[round(index)] for index in np.linspace(0, len(items) - 1, min(count, len(items)))]


def _if_readable(photo: Photo) -> Image.Image | None:
    """A photo or a sample for the sheet. It may be gone, or never have come along with a checkpoint."""
    with suppress(UserError):
        return load_image(photo, 128)
    return None


def show_picture(axes: Any, image: Image.Image | None, frame: str = "") -> None:
    """One cell of the contact sheet."""
    axes.set(xticks=[], yticks=[], frame_on=bool(frame))
    for spine in axes.spines.values():
        spine.set(color=frame or "none", linewidth=4)
    if image:
        (small := image.copy()).thumbnail((256, 256))
        axes.imshow(small)


def plot_samples(figure: Any, records: list[dict[str, Any]], run: Run) -> None:
    """A column for each validation, headed by its scores, and a row for each sample, after its reference."""
    rows = evenly(range(len(records[-1]["samples"])), 6)
    is_edit = "reference" in records[-1]["samples"][0]
    grid = figure.subplots(len(rows), is_edit + len(records), squeeze=False)
    for column, record in zip(grid.T[int(is_edit) :], records, strict=True):
        is_best = record == run.progress.best
        title = f"step {record['step']}"
        title += " (best)" if is_best else ""
        title += " (memorised)" if record["memorised"] else ""
        scores = [
            f"{name.removesuffix('_score')} {value:.3f}" for name, value in record["scores"].items() if "/" not in name
        ]
        column[0].set_title("\n".join([title, *scores]), fontsize=9, fontweight="bold" if is_best else None)
        for axes, row in zip(column, rows, strict=True):
            has_row = row < len(record["samples"])
            image = _if_readable(Photo(str(run.folder / record["samples"][row]["file"]))) if has_row else None
            show_picture(axes, image, "tab:green" if is_best else "tab:red" if record["memorised"] else "")
    for axes, row in zip(grid[:, 0], rows, strict=True):
        sample = records[-1]["samples"][row]
        label = sample["prompt"] + (f" (LoRA x {sample['lora_scale']:g})" if sample["lora_scale"] != 1 else "")
        axes.set_ylabel(textwrap.fill(label, 20, max_lines=5), rotation=0, ha="right", va="center", parse_math=False)
        if is_edit:
            image = _if_readable(Photo(sample["reference"]))
            show_picture(axes, image and ImageOps.fit(image, (sample["width"], sample["height"])))
            grid[0, 0].set_title("reference", fontsize=9)


def _plot_loss(axes: Any, progress: Progress) -> None:
    """A running mean, since one step's loss says more of the time that it drew than of the weights."""
    losses = {line["step"]: line["loss"] for line in progress.metrics if "loss" in line}
    losses |= dict(enumerate(progress.losses, progress.step + 1 - len(progress.losses)))
    steps, width = sorted(losses), max(1, len(losses) // 8)
    means: Any = np.convolve([losses[step] for step in steps], np.ones(width) / width, "valid") if steps else []
    middles = steps[width // 2 :][: len(means)]
    axes.plot(middles, means, "-" if len(means) > 1 else "o", label=f"loss, mean of {width}" if width > 1 else "loss")


def plot_curves(figure: Any, progress: Progress, yardstick: float | None) -> None:
    """The loss, the held-out loss and the scores, with the best step marked."""
    lines = metric_lines(progress)
    panels = [["loss"], ["val_loss"], ["subject_score", "copy_score"], ["prompt_score"]]
    panels = [names for names in panels if names == ["loss"] or any(names[0] in line for line in lines)]
    for axes, names in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        if names == ["loss"]:
            _plot_loss(axes, progress)
        for name in (name for name in names if name != "loss"):
            steps, values = np.array([(line["step"], line[name]) for line in lines if name in line]).reshape(-1, 2).T
            axes.plot(steps, values, "o-", label=name, markersize=4)
        if "subject_score" in names and yardstick:
            axes.axhline(yardstick, color="grey", linestyle=":", label="photos")
        if progress.best:
            axes.axvline(progress.best["step"], color="tab:green", linestyle="--", label="best")
        axes.set_xlabel("step")
        axes.legend(fontsize=8)


def draw_progress(run: Run, validation: Validation) -> None:
    """Write progress.png: the photos, the samples by step, and the curves."""
    from matplotlib.figure import Figure

    progress = run.progress
    sampled = [record for record in progress.validations if record["samples"]]
    shown = evenly(sampled, 9)
    records = [record for record in sampled if record in shown or record == progress.best]
    heights = [1.6, *([0.7 + 1.3 * min(6, len(records[-1]["samples"]))] if records else []), 2.6]
    figure = Figure(figsize=(max(9, 2 + 1.35 * len(records)), sum(heights) + 0.4), layout="constrained")
    figure.suptitle(textwrap.fill(verdict(progress) or f"Step {progress.step} of {run.plan.steps}", 100))
    parts = figure.subfigures(len(heights), 1, height_ratios=heights, squeeze=False)[:, 0]
    photos = evenly(run.dataset.photos, 6)
    if is_edit := _has_pairs(run.args):
        photos = [each for photo in evenly(photos, 4) for each in (photo.reference, photo) if each]
    cells = parts[0].subplots(1, len(photos), squeeze=False)[0]
    cells[0].set_ylabel("photos", rotation=0, ha="right", va="center")
    for axes, photo in zip(cells, photos, strict=True):
        show_picture(axes, _if_readable(photo))
        if is_edit:
            axes.set_title("after" if photo.reference else "before", fontsize=9)
    if records:
        plot_samples(parts[1], records, run)
    plot_curves(parts[-1], progress, validation.scorer.yardstick if validation.scorer else None)
    with written_aside(run.folder / "progress.png") as aside, warnings.catch_warnings(action="ignore"):
        figure.savefig(aside, format="png", dpi=100)  # it would warn of each letter that its font lacks


def _export_best(run: Run) -> None:
    if run.progress.best and run.weights.best:
        with _side_job("Exporting the best step"):
            export_lora(run.folder / "best", run.model, run.weights.best, run.progress.best["step"])


def _exported_steps(folder: Path) -> dict[Path, int]:
    """The files of --export_steps in an output folder, each with its step."""
    matches = {path: re.fullmatch(r"[^.].*-(\d{6,})\.\w+", path.name) for path in sorted(folder.glob("steps/*"))}
    return {path: int(match[1]) for path, match in matches.items() if match}


def _export_step(run: Run, validation: Validation) -> None:
    """Keep this step's LoRA in steps/, if --export_steps says so. The last step always counts."""
    step, every = run.progress.step, run.args.export_steps
    if not (step and every and run.accelerator.is_main_process):
        return
    if step == run.plan.steps or (validation.is_due(step) if every == "auto" else step % every == 0):
        with run.lock, _side_job("Exporting to steps/"):
            for name, content in export_files(run.model, run.weights.exported(), step).items():
                path = run.folder / "steps" / f"{Path(name).stem}-{step:06d}.safetensors"
                if name.endswith(".safetensors") and not path.exists():
                    write_file(path, content)


def log_validation(run: Run, validation: Validation) -> None:
    """Validate if it is due, record the result, and keep the weights if they are the best so far."""
    progress = run.progress
    is_done = progress.validations and progress.validations[-1]["step"] == progress.step
    if is_done or not (run.accelerator.is_main_process and validation.is_due(progress.step)):
        return
    record, drawn = validation(run)
    with run.lock:
        progress.validations.append(record)
        now, before = merit(record), progress.best and merit(progress.best)
        if now and (not before or now > before):
            progress.best = record
            if not run.args.full_finetune:
                run.weights.best = {name: value.to("cpu", copy=True) for name, value in run.weights.exported().items()}
        _update_states(run)
        if progress.best is record:
            _export_best(run)
        with _side_job("Writing metrics.jsonl"):
            write_file(run.folder / "metrics.jsonl", metrics_text(progress))
        _tell_trackers(run.accelerator, lambda tracker: tracker.log(record["scores"], step=progress.step))
        log_images(run.accelerator, drawn, progress.step)
    if record["scores"]:
        say(f"Step {progress.step}: " + ", ".join(f"{name} {value:.4f}" for name, value in record["scores"].items()))
    if record["memorised"] and progress.step:
        warn(f"At step {progress.step} the samples are close copies of the photos: the run has begun to memorise.")
    with _side_job("Drawing progress.png"):
        draw_progress(run, validation)
    release_memory()


def fenced(text: str, language: str) -> str:
    """A Markdown code block that no text can break out of."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"


def _call(function: str, first: str, options: dict[str, object]) -> str:
    """Python for a call of diffusers. The values are Python too."""
    return f"diffusers.{function}({', '.join([first, *(f'{key}={value}' for key, value in options.items())])})"


def _loading_the_pipeline(run: Run, options: dict[str, object], named: Callable[[str], str]) -> list[str]:
    args, family, lines = run.args, run.family, []
    options = {key: repr(value) for key in ("revision", "variant") if (value := getattr(args, key))} | options
    if settings := quantization(args, family.dtype):
        kind = f"bitsandbytes_{4 if settings.load_in_4bit else 8}bit"
        given = {key: value for key, value in settings.to_diff_dict().items() if not key.startswith("_")}
        lines.append(f"quantized = diffusers.PipelineQuantizationConfig({kind!r}, {given}, {family.denoiser_name!r})")
        options["quantization_config"] = "quantized"
    base = repr(named(args.pretrained_model_name_or_path))
    return [*lines, f"pipe = {_call(f'{family.pipeline}.from_pretrained', base, options)}"]


def _loading_the_file(run: Run, options: dict[str, object], named: Callable[[str], str]) -> list[str]:
    args, family, name = run.args, run.family, run.family.denoiser_name
    file = repr(named(args.pretrained_model_name_or_path))
    source = repr(named(_pipeline_source(args)[0]))
    lines = []
    if address := _on_the_hub(args.pretrained_model_name_or_path):
        lines, file = ["import huggingface_hub", f"file = huggingface_hub.hf_hub_download(**{address})"], "file"
    if {"vae", "text_encoder"} <= set(_parts_in_file(single_file_keys(args), type(family))):
        return [*lines, f"pipe = {_call(f'{family.pipeline}.from_single_file', file, {'config': source} | options)}"]
    kind, where = type(family.denoiser).__name__, {"config": source, "subfolder": repr(name)}
    lines.append(f"{name} = {_call(f'{kind}.from_single_file', file, where | options)}")
    return [*lines, f"pipe = {_call(f'{family.pipeline}.from_pretrained', source, {name: name} | options)}"]


def _loading_the_base(run: Run, location: str, named: Callable[[str], str]) -> list[str]:
    """Python that loads the base as the run had it."""
    args, family, lines = run.args, run.family, ["import diffusers", "import torch", ""]
    options: dict[str, object] = {"torch_dtype": DTYPES.get(args.mixed_precision, torch.float32)}
    if args.full_finetune:
        return [*lines, f"pipe = {_call(f'{family.pipeline}.from_pretrained', repr(location), options)}"]
    loading = _loading_the_file if _is_single_file(args) else _loading_the_pipeline
    lines += loading(run, options, named)
    if not family.flow_matching and (args.prediction_type or _is_single_file(args)):
        keys, config = ("prediction_type", "rescale_betas_zero_snr", "timestep_spacing"), family.scheduler.config
        kind, options = type(family.scheduler).__name__, {key: repr(config[key]) for key in keys if config.get(key)}
        lines.append(f"pipe.scheduler = {_call(f'{kind}.from_config', 'pipe.scheduler.config', options)}")
    return lines


def loading_the_result(run: Run, location: str) -> list[str]:
    """Python that adds what `export_files` wrote to `pipe`."""
    return [f"pipe.load_lora_weights({location!r}, weight_name={export_names(run.args)[0]!r})"]


def usage_snippet(run: Run, location: str, named: Callable[[str], str] = str) -> str:
    """Python that draws the subject in the run's precision, size and steps. `named` spells the paths of its inputs."""
    args, family, lines = run.args, run.family, _loading_the_base(run, location, named)
    if not args.full_finetune:
        lines += loading_the_result(run, location)
    if family.device.type != "cpu":
        is_big = args.offload or family._weight_bytes > 8 * GIB  # then one component at a time is on the device
        lines.append(f"pipe.{'enable_model_cpu_offload(device=' if is_big else 'to('}{family.device.type!r})")
    sample = _samples_of([""], args, type(family))[0]
    size = {"height": sample.height, "width": sample.width, "num_inference_steps": sample.steps}
    options = size | {family.guidance_name: sample.guidance_scale} | family._call_options(sample)
    settings = ", ".join(f"{key}={value!r}".removesuffix(".0") for key, value in options.items() if value is not None)
    if "validation_images" in family.flags:
        small = named(args.validation_images[0]) if args.validation_images else "small.png"
        settings += f", image=diffusers.utils.load_image({small!r})"
    if _has_pairs(args):
        before = named(sample.reference.photo.name) if sample.reference else "before.png"
        picture = f"diffusers.utils.load_image({before!r})"
        lines += ["import PIL.ImageOps", f"before = PIL.ImageOps.fit({picture}, {sample.width, sample.height})"]
        settings += ", image=before"
    lines.append(f"picture = pipe(prompt={run.model._prompts[0]!r}, {settings}).images[0]")
    return "\n".join([*lines, "picture.save('subject.png')"])


def model_card(run: Run, location: str, named: Callable[[str], str] = str) -> str:
    """The card, in the Hub's format."""
    args, base = run.args, _hub_id(run.args.pretrained_model_name_or_path)
    samples, prompts = run.progress.validations[-1]["samples"] if run.progress.validations else [], run.model._prompts
    task = "image-to-image" if _has_pairs(args) else "text-to-image"
    front = {
        **({"base_model": base} if base else {}),  # the Hub refuses a local path
        "library_name": "diffusers",
        "instance_prompt": ", ".join(prompts),
        "tags": [task, "diffusers", "dreambooth", *([] if args.full_finetune else ["lora"])],
        "widget": [{"text": sample["prompt"], "output": {"url": sample["file"]}} for sample in samples],
    }
    paragraphs = [
        f"---\n{to_yaml(front)}---\n{CARD_MARK}",
        f"# DreamBooth {'fine-tune' if args.full_finetune else 'LoRA'}",
        f"Trained for {run.progress.step} steps on {len(run.dataset.photos)} photos. "
        + ("The trigger prompts:" if len(prompts) > 1 else "The trigger prompt:"),
        *(fenced(prompt, "text") for prompt in prompts),
        " ".join(f"![sample]({sample['file']})" for sample in samples),
        "## Use",
        fenced(usage_snippet(run, location, named), "python"),
        *closing_notes(run),
    ]
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def closing_notes(run: Run) -> list[str]:
    """What the card and the summary both say of the files."""
    has_lora, notes = not run.args.full_finetune, []
    if export_names(run.args)[1] in run.model._exported_names:
        notes.append("For ComfyUI and A1111, take the file that ends in _kohya.safetensors.")
    if run.progress.best:
        notes.append(verdict(run.progress) + (" Its LoRA is in the folder best." if has_lora else ""))
    return notes


def blame_hub(args: Args) -> Any:
    """Report a failure of the Hub as the user's to mend."""
    return blame("--push_to_hub failed", f"Check HF_TOKEN and --hub_model_id. Any result stays in {args.output_dir}.")


def _is_private(repo_id: str, args: Args) -> bool:
    with blame_hub(args):
        return bool(huggingface_hub.model_info(repo_id, token=args.hub_token).private)


def create_repo(args: Args) -> str:
    """Make the repository before training, so that a bad token costs no time. One that exists keeps its visibility."""
    name = args.hub_model_id or Path(args.output_dir).resolve().name
    with blame_hub(args):
        url = huggingface_hub.create_repo(name, private=not args.hub_public, exist_ok=True, token=args.hub_token)
    is_private = _is_private(url.repo_id, args)
    if is_private and args.hub_public:
        raise UserError(
            f"{url.repo_id} exists and is private. Make it public in its settings, or remove --hub_public."
        )
    if not (is_private or args.hub_public or args.hub_model_id):  # the folder's name may match by chance
        remedy = "Add --hub_public to upload there, or name another with --hub_model_id."
        raise UserError(f"{url.repo_id} exists and is public. {remedy}")
    say(f"The result will be uploaded to {url.repo_id}, which is {'private' if is_private else 'public'}.")
    return url.repo_id


def push_to_hub(run: Run, repo_id: str) -> None:
    """Upload the model, the card and the samples. progress.png stays behind, because it shows the user's photos."""
    paths = [run.folder / name for name in result_names(run)]
    paths += [inner for path in paths for inner in path.rglob("*")]
    paths += [run.folder / "best" / name for name in result_names(run) if run.progress.best]
    paths += [run.folder / sample["file"] for record in run.progress.validations for sample in record["samples"]]
    files: dict[str, Path | bytes] = {
        path.relative_to(run.folder).as_posix(): path for path in paths if path.is_file()
    }
    with _side_job("Writing the card"):
        files["README.md"] = model_card(run, repo_id, _public_name).encode()
    visibility = "private" if _is_private(repo_id, run.args) else "public"
    with blame_hub(run.args):
        additions = [huggingface_hub.CommitOperationAdd(name, content) for name, content in files.items()]
        message = f"Train for {run.progress.step} steps"
        huggingface_hub.create_commit(repo_id, additions, commit_message=message, token=run.args.hub_token)
    say(f"Uploaded to {huggingface_hub.constants.ENDPOINT}/{repo_id}, which is {visibility}.")


def save_results(run: Run, validation: Validation) -> None:
    """Write the picture and the card, and the model unless `train` has."""
    if not run._is_exported:
        _save_and_export(run)
    with _side_job("Drawing progress.png"):
        draw_progress(run, validation)
    with _side_job("Writing the card"):
        write_file(card_path(run.folder), model_card(run, str(run.folder)))


def summarise(run: Run) -> None:
    """Say where the files are and how to use them."""
    main_file = export_names(run.args)[0]
    result = run.folder / main_file if main_file in run.model._exported_names else run.folder
    say(f"\nDone. The result is {result}. To use it:\n")
    with _side_job("Writing the card"):  # whose snippet this is
        say(textwrap.indent(usage_snippet(run, str(run.folder)), "    ") + "\n")
    for note in closing_notes(run):
        say(note)
    if run.args.export_steps:
        say(f"The LoRAs of earlier steps: {run.folder / 'steps'}")
    sampled = sum(bool(record["samples"]) for record in run.progress.validations) > 1
    say(f"{'Before and after' if sampled else 'The loss curve'}: {run.folder / 'progress.png'}")


def _finish(run: Run, repo_id: str | None) -> None:
    """Upload, and only then note that nothing is left to do, so that the same command tries a failed upload again."""
    if repo_id:
        push_to_hub(run, repo_id)
    if run.accelerator.is_main_process:
        _update_states(run, [name for name in result_names(run) if (run.folder / name).exists()])
    summarise(run)


# =====================================================================================================================
# The output folder: the script moves or replaces only what it wrote, and never an input
# =====================================================================================================================

_ELSEWHERE = "Move it, or choose another --output_dir."
_LOCK = ".train_dreambooth_lora.lock"
_CONFIG_NAMES = ("config.yaml", "run_config.yaml", "run_config_2.yaml")


def _earlier_config(path: Path) -> dict[str, Any]:
    """The options in a file, if it is the config of a run. Unlike one that a person writes, that has every flag."""
    with suppress(UserError):
        if path.is_file() and len(options := dict(read_config(path))) > 100 and "instance_prompt" in options:
            return options
    return {}


def _is_ours(path: Path) -> bool:
    """Whether some version of this script wrote what stands at one of its names. The content tells."""
    with suppress(OSError, ValueError, safetensors.SafetensorError):
        if path.name.startswith(("checkpoint-", _LAST)) and path.is_dir():
            if not os.listdir(path) or _earlier_config(path / "config.yaml"):
                return True
            return (path / "state.json").read_bytes().startswith(b'{"format_version"')
        if path.name == "best":
            files = [inner for inner in path.iterdir() if not inner.name.startswith(".")]
            return all(map(_is_ours, files))
        if path.suffix == ".safetensors":
            with safetensors.safe_open(path, "pt") as file:
                header = file.metadata() or {}
            is_unsigned = re.fullmatch(r'{"step": \d+}', header.get("training_info", ""))  # as in the first release
            return header.get("written_by") == _SIGNATURE or bool(is_unsigned)
        if path.suffix == ".md":
            return CARD_MARK.encode() in path.read_bytes()
        if path.suffix == ".yaml":
            return bool(_earlier_config(path))
        if path.suffix == ".png" and path.name != "progress.png":
            return "lora_scale" in _png_text(path)
        return _is_ours_by_its_company(path)
    return False


def _is_ours_by_its_company(path: Path) -> bool:
    """For files that bear no mark: whether they look right, and stand beside a run's config, card or LoRA."""
    folder = path.parent
    configs = [config for name in _CONFIG_NAMES if (config := _earlier_config(folder / name))]
    marked = [folder / "README.md", folder / "model_card.md", *folder.glob("*.safetensors")]
    if not configs and not any(map(_is_ours, marked)):
        return False
    if path.name == "progress.png":
        return "Matplotlib" in _png_text(path).get("Software", "")
    if path.name == "metrics.jsonl":
        return path.read_bytes()[:8] in (b"", b'{"step":')
    if path.is_dir() or path.name == "model_index.json":  # the parts of a pipeline
        return any(config.get("full_finetune") == "true" for config in configs)
    return True


def _inputs(args: Args, resumes: bool = False) -> dict[Path, str]:
    """The files and folders that a run reads, each with its flag. A checkpoint is not one: it is there to rotate."""
    left_out = {"output_dir", "logging_dir", "resume_from_checkpoint", "init_lora"}
    if args.config and Path(args.config).with_name("state.json").exists():
        left_out.add("config")
    inputs = {Path(folder).resolve(): "concepts_list" for folder in _concept_folders(args)}
    for name, flag in build_parser()._flags.items():
        if flag.is_path and name not in left_out and (value := getattr(args, name)):
            value = "/".join(value) if name == "training_adapter" else value
            for path in map(Path, value if isinstance(value, list) else [value]):
                inputs[path.resolve()] = name
    if args.init_lora and not resumes:
        with suppress(UserError):  # it may be gone by now
            files = [file := _init_lora_file(args), file.with_name(_EXTRA)]
            inputs |= {path.resolve(): "init_lora" for path in files if path.exists()}
    return inputs


def _input_within(path: Path, inputs: dict[Path, str]) -> str | None:
    """The flag of an input that is this file, or lies in this folder."""
    path = path.resolve()
    return next((flag for given, flag in inputs.items() if given.is_relative_to(path)), None)


def card_path(folder: Path) -> Path:
    """README.md, unless that is somebody else's."""
    readme = folder / "README.md"
    return readme if not readme.exists() or _is_ours(readme) else folder / "model_card.md"


def _config_path(args: Args) -> Path:
    """config.yaml, unless that is somebody else's or this run's input."""
    paths, inputs = [Path(args.output_dir, name) for name in _CONFIG_NAMES], _inputs(args)
    free = (path for path in paths if not path.exists() or (_is_ours(path) and not _input_within(path, inputs)))
    return next(free, paths[-1])


def result_names(run: Run) -> list[str]:
    """The names in the output folder that hold the trained model."""
    if run.args.full_finetune:
        return [*(name for name, part in run.family.pipe.components.items() if part is not None), "model_index.json"]
    return run.model._exported_names or export_names(run.args)


def _is_continued(checkpoint: Checkpoint | None, args: Args) -> bool:
    """Whether the run goes on in the folder that its checkpoint lies in."""
    return checkpoint is not None and checkpoint.folder.resolve().parent == Path(args.output_dir).resolve()


def _is_named_as(path: Path, args: Args) -> bool:
    """Whether a file in steps/ has a name that this run gives."""
    return f"{path.stem.rpartition('-')[0]}{path.suffix}" in export_names(args)


def _check_folder(args: Args, names: Sequence[str], checkpoint: Checkpoint | None, plan: Plan) -> None:
    """Refuse a folder in which the run would have to move or replace an input, or a file that is not the script's."""
    folder, inputs = Path(args.output_dir), _inputs(args, resumes=checkpoint is not None)
    start = checkpoint.progress.step if checkpoint and _is_continued(checkpoint, args) else -1
    paths = [folder / name for name in (*names, "metrics.jsonl", "progress.png")]
    paths += [card_path(folder), _config_path(args)]
    paths += [path for step, path in _states_in(folder) if step > start and (step <= plan.steps or _is_ours(path))]
    if args.export_steps:
        paths += [path for path, step in _exported_steps(folder).items() if step > start and _is_named_as(path, args)]
    if _draws_samples(args):
        paths += folder.glob("samples/step-*.png")
        if flag := _input_within(folder / "samples", inputs):
            raise UserError(f"The run would write into {folder / 'samples'}, which --{flag} reads. {_ELSEWHERE}")
    for path in filter(os.path.lexists, paths):
        if flag := _input_within(path, inputs):
            raise UserError(f"The run would replace {path}, which --{flag} reads. {_ELSEWHERE}")
        if not _is_ours(path):
            raise UserError(f"The run would replace {path}, which this script did not write. {_ELSEWHERE}")


def _names_known_early(args: Args) -> list[str]:
    """The results that the options alone foretell. The trial export tells the rest."""
    if args.full_finetune:
        return ["model_index.json"]
    lora, kohya, _, config = export_names(args)
    has_best = args.validation_data_dir or (args.subject_score_model and _draws_samples(args))
    return [lora, config, *([kohya] if args.output_kohya_format else []), *(["best"] if has_best else [])]


def set_earlier_files_aside(run: Run, checkpoint: Checkpoint | None) -> None:
    """Move what this run would overwrite or mistake for its own into earlier-run-<number>."""
    folder, progress, args = run.folder, run.progress, run.args
    continued, inputs = _is_continued(checkpoint, args), _inputs(args, resumes=checkpoint is not None)
    kept = {folder / sample["file"] for record in progress.validations for sample in record["samples"] if continued}
    paths = [path for step, path in _states_in(folder) if not continued or step > progress.step]
    paths += [path for path in folder.glob("samples/step-*.png") if path not in kept]
    paths += [path for path, step in _exported_steps(folder).items() if not continued or step > progress.step]
    paths += [folder / name for name in sorted({*result_names(run), *export_names(args)})]
    metrics, config = folder / "metrics.jsonl", _config_path(args)
    logged = metrics.read_bytes().splitlines() if metrics.exists() else []  # whatever its line ends
    is_ahead = not metrics_text(progress).encode().startswith(b"\n".join(logged))
    is_stale = (folder / "best").exists() and not progress.best
    if not continued or is_ahead or is_stale or any(path.exists() for path in paths):
        paths += [metrics, folder / "progress.png", folder / "best", card_path(folder)]
        paths += [folder / name for name in _CONFIG_NAMES]  # last, since they vouch for the others
    elif checkpoint and config.exists() and not _is_a_copy(config, checkpoint.folder / "config.yaml"):
        paths.append(config)  # it has been edited
    if paths := [path for path in paths if path.exists() and _is_ours(path) and not _input_within(path, inputs)]:
        target = next(path for number in itertools.count(1) if not (path := folder / f"earlier-run-{number}").exists())
        for path in paths:
            (target / path.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
            _retried(path.rename, target / path.relative_to(folder))
        say(f"Moved an earlier run's files to {target}: {some([path.name for path in paths])}.")


def _is_a_copy(path: Path, original: Path) -> bool:
    return original.exists() and path.read_bytes() == original.read_bytes()


def _write_config(run: Run) -> None:
    """Record the options, unless the run was started from the very file that would hold them."""
    text, path, given = to_yaml(run.config), _config_path(run.args), Path(run.args.config or "")
    if path.name != "config.yaml":
        if given.is_file() and given.parent.samefile(run.folder) and given.read_bytes() == text.encode():
            return
        say(f"{run.folder / 'config.yaml'} stays as it is. This run's options are in {path}.")
    write_file(path, text)


def open_output(run: Run, checkpoint: Checkpoint | None) -> None:
    """Bring the output folder to the state of the step that the run starts from."""
    _check_folder(run.args, result_names(run), checkpoint, run.plan)
    for leftover in [*run.folder.glob(f"{PARTIAL}*"), *run.folder.glob(f"*/{PARTIAL}*")]:
        if re.fullmatch("[0-9a-f]{8}|pipeline", leftover.name.removeprefix(PARTIAL)):
            remove(leftover)
    set_earlier_files_aside(run, checkpoint)
    _write_config(run)
    write_file(run.folder / "metrics.jsonl", metrics_text(run.progress))
    _export_best(run)


def _take_over_folder(run: Run, checkpoint: Checkpoint | None) -> None:
    run.accelerator.wait_for_everyone()  # all have read the checkpoint before any file moves
    if run.accelerator.is_main_process:
        open_output(run, checkpoint)


def _unlock(path: Path) -> None:
    with suppress(OSError):  # Windows deletes no open file, but there the lock removes its own
        path.unlink()


@contextmanager
def _holding_the_folder(job: Job) -> Iterator[None]:
    """Keep other runs out of the output folder. The system lifts the lock however the process ends."""
    path = Path(job.args.output_dir, _LOCK)
    with ExitStack() as stack:
        if job.accelerator.is_main_process:
            with blame(f"Cannot write in --output_dir {path.parent}", "Choose a folder that you may write in."):
                path.parent.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(filelock.FileLock(path, timeout=0))
            except filelock.Timeout:
                raise UserError(f"Another run is using --output_dir {path.parent}. Wait, or choose another.") from None
            except (OSError, NotImplementedError) as error:  # some network file systems have no locks
                warn(f"Cannot lock {path.parent} ({error}). Start no second run in it.")
            stack.callback(_unlock, path)
        yield


def _is_finished(job: Job) -> bool:
    """Whether this very run has ended in this folder, and its results are still there."""
    checkpoint, args = job.checkpoint, job.args
    if not checkpoint or checkpoint._results is None or checkpoint.progress.step < job.plan.steps:
        return False
    earlier = vars(_with_defaults(Args(**checkpoint.options), job.family))
    exporting = ("output_name", "save_dtype", "output_kohya_format", "push_to_hub", "hub_model_id", "hub_public")
    is_same = _is_continued(checkpoint, args) and all(earlier[name] == getattr(args, name) for name in exporting)
    return is_same and all(Path(args.output_dir, name).exists() for name in checkpoint._results)


def _nothing_to_do(job: Job, is_command: bool) -> Run:
    """Touch no file. A program still gets the finished run, which takes loading it."""
    finished = f"{job.args.output_dir} holds this run, finished at step {job.plan.steps}"
    say(f"Nothing to do: {finished}. To go on, raise --max_train_steps.")
    run = None if is_command else build_run(job, job.accelerator)
    job.accelerator.end_training()
    if run is None:
        sys.exit(0)
    return run


# =====================================================================================================================
# Memory
# =====================================================================================================================


def release_memory() -> None:
    """Give back what is no longer used, on the device and in main memory."""
    accelerate.utils.memory.clear_device_cache(garbage_collection=True)


class TorchTracemalloc:
    """Measures a block's memory. `usage` has, for GPU and CPU, the bytes before it, at its end, and at its peak."""

    def __init__(self, device: torch.device) -> None:
        process = psutil.Process()
        self.gauges: dict[str, Callable[[], int]] = {"CPU": lambda: process.memory_info().rss}
        self.device, self.done = device, threading.Event()
        self._backend = torch.get_device_module(device)
        self._keeps_peak = device.type != "cpu" and hasattr(self._backend, "max_memory_allocated")
        if self._keeps_peak:
            self.gauges["GPU"] = partial(self._backend.memory_allocated, device)
        elif _shares_main_memory(device):
            self.gauges["GPU"] = self._backend.current_allocated_memory

    def __enter__(self) -> Self:
        release_memory()
        if self._keeps_peak:
            self._backend.reset_peak_memory_stats(self.device)
        self.usage = {name: dict.fromkeys(("before", "end", "peak"), gauge()) for name, gauge in self.gauges.items()}
        self.watcher = threading.Thread(target=self.watch, daemon=True)
        self.watcher.start()
        return self

    def read(self) -> None:
        """Take one reading."""
        for name, usage in self.usage.items():
            usage["end"] = self.gauges[name]()
            usage["peak"] = max(usage["peak"], usage["end"])

    def watch(self) -> None:
        """Read twenty times a second, asleep in between: a busy loop would take the GIL from training."""
        while not self.done.wait(0.05):
            self.read()

    def __exit__(self, *error: object) -> None:
        self.done.set()
        self.watcher.join()
        self.read()
        if self._keeps_peak:
            self.usage["GPU"]["peak"] = self._backend.max_memory_allocated(self.device)

    def report(self) -> str:
        """A line for each kind of memory."""
        lines = [] if "GPU" in self.usage else ["GPU memory: none used."]
        for name, usage in self.usage.items():
            before, end, peak = (round(usage[moment] / MIB) for moment in ("before", "end", "peak"))
            lines.append(
                f"{name} memory (MiB): {before} before training, {end - before} consumed at the end, "
                f"{peak - before} peak over the start, {peak} total peak."
            )
        return "\n".join(lines)


# =====================================================================================================================
# The loop's plumbing
# =====================================================================================================================


def _prepare(run: Run) -> nn.Module:
    """The model under autocast and, with several processes, under DDP."""
    # A layer may get no gradient: SDXL never reads its first encoder's last layer, for one.
    unusual = run.model.encoder_names or run.args.lora_layers or run.model._trains_bare_weights()
    run.accelerator.ddp_handler.find_unused_parameters = bool(unusual)
    run.accelerator.gradient_accumulation_steps = run.args.gradient_accumulation_steps * _passes_per_batch(run.args)
    # DDP refuses weights on two devices, and each process may keep other frozen ones in main memory.
    tensors = [*run.model.named_parameters(), *run.model.named_buffers()]
    frozen = {name for name, tensor in tensors if not tensor.requires_grad}
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(run.model, frozen)
    return run.accelerator.prepare(run.model.train(), device_placement=[False])


def _passes_per_batch(args: Args) -> int:
    """Output preservation has passes of its own, so that it takes no more memory."""
    preserving = min(args.batch_splits, args.train_batch_size) if args.output_preservation_weight else 0
    return args.batch_splits + preserving


def _in_passes(batch: list[Example], args: Args) -> Iterator[list[Example]]:
    for preserves in (False, True):
        examples = [example for example in batch if example.preserves_class == preserves]
        yield from filter(None, (examples[first :: args.batch_splits] for first in range(args.batch_splits)))


def _batches_ahead(run: Run) -> Iterator[tuple[list[Example], dict[View, Any]]]:
    """This process's batches from the run's position on, each with the pixels that the cache lacks."""
    accelerator, progress = run.accelerator, run.progress
    steps = run.plan.steps - progress.step
    examples = run.dataset.batches(progress.position, steps, accelerator.process_index, accelerator.num_processes)
    passes = (part for batch in examples for part in _in_passes(batch, run.args))
    return prefetched(run.cache.load_missing, passes, run.args.dataloader_num_workers)


def _check_nothing_was_unfrozen(run: Run) -> None:
    """A parameter that is unfrozen once the optimizer exists would never move."""
    if late := sorted(run.model.trainable().keys() - run.weights.parameters.keys()):
        raise UserError(f"Unfrozen too late to train: {some(late)}. Do that in add_trainable_parameters.")


def _tally(run: Run, batch: Batch, losses: Tensor) -> Tensor:
    """A batch's total, instance and prior loss. What the loss function has logged is kept for the step's read."""
    for name, value in batch.metrics.items():
        run._terms.setdefault(name, []).append(torch.as_tensor(value, device=losses.device).detach().float().mean())
    total = (losses * batch.weight).sum()
    if batch.examples[0].preserves_class:
        losses = torch.zeros_like(losses)
    instance = torch.where(batch.is_class, 0, losses).sum()
    prior = torch.where(batch.is_class, losses, 0).sum()
    return torch.stack([total, instance, prior])


def _read_metrics(run: Run, losses: Tensor, norm: Tensor, signals: SaveOnSignal) -> dict[str, Any]:
    """The step's one read from the device. It also tells every process of a signal that any of them got."""
    values = dict(zip(("loss", "instance_loss", "prior_loss"), losses, strict=True))
    if not run.dataset.class_photos:
        del values["prior_loss"]
    if not (run.dataset.class_photos or run.args.output_preservation_weight):
        del values["instance_loss"]
    values |= {"grad_norm": norm, "signal": torch.full_like(norm, signals.received)}
    values |= {name: torch.stack(run._terms.pop(name)).mean() for name in sorted(run._terms)}
    numbers = run.accelerator.reduce(torch.stack(list(values.values())), "mean").tolist()
    metrics = dict(zip(values, numbers, strict=True))
    if metrics.pop("signal"):
        signals.stop()
    _check_divergence(run, metrics["loss"], metrics["grad_norm"])
    return {"step": run.progress.step + 1} | {name: x if math.isfinite(x) else None for name, x in metrics.items()}


def _check_divergence(run: Run, loss: float, grad_norm: float) -> None:
    """Stop a run that has diverged. Under fp16 an overflow only skips the step, while the scale can still shrink."""
    scaler = run.optimizer.scaler
    if math.isfinite(loss) and (math.isfinite(grad_norm) or scaler.get_scale() > 1):
        return
    run.sound = False
    problem = f"Training diverged at step {run.progress.step + 1}: the loss or its gradient is not finite"
    remedy = "Lower --learning_rate, or use --mixed_precision bf16" if scaler.is_enabled() else "Lower --learning_rate"
    raise UserError(f"{problem}. {remedy}.")


def _rate_metrics(rates: dict[str, float], started: float) -> dict[str, float]:
    """The first part's rate, those of the parts other than the denoiser, and the step's time."""
    others = {f"{part}_lr": rate for part, rate in rates.items() if part != "denoiser"}
    return {"lr": next(iter(rates.values())), "seconds": round(time.perf_counter() - started, 4)} | others


@contextmanager
def _as_one_change(run: Run, metrics: dict[str, Any], is_logged: bool) -> Iterator[None]:
    """Change the weights and the record together, so that a signal finds the one step or the other."""
    with run.lock:
        run.sound = False
        yield
        run.progress.losses.append(float(f"{metrics['loss']:.5g}"))
        run.sound = True
        if is_logged and run.accelerator.is_main_process:
            run.progress.metrics.append(metrics)
            with _side_job("Writing metrics.jsonl"), (run.folder / "metrics.jsonl").open("ab") as file:
                file.write(json.dumps(metrics).encode() + b"\n")
            values = {name: value for name, value in metrics.items() if name != "step" and value is not None}
            _tell_trackers(run.accelerator, lambda tracker: tracker.log(values, step=run.progress.step))


def _is_logged(run: Run, validation: Validation, step: int) -> bool:
    is_scored = validation.is_scored and validation.is_due(step)
    return step % run.args.logging_steps == 0 or step == run.plan.steps or is_scored


def _show_step(bar: tqdm, metrics: dict[str, Any]) -> None:
    bar.set_postfix(loss=f"{metrics['loss']:.4f}", lr=f"{metrics['lr']:.2e}", refresh=False)
    bar.update()


def _on_main_process(save: Callable[[Run], object], run: Run) -> None:
    """Have the first process save something, while no signal can save beside it."""
    if run.accelerator.is_main_process:
        with run.lock:
            save(run)
        release_memory()


@contextmanager
def _reporting(job: Job) -> Iterator[str | None]:
    """Open the trackers and the Hub repository, if any, whose id is yielded."""
    repo_id = create_repo(job.args) if job.args.push_to_hub and job.accelerator.is_main_process else None
    if "wandb" in chosen_trackers(job.args) and "WANDB_RUN_ID" not in os.environ:
        job.args.wandb_run_id = _wandb_run_id(job.args, job.checkpoint)  # checkpoints keep it among the options
    open_trackers(job.accelerator, job.args)
    exit_code = 1
    try:
        describe(job, job.accelerator)
        yield repo_id
        exit_code = 0
    except KeyboardInterrupt:
        exit_code = 128 + signal.SIGINT
        raise
    finally:
        close_trackers(job.accelerator, exit_code)


# =====================================================================================================================
# Setting up a run
# =====================================================================================================================


# As in requirements.txt, for a script that was copied alone.
_OLDEST = {
    "accelerate": "1.14.0",
    "diffusers": "0.39.0",
    "huggingface_hub": "1.27.0",
    "peft": "0.20.0",
    "Pillow": "11.3.0",
    "safetensors": "0.8.0",
    "torch": "2.8.0",
    "transformers": "5.15.0",
}


def _check_versions() -> None:
    """Name the libraries that are missing or too old."""
    problems = {}
    for package, oldest in _OLDEST.items():
        try:
            installed = importlib.metadata.version(package)
            if Version(Version(installed).base_version) < Version(oldest):
                problems[f'"{package}>={oldest}"'] = f"{package} {installed} is too old"
        except importlib.metadata.PackageNotFoundError:
            problems[f'"{package}>={oldest}"'] = f"{package} is not installed"
    if problems:
        raise UserError(f"For this script, {' and '.join(problems.values())}. Run: pip install {' '.join(problems)}")


@contextmanager
def _hidden(package: str) -> Iterator[None]:
    """Have a package seem not to be installed."""
    modules: dict[str, Any] = sys.modules
    imported, modules[package] = modules.get(package), None
    try:
        yield
    finally:
        del modules[package]
        modules.update({package: imported} if imported else {})


def _set_up_libraries() -> None:
    """Keep the libraries quiet, and from fetching native code that the user has not asked for."""
    for message in (
        "`(broadcast_buffers|torch_dtype|FluxPosEmbed)` is deprecated",
        "MatMul8bitLt: inputs will",
        "The `local_dir_use_symlinks` argument is deprecated",  # diffusers passes it, whatever the caller does
        r"\s*(Found GPU\d|.* with CUDA capability)",  # `_check_kernels` says that in one line
    ):
        warnings.filterwarnings("ignore", message)
    transformers.logging.set_verbosity_error()
    diffusers.logging.set_verbosity_error()
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # an 8-bit layer would log each of its casts
    if os.environ.setdefault("USE_HUB_KERNELS", "NO").upper() not in ("1", "ON", "YES", "TRUE"):
        with _hidden("kernels"), suppress(Exception):  # `require` reports it, if a flag needs it
            importlib.import_module("bitsandbytes")  # on some CPUs its import fetches a kernel, whatever is set


def start_accelerator(args: Args) -> Any:
    """Join the other processes, and set up the libraries."""
    _check_versions()
    _set_up_libraries()
    release_memory()  # that of an earlier run in this process
    # accelerate keeps its settings for the whole process, and would refuse a second run in another precision.
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()
    if args.local_rank >= 0:
        os.environ.setdefault("LOCAL_RANK", str(args.local_rank))
    with blame("Cannot start accelerate", "Check --mixed_precision and the output of `accelerate env`."):
        accelerator = accelerate.Accelerator(
            gradient_accumulation_steps=args.gradient_accumulation_steps,
            mixed_precision=args.mixed_precision,
            log_with=chosen_trackers(args) or None,
            project_dir=Path(args.output_dir, args.logging_dir),
            kwargs_handlers=[
                accelerate.DistributedDataParallelKwargs(broadcast_buffers=False),
                accelerate.InitProcessGroupKwargs(timeout=timedelta(hours=2)),  # the others wait while one validates
            ],
        )
    _check_kernels(accelerator.device)
    if int(os.environ.get("WORLD_SIZE", 1)) > accelerator.num_processes:
        raise UserError("The launched processes are not connected. On the CPU, set ACCELERATE_USE_CPU=true.")
    if accelerator.distributed_type in ("DEEPSPEED", "FSDP", "MEGATRON_LM") or accelerator.mixed_precision == "fp8":
        raise UserError("DeepSpeed, FSDP, Megatron and FP8 are not supported. Turn them off with `accelerate config`.")
    if accelerator.mixed_precision != "no":
        args.mixed_precision = accelerator.mixed_precision  # so that config.yaml holds what the launcher chose
    if args.allow_tf32 and accelerator.device.type == "cuda":
        torch.set_float32_matmul_precision("high")
    return accelerator


def load_base(args: Args, kind: type[Family], accelerator: Any) -> Family:
    """Load the base, and have it draw this process's share of the missing class images."""
    dtype, prior_dtype = _loaded_dtypes(args)
    paths = missing_class_images(args)[accelerator.process_index :: accelerator.num_processes]
    accelerator.wait_for_everyone()  # all have counted before any draws
    family = load_family(args, kind, accelerator.device, prior_dtype if paths else dtype)
    if paths:
        with _fitted_for_class_images(family):
            generate_class_images([] if args.dry_run else paths, family, args)
    if family.dtype != dtype:  # a cast would leave the weights rounded
        del family
        release_memory()
        family = load_family(args, kind, accelerator.device, dtype)
    accelerator.wait_for_everyone()
    if missing_class_images(args) and not args.dry_run:
        raise UserError("Some class images were drawn on another machine. Put --class_data_dir on a shared disk.")
    return family


def build_model(
    args: Args, family: Family, init_lora: Tensors, photos: Sequence[Photo] = (), helper: Tensors | None = None
) -> TrainedModel:
    """The model with its adapters, whose weights are fp32 under every precision."""
    model = TrainedModel(args, family)
    model._prompts = _prompts_of(photos, args)
    add_adapters(model, args)
    _add_training_adapter(family, helper or {})
    add_trainable_parameters(model)
    model._take_in_what_trains()
    load_init_lora(model, init_lora, args)
    if not args.full_finetune:
        model._exported_names = _try_export(model)
    _set_swapping(family)
    _set_checkpointing(family)
    if args.compile:
        compile_blocks(family.denoiser, args.compile_mode)
    elif args.tuned_layers:
        _spare_kernels(family.denoiser, family.dtype)
    for parameter in model.trainable().values() if _uses_graphs(args) else []:
        parameter.register_hook(torch.clone)  # a graph's next replay overwrites the gradient that it has given
    return model


def _what_is_used(batches: Iterable[list[Example]], family: Family) -> tuple[list[Example], bool]:
    """An example of each prompt and crop, and whether that is all: a long run is read only until nothing new comes."""
    examples, seen, since_new = list[Example](), set[_Text | View](), 0
    for example in itertools.chain.from_iterable(batches):
        since_new += 1
        if new := {example.view, family._text_for(example.prompt, example.view.reference)} - seen:
            examples.append(example)
            seen |= new
            since_new = 0
        elif since_new > 20_000 + 5 * len(examples):
            return examples, False
    return examples, True


def _what_to_encode(
    examples: list[Example], validation: Validation, family: Family
) -> tuple[set[_Text], dict[View, None]]:
    """The prompts and the crops of these examples and of the validation, with their references."""
    examples = examples + validation.held_out
    texts = {family._text_for(example.prompt, example.view.reference) for example in examples}
    texts |= {text for sample in validation.samples for text in _texts_of(sample, family)}
    views = [view for example in examples for view in (example.view, example.view.reference)]
    return texts, dict.fromkeys(filter(None, views + [sample.reference for sample in validation.samples]))


def build_cache(
    args: Args,
    family: Family,
    batches: Iterable[list[Example]],
    validation: Validation,
    every_prompt: set[str] | None = None,  # for a run too long to read to its end
) -> Cache:
    """Encode what the run will use, and let go of the encoders that it then has no need of."""
    cache = Cache(args, family)
    examples, has_all_views = _what_is_used(batches, family)
    prompts, views = _what_to_encode(examples, validation, family)
    is_plain = all(isinstance(prompt, str) for prompt in prompts)  # or else a prompt is encoded anew for each crop
    has_all_prompts = has_all_views or (every_prompt is not None and is_plain)
    prompts |= every_prompt if every_prompt and is_plain and not has_all_views else set()
    words = {prompt if isinstance(prompt, str) else prompt.prompt for prompt in prompts}
    spare = {prompt: family.spare_tokens(prompt) for prompt in words}
    if cut := sorted(prompt for prompt in spare if spare[prompt] < 0):
        warn(f"The tokenizer cuts these captions short: {some([repr(prompt[:60] + '...') for prompt in cut])}.")
    if examples:
        largest = max(examples, key=lambda example: (math.prod(example.view.size), -spare[example.prompt]))
        longest = min(sorted(spare), key=spare.__getitem__) if is_plain else largest.prompt
        cache._largest = Example(largest.view, longest, seed=0)
    with _phase("encoding prompts", args, family.device, family._peaks):
        lacking = cache._lacking(sorted(prompts, key=str)) if cache.frozen_encoders and cache._keeps_text else []
        with family.using(family.encoder_names if lacking else []):  # so that they are dropped where they are
            if not cache.fill_text(lacking):
                cache._resident += cache.frozen_encoders
            elif has_all_prompts and cache.room >= 0 and not args.full_finetune:  # a file on disk may yet be lost
                family._drop(cache.frozen_encoders)
    with _phase("encoding pictures", args, family.device, family._peaks):
        lacking = cache._lacking(views) if args.cache_latents else []
        with family.using(family.vae_names if lacking else []):
            if not cache.fill_latents(lacking):
                cache._resident += family.vae_names
            elif has_all_views and cache.room >= 0 and not validation.samples and not args.full_finetune:
                family._drop(family.vae_names)
    if cache.room < 0 and cache._resident:
        warn(f"The cache has filled --cache_budget_gb {args.cache_budget_gb:g}. The rest is encoded on the fly.")
    family.place([] if args.offload or _budget(args, family.device) else cache._resident, True)
    return cache


@dataclass
class Job:
    """What is known of a run before its model loads."""

    args: Args
    config: dict[str, Any]
    family: type[Family]
    photos: list[Photo]
    plan: Plan
    recipes: dict[str, Recipe]
    validation: Validation
    checkpoint: Checkpoint | None
    init_lora: Tensors
    accelerator: Any = None  # a new one, if the preset or `before_load` has changed the options
    _class_photos: list[Photo] = field(default_factory=list)  # before any are drawn
    _training_adapter: Tensors = field(default_factory=dict)


def _with_seed(given: Args, checkpoint: Checkpoint | None, drawn: int) -> Args:
    """The options with a seed: the user's, the checkpoint's, or else the one that was drawn."""
    seed = checkpoint.options["seed"] if checkpoint else drawn
    return Args(**vars(given) | {"seed": seed}) if given.seed is None else given


def _changes_by_hook(given: Args, family: type[Family]) -> dict[str, Any]:
    """Call `before_load`, and return what it has changed."""
    before = vars(_with_defaults(given, family))
    before_load(args := Args(**copy.deepcopy(before)))
    changes = {name: value for name, value in vars(args).items() if name not in before or value != before[name]}
    if "rank" in changes:
        changes["lora_alpha"] = args.lora_alpha  # it stays what the hook saw, and does not follow the rank
    return changes


def _check_data(args: Args, family: type[Family], processes: int) -> tuple[list[Photo], list[Photo], Plan]:
    """The photos, the class images that exist, and the run's length."""
    buckets = make_buckets(args, family.multiple)
    _check_subjects(args)
    class_photos = find_class_photos(args)
    _warn_of_other_class_prompts(class_photos, args)
    photos = find_photos(args)
    plan = Plan.of(args, sum(_subject_of(photo, args).repeats for photo in photos), processes)
    if unseen := DreamBoothDataset(args, photos, [], buckets)._unseen(plan.steps, processes):
        problem = f"The run is too short to see {len(unseen)} of the {len(photos)} photos"
        warn(f"{problem}: {some([photo.name for photo in unseen])}. Raise --max_train_steps, or the epochs.")
    if args.batch_splits > (smallest := _smallest_batch(photos, args)):
        raise UserError(f"--batch_splits is over the {smallest} pictures of a batch. Lower it.")
    return photos, class_photos, plan


def check_job(given: Args, accelerator: Any) -> Job:
    """Settle the options, and find every mistake that can be found without the model. Nothing is written yet."""
    checkpoint, family = find_checkpoint(given), find_family(given)
    if given.preset:
        given = _with_preset(given, family, checkpoint, accelerator.device)
        accelerator = start_accelerator(given)  # in the preset's precision
    if family._rank and not (given.init_lora or given.full_finetune or "rank" in _given(given)):
        given = _options(vars(given) | {"rank": family._rank}, _given(given))
    (drawn,) = accelerate.utils.broadcast_object_list([secrets.randbits(32)])
    changes = _changes_by_hook(_with_seed(given, checkpoint, drawn), family)
    if changes:  # go on as if the user had given them
        given = _as_parsed(_options(vars(given) | changes, {*_given(given), *changes}))
        accelerator, family = start_accelerator(given), find_family(given)
        if changes.keys() & {"output_dir", "resume_from_checkpoint"}:
            checkpoint = find_checkpoint(given)
    given, init_lora = _with_init_lora(given, family, checkpoint)
    if given.disk_cache_dir and given.seed is None and not (given.center_crop or checkpoint):
        warn("The crops follow the seed. Give --seed, for the next run to find them in --disk_cache_dir.")
    given = _with_seed(given, checkpoint, drawn)
    check_family(given, family)
    args = with_family_defaults(given, family)
    warn_of_idle_flags(changed_flags(given), args)
    if args.gpu_memory_gb and not _budget(args, accelerator.device):
        warn(f"--gpu_memory_gb has no effect on {accelerator.device.type}, which has no memory of its own to limit.")
    photos, class_photos, plan = _check_data(args, family, accelerator.num_processes)
    if checkpoint:
        check_resume(checkpoint, args, plan, photos, family)
    recipes = make_recipes(args, family, plan)
    validation = Validation(args, family, plan, photos, accelerator)
    if accelerator.is_main_process:
        _check_folder(args, _names_known_early(args), checkpoint, plan)
    flags = build_parser().defaults  # config.yaml must parse, so it leaves out a program's own values
    config = {name: value for name, value in recorded_options(given).items() if name in flags}
    job = Job(args, config, family, photos, plan, recipes, validation, checkpoint, init_lora, accelerator)
    job._class_photos = class_photos
    job._training_adapter = _read_training_adapter(args, family) if args.training_adapter else {}
    return job


def build_run(job: Job, accelerator: Any) -> Run:
    """Load, adapt, cache and restore."""
    args, plan, progress = job.args, job.plan, job.checkpoint.progress if job.checkpoint else Progress()
    family = load_base(args, job.family, accelerator)
    objective = make_objective(args, family)
    _describe_prediction(family)
    model = build_model(args, family, job.init_lora, job.photos, job._training_adapter)
    is_complete = [Path(photo.name) for photo in job._class_photos] == class_image_paths(args)
    class_photos = job._class_photos if is_complete else find_class_photos(args)
    if args.dry_run:  # it has drawn none, so a photo stands in
        class_photos = class_photos + [replace(job.photos[0], subject=kind, caption="") for kind in _classes(args)]
    dataset = DreamBoothDataset(args, job.photos, class_photos, make_buckets(args, family.multiple))
    steps = plan.steps - progress.step
    batches = dataset.batches(progress.position, steps, accelerator.process_index, accelerator.num_processes)
    cache = build_cache(args, family, batches, job.validation, dataset._every_prompt())
    if _budget(args, family.device):  # whole, the denoiser may not fit
        for parameter in model.trainable().values():
            parameter.data = parameter.to(family.device)
    else:
        model._place()
    weights = Weights(model.trainable(), args.ema_decay)
    recipes, parts = _share_out(model, job.recipes, plan)
    optimizer = JointOptimizer(recipes, weights.parameters, make_scaler(accelerator, args), args, parts)
    run = Run(args, job.config, accelerator, plan, dataset, objective, cache, model, weights, optimizer, progress)
    _fit_run(run, job.validation)
    if job.checkpoint:
        load_checkpoint(job.checkpoint, run)
        say(f"Resuming from {job.checkpoint.folder}, at step {progress.step}.")
    if accelerator.is_main_process and "sampling" not in family._peaks:
        with _phase("sampling", args, family.device, family._peaks):
            job.validation._rehearse(run)
    return run


def _describe_folders(photos: Sequence[Photo], args: Args) -> None:
    """Count the photos by folder, so that one that does not belong stands out."""
    groups: dict[tuple[object, Subject], list[Photo]] = {}
    for photo in photos:
        folder = args.dataset_name if photo.opener else Path(photo.name).parent
        groups.setdefault((folder, _subject_of(photo, args)), []).append(photo)
    for (folder, subject), members in itertools.islice(groups.items(), 30):
        repeats, masked = subject.repeats * args.repeats, sum(photo.mask is not None for photo in members)
        line = f"    {len(members)}{f' x {repeats}' if repeats > 1 else ''} in {folder}"
        line += f", {masked} masked" if masked else ""
        line += f", of {subject.prompt!r}" if _lists_subjects(args) else ""
        line += f", beside {', '.join(kind.folder for kind in subject.classes)}" if subject.classes else ""
        say(line)
    if len(groups) > 30:
        say(f"    and the rest in {len(groups) - 30} more folders")


def _describe_prediction(family: Family) -> None:
    config = family.scheduler.config
    predicts = "the flow's velocity" if family.flow_matching else config.get("prediction_type", "epsilon")
    say(f"  predicts: {predicts}{', with zero terminal SNR' if config.get('rescale_betas_zero_snr') else ''}")


def describe(job: Job, accelerator: Any) -> None:
    """Say what the run will do."""
    args, plan = job.args, job.plan
    method = "all weights" if args.full_finetune else f"a LoRA of rank {args.rank} and alpha {args.lora_alpha:g}"
    class_images = len(job._class_photos) + len(missing_class_images(args))
    classes = f" and {class_images} class images" if class_images else ""
    batch = f"batch {args.train_batch_size} x accumulation {args.gradient_accumulation_steps}"
    prompts = ", ".join(map(repr, _prompts_of(job.photos, args)))
    say(f"Training {method} for {prompts}, with seed {args.seed}")
    say(f"  base: {args.pretrained_model_name_or_path} ({job.family.pipeline})")
    noun = "pairs" if _has_pairs(args) else "photos"
    photos = f"{len(job.photos)} {noun} ({sum(bool(photo.caption) for photo in job.photos)} with captions)"
    say(f"  data: {photos}{classes}, at {args.aspect_ratio_buckets or some(_resolutions(args))} px")
    _describe_folders(job.photos, args)
    say(f"  steps: {plan.steps}, {plan.steps_per_epoch} to an epoch; {batch} x processes {accelerator.num_processes}")
    say(f"  device: {accelerator.device.type}, mixed precision: {accelerator.mixed_precision}")
    if platform.system() == "Windows" and "ACCELERATE_DYNAMO_BACKEND" in os.environ:  # which the launcher sets
        say("  On Windows the launcher kills the run at Ctrl-C. To have it save first, start it with python instead.")
    for part, recipe in job.recipes.items():
        settings = ", ".join(f"{key}={value}" for key, value in recipe.settings.items())
        say(f"  {part}: {recipe.name}({settings}), {recipe.schedule.name} schedule")


def _repeatable(function: Callable[P, T]) -> Callable[P, T]:
    """Have a run leave the process fit for another, as a notebook needs."""

    @wraps(function)
    def repeatable(*given: P.args, **more: P.kwargs) -> T:
        precision = torch.get_float32_matmul_precision()
        _failed_side_jobs.clear()
        try:
            with _tolerant_console():
                return function(*given, **more)
        except BaseException as error:
            is_expected = isinstance(error, UserError | KeyboardInterrupt) or _is_out_of_memory(error)
            if not is_expected or _shows_tracebacks():
                raise
            # A notebook keeps the last traceback, whose frames would keep the model on the device. Text does not.
            if _is_out_of_memory(error):
                error.add_note("It ran out here:\n" + "".join(traceback.format_tb(error.__traceback__)))
            for cause in _causes(error):
                cause.__traceback__ = None
            release_memory()
            raise
        finally:
            torch.set_float32_matmul_precision(precision)
            _undoing.close()

    return repeatable


def cli() -> None:
    """The command: a mistake ends it with one line and no traceback."""
    try:
        main(parse_args(), is_command=True)
    except Exception as error:
        if _is_out_of_memory(error):
            if _is_out_of_device_memory(error):
                line = "out of memory. Try --gpu_memory_gb auto"
            else:
                line = "out of main memory. Try a lower --cache_budget_gb"
            line += ", --gradient_checkpointing, or a lower --train_batch_size, --sample_batch_size or --resolution."
        elif isinstance(error, UserError | OSError):
            line = " ".join(str(error).splitlines())
        else:
            raise
        if _shows_tracebacks():
            traceback.print_exc()
        sys.exit(f"Error: {line}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


main = _repeatable(main)  # here, so that it stands plain at the top

# =====================================================================================================================
# Appendix A: tuned layers. They change the result only by rounding, and --no_tuned_layers turns them off
# =====================================================================================================================


class FrozenConv(torch.autograd.Function):
    """A convolution that keeps the size and does not train. torch's holds its input for a gradient nobody wants."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        return F.conv2d(x, weight, bias, padding=weight.shape[2] // 2)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        weight = ctx.saved_tensors[0].to(grad.dtype)
        return F.conv_transpose2d(grad, weight, padding=weight.shape[2] // 2), None, None


class FrozenConv2d(nn.Conv2d):
    """What such a layer is turned into. Its weights and their names stay as they are."""

    def forward(self, x: Tensor) -> Tensor:
        if self.bias is None or self.bias.requires_grad or self.weight.requires_grad:
            return super().forward(x)
        return FrozenConv.apply(x, self.weight, self.bias)


class LeanGEGLU(nn.Module):
    """What diffusers' GEGLU is turned into. It redoes its GELU in the backward pass, and so keeps a third less."""

    proj: nn.Module

    def forward(self, x: Tensor) -> Tensor:
        def gated(value: Tensor, gate: Tensor) -> Tensor:
            return value * F.gelu(gate)

        return checkpoint_activations(gated, *self.proj(x).chunk(2, -1), use_reentrant=False, preserve_rng_state=False)


def _as_at_inference(norm: Any, x: Tensor) -> Tensor:
    """A norm sums in fp32 by itself. CUDA's autocast would add casts of all its operands, and double its output."""
    if not torch.is_autocast_enabled(x.device.type) or (norm.weight is not None and norm.weight.dtype != x.dtype):
        return type(norm).forward(norm, x)
    with torch.autocast(x.device.type, enabled=False):
        return type(norm).forward(norm, x)


def use_lean_layers(model: nn.Module) -> None:
    """Swap in the layers above wherever they fit."""
    for layer in model.modules():
        if type(layer).__name__ == "GEGLU":
            layer.__class__ = LeanGEGLU
        elif type(layer) in (nn.LayerNorm, nn.GroupNorm):
            layer.forward = partial(_as_at_inference, layer)
        elif type(layer) is nn.Conv2d and layer.bias is not None and layer.padding_mode == "zeros":
            keeps_size = (layer.kernel_size, layer.padding) in (((3, 3), (1, 1)), ((1, 1), (0, 0)))
            if keeps_size and (*layer.stride, *layer.dilation, layer.groups) == (1, 1, 1, 1, 1):
                layer.__class__ = FrozenConv2d


class _FusedLoRA(torch.autograd.Function):
    """x W' + bias + (x A') B' for a frozen W and rows of x. Each product adds into the last, in both passes."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, down: Tensor, up: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        low = x @ down.T
        ctx.save_for_backward(x, low, down, up, weight)
        return F.linear(x, weight, bias).addmm_(low, up.T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, low, down, up, weight = ctx.saved_tensors
        grad_low = grad @ up
        grad_x = (grad @ weight).addmm_(grad_low, down) if ctx.needs_input_grad[0] else None
        return grad_x, grad_low.T @ x, grad.T @ low, None, None


def _can_fuse(layer: Any, dtype: torch.dtype) -> bool:
    """Whether a layer is a plain LoRA that trains, on a frozen linear layer in half precision."""
    from peft.tuners.lora import Linear

    if type(layer) is not Linear or type(layer.base_layer) is not nn.Linear or dtype == torch.float32:
        return False
    trained = {name for name, parameter in layer.named_parameters() if parameter.requires_grad}
    is_plain = trained == {"lora_A.default.weight", "lora_B.default.weight"} and len(layer.lora_A) == 1
    return is_plain and layer.base_layer.weight.dtype == dtype and type(layer.lora_dropout["default"]) is nn.Identity


class _One:
    """A divisor of 1 that launches no kernel."""

    def __rtruediv__(self, x: Tensor) -> Tensor:
        return x


def _spare_kernels(denoiser: nn.Module, dtype: torch.dtype) -> None:
    """Cast all the adapters in one go, fuse each with its layer, and drop the divisions by 1."""
    layers: list[Any] = [layer for layer in denoiser.modules() if _can_fuse(layer, dtype)]
    casts: dict[nn.Module, tuple[Tensor, Tensor]] = {}

    def cast_all(*_: object) -> None:
        if not (denoiser.training or torch.is_grad_enabled()):  # sampling has use for the room
            casts.clear()
        elif torch.is_grad_enabled() and layers:
            downs = [layer.lora_A["default"].weight for layer in layers]
            ups = [layer.lora_B["default"].weight for layer in layers]
            if set(scales := [layer.scaling["default"] for layer in layers]) != {1}:
                ups = list(torch._foreach_mul(ups, scales))
            flat = torch.cat([weight.flatten() for weight in downs + ups]).to(dtype)
            pieces = zip(flat.split([weight.numel() for weight in downs + ups]), downs + ups, strict=True)
            halves = [piece.view_as(weight) for piece, weight in pieces]
            casts.update(zip(layers, zip(halves, halves[len(layers) :], strict=False), strict=True))

    def fused(layer: Any, x: Tensor) -> Tensor:
        if not torch.is_grad_enabled() or layer.disable_adapters or layer not in casts:
            return type(layer).forward(layer, x)
        rows, base = x.to(dtype).flatten(0, -2), layer.base_layer
        return _FusedLoRA.apply(rows, *casts[layer], base.weight, base.bias).unflatten(0, x.shape[:-1])

    denoiser.register_forward_pre_hook(cast_all)
    for layer in layers:
        layer.forward = partial(fused, layer)
    for module, name in itertools.product(denoiser.modules(), ("rescale_output_factor", "output_scale_factor")):
        if getattr(module, name, None) == 1:
            setattr(module, name, _One())


def _blocks(model: Any, with_resnets: bool = False) -> list[nn.Module]:
    """The blocks that a model repeats, in the order that they run. A UNet's are its transformer blocks."""
    kinds = set(getattr(model, "_repeated_blocks", None) or model._no_split_modules or [])
    kinds |= {"ResnetBlock2D"} if with_resnets else set()
    parts = sorted(model.named_children(), key=lambda child: child[0] == "up_blocks")  # it is built before mid_block
    lists = [module for _, part in parts for module in part.modules() if isinstance(module, nn.ModuleList)]
    return [block for blocks in lists for block in blocks if type(block).__name__ in kinds]


def compile_blocks(denoiser: Any, mode: str = "default") -> None:
    """Compile each repeated block in place. Like blocks share their code, so it starts sooner, and no key changes."""
    torch._dynamo.config.recompile_limit = 256  # a UNet's blocks come in many shapes, and buckets multiply them
    dynamic = False if hasattr(denoiser, "down_blocks") else None  # a transformer's prompts may differ in length
    for block in _blocks(denoiser, with_resnets=True):
        block.compile(dynamic=dynamic, mode=mode)


# =====================================================================================================================
# Appendix B: fitting a card. Each saving changes the result only by rounding
# =====================================================================================================================

_MARGIN = 0.95  # a rehearsal must fit into this share of the budget; the rest is for the allocator's gaps
_OPTIMIZER_STATES = {"adamw": 2, "adamw8bit": 1, "lion": 1, "dadaptation": 3}  # in copies of what trains; others, 4
_undoing = ExitStack()  # what a run has set for the whole process
_Choices = list[dict[str, Any]]  # the settings of one saving, from the fastest to the most frugal


class _PinnedBuffers:
    """Two pinned buffers that blocks pass through in turn. Only a copy from pinned memory runs beside the kernels."""

    ALIGNMENT = 256

    def __init__(self, blocks: list[list[Tensor]], device: torch.device) -> None:
        self.device = device
        size = max(sum(tensor.nbytes + self.ALIGNMENT for tensor in block) for block in blocks)
        self.buffers = [torch.empty(size, dtype=torch.uint8).pin_memory() for _ in range(2)]
        self.copied = [torch.get_device_module(device).Event() for _ in range(2)]
        self.turn = 0

    def send(self, tensors: list[Tensor]) -> list[Tensor]:
        """Start copying a block to the device, on the current stream."""
        self.turn = 1 - self.turn
        self.copied[self.turn].synchronize()  # the device may still be reading what the buffer held before
        copies, start = [], 0
        for tensor in tensors:
            pinned = self.buffers[self.turn][start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            copies.append(pinned.copy_(tensor).to(self.device, non_blocking=True))
            start += math.ceil(tensor.nbytes / self.ALIGNMENT) * self.ALIGNMENT
        self.copied[self.turn].record()
        return copies


class _Swapper:
    """Keeps blocks' frozen weights in main memory, and lends the device a copy of the block that runs.

    A block stays until the next one is called. It is checkpointed, so the backward pass calls it again.
    """

    def __init__(self, blocks: list[nn.Module], device: torch.device, prefetches: bool) -> None:
        self.blocks, self.device, self.prefetches = blocks, device, prefetches
        self.backend = torch.get_device_module(device)
        has_streams = device.type != "cpu" and hasattr(self.backend, "Stream")
        self.stream = self.backend.Stream(device) if prefetches and has_streams else None
        self.tensors = [self.take_over(block) for block in blocks]
        self.originals = [[tensor.data for tensor in tensors] for tensors in self.tensors]
        self.pinned = _PinnedBuffers(self.originals, device) if self.stream else None
        self.hooks = [block.register_forward_pre_hook(torch.compiler.disable(self.fetch)) for block in blocks]
        self.current: int | None = None
        self.ahead: dict[int, list[Tensor]] = {}

    def take_over(self, block: nn.Module) -> list[Any]:
        """The tensors that will come and go, now in main memory."""
        tensors: list[Any] = [each for each in (*block.parameters(), *block.buffers()) if not each.requires_grad]
        in_4bit: Any = [each for each in block.modules() if hasattr(each._parameters.get("weight"), "quant_state")]
        for layer in in_4bit:
            layer.weight.quant_state.to(self.device)  # its tables stay, and its scales travel with the weight
            tensors.append(layer.weight.quant_state.absmax)
            layer.forward = partial(_Lent4bit.apply, layer)
        for tensor in tensors:
            tensor.data = _mapped_or_itself(tensor).data.cpu()
            tensor._is_swapped = True
        return tensors

    def copies(self, index: int) -> list[Tensor]:
        if self.pinned:
            return self.pinned.send(self.originals[index])
        return [original.to(self.device) for original in self.originals[index]]

    def fetch(self, block: nn.Module, _: object) -> None:
        """Put this block in the last one's place, and perhaps start on the one that should come next."""
        index, last = self.blocks.index(block), self.current
        if index == last:
            return
        copies = self.ahead.pop(index, None)
        self.release()
        for tensor, lent in zip(self.tensors[index], copies or self.copies(index), strict=True):
            tensor.data = lent
        self.current = index
        if self.prefetches:
            turns_back = index == len(self.blocks) - 1 and torch.is_grad_enabled()
            following = (index - 1 if index and (turns_back or index + 1 == last) else index + 1) % len(self.blocks)
            if self.stream:  # it may reuse the memory of a block that the main stream has yet to finish with
                self.stream.wait_stream(self.backend.current_stream())
            with self.backend.stream(self.stream) if self.stream else nullcontext():
                self.ahead = {following: self.copies(following)}

    def release(self) -> None:
        """Let go of the copies. Nothing has changed, so nothing is copied back."""
        if self.stream:
            self.backend.current_stream().wait_stream(self.stream)
        if self.current is not None:
            for tensor, original in zip(self.tensors[self.current], self.originals[self.current], strict=True):
                tensor.data = original
        self.current, self.ahead = None, {}

    def close(self) -> None:
        """Leave the blocks in main memory, to be moved like any other."""
        self.release()
        for hook in self.hooks:
            hook.remove()
        for tensor in itertools.chain.from_iterable(self.tensors):
            tensor._is_swapped = False


class _Lent4bit(torch.autograd.Function):
    """A 4-bit layer that looks its weight up again in the backward pass. bitsandbytes would hold on to the copy."""

    @staticmethod
    def forward(ctx: Any, layer: Any, x: Tensor) -> Tensor:
        ctx.layer = layer
        ctx.save_for_backward(x.new_empty(0))
        return type(layer).forward(layer, x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        _ = ctx.saved_tensors  # reading one has the block recomputed, and so brought in
        weight, dequantize = ctx.layer.weight, importlib.import_module("bitsandbytes").functional.dequantize_4bit
        return None, grad @ dequantize(weight.data, weight.quant_state).to(grad.dtype)


def _spread(blocks: list[nn.Module], count: int) -> list[nn.Module]:
    """Some of the blocks, far apart so that a copy has time, and such that one more only adds to them."""
    order = sorted(range(len(blocks)), key=lambda index: index * 0.618034 % 1)
    return [blocks[index] for index in sorted(order[:count])]


def _frozen_bytes(models: Iterable[nn.Module]) -> int:
    return sum(weight.nbytes for model in models for weight in model.parameters() if not weight.requires_grad)


def _set_swapping(family: Family, is_on: bool = True) -> None:
    """Have the blocks swap that the options name."""
    args, budget = family.args, _budget(family.args, family.device)
    frozen = set(family.encoder_names) - set(family._live_encoders()) - family._unloaded
    encoders = {name: part for name in frozen if (part := getattr(family.pipe, name)) is not None}
    swaps_encoders = args.swap_text_encoders
    if swaps_encoders is None:
        swaps_encoders = args.blocks_to_swap or (budget and _frozen_bytes(encoders.values()) > 0.7 * budget)
    wanted = {name: _blocks(part) if swaps_encoders else [] for name, part in encoders.items()}
    wanted[family.denoiser_name] = _spread(_blocks(family.denoiser), args.blocks_to_swap)
    for name, swapper in list(family._swappers.items()):
        if not is_on or swapper.blocks != wanted.get(name):
            family._swappers.pop(name).close()
    for name, blocks in wanted.items():
        if is_on and blocks and name not in family._swappers:
            prefetches = args.swap_prefetch and name == family.denoiser_name
            family._swappers[name] = _Swapper(blocks, family.device, prefetches)


def _set_checkpointing(family: Family) -> None:
    """Recompute the share of the blocks that the options name, those that swap, and the live encoders."""
    args, blocks = family.args, _blocks(family.denoiser, with_resnets=True)
    share = args.gradient_checkpointing_share if args.gradient_checkpointing else 0
    swapped = _spread(_blocks(family.denoiser), args.blocks_to_swap)
    kept = set(blocks) - set(_spread(blocks, math.ceil(share * len(blocks)))) - set(swapped)

    def call(block: nn.Module, *inputs: Any) -> Any:
        return block(*inputs) if block in kept else checkpoint_activations(block, *inputs, use_reentrant=False)

    if share or swapped or family.denoiser.is_gradient_checkpointing:
        family.denoiser.enable_gradient_checkpointing(call)
    for encoder in (getattr(family.pipe, name) for name in family._live_encoders()):
        verb = "enable" if args.gradient_checkpointing else "disable"
        if args.gradient_checkpointing or args.gpu_memory_gb:  # transformers is renaming these methods
            getattr(encoder, f"activation_checkpointing_{verb}", getattr(encoder, f"gradient_checkpointing_{verb}"))()


@lru_cache(maxsize=1)
def _free_at_start(device: torch.device) -> int:
    """What torch could have of the card when the run began."""
    backend = torch.get_device_module(device)
    _undoing.callback(_free_at_start.cache_clear)
    if _shares_main_memory(device):
        return backend.recommended_max_memory()
    return backend.mem_get_info(device)[0] + backend.memory_reserved(device)


def _shares_main_memory(device: torch.device) -> bool:
    """A Mac's GPU has no memory of its own, but a share of main memory that macOS recommends."""
    return hasattr(torch.get_device_module(device), "recommended_max_memory")


def _can_limit(device: torch.device) -> bool:
    backend = torch.get_device_module(device)
    knows_its_size = hasattr(backend, "mem_get_info") or _shares_main_memory(device)
    return knows_its_size and hasattr(backend, "set_per_process_memory_fraction")


def _budget(args: Args, device: torch.device) -> float:
    """The bytes that --gpu_memory_gb allows, or 0. A little of the card is left to the libraries' own workspaces."""
    if not (args.gpu_memory_gb and _can_limit(device)):
        return 0
    return min(0.97 * _free_at_start(device), math.inf if args.gpu_memory_gb == "auto" else args.gpu_memory_gb * GIB)


def _lift_the_macs_limit(device: torch.device) -> None:
    """Go back to torch's own limit, since Metal's own allocations count too, and grow with each new shape."""
    default = float(os.environ.get("PYTORCH_MPS_HIGH_WATERMARK_RATIO", 1.7))
    torch.get_device_module(device).set_per_process_memory_fraction(default)


def _hold_to(limit: float, device: torch.device) -> None:
    """Have an allocation beyond the limit fail. On Windows it would spill into main memory, and crawl."""
    backend = torch.get_device_module(device)
    if _shares_main_memory(device):
        backend.set_per_process_memory_fraction(limit / backend.recommended_max_memory())
        _undoing.callback(_lift_the_macs_limit, device)
        return
    index = backend.current_device() if device.index is None else device.index
    backend.set_per_process_memory_fraction(min(1.0, limit / backend.mem_get_info(device)[1]), index)
    _undoing.callback(backend.set_per_process_memory_fraction, 1.0, index)


@contextmanager
def _phase(name: str, args: Args, device: torch.device, peaks: dict[str, dict[str, int]]) -> Iterator[None]:
    """Note a phase's peaks of memory, if they will be asked for."""
    with TorchTracemalloc(device) if args.dry_run or args.gpu_memory_gb else nullcontext() as memory:
        yield
    if memory:
        peaks[name] = {kind: usage["peak"] for kind, usage in memory.usage.items()}


def _smallest_batch(photos: Sequence[Photo], args: Args) -> int:
    """The examples that every batch has."""
    return args.train_batch_size * (2 if all(subject.classes for subject in _subjects_of(photos, args)) else 1)


def _savings(family: Family, run: Run | None) -> list[tuple[set[str], _Choices]]:
    """Each saving, with the phases that it bears on, the most costly first. What the user has asked for stays on."""
    args, both = family.args, {"a step", "sampling"}
    is_8bit = getattr(family.denoiser, "is_loaded_in_8bit", False)
    blocks = 0 if args.full_finetune or is_8bit or _uses_graphs(args) else len(_blocks(family.denoiser))
    swapping = both, [{"blocks_to_swap": count} for count in range(args.blocks_to_swap, blocks + 1)]
    offloading = [{"offload": is_on} for is_on in sorted({args.offload, True})]
    sizes = sorted({math.ceil(args.sample_batch_size / parts) for parts in range(1, 9)} | {1}, reverse=True)
    sampling = {"sampling"}, [{"sample_batch_size": size} for size in sizes]
    if not run:
        return [swapping, (both, offloading), sampling]
    least = args.gradient_checkpointing_share if args.gradient_checkpointing else 0
    shares = sorted({least, *(tenths / 10 for tenths in range(11) if tenths / 10 > least)})
    recomputing = [{"gradient_checkpointing": share > 0, "gradient_checkpointing_share": share} for share in shares]
    examples = _smallest_batch(run.dataset.photos, args)
    sizes = [] if args.lora_dropout else list(range(1, examples + 1))  # a split batch would drop other inputs
    counts = {max(args.batch_splits, math.ceil(examples / size)) for size in [*sizes, examples]}
    splitting = [{"batch_splits": count} for count in sorted(counts)]
    stepping = [splitting, recomputing] if family._is_host_bound else [recomputing, splitting]
    ladder: list[tuple[set[str], Any]] = [swapping, *(({"a step"}, choices) for choices in stepping)]
    if run.cache._resident:  # then offloading costs at every step
        return [(both, offloading), *ladder, sampling]
    return [*ladder, ({"sampling"}, offloading), sampling]


class _Fitting:
    """Finds the fastest savings that fit the budget: it starts with all, and gives up as much of each as it can."""

    def __init__(self, family: Family, run: Run | None, rehearsals: dict[str, Callable[[], object]]) -> None:
        self.family, self.run, self.rehearsals = family, run, rehearsals
        self.args, self.budget = family.args, _budget(family.args, family.device)

    def apply(self, settings: dict[str, Any]) -> None:
        vars(self.args).update(settings)
        _set_swapping(self.family)
        if self.run:
            _set_checkpointing(self.family)
            self.family.place(self.run.cache._resident, not self.args.offload)
            self.run.model._place()

    def fits(self, settings: dict[str, Any], phases: Iterable[str]) -> bool:
        """Rehearse with these settings."""
        peaks: dict[str, dict[str, int]] = {}
        try:
            self.apply(settings)
            for name in (name for name in self.rehearsals if name in phases):
                with _phase(name, self.args, self.family.device, peaks), torch.compiler.set_stance("force_eager"):
                    self.rehearsals[name]()
        except RuntimeError as error:
            if not _is_out_of_device_memory(error):
                raise
            return False
        self.family._peaks |= peaks
        return True

    def refuse(self, needed: float | None) -> NoReturn:
        args, given = self.args, f"{self.budget / GIB:.3g} GiB"
        others = ["a lower --resolution or --rank", "smaller samples"]
        others += ["--mixed_precision bf16"] if self.family.dtype == torch.float32 else []
        others += ["a LoRA in place of --full_finetune"] if args.full_finetune else []
        amount = f"{1.01 * needed / GIB:.3g} GiB" if needed else "more than the card has free"
        problem = f"--gpu_memory_gb allows {given}, but with every saving this run needs {amount}"
        raise UserError(f"{problem}. Give it that, or try {', '.join(others)}.")

    def fewest_to_swap(self, choices: _Choices) -> int:
        """The first choice whose blocks have room beside the step that was rehearsed with the last."""
        blocks, room = _blocks(self.family.denoiser), _MARGIN * self.budget
        room -= self.family._peaks.get("a step", {}).get("GPU", 0)
        swapped = [_frozen_bytes(_spread(blocks, choice["blocks_to_swap"])) for choice in choices]
        return next(index for index, size in enumerate(swapped) if swapped[-1] - size <= max(room, 0))

    def __call__(self) -> None:
        savings = _savings(self.family, self.run)
        most_frugal = {name: value for _, choices in savings for name, value in choices[-1].items()}
        if not self.fits(most_frugal, self.rehearsals):
            self.refuse(None)
        if (needed := max(peak["GPU"] for peak in self.family._peaks.values()) / _MARGIN) > self.budget:
            self.refuse(needed)
        _hold_to(_MARGIN * self.budget, self.family.device)
        for phases, choices in progress_bar("Fitting", savings, leave=False, delay=2):
            low, high = 0, len(choices) - 1
            likeliest = [low, high - 1]
            if "blocks_to_swap" in choices[0]:
                low = self.fewest_to_swap(choices)
                likeliest = [low, low + 1]
            while low < high:  # choices[high] is known to fit
                probe = likeliest.pop(0) if likeliest else (low + high) // 2
                low, high = (low, probe) if self.fits(choices[probe], phases) else (probe + 1, high)
            vars(self.args).update(choices[high])
        if _shares_main_memory(self.family.device):
            _lift_the_macs_limit(self.family.device)
        else:
            _hold_to(self.budget, self.family.device)
        release_memory()
        self.apply({})


@contextmanager
def _fitted_for_class_images(family: Family) -> Iterator[None]:
    """Class images are drawn before the run is built, with savings of their own."""
    args, given = family.args, dict(vars(family.args))
    _set_swapping(family)
    if args.gpu_memory_gb or args.dry_run:
        sample, texts = _class_sample(_classes(args)[0].prompt, family, args)

        def rehearse() -> None:
            with family.using([family.denoiser_name]), _answering_once(family.denoiser):
                list(generate(family, sample, texts, list(range(min(args.sample_batch_size, args.num_class_images)))))

        if _budget(args, family.device):
            _Fitting(family, None, {"sampling": rehearse})()
        else:
            with _phase("sampling", args, family.device, family._peaks):
                rehearse()
        family._peaks["class images"] = family._peaks.pop("sampling")
    yield
    vars(args).update(given)
    _set_swapping(family, is_on=False)  # a hook may yet unfreeze some of those weights


def _rehearse_step(run: Run) -> None:
    """The largest pass of a step, beside all that the loop will hold. It leaves no trace."""
    args, model, subjects = run.args, run.model, _subjects_of(run.dataset.photos, run.args)
    count = args.train_batch_size * (2 if any(subject.classes for subject in subjects) else 1)
    largest = run.cache._largest or run.dataset.batch(0)[0]
    examples = [replace(largest, is_class=index >= args.train_batch_size) for index in range(count)]
    try:
        with mock.patch.object(model, "forward", run.accelerator.autocast()(model.train().forward)):
            batch = collate_fn(*run.cache.load_missing(examples[:: args.batch_splits]), run.cache, run.objective)
            compute_loss(model, run.objective, batch).sum().backward()
            if args.output_preservation_weight:
                _preservation_loss(model, run.objective, batch).sum().backward()
    finally:
        model.eval().zero_grad()


def _with_ballast(run: Run, rehearse: Callable[[Run], object]) -> None:
    """Rehearse beside as much memory as the optimizer, the earlier passes' gradients and DDP will take."""
    args = run.args
    copies = max(_OPTIMIZER_STATES.get(recipe.name, 4) for recipe in run.optimizer.recipes.values())
    copies += 1 if args.gradient_accumulation_steps * args.batch_splits > 1 and rehearse is _rehearse_step else 0
    copies += 1 if run.accelerator.num_processes > 1 else 0
    ballast = [torch.empty_like(weight) for weight in run.weights.parameters.values() for _ in range(copies)]
    rehearse(run)
    del ballast


def _fit_run(run: Run, validation: Validation) -> None:
    """Under --gpu_memory_gb, choose the savings, and say which."""
    args, family = run.args, run.family
    if not (budget := _budget(args, family.device)):
        return
    rehearsals: dict[str, Callable[[], object]] = {}
    if run.progress.step < run.plan.steps:
        rehearsals["a step"] = partial(_with_ballast, run, _rehearse_step)
    if run.accelerator.is_main_process and _draws_samples(args):
        rehearsals["sampling"] = partial(_with_ballast, run, validation._rehearse)
    sample_batch_size = args.sample_batch_size
    _Fitting(family, run, rehearsals)()
    share = args.gradient_checkpointing_share
    chosen = {
        f"--blocks_to_swap {args.blocks_to_swap}": args.blocks_to_swap,
        "--gradient_checkpointing": args.gradient_checkpointing,
        f"--gradient_checkpointing_share {share:g}": 0 < share < 1,
        f"--batch_splits {args.batch_splits}": args.batch_splits > 1,
        "--offload": args.offload,
        f"--sample_batch_size {args.sample_batch_size}": args.sample_batch_size < sample_batch_size,
    }
    say(f"  fitted into {budget / GIB:.3g} GiB with: {' '.join(filter(chosen.get, chosen)) or 'no savings'}")
    if swapper := family._swappers.get(family.denoiser_name):
        size = _frozen_bytes(swapper.blocks) / GIB
        say(f"  {size:.3g} GiB of weights wait in main memory, and come in twice a pass")


def _dry_run(job: Job) -> Run:
    """Build the run and rehearse it, say what it needs, and leave the output folder alone."""
    describe(job, job.accelerator)
    run = build_run(job, job.accelerator)
    args, device, peaks = run.args, run.family.device, run.family._peaks
    with _phase("a step", args, device, peaks):
        for _ in range(3 if _uses_graphs(args) else 2):  # the first chooses kernels, and compiles
            torch.get_device_module(device).synchronize()
            started = time.perf_counter()
            _with_ballast(run, _rehearse_step)
        torch.get_device_module(device).synchronize()
    seconds = (time.perf_counter() - started) * args.gradient_accumulation_steps * args.batch_splits
    say(f"\n{'Peak memory, GiB':<20}{'GPU':>8}{'main':>8}")
    for name, peak in peaks.items():
        if name != "sampling" or _draws_samples(args):
            say(f"{name:<20}{peak.get('GPU', 0) / GIB:>8.2f}{peak['CPU'] / GIB:>8.2f}")
    steps = run.plan.steps - run.progress.step
    length = timedelta(seconds=round(steps * seconds))
    say(f"A step takes {seconds:.3g} s, so {steps} steps take about {length}, apart from sampling.")
    say(f"This was --dry_run: nothing in {run.folder} has changed.")
    job.accelerator.end_training()
    return run


if __name__ == "__main__":
    cli()
