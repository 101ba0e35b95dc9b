"""A finished run's options, for sampling alone."""

import os
from pathlib import Path
from typing import Any

from dreambooth_tools.basics.console import say
from dreambooth_tools.basics.definitions import Args
from dreambooth_tools.basics.earlier_releases import CONFIG_NAMES, read_run_config
from dreambooth_tools.basics.errors import UserError, require
from dreambooth_tools.families.base import Family
from dreambooth_tools.families.catalog import BUILT_IN_FAMILIES
from dreambooth_tools.loading.detection import find_family, usual_sampling, warn_of_foreign_flags, with_family_defaults
from dreambooth_tools.options.config import parse_pairs, read_config
from dreambooth_tools.options.parser import Parser
from dreambooth_tools.options.rules import has_pairs
from dreambooth_tools.options.types import BATCH_SIZE, path_text, up_to
from dreambooth_tools.options.values import make_options, with_values
from dreambooth_tools.setup.flags import add_library_flags
from dreambooth_tools.validation.scores import DEFAULT_SUBJECT_MODEL

# The trainer's flags that may be given anew.
OVERRIDABLE_FLAGS = (
    "pretrained_model_name_or_path",
    "revision",
    "variant",
    "single_file_config",
    "pretrained_vae_model_name_or_path",
    "cache_dir",
    "instance_data_dir",
    "subject_score_model",
    "prompt_score_model",
    "class_prompt",
    "num_validation_images",
    "sample_batch_size",
    "validation_negative_prompt",
    "validation_sampler",
    "validation_inference_steps",
    "validation_guidance_scale",
    "validation_height",
    "validation_width",
    "validation_seed",
    "validation_image",
    "validation_images",
    "mixed_precision",
    "gpu_memory_gb",
    "quantize",
    "prediction_type",
    "allow_partial_lora",
)
FOR_SAMPLING = {
    "hub_token": None,
    "report_to": "none",
    "disk_cache_dir": None,
    "cache_latents": True,
    "validation_lora_scale": 1.0,
    "prior_generation_precision": None,
}


def sampling_parser() -> Parser:
    """The library's flags, and those of the script's that may be given anew."""
    parser = Parser()
    add = parser.section("The script's")
    add("--pretrained_model_name_or_path", path_text, None, "")
    add("--revision", str, None, "")
    add("--variant", str, None, "")
    add("--instance_data_dir", path_text, None, "")
    add("--class_prompt", str, None, "")
    add("--num_validation_images", up_to(1000), 4, "")
    add("--sample_batch_size", BATCH_SIZE, 4, "")
    add("--validation_images", list, None, "", type=path_text)
    add("--mixed_precision", ["no", "fp16", "bf16"], None, "")
    add_library_flags(parser)
    return parser


def read_run_options(run: Path) -> Args:
    """The options in a run's newest config."""
    configs = [run / name for name in CONFIG_NAMES if read_run_config(run / name)]
    if not configs:
        raise UserError(f"{run} holds no config.yaml of a run. Give the run's --output_dir.")
    config = max(configs, key=os.path.getmtime)
    parser = sampling_parser()
    of_the_script = {name: value for name, value in read_run_config(config).items() if name not in parser.flags}
    pairs = [(name, value) for name, value in read_config(config) if name in parser.flags]
    args = make_options(of_the_script | parser.defaults | parse_pairs(parser, pairs, str(config)), parser)
    if args.full_finetune:
        raise UserError(f"{run} is a --full_finetune, and has no LoRA. Its samples are in progress.png.")
    return with_values(args, FOR_SAMPLING | {"gpu_memory_gb": args.gpu_memory_gb or "auto", "output_dir": str(run)})


def was_distilled(family: type[Family], of_the_run: Args) -> bool:
    try:
        return bool(family.distillation(of_the_run))
    except UserError:  # the run's base is gone, which is one reason to name another
        return False


def on_another_base(of_the_run: Args, overrides: dict[str, Any]) -> Args:
    """Leave behind what belongs to the run's base. A distilled one, such as Krea 2 Turbo, samples in its own way."""
    args = with_values(of_the_run, {"revision": None, "variant": None, "prediction_type": None} | overrides)
    family = find_family(args, BUILT_IN_FAMILIES)
    distillation = family.distillation(args)
    if not (distillation or was_distilled(family, of_the_run)):
        return args
    steps, guidance = usual_sampling(args, family)
    args = with_values(args, {"validation_inference_steps": steps, "validation_guidance_scale": guidance} | overrides)
    way = f"in {args.validation_inference_steps} steps at guidance {args.validation_guidance_scale:g}"
    say(f"This base is {'distilled' if distillation else 'not distilled'}, and is sampled {way}.")
    return args


def check_editing(args: Args, family: type[Family]) -> None:
    if args.validation_image and family.references == "none":
        raise UserError(f"A {family.pipeline} cannot edit a --validation_image. Choose another base.")
    if (has_pairs(args) or family.references == "required") and not args.validation_image:
        raise UserError("An edit is sampled on a picture. Give one with --validation_image.")
    if has_pairs(args) and (args.subject_score_model or args.prompt_score_model):
        raise UserError("The scores mean nothing for an edit. Remove the flag that names their model.")
    if family.has_processor:
        require("torchvision", "torchvision", f"A {family.pipeline}")


def sampling_options(run: Path, overrides: dict[str, Any]) -> tuple[Args, type[Family]]:
    """The run's options with the user's changes, and the family of the base."""
    args = read_run_options(run)
    if "pretrained_model_name_or_path" in overrides:
        args = on_another_base(args, overrides)
    else:
        args = with_values(args, overrides)
    if not has_pairs(args):
        args.subject_score_model = args.subject_score_model or DEFAULT_SUBJECT_MODEL
    family = find_family(args, BUILT_IN_FAMILIES)
    check_editing(args, family)
    warn_of_foreign_flags(overrides, family, BUILT_IN_FAMILIES, args)
    return with_family_defaults(args, family, BUILT_IN_FAMILIES), family
