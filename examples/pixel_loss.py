"""A loss on decoded pixels: where there is little noise, hold the predicted picture to the photo itself.

accelerate launch -m examples.pixel_loss --config data/demo.yaml
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import train_dreambooth_lora as trainer

PIXEL_WEIGHT = 0.1


def encode_extras(family: trainer.Family, view: trainer.View, pixels: Tensor) -> trainer.Tensors:
    """Each crop's pixels are cached beside its latents. A depth map or a face's embedding would be made here too."""
    return {"pixels": pixels.half()}


def compute_loss(model: nn.Module, objective: trainer.Objective, batch: trainer.Batch) -> Tensor:
    noisy, target, weight = objective.add_noise(batch.latents, batch.noise, batch.time)
    prediction = model(noisy, batch.time, batch.text, batch.examples)
    latent_error = trainer.mean_of_each(batch.mask * (prediction - target) ** 2)

    # Every example is decoded, so that the trial steps which fit the run into the GPU take as much memory as any.
    picture = batch.family.decode(objective.predict_clean(noisy, prediction, batch.time))
    mask = F.interpolate(batch.mask, picture.shape[-2:])
    pixel_error = trainer.mean_of_each(mask * (picture - batch.text["pixels"]).abs())
    batch.metrics["pixel_error"] = pixel_error

    is_clear = batch.time < objective.time_at(0.5)  # under more noise, the predicted picture is a blur
    return weight * latent_error + PIXEL_WEIGHT * torch.where(is_clear, pixel_error, 0)


if __name__ == "__main__":
    trainer.encode_extras = encode_extras
    trainer.compute_loss = compute_loss
    trainer.cli()
