"""Optimizers against their packages used directly; clipping; the fp16 scaler."""

import sys

import bitsandbytes
import came_pytorch
import dadaptation
import diffusers
import lion_pytorch
import numpy as np
import prodigyopt
import pytest
import schedulefree
import torch
from PIL import Image
from runs import DATA, LORA, SAMPLES, assert_same, lora, metrics, options, train, trainer, watch_gradients
from transformers.optimization import Adafactor, AdafactorSchedule

from dreambooth_tools.models.families.stable_diffusion import StableDiffusionXL
from dreambooth_tools.training.joint import JointOptimizer
from dreambooth_tools.training.optimizers import OptimizerOptions, make_optimizer_specs
from dreambooth_tools.training.schedules import Plan

pytestmark = pytest.mark.usefixtures("no_plot")
PLAN = Plan(100, 10, 4)


def recipes(flags, family=trainer.StableDiffusion):
    return make_optimizer_specs(OptimizerOptions.of(options(flags, family)), family, PLAN)


def joint(flags, parameter):
    return JointOptimizer(recipes(flags), {"denoiser": [parameter]}, scaler=None, schedules_scaler=False)


@pytest.mark.parametrize(
    ("flags", "kind", "settings"),
    [
        ("", torch.optim.AdamW, {"lr": 5e-4}),
        (
            "--adam_beta2 0.9 --optimizer_args amsgrad=true",
            torch.optim.AdamW,
            {"lr": 5e-4, "betas": (0.9, 0.9), "amsgrad": True},
        ),
        ("--use_8bit_adam", bitsandbytes.optim.AdamW8bit, {"lr": 5e-4}),
        ("--optimizer LION", lion_pytorch.Lion, {}),
        ("--optimizer Prodigy", prodigyopt.Prodigy, {}),
        (
            "--optimizer prodigy --prodigy_use_bias_correction True --prodigy_decouple False "
            "--optimizer_args d_coef=2",
            prodigyopt.Prodigy,
            {"use_bias_correction": True, "decouple": False, "d_coef": 2},
        ),
        ("--optimizer dadaptation --adam_weight_decay 0.1", dadaptation.DAdaptAdam, {"weight_decay": 0.1}),
        ("--optimizer Adafactor", Adafactor, {"lr": 1e-4, "relative_step": False, "scale_parameter": False}),
        ("--optimizer came --adam_beta2 0.9", came_pytorch.CAME, {"lr": 1e-4, "betas": (0.9, 0.9, 0.9999)}),
        ("--optimizer came_pytorch.CAME --learning_rate 1e-3", came_pytorch.CAME, {"lr": 1e-3}),
        ("--optimizer torch.optim.SGD --optimizer_args momentum=0.9", torch.optim.SGD, {"momentum": 0.9}),
    ],
)
def test_against_the_package(flags, kind, settings):
    start = torch.randn(80, 80, generator=torch.manual_seed(0))  # large enough for 8-bit state
    mine, theirs = (torch.nn.Parameter(start.clone()) for _ in range(2))
    ours, direct = joint(flags, mine), kind([theirs], **settings)
    for step in range(25):
        for parameter in (mine, theirs):
            parameter.sin().sum().backward()
        (group,) = direct.param_groups
        assert ours.set_rates(step)["denoiser"] == pytest.approx(group["lr"] * group.get("d", 1), rel=1e-3)
        ours.step()
        ours.zero_grad()
        direct.step()
        direct.zero_grad()
    assert not torch.equal(mine, start)
    torch.testing.assert_close(mine, theirs)


@pytest.mark.parametrize(
    ("flags", "family", "expected"),
    [
        (
            "--learning_rate 0.2 --adam_beta1 0.5 --adam_weight_decay 0.3",
            trainer.StableDiffusion,
            (0.2, (0.5, 0.999), 0.3),
        ),
        (
            "--learning_rate 0.2 --adam_beta1 0.5 --text_encoder_optimizer lion",
            trainer.StableDiffusion,
            (1e-4, (0.9, 0.99), 0),
        ),
        (
            "--text_encoder_lr_scale 0.5 --adam_weight_decay_text_encoder 0",
            trainer.StableDiffusion,
            (2.5e-4, (0.9, 0.999), 0),
        ),
        ("--text_encoder_optimizer_args betas=0.1,0.2", StableDiffusionXL, (5e-6, (0.1, 0.2), 1e-3)),
        ("--optimizer prodigy", StableDiffusionXL, (1.0, (0.9, 0.999), 0)),
    ],
)
def test_what_the_text_encoder_inherits(flags, family, expected):
    settings = recipes("--train_text_encoder " + flags, family)["text_encoder"].settings
    assert (settings["lr"], settings["betas"], settings["weight_decay"]) == expected


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "lion_pytorch", None)
    with pytest.raises(trainer.UserError, match="pip install lion-pytorch"):
        recipes("--optimizer lion")


