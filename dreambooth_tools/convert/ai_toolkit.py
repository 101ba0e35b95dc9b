"""ai-toolkit's YAML, and the rules for those of its keys that need more than another name, with its defaults."""

import glob
import json
import math
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from safetensors import safe_open

from dreambooth_tools.convert import common_rules as common
from dreambooth_tools.convert.ai_toolkit_keys import TABLE
from dreambooth_tools.convert.common_rules import our_guidance, set_prompts
from dreambooth_tools.convert.translation import Translation, as_list, check_backslashes, is_alike, is_on
from dreambooth_tools.data.subjects import Subject, words_of
from dreambooth_tools.utils.errors import UserError, as_user_error
from dreambooth_tools.utils.files import read_text
from dreambooth_tools.utils.flags import REAL
from dreambooth_tools.utils.manifest import has_signature
from dreambooth_tools.utils.parser import MAX_CONFIG_BYTES

Keys = dict[str, Any]
CONTROL_PATHS = ("control_path", "control_path_1", "control_path_2", "control_path_3")
OF_A_FOLDER = {"folder_path", "dataset_path", "num_repeats", "is_reg", "default_caption", "trigger_word"}
OF_A_FOLDER |= {"mask_path", "mask_min_value", "network_weight", "resolution", *CONTROL_PATHS}
TRAINERS = ("sd_trainer", "ui_trainer", "diffusion_trainer")
TIMES: dict[str, Keys] = {  # timestep_type, or a switch that overrules it: its timesteps, or the like of its weights
    "sigmoid": {"weighting_scheme": "logit_normal"},
    "linear": {"weighting_scheme": "none"},
    "weighted": {"weighting_scheme": "none", "timestep_shift": 1.6},
    "shift": {"weighting_scheme": "none", "timestep_shift": "auto"},
    "flux_shift": {"weighting_scheme": "none", "timestep_shift": "auto"},
    "linear_timesteps": {"weighting_scheme": "logit_normal"},
    "linear_timesteps2": {"weighting_scheme": "logit_normal", "logit_mean": 0.4, "logit_std": 1.35},
}
PIXELS_PER_TOKEN = {"Flux2": 16, "Chroma": 8, "FluxKontext": 8}  # as it counts them, to shift these by FLUX.1's rule
WITH_ANY_VAE = "StableDiffusion|FluxPipeline|Flux2"
WITH_ORIGINAL_NAMES = "Flux[23]|Chroma|Krea2"  # the families whose models are not diffusers' there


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
            check_backslashes(tree["config"]["process"], path)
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
        if key == "caption_ext":
            values = [str(value or "txt").lstrip(".") for value in values]
        keys[f"datasets.{key}"] = common.agreed(job, f"datasets.{key}", values)
    job.read(keys)
    job.model_words = ["", job.word("model.arch")]
    has_extras = job.get("model.extras_name_or_path") not in (None, job.get("model.name_or_path"))
    if has_extras and job.source.is_single_file:
        job.take("model.extras_name_or_path", "single_file_config")
    if job.found_family and not re.match(WITH_ANY_VAE, job.family.pipeline):
        job.pass_over(["model.vae_path"])
    job.translate()


def newest_save(folder: Path, name: str) -> Path | None:
    """Of the LoRAs that ai-toolkit has saved for a job."""
    files = list(folder.glob(f"{glob.escape(name)}_[0-9]*.safetensors"))
    files += [file for file in folder.glob(f"{glob.escape(name)}.safetensors") if not has_signature(file)]
    return max(files, key=lambda file: (step_of(file), file.stat().st_mtime_ns), default=None)


def step_of(file: Path) -> int:
    with (
        as_user_error(f"Cannot read {file}", "Move it away, to go on from an earlier one."),
        safe_open(file, "pt") as opened,
    ):
        return int(json.loads((opened.metadata() or {}).get("training_info", "{}")).get("step", 0))


