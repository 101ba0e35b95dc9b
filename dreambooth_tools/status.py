"""What a run is doing, as it keeps that in its folder for other programs to read. This module needs no torch."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Literal, Self

import filelock

STATUS_FILE = ".status.json"
STOP_FILE = ".stop"  # a run that finds this file in its folder takes it for Ctrl-C
LOCK_FILE = ".train_dreambooth_lora.lock"


def is_held(lock: Path) -> bool:
    """Whether a process holds a lock. On a file system without locks, that cannot be ruled out."""
    if not lock.exists():
        return False
    try:
        with filelock.FileLock(lock, timeout=0):
            return False
    except (OSError, NotImplementedError):  # filelock's Timeout is an OSError
        return True


@dataclass
class Status:
    state: Literal["running", "finished", "stopped", "failed", "killed"] = "running"
    program: str = ""  # the name of the script or the command that trains
    phase: str = ""
    is_training: bool = False  # from then on, a stop has something to save
    step: int = 0
    steps: int = 0  # the last step, unless early stopping ends the run before it
    seconds_left: int | None = None
    fewest_seconds_left: int | None = None  # if early stopping ends the run as soon as it can
    error: str = ""
    verdict: str = ""
    scores_in_words: dict[str, str] = field(default_factory=dict)  # by step

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """A run that says it is running, but holds no lock, was killed before it could say anything else."""
        with suppress(OSError, ValueError, TypeError):
            is_locked = is_held(folder / LOCK_FILE)  # asked first, since a run writes its end and then unlocks
            stored = json.loads((folder / STATUS_FILE).read_bytes())
            status = cls(**{each.name: stored[each.name] for each in fields(cls) if each.name in stored})
            if status.state == "running" and not (is_locked or is_held(folder / LOCK_FILE)):
                status.state = "killed"
            return status
        return None

    def write(self, folder: Path) -> None:
        """In one move. A status that cannot be written is no reason to disturb a run."""
        with suppress(OSError):
            temporary = folder / f"{STATUS_FILE}.new"
            temporary.write_text(json.dumps(asdict(self), indent=2))
            temporary.replace(folder / STATUS_FILE)
