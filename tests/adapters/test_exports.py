"""Which layers get an adapter, and the files that it is written as."""

import json
import shutil

import diffusers
import pytest
import torch
import yaml
from huggingface_hub import ModelCard
from runs import DATA, KOHYA, LORA, PROMPT, header, lora, step_of, train, trainer
from safetensors.torch import load_file

from dreambooth_tools.memory.plan import MemoryLog

pytestmark = pytest.mark.usefixtures("no_plot")
CONVS = "to_q,proj_in,ff.net.2,conv1,conv2,conv_shortcut,time_emb_proj,conv"


def assert_loads_exactly(run, file):
    pipe = diffusers.DiffusionPipeline.from_pretrained(run.args.pretrained_model_name_or_path)
    pipe.load_lora_weights(file.parent, weight_name=file.name)
    loaded = type(run.family)(pipe, run.family.source, run.args, torch.float32, MemoryLog(None, torch.device("cpu")))
    example = run.dataset.batch(0)[0]
    batch = trainer.collate_fn([example], {}, run.cache, run.objective)
    live = run.model.eval()(batch.noise, batch.time, batch.text, batch.examples)
    stock = loaded.predict(batch.noise, batch.time, loaded.encode_prompt(example.prompt), [example.view])
    torch.testing.assert_close(stock, live, atol=2e-5, rtol=1e-4)


@pytest.mark.quick_cases(1)
@pytest.mark.oldest
@pytest.mark.parametrize(
    ("name", "flags", "files"),
    [
        ("sd", f"--lora_layers {CONVS}", [LORA, KOHYA]),
        ("sdxl", f"--lora_layers {CONVS}", [LORA, KOHYA]),
        ("sd", "--no_train_unet --train_text_encoder", [LORA, KOHYA]),
        ("sdxl", "--use_dora --train_text_encoder --lora_layers to_q conv1", [LORA]),
        ("flux", "--use_dora --train_text_encoder --lora_blocks 1", [LORA]),
    ],
)
def test_the_stock_loader_reproduces_the_live_model(name, flags, files, tiny_model, tmp_path, on_cpu):
    base = f"--pretrained_model_name_or_path {tiny_model(name)} --lora_alpha 1.5 --lora_dropout 0.2 "
    run = train(tmp_path, base + "--learning_rate 0.02 --text_encoder_lr 0.02 " + flags)
    if diffusers.__version__.startswith("0.39") and "text_encoder" in flags:
        files = [LORA]  # it loads nobody's kohya file for a text encoder under transformers 5
    for file in files:
        assert_loads_exactly(run, tmp_path / file)


def as_comfyui_applies(weight, tensors, key):
    """Its rule for magnitudes along the outputs: each row is divided by its norm before the update."""
    down, up, magnitude, alpha = (
        tensors[f"{key}.{part}"] for part in ("lora_down.weight", "lora_up.weight", "dora_scale", "alpha")
    )
    updated = weight + alpha / len(down) * (up.flatten(1) @ down.flatten(1)).view_as(weight)
    return updated * magnitude / weight.flatten(1).norm(dim=1).view_as(magnitude)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("sd", "--lora_layers to_q,conv1 --ema_decay 0.5"),
        ("flux", "--blocks_to_swap 1"),
        ("sdxl", "--lora_layers to_v"),
    ],
)
def test_a_dora_changes_each_weight_in_comfyui_as_it_does_in_diffusers(name, flags, tiny_model, tmp_path):
    base = f"--pretrained_model_name_or_path {tiny_model(name)} --use_dora --lora_alpha 6 --train_text_encoder "
    family = train(tmp_path, base + "--learning_rate 0.02 --text_encoder_lr 0.02 " + flags).family
    pipe = diffusers.DiffusionPipeline.from_pretrained(tiny_model(name))
    pipe.load_lora_weights(tmp_path, weight_name=LORA)
    tensors, errors, changes = load_file(tmp_path / KOHYA), [], []
    for component in (family.denoiser_name, *family.clip_names):
        for layer_name, layer in getattr(pipe, component).named_modules():
            if hasattr(layer, "lora_A"):
                if component != family.denoiser_name:
                    layer_name = "text_model." + layer_name.removeprefix("text_model.")
                before = layer.base_layer.weight.clone()
                layer.merge()
                in_comfyui = as_comfyui_applies(
                    before, tensors, family.kohya_name(f"{component}.{layer_name}", family.denoiser)
                )
                errors.append((in_comfyui - layer.base_layer.weight).flatten())
                changes.append((layer.base_layer.weight - before).flatten())
    assert len(errors) == len(tensors) / 4
    assert torch.cat(errors).norm() < 1e-4 * torch.cat(changes).norm()


