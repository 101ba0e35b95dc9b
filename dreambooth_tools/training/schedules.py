"""How long a run is, and the schedules of its learning rate."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from dreambooth_tools.sampling.scores import ScoreOptions
from dreambooth_tools.utils.errors import UserError, as_user_error
from dreambooth_tools.utils.flags import (
    AMOUNT,
    COUNT,
    FRACTION,
    NO_TEXT_ENCODER,
    POSITIVE,
    Conditions,
    Options,
    choices_of,
    section,
    unless,
    without,
)

DEFAULT_STEPS = 500

CURVES: dict[str, Callable[[float], float]] = {  # each climbs from (0, 0) to (1, 1)
    "linear": lambda x: x,
    "cosine": lambda x: (1 - math.cos(math.pi * x)) / 2,
    "half_cosine": lambda x: math.sin(math.pi * x / 2),
}
SCHEDULES: dict[str, Callable[[float, "ScheduleOptions", int], float]] = {  # of the share done after warm-up
    "constant": lambda x, options, cycles: 1.0,
    "constant_with_warmup": lambda x, options, cycles: 1.0,
    "linear": lambda x, options, cycles: 1 - x,
    "cosine": lambda x, options, cycles: CURVES["cosine"](1 - x),
    "cosine_with_restarts": lambda x, options, cycles: CURVES["cosine"](1 - x * cycles % 1) if x < 1 else 0.0,
    "cosine_annealing": lambda x, options, cycles: CURVES["cosine"](1 - x),  # past its end it rises again
    "polynomial": lambda x, options, cycles: (1 - x) ** options.lr_power,
    "piecewise_constant": lambda x, options, cycles: 1.0,  # times the rules, in Schedule
    "one_cycle": lambda x, options, cycles: CURVES[options.lr_fall_shape](1 - x) ** options.lr_fall_exponent,
}
CONSTANT_SCHEDULES = {"constant", "piecewise_constant"}
IS_CONSTANT: Conditions = {
    "on a constant schedule": lambda args: choices_of(args, "lr_scheduler") <= CONSTANT_SCHEDULES
}
NO_WARMUP: Conditions = {
    "on a constant or one_cycle schedule": lambda args: (
        args.lr_warmup_steps != 0
        and choices_of(args, "lr_scheduler") <= {"constant", "piecewise_constant", "one_cycle"}
    )
}
schedule_flag = section("Schedule")
cycle_flag = section("Schedule", idle=unless("lr_scheduler", "one_cycle"))
stopping_flag = section("Length and batch", resume="accept")
NO_LIKENESS: Conditions = {
    "without --validation_prompt and --subject_score_model": lambda args: (
        not (args.validation_prompt and ScoreOptions.of(args).subject_model)
    )
}


@dataclass(frozen=True)
class ScheduleOptions(Options):
    early_stopping: bool = stopping_flag(
        bool,
        False,
        "End the run early, a tenth after the samples' likeness to the photos has risen and levelled off.",
        idle=NO_LIKENESS,
    )
    early_stopping_patience: int = stopping_flag(
        COUNT,
        400,
        "For how many examples a good likeness must have been level, for --early_stopping. A lower one needs more.",
        idle=without("early_stopping"),
    )
    text_encoder_lr_scheduler: str | None = schedule_flag(
        SCHEDULES,
        None,
        "The schedule of the text encoders' learning rate. Default: --lr_scheduler.",
        idle=NO_TEXT_ENCODER,
    )
    lr_warmup_epochs: float | None = schedule_flag(
        AMOUNT, None, "The learning rate's warm-up, in epochs.", excludes=["lr_warmup_steps"], idle=NO_WARMUP
    )
    lr_warmup_share: float | None = schedule_flag(
        FRACTION,
        None,
        "The learning rate's warm-up, as a share of the schedule.",
        excludes=["lr_warmup_steps", "lr_warmup_epochs"],
        idle=NO_WARMUP,
    )
    allow_unfinished_warmup: bool = schedule_flag(
        bool, False, "Train even if the warm-up outlasts the run.", resume="accept"
    )
    lr_decay_steps: int | None = schedule_flag(
        COUNT, None, "The length of the learning rate's schedule. Default: that of the run.", idle=IS_CONSTANT
    )
    lr_floor: float | None = schedule_flag(
        FRACTION, None, "The share of the learning rate that a schedule falls to.", idle=IS_CONSTANT
    )
    lr_step_rules: str | None = schedule_flag(
        str,
        None,
        "The multipliers of the piecewise_constant schedule: '1:100,0.1' is 1 until step 100, and then 0.1.",
        idle=unless("lr_scheduler", "piecewise_constant"),
    )
    min_lr: float | None = cycle_flag(
        AMOUNT, None, "The learning rate that one_cycle starts at. Default: 0.04 of its peak."
    )
    lr_rise_shape: str = cycle_flag(CURVES, "cosine", "The shape of the one_cycle schedule's rise.")
    lr_rise_exponent: float = cycle_flag(POSITIVE, 1.0, "The power that one_cycle's rise is raised to.")
    lr_fall_shape: str = cycle_flag(CURVES, "cosine", "The shape of the one_cycle schedule's fall.")
    lr_fall_exponent: float = cycle_flag(POSITIVE, 1.0, "The power that one_cycle's fall is raised to.")
    lr_scheduler: str = "constant"
    lr_warmup_steps: int | None = None
    lr_num_cycles: Any = 1  # a number, or auto
    lr_power: float = 1.0
    max_train_steps: int | None = None
    num_train_epochs: int | None = None
    train_batch_size: int = 4
    gradient_accumulation_steps: int = 1
    final_resolution_steps: int = 0


@dataclass
class Plan:
    """A run's length, in optimizer steps. The whole run shares one, since early stopping shortens it."""

    most_steps: int
    steps_per_epoch: int
    photos_per_step: int
    final_resolution_steps: int = 0
    patience: int = 0  # of early stopping, in examples; 0 if that is off
    levelled_at: int | None = None  # the step at which early stopping found the likeness level

    @classmethod
    def of(cls, options: ScheduleOptions, images_per_epoch: int, processes: int) -> Self:
        """An epoch is a count of steps: enough to see that many images."""
        photos_per_step = options.train_batch_size * options.gradient_accumulation_steps * processes
        steps_per_epoch = math.ceil(images_per_epoch / photos_per_step)
        steps = options.max_train_steps or (options.num_train_epochs or 0) * steps_per_epoch or DEFAULT_STEPS
        patience = options.early_stopping_patience if options.early_stopping else 0
        return cls(steps, steps_per_epoch, photos_per_step, options.final_resolution_steps, patience)

    @property
    def steps(self) -> int:
        """The last step, as far as it is known. A run whose likeness has levelled off trains a tenth more."""
        if not self.levelled_at:
            return self.most_steps
        return min(self.levelled_at + math.ceil(self.levelled_at / 10), self.most_steps)

    @property
    def final_steps(self) -> int:
        """How many steps at the end train at the largest resolution alone."""
        if not self.levelled_at:
            return self.final_resolution_steps
        return min(self.final_resolution_steps, self.steps - self.levelled_at)

    @property
    def may_end_early(self) -> bool:
        """Whether `steps` may yet fall."""
        return bool(self.patience and not self.levelled_at)


