"""Finding the pictures that are named like a photo, and in editing its references: those from before the edit."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from dreambooth_tools.data.images import Photo, measure
from dreambooth_tools.data.listing import deciding_flag, doubt, find_subjects, images_in, list_files, not_included
from dreambooth_tools.data.options import DataOptions
from dreambooth_tools.data.pair_names import are_mostly_pairs, check_suggested_pairs
from dreambooth_tools.data.tables import REFERENCE_COLUMNS, columns_called, listed_columns
from dreambooth_tools.data.views import has_same_shape
from dreambooth_tools.utils.basics import unique
from dreambooth_tools.utils.console import counted, format_first_few, note
from dreambooth_tools.utils.errors import UserError
from dreambooth_tools.utils.files import as_folder, path_key

CERTAIN = ("start,end", "condlabel,")  # the endings of hosted trainers' pairs, and of OneTrainer's
MOST_REFERENCES = 10  # that are looked for under numbered names


class Namesakes:
    """The images in a flag's folder, for finding those that are named like a photo. Another suffix will do."""

    def __init__(self, folder: str, flag: str, options: DataOptions, may_be_absent: bool = False) -> None:
        self.folder = as_folder(folder)
        self.flag = flag
        self.has_subjects = options.lists_subjects and flag in ("--mask_dir", "--reference_dir")  # each in a subfolder
        self.by_stem: dict[str, list[Path]] = {}
        files = [] if may_be_absent and not self.folder.exists() else list_files(self.folder, flag, options)
        self.unused = dict.fromkeys(images_in(files))
        for path in self.unused:
            self.by_stem.setdefault(path_key(path.with_suffix("")), []).append(path)

    def stem_for(self, photo: Photo, row: int) -> Path:
        if photo.opener:
            return self.folder / str(row)
        path = Path(photo.name).with_suffix("")
        root = photo.subject.root.parent if self.has_subjects else photo.subject.root
        return self.folder / (path.relative_to(root) if path.is_relative_to(root) else path.name)

    def find(self, stem: Path, photo: Photo, noun: str) -> Photo | None:
        paths = self.by_stem.get(path_key(stem), [])
        paths = [path for path in paths if path.suffix == Path(photo.name).suffix] or paths
        if len(paths) > 1:
            problem = f"Each of {format_first_few(paths)} could be the {noun} of {photo.name}"
            raise UserError(f"{problem}. Keep one, or give the others to --exclude.")
        if not paths:
            return None
        self.unused.pop(paths[-1], None)
        return Photo(str(paths[-1]))

    def references_of(self, photo: Photo, row: int) -> list[Photo]:
        """a.png, or else musubi-tuner's a_0.png, a_1.png and so on."""
        stem = self.stem_for(photo, row)
        plain = self.find(stem, photo, "reference")
        if plain:
            return [plain]
        names = [f"{stem}_{number:0{digits}}" for number in range(MOST_REFERENCES) for digits in (1, 2, 3, 4)]
        return list(filter(None, (self.find(Path(name), photo, "reference") for name in names)))

    def refuse_photo(self, photo: Photo, row: int, noun: str) -> NoReturn:
        raise UserError(f"{self.flag} has no {noun} for {photo.name}. Add {self.stem_for(photo, row)}.png.")


def with_references_by_name(photos: Sequence[Photo], flag: str, options: DataOptions) -> list[Photo]:
    """Each photo gets those of its name from each folder: the flag's, or its subject's own."""
    folders: dict[str, Namesakes] = {}
    result = []
    for row, photo in enumerate(photos):
        names = photo.subject.reference_dirs or getattr(options, flag)
        if not names:
            raise UserError(f"{photo.subject.folder} has no reference_dir, as other subjects have. Train it apart.")
        for name in set(names) - folders.keys():
            folders[name] = Namesakes(name, "reference_dir" if photo.subject.reference_dirs else f"--{flag}", options)
        found = [folders[name].references_of(photo, row) for name in unique(names)]
        if not found[0]:
            folders[names[0]].refuse_photo(photo, row, "reference")
        result.append(replace(photo, references=tuple(reference for own in found for reference in own)))
    unused = [path for folder in folders.values() for path in folder.unused]
    if unused and flag == "reference_dir":
        note(f"left out: {counted(unused, 'reference')}, which no photo is named like", unused)
    return result


