"""What the text of a caption file means: its lines, its wildcards and its separators."""

import itertools
import re
from collections.abc import Sequence
from statistics import median

from dreambooth_tools.basics.definitions import Args
from dreambooth_tools.basics.errors import UserError
from dreambooth_tools.basics.notes import counted, note
from dreambooth_tools.data.images import Photo
from dreambooth_tools.data.subjects import WORD, Subject
from dreambooth_tools.data.tags import KEPT_MARK, TIED_MARK, split_tags, with_captions
from dreambooth_tools.options.parser import Parser

READINGS = {
    "each": "each line is a caption, and they take turns",
    "tags": "each line is a tag of one caption",
    "join": "the lines are one caption",
    "first": "only the first line is the caption",
}
WILDCARD = re.compile(r"""(?<!{){(?![^{}]*["']\s*:)([^{}|]*\|[^{}]*)}""")  # not an object of JSON
MOST_CAPTIONS = 256  # of one photo


def add_flags(parser: Parser) -> None:
    add = parser.section("Photos and captions")
    add("--caption_lines", ["auto", *READINGS], "auto", "What the lines of a caption's file are.")
    add("--caption_wildcards", bool, True, "Read {red|blue} in a caption as choices that take turns.")
    add("--caption_prefix", str, None, "Text before each caption.")
    add("--caption_suffix", str, None, "Text after it.")
    add("--keep_tokens_separator", str, "|||", "Tags before it stay first, and those after a second one stay last.")
    add("--secondary_separator", str, ";;;", "Joins tags that are shuffled and left out together.")


def is_generation_record(text: str) -> bool:
    """Whether a text is what A1111 and its like write beside a picture that they have generated."""
    return bool(re.search(r"\bSteps: \d+(,|$)", text))


def lines_of(text: str) -> list[str]:
    """Of A1111's record, only the prompt counts, without the LoRAs that it calls up."""
    prompt, *rest = re.split(r"(?m)^(?:Negative prompt:|Steps: \d+, )", text)
    if rest:
        prompt = re.sub(r",? *<\w+:[^<>]*>", "", prompt).strip(", \n")
    return [" ".join(line.split()) for line in prompt.split("\n") if line.strip()]


def reading_of(lines: list[str], subjects: Sequence[Subject]) -> str:
    """The lines are one caption, unless each names the trigger. Short ones are joined as the tags that they are."""
    if all(any(subject.is_certainly_named_in(line) for subject in subjects) for line in lines):
        return "each"
    are_phrases = any(len(split_tags(line)) > 1 or re.search(r": |[.。{}]$", line) for line in lines)
    return "tags" if median(len(WORD.findall(line)) for line in lines) <= 3 and not are_phrases else "join"


def captions_in(lines: list[str], reading: str) -> list[str]:
    if reading == "tags":
        return [", ".join(line.strip(", ") for line in lines)]
    if reading == "join":
        return [" ".join(lines)]
    return lines if reading == "each" else lines[:1]


def expand_wildcards(caption: str) -> list[str]:
    """Each caption that a text such as {red|blue} ball stands for, up to one over the limit."""
    parts = WILDCARD.split(caption)
    choices = [part.split("|") if index % 2 else [part] for index, part in enumerate(parts)]
    return ["".join(each) for each in itertools.islice(itertools.product(*choices), MOST_CAPTIONS + 1)]


def interpret(photo: Photo, subjects: Sequence[Subject], args: Args, findings: dict[str, list[str]]) -> Photo:
    """The photo with the captions that its text stands for. What was assumed is added to `findings`."""
    lines = lines_of(photo.caption) or [""]
    found = []
    if len(lines) > 1:
        reading = reading_of(lines, subjects) if args.caption_lines == "auto" else args.caption_lines
        found.append(f"{READINGS[reading]} (--caption_lines {reading})")
        lines = captions_in(lines, reading)
    for separator, mark, meaning in (
        (args.keep_tokens_separator.strip(), KEPT_MARK, "is a comma, before which the tags keep their places"),
        (args.secondary_separator.strip(), TIED_MARK, "is a comma, between tags that stay together"),
    ):
        if separator and any(separator in line for line in lines):
            found.append(f"{separator} {meaning}")
            lines = [line.replace(separator, mark) for line in lines]
    if args.caption_wildcards and any(WILDCARD.search(line) for line in lines):
        found.append("{a|b} is a or b, in turn")
        lines = [caption for line in lines for caption in expand_wildcards(line)]
    if args.caption_wildcards:  # doubled braces are text
        lines = [re.sub(r"{({[^{}]*\|[^{}]*})}", r"\1", line) for line in lines]
    if len(lines) > MOST_CAPTIONS:
        raise UserError(f"The lines and wildcards of {photo.name} make over {MOST_CAPTIONS} captions. Remove some.")
    for finding in found:
        findings.setdefault(finding, []).append(photo.name)
    return with_captions(photo, lines)


def interpret_captions(photos: Sequence[Photo], subjects: Sequence[Subject], args: Args) -> list[Photo]:
    findings: dict[str, list[str]] = {}
    photos = [interpret(photo, subjects, args, findings) for photo in photos]
    for finding, names in findings.items():
        note(f"assumed: for {counted(names, 'photo')}, {finding}", names)
    return photos
