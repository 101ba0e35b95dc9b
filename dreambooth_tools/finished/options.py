"""A finished run's options, for sampling alone."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from dreambooth_tools.basics.console import say
from dreambooth_tools.basics.definitions import Args
from dreambooth_tools.basics.devices import best_precision
from dreambooth_tools.basics.earlier_releases import CONFIG_NAMES, read_run_config
from dreambooth_tools.basics.errors import UserError, require
from dreambooth_tools.families.base import Family
from dreambooth_tools.families.catalog import BUILT_IN_FAMILIES
from dreambooth_tools.loading.base_files import prefers_fp16_files
from dreambooth_tools.loading.detection import (
    find_family,
    native_resolutions,
    usual_sampling,
    warn_of_foreign_flags,
    with_family_defaults,
)
from dreambooth_tools.options.config import parse_pairs, read_config
from dreambooth_tools.options.parser import Parser
from dreambooth_tools.options.rules import has_pairs
from dreambooth_tools.options.types import BATCH_SIZE, path_text, up_to
from dreambooth_tools.options.values import flags_of, make_options, with_values
from dreambooth_tools.run.checkpoints import read_state
from dreambooth_tools.run.paths import states_in
from dreambooth_tools.setup.flags import add_library_flags
from dreambooth_tools.validation.samples import has_pictures_to_edit
from dreambooth_tools.validation.scores import DEFAULT_SUBJECT_MODEL, subject_model

# The trainer's flags that may be given anew.
LOADING_FLAGS = (
    "pretrained_model_name_or_path",
    "revision",
    "variant",
    "single_file_config",
    "pretrained_vae_model_name_or_path",
    "clip_l",
    "clip_g",
    "t5xxl",
    "prediction_type",
    "zero_terminal_snr",
    "clip_skip",
    "distilled",
    "cache_dir",
    "mixed_precision",
    "gpu_memory_gb",
    "quantize",
    "sample_batch_size",
    "allow_partial_lora",
)
OVERRIDABLE_FLAGS = (
    *LOADING_FLAGS,
    "instance_data_dir",
    "subject_score_model",
    "prompt_score_model",
    "class_prompt",
    "num_validation_images",
    "validation_negative_prompt",
    "validation_sampler",
    "validation_inference_steps",
    "validation_guidance_scale",
    "validation_height",
    "validation_width",
    "validation_seed",
    "validation_image",
    "validation_images",
)
FOR_SAMPLING = {
    "hub_token": None,
    "report_to": "none",
    "disk_cache_dir": None,
    "cache_latents": True,
    "validation_lora_scale": 1.0,
    "prior_generation_precision": None,
}
# For a LoRA without its run: the script's flags that the library reads while it generates.
WITHOUT_A_RUN = {
    "tokenizer_name": None,
    "tokenizer_max_length": None,
    "text_encoder_use_attention_mask": False,
    "instance_prompt": None,
    "resolution": None,
    "rank": 1,
    "train_text_encoder": False,
    "with_prior_preservation": False,
    "class_data_dir": None,
    "validation_prompt": None,
    "image_interpolation_mode": "lanczos",
    "pre_compute_text_embeddings": False,
    "gradient_checkpointing": False,
    "gradient_accumulation_steps": 1,
    "dataloader_num_workers": 0,
    "enable_xformers_memory_efficient_attention": False,
    "allow_tf32": False,
    "local_rank": -1,
    "output_dir": ".",
    "logging_dir": "logs",
    "gpu_memory_gb": "auto",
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


def parse_with_overrides(parser: Parser, argv: Sequence[str] | None, allowed: Sequence[str], purpose: str) -> Args:
    """A command's own options, with those of the trainer's that were given in `overrides`."""
    args, rest = parser.parse_known_args(argv)
    for word in rest:
        name = word.partition("=")[0]
        if name.startswith("--") and name.removeprefix("--") not in allowed:
            raise UserError(f"{name} has no part in {purpose}. Remove it, or see --help.")
    args.overrides = sampling_parser().parse_given(rest)
    return args


def configs_in(folder: Path) -> list[Path]:
    return [folder / name for name in CONFIG_NAMES if read_run_config(folder / name)]


def folder_of_run(folder: Path) -> Path:
    """The output folder, given that itself or a folder in it, such as best."""
    return folder.resolve().parent if not configs_in(folder) and configs_in(folder.resolve().parent) else folder


def working_folder(run: Path, output_dir: str) -> Path | None:
    """Where the run was started: as far above it as its own relative name says, or else as its state records."""
    parts = Path(output_dir).parts
    here = run.resolve()
    if not Path(output_dir).is_absolute() and here.parts[len(here.parts) - len(parts) :] == parts:
        return Path(*here.parts[: len(here.parts) - len(parts)])
    for state in [run, *(folder for _, folder in reversed(states_in(run)))]:
        with suppress(OSError, ValueError, KeyError):
            return Path(read_state(state)["working_folder"])
    return None


def with_paths_of_the_run(args: Args, run: Path) -> Args:
    """Relative paths in a config mean what they meant in the folder that the run was started in."""
    start = working_folder(run, args.output_dir)
    if not start or start == Path.cwd():
        return args

    def found(name: str) -> str:
        return str(start / name) if os.path.exists(start / name) else name

    names = [name for name, flag in flags_of(args).items() if flag.is_path] + ["tokenizer_name", "class_data_dir"]
    values = {name: getattr(args, name) for name in names if getattr(args, name)}
    paths = {name: list(map(found, own)) if isinstance(own, list) else found(own) for name, own in values.items()}
    return with_values(args, paths)


def read_run_options(folder: Path) -> Args:
    """The options in a run's newest config."""
    run = folder_of_run(folder)
    configs = configs_in(run)
    if not configs:
        raise UserError(f"{run} holds no config.yaml of a run. Give the run's --output_dir.")
    config = max(configs, key=os.path.getmtime)
    parser = sampling_parser()
    of_the_script = {name: value for name, value in read_run_config(config).items() if name not in parser.flags}
    pairs = [(name, value) for name, value in read_config(config) if name in parser.flags]
    args = make_options(of_the_script | parser.defaults | parse_pairs(parser, pairs, str(config)), parser)
    if args.full_finetune:
        raise UserError(f"{run} is a --full_finetune, and has no LoRA. Its samples are in progress.png.")
    args = with_paths_of_the_run(args, run)
    return with_values(args, FOR_SAMPLING | {"gpu_memory_gb": args.gpu_memory_gb or "auto", "output_dir": str(run)})


