"""Z-Image and Z-Image Turbo."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dreambooth_tools.data.views import View
from dreambooth_tools.models.families.base import Family
from dreambooth_tools.models.families.common import LANGUAGE_MODEL, Distillation, Rules, Sample, count_chat_tokens
from dreambooth_tools.models.published import DE_DISTILLED
from dreambooth_tools.models.source import SCHEDULER_CONFIG, ModelSource
from dreambooth_tools.utils.basics import Tensors
from dreambooth_tools.utils.errors import UserError
from dreambooth_tools.utils.hub import hub_id
from dreambooth_tools.utils.parser import Args

PUBLISHED_WIDTH = 3840
TURBOS_SHIFT = 3.0
Z_IMAGE_NAMES: Rules = (
    (r"to_[qkv]$", "qkv"),
    (r"to_out.0$", "out"),
    (r"^all_(x_embedder|final_layer).2-1", r"\1"),
)


class ZImage(Family):
    """It takes lists of unpadded tensors, and runs time and its output the other way round."""

    pipeline = "ZImagePipeline"
    blocks = "layers"
    original_names = Z_IMAGE_NAMES
    guidance = 5.0
    no_guidance = 0.0
    works_in_fp16 = False
    preset_targets = ("w1", "w2", "w3")
    preset = {"timestep_shift": 2.0}
    text_width_key = "cap_feat_dim"
    latents_per_patch = 1
    flags = Family.flags | {"distilled", "text_encoder"}
    encoder_flags = LANGUAGE_MODEL

    @classmethod
    def check_options(cls, args: Args, source: ModelSource) -> None:
        """A copy of the published size with Turbo's shift may be Turbo or a fine-tune, unless something tells."""
        super().check_options(args, source)
        is_settled = args.distilled is not None or args.training_adapter or source.distillation
        if is_settled or source.is_called(DE_DISTILLED) or hub_id(source.name):
            return
        is_described = bool(re.search("(?i)z.?image", " ".join(source.own_names)))
        is_described = is_described or (source.is_single_file and source.is_called("z.?image"))
        has_its_size = source.denoiser_config.get("dim") == PUBLISHED_WIDTH
        if has_its_size and not is_described and source.read_json(SCHEDULER_CONFIG).get("shift") == TURBOS_SHIFT:
            problem = f"Nothing in {source.name} tells whether it is Z-Image Turbo"
            raise UserError(f"{problem}. Add --distilled if it draws in about 8 steps, and otherwise --no_distilled.")

    @classmethod
    def distillation(cls, source: ModelSource) -> Distillation | None:
        """By what the user has said, then by what the files say of themselves, and last by the base's name."""
        is_turbo = source.options.distilled
        if is_turbo is None:
            names = "\n".join(source.own_names).lower()
            is_undone = re.search(DE_DISTILLED, names) or source.is_called(DE_DISTILLED)
            is_turbo = not is_undone and ("turbo" in names or source.is_called("turbo"))
        if not is_turbo:
            return None
        adapter = ("ostris/zimage_turbo_training_adapter", "zimage_turbo_training_adapter_v2.safetensors")
        return Distillation(adapter, "Z-Image", steps=9, guidance=0.0)

    def encode_prompt(self, prompt: str) -> Tensors:
        length = self.options.max_sequence_length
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
        return self.options.max_sequence_length - count_chat_tokens(self.pipe.tokenizer, prompt, thinking=True)
