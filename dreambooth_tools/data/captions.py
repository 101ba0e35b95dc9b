"""Reading captions: from files beside the images, and from tables as people and spreadsheets save them."""

import csv
import io
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from dreambooth_tools.data.images import IMAGE_SUFFIXES
from dreambooth_tools.data.listing import doubt, not_included
from dreambooth_tools.data.options import DataOptions
from dreambooth_tools.data.pair_names import names_of_pair
from dreambooth_tools.utils.basics import KIB, MIB
from dreambooth_tools.utils.console import counted, format_first_few, note
from dreambooth_tools.utils.errors import UserError, as_user_error
from dreambooth_tools.utils.files import is_valid_text, path_key, read_text

MAX_CAPTION_BYTES = 64 * KIB
METADATA_NAMES = {"metadata.jsonl", "metadata.csv"}
FILE_COLUMNS = ["file_name", "filename", "file", "image", "path"]
CAPTION_COLUMNS = ["text", "caption", "prompt"]
NO_COLUMN = "none"  # as --caption_column

MAX_METADATA_BYTES = 64 * MIB
Rows = Iterator[tuple[int, dict[str, Any]]]  # each with the number of its line


def column_key(name: str) -> str:
    """A column's name, whatever its case and spacing."""
    return re.sub(r"[-\s]+", "_", name.strip().lower())


def find_csv_header(path: Path, lines: list[str], file_columns: Sequence[str]) -> tuple[int, str, list[str]]:
    """The index, separator and columns of the header: the first line that names a file column and another."""
    for index, line in enumerate(lines[:20]):
        for separator in ",;\t|":
            cells = next(csv.reader([line], delimiter=separator), [])
            header = [column_key(cell).strip('"') for cell in cells]
            names = set(header) - {""}
            if len(names) > 1 and names.intersection(file_columns):
                return index, separator, header
    raise UserError(f"{path} has no header that names its columns. Begin it with the line: file_name,text")


def read_csv(path: Path, text: str, file_columns: Sequence[str]) -> Rows:
    lines = text.split("\n")
    start, separator, header = find_csv_header(path, lines, file_columns)
    for name, count in Counter(header).items():
        if name and count > 1:
            raise UserError(f"{path} has two columns called {name}. Rename one.")
    body = io.StringIO("\n".join(lines[start + 1 :]))
    rows = csv.reader(body, delimiter=separator, skipinitialspace=True, strict=True)
    for cells in rows:
        line = start + 1 + rows.line_num
        if "".join(cells[len(header) :]).strip():
            raise UserError(f"{path}, line {line}, has more cells than the header. Put quotes around the caption.")
        if "".join(cells).strip():
            row = itertools.zip_longest(header, cells, fillvalue="")
            yield line, {name: cell for name, cell in row if name}


def read_jsonl(path: Path, text: str) -> Rows:
    for line, content in enumerate(text.split("\n"), start=1):
        if not content.strip():
            continue
        with as_user_error(
            f"Cannot parse {path}, line {line}", 'Write each line as {"file_name": "...", "text": "..."}.'
        ):
            row = json.loads(content, parse_int=str)
            if not isinstance(row, dict):
                raise ValueError("it is not an object")
        yield line, {column_key(key): value for key, value in row.items()}


def read_rows(path: Path, file_columns: Sequence[str]) -> list[tuple[int, dict[str, Any]]]:
    """A table in CSV, JSON Lines or JSON."""
    text = read_text(path, MAX_METADATA_BYTES)
    with as_user_error(
        f"Cannot parse {path}", "Give it a row for each photo, and check its quotes and its captions' length."
    ):
        if path.suffix.lower() == ".json":
            text = "\n".join(json.dumps(row) for row in json.loads(text))
        return list(read_csv(path, text, file_columns) if path.suffix.lower() == ".csv" else read_jsonl(path, text))


def caption_column(columns: set[str], others: set[str], path: Path, options: DataOptions) -> str:
    """The column that is asked for, or has a usual name, or is the only one among the `others`. Empty for none."""
    if options.caption_column == NO_COLUMN:
        return ""
    wanted = options.caption_column and column_key(options.caption_column)
    found = columns & {wanted} if wanted else columns.intersection(CAPTION_COLUMNS) or others
    if len(found) > 1 or (columns and wanted and not found):
        raise UserError(f"{path} has the columns {sorted(columns)}. Choose the captions with --caption_column.")
    return min(found, default="")


def read_metadata(path: Path, options: DataOptions) -> dict[Path, str]:
    """The captions of a metadata file, by the path of their image."""
    file_columns = FILE_COLUMNS if options.image_column == "image" else [column_key(options.image_column), "file_name"]
    rows = read_rows(path, file_columns)
    columns = {column for _, row in rows for column in row}
    of_captions = caption_column(columns, columns.difference(file_columns), path, options)
    captions: dict[Path, str] = {}
    for line, row in rows:
        name = next((row[column] for column in file_columns if row.get(column)), None)
        caption = row.get(of_captions) or ""
        if not isinstance(name, str) or not isinstance(caption, str) or len(caption) > MAX_CAPTION_BYTES:
            raise UserError(f"{path}, line {line}: give a file_name and a caption, both plain text under 64 KiB.")
        if not is_valid_text(caption):
            raise UserError(f"{path}, line {line}: the caption is not valid text. Mend its \\u escapes.")
        image = path.parent / name.strip().replace("\\", "/")
        if captions.setdefault(image, caption) != caption:
            raise UserError(f"{path}, line {line}, gives {name} a second caption. Keep one.")
    if not any(captions.values()):
        note("assumed: a metadata file without captions is meant to be so", [path])
    return captions


