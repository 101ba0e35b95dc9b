"""The class images that exist, and the names of those that are still to be generated."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from dreambooth_tools.basics.archives import is_zip
from dreambooth_tools.basics.definitions import Args
from dreambooth_tools.basics.errors import UserError
from dreambooth_tools.basics.files import read_png_text
from dreambooth_tools.basics.notes import counted, note
from dreambooth_tools.data import captions
from dreambooth_tools.data.caption_texts import interpret_captions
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
from dreambooth_tools.data.subjects import Subject, trigger_words_in
from dreambooth_tools.data.tags import captions_of, with_captions, with_subject
from dreambooth_tools.options.parser import Parser
from dreambooth_tools.options.rules import NO_GENERATED_CLASS_IMAGES, generates_class_images, together_with, without


def add_flags(parser: Parser) -> None:
    add = parser.section("Keeping the class", idle=NO_GENERATED_CLASS_IMAGES)
    add("--reuse_class_images", bool, None, "Also use those that were generated for another prompt, base or size.")
    add(
        "--generate_class_images",
        bool,
        True,
        "Generate those that are missing. If not, all that are there are used.",
        idle=without("with_prior_preservation") | together_with("reg_data_dir"),
    )


def class_image_settings(prompt: str, args: Args) -> dict[str, Any]:
    """What a class image of this run is generated with, as its PNG records it."""
    return {
        "prompt": prompt,
        "base": getattr(args, "generator_key", None),
        "height": args.resolution,
        "width": args.resolution,
        "steps": args.class_inference_steps,
        "guidance_scale": args.class_guidance_scale,
    }


def is_of_this_run(picture: Path, its_class: Subject, args: Args) -> bool:
    """For a picture that this trainer has made. The user's own always serve."""
    text = read_png_text(picture)
    if args.reuse_class_images or not generates_class_images(args):
        return "lora_scale" in text
    return all(text.get(key) == str(value) for key, value in class_image_settings(its_class.prompt, args).items())


def class_files(its_class: Subject, args: Args) -> tuple[list[Path], list[Path]]:
    """All of a class's files, and its images: up to the number asked for, or all where none are generated."""
    files = list_files(its_class.root, its_class.flag, args) if its_class.root.exists() else []
    images = images_in(files)
    beyond = [path for path in images if is_beyond_search(path, its_class.root, args)]
    images = leave_out(images, beyond, f"by --photo_search {args.photo_search}")
    stems = set(map(stem_key, images))
    masks = [path for path in images if (role := mask_role(path, stems)) and role.kind != "photo"]
    images = leave_out(images, masks, "named like a class image's mask")
    unfit = [path for path in images if is_our_picture(path) and not is_of_this_run(path, its_class, args)]
    images = leave_out(images, unfit, "generated for another class prompt, base, size or way of sampling")
    return files, images[: args.num_class_images] if generates_class_images(args) else images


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


def find_class_photos(its_class: Subject, subjects: Sequence[Subject], args: Args) -> list[Photo]:
    """A class's images that exist, checked, each with its caption."""
    files, images = class_files(its_class, args)
    if not (images or generates_class_images(args)):
        raise UserError(f"{its_class.folder} holds no images, and none are generated into {its_class.flag}. Add some.")
    index = captions.FileIndex(files)
    listed: dict[Path, str] = {}
    for source in captions.metadata_files(files, args):
        captions.add_listed_captions(listed, source, index, args)
    texts = captions.read_captions(images, index, captions.match_by_stem(listed, images), its_class.root, args)
    photos = interpret_captions([Photo(str(path), text) for path, text in texts.items()], [its_class], args)
    photos = without_triggers([with_subject(photo, its_class) for photo in photos], subjects)
    return measure(photos, args.background)


def number_of(path: Path) -> int:
    return int(path.stem.removeprefix("class-"))


def first_free_number(folder: Path) -> int:
    """A name decides the seed, so none is used twice: a picture that the user has deleted would come back."""
    used = [-1]
    for path in folder.glob("class-[0-9][0-9][0-9][0-9][0-9]*.png"):
        with suppress(ValueError):
            used += [number_of(path), int(read_png_text(path).get("last_number", -1))]
    return max(used) + 1


def free_names(its_class: Subject, count: int, args: Args) -> list[Path]:
    """For the class images that are still to be generated."""
    first = first_free_number(its_class.root)
    paths = [its_class.root / f"class-{number:05d}.png" for number in range(first, first + count)]
    if paths and (is_zip(its_class.folder) or deciding_flag(paths[0], its_class.root, args) == "exclude"):
        problem = f"{its_class.flag} {its_class.folder} lacks {count} images, and is a ZIP or under --exclude"
        raise UserError(f"{problem}. Give a folder for them, or add --no_generate_class_images.")
    return paths
