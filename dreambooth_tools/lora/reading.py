"""Reading a LoRA, whoever wrote it."""

import inspect
import re
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from dreambooth_tools.basics import patches
from dreambooth_tools.basics.console import format_first_few
from dreambooth_tools.basics.definitions import Args, Tensors
from dreambooth_tools.basics.earlier_releases import has_signature
from dreambooth_tools.basics.errors import UserError, blame
from dreambooth_tools.basics.notes import counted, note
from dreambooth_tools.families.base import Family
from dreambooth_tools.lora.export import export_key
from dreambooth_tools.lora.kohya import FOR_COMFYUI
from dreambooth_tools.lora.layers import is_lora
from dreambooth_tools.lora.layouts import match_layers
from dreambooth_tools.lora.peft_settings import diffusers_header, with_alphas
from dreambooth_tools.options.parser import Conditions, Parser
from dreambooth_tools.sources.configs import placeholder_model

PARTIAL_FLAG = "--allow_partial_lora"
DOWN_ENDINGS = ("lora_down.weight", "lora_A.weight", "lora.down.weight")


def placeholder_components(args: Args, family: type[Family]) -> nn.ModuleDict:
    """Those that take a LoRA, without their weights."""
    return nn.ModuleDict({name: placeholder_model(args, name) for name in (family.denoiser_name, *family.clip_names)})


def placeholder_pipeline(args: Args, family: type[Family]) -> tuple[Any, nn.ModuleDict]:
    """A pipeline that has only those components; and the components."""
    import diffusers

    components = placeholder_components(args, family)
    pipeline_class = getattr(diffusers, family.pipeline)
    parameters = inspect.signature(pipeline_class).parameters.values()
    absent = {parameter.name: None for parameter in parameters if parameter.default is parameter.empty}
    return pipeline_class(**absent | family.left_out | dict(components.items())), components


def add_flags(parser: Parser) -> None:
    add = parser.section("What trains", resume="accept")
    nothing_is_read: Conditions = {
        "without --init_lora or --training_adapter": lambda args: not (args.init_lora or args.training_adapter)
    }
    add(PARTIAL_FLAG, bool, False, "Use a LoRA even if some of its weights have to be left out.", idle=nothing_is_read)


def leave_out_weights(keys: Sequence[str], problem: str, remedy: str, args: Args) -> None:
    """Stop, unless the user has allowed a LoRA to be used in part."""
    if not args.allow_partial_lora:
        raise UserError(f"{problem}: {format_first_few(keys)}. {remedy}, or add {PARTIAL_FLAG} to go on without them.")
    note(f"left out: {counted(keys, 'tensor')} of a LoRA that was given", keys)


def load_with_diffusers(file: Path, args: Args, family: type[Family]) -> tuple[Tensors, dict[str, float]]:
    """A LoRA's tensors under the keys of our own files, and the strength of each lora_B."""
    pipe, components = placeholder_pipeline(args, family)
    patches.tolerate_old_torchao()
    with patches.ignoring_unknown_lora_settings():
        pipe.load_lora_weights(file.parent, weight_name=file.name, adapter_name="default", low_cpu_mem_usage=False)
    tensors = {}
    scales = {}
    for name, parameter in components.named_parameters():
        if not is_lora(name):
            continue
        if "magnitude" in name and not parameter.any():  # it is the placeholder's, and not the file's
            continue
        tensors[export_key(name)] = parameter.data
        if ".lora_B." in name:
            layer: Any = components.get_submodule(name.partition(".lora_")[0])
            scales[export_key(name)] = layer.scaling["default"]
    return tensors, scales


def dropped_keys(stored: Tensors, header: dict[str, str] | None, args: Args, family: type[Family]) -> list[str]:
    """The tensors that diffusers' loader leaves out.

    It renames, splits, repeats and scales them, so no count tells. A copy is loaded in which each tensor is filled
    with a number of its own, and scaled by 1; those whose numbers do not arrive are dropped.
    """
    weights = [key for key, value in stored.items() if not key.endswith(".alpha") and value.any()]
    numbers = {key: float(index) for index, key in enumerate(weights, start=1)}
    marked = {}
    for key, value in stored.items():
        if key.endswith(".alpha"):
            layer = key.removesuffix("alpha")
            downs = [stored[layer + ending] for ending in DOWN_ENDINGS if layer + ending in stored]
            marked[key] = torch.tensor(float(len(downs[0]))) if downs else value
        else:
            marked[key] = torch.full(value.shape, numbers.get(key, 0.0))
    arrived = set()
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "marked.safetensors")
        safetensors.torch.save_file(marked, copy, header)  # without it, diffusers 0.39 finds no layer of CLIP
        for value in load_with_diffusers(copy, args, family)[0].values():
            arrived.update(value.unique().tolist())
    return [key for key, number in numbers.items() if number not in arrived]


def read_with_diffusers(file: Path, stored: Tensors, args: Args, family: type[Family]) -> tuple[Tensors, list[str]]:
    """The tensors that its loader takes, each at its strength, and the keys of those that it leaves out."""
    tensors, scales = load_with_diffusers(file, args, family)
    scaled = {key: value * scales.get(key, 1) for key, value in tensors.items()}
    return scaled, dropped_keys(stored, diffusers_header(file), args, family)


def read_any_layout(file: Path, stored: Tensors, args: Args, family: type[Family]) -> tuple[Tensors, list[str]]:
    """By the base's layers, unless diffusers takes more: it knows XLabs' layout among others."""
    tensors, left_out = match_layers(with_alphas(stored, file), placeholder_components(args, family), family)
    if has_signature(file) and any(key.endswith(".dora_scale") for key in stored):
        tensors = {key + FOR_COMFYUI if "magnitude" in key else key: value for key, value in tensors.items()}
    if left_out:
        with suppress(Exception):  # its converters raise many kinds over a layout that they do not know
            theirs, dropped = read_with_diffusers(file, stored, args, family)
            if theirs and len(dropped) < len(left_out):
                return theirs, dropped
    return tensors, left_out


def read_lora(file: Path, flag: str, args: Args, family: type[Family]) -> Tensors:
    """A LoRA's tensors under the keys of our own files, with their strengths multiplied in."""
    from diffusers.models.model_loading_utils import load_state_dict

    remedy = "Check the path. If the file is cut short, a web page or a Git LFS pointer, download it again."
    with blame(f"Cannot read {flag} {file}", remedy):
        stored = load_state_dict(str(file))  # it runs no pickled code
    with blame(f"Cannot read {flag} {file}", f"Give the file of a LoRA for this base, a {family.pipeline}."):
        other_kind = re.search(r"lokr|hada|oft_|lora_mid|lora_B\.bias", " ".join(stored))
        if other_kind:
            raise UserError(f"{flag} {file} has {other_kind[0]} tensors, which a LoRA cannot hold. Give a plain LoRA.")
        tensors, left_out = read_any_layout(file, stored, args, family)
        if not tensors:
            raise ValueError(
                f"none of its tensors is a LoRA of one of the base's layers: {format_first_few([*stored])}"
            )
    if left_out:
        problem = f"The base has no place for {counted(left_out, 'tensor')} of {flag} {file}"
        leave_out_weights(left_out, problem, "Give a plain LoRA of its denoiser and CLIP encoders", args)
    return tensors
