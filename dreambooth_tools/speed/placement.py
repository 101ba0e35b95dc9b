"""Which components of a pipeline are on the device, and when."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from dreambooth_tools.basics.definitions import Args
from dreambooth_tools.basics.devices import release_memory
from dreambooth_tools.options.parser import Parser
from dreambooth_tools.speed.moving import move_model
from dreambooth_tools.speed.swapping import BlockSwapper


def add_flags(parser: Parser) -> None:
    add = parser.section("Speed and memory", resume="accept")
    add("--offload", bool, False, "Keep only one of text encoders, VAE and denoiser on the device at a time.")


class Placement:
    """Moves a pipeline's components, by their names. Nothing is ever cast."""

    def __init__(self, pipe: Any, denoiser_name: str, args: Args, device: torch.device) -> None:
        self.pipe = pipe
        self.denoiser_name = denoiser_name
        self.args = args
        self.device = device
        self.on_device: set[str] = set()
        self.swappers: dict[str, BlockSwapper] = {}
        # Components that the disk cache may make needless, each with the function that loads some of them after all.
        self.unloaded: set[str] = set()
        self.load: Callable[[set[str]], None] | None = None

    def to_device(self, names: Iterable[str]) -> None:
        names = list(names)
        if self.load and self.unloaded.intersection(names):
            self.load(self.unloaded.intersection(names))
        for name in names:
            self.on_device.add(name)
            move_model(getattr(self.pipe, name), self.device, trained_too=True)

    def offload(self, names: Iterable[str]) -> None:
        """Move the frozen tensors of components to main memory."""
        for name in list(names):
            self.on_device.discard(name)
            if name in self.swappers:
                self.swappers[name].release()
            move_model(getattr(self.pipe, name), "cpu")

    def drop(self, names: Sequence[str]) -> None:
        """Let go of components for good, wherever they are."""
        self.pipe.register_modules(**dict.fromkeys(names))
        for name in names:
            self.on_device.discard(name)
            self.swappers.pop(name, None)
        release_memory()

    @contextmanager
    def room_for(self, names: Iterable[str]) -> Iterator[None]:
        """Under --offload, keep the denoiser off the device while these components come and go."""
        needs_room = self.args.offload and not self.on_device.issuperset(names)
        evicted = self.on_device & {self.denoiser_name} if needs_room else set()
        self.offload(evicted)
        yield
        self.to_device(evicted)

    @contextmanager
    def using(self, names: Iterable[str]) -> Iterator[None]:
        """Bring components to the device for a while."""
        visitors = set(names) - self.on_device
        with self.room_for(visitors):
            try:
                self.to_device(visitors)
                yield
            finally:
                self.offload(visitors & self.on_device)  # unless they were dropped
