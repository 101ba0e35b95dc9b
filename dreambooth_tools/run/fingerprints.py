"""What makes a job that job: its base and its data."""

from collections.abc import Sequence
from pathlib import Path

from dreambooth_tools.basics.definitions import Args
from dreambooth_tools.basics.seeds import hash_of
from dreambooth_tools.data.images import Photo, subjects_of
from dreambooth_tools.data.listing import is_our_picture
from dreambooth_tools.options.rules import lists_subjects

DIFFERENCES = {  # the fingerprints that a checkpoint holds, and what it means if one has changed
    "base": "another base",
    "photos": "other photos or captions",
    "contents": "other photos or captions",
    "masks": "other masks",
    "classes": "another class prompt or other class images",
}


def photo_fingerprints(photos: Sequence[Photo], args: Args) -> dict[str, int]:
    contents: list[object] = [photo.digest for photo in photos]
    contents += [reference.digest for photo in photos for reference in photo.references]
    contents += [photo.marked_captions for photo in photos if photo.marked_captions]
    if lists_subjects(args):
        contents += [(photo.subject.prompt, photo.subject.repeats) for photo in photos]
    return {"photos": hash_of([(photo.size, photo.caption) for photo in photos]), "contents": hash_of(contents)}


def job_fingerprints(base: int, photos: Sequence[Photo], class_photos: Sequence[Photo], args: Args) -> dict[str, int]:
    """Class images that were generated do not count, since a new machine generates them again."""
    own = [(photo.digest, photo.caption) for photo in class_photos if not is_our_picture(Path(photo.name))]
    keeps_class = args.output_preservation_weight or args.with_prior_preservation
    prompts = [subject.class_prompt for subject in subjects_of(photos)] if keeps_class else []
    return {
        "base": base,
        **photo_fingerprints(photos, args),
        "masks": hash_of([photo.mask and photo.mask.digest for photo in photos]),
        "classes": hash_of(prompts, own),
    }
