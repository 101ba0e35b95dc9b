"""The LoRA as ComfyUI, A1111 and sd-scripts name it, with its true alpha."""

from pathlib import Path

import torch

from dreambooth_tools.basics.definitions import Tensors
from dreambooth_tools.families.base import Family
from dreambooth_tools.lora.export import export_key

KOHYA_PARTS = {"A": "lora_down.weight", "B": "lora_up.weight", "magnitude_vector": "dora_scale"}


def kohya_tensors(lora: Tensors, family: Family) -> Tensors:
    tensors = {}
    for name, value in lora.items():
        path, part = export_key(name).removesuffix(".weight").split(".lora_")
        component, layer = path.split(".", 1)
        key = family.kohya_name(component, layer)
        if part == "magnitude_vector":  # shaped to broadcast over the layer's weight
            dimensions = lora[name.replace("magnitude_vector", "A")].ndim
            value = value.view(-1, *[1] * (dimensions - 1))
        tensors[f"{key}.{KOHYA_PARTS[part]}"] = value
        tensors[f"{key}.alpha"] = torch.tensor(float(family.args.lora_alpha))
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
    return header | family.kohya_header()
