"""The photos of a run's subjects, checked before the model loads."""

from collections.abc import Callable, Sequence
from pathlib import Path

from dreambooth_tools.basics.console import format_first_few, warn
from dreambooth_tools.basics.definitions import Args
from dreambooth_tools.basics.errors import UserError
from dreambooth_tools.basics.notes import counted, note, warn_of_no_effect
from dreambooth_tools.basics.sequences import unique
from dreambooth_tools.data.caption_texts import interpret_captions
from dreambooth_tools.data.images import BACKGROUNDS, Photo, measure
from dreambooth_tools.data.inventory import Inventory, Role
from dreambooth_tools.data.layouts import find_subjects
from dreambooth_tools.data.listed_photos import find_listing, listed_photos
from dreambooth_tools.data.listing import list_files
from dreambooth_tools.data.pairing import with_masks, with_references
from dreambooth_tools.data.subjects import Subject
from dreambooth_tools.data.tables import dataset_photos, is_folder_of_images
from dreambooth_tools.data.tags import captions_of, with_captions, with_subject
from dreambooth_tools.options.parser import Parser
from dreambooth_tools.options.rules import has_pairs, training_resolutions

CaptionTest = Callable[[str, Subject], bool]
Roles = dict[Path, Role]


def add_flags(parser: Parser) -> None:
    add = parser.section("Photos and captions")
    add(
        "--prepend_trigger",
        bool,
        None,
        "Put the trigger before each caption that lacks it. Default: except for pairs.",
    )
    add("--trigger_separator", str, ",", "What stands between that trigger and the caption, before a space.")
    add(
        "--uncaptioned_photos",
        ["prompt", "empty", "skip"],
        "prompt",
        "A photo without a caption gets its subject's prompt; or an empty one if there is none; or is left out.",
    )
    add("--background", ["auto", *BACKGROUNDS], "auto", "Behind transparency. auto is white, unless that hides it.")


def with_prefix_and_suffix(photo: Photo, subject: Subject, args: Args) -> Photo:
    if not (args.caption_prefix or args.caption_suffix):
        return photo
    parts = [(args.caption_prefix, caption or subject.prompt, args.caption_suffix) for caption in captions_of(photo)]
    return with_captions(photo, [" ".join(filter(None, each)) for each in parts])


def any_caption(photo: Photo, test: CaptionTest) -> bool:
    return any(test(caption, photo.subject) for caption in captions_of(photo))


def with_trigger_in_front(photo: Photo, needs_it: CaptionTest, args: Args) -> Photo:
    subject = photo.subject
    opening = subject.trigger + args.trigger_separator
    captions = [f"{opening} {each}" if needs_it(each, subject) else each for each in captions_of(photo)]
    return with_captions(photo, captions)


def lacks_trigger(caption: str, subject: Subject) -> bool:
    return bool(caption) and not subject.is_named_in(caption)


def read_photos(subject: Subject, args: Args, roles: Roles) -> list[Photo]:
    """A subject's photos, with their texts as they were written. The roles of its files are added to `roles`."""
    listing = find_listing(args)
    if listing:
        return listed_photos(listing, args)
    if args.dataset_name:
        files = list_files(subject.root, subject.flag, args) if subject.root.is_dir() else []
        if not is_folder_of_images(files, args):
            return dataset_photos(subject.root, files, args)
    inventory = Inventory(subject, args)
    roles |= inventory.roles
    return inventory.photos()


def with_prompts(photos: list[Photo], subject: Subject, args: Args) -> list[Photo]:
    """A subject's photos, with the captions that their texts stand for."""
    photos = interpret_captions(photos, [subject], args)
    photos = [with_subject(with_prefix_and_suffix(photo, subject, args), subject) for photo in photos]
    lacking = [photo.name for photo in photos if any_caption(photo, lacks_trigger)]
    if lacking and args.prepend_trigger:
        note(f"added: the trigger {subject.trigger!r}, in front of {counted(lacking, 'caption')} without it", lacking)
        return [with_trigger_in_front(photo, lacks_trigger, args) for photo in photos]
    if lacking and not has_pairs(args):  # an instruction needs no trigger
        note(f"chosen: to leave {counted(lacking, 'caption')} without the trigger {subject.trigger!r}", lacking)
    return photos


def find_photos(args: Args, subjects: Sequence[Subject] = (), roles: Roles | None = None) -> list[Photo]:
    """The photos of some subjects or of all, checked, each with its caption, mask and reference."""
    photos = []
    for subject in subjects or find_subjects(args):
        photos += with_prompts(read_photos(subject, args, {} if roles is None else roles), subject, args)
    for flag in ("shuffle_caption", "caption_tag_dropout_rate"):
        if getattr(args, flag) and not any(photo.caption for photo in photos):
            warn_of_no_effect(f"--{flag} has no effect on photos without captions")
    without_words = [photo.name for photo in photos if not (photo.caption or photo.subject.prompt.strip())]
    if without_words and args.uncaptioned_photos != "prompt":
        note(f"chosen: an empty prompt for {counted(without_words, 'photo')} without a caption", without_words)
    elif without_words and not has_pairs(args):
        remedy = "Write a .txt file beside each, or give --instance_prompt (in a list of subjects, instance_prompt)"
        raise UserError(f"There is neither a caption nor a prompt for {format_first_few(without_words)}. {remedy}.")
    photos = measure(photos, args.background)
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
