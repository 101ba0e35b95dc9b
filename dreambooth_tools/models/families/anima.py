"""Anima: Cosmos' transformer, with a small Qwen3 and a conditioner that makes its text resemble T5's."""

from typing import Any

from torch import Tensor

from dreambooth_tools.models.families.base import Family
from dreambooth_tools.models.families.common import FEED_FORWARD, LANGUAGE_MODEL, Rules, count_tokens
from dreambooth_tools.models.families.modular import Modular
from dreambooth_tools.models.families.qwen import OneFrame
from dreambooth_tools.models.families.unpadded import Unpadded, with_length
from dreambooth_tools.utils.basics import Tensors
from dreambooth_tools.utils.errors import UserError

ANIMA_NAMES: Rules = (
    (r"^transformer_blocks", "blocks"),
    (r"attn1", "self_attn"),
    (r"attn2", "cross_attn"),
    (r"to_([qkv])$", r"\1_proj"),
    (r"to_out.0$", "output_proj"),
    (r"ff.net.0.proj$", "mlp.layer1"),
    (r"ff.net.2$", "mlp.layer2"),
    (r"norm1.linear_", "adaln_modulation_self_attn."),
    (r"norm2.linear_", "adaln_modulation_cross_attn."),
    (r"norm3.linear_", "adaln_modulation_mlp."),
    (r"^norm_out.linear_", "final_layer.adaln_modulation."),
    (r"^proj_out$", "final_layer.linear"),
    (r"^time_embed.t_embedder", "t_embedder.1"),
    (r"^patch_embed.proj$", "x_embedder.proj.1"),
)


class Anima(Modular, Unpadded, OneFrame):
    """The conditioner counts as a text encoder: it stays frozen, as the model's makers advise, and is cached."""

    pipeline = "AnimaModularPipeline"
    works_in_fp16 = False  # its residual stream outgrows fp16
    has_processor = True  # the transformer resizes a mask with torchvision
    latents_per_patch = 1
    flags = Family.flags | {"text_encoder"}
    encoder_flags = LANGUAGE_MODEL
    preset_targets = FEED_FORWARD
    preset = {"timestep_shift": 1.0}
    fork_alpha = None
    original_names = ANIMA_NAMES
    shared_layers = ".*"

    def check_base(self) -> None:
        super().check_base()
        wanted = self.pipe.text_conditioner.config.source_dim
        given = self.pipe.text_encoder.config.hidden_size
        if wanted != given:
            problem = f"The text_conditioner's source_dim is {wanted}, but its text encoder gives {given}"
            raise UserError(f"{problem}. {self.remedy_for_text_width(wanted)}.")

    def encode_prompt(self, prompt: str) -> Tensors:
        from diffusers.modular_pipelines.anima.encoders import AnimaTextEncoderStep

        conditioner = self.pipe.text_conditioner
        encoded = AnimaTextEncoderStep.encode_prompt(
            self.pipe,
            prompt,
            prepare_unconditional_embeds=False,
            max_sequence_length=self.options.max_sequence_length,
            device=self.device,
            dtype=conditioner.dtype,
        )
        embeds = conditioner(
            source_hidden_states=encoded["qwen_prompt_embeds"],
            source_attention_mask=encoded["qwen_attention_mask"],
            target_input_ids=encoded["t5_input_ids"],
            target_attention_mask=encoded["t5_attention_mask"],
        )
        return with_length(embeds)

    def predict_alike(self, noisy: Tensor, time: Tensor, text: Tensors) -> Tensor:
        output = self.denoiser(
            hidden_states=noisy.unsqueeze(2),
            timestep=time,
            encoder_hidden_states=text["prompt_embeds"],
            padding_mask=noisy.new_zeros(1, 1, *noisy.shape[2:]),
        ).sample
        return output.squeeze(2)

    def drawing_blocks(self) -> Any:
        blocks = super().drawing_blocks()
        denoising = blocks.sub_blocks["denoise"]
        denoising = denoising.sub_blocks.get("text2image", denoising)  # which is all of it in diffusers 0.39
        denoising.sub_blocks.pop("text_conditioning")
        blocks.sub_blocks["denoise"] = denoising
        return blocks

    def spare_tokens(self, prompt: str) -> int:
        tokens = max(count_tokens(tokenizer, prompt) for tokenizer in (self.pipe.tokenizer, self.pipe.t5_tokenizer))
        return self.options.max_sequence_length - tokens
