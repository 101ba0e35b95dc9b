"""What is looked at while a run goes on, and which step is best by it."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from PIL import Image

from dreambooth_tools.data.findings import find_blur, note_findings
from dreambooth_tools.data.held_out import held_out_examples
from dreambooth_tools.data.images import subjects_of
from dreambooth_tools.data.training_set import TrainingSet
from dreambooth_tools.data.views import View, make_buckets
from dreambooth_tools.models.families.base import Family
from dreambooth_tools.models.families.common import Sample
from dreambooth_tools.sampling.sampler import save_png
from dreambooth_tools.sampling.samples import SamplingOptions, check_sides, fill_in_triggers, parse_samples, seeds_of
from dreambooth_tools.sampling.scores import ScoreOptions, Scorer, mean_scores
from dreambooth_tools.training.run import Run
from dreambooth_tools.training.schedules import Plan
from dreambooth_tools.training.state import Progress
from dreambooth_tools.utils.basics import unique
from dreambooth_tools.utils.console import format_first_few, progress_bar, warn
from dreambooth_tools.utils.errors import best_effort

Record = dict[str, Any]  # one validation
Merit = Callable[[dict[str, float]], float]  # of one sample's scores
USUAL_SPREAD = 0.05  # of one sample's difference between two steps, where too few samples tell


@dataclass
class Picture:
    """A sample that has been generated."""

    file: str  # within the output folder
    sample: Sample
    image: Image.Image
    scores: dict[str, float] = field(default_factory=dict)


def check_samples(samples: list[Sample], family: type[Family]) -> None:
    check_sides(samples, family)
    if "validation_negative_prompt" not in family.flags and any(sample.negative_prompt for sample in samples):
        warn(f"' --n' in --validation_prompt has no effect on a {family.pipeline}.")


def warn_of_unscored_subjects(samples: list[Sample], scorer: Scorer) -> None:
    named = {trigger for sample in samples for trigger in scorer.triggers_in(sample.prompt)}
    unnamed = [repr(trigger) for trigger in scorer.photo_vectors if trigger not in named]
    if unnamed:
        warn(f"No --validation_prompt names {format_first_few(unnamed)}, so that is not scored.")
    unclear = [repr(sample.prompt) for sample in samples if scorer.dino and scorer.is_unclear(sample.prompt)]
    if unclear:
        problem = f"These prompts have only some words of the trigger, and are not scored: {format_first_few(unclear)}"
        warn(f"{problem}. Write [trigger] in them, or name your own words with --trigger.")


class Validation:
    """A run's samples, held-out examples and scorer, and when they are due."""

    def __init__(
        self,
        options: SamplingOptions,
        scoring: ScoreOptions,
        data: TrainingSet,
        family: type[Family],
        plan: Plan,
        view_class: type[View],
        accelerator: Any,
    ) -> None:
        self.options = options
        self.scoring = scoring
        self.plan = plan
        self.interval = options.validation_steps or options.validation_epochs * plan.steps_per_epoch

        subjects = subjects_of(data.photos)
        final = options.final_validation_prompt
        texts = fill_in_triggers(options.validation_prompt or ([final] if final else []), subjects)
        if texts and options.validate_class:
            texts = unique([*texts, *(subject.class_prompt for subject in subjects if subject.class_prompt)])
        self.samples = parse_samples(texts, options.as_drafts(), family, view_class)
        check_samples(self.samples, family)
        buckets = make_buckets(data.options, family.multiple)
        self.held_out = held_out_examples(data.options, data.photos, buckets, view_class)

        self.scorer: Scorer | None = None
        if self.samples and accelerator.is_main_process:
            self.scorer = Scorer(scoring, data.photos, accelerator.device, [sample.prompt for sample in self.samples])
            warn_of_unscored_subjects(self.samples, self.scorer)
        if data.options.check_photos and accelerator.is_main_process:
            note_findings([*(self.scorer.findings if self.scorer else []), *find_blur(data.photos)])

    @property
    def has_best_step(self) -> bool:
        """Whether anything can tell one step from another."""
        return bool(self.held_out or (self.scoring.subject_model and self.options.generates_samples))

    def is_due(self, step: int) -> bool:
        """Before training, at each interval, and at the end."""
        if step == self.plan.steps:
            return bool(self.samples or self.held_out) and not self.options.skip_final_inference
        return self.options.validates and step % self.interval == 0

    def is_scored(self, step: int) -> bool:
        has_scores = self.held_out or self.scoring.subject_model or self.scoring.prompt_score_model
        return bool(has_scores) and self.is_due(step)

    def seeds_for(self, index: int) -> list[int]:
        """The seeds of a sample's pictures. They are the same at every step, so that only the weights differ."""
        options = self.options
        offset = index * options.num_validation_images if options.validation_seed_walk else 0
        return seeds_of(self.samples[index], options, offset)

    def generate_samples(self, run: Run) -> list[Picture]:
        """Generate the samples of this step, and save them in samples/."""
        step = run.progress.step
        samples = self.samples if self.options.validation_prompt or step == self.plan.steps else []
        pictures = []
        with progress_bar(
            "Samples", total=len(samples) * self.options.num_validation_images, leave=False, delay=2
        ) as bar:
            for index, sample in enumerate(samples):
                seeds = self.seeds_for(index)
                for count, image in enumerate(run.sampler.generate(sample, seeds)):
                    name = f"samples/step-{step:06d}-prompt-{index}-{count}.png"
                    with best_effort("Saving a sample"), run.output.writing(name) as temporary:
                        save_png(temporary, image, sample, seeds[count])
                    pictures.append(Picture(name, sample, image))
                    bar.update()
        return pictures

    def score(self, pictures: list[Picture], progress: Progress) -> bool:
        """Score the pictures that were generated with the LoRA. False if that fails, even on the CPU."""
        counted = [picture for picture in pictures if picture.sample.lora_scale]
        scorer = self.scorer
        if not (scorer and counted):
            return True

        def attempt() -> bool:
            prompts = [picture.sample.prompt for picture in counted]
            images = [picture.image for picture in counted]
            all_scores = scorer(prompts, images, progress.base_vectors, is_base=progress.step == 0)
            for picture, scores in zip(counted, all_scores, strict=True):
                picture.scores = scores
            return True

        with suppress(Exception):  # most likely, the GPU was full
            return attempt()
        scorer.move_to_cpu()
        with best_effort("Scoring"):
            return attempt()
        return False

    def make_record(self, progress: Progress, losses: list[float], pictures: list[Picture]) -> dict[str, Any]:
        """One validation, as `Progress` keeps it. `losses` are those of the held-out photos."""
        is_scored = self.score(pictures, progress)
        scores = {"val_loss": fmean(losses)} if losses else {}
        scores |= mean_scores([picture.scores for picture in pictures])
        return {
            "step": progress.step,
            "scores": scores,
            "losses": losses,
            "samples": [{"file": each.file, **each.sample.record(), "scores": each.scores} for each in pictures],
            "memorised": bool(self.scorer and self.scorer.is_memorised(scores)),
            "unscored": not is_scored,
        }


