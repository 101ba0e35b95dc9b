"""Schedules of the learning rate."""

import math
from collections.abc import Callable

from dreambooth_tools.basics.definitions import Args
from dreambooth_tools.basics.errors import UserError, blame
from dreambooth_tools.optimisation.plan import Plan
from dreambooth_tools.options.parser import Conditions, Parser
from dreambooth_tools.options.rules import NO_TEXT_ENCODER, NO_WARMUP, choices_of, unless
from dreambooth_tools.options.types import AMOUNT, COUNT, FRACTION, POSITIVE

CURVES: dict[str, Callable[[float], float]] = {  # each climbs from (0, 0) to (1, 1)
    "linear": lambda x: x,
    "cosine": lambda x: (1 - math.cos(math.pi * x)) / 2,
    "half_cosine": lambda x: math.sin(math.pi * x / 2),
}
SCHEDULES: dict[str, Callable[[float, Args, int], float]] = {  # (share done after warm-up, args, cycles): multiplier
    "constant": lambda x, args, cycles: 1.0,
    "constant_with_warmup": lambda x, args, cycles: 1.0,
    "linear": lambda x, args, cycles: 1 - x,
    "cosine": lambda x, args, cycles: CURVES["cosine"](1 - x),
    "cosine_with_restarts": lambda x, args, cycles: CURVES["cosine"](1 - x * cycles % 1) if x < 1 else 0.0,
    "cosine_annealing": lambda x, args, cycles: CURVES["cosine"](
        1 - x
    ),  # past its end it rises again, as torch's does
    "polynomial": lambda x, args, cycles: (1 - x) ** args.lr_power,
    "piecewise_constant": lambda x, args, cycles: 1.0,  # times the rules, in Schedule
    "one_cycle": lambda x, args, cycles: CURVES[args.lr_fall_shape](1 - x) ** args.lr_fall_exponent,
}
CONSTANT_SCHEDULES = {"constant", "piecewise_constant"}


def add_flags(parser: Parser) -> None:
    add = parser.section("Schedule")
    is_constant: Conditions = {
        "on a constant schedule": lambda args: choices_of(args, "lr_scheduler") <= CONSTANT_SCHEDULES
    }
    no_rules = unless("lr_scheduler", "piecewise_constant")
    no_cycle = unless("lr_scheduler", "one_cycle")
    add("--text_encoder_lr_scheduler", SCHEDULES, None, "Default: the denoiser's.", idle=NO_TEXT_ENCODER)
    add("--lr_warmup_epochs", AMOUNT, None, "The warm-up in epochs.", excludes=["lr_warmup_steps"], idle=NO_WARMUP)
    add(
        "--lr_warmup_share",
        FRACTION,
        None,
        "The warm-up as a share of the schedule.",
        excludes=["lr_warmup_steps", "lr_warmup_epochs"],
        idle=NO_WARMUP,
    )
    add("--allow_unfinished_warmup", bool, False, "Train even if the warm-up outlasts the run.", resume="accept")
    add("--lr_decay_steps", COUNT, None, "Length of the schedule. Default: the run's.", idle=is_constant)
    add("--lr_floor", FRACTION, None, "Share of the learning rate that a schedule falls to.", idle=is_constant)
    add(
        "--lr_step_rules",
        str,
        None,
        "For piecewise_constant: '1:100,0.1' is 1 until step 100, then 0.1.",
        idle=no_rules,
    )
    add("--min_lr", AMOUNT, None, "Rate that one_cycle starts at. Default: 0.04 of the peak.", idle=no_cycle)
    add("--lr_rise_shape", CURVES, "cosine", "Shape of one_cycle's rise.", idle=no_cycle)
    add("--lr_rise_exponent", POSITIVE, 1.0, "Power that the rise is raised to.", idle=no_cycle)
    add("--lr_fall_shape", CURVES, "cosine", "Shape of one_cycle's fall.", idle=no_cycle)
    add("--lr_fall_exponent", POSITIVE, 1.0, "Power that the fall is raised to.", idle=no_cycle)


def parse_step_rules(text: str) -> list[tuple[float, float]]:
    """Pairs of (the step that it holds until, multiplier)."""
    rules: list[tuple[float, float]] = []
    with blame("piecewise_constant needs --lr_step_rules", "Write multiplier:step,...,multiplier."):
        *bounded, last = text.split(",")
        for rule in bounded:
            multiplier, until = rule.split(":")
            rules.append((COUNT(until), AMOUNT(multiplier)))
        return [*sorted(rules), (math.inf, AMOUNT(last))]


def default_warmup(args: Args, plan: Plan) -> int:
    if args.lr_decay_steps:
        return args.lr_decay_steps // 50
    return min(500, plan.steps // 10)


class Schedule:
    """The multiplier of the rate, as a plain function of the optimizer steps done."""

    def __init__(self, name: str, args: Args, plan: Plan, peak: float) -> None:
        self.name = name
        self.args = args
        self.length = args.lr_decay_steps or plan.steps
        self.warmup = self.warmup_steps(plan)
        self.start = 0.04 if args.min_lr is None else args.min_lr / peak
        self.end = 1e-7 / peak if name == "polynomial" else 0.0  # as in diffusers
        if args.lr_floor is not None:
            self.end = args.lr_floor
        self.cycles = args.lr_num_cycles
        if self.cycles == "auto":
            epochs = max(self.length - self.warmup, 1) / plan.steps_per_epoch
            self.cycles = math.ceil(math.sqrt(epochs))
        self.rules = parse_step_rules(args.lr_step_rules or "") if name == "piecewise_constant" else [(math.inf, 1.0)]
        if name == "one_cycle" and self.start > 1:
            raise UserError(f"--min_lr is above the peak rate of {peak:g}. Lower it.")

    def warmup_steps(self, plan: Plan) -> float:
        if self.name in CONSTANT_SCHEDULES:
            return 0
        if self.name == "one_cycle":
            return 0.3 * self.length
        if self.args.lr_warmup_epochs is not None:
            return round(self.args.lr_warmup_epochs * plan.steps_per_epoch)
        if self.args.lr_warmup_share is not None:
            return int(self.args.lr_warmup_share * self.length)
        if self.args.lr_warmup_steps is not None:
            return self.args.lr_warmup_steps
        return default_warmup(self.args, plan)

    def __call__(self, step: int) -> float:
        args = self.args
        if step < self.warmup and self.name == "one_cycle":
            risen = CURVES[args.lr_rise_shape](step / self.warmup) ** args.lr_rise_exponent
            return self.start + (1 - self.start) * risen
        if step < self.warmup:
            return step / self.warmup
        done = (step - self.warmup) / max(self.length - self.warmup, 1e-9)
        if self.name != "cosine_annealing":
            done = min(done, 1.0)
        curve = SCHEDULES[self.name](done, args, self.cycles)
        rule = next(multiplier for until, multiplier in self.rules if step < until)
        return rule * (self.end + (1 - self.end) * curve)
