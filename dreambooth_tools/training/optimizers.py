"""Which optimizer each part of the model has, and with which settings."""

import ast
import importlib
import inspect
import itertools
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from dreambooth_tools.models.families.base import Family
from dreambooth_tools.training.schedules import Plan, Schedule, ScheduleOptions
from dreambooth_tools.utils.console import note, warn_of_no_effect
from dreambooth_tools.utils.errors import UserError, as_user_error
from dreambooth_tools.utils.flags import (
    AMOUNT,
    FRACTION,
    NO_LORA,
    NO_TEXT_ENCODER,
    POSITIVE,
    Conditions,
    choices_of,
    lower_case,
    section,
    unless,
)

OPTIMIZERS = {  # name: (module, class, pip package)
    "adamw": ("torch.optim", "AdamW", "torch"),
    "adamw8bit": ("bitsandbytes.optim", "AdamW8bit", "bitsandbytes"),
    "lion": ("lion_pytorch", "Lion", "lion-pytorch"),
    "prodigy": ("prodigyopt", "Prodigy", "prodigyopt"),
    "dadaptation": ("dadaptation", "DAdaptAdam", "dadaptation"),
    "adafactor": ("transformers.optimization", "Adafactor", "transformers"),
    "came": ("came_pytorch", "CAME", "came-pytorch"),
}
PACKAGES = {  # by their modules
    "bitsandbytes": "bitsandbytes",
    "dadaptation": "dadaptation",
    "prodigyplus": "prodigy-plus-schedule-free",
    "pytorch_optimizer": "pytorch-optimizer",
    "schedulefree": "schedulefree",
}
ADAMW = ("adamw", "adamw8bit")
AT_A_GIVEN_RATE = {"relative_step": False, "scale_parameter": False}  # Adafactor, which would otherwise choose one
FALLBACK_RATE = 1e-4  # for an optimizer that has no default
CHECK_ARGUMENTS = "Check --optimizer_args and --text_encoder_optimizer_args."
PRODIGY_SETTINGS = ("beta3", "decouple", "safeguard_warmup", "use_bias_correction")
NO_EPSILON: Conditions = {"on Lion": lambda args: choices_of(args, "optimizer") == {"lion"}}
OTHER_OPTIMIZER: Conditions = {
    "contradicts --optimizer. Remove one": lambda args: args.use_8bit_adam and args.optimizer not in ADAMW
}

FILLER = " ,;\"'“”‘’\\\n\t"  # what a pasted list has around its values
WORDS = {"true": True, "false": False, "none": None, "inf": math.inf}


class OptimizerNames(list[str]):
    """The choices of --optimizer: the short names, and any dotted path."""

    def __contains__(self, name: object) -> bool:
        return name in OPTIMIZERS or bool(re.fullmatch(r"\w+(\.\w+)+", str(name)))


def optimizer_name(text: str) -> str:
    return text.strip() if "." in text else lower_case(text)


NAMES = {"choices": OptimizerNames(OPTIMIZERS), "metavar": None}
optimizer_flag = section("Optimizer")
prodigy_flag = section("Optimizer", idle=unless("optimizer", "prodigy"))
encoder_flag = section("Optimizer", idle=NO_TEXT_ENCODER)


