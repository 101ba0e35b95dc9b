"""The rules for sd-scripts' keys about what learns, and how: layers, optimizers, rates and timesteps."""

import ast
import json
import re
from pathlib import Path

from dreambooth_tools.convert import common_rules as common
from dreambooth_tools.convert.sd_scripts_data import MUSUBI
from dreambooth_tools.convert.sd_scripts_keys import TABLE
from dreambooth_tools.convert.translation import Translation, as_list, is_alike
from dreambooth_tools.models.published import expert_named
from dreambooth_tools.training.optimizers import parse_optimizer_args
from dreambooth_tools.training.schedules import SCHEDULES
from dreambooth_tools.utils.basics import KIB
from dreambooth_tools.utils.errors import as_user_error
from dreambooth_tools.utils.files import read_text
from dreambooth_tools.utils.flags import REAL

PLAIN_MODULES = r"(musubi_tuner\.)?networks\.lora(_(flux(_[23])?|sd3|qwen_image(_21)?|zimage|krea2|anima|wan))?"
PLAIN_MODULES += r"|lycoris\.kohya|locon\.locon_kohya"
OUTSIDE_BLOCKS = r"conv_in|conv_out|time_embedding\.linear_[12]"  # of a UNet, which LyCORIS adapts too
HIGHEST_RANK = 4096  # a LoKr is given a higher one to keep its factors whole
FLUX_MODULATION = r".*(_mod|modulation)\.lin"
SHIFTS = {  # timestep_sampling: (the pipelines that shift so themselves; tokens, and the shift's logarithm there)
    "flux_shift": ("FluxPipeline|FluxKontext", (4096, 1.15)),
    "flux2_shift": ("$^", (4096, 1.15)),
    "qwen_shift": ("QwenImage", (8192, 0.9)),
    "qwen21_shift": ("QwenImage21", (8192, 0.9)),
    "krea2_shift": ("Krea2", (6400, 1.15)),
}


@TABLE.rule("resume", "`--init_lora` and `--init_step`, from a `-state` folder; or else `--resume_from_checkpoint`")
def resume(job: Translation) -> None:
    folder = Path(str(job.get("resume") or "")).expanduser()
    if not (job.get("resume") and (folder / "model.safetensors").is_file()):
        job.take("resume", "resume_from_checkpoint")
        return
    job.set("init_lora", folder / "model.safetensors", "resume")
    job.differ("resume", "the optimizer starts afresh")
    if (folder / "train_state.json").is_file():  # musubi-tuner has none, and trains the whole length again
        with as_user_error(f"Cannot parse {folder / 'train_state.json'}", "Give the LoRA to network_weights instead."):
            job.set("init_step", json.loads(read_text(folder / "train_state.json", KIB))["current_step"], "resume")


def is_anima(job: Translation) -> bool:
    return job.family.pipeline == "AnimaModularPipeline"


def is_lokr(job: Translation) -> bool:
    return job.word("network_module") == "lycoris.kohya" and job.word("network_args.algo") == "lokr"


def is_full_finetune(job: Translation) -> bool:
    """A job on their folders, of which no key and no flag of ours speaks of a LoRA."""
    has_photos = any(key in job.keys for key in ("train_data_dir", "datasets", "in_json"))
    words = [*job.keys, *job.own, *job.options]
    has_lora = any(re.search("^network_|lora|^rank$|^preset$|^unet_lr$", word) for word in words)
    return job.is_whole and has_photos and not has_lora and job.own.get("full_finetune", True)


@TABLE.rule(
    "network_dim network_alpha dim_from_weights network_dropout network_args.dropout network_args.factor "
    "network_args.full_matrix network_args.decompose_both",
    "`--rank`: 4; `--lora_alpha`: 1; `--lora_dropout`; for a LoKr, `--lokr_factor` and `--lokr_full_rank`. "
    "A job without any `network_` key is a `--full_finetune`",
)
def rank(job: Translation) -> None:
    if is_full_finetune(job):
        job.set("full_finetune", True, "network_module")
    if is_lokr(job):
        is_full_rank = job.is_on("network_args.full_matrix") or job.number("network_dim", 4) > HIGHEST_RANK
        common.set_lokr(job, "network_module", job.number("network_args.factor"), is_full_rank)
        job.pass_over(["network_dropout", "network_args.dropout"])
        if job.is_on("network_args.decompose_both"):
            job.differ("network_args.decompose_both", "the small factor stays whole")
        if is_full_rank:
            return
    for key in ("network_dropout", "network_args.dropout"):
        if key in job.keys:
            job.take(key, "lora_dropout")
            job.differ(key, "it drops the LoRA's inputs, and not its inner values")
    if not (job.chosen("full_finetune") or (job.is_on("dim_from_weights") and job.chosen("init_lora"))):
        job.take("network_dim", "rank", 4)
        job.set("lora_alpha", job.number("network_alpha", 1) or None, "network_alpha")


