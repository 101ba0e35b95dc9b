"""Photos and pairs from a table: a data set of the datasets library, or a listing whose cells are paths."""

import io
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, Any

from dreambooth_tools.data.captions import (
    CAPTION_COLUMNS,
    FILE_COLUMNS,
    NO_COLUMN,
    caption_column,
    column_key,
    read_rows,
)
from dreambooth_tools.data.images import Photo
from dreambooth_tools.data.listing import deciding_flag, doubt, images_in, leave_out, list_files
from dreambooth_tools.data.options import DataOptions
from dreambooth_tools.data.pair_names import AFTER, BEFORE, CONTROL
from dreambooth_tools.data.subjects import mentions
from dreambooth_tools.utils.console import counted, note
from dreambooth_tools.utils.errors import UserError, as_user_error, require
from dreambooth_tools.utils.files import as_folder, is_valid_text, path_key

PAIR_WORDS = {*BEFORE, *CONTROL, *AFTER, "conditioning", "kontext"}

Row = dict[str, Any]
LISTING_NAMES = ("metadata.jsonl", "metadata.csv", "metadata.json")
REFERENCE_COLUMNS = ("edit_image", "kontext_images", "control_path", "control_image", "reference_image")


def load_train_split(name: str, files: Sequence[Path], options: DataOptions) -> Any:
    """The rows to train on. `files` are those of a local data set."""
    datasets = require("datasets", "datasets", "--dataset_name")
    tables = [path for path in files if path.suffix == ".parquet" and path.stem != "metadata"]
    tables = [path for path in tables if mentions(str(path.relative_to(name)), "train")] or tables
    with as_user_error(f"Cannot load --dataset_name {name}", "Check the name and --dataset_config_name."):
        if any(Path(name, marker).is_file() for marker in ("dataset_dict.json", "state.json")):
            splits = datasets.load_from_disk(name)
        elif tables and images_in(files) and not options.dataset_config_name:  # it might go by the cover's format
            splits = datasets.load_dataset(
                "parquet", data_files=[str(path) for path in tables], **options.hub_keywords
            )
        else:
            splits = datasets.load_dataset(name, options.dataset_config_name, **options.hub_keywords)
    if isinstance(splits, datasets.Dataset):
        return splits
    split = "train" if "train" in splits else next(iter(splits))
    others = [name for name in splits if name != split]
    if others and split != "train":
        remedy = "Save the split that you want with save_to_disk, and give that folder"
        doubt(options, "--dataset_name has no split called train", list(splits), remedy, "train on the first split")
    elif others:
        note("left out: the splits other than train", others)
    return splits[split]


def column_photos(rows: Any, flag: str, column: str, label: str, options: DataOptions) -> list[Photo]:
    """The images in the column that a flag names."""
    import datasets
    from datasets.utils.file_utils import DownloadConfig, xopen

    with as_user_error(f"--{flag} {column} holds no images", "Name another column."):
        rows = rows.select_columns(column).cast_column(column, datasets.Image(decode=False))

    def open_row(index: int) -> IO[bytes] | str:
        cell = rows[index][column]
        if not cell:
            raise UserError(
                f"Row {index} of {options.dataset_name} has no image in --{flag} {column}. Fill or drop it."
            )
        if cell["bytes"]:
            return io.BytesIO(cell["bytes"])
        if "://" not in cell["path"]:
            beside = as_folder(options.dataset_name or "") / cell["path"]
            return str(beside) if beside.is_file() else cell["path"]
        with xopen(cell["path"], "rb", download_config=DownloadConfig(token=options.hub_token)) as file:  # as in a zip
            return io.BytesIO(file.read())

    photos = []
    for index in range(len(rows)):
        photos.append(Photo(f"{label} {index} of {options.dataset_name}", opener=partial(open_row, index)))
    return photos


def check_further_pictures(rows: Any, options: DataOptions) -> None:
    """A column of pictures that no flag names may be the other half of pairs."""
    import datasets

    named = [options.image_column, *(options.cond_image_column or [])]
    kinds = {name: getattr(kind, "feature", kind) for name, kind in rows.features.items()}  # a list's is its items'
    further = [name for name, kind in kinds.items() if isinstance(kind, datasets.Image) and name not in named]
    halves = [name for name in further if set(re.findall("[a-z]+", name.lower())) & PAIR_WORDS]
    if halves and not options.has_pairs:
        remedy = f"To learn an edit, name the pictures from before it, as in --cond_image_column {halves[0]}"
        doubt(options, "The data set has columns like those of pairs", halves, remedy, "train on plain photos")
    elif further:
        note(f"left out: {counted(further, 'further column')} of pictures", further)


def is_folder_of_images(files: Sequence[Path], options: DataOptions) -> bool:
    """Such a data set is read as any folder is, since `datasets` would drop some images by their names or formats."""
    has_tables = any(path.suffix in (".parquet", ".arrow", ".tar") for path in files)
    return bool(images_in(files)) and not (has_tables or options.dataset_config_name or options.cond_image_column)


