"""ai-toolkit's YAML, and the rules for those of its keys that need more than another name, with its defaults."""

import math
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from dreambooth_tools.basics.errors import UserError
from dreambooth_tools.basics.files import read_text
from dreambooth_tools.data.subjects import Subject
from dreambooth_tools.foreign import common_rules as common
from dreambooth_tools.foreign.ai_toolkit_keys import TABLE
from dreambooth_tools.foreign.prompts import our_guidance, set_prompts
from dreambooth_tools.foreign.translation import Translation, as_list, is_on
from dreambooth_tools.options.config import MAX_CONFIG_BYTES
from dreambooth_tools.options.types import REAL
from dreambooth_tools.sources.configs import component_config

Keys = dict[str, Any]
CONTROL_PATHS = ("control_path", "control_path_1", "control_path_2", "control_path_3")
OF_A_FOLDER = {"folder_path", "dataset_path", "num_repeats", "is_reg", "default_caption", "trigger_word"}
OF_A_FOLDER |= {"mask_path", "mask_min_value", "network_weight", "resolution", *CONTROL_PATHS}
TRAINERS = ("sd_trainer", "ui_trainer", "diffusion_trainer")
TIMES = {  # timestep_type: (--weighting_scheme, --timestep_shift)
    "sigmoid": ("logit_normal", 1),
    "linear": ("none", 1),
    "weighted": ("cosmap", 1),
    "shift": ("none", "auto"),
    "flux_shift": ("none", "auto"),
}


class TextLoader(yaml.SafeLoader):
    """Keeps numbers, dates and switches as they are written, since a trigger may look like one."""


for tag in ("int", "float", "bool", "timestamp"):
    TextLoader.add_constructor(f"tag:yaml.org,2002:{tag}", lambda loader, node: node.value)


def read_job(path: Path) -> Keys | None:
    """The part of a YAML or JSON file that is called config, if the file is ai-toolkit's."""
    text = read_text(path, MAX_CONFIG_BYTES)
    with suppress(yaml.YAMLError, RecursionError):
        tree = yaml.load(text.replace("\t", " ") if path.suffix.lower() == ".json" else text, TextLoader)
        if isinstance(tree, dict) and isinstance(tree.get("config"), dict) and "process" in tree["config"]:
            return tree["config"]
    return None


def flattened(tree: Keys, prefix: str = "") -> Keys:
    """Each value by its path, down to the keys that the table has."""
    keys: Keys = {}
    for name, value in tree.items():
        key = f"{prefix}{name}"
        is_a_section = isinstance(value, dict) and key not in TABLE.keys and key.count(".") < 2
        keys |= flattened(value, f"{key}.") if is_a_section else {key: value}
    return keys


def filled_in(value: Any, name: str) -> Any:
    """[name] is the job's, and ${X} is a variable of the environment."""
    if not isinstance(value, str):
        return value
    return re.sub(r"\${(\w+)}", lambda match: os.environ.get(match[1], match[0]), value.replace("[name]", name))


def translate(job: Translation, config: Keys) -> None:
    processes = as_list(config["process"])
    if len(processes) != 1 or not isinstance(processes[0], dict):
        raise UserError("--config has no process, or several. Keep the one that trains.")
    name = str(config.get("name") or "")
    keys = {key: filled_in(value, name) for key, value in flattened(processes[0]).items()} | {"name": name}
    datasets = [each for each in as_list(keys.get("datasets")) if isinstance(each, dict)]
    keys["datasets"] = [{key: filled_in(value, name) for key, value in each.items()} for each in datasets]
    of_subjects = [each for each in datasets if not is_on(each.get("is_reg"))]
    for key in sorted({str(key) for each in of_subjects for key in each} - OF_A_FOLDER):
        values = [each.get(key) for each in of_subjects]
        if key == "caption_ext":  # the usual one is read anyway
            values = [value for value in values if value not in (None, "txt", ".txt")]
        keys[f"datasets.{key}"] = common.agreed(job, f"datasets.{key}", values)
    job.translate(keys)


@TABLE.rule("type name training_folder", "`--output_dir` and `--output_name`. The job resumes by itself")
def output(job: Translation) -> None:
    if job.word("type", "sd_trainer") not in TRAINERS:
        job.refuse("type", f"Only a LoRA of photos is trained here: give {TRAINERS[0]}", job.get("type"))
    job.set("output_dir", Path(job.get("training_folder", "output"), job.get("name", "")), "training_folder")
    job.take("name", "output_name")
    job.set("resume_from_checkpoint", "latest", "name")


