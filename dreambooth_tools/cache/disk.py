"""The cache that outlives a run: a file for each entry, named by all that decides its content."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors.torch
import torch

from dreambooth_tools.basics.definitions import MIB, Args, Tensors
from dreambooth_tools.basics.errors import blame, side_job
from dreambooth_tools.basics.files import sha256, write_file
from dreambooth_tools.basics.seeds import hash_of
from dreambooth_tools.cache.edits import edits_of, source_code, tokenizer_names
from dreambooth_tools.data.images import decode, load_image, to_8_bit_grey, to_mask, to_srgb
from dreambooth_tools.data.views import Instruction, PromptKey, View
from dreambooth_tools.families.base import Family
from dreambooth_tools.loading.encoder_files import encoder_files
from dreambooth_tools.loading.single_file import components_in_file
from dreambooth_tools.options.hub import hub_options
from dreambooth_tools.options.rules import is_single_file
from dreambooth_tools.sources.addresses import hub_file, local_file
from dreambooth_tools.sources.configs import pinned_source
from dreambooth_tools.sources.weight_files import BASE_FLAG, inspect_single_file

CacheKey = PromptKey | View
TEXT_FLAGS = (
    "clip_skip",
    "tokenizer_max_length",
    "text_encoder_use_attention_mask",
    "max_sequence_length",
    "text_encoder_out_layers",
)
TEXT_METHODS = (
    "encode_prompt",
    "encode_key",
    "encode_with_trained_clip",
    "tokenize",
    "tokenize_windows",
    "hidden_states",
)
CHECKSUM_BYTES = 32  # each file opens with one


def file_version(path: Path) -> tuple[object, ...]:
    """A file's name, size and time, and a sample from its middle. Hashing all of a model would take minutes."""
    status = path.stat()
    with path.open("rb") as file:
        file.seek(max(0, status.st_size // 2 - MIB))
        return path.name, status.st_size, status.st_mtime_ns, hash_of(file.read(2 * MIB))


def model_version(name: str, index: str, patterns: Sequence[str], args: Args, **options: Any) -> object:
    """What tells a model from any other: on the Hub its commit, and otherwise the versions of its files."""
    if hub_file(name):
        return Path(local_file(name, BASE_FLAG, args)).resolve().name  # its checksum
    path = Path(name)
    if not path.exists():
        return Path(huggingface_hub.hf_hub_download(name, index, **hub_options(args) | options)).parent.name
    if path.is_file():
        return [file_version(path)]
    files = sorted(file for pattern in patterns for file in path.glob(pattern))
    return [file_version(file) for file in files if file.is_file()]


def encoder_version(family: Family, patterns: Sequence[str], replacement: str | None, index: str) -> list[object]:
    """The version of the base's files that match `patterns`, and of the `replacement` that a flag gives for some."""
    args = family.args
    source, options = pinned_source(args)
    versions = [model_version(source, "model_index.json", patterns, args, **options)]
    if is_single_file(args) and components_in_file(inspect_single_file(args).tensors, type(family))[1:]:
        versions.append(model_version(args.pretrained_model_name_or_path, index, ["*"], args))
    if replacement:
        versions.append(model_version(replacement, index, ["*"], args))
    may_stay_in_bf16 = ["int8"] if args.quantize == "int8" and family.dtype == torch.float16 else []
    return [*versions, family.pipeline, args.variant, family.dtype, *may_stay_in_bf16]


class DiskCache:
    """The entries in --disk_cache_dir. `encode_prompt` and `encode_view` are the functions that make them."""

    def __init__(self, family: Family, encode_prompt: Callable[..., Any], encode_view: Callable[..., Any]) -> None:
        args = family.args
        self.folder = Path(args.disk_cache_dir)
        with blame(f"Cannot write in --disk_cache_dir {self.folder}", "Choose a folder that you may write in."):
            self.folder.mkdir(parents=True, exist_ok=True)
        text_files = ["text_encoder*/*", "tokenizer*/*", "processor/*"]
        self.text_version = hash_of(
            encoder_version(family, text_files, args.tokenizer_name, "tokenizer_config.json"),
            [getattr(args, flag) for flag in TEXT_FLAGS],
            {name: model_version(file, "", ["*"], args) for name, file in encoder_files(args, type(family)).items()},
            family.live_encoders(),
            edits_of([*family.encoder_names, *tokenizer_names(family)], family),
            source_code(family, encode_prompt, *(getattr(family, method, None) for method in TEXT_METHODS)),
        )
        self.image_version = hash_of(
            encoder_version(family, ["vae/*"], args.pretrained_vae_model_name_or_path, "config.json"),
            (args.image_interpolation_mode, args.tuned_layers, args.vae_encode_mode),
            edits_of(family.vae_names, family),
            source_code(family, decode, to_8_bit_grey, to_srgb, to_mask, load_image, encode_view, family.encode_image),
        )
        self.view_versions: dict[type[View], int] = {}  # the script may use a subclass

    def facts(self, key: CacheKey) -> object:
        if isinstance(key, str):
            return self.text_version, key
        if isinstance(key, Instruction):
            return self.facts(key.prompt), [self.facts(reference) for reference in key.references]
        view_class = type(key)
        if view_class not in self.view_versions:
            self.view_versions[view_class] = hash_of(
                source_code(key, View.crop, View.load, view_class.crop, view_class.load)
            )
        # A photo counts by its bytes, whatever its name or caption.
        digests = [photo.digest or sha256(Path(photo.name)) for photo in (key.photo, key.photo.mask) if photo]
        return (
            self.image_version,
            self.view_versions[view_class],
            vars(key) | {"photo": [*digests, key.photo.background]},
        )

    def path(self, key: CacheKey) -> Path:
        name = hashlib.sha256(repr(self.facts(key)).encode()).hexdigest()[:32]
        return self.folder / f"{name}.entry"

    @staticmethod
    def checksum(path: Path, content: bytes) -> bytes:
        return hashlib.sha256(path.name.encode() + content).digest()

    def read(self, key: CacheKey) -> Tensors:
        """The entry, or nothing if it is missing or damaged."""
        with suppress(OSError):
            path = self.path(key)
            data = path.read_bytes()
            content = data[CHECKSUM_BYTES:]
            if self.checksum(path, content) == data[:CHECKSUM_BYTES]:
                return safetensors.torch.load(content)
        return {}

    def write(self, key: CacheKey, entry: Tensors) -> bool:
        """Whether the entry could be stored."""
        copies = {name: value.to("cpu", copy=True).contiguous() for name, value in entry.items()}
        content = safetensors.torch.save(copies)
        with side_job("Writing to --disk_cache_dir"):
            path = self.path(key)
            write_file(path, self.checksum(path, content) + content)
            return True
        return False
