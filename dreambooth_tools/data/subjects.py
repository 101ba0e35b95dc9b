"""A subject: its prompt, its trigger and its class."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass

FILLER_WORDS = {"a", "an", "the", "of", "in", "my", "photo", "photograph", "picture", "image", "portrait", "style"}
RARE_WORD = re.compile(r"(?i:[b-df-hj-np-tv-xz]{2,}|ohwx)|[A-Z]{2,}|(?=.*[A-Za-z]).*[0-9].*")  # sks, TOK, p3rs0n


def whole_word_pattern(phrase: str) -> str:
    return rf"(?<![a-z0-9]){re.escape(phrase)}(?![a-z0-9])"


def mentions(text: str, phrase: str) -> bool:
    """Whether a text has the phrase, and not only within a longer word as "desks" has "sks"."""
    return bool(re.search(whole_word_pattern(phrase.casefold()), text.casefold()))


@dataclass(frozen=True)
class Subject:
    """What a folder of images shows. A class is such a record too."""

    prompt: str
    folder: str = ""
    flag: str = "--instance_data_dir"  # the one that names the folder
    repeats: int = 1
    class_prompt: str | None = None
    classes: tuple["Subject", ...] = ()  # those whose images are trained beside its own
    reference_dirs: tuple[str, ...] = ()  # these three come from a list of subjects
    mask_dir: str | None = None
    metadata_file: str | None = None

    @property
    def trigger(self) -> str:
        """The prompt without the filler that it opens with: "sks dog"."""
        words = itertools.dropwhile(lambda word: word.casefold() in FILLER_WORDS, self.prompt.split())
        return " ".join(words) or self.prompt

    @property
    def identifier(self) -> str:
        """The first word that is neither filler nor the class's: "sks"."""
        class_words = re.findall(r"\w+", (self.class_prompt or "").casefold())
        for word in re.findall(r"\w+", self.prompt.casefold()):
            if word not in FILLER_WORDS and word not in class_words:
                return word
        return ""

    @property
    def key_words(self) -> list[str]:
        """The words that call the subject up: those that look made up, wherever they stand, or else the identifier."""
        words = re.findall("[A-Za-z0-9]+", self.prompt)
        rare = [word for word in words if RARE_WORD.fullmatch(word) and not mentions(self.class_prompt or "", word)]
        rare = [word for word in rare if word.casefold() not in FILLER_WORDS]
        return rare or self.identifier.split()

    def is_named_in(self, text: str) -> bool:
        return all(mentions(text, word) for word in self.key_words)

    def with_trigger(self, text: str) -> str:
        """The text with the trigger in place of [trigger]. "[trigger] dog" does not become "sks dog dog"."""
        pattern = r"(?i)\[trigger\]"
        noun = self.trigger.partition(" ")[2]
        if noun:
            pattern += rf"(?: {re.escape(noun)}\b)?"
        return re.sub(pattern, lambda _: self.trigger, text)

    def as_its_class(self, text: str) -> str:
        """The text with the class in the subject's place."""
        its_class = Subject(self.class_prompt or "")
        is_bare_trigger_in_a_sentence = self.prompt == self.trigger and text != self.prompt
        replacements = [
            # "a sks dog" does not become "a a dog", and "sks red dog" becomes "red dog".
            (self.prompt, its_class.trigger if is_bare_trigger_in_a_sentence else its_class.prompt),
            (self.trigger, its_class.trigger),
            (self.identifier, "" if mentions(text, its_class.trigger) else its_class.trigger),
        ]
        for own, general in replacements:
            if own:
                pieces = re.split(whole_word_pattern(own), text, flags=re.IGNORECASE)
                text = general.join(pieces)
        return " ".join(text.split()).strip(", ")


def without_subjects(text: str, subjects: Sequence[Subject]) -> str:
    """The text with each subject's class in its place. Those that it names in full go first: they may share a word."""
    for subject in sorted(subjects, key=lambda subject: not mentions(text, subject.trigger)):
        text = subject.as_its_class(text)
    return text
