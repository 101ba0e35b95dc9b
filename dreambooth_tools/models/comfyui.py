"""Finding a base's text encoders and its VAE in the ComfyUI `models` folder that it lies in, by what they are."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from dreambooth_tools.models.options import VAE_OPTION
from dreambooth_tools.models.part_files import EncoderFile, sizes_of
from dreambooth_tools.models.source import ModelSource
from dreambooth_tools.models.weight_files import open_weights
from dreambooth_tools.utils.console import note
from dreambooth_tools.utils.errors import UserError

BASE_FOLDERS = ("diffusion_models", "unet", "checkpoints")
ENCODER_FOLDERS = ("text_encoders", "clip")


def models_folder(file: str) -> Path | None:
    """The one around a base's file, as that was named: people link a file there from another disk."""
    return next((each.parent for each in Path(os.path.abspath(file)).parents if each.name in BASE_FOLDERS), None)


def weights_in(folders: list[Path]) -> list[str]:
    """The files at any depth. Those that are links to one file, or shards of one, count once."""
    files: dict[Path, str] = {}
    for root, _, names in (level for folder in folders for level in sorted(os.walk(folder, followlinks=True))):
        for path in (Path(root, name) for name in sorted(names) if name.lower().endswith((".safetensors", ".sft"))):
            if not re.search(r"-(?!00001)\d{5}-of-\d{5}$", path.stem):
                files.setdefault(path.resolve(), str(path))
    return list(files.values())


def is_the_encoder(source: ModelSource, component: str, placeholder: Any, path: str) -> bool:
    file = EncoderFile.open(path, source.family.encoder_flags[component], component, source.options)
    return bool(file.for_model(placeholder, file.tensors, source.deepest_layer_read))


def is_the_vae(source: ModelSource, placeholder: Any, path: str) -> bool:
    return sizes_of(open_weights(path, "the VAE", source.options)[0]) == sizes_of(placeholder.state_dict())


def those_that_do(paths: list[str], would_do: Callable[[str], bool]) -> Iterator[str]:
    for path in paths:
        with suppress(UserError):  # another model's, a format that is not read, or a download under way
            if would_do(path):
                yield path


def find_parts(source: ModelSource, earlier: dict[str, Any]) -> dict[str, str]:
    """Values for the flags of the parts that neither the user nor the base's file gives.

    Of several files that would do, it takes one only if the options of an `earlier` run have it.
    """
    options = source.options
    folder = models_folder(source.name) if source.is_single_file and Path(source.name).is_file() else None
    if not (folder and options.find_parts) or source.family.denoiser_name == "unet":
        return {}
    matches = {}
    encoders = weights_in([folder / name for name in ENCODER_FOLDERS])
    for name, flag in source.family.encoder_flags.items():
        if encoders and name not in source.encoder_files:
            would_do = partial(is_the_encoder, source, name, source.placeholder(name))
            matches[flag] = list(those_that_do(encoders, would_do))
    if not (options.pretrained_vae_model_name_or_path or "vae" in source.components_in_file):
        would_do = partial(is_the_vae, source, source.placeholder("vae"))
        matches[VAE_OPTION] = list(those_that_do(weights_in([folder / "vae"]), would_do))

    matches = {flag: [earlier[flag]] if earlier.get(flag) in paths else paths for flag, paths in matches.items()}
    choices = [f"--{flag} {' or '.join(paths)}" for flag, paths in matches.items() if len(paths) > 1]
    if choices:
        raise UserError(f"Several files in {folder} would do for a part of the base. Add {', and '.join(choices)}.")
    found = {flag: paths[0] for flag, paths in matches.items() if paths}
    for flag, path in found.items():
        note(f"found: --{flag} {path}")
    return found
