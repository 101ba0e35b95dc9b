"""What the user has left open: the values of --preset, and the defaults that depend on the base."""

import math
import textwrap
from collections.abc import Collection
from typing import Any

import torch

from dreambooth_tools.adapters.adapter import adaptable_layers, layers_ending_in
from dreambooth_tools.adapters.export import DEFAULT_NAME
from dreambooth_tools.data.listing import find_subjects
from dreambooth_tools.data.options import DataOptions
from dreambooth_tools.data.subjects import words_of
from dreambooth_tools.memory.int8 import multiplies_in_int8
from dreambooth_tools.memory.plan import can_limit_memory
from dreambooth_tools.models.families.base import Family
from dreambooth_tools.models.machine import loads_only_in_int8, prefers_fp16_files
from dreambooth_tools.models.quantization import quantization_of
from dreambooth_tools.models.source import ModelSource
from dreambooth_tools.sampling.samples import WHOLE_PROMPT
from dreambooth_tools.sampling.scores import DEFAULT_SUBJECT_MODEL, Embedder
from dreambooth_tools.training.optimizers import ADAMW, parse_optimizer_args
from dreambooth_tools.training.state import Checkpoint
from dreambooth_tools.utils.basics import DTYPES
from dreambooth_tools.utils.console import note, say, warn_of_no_effect
from dreambooth_tools.utils.devices import best_precision
from dreambooth_tools.utils.errors import UserError
from dreambooth_tools.utils.files import to_yaml
from dreambooth_tools.utils.hub import HubOptions
from dreambooth_tools.utils.parser import Args, make_options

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
        "max_sequence_length": 512,
        "output_kohya_format": args.use_dora,  # ComfyUI finds no magnitudes in the main file
        "prepend_trigger": not DataOptions.of(args).has_pairs,
        "reuse_class_images": False,
        "validation_sampler": "model",
    }
    if any(getattr(args, name, None) is None for name in SAMPLING_FLAGS):  # or the base need not be looked at
        steps, guidance = source.usual_sampling
        defaults |= dict(zip(SAMPLING_FLAGS, (steps, guidance, steps, guidance), strict=True))
    defaults |= source.family.defaults
    if args.resolutions:
        defaults["resolution"] = DataOptions.of(args).training_resolutions[0]
    return args.with_values({name: value for name, value in defaults.items() if getattr(args, name, None) is None})


# ---- --preset: the values that practitioners would give for a base, and for a subject, a person or a style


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
    if args.given_flags().isdisjoint(["validation_steps", "validation_epochs"]):
        values["export_steps"] = math.ceil(steps / EXPORTS)
        values["validation_steps"] = 2 * values["export_steps"]
    return values


