"""The library's flags, the rules of the script's, and the opening of --help."""

import operator
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from dreambooth_tools.adapters.adapter import NO_RANK, AdapterOptions
from dreambooth_tools.cache.encoded import CacheOptions
from dreambooth_tools.cli.captioner import CaptionerOptions
from dreambooth_tools.cli.masker import MaskerOptions
from dreambooth_tools.cli.preset import PRESETS
from dreambooth_tools.data.options import NO_GENERATED_CLASS_IMAGES, DataOptions
from dreambooth_tools.memory.plan import MemoryOptions
from dreambooth_tools.models.families.common import FamilyOptions
from dreambooth_tools.models.options import LOCAL_MODEL, SINGLE_FILE, ModelOptions
from dreambooth_tools.sampling.samples import NO_SAMPLES, NO_VALIDATION, SamplingOptions
from dreambooth_tools.sampling.scores import ScoreOptions
from dreambooth_tools.training.folder import OutputOptions
from dreambooth_tools.training.losses import LossOptions
from dreambooth_tools.training.optimizers import NO_EPSILON, OTHER_OPTIMIZER, OptimizerOptions
from dreambooth_tools.training.run import LoopOptions
from dreambooth_tools.training.schedules import NO_WARMUP, SCHEDULES
from dreambooth_tools.utils.flags import (
    BATCH_SIZE,
    COUNT,
    IMAGE_SIDE,
    NEEDS_CLASS_PROMPT,
    NO_LORA,
    PROCESS_RANK,
    SEED,
    Conditions,
    Options,
    or_auto,
    section,
    together_with,
    unless,
    without,
)
from dreambooth_tools.utils.parser import Parser

USAGE = "accelerate launch train_dreambooth_lora.py [--config FILE] [flags]"
QUICK_START = """\
Teach a diffusion model a subject from a few photos, and save it as a LoRA. For example:

  accelerate launch train_dreambooth_lora.py --preset subject \\
    --pretrained_model_name_or_path stable-diffusion-v1-5/stable-diffusion-v1-5 \\
    --instance_data_dir photos --instance_prompt "a photo of sks dog" \\
    --class_prompt "a photo of dog" --output_dir dog

The flags that most people need:

  --preset subject                  Good settings for this base model and this GPU; or person, or style
  --pretrained_model_name_or_path   The base model: a Hub id, a folder or a .safetensors file
  --instance_data_dir               The folder or ZIP of photos
  --instance_prompt                 Names the subject with a rare trigger word, as in "a photo of sks dog"
  --class_prompt                    Names the subject's class, which is then kept as it was
  --output_dir                      Where the LoRA is written
  --max_train_steps                 How many steps to train for, in place of the preset's early stopping
  --learning_rate                   The size of each step; 1e-4 is usual
  --rank                            The size of the LoRA
  --validation_prompt               A prompt for samples during training
  --gpu_memory_gb                   How much VRAM to use, in GiB, or auto
  --config                          A file of flags, or the config of another trainer
  --resume_from_checkpoint latest   Go on after a stop

--help_all lists every flag. A switch --x is turned off by --no_x."""
UNSUPPORTED = {
    "do_edm_style_training": "EDM training",
    "enable_npu_flash_attention": "NPU attention",
    "fsdp_text_encoder": "FSDP",
}


@dataclass(frozen=True)
class LaunchOptions(Options):
    """The flags that act before any object of the run is built."""

    preset: str | None = section("Model", resume="unrecorded")(
        PRESETS,
        None,
        "Good settings for this base model and this GPU, wherever you give none. config.yaml records them.",
        excludes=["full_finetune"],
    )
    accept_differences: list[str] | None = section("Model", resume="unrecorded")(
        list,
        None,
        "Train another trainer's job although these of its keys would give other photos, text, layers or length.",
        metavar="KEY",
    )


# Within a section of --help_all, the flags follow this order.
LIBRARY_OPTIONS: tuple[type[Options], ...] = (
    LaunchOptions,
    ModelOptions,
    FamilyOptions,
    DataOptions,
    CaptionerOptions,
    AdapterOptions,
    LoopOptions,
    LossOptions,
    OptimizerOptions,
    SamplingOptions,
    ScoreOptions,
    MaskerOptions,
    OutputOptions,
    MemoryOptions,
    CacheOptions,
)

