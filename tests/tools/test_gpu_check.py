"""`make gpu-check`, small, on the simulated device."""

import re
import subprocess

import pytest
import tiny
from runs import PYTHON, ROOT

pytestmark = pytest.mark.slow
# Each process of the check imports this first.
FAULTS = """
import os
import gpu_check
gpu_check.PARTS["raises"] = lambda setting: 1 / 0
gpu_check.PARTS["dies"] = lambda setting: os._exit(1)
gpu_check.PARTS["differs"] = lambda setting: gpu_check.against_plain("--seed 1", 0.7, setting)
gpu_check.PARTS["lacks"] = lambda setting: gpu_check.against_plain("", 0, setting, needs="no_such_package")
if __name__ == "__main__":
    gpu_check.main()
"""
SMALL_MACHINE = """
import dataclasses, types
import gpu_check, psutil
gpu_check.simulated_device.METER.capacity = 3 * 2**30
def swap_in_1_gib(setting):
    psutil.virtual_memory = lambda: types.SimpleNamespace(available=2**30)
    with gpu_check.simulated_device.without_values():
        return gpu_check.real_shapes("sd15", "--gpu_memory_gb 2", dataclasses.replace(setting, simulated=False))
gpu_check.PARTS["swaps"] = swap_in_1_gib
if __name__ == "__main__":
    gpu_check.main()
"""


def check(script, *parts, **popen):
    command = [*PYTHON, script, "--simulated", "--small", *parts]
    result = subprocess.run(command, capture_output=True, text=True, timeout=1500, **popen)
    rows = re.findall(r"^\| (\S+) \| (ok|skipped|FAILED) \| (.*) \| \d+ \|$", result.stdout, re.M)
    return result, {name: (verdict, figures) for name, verdict, figures in rows}


@pytest.mark.evaluation
def test_every_part_passes_or_says_what_it_needs():
    result, parts = check(ROOT / "tools" / "gpu_check.py")
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.startswith("Device: simulated device") and "s a step" not in result.stdout
    assert len(parts) == 47
    skipped = {name for name, (verdict, _) in parts.items() if verdict != "ok"}
    compiled = {"compile", "graphs", "int8-compile", "job-compiled", "job-int8-compiled"}
    prefetched = {"flux-prefetch", "prefetch-race", "job-prefetch-race"}
    assert skipped == {"tf32", "xformers", "ddp", "full-card", *compiled, *prefetched}
    assert parts["job"][1] == parts["job-int8"][1] == "4 kinds of step"  # two sizes, with and without preservation
    for part, names in {"families": tiny.PIPELINES, "editing": tiny.EDITORS}.items():
        assert re.findall(r"(\w+) \d\.\de", parts[part][1]) == list(names)
    assert 6 < float(re.match(r"peak (\S+) GiB", parts["flux-swap"][1])[1]) <= 7
    weights = {"sd15": 860e6, "sdxl": 2567e6, "flux": 11901e6}
    for name, count in weights.items():
        assert 1 < float(re.match(r"peak (\S+) GiB", parts[name][1])[1]) * 2**30 / (2 * count) < 3


def test_a_part_that_fails_does_not_stop_the_rest(tmp_path, monkeypatch):
    (tmp_path / "faulty.py").write_text(FAULTS)
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tools"))
    result, parts = check(tmp_path / "faulty.py", "dies", "raises", "lacks", "differs", "--logs", tmp_path / "logs")
    assert result.returncode == 1
    assert [verdict for verdict, _ in parts.values()] == ["FAILED", "FAILED", "skipped", "FAILED"]
    assert "ZeroDivisionError" in parts["raises"][1] and "differs by" in parts["differs"][1]
    assert "Traceback" in (tmp_path / "logs" / "raises.log").read_text()


@pytest.mark.evaluation
def test_a_model_that_is_too_large_for_the_machine_is_skipped(tmp_path, monkeypatch):
    (tmp_path / "small.py").write_text(SMALL_MACHINE)
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tools"))
    result, parts = check(tmp_path / "small.py", "sdxl", "swaps")
    assert result.returncode == 0, result.stdout + result.stderr
    assert parts["sdxl"] == ("skipped", "does not fit this GPU")
    assert parts["swaps"] == ("skipped", "needs 2 GiB of free main memory")  # SD 1.5 has 1.07e9 weights in all