def was_distilled(family: type[Family], of_the_run: Args) -> bool:
    try:
        return bool(family.distillation(of_the_run))
    except UserError:  # the run's base is gone, which is one reason to name another
        return False


def on_another_base(of_the_run: Args, overrides: dict[str, Any]) -> Args:
    """Leave behind what belongs to the run's base. A distilled one, such as Krea 2 Turbo, samples in its own way."""
    args = with_values(
        of_the_run, {"revision": None, "variant": None, "prediction_type": None, "distilled": None} | overrides
    )
    family = find_family(args, BUILT_IN_FAMILIES)
    distillation = family.distillation(args)
    if not (distillation or was_distilled(family, of_the_run)):
        return args
    steps, guidance = usual_sampling(args, family)
    args = with_values(args, {"validation_inference_steps": steps, "validation_guidance_scale": guidance} | overrides)
    way = f"in {args.validation_inference_steps} steps at guidance {args.validation_guidance_scale:g}"
    say(f"This base is {'distilled' if distillation else 'not distilled'}, and is sampled {way}.")
    return args


def with_picture_checked(args: Args, family: type[Family]) -> Args:
    """The options, if the base gets the picture that it needs and no other."""
    flags = "--validation_image (--reference, for dreambooth-generate)"
    if "validation_images" in family.flags:  # it enlarges the picture
        args = with_values(args, {"validation_images": args.validation_image or args.validation_images})
        args.validation_image = None
        if not args.validation_images:
            raise UserError(f"A {family.pipeline} enlarges a picture. Give one with {flags}.")
    if args.validation_image and family.references == "none":
        raise UserError(f"A {family.pipeline} cannot edit a picture. Remove {flags}, or choose another base.")
    if (has_pairs(args) or family.references == "required") and not has_pictures_to_edit(args):
        raise UserError(f"An edit is sampled on a picture. Give one with {flags}.")
    if has_pairs(args) and (subject_model(args) or args.prompt_score_model):
        raise UserError("The scores mean nothing for an edit. Remove the flag that names their model.")
    if family.has_processor:
        require("torchvision", "torchvision", f"A {family.pipeline}")
    return args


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
    args = with_picture_checked(args, family)
    warn_of_foreign_flags(overrides, family, BUILT_IN_FAMILIES, args)
    return with_family_defaults(args, family, BUILT_IN_FAMILIES), family


def options_without_a_run(overrides: dict[str, Any]) -> tuple[Args, type[Family]]:
    """The options for a base alone: its own size, and the precision and files that the preset would take."""
    parser = sampling_parser()
    args = make_options(parser.defaults | WITHOUT_A_RUN | FOR_SAMPLING | overrides, parser)
    family = find_family(args, BUILT_IN_FAMILIES)
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    args.mixed_precision = args.mixed_precision or best_precision(device, family.works_in_fp16)
    if args.variant is None and prefers_fp16_files(args, family, args.mixed_precision):
        args.variant = "fp16"
    sides = (args.validation_width, args.validation_height)
    args.resolution = max(sides if all(sides) else native_resolutions(args, family))
    args.use_aspect_ratio_buckets = True  # so that an edit keeps the shape of its reference
    args = with_picture_checked(args, family)
    warn_of_foreign_flags(overrides, family, BUILT_IN_FAMILIES, args)
    return with_family_defaults(args, family, BUILT_IN_FAMILIES), family
