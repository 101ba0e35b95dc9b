"""Photos that are never trained on, for the validation loss."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from dreambooth_tools.basics.console import format_first_few
from dreambooth_tools.basics.definitions import Args, Size
from dreambooth_tools.basics.errors import UserError
from dreambooth_tools.data.buckets import buckets_for
from dreambooth_tools.data.caption_texts import interpret_captions
from dreambooth_tools.data.images import Photo, load_image, measure, subjects_of
from dreambooth_tools.data.inventory import Inventory
from dreambooth_tools.data.listing import not_included, patterns_for
from dreambooth_tools.data.pairing import with_references
from dreambooth_tools.data.photos import lacks_trigger, with_prefix_and_suffix, with_trigger_in_front
from dreambooth_tools.data.subjects import Subject
from dreambooth_tools.data.tags import with_subject
from dreambooth_tools.data.views import Example, View
from dreambooth_tools.options.parser import Conditions, Parser
from dreambooth_tools.options.rules import has_pairs
from dreambooth_tools.options.types import path_text

SIDE = 32  # of the thumbnails that are compared
TOLERANCE = 6  # root mean square, of 255. Smaller JPEGs of a photo differ by up to 4, and other photos by over 12


def add_flags(parser: Parser) -> None:
    add = parser.section("Validation", resume="rescore")
    add("--validation_data_dir", path_text, None, "Folder of held-out photos, for val_loss.")

    add = parser.section("Editing", resume="rescore")
    is_missing: Conditions = {
        "is required for held-out pairs. Give it their references, named like them": lambda args: (
            has_pairs(args) and args.validation_data_dir and not (args.validation_reference_dir or args.pair_endings)
        )
    }
    add(
        "--validation_reference_dir",
        list,
        None,
        "Folders of the references of --validation_data_dir.",
        type=path_text,
        metavar="PATH",
        needs=["validation_data_dir"],
        refused=is_missing,
    )


class HeldOutCopies(UserError):
    """On a photo that is trained on, the step that memorises most has the lowest loss, and would be the best."""


def held_out_prompt(photo: Photo, subjects: list[Subject], args: Args) -> str:
    """A held-out photo's prompt. Among several subjects, its own is the one whose folder's name it lies under."""
    owners = [subject for subject in subjects if subject.root.name in Path(photo.name).parts] or subjects
    owners = [subject for subject in owners if subject.is_named_in(photo.caption)] or owners
    prompts = set()
    for subject in owners:
        own = with_subject(with_prefix_and_suffix(photo, subject, args), subject)
        if args.prepend_trigger:
            own = with_trigger_in_front(own, lacks_trigger, args)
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


def held_out_photos(args: Args, trained_on: list[Photo]) -> list[Photo]:
    subjects = subjects_of(trained_on)
    subject = Subject(subjects[0].prompt, args.validation_data_dir, "--validation_data_dir")
    photos = interpret_captions(Inventory(subject, args, subjects).photos(), subjects, args)
    photos = [replace(photo, subject=subject, mask=None) for photo in measure(photos, args.background)]

    digests = {photo.digest for photo in trained_on}
    copies = [Path(photo.name) for photo in photos if photo.digest in digests]
    remedy = "Keep each in one of the two folders, or remove the flag"
    if not (copies or has_pairs(args)):  # two edits of one picture may differ by little
        copies = not_included((Path(photo.name) for photo in near_copies(photos, trained_on)), subject.root, args)
        remedy += f", or add --include {patterns_for(copies)} if they are other photos"
    if copies:
        problem = f"--validation_data_dir holds photos that are trained on too: {format_first_few(copies)}"
        raise HeldOutCopies(f"{problem}. {remedy}.")
    if args.validation_reference_dir or args.pair_endings:
        return with_references(photos, "validation_reference_dir", args)
    return photos


def held_out_examples(
    args: Args, trained_on: list[Photo], buckets: list[Size], view_class: type[View]
) -> list[Example]:
    """An example for each photo of --validation_data_dir, cropped at the centre."""
    subjects = subjects_of(trained_on)
    examples = []
    for index, photo in enumerate(held_out_photos(args, trained_on) if args.validation_data_dir else []):
        view = view_class.at(photo, buckets_for(photo, buckets, args)[0])
        examples.append(Example(view, held_out_prompt(photo, subjects, args), seed=index))
    return examples
