"""The photos of a run's subjects, checked before the model loads."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from dreambooth_tools.basics.console import format_first_few, warn
from dreambooth_tools.basics.definitions import Args
from dreambooth_tools.basics.errors import UserError
from dreambooth_tools.basics.sequences import unique
from dreambooth_tools.data.folders import folder_photos
from dreambooth_tools.data.images import Photo, measure
from dreambooth_tools.data.layouts import find_classes, find_subjects, read_concepts
from dreambooth_tools.data.listing import folders_in_use, images_in, list_files
from dreambooth_tools.data.pairing import with_masks, with_references
from dreambooth_tools.data.subjects import Subject
from dreambooth_tools.data.tables import dataset_photos
from dreambooth_tools.options.parser import Parser
from dreambooth_tools.options.rules import generates_class_images, has_pairs, lists_subjects, training_resolutions


def add_flags(parser: Parser) -> None:
    add = parser.section("Photos and captions")
    add("--prepend_trigger", bool, False, "Put the trigger before each caption that lacks it.")


def check_subjects(args: Args) -> None:
    """Refuse folders that clash, and name what the options hold that will not be used."""
    subjects = find_subjects(args)
    owners = {Path(subject.folder).resolve(): subject for subject in subjects}
    for its_class in find_classes(args):
        owner = owners.setdefault(Path(its_class.folder).resolve(), its_class)
        if owner in subjects or owner.prompt != its_class.prompt:
            content = "the subject's photos" if owner in subjects else f"the class {owner.prompt!r} too"
            problem = f"{its_class.flag} {its_class.folder} is the folder of {content}"
            raise UserError(f"{problem}. Give it a folder of its own.")

    for subject in subjects:
        if subject.repeats * args.repeats > 10_000:
            raise UserError(f"With --repeats, {subject.folder} is repeated over 10,000 times. Lower either.")
        class_prompt = (subject.class_prompt or "").strip().casefold()
        if args.output_preservation_weight and class_prompt in ("", subject.prompt.strip().casefold()):
            remedy = "Give it a class_prompt without the trigger, such as 'a photo of dog'."
            raise UserError(f"--output_preservation_weight needs the class of {subject.prompt!r}. {remedy}")

    warn_of_unused_classes(subjects, args)
    for root in (args.train_data_dir, args.reg_data_dir):
        if root:
            warn_of_unused_folders(Path(root), owners, args)


def warn_of_unused_classes(subjects: list[Subject], args: Args) -> None:
    without_class = [repr(subject.prompt) for subject in subjects if not subject.classes]
    wants_class_images = args.reg_data_dir or args.with_prior_preservation
    if without_class and wants_class_images and not args.output_preservation_weight:
        names = format_first_few(without_class)
        warn(f"There is no folder of class images for {names}, so nothing preserves that class.")
    lists_classes = args.concepts_list and any(subject.classes for subject in read_concepts(args))
    if lists_classes and not generates_class_images(args):
        case = "with --reg_data_dir" if args.reg_data_dir else "without --with_prior_preservation"
        warn(f"The class_data_dir in --concepts_list has no effect {case}.")


def warn_of_unused_folders(root: Path, used: Collection[Path], args: Args) -> None:
    images = images_in(list_files(root, "--train_data_dir", folders_in_use(args)))
    entries = {root / path.relative_to(root).parts[0] for path in images}
    unused = sorted(path for path in entries if path.resolve() not in used)
    if unused:
        warn(f"Left out, as no folder of a subject or its class (like '10_ohwx dog'): {format_first_few(unused)}.")


def with_subject(photo: Photo, subject: Subject, prepend_trigger: bool) -> Photo:
    """The photo with its subject, and with the trigger filled into its caption."""
    caption = subject.with_trigger(photo.caption)
    if prepend_trigger and caption and not subject.is_named_in(caption):
        caption = f"{subject.trigger}, {caption}"
    return replace(photo, caption=caption, subject=subject)


def find_photos_of(subject: Subject, args: Args) -> list[Photo]:
    photos = dataset_photos(args) if args.dataset_name else folder_photos(Path(subject.folder), subject.flag, args)
    photos = [with_subject(photo, subject, args.prepend_trigger) for photo in photos]
    lacking = [photo.name for photo in photos if photo.caption and not subject.is_named_in(photo.caption)]
    if lacking and not has_pairs(args):  # an instruction needs no trigger
        source = repr(subject.prompt) if lists_subjects(args) else "--instance_prompt"
        problem = (
            f"The trigger {subject.identifier!r} of {source} is not in the caption of {format_first_few(lacking)}"
        )
        warn(f"{problem}. --prepend_trigger adds it.")
    return photos


def find_photos(args: Args) -> list[Photo]:
    """The subjects' photos, checked, each with its caption, mask and reference."""
    photos = []
    for subject in find_subjects(args):
        photos += find_photos_of(subject, args)
    for flag in ("prepend_trigger", "shuffle_caption", "caption_tag_dropout_rate"):
        if getattr(args, flag) and not any(photo.caption for photo in photos):
            warn(f"--{flag} has no effect on photos without captions.")
    photos = measure(photos)
    if has_pairs(args):
        photos = with_references(photos, "reference_dir", args)
    lowest = min(training_resolutions(args))
    small = [photo.name for photo in photos if min(photo.size) < lowest]
    if small:
        warn(f"Smaller than --resolution {lowest}, and may train blurred: {format_first_few(small)}.")
    return with_masks(photos, args)


def trigger_prompts(photos: Sequence[Photo]) -> list[str]:
    """What calls the LoRA up: each subject's prompt or, for pairs that have none, the first one's instruction."""
    prompts = unique(photo.subject.prompt for photo in photos if photo.subject.prompt)
    return prompts or [photos[0].caption]
