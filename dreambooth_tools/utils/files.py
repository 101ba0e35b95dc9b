"""Reading text and ZIPs, and writing files so that a kill never leaves half of one."""

import glob
import hashlib
import json
import math
import os
import re
import secrets
import shutil
import tempfile
import time
import unicodedata
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any

import safetensors.torch
import yaml
from PIL import Image

from dreambooth_tools.utils.basics import GIB, KIB, MIB, P, T
from dreambooth_tools.utils.console import temporary_folders
from dreambooth_tools.utils.errors import UserError, as_user_error, error_chain

PARTIAL = ".partial-"  # starts the name of whatever is still being written


def is_valid_text(text: str) -> bool:
    """False if it holds bytes that were not UTF-8, or half of a surrogate pair. No tokenizer takes those."""
    return not re.search("[\ud800-\udfff]", text)


def escape_invalid(text: str) -> str:
    """Text that can be written, though it may hold a file name that is not UTF-8."""
    return text.encode(errors="backslashreplace").decode()


def read_start(path: Path, limit: int) -> bytes:
    """A file's first bytes. Any file may be too large to read whole."""
    with path.open("rb") as file:
        return file.read(limit)


def has_content(path: Path, content: bytes) -> bool:
    return path.is_file() and read_start(path, len(content) + 1) == content


def read_text(path: Path, limit: int) -> str:
    """The text of a UTF-8 or UTF-16 file of at most `limit` bytes, with Unix line ends."""
    with as_user_error(f"Cannot read {path}", "Check the path."):
        data = read_start(path, limit + 1)
    if len(data) > limit:
        raise UserError(f"{path} is over the limit of {limit // KIB:,} KiB. Check that it is the right file.")
    encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    with as_user_error(f"{path} is not UTF-8 or UTF-16 text", "Save it as UTF-8."):
        text = data.decode(encoding)
    if "\0" in text:
        raise UserError(f"{path} is binary, or UTF-16 without a byte order mark. Save it as UTF-8.")
    return re.sub(r"\r+\n|\r", "\n", text)


def to_yaml(values: dict[str, Any]) -> str:
    """YAML that reads back as it was. Text is left unescaped unless it holds characters that YAML would fold."""
    needs_escapes = re.search("[\x85\u2028\u2029\ufeff]", json.dumps(values, ensure_ascii=False))
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=not needs_escapes, width=math.inf)


def sha256(path: Path) -> str:
    """A file's checksum."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def path_key(path: Path) -> str:
    """A path as macOS and Windows compare it."""
    return unicodedata.normalize("NFC", os.path.abspath(path)).casefold()


def matches_pattern(path: Path, pattern: str) -> bool:
    """Whether a path is the one that a pattern names, or ends in what it matches. Letter case does not matter."""
    key = path_key(path)
    folded = unicodedata.normalize("NFC", pattern).casefold()
    return key == path_key(Path(pattern)) or any(Path(key).match(each) for each in (folded, glob.escape(folded)))


def read_png_text(path: Path) -> dict[Any, Any]:
    """A PNG's text chunks, or nothing if it cannot be read."""
    with suppress(OSError, Image.DecompressionBombError), Image.open(path) as image:
        return image.info
    return {}


def with_retries(operation: Callable[P, T], *given: P.args, **more: P.kwargs) -> T:
    """Try a file operation for three seconds. Windows refuses it while a virus scanner or a viewer holds the file."""
    for pause in (0.05, 0.1, 0.2, 0.4, 0.8, 1.6):
        with suppress(PermissionError):
            return operation(*given, **more)
        time.sleep(pause)
    return operation(*given, **more)


