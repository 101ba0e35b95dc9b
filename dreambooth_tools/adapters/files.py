"""Working on a LoRA's file without its base's weights: what it holds, a smaller one, and another layout."""

import itertools
import json
import re
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from dreambooth_tools.adapters.adapter import AdapterOptions
from dreambooth_tools.adapters.changes import Change, change_of, is_lokr, is_whole
from dreambooth_tools.adapters.export import KOHYA_PARTS, lokr_for_comfyui, with_original_names
from dreambooth_tools.adapters.layouts import (
    FOR_COMFYUI,
    PEFT_CONFIG,
    SETTINGS_KEY,
    group_layers,
    parts_by_layer,
    with_alphas,
)
from dreambooth_tools.adapters.reading import as_lora, has_lokr, has_magnitudes, load_tensors, read_lora
from dreambooth_tools.adapters.shapes import known_shapes, source_for, title_of
from dreambooth_tools.models.families.base import Family
from dreambooth_tools.models.source import ModelSource
from dreambooth_tools.models.weight_files import BASE_FLAG
from dreambooth_tools.utils.basics import Tensors
from dreambooth_tools.utils.console import without_notes
from dreambooth_tools.utils.errors import UserError
from dreambooth_tools.utils.manifest import read_header

LAYOUTS = ("diffusers", "comfyui")
# What a header says that no longer holds once the tensors have changed.
OF_THE_TENSORS = rf"{SETTINGS_KEY}|sshs_\w+|modelspec\.hash\w+|ss_network_(module|dim|alpha|args)|format|written_by"


class LoraFile:
    """A LoRA, a DoRA or a LoKr, in any layout. `bases` are the ones that the user or its run has named."""

    def __init__(
        self, path: Path, bases: Iterable[ModelSource], families: Sequence[type[Family]], options: AdapterOptions
    ) -> None:
        self.path = path
        self.bases = bases
        self.families = families
        self.options = options
        self.stored = load_tensors(path, "the LoRA")
        self.header = read_header(path)
        self.scratch = tempfile.TemporaryDirectory()  # for the configs of its base

    def read_for(self, source: ModelSource) -> Tensors:
        """Under the keys of our own files, with the strengths multiplied in."""
        return read_lora(self.path, "the LoRA", source, self.options)

    def candidates(self) -> Iterable[tuple[str, ModelSource]]:
        for source in self.bases:
            with suppress(UserError):  # a run's base may be gone
                yield title_of(source.family.pipeline), source
        for number, (name, shapes) in enumerate(known_shapes(self.header)):
            with suppress(KeyError, ValueError, TypeError):  # such as a family that was added from outside
                yield name, source_for(shapes, Path(self.scratch.name, str(number)), self.families)

    @cached_property
    def known_base(self) -> tuple[str, ModelSource] | None:
        """The first model that has a place for every layer, or else the one that has it for the most."""
        partial_options = AdapterOptions(allow_partial_lora=True)
        best: tuple[str, ModelSource] | None = None
        most = 0
        for name, source in self.candidates():
            with suppress(UserError), without_notes():
                left_out: list[str] = []
                count = len(read_lora(self.path, "the LoRA", source, partial_options, left_out))
                if not left_out:
                    return name, source
                if count > most:
                    best, most = (name, source), count
        return best

    @property
    def source(self) -> ModelSource:
        if not self.known_base:
            problem = f"The layers of {self.path} fit no model that is known here"
            raise UserError(f"{problem}. If it is a LoRA, give {BASE_FLAG} its base, of which only configs are read.")
        return self.known_base[1]

    @cached_property
    def tensors(self) -> Tensors:
        """As they are stored, unless only diffusers' converters know their names."""
        own = with_alphas(self.stored, self.path)
        return own if any(map(is_whole, group_layers(own).values())) else self.read_for(self.source)

    @cached_property
    def layers(self) -> dict[str, dict[str, str]]:
        """The keys of each layer's tensors, by the layer's name in the file."""
        return {path: keys for path, keys in group_layers(self.tensors).items() if is_whole(keys)}

    @cached_property
    def changes(self) -> dict[str, Change]:
        return {path: change_of(parts) for path, parts in parts_by_layer(self.tensors).items() if is_whole(parts)}

    @property
    def kind(self) -> str:
        if any(map(is_lokr, self.layers.values())):
            return "LoKr"
        return "DoRA" if any("magnitude" in keys for keys in self.layers.values()) else "LoRA"

    @property
    def dtype(self) -> torch.dtype:
        return max(self.stored.values(), key=torch.numel).dtype

    @property
    def layout(self) -> str:
        """In words."""
        names = " ".join(self.stored)
        patterns = {
            "kohya's, for ComfyUI and A1111": r"lora_(unet|te\d?|transformer)_",
            "LyCORIS's": r"lycoris_",
            "ComfyUI's, as ai-toolkit writes it": r"diffusion_model\.",
            "PEFT's": r"base_model\.model\.",
            "diffusers'": r"(unet|transformer|text_encoder\w*)\.",
        }
        return next((name for name, start in patterns.items() if re.search(f"(^| ){start}", names)), "the model's own")

    @property
    def lasting_header(self) -> dict[str, str]:
        """What it says of its subject, its base and its training."""
        return {key: value for key, value in self.header.items() if not re.fullmatch(OF_THE_TENSORS, key)}

    def refuse_a_dora(self, verb: str) -> None:
        if self.kind == "DoRA":
            problem = f"{self.path} is a DoRA, whose change depends on the base's weights, so it cannot be {verb}"
            raise UserError(f"{problem}. Bake it into its base instead.")

    def resized(self, rank: int) -> tuple[Tensors, dict[str, str]]:
        """The tensors and the header of the best LoRA of at most this rank. A LoRA keeps its layout."""
        self.refuse_a_dora("resized")
        if self.kind == "LoKr":  # only the base can tell its convolutions, and its layout may have no place for a LoRA
            tensors = as_lora(self.read_for(self.source), self.source, rank)
            return in_layout(tensors, self.source, "comfyui", self.lasting_header)
        tensors = {key: value for key, value in self.stored.items() if key in self.tensors}
        rank = min(rank, max(len(change.singular_values) for change in self.changes.values()))
        for path, keys in self.layers.items():
            tensors[keys["down"]], tensors[keys["up"]] = padded(*self.changes[path].at_rank(rank), rank)
            if keys.get("alpha") in self.stored:
                tensors[keys["alpha"]] = torch.tensor(float(rank))
        return tensors, self.lasting_header | self.header_at_rank(rank)

    def unchanged(self) -> tuple[Tensors, dict[str, str]]:
        """Its tensors and header, to be written in another precision. A PEFT folder's strengths go into the file."""
        has_config = self.path.with_name(PEFT_CONFIG).is_file()
        header = {key: value for key, value in self.header.items() if not re.match(r"sshs_|format|written_by", key)}
        if self.kind == "DoRA" and "written_by" not in self.header and any("dora_scale" in key for key in self.stored):
            header["written_by"] = "another trainer"  # whose magnitudes are read otherwise than our own
        return (with_alphas(self.stored, self.path) if has_config else self.stored), header

    def header_at_rank(self, rank: int) -> dict[str, str]:
        header: dict[str, str] = {
            key: str(rank) for key in ("ss_network_dim", "ss_network_alpha") if key in self.header
        }
        if "ss_network_module" in self.header:
            header["ss_network_module"] = self.header["ss_network_module"]
        if SETTINGS_KEY in self.header:
            values = {"r": rank, "lora_alpha": rank, "rank_pattern": {}, "alpha_pattern": {}, "use_rslora": False}
            settings = json.loads(self.header[SETTINGS_KEY])
            renewed = {key: values.get(key.rpartition(".")[2], value) for key, value in settings.items()}
            header[SETTINGS_KEY] = json.dumps(renewed)
        return header


