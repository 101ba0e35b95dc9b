"""The memory options, the budget that they have to fit into, and the plan that applies them to a loaded model."""

import argparse
import math
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Literal

import torch
from torch import nn

from dreambooth_tools.memory.checkpointing import (
    checkpoint_block,
    frozen_bytes,
    modulation_layers,
    repeated_blocks,
    spread_evenly,
)
from dreambooth_tools.memory.placement import Placement
from dreambooth_tools.memory.swapping import BlockSwapper, SwapPlan, swapped_bytes
from dreambooth_tools.utils.basics import GIB, TEXT_PARTS
from dreambooth_tools.utils.devices import release_memory, shares_main_memory
from dreambooth_tools.utils.flags import (
    BATCH_SIZE,
    NO_GPU,
    POSITIVE,
    SHARE,
    WHOLE,
    Conditions,
    Options,
    or_auto,
    section,
    together_with,
    without,
)
from dreambooth_tools.utils.process import at_end_of_run

MACS_OWN_LIMIT = 1.7  # torch's, as a multiple of what macOS recommends
MODULATION_RUNS_TWICE: Conditions = {
    **together_with("compile"),
    **together_with("train_text_encoder"),
    "with --no_tuned_layers": lambda args: not args.tuned_layers,
    "with bitsandbytes": lambda args: args.quantize in ("4bit", "8bit") or args.bnb_quantization_config_path,
}
GRAPHS_CANNOT_SWAP: Conditions = {
    "uses CUDA graphs, which need every block in its place. Remove it, or --blocks_to_swap": lambda args: (
        args.blocks_to_swap and MemoryOptions.of(args).uses_cuda_graphs
    )
}
Changes = dict[str, Any]  # values of some memory options, by their names

memory_flag = section("Speed and memory", resume="accept")
speed_flag = section("Speed and memory", resume="tolerate")


@dataclass(frozen=True)
class MemoryOptions(Options):
    gpu_memory_gb: float | Literal["auto"] | None = memory_flag(
        or_auto(POSITIVE), None, "Fit the run into this many GiB of VRAM, or with auto into all that is free."
    )
    dry_run: bool = memory_flag(
        bool, False, "Try a step, print the VRAM and the time that the run needs, and stop.", resume="unrecorded"
    )
    gradient_checkpointing_share: float = memory_flag(
        SHARE, 1.0, "The share of the denoiser's blocks that are recomputed.", needs=["gradient_checkpointing"]
    )
    blocks_to_swap: int = memory_flag(
        WHOLE,
        0,
        "Keep this many blocks of the denoiser in main memory, and copy each to the GPU when it runs.",
        excludes=["full_finetune"],
        idle=NO_GPU,
    )
    swap_modulation: bool = memory_flag(
        bool,
        False,
        "Keep the modulation layers of all blocks in main memory, which costs fewer copies than whole blocks.",
        excludes=["full_finetune"],
        idle=NO_GPU | MODULATION_RUNS_TWICE,
    )
    swap_prefetch: bool = memory_flag(
        bool,
        False,
        "Copy the next swapped block to the GPU while the current block computes.",
        needs=["blocks_to_swap or swap_modulation or gpu_memory_gb or preset"],
        idle=NO_GPU,
    )
    swap_text_encoders: bool | None = memory_flag(
        bool, None, "Swap the frozen text encoders' blocks. Default: if the denoiser swaps, or to fit.", idle=NO_GPU
    )
    offload: bool = memory_flag(bool, False, "Keep only the text encoders, the VAE or the denoiser on the GPU.")
    batch_splits: int = memory_flag(BATCH_SIZE, 1, "Split each batch into this many passes, with the same result.")
    joint_preservation: bool | None = memory_flag(
        bool,
        None,
        "Run output preservation in the same pass as the photos. Default: where that saves swapping, and fits.",
        idle=without("output_preservation_weight"),
    )
    tuned_layers: bool = speed_flag(bool, True, "Use faster, leaner forms of some layers. Turn it off for torch.func.")
    compile: bool = speed_flag(bool, False, "Compile the denoiser's blocks with torch.compile.")
    compile_mode: str = speed_flag(
        ["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"],
        "default",
        "The mode of torch.compile. reduce-overhead and max-autotune use CUDA graphs.",
        needs=["compile"],
        refused=GRAPHS_CANNOT_SWAP,
    )
    gradient_checkpointing: bool = False
    sample_batch_size: int = 4
    full_finetune: bool = False

    @property
    def uses_cuda_graphs(self) -> bool:
        return self.compile_mode in ("reduce-overhead", "max-autotune")

    def budget(self, device: torch.device) -> float:
        """The bytes that --gpu_memory_gb allows, or 0 if there is no limit."""
        if not (self.gpu_memory_gb and can_limit_memory(device)):
            return 0
        usable = 0.97 * free_at_start(device)  # the rest is for the libraries' own workspaces
        if self.gpu_memory_gb == "auto":
            return usable
        return min(usable, self.gpu_memory_gb * GIB)

    def as_flags(self, with_sampling: bool = False) -> str:
        """The memory options of a step, and perhaps of sampling, as a command line has them."""
        flags = []
        if self.blocks_to_swap:
            flags.append(f"--blocks_to_swap {self.blocks_to_swap}")
        if self.swap_modulation:
            flags.append("--swap_modulation")
        if self.gradient_checkpointing:
            flags.append("--gradient_checkpointing")
        if 0 < self.gradient_checkpointing_share < 1:
            flags.append(f"--gradient_checkpointing_share {self.gradient_checkpointing_share:g}")
        if self.batch_splits > 1:
            flags.append(f"--batch_splits {self.batch_splits}")
        if self.joint_preservation:
            flags.append("--joint_preservation")
        if self.offload:
            flags.append("--offload")
        if with_sampling:
            flags.append(f"--sample_batch_size {self.sample_batch_size}")
        return " ".join(flags) or "no memory options"


