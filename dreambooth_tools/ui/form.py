"""From the page's fields to the script's flags, and from the script's messages back to the fields."""

import itertools
import os
import re
import runpy
import shlex
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from dreambooth_tools.models.options import ModelOptions
from dreambooth_tools.models.source import ModelSource
from dreambooth_tools.ui.bases import Base
from dreambooth_tools.utils.console import without_notes
from dreambooth_tools.utils.errors import UserError
from dreambooth_tools.utils.parser import name_of, split_flags
from dreambooth_tools.utils.process import at_end_of_run

OWN_BASE = "own"
KINDS = {"subject": "An animal or a thing", "person": "A person", "style": "A style"}
TOKEN = re.compile(r"""--hub.token[=\s]*\S*|\bhf_[A-Za-z0-9]{30,}""")
NO_TOKEN = "The page keeps no token. Run `hf auth login` on this machine, or set HF_TOKEN before you start the page."
FIELD_OF_FLAG = {
    "pretrained_model_name_or_path": "base",
    "instance_data_dir": "photos",
    "instance_prompt": "trigger",
    "class_prompt": "noun",
    "output_dir": "name",
    "config": "config",
}
Mistakes = dict[str, str]  # by field


def flag(name: str, value: object) -> list[str]:
    """A value that begins like a flag is joined to its own, and so stays a value."""
    return [f"--{name}={value}"] if str(value).startswith("-") else [f"--{name}", str(value)]


def as_typed(command: Sequence[str]) -> str:
    """For this system's shell."""
    if os.name == "nt":
        return subprocess.list2cmdline(command)
    return " \\\n  ".join(shlex.join(group) for group in split_flags(command))


@dataclass
class Settings:
    kind: str = "subject"
    trigger: str = "sks"
    noun: str = ""
    base: str = OWN_BASE
    own_base: str = ""
    name: str = ""
    flags: str = ""
    config: str = ""  # the path of a config that has been loaded

    @property
    def prompts(self) -> dict[str, str]:
        trigger = " ".join(self.trigger.split())
        noun = " ".join(self.noun.split()) or ("person" if self.kind == "person" else "")
        if self.kind == "style":
            return {"instance_prompt": f"{trigger} style"} if trigger else {}
        if not (trigger and noun):
            return {"instance_prompt": f"a photo of {trigger}"} if trigger else {}
        return {"instance_prompt": f"a photo of {trigger} {noun}", "class_prompt": f"a photo of {noun}"}

    @property
    def model(self) -> str:
        return os.path.expanduser(self.own_base.strip().strip('"')) if self.base == OWN_BASE else self.base

    def more_flags(self) -> list[str]:
        """Quoted as in a shell, but a backslash is a Windows path's."""
        lexer = shlex.shlex(self.flags.replace("\\\n", " "), posix=True)
        lexer.whitespace_split = True
        lexer.escape = lexer.commenters = ""
        try:
            words = list(lexer)
        except ValueError:
            raise UserError("A quotation mark is not closed. Close it.") from None
        if TOKEN.search(self.flags):
            raise UserError(NO_TOKEN)
        if "output_dir" in map(name_of, split_flags(words)):
            raise UserError("The name above sets --output_dir. Remove it here.")
        return words

    def field_of(self, message: str) -> str:
        """The field that one of the script's messages is about."""
        for name in re.findall(r"--(\w+)", message):
            if re.search(rf"--(no_)?{name}\b", self.flags):
                return "flags"
            if name in FIELD_OF_FLAG:
                return FIELD_OF_FLAG[name]
        if self.model and self.model in message:
            return "base"
        return "config" if self.config and self.config in message else "flags"


@contextmanager
def noting(mistakes: Mistakes, settings: Settings, field: str | None = None) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        lines = str(error).splitlines()
        for line in lines[1:] or lines:  # several mistakes have a heading
            own = field or settings.field_of(line)
            mistakes[own] = f"{mistakes.get(own, '')}\n{line.strip()}".strip()


class Form:
    """The checks are those of the script that will run, so a copy's own flags and families count."""

    def __init__(self, script: Path, bases: Sequence[Base]) -> None:
        self.script = script
        self.program = runpy.run_path(str(script), run_name=script.stem)
        self.bases = {base.model: base for base in bases}
        if not {"parse_args", "FAMILIES"} <= self.program.keys():
            raise UserError(f"--script {script} is no copy of train_dreambooth_lora.py. Give one.")

    def name_for(self, settings: Settings) -> str:
        """The person's, or else the first one that is free."""
        stem = "-".join(re.findall(r"\w+", settings.noun if settings.kind != "style" else "")) or settings.kind
        names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        return settings.name.strip() or next(name for name in names if not os.path.lexists(name))

    def words(self, settings: Settings, has_photos: bool) -> list[str]:
        """The script's flags. Beside a config, an empty field leaves its value to that."""
        name = self.name_for(settings)
        values: dict[str, object] = {"config": settings.config} if settings.config else {"preset": settings.kind}
        values["pretrained_model_name_or_path"] = settings.model
        values["instance_data_dir"] = Path(name, "photos") if has_photos else ""
        values |= settings.prompts | {"output_dir": name}
        words = [word for each, value in values.items() if value for word in flag(each, value)]
        return words + self.bases.get(settings.model, Base("", "")).flags + settings.more_flags()

    def command(self, words: Sequence[str]) -> list[str]:
        return [sys.executable, str(self.script), *words]

    def missing(self, settings: Settings, has_photos: bool) -> Mistakes:
        needs = {
            "photos": (has_photos, "There are no photos yet. Add some under Photos."),
            "trigger": (settings.trigger.strip(), "Give a rare word, such as sks, or the subject's own name."),
            "noun": (settings.kind != "subject" or settings.noun.strip(), "Say what it is in a word, such as dog."),
            "base": (settings.model, "Give a model's Hub id, its folder or its .safetensors file."),
        }
        return {name: remedy for name, (value, remedy) in needs.items() if not (value or settings.config)}

    def mistakes(self, settings: Settings, has_photos: bool, is_final: bool) -> Mistakes:
        """An empty field is a mistake only at the end. Only then is the base looked up, which may ask the Hub."""
        missing = self.missing(settings, has_photos)
        mistakes = dict(missing) if is_final else {}
        name = self.name_for(settings)
        if re.search(r'^[.~]|[\\/:*?"<>|\x00-\x1f]|\.$', name) or len(os.fsencode(name)) > 100:
            mistakes["name"] = 'This cannot name a folder. Keep it short, without / \\ : * ? " < > | or a leading dot.'
        if any(TOKEN.search(text) for text in (settings.trigger, settings.noun, settings.own_base, settings.name)):
            return mistakes | {"flags": NO_TOKEN}
        with noting(mistakes, settings, "flags"):
            words = self.words(settings, has_photos)
            if not (missing or "name" in mistakes):  # the script would only repeat those
                self.check_with_the_script(words, settings, mistakes, is_final)
        return mistakes

    def check_with_the_script(self, words: list[str], settings: Settings, mistakes: Mistakes, is_final: bool) -> None:
        if {"h", "help", "help_all", "version", "dry_run"} & set(map(name_of, split_flags(words))):
            raise UserError("--help, --version and --dry_run start no run. Use them in a terminal.")
        with without_notes(), at_end_of_run, noting(mistakes, settings):
            args = self.program["parse_args"](words)
            if is_final:
                source = ModelSource(ModelOptions.of(args), self.program["FAMILIES"])
                source.family.check_options(args, source)
