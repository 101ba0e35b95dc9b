"""Two real processes over gloo."""

import re
import signal

import pytest
import tiny
import torch
from forked import Forked, finish, two_processes
from PIL import Image
from runs import (
    LINEAR,
    ROOT,
    SAMPLES,
    SCRIPT,
    assert_same,
    checkpoints,
    free_port,
    launch,
    metrics,
    pairs,
    prior,
    torchrun,
    train,
    wait_for,
    words,
)
from safetensors.torch import load_file

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_plot", "on_cpu")]


def two():
    return torchrun("--nproc_per_node", 2, "--master_port", free_port())


MEMORY_OPTIONS = "--blocks_to_swap 3 --swap_text_encoders --batch_splits 3"


@pytest.mark.parametrize(("name", "memory_options"), [("sdxl", ""), ("flux", MEMORY_OPTIONS)])
def test_two_processes_equal_one_and_resume_as_one(name, memory_options, tiny_model, tmp_path):
    flags = LINEAR + prior(tmp_path / "class", 5) + f"--pretrained_model_name_or_path {tiny_model(name)} "
    flags += "--train_text_encoder --text_encoder_lr 1e-2 --gradient_accumulation_steps 2 --max_train_steps 3 "
    flags += "--output_preservation_weight 1 --export_steps 1 "
    flags += "--checkpointing_steps 2 --lr_scheduler linear --lr_warmup_steps 0 --validation_steps 2" + SAMPLES
    unseeded = words(tmp_path / "two", flags + f"--train_batch_size 2 --logging_steps 1 {memory_options}")
    del unseeded[unseeded.index("--seed") : unseeded.index("--seed") + 2]
    printed = finish(two_processes([SCRIPT, *unseeded], tmp_path / "log"), tmp_path / "log")
    assert printed.count("x processes 2") == 1
    assert set(re.findall(r"Class images: .*?/(\d+) ", printed)) == {"3"}  # the first process's share
    assert [line["step"] for line in metrics(tmp_path / "two")] == [1, 2, 3]
    pictures = [Image.open(path).tobytes() for path in (tmp_path / "class").iterdir()]
    assert len(set(pictures)) == len(pictures) == 5
    flags += f"--train_batch_size 4 --seed {re.search('with seed ([0-9]+)', printed)[1]} "
    train(tmp_path / "one", flags)
    train(tmp_path / "resumed", flags + f"--resume_from_checkpoint {tmp_path / 'two/checkpoint-2'}")
    assert_same(tmp_path / "one", tmp_path / "two", 1e-5)
    assert_same(tmp_path / "one", tmp_path / "resumed", 1e-5)
    assert metrics(tmp_path / "two")[-1]["loss"] == pytest.approx(metrics(tmp_path / "one")[-1]["loss"], rel=1e-4)


@pytest.mark.parametrize("name", ["flux2", "chroma", "krea2", "qwen_edit_plus", "flux3", "wan22"])
def test_two_processes_equal_one_on_the_later_families_and_on_pairs(name, tiny_model, tmp_path):
    flags = LINEAR + f"--pretrained_model_name_or_path {tiny_model(name)} --resolution 16 --max_train_steps 3 "
    flags += pairs() * (name in tiny.EDITORS)
    finish(two_processes([SCRIPT, *words(tmp_path / "two", flags)], tmp_path / "log"), tmp_path / "log")
    train(tmp_path / "one", flags + "--train_batch_size 4")
    assert_same(tmp_path / "one", tmp_path / "two", 1e-5)


def test_a_signal_to_the_second_process_saves_and_ends_both(tmp_path):
    command = [SCRIPT, *words(tmp_path / "out", "--max_train_steps 3000 --logging_steps 1")]
    first, second = two_processes(command, tmp_path / "log")
    try:
        wait_for(lambda: "| 3/3000" in (tmp_path / "log").read_text(), first)
        second.send_signal(signal.SIGHUP)
        assert (first.wait(120), second.wait(120)) == (128 + signal.SIGTERM, 128 + signal.SIGHUP)
    finally:
        first.kill()
        second.kill()
    assert len(checkpoints(tmp_path / "out")) == 1
    assert [line["step"] for line in metrics(tmp_path / "out")][:3] == [1, 2, 3]  # the first process alone writes


FAILING = f"""
import sys
sys.path.insert(0, {str(ROOT)!r})
import train_dreambooth_lora as trainer
def fail(run, metrics):
    if run.accelerator.process_index == 1 and run.progress.step == 2:
        raise trainer.UserError("the second process failed")
trainer.after_step = fail
trainer.cli()
"""


def test_an_error_in_the_second_process_ends_both(tmp_path):
    (tmp_path / "failing.py").write_text(FAILING)
    result = launch(tmp_path / "out", "--max_train_steps 3000", two(), tmp_path / "failing.py")
    assert result.returncode != 0 and "Error: the second process failed" in result.stderr
    assert checkpoints(tmp_path / "out") == ["checkpoint-2"]


EDITED = """
import edits
import train_dreambooth_lora as trainer
for edit in (edits.pixel_loss, edits.aligned_features):
    edit(lambda name, value: setattr(trainer, name, value))
trainer.cli()
"""


def test_a_loss_that_decodes_and_has_a_head_of_its_own_trains_on_two_processes_as_on_one(tiny_model, tmp_path):
    flags = LINEAR + f"--pretrained_model_name_or_path {tiny_model('flux')} --resolution 16 --train_text_encoder "
    two = two_processes(["-c", EDITED, *words(tmp_path / "two", flags + "--train_batch_size 1")], tmp_path / "log")
    finish([*two, Forked(["-c", EDITED, *words(tmp_path / "one", flags)], tmp_path / "log")], tmp_path / "log")
    assert_same(tmp_path / "one", tmp_path / "two", 1e-5)
    heads = [load_file(tmp_path / name / "extra_parameters.safetensors") for name in ("one", "two")]
    torch.testing.assert_close(*heads, atol=1e-5, rtol=0)
    assert {"pixel_error", "distance"} <= metrics(tmp_path / "two")[-1].keys()
