"""A pipeline with Stable Diffusion 1.5's shapes and random weights. It costs what the real one does to run.

python tools/random_sd15.py FOLDER RESOLUTION
"""

import sys
from pathlib import Path

import torch
from real_shapes import random_pipeline
from safetensors.torch import save_file


def save_random_sd15(folder: Path, resolution: int) -> None:
    """Write it in diffusers' layout: 4.3 GB."""
    torch.manual_seed(0)
    pipe = random_pipeline("sd15", "cpu", torch.float32, resolution=resolution)
    pipe.save_pretrained(folder)
    # As the real model is published, which peers on an older transformers need.
    weights = {f"text_model.{key}": value for key, value in pipe.text_encoder.state_dict().items()}
    save_file(weights, folder / "text_encoder" / "model.safetensors", {"format": "pt"})
    pipe.tokenizer.backend_tokenizer.model.save(str(folder / "tokenizer"))


if __name__ == "__main__":
    save_random_sd15(Path(sys.argv[1]), int(sys.argv[2]))
