"""All that a run trains on: its subjects, its photos and class images, and the role of every file."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from dreambooth_tools.basics.archives import as_folder, as_shown
from dreambooth_tools.basics.console import format_first_few
from dreambooth_tools.basics.definitions import Args
from dreambooth_tools.basics.errors import UserError
from dreambooth_tools.basics.notes import note, warn_of_no_effect
from dreambooth_tools.basics.sequences import unique
from dreambooth_tools.data.class_images import find_class_photos, free_names
from dreambooth_tools.data.images import Photo
from dreambooth_tools.data.layouts import find_subjects, read_concepts
from dreambooth_tools.data.listing import check_patterns, images_in, is_our_picture, list_files, patterns_for
from dreambooth_tools.data.photos import Roles, find_photos
from dreambooth_tools.data.subjects import Subject
from dreambooth_tools.data.tags import captions_of
from dreambooth_tools.options.rules import generates_class_images, training_resolutions
from dreambooth_tools.options.values import given_flags


def check_subjects(subjects: list[Subject], classes: list[Subject], args: Args) -> None:
    """Refuse folders that clash, and name what the options hold that will not be used."""
    owners = {subject.root.resolve(): subject for subject in subjects}
    for its_class in classes:
        owner = owners.setdefault(its_class.root.resolve(), its_class)
        if owner in subjects or owner.prompt != its_class.prompt:
            content = "the subject's photos" if owner in subjects else f"the class {owner.prompt!r} too"
            problem = f"{its_class.flag} {its_class.folder} is the folder of {content}"
            raise UserError(f"{problem}. Give it a folder of its own.")

    for subject in subjects:
        if subject.repeats * args.repeats > 10_000:
            raise UserError(f"With --repeats, {subject.folder} is repeated over 10,000 times. Lower either.")
        if subject.resolution not in (None, *training_resolutions(args)):
            raise UserError(f"{subject.folder} has the resolution {subject.resolution}. Add that to --resolutions.")
        class_prompt = (subject.class_prompt or "").strip().casefold()
        is_unfit = class_prompt in ("", subject.prompt.strip().casefold())
        if args.output_preservation_weight and (is_unfit or subject.is_certainly_named_in(class_prompt)):
            remedy = "Give it a class_prompt without the trigger, such as 'a photo of dog'."
            raise UserError(f"--output_preservation_weight needs the class of {subject.prompt!r}. {remedy}")

    for root in map(as_folder, filter(None, [args.train_data_dir, args.reg_data_dir])):
        images = images_in(list_files(root, "--train_data_dir", args)) if root.resolve() not in owners else []
        entries = {root / path.relative_to(root).parts[0] for path in images}
        unused = sorted(path for path in entries if path.resolve() not in owners)
        if unused:
            note("left out: what lies in no folder of a subject or its class (like '10_ohwx dog')", unused)


def check_classes(subjects: list[Subject], args: Args) -> None:
    """Class images that were asked for must exist, and those that exist must have been asked for or declined."""
    without_class = [repr(subject.prompt) for subject in subjects if not subject.classes]
    wants_class_images = args.reg_data_dir or args.with_prior_preservation
    if wants_class_images and len(without_class) == len(subjects):
        remedy = "Give each a class_data_dir, or remove the flag to train without class images."
        raise UserError(f"--with_prior_preservation finds no folder of class images for any subject. {remedy}")
    if wants_class_images and without_class and not args.output_preservation_weight:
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
    for folder in map(as_folder, filter(None, [args.class_data_dir, *folders])):
        if folder.is_dir() and images_in(list_files(folder, "--class_data_dir", args)):
            remedy = "Add --with_prior_preservation to train on them, or --no_with_prior_preservation not to."
            raise UserError(f"The class images in {as_shown(folder)} would go unused. {remedy}")


@dataclass(frozen=True)
class TrainingSet:
    """It is read once, before the model loads, and a checkpoint stores its `inventory`."""

    subjects: list[Subject]
    photos: list[Photo]
    roles: Roles  # of each file in the subjects' folders
    class_photos: list[Photo]  # those that exist
    missing_class_images: dict[Path, Subject]  # the names of those still to be generated, each with its class

    @classmethod
    def read(cls, args: Args) -> Self:
        subjects = find_subjects(args)
        check_patterns(args)
        check_subjects(subjects, classes_of(subjects), args)
        check_classes(subjects, args)
        roles: Roles = {}
        return cls(subjects, find_photos(args, subjects, roles), roles, [], {}).with_class_images(args)

    def with_class_images(self, args: Args) -> Self:
        """With the class images as they are now, since the run generates those that are missing."""
        photos = []
        missing: dict[Path, Subject] = {}
        for its_class in classes_of(self.subjects):
            own = find_class_photos(its_class, self.subjects, args)
            photos += own
            if generates_class_images(args):
                missing |= dict.fromkeys(free_names(its_class, args.num_class_images - len(own), args), its_class)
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