@dataclass(frozen=True)
class OptimizerOptions(ScheduleOptions):
    optimizer: str = optimizer_flag(
        optimizer_name, "adamw", "The optimizer: a short name, or any dotted path.", **NAMES
    )
    optimizer_args: list[str] | None = optimizer_flag(
        list, None, "More arguments of the optimizer.", metavar="KEY=VALUE"
    )
    lora_plus_ratio: float | None = optimizer_flag(
        POSITIVE, None, "LoRA+: lora_B's learning rate as a multiple of lora_A's.", idle=NO_LORA, resume="refuse"
    )
    max_lora_norm: float | None = optimizer_flag(
        POSITIVE, None, "After each step, scale down any layer's change whose norm is above this.", idle=NO_LORA
    )
    prodigy_beta3: float | None = prodigy_flag(FRACTION, None, "The beta3 of the Prodigy optimizer.")
    prodigy_decouple: bool | None = prodigy_flag(bool, None, "Use decoupled weight decay in the Prodigy optimizer.")
    prodigy_use_bias_correction: bool | None = prodigy_flag(
        bool, None, "Use bias correction in the Prodigy optimizer."
    )
    prodigy_safeguard_warmup: bool | None = prodigy_flag(bool, None, "Keep a warm-up out of Prodigy's estimate.")
    text_encoder_optimizer: str | None = encoder_flag(
        optimizer_name, None, "The text encoders' optimizer. Default: --optimizer.", **NAMES
    )
    text_encoder_optimizer_args: list[str] | None = encoder_flag(
        list, None, "More arguments of the text encoders' optimizer. Default: --optimizer_args.", metavar="KEY=VALUE"
    )
    text_encoder_lr: float | None = encoder_flag(
        POSITIVE,
        None,
        "The text encoders' learning rate. Default: --learning_rate, but 5e-6 under AdamW for SDXL and later.",
        excludes=["text_encoder_lr_scale"],
    )
    text_encoder_lr_scale: float | None = encoder_flag(
        POSITIVE, None, "The text encoders' learning rate as a multiple of --learning_rate."
    )
    text_encoder_lora_plus_ratio: float | None = encoder_flag(
        POSITIVE, None, "The LoRA+ ratio of the text encoders. Default: --lora_plus_ratio.", resume="refuse"
    )
    adam_weight_decay_text_encoder: float | None = encoder_flag(
        AMOUNT,
        None,
        "The text encoders' weight decay. Default: the denoiser's, but 1e-3 under AdamW for SDXL and later.",
    )
    grad_scaler_schedule: bool = section("Speed and memory", resume="tolerate")(
        bool,
        False,
        "In fp16, grow the loss scale quickly at first, then gently.",
        idle=unless("mixed_precision", "fp16"),
    )
    learning_rate: float | None = None
    scale_lr: bool = False
    use_8bit_adam: bool = False
    adam_beta1: float | None = None
    adam_beta2: float | None = None
    adam_epsilon: float | None = None
    adam_weight_decay: float | None = None
    train_unet: bool = True
    train_text_encoder: bool = False


# ---- The key=value words of --optimizer_args


def parse_value(text: str) -> Any:
    """A Python literal, one of a few words in any case, or else the text itself."""
    with suppress(ValueError, SyntaxError, TypeError):
        return ast.literal_eval(text)
    return WORDS.get(text.lower(), text)


def parse_optimizer_args(words: Sequence[str] | None, flag: str) -> dict[str, Any]:
    """key=value pairs, apart or in one word, bare or as a quoted list."""
    line = " ".join(words or []).strip(FILLER)
    if line.startswith("[") and line.endswith("]"):
        line = line[1:-1]
    before, *parts = [part.strip(FILLER) for part in re.split(r"\b([A-Za-z_]\w*)\s*=", line)]
    if before or not all(parts):
        raise UserError(f"{flag}: {before or line!r} is not key=value. Write it like betas=0.9,0.99 eps=1e-8.")
    return {key: parse_value(text) for key, text in zip(parts[::2], parts[1::2], strict=True)}


def is_number(value: Any) -> bool:
    return type(value) in (int, float)


def as_declared_type(value: Any, parameter: inspect.Parameter, flag: str) -> Any:
    """An optimizer's argument, if it is of the kind that its default or its annotation shows."""
    default = parameter.default
    if value is None and default is None:
        return None
    if isinstance(default, bool) or (default is None and "bool" in str(parameter.annotation)):
        if value in (0, 1):
            return bool(value)
        wanted = "true or false"
    elif isinstance(default, tuple):
        if isinstance(value, tuple | list) and len(value) == len(default) and all(is_number(item) for item in value):
            return tuple(value)
        wanted = f"{len(default)} numbers, with commas"
    elif isinstance(default, int) and default:  # 0 is how some packages write a real number
        if is_number(value) and value % 1 == 0:
            return int(value)
        wanted = "a whole number"
    elif isinstance(default, str) or (default is None and "str" in str(parameter.annotation)):
        if isinstance(value, str):
            return value
        wanted = "a word"
    else:
        if is_number(value):
            return value
        wanted = "a number"
    raise UserError(f"--{flag}: {parameter.name} cannot be {value!r}. Give it {wanted}.")


# ---- Each part's optimizer


@dataclass
class OptimizerSpec:
    """How one part of the model is optimised."""

    name: str
    settings: dict[str, Any]
    schedule: Schedule


