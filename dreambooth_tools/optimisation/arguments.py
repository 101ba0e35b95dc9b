"""An optimizer's arguments, from the key=value words of --optimizer_args."""

import ast
import inspect
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from dreambooth_tools.basics.errors import UserError

FILLER = " ,;\"'“”‘’\\\n\t"  # what a pasted list has around its values
WORDS = {"true": True, "false": False, "none": None, "inf": math.inf}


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
