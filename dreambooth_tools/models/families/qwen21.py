"""Qwen-Image 2.1, which draws and edits."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from dreambooth_tools.data.views import Instruction, PromptKey, View
from dreambooth_tools.models.families.base import Family
from dreambooth_tools.models.families.common import (
    LANGUAGE_MODEL,
    Distillation,
    Sample,
    as_tokens,
    count_tokens,
    joined,
    pictures_of,
)
from dreambooth_tools.models.families.qwen import OneFrame, QwenImage, as_picture, cached_references
from dreambooth_tools.models.families.unpadded import Unpadded, with_length
from dreambooth_tools.models.source import ModelSource
from dreambooth_tools.utils import patches
from dreambooth_tools.utils.basics import Tensors
from dreambooth_tools.utils.errors import UserError

TOKENS_PER_SLOT = 4  # the encoder has one token where the transformer has 2 x 2


class QwenImage21(Unpadded, OneFrame):
    """Text and pictures are one sequence, in which each reference takes the slots that the encoder saw it in.

    Its VAE has a channel for transparency. Photos are opaque here, and samples are laid over white.
    """

    pipeline = "QwenImage21Pipeline"
    multiple = 32
    works_in_fp16 = False
    references = "optional"
    takes_several_references = True
    has_processor = True
    takes_tokenizer = False
    encoder_flags = LANGUAGE_MODEL
    text_width_key = "context_in_dim"
    latents_per_patch = 1
    by_token = ("prompt_embeds", "image_pad_mask")
    preset_targets = ("img_mlp.gate_layer", "img_mlp.proj", "img_mlp.out")
    original_names = ((r"img_mlp.(gate_layer|proj)$", "img_mlp.gate_up"),)
    training_adapter = ("SimpleTuner/Qwen-Image-2.1-training-assistant-v3",)
    flags = Family.flags - {"max_sequence_length"} | {"text_encoder"}  # its pipeline truncates no prompt
    default_rank = 16
    fork_alpha = 16
    guidance = 1.0
    guidance_name = "true_cfg_scale"

    @classmethod
    def distillation(cls, source: ModelSource) -> Distillation | None:
        sigmas = source.index.get("sample_sigmas")
        return Distillation((), "Qwen/Qwen-Image-2.1", steps=len(sigmas), guidance=1.0) if sigmas else None

    @classmethod
    def pipeline_around(cls, components: dict[str, Any]) -> Any:
        return QwenImage.pipeline_around(components)  # which has the same loader, and needs no processor

    def prompt_key(self, prompt: str, references: tuple[View, ...]) -> PromptKey:
        return Instruction(references, prompt) if references else prompt

    def encode_key(self, key: PromptKey) -> Tensors:
        if isinstance(key, str):
            return self.encode_prompt(key)
        return self.encode_prompt(key.prompt, *(as_picture(view, self.options) for view in key.references))

    def encode_prompt(self, prompt: str, *references: Image.Image) -> Tensors:
        sizes = self.pipe.processor.image_processor.size
        if any(not sizes["shortest_edge"] <= each.width * each.height <= sizes["longest_edge"] for each in references):
            sides = " to ".join(str(math.isqrt(sizes[end])) for end in ("shortest_edge", "longest_edge"))
            raise UserError(
                f"Qwen-Image 2.1 edits pictures of {sides} px. Keep --resolution and the samples within that."
            )
        embeds, _, slots = self.pipe.encode_prompt(prompt, image=list(references) or None, device=self.device)
        return with_length(embeds) | {"image_pad_mask": slots}

    def encode_image(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        opaque = torch.cat([pixels, torch.ones_like(pixels[:, :1])], dim=1)
        mean, _ = super().encode_image(opaque)
        return mean, torch.zeros_like(mean)

    def decode(self, latents: Tensor) -> Tensor:
        return super().decode(latents)[:, :3]

    def predict_alike(self, noisy: Tensor, time: Tensor, text: Tensors) -> Tensor:
        rows, columns = noisy.shape[2:]
        _, *references = pictures_of(noisy, text)
        pictures = [*references, noisy]
        output = self.denoiser(
            hidden_states=joined([as_tokens(each) for each in pictures]),
            timestep=time,
            encoder_hidden_states=text["prompt_embeds"],
            img_shapes=[[(1, *each.shape[2:]) for each in pictures]] * len(noisy),
            img_mask=F.pad(text["image_pad_mask"], (0, rows * columns // TOKENS_PER_SLOT), value=True),
        ).sample
        return output[:, -rows * columns :].transpose(1, 2).reshape(noisy.shape)

    def shift_mu(self, height: int, width: int) -> float:
        return super().shift_mu(2 * height, 2 * width)  # each latent pixel is a token

    def call_options(self, sample: Sample) -> dict[str, Any]:
        options: dict[str, Any] = {"negative_prompt": sample.negative_prompt if sample.guidance_scale > 1 else None}
        if sample.references:  # or it enlarges each to about 1024 px
            options["output_resolution"] = round(math.sqrt(sample.references[0].pixel_count))
        return options

    def call_pipeline(self, settings: dict[str, Any]) -> np.ndarray:
        settings = dict(settings)
        encoded = [
            (settings[f"{side}prompt_embeds"], None, settings.pop(f"{side}image_pad_mask"))
            for side in ("", "negative_")
        ]
        if settings[self.guidance_name] <= 1:
            del settings["negative_prompt_embeds"]
        with patches.with_encoded_prompts(self.pipe, encoded):
            pixels = super().call_pipeline(settings)
        colours, opacity = pixels[..., :3], pixels[..., 3:]
        return colours * opacity + 1 - opacity

    @contextmanager
    def editing(self, latents: list[Tensor], sample: Sample) -> Iterator[dict[str, Any]]:
        with cached_references(self, latents, sample) as blanks:
            yield {"image": blanks}

    def spare_tokens(self, prompt: str) -> int:
        tokenizer = self.pipe.processor.tokenizer
        return tokenizer.model_max_length - count_tokens(tokenizer, prompt)
