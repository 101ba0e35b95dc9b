"""Reading a LoRA in any form that diffusers takes."""

import inspect
import re
from pathlib import Path
from typing import Any

from torch import nn

from dreambooth_tools.basics import patches
from dreambooth_tools.basics.console import warn
from dreambooth_tools.basics.definitions import Args, Tensors
from dreambooth_tools.basics.errors import UserError, blame
from dreambooth_tools.families.base import Family
from dreambooth_tools.lora.export import export_key
from dreambooth_tools.lora.layers import is_lora
from dreambooth_tools.sources.configs import placeholder_model


def placeholder_pipeline(args: Args, family: type[Family]) -> tuple[Any, nn.ModuleDict]:
    """A pipeline that has only the components that take a LoRA, without their weights; and those components."""
    import diffusers

    components = {name: placeholder_model(args, name) for name in (family.denoiser_name, *family.clip_names)}
    pipeline_class = getattr(diffusers, family.pipeline)
    parameters = inspect.signature(pipeline_class).parameters.values()
    absent = {parameter.name: None for parameter in parameters if parameter.default is parameter.empty}
    return pipeline_class(**absent | family.left_out | components), nn.ModuleDict(components)


def load_with_diffusers(file: Path, args: Args, family: type[Family]) -> Tensors:
    """A LoRA's tensors under the keys of our own files, with its strength multiplied into lora_B."""
    pipe, components = placeholder_pipeline(args, family)
    patches.tolerate_old_torchao()
    with patches.ignoring_unknown_lora_settings():
        pipe.load_lora_weights(file.parent, weight_name=file.name, adapter_name="default", low_cpu_mem_usage=False)
    tensors = {}
    for name, parameter in components.named_parameters():
        if not is_lora(name):
            continue
        if "magnitude" in name and not parameter.any():  # it is the placeholder's, and not the file's
            continue
        layer: Any = components.get_submodule(name.partition(".lora_")[0])
        scale = layer.scaling["default"] if ".lora_B." in name else 1
        tensors[export_key(name)] = parameter.data * scale
    return tensors


def read_lora(file: Path, flag: str, args: Args, family: type[Family]) -> Tensors:
    """Those tensors, once the LoRA is known to fit the base."""
    from diffusers.models.model_loading_utils import load_state_dict

    with blame(f"Cannot read {flag} {file}", f"Give the file of a LoRA for this base, a {family.pipeline}."):
        stored = load_state_dict(str(file))  # it runs no pickled code
        other_kind = re.search(r"lokr|hada|oft_|lora_B\.bias", " ".join(stored))
        if other_kind:
            raise UserError(f"{flag} {file} has {other_kind[0]} tensors, which a LoRA cannot hold. Give a plain LoRA.")
        tensors = load_with_diffusers(file, args, family)
        if not tensors:
            raise ValueError("diffusers finds none of the base's layers in it")
    in_file = sum(value.numel() for key, value in stored.items() if not key.endswith(".alpha"))
    lost = in_file - sum(value.numel() for value in tensors.values())
    if lost > 0:
        warn(f"diffusers' loader leaves out {lost:,} of the {in_file:,} weights of {file}, and so does {flag}.")
    return tensors
