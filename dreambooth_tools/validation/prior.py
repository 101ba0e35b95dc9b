"""Generating class images with the untouched base."""

import itertools
from pathlib import Path

import torch

from dreambooth_tools.basics.console import progress_bar
from dreambooth_tools.basics.definitions import Tensors
from dreambooth_tools.basics.files import atomic_write
from dreambooth_tools.basics.seeds import hash_of
from dreambooth_tools.data.class_images import class_image_settings
from dreambooth_tools.data.subjects import Subject
from dreambooth_tools.families.base import Family, Sample
from dreambooth_tools.options.parser import Parser
from dreambooth_tools.options.rules import NO_GENERATED_CLASS_IMAGES
from dreambooth_tools.options.types import AMOUNT, SAMPLING_STEPS
from dreambooth_tools.validation.generation import generate, save_png


def add_flags(parser: Parser) -> None:
    add = parser.section("Keeping the class", idle=NO_GENERATED_CLASS_IMAGES)
    add(
        "--class_inference_steps", SAMPLING_STEPS, None, "Steps for a class image. Default: 25, or a distilled base's."
    )
    add("--class_guidance_scale", AMOUNT, None, "Its guidance. Default: the pipeline's, or a distilled base's.")


def class_sample(prompt: str, family: Family) -> tuple[Sample, list[Tensors]]:
    """A class image's settings and encoded prompts. No validation flag bears on it, since it is training data."""
    args = family.args
    sample = Sample(
        prompt=prompt,
        negative_prompt="",
        lora_scale=0.0,
        sampler=family.defaults.get("validation_sampler", "model"),
        steps=args.class_inference_steps,
        guidance_scale=args.class_guidance_scale,
        height=args.resolution,
        width=args.resolution,
    )
    with torch.no_grad(), family.placement.using(family.encoder_names):
        return sample, [family.encode_prompt(prompt), family.encode_prompt("")]


def generate_class_images(classes: dict[Path, Subject], last_number: int, family: Family) -> None:
    """Each picture records the `last_number` that any process is to generate, for `first_free_number`."""
    args = family.args
    paths = [path for path in classes if not path.exists()]  # some do, after a try that ran out of memory
    for prompt, group in itertools.groupby(paths, lambda path: classes[path].prompt):
        sample, texts = class_sample(prompt, family)
        settings = class_image_settings(prompt, args) | {"last_number": last_number}
        seeds = {path: hash_of(args.seed, path.name) for path in group}
        with family.placement.using([family.denoiser_name]), progress_bar("Class images", seeds) as bar:
            images = generate(family, sample, texts, list(seeds.values()))
            for path, image in zip(bar, images, strict=True):
                with atomic_write(path) as temporary:
                    save_png(temporary, image, sample, seeds[path], **settings)
