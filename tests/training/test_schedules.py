"""Schedules against diffusers', torch's and closed forms."""

import math

import pytest
import torch
from diffusers.optimization import get_scheduler
from runs import checked_job, metrics, options, train, trainer, words

from dreambooth_tools.training.optimizers import OptimizerOptions, make_optimizer_specs
from dreambooth_tools.training.schedules import SCHEDULES, Plan

PLAN = Plan(most_steps=100, steps_per_epoch=10, photos_per_step=4)


def schedule(flags):
    return make_optimizer_specs(
        OptimizerOptions.of(options("--learning_rate 0.01 " + flags)), trainer.StableDiffusion, PLAN
    )["denoiser"].schedule


def multipliers(make):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.01)
    scheduler, values = make(optimizer), []
    for _ in range(PLAN.steps):
        values.append(optimizer.param_groups[0]["lr"] / 0.01)
        optimizer.step()
        scheduler.step()
    return values


@pytest.mark.parametrize("name", sorted(set(SCHEDULES) - {"one_cycle", "cosine_annealing"}))
def test_against_diffusers(name):
    rules = "1:20,0.1:50,0.01"
    ours = schedule(
        f"--lr_scheduler {name} --lr_warmup_steps 9 --lr_num_cycles 3 --lr_power 2 --lr_step_rules {rules}"
    )
    expected = multipliers(lambda optimizer: get_scheduler(name, optimizer, rules, 9, 100, num_cycles=3, power=2))
    assert [ours(step) for step in range(100)] == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(("shape", "strategy"), [("cosine", "cos"), ("linear", "linear")])
def test_one_cycle_against_torch(shape, strategy):
    ours = schedule(f"--lr_scheduler one_cycle --lr_warmup_steps 90 --lr_rise_shape {shape} --lr_fall_shape {shape}")
    # torch counts both ends of the run as steps, so its cycle is one longer.
    settings = {"pct_start": 31 / 101, "anneal_strategy": strategy, "final_div_factor": 1e12, "cycle_momentum": False}
    expected = multipliers(lambda optimizer: torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, 101, **settings))
    assert [ours(step) for step in range(100)] == pytest.approx(expected, abs=1e-9)


def test_one_cycle_shapes_and_exponents():
    flags = "--lr_rise_shape half_cosine --lr_rise_exponent 2 --lr_fall_shape half_cosine --lr_fall_exponent 3"
    ours = schedule(f"--lr_scheduler one_cycle --min_lr 0.002 {flags}")
    assert [ours(step) for step in (0, 15, 30, 65, 100)] == pytest.approx([0.2, 0.6, 1, math.sqrt(0.5) ** 3, 0])


def test_derived_lengths():
    assert schedule("--lr_scheduler cosine_with_restarts --lr_warmup_steps 9 --lr_num_cycles auto").cycles == 4
    assert schedule("--lr_scheduler cosine_with_restarts --lr_warmup_epochs 1 --lr_num_cycles auto").cycles == 3
    long = schedule("--lr_scheduler linear --lr_decay_steps 1000")
    assert [long(10), long(20), long(510)] == [0.5, 1, 0.5]
    assert schedule("--lr_scheduler cosine --lr_decay_steps 50")(99) == 0


@pytest.mark.parametrize(("steps", "warmup"), [(5, 0), (100, 10), (500, 50), (20_000, 500)])
def test_the_default_warm_up_is_a_small_share_of_a_short_run(steps, warmup, tmp_path):
    job = checked_job(words(tmp_path, f"--lr_scheduler cosine --max_train_steps {steps}"))
    multiplier = job.optimizer_specs["denoiser"].schedule
    assert multiplier(warmup) == 1 and multiplier(steps // 2) < 0.8 and (not warmup or multiplier(warmup - 1) < 1)


def test_a_longer_run_keeps_the_warm_up_that_it_began_with(tmp_path, no_plot):
    flags = "--lr_scheduler constant_with_warmup --resolution 16 --resume_from_checkpoint latest "
    train(tmp_path, flags + "--max_train_steps 10")
    assert checked_job(words(tmp_path, flags + "--max_train_steps 900")).optimizer_specs["denoiser"].schedule(10) == 1


def test_a_warm_up_that_outlasts_the_run_is_refused(tmp_path):
    flags = "--lr_scheduler cosine --lr_warmup_steps 500 --max_train_steps 400 "
    with pytest.raises(trainer.UserError, match="Lower --lr_warmup_steps, or give --lr_decay_steps"):
        checked_job(words(tmp_path, flags))
    assert (
        checked_job(words(tmp_path, flags + "--lr_decay_steps 5000")).optimizer_specs["denoiser"].schedule(250) == 0.5
    )


def test_adamws_rate_is_refused_for_an_optimizer_that_finds_its_own(tmp_path):
    with pytest.raises(trainer.UserError, match="Remove that flag, or.*--optimizer_args lr=0.0001"):
        checked_job(words(tmp_path, "--optimizer prodigy --learning_rate 1e-4"))
    with pytest.raises(trainer.UserError, match="--text_encoder_lr 5e-06"):
        checked_job(words(tmp_path, "--optimizer prodigy --train_text_encoder --text_encoder_lr 5e-6"))
    job = checked_job(words(tmp_path, "--optimizer prodigy --optimizer_args lr=1e-4"))
    assert job.optimizer_specs["denoiser"].settings["lr"] == 1e-4


def test_the_logged_rate_is_the_one_used_whatever_the_accumulation(tmp_path, no_plot):
    flags = "--lr_scheduler linear --lr_warmup_steps 2 --max_train_steps 4 --logging_steps 1 --learning_rate 0.25"
    train(tmp_path, flags + " --gradient_accumulation_steps 2 --scale_lr")
    assert [line["lr"] for line in metrics(tmp_path)] == [0, 0.5, 1, 0.5]
