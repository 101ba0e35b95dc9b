"""--preset: the values that practitioners would give for a base, and for a subject, a person or a style."""

import math
import textwrap
from pathlib import Path
from typing import Any

import torch

from dreambooth_tools.adapters.adapter import adaptable_layers, layers_ending_in
from dreambooth_tools.adapters.export import DEFAULT_NAME
from dreambooth_tools.data.listing import find_subjects, images_in, list_files
from dreambooth_tools.data.options import DataOptions
from dreambooth_tools.data.subjects import words_of
from dreambooth_tools.data.tags import captions_of, without_marks
from dreambooth_tools.data.training_set import TrainingSet
from dreambooth_tools.memory.plan import can_limit_memory
from dreambooth_tools.models.families.common import count_tokens
from dreambooth_tools.models.machine import loads_only_in_int8, prefers_fp16_files
from dreambooth_tools.models.quantization import quantization_of
from dreambooth_tools.models.source import ModelSource
from dreambooth_tools.sampling.samples import WHOLE_PROMPT, fill_in_triggers
from dreambooth_tools.sampling.scores import DEFAULT_SUBJECT_MODEL, Embedder
from dreambooth_tools.training.optimizers import ADAMW, parse_optimizer_args
from dreambooth_tools.training.state import Checkpoint
from dreambooth_tools.utils.basics import DTYPES
from dreambooth_tools.utils.console import note, say, without_notes
from dreambooth_tools.utils.devices import best_precision
from dreambooth_tools.utils.errors import UserError
from dreambooth_tools.utils.files import to_yaml
from dreambooth_tools.utils.flags import choices_of
from dreambooth_tools.utils.hub import HubOptions
from dreambooth_tools.utils.parser import Args, make_options

PRESET_EXAMPLES = 2000
PRESET_RATE = 1e-4
HOST_BOUND_BATCH = 2  # at 4, the miniature learns less from each example
PRESET_RANK = 16
EXPORTS = 8  # every second one is validated
STOPPING_CHECKS = 10  # the validations of a run that may stop early, if it does not
LOW_NOISE_SHARE = 0.35
MOTION_WEIGHT = 10.0
PRESERVATION_INTERVAL = 4
DRAFT_STEPS = 15
PACE = ("export_steps", "validation_steps", "validation_epochs")
# The user's flags that have a meaning only at the batch size and the length that they were chosen for.
TUNED_TO_THE_BATCH = {
    *("max_train_steps", "num_train_epochs", "train_batch_size", "gradient_accumulation_steps", "init_step"),
    *("learning_rate", "text_encoder_lr", "scale_lr", "lr_warmup_steps", "lr_decay_steps", "lr_step_rules"),
}
TIMESTEP_FLAGS = {"weighting_scheme", "logit_mean", "logit_std", "timestep_shift", "max_timestep"}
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


def values_of_length(steps: int | None) -> dict[str, Any]:
    """What follows from the run's length, which is None if that is given in epochs."""
    if not steps:
        return {"output_preservation_interval": PRESERVATION_INTERVAL}
    return {
        "output_preservation_interval": min(PRESERVATION_INTERVAL, steps),
        "final_resolution_steps": math.ceil(steps / 10),
    }


def values_of_pace(args: Args) -> dict[str, Any]:
    """How often the run exports and validates, and how long its average is. `args` has all the other values."""
    steps = args.max_train_steps
    values: dict[str, Any] = {"export_steps": args.validation_steps or "auto"}
    if not steps:
        return values | {"ema_decay": 0.99, "validation_epochs": math.ceil(2 * args.num_train_epochs / EXPORTS)}
    # At batch 1, any one step is a lottery. The average spans half of the steps from one validation to the next.
    spans = 2 * STOPPING_CHECKS if args.early_stopping else EXPORTS
    values["ema_decay"] = round(min(max(0.0, 1 - spans / steps), 0.999), 4)
    if args.given_flags().isdisjoint(["validation_steps", "validation_epochs"]):
        span = math.ceil(steps / spans)
        values["validation_steps"] = 2 * span
        values["export_steps"] = 2 * span if args.early_stopping else span
    return values


