"""Which family a base belongs to, and what that makes of the options. No weights are read."""

import re
from collections.abc import Collection, Sequence

import torch
from packaging.version import Version

from dreambooth_tools.basics.definitions import Args
from dreambooth_tools.basics.devices import best_precision
from dreambooth_tools.basics.errors import UserError
from dreambooth_tools.basics.notes import note, warn_of_no_effect
from dreambooth_tools.families.base import Family, check_channels
from dreambooth_tools.families.stable_diffusion import StableDiffusion, StableDiffusionXL
from dreambooth_tools.options.rules import has_pairs, is_single_file, training_resolutions
from dreambooth_tools.options.values import flags_of, with_values
from dreambooth_tools.sources.configs import component_config, pipeline_source, read_index
from dreambooth_tools.sources.weight_files import (
    DENOISER_PREFIX,
    SCALED_FP8,
    USE_UNQUANTIZED,
    has_component,
    inspect_single_file,
)

USUAL_STEPS = 25
SAMPLING_FLAGS = (
    "validation_inference_steps",
    "validation_guidance_scale",
    "class_inference_steps",
    "class_guidance_scale",
)
MISREAD_FILES = {  # a tensor's name that gives away a kind of file, and what to say of that
    SCALED_FP8: f"is scaled FP8 or the like. {USE_UNQUANTIZED}",
    r"\.(absmax|qweight)$|\.quant_state\.": f"is quantized already (NF4 or SVDQuant). {USE_UNQUANTIZED}",
    r"^edm_": "is an EDM model, which is not supported. Choose another base",
    r"^conditioner\.embedders\.0\.model\.": "is an SDXL refiner. Train on the SDXL base",
}
NO_BASES = {  # the same, for a file without a text encoder
    r"lora[._]|\.lokr_|\.hada_": "is a LoRA. Give it to --init_lora, and its base here",
    r"^(control_model|controlnet_|zero_convs)": "is a ControlNet. Give the base that it steers",
    r"^decoder\.(conv_in|conv1)\.": "is a VAE. Give it to --pretrained_vae_model_name_or_path",
}


def family_of_file(args: Args) -> type[Family] | None:
    """The family of a whole SD or SDXL model, or None for a denoiser that takes its other parts from elsewhere."""
    base = args.pretrained_model_name_or_path
    tensors = inspect_single_file(args).tensors
    is_whole = has_component(tensors, "text_encoder")
    refusals = MISREAD_FILES if is_whole else MISREAD_FILES | NO_BASES
    keys = [key for key in tensors if not key.startswith("text_encoders.")]
    for pattern, words in refusals.items():
        if any(re.search(pattern, key) for key in keys):
            raise UserError(f"{base} {words}.")
    first_layer = tensors.get(f"{DENOISER_PREFIX}input_blocks.0.0.weight")
    if first_layer is not None:
        check_channels(first_layer.shape[1], 4)
    if is_whole:
        return StableDiffusionXL if has_component(tensors, "text_encoder_2") else StableDiffusion
    if not args.single_file_config:
        remedy = "Give --single_file_config the folder or Hub id of its family, for the other parts."
        raise UserError(f"{base} is not a whole SD or SDXL model; it may be a transformer alone. {remedy}")
    return None


def find_family(args: Args, families: Sequence[type[Family]]) -> type[Family]:
    """The base's family, from its index or its tensor names. Of two for one pipeline, the later is taken."""
    by_pipeline = {family.pipeline: family for family in families}
    family = family_of_file(args) if is_single_file(args) else None
    if family:
        return by_pipeline.get(family.pipeline, family)
    source, _ = pipeline_source(args)
    index = read_index(args)
    if "EDM" in str(index.get("scheduler")):
        raise UserError(f"{source} is an EDM model, which is not supported. Choose another base.")
    name = str(index.get("_class_name"))
    if name not in by_pipeline:
        kind = f"an inpainting model ({name})" if re.search("Inpaint|Fill", name) else f"a {name}"
        raise UserError(f"{source} is {kind}, which is not supported. Choose a base among {', '.join(by_pipeline)}.")
    return by_pipeline[name]


def foreign_flags(family: type[Family], families: Sequence[type[Family]], args: Args) -> set[str]:
    """The flags that only other families read."""
    own = family.flags | ({"output_kohya_format"} if args.use_dora else set())
    return {flag for other in families for flag in other.flags} - own


def warn_of_foreign_flags(
    given: Collection[str], family: type[Family], families: Sequence[type[Family]], args: Args
) -> None:
    for name in sorted(foreign_flags(family, families, args).intersection(given)):
        warn_of_no_effect(f"--{name} has no effect on a {family.pipeline}")


def native_resolutions(args: Args, family: type[Family]) -> list[int]:
    """The sizes in pixels that a base was made for. A transformer's configs do not say, but its index may."""
    index = read_index(args)
    if family.flow_matching:
        return index.get("_resolutions", [512, 768, 1024])
    config = component_config(args, family.denoiser_name)
    side = config["sample_size"]
    if "vae" not in index:
        return [side]
    if Version(config.get("_diffusers_version", "1")) < Version("0.9"):  # misstated, as the pipeline knows too
        side = max(side, 64)
    halvings = len(component_config(args, "vae")["block_out_channels"]) - 1
    return [side * 2**halvings]


def usual_sampling(args: Args, family: type[Family]) -> tuple[int, float]:
    """The steps and the guidance that a base generates with."""
    distillation = family.distillation(args)
    if distillation:
        return distillation.steps, distillation.guidance
    return USUAL_STEPS, family.guidance


def in_working_precision(args: Args, family: type[Family], device: torch.device) -> Args:
    """The options with another precision in the place of fp16, for a family that overflows in that."""
    if family.works_in_fp16:
        return args
    for flag in ("mixed_precision", "prior_generation_precision"):
        if getattr(args, flag) == "fp16":
            precision = best_precision(device, works_in_fp16=False)
            note(f"changed: --{flag} {precision} for fp16, in which a {family.pipeline} overflows")
            args = with_values(args, {flag: precision})
    return args


def with_family_defaults(args: Args, family: type[Family], families: Sequence[type[Family]]) -> Args:
    """The options with the defaults filled in that depend on the family or on each other."""
    foreign = foreign_flags(family, families, args)
    args = with_values(args, {name: flag.default for name, flag in flags_of(args).items() if name in foreign})
    defaults = {
        "resolution": 512,
        "lora_alpha": args.rank,
        "weighting_scheme": "none",
        "precondition_outputs": False,
        "max_sequence_length": 512,
        "output_kohya_format": args.use_dora,  # ComfyUI finds no magnitudes in the main file
        "prepend_trigger": not has_pairs(args),
        "reuse_class_images": False,
        "validation_sampler": "model",
    }
    if any(getattr(args, name, None) is None for name in SAMPLING_FLAGS):  # or the base need not be looked at
        steps, guidance = usual_sampling(args, family)
        defaults |= dict(zip(SAMPLING_FLAGS, (steps, guidance, steps, guidance), strict=True))
    defaults |= family.defaults
    if args.resolutions:
        defaults["resolution"] = training_resolutions(args)[0]
    return with_values(args, {name: value for name, value in defaults.items() if getattr(args, name, None) is None})
