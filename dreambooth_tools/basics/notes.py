"""What a run has left out or assumed. It is said in the opening summary, and again in the model card."""

from collections.abc import Sequence
from dataclasses import dataclass

from dreambooth_tools.basics.console import format_first_few, say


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


def say_notes() -> None:
    """Print those that are new."""
    for each, is_said in notes.items():
        if not is_said:
            say(f"  {each}")
            notes[each] = True


def counted(items: Sequence[object], noun: str) -> str:
    """Such as "1 picture" or "2 pictures"."""
    return f"{len(items)} {noun}" if len(items) == 1 else f"{len(items)} {noun}s"
