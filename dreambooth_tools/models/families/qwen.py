"""Qwen-Image, its editing models, and Krea 2, which shares its latents."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from dreambooth_tools.data.views import Instruction, PromptKey, View
from dreambooth_tools.models.families.base import Family
from dreambooth_tools.models.families.common import (
    FEED_FORWARD,
    LANGUAGE_MODEL,
    QKVO,
    TEXT_STREAM,
    Distillation,
    FamilyOptions,
    Rules,
    Sample,
    count_tokens,
    grid_ids,
    joined,
    pack,
    patch_grid,
    pictures_of,
    stack_text,
    unpack,
)
from dreambooth_tools.models.source import ModelSource
from dreambooth_tools.models.weight_files import MARK_OF_2511
from dreambooth_tools.utils import patches
from dreambooth_tools.utils.basics import Tensors
from dreambooth_tools.utils.console import note
from dreambooth_tools.utils.errors import UserError

KREA2_NAMES: Rules = (
    (r"^transformer_blocks", "blocks"),
    (r"^text_fusion", "txtfusion"),
    (r"to_([qkv])$", r"w\1"),
    (r"to_out.0$", "wo"),
    (r"to_gate$", "gate"),
    (r"\.ff\.", ".mlp."),
    (r"^img_in$", "first"),
    (r"^final_layer", "last"),
    (r"^time_embed.linear_1$", "tmlp.0"),
    (r"^time_embed.linear_2$", "tmlp.2"),
    (r"^time_mod_proj$", "tproj.1"),
    (r"^txt_in.linear_1$", "txtmlp.1"),
    (r"^txt_in.linear_2$", "txtmlp.3"),
)


def with_full_mask(embeds: Tensor) -> Tensors:
    return {"prompt_embeds": embeds, "prompt_embeds_mask": torch.ones_like(embeds[..., 0], dtype=torch.long)}


def as_picture(reference: View, options: FamilyOptions) -> Image.Image:
    """For an encoder that looks at it."""
    pixels, _ = reference.load(options.image_interpolation_mode)
    pixels = ((pixels + 1) * 127.5).round().byte()
    return Image.fromarray(pixels.permute(1, 2, 0).numpy())


@contextmanager
def cached_references(family: Family, latents: list[Tensor], sample: Sample) -> Iterator[list[Image.Image]]:
    """Blank pictures, for which the pipeline takes the references' latents at their own sizes."""
    blanks = [Image.new("RGB", view.size[::-1]) for view in sample.references]
    with (
        patches.with_reference_sizes(family.pipeline_module(), [blank.size for blank in blanks]),
        patches.with_reference_latents(family.pipe, [each.unsqueeze(2) for each in latents]),
    ):
        yield blanks


class Forgetful(list[Any]):
    def __setitem__(self, *_: Any) -> None:
        pass


