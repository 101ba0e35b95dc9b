"""Bases as people have them: single files, quantized, with parts swapped in, or of a kind that is refused."""

import itertools
import json
import os
import pickle
import re
import shutil

import diffusers
import pytest
import tiny
import torch
from original_layouts import comfy_z_image, original_vae, renamed, save_single_file, wan_vae
from runs import DATA, SAMPLES, assert_same, differ, metrics, names_of_the_card, options, source_of, train, trainer
from safetensors.torch import load_file, save_file

from dreambooth_tools.models.loading import corrected_scheduler

pytestmark = pytest.mark.usefixtures("no_plot")


@pytest.mark.quick_cases(1)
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


@pytest.mark.slow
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


def rewritten(path, change=dict, header=None):
    """Change the tensors of a file, or give it a header."""
    tensors = change({key: value.clone() for key, value in load_file(path).items()})
    save_file({key: value.contiguous() for key, value in tensors.items()}, path, header)


def without(pattern):
    return lambda tensors: {key: value for key, value in tensors.items() if not re.search(pattern, key)}


@pytest.fixture
def one_file(tiny_model, tmp_path):
    """The flags of a short run on a tiny SD in the file tmp_path/base.safetensors."""
    return save_single_file(tiny_model("sd"), tmp_path / "base.safetensors") + "--max_train_steps 1 "


V_YAML = "model:\n  target: ldm.LatentDiffusion\n  params:\n    parameterization: 'v'  # not eps\n"
XL_YAML = "model:\n  params:\n    denoiser_config: {params: {scaling_config: {target: sgm.denoiser_scaling.%s}}}"


@pytest.mark.parametrize(
    ("header", "beside", "expected"),
    [
        ({"modelspec.prediction_type": "v"}, "", "v_prediction"),
        ({"modelspec.prediction_type": "V_Prediction"}, "name: another tool's notes", "v_prediction"),
        ({"modelspec.prediction_type": "epsilon"}, "", "epsilon"),
        ({"ss_v_parameterization": "True"}, "", "v_prediction"),
        ({"modelspec.architecture": "stable-diffusion-v2-768-v"}, "", "v_prediction"),
        ({"modelspec.architecture": "stable-diffusion-v1"}, "", None),
        (None, V_YAML, "v_prediction"),
        (None, V_YAML.replace("parameterization", "# parameterization") + "    timesteps: 1000", "epsilon"),
        (None, XL_YAML % "VScaling", "v_prediction"),
        (None, XL_YAML % "EpsScaling", "epsilon"),
    ],
)
def test_what_a_file_says_of_itself(header, beside, expected, tmp_path):
    save_file({"weight": torch.zeros(1)}, tmp_path / "base.safetensors", header)
    if beside:
        (tmp_path / "base.yaml").write_text(beside, encoding="utf-8-sig")
    source = source_of(options(f"--pretrained_model_name_or_path {tmp_path / 'base.safetensors'}"))
    scheduler = corrected_scheduler(diffusers.DDIMScheduler(prediction_type="sample"), source, None)
    assert scheduler.config.prediction_type == (expected or "sample")


@pytest.mark.slow
def test_a_header_trains_as_the_marker_does_and_a_dispute_is_refused(one_file, tmp_path, capsys, monkeypatch):
    def loss():
        return metrics(train(tmp_path / "out", one_file).folder)[0]["loss"]

    plain = loss()
    assert "predicts: epsilon" in capsys.readouterr().out
    rewritten(tmp_path / "base.safetensors", header={"modelspec.prediction_type": "v"})
    by_header = loss()
    assert "predicts: v_prediction" in capsys.readouterr().out
    assert names_of_the_card(tmp_path / "out", monkeypatch)["pipe"].scheduler.config.prediction_type == "v_prediction"
    marked = {"v_pred": torch.zeros(0)}
    rewritten(
        tmp_path / "base.safetensors", lambda tensors: tensors | marked, {"modelspec.prediction_type": "epsilon"}
    )
    with pytest.raises(trainer.UserError, match="its v_pred marker, its header. disagree .* --prediction_type"):
        loss()  # and the random model's output settles nothing
    rewritten(tmp_path / "base.safetensors")
    assert loss() == by_header != plain


def test_the_cards_program_takes_the_encoder_of_a_file_that_has_no_vae(one_file, tmp_path, monkeypatch):
    def change(tensors):
        tensors = without("first_stage_model")(tensors)
        return {key: value + 1 if "final_layer_norm.bias" in key else value for key, value in tensors.items()}

    rewritten(tmp_path / "base.safetensors", change)
    train(tmp_path / "out", one_file)
    weights = names_of_the_card(tmp_path / "out", monkeypatch)["pipe"].text_encoder.state_dict()
    (bias,) = (value for key, value in weights.items() if "final_layer_norm.bias" in key)
    assert bias.mean() == pytest.approx(1, abs=0.1)


