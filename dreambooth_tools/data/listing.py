"""The subjects that the options list, the files below their folders, and the flags that settle a doubt about one."""

import glob
import os
import re
import shlex
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from dreambooth_tools.data.images import is_image
from dreambooth_tools.data.options import KEEP_FLAG, PICTURE_FLAGS, PLAIN_SUFFIXES, DataOptions
from dreambooth_tools.data.subjects import Subject, mentions
from dreambooth_tools.utils import manifest
from dreambooth_tools.utils.console import as_shown, counted, format_first_few, note
from dreambooth_tools.utils.errors import UserError, as_user_error
from dreambooth_tools.utils.files import as_folder, is_hidden, is_valid_text, is_zip, matches_pattern, read_png_text
from dreambooth_tools.utils.flags import IMAGE_SIDE, path_text, up_to
from dreambooth_tools.utils.manifest import PICTURE_MARK, SHEET_MARK, is_generated_picture
from dreambooth_tools.utils.parser import Parser, flag_name, parse_json, parse_pairs, read_tree

CONCEPT_KEYS = ("instance_prompt", "instance_data_dir", "class_prompt", "class_data_dir", "repeats")
RARER_KEYS = ("trigger", "resolution", "reference_dir", "mask_dir", "metadata_file")
COUNTED_FOLDER = re.compile(r"(\d{1,4})_(.*\S.*)")  # sd-scripts' "<repeats>_<prompt>"


def concept_parser() -> Parser:
    """Reads one entry of --concepts_list."""
    parser = Parser()
    add = parser.section("Concept")
    add("--instance_prompt", str, None, "")
    add("--instance_data_dir", path_text, None, "")
    add("--class_prompt", str, None, "")
    add("--class_data_dir", path_text, None, "")
    add("--repeats", up_to(10_000), 1, "")
    add("--trigger", str, None, "")
    add("--resolution", IMAGE_SIDE, None, "")
    add("--reference_dir", list, None, "", type=path_text)
    add("--mask_dir", path_text, None, "")
    add("--metadata_file", path_text, None, "")
    return parser


def parse_concept(entry: Iterable[tuple[Any, Any]], where: str, options: DataOptions) -> Subject:
    """One entry as a subject. The class flags serve one that names no class of its own."""
    pairs = [(flag_name(key), value) for key, value in entry]
    for key, _ in pairs:
        if key not in CONCEPT_KEYS + RARER_KEYS:
            raise UserError(f"{where}, has the key {key}. Use only {', '.join(CONCEPT_KEYS + RARER_KEYS)}.")
    values: dict[str, Any] = {
        "class_prompt": options.class_prompt,
        "class_data_dir": options.class_data_dir,
        "repeats": 1,
    }
    values |= parse_pairs(concept_parser(), [(key, value) for key, value in pairs if value != ""], where)

    needed = ["instance_data_dir"]
    if values["class_data_dir"] and options.generates_class_images:
        needed.append("class_prompt")
    for key in needed:
        if not (values.get(key) or "").strip():
            raise UserError(f"{where}, has no {key}. Add it.")

    prompt = " ".join(values.get("instance_prompt", "").split())
    class_prompt = values["class_prompt"] and " ".join(values["class_prompt"].split())
    classes: tuple[Subject, ...] = ()
    if values["class_data_dir"]:
        classes = (Subject(class_prompt or "", values["class_data_dir"], "--class_data_dir"),)
    return Subject(
        prompt,
        values["instance_data_dir"],
        "instance_data_dir",
        values["repeats"],
        class_prompt,
        classes,
        given_trigger=values.get("trigger"),
        resolution=values.get("resolution"),
        reference_dirs=tuple(values.get("reference_dir", ())),
        mask_dir=values.get("mask_dir"),
        metadata_file=values.get("metadata_file"),
    )


def is_inline(concepts_list: str) -> bool:
    """Whether --concepts_list holds the list, and not the name of its file."""
    return bool(re.match(r"\s*\[\s*{", concepts_list))


