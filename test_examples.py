"""End to end: the script launched as a user launches it."""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path
from statistics import fmean

import pytest
from compare_demo import lay_out_photos, train
from demo_judge import SECOND_PROMPT, STYLE_PROMPT, draw, judge, judge_style, judge_two, subject_share
from demo_motion import base_motion, judge_clips
from mock_hub import TOKEN, mock_hub, online
from PIL import Image
from runs import DATA, KOHYA, LAUNCHER, LORA, PROMPT, PYTHON, ROOT, SAMPLES, SCRIPT, launch, step_of
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

UNSCORED = "--max_train_steps 600 --subject_score_model none --validation_steps 600"


@pytest.mark.slow
def test_the_demo_meets_the_presets_targets_and_its_closing_command_generates_the_subject(tmp_path):
    flags = ["--config", "data/demo.yaml", "--output_dir", tmp_path / "ball"]
    result = subprocess.run([*LAUNCHER, SCRIPT, *flags], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines()[-1] == f"Before and after: {tmp_path / 'ball' / 'progress.png'}"
    assert "Warning" not in result.stdout and "left out" not in result.stdout
    assert subject_share(*draw([PROMPT], None)) < 0.1
    subject, leak, _ = judge(tmp_path / "ball" / "last-step-600")
    assert subject >= 95 and leak <= 5
    subject, leak, in_a_new_place = judge(tmp_path / "ball")
    assert subject >= 95 and leak <= 5 and in_a_new_place >= 80

    given = shlex.split(re.search(r"dreambooth(-|_tools.)generate (.*)", result.stdout)[2])
    more = ["--count", "4", "--seed", "0", "--output_dir", tmp_path / "pictures"]
    subprocess.run([*PYTHON, "-m", "dreambooth_tools.generate", *given, *more], cwd=ROOT, check=True)
    assert subject_share([Image.open(path) for path in (tmp_path / "pictures").iterdir()]) >= 0.75


@pytest.mark.evaluation
def test_the_preset_meets_its_targets_on_a_transformer_under_a_frozen_encoder(tmp_path):
    photos = lay_out_photos("transformer", "all", tmp_path / "photos", caption_model="")
    flags = f"--preset subject --instance_prompt '{PROMPT}' --class_prompt 'a photo of ball' --seed 0 "
    train("transformer", photos, tmp_path / "out", flags + UNSCORED)
    subject, leak, in_a_new_place = judge(tmp_path / "out", "transformer")
    assert subject >= 95 and leak <= 5 and in_a_new_place >= 80


@pytest.mark.evaluation
def test_one_run_learns_two_subjects_and_keeps_them_apart(tmp_path):
    flags = "--concepts_list data/two_subjects.yaml --rank 16 --learning_rate 3e-3 --train_text_encoder "
    flags += "--train_batch_size 4 --max_train_steps 600 --lr_scheduler linear --lr_warmup_steps 0"
    result = launch(tmp_path, flags, cwd=ROOT)
    assert result.returncode == 0, result.stderr
    shares = judge_two(tmp_path)
    assert min(shares[PROMPT][0], shares[SECOND_PROMPT][1]) >= 65
    assert max(shares[PROMPT][1], shares[SECOND_PROMPT][0]) <= 5


@pytest.mark.evaluation
def test_from_five_stills_the_subject_is_in_the_clips_and_still_moves(tmp_path):
    usual = base_motion()
    shares = []
    for seed in range(3):
        flags = ["--config", "data/video_demo.yaml", "--seed", str(seed), "--output_dir", tmp_path / str(seed)]
        subprocess.run([*LAUNCHER, SCRIPT, *flags], cwd=ROOT, check=True)
        shares.append(judge_clips(tmp_path / str(seed), usual))
    subject, leak, motion = map(fmean, zip(*shares, strict=True))
    assert subject >= 90 and leak <= 5 and motion >= 80, shares


@pytest.mark.oldest
def test_a_copy_of_the_script_under_the_launcher(tmp_path):
    script = shutil.copy(SCRIPT, tmp_path)
    flags = SAMPLES + "--max_train_steps 12 --checkpointing_steps 12 --report_to tensorboard"
    result = launch("out", flags, LAUNCHER, script, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert {int(step) for step in re.findall(r"Steps:.*?\| (\d+)/12 \[", result.stdout)} == set(range(13))
    assert "Steps:" not in result.stderr  # the launcher would deliver that out of order
    assert re.search(r"CPU memory .* before training, .* consumed at the end, .* peak over the start", result.stdout)
    names = {LORA, KOHYA, "lora_config.json", "config.yaml", "metrics.jsonl", "progress.png", "README.md"}
    names |= {".manifest.jsonl", ".status.json"}
    assert set(os.listdir(tmp_path / "out")) == names | {"samples", "checkpoint-12", "last-step-12", "logs"}
    events = EventAccumulator(str(tmp_path / "out" / "logs" / "dreambooth-lora")).Reload()
    assert [event.step for event in events.Scalars("loss")] == [10, 12]
    assert [event.step for event in events.Images("validation")] == [0, 12]


@pytest.mark.oldest
@pytest.mark.slow
def test_push_to_hub_and_wandb_and_the_token_is_written_nowhere(tmp_path):
    flags = SAMPLES + f"--push_to_hub --hub_token {TOKEN} --report_to wandb,tensorboard --checkpointing_steps 1"
    with mock_hub() as hub:
        result = launch(tmp_path / "out", flags, env=online(hub, tmp_path), cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    samples = {f"samples/step-00000{step}-prompt-0-{number}.png" for step in (0, 2) for number in (0, 1)}
    assert set(hub.files) == {LORA, KOHYA, "lora_config.json", "README.md", *samples}
    assert hub.files[LORA] == (tmp_path / "out" / LORA).read_bytes()
    assert b"load_lora_weights('someone/out'" in hub.files["README.md"]
    assert list(tmp_path.glob("out/logs/wandb/offline-run-*/files/media/images/*.png"))
    assert b"grad_norm" in next(tmp_path.glob("out/logs/wandb/offline-run-*/*.wandb")).read_bytes()
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and TOKEN.encode() in path.read_bytes()]
    assert TOKEN not in result.stdout + result.stderr


@pytest.mark.oldest
@pytest.mark.slow
def test_a_file_is_fetched_from_its_page_and_its_part_is_not_downloaded_again(tiny_model, tmp_path):
    (tmp_path / "files").mkdir()
    shutil.copy(next(tiny_model("flux").glob("transformer/*.safetensors")), tmp_path / "files" / "my flux.safetensors")
    base = "https://huggingface.co/someone/files/blob/main/my%20flux.safetensors"
    flags = f"--pretrained_model_name_or_path {base} --single_file_config someone/flux"
    with mock_hub({"someone/files": tmp_path / "files", "someone/flux": tiny_model("flux")}) as hub:
        result = launch(tmp_path / "out", flags, env=online(hub, tmp_path))
    assert result.returncode == 0, result.stderr
    weights = {name.split("/")[2] for name in hub.downloaded if name.endswith(".safetensors")}
    assert weights == {"my flux.safetensors", "text_encoder", "text_encoder_2", "vae"}
    assert "Warning" not in result.stderr
    assert "base_model: someone/files" in (tmp_path / "out" / "README.md").read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--rank 0", "--rank"),
        pytest.param(
            "--pretrained_model_name_or_path someone/gated", "someone/gated.*HF_TOKEN", marks=pytest.mark.slow
        ),
        pytest.param("--push_to_hub --hub_token hf_wrong", "--push_to_hub.*HF_TOKEN", marks=pytest.mark.slow),
        pytest.param(
            "--learning_rate 1 --lora_alpha 1e30 --max_train_steps 9 --report_to wandb",
            "diverged.*--learning_rate",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_mistake_ends_in_one_line(flags, message, tmp_path):
    with mock_hub() as hub:
        result = launch(tmp_path / "out", flags, env=online(hub, tmp_path))
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    assert re.match(f"Error: .*{message}", result.stderr.splitlines()[-1])
    assert not list(tmp_path.rglob("*.safetensors"))


def install(kind, folder):
    """Install the project into folder/site, from outside the checkout, and return the environment that finds it."""
    source = folder / "source"
    shutil.copytree(ROOT / "dreambooth_tools", source / "dreambooth_tools", ignore=shutil.ignore_patterns("*.pyc"))
    for name in ("pyproject.toml", "requirements.txt", "README.md", SCRIPT.name):
        shutil.copy(ROOT / name, source)
    pip, offline = [*PYTHON, "-m", "pip", "-q"], ["--no-deps", "--no-build-isolation", "--no-index"]
    if kind == "wheel":
        subprocess.run([*pip, "wheel", *offline, "--wheel-dir", folder, source], check=True)
        (requirement,) = folder.glob("*.whl")
    else:
        author = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
        for command in (["init", "-q"], ["add", "."], [*author, "commit", "-q", "-m", "Release"]):
            subprocess.run(["git", *command], cwd=source, check=True)
        requirement = f"git+{source.as_uri()}"
    subprocess.run([*pip, "install", *offline, "--target", folder / "site", requirement], check=True)
    return os.environ | {"PYTHONPATH": str(folder / "site")}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_an_installation_has_every_module_and_command(kind, tmp_path):
    install(kind, tmp_path)
    site = tmp_path / "site"
    sources = [SCRIPT, *ROOT.glob("dreambooth_tools/**/*.py"), *ROOT.glob("dreambooth_tools/ui/*.*")]
    assert all((site / path.relative_to(ROOT)).read_bytes() == path.read_bytes() for path in sources)
    commands = {
        f"dreambooth-{name}" for name in ("caption", "check", "compare", "evaluate", "generate", "lora", "publish")
    }
    assert set(os.listdir(site / "bin")) == {"train-dreambooth-lora", "dreambooth-ui", *commands}


@pytest.mark.slow
def test_the_installed_commands_train_and_compare_which_needs_no_script(tmp_path):
    environment, commands = install("wheel", tmp_path), tmp_path / "site" / "bin"
    result = launch("out", "", PYTHON, commands / "train-dreambooth-lora", cwd=tmp_path, env=environment)
    assert result.returncode == 0, result.stderr
    assert step_of(Path(tmp_path, "out")) == 2
    (tmp_path / "site" / SCRIPT.name).write_text("raise ImportError('a side command has imported the script')")
    for name, flags, printed in [
        ("compare", "out --validation_inference_steps 1", "out-comparison.png"),
        ("lora", "inspect out", "Rank: 4"),
        ("caption", "--help", "--instance_data_dir"),
        ("evaluate", "--help", "--identifier"),
    ]:
        words = [*PYTHON, commands / f"dreambooth-{name}", *flags.split()]
        result = subprocess.run(words, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert result.returncode == 0 and printed in result.stdout, result.stderr


@pytest.mark.parametrize(("folder", "limit"), [("", 25e6), ("video_base", 10e6)])
def test_the_miniatures_are_small(folder, limit):
    assert 0 < sum(path.stat().st_size for path in (DATA / folder).rglob("*")) < limit


@pytest.mark.evaluation
def test_a_style_carries_to_an_object_that_its_pictures_lack(tmp_path):
    flags = f"--preset style --instance_prompt '{STYLE_PROMPT}' --learning_rate 3e-3 --seed 0 "
    train("transformer", DATA / "large" / "style", tmp_path, flags + UNSCORED)
    in_the_style, without_the_trigger = judge_style(tmp_path)
    assert in_the_style >= 30 and without_the_trigger <= 5
