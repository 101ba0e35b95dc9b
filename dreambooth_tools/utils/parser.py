"""Reading options from a command line or a config file, and checking them against their flags' rules."""

from __future__ import annotations

import argparse
import difflib
import json
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import yaml

from dreambooth_tools import __version__
from dreambooth_tools.utils.basics import MIB, unique
from dreambooth_tools.utils.console import Note, warn_of_no_effect
from dreambooth_tools.utils.errors import SeveralErrors, UserError, as_user_error
from dreambooth_tools.utils.files import is_valid_text, read_text
from dreambooth_tools.utils.flags import Conditions, Options, Resume, lower_case, path_text

MAX_CONFIG_BYTES = MIB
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
    resume: Resume = "report"

    def idle_cases(self, args: Args) -> list[str]:
        """The reasons that this flag has no effect beside these options."""
        return [words for words, applies in self.idle.items() if applies(args)]


class Args(argparse.Namespace):
    """All of a run's options, as the script and its hooks see them. The library takes typed `Options` from these.

    It also knows its parser, which flags the user gave, and the notes on another trainer's job. `vars` shows none of
    the three.
    """

    __slots__ = ("_given", "_is_frozen", "_notes", "_parser")

    def __init__(self, **values: Any) -> None:
        super().__init__(**values)
        self._parser: Any = None
        self._given: frozenset[str] = frozenset()
        self._notes: tuple[Note, ...] = ()
        self._is_frozen = False

    def __setattr__(self, name: str, value: Any) -> None:
        if getattr(self, "_is_frozen", False):
            raise AttributeError(f"args.{name} cannot change once the options are checked. Set it in `before_load`.")
        super().__setattr__(name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        """A parser cannot be pickled, so a copy has none until `main` is given it."""
        return make_options, (vars(self), None, self._given, self._notes)

    @property
    def own_parser(self) -> Parser:
        return self._parser

    @property
    def declared_flags(self) -> dict[str, Flag]:
        return self.own_parser.flags

    @property
    def translation_notes(self) -> tuple[Note, ...]:
        return self._notes

    def changed_flags(self) -> set[str]:
        """The flags that are not at their default."""
        return {name for name, flag in self.declared_flags.items() if getattr(self, name) != flag.default}

    def given_flags(self) -> set[str]:
        """The flags that the user or a program has set, even to their default."""
        return self.changed_flags() | self._given

    def with_values(self, values: dict[str, Any]) -> Args:
        """A copy with some values changed."""
        return make_options(vars(self) | values, self._parser, self._given, self._notes)

    def with_given(self, values: dict[str, Any]) -> Args:
        """The same, as if the user had given those values."""
        return make_options(vars(self) | values, self._parser, self.given_flags() | values.keys(), self._notes)

    def as_frozen(self) -> Args:
        """A copy that refuses every change. The objects that are built from it would not follow one."""
        frozen = self.with_values({})
        frozen._is_frozen = True
        return frozen

    def recorded_options(self) -> dict[str, Any]:
        """The options that may be written down: never the token, nor what only says how this launch began."""
        unrecorded = {name for name, flag in self.declared_flags.items() if flag.resume == "unrecorded"}
        return {name: value for name, value in vars(self).items() if name not in unrecorded}

    def broken_rules(self, names: Iterable[str]) -> list[str]:
        """What some flags' rules have against these options."""
        changed = self.changed_flags()
        problems = []
        for name in names:
            flag = self.declared_flags[name]
            problems += [f"--{name} {words}." for words, applies in flag.refused.items() if applies(self)]
            if name not in changed:
                continue
            spelling = f"--no_{name}" if flag.default is True else f"--{name}"
            unmet = [need.split(" or ")[0] for need in flag.needs if changed.isdisjoint(need.split(" or "))]
            problems += [f"{spelling} needs --{need}. Add it." for need in unmet]
            clashing = [other for other in flag.excludes if other in changed]
            problems += [f"--{name} and --{other} cannot be used together. Remove one." for other in clashing]
        return problems

    def check_rules(self) -> None:
        """Refuse what cannot work with any model."""
        refuse_all(self.broken_rules(["pretrained_model_name_or_path"]))  # other rules look at it
        refuse_all(self.broken_rules(self.declared_flags))

    def warn_of_idle_flags(self, changed: set[str]) -> None:
        """Name each of the changed flags that does nothing beside the others."""
        for name, flag in self.declared_flags.items():
            cases = flag.idle_cases(self) if name in changed else []
            if cases:
                warn_of_no_effect(f"--{name} has no effect {cases[0]}")


def make_options(
    values: dict[str, Any], parser: Parser | None, given: Iterable[str] = (), notes: Iterable[Note] = ()
) -> Args:
    args = Args(**values)
    args._parser = parser
    args._given = frozenset(given)
    args._notes = tuple(notes)
    return args


class Switch(argparse.Action):
    """A flag that is turned on by `--x` or `--x true`, and off by `--no_x` or `--x false`."""

    def __call__(
        self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: str | None = None
    ) -> None:
        word = lower_case(values or "true")
        is_on = word in ("true", "yes", "on", "1")
        if not is_on and word not in ("false", "no", "off", "0"):
            raise argparse.ArgumentError(self, f"expected true or false, not {values!r}")
        is_negated = option_string != f"--{self.dest}"
        setattr(namespace, self.dest, is_on != is_negated)


class HelpAll(argparse.Action):
    def __call__(self, parser: Any, *_: Any) -> None:
        parser.rare_flags = set()
        parser.print_help()
        parser.exit()


class Parser(argparse.ArgumentParser):
    """Parses only the flags that are given, so that defaults, a preset and a config file can lie under them."""

    def __init__(self, description: str | None = None, usage: str | None = None, **more: Any) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(usage=usage, description=description, formatter_class=formatter, allow_abbrev=False, **more)
        self.add_argument("--version", action="version", version=f"train-dreambooth-lora {__version__}")
        self.flags: dict[str, Flag] = {}
        self.sections: dict[str, Any] = {}
        self.advice: dict[str, str] = {}  # for names that are no flags here
        self.rare_flags: set[str] = set()  # those that only --help_all shows

    @property
    def defaults(self) -> dict[str, Any]:
        return {name: flag.default for name, flag in self.flags.items()}

    @property
    def help_flag(self) -> str:
        return "--help_all" if self.rare_flags else "--help"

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

    def add_options(self, options: type[Options], is_wanted: Callable[[str, str], bool] = lambda *_: True) -> None:
        """Add the flags that a package declares as its options' fields. `is_wanted` gets a name and a section."""
        for each in fields(options):
            if (
                "flag" in each.metadata
                and each.name not in self.flags
                and is_wanted(each.name, each.metadata["flag"][0])
            ):
                title, kind, text, rules = each.metadata["flag"]
                self.section(title)(f"--{each.name}", kind, each.default, text, **rules)

    def keep_for_help_all(self) -> None:
        """Leave the flags so far out of --help, whose description names the common ones. Later flags are shown."""
        self.rare_flags = set(self.flags)
        self.add_argument("--help_all", action=HelpAll, nargs=0, default=argparse.SUPPRESS, help="show every flag")

    def format_help(self) -> str:
        texts = {self.flags[name].action: self.flags[name].action.help for name in self.rare_flags}
        for action in texts:
            action.help = argparse.SUPPRESS
        try:
            return super().format_help()
        finally:
            for action, text in texts.items():
                action.help = text

    def reparse(self, namespace: argparse.Namespace) -> Args:
        """Options that a program has built or changed, with each value read and checked as its flag's would be."""
        values = self.defaults
        for name, value in vars(namespace).items():
            flag = self.flags.get(name)
            if flag is None:  # a program may keep values of its own here
                for meant in difflib.get_close_matches(name, self.flags, n=1, cutoff=0.85):
                    remedy = f"Set args.{meant}, or declare a value of your own in `add_flags`."
                    raise UserError(f"args.{name} is not an option, but is spelt almost like one. {remedy}")
            elif value is not None and value != flag.default:
                items = value if flag.is_list and isinstance(value, list | tuple) else [value]
                value = self.parse_given([f"--{name}={item}" for item in items]).get(name)
            values[name] = value
        args = make_options(values, self, getattr(namespace, "_given", ()), getattr(namespace, "_notes", ()))
        args.check_rules()
        return args

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message[0].upper()}{message[1:]}. See {self.help_flag}.")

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
        opening = f"Did you mean --{near[0]}? If not," if near else "Remove it, or"
        return f"{opening} see {self.help_flag}."

    def parse_flag(self, group: list[str], given: argparse.Namespace) -> None:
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
        given = argparse.Namespace()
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


