"""Giving each photo its mask, and in editing its reference: the picture from before the edit."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from dreambooth_tools.basics.console import format_first_few
from dreambooth_tools.basics.definitions import Args, Size
from dreambooth_tools.basics.errors import UserError
from dreambooth_tools.basics.files import path_key, sha256
from dreambooth_tools.basics.notes import counted, note, refuse
from dreambooth_tools.data.doubts import doubt
from dreambooth_tools.data.images import Photo, decode, measure, to_mask
from dreambooth_tools.data.listing import folders_in_use, images_in, list_files
from dreambooth_tools.options.parser import Parser
from dreambooth_tools.options.rules import lists_subjects
from dreambooth_tools.options.types import path_text


def add_flags(parser: Parser) -> None:
    add = parser.section("Photos and captions")
    add("--mask_dir", path_text, None, "Folder of masks named like the photos: white is learnt, black is not.")

    add = parser.section("Editing")
    class_images = ["with_prior_preservation", "reg_data_dir"]
    add(
        "--reference_dir",
        path_text,
        None,
        "Folder of the pictures before the edit, named like the photos.",
        excludes=["cond_image_column", *class_images],
    )
    add(
        "--cond_image_column",
        str,
        None,
        "Column of those references in a data set.",
        needs=["dataset_name"],
        excludes=class_images,
    )


def has_same_shape(size: Size, other: Size) -> bool:
    return math.isclose(size[0] / size[1], other[0] / other[1], rel_tol=0.02)


def find_namesakes(photos: Sequence[Photo], flag: str, noun: str, args: Args) -> list[Photo]:
    """For each photo, the image in a flag's folder that has its name. Another suffix will do."""
    folder = Path(getattr(args, flag))
    by_stem: dict[str, list[Path]] = {}
    for path in images_in(list_files(folder, f"--{flag}", folders_in_use(args))):
        by_stem.setdefault(path_key(path.with_suffix("")), []).append(path)

    found = []
    for index, photo in enumerate(photos):
        root = Path(photo.subject.folder)
        if lists_subjects(args) and flag != "validation_reference_dir":  # then each subject has a subfolder
            root = root.parent
        name = str(index) if photo.opener else Path(photo.name).relative_to(root).with_suffix("")
        paths = by_stem.get(path_key(folder / name))
        if not paths:
            raise UserError(f"--{flag} has no {noun} for {photo.name}. Add {folder / name}.png.")
        paths = [path for path in paths if path.suffix == Path(photo.name).suffix] or paths
        if len(paths) > 1:
            refuse(args, f"Each of {format_first_few(paths)} could be the {noun} of {photo.name}. Keep one.")
        found.append(Photo(str(paths[-1])))
    return found


def with_mask(photo: Photo, mask: Photo) -> Photo:
    """The photo with its mask, once that is checked."""
    image, size = decode(mask, 64)
    if not has_same_shape(size, photo.size):
        raise UserError(f"{mask.name} has another shape than {photo.name}. Draw the mask over the whole photo.")
    if not to_mask(image).getbbox():
        raise UserError(f"{mask.name} is all black, so nothing would be learnt. Paint the subject white.")
    return replace(photo, mask=replace(mask, digest=sha256(Path(mask.name))))


def with_masks(photos: Sequence[Photo], args: Args) -> list[Photo]:
    """The photos with their masks, checked: those in --mask_dir, or else those beside them."""
    if not args.mask_dir:
        return [with_mask(photo, photo.mask) if photo.mask else photo for photo in photos]
    beside = [photo.mask.name for photo in photos if photo.mask]
    if beside:
        note(f"left out: {counted(beside, 'mask')} beside the photos, in favour of --mask_dir", beside)
    masks = find_namesakes(photos, "mask_dir", "mask", args)
    return [with_mask(photo, mask) for photo, mask in zip(photos, masks, strict=True)]


def with_references(photos: Sequence[Photo], flag: str, args: Args) -> list[Photo]:
    """The photos with their references, checked: those of their data set, or else those in a flag's folder."""
    references = [photo.reference for photo in photos if photo.reference]
    references = measure(references or find_namesakes(photos, flag, "reference", args))
    pairs = list(zip(photos, references, strict=True))
    if all(photo.digest == reference.digest for photo, reference in pairs):
        source = flag if getattr(args, flag) else "cond_image_column"
        raise UserError(f"--{source} gives each photo as its own reference. Give the pictures from before the edit.")

    misshapen = [reference.name for photo, reference in pairs if not has_same_shape(reference.size, photo.size)]
    if misshapen:
        problem = "A reference has another shape than its photo, so the two may not line up"
        doubt(args, problem, misshapen, "Crop each pair alike", "crop such references to match")

    without_instruction = [photo.name for photo in photos if not (photo.caption or photo.subject.prompt.strip())]
    if without_instruction and not lists_subjects(args):
        remedy = "Give --instance_prompt, --caption_column, or a .txt file beside each"
        raise UserError(f"There is no instruction for {format_first_few(without_instruction)}. {remedy}.")

    sidecars = [Path(reference.name).with_suffix(".txt") for reference in references]
    sidecars = [path for path in sidecars if path.is_file()]
    if sidecars and not any(photo.caption for photo in photos):
        remedy = "Move instructions beside the edited photos"
        doubt(args, "Captions lie beside the references", sidecars, remedy, "train without those captions")
    return [replace(photo, reference=reference) for photo, reference in pairs]
