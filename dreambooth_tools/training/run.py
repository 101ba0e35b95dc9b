"""A run under way, and the parts of the script that the library calls."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from dreambooth_tools.adapters.model import TrainedModel
from dreambooth_tools.cache.encoded import Cache
from dreambooth_tools.data.training_set import TrainingSet
from dreambooth_tools.data.views import View
from dreambooth_tools.memory.plan import Meter
from dreambooth_tools.models.families.base import Family
from dreambooth_tools.models.families.modular import Modular
from dreambooth_tools.models.source import INDEX, MODULAR_INDEX
from dreambooth_tools.sampling.sampler import Sampler
from dreambooth_tools.sampling.samples import FRAMES, SamplingOptions
from dreambooth_tools.training.folder import RunFolder
from dreambooth_tools.training.joint import JointOptimizer
from dreambooth_tools.training.schedules import Plan
from dreambooth_tools.training.state import Findings, Identity, Progress, Weights
from dreambooth_tools.utils.basics import Tensors
from dreambooth_tools.utils.console import format_first_few
from dreambooth_tools.utils.flags import COUNT, FRACTION, Conditions, Options, section, up_to, without
from dreambooth_tools.utils.parser import Args

motion_flag = section("Keeping the class", idle=without("motion_preservation_weight"))
NO_MOTION: Conditions = {"1 makes clips without motion. Give 5 or more": lambda args: args.motion_clip_frames == 1}


@dataclass(frozen=True)
class LoopOptions(Options):
    ema_decay: float = section("What trains")(
        FRACTION, 0.0, "Sample and export a moving average (EMA) of the weights, with this decay."
    )
    logging_steps: int = section("Output", resume="accept")(COUNT, 10, "Log the metrics every so many steps.")
    motion_clips: int = motion_flag(up_to(1000), 4, "How many clips the base generates for motion preservation.")
    motion_clip_frames: int = motion_flag(FRAMES, 17, "The frames of each: 5, 9, 13 and so on.", refused=NO_MOTION)
    train_batch_size: int = 4
    gradient_accumulation_steps: int = 1
    output_preservation_weight: float = 0.0
    output_preservation_interval: int = 1
    motion_preservation_weight: float = 0.0
    lora_dropout: float = 0.0

    @property
    def preserves(self) -> bool:
        return bool(self.output_preservation_weight or self.motion_preservation_weight)


@dataclass(frozen=True)
class Hooks:
    """The parts of the script that the library calls. It is handed them, so that a replaced one takes effect."""

    families: Sequence[type[Family]]
    view_class: type[View]
    run_class: type["Run"]
    memory_meter: Meter
    before_load: Callable[[Args], None]
    add_trainable_parameters: Callable[[TrainedModel], None]
    find_targets: Callable[[nn.Module, Args, type[Family]], list[str]]
    export_files: Callable[[TrainedModel, Tensors, int], dict[str, bytes]]
    loading_the_result: Callable[["Run", str], list[str]]
    read_checkpoint: Callable[[Path], Any]


@dataclass
class Run:
    """A run under way. This is what the hooks are given."""

    args: Args  # with every default filled in, and frozen
    options: LoopOptions
    config: dict[str, Any]  # the options as the user gave them
    hooks: Hooks
    accelerator: Any
    plan: Plan
    output: RunFolder
    data: TrainingSet
    sampling: SamplingOptions
    dataset: Any  # the script's DreamBoothDataset
    objective: Any  # the script's DDPM or FlowMatching
    cache: Cache
    model: TrainedModel
    weights: Weights
    optimizer: JointOptimizer
    progress: Progress
    identity: Identity
    findings: Findings
    shared_apart: dict[str, nn.Parameter] = field(default_factory=dict)  # what trains outside DDP
    lock: Any = field(default_factory=threading.RLock)  # held while the state is not that of a whole step
    may_be_saved: bool = True  # false after a divergence, or a crash in the middle of an update
    is_stopping: bool = False  # then a save has only seconds
    has_stale_best: bool = False  # whether best/ could not be brought up to date

    def __post_init__(self) -> None:
        self.weights.follow(self.optimizer)
        self.sampler = Sampler(self.family, self.cache, self.model)

    def __repr__(self) -> str:
        prompts = format_first_few([repr(prompt) for prompt in self.model.prompts])
        return f"<Run of {prompts}: step {self.progress.step} of {self.plan.steps}, in {self.folder}>"

    @property
    def best_step(self) -> int | None:
        """The best step, if there is one and its weights are kept. It is then the run's result."""
        return self.progress.best["step"] if self.progress.best and self.weights.best else None

    @property
    def result_step(self) -> int:
        return self.best_step or self.progress.step

    @property
    def family(self) -> Family:
        """The base."""
        return self.model.family

    @property
    def folder(self) -> Path:
        """The output folder."""
        return self.output.path

    @property
    def result_names(self) -> list[str]:
        """The names in the output folder that hold the trained model."""
        if not self.model.options.full_finetune:
            return self.model.exported_names
        pipe = self.family.pipe
        if isinstance(self.family, Modular):
            return [*pipe.pretrained_component_names, MODULAR_INDEX, INDEX]
        components = [name for name, part in pipe.components.items() if part is not None]
        return [*components, INDEX]

    def current_files(self) -> dict[str, bytes]:
        """This step's export."""
        return self.hooks.export_files(self.model, self.weights.exported(), self.progress.step)

    def best_weights(self) -> Tensors:
        """Those of the best step, for the layers' present strengths. Empty if the run has no best."""
        best = self.progress.best
        if not (best and self.weights.best):
            return {}
        return self.model.adapter.as_they_were(self.weights.best, best.get("adapter_scales", {}))

    def best_files(self) -> dict[str, bytes]:
        """The best step's export, or this step's if the run has no best."""
        if self.best_step is None:
            return self.current_files()
        return self.hooks.export_files(self.model, self.best_weights(), self.best_step)
