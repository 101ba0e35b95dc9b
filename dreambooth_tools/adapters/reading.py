"""Reading a LoRA, whoever wrote it: to start from, to sample with, or as a training adapter."""

import re
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dreambooth_tools.adapters.adapter import (
    CLIP_TARGETS,
    AdapterOptions,
    adaptable_layers,
    export_key,
    layers_ending_in,
    name_ending,
)
from dreambooth_tools.adapters.changes import Rows, change_of
from dreambooth_tools.adapters.layouts import (
    FOR_COMFYUI,
    PEFT_CONFIG,
    header_with_settings,
    match_layers,
    parts_by_layer,
    with_alphas,
)
from dreambooth_tools.adapters.lokr import options_of_lokr
from dreambooth_tools.models.families.base import Family
from dreambooth_tools.models.options import EXPERTS
from dreambooth_tools.models.published import expert_named, other_experts_file
from dreambooth_tools.models.source import ModelSource
from dreambooth_tools.utils import patches
from dreambooth_tools.utils.basics import GIB, Tensors, unique
from dreambooth_tools.utils.console import counted, format_first_few, note
from dreambooth_tools.utils.errors import UserError, as_user_error
from dreambooth_tools.utils.hub import local_file, names_a_file
from dreambooth_tools.utils.manifest import CONFIG_NAMES, has_signature, read_header, read_run_config

EXTRA_PARAMETERS = "extra_parameters.safetensors"

EXPERT_KEY = "expert"  # in the header of a LoRA for one of Wan 2.2's
PARTIAL_FLAG = "--allow_partial_lora"
DOWN_ENDINGS = ("lora_down.weight", "lora_A.weight", "lora.down.weight")

NO_ADAPTER = ["none"]
LARGEST_EXACT_LOKR = 4 * GIB


def placeholder_components(source: ModelSource) -> nn.ModuleDict:
    """Those that take a LoRA, without their weights."""
    names = (*source.family.denoiser_names(), *source.family.clip_names)
    return nn.ModuleDict({name: source.placeholder(name) for name in names})


def placeholder_pipeline(source: ModelSource) -> tuple[Any, nn.ModuleDict]:
    """A pipeline that has only those components; and the components."""
    components = placeholder_components(source)
    return source.family.pipeline_around(dict(components.items())), components


def leave_out_weights(keys: Sequence[str], problem: str, remedy: str, options: AdapterOptions) -> None:
    """Stop, unless the user has allowed a LoRA to be used in part."""
    if not options.allow_partial_lora:
        raise UserError(f"{problem}: {format_first_few(keys)}. {remedy}, or add {PARTIAL_FLAG} to go on without them.")
    note(f"left out: {counted(keys, 'tensor')} of a LoRA that was given", keys)


def load_with_diffusers(file: Path, source: ModelSource) -> tuple[Tensors, dict[str, float]]:
    """A LoRA's tensors under the keys of our own files, and the strength of each lora_B."""
    pipe, components = placeholder_pipeline(source)
    patches.tolerate_old_torchao()
    with patches.ignoring_unknown_lora_settings():
        pipe.load_lora_weights(file.parent, weight_name=file.name, adapter_name="default", low_cpu_mem_usage=False)
    tensors = {}
    scales = {}
    for name, parameter in components.named_parameters():
        if ".lora_" not in name:
            continue
        if "magnitude" in name and not parameter.any():  # it is the placeholder's, and not the file's
            continue
        tensors[export_key(name)] = parameter.data
        if ".lora_B." in name:
            layer: Any = components.get_submodule(name.partition(".lora_")[0])
            scales[export_key(name)] = layer.scaling["default"]
    return tensors, scales


