"""The names, keys and headers of the exported files: one for diffusers, and one for ComfyUI, A1111 and sd-scripts."""

import hashlib
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch

from dreambooth_tools.adapters.adapter import AdapterOptions
from dreambooth_tools.adapters.changes import is_lokr
from dreambooth_tools.adapters.layouts import SETTINGS_KEY, group_layers, magnitude_for_comfyui, parts_by_layer
from dreambooth_tools.adapters.model import TrainedModel
from dreambooth_tools.adapters.reading import EXPERT_KEY, EXTRA_PARAMETERS
from dreambooth_tools.models.families.base import Family
from dreambooth_tools.models.options import EXPERTS
from dreambooth_tools.models.weight_files import under
from dreambooth_tools.utils.basics import DTYPES, Tensors
from dreambooth_tools.utils.errors import UserError
from dreambooth_tools.utils.flags import NO_LORA, Conditions, section
from dreambooth_tools.utils.hub import HubOptions, hub_id, public_name
from dreambooth_tools.utils.manifest import SIGNATURE
from dreambooth_tools.utils.parser import Args

KOHYA_PARTS = {"A": "lora_down.weight", "B": "lora_up.weight", "magnitude_vector": "dora_scale"}
DEFAULT_NAME = AdapterOptions.output_name
BAD_NAME: Conditions = {
    "must be a plain file name, without the word 'checkpoint'. Choose another": lambda args: (
        not re.fullmatch(r"[^./\\][^/\\]*", args.output_name) or "checkpoint" in args.output_name
    )
}
file_flag = section("Output", resume="rewrite")


class FileNames(NamedTuple):
    """The files that the script's own `export_files` may write."""

    lora: str
    kohya: str
    extra: str
    config: str
    second: str  # where both of Wan 2.2's experts train, `lora` is that of low noise, and this the other


@dataclass(frozen=True)
class ExportOptions(HubOptions):
    output_name: str = file_flag(
        str, DEFAULT_NAME, "The name of the LoRA file, without .safetensors.", refused=BAD_NAME, idle=NO_LORA
    )
    save_dtype: str = file_flag(DTYPES, "fp32", "The precision of the exported weights.")
    upcast_before_saving: bool = file_flag(
        bool, False, "Insist on --save_dtype fp32.", excludes=["save_dtype"], resume="accept"
    )
    output_kohya_format: bool = file_flag(
        bool, None, "Also write a file for ComfyUI and A1111. Default: on for SD, SDXL and any DoRA.", idle=NO_LORA
    )
    share_caption_tags: bool = file_flag(
        bool, False, "List the captions' tags in the files' headers, where A1111 and model sites show them to anyone."
    )
    output_dir: str = "lora-dreambooth-model"
    resolution: int = 512
    experts: str | None = None

    @property
    def main_names(self) -> dict[str | None, str]:
        """The files for diffusers: the only one under None, or one for each of Wan 2.2's experts that trains."""
        experts = [each for each in ("low", "high") if self.experts in ("both", each)]
        names: dict[str | None, str] = {each: f"{self.output_name}_{each}_noise.safetensors" for each in experts}
        return names or {None: f"{self.output_name}.safetensors"}

    @property
    def file_names(self) -> FileNames:
        lora, *others = self.main_names.values()
        kohya = f"{Path(lora).stem}_kohya.safetensors"
        return FileNames(lora, kohya, EXTRA_PARAMETERS, "lora_config.json", others[0] if others else lora)


def common_header(model: TrainedModel, step: int) -> dict[str, str]:
    """What every file says: its step, its triggers, its base and its settings. It holds no local path."""
    base = model.family.source.name
    base_name = public_name(base).rpartition("/")[2]
    header = {
        "training_info": json.dumps({"step": step}),
        "ss_steps": str(step),
        "modelspec.trigger_phrase": ", ".join(model.prompts),
        "ss_tag_frequency": json.dumps({"subject": dict.fromkeys(model.prompts, 1)}),  # A1111 looks here for triggers
        "base_model": hub_id(base) or base_name,
        "ss_sd_model_name": base_name,
    }
    if hub_id(base):
        header["base_address"] = public_name(base)  # with its file, if it is one
    return header | model.header


def can_share_a_file(layers: Iterable[str], family: type[Family]) -> bool:
    """Whether diffusers reads these layers under the original names, which ComfyUI needs for this family."""
    return all(re.fullmatch(family.shared_layers, layer.partition(".")[2]) for layer in layers)


