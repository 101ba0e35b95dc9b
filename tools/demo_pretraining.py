"""What the pretraining of the miniatures shares: the scenes, the loop and the VAE."""

import random
from collections.abc import Callable, Iterable, Sequence

import demo_world as world
import numpy as np
import torch
import torch.nn.functional as F
from diffusers import AutoencoderKL
from tqdm import trange

VAE_STEPS = 2_500
Facts = list[tuple[world.Thing, str]]  # what each picture shows, and where


def make_scenes(count: int, size: int, rng: random.Random) -> tuple[torch.Tensor, Facts]:
    """The pretraining pictures, as (N, 3, H, W) in [-1, 1], and what each shows."""
    facts = [(world.random_thing(rng), rng.choice(list(world.PLACES))) for _ in range(count)]
    pictures = np.stack([np.asarray(world.draw(thing, place, rng, size)[0]) for thing, place in facts])
    return torch.from_numpy(pictures).permute(0, 3, 1, 2).contiguous() / 127.5 - 1, facts


@torch.no_grad()
def encode_scenes(pixels: torch.Tensor, vae: AutoencoderKL) -> torch.Tensor:
    latents = torch.cat([vae.encode(part).latent_dist.sample() for part in pixels.split(250)])
    return latents * vae.config.scaling_factor


def sample_prompts(facts: Facts, rows: torch.Tensor, rng: random.Random, filler_share: float = 0.0) -> list[str]:
    """One caption in ten is empty, for classifier-free guidance."""
    shown = [facts[int(row)] for row in rows]
    return [world.caption(thing, place, rng, filler_share) if rng.random() > 0.1 else "" for thing, place in shown]


def adamw(parameters: Iterable[torch.Tensor], rate: float) -> torch.optim.Optimizer:
    return torch.optim.AdamW(parameters, rate, betas=(0.9, 0.99), fused=True)


def fit(
    name: str, optimizers: Sequence[torch.optim.Optimizer], loss_fn: Callable[[], torch.Tensor], steps: int
) -> None:
    """Minimise a loss under a one-cycle schedule."""
    parameters = [parameter for optimizer in optimizers for parameter in optimizer.param_groups[0]["params"]]
    schedules = [
        torch.optim.lr_scheduler.OneCycleLR(
            optimizer, optimizer.defaults["lr"], steps, pct_start=0.05, cycle_momentum=False
        )
        for optimizer in optimizers
    ]
    for _ in (bar := trange(steps, desc=name, mininterval=5)):
        loss = loss_fn()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        bar.set_postfix(loss=loss.item(), refresh=False)


def pretrain_vae(pixels: torch.Tensor) -> AutoencoderKL:
    """A VAE with 4x downsampling, whose scaled latents have unit variance."""
    vae = AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 3,
        up_block_types=("UpDecoderBlock2D",) * 3,
        block_out_channels=(16, 32, 48),
        norm_num_groups=4,
        sample_size=world.SIZE,
        mid_block_add_attention=False,
    )

    def loss_fn() -> torch.Tensor:
        batch = pixels[torch.randint(len(pixels), (16,))]
        posterior = vae.encode(batch).latent_dist
        decoded = vae.decode(posterior.sample()).sample
        return F.l1_loss(decoded, batch) + F.mse_loss(decoded, batch) + 1e-7 * posterior.kl().mean()

    fit("VAE", [adamw(vae.parameters(), 3e-3)], loss_fn, VAE_STEPS)
    vae.requires_grad_(False)
    vae.register_to_config(scaling_factor=round(1 / vae.encode(pixels[:1000]).latent_dist.sample().std().item(), 4))
    return vae
