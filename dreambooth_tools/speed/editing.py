"""Letting a hook edit the base's weights as if they were all on the device, and stayed there."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dreambooth_tools.speed.moving import distrust_fingerprints, move_model
from dreambooth_tools.speed.placement import Placement

TAKES_ANY_DEVICE = {"__set__", "copy_", "to", "type_as", "_has_compatible_shallow_copy_type"}


def tensors_in(value: Any) -> list[Tensor]:
    items = value if isinstance(value, list | tuple) else [value]
    return [item for item in items if isinstance(item, Tensor)]


def moved_to(value: Any, device: torch.device) -> Any:
    if type(value) in (list, tuple):
        return type(value)(moved_to(item, device) for item in value)
    return value.to(device) if isinstance(value, Tensor) else value


class WeightEdits(TorchFunctionMode):
    """Sees each use of a tensor. Until the first, nothing has to be done, so a hook that only logs costs nothing."""

    def __init__(self, placement: Placement) -> None:
        super().__init__()
        self.placement = placement
        self.has_begun = False

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self.has_begun:
            self.has_begun = True
            for swapper in self.placement.swappers.values():
                swapper.begin_edits()

        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        tensors = [tensor for value in (*args, *kwargs.values()) for tensor in tensors_in(value)]
        is_mixed = any(tensor.is_cpu and tensor.ndim for tensor in tensors) and not all(
            each.is_cpu for each in tensors
        )
        if not is_mixed or name in TAKES_ANY_DEVICE:
            return function(*args, **kwargs)

        # A weight that waits in main memory meets one on the device. What is written to has to stay where it is.
        device = self.placement.device
        if "out" in kwargs:
            device = tensors_in(kwargs["out"])[0].device
        elif name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
            device = tensors[0].device
        return function(*moved_to(args, device), **{key: moved_to(value, device) for key, value in kwargs.items()})


@contextmanager
def editable_weights(model: nn.Module, placement: Placement) -> Iterator[None]:
    """Whatever is done to a weight within this block lasts, under block swapping and offloading too."""
    if not (placement.swappers or placement.args.offload):
        yield
        return
    edits = WeightEdits(placement)
    try:
        with edits:
            yield
    finally:
        if edits.has_begun:
            for swapper in placement.swappers.values():
                swapper.end_edits()
            move_model(model, placement.device, trained_too=True)  # what was made from a weight in main memory
            for name in placement.on_device:
                distrust_fingerprints(getattr(placement.pipe, name))
