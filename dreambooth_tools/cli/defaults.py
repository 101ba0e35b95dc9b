"""The defaults that depend on the base, for the flags that the user and the preset have left open."""

from collections.abc import Collection
from typing import Any

import torch

from dreambooth_tools.data.options import DataOptions
from dreambooth_tools.models.families.base import Family
from dreambooth_tools.models.source import ModelSource
from dreambooth_tools.utils.console import note, warn_of_no_effect
from dreambooth_tools.utils.devices import best_precision
from dreambooth_tools.utils.parser import Args

USUAL_SEQUENCE_LENGTH = 512
SAMPLING_FLAGS = (
    "validation_inference_steps",
    "validation_guidance_scale",
    "class_inference_steps",
    "class_guidance_scale",
)


def warn_of_foreign_flags(given: Collection[str], source: ModelSource) -> None:
    for name in sorted(source.foreign_flags.intersection(given)):
        warn_of_no_effect(f"--{name} has no effect on a {source.family.pipeline}")


def in_working_precision(args: Args, family: type[Family], device: torch.device) -> Args:
    """The options with another precision in the place of fp16, for a family that overflows in that."""
    if family.works_in_fp16:
        return args
    for flag in ("mixed_precision", "prior_generation_precision"):
        if getattr(args, flag) == "fp16":
            precision = best_precision(device, works_in_fp16=False)
            note(f"changed: --{flag} {precision} for fp16, in which a {family.pipeline} overflows")
            args = args.with_values({flag: precision})
    return args


def with_family_defaults(args: Args, source: ModelSource) -> Args:
    """The options with the defaults filled in that depend on the family or on each other."""
    foreign = source.foreign_flags
    args = args.with_values({name: flag.default for name, flag in args.declared_flags.items() if name in foreign})
    defaults: dict[str, Any] = {
        "resolution": 512,
        "lora_alpha": args.rank,
        "weighting_scheme": "none",
        "precondition_outputs": False,
        "max_sequence_length": USUAL_SEQUENCE_LENGTH,
        "output_kohya_format": args.use_dora,  # ComfyUI finds no magnitudes in the main file
        "prepend_trigger": not DataOptions.of(args).has_pairs,
        "reuse_class_images": False,
        "validation_sampler": "model",
    }
    if any(getattr(args, name, None) is None for name in SAMPLING_FLAGS):  # or the base need not be looked at
        steps, guidance = source.usual_sampling
        defaults |= dict(zip(SAMPLING_FLAGS, (steps, guidance, steps, guidance), strict=True))
    defaults |= source.family.defaults
    if getattr(args, "validation_num_inference_steps", None):
        defaults["validation_inference_steps"] = args.validation_num_inference_steps
    if args.resolutions:
        defaults["resolution"] = DataOptions.of(args).training_resolutions[0]
    return args.with_values({name: value for name, value in defaults.items() if getattr(args, name, None) is None})
