"""Bases as people have them: single files, quantized, with parts swapped in, or of a kind that is refused."""

import json
import re
import shutil

import diffusers
import pytest
import torch
from diffusers.quantizers.bitsandbytes import BnB4BitDiffusersQuantizer
from runs import SAMPLES, assert_same, differ, train, trainer
from safetensors.torch import save_file

pytestmark = pytest.mark.usefixtures("no_plot")


def renamed(state, prefix, rules):
    result = {}
    for key, value in state.items():
        for pattern, replacement in rules:
            key = re.sub(pattern, replacement, key)
        result[prefix + key] = value
    return result


def original_unet(unet):
    n = unet.config.layers_per_block + 1
    rules = [
        (
            r"^down_blocks.(\d).(resnets|attentions).(\d)",
            lambda m: f"input_blocks.{int(m[1]) * n + int(m[3]) + 1}.{int(m[2][0] == 'a')}",
        ),
        (
            r"^up_blocks.(\d).(resnets|attentions).(\d)",
            lambda m: f"output_blocks.{int(m[1]) * n + int(m[3])}.{int(m[2][0] == 'a')}",
        ),
        (r"^down_blocks.0.downsamplers.0.conv", f"input_blocks.{n}.0.op"),
        (r"^up_blocks.0.upsamplers.0", f"output_blocks.{n - 1}.2"),
        (r"^mid_block.(resnets|attentions).(\d)", lambda m: f"middle_block.{1 if m[1][0] == 'a' else 2 * int(m[2])}"),
        (
            r"^(time|add)_embedding.linear_(\d)",
            lambda m: f"{'time_embed' if m[1] == 'time' else 'label_emb.0'}.{2 * int(m[2]) - 2}",
        ),
        (r"^conv_in", "input_blocks.0.0"),
        (r"^conv_norm_out", "out.0"),
        (r"^conv_out", "out.2"),
        (r"(_blocks?(\.\d)+)(?<!transformer_blocks\.\d)\.norm1", r"\1.in_layers.0"),
        (r"(_blocks?(\.\d)+)(?<!transformer_blocks\.\d)\.norm2", r"\1.out_layers.0"),
        ("conv1", "in_layers.2"),
        ("conv2", "out_layers.3"),
        ("time_emb_proj", "emb_layers.1"),
        ("conv_shortcut", "skip_connection"),
    ]
    return renamed(unet.state_dict(), "model.diffusion_model.", rules)


def original_vae(vae):
    rules = [
        (r"up_blocks.(\d)", lambda m: f"up.{2 - int(m[1])}"),
        ("down_blocks", "down"),
        (r"mid_block.resnets.(\d)", lambda m: f"mid.block_{int(m[1]) + 1}"),
        ("mid_block.attentions.0", "mid.attn_1"),
        ("resnets", "block"),
        ("samplers.0", "sample"),
        ("conv_norm_out", "norm_out"),
        ("group_norm", "norm"),
        ("to_out.0", "proj_out"),
        ("to_([qkv])", r"\1"),
    ]
    state = renamed(vae.state_dict(), "first_stage_model.", rules)
    return {key: value[..., None, None] if value.ndim == 2 else value for key, value in state.items()}


def open_clip(encoder):
    state = encoder.state_dict()
    for key in [key for key in state if "q_proj" in key]:
        state[key.replace("q_proj.", "in_proj_")] = torch.cat([state.pop(key.replace("q_", f"{x}_")) for x in "qkv"])
    state["text_projection"] = state.pop("text_projection.weight").T
    rules = [
        (r"text_model.(embeddings.)?", ""),
        ("position_embedding.weight", "positional_embedding"),
        ("final_layer_norm", "ln_final"),
        ("encoder.layers", "transformer.resblocks"),
        ("layer_norm", "ln_"),
        ("self_attn", "attn"),
        ("fc1", "c_fc"),
        ("fc2", "c_proj"),
    ]
    return renamed(state, "conditioner.embedders.1.model.", rules)


def save_single_file(folder, path, markers=()):
    """The pipeline in the layout that model sites hand out."""
    pipe = diffusers.DiffusionPipeline.from_pretrained(folder)
    xl = hasattr(pipe, "text_encoder_2")
    prefix = ("conditioner.embedders.0" if xl else "cond_stage_model") + ".transformer.text_model."
    state = original_unet(pipe.unet) | original_vae(pipe.vae) | renamed(pipe.text_encoder.state_dict(), prefix, [])
    state |= (open_clip(pipe.text_encoder_2) if xl else {}) | {marker: torch.zeros(0) for marker in markers}
    save_file({key: value.contiguous() for key, value in state.items()}, path)
    return f"--pretrained_model_name_or_path {path} --single_file_config {folder} "


