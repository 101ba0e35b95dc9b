"""The rules for those keys of sd-scripts that need more than another name, with its defaults."""

import math
import re
from pathlib import Path
from typing import Any

from dreambooth_tools.basics.errors import UserError
from dreambooth_tools.basics.sequences import unique
from dreambooth_tools.foreign import common_rules as common
from dreambooth_tools.foreign.prompts import read_prompt_file, set_prompts
from dreambooth_tools.foreign.sd_scripts_data import Keys, with_dataset, with_network_args
from dreambooth_tools.foreign.sd_scripts_keys import REMOVE, TABLE
from dreambooth_tools.foreign.translation import Translation, as_list, is_alike, is_on
from dreambooth_tools.optimisation.arguments import parse_optimizer_args
from dreambooth_tools.optimisation.schedules import SCHEDULES
from dreambooth_tools.options.types import IMAGE_SIDE, REAL

SAMPLERS = {"k_euler": "euler", "k_euler_a": "euler_a", "dpmsolver++": "dpmpp_2m"}
SAMPLERS |= {name: name for name in ("ddim", "euler", "euler_a")}
PLAIN_MODULES = r"networks\.lora(_(flux|flux_2|sd3|qwen_image|zimage|krea2))?|lycoris\.kohya|locon\.locon_kohya"


def translate(job: Translation, keys: Keys) -> None:
    try:
        keys = with_dataset(job, keys)
    except UserError as error:
        job.problems.append(str(error))
        keys = {key: value for key, value in keys.items() if key != "datasets"}
    job.translate(with_network_args(keys))
    for key, value in job.keys.items():
        is_uniform_weight = key.endswith("_lr_weight") and all(is_alike(each, 1) for each in value.split(","))
        if key.startswith("network_args.") and key not in TABLE.keys and not is_uniform_weight:
            job.refuse(key, REMOVE)


@TABLE.rule("dataset_config datasets masked_loss", "`--concepts_list`, or the flags of one subject")
def subsets(job: Translation) -> None:
    if not job.is_whole:  # or that rule runs anyway
        sizes(job)
    folders = []
    for subset in job.get("datasets") or []:
        if subset.get("image_jsonl_file") and len(job.get("datasets")) == 1:
            job.set("dataset_name", subset["image_jsonl_file"], "datasets")
            job.set("repeats", subset.get("num_repeats"), "datasets")
            return
        folder = {
            "instance_prompt": subset.get("class_tokens"),
            "instance_data_dir": subset.get("image_dir") or subset.get("image_directory"),
            "repeats": subset.get("num_repeats"),
            "metadata_file": subset.get("metadata_file"),
            "is_reg": is_on(subset.get("is_reg")),
        }
        if not folder["instance_data_dir"]:
            job.refuse("datasets", "Give each of its subsets an image_dir")
            return
        conditions = subset.get("conditioning_data_dir") or subset.get("control_directory")
        folders.append(folder | {"mask_dir" if job.is_on("masked_loss") else "reference_dir": conditions})
    if folders:
        common.set_subjects(job, "datasets", folders)


@TABLE.rule("train_data_dir reg_data_dir", "The same")
def counted_folders(job: Translation) -> None:
    for key in ("train_data_dir", "reg_data_dir"):
        if job.get("dataset_config") or job.get("datasets") or job.get("in_json"):
            job.idle += [key] if key in job.keys and not job.get("in_json") else []
        else:
            job.take(key, key)


@TABLE.rule("in_json dataset_repeats conditioning_data_dir", "A subject's `metadata_file`, `--repeats`, `--mask_dir`")
def one_folder(job: Translation) -> None:
    job.take("conditioning_data_dir", "mask_dir")
    if job.get("in_json") or not job.is_whole:
        job.take("dataset_repeats", "repeats")
    else:
        job.idle.append("dataset_repeats")
    if job.get("in_json") and not job.get("datasets"):
        folder = job.own.pop("train_data_dir", job.get("train_data_dir"))
        common.set_subjects(job, "in_json", [{"instance_data_dir": folder, "metadata_file": job.get("in_json")}])


def size_of(value: Any) -> tuple[int, int]:
    """The width and the height."""
    sides = [IMAGE_SIDE(str(side).strip()) for side in (value if isinstance(value, list) else str(value).split(","))]
    width, height = sides * 2 if len(sides) == 1 else sides
    return width, height


