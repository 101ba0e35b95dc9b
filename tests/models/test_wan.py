"""Wan: clips, and the two experts of 2.2. test_families.py has what Wan 2.1 shares with the other families."""

import shlex
import shutil

import hub_layouts
import numpy as np
import pytest
import torch
from original_layouts import comfy_files, original_wan, save_tensors, wan22_vae
from PIL import Image, ImageSequence
from runs import (
    DATA,
    PROMPT,
    SAMPLES,
    assert_same,
    checked_job,
    metrics,
    noted,
    run_words,
    stock,
    train,
    trainer,
    words,
)
from safetensors.torch import load_file

from dreambooth_tools import compare, generate
from dreambooth_tools import lora as lora_command
from dreambooth_tools.models.loading import load_base
from dreambooth_tools.models.published import other_experts_file, published_model
from dreambooth_tools.reports.snippet import usage_snippet
from dreambooth_tools.sampling import clips
from dreambooth_tools.sampling.clips import text_of_clip

pytestmark = pytest.mark.usefixtures("no_plot", "on_cpu")
BASE = "--pretrained_model_name_or_path"
FILES = {expert: f"pytorch_lora_weights_{expert}_noise.safetensors" for expert in ("high", "low")}
# Of four steps under a shift of 3, two are the first expert's.
CLIP = SAMPLES + "--num_validation_images 1 --validation_inference_steps 4 --validation_frames 9 --learning_rate 3e-2 "


def frames_of(path):
    with Image.open(path) as clip:
        return np.stack([np.asarray(frame.convert("RGB"), float) for frame in ImageSequence.Iterator(clip)])


def stock_clip(base, files, frames=9):
    """`files` has each LoRA, and whether it is for the second transformer."""
    pipe = stock(base)
    for file, is_second in files.items():
        pipe.load_lora_weights(load_file(file), load_into_transformer_2=is_second)
    settings = {"height": 32, "width": 32, "num_inference_steps": 4, "guidance_scale": 4 if pipe.transformer_2 else 5}
    return 255 * pipe(PROMPT, num_frames=frames, generator=torch.manual_seed(0), **settings).frames[0]


def distance(first, second):
    return np.abs(first - second).max()


def both_files(folder):
    return {folder / name: expert == "low" for expert, name in FILES.items()}


