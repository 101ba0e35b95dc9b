"""Writing and reading the state that a run can go on from, and checking that it belongs to this job."""

import json
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch

from dreambooth_tools.data.options import DataOptions
from dreambooth_tools.models.source import ModelSource
from dreambooth_tools.training.folder import (
    LAST_STEP,
    OutputOptions,
    RunFolder,
    numbered_folders,
    read_state,
    states_in,
)
from dreambooth_tools.training.run import Run
from dreambooth_tools.training.schedules import Plan
from dreambooth_tools.training.state import Checkpoint, Progress, check_finite
from dreambooth_tools.utils.basics import MIB, unique
from dreambooth_tools.utils.console import counted, say, warn
from dreambooth_tools.utils.errors import UserError, as_user_error, best_effort
from dreambooth_tools.utils.files import atomic_write, read_start, sha256, to_yaml, write_file
from dreambooth_tools.utils.parser import Args

CHECKPOINT_FORMAT = 4
ACCEPTED = ("accept", "rescore", "rewrite", "deliver")  # the flags' rules under which a change needs no word
IDENTITY_KEYS = ("base", "predicts", "preset", "inventory", "photos", "contents", "masks", "classes")
OTHER_PHOTOS = "other photos or captions"
OTHER_MASKS = "other masks"
OTHER_CLASS = "another class prompt or other class images"


class DamagedCheckpoint(UserError):
    """A checkpoint that `latest` skips."""


def add_lora(run: Run, folder: Path) -> None:
    """Put this step's LoRA beside its state. A resume needs none of these files."""
    with best_effort("Exporting a checkpoint's LoRA"):
        for name, content in run.current_files().items():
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
        is_slow_to_export = run.model.options.use_dora and run.family.memory.swapper  # it reads every weight
        if with_lora and not (run.is_stopping and is_slow_to_export):
            add_lora(run, temporary)
        (temporary / "config.yaml").write_bytes(to_yaml(run.config).encode())
        state = {
            "format_version": CHECKPOINT_FORMAT,
            "sha256": sha256(temporary / "state.pt"),
            "options": run.args.recorded_options() | run.findings.as_options(),
            "working_folder": str(Path.cwd()),
            **run.identity,
            "progress": asdict(run.progress),
            "results": None,
        }
        (temporary / "state.json").write_text(json.dumps(state))


def update_states(run: Run, results: list[str] | None = None) -> None:
    """Add what has happened since this step was saved: its validation, or the end of the run."""
    flags = run.args.declared_flags
    accepted = {name: getattr(run.args, name) for name in flags if flags[name].resume in ACCEPTED}
    for step, folder in states_in(run.folder):
        if step != run.progress.step:
            continue
        with best_effort(f"Updating {folder}"):  # a resume would only do that work again
            state = read_state(folder)
            state["format_version"] = max(state["format_version"], 2)  # the first that has `results`
            state["options"] |= accepted | run.findings.settled_values | {"card": run.findings.card}
            state["progress"] = asdict(run.progress)
            state["results"] = results
            write_file(folder / "state.json", json.dumps(state))


def write_last_state(run: Run) -> None:
    """Save the last step's LoRA, and the state from which the run can be made longer."""
    folder = run.output.last_state(run.progress.step)
    if folder.exists():
        if not run.model.options.full_finetune:  # it may have had another name, or none in an earlier format
            add_lora(run, folder)
        return
    with best_effort("Saving the last step's state"):
        write_state(run, folder, with_lora=not run.model.options.full_finetune)
        for other in numbered_folders(run.folder, LAST_STEP).values():
            if other != folder:
                run.output.delete_state(other)


def results_of_format_1(folder: Path, options: dict[str, Any], step: int) -> list[str] | None:
    """Format 1 does not say whether its run finished, but the model card, which was written last, does."""
    card = RunFolder(OutputOptions(output_dir=str(folder.parent))).model_card_path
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
    with as_user_error(f"Cannot load {checkpoint.folder}", "Give --resume_from_checkpoint another."):
        state = torch.load(checkpoint.folder / "state.pt", map_location="cpu", weights_only=True)
    weights = state["weights"]
    best = checkpoint.progress.best
    if best and best["step"] == checkpoint.progress.step and not run.model.options.full_finetune:
        weights["best"] = weights["average"] or weights["live"]  # the tensors were saved before that validation
    run.weights.load_state_dict(weights)
    run.optimizer.load_state_dict(state["optimizer"])
    say(f"Resuming from {checkpoint.folder}, at step {checkpoint.progress.step}.")