def remove(path: Path) -> None:
    """Delete a file or a folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        with_retries(shutil.rmtree, path)
    else:
        with_retries(path.unlink, missing_ok=True)


def temporary_name(path: Path) -> Path:
    """A hidden name beside a path."""
    return path.with_name(PARTIAL + secrets.token_hex(4))


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or folder, which is renamed to `path` once it is whole and on disk."""
    temporary = temporary_name(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield temporary
        for written in [temporary, *temporary.rglob("*")]:
            if written.is_file():
                with with_retries(open, written, "r+b") as file:
                    os.fsync(file.fileno())
        with_retries(temporary.replace, path)
    except Exception as error:
        if not any(isinstance(cause, OSError | safetensors.SafetensorError) for cause in error_chain(error)):
            raise  # a bug in the code that writes
        with as_user_error(f"Cannot write {path}", "Check the free space and the permissions there."):
            raise
    finally:
        with suppress(OSError):
            remove(temporary)


def write_file(path: Path, content: str | bytes) -> None:
    """Replace a file in one move."""
    with atomic_write(path) as temporary:
        temporary.write_bytes(content.encode() if isinstance(content, str) else content)


# ---- A ZIP in the place of a folder. It is unpacked into a private temporary folder, which goes when the process ends

MAX_FILES = 100_000
MAX_GROWTH = 20  # photos hardly compress, so only a small ZIP may unpack to more than this many times its size
SMALL = 256 * MIB
UNPACK_IT = "Unpack it yourself, and give the folder."

unpacked: dict[tuple[Path, int], tempfile.TemporaryDirectory[str]] = {}  # by each ZIP's path and time


def is_hidden(name: str) -> bool:
    """Whether a file or folder is a system's own, such as a Mac's or a NAS's."""
    return name.startswith((".", "__MACOSX", "@eaDir"))


def is_zip(name: str | Path) -> bool:
    return Path(name).is_file() and (Path(name).suffix.lower() == ".zip" or zipfile.is_zipfile(name))


def check_entries(entries: list[zipfile.ZipInfo], archive: Path, target: Path) -> None:
    """zipfile never writes more than an entry declares, so these sizes can be believed."""
    for entry in entries:
        path = PurePosixPath(entry.filename)
        if path.is_absolute() or ".." in path.parts:
            raise UserError(f"{archive} has the entry {entry.filename}, which leads out of it. Pack the photos anew.")
    size = sum(entry.file_size for entry in entries)
    if len(entries) > MAX_FILES or size > max(SMALL, MAX_GROWTH * archive.stat().st_size):
        limits = f"the limit is {MAX_FILES:,} files and {MAX_GROWTH} times its own size"
        raise UserError(f"{archive} unpacks to {len(entries):,} files of {size / GIB:.3g} GiB; {limits}. {UNPACK_IT}")
    if size > shutil.disk_usage(target).free:
        raise UserError(f"{target.parent} has no room for the {size / GIB:.3g} GiB in {archive}. {UNPACK_IT}")


def unpack_zip(archive: Path) -> tempfile.TemporaryDirectory[str]:
    folder = tempfile.TemporaryDirectory(prefix="dreambooth-", ignore_cleanup_errors=True)
    # A Mac writes names in UTF-8 without saying so.
    with (
        as_user_error(f"Cannot unpack {archive}", UNPACK_IT),
        zipfile.ZipFile(archive, metadata_encoding="utf-8") as file,
    ):
        entries = file.infolist()
        for entry in entries:
            entry.filename = entry.filename.replace("\\", "/")  # as Windows PowerShell writes them
        check_entries(entries, archive, Path(folder.name))
        Path(folder.name, archive.name).mkdir()
        file.extractall(Path(folder.name, archive.name), entries)
    return folder


def companion_of(archive: Path) -> Path:
    """The folder beside a ZIP that keeps the captions which were written for its photos."""
    return archive.with_name(f"{archive.stem}-captions")


def as_folder(name: str) -> Path:
    """A folder as it is, or a ZIP's content: that of its top folder, if it has nothing else."""
    if not is_zip(name):
        return Path(name)
    archive = Path(name).absolute()
    key = archive, archive.stat().st_mtime_ns
    if key not in unpacked:
        unpacked[key] = unpack_zip(Path(name))
        temporary_folders.append(unpacked[key].name)
    folder = Path(unpacked[key].name, archive.name)
    if companion_of(archive).is_dir():
        shutil.copytree(companion_of(archive), folder, dirs_exist_ok=True)
    entries = [path for path in folder.iterdir() if not is_hidden(path.name)]
    return entries[0] if len(entries) == 1 and entries[0].is_dir() else folder


def lasting_path(path: Path) -> Path:
    """Where to write a file so that it is found at `path`, by later runs too."""
    for (archive, _), folder in unpacked.items():
        if path.is_relative_to(folder.name):
            return companion_of(archive) / path.relative_to(Path(folder.name, archive.name))
    return path


def remove_unpacked() -> None:
    """For a process that ends without Python's own cleaning up."""
    while unpacked:
        _, folder = unpacked.popitem()
        folder.cleanup()
