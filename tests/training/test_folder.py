"""The output folder: the script moves or replaces only what it wrote, never an input, and trains on none of it."""

import errno
import shutil
from unittest import mock

import pytest
import torch
import yaml
from PIL import Image
from runs import (
    DATA,
    LORA,
    ROOT,
    SAMPLES,
    assert_same,
    checkpoints,
    prior,
    replace_everywhere,
    run_words,
    snapshot,
    step_of,
    train,
    trainer,
)
from safetensors.torch import save_file

from dreambooth_tools.reports.figures import draw_progress
from dreambooth_tools.status import STATUS_FILE
from dreambooth_tools.utils import manifest
from dreambooth_tools.utils.manifest import CARD_MARK

pytestmark = pytest.mark.usefixtures("no_plot")
LATEST = " --resume_from_checkpoint latest "
HELD_OUT = f" --validation_data_dir {DATA / 'held_out'} "
DRAW_PROGRESS = draw_progress


def put(path):
    """Somebody else's file, of the kind that its name suggests."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".safetensors":
        save_file({"w": torch.ones(1)}, path, {"training_info": '{"step": 5, "epoch": 1}'})
    elif path.suffix == ".png":
        Image.new("RGB", (32, 32)).save(path)
    else:
        path.write_text("mine: true")


def assert_untouched(before, folder):
    assert before.items() <= snapshot(folder).items()


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        (LORA, ""),
        ("lora_config.json", ""),
        ("metrics.jsonl", ""),
        ("progress.png", ""),
        ("best/0.png", HELD_OUT),
        ("checkpoint-2/optimizer.bin", ""),
        ("samples/step-000000-prompt-0-0.png", SAMPLES),
        ("model_index.json", "--full_finetune"),
    ],
)
def test_somebody_elses_file_in_the_way_is_refused_early(name, flags, tmp_path, no_model):
    put(tmp_path / name)
    before = snapshot(tmp_path)
    with pytest.raises(trainer.UserError, match=f"{name.split('/')[0]}.*this script did not write"):
        train(tmp_path, flags)
    assert snapshot(tmp_path) == before


def test_somebody_elses_pipeline_part_is_refused_before_anything_moves(tmp_path):
    put(tmp_path / "unet" / "config.json")
    with pytest.raises(trainer.UserError, match="unet, which this script did not write"):
        train(tmp_path, "--full_finetune")


def test_somebody_elses_files_that_are_not_in_the_way_stay_through_two_runs(tmp_path):
    names = ["config.yaml", "README.md", "best/0.png", "samples/mine.png", "extra_parameters.safetensors"]
    for name in (
        *names,
        "checkpoint-77/state.pt",
        "checkpoint-77/state.json",
        ".partial-notes",
        "earlier-run-1/x",
        ".lock",
    ):
        put(tmp_path / name)
    before = snapshot(tmp_path)
    for _ in range(2):
        train(tmp_path, SAMPLES + "--checkpointing_steps 1 --checkpoints_total_limit 1")
    assert_untouched(before, tmp_path)
    assert checkpoints(tmp_path) == ["checkpoint-2", "checkpoint-77"]
    assert (tmp_path / "earlier-run-2" / "run_config.yaml").exists() and step_of(tmp_path / "earlier-run-2") == 2


def test_a_config_and_photos_called_best_in_the_output_folder(photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    photos.rename("best")
    settings = {"pretrained_model_name_or_path": str(DATA / "base"), "instance_data_dir": "best", "resolution": 32}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(settings | {"instance_prompt": "sks", "max_train_steps": 1}))
    before = snapshot(tmp_path)
    run_words(["--config", "config.yaml", "--output_dir", "."])
    before |= {key: value for key, value in snapshot(tmp_path).items() if key == "run_config.yaml"}
    run_words(["--config", "run_config.yaml", "--resume_from_checkpoint", "latest", "--max_train_steps", 2])
    assert_untouched(before, tmp_path)
    assert step_of(tmp_path) == 2
    with pytest.raises(trainer.UserError, match="best, which --instance_data_dir reads"):
        run_words(["--config", "config.yaml", "--output_dir", ".", *HELD_OUT.split()])


def test_a_resume_keeps_an_edited_config_and_leaves_one_that_it_reads(tmp_path):
    train(tmp_path / "whole", "--max_train_steps 3 --checkpointing_steps 1")
    for name in ("edited", "read", "plain"):
        shutil.copytree(tmp_path / "whole" / "checkpoint-1", tmp_path / name / "checkpoint-1")
        shutil.copy(tmp_path / "whole" / "config.yaml", tmp_path / name)
    with (tmp_path / "edited" / "config.yaml").open("a") as file:
        file.write("# my note\n")
    before = snapshot(tmp_path / "read")["config.yaml"]
    for name in ("edited", "read", "plain"):
        train(tmp_path / name, LATEST + f"--config {tmp_path / name / 'config.yaml'}" * (name == "read"))
    assert "my note" in (tmp_path / "edited" / "earlier-run-1" / "config.yaml").read_text()
    assert snapshot(tmp_path / "read")["config.yaml"] == before
    assert yaml.safe_load((tmp_path / "read" / "run_config.yaml").read_text())["max_train_steps"] == 2
    assert not (tmp_path / "plain" / "earlier-run-1").exists()


def test_an_input_that_an_earlier_run_wrote_never_moves(tmp_path):
    train(tmp_path, HELD_OUT + SAMPLES + "--checkpointing_steps 2")
    before = snapshot(tmp_path)
    for flags in (
        f"--init_lora {tmp_path}",
        f"--init_lora {tmp_path / 'checkpoint-2' / LORA}",
        f"--init_lora {tmp_path / 'best'} {HELD_OUT}",
        f"{SAMPLES} --class_data_dir {tmp_path / 'samples'}",
    ):
        with pytest.raises(trainer.UserError, match="which --(init_lora|class_data_dir) reads"):
            train(tmp_path, flags)
    assert snapshot(tmp_path) == before
    train(tmp_path, f"--init_lora {tmp_path} --output_name second")
    assert snapshot(tmp_path)[LORA] == before[LORA]


def test_a_folder_of_the_first_release_is_recognised(tmp_path, capsys):
    stored = ROOT / "tests" / "stored" / "format-1"
    for folder in (tmp_path / "best", tmp_path):
        shutil.copytree(stored, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("state.*"))
    (tmp_path / "best" / "config.yaml").unlink()
    shutil.copytree(stored, tmp_path / "checkpoint-2")
    (tmp_path / "metrics.jsonl").write_text('{"step": 2}\n')
    (tmp_path / "README.md").write_text(f"{CARD_MARK}\nTrained for 2 steps on 5 photos.")
    before = snapshot(tmp_path)
    flags = ["--config", stored / "config.yaml", "--output_dir", tmp_path, "--max_train_steps", 2, *HELD_OUT.split()]
    flags += ["--pretrained_model_name_or_path", DATA / "base", "--instance_data_dir", DATA / "subject"]
    run_words([*flags, *LATEST.split()])
    assert "Nothing to do" in capsys.readouterr().out and snapshot(tmp_path) == before
    run_words(flags)
    assert snapshot(tmp_path / "earlier-run-1") == before


@pytest.mark.slow
def test_a_run_never_trains_on_what_another_drew(photos, tmp_path, monkeypatch):
    replace_everywhere(monkeypatch, "draw_progress", DRAW_PROGRESS)
    flags = f"--instance_data_dir {photos} --max_train_steps 1 "
    train(photos / "v1", flags + SAMPLES + prior(photos / "v1" / "class", 1))
    train(photos, flags + SAMPLES)
    put(photos / "samples" / "step-of-mine.png")
    put(photos / "v1" / "logs" / "wandb" / "run-1" / "files" / "media" / "images" / "validation_0_ab.png")
    replace_everywhere(monkeypatch, "draw_progress", lambda *_: None)
    assert len(list(photos.rglob("*.png"))) == 18
    run = train(photos / "v2", flags + "--keep_doubtful_pictures")
    assert [photo.name.rpartition("/")[2] for photo in run.dataset.photos] == [
        *(f"{n}.png" for n in range(5)),
        "step-of-mine.png",
    ]


def test_the_lock_holds_during_a_run_and_leaves_no_file(tmp_path, baseline, monkeypatch):
    expected = baseline("")

    def second_run(run):
        with (
            pytest.raises(trainer.UserError, match="Another run"),
            run.output.locked(),
        ):
            pass

    monkeypatch.setattr(trainer, "before_training", lambda run: [second_run(run) for _ in range(2)])
    train(tmp_path)
    assert_same(tmp_path, expected)
    assert {path.name for path in tmp_path.glob(".*")} == {manifest.NAME, STATUS_FILE}


def test_a_file_system_without_locks_gets_a_warning(tmp_path, baseline, monkeypatch, capsys):
    expected = baseline("")
    monkeypatch.setattr("fcntl.flock", mock.Mock(side_effect=OSError(errno.ENOLCK, "No locks available")))
    train(tmp_path)
    assert "No locks available). Start no second run in it." in capsys.readouterr().out
    assert_same(tmp_path, expected)
    assert {path.name for path in tmp_path.glob(".*")} == {manifest.NAME, STATUS_FILE}
