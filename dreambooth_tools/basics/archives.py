"""A ZIP in the place of a folder. It is unpacked into a private temporary folder, which goes when the process ends."""

import shutil
import tempfile
import zipfile
from pathlib import Path, PurePosixPath

from dreambooth_tools.basics.definitions import GIB, MIB
from dreambooth_tools.basics.errors import UserError, blame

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


def unpack(archive: Path) -> tempfile.TemporaryDirectory[str]:
    folder = tempfile.TemporaryDirectory(prefix="dreambooth-", ignore_cleanup_errors=True)
    # A Mac writes names in UTF-8 without saying so.
    with blame(f"Cannot unpack {archive}", UNPACK_IT), zipfile.ZipFile(archive, metadata_encoding="utf-8") as file:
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
        unpacked[key] = unpack(Path(name))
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


def as_shown(item: object) -> str:
    """A path as the user knows it: photos.zip/a.jpg, without the temporary folder."""
    for folder in unpacked.values():
        if str(item).startswith(folder.name):
            return str(Path(str(item)).relative_to(folder.name))
    return str(item)


def remove_unpacked() -> None:
    """For a process that ends without Python's own cleaning up."""
    while unpacked:
        _, folder = unpacked.popitem()
        folder.cleanup()
