"""The headers of files of weights, on disk or on the Hub."""

import os
import re
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import huggingface_hub
import safetensors.torch
import torch

from dreambooth_tools.basics.definitions import Args, T, Tensors
from dreambooth_tools.basics.errors import UserError, blame, error_chain
from dreambooth_tools.basics.process import once_a_run
from dreambooth_tools.options.hub import cache_folder
from dreambooth_tools.sources.addresses import blame_fetching, hub_file, local_file

BASE_FLAG = "--pretrained_model_name_or_path"
DENOISER_PREFIX = "model.diffusion_model."  # how its tensors' names begin in a file that holds other parts too
COMPONENT_PREFIXES = {
    "vae": ("first_stage_model.", "vae."),
    "text_encoder": ("cond_stage_model.", "conditioner.embedders.0."),
    "text_encoder_2": ("conditioner.embedders.1.",),
}
MARK_OF_2511 = "__index_timestep_zero__"  # an empty tensor, by which ComfyUI tells that Qwen-Image-Edit from the last
SCALED_FP8 = r"(scaled_fp8|\.scale_weight|\.weight_scale|\.comfy_quant)$"
USE_UNQUANTIZED = "Give the model's bf16 or fp16 file, with --quantize if memory is short"
FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "F8_E4M3": torch.float8_e4m3fn}


def check_format(name: str, flag: str) -> None:
    if re.search(r"(?i)\.(ckpt|pth?|bin)(\?.*)?$", name):
        raise UserError(f"{flag} {name} is a pickle, which could run code. Give the model as a .safetensors file.")
    if re.search(r"(?i)\.gguf(\?.*)?$", name):
        raise UserError(f"{flag} {name} is GGUF, which does not train here. {USE_UNQUANTIZED}.")


def open_weights(name: str, flag: str, args: Args) -> tuple[Tensors, dict[str, str]]:
    """A file's tensors, which are mapped and not yet read, and its header."""
    check_format(name, flag)
    remedy = "Check the path. If the file is cut short, a web page or a Git LFS pointer, download it again."
    path = local_file(name, flag, args)
    with blame(f"Cannot read {flag} {name}", remedy), safetensors.safe_open(path, "pt") as file:
        tensors = {key: file.get_tensor(key) for key in file.offset_keys()}
        return tensors, file.metadata() or {}


@dataclass(frozen=True)
class WeightFile:
    """What can be known of a file of weights without downloading or reading it."""

    name: str
    size: int
    tensors: Tensors  # only their shapes and types count; none for a pickle, which has no header
    is_downloaded: bool = True


def is_passing(error: BaseException) -> bool:
    """Whether a request may succeed later: the Hub did not answer, or was overloaded."""
    statuses = [getattr(getattr(link, "response", None), "status_code", None) for link in error_chain(error)]
    return all(status is None or status == 429 or status >= 500 for status in statuses)


def with_patience(request: Callable[[], T]) -> T | None:
    """The answer, or None after three tries. The Hub's client retries its downloads, but not these requests."""
    for pause in (0, 1, 3):
        time.sleep(pause)
        try:
            return request()
        except Exception as error:  # its client has many kinds
            if not is_passing(error) or huggingface_hub.constants.HF_HUB_OFFLINE:
                raise
    return None


@once_a_run
def remote_file(repo_id: str, filename: str, revision: str | None, token: str | None, cache_dir: Path) -> WeightFile:
    """With meta tensors, from its header. If the Hub does not give that, it has none, and no check counts them."""
    where = {"repo_id": repo_id, "filename": filename, "revision": revision, "token": token}
    remote = with_patience(partial(huggingface_hub.hf_hub_download, **where, cache_dir=cache_dir, dry_run=True))
    if not remote:
        return WeightFile(f"{repo_id}/{filename}", 0, {})
    header = None
    if not filename.endswith(".bin"):
        header = with_patience(partial(huggingface_hub.parse_safetensors_file_metadata, **where))
    tensors = {}
    for name, entry in header.tensors.items() if header else ():
        tensors[name] = torch.empty(entry.shape, dtype=FLOAT_TYPES.get(entry.dtype, torch.uint8), device="meta")
    return WeightFile(f"{repo_id}/{filename}", remote.file_size, tensors, remote.is_cached)


def inspect_local(path: Path, args: Args) -> WeightFile:
    tensors = open_weights(str(path), "the base's file", args)[0] if path.suffix != ".bin" else {}
    return WeightFile(str(path), path.stat().st_size, tensors)


def inspect_remote(args: Args, repo_id: str, filename: str, revision: str | None) -> WeightFile:
    path = huggingface_hub.try_to_load_from_cache(repo_id, filename, args.cache_dir, revision)
    if isinstance(path, str):
        return inspect_local(Path(path), args)
    return remote_file(repo_id, filename, revision, args.hub_token, cache_folder(args))


def inspect_single_file(args: Args) -> WeightFile:
    """The base, if it is one file."""
    base = args.pretrained_model_name_or_path
    check_format(base, BASE_FLAG)
    address = hub_file(base)
    if address:
        with blame_fetching(base, BASE_FLAG):
            file = inspect_remote(args, **address)
        return file if file.tensors else inspect_local(Path(local_file(base, BASE_FLAG, args)), args)
    tensors, _ = open_weights(base, BASE_FLAG, args)
    return WeightFile(base, os.path.getsize(base), tensors)


def has_component(keys: Iterable[str], component: str) -> bool:
    """Whether a single file with these tensor names holds the VAE or a text encoder."""
    return any(key.startswith(COMPONENT_PREFIXES[component]) for key in keys)


def denoiser_tensors(tensors: Tensors) -> Tensors:
    """The denoiser's share of a file, under the names that diffusers' converter for it expects."""
    for prefix in (DENOISER_PREFIX, "diffusion_model.", ""):
        own = {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}
        if own:
            break
    own.pop(MARK_OF_2511, None)
    is_original_unet = "input_blocks.0.0.weight" in own
    if is_original_unet:
        return {DENOISER_PREFIX + key: value for key, value in own.items()}
    return own
