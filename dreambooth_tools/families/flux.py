"""FLUX.1 and the models made from it."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from dreambooth_tools.basics import patches
from dreambooth_tools.basics.definitions import Args, Tensors
from dreambooth_tools.data.views import View
from dreambooth_tools.families.base import (
    DE_DISTILLED,
    FLOW_FLAGS,
    JOINT_ATTENTION,
    JOINT_FEED_FORWARD,
    Distillation,
    Family,
    Sample,
)
from dreambooth_tools.families.original_names import FLUX
from dreambooth_tools.families.tokens import (
    count_tokens,
    grid_ids,
    joined,
    pack,
    patch_grid,
    picture_ids,
    pictures_of,
    unpack,
)
from dreambooth_tools.sources.configs import component_config, is_called


class Flux(Family):
    """FLUX.1 dev and schnell."""

    pipeline = "FluxPipeline"
    guidance = 3.5
    clip_names = ("text_encoder",)
    targets: ClassVar[tuple[str, ...]] = (*JOINT_ATTENTION, *JOINT_FEED_FORWARD)
    preset_targets: ClassVar[tuple[str, ...]] = ("proj_mlp", "proj_out")
    flags = FLOW_FLAGS | {"guidance_scale", "swap_modulation", "clip_l", "t5xxl"}
    encoder_flags = {"text_encoder": "clip_l", "text_encoder_2": "t5xxl"}
    original_names = FLUX
    modulation = ("norm1.linear", "norm1_context.linear", "norm.linear")
    text_width_key = "joint_attention_dim"
    latents_per_patch = 4

    @classmethod
    def distillation(cls, args: Args) -> Distillation | None:
        has_guidance = component_config(args, cls.denoiser_name).get("guidance_embeds")
        is_schnell = is_called(args, "schnell") or not has_guidance  # that tells it under any name
        if not is_schnell or is_called(args, DE_DISTILLED):
            return None
        return Distillation(("ostris/FLUX.1-schnell-training-adapter",), "FLUX.1 dev", steps=4, guidance=0.0)

    def text_widths(self) -> dict[str, int]:
        return super().text_widths() | {"pooled_projection_dim": self.pipe.text_encoder.config.hidden_size}

    def encode_prompt(self, prompt: str) -> Tensors:
        length = self.args.max_sequence_length
        embeds, pooled, _ = self.pipe.encode_prompt(prompt, device=self.device, max_sequence_length=length)
        return {"prompt_embeds": embeds, "pooled_prompt_embeds": pooled}

    def encode_with_trained_clip(self, prompts: list[str], frozen: Tensors) -> Tensors:
        pooled = patches.clip_prompt_embeds(self.pipe, prompts, device=self.device)
        return frozen | {"pooled_prompt_embeds": pooled}

    def predict(self, noisy: Tensor, time: Tensor, text: Tensors, views: Sequence[View]) -> Tensor:
        rows, columns = patch_grid(noisy)
        pictures = pictures_of(noisy, text)
        output = self.denoiser(
            hidden_states=joined([pack(each) for each in pictures]),
            timestep=time,
            guidance=torch.full_like(time, self.args.guidance_scale) if self.denoiser.config.guidance_embeds else None,
            encoder_hidden_states=text["prompt_embeds"],
            pooled_projections=text["pooled_prompt_embeds"],
            txt_ids=time.new_zeros(text["prompt_embeds"].shape[1], 3),
            img_ids=picture_ids([patch_grid(each) for each in pictures], 1, self.device),
        ).sample
        return unpack(output[:, : rows * columns], noisy)

    def spare_tokens(self, prompt: str) -> int:
        return self.args.max_sequence_length - count_tokens(self.pipe.tokenizer_2, prompt)


class FluxKontext(Flux):
    """FLUX.1 Kontext, which is FLUX.1 that has learnt to edit."""

    pipeline = "FluxKontextPipeline"
    targets = (*Flux.targets, "proj_mlp")
    preset_targets = ("proj_out",)
    flags = Flux.flags | {"vae_encode_mode"}
    references = "optional"

    def encode_image(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        mean, std = super().encode_image(pixels)
        if self.args.vae_encode_mode == "mode":
            std = torch.zeros_like(std)
        return mean, std

    def call_options(self, sample: Sample) -> dict[str, Any]:
        return {"max_area": sample.height * sample.width, "_auto_resize": False}  # or it works at 1024 px

    def sample_kwargs(self, text: Tensors, negative: Tensors, sample: Sample, numbers: range) -> dict[str, Any]:
        return super().sample_kwargs(text, negative, sample, numbers) | self.call_options(sample)


class Chroma(Family):
    """Chroma: FLUX.1 with T5 alone, true guidance, and a mask over the text."""

    pipeline = "ChromaPipeline"
    guidance = 5.0
    fork_alpha = None
    targets = (*Flux.targets, "proj_mlp")
    preset_targets = ("proj_out",)
    preset = {"timestep_shift": 1.0}
    flags = Family.flags | {"t5xxl"}
    encoder_flags = {"text_encoder": "t5xxl"}
    original_names = FLUX
    text_width_key = "joint_attention_dim"
    latents_per_patch = 4

    def encode_prompt(self, prompt: str) -> Tensors:
        options = {"do_classifier_free_guidance": False, "max_sequence_length": self.args.max_sequence_length}
        embeds, _, mask, *_ = self.pipe.encode_prompt(prompt, device=self.device, **options)
        return {"prompt_embeds": embeds, "prompt_attention_mask": mask}

    def predict(self, noisy: Tensor, time: Tensor, text: Tensors, views: Sequence[View]) -> Tensor:
        rows = noisy.shape[2] // 2
        columns = noisy.shape[3] // 2
        # A float, as in the pipeline, so attention adds it: the padding is weighed down, and not hidden.
        mask = F.pad(text["prompt_attention_mask"], (0, rows * columns), value=1)
        with patches.passing_mask_to_checkpointed_blocks(self.denoiser, mask):
            output = self.denoiser(
                hidden_states=pack(noisy),
                timestep=time,
                encoder_hidden_states=text["prompt_embeds"],
                attention_mask=mask,
                txt_ids=time.new_zeros(text["prompt_embeds"].shape[1], 3),
                img_ids=grid_ids(1, rows, columns, device=self.device),
            ).sample
        return unpack(output, noisy)

    def spare_tokens(self, prompt: str) -> int:
        return self.args.max_sequence_length - count_tokens(self.pipe.tokenizer, prompt)
