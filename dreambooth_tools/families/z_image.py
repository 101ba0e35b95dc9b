"""Z-Image and Z-Image Turbo."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dreambooth_tools.basics.definitions import Args, Tensors
from dreambooth_tools.data.views import View
from dreambooth_tools.families.base import DE_DISTILLED, Distillation, Family, Sample
from dreambooth_tools.families.original_names import Z_IMAGE
from dreambooth_tools.families.tokens import count_chat_tokens
from dreambooth_tools.sources.configs import is_called


class ZImage(Family):
    """It takes lists of unpadded tensors, and runs time and its output the other way round."""

    pipeline = "ZImagePipeline"
    blocks = "layers"
    original_names = Z_IMAGE
    guidance = 5.0
    no_guidance = 0.0
    works_in_fp16 = False
    preset_targets = ("w1", "w2", "w3")
    preset = {"timestep_shift": 2.0}
    text_width_key = "cap_feat_dim"
    latents_per_patch = 1

    @classmethod
    def distillation(cls, args: Args) -> Distillation | None:
        if not is_called(args, "turbo") or is_called(args, DE_DISTILLED):
            return None
        adapter = ("ostris/zimage_turbo_training_adapter", "zimage_turbo_training_adapter_v2.safetensors")
        return Distillation(adapter, "Z-Image", steps=9, guidance=0.0)

    def encode_prompt(self, prompt: str) -> Tensors:
        length = self.args.max_sequence_length
        (embeds,), _ = self.pipe.encode_prompt(
            prompt, self.device, do_classifier_free_guidance=False, max_sequence_length=length
        )
        return {"prompt_embeds": embeds[None], "lengths": torch.tensor([[len(embeds)]])}

    def encode_image(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        mean, _ = super().encode_image(pixels)
        return mean, torch.zeros_like(mean)

    def predict(self, noisy: Tensor, time: Tensor, text: Tensors, views: Sequence[View]) -> Tensor:
        lengths = text["lengths"].flatten().tolist()
        prompts = [text["prompt_embeds"][row, :length] for row, length in enumerate(lengths)]
        frames = list(noisy.unsqueeze(2))
        output = self.denoiser(frames, 1 - time, prompts, return_dict=False)[0]
        return -torch.stack(output).squeeze(2)

    def sample_kwargs(self, text: Tensors, negative: Tensors, sample: Sample, numbers: range) -> dict[str, Any]:
        return {
            "prompt_embeds": list(text["prompt_embeds"]),
            "negative_prompt_embeds": list(negative["prompt_embeds"]),
            "guidance_scale": sample.guidance_scale,
        }

    def spare_tokens(self, prompt: str) -> int:
        return self.args.max_sequence_length - count_chat_tokens(self.pipe.tokenizer, prompt, thinking=True)
