"""Departures from the plain objective: a robust error, a range of timesteps, and coarser noise."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dreambooth_tools.utils.devices import to_device
from dreambooth_tools.utils.flags import AMOUNT, POSITIVE, REAL, Conditions, Options, number, section, up_to, without

TIMESTEPS = 1000
TIMESTEP = number(int, f"a whole number from 0 to {TIMESTEPS}", lambda x: 0 <= x <= TIMESTEPS)
NOT_HUBER: Conditions = {"unless --loss_type is huber or smooth_l1": lambda args: args.loss_type in ("l2", "l1")}
loss_flag = section("Loss")


def per_example(values: Tensor, like: Tensor) -> Tensor:
    """A value for each example, shaped to multiply a batch of any number of dimensions."""
    return values.view(-1, *[1] * (like.ndim - 1))


def mean_of_each(values: Tensor) -> Tensor:
    """Each example's mean, as (batch,)."""
    return values.mean(dim=tuple(range(1, values.ndim)))


@dataclass(frozen=True)
class LossOptions(Options):
    min_timestep: int = loss_flag(
        TIMESTEP,
        0,
        "Train only on timesteps from this one up, out of 1000. Low timesteps have little noise.",
        refused={"must be below --max_timestep. Lower it": lambda args: args.min_timestep >= args.max_timestep},
    )
    max_timestep: int = loss_flag(TIMESTEP, TIMESTEPS, "Train only on timesteps up to this one, out of 1000.")
    loss_type: str = loss_flag(
        ["l2", "l1", "huber", "smooth_l1"], "l2", "The error: squared, absolute or pseudo-Huber."
    )
    huber_threshold: float = loss_flag(
        POSITIVE, 0.1, "The error at which the Huber loss turns linear, under the most noise.", idle=NOT_HUBER
    )
    huber_schedule: str = loss_flag(
        ["constant", "exponential", "snr"],
        "snr",
        "How --huber_threshold rises to 1 as the noise falls.",
        idle=NOT_HUBER,
    )
    huber_scale: float = loss_flag(
        POSITIVE,
        1.0,
        "A factor on the Huber loss's threshold.",
        idle=NOT_HUBER | {"under snr": lambda args: args.huber_schedule == "snr"},
    )
    multires_noise_iterations: int | None = loss_flag(up_to(100), None, "Add this many ever coarser layers of noise.")
    multires_noise_discount: float = loss_flag(
        AMOUNT,
        0.3,
        "How strong each layer of coarser noise is beside the last.",
        idle=without("multires_noise_iterations"),
    )
    adaptive_noise_scale: float = loss_flag(
        REAL, 0.0, "Add this share of a channel's mean to --noise_offset.", needs=["noise_offset"]
    )
    noise_offset: float = 0.0

    def within_range(self, share: float) -> float:
        """A time from 0 to 1, spread over the range that is trained."""
        lowest = self.min_timestep / TIMESTEPS
        return lowest + share * (self.max_timestep / TIMESTEPS - lowest)

    def huber_thresholds(self, time: Tensor, objective: Any) -> Tensor:
        """For each example. Under a schedule, little noise gets nearly the squared error (Khrapov et al. 2024)."""
        is_discrete = hasattr(objective, "alphas")
        if self.huber_schedule == "snr":
            signal_to_noise = (1 / objective.alphas[time] - 1).rsqrt() if is_discrete else 1 / time - 1
            clean_share = signal_to_noise / (1 + signal_to_noise)
            return self.huber_threshold + (1 - self.huber_threshold) * clean_share**2
        share = time / len(objective.alphas) if is_discrete else time
        exponent = share if self.huber_schedule == "exponential" else torch.ones_like(share)
        return self.huber_scale * self.huber_threshold**exponent

    def error_of(self, difference: Tensor, time: Tensor, objective: Any) -> Tensor:
        """Each value's error under --loss_type. `objective` is the script's."""
        if self.loss_type == "l2":
            return difference**2
        if self.loss_type == "l1":
            return difference.abs()
        threshold = per_example(self.huber_thresholds(time, objective), difference)
        smooth = 2 * ((difference**2 + threshold**2).sqrt() - threshold)
        return threshold * smooth if self.loss_type == "huber" else smooth

    def noise_offsets(self, latents: Tensor) -> Tensor | float:
        if not self.adaptive_noise_scale:
            return self.noise_offset
        means = latents.mean(dim=tuple(range(2, latents.ndim)), keepdim=True).abs()
        return (self.noise_offset + self.adaptive_noise_scale * means).clamp(min=0)

    def coarse_layers(self, shape: Sequence[int], generator: torch.Generator) -> Tensor:
        """One example's sum of ever coarser noise (Whitaker 2023), each layer 2 to 4 times as coarse as the last."""
        *others, height, width = shape
        total = torch.zeros(1, math.prod(others), height, width)
        for level in range(self.multires_noise_iterations or 0):
            coarseness = math.pow(2 + 2 * torch.rand((), generator=generator).item(), level)
            sides = [max(1, int(side / coarseness)) for side in (height, width)]
            layer = torch.randn(1, math.prod(others), *sides, generator=generator)
            total += self.multires_noise_discount**level * F.interpolate(layer, (height, width), mode="bilinear")
            if min(sides) == 1:
                break
        return total.view(1, *shape)

    def with_coarse_layers(self, noise: Tensor, generators: Sequence[torch.Generator]) -> Tensor:
        """The noise under --multires_noise_iterations, which keeps its deviation of 1."""
        if not self.multires_noise_iterations:
            return noise
        layers = torch.cat([self.coarse_layers(noise.shape[1:], generator) for generator in generators])
        noise = noise + to_device(layers, noise.device)
        return noise / noise.std(dim=tuple(range(1, noise.ndim)), keepdim=True)