@TABLE.rule("base_weights base_weights_multiplier", "`--training_adapter`, for one LoRA at a multiplier of 1")
def merged_lora(job: Translation) -> None:
    files = as_list(job.get("base_weights"))
    if len(files) == 1 and "base_weights_multiplier" not in job.keys:
        job.set("training_adapter", files, "base_weights")
        job.differ("base_weights", "the samples are generated without it")
    elif files:
        job.deviate("base_weights", "the base would lack these LoRAs, unless you merge them into it first")


def block_numbers(text: str) -> range | set[int]:
    """Such as "all", "none" or "0,2-5"."""
    if text in ("all", "none"):
        return range(1000 if text == "all" else 0)
    spans = [[int(end) for end in part.split("-")] for part in text.split(",")]
    return {number for span in spans for number in range(span[0], min(span[-1], 1000) + 1)}


def is_in_chosen_blocks(layer: str, job: Translation) -> bool:
    match = re.match(r"(single_)?transformer_blocks\.(\d+)", layer)
    if not match:
        return True
    kind = "single" if match[1] else "double"
    numbers = job.word(f"network_args.train_{kind}_block_indices") or job.word("network_args.train_block_indices")
    is_of_that_kind = job.word("network_args.train_blocks") in ("", "all", kind)
    return is_of_that_kind and int(match[2]) in block_numbers(numbers or "all")


def is_left_by_patterns(layer: str, original: str, job: Translation) -> bool:
    """musubi-tuner leaves out the modulation of Z-Image and FLUX, but not of Qwen-Image, and adapts all of Krea 2.

    sd-scripts chooses Anima's layers in the same way.
    """
    excluded, included = (
        ast.literal_eval(job.get(f"network_args.{name}_patterns", "[]")) for name in ("exclude", "include")
    )
    is_z_image = job.family.pipeline == "ZImagePipeline"
    if is_z_image:
        excluded.append(".*(_modulation|_refiner).*")
    elif is_anima(job):
        excluded.append(".*(_modulation|_norm|_embedder|final_layer).*")
    elif "network_args.exclude_patterns" not in job.keys:
        excluded.append(FLUX_MODULATION)
    # Its Z-Image has the three layers of attention apart.
    name = layer if is_z_image else original
    is_reached = job.family.pipeline == "Krea2Pipeline" or common.in_blocks(layer, job, False) or "_refiner." in layer
    is_excluded = any(re.fullmatch(pattern, name) for pattern in excluded)
    return is_reached and (not is_excluded or any(re.fullmatch(pattern, name) for pattern in included))


@TABLE.rule(
    "network_module network_args network_args.algo network_args.preset network_args.conv_dim network_args.conv_alpha "
    "network_args.train_blocks network_args.train_block_indices network_args.train_double_block_indices "
    "network_args.train_single_block_indices network_args.exclude_patterns network_args.include_patterns",
    "`--lora_layers` and `--lora_blocks`: the layers that this module adapts there; `--conv_rank`, `--conv_alpha`",
)
def layers(job: Translation) -> None:
    if not re.fullmatch(PLAIN_MODULES, job.word("network_module") or "networks.lora"):
        job.refuse_job(
            "network_module", "Only a LoRA or a LoKr is trained here: give networks.lora", job.get("network_module")
        )
    for key, allowed in (("algo", ("lora", "locon", "lokr")), ("preset", ("full", "attn-mlp"))):
        if job.word(f"network_args.{key}") not in ("", *allowed):
            job.refuse_job(f"network_args.{key}", f"Give {' or '.join(allowed)}", job.get(f"network_args.{key}"))
    conv = job.get("network_args.conv_dim"), job.get("network_args.conv_alpha") or 1
    is_lycoris = job.word("network_module") == "lycoris.kohya"
    if job.word("network_args.preset") == "attn-mlp":
        conv = None, None
    elif is_lycoris:
        conv_rank = conv[0] or job.chosen("rank") or job.chosen("lokr_full_rank")
        conv = conv_rank, job.get("network_args.conv_alpha") or job.chosen("lora_alpha")

    def is_wanted(layer: str, original: str) -> bool:
        if job.trainer == MUSUBI or (is_anima(job) and not is_lycoris):
            return is_left_by_patterns(layer, original, job)
        if is_lycoris and conv[0] and re.fullmatch(OUTSIDE_BLOCKS, layer):
            return True
        return common.in_blocks(layer, job, bool(conv[0])) and is_in_chosen_blocks(layer, job)

    if job.is_whole or any(re.match("network_args.(conv|train)", key) for key in job.keys):
        with as_user_error("Cannot read network_args", "Write blocks like 0,2-5, and patterns like ['.*attn.*']."):
            common.set_layers(job, "network_args", conv, is_wanted)


