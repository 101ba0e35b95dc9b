"""The search for the fastest memory options that fit."""

import math
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from dreambooth_tools.basics.console import progress_bar
from dreambooth_tools.basics.definitions import GIB, Args
from dreambooth_tools.basics.devices import release_memory, shares_main_memory
from dreambooth_tools.basics.errors import UserError, has_no_engine, is_out_of_device_memory
from dreambooth_tools.families.base import Family
from dreambooth_tools.loading.memory_options import denoiser_plan, set_checkpointing, set_swapping
from dreambooth_tools.options.rules import uses_cuda_graphs
from dreambooth_tools.run.passes import smallest_batch
from dreambooth_tools.run.state import Run
from dreambooth_tools.speed.blocks import repeated_blocks
from dreambooth_tools.speed.budget import MemoryLog, lift_the_macs_limit, limit_memory, memory_budget
from dreambooth_tools.speed.swapping import swapped_bytes

MARGIN = 0.95  # a probe must fit into this share of the budget; the rest is for the allocator's gaps
STEP = "a step"
SAMPLING = "sampling"
Choices = list[dict[str, Any]]  # values of flags, from the fastest to the most frugal


@dataclass
class MemoryOption:
    """One way to save memory."""

    phases: set[str]  # those that it bears on
    choices: Choices


def as_flags(args: Args, with_sampling: bool = False) -> list[str]:
    """The memory options of a step, and perhaps of sampling."""
    flags = []
    if args.blocks_to_swap:
        flags.append(f"--blocks_to_swap {args.blocks_to_swap}")
    if args.swap_modulation:
        flags.append("--swap_modulation")
    if args.gradient_checkpointing:
        flags.append("--gradient_checkpointing")
    if 0 < args.gradient_checkpointing_share < 1:
        flags.append(f"--gradient_checkpointing_share {args.gradient_checkpointing_share:g}")
    if args.batch_splits > 1:
        flags.append(f"--batch_splits {args.batch_splits}")
    if args.joint_preservation:
        flags.append("--joint_preservation")
    if args.offload:
        flags.append("--offload")
    if with_sampling:
        flags.append(f"--sample_batch_size {args.sample_batch_size}")
    return flags


def swapping_choices(family: Family) -> Choices:
    args = family.args
    can_swap = not (
        args.full_finetune or uses_cuda_graphs(args) or getattr(family.denoiser, "is_loaded_in_8bit", False)
    )
    counts = range(args.blocks_to_swap, len(repeated_blocks(family.denoiser)) + 1 if can_swap else 1)
    choices = [{"blocks_to_swap": count, "swap_modulation": args.swap_modulation} for count in counts]
    modulation = swapped_bytes(denoiser_plan(family, 0, swap_modulation=True))
    if args.swap_modulation or not (can_swap and modulation):
        return choices
    # The modulation layers cross once in a pass and a block twice, so only a few blocks are cheaper than all those.
    few = [choice for choice in choices[1:] if 2 * swapped_bytes(denoiser_plan(family, **choice)) < modulation]
    return [choices[0], *few, *(choice | {"swap_modulation": True} for choice in choices)]


def offloading_choices(args: Args) -> Choices:
    return [{"offload": is_on} for is_on in sorted({args.offload, True})]


def sample_batch_choices(args: Args) -> Choices:
    sizes = {math.ceil(args.sample_batch_size / parts) for parts in range(1, 9)} | {1}
    return [{"sample_batch_size": size} for size in sorted(sizes, reverse=True)]


def checkpointing_choices(args: Args) -> Choices:
    least = args.gradient_checkpointing_share if args.gradient_checkpointing else 0
    shares = [least, *(tenths / 10 for tenths in range(11) if tenths / 10 > least)]
    return [{"gradient_checkpointing": share > 0, "gradient_checkpointing_share": share} for share in shares]


def splitting_choices(run: Run) -> Choices:
    counts = {run.args.batch_splits}
    if not run.args.lora_dropout:  # a split batch would drop other inputs
        examples = smallest_batch(run.dataset.photos, run.args)
        counts.update(math.ceil(examples / size) for size in range(1, examples + 1))
    return [{"batch_splits": count} for count in sorted(counts) if count >= run.args.batch_splits]


def memory_options(family: Family, run: Run | None) -> list[MemoryOption]:
    """The options, those that cost the most time first. What the user has asked for stays on."""
    args = family.args
    swapping = MemoryOption({STEP, SAMPLING}, swapping_choices(family))
    offloading = MemoryOption({STEP, SAMPLING}, offloading_choices(args))
    sample_batches = MemoryOption({SAMPLING}, sample_batch_choices(args))
    if not run:
        return [swapping, offloading, sample_batches]
    checkpointing = MemoryOption({STEP}, checkpointing_choices(args))
    splitting = MemoryOption({STEP}, splitting_choices(run))
    for_steps = [splitting, checkpointing] if family.is_host_bound else [checkpointing, splitting]
    if run.cache.still_needed:  # then offloading costs at every step
        return [offloading, swapping, *for_steps, sample_batches]
    return [swapping, *for_steps, MemoryOption({SAMPLING}, offloading.choices), sample_batches]


