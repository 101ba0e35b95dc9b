"""Noticing what a program has changed in the encoders, so that the disk cache keeps its entries apart."""

import hashlib
import inspect
import secrets
import sysconfig
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

import torch
from torch import nn

from dreambooth_tools.basics import patches
from dreambooth_tools.basics.errors import UserError
from dreambooth_tools.basics.seeds import hash_of
from dreambooth_tools.families.base import Family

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
    hooks = patches.count_forward_hooks(component) - (len(swapper.hooks) if swapper else 0)
    return hash_of(
        hooks, [id(vars(layer).get("forward")) for layer in component.modules() if "forward" in vars(layer)]
    )


def tokenizer_names(family: Family) -> list[str]:
    return [name for name, part in family.pipe.components.items() if name.startswith("tokenizer") and part is not None]


def record_encoders(family: Family) -> None:
    """Note what the encoders hold, before any hook has seen them."""
    for name in (*family.encoder_names, *tokenizer_names(family), *family.vae_names):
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
    """The globals that a function names, what it has closed over, and the methods of `owner` that it may call."""
    for name in names_in(function.__code__):
        yield function.__globals__.get(name)
        yield getattr(type(owner), name, None)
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
