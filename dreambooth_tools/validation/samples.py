"""From validation prompts and flags to the settings of each sample."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from dreambooth_tools.basics.definitions import Args, Size
from dreambooth_tools.basics.errors import UserError, blame
from dreambooth_tools.basics.notes import warn_of_no_effect
from dreambooth_tools.basics.sequences import unique
from dreambooth_tools.data.buckets import buckets_for, make_buckets, size_of_that_area
from dreambooth_tools.data.images import Photo, measure
from dreambooth_tools.data.subjects import Subject
from dreambooth_tools.data.views import View
from dreambooth_tools.families.base import Family, Sample
from dreambooth_tools.options.parser import Conditions, Parser
from dreambooth_tools.options.rules import NO_SAMPLES, generates_samples, has_pairs
from dreambooth_tools.options.types import AMOUNT, IMAGE_SIDE, REAL, SAMPLING_STEPS, SEED, path_text
from dreambooth_tools.sources.addresses import local_file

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
            has_pairs(args) and generates_samples(args) and not has_pictures_to_edit(args)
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
    """A validation prompt's text, and the settings that it ends in. Only --ci may be repeated."""
    prompt, *rest = re.split(r"(?:^|\s)--([A-Za-z]+)(?=\s|$)", text)
    remedy = "It may end in --n negative text, --m strength, --w width, --h height, --d seed, --s steps, "
    remedy += "--l or --g guidance, --ci a picture to edit."
    settings: dict[str, Any] = {"ci": []}
    with blame(f"Cannot read --validation_prompt {text!r}", remedy):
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


def has_pictures_to_edit(args: Args) -> bool:
    return bool(args.validation_image) or all(split_prompt(text)[1]["ci"] for text in args.validation_prompt or [""])


def first_references(args: Args) -> list[str]:
    """The pictures that the first sample edits."""
    _, own = split_prompt((args.validation_prompt or [""])[0])
    return own["ci"] or (args.validation_image or [])[:1]


def own_guidance(own: dict[str, Any], args: Args, family: type[Family]) -> float:
    """A model that takes no negative prompt is told of its guidance, which is --g. The others' is --l."""
    keys = [key for key in ("lg" if "validation_negative_prompt" in family.flags else "gl") if key in own]
    if len(keys) > 1 and own[keys[1]] not in (1, own[keys[0]]):
        warn_of_no_effect(f"' --{keys[1]}' beside ' --{keys[0]}' has no effect on a {family.pipeline}")
    return own[keys[0]] if keys else args.validation_guidance_scale


def parse_sample(text: str, args: Args, family: type[Family], default_size: Size) -> Sample:
    """A validation prompt, with its own settings and the flags' for the rest."""
    prompt, own = split_prompt(text)
    if prompt.lower().endswith((".txt", ".toml", ".json")) and os.path.isfile(prompt):
        raise UserError(f"The prompt {prompt!r} is the name of a file. Give a file of prompts to --sample_prompts.")
    sample = Sample(
        prompt=prompt,
        negative_prompt=own.get("n", args.validation_negative_prompt),
        lora_scale=own.get("m", args.validation_lora_scale),
        sampler=args.validation_sampler,
        steps=own.get("s", args.validation_inference_steps),
        guidance_scale=own_guidance(own, args, family),
        height=own.get("h", args.validation_height or default_size[0]),
        width=own.get("w", args.validation_width or default_size[1]),
        seed=own.get("d"),
    )
    if args.full_finetune and sample.lora_scale != 1:
        raise UserError("--full_finetune has no LoRA to scale. Remove ' --m' and --validation_lora_scale.")
    return sample


def parse_edit(text: str, names: Sequence[str], args: Args, family: type[Family], view_class: type[View]) -> Sample:
    """As in the pipelines, the references are seen whole, and by default the sample has the first one's shape."""
    photos = measure([Photo(local_file(name, "--validation_image", args)) for name in names])
    family.check_references(photos)
    bucket = buckets_for(photos[0], make_buckets(args, family.multiple), args)[0]
    sample = parse_sample(text, args, family, size_of_that_area(photos[0].size, bucket))
    sizes = [size_of_that_area(photo.size, (sample.height, sample.width)) for photo in photos]
    views = [view_class(photo, size, 0, 0, False, is_whole=True) for photo, size in zip(photos, sizes, strict=True)]
    return replace(sample, references=tuple(views))


def parse_samples(texts: Sequence[str], args: Args, family: type[Family], view_class: type[View]) -> list[Sample]:
    """The samples of these prompts. One that names no pictures to edit is applied to each --validation_image."""
    samples = []
    for index, image in enumerate(args.validation_image or [None]):
        for text in texts:
            own = split_prompt(text)[1]["ci"]
            if not (own or image):
                samples.append(parse_sample(text, args, family, (args.resolution, args.resolution)))
            elif not (own and index):
                samples.append(parse_edit(text, own or [image], args, family, view_class))
    return samples


def fill_in_triggers(texts: Sequence[str], subjects: Sequence[Subject]) -> list[str]:
    """Each text, once for each subject that its [trigger] or [instance_prompt] may stand for."""
    filled = []
    for text in texts:
        own = [each.with_trigger(text).replace(WHOLE_PROMPT, each.prompt.rstrip(".。 ")) for each in subjects]
        filled += unique(own)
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
