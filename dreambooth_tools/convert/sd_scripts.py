"""A job of sd-scripts or musubi-tuner, and the rules for its length, its text, its samples and its saves."""

import re
from pathlib import Path

from dreambooth_tools.convert import common_rules as common
from dreambooth_tools.convert.common_rules import read_prompt_file, set_prompts
from dreambooth_tools.convert.sd_scripts_data import MUSUBI, Keys, with_dataset, with_network_args
from dreambooth_tools.convert.sd_scripts_keys import UNREAD, WITHOUT
from dreambooth_tools.convert.sd_scripts_learning import TABLE, is_anima, is_full_finetune  # its rules come first
from dreambooth_tools.convert.translation import Translation, is_alike
from dreambooth_tools.utils.errors import UserError

MUSUBIS_FOLDERS = {"image_directory", "image_jsonl_file", "video_directory"}
SAMPLERS = {"k_euler": "euler", "k_euler_a": "euler_a", "dpmsolver++": "dpmpp_2m"}
SAMPLERS |= {name: name for name in ("ddim", "euler", "euler_a")}


def is_musubis(job: Translation) -> bool:
    has_its_module = re.search("lora_(zimage|qwen_image|flux_[23]|krea2|wan)", job.word("network_module"))
    has_its_folders = any(subset.keys() & MUSUBIS_FOLDERS for subset in job.get("datasets") or [])
    return bool("dit" in job.keys or has_its_module or has_its_folders)


def unread_keys(job: Translation) -> list[str]:
    if job.trainer == MUSUBI:
        return UNREAD[MUSUBI]
    if not job.family.flow_matching:
        return UNREAD["sd-scripts on SD and SDXL"]
    if "StableDiffusion3" in job.family.pipeline:
        return UNREAD["sd-scripts on SD 3"]
    if is_anima(job):
        of_a_finetune = [] if is_full_finetune(job) else ["self_attn_lr", "cross_attn_lr", "mlp_lr", "mod_lr"]
        return UNREAD["sd-scripts on Anima"] + of_a_finetune
    return UNREAD["sd-scripts on FLUX.1 and Chroma"] + (["vae"] if "ae" in job.keys else [])


def model_words(job: Translation) -> list[str]:
    """The job's own name for its model, and what its other keys add to the file's name."""
    edits = [word for key, word in (("edit", "edit"), ("edit_plus", "2509")) if job.is_on(key)]
    is_kontext = job.trainer == MUSUBI and job.word("network_module").endswith("lora_flux")
    is_qwen = job.word("network_module").endswith("qwen_image")
    version = job.word("model_version") or job.word("task") or " ".join(edits) or ("original" if is_qwen else "")
    return [version, job.word("model_type"), "kontext" if is_kontext else ""]


def translate(job: Translation, keys: Keys) -> None:
    try:
        keys = with_dataset(job, keys)
    except UserError as error:
        job.causes.append(str(error))
        keys = {key: value for key, value in keys.items() if key != "datasets"}
    job.read(with_network_args(keys))
    job.trainer = MUSUBI if is_musubis(job) else job.trainer
    job.model_words = model_words(job)
    has_family = (job.is_whole or "dit" in job.keys) and job.found_family  # which also finds a file's pipeline
    if job.is_whole and has_family:
        job.pass_over(unread_keys(job))
    if "networks.lora" in job.word("network_module"):
        job.pass_over(UNREAD["The modules networks.lora*"])
    job.translate()
    for key, value in job.keys.items():
        is_uniform_weight = key.endswith("_lr_weight") and all(is_alike(each, 1) for each in str(value).split(","))
        if key.startswith("network_args.") and key not in TABLE.keys and not is_uniform_weight:
            job.deviate(key, WITHOUT)


@TABLE.rule(
    "model_type model_version task edit edit_plus",
    "With the file's name, `--single_file_config`. A whole job also gets `--gpu_memory_gb auto`",
)
def base(job: Translation) -> None:
    common.set_memory_and_adapter(job, "model_version")
    if job.is_whole and job.trainer == MUSUBI:
        job.set("guidance_scale", 1 if common.has_guidance(job) else None, "model_version")


@TABLE.rule("t5xxl_max_token_length", "`--max_sequence_length`: 256 for FLUX.1 schnell")
def t5_length(job: Translation) -> None:
    is_schnell = job.is_whole and job.family.pipeline == "FluxPipeline" and not common.has_guidance(job)
    job.take("t5xxl_max_token_length", "max_sequence_length", 256 if is_schnell else None)


@TABLE.rule("qwen3_max_token_length t5_max_token_length", "`--max_sequence_length`, for both of Anima's tokenizers")
def anima_length(job: Translation) -> None:
    keys = [key for key in ("t5_max_token_length", "qwen3_max_token_length") if job.number(key, 512) != 512]
    if keys:
        job.take(keys[0], "max_sequence_length")
        job.differ(keys[0], "it cuts the tokens of both tokenizers, and the text is still padded to 512")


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


@TABLE.rule("max_token_length", "`--tokenizer_max_length`: 77, for its 75")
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


@TABLE.rule("sample_prompts", "A `--validation_prompt` for each prompt in that file")
def prompts(job: Translation) -> None:
    is_due = any(key in job.keys for key in ("sample_every_n_steps", "sample_every_n_epochs", "sample_at_first"))
    if job.get("sample_prompts") and (is_due or "sample_prompts" in job.typed):
        given = job.get("sample_prompts")  # kohya_ss's JSON has the prompts themselves
        entries = given if isinstance(given, list) else read_prompt_file(Path(given).expanduser())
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