def most_tokens(args: Args, data: TrainingSet, source: ModelSource) -> int:
    """The length of a run's longest caption or prompt."""
    texts = {without_marks(caption) for photo in data.photos + data.class_photos for caption in captions_of(photo)}
    texts |= {prompt for subject in data.subjects for prompt in (subject.prompt, subject.class_prompt or "")}
    sampled = args.validation_prompt or [args.final_validation_prompt or ""]
    texts.update(fill_in_triggers(sampled, data.subjects))
    tokenizer = source.load_component(source.family.sequence_tokenizer)
    return max(count_tokens(tokenizer, text) for text in texts)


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
        self.has_length = bool(given.max_train_steps or given.num_train_epochs)
        self.batch_size = HOST_BOUND_BATCH if self.gains_by_a_batch() else 1
        self.steps = given.max_train_steps if self.has_length else PRESET_EXAMPLES // self.batch_size
        self.by_length = values_of_length(self.steps)

    @property
    def sets_learning_rate(self) -> bool:
        args = self.args
        return args.optimizer in ADAMW and "lr" not in parse_optimizer_args(args.optimizer_args, "--optimizer_args")

    def gains_by_a_batch(self) -> bool:
        """Whether one picture leaves a GPU idle, and the length and the learning rate are free to follow a batch."""
        args = self.args
        is_free = self.sets_learning_rate and args.given_flags().isdisjoint(TUNED_TO_THE_BATCH)
        has_class_images = any(subject.classes for subject in self.subjects)  # which already make a batch of two
        may_be_split = not args.lora_dropout  # for a small GPU, with the same result
        if not (self.family.is_host_bound and is_free and may_be_split) or has_class_images or args.dataset_name:
            return False
        with without_notes():
            folders = [subject for subject in self.subjects if subject.root.is_dir()]
            pictures = sum(len(images_in(list_files(each.root, each.flag, DataOptions.of(args)))) for each in folders)
        return pictures <= PRESET_EXAMPLES // HOST_BOUND_BATCH  # with buckets, each photo needs a step to be seen

    def stops_early(self) -> bool:
        """Faces go on gaining, styles are scored poorly, and a falling learning rate needs to know its end."""
        args = self.args
        is_constant = choices_of(args, "lr_scheduler") <= {"constant", "constant_with_warmup"}
        return args.preset == "subject" and args.likeness == "content" and is_constant and not self.has_length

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
        if self.sets_learning_rate:  # AdamW's grows with the root of the batch size (Malladi et al. 2022)
            values["learning_rate"] = round(PRESET_RATE * math.sqrt(self.batch_size), 5)
        values["max_train_steps"] = PRESET_EXAMPLES // self.batch_size
        values["train_batch_size"] = self.batch_size
        if self.batch_size > 1:
            values["checkpointing_steps"] = args.checkpointing_steps // self.batch_size
        values["check_photos"] = True
        values["use_aspect_ratio_buckets"] = not args.aspect_ratio_buckets
        if not self.has_pairs:
            values["bare_prompt_share"] = 0.5

        if self.family.denoiser_name == "unet":
            values["resolution"] = max(self.source.native_resolutions)
        else:
            values["resolutions"] = [",".join(str(side) for side in self.source.native_resolutions)]
            if self.steps:  # or it is not known when to go over to the largest
                values["lower_resolution_repeats"] = 2
                values["final_resolution_steps"] = self.by_length["final_resolution_steps"]
        if self.family.flow_matching:
            values["weighting_scheme"] = "logit_normal"
            values["timestep_shift"] = "auto"
            if args.preset == "person" and args.given_flags().isdisjoint(TIMESTEP_FLAGS):  # a face is in the detail
                values["low_noise_share"] = LOW_NOISE_SHARE

        if self.family.clip_names and self.family.denoiser_name == "unet" and not args.init_lora:
            values["train_text_encoder"] = True
            if not (args.text_encoder_optimizer or args.text_encoder_optimizer_args):  # those have rates of their own
                values["text_encoder_lr_scale"] = 0.25
        if self.source.blank_denoiser.config.get("guidance_embeds"):
            values["guidance_scale"] = 1.0
        if all(subject.class_prompt and not subject.classes for subject in self.subjects):
            values["output_preservation_weight"] = 1.0
        if "motion_preservation_weight" in self.family.flags:
            values["motion_preservation_weight"] = MOTION_WEIGHT
        if values.keys() & {"output_preservation_weight", "motion_preservation_weight"}:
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
        if may_quantize and loads_only_in_int8(source, variant, dtype):
            values["quantize"] = "int8_weight_only"
        if can_limit_memory(device):
            values["gpu_memory_gb"] = "auto"
        elif device.type != "cpu":  # nothing tells how much it has
            values["gradient_checkpointing"] = True
            values["sample_batch_size"] = 1
            values["batch_splits"] = self.batch_size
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
        if self.stops_early():
            values["early_stopping"] = True
        return values

    def values(self) -> dict[str, Any]:
        values = self.class_values | self.adapter_values() | self.training_values() | self.device_values()
        values |= self.family.preset
        if isinstance(values.get("timestep_shift"), float):  # a small picture drowns in less noise (Esser et al. 2024)
            share = max(self.source.native_resolutions) / 1024
            values["timestep_shift"] = max(1.0, values["timestep_shift"] * share)
        values |= self.validation_values()
        if self.args.output_name == DEFAULT_NAME and self.family.other_denoisers:
            values["output_name"] = Path(self.args.output_dir).resolve().name
        elif self.args.output_name == DEFAULT_NAME:
            values["output_named_copy"] = True
            values["output_named_steps"] = True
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
    """Those of a stored run's values that follow from its length, if the user now gives one or another."""
    lengths = {name: getattr(given, name) for name in ("max_train_steps", "num_train_epochs")}
    is_unchanged = all(checkpoint.options[name] == value for name, value in lengths.items())
    is_newly_given = stored.get("early_stopping") and not given.config  # a run's own config always holds a length
    if not any(lengths.values()) or (is_unchanged and not is_newly_given):
        return {}
    own = {name: getattr(given, name) for name in PACE if name not in stored}
    own["early_stopping"] = given.early_stopping and not (given.config and stored.get("early_stopping"))
    values = values_of_pace(make_options(given.own_parser.defaults | lengths | own, given.own_parser))
    values |= values_of_length(given.max_train_steps) | {"early_stopping": False}
    return {name: value for name, value in values.items() if name in stored}


