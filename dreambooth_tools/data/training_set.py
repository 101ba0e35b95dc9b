"""All that a run trains on: its subjects, its photos and class images, and the role of every file."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from dreambooth_tools.data.class_images import find_class_photos, free_names
from dreambooth_tools.data.images import Photo, measure
from dreambooth_tools.data.inventory import Inventory, Role
from dreambooth_tools.data.listing import (
    check_patterns,
    find_subjects,
    images_in,
    is_our_picture,
    list_files,
    patterns_for,
    read_concepts,
)
from dreambooth_tools.data.masks import with_masks
from dreambooth_tools.data.options import DataOptions
from dreambooth_tools.data.pairing import with_references
from dreambooth_tools.data.subjects import Subject
from dreambooth_tools.data.tables import dataset_photos, find_listing, is_folder_of_images, listed_photos
from dreambooth_tools.data.tags import captions_of, interpret_captions, with_captions, with_subject
from dreambooth_tools.utils.basics import unique
from dreambooth_tools.utils.console import as_shown, counted, format_first_few, note, warn, warn_of_no_effect
from dreambooth_tools.utils.errors import UserError
from dreambooth_tools.utils.files import as_folder

CaptionTest = Callable[[str, Subject], bool]
Roles = dict[Path, Role]


def with_prefix_and_suffix(photo: Photo, subject: Subject, options: DataOptions) -> Photo:
    if not (options.caption_prefix or options.caption_suffix):
        return photo
    parts = [
        (options.caption_prefix, caption or subject.prompt, options.caption_suffix) for caption in captions_of(photo)
    ]
    return with_captions(photo, [" ".join(filter(None, each)) for each in parts])


def any_caption(photo: Photo, test: CaptionTest) -> bool:
    return any(test(caption, photo.subject) for caption in captions_of(photo))


def with_trigger_in_front(photo: Photo, needs_it: CaptionTest, options: DataOptions) -> Photo:
    subject = photo.subject
    opening = subject.trigger + options.trigger_separator
    captions = [f"{opening} {each}" if needs_it(each, subject) else each for each in captions_of(photo)]
    return with_captions(photo, captions)


def lacks_trigger(caption: str, subject: Subject) -> bool:
    return bool(caption) and not subject.is_named_in(caption)


def read_photos(subject: Subject, options: DataOptions, roles: Roles) -> list[Photo]:
    """A subject's photos, with their texts as they were written. The roles of its files are added to `roles`."""
    listing = find_listing(options)
    if listing:
        return listed_photos(listing, options)
    if options.dataset_name:
        files = list_files(subject.root, subject.flag, options) if subject.root.is_dir() else []
        if not is_folder_of_images(files, options):
            return dataset_photos(subject.root, files, options)
    inventory = Inventory(subject, options)
    roles |= inventory.roles
    return inventory.photos()


def with_prompts(photos: list[Photo], subject: Subject, options: DataOptions) -> list[Photo]:
    """A subject's photos, with the captions that their texts stand for."""
    photos = interpret_captions(photos, [subject], options)
    photos = [with_subject(with_prefix_and_suffix(photo, subject, options), subject) for photo in photos]
    lacking = [photo.name for photo in photos if any_caption(photo, lacks_trigger)]
    if lacking and options.prepend_trigger:
        note(f"added: the trigger {subject.trigger!r}, in front of {counted(lacking, 'caption')} without it", lacking)
        return [with_trigger_in_front(photo, lacks_trigger, options) for photo in photos]
    if lacking and not options.has_pairs:  # an instruction needs no trigger
        note(f"chosen: to leave {counted(lacking, 'caption')} without the trigger {subject.trigger!r}", lacking)
    return photos