@pytest.mark.oldest
def test_older_encoder_names_and_parts_from_elsewhere(one_file, tiny_model, tmp_path, capsys):
    path = tmp_path / "base.safetensors"
    train(tmp_path / "usual", one_file)
    rewritten(path, lambda tensors: renamed(tensors, "", [(r"text_model\.", "")]))
    train(tmp_path / "older", one_file)
    assert_same(tmp_path / "usual", tmp_path / "older")
    rewritten(path, lambda tensors: renamed(without("_stage_model")(tensors), "", [("model.diffusion_model.", "")]))
    train(tmp_path / "bare", one_file)
    assert_same(tmp_path / "usual", tmp_path / "bare")
    assert f"from {tiny_model('sd')}: text_encoder, vae" in capsys.readouterr().out


@pytest.mark.oldest
@pytest.mark.parametrize(
    ("pattern", "part"),
    [
        (r"transformer.text_model.encoder.layers.1\.mlp", "text_encoder"),
        (r"first_stage_model.decoder.conv_out", "vae"),
        (r"middle_block.1.transformer_blocks.0.attn1.to_q", "unet"),
    ],
)
def test_a_file_that_lacks_tensors_names_the_component(pattern, part, one_file, tmp_path):
    rewritten(tmp_path / "base.safetensors", without(pattern))
    with pytest.raises(trainer.UserError, match=f"The {part} in .*base.safetensors did not load whole"):
        train(tmp_path / "out", one_file)


@pytest.mark.oldest
@pytest.mark.parametrize(
    ("name", "part", "change"),
    [
        ("sd", "text_encoder", lambda tensors: renamed(tensors, "text_model.text_model.", [])),
        ("sd", "unet", without("conv_out")),
        ("sd", "vae", without("encoder.conv_in")),
        ("flux", "text_encoder_2", without("DenseReluDense")),
        ("flux", "transformer", without("guidance_embedder")),
    ],
)
def test_a_folder_that_lacks_tensors_names_the_component(name, part, change, tiny_model, tmp_path):
    base = shutil.copytree(tiny_model(name), tmp_path / "base")
    rewritten(next((base / part).glob("*.safetensors")), change, {"format": "pt"})
    with pytest.raises(trainer.UserError, match=f"The component {base / part} did not load whole"):
        train(tmp_path / "out", f"--pretrained_model_name_or_path {base}")


@pytest.mark.parametrize(
    ("name", "part", "build", "message"),
    [
        ("sd", "unet", lambda: tiny.unet(cross_attention_dim=16, in_channels=9), "9 channels .* inpainting"),
        ("sd", "unet", lambda: tiny.unet(cross_attention_dim=24), "cross_attention_dim is 24, .* give 16"),
        ("sdxl", "text_encoder", lambda: tiny.t.CLIPTextModel(tiny.clip_config(8)), "is 40, .* give 32"),
        ("sd3", "text_encoder_3", tiny.t5, "joint_attention_dim is 40, .* give 32"),
        ("flux", "text_encoder", lambda: tiny.t.CLIPTextModel(tiny.clip_config(8)), "pooled_projection_dim is 16"),
        ("flux", "vae", lambda: diffusers.AutoencoderKL(latent_channels=16), "4 channels where the VAE gives 16"),
        ("z_image", "text_encoder", lambda: tiny.t.Qwen3Model(tiny.qwen3_config(hidden_size=8)), "cap_feat_dim"),
        ("deepfloyd", "text_encoder", lambda: tiny.t5(8), "encoder_hid_dim is 32"),
    ],
)
def test_parts_that_do_not_fit_are_refused_before_caching(
    name, part, build, message, tiny_model, tmp_path, monkeypatch
):
    base = shutil.copytree(tiny_model(name), tmp_path / "base")
    build().save_pretrained(base / part)
    monkeypatch.setattr(trainer, "Cache", None)
    with pytest.raises(trainer.UserError, match=message):
        train(tmp_path / "out", f"--pretrained_model_name_or_path {base}")


CLIP, FIRST = "cond_stage_model.transformer.x", "model.diffusion_model.input_blocks.0.0.weight"


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("base.ckpt", [], "is a pickle.* a .safetensors file"),
        ("flux1-dev-Q4_K_S.gguf", [], "is GGUF.*--quantize"),
        ("a.safetensors", ["img_in.weight", "img_in.weight_scale"], "in scaled blocks.*bf16"),
        ("a.safetensors", ["img_in.weight.quant_state.bitsandbytes__nf4"], "is quantized already"),
        ("a.safetensors", ["lora_unet_mid_block.lora_down.weight"], "is a LoRA.*--init_lora"),
        ("a.safetensors", ["decoder.conv_in.weight"], "is a VAE.*--pretrained_vae"),
        ("a.safetensors", ["control_model.time_embed.0.weight"], "is a ControlNet"),
        ("a.safetensors", [CLIP, "edm_mean"], "is an EDM model"),
        ("a.safetensors", ["conditioner.embedders.0.model.text_projection"], "refiner"),
        ("a.safetensors", [CLIP, FIRST], "9 channels .* inpainting"),
        ("flux1-dev.sft", ["img_in.weight"], "no transformer that is known here. Give --single_file_config"),
        ("a.safetensors", None, "Git LFS pointer, download it again"),
    ],
)
def test_a_file_that_cannot_be_the_base_is_named_for_what_it_is(name, keys, message, tmp_path, no_model):
    (tmp_path / name).write_text("version https://git-lfs.github.com/spec/v1")
    if keys:
        save_file({key: torch.zeros(1, 9) for key in keys}, tmp_path / name)
    with pytest.raises(trainer.UserError, match=message):
        train(tmp_path / "out", f"--pretrained_model_name_or_path {tmp_path / name}")


