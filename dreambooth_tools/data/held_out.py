"""Photos that are never trained on, for the validation loss."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from dreambooth_tools.data.images import Photo, load_image, measure, subjects_of
from dreambooth_tools.data.inventory import Inventory
from dreambooth_tools.data.listing import not_included, patterns_for
from dreambooth_tools.data.options import DataOptions
from dreambooth_tools.data.pairing import with_references
from dreambooth_tools.data.subjects import Subject
from dreambooth_tools.data.tags import interpret_captions, with_subject
from dreambooth_tools.data.training_set import lacks_trigger, with_prefix_and_suffix, with_trigger_in_front
from dreambooth_tools.data.views import Example, View, buckets_for
from dreambooth_tools.utils.basics import Size
from dreambooth_tools.utils.console import format_first_few
from dreambooth_tools.utils.errors import UserError

SIDE = 32  # of the thumbnails that are compared
TOLERANCE = 6  # root mean square, of 255. Smaller JPEGs of a photo differ by up to 4, and other photos by over 12


class HeldOutCopies(UserError):
    """On a photo that is trained on, the step that memorises most has the lowest loss, and would be the best."""


def held_out_prompt(photo: Photo, subjects: list[Subject], options: DataOptions) -> str:
    """A held-out photo's prompt. Among several subjects, its own is the one whose folder's name it lies under."""
    owners = [subject for subject in subjects if subject.root.name in Path(photo.name).parts] or subjects
    owners = [subject for subject in owners if subject.is_named_in(photo.caption)] or owners
    prompts = set()
    for subject in owners:
        own = with_subject(with_prefix_and_suffix(photo, subject, options), subject)
        if options.prepend_trigger:
            own = with_trigger_in_front(own, lacks_trigger, options)
        prompts.add(own.caption or subject.prompt)
    if len(prompts) > 1:
        remedy = (
            f"Name it in a caption, or put the photo in a folder named like its subject's: {subjects[0].root.name}."
        )
        raise UserError(f"Nothing tells which subject {photo.name} shows. {remedy}")
    return prompts.pop()


def thumbnail(photo: Photo) -> tuple[np.ndarray, np.ndarray]:
    """The picture in grey, since JPEG blurs the colours, and its mean colour."""
    small = load_image(photo, SIDE).resize((SIDE, SIDE), Image.Resampling.BOX)
    return np.asarray(small.convert("L"), dtype=np.float32).flatten(), np.asarray(small).mean(axis=(0, 1))


def near_copies(pictures: list[Photo], photos: list[Photo]) -> list[Photo]:
    """A copy that was resized or saved anew differs little on the whole, and nowhere by much of its own contrast.

    The second test tells line drawings apart, which are all nearly white on the whole.
    """
    greys, colours = (np.stack(each) for each in zip(*map(thumbnail, photos), strict=True))
    copies = []
    for picture in pictures:
        grey, colour = thumbnail(picture)
        squares = np.square(greys - grey).mean(axis=1) + np.square(colours - colour).mean(axis=1)
        is_alike_everywhere = np.abs(greys - grey).max(axis=1) <= 2 + np.ptp(grey) / 4
        if (is_alike_everywhere & (np.sqrt(squares / 2) < TOLERANCE)).any():
            copies.append(picture)
    return copies


def held_out_photos(options: DataOptions, trained_on: list[Photo]) -> list[Photo]:
    subjects = subjects_of(trained_on)
    subject = Subject(subjects[0].prompt, options.validation_data_dir or "", "--validation_data_dir")
    photos = interpret_captions(Inventory(subject, options, subjects).photos(), subjects, options)
    photos = [replace(photo, subject=subject, mask=None) for photo in measure(photos, options.background)]

    digests = {photo.digest for photo in trained_on}
    copies = [Path(photo.name) for photo in photos if photo.digest in digests]
    remedy = "Keep each in one of the two folders, or remove the flag"
    if not (copies or options.has_pairs):  # two edits of one picture may differ by little
        copies = not_included((Path(photo.name) for photo in near_copies(photos, trained_on)), subject.root, options)
        remedy += f", or add --include {patterns_for(copies)} if they are other photos"
    if copies:
        problem = f"--validation_data_dir holds photos that are trained on too: {format_first_few(copies)}"
        raise HeldOutCopies(f"{problem}. {remedy}.")
    if options.validation_reference_dir or options.pair_endings:
        return with_references(photos, "validation_reference_dir", options)
    return photos


def held_out_examples(
    options: DataOptions, trained_on: list[Photo], buckets: list[Size], view_class: type[View]
) -> list[Example]:
    """An example for each photo of --validation_data_dir, cropped at the centre."""
    subjects = subjects_of(trained_on)
    examples = []
    for index, photo in enumerate(held_out_photos(options, trained_on) if options.validation_data_dir else []):
        view = view_class.at(photo, buckets_for(photo, buckets, options)[0])
        examples.append(Example(view, held_out_prompt(photo, subjects, options), seed=index))
    return examples
