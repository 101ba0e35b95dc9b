"""The strengths that PEFT's settings give a LoRA's layers. Its tensors alone do not tell them."""

import json
import math
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors
import torch

from dreambooth_tools.basics.definitions import MIB, Tensors
from dreambooth_tools.basics.errors import blame
from dreambooth_tools.basics.files import read_text
from dreambooth_tools.basics.notes import note
from dreambooth_tools.lora.layouts import ENDING

PEFT_CONFIG = "adapter_config.json"
Settings = dict[str, dict[str, Any]]  # by the start of the keys that each holds for


def diffusers_header(file: Path) -> dict[str, str] | None:
    """The header, if diffusers' settings are in it."""
    with suppress(safetensors.SafetensorError), safetensors.safe_open(file, "pt") as opened:
        header = opened.metadata() or {}
        if "lora_adapter_metadata" in header:
            return header
    return None


def read_settings(file: Path) -> Settings:
    """From the config in a PEFT folder, or from diffusers' header, which has them for each component."""
    config = file.with_name(PEFT_CONFIG)
    if file.stem == "adapter_model" and config.is_file():
        with blame(f"Cannot parse {config}", "Restore it: it holds the LoRA's strength."):
            return {"": dict(json.loads(read_text(config, MIB)))}
    header = diffusers_header(file)
    if file.stem == "adapter_model" and not header:
        note(f"assumed: an alpha equal to the rank, since no {PEFT_CONFIG} lies beside the LoRA", [file])
    settings: Settings = {}
    for key, value in json.loads(header["lora_adapter_metadata"]).items() if header else ():
        component, dot, name = key.rpartition(".")
        settings.setdefault(component + dot, {})[name] = value
    return settings


def alpha_of(layer: str, rank: int, settings: dict[str, Any]) -> float:
    """The alpha that gives a layer its strength as alpha / rank."""
    patterns = settings.get("alpha_pattern") or {}
    names = [layer, layer.removeprefix("text_model.")]
    own = (alpha for key, alpha in patterns.items() if any(re.fullmatch(rf"(.*\.)?({key})", name) for name in names))
    alpha = next(own, settings.get("lora_alpha", rank))
    return alpha * math.sqrt(rank) if settings.get("use_rslora") else alpha


def with_alphas(stored: Tensors, file: Path) -> Tensors:
    """A file's tensors, with an alpha for each layer that has its strength in the settings."""
    settings = read_settings(file)
    alphas = {}
    for key, value in stored.items():
        ending = ENDING.search(key)
        starts = [start for start in settings if key.startswith(start)]
        if ending and ending["down"] and starts:
            path = key[: ending.start()]
            start = max(starts, key=len)
            layer = path.removeprefix(start).removeprefix("base_model.model.")
            alphas[f"{path}.alpha"] = torch.tensor(alpha_of(layer, len(value), settings[start]), dtype=torch.float64)
    return alphas | stored
