"""Only the subject's pictures are trained as the subject, whatever else lies in their folder."""

import json
import os
import shutil
import tracemalloc
from contextlib import suppress
from pathlib import Path

import datasets
import pytest
from PIL import Image
from runs import (
    DATA,
    SAMPLES,
    assert_same,
    batches_of,
    checked_job,
    data_options,
    noted,
    prior,
    train,
    trainer,
    words,
)

from dreambooth_tools import compare
from dreambooth_tools.data.training_set import find_photos

pytestmark = pytest.mark.usefixtures("no_plot")
KEEP = " --keep_doubtful_pictures "


def lay_out(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (32, 32), "white" if "mask" in name.lower() else "teal").save(folder / name)


def found(folder, flag="--instance_data_dir", more=""):
    photos = find_photos(data_options(f"{flag} {folder} {more}"))
    return [Path(photo.name).relative_to(folder).as_posix() for photo in photos]


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("ending", ["-masklabel", "_mask", ".MASK"])
def test_masks_beside_the_photos_are_used_as_masks(ending, tmp_path, baseline):
    (tmp_path / "photos").mkdir()
    for path in (DATA / "subject").iterdir():
        (tmp_path / "photos" / path.name).symlink_to(path)
    for path in (DATA / "masks").iterdir():
        (tmp_path / "photos" / f"{path.stem}{ending}.png").symlink_to(path)
    train(tmp_path / "out", f"--instance_data_dir {tmp_path / 'photos'}")
    assert_same(baseline(f"--mask_dir {DATA / 'masks'}"), tmp_path / "out")


def test_what_only_looks_like_a_mask(tmp_path):
    lay_out(tmp_path, ["a.png", "a-condlabel.png", "gone-masklabel.png", "face_mask.png"])
    assert found(tmp_path) == ["a.png", "face_mask.png"]
    assert f"{tmp_path / 'a-condlabel.png'}, {tmp_path / 'gone-masklabel.png'}" in noted()
    Image.new("RGB", (32, 32), "red").save(tmp_path / "a_mask.png")
    with pytest.raises(trainer.UserError, match="a_mask.png. Move masks to --mask_dir, or add --keep_doubtful"):
        found(tmp_path)
    assert found(tmp_path, more=KEEP) == ["a.png", "a_mask.png", "face_mask.png"]


@pytest.mark.parametrize(
    "other",
    ["reg", "Regularization_images", "class", "validation", "more/val", "test", "masks", "_controls"],
)
def test_a_folder_for_another_purpose_is_left_out_and_named(other, tmp_path):
    lay_out(tmp_path, ["a.png", "beach/b.png", "classic/c.png", f"{other}/x.png"])
    assert found(tmp_path) == ["a.png", "beach/b.png", "classic/c.png"]
    assert noted().endswith(f": {tmp_path / other / 'x.png'}\n")


@pytest.mark.parametrize(
    "other", ["output/sample", "Samples", "outputs/dog", "workspace/run/samples", "txt2img-images"]
)
def test_another_programs_samples_are_left_out_unless_they_are_kept_or_listed(other, tmp_path):
    lay_out(tmp_path, ["a.png", "sampler/b.png", f"{other}/x.png"])
    (tmp_path / other / "x.txt").write_text("sks, Steps: 20")
    assert found(tmp_path) == ["a.png", "sampler/b.png"]
    assert len(found(tmp_path, more=KEEP)) == 3
    (tmp_path / "metadata.csv").write_text(f"file_name,text\na.png,sks\n{other}/x.png,sks ball")
    (tmp_path / other / "x.txt").unlink()
    assert set(found(tmp_path)) == {"a.png", f"{other}/x.png"}


def test_what_is_left_out_changes_no_weight_and_is_counted_in_the_summary_and_the_card(
    baseline, hub, tmp_path, capsys
):
    photos = shutil.copytree(DATA / "subject", tmp_path / "photos")
    lay_out(photos, ["output/sample/anna_e000001.png", "output/sample/anna_e000002.png"])
    train(tmp_path / "out", f"--instance_data_dir {photos} --push_to_hub")
    summary = capsys.readouterr().out.partition("predicts:")[0]
    assert_same(baseline(""), tmp_path / "out")
    count = "left out: 2 pictures, in a folder named like another program's samples"
    for text in (summary, (tmp_path / "out" / "README.md").read_text()):
        assert f"{count}: {photos / 'output/sample/anna_e000001.png'}" in text
    assert count.encode() in hub.files["README.md"] and b"anna" not in hub.files["README.md"]