@TABLE.rule(
    "type name training_folder train.start_step",
    "`--output_dir` and `--output_name`. The job resumes by itself, from ai-toolkit's newest save too",
)
def output(job: Translation) -> None:
    if job.word("type", "sd_trainer") not in TRAINERS:
        job.refuse_job("type", f"Only a LoRA of photos is trained here: give {TRAINERS[0]}", job.get("type"))
    job.set("output_dir", Path(job.get("training_folder", "output"), job.get("name", "")), "training_folder")
    job.take("name", "output_name")
    job.set("resume_from_checkpoint", "latest", "name")
    file = newest_save(Path(job.chosen("output_dir")), job.get("name", ""))
    if file and "init_lora" not in job.own:
        accumulation = int(job.number("train.gradient_accumulation_steps", 1))
        job.set("init_lora", file, "name")
        job.set("init_step", int(job.number("train.start_step", step_of(file))) // accumulation, "name")
        job.differ("name", f"the optimizer starts afresh, from {file.name}")
    elif job.number("train.start_step"):
        job.deviate("train.start_step", "without a saved LoRA, the job would start at step 0")


def trigger_of(dataset: Keys, job: Translation) -> str:
    """Class images get none."""
    return "" if is_on(dataset.get("is_reg")) else str(dataset.get("trigger_word") or job.get("trigger_word", ""))


def prompt_of(dataset: Keys, trigger: str) -> str:
    """The default caption, or else the trigger."""
    default = Subject(trigger, given_trigger=trigger).with_trigger(str(dataset.get("default_caption") or ""))
    return default if trigger in default else f"{trigger} {default}".strip()


def sides_of(dataset: Keys, job: Translation) -> list[int]:
    return sorted(common.whole_side(job, REAL(str(side))) for side in as_list(dataset.get("resolution") or 512))


def of_subjects(job: Translation) -> list[Keys]:
    return [each for each in job.get("datasets", []) if not is_on(each.get("is_reg"))]


def has_controls(folder: object) -> bool:
    """ai-toolkit generates those beside the photos, and does not train on them."""
    return bool(folder) and any(Path(str(folder)).expanduser().rglob("_controls/*"))


@TABLE.rule(
    "datasets trigger_word datasets.caption_ext datasets.caption_type",
    "`--instance_data_dir`, `--trigger` and `--reference_dir`, or `--concepts_list`; `--photo_search all`",
)
def subjects(job: Translation) -> None:
    has_same_sides = len({tuple(sides_of(each, job)) for each in of_subjects(job)}) == 1
    folders: list[Keys] = []
    for dataset in job.get("datasets", []):
        if REAL(str(dataset.get("network_weight") or 1)) != 1:
            job.deviate("datasets.network_weight", "the LoRA would have its full strength on that folder too")
        if dataset.get("mask_path") and is_on(dataset.get("mask_min_value")):
            job.differ("datasets.mask_min_value", "what is black in a mask is not learnt at all")
        trigger = trigger_of(dataset, job)
        folder = {
            "instance_prompt": prompt_of(dataset, trigger),
            "trigger": trigger if words_of(trigger) else None,
            "instance_data_dir": dataset.get("dataset_path") or dataset.get("folder_path"),
            "repeats": dataset.get("num_repeats"),
            "reference_dir": [path for key in CONTROL_PATHS for path in as_list(dataset.get(key)) if path],
            "mask_dir": dataset.get("mask_path"),
            "is_reg": is_on(dataset.get("is_reg")),
        }
        folders += [folder] if has_same_sides else [folder | {"resolution": side} for side in sides_of(dataset, job)]
    common.set_subjects(job, "datasets", folders)
    common.set_folder_rules(job, "datasets", "all", "empty")
    job.take("datasets.caption_type", "caption_extension", job.get("datasets.caption_ext"))
    if any(has_controls(job.own.get("instance_data_dir") or each["instance_data_dir"]) for each in folders):
        job.set("exclude", "_controls", "datasets")


@TABLE.rule(
    "datasets.caption_dropout_rate datasets.token_dropout_rate datasets.keep_tokens train.unload_text_encoder "
    "train.cache_text_embeddings datasets.cache_text_embeddings",
    "With a trigger `--bare_prompt_share`, or else `--caption_dropout`; `--caption_tag_dropout_rate`, `--keep_tokens`",
)
def texts(job: Translation) -> None:
    """A caption that is dropped still gets the trigger, and without the text encoder every caption is dropped."""
    triggers = [trigger_of(each, job) for each in of_subjects(job)]
    prompts = [prompt_of(each, trigger_of(each, job)) for each in of_subjects(job)]
    job.set("prepend_trigger", any(triggers), "trigger_word")
    job.set("trigger_separator", "", "trigger_word")
    job.set("caption_lines", "join", "datasets")
    common.set_plain_text(job, "datasets")
    if any(triggers) and any(prompt and not trigger for prompt, trigger in zip(prompts, triggers, strict=True)):
        job.deviate("trigger_word", "a folder without one would get its default caption in front of its captions")
    is_cached = job.is_on("train.cache_text_embeddings") or job.is_on("datasets.cache_text_embeddings")
    key = "datasets.caption_dropout_rate"
    share = job.number(key)
    if job.is_on("train.unload_text_encoder") and not is_cached:
        key, share = "train.unload_text_encoder", 1
    job.set("bare_prompt_share" if any(triggers) else "caption_dropout", share, key)
    if share and any(triggers) and (prompts != triggers or not all(triggers)):
        job.deviate(key, "a dropped caption would give way to its folder's default caption, and not the trigger alone")
    if is_cached or not job.number("datasets.token_dropout_rate"):
        job.idle += ["datasets.token_dropout_rate", "datasets.keep_tokens"]
        return
    job.take("datasets.token_dropout_rate", "caption_tag_dropout_rate")
    job.take("datasets.keep_tokens", "keep_tokens")
    if job.chosen("keep_tokens") and job.chosen("shuffle_caption"):
        job.differ("datasets.keep_tokens", "those tags also keep their places")


@TABLE.rule(
    "datasets.resolution datasets.buckets datasets.square_crop datasets.random_crop",
    "`--resolutions`: 512, with buckets and `--center_crop`",
)
def sizes(job: Translation) -> None:
    sides = [side for each in of_subjects(job) for side in sides_of(each, job)]
    common.set_resolutions(job, "datasets.resolution", sides)
    has_buckets = job.is_on("datasets.buckets", True) and not job.is_on("datasets.square_crop")
    job.set("use_aspect_ratio_buckets", has_buckets, "datasets.buckets")
    job.set("center_crop", not job.is_on("datasets.random_crop"), "datasets.random_crop")


@TABLE.rule(
    "network.type network.linear network.rank network.linear_alpha network.alpha network.dropout "
    "network.lokr_full_rank network.lokr_factor",
    "`--rank`, `--use_dora`, `--lora_dropout`; `--lora_alpha`: 1, but for a transformer always the rank; "
    "`--adapter lokr`, by default with `--lokr_full_rank`; `--lokr_factor`",
)
def rank(job: Translation) -> None:
    kind = job.word("network.type", "lora")
    if not any(key.startswith("network.") for key in job.keys):
        job.causes.append("Without a network, ai-toolkit trains all the weights. Add one, or see --full_finetune.")
    elif kind not in ("lora", "locon", "lycoris", "dora", "lokr"):
        job.refuse_job("network.type", "Give lora, dora or lokr", kind)
    if kind == "lokr":
        common.set_lokr(
            job, "network.type", job.number("network.lokr_factor"), job.is_on("network.lokr_full_rank", True)
        )
        job.pass_over(["network.dropout"])
    if job.chosen("lokr_full_rank"):
        return
    job.set("use_dora", kind == "dora" or None, "network.type")
    if "network.dropout" in job.keys:
        job.take("network.dropout", "lora_dropout")
        job.differ("network.dropout", "it drops the LoRA's inputs, and not its inner values")
    job.take("network.rank", "rank", job.get("network.linear", 4))
    alpha = job.get("network.linear_alpha", job.get("network.alpha", 1))
    job.set("lora_alpha", job.chosen("rank") if job.family.flow_matching else alpha, "network.linear_alpha")


@TABLE.rule(
    "network.conv network.conv_alpha network.transformer_only network.network_kwargs.only_if_contains "
    "network.network_kwargs.ignore_if_contains",
    "`--lora_layers` and `--lora_blocks`: every layer of the blocks; `--conv_rank`, `--conv_alpha`",
)
def layers(job: Translation) -> None:
    only = as_list(job.get("network.network_kwargs.only_if_contains"))
    ignored = as_list(job.get("network.network_kwargs.ignore_if_contains"))
    conv = job.get("network.conv"), job.get("network.conv_alpha") or job.get("network.conv")
    if job.chosen("lokr_full_rank"):  # which it gives the convolutions too
        conv = True, None
    is_unet = job.family.denoiser_name == "unet"
    takes_all = not (is_unet or job.is_on("network.transformer_only", True))

    def is_wanted(layer: str, original: str) -> bool:
        name = f"transformer.{original if re.match(WITH_ORIGINAL_NAMES, job.family.pipeline) else layer}"
        if is_unet:
            name = f"lora_unet.{layer}"
        is_in_blocks = common.in_blocks(layer, job, bool(conv[0])) or re.match(r"txtfusion.\w+_blocks", original)
        is_named = not only or any(part in name or (is_unet and part in name.replace(".", "_")) for part in only)
        return bool(takes_all or is_in_blocks) and is_named and not any(part in name for part in ignored)

    common.set_layers(job, "network.network_kwargs", conv, is_wanted)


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
    "`--optimizer`: AdamW with an epsilon of 1e-6 and a decay of 0.01; `--learning_rate`: 1e-6, for all parts",
)
def optimizer(job: Translation) -> None:
    arguments = [f"{name}={unquoted(value)}" for name, value in dict(job.get("train.optimizer_params", {})).items()]
    if job.word("train.optimizer") == "adamw8" and "weight_decay" not in job.get("train.optimizer_params", {}):
        arguments.append("weight_decay=0")  # the default of its own class
    common.set_optimizer(job, "train.optimizer", "adamw", arguments, epsilon=1e-6)
    job.idle += ["train.unet_lr", "train.text_encoder_lr"]  # it declares these, and never reads them
    rate = job.number("train.lr", 1e-6)
    if re.match("prodigy|dadapt", job.word("train.optimizer")) and rate < 0.1:
        rate = 1.0
    trains_encoders = job.is_on("train.train_text_encoder")
    common.set_trained_parts(job, "train.train_text_encoder", job.is_on("train.train_unet", True), trains_encoders)
    common.set_rates(job, "train.lr", rate, None)


