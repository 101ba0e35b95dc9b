"""LoRAs as other trainers name their tensors: a prefix, the path of a layer, and an ending.

diffusers has converters for some of these, but they drop layers, split fused ones only at the real widths, and give
some layers another's alpha. So a file is first matched against the base's own layers.
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dreambooth_tools.adapters.adapter import adaptable_layers, export_key
from dreambooth_tools.adapters.changes import LOKR_PARTS, is_lokr, is_whole, lokr_factors
from dreambooth_tools.models.families.base import Family
from dreambooth_tools.utils.basics import MIB, Tensors
from dreambooth_tools.utils.console import note
from dreambooth_tools.utils.errors import as_user_error
from dreambooth_tools.utils.files import read_text
from dreambooth_tools.utils.manifest import read_header

FOR_COMFYUI = ".for_comfyui"  # ends the key of a magnitude that was read from one of our own kohya files

SETTINGS_KEY = "lora_adapter_metadata"  # of diffusers' settings in a header
PEFT_CONFIG = "adapter_config.json"
Settings = dict[str, dict[str, Any]]  # by the start of the keys that each holds for

ADAPTER = r"(?:\.default(?:_\d+)?)?"
ENDING = re.compile(
    rf"\.(?:(?P<down>lora[._](?:down|A){ADAPTER}\.weight)|(?P<up>lora[._](?:up|B){ADAPTER}\.weight)|(?P<alpha>alpha)"
    rf"|(?P<magnitude>dora_scale|magnitude|lora_magnitude_vector{ADAPTER}(?:\.weight)?)"
    + "".join(rf"|(?P<{part}>lokr_{part}{ADAPTER})" for part in (*LOKR_PARTS, "scale", "rows"))
    + ")$"
)
WRAPPERS = "(?:base_model_model_|model_|pipe_|net_)?"
PREFIXES = {  # of each component, with _ for .
    "denoiser": "(?:lora_unet_|lora_transformer_|unet_|transformer_|diffusion_model_|dit_|lycoris_)",
    "transformer_2": "transformer_2_",
    "text_encoder": "(?:lora_te1?_|text_encoder_|(?:text_encoders_)?clip_l_(?:transformer_)?)(?:text_model_)?",
    "text_encoder_2": "(?:lora_te2_|text_encoder_2_|(?:text_encoders_)?clip_g_(?:transformer_)?)(?:text_model_)?",
}


class Target(NamedTuple):
    """A layer of the base that gets rows of a LoRA's layer."""

    key: str
    shape: torch.Size  # of its weight
    swaps_halves: bool = False  # diffusers has the scale before the shift, where the original has them the other way


def fused_order(layer: str) -> int:
    """Query, key, value, and then the feed-forward layer, whose gate comes first."""
    if layer.endswith("gate_layer"):
        return -1
    match = re.search(r"_([qkv])(_proj)?$", layer)
    return "qkv".index(match[1]) if match else 3


def index_of(name: str, model: Any, family: type[Family]) -> dict[str, list[Target]]:
    """A component's layers by each path that a file may have for them."""
    from diffusers.models.normalization import AdaLayerNormContinuous

    own = {}
    original = defaultdict(list)
    for layer in sorted(adaptable_layers(model), key=fused_order):
        target = Target(f"{name}.{layer}", model.get_submodule(layer).weight.shape)
        own[layer.removeprefix("text_model.").replace(".", "_")] = [target]
        if name in family.denoiser_names():
            swaps = isinstance(model.get_submodule(layer.rpartition(".")[0]), AdaLayerNormContinuous)
            path = family.original_name(layer, model).replace(".", "_")
            original[path].append(Target(target.key, target.shape, swaps))
            fused_path = re.sub(r"(?<=\d_)[qkv]_proj$", "qkv", path)  # FLUX.3's files have these apart or as one
            if fused_path != path:
                original[fused_path].append(target)
    return original | own


def indices_of(components: nn.ModuleDict, family: type[Family]) -> dict[str, dict[str, list[Target]]]:
    return {
        "denoiser" if name == family.denoiser_name else name: index_of(name, model, family)
        for name, model in components.items()
    }


