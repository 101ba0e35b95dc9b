"""Text encoders in files of their own, as ComfyUI and sd-scripts keep them."""

import re
from typing import Any

import torch

from dreambooth_tools.basics.console import format_first_few
from dreambooth_tools.basics.definitions import Args, Tensors
from dreambooth_tools.basics.errors import UserError, blame
from dreambooth_tools.families.base import Family
from dreambooth_tools.options.parser import Parser
from dreambooth_tools.options.rules import is_single_file
from dreambooth_tools.options.types import path_text
from dreambooth_tools.sources.configs import class_and_config_folder, placeholder_model
from dreambooth_tools.sources.weight_files import SCALED_FP8, USE_UNQUANTIZED, inspect_single_file, open_weights

COMFYUI_PREFIX = r"^(text_encoders\.\w+\.)?(transformer\.)?"


def add_flags(parser: Parser) -> None:
    add = parser.section("Model")
    for flag, encoder in (("--clip_l", "CLIP-L"), ("--clip_g", "CLIP-G"), ("--t5xxl", "T5")):
        add(flag, path_text, None, f"A .safetensors file in place of the base's {encoder} encoder.")


def own_share(tensors: Tensors, flag: str) -> Tensors:
    """Of a file that holds a whole model, one encoder's tensors."""
    return {key: value for key, value in tensors.items() if key.startswith(f"text_encoders.{flag}.")}


def encoder_files(args: Args, family: type[Family]) -> dict[str, str]:
    """By their components: the files that are given, or else the base's own if it holds that encoder unquantized."""
    in_base = inspect_single_file(args).tensors if family.encoder_flags and is_single_file(args) else {}
    files = {}
    for name, flag in family.encoder_flags.items():
        own = own_share(in_base, flag)
        is_in_base = len(own) > 2 and not any(re.search(SCALED_FP8, key) for key in own)  # a stub has a tensor or two
        files[name] = getattr(args, flag) or (args.pretrained_model_name_or_path if is_in_base else None)
    return {name: file for name, file in files.items() if file}


def encoder_tensors(component: str, args: Args, family: type[Family], needs_values: bool = False) -> Tensors:
    """A file's tensors under the encoder's own names, once they are known to make all of it. None is read yet."""
    flag = f"--{family.encoder_flags[component]}"
    file = encoder_files(args, family)[component]
    is_the_base = file == args.pretrained_model_name_or_path
    stored = (
        inspect_single_file(args).tensors if is_the_base and not needs_values else open_weights(file, flag, args)[0]
    )
    stored = own_share(stored, family.encoder_flags[component]) or stored
    if any(re.search(SCALED_FP8, key) for key in stored):
        raise UserError(f"{flag} {file} is scaled FP8 or the like. {USE_UNQUANTIZED}.")
    stored = {re.sub(COMFYUI_PREFIX, "", key).removeprefix("text_model."): stored[key] for key in stored}
    tensors = {}
    missing = []
    for name, weight in placeholder_model(args, component).state_dict().items():
        own_name = "shared.weight" if name == "encoder.embed_tokens.weight" else name.removeprefix("text_model.")
        found = stored.get(own_name)
        if found is None and (flag, name) == ("--clip_l", "text_projection.weight"):  # SD 3 has none there
            found = torch.eye(*weight.shape)
        if found is not None and found.shape == weight.shape:
            tensors[name] = found
        else:
            missing.append(own_name)
    if missing and is_the_base:
        raise UserError(f"The {component} in {file} lacks {format_first_few(missing)}. Give its own file to {flag}.")
    if missing:
        problem = (
            f"{flag} {file} is not this base's {component}: it lacks, at their sizes, {format_first_few(missing)}"
        )
        raise UserError(f"{problem}. Give that encoder's file, or remove the flag to take the base's own.")
    return tensors


def load_encoder(component: str, args: Args, family: type[Family], dtype: torch.dtype) -> Any:
    model_class, folder = class_and_config_folder(args, component)
    tensors = encoder_tensors(component, args, family, needs_values=True)
    with blame(f"Cannot load --{family.encoder_flags[component]}", "Remove it, to take the base's own encoder."):
        config = model_class.config_class.from_pretrained(folder)
        return model_class.from_pretrained(None, config=config, state_dict=tensors, dtype=dtype)
