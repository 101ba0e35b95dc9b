"""Finding the checkpoint to resume, and checking that it belongs to this job."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from dreambooth_tools.basics.console import say, warn
from dreambooth_tools.basics.definitions import Args
from dreambooth_tools.basics.errors import UserError
from dreambooth_tools.data.images import Photo
from dreambooth_tools.optimisation.plan import Plan
from dreambooth_tools.options.values import flags_of, recorded_options
from dreambooth_tools.run.checkpoints import Checkpoint, DamagedCheckpoint, contents_fingerprint, photos_fingerprint
from dreambooth_tools.run.paths import LAST_STEP, states_in

EXPORT_FLAGS = ("output_name", "save_dtype", "output_kohya_format", "push_to_hub", "hub_model_id", "hub_public")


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
    try:
        return read_checkpoint(folder)
    except DamagedCheckpoint as error:
        raise UserError(f"{error} Give --resume_from_checkpoint another, or latest.") from error


def has_same_photos(checkpoint: Checkpoint, photos: Sequence[Photo], args: Args) -> bool:
    has_same_contents = checkpoint.contents in (None, contents_fingerprint(photos, args))
    return has_same_contents and checkpoint.photos == photos_fingerprint(photos)


def check_same_job(checkpoint: Checkpoint, args: Args, plan: Plan, photos: Sequence[Photo]) -> None:
    """Refuse another job's checkpoint, unless the user has named it and there are steps left to train."""
    if not has_same_photos(checkpoint, photos, args):
        difference = "other photos or captions"
    elif checkpoint.options["instance_prompt"] != args.instance_prompt:
        difference = "another --instance_prompt"
    else:
        return
    folder = checkpoint.folder
    has_steps_left = checkpoint.progress.step < plan.steps
    if has_steps_left and args.resume_from_checkpoint != "latest":
        return
    has_ended = checkpoint.results is not None or folder.name.startswith(LAST_STEP)
    remedy = "For a new run, choose another --output_dir, or leave out --resume_from_checkpoint."
    if has_steps_left:
        remedy += f" To train on from it all the same, give that flag {folder.name}."
    raise UserError(f"{folder} is {'the end' if has_ended else 'part'} of a run on {difference}. {remedy}")


def check_changed_flags(checkpoint: Checkpoint, earlier: dict[str, Any], args: Args) -> None:
    """Treat each flag that differs from the `earlier` options as its `resume` rule says."""
    flags = flags_of(args)
    for name, now in recorded_options(args).items():
        before = earlier.get(name, now)
        if before == now:
            continue
        rule = flags[name].resume if name in flags else "report"
        if rule == "refuse":
            raise UserError(f"--{name} is {now}, but {checkpoint.folder} was trained with {before}. Set it back.")
        if rule == "report":
            warn(f"--{name} has changed since the checkpoint, from {before!r} to {now!r}.")
        if rule == "rescore" and checkpoint.progress.best:
            warn(f"--{name} has changed, so the search for the best step starts again.")
            checkpoint.progress.best = None


def check_resume(
    checkpoint: Checkpoint, earlier: dict[str, Any], args: Args, plan: Plan, photos: Sequence[Photo]
) -> None:
    """Refuse the changes that the weights cannot take, and report the others."""
    check_same_job(checkpoint, args, plan, photos)
    check_changed_flags(checkpoint, earlier, args)
    if not has_same_photos(checkpoint, photos, args):
        warn("The photos or their captions have changed since the checkpoint.")
    if checkpoint.progress.step > plan.steps:
        raise UserError(f"{checkpoint.folder} is past this run's {plan.steps} steps. Raise --max_train_steps.")


def is_finished(checkpoint: Checkpoint, earlier: dict[str, Any], args: Args, plan: Plan) -> bool:
    """Whether this very run has ended in this folder, and its results are still there."""
    if checkpoint.results is None or checkpoint.progress.step < plan.steps or not checkpoint.is_in(args.output_dir):
        return False
    if any(earlier[flag] != getattr(args, flag) for flag in EXPORT_FLAGS):
        return False
    return all(Path(args.output_dir, name).exists() for name in checkpoint.results)
