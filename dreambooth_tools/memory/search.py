"""The search for the fastest memory options that fit, and going on when the GPU fills up after all."""

import math
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NoReturn

import torch

from dreambooth_tools.memory.checkpointing import repeated_blocks
from dreambooth_tools.memory.plan import (
    Changes,
    MemoryLog,
    MemoryOptions,
    MemoryPlan,
    lift_the_macs_limit,
    limit_memory,
)
from dreambooth_tools.utils.basics import GIB, T
from dreambooth_tools.utils.console import progress_bar, say
from dreambooth_tools.utils.devices import release_memory, shares_main_memory
from dreambooth_tools.utils.errors import UserError, has_no_engine, is_out_of_device_memory

MARGIN = 0.95  # a probe must fit into this share of the budget; the rest is for the allocator's gaps
STEP = "a step"
SAMPLING = "sampling"
Choices = list[Changes]  # from the fastest to the most frugal


@dataclass
class MemoryOption:
    """One way to save memory."""

    phases: set[str]  # those that it bears on
    choices: Choices


def swapping_choices(plan: MemoryPlan) -> Choices:
    options = plan.chosen
    is_fixed = options.full_finetune or options.uses_cuda_graphs or getattr(plan.denoiser, "is_loaded_in_8bit", False)
    counts = range(options.blocks_to_swap, 1 if is_fixed else len(repeated_blocks(plan.denoiser)) + 1)
    choices: Choices = [{"blocks_to_swap": count, "swap_modulation": options.swap_modulation} for count in counts]
    modulation = plan.bytes_swapped({"blocks_to_swap": 0, "swap_modulation": True})
    if options.swap_modulation or is_fixed or not modulation:
        return choices
    # The modulation layers cross once in a pass and a block twice, so only a few blocks are cheaper than all those.
    few = [choice for choice in choices[1:] if 2 * plan.bytes_swapped(choice) < modulation]
    return [choices[0], *few, *(choice | {"swap_modulation": True} for choice in choices)]


def offloading_choices(options: MemoryOptions) -> Choices:
    return [{"offload": is_on} for is_on in sorted({options.offload, True})]


def sample_batch_choices(options: MemoryOptions) -> Choices:
    sizes = {math.ceil(options.sample_batch_size / parts) for parts in range(1, 9)} | {1}
    return [{"sample_batch_size": size} for size in sorted(sizes, reverse=True)]


def checkpointing_choices(options: MemoryOptions) -> Choices:
    least = options.gradient_checkpointing_share if options.gradient_checkpointing else 0
    shares = [least, *(tenths / 10 for tenths in range(11) if tenths / 10 > least)]
    return [{"gradient_checkpointing": share > 0, "gradient_checkpointing_share": share} for share in shares]


def splitting_choices(options: MemoryOptions, examples: int) -> Choices:
    counts = {options.batch_splits, *(math.ceil(examples / size) for size in range(1, examples + 1))}
    return [{"batch_splits": count} for count in sorted(counts) if count >= options.batch_splits]


def memory_options(plan: MemoryPlan) -> list[MemoryOption]:
    """The options, those that cost the most time first. What is chosen already stays on."""
    swapping = MemoryOption({STEP, SAMPLING}, swapping_choices(plan))
    offloading = MemoryOption({STEP, SAMPLING}, offloading_choices(plan.chosen))
    sample_batches = MemoryOption({SAMPLING}, sample_batch_choices(plan.chosen))
    if not plan.step:
        return [swapping, offloading, sample_batches]
    checkpointing = MemoryOption({STEP}, checkpointing_choices(plan.chosen))
    splitting = MemoryOption({STEP}, splitting_choices(plan.chosen, plan.step.splittable))
    for_steps = [splitting, checkpointing] if plan.step.is_host_bound else [checkpointing, splitting]
    if plan.step.components:  # then offloading costs at every step
        return [offloading, swapping, *for_steps, sample_batches]
    return [swapping, *for_steps, MemoryOption({SAMPLING}, offloading.choices), sample_batches]