@lru_cache(maxsize=1)
def free_at_start(device: torch.device) -> int:
    """Free GPU memory at start-up, in bytes."""
    backend = torch.get_device_module(device)
    at_end_of_run.callback(free_at_start.cache_clear)
    if shares_main_memory(device):
        return backend.recommended_max_memory()
    free, _ = backend.mem_get_info(device)
    return free + backend.memory_reserved(device)


def can_limit_memory(device: torch.device) -> bool:
    backend = torch.get_device_module(device)
    knows_its_size = hasattr(backend, "mem_get_info") or shares_main_memory(device)
    return knows_its_size and hasattr(backend, "set_per_process_memory_fraction")


def lift_the_macs_limit(device: torch.device) -> None:
    """Go back to torch's own limit, since Metal's own allocations count too, and grow with each new shape."""
    default = float(os.environ.get("PYTORCH_MPS_HIGH_WATERMARK_RATIO", MACS_OWN_LIMIT))
    torch.get_device_module(device).set_per_process_memory_fraction(default)


def limit_memory(limit: float, device: torch.device) -> None:
    """Have an allocation beyond the limit fail. On Windows it would spill into main memory, and crawl."""
    backend = torch.get_device_module(device)
    if shares_main_memory(device):
        backend.set_per_process_memory_fraction(min(MACS_OWN_LIMIT, limit / backend.recommended_max_memory()))
        at_end_of_run.callback(lift_the_macs_limit, device)
        return
    index = backend.current_device() if device.index is None else device.index
    _, total = backend.mem_get_info(device)
    backend.set_per_process_memory_fraction(min(1.0, limit / total), index)
    at_end_of_run.callback(backend.set_per_process_memory_fraction, 1.0, index)


# Measures a block on a device, as the script's TorchTracemalloc does: `usage[kind]["peak"]` holds bytes.
Meter = Callable[[torch.device], AbstractContextManager[Any]]