def optimizer_class(name: str) -> Any:
    """An optimizer from its own package."""
    module, _, class_name = name.rpartition(".")
    module, class_name, package = OPTIMIZERS.get(name, (module, class_name, PACKAGES.get(module.partition(".")[0])))
    # A name from a config is no name of a package: anybody could publish one under it.
    remedy = (
        f"Install it with: pip install {package}" if package else "Install its package, or choose another --optimizer."
    )
    with as_user_error(f"The optimizer {name} needs {package or module}", remedy):
        found = getattr(importlib.import_module(module), class_name, None)
    if not (isinstance(found, type) and issubclass(found, torch.optim.Optimizer)):
        raise UserError(f"{module} has no optimizer called {class_name}. Check the spelling in --optimizer.")
    return found


def make_optimizer(name: str, settings: dict[str, Any], parameters: Sequence[Tensor]) -> Any:
    """The optimizer, ready to step, and fused where torch has a fused one."""
    fused = {"fused": True} if name == "adamw" and "foreach" not in settings else {}
    own_rate = {"lr": None} if settings.get("relative_step") else {}
    with as_user_error(f"{name} refuses its settings", CHECK_ARGUMENTS):
        optimizer = optimizer_class(name)(parameters, **fused | settings | own_rate)
    if is_schedule_free(optimizer):
        optimizer.train()
    return optimizer


def is_schedule_free(optimizer: Any) -> bool:
    """Such an optimizer trains one set of weights, and gives another, their average, to be used."""
    return hasattr(optimizer, "train") and hasattr(optimizer, "eval")


def try_optimizer(name: str, settings: dict[str, Any], has_arguments: bool) -> None:
    """Have an optimizer refuse its settings before the model loads.

    Some read them only as they step. torch's hooks and profiler count that step, so a known setup is spared it.
    """
    weight = nn.Parameter(torch.ones(2, 2))
    weight.grad = torch.ones(2, 2)
    optimizer = make_optimizer(name, settings, [weight])
    is_known = name in OPTIMIZERS and not has_arguments
    steps_on_the_gpu = "bitsandbytes" in type(optimizer).__module__
    if not (is_known or steps_on_the_gpu):
        with as_user_error(f"{name} cannot step", CHECK_ARGUMENTS):
            optimizer.step()


def takes_flag(default: Any, value: Any) -> bool:
    """Whether one of the flags for Adam fits an argument. Adafactor and CAME have two epsilons."""
    return isinstance(default, tuple) == isinstance(value, tuple)


def optimizer_settings(
    name: str, base: dict[str, Any], from_flags: dict[str, Any], flag: str, options: OptimizerOptions
) -> dict[str, Any]:
    """The optimizer's own defaults, under `base`, under the flags that are set, under the key=value of `flag`."""
    signature = inspect.signature(optimizer_class(name)).parameters
    own = {key: parameter.default for key, parameter in signature.items() if parameter.default is not parameter.empty}
    if name == "prodigy":
        from_flags = from_flags | {
            key: getattr(options, f"prodigy_{key}") for key in PRODIGY_SETTINGS if key not in base
        }
    given = {key: value for key, value in from_flags.items() if value not in (None, (None, None))}
    chosen = {key: value for key, value in given.items() if key in own and takes_flag(own[key], value)}
    for key in given.keys() - chosen.keys() if name != "lion" else ():
        warn_of_no_effect(f"The flag for Adam's {key} has no effect on {name}, whose arguments go in --{flag}")
    if "betas" in chosen:
        pairs = itertools.zip_longest(chosen["betas"], own["betas"])
        chosen["betas"] = tuple(default if beta is None else beta for beta, default in pairs)

    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.values())
    for key, value in parse_optimizer_args(getattr(options, flag), f"--{flag}").items():
        if key in chosen:
            raise UserError(f"--{flag}: {key} is also set by its own flag. Remove it.")
        if key not in own and not takes_any:
            raise UserError(f"--{flag}: {key} is not an argument of {name}. Remove it.")
        chosen[key] = as_declared_type(value, signature[key], flag) if key in own else value

    shown = {key: own[key] for key in ("lr", "betas", "eps", "weight_decay") if key in own}
    settings = shown | (AT_A_GIVEN_RATE if name == "adafactor" else {}) | base | chosen
    if settings.get("relative_step") and "lr" in chosen:
        raise UserError(f"{name} chooses its own rate under relative_step. Remove that, or the flag for the rate.")
    settings["lr"] = settings.get("lr") or FALLBACK_RATE
    try_optimizer(name, settings, has_arguments=bool(getattr(options, flag)))
    return settings


