"""What a caption's text means (lines, wildcards and separators), and shuffling and dropping its tags."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import replace
from statistics import median

from dreambooth_tools.data.images import Photo
from dreambooth_tools.data.options import READINGS, DataOptions
from dreambooth_tools.data.subjects import WORD, Subject, words_of
from dreambooth_tools.utils.basics import hash_of, uniform
from dreambooth_tools.utils.console import counted, note
from dreambooth_tools.utils.errors import UserError

# What stands for the separators within a caption. No text has these code points.
KEPT_MARK = "\ufdd0"
TIED_MARK = "\ufdd1"
WILDCARD = re.compile(r"""(?<!{){(?![^{}]*["']\s*:)([^{}|]*\|[^{}]*)}""")  # not an object of JSON
MOST_CAPTIONS = 256  # of one photo


def split_tags(caption: str) -> list[str]:
    return [tag.strip() for tag in re.split("[,，、]", caption) if tag.strip()]


def without_marks(caption: str) -> str:
    parts = re.split(f"[{KEPT_MARK}{TIED_MARK}]", caption)
    if len(parts) > 1:
        caption = ", ".join(filter(None, (part.strip(", ") for part in parts)))
    return caption


def captions_of(photo: Photo) -> tuple[str, ...]:
    """All of them, with their marks."""
    return photo.marked_captions or (photo.caption,)


def with_captions(photo: Photo, captions: Sequence[str]) -> Photo:
    marked = tuple(" ".join(caption.split()) for caption in captions)
    first = without_marks(marked[0])
    return replace(photo, caption=first, marked_captions=() if marked == (first,) else marked)


def with_subject(photo: Photo, subject: Subject) -> Photo:
    """The photo with its subject, and with the trigger filled into its captions."""
    captions = [subject.with_trigger(caption) for caption in captions_of(photo)]
    return with_captions(replace(photo, subject=subject), captions)


def count_variants(photos: Sequence[Photo], options: DataOptions) -> int:
    """A variant is one of a photo's captions, in one of the few arrangements of its tags."""
    return options.caption_variants * max(len(captions_of(photo)) for photo in photos)


def variant_for(photo: Photo, epoch: int, draw: int, options: DataOptions) -> int:
    """The captions take turns by the epoch, and the arrangement is drawn."""
    return epoch % len(captions_of(photo)) * options.caption_variants + draw % options.caption_variants


def split_kept_tags(caption: str, subject: Subject, options: DataOptions) -> tuple[list[str], list[str], list[str]]:
    """A caption's tags: those that stay first, those that may move, and those that stay last."""
    if KEPT_MARK in caption:
        first, free, last, *_ = [*caption.split(KEPT_MARK, 2), ""]
        return split_tags(first), split_tags(free), split_tags(last)
    tags = split_tags(caption)
    opens_with_trigger = options.prepend_trigger and tags[:1] in ([subject.trigger], [subject.description])
    fixed = max(options.keep_tokens, 1 if opens_with_trigger else 0)
    return tags[:fixed], tags[fixed:], []


def arrange_tags(photo: Photo, variant: int, options: DataOptions, key: tuple[object, ...]) -> str:
    """One variant of a photo's captions, which depends on the key alone. The trigger is never left out."""
    captions = captions_of(photo)
    turn, arrangement = divmod(variant, options.caption_variants)
    caption = captions[turn % len(captions)]
    if not options.varies_tags:
        return without_marks(caption)
    first, free, last = split_kept_tags(caption, photo.subject, options)
    kept = {}
    for index, tag in enumerate(free, start=len(first)):
        has_trigger = options.prepend_trigger and words_of(tag) & photo.subject.trigger_words
        if has_trigger or uniform(*key, arrangement, index, "drop") >= options.caption_tag_dropout_rate:
            kept[index] = tag
    order = (
        sorted(kept, key=lambda index: hash_of(*key, arrangement, index, "order")) if options.shuffle_caption else kept
    )
    return without_marks(", ".join([*first, *(kept[index] for index in order), *last]))


# ---- From the text of a file to captions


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


def interpret(
    photo: Photo, subjects: Sequence[Subject], options: DataOptions, findings: dict[str, list[str]]
) -> Photo:
    """The photo with the captions that its text stands for. What was assumed is added to `findings`."""
    lines = lines_of(photo.caption) or [""]
    found = []
    if len(lines) > 1:
        reading = reading_of(lines, subjects) if options.caption_lines == "auto" else options.caption_lines
        found.append(f"{READINGS[reading]} (--caption_lines {reading})")
        lines = captions_in(lines, reading)
    for separator, mark, meaning in (
        (options.keep_tokens_separator.strip(), KEPT_MARK, "is a comma, before which the tags keep their places"),
        (options.secondary_separator.strip(), TIED_MARK, "is a comma, between tags that stay together"),
    ):
        if separator and any(separator in line for line in lines):
            found.append(f"{separator} {meaning}")
            lines = [line.replace(separator, mark) for line in lines]
    if options.caption_wildcards and any(WILDCARD.search(line) for line in lines):
        found.append("{a|b} is a or b, in turn")
        lines = [caption for line in lines for caption in expand_wildcards(line)]
    if options.caption_wildcards:  # doubled braces are text
        lines = [re.sub(r"{({[^{}]*\|[^{}]*})}", r"\1", line) for line in lines]
    if len(lines) > MOST_CAPTIONS:
        raise UserError(f"The lines and wildcards of {photo.name} make over {MOST_CAPTIONS} captions. Remove some.")
    for finding in found:
        findings.setdefault(finding, []).append(photo.name)
    return with_captions(photo, lines)


def interpret_captions(photos: Sequence[Photo], subjects: Sequence[Subject], options: DataOptions) -> list[Photo]:
    findings: dict[str, list[str]] = {}
    photos = [interpret(photo, subjects, options, findings) for photo in photos]
    for finding, names in findings.items():
        note(f"assumed: for {counted(names, 'photo')}, {finding}", names)
    return photos
