"""Text and latents as sequences of tokens."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dreambooth_tools.basics.definitions import T, Tensors


def count_tokens(tokenizer: Any, text: str) -> int:
    return len(tokenizer(text, verbose=False).input_ids)


def count_chat_tokens(tokenizer: Any, prompt: str, thinking: bool) -> int:
    """The length of a prompt once it is wrapped as a chat message."""
    chat = [{"role": "user", "content": prompt}]
    wrapped = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True, enable_thinking=thinking)
    return count_tokens(tokenizer, wrapped)


def stack_text(texts: Sequence[Tensors]) -> Tensors:
    """Join encoded prompts into a batch. Where lengths differ, the padding is zero and so is its mask."""
    batch = {}
    for name in texts[0]:
        rows = [text[name][0] for text in texts]
        batch[name] = nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return batch


def pack(latents: Tensor) -> Tensor:
    """(batch, channels, height, width) as a sequence of 2 x 2 patches."""
    return F.pixel_unshuffle(latents, 2).flatten(2).transpose(1, 2)


def unpack(patches: Tensor, like: Tensor) -> Tensor:
    """The inverse of `pack`."""
    rows = like.shape[2] // 2
    return F.pixel_shuffle(patches.transpose(1, 2).unflatten(2, (rows, -1)), 2)


def by_reference(values: Sequence[T]) -> dict[str, T]:
    """A value for each reference, under the names reference, reference_2 and so on."""
    return {f"reference_{number}" if number > 1 else "reference": each for number, each in enumerate(values, start=1)}


def pictures_of(noisy: Tensor, text: Tensors) -> list[Tensor]:
    """The latents whose tokens the denoiser gets in a row: the picture's, then its references', without noise."""
    return [noisy, *(value.to(noisy.dtype) for name, value in text.items() if name.startswith("reference"))]


def joined(tokens: list[Tensor]) -> Tensor:
    """As one sequence. A single one is not copied."""
    return torch.cat(tokens, dim=1) if len(tokens) > 1 else tokens[0]


def picture_ids(sizes: Sequence[Sequence[int]], spacing: int, device: torch.device) -> Tensor:
    """The coordinates of each token of some pictures: its picture's number times `spacing`, and its place there."""
    grids = [F.pad(grid_ids(*size, device=device), (1, 0), value=spacing * index) for index, size in enumerate(sizes)]
    return torch.cat(grids)


def patch_grid(latents: Tensor) -> tuple[int, int]:
    return latents.shape[2] // 2, latents.shape[3] // 2


def grid_ids(*sides: int, device: torch.device) -> Tensor:
    """The coordinates of each cell of a grid, as (cells, axes), for rotary embeddings."""
    return torch.cartesian_prod(*(torch.arange(side, device=device) for side in sides))
