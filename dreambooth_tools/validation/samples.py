"""From validation prompts and flags to the settings of each sample."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from dreambooth_tools.basics.definitions import Args, Size
from dreambooth_tools.basics.errors import UserError, blame
from dreambooth_tools.basics.sequences import unique
from dreambooth_tools.data.buckets import buckets_for, make_buckets
from dreambooth_tools.data.images import Photo, measure
from dreambooth_tools.data.subjects import Subject
from dreambooth_tools.data.views import View
from dreambooth_tools.families.base import Family, Sample
from dreambooth_tools.options.parser import Conditions, Parser
from dreambooth_tools.options.rules import NO_SAMPLES, generates_samples, has_pairs
from dreambooth_tools.options.types import AMOUNT, IMAGE_SIDE, REAL, SAMPLING_STEPS, SEED, path_text
from dreambooth_tools.sources.addresses import local_file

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
    "s": SAMPLING_STEPS,
}


def add_flags(parser: Parser) -> None:
    add = parser.section("Validation", resume="accept", idle=NO_SAMPLES)
    add("--validation_negative_prompt", str, "", "Negative prompt of the samples.")
    add("--validation_lora_scale", REAL, 1.0, "Strength of the LoRA in the samples.")
    add("--validation_sampler", ["model", *SAMPLERS], None, "Default: dpmpp_2m for SD and SDXL, else the model's.")
    add("--validation_inference_steps", SAMPLING_STEPS, None, "Sampling steps. Default: 25, or a distilled base's.")
    add("--validation_guidance_scale", AMOUNT, None, "Default: the pipeline's, or a distilled base's.")
    add("--validation_height", IMAGE_SIDE, None, "Default: --resolution.")
    add("--validation_width", IMAGE_SIDE, None, "Default: --resolution.")
    add("--validation_seed", SEED, None, "Seed of the first sample. Default: --seed.")
    add("--validation_seed_walk", bool, False, "Give each prompt new seeds, not the same ones.")

    add = parser.section("Editing", resume="rescore")
    is_missing: Conditions = {
        "is required to sample an edit. Give it a picture to edit": lambda args: (
            has_pairs(args) and generates_samples(args) and not args.validation_image
        )
    }
    add(
        "--validation_image",
        list,
        None,
        "Pictures that each --validation_prompt is to edit.",
        type=path_text,
        metavar="PATH",
        idle=NO_SAMPLES,
        refused=is_missing,
    )


def split_prompt(text: str) -> tuple[str, dict[str, Any]]:
    """A validation prompt's text, and the settings that it ends in."""
    prompt, *rest = re.split(r"(?:^|\s)--([A-Za-z]+)(?=\s|$)", text)
    remedy = "It may end in --n negative text, --m strength, --w width, --h height, --d seed, --l guidance, --s steps."
    settings = {}
    with blame(f"Cannot read --validation_prompt {text!r}", remedy):
        for key, value in zip(rest[::2], rest[1::2], strict=True):
            key = key.lower()
            if key not in PROMPT_SETTINGS or key in settings:
                raise ValueError(f"--{key} is unknown or repeated")
            settings[key] = PROMPT_SETTINGS[key](value.strip())
    return prompt.strip(), settings


def parse_sample(text: str, args: Args, default_size: Size) -> Sample:
    """A validation prompt, with its own settings and the flags' for the rest."""
    prompt, own = split_prompt(text)
    sample = Sample(
        prompt=prompt,
        negative_prompt=own.get("n", args.validation_negative_prompt),
        lora_scale=own.get("m", args.validation_lora_scale),
        sampler=args.validation_sampler,
        steps=own.get("s", args.validation_inference_steps),
        guidance_scale=own.get("l", args.validation_guidance_scale),
        height=own.get("h", args.validation_height or default_size[0]),
        width=own.get("w", args.validation_width or default_size[1]),
        seed=own.get("d"),
    )
    if args.full_finetune and sample.lora_scale != 1:
        raise UserError("--full_finetune has no LoRA to scale. Remove ' --m' and --validation_lora_scale.")
    return sample


def parse_samples(texts: Sequence[str], args: Args, family: type[Family], view_class: type[View]) -> list[Sample]:
    """The samples of these prompts. In editing, each is for each --validation_image, in the bucket nearest to that."""
    if not (args.validation_image and texts):
        return [parse_sample(text, args, (args.resolution, args.resolution)) for text in texts]
    photos = measure([Photo(local_file(name, "--validation_image", args)) for name in args.validation_image])
    samples = []
    for photo in photos:
        bucket = buckets_for(photo, make_buckets(args, family.multiple), args)[0]
        for text in texts:
            sample = parse_sample(text, args, bucket)
            samples.append(replace(sample, reference=view_class.at(photo, (sample.height, sample.width))))
    return samples


def fill_in_triggers(texts: Sequence[str], subjects: Sequence[Subject]) -> list[str]:
    """Each text, once for each subject that its [trigger] may stand for."""
    filled = []
    for text in texts:
        filled += unique(subject.with_trigger(text) for subject in subjects)
    return filled


def seeds_of(sample: Sample, args: Args, offset: int = 0) -> list[int]:
    """The seeds of a sample's pictures. `offset` applies unless it has a seed of its own."""
    first = sample.seed
    if first is None:
        first = offset + (args.seed if args.validation_seed is None else args.validation_seed)
    return list(range(first, first + args.num_validation_images))


def check_sides(samples: Sequence[Sample], family: type[Family]) -> None:
    for sample in samples:
        if sample.height % family.multiple or sample.width % family.multiple:
            problem = f"The width and the height of {sample.prompt!r} must be multiples of {family.multiple}"
            raise UserError(f"{problem}. Round them.")
