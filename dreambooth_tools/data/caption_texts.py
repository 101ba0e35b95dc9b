"""What the text of a caption file means: its lines, its wildcards and its separators."""

import itertools
import re
from collections.abc import Sequence
from statistics import median

from dreambooth_tools.basics.definitions import Args
from dreambooth_tools.basics.earlier_releases import follows_earlier_rules
from dreambooth_tools.basics.errors import UserError
from dreambooth_tools.basics.notes import counted, note
from dreambooth_tools.data.images import Photo
from dreambooth_tools.data.tags import KEPT_MARK, TIED_MARK, split_tags, with_captions
from dreambooth_tools.options.parser import Parser

READINGS = {
    "each": "each line is a caption, and they take turns",
    "tags": "each line is a tag of one caption",
    "join": "the lines are one caption",
    "first": "only the first line is the caption",
}
WILDCARD = re.compile(r"(?<!{){([^{}|]*\|[^{}]*)}")
MOST_CAPTIONS = 256  # of one photo
OPEN_END = re.compile(r"(?i)(,|\b(an?|the|of|and|with|in|on|at|is))$")


def add_flags(parser: Parser) -> None:
    add = parser.section("Photos and captions")
    add("--caption_lines", ["auto", *READINGS], "auto", "What the lines of a caption's file are.")
    add("--caption_prefix", str, None, "Text before each caption.")
    add("--caption_suffix", str, None, "Text after it.")
    add("--keep_tokens_separator", str, "|||", "Tags before it stay first, and those after a second one stay last.")
    add("--secondary_separator", str, ";;;", "Joins tags that are shuffled and left out together.")


def count_words(line: str) -> float:
    """Chinese and Japanese have no spaces, and about two letters to a word."""
    return len(line.split()) + len(re.findall("[\u3040-\u9fff]", line)) // 2


def is_running_text(text: str, lines: list[str]) -> bool:
    """Whether the lines are the paragraphs of one description, or were wrapped by an editor."""
    is_in_paragraphs = "\n\n" in text and all(line.endswith(".") for line in lines)
    is_wrapped = all(60 <= len(line) <= 120 and line.count(",") < 4 and line[-1] != "." for line in lines[:-1])
    breaks_off = any(OPEN_END.search(line) for line in lines[:-1]) or count_words(lines[-1]) < 2
    return is_in_paragraphs or is_wrapped or breaks_off


def reading_of(text: str, lines: list[str]) -> str:
    if len({line.split()[0].rstrip(",") for line in lines}) == 1:  # each opens with the trigger
        return "each"
    has_lists = any(len(split_tags(line)) > 1 for line in lines)
    if median(map(count_words, lines)) <= 3 and not has_lists:
        return "tags"
    return "join" if is_running_text(text, lines) else "each"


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


def interpret(photo: Photo, args: Args, findings: dict[str, list[str]]) -> Photo:
    """The photo with the captions that its text stands for. What was assumed is added to `findings`."""
    lines = [" ".join(line.split()) for line in photo.caption.split("\n") if line.strip()]
    if not lines or follows_earlier_rules(args):
        return with_captions(photo, [" ".join(lines)])
    found = []
    if len(lines) > 1:
        reading = reading_of(photo.caption, lines) if args.caption_lines == "auto" else args.caption_lines
        found.append(f"{READINGS[reading]} (--caption_lines {reading})")
        lines = captions_in(lines, reading)
    for separator, mark, meaning in (
        (args.keep_tokens_separator.strip(), KEPT_MARK, "is a comma, before which the tags keep their places"),
        (args.secondary_separator.strip(), TIED_MARK, "is a comma, between tags that stay together"),
    ):
        if separator and any(separator in line for line in lines):
            found.append(f"{separator} {meaning}")
            lines = [line.replace(separator, mark) for line in lines]
    if any(WILDCARD.search(line) for line in lines):
        found.append("{a|b} is a or b, in turn")
        lines = [caption for line in lines for caption in expand_wildcards(line)]
    lines = [re.sub(r"{({[^{}]*\|[^{}]*})}", r"\1", line) for line in lines]  # doubled braces are text
    if len(lines) > MOST_CAPTIONS:
        raise UserError(f"The lines and wildcards of {photo.name} make over {MOST_CAPTIONS} captions. Remove some.")
    for finding in found:
        findings.setdefault(finding, []).append(photo.name)
    return with_captions(photo, lines)


def interpret_captions(photos: Sequence[Photo], args: Args) -> list[Photo]:
    findings: dict[str, list[str]] = {}
    photos = [interpret(photo, args, findings) for photo in photos]
    for finding, names in findings.items():
        note(f"assumed: for {counted(names, 'photo')}, {finding}", names)
    return photos
