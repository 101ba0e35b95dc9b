"""Taking over the output folder. A run moves or replaces only what a run wrote, and never an input."""

import itertools
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from dreambooth_tools.basics import manifest
from dreambooth_tools.basics.console import format_first_few, say, warn
from dreambooth_tools.basics.definitions import KIB, Args
from dreambooth_tools.basics.earlier_releases import CONFIG_NAMES
from dreambooth_tools.basics.errors import UserError, blame
from dreambooth_tools.basics.files import PARTIAL, has_content, read_start, remove, to_yaml, with_retries
from dreambooth_tools.data.listing import images_in
from dreambooth_tools.lora.export import file_names
from dreambooth_tools.optimisation.plan import Plan
from dreambooth_tools.options.config import MAX_CONFIG_BYTES
from dreambooth_tools.options.rules import generates_samples
from dreambooth_tools.options.values import with_values
from dreambooth_tools.run.checkpoints import Checkpoint
from dreambooth_tools.run.exports import export_best
from dreambooth_tools.run.metrics import metrics_text, write_metrics
from dreambooth_tools.run.paths import (
    LOCK_FILE,
    config_path,
    exported_steps,
    input_paths,
    input_within,
    last_state_path,
    model_card_path,
    named_copy,
    result_names,
    states_in,
)
from dreambooth_tools.run.resuming import CONTENT_FLAGS
from dreambooth_tools.run.state import Run

ELSEWHERE = "Move it, or choose another --output_dir."


def unlock(path: Path) -> None:
    with suppress(OSError):  # Windows deletes no open file, but there the lock removes its own
        path.unlink()


@contextmanager
def locked_folder(output_dir: str, accelerator: Any) -> Iterator[None]:
    """Keep other runs out of the output folder. The system lifts the lock however the process ends."""
    folder = Path(output_dir)
    with ExitStack() as stack:
        if accelerator.is_main_process:
            with blame(f"Cannot write in --output_dir {folder}", "Choose a folder that you may write in."):
                folder.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(filelock.FileLock(folder / LOCK_FILE, timeout=0))
            except filelock.Timeout:
                raise UserError(f"Another run is using --output_dir {folder}. Wait, or choose another.") from None
            except (OSError, NotImplementedError) as error:  # some network file systems have no locks
                warn(f"Cannot lock {folder} ({error}). Start no second run in it.")
            stack.callback(unlock, folder / LOCK_FILE)
        yield


def expected_results(args: Args) -> list[str]:
    """The results that the options alone foretell. The trial export tells the rest."""
    if args.full_finetune:
        return ["model_index.json"]
    names = file_names(args)
    expected = [names.lora, names.config, *named_copy(args)]
    if args.output_kohya_format:
        expected.append(names.kohya)
    if args.validation_data_dir or (args.subject_score_model not in (None, "none") and generates_samples(args)):
        expected += [f"best/{name}" for name in expected if name not in named_copy(args)]
    return expected


def step_reached_here(checkpoint: Checkpoint | None, args: Args) -> int:
    """The step up to which the output folder's files belong to this run. It is -1 unless the run continues there."""
    if checkpoint and checkpoint.is_in(args.output_dir):
        return checkpoint.progress.step
    return -1


def check_folder(args: Args, results: Sequence[str], checkpoint: Checkpoint | None, plan: Plan) -> None:
    """Refuse a folder in which the run would have to move or replace an input, or a file that no run wrote."""
    folder = Path(args.output_dir)
    inputs = input_paths(args, resumes=checkpoint is not None)
    start = step_reached_here(checkpoint, args)
    paths = [folder / name for name in (*results, "metrics.jsonl", "progress.png")]
    paths += [model_card_path(folder), config_path(args)]
    for step, path in states_in(folder):
        if step > start and (step <= plan.steps or manifest.is_ours(path)):
            paths.append(path)
    if args.export_steps or args.export_epochs:
        for path, step in exported_steps(folder).items():
            unnumbered = path.stem.rpartition("-")[0] + path.suffix
            if step > start and unnumbered in file_names(args):
                paths.append(path)
    subfolders = []
    if generates_samples(args):
        paths += folder.glob("samples/step-*.png")
        subfolders.append(folder / "samples")
    if any(name.startswith("best/") for name in results):
        paths += images_in(folder.glob("best/*"))  # then it is somebody's choice of photos. Any other file may stay
        subfolders.append(folder / "best")
    for subfolder in subfolders:
        flag = input_within(subfolder, inputs)
        if flag:
            raise UserError(f"The run would write into {subfolder}, which --{flag} reads. {ELSEWHERE}")

    for path in filter(os.path.lexists, paths):
        flag = input_within(path, inputs)
        if flag:
            raise UserError(f"The run would replace {path}, which --{flag} reads. {ELSEWHERE}")
        if not manifest.is_ours(path):
            raise UserError(f"The run would replace {path}, which this script did not write. {ELSEWHERE}")


def remove_unfinished_files(folder: Path) -> None:
    """Delete what a killed run was writing."""
    for path in [*folder.glob(f"{PARTIAL}*"), *folder.glob(f"*/{PARTIAL}*")]:
        if re.fullmatch("[0-9a-f]{8}|pipeline", path.name.removeprefix(PARTIAL)):
            remove(path)


