"""Researchers' edits under the preset, in bf16 and with swapping: against the stock pipeline, or the live weights."""

from functools import partial

import diffusers
import edits
import numpy as np
import pytest
import torch
from PIL import Image
from runs import DATA, LINEAR, LORA, assert_same, differ, lora, metrics, train, trainer
from safetensors.torch import load_file

pytestmark = [
    pytest.mark.skipif("not config.getoption('--simulated')", reason="needs pytest --simulated"),
    pytest.mark.usefixtures("no_plot", "empty_device"),
]
PRESET = "--preset subject --class_prompt 'a photo of ball' --resolution 16 --train_batch_size 1 --ema_decay 0 "
PRESET += "--subject_score_model none --validation_prompt 'sks ball' --no_validate_class --num_validation_images 1 "
PRESET += "--validation_inference_steps 2 --mixed_precision bf16 --logging_steps 1" + LINEAR


@pytest.fixture
def replace(monkeypatch):
    return partial(monkeypatch.setattr, trainer)


@pytest.fixture
def flux(tiny_model):
    return PRESET + f"--pretrained_model_name_or_path {tiny_model('flux')} --blocks_to_swap 2 "


def changes_of(denoiser):
    """Each layer's change, as peft works it out."""
    layers = edits.lora_layers(denoiser)
    for layer in layers.values():
        layer.lora_A.to("cpu", torch.float32)
        layer.lora_B.to("cpu", torch.float32)
    return {name: layer.get_delta_weight(*layer.active_adapters) for name, layer in layers.items()}


def assert_the_files_hold_the_live_lora(run):
    stock = diffusers.DiffusionPipeline.from_pretrained(run.args.pretrained_model_name_or_path)
    stock.load_lora_weights(run.folder, weight_name=LORA)
    live = changes_of(run.family.denoiser)
    assert any(change.any() for change in live.values())
    torch.testing.assert_close(changes_of(getattr(stock, run.family.denoiser_name)), live, rtol=1e-4, atol=1e-9)

    # ComfyUI multiplies by alpha / rank, and by 1 where the file has no alpha.
    tensors = load_file(run.folder / f"{run.folder.name}.safetensors")
    for name, change in live.items():
        key = run.family.kohya_name(f"{run.family.denoiser_name}.{name}", run.family.denoiser)
        down, up = (
            tensors.get(f"{key}.lora_{one}.weight", tensors.get(f"{key}.lora_{other}.weight"))
            for one, other in (("down", "A"), ("up", "B"))
        )
        strength = tensors.get(f"{key}.alpha", len(down)) / len(down)
        torch.testing.assert_close(strength * up @ down, change, rtol=1e-4, atol=1e-9)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("base", ["unet", "transformer"])
@pytest.mark.parametrize(
    "settings",
    [{"rank_pattern": {"to_v": 2}, "alpha_pattern": {"to_q": 3}, "use_rslora": True}, {"rank_pattern": {"to_v": 64}}],
    ids=["rslora", "rank_pattern"],
)
def test_ranks_and_strengths_are_exported_as_they_are_live(settings, base, flux, replace, tmp_path):
    edits.lora_config(replace, **settings)
    unet = f"--pretrained_model_name_or_path {DATA / 'base'} --no_train_text_encoder"
    assert_the_files_hold_the_live_lora(train(tmp_path, flux + (unet if base == "unet" else "")))


@pytest.mark.slow
@pytest.mark.parametrize("hook", ["before_training", "add_trainable_parameters"])
def test_a_hook_on_lora_a_runs_in_training(hook, flux, replace, tmp_path):
    edits.masked_ranks(replace, hook)
    train(tmp_path, flux)
    ups = torch.cat([value for key, value in lora(tmp_path).items() if "lora_B" in key])
    assert ups[:, :2].any(dim=0).all() and not ups[:, 2:].any()


@pytest.mark.slow
def test_a_loss_on_decoded_pixels(flux, tiny_model, replace, tmp_path):
    edits.pixel_loss(replace)
    loss, seen = trainer.compute_loss, []
    replace("compute_loss", lambda *given: seen.append(given[2]) or loss(*given))
    run = train(tmp_path / "a", flux + "--offload --max_timestep 400")

    # At the first step the LoRA changes nothing, so the stock pipeline's parts give the error.
    batch, pipe = seen[-2], diffusers.DiffusionPipeline.from_pretrained(tiny_model("flux"))
    time, config = batch.time.cpu().item(), pipe.vae.config
    noisy = torch.lerp(batch.latents, batch.noise, time)
    with torch.no_grad(), trainer.lora_strength(run.model, 0):
        clean = (noisy - time * run.model(noisy, batch.time, batch.text, batch.examples)).cpu()
    picture = pipe.vae.decode(clean / config.scaling_factor + config.shift_factor).sample
    expected = (picture - batch.examples[0].view.load("lanczos")[0]).abs().mean().item()
    assert metrics(run.folder)[0]["pixel_error"] == pytest.approx(expected, rel=0.02)

    loss.__globals__["PIXEL_WEIGHT"] = 0
    train(tmp_path / "b", flux + "--max_timestep 400")
    assert differ(tmp_path / "a", tmp_path / "b")


@pytest.mark.slow
def test_a_layer_that_the_samples_would_lack_stops_the_run(flux, replace, tmp_path):
    edits.depth_input(replace, edits.DepthFlux)
    replace("before_training", lambda _: pytest.fail("it began to train"))
    with pytest.raises(trainer.UserError, match="without transformer.depth_layer.weight.* `draw` in DepthFlux"):
        train(tmp_path, flux + "--offload")


@pytest.mark.slow
def test_with_draw_overridden_the_samples_use_that_layer(flux, tiny_model, replace, tmp_path):
    edits.depth_input(replace, edits.DrawnDepthFlux)
    train(tmp_path, flux)
    sample = np.asarray(Image.open(max(tmp_path.glob("samples/*"))), float)

    pipe = diffusers.DiffusionPipeline.from_pretrained(tiny_model("flux")).to(torch.bfloat16)
    pipe.load_lora_weights(tmp_path, weight_name=LORA)
    (weight,) = load_file(tmp_path / "extra_parameters.safetensors").values()

    def distance():
        (picture,) = pipe(
            "sks ball", height=16, width=16, num_inference_steps=2, generator=torch.manual_seed(0)
        ).images
        return np.abs(np.asarray(picture, float) - sample).mean()

    without_the_layer = distance()
    pipe.transformer.x_embedder.bias.data += weight.sum(dim=1)  # what it makes of a depth of 1
    assert distance() < 1 < without_the_layer / 3


@pytest.mark.slow
def test_a_frozen_half_of_the_lora_is_exported_too(flux, replace, tmp_path):
    edits.frozen_down(replace)
    assert_the_files_hold_the_live_lora(train(tmp_path, flux + "--max_lora_norm 1e-4"))


@pytest.mark.slow
def test_a_hook_that_reads_a_layers_output_gets_it_in_the_backward_pass_too(flux, replace, tmp_path):
    edits.aligned_features(replace)
    train(tmp_path / "a", flux + "--blocks_to_swap 3 --joint_preservation")
    train(tmp_path / "b", flux + "--blocks_to_swap 0")
    assert_same(tmp_path / "a", tmp_path / "b", 1e-5)
