"""A second loss term: keep the prediction near the base's at noisy times, where a picture's layout is decided.

accelerate launch -m examples.second_loss --config data/demo.yaml --drift_weight 0.5
"""

import torch
from torch import Tensor, nn

import train_dreambooth_lora as trainer


def add_flags(parser: trainer.Parser) -> None:
    add = parser.section("Drift")
    add("--drift_weight", trainer.AMOUNT, 1.0, "Weight of the distance to the base.")


def compute_loss(model: nn.Module, objective: trainer.Objective, batch: trainer.Batch) -> Tensor:
    noisy, target, weight = objective.add_noise(batch.latents, batch.noise, batch.time)
    with torch.no_grad(), trainer.lora_strength(model, 0):
        base = model(noisy, batch.time, batch.text, batch.examples)
    prediction = model(noisy, batch.time, batch.text, batch.examples)

    error = (batch.mask * (prediction - target) ** 2).mean(dim=(1, 2, 3))
    drift = ((prediction - base) ** 2).mean(dim=(1, 2, 3))
    batch.metrics["drift"] = drift  # for metrics.jsonl and the trackers
    is_noisy = batch.time >= objective.time_at(0.5)
    return weight * error + batch.args.drift_weight * torch.where(is_noisy, drift, 0)


if __name__ == "__main__":
    trainer.add_flags = add_flags
    trainer.compute_loss = compute_loss
    trainer.cli()
