"""Quantizing the frozen denoiser: with bitsandbytes, or to this package's int8."""

import inspect
import json
from pathlib import Path
from typing import Any

import torch

from dreambooth_tools.basics import patches
from dreambooth_tools.basics.definitions import Args
from dreambooth_tools.basics.errors import UserError, blame, require
from dreambooth_tools.basics.files import read_text
from dreambooth_tools.families.base import Family
from dreambooth_tools.loading.int8_weights import int8_bytes
from dreambooth_tools.options.config import MAX_CONFIG_BYTES
from dreambooth_tools.options.parser import Parser
from dreambooth_tools.options.rules import is_single_file
from dreambooth_tools.options.types import path_text


def add_flags(parser: Parser) -> None:
    add = parser.section("Speed and memory")
    add(
        "--quantize",
        ["int8", "4bit", "8bit"],
        None,
        "Quantize the frozen denoiser. int8 multiplies in 8 bits too; the others are those of bitsandbytes.",
        excludes=["full_finetune", "bnb_quantization_config_path"],
    )
    add(
        "--bnb_quantization_config_path",
        path_text,
        None,
        "JSON arguments of BitsAndBytesConfig, in its place.",
        excludes=["full_finetune"],
    )


def read_quantization_settings(path: str) -> dict[str, Any]:
    import diffusers

    settings = json.loads(read_text(Path(path), MAX_CONFIG_BYTES))
    if not isinstance(settings, dict):
        raise ValueError("it is not an object")
    saved_with_a_model = {"quant_method", "_load_in_4bit", "_load_in_8bit"}
    unknown = settings.keys() - inspect.signature(diffusers.BitsAndBytesConfig).parameters.keys() - saved_with_a_model
    if unknown or not (settings.get("load_in_4bit") or settings.get("load_in_8bit")):
        raise ValueError(f"unknown keys {sorted(unknown)}, or neither 4 nor 8 bits")
    return settings


def quantization_config(args: Args, dtype: torch.dtype) -> Any:
    """The bitsandbytes settings for the denoiser, or None."""
    import diffusers

    path = args.bnb_quantization_config_path
    if args.quantize in (None, "int8") and not path:
        return None
    require("bitsandbytes", "bitsandbytes", "A quantized base")
    with blame(f"Cannot use --bnb_quantization_config_path {path}", 'Write it like {"load_in_4bit": true}.'):
        settings: dict[str, Any] = {"bnb_4bit_compute_dtype": dtype}
        if path:
            settings |= read_quantization_settings(path)
        else:
            settings |= {f"load_in_{args.quantize}": True, "bnb_4bit_quant_type": "nf4"}
        return diffusers.BitsAndBytesConfig(**settings)


def quantization_of(args: Args) -> str | None:
    """What the denoiser is quantized to, as a choice of --quantize."""
    config = quantization_config(args, torch.float32)
    if config is None:
        return args.quantize
    return "4bit" if config.load_in_4bit else "8bit"


def multiplies_in_int8(device: torch.device) -> bool:
    ones = torch.ones(32, 32, dtype=torch.int8, device=device)
    try:
        patches.integer_product(ones, ones.T)
    except RuntimeError:  # as on a Mac
        return False
    return True


def check_int8(args: Args, family: type[Family], device: torch.device) -> None:
    if args.use_dora:
        raise UserError("A DoRA cannot train on --quantize int8. Use --quantize 4bit, or no quantizing.")
    if not multiplies_in_int8(device):
        raise UserError(f"torch cannot multiply in int8 on this device ({device.type}). Remove --quantize int8.")
    if not int8_bytes(args, family):
        raise UserError("This base has no transformer blocks for --quantize int8 to work on. Remove it.")


def check_quantization(args: Args, family: type[Family], device: torch.device) -> None:
    """Refuse a quantization that this machine, or the other options, cannot have."""
    import diffusers

    if args.quantize == "int8":
        check_int8(args, family, device)
    config = quantization_config(args, torch.float32)
    if config is None:
        return
    remedy = "Remove --quantize or --bnb_quantization_config_path."
    if device.type == "cpu":
        raise UserError(f"diffusers quantizes only on a GPU. {remedy}")
    with blame("diffusers cannot quantize so on this machine", remedy):
        diffusers.quantizers.DiffusersAutoQuantizer.from_config(config).validate_environment()
    if config.load_in_8bit and (args.blocks_to_swap or is_single_file(args)):
        other = "--blocks_to_swap" if args.blocks_to_swap else "A base in one file"
        raise UserError(f"{other} cannot be had in bitsandbytes' 8 bits. Use --quantize int8 or 4bit.")
