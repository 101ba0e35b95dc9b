"""The cache that outlives a run: a file for each entry, named by all that decides its content.

That includes what a program has changed in the encoders, and the code that encodes.
"""

import hashlib
import inspect
import secrets
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from types import CodeType
from typing import Any

import huggingface_hub
import safetensors.torch
import torch
from torch import nn

from dreambooth_tools.data.images import decode, load_image, to_8_bit_grey, to_mask, to_srgb
from dreambooth_tools.data.views import Instruction, PromptKey, View
from dreambooth_tools.models.families.base import Family
from dreambooth_tools.models.weight_files import BASE_FLAG
from dreambooth_tools.utils import patches
from dreambooth_tools.utils.basics import MIB, Tensors, hash_of
from dreambooth_tools.utils.errors import UserError, as_user_error, best_effort
from dreambooth_tools.utils.files import sha256, write_file
from dreambooth_tools.utils.hub import HubOptions, hub_file, local_file

CacheKey = PromptKey | View
TEXT_METHODS = (
    "encode_prompt",
    "encode_key",
    "encode_with_trained_clip",
    "tokenize",
    "tokenize_windows",
    "hidden_states",
)
CHECKSUM_BYTES = 32  # each file opens with one

INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def weights_digest(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for name, tensor in model.state_dict().items():
        is_placeholder = not any(tensor.stride())  # one number stands for all
        values = tensor[(0,) * tensor.ndim] if is_placeholder and tensor.numel() else tensor
        digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
        digest.update(values.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def digest_of(name: str, family: Family) -> int:
    """What a component holds now: its weights, layers and settings, or a tokenizer's additions."""
    component = getattr(family.pipe, name)
    if not isinstance(component, nn.Module):
        tokenizer = getattr(component, "tokenizer", component)  # a processor holds one
        return hash_of(sorted(tokenizer.get_added_vocab().items()), tokenizer.model_max_length)
    return hash_of(weights_digest(component), repr(component), repr(component.config))


def attached_code(name: str, family: Family) -> int:
    """A number that changes when a hook or another `forward` is put on one of a component's layers."""
    component = getattr(family.pipe, name)
    if not isinstance(component, nn.Module):
        return 0
    swapper = family.placement.swappers.get(name)
    hooks = sum(len(patches.hooks_of(layer)) for layer in component.modules()) - (len(swapper.hooks) if swapper else 0)
    return hash_of(
        hooks, [id(vars(layer).get("forward")) for layer in component.modules() if "forward" in vars(layer)]
    )


def record_encoders(family: Family) -> None:
    """Note what the encoders hold, before any hook has seen them."""
    for name in (*family.encoder_names, *family.tokenizer_names, *family.vae_names):
        if name not in family.live_encoders():
            family.as_loaded[name] = digest_of(name, family), attached_code(name, family)


def edits_of(names: list[str], family: Family) -> list[object]:
    """How these components differ from their files. An encoder that runs at every step is never cached."""
    edits: list[object] = []
    for name in names:
        if name not in family.as_loaded or name in family.live_encoders():
            continue
        loaded_digest, loaded_code = family.as_loaded[name]
        digest = digest_of(name, family)
        has_new_code = attached_code(name, family) != loaded_code
        if digest == loaded_digest and not has_new_code:
            continue
        if name in family.placement.unloaded:
            remedy = "Edit it in `add_trainable_parameters`, or remove the flag."
            raise UserError(f"The {name} was edited while --disk_cache_dir had left it unloaded. {remedy}")
        edits.append((name, secrets.token_hex() if has_new_code else digest))  # nothing tells what code will do
    return edits


def names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)


def used_by(function: Any, owner: object) -> Iterator[Any]:
    """The globals that a function names, what it has closed over, and the methods and options of `owner`."""
    for name in names_in(function.__code__):
        yield function.__globals__.get(name)
        yield getattr(type(owner), name, None)
        if "args" in function.__code__.co_names and isinstance(owner, Family):
            yield vars(owner.args).get(name)
    yield from inspect.getclosurevars(function).nonlocals.values()


def source_code(owner: object, *functions: Callable[..., Any] | None) -> list[str]:
    """The source of these functions, and of the functions and constants that they use, short of installed packages."""
    pending = [function for function in functions if function]
    sources: dict[Any, str] = {}
    constants = []
    while pending:
        function = inspect.unwrap(pending.pop())
        function = getattr(function, "__func__", function)
        if function in sources:
            continue
        try:
            sources[function] = inspect.getsource(function)
        except (OSError, TypeError):  # typed at a prompt
            return [secrets.token_hex()]
        for used in used_by(function, owner):
            if type(used) in (str, int, float, bool):
                constants.append(repr(used))
            elif inspect.isfunction(used) and not inspect.unwrap(used).__code__.co_filename.startswith(INSTALLED):
                pending.append(used)
    return [*sources.values(), *constants]


# ---- The entries


def file_version(path: Path) -> tuple[object, ...]:
    """A file's name, size and time, and a sample from its middle. Hashing all of a model would take minutes."""
    status = path.stat()
    with path.open("rb") as file:
        file.seek(max(0, status.st_size // 2 - MIB))
        return path.name, status.st_size, status.st_mtime_ns, hash_of(file.read(2 * MIB))


def model_version(name: str, index: str, patterns: Sequence[str], hub: HubOptions, **keywords: Any) -> object:
    """What tells a model from any other: on the Hub its commit, and otherwise the versions of its files."""
    if hub_file(name):
        return Path(local_file(name, BASE_FLAG, hub)).resolve().name  # its checksum
    path = Path(name)
    if not path.exists():
        return Path(huggingface_hub.hf_hub_download(name, index, **hub.hub_keywords | keywords)).parent.name
    if path.is_file():
        return [file_version(path)]
    files = sorted(file for pattern in patterns for file in path.glob(pattern))
    return [file_version(file) for file in files if file.is_file()]


def encoder_version(family: Family, patterns: Sequence[str], replacement: str | None, index: str) -> list[object]:
    """The version of the base's files that match `patterns`, and of the `replacement` that a flag gives for some."""
    source = family.source
    options = source.options
    versions = [model_version(source.repository, source.index_file.name, patterns, options, revision=source.commit)]
    if source.is_single_file and source.components_in_file[1:]:
        versions.append(model_version(source.name, index, ["*"], options))
    if replacement:
        versions.append(model_version(replacement, index, ["*"], options))
    may_stay_in_bf16 = ["int8"] if options.stores_int8 and family.dtype == torch.float16 else []
    return [*versions, family.pipeline, options.variant, family.dtype, *may_stay_in_bf16]


class DiskCache:
    """The entries in --disk_cache_dir. `encode_prompt` and `encode_view` are the functions that make them."""

    def __init__(
        self, folder: str, family: Family, encode_prompt: Callable[..., Any], encode_view: Sequence[Callable[..., Any]]
    ) -> None:
        files = family.source.options
        options = family.options
        self.folder = Path(folder)
        with as_user_error(
            f"Cannot write in --disk_cache_dir {self.folder}", "Choose a folder that you may write in."
        ):
            self.folder.mkdir(parents=True, exist_ok=True)
        text_files = ["text_*/*", "*tokenizer*/*", "processor/*"]
        self.text_version = hash_of(
            encoder_version(family, text_files, files.tokenizer_name, "tokenizer_config.json"),
            (options.clip_skip, options.tokenizer_max_length, options.text_encoder_use_attention_mask),
            (options.max_sequence_length, options.text_encoder_out_layers),
            {name: model_version(file.path, "", ["*"], files) for name, file in family.source.encoder_files.items()},
            family.live_encoders(),
            edits_of([*family.encoder_names, *family.tokenizer_names], family),
            source_code(family, encode_prompt, *(getattr(family, method, None) for method in TEXT_METHODS)),
        )
        self.image_version = hash_of(
            encoder_version(family, ["vae/*"], files.pretrained_vae_model_name_or_path, "config.json"),
            (options.image_interpolation_mode, family.memory.given.tuned_layers, options.vae_encode_mode),
            edits_of(family.vae_names, family),
            source_code(
                family, decode, to_8_bit_grey, to_srgb, to_mask, load_image, *encode_view, family.encode_image
            ),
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
        if key.photo.mask:
            digests.append(str(key.photo.mask.floor))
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
        with best_effort("Writing to --disk_cache_dir"):
            path = self.path(key)
            write_file(path, self.checksum(path, content) + content)
            return True
        return False
