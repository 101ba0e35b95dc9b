"""The role of each file in a folder of photos, by the strongest evidence that there is."""

import difflib
import mimetypes
import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from dreambooth_tools.data.captions import (
    MAX_CAPTION_BYTES,
    NO_COLUMN,
    FileIndex,
    add_listed_captions,
    match_by_stem,
    metadata_files,
    read_captions,
    read_keyed_captions,
    sidecars_of,
    texts_of,
)
from dreambooth_tools.data.images import Photo, is_animated, likeness_to_a_mask
from dreambooth_tools.data.listing import (
    COUNTED_FOLDER,
    all_files,
    deciding_flag,
    doubt,
    folders_in_use,
    images_in,
    is_beyond_search,
    is_from_a_run,
    is_our_picture,
    is_sheet,
)
from dreambooth_tools.data.options import KEEP_FLAG, DataOptions
from dreambooth_tools.data.pair_names import check_twins, in_order_of_pairs, match_pairs
from dreambooth_tools.data.subjects import Subject, mentions, words_of
from dreambooth_tools.data.tags import is_generation_record
from dreambooth_tools.utils.basics import MIB
from dreambooth_tools.utils.console import counted, note
from dreambooth_tools.utils.errors import UserError
from dreambooth_tools.utils.files import path_key, read_start, read_text


class Role(NamedTuple):
    """What a file is. One that has a `question` stops the run, unless doubtful pictures are kept."""

    kind: str
    reason: str = ""
    question: str = ""  # the remedy for the doubt that `reason` describes