def parse_step_rules(text: str) -> list[tuple[float, float]]:
    """Pairs of (the step that it holds until, multiplier)."""
    rules: list[tuple[float, float]] = []
    with as_user_error("piecewise_constant needs --lr_step_rules", "Write multiplier:step,...,multiplier."):
        *bounded, last = text.split(",")
        for rule in bounded:
            multiplier, until = rule.split(":")
            rules.append((COUNT(until), AMOUNT(multiplier)))
        return [*sorted(rules), (math.inf, AMOUNT(last))]


def default_warmup(options: ScheduleOptions, plan: Plan) -> int:
    if options.lr_decay_steps:
        return options.lr_decay_steps // 50
    return min(500, plan.most_steps // 10)


class Schedule:
    """The multiplier of the rate, as a plain function of the optimizer steps done."""

    def __init__(self, name: str, options: ScheduleOptions, plan: Plan, peak: float) -> None:
        self.name = name
        self.options = options
        self.length = options.lr_decay_steps or plan.most_steps
        self.warmup = self.warmup_steps(plan)
        self.start = 0.04 if options.min_lr is None else options.min_lr / peak
        self.end = 1e-7 / peak if name == "polynomial" else 0.0  # as in diffusers
        if options.lr_floor is not None:
            self.end = options.lr_floor
        self.cycles = options.lr_num_cycles
        if self.cycles == "auto":
            epochs = max(self.length - self.warmup, 1) / plan.steps_per_epoch
            self.cycles = math.ceil(math.sqrt(epochs))
        self.rules = (
            parse_step_rules(options.lr_step_rules or "") if name == "piecewise_constant" else [(math.inf, 1.0)]
        )
        if name == "one_cycle" and self.start > 1:
            raise UserError(f"--min_lr is above the peak rate of {peak:g}. Lower it.")

    def warmup_steps(self, plan: Plan) -> float:
        if self.name in CONSTANT_SCHEDULES:
            return 0
        if self.name == "one_cycle":
            return 0.3 * self.length
        if self.options.lr_warmup_epochs is not None:
            return round(self.options.lr_warmup_epochs * plan.steps_per_epoch)
        if self.options.lr_warmup_share is not None:
            return int(self.options.lr_warmup_share * self.length)
        if self.options.lr_warmup_steps is not None:
            return self.options.lr_warmup_steps
        return default_warmup(self.options, plan)

    def __call__(self, step: int) -> float:
        options = self.options
        if step < self.warmup and self.name == "one_cycle":
            risen = CURVES[options.lr_rise_shape](step / self.warmup) ** options.lr_rise_exponent
            return self.start + (1 - self.start) * risen
        if step < self.warmup:
            return step / self.warmup
        done = (step - self.warmup) / max(self.length - self.warmup, 1e-9)
        if self.name != "cosine_annealing":
            done = min(done, 1.0)
        curve = SCHEDULES[self.name](done, options, self.cycles)
        rule = next(multiplier for until, multiplier in self.rules if step < until)
        return rule * (self.end + (1 - self.end) * curve)
