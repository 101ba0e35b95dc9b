"""A subject: its prompt, its trigger and its class.

No word is picked as the rare one. A text names a subject if it has all of the trigger's words, and is fit for the
class if it has none.
"""

import itertools
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import regex

from dreambooth_tools.utils.files import as_folder

FILLER_WORDS = {"a", "an", "the", "of", "in", "my", "photo", "photograph", "picture", "image", "portrait", "style"}
UNSPACED = r"[\p{Line_Break=ID}\p{Line_Break=CJ}\p{Line_Break=SA}]"  # Chinese, Japanese, Thai and their like
WORD = regex.compile(rf"(?V1){UNSPACED}|[[\p{{L}}\p{{N}}\p{{M}}]--{UNSPACED}]+")
STUTTER = re.compile(r"(?i)\b(an?|the|my) (an?|the)\b|\b(\w+) \3\b")  # "a a picture", "dog dog"


def words_of(text: str | None) -> frozenset[str]:
    """A text's words, whatever their case. In a script without spaces, each character counts as one."""
    return frozenset(WORD.findall(unicodedata.normalize("NFKC", text or "").casefold()))


def whole_word_pattern(phrase: str) -> str:
    return rf"(?<![a-z0-9]){re.escape(phrase)}(?![a-z0-9])"


def mentions(text: str, phrase: str) -> bool:
    """Whether a text has the phrase, and not only within a longer word as "desks" has "sks"."""
    return bool(re.search(whole_word_pattern(phrase.casefold()), text.casefold()))


@dataclass(frozen=True)
class Subject:
    """What a folder of images shows. A class is such a record too."""

    prompt: str
    folder: str = ""  # as the user gave it, so perhaps a ZIP
    flag: str = "--instance_data_dir"  # the one that names the folder
    repeats: int = 1
    class_prompt: str | None = None
    classes: tuple["Subject", ...] = ()  # those whose images are trained beside its own
    given_trigger: str | None = None
    reference_dirs: tuple[str, ...] = ()  # these four come from a list of subjects
    resolution: int | None = None  # the only one of the run's that it is trained at
    mask_dir: str | None = None
    metadata_file: str | None = None

    @cached_property
    def root(self) -> Path:
        """Where its files are."""
        return as_folder(self.folder)

    @property
    def description(self) -> str:
        """The prompt without the filler that it opens with: "sks dog"."""
        words = itertools.dropwhile(lambda word: word.casefold() in FILLER_WORDS, self.prompt.split())
        return " ".join(words) or self.prompt

    @property
    def trigger(self) -> str:
        """What stands for [trigger], and goes in front of a caption that does not name the subject."""
        return self.given_trigger or self.description

    @cached_property
    def trigger_words(self) -> frozenset[str]:
        """Those that the user gave, or else all of the prompt's that are neither filler nor the class's."""
        return words_of(self.given_trigger) or words_of(self.prompt) - words_of(self.class_prompt) - FILLER_WORDS

    def is_named_in(self, text: str) -> bool:
        return self.trigger_words <= words_of(text)

    def is_certainly_named_in(self, text: str) -> bool:
        """A subject without a trigger word is named in every text, which proves nothing."""
        return "[trigger]" in text.lower() or bool(self.trigger_words) and self.is_named_in(text)

    def with_trigger(self, text: str) -> str:
        """The text with the trigger in place of [trigger]. "[trigger] dog" does not become "sks dog dog"."""
        pattern = r"(?i)\[trigger\]"
        noun = self.trigger.partition(" ")[2]
        if noun:
            pattern += rf"(?: {re.escape(noun)}\b)?"
        return re.sub(pattern, lambda _: self.trigger, text)

    def as_its_class(self, text: str) -> str:
        """The text with the class in the place of the prompt, the description or the subject's name."""
        its_class = Subject(self.class_prompt or "")
        is_bare_trigger_in_a_sentence = self.prompt == self.description and text != self.prompt
        name = self.given_trigger or (min(self.trigger_words) if len(self.trigger_words) == 1 else "")
        replacements = [
            # "a sks dog" does not become "a a dog", and "sks red dog" becomes "red dog".
            (self.prompt, its_class.description if is_bare_trigger_in_a_sentence else its_class.prompt),
            (self.description, its_class.description),
            (name, "" if mentions(text, its_class.description) else its_class.description),
        ]
        for own, general in replacements:
            if own:
                pieces = re.split(whole_word_pattern(own), text, flags=re.IGNORECASE)
                text = general.join(pieces)
        return " ".join(text.split()).strip(", ")


def trigger_words_in(text: str, subjects: Sequence[Subject]) -> frozenset[str]:
    """The words of any trigger that a text has. One that the user has put in a class prompt is the class's."""
    own = frozenset().union(*(subject.trigger_words for subject in subjects))
    return words_of(text) & own.difference(*(words_of(subject.class_prompt) for subject in subjects))


def without_subjects(text: str, subjects: Sequence[Subject]) -> str:
    """The text with each subject's class in its place or, where that cannot be done cleanly, the bare class prompt."""
    # Fully named subjects are replaced first, since two subjects may share a word.
    subjects = sorted(subjects, key=lambda each: (not mentions(text, each.description), not each.is_named_in(text)))
    general = text
    for subject in subjects:
        general = subject.as_its_class(general)
    # A word may also hide in a longer one, as a Korean name does with its particle.
    own = trigger_words_in(" ".join(word for subject in subjects for word in subject.trigger_words), subjects)
    is_hidden = any(mentions(longer, word) for longer in words_of(text) - own for word in own)
    stutters = len(STUTTER.findall(general)) > len(STUTTER.findall(text))
    if trigger_words_in(general, subjects) or is_hidden or stutters:
        return subjects[0].class_prompt or ""
    return general
