"""Writing captions with a vision-language model.

What a caption describes is not learnt as part of the trigger. So the model is asked for what should be free to change,
and never for what is to be learnt: a subject's looks, a person's face, or how a style paints.
"""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from dreambooth_tools.cli.tagger import DEFAULT_TAGGER, Tagger, classifier_config
from dreambooth_tools.data.images import Photo, load_image, measure
from dreambooth_tools.data.listing import find_subjects
from dreambooth_tools.data.options import DataOptions
from dreambooth_tools.data.subjects import Subject, whole_word_pattern
from dreambooth_tools.data.training_set import read_photos
from dreambooth_tools.utils.basics import DTYPES, unique
from dreambooth_tools.utils.console import progress_bar, say, warn, warn_of_no_effect, without_notes
from dreambooth_tools.utils.devices import best_precision, check_kernels, release_memory, usual_device
from dreambooth_tools.utils.errors import as_user_error
from dreambooth_tools.utils.files import is_zip, lasting_path, path_key, write_file
from dreambooth_tools.utils.flags import SHARE, Conditions, Options, path_text, section, without

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-Instruct"
SIDE = 512  # enough for a pose and a place, and one tile of the default model
SURE = 0.7  # the chance of "yes" from which a condition in `only_if` holds


@dataclass(frozen=True)
class Question:
    text: str
    opening: str  # the words that the answer is made to begin with, which keep even a small model to the point
    form: str  # how the rest of the answer enters the caption
    only_if: tuple[str, ...] = ()  # each needs a yes first. Given an opening, a model makes up what it cannot see
    never: str = ""  # the words for what must not be described. A clause that has one is dropped


FACE = "face|hair|eyes?|nose|lips?|teeth|beard|mo?ustache|skin|freckles|wrinkles|bald|blonde?|young|old|elderly"
MEDIUM = (
    r"paint\w*|draw\w+|sketch\w*|cartoon\w*|illustrat\w+|style\w*|art|artwork|watercolou?r|anime|render\w*|photo\w*"
)
SHOWS_A_PLACE = "Can you see the surroundings?"
SHOWS_A_BODY = "Can you see the {noun}'s clothes?"  # small models answer this better than a question about the body
POSE = Question("What is the {noun} doing?", "The {noun} is", "{}", (SHOWS_A_BODY,))
PLACE = Question(
    "What is in the background?", "In the background there is", "with {} in the background", (SHOWS_A_PLACE,)
)
LIGHT = Question("What kind of light is there in this photo?", "The photo is lit by", "lit by {}", (SHOWS_A_PLACE,))
CLOTHES = Question("What clothes is the {noun} wearing?", "The {noun} is wearing", "wearing {}", (SHOWS_A_BODY,))
CONTENT = Question("What is the main thing in this picture?", "The main thing is", "{}", never=MEDIUM)
QUESTIONS = {  # by preset
    "subject": [replace(POSE, only_if=("Is the {noun} alive?", SHOWS_A_PLACE)), PLACE, LIGHT],
    "person": [replace(question, never=FACE) for question in (CLOTHES, POSE, PLACE)],
    "style": [CONTENT, replace(PLACE, only_if=("Does this picture show a place?",), never=MEDIUM)],
}


def can_caption(options: DataOptions) -> bool:
    folder = options.instance_data_dir
    is_a_listing = folder and Path(folder).is_file() and not is_zip(folder)
    return not (options.dataset_name or options.has_pairs or is_a_listing)


NOT_FOR_THESE_PHOTOS: Conditions = {
    "writes files beside a folder's photos, and no instructions. Remove it": lambda args: (
        args.caption_missing and not can_caption(DataOptions.of(args))
    )
}
captioner_flag = section("Photos and captions", resume="accept")


@dataclass(frozen=True)
class CaptionerOptions(Options):
    caption_missing: bool = captioner_flag(
        bool, False, "First write a caption beside each photo that has none.", refused=NOT_FOR_THESE_PHOTOS
    )
    caption_model: str = captioner_flag(
        path_text,
        DEFAULT_MODEL,
        "The vision-language model or the tagger that writes missing captions.",
        idle=without("caption_missing"),
    )
    caption_tags: bool = captioner_flag(
        bool,
        False,
        f"Write booru tags, for an anime model. The tagger's default: {DEFAULT_TAGGER}.",
        needs=["caption_missing"],
    )
    tag_threshold: float = captioner_flag(
        SHARE, 0.35, "How sure a tagger must be of a tag to write it.", idle=without("caption_missing")
    )
    preset: str | None = None


def first_clause(text: str) -> str:
    """An answer up to where it would wander off."""
    clause = re.split(r"[.,;:!?\n(]|\b(?:with|which|that|and the|and it)\b", text)[0]
    return " ".join(clause.split())


