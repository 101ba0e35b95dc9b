"""Shuffling and dropping the tags of a caption."""

import re

from dreambooth_tools.basics.definitions import Args
from dreambooth_tools.basics.earlier_releases import follows_earlier_rules
from dreambooth_tools.basics.seeds import hash_of, uniform
from dreambooth_tools.data.images import Photo
from dreambooth_tools.data.subjects import mentions
from dreambooth_tools.options.parser import Conditions, Parser
from dreambooth_tools.options.types import SHARE, WHOLE, up_to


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


def count_fixed_tags(photo: Photo, args: Args) -> int:
    """The tags at the start of a caption that stay where they are."""
    if args.prepend_trigger and split_tags(photo.caption)[:1] == [photo.subject.trigger]:
        return max(args.keep_tokens, 1)
    return args.keep_tokens


def arrange_tags(photo: Photo, args: Args, key: tuple[object, ...]) -> str:
    """One arrangement of a photo's caption, which depends on the key alone. The trigger is never left out."""
    if not varies_tags(args):
        return photo.caption
    tags = split_tags(photo.caption)
    fixed = count_fixed_tags(photo, args)
    key_words = photo.subject.key_words if args.prepend_trigger and not follows_earlier_rules(args) else []
    kept = []
    for index in range(fixed, len(tags)):
        has_trigger = any(mentions(tags[index], word) for word in key_words)
        if has_trigger or uniform(*key, index, "drop") >= args.caption_tag_dropout_rate:
            kept.append(index)
    if args.shuffle_caption:
        kept.sort(key=lambda index: hash_of(*key, index, "order"))
    return ", ".join(tags[:fixed] + [tags[index] for index in kept])