PHOTO = Role("photo")
MASK = Role("mask")
EXCLUDED = Role("left out", "by --exclude")
CLASS_IMAGES = "class images (see --class_data_dir and --reg_data_dir)"
SIDE_FOLDERS = {  # the names of folders that people keep beside their photos, and what those hold
    "regs?|regulari[sz]ations?|class|priors?": CLASS_IMAGES,
    "val|valid|validation|eval|test|held.?out": "held-out photos (see --validation_data_dir)",
    "masks?": "masks (see --mask_dir)",
    "thumbs|thumbnails|controls?|conditioning|edges|depth": "by-products",
}
OUTPUT_FOLDERS = "samples?|outputs?|generated|previews?|(txt|img)2img"  # where other programs leave their pictures
COVER = r"(?i)(dataset[-_ ])?(cover|banner|thumbnail|preview|teaser)([-_ ]image)?\.\w+"
UNREAD_PHOTO_SUFFIXES = {".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".raf", ".rw2", ".jxl", ".jp2", ".psd"}
MOVE_AWAY = "Move away what is no photo of the subject"


def stem_key(path: Path) -> str:
    return path_key(path.with_suffix(""))


def mask_role(path: Path, stems: set[str]) -> Role | None:
    """For a picture that is named like the mask of another. `stems` has the `stem_key` of each picture."""
    match = re.fullmatch(r"(?i)(.+)[-_. ](masklabel|condlabel|mask)", path.stem)
    if not match:
        return None
    has_photo = path_key(path.with_name(match[1])) in stems
    if match[2].lower() != "mask":  # OneTrainer's endings leave no doubt
        is_mask = has_photo and match[2].lower() == "masklabel"
        return MASK if is_mask else Role("left out", "neither a photo nor the mask of one")
    unclear = Role("photo", "Named like a mask, but not in plain black and white", "Move masks to --mask_dir")
    return {"clear": MASK, "unclear": unclear}.get(likeness_to_a_mask(path)) if has_photo else None


def words_in(path: Path) -> str:
    """A file's text, unless that is a program's settings, a checksum or a row of numbers."""
    with suppress(UserError):
        text = read_text(path, MAX_CAPTION_BYTES).strip()
        is_settings = re.match(r'<|{\s*"|\[(?!trigger)', text) or re.search(r"(?m)^\s*[\w.-]+\s*=", text)
        if re.search(r"[^\W\d]", text) and not (is_settings or re.match("[0-9a-f]{32}", text)):
            return text
    return ""


class Inventory:
    """The files of a subject's folder. `subjects` are those that a caption may name, if not that one."""

    def __init__(self, subject: Subject, options: DataOptions, subjects: Sequence[Subject] = ()) -> None:
        self.is_held_out = subject.flag == "--validation_data_dir"
        if self.is_held_out:
            options = replace(options, caption_column=None, photo_search="auto", uncaptioned_photos="prompt")
        self.options = options
        self.flag = subject.flag
        self.folder = subject.root
        self.subjects = subjects or [subject]
        everything = all_files(self.folder, self.flag, folders_in_use(options))
        self.flags = {path: deciding_flag(path, self.folder, options) for path in everything}
        self.pictures = images_in(everything)
        if not self.pictures:
            formats = "JPEG, PNG, WebP, AVIF, TIFF, BMP or HEIC"
            raise UserError(f"{self.flag} {subject.folder} holds no images. Put {formats} files in it.")
        self.files = [path for path in everything if self.flags[path] != "exclude"]
        has_sidecars = options.photo_search == "auto" or not subject.metadata_file
        self.index = FileIndex(self.files if has_sidecars else [])
        self.stems = {stem_key(path) for path in self.pictures}
        self.has_train_split = self.flag == "--dataset_name" and any(map(self.is_in_train_split, self.pictures))
        self.endings = None if self.is_held_out and options.validation_reference_dir else options.pair_endings
        self.pairs = match_pairs(images_in(self.files), self.endings) if self.endings else {}
        self.references = {path for paths in self.pairs.values() for path in paths}
        self.read_metadata(subject)
        self.read_structure()
        self.roles = self.assign_roles()
        self.roles |= {path: self.role_of_other_file(path) for path in everything if path not in self.roles}

    def folders_of(self, path: Path) -> tuple[str, ...]:
        return path.relative_to(self.folder).parent.parts

    def has_caption_file(self, path: Path) -> bool:
        return path in self.listed or any(map(self.index.find, sidecars_of(path, self.options)))

    def is_in_train_split(self, path: Path) -> bool:
        return "train" in self.folders_of(path)

    def read_metadata(self, subject: Subject) -> None:
        """A table in a side folder need not be readable, since it may be another program's."""
        self.listed: dict[Path, str] = {}
        self.metadata = metadata_files(self.files, self.options)
        for source in self.metadata:
            try:
                add_listed_captions(self.listed, source, self.index, self.options)
            except UserError:
                if not (self.side_purpose(source) or self.lies_in(source, OUTPUT_FOLDERS)):
                    raise
        self.listed = match_by_stem(self.listed, self.pictures)
        if subject.metadata_file:
            self.listed |= read_keyed_captions(Path(subject.metadata_file), self.pictures)
        self.texts = dict.fromkeys(self.pictures, "")
        for path in self.pictures:
            with suppress(UserError):  # it is read again, and refused, if the picture is a photo
                self.texts[path] = " ".join(texts_of(path, self.index, self.listed, self.options)[:1])

    def read_structure(self) -> None:
        self.captioned_folders = {path.parent for path in self.pictures if self.texts[path] or path in self.listed}
        self.metadata_folders = {path.parent for path in self.metadata} if self.captioned_folders else set()
        readme = self.folder / "README.md"
        text = os.fsdecode(read_start(readme, MIB)) if readme in self.index.exact else ""
        links = re.findall(r"""(?:\]\(\s*<?|src=["']?)([^)>"'\n]+)""", text)
        self.figures = {path_key(self.folder / unquote(link.strip())) for link in links}
        if all(path_key(path) in self.figures and not self.texts[path] for path in self.pictures):
            self.figures = set()
        names = {name for path in self.pictures if not self.side_purpose(path) for name in self.folders_of(path)}
        self.counted = {name for name in names if re.match(r"[1-9]\d{0,2}_.*\S", name)}  # not 01_front or 2023_trip
        words = self.subjects[0].trigger_words
        self.named = {name for name in self.counted if words and len(words & words_of(name)) >= min(2, len(words))}

    # The evidence, from the strongest to the weakest. Each gives a picture's role, or None if it does not tell.

    def by_flag(self, path: Path) -> Role | None:
        if self.flags[path] == "exclude":
            return EXCLUDED
        if path in self.references:
            return Role("reference")
        if self.flags[path] == "include":
            return PHOTO
        if self.has_train_split and not self.is_in_train_split(path):
            return Role("left out", "outside the data set's train split")
        if is_beyond_search(path, self.folder, self.options):
            return Role("left out", f"by --photo_search {self.options.photo_search}")
        if self.options.uncaptioned_photos == "skip" and not self.has_caption_file(path):
            return Role("left out", "without a caption, by --uncaptioned_photos skip")
        return None if self.options.photo_search == "auto" else PHOTO

    def by_trigger(self, path: Path) -> Role | None:
        """A generator's record of a sample has the trigger too, and is no caption by the user."""
        text = self.texts[path]
        is_named = any(subject.is_certainly_named_in(text) for subject in self.subjects)
        return PHOTO if is_named and not is_generation_record(text) else None

    def by_content(self, path: Path) -> Role | None:
        is_ours = is_sheet if self.options.keep_doubtful_pictures else is_our_picture
        if is_from_a_run(path, self.folder, self.flag) or is_ours(path):
            return Role("left out", "made by this trainer")
        if self.options.leaves_out_clips and is_animated(path):
            return Role("left out", "animated, and only photos are trained on")
        return mask_role(path, self.stems)

    def by_structure(self, path: Path) -> Role | None:
        folders = self.folders_of(path)
        if self.side_purpose(path) == CLASS_IMAGES and any(map(COUNTED_FOLDER.fullmatch, folders)):  # reg/1_dog
            return Role("left out", f"laid out like {CLASS_IMAGES}")
        if self.named and not self.is_held_out and self.named.isdisjoint(folders) and self.counted & set(folders):
            problem = f"{self.flag} takes one subject, and holds folders that are named for another"
            parent = next(each for each in path.parents if each.name in self.counted).parent
            return Role("photo", problem, f"Train each under its own prompt with --train_data_dir {parent}")
        if self.texts[path] or path in self.listed:
            return None
        is_unlisted = path.parent not in self.captioned_folders and self.metadata_folders.intersection(path.parents)
        if is_unlisted and not self.options.keep_doubtful_pictures:
            return Role("left out", "in a folder of which the metadata lists none")
        if self.flag == "--dataset_name" and not self.listed.keys().isdisjoint(self.texts):  # as in `datasets`
            return Role("left out", "not in the data set's metadata")
        if path_key(path) in self.figures and not self.side_purpose(path):
            return Role("photo", "README.md shows what may be a figure", MOVE_AWAY)
        return None

    def by_name(self, path: Path) -> Role | None:
        purpose = self.side_purpose(path)
        if purpose == CLASS_IMAGES and self.options.keep_doubtful_pictures:
            return Role("left out", f"named like {purpose}")
        return self.unless_captioned(path, f"named like {purpose}") if purpose else None

    def by_name_of_outputs(self, path: Path) -> Role | None:
        if self.options.keep_doubtful_pictures or not self.lies_in(path, OUTPUT_FOLDERS):
            return None
        return self.unless_captioned(path, "in a folder named like another program's samples")

    def lies_in(self, path: Path, pattern: str) -> bool:
        pattern = rf"(?i)_?({pattern})([-_ ]?(images|imgs?|photos|pics|data|set|dir))?"
        return any(re.fullmatch(pattern, name) for name in self.folders_of(path))

    def side_purpose(self, path: Path) -> str | None:
        """What a file is, if its name or its folder's says that it is not of the subject."""
        purposes = [content for pattern, content in SIDE_FOLDERS.items() if self.lies_in(path, pattern)]
        if path.parent == self.folder and re.fullmatch(COVER, path.name):
            purposes.append("a cover picture")
        return purposes[0] if purposes and not self.is_held_out else None

    def unless_captioned(self, path: Path, reason: str) -> Role:
        """Class images and samples have captions too, so one without the trigger only leaves a doubt."""
        if (self.texts[path] or path in self.listed) and not is_generation_record(self.texts[path]):
            return Role("photo", f"These are {reason}, but have captions", "Put the trigger in a photo's caption")
        return Role("left out", reason)

    def role_of_picture(self, path: Path, table: Sequence[Callable[[Path], Role | None]]) -> Role:
        return next(filter(None, (evidence(path) for evidence in table)), PHOTO)

    def assign_roles(self) -> dict[Path, Role]:
        """If the names would leave no photo, they mean something else."""
        table = [self.by_flag, self.by_trigger, self.by_content, self.by_structure]
        for names in ([self.by_name, self.by_name_of_outputs], [self.by_name], []):
            roles = {path: self.role_of_picture(path, table + names) for path in self.pictures}
            if PHOTO in roles.values():
                break
        return roles

    def role_of_other_file(self, path: Path) -> Role:
        if self.flags[path] == "exclude":
            return EXCLUDED
        is_caption = path in self.metadata or path.suffix.lower() in self.options.caption_suffixes
        return Role("caption") if is_caption else Role("other")

    # What follows from the roles

    def having(self, kind: str) -> list[Path]:
        return [path for path, role in self.roles.items() if role.kind == kind]

    def report_roles(self) -> None:
        groups: dict[Role, list[Path]] = {}
        for path, role in self.roles.items():
            groups.setdefault(role, []).append(path)
        for role, paths in groups.items():
            if role.question:
                doubt(self.options, role.reason, paths, role.question, "train on such pictures as photos")
            elif role.reason:
                noun = "picture" if images_in(paths) == paths else "file"
                note(f"left out: {counted(paths, noun)}, {role.reason}", paths)
        if self.named and self.options.photo_search == "auto":
            note(
                "assumed: a folder's name gives no prompt and no repeats, as under --train_data_dir",
                sorted(self.named),
            )

    def check_other_files(self, texts: dict[Path, str]) -> None:
        """Stop at a photo or a caption that would be lost. The files of a folder that is left out go with it."""
        options = self.options
        unused = {path.parent for path in self.having("left out")} - {path.parent for path in texts} - {self.folder}
        others = [path for path in self.having("other") if path.parent not in unused]
        clips = [path for path in others if (mimetypes.guess_type(path.name)[0] or "").startswith("video/")]
        others = [path for path in others if path not in clips]
        if clips:
            note(f"left out: {counted(clips, 'clip')}, since only photos are trained on", clips)
        raw = [path for path in others if path.suffix.lower() in UNREAD_PHOTO_SUFFIXES]
        stems = "\n".join(path.stem for path in self.pictures)
        unread = [path for path in raw if not mentions(stems, path.stem)]  # IMG_1-Edit.jpg was made of IMG_1.NEF
        if unread:
            doubt(options, "These photos cannot be read", unread, "Save each as JPEG or PNG", "train without them")
        if others:
            note(f"left out: {counted(others, 'file')}, neither image nor caption", others)

        uncaptioned = [path for path, text in texts.items() if not text]
        names = {key for path in uncaptioned for key in (path_key(path), stem_key(path))}
        unread = [path for path in others if path not in raw and stem_key(path) in names and words_in(path)]
        if unread:
            remedy = f"Add --caption_extension {unread[0].suffix}"
            doubt(options, "These look like captions, and would go unused", unread, remedy, "train without them")

        owned = {path_key(path) for picture in (*self.pictures, *clips) for path in sidecars_of(picture, options)}
        strays = [path for path in self.having("caption") if path not in self.metadata and path.parent not in unused]
        strays = [path for path in strays if path_key(path) not in owned]
        lost = self.lost_captions(strays, uncaptioned) if uncaptioned else []
        if lost:
            problem = "Some photos have no caption, and these captions match no photo"
            doubt(options, problem, lost, "Name each like its photo, and put it beside that", "train without them")
        elif strays:
            note(f"left out: {counted(strays, 'text file')}, which no photo is named like", strays)

    def lost_captions(self, strays: list[Path], uncaptioned: list[Path]) -> list[Path]:
        """Of the texts that no picture owns, those that may be a photo's, and not notes about the photos."""
        series = Counter(re.sub(r"\d+", "#", path.stem) for path in (*strays, *self.pictures))
        stems = [path.stem.casefold() for path in uncaptioned]

        def may_be_a_caption(path: Path, text: str) -> bool:
            if series[re.sub(r"\d+", "#", path.stem)] > 1 and re.search(r"\d", path.stem):
                return True
            is_about_a_photo = re.search(r"\d", path.stem) or any(photo.name in text for photo in uncaptioned)
            if is_about_a_photo and any(subject.is_certainly_named_in(text) for subject in self.subjects):
                return True
            own = path.stem.casefold()
            is_the_start = any(stem.startswith(own) for stem in stems)
            return is_the_start or bool(difflib.get_close_matches(own, stems, n=1, cutoff=0.8))

        return [path for path in strays if (text := words_in(path)) and may_be_a_caption(path, text)]

    def photos(self) -> list[Photo]:
        """The photos with their texts, masks and references, once nothing is left in doubt."""
        options = self.options
        self.report_roles()
        paths = self.having("photo")
        if not paths:
            remedy = f"Put photos in it, or add {KEEP_FLAG} to train on generated pictures."
            problem = "holds only masks, excluded files, or pictures that this trainer made"
            if options.photo_search != "auto" or options.uncaptioned_photos == "skip":
                problem = f"holds only pictures that are left out ({self.roles[self.pictures[0]].reason})"
                remedy = "Check the folder, and --caption_extension."
            raise UserError(f"{self.flag} {self.folder} {problem}. {remedy}")
        if self.endings:
            paths = in_order_of_pairs(paths, self.pairs, self.endings)
        texts = read_captions(paths, self.index, self.listed, self.folder, options)
        if not options.pair_endings:
            check_twins(texts, self.folder, options)
        self.check_other_files(texts)
        is_expected = options.caption_column not in (None, NO_COLUMN) and not options.caption_missing
        if is_expected and not self.having("caption"):
            problem = f"--caption_column {options.caption_column} finds no metadata.jsonl or metadata.csv"
            remedy = "Give the file of captions that name, or remove the flag to train without captions."
            raise UserError(f"{problem} in {self.folder}. {remedy}")

        masks = {re.sub(r"[-_. ]mask(label)?$", "", stem_key(path)): Photo(str(path)) for path in self.having("mask")}
        photos = []
        for path in paths:
            references = tuple(Photo(str(each)) for each in self.pairs.get(path, []))
            photos.append(Photo(str(path), texts[path], mask=masks.get(stem_key(path)), references=references))
        return photos