def test_two_optimizers_are_unscaled_once_clipped_together_and_skipped_together(tmp_path, monkeypatch):
    pair, used, values, step = [], [], [], JointOptimizer.step
    slopes = iter([3, torch.inf])

    def choose(run):
        for part in ("unet", "text_encoder"):
            pair.append(next(weight for name, weight in run.weights.parameters.items() if name.startswith(part)))

    def loss(*_):  # finite even where its gradient is not
        first = pair[0].flatten()[:1]
        first.register_hook(lambda gradient: gradient * next(slopes))
        return first + 4 * pair[1].flatten()[:1]

    def watched_step(optimizer):
        used.append([weight.grad.flatten()[0].item() for weight in pair])
        step(optimizer)

    monkeypatch.setattr(trainer, "before_training", choose)
    monkeypatch.setattr(trainer, "compute_loss", loss)
    monkeypatch.setattr(trainer, "after_step", lambda *_: values.append([weight.tolist() for weight in pair]))
    monkeypatch.setattr(JointOptimizer, "step", watched_step)
    flags = "--train_text_encoder --text_encoder_optimizer lion --mixed_precision fp16 --train_batch_size 1"
    train(tmp_path, flags + " --logging_steps 1 --resolution 16")
    assert [line["grad_norm"] for line in metrics(tmp_path)] == [5, None]
    assert used == [pytest.approx([0.6, 0.8])] and values[0] == values[1]


def test_the_scaler_schedule(tmp_path):
    run = train(tmp_path, "--mixed_precision fp16 --grad_scaler_schedule --max_train_steps 1 --resolution 16")
    scaler = run.optimizer.scaler
    assert scaler.get_scale() == pytest.approx(2**17.5 / (1 if metrics(tmp_path)[0]["grad_norm"] else 2))
    for step, factor, interval in [(499, 2, 25), (500, 1.8, 50), (1000, 1.6, 50), (2000, 1.3, 100), (9999, 1.15, 100)]:
        run.optimizer.set_rates(step)
        assert (scaler.get_growth_factor(), scaler.get_growth_interval()) == (factor, interval)
        assert scaler.get_backoff_factor() == 1 / factor


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    "flags",
    [
        "--optimizer prodigy --train_text_encoder --text_encoder_optimizer lion",
        "--optimizer dadaptation",
        "--use_8bit_adam --rank 96",
        "--mixed_precision fp16 --grad_scaler_schedule --resolution 16",
    ],
)
def test_optimizer_and_scaler_resume_bit_for_bit(flags, tmp_path):
    flags += " --max_train_steps 8 --checkpointing_steps 5 --train_batch_size 1"
    whole = train(tmp_path / "a", flags)
    resumed = train(tmp_path / "b", flags + f" --resume_from_checkpoint {tmp_path / 'a' / 'checkpoint-5'}")
    assert_same(tmp_path / "a", tmp_path / "b")
    assert whole.optimizer.scaler.state_dict() == resumed.optimizer.scaler.state_dict()


def test_the_encoder_alone(tmp_path, capsys):
    train(tmp_path, "--no_train_unet --train_text_encoder --text_encoder_optimizer lion")
    assert {key.split(".")[0] for key in lora(tmp_path)} == {"text_encoder"}
    assert "text_encoder: lion(lr=0.0001" in capsys.readouterr().out
    assert metrics(tmp_path)[0]["text_encoder_lr"] == 1e-4


def test_adafactor_may_choose_its_own_rate():
    mine, theirs = (torch.nn.Parameter(torch.ones(4, 4)) for _ in range(2))
    ours = joint("--optimizer adafactor --optimizer_args relative_step=true warmup_init=true", mine)
    direct = Adafactor([theirs], scale_parameter=False, warmup_init=True)
    for step in range(3):
        mine.grad = theirs.grad = torch.ones(4, 4)
        rate = ours.set_rates(step)["denoiser"]
        ours.step()
        direct.step()
        assert [rate] == pytest.approx(AdafactorSchedule(direct).get_lr())
    assert torch.equal(mine, theirs) and mine.max() < 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--optimizer os.system", "os has no optimizer called system"),
        ("--optimizer no_such.Adam", "needs no_such .* Install its package"),
        ("--optimizer adafactor --learning_rate 1e-4 --optimizer_args relative_step=1", "chooses its own rate"),
        ("--optimizer torch.optim.LBFGS", "cannot step"),
        ("--learning_rate 1e4", "--learning_rate gives adamw a learning rate of 10000.* minus sign"),
        ("--train_text_encoder --text_encoder_lr 5e5", "--text_encoder_lr gives adamw"),
        ("--optimizer prodigy --learning_rate 1e4", "would destroy the LoRA"),
    ],
)
def test_an_optimizer_that_cannot_work_is_refused_early(flags, message):
    with pytest.raises(trainer.UserError, match=message):
        recipes(flags)