def unquoted(value: Any) -> str:
    return ",".join(map(str, as_list(value)))


@TABLE.rule("train.lr_scheduler train.lr_scheduler_params", "`--lr_scheduler` over the job's length, and `--lr_floor`")
def schedule(job: Translation) -> None:
    key = "train.lr_scheduler_params"
    name = job.word("train.lr_scheduler", "constant")
    parameters = dict(job.get(key, {}))
    falls_in_a_line = name == "linear" and is_alike(parameters.pop("start_factor", None), 1)
    if falls_in_a_line:
        job.set("lr_floor", parameters.pop("end_factor", 1), key)
    elif name in ("cosine", "cosine_with_restarts"):  # its first restart would come at the end
        name = "cosine"
        common.set_floor(job, key, parameters.pop("eta_min", None))
    elif name not in ("constant", "constant_with_warmup"):
        choices = "constant, constant_with_warmup, cosine, or linear with a start_factor of 1"
        job.refuse("train.lr_scheduler", f"Give {choices}", name)
        return
    job.set("lr_scheduler", name, "train.lr_scheduler")
    warmup = REAL(str(parameters.pop("num_warmup_steps", 1000))) if name == "constant_with_warmup" else 0
    job.set("lr_warmup_steps", round(warmup / job.number("train.gradient_accumulation_steps", 1)), key)
    job.set("allow_unfinished_warmup", bool(warmup) or None, key)
    overruled = ("T_max", "T_0", "T_mult", "total_iters")  # by the job's length
    unread = [each for each, value in parameters.items() if is_on(value) and each not in overruled]
    if unread:
        job.differ(key, f"the schedule is without {', '.join(unread)}")


