"""How the tests are set up and selected. The fixtures are in tests/shared_fixtures.py."""

import os
from collections import Counter

import pytest

# Set before the libraries are imported. One thread, since two tests run at a time and results must repeat exactly.
os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
os.environ.update(NVIDIA_TF32_OVERRIDE="0", CUBLAS_WORKSPACE_CONFIG=":4096:8")  # a GPU in true fp32, and repeatable

pytest.register_assert_rewrite("runs")


def pytest_addoption(parser):
    parser.addoption("--simulated", action="store_true", help="Train on the simulated device, as some tests need.")


def pytest_configure(config):
    only_hands_out_tests = config.getoption("numprocesses", None)  # then its workers need not wait for its torch
    if not only_hands_out_tests:
        config.pluginmanager.import_plugin("shared_fixtures")


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    seen = Counter()
    for item in items:
        if limit := item.get_closest_marker("quick_cases"):
            seen[item.function] += 1
            if seen[item.function] > limit.args[0]:
                item.add_marker(pytest.mark.slow)
