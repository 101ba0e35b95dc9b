"""Stable Diffusion 1, 2 and XL."""

import math
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dreambooth_tools.data.views import View
from dreambooth_tools.models.families.base import Family
from dreambooth_tools.models.families.common import CFG_FLAGS, DDPM_FLAGS, FEED_FORWARD, SD_FLAGS, Sample
from dreambooth_tools.models.source import ModelSource
from dreambooth_tools.utils.basics import Tensors
from dreambooth_tools.utils.console import warn
from dreambooth_tools.utils.errors import UserError
from dreambooth_tools.utils.parser import Args

ORIGINAL_NAMES = {  # of the layers of diffusers' UNet
    "conv_in": "input_blocks.0.0",
    "conv_out": "out.2",
    "time_embedding.linear_1": "time_embed.0",
    "time_embedding.linear_2": "time_embed.2",
    "add_embedding.linear_1": "label_emb.0.0",
    "add_embedding.linear_2": "label_emb.0.2",
    "conv1": "in_layers.2",
    "conv2": "out_layers.3",
    "time_emb_proj": "emb_layers.1",
    "conv_shortcut": "skip_connection",
}


class ClipUNetFamily(Family):
    """A UNet under CLIP, which takes a long prompt in windows of 75 tokens between two marks."""

    flow_matching = False
    denoiser_name = "unet"
    multiple = 8
    fork_alpha = None
    preset_targets = FEED_FORWARD
    is_host_bound = True
    latents_per_patch = 1

    @classmethod
    def check_options(cls, args: Args, source: ModelSource) -> None:
        super().check_options(args, source)
        if (args.tokenizer_max_length or 0) > 225:
            raise UserError(f"--tokenizer_max_length is over the limit of 225 for a {cls.pipeline}. Lower it.")

    def window_count(self) -> int:
        """Into how many windows a prompt may run."""
        length = self.options.tokenizer_max_length or 0
        window = self.pipe.tokenizer.model_max_length
        return math.ceil(length / (window - 2)) if length > window else 1

    def longest_prompt(self) -> int | None:
        return min(225, 3 * (self.pipe.tokenizer.model_max_length - 2))

    def blank_text(self, count: int) -> Tensors:
        shape = (count, self.pipe.tokenizer.model_max_length, self.denoiser.config.cross_attention_dim)
        return {"prompt_embeds": torch.zeros(shape, device=self.device, dtype=self.dtype)}

    def tokenize_windows(self, tokenizer: Any, prompt: str) -> Any:
        """A prompt's token ids and their mask, as (windows, length), with no more windows than it fills."""
        ids = tokenizer(prompt, add_special_tokens=False, verbose=False).input_ids
        room = tokenizer.model_max_length - 2
        starts = range(0, len(ids) or 1, room)[: self.window_count()]
        rows = [[tokenizer.bos_token_id, *ids[start : start + room], tokenizer.eos_token_id] for start in starts]
        return tokenizer.pad({"input_ids": rows}, padding="max_length", return_tensors="pt").to(self.device)

    def equalize_lengths(self, texts: Sequence[Tensors]) -> Sequence[Tensors]:
        """Repeat prompts of fewer windows up to a common length, as ComfyUI does. Attention gives the same."""
        lengths = {text["prompt_embeds"].shape[1] for text in texts if text}
        if len(lengths) < 2:
            return texts
        common_length = math.lcm(*lengths)
        repeated = []
        for text in texts:
            embeds = text["prompt_embeds"]
            repeated.append(text | {"prompt_embeds": embeds.repeat(1, common_length // embeds.shape[1], 1)})
        return repeated

    def spare_tokens(self, prompt: str) -> int:
        room = self.window_count() * (self.pipe.tokenizer.model_max_length - 2)
        return room - len(self.pipe.tokenizer(prompt, add_special_tokens=False, verbose=False).input_ids)

    @classmethod
    def original_name(cls, layer: str, denoiser: Any) -> str:
        """A layer's name in the original UNet, which is the only one that sd-scripts knows for SDXL."""
        match = re.fullmatch(r"(down|mid|up)_blocks?\.?(\d*)\.(\w+)\.(\d+)\.(.+)", layer)
        if not match:
            return ORIGINAL_NAMES.get(layer, layer)
        side, level, kind, index, rest = match.groups()
        rest = ORIGINAL_NAMES.get(rest, rest)
        stride = denoiser.config.layers_per_block + 1  # original blocks to one of diffusers'
        first = int(level or 0) * stride
        if kind == "downsamplers":
            return f"input_blocks.{first + stride}.0.op"
        if kind == "upsamplers":
            slot = 2 if hasattr(denoiser.up_blocks[int(level)], "attentions") else 1
            return f"output_blocks.{first + stride - 1}.{slot}.conv"
        slot = 1 if kind == "attentions" else 0  # its place in the original's block, which a resnet opens
        if side == "down":
            return f"input_blocks.{first + int(index) + 1}.{slot}.{rest}"
        if side == "up":
            return f"output_blocks.{first + int(index)}.{slot}.{rest}"
        return f"middle_block.{slot or 2 * int(index)}.{rest}"


class StableDiffusion(ClipUNetFamily):
    """Stable Diffusion 1 and 2."""

    pipeline = "StableDiffusionPipeline"
    clip_layer = 1
    guidance = 7.5
    clip_names = ("text_encoder",)
    flags = DDPM_FLAGS | CFG_FLAGS | SD_FLAGS | {"tokenizer_max_length", "text_encoder_use_attention_mask", "clip_l"}
    encoder_flags = {"text_encoder": "clip_l"}
    defaults = {"validation_sampler": "dpmpp_2m", "output_kohya_format": True}
    adamw = {"lr": 5e-4, "weight_decay": 1e-2}
    adamw_for_text = {}
    kohya_prefixes = {"unet": "lora_unet", "text_encoder": "lora_te"}
    left_out = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
    text_width_key = "cross_attention_dim"

    def encode_prompt(self, prompt: str) -> Tensors:
        return self.encode_with_trained_clip([prompt], {})

    def encode_with_trained_clip(self, prompts: list[str], frozen: Tensors) -> Tensors:
        if self.window_count() == 1:
            return {"prompt_embeds": self.hidden_states(self.tokenize(prompts))}
        texts = []
        for prompt in prompts:
            windows = self.hidden_states(self.tokenize_windows(self.pipe.tokenizer, prompt))
            texts.append({"prompt_embeds": windows.flatten(0, 1)[None]})
        return self.batch_text(texts)

    def hidden_states(self, tokens: Any) -> Tensor:
        """Not the pipeline's `encode_prompt`, which has no length or mask option and fails on clip_skip."""
        encoder = self.pipe.text_encoder
        is_masked = self.options.text_encoder_use_attention_mask or getattr(
            encoder.config, "use_attention_mask", False
        )
        mask = tokens.attention_mask if is_masked else None
        output = encoder(tokens.input_ids, mask, output_hidden_states=True)
        if self.options.clip_skip:
            return encoder.final_layer_norm(output.hidden_states[-1 - self.options.clip_skip])
        return output.last_hidden_state

    def spare_tokens(self, prompt: str) -> int:
        if self.window_count() == 1:  # then the flag may make it shorter than a window
            return Family.spare_tokens(self, prompt)
        return super().spare_tokens(prompt)

    def predict(self, noisy: Tensor, time: Tensor, text: Tensors, views: Sequence[View]) -> Tensor:
        return self.denoiser(noisy, time, text["prompt_embeds"]).sample

    @classmethod
    def kohya_header(cls, denoiser: Any, predicts_velocity: bool) -> dict[str, str]:
        version = 2 if denoiser.config.cross_attention_dim == 1024 else 1
        architecture = "v1"
        if version == 2:
            architecture = "v2-768-v" if predicts_velocity else "v2-512"
        return {
            "ss_v2": str(version == 2),
            "ss_base_model_version": f"sd_v{version}_v" if predicts_velocity else f"sd_v{version}",
            "modelspec.architecture": f"stable-diffusion-{architecture}/lora",
        }


class StableDiffusionXL(ClipUNetFamily):
    """SDXL, which is also told each photo's size and where it was cropped."""

    pipeline = "StableDiffusionXLPipeline"
    guidance = 5.0
    clip_names = ("text_encoder", "text_encoder_2")
    flags = DDPM_FLAGS | CFG_FLAGS | SD_FLAGS | {"tokenizer_max_length", "clip_l", "clip_g"}
    encoder_flags = {"text_encoder": "clip_l", "text_encoder_2": "clip_g"}
    defaults = StableDiffusion.defaults | {"resolution": 1024}
    kohya_prefixes = {"unet": "lora_unet", "text_encoder": "lora_te1", "text_encoder_2": "lora_te2"}
    left_out = {"add_watermarker": False}

    def check_base(self) -> None:
        super().check_base()
        window = self.pipe.tokenizer.model_max_length - 2
        if self.options.tokenizer_max_length and self.options.tokenizer_max_length < window:
            warn(f"--tokenizer_max_length has no effect on SDXL below one window of {window} tokens.")

    def text_widths(self) -> dict[str, int]:
        first = self.pipe.text_encoder.config
        second = self.pipe.text_encoder_2.config
        sizes = 6 * self.denoiser.config.addition_time_embed_dim  # the numbers of `predict`, embedded
        return {
            "cross_attention_dim": first.hidden_size + second.hidden_size,
            "projection_class_embeddings_input_dim": second.projection_dim + sizes,
        }

    def blank_text(self, count: int) -> Tensors:
        pooled = torch.zeros(count, self.pipe.text_encoder_2.config.projection_dim)
        return super().blank_text(count) | {"pooled_prompt_embeds": pooled.to(self.device, self.dtype)}

    def encode_prompt(self, prompt: str) -> Tensors:
        pipe = self.pipe
        layer = -2 - (self.options.clip_skip or 0)
        states = []
        for tokenizer, encoder in ((pipe.tokenizer, pipe.text_encoder), (pipe.tokenizer_2, pipe.text_encoder_2)):
            tokens = self.tokenize_windows(tokenizer, prompt)
            output = encoder(tokens.input_ids, output_hidden_states=True)
            states.append(output.hidden_states[layer].flatten(0, 1))
        pooled = output.text_embeds[:1]  # the second encoder's, of the first window
        return {"prompt_embeds": torch.cat(states, dim=1)[None], "pooled_prompt_embeds": pooled}

    def predict(self, noisy: Tensor, time: Tensor, text: Tensors, views: Sequence[View]) -> Tensor:
        sizes = torch.tensor([(*view.photo.size, view.top, view.left, *view.size) for view in views]).float()
        added = {"text_embeds": text["pooled_prompt_embeds"], "time_ids": sizes.to(self.device, non_blocking=True)}
        return self.denoiser(noisy, time, text["prompt_embeds"], added_cond_kwargs=added).sample

    def sample_kwargs(self, text: Tensors, negative: Tensors, sample: Sample, numbers: range) -> dict[str, Any]:
        if not sample.negative_prompt and self.pipe.config.force_zeros_for_empty_prompt:
            negative = {name: torch.zeros_like(value) for name, value in negative.items()}
        return super().sample_kwargs(text, negative, sample, numbers) | {"callback_on_step_end": self.match_vae}

    @staticmethod
    def match_vae(pipe: Any, step: int, time: Tensor, tensors: Tensors) -> Tensors:
        """Give the finished latents the VAE's precision. On MPS the pipeline would round the VAE to theirs."""
        if step == pipe.num_timesteps - 1:
            return {"latents": tensors["latents"].to(pipe.vae.dtype)}
        return tensors

    @classmethod
    def kohya_name(cls, path: str, denoiser: Any) -> str:
        component, layer = path.split(".", 1)
        return super().kohya_name(f"{component}.{cls.original_name(layer, denoiser)}", denoiser)

    @classmethod
    def kohya_header(cls, denoiser: Any, predicts_velocity: bool) -> dict[str, str]:
        return {
            "ss_v2": "False",
            "ss_base_model_version": "sdxl_base_v1-0",
            "modelspec.architecture": "stable-diffusion-xl-v1-base/lora",
        }