class Preset:
    """The values for one base and device. Some follow what the user has given."""

    def __init__(self, given: Args, source: ModelSource, device: torch.device) -> None:
        self.source = source
        self.family = source.family
        self.device = device
        self.own = dict(PRESETS[given.preset])
        self.has_pairs = DataOptions.of(given).has_pairs

        class_prompt = self.own.pop("class_prompt", None)
        has_chosen = given.class_prompt or "output_preservation_weight" in given.given_flags()
        self.class_values = (
            {"class_prompt": class_prompt} if class_prompt and not (has_chosen or self.has_pairs) else {}
        )
        self.args = given.with_values(self.class_values)
        self.subjects = find_subjects(DataOptions.of(self.args))
        self.by_length = values_of_length(self.args)

    def adapter_values(self) -> dict[str, Any]:
        if self.args.init_lora:
            return {}
        rank = self.args.rank if "rank" in self.args.given_flags() else PRESET_RANK
        layers = adaptable_layers(self.source.blank_denoiser)
        endings = [each for each in self.family.targets + self.family.preset_targets if layers_ending_in(layers, each)]
        return {"rank": rank, "lora_alpha": float(rank), "lora_layers": [",".join(endings)]}

    def training_values(self) -> dict[str, Any]:
        args = self.args
        values: dict[str, Any] = {}
        if args.optimizer in ADAMW and "lr" not in parse_optimizer_args(args.optimizer_args, "--optimizer_args"):
            values["learning_rate"] = 1e-4
        values["max_train_steps"] = PRESET_STEPS
        values["train_batch_size"] = 1
        values["use_aspect_ratio_buckets"] = not args.aspect_ratio_buckets
        values["ema_decay"] = self.by_length["ema_decay"]
        if not self.has_pairs:
            values["bare_prompt_share"] = 0.5

        if self.family.denoiser_name == "unet":
            values["resolution"] = max(self.source.native_resolutions)
        else:
            values["resolutions"] = [",".join(str(side) for side in self.source.native_resolutions)]
            if expected_steps(args):  # or it is not known when to go over to the largest
                values["lower_resolution_repeats"] = 2
                values["final_resolution_steps"] = self.by_length["final_resolution_steps"]
        if self.family.flow_matching:
            values["weighting_scheme"] = "logit_normal"
            values["timestep_shift"] = "auto"

        if self.family.clip_names and self.family.denoiser_name == "unet" and not args.init_lora:
            values["train_text_encoder"] = True
            if not (args.text_encoder_optimizer or args.text_encoder_optimizer_args):  # those have rates of their own
                values["text_encoder_lr_scale"] = 0.25
        if self.source.blank_denoiser.config.get("guidance_embeds"):
            values["guidance_scale"] = 1.0
        if all(subject.class_prompt and not subject.classes for subject in self.subjects):
            values["output_preservation_weight"] = 1.0
            values["output_preservation_interval"] = self.by_length["output_preservation_interval"]
        return values

    def device_values(self) -> dict[str, Any]:
        source = self.source
        options = source.options
        device = self.device
        values: dict[str, Any] = {"mixed_precision": best_precision(device, self.family.works_in_fp16)}
        precision = options.mixed_precision or values["mixed_precision"]
        if options.variant is None and prefers_fp16_files(source, precision):
            values["variant"] = "fp16"

        dtype = DTYPES.get(precision, torch.float32)
        variant = values.get("variant", options.variant)
        may_quantize = device.type != "cpu" and not (options.use_dora or quantization_of(options))
        if may_quantize and loads_only_in_int8(source, variant, dtype) and multiplies_in_int8(device):
            values["quantize"] = "int8"
        if can_limit_memory(device):
            values["gpu_memory_gb"] = "auto"
        elif device.type != "cpu":  # nothing tells how much it has
            values["gradient_checkpointing"] = True
            values["sample_batch_size"] = 1
        return values

    def sample_template(self) -> str:
        """Only a short name reads well after "a photo of". Any other prompt keeps the opening that it has."""
        are_names = all(len(words_of(subject.trigger)) <= 2 for subject in self.subjects)
        if self.args.preset == "person":  # the face should decide the score
            return (
                "a close-up portrait photo of [trigger] {place}" if are_names else WHOLE_PROMPT + " {place}, close-up"
            )
        are_plain = all(each.prompt in (each.trigger, f"a photo of {each.trigger}") for each in self.subjects)
        return "a photo of [trigger] {place}" if are_names and are_plain else WHOLE_PROMPT + " {place}"

    def validation_values(self) -> dict[str, Any]:
        """Samples of the subject in places that its photos are unlikely to show, each scored and kept."""
        args = self.args
        values: dict[str, Any] = {}
        if self.has_pairs:  # then of the edit itself
            instructions = [subject.prompt for subject in self.subjects if subject.prompt]
            if instructions:
                values["validation_prompt"] = instructions
        elif not self.family.enlarges or args.validation_images:
            values["validation_prompt"] = [self.sample_template().format(place=place) for place in NEW_PLACES]
        values["num_validation_images"] = 2
        values["subject_score_model"] = DEFAULT_SUBJECT_MODEL
        values["validate_class"] = not self.has_pairs

        sides = self.source.native_resolutions
        if len(sides) > 1 and not (args.resolution or args.resolutions or args.aspect_ratio_buckets):
            values["draft_resolution"] = min(sides)
        if self.source.usual_sampling[0] > DRAFT_STEPS:
            values["draft_inference_steps"] = DRAFT_STEPS
        return values | {name: self.by_length[name] for name in PACE if name in self.by_length}

    def values(self) -> dict[str, Any]:
        values = self.class_values | self.adapter_values() | self.training_values() | self.device_values()
        values |= self.family.preset
        if isinstance(values.get("timestep_shift"), float):  # a small picture drowns in less noise (Esser et al. 2024)
            share = max(self.source.native_resolutions) / 1024
            values["timestep_shift"] = max(1.0, values["timestep_shift"] * share)
        values |= self.validation_values()
        if self.args.output_name == DEFAULT_NAME:
            values["output_named_copy"] = True
        own = dict(self.own)
        if "validation_prompt" not in values or self.has_pairs:
            own.pop("validation_prompt", None)
        return values | own


def conflicts_with_user_flags(name: str, after: Args, before: Args) -> bool:
    """Whether a flag that has just been set is refused, has no effect, or takes the effect from another."""
    try:
        after.check_rules()
    except UserError:
        return True
    flags = after.declared_flags
    if flags[name].idle_cases(after) and name != "class_prompt":  # what reads that is set after it
        return True
    return any(
        flags[other].idle_cases(after) and not flags[other].idle_cases(before) for other in before.changed_flags()
    )


def can_load_scorer(name: str, hub: HubOptions) -> bool:
    try:
        Embedder(name, torch.device("cpu"), **hub.hub_keywords)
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
    values = values_of_length(make_options(given.own_parser.defaults | lengths | own, given.own_parser))
    return {name: value for name, value in values.items() if name in stored}


def with_preset(
    given: Args, source: ModelSource, checkpoint: Checkpoint | None, device: torch.device
) -> tuple[Args, dict[str, Any]]:
    """The options with any preset laid under them, and its values. A resume keeps those, but for its length's."""
    stored = checkpoint.options.get("preset_values", {}) if checkpoint else {}
    if checkpoint and given.preset and checkpoint.identity.get("preset") not in (None, given.preset):
        stored = {}
    renewed = at_new_length(stored, given, checkpoint) if checkpoint else {}
    if given.config:  # a run's own config holds the preset's values as if they were the user's
        given = given.with_values(
            {name: value for name, value in renewed.items() if getattr(given, name) == stored[name]}
        )
    stored = stored | renewed
    if not given.preset:
        return given, stored
    args = given
    chosen = {}
    for name, value in (stored or Preset(given, source, device).values()).items():
        trial = args.with_given({name: value})
        if name in given.given_flags() or conflicts_with_user_flags(name, trial, args):
            continue
        if name == "subject_score_model" and not can_load_scorer(value, source.options):
            continue
        args = trial
        chosen[name] = value
    if "quantize" in chosen:
        note("changed: to --quantize int8, without which main memory cannot hold this base. That adds some rounding")
    if given.dry_run:  # which writes no config.yaml
        say(f"--preset {given.preset} sets:\n{textwrap.indent(to_yaml(chosen), '  ').rstrip()}")
    return args, stored or chosen