def with_measured_references(photos: Sequence[Photo], options: DataOptions) -> list[Photo]:
    """A reference of its photo's shape shares the crop, so that the two line up. Any other is seen whole."""
    measured = iter(measure([reference for photo in photos for reference in photo.references], options.background))
    result = []
    for photo in photos:
        references = []
        for reference in itertools.islice(measured, len(photo.references)):
            lines_up = has_same_shape(reference.size, photo.size) or options.crop_references
            references.append(replace(reference, lines_up=lines_up))
        result.append(replace(photo, references=tuple(references)))
    whole = [reference.name for photo in result for reference in photo.references if not reference.lines_up]
    if whole:
        note(f"assumed: {counted(whole, 'reference')} of another shape than the photo's, to be seen whole", whole)
    return result


def with_references(photos: Sequence[Photo], flag: str, options: DataOptions) -> list[Photo]:
    """The photos with their references, checked: those that they came with, or else those in a flag's folders."""
    if not any(photo.references for photo in photos):
        photos = with_references_by_name(photos, flag, options)
    photos = with_measured_references(photos, options)
    if all({photo.digest} == {reference.digest for reference in photo.references} for photo in photos):
        source = flag if getattr(options, flag) else "cond_image_column"
        raise UserError(f"--{source} gives each photo as its own reference. Give the pictures from before the edit.")

    without_instruction = [photo.name for photo in photos if not (photo.caption or photo.subject.prompt.strip())]
    needs_one = options.uncaptioned_photos == "prompt" and (flag == "reference_dir" or not options.lists_subjects)
    if without_instruction and needs_one:
        remedy = "Give --instance_prompt, --caption_column, or a .txt file beside each"
        raise UserError(f"There is no instruction for {format_first_few(without_instruction)}. {remedy}.")

    sidecars = [Path(reference.name).with_suffix(".txt") for photo in photos for reference in photo.references]
    sidecars = [path for path in sidecars if path.is_file() and deciding_flag(path, path.parent, options) != "exclude"]
    if sidecars and not any(photo.caption for photo in photos):
        remedy = "Move instructions beside the edited photos"
        doubt(options, "Captions lie beside the references", sidecars, remedy, "train without those captions")
    return photos


def find_pairs(options: DataOptions, can_edit: bool) -> dict[str, Any]:
    """The options that say so, if the files leave no doubt."""
    subjects = find_subjects(options)
    if any(subject.reference_dirs for subject in subjects):
        return {"paired_concepts": True}
    if options.has_pairs:
        return {}
    columns = [name for name in REFERENCE_COLUMNS if columns_called(name, listed_columns(options))]
    if columns and (options.keep_doubtful_pictures or not can_edit):
        remedy = "Choose a base that edits, and name the column with --cond_image_column"
        doubt(options, "The listing has references for editing", columns, remedy, "train on plain photos")
    elif columns:
        note(f"found: pairs, whose references are in the column {columns[0]}")
        return {"cond_image_column": columns}

    unsettled = []
    for subject in subjects:
        own = images_in(list_files(subject.root, subject.flag, options)) if subject.root.is_dir() else []
        unsettled += not_included(own, subject.root, options)
    for endings in CERTAIN if can_edit and not options.keep_doubtful_pictures else ():
        if are_mostly_pairs(unsettled, endings):
            note(f"found: pairs, by the endings of their names (--pair_endings {endings})")
            return {"pair_endings": endings}
    check_suggested_pairs(unsettled, can_edit, options)
    return {}
