"""The meanings that several trainers share: of optimizers, layers and sizes, and of their files of sample prompts."""

import importlib
import json
import math
import re
import statistics
import tomllib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from dreambooth_tools.adapters.adapter import CLIP_TARGETS, adaptable_layers, layers_ending_in, name_ending
from dreambooth_tools.adapters.reading import NO_ADAPTER
from dreambooth_tools.convert.translation import Translation, as_list, by_name
from dreambooth_tools.data.options import DataOptions
from dreambooth_tools.data.subjects import Subject, mentions
from dreambooth_tools.data.views import parse_buckets
from dreambooth_tools.training.optimizers import ADAMW, OPTIMIZERS, PACKAGES, parse_optimizer_args
from dreambooth_tools.utils.basics import unique
from dreambooth_tools.utils.devices import has_gpu
from dreambooth_tools.utils.errors import as_user_error
from dreambooth_tools.utils.files import read_text
from dreambooth_tools.utils.flags import REAL
from dreambooth_tools.utils.parser import MAX_CONFIG_BYTES

BY_PACKAGE = {
    "torch.optim": "Adam Adagrad SGD RAdam NAdam",
    "bitsandbytes.optim": "Adam8bit Lion8bit AdEMAMix8bit PagedAdamW PagedAdamW8bit PagedAdamW32bit PagedLion8bit",
    "dadaptation": "DAdaptAdaGrad DAdaptAdan DAdaptLion DAdaptSGD",
    "schedulefree": "AdamWScheduleFree RAdamScheduleFree SGDScheduleFree",
    "prodigyplus": "ProdigyPlusScheduleFree",
}
OPTIMIZER_NAMES = {name.lower(): f"{package}.{name}" for package, row in BY_PACKAGE.items() for name in row.split()}
OPTIMIZER_NAMES |= {name: name for name in OPTIMIZERS}
OPTIMIZER_NAMES |= {"dadaptadampreprint": "dadaptation.experimental.DAdaptAdamPreprint"}
OPTIMIZER_NAMES |= {"dadaptadam": "dadaptation", "adamw8": "adamw8bit", "prodigy8bit": "prodigy"}
PRECISIONS = {"float": "fp32", "float32": "fp32", "float16": "fp16", "half": "fp16", "bfloat16": "bf16"}
IN_UNET_TRANSFORMERS = r"\.attentions\."
IN_UNET_BLOCKS = r"\.(attentions|resnets|downsamplers|upsamplers)\."

SETTINGS = by_name(
    {
        "w width": "w",
        "h height": "h",
        "d seed": "d",
        "s steps sample_steps": "s",
        "n neg negative_prompt": "n",
        "m network_multiplier": "m",
        "l cfg scale cfg_scale": "l",
        "g guidance_scale": "g",
        "ci control_image_path ctrl_img ctrl_img_1 ctrl_img_2 ctrl_img_3": "ci",
    }
)


def precision(word: str) -> str | None:
    return PRECISIONS.get(word, word) or None


def our_optimizer(name: str) -> str | None:
    """A dotted path may lead into a folder of some interface. Then only the class at its end counts."""
    module, _, last = name.rpartition(".")
    package = module.partition(".")[0]
    if package and (package in PACKAGES or importlib.util.find_spec(package)):
        return name
    in_torch = f"torch.optim.{last}" if isinstance(getattr(torch.optim, last, None), type) else None
    return OPTIMIZER_NAMES.get(last.lower(), in_torch)


def set_optimizer(job: Translation, key: str, default: str, arguments: Sequence[str], epsilon: float | None) -> None:
    """Its name and arguments, with the decay and epsilon that it has there where ours would be another."""
    name = str(job.get(key, default) or "").strip()
    ours = our_optimizer(name)
    if name and not ours and "optimizer" not in job.own:
        job.refuse(key, f"Give --optimizer one of {', '.join(OPTIMIZERS)}", name)
        return
    job.set("optimizer", ours, key)
    if "optimizer" in job.own:  # then the arguments were for another
        return
    values = parse_optimizer_args(job.own.get("optimizer_args") or arguments, "optimizer_args")
    takes_epsilon = re.search("(?i)adam|prodigy|dadapt", job.chosen("optimizer") or "")
    defaults = {"eps": epsilon if takes_epsilon else None}
    if job.is_whole and job.chosen("optimizer") in ADAMW:
        defaults["weight_decay"] = 0.01
    for argument, flag in (("eps", "adam_epsilon"), ("weight_decay", "adam_weight_decay")):
        if defaults.get(argument) and not (argument in values and "optimizer_args" in job.own):
            job.set(flag, values.pop(argument, defaults[argument]), key)
    if "weight_decay" in defaults and job.family.adamw_for_text:
        job.set("adam_weight_decay_text_encoder", values.get("weight_decay", job.chosen("adam_weight_decay")), key)
    job.set("optimizer_args", [f"{argument}={value}" for argument, value in values.items()], key)