@TABLE.rule("resolution train_batch_size", "`--resolution`, `--resolutions` or one bucket; the batch is 1")
def sizes(job: Translation) -> None:
    subsets = [subset for subset in job.get("datasets") or [{}] if not is_on(subset.get("is_reg"))]
    batches = {subset.get("batch_size") or job.get("train_batch_size", 1) for subset in subsets} - {None}
    job.set("train_batch_size", min(batches, default=None), "train_batch_size")
    given = [subset.get("resolution") or job.get("resolution") for subset in subsets]
    shapes = unique(size_of(value) for value in given if value)
    if len(batches) > 1 or len(shapes) > 1:
        job.differ("datasets", "every folder is trained at every resolution, in the smallest batch")
    if job.chosen("use_aspect_ratio_buckets") or all(width == height for width, height in shapes):
        common.set_resolutions(job, "resolution", [math.sqrt(width * height) for width, height in shapes])
    else:
        buckets = [f"{common.whole_side(job, height)},{common.whole_side(job, width)}" for width, height in shapes]
        job.set("aspect_ratio_buckets", ";".join(buckets), "resolution")


@TABLE.rule("random_crop enable_wildcard", "Without them, `--center_crop` and `--caption_lines first`")
def crops_and_captions(job: Translation) -> None:
    if job.is_whole:
        job.set("center_crop", not job.is_on("random_crop"), "random_crop")
        job.set("prepend_trigger", False, "class_tokens")
        job.set("caption_lines", "first", "enable_wildcard")
    if job.is_on("enable_wildcard"):
        job.set("caption_lines", "each", "enable_wildcard")


@TABLE.rule("max_train_epochs max_train_steps", "`--num_train_epochs`, or else `--max_train_steps`: 1,600")
def length(job: Translation) -> None:
    if job.get("max_train_epochs"):
        job.take("max_train_epochs", "num_train_epochs")
    else:
        job.take("max_train_steps", "max_train_steps", 1600)


@TABLE.rule("clip_skip a1111_clip_skip", "`--clip_skip`, less 1. Only for SD 1 and 2")
def clip_skip(job: Translation) -> None:
    key = "a1111_clip_skip" if "a1111_clip_skip" in job.keys else "clip_skip"
    if (job.number(key) or 1) > 1 and job.family.pipeline == "StableDiffusionPipeline":
        job.set("clip_skip", job.number(key) - 1, key)
    elif key in job.keys:
        job.idle.append(key)


@TABLE.rule("max_token_length", "`--tokenizer_max_length`. Its 75 is the default here")
def token_length(job: Translation) -> None:
    length = job.number("max_token_length") or 75
    if length > 77:  # many files have 255, which is three windows there too
        job.set("tokenizer_max_length", min(length, 225), "max_token_length")


@TABLE.rule("v_parameterization", "`--prediction_type v_prediction`")
def prediction(job: Translation) -> None:
    job.set("prediction_type", "v_prediction" if job.is_on("v_parameterization") else None, "v_parameterization")


@TABLE.rule("scale_v_pred_loss_like_noise_pred", "`--snr_gamma 1000`, which weighs the same")
def velocity_as_noise(job: Translation) -> None:
    key = "scale_v_pred_loss_like_noise_pred"
    if job.is_on(key) and job.chosen("snr_gamma"):
        job.refuse(key, "Keep either it or min_snr_gamma")
    elif job.is_on(key):
        job.set("snr_gamma", 1000, key)


@TABLE.rule("network_dim network_alpha dim_from_weights", "`--rank`: 4; `--lora_alpha`: 1")
def rank(job: Translation) -> None:
    if job.is_on("dim_from_weights") and job.chosen("init_lora"):
        return
    job.take("network_dim", "rank", 4)
    job.set("lora_alpha", job.number("network_alpha", 1) or None, "network_alpha")


def block_numbers(text: str) -> range | set[int]:
    """Such as "all", "none" or "0,2-5"."""
    if text in ("all", "none"):
        return range(1000 if text == "all" else 0)
    spans = [[int(end) for end in part.split("-")] for part in text.split(",")]
    return {number for span in spans for number in range(span[0], min(span[-1], 1000) + 1)}


