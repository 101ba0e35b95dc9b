"""Captions, from files beside the images and from metadata files."""

import csv
import io
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from dreambooth_tools.basics.definitions import KIB, MIB, Args
from dreambooth_tools.basics.earlier_releases import follows_earlier_rules
from dreambooth_tools.basics.errors import UserError, blame
from dreambooth_tools.basics.files import is_valid_text, path_key, read_text
from dreambooth_tools.basics.notes import counted, note
from dreambooth_tools.basics.sequences import unique
from dreambooth_tools.data.doubts import doubt
from dreambooth_tools.data.images import IMAGE_SUFFIXES
from dreambooth_tools.data.listing import images_in
from dreambooth_tools.data.pair_names import names_of_pair
from dreambooth_tools.options.parser import Parser

MAX_CAPTION_BYTES = 64 * KIB
MAX_METADATA_BYTES = 64 * MIB
METADATA_NAMES = {"metadata.jsonl", "metadata.csv"}
FILE_COLUMNS = ["file_name", "filename", "file", "image", "path"]
CAPTION_COLUMNS = ["text", "caption", "prompt"]
NO_COLUMN = "none"  # as --caption_column
CAPTION_SUFFIXES = (".txt", ".caption")
Rows = Iterator[tuple[int, dict[str, Any]]]  # each with the number of its line


def add_flags(parser: Parser) -> None:
    add = parser.section("Photos and captions")
    add("--image_column", str, "image", "Column of the images, or of their file names.")
    add("--caption_column", str, None, "Column of the captions, in the data set or the metadata file; or none.")
    add("--caption_extension", suffix_text, None, "Suffix of the captions' files, before .txt and .caption.")


def suffix_text(text: str) -> str:
    return "." + text.strip().lstrip(".").lower()


def caption_suffixes(args: Args) -> list[str]:
    return unique(filter(None, [args.caption_extension, *CAPTION_SUFFIXES]))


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
        with blame(f"Cannot parse {path}, line {line}", 'Write each line as {"file_name": "...", "text": "..."}.'):
            row = json.loads(content, parse_int=str)
            if not isinstance(row, dict):
                raise ValueError("it is not an object")
        yield line, {column_key(key): value for key, value in row.items()}


def read_metadata(path: Path, image_column: str, caption_column: str | None) -> dict[Path, str]:
    """The captions of a metadata file, by the path of their image."""
    text = read_text(path, MAX_METADATA_BYTES)
    file_columns = FILE_COLUMNS if image_column == "image" else [column_key(image_column), "file_name"]
    with blame(f"Cannot parse {path}", "Check its quotes and the length of its captions."):
        is_csv = path.suffix.lower() == ".csv"
        rows = list(read_csv(path, text, file_columns) if is_csv else read_jsonl(path, text))

    columns = {column for _, row in rows for column in row}
    if caption_column == NO_COLUMN:
        candidates = {""}
    elif caption_column:
        candidates = columns & {column_key(caption_column)}
    else:
        candidates = columns.intersection(CAPTION_COLUMNS) or columns.difference(file_columns)
    if rows and len(candidates) != 1:
        raise UserError(f"{path} has the columns {sorted(columns)}. Choose the captions with --caption_column.")

    captions: dict[Path, str] = {}
    for line, row in rows:
        name = next((row[column] for column in file_columns if row.get(column)), None)
        caption = row.get(min(candidates)) or ""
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


def sidecars_of(image: Path, args: Args) -> list[Path]:
    """The names that an image's caption file may have, such as a.txt and a.png.txt, the first choice first."""
    stems = [image.stem, image.name, *names_of_pair(image, args)]
    return [image.with_name(stem + suffix) for suffix in caption_suffixes(args) for stem in stems]


def metadata_files(files: Iterable[Path]) -> list[Path]:
    return [path for path in files if path.name.lower() in METADATA_NAMES]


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


def read_listed_captions(metadata: Sequence[Path], files: Sequence[Path], args: Args) -> dict[Path, str]:
    """The captions in some metadata files, by their images among `files`."""
    index = FileIndex(files)
    listed: dict[Path, str] = {}
    for source in metadata:
        for path, caption in read_metadata(source, args.image_column, args.caption_column).items():
            image = index.find(path) or path
            if listed.setdefault(image, caption) != caption:
                raise UserError(f"{source} gives {image} a second caption. Keep one.")
    return listed if follows_earlier_rules(args) else match_by_stem(listed, images_in(files))


def check_absent_rows(listed: dict[Path, str], captions: dict[Path, str], args: Args) -> None:
    """A row without its image is a photo that was deleted, unless a photo that lacks a row may be that one."""
    absent = sorted(path for path in listed if not path.exists())
    if not absent:
        return
    folders = {path.parent for path in absent}
    has_lost_folder = not all(folder.exists() for folder in folders)
    unlisted = [path for path, caption in captions.items() if path not in listed and not caption]
    if any(has_lost_folder or path.parent in folders for path in unlisted):
        problem = "The metadata omits some photos, and names others that are not there"
        doubt(args, problem, absent, "Mend its file names", "train without those captions")
    else:
        note(f"left out: {counted(absent, 'row')} of the metadata, for want of the image", absent)


def read_captions(files: Sequence[Path], listed: dict[Path, str], args: Args) -> dict[Path, str]:
    """Each image's text: from the file beside it, with its lines, or else the one that the metadata has `listed`."""
    index = FileIndex(files)
    captions = {}
    disputed = []
    for image in images_in(files):
        if follows_earlier_rules(args) and image.suffix.lower() not in IMAGE_SUFFIXES:
            continue
        texts = [read_text(path, MAX_CAPTION_BYTES) for path in map(index.find, sidecars_of(image, args)) if path]
        texts = [text.strip() for text in (*texts, " ".join(listed.get(image, "").split())) if text.strip()]
        captions[image] = texts[0] if texts else ""
        if len({tuple(text.split()) for text in texts}) > 1:
            disputed.append(image)
    if disputed:
        first, second, *_ = caption_suffixes(args)
        note(f"assumed: of two captions, that of the {first} (or else the {second}) file is meant", disputed)
    check_absent_rows(listed, captions, args)
    return captions


def read_keyed_captions(path: Path, images: Sequence[Path]) -> dict[Path, str]:
    """sd-scripts' JSON, whose keys are paths, often of another machine, or bare names."""
    by_stem: dict[str, list[Path]] = {}
    for image in images:
        by_stem.setdefault(image.stem, []).append(image)
    captions = {}
    with blame(f"Cannot parse {path}", 'Write it like {"photo": {"caption": "..."}}.'):
        for key, entry in dict(json.loads(read_text(path, MAX_METADATA_BYTES))).items():
            name = Path(key.replace("\\", "/"))
            found = by_stem.get(name.name) or by_stem.get(name.stem, [])
            found = [image for image in found if image.parent.name == name.parent.name] or found
            parts = [str(dict(entry).get(field) or "") for field in ("caption", "tags")]
            captions[found[0] if len(found) == 1 else path.parent / name] = ", ".join(filter(None, parts))
    return captions