# ---- YAML and JSON files. Scalars stay text, so that each flag decides what `1e-4` or `no` is


def unwrap_yaml(node: yaml.Node | None, depth: int) -> Any:
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag.endswith(":null") else node.value
    if isinstance(node, yaml.MappingNode) and depth < 2:
        return tuple((unwrap_yaml(key, 3), unwrap_yaml(value, depth + 1)) for key, value in node.value)
    if isinstance(node, yaml.SequenceNode) and depth < 3:
        return [unwrap_yaml(item, depth + 1) for item in node.value]
    return {}  # nested too deeply, which `parse_pairs` refuses


def parse_json(text: str) -> Any:
    return json.loads(text, object_pairs_hook=tuple, parse_float=str, parse_int=str)


def read_tree(path: Path, flag: str, json_form: str, yaml_form: str) -> Any:
    """A JSON or YAML file, two levels deep. A mapping is a tuple of pairs, so that a repeated key can be found."""
    text = read_text(path, MAX_CONFIG_BYTES)
    if path.suffix.lower() == ".json":
        remedy = f"Write {json_form}, with no comments or trailing commas, and with each backslash doubled."
        with as_user_error(f"Cannot parse {flag} {path}", remedy):
            return parse_json(text)
    with as_user_error(f"Cannot parse {flag} {path}", f"Write {yaml_form}; quote text that has a colon."):
        return unwrap_yaml(yaml.compose(text, yaml.SafeLoader), depth=0)


