"""The status that a run keeps in its folder, and the file that stops it."""

import subprocess
from types import SimpleNamespace

import pytest
from runs import PYTHON, SAMPLES, SCRIPT, checkpoints, train, trainer, wait_for, words

from dreambooth_tools.reports.live import Watcher
from dreambooth_tools.reports.reporting import finish_stopped_run
from dreambooth_tools.status import STOP_FILE, Status
from dreambooth_tools.training.folder import RunFolder
from dreambooth_tools.training.schedules import Plan
from dreambooth_tools.training.state import Progress
from dreambooth_tools.utils.console import progress_bar
from dreambooth_tools.utils.errors import UserError

pytestmark = pytest.mark.usefixtures("no_plot")


def test_a_finished_run_has_its_scores_in_words(tiny_model, tmp_path, capsys):
    (tmp_path / STOP_FILE).touch()  # which an earlier run never saw
    train(tmp_path, f"{SAMPLES} --validation_steps 1 --subject_score_model {tiny_model('dino')}")
    status = Status.read(tmp_path)
    printed = capsys.readouterr().out
    assert (status.state, status.step, status.steps, status.seconds_left) == ("finished", 2, 2, None)
    assert list(status.scores_in_words) == ["0", "1", "2"]
    assert all(text and text in printed for text in status.scores_in_words.values())


def test_a_failed_run_has_its_line(tmp_path):
    with pytest.raises(UserError) as error:
        train(tmp_path, "--noise_offset 1e30")
    assert (Status.read(tmp_path).state, Status.read(tmp_path).error) == ("failed", str(error.value))


def test_a_run_that_is_finished_by_hand_says_so(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(trainer, "log_validation", lambda run, _: run.progress.step == 1 and interrupt())
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path)
    assert Status.read(tmp_path).state == "stopped"
    finish_stopped_run(RunFolder.find(tmp_path))
    assert (Status.read(tmp_path).state, Status.read(tmp_path).step) == ("finished", 1)


def test_the_time_left_counts_steps_and_validations_apart(tmp_path):
    progress = Progress()
    validation = SimpleNamespace(plan=Plan(100, 1, 1), interval=25, scorer=None, is_due=lambda step: step % 25 == 0)
    watcher = Watcher(tmp_path, progress, validation)
    watcher.look(600)
    assert "loading" in watcher.status.phase
    with progress_bar("Steps", total=100):
        for progress.step in range(31):
            if validation.is_due(progress.step):
                with progress_bar("Samples", total=8):
                    watcher.look(40)
                    assert watcher.status.phase == "Drawing samples, 0 of 8"
                progress.validations.append({"step": progress.step, "scores": {}})
            if progress.step < 30:
                watcher.look(2 if progress.step else 90)  # the first step compiles
        watcher.look()
        watcher.write()
    assert (watcher.status.phase, watcher.status.seconds_left) == ("Training", 70 * 2 + 3 * 40)


@pytest.mark.slow
@pytest.mark.parametrize("is_killed", [False, True])
def test_the_stop_file_saves_and_a_kill_is_told_from_it(is_killed, tmp_path):
    with subprocess.Popen([*PYTHON, SCRIPT, *words(tmp_path, "--max_train_steps 5000")]) as process:
        wait_for(lambda: (Status.read(tmp_path) or Status()).step, process)
        assert Status.read(tmp_path).state == "running"
        process.kill() if is_killed else (tmp_path / STOP_FILE).touch()
    status = Status.read(tmp_path)
    assert status.state == ("killed" if is_killed else "stopped")
    assert checkpoints(tmp_path) == ([] if is_killed else [f"checkpoint-{status.step}"])
