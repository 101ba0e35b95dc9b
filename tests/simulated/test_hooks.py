"""A hook's edit of the base gives the same weights, whatever the memory options."""

import pytest
import torch
from runs import SAMPLES, assert_same, differ, train, trainer
from torch import nn

pytestmark = [
    pytest.mark.skipif("not config.getoption('--simulated')", reason="needs pytest --simulated"),
    pytest.mark.usefixtures("no_plot", "empty_device"),
]


def swap_rows(layer, _):
    """It leaves every sum as it was."""
    layer.base_layer.weight.data.copy_(layer.base_layer.weight.data.flip(0))


def replace_data(layer, _):
    layer.base_layer.weight.data = 0.5 * layer.base_layer.weight.data


def replace_parameter(layer, _):
    layer.base_layer.weight = nn.Parameter(layer.base_layer.weight.T.contiguous(), requires_grad=False)


def merge_the_lora(layer, _):
    """What it adds is on the device, wherever the weight is."""
    down, up = layer.lora_A["default"].weight.data, layer.lora_B["default"].weight.data
    layer.base_layer.weight.data += (up + 0.1) @ down
    layer.base_layer.weight.data[0] = torch.lerp(layer.base_layer.weight[0], down[0], 0.5)


def edit_between_passes(layer, run):
    if hasattr(run, "dataset"):
        with torch.no_grad():
            batch = trainer.collate_fn(*run.cache.load_missing(run.dataset.batch(0)), run.cache, run.objective)
            run.model(batch.noise, batch.time, batch.text, batch.examples)
    swap_rows(layer, run)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("edit", [swap_rows, replace_data, replace_parameter, merge_the_lora, edit_between_passes])
@pytest.mark.parametrize("hook", ["after_step", "before_training", "add_trainable_parameters"])
def test_an_edit_lasts_under_swapping_and_offloading(hook, edit, baseline, tiny_model, tmp_path, monkeypatch):
    def edit_each_block(run, *_):
        for name, layer in run.family.denoiser.named_modules():
            if name.endswith(".to_v"):
                edit(layer, run)

    flags = f"--pretrained_model_name_or_path {tiny_model('flux')} --resolution 16 --max_train_steps 3 "
    flags += SAMPLES + "--validation_steps 2 --num_validation_images 1 --validation_inference_steps 1 "
    flags += "--max_sequence_length 32 "
    unedited = baseline(flags)
    monkeypatch.setattr(trainer, hook, edit_each_block)
    train(tmp_path / "plain", flags)
    assert differ(unedited, tmp_path / "plain")
    for options in ("--offload", "--blocks_to_swap 2", "--blocks_to_swap 3 --swap_prefetch --offload"):
        train(tmp_path / "frugal", flags + options)
        assert_same(tmp_path / "plain", tmp_path / "frugal")
