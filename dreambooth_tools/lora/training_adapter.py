"""A frozen LoRA that is on only in training, and so keeps a distilled base from losing its few-step sampling."""

from pathlib import Path
from typing import Any

import huggingface_hub
import torch.nn.functional as F
from torch import Tensor, nn

from dreambooth_tools.basics.definitions import Args, Tensors
from dreambooth_tools.basics.errors import UserError, blame
from dreambooth_tools.basics.notes import note
from dreambooth_tools.families.base import Family
from dreambooth_tools.lora.init_lora import lora_file
from dreambooth_tools.lora.peft_settings import PEFT_CONFIG
from dreambooth_tools.lora.reading import read_lora
from dreambooth_tools.options.hub import hub_options
from dreambooth_tools.options.parser import Parser
from dreambooth_tools.options.rules import names_a_file
from dreambooth_tools.options.types import path_text
from dreambooth_tools.options.values import settle
from dreambooth_tools.sources.addresses import local_file

NO_ADAPTER = ["none"]


def add_flags(parser: Parser) -> None:
    add = parser.section("Model")
    add(
        "--training_adapter",
        list,
        None,
        "A frozen LoRA, on only in training: a file, a Hub id and a file, or none. Default: a distilled base's.",
        type=path_text,
        metavar="PATH",
    )


def choose_training_adapter(args: Args, family: type[Family]) -> None:
    """Give a distilled base its known adapter, unless the user has chosen."""
    distillation = family.distillation(args)
    if not distillation:
        return
    if not args.training_adapter:
        if not distillation.adapter:
            problem = "This base is distilled, and no adapter is known that keeps its few-step sampling"
            remedy = f"Train on {distillation.undistilled}, whose LoRAs load here too"
            raise UserError(f"{problem}. {remedy}, or add --training_adapter none to train it bare.")
        settle(args, "training_adapter", list(distillation.adapter))
    if args.training_adapter == NO_ADAPTER:
        note("chosen: to train a distilled base without an adapter, which costs it its few-step sampling")
    elif args.training_adapter == list(distillation.adapter):
        note(f"added: --training_adapter {distillation.adapter[0]}, since the base is distilled")


def training_adapter_file(args: Args) -> Path:
    """The file that --training_adapter means. A folder or a Hub id alone stands for its file of the usual name."""
    name = local_file("/".join(args.training_adapter), "--training_adapter", args)
    path = Path(name) if names_a_file(name) else Path(name, "pytorch_lora_weights.safetensors")
    if Path(name, PEFT_CONFIG).is_file():
        path = lora_file(name, "--training_adapter", args)
    remedy = "Give that flag a LoRA's file, or a Hub id and the file's name. To train bare, give it none."
    with blame(f"Cannot find --training_adapter {name}", remedy):
        if path.exists() or path.is_absolute() or len(path.parts) < 3:
            path.stat()
            return path
        owner, repository, *rest = path.parts
        return Path(huggingface_hub.hf_hub_download(f"{owner}/{repository}", "/".join(rest), **hub_options(args)))


def read_training_adapter(args: Args, family: type[Family]) -> Tensors:
    """Its tensors, by their names within the denoiser."""
    if not args.training_adapter or args.training_adapter == NO_ADAPTER:
        return {}
    file = training_adapter_file(args)
    tensors = read_lora(file, "--training_adapter", args, family)
    for key in tensors:
        if "magnitude" in key or not key.startswith(family.denoiser_name):
            raise UserError(f"--training_adapter {file} has {key}. Give a plain LoRA of the denoiser alone.")
    return {key.partition(".")[2]: value for key, value in tensors.items()}


def add_training_adapter(family: Family, tensors: Tensors) -> None:
    """Add that LoRA to the layers' outputs. As buffers that peft knows nothing of, it neither trains nor is saved."""

    def add_to_output(layer: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        if family.is_sampling:
            return output
        x = inputs[0].to(family.dtype)
        base = getattr(layer, "base_layer", layer)
        if isinstance(base, nn.Conv2d):
            low = F.conv2d(x, layer.training_adapter_A, None, base.stride, base.padding)
            return output + F.conv2d(low, layer.training_adapter_B)
        low = F.linear(x, layer.training_adapter_A)
        return output + F.linear(low, layer.training_adapter_B)

    for key, value in tensors.items():
        name, half = key.removesuffix(".weight").split(".lora_")
        layer = family.denoiser.get_submodule(name)
        layer.register_buffer(f"training_adapter_{half}", value.to(family.dtype), persistent=False)
        if half == "A":
            layer.register_forward_hook(add_to_output)
