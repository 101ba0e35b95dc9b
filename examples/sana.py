"""A model family added from outside: Sana.

accelerate launch -m examples.sana --pretrained_model_name_or_path Efficient-Large-Model/Sana_600M_512px_diffusers \\
    --instance_data_dir photos --instance_prompt "a photo of sks dog" --mixed_precision bf16
"""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import train_dreambooth_lora as trainer
from train_dreambooth_lora import Sample, Tensors, View


class Sana(trainer.Family):
    pipeline = "SanaPipeline"
    targets = ("to_q", "to_k", "to_v")
    multiple = 32
    guidance = 4.5
    defaults = {"max_sequence_length": 300}
    works_in_fp16 = False  # its text encoder overflows

    def encode_prompt(self, prompt: str) -> Tensors:
        # When it draws, the pipeline puts an instruction before the prompt, but not before the empty negative one.
        instruction = inspect.signature(self.pipe.__call__).parameters["complex_human_instruction"].default
        embeds, mask, _, _ = self.pipe.encode_prompt(
            prompt,
            do_classifier_free_guidance=False,
            device=self.device,
            max_sequence_length=self.args.max_sequence_length,
            complex_human_instruction=instruction if prompt else None,
        )
        return {"prompt_embeds": embeds, "prompt_attention_mask": mask}

    def encode_image(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        latents = self.pipe.vae.encode(pixels).latent.float() * self.pipe.vae.config.scaling_factor
        return latents, torch.zeros_like(latents)  # its autoencoder gives no deviation

    def predict(self, noisy: Tensor, time: Tensor, text: Tensors, views: Sequence[View]) -> Tensor:
        timestep = 1000 * time * self.denoiser.config.timestep_scale
        mask = text["prompt_attention_mask"]
        output = self.denoiser(noisy, text["prompt_embeds"], timestep, encoder_attention_mask=mask).sample
        return output[:, : noisy.shape[1]]  # any further channels are the variance

    def sample_kwargs(self, text: Tensors, negative: Tensors, sample: Sample, numbers: range) -> dict[str, Any]:
        own = {"negative_prompt": None, "use_resolution_binning": False}
        return super().sample_kwargs(text, negative, sample, numbers) | own

    def spare_tokens(self, prompt: str) -> int:
        return self.args.max_sequence_length - len(self.pipe.tokenizer(prompt).input_ids)


if __name__ == "__main__":
    trainer.FAMILIES.append(Sana)
    trainer.cli()
