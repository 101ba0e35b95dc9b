"""Scoring samples as the DreamBooth paper does (Ruiz et al. 2023), and telling when they copy the photos."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from dreambooth_tools.data.findings import Finding, compare_photos
from dreambooth_tools.data.images import Photo, load_image, subjects_of
from dreambooth_tools.data.options import DataOptions
from dreambooth_tools.data.subjects import mentions, trigger_words_in, without_subjects
from dreambooth_tools.memory.swapping import move_model
from dreambooth_tools.sampling.samples import NO_SAMPLES
from dreambooth_tools.utils.basics import T, unique
from dreambooth_tools.utils.errors import UserError, as_user_error
from dreambooth_tools.utils.flags import NEEDS_CLASS_PROMPT, Conditions, path_text, section, without
from dreambooth_tools.utils.hub import HubOptions
from dreambooth_tools.utils.process import once_a_run

CHUNK_SIZE = 8

DEFAULT_SUBJECT_MODEL = "facebook/dinov2-small"
NO_MODEL = "none"
Scores = dict[str, float]
SINGLE_PHOTO_COPY_LIMIT = 0.95  # one photo has no neighbour to go by


def not_for_edits(flag: str) -> Conditions:
    words = "means nothing for an edit. For a best step, hold pairs out with --validation_data_dir"
    return {words: lambda args: getattr(args, flag) not in (None, NO_MODEL) and DataOptions.of(args).has_pairs}


score_flag = section("Validation", resume="rescore", idle=NO_SAMPLES)


@dataclass(frozen=True)
class ScoreOptions(HubOptions):
    subject_score_model: str | None = score_flag(
        path_text,
        None,
        f"The model that scores how like the photos a sample is, such as {DEFAULT_SUBJECT_MODEL}; or none.",
        refused=not_for_edits("subject_score_model"),
    )
    prompt_score_model: str | None = score_flag(
        path_text,
        None,
        "An image and text model, such as CLIP or SigLIP, that scores how well a sample follows its prompt.",
        refused=not_for_edits("prompt_score_model"),
        needs=[NEEDS_CLASS_PROMPT],
        resume="accept",
    )
    likeness: str = score_flag(
        ["content", "style"],
        "content",
        "What subject_score compares: what a picture shows, or its colours and textures.",
        idle=without("subject_score_model"),
    )

    check_photos: bool = False

    @property
    def subject_model(self) -> str | None:
        return None if self.subject_score_model == NO_MODEL else self.subject_score_model


@once_a_run
def load_model(name: str, **hub: Any) -> tuple[Any, Any]:
    """A model and its image processor. The preset tries whether they can be had before the scorer takes them."""
    import transformers

    # Under its short name, transformers 5.15 hands this out only where torchvision is installed.
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32, **hub).requires_grad_(False)
    return model, AutoImageProcessor.from_pretrained(name, **hub)


class Embedder:
    """One such model. It is on the device only while it works."""

    def __init__(self, name: str, device: torch.device, texts: bool = False, **hub: Any) -> None:
        import transformers

        self.device = torch.device("cpu")
        self.model, self.processor = load_model(name, **hub)
        self.has_text = hasattr(self.model, "get_text_features")
        if texts and not self.has_text:
            raise ValueError("it is not a model of both images and text")
        self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name, **hub) if texts else None
        if texts:  # so that one which cannot serve fails now
            F.cosine_similarity(self.images([Image.new("RGB", (64, 64))]), self.texts(["a"]))
        self.device = device

    def embed(self, items: Iterable[T], features: Callable[[list[T]], Tensor]) -> Tensor:
        """Run `features` over the items, a few at a time."""
        stream = iter(items)
        vectors = []
        move_model(self.model, self.device)
        try:
            while chunk := list(itertools.islice(stream, CHUNK_SIZE)):
                vectors.append(features(chunk).cpu())
        finally:
            move_model(self.model, "cpu")
        return torch.cat(vectors)

    def pixels(self, images: list[Image.Image]) -> Any:
        return self.processor(images, return_tensors="pt").to(self.device)

    def image_features(self, images: list[Image.Image]) -> Tensor:
        """The embedding that is compared with text, or else the class token."""
        if self.has_text:
            return self.model.get_image_features(**self.pixels(images)).pooler_output
        return self.model(**self.pixels(images)).last_hidden_state[:, 0]

    def content_and_style_features(self, images: list[Image.Image]) -> Tensor:
        """As (pictures, 2, width). A style is the mean of an early layer's patches, wherever each of them lies."""
        output = self.model(**self.pixels(images), output_hidden_states=True)
        early = output.hidden_states[1 + len(output.hidden_states) // 6]
        return torch.stack([output.last_hidden_state[:, 0], early[:, 1:].mean(dim=1)], dim=1)

    def text_features(self, texts: list[str]) -> Tensor:
        """Padded to the full length, since SigLIP reads its last position."""
        positions = getattr(self.model.config.get_text_config(), "max_position_embeddings", 512)
        length = min(self.tokenizer.model_max_length, positions)
        tokens = self.tokenizer(texts, padding="max_length", max_length=length, truncation=True, return_tensors="pt")
        return self.model.get_text_features(**tokens.to(self.device)).pooler_output

    def images(self, images: Iterable[Image.Image]) -> Tensor:
        return F.normalize(self.embed(images, self.image_features), dim=1)

    def contents_and_styles(self, images: Iterable[Image.Image]) -> tuple[Tensor, Tensor]:
        vectors = F.normalize(self.embed(images, self.content_and_style_features), dim=2)
        return vectors[:, 0], vectors[:, 1]

    def texts(self, texts: Iterable[str]) -> Tensor:
        return F.normalize(self.embed(texts, self.text_features), dim=1)


def mean_scores(of_samples: Sequence[Scores]) -> Scores:
    """Each score's mean over the samples that have it. With several subjects, each subject weighs alike."""
    names = unique(name for scores in of_samples for name in scores)
    means = {name: fmean(scores[name] for scores in of_samples if name in scores) for name in names}
    for name in ("subject_score", "copy_score"):
        by_subject = [value for key, value in means.items() if key.startswith(f"{name}/")]
        if by_subject:
            means[name] = fmean(by_subject)
    return means


class Scorer:
    """Scores each sample, where the options name the models. `prompts` are all those that it will be asked about."""

    def __init__(
        self, options: ScoreOptions, photos: Sequence[Photo], device: torch.device, prompts: Sequence[str]
    ) -> None:
        self.subjects = subjects_of(photos)
        self.compares_style = options.likeness == "style"
        self.is_ever_named = any(subject.is_named_in(prompt) for subject in self.subjects for prompt in prompts)
        self.dino: Embedder | None = None
        self.clip: Embedder | None = None
        self.photo_vectors: dict[str, Tensor] = {}  # by trigger
        self.likeness_vectors: dict[str, Tensor] = {}  # the same, or those of their style
        self.copy_limits: dict[str, float] = {}  # by trigger
        self.yardsticks: dict[str, float] = {}  # by trigger, the photos' score against each other. One photo has none
        self.findings: list[Finding] = []  # under --check_photos, the strays and the copies
        self.summary: list[str] = []  # a line for each subject
        if options.prompt_score_model:
            for subject in self.subjects:
                if not subject.class_prompt:
                    problem = f"--prompt_score_model needs the class of {subject.prompt!r}"
                    raise UserError(f"{problem}. Give it a class_prompt.")
            name: str | None = options.prompt_score_model
            with as_user_error(
                f"Cannot load --prompt_score_model {name}", "Give an image and text model's Hub id or folder."
            ):
                self.clip = Embedder(options.prompt_score_model, device, texts=True, **options.hub_keywords)
        name = options.subject_model
        if name:
            with as_user_error(f"Cannot load --subject_score_model {name}", "Give a DINO model's Hub id or folder."):
                self.dino = Embedder(name, device, **options.hub_keywords)
                vectors = self.embed(self.dino, (load_image(photo, 256) for photo in photos))
            if options.check_photos:
                self.findings = compare_photos(photos, vectors[0], share_a_subject=not self.compares_style)
            left_out = {finding.photo for finding in self.findings}
            counts = [photo not in left_out for photo in photos]
            triggers = [photo.subject.trigger for photo in photos if photo not in left_out]
            self.compare_photos(vectors[0][counts], vectors[1][counts], triggers)

    def embed(self, dino: Embedder, images: Iterable[Image.Image]) -> tuple[Tensor, Tensor]:
        """The pictures' vectors, and those that their likeness is measured on."""
        if self.compares_style:
            return dino.contents_and_styles(images)
        vectors = dino.images(images)
        return vectors, vectors

    def compare_photos(self, vectors: Tensor, likeness_vectors: Tensor, triggers: list[str]) -> None:
        """Score each subject's photos against each other."""
        for trigger in unique(triggers):
            is_own = [other == trigger for other in triggers]
            own = self.photo_vectors[trigger] = vectors[is_own]
            alike = self.likeness_vectors[trigger] = likeness_vectors[is_own]
            self.copy_limits[trigger] = SINGLE_PHOTO_COPY_LIMIT
            if len(own) == 1:
                continue
            self.yardsticks[trigger] = (alike @ alike.T).fill_diagonal_(math.nan).nanmean().item()
            # A copy is twice as near to a photo as the photos are to their nearest neighbours.
            nearest = (own @ own.T).fill_diagonal_(-1).amax(dim=1).mean().item()
            self.copy_limits[trigger] = (1 + nearest) / 2
            whose = f" of {trigger!r}" if len(own) < len(triggers) else ""
            limit = f"a copy_score above {self.copy_limits[trigger]:.3f} counts as memorising"
            score = f"{self.yardsticks[trigger]:.3f}"
            self.summary.append(f"the photos{whose} score {score} against each other, and {limit}")

    @property
    def yardstick(self) -> float | None:
        """The mean over the subjects."""
        return fmean(self.yardsticks.values()) if self.yardsticks else None

    @property
    def has_all_yardsticks(self) -> bool:
        return bool(self.yardsticks) and self.yardsticks.keys() == self.photo_vectors.keys()

    def move_to_cpu(self) -> None:
        for embedder in filter(None, (self.dino, self.clip)):
            embedder.device = torch.device("cpu")

    def triggers_in(self, prompt: str) -> list[str]:
        """The subjects that a prompt names. If none names a run's only subject, all but the class's stand for it."""
        triggers = unique(subject.trigger for subject in self.subjects)
        if len(triggers) == 1 and not self.is_ever_named:
            return [] if any(prompt == subject.class_prompt for subject in self.subjects) else triggers
        named = [subject for subject in self.subjects if subject.is_named_in(prompt)]
        named_in_full = [subject for subject in named if mentions(prompt, subject.description)]
        return unique(subject.trigger for subject in named_in_full or named)

    def is_unclear(self, prompt: str) -> bool:
        """With only some of a trigger's words, a prompt may ask for the subject or for its class."""
        return not self.triggers_in(prompt) and bool(trigger_words_in(prompt, self.subjects))

    def likeness(self, prompt: str, vector: Tensor, likeness_vector: Tensor) -> Scores:
        """A sample against the photos of the subjects that it should show, or else of the one that it is most like."""
        alike = {name: (photos @ likeness_vector).mean().item() for name, photos in self.likeness_vectors.items()}
        triggers = self.triggers_in(prompt)
        if not triggers:
            return {} if self.is_unclear(prompt) else {"class_score": max(alike.values())}
        nearest = {trigger: (self.photo_vectors[trigger] @ vector).max().item() for trigger in triggers}
        scores = {
            "subject_score": fmean(alike[trigger] for trigger in triggers),
            "copy_score": fmean(nearest.values()),
        }
        if len(alike) > 1:
            for trigger in triggers:
                scores |= {f"subject_score/{trigger}": alike[trigger], f"copy_score/{trigger}": nearest[trigger]}
        return scores

    def context(self, prompt: str, vector: Tensor, base_vectors: dict[str, list[float]]) -> Scores:
        """How much nearer a sample is to the base's samples of its prompt than to those of the subject's others."""
        peers = [other for other in base_vectors if self.triggers_in(other) == self.triggers_in(prompt)]
        if prompt not in peers or len(peers) < 2 or not self.triggers_in(prompt):
            return {}
        cosines = {other: (torch.tensor(base_vectors[other]) @ vector).item() for other in peers}
        return {"context_score": cosines.pop(prompt) - fmean(cosines.values())}

    def is_memorised(self, scores: Scores) -> bool:
        for trigger, limit in self.copy_limits.items():
            name = f"copy_score/{trigger}" if len(self.copy_limits) > 1 else "copy_score"
            if scores.get(name, 0) > limit:
                return True
        return False

    def __call__(
        self,
        prompts: list[str],
        images: list[Image.Image],
        base_vectors: dict[str, list[float]],
        is_base: bool = False,
    ) -> list[Scores]:
        """`base_vectors` holds the mean of the base's samples for each prompt. If these are those, it is filled."""
        scores: list[Scores] = [{} for _ in images]
        if self.dino:
            vectors, likeness_vectors = self.embed(self.dino, images)
            for prompt in unique(prompts) if is_base else []:
                base_vectors[prompt] = vectors[[other == prompt for other in prompts]].mean(dim=0).tolist()
            for index, prompt in enumerate(prompts):
                scores[index] |= self.likeness(prompt, vectors[index], likeness_vectors[index])
                if not is_base:
                    scores[index] |= self.context(prompt, vectors[index], base_vectors)
        if self.clip:  # it does not know an identifier, so it is asked about the class
            texts = self.clip.texts(without_subjects(prompt, self.subjects) for prompt in prompts)
            cosines = (self.clip.images(images) * texts).sum(dim=1)
            for own, cosine in zip(scores, cosines.tolist(), strict=True):
                own["prompt_score"] = cosine
        if not all(math.isfinite(value) for own in scores for value in own.values()):
            raise ValueError("a score is not finite")
        return scores
