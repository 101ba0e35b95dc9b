"""Z-Image and Z-Image Turbo."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dreambooth_tools.basics.definitions import Args, Tensors
from dreambooth_tools.basics.errors import UserError
from dreambooth_tools.data.views import View
from dreambooth_tools.families.base import DE_DISTILLED, Distillation, Family, Sample
from dreambooth_tools.families.original_names import Z_IMAGE
from dreambooth_tools.families.tokens import count_chat_tokens
from dreambooth_tools.options.rules import is_single_file
from dreambooth_tools.sources.addresses import hub_id
from dreambooth_tools.sources.configs import SCHEDULER_CONFIG, component_config, is_called, own_names, read_json

PUBLISHED_WIDTH = 3840
TURBOS_SHIFT = 3.0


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
    flags = Family.flags | {"distilled"}

    @classmethod
    def check_options(cls, args: Args) -> None:
        """A copy of the published size with Turbo's shift may be Turbo or a fine-tune, unless something tells."""
        super().check_options(args)
        is_settled = args.distilled is not None or args.training_adapter or cls.distillation(args)
        if is_settled or is_called(args, DE_DISTILLED) or hub_id(args.pretrained_model_name_or_path):
            return
        is_described = bool(re.search("(?i)z.?image", " ".join(own_names(args, cls.denoiser_name))))
        is_described = is_described or (is_single_file(args) and is_called(args, "z.?image"))
        has_its_size = component_config(args, cls.denoiser_name).get("dim") == PUBLISHED_WIDTH
        if has_its_size and not is_described and read_json(args, SCHEDULER_CONFIG).get("shift") == TURBOS_SHIFT:
            problem = f"Nothing in {args.pretrained_model_name_or_path} tells whether it is Z-Image Turbo"
            raise UserError(f"{problem}. Add --distilled if it draws in about 8 steps, and otherwise --no_distilled.")

    @classmethod
    def distillation(cls, args: Args) -> Distillation | None:
        """By what the user has said, then by what the files say of themselves, and last by the base's name."""
        is_turbo = args.distilled
        if is_turbo is None:
            names = "\n".join(own_names(args, cls.denoiser_name)).lower()
            is_undone = re.search(DE_DISTILLED, names) or is_called(args, DE_DISTILLED)
            is_turbo = not is_undone and ("turbo" in names or is_called(args, "turbo"))
        if not is_turbo:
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
