"""--preset subject: the values that practitioners would give for a base."""

import math
import textwrap
from typing import Any

import torch
from packaging.version import Version
from torch import nn

from dreambooth_tools.basics.console import say
from dreambooth_tools.basics.definitions import Args
from dreambooth_tools.basics.devices import best_precision
from dreambooth_tools.basics.errors import UserError
from dreambooth_tools.basics.files import to_yaml
from dreambooth_tools.basics.notes import note
from dreambooth_tools.data.layouts import find_subjects
from dreambooth_tools.families.base import Family
from dreambooth_tools.loading.base_files import prefers_fp16_files
from dreambooth_tools.lora.layers import adaptable_layers, layers_ending_in
from dreambooth_tools.optimisation.arguments import parse_optimizer_args
from dreambooth_tools.options.hub import hub_options
from dreambooth_tools.options.parser import Parser
from dreambooth_tools.options.rules import has_pairs
from dreambooth_tools.options.values import changed_flags, check_args, flags_of, given_flags, with_given, with_values
from dreambooth_tools.run.checkpoints import Checkpoint
from dreambooth_tools.sources.configs import component_config, placeholder_model, read_index
from dreambooth_tools.speed.budget import can_limit_memory
from dreambooth_tools.validation.embedder import Embedder
from dreambooth_tools.validation.scores import DEFAULT_SUBJECT_MODEL

PRESET_STEPS = 2000
PRESET_RANK = 16
VALIDATIONS = 8
NEW_PLACES = ("in the snow", "on a city street at night", "in a library")


def add_flags(parser: Parser) -> None:
    add = parser.section("Model", resume="unrecorded")
    add(
        "--preset",
        ["subject"],
        None,
        "Set what you leave out as practitioners would for this base, and say what.",
        excludes=["full_finetune"],
    )


def native_resolution(args: Args, family: type[Family]) -> int:
    """The size in pixels that a UNet was made for."""
    config = component_config(args, family.denoiser_name)
    side = config["sample_size"]
    if "vae" not in read_index(args):
        return side
    if Version(config.get("_diffusers_version", "1")) < Version("0.9"):  # misstated, as the pipeline knows too
        side = max(side, 64)
    halvings = len(component_config(args, "vae")["block_out_channels"]) - 1
    return side * 2**halvings


def adapter_values(args: Args, family: type[Family], denoiser: nn.Module) -> dict[str, Any]:
    if args.init_lora:
        return {}
    rank = args.rank if "rank" in given_flags(args) else PRESET_RANK
    layers = adaptable_layers(denoiser)
    endings = [ending for ending in family.targets + family.preset_targets if layers_ending_in(layers, ending)]
    return {"rank": rank, "lora_alpha": float(rank), "lora_layers": [",".join(endings)]}


def training_values(args: Args, family: type[Family], denoiser: Any) -> dict[str, Any]:
    values: dict[str, Any] = {}
    if "adamw" in args.optimizer and "lr" not in parse_optimizer_args(args.optimizer_args, "--optimizer_args"):
        values["learning_rate"] = 1e-4
    values["max_train_steps"] = PRESET_STEPS
    values["train_batch_size"] = 1
    values["use_aspect_ratio_buckets"] = not args.aspect_ratio_buckets
    if family.flow_matching:
        values["resolutions"] = ["512,768,1024"]
        values["weighting_scheme"] = "logit_normal"
        values["timestep_shift"] = "auto"
    else:
        values["resolution"] = native_resolution(args, family)
    if denoiser.config.get("guidance_embeds"):
        values["guidance_scale"] = 1.0
    if all(subject.class_prompt and not subject.classes for subject in find_subjects(args)):
        values["output_preservation_weight"] = 1.0
    return values


def device_values(args: Args, family: type[Family], device: torch.device) -> dict[str, Any]:
    values: dict[str, Any] = {"mixed_precision": best_precision(device, family.works_in_fp16)}
    if args.variant is None and prefers_fp16_files(args, family, args.mixed_precision or values["mixed_precision"]):
        values["variant"] = "fp16"
    if can_limit_memory(device):
        values["gpu_memory_gb"] = "auto"
    elif device.type != "cpu":  # nothing tells how much it has
        values["gradient_checkpointing"] = True
        values["sample_batch_size"] = 1
    return values


def validation_values(args: Args, family: type[Family]) -> dict[str, Any]:
    """Samples of the subject in places that its photos are unlikely to show, each scored and kept."""
    values: dict[str, Any] = {}
    if has_pairs(args):  # then of the edit itself
        instructions = [subject.prompt for subject in find_subjects(args) if subject.prompt]
        if instructions:
            values["validation_prompt"] = instructions
    elif "validation_images" not in family.flags or args.validation_images:
        values["validation_prompt"] = [f"a photo of [trigger] {place}" for place in NEW_PLACES]
    values["num_validation_images"] = 2
    values["subject_score_model"] = DEFAULT_SUBJECT_MODEL
    if args.num_train_epochs and not args.max_train_steps:
        values["validation_epochs"] = math.ceil(args.num_train_epochs / VALIDATIONS)
    elif "validation_epochs" not in given_flags(args):
        values["validation_steps"] = math.ceil((args.max_train_steps or PRESET_STEPS) / VALIDATIONS)
    values["export_steps"] = args.validation_steps or values.get("validation_steps", "auto")
    return values


def subject_preset(args: Args, family: type[Family], device: torch.device) -> dict[str, Any]:
    """All its values. Some follow what the user has given."""
    denoiser = placeholder_model(args, family.denoiser_name)
    values = adapter_values(args, family, denoiser)
    values |= training_values(args, family, denoiser)
    values |= device_values(args, family, device)
    values |= family.preset
    values |= validation_values(args, family)
    return values


def conflicts_with_user_flags(name: str, after: Args, before: Args) -> bool:
    """Whether a flag that has just been set is refused, has no effect, or takes the effect from another."""
    try:
        check_args(after)
    except UserError:
        return True
    flags = flags_of(after)
    if flags[name].idle_cases(after):
        return True
    return any(
        flags[other].idle_cases(after) and not flags[other].idle_cases(before) for other in changed_flags(before)
    )


def can_load_scorer(name: str, args: Args) -> bool:
    try:
        Embedder(name, torch.device("cpu"), **hub_options(args))
    except Exception:  # the Hub's client and transformers have many kinds for it
        note(f"left out: the scores, since {name} cannot be fetched. --subject_score_model takes a folder too")
        return False
    return True


def with_preset(given: Args, family: type[Family], checkpoint: Checkpoint | None, device: torch.device) -> Args:
    """The options with the preset laid under them. A resumed run keeps the values that it began with."""
    stored = checkpoint.options.get("preset_values") if checkpoint else None
    args = given
    chosen = {}
    for name, value in (stored or subject_preset(given, family, device)).items():
        trial = with_given(args, {name: value})
        if name in given_flags(given) or conflicts_with_user_flags(name, trial, args):
            continue
        if name == "subject_score_model" and not can_load_scorer(value, args):
            continue
        args = trial
        chosen[name] = value
    say(f"--preset {given.preset} sets:\n{textwrap.indent(to_yaml(chosen), '  ').rstrip()}")
    return with_values(args, {"preset_values": stored or chosen})  # for the checkpoints