class MemorySearch:
    """Starts with every memory option, and gives up as much of each as the budget allows.

    `probes` has, for each phase, a function that takes as much memory as the phase does and leaves no trace.
    """

    def __init__(self, plan: MemoryPlan, probes: dict[str, Callable[[], object]]) -> None:
        self.plan = plan
        self.probes = probes
        self.budget = plan.budget

    def apply(self, settings: Changes) -> None:
        self.plan.apply(settings)

    def fits(self, settings: Changes, phases: Collection[str], is_the_last: bool = False) -> bool:
        """Probe some phases with these settings. If they are the last to try, a missing kernel is taken for one."""
        trial = MemoryLog(self.plan.log.meter, self.plan.device)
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
        self.plan.log.peaks |= trial.peaks
        return True

    def refuse(self, need: str) -> NoReturn:
        remedies = ["a lower --resolution or --rank", "smaller samples"]
        if self.plan.denoiser.dtype == torch.float32:
            remedies.append("--mixed_precision bf16")
        if self.plan.given.full_finetune:
            remedies.append("a LoRA in place of --full_finetune")
        problem = (
            f"--gpu_memory_gb allows {self.budget / GIB:.3g} GiB, but with every memory option this run needs {need}"
        )
        raise UserError(f"{problem}. Give it that, or try {', '.join(remedies)}.")

    def check_most_frugal(self, options: list[MemoryOption]) -> None:
        settings = {}
        for option in options:
            settings.update(option.choices[-1])
        limit_memory(self.budget, self.plan.device)  # which counts the allocator's gaps, as the peaks do not
        is_within_limit = self.fits(settings, self.probes)
        if not is_within_limit:
            limit_memory(math.inf, self.plan.device)
            if not self.fits(settings, self.probes, is_the_last=True):
                self.refuse("more than the GPU has free")
        needed = max(peak["GPU"] for peak in self.plan.log.peaks.values()) / MARGIN
        if needed > self.budget:
            self.refuse(f"{1.01 * needed / GIB:.3g} GiB")
        if not is_within_limit:
            self.refuse("more than that, with the gaps that the allocator leaves")

    def fewest_to_swap(self, choices: Choices) -> int:
        """The first choice whose blocks have room beside the step that was probed with the last."""
        step = self.plan.log.peaks.get(STEP, {}).get("GPU", 0)
        room = max(0, MARGIN * self.budget - step)
        swapped = [self.plan.bytes_swapped(choice) for choice in choices]
        return next(index for index, size in enumerate(swapped) if swapped[-1] - size <= room)

    def fastest_that_fits(self, option: MemoryOption) -> Changes:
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
        device = self.plan.device
        limit_memory(MARGIN * self.budget, device)
        yield
        if shares_main_memory(device):
            lift_the_macs_limit(device)
        else:
            limit_memory(self.budget, device)
        release_memory()

    def choose(self) -> list[MemoryOption]:
        """Set the options. Returns them with the choices up to the one that was taken."""
        options = memory_options(self.plan)
        self.check_most_frugal(options)
        with self.within_the_margin():
            for option in progress_bar("Fitting", options, leave=False, delay=2):
                choice = self.fastest_that_fits(option)
                self.plan.choose(choice)
                del option.choices[option.choices.index(choice) + 1 :]
        self.apply({})
        return options


class StepSearch(MemorySearch):
    """Starts from the chosen options, and gives up as much of each as one kind of step allows."""

    def __init__(self, plan: MemoryPlan, probe: Callable[[], object]) -> None:
        super().__init__(plan, {STEP: probe})
        self.changes: Changes = {}

    def apply(self, settings: Changes) -> None:
        self.plan.relax(self.changes | settings)

    def relax(self, options: list[MemoryOption], start: Changes) -> Changes | None:
        """The values that depart from the chosen ones. None if the step does not even fit with those of `start`."""
        self.changes = dict(start)
        with self.within_the_margin():
            if not self.fits({}, [STEP]):
                return None
            for option in options:
                choice = self.fastest_that_fits(option)
                self.changes |= choice
                if choice != option.choices[0]:  # it has used up the room, and each further probe takes a step's time
                    break
        return {name: value for name, value in self.changes.items() if value != getattr(self.plan.chosen, name)}


# ---- Running out of memory later on, as when a browser takes some of the GPU or the allocator leaves gaps


def more_frugal(plan: MemoryPlan, phase: str) -> Changes | None:
    """The values that save more memory for the least time. None if every option is used up."""
    if phase == STEP and plan.relaxed:  # first, this kind of step goes back to the options of the largest
        plan.by_kind = {kind: {} if changes == plan.relaxed else changes for kind, changes in plan.by_kind.items()}
        return {}
    if phase == STEP and plan.chosen.joint_preservation:
        return {"joint_preservation": False}
    for option in reversed(memory_options(plan)):
        if phase in option.phases and option.choices[1:]:
            return option.choices[max(1, len(option.choices) // 4)]  # each failure costs a step, so not the very next
    return None


def until_it_fits(
    plan: MemoryPlan, phase: str, work: Callable[[], T], may_repeat: Callable[[], bool] = lambda: True
) -> T:
    """Do some work, and do it again with more frugal options whenever it runs out of memory."""
    settings: Changes | None = None
    while True:
        try:
            if settings is not None:
                release_memory()  # only now, since the error's traceback held the activations
                plan.relax({})
                plan.apply(settings)
            result = work()
            break
        except RuntimeError as error:
            settings = more_frugal(plan, phase) if is_out_of_device_memory(error) and may_repeat() else None
            if settings is None:
                raise
    if settings is not None:
        flags = plan.chosen.as_flags(with_sampling=phase == SAMPLING)
        say(f"The GPU ran out of memory in {phase}, which was done again. The run goes on with: {flags}")
    return result


@contextmanager
def advice_on_memory(gpu_memory_gb: object) -> Iterator[None]:
    """A run that has fitted itself to the GPU must not advise that."""
    try:
        yield
    except RuntimeError as error:
        if gpu_memory_gb and is_out_of_device_memory(error):
            others = "Close other programs that use the GPU, or lower --gpu_memory_gb or --resolution"
            vars(error)["remedy"] = f"{others}, and go on with --resume_from_checkpoint latest."
        raise