def dropped_keys(stored: Tensors, header: dict[str, str] | None, source: ModelSource) -> list[str]:
    """The tensors that diffusers' loader leaves out.

    It renames, splits, repeats and scales them, so no count tells. A copy is loaded in which each tensor is filled
    with a number of its own, and scaled by 1; those whose numbers do not arrive are dropped.
    """
    weights = [key for key, value in stored.items() if not key.endswith(".alpha") and value.any()]
    numbers = {key: float(index) for index, key in enumerate(weights, start=1)}
    marked = {}
    for key, value in stored.items():
        if key.endswith(".alpha"):
            layer = key.removesuffix("alpha")
            downs = [stored[layer + ending] for ending in DOWN_ENDINGS if layer + ending in stored]
            marked[key] = torch.tensor(float(len(downs[0]))) if downs else value
        else:
            marked[key] = torch.full(value.shape, numbers.get(key, 0.0))
    arrived = set()
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "marked.safetensors")
        safetensors.torch.save_file(marked, copy, header)  # without it, diffusers 0.39 finds no layer of CLIP
        for value in load_with_diffusers(copy, source)[0].values():
            arrived.update(value.unique().tolist())
    return [key for key, number in numbers.items() if number not in arrived]


def read_with_diffusers(file: Path, stored: Tensors, source: ModelSource) -> tuple[Tensors, list[str]]:
    """The tensors that its loader takes, each at its strength, and the keys of those that it leaves out."""
    tensors, scales = load_with_diffusers(file, source)
    scaled = {key: value * scales.get(key, 1) for key, value in tensors.items()}
    return scaled, dropped_keys(stored, header_with_settings(file), source)


def read_any_layout(file: Path, stored: Tensors, source: ModelSource) -> tuple[Tensors, list[str]]:
    """By the base's layers, unless diffusers takes more: it knows XLabs' layout among others."""
    tensors, left_out = match_layers(with_alphas(stored, file), placeholder_components(source), source.family)
    if has_signature(file) and any(key.endswith(".dora_scale") for key in stored):
        tensors = {key + FOR_COMFYUI if "magnitude" in key else key: value for key, value in tensors.items()}
    if left_out and not has_lokr(stored):
        with suppress(Exception):  # its converters raise many kinds over a layout that they do not know
            theirs, dropped = read_with_diffusers(file, stored, source)
            if theirs and len(dropped) < len(left_out):
                return theirs, dropped
    return tensors, left_out


def load_tensors(file: Path, flag: str) -> Tensors:
    """Those of a LoRA, a DoRA or a LoKr, as they are stored."""
    from diffusers.models.model_loading_utils import load_state_dict

    remedy = "Check the path. If the file is cut short, a web page or a Git LFS pointer, download it again."
    with as_user_error(f"Cannot read {flag} {file}", remedy):
        stored = load_state_dict(str(file))  # it runs no pickled code
    other_kind = re.search(r"hada|oft_|lora_mid|lora_B\.bias", " ".join(stored))
    if other_kind:
        raise UserError(f"{flag} {file} has {other_kind[0]} tensors, which a LoRA cannot hold. Give a plain LoRA.")
    return stored


def read_lora(
    file: Path, flag: str, source: ModelSource, options: AdapterOptions, left_out: list[str] | None = None
) -> Tensors:
    """A LoRA's tensors under the keys of our own files, with their strengths multiplied in.

    The keys of those that have no place in the base are added to `left_out`.
    """
    stored = load_tensors(file, flag)
    with as_user_error(
        f"Cannot read {flag} {file}", f"Give the file of a LoRA for this base, a {source.family.pipeline}."
    ):
        tensors, unplaced = read_any_layout(file, stored, source)
        if not tensors:
            raise ValueError(
                f"none of its tensors is a LoRA of one of the base's layers: {format_first_few([*stored])}"
            )
    if unplaced:
        problem = f"The base has no place for {counted(unplaced, 'tensor')} of {flag} {file}"
        leave_out_weights(unplaced, problem, "Give a plain LoRA of its denoiser and CLIP encoders", options)
    if left_out is not None:
        left_out += unplaced
    return tensors


def read_whole_lora(file: Path, flag: str, source: ModelSource, options: AdapterOptions) -> Tensors:
    """`read_lora`, but that a file for one of Wan 2.2's experts brings the other's, if that lies beside it."""
    if not source.family.other_denoisers:
        return read_lora(file, flag, source, options)
    other = Path(other_experts_file(str(file)))
    tensors: Tensors = {}
    for path in unique([file, *([other] if other.is_file() else [])]):
        own = read_lora(path, flag, source, options)
        expert = read_header(path).get(EXPERT_KEY) or expert_named(path.name)
        if expert not in EXPERTS:
            problem = f"Nothing tells for which of Wan 2.2's experts {flag} {path} is"
            raise UserError(f"{problem}. Put high_noise or low_noise into its name.")
        if source.options.experts in (None, "both", expert):
            tensors |= {f"{EXPERTS[expert]}.{key.partition('.')[2]}": value for key, value in own.items()}
    if not tensors:
        raise UserError(f"{flag} {file} is for the other expert. Change --experts, or give this one's file.")
    return tensors