def find_photos(options: DataOptions, subjects: Sequence[Subject] = (), roles: Roles | None = None) -> list[Photo]:
    """The photos of some subjects or of all, checked, each with its caption, mask and reference."""
    photos = []
    for subject in subjects or find_subjects(options):
        photos += with_prompts(read_photos(subject, options, {} if roles is None else roles), subject, options)
    for flag in ("shuffle_caption", "caption_tag_dropout_rate"):
        if getattr(options, flag) and not any(photo.caption for photo in photos):
            warn_of_no_effect(f"--{flag} has no effect on photos without captions")
    without_words = [photo.name for photo in photos if not (photo.caption or photo.subject.prompt.strip())]
    if without_words and options.uncaptioned_photos != "prompt":
        note(f"chosen: an empty prompt for {counted(without_words, 'photo')} without a caption", without_words)
    elif without_words and not options.has_pairs:
        remedy = "Write a .txt file beside each, or give --instance_prompt (in a list of subjects, instance_prompt)"
        raise UserError(f"There is neither a caption nor a prompt for {format_first_few(without_words)}. {remedy}.")
    photos = measure(photos, options.background)
    if options.has_pairs:
        photos = with_references(photos, "reference_dir", options)
    lowest = min(options.training_resolutions)
    small = [photo.name for photo in photos if min(photo.size) < lowest]
    if small:
        warn(f"Smaller than --resolution {lowest}, and may train blurred: {format_first_few(small)}.")
    return with_masks(photos, options)


def trigger_prompts(photos: Sequence[Photo]) -> list[str]:
    """What calls the LoRA up: the prompt of each subject that some example names, or else the first caption."""
    named = [photo.subject for photo in photos if not photo.caption or photo.subject.is_named_in(photo.caption)]
    return unique(subject.prompt for subject in named if subject.prompt) or [photos[0].caption]


def check_subjects(subjects: list[Subject], classes: list[Subject], options: DataOptions) -> None:
    """Refuse folders that clash, and name what the options hold that will not be used."""
    owners = {subject.root.resolve(): subject for subject in subjects}
    for its_class in classes:
        owner = owners.setdefault(its_class.root.resolve(), its_class)
        if owner in subjects or owner.prompt != its_class.prompt:
            content = "the subject's photos" if owner in subjects else f"the class {owner.prompt!r} too"
            problem = f"{its_class.flag} {its_class.folder} is the folder of {content}"
            raise UserError(f"{problem}. Give it a folder of its own.")

    for subject in subjects:
        if subject.repeats * options.repeats > 10_000:
            raise UserError(f"With --repeats, {subject.folder} is repeated over 10,000 times. Lower either.")
        if subject.resolution not in (None, *options.training_resolutions):
            raise UserError(f"{subject.folder} has the resolution {subject.resolution}. Add that to --resolutions.")
        class_prompt = (subject.class_prompt or "").strip().casefold()
        is_unfit = class_prompt in ("", subject.prompt.strip().casefold())
        if options.output_preservation_weight and (is_unfit or subject.is_certainly_named_in(class_prompt)):
            remedy = "Give it a class_prompt without the trigger, such as 'a photo of dog'."
            raise UserError(f"--output_preservation_weight needs the class of {subject.prompt!r}. {remedy}")

    for root in map(as_folder, filter(None, [options.train_data_dir, options.reg_data_dir])):
        images = images_in(list_files(root, "--train_data_dir", options)) if root.resolve() not in owners else []
        entries = {root / path.relative_to(root).parts[0] for path in images}
        unused = sorted(path for path in entries if path.resolve() not in owners)
        if unused:
            note("left out: what lies in no folder of a subject or its class (like '10_ohwx dog')", unused)


