"""Several resolutions in one run, and the shift that follows a picture's size."""

from collections import Counter
from unittest import mock

import pytest
import torch
from PIL import Image
from runs import DATA, SAMPLES, assert_same, batches_of, each, run_words, stock, train, trainer, words

from dreambooth_tools import generate

pytestmark = pytest.mark.usefixtures("no_plot")
REPEATS = {48: 1, 32: 2, 16: 4}


def at_several(output, flags):
    line = words(output, flags)
    del line[line.index("--resolution") : line.index("--resolution") + 2]
    return run_words(line)


@pytest.mark.slow
def test_each_photo_takes_every_resolution_that_it_fills(tmp_path):
    (tmp_path / "photos").mkdir()
    for name, size in {"large": (64, 64), "wide": (128, 64), "middling": (34, 34), "small": (12, 12)}.items():
        Image.new("RGB", size, "teal").save(tmp_path / "photos" / f"{name}.png")
    flags = f"--instance_data_dir {tmp_path / 'photos'} --use_aspect_ratio_buckets --train_batch_size 1 "
    flags += f"--checkpointing_steps 3 --max_train_steps 6 --validation_data_dir {DATA / 'held_out'}" + SAMPLES
    run = at_several(tmp_path / "a", flags + "--resolutions 32,48 16")
    views = [batch[0].view for batch in batches_of(run.dataset, 12)]
    assert Counter((view.photo.size, view.size) for view in views) == {
        **{((64, 64), size): 1 for size in [(48, 48), (32, 32), (16, 16)]},
        **{((64, 128), size): 1 for size in [(32, 64), (24, 48), (16, 24)]},
        ((34, 34), (32, 32)): 2,
        ((34, 34), (16, 16)): 1,
        ((12, 12), (16, 16)): 3,
    }
    assert Image.open(next(tmp_path.glob("a/samples/*"))).size == (48, 48)
    checkpoint = tmp_path / "a" / "checkpoint-3"
    run_words(
        [
            "--config",
            checkpoint / "config.yaml",
            "--output_dir",
            tmp_path / "b",
            "--resume_from_checkpoint",
            checkpoint,
        ]
    )
    assert_same(tmp_path / "a", tmp_path / "b")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--resolutions 32,20", "multiples of 8"),
        ("--resolutions 32x48", "whole number"),
        ("--resolutions 32,48 --aspect_ratio_buckets 32,32", "cannot be used together"),
    ],
)
def test_resolutions_that_cannot_work_are_refused(flags, message, tmp_path, no_model):
    with pytest.raises(trainer.UserError, match=message):
        at_several(tmp_path, flags)


@each(["flux", "qwen_image", "klein", "z_image", "sd3", "flux2", "chroma", "krea2", "qwen21"], quick=["flux", "klein"])
def test_the_auto_shift_is_the_one_that_the_pipeline_samples_with(name, tiny_model, tmp_path, monkeypatch):
    times, collate = {}, trainer.collate_fn

    def look(*given):
        batch = collate(*given)
        times[batch.examples[0].view.size[0]] = batch.time[0].item()
        return batch

    monkeypatch.setattr(trainer, "collate_fn", look)
    monkeypatch.setattr(trainer, "uniform", lambda *_: 0.5)  # in place of a random time, the pipeline's middle one
    flags = f"--pretrained_model_name_or_path {tiny_model(name)} --weighting_scheme none --timestep_shift auto"
    sides = (32, 64) if name == "qwen21" else (16, 32)
    (photos := tmp_path / "photos").mkdir()
    Image.open(DATA / "subject" / "0.png").resize((64, 64)).save(photos / "0.png")
    flags += f" --instance_data_dir {photos}"
    at_several(
        tmp_path / "out", flags + f" --resolutions {sides[0]},{sides[1]} --max_train_steps 10 --train_batch_size 1"
    )
    pipe = stock(tiny_model(name))
    assert set(times) == set(sides)
    for side, time in times.items():
        with mock.patch.object(pipe.scheduler, "step", side_effect=StopIteration), pytest.raises(StopIteration):
            layers = {"max_sequence_length": 8} if name not in ("sd3", "qwen21") else {}
            pipe(prompt="a", height=side, width=side, num_inference_steps=50, **layers)
        if name == "sd3":  # its steps are spaced in another way, and it has one shift for all sizes
            assert time == pytest.approx(3 / 4)
        else:  # halfway through its steps
            torch.testing.assert_close(time, pipe.scheduler.sigmas[25].item(), atol=1e-5, rtol=0)


def test_at_real_sizes_flux_is_shifted_as_its_makers_say(tiny_model, tmp_path):
    run = train(tmp_path, f"--pretrained_model_name_or_path {tiny_model('flux')} --timestep_shift auto")
    times = [run.objective.time_for(0.5, side // 8, side // 8) for side in (512, 1024)]
    assert [time / (1 - time) for time in times] == pytest.approx([1.88, 3.16], abs=0.005)


def test_small_sizes_come_more_often_and_the_run_ends_on_the_largest(tmp_path):
    flags = f"--instance_data_dir {DATA / 'large' / 'subject'} --resolutions 16,32,48 --train_batch_size 1 "
    run = at_several(tmp_path, flags + "--lower_resolution_repeats 2 --final_resolution_steps 10")
    views = [batch[0].view for batch in batches_of(run.dataset, 80)]
    counts = Counter((view.photo, view.size[0]) for view in views[:70])
    assert counts == {(photo, side): 2 * times for photo in run.dataset.photos for side, times in REPEATS.items()}
    assert Counter((view.photo, view.size) for view in views[70:]) == {
        (each, (48, 48)): 2 for each in run.dataset.photos
    }


def test_drafts_are_small_and_what_comes_after_the_run_is_not(tmp_path):
    flags = "--validation_prompt ball --num_validation_images 1 --draft_resolution 16 --draft_inference_steps 2"
    train(tmp_path / "run", flags)
    draft = Image.open(next(tmp_path.glob("run/samples/*")))
    assert draft.size == (16, 16) and draft.text["steps"] == "2"
    assert "height=32, width=32, num_inference_steps=25" in (tmp_path / "run" / "README.md").read_text()
    (path,) = generate.main(generate.parse_args([str(tmp_path / "run"), "ball", "--output_dir", str(tmp_path)]))
    assert Image.open(path).size == (32, 32) and Image.open(path).text["steps"] == "25"
