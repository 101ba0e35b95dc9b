"""Captions that are longer than the text encoder reads. Only the loaded tokenizer can tell."""

from functools import partial

from dreambooth_tools.basics.errors import UserError
from dreambooth_tools.basics.notes import counted, note
from dreambooth_tools.data.images import Photo
from dreambooth_tools.data.photos import any_caption, with_trigger_in_front
from dreambooth_tools.data.subjects import WORD, Subject, words_of
from dreambooth_tools.data.tags import (
    captions_of,
    split_kept_tags,
    varies_tags,
    without_marks,
)
from dreambooth_tools.families.base import Family
from dreambooth_tools.options.values import settle


def reaches_encoder(text: str, subject: Subject, family: Family) -> bool:
    """Whether the trigger stands in the part of a text that the encoder reads."""
    lacking = subject.trigger_words
    for word in WORD.finditer(text):
        lacking -= words_of(word[0])
        if not lacking:
            return family.spare_tokens(text[: word.end()]) >= 0
    return False


def may_lose_trigger(caption: str, subject: Subject, family: Family) -> bool:
    """Whether the trigger can fall beyond the limit, in any arrangement of a caption."""
    text = caption or subject.prompt
    if family.spare_tokens(without_marks(text)) >= 0:
        return False
    if caption and varies_tags(family.args):
        text = ", ".join(split_kept_tags(text, subject, family.args)[0])
    return not reaches_encoder(without_marks(text), subject, family)


def fit_captions(photos: list[Photo], family: Family) -> list[Photo]:
    """Have the encoder read as much of the captions as it can, and the trigger in any case."""
    args = family.args
    texts = [without_marks(caption) or photo.subject.prompt for photo in photos for caption in captions_of(photo)]
    is_too_long = any(family.spare_tokens(text) < 0 for text in texts)
    if is_too_long and not args.tokenizer_max_length and family.longest_prompt():
        settle(args, "tokenizer_max_length", family.longest_prompt())
        note(f"added: --tokenizer_max_length {args.tokenizer_max_length}, since some captions are long")
    if not (is_too_long and args.prepend_trigger):
        return photos

    is_at_risk = partial(may_lose_trigger, family=family)
    at_risk = [photo for photo in photos if any_caption(photo, is_at_risk)]
    moved = {photo: with_trigger_in_front(photo, is_at_risk, args) for photo in at_risk}
    for photo, with_trigger in moved.items():
        if not photo.caption or any_caption(with_trigger, is_at_risk):
            problem = f"The text encoder's limit cuts the trigger off {photo.subject.prompt!r}"
            remedy = "Shorten that prompt, name its trigger words with --trigger"
            raise UserError(f"{problem}. {remedy}, or raise --tokenizer_max_length or --max_sequence_length.")
    if moved:
        names = [photo.name for photo in moved]
        note(f"added: the trigger, in front of {counted(names, 'long caption')} that could lose it", names)
    return [moved.get(photo, photo) for photo in photos]
