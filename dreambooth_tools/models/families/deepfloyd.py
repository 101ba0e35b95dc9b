"""DeepFloyd IF."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dreambooth_tools.data.images import Photo, load_image, measure
from dreambooth_tools.data.training_set import TrainingSet
from dreambooth_tools.data.views import View
from dreambooth_tools.models.families.base import Family
from dreambooth_tools.models.families.common import CFG_FLAGS, DDPM_FLAGS, QKVO, Sample
from dreambooth_tools.models.families.stable_diffusion import StableDiffusion
from dreambooth_tools.models.source import ModelSource
from dreambooth_tools.utils import patches
from dreambooth_tools.utils.basics import Tensors
from dreambooth_tools.utils.errors import UserError
from dreambooth_tools.utils.parser import Args


class DeepFloydIF(Family):
    """Stage I, which works on pixels."""

    pipeline = "IFPipeline"
    flow_matching = False
    denoiser_name = "unet"
    multiple = 8
    guidance = 7.0
    fork_alpha = None
    targets = (*QKVO, "add_k_proj", "add_v_proj")
    flags = DDPM_FLAGS | CFG_FLAGS | {"tokenizer_max_length", "text_encoder_use_attention_mask"}
    defaults = {"tokenizer_max_length": 77}
    adamw = StableDiffusion.adamw
    left_out = StableDiffusion.left_out | {"watermarker": None}
    is_host_bound = True
    text_width_key = "encoder_hid_dim"

    def encode_prompt(self, prompt: str) -> Tensors:
        tokens = self.tokenize(patches.clean_caption(self.pipe, prompt))
        output = self.pipe.text_encoder(tokens.input_ids, attention_mask=tokens.attention_mask)
        return {"prompt_embeds": output.last_hidden_state}

    def encode_image(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        return pixels, torch.zeros_like(pixels)

    def decode(self, latents: Tensor) -> Tensor:
        return latents

    def predict(self, noisy: Tensor, time: Tensor, text: Tensors, views: Sequence[View]) -> Tensor:
        return self.denoiser(noisy, time, text["prompt_embeds"]).sample[:, :3]  # the rest is the variance


class DeepFloydIFStage2(DeepFloydIF):
    """Stage II, which enlarges a picture. In training, that picture is the noisy input itself."""

    pipeline = "IFSuperResolutionPipeline"
    guidance = 4.0
    enlarges = True
    flags = DeepFloydIF.flags | {"class_labels_conditioning", "validation_images"}
    defaults = DeepFloydIF.defaults | {"reuse_class_images": True}  # it generates none, so any are the user's choice

    @classmethod
    def check_options(cls, args: Args, source: ModelSource) -> None:
        super().check_options(args, source)
        if (args.validation_prompt or args.final_validation_prompt) and not args.validation_images:
            raise UserError("IF stage II samples by enlarging pictures. Give some with --validation_images.")
        measure([Photo(path) for path in args.validation_images or []])

    @classmethod
    def check_data(cls, data: TrainingSet) -> None:
        super().check_data(data)
        if data.missing_class_images:
            remedy = "Fill --class_data_dir up to --num_class_images."
            raise UserError(f"IF stage II cannot generate class images. {remedy}")

    def predict(self, noisy: Tensor, time: Tensor, text: Tensors, views: Sequence[View]) -> Tensor:
        inputs = noisy.repeat(1, 2, 1, 1)
        return self.denoiser(inputs, time, text["prompt_embeds"], class_labels=time).sample[:, :3]

    def sample_kwargs(self, text: Tensors, negative: Tensors, sample: Sample, numbers: range) -> dict[str, Any]:
        paths = self.options.validation_images or []
        images = [load_image(Photo(paths[index % len(paths)]), sample.width) for index in numbers]
        images = [image.resize(images[0].size) for image in images]
        return super().sample_kwargs(text, negative, sample, numbers) | {"image": images}