def find_checkpoint(
    wanted: str | None, output: Path, read_checkpoint: Callable[[Path], Checkpoint]
) -> Checkpoint | None:
    """What --resume_from_checkpoint means."""
    if not wanted:
        return None
    if wanted == "latest":
        for _, folder in reversed(states_in(output)):
            try:
                return read_checkpoint(folder)
            except DamagedCheckpoint as error:
                warn(f"{error} Passing over it.")
        say(f"There is no checkpoint to resume in {output}; starting afresh.")
        return None
    is_a_name_in_output = len(Path(wanted).parts) == 1 and (output / wanted).is_dir()
    folder = output / wanted if is_a_name_in_output else Path(wanted)
    if not folder.is_dir():
        raise UserError(f"--resume_from_checkpoint {wanted} is not a folder, here or in {output}. Try latest.")
    if (folder / "model.safetensors").exists() and not (folder / "state.json").exists():
        raise UserError(f"{folder} is another trainer's state. Give it to --resume, which goes on from its LoRA.")
    try:
        return read_checkpoint(folder)
    except DamagedCheckpoint as error:
        raise UserError(f"{error} Give --resume_from_checkpoint another, or latest.") from error


# ---- Whether a checkpoint is this job's


class Difference(NamedTuple):
    text: str
    details: str = ""  # these may name the user's files


def names_among(entries: list[dict[str, Any]], what: str) -> list[str]:
    return [f"{counted(entries, 'photo')} {what}, such as {Path(entries[0]['name']).name}"] if entries else []


def inventory_differences(earlier: dict[str, Any], now: dict[str, Any], options: DataOptions) -> list[Difference]:
    """A photo is known by its content, so it may be renamed or moved."""

    def values(entries: list[dict[str, Any]], *keys: str) -> list[list[Any]]:
        return [[entry[key] for key in keys] for entry in entries]

    shown_as = ("digest", "captions", "prompt", "repeats", "resolution", "references")
    before = {entry["digest"]: entry for entry in earlier["photos"]}
    after = {entry["digest"]: entry for entry in now["photos"]}
    shared = [(before[digest], after[digest]) for digest in after if digest in before]
    differences = []
    if values(earlier["photos"], *shown_as) != values(now["photos"], *shown_as):
        changed = [new for old, new in shared if values([old], *shown_as) != values([new], *shown_as)]
        details = names_among([after[digest] for digest in after if digest not in before], "added")
        details += names_among([before[digest] for digest in before if digest not in after], "gone")
        details += names_among(changed, "with another caption, reference, resolution or number of repeats")
        differences.append(Difference(OTHER_PHOTOS, "; ".join(details) or "another order"))
    if any(old["mask"] != new["mask"] for old, new in shared):
        differences.append(Difference(OTHER_MASKS))
    prompts = [unique(entry["class_prompt"] for entry in each["photos"]) for each in (earlier, now)]
    images = [values(each["class_images"], "digest", "captions") for each in (earlier, now)]
    keeps_class = options.output_preservation_weight or options.with_prior_preservation
    if images[0] != images[1] or (keeps_class and prompts[0] != prompts[1]):
        differences.append(Difference(OTHER_CLASS))
    return differences


def has_same_base(checkpoint: Checkpoint, source: ModelSource) -> bool:
    """For what an earlier format lacks, the base that it names is looked at, if that is still there."""
    identity = source.identity()
    stored = checkpoint.identity
    if "predicts" not in stored:
        name = checkpoint.options["pretrained_model_name_or_path"]
        has_moved = Path(source.name).exists() and not Path(name).exists()
        is_known = has_moved and ("base" in stored or Path(name).name == Path(source.name).name)
        earlier = replace(source.options, pretrained_model_name_or_path=name, revision=checkpoint.options["revision"])
        stored = (identity if is_known else source.with_options(earlier).identity()) | stored
    predicts_alike = source.options.prediction_type or stored["predicts"] == identity["predicts"]
    return stored["base"] == identity["base"] and bool(predicts_alike)


