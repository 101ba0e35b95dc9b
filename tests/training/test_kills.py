"""Real processes, killed and resumed."""

import os
import re
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
from forked import Forked
from runs import (
    LAUNCHER,
    PYTHON,
    ROOT,
    SAMPLES,
    SCRIPT,
    assert_same,
    checkpoints,
    metrics,
    train,
    trainer,
    wait_for,
    words,
)

from dreambooth_tools.training import validation
from dreambooth_tools.training.joint import JointOptimizer
from dreambooth_tools.training.steps import SaveOnSignal
from dreambooth_tools.utils import manifest
from dreambooth_tools.utils.files import atomic_write

pytestmark = pytest.mark.usefixtures("no_plot")
FLAGS = "--train_text_encoder --lora_dropout 0.1 --gradient_accumulation_steps 2 --logging_steps 1 --ema_decay 0.9 "
ENDLESS = FLAGS + "--max_train_steps 3000 --dataloader_num_workers 2 --no_cache_latents "
# The trainer with a fourth step that stays in C code for good, as a long backward pass does for a while.
STUCK = """
import hashlib, pathlib, sys, time
import train_dreambooth_lora as trainer
train_step = trainer.train_step
def stuck(run, *rest):
    if run.progress.step == 3:
        (run.folder / "stuck").touch()
        hashlib.pbkdf2_hmac("sha512", b"", b"", 2**31 - 1)
    return train_step(run, *rest)
trainer.train_step = stuck
"""
# The CPU in the place of a Mac's GPU, which would crash where this tells of an operator in a second thread.
AS_ON_A_MAC = """
import threading, torch
import train_dreambooth_lora as trainer
trainer.training.SaveOnSignal.SINGLE_THREADED = ("cpu",)
isfinite = torch.Tensor.isfinite
def watched(tensor):
    print("operator in", threading.current_thread().name)
    return isfinite(tensor)
trainer.before_training = lambda run: setattr(torch.Tensor, "isfinite", watched)
trainer.cli()
"""
# On Windows, psutil's `terminate` is its `kill`. Ctrl-C reaches the script too there, but leaves it no time.
WINDOWS_LAUNCHER = """
import psutil
from accelerate.commands.launch import main
psutil.Process.terminate = psutil.Process.kill
main()
"""
ON_WINDOWS = """
import sys, types
sys.path.insert(0, ".")
import train_dreambooth_lora as trainer
trainer.building.platform = types.SimpleNamespace(system=lambda: "Windows")
trainer.cli()
"""
SLOW_SAVE = 'trainer.save_checkpoint = lambda run: ((run.folder / "saving").touch(), time.sleep(600))\n'


@pytest.fixture
def start(tmp_path):
    """Starts a run into tmp_path/a in a process group of its own, and leaves none behind. A launcher is not forked."""
    processes = []

    def start(command, flags):
        command = [*map(str, command), *words(tmp_path / "a", flags)]
        if command[0] != sys.executable:
            processes.append(Forked(command, tmp_path / "log"))
            return processes[-1]
        # As in a terminal: tests that run in the background would hand down a SIGINT that is ignored.
        heard = (signal.SIGINT, signal.SIGHUP)
        terminal = {
            "start_new_session": True,
            "preexec_fn": lambda: [signal.signal(each, signal.SIG_DFL) for each in heard],
        }
        with (tmp_path / "log").open("w") as log:
            processes.append(subprocess.Popen(command, stdout=log, stderr=log, cwd=ROOT, **terminal))
        return processes[-1]

    yield start
    for process in processes:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)


def assert_resumes_exactly(tmp_path):
    last = max(int(name.split("-")[1]) for name in checkpoints(tmp_path / "a")) + 2
    train(tmp_path / "a", FLAGS + f"--max_train_steps {last} --resume_from_checkpoint latest")
    train(tmp_path / "b", FLAGS + f"--max_train_steps {last}")
    assert_same(tmp_path / "a", tmp_path / "b")
    assert [line["step"] for line in metrics(tmp_path / "a")] == list(range(1, last + 1))
    assert {path.name for path in tmp_path.glob("a/.*")} == {manifest.NAME, ".status.json"}


@pytest.mark.slow
def test_sigkill_amid_a_save(start, tmp_path):
    process = start([SCRIPT], ENDLESS + "--checkpointing_steps 1 --checkpoints_total_limit 1")
    wait_for(lambda: list(tmp_path.glob("a/checkpoint-[2-9]")) and list(tmp_path.glob("a/.partial-*")), process)
    process.kill()
    assert process.wait(60) == -signal.SIGKILL
    assert_resumes_exactly(tmp_path)


@pytest.mark.slow
def test_ctrl_c_under_the_launcher(start, tmp_path):
    process = start([*LAUNCHER, SCRIPT], ENDLESS)
    wait_for(lambda: "| 3/3000" in (tmp_path / "log").read_text(), process)
    os.killpg(process.pid, signal.SIGINT)
    assert process.wait(60) == 130
    assert "Traceback" not in (tmp_path / "log").read_text()
    assert_resumes_exactly(tmp_path)


@pytest.mark.slow
def test_a_closed_terminal_under_the_launcher_saves_and_a_second_run_is_refused_until_then(start, tmp_path):
    process = start([*LAUNCHER, SCRIPT], ENDLESS)
    wait_for(lambda: "| 3/3000" in (tmp_path / "log").read_text(), process)
    (worker,) = psutil.Process(process.pid).children()
    with pytest.raises(trainer.UserError, match="Another run is using --output_dir"):
        train(tmp_path / "a")
    os.killpg(process.pid, signal.SIGHUP)
    process.wait(60)
    deadline = time.monotonic() + 60
    while worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not (tmp_path / "a" / "earlier-run-1").exists()
    assert_resumes_exactly(tmp_path)


