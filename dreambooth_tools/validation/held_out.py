"""Photos that are never trained on, for the validation loss."""

from dataclasses import replace
from pathlib import Path

from dreambooth_tools.basics.definitions import Args, Size
from dreambooth_tools.basics.errors import UserError
from dreambooth_tools.data.buckets import buckets_for
from dreambooth_tools.data.folders import folder_photos
from dreambooth_tools.data.images import Photo, measure
from dreambooth_tools.data.pairing import with_references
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
            has_pairs(args) and args.validation_data_dir and not args.validation_reference_dir
        )
    }
    add(
        "--validation_reference_dir",
        path_text,
        None,
        "Folder of the references of --validation_data_dir.",
        needs=["validation_data_dir"],
        refused=is_missing,
    )


def held_out_prompt(photo: Photo, subjects: list[Subject]) -> str:
    """A held-out photo's prompt. Among several subjects, its own is the one whose folder's name it lies under."""
    owners = [subject for subject in subjects if Path(subject.folder).name in Path(photo.name).parts] or subjects
    prompts = {subject.with_trigger(photo.caption) or subject.prompt for subject in owners}
    if len(prompts) > 1:
        remedy = f"Give it a caption, or put it in a folder named like its subject's: {Path(subjects[0].folder).name}."
        raise UserError(f"Nothing tells which subject {photo.name} shows. {remedy}")
    return prompts.pop()


def held_out_examples(
    args: Args, subjects: list[Subject], buckets: list[Size], view_class: type[View]
) -> list[Example]:
    """An example for each photo of --validation_data_dir, cropped at the centre."""
    if not args.validation_data_dir:
        return []
    subject = Subject(args.instance_prompt or "", args.validation_data_dir, "--validation_data_dir")
    photos = measure(folder_photos(Path(subject.folder), subject.flag, args))
    photos = [replace(photo, subject=subject, mask=None) for photo in photos]
    if args.validation_reference_dir:
        photos = with_references(photos, "validation_reference_dir", args)
    examples = []
    for index, photo in enumerate(photos):
        view = view_class.at(photo, buckets_for(photo, buckets, args)[0])
        examples.append(Example(view, held_out_prompt(photo, subjects), seed=index))
    return examples
