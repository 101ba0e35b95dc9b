"""Block swapping: frozen weights wait in main memory, and the device has a copy of only the block that runs.

In main memory, a frozen weight stays mapped from its file if it can.
"""

import importlib
import itertools
import math
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from dreambooth_tools.memory.checkpointing import modulation_layers, reused_layers

# The blocks that swap, in the order that they run, and how much of each.
SwapPlan = dict[nn.Module, Literal["whole", "modulation"]]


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
            stays = not trained_too if tensor.requires_grad else getattr(tensor, "is_parked", False)
            if stays or getattr(tensor, "is_swapped", False):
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


def swapped_tensors(block: nn.Module, part: str) -> list[Any]:
    """The tensors of a block that come and go."""
    if part == "modulation":
        return [layer.weight for layer in modulation_layers(block)]
    tensors = [each for each in (*block.parameters(), *block.buffers()) if not each.requires_grad]
    layer: Any
    for layer in filter(is_4bit, block.modules()):
        tensors.append(layer.weight.quant_state.absmax)  # its tables stay, and its scales travel with the weight
    return tensors


def swapped_bytes(plan: SwapPlan) -> int:
    return sum(tensor.nbytes for block, part in plan.items() for tensor in swapped_tensors(block, part))


@dataclass(eq=False)
class Slot:
    """A tensor that swaps."""

    tensor: Any
    original: Tensor  # in main memory
    is_modulation: bool
    is_on_device: bool = False


