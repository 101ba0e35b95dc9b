"""How much GPU memory a run may take, and how much each of its phases takes."""

import argparse
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache
from typing import Any

import torch

from dreambooth_tools.basics.definitions import GIB, Args
from dreambooth_tools.basics.devices import release_memory, shares_main_memory
from dreambooth_tools.basics.process import at_end_of_run
from dreambooth_tools.options.parser import Parser
from dreambooth_tools.options.types import POSITIVE, or_auto

MACS_OWN_LIMIT = 1.7  # torch's, as a multiple of what macOS recommends


def add_flags(parser: Parser) -> None:
    add = parser.section("Speed and memory")
    add(
        "--gpu_memory_gb",
        or_auto(POSITIVE),
        None,
        "Fit the run into this many GiB, or auto, by choosing among the memory options.",
        resume="accept",
    )
    add(
        "--dry_run",
        bool,
        False,
        "Try a step, print the memory and the time that the run needs, and write nothing.",
        resume="unrecorded",
    )


@lru_cache(maxsize=1)
def free_at_start(device: torch.device) -> int:
    """Free GPU memory at start-up, in bytes."""
    backend = torch.get_device_module(device)
    at_end_of_run.callback(free_at_start.cache_clear)
    if shares_main_memory(device):
        return backend.recommended_max_memory()
    free, _ = backend.mem_get_info(device)
    return free + backend.memory_reserved(device)


def can_limit_memory(device: torch.device) -> bool:
    backend = torch.get_device_module(device)
    knows_its_size = hasattr(backend, "mem_get_info") or shares_main_memory(device)
    return knows_its_size and hasattr(backend, "set_per_process_memory_fraction")


def memory_budget(args: Args, device: torch.device) -> float:
    """The bytes that --gpu_memory_gb allows, or 0 if there is no limit."""
    if not (args.gpu_memory_gb and can_limit_memory(device)):
        return 0
    usable = 0.97 * free_at_start(device)  # the rest is for the libraries' own workspaces
    if args.gpu_memory_gb == "auto":
        return usable
    return min(usable, args.gpu_memory_gb * GIB)


def lift_the_macs_limit(device: torch.device) -> None:
    """Go back to torch's own limit, since Metal's own allocations count too, and grow with each new shape."""
    default = float(os.environ.get("PYTORCH_MPS_HIGH_WATERMARK_RATIO", MACS_OWN_LIMIT))
    torch.get_device_module(device).set_per_process_memory_fraction(default)


def limit_memory(limit: float, device: torch.device) -> None:
    """Have an allocation beyond the limit fail. On Windows it would spill into main memory, and crawl."""
    backend = torch.get_device_module(device)
    if shares_main_memory(device):
        backend.set_per_process_memory_fraction(min(MACS_OWN_LIMIT, limit / backend.recommended_max_memory()))
        at_end_of_run.callback(lift_the_macs_limit, device)
        return
    index = backend.current_device() if device.index is None else device.index
    _, total = backend.mem_get_info(device)
    backend.set_per_process_memory_fraction(min(1.0, limit / total), index)
    at_end_of_run.callback(backend.set_per_process_memory_fraction, 1.0, index)


# Measures a block on a device, as the script's TorchTracemalloc does: `usage[kind]["peak"]` holds bytes.
Meter = Callable[[torch.device], AbstractContextManager[Any]]


@contextmanager
def gpu_meter(device: torch.device) -> Iterator[Any]:
    """The `Meter` of the side commands, which measures the GPU alone."""
    backend = torch.get_device_module(device)
    result = argparse.Namespace(usage={})
    keeps_peak = hasattr(backend, "max_memory_allocated")
    release_memory()
    if keeps_peak:
        backend.reset_peak_memory_stats(device)
    yield result
    if keeps_peak:
        result.usage["GPU"] = {"peak": backend.max_memory_allocated(device)}
    elif shares_main_memory(device):
        result.usage["GPU"] = {"peak": backend.current_allocated_memory()}


class MemoryLog:
    """The peaks of memory in each phase of a run. Without a meter, nothing is measured."""

    def __init__(self, meter: Meter | None, device: torch.device) -> None:
        self.meter = meter
        self.device = device
        self.peaks: dict[str, dict[str, int]] = {}  # by phase, then by "GPU" or "CPU"

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        if not self.meter:
            yield
            return
        with self.meter(self.device) as memory:
            yield
        self.peaks[name] = {kind: usage["peak"] for kind, usage in memory.usage.items()}
