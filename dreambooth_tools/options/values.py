"""A run's options as a whole: layering them, and checking them against their flags' rules."""

import difflib
from collections.abc import Iterable
from typing import Any

from dreambooth_tools.basics.definitions import Args
from dreambooth_tools.basics.errors import UserError
from dreambooth_tools.basics.notes import Note, warn_of_no_effect
from dreambooth_tools.options.parser import Flag, Parser, refuse_all


class Options(Args):
    """A namespace that also knows its parser, which flags the user gave, and the notes on another trainer's job.

    `vars` shows none of the three.
    """

    __slots__ = ("_given", "_notes", "_parser")

    def __reduce__(self) -> tuple[Any, ...]:
        """A parser cannot be pickled, so a copy has none until `main` is given it."""
        return make_options, (vars(self), None, self._given, self._notes)


def make_options(
    values: dict[str, Any], parser: Parser | None, given: Iterable[str] = (), notes: Iterable[Note] = ()
) -> Args:
    args = Options(**values)
    args._parser = parser
    args._given = frozenset(given)
    args._notes = tuple(notes)
    return args


def parser_of(args: Args) -> Parser:
    return args._parser


def notes_of(args: Args) -> tuple[Note, ...]:
    return getattr(args, "_notes", ())


def flags_of(args: Args) -> dict[str, Flag]:
    return parser_of(args).flags


def changed_flags(args: Args) -> set[str]:
    """The flags that are not at their default."""
    return {name for name, flag in flags_of(args).items() if getattr(args, name) != flag.default}


def given_flags(args: Args) -> set[str]:
    """The flags that the user or a program has set, even to their default."""
    return changed_flags(args) | args._given


def with_values(args: Args, values: dict[str, Any]) -> Args:
    """A copy of the options with some values changed."""
    return make_options(vars(args) | values, parser_of(args), args._given, args._notes)


def with_given(args: Args, values: dict[str, Any]) -> Args:
    """The same, as if the user had given those values."""
    return make_options(vars(args) | values, parser_of(args), given_flags(args) | values.keys(), args._notes)


def settle(args: Args, name: str, value: Any) -> None:
    """Fill in a flag with what the run has found for itself. A resume keeps that, and config.yaml leaves it open."""
    setattr(args, name, value)
    args.settled_values = getattr(args, "settled_values", {}) | {name: value}


def reparse_options(parser: Parser, namespace: Args) -> Args:
    """Options that a program has built or changed, with each value read and checked as its flag's would be."""
    values = parser.defaults
    for name, value in vars(namespace).items():
        flag = parser.flags.get(name)
        if flag is None:  # a program may keep values of its own here
            for meant in difflib.get_close_matches(name, parser.flags, n=1, cutoff=0.85):
                remedy = f"Set args.{meant}, or declare a value of your own in `add_flags`."
                raise UserError(f"args.{name} is not an option, but is spelt almost like one. {remedy}")
        elif value is not None and value != flag.default:
            items = value if flag.is_list and isinstance(value, list | tuple) else [value]
            value = parser.parse_given([f"--{name}={item}" for item in items]).get(name)
        values[name] = value
    args = make_options(values, parser, getattr(namespace, "_given", ()), notes_of(namespace))
    check_args(args)
    return args


def problems_of(args: Args, names: Iterable[str]) -> list[str]:
    """What some flags' rules have against the options."""
    changed = changed_flags(args)
    problems = []
    for name in names:
        flag = flags_of(args)[name]
        problems += [f"--{name} {words}." for words, applies in flag.refused.items() if applies(args)]
        if name not in changed:
            continue
        spelling = f"--no_{name}" if flag.default is True else f"--{name}"
        unmet = [need.split(" or ")[0] for need in flag.needs if changed.isdisjoint(need.split(" or "))]
        problems += [f"{spelling} needs --{need}. Add it." for need in unmet]
        clashing = [other for other in flag.excludes if other in changed]
        problems += [f"--{name} and --{other} cannot be used together. Remove one." for other in clashing]
    return problems


def check_args(args: Args) -> None:
    """Refuse what cannot work with any model."""
    refuse_all(problems_of(args, ["pretrained_model_name_or_path"]))  # other rules look at it
    refuse_all(problems_of(args, flags_of(args)))


def warn_of_idle_flags(changed: set[str], args: Args) -> None:
    """Name each of the changed flags that does nothing beside the others."""
    for name, flag in flags_of(args).items():
        cases = flag.idle_cases(args) if name in changed else []
        if cases:
            warn_of_no_effect(f"--{name} has no effect {cases[0]}")


def recorded_options(args: Args) -> dict[str, Any]:
    """The options that may be written down: never the token, nor what only says how this launch began."""
    unrecorded = {name for name, flag in flags_of(args).items() if flag.resume == "unrecorded"}
    return {name: value for name, value in vars(args).items() if name not in unrecorded}
