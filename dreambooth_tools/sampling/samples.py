"""From prompts and flags to the settings of each sample."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from dreambooth_tools.data.images import Photo, measure
from dreambooth_tools.data.options import PATHS, DataOptions, SizeOptions
from dreambooth_tools.data.subjects import Subject
from dreambooth_tools.data.views import View, buckets_for, make_buckets, size_of_that_area
from dreambooth_tools.models.families.base import Family
from dreambooth_tools.models.families.common import Sample
from dreambooth_tools.utils.basics import Size, unique
from dreambooth_tools.utils.console import warn_of_no_effect
from dreambooth_tools.utils.errors import UserError, as_user_error
from dreambooth_tools.utils.flags import (
    AMOUNT,
    COUNT,
    IMAGE_SIDE,
    NEEDS_CLASS_PROMPT,
    REAL,
    SAMPLING_STEPS,
    SEED,
    Conditions,
    number,
    path_text,
    section,
    together_with,
)
from dreambooth_tools.utils.hub import local_file

WHOLE_PROMPT = "[instance_prompt]"
SAMPLERS: dict[str, tuple[str, dict[str, Any]]] = {  # name: (scheduler class, changes to the model's config)
    "dpmpp_2m": ("DPMSolverMultistepScheduler", {}),
    "dpmpp_2m_karras": ("DPMSolverMultistepScheduler", {"use_karras_sigmas": True}),
    "unipc": ("UniPCMultistepScheduler", {}),
    "euler": ("EulerDiscreteScheduler", {}),
    "euler_a": ("EulerAncestralDiscreteScheduler", {}),
    "ddim": ("DDIMScheduler", {"clip_sample": False}),
}
# The settings that a prompt may end in, as in sd-scripts.
PROMPT_SETTINGS: dict[str, Callable[[str], Any]] = {
    "n": str,
    "m": REAL,
    "w": IMAGE_SIDE,
    "h": IMAGE_SIDE,
    "d": SEED,
    "l": AMOUNT,
    "g": AMOUNT,
    "s": SAMPLING_STEPS,
}
FRAMES = number(int, "1 more than a multiple of 4, up to 241", lambda count: count % 4 == 1 and 1 <= count <= 241)
NO_SAMPLES: Conditions = {"without --validation_prompt": lambda args: not SamplingOptions.of(args).generates_samples}
NO_VALIDATION: Conditions = {"with nothing to validate": lambda args: not SamplingOptions.of(args).validates}
NOTHING_TO_EDIT: Conditions = {
    "is required to sample an edit. Give it a picture to edit": lambda args: (
        DataOptions.of(args).has_pairs
        and SamplingOptions.of(args).generates_samples
        and not SamplingOptions.of(args).has_pictures_to_edit
    )
}
sample_flag = section("Validation", resume="accept", idle=NO_SAMPLES)


@dataclass(frozen=True)
class SamplingOptions(SizeOptions):
    """What is sampled, how, and when."""

    validation_steps: int | None = sample_flag(
        COUNT, None, "Validate every so many steps, in place of --validation_epochs.", idle=NO_VALIDATION
    )
    final_validation_prompt: str | None = sample_flag(
        str,
        None,
        "A prompt that is sampled only at the end, if there is no --validation_prompt.",
        idle=together_with("validation_prompt") | together_with("skip_final_inference"),
    )
    skip_final_inference: bool = sample_flag(bool, False, "Do not validate at the last step.", idle={})
    validate_class: bool = sample_flag(
        bool,
        False,
        "Sample each class prompt too, so that a leak of the subject into its class is seen and scored.",
        needs=[NEEDS_CLASS_PROMPT],
    )
    draft_resolution: int | None = sample_flag(
        IMAGE_SIDE,
        None,
        "The side of the samples during training. The commands that generate later keep the full size.",
        excludes=["validation_height", "validation_width", "validation_image"],
        resume="rescore",
    )
    draft_inference_steps: int | None = sample_flag(
        SAMPLING_STEPS,
        None,
        "Sampling steps of the samples during training. The commands that generate later keep the usual number.",
        excludes=["validation_inference_steps", "validation_num_inference_steps"],
        resume="rescore",
    )
    validation_negative_prompt: str = sample_flag(str, "", "The negative prompt of the samples.")
    validation_lora_scale: float = sample_flag(REAL, 1.0, "The strength of the LoRA in the samples.")
    validation_sampler: str = sample_flag(
        ["model", *SAMPLERS], None, "The samples' sampler. Default: dpmpp_2m for SD and SDXL, or else the model's own."
    )
    validation_inference_steps: int = sample_flag(
        SAMPLING_STEPS, None, "Sampling steps of a sample. Default: 25, or those of a distilled base model."
    )
    validation_num_inference_steps: int | None = sample_flag(
        SAMPLING_STEPS,
        None,
        "The same, as diffusers' newer scripts spell it.",
        excludes=["validation_inference_steps"],
    )
    validation_guidance_scale: float = sample_flag(AMOUNT, None, "The samples' guidance. Default: the base model's.")
    validation_height: int | None = sample_flag(IMAGE_SIDE, None, "The samples' height. Default: --resolution.")
    validation_width: int | None = sample_flag(IMAGE_SIDE, None, "The samples' width. Default: --resolution.")
    validation_frames: int | None = sample_flag(
        FRAMES,
        None,
        "The frames of the clip that a run on Wan ends with: 5, 9, 13 and so on, or 1 for none. Default: 33.",
    )
    validation_seed: int | None = sample_flag(SEED, None, "The seed of each prompt's first sample. Default: --seed.")
    validation_seed_walk: bool = sample_flag(bool, False, "Give each validation prompt seeds of its own.")
    validation_image: list[str] | None = section("Editing")(
        list,
        None,
        "Pictures that each --validation_prompt is to edit.",
        idle=NO_SAMPLES,
        refused=NOTHING_TO_EDIT,
        resume="rescore",
        **PATHS,
    )
    validation_prompt: list[str] | None = None
    validation_epochs: int = 50
    validation_data_dir: str | None = None
    num_validation_images: int = 4
    seed: int = 0
    full_finetune: bool = False

    @property
    def generates_samples(self) -> bool:
        samples_at_the_end = self.final_validation_prompt and not self.skip_final_inference
        return bool(self.validation_prompt or samples_at_the_end)

    @property
    def frames(self) -> int:
        """Those of a clip, or 1 for a picture."""
        return self.validation_frames or 1

    @property
    def validates(self) -> bool:
        """Whether anything is validated while the run goes on."""
        return bool(self.validation_prompt or self.validation_data_dir)

    @property
    def has_pictures_to_edit(self) -> bool:
        return bool(self.validation_image) or all(
            split_prompt(text)[1]["ci"] for text in self.validation_prompt or [""]
        )

    @property
    def first_references(self) -> list[str]:
        """The pictures that the first sample edits."""
        _, own = split_prompt((self.validation_prompt or [""])[0])
        return own["ci"] or (self.validation_image or [])[:1]

    def as_drafts(self) -> Self:
        """For the run's own samples, which only have to tell its steps apart."""
        steps = self.draft_inference_steps or self.validation_inference_steps
        return replace(self, resolution=self.draft_resolution or self.resolution, validation_inference_steps=steps)


