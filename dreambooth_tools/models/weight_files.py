"""The headers of files of weights, on disk or on the Hub, and what they tell of a model."""

import os
import re
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import huggingface_hub
import safetensors.torch
import torch
import yaml

from dreambooth_tools.models.scaled_weights import USE_8_BITS, described
from dreambooth_tools.utils.basics import MIB, T, Tensors, hash_of
from dreambooth_tools.utils.errors import UserError, as_user_error, error_chain
from dreambooth_tools.utils.files import read_start, read_text
from dreambooth_tools.utils.hub import HubOptions, fetching, hub_file, local_file
from dreambooth_tools.utils.parser import MAX_CONFIG_BYTES
from dreambooth_tools.utils.process import once_a_run

BASE_FLAG = "--pretrained_model_name_or_path"
DENOISER_PREFIX = "model.diffusion_model."  # how its tensors' names begin in a file that holds other parts too
COMPONENT_PREFIXES = {
    "vae": ("first_stage_model.", "vae."),
    "text_encoder": ("cond_stage_model.", "conditioner.embedders.0."),
    "text_encoder_2": ("conditioner.embedders.1.",),
}
MARK_OF_2511 = "__index_timestep_zero__"  # an empty tensor, by which ComfyUI tells that Qwen-Image-Edit from the last
CONDITIONER_PREFIX = "llm_adapter."  # Anima's text conditioner lies within its denoiser
STORED_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "F8_E4M3": torch.float8_e4m3fn}
STORED_TYPES |= {"F8_E5M2": torch.float8_e5m2, "I8": torch.int8}
MISREAD_FILES = {  # a tensor's name that gives away a kind of file, and what to say of that
    r"\.(absmax|qweight)$|\.quant_state\.": f"is quantized already (NF4 or SVDQuant). {USE_8_BITS}",
    r"\._weight_qdata$": f"is quantized already, by torchao. {USE_8_BITS}",
    r"^edm_": "is an EDM model, which is not supported. Choose another base",
    r"^conditioner\.embedders\.0\.model\.": "is an SDXL refiner. Train on the SDXL base",
}
NO_BASES = {  # the same, for a file without a text encoder
    r"lora[._]|\.lokr_|\.hada_": "is a LoRA. Give it to --init_lora, and its base here",
    r"^(control_model|controlnet_|zero_convs)": "is a ControlNet. Give the base that it steers",
    r"^decoder\.(conv_in|conv1)\.": "is a VAE. Give it to --pretrained_vae_model_name_or_path",
}


def check_format(name: str, flag: str) -> None:
    if re.search(r"(?i)\.(ckpt|pth?|bin)(\?.*)?$", name):
        raise UserError(f"{flag} {name} is a pickle, which could run code. Give the model as a .safetensors file.")
    if re.search(r"(?i)\.gguf(\?.*)?$", name):
        raise UserError(f"{flag} {name} is GGUF, which does not train here. {USE_8_BITS}.")


def open_weights(name: str, flag: str, options: HubOptions) -> tuple[Tensors, dict[str, str]]:
    """A file's tensors, which are mapped and not yet read, and its header."""
    check_format(name, flag)
    remedy = "Check the path. If the file is cut short, a web page or a Git LFS pointer, download it again."
    path = local_file(name, flag, options)
    with as_user_error(f"Cannot read {flag} {name}", remedy), safetensors.safe_open(path, "pt") as file:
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
        tensors[name] = torch.empty(entry.shape, dtype=STORED_TYPES.get(entry.dtype, torch.uint8), device="meta")
    return WeightFile(f"{repo_id}/{filename}", remote.file_size, tensors, remote.is_cached)


def inspect_local(path: Path, options: HubOptions) -> WeightFile:
    tensors = open_weights(str(path), "the base's file", options)[0] if path.suffix != ".bin" else {}
    return WeightFile(str(path), path.stat().st_size, tensors)


def inspect_remote(options: HubOptions, repo_id: str, filename: str, revision: str | None) -> WeightFile:
    path = huggingface_hub.try_to_load_from_cache(repo_id, filename, options.cache_dir, revision)
    if isinstance(path, str):
        return inspect_local(Path(path), options)
    return remote_file(repo_id, filename, revision, options.hub_token, options.cache_folder)


def has_component(keys: Iterable[str], component: str) -> bool:
    """Whether a single file with these tensor names holds the VAE or a text encoder."""
    return any(key.startswith(COMPONENT_PREFIXES[component]) for key in keys)


def under(prefix: str, tensors: Tensors) -> Tensors:
    return {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}


def denoiser_prefix(tensors: Tensors) -> str:
    return next((each for each in (DENOISER_PREFIX, "diffusion_model.", "net.") if under(each, tensors)), "")


def with_projections_apart(tensors: Tensors) -> Tensors:
    """ComfyUI's FLUX.3 may have a block's query, key and value in one weight, which diffusers does not take apart."""
    apart = dict(tensors)
    for key in tensors:
        if key.endswith(".qkv.weight"):
            for letter, rows in zip("qkv", apart.pop(key).chunk(3), strict=True):
                apart[key.replace(".qkv.", f".{letter}_proj.")] = rows
    return apart


