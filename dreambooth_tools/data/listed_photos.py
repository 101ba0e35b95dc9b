"""Photos and pairs from a listing whose cells are paths, as DiffSynth-Studio and musubi-tuner have them."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from dreambooth_tools.basics.archives import as_folder
from dreambooth_tools.basics.definitions import Args
from dreambooth_tools.basics.errors import UserError
from dreambooth_tools.basics.files import is_valid_text, path_key
from dreambooth_tools.basics.rows import column_key, read_rows
from dreambooth_tools.data import captions
from dreambooth_tools.data.images import Photo
from dreambooth_tools.data.listing import deciding_flag, leave_out, list_files

Row = dict[str, Any]
LISTING_NAMES = ("metadata.jsonl", "metadata.csv", "metadata.json")
REFERENCE_COLUMNS = ("edit_image", "kontext_images", "control_path", "control_image", "reference_image")


def listing_path(args: Args) -> Path | None:
    source = args.dataset_name or args.instance_data_dir
    paths = [Path(source), *(as_folder(source) / name for name in LISTING_NAMES)] if source else []
    return next(
        (path for path in paths if path.is_file() and path.suffix.lower() in (".csv", ".json", ".jsonl")), None
    )


def result_columns(args: Args) -> list[str]:
    if args.image_column != "image":
        return [column_key(args.image_column)]
    return [*captions.FILE_COLUMNS, "image_path"]


def columns_called(name: str, columns: Any) -> list[str]:
    """A column, and its numbered twins in their order: control_path_0."""
    pattern = rf"{re.escape(column_key(name))}(_?\d+)?"
    return sorted((each for each in columns if re.fullmatch(pattern, each)), key=lambda each: (len(each), each))


def listed_columns(args: Args) -> set[str]:
    """Those of the photos' listing, if they have one that can be read."""
    path = listing_path(args)
    with suppress(UserError):
        return {name for _, row in read_rows(path, result_columns(args)) for name in row} if path else set()
    return set()


def find_listing(args: Args) -> Path | None:
    """The listing, if it is named itself or holds the references. Any other only gives captions to a folder."""
    path = listing_path(args)
    if args.cond_image_column and not (path or args.dataset_name):
        remedy = "Give --dataset_name the listing's file, or a data set."
        raise UserError(f"--cond_image_column finds no listing in {args.instance_data_dir}. {remedy}")
    if not path or path == Path(args.dataset_name or args.instance_data_dir):
        return path
    if args.cond_image_column and not args.dataset_name:
        return path
    has_references = any(columns_called(name, listed_columns(args)) for name in args.cond_image_column or [])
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


def listed_photos(listing: Path, args: Args) -> list[Photo]:
    rows = [row for _, row in read_rows(listing, result_columns(args))]
    columns = {column for row in rows for column in row}
    for name in args.cond_image_column or []:
        if not columns_called(name, columns):
            raise UserError(f"--cond_image_column {name} is not in {listing}. Choose from {sorted(columns)}.")
    of_references = [column for name in args.cond_image_column or [] for column in columns_called(name, columns)]
    of_results = [column for column in result_columns(args) if column in columns][:1]
    of_captions = captions.caption_column(columns, set(), listing, args)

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
        if deciding_flag(results[0], root, args) != "exclude":
            photos.append(Photo(str(results[0]), " ".join(caption.split()), references=references))
    if listing != Path(args.dataset_name or args.instance_data_dir):
        used = {path_key(Path(each.name)) for photo in photos for each in (photo, *photo.references)}
        files = list_files(listing.parent, "--dataset_name", args)
        leave_out(files, [path for path in files if path_key(path) not in used], "not in the listing")
    if not photos:
        raise UserError(f"--exclude leaves no row of {listing}. Mend it.")
    return photos
