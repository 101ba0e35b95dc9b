"""Which optimizer each part of the model has, and with which settings."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from dreambooth_tools.basics.definitions import Args
from dreambooth_tools.basics.errors import UserError, blame, require
from dreambooth_tools.basics.notes import refuse
from dreambooth_tools.families.base import Family
from dreambooth_tools.optimisation.arguments import as_declared_type, parse_optimizer_args
from dreambooth_tools.optimisation.plan import Plan
from dreambooth_tools.optimisation.schedules import Schedule
from dreambooth_tools.options.parser import Conditions, Parser
from dreambooth_tools.options.rules import NO_TEXT_ENCODER, choices_of, unless
from dreambooth_tools.options.types import AMOUNT, FRACTION, POSITIVE

OPTIMIZERS = {  # name: (module, class, pip package)
    "adamw": ("torch.optim", "AdamW", "torch"),
    "adamw8bit": ("bitsandbytes.optim", "AdamW8bit", "bitsandbytes"),
    "lion": ("lion_pytorch", "Lion", "lion-pytorch"),
    "prodigy": ("prodigyopt", "Prodigy", "prodigyopt"),
    "dadaptation": ("dadaptation", "DAdaptAdam", "dadaptation"),
}
PRODIGY_SETTINGS = ("beta3", "decouple", "safeguard_warmup", "use_bias_correction")
NO_EPSILON: Conditions = {"on Lion": lambda args: choices_of(args, "optimizer") == {"lion"}}
OTHER_OPTIMIZER: Conditions = {
    "contradicts --optimizer. Remove one": lambda args: args.use_8bit_adam and "adamw" not in args.optimizer
}


def add_flags(parser: Parser) -> None:
    add = parser.section("Optimizer")
    add("--optimizer", OPTIMIZERS, "adamw", "What you do not set takes this optimizer's own default.")
    add("--optimizer_args", list, None, "More arguments for the optimizer.", metavar="KEY=VALUE")

    add = parser.section("Optimizer", idle=unless("optimizer", "prodigy"))
    add("--prodigy_beta3", FRACTION, None, "Prodigy's beta3.")
    add("--prodigy_decouple", bool, None, "Prodigy's decoupled weight decay.")
    add("--prodigy_use_bias_correction", bool, None, "Prodigy's bias correction.")
    add("--prodigy_safeguard_warmup", bool, None, "Keep a warm-up out of Prodigy's estimate.")

    add = parser.section("Optimizer", idle=NO_TEXT_ENCODER)
    add("--text_encoder_optimizer", OPTIMIZERS, None, "Default: the denoiser's.")
    add("--text_encoder_optimizer_args", list, None, "Default: the denoiser's.", metavar="KEY=VALUE")
    add(
        "--text_encoder_lr",
        POSITIVE,
        None,
        "Default: the denoiser's, but 5e-6 under AdamW for SDXL and later.",
        excludes=["text_encoder_lr_scale"],
    )
    add("--text_encoder_lr_scale", POSITIVE, None, "The encoder's rate as a multiple of the denoiser's.")
    add(
        "--adam_weight_decay_text_encoder",
        AMOUNT,
        None,
        "Default: the denoiser's, but 1e-3 under AdamW for SDXL and later.",
    )


@dataclass
class OptimizerSpec:
    """How one part of the model is optimised."""

    name: str
    settings: dict[str, Any]
    schedule: Schedule


def optimizer_class(name: str) -> Any:
    """An optimizer from its own package."""
    module, class_name, package = OPTIMIZERS[name]
    return getattr(require(module, package, f"The optimizer {name}"), class_name)


def make_optimizer(name: str, settings: dict[str, Any], parameters: Sequence[Tensor]) -> torch.optim.Optimizer:
    """The optimizer, fused where torch has a fused one."""
    fused = {"fused": True} if name == "adamw" and "foreach" not in settings else {}
    with blame(f"{name} refuses its settings", "Check --optimizer_args and --text_encoder_optimizer_args."):
        return optimizer_class(name)(parameters, **fused | settings)


def optimizer_settings(
    name: str, base: dict[str, Any], from_flags: dict[str, Any], flag: str, args: Args
) -> dict[str, Any]:
    """The optimizer's own defaults, under `base`, under the flags that are set, under the key=value of `flag`."""
    signature = inspect.signature(optimizer_class(name)).parameters
    own = {key: parameter.default for key, parameter in signature.items() if parameter.default is not parameter.empty}
    if name == "prodigy":
        from_flags = from_flags | {key: getattr(args, f"prodigy_{key}") for key in PRODIGY_SETTINGS if key not in base}
    chosen = {key: value for key, value in from_flags.items() if key in own and value not in (None, (None, None))}
    if "betas" in chosen:
        pairs = zip(chosen["betas"], own["betas"], strict=False)
        chosen["betas"] = tuple(default if beta is None else beta for beta, default in pairs)

    for key, value in parse_optimizer_args(getattr(args, flag), f"--{flag}").items():
        if key in chosen:
            raise UserError(f"--{flag}: {key} is also set by its own flag. Remove it.")
        if key not in own:
            raise UserError(f"--{flag}: {key} is not an argument of {name}. Remove it.")
        chosen[key] = as_declared_type(value, signature[key], flag)

    shown = {key: own[key] for key in ("lr", "betas", "eps", "weight_decay") if key in own}
    settings = shown | base | chosen
    make_optimizer(name, settings, [nn.Parameter(torch.zeros(1))])  # so that it refuses them before the model loads
    return settings