def test_under_nohup_a_hangup_changes_nothing(tmp_path, monkeypatch, request):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    request.addfinalizer(lambda: signal.signal(signal.SIGHUP, before))
    monkeypatch.setattr(trainer, "after_step", lambda *_: os.kill(os.getpid(), signal.SIGHUP))
    monkeypatch.setattr(os, "_exit", lambda _: None)  # reached only if this test fails, when it would end pytest
    assert train(tmp_path, "--max_train_steps 3").progress.step == 3 and checkpoints(tmp_path) == []


@pytest.mark.slow
def test_sigterm_does_not_wait_for_the_step(start, tmp_path):
    process = start(["-c", STUCK + "trainer.cli()"], ENDLESS)
    wait_for((tmp_path / "a" / "stuck").exists, process)
    process.terminate()
    assert process.wait(60) == 128 + signal.SIGTERM
    assert checkpoints(tmp_path / "a") == ["checkpoint-3"]
    assert_resumes_exactly(tmp_path)


@pytest.mark.slow
def test_on_a_mac_the_main_thread_saves(start, tmp_path, on_cpu):
    process = start(["-c", AS_ON_A_MAC], ENDLESS)
    wait_for(lambda: "| 3/3000" in (tmp_path / "log").read_text(), process)
    process.terminate()
    assert process.wait(60) == 128 + signal.SIGTERM
    assert set(re.findall(r"operator in (\S+)", (tmp_path / "log").read_text())) == {"MainThread"}
    assert_resumes_exactly(tmp_path)


@pytest.mark.slow
def test_on_windows_the_launcher_kills_at_once_which_the_run_has_said(start, tmp_path):
    (tmp_path / "script.py").write_text(ON_WINDOWS)
    command = [*PYTHON, "-c", WINDOWS_LAUNCHER, "--quiet", "--num_processes", 1, tmp_path / "script.py"]
    process = start(command, ENDLESS + "--checkpointing_steps 2")
    wait_for(lambda: "| 3/3000" in (tmp_path / "log").read_text(), process)
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 130
    printed = (tmp_path / "log").read_text()
    assert "start it with python instead" in printed and "Stopped. Saved" not in printed
    assert_resumes_exactly(tmp_path)


@pytest.mark.slow
def test_only_a_second_sigint_leaves_without_saving(start, tmp_path):
    process = start(["-c", STUCK + SLOW_SAVE + "trainer.cli()"], ENDLESS)
    wait_for((tmp_path / "a" / "stuck").exists, process)
    process.send_signal(signal.SIGINT)
    wait_for((tmp_path / "a" / "saving").exists, process)
    process.terminate()
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(1)
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 130


def signalled_in(method, owner, tmp_path, monkeypatch):
    """Train in this process, where a thread stops the run as a signal's does, once step 3 is within this method."""
    real, runs, threads = getattr(owner, method), [], []

    def within(*given, **more):
        result = real(*given, **more)
        if runs[0].progress.step == 2 + (method != "step") and not threads:
            threads.append(threading.Thread(target=SaveOnSignal(runs[0], trainer.save_checkpoint, exits=True).stop))
            threads[0].start()
            threads[0].join(1 if method == "step" else 60)  # amid the optimizer's step it must wait
        return result

    def wait_for_the_save(run, validation):
        for thread in threads:
            thread.join()
        return log_validation(run, validation)

    log_validation = trainer.log_validation
    with monkeypatch.context() as patch:
        patch.setattr(trainer, "before_training", runs.append)
        patch.setattr(trainer, "log_validation", wait_for_the_save)
        patch.setattr(owner, method, lambda *a, **k: within(*a, **k) if runs else real(*a, **k))
        # The real one ends the process, as other tests see. This run goes on, to be the unbroken one.
        patch.setattr(os, "_exit", lambda _: runs.append(len(runs[0].accelerator.trackers)))
        train(tmp_path / "whole", FLAGS + SAMPLES + "--max_train_steps 4 --validation_steps 3 --report_to tensorboard")
    return runs[1]


@pytest.mark.slow
@pytest.mark.parametrize(("owner", "method"), [(JointOptimizer, "step"), (validation, "save_png")])
def test_a_signal_amid_the_optimizer_or_the_average_saves_a_whole_step(owner, method, tmp_path, monkeypatch):
    open_trackers = signalled_in(method, owner, tmp_path, monkeypatch)
    assert checkpoints(tmp_path / "whole") == ["checkpoint-3"] and open_trackers == 0
    train(
        tmp_path / "b", FLAGS + f"--max_train_steps 4 --resume_from_checkpoint {tmp_path / 'whole' / 'checkpoint-3'}"
    )
    assert_same(tmp_path / "whole", tmp_path / "b")


def test_a_file_is_on_the_disk_before_it_takes_its_name(tmp_path, monkeypatch):
    synced = []
    # The real one also waits for the disk, which no test can see.
    monkeypatch.setattr(os, "fsync", lambda file: synced.append((os.fstat(file).st_ino, (tmp_path / "a").exists())))
    with atomic_write(tmp_path / "a") as aside:
        aside.mkdir()
        (aside / "state").write_text("x")
    assert synced == [((tmp_path / "a" / "state").stat().st_ino, False)]
