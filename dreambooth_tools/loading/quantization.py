"""Quantizing the frozen denoiser with bitsandbytes."""

import inspect
import json
from pathlib import Path
from typing import Any

import torch

from dreambooth_tools.basics.definitions import Args
from dreambooth_tools.basics.errors import UserError, blame, require
from dreambooth_tools.basics.files import read_text
from dreambooth_tools.options.config import MAX_CONFIG_BYTES
from dreambooth_tools.options.parser import Parser
from dreambooth_tools.options.rules import is_single_file
from dreambooth_tools.options.types import path_text


def add_flags(parser: Parser) -> None:
    add = parser.section("Speed and memory")
    add(
        "--quantize",
        ["4bit", "8bit"],
        None,
        "Quantize the frozen denoiser with bitsandbytes.",
        excludes=["full_finetune", "bnb_quantization_config_path"],
    )
    add(
        "--bnb_quantization_config_path",
        path_text,
        None,
        "JSON arguments of BitsAndBytesConfig, for the same.",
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
    if not (args.quantize or path):
        return None
    require("bitsandbytes", "bitsandbytes", "A quantized base")
    with blame(f"Cannot use --bnb_quantization_config_path {path}", 'Write it like {"load_in_4bit": true}.'):
        settings: dict[str, Any] = {"bnb_4bit_compute_dtype": dtype}
        if path:
            settings |= read_quantization_settings(path)
        else:
            settings |= {f"load_in_{args.quantize}": True, "bnb_4bit_quant_type": "nf4"}
        return diffusers.BitsAndBytesConfig(**settings)


def quantized_bits(args: Args) -> int | None:
    """What the denoiser is quantized to."""
    config = quantization_config(args, torch.float32)
    if config is None:
        return None
    return 4 if config.load_in_4bit else 8


def check_quantization(args: Args, device: torch.device) -> None:
    """Refuse a quantization that this machine, or the other options, cannot have."""
    import diffusers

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
        raise UserError(f"{other} cannot be had in 8 bits. Use --quantize 4bit, or no quantizing.")
