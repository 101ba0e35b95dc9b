"""Writing and reading the state that a run can go on from."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from dreambooth_tools.basics import manifest
from dreambooth_tools.basics.console import say
from dreambooth_tools.basics.definitions import MIB, Args
from dreambooth_tools.basics.errors import UserError, blame, side_job
from dreambooth_tools.basics.files import (
    atomic_write,
    read_start,
    remove,
    sha256,
    temporary_name,
    to_yaml,
    with_retries,
    write_file,
)
from dreambooth_tools.options.values import flags_of, recorded_options
from dreambooth_tools.run.identity import IDENTITY_KEYS, Identity
from dreambooth_tools.run.paths import (
    LAST_STEP,
    checkpoints_in,
    input_paths,
    input_within,
    last_state_path,
    model_card_path,
    numbered_folders,
    states_in,
)
from dreambooth_tools.run.state import Progress, Run, check_finite

CHECKPOINT_FORMAT = 4
MAX_STATE_BYTES = 512 * MIB  # state.json grows by some 30 bytes a step


@dataclass
class Checkpoint:
    """A checkpoint that has been found whole."""

    folder: Path
    options: dict[str, Any]
    progress: Progress
    identity: Identity
    results: list[str] | None  # the exported names, if the run ended at this step with nothing left to do

    def is_in(self, output_dir: str) -> bool:
        return self.folder.resolve().parent == Path(output_dir).resolve()


class DamagedCheckpoint(UserError):
    """A checkpoint that `latest` skips."""


def read_state(folder: Path) -> dict[str, Any]:
    return json.loads(read_start(folder / "state.json", MAX_STATE_BYTES))


def add_lora(run: Run, folder: Path) -> None:
    """Put this step's LoRA beside its state. A resume needs none of these files."""
    with side_job("Exporting a checkpoint's LoRA"):
        for name, content in run.recipe.export_files(run.model, run.weights.exported(), run.progress.step).items():
            if not (folder / name).exists():
                write_file(folder / name, content)


def write_state(run: Run, folder: Path, with_lora: bool) -> None:
    """Write all that a resume needs. The folder takes its name only once it is whole."""
    step = run.progress.step
    check_finite(run.weights.live(), step)
    with atomic_write(folder) as temporary:
        temporary.mkdir()
        with (temporary / "state.pt").open("wb") as file:  # given a path, torch would hide the OSError of a full disk
            torch.save({"weights": run.weights.state_dict(), "optimizer": run.optimizer.state_dict()}, file)
        is_slow_to_export = run.args.use_dora and run.args.blocks_to_swap  # it reads every weight, on the CPU
        if with_lora and not (run.is_stopping and is_slow_to_export):
            add_lora(run, temporary)
        (temporary / "config.yaml").write_bytes(to_yaml(run.config).encode())
        state = {
            "format_version": CHECKPOINT_FORMAT,
            "sha256": sha256(temporary / "state.pt"),
            "options": recorded_options(run.args),
            "working_folder": str(Path.cwd()),
            **run.identity,
            "progress": asdict(run.progress),
            "results": None,
        }
        (temporary / "state.json").write_text(json.dumps(state))


def update_states(run: Run, results: list[str] | None = None) -> None:
    """Add what has happened since this step was saved: its validation, or the end of the run."""
    flags = flags_of(run.args)
    accepted = {name: getattr(run.args, name) for name in flags if flags[name].resume in ("accept", "rescore")}
    for step, folder in states_in(run.folder):
        if step != run.progress.step:
            continue
        with side_job(f"Updating {folder}"):  # a resume would only do that work again
            state = read_state(folder)
            state["format_version"] = max(state["format_version"], 2)  # the first that has `results`
            state["options"] |= accepted
            state["progress"] = asdict(run.progress)
            state["results"] = results
            write_file(folder / "state.json", json.dumps(state))


def own_checkpoints(folder: Path) -> list[Path]:
    """The checkpoints that this script wrote in a folder, the oldest first."""
    return [path for path in checkpoints_in(folder).values() if manifest.is_ours(path)]


def delete_state(folder: Path, args: Args) -> None:
    """Delete a saved state, unless it is somebody else's or holds an input. A kill leaves no half of one."""
    if manifest.is_ours(folder) and not input_within(folder, input_paths(args)):
        with side_job("Deleting an old checkpoint"):  # the next rotation tries again
            remove(with_retries(folder.rename, temporary_name(folder)))


def write_last_state(run: Run) -> None:
    """Save the last step's LoRA, and the state from which the run can be made longer."""
    folder = last_state_path(run)
    if folder.exists():
        if not run.args.full_finetune:  # it may have had another name, or none in an earlier format
            add_lora(run, folder)
        return
    with side_job("Saving the last step's state"):
        write_state(run, folder, with_lora=not run.args.full_finetune)
        for other in numbered_folders(run.folder, LAST_STEP).values():
            if other != folder:
                delete_state(other, run.args)


def results_of_format_1(folder: Path, options: dict[str, Any], step: int) -> list[str] | None:
    """Format 1 does not say whether its run finished, but the model card, which was written last, does."""
    card = model_card_path(folder.parent)
    if not card.is_file() or f"Trained for {step} steps".encode() not in read_start(card, MIB):
        return None
    return ["model_index.json" if options["full_finetune"] else f"{options['output_name']}.safetensors"]


def read_checkpoint(folder: Path) -> Checkpoint:
    """Check a checkpoint, and read all of it but the tensors."""
    try:
        state = read_state(folder)
        if state["format_version"] > CHECKPOINT_FORMAT:
            raise UserError(f"{folder} was written by a later version of this script. Update the script.")
        if sha256(folder / "state.pt") != state["sha256"]:
            raise ValueError("state.pt does not match its checksum")
        options = dict(state["options"])
        progress = Progress(**state["progress"])
        if state["format_version"] == 1:
            state["results"] = results_of_format_1(folder, options, progress.step)
        identity = {name: state[name] for name in IDENTITY_KEYS if name in state}
        return Checkpoint(folder, options, progress, identity, state["results"])
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise DamagedCheckpoint(f"{folder} is damaged, or not from this script ({error}).") from error


def load_checkpoint(checkpoint: Checkpoint, run: Run) -> None:
    """Restore weights and optimizer. `weights_only` keeps a checkpoint from running code."""
    with blame(f"Cannot load {checkpoint.folder}", "Give --resume_from_checkpoint another."):
        state = torch.load(checkpoint.folder / "state.pt", map_location="cpu", weights_only=True)
    weights = state["weights"]
    best = checkpoint.progress.best
    if best and best["step"] == checkpoint.progress.step and not run.args.full_finetune:
        weights["best"] = weights["average"] or weights["live"]  # the tensors were saved before that validation
    run.weights.load_state_dict(weights)
    run.optimizer.load_state_dict(state["optimizer"])
    say(f"Resuming from {checkpoint.folder}, at step {checkpoint.progress.step}.")
