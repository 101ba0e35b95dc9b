"""Asking a UNet what it predicts, where its file does not say."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from dreambooth_tools.basics.errors import UserError
from dreambooth_tools.basics.notes import note
from dreambooth_tools.data.images import Photo
from dreambooth_tools.data.views import View
from dreambooth_tools.families.base import Family
from dreambooth_tools.loading.scheduler import correct_scheduler, recorded_predictions
from dreambooth_tools.options.rules import is_single_file
from dreambooth_tools.options.values import settle
from dreambooth_tools.sources.weight_files import inspect_single_file
from dreambooth_tools.speed.blocks import repeated_blocks
from dreambooth_tools.speed.swapping import BlockSwapper


@contextmanager
def denoiser_on_device(family: Family) -> Iterator[None]:
    """No memory options have been chosen yet, so a run that will have some takes the least memory."""
    args = family.args
    blocks = repeated_blocks(family.denoiser) if args.gpu_memory_gb or args.blocks_to_swap else []
    swapper = BlockSwapper(dict.fromkeys(blocks, "whole"), family.device, prefetches=False)
    try:
        with family.placement.using([family.denoiser_name]):
            yield
    finally:
        swapper.close()


@torch.no_grad()
def shares_of_noise(family: Family) -> list[float]:
    """How much of the noise the output holds, on an empty picture: at the noisiest time, and where half is noise."""
    from diffusers import DDPMScheduler

    alphas = DDPMScheduler.from_config(family.scheduler.config).alphas_cumprod
    times = torch.tensor([len(alphas) - 1, int((alphas - 0.5).abs().argmin())])
    config = family.denoiser.config
    side = min(config.sample_size, 64)
    noise = torch.randn((2, config.in_channels, side, side), generator=torch.Generator().manual_seed(0))
    noise -= noise.mean(dim=(2, 3), keepdim=True)  # a model would read a picture's colour into that
    noisy = (1 - alphas[times]).sqrt().view(-1, 1, 1, 1) * noise
    size = (side * family.pipe.vae_scale_factor,) * 2
    views = [View.at(Photo("", size=size), size)] * 2
    with denoiser_on_device(family):
        output = family.predict(
            noisy.to(family.device, family.dtype), times.to(family.device), family.blank_text(2), views
        )
    projections = (output.float().cpu() * noise).mean(dim=(1, 2, 3))
    return (projections / noise.square().mean(dim=(1, 2, 3))).tolist()


def measure_prediction(family: Family) -> str | None:
    """The prediction type, or None if the output fits neither.

    Of pure noise, a model that predicts the noise returns nearly all. The velocity is sqrt(a) noise - sqrt(1 - a) x,
    which holds nearly none there, and more as the noise recedes.
    """
    at_the_end, midway = shares_of_noise(family)
    if 0.8 < at_the_end < 1.2:
        return "epsilon"
    if abs(at_the_end) < 0.3 and midway > max(at_the_end, 0.15):
        return "v_prediction"
    return None


def settle_prediction(family: Family) -> None:
    """Measure what a single file predicts, unless the user has said so or its records agree."""
    args = family.args
    if family.flow_matching or args.prediction_type or not is_single_file(args):
        return
    recorded = recorded_predictions(args)
    if len(set(recorded.values())) == 1:
        return
    measured = measure_prediction(family)
    if measured:
        settle(args, "prediction_type", measured)
        family.pipe.scheduler = family.scheduler
        correct_scheduler(family.pipe, args)
        family.scheduler = family.pipe.scheduler
        return

    base = args.pretrained_model_name_or_path
    remedy = "Give --prediction_type epsilon (usual up to 512 px, and for SDXL) or --prediction_type v_prediction."
    if recorded:
        raise UserError(f"The records of {base} ({', '.join(recorded)}) disagree on what it predicts. {remedy}")
    is_sd2 = any(key.startswith("cond_stage_model.model.") for key in inspect_single_file(args).tensors)
    if is_sd2:  # both kinds are common, under one config
        raise UserError(f"Neither the SD 2 file {base} nor its output tells what it predicts. {remedy}")
    usual = family.scheduler.config.get("prediction_type", "epsilon")
    note(f"assumed: the base predicts {usual}, as its pipeline's config says. Neither its file nor its output tells")
