"""A run's photos and class images, checked against each other and against its checkpoint."""

from pathlib import Path
from typing import Any

from dreambooth_tools.basics.console import format_first_few
from dreambooth_tools.basics.definitions import Args
from dreambooth_tools.basics.earlier_releases import follows_earlier_rules
from dreambooth_tools.basics.errors import UserError
from dreambooth_tools.basics.notes import notes, refuse
from dreambooth_tools.data.captioner import write_captions
from dreambooth_tools.data.class_images import find_class_photos
from dreambooth_tools.data.copies import exact_copies
from dreambooth_tools.data.images import Photo
from dreambooth_tools.data.layouts import find_subjects
from dreambooth_tools.data.listing import is_sheet
from dreambooth_tools.data.photos import check_subjects, find_photos, find_photos_of
from dreambooth_tools.run.checkpoints import Checkpoint
from dreambooth_tools.run.fingerprints import photo_fingerprints
from dreambooth_tools.run.passes import smallest_batch


def photos_of_the_run(args: Args, checkpoint: Checkpoint | None) -> list[Photo]:
    """Release 0.1 took a comparison sheet for a photo. Its runs keep one only if they began with it."""
    photos = find_photos(args)
    if checkpoint and follows_earlier_rules(args):
        began_with_all = photo_fingerprints(photos, args)["photos"] == checkpoint.fingerprints["photos"]
        return [photo for photo in photos if began_with_all or not is_sheet(Path(photo.name))]
    return photos


def caption_missing(args: Args, checkpoint: Checkpoint | None, accelerator: Any) -> None:
    """Write the captions that are missing, on the first process. A dry run writes nothing."""
    if checkpoint and not checkpoint.options.get("caption_missing"):
        remedy = "Remove it, or start a new run without --resume_from_checkpoint."
        raise UserError(f"--caption_missing would change the captions that {checkpoint.folder} began with. {remedy}")
    if accelerator.is_main_process and not args.dry_run:
        earlier_notes = dict(notes)
        photos = [photo for subject in find_subjects(args) for photo in find_photos_of(subject, args)]
        write_captions(photos, args.preset or "subject", args.caption_model, "--caption_model", args.cache_dir)
        notes.clear()  # those of the photos as they were no longer hold
        notes.update(earlier_notes)
    accelerator.wait_for_everyone()


def check_data(args: Args, checkpoint: Checkpoint | None) -> tuple[list[Photo], list[Photo]]:
    """The photos, and the class images that exist."""
    check_subjects(args)
    class_photos = find_class_photos(args)
    photos = photos_of_the_run(args, checkpoint)
    copies = [photo.name for photo in exact_copies(class_photos, photos)]
    if copies:
        problem = f"The subject's own photos are among its class images: {format_first_few(copies)}"
        refuse(args, f"{problem}. Keep each in one of the two folders.")
    if args.batch_splits > smallest_batch(photos, args):
        raise UserError(f"--batch_splits is over the {smallest_batch(photos, args)} pictures of a batch. Lower it.")
    return photos, class_photos