@TABLE.rule(
    "optimizer_type optimizer_args use_8bit_adam use_lion_optimizer",
    "`--optimizer`: AdamW with a decay of 0.01. Adafactor chooses its own rate unless told not to",
)
def optimizer(job: Translation) -> None:
    default = "lion" if job.is_on("use_lion_optimizer") else "adamw8bit" if job.is_on("use_8bit_adam") else "adamw"
    if job.is_on("use_lion_optimizer"):
        job.keys.setdefault("optimizer_type", default)
    if job.word("optimizer_type") == "dadaptation":
        job.keys["optimizer_type"] = "DAdaptAdamPreprint"
    arguments = [str(word) for word in as_list(job.get("optimizer_args"))]
    if job.word("optimizer_type") == "adafactor":
        given = parse_optimizer_args(job.own.pop("optimizer_args", arguments), "optimizer_args")
        values = {"scale_parameter": True, "relative_step": True} | given
        values["relative_step"] = bool(values["relative_step"] or values.get("warmup_init"))
        arguments = [f"{name}={value}" for name, value in values.items()]
    common.set_optimizer(job, "optimizer_type", default, arguments, epsilon=None)


def has_own_rate(job: Translation) -> bool:
    return "relative_step=True" in (job.chosen("optimizer_args") or [])


def encoders_of_a_finetune(job: Translation) -> list[float]:
    """Their rates. The script for SD's folders trains its encoder unless it is stopped, and the others on request."""
    keys = [key for key in ("learning_rate_te", "learning_rate_te1", "learning_rate_te2") if key in job.keys]
    is_usual = job.family.pipeline == "StableDiffusionPipeline" and not job.get("in_json")
    stop = job.number("stop_text_encoder_training", 0)
    if stop > 0:
        job.deviate("stop_text_encoder_training", "the text encoder would train to the end")
    is_trained = (is_usual and stop >= 0) or job.is_on("train_text_encoder")
    return [job.number(key) for key in keys] if is_trained else [0]


@TABLE.rule(
    "learning_rate unet_lr text_encoder_lr network_train_unet_only network_train_text_encoder_only learning_rate_te "
    "learning_rate_te1 learning_rate_te2 train_text_encoder stop_text_encoder_training",
    "`--learning_rate`: 2e-6; `--text_encoder_lr`. The CLIP encoders train too, except in musubi-tuner",
)
def rates(job: Translation) -> None:
    general = job.number("learning_rate", job.own.get("learning_rate", 2e-6))
    denoisers = job.number("unet_lr") if "unet_lr" in job.keys else general
    own = [REAL(str(rate)) for rate in as_list(job.get("text_encoder_lr"))]
    if job.chosen("full_finetune"):
        own = encoders_of_a_finetune(job)
    else:
        job.idle += ["learning_rate_te", "train_text_encoder", "stop_text_encoder_training"]
    if len(set(own[: len(job.family.clip_names)])) > 1:
        job.differ("text_encoder_lr", "all the CLIP encoders have the first rate")
    encoders = own[0] if own else general
    trains_denoiser = denoisers != 0 and not job.is_on("network_train_text_encoder_only")
    trains_encoders = encoders != 0 and not job.is_on("network_train_unet_only")
    if job.is_whole or not (trains_denoiser and trains_encoders):
        is_possible = is_anima(job) or (bool(job.family.clip_names) and job.trainer != MUSUBI)
        common.set_trained_parts(job, "network_train_unet_only", trains_denoiser, trains_encoders and is_possible)
    if has_own_rate(job):
        job.differ("learning_rate", "Adafactor chooses the rate")
        for flag in ("learning_rate", "text_encoder_lr"):
            job.own.pop(flag, None)
    elif job.is_whole or "unet_lr" in job.keys:
        common.set_rates(job, "unet_lr", denoisers, encoders if job.chosen("train_text_encoder") else None)


