"""Fitting each phase of a run, and --dry_run."""

import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial

import torch

from dreambooth_tools.basics.console import say
from dreambooth_tools.basics.definitions import GIB
from dreambooth_tools.families.base import Family
from dreambooth_tools.fitting.probes import (
    BackwardPass,
    largest_kind,
    probe_class_images,
    probe_sampling,
    probe_step,
    reserving_optimizer_memory,
)
from dreambooth_tools.fitting.recovery import sampling_that_fits
from dreambooth_tools.fitting.search import SAMPLING, STEP, MemorySearch, as_flags
from dreambooth_tools.fitting.smaller_steps import fit_smaller_steps
from dreambooth_tools.loading.memory_options import relax_memory_options, set_swapping, stop_swapping
from dreambooth_tools.loading.quantization import multiplies_in_int8, quantization_of
from dreambooth_tools.options.rules import generates_samples, uses_cuda_graphs
from dreambooth_tools.options.values import with_values
from dreambooth_tools.run.passes import StepKind, kind_of
from dreambooth_tools.run.state import Run
from dreambooth_tools.speed.budget import memory_budget
from dreambooth_tools.speed.swapping import swapped_bytes
from dreambooth_tools.validation.prior import class_sample
from dreambooth_tools.validation.validator import Validation


@contextmanager
def fitted_for_class_images(family: Family, prompt: str) -> Iterator[None]:
    """Class images are generated before the run is built, with memory options of their own."""
    args = family.args
    as_given = dict(vars(args))
    set_swapping(family)
    if args.gpu_memory_gb or args.dry_run:
        sample, texts = class_sample(prompt, family)
        probe = partial(probe_class_images, family, sample, texts)
        if memory_budget(args, family.device):
            MemorySearch(family, None, {SAMPLING: probe}).choose()
        else:
            with family.memory.phase(SAMPLING):
                probe()
        family.memory.peaks["class images"] = family.memory.peaks.pop(SAMPLING)
    yield
    vars(args).update(as_given)
    stop_swapping(family)  # a hook may yet unfreeze some of those weights


def say_memory_options(run: Run, given_sample_batch_size: int) -> None:
    args = run.args
    flags = as_flags(args)
    if args.sample_batch_size < given_sample_batch_size:
        flags.append(f"--sample_batch_size {args.sample_batch_size}")
    budget = memory_budget(args, run.family.device)
    say(f"  fitted into {budget / GIB:.3g} GiB with: {' '.join(flags) or 'no memory options'}")
    for kind, changes in run.options_by_kind.items():
        if changes:
            height, width = kind.largest.view.size
            step = f"{width} x {height} px{', preserving the class' if kind.preserves_class else ''}"
            say(f"    at {step}: {' '.join(as_flags(with_values(args, changes))) or 'none'}")
    swapper = run.family.placement.swappers.get(run.family.denoiser_name)
    if swapper:
        say(f"  {swapped_bytes(swapper.plan) / GIB:.3g} GiB of weights wait in main memory")


def suggest_int8(run: Run) -> None:
    """It halves the copies, and a GeForce card multiplies much faster in it. But it changes the result."""
    family = run.family
    if not family.flow_matching or quantization_of(run.args) or run.args.use_dora or run.args.full_finetune:
        return
    swaps = family.denoiser_name in family.placement.swappers
    is_geforce = family.device.type == "cuda" and "GeForce" in torch.cuda.get_device_name(family.device)
    if (swaps or is_geforce) and family.device.type != "cpu" and multiplies_in_int8(family.device):
        say("  --quantize int8 should be much faster on this GPU, at the price of some rounding")


def fit_run(run: Run, validation: Validation, backward_pass: BackwardPass) -> None:
    """Under --gpu_memory_gb, choose the memory options, and say which."""
    if not memory_budget(run.args, run.family.device):
        suggest_int8(run)
        return

    def probe_sampling_mid_run() -> None:
        with reserving_optimizer_memory(run):
            probe_sampling(run, validation)

    probes: dict[str, Callable[[], object]] = {}
    if run.progress.step < run.plan.steps:
        probes[STEP] = partial(probe_step, run, backward_pass, largest_kind(run))
    if run.accelerator.is_main_process and generates_samples(run.args):
        probes[SAMPLING] = probe_sampling_mid_run
    given_sample_batch_size = run.args.sample_batch_size
    search = MemorySearch(run.family, run, probes)
    chosen = search.choose()
    if STEP in probes:
        fit_smaller_steps(run, backward_pass, search, chosen)
    say_memory_options(run, given_sample_batch_size)
    suggest_int8(run)


def try_sampling(run: Run, validation: Validation) -> None:
    """Probe the sampling before the first step, unless the fitting has."""
    if run.accelerator.is_main_process and SAMPLING not in run.family.memory.peaks:
        with run.family.memory.phase(SAMPLING):
            sampling_that_fits(run, partial(probe_sampling, run, validation))


def time_batch(run: Run, backward_pass: BackwardPass, kind: StepKind) -> float:
    backend = torch.get_device_module(run.family.device)
    relax_memory_options(run.family, run.options_by_kind.get(kind, {}))
    for _ in range(3 if uses_cuda_graphs(run.args) else 2):  # the first chooses kernels, and compiles
        backend.synchronize()
        started = time.perf_counter()
        probe_step(run, backward_pass, kind, whole=True)
    backend.synchronize()
    return time.perf_counter() - started


def dry_run(run: Run, backward_pass: BackwardPass) -> None:
    """Time each kind of step, and say what the run needs."""
    args = run.args
    batches = run.dataset.remaining_batches(run.progress, run.plan, run.accelerator)
    kinds = Counter(kind_of(batch, run) for batch in itertools.islice(batches, 10_000)) or Counter([largest_kind(run)])
    with run.family.memory.phase(STEP):
        total = sum(count * time_batch(run, backward_pass, kind) for kind, count in kinds.items())
    seconds = total / kinds.total() * args.gradient_accumulation_steps

    say(f"\n{'Peak memory, GiB':<20}{'GPU':>8}{'main':>8}")
    for phase, peak in run.family.memory.peaks.items():
        if phase != SAMPLING or generates_samples(args):
            say(f"{phase:<20}{peak.get('GPU', 0) / GIB:>8.2f}{peak['CPU'] / GIB:>8.2f}")
    steps = run.plan.steps - run.progress.step
    length = timedelta(seconds=round(steps * seconds))
    say(f"A step takes {seconds:.3g} s, so {steps} steps take about {length}, apart from sampling.")
    say(f"This was --dry_run: nothing in {run.folder} has changed.")