def prompt_of(dataset: Keys, trigger: str) -> str:
    """The default caption, or else the trigger. Class images get no trigger."""
    default = str(dataset.get("default_caption") or "")
    trigger = "" if is_on(dataset.get("is_reg")) else str(dataset.get("trigger_word") or trigger)
    default = Subject(trigger).with_trigger(default)
    return default if trigger in default else f"{trigger} {default}".strip()


@TABLE.rule("datasets trigger_word", "`--instance_data_dir` and `--reference_dir`, or `--concepts_list`")
def subjects(job: Translation) -> None:
    folders = []
    for dataset in job.get("datasets", []):
        is_reg = is_on(dataset.get("is_reg"))
        weight = REAL(str(dataset.get("network_weight") or 1))
        if is_reg and weight != 1:
            job.set("prior_loss_weight", weight, "datasets.network_weight")
        elif weight != 1:
            job.refuse("datasets.network_weight", "Set it to 1, and weigh a folder by its num_repeats")
        if dataset.get("mask_path") and is_on(dataset.get("mask_min_value")):
            job.differ("datasets.mask_min_value", "what is black in a mask is not learnt at all")
        folders.append(
            {
                "instance_prompt": prompt_of(dataset, job.get("trigger_word", "")),
                "instance_data_dir": dataset.get("folder_path") or dataset.get("dataset_path"),
                "repeats": dataset.get("num_repeats"),
                "reference_dir": [path for key in CONTROL_PATHS for path in as_list(dataset.get(key)) if path],
                "mask_dir": dataset.get("mask_path"),
                "is_reg": is_reg,
            }
        )
    common.set_subjects(job, "datasets", folders)
    has_trigger = job.get("trigger_word") or any(each.get("trigger_word") for each in job.get("datasets", []))
    job.set("prepend_trigger", bool(has_trigger), "trigger_word")
    job.set("caption_lines", "join", "datasets")


@TABLE.rule(
    "datasets.resolution datasets.buckets datasets.square_crop datasets.random_crop",
    "`--resolutions`: 512, with buckets and `--center_crop`",
)
def sizes(job: Translation) -> None:
    datasets = [each for each in job.get("datasets", []) if not is_on(each.get("is_reg"))]
    each_ones = [{REAL(str(side)) for side in as_list(each.get("resolution") or 512)} for each in datasets]
    if any(sides != each_ones[0] for sides in each_ones):
        job.differ("datasets.resolution", "every folder is trained at every resolution")
    common.set_resolutions(job, "datasets.resolution", [side for sides in each_ones for side in sides])
    has_buckets = job.is_on("datasets.buckets", True) and not job.is_on("datasets.square_crop")
    job.set("use_aspect_ratio_buckets", has_buckets, "datasets.buckets")
    job.set("center_crop", not job.is_on("datasets.random_crop"), "datasets.random_crop")


@TABLE.rule(
    "network.type network.linear network.rank network.linear_alpha network.alpha",
    "`--rank`, `--use_dora`; `--lora_alpha`: 1, but for a transformer always the rank",
)
def rank(job: Translation) -> None:
    kind = job.word("network.type", "lora")
    if not any(key.startswith("network.") for key in job.keys):
        job.problems.append("Without a network, ai-toolkit trains all the weights. Add one, or see --full_finetune.")
    elif kind not in ("lora", "locon", "lycoris", "dora"):
        job.refuse("network.type", "Give lora or dora", kind)
    job.set("use_dora", kind == "dora" or None, "network.type")
    job.take("network.rank", "rank", job.get("network.linear", 4))
    alpha = job.get("network.linear_alpha", job.get("network.alpha", 1))
    job.set("lora_alpha", job.chosen("rank") if job.family.flow_matching else alpha, "network.linear_alpha")


@TABLE.rule(
    "network.conv network.conv_alpha network.network_kwargs.only_if_contains "
    "network.network_kwargs.ignore_if_contains",
    "`--lora_layers` and `--lora_blocks`: every layer of the blocks; `--conv_rank`, `--conv_alpha`",
)
def layers(job: Translation) -> None:
    only = as_list(job.get("network.network_kwargs.only_if_contains"))
    ignored = as_list(job.get("network.network_kwargs.ignore_if_contains"))

    def is_wanted(layer: str) -> bool:
        name = f"{job.family.denoiser_name}.{layer}"
        return (not only or any(part in name for part in only)) and not any(part in name for part in ignored)

    common.set_layers(
        job, "network.network_kwargs", (job.get("network.conv"), job.get("network.conv_alpha")), is_wanted
    )


