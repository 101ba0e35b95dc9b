"""The class images that exist, and the names of those that are still to be generated."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from dreambooth_tools.basics.definitions import Args
from dreambooth_tools.basics.earlier_releases import follows_earlier_rules
from dreambooth_tools.basics.errors import UserError
from dreambooth_tools.basics.files import read_png_text
from dreambooth_tools.basics.sequences import unique
from dreambooth_tools.data.caption_texts import interpret_captions
from dreambooth_tools.data.captions import metadata_files, read_captions, read_listed_captions
from dreambooth_tools.data.images import Photo, measure
from dreambooth_tools.data.layouts import find_classes
from dreambooth_tools.data.listing import folders_in_use, images_in, is_our_picture, list_files
from dreambooth_tools.data.other_pictures import leave_out, separate_masks
from dreambooth_tools.data.photos import with_subject
from dreambooth_tools.data.subjects import Subject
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


def unfit_pictures(images: Sequence[Path], its_class: Subject, args: Args) -> list[Path]:
    """This trainer's pictures that are no class images of this run. The user's own always are."""
    settings = {key: str(value) for key, value in class_image_settings(its_class.prompt, args).items()}
    unfit = []
    for path in filter(is_our_picture, images):
        text = read_png_text(path)
        if args.reuse_class_images or not generates_class_images(args):
            is_fit = "lora_scale" in text or follows_earlier_rules(args)
        else:
            is_fit = all(text.get(key) == value for key, value in settings.items())
        if not is_fit:
            unfit.append(path)
    return unfit


def class_files(its_class: Subject, args: Args) -> list[Path]:
    """A class's captions and its images: up to the number asked for, or all where none are generated."""
    folder = Path(its_class.folder)
    if not folder.exists():
        return []
    files, _ = separate_masks(list_files(folder, its_class.flag, folders_in_use(args)), args)
    unfit = unfit_pictures(images_in(files), its_class, args)
    files = leave_out(files, unfit, "generated for another class prompt, base, size or way of sampling")
    if not generates_class_images(args):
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
        files = class_files(its_class, args)
        captions = read_captions(files, read_listed_captions(metadata_files(files), files, args), args)
        if not (captions or generates_class_images(args)):
            problem = f"{its_class.folder} holds no images, and none are generated into {its_class.flag}"
            raise UserError(f"{problem}. Add some.")
        own = interpret_captions([Photo(str(path), caption) for path, caption in captions.items()], args)
        photos += [with_subject(photo, its_class) for photo in own]
    return measure(photos)


def number_of(path: Path) -> int:
    return int(path.stem.removeprefix("class-"))


def first_free_number(folder: Path) -> int:
    """A name decides the seed, so none is used twice: a picture that the user has deleted would come back."""
    used = [-1]
    for path in folder.glob("class-[0-9][0-9][0-9][0-9][0-9]*.png"):
        with suppress(ValueError):
            used += [number_of(path), int(read_png_text(path).get("last_number", -1))]
    return max(used) + 1


def missing_class_images(args: Args) -> list[Path]:
    """Free names for the class images that have yet to be generated."""
    if not generates_class_images(args):
        return []
    paths: list[Path] = []
    for its_class in find_classes(args):
        missing = args.num_class_images - len(images_in(class_files(its_class, args)))
        if missing > 0:
            first = first_free_number(Path(its_class.folder))
            paths += [Path(its_class.folder, f"class-{number:05d}.png") for number in range(first, first + missing)]
    return unique(paths)
