"""Type aliases and units."""

import argparse
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

Args = argparse.Namespace
Tensors = dict[str, Tensor]
Size = tuple[int, int]  # (height, width)
P = ParamSpec("P")
T = TypeVar("T")
U = TypeVar("U")

KIB = 2**10
MIB = 2**20
GIB = 2**30
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
