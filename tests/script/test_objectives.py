"""Noising, targets, weights and time densities against diffusers; then the loss against a sum made by hand."""

from types import SimpleNamespace

import diffusers
import numpy as np
import pytest
import torch
from diffusers import training_utils
from runs import DATA, LINEAR, assert_same, metrics, options, prior, train, trainer

from dreambooth_tools.models.families.flux import Flux
from dreambooth_tools.models.families.sd3 import StableDiffusion3
from dreambooth_tools.training.losses import LossOptions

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


@pytest.mark.parametrize("kind", [trainer.DDPM, trainer.FlowMatching])
def test_the_times_fill_their_range(kind):
    family = family_with(diffusers.DDPMScheduler().config)
    objective = kind(options("--min_timestep 200 --max_timestep 700", Flux), family)
    times = np.array([objective.time_for(quantile, 8, 8) for quantile in (0, 0.5, 0.9999)])
    assert times / (1000 if kind is trainer.DDPM else 1) == pytest.approx([0.2, 0.45, 0.7], abs=2e-3)
    with pytest.raises(trainer.UserError, match="must be below --max_timestep"):
        options("--min_timestep 700 --max_timestep 200")


@pytest.mark.parametrize(
    ("flags", "thresholds"),
    [
        ("--huber_schedule constant --huber_threshold 0.2 --huber_scale 2", [0.4, 0.4]),
        ("--huber_schedule exponential --huber_threshold 0.01", [1, 0.1]),
        ("--huber_threshold 0.2", [0.2 + 0.8 / 1.01**2, 0.2 + 0.8 / 4.4430**2]),  # sigma is 0.01 and 3.443
    ],
)
def test_the_huber_loss_is_square_near_zero_and_linear_beyond_its_threshold(flags, thresholds):
    args = options(f"--loss_type huber {flags}")
    objective = trainer.DDPM(args, family_with(diffusers.DDPMScheduler().config))
    zeros = torch.zeros(2, 1, 1, 1, dtype=torch.float64)
    batch = SimpleNamespace(args=args, latents=zeros, noise=zeros, time=torch.tensor([0, 500]), mask=1)
    batch.text = batch.examples = None

    def loss(error):
        return trainer.compute_loss(lambda *_: zeros + error, objective, batch).tolist()

    assert loss(1e-2) == pytest.approx([1e-4, 1e-4], rel=1e-2)
    assert loss(-1e5) == pytest.approx([2e5 * threshold for threshold in thresholds], rel=5e-3)
    args.loss_type = "l1"
    assert loss(-3) == [3, 3]


def test_coarse_noise_keeps_its_deviation_and_has_a_larger_mean():
    noise = torch.randn(200, 4, 32, 32, generator=torch.manual_seed(0))
    generators = [torch.Generator().manual_seed(seed + 1) for seed in range(200)]
    coarse = LossOptions(multires_noise_iterations=6).with_coarse_layers(noise, generators)
    assert coarse.std() == pytest.approx(1, abs=0.01)
    assert coarse.mean(dim=(2, 3)).std() > 1.3 * noise.mean(dim=(2, 3)).std()


def test_an_adaptive_offset_follows_each_channels_mean():
    latents = torch.tensor([-2.0, 0.0]).view(1, 2, 1, 1)
    offsets = LossOptions(noise_offset=0.05, adaptive_noise_scale=0.01).noise_offsets(latents)
    assert offsets.flatten().tolist() == pytest.approx([0.07, 0.05])


@pytest.mark.parametrize("shape", [(3, 4, 6, 8), (3, 4, 5, 6, 8)], ids=["picture", "video"])
@pytest.mark.parametrize("kind", ["epsilon", "v_prediction", "flow"])
def test_a_perfect_prediction_stands_for_the_clean_latents(kind, shape):
    scheduler = diffusers.DDPMScheduler(prediction_type=kind)
    family = SimpleNamespace(scheduler=scheduler, device=torch.device("cpu"))
    objective = (trainer.FlowMatching if kind == "flow" else trainer.DDPM)(options(), family)
    clean, noise = torch.randn(2, *shape, generator=torch.manual_seed(0))
    time = torch.tensor([objective.time_at(quantile) for quantile in (0.1, 0.5, 0.8)])
    noisy, target, _ = objective.add_noise(clean, noise, time)
    torch.testing.assert_close(objective.predict_clean(noisy, target, time), clean, atol=1e-4, rtol=0)


class OneFrame(trainer.StableDiffusion):
    """Its latents have an axis of frames, as a video model's do."""

    def encode_image(self, pixels):
        return tuple(each.unsqueeze(2) for each in super().encode_image(pixels))

    def predict(self, noisy, time, text, views):
        return super().predict(noisy.squeeze(2), time, text, views).unsqueeze(2)


def test_latents_with_an_axis_of_frames_train_as_pictures_do(tmp_path, monkeypatch, no_plot):
    flags = (
        f"--mask_dir {DATA / 'masks'} --validation_data_dir {DATA / 'held_out'} --loss_type huber --noise_offset 0.1 "
    )
    flags += (
        "--adaptive_noise_scale 0.1 --multires_noise_iterations 2 --output_preservation_weight 1 --class_prompt ball"
    )
    flat = train(tmp_path / "a", LINEAR + flags)
    monkeypatch.setattr(trainer, "FAMILIES", [OneFrame])
    framed = train(tmp_path / "b", LINEAR + flags)
    assert_same(tmp_path / "a", tmp_path / "b", 1e-6)
    assert framed.progress.best["scores"] == pytest.approx(flat.progress.best["scores"])
