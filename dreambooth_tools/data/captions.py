"""Captions, from files beside the images and from metadata files."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path

from dreambooth_tools.basics.console import format_first_few
from dreambooth_tools.basics.definitions import KIB, Args
from dreambooth_tools.basics.errors import UserError, blame
from dreambooth_tools.basics.files import is_valid_text, path_key, read_text
from dreambooth_tools.basics.notes import counted, note
from dreambooth_tools.basics.rows import MAX_METADATA_BYTES, column_key, read_rows
from dreambooth_tools.basics.sequences import unique
from dreambooth_tools.data.images import IMAGE_SUFFIXES
from dreambooth_tools.data.listing import doubt, not_included
from dreambooth_tools.data.pair_names import names_of_pair
from dreambooth_tools.options.parser import Parser

MAX_CAPTION_BYTES = 64 * KIB
METADATA_NAMES = {"metadata.jsonl", "metadata.csv"}
FILE_COLUMNS = ["file_name", "filename", "file", "image", "path"]
CAPTION_COLUMNS = ["text", "caption", "prompt"]
NO_COLUMN = "none"  # as --caption_column
CAPTION_SUFFIXES = (".txt", ".caption")


def add_flags(parser: Parser) -> None:
    add = parser.section("Photos and captions")
    add("--image_column", str, "image", "Column of the images, or of their file names.")
    add("--caption_column", str, None, "Column of the captions, in the data set or the metadata file; or none.")
    add("--caption_extension", suffix_text, None, "Suffix of the captions' files, before .txt and .caption.")


def suffix_text(text: str) -> str:
    return "." + text.strip().lstrip(".").lower()


def caption_suffixes(args: Args) -> list[str]:
    if args.photo_search != "auto":
        return [args.caption_extension or CAPTION_SUFFIXES[0]]
    return unique(filter(None, [args.caption_extension, *CAPTION_SUFFIXES]))


def caption_column(columns: set[str], others: set[str], path: Path, args: Args) -> str:
    """The column that is asked for, or has a usual name, or is the only one among the `others`. Empty for none."""
    if args.caption_column == NO_COLUMN:
        return ""
    wanted = args.caption_column and column_key(args.caption_column)
    found = columns & {wanted} if wanted else columns.intersection(CAPTION_COLUMNS) or others
    if len(found) > 1 or (columns and wanted and not found):
        raise UserError(f"{path} has the columns {sorted(columns)}. Choose the captions with --caption_column.")
    return min(found, default="")


def read_metadata(path: Path, args: Args) -> dict[Path, str]:
    """The captions of a metadata file, by the path of their image."""
    file_columns = FILE_COLUMNS if args.image_column == "image" else [column_key(args.image_column), "file_name"]
    rows = read_rows(path, file_columns)
    columns = {column for _, row in rows for column in row}
    of_captions = caption_column(columns, columns.difference(file_columns), path, args)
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


def sidecars_of(image: Path, args: Args) -> list[Path]:
    """The names that an image's caption file may have, such as a.txt and a.png.txt, the first choice first."""
    stems = [image.stem, image.name, *names_of_pair(image, args)] if args.photo_search == "auto" else [image.stem]
    return [image.with_name(stem + suffix) for suffix in caption_suffixes(args) for stem in stems]


def metadata_files(files: Iterable[Path], args: Args) -> list[Path]:
    return [path for path in files if path.name.lower() in METADATA_NAMES and args.photo_search == "auto"]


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


def add_listed_captions(listed: dict[Path, str], source: Path, index: FileIndex, args: Args) -> None:
    for path, caption in read_metadata(source, args).items():
        image = index.find(path) or path
        if listed.setdefault(image, caption) != caption:
            raise UserError(f"{source} gives {image} a second caption. Keep one.")


def check_absent_rows(listed: dict[Path, str], captions: dict[Path, str], folder: Path, args: Args) -> None:
    """A row without its image is a photo that was deleted, unless a photo that lacks a row may be that one."""
    absent = sorted(path for path in listed if not path.exists())
    unlisted = [path for path, caption in captions.items() if path not in listed and not caption]
    folders = {path.parent for path in absent}
    has_lost_folder = not all(each.exists() for each in folders)
    suspects = not_included((path for path in unlisted if has_lost_folder or path.parent in folders), folder, args)
    if suspects:
        problem = f"The metadata names {format_first_few(absent)}, which is not there, and omits some photos"
        doubt(args, problem, suspects, "Mend its file names", "train without those captions")
    elif absent:
        note(f"left out: {counted(absent, 'row')} of the metadata, for want of the image", absent)
    if unlisted and not listed.keys().isdisjoint(captions):
        note(f"assumed: the metadata omits {counted(unlisted, 'photo')} only for want of a caption", unlisted)


def texts_of(image: Path, index: FileIndex, listed: dict[Path, str], args: Args) -> list[str]:
    """Those of the files beside an image, with their lines, and then the one that the metadata has `listed`."""
    texts = [read_text(path, MAX_CAPTION_BYTES) for path in map(index.find, sidecars_of(image, args)) if path]
    return [text.strip() for text in (*texts, " ".join(listed.get(image, "").split())) if text.strip()]


def read_captions(
    images: Sequence[Path], index: FileIndex, listed: dict[Path, str], folder: Path, args: Args
) -> dict[Path, str]:
    """The first text of each image in a folder."""
    texts = {image: texts_of(image, index, listed, args) for image in images}
    disputed = [image for image in images if len({tuple(text.split()) for text in texts[image]}) > 1]
    if disputed:
        first, second, *_ = caption_suffixes(args)
        note(f"assumed: of two captions, that of the {first} (or else the {second}) file is meant", disputed)
    captions = {image: own[0] if own else "" for image, own in texts.items()}
    check_absent_rows(listed, captions, folder, args)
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
