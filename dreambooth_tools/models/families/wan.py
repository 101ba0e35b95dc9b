"""Wan 2.1 and 2.2, which make a video of a text. A photo is a video of one frame."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from dreambooth_tools.data.views import View
from dreambooth_tools.models.families.base import Family
from dreambooth_tools.models.families.common import FEED_FORWARD, LANGUAGE_MODEL, Rules, Sample, count_tokens
from dreambooth_tools.models.families.qwen import OneFrame
from dreambooth_tools.models.options import EXPERTS
from dreambooth_tools.models.source import ModelSource
from dreambooth_tools.utils.basics import Tensors
from dreambooth_tools.utils.errors import UserError
from dreambooth_tools.utils.parser import Args

SMALLEST_WIDTH = 1536  # of the model of 1.3 billion weights, which was made for 480p
MOTION_FLAGS = ("motion_preservation_weight", "motion_clips", "motion_clip_frames")
WAN_NAMES: Rules = (
    (r"attn1", "self_attn"),
    (r"attn2", "cross_attn"),
    (r"to_([qkv])$", r"\1"),
    (r"to_out.0$", "o"),
    (r"ffn.net.(\d)(.proj)?$", r"ffn.\1"),
    (r"^condition_embedder.(time|text)_embedder.linear_1$", r"\1_embedding.0"),
    (r"^condition_embedder.(time|text)_embedder.linear_2$", r"\1_embedding.2"),
    (r"^condition_embedder.time_proj$", "time_projection.1"),
    (r"^proj_out$", "head.head"),
)


def has_experts(source: ModelSource) -> bool:
    return bool(source.index.get("boundary_ratio"))


class Wan(OneFrame):
    """Wan 2.1. Its text is padded with zeros, which the transformer attends to."""

    pipeline = "WanPipeline"
    frames_per_second = 16
    has_fp32_vae = True
    guidance = 5.0
    fork_alpha = None
    blocks = "blocks"
    preset_targets = FEED_FORWARD
    flags = Family.flags | {"text_encoder", "validation_frames", *MOTION_FLAGS}
    defaults: ClassVar[dict[str, Any]] = {"validation_frames": 33}
    encoder_flags = LANGUAGE_MODEL
    original_names = WAN_NAMES
    shared_layers = r"blocks\..*"
    text_width_key = "text_dim"
    latents_per_patch = 1
    frames = 1  # of what the VAE is about to get

    @classmethod
    def fits(cls, source: ModelSource) -> bool:
        return not (has_experts(source) or source.index.get("expand_timesteps"))

    @classmethod
    def native_resolutions(cls, config: dict[str, Any]) -> list[int]:
        width = config.get("num_attention_heads", 0) * config.get("attention_head_dim", 0)
        return [480, 640] if width == SMALLEST_WIDTH else super().native_resolutions(config)

    def keep_nothing(self, half: nn.Module, inputs: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return super().keep_nothing(half, inputs, options) if self.frames == 1 else (inputs, options)

    def encode_prompt(self, prompt: str) -> Tensors:
        options = {"do_classifier_free_guidance": False, "max_sequence_length": self.options.max_sequence_length}
        embeds, _ = self.pipe.encode_prompt(prompt, device=self.device, **options)
        return {"prompt_embeds": embeds}

    def denoiser_at(self, time: Tensor) -> Any:
        return self.denoiser

    def predict(self, noisy: Tensor, time: Tensor, text: Tensors, views: Sequence[View]) -> Tensor:
        """`noisy` may have an axis of frames before its height."""
        clips = noisy if noisy.ndim == 5 else noisy.unsqueeze(2)
        return self.denoiser_at(time)(clips, 1000 * time, text["prompt_embeds"]).sample.view_as(noisy)

    def call_options(self, sample: Sample) -> dict[str, Any]:
        return {"num_frames": sample.frames}

    def sample_kwargs(self, text: Tensors, negative: Tensors, sample: Sample, numbers: range) -> dict[str, Any]:
        return super().sample_kwargs(text, negative, sample, numbers) | self.call_options(sample)

    def call_pipeline(self, settings: dict[str, Any]) -> np.ndarray:
        """Each clip as a strip of film, its frames from the top down."""
        self.frames = settings["num_frames"]
        try:
            clips = self.pipe(**settings, output_type="np").frames
        finally:
            self.frames = 1
        return clips.reshape(len(clips), -1, *clips.shape[-2:])

    def draw_latents(self, settings: dict[str, Any], sample: Sample) -> Tensor:
        latents = self.pipe(**settings, output_type="latent").frames
        if not latents.isfinite().all():
            raise self.not_finite(sample)
        return latents

    def blank_clip(self, sample: Sample) -> Tensor:
        frames = 1 + sample.frames // self.pipe.vae_scale_factor_temporal
        sides = [side // self.pipe.vae_scale_factor_spatial for side in (sample.height, sample.width)]
        return torch.zeros(1, self.denoiser.config.in_channels, frames, *sides)

    def spare_tokens(self, prompt: str) -> int:
        return self.options.max_sequence_length - count_tokens(self.pipe.tokenizer, prompt)


class Wan5B(Wan):
    """Wan 2.2's small model, whose VAE shrinks each side by 16."""

    multiple = 32
    frames_per_second = 24

    @classmethod
    def fits(cls, source: ModelSource) -> bool:
        return bool(source.index.get("expand_timesteps"))


