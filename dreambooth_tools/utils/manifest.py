"""The list of what runs have written in an output folder. Only what it lists is ever moved or replaced.

Each line of the manifest holds a name within the folder and that file's size, so a file that the user has edited or
replaced is the user's. Checkpoints need no entry, since their state.json says what they are. In a folder without a
manifest, a run's files are recognised by their content.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import safetensors.torch
import yaml

from dreambooth_tools.utils.basics import MIB
from dreambooth_tools.utils.errors import UserError
from dreambooth_tools.utils.files import atomic_write, has_content, read_png_text, read_start, read_text, write_file

SIGNATURE = "train_dreambooth_lora.py"  # in the header of each file of tensors
CARD_MARK = "<!-- Written by train_dreambooth_lora.py, which replaces this file on its next run. -->"
# What a PNG's "Software" says: of a comparison sheet, and of any other picture that holds no settings.
SHEET_MARK = "dreambooth-compare"
PICTURE_MARK = "train-dreambooth-lora"
CONFIG_NAMES = ("config.yaml", "run_config.yaml", "run_config_2.yaml")

NAME = ".manifest.jsonl"
MAX_BYTES = 64 * MIB  # a million entries
SUBFOLDERS = ("best", "samples", "steps")
# metrics.jsonl grows, and an edited config is still the run's.
LISTED_WITHOUT_SIZE = ("metrics.jsonl", *CONFIG_NAMES)


def read_run_config(path: Path) -> dict[str, Any]:
    """The options in a file, if a run wrote it. Unlike a config that a person writes, that has every flag."""
    with suppress(UserError, yaml.YAMLError, ValueError, RecursionError):
        options = yaml.safe_load(read_text(path, MIB))
        if isinstance(options, dict) and len(options) > 100 and "instance_prompt" in options:
            return options
    return {}


def read_header(file: Path) -> dict[str, str]:
    """It is empty for a file that is no safetensors."""
    with suppress(OSError, safetensors.SafetensorError), safetensors.safe_open(file, "pt") as opened:
        return opened.metadata() or {}
    return {}


def has_signature(path: Path) -> bool:
    """Whether the header of a safetensors file says that this script wrote it."""
    header = read_header(path)
    is_format_1 = re.fullmatch(r'{"step": \d+}', header.get("training_info", ""))  # it has no signature
    return header.get("written_by") == SIGNATURE or bool(is_format_1)


def is_generated_picture(path: Path) -> bool:
    """Whether a PNG holds the settings that samples and class images are saved with."""
    return "lora_scale" in read_png_text(path)


def looks_like_ours(path: Path) -> bool:
    """Whether a file or folder that has one of a run's names has that content too."""
    with suppress(OSError):
        if path.suffix == ".safetensors":
            return has_signature(path)
        if path.suffix == ".md":
            return CARD_MARK.encode() in read_start(path, MIB)
        if path.suffix == ".yaml":
            return bool(read_run_config(path))
        if path.suffix == ".png" and path.name != "progress.png":
            return is_generated_picture(path)
        return is_plausible_beside_a_run(path)
    return False


def is_plausible_beside_a_run(path: Path) -> bool:
    """For files without a mark: whether they look right, and stand beside a run's config, model card or LoRA."""
    folder = path.parent
    configs = [read_run_config(folder / name) for name in CONFIG_NAMES]
    marked = [folder / "README.md", folder / "model_card.md", *folder.glob("*.safetensors")]
    if not any(configs) and not any(looks_like_ours(other) for other in marked):
        return False
    if path.name == "progress.png":
        return read_png_text(path).get("Software", "").startswith(("Matplotlib", PICTURE_MARK))
    if path.name == "metrics.jsonl":
        return read_start(path, 8) in (b"", b'{"step":')
    if path.is_dir() or path.name == "model_index.json":  # the parts of a pipeline
        return any(config.get("full_finetune") for config in configs)
    return True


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
    return bool(read_run_config(folder / "config.yaml"))


def is_ours(path: Path) -> bool:
    """Whether a run wrote what stands at a path."""
    if path.is_dir() and path.name.startswith(("checkpoint-", "last-step-")):
        return is_saved_state(path)
    folder = output_folder_of(path)
    if not (folder / NAME).exists():
        return looks_like_ours(path)
    name = path.relative_to(folder).as_posix()
    if name in CONFIG_NAMES and not read_run_config(path):
        return False  # the user's own config has taken its place
    return not lines_in(folder).isdisjoint([entry(name, path), entry(name, path, with_checksum=False)])