def has_kohya_file(model: TrainedModel) -> bool:
    """Whether ComfyUI gets a file of its own."""
    family = type(model.family)
    can_share = model.adapter.is_lora and can_share_a_file(model.adapter.layers, family)
    has_one = bool(model.args.output_kohya_format or (family.shared_layers and not can_share))
    if has_one and ExportOptions.of(model.args).experts == "both":
        problem = "A DoRA, a LoKr or layers outside the blocks train on one of Wan 2.2's experts at a time"
        raise UserError(f"{problem}. Add --experts low or --experts high.")
    return has_one


def with_original_names(lora: Tensors, family: type[Family], denoiser: Any) -> Tensors:
    """A LoRA under our own keys, with each layer as the model's original code names it."""
    return {
        family.kohya_name(layer, denoiser) + key.removeprefix(layer): lora[key]
        for layer, keys in group_layers(lora).items()
        for key in keys.values()
    }


def of_one_expert(lora: Tensors, expert: str | None) -> Tensors:
    """Each of Wan 2.2's has a file of its own, with the keys of the only transformer."""
    if not expert:
        return lora
    return {f"transformer.{key}": value for key, value in under(f"{EXPERTS[expert]}.", lora).items()}


def main_files(lora: Tensors, model: TrainedModel) -> Iterator[tuple[str, Tensors, dict[str, str]]]:
    """The name, tensors and header of each file for diffusers. Its layers are named for ComfyUI too, if need be."""
    scaled = model.adapter.scaled(lora)
    for expert, name in ExportOptions.of(model.args).main_names.items():
        tensors = of_one_expert(scaled, expert)
        if model.family.shared_layers and not has_kohya_file(model):
            tensors = with_original_names(tensors, type(model.family), model.family.denoiser)
        yield name, tensors, diffusers_header(model) | ({EXPERT_KEY: expert} if expert else {})


def diffusers_header(model: TrainedModel) -> dict[str, str]:
    """The adapters' configs for diffusers' loader, for weights that have their strength multiplied in."""
    if model.options.adapter == "lokr":  # the shapes of its factors say all
        return {}
    configs = model.lora_configs()
    for component in model.trained_names:
        if component not in configs:
            raise UserError(f"The {component} has no LoRA to export. For another adapter, change `export_files` too.")
    metadata = {}
    for component, config in configs.items():
        at_strength_1 = {"lora_alpha": config["r"], "alpha_pattern": config["rank_pattern"], "use_rslora": False}
        for key, value in (config | at_strength_1 | {"lora_dropout": 0.0}).items():  # it would stay switched on
            metadata[f"{component.replace('transformer_2', 'transformer')}.{key}"] = value
    return {SETTINGS_KEY: json.dumps(metadata)}


def kohya_tensors(lora: Tensors, model: TrainedModel) -> Tensors:
    """Each layer has the alpha that gives it its strength as alpha / rank."""
    adapter = model.adapter
    if model.options.adapter == "lokr":
        return lokr_for_comfyui(adapter.scaled(lora), type(model.family), model.family.denoiser)
    scales = adapter.scales()
    tensors = {}
    for name, value in lora.items():
        path = adapter.layer_of[name]
        down, up = (lora[f"{path}.lora_{half}.{adapter.name}.weight"] for half in "AB")
        layer, part = adapter.key_of(name).removesuffix(".weight").split(".lora_")
        if part == "magnitude_vector":
            value = magnitude_for_comfyui(value, down.float(), up.float() * scales[path], adapter.layers[path])
        key = model.family.kohya_name(layer, model.family.denoiser)
        tensors[f"{key}.{KOHYA_PARTS[part]}"] = value
        tensors[f"{key}.alpha"] = torch.tensor(scales[path] * len(down))
    return tensors


def kohya_header(model: TrainedModel, options: ExportOptions) -> dict[str, str]:
    family = model.family
    title = Path(options.output_dir).resolve().name if options.output_name == DEFAULT_NAME else options.output_name
    config = next(iter(model.adapter.configs().values()))
    if model.adapter.is_lora:
        alpha = config.lora_alpha * math.sqrt(config.r) if config.use_rslora else config.lora_alpha
        header = {"ss_network_module": "networks.lora", "ss_network_alpha": str(alpha)}
    else:
        arguments = json.dumps({"algo": "lokr", "factor": config.decompose_factor})
        header = {
            "ss_network_module": "lycoris.kohya",
            "ss_network_alpha": str(config.r),
            "ss_network_args": arguments,
        }
    header |= {
        "ss_network_dim": str(config.r),
        "ss_output_name": title,
        "modelspec.sai_model_spec": "1.0.1",
        "modelspec.implementation": "diffusers",
        "modelspec.title": title,
        "modelspec.resolution": f"{options.resolution}x{options.resolution}",
    }
    predicts_velocity = family.scheduler.config.get("prediction_type") == "v_prediction"
    if family.clip_names and not family.flow_matching:
        header["ss_clip_skip"] = str(family.clip_layer + (family.options.clip_skip or 0))
    if not family.flow_matching:
        header["modelspec.prediction_type"] = "v" if predicts_velocity else "epsilon"
    return header | family.kohya_header(family.denoiser, predicts_velocity)


