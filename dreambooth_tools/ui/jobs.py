"""A queue of commands on disk, and the process that works through it. Neither needs the page's server.

A job is one JSON file, which moves from the folder waiting to running and on to ended. A move either happens or does
not, so two tabs and the worker cannot disagree. The worker imports no torch, since it waits beside every run.
"""

import hashlib
import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

import filelock

from dreambooth_tools.status import LOCK_FILE, is_held

State = Literal["waiting", "running", "ended"]
STATES: tuple[State, ...] = ("waiting", "running", "ended")
LOG_PART = 20_000  # bytes
WITHOUT_A_CONSOLE = getattr(subprocess, "CREATE_NO_WINDOW", 0)  # on Windows, or closing that would end the worker


def key_of(kind: str, target: Path) -> str:
    """There is one job of each kind for a folder, so a second click adds none."""
    return f"{kind}-{hashlib.sha256(os.fsencode(target)).hexdigest()[:16]}"


def run_folders(root: Path, file: str) -> list[Path]:
    """The folders, at most two levels below the working folder, that hold a file of this name."""
    return [path.parent for pattern in (f"*/{file}", f"*/*/{file}") for path in root.glob(pattern)]


def as_lines(output: bytes) -> list[str]:
    """What a terminal would show: a progress bar only as it was drawn last."""
    text = re.sub(r"\x1b\[[0-9;]*[A-Za-z]", "", output.decode(errors="replace"))
    lines = [line.rstrip().rpartition("\r")[2].rstrip() for line in text.split("\n")]
    return [line for line in lines if line]


def error_in(lines: list[str]) -> str:
    """The message that a command has ended with. After a fault in code, that is the traceback's last line."""
    starts = [index for index, line in enumerate(lines) if line.startswith("Error: ")]
    return "\n".join(lines[starts[-1] :] if starts else lines[-1:]).removeprefix("Error: ")


def warnings_in(lines: list[str]) -> list[str]:
    return [line.removeprefix("Warning: ") for line in lines if line.startswith(("Warning: ", "A run would stop"))]


def progress_in(lines: list[str]) -> str:
    """What the progress bar in the last line says, such as "Captions: 3 of 5"."""
    bar = re.match(r"(.*?):? +\d+%\|.*\| *(\S+)/(\S+)", lines[-1]) if lines else None
    return f"{bar[1]}: {bar[2]} of {bar[3]}" if bar else ""


@dataclass
class Job:
    kind: str
    title: str
    target: str  # the folder that it is about
    command: list[str]
    cwd: str
    settings: dict[str, object] = field(default_factory=dict)  # of the form that started it
    queued_at: float = field(default_factory=time.time)
    exit_code: int | None = None  # None once it has ended, if it was cancelled or its worker was killed
    state: State = "waiting"

    @property
    def key(self) -> str:
        return key_of(self.kind, Path(self.target))

    @property
    def is_pending(self) -> bool:
        return self.state != "ended"


class Queue:
    """Its jobs run one at a time. With `root`, they may use the GPU, and wait for any run in that working folder."""

    def __init__(self, folder: Path, root: Path | None = None) -> None:
        self.folder = folder
        self.root = root
        self.lock = folder / "worker.lock"
        self.worker: subprocess.Popen[bytes] | None = None
        for state in STATES:
            (folder / state).mkdir(parents=True, exist_ok=True)

    def path(self, key: str, state: State) -> Path:
        return self.folder / state / f"{key}.json"

    def read(self, key: str, state: State) -> Job | None:
        with suppress(OSError, ValueError):
            return Job(**json.loads(self.path(key, state).read_bytes()) | {"state": state})
        return None

    def write(self, job: Job, state: State) -> None:
        temporary = self.folder / f"{job.key}.{state}"
        temporary.write_text(json.dumps(asdict(job)))
        temporary.replace(self.path(job.key, state))

    def move(self, key: str, source: State, target: State) -> bool:
        with suppress(FileNotFoundError):
            self.path(key, source).replace(self.path(key, target))
            return True
        return False

    def find(self, kind: str, target: Path) -> Job | None:
        """The latest of its kind for a folder."""
        return next(filter(None, (self.read(key_of(kind, target), state) for state in STATES)), None)

    def jobs(self, state: State) -> list[Job]:
        found = (self.read(path.stem, state) for path in (self.folder / state).iterdir())
        return sorted(filter(None, found), key=lambda job: job.queued_at)

    def log(self, job: Job) -> list[str]:
        """The start and the end of what a job has printed. Between them is mostly its progress bar."""
        with suppress(FileNotFoundError), (self.folder / f"{job.key}.log").open("rb") as file:
            start = file.read(LOG_PART)
            file.seek(max(len(start), file.seek(0, os.SEEK_END) - LOG_PART))
            return as_lines(start + file.read())
        return []

    def add(self, job: Job) -> None:
        earlier = self.find(job.kind, Path(job.target))
        if not (earlier and earlier.is_pending):
            self.write(job, "waiting")
        self.wake()

    def cancel(self, key: str) -> None:
        """The worker ends a job whose file is taken from it."""
        self.move(key, "waiting", "ended")
        self.move(key, "running", "ended")

    def wake(self) -> None:
        """Start a worker if there is work and none is at it, as after a restart of the machine."""
        is_alive = self.worker is not None and self.worker.poll() is None
        if is_alive or is_held(self.lock) or not (self.jobs("waiting") or self.jobs("running")):
            return
        command = [sys.executable, "-m", __name__, str(self.folder), *([str(self.root)] if self.root else [])]
        with (self.folder / "worker.log").open("wb") as log:
            self.worker = subprocess.Popen(
                command,
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                creationflags=WITHOUT_A_CONSOLE,
            )

    # ---- The worker

    def is_gpu_taken(self) -> bool:
        return self.root is not None and any(is_held(run / LOCK_FILE) for run in run_folders(self.root, LOCK_FILE))

    def run(self, job: Job) -> None:
        environment = os.environ | {"PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8"}
        if not self.root:
            environment["CUDA_VISIBLE_DEVICES"] = ""
        with (self.folder / f"{job.key}.log").open("wb") as log:
            try:
                process = subprocess.Popen(job.command, cwd=job.cwd, env=environment, stdout=log, stderr=log)
            except (OSError, ValueError) as error:
                log.write(f"Error: Cannot start {job.title} ({error}). Restore that path, and try again.".encode())
                job.exit_code = 1
            else:
                while process.poll() is None and self.path(job.key, "running").exists():
                    time.sleep(0.1)
                job.exit_code = process.poll()
                process.terminate()
                process.wait()
        self.write(job, "ended")
        self.path(job.key, "running").unlink(missing_ok=True)

    def work(self) -> None:
        with filelock.FileLock(self.lock, timeout=1):
            for orphan in self.jobs("running"):
                self.cancel(orphan.key)
            while waiting := self.jobs("waiting"):
                if self.is_gpu_taken():
                    time.sleep(1)
                elif self.move(waiting[0].key, "waiting", "running"):
                    self.run(waiting[0])


def main() -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's & ignores it, and the jobs would inherit that
    queue = Queue(*map(Path, sys.argv[1:]))
    if not queue.root and hasattr(os, "nice"):  # its jobs must not hold up the page or a run
        os.nice(10)
    with suppress(filelock.Timeout):  # another worker is at it
        while queue.jobs("waiting") or queue.jobs("running"):  # one may come just as the lock is given up
            queue.work()


if __name__ == "__main__":
    main()