def set_flow_times(job: Translation) -> None:
    key = "train.timestep_type"
    kind = job.word(key, "sigmoid")
    switches = [name for name in ("linear_timesteps2", "linear_timesteps") if job.is_on(f"train.{name}")]
    if switches and kind != "weighted":
        key, kind = f"train.{switches[0]}", switches[0]
    if kind not in TIMES:
        job.differ(key, "the timesteps are those of sigmoid")
        kind = "sigmoid"
    for flag, value in ({"timestep_shift": 1, "precondition_outputs": False} | TIMES[kind]).items():
        job.set(flag, value, key)
    if kind == "weighted" or switches:
        job.differ(key, "timesteps are drawn about as often as they are weighed there")
    for start, pixels in PIXELS_PER_TOKEN.items():
        if kind.endswith("shift") and job.family.pipeline.startswith(start):
            common.set_shift_by_size(job, key, (4096, 1.15), pixels)


@TABLE.rule(
    "train.timestep_type train.linear_timesteps train.linear_timesteps2 train.loss_type train.min_snr_gamma",
    "`--weighting_scheme` and `--timestep_shift`: logit-normal and unshifted; `--loss_type`; `--snr_gamma`",
)
def times(job: Translation) -> None:
    if not job.family.flow_matching:
        job.take("train.min_snr_gamma", "snr_gamma")
    else:
        set_flow_times(job)
        if "train.min_snr_gamma" in job.keys:
            job.differ("train.min_snr_gamma", "the loss is not weighed by it")
    loss = job.word("train.loss_type", "mse")
    if loss not in ("mse", "mae"):
        job.differ("train.loss_type", "the loss is the squared error")
    job.set("loss_type", "l1" if loss == "mae" else None, "train.loss_type")