class BlockSwapper:
    """Copies each of some blocks to the device when it is called.

    A block stays until the next one is called. It is checkpointed, so the backward pass calls it again.
    """

    def __init__(self, plan: SwapPlan, device: torch.device, prefetches: bool) -> None:
        self.plan = plan
        self.blocks = list(plan)
        self.device = device
        self.prefetches = prefetches
        self.backend = torch.get_device_module(device)
        has_streams = device.type != "cpu" and hasattr(self.backend, "Stream")
        self.stream = self.backend.Stream(device) if prefetches and has_streams else None
        self.slots = {block: self.take_over(block) for block in plan}
        self.pinned = PinnedBuffers(self.originals(), device) if self.stream else None
        self.hooks = [block.register_forward_pre_hook(torch.compiler.disable(self.fetch)) for block in plan]
        self.current: nn.Module | None = None
        self.prefetched: dict[Slot, Tensor] = {}
        self.narrowed = plan  # what a small step swaps. The rest stays on the device, once it is there
        self.was_training = False  # at the last call
        self.is_edited = False  # while a hook runs

    def take_over(self, block: nn.Module) -> list[Slot]:
        """Move the tensors that will come and go to main memory."""
        layer: Any
        for layer in filter(is_4bit, block.modules()):
            layer.weight.quant_state.to(self.device)
            layer.forward = partial(Swapped4bit.apply, layer)
        modulation = set(swapped_tensors(block, "modulation"))
        slots = []
        for tensor in swapped_tensors(block, self.plan[block]):
            tensor.data = mapped_or_itself(tensor).data.cpu()
            tensor.is_swapped = True
            slots.append(Slot(tensor, tensor.data, tensor in modulation))
        return slots

    def originals(self) -> list[list[Tensor]]:
        return [[slot.original for slot in slots] for slots in self.slots.values()]

    def missing(self, block: nn.Module, needs_modulation: bool) -> list[Slot]:
        absent = [slot for slot in self.slots[block] if not slot.is_on_device]
        return [slot for slot in absent if needs_modulation or not slot.is_modulation]

    def copy_to_device(self, slots: list[Slot]) -> dict[Slot, Tensor]:
        originals = [slot.original for slot in slots]
        if slots and self.pinned and not self.is_edited:
            return dict(zip(slots, self.pinned.send(originals), strict=True))
        return {slot: slot.original.to(self.device) for slot in slots}

    def fetch(self, block: nn.Module, _: object) -> None:
        """Put what this call of a block needs in the last one's place."""
        if self.was_training and not block.training:  # sampling has use for the memory
            self.release()
        self.was_training = block.training
        if self.is_edited and block is not self.current:
            self.release()
            self.slots[block] = self.take_over(block)  # a hook may have replaced some of its tensors
        reused = reused_layers(block)
        reuses_all = reused is not None and len(reused) == sum(slot.is_modulation for slot in self.slots[block])
        slots = self.missing(block, needs_modulation=not reuses_all)
        if not slots:
            return
        self.wait_for_prefetch()
        if self.current and block is not self.current:
            self.put_back(self.current)
        self.current = block
        copies = {slot: self.prefetched.pop(slot) for slot in slots if slot in self.prefetched}
        copies |= self.copy_to_device([slot for slot in slots if slot not in copies])
        for slot, copy in copies.items():
            slot.tensor.data = copy
            slot.is_on_device = True
        if self.prefetches and not self.is_edited:
            self.prefetch(block, is_going_backward=reused is not None)

    def next_slots(self, block: nn.Module, is_going_backward: bool) -> list[Slot]:
        """What the next call that lacks anything should lack."""
        index = self.blocks.index(block)
        forward = [(each, True) for each in self.blocks]
        backward = [(each, False) for each in reversed(self.blocks)]
        if is_going_backward:
            calls = backward[len(backward) - index :] + forward
        else:
            calls = forward[index + 1 :] + (backward if torch.is_grad_enabled() else forward)
        lacking = (self.missing(*call) for call in calls if call[0] is not block)
        return next(filter(None, lacking), [])

    def prefetch(self, block: nn.Module, is_going_backward: bool) -> None:
        """Start copying what should come after this block."""
        slots = self.next_slots(block, is_going_backward)
        if slots == list(self.prefetched):
            return
        self.prefetched = {}
        if self.stream:  # it may reuse the memory of a block that the main stream has yet to finish with
            self.stream.wait_stream(self.backend.current_stream())
        with self.backend.stream(self.stream) if self.stream else nullcontext():
            self.prefetched = self.copy_to_device(slots)

    def wait_for_prefetch(self) -> None:
        if self.stream:
            self.backend.current_stream().wait_stream(self.stream)

    def stays(self, block: nn.Module, slot: Slot) -> bool:
        part = self.narrowed.get(block)
        return block.training and (part is None or (part == "modulation" and not slot.is_modulation))

    def put_back(self, block: nn.Module, everything: bool = False) -> None:
        """Let go of a block's copies. Nothing is copied back, unless a hook may have changed it."""
        for slot in self.slots[block]:
            if slot.is_on_device and (everything or not self.stays(block, slot)):
                if self.is_edited:
                    slot.original = original_if_unchanged(slot.tensor, slot.original)
                slot.tensor.data = slot.original
                slot.is_on_device = False

    def narrow_to(self, plan: SwapPlan) -> None:
        """Swap only this much of what was taken over, for steps that leave room for the rest."""
        self.narrowed = plan
        for block in self.blocks:
            self.put_back(block)

    def release(self) -> None:
        """Let go of all copies."""
        self.wait_for_prefetch()
        for block in self.blocks:
            self.put_back(block, everything=True)
        self.current = None
        self.prefetched = {}

    def begin_edits(self) -> None:
        self.release()
        self.is_edited = True

    def end_edits(self) -> None:
        self.release()
        self.is_edited = False
        self.slots = {block: self.take_over(block) for block in self.blocks}
        if self.pinned and self.pinned.size < PinnedBuffers.size_for(self.originals()):
            self.pinned = PinnedBuffers(self.originals(), self.device)

    def close(self) -> None:
        """Leave the blocks in main memory, to be moved like any other."""
        self.release()
        for hook in self.hooks:
            hook.remove()
        for slot in itertools.chain.from_iterable(self.slots.values()):
            slot.tensor.is_swapped = False
