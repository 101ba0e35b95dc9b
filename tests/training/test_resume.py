"""Checkpoints: rotation, exact resume, changed flags, damage, and an earlier run's files."""

import errno
import json
import os
import shutil

import diffusers
import pytest
import torch
from runs import (
    DATA,
    LORA,
    ROOT,
    SAMPLES,
    assert_same,
    checkpoints,
    differ,
    metrics,
    prior,
    run_words,
    step_of,
    train,
    trainer,
)

from dreambooth_tools.utils.files import sha256

pytestmark = pytest.mark.usefixtures("no_plot")
TWO = "--max_train_steps 4 --checkpointing_steps 2 "
LATEST = " --resume_from_checkpoint latest "


def timeless(output):
    return [{key: value for key, value in line.items() if key != "seconds"} for line in metrics(output)]


def test_resume_is_exact_from_a_checkpoint_copied_alone_and_in_place(tmp_path):
    flags = prior(DATA / "held_out") + SAMPLES + f"--validation_data_dir {DATA / 'held_out'} --validation_steps 2 "
    flags += "--train_text_encoder --lora_dropout 0.1 --gradient_accumulation_steps 2 --ema_decay 0.8 "
    flags += "--lr_scheduler one_cycle --max_train_steps 5 --checkpointing_steps 3 --logging_steps 1 "
    train(tmp_path / "a", flags)
    expected = timeless(tmp_path / "a")
    shutil.copytree(tmp_path / "a" / "checkpoint-3", tmp_path / "alone")
    train(tmp_path / "b", flags + f"--resume_from_checkpoint {tmp_path / 'alone'}")
    train(tmp_path / "a", flags + "--resume_from_checkpoint checkpoint-3")
    for output in (tmp_path / "a", tmp_path / "b"):
        assert_same(tmp_path / "a" / "earlier-run-1", output)
        assert_same(tmp_path / "a" / "earlier-run-1" / "best", output / "best")
        assert timeless(output) == expected
    assert [line["step"] for line in expected] == list(range(6))
    pipe = diffusers.DiffusionPipeline.from_pretrained(DATA / "base")
    pipe.load_lora_weights(tmp_path / "alone")
    assert set(pipe.get_list_adapters()) == {"unet", "text_encoder"}


@pytest.mark.quick_cases(1)
@pytest.mark.oldest
@pytest.mark.parametrize("version", range(1, trainer.CHECKPOINT_FORMAT + 1))
def test_a_stored_checkpoint_of_each_format_still_resumes(version, tmp_path, capsys):
    """The stored folders are never regenerated: they stand for what users have on their disks."""
    stored = ROOT / "tests" / "stored" / f"format-{version}"
    flags = ["--config", stored / "config.yaml", "--max_train_steps", 3]
    flags += ["--pretrained_model_name_or_path", DATA / "base", "--instance_data_dir", DATA / "subject"]
    flags += ["--validation_data_dir", DATA / "held_out"]
    resumed = run_words([*flags, "--output_dir", tmp_path / "a", "--resume_from_checkpoint", stored])
    run_words([*flags, "--output_dir", tmp_path / "b"])
    assert_same(tmp_path / "a", tmp_path / "b", 1e-5)
    assert resumed.progress.metrics[0] == json.loads((stored / "state.json").read_text())["progress"]["metrics"][0]
    run_words([*flags, "--output_dir", tmp_path / "c", "--init_lora", stored, "--learning_rate", 1e-12])
    assert_same(stored, tmp_path / "c", 1e-6)
    assert "Warning" not in capsys.readouterr().out


def test_rotation_touches_only_checkpoints_and_a_run_can_be_made_longer(tmp_path, capsys):
    train(tmp_path / "a", TWO)
    (tmp_path / "a" / "checkpoint-1-keep").mkdir()
    train(
        tmp_path / "a", LATEST + "--max_train_steps 10 --checkpointing_steps 5 --checkpoints_total_limit 2" + SAMPLES
    )
    assert checkpoints(tmp_path / "a") == ["checkpoint-1-keep", "checkpoint-10", "checkpoint-5"]
    assert "changed:" not in capsys.readouterr().out
    train(tmp_path / "b", "--max_train_steps 10")
    assert_same(tmp_path / "a", tmp_path / "b")


