"""Another trainer's job, on its way to our options, and the tables that say what each of its keys means."""

import re
from argparse import ArgumentTypeError
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from dreambooth_tools.models.families.base import Family
from dreambooth_tools.models.families.stable_diffusion import StableDiffusion
from dreambooth_tools.models.options import ModelOptions
from dreambooth_tools.models.published import published_model
from dreambooth_tools.models.source import ModelSource
from dreambooth_tools.utils.basics import unique
from dreambooth_tools.utils.console import Note
from dreambooth_tools.utils.errors import UserError, one_line
from dreambooth_tools.utils.flags import REAL
from dreambooth_tools.utils.parser import Args, Parser, make_options

RuleFunction = Callable[["Translation"], None]
OFF = (0, "false", "none", "null", "off")
ESCAPED_PATH = r"[^,\n]*[:.\w][\t\r\f\b]\w|\w?[:.]\S*\n\S|[^\s,]+\n[^\s,]+$"  # and not a text of several lines
BASE = "pretrained_model_name_or_path"


class Rule(NamedTuple):
    keys: list[str]
    meaning: str  # for the docs
    apply: RuleFunction


def by_name(groups: dict[str, Any]) -> dict[str, Any]:
    """A table whose rows each have several names, with spaces between."""
    return {name: value for names, value in groups.items() for name in names.split()}


@dataclass
class Table:
    """What each key of a trainer is here."""

    trainer: str
    renamed: dict[str, str]  # to the flag that means the same
    needless: list[str]  # these do not bear on the LoRA, or ask for what happens anyway
    different: dict[str, str]  # these are honoured roughly, as the words say, which are printed
    refused: dict[str, str]  # these would change the photos, the text, the layers or the length, and stop the run
    neutral: dict[str, Any]  # the value, besides an empty one, at which a key does nothing
    literal: list[str]  # in these, 0, false and "none" mean something
    rules: list[Rule] = field(default_factory=list)

    def rule(self, keys: str, meaning: str) -> Callable[[RuleFunction], RuleFunction]:
        """Add a function for keys that need more than another name. For a whole job it also gives their defaults."""

        def add(function: RuleFunction) -> RuleFunction:
            self.rules.append(Rule(keys.split(), meaning, function))
            return function

        return add

    @property
    def keys(self) -> set[str]:
        of_rules = [key for rule in self.rules for key in rule.keys]
        return {*self.renamed, *self.needless, *self.different, *self.refused, *of_rules}

    def does_nothing(self, key: str, value: Any) -> bool:
        if isinstance(value, list):
            return all(self.does_nothing(key, item) for item in value)
        if value is None or value in ("", {}):
            return True
        return key not in self.literal and any(is_alike(value, other) for other in (*OFF, self.neutral.get(key)))


def is_alike(value: Any, other: Any) -> bool:
    """Whether two values are equal as numbers or as words, since files have both as text too."""
    try:
        return float(value) == float(other)
    except (TypeError, ValueError):
        return str(value).strip().lower() == str(other).lower()


def is_on(value: Any) -> bool:
    return not any(is_alike(value, other) for other in (*OFF, "no", ""))


def as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def check_backslashes(value: Any, file: Path, key: str = "") -> None:
    """In double quotes, D:\\train\\new parses, as a tab and a line break."""
    if isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else ((key, item) for item in value):
            check_backslashes(item, file, name)
    elif isinstance(value, str) and re.match(ESCAPED_PATH, value):
        remedy = "Write the path in 'single quotes', or with forward slashes."
        raise UserError(f"In {file}, a backslash in {key} was read as an escape, which gave {value!r}. {remedy}")