def denoiser_tensors(tensors: Tensors) -> Tensors:
    """The denoiser's share of a file, under the names that diffusers' converter for it expects."""
    others = (MARK_OF_2511, CONDITIONER_PREFIX, "repa_projectors.")  # the last served FLUX.3's pretraining alone
    own = {key: value for key, value in under(denoiser_prefix(tensors), tensors).items() if not key.startswith(others)}
    is_original_unet = "input_blocks.0.0.weight" in own
    if is_original_unet:
        return {DENOISER_PREFIX + key: value for key, value in own.items()}
    is_fused_flux3 = "txt_mode_blocks.0.qkv.weight" in own
    return with_projections_apart(own) if is_fused_flux3 else own


def share_of(component: str, tensors: Tensors) -> Tensors:
    """Of a base in one file, the tensors of its denoiser, its VAE, its conditioner or one of a UNet's encoders."""
    if component == "text_conditioner":
        return under(denoiser_prefix(tensors) + CONDITIONER_PREFIX, tensors)
    prefixes = COMPONENT_PREFIXES.get(component, denoiser_prefix(tensors))
    return {key: value for key, value in tensors.items() if key.startswith(prefixes)}


def inspect_file(name: str, options: HubOptions) -> WeightFile:
    """A base that is one file, here or on the Hub. What is returned keeps no file open."""
    check_format(name, BASE_FLAG)
    address = hub_file(name)
    header: dict[str, str] = {}
    if address:
        with fetching(name, BASE_FLAG):
            file = inspect_remote(options, **address)
        file = file if file.tensors else inspect_local(Path(local_file(name, BASE_FLAG, options)), options)
    else:
        tensors, header = open_weights(name, BASE_FLAG, options)
        file = WeightFile(name, os.path.getsize(name), tensors)
    return replace(file, tensors=described(file.tensors, header, name))


def check_channels(wanted: float, given: int) -> None:
    """Refuse a denoiser that takes more than a picture's latents, or other latents."""
    if wanted == given:
        return
    is_inpainting = wanted in (2 * given + 1, 2 * given + 64)
    kind = "an inpainting model" if is_inpainting else "an editing model or another VAE's"
    problem = f"The base takes {wanted:g} channels where the VAE gives {given}, so it is {kind}"
    raise UserError(f"{problem}. Train on the text-to-image base that it was made from, with that one's VAE.")


def check_is_a_base(name: str, tensors: Tensors) -> None:
    """Refuse a file that would be misread, or that holds something else."""
    refusals = MISREAD_FILES if has_component(tensors, "text_encoder") else MISREAD_FILES | NO_BASES
    keys = [key for key in tensors if not key.startswith("text_encoders.")]
    for pattern, words in refusals.items():
        if any(re.search(pattern, key) for key in keys):
            raise UserError(f"{name} {words}.")
    first_layer = tensors.get(f"{DENOISER_PREFIX}input_blocks.0.0.weight")
    if first_layer is not None:
        check_channels(first_layer.shape[1], 4)


# ---- What a single file says that it predicts. diffusers does not read that


def original_config_path(file: str, options: HubOptions) -> Path | None:
    """The YAML file beside a single file, where A1111 looks for its original config."""
    for suffix in (".yaml", ".yml"):
        name = re.sub(r"\.\w+(\?.*)?$", suffix, file)
        with suppress(UserError):  # most files on the Hub have none
            path = Path(local_file(name, BASE_FLAG, options))
            if path.is_file():
                return path
    return None


def yaml_says_velocity(file: str, options: HubOptions) -> bool | None:
    path = original_config_path(file, options)
    if not path:
        return None
    with as_user_error(f"Cannot parse {path}", "Mend it, or say what the base predicts with --prediction_type."):
        config = yaml.safe_load(read_text(path, MAX_CONFIG_BYTES))
    with suppress(KeyError, TypeError, AttributeError):  # then it is some other tool's file
        model = config["model"]["params"]
        if "denoiser_config" in model and "parameterization" not in model:  # SDXL's form
            return "VScaling" in model["denoiser_config"]["params"]["scaling_config"]["target"]
        return model.get("parameterization") == "v"
    return None


def header_says_velocity(header: dict[str, str]) -> bool | None:
    for key in ("modelspec.prediction_type", "ss_v_parameterization", "modelspec.architecture"):
        value = header.get(key, "")
        if re.search("^v|^true|v2-768-v", value):
            return True
        if re.search("^eps|^false|v2-512", value):
            return False
    return None


# ---- Telling one base from another, wherever it lies and whichever of its variants a run loads


def sample_of_file(path: Path, options: HubOptions) -> list[object]:
    """A few values of each tensor. Reading all of a model would take minutes."""
    if path.suffix == ".bin":
        return [path.stat().st_size, hash_of(read_start(path, 16 * MIB))]
    tensors, _ = open_weights(str(path), BASE_FLAG, options)
    return [(key, tensor.flatten()[:8].float().tolist()) for key, tensor in tensors.items()]


def weight_files(component: Path) -> list[Path]:
    """A component's files of one kind: safetensors before pickles, and the plain ones before a variant's."""
    for suffix in (".safetensors", ".bin"):
        files = sorted(component.glob(f"[!.]*{suffix}"))
        if files:
            return [path for path in files if "." not in path.stem] or files
    return []


def fingerprint_of_weights(path: Path, options: HubOptions) -> int:
    """Another VAE, such as one that suits fp16, makes no other base."""
    folders = sorted(
        folder
        for pattern in ("unet", "transformer", "transformer_2", "text_encoder*")
        for folder in path.glob(pattern)
    )
    files = [path] if path.is_file() else [file for folder in folders for file in weight_files(folder)]
    return hash_of(sorted(repr(value) for file in files for value in sample_of_file(file, options)))