class Wan22(Wan):
    """Wan 2.2's two experts: one for the times from the boundary up, and one for the rest.

    They take turns of some steps, since only one is on the device. `denoiser` is the first, and has the other's shape.
    """

    other_denoisers = ("transformer_2",)
    guidance = 4.0
    flags = Wan.flags | {"experts", "expert_steps", "high_noise_model"}
    preset = {"weighting_scheme": "none", "timestep_shift": 1.0}  # even within each expert's times, as in ai-toolkit

    def __init__(self, *given: Any) -> None:
        super().__init__(*given)
        self.boundary = self.pipe.config.boundary_ratio
        self.start_step(0)
        self.placement.park("transformer_2")
        for name in self.denoiser_names():
            getattr(self.pipe, name).register_forward_pre_hook(partial(self.bring_in, name))

    @classmethod
    def fits(cls, source: ModelSource) -> bool:
        return has_experts(source)

    @classmethod
    def trained_denoisers(cls, args: Args) -> list[str]:
        return [name for expert, name in EXPERTS.items() if getattr(args, "experts", None) in (None, "both", expert)]

    @classmethod
    def check_options(cls, args: Args, source: ModelSource) -> None:
        super().check_options(args, source)
        if not set(cls.denoiser_names()) <= set(source.component_names):
            raise UserError(f"{source.name} has only one of Wan 2.2's experts. Give a base with both.")
        boundary = 1000 * source.index["boundary_ratio"]
        for expert, has_none in {"high": args.max_timestep <= boundary, "low": args.min_timestep >= boundary}.items():
            if has_none and EXPERTS[expert] in cls.trained_denoisers(args):
                problem = f"--min_timestep and --max_timestep leave the {expert}-noise expert no time"
                raise UserError(f"{problem}. The two meet at {boundary:g}: widen the range, or change --experts.")
        if args.training_adapter not in (None, ["none"]):
            raise UserError("Wan 2.2's two experts take no --training_adapter. Remove it.")
        for flag in ("output_named_copy", "output_named_steps"):
            if getattr(args, flag):
                raise UserError(
                    f"Each of Wan 2.2's files is named for its expert. Give --output_name, and no --{flag}."
                )

    def bring_in(self, name: str, *_: object) -> None:
        self.memory.switch_denoiser(name)

    def start_step(self, step: int) -> None:
        """The first turn is one step, so that the shortest run trains both."""
        names = self.trained_denoisers(self.args)
        turn = self.options.expert_steps
        self.in_training = names[(step + turn - 1) // turn % len(names)]

    def time_in_step(self, time_at: Callable[[float], float], quantile: float) -> float:
        """The run's times, given that they fall to the expert whose turn it is."""
        below, above = 0.0, 1.0 - 1e-9
        is_high = self.in_training == EXPERTS["high"]
        for _ in range(30):
            middle = (below + above) / 2
            below, above = (below, middle) if time_at(middle) >= self.boundary else (middle, above)
        if is_high:
            return max(time_at(above + quantile * (1 - 1e-9 - above)), self.boundary + 1e-6)
        return min(time_at(quantile * below), self.boundary - 1e-6)  # the margins outlast a cast to fp32

    def denoiser_at(self, time: Tensor) -> Any:
        experts = set((time >= self.boundary).tolist())
        if len(experts) > 1:
            raise UserError("A batch's times fall to both of Wan 2.2's experts. Draw them with `family.time_in_step`.")
        return getattr(self.pipe, EXPERTS["high" if experts.pop() else "low"])
