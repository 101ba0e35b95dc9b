"""The kernels and the traffic of one of FLUX.1's linear layers, in both passes, in bf16 and in each kind of int8.

    python tools/int8_traffic.py

Uncompiled, a kernel is an operator that is not a view. Compiled, it is what inductor has fused for this CPU, by its
own count of the bytes that each kernel reads and writes. A GPU's back end may fuse otherwise.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import torch  # noqa: E402
from counts import Work  # noqa: E402
from torch import Tensor, nn  # noqa: E402
from torch._inductor import config  # noqa: E402
from torch._inductor.scheduler import Scheduler  # noqa: E402

from dreambooth_tools.memory.int8 import quantize_layer  # noqa: E402

WIDTH = 3072
TOKENS = 4096 + 256  # a picture of 1024 px, and its text
WAYS: dict[str, Any] = {"bf16": None, "int8_weight_only": {"is_weight_only": True}, "int8": {}}


def make_layer(way: str, width: int) -> nn.Module:
    layer = nn.Linear(width, width, dtype=torch.bfloat16).requires_grad_(False)
    if WAYS[way] is not None:
        quantize_layer(layer, torch.device("cpu"), **WAYS[way])
    return layer


def both_passes(layer: Callable[[Tensor], Tensor], x: Tensor) -> None:
    torch.autograd.grad(layer(x), x, x.detach())


def uncompiled(layer: nn.Module, x: Tensor) -> tuple[int, int]:
    both_passes(layer, x[:32])  # which builds the rotation's matrix
    with Work(is_counted=torch.is_tensor) as work:
        both_passes(layer, x)
    return work.kernels.total(), work.traffic


def compiled(layer: nn.Module, x: Tensor) -> tuple[int, int]:
    sizes: list[int] = []
    generate = Scheduler.codegen

    def count_and_generate(scheduler: Any) -> None:
        sizes.extend(node.get_read_write_buffers_sizes() for node in scheduler.nodes)
        generate(scheduler)

    torch.compiler.reset()
    with config.patch(force_disable_caches=True), mock.patch.object(Scheduler, "codegen", count_and_generate):
        both_passes(torch.compile(layer, fullgraph=True), x)
    return len(sizes), sum(sizes)


def main() -> None:
    x = torch.randn(TOKENS, WIDTH, dtype=torch.bfloat16, requires_grad=True)
    print("| Weights | Kernels | Traffic, MB | Compiled: kernels | Traffic, MB |")
    for way in WAYS:
        layer = make_layer(way, WIDTH)
        counts = [uncompiled(layer, x), compiled(layer, x)]
        print(f"| {way} |", *(f"{kernels} | {traffic / 1e6:,.0f} |" for kernels, traffic in counts), flush=True)


if __name__ == "__main__":
    main()
