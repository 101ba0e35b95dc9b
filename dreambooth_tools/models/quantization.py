"""Quantizing the frozen denoiser: with bitsandbytes, or to int8 as it loads.

The int8 weights go into a temporary file, so main memory never has to hold either form.
"""

import inspect
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dreambooth_tools.memory.checkpointing import repeated_blocks
from dreambooth_tools.memory.int8 import WIDTH_MULTIPLE, multiplies_in_int8, quantize_layer
from dreambooth_tools.models.options import ModelOptions
from dreambooth_tools.models.scaled_weights import temporary_weights
from dreambooth_tools.models.source import ModelSource
from dreambooth_tools.utils import patches
from dreambooth_tools.utils.errors import UserError, as_user_error, require
from dreambooth_tools.utils.files import read_text
from dreambooth_tools.utils.parser import MAX_CONFIG_BYTES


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


def quantization_config(options: ModelOptions, dtype: torch.dtype) -> Any:
    """The bitsandbytes settings for the denoiser, or None."""
    import diffusers

    path = options.bnb_quantization_config_path
    if options.stores_int8 or not (options.quantize or path):
        return None
    require("bitsandbytes", "bitsandbytes", "A quantized base")
    with as_user_error(f"Cannot use --bnb_quantization_config_path {path}", 'Write it like {"load_in_4bit": true}.'):
        settings: dict[str, Any] = {"bnb_4bit_compute_dtype": dtype}
        if path:
            settings |= read_quantization_settings(path)
        else:
            settings |= {f"load_in_{options.quantize}": True, "bnb_4bit_quant_type": "nf4"}
        return diffusers.BitsAndBytesConfig(**settings)


def quantization_of(options: ModelOptions) -> str | None:
    """What the denoiser is quantized to, as a choice of --quantize."""
    config = quantization_config(options, torch.float32)
    if config is None:
        return options.quantize
    return "4bit" if config.load_in_4bit else "8bit"


def layers_to_quantize(denoiser: nn.Module) -> dict[str, nn.Linear]:
    """The linear layers of the blocks, by name. Those around the blocks are small, and matter to every token."""
    in_blocks = {layer for block in repeated_blocks(denoiser) for layer in block.modules()}
    layers = {}
    for name, layer in denoiser.named_modules():
        is_linear = layer in in_blocks and type(layer) is nn.Linear
        if is_linear and not any(width % WIDTH_MULTIPLE for width in layer.weight.shape):
            layers[name] = layer
    return layers


def int8_bytes(source: ModelSource) -> int:
    layers = layers_to_quantize(source.blank_denoiser)
    return len(source.family.denoiser_names()) * sum(layer.weight.numel() for layer in layers.values())


@contextmanager
def quantizing_to_int8(source: ModelSource) -> Iterator[None]:
    """Each layer of a denoiser that loads within this block visits the GPU to be quantized."""
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    options = source.options
    placeholder = source.blank_denoiser
    sizes = {f"{name}.weight": layer.weight.numel() for name, layer in layers_to_quantize(placeholder).items()}
    places: dict[str, list[Tensor]] = {name: [] for name in sizes}  # one for each denoiser
    for _ in source.family.denoiser_names():
        weights = temporary_weights(list(sizes.values()), torch.int8, options.cache_folder)
        for name, weight in zip(sizes, weights, strict=True):
            places[name].append(weight)

    def quantize(model: nn.Module, name: str) -> None:
        if type(model) is not type(placeholder) or not places.get(name):
            return
        layer: Any = model.get_submodule(name.removesuffix(".weight"))
        quantize_layer(layer, device, options.int8_rotation, is_weight_only=options.quantize == "int8_weight_only")
        layer.weight.data = places[name].pop().view(layer.weight.shape).copy_(layer.weight)
        layer.scale = layer.scale.cpu()

    with patches.after_each_loaded_tensor(quantize):
        yield
    if any(places.values()):
        raise RuntimeError("This version of diffusers cannot be quantized as it loads. Update dreambooth_tools.")


def check_int8(source: ModelSource, device: torch.device) -> None:
    choice = source.options.quantize
    if source.options.use_dora:
        raise UserError(f"A DoRA cannot train on --quantize {choice}. Use --quantize 4bit, or no quantizing.")
    if choice == "int8" and not multiplies_in_int8(device):
        problem = f"torch cannot multiply in int8 on this device ({device.type})"
        raise UserError(f"{problem}. Use --quantize int8_weight_only.")
    if not int8_bytes(source):
        raise UserError(f"This base has no transformer blocks for --quantize {choice} to work on. Remove it.")


def check_quantization(source: ModelSource, device: torch.device) -> None:
    """Refuse a quantization that this machine, or the other options, cannot have."""
    import diffusers

    if source.options.stores_int8:
        check_int8(source, device)
    config = quantization_config(source.options, torch.float32)
    if config is None:
        return
    remedy = "Remove --quantize or --bnb_quantization_config_path."
    if device.type == "cpu":
        raise UserError(f"diffusers quantizes only on a GPU. {remedy}")
    with as_user_error("diffusers cannot quantize so on this machine", remedy):
        diffusers.quantizers.DiffusersAutoQuantizer.from_config(config).validate_environment()
    if config.load_in_8bit and (source.options.blocks_to_swap or source.is_single_file):
        other = "--blocks_to_swap" if source.options.blocks_to_swap else "A base in one file"
        raise UserError(f"{other} cannot be had in bitsandbytes' 8 bits. Use --quantize int8_weight_only or 4bit.")
