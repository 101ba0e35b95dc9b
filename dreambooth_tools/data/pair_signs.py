"""Finding that the photos are pairs for editing, where no flag says so."""

from pathlib import Path
from typing import Any

from dreambooth_tools.basics.definitions import Args
from dreambooth_tools.basics.notes import note
from dreambooth_tools.data.doubts import doubt
from dreambooth_tools.data.layouts import find_subjects
from dreambooth_tools.data.listed_photos import REFERENCE_COLUMNS, columns_called, listed_columns
from dreambooth_tools.data.listing import folders_in_use, images_in, list_files
from dreambooth_tools.data.pair_names import AFTER, BEFORE, CONTROL, match_pairs, unpaired
from dreambooth_tools.options.rules import has_pairs

CERTAIN = ("start,end", "condlabel,")  # those of hosted trainers, and of OneTrainer


def with_folder_as_ending(image: Path) -> Path:
    """before/a.png as a_before.png."""
    return image.parent.with_name(f"{image.stem}_{image.parent.name.rstrip('s')}{image.suffix}")


def check_suggested_pairs(images: list[Path], can_edit: bool, args: Args) -> None:
    """Stop where the names of the files or of their folders look like those of pairs."""
    befores = (*BEFORE, *CONTROL) if can_edit else BEFORE
    afters = (*AFTER, "", "image") if can_edit else AFTER
    as_endings = [with_folder_as_ending(image.absolute()) for image in images]
    for paths in (images, as_endings):
        words = " ".join(path.stem.lower() for path in paths)
        for endings in (f"{one},{other}" for one in befores if one in words for other in afters if other in words):
            if len(unpaired(paths, match_pairs(paths, endings))) < 0.25 * len(paths):
                remedy = "To learn an edit, give the pictures from before it to --reference_dir"
                remedy += f", or add --pair_endings {endings}" if paths is images else ""
                doubt(args, "These are named like pairs", images, remedy, "train on all as plain photos")
                return


def find_pairs(args: Args, can_edit: bool) -> dict[str, Any]:
    """The options that say so, if the files leave no doubt."""
    subjects = find_subjects(args)
    if any(subject.reference_dirs for subject in subjects):
        return {"paired_concepts": True}
    if has_pairs(args):
        return {}
    columns = [name for name in REFERENCE_COLUMNS if columns_called(name, listed_columns(args))]
    if columns and (args.keep_doubtful_pictures or not can_edit):
        remedy = "Choose a base that edits, and name the column with --cond_image_column"
        doubt(args, "The listing has references for editing", columns, remedy, "train on plain photos")
    elif columns:
        note(f"found: pairs, whose references are in the column {columns[0]}")
        return {"cond_image_column": columns}

    images = []
    for subject in subjects:
        if Path(subject.folder).is_dir():
            images += images_in(list_files(Path(subject.folder), subject.flag, folders_in_use(args)))
    for endings in CERTAIN if can_edit and not args.keep_doubtful_pictures else ():
        if len(unpaired(images, match_pairs(images, endings))) < 0.25 * len(images):
            note(f"found: pairs, by the endings of their names (--pair_endings {endings})")
            return {"pair_endings": endings}
    check_suggested_pairs(images, can_edit, args)
    return {}
