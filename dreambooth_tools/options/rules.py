"""Questions about the options that several modules ask, and the conditions that flags' rules are made of."""

import os
import re
from collections.abc import Callable
from pathlib import Path

import torch

from dreambooth_tools.basics.definitions import Args
from dreambooth_tools.basics.devices import has_gpu
from dreambooth_tools.basics.sequences import split_commas
from dreambooth_tools.options.parser import Conditions


def names_a_file(name: str) -> bool:
    """Whether a path or an address is that of one file of weights, and not of a pipeline."""
    return bool(re.search(r"(?i)\.(safetensors|sft|ckpt|pth?|bin|gguf)(\?.*)?$", name)) and not os.path.isdir(name)


def is_single_file(args: Args) -> bool:
    return names_a_file(args.pretrained_model_name_or_path)


def lists_subjects(args: Args) -> bool:
    """Whether the subjects bring their own prompts."""
    return bool(args.concepts_list or args.train_data_dir)


def has_pairs(args: Args) -> bool:
    """Whether each photo is the result of editing a reference."""
    return bool(args.reference_dir or args.cond_image_column or args.pair_endings or args.paired_concepts)


def needs_no_prompt(args: Args) -> bool:
    """Pairs have instructions of their own, and photos may turn out to be pairs once their files are looked at."""
    source = args.instance_data_dir or args.dataset_name
    if not source or args.trigger or has_pairs(args) or os.path.isfile(source):
        return True
    return any(any(Path(source).glob(pattern)) for pattern in ("*[-_]start.*", "*-condlabel.*", "metadata.*"))


def training_resolutions(args: Args) -> list[int]:
    """The sides that the run trains at, the largest first."""
    if not args.resolutions:
        return [args.resolution]
    sides = {int(side) for side in split_commas(args.resolutions)}
    return sorted(sides, reverse=True)


def uses_cuda_graphs(args: Args) -> bool:
    return args.compile_mode in ("reduce-overhead", "max-autotune")


def generates_class_images(args: Args) -> bool:
    """Whether the class images that are missing are generated."""
    return args.with_prior_preservation and args.generate_class_images and not args.reg_data_dir


def generates_samples(args: Args) -> bool:
    samples_at_the_end = args.final_validation_prompt and not args.skip_final_inference
    return bool(args.validation_prompt or samples_at_the_end)


def validates(args: Args) -> bool:
    """Whether anything is validated while the run goes on."""
    return bool(args.validation_prompt or args.validation_data_dir)


def choices_of(args: Args, flag: str) -> set[str]:
    """A flag's value, and the text encoder's where that has a flag of its own."""
    value = getattr(args, flag)
    for_text_encoder = getattr(args, f"text_encoder_{flag}", None)
    return {value, for_text_encoder or value}


def without(flag: str) -> Conditions:
    return {f"without --{flag}": lambda args: not getattr(args, flag)}


def together_with(flag: str) -> Conditions:
    return {f"with --{flag}": lambda args: getattr(args, flag)}


def unless(flag: str, value: str) -> Conditions:
    return {f"without --{flag} {value}": lambda args: value not in choices_of(args, flag)}


def required(flag: str, unless: Callable[[Args], bool] = lambda args: False) -> Conditions:
    def is_missing(args: Args) -> bool:
        return not (getattr(args, flag) or "").strip() and not unless(args)

    return {"is required. Give it on the command line or in --config": is_missing}


OTHER_PHOTO_SOURCES = ["dataset_name", "concepts_list", "train_data_dir"]
PHOTOS_ARE_MISSING: Conditions = {
    "is required, or else --dataset_name, --concepts_list or --train_data_dir. Give one": lambda args: (
        not (args.instance_data_dir or args.dataset_name or lists_subjects(args))
    )
}
PROMPT_IS_MISSING = required("instance_prompt", unless=needs_no_prompt)
NEEDS_CLASS_PROMPT = "class_prompt or concepts_list or reg_data_dir"
NEEDS_CLASS_FOLDER = "class_data_dir or concepts_list or reg_data_dir"

# The cases in which whole groups of flags have no effect.
LOCAL_MODEL: Conditions = {"on a local model": lambda args: Path(args.pretrained_model_name_or_path).exists()}
SINGLE_FILE: Conditions = {"on a .safetensors base": is_single_file}
SUBJECTS_ARE_LISTED = together_with("concepts_list") | together_with("train_data_dir")
NO_LORA = together_with("full_finetune")
NO_TEXT_ENCODER = without("train_text_encoder")
NO_GPU: Conditions = {"without a GPU": lambda args: not has_gpu()}
NO_NVIDIA_GPU: Conditions = {"without an NVIDIA GPU": lambda args: not torch.cuda.is_available()}
NO_SAMPLES: Conditions = {"without --validation_prompt": lambda args: not generates_samples(args)}
NO_VALIDATION: Conditions = {"with nothing to validate": lambda args: not validates(args)}
NO_GENERATED_CLASS_IMAGES = without("with_prior_preservation") | together_with("reg_data_dir")
NO_GENERATED_CLASS_IMAGES["with --no_generate_class_images"] = lambda args: not args.generate_class_images
NO_CLASS_IMAGES: Conditions = {
    "without --with_prior_preservation or --reg_data_dir": lambda args: (
        not (args.with_prior_preservation or args.reg_data_dir)
    )
}
NO_USE_FOR_CLASS: Conditions = {
    "without --with_prior_preservation, --output_preservation_weight or a score that reads it": lambda args: (
        not (
            generates_class_images(args)
            or args.output_preservation_weight
            or args.prompt_score_model
            or args.validate_class
        )
    )
}
NOTHING_GENERATED: Conditions = {
    "when nothing is sampled": lambda args: not (generates_samples(args) or generates_class_images(args))
}
NO_WARMUP: Conditions = {
    "on a constant or one_cycle schedule": lambda args: (
        args.lr_warmup_steps != 0
        and choices_of(args, "lr_scheduler") <= {"constant", "piecewise_constant", "one_cycle"}
    )
}
