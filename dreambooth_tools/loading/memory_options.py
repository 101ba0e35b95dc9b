"""Applying block swapping and gradient checkpointing to a loaded family, as its options now say."""

import math
from typing import Any

from torch import nn

from dreambooth_tools.basics.definitions import Args
from dreambooth_tools.basics.errors import UserError
from dreambooth_tools.families.base import Family
from dreambooth_tools.options.parser import Conditions, Parser
from dreambooth_tools.options.rules import NO_GPU, together_with
from dreambooth_tools.options.types import SHARE, WHOLE
from dreambooth_tools.options.values import with_values
from dreambooth_tools.sources.configs import placeholder_model
from dreambooth_tools.speed.blocks import frozen_bytes, repeated_blocks, spread_evenly
from dreambooth_tools.speed.budget import memory_budget
from dreambooth_tools.speed.recomputing import checkpoint_block, modulation_layers
from dreambooth_tools.speed.swapping import BlockSwapper, SwapPlan

MODULATION_RUNS_TWICE: Conditions = {
    **together_with("compile"),
    **together_with("train_text_encoder"),
    "with --no_tuned_layers": lambda args: not args.tuned_layers,
    "with bitsandbytes": lambda args: args.quantize in ("4bit", "8bit") or args.bnb_quantization_config_path,
}


def add_flags(parser: Parser) -> None:
    add = parser.section("Speed and memory", resume="accept")
    add(
        "--gradient_checkpointing_share",
        SHARE,
        1.0,
        "Share of the denoiser's blocks that are recomputed.",
        needs=["gradient_checkpointing"],
    )
    add(
        "--blocks_to_swap",
        WHOLE,
        0,
        "Blocks of the denoiser that wait in main memory. They are recomputed.",
        excludes=["full_finetune"],
        idle=NO_GPU,
    )
    add(
        "--swap_modulation",
        bool,
        False,
        "Swap the modulation layers of the other blocks too. They come in once a pass, and not twice.",
        excludes=["full_finetune"],
        idle=NO_GPU | MODULATION_RUNS_TWICE,
    )
    add(
        "--swap_prefetch",
        bool,
        False,
        "Copy the next of those blocks in while this one computes.",
        needs=["blocks_to_swap or swap_modulation or gpu_memory_gb or preset"],
        idle=NO_GPU,
    )
    add(
        "--swap_text_encoders",
        bool,
        None,
        "Swap the frozen encoders' blocks too. Default: when swapping, or to fit.",
        idle=NO_GPU,
    )


def check_blocks_to_swap(args: Args, family: type[Family]) -> None:
    if not args.blocks_to_swap:
        return
    count = len(repeated_blocks(placeholder_model(args, family.denoiser_name)))
    if args.blocks_to_swap > count:
        raise UserError(f"--blocks_to_swap is over the {count} blocks that this base can swap. Lower it.")


def denoiser_plan(family: Family, blocks_to_swap: int, swap_modulation: bool) -> SwapPlan:
    blocks = repeated_blocks(family.denoiser)
    whole = spread_evenly(blocks, blocks_to_swap)
    plan: SwapPlan = {}
    for block in blocks:
        if block in whole:
            plan[block] = "whole"
        elif swap_modulation and modulation_layers(block):
            plan[block] = "modulation"
    return plan


def swap_plans(family: Family) -> dict[str, SwapPlan]:
    """What the options have swap, by its component."""
    args = family.args
    frozen = set(family.encoder_names) - set(family.live_encoders()) - family.placement.unloaded
    encoders = {name: getattr(family.pipe, name) for name in frozen if getattr(family.pipe, name) is not None}
    swaps_encoders = args.swap_text_encoders
    if swaps_encoders is None:
        budget = memory_budget(args, family.device)
        are_too_large = budget and frozen_bytes(encoders.values()) > 0.7 * budget
        swaps_encoders = args.blocks_to_swap or args.swap_modulation or are_too_large
    plans = {family.denoiser_name: denoiser_plan(family, args.blocks_to_swap, args.swap_modulation)}
    for name, encoder in encoders.items() if swaps_encoders else ():
        plans[name] = dict.fromkeys(repeated_blocks(encoder), "whole")
    return plans


def set_swapping(family: Family) -> None:
    swappers = family.placement.swappers
    plans = swap_plans(family)
    for name in list(swappers):
        if swappers[name].plan != plans.get(name):
            swappers.pop(name).close()
    for name, plan in plans.items():
        if plan and name not in swappers:
            prefetches = family.args.swap_prefetch and name == family.denoiser_name
            swappers[name] = BlockSwapper(plan, family.device, prefetches)


def stop_swapping(family: Family) -> None:
    for swapper in family.placement.swappers.values():
        swapper.close()
    family.placement.swappers.clear()


def set_checkpointing(family: Family, args: Args) -> None:
    """Recompute the share of the blocks that the options name, those that swap, and the live encoders."""
    blocks = repeated_blocks(family.denoiser, with_resnets=True)
    share = args.gradient_checkpointing_share if args.gradient_checkpointing else 0
    recomputed = spread_evenly(blocks, math.ceil(share * len(blocks)))
    recomputed += spread_evenly(repeated_blocks(family.denoiser), args.blocks_to_swap)
    kept = set(blocks) - set(recomputed)

    def call(block: nn.Module, *inputs: Any) -> Any:
        if block in kept:
            return block(*inputs)
        return checkpoint_block(block, *inputs)

    if share or recomputed or family.denoiser.is_gradient_checkpointing:
        family.denoiser.enable_gradient_checkpointing(call)
    if args.gradient_checkpointing or args.gpu_memory_gb:
        for name in family.live_encoders():
            set_encoder_checkpointing(getattr(family.pipe, name), args.gradient_checkpointing)


def relax_memory_options(family: Family, changes: dict[str, Any]) -> None:
    """Save less memory than the run's options do, for steps that need less. With no changes, go back to those."""
    if changes == family.relaxed_options:
        return
    family.relaxed_options = changes
    args = with_values(family.args, changes)
    set_checkpointing(family, args)
    swapper = family.placement.swappers.get(family.denoiser_name)
    if swapper:
        swapper.narrow_to(denoiser_plan(family, args.blocks_to_swap, args.swap_modulation))


def set_encoder_checkpointing(encoder: Any, is_on: bool) -> None:
    is_renamed = hasattr(encoder, "activation_checkpointing_enable")  # in newer versions of transformers
    prefix = "activation_checkpointing" if is_renamed else "gradient_checkpointing"
    switch = getattr(encoder, f"{prefix}_enable" if is_on else f"{prefix}_disable")
    switch()
