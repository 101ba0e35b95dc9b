"""Starting from a LoRA, whoever wrote it."""

import json
import re
import shutil

import diffusers
import peft
import pytest
import tiny
import torch
from runs import DATA, KOHYA, LORA, assert_same, each, lora, options, source_of, stock, train, trainer
from safetensors.torch import load_file, save_file

from dreambooth_tools.adapters.adapter import AdapterOptions
from dreambooth_tools.adapters.reading import read_lora
from dreambooth_tools.models.families.common import QKVO
from dreambooth_tools.models.families.flux import Flux

pytestmark = pytest.mark.usefixtures("no_plot")
STILL = " --max_train_steps 1 --learning_rate 1e-20 --seed 5 "
TRAINED = "--train_text_encoder --rank 8 --lora_alpha 2 --learning_rate 1e-2"


def changes(base, file):
    """What a file adds to each weight of the stock pipeline."""
    pipe = stock(base)
    pipe.load_lora_weights(file.parent, weight_name=file.name, adapter_name="x")
    parts = torch.nn.ModuleDict(
        {name: part for name, part in pipe.components.items() if isinstance(part, torch.nn.Module)}
    )
    deltas = {name: layer.get_delta_weight("x") for name, layer in parts.named_modules() if hasattr(layer, "lora_A")}
    return {name: delta for name, delta in deltas.items() if delta.abs().max() > 1e-12}


def assert_starts_as(file, output, base=DATA / "base"):
    assert (expected := changes(base, file))
    torch.testing.assert_close(changes(base, output / LORA), expected, rtol=1e-5, atol=1e-8)


def random_lora(model, layers, rank, alpha):
    config = peft.LoraConfig(r=rank, lora_alpha=alpha, target_modules=layers, init_lora_weights=False)
    model.add_adapter(config)
    return peft.get_peft_model_state_dict(model), config.to_dict()


@pytest.mark.quick_cases(1)
@pytest.mark.oldest
@pytest.mark.parametrize("name", [LORA, KOHYA])
def test_our_own_files_bring_their_rank_and_their_encoder(name, baseline, tmp_path):
    run = train(tmp_path, STILL + f"--init_lora {baseline(TRAINED) / name} --lora_alpha 1 --mixed_precision bf16")
    assert (run.args.rank, run.args.train_text_encoder, run.args.lora_layers) == (8, True, None)
    assert_same(baseline(TRAINED), tmp_path, 1e-9)


@pytest.mark.oldest
@each(tiny.PIPELINES, quick=["sd", "flux", "z_image"])
def test_a_headers_alpha_gives_the_strength_on_each_family(name, tiny_model, tmp_path):
    pipe = stock(tiny_model(name))
    part = "unet" if hasattr(pipe, "unet") else "transformer"
    tensors, config = random_lora(getattr(pipe, part), ["to_k", "to_v"], 16, 4)
    saver = diffusers.FluxPipeline if name == "anima" else pipe  # its own class saves none
    saver.save_lora_weights(
        save_directory=tmp_path / "theirs", **{f"{part}_lora_layers": tensors, f"{part}_lora_adapter_metadata": config}
    )
    flags = f"--pretrained_model_name_or_path {tiny_model(name)} --init_lora {tmp_path / 'theirs'} --lora_alpha 4"
    run = train(tmp_path / "out", STILL + flags)
    assert (run.args.rank, run.args.lora_layers) == (16, ["to_k", "to_v"])
    assert_starts_as(tmp_path / "theirs" / LORA, tmp_path / "out", tiny_model(name))


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("name", [LORA, "pytorch_lora_weights.bin"])
def test_upstreams_names(name, tmp_path):
    pipe = stock(DATA / "base")
    tensors = diffusers.utils.convert_state_dict_to_diffusers(random_lora(pipe.unet, list(QKVO), 4, 4)[0])
    assert all(re.search(r"lora\.(down|up)", key) for key in tensors)
    pipe.save_lora_weights(tmp_path, tensors, weight_name=name, safe_serialization=name == LORA)
    train(tmp_path / "out", STILL + f"--init_lora {tmp_path / name}")
    assert_starts_as(tmp_path / name, tmp_path / "out")


