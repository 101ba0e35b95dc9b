"""Keeping a run's status up to date, from a thread that only watches. The loop does nothing for it."""

import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from dreambooth_tools.status import STOP_FILE, Status
from dreambooth_tools.training.state import Progress
from dreambooth_tools.training.stopping import earliest_end
from dreambooth_tools.training.validation import Validation, scores_in_words, verdict
from dreambooth_tools.utils.console import open_bars
from dreambooth_tools.utils.errors import best_effort, one_line
from dreambooth_tools.utils.process import before_sudden_exit, line_for

TICK = 0.25  # seconds between two looks at the run
TICKS_PER_WRITE = 4
LOADING = "Downloading and loading the base model"
PHASES = {  # by the first word of a progress bar's label. Any other label is shown as it is
    "Steps": "Training",
    "Samples": "Drawing samples",
    "Fitting": "Fitting the run into the GPU",
    "Class": "Drawing class images",
}


class Watcher:
    """Tells the time that steps take from the time that validations take, by what the run is at when it looks."""

    def __init__(self, folder: Path, progress: Progress, validation: Validation) -> None:
        self.folder = folder
        self.progress = progress
        self.validation = validation
        self.plan = validation.plan
        self.first_step = progress.step
        self.first_validations = len(progress.validations)
        self.seconds = {"steps": 0.0, "validations": 0.0}
        self.status = Status(program=Path(sys.argv[0]).stem)
        self.done = threading.Event()

    def seconds_until(self, last_step: int) -> int | None:
        """The first step is left out of the mean, since it chooses kernels and may compile."""
        step = self.progress.step
        if step < self.first_step + 2 or not self.seconds["steps"]:
            return None
        for_a_step = self.seconds["steps"] / (step - self.first_step - 1)
        validations = len(self.progress.validations) - self.first_validations
        for_a_validation = self.seconds["validations"] / max(1, validations)
        due = sum(map(self.validation.is_due, range(step + 1, last_step))) + self.validation.is_due(self.plan.steps)
        return round((last_step - step) * for_a_step + due * for_a_validation)

    @best_effort("Keeping the status")
    def look(self, elapsed: float = 0.0) -> None:
        status = self.status
        progress = self.progress
        bars = open_bars()
        phases = [PHASES.get(bar.desc.partition(" ")[0], bar.desc) for bar in bars]
        phase = phases[-1] if phases else ""
        status.is_training |= "Training" in phases or progress.step > self.first_step
        is_validated = progress.validations and progress.validations[-1]["step"] == progress.step
        if status.is_training and self.validation.is_due(progress.step) and not is_validated:
            self.seconds["validations"] += elapsed
            phase = phase if phase not in ("", "Training") else "Scoring"
        elif progress.step > self.first_step:
            self.seconds["steps"] += elapsed
        if bars and bars[-1].total and phase not in ("Training", "Scoring"):
            phase += f", {bars[-1].n} of {bars[-1].total}"
        status.phase = phase or ("Writing the result" if status.is_training else LOADING)
        status.step = progress.step
        status.steps = self.plan.steps

    @best_effort("Keeping the status")
    def write(self) -> None:
        status = self.status
        progress = self.progress
        is_running = status.state == "running"
        next_check = (progress.step // self.validation.interval + 1) * self.validation.interval
        earliest = max(earliest_end(self.validation), next_check) if self.plan.may_end_early else self.plan.steps
        status.seconds_left = self.seconds_until(self.plan.steps) if is_running else None
        status.fewest_seconds_left = (
            self.seconds_until(earliest) if is_running and earliest < self.plan.steps else None
        )
        yardstick = self.validation.scorer.yardstick if self.validation.scorer else None
        scored = [record for record in progress.validations if record["scores"] and "learnt" in record]
        status.scores_in_words = {str(each["step"]): scores_in_words(each, progress, yardstick) for each in scored}
        status.verdict = verdict(progress).replace("subject_score", "likeness").replace("val_loss", "held-out loss")
        status.write(self.folder)

    def watch(self) -> None:
        ticks = 0
        looked_at = time.monotonic()
        while not self.done.wait(TICK):
            ticks += 1
            self.look(time.monotonic() - looked_at)
            looked_at = time.monotonic()
            if ticks % TICKS_PER_WRITE == 0:
                self.write()
                with suppress(OSError):
                    (self.folder / STOP_FILE).unlink()
                    signal.raise_signal(signal.SIGINT)


@contextmanager
def live_status(folder: Path, progress: Progress, validation: Validation) -> Iterator[None]:
    """For as long as a run holds its folder. The last status says how the run has ended."""
    watcher = Watcher(folder, progress, validation)
    thread = threading.Thread(target=watcher.watch, daemon=True)

    def end(state: Any = "stopped", error: str = "") -> None:
        watcher.done.set()
        thread.join()
        watcher.look()
        watcher.status.state = state
        watcher.status.phase = ""
        watcher.status.error = error
        watcher.write()

    with suppress(OSError):
        (folder / STOP_FILE).unlink()  # it was meant for an earlier run
    watcher.look()
    watcher.write()
    thread.start()
    before_sudden_exit.append(end)
    try:
        yield
        end("finished")
    except Exception as error:
        line = line_for(error, "Try --gpu_memory_gb auto.", "Close other programs, or lower --cache_budget_gb.")
        end("failed", line or f"{type(error).__name__}: {one_line(error)}")
        raise
    except BaseException:
        end()
        raise
    finally:
        before_sudden_exit.remove(end)
