"""The programs in examples/, each against what it promises."""

import contextlib
import runpy

import diffusers
import numpy as np
import pytest
import tiny
import torch
from PIL import Image
from runs import (
    DATA,
    LORA,
    PROMPT,
    ROOT,
    SAMPLES,
    assert_same,
    differ,
    metrics,
    program_of_the_card,
    train,
    trainer,
    words,
)
from safetensors.torch import load_file

from dreambooth_tools import generate

pytestmark = pytest.mark.usefixtures("no_plot", "on_cpu")
FAST = " --learning_rate 0.02 --validation_sampler model --num_validation_images 1 --logging_steps 1 "


def run_example(name, output, flags):
    """Run it as a command, and put back what it replaces in the trainer."""
    with pytest.MonkeyPatch.context() as patch:
        for key, value in list(vars(trainer).items()):
            patch.setattr(trainer, key, list(value) if key == "FAMILIES" else value)
        patch.setattr("sys.argv", [name, *words(output, flags)])
        runpy.run_path(ROOT / "examples" / f"{name}.py", run_name="__main__")


def pipe_of_the_card(output):
    """The pipeline that the card's snippet builds."""
    names = {}
    with contextlib.chdir(output):
        exec(program_of_the_card(output), names)
    return names["pipe"]


def assert_draws_the_last_sample(pipe, output, **more):
    first, *_, last = (Image.open(path) for path in sorted(output.glob("samples/*")))
    settings = {"height": 32, "width": 32, "num_inference_steps": 2, "generator": torch.manual_seed(0)}
    again, first, last = (
        np.asarray(x, float) for x in (pipe(last.text["prompt"], **settings, **more)[0][0], first, last)
    )
    assert np.abs(again - last).max() <= 1 and np.abs(first - last).max() > 5


@pytest.mark.slow
def test_second_loss(tmp_path, monkeypatch):
    flags = FAST + "--max_train_steps 6 --train_text_encoder --gradient_checkpointing --checkpointing_steps 1 "
    batches, collate = [], trainer.collate_fn
    monkeypatch.setattr(trainer, "collate_fn", lambda *given: batches.append(collate(*given)) or batches[-1])
    train(tmp_path / "plain", flags)
    for weight in (0, 50):
        run_example("second_loss", tmp_path / str(weight), flags + f"--drift_weight {weight}")
    assert_same(tmp_path / "plain", tmp_path / "0")
    assert differ(tmp_path / "plain", tmp_path / "50")
    assert metrics(tmp_path / "50")[-1]["drift"] < metrics(tmp_path / "0")[-1]["drift"]

    pipe, batch = diffusers.DiffusionPipeline.from_pretrained(DATA / "base"), batches[1]

    def predict():
        text = pipe.encode_prompt([example.prompt for example in batch.examples], "cpu", 1, False)[0]
        return pipe.unet(pipe.scheduler.add_noise(batch.latents, batch.noise, batch.time), batch.time, text).sample

    base = predict()
    pipe.load_lora_weights(tmp_path / "0" / "checkpoint-1", weight_name=LORA)
    expected = [0, (predict() - base).square().mean().item()]
    assert [line["drift"] for line in metrics(tmp_path / "0")[:2]] == pytest.approx(expected, rel=1e-3)


def test_learnt_token(tmp_path):
    flags = SAMPLES + FAST + "--token sks --token_like ball --token_lr 0.1 --ema_decay 0.5 --max_train_steps 3"
    run_example("learnt_token", tmp_path, flags)
    pipe = diffusers.DiffusionPipeline.from_pretrained(DATA / "base")
    start = pipe.text_encoder.get_input_embeddings().weight[pipe.tokenizer.encode("ball")[1:-1]].mean(0)
    assert 0.05 < (load_file(tmp_path / "token.safetensors")["sks"] - start).abs().max() < 0.31
    assert_draws_the_last_sample(pipe_of_the_card(tmp_path), tmp_path)
    run_example("learnt_token", tmp_path, flags + " --max_train_steps 1")
    assert (tmp_path / "earlier-run-1" / "token.safetensors").exists()


def test_lokr(tmp_path):
    flags = SAMPLES + FAST + "--max_train_steps 4 --checkpointing_steps 2 --lora_alpha 8 "
    run_example("lokr", tmp_path / "a", flags)
    run_example("lokr", tmp_path / "b", flags + f"--resume_from_checkpoint {tmp_path / 'a' / 'checkpoint-2'}")
    whole, resumed = (load_file(tmp_path / name / "adapter_model.safetensors") for name in "ab")
    torch.testing.assert_close(whole, resumed, rtol=0, atol=0)
    assert all("lokr" in key for key in whole)
    assert "kohya" not in (tmp_path / "a" / "README.md").read_text()
    assert_draws_the_last_sample(pipe_of_the_card(tmp_path / "a"), tmp_path / "a")


def test_lokr_has_its_norm_limited_and_its_zero_factor_sped_up(tmp_path):
    run_example("lokr", tmp_path / "a", FAST + "--max_train_steps 1 --lora_plus_ratio 8 --adam_epsilon 1e-20")
    tensors = load_file(tmp_path / "a" / "adapter_model.safetensors")
    assert max(value.abs().max() for key, value in tensors.items() if "lokr_w1" in key) == pytest.approx(8 * 0.02)

    run_example("lokr", tmp_path / "b", FAST + "--max_lora_norm 1e-3")
    layers = [layer for layer in pipe_of_the_card(tmp_path / "b").unet.modules() if hasattr(layer, "lokr_w1")]
    assert max(layer.get_delta_weight("default").norm().item() for layer in layers) == pytest.approx(1e-3, rel=1e-3)


def test_pixel_loss(tmp_path, baseline):
    run_example("pixel_loss", tmp_path, "--logging_steps 1")
    assert differ(tmp_path, baseline("")) and all(0 < line["pixel_error"] < 2 for line in metrics(tmp_path))


def test_sana(tmp_path, monkeypatch):
    torch.manual_seed(0)
    tiny.sana().save_pretrained(tmp_path / "base")
    families = []
    monkeypatch.setattr(trainer, "before_training", lambda run: families.append(run.family))
    flags = f"--pretrained_model_name_or_path {tmp_path / 'base'} --no_cache_latents --max_train_steps 4"
    run_example("sana", tmp_path, SAMPLES + FAST + flags)
    pipe, seen = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "base"), []
    pipe.load_lora_weights(tmp_path, weight_name=LORA)
    assert_draws_the_last_sample(pipe, tmp_path, use_resolution_binning=False)

    command = [str(tmp_path), PROMPT, "--seed", "0", "--output_dir", str(tmp_path / "generated")]
    with pytest.raises(trainer.UserError, match="SanaPipeline.* give its Python file to --family"):
        generate.main(generate.parse_args(command))
    (path,) = generate.main(generate.parse_args([*command, "--family", str(ROOT / "examples" / "sana.py")]))
    assert Image.open(path).tobytes() == Image.open(max(tmp_path.glob("samples/*"))).tobytes()

    step = pipe.scheduler.step
    pipe.scheduler.step = lambda *given, **more: seen.append(given) or step(*given, **more)
    pipe("a ball", height=32, width=32, num_inference_steps=2, guidance_scale=1, use_resolution_binning=False)
    (family,), (expected, time, noisy) = families, seen[-1]
    torch.testing.assert_close(family.predict(noisy, time[None] / 1000, family.encode_prompt("a ball"), []), expected)
    pixels = torch.rand(1, 3, 32, 32)
    torch.testing.assert_close(family.encode_image(pixels)[0], 0.4 * pipe.vae.encode(pixels).latent)
