"""The LoRA as ComfyUI, A1111 and sd-scripts name it, with its true alpha."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dreambooth_tools.basics.definitions import Tensors
from dreambooth_tools.families.base import Family
from dreambooth_tools.lora.export import export_key
from dreambooth_tools.lora.layers import rank_and_alpha

FOR_COMFYUI = ".for_comfyui"  # ends the key of a magnitude that was read from one of our own kohya files
KOHYA_PARTS = {"A": "lora_down.weight", "B": "lora_up.weight", "magnitude_vector": "dora_scale"}


def frozen_rows(layer: Any) -> Iterator[Tensor]:
    """A layer's own weight in fp32, as a matrix of outputs by inputs, a few rows at a time to save memory."""
    from peft.utils.integrations import dequantize_bnb_weight, get_bnb_param_type

    base = getattr(layer, "base_layer", layer)
    weight = base.weight
    if get_bnb_param_type(weight):
        weight = dequantize_bnb_weight(weight, getattr(base, "state", None))
    for rows in weight.detach().flatten(1).split(512):
        yield rows.float()


def norm_ratios(down: Tensor, up: Tensor, layer: Any) -> Tensor:
    """DoRA divides each row by its norm with the update, and ComfyUI by its norm without. These are their ratios."""
    ratios = []
    for rows, up_rows in zip(frozen_rows(layer), up.flatten(1).split(512), strict=True):
        updated = torch.addmm(rows, up_rows.to(rows.device), down.flatten(1).to(rows.device))
        ratios.append(rows.norm(dim=1) / updated.norm(dim=1).clamp(min=1e-12))
    return torch.cat(ratios)


def magnitude_for_comfyui(magnitude: Tensor, down: Tensor, up: Tensor, layer: Any) -> Tensor:
    rescaled = magnitude.flatten() * norm_ratios(down, up, layer).to(magnitude.device)
    return rescaled.view(-1, *[1] * (down.ndim - 1))  # to broadcast over the layer's weight


def with_true_magnitudes(tensors: Tensors, pipe: Any) -> Tensors:
    """A LoRA that has been read, with that rescaling undone. Only the loaded base can tell by how much."""
    result = {}
    for key, value in tensors.items():
        if key.endswith(FOR_COMFYUI):
            path = key.partition(".lora_")[0]
            component, name = path.split(".", 1)
            model = getattr(pipe, component)
            layer = model.get_submodule(name if hasattr(model, "text_model") else name.removeprefix("text_model."))
            ratios = norm_ratios(tensors[f"{path}.lora_A.weight"], tensors[f"{path}.lora_B.weight"], layer)
            value = value / ratios.cpu().clamp(min=1e-12).view_as(value)
        result[key.removesuffix(FOR_COMFYUI)] = value
    return result


def kohya_tensors(lora: Tensors, family: Family) -> Tensors:
    tensors = {}
    for name, value in lora.items():
        path, part = export_key(name).removesuffix(".weight").split(".lora_")
        component, layer = path.split(".", 1)
        key = family.kohya_name(component, layer)
        rank, alpha = rank_and_alpha(name, family.args)
        if part == "magnitude_vector":
            down = lora[name.replace("magnitude_vector", "A")]
            up = lora[name.replace("magnitude_vector", "B")] * alpha / rank
            own_name = name.partition(".lora_")[0].partition(".")[2]
            value = magnitude_for_comfyui(value, down, up, getattr(family.pipe, component).get_submodule(own_name))
        tensors[f"{key}.{KOHYA_PARTS[part]}"] = value
        tensors[f"{key}.alpha"] = torch.tensor(float(alpha))
    return tensors


def kohya_header(family: Family) -> dict[str, str]:
    args = family.args
    title = Path(args.output_dir).resolve().name if args.output_name == "pytorch_lora_weights" else args.output_name
    predicts_velocity = family.scheduler.config.get("prediction_type") == "v_prediction"
    header = {
        "ss_network_module": "networks.lora",
        "ss_network_dim": str(args.rank),
        "ss_network_alpha": str(args.lora_alpha),
        "ss_output_name": title,
        "modelspec.sai_model_spec": "1.0.1",
        "modelspec.implementation": "diffusers",
        "modelspec.title": title,
        "modelspec.resolution": f"{args.resolution}x{args.resolution}",
        "modelspec.prediction_type": "v" if predicts_velocity else "epsilon",
    }
    if family.flow_matching:
        del header["modelspec.prediction_type"]
    return header | family.kohya_header()
