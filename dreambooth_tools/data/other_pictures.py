"""Telling the photos from the pictures that people and programs keep beside them."""

import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from urllib.parse import unquote

import numpy as np

from dreambooth_tools.basics.definitions import MIB, Args
from dreambooth_tools.basics.earlier_releases import follows_earlier_rules
from dreambooth_tools.basics.files import path_key, read_start
from dreambooth_tools.basics.notes import counted, note
from dreambooth_tools.data.doubts import doubt, keeps_doubtful
from dreambooth_tools.data.images import IMAGE_SUFFIXES, Photo, decode
from dreambooth_tools.data.layouts import COUNTED_FOLDER
from dreambooth_tools.data.listing import images_in, is_our_picture, is_sheet

SIDE_FOLDERS = {  # the names of folders that people keep beside their photos, and what those hold
    "regs?|regulari[sz]ations?|class|priors?": "class images (see --class_data_dir and --reg_data_dir)",
    "val|valid|validation|eval|test|held.?out": "held-out photos (see --validation_data_dir)",
    "masks?": "masks (see --mask_dir)",
    "thumbs|thumbnails|controls?|conditioning|edges|depth": "by-products",
}
OUTPUT_FOLDERS = "samples?|outputs?|generated|previews?|(txt|img)2img"  # where other programs leave their pictures


def is_named_like(folder_name: str, pattern: str) -> bool:
    return bool(re.fullmatch(rf"(?i)_?({pattern})([-_ ]?(images|imgs?|photos|pics|data|set|dir))?", folder_name))


def leave_out(files: Sequence[Path], others: Collection[Path], reason: str) -> list[Path]:
    """The files without the others, whose pictures are counted for the summary."""
    others = set(others)
    pictures = images_in([path for path in files if path in others])
    if pictures:
        note(f"left out: {counted(pictures, 'picture')}, {reason}", pictures)
    return [path for path in files if path not in others]


def without_our_pictures(files: Sequence[Path], args: Args) -> list[Path]:
    """Leave out what this project has generated or plotted, even if it was moved or renamed since."""
    if follows_earlier_rules(args):
        return list(files)
    is_left_out = is_sheet if keeps_doubtful(args) else is_our_picture
    return leave_out(files, [path for path in images_in(files) if is_left_out(path)], "made by this trainer")


def looks_like_a_mask(path: Path) -> bool:
    """Whether an image is grey or a cut-out."""
    image, _ = decode(Photo(str(path)), 64)
    pixels = np.asarray(image.convert("RGBA"))
    is_cut_out = pixels[..., 3].min() < 255
    is_grey = np.ptp(pixels[..., :3], axis=2).max() < 16
    return bool(is_cut_out or is_grey)


def separate_masks(files: Sequence[Path], args: Args) -> tuple[list[Path], dict[str, Path]]:
    """The files without the masks among them, and each mask by its photo's `path_key` without a suffix."""
    stems = {path_key(path.with_suffix("")) for path in images_in(files)}
    masks = {}
    strays = []
    coloured = []
    for path in images_in(files):
        match = re.fullmatch(r"(?i)(.+)[-_. ](masklabel|condlabel|mask)", path.stem)
        if not match:
            continue
        stem = path_key(path.with_name(match[1]))
        ending = match[2].lower()
        if stem in stems and (ending == "masklabel" or (ending == "mask" and looks_like_a_mask(path))):
            masks[stem] = path
        elif ending != "mask":  # OneTrainer's endings leave no doubt
            strays.append(path)
        elif stem in stems:
            coloured.append(path)
    if coloured:
        remedy = "Move masks to --mask_dir"
        doubt(args, "Named like a mask, but in colour", coloured, remedy, "train on such pictures as photos")
    taken = set(masks.values())
    files = [path for path in files if path not in taken]
    return leave_out(files, strays, "neither a photo nor the mask of one"), masks