def laid_under(given: Args, values: dict[str, Any], hub: HubOptions) -> tuple[Args, dict[str, Any]]:
    """The options with those of some values that the user has left room for, and those values."""
    args = given
    chosen = {}
    for name, value in values.items():
        trial = args.with_given({name: value})
        if name in given.given_flags() or conflicts_with_user_flags(name, trial, args):
            continue
        if name == "subject_score_model" and not can_load_scorer(value, hub):
            continue
        args = trial
        chosen[name] = value
    return args, chosen


def with_preset(
    given: Args, source: ModelSource, checkpoint: Checkpoint | None, device: torch.device
) -> tuple[Args, dict[str, Any]]:
    """The options with any preset laid under them, and its values. A resume keeps those, but for its length's."""
    stored = checkpoint.options.get("preset_values", {}) if checkpoint else {}
    if checkpoint and given.preset and checkpoint.identity.get("preset") not in (None, given.preset):
        stored = {}
    renewed = at_new_length(stored, given, checkpoint) if checkpoint else {}
    if given.config:  # a run's own config holds the preset's values as if they were the user's
        renewed_in_config = {name: value for name, value in renewed.items() if getattr(given, name) == stored[name]}
        if given.early_stopping and "early_stopping" in renewed_in_config:
            note("changed: to --no_early_stopping, since the run has been given a length")
        given = given.with_values(renewed_in_config)
    stored = stored | renewed
    if not given.preset:
        return given, stored

    args, chosen = laid_under(given, stored or Preset(given, source, device).values(), source.options)
    if not stored:  # only now is it known whether the run has scores to stop by
        args, pace = laid_under(args, values_of_pace(args), source.options)
        chosen |= pace
    elif checkpoint and checkpoint.progress.levelled_at and "early_stopping" not in given.given_flags():
        args = args.with_values({"early_stopping": stored.get("early_stopping", False)})  # even if the scorer is gone
    if "quantize" in chosen:
        reason = "without which main memory cannot hold this base"
        note(f"changed: to --quantize {chosen['quantize']}, {reason}. That adds some rounding")
    if given.dry_run:  # which writes no config.yaml
        say(f"--preset {given.preset} sets:\n{textwrap.indent(to_yaml(chosen), '  ').rstrip()}")
    return args, stored or chosen
