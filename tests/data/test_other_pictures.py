"""Only the subject's pictures are trained as the subject, whatever else lies in their folder."""

import json
from pathlib import Path

import datasets
import pytest
from PIL import Image
from runs import DATA, assert_same, batches_of, options, train

from dreambooth_tools.data.photos import find_photos

pytestmark = pytest.mark.usefixtures("no_plot")


def lay_out(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (32, 32), "white" if "mask" in name.lower() else "teal").save(folder / name)


def found(folder, flag="--instance_data_dir", more=""):
    photos = find_photos(options(f"{flag} {folder} {more}"))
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


def test_what_only_looks_like_a_mask(tmp_path, capsys):
    lay_out(tmp_path, ["a.png", "a-condlabel.png", "gone-masklabel.png", "face_mask.png"])
    Image.new("RGB", (32, 32), "red").save(tmp_path / "a_mask.png")
    assert found(tmp_path) == ["a.png", "a_mask.png", "face_mask.png"]
    output = capsys.readouterr().out
    assert all(
        name in output for name in ("a-condlabel.png", "gone-masklabel.png", "a_mask.png is trained as a photo")
    )


@pytest.mark.parametrize(
    "other",
    ["reg", "Regularization_images", "class", "validation", "more/val", "test", "masks", "_controls"],
)
def test_a_folder_for_another_purpose_is_left_out_and_named(other, tmp_path, capsys):
    lay_out(tmp_path, ["a.png", "beach/b.png", "classic/c.png", f"{other}/x.png"])
    assert found(tmp_path) == ["a.png", "beach/b.png", "classic/c.png"]
    assert f"{tmp_path / other} is left out" in capsys.readouterr().out


def test_a_folder_that_may_hold_samples_is_named(tmp_path, capsys):
    lay_out(tmp_path, ["a.png", "sample/b.png"])
    assert len(found(tmp_path)) == 2 and f"If {tmp_path / 'sample'} holds another" in capsys.readouterr().out


def test_photos_that_all_lie_in_such_a_folder_are_photos(tmp_path):
    lay_out(tmp_path, ["test/a.png"])
    assert found(tmp_path) == ["test/a.png"]


def test_sd_scripts_layout_points_to_its_flag_and_the_summary_counts_by_folder(tmp_path, capsys):
    lay_out(
        tmp_path / "p", ["img/10_ohwx dog/a.png", "img/10_ohwx dog/b.png", "img/2_zwx toy/a.png", "reg/1_dog/a.png"]
    )
    train(tmp_path / "out", f"--instance_data_dir {tmp_path / 'p'}")
    output = capsys.readouterr().out
    assert (
        f"give --train_data_dir {tmp_path / 'p' / 'img'}." in output and f"{tmp_path / 'p' / 'reg'} is left" in output
    )
    assert f"    2 in {tmp_path / 'p/img/10_ohwx dog'}\n    1 in {tmp_path / 'p/img/2_zwx toy'}\n" in output


def test_of_a_data_set_only_the_train_split_is_taken(tmp_path):
    lay_out(tmp_path, ["data/train/a.png", "data/train/b.png", "data/validation/c.png", "extra/d.png", "figure.png"])
    assert found(tmp_path, "--dataset_name") == ["data/train/a.png", "data/train/b.png"]


def test_pictures_that_the_metadata_leaves_out(tmp_path, capsys):
    lay_out(tmp_path, ["images/a.png", "canny/a.png"])
    (tmp_path / "metadata.jsonl").write_text(json.dumps({"file_name": "images/a.png", "text": "sks"}))
    assert found(tmp_path, "--dataset_name") == ["images/a.png"]
    assert f"left out: {tmp_path / 'canny' / 'a.png'}" in capsys.readouterr().out
    assert found(tmp_path) == ["canny/a.png", "images/a.png"]
    assert f"trained with no caption: {tmp_path / 'canny' / 'a.png'}" in capsys.readouterr().out


def test_a_cover_is_left_out_and_what_the_card_shows_is_named(tmp_path, capsys):
    lay_out(tmp_path, ["a.png", "cover.png", "grid.png"])
    (tmp_path / "README.md").write_text("![all of them](./grid.png)")
    assert found(tmp_path, "--dataset_name") == ["a.png", "grid.png"]
    output = capsys.readouterr().out
    assert "cover.png is left out" in output and f"README.md shows {tmp_path / 'grid.png'}." in output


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
    flags = f"--dataset_name {tmp_path / 'set'} --caption_column text --cache_dir {tmp_path / 'cache'}"
    assert [photo.caption for photo in find_photos(options(flags))] == rows["text"]


def test_a_run_too_short_to_see_every_photo_says_so(tmp_path, capsys):
    run = train(tmp_path / "a")
    seen = {example.view.photo for batch in batches_of(run.dataset, 2) for example in batch}
    (unseen,) = set(run.dataset.photos) - seen
    assert f"too short to see 1 of the 5 photos: {unseen.name}." in capsys.readouterr().out
    train(tmp_path / "b", "--max_train_steps 1 --gradient_accumulation_steps 3")
    assert "too short" not in capsys.readouterr().out
