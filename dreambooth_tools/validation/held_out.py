"""Photos that are never trained on, for the validation loss."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from dreambooth_tools.basics.console import format_first_few
from dreambooth_tools.basics.definitions import Args, Size
from dreambooth_tools.basics.earlier_releases import follows_earlier_rules
from dreambooth_tools.basics.errors import UserError
from dreambooth_tools.basics.notes import refuse
from dreambooth_tools.data.buckets import buckets_for
from dreambooth_tools.data.caption_texts import interpret_captions
from dreambooth_tools.data.copies import exact_copies, near_copies
from dreambooth_tools.data.folders import folder_photos
from dreambooth_tools.data.images import Photo, measure, subjects_of
from dreambooth_tools.data.pairing import with_references
from dreambooth_tools.data.photos import lacks_trigger, with_prefix_and_suffix, with_subject, with_trigger_in_front
from dreambooth_tools.data.subjects import Subject
from dreambooth_tools.data.views import Example, View
from dreambooth_tools.options.parser import Conditions, Parser
from dreambooth_tools.options.rules import has_pairs
from dreambooth_tools.options.types import path_text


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


def held_out_prompt(photo: Photo, subjects: list[Subject], args: Args) -> str:
    """A held-out photo's prompt. Among several subjects, its own is the one whose folder's name it lies under."""
    owners = [subject for subject in subjects if Path(subject.folder).name in Path(photo.name).parts] or subjects
    owners = [subject for subject in owners if subject.is_named_in(photo.caption)] or owners
    prompts = set()
    for subject in owners:
        own = with_subject(with_prefix_and_suffix(photo, subject, args), subject)
        if args.prepend_trigger and not follows_earlier_rules(args):
            own = with_trigger_in_front(own, partial(lacks_trigger, args=args))
        prompts.add(own.caption or subject.prompt)
    if len(prompts) > 1:
        folder = Path(subjects[0].folder).name
        remedy = f"Name it in a caption, or put the photo in a folder named like its subject's: {folder}."
        raise UserError(f"Nothing tells which subject {photo.name} shows. {remedy}")
    return prompts.pop()


def check_held_out(held_out: list[Photo], photos: list[Photo], args: Args) -> None:
    """On a photo that is trained on, the step that memorises most has the lowest loss, and would be the best."""
    find_copies = exact_copies if has_pairs(args) else near_copies  # two edits of one picture may differ by little
    copies = [photo.name for photo in find_copies(held_out, photos)]
    if copies:
        problem = f"--validation_data_dir holds photos that are trained on too: {format_first_few(copies)}"
        refuse(args, f"{problem}. Keep each in one of the two folders, or remove the flag.")


def held_out_examples(
    args: Args, trained_on: list[Photo], buckets: list[Size], view_class: type[View]
) -> list[Example]:
    """An example for each photo of --validation_data_dir, cropped at the centre."""
    if not args.validation_data_dir:
        return []
    subject = Subject(args.instance_prompt or "", args.validation_data_dir, "--validation_data_dir")
    photos = measure(interpret_captions(folder_photos(Path(subject.folder), subject.flag, args), args))
    photos = [replace(photo, subject=subject, mask=None) for photo in photos]
    check_held_out(photos, trained_on, args)
    if args.validation_reference_dir or args.pair_endings:
        photos = with_references(photos, "validation_reference_dir", args)
    subjects = subjects_of(trained_on)
    examples = []
    for index, photo in enumerate(photos):
        view = view_class.at(photo, buckets_for(photo, buckets, args)[0])
        examples.append(Example(view, held_out_prompt(photo, subjects, args), seed=index))
    return examples
