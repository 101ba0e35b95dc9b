"""Where the references of an edit come from, how they are cropped, and what is refused beside them."""

import json
import shutil

import datasets
import numpy as np
import pytest
import torch
from PIL import Image
from runs import DATA, LORA, PROMPT, SAMPLES, assert_same, header, options, pairs, run_words, train, trainer, words

from dreambooth_tools import compare
from dreambooth_tools.data.options import DataOptions
from dreambooth_tools.data.training_set import find_photos

pytestmark = pytest.mark.usefixtures("no_plot")
BEFORE = DATA / "second_subject"


@pytest.fixture
def base(tiny_model):
    return f" --pretrained_model_name_or_path {tiny_model('klein')} --resolution 16 --max_sequence_length 40 "


def without_a_prompt(output, flags):
    line = words(output, flags)
    del line[line.index("--instance_prompt") : line.index("--instance_prompt") + 2]
    return line


@pytest.mark.parametrize("scale", [1, 2])
def test_a_pair_shares_its_crop_and_flip(scale, tmp_path):
    """The reference is its photo's negative, so the two crops cancel only if they are the same."""
    ramp = np.stack(np.broadcast_arrays(np.arange(80) * 3, np.arange(32)[:, None] * 7, 0), axis=2).astype(np.uint8)
    for folder, pixels in (("after", ramp), ("after/before", (255 - ramp).repeat(scale, 0).repeat(scale, 1))):
        (tmp_path / folder).mkdir()
        Image.fromarray(pixels).save(tmp_path / folder / ("a.png" if folder == "after" else "A.bmp"))
    args = options(
        f"--instance_data_dir {tmp_path / 'after'} --reference_dir {tmp_path / 'after/before'} --random_flip"
    )
    (photo,) = find_photos(DataOptions.of(args))
    dataset = trainer.DreamBoothDataset(args, [photo], [], [(32, 32)])
    views = {example.view for position in range(0, 40, 2) for example in dataset.batch(position)}
    assert len({view.left for view in views}) > 4 and {view.flip for view in views} == {False, True}
    for view in views:
        assert (view.load("box")[0] + view.references[0].load("box")[0]).abs().max() < 1e-6


def test_pairs_that_may_be_wrong_are_refused_unless_they_are_kept(base, photos, tmp_path):
    before = shutil.copytree(BEFORE, tmp_path / "before")
    flags = base + f"--instance_data_dir {photos} --reference_dir {before} "
    with pytest.raises(trainer.UserError, match="Captions lie beside the references: .*0.txt"):
        train(tmp_path / "out", flags)
    assert len(train(tmp_path / "out", flags + "--keep_doubtful_pictures").dataset.photos) == 5
    (before / "1.png").rename(before / "1.webp")
    shutil.copy(before / "2.png", before / "1.bmp")
    with pytest.raises(trainer.UserError, match="1.bmp, .*1.webp could be the reference of"):
        train(tmp_path / "out", flags + "--keep_doubtful_pictures")


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("form", ["saved", "folder"])
def test_a_data_sets_columns_give_the_same_run_as_folders(form, base, photos, tmp_path):
    rows = [{"file_name": f"{n}.png", "old_file_name": f"old-{n}.png", "edit": f"paint it {n}"} for n in range(5)]
    (folder := tmp_path / "set").mkdir()
    for row in rows:
        shutil.copy(photos / row["file_name"], folder)
        shutil.copy(BEFORE / row["file_name"], folder / row["old_file_name"])
        (photos / row["file_name"]).with_suffix(".txt").write_text(row["edit"])
    (folder / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    if form == "saved":
        datasets.load_dataset(str(folder), cache_dir=tmp_path / "cache").save_to_disk(folder := tmp_path / "saved")
    flags = f"--dataset_name {folder} --cond_image_column old --caption_column edit --cache_dir {tmp_path / 'cache'}"
    run_words(without_a_prompt(tmp_path / "a", base + flags))
    run_words(without_a_prompt(tmp_path / "b", base + pairs() + f"--instance_data_dir {photos}"))
    assert_same(tmp_path / "a", tmp_path / "b")
    assert header(tmp_path / "a" / LORA)["modelspec.trigger_phrase"] == "paint it 0"
    assert "image-to-image" in (tmp_path / "a" / "README.md").read_text()
    with pytest.raises(trainer.UserError, match="Give one with --validation_image"):
        compare.main(compare.parse_args([str(tmp_path / "a")]))


def test_a_row_without_a_reference_is_named(base, tmp_path, no_model):
    picture, other = Image.open(DATA / "subject/0.png"), Image.open(BEFORE / "0.png")
    datasets.Dataset.from_dict({"image": [picture] * 2, "old": [other, None]}).save_to_disk(tmp_path / "set")
    with pytest.raises(trainer.UserError, match="^Row 1 of .* has no image in --cond_image_column old"):
        train(tmp_path / "out", base + f"--dataset_name {tmp_path / 'set'} --cond_image_column old")
    with pytest.raises(trainer.UserError, match="--cond_image_column new is not in the data set"):
        train(tmp_path / "out", base + f"--dataset_name {tmp_path / 'set'} --cond_image_column new")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            f"--reference_dir {DATA / 'held_out'}",
            r"--reference_dir has no reference for .*subject/3.png. Add .*/3.png",
        ),
        (f"--reference_dir {DATA / 'subject'}", "each photo as its own reference"),
        (pairs() + SAMPLES, "--validation_image is required"),
        (pairs() + SAMPLES + "--validation_image absent.png", "Cannot decode absent.png"),
        (pairs() + SAMPLES + "--validation_image https://example.invalid/a.png", "Download the file"),
        (pairs() + f"--validation_data_dir {DATA / 'held_out'}", "--validation_reference_dir is required"),
        (pairs() + "--subject_score_model a", "--subject_score_model means nothing for an edit"),
        (pairs() + "--prompt_score_model a --class_prompt a", "--prompt_score_model means nothing for an edit"),
        (pairs() + "--with_prior_preservation --class_prompt a --class_data_dir a", "cannot be used together"),
        (pairs() + f"--pretrained_model_name_or_path {DATA / 'base'}", "--reference_dir is for editing"),
        ("--cond_image_column old", "--cond_image_column finds no listing"),
    ],
)
def test_a_mistake_is_found_before_the_base_loads(flags, message, base, tmp_path, no_model):
    with pytest.raises(trainer.UserError, match=message):
        train(tmp_path, base + flags)


