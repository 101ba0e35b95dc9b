"""However a run ends, the user has the weights; and what cannot work fails before it starts."""

import io
import json
import os
import shutil
import sys

import accelerate
import diffusers
import pytest
import torch
from PIL import Image, ImageOps
from runs import (
    DATA,
    FULL_GPU,
    KOHYA,
    LORA,
    SAMPLES,
    assert_same,
    checkpoints,
    lora,
    metrics,
    replace_everywhere,
    snapshot,
    step_of,
    train,
    trainer,
    words,
)
from safetensors.torch import load_file

from dreambooth_tools.sampling.sampler import Sampler
from dreambooth_tools.sampling.scores import Scorer
from dreambooth_tools.training.joint import JointOptimizer
from dreambooth_tools.training.validation import Validation
from dreambooth_tools.utils.errors import as_user_error

LATEST = " --resume_from_checkpoint latest "
HELD_OUT = f" --validation_data_dir {DATA / 'held_out'} "


def command(monkeypatch, output, flags):
    """The command's exit code, or its one line."""
    monkeypatch.setattr("sys.argv", ["script", *words(output, flags)])
    try:
        return trainer.cli() or 0
    except SystemExit as exit:
        return exit.code


def failing(error):
    def fail(*_, **__):
        raise error

    return fail


# The weights come first


@pytest.mark.slow
def test_the_state_and_the_lora_are_on_disk_before_any_sample_of_their_step(tmp_path, monkeypatch, no_plot):
    """What is on disk when sampling begins is what a SIGKILL in it would leave."""
    flags = SAMPLES + HELD_OUT + "--max_train_steps 4 --validation_steps 2 --checkpointing_steps 2 --ema_decay 0.5 "
    draw = Validation.generate_samples

    def copy_the_folder(validation, run):
        shutil.copytree(run.folder, tmp_path / f"killed-at-{run.progress.step}")
        return draw(validation, run)

    with monkeypatch.context() as patch:
        patch.setattr(Validation, "generate_samples", copy_the_folder)
        train(tmp_path / "whole", flags)
    assert checkpoints(tmp_path / "killed-at-2") == ["checkpoint-2"]
    assert_same(tmp_path / "whole", tmp_path / "killed-at-4" / "last-step-4")
    assert_same(tmp_path / "killed-at-4", tmp_path / "killed-at-4" / "best")
    for folder in (tmp_path / "killed-at-2", tmp_path / "killed-at-4"):
        run = train(folder, flags + LATEST)
        assert [record["step"] for record in run.progress.validations] == [0, 2, 4]
        assert_same(tmp_path / "whole", folder)
        assert_same(tmp_path / "whole" / "best", folder / "best")


def test_out_of_memory_in_the_last_samples_leaves_the_lora(tmp_path, monkeypatch, no_plot):
    monkeypatch.setattr(Validation, "generate_samples", failing(torch.OutOfMemoryError()))
    assert command(monkeypatch, tmp_path, "--final_validation_prompt a --validation_inference_steps 1").startswith(
        "Error: out of memory"
    )
    assert step_of(tmp_path) == 2 and checkpoints(tmp_path) == []


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("flags", ["--checkpointing_steps 2", SAMPLES + HELD_OUT, "--full_finetune"])
def test_a_finished_command_has_nothing_to_do(flags, tmp_path, monkeypatch, capsys, no_plot):
    train(tmp_path, flags + LATEST)
    before = snapshot(tmp_path)
    assert train(tmp_path, flags + LATEST).progress.step == 2
    replace_everywhere(monkeypatch, "load_pipeline", lambda *_: pytest.fail("the model was loaded"))
    assert command(monkeypatch, tmp_path, flags + LATEST) == 0
    assert snapshot(tmp_path) == before and capsys.readouterr().out.count("Nothing to do") == 2


def test_a_finished_run_is_exported_again_if_its_lora_is_gone_or_wanted_in_another_form(tmp_path, baseline, no_plot):
    train(tmp_path)
    (tmp_path / LORA).unlink()
    train(tmp_path, LATEST)
    assert_same(tmp_path, baseline(""))
    train(tmp_path, LATEST + "--save_dtype bf16")
    assert {value.dtype for value in lora(tmp_path).values()} == {torch.bfloat16}
    before = snapshot(tmp_path)
    train(tmp_path, LATEST + "--save_dtype bf16")
    assert snapshot(tmp_path) == before