@TABLE.rule(
    "network_args.loraplus_lr_ratio network_args.loraplus_unet_lr_ratio network_args.loraplus_text_encoder_lr_ratio",
    "`--lora_plus_ratio` and `--text_encoder_lora_plus_ratio`",
)
def lora_plus(job: Translation) -> None:
    both, denoisers, encoders = (
        job.get(f"network_args.loraplus_{part}lr_ratio") for part in ("", "unet_", "text_encoder_")
    )
    job.set("lora_plus_ratio", denoisers or both, "network_args")
    if job.chosen("train_text_encoder") and (denoisers or encoders):
        job.set("text_encoder_lora_plus_ratio", encoders or both or 1, "network_args")


@TABLE.rule(
    "lr_scheduler lr_warmup_steps lr_scheduler_type lr_scheduler_args lr_scheduler_min_lr_ratio",
    "`--lr_scheduler`, `--lr_floor`; `--lr_warmup_steps`: 0, or below 1 `--lr_warmup_share`",
)
def schedule(job: Translation) -> None:
    name = job.word("lr_scheduler", "constant")
    arguments = parse_optimizer_args(as_list(job.get("lr_scheduler_args")), "lr_scheduler_args")
    if has_own_rate(job) or "schedulefree" in job.word("optimizer_type") or name.startswith("adafactor"):
        job.idle += [key for key in ("lr_scheduler", "lr_warmup_steps") if key in job.keys]
        return
    if job.word("lr_scheduler_type").endswith("cosineannealinglr"):
        name = "cosine_annealing"
        job.keys.pop("lr_warmup_steps", None)
        common.set_floor(job, "lr_scheduler_args", arguments.pop("eta_min", None))
        job.set("lr_decay_steps", arguments.pop("T_max", None), "lr_scheduler_args")
    elif job.get("lr_scheduler_type"):
        job.refuse("lr_scheduler_type", "Remove it, and choose an lr_scheduler")
    elif name == "cosine_with_min_lr" and job.chosen("lr_num_cycles") in (None, 1):
        name = "cosine"
        job.set("lr_floor", job.get("lr_scheduler_min_lr_ratio") or arguments.pop("min_lr_rate", None), "lr_scheduler")
        common.set_floor(job, "lr_scheduler_args", arguments.pop("min_lr", None))
    if name and name not in SCHEDULES:
        job.refuse("lr_scheduler", f"Choose among {', '.join(SCHEDULES)}", name)
        return
    job.set("lr_scheduler", name or None, "lr_scheduler")
    job.set("lr_step_rules", arguments.pop("step_rules", None), "lr_scheduler_args")
    common.set_floor(job, "lr_scheduler_args", arguments.pop("lr_end", None))
    unread = [argument for argument, value in arguments.items() if value and (argument, value) != ("num_cycles", 0.5)]
    if unread:
        job.differ("lr_scheduler_args", f"the schedule is without {', '.join(unread)}")
    warmup = job.number("lr_warmup_steps", 0)
    job.set("lr_warmup_share" if warmup and warmup < 1 else "lr_warmup_steps", warmup, "lr_warmup_steps")
    job.set("allow_unfinished_warmup", job.is_whole or None, "lr_warmup_steps")


def set_times_by_weighting(job: Translation) -> None:
    """diffusers' way. SD 3's script takes its number for the share of noise, and the others for the rest."""
    scheme = job.word("weighting_scheme", "none")
    job.set("weighting_scheme", "none" if scheme == "uniform" else scheme or None, "weighting_scheme")
    sign = -1 if job.is_whole and "StableDiffusion3" in job.family.pipeline else 1
    job.set("logit_mean", sign * job.number("logit_mean") if "logit_mean" in job.keys else None, "logit_mean")
    job.take("logit_std", "logit_std")
    job.take("mode_scale", "mode_scale")


