"""FLUX.1, the models made from it, and FLUX.2."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from dreambooth_tools.data.views import View
from dreambooth_tools.models.families.base import Family
from dreambooth_tools.models.families.common import (
    CFG_FLAGS,
    FINAL_LAYER,
    FLOW_FLAGS,
    JOINT_ATTENTION,
    JOINT_FEED_FORWARD,
    LANGUAGE_MODEL,
    QKVO,
    TEXT_STREAM,
    Distillation,
    Rules,
    Sample,
    as_tokens,
    count_chat_tokens,
    count_tokens,
    grid_ids,
    joined,
    pack,
    patch_grid,
    picture_ids,
    pictures_of,
    unpack,
)
from dreambooth_tools.models.published import DE_DISTILLED
from dreambooth_tools.models.source import ModelSource
from dreambooth_tools.utils import patches
from dreambooth_tools.utils.basics import Tensors
from dreambooth_tools.utils.console import warn
from dreambooth_tools.utils.errors import UserError

FLUX_NAMES: Rules = (  # both FLUX.1 and FLUX.2
    (r"^(single_\w+.\d+).(attn.to_[qkv]|proj_mlp|attn.to_qkv_mlp_proj)$", r"\1.linear1"),
    (r"^(single_\w+.\d+).(proj_out|attn.to_out)$", r"\1.linear2"),
    (r"^single_transformer_blocks", "single_blocks"),
    (r"^transformer_blocks", "double_blocks"),
    (r"norm.linear$", "modulation.lin"),
    (r"attn.to_[qkv]$", "img_attn.qkv"),
    (r"attn.add_[qkv]_proj$", "txt_attn.qkv"),
    (r"attn.to_out.0$", "img_attn.proj"),
    (r"attn.to_add_out$", "txt_attn.proj"),
    (r"\.ff\.", ".img_mlp."),
    (r"\.ff_context\.", ".txt_mlp."),
    (r"(net.0.proj|linear_in)$", "0"),
    (r"(net.2|linear_out)$", "2"),
    (r"norm1.linear$", "img_mod.lin"),
    (r"norm1_context.linear$", "txt_mod.lin"),
    (r"^x_embedder$", "img_in"),
    (r"^context_embedder$", "txt_in"),
    (r"^time_\w+.timestep_embedder", "time_in"),
    (r"^time_\w+.guidance_embedder", "guidance_in"),
    (r"^time_\w+.text_embedder", "vector_in"),
    (r"linear_1$", "in_layer"),
    (r"linear_2$", "out_layer"),
    (r"(_stream_modulation\w*).linear$", r"\1.lin"),
    *FINAL_LAYER,
)


class Flux(Family):
    """FLUX.1 dev and schnell."""

    pipeline = "FluxPipeline"
    guidance = 3.5
    clip_names = ("text_encoder",)
    targets: ClassVar[tuple[str, ...]] = (*JOINT_ATTENTION, *JOINT_FEED_FORWARD)
    preset_targets: ClassVar[tuple[str, ...]] = ("proj_mlp", "proj_out")
    flags = FLOW_FLAGS | {"guidance_scale", "swap_modulation", "clip_l", "t5xxl"}
    encoder_flags = {"text_encoder": "clip_l", "text_encoder_2": "t5xxl"}
    preset = {"max_sequence_length": 256}  # as ComfyUI pads it
    sequence_tokenizer = "tokenizer_2"
    original_names = FLUX_NAMES
    modulation = ("norm1.linear", "norm1_context.linear", "norm.linear")
    text_width_key = "joint_attention_dim"
    latents_per_patch = 4

    @classmethod
    def distillation(cls, source: ModelSource) -> Distillation | None:
        has_guidance = source.denoiser_config.get("guidance_embeds")
        is_schnell = source.is_called("schnell") or not has_guidance  # that tells it under any name
        if not is_schnell or source.is_called(DE_DISTILLED):
            return None
        return Distillation(("ostris/FLUX.1-schnell-training-adapter",), "FLUX.1 dev", steps=4, guidance=0.0)

    def text_widths(self) -> dict[str, int]:
        return super().text_widths() | {"pooled_projection_dim": self.pipe.text_encoder.config.hidden_size}

    def encode_prompt(self, prompt: str) -> Tensors:
        length = self.options.max_sequence_length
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
            guidance=torch.full_like(time, self.options.guidance_scale)
            if self.denoiser.config.guidance_embeds
            else None,
            encoder_hidden_states=text["prompt_embeds"],
            pooled_projections=text["pooled_prompt_embeds"],
            txt_ids=time.new_zeros(text["prompt_embeds"].shape[1], 3),
            img_ids=picture_ids([patch_grid(each) for each in pictures], 1, self.device),
        ).sample
        return unpack(output[:, : rows * columns], noisy)

    def spare_tokens(self, prompt: str) -> int:
        return self.options.max_sequence_length - count_tokens(self.pipe.tokenizer_2, prompt)


class FluxKontext(Flux):
    """FLUX.1 Kontext, which is FLUX.1 that has learnt to edit."""

    pipeline = "FluxKontextPipeline"
    targets = (*Flux.targets, "proj_mlp")
    preset_targets = ("proj_out",)
    flags = Flux.flags | {"vae_encode_mode"}
    references = "optional"

    def encode_image(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        mean, std = super().encode_image(pixels)
        if self.options.vae_encode_mode == "mode":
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
    original_names = FLUX_NAMES
    text_width_key = "joint_attention_dim"
    latents_per_patch = 4

    def encode_prompt(self, prompt: str) -> Tensors:
        options = {"do_classifier_free_guidance": False, "max_sequence_length": self.options.max_sequence_length}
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
        return self.options.max_sequence_length - count_tokens(self.pipe.tokenizer, prompt)


class Flux2Klein(Family):
    """FLUX.2 klein, whose latents are normalised after they are cut into patches."""

    pipeline = "Flux2KleinPipeline"
    targets = (*QKVO, "to_qkv_mlp_proj", "attn.to_out")
    preset_targets: ClassVar[tuple[str, ...]] = (*TEXT_STREAM, "linear_in", "linear_out")
    flags = Family.flags | {"guidance_scale", "text_encoder_out_layers", "text_encoder"}
    encoder_flags = LANGUAGE_MODEL
    defaults = {"text_encoder_out_layers": [9, 18, 27]}
    preset = {"timestep_shift": 2.3}
    references = "optional"
    takes_several_references = True
    original_names = FLUX_NAMES
    text_width_key = "joint_attention_dim"
    latents_per_patch = 4

    @classmethod
    def distillation(cls, source: ModelSource) -> Distillation | None:
        if not source.index.get("is_distilled"):
            return None
        return Distillation((), "the klein of its size that has 'base' in its name", steps=4, guidance=1.0)

    def text_widths(self) -> dict[str, int]:
        layers = len(self.options.text_encoder_out_layers)
        return {key: width * layers for key, width in super().text_widths().items()}

    def remedy_for_text_width(self, wanted: int) -> str:
        count, rest = divmod(wanted, self.pipe.text_encoder.config.get_text_config().hidden_size)
        return super().remedy_for_text_width(wanted) if rest else f"Give --text_encoder_out_layers {count} layers"

    def check_base(self) -> None:
        super().check_base()
        depth = self.pipe.text_encoder.config.get_text_config().num_hidden_layers
        if max(self.options.text_encoder_out_layers) > depth:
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
            max_sequence_length=self.options.max_sequence_length,
            text_encoder_out_layers=self.options.text_encoder_out_layers,
        )
        return {"prompt_embeds": embeds}

    def encode_image(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        vae = self.pipe.vae
        latents = F.pixel_unshuffle(vae.encode(pixels).latent_dist.mean.float(), 2)
        running_mean = vae.bn.running_mean.float()
        running_var = vae.bn.running_var.float()
        mean = F.batch_norm(latents, running_mean, running_var, eps=vae.config.batch_norm_eps)
        return mean, torch.zeros_like(mean)

    def decode(self, latents: Tensor) -> Tensor:
        vae = self.pipe.vae
        mean, variance = (each.to(latents).view(1, -1, 1, 1) for each in (vae.bn.running_mean, vae.bn.running_var))
        latents = latents * (variance + vae.config.batch_norm_eps).sqrt() + mean
        return vae.decode(F.pixel_shuffle(latents, 2)).sample.float()

    def predict(self, noisy: Tensor, time: Tensor, text: Tensors, views: Sequence[View]) -> Tensor:
        rows, columns = noisy.shape[2:]
        pictures = pictures_of(noisy, text)
        output = self.denoiser(
            hidden_states=joined([as_tokens(each) for each in pictures]),
            timestep=time,
            guidance=torch.full_like(time, self.options.guidance_scale)
            if self.denoiser.config.guidance_embeds
            else None,
            encoder_hidden_states=text["prompt_embeds"],
            txt_ids=grid_ids(1, 1, 1, text["prompt_embeds"].shape[1], device=self.device),
            img_ids=picture_ids([(*each.shape[2:], 1) for each in pictures], 10, self.device),
        ).sample
        return output[:, : rows * columns].transpose(1, 2).reshape(noisy.shape)

    def shift_mu(self, height: int, width: int) -> float:
        return self.pipeline_module().compute_empirical_mu(height * width, 50)  # at its default number of steps

    def spare_tokens(self, prompt: str) -> int:
        return self.options.max_sequence_length - count_chat_tokens(self.pipe.tokenizer, prompt, thinking=False)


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
        return self.options.max_sequence_length - len(self.pipe.tokenizer.apply_chat_template(chats, tokenize=True)[0])