class Resumption:
    """A checkpoint beside the job that is to go on from it. `earlier` are its options, with every default."""

    def __init__(self, checkpoint: Checkpoint, earlier: dict[str, Any], args: Args, plan: Plan) -> None:
        self.checkpoint = checkpoint
        self.progress = checkpoint.progress
        self.earlier = earlier
        self.now = args.recorded_options()
        self.rules = {name: flag.resume for name, flag in args.declared_flags.items()}
        self.is_named = args.resume_from_checkpoint != "latest"
        self.plan = plan
        self.has_steps_left = self.progress.step < plan.steps

    def changed(self, *rules: str) -> list[str]:
        """The options under some rules that have another value now. A program's own values are reported."""
        names = [name for name, value in self.now.items() if self.earlier.get(name, value) != value]
        return [name for name in names if self.rules.get(name, "report") in rules]

    def refuse_other_job(self, difference: str) -> NoReturn:
        folder = self.checkpoint.folder
        has_ended = self.checkpoint.results is not None or folder.name.startswith(LAST_STEP)
        longer = "" if self.has_steps_left else ", with more --max_train_steps"
        problem = f"{folder} is {'the end' if has_ended else 'part'} of a run on {difference}"
        remedy = "For a new run, choose another --output_dir, or leave out --resume_from_checkpoint."
        raise UserError(f"{problem}. {remedy} To train on from it all the same, give that flag {folder.name}{longer}.")

    def check_scoring(self) -> None:
        """Scores under other prompts or models cannot be compared. One that is only absent leaves the best step be."""
        progress = self.progress
        for name in [name for name, rule in self.rules.items() if rule == "rescore"]:
            before = progress.scored_with.get(name) or self.earlier.get(name)
            now = self.now[name] if self.has_steps_left else None
            if before and now and before != now:
                if progress.best:
                    progress.note(
                        f"changed: --{name}, so the search for the best step restarts at step {progress.step}"
                    )
                progress.best = None
                progress.ranked_from = progress.step + 1
                progress.base_vectors.clear()
            progress.scored_with[name] = now or before

    def check(self, differences: list[Difference]) -> None:
        """Refuse another job's checkpoint unless the user has named it, and a change that no step is left to apply."""
        folder = self.checkpoint.folder
        step = self.progress.step
        if differences and not (self.is_named and self.has_steps_left):
            text, details = differences[0]
            self.refuse_other_job(f"{text} ({details})" if details else text)
        for name in self.changed("refuse"):
            problem = f"--{name} is {self.now[name]}, but {folder} was trained with {self.earlier[name]}"
            raise UserError(f"{problem}. Set it back.")
        if step > self.plan.steps:
            raise UserError(f"{folder} is past this run's {self.plan.steps} steps. Raise --max_train_steps.")
        self.check_scoring()
        if not self.has_steps_left:
            for name in self.changed("report"):
                self.refuse_other_job(f"--{name} {self.earlier[name]}")
            return
        for text, details in differences:
            self.progress.note(f"changed: to {text}, at step {step}", [details])
        for name in self.changed("report", "tolerate"):
            change = f"from {self.earlier[name]!r} to {self.now[name]!r}"
            self.progress.note(f"changed: --{name}, at step {step}", [change])

    @property
    def has_ended(self) -> bool:
        """Whether the run has reached its last step, and its files would be written as they were."""
        return not (self.has_steps_left or self.changed("rewrite"))

    def is_finished(self, output: RunFolder) -> bool:
        """Whether this very run has nothing left to do in this folder, and its results are still there."""
        results = self.checkpoint.results
        if results is None or output.start < 0 or not self.has_ended or self.changed("deliver"):
            return False
        return all((output.path / name).exists() for name in results)
