"""Writing a base with a LoRA in its weights, in the form that the base has. One tensor is in memory at a time."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from dreambooth_tools.adapters.adapter import AdapterOptions, export_key
from dreambooth_tools.adapters.changes import Rows, change_of
from dreambooth_tools.adapters.layouts import FOR_COMFYUI, Target, indices_of, parts_by_layer, targets_of_path
from dreambooth_tools.adapters.reading import leave_out_weights, placeholder_components
from dreambooth_tools.models.source import ModelSource
from dreambooth_tools.models.weight_files import BASE_FLAG, check_is_a_base, open_weights
from dreambooth_tools.utils.basics import Tensors
from dreambooth_tools.utils.console import counted, progress_bar
from dreambooth_tools.utils.errors import UserError
from dreambooth_tools.utils.files import atomic_write

OTHER_WEIGHTS = ("*.bin", "*.bin.index*.json", "*.msgpack", "*.onnx", "*.ckpt", "*.pt")  # which would lack the LoRA
CLIP_NAMES = (  # the text encoders' layers in a whole SD or SDXL file, as diffusers calls them
    (r"^(cond_stage_model|conditioner\.embedders\.0)\.(transformer|model)\.", "text_encoder."),
    (r"^conditioner\.embedders\.1\.model\.", "text_encoder_2."),
    (r"transformer\.resblocks\.(\d+)\.attn\.", r"encoder.layers.\1.self_attn."),
    (r"transformer\.resblocks\.(\d+)\.mlp\.c_fc\.", r"encoder.layers.\1.mlp.fc1."),
    (r"transformer\.resblocks\.(\d+)\.mlp\.c_proj\.", r"encoder.layers.\1.mlp.fc2."),
)


def with_layer(weight: Tensor, parts: Tensors, strength: float) -> Tensor:
    """A weight, as a matrix in fp32, with one layer of a LoRA that has been read."""
    change = strength * change_of(parts).matrix()
    if "rows" in parts:
        change = Rows(*parts["rows"].tolist()).of(change)
    updated = weight + change
    if "magnitude" in parts:
        return updated * parts["magnitude"].view(-1, 1) / updated.norm(dim=1, keepdim=True)
    if "magnitude" + FOR_COMFYUI in parts:
        return updated * parts["magnitude" + FOR_COMFYUI].view(-1, 1) / weight.norm(dim=1, keepdim=True)
    return updated


class Baker:
    """`source` gives the names of the base's layers, and `lora` has been read for it."""

    def __init__(self, lora: Tensors, source: ModelSource, strength: float, options: AdapterOptions) -> None:
        self.layers = parts_by_layer(lora)
        self.indices = indices_of(placeholder_components(source), source.family)
        self.strength = strength
        self.options = options
        self.squared_change = 0.0
        self.squared_rounding = 0.0

    @property
    def share_rounded(self) -> float:
        """How large the error of rounding to the base's precision is, beside the change."""
        return (self.squared_rounding / (self.squared_change or 1)) ** 0.5

    def parts_of(self, target: Target) -> Tensors | None:
        return self.layers.get(export_key(target.key))

    def targets_of(self, key: str) -> list[Target]:
        """The layers whose rows a tensor of the base holds, if the LoRA changes any of them."""
        for pattern, replacement in CLIP_NAMES:
            key = re.sub(pattern, replacement, key)
        paths = [key.removesuffix(".weight")] if key.endswith(".weight") else []
        if key.endswith("in_proj_weight"):
            paths = [key.replace("in_proj_weight", f"{letter}_proj") for letter in "qkv"]
        targets = [target for path in paths for target in targets_of_path(path.replace(".", "_"), self.indices)]
        return targets if any(map(self.parts_of, targets)) else []

    def plan(self, file: Path, prefix: str) -> dict[str, list[Target]]:
        """The tensors of a file that change."""
        tensors, _ = open_weights(str(file), BASE_FLAG, self.options)
        if not prefix:
            check_is_a_base(str(file), tensors)
        plan = {key: targets for key in tensors if (targets := self.targets_of(prefix + key))}
        for key, targets in plan.items():
            if tensors[key].dtype not in (torch.float16, torch.bfloat16, torch.float32):
                remedy = "Give the model's bf16 or fp16 file."
                raise UserError(f"{file} has 8 bits or fewer, whose rounding would lose the LoRA. {remedy}")
            if tensors[key].numel() != sum(target.shape.numel() for target in targets):
                raise UserError(f"The {key} of {file} has another size than the LoRA's. Give the base that it is for.")
        return plan

    def check_all_have_a_place(self, plans: list[dict[str, list[Target]]], base: Path) -> None:
        placed = {export_key(target.key) for plan in plans for targets in plan.values() for target in targets}
        if not placed:
            raise UserError(f"{base} has none of the LoRA's layers in safetensors. Give the base that it is for.")
        missing = [layer for layer in self.layers if layer not in placed]
        if missing:
            problem = f"{base} lacks {counted(missing, 'layer')} that the LoRA changes"
            leave_out_weights(missing, problem, "Give a base that has all its parts", self.options)

    def baked(self, tensor: Tensor, targets: list[Target]) -> Tensor:
        before = tensor.flatten(1).float()
        pieces = []
        for target, rows in zip(targets, before.split([target.shape[0] for target in targets]), strict=True):
            parts = self.parts_of(target)
            shift = len(rows) // 2 if target.swaps_halves else 0
            pieces.append(with_layer(rows.roll(shift, 0), parts, self.strength).roll(shift, 0) if parts else rows)
        exact = torch.cat(pieces)
        rounded = exact.to(tensor.dtype)
        if not rounded.isfinite().all():
            raise UserError("The weights would not be finite with the LoRA in them. Lower --strength.")
        self.squared_change += (exact - before).square().sum().item()
        self.squared_rounding += (rounded - exact).square().sum().item()
        return rounded

    def write(self, file: Path, plan: dict[str, list[Target]], output: Path) -> None:
        """A copy of a safetensors file, in which each tensor that changes is written over. Its size stays."""
        shutil.copyfile(file, output)
        with safetensors.safe_open(file, "pt") as base, output.open("r+b") as copy:
            length = int.from_bytes(copy.read(8), "little")
            header: dict[str, Any] = json.loads(copy.read(length))
            for key in progress_bar(file.name, plan, leave=False, delay=2):
                copy.seek(8 + length + header[key]["data_offsets"][0])
                copy.write(self.baked(base.get_tensor(key), plan[key]).contiguous().view(torch.uint8).numpy().data)
            metadata = header.get("__metadata__") or {}
            if any("hash" in key for key in metadata):  # it would name the base without the LoRA
                header["__metadata__"] = {key: value for key, value in metadata.items() if "hash" not in key}
                copy.seek(8)
                copy.write(json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode().ljust(length))

    def bake_file(self, base: Path, output: Path) -> None:
        plan = self.plan(base, prefix="")
        self.check_all_have_a_place([plan], base)
        with atomic_write(output) as temporary:
            self.write(base, plan, temporary)

    def bake_folder(self, base: Path, components: list[str], output: Path) -> None:
        """The pipeline's index and its components' folders, with every variant that is in safetensors."""
        adapted = {layer.partition(".")[0] for layer in self.layers}
        files = [file for name in sorted(adapted) for file in sorted(base.glob(f"{name}/[!.]*.safetensors"))]
        plans = {file: self.plan(file, f"{file.parent.name}.") for file in files}
        self.check_all_have_a_place(list(plans.values()), base)
        with atomic_write(output) as temporary:
            temporary.mkdir()
            for index in base.glob("*model_index.json"):
                shutil.copyfile(index, temporary / index.name)
            for name in (name for name in components if (base / name).is_dir()):
                left_out = ("*.safetensors", *OTHER_WEIGHTS) if name in adapted else ()
                ignore = shutil.ignore_patterns(*left_out)
                shutil.copytree(base / name, temporary / name, ignore=ignore, copy_function=shutil.copyfile)
            for file, plan in plans.items():
                self.write(file, plan, temporary / file.relative_to(base))