def other_purpose(path: Path, folder: Path, has_train_split: bool) -> str | None:
    """What a file is, if its name or its folder's says that it is not of the subject."""
    parts = path.relative_to(folder).parts
    for name in parts[:-1]:
        for pattern, content in SIDE_FOLDERS.items():
            if is_named_like(name, pattern):
                return content
    if path.suffix.lower() not in IMAGE_SUFFIXES:
        return None
    if has_train_split and "train" not in parts[:-1]:
        return "something other than the train split"
    if re.fullmatch(r"(?i)(dataset[-_ ])?(cover|banner|thumbnail|preview|teaser)([-_ ]image)?\.\w+", "/".join(parts)):
        return "a cover picture"
    return None


def without_side_folders(files: list[Path], folder: Path, flag: str) -> list[Path]:
    """Leave out what is there for another purpose."""
    has_train_split = flag == "--dataset_name" and any(
        "train" in path.relative_to(folder).parent.parts for path in images_in(files)
    )
    purposes = {path: other_purpose(path, folder, has_train_split) for path in files}
    if all(purposes[path] for path in images_in(files)):
        return files  # then the names mean something else
    for purpose in sorted(set(filter(None, purposes.values()))):
        others = [path for path in files if purposes[path] == purpose]
        files = leave_out(files, others, f"named like {purpose}")
    return files


def files_in_output_folders(files: Sequence[Path], folder: Path, args: Args) -> set[Path]:
    """Those that lie where another trainer or a generator writes, unless all the pictures do."""
    found = set()
    for path in files:
        if any(is_named_like(name, OUTPUT_FOLDERS) for name in path.relative_to(folder).parent.parts):
            found.add(path)
    if keeps_doubtful(args) or found.issuperset(images_in(files)):
        return set()
    return found


def pictures_in_unlisted_folders(captions: dict[Path, str], listed: Collection[Path], roots: set[Path]) -> list[Path]:
    """Those in a folder of which the metadata lists none and none has a caption. `roots` hold the metadata files."""
    photo_folders = {path.parent for path, caption in captions.items() if caption or path in listed}
    if not photo_folders:
        return []
    return [path for path in captions if path.parent not in photo_folders and roots.intersection(path.parents)]


def check_readme(captions: dict[Path, str], listed: Collection[Path], folder: Path, args: Args) -> None:
    """A picture that a README shows may be a photo, or a figure. A caption settles that."""
    readme = folder / "README.md"
    if not readme.is_file():
        return
    text = os.fsdecode(read_start(readme, MIB))
    links = re.findall(r"""(?:\]\(\s*<?|src=["']?)([^)>"'\n]+)""", text)
    shown = {path_key(folder / unquote(link.strip())) for link in links}
    unclear = [path for path in captions if path_key(path) in shown and not captions[path] and path not in listed]
    if 0 < len(unclear) < len(captions):
        remedy = "Move away what is no photo of the subject"
        doubt(args, "README.md shows what may be a figure", unclear, remedy, "train on such pictures as photos")


def check_one_subject(images: Sequence[Path], folder: Path, flag: str, args: Args) -> None:
    """Folders that are named as in sd-scripts' layout may hold several subjects. "01_front" and "2023_trip" do not."""
    subfolders = {parent for path in images for parent in path.relative_to(folder).parents}
    named = [path for path in subfolders if COUNTED_FOLDER.fullmatch(path.name)]
    named = sorted(folder / path for path in named if re.match(r"[1-9]\d{0,2}_", path.name))
    if len(named) > 1:
        problem = f"{flag} takes one subject, and holds folders that each name their own"
        remedy = f"Train each under its own prompt with --train_data_dir {named[0].parent}"
        doubt(args, problem, named, remedy, "train them as one subject")
    elif named:
        note(
            "assumed: the prompt and repeats in a folder's name do not count, as only --train_data_dir reads them",
            named,
        )
