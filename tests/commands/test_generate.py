"""The command that generates with a run or a LoRA's file."""

import re
import shlex
import shutil

import diffusers
import numpy as np
import pytest
import tiny
import torch
from PIL import Image
from runs import DATA, KOHYA, LORA, PROMPT, SAMPLES, each, header, pairs, snapshot, step_of, train, trainer

from dreambooth_tools import generate

pytestmark = pytest.mark.usefixtures("no_plot")
TRAINED = SAMPLES + "--learning_rate 2e-2 --lora_alpha 2 --train_text_encoder "


@pytest.fixture
def pictures(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda lora, flags: list(
        map(Image.open, generate.main(generate.parse_args([str(lora), *shlex.split(flags)])))
    )


def distance(first, second):
    return np.abs(np.asarray(first, float) - np.asarray(second, float)).max()


def stock(strengths, prompt, seed, **settings):
    """A picture from diffusers alone, with LoRAs by their files."""
    pipe = diffusers.DiffusionPipeline.from_pretrained(DATA / "base")
    pipe.scheduler = diffusers.DPMSolverMultistepScheduler.from_config(pipe.scheduler.config)
    for index, file in enumerate(strengths):
        pipe.load_lora_weights(file.parent, weight_name=file.name, adapter_name=f"lora{index}")
    pipe.set_adapters([f"lora{index}" for index in range(len(strengths))], list(strengths.values()))
    return pipe(prompt, generator=torch.Generator().manual_seed(seed), **settings).images[0]


@pytest.mark.oldest
def test_the_pictures_are_the_stock_pipelines_and_hold_their_settings_as_a1111_writes_them(
    baseline, pictures, tmp_path
):
    run = shutil.copytree(baseline(TRAINED), tmp_path / "rex")
    before = snapshot(run)
    flags = "'[trigger] at night' --count 2 --seed 7 --strength 0.6 --width 48 --negative_prompt 'a box' --guidance 3"
    _, second = pictures(run, flags)
    settings = {"width": 48, "height": 32, "negative_prompt": "a box", "guidance_scale": 3, "num_inference_steps": 2}
    assert distance(second, stock({run / LORA: 0.6}, "sks ball at night", 8, **settings)) <= 1
    assert second.text["parameters"] == (
        "sks ball at night <lora:rex:0.6>\nNegative prompt: a box\n"
        "Steps: 2, Sampler: DPM++ 2M, Schedule type: Uniform, CFG scale: 3, "
        "Seed: 8, Size: 48x32, Model: base, RNG: CPU, "
        f'Lora hashes: "rex: {header(run / KOHYA)["sshs_model_hash"][:12]}"'
    )
    pictures(run, flags)
    assert sorted(snapshot(tmp_path / "generated")) == ["00000-7.png", "00001-8.png", "00002-7.png", "00003-8.png"]
    assert snapshot(run) == before


def test_the_closing_lines_give_a_command_that_takes_the_best_step(pictures, tmp_path, monkeypatch, capsys):
    losses = iter([[3], [1], [2]])
    monkeypatch.setattr(trainer, "held_out_losses", lambda *_: next(losses))
    flags = TRAINED + f"--validation_data_dir {DATA / 'held_out'} --validation_steps 1 --output_named_copy"
    run = train(tmp_path / "my dog", flags).folder
    output = capsys.readouterr().out
    assert step_of(run / "best") == 1 and f"For ComfyUI and A1111, take {run / 'my dog.safetensors'}." in output
    assert (run / "my dog.safetensors").read_bytes() == (run / "best" / KOHYA).read_bytes()
    folder, prompt = shlex.split(re.search(r"dreambooth(-|_tools.)generate (.*)", output)[2])
    (picture,) = pictures(folder, f"'{prompt}' --seed 0")
    best, last = (Image.open(run / f"samples/step-00000{step}-prompt-0-0.png") for step in (1, 2))
    assert distance(picture, best) <= 1 < distance(picture, last)
    train(run)
    assert not (run / "my dog.safetensors").exists() and (run / "earlier-run-1" / "my dog.safetensors").exists()


def test_a_bare_file_and_a_second_lora_of_another_rank_and_layers(baseline, pictures):
    first = baseline(TRAINED) / LORA
    second = baseline("--learning_rate 2e-2 --rank 2 --lora_layers to_v,conv1") / KOHYA
    flags = f"'{PROMPT}' --pretrained_model_name_or_path {DATA / 'base'} --seed 1 --strength 0.7 "
    (alone,) = pictures(first, flags)
    assert distance(alone, stock({first: 0.7}, PROMPT, 1, num_inference_steps=25)) <= 1
    (both,) = pictures(first, flags + f"--second_lora {second} --second_strength -0.5 --steps 3")
    assert distance(both, stock({first: 0.7, second: -0.5}, PROMPT, 1, num_inference_steps=3)) <= 1
    assert "<lora:pytorch_lora_weights:0.7> <lora:pytorch_lora_weights_kohya:-0.5>" in both.text["parameters"]


@each([name for name in (*tiny.PIPELINES, *tiny.EDITORS) if name != "sd"], quick=["z_image", "kontext"])
def test_each_family_generates_as_its_run_did_from_the_run_and_from_the_file(name, tiny_model, pictures, tmp_path):
    base = f" --pretrained_model_name_or_path {tiny_model(name)} "
    flags = base + "--resolution 16 --learning_rate 0.05 " + SAMPLES + "--num_validation_images 1 "
    given = f"'{PROMPT}' --seed 0 "
    picture = DATA / "held_out" / "0.png"
    if name in tiny.EDITORS or name == "deepfloyd2":
        flags += pairs(picture) if name in tiny.EDITORS else f"--validation_images {picture}"
        given += f"--reference {picture} "
    run = train(tmp_path / "run", flags).folder
    sample = Image.open(run / "samples/step-000002-prompt-0-0.png")
    assert distance(*pictures(run, given), sample) <= 1
    size = f"--steps 2 --width {sample.width} --height {sample.height}" + " --frames 1" * (name == "wan")
    assert distance(*pictures(run / LORA, given + base + size), sample) <= 1


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    ("name", "flags", "settings"),
    [
        ("z_image", "--guidance 4", "CFG scale: 5, Seed"),  # its pipeline adds that many differences to the prompt's
        ("flux", "--guidance 4", "CFG scale: 1, Distilled CFG Scale: 4, Seed"),
        ("krea2", "--guidance 0", "CFG scale: 1, Seed"),
        ("sd", "--sampler dpmpp_2m_karras --clip_skip 1", "2M, Schedule type: Karras, CFG scale: 7.5, Clip skip: 2,"),
    ],
)
def test_the_settings_mean_in_a1111_what_they_meant_here(name, flags, settings, tiny_model, pictures, tmp_path):
    run = train(tmp_path / "run", f"--pretrained_model_name_or_path {tiny_model(name)} --resolution 16").folder
    (picture,) = pictures(run, "a --steps 2 " + flags)
    assert settings in picture.text["parameters"]