def set_rates(job: Translation, key: str, denoisers: float | None, encoders: float | None) -> None:
    """Without a rate of its own, the encoder has the denoiser's."""
    job.set("learning_rate", denoisers or None, key)
    if encoders and encoders != denoisers:
        job.set("text_encoder_lr", encoders, key)
    elif job.is_whole:
        job.set("text_encoder_lr_scale", 1, key)


def chooses_layers(job: Translation) -> bool:
    """A LoRA that the job goes on from has the job's layers, unless it is the user's own choice."""
    follows_a_file = "init_lora" in job.own or (job.is_on("dim_from_weights") and job.chosen("init_lora"))
    return not (follows_a_file or job.chosen("full_finetune"))


def set_trained_parts(job: Translation, key: str, denoiser: bool, encoders: bool) -> None:
    if encoders and not job.family.clip_names:
        job.deviate(key, "this family's text encoder would not be trained")
    job.set("train_text_encoder", encoders and bool(job.family.clip_names), key)
    job.set("train_unet", None if denoiser else False, key)
    if job.is_whole and chooses_layers(job):
        job.set("text_encoder_lora_layers", ",".join([*CLIP_TARGETS, "fc1", "fc2"]), key)


def in_blocks(layer: str, job: Translation, with_convolutions: bool) -> bool:
    """Whether a layer is in the repeated blocks, as a transformer's modulation is too."""
    pattern = rf"^(\w*(transformer|mode)_blocks|{job.family.blocks})\."
    if job.family.denoiser_name == "unet":
        pattern = IN_UNET_BLOCKS if with_convolutions else IN_UNET_TRANSFORMERS
    return bool(re.search(pattern, layer))


def set_layers(job: Translation, key: str, conv: tuple[Any, Any], is_wanted: Callable[[str, str], bool]) -> None:
    """In the fewest words. `is_wanted` gets our name of a layer and the original. `conv` is a rank and an alpha."""
    if not (job.found_family and chooses_layers(job)):
        return
    denoiser = job.source.placeholder(job.family.denoiser_name)
    layers = [each for each in adaptable_layers(denoiser) if is_wanted(each, job.family.original_name(each, denoiser))]
    if not layers:
        job.refuse(key, "It leaves no layer to train")
        return
    if conv[0] and job.family.denoiser_name == "unet" and not job.chosen("lokr_full_rank"):
        job.set("conv_rank", conv[0], key)
        job.set("conv_alpha", conv[1], key)
        job.set("conv_rank_3x3", True, key)
    endings = unique(name_ending(layer, 1) for layer in layers)
    named = {layer for ending in endings for layer in layers_ending_in(adaptable_layers(denoiser), ending)}
    for depth in (0, 1, 2):
        blocks = unique(".".join(layer.split(".")[:depth]) for layer in layers) if depth else []
        prefixes = tuple(f"{block}." for block in blocks)
        if {layer for layer in named if not blocks or layer.startswith(prefixes)} == set(layers):
            job.set("lora_layers", ",".join(endings), key)
            job.set("lora_blocks", ",".join(blocks) or None, key)
            return
    job.set("lora_layers", ",".join(each for each in layers if not job.family.is_idle(each, job.args)), key)


def set_lokr(job: Translation, key: str, factor: float | None, is_full_rank: bool) -> None:
    """A factor of -1 is the balanced one."""
    job.set("adapter", "lokr", key)
    job.set("lokr_factor", int(factor) if factor and factor > 0 else None, key)
    job.set("lokr_full_rank", is_full_rank or None, key)


def has_guidance(job: Translation) -> bool:
    return bool(job.found_family and job.source.denoiser_config.get("guidance_embeds"))


