"""All that a run consists of."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from dreambooth_tools.basics import patches
from dreambooth_tools.basics.console import format_first_few
from dreambooth_tools.basics.definitions import Args, Tensors
from dreambooth_tools.basics.errors import UserError
from dreambooth_tools.basics.notes import note
from dreambooth_tools.cache.memory import Cache
from dreambooth_tools.data.views import View
from dreambooth_tools.families.base import Family
from dreambooth_tools.lora.model import TrainedModel
from dreambooth_tools.optimisation.joint import JointOptimizer
from dreambooth_tools.optimisation.plan import Plan
from dreambooth_tools.options.parser import Parser
from dreambooth_tools.options.types import FRACTION
from dreambooth_tools.run.identity import Identity
from dreambooth_tools.speed.budget import Meter


def add_flags(parser: Parser) -> None:
    add = parser.section("What trains")
    add("--ema_decay", FRACTION, 0.0, "Sample and export a moving average of the weights, with this decay.")


@dataclass(frozen=True)
class Recipe:
    """The parts of the script that the library calls. It is handed them, so that a replaced one takes effect."""

    families: Sequence[type[Family]]
    view_class: type[View]
    memory_meter: Meter
    before_load: Callable[[Args], None]
    add_trainable_parameters: Callable[[TrainedModel], None]
    find_targets: Callable[[nn.Module, Args, type[Family]], list[str]]
    export_files: Callable[[TrainedModel, Tensors, int], dict[str, bytes]]
    loading_the_result: Callable[["Run", str], list[str]]
    read_checkpoint: Callable[[Path], Any]


@dataclass
class Progress:
    """How far a run has come, and what it has recorded."""

    step: int = 0
    position: int = 0  # photos seen, over all processes
    metrics: list[dict[str, Any]] = field(default_factory=list)
    validations: list[dict[str, Any]] = field(default_factory=list)  # each: step, scores, samples, memorised
    best: dict[str, Any] | None = None  # one of those
    losses: list[float] = field(default_factory=list)  # of every step up to `step`; an old checkpoint lacks its own
    ranked_from: int = 0  # the first step whose scores can be compared with new ones
    base_vectors: dict[str, list[float]] = field(default_factory=dict)  # the scorer's, of step 0's samples by prompt
    notes: list[str] = field(default_factory=list)  # what has happened on the way that the model card should say
    scored_with: dict[str, Any] = field(default_factory=dict)  # the flags under which `best` was chosen

    def note(self, text: str, details: Sequence[object] = ()) -> None:
        """Note something for this launch, and for the model card of any later one."""
        note(text, details)
        self.notes.append(text)


class Weights:
    """The trained weights: as they are, as their moving average, and as they were at the best step."""

    def __init__(self, parameters: dict[str, nn.Parameter], ema_decay: float) -> None:
        self.parameters = parameters
        self.ema_decay = ema_decay
        self.average = {name: value.detach().clone() for name, value in parameters.items() if ema_decay}
        self.best: Tensors = {}
        self.set_aside: Tensors = {}  # the live weights, while the average is in their place
        self.for_use: Callable[[], AbstractContextManager[Any]] = nullcontext

    def follow(self, optimizer: JointOptimizer) -> None:
        """Keep a schedule-free optimizer's own average as the average, or under --ema_decay take the mean of that."""
        if optimizer.schedule_free:
            self.for_use = optimizer.weights_for_use
            self.average = {name: value.detach().clone() for name, value in self.parameters.items()}

    def live(self) -> Tensors:
        """What the optimizer works on."""
        return self.set_aside or {name: value.data for name, value in self.parameters.items()}

    def exported(self) -> Tensors:
        """What is sampled and exported."""
        return self.average or self.live()

    def update_average(self, step: int) -> None:
        """Move the average. Dividing by 1 - decay^step, as Adam does, keeps the untrained start out of it."""
        if self.average:
            weight = (1 - self.ema_decay) / (1 - self.ema_decay**step)
            with self.for_use():
                patches.lerp_each(list(self.average.values()), list(self.live().values()), weight)

    def keep_as_best(self) -> None:
        self.best = {name: value.to("cpu", copy=True) for name, value in self.exported().items()}

    @contextmanager
    def averaged(self, lock: Any) -> Iterator[None]:
        """Let the model run on the average, if there is one."""
        with lock:
            self.set_aside = self.live() if self.average else {}
            for name, value in self.average.items():
                self.parameters[name].data = value
        try:
            yield
        finally:
            with lock:
                for name, value in self.set_aside.items():
                    self.parameters[name].data = value
                self.set_aside = {}

    def state_dict(self) -> dict[str, Tensors]:
        return {"live": self.live(), "average": self.average, "best": self.best}

    def load_state_dict(self, state: dict[str, Tensors]) -> None:
        """Copy a checkpoint's weights in. An average that it lacks starts from them."""
        saved_shapes = {name: value.shape for name, value in state["live"].items()}
        own_shapes = {name: value.shape for name, value in self.parameters.items()}
        if saved_shapes != own_shapes:
            raise UserError("The checkpoint was trained on other layers. Use its --pretrained_model_name_or_path.")
        average = state["average"] or state["live"]
        for name, parameter in self.parameters.items():
            parameter.data.copy_(state["live"][name])
            if self.average:
                self.average[name].copy_(average[name])
        self.best = state["best"]


def check_finite(weights: Tensors, step: int) -> None:
    """Refuse to save weights that have diverged. They are checked in main memory, since the GPU may be full."""
    if not all(value.cpu().isfinite().all() for value in weights.values()):
        raise UserError(f"Training diverged: the weights are not finite at step {step}. Lower --learning_rate.")


@dataclass
class Run:
    """A run under way. This is what the hooks are given."""

    args: Args  # with every default filled in
    config: dict[str, Any]  # the options as the user gave them
    recipe: Recipe
    accelerator: Any
    plan: Plan
    dataset: Any  # the script's DreamBoothDataset
    objective: Any  # the script's DDPM or FlowMatching
    cache: Cache
    model: TrainedModel
    weights: Weights
    optimizer: JointOptimizer
    progress: Progress
    identity: Identity
    options_by_kind: dict[Any, dict[str, Any]] = field(default_factory=dict)  # the fitting's, for smaller steps
    lock: Any = field(default_factory=threading.RLock)  # held while the state is not that of a whole step
    may_be_saved: bool = True  # false after a divergence, or a crash in the middle of an update
    is_stopping: bool = False  # then a save has only seconds
    has_stale_best: bool = False  # whether best/ could not be brought up to date

    def __post_init__(self) -> None:
        self.weights.follow(self.optimizer)

    def __repr__(self) -> str:
        prompts = format_first_few([repr(prompt) for prompt in self.model.prompts])
        return f"<Run of {prompts}: step {self.progress.step} of {self.plan.steps}, in {self.folder}>"

    @property
    def best_step(self) -> int | None:
        """The best step, if there is one and its weights are kept. It is then the run's result."""
        return self.progress.best["step"] if self.progress.best and self.weights.best else None

    @property
    def family(self) -> Family:
        """The base."""
        return self.model.family

    @property
    def folder(self) -> Path:
        """The output folder."""
        return Path(self.args.output_dir)
