"""The names, keys and headers of the exported files."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch

from dreambooth_tools.basics.definitions import DTYPES, Args, Tensors
from dreambooth_tools.basics.earlier_releases import SIGNATURE
from dreambooth_tools.basics.errors import UserError
from dreambooth_tools.lora.layers import rank_and_alpha
from dreambooth_tools.lora.model import TrainedModel
from dreambooth_tools.options.parser import Conditions, Parser
from dreambooth_tools.options.rules import NO_LORA
from dreambooth_tools.sources.addresses import hub_id, public_name

EXTRA_PARAMETERS = "extra_parameters.safetensors"


def add_flags(parser: Parser) -> None:
    add = parser.section("Output", resume="accept")
    bad_name: Conditions = {"must be a plain file name, without the word 'checkpoint'. Choose another": has_bad_name}
    add(
        "--output_name",
        str,
        "pytorch_lora_weights",
        "Name of the LoRA file, without .safetensors.",
        refused=bad_name,
        idle=NO_LORA,
    )
    add("--save_dtype", DTYPES, "fp32", "Precision of the exported weights.")
    add("--upcast_before_saving", bool, False, "Insist on --save_dtype fp32.", excludes=["save_dtype"])
    add(
        "--output_kohya_format",
        bool,
        None,
        "Also write the file for ComfyUI and A1111. Default: for SD and SDXL, and for a DoRA.",
        idle=NO_LORA,
    )


def has_bad_name(args: Args) -> bool:
    return not re.fullmatch(r"[^./\\][^/\\]*", args.output_name) or "checkpoint" in args.output_name


class FileNames(NamedTuple):
    """The files that the script's own `export_files` may write."""

    lora: str
    kohya: str
    extra: str
    config: str


def file_names(args: Args) -> FileNames:
    stem = args.output_name
    return FileNames(f"{stem}.safetensors", f"{stem}_kohya.safetensors", EXTRA_PARAMETERS, "lora_config.json")


def export_key(name: str) -> str:
    """A parameter's key in the LoRA file."""
    name = name.replace(".default.weight", ".weight")
    if name.startswith("text_encoder"):  # ComfyUI and A1111 need the `text_model` that some CLIP classes have dropped
        return re.sub(r"^(\w+)\.(text_model\.)?", r"\1.text_model.", name)
    return name.replace("lora_magnitude_vector.weight", "lora_magnitude_vector")


def export_scale(name: str, args: Args) -> float:
    """The file has alpha / rank multiplied into lora_B, so that it is right in a reader that ignores the header."""
    rank, alpha = rank_and_alpha(name, args)
    return alpha / rank if ".lora_B." in name else 1.0


def check_has_lora(model: TrainedModel, lora: Tensors) -> None:
    for component in model.trained_names:
        if not any(name.startswith(f"{component}.") for name in lora):
            raise UserError(f"The {component} has no LoRA to export. For another adapter, change `export_files` too.")


def common_header(model: TrainedModel, step: int) -> dict[str, str]:
    """What every file says: its step, its triggers and its base. It holds no local path."""
    base = model.args.pretrained_model_name_or_path
    base_name = public_name(base).rpartition("/")[2]
    return {
        "training_info": json.dumps({"step": step}),
        "modelspec.trigger_phrase": ", ".join(model.prompts),
        "ss_tag_frequency": json.dumps({"subject": dict.fromkeys(model.prompts, 1)}),  # A1111 looks here for triggers
        "base_model": hub_id(base) or base_name,
        "ss_sd_model_name": base_name,
    }


def diffusers_header(model: TrainedModel) -> dict[str, str]:
    """The adapters' configs for diffusers' loader, for weights that have their scale multiplied in."""
    for_inference = {"lora_alpha": model.args.rank, "lora_dropout": 0.0}  # diffusers would leave dropout switched on
    metadata = {}
    for component, config in model.lora_configs().items():
        for key, value in (config | for_inference | {"alpha_pattern": config["rank_pattern"]}).items():
            metadata[f"{component}.{key}"] = value
    return {"lora_adapter_metadata": json.dumps(metadata)}


def with_sorted_header(content: bytes) -> bytes:
    """safetensors writes the header's keys in a random order, which would give one LoRA several checksums."""
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.dumps(json.loads(content[8:end]), sort_keys=True, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(8, "little") + header + content[end:]


def serialize(tensors: Tensors, header: dict[str, str], args: Args) -> bytes:
    """A safetensors file in --save_dtype. Copies are cast, never the live weights."""
    if not tensors:
        raise UserError("A file of the export would hold no tensors. Change `export_files` to save what trains.")
    copies = {}
    for key, value in tensors.items():
        dtype = torch.float32 if key.endswith(".alpha") else DTYPES[args.save_dtype]
        copies[key] = value.to("cpu", dtype).contiguous()
        if not copies[key].isfinite().all():
            raise UserError(f"The weights are too large for --save_dtype {args.save_dtype}. Choose fp32 or bf16.")
    return with_sorted_header(safetensors.torch.save(copies, {"format": "pt", "written_by": SIGNATURE, **header}))


def try_export(model: TrainedModel, export_files: Callable[..., dict[str, bytes]]) -> list[str]:
    """Export the untrained weights, so that an export that cannot work costs no training. Returns what it writes."""
    weights = {name: parameter.data for name, parameter in model.trainable().items()}
    files = export_files(model, weights, 0)
    if not files:
        raise UserError("The export writes no file. Change `export_files` to save what trains.")
    return sorted({Path(name).parts[0] for name in files})
