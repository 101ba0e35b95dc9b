"""Type aliases and units, helpers for lists, and random numbers that are pure functions of their keys."""

import hashlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from typing import ParamSpec, TypeVar

import numpy as np
import torch
from torch import Tensor

Tensors = dict[str, Tensor]
Size = tuple[int, int]  # (height, width)
P = ParamSpec("P")
T = TypeVar("T")
U = TypeVar("U")

KIB = 2**10
MIB = 2**20
GIB = 2**30
TEXT_PARTS = ("text_encoder", "text_conditioner")  # how the names begin of the components that encode a prompt
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def split_commas(words: Sequence[str] | None) -> list[str]:
    """The names in a flag that may separate them by spaces or by commas."""
    names = ",".join(words or []).split(",")
    return [name.strip() for name in names if name.strip()]


def unique(items: Iterable[T]) -> list[T]:
    """The items without repeats, in their order."""
    return list(dict.fromkeys(items))


def pick_evenly(items: Sequence[T], count: int) -> list[T]:
    """At most `count` of the items, evenly spread, with the first and the last."""
    positions = np.linspace(0, len(items) - 1, min(count, len(items)))
    return [items[round(position)] for position in positions]


def threaded_map(function: Callable[[T], U], items: Iterable[T], workers: int) -> Iterator[U]:
    """`map`, with threads working a few items ahead. Pillow releases the GIL, and threads outlive no signal."""
    if not workers:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(workers) as pool:
        pending: deque[Future[U]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > workers:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def hash_of(*keys: object) -> int:
    """A 63-bit number that depends on the keys alone. A changed key moves every stored run to another stream."""
    digest = hashlib.blake2b(repr(keys).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "big") >> 1


def uniform(*keys: object) -> float:
    """A number in [0, 1) that depends on the keys alone."""
    return (hash_of(*keys) >> 10) / 2**53


@lru_cache(maxsize=64)
def shuffled(count: int, *keys: object) -> list[int]:
    """A permutation of range(count) that depends on the keys alone."""
    return sorted(range(count), key=lambda index: hash_of(*keys, index))