def test_a_folder_around_a_file_and_a_web_page_get_their_remedy(tmp_path, no_model):
    (tmp_path / "mine.safetensors").touch()
    for base, message in ((tmp_path, "name that: .*mine.safetensors"), ("https://example.invalid/m", "Download the")):
        with pytest.raises(trainer.UserError, match=message):
            train(tmp_path / "out", f"--pretrained_model_name_or_path {base}")


def test_a_pickle_is_never_run(tmp_path):
    class Mark:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    base = shutil.copytree(DATA / "base", tmp_path / "base")
    (base / "unet" / "diffusion_pytorch_model.safetensors").unlink()
    files = [base / "unet" / "diffusion_pytorch_model.bin", tmp_path / "x.safetensors", tmp_path / "x.pt"]
    for file in files:
        file.write_bytes(pickle.dumps(Mark(), 2))
    flags = ("--pretrained_model_name_or_path", "--pretrained_vae_model_name_or_path", "--init_lora")
    for flag, path in [(flags[0], base), *itertools.product(flags, files[1:])]:
        with pytest.raises(trainer.UserError, match=re.escape(str(path))):
            train(tmp_path / "out", f"{flag} {path}")
    assert not (tmp_path / "ran").exists()


@pytest.mark.quick_cases(1)
@pytest.mark.oldest
@pytest.mark.parametrize("name", ["sd", "klein", "qwen_image"])
def test_a_vae_in_one_file_equals_its_folder(name, tiny_model, tmp_path, monkeypatch):
    base = shutil.copytree(tiny_model(name), tmp_path / "base")
    kind = getattr(diffusers, json.loads((base / "vae" / "config.json").read_text())["_class_name"])
    deep = {"dim_mult": [1, 2, 4, 4], "num_res_blocks": 2, "temperal_downsample": [False, True, True]}
    config = kind.load_config(base / "vae") | (deep if name == "qwen_image" else {})  # its converter counts layers
    kind.from_config(config).save_pretrained(base / "vae")
    vae = kind.from_config(config)
    vae.save_pretrained(tmp_path / "vae")
    tensors = {"sd": original_vae, "qwen_image": wan_vae, "klein": kind.state_dict}[name](vae)
    save_file(renamed(tensors, "", [("first_stage_model.", "")]), tmp_path / "vae.safetensors")
    flags = f"--pretrained_model_name_or_path {base} --max_train_steps 1 --pretrained_vae_model_name_or_path "
    train(tmp_path / "a", flags + str(tmp_path / "vae"))
    train(tmp_path / "b", flags + str(tmp_path / "vae.safetensors"))
    assert_same(tmp_path / "a", tmp_path / "b")
    for run in "ab" if name == "sd" else "a":
        torch.testing.assert_close(
            names_of_the_card(tmp_path / run, monkeypatch)["pipe"].vae.state_dict(), vae.state_dict()
        )


@pytest.mark.quick_cases(1)
@pytest.mark.oldest
@pytest.mark.parametrize("name", ["z_image", "qwen_image"])
def test_a_transformer_in_one_file_takes_the_rest_from_a_folder(name, tiny_model, tmp_path, monkeypatch):
    rest = shutil.copytree(tiny_model(name), tmp_path / "rest")
    file = next(rest.glob("transformer/*.safetensors")).rename(tmp_path / "comfy.safetensors")
    rewritten(file, comfy_z_image if name == "z_image" else lambda own: renamed(own, "model.diffusion_model.", []))
    train(tmp_path / "a", f"--pretrained_model_name_or_path {tiny_model(name)}")
    flags = f"--pretrained_model_name_or_path {file} --single_file_config {rest}"
    train(tmp_path / "b", flags)
    assert_same(tmp_path / "a", tmp_path / "b")
    if name == "z_image":
        names_of_the_card(tmp_path / "b", monkeypatch)
    config = rest / "transformer" / "config.json"
    config.write_text(re.sub(r'"(n|num)_layers": 2', r'"\1_layers": 1', config.read_text()))
    with pytest.raises(trainer.UserError, match="The transformer in .* the config asks for .* same family and size"):
        train(tmp_path / "c", flags)
