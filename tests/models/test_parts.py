"""Encoders in files of their own, what a file says of its version, and what would make a base load."""

import shutil

import diffusers
import pytest
import torch
from original_layouts import original_vae
from runs import assert_same, differ, each, names_of_the_card, pairs, program_of_the_card, train, trainer
from safetensors.torch import load_file, save_file

from dreambooth_tools.utils.errors import as_user_error

pytestmark = pytest.mark.usefixtures("no_plot")
ENCODERS = {
    "flux": {"text_encoder": "clip_l", "text_encoder_2": "t5xxl"},
    "sd3": {"text_encoder": "clip_l", "text_encoder_2": "clip_g", "text_encoder_3": "t5xxl"},
    "chroma": {"text_encoder": "t5xxl"},
}


def on(base):
    return f"--pretrained_model_name_or_path {base} --resolution 16 "


@pytest.mark.oldest
@each(ENCODERS, quick=["flux"])
def test_encoders_in_files_stand_in_for_those_that_the_folder_lacks(name, tiny_model, tmp_path, monkeypatch):
    base = shutil.copytree(tiny_model(name), tmp_path / "base")
    flags = on(base) + f"--disk_cache_dir {tmp_path / 'cache'} "
    for component, flag in ENCODERS[name].items():
        tensors = load_file(base / component / "model.safetensors")
        if "clip" in flag:  # as published
            tensors = {k if "text_" in k else f"text_model.{k}": value for k, value in tensors.items()}
        elif name == "sd3":  # as ComfyUI saves one
            tensors = {f"text_encoders.t5xxl.transformer.{key}": value for key, value in tensors.items()}
        save_file(tensors, file := tmp_path / f"{flag}.safetensors")
        (base / component / "model.safetensors").unlink()
        flags += f"--{flag} {file} "
    with pytest.raises(trainer.UserError, match="has no weights of its text_encoder. Give their file to --"):
        train(tmp_path / "a", on(base))
    train(tmp_path / "a", flags)
    train(tmp_path / "b", on(tiny_model(name)))
    assert_same(tmp_path / "a", tmp_path / "b")
    from_files, from_folder = (names_of_the_card(tmp_path / run, monkeypatch)["picture"] for run in "ab")
    assert from_files.tobytes() == from_folder.tobytes()
    save_file({key: 2 * value for key, value in tensors.items()}, file)
    train(tmp_path / "c", flags)
    assert differ(tmp_path / "a", tmp_path / "c")
    with pytest.raises(trainer.UserError, match="--t5xxl .* is not this base's text_encoder"):
        train(tmp_path / "d", flags + f"--t5xxl {base / 'vae' / 'diffusion_pytorch_model.safetensors'}")


@pytest.mark.slow
def test_qwens_2511_is_believed_over_the_config(tiny_model, tmp_path):
    base = shutil.copytree(tiny_model("qwen_edit_plus"), tmp_path / "base")
    config = base / "transformer" / "config.json"
    config.write_text(config.read_text().replace('"zero_cond_t": true', '"zero_cond_t": false'))
    tensors = load_file(base / "transformer" / "diffusion_pytorch_model.safetensors")
    save_file(tensors | {"__index_timestep_zero__": torch.zeros(0)}, file := tmp_path / "edit.safetensors")
    train(tmp_path / "file", on(file) + pairs() + f"--single_file_config {base}")
    train(tmp_path / "2509", on(base) + pairs())
    train(tmp_path / "2511", on(tiny_model("qwen_edit_plus")) + pairs())
    assert_same(tmp_path / "file", tmp_path / "2511")
    assert differ(tmp_path / "file", tmp_path / "2509")
    with pytest.raises(trainer.UserError, match="is Qwen-Image-Edit-2511"):
        train(tmp_path / "other", on(file) + f"--single_file_config {tiny_model('qwen_image')}")