def test_a_failed_upload_is_tried_again(hub, tmp_path, monkeypatch, no_plot):
    hub.refuses_commits = True
    assert command(monkeypatch, tmp_path / "out", LATEST + "--push_to_hub").startswith("Error: --push_to_hub failed")
    hub.refuses_commits = False
    assert command(monkeypatch, tmp_path / "out", LATEST + "--push_to_hub") == 0 and hub.files.pop(LORA)
    assert command(monkeypatch, tmp_path / "out", LATEST + "--push_to_hub") == 0 and LORA not in hub.files


@pytest.mark.slow
def test_a_finished_run_goes_on_bit_for_bit(tmp_path, no_plot):
    flags = LATEST + "--ema_decay 0.5 --lora_dropout 0.1 --checkpointing_steps 2 --checkpoints_total_limit 1 "
    train(tmp_path / "a", flags + "--max_train_steps 3")
    assert checkpoints(tmp_path / "a") == ["checkpoint-2"]
    run = train(tmp_path / "a", flags + "--max_train_steps 5 --logging_steps 1")
    assert [line["step"] for line in run.progress.metrics] == [3, 4, 5]
    train(tmp_path / "b", flags + "--max_train_steps 5")
    assert_same(tmp_path / "a", tmp_path / "b")
    assert [path.name for path in tmp_path.glob("a/last-step-*")] == ["last-step-5"]


@pytest.mark.parametrize("steps", [2, 9])
def test_latest_refuses_a_finished_run_of_another_subject(steps, photos, tmp_path, no_plot):
    flags = LATEST + f"--instance_data_dir {photos} "
    train(tmp_path / "out", flags)
    before, flags = snapshot(tmp_path / "out"), flags + f"--max_train_steps {steps} "
    with pytest.raises(trainer.UserError, match="end of a run on another --instance_prompt"):
        train(tmp_path / "out", flags + "--instance_prompt 'a photo of zwx cone'")
    ImageOps.invert(Image.open(photos / "0.png")).save(photos / "0.png")  # the same name and size
    with pytest.raises(trainer.UserError, match="end of a run on other photos"):
        train(tmp_path / "out", flags)
    assert snapshot(tmp_path / "out") == before


def test_latest_refuses_a_killed_run_of_another_subject_and_keeps_its_checkpoint(tmp_path, monkeypatch, no_plot):
    flags = "--max_train_steps 4 --checkpointing_steps 1 --checkpoints_total_limit 1 "
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(trainer, "after_step", lambda run, _: 1 / (2 - run.progress.step))
        train(tmp_path, flags + LATEST)
    before = snapshot(tmp_path)
    for other in ("--instance_prompt 'a photo of zwx cone'", f"--instance_data_dir {DATA / 'second_subject'}"):
        with pytest.raises(trainer.UserError, match="checkpoint-1 is part of a run on .* give that flag checkpoint-1"):
            train(tmp_path, flags + LATEST + other)
    assert snapshot(tmp_path) == before
    assert train(tmp_path, flags + other + " --resume_from_checkpoint checkpoint-1").progress.step == 4


def test_the_state_is_saved_whatever_the_export_does(tmp_path, monkeypatch, capsys, no_plot):
    flags = LATEST + "--lora_alpha 1e5 --checkpointing_steps 1 --learning_rate 1e-9 --save_dtype fp16 "
    train(tmp_path / "fits", flags)
    assert {value.item() for key, value in load_file(tmp_path / "fits" / KOHYA).items() if "alpha" in key} == {1e5}

    def outgrow_fp16(run, _):
        next(value for name, value in run.weights.live().items() if "lora_B" in name)[0, 0] = 10

    monkeypatch.setattr(trainer, "after_step", outgrow_fp16)
    with pytest.raises(trainer.UserError, match="too large for --save_dtype fp16. Choose fp32"):
        train(tmp_path / "out", flags + "--max_train_steps 1")
    assert capsys.readouterr().out.count("The run goes on") == 1
    assert trainer.read_checkpoint(tmp_path / "out" / "checkpoint-1").progress.step == 1
    train(tmp_path / "out", flags + "--max_train_steps 1 --save_dtype fp32")
    assert max(value.max() for value in lora(tmp_path / "out").values()) == 10 * 1e5 / 4


