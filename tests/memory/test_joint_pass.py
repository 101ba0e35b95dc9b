"""The photos and the preservation of their class in one forward pass."""

import pytest
import tiny
import torch
from runs import LINEAR, assert_same, each, metrics, pairs, prior, train, trainer

pytestmark = pytest.mark.usefixtures("no_plot")
KEEP = LINEAR + " --class_prompt ball --output_preservation_weight 30 --logging_steps 1 "


@pytest.fixture
def calls():
    """The number of examples in each call of the trained model."""
    sizes = []

    def note(module, inputs):
        if type(module) is trainer.TrainedModel:
            sizes.append(len(inputs[0]))

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        yield sizes


def assert_joint_equals_apart(flags, folder):
    train(folder / "apart", flags)
    train(folder / "joint", flags + " --joint_preservation")
    assert_same(folder / "apart", folder / "joint", 2e-6)
    apart, joint = (metrics(folder / name)[-1] | {"seconds": 0} for name in ("apart", "joint"))
    assert joint == pytest.approx(apart, rel=1e-2) and apart["preservation_loss"] > 0


@each([*tiny.PIPELINES, "kontext"], quick=["z_image", "qwen_image"])
def test_each_family_learns_the_same_in_two_calls_as_in_three(name, tiny_model, calls, tmp_path):
    flags = KEEP + f"--pretrained_model_name_or_path {tiny_model(name)} --resolution 16 "
    assert_joint_equals_apart(flags + pairs() * (name == "kontext"), tmp_path)
    assert calls == [2, 2, 2] * 2 + [2, 4] * 2


@pytest.mark.slow
def test_with_class_images_splits_and_a_text_encoder_that_trains(tmp_path):
    assert_joint_equals_apart(KEEP + prior(tmp_path / "class", 2) + "--batch_splits 3 --train_text_encoder", tmp_path)


def test_a_loss_that_calls_the_model_in_other_ways_gets_what_it_asks_for(calls, tmp_path, monkeypatch):
    plain = trainer.compute_loss

    def compute_loss(model, objective, batch):
        with trainer.lora_strength(model, 0.5):
            weaker = plain(model, objective, batch)
        return weaker + plain(model, objective, batch) + plain(model, objective, batch)

    monkeypatch.setattr(trainer, "compute_loss", compute_loss)
    assert_joint_equals_apart(KEEP, tmp_path)
    assert calls[-4:] == [2, 2, 4, 2]
