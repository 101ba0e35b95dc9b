"""Finding the files below a folder, and the flags that settle a doubt about any of them."""

import glob
import os
import shlex
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path, PurePosixPath

from dreambooth_tools.basics import manifest
from dreambooth_tools.basics.archives import as_folder, as_shown, is_hidden
from dreambooth_tools.basics.console import format_first_few
from dreambooth_tools.basics.definitions import Args
from dreambooth_tools.basics.earlier_releases import PICTURE_MARK, SHEET_MARK, is_generated_picture
from dreambooth_tools.basics.errors import UserError
from dreambooth_tools.basics.files import matches_pattern, read_png_text
from dreambooth_tools.basics.notes import counted, note
from dreambooth_tools.data.images import is_image
from dreambooth_tools.data.layouts import concept_folders
from dreambooth_tools.options.parser import Parser
from dreambooth_tools.options.types import path_pattern

KEEP_FLAG = "--keep_doubtful_pictures"
PLAIN_SUFFIXES = {"top": {".jpg", ".jpeg", ".png", ".webp", ".bmp"}, "all": {".jpg", ".jpeg", ".png", ".webp"}}
PICTURE_FLAGS = ["instance_data_dir", "train_data_dir", "dataset_name", "validation_data_dir", "mask_dir"]
PICTURE_FLAGS += ["class_data_dir", "reg_data_dir", "reference_dir", "validation_reference_dir"]


def add_flags(parser: Parser) -> None:
    add = parser.section("Photos and captions")
    patterns = {"type": path_pattern, "metavar": "PATTERN"}
    add("--include", list, None, "Take these files or folders for photos, whatever they look like.", **patterns)
    add("--exclude", list, None, "Leave out these files or folders, as in rejected or '*_depth.png'.", **patterns)
    add(
        "--photo_search",
        ["auto", *PLAIN_SUFFIXES],
        "auto",
        "top takes every picture directly in a folder, and all those below it too, each with one caption file.",
    )
    add(KEEP_FLAG, bool, False, "Train on pictures that look like samples or by-products, or that would be refused.")


def images_in(files: Iterable[Path]) -> list[Path]:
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
    for flag in (*PICTURE_FLAGS, "output_dir", "disk_cache_dir"):
        named = getattr(args, flag, None) or []
        folders += [named] if isinstance(named, str) else named
    return folders


def all_files(folder: Path, flag: str, left_out: Sequence[str]) -> list[Path]:
    """The visible files below a folder, sorted, without the folders `left_out`."""
    if not folder.is_dir():
        raise UserError(f"{flag} {folder} is not a folder or a ZIP. Check the path.")

    def refuse(error: OSError) -> None:
        raise UserError(f"Cannot list {error.filename} ({error.strerror}). Check its permissions.")

    seen = {folder.resolve(), *(Path(other).resolve() for other in left_out)}
    files = []
    for root, subfolders, names in os.walk(folder, onerror=refuse, followlinks=True):
        visible = sorted(name for name in subfolders if not is_hidden(name))
        subfolders[:] = [name for name in visible if Path(root, name).resolve() not in seen]
        seen.update(Path(root, name).resolve() for name in subfolders)  # a link may lead in a circle
        files += [Path(root, name) for name in names if not is_hidden(name)]
    return sorted(files, key=lambda path: path.parts)


def deciding_flag(path: Path, folder: Path, args: Args) -> str | None:
    """Which of --include and --exclude decides on a file: the one nearest to it, and then the one without a *."""
    patterns = [(flag, pattern) for flag in ("exclude", "include") for pattern in getattr(args, flag) or []]
    for place in (path, *path.parents[: len(path.relative_to(folder).parts)]) if patterns else ():
        found = [("*" in pattern, flag) for flag, pattern in patterns if matches_pattern(place, pattern)]
        if found:
            return min(found)[1]
    return None


def is_beyond_search(path: Path, folder: Path, args: Args) -> bool:
    """Whether --photo_search top or all passes a picture over, for its place or its format."""
    if args.photo_search == "auto":
        return False
    is_below = args.photo_search == "top" and path.parent != folder
    return is_below or path.suffix.lower() not in PLAIN_SUFFIXES[args.photo_search]


def list_files(folder: Path, flag: str, args: Args) -> list[Path]:
    """The files below a folder, without those that the user has excluded and the pictures of any run."""
    files = [path for path in all_files(folder, flag, folders_in_use(args)) if not is_from_a_run(path, folder, flag)]
    return leave_out(files, {path for path in files if deciding_flag(path, folder, args) == "exclude"}, "by --exclude")


def leave_out(files: Sequence[Path], others: Collection[Path], reason: str) -> list[Path]:
    """The files without the others, which are counted for the summary."""
    others = set(others)
    pictures = images_in(path for path in files if path in others)
    if pictures:
        note(f"left out: {counted(pictures, 'picture')}, {reason}", pictures)
    return [path for path in files if path not in others]


def check_patterns(args: Args) -> None:
    """A mistyped pattern would leave a picture in or out without a word."""
    unused = [(flag, pattern) for flag in ("include", "exclude") for pattern in getattr(args, flag) or []]
    for name in set(folders_in_use(args)) - {getattr(args, "output_dir", None)} if unused else ():
        folder = as_folder(name)
        folder = folder.parent if folder.is_file() else folder  # a listing
        files = all_files(folder, name, []) if folder.is_dir() else []
        places = {place for path in files for place in (path, *path.parents) if place.is_relative_to(folder)}
        unused = [(flag, each) for flag, each in unused if not any(matches_pattern(path, each) for path in places)]
    for flag, pattern in unused:
        raise UserError(f"--{flag} {pattern} matches nothing in the folders of pictures. Mend it, or remove it.")


def patterns_for(paths: Sequence[Path]) -> str:
    """The words for --include or --exclude that name these files and no others, or the first ten such words."""
    by_folder: dict[Path, list[str]] = {}
    for path in paths:
        by_folder.setdefault(path.parent, []).append(path.name)
    patterns = []
    for folder, names in by_folder.items():
        start = os.path.commonprefix(names)
        end = os.path.commonprefix([name[len(start) :][::-1] for name in names])[::-1]
        shared = f"{glob.escape(start)}*{glob.escape(end)}"
        is_exact = len(names) > 2 and sum(matches_pattern(path, shared) for path in folder.iterdir()) == len(names)
        for name in [shared] if is_exact else map(glob.escape, names):
            patterns.append(str(PurePosixPath(glob.escape(Path(as_shown(folder)).as_posix()), name)))
    return shlex.join(patterns[:10])


def doubt(args: Args, problem: str, names: Sequence[object], remedy: str, otherwise: str) -> None:
    """Stop, with each way on. If the user has chosen what `otherwise` describes for all doubts, note that."""
    if args.keep_doubtful_pictures:
        note(f"chosen: to {otherwise}. {problem}", names)
        return
    message = (
        f"{problem}: {format_first_few(list(map(as_shown, names)))}. {remedy}, or add {KEEP_FLAG} to {otherwise}."
    )
    paths = [name for name in names if isinstance(name, Path)]
    if images_in(paths):
        message += f" For these alone, add --include {patterns_for(paths)} to take them as they are, or"
    elif paths:
        message += " For these alone, add"
    raise UserError(f"{message} --exclude {patterns_for(paths)} to leave them out." if paths else message)


def not_included(paths: Iterable[Path], folder: Path, args: Args) -> list[Path]:
    return [path for path in paths if deciding_flag(path, folder, args) != "include"]
