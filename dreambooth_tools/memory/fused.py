"""Leaner forms of some frozen layers, and LoRA layers with fewer kernels. --no_tuned_layers turns them off."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint as checkpoint_activations

from dreambooth_tools.memory.int8 import Int8Linear, int8_input_gradient, int8_linear
from dreambooth_tools.utils import patches


def is_foreign(function: Callable[..., Any]) -> bool:
    """Whether a hook or a `forward` is a program's own, and not this package's or that of a library which it knows."""
    function = getattr(function, "func", function)
    module = getattr(function, "__module__", None) or ""
    return module.partition(".")[0] not in (
        "dreambooth_tools",
        "accelerate",
        "diffusers",
        "peft",
        "torch",
        "transformers",
    )


def is_edited(layer: nn.Module) -> bool:
    """Whether a program has hooked a layer, or replaced its `forward`. A fast path then steps aside."""
    own_forward = vars(layer).get("forward")
    return any(map(is_foreign, patches.hooks_of(layer))) or bool(own_forward and is_foreign(own_forward))


def has_edited_layer(model: nn.Module) -> bool:
    return any(map(is_edited, model.modules()))


class FrozenConv(torch.autograd.Function):
    """A convolution that keeps the size and does not train. torch's holds its input for a gradient nobody wants."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        return F.conv2d(x, weight, bias, padding=weight.shape[2] // 2)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        weight = ctx.saved_tensors[0].to(grad.dtype)
        return F.conv_transpose2d(grad, weight, padding=weight.shape[2] // 2), None, None


class FrozenConv2d(nn.Conv2d):
    """What such a layer is turned into. Its weights and their names stay as they are."""

    def forward(self, x: Tensor) -> Tensor:
        if self.bias is None or self.bias.requires_grad or self.weight.requires_grad:
            return super().forward(x)
        return FrozenConv.apply(x, self.weight, self.bias)


class LeanGEGLU(nn.Module):
    """What diffusers' GEGLU is turned into. It redoes its GELU in the backward pass, and so keeps a third less."""

    proj: nn.Module

    def forward(self, x: Tensor) -> Tensor:
        def gated(value: Tensor, gate: Tensor) -> Tensor:
            return value * F.gelu(gate)

        value, gate = self.proj(x).chunk(2, -1)
        return checkpoint_activations(gated, value, gate, use_reentrant=False, preserve_rng_state=False)


def norm_without_autocast(norm: Any, x: Tensor) -> Tensor:
    """A norm sums in fp32 by itself. CUDA's autocast would add casts of all its operands, and double its output."""
    needs_casts = norm.weight is not None and norm.weight.dtype != x.dtype
    if needs_casts or not torch.is_autocast_enabled(x.device.type):
        return type(norm).forward(norm, x)
    with torch.autocast(x.device.type, enabled=False):
        return type(norm).forward(norm, x)


def is_plain_convolution(layer: nn.Module) -> bool:
    """Whether a layer is a 3 x 3 or 1 x 1 convolution with a bias that keeps the size of its input."""
    if type(layer) is not nn.Conv2d or layer.bias is None or layer.padding_mode != "zeros":
        return False
    keeps_size = (layer.kernel_size, layer.padding) in (((3, 3), (1, 1)), ((1, 1), (0, 0)))
    return keeps_size and layer.stride == (1, 1) and layer.dilation == (1, 1) and layer.groups == 1


def use_lean_layers(model: nn.Module) -> None:
    """Swap in the layers above wherever they fit."""
    for layer in model.modules():
        if type(layer).__name__ == "GEGLU":
            layer.__class__ = LeanGEGLU
        elif type(layer) in (nn.LayerNorm, nn.GroupNorm):
            layer.forward = partial(norm_without_autocast, layer)
        elif is_plain_convolution(layer):
            layer.__class__ = FrozenConv2d


class FusedLoRA(torch.autograd.Function):
    """x W' + bias + (x A') B' for a frozen W and rows of x. Each product adds into the last, in both passes."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, down: Tensor, up: Tensor, base: Any) -> Tensor:
        low = x @ down.T
        scale = base.scale if type(base) is Int8Linear else None
        ctx.fused_layer = base
        ctx.save_for_backward(x, low, down, up, base.weight, scale)
        if vars(base).get("is_unread"):  # see checkpointing.py. Were the output read after all, the run would stop
            return x.new_full((), torch.nan).expand(len(x), len(up))
        if scale is None:
            return F.linear(x, base.weight, base.bias).addmm_(low, up.T)
        output = int8_linear(x, base.weight, scale, base.bias, base.rotation_for(x), base.is_weight_only)
        return output.addmm_(low, up.T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, low, down, up, weight, scale = ctx.saved_tensors
        grad_low = grad @ up
        base = ctx.fused_layer
        grad_x = None
        if ctx.needs_input_grad[0]:
            if scale is None:
                grad_x = grad @ weight
            else:
                grad_x = int8_input_gradient(grad, weight, scale, base.rotation_for(grad), base.is_weight_only)
            grad_x.addmm_(grad_low, down)
        return grad_x, grad_low.T @ x, grad.T @ low, None


def parts_of(layer: Any) -> list[Any]:
    """The modules that a LoRA layer calls."""
    return [layer.base_layer, *layer.lora_A.values(), *layer.lora_B.values(), *layer.lora_dropout.values()]


def can_fuse(layer: Any, dtype: torch.dtype) -> bool:
    """Whether a layer is a plain LoRA that trains, on a frozen linear layer in half precision."""
    from peft.tuners.lora import Linear

    if type(layer) is not Linear or dtype == torch.float32 or "forward" in vars(layer) or is_foreign(Linear.forward):
        return False
    base, *others = parts_of(layer)
    if not (type(base) is Int8Linear or (type(base) is nn.Linear and base.weight.dtype == dtype)):
        return False
    trained = {name for name, parameter in layer.named_parameters() if parameter.requires_grad}
    is_plain = trained == {"lora_A.default.weight", "lora_B.default.weight"} and not layer.lora_variant
    return is_plain and [type(part) for part in others] == [nn.Linear, nn.Linear, nn.Identity]


class UnitDivisor:
    """A divisor of 1 that launches no kernel."""

    def __rtruediv__(self, x: Tensor) -> Tensor:
        return x


def cast_together(weights: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Cast many tensors in two kernels."""
    flat = torch.cat([weight.flatten() for weight in weights]).to(dtype)
    pieces = flat.split([weight.numel() for weight in weights])
    return [piece.view_as(weight) for piece, weight in zip(pieces, weights, strict=True)]


def fuse_lora_layers(denoiser: nn.Module, dtype: torch.dtype) -> None:
    """Cast all the adapters in one go, fuse each with its layer, and drop the divisions by 1."""
    fusable: dict[Any, list[Any]] = {layer: parts_of(layer) for layer in denoiser.modules() if can_fuse(layer, dtype)}
    casts: dict[nn.Module, tuple[Tensor, Tensor]] = {}

    def cast_all(*_: object) -> None:
        if not torch.is_grad_enabled():
            if not denoiser.training:  # sampling has use for the memory
                casts.clear()
            return
        layers = []
        for layer, parts in fusable.items():  # a program may hook or replace a part at any step
            if parts_of(layer) == parts and not any(map(is_edited, parts)):
                layers.append(layer)
            else:
                casts.pop(layer, None)
        if not layers:
            return
        downs = [layer.lora_A["default"].weight for layer in layers]
        ups = [layer.lora_B["default"].weight for layer in layers]
        scales = [layer.scaling["default"] for layer in layers]
        if any(scale != 1 for scale in scales):
            ups = patches.multiply_each(ups, scales)
        halves = cast_together(downs + ups, dtype)
        for index, layer in enumerate(layers):
            casts[layer] = halves[index], halves[len(layers) + index]

    def fused_forward(layer: Any, x: Tensor, *more: Any, **keywords: Any) -> Tensor:
        if not torch.is_grad_enabled() or layer.disable_adapters or layer not in casts or more or keywords:
            return type(layer).forward(layer, x, *more, **keywords)
        down, up = casts[layer]
        rows = x.to(dtype).flatten(0, -2)
        output = FusedLoRA.apply(rows, down, up, layer.base_layer)
        return output.unflatten(0, x.shape[:-1])

    denoiser.register_forward_pre_hook(cast_all)
    for layer in fusable:
        layer.forward = partial(fused_forward, layer)
    for module in denoiser.modules():
        for name in ("rescale_output_factor", "output_scale_factor"):
            if getattr(module, name, None) == 1:
                setattr(module, name, UnitDivisor())