def check_classes(subjects: list[Subject], options: DataOptions) -> None:
    """Class images that were asked for must exist, and those that exist must have been asked for or declined."""
    without_class = [repr(subject.prompt) for subject in subjects if not subject.classes]
    wants_class_images = options.reg_data_dir or options.with_prior_preservation
    if wants_class_images and len(without_class) == len(subjects):
        remedy = "Give each a class_data_dir, or remove the flag to train without class images."
        raise UserError(f"--with_prior_preservation finds no folder of class images for any subject. {remedy}")
    if wants_class_images and without_class and not options.output_preservation_weight:
        note("assumed: a subject without a folder of class images needs none", without_class)
    if options.with_prior_preservation and not options.reg_data_dir:
        return

    listed = read_concepts(options) if options.concepts_list else []
    folders = unique(its_class.folder for subject in listed for its_class in subject.classes)
    if folders:
        case = "with --reg_data_dir" if options.reg_data_dir else "without --with_prior_preservation"
        warn_of_no_effect(f"class_data_dir in --concepts_list has no effect {case}")
    if options.reg_data_dir or options.output_preservation_weight or options.declines_class_images:
        return
    for folder in map(as_folder, filter(None, [options.class_data_dir, *folders])):
        if folder.is_dir() and images_in(list_files(folder, "--class_data_dir", options)):
            remedy = "Add --with_prior_preservation to train on them, or --no_with_prior_preservation not to."
            raise UserError(f"The class images in {as_shown(folder)} would go unused. {remedy}")


@dataclass(frozen=True)
class TrainingSet:
    """It is read once, before the model loads, and a checkpoint stores its `inventory`."""

    options: DataOptions
    subjects: list[Subject]
    photos: list[Photo]
    roles: Roles  # of each file in the subjects' folders
    class_photos: list[Photo]  # those that exist
    missing_class_images: dict[Path, Subject]  # the names of those still to be generated, each with its class

    @classmethod
    def read(cls, options: DataOptions) -> Self:
        subjects = find_subjects(options)
        check_patterns(options)
        check_subjects(subjects, classes_of(subjects), options)
        check_classes(subjects, options)
        roles: Roles = {}
        return cls(options, subjects, find_photos(options, subjects, roles), roles, [], {}).with_class_images()

    @property
    def images_per_epoch(self) -> int:
        """The photos with their repeats, or a class's images if those are more."""
        images = sum(photo.subject.repeats for photo in self.photos) * self.options.repeats
        if self.options.generates_class_images:
            images = max(images, self.options.num_class_images)
        return 2 * images if self.options.alternate_class_images else images

    @property
    def examples_per_photo(self) -> int:
        """2 if every photo has a class image beside it in its batch."""
        are_paired = all(photo.subject.classes for photo in self.photos) and not self.options.alternate_class_images
        return 2 if are_paired else 1

    def with_class_images(self) -> Self:
        """With the class images as they are now, since the run generates those that are missing."""
        options = self.options
        photos = []
        missing: dict[Path, Subject] = {}
        for its_class in classes_of(self.subjects):
            own = find_class_photos(its_class, self.subjects, options)
            photos += own
            if options.generates_class_images:
                missing |= dict.fromkeys(
                    free_names(its_class, options.num_class_images - len(own), options), its_class
                )
        digests = {photo.digest for photo in self.photos}
        copies = [Path(photo.name) for photo in photos if photo.digest in digests]
        if copies:
            problem = f"The subject's own photos are among its class images: {format_first_few(copies)}"
            raise UserError(f"{problem}. Keep each in one of the two folders, or add --exclude {patterns_for(copies)}")
        return replace(self, class_photos=photos, missing_class_images=missing)

    def inventory(self) -> dict[str, Any]:
        """As JSON. Class images that were generated are left out, since a new machine generates them again."""

        def entry(photo: Photo) -> dict[str, Any]:
            return {
                "name": as_shown(photo.name),
                "digest": photo.digest,
                "captions": list(captions_of(photo)),
                "prompt": photo.subject.prompt,
                "trigger_words": sorted(photo.subject.trigger_words),
                "repeats": photo.subject.repeats,
                "resolution": photo.subject.resolution,
                "class_prompt": photo.subject.class_prompt,
                "mask": photo.mask and photo.mask.digest,
                "references": [reference.digest for reference in photo.references],
            }

        return {
            "photos": [entry(photo) for photo in self.photos],
            "class_images": [entry(each) for each in self.class_photos if not is_our_picture(Path(each.name))],
            "roles": {as_shown(path): ", ".join(filter(None, role[:2])) for path, role in self.roles.items()},
        }


def classes_of(subjects: list[Subject]) -> list[Subject]:
    """The classes whose images are trained on, each once."""
    return unique(its_class for subject in subjects for its_class in subject.classes)
