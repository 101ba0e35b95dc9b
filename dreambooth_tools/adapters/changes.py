"""The change that an adapter makes to one weight. Its singular values come from its factors, and it is seldom formed.

Each change is a matrix of outputs by inputs. A convolution's kernel counts among its inputs.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

LOKR_PARTS = ("w1", "w1_a", "w1_b", "w2", "w2_a", "w2_b", "t2")
NEGLIGIBLE = 1e-7  # a singular value, beside the largest


class Change:
    inputs: tuple[int, ...]  # the shape of one of the weight's rows

    @property
    def singular_values(self) -> Tensor:
        """From the largest down."""
        raise NotImplementedError

    def singular_vectors(self, rank: int) -> tuple[Tensor, Tensor]:
        """The first columns on the outputs' side, and the first rows on the inputs'."""
        raise NotImplementedError

    def matrix(self) -> Tensor:
        raise NotImplementedError

    @property
    def exact_rank(self) -> int:
        values = self.singular_values
        return max(1, int((values > NEGLIGIBLE * values[0]).sum()))

    def at_rank(self, rank: int) -> tuple[Tensor, Tensor]:
        """The down and up weights of the nearest LoRA of at most this rank (Eckart and Young 1936)."""
        roots = self.singular_values[:rank].sqrt()  # half for each, so that both fit fp16
        left, right = self.singular_vectors(len(roots))
        down = (roots[:, None] * right).view(len(roots), *self.inputs)
        up = (left * roots).view(-1, len(roots), *[1] * (len(self.inputs) - 1))
        return down.float(), up.float()


class LowRank(Change):
    """up times down, as in a LoRA."""

    def __init__(self, down: Tensor, up: Tensor, scale: float = 1.0) -> None:
        self.inputs = tuple(down.shape[1:])
        self.down = down.flatten(1).float()
        self.up = scale * up.flatten(1).float()

    @cached_property
    def singular_values(self) -> Tensor:
        _, left = torch.linalg.qr(self.up.double(), mode="r")
        _, right = torch.linalg.qr(self.down.double().T, mode="r")
        return torch.linalg.svdvals(left @ right.T)

    def singular_vectors(self, rank: int) -> tuple[Tensor, Tensor]:
        outputs, left = torch.linalg.qr(self.up.double())
        inputs, right = torch.linalg.qr(self.down.double().T)
        turn_left, _, turn_right = torch.linalg.svd(left @ right.T, full_matrices=False)
        return outputs @ turn_left[:, :rank], turn_right[:rank] @ inputs.T

    def matrix(self) -> Tensor:
        return self.up @ self.down


@dataclass(frozen=True)
class Rows:
    """The rows of a fused layer, such as that of query, key and value, which one of the base's layers has."""

    start: int
    stop: int
    swaps_halves: bool

    def of(self, values: Tensor, dim: int = 0) -> Tensor:
        own = values.narrow(dim, self.start, self.stop - self.start)
        return own.roll(own.shape[dim] // 2, dims=dim) if self.swaps_halves else own


class Kronecker(Change):
    """The Kronecker product of a small and a large factor, as in a LoKr (Yeh et al. 2023)."""

    def __init__(self, small: Tensor, large: Tensor, kernel: Sequence[int] = ()) -> None:
        self.small = small.float()
        self.large = large.flatten(1).float()
        width = self.small.shape[1] * self.large.shape[1]
        self.inputs = (width // torch.Size(kernel).numel(), *kernel)

    @cached_property
    def products(self) -> torch.return_types.sort:
        small, large = (torch.linalg.svdvals(factor.double()) for factor in (self.small, self.large))
        return torch.outer(small, large).flatten().sort(descending=True)

    @property
    def singular_values(self) -> Tensor:
        return self.products.values

    def singular_vectors(self, rank: int) -> tuple[Tensor, Tensor]:
        small = torch.linalg.svd(self.small.double(), full_matrices=False)
        large = torch.linalg.svd(self.large.double(), full_matrices=False)
        first, second = torch.unravel_index(self.products.indices[:rank], (len(small.S), len(large.S)))
        left = small.U[:, None, first] * large.U[None, :, second]
        right = small.Vh[first, :, None] * large.Vh[second, None, :]
        return left.flatten(0, 1), right.flatten(1)

    def matrix(self) -> Tensor:
        return torch.kron(self.small, self.large.contiguous())


def lokr_factors(parts: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A LoKr's layer as w1 with either w2, or w2_a and w2_b. The last has the strength multiplied in.

    As in LyCORIS and ComfyUI, alpha counts only where a factor has a rank. PEFT's settings give a `scale` instead.
    """
    own = {name: parts[name].float() for name in LOKR_PARTS if name in parts}
    ranks = [len(own[name]) for name in ("w2_b", "w1_b") if name in own]
    scale = (float(parts.get("alpha", 0)) or ranks[0]) / ranks[0] if ranks else 1.0
    scale = float(parts.get("scale", scale))
    factors = {"w1": own["w1"] if "w1" in own else own["w1_a"] @ own["w1_b"]}
    if "t2" in own:  # Tucker's form of a convolution
        return factors | {"w2": scale * torch.einsum("abhw,ao,bi->oihw", own["t2"], own["w2_a"], own["w2_b"])}
    if "w2" in own:
        return factors | {"w2": scale * own["w2"]}
    return factors | {"w2_a": own["w2_a"], "w2_b": scale * own["w2_b"]}


def is_lokr(parts: Mapping[str, object]) -> bool:
    return any(name in parts for name in LOKR_PARTS)


def is_whole(parts: Mapping[str, object]) -> bool:
    """Whether a layer has all the tensors of a LoRA, or of a LoKr."""

    def has(*names: str) -> bool:
        return all(name in parts for name in names)

    return has("down", "up") or ((has("w1") or has("w1_a", "w1_b")) and (has("w2") or has("w2_a", "w2_b")))


def change_of(parts: Mapping[str, Tensor], kernel: Sequence[int] = ()) -> Change:
    """From the tensors of one layer of a file. Only the base can tell the `kernel` of a LoKr whose w2 has a rank."""
    if not is_lokr(parts):
        rank = len(parts["down"])
        return LowRank(parts["down"], parts["up"], (float(parts.get("alpha", rank)) or rank) / rank)
    factors = lokr_factors(parts)
    large = factors["w2"] if "w2" in factors else factors["w2_a"] @ factors["w2_b"]
    return Kronecker(factors["w1"], large, large.shape[2:] or kernel)


def shares_kept(changes: Sequence[Change]) -> Tensor:
    """For each rank from 1 up, the share of the changes' squared norm that the best LoRA of that rank keeps."""
    squares = torch.nn.utils.rnn.pad_sequence([change.singular_values**2 for change in changes]).sum(dim=1)
    return squares.cumsum(0) / squares.sum() if squares.any() else torch.ones_like(squares)
