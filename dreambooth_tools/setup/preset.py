"""--preset: the values that practitioners would give for a base, and for a subject, a person or a style."""

import math
import textwrap
from typing import Any

import torch
from torch import nn

from dreambooth_tools.basics.console import say
from dreambooth_tools.basics.definitions import DTYPES, Args
from dreambooth_tools.basics.devices import best_precision
from dreambooth_tools.basics.errors import UserError
from dreambooth_tools.basics.files import to_yaml
from dreambooth_tools.basics.notes import note
from dreambooth_tools.data.layouts import find_subjects
from dreambooth_tools.data.subjects import words_of
from dreambooth_tools.families.base import Family
from dreambooth_tools.loading.base_files import prefers_fp16_files
from dreambooth_tools.loading.detection import native_resolutions, usual_sampling
from dreambooth_tools.loading.machine import loads_only_in_int8
from dreambooth_tools.loading.quantization import multiplies_in_int8, quantization_of
from dreambooth_tools.lora.layers import adaptable_layers, layers_ending_in
from dreambooth_tools.optimisation.arguments import parse_optimizer_args
from dreambooth_tools.optimisation.optimizers import ADAMW
from dreambooth_tools.options.hub import hub_options
from dreambooth_tools.options.parser import Parser
from dreambooth_tools.options.rules import has_pairs
from dreambooth_tools.options.values import (
    changed_flags,
    check_args,
    flags_of,
    given_flags,
    make_options,
    parser_of,
    with_given,
    with_values,
)
from dreambooth_tools.run.checkpoints import Checkpoint
from dreambooth_tools.sources.configs import placeholder_model
from dreambooth_tools.speed.budget import can_limit_memory
from dreambooth_tools.validation.embedder import Embedder
from dreambooth_tools.validation.samples import WHOLE_PROMPT
from dreambooth_tools.validation.scores import DEFAULT_SUBJECT_MODEL

PRESET_STEPS = 2000
PRESET_RANK = 16
EXPORTS = 8  # every second one is validated
PRESERVATION_INTERVAL = 4
DRAFT_STEPS = 15
PACE = ("export_steps", "validation_steps", "validation_epochs")
NEW_PLACES = ("in the snow", "on a city street at night", "in a library")
PRESETS: dict[str, dict[str, Any]] = {  # where each departs from the values of `subject_preset`
    "subject": {},
    "person": {
        "class_prompt": "a photo of a person",
        "random_flip": False,  # no face is symmetric
    },
    "style": {
        "class_prompt": "a picture",
        "bare_prompt_share": 0.0,  # under the trigger alone, it would learn what the pictures show
        "validation_prompt": ["[trigger], a lighthouse", "[trigger], a bicycle", "[trigger], a cat", "a lighthouse"],
        "validate_class": False,  # the last prompt does that
        "likeness": "style",
    },
}


def add_flags(parser: Parser) -> None:
    add = parser.section("Model", resume="unrecorded")
    add(
        "--preset",
        PRESETS,
        None,
        "Set what you leave out as practitioners would for this base, and say what.",
        excludes=["full_finetune"],
    )


def adapter_values(args: Args, family: type[Family], denoiser: nn.Module) -> dict[str, Any]:
    if args.init_lora:
        return {}
    rank = args.rank if "rank" in given_flags(args) else PRESET_RANK
    layers = adaptable_layers(denoiser)
    endings = [ending for ending in family.targets + family.preset_targets if layers_ending_in(layers, ending)]
    return {"rank": rank, "lora_alpha": float(rank), "lora_layers": [",".join(endings)]}


def expected_steps(args: Args) -> int | None:
    """The run's length, unless that is given in epochs."""
    return args.max_train_steps or (None if args.num_train_epochs else PRESET_STEPS)