def whole_side(job: Translation, side: float) -> int:
    """Those trainers round a side down to what the model takes."""
    multiple = job.family.multiple
    return max(multiple, int(side) // multiple * multiple)


def set_resolutions(job: Translation, key: str, sides: Sequence[float]) -> None:
    rounded = sorted({whole_side(job, side) for side in sides})
    if rounded:
        job.set("resolutions" if len(rounded) > 1 else "resolution", ",".join(map(str, rounded)), key)


def set_shift_by_size(job: Translation, key: str, top: tuple[int, float], pixels_per_token: int = 16) -> None:
    """A shift whose logarithm rises in a line, from 0.5 at 256 tokens to the `top`. It is fixed for the run here."""
    sides = (
        DataOptions.of(job.args).training_resolutions
        if job.chosen("resolution") or job.chosen("resolutions")
        else [1024]
    )
    if job.chosen("aspect_ratio_buckets"):
        areas = [math.prod(size) for size in parse_buckets(job.chosen("aspect_ratio_buckets"), 1)]
    else:
        areas = [side**2 for side in sides]
    tokens = statistics.mean(areas) / pixels_per_token**2
    job.set("timestep_shift", round(math.exp(0.5 + (top[1] - 0.5) * (tokens - 256) / (top[0] - 256)), 3), key)
    if len(areas) > 1:
        job.differ(key, "every resolution gets the shift of their mean size")


def set_floor(job: Translation, key: str, lowest_rate: Any) -> None:
    rate = job.chosen("learning_rate")
    if lowest_rate and rate:
        job.set("lr_floor", REAL(str(lowest_rate)) / rate, key)


def set_folder_rules(job: Translation, key: str, search: str, uncaptioned: str) -> None:
    """Those trainers take every picture that they find, whatever it is called."""
    job.set("photo_search", search, key)
    job.set("uncaptioned_photos", uncaptioned, key)
    job.set("keep_doubtful_pictures", True, key)


def set_plain_text(job: Translation, key: str) -> None:
    """For a whole job: no mark in a caption means anything, and CLIP reads one window, unless a key says so."""
    for flag in ("keep_tokens_separator", "secondary_separator"):
        job.options.setdefault(flag, "")
        job.sources.setdefault(flag, key)
    job.set("caption_wildcards", False, key)
    if job.family.clip_names and not job.family.flow_matching and not job.chosen("tokenizer_max_length"):
        job.set("tokenizer_max_length", 77, key)


def agreed(job: Translation, key: str, values: Sequence[Any]) -> Any:
    """The value that several folders have for a setting which holds for the whole run here."""
    meant = [None if job.table.does_nothing(key, value) else value for value in values]
    matters = key in job.table.keys and key not in (*job.table.needless, *job.table.different)
    if matters and any(value != meant[0] for value in meant) and key not in job.table.refused:
        job.deviate(key, "it holds for all the folders here, so each would get the first value that is given")
    return next((value for value in meant if value is not None), None)


def with_classes(job: Translation, key: str, subjects: list[dict[str, Any]], classes: list[dict[str, Any]]) -> None:
    """Give each subject the folder of class images that its prompt names, or else the first."""
    unused = list(classes)
    for subject in subjects:
        prompt = subject.get("instance_prompt") or ""
        named = [each for each in classes if mentions(prompt, Subject(each.get("instance_prompt") or "?").trigger)]
        own = (named or unused or classes)[0]
        subject |= {"class_prompt": own.get("instance_prompt"), "class_data_dir": own["instance_data_dir"]}
        unused = [each for each in unused if each is not own]
    if unused:
        job.deviate(
            key, f"a subject has one folder of class images, so {unused[0]['instance_data_dir']} would go unused"
        )
    job.set("with_prior_preservation", True, key)
    job.set("generate_class_images", False, key)
    job.set("alternate_class_images", job.is_whole or None, key)


def set_subjects(job: Translation, key: str, folders: list[dict[str, Any]]) -> None:
    """Each folder is an entry of --concepts_list, with is_reg if it holds class images."""
    subjects = [dict(folder) for folder in folders if not folder.get("is_reg")]
    classes = list({folder["instance_data_dir"]: folder for folder in folders if folder.get("is_reg")}.values())
    is_overridden = "resolution" in job.own or "resolutions" in job.own
    if is_overridden or len({subject.get("resolution") for subject in subjects}) == 1:
        subjects = [subject | {"resolution": None} for subject in subjects]
    if classes and subjects:
        with_classes(job, key, subjects, classes)
    entries = [{name: value for name, value in each.items() if value and name != "is_reg"} for each in subjects]
    if not entries:
        job.refuse(key, "It names no folder of photos")
    elif len(entries) == 1 and fits_the_flags(entries[0]):
        for name, value in entries[0].items():
            job.set(name, value, key)
    else:
        job.set("concepts_list", json.dumps(entries, ensure_ascii=False, default=str), key)
        job.set("paired_concepts", any("reference_dir" in entry for entry in entries) or None, key)


def fits_the_flags(entry: dict[str, Any]) -> bool:
    has_prompts = "instance_prompt" in entry or "reference_dir" in entry
    return has_prompts and "metadata_file" not in entry and "class_data_dir" not in entry


def set_memory_and_adapter(job: Translation, key: str) -> None:
    """A whole job is fitted to the GPU, in place of its own memory options, and gets no adapter that it lacks."""
    if not job.is_whole:
        return
    if has_gpu():
        job.set("gpu_memory_gb", "auto", key)
    has_an_adapter = job.found_family and (job.source.distillation or job.family.training_adapter)
    if has_an_adapter and not job.chosen("training_adapter"):
        job.set("training_adapter", NO_ADAPTER, key)


# ---- Sample prompts


def read_prompt_file(path: Path) -> list[Any]:
    """A prompt to a line; or TOML or JSON, in which a prompt may be a mapping of its settings."""
    text = read_text(path, MAX_CONFIG_BYTES)
    with as_user_error(f"Cannot parse {path}", "Mend it, or write a prompt to a line in a .txt file."):
        if path.suffix.lower() == ".toml":
            shared = dict(tomllib.loads(text)["prompt"])
            return [shared | entry for entry in shared.pop("subset", [{}])]
        if path.suffix.lower() == ".json":
            return as_list(json.loads(text))
    lines = [line.strip() for line in text.split("\n")]
    return [line for line in lines if line and not line.startswith("#")]


def settings_of(entry: Any) -> tuple[str, list[tuple[str, Any]]]:
    fields = dict(entry) if isinstance(entry, dict) else {"prompt": entry}
    text, *rest = re.split(r"\s--(\w+)(?=\s|$)", str(fields.pop("prompt", None) or ""))
    pairs = [(name, item) for name, value in fields.items() for item in as_list(value)]
    return text.strip(), pairs + [(name, value.strip()) for name, value in zip(rest[::2], rest[1::2], strict=True)]


def our_guidance(job: Translation, value: Any) -> float:
    """Theirs counts from 1 on every model."""
    return max(0, REAL(str(value)) - (1 - job.family.no_guidance))


def our_prompt(job: Translation, key: str, entry: Any) -> str:
    text, pairs = settings_of(entry)
    settings: dict[str, Any] = {}
    for name, value in pairs:
        letter = SETTINGS.get(name.lower())
        if value == "" or value is False:
            continue
        if not letter:
            job.differ(key, f"the setting {name} of a prompt is left out")
        elif letter == "ci":
            text += f" --ci {value}"
        elif letter in "wh":
            settings[letter] = whole_side(job, REAL(str(value)))
        elif letter != "d" or REAL(str(value)) >= 0:  # -1 asks for any seed
            settings[letter] = our_guidance(job, value) if letter in "lg" else value
    return text + "".join(f" --{letter} {value}" for letter, value in settings.items())


def set_prompts(job: Translation, key: str, entries: list[Any]) -> None:
    prompts = [our_prompt(job, key, entry) for entry in entries]
    if not prompts and key in job.typed:
        job.refuse(key, "Write a prompt in its file")
    if DataOptions.of(job.args).has_pairs and not job.chosen("validation_image"):
        edits = [prompt for prompt in prompts if " --ci " in prompt]
        if edits != prompts:
            job.differ(key, "a prompt without a picture to edit is not sampled")
        prompts = edits
    job.set("validation_prompt", prompts, key)
    if job.is_whole:
        job.set("num_validation_images", 1, key)
