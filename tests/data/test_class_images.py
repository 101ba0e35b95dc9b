"""A run trains on class images that were generated for it, and on those of the user's own."""

import math
import shutil
from pathlib import Path

import diffusers
import pytest
import torch
from PIL import Image, PngImagePlugin
from runs import DATA, SAMPLES, prior, snapshot, train, trainer

pytestmark = pytest.mark.usefixtures("no_plot")


def used(run):
    return [Path(photo.name).name for photo in run.dataset.class_photos]


def numbered(*numbers):
    return [f"class-{number:05d}.png" for number in numbers]


@pytest.fixture
def quick(tmp_path):
    return lambda flags="": train(tmp_path / "out", prior(tmp_path / "class", 3) + "--max_train_steps 1 " + flags)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    "change",
    [
        "--class_prompt 'a photo of cone'",
        "--pretrained_model_name_or_path {other}",
        "--resolution 16",
        "--class_guidance_scale 2",
        "--class_inference_steps 3",
        "--prediction_type epsilon",
    ],
)
def test_those_of_another_job_are_generated_anew_beside_them(change, quick, tiny_model, tmp_path):
    (tmp_path / "class").mkdir()
    shutil.copy(DATA / "held_out" / "0.png", tmp_path / "class" / "own.png")
    assert used(quick()) == [*numbered(0, 1), "own.png"]
    before = snapshot(tmp_path / "class")
    change = change.format(other=tiny_model("sd"))
    assert used(quick(change + " --reuse_class_images")) == [*numbered(0, 1), "own.png"]
    assert used(quick(change)) == [*numbered(2, 3), "own.png"]
    assert before.items() < snapshot(tmp_path / "class").items()
    assert used(quick()) == [*numbered(0, 1), "own.png"]


def test_another_seed_precision_or_place_of_the_base_generates_none(quick, tmp_path):
    quick()
    before = snapshot(tmp_path / "class")
    moved = shutil.copytree(DATA / "base", tmp_path / "moved")
    quick(f"--seed 1 --mixed_precision bf16 --pretrained_model_name_or_path {moved}")
    assert snapshot(tmp_path / "class") == before


def test_one_that_does_not_name_its_base_is_not_trusted(quick, tmp_path):
    """As release 0.1 wrote them, and black where the base had overflowed."""
    settings = {"prompt": "a photo of ball", "lora_scale": 0.0, "steps": 2, "guidance_scale": 7.5}
    text = PngImagePlugin.PngInfo()
    for key, value in (settings | {"height": 32, "width": 32}).items():
        text.add_text(key, str(value))
    (tmp_path / "class").mkdir()
    Image.new("RGB", (32, 32)).save(tmp_path / "class" / "class-00000.png", pnginfo=text)
    assert used(quick()) == numbered(1, 2, 3)


@pytest.mark.parametrize("number", [0, 2])
def test_one_that_the_user_has_deleted_does_not_come_back(number, quick, tmp_path):
    quick()
    (path,) = (tmp_path / "class" / name for name in numbered(number))
    ugly = Image.open(path).tobytes()
    path.unlink()
    pictures = [Image.open(photo.name).tobytes() for photo in quick().dataset.class_photos]
    assert len(pictures) == 3 and ugly not in pictures


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("name", ["sd", "deepfloyd"])
def test_a_picture_from_numbers_that_are_not_finite_is_never_saved(name, tiny_model, tmp_path, monkeypatch):
    forward = diffusers.UNet2DConditionModel.forward

    def overflowing(unet, sample, *given, **more):
        return forward(unet, sample * (math.inf if sample.dtype == torch.float16 else 1), *given, **more)

    monkeypatch.setattr(diffusers.UNet2DConditionModel, "forward", overflowing)
    base = f"--pretrained_model_name_or_path {tiny_model(name)} "
    for flags in (prior(tmp_path / "class"), SAMPLES):
        with pytest.raises(
            trainer.UserError, match="not finite. The base overflows in fp16: use --mixed_precision bf16"
        ):
            train(tmp_path / "out", base + flags + "--mixed_precision fp16")
    assert not list(tmp_path.rglob("*.png"))
    run = train(tmp_path / "out", base + prior(tmp_path / "class") + "--mixed_precision bf16")
    assert all(Image.open(photo.name).getbbox() for photo in run.dataset.class_photos)
