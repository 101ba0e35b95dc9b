"""Loading components from one .safetensors file. diffusers converts them, and they are checked to be whole."""

import re
from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from dreambooth_tools.basics import patches
from dreambooth_tools.basics.console import format_first_few
from dreambooth_tools.basics.definitions import Args, Tensors
from dreambooth_tools.basics.errors import UserError, blame
from dreambooth_tools.families.base import Family
from dreambooth_tools.sources.configs import class_and_config_folder, pipeline_source, placeholder_model
from dreambooth_tools.sources.weight_files import COMPONENT_PREFIXES, denoiser_tensors, has_component


def components_in_file(keys: Collection[str], family: type[Family]) -> list[str]:
    """The components that are taken from a base in one file. For a transformer's encoders, see `encoder_files`."""
    if family.flow_matching:
        has_vae = family.encoder_flags and has_component(keys, "vae")  # diffusers converts no later family's
        return [family.denoiser_name, "vae"] if has_vae else [family.denoiser_name]
    return [family.denoiser_name, *(name for name in COMPONENT_PREFIXES if has_component(keys, name))]


def convert_clip(model_class: Any, tensors: Tensors, config: str, **options: Any) -> nn.Module:
    from diffusers.loaders.single_file_utils import create_diffusers_clip_model_from_ldm

    older_names = r"^(cond_stage_model\.transformer\.)(?!text_model\.)"  # as transformers once saved CLIP
    tensors = {re.sub(older_names, r"\1text_model.", key): value for key, value in tensors.items()}
    return create_diffusers_clip_model_from_ldm(model_class, tensors, config=config, **options)


def convert_newer_vae(model_class: Any, tensors: Tensors, config: str, dtype: torch.dtype) -> nn.Module:
    """For these VAEs, diffusers has a converter but calls none."""
    from diffusers.loaders.single_file_utils import convert_wan_vae_to_diffusers

    if "decoder.middle.0.residual.0.gamma" in tensors:
        tensors = convert_wan_vae_to_diffusers(tensors)
    model = model_class.from_config(model_class.load_config(config))
    model.load_state_dict(tensors)
    return nn.Module.to(model.eval(), dtype)


def convert_with_diffusers(model_class: Any, tensors: Tensors, config: str, **options: Any) -> nn.Module:
    with patches.quantizing_a_single_file():
        model = model_class.from_single_file(dict(tensors), config=config, **options)
    patches.restore_fp32_layers(model)
    return model


def check_weight_count(tensors: Tensors, model: nn.Module) -> None:
    """diffusers would drop a guidance embedding or a block that the config lacks."""
    in_file = sum(tensor.numel() for tensor in tensors.values())
    needed = sum(tensor.numel() for tensor in model.state_dict().values())
    if not needed <= in_file < 1.0001 * needed:
        raise ValueError(f"it has {in_file:,} weights, and the config asks for {needed:,}")


def load_from_file(component: str, tensors: Tensors, file: str, args: Args, **options: Any) -> nn.Module:
    """One component, from the tensors of a file."""
    import diffusers

    model_class, config = class_and_config_folder(args, component)
    source, _ = pipeline_source(args)
    remedy = f"Check that the file is whole, and that {source} is of the same family and size."
    with blame(f"The {component} in {file} did not load whole", remedy):
        if component.startswith("text_encoder"):
            model = convert_clip(model_class, tensors, config, **options)
        elif component != "vae":
            tensors = denoiser_tensors(tensors)
            check_weight_count(tensors, placeholder_model(args, component))
            model = convert_with_diffusers(model_class, tensors, config, **options)
        elif model_class is diffusers.AutoencoderKL:
            model = convert_with_diffusers(model_class, tensors, config, **options)
        elif any(key.startswith("encoder.down.") for key in tensors):
            problem = f"{file} has the original's names, unknown to {model_class.__name__}"
            raise UserError(f"{problem}. Give a diffusers VAE.")
        else:
            model = convert_newer_vae(model_class, tensors, config, options["torch_dtype"])
        missing = [name for name, weight in model.named_parameters() if weight.is_meta]
        if missing:
            raise ValueError(f"it lacks {format_first_few(missing)}")
    return model