def read_concepts(options: DataOptions) -> list[Subject]:
    """The subjects of --concepts_list."""
    path = options.concepts_list or ""
    if is_inline(path):
        with as_user_error("Cannot parse --concepts_list", "Write a JSON list of objects, or name a file."):
            entries = parse_json(path)
        path = "(as given)"
    else:
        yaml_form = "a '- instance_prompt: ...' per subject"
        entries = read_tree(Path(path), "--concepts_list", "a JSON list of objects", yaml_form)
    if isinstance(entries, tuple):  # one subject, without the list around it
        entries = [entries]
    if not entries or not isinstance(entries, list) or not all(isinstance(entry, tuple) for entry in entries):
        raise UserError(f"--concepts_list {path} is not a list of subjects. Give each {', '.join(CONCEPT_KEYS)}.")
    subjects = []
    for index, entry in enumerate(entries, start=1):
        subjects.append(parse_concept(entry, f"--concepts_list {path}, subject {index}", options))
    return subjects


def concept_folders(options: DataOptions) -> list[str]:
    """The folders that --concepts_list names, while it can be read."""
    folders: list[str] = []
    with suppress(UserError):
        for subject in read_concepts(options) if options.concepts_list else []:
            folders += filter(None, [subject.folder, *subject.reference_dirs, subject.mask_dir])
            folders += [its_class.folder for its_class in subject.classes]
    return folders


def read_counted_folders(root: str, flag: str, options: DataOptions) -> list[Subject]:
    """The subjects or classes of sd-scripts' layout, in which a folder is named by its repeats and its prompt."""
    with as_user_error(f"Cannot list {flag} {root}", "Check the path."):
        place = as_folder(root)
        is_one_subjects_zip = is_zip(root) and place.name != Path(root).name and COUNTED_FOLDER.fullmatch(place.name)
        folders = [place] if is_one_subjects_zip else [path for path in sorted(place.iterdir()) if path.is_dir()]
    subjects = []
    for folder in folders:
        match = COUNTED_FOLDER.fullmatch(folder.name)
        is_excluded = any(matches_pattern(folder, pattern) for pattern in options.exclude or [])
        if not match or int(match[1]) == 0 or is_excluded:
            continue
        if not is_valid_text(folder.name):
            raise UserError(f"The name of {folder} is not valid text, and so is no prompt. Rename it.")
        prompt = unicodedata.normalize("NFC", match[2].strip())
        subjects.append(Subject(prompt, str(folder), flag, repeats=int(match[1])))
    if not subjects:
        deeper = sorted({str(path.parent) for path in Path(root).glob("*/[0-9]*_*/")})
        plain_flag = "--class_data_dir" if flag == "--reg_data_dir" else "--instance_data_dir"
        remedy = f"Give it {' or '.join(deeper)}" if deeper else f"Give a plain folder of images to {plain_flag}"
        raise UserError(f"{flag} {root} holds no folder named like '10_ohwx dog'. {remedy}.")
    return subjects


def with_reg_folders(subjects: list[Subject], folder: str, options: DataOptions) -> list[Subject]:
    """Give each subject the classes that its prompt names, or else those that no prompt names."""
    classes = read_counted_folders(folder, "--reg_data_dir", options)
    unnamed = [each for each in classes if not any(mentions(subject.prompt, each.trigger) for subject in subjects)]
    result = []
    for subject in subjects:
        own = [each for each in classes if mentions(subject.prompt, each.trigger)] or unnamed
        class_prompt = subject.class_prompt or (own[0].prompt if own else None)
        if options.alternate_class_images:  # then they belong to no photo
            own = classes
        result.append(replace(subject, classes=tuple(own), class_prompt=class_prompt))
    return result


def with_given_trigger(subject: Subject, trigger: str | None) -> Subject:
    """The prompt is the caption of the photos that have none, and so gets the trigger as a caption would."""
    trigger = " ".join((subject.given_trigger or trigger or "").split())
    if not trigger:
        return subject
    subject = replace(subject, given_trigger=trigger)
    prompt = subject.with_trigger(subject.prompt)
    return replace(subject, prompt=prompt if subject.is_named_in(prompt) else f"{trigger}, {prompt}".strip(", "))