# ---- The rules of the script's flags


def needs_no_prompt(options: DataOptions) -> bool:
    """Pairs have instructions of their own, and photos may turn out to be pairs once their files are looked at."""
    source = options.instance_data_dir or options.dataset_name
    if not source or options.trigger or options.has_pairs or os.path.isfile(source):
        return True
    return any(any(Path(source).glob(pattern)) for pattern in ("*[-_]start.*", "*-condlabel.*", "metadata.*"))


IS_REQUIRED = "is required. Give it on the command line or in --config"
BASE_IS_MISSING: Conditions = {IS_REQUIRED: lambda args: not (args.pretrained_model_name_or_path or "").strip()}
PROMPT_IS_MISSING: Conditions = {
    IS_REQUIRED: lambda args: not ((args.instance_prompt or "").strip() or needs_no_prompt(DataOptions.of(args)))
}


OTHER_PHOTO_SOURCES = ["dataset_name", "concepts_list", "train_data_dir"]
PHOTOS_ARE_MISSING: Conditions = {
    "is required, or else --dataset_name, --concepts_list or --train_data_dir. Give one": lambda args: (
        not (args.instance_data_dir or args.dataset_name or DataOptions.of(args).lists_subjects)
    )
}
NEEDS_CLASS_FOLDER = "class_data_dir or concepts_list or reg_data_dir"
SUBJECTS_ARE_LISTED = together_with("concepts_list") | together_with("train_data_dir")
NO_NVIDIA_GPU: Conditions = {"without an NVIDIA GPU": lambda args: not torch.cuda.is_available()}
NO_CLASS_IMAGES: Conditions = {
    "without --with_prior_preservation or --reg_data_dir": lambda args: (
        not (args.with_prior_preservation or args.reg_data_dir)
    )
}
NO_PRESERVATION: Conditions = {
    "without --output_preservation_weight or --motion_preservation_weight": lambda args: (
        not LoopOptions.of(args).preserves
    )
}
NO_USE_FOR_CLASS: Conditions = {
    "without --with_prior_preservation, --output_preservation_weight or a score that reads it": lambda args: (
        not (
            DataOptions.of(args).generates_class_images
            or args.output_preservation_weight
            or args.prompt_score_model
            or args.validate_class
        )
    )
}
NOTHING_GENERATED: Conditions = {
    "when nothing is sampled": lambda args: (
        not (SamplingOptions.of(args).generates_samples or DataOptions.of(args).generates_class_images)
    )
}


def add_unsupported_flags(parser: Parser) -> None:
    """Flags of diffusers' scripts for other families, so that a pasted command gets an answer about each."""
    add = parser.section("Not supported")
    no_fp8: Conditions = {"here: the arithmetic stays in the run's precision. --quantize saves memory": lambda _: True}
    no_remote: Conditions = {
        "here: no prompt leaves the machine. --gpu_memory_gb auto fits the encoder": lambda _: True
    }
    add(
        "--do_fp8_training",
        bool,
        False,
        "FP8 training is not done. The flag lets diffusers' commands run.",
        idle=no_fp8,
    )
    add(
        "--remote_text_encoder",
        bool,
        False,
        "No prompt is sent away. The flag lets diffusers' commands run.",
        idle=no_remote,
    )

    def refuse(name: str, kind: Any, text: str, remedy: str) -> None:
        refused: Conditions = {f"is not supported. {remedy}": operator.attrgetter(name)}
        add(f"--{name}", kind, False if kind is bool else None, text, refused=refused)

    for name, feature in UNSUPPORTED.items():
        refuse(name, bool, f"{feature} is not supported.", "Remove it")
    compare = "dreambooth-compare OUTPUT_DIR --pretrained_model_name_or_path THAT_MODEL"
    refuse(
        "validation_model_path",
        str,
        "Not supported: a run samples on its own base model. dreambooth-compare takes another.",
        f"Remove it, add --export_steps auto, and afterwards run: {compare}",
    )


def add_library_flags(parser: Parser) -> None:
    for options in LIBRARY_OPTIONS:
        parser.add_options(options)
    add_unsupported_flags(parser)