@contextmanager
def gpu_meter(device: torch.device) -> Iterator[Any]:
    """The `Meter` of the side commands, which measures the GPU alone."""
    backend = torch.get_device_module(device)
    result = argparse.Namespace(usage={})
    keeps_peak = hasattr(backend, "max_memory_allocated")
    release_memory()
    if keeps_peak:
        backend.reset_peak_memory_stats(device)
    yield result
    if keeps_peak:
        result.usage["GPU"] = {"peak": backend.max_memory_allocated(device)}
    elif shares_main_memory(device):
        result.usage["GPU"] = {"peak": backend.current_allocated_memory()}


class MemoryLog:
    """The peaks of memory in each phase of a run. Without a meter, nothing is measured."""

    def __init__(self, meter: Meter | None, device: torch.device) -> None:
        self.meter = meter
        self.device = device
        self.peaks: dict[str, dict[str, int]] = {}  # by phase, then by "GPU" or "CPU"

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        if not self.meter:
            yield
            return
        with self.meter(self.device) as memory:
            yield
        self.peaks[name] = {kind: usage["peak"] for kind, usage in memory.usage.items()}


def set_encoder_checkpointing(encoder: Any, is_on: bool) -> None:
    is_renamed = hasattr(encoder, "activation_checkpointing_enable")  # in newer versions of transformers
    prefix = "activation_checkpointing" if is_renamed else "gradient_checkpointing"
    switch = getattr(encoder, f"{prefix}_enable" if is_on else f"{prefix}_disable")
    switch()


@dataclass(frozen=True)
class StepNeeds:
    """What the memory options have to allow for, once a model trains."""

    components: list[str]  # those whose work is not all cached, so that each step runs them
    splittable: int  # the examples that every batch has; 1 if a split batch would give another result
    is_host_bound: bool  # whether one picture leaves a GPU idle