@TABLE.rule(
    "train.steps train.batch_size train.gradient_accumulation train.gradient_accumulation_steps train.dtype",
    "`--max_train_steps`: 1,000; `--train_batch_size`: 1; `--gradient_accumulation_steps`; `--mixed_precision`",
)
def length(job: Translation) -> None:
    job.take("train.batch_size", "train_batch_size", 1)
    counted_as_steps = int(job.number("train.gradient_accumulation_steps", 1))
    accumulation = counted_as_steps * job.number("train.gradient_accumulation", 1)
    job.set("gradient_accumulation_steps", accumulation, "train.gradient_accumulation")
    job.set("max_train_steps", math.ceil(job.number("train.steps", 1000) / counted_as_steps), "train.steps")
    dtype = common.precision(job.word("train.dtype", "fp32"))
    job.set("mixed_precision", "no" if dtype == "fp32" else dtype, "train.dtype")


@TABLE.rule(
    "train.optimizer train.optimizer_params train.lr train.unet_lr train.text_encoder_lr train.train_unet "
    "train.train_text_encoder",
    "`--optimizer`: AdamW with an epsilon of 1e-6 and a decay of 0.01; `--learning_rate`: 1e-6",
)
def optimizer(job: Translation) -> None:
    arguments = [f"{name}={unquoted(value)}" for name, value in dict(job.get("train.optimizer_params", {})).items()]
    common.set_optimizer(job, "train.optimizer", "adamw", arguments, epsilon=1e-6)
    general = job.number("train.lr", 1e-6)
    rates = [job.number(f"train.{name}", general) for name in ("unet_lr", "text_encoder_lr")]
    if re.match("prodigy|dadapt", job.word("train.optimizer")):
        rates = [rate if rate >= 0.1 else 1.0 for rate in rates]
    trains_encoders = job.is_on("train.train_text_encoder")
    common.set_trained_parts(job, "train.train_text_encoder", job.is_on("train.train_unet", True), trains_encoders)
    common.set_rates(job, "train.lr", rates[0], rates[1] if trains_encoders else None)


def unquoted(value: Any) -> str:
    return ",".join(map(str, as_list(value)))


@TABLE.rule("train.lr_scheduler train.lr_scheduler_params", "`--lr_scheduler`")
def schedule(job: Translation) -> None:
    name = job.word("train.lr_scheduler", "constant")
    parameters = dict(job.get("train.lr_scheduler_params", {}))
    if name not in ("constant", "constant_with_warmup", "cosine", "cosine_with_restarts"):
        job.refuse("train.lr_scheduler", "Choose among constant, constant_with_warmup and cosine", name)
        return
    job.set("lr_scheduler", name, "train.lr_scheduler")
    warmup = parameters.pop("num_warmup_steps", 1000) if name == "constant_with_warmup" else 0
    job.set("lr_warmup_steps", warmup, "train.lr_scheduler_params")
    job.set("allow_unfinished_warmup", bool(warmup) or None, "train.lr_scheduler_params")
    if any(is_on(value) for value in parameters.values()):
        job.refuse("train.lr_scheduler_params", "Remove it", ", ".join(parameters))


@TABLE.rule(
    "train.timestep_type train.linear_timesteps train.linear_timesteps2 train.loss_type",
    "`--weighting_scheme` and `--timestep_shift`: logit-normal and unshifted; `--loss_type`",
)
def times(job: Translation) -> None:
    has_bell = job.is_on("train.linear_timesteps") or job.is_on("train.linear_timesteps2")
    kind = "weighted" if has_bell else job.word("train.timestep_type", "sigmoid")
    if kind in TIMES:
        job.set("weighting_scheme", TIMES[kind][0], "train.timestep_type")
        job.set("timestep_shift", TIMES[kind][1], "train.timestep_type")
        job.set("precondition_outputs", False, "train.timestep_type")
    elif job.family.flow_matching:
        job.refuse("train.timestep_type", f"Choose among {', '.join(TIMES)}", kind)
    if kind == "weighted" and job.family.flow_matching:
        job.differ("train.timestep_type", "the times are weighed by cosmap's bell")
    loss = job.word("train.loss_type", "mse")
    if loss not in ("mse", "mae"):
        job.refuse("train.loss_type", "Give mse or mae", loss)
    job.set("loss_type", "l1" if loss == "mae" else None, "train.loss_type")