def denoiser_spec(args: Args, family: type[Family], plan: Plan) -> OptimizerSpec:
    """The family's defaults hold for AdamW alone."""
    name = "adamw8bit" if args.use_8bit_adam else args.optimizer
    base = family.adamw if "adamw" in name else {}
    from_flags = {
        "lr": args.learning_rate,
        "betas": (args.adam_beta1, args.adam_beta2),
        "eps": args.adam_epsilon,
        "weight_decay": args.adam_weight_decay,
    }
    settings = optimizer_settings(name, base, from_flags, "optimizer_args", args)
    return OptimizerSpec(name, settings, Schedule(args.lr_scheduler, args, plan, settings["lr"]))


def text_encoder_spec(args: Args, family: type[Family], plan: Plan, denoiser: OptimizerSpec) -> OptimizerSpec:
    """The text encoder inherits the denoiser's settings only if it has the same optimizer."""
    name = args.text_encoder_optimizer or denoiser.name
    peak = denoiser.settings["lr"]
    base = denoiser.settings if name == denoiser.name else {}
    if "adamw" in name:
        base = family.adamw | base | family.adamw_for_text
    rate = peak * args.text_encoder_lr_scale if args.text_encoder_lr_scale else args.text_encoder_lr
    from_flags = {"lr": rate, "weight_decay": args.adam_weight_decay_text_encoder}
    settings = optimizer_settings(name, base, from_flags, "text_encoder_optimizer_args", args)
    schedule = Schedule(args.text_encoder_lr_scheduler or args.lr_scheduler, args, plan, peak)
    return OptimizerSpec(name, settings, schedule)


def check_rate(part: str, spec: OptimizerSpec, args: Args) -> None:
    """An optimizer that finds its own rate learns next to nothing under one that was meant for AdamW."""
    flag = "text_encoder_lr" if part == "text_encoder" and args.text_encoder_lr else "learning_rate"
    rate = getattr(args, flag)
    if spec.name in ("prodigy", "dadaptation") and rate and rate == spec.settings["lr"] and rate < 0.1:
        arguments = "text_encoder_optimizer_args" if part == "text_encoder" else "optimizer_args"
        problem = f"{spec.name} finds its own rate, which --{flag} {rate:g} would scale down"
        refuse(args, f"{problem}. Remove that flag, or, if you mean it, write --{arguments} lr={rate:g} in its place.")


def check_warmup(spec: OptimizerSpec, args: Args, plan: Plan) -> None:
    schedule = spec.schedule
    if schedule.warmup >= max(plan.steps, schedule.length):
        flag = "lr_warmup_steps" if args.lr_warmup_epochs is None else "lr_warmup_epochs"
        problem = f"A warm-up of {schedule.warmup:g} steps never reaches the rate in a run of {plan.steps}"
        refuse(args, f"{problem}. Lower --{flag}, or give --lr_decay_steps to run the start of a longer schedule.")


def make_optimizer_specs(args: Args, family: type[Family], plan: Plan) -> dict[str, OptimizerSpec]:
    """A spec for each part that trains. This needs no model, so its errors come early."""
    denoiser = denoiser_spec(args, family, plan)
    specs = {"denoiser": denoiser} if args.train_unet else {}
    if args.train_text_encoder:
        specs["text_encoder"] = text_encoder_spec(args, family, plan, denoiser)
    for part, spec in specs.items():
        check_rate(part, spec, args)
        check_warmup(spec, args, plan)
        if args.scale_lr:
            spec.settings["lr"] *= plan.photos_per_step
    return specs
