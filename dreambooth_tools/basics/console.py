"""Messages and progress bars."""

import io
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any

from tqdm import tqdm

bar_streams = ["stderr"]  # the last one counts. The side commands keep stdout for their results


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
    return tqdm(items, desc=label, file=stream, disable=not is_first_process(), **width | options)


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
