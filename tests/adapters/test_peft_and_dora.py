"""LoRAs whose strength is not in their two matrices: PEFT's folders, diffusers' headers, and kohya's DoRA."""

import json

import diffusers
import numpy as np
import peft
import pytest
import torch
from PIL import Image
from runs import DATA, KOHYA, LORA, SAMPLES, assert_same, differ, evaluated_pipeline, lora, train, trainer
from safetensors.torch import load_file, save_file

from dreambooth_tools import generate

pytestmark = pytest.mark.usefixtures("no_plot")
STILL = " --learning_rate 1e-12 --max_train_steps 1 --resolution 16 "
DORA = "--use_dora --learning_rate 0.05 --lora_layers to_q,conv1 --train_text_encoder " + SAMPLES


def changes(tensors):
    """Each layer's change of weight."""
    ups = {key.partition(".lora_")[0]: value for key, value in tensors.items() if ".lora_B." in key}
    return {name: up.flatten(1) @ tensors[f"{name}.lora_A.weight"].flatten(1) for name, up in ups.items()}


def peft_folder(folder, **settings):
    """The changes that PEFT itself makes of what it saves."""
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, lora_alpha=16, target_modules=["to_q", "to_v"], init_lora_weights=False, **settings)
    model = peft.get_peft_model(diffusers.UNet2DConditionModel.from_pretrained(DATA / "base" / "unet"), config)
    model.save_pretrained(folder)
    layers = {name: layer for name, layer in model.base_model.model.named_modules() if hasattr(layer, "lora_A")}
    return {f"unet.{name}": layer.get_delta_weight("default") for name, layer in layers.items()}


@pytest.mark.oldest
@pytest.mark.parametrize(
    "settings", [{}, {"use_rslora": True}, {"rank_pattern": {"attn1.to_v": 2}, "alpha_pattern": {"attn2.to_q": 1}}]
)
def test_a_peft_folder_starts_at_the_strength_of_its_config(settings, tmp_path):
    expected = peft_folder(tmp_path / "peft", **settings)
    train(tmp_path / "out", STILL + f"--init_lora {tmp_path / 'peft'}")
    torch.testing.assert_close(changes(lora(tmp_path / "out")), expected)


@pytest.mark.slow
def test_it_serves_as_a_training_adapter_and_for_generating(tmp_path):
    peft_folder(tmp_path / "peft")
    ours = train(tmp_path / "ours", STILL + f"--init_lora {tmp_path / 'peft'}").folder / LORA
    pictures = []
    for name, source in (("a", ours), ("b", tmp_path / "peft")):
        train(tmp_path / name, f"--training_adapter {source} --adam_epsilon 1e-2")
        given = [source, "a", "--pretrained_model_name_or_path", DATA / "base", "--seed", 0, "--steps", 2]
        (path,) = generate.main(generate.parse_args([*map(str, given), "--output_dir", str(tmp_path / name)]))
        pictures.append(np.asarray(Image.open(path), float))
    assert_same(tmp_path / "a", tmp_path / "b", 1e-6)
    assert np.abs(pictures[0] - pictures[1]).max() <= 1


def test_a_header_without_layers_still_gives_the_strength(tiny_model, tmp_path):
    flags = f"--pretrained_model_name_or_path {tiny_model('flux')}" + STILL
    first = lora(train(tmp_path / "a", flags + "--learning_rate 0.05").folder)
    header = {"lora_adapter_metadata": json.dumps({"transformer.r": 4, "transformer.lora_alpha": 12})}
    save_file(first, tmp_path / "theirs.safetensors", header)
    train(tmp_path / "b", flags + f"--init_lora {tmp_path / 'theirs.safetensors'}")
    torch.testing.assert_close(changes(lora(tmp_path / "b")), {key: 3 * each for key, each in changes(first).items()})


def test_our_own_dora_for_comfyui_comes_back_whole(baseline, tmp_path):
    run = baseline(DORA)
    train(tmp_path / "a", STILL + f"--init_lora {run / KOHYA}")
    assert_same(run, tmp_path / "a", 1e-5)
    pipe = evaluated_pipeline(DATA / "base", run / KOHYA)
    name, magnitude = next(each for each in pipe.unet.named_parameters() if "magnitude" in each[0])
    torch.testing.assert_close(magnitude.data, lora(run)[f"unet.{name.partition('.default')[0]}"])


def test_another_trainers_dora_scale_is_the_magnitude_unless_it_is_over_the_inputs(baseline, tmp_path):
    tensors = load_file(baseline(DORA) / KOHYA)
    save_file(tensors, tmp_path / "theirs.safetensors")
    train(tmp_path / "a", STILL + f"--init_lora {tmp_path / 'theirs.safetensors'}")
    key = next(key for key in lora(tmp_path / "a") if key.startswith("unet") and "magnitude" in key)
    scale = tensors[f"lora_{key.partition('.lora_')[0].replace('.', '_')}.dora_scale"]
    torch.testing.assert_close(lora(tmp_path / "a")[key].flatten(), scale.flatten())
    assert differ(baseline(DORA), tmp_path / "a")
    turned = {key: value.view(1, -1) if "dora_scale" in key else value for key, value in tensors.items()}
    save_file(turned, tmp_path / "turned.safetensors")
    with pytest.raises(trainer.UserError, match="no place for .*dora_scale"):
        train(tmp_path / "b", f"--init_lora {tmp_path / 'turned.safetensors'}")