def test_the_lora_is_exported_whatever_becomes_of_the_state(tmp_path, monkeypatch, capsys, no_plot):
    monkeypatch.setattr(torch, "save", failing(OSError("No space left on device")))
    train(tmp_path)
    assert step_of(tmp_path) == 2 and "Saving the last step's state failed" in capsys.readouterr().out


def test_a_pipeline_is_exported_from_casts_after_its_state_is_safe(tmp_path, monkeypatch, no_plot):
    seen, save = [], diffusers.DiffusionPipeline.save_pretrained

    def look(pipe, folder):
        seen.append(torch.load(tmp_path / "last-step-2" / "state.pt", "cpu")["weights"]["live"]["unet.conv_in.weight"])
        seen.append(pipe.unet.conv_in.weight.detach().cpu().clone())
        save(pipe, folder)

    monkeypatch.setattr(diffusers.DiffusionPipeline, "save_pretrained", look)
    live = train(tmp_path, "--full_finetune --save_dtype bf16").family.denoiser.conv_in.weight.cpu()
    assert all(torch.equal(weight, live) for weight in seen) and not torch.equal(live, live.bfloat16().float())
    assert torch.equal(load_file(next(tmp_path.glob("unet/*.safetensors")))["conv_in.weight"], live.bfloat16())
    assert {value.dtype for value in load_file(next(tmp_path.glob("text_encoder/*.safetensors"))).values()} == {
        torch.bfloat16
    }


# A side job never ends a run


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    ("owner", "name", "job"),
    [
        (None, "draw_progress", "Drawing progress.png"),
        (None, "usage_snippet", "Writing the model card"),
        (None, "save_png", "Saving a sample"),
        (Scorer, "__call__", "Scoring"),
        (accelerate.tracking.TensorBoardTracker, "log", "The tracker tensorboard"),
        (accelerate.tracking.TensorBoardTracker, "log_images", "The tracker tensorboard"),
        (accelerate.tracking.TensorBoardTracker, "finish", "The tracker tensorboard"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_failed_side_job_gives_one_warning(owner, name, job, baseline, hub, tmp_path, monkeypatch, capsys, no_plot):
    if owner:
        monkeypatch.setattr(owner, name, failing(RuntimeError("it broke")))
    else:
        replace_everywhere(monkeypatch, name, failing(RuntimeError("it broke")))
    flags = "--validation_prompt a --validation_inference_steps 1 --num_validation_images 1 --report_to tensorboard"
    train(tmp_path, flags + " --push_to_hub")
    warnings = [line for line in capsys.readouterr().out.splitlines() if "Warning" in line and "too short" not in line]
    assert warnings == [f"Warning: {job} failed (it broke). The run goes on."]
    assert LORA in hub.files
    assert_same(tmp_path, baseline(""))


def test_the_picture_takes_a_sliver_and_a_photo_that_has_gone(photos, tmp_path, monkeypatch, capsys):
    Image.new("RGB", (20000, 10)).save(photos / "sliver.png")
    monkeypatch.setattr(trainer, "before_training", lambda _: (photos / "0.png").unlink())
    train(tmp_path / "out", f"--instance_data_dir {photos}")
    assert (tmp_path / "out" / "progress.png").exists() and "failed" not in capsys.readouterr().out


def broken_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    return open(writer, "w")


def closed_file():
    with io.StringIO() as file:
        return file


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("stream", [broken_pipe, closed_file, lambda: None])
@pytest.mark.parametrize("name", ["stdout", "stderr"])
def test_a_closed_console(name, stream, tmp_path, monkeypatch, capsys, no_plot):
    monkeypatch.setattr(sys, name, console := stream())
    train(tmp_path, "--max_train_steps 1")
    assert step_of(tmp_path) == 1
    assert "".join(capsys.readouterr()).count("The console failed") == (console is not None)


def test_a_console_that_lacks_the_prompts_letters(tmp_path, monkeypatch, no_plot):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(printed := io.BytesIO(), "cp1252"))
    train(tmp_path, "--instance_prompt 'sks 犬'")
    assert rb"sks \u72ac" in printed.getvalue() and "sks 犬" in (tmp_path / "README.md").read_text()


# What cannot work fails at the start


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        (
            "sd",
            "--final_validation_prompt a --validation_sampler ddim --validation_inference_steps 1000",
            "1000 steps",
        ),
        ("sd3", "--final_validation_prompt a --validation_width 8192", "Cannot generate 8192 x 32 px"),
        ("sd3", "--validation_prompt a --validation_width 8192", "Cannot generate 8192 x 32 px"),
        ("sd3", "--aspect_ratio_buckets 32,1024", "no side over 768 px"),
    ],
)
def test_settings_that_cannot_work_fail_before_anything_moves(
    name, flags, message, tiny_model, baseline, tmp_path, monkeypatch, no_plot
):
    shutil.copytree(baseline(""), tmp_path, dirs_exist_ok=True)
    before = snapshot(tmp_path)
    monkeypatch.setattr(trainer, "compute_loss", lambda *_: pytest.fail("it trained"))
    line = command(monkeypatch, tmp_path, f"--pretrained_model_name_or_path {tiny_model(name)} {flags}")
    assert message in line and "--" in line and "\n" not in line and snapshot(tmp_path) == before