def flag_name(key: object) -> str:
    """The flag that a key means, whatever its case, dashes and spaces."""
    return re.sub(r"[-\s]", "_", str(key).strip().lstrip("-").lower())


def read_config(path: Path) -> list[tuple[str, Any]]:
    """The (flag, value) pairs of a config."""
    pairs = read_tree(path, "--config", "one JSON object", "a 'flag: value' to a line")
    if not isinstance(pairs, tuple):
        raise UserError(f"--config {path} holds no options. Write one 'flag: value' to a line.")
    return [(flag_name(key), value) for key, value in pairs]


def parse_pairs(parser: Parser, pairs: list[tuple[str, Any]], where: str) -> dict[str, Any]:
    """The options that a file sets, checked by the same parser as the command line."""
    words: list[str] = []
    problems = []
    seen: dict[str, Any] = {}
    for key, value in pairs:
        takes_list = key in parser.flags and parser.flags[key].is_list
        items = value if isinstance(value, list) and takes_list else [value]
        if not all(isinstance(item, str | bool | float | None) for item in items):
            remedy = "Give it a flat list." if takes_list else "Give it one plain value."
            if f"{key}s" in parser.flags and parser.flags[f"{key}s"].is_list:
                remedy = f"Give it one plain value, or give several to --{key}s."
            problems.append(
                f"the value of {key} is nested. {remedy if key in parser.flags else parser.advice_for(key)}"
            )
        elif key == "config" or seen.setdefault(key, value) is not value:
            problems.append(f"{key} is given twice. Keep one.")
        elif value is not None or key not in parser.flags:
            words += [f"--{key}={item}" for item in items]
    values, unread = parser.read_flags(split_flags(words))
    refuse_all([f"{where}: {problem}" for problem in problems + unread])
    return values