@pytest.mark.slow
def test_a_kohya_file_with_its_own_layers_and_ranks_and_a_resume_without_it(tmp_path, capsys):
    block = "lora_unet_down_blocks_0_attentions_0_transformer_blocks_0"
    layers = {  # name: (outputs, rank, the inputs' shape, alpha)
        f"{block}_attn1_to_q": (48, 8, [48], 4),
        f"{block}_ff_net_2": (48, 8, [192], 4),
        "lora_unet_down_blocks_0_resnets_0_conv1": (48, 2, [48, 3, 3], 1),
        "lora_te_text_model_encoder_layers_0_mlp_fc1": (128, 8, [64], 4),
        "lora_te_text_model_encoder_layers_0_self_attn_out_proj": (64, 4, [64], 4),
    }
    tensors = {}
    for name, (outputs, rank, inputs, alpha) in layers.items():
        tensors[f"{name}.lora_down.weight"] = torch.randn(rank, *inputs).half() / 10
        tensors[f"{name}.lora_up.weight"] = torch.randn(outputs, rank, *[1] * (len(inputs) - 1)).half() / 10
        tensors[f"{name}.alpha"] = torch.tensor(float(alpha))
    save_file(tensors, file := tmp_path / "theirs.safetensors")
    flags = STILL + f"--init_lora {file} --resume_from_checkpoint latest "
    run = train(tmp_path / "out", flags)
    assert (run.args.rank, len(run.args.lora_layers), run.args.text_encoder_lora_layers) == (8, 3, ["fc1", "out_proj"])
    assert_starts_as(file, tmp_path / "out")
    save_file(tensors | {f"{block}_attn1_to_q.dora_scale": torch.ones(48, 1)}, file)
    with pytest.raises(trainer.UserError, match="no place for 1 tensor of --init_lora .*to_q.dora_scale. Give"):
        train(tmp_path / "other", flags)
    train(tmp_path / "other", flags + "--allow_partial_lora")
    assert "left out: 1 tensor of a LoRA" in capsys.readouterr().out
    file.unlink()
    assert train(tmp_path / "out", flags + "--max_train_steps 2").args.rank == 8


def test_dora_comes_along(tmp_path):
    train(tmp_path / "a", "--use_dora --train_text_encoder --learning_rate 1e-2")
    train(tmp_path / "b", STILL + f"--init_lora {tmp_path / 'a'}")
    assert_same(tmp_path / "a", tmp_path / "b", 1e-9)


def test_what_is_given_holds_or_is_refused(baseline, tmp_path):
    flags = STILL + f"--init_lora {baseline(TRAINED)} "
    train(tmp_path, flags + "--rank 12 --lora_layers to_q,to_k,to_v,to_out.0,conv1")
    assert {len(value) for key, value in lora(tmp_path).items() if "lora_A" in key} == {12}
    assert any("conv1" in key for key in lora(tmp_path))
    assert_starts_as(baseline(TRAINED) / LORA, tmp_path)
    for change, message in (("--rank 4", "--rank 4 cannot hold"), ("--no_train_text_encoder", "does not train")):
        with pytest.raises(trainer.UserError, match=message):
            train(tmp_path / "c", flags + change)


@pytest.mark.slow
def test_a_runs_file_is_found_by_its_name_and_its_extra_parameters_return(tmp_path, monkeypatch, capsys):
    def unfreeze(model):
        model.unet.conv_out.bias.requires_grad_(True)

    train(tmp_path / "a", "--seed 1")
    with monkeypatch.context() as patch:
        patch.setattr(trainer, "add_trainable_parameters", unfreeze)
        train(tmp_path / "a", "--output_name rex --learning_rate 1e-2 --checkpointing_steps 2")
        for number, folder in enumerate([tmp_path / "a", tmp_path / "a" / "checkpoint-2"]):
            output = train(tmp_path / str(number), STILL + f"--init_lora {folder}").folder
            torch.testing.assert_close(lora(output), load_file(tmp_path / "a" / "rex.safetensors"))
            extra = [load_file(each / "extra_parameters.safetensors") for each in (output, tmp_path / "a")]
            torch.testing.assert_close(*extra, rtol=0, atol=0)
    with pytest.raises(trainer.UserError, match="no hook of this run trains: unet.conv_out.bias. .* --allow_partial"):
        train(tmp_path / "b", STILL + f"--init_lora {tmp_path / 'a'}")
    train(tmp_path / "b", STILL + f"--init_lora {tmp_path / 'a'} --allow_partial_lora")
    assert "left out: 1 tensor of a LoRA that was given: unet.conv_out.bias" in capsys.readouterr().out


