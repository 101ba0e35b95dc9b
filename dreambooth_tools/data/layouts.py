"""The three ways to say what a run learns: the flags for one subject, a list of concepts, or sd-scripts' folders."""

import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from dreambooth_tools.basics.archives import as_folder, is_zip
from dreambooth_tools.basics.definitions import Args
from dreambooth_tools.basics.errors import UserError, blame
from dreambooth_tools.basics.files import is_valid_text, matches_pattern
from dreambooth_tools.data.subjects import Subject, mentions, words_of
from dreambooth_tools.options.config import flag_name, parse_json, parse_pairs, read_tree
from dreambooth_tools.options.parser import Parser
from dreambooth_tools.options.rules import generates_class_images
from dreambooth_tools.options.types import IMAGE_SIDE, path_text, up_to

CONCEPT_KEYS = ("instance_prompt", "instance_data_dir", "class_prompt", "class_data_dir", "repeats")
RARER_KEYS = ("trigger", "resolution", "reference_dir", "mask_dir", "metadata_file")
COUNTED_FOLDER = re.compile(r"(\d{1,4})_(.*\S.*)")  # sd-scripts' "<repeats>_<prompt>"


def add_flags(parser: Parser) -> None:
    add = parser.section("Photos and captions")
    add(
        "--concepts_list",
        path_text,
        None,
        "JSON or YAML list of subjects, each with its folder, prompt and class; or that JSON itself.",
        excludes=["dataset_name", "train_data_dir"],
    )
    add(
        "--train_data_dir",
        path_text,
        None,
        "Folder of subjects as sd-scripts has them: '10_ohwx dog' and so on.",
        excludes=["dataset_name"],
    )
    add(
        "--trigger",
        str,
        None,
        "The trigger words that call the subject up. Default: all of --instance_prompt's that --class_prompt lacks.",
        refused={"has no word. Give it one, such as sks": lambda args: args.trigger and not words_of(args.trigger)},
    )
    add("--repeats", up_to(10_000), 1, "Times that each photo counts in an epoch, times its subject's own.")

    add = parser.section("Keeping the class")
    add(
        "--reg_data_dir",
        path_text,
        None,
        "Folder of classes as sd-scripts has them: '1_dog'. Nothing is generated.",
        excludes=["class_data_dir"],
    )
    add(
        "--alternate_class_images",
        bool,
        False,
        "Class images take turns with the photos, in batches of their own. An epoch then has twice the steps.",
        needs=["with_prior_preservation or reg_data_dir"],
        excludes=["output_preservation_interval"],
    )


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


def parse_concept(entry: Iterable[tuple[Any, Any]], where: str, args: Args) -> Subject:
    """One entry as a subject. The class flags serve one that names no class of its own."""
    pairs = [(flag_name(key), value) for key, value in entry]
    for key, _ in pairs:
        if key not in CONCEPT_KEYS + RARER_KEYS:
            raise UserError(f"{where}, has the key {key}. Use only {', '.join(CONCEPT_KEYS + RARER_KEYS)}.")
    values = {"class_prompt": args.class_prompt, "class_data_dir": args.class_data_dir, "repeats": 1}
    values |= parse_pairs(concept_parser(), [(key, value) for key, value in pairs if value != ""], where)

    needed = ["instance_data_dir"]
    if values["class_data_dir"] and generates_class_images(args):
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


def read_concepts(args: Args) -> list[Subject]:
    """The subjects of --concepts_list."""
    path = args.concepts_list
    if is_inline(path):
        with blame("Cannot parse --concepts_list", "Write a JSON list of objects, or name a file."):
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
        subjects.append(parse_concept(entry, f"--concepts_list {path}, subject {index}", args))
    return subjects


def concept_folders(args: Args) -> list[str]:
    """The folders that --concepts_list names, while it can be read."""
    folders: list[str] = []
    with suppress(UserError):
        for subject in read_concepts(args) if args.concepts_list else []:
            folders += filter(None, [subject.folder, *subject.reference_dirs, subject.mask_dir])
            folders += [its_class.folder for its_class in subject.classes]
    return folders


def read_counted_folders(root: str, flag: str, args: Args) -> list[Subject]:
    """The subjects or classes of sd-scripts' layout, in which a folder is named by its repeats and its prompt."""
    with blame(f"Cannot list {flag} {root}", "Check the path."):
        place = as_folder(root)
        is_one_subjects_zip = is_zip(root) and place.name != Path(root).name and COUNTED_FOLDER.fullmatch(place.name)
        folders = [place] if is_one_subjects_zip else [path for path in sorted(place.iterdir()) if path.is_dir()]
    subjects = []
    for folder in folders:
        match = COUNTED_FOLDER.fullmatch(folder.name)
        is_excluded = any(matches_pattern(folder, pattern) for pattern in args.exclude or [])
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


def with_reg_folders(subjects: list[Subject], args: Args) -> list[Subject]:
    """Give each subject the classes that its prompt names, or else those that no prompt names."""
    classes = read_counted_folders(args.reg_data_dir, "--reg_data_dir", args)
    unnamed = [each for each in classes if not any(mentions(subject.prompt, each.trigger) for subject in subjects)]
    result = []
    for subject in subjects:
        own = [each for each in classes if mentions(subject.prompt, each.trigger)] or unnamed
        class_prompt = subject.class_prompt or (own[0].prompt if own else None)
        if args.alternate_class_images:  # then they belong to no photo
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


def find_subjects(args: Args) -> list[Subject]:
    """What the run learns, however the options say it."""
    if args.concepts_list:
        subjects = read_concepts(args)
    else:
        if args.train_data_dir:
            subjects = read_counted_folders(args.train_data_dir, "--train_data_dir", args)
        elif args.dataset_name:
            subjects = [Subject(args.instance_prompt or "", args.dataset_name, "--dataset_name")]
        else:
            subjects = [Subject(args.instance_prompt or "", args.instance_data_dir, "--instance_data_dir")]
        classes = (Subject(args.class_prompt, args.class_data_dir, "--class_data_dir"),)
        subjects = [replace(subject, class_prompt=args.class_prompt, classes=classes) for subject in subjects]
    if args.trigger and len({subject.prompt for subject in subjects}) > 1:
        raise UserError("--trigger is for one subject. Give each subject its own trigger in --concepts_list.")
    subjects = [with_given_trigger(subject, args.trigger) for subject in subjects]
    if args.reg_data_dir:
        return with_reg_folders(subjects, args)
    if args.with_prior_preservation:
        return subjects
    return [replace(subject, classes=()) for subject in subjects]
