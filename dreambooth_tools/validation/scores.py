"""Scoring samples as the DreamBooth paper does (Ruiz et al. 2023), and telling when they copy the photos."""

import math
from collections.abc import Sequence
from statistics import fmean

import torch
from PIL import Image
from torch import Tensor

from dreambooth_tools.basics.console import say
from dreambooth_tools.basics.definitions import Args
from dreambooth_tools.basics.errors import UserError, blame
from dreambooth_tools.basics.sequences import unique
from dreambooth_tools.data.images import Photo, load_image, subjects_of
from dreambooth_tools.data.subjects import mentions, without_subjects
from dreambooth_tools.options.hub import hub_options
from dreambooth_tools.options.parser import Conditions, Parser
from dreambooth_tools.options.rules import NEEDS_CLASS_PROMPT, NO_SAMPLES, has_pairs
from dreambooth_tools.options.types import path_text
from dreambooth_tools.validation.embedder import Embedder

DEFAULT_SUBJECT_MODEL = "facebook/dinov2-small"
SINGLE_PHOTO_COPY_LIMIT = 0.95  # one photo has no neighbour to go by


def add_flags(parser: Parser) -> None:
    def not_for_edits(flag: str) -> Conditions:
        words = "means nothing for an edit. For a best step, hold pairs out with --validation_data_dir"
        return {words: lambda args: getattr(args, flag) and has_pairs(args)}

    add = parser.section("Validation", idle=NO_SAMPLES)
    add(
        "--subject_score_model",
        path_text,
        None,
        f"Scores samples against the photos: {DEFAULT_SUBJECT_MODEL}.",
        refused=not_for_edits("subject_score_model"),
        resume="rescore",
    )
    add(
        "--prompt_score_model",
        path_text,
        None,
        "A CLIP model that scores samples against their prompts.",
        refused=not_for_edits("prompt_score_model"),
        needs=[NEEDS_CLASS_PROMPT],
        resume="accept",
    )


class Scorer:
    """Gives subject_score, copy_score and prompt_score, where the options name their models."""

    def __init__(self, args: Args, photos: Sequence[Photo], device: torch.device) -> None:
        self.subjects = subjects_of(photos)
        self.dino: Embedder | None = None
        self.clip: Embedder | None = None
        self.photo_vectors: dict[str, Tensor] = {}  # by trigger
        self.copy_limits: dict[str, float] = {}  # by trigger
        self.yardstick: float | None = None  # the photos' score against each other, as a mean over the subjects
        if args.prompt_score_model:
            for subject in self.subjects:
                if not subject.class_prompt:
                    raise UserError(
                        f"--prompt_score_model needs the class of {subject.prompt!r}. Give it a class_prompt."
                    )
            name = args.prompt_score_model
            with blame(f"Cannot load --prompt_score_model {name}", "Give a CLIP model's Hub id or folder."):
                self.clip = Embedder(name, device, texts=True, **hub_options(args))
        if args.subject_score_model:
            name = args.subject_score_model
            with blame(f"Cannot load --subject_score_model {name}", "Give a DINO model's Hub id or folder."):
                self.dino = Embedder(name, device, **hub_options(args))
                vectors = self.dino.images(load_image(photo, 256) for photo in photos)
            self.compare_photos(vectors, [photo.subject.trigger for photo in photos])

    def compare_photos(self, vectors: Tensor, triggers: list[str]) -> None:
        """Score each subject's photos against each other."""
        yardsticks = []
        for trigger in unique(triggers):
            own = vectors[[other == trigger for other in triggers]]
            self.photo_vectors[trigger] = own
            self.copy_limits[trigger] = SINGLE_PHOTO_COPY_LIMIT
            if len(own) == 1:
                continue
            cosines = (own @ own.T).fill_diagonal_(math.nan)
            yardsticks.append(cosines.nanmean().item())
            # A copy is twice as near to a photo as the photos are to their nearest neighbours.
            nearest = cosines.nan_to_num(-1).amax(dim=1).mean().item()
            self.copy_limits[trigger] = (1 + nearest) / 2
            whose = f" of {trigger!r}" if len(own) < len(triggers) else ""
            say(f"The photos{whose} score {yardsticks[-1]:.3f} against each other: the yardstick for subject_score.")
            say(f"A copy_score above {self.copy_limits[trigger]:.3f} counts as memorising.")
        self.yardstick = fmean(yardsticks) if yardsticks else None

    def move_to_cpu(self) -> None:
        for embedder in filter(None, (self.dino, self.clip)):
            embedder.device = torch.device("cpu")

    def triggers_in(self, prompt: str) -> set[str]:
        """The subjects that a sample is scored against: those that its prompt names, or the only one."""
        triggers = {subject.trigger for subject in self.subjects}
        if len(triggers) == 1:
            return triggers
        named_in_full = {trigger for trigger in triggers if mentions(prompt, trigger)}
        return named_in_full or {subject.trigger for subject in self.subjects if subject.is_named_in(prompt)}

    def likeness(self, prompts: list[str], samples: Tensor) -> dict[str, float]:
        """The subject and copy scores: the means over the subjects and, if there are several, each one's."""
        subject_scores = {}
        copy_scores = {}
        for trigger, photos in self.photo_vectors.items():
            shows_it = [trigger in self.triggers_in(prompt) for prompt in prompts]
            if any(shows_it):
                cosines = samples[shows_it] @ photos.T  # (samples, photos)
                subject_scores[trigger] = cosines.mean().item()
                copy_scores[trigger] = cosines.amax(dim=1).mean().item()
        if not subject_scores:
            return {}
        scores = {"subject_score": fmean(subject_scores.values()), "copy_score": fmean(copy_scores.values())}
        if len(self.photo_vectors) > 1:
            scores |= {f"subject_score/{trigger}": score for trigger, score in subject_scores.items()}
            scores |= {f"copy_score/{trigger}": score for trigger, score in copy_scores.items()}
        return scores

    def is_memorised(self, scores: dict[str, float]) -> bool:
        for trigger, limit in self.copy_limits.items():
            name = f"copy_score/{trigger}" if len(self.copy_limits) > 1 else "copy_score"
            if scores.get(name, 0) > limit:
                return True
        return False

    def __call__(self, prompts: list[str], images: list[Image.Image]) -> dict[str, float]:
        scores = self.likeness(prompts, self.dino.images(images)) if self.dino else {}
        if self.clip:  # it does not know an identifier, so it is asked about the class
            texts = self.clip.texts(without_subjects(prompt, self.subjects) for prompt in prompts)
            scores["prompt_score"] = (self.clip.images(images) * texts).sum(dim=1).mean().item()
        return scores