def highest_rank(lora: Tensors) -> int:
    return max(len(value) for key, value in lora.items() if ".lora_A." in key)


def has_magnitudes(lora: Tensors) -> bool:
    """Whether it is a DoRA."""
    return any("magnitude" in key for key in lora)


def has_lokr(lora: Tensors) -> bool:
    return any(".lokr_" in key for key in lora)


def as_lora(lora: Tensors, source: ModelSource, rank: int | None = None) -> Tensors:
    """With each layer as the best LoRA of at most this rank. Without a rank, a LoKr's layers become exact LoRAs."""
    if not (rank or has_lokr(lora)):
        return lora
    shapes = {export_key(name): value.shape for name, value in placeholder_components(source).named_parameters()}
    layers = parts_by_layer(lora)
    changes = {layer: change_of(parts, shapes[f"{layer}.weight"][2:]) for layer, parts in layers.items()}
    ranks = {layer: rank or change.exact_rank for layer, change in changes.items()}
    sides = {layer: shapes[f"{layer}.weight"][0] + shapes[f"{layer}.weight"][1:].numel() for layer in layers}
    size = 4 * sum(ranks[layer] * sides[layer] for layer in layers)
    if size > LARGEST_EXACT_LOKR and not rank:
        remedy = "First make it a smaller one, with dreambooth-lora resize."
        raise UserError(f"As an exact LoRA, this LoKr would take {size / GIB:.3g} GiB. {remedy}")
    tensors: Tensors = {}
    for layer, change in changes.items():
        down, up = change.at_rank(ranks[layer])
        up = Rows(*layers[layer]["rows"].tolist()).of(up) if "rows" in layers[layer] else up
        tensors |= {f"{layer}.lora_A.weight": down, f"{layer}.lora_B.weight": up}
    return tensors


def merge_loras(loras: list[Tensors], strengths: list[float], source: ModelSource) -> Tensors:
    """A LoRA whose change is the sum of theirs: where several have a layer, their ranks stand side by side."""
    if any(map(has_magnitudes, loras)):
        raise UserError("A DoRA is no sum of changes, and cannot be joined by another. Use it alone, or bake it.")
    parts: dict[str, list[torch.Tensor]] = {}
    for lora, strength in zip(loras, strengths, strict=True):
        for key, value in as_lora(lora, source).items():
            parts.setdefault(key, []).append(value * strength if ".lora_B." in key else value)
    return {key: torch.cat(values, dim=1 if ".lora_B." in key else 0) for key, values in parts.items()}


# ---- Starting from an earlier LoRA


def lora_file(name: str, flag: str, options: AdapterOptions) -> Path:
    """The file that a flag means: in a run's folder its best step, in another the only one."""
    path = Path(local_file(name, flag, options))
    if not path.is_dir():
        return path
    files = sorted(file for file in path.glob("*.safetensors") if file.name != EXTRA_PARAMETERS)
    files = files or sorted(path.glob("adapter_model.bin"))  # as PEFT once saved it
    configs = [read_run_config(folder / name) for folder in (path, path.parent) for name in CONFIG_NAMES]
    stems = [*(config.get("output_name") for config in configs), "pytorch_lora_weights", options.output_name]
    for stem in (f"{stem}{expert}" for stem in stems for expert in ("", "_low_noise", "_high_noise")):
        for file in (path / "best" / f"{stem}.safetensors", path / f"{stem}.safetensors"):
            if file.is_file():
                return file
    files = [file for file in files if not file.stem.endswith("_kohya")] or files
    if len(files) != 1:
        content = format_first_few([file.name for file in files]) or "no LoRA"
        raise UserError(f"{flag} {path} holds {content}. Name one file.")
    return files[0]


