"""The photos of the next run. They are the page's own links or copies, so the originals never change."""

import filecmp
import itertools
import json
import os
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from dreambooth_tools.data.captions import MAX_CAPTION_BYTES
from dreambooth_tools.data.images import Photo
from dreambooth_tools.data.inventory import Inventory
from dreambooth_tools.data.options import DataOptions
from dreambooth_tools.data.subjects import Subject
from dreambooth_tools.utils.console import counted, notes
from dreambooth_tools.utils.errors import UserError, as_user_error
from dreambooth_tools.utils.files import escape_invalid, is_zip, path_key, read_text, remove_unpacked, write_file

MOST_PHOTOS = 10_000
MASK_ENDING = "-masklabel"  # by which the trainer knows a mask beside its photo


def link_or_copy(source: Path, target: Path) -> None:
    """A link takes no time and no room. The page only ever replaces a file, which leaves its other names alone."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source.resolve(), target)
    except OSError:  # another disk
        shutil.copyfile(source, target)


class Album:
    """A folder as the trainer reads it, with each photo's caption and mask beside it."""

    def __init__(self, home: Path) -> None:
        self.home = home
        self.folder = home / "photos"
        self.left_out_folder = home / "left-out"  # an empty file under the name of each photo that does not train
        self.findings_file = home / "findings.json"
        self.folder.mkdir(parents=True, exist_ok=True)
        self.left_out_folder.mkdir(exist_ok=True)

    def names(self) -> list[str]:
        own = (name for name in os.listdir(self.folder) if not name.startswith(".") and not name.endswith(".txt"))
        return sorted(name for name in own if not name.rpartition(".")[0].endswith(MASK_ENDING))

    def left_out(self) -> set[str]:
        return set(os.listdir(self.left_out_folder))

    def used(self) -> list[str]:
        return sorted(set(self.names()) - self.left_out())

    def uncaptioned(self) -> list[str]:
        files = set(os.listdir(self.folder))
        return [name for name in self.used() if f"{name.rpartition('.')[0]}.txt" not in files]

    def caption_file(self, name: str) -> Path:
        return (self.folder / name).with_suffix(".txt")

    def caption(self, name: str) -> str:
        file = self.caption_file(name)
        return read_text(file, MAX_CAPTION_BYTES).strip() if file.exists() else ""

    def findings(self) -> dict[str, list[str]]:
        """What dreambooth-check has said of each photo."""
        with suppress(FileNotFoundError):
            stored = json.loads(self.findings_file.read_bytes())
            folder = f"{self.folder}{os.sep}"
            return {Path(path).name: [each.replace(folder, "") for each in words] for path, words in stored.items()}
        return {}

    def edit(self, name: str, caption: str | None, is_used: bool | None) -> None:
        """The name comes from the browser, and so counts only if it is one of the album's."""
        if name not in self.names():
            raise UserError(f"{name} is no longer among the photos. Add it again.")
        if caption is not None:
            self.write_caption(name, caption)
        if is_used:
            (self.left_out_folder / name).unlink(missing_ok=True)
        elif is_used is not None:
            (self.left_out_folder / name).touch()

    def write_caption(self, name: str, caption: str) -> None:
        content = escape_invalid(caption).replace("\0", "").strip().encode()
        if len(content) >= MAX_CAPTION_BYTES:
            raise UserError(f"The caption of {name} is over {MAX_CAPTION_BYTES:,} bytes long. Shorten it.")
        if content:
            write_file(self.caption_file(name), content + b"\n")
        else:
            self.caption_file(name).unlink(missing_ok=True)

    def add_photo(self, photo: Photo, taken: dict[str, Path]) -> bool:
        """Under its own name, or with a number if another photo has that. False if this very photo is there."""
        source = Path(photo.name)
        stem = escape_invalid(source.stem).replace("\\", "").removesuffix(MASK_ENDING)
        for own in itertools.chain([stem], (f"{stem} ({number})" for number in itertools.count(2))):
            other = taken.get(path_key(self.folder / own))
            if not other:
                break
            if filecmp.cmp(other, source, shallow=False):
                if photo.caption and not self.caption(other.name):
                    self.write_caption(other.name, photo.caption)
                return False
        target = self.folder / f"{own}{source.suffix or '.jpg'}"
        link_or_copy(source, target)
        taken[path_key(self.folder / own)] = target
        self.write_caption(target.name, photo.caption)
        if photo.mask:
            link_or_copy(Path(photo.mask.name), self.folder / f"{own}{MASK_ENDING}{Path(photo.mask.name).suffix}")
        return True

    def add_folder(self, folder: Path) -> list[str]:
        """Take a folder or a ZIP by the trainer's own rules. Returns what there is to say about that."""
        notes.clear()
        try:
            # A doubtful picture is shown, for the person to decide on.
            options = DataOptions(keep_doubtful_pictures=True, output_dir=str(self.home.parent))
            photos = Inventory(Subject("", str(folder), "The source"), options).photos()
            taken = {path_key((self.folder / name).with_suffix("")): self.folder / name for name in self.names()}
            if len(photos) + len(taken) > MOST_PHOTOS:
                raise UserError(f"With {folder.name} there would be over {MOST_PHOTOS:,} photos. Add fewer.")
            with as_user_error("Cannot keep the photos", "Check the free space in the working folder."):
                new = [photo for photo in photos if self.add_photo(photo, taken)]
        finally:
            remove_unpacked()
        again = f" {len(photos) - len(new)} had been added before." if len(new) < len(photos) else ""
        said = [str(note).replace(f"{folder}{os.sep}", "") for note in notes]
        return [f"Added {counted(new, 'photo')}.{again}", *(f"{text[0].upper()}{text[1:]}." for text in said)]

    def add_files(self, files: Sequence[Path]) -> list[str]:
        """Dropped files: each ZIP by itself, and the others as if they lay in one folder."""
        archives = [file for file in files if is_zip(file)]
        loose = [file for file in files if file not in archives]
        said = [line for archive in archives for line in self.add_folder(archive)]
        if not loose:
            return said
        with tempfile.TemporaryDirectory(dir=self.home) as scratch:
            folder = Path(scratch, "dropped files")
            for number, file in enumerate(loose):
                is_taken = (folder / file.name).exists()
                link_or_copy(file, folder / str(number) / file.name if is_taken else folder / file.name)
            try:
                return said + self.add_folder(folder)
            except UserError as error:
                raise UserError(str(error).replace(f"{scratch}{os.sep}", "")) from None

    def copy_to(self, folder: Path) -> None:
        """The photos that train, as they are now. Later edits on the page must not change a run that waits."""
        stems = {name.rpartition(".")[0] for name in self.used()}
        for path in self.folder.iterdir():
            if path.suffix == ".txt" and path.stem in stems:  # an editor may write into this one
                write_file(folder / path.name, path.read_bytes())
            elif path.stem.removesuffix(MASK_ENDING) in stems:
                link_or_copy(path, folder / path.name)

    def clear(self) -> None:
        for path in [*self.folder.iterdir(), *self.left_out_folder.iterdir(), self.findings_file]:
            path.unlink(missing_ok=True)
