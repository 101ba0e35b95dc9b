"""Finding the checkpoint to resume, and checking that it belongs to this job."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from dreambooth_tools.basics.console import say, warn
from dreambooth_tools.basics.definitions import Args
from dreambooth_tools.basics.errors import UserError
from dreambooth_tools.loading.scheduler import recorded_prediction
from dreambooth_tools.optimisation.plan import Plan
from dreambooth_tools.options.values import flags_of, recorded_options, settle, with_values
from dreambooth_tools.run.checkpoints import Checkpoint, DamagedCheckpoint
from dreambooth_tools.run.identity import Difference, Identity
from dreambooth_tools.run.paths import LAST_STEP, states_in
from dreambooth_tools.run.state import Progress
from dreambooth_tools.sources.identity import base_fingerprint

CONTENT_FLAGS = ("output_name", "save_dtype", "output_kohya_format")
EXPORT_FLAGS = (*CONTENT_FLAGS, "output_named_copy", "push_to_hub", "hub_model_id", "hub_public")
BOOKKEEPING = ("preset_values", "settled_values", "migrated_values", "generator_key")  # kept among the options
FOUND_FROM_THE_BASE = ("prediction_type", "training_adapter")
FOR_THE_MACHINE = ("variant", "prior_generation_precision", "single_file_config")
FINGERPRINTED = (  # what these give is compared, and not how they are spelt
    "pretrained_model_name_or_path",
    "revision",
    "instance_data_dir",
    "dataset_name",
    "concepts_list",
    "train_data_dir",
    "reference_dir",
    "mask_dir",
    "class_data_dir",
    "reg_data_dir",
    "keep_doubtful_pictures",
    "prepend_trigger",
    "photo_search",
    "uncaptioned_photos",
    "trigger_separator",
    "include",
    "exclude",
)


def find_checkpoint(args: Args, read_checkpoint: Callable[[Path], Checkpoint]) -> Checkpoint | None:
    """What --resume_from_checkpoint means."""
    wanted = args.resume_from_checkpoint
    output = Path(args.output_dir)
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


def identity_of_base(args: Args) -> Identity:
    return {"base": base_fingerprint(args), "predicts": recorded_prediction(args)}


def has_same_base(checkpoint: Checkpoint, identity: Identity, args: Args) -> bool:
    """For what an earlier format lacks, the base that it names is looked at, if that is still there."""
    stored = checkpoint.identity
    if "predicts" not in stored:
        name = checkpoint.options["pretrained_model_name_or_path"]
        options = {"pretrained_model_name_or_path": name, "revision": checkpoint.options["revision"]}
        base_path = Path(args.pretrained_model_name_or_path)
        has_moved = base_path.exists() and not Path(name).exists()
        is_known = has_moved and ("base" in stored or Path(name).name == base_path.name)
        stored = (identity if is_known else identity_of_base(with_values(args, options))) | stored
    return stored["base"] == identity["base"] and bool(
        args.prediction_type or stored["predicts"] == identity["predicts"]
    )


def with_settled_values(args: Args, given: Args, checkpoint: Checkpoint | None, is_same_base: bool) -> Args:
    """The options with what the checkpoint's run had found for itself, where the user has given nothing."""
    args = with_values(args, {"settled_values": {}})
    if not checkpoint:
        return args
    of_another_base = () if is_same_base else FOUND_FROM_THE_BASE
    for name, value in checkpoint.options.get("settled_values", {}).items():
        if getattr(given, name) is None and name not in of_another_base:
            settle(args, name, value)
    return args


def job_differences(checkpoint: Checkpoint, identity: Identity, args: Args) -> list[Difference]:
    """In what the checkpoint's job is another than this one, apart from its base and its photos."""
    differences = []
    if checkpoint.options["instance_prompt"] != args.instance_prompt:
        differences.append(Difference("another --instance_prompt"))
    if checkpoint.identity.get("preset") not in (None, identity["preset"]):
        differences.append(Difference("another --preset", f"it was {checkpoint.identity['preset']}"))
    return differences


