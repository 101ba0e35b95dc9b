"""The photos of a run's subjects, checked before the model loads."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from dreambooth_tools.basics.console import format_first_few, warn
from dreambooth_tools.basics.definitions import Args
from dreambooth_tools.basics.earlier_releases import follows_earlier_rules
from dreambooth_tools.basics.errors import UserError
from dreambooth_tools.basics.notes import counted, note, refuse, warn_of_no_effect
from dreambooth_tools.basics.sequences import unique
from dreambooth_tools.data.caption_texts import interpret_captions
from dreambooth_tools.data.folders import folder_photos
from dreambooth_tools.data.images import Photo, measure
from dreambooth_tools.data.layouts import find_classes, find_subjects, read_concepts
from dreambooth_tools.data.listed_photos import find_listing, listed_photos
from dreambooth_tools.data.listing import folders_in_use, images_in, list_files
from dreambooth_tools.data.pairing import with_masks, with_references
from dreambooth_tools.data.subjects import Subject, mentions
from dreambooth_tools.data.tables import dataset_photos
from dreambooth_tools.data.tags import captions_of, with_captions
from dreambooth_tools.options.parser import Parser
from dreambooth_tools.options.rules import has_pairs, training_resolutions
from dreambooth_tools.options.values import given_flags

CaptionTest = Callable[[str, Subject], bool]


def add_flags(parser: Parser) -> None:
    add = parser.section("Photos and captions")
    add(
        "--prepend_trigger",
        bool,
        None,
        "Put the trigger before each caption that lacks it. Default: on, except for pairs.",
    )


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

    check_classes(subjects, args)
    for root in (args.train_data_dir, args.reg_data_dir):
        if root:
            note_unused_folders(Path(root), owners, args)


def check_classes(subjects: list[Subject], args: Args) -> None:
    """Class images that were asked for must exist, and those that exist must have been asked for or declined."""
    without_class = [repr(subject.prompt) for subject in subjects if not subject.classes]
    wants_class_images = args.reg_data_dir or args.with_prior_preservation
    if wants_class_images and len(without_class) == len(subjects):
        remedy = "Give each a class_data_dir, or remove the flag to train without class images."
        refuse(args, f"--with_prior_preservation finds no folder of class images for any subject. {remedy}")
    elif wants_class_images and without_class and not args.output_preservation_weight:
        note("assumed: a subject without a folder of class images needs none", without_class)
    if args.with_prior_preservation and not args.reg_data_dir:
        return

    listed = read_concepts(args) if args.concepts_list else []
    folders = unique(its_class.folder for subject in listed for its_class in subject.classes)
    if folders:
        case = "with --reg_data_dir" if args.reg_data_dir else "without --with_prior_preservation"
        warn_of_no_effect(f"class_data_dir in --concepts_list has no effect {case}")
    if args.reg_data_dir or args.output_preservation_weight or "with_prior_preservation" in given_flags(args):
        return
    for folder in filter(None, [args.class_data_dir, *folders]):
        if Path(folder).is_dir() and images_in(list_files(Path(folder), "--class_data_dir", folders_in_use(args))):
            remedy = "Add --with_prior_preservation to train on them, or --no_with_prior_preservation not to."
            refuse(args, f"The class images in {folder} would go unused. {remedy}")


def note_unused_folders(root: Path, used: Collection[Path], args: Args) -> None:
    images = images_in(list_files(root, "--train_data_dir", folders_in_use(args)))
    entries = {root / path.relative_to(root).parts[0] for path in images}
    unused = sorted(path for path in entries if path.resolve() not in used)
    if unused:
        note("left out: what lies in no folder of a subject or its class (like '10_ohwx dog')", unused)


def with_subject(photo: Photo, subject: Subject) -> Photo:
    """The photo with its subject, and with the trigger filled into its captions."""
    captions = [subject.with_trigger(caption) for caption in captions_of(photo)]
    return with_captions(replace(photo, subject=subject), captions)


def with_prefix_and_suffix(photo: Photo, subject: Subject, args: Args) -> Photo:
    if not (args.caption_prefix or args.caption_suffix):
        return photo
    parts = [(args.caption_prefix, caption or subject.prompt, args.caption_suffix) for caption in captions_of(photo)]
    return with_captions(photo, [" ".join(filter(None, each)) for each in parts])


def any_caption(photo: Photo, test: CaptionTest) -> bool:
    return any(test(caption, photo.subject) for caption in captions_of(photo))


def with_trigger_in_front(photo: Photo, needs_it: CaptionTest) -> Photo:
    subject = photo.subject
    captions = [f"{subject.trigger}, {each}" if needs_it(each, subject) else each for each in captions_of(photo)]
    return with_captions(photo, captions)


def lacks_trigger(caption: str, subject: Subject, args: Args) -> bool:
    words = subject.identifier.split() if follows_earlier_rules(args) else subject.key_words
    return bool(caption) and not all(mentions(caption, word) for word in words)


def read_photos(subject: Subject, args: Args) -> list[Photo]:
    listing = find_listing(args)
    if listing:
        return listed_photos(listing, args)
    if args.dataset_name:
        return dataset_photos(args)
    return folder_photos(Path(subject.folder), subject.flag, args, subject.metadata_file)


def find_photos_of(subject: Subject, args: Args) -> list[Photo]:
    photos = interpret_captions(read_photos(subject, args), args)
    photos = [with_subject(with_prefix_and_suffix(photo, subject, args), subject) for photo in photos]
    lacks_it = partial(lacks_trigger, args=args)
    lacking = [photo.name for photo in photos if any_caption(photo, lacks_it)]
    if lacking and args.prepend_trigger:
        note(f"added: the trigger {subject.trigger!r}, in front of {counted(lacking, 'caption')} without it", lacking)
        return [with_trigger_in_front(photo, lacks_it) for photo in photos]
    if lacking and not has_pairs(args):  # an instruction needs no trigger
        note(f"chosen: to leave {counted(lacking, 'caption')} without the trigger {subject.trigger!r}", lacking)
    return photos


def find_photos(args: Args) -> list[Photo]:
    """The subjects' photos, checked, each with its caption, mask and reference."""
    photos = []
    for subject in find_subjects(args):
        photos += find_photos_of(subject, args)
    for flag in ("shuffle_caption", "caption_tag_dropout_rate"):
        if getattr(args, flag) and not any(photo.caption for photo in photos):
            warn_of_no_effect(f"--{flag} has no effect on photos without captions")
    without_words = [photo.name for photo in photos if not (photo.caption or photo.subject.prompt.strip())]
    if without_words and not has_pairs(args):
        remedy = "Write a .txt file beside each, or give --instance_prompt (in a list of subjects, instance_prompt)"
        raise UserError(f"There is neither a caption nor a prompt for {format_first_few(without_words)}. {remedy}.")
    photos = measure(photos)
    if has_pairs(args):
        photos = with_references(photos, "reference_dir", args)
    lowest = min(training_resolutions(args))
    small = [photo.name for photo in photos if min(photo.size) < lowest]
    if small:
        warn(f"Smaller than --resolution {lowest}, and may train blurred: {format_first_few(small)}.")
    return with_masks(photos, args)


def trigger_prompts(photos: Sequence[Photo]) -> list[str]:
    """What calls the LoRA up: the prompt of each subject that some example names, or else the first caption."""
    named = [photo.subject for photo in photos if not photo.caption or photo.subject.is_named_in(photo.caption)]
    return unique(subject.prompt for subject in named if subject.prompt) or [photos[0].caption]
