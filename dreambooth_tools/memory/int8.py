"""Frozen linear layers that are stored and multiplied in int8, with a scale for each output channel and each token.

torchao 0.18 has three int8 layers, and none does this. Its mixed-precision training keeps the weights in bf16, its
weight-only training multiplies in bf16, and its inference layer has no backward pass.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dreambooth_tools.utils import patches

LARGEST = 127
# CUDA multiplies in int8 only from this many rows, and only at widths that this divides.
FEWEST_ROWS = 17
WIDTH_MULTIPLE = 8


def scaled_product(x: Tensor, weight: Tensor) -> Tensor:
    """x W' in fp32, for rows of x and an int8 W. A row that is not finite stays so, as the loss scaler needs."""
    token_scales = x.abs().amax(dim=1, keepdim=True).float().clamp(min=1e-30) / LARGEST
    tokens = (x / token_scales).round_().to(torch.int8)
    # cuBLAS has kernels on every GPU only for this layout: the first by rows, and the second by columns.
    return patches.integer_product(tokens.contiguous(), weight.contiguous().T) * token_scales


def int8_linear(x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    """The output for rows of x. Few rows, as in a modulation layer, are multiplied in floating point."""
    if len(x) < FEWEST_ROWS:
        return F.linear(x, weight * scale[:, None], bias)
    output = scaled_product(x, weight).mul_(scale).to(x.dtype)
    return output if bias is None else output.add_(bias)


def int8_input_gradient(grad: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    """The sum runs over the output channels, so their scales go into the gradient before it is rounded."""
    if len(grad) < FEWEST_ROWS:
        return grad @ (weight * scale[:, None])
    return scaled_product(grad * scale.float(), weight.T).to(grad.dtype)


class Int8Product(torch.autograd.Function):
    """Rounding has no gradient of its own, so it is passed over."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight, scale)
        return int8_linear(x, weight, scale, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_x = int8_input_gradient(grad, *ctx.saved_tensors) if ctx.needs_input_grad[0] else None
        grad_bias = grad.sum(dim=0) if ctx.needs_input_grad[3] else None
        return grad_x, None, None, grad_bias


class Int8Linear(nn.Linear):
    """What a linear layer is turned into. It works in the precision of its scales."""

    scale: Tensor

    def forward(self, x: Tensor) -> Tensor:
        rows = x.to(self.scale.dtype).reshape(-1, self.in_features)
        weight = self.weight.detach()  # which stays on the device for the backward pass, even if the layer leaves
        output = Int8Product.apply(rows, weight, self.scale, self.bias)
        return output.view(*x.shape[:-1], self.out_features)


@torch.no_grad()
def quantize_layer(layer: Any, device: torch.device) -> None:
    """Turn a linear layer into an `Int8Linear`, whose weight and scales are on the device."""
    weight = layer.weight.to(device)
    largest = weight.abs().amax(dim=1).float()
    scale = (largest / LARGEST).clamp(min=1e-7).to(weight.dtype)  # the least is one that fp16 can hold
    rounded = (weight / scale.float()[:, None]).round_().clamp_(-LARGEST, LARGEST)
    layer.weight = nn.Parameter(rounded.to(torch.int8), requires_grad=False)
    layer.register_buffer("scale", scale, persistent=False)
    layer.__class__ = Int8Linear


def multiplies_in_int8(device: torch.device) -> bool:
    ones = torch.ones(32, 32, dtype=torch.int8, device=device)
    try:
        patches.integer_product(ones, ones.T)
    except RuntimeError:  # as on a Mac
        return False
    return True