def find_subjects(options: DataOptions) -> list[Subject]:
    """What the run learns, however the options say it."""
    if options.concepts_list:
        subjects = read_concepts(options)
    else:
        if options.train_data_dir:
            subjects = read_counted_folders(options.train_data_dir, "--train_data_dir", options)
        elif options.dataset_name:
            subjects = [Subject(options.instance_prompt or "", options.dataset_name, "--dataset_name")]
        else:
            subjects = [Subject(options.instance_prompt or "", options.instance_data_dir or "", "--instance_data_dir")]
        classes = (Subject(options.class_prompt or "", options.class_data_dir or "", "--class_data_dir"),)
        subjects = [replace(subject, class_prompt=options.class_prompt, classes=classes) for subject in subjects]
    if options.trigger and len({subject.prompt for subject in subjects}) > 1:
        raise UserError("--trigger is for one subject. Give each subject its own trigger in --concepts_list.")
    subjects = [with_given_trigger(subject, options.trigger) for subject in subjects]
    if options.reg_data_dir:
        return with_reg_folders(subjects, options.reg_data_dir, options)
    if options.with_prior_preservation:
        return subjects
    return [replace(subject, classes=()) for subject in subjects]


# ---- The files below a folder


def images_in(files: Iterable[Path]) -> list[Path]:
    """Those of the files that are images."""
    return [path for path in files if is_image(path)]


def is_our_picture(path: Path) -> bool:
    """Whether some command of this project made a picture, wherever it lies now."""
    text = read_png_text(path) if path.suffix.lower() == ".png" else {}
    return "lora_scale" in text or text.get("Software") in (SHEET_MARK, PICTURE_MARK)


def is_sheet(path: Path) -> bool:
    return read_png_text(path).get("Software") == SHEET_MARK


def is_from_a_run(path: Path, folder: Path, flag: str) -> bool:
    """Whether a file below a flag's folder is a picture that some run of this script left there."""
    if "wandb" in path.parts and path.match("media/images/validation_*.png"):
        return True
    if path.name == "progress.png":
        return is_our_picture(path) or manifest.is_ours(path)
    is_sample = path.match("samples/step-*.png")
    is_class_image = path.match("class-*.png") and path.parent != folder and flag != "--class_data_dir"
    return (is_sample or is_class_image) and is_generated_picture(path)


def folders_in_use(options: DataOptions) -> list[str]:
    """The folders that the options name. One that lies below another is no part of that one."""
    folders = concept_folders(options)
    for flag in (*PICTURE_FLAGS, "output_dir", "disk_cache_dir"):
        named = getattr(options, flag) or []
        folders += [named] if isinstance(named, str) else named
    return folders


def all_files(folder: Path, flag: str, left_out: Sequence[str]) -> list[Path]:
    """The visible files below a folder, sorted, without the folders `left_out`."""
    if not folder.is_dir():
        raise UserError(f"{flag} {folder} is not a folder or a ZIP. Check the path.")

    def refuse(error: OSError) -> None:
        raise UserError(f"Cannot list {error.filename} ({error.strerror}). Check its permissions.")

    seen = {folder.resolve(), *(Path(other).resolve() for other in left_out)}
    files = []
    for root, subfolders, names in os.walk(folder, onerror=refuse, followlinks=True):
        visible = sorted(name for name in subfolders if not is_hidden(name))
        subfolders[:] = [name for name in visible if Path(root, name).resolve() not in seen]
        seen.update(Path(root, name).resolve() for name in subfolders)  # a link may lead in a circle
        files += [Path(root, name) for name in names if not is_hidden(name)]
    return sorted(files, key=lambda path: path.parts)


def deciding_flag(path: Path, folder: Path, options: DataOptions) -> str | None:
    """Which of --include and --exclude decides on a file: the one nearest to it, and then the one without a *."""
    patterns = [(flag, pattern) for flag in ("exclude", "include") for pattern in getattr(options, flag) or []]
    for place in (path, *path.parents[: len(path.relative_to(folder).parts)]) if patterns else ():
        found = [("*" in pattern, flag) for flag, pattern in patterns if matches_pattern(place, pattern)]
        if found:
            return min(found)[1]
    return None


