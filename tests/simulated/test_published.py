"""The README's command on each family's repository, laid out as the Hub has it. It runs on the simulated device,
where the preset chooses as it does on a card."""

import re
import shlex
import shutil

import diffusers
import hub_layouts
import numpy as np
import pytest
import tiny
import torch
from hub_layouts import REPOSITORIES
from PIL import Image
from runs import DATA, LORA, ROOT, checked_job, each, metrics, run_words, train, with_last_folders

from dreambooth_tools.reports.snippet import usage_snippet

pytestmark = [
    pytest.mark.skipif("not config.getoption('--simulated')", reason="needs pytest --simulated"),
    pytest.mark.usefixtures("no_plot", "empty_device"),
]
SHORT = "--max_train_steps 2 --validation_steps 2 --validation_inference_steps 2 --num_validation_images 1 "


def readmes_flags():
    command = re.search(r"^accelerate launch .*?\.py ((?:.*\\\n)*.*)", (ROOT / "README.md").read_text(), re.M)[1]
    return shlex.split(command.replace("\\\n", " "))


def weights_downloaded(hub, repository):
    names = [name.removeprefix(f"{repository.id}/") for name in hub.downloaded if name.startswith(repository.id)]
    return {name for name in names if name.endswith((".safetensors", ".bin", ".ckpt", ".onnx", ".msgpack"))}


@pytest.mark.oldest
@each(REPOSITORIES, quick=["sd15"])
def test_the_readmes_command(name, hub, tiny_model, per_step, tmp_path, monkeypatch, capsys, recwarn):
    repository = REPOSITORIES[name]
    edits = repository.tiny in tiny.EDITORS.keys() - tiny.PIPELINES.keys()
    tiny_model(repository.tiny)  # which skips a family that this diffusers lacks
    hub.repos[repository.id] = hub_layouts.save(name, tmp_path / "repository")
    shutil.copytree(DATA / "subject", tmp_path / "photos", ignore=shutil.ignore_patterns("*.txt"))
    monkeypatch.chdir(tmp_path)
    recwarn.clear()
    more = SHORT + f"--pretrained_model_name_or_path {repository.id} --resolution 32 --learning_rate 1e-2 "
    shutil.copytree(DATA / "second_subject", "before", ignore=shutil.ignore_patterns("*.txt"))
    more += "--reference_dir before --validation_image photos/0.png " * (edits)
    more += "--validation_images photos/0.png " * (name == "deepfloyd2")
    if "Turbo" in repository.id:  # the Hub has its training adapter too
        train(tmp_path / "adapter", f"--pretrained_model_name_or_path {repository.id} --training_adapter none")
        (tmp_path / "adapter" / LORA).rename(tmp_path / "adapter" / "zimage_turbo_training_adapter_v2.safetensors")
        hub.repos["ostris/zimage_turbo_training_adapter"] = tmp_path / "adapter"
    if name == "qwen21":
        train(tmp_path / "adapter", f"--pretrained_model_name_or_path {repository.id} --training_adapter none")
        hub.repos["SimpleTuner/Qwen-Image-2.1-training-assistant-v3"] = tmp_path / "adapter"
    run = run_words([*readmes_flags(), *shlex.split(more)])
    assert bool(run.args.training_adapter) == (name in ("z_image", "qwen21"))

    output = capsys.readouterr().out
    assert "fitted into" in output and not re.search("has no effect|failed|left out: the scores", output)
    denoiser = run.family.denoiser.patch_embedding.weight if name.startswith("wan") else run.family.denoiser
    assert denoiser.dtype == torch.bfloat16  # Wan's first weight is one that diffusers keeps in fp32
    if not edits:
        is_untrained = name == "wan22"  # the last step is the second expert's first
        assert len(run.progress.best["samples"]) == 4 and (metrics("dog")[-1]["preservation_loss"] > 0) != is_untrained
        assert per_step("reads")[-1] == 1 or repository.tiny in ("flux", "qwen21", "wan22")  # whose calls read
    assert not [str(warning.message) for warning in recwarn if "symlinks" in str(warning.message)]
    before, after = (np.asarray(Image.open(f"dog/samples/step-00000{step}-prompt-0-0.png")) for step in (0, 2))
    assert before.std() > 1 and after.std() > 1 and not np.array_equal(before, after)
    assert (tmp_path / "dog" / "best" / run.output.names.lora).exists() == (not edits)
    weights = weights_downloaded(hub, repository)
    assert all(file.startswith("vae_1_0") for file in weights.intersection(repository.spare))  # diffusers takes that
    if repository.dtype == torch.float32:
        is_half = run.family.dtype != torch.float32
        assert {".fp16" in file for file in weights} == {is_half}

    # The stock pipeline, from the same repository, takes the LoRA, and needs no other file.
    if name in ("anima", "flux3", "wan22"):
        exec(usage_snippet(run, "dog", str).partition("pipe.to(")[0], printed := {})
        stock = printed["pipe"]
    else:
        left_out = run.family.left_out
        stock = diffusers.DiffusionPipeline.from_pretrained(repository.id, variant=run.args.variant, **left_out)
        stock.load_lora_weights("dog", weight_name=LORA)
    trained = [run.family.denoiser_name, *(() if run.family.flow_matching else run.family.clip_names)]
    experts = {"transformer": ["high"], "transformer_2": ["low"]}
    assert stock.get_list_adapters() == (experts if name == "wan22" else dict.fromkeys(trained, ["default_0"]))
    assert len(list(tmp_path.glob("dog/samples/*-clip.webp"))) == name.startswith("wan")
    assert weights_downloaded(hub, repository) == weights


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(("name", "side"), [("sd15", 512), ("sd21", 768), ("sdxl", 1024)])
def test_the_preset_takes_the_size_that_a_unet_was_made_for(name, side, hub, tmp_path):
    hub.repos["someone/base"] = hub_layouts.save(name, tmp_path / "repository")
    flags = ["--pretrained_model_name_or_path", "someone/base", "--instance_data_dir", DATA / "subject"]
    job = checked_job(with_last_folders([*readmes_flags(), *flags, "--output_dir", tmp_path / "out"]))
    assert job.args.resolution == side
    assert not [name for name in hub.downloaded if "someone/base" in name and name.endswith(".safetensors")]
