"""The names of layers, and the strength of their adapters."""

import re
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import nn

from dreambooth_tools.basics import patches
from dreambooth_tools.basics.definitions import Args
from dreambooth_tools.basics.errors import UserError
from dreambooth_tools.basics.sequences import split_commas
from dreambooth_tools.options.parser import Conditions, Parser
from dreambooth_tools.options.rules import NO_LORA, NO_TEXT_ENCODER
from dreambooth_tools.options.types import POSITIVE, up_to

CLIP_TARGETS = ["q_proj", "k_proj", "v_proj", "out_proj"]
RESNET_LAYERS = ("conv1", "conv2", "conv_shortcut", "time_emb_proj", "conv")  # a UNet's, outside its transformers


def add_flags(parser: Parser) -> None:
    add = parser.section("What trains", resume="refuse")
    no_denoiser: Conditions = {"with --no_train_unet": lambda args: not args.train_unet}
    allowed = "takes one or more of q_proj, k_proj, v_proj and out_proj, and perhaps fc1 and fc2. Mend it"
    bad_layers: Conditions = {allowed: has_bad_encoder_layers}
    add("--lora_alpha", POSITIVE, None, "The LoRA is scaled by alpha / rank. Default: the rank.", idle=NO_LORA)
    add("--conv_rank", up_to(4096), None, "Rank in a UNet's residual blocks and samplers.", needs=["lora_layers"])
    add("--conv_alpha", POSITIVE, None, "Alpha there. Default: that rank.", needs=["conv_rank"])
    add(
        "--conv_rank_3x3",
        bool,
        False,
        "Give --conv_rank to the 3x3 convolutions alone, as other trainers do.",
        needs=["conv_rank"],
    )
    add(
        "--lora_layers",
        list,
        None,
        "Ends of layer names, such as to_q,to_v,conv1. Default: the family's.",
        idle=no_denoiser | NO_LORA,
    )
    add(
        "--lora_blocks",
        list,
        None,
        "Only these blocks: numbers, or names such as up_blocks.1,mid_block.",
        idle=no_denoiser | NO_LORA,
    )
    add(
        "--text_encoder_lora_layers",
        list,
        None,
        "The encoders' layers. Default: q_proj,k_proj,v_proj,out_proj.",
        refused=bad_layers,
        idle=NO_TEXT_ENCODER | NO_LORA,
    )
    add("--use_dora", bool, False, "Also learn each layer's magnitude (DoRA).", excludes=["full_finetune"])


def has_bad_encoder_layers(args: Args) -> bool:
    """diffusers loads no others into a text encoder, and none without attention."""
    if not args.text_encoder_lora_layers:
        return False
    names = set(split_commas(args.text_encoder_lora_layers)) - {"fc1", "fc2", "text_projection"}
    return not names or not names <= set(CLIP_TARGETS)


def is_lora(name: str) -> bool:
    """Whether a parameter belongs to an adapter."""
    return ".lora_" in name


def layers_of_conv_rank(args: Args) -> Sequence[str]:
    return ("conv1", "conv2", "conv", "conv_in", "conv_out") if args.conv_rank_3x3 else RESNET_LAYERS


def rank_and_alpha(name: str, args: Args) -> tuple[int, float]:
    """Those of the layer that a parameter belongs to."""
    if args.conv_rank and name_ending(name.partition(".lora_")[0], 1) in layers_of_conv_rank(args):
        return args.conv_rank, args.conv_alpha or args.conv_rank
    return args.rank, args.lora_alpha


def ranks_and_alphas(args: Args) -> dict[str, Any]:
    """The same, as the arguments of peft's LoraConfig."""
    own = {layer: rank_and_alpha(layer, args) for layer in layers_of_conv_rank(args) if args.conv_rank}
    return {
        "r": args.rank,
        "lora_alpha": args.lora_alpha,
        "rank_pattern": {layer: rank for layer, (rank, _) in own.items()},
        "alpha_pattern": {layer: alpha for layer, (_, alpha) in own.items()},
    }


def name_ending(layer: str, count: int) -> str:
    """The last words of a layer's name, each with the numbers that follow it: to_out.0."""
    return ".".join(re.split(r"\.(?=[A-Za-z_])", layer)[-count:])


def layers_ending_in(layers: Sequence[str], ending: str) -> list[str]:
    return [name for name in layers if f".{name}".endswith(f".{ending}")]


def adaptable_layers(model: nn.Module) -> list[str]:
    return [name for name, module in model.named_modules() if isinstance(module, nn.Linear | nn.Conv2d)]


def check_layer_endings(layers: Sequence[str], endings: Sequence[str], flag: str = "--lora_layers") -> None:
    """Refuse a name in that flag that matches nothing."""
    unmatched = [ending for ending in endings if not layers_ending_in(layers, ending)]
    if unmatched:
        known = sorted({name_ending(layer, 1) for layer in layers})
        problem = f"{flag} {', '.join(unmatched)} matches no linear or convolution layer"
        raise UserError(f"{problem}. Try {', '.join(known)}.")


def check_blocks(layers: Sequence[str], targets: Sequence[str], blocks: Sequence[str]) -> None:
    """Refuse a name in --lora_blocks that holds none of the target layers."""
    for block in blocks:
        if any(target.startswith(f"{block}.") for target in targets):
            continue
        if layers_ending_in(layers, block):
            raise UserError(f"--lora_blocks {block} names layers, not a block. Give it to --lora_layers.")
        known = sorted({".".join(target.split(".")[:2]) for target in targets})
        raise UserError(f"--lora_blocks {block} holds none of the target layers. Try {', '.join(known)}.")


def lora_strength(model: nn.Module, scale: float) -> AbstractContextManager[Any]:
    """Scale the adapters for a while. At 0 they are switched off, which takes DoRA's magnitudes out too."""
    from peft.helpers import rescale_adapter_scale

    if scale == 0:
        return patches.adapters_disabled(model)
    if scale == 1:
        return nullcontext()
    return rescale_adapter_scale(model, scale)