def test_the_variant_that_a_folder_has_is_named(tiny_model, tmp_path):
    diffusers.DiffusionPipeline.from_pretrained(tiny_model("sd")).save_pretrained(tmp_path / "base", variant="fp16")
    with pytest.raises(trainer.UserError, match="only as a variant. Add --variant fp16"):
        train(tmp_path / "out", on(tmp_path / "base"))
    with pytest.raises(trainer.UserError, match="no files of --variant bf16. Remove that flag, or give it fp16"):
        train(tmp_path / "out", on(tmp_path / "base") + "--variant bf16")


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("klein", "--text_encoder_out_layers 1 2", "Give --text_encoder_out_layers 3 layers"),
        ("sd", "--train_text_encoder --text_encoder_lora_layers q_proj,text_projection", "text_projection matches no"),
    ],
)
def test_the_flag_that_asks_for_what_a_base_lacks_is_named(name, flags, message, tiny_model, tmp_path):
    with pytest.raises(trainer.UserError, match=message):
        train(tmp_path, on(tiny_model(name)) + flags)


def test_a_missing_key_is_said_in_words():
    with (
        pytest.raises(trainer.UserError, match="it lacks an entry called 'model_type'"),
        as_user_error("No", "Mend it."),
    ):
        raise KeyError("model_type")


def test_a_clip_l_in_fp8_and_without_a_projection_is_taken_as_it_is_published(tiny_model, tmp_path, monkeypatch):
    tensors = load_file(tiny_model("sd3") / "text_encoder" / "model.safetensors")
    del tensors["text_projection.weight"]
    save_file({key: value.to(torch.float8_e4m3fn) for key, value in tensors.items()}, tmp_path / "l.safetensors")
    run = train(tmp_path, on(tiny_model("sd3")) + f"--clip_l {tmp_path / 'l.safetensors'} --no_cache_latents")
    encoder = run.family.pipe.text_encoder
    assert torch.equal(encoder.text_projection.weight.cpu(), torch.eye(16)) and encoder.dtype == torch.float32
    assert torch.equal(
        names_of_the_card(tmp_path, monkeypatch)["pipe"].text_encoder.text_projection.weight, torch.eye(16)
    )


def test_in_another_trainers_job_a_transformers_file_names_its_pipeline(tmp_path):
    """A file with the tensors by which diffusers knows FLUX.1 dev. The Hub is off, so the refusal shows the name."""
    marks = {
        "double_blocks.0.img_attn.norm.key_norm.scale": [1],
        "guidance_in.in_layer.bias": [1],
        "img_in.weight": [1, 64],
    }
    save_file({key: torch.zeros(shape) for key, shape in marks.items()}, file := tmp_path / "flux.safetensors")
    with pytest.raises(trainer.UserError, match="black-forest-labs/FLUX.1-dev"):
        trainer.parse_args(f"{on(file)} --train_data_dir img --network_module networks.lora_flux".split())


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(("name", "vae_prefix"), [("sd3", "first_stage_model."), ("flux", "vae.")])
def test_a_checkpoint_with_its_encoders_and_vae_inside_trains_on_those(name, vae_prefix, tiny_model, tmp_path):
    pipe = diffusers.DiffusionPipeline.from_pretrained(tiny_model(name))
    flags = next(family for family in trainer.FAMILIES if family.pipeline == type(pipe).__name__).encoder_flags
    for part in ("vae", *flags):
        for weight in getattr(pipe, part).parameters():
            weight.data *= 1.1
    pipe.save_pretrained(tmp_path / "tuned")
    state = {f"model.diffusion_model.{key}": value for key, value in pipe.transformer.state_dict().items()}
    state |= {key.replace("first_stage_model.", vae_prefix): value for key, value in original_vae(pipe.vae).items()}
    for part, flag in flags.items():
        own = getattr(pipe, part).state_dict()
        state |= {f"text_encoders.{flag}.transformer.{key}": value for key, value in own.items()}
    save_file({key: value.contiguous().clone() for key, value in state.items()}, file := tmp_path / "all.safetensors")
    train(tmp_path / "a", on(tmp_path / "tuned"))
    train(tmp_path / "b", on(file) + f"--single_file_config {tiny_model(name)}")
    assert_same(tmp_path / "a", tmp_path / "b", 1e-7)
    loading_the_parts = program_of_the_card(tmp_path / "b").partition("\npipe.load_lora")[0]
    exec(loading_the_parts, printed := {})
    for part in ("vae", *flags):
        torch.testing.assert_close(getattr(printed["pipe"], part).state_dict(), getattr(pipe, part).state_dict())
