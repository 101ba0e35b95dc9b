"""Noising, targets, weights and time densities against diffusers; then the loss against a sum made by hand."""

from types import SimpleNamespace

import diffusers
import numpy as np
import pytest
import torch
from diffusers import training_utils
from runs import DATA, metrics, options, prior, train, trainer

from dreambooth_tools.families.flux import Flux
from dreambooth_tools.families.sd3 import StableDiffusion3

CLEAN, NOISE = torch.randn(2, 4, 4, 3, 3, generator=torch.manual_seed(0))


def family_with(config):
    """All that an objective reads of a base."""
    return SimpleNamespace(scheduler=SimpleNamespace(config=config), device="cpu")


@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction"])
@pytest.mark.parametrize("zero_snr", [False, True])
def test_ddpm(prediction, zero_snr):
    scheduler = diffusers.DDPMScheduler(prediction_type=prediction, rescale_betas_zero_snr=zero_snr)
    time = torch.tensor([0, 100, 600, 999])
    noisy, target, weight = trainer.DDPM(options("--snr_gamma 5"), family_with(scheduler.config)).add_noise(
        CLEAN, NOISE, time
    )
    torch.testing.assert_close(noisy, scheduler.add_noise(CLEAN, NOISE, time))
    torch.testing.assert_close(
        target, NOISE if prediction == "epsilon" else scheduler.get_velocity(CLEAN, NOISE, time)
    )
    snr = training_utils.compute_snr(scheduler, time).double() + 1e-30
    torch.testing.assert_close(weight, (snr.clamp(max=5) / (snr + (prediction != "epsilon"))).float())


@pytest.mark.parametrize("scheme", ["none", "logit_normal", "mode", "sigma_sqrt", "cosmap"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_flow_matching(scheme, dynamic):
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=dynamic)
    args = options(f"--weighting_scheme {scheme} --logit_mean 0.5 --logit_std 1.2", Flux)
    objective = trainer.FlowMatching(args, family_with(scheduler.config))
    drawn = training_utils.compute_density_for_timestep_sampling(
        scheme, 50_000, 0.5, 1.2, 1.29, generator=torch.manual_seed(0)
    )
    theirs = scheduler.sigmas[(drawn * 1000).long().clamp(max=999)]
    quantiles = [0.1, 0.4, 0.6, 0.9]
    time = torch.tensor([objective.time_at(quantile) for quantile in quantiles])
    np.testing.assert_allclose(time, np.quantile(theirs, quantiles), atol=0.012)
    noisy, target, weight = objective.add_noise(CLEAN, NOISE, time)
    torch.testing.assert_close(noisy - time.view(-1, 1, 1, 1) * target, CLEAN)
    torch.testing.assert_close(target + CLEAN, NOISE)
    torch.testing.assert_close(weight, training_utils.compute_loss_weighting_for_sd3(scheme, time))


def test_preconditioning_is_the_loss_on_the_clean_image():
    objective = trainer.FlowMatching(options("--timestep_shift 2", StableDiffusion3), family_with({"shift": 3}))
    assert objective.time_at(0.5) == pytest.approx(2 / 3)
    time = torch.tensor([0.1, 0.4, 0.6, 0.9])
    noisy, target, weight = objective.add_noise(CLEAN, NOISE, time)
    guess = torch.ones_like(target)
    on_clean = (noisy - time.view(-1, 1, 1, 1) * guess - CLEAN).square().mean(dim=(1, 2, 3))
    torch.testing.assert_close(weight * (guess - target).square().mean(dim=(1, 2, 3)), on_clean)


@pytest.fixture
def batches(monkeypatch, no_plot):
    """The batches that a run trains on."""
    seen, compute_loss = [], trainer.compute_loss
    monkeypatch.setattr(trainer, "compute_loss", lambda *given: seen.append(given[2]) or compute_loss(*given))
    return seen


def test_the_first_loss_is_the_stock_models_error_weighted_by_mask_and_prior(batches, tmp_path, on_cpu):
    train(
        tmp_path, prior(DATA / "held_out") + f"--prior_loss_weight 0.3 --mask_dir {DATA / 'masks'} --logging_steps 1"
    )
    pipe, batch = diffusers.DiffusionPipeline.from_pretrained(DATA / "base"), batches[0]
    text = pipe.encode_prompt([example.prompt for example in batch.examples], "cpu", 1, False)[0]
    noising = batch.latents, batch.noise, batch.time
    error = (
        pipe.unet(pipe.scheduler.add_noise(*noising), batch.time, text).sample - pipe.scheduler.get_velocity(*noising)
    ) ** 2
    masks = batch.mask[~batch.is_class]
    assert not masks[..., 0, :].any() and masks[..., 4, 4].all()  # the sky, and the middle of the ball
    instance = (
        ((error[~batch.is_class].mean(1, keepdim=True) * masks).sum((1, 2, 3)) / masks.sum((1, 2, 3))).mean().item()
    )
    classes = error[batch.is_class].mean().item()
    logged = [metrics(tmp_path)[0][name] for name in ("instance_loss", "prior_loss", "loss")]
    assert logged == pytest.approx([instance, classes, instance + 0.3 * classes], rel=1e-4)


def test_noise_offset_shifts_whole_channels(batches, tmp_path):
    for offset in (0, 0.5):
        train(tmp_path, f"--noise_offset {offset} --max_train_steps 1 --train_batch_size 32")
    shift = batches[1].noise - batches[0].noise
    assert shift.std(dim=(2, 3)).max() < 1e-6
    assert shift.std().item() == pytest.approx(0.5, abs=0.1)
