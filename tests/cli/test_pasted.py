"""Commands as people paste them from other trainers' pages."""

import re
import sys

import diffusers
import pytest
import tiny
import torch
from PIL import Image
from runs import DATA, assert_same, options, train, trainer, words

from dreambooth_tools.training.optimizers import denoiser_spec
from dreambooth_tools.training.schedules import Plan
from dreambooth_tools.utils.errors import failed_efforts

pytestmark = pytest.mark.usefixtures("no_plot")


def settings(optimizer, *given):
    args = trainer.parse_args(words("out", f"--optimizer {optimizer} --optimizer_args", *given))
    return denoiser_spec(args, trainer.StableDiffusion, Plan(1, 1, 1)).settings


@pytest.mark.parametrize(
    "given",
    [
        ["decouple=False", "weight_decay=0.01", "d_coef=2", "betas=0.9,0.99"],
        ["decouple=False weight_decay=0.01 d_coef=2 betas=0.9,0.99"],
        ["decouple=false,", "weight_decay=1e-2,", "d_coef=2,", "betas=0.9,", "0.99"],
        ["decouple = 0, weight_decay=.01; d_coef=2\nbetas=(0.9, 0.99)"],
        ['[ "decouple=False", "weight_decay=0.01", "d_coef=2", "betas=[0.9,0.99]",]'],
        ["“decouple=False”", "“weight_decay=0.01”", "d_coef='2'", "betas=[0.9,0.99]"],
    ],
)
def test_optimizer_args_as_people_paste_them(given):
    meant = {"decouple": False, "weight_decay": 0.01, "d_coef": 2, "betas": (0.9, 0.99)}
    assert repr({key: settings("prodigy", *given)[key] for key in meant}) == repr(meant)


@pytest.mark.parametrize(
    ("optimizer", "given", "message"),
    [
        ("prodigy", "decouple=Flase", "decouple cannot be 'Flase'. Give it true or false"),
        ("prodigy", "d_coef=2 safeguard_warmup", "d_coef cannot be '2 safeguard_warmup'"),
        ("prodigy", "d_coef=True", "d_coef cannot be True. Give it a number"),
        ("prodigy", "weight_decay=0,01", "weight_decay cannot be"),
        ("prodigy", "slice_p=1.5", "a whole number"),
        ("prodigy", "beta3=high", "beta3 cannot be"),
        ("adamw", "betas=0.9", "2 numbers"),
        ("adamw", "foreach=maybe", "true or false"),
        ("adamw", "eps=None", "eps cannot be None"),
        ("adamw", "eps=", "not key=value"),
        ("adamw", "params=1", "not an argument"),
    ],
)
def test_a_value_of_the_wrong_type_is_never_passed_on(optimizer, given, message):
    with pytest.raises(trainer.UserError, match=message):
        settings(optimizer, given)


@pytest.mark.parametrize(
    ("flag", "advice"),
    [
        ("--lora_rank 16", "Did you mean --rank?"),
        ("--flip-aug", "Did you mean --random_flip?"),
        ("--max_train_epoch 8", "Did you mean --max_train_epochs?"),
        ("--train-batch-size 1", "Did you mean --train_batch_size?"),
        ("--gradient_checkpoiting", "Did you mean --gradient_checkpointing?"),
        ("--use_lora", "It is not needed here. Remove it."),
        ("--train_text_encoder_ti", "Remove it, or see --help_all."),
    ],
)
def test_did_you_mean_never_guesses(flag, advice):
    with pytest.raises(trainer.UserError) as error:
        options(flag)
    assert str(error.value).endswith(advice)


def test_each_short_name_gets_a_line_with_our_flag(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train", "--model", "a", "--data", "b", "--prompt", "c", "--steps", "9"])
    with pytest.raises(SystemExit) as stop:
        trainer.cli()
    hints = [re.search(r"Did you mean --(\w+)", line)[1] for line in str(stop.value).splitlines()[1:5]]
    assert hints == ["pretrained_model_name_or_path", "instance_data_dir", "instance_prompt", "max_train_steps"]


def test_a_sample_takes_sd_scripts_settings(tmp_path):
    flags = "--validation_prompt 'a ball --n blurry --w 32 --h 48 --d 1 --l 3.5 --s 2' --validation_prompt a "
    flags += "--num_validation_images 1 --validation_inference_steps 1 --report_to tensorboard"
    train(tmp_path, flags)
    pipe = diffusers.DiffusionPipeline.from_pretrained(DATA / "base")
    pipe.scheduler = diffusers.DPMSolverMultistepScheduler.from_config(pipe.scheduler.config)
    generator = torch.Generator().manual_seed(1)
    (stock,) = pipe("a ball", 48, 32, 2, guidance_scale=3.5, negative_prompt="blurry", generator=generator).images
    ours, other = (Image.open(tmp_path / "samples" / f"step-000000-prompt-{index}-0.png") for index in (0, 1))
    assert (ours.size, other.size) == ((32, 48), (32, 32)) and not failed_efforts
    assert max(abs(a - b) for a, b in zip(ours.tobytes(), stock.tobytes(), strict=True)) <= 2


def test_fp8_training_goes_on_with_a_warning(tmp_path, baseline, capsys):
    train(tmp_path, "--do_fp8_training")
    assert "the arithmetic stays in the run's precision" in capsys.readouterr().out
    assert_same(baseline(""), tmp_path)


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("name", tiny.PIPELINES)
def test_each_error_in_naming_layers_is_one_line_on_each_family(name, tiny_model, tmp_path, no_model):
    for flags, message in {
        "--lora_layers to_k,ff.net.7.proj": r"--lora_layers ff.net.7.proj matches no .* Try .*to_k, ",
        "--lora_blocks 99": "--lora_blocks .*99 holds none",
        "--lora_blocks to_k,to_q": "Give it to --lora_layers",
    }.items():
        with pytest.raises(trainer.UserError, match=message):
            train(tmp_path, f"--pretrained_model_name_or_path {tiny_model(name)} {flags}")