@pytest.mark.parametrize(
    ("name", "version", "layers"),
    [
        ("sd", "sd_v1", ["unet_down_blocks_1_attentions_0", "unet_mid_block_attentions_0", "te_text_model"]),
        (
            "sdxl",
            "sdxl_base_v1-0",
            ["unet_input_blocks_4_1", "unet_middle_block_1", "te1_text_model", "te2_text_model"],
        ),
    ],
)
def test_kohya_names_and_header(name, version, layers, tiny_model, tmp_path):
    flags = "--train_text_encoder --lora_alpha 2.5 --output_name rex --save_dtype fp16"
    run = train(tmp_path, f"--pretrained_model_name_or_path {tiny_model(name)} {flags}")
    tensors, about = load_file(tmp_path / "rex_kohya.safetensors"), header(tmp_path / "rex_kohya.safetensors")
    for layer in layers:
        rest = "encoder_layers_0_self_attn_q_proj" if "text" in layer else "transformer_blocks_0_attn1_to_out_0"
        assert tensors[f"lora_{layer}_{rest}.alpha"] == 2.5
    assert (about["ss_base_model_version"], about["ss_output_name"]) == (version, "rex")
    assert (about["modelspec.trigger_phrase"], json.loads(about["training_info"])) == (PROMPT, {"step": 2})
    assert {value.dtype for value in load_file(tmp_path / "rex.safetensors").values()} == {torch.float16}
    assert {value.dtype for value in run.weights.live().values()} == {torch.float32}
    configs = json.loads((tmp_path / "lora_config.json").read_text())
    assert {part: config["lora_alpha"] for part, config in configs.items()} == dict.fromkeys(
        run.model.trained_names, 2.5
    )


def test_layers_and_blocks(tmp_path):
    train(tmp_path, "--lora_layers attn2.to_v,conv2 --lora_blocks mid_block")
    layers = ["attentions.0.transformer_blocks.0.attn2.to_v", "resnets.0.conv2", "resnets.1.conv2"]
    assert {key.split(".lora_")[0] for key in lora(tmp_path)} == {f"unet.mid_block.{layer}" for layer in layers}
    for flags in ("--lora_layers to_q,to_x", "--lora_blocks 7"):
        with pytest.raises(trainer.UserError, match=flags.split()[0] + " .*(to_x|7)"):
            train(tmp_path, flags)
    assert step_of(tmp_path) == 2  # a refused run has moved nothing


def test_the_card_holds_any_prompt_as_text_and_its_snippet_runs(tmp_path, monkeypatch):
    prompt = "sks: \"x\" 'y' ``` <b>#{z}</b>\n---\n\\ 狗"
    train(tmp_path, "", "--instance_prompt", prompt)
    card = ModelCard.load(tmp_path / "README.md")
    assert (
        card.data.instance_prompt
        == prompt
        == yaml.safe_load((tmp_path / "config.yaml").read_text())["instance_prompt"]
    )
    assert f"````text\n{prompt}\n````" in card.text
    monkeypatch.chdir(tmp_path)
    exec(card.text.split("````python\n")[1].split("\n````")[0], {})
    assert (tmp_path / "subject.png").exists()


def test_somebody_elses_readme_stays(tmp_path):
    (tmp_path / "README.md").write_text("mine")
    train(tmp_path)
    train(tmp_path)
    assert (tmp_path / "README.md").read_text() == "mine"
    assert str(DATA / "base") in (tmp_path / "model_card.md").read_text()


def test_a_base_whose_encoder_has_no_config_is_exported_without_its_shapes(tmp_path, monkeypatch):
    base = shutil.copytree(DATA / "base", tmp_path / "base")
    add_adapters = trainer.add_adapters

    def once_it_has_loaded(*given):
        shutil.rmtree(base / "text_encoder")
        add_adapters(*given)

    monkeypatch.setattr(trainer, "add_adapters", once_it_has_loaded)
    train(tmp_path / "out", f"--pretrained_model_name_or_path {base} --train_text_encoder")
    about = header(tmp_path / "out" / LORA)
    assert about["ss_steps"] == "2" and "base_configs" not in about
