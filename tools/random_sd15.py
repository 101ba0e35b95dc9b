"""A pipeline with Stable Diffusion 1.5's shapes and random weights. It costs what the real one does to run.

python tools/random_sd15.py FOLDER RESOLUTION
"""

import sys
from pathlib import Path

import torch
from diffusers import AutoencoderKL, PNDMScheduler, StableDiffusionPipeline, UNet2DConditionModel
from safetensors.torch import save_file
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer


def save_random_sd15(folder: Path, resolution: int) -> None:
    """Write it in diffusers' layout: 4.3 GB."""
    torch.manual_seed(0)
    demo_tokenizer = Path(__file__).parent.parent / "data" / "base" / "tokenizer"
    tokenizer = CLIPTokenizer.from_pretrained(demo_tokenizer, model_max_length=77)
    text_encoder = CLIPTextModel(CLIPTextConfig(hidden_size=768, intermediate_size=3072, num_attention_heads=12))
    vae = AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(128, 256, 512, 512),
        layers_per_block=2,
        sample_size=resolution,
    )
    unet = UNet2DConditionModel(sample_size=resolution // 8, cross_attention_dim=768)
    scheduler = PNDMScheduler(
        beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear", skip_prk_steps=True, steps_offset=1
    )
    pipe = StableDiffusionPipeline(
        vae, text_encoder, tokenizer, unet, scheduler, None, None, requires_safety_checker=False
    )
    pipe.save_pretrained(folder)
    # As the real model is published, which peers on an older transformers need.
    weights = {f"text_model.{key}": value for key, value in text_encoder.state_dict().items()}
    save_file(weights, folder / "text_encoder" / "model.safetensors", {"format": "pt"})
    tokenizer.backend_tokenizer.model.save(str(folder / "tokenizer"))


if __name__ == "__main__":
    save_random_sd15(Path(sys.argv[1]), int(sys.argv[2]))
