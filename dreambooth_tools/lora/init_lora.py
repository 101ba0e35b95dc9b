"""Starting from an earlier LoRA."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import nn

from dreambooth_tools.basics.console import format_first_few
from dreambooth_tools.basics.definitions import Args, Tensors
from dreambooth_tools.basics.earlier_releases import CONFIG_NAMES, has_signature, read_run_config
from dreambooth_tools.basics.errors import UserError, blame
from dreambooth_tools.families.base import Family
from dreambooth_tools.lora.export import EXTRA_PARAMETERS, export_key, export_scale
from dreambooth_tools.lora.kohya import with_true_magnitudes
from dreambooth_tools.lora.layers import CLIP_TARGETS, adaptable_layers, is_lora, layers_ending_in, name_ending
from dreambooth_tools.lora.model import TrainedModel
from dreambooth_tools.lora.reading import leave_out_weights, read_lora
from dreambooth_tools.options.parser import Parser
from dreambooth_tools.options.types import WHOLE, path_text
from dreambooth_tools.options.values import check_args, given_flags, with_values
from dreambooth_tools.sources.addresses import local_file
from dreambooth_tools.sources.configs import placeholder_model

FLAGS_FROM_THE_LORA = {"rank", "lora_layers", "train_text_encoder", "text_encoder_lora_layers", "use_dora"}


def add_flags(parser: Parser) -> None:
    add = parser.section("What trains")
    add(
        "--init_lora",
        path_text,
        None,
        "Start from a LoRA, with its rank and layers: a file, or a run's folder.",
        excludes=["full_finetune"],
    )
    add(
        "--init_step",
        WHOLE,
        0,
        "Steps that --init_lora has had. The run's length and schedule count on from there.",
        needs=["init_lora"],
    )


def lora_file(name: str, flag: str, args: Args) -> Path:
    """The file that a flag means: in a run's folder its best step, in another the only one."""
    path = Path(local_file(name, flag, args))
    if not path.is_dir():
        return path
    files = sorted(file for file in path.glob("*.safetensors") if file.name != EXTRA_PARAMETERS)
    files = files or sorted(path.glob("adapter_model.bin"))  # as PEFT once saved it
    configs = [read_run_config(folder / name) for folder in (path, path.parent) for name in CONFIG_NAMES]
    for stem in [*(config.get("output_name") for config in configs), "pytorch_lora_weights", args.output_name]:
        for file in (path / "best" / f"{stem}.safetensors", path / f"{stem}.safetensors"):
            if file.is_file():
                return file
    files = [file for file in files if not file.stem.endswith("_kohya")] or files
    if len(files) != 1:
        content = format_first_few([file.name for file in files]) or "no LoRA"
        raise UserError(f"{flag} {path} holds {content}. Name one file.")
    return files[0]


def read_init_lora(args: Args, family: type[Family]) -> Tensors:
    """The tensors of --init_lora as our export would have them, and the extra parameters that were saved with it."""
    file = lora_file(args.init_lora, "--init_lora", args)
    with blame(f"Cannot read --init_lora {file}", "Give a LoRA's file, or the folder of an earlier run."):
        file.stat()
    tensors = read_lora(file, "--init_lora", args, family)
    extra = file.with_name(EXTRA_PARAMETERS)
    if extra.is_file() and has_signature(file):
        with blame(f"Cannot read {extra}", "Restore it, or remove it."):
            tensors |= {export_key(name): value for name, value in safetensors.torch.load_file(extra).items()}
    return tensors


def adapted_layers(tensors: Tensors, family: type[Family]) -> tuple[set[str], set[str]]:
    """The full names of a LoRA's layers in the denoiser, and the endings of those in the text encoders."""
    layers = [key.partition(".lora_")[0] for key in tensors if ".lora_A." in key]
    in_denoiser = {layer.partition(".")[2] for layer in layers if layer.startswith(family.denoiser_name)}
    in_encoders = {name_ending(layer, 1) for layer in layers if layer.startswith("text_encoder")}
    return in_denoiser, in_encoders


def as_lora_layers_flag(layers: set[str], model: nn.Module, defaults: Sequence[str]) -> list[str] | None:
    """The shortest endings that name these layers of a model and no others. None if the default ones do."""
    known = adaptable_layers(model)

    def named_by(endings: Iterable[str]) -> set[str]:
        return {layer for ending in endings for layer in layers_ending_in(known, ending)}

    if not layers or named_by(defaults) == layers:
        return None
    for words in (1, 2):
        endings = {name_ending(layer, words) for layer in layers}
        if named_by(endings) == layers:
            return sorted(endings)
    return sorted(layers)


def options_of_lora(tensors: Tensors, args: Args, family: type[Family]) -> dict[str, Any]:
    """The options that would have made this LoRA."""
    in_denoiser, in_encoders = adapted_layers(tensors, family)
    return {
        "rank": max(len(value) for key, value in tensors.items() if ".lora_A." in key),
        "lora_layers": as_lora_layers_flag(in_denoiser, placeholder_model(args, family.denoiser_name), family.targets),
        "train_text_encoder": bool(in_encoders),
        "text_encoder_lora_layers": None if in_encoders.issubset(CLIP_TARGETS) else sorted(in_encoders),
        "use_dora": any("magnitude" in key for key in tensors),
    }


def with_init_lora(args: Args, family: type[Family], resumed_options: dict[str, Any] | None) -> tuple[Args, Tensors]:
    """The options with the rank and layers of --init_lora, unless they are given. A resume needs no file."""
    if not args.init_lora:
        return args, {}
    tensors = {} if resumed_options else read_init_lora(args, family)
    found = resumed_options or options_of_lora(tensors, args, family)
    unset = FLAGS_FROM_THE_LORA - given_flags(args)
    args = with_values(args, {name: value for name, value in found.items() if name in unset})
    if tensors and args.rank < found["rank"]:
        raise UserError(f"--rank {args.rank} cannot hold --init_lora, whose rank is {found['rank']}. Leave it out.")
    check_args(args)
    return args, tensors


def load_init_lora(model: TrainedModel, tensors: Tensors) -> None:
    """Copy a LoRA in. The layers and the ranks that it lacks start afresh, and so add nothing yet."""
    parameters = {export_key(name): parameter for name, parameter in model.trainable().items()}
    tensors = with_true_magnitudes(tensors, model.family.pipe)
    unused = [key for key in tensors if key not in parameters and not is_lora(key)]
    if unused:
        problem = f"--init_lora comes with weights in {EXTRA_PARAMETERS} that no hook of this run trains"
        leave_out_weights(unused, problem, "Run the program that trained them", model.args)
    for key, value in tensors.items():
        if key in unused:
            continue
        if key not in parameters:
            flags = "--lora_layers, --lora_blocks, --no_use_dora, --no_train_unet and --no_train_text_encoder"
            raise UserError(f"--init_lora has {key}, which this run does not train. Leave out {flags}.")
        target = parameters[key].data
        if ".lora_A." in key:
            target = target[: len(value)]
        elif ".lora_B." in key:
            target = target[:, : value.shape[1]]
        if value.shape != target.shape:
            raise UserError(f"--init_lora has {key} as {tuple(value.shape)}. Use the --rank and base that made it.")
        target.copy_(value.float() / export_scale(key, model.args))
