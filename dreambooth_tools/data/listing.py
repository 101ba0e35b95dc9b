"""Finding the files of a folder of photos, and telling the photos from what people keep beside them."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from dreambooth_tools.basics import manifest
from dreambooth_tools.basics.console import format_first_few, warn
from dreambooth_tools.basics.definitions import Args
from dreambooth_tools.basics.earlier_releases import is_generated_picture
from dreambooth_tools.basics.errors import UserError
from dreambooth_tools.basics.files import path_key
from dreambooth_tools.basics.sequences import unique
from dreambooth_tools.data.images import IMAGE_SUFFIXES, Photo, decode
from dreambooth_tools.data.layouts import COUNTED_FOLDER, concept_folders

SIDE_FOLDERS = {  # the names of folders that people keep beside their photos, and what those hold
    "regs?|regulari[sz]ations?|class|priors?": "class images (see --class_data_dir and --reg_data_dir)",
    "val|valid|validation|eval|test|held.?out": "held-out photos (see --validation_data_dir)",
    "masks?": "masks (see --mask_dir)",
    "thumbs|thumbnails|controls?|conditioning|edges|depth": "by-products",
}
FOLDER_FLAGS = (
    "instance_data_dir",
    "class_data_dir",
    "reg_data_dir",
    "validation_data_dir",
    "mask_dir",
    "reference_dir",
    "validation_reference_dir",
    "output_dir",
    "disk_cache_dir",
)


def images_in(files: Sequence[Path]) -> list[Path]:
    """Those of the files that are images."""
    return [path for path in files if path.suffix.lower() in IMAGE_SUFFIXES]


def is_from_a_run(path: Path, folder: Path, flag: str) -> bool:
    """Whether a file below a flag's folder is a picture that some run of this script left there."""
    if "wandb" in path.parts and path.match("media/images/validation_*.png"):
        return True
    if path.name == "progress.png":
        return manifest.is_ours(path)
    is_sample = path.match("samples/step-*.png")
    is_class_image = path.match("class-*.png") and path.parent != folder and flag != "--class_data_dir"
    return (is_sample or is_class_image) and is_generated_picture(path)


def folders_in_use(args: Args) -> list[str]:
    """The folders that the options name. One that lies below another is no part of that one."""
    named = [getattr(args, flag, None) for flag in FOLDER_FLAGS]
    return [folder for folder in named if folder] + concept_folders(args)


def list_files(folder: Path, flag: str, left_out: Sequence[str]) -> list[Path]:
    """The visible files below a folder, sorted, without the folders `left_out` and the pictures of any run."""
    if not folder.is_dir():
        raise UserError(f"{flag} {folder} is not a folder. Check the path.")

    def refuse(error: OSError) -> None:
        raise UserError(f"Cannot list {error.filename} ({error.strerror}). Check its permissions.")

    seen = {folder.resolve(), *(Path(other).resolve() for other in left_out)}
    files = []
    for root, subfolders, names in os.walk(folder, onerror=refuse, followlinks=True):
        visible = sorted(name for name in subfolders if not name.startswith((".", "__MACOSX", "@eaDir")))
        subfolders[:] = [name for name in visible if Path(root, name).resolve() not in seen]
        seen.update(Path(root, name).resolve() for name in subfolders)  # a link may lead in a circle
        files += [Path(root, name) for name in names if not name.startswith(".")]
    files = [path for path in files if not is_from_a_run(path, folder, flag)]
    return sorted(files, key=lambda path: path.parts)


def looks_like_a_mask(path: Path) -> bool:
    """Whether an image is grey or a cut-out."""
    image, _ = decode(Photo(str(path)), 64)
    pixels = np.asarray(image.convert("RGBA"))
    is_cut_out = pixels[..., 3].min() < 255
    is_grey = np.ptp(pixels[..., :3], axis=2).max() < 16
    return bool(is_cut_out or is_grey)


def separate_masks(files: Sequence[Path]) -> tuple[list[Path], dict[str, Path]]:
    """The files without the masks among them, and each mask by its photo's `path_key` without a suffix."""
    stems = {path_key(path.with_suffix("")) for path in images_in(files)}
    masks = {}
    strays = []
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
            warn(f"{path} is trained as a photo, since it has colours. If it is a mask, move it to --mask_dir.")
    if strays:
        warn(f"Left out, as neither a photo nor the mask of one: {format_first_few(strays)}.")
    taken = {*masks.values(), *strays}
    return [path for path in files if path not in taken], masks


def other_purpose(path: Path, folder: Path, has_train_split: bool) -> tuple[Path, str] | None:
    """The folder or picture that a file belongs to, and what that is, if its name says that it is not the subject."""
    parts = path.relative_to(folder).parts
    for depth, name in enumerate(parts[:-1], start=1):
        for pattern, content in SIDE_FOLDERS.items():
            if re.fullmatch(rf"(?i)_?({pattern})([-_ ]?(images|imgs?|photos|pics|data|set|dir))?", name):
                return Path(folder, *parts[:depth]), content
    if path.suffix.lower() not in IMAGE_SUFFIXES:
        return None
    if has_train_split and "train" not in parts[:-1]:
        return Path(folder, parts[0]), "something other than the train split"
    if re.fullmatch(r"(?i)(dataset[-_ ])?(cover|banner|thumbnail|preview|teaser)([-_ ]image)?\.\w+", "/".join(parts)):
        return path, "a cover picture"
    return None


def keep_the_subjects_files(files: list[Path], folder: Path, flag: str) -> list[Path]:
    """The files without those that are there for another purpose. Those, and the doubtful ones, are named."""
    subfolders = {parent for path in images_in(files) for parent in path.relative_to(folder).parents}
    counted = sorted(folder / path for path in subfolders if COUNTED_FOLDER.fullmatch(path.name))
    if counted:
        layout = f"{counted[0]} is named as in sd-scripts' layout, but {flag} reads no prompt or repeats from that"
        warn(f"{layout}. For those, give --train_data_dir {counted[0].parent}.")

    has_train_split = flag == "--dataset_name" and any(path.name == "train" for path in subfolders)
    purposes = {path: other_purpose(path, folder, has_train_split) for path in files}
    kept = [path for path in files if not purposes[path]]
    if not images_in(kept):
        return files  # then the names mean something else
    for place, content in filter(None, unique(purposes[path] for path in images_in(files))):
        warn(f"{place} is left out, since its name suggests {content}. To train on it, rename it.")

    outputs = sorted(folder / path for path in subfolders if re.fullmatch("(?i)samples?|outputs?", path.name))
    if outputs:
        warn(f"If {format_first_few(outputs)} holds another trainer's samples, move it away, or it is trained on.")
    if folder / "README.md" in files:
        readme = (folder / "README.md").read_bytes()
        shown = [path for path in images_in(kept) if os.fsencode(path.relative_to(folder).as_posix()) in readme]
        if shown:
            remedy = "Remove what is no photo of the subject, or it is trained on."
            warn(f"README.md shows {format_first_few(shown)}. {remedy}")
    return kept
