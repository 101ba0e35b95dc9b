"""Which components of a pipeline are on the device and when, and how a hook can edit weights wherever they are."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dreambooth_tools.memory.swapping import BlockSwapper, distrust_fingerprints, move_model
from dreambooth_tools.utils.devices import release_memory

TAKES_ANY_DEVICE = {"__set__", "copy_", "to", "type_as", "_has_compatible_shallow_copy_type"}


class Placement:
    """Moves a pipeline's components, by their names. Nothing is ever cast."""

    def __init__(self, pipe: Any, denoiser_name: str, device: torch.device) -> None:
        self.pipe = pipe
        self.denoiser_name = denoiser_name
        self.evicts_denoiser = False  # under --offload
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

    def park(self, name: str, is_parked: bool = True) -> None:
        """Keep a component's frozen tensors in main memory, whatever is moved around them, or let them go again."""
        model = getattr(self.pipe, name)
        for tensor in (*model.parameters(), *model.buffers()):
            vars(tensor)["is_parked"] = is_parked

    def replace(self, components: dict[str, Any]) -> None:
        register = getattr(self.pipe, "register_components", None) or self.pipe.register_modules  # modular, or not
        register(**components)

    def drop(self, names: Sequence[str]) -> None:
        """Let go of components for good, wherever they are."""
        self.replace(dict.fromkeys(names))
        for name in names:
            self.on_device.discard(name)
            self.swappers.pop(name, None)
        release_memory()

    @contextmanager
    def room_for(self, names: Iterable[str]) -> Iterator[None]:
        """Under --offload, keep the denoiser off the device while these components come and go."""
        needs_room = self.evicts_denoiser and not self.on_device.issuperset(names)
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


def tensors_in(value: Any) -> list[Tensor]:
    items = value if isinstance(value, list | tuple) else [value]
    return [item for item in items if isinstance(item, Tensor)]


def moved_to(value: Any, device: torch.device) -> Any:
    if type(value) in (list, tuple):
        return type(value)(moved_to(item, device) for item in value)
    return value.to(device) if isinstance(value, Tensor) else value


class WeightEdits(TorchFunctionMode):
    """Sees each use of a tensor. Until the first, nothing has to be done, so a hook that only logs costs nothing."""

    def __init__(self, placement: Placement) -> None:
        super().__init__()
        self.placement = placement
        self.has_begun = False

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self.has_begun:
            self.has_begun = True
            for swapper in self.placement.swappers.values():
                swapper.begin_edits()

        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        tensors = [tensor for value in (*args, *kwargs.values()) for tensor in tensors_in(value)]
        is_mixed = any(tensor.is_cpu and tensor.ndim for tensor in tensors) and not all(
            each.is_cpu for each in tensors
        )
        if not is_mixed or name in TAKES_ANY_DEVICE:
            return function(*args, **kwargs)

        # A weight that waits in main memory meets one on the device. What is written to has to stay where it is.
        device = self.placement.device
        if "out" in kwargs:
            device = tensors_in(kwargs["out"])[0].device
        elif name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
            device = tensors[0].device
        return function(*moved_to(args, device), **{key: moved_to(value, device) for key, value in kwargs.items()})


@contextmanager
def editable_weights(model: nn.Module, placement: Placement) -> Iterator[None]:
    """Whatever is done to a weight within this block lasts, under block swapping and offloading too."""
    if not (placement.swappers or placement.evicts_denoiser):
        yield
        return
    edits = WeightEdits(placement)
    try:
        with edits:
            yield
    finally:
        if edits.has_begun:
            for swapper in placement.swappers.values():
                swapper.end_edits()
            move_model(model, placement.device, trained_too=True)  # what was made from a weight in main memory
            for name in placement.on_device:
                distrust_fingerprints(getattr(placement.pipe, name))