@pytest.mark.oldest
@pytest.mark.parametrize("name", ["sd", "sdxl"])
def test_a_single_file_trains_as_its_folder_does(name, tiny_model, tmp_path):
    train(tmp_path / "a", f"--pretrained_model_name_or_path {tiny_model(name)}")
    train(tmp_path / "b", save_single_file(tiny_model(name), tmp_path / "base.safetensors"))
    assert_same(tmp_path / "a", tmp_path / "b", 1e-6)


def test_markers_and_prediction_type(tiny_model, tmp_path):
    flags = save_single_file(tiny_model("sd"), tmp_path / "base.safetensors", ["v_pred", "ztsnr"])
    run = train(tmp_path, flags + SAMPLES)
    assert (run.objective.prediction_type, run.objective.alphas[-1]) == ("v_prediction", 0)
    sampler = run.family.pipe.scheduler.config
    assert (sampler.prediction_type, sampler.rescale_betas_zero_snr, sampler.timestep_spacing) == (
        "v_prediction",
        True,
        "trailing",
    )
    assert train(tmp_path, flags + "--prediction_type epsilon").objective.prediction_type == "epsilon"


def test_a_quantized_base_on_the_cpu_trains_after_sampling(tiny_model, tmp_path, monkeypatch, on_cpu):
    """On some CPUs, bitsandbytes would repack the weights for sampling."""
    monkeypatch.setattr(trainer, "has_gpu", lambda: True)
    monkeypatch.setattr(BnB4BitDiffusersQuantizer, "validate_environment", lambda *_, **__: None)
    monkeypatch.setattr(BnB4BitDiffusersQuantizer, "update_device_map", lambda *_: {"": "cpu"})
    flags = f"--pretrained_model_name_or_path {tiny_model('flux')} --max_train_steps 1 --quantize 4bit "
    train(tmp_path / "a", flags)
    train(tmp_path / "b", flags + SAMPLES)
    assert_same(tmp_path / "a", tmp_path / "b")


def test_another_vae_tokenizer_or_variant(tiny_model, tmp_path):
    train(tmp_path / "a")
    train(tmp_path / "b", f"--pretrained_vae_model_name_or_path {tiny_model('sd') / 'vae'}")
    train(tmp_path / "c", f"--tokenizer_name {tiny_model('sd') / 'tokenizer'} --tokenizer_max_length 18")
    assert differ(tmp_path / "a", tmp_path / "b") and differ(tmp_path / "a", tmp_path / "c")
    diffusers.DiffusionPipeline.from_pretrained(tiny_model("sd")).save_pretrained(tmp_path / "base", variant="fp16")
    train(tmp_path / "d", f"--pretrained_model_name_or_path {tmp_path / 'base'} --variant fp16")
    with pytest.raises(trainer.UserError, match="--variant"):
        train(tmp_path / "e", f"--pretrained_model_name_or_path {tmp_path / 'base'}")


def test_a_tokenizer_without_a_vocabulary_is_refused(tiny_model, tmp_path):
    base = shutil.copytree(tiny_model("sd"), tmp_path / "base", ignore=shutil.ignore_patterns("tokenizer.json"))
    with pytest.raises(trainer.UserError, match="no vocabulary"):
        train(tmp_path / "out", f"--pretrained_model_name_or_path {base}")


@pytest.mark.parametrize(
    ("index", "flags", "message"),
    [
        ({"_class_name": "SanaPipeline"}, "", "SanaPipeline.*StableDiffusionPipeline.*Flux2KleinPipeline"),
        ({"_class_name": "StableDiffusionXLPipeline", "scheduler": ["diffusers", "EDMEulerScheduler"]}, "", "EDM"),
        ({"_class_name": "IFPipeline"}, "--train_text_encoder", "Remove --train_text_encoder"),
        ({"_class_name": "IFSuperResolutionPipeline"}, SAMPLES, "--validation_images"),
    ],
)
def test_refused_bases(index, flags, message, tmp_path, no_model):
    (tmp_path / "model_index.json").write_text(json.dumps(index))
    with pytest.raises(trainer.UserError, match=message):
        train(tmp_path / "out", f"--pretrained_model_name_or_path {tmp_path} {flags}")
