"""Fixtures that all tests share."""

import os

# Set before the libraries are imported. One thread, since two tests run at a time and results must repeat exactly.
os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", ACCELERATE_USE_CPU="true")

import gc
import shutil

import hypothesis
import pytest

pytest.register_assert_rewrite("runs")

import runs  # noqa: E402
import tiny  # noqa: E402

hypothesis.settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def frozen_imports():
    """The trainer collects garbage often, which is slow while every imported module has to be walked."""
    gc.freeze()


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a tiny random pipeline or scorer, by name."""
    root = tmp_path_factory.mktemp("models")

    def folder(name):
        if not (root / name).exists():
            tiny.save(name, root / name)
        return root / name

    return folder


@pytest.fixture
def photos(tmp_path):
    """A folder with the demo's five pictures and no captions."""
    return shutil.copytree(runs.DATA / "subject", tmp_path / "photos", ignore=shutil.ignore_patterns("*.txt"))


@pytest.fixture
def no_model(monkeypatch):
    """Fail if the base is loaded: for mistakes that must be found before."""
    monkeypatch.setattr(runs.trainer, "load_pipeline", lambda *_: pytest.fail("the model was loaded"))


@pytest.fixture
def no_plot(monkeypatch):
    """Skip progress.png, which takes longer than a short run's training."""
    monkeypatch.setattr(runs.trainer, "draw_progress", lambda *_: None)
