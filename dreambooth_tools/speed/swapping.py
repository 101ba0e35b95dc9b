"""Block swapping: frozen weights wait in main memory, and the device has a copy of only the block that runs."""

import importlib
import itertools
import math
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dreambooth_tools.speed.moving import mapped_or_itself, original_if_unchanged


class PinnedBuffers:
    """Two pinned buffers that blocks pass through in turn. Only a copy from pinned memory runs beside the kernels."""

    ALIGNMENT = 256

    def __init__(self, blocks: list[list[Tensor]], device: torch.device) -> None:
        self.device = device
        self.size = self.size_for(blocks)
        self.buffers = [torch.empty(self.size, dtype=torch.uint8).pin_memory() for _ in range(2)]
        self.copied = [torch.get_device_module(device).Event() for _ in range(2)]
        self.turn = 0

    @classmethod
    def size_for(cls, blocks: list[list[Tensor]]) -> int:
        return max(sum(tensor.nbytes + cls.ALIGNMENT for tensor in block) for block in blocks)

    def send(self, tensors: list[Tensor]) -> list[Tensor]:
        """Start copying a block to the device, on the current stream."""
        self.turn = 1 - self.turn
        self.copied[self.turn].synchronize()  # the device may still be reading what the buffer held before
        copies = []
        start = 0
        for tensor in tensors:
            pinned = self.buffers[self.turn][start : start + tensor.nbytes]
            pinned = pinned.view(tensor.dtype).view(tensor.shape).copy_(tensor)
            copies.append(pinned.to(self.device, non_blocking=True))
            start += math.ceil(tensor.nbytes / self.ALIGNMENT) * self.ALIGNMENT
        self.copied[self.turn].record()
        return copies


class Swapped4bit(torch.autograd.Function):
    """A 4-bit layer that looks its weight up again in the backward pass. bitsandbytes would hold on to the copy."""

    @staticmethod
    def forward(ctx: Any, layer: Any, x: Tensor) -> Tensor:
        ctx.layer = layer
        ctx.save_for_backward(x.new_empty(0))
        return type(layer).forward(layer, x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        _ = ctx.saved_tensors  # reading one has the block recomputed, and so brought in
        bitsandbytes = importlib.import_module("bitsandbytes")
        weight = bitsandbytes.functional.dequantize_4bit(ctx.layer.weight.data, ctx.layer.weight.quant_state)
        return None, grad @ weight.to(grad.dtype)


def is_4bit(layer: nn.Module) -> bool:
    return any(hasattr(parameter, "quant_state") for parameter in layer.parameters(recurse=False))


class BlockSwapper:
    """Copies each of some blocks to the device when it is called.

    A block stays until the next one is called. It is checkpointed, so the backward pass calls it again.
    """

    def __init__(self, blocks: list[nn.Module], device: torch.device, prefetches: bool) -> None:
        self.blocks = blocks
        self.device = device
        self.prefetches = prefetches
        self.backend = torch.get_device_module(device)
        has_streams = device.type != "cpu" and hasattr(self.backend, "Stream")
        self.stream = self.backend.Stream(device) if prefetches and has_streams else None
        self.tensors = [self.take_over(block) for block in blocks]
        self.originals = [[tensor.data for tensor in tensors] for tensors in self.tensors]
        self.pinned = PinnedBuffers(self.originals, device) if self.stream else None
        self.hooks = [block.register_forward_pre_hook(torch.compiler.disable(self.fetch)) for block in blocks]
        self.current: int | None = None
        self.prefetched: dict[int, list[Tensor]] = {}
        self.is_edited = False  # while a hook runs

    def take_over(self, block: nn.Module) -> list[Any]:
        """Move the tensors that will come and go to main memory, and return them."""
        tensors: list[Any] = [each for each in (*block.parameters(), *block.buffers()) if not each.requires_grad]
        layer: Any
        for layer in filter(is_4bit, block.modules()):
            layer.weight.quant_state.to(self.device)  # its tables stay, and its scales travel with the weight
            tensors.append(layer.weight.quant_state.absmax)
            layer.forward = partial(Swapped4bit.apply, layer)
        for tensor in tensors:
            tensor.data = mapped_or_itself(tensor).data.cpu()
            tensor.is_swapped = True
        return tensors

    def copy_to_device(self, index: int) -> list[Tensor]:
        if self.pinned and not self.is_edited:
            return self.pinned.send(self.originals[index])
        return [original.to(self.device) for original in self.originals[index]]

    def fetch(self, block: nn.Module, _: object) -> None:
        """Put this block in the last one's place."""
        index = self.blocks.index(block)
        last = self.current
        if index == last:
            return
        copies = self.prefetched.pop(index, None)
        self.release()
        if self.is_edited:
            self.take_over_again(index)
        for tensor, on_device in zip(self.tensors[index], copies or self.copy_to_device(index), strict=True):
            tensor.data = on_device
        self.current = index
        if self.prefetches and not self.is_edited:
            self.prefetch(index, last)

    def prefetch(self, index: int, last: int | None) -> None:
        """Start copying the block that should come after this one."""
        turns_back = index == len(self.blocks) - 1 and torch.is_grad_enabled()
        is_going_backward = turns_back or index + 1 == last
        following = (index + 1) % len(self.blocks)
        if is_going_backward and index > 0:
            following = index - 1
        if self.stream:  # it may reuse the memory of a block that the main stream has yet to finish with
            self.stream.wait_stream(self.backend.current_stream())
        with self.backend.stream(self.stream) if self.stream else nullcontext():
            self.prefetched = {following: self.copy_to_device(following)}

    def release(self) -> None:
        """Let go of the copies. Nothing is copied back, unless a hook may have changed it."""
        if self.stream:
            self.backend.current_stream().wait_stream(self.stream)
        if self.current is not None:
            for tensor, original in zip(self.tensors[self.current], self.originals[self.current], strict=True):
                tensor.data = original_if_unchanged(tensor, original) if self.is_edited else original
        self.current = None
        self.prefetched = {}

    def take_over_again(self, index: int) -> None:
        """Take a block's tensors as they are now, since a hook may have replaced some."""
        self.tensors[index] = self.take_over(self.blocks[index])
        self.originals[index] = [tensor.data for tensor in self.tensors[index]]

    def begin_edits(self) -> None:
        self.release()
        self.is_edited = True

    def end_edits(self) -> None:
        self.release()
        self.is_edited = False
        for index in range(len(self.blocks)):
            self.take_over_again(index)
        if self.pinned and self.pinned.size < PinnedBuffers.size_for(self.originals):
            self.pinned = PinnedBuffers(self.originals, self.device)

    def close(self) -> None:
        """Leave the blocks in main memory, to be moved like any other."""
        self.release()
        for hook in self.hooks:
            hook.remove()
        for tensor in itertools.chain.from_iterable(self.tensors):
            tensor.is_swapped = False
