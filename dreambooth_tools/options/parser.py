"""An argument parser that declares a flag and all its rules in one call."""

import argparse
import difflib
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal, NoReturn

from dreambooth_tools import __version__
from dreambooth_tools.basics.definitions import Args
from dreambooth_tools.basics.errors import SeveralErrors, UserError
from dreambooth_tools.basics.files import is_valid_text
from dreambooth_tools.basics.sequences import unique
from dreambooth_tools.options.types import lower_case, path_text

Conditions = dict[str, Callable[[Args], object]]  # the words for a case, and the test for it
RULES = ("needs", "excludes", "refused", "idle", "resume")
ONE_FOLDER = {  # the flags of which a second value would drop the first one's files, and what to do instead
    "instance_data_dir": "List the folders in --concepts_list, or put them in one",
    "train_data_dir": "Put the subjects' folders in one",
    "concepts_list": "Make one list of the two",
    "dataset_name": "Make one data set of the two",
    "class_data_dir": "Give each subject its own in --concepts_list, or put them in one",
    "reg_data_dir": "Put the classes' folders in one",
    "validation_data_dir": "Put the two in one",
    "mask_dir": "Put the two in one",
    "init_lora": "A run starts from one LoRA. Keep one",
}


def split_flags(words: Sequence[str]) -> list[list[str]]:
    """A command line, cut before each flag."""
    groups: list[list[str]] = []
    for word in words:
        if not groups or re.match(r"--?[A-Za-z][\w-]*(=|$)", word):
            groups.append([])
        groups[-1].append(word)
    return groups


def name_of(group: Sequence[str]) -> str:
    return group[0].lstrip("-").partition("=")[0]


def values_of(group: Sequence[str]) -> list[str]:
    _, equals, value = group[0].partition("=")
    return [value, *group[1:]] if equals else list(group[1:])


def refuse_all(problems: Sequence[str]) -> None:
    """A line for each thing that is wrong, all at once, so that a long command takes one more try."""
    problems = unique(problems)
    if len(problems) > 1:
        lines = [f"  {problem}" for problem in problems]
        raise SeveralErrors("\n".join([f"{len(problems)} things need mending.", *lines]))
    if problems:
        raise UserError(problems[0])


@dataclass(frozen=True)
class Flag:
    """A flag and its rules. `needs`, `excludes` and `idle` apply once it is not at its default."""

    name: str
    section: str
    default: Any
    action: argparse.Action
    is_path: bool
    is_list: bool
    needs: Sequence[str] = ()  # other flags, without their dashes; "a or b" if either will do
    excludes: Sequence[str] = ()
    refused: Conditions = field(default_factory=dict)  # the run stops: "--flag <words>."
    idle: Conditions = field(default_factory=dict)  # the run warns: "--flag has no effect <words>."
    # A change on a resume is reported, refused, accepted, or starts the search for the best step again.
    # A flag that is "unrecorded" is written nowhere.
    resume: Literal["report", "refuse", "accept", "rescore", "unrecorded"] = "report"

    def idle_cases(self, args: Args) -> list[str]:
        """The reasons that this flag has no effect beside these options."""
        return [words for words, applies in self.idle.items() if applies(args)]


class Switch(argparse.Action):
    """A flag that is turned on by `--x` or `--x true`, and off by `--no_x` or `--x false`."""

    def __call__(self, parser: Any, namespace: Args, values: Any, option_string: str | None = None) -> None:
        word = lower_case(values or "true")
        is_on = word in ("true", "yes", "on", "1")
        if not is_on and word not in ("false", "no", "off", "0"):
            raise argparse.ArgumentError(self, f"expected true or false, not {values!r}")
        is_negated = option_string != f"--{self.dest}"
        setattr(namespace, self.dest, is_on != is_negated)