@pytest.mark.slow
def test_nothing_that_this_project_made_is_a_photo(photos, tmp_path, monkeypatch):
    monkeypatch.undo()  # so that progress.png is plotted
    run = train(photos / "run", f"--instance_data_dir {photos}" + SAMPLES + prior(tmp_path / "class", 1)).folder
    compare.main(compare.parse_args([str(run), "--steps", "2", "--strengths", "1"]))
    assert (photos / "run-comparison.png").exists()
    shutil.copy(run / "progress.png", photos / "first try.png")
    shutil.copy(run / "samples" / "step-000002-prompt-0-0.png", photos / "nice.png")
    shutil.copy(tmp_path / "class" / "class-00000.png", photos)
    own = [f"{index}.png" for index in range(5)]
    assert [name for name in found(photos) if not name.startswith("run/")] == found(photos) == own
    assert "left out: 9 pictures, made by this trainer" in noted()  # those four, and five in the run's folder
    assert "nice.png" in found(photos, more=KEEP) and "run-comparison.png" not in found(photos, more=KEEP)


def test_photos_that_all_lie_in_such_a_folder_are_photos(tmp_path):
    lay_out(tmp_path, ["test/a.png"])
    assert found(tmp_path) == ["test/a.png"]


def test_two_subjects_are_not_trained_as_one_unless_the_user_says_so(tmp_path, capsys):
    lay_out(tmp_path / "p", ["img/1_sks ball/a.png", "img/1_sks ball/b.png", "img/1_zwx toy/a.png", "reg/1_dog/a.png"])
    flags = f"--instance_data_dir {tmp_path / 'p'}"
    with pytest.raises(trainer.UserError, match=f"--train_data_dir {tmp_path / 'p' / 'img'}, or add{KEEP}"):
        train(tmp_path / "out", flags)
    train(tmp_path / "out", flags + KEEP)
    assert (
        f"    2 in {tmp_path / 'p/img/1_sks ball'}\n    1 in {tmp_path / 'p/img/1_zwx toy'}\n"
        in capsys.readouterr().out
    )


def test_folders_that_are_only_numbered_or_dated_hold_one_subject(tmp_path):
    lay_out(tmp_path, ["01_front/a.png", "02_side/a.png", "2023_trip/a.png", "2024_home/a.png", "10_sks ball/a.png"])
    assert len(found(tmp_path)) == 5


def test_of_a_data_set_only_the_train_split_is_taken(tmp_path):
    lay_out(tmp_path, ["data/train/a.png", "data/train/b.png", "data/validation/c.png", "extra/d.png", "figure.png"])
    assert found(tmp_path, "--dataset_name") == ["data/train/a.png", "data/train/b.png"]


def test_pictures_that_the_metadata_leaves_out(tmp_path):
    lay_out(tmp_path, ["images/a.png", "images/b.png", "canny/a.png", "captioned/c.png"])
    (tmp_path / "captioned" / "c.txt").write_text("sks")
    (tmp_path / "metadata.jsonl").write_text(json.dumps({"file_name": "images/a.png", "text": "sks"}))
    assert found(tmp_path, "--dataset_name") == ["captioned/c.png", "images/a.png"]
    assert found(tmp_path) == ["captioned/c.png", "images/a.png", "images/b.png"]
    assert f"1 picture, in a folder of which the metadata lists none: {tmp_path / 'canny' / 'a.png'}" in noted()
    assert len(found(tmp_path, more=KEEP)) == 4


def test_the_metadata_of_one_folder_says_nothing_of_another(tmp_path):
    lay_out(tmp_path, ["beach/a.png", "park/b.png"])
    (tmp_path / "beach" / "metadata.csv").write_text("file_name,text\na.png,sks")
    assert found(tmp_path) == ["beach/a.png", "park/b.png"]