def values_of_length(args: Args) -> dict[str, Any]:
    """All that follows from the run's length, and so changes when the run is made longer."""
    steps = expected_steps(args)
    values: dict[str, Any] = {"export_steps": args.validation_steps or "auto"}
    values["output_preservation_interval"] = min(PRESERVATION_INTERVAL, steps or PRESET_STEPS)
    if not steps:
        return values | {"ema_decay": 0.99, "validation_epochs": math.ceil(2 * args.num_train_epochs / EXPORTS)}
    # At batch 1, any one step is a lottery. The average spans the steps from one export to the next.
    values["ema_decay"] = round(min(max(0.0, 1 - EXPORTS / steps), 0.999), 4)
    values["final_resolution_steps"] = math.ceil(steps / 10)
    if given_flags(args).isdisjoint(["validation_steps", "validation_epochs"]):
        values["export_steps"] = math.ceil(steps / EXPORTS)
        values["validation_steps"] = 2 * values["export_steps"]
    return values


def training_values(args: Args, family: type[Family], denoiser: Any) -> dict[str, Any]:
    values: dict[str, Any] = {}
    if args.optimizer in ADAMW and "lr" not in parse_optimizer_args(args.optimizer_args, "--optimizer_args"):
        values["learning_rate"] = 1e-4
    values["max_train_steps"] = PRESET_STEPS
    values["train_batch_size"] = 1
    values["use_aspect_ratio_buckets"] = not args.aspect_ratio_buckets
    by_length = values_of_length(args)
    values["ema_decay"] = by_length["ema_decay"]
    if not has_pairs(args):
        values["bare_prompt_share"] = 0.5
    if family.flow_matching:
        values["resolutions"] = [",".join(str(side) for side in native_resolutions(args, family))]
        if expected_steps(args):  # or it is not known when to go over to the largest
            values["lower_resolution_repeats"] = 2
            values["final_resolution_steps"] = by_length["final_resolution_steps"]
        values["weighting_scheme"] = "logit_normal"
        values["timestep_shift"] = "auto"
    else:
        values["resolution"] = max(native_resolutions(args, family))
    if family.clip_names and not family.flow_matching and not args.init_lora:
        values["train_text_encoder"] = True
        if not (args.text_encoder_optimizer or args.text_encoder_optimizer_args):  # those have rates of their own
            values["text_encoder_lr_scale"] = 0.25
    if denoiser.config.get("guidance_embeds"):
        values["guidance_scale"] = 1.0
    if all(subject.class_prompt and not subject.classes for subject in find_subjects(args)):
        values["output_preservation_weight"] = 1.0
        values["output_preservation_interval"] = by_length["output_preservation_interval"]
    return values


def device_values(args: Args, family: type[Family], device: torch.device) -> dict[str, Any]:
    values: dict[str, Any] = {"mixed_precision": best_precision(device, family.works_in_fp16)}
    if args.variant is None and prefers_fp16_files(args, family, args.mixed_precision or values["mixed_precision"]):
        values["variant"] = "fp16"
    dtype = DTYPES.get(args.mixed_precision or values["mixed_precision"], torch.float32)
    as_loaded = with_values(args, {"variant": values.get("variant", args.variant)})
    may_quantize = device.type != "cpu" and not (args.use_dora or quantization_of(args))
    if may_quantize and loads_only_in_int8(as_loaded, family, dtype) and multiplies_in_int8(device):
        values["quantize"] = "int8"
    if can_limit_memory(device):
        values["gpu_memory_gb"] = "auto"
    elif device.type != "cpu":  # nothing tells how much it has
        values["gradient_checkpointing"] = True
        values["sample_batch_size"] = 1
    return values


def sample_template(args: Args) -> str:
    """Only a short name reads well after "a photo of". Any other prompt has an opening of its own, and keeps it."""
    subjects = find_subjects(args)
    are_names = all(len(words_of(subject.trigger)) <= 2 for subject in subjects)
    if args.preset == "person":  # the face should decide the score
        return "a close-up portrait photo of [trigger] {place}" if are_names else WHOLE_PROMPT + " {place}, close-up"
    are_plain = all(subject.prompt in (subject.trigger, f"a photo of {subject.trigger}") for subject in subjects)
    return "a photo of [trigger] {place}" if are_names and are_plain else WHOLE_PROMPT + " {place}"