def split_prompt(text: str) -> tuple[str, dict[str, Any]]:
    """A validation prompt's text, and the settings that it ends in. Only --ci may be repeated."""
    prompt, *rest = re.split(r"(?:^|\s)--([A-Za-z]+)(?=\s|$)", text)
    remedy = "It may end in --n negative text, --m strength, --w width, --h height, --d seed, --s steps, "
    remedy += "--l or --g guidance, --ci a picture to edit."
    settings: dict[str, Any] = {"ci": []}
    with as_user_error(f"Cannot read --validation_prompt {text!r}", remedy):
        for key, value in zip(rest[::2], rest[1::2], strict=True):
            key = key.lower()
            if key == "ci":
                settings[key].append(path_text(value.strip()))
            elif key in PROMPT_SETTINGS and key not in settings:
                settings[key] = PROMPT_SETTINGS[key](value.strip())
            else:
                raise ValueError(f"--{key} is unknown or repeated")
    return prompt.strip(), settings


def reference_settings(names: Sequence[str]) -> str:
    return "".join(f" --ci {name}" for name in names)


def own_guidance(own: dict[str, Any], options: SamplingOptions, family: type[Family]) -> float:
    """A model that takes no negative prompt is told of its guidance, which is --g. The others' is --l."""
    keys = [key for key in ("lg" if "validation_negative_prompt" in family.flags else "gl") if key in own]
    if len(keys) > 1 and own[keys[1]] not in (1, own[keys[0]]):
        warn_of_no_effect(f"' --{keys[1]}' beside ' --{keys[0]}' has no effect on a {family.pipeline}")
    return own[keys[0]] if keys else options.validation_guidance_scale