# ---- Which step is best. A few samples say little, so a difference counts only if it is beyond their noise


def is_beyond_noise(groups: list[list[float]], spread: float) -> bool:
    """Whether the sum of the groups' means is above zero by more than chance would have it, as in a paired t-test."""
    groups = [group for group in groups if group]
    freedom = sum(len(group) - 1 for group in groups)
    factor = 2.0
    if freedom:
        spread = math.sqrt(sum((value - fmean(group)) ** 2 for group in groups for value in group) / freedom)
        factor += 4 / freedom  # near Student's, for a chance of 1 in 40
    error = spread * math.sqrt(sum(1 / len(group) for group in groups))
    return sum(fmean(group) for group in groups) > factor * error


def scored_samples(record: Record) -> dict[tuple[str, str], dict[str, float]]:
    """Each sample's scores, by what makes it the same sample at another step: its prompt and its seed."""
    samples = [sample for sample in record["samples"] if sample.get("scores")]
    return {(sample["prompt"], sample["file"].partition("-prompt-")[2]): sample["scores"] for sample in samples}


def has_more(merit: Merit, record: Record, other: Record) -> bool:
    """Whether one step's samples have more merit than another's. Those of the subject and the class weigh alike."""
    own = scored_samples(record)
    others = scored_samples(other)
    pairs = [(own[key], others[key]) for key in own if key in others]
    pairs = pairs or [(record["scores"], other["scores"])]  # the earlier formats have only the means
    groups: dict[bool, list[float]] = {True: [], False: []}
    for scores, other_scores in pairs:
        shared = scores.keys() & other_scores.keys()
        first, second = ({name: each[name] for name in shared} for each in (scores, other_scores))
        groups["subject_score" in shared].append(merit(first) - merit(second))
    return is_beyond_noise(list(groups.values()), USUAL_SPREAD)


def has_lower_loss(record: Record, other: Record) -> bool:
    own = record.get("losses", [])
    others = other.get("losses", [])
    if not own or len(own) != len(others):  # the earlier formats have only the mean
        own = [record["scores"]["val_loss"]]
        others = [other["scores"]["val_loss"]]
    return is_beyond_noise([[theirs - ours for ours, theirs in zip(own, others, strict=True)]], spread=0)


