"""A run that has started does not die of memory while more frugal options are left."""

import sys

import numpy as np
import pytest
import torch
from PIL import Image
from runs import LINEAR, SAMPLES, assert_same, checkpoints, metrics, prior, train, trainer, words
from simulated_device import METER

from dreambooth_tools import generate
from dreambooth_tools.memory.search import MemorySearch

pytestmark = [
    pytest.mark.skipif("not config.getoption('--simulated')", reason="needs pytest --simulated"),
    pytest.mark.usefixtures("no_plot", "empty_device"),
]
STEPS = LINEAR + "--train_batch_size 4 --max_train_steps 3 --logging_steps 1 --center_crop "
NO_ENGINE = "GET was unable to find an engine to execute this computation"


def take_room_after_step_1(monkeypatch, share):
    """As a browser would: only this share of what a step took, beyond what stays on the device, is left."""

    def take(run, _):
        if run.progress.step == 1:
            monkeypatch.setattr(METER, "capacity", METER.held + share * (METER.peak - METER.held))

    monkeypatch.setattr(trainer, "before_training", lambda _: METER.reset())
    monkeypatch.setattr(trainer, "after_step", take)


def failing_on_a_batch(error):
    def hook(module, given):
        if type(module).__name__ == "UNet2DConditionModel" and len(given[0]) > 2:
            raise error

    return torch.nn.modules.module.register_module_forward_pre_hook(hook)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "tolerance"),
    [
        ("--gpu_memory_gb auto", 1e-6),
        ("--gradient_accumulation_steps 2 --dataloader_num_workers 1 --no_cache_latents --train_text_encoder", 1e-6),
        ("--mixed_precision fp16 --output_preservation_weight 1 --class_prompt ball --ema_decay 0.5", 1e-3),
        ("--lora_dropout 0.2", 1e-6),
    ],
)
def test_a_step_is_redone_more_frugally_to_the_same_lora(flags, tolerance, tmp_path, monkeypatch, capsys):
    train(tmp_path / "plain", STEPS + flags)
    take_room_after_step_1(monkeypatch, 0.7 if "dropout" in flags else 0.4)
    train(tmp_path / "squeezed", STEPS + flags)
    assert "ran out of memory in a step, which was done again. The run goes on with: --" in capsys.readouterr().out
    assert_same(tmp_path / "plain", tmp_path / "squeezed", tolerance)
    losses = [[line["loss"] for line in metrics(tmp_path / name)] for name in ("plain", "squeezed")]
    assert losses[1] == pytest.approx(losses[0], rel=1e-2)


@pytest.mark.slow
def test_samples_class_images_and_generated_pictures_are_redone_too(tmp_path, monkeypatch):
    def pictures(name):
        flags = LINEAR + SAMPLES + "--train_batch_size 1 " + prior(tmp_path / name / "class", 2)
        train(tmp_path / name / "run", flags)
        given = [tmp_path / name / "run", "ball", "--count", 3, "--seed", 0, "--output_dir", tmp_path / name]
        with monkeypatch.context() as patch:
            patch.setattr(MemorySearch, "choose", lambda _: None)  # as if the room were taken afterwards
            generate.main(generate.parse_args(list(map(str, given))))
        return np.stack([np.asarray(Image.open(path), float) for path in sorted((tmp_path / name).rglob("*.png"))])

    plain = pictures("plain")
    with failing_on_a_batch(torch.OutOfMemoryError("full")):
        assert len(plain) == 9 and np.abs(pictures("squeezed") - plain).max() <= 1


@pytest.mark.slow
def test_cudnns_missing_engine_is_taken_for_memory_only_while_options_are_left(tmp_path, monkeypatch):
    for flags in ("", "--gpu_memory_gb auto"):
        with failing_on_a_batch(RuntimeError(NO_ENGINE)):
            assert train(tmp_path, STEPS + "--max_train_steps 1 " + flags).family.memory.chosen.batch_splits > 1

    def never(*_):
        raise RuntimeError(NO_ENGINE)

    monkeypatch.setattr(trainer, "compute_loss", never)
    monkeypatch.setattr(sys, "argv", ["train", *words(tmp_path, "--gpu_memory_gb auto")])
    with pytest.raises(SystemExit, match="unable to find an engine.* has no such kernel"):
        trainer.cli()


@pytest.mark.slow
def test_with_no_option_left_it_saves_and_does_not_advise_what_is_on(tmp_path, monkeypatch):
    def leave_1_kib(*_):
        monkeypatch.setattr(METER, "capacity", (METER.held + 1024) / METER.allowed)

    monkeypatch.setattr(trainer, "after_step", leave_1_kib)  # swapping makes room for step 2, and nothing for step 3
    monkeypatch.setattr(sys, "argv", ["train", *words(tmp_path, STEPS + "--gpu_memory_gb auto")])
    with pytest.raises(SystemExit, match="out of memory. Close other programs") as stop:
        trainer.cli()
    assert "auto" not in str(stop.value) and checkpoints(tmp_path) == ["checkpoint-2"]


def test_the_most_frugal_options_are_tried_under_the_limit(tmp_path, monkeypatch):
    def with_gaps(module, _):
        """The allocator's gaps count against a limit, and not in the peak."""
        if METER.allowed < 1 and type(module).__name__ == "UNet2DConditionModel":
            raise torch.OutOfMemoryError("full")

    with (
        torch.nn.modules.module.register_module_forward_pre_hook(with_gaps),
        pytest.raises(trainer.UserError, match="gaps that the allocator leaves"),
    ):
        train(tmp_path, "--gpu_memory_gb 1")