def lokr_for_comfyui(lokr: Tensors, family: type[Family], denoiser: Any) -> Tensors:
    """A LoKr's layers under kohya's names. They have their strength multiplied in, so alpha is the rank."""
    tensors: Tensors = {}
    for layer, parts in parts_by_layer(lokr).items():
        if is_lokr(parts):
            key = family.kohya_name(layer, denoiser)
            tensors |= {f"{key}.lokr_{name}": value for name, value in parts.items()}
            tensors[f"{key}.alpha"] = torch.tensor(float(len(parts["w2_b"])) if "w2_b" in parts else 1.0)
    return tensors


def data_hash(content: bytes) -> str:
    """The SHA-256 of a safetensors file without its header, by which A1111 and Civitai know a LoRA."""
    return hashlib.sha256(memoryview(content)[8 + int.from_bytes(content[:8], "little") :]).hexdigest()


def with_final_header(content: bytes) -> bytes:
    """Add the hashes, and sort the keys: safetensors' random order would give one LoRA several checksums."""
    end = 8 + int.from_bytes(content[:8], "little")
    entries = json.loads(content[8:end])
    digest = data_hash(content)
    entries["__metadata__"] |= {"sshs_model_hash": digest, "modelspec.hash_sha256": f"0x{digest}"}
    header = json.dumps(entries, sort_keys=True, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(8, "little") + header + content[end:]


def serialize(tensors: Tensors, header: dict[str, str], args: Args | ExportOptions) -> bytes:
    """A safetensors file in --save_dtype. Copies are cast, never the live weights."""
    if not tensors:
        raise UserError("A file of the export would hold no tensors. Change `export_files` to save what trains.")
    copies = {}
    for key, value in tensors.items():
        dtype = torch.float32 if key.endswith(".alpha") else DTYPES[args.save_dtype]
        copies[key] = value.to("cpu", dtype, copy=True).contiguous()
        if not copies[key].isfinite().all():
            raise UserError(f"The weights are too large for --save_dtype {args.save_dtype}. Choose fp32 or bf16.")
    return with_final_header(safetensors.torch.save(copies, {"format": "pt", "written_by": SIGNATURE, **header}))


def try_export(model: TrainedModel, export_files: Callable[..., dict[str, bytes]]) -> list[str]:
    """Export the untrained weights, so that an export that cannot work costs no training. Returns what it writes."""
    weights = {name: parameter.data for name, parameter in model.trainable().items()}
    files = export_files(model, weights, 0)
    if not files:
        raise UserError("The export writes no file. Change `export_files` to save what trains.")
    return sorted({Path(name).parts[0] for name in files})


# ---- Python that loads the result


def loading_a_lora(location: str, options: ExportOptions) -> list[str]:
    lines = []
    for expert, name in options.main_names.items():
        more = f", adapter_name={expert!r}, load_into_transformer_2={expert == 'low'}" if expert else ""
        lines.append(f"pipe.load_lora_weights({location!r}, weight_name={name!r}{more})")
    return lines


def loading_a_lokr(location: str, options: ExportOptions, is_local: bool) -> list[str]:
    """Python that adds a LoKr into the weights of `pipe`, since diffusers loads one for only a few families."""
    name = options.file_names.lora
    file = repr(str(Path(location, name))) if is_local else f"huggingface_hub.hf_hub_download({location!r}, {name!r})"
    return [
        f"lokr = safetensors.torch.load_file({file})",
        "for layer in {key.rpartition('.')[0] for key in lokr}:",
        "    component, name = layer.split('.', 1)",
        "    model = pipe.transformer_2" if options.experts == "low" else "    model = getattr(pipe, component)",
        "    name = name if hasattr(model, 'text_model') else name.removeprefix('text_model.')",
        "    weight = model.get_submodule(name).weight",
        "    w1, w2, w2_a, w2_b = (lokr.get(f'{layer}.lokr_{part}') for part in ('w1', 'w2', 'w2_a', 'w2_b'))",
        "    w2 = w2_a.float() @ w2_b.float() if w2 is None else w2.float().flatten(1)",
        "    weight.data = (weight + torch.kron(w1.float(), w2).view_as(weight)).to(weight.dtype)",
    ]