class Parser(argparse.ArgumentParser):
    """Parses only the flags that are given, so that defaults, a preset and a config file can lie under them."""

    def __init__(self, description: str | None = None, usage: str | None = None) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(usage=usage, description=description, formatter_class=formatter, allow_abbrev=False)
        self.add_argument("--version", action="version", version=f"train-dreambooth-lora {__version__}")
        self.flags: dict[str, Flag] = {}
        self.sections: dict[str, Any] = {}
        self.advice: dict[str, str] = {}  # for names that are no flags here

    @property
    def defaults(self) -> dict[str, Any]:
        return {name: flag.default for name, flag in self.flags.items()}

    @property
    def common_flags(self) -> list[str]:
        """Those that the description lists, which a short name most likely means."""
        return [name for name in re.findall(r"(?m)^ +--(\w+) .*  ", self.description or "") if name in self.flags]

    def section(self, title: str, **shared_rules: Any) -> Callable[..., None]:
        """Open a group of flags, or reopen it, and return the function that adds one: add(flag, kind, default, help).

        `kind` is a type, or the choices. The keywords are the rules of `Flag`, and otherwise argparse's.
        """
        if title not in self.sections:
            self.sections[title] = self.add_argument_group(title)
        return partial(self.add_flag, title, **shared_rules)

    def add_flag(self, section: str, flag: str, kind: Any, default: Any, text: str, **options: Any) -> None:
        name = flag.removeprefix("--")
        spellings = [flag]
        rules = {key: options.pop(key) for key in RULES if key in options}
        if kind is bool:
            spellings.append(f"--no_{name}")
            options = {"action": Switch, "nargs": "?", "metavar": "BOOL"}
        elif kind is list:
            options = {"action": "extend", "nargs": "+", "metavar": "X"} | options
        elif callable(kind):
            metavars = {str: "TEXT", path_text: "PATH"}
            options = {"type": kind, "metavar": metavars.get(kind, "N")} | options
        else:
            options = {"type": lower_case, "choices": list(kind)}
        if default is not None and default is not False:
            text += f" Default: {default!r}."
        action = self.sections[section].add_argument(*spellings, default=argparse.SUPPRESS, help=text, **options)
        is_path = options.get("type") is path_text
        self.flags[name] = Flag(name, section, default, action, is_path, is_list=kind is list, **rules)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message[0].upper()}{message[1:]}. See --help.")

    def advice_for(self, name: str) -> str:
        """For an unknown flag: its equivalent, a spelling that is off by a letter or two, or one with its words."""
        if name in self.advice:
            return self.advice[name]
        words = set(name.split("_"))
        near = [flag for flag in self.common_flags if words <= set(flag.split("_"))]
        near += [flag for flag in self.flags if words <= set(flag.split("_")) or flag == name.partition("_")[0]]
        for known in difflib.get_close_matches(name, [*self.flags, *self.advice], cutoff=0.75):
            edits = [change for change in difflib.ndiff(name, known) if change[0] != " "]
            if len(edits) <= 2 and not (near and known not in self.flags):
                return f"Did you mean --{known}?"
        return f"Did you mean --{near[0]}? If not, see --help." if near else "Remove it, or see --help."

    def parse_flag(self, group: list[str], given: Args) -> None:
        """Add one flag and its values to those that are given."""
        name = name_of(group)
        earlier = vars(given).get(name)
        _, unknown = self.parse_known_args(group, given)
        if unknown and unknown[0].startswith("-"):
            name = name_of(unknown)
            raise UserError(f"Unknown option --{name}. {self.advice_for(name.lower().replace('-', '_'))}")
        if unknown:
            raise UserError(f"The word {unknown[0]!r} belongs to no flag. Put quotes around a value with spaces.")
        if name in ONE_FOLDER and earlier and Path(earlier) != Path(vars(given)[name]):
            raise UserError(f"--{name} is given twice, and {earlier} would be dropped. {ONE_FOLDER[name]}.")
        if name in self.flags and not self.flags[name].is_path and not all(map(is_valid_text, group)):
            raise UserError(f"--{name} is not valid text. Check the encoding of the terminal or the script.")

    def read_flags(self, groups: Iterable[list[str]]) -> tuple[dict[str, Any], list[str]]:
        """The options that these flags set, and what is wrong with the others."""
        given = Args()
        problems = []
        for group in groups:
            try:
                self.parse_flag(group, given)
            except UserError as error:
                problems.append(str(error))
        return vars(given), problems

    def parse_given(self, words: Sequence[str]) -> dict[str, Any]:
        """The options that these words set. An unknown flag is refused."""
        given, problems = self.read_flags(split_flags(words))
        refuse_all(problems)
        return given