@pytest.fixture(scope="module")
def both(tiny_model, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ACCELERATE_USE_CPU", "true")
        return train(tmp_path_factory.mktemp("both"), CLIP + f"{BASE} {tiny_model('wan22')} --export_steps 1")


# Clips


@pytest.mark.oldest
def test_a_run_samples_frames_and_ends_with_the_stock_pipelines_clip(tiny_model, tmp_path):
    train(tmp_path, CLIP + f"{BASE} {tiny_model('wan')}")
    lora = {tmp_path / "pytorch_lora_weights.safetensors": False}
    (path,) = tmp_path.glob("samples/*.webp")
    assert distance(frames_of(path), stock_clip(tiny_model("wan"), lora)) <= 1
    assert distance(frames_of(path), stock_clip(tiny_model("wan"), {})) > 5
    frame = np.asarray(Image.open(tmp_path / "samples/step-000002-prompt-0-0.png"))
    assert distance(frame, stock_clip(tiny_model("wan"), lora, frames=1)[0]) <= 1
    card = (tmp_path / "README.md").read_text()
    assert f"](samples/{path.name})" in card and "text-to-video" in card


def test_a_large_sample_gives_a_smaller_clip_of_its_shape(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(clips, "LARGEST_SIDE", 23)
    train(tmp_path, CLIP + f"{BASE} {tiny_model('wan')} --validation_width 64")
    assert frames_of(tmp_path / "samples/step-000002-clip.webp").shape == (9, 16, 32, 3)


def test_the_clip_is_of_the_best_step(tiny_model, tmp_path, monkeypatch):
    ranks = iter([False, True, False])
    monkeypatch.setattr(trainer.training, "rank", lambda *_: {"leads": next(ranks), "learnt": True, "rises": False})
    flags = f"{BASE} {tiny_model('wan')} --validation_steps 1 --validation_data_dir {DATA / 'held_out'}"
    assert train(tmp_path, CLIP + flags).best_step == 1
    expected = stock_clip(tiny_model("wan"), {tmp_path / "best/pytorch_lora_weights.safetensors": False})
    assert distance(frames_of(tmp_path / "samples/step-000001-clip.webp"), expected) <= 1


def test_generate_writes_a_clip_or_a_picture(both, tiny_model, tmp_path):
    def generated(lora, flags):
        line = [str(lora), PROMPT, "--seed", "0", "--output_dir", str(tmp_path), *shlex.split(flags)]
        return generate.main(generate.parse_args(line))[0]

    clip = generated(both.folder, "--frames 5")
    assert distance(frames_of(clip), stock_clip(tiny_model("wan22"), both_files(both.folder), frames=5)) <= 1
    assert text_of_clip(clip).startswith(f"{PROMPT} <lora:") and Image.open(clip).info["loop"] == 0
    assert len(frames_of(generated(both.folder / FILES["high"], ""))) == 9
    picture = generated(both.folder, "--frames 1 --step 1")
    steps = {path: "low" in path.name for path in both.folder.glob("steps/*-000001.safetensors")}
    assert picture.suffix == ".png" and distance(frames_of(picture), stock_clip(tiny_model("wan22"), steps, 1)) <= 1
    with pytest.raises(trainer.UserError, match="1 more than a multiple of 4"):
        generated(both.folder, "--frames 8")


def test_a_clip_among_the_photos_is_counted_as_left_out(tiny_model, photos, tmp_path):
    (photos / "walk.mp4").write_bytes(b"\0\0\0\x18ftypmp42")
    (photos / "walk.txt").write_text(f"{PROMPT} rolls away")
    first, *rest = (Image.open(path) for path in sorted(photos.glob("*.png")))
    first.save(photos / "roll.gif", save_all=True, append_images=rest)
    job = checked_job(words(tmp_path, f"{BASE} {tiny_model('wan')} --instance_data_dir {photos}"))
    notes = noted()
    assert len(job.photos) == 5 and "left out: 1 clip" in notes and "animated" in notes and "text file" not in notes


# The two experts


@pytest.mark.oldest
def test_the_stock_pipeline_and_the_printed_program_draw_the_runs_clip_from_both_files(
    both, tiny_model, tmp_path, monkeypatch
):
    drawn = frames_of(both.folder / "samples/step-000002-clip.webp")
    files = both_files(both.folder)
    assert distance(drawn, stock_clip(tiny_model("wan22"), files)) <= 1
    for file, is_second in files.items():  # neither is idle
        assert distance(drawn, stock_clip(tiny_model("wan22"), {file: is_second})) > 2
    assert load_file(both.folder / FILES["high"]).keys() == load_file(both.folder / FILES["low"]).keys()
    monkeypatch.chdir(tmp_path)
    exec(
        usage_snippet(both, str(both.folder), str).replace("(prompt", "(generator=torch.manual_seed(0), prompt"),
        names := {},
    )
    assert distance(drawn, np.stack([names["first"], *names["rest"]])) <= 1 and len(frames_of("subject.webp")) == 9


@pytest.mark.parametrize("flags", ["", "--weighting_scheme logit_normal --min_timestep 500"])
def test_each_expert_takes_its_turns_on_its_own_times(flags, tiny_model, tmp_path, monkeypatch):
    calls = []

    def watch(run):
        for name in ("transformer", "transformer_2"):
            expert = getattr(run.family.pipe, name)
            expert.register_forward_pre_hook(lambda _, inputs, name=name: calls.append((name, inputs[1].tolist())))

    monkeypatch.setattr(trainer, "before_training", watch)
    flags += f" {BASE} {tiny_model('wan22')} --resolution 16 --max_train_steps 7 --expert_steps 2 --train_batch_size 5"
    run = train(tmp_path, flags)
    assert [name == "transformer" for name, _ in calls] == [True, False, False, True, True, False, False]
    assert all((time >= 875) == (name == "transformer") for name, times in calls for time in times)
    assert min(min(times) for _, times in calls) >= run.args.min_timestep

    # They are the run's own times, sorted by the expert.
    everywhere = np.array([run.objective.time_for(each, 4, 4) for each in np.linspace(0, 1, 4001)[:-1]])
    for step, own in ((0, everywhere[everywhere >= 0.875]), (1, everywhere[everywhere < 0.875])):
        run.family.start_step(step)
        quartiles = [
            run.family.time_in_step(lambda at: run.objective.time_for(at, 4, 4), each) for each in (0.25, 0.75)
        ]
        assert quartiles == pytest.approx(np.quantile(own, [0.25, 0.75]), abs=2e-3)


@pytest.mark.parametrize(
    ("expert", "flags"), [("low", ""), ("high", ""), ("low", "--adapter lokr"), ("low", "--use_dora")]
)
def test_one_expert_trains_on_request(expert, flags, tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = train(tmp_path / "run", CLIP + f"{BASE} {tiny_model('wan22')} --experts {expert} {flags}")
    assert [path.name for path in run.folder.glob("*noise.safetensors")] == [FILES[expert]]
    exec(
        usage_snippet(run, str(run.folder), str).replace("(prompt", "(generator=torch.manual_seed(0), prompt"),
        names := {},
    )
    drawn = frames_of(run.folder / "samples/step-000002-clip.webp")
    assert distance(drawn, np.stack([names["first"], *names["rest"]])) <= 1
    assert distance(drawn, stock_clip(tiny_model("wan22"), {})) > 2


def test_a_resume_within_a_turn_and_the_memory_options_change_nothing(tiny_model, tmp_path):
    flags = (
        f"{BASE} {tiny_model('wan22')} --resolution 16 --max_train_steps 5 --expert_steps 2 --checkpointing_steps 1 "
    )
    flags += "--class_prompt ball --output_preservation_weight 1 --ema_decay 0.5 "
    flags += f"--validation_data_dir {DATA / 'held_out'} "
    train(tmp_path / "a", flags)
    for step in (1, 2):  # after the first, one expert's optimizer has no state yet
        resumed = (
            f"--resume_from_checkpoint {tmp_path / 'a' / f'checkpoint-{step}'} --gradient_checkpointing --offload"
        )
        train(tmp_path / f"{step}", flags + resumed)
        assert_same(tmp_path / "a", tmp_path / f"{step}")
    assert metrics(tmp_path / "a")[-1]["val_loss"] > 0


def test_the_commands_take_both_files_of_a_run(both, tiny_model, tmp_path):
    train(tmp_path / "on", f"{BASE} {tiny_model('wan22')} --init_lora {both.folder} --learning_rate 1e-12")
    assert_same(both.folder, tmp_path / "on", 1e-7)

    lora_command.main(lora_command.parse_args(["bake", str(both.folder), "--output", str(tmp_path / "baked")]))
    assert distance(stock_clip(tmp_path / "baked", {}), stock_clip(tiny_model("wan22"), both_files(both.folder))) <= 1

    cells = compare.main(
        compare.parse_args([str(both.folder), "--strengths", "1", "--output", str(tmp_path / "s.png")])
    )
    assert distance(cells[-1].images[0], frames_of(both.folder / "samples/step-000002-prompt-0-0.png")[0]) <= 1

    with pytest.raises(trainer.UserError, match="has a file for each of Wan 2.2's experts"):
        lora_command.main(lora_command.parse_args(f"resize {both.folder} --rank 2 --output a.safetensors".split()))
    unnamed = save_tensors(load_file(both.folder / FILES["low"]), tmp_path / "mine.safetensors")
    with pytest.raises(trainer.UserError, match="Put high_noise or low_noise into its name"):
        train(tmp_path / "out", f"{BASE} {tiny_model('wan22')} --init_lora {unnamed}")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--max_timestep 800", "leave the high-noise expert no time"),
        ("--use_dora", "one of Wan 2.2's experts at a time"),
        ("--output_named_copy", "Give --output_name"),
    ],
)
def test_what_two_experts_cannot_do_is_refused(flags, message, tiny_model, tmp_path):
    with pytest.raises(trainer.UserError, match=message):
        train(tmp_path, f"{BASE} {tiny_model('wan22')} {flags}")


# ComfyUI's files, and other trainers' jobs


@pytest.fixture
def expert_files(tiny_model, tmp_path):
    pipe = stock(tiny_model("wan22"))
    for folder, tensors in comfy_files("wan", pipe).items():
        if folder != "diffusion_models":
            save_tensors(tensors, tmp_path / "models" / folder / "mine.safetensors")
    experts = {"high": pipe.transformer, "low": pipe.transformer_2}
    folder = tmp_path / "models" / "diffusion_models"
    return {
        name: save_tensors(original_wan(each), folder / f"t2v_{name}_noise.safetensors")
        for name, each in experts.items()
    }


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("given", ["high", "low", "by flag"])
def test_either_experts_file_leads_to_the_other(given, expert_files, both, tiny_model, tmp_path):
    configs = shutil.copytree(
        tiny_model("wan22"), tmp_path / "configs", ignore=shutil.ignore_patterns("*.safetensors")
    )
    flags = CLIP + f"--single_file_config {configs} {BASE} "
    if given == "by flag":
        high, low = (expert_files[name].rename(expert_files[name].with_stem(name[0])) for name in ("high", "low"))
        with pytest.raises(trainer.UserError, match="Wan 2.2 is two files, .* and --high_noise_model the other"):
            train(tmp_path / "run", f"{flags} {low}")
        train(tmp_path / "run", f"{flags} {low} --high_noise_model {high}")
    else:
        train(tmp_path / "run", f"{flags} {expert_files[given]}")
    assert_same(tmp_path / "run", both.folder, 1e-7)


@pytest.mark.parametrize(
    ("width", "name", "model"),
    [
        (1536, "x", "Wan2.1-T2V-1.3B"),
        (3072, "x", "Wan2.2-TI2V-5B"),
        (5120, "wan2.1_t2v_14B_fp8_scaled", "Wan2.1-T2V-14B"),
        (5120, "wan2.2_t2v_low_noise_14B", "Wan2.2-T2V-A14B"),
        (5120, "myMix_HIGH", "Wan2.2-T2V-A14B"),
    ],
)
def test_a_file_tells_which_wan_it_is(width, name, model):
    tensors = {"patch_embedding.weight": torch.empty(width, 16, 1, 2, 2, device="meta")}
    assert published_model(f"{name}.safetensors", tensors) == f"Wan-AI/{model}-Diffusers"
    with pytest.raises(trainer.UserError, match="starts from a picture .* Train on the text-to-video model"):
        published_model(name, {"patch_embedding.weight": torch.empty(width, 36, 1, 2, 2, device="meta")})


def test_only_a_word_of_its_own_names_an_expert():
    assert other_experts_file("low/yellow_flow_LowNoise-01.safetensors") == "low/yellow_flow_HighNoise-01.safetensors"


def test_the_small_wan_22s_vae_loads_from_comfyuis_file(tmp_path):
    base = hub_layouts.save("wan_5b", tmp_path / "base")
    vae = stock(base).vae
    file = save_tensors(wan22_vae(vae), tmp_path / "vae.safetensors")
    loaded = load_base(str(base), torch.bfloat16, pretrained_vae_model_name_or_path=str(file))
    torch.testing.assert_close(loaded.vae.state_dict(), vae.state_dict())


@pytest.mark.parametrize(
    ("keys", "experts"),
    [
        ("dit_high_noise = '{high}'\ntimestep_boundary = 0.875", "both"),
        ("min_timestep = 0\nmax_timestep = 875", "low"),
    ],
)
def test_a_job_of_musubi_says_which_experts_train(keys, experts, expert_files, tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = f"[[datasets]]\nresolution = 32\ncaption_extension = '.txt'\nimage_directory = '{DATA / 'subject'}'"
    (tmp_path / "data.toml").write_text(data)
    job = f"task = 't2v-A14B'\ndit = '{expert_files['low']}'\nt5 = 'umt5.pth'\nnetwork_module = 'networks.lora_wan'\n"
    job += "dataset_config = 'data.toml'\ntimestep_sampling = 'shift'\ndiscrete_flow_shift = 3\nmax_train_steps = 2\n"
    (tmp_path / "job.toml").write_text(job + keys.format(**expert_files))
    run = run_words(["--config", "job.toml", "--single_file_config", tiny_model("wan22")])
    assert run.args.experts == experts and len(run.model.adapter.layers) == 2 * 10 * (1 + (experts == "both"))
