"""Finding the files below a folder."""

import os
from collections.abc import Sequence
from pathlib import Path

from dreambooth_tools.basics import manifest
from dreambooth_tools.basics.definitions import Args
from dreambooth_tools.basics.earlier_releases import PICTURE_MARK, SHEET_MARK, is_generated_picture
from dreambooth_tools.basics.errors import UserError
from dreambooth_tools.basics.files import read_png_text
from dreambooth_tools.data.images import is_image
from dreambooth_tools.data.layouts import concept_folders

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
    return [path for path in files if is_image(path)]


def is_our_picture(path: Path) -> bool:
    """Whether some command of this project made a picture, wherever it lies now."""
    text = read_png_text(path) if path.suffix.lower() == ".png" else {}
    return "lora_scale" in text or text.get("Software") in (SHEET_MARK, PICTURE_MARK)


def is_sheet(path: Path) -> bool:
    return read_png_text(path).get("Software") == SHEET_MARK


def is_from_a_run(path: Path, folder: Path, flag: str) -> bool:
    """Whether a file below a flag's folder is a picture that some run of this script left there."""
    if "wandb" in path.parts and path.match("media/images/validation_*.png"):
        return True
    if path.name == "progress.png":
        return is_our_picture(path) or manifest.is_ours(path)
    is_sample = path.match("samples/step-*.png")
    is_class_image = path.match("class-*.png") and path.parent != folder and flag != "--class_data_dir"
    return (is_sample or is_class_image) and is_generated_picture(path)


def folders_in_use(args: Args) -> list[str]:
    """The folders that the options name. One that lies below another is no part of that one."""
    folders = concept_folders(args)
    for flag in FOLDER_FLAGS:
        named = getattr(args, flag, None) or []
        folders += [named] if isinstance(named, str) else named
    return folders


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
