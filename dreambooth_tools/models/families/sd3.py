"""Stable Diffusion 3 and 3.5."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from dreambooth_tools.data.options import SizeOptions
from dreambooth_tools.data.views import View, make_buckets
from dreambooth_tools.models.families.base import Family
from dreambooth_tools.models.families.common import (
    FEED_FORWARD,
    FINAL_LAYER,
    JOINT_ATTENTION,
    QKVO,
    Rules,
    count_tokens,
)
from dreambooth_tools.utils import patches
from dreambooth_tools.utils.basics import Tensors
from dreambooth_tools.utils.errors import UserError

SD3_NAMES: Rules = (
    (
        r"^transformer_blocks.(\d+).(attn.add_|attn.to_add|ff_context|norm1_context)",
        r"joint_blocks.\1.context_block.\2",
    ),
    (r"^transformer_blocks.(\d+)", r"joint_blocks.\1.x_block"),
    (r"(to_[qkv]|add_[qkv]_proj)$", "qkv"),
    (r"(to_out.0|to_add_out)$", "proj"),
    (r"ff(_context)?.net.0.proj$", "mlp.fc1"),
    (r"ff(_context)?.net.2$", "mlp.fc2"),
    (r"norm1(_context)?.linear$", "adaLN_modulation.1"),
    (r"^pos_embed", "x_embedder"),
    (r"^time_text_embed.timestep_embedder", "t_embedder.mlp"),
    (r"^time_text_embed.text_embedder", "y_embedder.mlp"),
    (r"linear_1$", "0"),
    (r"linear_2$", "2"),
    *FINAL_LAYER,
)


class StableDiffusion3(Family):
    """A transformer under two CLIPs and, unless it is left out, T5."""

    pipeline = "StableDiffusion3Pipeline"
    guidance = 7.0
    fork_alpha = None
    clip_names = ("text_encoder", "text_encoder_2")
    targets = JOINT_ATTENTION
    preset_targets = (*(f"attn2.{name}" for name in QKVO), *FEED_FORWARD)
    flags = Family.flags | {"clip_skip", "swap_modulation", "clip_l", "clip_g", "t5xxl"}
    encoder_flags = {"text_encoder": "clip_l", "text_encoder_2": "clip_g", "text_encoder_3": "t5xxl"}
    original_names = SD3_NAMES
    modulation = ("norm1.linear", "norm1_context.linear")
    defaults = {"weighting_scheme": "logit_normal", "precondition_outputs": True, "max_sequence_length": 256}
    text_width_key = "joint_attention_dim"
    latents_per_patch = 1

    def text_widths(self) -> dict[str, int]:
        pooled = sum(getattr(self.pipe, name).config.projection_dim for name in self.clip_names)
        t5_width = super().text_widths() if self.pipe.text_encoder_3 else {}
        return {"pooled_projection_dim": pooled} | t5_width

    def check_base(self) -> None:
        super().check_base()
        config = self.denoiser.config
        longest = config.pos_embed_max_size * config.patch_size * self.pipe.vae_scale_factor
        if any(max(bucket) > longest for bucket in make_buckets(SizeOptions.of(self.args), self.multiple)):
            raise UserError(f"This base takes no side over {longest} px. Lower --resolution or the buckets.")

    def encode_prompt(self, prompt: str) -> Tensors:
        embeds, _, pooled, _ = self.pipe.encode_prompt(
            prompt,
            prompt_2=None,
            prompt_3=None,
            device=self.device,
            do_classifier_free_guidance=False,
            clip_skip=self.options.clip_skip,
            max_sequence_length=self.options.max_sequence_length,
        )
        return {"prompt_embeds": embeds, "pooled_prompt_embeds": pooled}

    def encode_with_trained_clip(self, prompts: list[str], frozen: Tensors) -> Tensors:
        options = {"device": self.device, "clip_skip": self.options.clip_skip}
        first, first_pooled = patches.clip_prompt_embeds(self.pipe, prompts, clip_model_index=0, **options)
        second, second_pooled = patches.clip_prompt_embeds(self.pipe, prompts, clip_model_index=1, **options)
        clip = torch.cat([first, second], dim=2)
        if "prompt_embeds" in frozen:
            t5 = frozen["prompt_embeds"][:, clip.shape[1] :]
        else:  # a pipeline without T5 puts zeros in its place
            t5 = clip.new_zeros(
                len(prompts), self.options.max_sequence_length, self.denoiser.config.joint_attention_dim
            )
        clip = F.pad(clip, (0, t5.shape[2] - clip.shape[2]))
        return {
            "prompt_embeds": torch.cat([clip, t5], dim=1),
            "pooled_prompt_embeds": torch.cat([first_pooled, second_pooled], dim=1),
        }

    def predict(self, noisy: Tensor, time: Tensor, text: Tensors, views: Sequence[View]) -> Tensor:
        return self.denoiser(noisy, text["prompt_embeds"], text["pooled_prompt_embeds"], 1000 * time).sample

    def spare_tokens(self, prompt: str) -> int:
        if self.pipe.tokenizer_3 is None:
            return super().spare_tokens(prompt)
        return self.options.max_sequence_length - count_tokens(self.pipe.tokenizer_3, prompt)
