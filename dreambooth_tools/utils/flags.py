"""Declaring flags: the types of their values, their rules, and the typed options that a package gets."""

import argparse
import math
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, fields
from pathlib import PurePosixPath
from typing import Any, Literal, Self

from dreambooth_tools.utils.devices import has_gpu

Conditions = dict[str, Callable[[Any], object]]  # the words for a case, and the test of the run's `args` for it

# What another value of a flag does on a resume.
Resume = Literal[
    "report",  # it applies to the remaining steps, and is noted. A finished run refuses it
    "tolerate",  # the same, but a finished run takes it: it only suits another machine, or spells an input otherwise
    "refuse",
    "accept",  # without a word
    "rescore",  # the search for the best step starts again
    "rewrite",  # a finished run writes its result anew
    "deliver",  # a finished run copies or uploads its result anew
    "unrecorded",  # the flag is written nowhere
]


def section(title: str, **shared_rules: Any) -> Callable[..., Any]:
    """The function that declares a field of `Options` as a flag: flag(kind, default, help, rules), as in `Parser`."""

    def flag(kind: Any, default: Any, text: str, **rules: Any) -> Any:
        return field(default=default, metadata={"flag": (title, kind, text, shared_rules | rules)})

    return flag


@dataclass(frozen=True)
class Options:
    """What one package reads of a run's options. A field without a flag is one that another package declares."""

    @classmethod
    def of(cls, args: object, **more: Any) -> Self:
        """Take the fields from `args`. A side command has none of the script's flags, which then keep the defaults."""
        given = vars(args)
        return cls(**{each.name: given[each.name] for each in fields(cls) if each.name in given} | more)


# ---- The cases that rules are made of


def choices_of(args: object, flag: str) -> set[str]:
    """A flag's value, and the text encoder's where that has a flag of its own."""
    value = getattr(args, flag)
    for_text_encoder = getattr(args, f"text_encoder_{flag}", None)
    return {value, for_text_encoder or value}


def without(flag: str) -> Conditions:
    return {f"without --{flag}": lambda args: not getattr(args, flag)}


def together_with(flag: str) -> Conditions:
    return {f"with --{flag}": lambda args: getattr(args, flag)}


def unless(flag: str, value: str) -> Conditions:
    return {f"without --{flag} {value}": lambda args: value not in choices_of(args, flag)}


NO_LORA = together_with("full_finetune")
NO_TEXT_ENCODER = without("train_text_encoder")
NO_GPU: Conditions = {"without a GPU": lambda args: not has_gpu()}
NEEDS_CLASS_PROMPT = "class_prompt or concepts_list or reg_data_dir"

# ---- The types of values. Each turns text into a value, or says what it expected


def number(kind: type, wanted: str, is_allowed: Callable[[Any], bool]) -> Callable[[str], Any]:
    """A type for finite numbers within a range."""

    def convert(text: str) -> Any:
        with suppress(ValueError, OverflowError):
            value = float(text)
            if math.isfinite(value) and is_allowed(value):
                if kind is float:
                    return value
                if text.isdecimal():  # a float would round a large seed
                    return int(text)
                if value.is_integer():
                    return int(value)
        raise argparse.ArgumentTypeError(f"expected {wanted}, not {text!r}")

    return convert


def up_to(limit: int) -> Callable[[str], int]:
    """A count with a limit, which is above what people use and keeps a typo from hanging the run."""
    return number(int, f"a whole number of 1 or more, up to {limit:,}", lambda x: 1 <= x <= limit)


def or_auto(convert: Callable[[str], Any]) -> Callable[[str], Any]:
    """A type that also takes the word auto."""

    def convert_or_keep(text: str) -> Any:
        if text.lower() == "auto":
            return "auto"
        try:
            return convert(text)
        except argparse.ArgumentTypeError as error:
            raise argparse.ArgumentTypeError(str(error).replace(", not ", ", or auto, not ", 1)) from None

    return convert_or_keep


COUNT = number(int, "a whole number of 1 or more", lambda x: x >= 1)
WHOLE = number(int, "a whole number of 0 or more", lambda x: x >= 0)
SEED = number(int, "a whole number from 0 to 2^62", lambda x: 0 <= x <= 2**62)
REAL = number(float, "a number", lambda x: True)
POSITIVE = number(float, "a number above 0", lambda x: x > 0)
AMOUNT = number(float, "a number of 0 or more", lambda x: x >= 0)
SHARE = number(float, "a number from 0 to 1", lambda x: 0 <= x <= 1)
FRACTION = number(float, "a number from 0 to below 1", lambda x: 0 <= x < 1)
PROCESS_RANK = number(int, "a rank", lambda x: x >= -1)
IMAGE_SIDE = up_to(8192)
BATCH_SIZE = up_to(4096)
SAMPLING_STEPS = up_to(1000)


def image_sides(text: str) -> str:
    """One word of --resolutions, which may hold several."""
    sides = [IMAGE_SIDE(side) for side in text.strip(", ").split(",")]
    return ",".join(str(side) for side in sides)


def path_text(text: str) -> str:
    """A path with ~ expanded, since no shell does so in a config file."""
    if not text.strip():
        raise argparse.ArgumentTypeError("expected a path, not empty text")
    return os.path.expanduser(text)


def path_pattern(text: str) -> str:
    """A pattern for --include or --exclude, without the parts that every pattern implies."""
    parts = PurePosixPath(path_text(text).replace("\\", "/")).parts
    if not set(parts) - {"**"}:
        raise argparse.ArgumentTypeError(f"expected the name of a file or a folder, not {text!r}")
    return str(PurePosixPath(*(part for part in parts if part != "**")))


def lower_case(text: str) -> str:
    return text.strip().lower()