def targets_of_path(path: str, indices: dict[str, dict[str, list[Target]]]) -> list[Target]:
    for component, index in indices.items():
        for prefix in (PREFIXES[component], "") if component == "denoiser" else (PREFIXES[component],):
            match = re.match(WRAPPERS + prefix, path)
            if match and path[match.end() :] in index:
                return index[path[match.end() :]]
    return []


def split_layer(path: str, parts: dict[str, Tensor], targets: list[Target]) -> Tensors:
    """A layer of the file as those of the base, with its strength multiplied in."""
    down = parts["down"].float()
    rank = len(down)
    up = parts["up"].float().flatten(1) * (float(parts.get("alpha", rank)) or rank) / rank
    rows = [target.shape[0] for target in targets]
    inputs = targets[0].shape[1:]
    if up.shape != (sum(rows), rank) or down[0].numel() != inputs.numel():
        sizes = f"{down[0].numel()} inputs and {len(up)} outputs, and the base's has {inputs.numel()} and {sum(rows)}"
        raise ValueError(f"its layer {path} has {sizes}")
    tensors = {}
    for target, own_up in zip(targets, up.split(rows), strict=True):
        if target.swaps_halves:
            own_up = own_up.roll(len(own_up) // 2, dims=0)
        tensors[export_key(f"{target.key}.lora_A.weight")] = down.reshape(rank, *inputs)
        tensors[export_key(f"{target.key}.lora_B.weight")] = own_up.reshape(-1, rank, *[1] * (len(inputs) - 1))
    magnitudes = parts["magnitude"].float().flatten().split(rows) if "magnitude" in parts else ()
    for target, own in zip(targets, magnitudes, strict=False):
        own = own.roll(len(own) // 2) if target.swaps_halves else own
        shape = (1, -1, 1, 1) if len(inputs) > 1 else (-1,)
        tensors[export_key(f"{target.key}.lora_magnitude_vector.weight")] = own.view(shape)
    return tensors


def split_lokr(path: str, parts: dict[str, Tensor], targets: list[Target]) -> Tensors:
    """The same for a LoKr. A Kronecker product cannot be cut anywhere, so each layer gets all of it, and its rows."""
    factors = lokr_factors(parts)
    small = factors["w1"]
    outputs = len(small) * len(factors["w2"] if "w2" in factors else factors["w2_a"])
    inputs = small.shape[1] * (factors["w2"] if "w2" in factors else factors["w2_b"])[0].numel()
    wanted = targets[0].shape[1:].numel(), sum(target.shape[0] for target in targets)
    if (inputs, outputs) != wanted:
        sizes = f"{inputs} inputs and {outputs} outputs, and the base's has {wanted[0]} and {wanted[1]}"
        raise ValueError(f"its layer {path} has {sizes}")
    if "w2" in factors:  # a layer may be a linear one in one layout, and a 1 x 1 convolution in another
        factors["w2"] = factors["w2"].reshape(len(factors["w2"]), -1, *targets[0].shape[2:])
    tensors: Tensors = {}
    start = 0
    for target in targets:
        own = dict(factors)
        if len(targets) > 1 or target.swaps_halves:
            own["rows"] = torch.tensor([start, start + target.shape[0], target.swaps_halves])
        tensors |= {export_key(f"{target.key}.lokr_{name}"): value for name, value in own.items()}
        start += target.shape[0]
    return tensors


def group_layers(stored: Iterable[str]) -> dict[str, dict[str, str]]:
    """The keys of each layer's tensors, by the layer's name and by what each is."""
    layers: dict[str, dict[str, str]] = defaultdict(dict)
    for key in stored:
        ending = ENDING.search(key.removesuffix(FOR_COMFYUI))
        if ending:
            part = str(ending.lastgroup) + (FOR_COMFYUI if key.endswith(FOR_COMFYUI) else "")
            layers[key[: ending.start()]][part] = key
    return layers


def parts_by_layer(lora: Tensors) -> dict[str, Tensors]:
    return {layer: {part: lora[key] for part, key in keys.items()} for layer, keys in group_layers(lora).items()}


def is_a_dora(layers: Iterable[dict[str, str]], stored: Tensors) -> bool:
    """In PEFT, every layer has a magnitude for each output. LyCORIS can have one for each input instead."""
    for keys in filter(is_whole, layers):
        if "magnitude" not in keys or is_lokr(keys):
            return False
        magnitude, outputs = stored[keys["magnitude"]], len(stored[keys["up"]])
        if magnitude.numel() != outputs or (keys["magnitude"].endswith("dora_scale") and len(magnitude) != outputs):
            return False
    return True


def match_layers(stored: Tensors, components: nn.ModuleDict, family: type[Family]) -> tuple[Tensors, list[str]]:
    """A file's tensors under the keys of our own files, and the keys of those that have no place in the base."""
    indices = indices_of(components, family)
    layers: dict[str, dict[str, str]] = defaultdict(dict)
    for path, keys in group_layers(stored).items():
        layers[path.replace(".", "_")] |= keys
    if not is_a_dora(layers.values(), stored):
        for keys in layers.values():
            keys.pop("magnitude", None)
    tensors: Tensors = {}
    taken = set()
    for path, keys in layers.items():
        targets = targets_of_path(path, indices)
        if targets and is_whole(keys):
            split = split_lokr if is_lokr(keys) else split_layer
            own = split(path, {part: stored[key] for part, key in keys.items()}, targets)
            if own.keys().isdisjoint(tensors):
                tensors |= own
                taken |= set(keys.values())
    left = [key for key in stored if key not in taken and not key.endswith(".alpha")]
    return tensors, [key for key in left if stored[key].float().any()]


# ---- The strengths that PEFT's settings give a LoRA's layers. Its tensors alone do not tell them


def header_with_settings(file: Path) -> dict[str, str] | None:
    """The header, if diffusers' settings are in it."""
    header = read_header(file)
    return header if SETTINGS_KEY in header else None


def read_settings(file: Path) -> Settings:
    """From the config in a PEFT folder, or from diffusers' header, which has them for each component."""
    config = file.with_name(PEFT_CONFIG)
    if file.stem == "adapter_model" and config.is_file():
        with as_user_error(f"Cannot parse {config}", "Restore it: it holds the LoRA's strength."):
            return {"": dict(json.loads(read_text(config, MIB)))}
    header = header_with_settings(file)
    if file.stem == "adapter_model" and not header:
        note(f"assumed: an alpha equal to the rank, since no {PEFT_CONFIG} lies beside the LoRA", [file])
    settings: Settings = {}
    for key, value in json.loads(header[SETTINGS_KEY]).items() if header else ():
        component, dot, name = key.rpartition(".")
        settings.setdefault(component + dot, {})[name] = value
    return settings


def value_for(layer: str, patterns: dict[str, Any] | None, usual: float) -> float:
    """A layer's value in one of PEFT's patterns."""
    names = [layer, layer.removeprefix("text_model.")]
    for key, value in (patterns or {}).items():
        if any(re.fullmatch(rf"(.*\.)?({key})", name) for name in names):
            return value
    return usual


def alpha_of(layer: str, rank: int, settings: dict[str, Any]) -> float:
    """The alpha that gives a layer its strength as alpha / rank."""
    alpha = value_for(layer, settings.get("alpha_pattern"), settings.get("lora_alpha", rank))
    return alpha * math.sqrt(rank) if settings.get("use_rslora") else alpha


def lokr_scale_of(layer: str, settings: dict[str, Any]) -> float:
    """PEFT's LoKr has the strength alpha / rank even where no factor has that rank."""
    rank = value_for(layer, settings.get("rank_pattern"), settings.get("r", 1))
    return value_for(layer, settings.get("alpha_pattern"), settings.get("alpha", rank)) / rank


def with_alphas(stored: Tensors, file: Path) -> Tensors:
    """A file's tensors, with an alpha or a scale for each layer that has its strength in the settings."""
    settings = read_settings(file)
    strengths = {}
    for path, keys in group_layers(stored).items():
        starts = [start for start in settings if path.startswith(start)]
        if not (starts and is_whole(keys)):
            continue
        start = max(starts, key=len)
        layer = path.removeprefix(start).removeprefix("base_model.model.")
        if is_lokr(keys):
            strengths[f"{path}.lokr_scale"] = lokr_scale_of(layer, settings[start])
        else:
            strengths[f"{path}.alpha"] = alpha_of(layer, len(stored[keys["down"]]), settings[start])
    return {key: torch.tensor(value, dtype=torch.float64) for key, value in strengths.items()} | stored


# ---- DoRA's magnitudes, which ComfyUI means otherwise than PEFT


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
