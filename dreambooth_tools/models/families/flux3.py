"""FLUX.3 klein, which draws and edits. It has the latents of FLUX.2 klein."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dreambooth_tools.models.families.common import (
    QKVO,
    Rules,
    Sample,
    as_tokens,
    count_tokens,
    grid_ids,
    joined,
    pictures_of,
)
from dreambooth_tools.models.families.flux import Flux2Klein
from dreambooth_tools.models.families.modular import Modular
from dreambooth_tools.models.families.unpadded import Unpadded, with_length
from dreambooth_tools.utils import patches
from dreambooth_tools.utils.basics import Tensors

USUAL_LAYERS = [4, 8, 12, 16, 20, 24, 28, 32]
FLUX3_NAMES: Rules = (
    (r"^mode_blocks", "content_mode_blocks"),
    (r"^single_transformer_blocks", "single_blocks"),
    (r"attn.to_([qkv])$", r"\1_proj"),
    (r"attn.to_out.0$", "attn_out"),
    (r"ff.linear_(in|out)$", r"mlp_\1"),
    (r"^x_embedders", "emb_in"),
    (r"^context_embedder$", "txt_in"),
    (r"(_modulations\.\w+).linear$", r"\1.lin"),
    (r"^timestep_embedder.linear_1$", "time_in.in_layer"),
    (r"^timestep_embedder.linear_2$", "time_in.out_layer"),
    (r"^proj_out$", "final_layer.image.linear"),
)


class Flux3(Modular, Unpadded, Flux2Klein):
    """Its text is padded to a multiple of 80 tokens, and the transformer attends to that padding."""

    pipeline = "Flux3ModularPipeline"
    unused_parts = ("prompt_upsampler",)  # a model of 19 GB, which would rewrite each prompt, trigger and all
    has_processor = True
    takes_tokenizer = False
    works_in_fp16 = False  # unlike FLUX.2's, its blocks do not guard against overflow
    guidance = 3.5
    blocks = "single_transformer_blocks"
    targets = (*QKVO, "ff.linear_in", "ff.linear_out")
    preset_targets = ()
    reference_stream = ".image_cond"
    flags = Flux2Klein.flags - {"guidance_scale"}
    defaults = {"text_encoder_out_layers": USUAL_LAYERS}
    preset = {"timestep_shift": 3.0}  # under the sampler's 6.93, one step in 40 would be at less than half noise
    original_names = FLUX3_NAMES
    shared_layers = r".*_blocks\..*"

    def encode_prompt(self, prompt: str) -> Tensors:
        embeds = patches.flux3_prompt_embeds(
            self.pipe,
            prompt,
            device=self.device,
            max_sequence_length=self.options.max_sequence_length,
            hidden_states_layers=self.options.text_encoder_out_layers,
        )
        return with_length(embeds)

    def positions(self, latents: Tensor, number: int) -> Tensor:
        """Rows and columns count in halves. The picture is number 0, and its references count down from there."""
        return F.pad(grid_ids(1, *latents.shape[2:], device=self.device) / 2, (0, 1), value=-number)

    def predict_alike(self, noisy: Tensor, time: Tensor, text: Tensors) -> Tensor:
        _, *references = pictures_of(noisy, text)
        stream = {}
        if references:
            ids = [self.positions(each, number) for number, each in enumerate(references, start=1)]
            stream["image_cond_hidden_states"] = joined([as_tokens(each) for each in references])
            stream["image_cond_ids"] = torch.cat(ids)
        output = self.denoiser(
            hidden_states=as_tokens(noisy),
            timestep=time,
            encoder_hidden_states=text["prompt_embeds"],
            txt_ids=grid_ids(1, 1, 1, text["prompt_embeds"].shape[1], device=self.device).float(),
            img_ids=self.positions(noisy, 0),
            **stream,
        ).sample
        return output.transpose(1, 2).reshape(noisy.shape)

    def call_options(self, sample: Sample) -> dict[str, Any]:
        layers = self.options.text_encoder_out_layers
        return {"text_encoder_out_layers": None if layers == USUAL_LAYERS else layers}

    def spare_tokens(self, prompt: str) -> int:
        chat = [{"role": "user", "content": prompt}]
        wrapped = self.pipe.tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        return self.options.max_sequence_length - count_tokens(self.pipe.tokenizer.tokenizer, wrapped)