def dataset_photos(folder: Path, files: Sequence[Path], options: DataOptions) -> list[Photo]:
    """The images of --dataset_name. The folder and its files are those of a local data set."""
    rows = load_train_split(str(folder) if folder.exists() else options.dataset_name or "", files, options)
    columns = [("image_column", options.image_column), ("caption_column", options.caption_column)]
    for flag, column in columns + [("cond_image_column", name) for name in options.cond_image_column or []]:
        if column not in (None, NO_COLUMN, *rows.column_names):
            raise UserError(f"--{flag} {column} is not in the data set. Choose from {rows.column_names}.")
    check_further_pictures(rows, options)
    unused = [column for column in rows.column_names if column in CAPTION_COLUMNS]
    if unused and not options.caption_column:
        remedy = f"Add --caption_column {unused[0]} to train on them, or --caption_column {NO_COLUMN} not to."
        raise UserError(f"The captions of --dataset_name {options.dataset_name} would go unused. {remedy}")
    captions = list(rows[options.caption_column]) if options.caption_column in rows.column_names else [""] * len(rows)
    if not captions or not all(isinstance(caption, str | None) for caption in captions):
        raise UserError("--dataset_name is empty, or its --caption_column is not plain text. Choose another.")

    photos = column_photos(rows, "image_column", options.image_column, "row", options)
    for column in options.cond_image_column or []:
        pairs = zip(
            photos, column_photos(rows, "cond_image_column", column, "the reference in row", options), strict=True
        )
        photos = [replace(photo, references=(*photo.references, other)) for photo, other in pairs]
    captions = [" ".join((caption or "").split()) for caption in captions]
    return [replace(photo, caption=caption) for photo, caption in zip(photos, captions, strict=True)]


# ---- Listings, as DiffSynth-Studio and musubi-tuner have them


def listing_path(options: DataOptions) -> Path | None:
    source = options.dataset_name or options.instance_data_dir
    paths = [Path(source), *(as_folder(source) / name for name in LISTING_NAMES)] if source else []
    return next(
        (path for path in paths if path.is_file() and path.suffix.lower() in (".csv", ".json", ".jsonl")), None
    )


def result_columns(options: DataOptions) -> list[str]:
    if options.image_column != "image":
        return [column_key(options.image_column)]
    return [*FILE_COLUMNS, "image_path"]


def columns_called(name: str, columns: Any) -> list[str]:
    """A column, and its numbered twins in their order: control_path_0."""
    pattern = rf"{re.escape(column_key(name))}(_?\d+)?"
    return sorted((each for each in columns if re.fullmatch(pattern, each)), key=lambda each: (len(each), each))


def listed_columns(options: DataOptions) -> set[str]:
    """Those of the photos' listing, if they have one that can be read."""
    path = listing_path(options)
    with suppress(UserError):
        return {name for _, row in read_rows(path, result_columns(options)) for name in row} if path else set()
    return set()


def find_listing(options: DataOptions) -> Path | None:
    """The listing, if it is named itself or holds the references. Any other only gives captions to a folder."""
    path = listing_path(options)
    if options.cond_image_column and not (path or options.dataset_name):
        remedy = "Give --dataset_name the listing's file, or a data set."
        raise UserError(f"--cond_image_column finds no listing in {options.instance_data_dir}. {remedy}")
    if not path or path == Path(options.dataset_name or options.instance_data_dir or ""):
        return path
    if options.cond_image_column and not options.dataset_name:
        return path
    has_references = any(columns_called(name, listed_columns(options)) for name in options.cond_image_column or [])
    return path if has_references else None


def paths_in(row: Row, columns: list[str], listing: Path) -> list[Path]:
    """A path is relative to the listing, or else to the working folder."""
    names = []
    for column in columns:
        cell = row.get(column) or []
        names += cell if isinstance(cell, list) else [cell]
    paths = [Path(str(name).strip().replace("\\", "/")) for name in names]
    return [
        path if path.exists() and not (listing.parent / path).exists() else listing.parent / path for path in paths
    ]


def listed_photos(listing: Path, options: DataOptions) -> list[Photo]:
    rows = [row for _, row in read_rows(listing, result_columns(options))]
    columns = {column for row in rows for column in row}
    for name in options.cond_image_column or []:
        if not columns_called(name, columns):
            raise UserError(f"--cond_image_column {name} is not in {listing}. Choose from {sorted(columns)}.")
    of_references = [column for name in options.cond_image_column or [] for column in columns_called(name, columns)]
    of_results = [column for column in result_columns(options) if column in columns][:1]
    of_captions = caption_column(columns, set(), listing, options)

    photos = []
    for number, row in enumerate(rows or [{}], start=1):
        results = paths_in(row, of_results, listing)
        references = tuple(Photo(str(path)) for path in paths_in(row, of_references, listing))
        caption = row.get(of_captions) or ""
        if len(results) != 1 or not (isinstance(caption, str) and is_valid_text(caption)):
            raise UserError(f"{listing}, row {number}: give one picture in --image_column, and a plain caption.")
        if of_references and not references:
            raise UserError(f"{listing}, row {number}, has no reference. Fill or drop it.")
        root = listing.parent if results[0].is_relative_to(listing.parent) else results[0].parent
        if deciding_flag(results[0], root, options) != "exclude":
            photos.append(Photo(str(results[0]), " ".join(caption.split()), references=references))
    if listing != Path(options.dataset_name or options.instance_data_dir or ""):
        used = {path_key(Path(each.name)) for photo in photos for each in (photo, *photo.references)}
        files = list_files(listing.parent, "--dataset_name", options)
        leave_out(files, [path for path in files if path_key(path) not in used], "not in the listing")
    if not photos:
        raise UserError(f"--exclude leaves no row of {listing}. Mend it.")
    return photos