def test_a_cover_is_left_out_and_what_a_readme_shows_is_refused_unless_it_has_a_caption(tmp_path):
    lay_out(tmp_path, ["a.png", "cover.png", "my grid.png"])
    (tmp_path / "README.md").write_text("![all of them](./my%20grid.png), unlike a.png")
    with pytest.raises(trainer.UserError, match="figure: [^,]*my grid.png. Move away .* or add --keep_doubtful"):
        found(tmp_path)
    (tmp_path / "my grid.txt").write_text("sks")
    assert found(tmp_path, "--dataset_name") == ["a.png", "my grid.png"]
    assert f"a cover picture: {tmp_path / 'cover.png'}" in noted()


@pytest.mark.parametrize(
    "name", ["photos/README.md", "out/README.md", "out/metrics.jsonl", "out/checkpoint-9/state.json"]
)
def test_no_huge_file_is_read_whole(name, photos, tmp_path):
    shutil.copytree(DATA.parent / "tests" / "stored" / "format-2", tmp_path / "out")
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).touch()
    os.truncate(tmp_path / name, 2**30)
    tracemalloc.start()
    try:
        with suppress(trainer.UserError):  # some are in the way
            checked_job(words(tmp_path / "out", f"--instance_data_dir {photos}"))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2**28


@pytest.mark.parametrize("copy", ["the folder", "one file", "resized JPEG"])
def test_held_out_photos_that_are_trained_on_are_refused(copy, tmp_path):
    held_out = shutil.copytree(DATA / "held_out", tmp_path / "held")
    assert len(checked_job(words(tmp_path / "out", f"--validation_data_dir {held_out}")).validation.held_out) == 3
    if copy == "one file":
        shutil.copy(DATA / "subject" / "4.png", held_out / "x.png")
    elif copy == "resized JPEG":
        Image.open(DATA / "subject" / "4.png").resize((96, 96), Image.Resampling.NEAREST).save(held_out / "x.jpg")
    else:
        held_out = DATA / "subject"
    with pytest.raises(trainer.UserError, match="--validation_data_dir holds photos that are trained on too"):
        checked_job(words(tmp_path / "out", f"--validation_data_dir {held_out}"))


def test_the_subjects_photos_are_no_class_images(tmp_path):
    shutil.copytree(DATA / "subject", tmp_path / "class")
    with pytest.raises(trainer.UserError, match="own photos are among its class images"):
        checked_job(words(tmp_path / "out", prior(tmp_path / "class")))


@pytest.mark.oldest
@pytest.mark.parametrize("form", ["parquet", "saved", "saved with splits"])
def test_a_data_set_of_tables_gives_its_rows_and_not_its_cover(form, tmp_path):
    rows = datasets.Dataset.from_dict({"image": [Image.new("RGB", (32, 32))] * 3, "text": ["sks a", "sks b", "sks c"]})
    if form == "parquet":
        rows.to_parquet(tmp_path / "set" / "rows.parquet")
    else:
        saved = rows if form == "saved" else datasets.DatasetDict(test=rows.select([0]), train=rows)
        saved.save_to_disk(tmp_path / "set")
    lay_out(tmp_path / "set", ["front.png", "back.png"])
    flags = f"--dataset_name {tmp_path / 'set'} --trigger sks --caption_column text --cache_dir {tmp_path / 'cache'}"
    assert [photo.caption for photo in find_photos(data_options(flags))] == rows["text"]


def test_a_run_too_short_to_see_every_photo_says_so(tmp_path, capsys):
    run = train(tmp_path / "a")
    seen = {example.view.photo for batch in batches_of(run.dataset, 2) for example in batch}
    (unseen,) = set(run.dataset.photos) - seen
    assert f"1 of the 5 photos, which the run is too short to see: {unseen.name}\n" in capsys.readouterr().out
    train(tmp_path / "b", "--max_train_steps 1 --gradient_accumulation_steps 3")
    assert "too short" not in capsys.readouterr().out


def test_a_default_length_that_leaves_photos_out_is_refused(tmp_path):
    lay_out(tmp_path / "many", [f"{index}.png" for index in range(501)])
    argv = words(tmp_path / "out", f"--instance_data_dir {tmp_path / 'many'} --train_batch_size 1")
    del argv[argv.index("--max_train_steps") : argv.index("--max_train_steps") + 2]
    with pytest.raises(trainer.UserError, match="never sees 1 of the 501 photos. Choose a length"):
        checked_job(argv)