def test_pairs_need_an_instruction_and_qwen_needs_pairs(base, tiny_model, tmp_path, no_model):
    with pytest.raises(trainer.UserError, match=r"no instruction for .*\.png"):
        run_words(without_a_prompt(tmp_path, base + pairs()))
    with pytest.raises(trainer.UserError, match="only edits. Give it pairs"):
        train(tmp_path, f"--pretrained_model_name_or_path {tiny_model('qwen_edit')}")


def test_a_resume_notices_other_references(base, tmp_path, capsys):
    before = shutil.copytree(BEFORE, tmp_path / "before")
    flags = base + f"--reference_dir {before} --checkpointing_steps 1 "
    train(tmp_path / "out", flags)
    shutil.copy(before / "1.png", before / "0.png")
    train(tmp_path / "out", flags + "--resume_from_checkpoint checkpoint-1")
    assert "changed: to other photos or captions, at step 1" in capsys.readouterr().out


def test_kontext_learns_a_subject_without_references_as_flux_does(tiny_model, tmp_path):
    flags = SAMPLES + "--lora_layers to_q --resolution 16 --pretrained_model_name_or_path "
    train(tmp_path / "flux", flags + str(tiny_model("flux")))
    train(tmp_path / "sample", flags + f"{tiny_model('kontext')} --vae_encode_mode sample")
    assert_same(tmp_path / "flux", tmp_path / "sample")
    assert (
        len({(tmp_path / run / "samples/step-000002-prompt-0-1.png").read_bytes() for run in ("flux", "sample")}) == 1
    )
    run = train(tmp_path / "mode", flags + str(tiny_model("kontext")))
    assert not run.family.encode_image(torch.zeros(1, 3, 16, 16))[1].any()


def test_the_preset_samples_the_edit_and_scores_nothing(base, tmp_path, capsys):
    run = train(tmp_path, base + pairs(BEFORE / "0.png") + "--preset subject --validation_inference_steps 1")
    assert [sample["prompt"] for sample in run.progress.validations[-1]["samples"]] == [PROMPT] * 2
    assert run.args.subject_score_model is None and "no effect" not in capsys.readouterr().out


def test_a_data_sets_further_pictures_are_not_dropped_in_silence(base, tmp_path):
    after, before = Image.open(DATA / "subject/0.png"), Image.open(BEFORE / "0.png")
    for column in ("input_image", "thumbnail"):
        datasets.Dataset.from_dict({"image": [after], column: [before]}).save_to_disk(tmp_path / column)
    with pytest.raises(
        trainer.UserError, match="pairs: input_image. .*--cond_image_column input_image, or add --keep"
    ):
        train(tmp_path / "a", base + f"--dataset_name {tmp_path / 'input_image'}")
    train(tmp_path / "a", base + f"--dataset_name {tmp_path / 'input_image'} --keep_doubtful_pictures")
    train(tmp_path / "b", base + f"--dataset_name {tmp_path / 'thumbnail'}")
    assert_same(tmp_path / "a", tmp_path / "b")
    assert "left out: 1 further column of pictures: thumbnail" in (tmp_path / "b" / "README.md").read_text()
