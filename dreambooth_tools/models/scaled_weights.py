"""ComfyUI's weights of 8 bits, each with a scale beside it: scaled FP8, marked FP8, and int8, rotated or not.

They are decoded as they load, so that the rest of the trainer meets the weights that they stand for.
"""

import json
import mmap
import re
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dreambooth_tools.memory.int8 import hadamard, rotated
from dreambooth_tools.utils.basics import Tensors
from dreambooth_tools.utils.errors import UserError, as_user_error

SCALE = r"\.(scale_weight|weight_scale)$"
NO_WEIGHT = rf"{SCALE}|(^|\.)(scaled_fp8|scale_input|input_scale|comfy_quant|comfy_attention\.config)$"
FORMATS = ("float8_e4m3fn", "float8_e5m2", "int8_tensorwise")
USUAL_ROTATION = 256
SCALED = torch.int8  # the type that `described` gives a weight which has yet to be decoded
USE_8_BITS = "Give the model's bf16, fp16, FP8 or int8 file, with --quantize if memory is short"


class Encoding(NamedTuple):
    scale: Tensor  # one for the layer, or one for each of its rows
    rotation: int  # the width of the blocks in which its columns were rotated, or 0


def layer_settings(layer: str, tensors: Tensors, in_header: dict[str, Any]) -> dict[str, Any]:
    """From the JSON in a tensor of the layer's, or from the header, whose names may have another prefix."""
    mark = tensors.get(f"{layer}.comfy_quant")
    if mark is not None and not mark.is_meta:
        return dict(json.loads(bytes(mark.tolist())))
    words = layer.split(".")
    names = [f"model.diffusion_model.{layer}", *(".".join(words[start:]) for start in range(len(words)))]
    return dict(next((in_header[name] for name in names if name in in_header), {}))


def encodings(tensors: Tensors, header: dict[str, str], file: str) -> dict[str, Encoding]:
    """How each scaled weight is stored, by its key. Any other format is refused."""
    found = {}
    with as_user_error(f"Cannot tell how {file} is quantized", f"{USE_8_BITS}."):
        in_header = json.loads(header.get("_quantization_metadata", "{}")).get("layers", {})
        for key, scale in tensors.items():
            layer = re.sub(SCALE, "", key)
            if layer == key:
                continue
            weight = tensors[f"{layer}.weight"]
            settings = layer_settings(layer, tensors, in_header)
            settings |= settings.get("params", {})
            kind = settings.get("format")
            has_blocks = scale.numel() not in (1, len(weight)) or f"{layer}.pre_quant_scale" in tensors
            if kind not in (None, *FORMATS) or has_blocks or weight.dtype == torch.uint8:
                kind = kind or "4 bits, or in scaled blocks"
                raise UserError(f"{file} is stored in {kind}, which does not train here. {USE_8_BITS}.")
            rotation = int(settings.get("convrot_groupsize", USUAL_ROTATION)) if settings.get("convrot") else 0
            if rotation and (rotation not in (4**power for power in range(1, 8)) or weight.shape[-1] % rotation):
                raise ValueError(f"{layer} is rotated in blocks of {rotation}")
            found[f"{layer}.weight"] = Encoding(scale, rotation)
    return found


def described(tensors: Tensors, header: dict[str, str], file: str) -> Tensors:
    """The shapes and types of a file's weights, on the meta device and without their scales."""
    scaled = encodings(tensors, header, file)
    return {
        key: torch.empty(value.shape, dtype=SCALED if key in scaled else value.dtype, device="meta")
        for key, value in tensors.items()
        if not re.search(NO_WEIGHT, key)
    }


def count_scaled(tensors: Tensors) -> int:
    """How many weights of a described file have to be decoded."""
    return sum(value.numel() for value in tensors.values() if value.dtype == SCALED)


def temporary_weights(sizes: list[int], dtype: torch.dtype, folder: Path) -> tuple[Tensor, ...]:
    """Tensors in a file that vanishes with them. It is in the Hub's cache, since /tmp may be main memory."""
    remedy = "Give --cache_dir a folder on a local disk."
    with as_user_error(f"--quantize cannot keep its weights in {folder}", remedy):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            file.truncate(sum(sizes) * dtype.itemsize)
            pages = mmap.mmap(file.fileno(), 0)
    return torch.frombuffer(pages, dtype=dtype).split(sizes)


def decode_into(place: Tensor, weight: Tensor, encoding: Encoding) -> None:
    """A few rows at a time, since each passes through fp32."""
    rotation = hadamard(encoding.rotation, weight.device, torch.float32) if encoding.rotation else None
    scales = encoding.scale.float().reshape(-1, 1).expand(len(weight), 1)
    pieces = (each.flatten(1).split(1024) for each in (place, weight, scales))
    for rows, stored, scale in zip(*pieces, strict=True):
        rows.copy_(rotated(stored.float() * scale, rotation))


def decoded(tensors: Tensors, header: dict[str, str], file: str, dtype: torch.dtype, folder: Path | None) -> Tensors:
    """A file's weights, with the scaled ones in this precision: in main memory, or in a temporary file in `folder`."""
    scaled = encodings(tensors, header, file)
    weights = {key: value for key, value in tensors.items() if not re.search(NO_WEIGHT, key)}
    sizes = [weights[key].numel() for key in scaled]
    on_disk = iter(temporary_weights(sizes, dtype, folder)) if folder and scaled else None
    for key, encoding in scaled.items():
        stored = weights[key]
        weights[key] = next(on_disk).view(stored.shape) if on_disk else torch.empty(stored.shape, dtype=dtype)
        decode_into(weights[key], stored, encoding)
    return weights