def replayed(make_optimizer, start, gradients):
    """The weights after those gradients, under an optimizer that is used directly."""
    weights = {name: torch.nn.Parameter(value.clone()) for name, value in start.items()}
    optimizer = make_optimizer(weights)
    getattr(optimizer, "train", lambda: None)()
    for gradient in gradients:
        for weight, part in zip(weights.values(), gradient.split([w.numel() for w in start.values()]), strict=True):
            weight.grad = part.view_as(weight).clone()
        optimizer.step()
    getattr(optimizer, "eval", lambda: None)()
    return {name: weight.data for name, weight in weights.items()}


def watched_run(output, flags, monkeypatch):
    start = {}

    def note_the_start(run):
        start.update({name: value.cpu().clone() for name, value in run.weights.live().items()})

    monkeypatch.setattr(trainer, "before_training", note_the_start)
    gradients = watch_gradients(monkeypatch)
    run = train(output, f"--max_grad_norm 0 --max_train_steps 4 --learning_rate 1e-2 {flags}")
    return {name: value.cpu() for name, value in run.weights.exported().items()}, start, gradients


def test_a_schedule_free_optimizer_exports_and_samples_its_average(tmp_path, monkeypatch):
    flags = "--optimizer schedulefree.AdamWScheduleFree " + SAMPLES
    exported, start, gradients = watched_run(tmp_path, flags, monkeypatch)
    expected = replayed(lambda weights: schedulefree.AdamWScheduleFree(weights.values(), lr=1e-2), start, gradients)
    torch.testing.assert_close(exported, expected)
    pipe = diffusers.DiffusionPipeline.from_pretrained(DATA / "base")
    pipe.scheduler = diffusers.DPMSolverMultistepScheduler.from_config(pipe.scheduler.config)
    pipe.load_lora_weights(tmp_path, weight_name=LORA)
    (stock,) = pipe("a photo of sks ball", num_inference_steps=2, generator=torch.manual_seed(0)).images
    ours = Image.open(tmp_path / "samples" / "step-000004-prompt-0-0.png")
    assert np.abs(np.asarray(ours, dtype=int) - np.asarray(stock)).max() <= 1


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("name", ["schedulefree.AdamWScheduleFree", "came", "adafactor --lora_plus_ratio 4"])
def test_a_resume_under_another_optimizer_is_exact(name, tmp_path):
    flags = f"--optimizer {name} --learning_rate 1e-2 --max_train_steps 4 --checkpointing_steps 2 "
    train(tmp_path / "whole", flags)
    train(tmp_path / "half", flags + "--max_train_steps 2")
    assert_same(tmp_path / "whole" / "checkpoint-2", tmp_path / "half")
    train(tmp_path / "half", flags + "--resume_from_checkpoint latest")
    assert_same(tmp_path / "whole", tmp_path / "half")


def test_lora_plus_gives_each_half_its_rate(tmp_path, monkeypatch):
    flags = "--lora_plus_ratio 4 --train_text_encoder --text_encoder_lora_plus_ratio 2"
    exported, start, gradients = watched_run(tmp_path, flags, monkeypatch)

    def in_groups(weights):
        ratios = {name: 1 if "lora_A" in name else 4 if name.startswith("unet") else 2 for name in weights}
        return torch.optim.AdamW([{"params": [weights[name]], "lr": 1e-2 * ratios[name]} for name in weights])

    torch.testing.assert_close(exported, replayed(in_groups, start, gradients))


def test_no_layers_change_outgrows_the_limit(tmp_path):
    train(tmp_path, "--learning_rate 1e-2 --lora_alpha 2 --max_lora_norm 0.01 --lora_layers to_q,conv1")
    tensors = lora(tmp_path)
    ups = {key: value for key, value in tensors.items() if "lora_B" in key}
    norms = [(up.flatten(1) @ tensors[key.replace("_B", "_A")].flatten(1)).norm() for key, up in ups.items()]
    assert max(norms) == pytest.approx(0.01, rel=1e-4)
