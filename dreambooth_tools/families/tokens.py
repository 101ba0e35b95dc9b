"""Text and latents as sequences of tokens."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dreambooth_tools.basics.definitions import Tensors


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


def append_reference(noisy: Tensor, text: Tensors, tokenize: Callable[[Tensor], Tensor]) -> tuple[Tensor, int]:
    """The picture's tokens, then those of its reference, which is as large and has no noise; and how many pictures."""
    if "reference" not in text:
        return tokenize(noisy), 1
    reference = text["reference"].to(noisy.dtype)
    return torch.cat([tokenize(noisy), tokenize(reference)], dim=1), 2


def grid_ids(*sides: int, device: torch.device) -> Tensor:
    """The coordinates of each cell of a grid, as (cells, axes), for rotary embeddings."""
    return torch.cartesian_prod(*(torch.arange(side, device=device) for side in sides))
