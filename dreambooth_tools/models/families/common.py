"""What several families share: their flags, the names of their layers, and text and latents as tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dreambooth_tools.data.views import View
from dreambooth_tools.utils.basics import T, Tensors
from dreambooth_tools.utils.flags import AMOUNT, COUNT, WHOLE, Options, section, up_to

QKVO = ("to_q", "to_k", "to_v", "to_out.0")
TEXT_STREAM = ("add_q_proj", "add_k_proj", "add_v_proj", "to_add_out")
JOINT_ATTENTION = tuple(f"attn.{name}" for name in (*QKVO, *TEXT_STREAM))
FEED_FORWARD = ("net.0.proj", "net.2")
JOINT_FEED_FORWARD = ("ff.net.0.proj", "ff.net.2", "ff_context.net.0.proj", "ff_context.net.2")

# Flags that only some families read.
DDPM_FLAGS = {"snr_gamma", "prediction_type", "zero_terminal_snr", "conv_rank", "conv_rank_3x3", "conv_alpha"}
FLOW_FLAGS = {
    "weighting_scheme",
    "logit_mean",
    "logit_std",
    "mode_scale",
    "precondition_outputs",
    "timestep_shift",
    "low_noise_share",
    "max_sequence_length",
    "pretrained_vae_model_name_or_path",
}
LANGUAGE_MODEL = {"text_encoder": "text_encoder"}  # the `encoder_flags` of a family that has one
CFG_FLAGS = {"validation_negative_prompt"}
SD_FLAGS = {"clip_skip", "pretrained_vae_model_name_or_path", "output_kohya_format", "validation_sampler"}
PAIR_FLAGS = {"reference_dir", "cond_image_column", "pair_endings", "paired_concepts"}
EDITING_FLAGS = PAIR_FLAGS | {"crop_references", "validation_image", "validation_reference_dir"}

# What a model's original code calls diffusers' layers, as other trainers' LoRAs do. Each rule is a pattern and its
# replacement, and all are applied in order. Layers that get one name are fused there.
Rules = tuple[tuple[str, str], ...]

FINAL_LAYER: Rules = (
    (r"^proj_out$", "final_layer.linear"),
    (r"^norm_out.linear$", "final_layer.adaLN_modulation.1"),
)

family_flag = section("Model")


@dataclass(frozen=True)
class FamilyOptions(Options):
    """What the built-in families read as they encode and predict."""

    clip_skip: int | None = family_flag(WHOLE, None, "CLIP layers to skip, as diffusers counts: 1 here is 2 in A1111.")
    max_sequence_length: int = family_flag(
        up_to(8192), None, "A prompt's length in tokens, for SD 3 and later models. Default: the pipeline's."
    )
    text_encoder_out_layers: list[int] = family_flag(
        list, None, "The text encoder's layers that FLUX.2 and FLUX.3 read. Default: the pipeline's.", type=WHOLE
    )
    guidance_scale: float = family_flag(AMOUNT, 3.5, "The guidance that FLUX dev is told of while it trains.")
    vae_encode_mode: str = family_flag(
        ["mode", "sample"], "mode", "Whether FLUX.1 Kontext trains on the VAE's mode or on a sample."
    )
    expert_steps: int = family_flag(
        COUNT, 10, "The steps of one of Wan 2.2's experts before the other takes its place on the GPU."
    )
    tokenizer_max_length: int | None = None
    text_encoder_use_attention_mask: bool = False
    train_text_encoder: bool = False
    image_interpolation_mode: str = "lanczos"
    validation_images: list[str] | None = None


@dataclass(frozen=True)
class Sample:
    """How a prompt's pictures are generated."""

    prompt: str
    negative_prompt: str
    lora_scale: float
    sampler: str
    steps: int
    guidance_scale: float
    height: int
    width: int
    seed: int | None = None  # of the first, if it is not the flags'
    references: tuple[View, ...] = ()  # the pictures that it edits
    frames: int = 1  # more make a clip

    def record(self) -> dict[str, Any]:
        """The settings as JSON would hold them."""
        settings = {name: value for name, value in vars(self).items() if name not in ("references", "frames")}
        return settings | by_reference([view.photo.name for view in self.references])


@dataclass(frozen=True)
class Distillation:
    """How a base samples in a few steps, and how to keep training from undoing that."""

    adapter: tuple[str, ...]  # as --training_adapter takes it; empty if none is known
    undistilled: str  # the base to train on instead
    steps: int
    guidance: float


def has_trainable(model: nn.Module | None) -> bool:
    return model is not None and any(parameter.requires_grad for parameter in model.parameters())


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


def as_tokens(latents: Tensor) -> Tensor:
    """(batch, channels, height, width) as a sequence, with a token for each place."""
    return latents.flatten(2).transpose(1, 2)


def pack(latents: Tensor) -> Tensor:
    """(batch, channels, height, width) as a sequence of 2 x 2 patches."""
    return as_tokens(F.pixel_unshuffle(latents, 2))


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