def denoiser_spec(options: OptimizerOptions, family: type[Family], plan: Plan) -> OptimizerSpec:
    """The family's defaults hold for AdamW alone."""
    name = "adamw8bit" if options.use_8bit_adam else options.optimizer
    base = family.adamw if name in ADAMW else {}
    from_flags: dict[str, Any] = {
        "lr": options.learning_rate,
        "betas": (options.adam_beta1, options.adam_beta2),
        "eps": options.adam_epsilon,
        "weight_decay": options.adam_weight_decay,
    }
    settings = optimizer_settings(name, base, from_flags, "optimizer_args", options)
    return OptimizerSpec(name, settings, Schedule(options.lr_scheduler, options, plan, settings["lr"]))


def text_encoder_spec(
    options: OptimizerOptions, family: type[Family], plan: Plan, denoiser: OptimizerSpec
) -> OptimizerSpec:
    """The text encoder inherits the denoiser's settings only if it has the same optimizer."""
    name = options.text_encoder_optimizer or denoiser.name
    peak = denoiser.settings["lr"]
    base = denoiser.settings if name == denoiser.name else {}
    if name in ADAMW:
        base = family.adamw | base | family.adamw_for_text
    rate = peak * options.text_encoder_lr_scale if options.text_encoder_lr_scale else options.text_encoder_lr
    from_flags = {"lr": rate, "weight_decay": options.adam_weight_decay_text_encoder}
    settings = optimizer_settings(name, base, from_flags, "text_encoder_optimizer_args", options)
    schedule = Schedule(options.text_encoder_lr_scheduler or options.lr_scheduler, options, plan, peak)
    return OptimizerSpec(name, settings, schedule)


def check_size_of_rate(spec: OptimizerSpec, flag: str) -> None:
    """Adam and its like move each weight by about the rate. For the others it may be a factor near 1."""
    rate = spec.settings["lr"]
    if rate > (1 if spec.name in (*ADAMW, "lion", "adafactor", "came") else 9):
        problem = f"--{flag} gives {spec.name} a learning rate of {rate:g}, which would destroy the LoRA"
        raise UserError(f"{problem}. A usual one is 1e-4, with the minus sign.")


def check_rate(part: str, spec: OptimizerSpec, options: OptimizerOptions) -> None:
    """An optimizer that finds its own rate learns next to nothing under one that was meant for AdamW."""
    flag = "text_encoder_lr" if part == "text_encoder" and options.text_encoder_lr else "learning_rate"
    rate = getattr(options, flag)
    check_size_of_rate(spec, flag if rate else "optimizer_args")
    if re.search("prodigy|dadapt", spec.name) and rate and rate == spec.settings["lr"] and rate < 0.1:
        arguments = "text_encoder_optimizer_args" if part == "text_encoder" else "optimizer_args"
        problem = f"{spec.name} finds its own rate, which --{flag} {rate:g} would scale down"
        remedy = f"Remove that flag, or, if you mean it, write --{arguments} lr={rate:g} in its place."
        raise UserError(f"{problem}. {remedy}")


def check_warmup(spec: OptimizerSpec, options: OptimizerOptions, plan: Plan) -> None:
    schedule = spec.schedule
    if schedule.warmup >= max(plan.most_steps, schedule.length):
        flag = "lr_warmup_steps" if options.lr_warmup_epochs is None else "lr_warmup_epochs"
        problem = f"A warm-up of {schedule.warmup:g} steps never reaches the rate in a run of {plan.most_steps}"
        if options.allow_unfinished_warmup:
            note("chosen: a warm-up that outlasts the run, so that the rate is never reached")
        else:
            remedy = f"Lower --{flag}, or give --lr_decay_steps to run the start of a longer schedule."
            raise UserError(f"{problem}. {remedy}")


def make_optimizer_specs(options: OptimizerOptions, family: type[Family], plan: Plan) -> dict[str, OptimizerSpec]:
    """A spec for each part that trains. This needs no model, so its errors come early."""
    denoiser = denoiser_spec(options, family, plan)
    specs = {"denoiser": denoiser} if options.train_unet else {}
    if options.train_text_encoder:
        specs["text_encoder"] = text_encoder_spec(options, family, plan, denoiser)
    for part, spec in specs.items():
        check_rate(part, spec, options)
        check_warmup(spec, options, plan)
        if options.scale_lr:
            spec.settings["lr"] *= plan.photos_per_step
    return specs
