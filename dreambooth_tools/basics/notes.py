"""What a run has left out or assumed. It is said in the opening summary, and again in the model card."""

import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass

from dreambooth_tools.basics.archives import as_shown
from dreambooth_tools.basics.console import format_first_few, say, warn


@dataclass(frozen=True)
class Note:
    """`details` may hold the user's paths and captions, so a model card that is uploaded has the text alone."""

    text: str
    details: str = ""

    def __str__(self) -> str:
        return f"{self.text}: {self.details}" if self.details else self.text


notes: dict[Note, bool] = {}  # those of this run, each with whether it has been said


def note(text: str, details: Sequence[object] = ()) -> None:
    notes.setdefault(Note(text, format_first_few([as_shown(item) for item in details])), False)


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


@contextmanager
def without_notes() -> Iterator[None]:
    """For a look at the photos that is not the last, so that what it finds may no longer hold."""
    earlier = dict(notes)
    try:
        with redirect_stdout(io.StringIO()):  # the warnings
            yield
    finally:
        notes.clear()
        notes.update(earlier)