class MemoryPlan:
    """What swaps, what is recomputed and what stays on the device, for each kind of step.

    `given` are the user's options. `chosen` adds what the search has found necessary for the largest step, and a
    smaller step departs from those by its entry in `by_kind`.
    """

    def __init__(
        self, given: MemoryOptions, placement: Placement, log: MemoryLog, live_encoders: Callable[[], list[str]]
    ) -> None:
        self.given = given
        self.chosen = given
        self.by_kind: dict[Any, Changes] = {}
        self.relaxed: Changes = {}  # the entry of the step at hand
        self.placement = placement
        self.device = placement.device
        self.denoiser = getattr(placement.pipe, placement.denoiser_name)
        self.log = log
        self.live_encoders = live_encoders
        self.place: Callable[[], None] = lambda: None  # brings to the device what has to stay there
        self.step: StepNeeds | None = None
        self.is_switching = False
        self.choose({})

    @property
    def budget(self) -> float:
        return self.given.budget(self.device)

    @property
    def swapper(self) -> BlockSwapper | None:
        """The denoiser's."""
        return self.placement.swappers.get(self.placement.denoiser_name)

    def options_with(self, changes: Changes) -> MemoryOptions:
        return replace(self.chosen, **changes) if changes else self.chosen

    def choose(self, changes: Changes) -> None:
        self.chosen = self.options_with(changes)
        self.placement.evicts_denoiser = self.chosen.offload

    def apply(self, changes: Changes) -> None:
        """Choose some options, and move the model's weights as all of them say."""
        self.choose(changes)
        self.set_swapping()
        if self.step:
            self.set_checkpointing(self.chosen)
            if self.chosen.offload:
                self.placement.offload(self.step.components)
            else:
                self.placement.to_device(self.step.components)
        self.place()

    def relax(self, changes: Changes) -> None:
        """Save less memory than the chosen options do, for a step that needs less. No changes go back to those."""
        if changes == self.relaxed:
            return
        self.relaxed = changes
        self.set_checkpointing(self.options_with(changes))
        if self.swapper:
            self.swapper.narrow_to(self.denoiser_plan(changes))

    def switch_denoiser(self, name: str) -> None:
        """Put another denoiser of the same shape in the present one's place, under the same options."""
        placement = self.placement
        present = placement.denoiser_name
        if name != present:
            if present in placement.swappers:
                placement.swappers.pop(present).close()
            self.is_switching = self.is_switching or present in placement.on_device
            placement.offload([present])
            placement.park(present)
            placement.park(name, is_parked=False)
            placement.denoiser_name = name
            self.denoiser = getattr(placement.pipe, name)
        if self.is_switching:  # still, if the device ran out of memory the last time
            self.set_swapping()
            if self.step:
                self.set_checkpointing(self.options_with(self.relaxed))
            if self.swapper:
                self.swapper.narrow_to(self.denoiser_plan(self.relaxed))
            placement.to_device([name])
            self.is_switching = False

    def reset(self) -> None:
        """Go back to the user's options, with the base in main memory and nothing swapping."""
        self.place = lambda: None
        self.choose(vars(self.given))
        self.placement.offload(self.placement.on_device)
        for swapper in self.placement.swappers.values():
            swapper.close()
        self.placement.swappers.clear()

    def denoiser_plan(self, changes: Changes) -> SwapPlan:
        options = self.options_with(changes)
        blocks = repeated_blocks(self.denoiser)
        whole = spread_evenly(blocks, options.blocks_to_swap)
        plan: SwapPlan = {}
        for block in blocks:
            if block in whole:
                plan[block] = "whole"
            elif options.swap_modulation and modulation_layers(block):
                plan[block] = "modulation"
        return plan

    def bytes_swapped(self, changes: Changes) -> int:
        return swapped_bytes(self.denoiser_plan(changes))

    def swap_plans(self) -> dict[str, SwapPlan]:
        """What the chosen options swap, by its component."""
        encoders = {
            name: part
            for name, part in self.placement.pipe.components.items()
            if name.startswith(TEXT_PARTS) and part is not None
        }
        for name in self.placement.unloaded.union(self.live_encoders()):
            encoders.pop(name, None)
        swaps_encoders = self.chosen.swap_text_encoders
        if swaps_encoders is None:
            are_too_large = self.budget and frozen_bytes(encoders.values()) > 0.7 * self.budget
            swaps_encoders = bool(self.chosen.blocks_to_swap or self.chosen.swap_modulation or are_too_large)
        plans = {self.placement.denoiser_name: self.denoiser_plan({})}
        for name, encoder in encoders.items() if swaps_encoders else ():
            plans[name] = dict.fromkeys(repeated_blocks(encoder), "whole")
        return plans

    def set_swapping(self) -> None:
        swappers = self.placement.swappers
        plans = self.swap_plans()
        for name in list(swappers):
            if swappers[name].plan != plans.get(name):
                swappers.pop(name).close()
        for name, plan in plans.items():
            if plan and name not in swappers:
                prefetches = self.chosen.swap_prefetch and name == self.placement.denoiser_name
                swappers[name] = BlockSwapper(plan, self.device, prefetches)

    def set_checkpointing(self, options: MemoryOptions) -> None:
        """Recompute the share of the blocks that the options name, those that swap, and the live encoders."""
        blocks = repeated_blocks(self.denoiser, with_resnets=True)
        share = options.gradient_checkpointing_share if options.gradient_checkpointing else 0
        recomputed = spread_evenly(blocks, math.ceil(share * len(blocks)))
        recomputed += spread_evenly(repeated_blocks(self.denoiser), options.blocks_to_swap)
        kept = set(blocks) - set(recomputed)

        def call(block: nn.Module, *inputs: Any) -> Any:
            if block in kept:
                return block(*inputs)
            return checkpoint_block(block, *inputs)

        if share or recomputed or self.denoiser.is_gradient_checkpointing:
            self.denoiser.enable_gradient_checkpointing(call)
        if options.gradient_checkpointing or options.gpu_memory_gb:
            for name in self.live_encoders():
                set_encoder_checkpointing(getattr(self.placement.pipe, name), options.gradient_checkpointing)
