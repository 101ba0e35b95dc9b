"""Machines as people have them: libraries that are old or broken, and precisions that overflow."""

import importlib.metadata
import os
import subprocess

import pytest
from runs import PYTHON, ROOT, checked_job, launch, noted, step_of, train, trainer, words

from dreambooth_tools.models.families.flux import Flux
from dreambooth_tools.models.options import ModelOptions
from dreambooth_tools.models.source import ModelSource
from dreambooth_tools.utils.errors import as_user_error
from dreambooth_tools.utils.process import OLDEST_VERSIONS

pytestmark = pytest.mark.usefixtures("no_plot")


def with_package(folder, name, version, code=""):
    """The environment of a process in which this package is installed. It does on import what the real one does."""
    for path, text in {
        f"{name}/__init__.py": code,
        f"{name}-{version}.dist-info/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{name}-{version}.dist-info/top_level.txt": name,
    }.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text)
    return os.environ | {"PYTHONPATH": str(folder)}


def test_the_script_knows_the_bounds_of_requirements_txt():
    required = dict(line.split(">=") for line in (ROOT / "requirements.txt").read_text().split())
    assert OLDEST_VERSIONS.items() <= required.items()


def test_an_old_library_is_named(tmp_path, monkeypatch, no_model):
    versions, real = {"peft": "0.9.0", "torch": "2.8.0a0+nv25"}, importlib.metadata.version
    # A real peft 0.9 would also lack functions, but the run stops before it is imported.
    monkeypatch.setattr(importlib.metadata, "version", lambda name: versions.get(name) or real(name))
    with pytest.raises(trainer.UserError, match=r'script, peft 0.9.0 is too old. Run: pip install "peft>=0.20.0"$'):
        train(tmp_path)


def test_a_diffusers_without_the_family_is_named(tmp_path):
    (tmp_path / "modular_model_index.json").write_text('{"_class_name": "FuturePipeline"}')
    family = type("Future", (Flux,), {"pipeline": "FuturePipeline"})
    with pytest.raises(trainer.UserError, match="diffusers .* is too old for a FuturePipeline.*upgrade diffusers"):
        source = ModelSource(ModelOptions(pretrained_model_name_or_path=str(tmp_path)), [family])
        source.family  # noqa: B018


@pytest.mark.slow
@pytest.mark.oldest
def test_a_broken_torchvision_is_named_with_its_own_error(tmp_path):
    code = "raise RuntimeError('operator torchvision::nms does not exist')"
    result = launch(tmp_path / "out", env=with_package(tmp_path, "torchvision", "0.26.0", code))
    assert "Traceback" not in result.stderr and "HF_TOKEN" not in result.stderr
    assert "Error: The package torchvision cannot be imported (operator torchvision::nms" in result.stderr


@pytest.mark.slow
def test_only_the_families_with_a_processor_need_torchvision(tiny_model, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['torchvision'] = None")
    without = os.environ | {"PYTHONPATH": str(tmp_path)}
    flags = (
        f"--preset subject --subject_score_model {tiny_model('dino')} --validation_inference_steps 1 --resolution 16 "
    )
    result = launch(tmp_path / "a", flags + f"--pretrained_model_name_or_path {tiny_model('krea2')}", env=without)
    assert result.returncode == 0 and "The best step" in result.stdout, result.stderr
    result = launch(tmp_path / "b", f"--pretrained_model_name_or_path {tiny_model('flux2')}", env=without)
    assert result.stderr.splitlines()[-1].endswith("Install it with: pip install torchvision")


@pytest.mark.oldest
@pytest.mark.skipif(importlib.metadata.version("peft") >= "0.22", reason="this peft only warns")
def test_colabs_old_torchao_is_no_obstacle(tmp_path):
    environment = with_package(tmp_path, "torchao", "0.10.0")
    (tmp_path / "torchao" / "quantization.py").write_text("quantize_ = None")
    result = launch(tmp_path / "out", env=environment)
    assert result.returncode == 0, result.stderr
    assert step_of(tmp_path / "out") == 2


@pytest.mark.slow
@pytest.mark.parametrize(("setting", "fetches"), [({}, False), ({"USE_HUB_KERNELS": "YES"}, True)])
def test_bitsandbytes_fetches_a_kernel_only_on_request(setting, fetches, tmp_path, monkeypatch):
    """The real one tries this as it is imported, but only on a CPU with AVX-512."""
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    code = "from contextlib import suppress\nwith suppress(ImportError):\n    import kernels\n    print('fetched')"
    with_package(tmp_path, "kernels", "0.13.0")
    env = with_package(tmp_path, "bitsandbytes", "0.50.0", code) | setting
    program = "from dreambooth_tools.utils import process; process.set_up_libraries(); import bitsandbytes, kernels"
    printed = subprocess.check_output([*PYTHON, "-c", program], env=env, cwd=ROOT, text=True)
    assert ("fetched" in printed) == fetches


def test_an_error_shows_its_innermost_cause():
    with pytest.raises(trainer.UserError, match=r"^Cannot \(outer Cause: inner\). Mend it.$"):  # noqa: SIM117
        with as_user_error("Cannot", "Mend it."):
            raise ValueError("outer") from OSError("inner")


@pytest.mark.parametrize("flag", ["mixed_precision", "prior_generation_precision"])
def test_a_family_that_overflows_in_fp16_gets_a_precision_that_works(flag, tiny_model, tmp_path, on_cpu):
    for name, precision in {"z_image": "no", "qwen_image": "no", "flux": "fp16"}.items():
        job = checked_job(words(tmp_path, f"--pretrained_model_name_or_path {tiny_model(name)} --{flag} fp16"))
        assert vars(job.args)[flag] == job.config[flag] == precision
        assert job.accelerator.mixed_precision == (job.args.mixed_precision or "no")
        assert (f"--{flag} no for fp16" in noted()) == (name != "flux")


def test_the_launchers_fp16_gives_way_too(tiny_model, tmp_path, monkeypatch, on_cpu):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "fp16")
    job = checked_job(words(tmp_path, f"--pretrained_model_name_or_path {tiny_model('z_image')}"))
    assert job.accelerator.mixed_precision == "no"