def test_changes_are_refused_or_reported_and_take_effect(tmp_path, capsys):
    train(tmp_path, TWO)
    for flags in ("--rank 8", "--train_text_encoder", "--lora_layers to_q", "--max_train_steps 3"):
        with pytest.raises(trainer.UserError, match=flags.split()[0]):
            train(tmp_path, TWO + LATEST + flags)
    run = train(tmp_path, LATEST + "--max_train_steps 5 --learning_rate 0.1 --adam_beta1 0.5")
    assert "changed: --learning_rate, at step 4" in capsys.readouterr().out
    assert (metrics(tmp_path)[-1]["lr"], run.optimizer.param_groups[0]["betas"]) == (0.1, (0.5, 0.999))
    changed = f"--max_train_steps 5 --optimizer lion --instance_data_dir {DATA / 'held_out'}"
    train(tmp_path, f"--resume_from_checkpoint checkpoint-4 {changed}")
    output = capsys.readouterr().out
    assert "changed: --optimizer" in output and "changed: to other photos or captions, at step 4" in output


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("name", ["state.pt", "state.json"])
def test_latest_passes_over_a_damaged_checkpoint(name, tmp_path, capsys):
    train(tmp_path, TWO + LATEST)
    assert "starting afresh" in capsys.readouterr().out
    for folder in ("checkpoint-4", "last-step-4"):
        os.truncate(tmp_path / folder / name, 100)
    with pytest.raises(trainer.UserError, match="checkpoint-4 is damaged"):
        train(tmp_path, TWO + "--resume_from_checkpoint checkpoint-4")
    train(tmp_path, TWO + LATEST)
    output = capsys.readouterr().out
    assert "checkpoint-4 is damaged" in output and "at step 2" in output
    assert_same(tmp_path, tmp_path / "earlier-run-1")


def rewrite_state(folder, **changes):
    (folder / "state.json").write_text(json.dumps(json.loads((folder / "state.json").read_text()) | changes))


def test_a_checkpoint_runs_no_code_and_a_later_format_is_refused(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    train(tmp_path, TWO)
    folder = tmp_path / "last-step-4"
    torch.save(MakesAFolder(), folder / "state.pt")
    rewrite_state(folder, sha256=sha256(folder / "state.pt"))
    with pytest.raises(trainer.UserError, match="Cannot load .*last-step-4"):
        train(tmp_path, TWO + LATEST)
    assert not (tmp_path / "ran").exists()
    rewrite_state(folder, format_version=trainer.CHECKPOINT_FORMAT + 1)
    with pytest.raises(trainer.UserError, match="later version"):
        train(tmp_path, TWO + LATEST)


def test_an_earlier_run_is_moved_aside_and_never_taken_for_latest(tmp_path, capsys):
    train(tmp_path, TWO)
    train(tmp_path, "--seed 1 --checkpointing_steps 2 --checkpoints_total_limit 1")
    earlier = tmp_path / "earlier-run-1"
    assert str(earlier) in capsys.readouterr().out
    assert (checkpoints(earlier), step_of(earlier), metrics(earlier)[-1]["step"]) == (
        ["checkpoint-2", "checkpoint-4"],
        4,
        4,
    )
    assert differ(earlier / "checkpoint-2", tmp_path / "checkpoint-2")
    train(tmp_path, TWO + LATEST + "--seed 1")
    assert "at step 2" in capsys.readouterr().out


def test_a_full_disk_leaves_the_last_checkpoint(tmp_path, monkeypatch):
    save = torch.save

    def fill_up(state, file):
        save(state, file)
        if checkpoints(tmp_path):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(torch, "save", fill_up)
    with pytest.raises(trainer.UserError, match="checkpoint-4 .*No space left"):
        train(tmp_path, TWO + "--checkpoints_total_limit 1")
    assert checkpoints(tmp_path) == ["checkpoint-2"] and not list(tmp_path.glob(".partial*"))
    assert trainer.read_checkpoint(tmp_path / "checkpoint-2").progress.step == 2


def test_at_every_file_operation_there_is_a_whole_checkpoint(tmp_path, monkeypatch):
    """What is on disk before each rename or deletion is what a SIGKILL at that moment would leave."""
    found = []

    def looking(operation):
        def look(*given, **more):
            folders = [tmp_path / name for name in checkpoints(tmp_path)]
            found.append([trainer.read_checkpoint(folder).progress.step for folder in folders])
            assert all((folder / LORA).exists() for folder in folders)
            return operation(*given, **more)

        return look

    for name in ("rename", "replace", "unlink", "rmdir", "fsync"):
        monkeypatch.setattr(os, name, looking(getattr(os, name)))
    train(tmp_path, "--max_train_steps 3 --checkpointing_steps 1 --checkpoints_total_limit 1")
    assert [2, 3] in found and found[-1] == [3]
    assert all(found[found.index([1]) :])


def test_a_crash_saves_the_last_whole_step(tmp_path, monkeypatch):
    compute_loss, calls = trainer.compute_loss, iter(range(3))
    monkeypatch.setattr(trainer, "compute_loss", lambda *given: compute_loss(*given) + 0 * [0, 0][next(calls)])
    with pytest.raises(IndexError):
        train(tmp_path, "--max_train_steps 9")
    assert checkpoints(tmp_path) == ["checkpoint-2"]