class Translation:
    """Their keys on the way to our options. A whole job also gets their defaults for the keys that it lacks."""

    def __init__(
        self, table: Table, parser: Parser, families: Sequence[type[Family]], own: dict[str, Any], is_whole: bool
    ) -> None:
        self.table = table
        self.parser = parser
        self.families = families
        self.own = own  # our flags on the command line
        self.is_whole = is_whole
        self.trainer = table.trainer  # or one that shares its table
        self.model_words: list[str] = []  # what the job's keys say of its base, the most exact first
        self.typed: set[str] = set()  # their keys on the command line
        self.keys: dict[str, Any] = {}
        self.given: list[str] = []  # those too that are passed over
        self.options: dict[str, Any] = {}
        self.sources: dict[str, str] = {}  # the key behind each option
        self.differences: dict[str, list[str]] = {}  # the keys that are honoured roughly, by the words for how
        self.idle: list[str] = []  # keys
        self.overridden: list[str] = []  # options
        self.problems: list[str] = []
        self.causes: list[str] = []  # problems that may explain the others
        self.unaccepted: list[str] = []  # keys

    def lay_over(self, options: dict[str, Any]) -> None:
        """Start from the options of an earlier config."""
        self.options = dict(options)
        self.sources = dict.fromkeys(options, "config")

    def get(self, key: str, default: Any = None) -> Any:
        return self.keys.get(key, default if self.is_whole else None)

    def number(self, key: str, default: float | None = None) -> Any:
        value = self.get(key, default)
        return None if value is None else REAL(str(value))

    def word(self, key: str, default: str = "") -> str:
        return str(self.get(key, default) or "").strip().lower()

    def is_on(self, key: str, default: bool = False) -> bool:
        return is_on(self.get(key, default))

    def chosen(self, flag: str) -> Any:
        """One of our options, as it stands so far."""
        return self.own.get(flag, self.options.get(flag))

    def spell(self, key: str) -> str:
        return f"--{key}" if key in self.typed else key

    def set(self, flag: str, value: Any, key: str) -> None:
        """Give our flag a value, which its own type checks."""
        if value is None or value == []:
            return
        values, problems = self.parser.read_flags([f"--{flag}={item}"] for item in as_list(value))
        if isinstance(value, dict) or (len(as_list(value)) > 1 and not self.parser.flags[flag].is_list):
            problems = ["Give it one plain value."]
        if problems:
            self.problems.append(f"{self.spell(key)} cannot be taken. {problems[0]}")
        else:
            self.options[flag] = values[flag]
            self.sources[flag] = key

    def take(self, key: str, flag: str, default: Any = None) -> None:
        self.set(flag, self.get(key, default), key)

    def differ(self, key: str, words: str) -> None:
        self.differences.setdefault(words, []).append(key)

    def refuse(self, key: str, advice: str, value: object = "") -> None:
        self.problems.append(f"{self.spell(key)} {value}".strip() + f" cannot be honoured. {advice}.")

    def refuse_job(self, key: str, advice: str, value: object = "") -> None:
        """For a key that makes it another kind of job, so that many others may follow from it."""
        self.refuse(key, advice, value)
        self.causes.append(self.problems.pop())

    def deviate(self, key: str, words: str) -> None:
        """A difference in the photos, the text, the layers or the length stops the run, unless it is accepted."""
        if key in (self.own.get("accept_differences") or []):
            self.differ(key, words)
        else:
            self.problems.append(f"{self.spell(key)} cannot be honoured: {words}.")
            self.unaccepted.append(key)

    def pass_over(self, keys: Iterable[str]) -> None:
        """For keys that the trainer takes, and does not read in such a job."""
        self.idle += [key for key in keys if self.keys.pop(key, None) is not None]

    @property
    def unknown_keys(self) -> list[str]:
        return [key for key in self.keys if key not in self.table.keys]

    @property
    def difference_lines(self) -> list[str]:
        return [f"{', '.join(unique(keys))}: {words}" for words, keys in self.differences.items()]

    def notes(self) -> list[Note]:
        """What the model card says of this translation."""
        notes = [Note(f"differs: {line}") for line in self.difference_lines]
        if self.unknown_keys:
            notes.append(Note(f"ignored: keys that {self.trainer} does not know", ", ".join(self.unknown_keys)))
        return notes

    @property
    def args(self) -> Args:
        return make_options(self.parser.defaults | self.options | self.own, self.parser)

    @property
    def source(self) -> ModelSource:
        """The base, as the options so far name it."""
        return ModelSource(ModelOptions.of(self.args), self.families)

    @cached_property
    def found_family(self) -> type[Family] | None:
        """None if the base cannot be read, which is then one problem among the others."""
        if not self.chosen(BASE):
            self.causes.append(f"No base is named. Add --{BASE}.")
            return None
        try:
            if self.source.is_single_file and not self.chosen("single_file_config"):
                model = published_model(self.source.name, self.source.file.tensors, self.model_words)
                self.set("single_file_config", model, BASE)
            return self.source.family
        except UserError as error:
            self.causes.append(str(error))
            return None

    @property
    def family(self) -> type[Family]:
        return self.found_family or StableDiffusion

    def apply_rule(self, rule: Rule) -> None:
        present = [self.spell(key) for key in rule.keys if key in self.keys]
        try:
            if present or self.is_whole:
                rule.apply(self)
        except UserError as error:
            self.problems.append(str(error))
        except (ArgumentTypeError, ValueError, TypeError) as error:
            self.problems.append(f"A value among {', '.join(present)} cannot be read ({one_line(error)}). Mend it.")

    def read(self, keys: dict[str, Any]) -> None:
        """Keep the keys that do something, and take the base, on whose family the meaning of others depends."""
        self.keys = {key: value for key, value in keys.items() if not self.table.does_nothing(key, value)}
        self.given = list(self.keys)
        for key in self.keys:
            if self.table.renamed.get(key) == BASE:
                self.take(key, BASE)

    def translate(self) -> None:
        table = self.table
        for key in self.keys:
            if key in table.renamed:
                self.take(key, table.renamed[key])
            elif key in table.different:
                self.differ(key, table.different[key])
            elif key in table.refused:
                self.deviate(key, table.refused[key])
        for rule in table.rules:
            self.apply_rule(rule)