def set_times_by_sampling(way: str, job: Translation) -> None:
    if way == "uniform":
        job.set("weighting_scheme", "none", "timestep_sampling")
    elif way in ("sigmoid", "shift", *SHIFTS):
        job.set("weighting_scheme", "logit_normal", "timestep_sampling")
        job.take("sigmoid_scale", "logit_std")
    elif way == "logsnr":
        job.set("weighting_scheme", "logit_normal", "timestep_sampling")
        job.set("logit_mean", (job.number("logit_mean") or 0) / 2, "timestep_sampling")
        job.set("logit_std", (job.number("logit_std") or 1) / 2, "timestep_sampling")
    else:
        job.refuse(
            "timestep_sampling", f"Choose among sigma, uniform, sigmoid, shift, logsnr, {', '.join(SHIFTS)}", way
        )
    if way in SHIFTS and re.match(SHIFTS[way][0], job.family.pipeline):
        job.set("timestep_shift", "auto", "timestep_sampling")
    elif way in SHIFTS:
        common.set_shift_by_size(job, "timestep_sampling", SHIFTS[way][1])
    elif way != "shift":
        job.set("timestep_shift", 1, "timestep_sampling")


@TABLE.rule(
    "timestep_sampling discrete_flow_shift training_shift sigmoid_scale weighting_scheme logit_mean logit_std "
    "mode_scale model_prediction_type",
    "`--weighting_scheme`, `--logit_mean`, `--logit_std` and `--timestep_shift`: 3 for sd-scripts' FLUX.1, else 1",
)
def flow_times(job: Translation) -> None:
    if job.is_whole and not job.family.flow_matching:
        return
    is_flux = job.trainer != MUSUBI and "StableDiffusion3" not in job.family.pipeline and not is_anima(job)
    shift = job.get("training_shift") or job.get("discrete_flow_shift", 3 if is_flux else 1)
    job.set("timestep_shift", shift, "discrete_flow_shift")
    prediction = job.word("model_prediction_type", "sigma_scaled") if is_flux else ""
    if prediction not in ("", "raw"):
        job.differ("model_prediction_type", "the model's output is compared with the velocity, as under raw")
    way = job.word("timestep_sampling", "sigmoid" if is_anima(job) else "")
    is_weighted = job.word("weighting_scheme") in ("sigma_sqrt", "cosmap")
    if is_weighted and prediction not in ("", "sigma_scaled"):
        job.pass_over(["weighting_scheme"])
    elif is_weighted and way not in ("", "sigma"):
        job.differ("weighting_scheme", "the loss is not weighed by it")
    if way in ("", "sigma"):
        set_times_by_weighting(job)
    else:
        set_times_by_sampling(way, job)


def set_experts(job: Translation) -> None:
    """It trains two if it is given two. One alone is told by its range of times, or else by its file's name."""
    boundary = 1000 * job.source.index["boundary_ratio"]
    by_name = expert_named(job.source.name) if job.source.is_single_file else None
    if job.chosen("high_noise_model"):
        job.set("experts", "both", "dit_high_noise")
        job.differ("dit_high_noise", "the experts take turns, and each has half of the steps")
    elif job.number("min_timestep", 0) >= boundary or job.number("max_timestep", 1000) <= boundary:
        job.set("experts", "high" if job.number("min_timestep", 0) >= boundary else "low", "min_timestep")
    elif by_name:
        job.set("experts", by_name, "dit")
        job.differ("dit", "the expert trains on its own timesteps alone")
    if job.number("timestep_boundary", boundary) not in (boundary, boundary / 1000):
        job.deviate("timestep_boundary", f"the experts would meet at {boundary:g}")


@TABLE.rule(
    "min_timestep max_timestep timestep_boundary",
    "The same. Under musubi-tuner's `sigma`, they count from pure noise. For Wan 2.2, they tell `--experts`",
)
def time_range(job: Translation) -> None:
    if job.is_whole and job.family.other_denoisers:
        set_experts(job)
    if job.trainer != MUSUBI or job.word("timestep_sampling") not in ("", "sigma"):
        job.take("min_timestep", "min_timestep")
        job.take("max_timestep", "max_timestep")
        return
    shift = job.number("discrete_flow_shift") or 1
    for key, flag in (("min_timestep", "max_timestep"), ("max_timestep", "min_timestep")):
        if key in job.keys:
            time = 1 - job.number(key) / 1000
            job.set(flag, round(1000 * shift * time / (1 + (shift - 1) * time)), key)
            if not is_alike(shift, 1):
                job.differ(key, "the timesteps have that range, and are shifted somewhat more within it")