@TABLE.rule(
    "network_module network_args network_args.algo network_args.preset network_args.conv_dim network_args.conv_alpha "
    "network_args.train_blocks network_args.train_block_indices network_args.train_double_block_indices "
    "network_args.train_single_block_indices",
    "`--lora_layers` and `--lora_blocks`: every layer of the blocks; `--conv_rank`, `--conv_alpha`",
)
def layers(job: Translation) -> None:
    if not re.fullmatch(PLAIN_MODULES, job.word("network_module") or "networks.lora"):
        job.refuse("network_module", "Only a LoRA is trained here: give networks.lora", job.get("network_module"))
    for key, allowed in (("algo", ("lora", "locon")), ("preset", ("full", "attn-mlp"))):
        if job.word(f"network_args.{key}") not in ("", *allowed):
            job.refuse(f"network_args.{key}", f"Give {' or '.join(allowed)}", job.get(f"network_args.{key}"))

    def is_wanted(layer: str) -> bool:
        match = re.match(r"(single_)?transformer_blocks\.(\d+)", layer)
        if not match:
            return True
        kind = "single" if match[1] else "double"
        numbers = job.word(f"network_args.train_{kind}_block_indices") or job.word("network_args.train_block_indices")
        is_of_that_kind = job.word("network_args.train_blocks") in ("", "all", kind)
        return is_of_that_kind and int(match[2]) in block_numbers(numbers or "all")

    conv = job.get("network_args.conv_dim"), job.get("network_args.conv_alpha") or 1
    if job.is_whole or any(re.match("network_args.(conv|train)", key) for key in job.keys):
        common.set_layers(job, "network_args", conv, is_wanted)


@TABLE.rule(
    "optimizer_type optimizer_args use_8bit_adam use_lion_optimizer",
    "`--optimizer`: AdamW with a decay of 0.01. Adafactor chooses its own rate unless told not to",
)
def optimizer(job: Translation) -> None:
    default = "lion" if job.is_on("use_lion_optimizer") else "adamw8bit" if job.is_on("use_8bit_adam") else "adamw"
    if job.is_on("use_lion_optimizer"):
        job.keys.setdefault("optimizer_type", default)
    arguments = [str(word) for word in as_list(job.get("optimizer_args"))]
    if job.word("optimizer_type") == "adafactor":
        given = parse_optimizer_args(job.own.pop("optimizer_args", arguments), "optimizer_args")
        values = {"scale_parameter": True, "relative_step": True} | given
        values["relative_step"] = bool(values["relative_step"] or values.get("warmup_init"))
        arguments = [f"{name}={value}" for name, value in values.items()]
    common.set_optimizer(job, "optimizer_type", default, arguments, epsilon=None)


def has_own_rate(job: Translation) -> bool:
    return "relative_step=True" in (job.chosen("optimizer_args") or [])


@TABLE.rule(
    "learning_rate unet_lr text_encoder_lr network_train_unet_only network_train_text_encoder_only",
    "`--learning_rate`: 2e-6; `--text_encoder_lr`. The CLIP encoders train too",
)
def rates(job: Translation) -> None:
    general = job.number("learning_rate", job.own.get("learning_rate", 2e-6))
    denoisers = job.number("unet_lr") if "unet_lr" in job.keys else general
    own = [REAL(str(rate)) for rate in as_list(job.get("text_encoder_lr"))]
    if len(set(own)) > 1:
        job.differ("text_encoder_lr", "all the CLIP encoders have the first rate")
    encoders = own[0] if own else general
    trains_denoiser = denoisers != 0 and not job.is_on("network_train_text_encoder_only")
    trains_encoders = encoders != 0 and not job.is_on("network_train_unet_only")
    if job.is_whole or not (trains_denoiser and trains_encoders):
        is_possible = bool(job.family.clip_names)
        common.set_trained_parts(job, "network_train_unet_only", trains_denoiser, trains_encoders and is_possible)
    if has_own_rate(job):
        job.differ("learning_rate", "Adafactor chooses the rate")
        for flag in ("learning_rate", "text_encoder_lr"):
            job.own.pop(flag, None)
    elif job.is_whole or "unet_lr" in job.keys:
        common.set_rates(job, "unet_lr", denoisers, encoders if job.chosen("train_text_encoder") else None)


@TABLE.rule(
    "lr_scheduler lr_warmup_steps lr_scheduler_type lr_scheduler_args",
    "`--lr_scheduler`; `--lr_warmup_steps`: 0, or below 1 `--lr_warmup_share`",
)
def schedule(job: Translation) -> None:
    name = job.word("lr_scheduler", "constant")
    arguments = parse_optimizer_args(as_list(job.get("lr_scheduler_args")), "lr_scheduler_args")
    if has_own_rate(job) or "schedulefree" in job.word("optimizer_type") or name.startswith("adafactor"):
        job.idle += [key for key in ("lr_scheduler", "lr_warmup_steps") if key in job.keys]
        return
    if job.word("lr_scheduler_type").endswith("cosineannealinglr"):
        name = "cosine"
        job.set("lr_decay_steps", arguments.pop("T_max", None), "lr_scheduler_args")
    elif job.get("lr_scheduler_type"):
        job.refuse("lr_scheduler_type", "Remove it, and choose an lr_scheduler")
    if name and name not in SCHEDULES:
        job.refuse("lr_scheduler", f"Choose among {', '.join(SCHEDULES)}", name)
        return
    job.set("lr_scheduler", name or None, "lr_scheduler")
    job.set("lr_step_rules", arguments.pop("step_rules", None), "lr_scheduler_args")
    job.set("lr_num_cycles", arguments.pop("num_cycles", None), "lr_scheduler_args")
    job.set("lr_power", arguments.pop("power", None), "lr_scheduler_args")
    if any(arguments.values()):
        job.refuse("lr_scheduler_args", "Remove it", ", ".join(arguments))
    warmup = job.number("lr_warmup_steps", 0)
    job.set("lr_warmup_share" if warmup and warmup < 1 else "lr_warmup_steps", warmup, "lr_warmup_steps")
    job.set("allow_unfinished_warmup", job.is_whole or None, "lr_warmup_steps")


