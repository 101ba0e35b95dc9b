"""Departures from the plain objective: a robust error, a range of times, and coarser noise."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dreambooth_tools.basics.definitions import Args
from dreambooth_tools.basics.devices import to_device
from dreambooth_tools.options.parser import Conditions, Parser
from dreambooth_tools.options.rules import without
from dreambooth_tools.options.types import AMOUNT, POSITIVE, REAL, number, up_to

TIMESTEPS = 1000
TIMESTEP = number(int, f"a whole number from 0 to {TIMESTEPS}", lambda x: 0 <= x <= TIMESTEPS)


def add_flags(parser: Parser) -> None:
    add = parser.section("Loss")
    is_empty: Conditions = {"must be below --max_timestep. Lower it": lambda a: a.min_timestep >= a.max_timestep}
    add("--min_timestep", TIMESTEP, 0, "The times are spread from this, the least noise.", refused=is_empty)
    add("--max_timestep", TIMESTEP, TIMESTEPS, "And up to this.")
    add("--loss_type", ["l2", "l1", "huber", "smooth_l1"], "l2", "The last two are pseudo-Huber losses.")
    add("--multires_noise_iterations", up_to(100), None, "Add this many ever coarser layers of noise. Try 6.")
    add(
        "--multires_noise_discount",
        AMOUNT,
        0.3,
        "Each is this much weaker than the last.",
        idle=without("multires_noise_iterations"),
    )
    add(
        "--adaptive_noise_scale",
        REAL,
        0.0,
        "Add this share of a channel's mean to --noise_offset.",
        needs=["noise_offset"],
    )

    not_huber: Conditions = {"unless --loss_type is huber or smooth_l1": lambda args: args.loss_type in ("l2", "l1")}
    add = parser.section("Loss", idle=not_huber)
    add("--huber_threshold", POSITIVE, 0.1, "The error at which the loss turns linear, under the most noise.")
    add("--huber_schedule", ["constant", "exponential", "snr"], "snr", "How that rises to 1 as the noise falls.")
    add(
        "--huber_scale",
        POSITIVE,
        1.0,
        "Multiplies it.",
        idle=not_huber | {"under snr": lambda args: args.huber_schedule == "snr"},
    )


def within_range(share: float, args: Args) -> float:
    """A time from 0 to 1, spread over the range that is trained."""
    lowest = args.min_timestep / TIMESTEPS
    return lowest + share * (args.max_timestep / TIMESTEPS - lowest)


def huber_thresholds(time: Tensor, objective: Any, args: Args) -> Tensor:
    """For each example. Under a schedule, little noise gets nearly the squared error (Khrapov et al. 2024)."""
    is_discrete = hasattr(objective, "alphas")
    if args.huber_schedule == "snr":
        signal_to_noise = (1 / objective.alphas[time] - 1).rsqrt() if is_discrete else 1 / time - 1
        clean_share = signal_to_noise / (1 + signal_to_noise)
        return args.huber_threshold + (1 - args.huber_threshold) * clean_share**2
    share = time / len(objective.alphas) if is_discrete else time
    exponent = share if args.huber_schedule == "exponential" else torch.ones_like(share)
    return args.huber_scale * args.huber_threshold**exponent


def error_of(difference: Tensor, batch: Any, objective: Any) -> Tensor:
    """Each value's error under --loss_type. `batch` and `objective` are the script's."""
    args = batch.args
    if args.loss_type == "l2":
        return difference**2
    if args.loss_type == "l1":
        return difference.abs()
    threshold = huber_thresholds(batch.time, objective, args).view(-1, 1, 1, 1)
    smooth = 2 * ((difference**2 + threshold**2).sqrt() - threshold)
    return threshold * smooth if args.loss_type == "huber" else smooth


def noise_offsets(latents: Tensor, args: Args) -> Tensor | float:
    if not args.adaptive_noise_scale:
        return args.noise_offset
    means = latents.mean(dim=(2, 3), keepdim=True).abs()
    return (args.noise_offset + args.adaptive_noise_scale * means).clamp(min=0)


def coarse_layers(shape: Sequence[int], generator: torch.Generator, args: Args) -> Tensor:
    """One example's sum of ever coarser noise (Whitaker 2023), each layer 2 to 4 times as coarse as the last."""
    channels, height, width = shape
    total = torch.zeros(1, *shape)
    for level in range(args.multires_noise_iterations):
        coarseness = math.pow(2 + 2 * torch.rand((), generator=generator).item(), level)
        sides = [max(1, int(side / coarseness)) for side in (height, width)]
        layer = torch.randn(1, channels, *sides, generator=generator)
        total += args.multires_noise_discount**level * F.interpolate(layer, (height, width), mode="bilinear")
        if min(sides) == 1:
            break
    return total


def with_coarse_layers(noise: Tensor, generators: Sequence[torch.Generator], args: Args) -> Tensor:
    """The noise under --multires_noise_iterations, which keeps its deviation of 1."""
    if not args.multires_noise_iterations:
        return noise
    layers = torch.cat([coarse_layers(noise.shape[1:], generator, args) for generator in generators])
    noise = noise + to_device(layers, noise.device)
    return noise / noise.std(dim=(1, 2, 3), keepdim=True)
