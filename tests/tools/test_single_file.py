"""The script with the package packed in."""

import subprocess

import pytest
from runs import LINEAR, PYTHON, ROOT, assert_same, free_port, launch, metrics, torchrun, train
from single_file import single_file

# Stands in for a machine without the package: an installed one would otherwise hide a failure to unpack.
ONLY_FROM_THE_ARCHIVE = """
    assert ".zip" in sys.modules["dreambooth_tools.training.steps"].__file__
    metrics["edited"] = 1
"""


def edited_copy(folder):
    """The file as a researcher would leave it, saved on Windows."""
    hook = 'Be quick: a save on a signal waits."""'
    text = single_file()
    assert text.count(hook) == 1
    (folder / "alone.py").write_text(text.replace(hook, hook + ONLY_FROM_THE_ARCHIVE), newline="\r\n")
    return folder / "alone.py"


def test_the_archive_holds_the_whole_package(tmp_path):
    unpacking = single_file().partition("import psutil")[0]
    listing = "import zipfile; print(*zipfile.ZipFile(sys.path[0]).namelist(), sep='\\n'); import dreambooth_tools\n"
    archive = [line for line in single_file().splitlines(True) if line.startswith("#|")]
    (tmp_path / "head.py").write_text(unpacking + listing + "".join(archive))
    printed = subprocess.check_output([*PYTHON, "-S", "-E", "head.py"], cwd=tmp_path, text=True)
    sources = {path.relative_to(ROOT).as_posix() for path in ROOT.glob("dreambooth_tools/**/*.py")}
    assert set(printed.split()) == sources


@pytest.mark.slow
def test_an_edited_copy_runs_alone_on_two_processes(tmp_path, on_cpu, no_plot, monkeypatch):
    (tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))
    start = torchrun("--nproc_per_node", 2, "--master_port", free_port())
    result = launch("two", LINEAR + "--disk_cache_dir cache", start, edited_copy(tmp_path), cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert metrics(tmp_path / "two")[-1]["edited"] == 1 and not list(tmp_path.rglob("*.zip"))
    train(tmp_path / "one", LINEAR + "--train_batch_size 4")
    assert_same(tmp_path / "one", tmp_path / "two", 1e-5)