@pytest.mark.parametrize(
    ("lora", "flags", "message"),
    [
        (DATA / "base/vae/diffusion_pytorch_model.safetensors", "a", "nor a file that names its base"),
        ("absent.safetensors", f"a --pretrained_model_name_or_path {DATA / 'base'}", "Cannot read the LoRA"),
        (LORA, f"[trigger] --pretrained_model_name_or_path {DATA / 'base'}", "Write the trigger out"),
        ("", "a --width 20", "multiples of 8"),
        ("", "a --second_strength 2", "needs --second_lora"),
        ("", "a --second_lora absent", "Cannot read --second_lora absent"),
        ("", f"a --reference {DATA / 'subject' / '0.png'}", "cannot edit a picture"),
        ("", "a --learning_rate 1", "has no part in generating"),
    ],
)
def test_a_mistake_is_found_before_the_base_loads(lora, flags, message, baseline, pictures, request):
    run = baseline(TRAINED)
    request.getfixturevalue("no_model")
    with pytest.raises(trainer.UserError, match=message):
        pictures(run / lora, flags)


@pytest.mark.parametrize("names", ["", "--output_named_steps"])
def test_a_step_is_drawn_as_the_run_drew_it_even_if_the_folder_was_renamed(names, pictures, tmp_path):
    train(tmp_path / "old", f"{TRAINED} {names} --max_train_steps 3 --export_steps 1 --validation_steps 1")
    run = (tmp_path / "old").rename(tmp_path / "new")
    (picture,) = pictures(run, f"'{PROMPT}' --seed 0 --step 1")
    first, last = (Image.open(run / f"samples/step-00000{step}-prompt-0-0.png") for step in (1, 3))
    assert distance(picture, first) <= 1 < distance(picture, last)
    with pytest.raises(trainer.UserError, match="Step 9 of .* was not kept. Choose from 1 2 3"):
        pictures(run, f"'{PROMPT}' --step 9")


def test_a_file_far_from_its_run_finds_its_base_in_its_header(hub, baseline, pictures, tmp_path):
    hub.repos["someone/base"] = DATA / "base"
    run = train(tmp_path / "run", TRAINED + "--pretrained_model_name_or_path someone/base").folder
    (picture,) = pictures(shutil.copy(run / KOHYA, tmp_path), f"'{PROMPT}' --seed 1 --steps 2")
    assert distance(picture, stock({run / LORA: 1}, PROMPT, 1, num_inference_steps=2)) <= 1
    (run / "others").mkdir()  # a file that is kept there is not that run's
    with pytest.raises(trainer.UserError, match="calls its base 'base'.*--pretrained_model_name_or_path"):
        pictures(shutil.copy(baseline(TRAINED) / LORA, run / "others"), f"'{PROMPT}'")