def refuse_other_job(checkpoint: Checkpoint, difference: str, plan: Plan) -> NoReturn:
    folder = checkpoint.folder
    has_ended = checkpoint.results is not None or folder.name.startswith(LAST_STEP)
    longer = "" if checkpoint.progress.step < plan.steps else ", with more --max_train_steps"
    problem = f"{folder} is {'the end' if has_ended else 'part'} of a run on {difference}"
    remedy = "For a new run, choose another --output_dir, or leave out --resume_from_checkpoint."
    raise UserError(f"{problem}. {remedy} To train on from it all the same, give that flag {folder.name}{longer}.")


def check_scoring(progress: Progress, earlier: dict[str, Any], args: Args, has_steps_left: bool) -> None:
    """Scores under other prompts or models cannot be compared. One that is only absent leaves the best step be."""
    for name, flag in flags_of(args).items():
        if flag.resume != "rescore":
            continue
        before = progress.scored_with.get(name) or earlier.get(name)
        now = getattr(args, name) if has_steps_left else None
        if before and now and before != now:
            if progress.best:
                progress.note(f"changed: --{name}, so the search for the best step restarts at step {progress.step}")
            progress.best = None
            progress.ranked_from = progress.step + 1
            progress.base_vectors.clear()
        progress.scored_with[name] = now or before


def changed_options(checkpoint: Checkpoint, earlier: dict[str, Any], args: Args) -> list[str]:
    """The options that differ from the `earlier` ones and are worth a word. Those that may not are refused."""
    flags = flags_of(args)
    changed = []
    for name, now in recorded_options(args).items():
        before = earlier.get(name, now)
        if before == now or name in BOOKKEEPING:
            continue
        rule = flags[name].resume if name in flags else "report"
        if rule == "refuse":
            raise UserError(f"--{name} is {now}, but {checkpoint.folder} was trained with {before}. Set it back.")
        if rule == "report":
            changed.append(name)
    return changed


def changes_the_recipe(name: str, args: Args) -> bool:
    """Whether another value would have given another LoRA, and does not only suit another machine."""
    flag = flags_of(args).get(name)
    if flag is None:
        return True
    return flag.section != "Speed and memory" and name not in FOR_THE_MACHINE and name not in FINGERPRINTED


def check_resume(
    checkpoint: Checkpoint, earlier: dict[str, Any], args: Args, plan: Plan, differences: list[Difference]
) -> None:
    """Refuse another job's checkpoint unless the user has named it, and any change that no step is left to apply."""
    progress = checkpoint.progress
    has_steps_left = progress.step < plan.steps
    if differences and (args.resume_from_checkpoint == "latest" or not has_steps_left):
        text, details = differences[0]
        refuse_other_job(checkpoint, f"{text} ({details})" if details else text, plan)
    changed = changed_options(checkpoint, earlier, args)
    if progress.step > plan.steps:
        raise UserError(f"{checkpoint.folder} is past this run's {plan.steps} steps. Raise --max_train_steps.")
    check_scoring(progress, earlier, args, has_steps_left)

    if has_steps_left:
        for text, details in differences:
            progress.note(f"changed: to {text}, at step {progress.step}", [details])
        for name in changed:
            progress.note(
                f"changed: --{name}, at step {progress.step}", [f"from {earlier[name]!r} to {vars(args)[name]!r}"]
            )
        return
    for name in changed:
        if changes_the_recipe(name, args):
            refuse_other_job(checkpoint, f"--{name} {earlier[name]}", plan)


def is_finished(checkpoint: Checkpoint, earlier: dict[str, Any], args: Args, plan: Plan) -> bool:
    """Whether this very run has ended in this folder, and its results are still there."""
    if checkpoint.results is None or checkpoint.progress.step < plan.steps or not checkpoint.is_in(args.output_dir):
        return False
    if any(earlier[flag] != getattr(args, flag) for flag in EXPORT_FLAGS):
        return False
    return all(Path(args.output_dir, name).exists() for name in checkpoint.results)
