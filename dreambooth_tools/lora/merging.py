"""Several LoRAs as one, and one of several ranks at a single rank."""

import torch

from dreambooth_tools.basics.definitions import Tensors
from dreambooth_tools.basics.errors import UserError


def merge_loras(loras: list[Tensors], strengths: list[float]) -> Tensors:
    """A LoRA whose change is the sum of theirs: where several have a layer, their ranks stand side by side."""
    if any("magnitude" in key for lora in loras for key in lora):
        raise UserError("A DoRA is no sum of changes, and cannot be joined by another. Remove --second_lora.")
    parts: dict[str, list[torch.Tensor]] = {}
    for lora, strength in zip(loras, strengths, strict=True):
        for key, value in lora.items():
            parts.setdefault(key, []).append(value * strength if ".lora_B." in key else value)
    return {key: torch.cat(values, dim=1 if ".lora_B." in key else 0) for key, values in parts.items()}


def at_one_rank(lora: Tensors) -> Tensors:
    """The same change, padded with zeros. diffusers gives all layers one alpha, which scales unequal ranks wrongly."""
    rank = max(len(value) for key, value in lora.items() if ".lora_A." in key)
    padded = dict(lora)
    for key, value in lora.items():
        if "magnitude" not in key:
            dim = 1 if ".lora_B." in key else 0
            shape = list(value.shape)
            shape[dim] = rank - shape[dim]
            padded[key] = torch.cat([value, value.new_zeros(shape)], dim=dim)
    return padded