def test_start_up_does_not_grow_with_the_steps(tmp_path, baseline, monkeypatch, no_plot):
    made, example = [], trainer.DreamBoothDataset.example
    flags = "--random_flip --caption_dropout 1e-9 "

    def count(*given, **more):
        made.append(None)
        assert len(made) < 25_000
        return example(*given, **more)

    def stop(run, _):
        assert run.family.pipe.text_encoder is None and "" in run.cache.entries
        if run.progress.step == 2:
            torch.testing.assert_close(run.weights.live(), short.weights.live())
            raise StopIteration

    short = train(tmp_path, flags)
    monkeypatch.setattr(trainer.DreamBoothDataset, "example", count)
    monkeypatch.setattr(trainer, "after_step", stop)
    with pytest.raises(StopIteration):
        train(tmp_path, flags + "--max_train_steps 1e9")


@pytest.mark.parametrize("place", ["compute_loss", "decode"])
@pytest.mark.parametrize("allocate", [lambda: torch.empty(2**60, dtype=torch.uint8), lambda: bytearray(2**60)])
def test_running_out_of_main_memory_gets_one_line(place, allocate, tmp_path, monkeypatch):
    monkeypatch.setattr(*((Image, "open") if place == "decode" else (trainer, place)), lambda *_: allocate())
    assert command(monkeypatch, tmp_path, "").startswith("Error: out of main memory. Try")


@pytest.mark.parametrize("words", FULL_GPU)
def test_a_full_card_gets_one_line_whichever_library_finds_it(words, tmp_path, monkeypatch, no_plot):
    monkeypatch.setattr(Sampler, "draw_batch", failing(RuntimeError(words)))
    assert command(monkeypatch, tmp_path, SAMPLES).startswith("Error: out of memory. Try --gpu_memory_gb auto")
    with pytest.raises(RuntimeError, match=words[:12]), as_user_error("Cannot generate", "Change the sampler."):
        failing(RuntimeError(words))()


def test_a_caption_that_is_not_valid_text_is_named(photos, tmp_path, no_model):
    (photos / "metadata.jsonl").write_text(json.dumps({"file_name": "0.png", "text": "sks \ud83d"}))
    with pytest.raises(trainer.UserError, match="metadata.jsonl, line 1: the caption is not valid text"):
        train(tmp_path / "out", f"--instance_data_dir {photos}")


def test_a_crash_inside_the_optimizers_step_saves_no_torn_state(tmp_path, monkeypatch):
    step = JointOptimizer.step
    steps = iter([step, step, step, failing(RuntimeError("torn"))])
    monkeypatch.setattr(JointOptimizer, "step", lambda self: next(steps)(self))
    with pytest.raises(RuntimeError, match="torn"):
        train(tmp_path, "--max_train_steps 9 --checkpointing_steps 2 --logging_steps 1")
    assert checkpoints(tmp_path) == ["checkpoint-2"] and metrics(tmp_path)[-1]["step"] == 3