class FileIndex:
    """Finds a file by its exact name, or else as macOS and Windows would."""

    def __init__(self, files: Sequence[Path]) -> None:
        self.exact = set(files)
        self.by_key = {path_key(path): path for path in files}

    def find(self, path: Path) -> Path | None:
        return path if path in self.exact else self.by_key.get(path_key(path))


def sidecars_of(image: Path, options: DataOptions) -> list[Path]:
    """The names that an image's caption file may have, such as a.txt and a.png.txt, the first choice first."""
    stems = (
        [image.stem, image.name, *names_of_pair(image, options)] if options.photo_search == "auto" else [image.stem]
    )
    return [image.with_name(stem + suffix) for suffix in options.caption_suffixes for stem in stems]


def metadata_files(files: Iterable[Path], options: DataOptions) -> list[Path]:
    return [path for path in files if path.name.lower() in METADATA_NAMES and options.photo_search == "auto"]


def match_by_stem(listed: dict[Path, str], images: Sequence[Path]) -> dict[Path, str]:
    """Give the row of an image that is gone to the images of that name with another suffix: it was converted."""
    unlisted: dict[str, list[Path]] = {}
    for image in images:
        if image not in listed:
            unlisted.setdefault(path_key(image.with_suffix("")), []).append(image)
    matched: dict[Path, str] = {}
    for path, caption in listed.items():
        stem = path.with_suffix("") if path.suffix.lower() in IMAGE_SUFFIXES else path
        namesakes = [] if path.exists() else unlisted.get(path_key(stem), [])
        for image in namesakes or [path]:
            if matched.setdefault(image, caption) != caption:
                raise UserError(f"Two rows of the metadata could be that of {image}. Give one of them its name.")
    return matched


def add_listed_captions(listed: dict[Path, str], source: Path, index: FileIndex, options: DataOptions) -> None:
    for path, caption in read_metadata(source, options).items():
        image = index.find(path) or path
        if listed.setdefault(image, caption) != caption:
            raise UserError(f"{source} gives {image} a second caption. Keep one.")


def check_absent_rows(listed: dict[Path, str], captions: dict[Path, str], folder: Path, options: DataOptions) -> None:
    """A row without its image is a photo that was deleted, unless a photo that lacks a row may be that one."""
    absent = sorted(path for path in listed if not path.exists())
    unlisted = [path for path, caption in captions.items() if path not in listed and not caption]
    folders = {path.parent for path in absent}
    has_lost_folder = not all(each.exists() for each in folders)
    suspects = not_included((path for path in unlisted if has_lost_folder or path.parent in folders), folder, options)
    if suspects:
        problem = f"The metadata names {format_first_few(absent)}, which is not there, and omits some photos"
        doubt(options, problem, suspects, "Mend its file names", "train without those captions")
    elif absent:
        note(f"left out: {counted(absent, 'row')} of the metadata, for want of the image", absent)
    if unlisted and not listed.keys().isdisjoint(captions):
        note(f"assumed: the metadata omits {counted(unlisted, 'photo')} only for want of a caption", unlisted)


def texts_of(image: Path, index: FileIndex, listed: dict[Path, str], options: DataOptions) -> list[str]:
    """Those of the files beside an image, with their lines, and then the one that the metadata has `listed`."""
    texts = [read_text(path, MAX_CAPTION_BYTES) for path in map(index.find, sidecars_of(image, options)) if path]
    return [text.strip() for text in (*texts, " ".join(listed.get(image, "").split())) if text.strip()]


def read_captions(
    images: Sequence[Path], index: FileIndex, listed: dict[Path, str], folder: Path, options: DataOptions
) -> dict[Path, str]:
    """The first text of each image in a folder."""
    texts = {image: texts_of(image, index, listed, options) for image in images}
    disputed = [image for image in images if len({tuple(text.split()) for text in texts[image]}) > 1]
    if disputed:
        first, second, *_ = options.caption_suffixes
        note(f"assumed: of two captions, that of the {first} (or else the {second}) file is meant", disputed)
    captions = {image: own[0] if own else "" for image, own in texts.items()}
    check_absent_rows(listed, captions, folder, options)
    return captions


def read_keyed_captions(path: Path, images: Sequence[Path]) -> dict[Path, str]:
    """sd-scripts' JSON, whose keys are paths, often of another machine, or bare names."""
    by_stem: dict[str, list[Path]] = {}
    for image in images:
        by_stem.setdefault(image.stem, []).append(image)
    captions = {}
    with as_user_error(f"Cannot parse {path}", 'Write it like {"photo": {"caption": "..."}}.'):
        for key, entry in dict(json.loads(read_text(path, MAX_METADATA_BYTES))).items():
            name = Path(key.replace("\\", "/"))
            found = by_stem.get(name.name) or by_stem.get(name.stem, [])
            found = [image for image in found if image.parent.name == name.parent.name] or found
            parts = [str(dict(entry).get(field) or "") for field in ("caption", "tags")]
            captions[found[0] if len(found) == 1 else path.parent / name] = ", ".join(filter(None, parts))
    return captions