def is_beyond_search(path: Path, folder: Path, options: DataOptions) -> bool:
    """Whether --photo_search top or all passes a picture over, for its place or its format."""
    if options.photo_search == "auto":
        return False
    is_below = options.photo_search == "top" and path.parent != folder
    return is_below or path.suffix.lower() not in PLAIN_SUFFIXES[options.photo_search]


def list_files(folder: Path, flag: str, options: DataOptions) -> list[Path]:
    """The files below a folder, without those that the user has excluded and the pictures of any run."""
    files = [
        path for path in all_files(folder, flag, folders_in_use(options)) if not is_from_a_run(path, folder, flag)
    ]
    return leave_out(
        files, {path for path in files if deciding_flag(path, folder, options) == "exclude"}, "by --exclude"
    )


def leave_out(files: Sequence[Path], others: Collection[Path], reason: str) -> list[Path]:
    """The files without the others, which are counted for the summary."""
    others = set(others)
    pictures = images_in(path for path in files if path in others)
    if pictures:
        note(f"left out: {counted(pictures, 'picture')}, {reason}", pictures)
    return [path for path in files if path not in others]


def check_patterns(options: DataOptions) -> None:
    """A mistyped pattern would leave a picture in or out without a word."""
    unused = [(flag, pattern) for flag in ("include", "exclude") for pattern in getattr(options, flag) or []]
    for name in set(folders_in_use(options)) - {options.output_dir} if unused else ():
        folder = as_folder(name)
        folder = folder.parent if folder.is_file() else folder  # a listing
        files = all_files(folder, name, []) if folder.is_dir() else []
        places = {place for path in files for place in (path, *path.parents) if place.is_relative_to(folder)}
        unused = [(flag, each) for flag, each in unused if not any(matches_pattern(path, each) for path in places)]
    for flag, pattern in unused:
        raise UserError(f"--{flag} {pattern} matches nothing in the folders of pictures. Mend it, or remove it.")


def patterns_for(paths: Sequence[Path]) -> str:
    """The words for --include or --exclude that name these files and no others, or the first ten such words."""
    by_folder: dict[Path, list[str]] = {}
    for path in paths:
        by_folder.setdefault(path.parent, []).append(path.name)
    patterns = []
    for folder, names in by_folder.items():
        start = os.path.commonprefix(names)
        end = os.path.commonprefix([name[len(start) :][::-1] for name in names])[::-1]
        shared = f"{glob.escape(start)}*{glob.escape(end)}"
        is_exact = len(names) > 2 and sum(matches_pattern(path, shared) for path in folder.iterdir()) == len(names)
        for name in [shared] if is_exact else map(glob.escape, names):
            patterns.append(str(PurePosixPath(glob.escape(Path(as_shown(folder)).as_posix()), name)))
    return shlex.join(patterns[:10])


def doubt(options: DataOptions, problem: str, names: Sequence[object], remedy: str, otherwise: str) -> None:
    """Stop, with each way on. If the user has chosen what `otherwise` describes for all doubts, note that."""
    if options.keep_doubtful_pictures:
        note(f"chosen: to {otherwise}. {problem}", names)
        return
    message = (
        f"{problem}: {format_first_few(list(map(as_shown, names)))}. {remedy}, or add {KEEP_FLAG} to {otherwise}."
    )
    paths = [name for name in names if isinstance(name, Path)]
    if images_in(paths):
        message += f" For these alone, add --include {patterns_for(paths)} to take them as they are, or"
    elif paths:
        message += " For these alone, add"
    raise UserError(f"{message} --exclude {patterns_for(paths)} to leave them out." if paths else message)


def not_included(paths: Iterable[Path], folder: Path, options: DataOptions) -> list[Path]:
    return [path for path in paths if deciding_flag(path, folder, options) != "include"]
