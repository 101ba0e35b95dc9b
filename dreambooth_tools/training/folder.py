"""A run's output folder. A run moves or replaces only what a run wrote there, and never one of its inputs."""

import argparse
import itertools
import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import filelock
import safetensors.torch

from dreambooth_tools.adapters.export import ExportOptions
from dreambooth_tools.data.listing import images_in
from dreambooth_tools.sampling.samples import SamplingOptions
from dreambooth_tools.status import LOCK_FILE
from dreambooth_tools.training.state import Checkpoint, Progress
from dreambooth_tools.utils import manifest
from dreambooth_tools.utils.basics import KIB, MIB
from dreambooth_tools.utils.console import format_first_few, say, warn
from dreambooth_tools.utils.errors import UserError, as_user_error, best_effort
from dreambooth_tools.utils.files import (
    PARTIAL,
    has_content,
    read_start,
    remove,
    temporary_name,
    to_yaml,
    with_retries,
)
from dreambooth_tools.utils.flags import COUNT, Conditions, or_auto, path_text, section, without
from dreambooth_tools.utils.manifest import CONFIG_NAMES, read_run_config
from dreambooth_tools.utils.parser import MAX_CONFIG_BYTES

LAST_STEP = "last-step"  # with a number, the folder of the state at a run's end. The rotation leaves it alone

ELSEWHERE = "Move it, or choose another --output_dir."
MAX_STATE_BYTES = 512 * MIB  # state.json grows by some 30 bytes a step

NO_STEPS_TO_KEEP: Conditions = {
    "with nothing to validate": lambda args: args.export_steps == "auto" and not SamplingOptions.of(args).validates
}
output_flag = section("Output", resume="accept", excludes=["full_finetune"])


@dataclass(frozen=True)
class OutputOptions(ExportOptions):
    export_steps: int | Literal["auto"] | None = output_flag(
        or_auto(COUNT),
        None,
        "Keep a LoRA in steps/ every so many steps, or with auto at each validation.",
        idle=NO_STEPS_TO_KEEP,
    )
    export_epochs: int | None = output_flag(COUNT, None, "Keep a LoRA in steps/ every so many epochs.")
    output_named_copy: bool = output_flag(
        bool, False, "Also write the file for ComfyUI under the name of --output_dir.", resume="deliver"
    )
    output_named_steps: bool = output_flag(
        bool, False, "Begin the names in steps/ with that of --output_dir, as in dog-000250.safetensors for ComfyUI."
    )
    hub_public: bool = section("Output", resume="deliver")(
        bool, False, "Upload to a repository that anyone can see.", idle=without("push_to_hub")
    )
    config: list[str] | None = section("Model", resume="unrecorded")(
        list,
        None,
        "A YAML or JSON file of flags, or another trainer's config. A later one overrides it, and so do flags.",
        type=path_text,
        action="append",
        nargs=None,
        metavar="PATH",
    )
    push_to_hub: bool = False
    hub_model_id: str | None = None
    report_to: str = "none"
    logging_dir: str = "logs"
    full_finetune: bool = False
    use_dora: bool = False


def numbered_folders(folder: Path, stem: str) -> dict[int, Path]:
    """The folders called <stem>-<number>, by rising number."""
    found = {}
    for path in folder.glob(f"{stem}-*"):
        match = re.fullmatch(rf"{stem}-(0|[1-9][0-9]*)", path.name)
        if match and path.is_dir():
            found[int(match[1])] = path
    return dict(sorted(found.items()))


def checkpoints_in(folder: Path) -> dict[int, Path]:
    """The folders called checkpoint-<number>, by rising step."""
    return numbered_folders(folder, "checkpoint")


def states_in(folder: Path) -> list[tuple[int, Path]]:
    """All that a run could go on from, with its step. The latest comes last."""
    return sorted([*checkpoints_in(folder).items(), *numbered_folders(folder, LAST_STEP).items()])