def measure_of(record: Record) -> str | None:
    """What a step is ranked by."""
    return next((name for name in ("subject_score", "val_loss") if name in record["scores"]), None)


def beats(record: Record, other: Record, merit: Merit) -> bool:
    """A step with scores beats one without, and one that does not memorise beats one that does."""
    measures = measure_of(record), measure_of(other)
    if measures == ("val_loss", "val_loss"):
        return has_lower_loss(record, other)
    if measures != ("subject_score", "subject_score"):
        return measures[0] == "subject_score"
    if record["memorised"] != other["memorised"]:
        return other["memorised"]
    return has_more(merit, record, other)


def is_above_base(record: Record, base: Record | None) -> bool:
    if base is None or measure_of(base) != measure_of(record):
        return True
    if measure_of(record) == "val_loss":
        return has_lower_loss(record, base)
    return has_more(lambda scores: scores.get("subject_score", 0), record, base)


def rank(record: Record, progress: Progress, merit: Merit) -> dict[str, bool]:
    """How a new step stands to the earlier ones.

    It `leads` unless one of them beats it, and only one that has `learnt`, by scoring above the base, can. So where
    the scores tell nothing, the latest step leads. It `rises` if it beats the one before.
    """
    if record["step"] == 0 or not measure_of(record):
        return {"leads": False, "learnt": False, "rises": False}
    earlier = [each for each in progress.validations if each["step"] >= progress.ranked_from and measure_of(each)]
    base = next((each for each in earlier if each["step"] == 0), None)
    rivals = [each for each in earlier if each["step"] and each.get("learnt", True)]
    is_beaten = any(beats(rival, record, merit) for rival in rivals)
    best_has_scores = progress.best is not None and "subject_score" in progress.best["scores"]
    lacks_scores = best_has_scores and "subject_score" not in record["scores"]
    return {
        "leads": not is_beaten and not lacks_scores,
        "learnt": is_above_base(record, base),
        "rises": bool(earlier) and beats(record, earlier[-1], merit),
    }


def verdict(progress: Progress) -> str:
    """Which step is best, and what to do about it. Like the choice, the advice goes by what is beyond the noise."""
    best = progress.best
    if not best:
        return ""
    measure = measure_of(best)
    latest = progress.validations[-1]
    choice = f"The best step is {best['step']}, with a {measure} of {best['scores'][measure]:.3f}."
    if best["memorised"]:
        advice = "Its samples copy the photos: train shorter or at a lower rate."
    elif measure not in latest["scores"]:
        advice = "The latest step was not scored, and may be better."
    elif latest["memorised"]:
        advice = "Later steps copy the photos, so a shorter run would do."
    elif best["step"] != latest["step"]:
        advice = "The latest step is worse, so a shorter run would do."
    elif not any(record.get("learnt", record["step"]) for record in progress.validations):
        choice = f"No step's {measure} is clearly better than the base's, so the latest, {best['step']}, is kept."
        advice = "Go by the samples."
    elif best.get("rises"):
        advice = "It is the latest and still improves, so training longer may help."
    else:
        advice = "It is the latest, and no earlier one is clearly better."
    return f"{choice} {advice}"


def scores_in_words(record: Record, progress: Progress, yardstick: float | None) -> str:
    """Scores mean little alone, so they are placed between the base's and that of the photos against each other."""
    first = (progress.validations or [record])[0]
    base = first["scores"] if first["step"] == 0 and not progress.ranked_from else {}
    scores = record["scores"]
    if not record["step"]:
        return "These are the base model's, before any training."

    def share(name: str) -> float | None:
        if not (yardstick and name in scores and name in base and yardstick - base[name] > USUAL_SPREAD):
            return None
        return (scores[name] - base[name]) / (yardstick - base[name])

    sentences = []
    likeness = share("subject_score")
    if likeness is not None:
        grade = "good" if likeness >= 2 / 3 else "partial" if likeness >= 1 / 3 else "poor"
        sentences.append(
            f"The likeness is {grade}: {max(likeness, 0):.0%} of the way from the base model to the photos."
        )
    elif "subject_score" in scores and "subject_score" in base:
        sentences.append(f"The likeness is {'above' if record['learnt'] else 'not clearly above'} the base model's.")
    elif "val_loss" in scores and "val_loss" in base:
        sentences.append(
            f"The held-out loss is {'below' if record['learnt'] else 'not clearly below'} the base model's."
        )
    leak = share("class_score")
    if leak is not None:
        sentences.append("The class is turning into the subject." if leak >= 1 / 3 else "The class is kept.")
    return " ".join(sentences)