def test_what_is_no_lora_for_this_base_is_refused_before_it_loads(baseline, tiny_model, tmp_path, request):
    baseline("")
    request.getfixturevalue("no_model")
    save_file({"lycoris_mid.hada_w1_a": torch.ones(2, 2)}, tmp_path / "loha.safetensors")
    shutil.copy(DATA / "base" / "vae" / "diffusion_pytorch_model.safetensors", tmp_path / "vae.safetensors")
    for flags, message in {
        f"--init_lora {tmp_path / 'loha.safetensors'}": "has hada tensors",
        f"--init_lora {tmp_path / 'vae.safetensors'}": "Cannot read --init_lora .*a LoRA for this base",
        f"--init_lora {tmp_path}": "holds loha.safetensors, vae.safetensors. Name one",
        f"--init_lora {baseline('')} --pretrained_model_name_or_path {tiny_model('sd')}": "a LoRA for this base",
        f"--init_lora {baseline('')} --pretrained_model_name_or_path {tiny_model('flux')}": "a LoRA for this base",
    }.items():
        with pytest.raises(trainer.UserError, match=message):
            train(tmp_path / "out", flags)


def test_a_weight_that_the_loader_drops_is_found_though_it_repeats_others(tiny_model, tmp_path):
    """diffusers gives q, k and v each a copy of their joint lora_down, so it makes more weights than the file has."""
    width = 3072  # its converter knows only FLUX.1's own size
    layer = "lora_unet_double_blocks_0_img_attn_qkv"
    tensors = {
        f"{layer}.lora_down.weight": torch.randn(2, width),
        f"{layer}.lora_up.weight": torch.randn(3 * width, 2),
    }
    tensors[f"{layer}.alpha"] = torch.tensor(1.0)
    base = shutil.copytree(tiny_model("flux"), tmp_path / "base")
    config = base / "transformer" / "config.json"
    shape = {"num_attention_heads": 24, "attention_head_dim": 128}
    config.write_text(json.dumps(json.loads(config.read_text()) | shape))
    args = options(f"--pretrained_model_name_or_path {base}", Flux)
    save_file(tensors, file := tmp_path / "theirs.safetensors")
    assert len(read_lora(file, "--init_lora", source_of(args), AdapterOptions())) == 6
    save_file(tensors | {f"{layer}.dora_scale": torch.arange(3.0 * width).view(-1, 1)}, file)
    dora = read_lora(file, "--init_lora", source_of(args), AdapterOptions())
    assert dora["transformer.transformer_blocks.0.attn.to_v.lora_magnitude_vector"][0] == 2 * width
    save_file(tensors | {f"{layer}.dora_scale": torch.ones(1, width)}, file)
    with pytest.raises(trainer.UserError, match="no place for 1 tensor .*qkv.dora_scale"):
        read_lora(file, "--init_lora", source_of(args), AdapterOptions())


def test_residual_blocks_have_a_rank_of_their_own_in_both_files_and_on_the_way_back(tmp_path):
    flags = "--lora_layers to_q,conv1,conv --rank 8 --lora_alpha 2 --conv_rank 2 --conv_alpha 3 --learning_rate 1e-2"
    run = train(tmp_path / "a", flags + " --export_epochs 1 --max_train_steps 4")
    layers = {name: layer for name, layer in run.model.named_modules() if hasattr(layer, "lora_A")}
    assert {(layer.r["default"], layer.scaling["default"]) for layer in layers.values()} == {(8, 0.25), (2, 1.5)}
    live = {name: layer.get_delta_weight("default").cpu() for name, layer in layers.items()}
    torch.testing.assert_close(changes(DATA / "base", tmp_path / "a" / LORA), live)
    kohya = load_file(tmp_path / "a" / KOHYA)
    for name, change in live.items():
        key = "lora_" + name.replace(".", "_")
        down, up = (kohya[f"{key}.lora_{half}.weight"].flatten(1) for half in ("down", "up"))
        torch.testing.assert_close(up @ down * kohya[f"{key}.alpha"] / len(down), change.flatten(1))
    assert sorted(path.stem[-1] for path in (tmp_path / "a" / "steps").glob("*_kohya*")) == ["3", "4"]
    train(tmp_path / "b", STILL + f"--init_lora {tmp_path / 'a'}")
    assert_starts_as(tmp_path / "a" / LORA, tmp_path / "b")
