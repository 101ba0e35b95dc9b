"""Frozen linear layers that are stored in int8, with a scale for each output channel.

They may multiply in int8 too, with a scale for each token. A few inputs of a real model are hundreds of times as large
as the rest, which they would leave no digits. So the inputs are rotated first, in blocks, and the weights alike
(ConvRot, arXiv 2512.03673): that spreads each large input over its block, and leaves the product as it was.

torchao 0.18 has three int8 layers, and none does this. Its mixed-precision training keeps the weights in bf16, its
weight-only training multiplies in bf16, and its inference layer has no backward pass.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dreambooth_tools.utils import patches

LARGEST = 127
# CUDA multiplies in int8 only from this many rows, and only at widths that this divides.
FEWEST_ROWS = 17
WIDTH_MULTIPLE = 8
BLOCK_WIDTHS = (256, 64, 16, 4)  # of a rotation. A layer takes the first that divides its width


def hadamard(width: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """A Hadamard matrix that is its own inverse. Unlike Sylvester's, it gathers no constant input in one channel."""
    seed = (1 - 2 * torch.eye(4, device=device, dtype=dtype).fliplr()) / 2
    matrix = seed
    while len(matrix) < width:
        matrix = torch.kron(matrix, seed)
    return matrix


cached_hadamard = functools.cache(hadamard)


def rotated(x: Tensor, rotation: Tensor | None) -> Tensor:
    return x if rotation is None else (x.reshape(-1, len(rotation)) @ rotation).view(x.shape)


def scaled_product(x: Tensor, weight: Tensor) -> Tensor:
    """x W' in fp32, for rows of x and an int8 W. A row that is not finite stays so, as the loss scaler needs."""
    token_scales = x.abs().amax(dim=1, keepdim=True).float().clamp(min=1e-30) / LARGEST
    tokens = (x / token_scales).round_().to(torch.int8)
    # cuBLAS has kernels on every GPU only for this layout: the first by rows, and the second by columns.
    return patches.integer_product(tokens.contiguous(), weight.contiguous().T) * token_scales


def int8_linear(
    x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, rotation: Tensor | None, is_weight_only: bool
) -> Tensor:
    """The output for rows of x. Few rows, as in a modulation layer, are multiplied in floating point."""
    x = rotated(x, rotation)
    if is_weight_only or len(x) < FEWEST_ROWS:
        return F.linear(x, weight * scale[:, None], bias)
    output = scaled_product(x, weight).mul_(scale).to(x.dtype)
    return output if bias is None else output.add_(bias)


def int8_input_gradient(
    grad: Tensor, weight: Tensor, scale: Tensor, rotation: Tensor | None, is_weight_only: bool
) -> Tensor:
    """The sum runs over the output channels, so their scales go into the gradient before it is rounded."""
    if is_weight_only or len(grad) < FEWEST_ROWS:
        return rotated(grad @ (weight * scale[:, None]), rotation)
    return rotated(scaled_product(grad * scale.float(), weight.T).to(grad.dtype), rotation)


class Int8Product(torch.autograd.Function):
    """Rounding has no gradient of its own, so it is passed over."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        scale: Tensor,
        bias: Tensor | None,
        rotation: Tensor | None,
        is_weight_only: bool,
    ) -> Tensor:
        ctx.save_for_backward(weight, scale, rotation)
        ctx.is_weight_only = is_weight_only
        return int8_linear(x, weight, scale, bias, rotation, is_weight_only)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, scale, rotation = ctx.saved_tensors
        grad_x = None
        if ctx.needs_input_grad[0]:
            grad_x = int8_input_gradient(grad, weight, scale, rotation, ctx.is_weight_only)
        grad_bias = grad.sum(dim=0) if ctx.needs_input_grad[3] else None
        return grad_x, None, None, grad_bias, None, None


class Int8Linear(nn.Linear):
    """What a linear layer is turned into. It works in the precision of its scales."""

    scale: Tensor
    block_width: int | None  # of its rotation, if it has one
    is_weight_only: bool  # then it multiplies in floating point

    def rotation_for(self, x: Tensor) -> Tensor | None:
        build = hadamard if torch.compiler.is_compiling() else cached_hadamard  # a compiled block builds it once
        return build(self.block_width, x.device, x.dtype) if self.block_width else None

    def forward(self, x: Tensor) -> Tensor:
        rows = x.to(self.scale.dtype).reshape(-1, self.in_features)
        weight = self.weight.detach()  # which stays on the device for the backward pass, even if the layer leaves
        output = Int8Product.apply(rows, weight, self.scale, self.bias, self.rotation_for(rows), self.is_weight_only)
        return output.view(*x.shape[:-1], self.out_features)


@torch.no_grad()
def quantize_layer(layer: Any, device: torch.device, rotates: bool = True, is_weight_only: bool = False) -> None:
    """Turn a linear layer into an `Int8Linear`, whose weight and scales are on the device."""
    layer.__class__ = Int8Linear
    layer.is_weight_only = is_weight_only
    layer.block_width = None
    if rotates and not is_weight_only:
        layer.block_width = next(width for width in BLOCK_WIDTHS if layer.in_features % width == 0)

    weight = layer.weight.to(device).to(torch.float32, copy=True)
    weight = rotated(weight, layer.rotation_for(weight))
    largest = torch.linalg.vector_norm(weight, torch.inf, dim=1)
    scale = (largest / LARGEST).clamp(min=1e-7).to(layer.weight.dtype)  # the least is one that fp16 can hold
    rounded = weight.div_(scale.float()[:, None]).round_().clamp_(-LARGEST, LARGEST)
    layer.weight = nn.Parameter(rounded.to(torch.int8), requires_grad=False)
    layer.register_buffer("scale", scale, persistent=False)


def multiplies_in_int8(device: torch.device) -> bool:
    ones = torch.ones(32, 32, dtype=torch.int8, device=device)
    try:
        patches.integer_product(ones, ones.T)
    except RuntimeError:  # as on a Mac
        return False
    return True