def padded(down: torch.Tensor, up: torch.Tensor, rank: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The same layer at a higher rank. Without its own header, diffusers misreads a file of several ranks."""
    missing = rank - len(down)
    return F.pad(down, [0, 0] * (down.ndim - 1) + [0, missing]), F.pad(up, [0, 0] * (up.ndim - 2) + [0, missing])


def settings_header(lora: Tensors) -> dict[str, str]:
    """The configs with which diffusers gives each layer of a LoRA the strength 1, whatever its rank."""
    downs = sorted(key for key in lora if ".lora_A." in key)
    settings: dict[str, Any] = {}
    for component, keys in itertools.groupby(downs, lambda key: key.partition(".")[0]):
        names = {re.sub(r"^\w+\.(text_model\.)?|\.lora_A\.weight$", "", key): len(lora[key]) for key in keys}
        rank = max(names.values())
        others = {name: own for name, own in names.items() if own != rank}
        config = {"r": rank, "lora_alpha": rank, "rank_pattern": others, "alpha_pattern": others}
        config |= {"target_modules": list(names), "use_dora": has_magnitudes(lora)}
        settings |= {f"{component}.{key}": value for key, value in config.items()}
    return {SETTINGS_KEY: json.dumps(settings)}


def in_layout(
    lora: Tensors, source: ModelSource, layout: str, header: dict[str, str]
) -> tuple[Tensors, dict[str, str]]:
    """The tensors and the header of a file for diffusers or for ComfyUI, from a LoRA that has been read."""
    family = source.family
    if any(key.endswith(".lokr_rows") for key in lora):
        problem = "This LoKr is of fused layers, which cannot be taken apart. ComfyUI reads it as it is"
        raise UserError(f"{problem}. For diffusers, resize it to a LoRA, or bake it.")
    if has_magnitudes(lora) and (layout == "comfyui" or any(key.endswith(FOR_COMFYUI) for key in lora)):
        problem = "ComfyUI and diffusers scale a DoRA by other norms of the base's weights, so it cannot be converted"
        raise UserError(f"{problem}. Take the other file of its run, or bake it.")
    if layout == "diffusers" or not family.kohya_prefixes:
        header = header | ({} if has_lokr(lora) else settings_header(lora))
        is_renamed = family.shared_layers and layout == "comfyui"  # or ComfyUI reads diffusers' names
        return with_original_names(lora, family, source.blank_denoiser) if is_renamed else lora, header

    denoiser = source.blank_denoiser
    tensors = lokr_for_comfyui(lora, family, denoiser)
    rank = max((len(value) for key, value in lora.items() if ".lora_A." in key), default=0)
    for layer, parts in parts_by_layer(lora).items():
        if "down" in parts:
            key = family.kohya_name(layer, denoiser)
            down, up = padded(parts["down"], parts["up"], rank)
            tensors |= {f"{key}.{KOHYA_PARTS['A']}": down, f"{key}.{KOHYA_PARTS['B']}": up}
            tensors[f"{key}.alpha"] = torch.tensor(float(rank))
    module = {"ss_network_module": "lycoris.kohya" if has_lokr(lora) else "networks.lora"}
    return tensors, family.kohya_header(denoiser, predicts_velocity=False) | header | module
