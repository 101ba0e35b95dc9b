"""The class images that exist, and the names of those that are still to be generated."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from dreambooth_tools.data.captions import FileIndex, add_listed_captions, match_by_stem, metadata_files, read_captions
from dreambooth_tools.data.images import Photo, measure
from dreambooth_tools.data.inventory import mask_role, stem_key
from dreambooth_tools.data.listing import (
    deciding_flag,
    images_in,
    is_beyond_search,
    is_our_picture,
    leave_out,
    list_files,
)
from dreambooth_tools.data.options import DataOptions
from dreambooth_tools.data.subjects import Subject, trigger_words_in
from dreambooth_tools.data.tags import captions_of, interpret_captions, with_captions, with_subject
from dreambooth_tools.utils.console import counted, note
from dreambooth_tools.utils.errors import UserError
from dreambooth_tools.utils.files import is_zip, read_png_text


def class_image_settings(prompt: str, options: DataOptions) -> dict[str, Any]:
    """What a class image of this run is generated with, as its PNG records it."""
    return {
        "prompt": prompt,
        "base": options.generator_key,
        "height": options.resolution,
        "width": options.resolution,
        "steps": options.class_inference_steps,
        "guidance_scale": options.class_guidance_scale,
    }


def is_of_this_run(picture: Path, its_class: Subject, options: DataOptions) -> bool:
    """For a picture that this trainer has made. The user's own always serve."""
    text = read_png_text(picture)
    if options.reuse_class_images or not options.generates_class_images:
        return "lora_scale" in text
    return all(text.get(key) == str(value) for key, value in class_image_settings(its_class.prompt, options).items())


def class_files(its_class: Subject, options: DataOptions) -> tuple[list[Path], list[Path]]:
    """All of a class's files, and its images: up to the number asked for, or all where none are generated."""
    files = list_files(its_class.root, its_class.flag, options) if its_class.root.exists() else []
    images = images_in(files)
    beyond = [path for path in images if is_beyond_search(path, its_class.root, options)]
    images = leave_out(images, beyond, f"by --photo_search {options.photo_search}")
    stems = set(map(stem_key, images))
    masks = [path for path in images if (role := mask_role(path, stems)) and role.kind != "photo"]
    images = leave_out(images, masks, "named like a class image's mask")
    unfit = [path for path in images if is_our_picture(path) and not is_of_this_run(path, its_class, options)]
    images = leave_out(images, unfit, "generated for another class prompt, base, size or way of sampling")
    return files, images[: options.num_class_images] if options.generates_class_images else images


def without_triggers(photos: list[Photo], subjects: Sequence[Subject]) -> list[Photo]:
    """A caption with a word of the trigger would pull the LoRA away from that word, and gives way to the prompt."""
    changed = {}
    for photo in photos:
        own = [photo.subject.prompt if trigger_words_in(each, subjects) else each for each in captions_of(photo)]
        if photo.subject.prompt and tuple(own) != captions_of(photo):
            changed[photo] = with_captions(photo, own)
    if changed:
        names = [photo.name for photo in changed]
        note(f"left out: the captions of {counted(names, 'class image')}, which have a word of the trigger", names)
    return [changed.get(photo, photo) for photo in photos]


def find_class_photos(its_class: Subject, subjects: Sequence[Subject], options: DataOptions) -> list[Photo]:
    """A class's images that exist, checked, each with its caption."""
    files, images = class_files(its_class, options)
    if not (images or options.generates_class_images):
        raise UserError(f"{its_class.folder} holds no images, and none are generated into {its_class.flag}. Add some.")
    index = FileIndex(files)
    listed: dict[Path, str] = {}
    for source in metadata_files(files, options):
        add_listed_captions(listed, source, index, options)
    texts = read_captions(images, index, match_by_stem(listed, images), its_class.root, options)
    photos = interpret_captions([Photo(str(path), text) for path, text in texts.items()], [its_class], options)
    photos = without_triggers([with_subject(photo, its_class) for photo in photos], subjects)
    return measure(photos, options.background)


def number_of(path: Path) -> int:
    return int(path.stem.removeprefix("class-"))


def first_free_number(folder: Path) -> int:
    """A name decides the seed, so none is used twice: a picture that the user has deleted would come back."""
    used = [-1]
    for path in folder.glob("class-[0-9][0-9][0-9][0-9][0-9]*.png"):
        with suppress(ValueError):
            used += [number_of(path), int(read_png_text(path).get("last_number", -1))]
    return max(used) + 1


def free_names(its_class: Subject, count: int, options: DataOptions) -> list[Path]:
    """For the class images that are still to be generated."""
    first = first_free_number(its_class.root)
    paths = [its_class.root / f"class-{number:05d}.png" for number in range(first, first + count)]
    if paths and (is_zip(its_class.folder) or deciding_flag(paths[0], its_class.root, options) == "exclude"):
        problem = f"{its_class.flag} {its_class.folder} lacks {count} images, and is a ZIP or under --exclude"
        raise UserError(f"{problem}. Give a folder for them, or add --no_generate_class_images.")
    return paths