def parse_sample(text: str, options: SamplingOptions, family: type[Family], default_size: Size) -> Sample:
    """A validation prompt, with its own settings and the flags' for the rest."""
    prompt, own = split_prompt(text)
    if prompt.lower().endswith((".txt", ".toml", ".json")) and os.path.isfile(prompt):
        raise UserError(f"The prompt {prompt!r} is the name of a file. Give a file of prompts to --sample_prompts.")
    sample = Sample(
        prompt=prompt,
        negative_prompt=own.get("n", options.validation_negative_prompt),
        lora_scale=own.get("m", options.validation_lora_scale),
        sampler=options.validation_sampler,
        steps=own.get("s", options.validation_inference_steps),
        guidance_scale=own_guidance(own, options, family),
        height=own.get("h", options.validation_height or default_size[0]),
        width=own.get("w", options.validation_width or default_size[1]),
        seed=own.get("d"),
    )
    if options.full_finetune and sample.lora_scale != 1:
        raise UserError("--full_finetune has no LoRA to scale. Remove ' --m' and --validation_lora_scale.")
    return sample


def parse_edit(
    text: str, names: Sequence[str], options: SamplingOptions, family: type[Family], view_class: type[View]
) -> Sample:
    """As in the pipelines, the references are seen whole, and by default the sample has the first one's shape."""
    photos = measure([Photo(local_file(name, "--validation_image", options)) for name in names])
    family.check_references(photos)
    bucket = buckets_for(photos[0], make_buckets(options, family.multiple), options)[0]
    sample = parse_sample(text, options, family, size_of_that_area(photos[0].size, bucket))
    sizes = [size_of_that_area(photo.size, (sample.height, sample.width)) for photo in photos]
    views = [view_class(photo, size, 0, 0, False, is_whole=True) for photo, size in zip(photos, sizes, strict=True)]
    return replace(sample, references=tuple(views))


def parse_samples(
    texts: Sequence[str], options: SamplingOptions, family: type[Family], view_class: type[View]
) -> list[Sample]:
    """The samples of these prompts. One that names no pictures to edit is applied to each --validation_image."""
    samples = []
    for index, image in enumerate(options.validation_image or [""]):
        for text in texts:
            own = split_prompt(text)[1]["ci"]
            if not (own or image):
                samples.append(parse_sample(text, options, family, (options.resolution, options.resolution)))
            elif not (own and index):
                samples.append(parse_edit(text, own or [image], options, family, view_class))
    return samples


def fill_in_triggers(texts: Sequence[str], subjects: Sequence[Subject]) -> list[str]:
    """Each text, once for each subject that its [trigger] or [instance_prompt] may stand for."""
    filled = []
    for text in texts:
        own = [each.with_trigger(text).replace(WHOLE_PROMPT, each.prompt.rstrip(".。 ")) for each in subjects]
        filled += unique(own)
    return filled


def seeds_of(sample: Sample, options: SamplingOptions, offset: int = 0) -> list[int]:
    """The seeds of a sample's pictures. `offset` applies unless it has a seed of its own."""
    first = sample.seed
    if first is None:
        first = offset + (options.seed if options.validation_seed is None else options.validation_seed)
    return list(range(first, first + options.num_validation_images))


def check_sides(samples: Sequence[Sample], family: type[Family]) -> None:
    for sample in samples:
        if sample.height % family.multiple or sample.width % family.multiple:
            problem = f"The width and the height of {sample.prompt!r} must be multiples of {family.multiple}"
            raise UserError(f"{problem}. Round them.")
