"""`main()` as a notebook or another program calls it."""

import base64
import io
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import nbformat
import pytest
import torch
from demo_judge import place_of
from nbclient import NotebookClient
from PIL import Image
from runs import DATA, PROMPT, ROOT, assert_same, checkpoints, step_of, train, trainer, words

pytestmark = pytest.mark.usefixtures("no_plot")
# The first cell run after a press on Stop, which a kernel turns into SIGINT.
STOP = """
import os, signal, threading
import train_dreambooth_lora as trainer
def press_stop(run, metrics):
    if run.progress.step == 3:
        threading.Timer(0.01, os.kill, (os.getpid(), signal.SIGINT)).start()
trainer.after_step = press_stop
"""


@pytest.mark.slow
def test_the_notebook_survives_stop_and_ends_in_a_picture(tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    book = nbformat.read(ROOT / "examples" / "notebook.ipynb", 4)
    _, settings, training, progress, drawing = (cell for cell in book.cells if cell.cell_type == "code")
    settings.source += f"""
base, photos, output, guidance = "data/base", "data/subject", {str(tmp_path)!r}, 2
subject, its_class, scene = {PROMPT!r}, "a photo of ball", "{PROMPT} in the snow"
more_flags = "--max_train_steps 20 --num_validation_images 1 --validation_inference_steps 2".split()
{STOP}"""
    stopped = nbformat.v4.new_code_cell(training.source, metadata={"tags": ["raises-exception"]})
    book.cells.insert(book.cells.index(training), stopped)
    NotebookClient(book, timeout=300, resources={"metadata": {"path": ROOT / "examples"}}).execute()
    assert stopped.outputs[-1].ename == "KeyboardInterrupt"
    printed = "".join(output.get("text", "") for output in training.outputs if output.name == "stdout")
    assert "and --preset subject" in printed and "Resuming from" in printed
    assert "step 20 of 20" in printed.splitlines()[-1]
    assert step_of(tmp_path) == 20 and "image/png" in progress.outputs[-1].data
    assert place_of(Image.open(io.BytesIO(base64.b64decode(drawing.outputs[-1].data["image/png"])))) == "in the snow"


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("moment", ["train_step", "after_step"])
def test_an_interrupt_saves_a_whole_step_and_is_raised(moment, tmp_path, monkeypatch, request):
    real, before = getattr(trainer, moment), signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))

    def interrupted(run, *rest):
        if run.progress.step == 2:
            os.kill(os.getpid(), signal.SIGINT)
        return real(run, *rest)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(trainer, moment, interrupted)
        train(tmp_path / "a", "--max_train_steps 4")
    assert checkpoints(tmp_path / "a") == ["checkpoint-2"]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    train(tmp_path / "a", "--max_train_steps 4 --resume_from_checkpoint latest")
    train(tmp_path / "b", "--max_train_steps 4")
    assert_same(tmp_path / "a", tmp_path / "b")


@pytest.mark.slow
@pytest.mark.oldest
def test_main_runs_in_a_thread_and_again_in_other_precisions(tmp_path):
    with ThreadPoolExecutor(1) as thread:
        runs = [thread.submit(train, tmp_path / "a", "--resolution 8").result()]
    runs += [train(tmp_path / name, f"--resolution 8 --mixed_precision {name}") for name in ("bf16", "fp16")]
    runs.append(train(tmp_path / "b", "--resolution 8"))
    assert [run.family.denoiser.dtype for run in runs] == [torch.float32, torch.bfloat16, torch.float16, torch.float32]
    assert_same(tmp_path / "a", tmp_path / "b")


def test_options_set_by_hand_are_read_as_their_flags_and_the_run_prints_briefly(tmp_path):
    args = trainer.parse_args(words("unused", "--hub_token hf_secret --validation_inference_steps 1"))
    args.validation_prompt, args.lora_layers, args.num_validation_images = "a ball", "to_q", "1"
    args.output_dir, args.validation_data_dir = tmp_path, DATA / "held_out"
    run = trainer.main(args)
    assert [Image.open(path).text["prompt"] for path in tmp_path.glob("samples/*")] == ["a ball"] * 2
    assert all(".to_q." in name for name in run.weights.parameters)
    assert "step 2 of 2" in repr(run) and len(repr(run)) < 200 and "hf_secret" not in repr(run)
    args.rank = 0
    with pytest.raises(trainer.UserError, match="--rank"):
        trainer.main(args)
