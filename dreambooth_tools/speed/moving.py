"""Moving frozen weights between the device and main memory, where they stay mapped from their files if they can."""

from typing import Any

import torch
from torch import Tensor, nn


def weight_fingerprint(weight: Tensor) -> tuple[object, ...]:
    """Enough to tell that a hook has rescaled, cast or merged into a weight."""
    return weight.dtype, weight.shape, float(weight.sum(dtype=torch.float32))


def move_to_device(tensor: Tensor, device: torch.device | str) -> None:
    """Move a tensor in place. A frozen weight that was mapped from its file remembers that mapping."""
    original = tensor.data
    tensor.data = tensor.to(device)
    is_frozen_weight = type(tensor) is nn.Parameter and not tensor.requires_grad
    is_mapped = original.is_cpu and not original.untyped_storage().resizable()
    if is_frozen_weight and is_mapped:
        vars(tensor)["mapped_original"] = original, weight_fingerprint(tensor)


def distrust_fingerprints(model: nn.Module) -> None:
    """A fingerprint misses some edits, such as swapped rows. After a hook, a weight is compared in full."""
    for weight in model.parameters():
        if "mapped_original" in vars(weight):
            original, _ = vars(weight)["mapped_original"]
            vars(weight)["mapped_original"] = original, None


def original_if_unchanged(tensor: Tensor, original: Tensor) -> Tensor:
    """A tensor in main memory. Its original is preferred, since that may be mapped from a file."""
    copy = tensor.data.cpu()
    return original if copy.dtype == original.dtype and torch.equal(copy, original) else copy


def mapped_or_itself(tensor: Tensor) -> Tensor:
    """What a tensor leaves the device as: its file's mapping if it is unchanged, since a copy fills main memory."""
    original, fingerprint = vars(tensor).pop("mapped_original", (None, None))
    if original is None:
        return tensor
    if fingerprint is None:
        return original_if_unchanged(tensor, original)
    return original if fingerprint == weight_fingerprint(tensor) else tensor


def move_model(model: nn.Module, device: torch.device | str, trained_too: bool = False) -> None:
    """Move a model's frozen tensors. One that trains must not go and come back: DDP's hook on it would be lost."""
    layer: Any
    for layer in model.modules():
        for tensor in (*layer.parameters(recurse=False), *layer.buffers(recurse=False)):
            if getattr(tensor, "is_swapped", False) or (tensor.requires_grad and not trained_too):
                continue
            if torch.device(device).type == "cpu":
                tensor.data = mapped_or_itself(tensor).to(device)
            else:
                move_to_device(tensor, device)
        if hasattr(layer, "init_8bit_state"):  # bitsandbytes holds such a weight a second time, with its scales
            if layer.weight.SCB is not None:
                layer.init_8bit_state()
            layer.weight.CB = None  # DoRA's start has set it again, and the layer would then forget its scales
            layer.state.CB = layer.weight.data
            layer.state.SCB = layer.state.SCB.to(device)
