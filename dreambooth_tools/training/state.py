"""What a checkpoint holds: how far a run has come, its weights, and what makes it this job and no other."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from dreambooth_tools.training.joint import JointOptimizer
from dreambooth_tools.utils import patches
from dreambooth_tools.utils.basics import Tensors
from dreambooth_tools.utils.console import note
from dreambooth_tools.utils.errors import UserError

Identity = dict[str, Any]  # as JSON. The earlier formats lack some keys, and have hashes in the inventory's place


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
    levelled_at: int | None = None  # the step at which --early_stopping brought the run's end forward

    def note(self, text: str, details: Sequence[object] = ()) -> None:
        """Note something for this launch, and for the model card of any later one."""
        note(text, details)
        self.notes.append(text)

    def metric_lines(self) -> list[dict[str, Any]]:
        """The logged steps, each once, with the scores of its validation."""
        lines = {line["step"]: line for line in self.metrics}
        for record in self.validations:
            step = record["step"]
            if record["scores"]:
                lines[step] = lines.get(step, {"step": step}) | record["scores"]
        return [lines[step] for step in sorted(lines)]

    def metrics_text(self) -> str:
        """What metrics.jsonl holds."""
        return "".join(json.dumps(line) + "\n" for line in self.metric_lines())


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
    def averaged(self, lock: Any, instead: Tensors | None = None) -> Iterator[None]:
        """Let the model run on the average, if there is one, or on other weights `instead`."""
        weights = instead or self.average
        with lock:
            self.set_aside = self.live() if weights else {}
            for name, value in weights.items():
                self.parameters[name].data = value.to(self.parameters[name].device)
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
class Checkpoint:
    """A checkpoint that has been found whole."""

    folder: Path
    options: dict[str, Any]
    progress: Progress
    identity: Identity
    results: list[str] | None  # the exported names, if the run ended at this step with nothing left to do

    def is_in(self, output_dir: str) -> bool:
        return self.folder.resolve().parent == Path(output_dir).resolve()


@dataclass
class Findings:
    """Values that the user has not given, and that a resume keeps. A checkpoint stores them among its options."""

    preset_values: dict[str, Any] = field(default_factory=dict)
    settled_values: dict[str, Any] = field(default_factory=dict)  # found by the run; config.yaml leaves them open
    migrated_values: dict[str, Any] = field(default_factory=dict)
    wandb_run_id: str | None = None
    card: dict[str, Any] = field(default_factory=dict)  # what a model card needs of the loaded run

    def as_options(self) -> dict[str, Any]:
        return self.settled_values | {name: value for name, value in vars(self).items() if value}
