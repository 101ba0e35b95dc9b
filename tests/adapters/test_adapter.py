"""The Adapter, on a few layers and without a run. peft's own arithmetic gives the answers."""

import edits
import peft
import pytest
import torch
from runs import DATA, lora, step_of, train, trainer
from safetensors.torch import load_file
from torch import nn

from dreambooth_tools.adapters.adapter import Adapter, lora_strength

LORA = {"r": 4, "lora_alpha": 2, "target_modules": ["to_q", "to_v", "conv"]}


def model_with(config, **more):
    torch.manual_seed(0)
    layers = nn.ModuleDict({"to_q": nn.Linear(8, 12), "to_v": nn.Linear(8, 8), "conv": nn.Conv2d(4, 6, 3)})
    return nn.ModuleDict({"unet": peft.inject_adapter_in_model(config, layers.requires_grad_(False), **more)})


def trained(model):
    """Its adapter, and its weights once they have moved."""
    adapter = Adapter(model)
    weights = {name: value.data.normal_() for name, value in model.named_parameters() if value.requires_grad}
    return adapter, weights


def live_changes(adapter):
    return {path: layer.get_delta_weight(adapter.name).flatten(1) for path, layer in adapter.layers.items()}


def exported_changes(adapter, weights):
    file = adapter.scaled(adapter.split(weights)[0])
    return {
        path: file[f"{path}.lora_B.weight"].flatten(1) @ file[f"{path}.lora_A.weight"].flatten(1)
        for path in adapter.layers
    }


@pytest.mark.oldest
@pytest.mark.parametrize("name", ["default", "mine"])
@pytest.mark.parametrize(
    "settings",
    [{}, {"use_rslora": True}, {"rank_pattern": {"to_v": 1}}, {"alpha_pattern": {"conv": 9}, "use_rslora": True}],
)
def test_the_file_holds_each_layers_live_change(settings, name):
    adapter, weights = trained(model_with(peft.LoraConfig(**LORA, **settings), adapter_name=name))
    torch.testing.assert_close(exported_changes(adapter, weights), live_changes(adapter))


@pytest.mark.oldest
@pytest.mark.parametrize(
    "settings",
    [{"lora_bias": True}, {"bias": "all"}, {"init_lora_weights": "pissa"}, {"modules_to_save": ["to_v"]}],
    ids=str,
)
def test_what_no_lora_file_can_hold_is_refused(settings):
    adapter, weights = trained(model_with(peft.LoraConfig(r=2, target_modules=["to_q"], **settings)))
    with pytest.raises(trainer.UserError, match=f"cannot hold the unet's {min(settings)}=.*`export_files`"):
        adapter.split(weights)


def test_a_replaced_half_and_a_second_adapter_are_refused():
    model = model_with(peft.LoraConfig(**LORA))
    model.unet.to_q.lora_A["default"] = nn.Sequential(nn.Linear(8, 4), nn.Tanh())
    with pytest.raises(trainer.UserError, match="no place for unet.to_q.lora_A.default.0.weight"):
        Adapter(model).split({})
    model = model_with(peft.LoraConfig(**LORA))
    peft.inject_adapter_in_model(peft.LoraConfig(**LORA), model.unet, "second").requires_grad_()
    with pytest.raises(trainer.UserError, match="default and second all train"):
        Adapter(model).split({})


def test_an_export_amid_sampling_at_another_strength_has_the_trained_one():
    model = model_with(peft.LoraConfig(**LORA))
    adapter, weights = trained(model)
    expected = live_changes(adapter)
    with lora_strength(model, 3), lora_strength(model, 0.5):
        torch.testing.assert_close(live_changes(adapter), {path: 1.5 * each for path, each in expected.items()})
        torch.testing.assert_close(exported_changes(adapter, weights), expected)
    torch.testing.assert_close(live_changes(adapter), expected)


@pytest.mark.oldest
@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(**LORA, use_rslora=True),
        peft.LoKrConfig(r=2, alpha=6, target_modules=LORA["target_modules"]),
        peft.LoHaConfig(r=2, alpha=6, target_modules=LORA["target_modules"]),
    ],
    ids=["lora", "lokr", "loha"],
)
def test_only_the_changes_above_the_limit_are_scaled_down_to_it(config):
    adapter, _ = trained(model_with(config))
    adapter.check_has_factors("max_lora_norm")
    before = live_changes(adapter)
    limit = sorted(change.norm().item() for change in before.values())[1]
    adapter.limit_norms(limit)
    expected = {path: change * min(1, limit / change.norm()) for path, change in before.items()}
    torch.testing.assert_close(live_changes(adapter), expected, rtol=1e-4, atol=1e-5)


def test_an_adapter_that_is_no_product_refuses_those_flags():
    adapter = Adapter(model_with(peft.IA3Config(target_modules=["to_q"], feedforward_modules=[])))
    with pytest.raises(trainer.UserError, match="--lora_plus_ratio is for an adapter that is a product"):
        adapter.check_has_factors("lora_plus_ratio")


def test_the_best_step_keeps_the_strength_that_it_had(tmp_path, monkeypatch, no_plot):
    edits.rising_strength(lambda name, value: monkeypatch.setattr(trainer, name, value))
    ranks = iter([False, True, False, False])
    monkeypatch.setattr(trainer.training, "rank", lambda *_: {"leads": next(ranks), "learnt": True, "rises": False})
    train(
        tmp_path,
        f"--max_train_steps 3 --validation_steps 1 --export_steps 1 --validation_data_dir {DATA / 'held_out'}",
    )
    assert step_of(tmp_path) == 1
    torch.testing.assert_close(
        lora(tmp_path), load_file(tmp_path / "steps" / "pytorch_lora_weights-000001.safetensors")
    )
