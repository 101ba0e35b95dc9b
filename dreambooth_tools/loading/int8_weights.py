"""Quantizing the denoiser to int8 as it loads, into a temporary file. Main memory never has to hold either form."""

import mmap
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dreambooth_tools.basics import patches
from dreambooth_tools.basics.definitions import Args
from dreambooth_tools.basics.errors import blame
from dreambooth_tools.families.base import Family
from dreambooth_tools.options.hub import cache_folder
from dreambooth_tools.sources.configs import placeholder_model
from dreambooth_tools.speed.int8 import layers_to_quantize, quantize_layer


def int8_bytes(args: Args, family: type[Family]) -> int:
    layers = layers_to_quantize(placeholder_model(args, family.denoiser_name))
    return sum(layer.weight.numel() for layer in layers.values())


def temporary_weights(sizes: list[int], folder: Path) -> tuple[Tensor, ...]:
    """Tensors in a file that vanishes with them. It is in the Hub's cache, since /tmp may be main memory."""
    with blame(f"--quantize int8 cannot keep its weights in {folder}", "Give --cache_dir a folder on a local disk."):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            file.truncate(sum(sizes))
            pages = mmap.mmap(file.fileno(), 0)
    return torch.frombuffer(pages, dtype=torch.int8).split(sizes)


@contextmanager
def quantizing_to_int8(args: Args, family: type[Family]) -> Iterator[None]:
    """Each layer of a denoiser that loads within this block visits the GPU to be quantized."""
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    placeholder = placeholder_model(args, family.denoiser_name)
    sizes = {f"{name}.weight": layer.weight.numel() for name, layer in layers_to_quantize(placeholder).items()}
    places = dict(zip(sizes, temporary_weights(list(sizes.values()), cache_folder(args)), strict=True))

    def quantize(model: nn.Module, name: str) -> None:
        if type(model) is not type(placeholder) or name not in places:
            return
        layer: Any = model.get_submodule(name.removesuffix(".weight"))
        quantize_layer(layer, device)
        layer.weight.data = places.pop(name).view(layer.weight.shape).copy_(layer.weight)
        layer.scale = layer.scale.cpu()

    with patches.after_each_loaded_tensor(quantize):
        yield
    if places:
        raise RuntimeError("This version of diffusers cannot be quantized as it loads. Update dreambooth_tools.")