def files_of_runs(run: Run) -> list[Path]:
    """What earlier runs wrote in the output folder, apart from saved states. Without a manifest, it is recognised."""
    folder = run.folder
    if (folder / manifest.NAME).exists():
        candidates = set(folder.iterdir())
    else:
        reports = ["metrics.jsonl", "progress.png", "README.md", "model_card.md", *CONFIG_NAMES]
        candidates = {folder / name for name in (*result_names(run), *file_names(run.args), *reports)}
        candidates.update(folder.glob("*.safetensors"))
    for subfolder in manifest.SUBFOLDERS:
        candidates.update(folder.glob(f"{subfolder}/*"))
    candidates.difference_update(path for _, path in states_in(folder))
    return sorted(path for path in candidates if path.exists() and manifest.is_ours(path))


def has_later_metrics(run: Run) -> bool:
    """Whether metrics.jsonl holds lines that the run, at the step that it starts from, does not."""
    path = run.folder / "metrics.jsonl"
    own = metrics_text(run.progress).encode()
    lines = read_start(path, 2 * len(own) + KIB).splitlines() if path.exists() else []  # whatever its line ends
    return not own.startswith(b"\n".join(lines))


def has_edited_config(run: Run, checkpoint: Checkpoint) -> bool:
    config = config_path(run.args)
    original = checkpoint.folder / "config.yaml"
    return config.exists() and not (original.exists() and has_content(config, read_start(original, MAX_CONFIG_BYTES)))


def files_in_the_way(run: Run, checkpoint: Checkpoint | None) -> list[Path]:
    """The files of earlier runs that this run would overwrite, or mistake for its own."""
    folder = run.folder
    start = step_reached_here(checkpoint, run.args)
    is_continued = start >= 0
    copies = named_copy(with_values(run.args, {"output_named_copy": True}))  # an earlier run may have written one
    own_samples = set()
    if is_continued:
        own_samples = {folder / sample["file"] for record in run.progress.validations for sample in record["samples"]}

    paths = [path for step, path in states_in(folder) if step > start]
    paths += [path for path in folder.glob("samples/step-*.png") if path not in own_samples]
    paths += [path for path, step in exported_steps(folder).items() if step > start]
    paths += [folder / name for name in sorted({*result_names(run), *file_names(run.args), *copies})]
    paths = [path for path in paths if path.exists()]

    in_best = [path for path in folder.glob("best/*") if manifest.is_ours(path)]
    if paths or not is_continued or has_later_metrics(run) or (in_best and not run.progress.best):
        paths += [folder / "metrics.jsonl", folder / "progress.png", *in_best]
        paths += [model_card_path(folder), *(folder / name for name in CONFIG_NAMES)]
    elif checkpoint and has_edited_config(run, checkpoint):
        paths.append(config_path(run.args))

    inputs = input_paths(run.args, resumes=checkpoint is not None)
    return [path for path in paths if path.exists() and manifest.is_ours(path) and not input_within(path, inputs)]


def set_earlier_files_aside(run: Run, checkpoint: Checkpoint | None) -> None:
    """Move those files into earlier-run-<number>, and bring the manifests of both folders up to date."""
    folder = run.folder
    listed = files_of_runs(run)
    manifest.replace_all(folder, listed)
    paths = files_in_the_way(run, checkpoint)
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
    last_step = last_state_path(run)
    if last_step.is_dir() and run.best_step not in (None, run.progress.step):  # a longer run's will take its place
        shutil.copytree(last_step, target / last_step.name, ignore=shutil.ignore_patterns("state.*"))
    manifest.replace_all(target, [target / path.relative_to(folder) for path in listed if not path.exists()])
    manifest.replace_all(folder, [path for path in listed if path.exists()])
    say(f"Moved an earlier run's files to {target}: {format_first_few([path.name for path in paths])}.")


def write_config(run: Run) -> None:
    """Record the options, unless the run was started from the very file that would hold them."""
    text = to_yaml(run.config)
    path = config_path(run.args)
    if path.name != "config.yaml":
        given = map(Path, run.args.config or [])
        if any(has_content(each, text.encode()) and each.parent.samefile(run.folder) for each in given):
            return
        say(f"{run.folder / 'config.yaml'} stays as it is. This run's options are in {path}.")
    manifest.write(run.folder, path.name, text)


def holds_its_result(run: Run, checkpoint: Checkpoint | None) -> bool:
    """Whether the run has ended here, and its files are as the options ask. It may still have to be uploaded."""
    if not checkpoint or step_reached_here(checkpoint, run.args) != run.plan.steps:
        return False
    if any(step > run.plan.steps for step, _ in states_in(run.folder)):  # then the files are of a longer run
        return False
    is_as_asked = all(checkpoint.options.get(flag) == getattr(run.args, flag) for flag in CONTENT_FLAGS)
    return is_as_asked and all((run.folder / name).exists() for name in result_names(run))


def take_over_folder(run: Run, checkpoint: Checkpoint | None) -> None:
    """Bring the output folder to the state of the step that the run starts from."""
    run.accelerator.wait_for_everyone()  # all have read the checkpoint before any file moves
    if not run.accelerator.is_main_process:
        return
    check_folder(run.args, result_names(run), checkpoint, run.plan)
    remove_unfinished_files(run.folder)
    if holds_its_result(run, checkpoint):
        manifest.replace_all(run.folder, files_of_runs(run))
    else:
        set_earlier_files_aside(run, checkpoint)
        write_config(run)
    write_metrics(run)
    export_best(run)
