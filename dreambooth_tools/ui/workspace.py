"""The working folder, and all that the page can do in it. Each action is a command that a person could have typed."""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from dreambooth_tools.cli.finished import working_folder
from dreambooth_tools.reports.reporting import finish_stopped_run
from dreambooth_tools.status import STOP_FILE
from dreambooth_tools.ui.album import Album
from dreambooth_tools.ui.form import NO_TOKEN, TOKEN, Form, Mistakes, Settings, flag
from dreambooth_tools.ui.jobs import Job, Queue, as_lines, error_in, key_of
from dreambooth_tools.ui.runs import RunView, find_runs
from dreambooth_tools.utils.errors import UserError
from dreambooth_tools.utils.files import read_text, write_file
from dreambooth_tools.utils.parser import MAX_CONFIG_BYTES

HOME = "dreambooth-ui"  # within the working folder
GENERATED = "generated"  # within a run's folder, as is the next
COMPARISON = "comparison.png"


def tool(name: str, *words: object) -> list[str]:
    return [sys.executable, "-m", f"dreambooth_tools.{name}", *map(str, words)]


class Workspace:
    def __init__(self, root: Path, form: Form) -> None:
        self.root = root
        self.home = root / HOME
        self.form = form
        self.album = Album(self.home / "next-run")
        self.settings_file = self.album.home / "settings.json"
        self.queue = Queue(self.home / "queue", root)
        self.cpu_queue = Queue(self.home / "cpu-queue")  # so that photos can be checked while a run has the GPU

    def runs(self) -> dict[str, RunView]:
        return find_runs(self.root, self.queue)

    def run(self, name: str) -> RunView:
        """The name comes from the browser, and so counts only if it is that of a listed run."""
        run = self.runs().get(name)
        if not run:
            raise UserError(f"There is no run called {name} in {self.root}. Choose one under All runs.")
        return run

    def submit(self, kind: str, title: str, target: Path, command: list[str]) -> None:
        self.queue.add(Job(kind, title, str(target), command, str(self.root)))

    # ---- Before a run

    def stored_settings(self) -> Settings | None:
        with suppress(OSError, ValueError, TypeError):
            return Settings(**json.loads(self.settings_file.read_bytes()))
        return None

    def store(self, settings: Settings) -> None:
        values = {name: TOKEN.sub("", value) for name, value in asdict(settings).items()}
        write_file(self.settings_file, json.dumps(values))

    def keep_config(self, upload: Path) -> str:
        """A copy without any token, and never in the place of one that a waiting run is yet to read."""
        text = TOKEN.sub("", read_text(upload, MAX_CONFIG_BYTES))
        upload.unlink()
        number = len(list(self.home.glob("configs/*"))) + 1
        path = self.home / "configs" / str(number) / upload.name
        write_file(path, text)
        return str(path.relative_to(self.root))

    def check_photos(self, settings: Settings) -> None:
        album = self.album
        self.cpu_queue.cancel(key_of("check", album.folder))
        album.findings_file.unlink(missing_ok=True)
        base = self.form.bases.get(settings.model)
        words = [*flag("preset", settings.kind), *flag("resolution", base.smallest_side if base else 512)]
        words += [*flag("output", album.home / "check.png"), *flag("findings", album.findings_file)]
        command = tool("check", "--instance_data_dir", album.folder, *words)
        if album.names():
            self.cpu_queue.add(Job("check", "checking the photos", str(album.folder), command, str(self.root)))

    def write_captions(self, settings: Settings, model: str) -> None:
        """The captions hold [trigger] in the trigger's place, so they serve whichever is chosen later."""
        words = [*flag("instance_data_dir", self.album.folder), *flag("preset", settings.kind)]
        words += flag("instance_prompt", settings.prompts.get("instance_prompt", "a photo of sks"))
        words += flag("model", model.strip()) if model.strip() else []
        self.submit("caption", "writing captions", self.album.folder, tool("caption", *words))

    def clear_photos(self) -> None:
        self.cpu_queue.cancel(key_of("check", self.album.folder))
        self.queue.cancel(key_of("caption", self.album.folder))
        self.album.clear()

    def mistakes(self, settings: Settings, is_final: bool = False) -> Mistakes:
        mistakes = self.form.mistakes(settings, bool(self.album.used()), is_final)
        name = self.form.name_for(settings)
        run = self.runs().get(name)
        has_never_begun = run and run.job and not (run.is_active or run.config_file)
        if "name" not in mistakes and os.path.lexists(self.root / name) and not has_never_begun:
            mistakes["name"] = f"The working folder has a {name} already. Give another name."
        captioning = self.queue.find("caption", self.album.folder)
        if is_final and captioning and captioning.is_pending:
            mistakes["photos"] = "The captions are still being written. Wait for those, or cancel them at the top."
        return mistakes

    def start(self, settings: Settings) -> str:
        """Queue a run whose settings have no mistakes, with its own copy of the photos. Returns its name."""
        name = self.form.name_for(settings)
        folder = self.root / name
        command = self.form.command(self.form.words(settings, bool(self.album.used())))
        if (folder / "photos").exists():  # of a try that failed before it began
            shutil.rmtree(folder / "photos")
        folder.mkdir(exist_ok=True)
        self.album.copy_to(folder / "photos")
        own = asdict(settings) | {"name": name}
        self.queue.add(Job("train", f"training {name}", str(folder), command, str(self.root), own))
        return name

    # ---- A run

    def stop(self, run: RunView) -> None:
        """A run that trains is asked to save first. One that does not has nothing to lose."""
        if run.state == "running":
            (run.folder / STOP_FILE).touch()
        if run.job and not (run.state == "running" and run.status.is_training):
            self.queue.cancel(run.job.key)

    def go_on(self, run: RunView, last_step: int | None = None) -> None:
        """From the run's latest checkpoint, to its own end or to a later one."""
        program = run.status.program.replace("-", "_")
        if program and program != self.form.script.stem.replace("-", "_"):
            problem = f"{run.name} was trained by {run.status.program}, which may have a recipe of its own"
            raise UserError(f"{problem}. Continue it with that program, or start the page with its --script.")
        if last_step is not None and last_step <= run.status.step:
            raise UserError(f"The run has had {run.status.step} steps. Give a higher number.")
        if run.is_active:
            return
        if run.job and last_step is None and (run.is_job_newer or not run.config_file):  # it never began
            self.queue.add(replace(run.job, queued_at=time.time(), exit_code=None))
            return
        start = working_folder(run.folder, run.config.get("output_dir", "")) or self.root
        start = start if start.is_dir() else self.root
        output = run.folder.relative_to(start) if run.folder.is_relative_to(start) else run.folder
        words = [*flag("config", run.config_file), *flag("output_dir", output), "--resume_from_checkpoint", "latest"]
        words += [f"--max_train_steps={last_step}", "--no_early_stopping"] if last_step else []
        settings = run.job.settings if run.job else {}
        self.queue.add(
            Job("train", f"training {run.name}", str(run.folder), self.form.command(words), str(start), settings)
        )

    def finish(self, run: RunView) -> None:
        finish_stopped_run(run.output)

    # ---- Its result

    def generate(self, run: RunView, step: int, prompt: str, strength: float) -> None:
        if not prompt.strip() or TOKEN.search(prompt):
            raise UserError(NO_TOKEN if prompt.strip() else "Write what the picture should show.")
        words = ["--step", step, "--count", 2, f"--strength={strength}", "--output_dir", run.folder / GENERATED]
        text = f" {prompt}" if prompt.startswith("-") else prompt  # or it would be read as a flag
        self.submit("generate", f"drawing with {run.name}", run.folder, tool("generate", run.folder, text, *words))

    def compare(self, run: RunView, others: list[str]) -> None:
        folders = [os.path.join(".", self.run(name).name) for name in (run.name, *others)]
        command = tool("compare", *folders, "--output", run.folder / COMPARISON)
        self.submit("compare", f"comparing {run.name}", run.folder, command)

    def publish(self, run: RunView, step: int, repository: str, is_public: bool, token: str) -> str:
        """The token is given to this one process in its environment, and so is in no file and no command."""
        words = ["--step", step, *(flag("hub_model_id", repository.strip()) if repository.strip() else [])]
        words += ["--hub_public"] if is_public else []
        environment = os.environ | ({"HF_TOKEN": token.strip()} if token.strip() else {})
        if TOKEN.search(repository):
            raise UserError("That is a token. Give the repository's name there, and the token in its own field.")
        command = tool("publish", run.folder, *words)
        result = subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        lines = as_lines(result.stdout.replace(token.strip().encode(), b"...") if token.strip() else result.stdout)
        if result.returncode:
            raise UserError(error_in(lines))
        return lines[-1]
