"""What is looked at while a run goes on: samples, their scores, and the loss on held-out photos."""

from contextlib import suppress
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from PIL import Image

from dreambooth_tools.basics import manifest
from dreambooth_tools.basics.console import format_first_few, progress_bar, warn
from dreambooth_tools.basics.definitions import Args
from dreambooth_tools.basics.errors import side_job
from dreambooth_tools.basics.sequences import unique
from dreambooth_tools.data.buckets import make_buckets
from dreambooth_tools.data.images import Photo, subjects_of
from dreambooth_tools.data.views import View
from dreambooth_tools.families.base import Family, Sample
from dreambooth_tools.optimisation.plan import Plan
from dreambooth_tools.options.parser import Parser
from dreambooth_tools.options.rules import NEEDS_CLASS_PROMPT, NO_SAMPLES, NO_VALIDATION, together_with, validates
from dreambooth_tools.options.types import COUNT, IMAGE_SIDE, SAMPLING_STEPS
from dreambooth_tools.options.values import with_values
from dreambooth_tools.run.state import Progress, Run
from dreambooth_tools.validation.generation import generate_with_lora, save_png
from dreambooth_tools.validation.held_out import held_out_examples
from dreambooth_tools.validation.samples import check_sides, fill_in_triggers, parse_samples, seeds_of
from dreambooth_tools.validation.scores import Scorer, mean_scores, subject_model


def add_flags(parser: Parser) -> None:
    add = parser.section("Validation", resume="accept")
    is_needless = together_with("validation_prompt") | together_with("skip_final_inference")
    add("--validation_steps", COUNT, None, "Steps between validations, in place of epochs.", idle=NO_VALIDATION)
    add(
        "--final_validation_prompt",
        str,
        None,
        "Sampled only at the end, if there is no --validation_prompt.",
        idle=is_needless,
    )
    add(
        "--draft_resolution",
        IMAGE_SIDE,
        None,
        "Side of the run's own samples. The commands that generate later keep the full size.",
        excludes=["validation_height", "validation_width", "validation_image"],
        idle=NO_SAMPLES,
        resume="rescore",
    )
    add(
        "--draft_inference_steps",
        SAMPLING_STEPS,
        None,
        "The same for their steps.",
        excludes=["validation_inference_steps"],
        idle=NO_SAMPLES,
        resume="rescore",
    )
    add("--skip_final_inference", bool, False, "Do not validate at the last step.")
    add(
        "--validate_class",
        bool,
        False,
        "Sample each class prompt too, so that a leak of the subject into it is seen and scored.",
        needs=[NEEDS_CLASS_PROMPT],
        idle=NO_SAMPLES,
    )


@dataclass
class Picture:
    """A sample that has been generated."""

    file: str  # within the output folder
    sample: Sample
    image: Image.Image
    scores: dict[str, float] = field(default_factory=dict)


def as_drafts(args: Args) -> Args:
    """The options for the run's own samples, which only have to tell its steps apart."""
    resolution = args.draft_resolution or args.resolution
    steps = args.draft_inference_steps or args.validation_inference_steps
    return with_values(args, {"resolution": resolution, "validation_inference_steps": steps})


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
        args: Args,
        family: type[Family],
        plan: Plan,
        photos: list[Photo],
        view_class: type[View],
        accelerator: Any,
    ) -> None:
        self.args = args
        self.last_step = plan.steps
        self.interval = args.validation_steps or args.validation_epochs * plan.steps_per_epoch
        subjects = subjects_of(photos)
        texts = args.validation_prompt or ([args.final_validation_prompt] if args.final_validation_prompt else [])
        texts = fill_in_triggers(texts, subjects)
        if texts and args.validate_class:
            texts = unique([*texts, *(subject.class_prompt for subject in subjects if subject.class_prompt)])
        self.samples = parse_samples(texts, as_drafts(args), family, view_class)
        check_samples(self.samples, family)
        self.held_out = held_out_examples(args, photos, make_buckets(args, family.multiple), view_class)
        self.scorer: Scorer | None = None
        if self.samples and accelerator.is_main_process:
            self.scorer = Scorer(args, photos, accelerator.device, [sample.prompt for sample in self.samples])
            warn_of_unscored_subjects(self.samples, self.scorer)

    def is_due(self, step: int) -> bool:
        """Before training, at each interval, and at the end."""
        if step == self.last_step:
            return bool(self.samples or self.held_out) and not self.args.skip_final_inference
        return validates(self.args) and step % self.interval == 0

    def is_scored(self, step: int) -> bool:
        has_scores = self.held_out or subject_model(self.args) or self.args.prompt_score_model
        return bool(has_scores) and self.is_due(step)

    def seeds_for(self, index: int) -> list[int]:
        """The seeds of a sample's pictures. They are the same at every step, so that only the weights differ."""
        args = self.args
        offset = index * args.num_validation_images if args.validation_seed_walk else 0
        return seeds_of(self.samples[index], args, offset)

    def generate_samples(self, run: Run) -> list[Picture]:
        """Generate the samples of this step, and save them in samples/."""
        step = run.progress.step
        samples = self.samples if self.args.validation_prompt or step == self.last_step else []
        pictures = []
        with progress_bar(
            "Samples", total=len(samples) * self.args.num_validation_images, leave=False, delay=2
        ) as bar:
            for index, sample in enumerate(samples):
                seeds = self.seeds_for(index)
                for count, image in enumerate(generate_with_lora(run.model, run.cache, sample, seeds)):
                    name = f"samples/step-{step:06d}-prompt-{index}-{count}.png"
                    with side_job("Saving a sample"), manifest.writing(run.folder, name) as temporary:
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
        with side_job("Scoring"):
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