def read_init_lora(source: ModelSource, options: AdapterOptions) -> Tensors:
    """The tensors of --init_lora as our export would have them, and the extra parameters that were saved with it."""
    file = lora_file(options.init_lora or "", "--init_lora", options)
    with as_user_error(f"Cannot read --init_lora {file}", "Give a LoRA's file, or the folder of an earlier run."):
        file.stat()
    tensors = read_whole_lora(file, "--init_lora", source, options)
    extra = file.with_name(EXTRA_PARAMETERS)
    if extra.is_file() and has_signature(file):
        with as_user_error(f"Cannot read {extra}", "Restore it, or remove it."):
            tensors |= {export_key(name): value for name, value in safetensors.torch.load_file(extra).items()}
    return tensors


def adapted_layers(tensors: Tensors, family: type[Family]) -> tuple[set[str], set[str]]:
    """The full names of a LoRA's layers in the denoiser, and the endings of those in the text encoders."""
    layers = list(parts_by_layer(tensors))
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


def options_of_lora(tensors: Tensors, source: ModelSource) -> dict[str, Any]:
    """The options that would have made this LoRA."""
    in_denoiser, in_encoders = adapted_layers(tensors, source.family)
    layers = parts_by_layer(tensors)
    if has_lokr(tensors) and any("rows" in parts or "down" in parts for parts in layers.values()):
        problem = "--init_lora is a LoKr of fused layers, or is partly a LoRA, and cannot be trained on"
        raise UserError(f"{problem}. Make it a LoRA first, with dreambooth-lora resize.")
    kind = options_of_lokr(layers) if has_lokr(tensors) else {"rank": highest_rank(tensors)}
    return kind | {
        "lora_layers": as_lora_layers_flag(in_denoiser, source.blank_denoiser, source.family.targets),
        "train_text_encoder": bool(in_encoders),
        "text_encoder_lora_layers": None if in_encoders.issubset(CLIP_TARGETS) else sorted(in_encoders),
        "use_dora": has_magnitudes(tensors),
    }


# ---- A frozen LoRA that is on only in training, and so keeps a distilled base from losing its few-step sampling


def default_training_adapter(source: ModelSource, given: list[str] | None) -> list[str] | None:
    """The known adapter of a base that is distilled or that plain training degrades, if the user has not chosen."""
    distillation = source.distillation
    if not distillation:
        own = list(source.family.training_adapter)
        if own and given in (None, own):
            note(f"added: --training_adapter {own[0]}, since plain training degrades this base")
        return own if own and not given else None
    if not (given or distillation.adapter):
        problem = "This base is distilled, and no adapter is known that keeps its few-step sampling"
        remedy = f"Train on {distillation.undistilled}, whose LoRAs load here too"
        raise UserError(f"{problem}. {remedy}, or add --training_adapter none to train it bare.")
    if given == NO_ADAPTER:
        note("chosen: to train a distilled base without an adapter, which costs it its few-step sampling")
    elif given in (None, list(distillation.adapter)):
        note(f"added: --training_adapter {distillation.adapter[0]}, since the base is distilled")
    return None if given else list(distillation.adapter)


def training_adapter_file(options: AdapterOptions) -> Path:
    """The file that --training_adapter means. A folder or a Hub id alone stands for its file of the usual name."""
    name = local_file("/".join(options.training_adapter or []), "--training_adapter", options)
    path = Path(name) if names_a_file(name) else Path(name, "pytorch_lora_weights.safetensors")
    if Path(name, PEFT_CONFIG).is_file():
        path = lora_file(name, "--training_adapter", options)
    remedy = "Give that flag a LoRA's file, or a Hub id and the file's name. To train bare, give it none."
    with as_user_error(f"Cannot find --training_adapter {name}", remedy):
        if path.exists() or path.is_absolute() or len(path.parts) < 3:
            path.stat()
            return path
        owner, repository, *rest = path.parts
        return Path(huggingface_hub.hf_hub_download(f"{owner}/{repository}", "/".join(rest), **options.hub_keywords))


def read_training_adapter(source: ModelSource, options: AdapterOptions) -> Tensors:
    """Its tensors, by their names within the denoiser."""
    if not options.training_adapter or options.training_adapter == NO_ADAPTER:
        return {}
    file = training_adapter_file(options)
    tensors = read_lora(file, "--training_adapter", source, options)
    for key in tensors:
        if "magnitude" in key or ".lokr_" in key or not key.startswith(source.family.denoiser_name):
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