@TABLE.rule(
    "timestep_sampling discrete_flow_shift training_shift sigmoid_scale weighting_scheme logit_mean logit_std "
    "mode_scale model_prediction_type",
    "`--weighting_scheme`, `--logit_std` and `--timestep_shift`",
)
def flow_times(job: Translation) -> None:
    way = job.word("timestep_sampling", "sigma")
    is_sd3 = "StableDiffusion3" in job.family.pipeline
    shift = job.get("training_shift", 1) if is_sd3 else None
    shift = shift or job.get("discrete_flow_shift", 3)
    if job.word("model_prediction_type") not in ("", "raw"):
        job.differ("model_prediction_type", "the target is the velocity, as under raw")
    if way in ("", "sigma") or is_sd3:
        scheme = job.word("weighting_scheme", "none")
        job.set("weighting_scheme", "none" if scheme == "uniform" else scheme or None, "weighting_scheme")
        for key in ("logit_mean", "logit_std", "mode_scale"):
            job.take(key, key)
    elif way == "uniform":
        job.set("weighting_scheme", "none", "timestep_sampling")
    elif way == "sigmoid" or way.endswith("shift"):
        job.set("weighting_scheme", "logit_normal", "timestep_sampling")
        job.take("sigmoid_scale", "logit_std")
    else:
        job.refuse("timestep_sampling", "Choose among sigma, uniform, sigmoid, shift and flux_shift", way)
    if not is_sd3 and way not in ("", "sigma", "shift"):
        shift = "auto" if way.endswith("_shift") else 1
    job.set("timestep_shift", shift, "discrete_flow_shift")


@TABLE.rule("sample_prompts", "A `--validation_prompt` for each prompt in that file")
def prompts(job: Translation) -> None:
    is_due = any(key in job.keys for key in ("sample_every_n_steps", "sample_every_n_epochs", "sample_at_first"))
    if job.get("sample_prompts") and (is_due or "sample_prompts" in job.typed):
        entries = read_prompt_file(Path(job.get("sample_prompts")).expanduser())
        set_prompts(job, "sample_prompts", job.own.pop("validation_prompt", []) + entries)
    elif job.get("sample_prompts"):
        job.idle.append("sample_prompts")


@TABLE.rule(
    "sample_every_n_steps sample_every_n_epochs sample_at_first sample_sampler",
    "`--validation_steps`, `--validation_epochs`, `--validation_sampler`",
)
def sampling(job: Translation) -> None:
    if job.get("sample_every_n_epochs"):
        job.take("sample_every_n_epochs", "validation_epochs")
    else:
        job.take("sample_every_n_steps", "validation_steps")
    sampler = job.word("sample_sampler")
    job.set("validation_sampler", SAMPLERS.get(sampler), "sample_sampler")
    if sampler and sampler not in SAMPLERS:
        job.differ("sample_sampler", "the samples take the default sampler")


@TABLE.rule("save_every_n_steps save_precision", "`--export_steps` and `--checkpointing_steps`; `--save_dtype`")
def saving(job: Translation) -> None:
    job.take("save_every_n_steps", "export_steps")
    job.take("save_every_n_steps", "checkpointing_steps")
    job.set("save_dtype", common.precision(job.word("save_precision")), "save_precision")


@TABLE.rule("huggingface_repo_id huggingface_repo_visibility", "`--push_to_hub`, `--hub_model_id`, `--hub_public`")
def upload(job: Translation) -> None:
    if job.get("huggingface_repo_id"):
        job.take("huggingface_repo_id", "hub_model_id")
        job.set("push_to_hub", True, "huggingface_repo_id")
        job.set("hub_public", job.word("huggingface_repo_visibility") == "public", "huggingface_repo_visibility")


@TABLE.rule("fp8_base", "`--quantize int8` for a transformer; and `--gpu_memory_gb auto` for any whole job")
def memory(job: Translation) -> None:
    common.set_memory(job, "fp8_base")