class Captioner:
    """A vision-language model that answers `QUESTIONS`."""

    def __init__(self, name: str, flag: str, cache_dir: str | None) -> None:
        import transformers

        device = usual_device()
        check_kernels(device)
        dtype = DTYPES.get(best_precision(device, works_in_fp16=True), torch.float32)
        with as_user_error(f"Cannot load {flag} {name}", "Give the Hub id or folder of a vision-language model."):
            self.processor = transformers.AutoProcessor.from_pretrained(name, cache_dir=cache_dir)
            model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=dtype, cache_dir=cache_dir)
            self.model = model.to(device)
        if hasattr(self.processor.image_processor, "do_image_splitting"):  # it would enlarge a photo into 17 tiles
            self.processor.image_processor.do_image_splitting = False

    def inputs(self, image: Image.Image, question: str, opening: str) -> Any:
        chat: Any = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
        prompt = self.processor.apply_chat_template(chat, add_generation_prompt=True)
        prompt += opening if prompt[-1].isspace() or not opening else f" {opening}"
        inputs = self.processor(text=prompt, images=[image], return_tensors="pt")
        return inputs.to(self.model.device, self.model.dtype)

    def answer(self, image: Image.Image, question: str, opening: str) -> str:
        """How the model goes on after the opening."""
        inputs = self.inputs(image, question, opening)
        tokens = self.model.generate(**inputs, max_new_tokens=20, do_sample=False)
        return self.processor.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)

    @torch.no_grad()
    def chance_of_yes(self, image: Image.Image, question: str) -> float:
        logits = self.model(**self.inputs(image, f"{question} Answer yes or no.", opening="")).logits[0, -1].float()

        def score(word: str) -> torch.Tensor:
            spellings = self.processor.tokenizer([word, f" {word}"], add_special_tokens=False).input_ids
            return logits[[tokens[0] for tokens in spellings]].max()

        return torch.sigmoid(score("Yes") - score("No")).item()

    def __call__(self, image: Image.Image, questions: list[Question], noun: str) -> list[str]:
        """The clauses of a caption. The noun tells the model which thing is the subject."""
        conditions = {each for question in questions for each in question.only_if}
        unmet = {each for each in conditions if self.chance_of_yes(image, each.format(noun=noun)) < SURE}
        clauses = []
        for question in questions:
            if unmet.intersection(question.only_if):
                continue
            answer = self.answer(image, question.text.format(noun=noun), question.opening.format(noun=noun))
            clause = first_clause(answer)
            if question.never == MEDIUM:  # "a painting of a boat" still tells what is shown
                clause = re.sub(rf"(?i)^.*\b({MEDIUM}) of ", "", clause)
            is_forbidden = question.never and re.search(rf"(?i)\b({question.never})\b", clause)
            if clause and not is_forbidden:
                clauses.append(question.form.format(clause))
        return unique(clauses)


def opening_of(subject: Subject) -> str:
    """The prompt with [trigger] in it, so that the captions still serve a run under another trigger."""
    opening, count = re.subn(
        whole_word_pattern(subject.trigger), "[trigger]", " ".join(subject.prompt.split()), count=1
    )
    return opening if count and subject.prompt else "[trigger]"


def files_to_write(photos: list[Photo], suffix: str) -> dict[Path, Photo]:
    """The photos that have no caption, by the file that is to hold it."""
    stems = Counter(path_key(Path(photo.name).with_suffix("")) for photo in photos)
    wanted = {}
    for photo in measure([photo for photo in photos if not photo.caption]):
        shares_its_stem = stems[path_key(Path(photo.name).with_suffix(""))] > 1
        path = Path(photo.name + suffix) if shares_its_stem else Path(photo.name).with_suffix(suffix)
        if path.exists():
            warn(f"{path} is empty, and stays as it is. Delete it to have it written.")
        else:
            wanted[lasting_path(path)] = photo
    return wanted


def choose_describer(
    captioning: CaptionerOptions, flag: str, cache_dir: str | None
) -> Callable[[Image.Image, Subject], list[str]]:
    """The function that gives a caption's clauses or tags. A model's config tells whether it is a tagger."""
    preset = captioning.preset or "subject"
    name = captioning.caption_model
    if captioning.caption_tags or classifier_config(name, cache_dir):
        tagger = Tagger(DEFAULT_TAGGER if name == DEFAULT_MODEL else name, flag, cache_dir, captioning.tag_threshold)
        never = {"person": FACE, "style": f"{MEDIUM}|medium"}.get(preset)
        return lambda image, _: [tag for tag in tagger(image) if not (never and re.search(rf"\b({never})\b", tag))]
    if captioning.tag_threshold != CaptionerOptions.tag_threshold:
        warn_of_no_effect("--tag_threshold has no effect without a tagger")
    captioner = Captioner(name, flag, cache_dir)

    def describe(image: Image.Image, subject: Subject) -> list[str]:
        noun = subject.description.partition(" ")[2]  # "dog", of "sks dog"
        return captioner(image, QUESTIONS[preset], noun or ("person" if preset == "person" else "main subject"))

    return describe


def write_captions(photos: list[Photo], captioning: CaptionerOptions, flag: str, options: DataOptions) -> int:
    """Caption those of the photos that have no caption, each under its subject's prompt. Returns how many."""
    wanted = files_to_write(photos, options.caption_extension or ".txt")
    if not wanted:
        return 0
    describe = choose_describer(captioning, flag, options.cache_dir)
    for path, photo in progress_bar("Captions", wanted.items()):
        image = load_image(photo, SIDE).copy()
        image.thumbnail((SIDE, SIDE))
        caption = ", ".join([opening_of(photo.subject), *describe(image, photo.subject)])
        if not path.exists():  # it may have been written meanwhile
            write_file(path, caption + "\n")
            say(f"{path}: {caption}")
    del describe
    release_memory()
    return len(wanted)


def caption_missing(captioning: CaptionerOptions, options: DataOptions) -> None:
    """Write the captions that a run's photos lack."""
    with without_notes():
        subjects = find_subjects(options)
        photos = [replace(photo, subject=each) for each in subjects for photo in read_photos(each, options, {})]
    write_captions(photos, captioning, "--caption_model", options)