def read_state(folder: Path) -> dict[str, Any]:
    return json.loads(read_start(folder / "state.json", MAX_STATE_BYTES))


def step_of(path: Path) -> int:
    """The step in an exported file's header."""
    with as_user_error(f"Cannot read {path}", "Restore it, or remove it."), safetensors.safe_open(path, "pt") as file:
        return json.loads(file.metadata()["training_info"])["step"]


def configs_in(folder: Path) -> list[Path]:
    return [folder / name for name in CONFIG_NAMES if read_run_config(folder / name)]


class RunFolder:
    """Its lock, the names of what it holds, and which of those are this run's.

    `inputs` are the files and folders that the run reads, each with its flag. `checkpoint` is what it resumes.
    """

    def __init__(
        self, options: OutputOptions, inputs: Mapping[Path, str] | None = None, checkpoint: Checkpoint | None = None
    ) -> None:
        self.options = options
        self.path = Path(options.output_dir)
        self.names = options.file_names
        self.inputs = inputs or {}
        self.checkpoint = checkpoint
        # The step up to which the folder's files belong to this run. It is -1 unless the run continues here.
        self.start = checkpoint.progress.step if checkpoint and checkpoint.is_in(options.output_dir) else -1

    @classmethod
    def find(cls, folder: Path) -> Self:
        """That of an earlier run, given the folder itself or one in it, such as best."""
        if not configs_in(folder) and configs_in(folder.resolve().parent):
            folder = folder.resolve().parent
        if not configs_in(folder):
            raise UserError(f"{folder} holds no config.yaml of a run. Give the run's --output_dir.")
        config = read_run_config(max(configs_in(folder), key=os.path.getmtime))
        given = {"output_dir": str(folder), "output_name": str(config["output_name"])}
        return cls(OutputOptions.of(argparse.Namespace(**config), **given))

    @contextmanager
    def locked(self, is_main_process: bool = True) -> Iterator[None]:
        """Keep other runs out. The system lifts the lock however the process ends."""
        folder = self.path
        with ExitStack() as stack:
            if is_main_process:
                with as_user_error(f"Cannot write in --output_dir {folder}", "Choose a folder that you may write in."):
                    folder.mkdir(parents=True, exist_ok=True)
                try:  # a reader of the status may hold the lock for a moment
                    stack.enter_context(filelock.FileLock(folder / LOCK_FILE, timeout=0.5))
                except filelock.Timeout:
                    raise UserError(f"Another run is using --output_dir {folder}. Wait, or choose another.") from None
                except (OSError, NotImplementedError) as error:  # some network file systems have no locks
                    warn(f"Cannot lock {folder} ({error}). Start no second run in it.")
                stack.callback(self.remove_lock)
            yield

    def remove_lock(self) -> None:
        with suppress(OSError):  # Windows deletes no open file, but there the lock removes its own
            (self.path / LOCK_FILE).unlink()

    def write(self, name: str, content: str | bytes) -> None:
        manifest.write(self.path, name, content)

    def writing(self, name: str) -> AbstractContextManager[Path]:
        return manifest.writing(self.path, name)

    # ---- Names

    def input_within(self, path: Path) -> str | None:
        """The flag of an input that is this file, or lies in this folder."""
        path = path.resolve()
        return next((flag for given, flag in self.inputs.items() if given.is_relative_to(path)), None)

    def may_replace(self, path: Path) -> bool:
        return manifest.is_ours(path) and not self.input_within(path)

    def last_state(self, step: int) -> Path:
        return self.path / f"{LAST_STEP}-{step}"

    def own_checkpoints(self) -> list[Path]:
        """The checkpoints that this script wrote, the oldest first."""
        return [path for path in checkpoints_in(self.path).values() if manifest.is_ours(path)]

    def delete_state(self, folder: Path) -> None:
        """Delete a saved state, unless it is somebody else's or holds an input. A kill leaves no half of one."""
        if self.may_replace(folder):
            with best_effort("Deleting an old checkpoint"):  # the next rotation tries again
                remove(with_retries(folder.rename, temporary_name(folder)))

    def sample_files(self) -> list[Path]:
        return [*self.path.glob("samples/step-*.png"), *self.path.glob("samples/step-*-clip.webp")]

    def clip_of(self, step: int) -> str:
        """The name of the clip that a run on a video model ends with."""
        return f"samples/step-{step:06d}-clip.webp"

    def exported_steps(self) -> dict[Path, int]:
        """The files in steps/, each with its step."""
        matches = {
            path: re.fullmatch(r"[^.].*-(\d{6,})\.\w+", path.name) for path in sorted(self.path.glob("steps/*"))
        }
        return {path: int(match[1]) for path, match in matches.items() if match}

    def stem_in_steps(self, name: str, has_kohya: bool, run_name: str | None = None) -> str:
        """An exported file's name in steps/, before its number. The run's bare name is the file for ComfyUI."""
        stem = Path(name).stem
        if not self.options.output_named_steps:
            return stem
        run_name = run_name or self.path.resolve().name.lstrip(".")
        endings = {self.names.kohya: "", self.names.lora: "_diffusers" if has_kohya else ""}
        return run_name + endings.get(name, f"_{stem}")

    def files_in_steps(self) -> dict[int, dict[str, Path]]:
        """By their steps, and by the names that they would have at the top. The folder may have been renamed."""
        by_step: dict[int, dict[str, Path]] = {}
        for path, step in self.exported_steps().items():
            by_step.setdefault(step, {})[path.stem.rpartition("-")[0]] = path
        found = {}
        for step, paths in by_step.items():
            stems = {name: Path(name).stem for name in self.names}
            is_named = self.options.output_named_steps and self.options.output_name not in paths
            own = [stem for stem, path in paths.items() if is_named and manifest.is_ours(path)]
            if own:
                run_name = min(own, key=len)
                has_kohya = f"{run_name}_diffusers" in paths
                names = [name for name in self.names if has_kohya or name != self.names.kohya]
                stems = {name: self.stem_in_steps(name, has_kohya, run_name) for name in names}
            found[step] = {name: paths[stem] for name, stem in stems.items() if stem in paths}
        return found

    def saved_loras(self) -> dict[int, Path]:
        """The run's LoRAs, by the step in their headers."""
        paths = [files[self.names.lora] for files in self.files_in_steps().values() if self.names.lora in files]
        for folder in (self.path / "best", *(state for _, state in states_in(self.path)), self.path):
            paths.append(folder / self.names.lora)
        found = {step_of(path): path for path in paths if path.is_file()}
        if not found:
            raise UserError(f"{self.path} holds no LoRA yet. Wait for a checkpoint, or train with --export_steps.")
        return dict(sorted(found.items()))

    def best_step(self) -> int:
        """That of the file in best/, or else the latest."""
        best = self.path / "best" / self.names.lora
        return step_of(best) if best.is_file() else max(self.saved_loras())

    def files_of_step(self, step: int) -> dict[str, Path]:
        """A step's exported files, by the names that they would have at the top."""
        saved = self.saved_loras()
        if step not in saved:
            raise UserError(f"Step {step} of {self.path} was not kept. Choose from {' '.join(map(str, saved))}.")
        if saved[step].parent.name == "steps" and saved[step].name != self.names.lora:
            return self.files_in_steps()[step]
        return {name: saved[step].with_name(name) for name in self.names if saved[step].with_name(name).is_file()}

    @property
    def model_card_path(self) -> Path:
        """README.md, unless that is somebody else's."""
        readme = self.path / "README.md"
        return readme if not readme.exists() or manifest.is_ours(readme) else self.path / "model_card.md"

    @property
    def config_path(self) -> Path:
        """config.yaml, unless that is somebody else's or this run's input."""
        paths = [self.path / name for name in CONFIG_NAMES]
        return next((path for path in paths if not path.exists() or self.may_replace(path)), paths[-1])

    @property
    def name_of_copy(self) -> str:
        return f"{self.path.resolve().name}.safetensors"

    @property
    def named_copy(self) -> list[str]:
        """The name of the copy that tells this run's LoRA from others in one folder, if it writes one."""
        return [self.name_of_copy] if self.options.output_named_copy and self.name_of_copy not in self.names else []

    def expected_results(self, has_best: bool) -> list[str]:
        """The results that the options alone foretell. The trial export tells the rest."""
        if self.options.full_finetune:
            return ["model_index.json"]
        files = [*self.options.main_names.values(), self.names.config]
        if self.options.output_kohya_format:
            files.append(self.names.kohya)
        return [*files, *self.named_copy, *(f"best/{name}" for name in files if has_best)]

    # ---- Taking it over

    def check(self, results: Sequence[str], last_step: int, has_samples: bool) -> None:
        """Refuse a folder in which the run would have to move or replace an input, or a file that no run wrote."""
        folder = self.path
        paths = [folder / name for name in (*results, "metrics.jsonl", "progress.png")]
        paths += [self.model_card_path, self.config_path]
        for step, path in states_in(folder):
            if step > self.start and (step <= last_step or manifest.is_ours(path)):
                paths.append(path)
        if self.options.export_steps or self.options.export_epochs:
            stems = {self.stem_in_steps(name, has_kohya=True) for name in self.names}
            for path, step in self.exported_steps().items():
                if step > self.start and path.stem.rpartition("-")[0] in stems and path.suffix == ".safetensors":
                    paths.append(path)
        subfolders = []
        if has_samples:
            paths += self.sample_files()
            subfolders.append(folder / "samples")
        if any(name.startswith("best/") for name in results):
            paths += images_in(folder.glob("best/*"))  # then it is somebody's choice of photos. Other files may stay
            subfolders.append(folder / "best")

        for subfolder in subfolders:
            flag = self.input_within(subfolder)
            if flag:
                raise UserError(f"The run would write into {subfolder}, which --{flag} reads. {ELSEWHERE}")
        for path in filter(os.path.lexists, paths):
            flag = self.input_within(path)
            if flag:
                raise UserError(f"The run would replace {path}, which --{flag} reads. {ELSEWHERE}")
            if not manifest.is_ours(path):
                raise UserError(f"The run would replace {path}, which this script did not write. {ELSEWHERE}")

    def remove_unfinished_files(self) -> None:
        """Delete what a killed run was writing."""
        for path in [*self.path.glob(f"{PARTIAL}*"), *self.path.glob(f"*/{PARTIAL}*")]:
            if re.fullmatch("[0-9a-f]{8}|pipeline", path.name.removeprefix(PARTIAL)):
                remove(path)

    def files_of_runs(self, results: Sequence[str]) -> list[Path]:
        """What earlier runs wrote, apart from saved states. Without a manifest, it is recognised."""
        folder = self.path
        if (folder / manifest.NAME).exists():
            candidates = set(folder.iterdir())
        else:
            reports = ["metrics.jsonl", "progress.png", "README.md", "model_card.md", *CONFIG_NAMES]
            candidates = {folder / name for name in (*results, *self.names, *reports)}
            candidates.update(folder.glob("*.safetensors"))
        for subfolder in manifest.SUBFOLDERS:
            candidates.update(folder.glob(f"{subfolder}/*"))
        candidates.difference_update(path for _, path in states_in(folder))
        return sorted(path for path in candidates if path.exists() and manifest.is_ours(path))

    def has_later_metrics(self, progress: Progress) -> bool:
        """Whether metrics.jsonl holds lines that the run, at the step that it starts from, does not."""
        path = self.path / "metrics.jsonl"
        own = progress.metrics_text().encode()
        lines = read_start(path, 2 * len(own) + KIB).splitlines() if path.exists() else []  # whatever its line ends
        return not own.startswith(b"\n".join(lines))

    def has_edited_config(self) -> bool:
        if not (self.checkpoint and self.config_path.exists()):
            return False
        original = self.checkpoint.folder / "config.yaml"
        return not (original.exists() and has_content(self.config_path, read_start(original, MAX_CONFIG_BYTES)))

    def files_in_the_way(self, results: Sequence[str], progress: Progress) -> list[Path]:
        """The files of earlier runs that this run would overwrite, or mistake for its own."""
        folder = self.path
        is_continued = self.start >= 0
        records = progress.validations if is_continued else []
        own_samples = {folder / sample["file"] for record in records for sample in record["samples"]}

        paths = [path for step, path in states_in(folder) if step > self.start]
        paths += [path for path in self.sample_files() if path not in own_samples]
        paths += [path for path, step in self.exported_steps().items() if step > self.start]
        paths += [folder / name for name in sorted({*results, *self.names, self.name_of_copy})]
        paths = [path for path in paths if path.exists()]

        in_best = [path for path in folder.glob("best/*") if manifest.is_ours(path)]
        if paths or not is_continued or self.has_later_metrics(progress) or (in_best and not progress.best):
            paths += [folder / "metrics.jsonl", folder / "progress.png", *in_best]
            paths += [self.model_card_path, *(folder / name for name in CONFIG_NAMES)]
        elif self.has_edited_config():
            paths.append(self.config_path)
        return [path for path in paths if path.exists() and self.may_replace(path)]

    def set_earlier_files_aside(self, results: Sequence[str], progress: Progress) -> None:
        """Move those files into earlier-run-<number>, and bring the manifests of both folders up to date."""
        folder = self.path
        listed = self.files_of_runs(results)
        manifest.replace_all(folder, listed)
        paths = self.files_in_the_way(results, progress)
        if not paths:
            return
        names = (folder / f"earlier-run-{index}" for index in itertools.count(1))
        target = next(name for name in names if not name.exists())
        for path in paths:
            destination = target / path.relative_to(folder)
            destination.parent.mkdir(parents=True, exist_ok=True)
            with_retries(path.rename, destination)
        with suppress(OSError):
            (folder / "best").rmdir()  # if it is empty

        last_step = self.last_state(progress.step)
        has_earlier_best = progress.best and progress.best["step"] != progress.step and not self.options.full_finetune
        if last_step.is_dir() and has_earlier_best:  # a longer run's last step will take its place
            shutil.copytree(last_step, target / last_step.name, ignore=shutil.ignore_patterns("state.*"))
        manifest.replace_all(target, [target / path.relative_to(folder) for path in listed if not path.exists()])
        manifest.replace_all(folder, [path for path in listed if path.exists()])
        say(f"Moved an earlier run's files to {target}: {format_first_few([path.name for path in paths])}.")

    def write_config(self, config: dict[str, Any]) -> None:
        """Record the options, unless the run was started from the very file that would hold them."""
        text = to_yaml(config)
        path = self.config_path
        if path.name != "config.yaml":
            given = map(Path, self.options.config or [])
            if any(has_content(each, text.encode()) and each.parent.samefile(self.path) for each in given):
                return
            say(f"{self.path / 'config.yaml'} stays as it is. This run's options are in {path}.")
        self.write(path.name, text)

    def take_over(self, results: Sequence[str], progress: Progress, config: dict[str, Any], has_ended: bool) -> None:
        """Bring the folder to the state of the step that the run starts from.

        A run that `has_ended` with these very options keeps its results, and may only have to upload them.
        """
        self.remove_unfinished_files()
        is_latest = self.start >= max((step for step, _ in states_in(self.path)), default=0)
        if has_ended and is_latest and all((self.path / name).exists() for name in results):
            manifest.replace_all(self.path, self.files_of_runs(results))
        else:
            self.set_earlier_files_aside(results, progress)
            self.write_config(config)
        self.write("metrics.jsonl", progress.metrics_text())
