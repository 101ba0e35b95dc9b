"""Messages and progress bars, and the notes on what a run has left out or assumed."""

import io
import os
import sys
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tqdm import tqdm

bar_streams = ["stderr"]  # the last one counts. The side commands keep stdout for their results
bars: list[weakref.ref[tqdm]] = []  # in the order of their opening
temporary_folders: list[str] = []  # of unpacked ZIPs, which the user knows nothing of


def is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(message: str) -> None:
    """Print once, however many processes there are, without tearing a progress bar."""
    if is_first_process():
        tqdm.write(message)
        sys.stdout.flush()


def warn(message: str) -> None:
    """Report a problem that the run can continue with."""
    say(f"Warning: {message}")


@contextmanager
def bars_on_stdout() -> Iterator[None]:
    """For the trainer. Its launcher pipes stderr, so a bar there has no width, and is torn by the lines above it."""
    bar_streams.append("stdout")
    try:
        yield
    finally:
        bar_streams.pop()


def progress_bar(label: str, items: Iterable[Any] | None = None, **options: Any) -> tqdm:
    """A bar that only the main process shows."""
    stream = getattr(sys, bar_streams[-1])
    width = {"dynamic_ncols": True} if stream.isatty() else {"ncols": 100}
    bar = tqdm(items, desc=label, file=stream, disable=not is_first_process(), **width | options)
    bars.append(weakref.ref(bar, bars.remove))
    return bar


def open_bars() -> list[tqdm]:
    """What the process is at, the innermost work last. tqdm disables a bar when it closes it."""
    alive = [reference() for reference in bars.copy()]
    return [bar for bar in alive if bar is not None and not bar.disable]


def format_first_few(items: Sequence[object]) -> str:
    """The first three items of a list and the number of the others, for a message."""
    shown = ", ".join(str(item) for item in items[:3])
    if len(items) > 3:
        return f"{shown} and {len(items) - 3} more"
    return shown


class TolerantStream:
    """Wraps stdout or stderr, so that a closed pipe or terminal does not end a run."""

    def __init__(self, stream: Any, other: Any) -> None:
        self.stream = stream
        self.other = other  # the stream that is told if this one fails
        self.works = stream is not None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def isatty(self) -> bool:
        return self.works and self.stream.isatty()

    def flush(self) -> None:
        """Each write has flushed."""

    def write(self, text: str) -> int:
        try:
            if self.works:
                self.stream.write(text)
                self.stream.flush()
        except (OSError, ValueError) as error:
            self.works = False
            with suppress(OSError, ValueError), open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self.stream.fileno())  # or Python's last flush would set the exit code
            TolerantStream(self.other, None).write(f"Warning: The console failed ({error}). The run goes on.\n")
        return len(text)


@contextmanager
def tolerant_console() -> Iterator[None]:
    """Keep a console that closes, or whose encoding lacks a letter, from raising."""
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.closed:
        sys.stdout.reconfigure(errors="backslashreplace")  # as Python does for stderr
    stdout: Any = TolerantStream(sys.stdout, sys.stderr)
    stderr: Any = TolerantStream(sys.stderr, sys.stdout)
    with redirect_stdout(stdout), redirect_stderr(stderr):
        yield


def as_shown(item: object) -> str:
    """A path as the user knows it: photos.zip/a.jpg, without the temporary folder."""
    for folder in temporary_folders:
        if str(item).startswith(folder):
            return str(Path(str(item)).relative_to(folder))
    return str(item)


# ---- Notes, which are said in the opening summary and again in the model card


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
