"""What the trainers' rules share: layers, optimizers, sizes, subjects and memory."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from dreambooth_tools.basics.devices import has_gpu
from dreambooth_tools.basics.sequences import unique
from dreambooth_tools.data.subjects import Subject, mentions
from dreambooth_tools.foreign.translation import Translation
from dreambooth_tools.loading.quantization import multiplies_in_int8
from dreambooth_tools.lora.layers import CLIP_TARGETS, adaptable_layers, layers_ending_in, name_ending
from dreambooth_tools.optimisation.arguments import parse_optimizer_args
from dreambooth_tools.optimisation.optimizers import ADAMW, OPTIMIZERS
from dreambooth_tools.sources.configs import placeholder_model

BY_PACKAGE = {
    "torch.optim": "Adam Adagrad SGD RAdam NAdam",
    "bitsandbytes.optim": "Adam8bit Lion8bit AdEMAMix8bit PagedAdamW PagedAdamW8bit PagedAdamW32bit PagedLion8bit",
    "dadaptation": "DAdaptAdaGrad DAdaptAdan DAdaptLion DAdaptSGD",
    "schedulefree": "AdamWScheduleFree RAdamScheduleFree SGDScheduleFree",
    "prodigyplus": "ProdigyPlusScheduleFree",
}
OPTIMIZER_NAMES = {name.lower(): f"{package}.{name}" for package, row in BY_PACKAGE.items() for name in row.split()}
OPTIMIZER_NAMES |= {name: name for name in OPTIMIZERS}
OPTIMIZER_NAMES |= {"dadaptadam": "dadaptation", "adamw8": "adamw8bit", "prodigy8bit": "prodigy"}
PRECISIONS = {"float": "fp32", "float32": "fp32", "float16": "fp16", "half": "fp16", "bfloat16": "bf16"}
IN_UNET_TRANSFORMERS = r"\.attentions\."
IN_UNET_BLOCKS = r"\.(attentions|resnets|downsamplers|upsamplers)\."


def precision(word: str) -> str | None:
    return PRECISIONS.get(word, word) or None


def set_optimizer(job: Translation, key: str, default: str, arguments: Sequence[str], epsilon: float | None) -> None:
    """Its name and arguments, with the decay and epsilon that it has there where ours would be another."""
    name = str(job.get(key, default) or "").strip()
    if name and "." not in name and name.lower() not in OPTIMIZER_NAMES:
        job.refuse(key, f"Choose among {', '.join(OPTIMIZERS)}, or give an optimizer's dotted path", name)
        return
    job.set("optimizer", OPTIMIZER_NAMES.get(name.lower(), name) or None, key)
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


def set_trained_parts(job: Translation, key: str, denoiser: bool, encoders: bool) -> None:
    if encoders and not job.family.clip_names:
        job.differ(key, "this family's text encoder is not trained")
    job.set("train_text_encoder", encoders and bool(job.family.clip_names), key)
    job.set("train_unet", None if denoiser else False, key)
    if job.is_whole and not job.chosen("init_lora"):
        job.set("text_encoder_lora_layers", ",".join([*CLIP_TARGETS, "fc1", "fc2"]), key)


def layers_in_blocks(job: Translation, denoiser: nn.Module, with_convolutions: bool) -> list[str]:
    """Every layer of the blocks, a transformer's modulation too."""
    pattern = rf"^(\w*transformer_blocks|{job.family.blocks})\."
    if job.family.denoiser_name == "unet":
        pattern = IN_UNET_BLOCKS if with_convolutions else IN_UNET_TRANSFORMERS
    return [layer for layer in adaptable_layers(denoiser) if re.search(pattern, layer)]


def set_layers(job: Translation, key: str, conv: tuple[Any, Any], is_wanted: Callable[[str], bool]) -> None:
    """Those trainers' layers, in the fewest words. `conv` is the rank and alpha of a UNet's residual blocks."""
    if not job.found_family or job.chosen("init_lora"):
        return
    denoiser = placeholder_model(job.args, job.family.denoiser_name)
    layers = list(filter(is_wanted, layers_in_blocks(job, denoiser, with_convolutions=bool(conv[0]))))
    if not layers:
        job.refuse(key, "It leaves no layer to train")
        return
    job.set("conv_rank", conv[0], key)
    job.set("conv_alpha", conv[1] if conv[0] else None, key)
    endings = unique(name_ending(layer, 1) for layer in layers)
    named = {layer for ending in endings for layer in layers_ending_in(adaptable_layers(denoiser), ending)}
    for depth in (0, 1, 2):
        blocks = unique(".".join(layer.split(".")[:depth]) for layer in layers) if depth else []
        if {layer for layer in named if not blocks or ".".join(layer.split(".")[:depth]) in blocks} == set(layers):
            job.set("lora_layers", ",".join(endings), key)
            job.set("lora_blocks", ",".join(blocks) or None, key)
            return
    job.set("lora_layers", ",".join(layers), key)


def whole_side(job: Translation, side: float) -> int:
    """Those trainers round a side down to what the model takes."""
    multiple = job.family.multiple
    return max(multiple, int(side) // multiple * multiple)


def set_resolutions(job: Translation, key: str, sides: Sequence[float]) -> None:
    rounded = sorted({whole_side(job, side) for side in sides})
    if rounded:
        job.set("resolutions" if len(rounded) > 1 else "resolution", ",".join(map(str, rounded)), key)


def agreed(job: Translation, key: str, values: Sequence[Any]) -> Any:
    """The value that several folders have for a setting which holds for the whole run here."""
    meant = [None if job.table.does_nothing(key, value) else value for value in values]
    matters = key in job.table.keys and key not in (*job.table.needless, *job.table.different)
    if matters and any(value != meant[0] for value in meant) and key not in job.table.refused:
        job.refuse(key, "It holds for all the folders here. Give them one value")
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
        job.refuse(key, f"A subject has one folder of class images. Move {unused[0]['instance_data_dir']} into it")
    job.set("with_prior_preservation", True, key)
    job.set("generate_class_images", False, key)


def set_subjects(job: Translation, key: str, folders: list[dict[str, Any]]) -> None:
    """Each folder is an entry of --concepts_list, with is_reg if it holds class images."""
    by_name: dict[str, dict[str, Any]] = {}
    for folder in folders:  # one that is listed for each resolution counts once
        by_name.setdefault(json.dumps([folder["instance_data_dir"], folder.get("reference_dir")]), dict(folder))
    subjects = [folder for folder in by_name.values() if not folder.get("is_reg")]
    classes = [folder for folder in by_name.values() if folder.get("is_reg")]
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


def set_memory(job: Translation, key: str) -> None:
    """A whole job is fitted to the GPU, in place of its own memory options. `key` asks for a base in 8 bits."""
    if not has_gpu():
        job.idle += [key] if job.is_on(key) else []
        return
    if job.is_whole:
        job.set("gpu_memory_gb", "auto", key)
    if job.is_on(key):
        device: Any = torch.accelerator.current_accelerator()
        if job.family.flow_matching and not job.chosen("use_dora") and multiplies_in_int8(device):
            job.set("quantize", "int8", key)
        job.differ(key, "a transformer is held in int8 where the GPU multiplies in that, and otherwise unquantized")
