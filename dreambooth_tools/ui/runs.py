"""A run as the page sees it: its folder, and the page's latest job for it, if the page has started one."""

import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from dreambooth_tools.sampling.clips import text_of_clip
from dreambooth_tools.status import LOCK_FILE, STATUS_FILE, Status, is_held
from dreambooth_tools.training.folder import RunFolder, states_in
from dreambooth_tools.ui.jobs import Job, Queue, error_in, progress_in, run_folders
from dreambooth_tools.utils.errors import UserError
from dreambooth_tools.utils.files import read_png_text
from dreambooth_tools.utils.manifest import CONFIG_NAMES, read_run_config

KILLED = (
    "The system ended the run, most often because main memory ran out. Close other programs, or take a smaller model."
)


def modified(path: Path) -> float:
    with suppress(OSError):
        return path.stat().st_mtime
    return 0.0


@lru_cache(maxsize=4096)
def config_at(path: Path, *version: float) -> dict[str, Any]:
    return read_run_config(path)


@lru_cache(maxsize=16)
def output_at(folder: Path, *version: float) -> RunFolder:
    return RunFolder.find(folder)


def newest_config(folder: Path) -> Path | None:
    """A run's own, and not one that a person has written."""
    paths = sorted((folder / name for name in CONFIG_NAMES), key=modified, reverse=True)
    return next((path for path in paths if path.exists() and config_at(path, modified(path))), None)


@dataclass
class RunView:
    name: str  # its path within the working folder
    folder: Path
    job: Job | None
    queue: Queue

    @cached_property
    def status(self) -> Status:
        """That of the latest launch. A run of an earlier release has none, so its files have to tell."""
        status = Status.read(self.folder)
        if status:
            return status
        if is_held(self.folder / LOCK_FILE):
            return Status(phase="Training")
        has_ended = any(self.folder.glob("*.safetensors")) or (self.folder / "model_index.json").exists()
        return Status("finished" if has_ended else "stopped", step=self.saved_step)

    @property
    def changed_at(self) -> float:
        files = [self.folder / STATUS_FILE, self.folder / "metrics.jsonl"]
        return max(self.job.queued_at if self.job else 0, *map(modified, files))

    @cached_property
    def is_job_newer(self) -> bool:
        """Whether the page's job has not come far enough to write a status."""
        return self.job is not None and self.job.queued_at > modified(self.folder / STATUS_FILE)

    @cached_property
    def state(self) -> str:
        """waiting, starting, running, finished, stopped or failed."""
        job = self.job
        if self.status.state == "running":
            return "running"
        if job and job.is_pending and self.is_job_newer:
            return "waiting" if job.state == "waiting" else "starting"
        if job and self.is_job_newer and job.exit_code:
            return "failed"
        if self.status.state == "killed":
            return "failed" if job and job.exit_code else "stopped"
        return self.status.state

    @property
    def is_active(self) -> bool:
        return self.state in ("waiting", "starting", "running")

    @cached_property
    def log(self) -> list[str]:
        return self.queue.log(self.job) if self.job and self.state != "waiting" else []

    @property
    def progress(self) -> str:
        """Of a download, which the run's status does not know."""
        return progress_in(self.log)

    @property
    def error(self) -> str:
        if self.state != "failed":
            return ""
        if self.status.error and not self.is_job_newer:
            return self.status.error
        return KILLED if self.job and self.job.exit_code == -9 else error_in(self.log)

    @cached_property
    def config_file(self) -> Path | None:
        return newest_config(self.folder)

    @property
    def config(self) -> dict[str, Any]:
        return config_at(self.config_file, modified(self.config_file)) if self.config_file else {}

    @cached_property
    def output(self) -> RunFolder:
        return output_at(self.folder, modified(self.config_file or self.folder))

    @cached_property
    def saved_step(self) -> int:
        """The step that it can go on from."""
        return max([0, *dict(states_in(self.folder))])

    @cached_property
    def kept_steps(self) -> list[int]:
        with suppress(UserError):  # none yet, or a run is just moving them
            return list(self.output.saved_loras())
        return []

    @cached_property
    def best_step(self) -> int | None:
        """The step that the scores have chosen, if any have."""
        with suppress(UserError):
            if self.kept_steps and (self.folder / "best" / self.output.names.lora).is_file():
                return self.output.best_step()
        return None

    def samples(self) -> dict[int, list[tuple[Path, str]]]:
        """Each with its prompt, the latest step first."""
        found: dict[int, list[tuple[Path, str]]] = {}
        for path in sorted(self.folder.glob("samples/step-*")):
            if match := re.fullmatch(r"step-(\d+)-.*\.(png|webp)", path.name):
                found.setdefault(int(match[1]), []).append((path, prompt_of(path)))
        return dict(sorted(found.items(), reverse=True))

    def metrics(self) -> list[dict[str, Any]]:
        lines = []
        with suppress(OSError, ValueError), (self.folder / "metrics.jsonl").open("rb") as file:
            for line in file:  # the last may be half written
                lines.append(json.loads(line))
        return lines


def prompt_of(path: Path) -> str:
    """That of a generated picture or clip."""
    if path.suffix == ".png":
        return read_png_text(path).get("prompt", "")
    with suppress(OSError):
        return re.split(" <lora:|\n", text_of_clip(path))[0]
    return ""


def find_runs(root: Path, queue: Queue) -> dict[str, RunView]:
    """Those of the page and of the command line: the one at work first, and then the latest."""
    jobs = {
        Path(job.target): job
        for state in ("ended", "running", "waiting")
        for job in queue.jobs(state)
        if job.kind == "train" and os.path.isdir(job.target)
    }
    folders = {*jobs, *run_folders(root, STATUS_FILE)}
    for folder in run_folders(root, "metrics.jsonl"):
        is_set_aside = folder.name.startswith("earlier-run-")
        if folder not in folders and not is_set_aside and newest_config(folder):
            folders.add(folder)
    own = [folder for folder in folders if folder.is_relative_to(root)]
    runs = [RunView(folder.relative_to(root).as_posix(), folder, jobs.get(folder), queue) for folder in own]
    runs.sort(key=lambda run: (run.state in ("starting", "running"), run.changed_at), reverse=True)
    return {run.name: run for run in runs}