class OneFrame(Family):
    """A family whose VAE is one for video, to which a picture is one frame."""

    def prepare_component(self, name: str) -> None:
        super().prepare_component(name)
        if name in self.vae_names and self.memory.given.tuned_layers:
            for half in (self.pipe.vae.encoder, self.pipe.vae.decoder):
                half.register_forward_pre_hook(self.keep_nothing, with_kwargs=True)

    def keep_nothing(self, half: nn.Module, inputs: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """The VAE would keep each convolution's input for the next frame, which is half of its memory."""
        return inputs, options | {"feat_cache": Forgetful(options["feat_cache"])}

    def shift_and_spread(self) -> Tensor:
        config = self.pipe.vae.config
        return torch.tensor([config.latents_mean, config.latents_std], device=self.device)[..., None, None]

    def encode_image(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        posterior = self.pipe.vae.encode(pixels.unsqueeze(2)).latent_dist
        shift, spread = self.shift_and_spread()
        return (posterior.mean.squeeze(2) - shift) / spread, posterior.std.squeeze(2) / spread

    def decode(self, latents: Tensor) -> Tensor:
        shift, spread = self.shift_and_spread()
        return self.pipe.vae.decode((latents * spread + shift).unsqueeze(2)).sample.squeeze(2).float()


class QwenImage(OneFrame):
    """Qwen-Image, whose prompts vary in length."""

    pipeline = "QwenImagePipeline"
    guidance_name = "true_cfg_scale"
    works_in_fp16 = False  # its activations outgrow fp16 (ComfyUI's issue 10751); what derives from it is untried
    preset_targets: ClassVar[tuple[str, ...]] = (*TEXT_STREAM, *FEED_FORWARD)
    flags = Family.flags | {"swap_modulation", "text_encoder"}
    encoder_flags = LANGUAGE_MODEL
    modulation: ClassVar[tuple[str, ...]] = ("img_mod.1", "txt_mod.1")
    text_width_key = "joint_attention_dim"
    latents_per_patch = 4

    @classmethod
    def config_in_file(cls, tensors: Tensors) -> dict[str, Any]:
        if not any(key.endswith(MARK_OF_2511) for key in tensors):
            return {}
        if not cls.takes_several_references:
            raise UserError(
                "The base's file is Qwen-Image-Edit-2511. Give --single_file_config that model's pipeline."
            )
        return {"zero_cond_t": True}

    def encode_prompt(self, prompt: str) -> Tensors:
        embeds, _ = self.pipe.encode_prompt(prompt, self.device, max_sequence_length=self.options.max_sequence_length)
        return with_full_mask(embeds)

    def batch_text(self, texts: Sequence[Tensors]) -> Tensors:
        batch = super().batch_text(texts)
        lengths = {text["prompt_embeds"].shape[1] for text in texts if text}
        if len(lengths) == 1:
            batch.pop("prompt_embeds_mask", None)  # even a mask of all ones keeps attention off its fastest kernel
        return batch

    def predict(self, noisy: Tensor, time: Tensor, text: Tensors, views: Sequence[View]) -> Tensor:
        rows, columns = patch_grid(noisy)
        pictures = pictures_of(noisy, text)
        output = self.denoiser(
            hidden_states=joined([pack(each) for each in pictures]),
            timestep=time,
            encoder_hidden_states=text["prompt_embeds"],
            encoder_hidden_states_mask=text.get("prompt_embeds_mask"),
            img_shapes=[[(1, *patch_grid(each)) for each in pictures]] * len(noisy),
        ).sample
        return unpack(output[:, : rows * columns], noisy)

    def call_options(self, sample: Sample) -> dict[str, Any]:
        return {"negative_prompt": sample.negative_prompt}  # without one it generates unguided

    def sample_kwargs(self, text: Tensors, negative: Tensors, sample: Sample, numbers: range) -> dict[str, Any]:
        length = {"max_sequence_length": self.options.max_sequence_length}
        return super().sample_kwargs(text, negative, sample, numbers) | length

    def spare_tokens(self, prompt: str) -> int:
        tokens = count_tokens(self.pipe.tokenizer, self.pipe.prompt_template_encode.format(prompt))
        return self.options.max_sequence_length + self.pipe.prompt_template_encode_start_idx - tokens


class QwenImageEdit(QwenImage):
    """Qwen-Image-Edit, whose text encoder looks at the reference too."""

    pipeline = "QwenImageEditPipeline"
    flags = QwenImage.flags - {"max_sequence_length"}  # its pipeline truncates no prompt
    defaults = {"resolution": 1024}
    fork_alpha = None
    preset = {"resolutions": ["1024"]}
    references = "required"
    has_processor = True
    encoder_area: ClassVar[int] = 1024**2  # of the reference, as the text encoder sees it

    def check_base(self) -> None:
        super().check_base()
        if self.args.resolution != 1024:
            note(f"chosen: {self.args.resolution} px, although the pipeline enlarges a reference to about 1024 px")

    def prompt_key(self, prompt: str, references: tuple[View, ...]) -> PromptKey:
        return Instruction(references, prompt) if references else prompt

    def encode_key(self, key: Instruction) -> Tensors:
        return self.encode_prompt(key.prompt, *(as_picture(view, self.options) for view in key.references))

    def encode_prompt(self, prompt: str, *references: Image.Image) -> Tensors:
        images = []
        for image in references:
            width, height, *_ = self.pipeline_module().calculate_dimensions(
                self.encoder_area, image.width / image.height
            )
            images.append(self.pipe.image_processor.resize(image, height, width))
        embeds, _ = self.pipe.encode_prompt(prompt, image=images or None, device=self.device)
        return with_full_mask(embeds)

    def call_options(self, sample: Sample) -> dict[str, Any]:
        return super().call_options(sample) | {"height": None, "width": None}  # the size that it gives the reference

    @contextmanager
    def editing(self, latents: list[Tensor], sample: Sample) -> Iterator[dict[str, Any]]:
        with cached_references(self, latents, sample) as blanks:
            yield {"image": blanks if self.takes_several_references else blanks[0]}

    def spare_tokens(self, prompt: str) -> int:
        return self.pipe.tokenizer.model_max_length - count_tokens(self.pipe.tokenizer, prompt)


class QwenImageEditPlus(QwenImageEdit):
    """Qwen-Image-Edit from 2509 on."""

    pipeline = "QwenImageEditPlusPipeline"
    encoder_area = 384**2
    generates_singly = True
    takes_several_references = True


class Krea2(QwenImage):
    """Krea 2, which reads twelve layers of its encoder. Its guidance counts from 0."""

    pipeline = "Krea2Pipeline"
    guidance = 4.5
    no_guidance = 0.0
    guidance_name = "guidance_scale"
    default_rank = 32
    fork_alpha = 32
    adamw = Family.adamw | {"lr": 3e-4}
    outside_blocks = ("img_in", "projector", "linear_1", "linear_2", "time_mod_proj", "final_layer.linear")
    targets = (*QKVO, "to_gate", "ff.up", "ff.down", *outside_blocks)
    preset_targets = ("ff.gate",)
    flags = Family.flags | {"text_encoder"}
    modulation = ()
    original_names = KREA2_NAMES
    text_width_key = "text_hidden_dim"

    @classmethod
    def distillation(cls, source: ModelSource) -> Distillation | None:
        if not source.index.get("is_distilled"):
            return None
        adapter = ("ostris/krea2_turbo_training_adapter", "krea2_turbo_training_adapter_v1.safetensors")
        return Distillation(adapter, "Krea 2 Raw", steps=8, guidance=0.0)

    def encode_prompt(self, prompt: str) -> Tensors:
        embeds, mask = self.pipe.encode_prompt(
            prompt, self.device, max_sequence_length=self.options.max_sequence_length
        )
        # Text has no positions here, so the padding, which lies in the middle, can go. It is most of the 512 tokens.
        return {"prompt_embeds": embeds[:, mask[0]], "prompt_embeds_mask": mask[:, mask[0]]}

    def predict(self, noisy: Tensor, time: Tensor, text: Tensors, views: Sequence[View]) -> Tensor:
        ids = grid_ids(1, noisy.shape[2] // 2, noisy.shape[3] // 2, device=self.device)
        output = self.denoiser(
            hidden_states=pack(noisy),
            timestep=time,
            encoder_hidden_states=text["prompt_embeds"],
            encoder_attention_mask=text.get("prompt_embeds_mask"),
            position_ids=F.pad(ids, (0, 0, text["prompt_embeds"].shape[1], 0)),  # a row of zeros for each word
        ).sample
        return unpack(output, noisy)

    def equalize_lengths(self, texts: Sequence[Tensors]) -> Sequence[Tensors]:
        """Padded alike, since the pipeline gives the negative prompt the other's table of positions."""
        batch = stack_text(texts)
        return [{name: value[row, None] for name, value in batch.items()} for row in range(len(texts))]

    def shift_mu(self, height: int, width: int) -> float:
        return 1.15 if self.pipe.config.is_distilled else super().shift_mu(height, width)

    def spare_tokens(self, prompt: str) -> int:
        pipe = self.pipe
        template = pipe.prompt_template_encode_start_idx - pipe.prompt_template_encode_num_suffix_tokens
        tokens = count_tokens(pipe.tokenizer, pipe.prompt_template_encode_prefix + prompt)
        return self.options.max_sequence_length + template - tokens