def validation_values(args: Args, family: type[Family]) -> dict[str, Any]:
    """Samples of the subject in places that its photos are unlikely to show, each scored and kept."""
    values: dict[str, Any] = {}
    if has_pairs(args):  # then of the edit itself
        instructions = [subject.prompt for subject in find_subjects(args) if subject.prompt]
        if instructions:
            values["validation_prompt"] = instructions
    elif "validation_images" not in family.flags or args.validation_images:
        values["validation_prompt"] = [sample_template(args).format(place=place) for place in NEW_PLACES]
    values["num_validation_images"] = 2
    values["subject_score_model"] = DEFAULT_SUBJECT_MODEL
    values["validate_class"] = not has_pairs(args)
    sides = native_resolutions(args, family)
    if len(sides) > 1 and not (args.resolution or args.resolutions or args.aspect_ratio_buckets):
        values["draft_resolution"] = min(sides)
    if usual_sampling(args, family)[0] > DRAFT_STEPS:
        values["draft_inference_steps"] = DRAFT_STEPS

    by_length = values_of_length(args)
    return values | {name: by_length[name] for name in PACE if name in by_length}


def subject_preset(args: Args, family: type[Family], device: torch.device) -> dict[str, Any]:
    """All its values. Some follow what the user has given."""
    own = dict(PRESETS[args.preset])
    values = {}
    class_prompt = own.pop("class_prompt", None)
    has_chosen = args.class_prompt or "output_preservation_weight" in given_flags(args)
    if class_prompt and not has_chosen and not has_pairs(args):
        values["class_prompt"] = class_prompt
        args = with_values(args, values)
    denoiser = placeholder_model(args, family.denoiser_name)
    values |= adapter_values(args, family, denoiser)
    values |= training_values(args, family, denoiser)
    values |= device_values(args, family, device)
    values |= family.preset
    if isinstance(values.get("timestep_shift"), float):  # a small picture drowns in less noise (Esser et al. 2024)
        share = max(native_resolutions(args, family)) / 1024
        values["timestep_shift"] = max(1.0, values["timestep_shift"] * share)
    values |= validation_values(args, family)
    if args.output_name == flags_of(args)["output_name"].default:
        values["output_named_copy"] = True
    if "validation_prompt" not in values or has_pairs(args):
        own.pop("validation_prompt", None)
    return values | own


def conflicts_with_user_flags(name: str, after: Args, before: Args) -> bool:
    """Whether a flag that has just been set is refused, has no effect, or takes the effect from another."""
    try:
        check_args(after)
    except UserError:
        return True
    flags = flags_of(after)
    if flags[name].idle_cases(after) and name != "class_prompt":  # what reads that is set after it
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


def at_new_length(stored: dict[str, Any], given: Args, checkpoint: Checkpoint) -> dict[str, Any]:
    """Those of a stored run's values that follow from its length, if it is given another."""
    lengths = {name: getattr(given, name) for name in ("max_train_steps", "num_train_epochs")}
    if not any(lengths.values()) or all(checkpoint.options[name] == value for name, value in lengths.items()):
        return {}
    own = {name: getattr(given, name) for name in PACE if name not in stored}
    values = values_of_length(make_options(parser_of(given).defaults | lengths | own, parser_of(given)))
    return {name: value for name, value in values.items() if name in stored}


def with_preset(given: Args, family: type[Family], checkpoint: Checkpoint | None, device: torch.device) -> Args:
    """The options with any preset laid under them. A resumed run keeps its values, but for those of its length."""
    stored = checkpoint.options.get("preset_values", {}) if checkpoint else {}
    if checkpoint and given.preset and checkpoint.identity.get("preset") not in (None, given.preset):
        stored = {}
    renewed = at_new_length(stored, given, checkpoint) if checkpoint else {}
    if given.config:  # a run's own config holds the preset's values as if they were the user's
        given = with_values(
            given, {name: value for name, value in renewed.items() if getattr(given, name) == stored[name]}
        )
    stored = stored | renewed
    if not given.preset:
        return with_values(given, {"preset_values": stored}) if stored else given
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
    if "quantize" in chosen:
        note("changed: to --quantize int8, without which main memory cannot hold this base. That adds some rounding")
    say(f"--preset {given.preset} sets:\n{textwrap.indent(to_yaml(chosen), '  ').rstrip()}")
    return with_values(args, {"preset_values": stored or chosen})  # for the checkpoints
