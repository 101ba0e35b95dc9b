"""Photos from a data set of the datasets library."""

import io
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, Any

from dreambooth_tools.basics.archives import as_folder
from dreambooth_tools.basics.definitions import Args
from dreambooth_tools.basics.errors import UserError, blame, require
from dreambooth_tools.basics.notes import counted, note
from dreambooth_tools.data.captions import CAPTION_COLUMNS, NO_COLUMN
from dreambooth_tools.data.images import Photo
from dreambooth_tools.data.listing import doubt, images_in
from dreambooth_tools.data.pair_names import AFTER, BEFORE, CONTROL
from dreambooth_tools.data.subjects import mentions
from dreambooth_tools.options.hub import hub_options
from dreambooth_tools.options.parser import Parser
from dreambooth_tools.options.rules import has_pairs, without
from dreambooth_tools.options.types import path_text

PAIR_WORDS = {*BEFORE, *CONTROL, *AFTER, "conditioning", "kontext"}


def add_flags(parser: Parser) -> None:
    add = parser.section("Photos and captions")
    add("--dataset_name", path_text, None, "A data set of the datasets library: Hub id or folder.")
    add("--dataset_config_name", str, None, "Which configuration of that data set.", idle=without("dataset_name"))


def load_train_split(name: str, files: Sequence[Path], args: Args) -> Any:
    """The rows to train on. `files` are those of a local data set."""
    datasets = require("datasets", "datasets", "--dataset_name")
    tables = [path for path in files if path.suffix == ".parquet" and path.stem != "metadata"]
    tables = [path for path in tables if mentions(str(path.relative_to(name)), "train")] or tables
    with blame(f"Cannot load --dataset_name {name}", "Check the name and --dataset_config_name."):
        if any(Path(name, marker).is_file() for marker in ("dataset_dict.json", "state.json")):
            splits = datasets.load_from_disk(name)
        elif tables and images_in(files) and not args.dataset_config_name:  # it might go by the cover's format
            splits = datasets.load_dataset("parquet", data_files=[str(path) for path in tables], **hub_options(args))
        else:
            splits = datasets.load_dataset(name, args.dataset_config_name, **hub_options(args))
    if isinstance(splits, datasets.Dataset):
        return splits
    split = "train" if "train" in splits else next(iter(splits))
    others = [name for name in splits if name != split]
    if others and split != "train":
        remedy = "Save the split that you want with save_to_disk, and give that folder"
        doubt(args, "--dataset_name has no split called train", list(splits), remedy, "train on the first split")
    elif others:
        note("left out: the splits other than train", others)
    return splits[split]


def column_photos(rows: Any, flag: str, column: str, label: str, args: Args) -> list[Photo]:
    """The images in the column that a flag names."""
    import datasets
    from datasets.utils.file_utils import DownloadConfig, xopen

    with blame(f"--{flag} {column} holds no images", "Name another column."):
        rows = rows.select_columns(column).cast_column(column, datasets.Image(decode=False))

    def open_row(index: int) -> IO[bytes] | str:
        cell = rows[index][column]
        if not cell:
            raise UserError(f"Row {index} of {args.dataset_name} has no image in --{flag} {column}. Fill or drop it.")
        if cell["bytes"]:
            return io.BytesIO(cell["bytes"])
        if "://" not in cell["path"]:
            beside = as_folder(args.dataset_name) / cell["path"]
            return str(beside) if beside.is_file() else cell["path"]
        with xopen(cell["path"], "rb", download_config=DownloadConfig(token=args.hub_token)) as file:  # as in a zip
            return io.BytesIO(file.read())

    photos = []
    for index in range(len(rows)):
        photos.append(Photo(f"{label} {index} of {args.dataset_name}", opener=partial(open_row, index)))
    return photos


def check_further_pictures(rows: Any, args: Args) -> None:
    """A column of pictures that no flag names may be the other half of pairs."""
    import datasets

    named = [args.image_column, *(args.cond_image_column or [])]
    kinds = {name: getattr(kind, "feature", kind) for name, kind in rows.features.items()}  # a list's is its items'
    further = [name for name, kind in kinds.items() if isinstance(kind, datasets.Image) and name not in named]
    halves = [name for name in further if set(re.findall("[a-z]+", name.lower())) & PAIR_WORDS]
    if halves and not has_pairs(args):
        remedy = f"To learn an edit, name the pictures from before it, as in --cond_image_column {halves[0]}"
        doubt(args, "The data set has columns like those of pairs", halves, remedy, "train on plain photos")
    elif further:
        note(f"left out: {counted(further, 'further column')} of pictures", further)


def is_folder_of_images(files: Sequence[Path], args: Args) -> bool:
    """Such a data set is read as any folder is, since `datasets` would drop some images by their names or formats."""
    has_tables = any(path.suffix in (".parquet", ".arrow", ".tar") for path in files)
    return bool(images_in(files)) and not (has_tables or args.dataset_config_name or args.cond_image_column)


def dataset_photos(folder: Path, files: Sequence[Path], args: Args) -> list[Photo]:
    """The images of --dataset_name. The folder and its files are those of a local data set."""
    rows = load_train_split(str(folder) if folder.exists() else args.dataset_name, files, args)
    columns = [("image_column", args.image_column), ("caption_column", args.caption_column)]
    for flag, column in columns + [("cond_image_column", name) for name in args.cond_image_column or []]:
        if column not in (None, NO_COLUMN, *rows.column_names):
            raise UserError(f"--{flag} {column} is not in the data set. Choose from {rows.column_names}.")
    check_further_pictures(rows, args)
    unused = [column for column in rows.column_names if column in CAPTION_COLUMNS]
    if unused and not args.caption_column:
        remedy = f"Add --caption_column {unused[0]} to train on them, or --caption_column {NO_COLUMN} not to."
        raise UserError(f"The captions of --dataset_name {args.dataset_name} would go unused. {remedy}")
    captions = list(rows[args.caption_column]) if args.caption_column in rows.column_names else [""] * len(rows)
    if not captions or not all(isinstance(caption, str | None) for caption in captions):
        raise UserError("--dataset_name is empty, or its --caption_column is not plain text. Choose another.")

    photos = column_photos(rows, "image_column", args.image_column, "row", args)
    for column in args.cond_image_column or []:
        pairs = zip(
            photos, column_photos(rows, "cond_image_column", column, "the reference in row", args), strict=True
        )
        photos = [replace(photo, references=(*photo.references, other)) for photo, other in pairs]
    captions = [" ".join((caption or "").split()) for caption in captions]
    return [replace(photo, caption=caption) for photo, caption in zip(photos, captions, strict=True)]
