"""What a run has left out or assumed. It is said in the opening summary, and again in the model card."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from dreambooth_tools.basics.console import format_first_few, say, warn
from dreambooth_tools.basics.definitions import Args
from dreambooth_tools.basics.earlier_releases import follows_earlier_rules
from dreambooth_tools.basics.errors import UserError


@dataclass(frozen=True)
class Note:
    """`details` may hold the user's paths and captions, so a model card that is uploaded has the text alone."""

    text: str
    details: str = ""

    def __str__(self) -> str:
        return f"{self.text}: {self.details}" if self.details else self.text


notes: dict[Note, bool] = {}  # those of this run, each with whether it has been said


def note(text: str, details: Sequence[object] = ()) -> None:
    notes.setdefault(Note(text, format_first_few(details)), False)


def keep_as_said(said: Iterable[Note]) -> None:
    notes.update(dict.fromkeys(said, True))


def warn_of_no_effect(text: str) -> None:
    """Say at once that a flag does nothing, and keep that for the model card."""
    warn(f"{text}.")
    keep_as_said([Note(f"ignored: {text}")])


def say_notes() -> None:
    """Print those that are new."""
    for each, is_said in notes.items():
        if not is_said:
            say(f"  {each}")
            notes[each] = True


def counted(items: Sequence[object], noun: str) -> str:
    """Such as "1 picture" or "2 pictures"."""
    return f"{len(items)} {noun}" if len(items) == 1 else f"{len(items)} {noun}s"


def refuse(args: Args, message: str) -> None:
    """Stop a run, unless release 0.1 began it, and so has let this pass."""
    if not follows_earlier_rules(args):
        raise UserError(message)
    note("chosen: to go on as the run began, although a new one would be refused", [message])
