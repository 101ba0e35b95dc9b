"""Choosing among a photo's captions, and shuffling and dropping their tags."""

import re
from collections.abc import Sequence
from dataclasses import replace

from dreambooth_tools.basics.definitions import Args
from dreambooth_tools.basics.seeds import hash_of, uniform
from dreambooth_tools.data.images import Photo
from dreambooth_tools.data.subjects import Subject, words_of
from dreambooth_tools.options.parser import Conditions, Parser
from dreambooth_tools.options.types import SHARE, WHOLE, up_to

# What stands for the separators within a caption. No text has these code points.
KEPT_MARK = "\ufdd0"
TIED_MARK = "\ufdd1"


def add_flags(parser: Parser) -> None:
    add = parser.section("Photos and captions")
    no_tags: Conditions = {
        "without --shuffle_caption or --caption_tag_dropout_rate": lambda args: not varies_tags(args)
    }
    add("--shuffle_caption", bool, False, "Shuffle the tags of a caption, which commas separate.")
    add("--caption_tag_dropout_rate", SHARE, 0.0, "Chance that a tag is left out.")
    add("--keep_tokens", WHOLE, 0, "Tags at the start that are neither shuffled nor left out.", idle=no_tags)
    add("--caption_variants", up_to(1000), 16, "Arrangements that a caption's tags are seen in.", idle=no_tags)


def varies_tags(args: Args) -> bool:
    return bool(args.shuffle_caption or args.caption_tag_dropout_rate)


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


def count_variants(photos: Sequence[Photo], args: Args) -> int:
    """A variant is one of a photo's captions, in one of the few arrangements of its tags."""
    return args.caption_variants * max(len(captions_of(photo)) for photo in photos)


def variant_for(photo: Photo, epoch: int, draw: int, args: Args) -> int:
    """The captions take turns by the epoch, and the arrangement is drawn."""
    return epoch % len(captions_of(photo)) * args.caption_variants + draw % args.caption_variants


def split_kept_tags(caption: str, subject: Subject, args: Args) -> tuple[list[str], list[str], list[str]]:
    """A caption's tags: those that stay first, those that may move, and those that stay last."""
    if KEPT_MARK in caption:
        first, free, last, *_ = [*caption.split(KEPT_MARK, 2), ""]
        return split_tags(first), split_tags(free), split_tags(last)
    tags = split_tags(caption)
    opens_with_trigger = args.prepend_trigger and tags[:1] in ([subject.trigger], [subject.description])
    fixed = max(args.keep_tokens, 1 if opens_with_trigger else 0)
    return tags[:fixed], tags[fixed:], []


def arrange_tags(photo: Photo, variant: int, args: Args, key: tuple[object, ...]) -> str:
    """One variant of a photo's captions, which depends on the key alone. The trigger is never left out."""
    captions = captions_of(photo)
    turn, arrangement = divmod(variant, args.caption_variants)
    caption = captions[turn % len(captions)]
    if not varies_tags(args):
        return without_marks(caption)
    first, free, last = split_kept_tags(caption, photo.subject, args)
    kept = {}
    for index, tag in enumerate(free, start=len(first)):
        has_trigger = args.prepend_trigger and words_of(tag) & photo.subject.trigger_words
        if has_trigger or uniform(*key, arrangement, index, "drop") >= args.caption_tag_dropout_rate:
            kept[index] = tag
    order = (
        sorted(kept, key=lambda index: hash_of(*key, arrangement, index, "order")) if args.shuffle_caption else kept
    )
    return without_marks(", ".join([*first, *(kept[index] for index in order), *last]))
