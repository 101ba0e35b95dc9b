"""A single file that does not say what it predicts."""

import diffusers
import pytest
import torch
import torch.nn.functional as F
from original_layouts import open_clip, original_unet, original_vae, renamed, save_single_file
from runs import assert_same, loaded_family, noted, options, train, trainer
from safetensors.torch import save_file

from dreambooth_tools.models.loading import measure_prediction

pytestmark = pytest.mark.usefixtures("no_plot")


def pretrained(folder, prediction_type):
    """A tiny pipeline whose UNet has learnt to denoise plain pictures. Its scheduler says the other type."""
    pipe = diffusers.DiffusionPipeline.from_pretrained(folder)
    scheduler = diffusers.DDPMScheduler.from_config(pipe.scheduler.config)
    optimizer = torch.optim.Adam(pipe.unet.parameters())
    torch.manual_seed(0)
    for step in range(250):
        optimizer.param_groups[0]["lr"] = 3e-3 * (1 - step / 250)
        noise = torch.randn(8, 4, 8, 8)
        clean = torch.randn(8, 4, 1, 1).expand_as(noise)
        time = torch.randint(300, 1000, (8,))
        text = torch.randn(8, 2, pipe.unet.config.cross_attention_dim)
        target = noise if prediction_type == "epsilon" else scheduler.get_velocity(clean, noise, time)
        F.mse_loss(pipe.unet(scheduler.add_noise(clean, noise, time), time, text).sample, target).backward()
        optimizer.step()
        optimizer.zero_grad()
    pipe.scheduler.register_to_config(prediction_type="v_prediction" if prediction_type == "epsilon" else "epsilon")
    return pipe


def as_sd2_file(pipe, tmp_path):
    """The flags of the pipeline in SD 2's layout, which differs from SD 1's in its text encoder."""
    pipe.save_pretrained(tmp_path / "configs")
    width = pipe.text_encoder.config.hidden_size
    with_projection = torch.nn.ModuleDict(
        {"text_model": pipe.text_encoder, "text_projection": torch.nn.Linear(width, width, bias=False)}
    )
    encoder = renamed(open_clip(with_projection), "", [("conditioner.embedders.1", "cond_stage_model")])
    tensors = original_unet(pipe.unet) | original_vae(pipe.vae) | encoder
    save_file({key: value.contiguous() for key, value in tensors.items()}, tmp_path / "sd2.safetensors")
    return (
        f"--pretrained_model_name_or_path {tmp_path / 'sd2.safetensors'} --single_file_config {tmp_path / 'configs'} "
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["epsilon", "v_prediction"])
def test_it_is_found_from_the_model_and_kept_on_a_resume(kind, tiny_model, tmp_path):
    flags = as_sd2_file(pretrained(tiny_model("sd"), kind), tmp_path) + "--resume_from_checkpoint latest "
    assert train(tmp_path / "found", flags + "--blocks_to_swap 1").objective.prediction_type == kind
    assert f"the base predicts {kind}, by its output" in (tmp_path / "found" / "README.md").read_text()
    train(tmp_path / "found", flags + "--max_train_steps 3")
    assert "changed" not in noted()
    train(tmp_path / "told", flags + f"--max_train_steps 3 --prediction_type {kind}")
    assert_same(tmp_path / "found", tmp_path / "told")


def test_the_miniature_is_found_to_predict_the_velocity_and_its_twin_the_noise():
    family = loaded_family(options(), trainer.StableDiffusion)
    assert measure_prediction(family) == "v_prediction"
    predict, alphas = family.predict, family.scheduler.alphas_cumprod

    def noise(noisy, time, *more):
        alpha = alphas[time].view(-1, 1, 1, 1)
        return alpha.sqrt() * predict(noisy, time, *more) + (1 - alpha).sqrt() * noisy

    family.predict = noise
    assert measure_prediction(family) == "epsilon"


def test_where_the_output_tells_nothing_sd_2_is_refused_and_sd_1_has_its_usual_type(tiny_model, tmp_path):
    flags = as_sd2_file(diffusers.DiffusionPipeline.from_pretrained(tiny_model("sd")), tmp_path)
    with pytest.raises(trainer.UserError, match="--prediction_type epsilon .* or --prediction_type v_prediction"):
        train(tmp_path / "out", flags)
    run = train(tmp_path / "out", save_single_file(tiny_model("sd"), tmp_path / "sd1.safetensors"))
    assert run.objective.prediction_type == "epsilon" and "assumed: the base predicts epsilon" in noted()
