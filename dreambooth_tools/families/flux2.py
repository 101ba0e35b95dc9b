"""FLUX.2."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dreambooth_tools.basics.console import warn
from dreambooth_tools.basics.definitions import Args, Tensors
from dreambooth_tools.basics.errors import UserError
from dreambooth_tools.data.views import View
from dreambooth_tools.families.base import CFG_FLAGS, QKVO, TEXT_STREAM, Distillation, Family, Sample
from dreambooth_tools.families.original_names import FLUX
from dreambooth_tools.families.tokens import (
    count_chat_tokens,
    grid_ids,
    joined,
    picture_ids,
    pictures_of,
)
from dreambooth_tools.sources.configs import read_index


class Flux2Klein(Family):
    """FLUX.2 klein, whose latents are normalised after they are cut into patches."""

    pipeline = "Flux2KleinPipeline"
    targets = (*QKVO, "to_qkv_mlp_proj", "attn.to_out")
    preset_targets = (*TEXT_STREAM, "linear_in", "linear_out")
    flags = Family.flags | {"guidance_scale", "text_encoder_out_layers"}
    defaults = {"text_encoder_out_layers": [9, 18, 27]}
    preset = {"timestep_shift": 2.3}
    references = "optional"
    takes_several_references = True
    original_names = FLUX
    text_width_key = "joint_attention_dim"
    latents_per_patch = 4

    @classmethod
    def distillation(cls, args: Args) -> Distillation | None:
        if not read_index(args).get("is_distilled"):
            return None
        return Distillation((), "the klein of its size that has 'base' in its name", steps=4, guidance=1.0)

    def text_widths(self) -> dict[str, int]:
        layers = len(self.args.text_encoder_out_layers)
        return {key: width * layers for key, width in super().text_widths().items()}

    def remedy_for_text_width(self, wanted: int) -> str:
        count, rest = divmod(wanted, self.pipe.text_encoder.config.get_text_config().hidden_size)
        return super().remedy_for_text_width(wanted) if rest else f"Give --text_encoder_out_layers {count} layers"

    def check_base(self) -> None:
        super().check_base()
        depth = self.pipe.text_encoder.config.get_text_config().num_hidden_layers
        if max(self.args.text_encoder_out_layers) > depth:
            raise UserError(f"--text_encoder_out_layers goes past this encoder's {depth} layers. Choose lower ones.")
        args = self.args
        is_guided = max(args.validation_guidance_scale, args.class_guidance_scale) > 1
        has_negative = args.validation_negative_prompt or " --n " in " ".join(args.validation_prompt or [])
        if self.pipe.config.get("is_distilled") and (is_guided or has_negative):
            warn("A distilled base samples without guidance: guidance scales and negative prompts have no effect.")

    def encode_prompt(self, prompt: str) -> Tensors:
        embeds, _ = self.pipe.encode_prompt(
            prompt,
            self.device,
            max_sequence_length=self.args.max_sequence_length,
            text_encoder_out_layers=self.args.text_encoder_out_layers,
        )
        return {"prompt_embeds": embeds}

    def encode_image(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        vae = self.pipe.vae
        latents = F.pixel_unshuffle(vae.encode(pixels).latent_dist.mean.float(), 2)
        running_mean = vae.bn.running_mean.float()
        running_var = vae.bn.running_var.float()
        mean = F.batch_norm(latents, running_mean, running_var, eps=vae.config.batch_norm_eps)
        return mean, torch.zeros_like(mean)

    def predict(self, noisy: Tensor, time: Tensor, text: Tensors, views: Sequence[View]) -> Tensor:
        rows, columns = noisy.shape[2:]
        pictures = pictures_of(noisy, text)
        output = self.denoiser(
            hidden_states=joined([each.flatten(2).transpose(1, 2) for each in pictures]),
            timestep=time,
            guidance=torch.full_like(time, self.args.guidance_scale) if self.denoiser.config.guidance_embeds else None,
            encoder_hidden_states=text["prompt_embeds"],
            txt_ids=grid_ids(1, 1, 1, text["prompt_embeds"].shape[1], device=self.device),
            img_ids=picture_ids([(*each.shape[2:], 1) for each in pictures], 10, self.device),
        ).sample
        return output[:, : rows * columns].transpose(1, 2).reshape(noisy.shape)

    def shift_mu(self, height: int, width: int) -> float:
        return self.pipeline_module().compute_empirical_mu(height * width, 50)  # at its default number of steps

    def spare_tokens(self, prompt: str) -> int:
        return self.args.max_sequence_length - count_chat_tokens(self.pipe.tokenizer, prompt, thinking=False)


class Flux2(Flux2Klein):
    """FLUX.2 dev: klein with Mistral for an encoder, and embedded guidance in place of a negative prompt."""

    pipeline = "Flux2Pipeline"
    flags = Flux2Klein.flags - CFG_FLAGS
    defaults = {"text_encoder_out_layers": [10, 20, 30]}
    has_processor = True

    def sample_kwargs(self, text: Tensors, negative: Tensors, sample: Sample, numbers: range) -> dict[str, Any]:
        return super().sample_kwargs(text, {}, sample, numbers)

    def spare_tokens(self, prompt: str) -> int:
        chats = self.pipeline_module().format_input([prompt])
        return self.args.max_sequence_length - len(self.pipe.tokenizer.apply_chat_template(chats, tokenize=True)[0])
