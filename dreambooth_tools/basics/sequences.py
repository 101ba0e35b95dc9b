"""Helpers for lists and streams."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from dreambooth_tools.basics.definitions import T, U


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