@TABLE.rule(
    "train.min_denoising_steps train.max_denoising_steps", "`--max_timestep`, `--min_timestep`: from 1,000 down"
)
def time_range(job: Translation) -> None:
    last = job.number("train.max_denoising_steps", 1000)
    job.set("min_timestep", 1000 - last if last < 999 else None, "train.max_denoising_steps")
    if job.get("train.min_denoising_steps"):
        job.set("max_timestep", 1000 - job.number("train.min_denoising_steps"), "train.min_denoising_steps")


@TABLE.rule("train.bypass_guidance_embedding model.is_v_pred", "`--guidance_scale`: 1; `--prediction_type`")
def conditioning(job: Translation) -> None:
    job.set("prediction_type", "v_prediction" if job.is_on("model.is_v_pred") else None, "model.is_v_pred")
    if not (job.found_family and component_config(job.args, job.family.denoiser_name).get("guidance_embeds")):
        return
    job.set("guidance_scale", 1, "model.name_or_path")
    if job.is_on("train.bypass_guidance_embedding"):
        job.refuse("train.bypass_guidance_embedding", "Remove it, to train at a guidance of 1")


@TABLE.rule("train.ema_config.use_ema train.ema_config.ema_decay", "`--ema_decay`: 0.999")
def average(job: Translation) -> None:
    if job.is_on("train.ema_config.use_ema"):
        job.take("train.ema_config.ema_decay", "ema_decay", 0.999)


@TABLE.rule(
    "train.diff_output_preservation train.diff_output_preservation_multiplier train.diff_output_preservation_class",
    "`--output_preservation_weight`, `--class_prompt`",
)
def preservation(job: Translation) -> None:
    if job.is_on("train.diff_output_preservation"):
        job.take("train.diff_output_preservation_multiplier", "output_preservation_weight", 1)
        job.take("train.diff_output_preservation_class", "class_prompt")


@TABLE.rule(
    "sample.prompts sample.samples sample.sample_every sample.width sample.height sample.seed sample.guidance_scale "
    "sample.sample_steps train.disable_sampling",
    "`--validation_prompt` and the other flags of the samples",
)
def samples(job: Translation) -> None:
    interval = job.number("sample.sample_every", 100)
    if job.is_on("train.disable_sampling") or not interval:
        return
    set_prompts(job, "sample.prompts", as_list(job.get("sample.samples") or job.get("sample.prompts")))
    job.set("validation_steps", interval, "sample.sample_every")
    for side in ("width", "height"):
        job.set(f"validation_{side}", common.whole_side(job, job.number(f"sample.{side}", 512)), f"sample.{side}")
    job.set("validation_seed", max(0, job.number("sample.seed", 0)), "sample.seed")
    job.take("sample.sample_steps", "validation_inference_steps", 20)
    guidance = our_guidance(job, job.get("sample.guidance_scale", 7))
    job.set("validation_guidance_scale", guidance, "sample.guidance_scale")


@TABLE.rule(
    "save.dtype save.save_every save.max_step_saves_to_keep",
    "`--save_dtype`: fp16; `--checkpointing_steps`: 1,000; `--checkpoints_total_limit`: 5",
)
def saving(job: Translation) -> None:
    job.set("save_dtype", common.precision(job.word("save.dtype", "fp16")), "save.dtype")
    job.take("save.save_every", "checkpointing_steps", 1000)
    job.take("save.max_step_saves_to_keep", "checkpoints_total_limit", 5)


@TABLE.rule(
    "save.push_to_hub save.hf_repo_id save.hf_private logging.use_wandb",
    "`--push_to_hub`, `--hub_model_id`; `--hub_public` only for `hf_private: false`; `--report_to`",
)
def sharing(job: Translation) -> None:
    job.set("report_to", "wandb" if job.is_on("logging.use_wandb") else None, "logging.use_wandb")
    if job.is_on("save.push_to_hub"):
        job.set("push_to_hub", True, "save.push_to_hub")
        job.take("save.hf_repo_id", "hub_model_id")
        job.set("hub_public", not job.is_on("save.hf_private", True), "save.hf_private")


@TABLE.rule("model.quantize", "`--quantize int8` for a transformer; and `--gpu_memory_gb auto` in any case")
def memory(job: Translation) -> None:
    common.set_memory(job, "model.quantize")
