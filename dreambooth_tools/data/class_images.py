"""The class images that exist, and the names of those that are still to be generated."""

import itertools
from collections.abc import Sequence
from pathlib import Path

from dreambooth_tools.basics.console import format_first_few, warn
from dreambooth_tools.basics.definitions import Args
from dreambooth_tools.basics.errors import UserError
from dreambooth_tools.basics.files import read_png_text
from dreambooth_tools.basics.sequences import unique
from dreambooth_tools.data.captions import read_captions
from dreambooth_tools.data.images import Photo, measure, subjects_of
from dreambooth_tools.data.layouts import find_classes
from dreambooth_tools.data.listing import folders_in_use, images_in, list_files, separate_masks
from dreambooth_tools.data.photos import with_subject
from dreambooth_tools.data.subjects import Subject
from dreambooth_tools.options.rules import generates_class_images


def class_files(its_class: Subject, args: Args) -> list[Path]:
    """A class's captions and its images: all of --reg_data_dir, otherwise up to the number asked for."""
    folder = Path(its_class.folder)
    if not folder.exists():
        return []
    files, _ = separate_masks(list_files(folder, its_class.flag, folders_in_use(args)))
    if args.reg_data_dir:
        return files
    surplus = set(images_in(files)[args.num_class_images :])
    return [path for path in files if path not in surplus]


def class_image_paths(args: Args) -> list[Path]:
    """The class images that exist and are trained on."""
    paths = []
    for its_class in find_classes(args):
        paths += images_in(class_files(its_class, args))
    return paths


def find_class_photos(args: Args) -> list[Photo]:
    """Those class images, checked, each with its caption and its class."""
    photos = []
    for its_class in find_classes(args):
        captions = read_captions(class_files(its_class, args), args)
        if args.reg_data_dir and not captions:
            problem = f"{its_class.folder} holds no images, and none are generated into --reg_data_dir"
            raise UserError(f"{problem}. Add some.")
        for path, caption in captions.items():
            photos.append(with_subject(Photo(str(path), caption), its_class, prepend_trigger=False))
    return measure(photos)


def missing_class_images(args: Args) -> list[Path]:
    """Free names for the class images that have yet to be generated."""
    if not generates_class_images(args):
        return []
    paths: list[Path] = []
    for its_class in find_classes(args):
        missing = args.num_class_images - len(images_in(class_files(its_class, args)))
        names = (Path(its_class.folder, f"class-{index:05d}.png") for index in itertools.count())
        free = (path for path in names if not path.exists())
        paths += itertools.islice(free, missing)
    return unique(paths)


def warn_of_other_class_prompts(class_photos: Sequence[Photo]) -> None:
    """A class image that this script generated records its prompt, which should be its class's."""
    for its_class in subjects_of(class_photos):
        others = {}
        for photo in class_photos:
            if photo.subject != its_class or photo.caption:
                continue
            text = read_png_text(Path(photo.name))
            if "lora_scale" in text and text.get("prompt", its_class.prompt) != its_class.prompt:
                others[Path(photo.name).name] = repr(text["prompt"])
        if others:
            names = format_first_few(list(others))
            prompts = format_first_few(sorted(set(others.values())))
            problem = f"{names} in {its_class.folder}: generated for {prompts}, not {its_class.prompt!r}"
            warn(f"{problem}. Give each --class_prompt a --class_data_dir of its own.")
