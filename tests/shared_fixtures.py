"""Fixtures that all tests share.

Most patches in the tests fill in a hook, watch a call that then goes through, or inject the fault that the test is
about. A patch that stands in for something real says beside it what that does differently.
"""

import functools
import gc
import shutil
import sys
from collections import defaultdict

import diffusers
import huggingface_hub
import hypothesis
import pytest
import real_shapes
import runs
import simulated_device
import tiny
import torch
from mock_hub import TOKEN, mock_hub
from simulated_device import METER

from dreambooth_tools.memory.int8 import cached_hadamard
from dreambooth_tools.utils.devices import release_memory
from dreambooth_tools.utils.process import at_end_of_run

hypothesis.settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_configure(config):
    if config.getoption("--simulated"):
        simulated_device.install()
    if torch.cuda.is_available():
        torch.use_deterministic_algorithms(True, warn_only=True)


@pytest.fixture
def on_cpu(monkeypatch):
    """Train on the CPU even where there is a GPU, in this process and those that it starts."""
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    monkeypatch.delenv("ACCELERATE_TORCH_DEVICE", raising=False)


@pytest.fixture(scope="session")
def imported_pipelines():
    for family in runs.trainer.FAMILIES:
        getattr(diffusers, family.pipeline, None)  # the oldest diffusers lacks the newest
    import peft  # noqa: F401


@pytest.fixture(autouse=True)
def quick_garbage_collection(imported_pipelines):
    """The trainer collects garbage often, which is slow while all modules and earlier tests have to be walked."""
    sys.last_value = sys.last_traceback = None  # pytest keeps those of a test that failed
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def no_earlier_notes():
    runs.noted()
    at_end_of_run.close()  # for the tests that call the library without a run


@pytest.fixture(scope="session")
def baseline(tmp_path_factory):
    """The output of a short run with these flags, made once for all the tests that compare with it."""

    @functools.cache
    def output(flags):
        return runs.train(tmp_path_factory.mktemp("baseline"), flags).folder

    return output


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a tiny random pipeline or scorer, by name."""
    root = tmp_path_factory.mktemp("models")

    def folder(name):
        if name in ("qwen21", "flux3") and "Flux3ModularPipeline" not in dir(diffusers):
            pytest.skip("this diffusers is too old for that family")
        if not (root / name).exists():
            tiny.save(name, root / name)
        return root / name

    return folder


@pytest.fixture(scope="session")
def real_size(tmp_path_factory):
    """A pipeline of zeros at its real size and in its published types, in files that take no room."""
    root = tmp_path_factory.mktemp("real")
    return lambda name: root / name if (root / name).exists() else real_shapes.save_sparse_base(name, root / name)


@pytest.fixture
def real_model(monkeypatch):
    """The folder of a published model, by its name on the Hub. The test is skipped if it cannot be downloaded."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)

    def folder(name):
        try:
            return huggingface_hub.snapshot_download(
                name, allow_patterns=["*.json", "*.txt", "*.model", "model.safetensors"]
            )
        except OSError:
            pytest.skip(f"needs {name} from the Hub")

    return folder


@pytest.fixture
def hub(tiny_model, tmp_path_factory, monkeypatch):
    """The mock Hub, for this process, with an empty cache. It has a tiny DINOv2 as the preset's scorer."""
    with mock_hub({"facebook/dinov2-small": tiny_model("dino")}) as server:
        # What HF_ENDPOINT, HF_HUB_OFFLINE and HF_HOME would have set when the libraries were imported.
        constants, cache = huggingface_hub.constants, str(tmp_path_factory.mktemp("cache"))
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        settings = {"ENDPOINT": server.url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": cache}
        for name, value in (settings | {"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_XET": True}).items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", server.url)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        yield server


@pytest.fixture
def photos(tmp_path):
    """A folder with the demo's five pictures and no captions."""
    return shutil.copytree(runs.DATA / "subject", tmp_path / "photos", ignore=shutil.ignore_patterns("*.txt"))


@pytest.fixture
def no_model(monkeypatch):
    """Fail if the base is loaded: for mistakes that must be found before."""
    runs.replace_everywhere(monkeypatch, "load_pipeline", lambda *_: pytest.fail("the model was loaded"))


@pytest.fixture
def no_plot(monkeypatch):
    """Skip progress.png, which takes longer than a short run's training. Nothing reads it, and other tests draw it."""
    runs.replace_everywhere(monkeypatch, "draw_progress", lambda *_: None)


# For the tests on the simulated device


@pytest.fixture
def empty_device():
    """Count from zero, whatever the libraries' own caches still hold of earlier tests, which a user has not run."""
    cached_hadamard.cache_clear()  # a test without values may have left one
    release_memory()
    METER.held = 0
    METER.reset()


@pytest.fixture
def held_at():
    """The bytes on the device whenever a module was called, by the name of its class."""
    held = defaultdict(list)
    with torch.nn.modules.module.register_module_forward_pre_hook(
        lambda module, _: held[type(module).__name__].append(METER.held)
    ):
        yield held


@pytest.fixture
def per_step(monkeypatch):
    """What the device counted in each step but the first."""
    steps = []

    def note(*_):
        steps.append({"reads": METER.reads.total(), "in": METER.copied_in, "out": METER.copied_out})
        METER.reset()

    monkeypatch.setattr(runs.trainer, "after_step", note)
    return lambda name: [step[name] for step in steps[1:]]
