"""A resume is of the same job, and a stored run goes on as it began."""

import json
import shutil

import diffusers
import pytest
import torch
from PIL import Image, PngImagePlugin
from runs import DATA, ROOT, assert_same, checked_job, noted, prior, run_words, snapshot, train, trainer, words
from safetensors.torch import load_file, save_file

pytestmark = pytest.mark.usefixtures("no_plot")
LATEST = " --resume_from_checkpoint latest "
STORED = ROOT / "tests" / "stored"


def fine_tuned(tmp_path):
    """A base of the same name and shapes, in which one tensor differs a little."""
    base = shutil.copytree(DATA / "base", tmp_path / "other" / "base")
    path = base / "unet" / "diffusion_pytorch_model.safetensors"
    tensors = {key: value.clone() for key, value in load_file(path).items()}
    tensors["mid_block.resnets.0.conv1.weight"] *= 1.001
    save_file(tensors, path)
    return base


@pytest.mark.parametrize("steps", [2, 3])
@pytest.mark.parametrize(
    ("change", "difference"),
    [
        ("--pretrained_model_name_or_path {base}", "another base"),
        (f"--mask_dir {DATA / 'masks'}", "other masks"),
        ("--class_prompt 'a photo of cone'", "another class prompt or other class images"),
        (f"--class_data_dir {DATA / 'second_subject'}", "another class prompt or other class images"),
    ],
)
def test_another_base_or_other_data_is_another_job(change, difference, steps, baseline, tmp_path, no_model_after):
    flags = prior(DATA / "held_out")
    output = shutil.copytree(baseline(flags), tmp_path / "out")
    before = snapshot(output)
    no_model_after()
    with pytest.raises(trainer.UserError, match=f"end of a run on {difference}. For a new run.* last-step-2"):
        train(output, flags + LATEST + change.format(base=fine_tuned(tmp_path)) + f" --max_train_steps {steps}")
    assert snapshot(output) == before


@pytest.fixture
def no_model_after(request):
    return lambda: request.getfixturevalue("no_model")


@pytest.mark.parametrize("change", ["--learning_rate 0.1", "--resolution 16", "--seed 1", "--random_flip"])
def test_a_finished_run_does_not_pass_for_one_of_other_settings(change, baseline, tmp_path):
    output = shutil.copytree(baseline(""), tmp_path / "out")
    with pytest.raises(trainer.UserError, match=f"end of a run on {change.split()[0]} .* with more --max_train_steps"):
        train(output, LATEST + change)
    assert not checked_job(words(output, LATEST + change + " --max_train_steps 3")).is_finished


def test_the_same_job_on_another_machine_resumes(baseline, tmp_path):
    output = shutil.copytree(baseline(""), tmp_path / "out")
    base = shutil.copytree(DATA / "base", tmp_path / "renamed")
    diffusers.DiffusionPipeline.from_pretrained(base).to(torch.float16).save_pretrained(base, variant="fp16")
    photos = shutil.copytree(DATA / "subject", tmp_path / "moved")
    flags = LATEST + f"--pretrained_model_name_or_path {base} --instance_data_dir {photos} --variant fp16 "
    flags += "--mixed_precision bf16 --gradient_checkpointing --no_tuned_layers "
    assert train(output, flags).progress.step == 2
    assert train(output, flags + "--max_train_steps 3").progress.step == 3


def test_a_named_checkpoint_trains_on_with_another_base_and_later_cards_say_so(baseline, tmp_path):
    output = shutil.copytree(baseline(""), tmp_path / "out")
    base = f"--pretrained_model_name_or_path {fine_tuned(tmp_path)} "
    train(output, base + "--resume_from_checkpoint last-step-2 --max_train_steps 3")
    train(output, base + LATEST + "--max_train_steps 4")
    assert "changed: to another base, at step 2" in (output / "README.md").read_text()


def lay_out_doubtful_job(folder):
    """Photos that release 0.1 reads otherwise than today's, in every way that it can."""
    photos = shutil.copytree(DATA / "subject", folder / "photos", ignore=shutil.ignore_patterns("*.txt"))
    (photos / "0.txt").write_text("on the grass, " + "red, " * 12 + "at night")
    (photos / "1.txt").write_text("red, sks ball, blue")
    (photos / "metadata.jsonl").write_text(json.dumps({"file_name": "2.jpg", "text": "sks ball in the desert"}))
    (photos / "output" / "sample").mkdir(parents=True)
    shutil.copy(DATA / "second_subject" / "0.png", photos / "output" / "sample")
    (folder / "base").symlink_to(DATA / "base")


@pytest.mark.oldest
def test_a_run_of_the_first_release_goes_on_with_its_photos_and_values(tmp_path, monkeypatch):
    """The stored folder has that release's checkpoint at step 2, and in ended/ the LoRA that it made by step 8."""
    monkeypatch.chdir(tmp_path)
    lay_out_doubtful_job(tmp_path)
    stored = STORED / "format-2-doubtful"
    shutil.copytree(stored, "out/checkpoint-2", ignore=shutil.ignore_patterns("ended"))
    with pytest.raises(trainer.UserError):
        run_words(["--config", stored / "config.yaml", "--output_dir", "new"])
    mark = PngImagePlugin.PngInfo()
    mark.add_text("Software", "dreambooth-compare")
    Image.new("RGB", (32, 32)).save("photos/out-comparison.png", pnginfo=mark)

    command = ["--config", stored / "config.yaml", "--output_dir", "out", *LATEST.split()]
    run_words([*command, "--max_train_steps", 4])
    assert "changed" not in noted()
    run_words(command)  # now from a checkpoint of today's format
    assert_same(stored / "ended", "out", 1e-5)
    with pytest.raises(trainer.UserError, match="another base"):
        run_words([*command, "--pretrained_model_name_or_path", fine_tuned(tmp_path)])


def test_an_earlier_formats_base_is_told_by_its_name(tmp_path, monkeypatch):
    shutil.copytree(STORED / "format-2", tmp_path / "out" / "checkpoint-2")
    command = ["--config", STORED / "format-2" / "config.yaml", "--output_dir", tmp_path / "out", *LATEST.split()]
    command += ["--instance_data_dir", DATA / "subject", "--validation_data_dir", DATA / "held_out"]
    monkeypatch.chdir(ROOT)  # where its base is
    with pytest.raises(trainer.UserError, match="another base"):
        checked_job([*command, "--pretrained_model_name_or_path", fine_tuned(tmp_path)])
    monkeypatch.chdir(tmp_path)
    assert checked_job([*command, "--pretrained_model_name_or_path", DATA / "base"]).progress.step == 2
