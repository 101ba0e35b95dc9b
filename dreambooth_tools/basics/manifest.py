"""The list of what runs have written in an output folder. Only what it lists is ever moved or replaced.

Each line of the manifest holds a name within the folder and that file's size, so a file that the user has edited or
replaced is the user's. Checkpoints need no entry, since their state.json says what they are.
"""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path

from dreambooth_tools.basics import earlier_releases
from dreambooth_tools.basics.definitions import MIB
from dreambooth_tools.basics.files import atomic_write, has_content, read_start, write_file

NAME = ".manifest.jsonl"
MAX_BYTES = 64 * MIB  # a million entries
SUBFOLDERS = ("best", "samples", "steps")
# metrics.jsonl grows, and an edited config is still the run's.
LISTED_WITHOUT_SIZE = ("metrics.jsonl", *earlier_releases.CONFIG_NAMES)


def output_folder_of(path: Path) -> Path:
    """The folder whose manifest would list a path."""
    if path.parent.name in SUBFOLDERS and not path.with_name(NAME).exists():
        return path.parent.parent
    return path.parent


def entry(name: str, content: Path, with_checksum: bool = True) -> bytes:
    """The manifest's line for a name, whose file or folder is now at `content`."""
    has_size = content.is_file() and name not in LISTED_WITHOUT_SIZE
    facts: dict[str, object] = {"name": name, "size": content.stat().st_size if has_size else None}
    if has_size and with_checksum and name.endswith(".md"):  # people edit a card, and may not change its length
        facts["sha256"] = hashlib.sha256(read_start(content, MIB)).hexdigest()
    return json.dumps(facts).encode()


@lru_cache(maxsize=8)
def read_lines(path: Path, *version: int) -> frozenset[bytes]:
    return frozenset(read_start(path, MAX_BYTES).splitlines())


def lines_in(folder: Path) -> frozenset[bytes]:
    """A manifest is read once for all the files of its folder, and again when it has changed."""
    if not (folder / NAME).exists():
        return frozenset()
    status = (folder / NAME).stat()
    return read_lines((folder / NAME).absolute(), status.st_ino, status.st_size, status.st_mtime_ns)


def cards_in(folder: Path) -> list[bytes]:
    """The lines for any README.md that a run has written, whatever has become of that."""
    return sorted(line for line in lines_in(folder) if line.startswith(b'{"name": "README.md"'))


def add(folder: Path, name: str, content: Path) -> None:
    with (folder / NAME).open("ab") as file:
        file.write(entry(name, content) + b"\n")


def replace_all(folder: Path, paths: Iterable[Path]) -> None:
    """Write a manifest that lists these paths alone. It still tells that an edited card began as a run's."""
    lines = [entry(path.relative_to(folder).as_posix(), path) for path in paths]
    if (folder / "README.md").exists() and not is_ours(folder / "README.md"):
        lines += cards_in(folder)
    write_file(folder / NAME, b"".join(line + b"\n" for line in lines))


@contextmanager
def writing(folder: Path, name: str) -> Iterator[Path]:
    """`atomic_write` for a file of a run. It is listed before it takes its name, so a kill leaves none unlisted."""
    with atomic_write(folder / name) as temporary:
        yield temporary
        add(folder, name, temporary)


def write(folder: Path, name: str, content: str | bytes) -> None:
    """Replace and list a file, unless it is there as it should be."""
    content = content.encode() if isinstance(content, str) else content
    if not (has_content(folder / name, content) and is_ours(folder / name)):
        with writing(folder, name) as temporary:
            temporary.write_bytes(content)


def is_saved_state(folder: Path) -> bool:
    """Whether a folder that is named like a checkpoint is one of this script's, even a damaged one."""
    with suppress(OSError):
        if not os.listdir(folder) or read_start(folder / "state.json", 64).startswith(b'{"format_version"'):
            return True
    return bool(earlier_releases.read_run_config(folder / "config.yaml"))


def is_ours(path: Path) -> bool:
    """Whether a run wrote what stands at a path."""
    if path.is_dir() and path.name.startswith(("checkpoint-", "last-step-")):
        return is_saved_state(path)
    folder = output_folder_of(path)
    if not (folder / NAME).exists():
        return earlier_releases.looks_like_ours(path)
    name = path.relative_to(folder).as_posix()
    if name in earlier_releases.CONFIG_NAMES and not earlier_releases.read_run_config(path):
        return False  # the user's own config has taken its place
    return not lines_in(folder).isdisjoint([entry(name, path), entry(name, path, with_checksum=False)])