@TABLE.rule(
    "train.min_denoising_steps train.max_denoising_steps", "`--max_timestep`, `--min_timestep`: from 1,000 down"
)
def time_range(job: Translation) -> None:
    last = job.number("train.max_denoising_steps", 1000)
    job.set("min_timestep", 1000 - last if last < 999 else None, "train.max_denoising_steps")
    if job.get("train.min_denoising_steps"):
        job.set("max_timestep", 1000 - job.number("train.min_denoising_steps"), "train.min_denoising_steps")
    is_even = not job.family.flow_matching or job.word("train.timestep_type") == "linear"
    if not is_even and (last < 999 or job.get("train.min_denoising_steps")):
        job.differ("train.min_denoising_steps", "the range is of timesteps, and not of ranks in their distribution")


@TABLE.rule("train.bypass_guidance_embedding model.is_v_pred", "`--guidance_scale`: 1; `--prediction_type`")
def conditioning(job: Translation) -> None:
    job.set("prediction_type", "v_prediction" if job.is_on("model.is_v_pred") else None, "model.is_v_pred")
    if not common.has_guidance(job):
        return
    job.set("guidance_scale", 1, "model.name_or_path")
    if job.is_on("train.bypass_guidance_embedding"):
        job.deviate("train.bypass_guidance_embedding", "the guidance layers would be used, at a guidance of 1")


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
    "model.model_kwargs.train_high_noise model.model_kwargs.train_low_noise train.switch_boundary_every "
    "sample.num_frames",
    "For Wan: `--experts`, `--expert_steps`: 1, and `--validation_frames`: 1",
)
def video(job: Translation) -> None:
    if job.family.frames_per_second and job.chosen("validation_prompt"):
        frames = int(job.number("sample.num_frames", 1))
        job.set("validation_frames", (frames - 1) // 4 * 4 + 1, "sample.num_frames")
        if frames > 1:
            job.differ("sample.num_frames", "the samples are single frames, and the run ends with one clip")
    if job.family.other_denoisers:
        trained = [each for each in ("high", "low") if job.is_on(f"model.model_kwargs.train_{each}_noise", True)]
        if not trained:
            job.refuse_job("model.model_kwargs.train_low_noise", "Switch one of the two experts on", False)
        job.set("experts", trained[0] if len(trained) == 1 else "both", "model.model_kwargs.train_high_noise")
        job.take("train.switch_boundary_every", "expert_steps", 1)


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


@TABLE.rule(
    "model.arch model.extras_name_or_path",
    "For a base in one file, `--single_file_config`. Any job also gets `--gpu_memory_gb auto`",
)
def base(job: Translation) -> None:
    common.set_memory_and_adapter(job, "model.arch")