class MemorySearch:
    """Starts with every memory option, and gives up as much of each as the budget allows.

    `probes` has, for each phase, a function that takes as much memory as the phase does and leaves no trace.
    """

    def __init__(self, family: Family, run: Run | None, probes: dict[str, Callable[[], object]]) -> None:
        self.family = family
        self.run = run
        self.probes = probes
        self.args = family.args
        self.budget = memory_budget(family.args, family.device)

    def apply(self, settings: dict[str, Any]) -> None:
        vars(self.args).update(settings)
        set_swapping(self.family)
        if not self.run:
            return
        set_checkpointing(self.family, self.args)
        if self.args.offload:
            self.family.placement.offload(self.run.cache.still_needed)
        else:
            self.family.placement.to_device(self.run.cache.still_needed)
        self.run.model.place_on_device()

    def fits(self, settings: dict[str, Any], phases: Collection[str], is_the_last: bool = False) -> bool:
        """Probe some phases with these settings. If they are the last to try, a missing kernel is taken for one."""
        trial = MemoryLog(self.family.memory.meter, self.family.device)
        try:
            self.apply(settings)
            for phase, probe in self.probes.items():
                if phase in phases:
                    with trial.phase(phase), torch.compiler.set_stance("force_eager"):
                        probe()
        except RuntimeError as error:
            if not is_out_of_device_memory(error) or (is_the_last and has_no_engine(error)):
                raise
            return False
        self.family.memory.peaks |= trial.peaks
        return True

    def refuse(self, need: str) -> NoReturn:
        remedies = ["a lower --resolution or --rank", "smaller samples"]
        if self.family.dtype == torch.float32:
            remedies.append("--mixed_precision bf16")
        if self.args.full_finetune:
            remedies.append("a LoRA in place of --full_finetune")
        problem = (
            f"--gpu_memory_gb allows {self.budget / GIB:.3g} GiB, but with every memory option this run needs {need}"
        )
        raise UserError(f"{problem}. Give it that, or try {', '.join(remedies)}.")

    def check_most_frugal(self, options: list[MemoryOption]) -> None:
        settings = {}
        for option in options:
            settings.update(option.choices[-1])
        limit_memory(self.budget, self.family.device)  # which counts the allocator's gaps, as the peaks do not
        is_within_limit = self.fits(settings, self.probes)
        if not is_within_limit:
            limit_memory(math.inf, self.family.device)
            if not self.fits(settings, self.probes, is_the_last=True):
                self.refuse("more than the GPU has free")
        needed = max(peak["GPU"] for peak in self.family.memory.peaks.values()) / MARGIN
        if needed > self.budget:
            self.refuse(f"{1.01 * needed / GIB:.3g} GiB")
        if not is_within_limit:
            self.refuse("more than that, with the gaps that the allocator leaves")

    def fewest_to_swap(self, choices: Choices) -> int:
        """The first choice whose blocks have room beside the step that was probed with the last."""
        step = self.family.memory.peaks.get(STEP, {}).get("GPU", 0)
        room = max(0, MARGIN * self.budget - step)
        swapped = [swapped_bytes(denoiser_plan(self.family, **choice)) for choice in choices]
        return next(index for index, size in enumerate(swapped) if swapped[-1] - size <= room)

    def fastest_that_fits(self, option: MemoryOption) -> dict[str, Any]:
        """A binary search, which tries the likeliest answers first."""
        low = 0
        high = len(option.choices) - 1  # this one is known to fit
        guesses = [low, high - 1]
        if "blocks_to_swap" in option.choices[0]:
            low = self.fewest_to_swap(option.choices)
            guesses = [low, low + 1]
        while low < high:
            guess = guesses.pop(0) if guesses else (low + high) // 2
            if self.fits(option.choices[guess], option.phases):
                high = guess
            else:
                low = guess + 1
        return option.choices[high]

    @contextmanager
    def within_the_margin(self) -> Iterator[None]:
        """Have probes fail that come too near the budget, and hold the device to the budget afterwards."""
        device = self.family.device
        limit_memory(MARGIN * self.budget, device)
        yield
        if shares_main_memory(device):
            lift_the_macs_limit(device)
        else:
            limit_memory(self.budget, device)
        release_memory()

    def choose(self) -> list[MemoryOption]:
        """Set the options. Returns them with the choices up to the one that was taken."""
        options = memory_options(self.family, self.run)
        self.check_most_frugal(options)
        with self.within_the_margin():
            for option in progress_bar("Fitting", options, leave=False, delay=2):
                choice = self.fastest_that_fits(option)
                vars(self.args).update(choice)
                del option.choices[option.choices.index(choice) + 1 :]
        self.apply({})
        return options
