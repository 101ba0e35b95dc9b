"""A ZIP is taken wherever a folder of photos is."""

import os
import shutil
import zipfile

import pytest
from runs import DATA, PYTHON, assert_same, checked_job, launch, prior, train, trainer, words

pytestmark = pytest.mark.usefixtures("no_plot")


def packed(folder, archive, inside="{}"):
    """As a Mac packs it, with its own files about each file."""
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as file:
        for path in sorted(path for path in folder.rglob("*") if path.is_file()):
            name = inside.format(path.relative_to(folder).as_posix())
            file.write(path, name)
            file.writestr(f"__MACOSX/._{name}", b"\0\5\26\7")
        file.writestr(".DS_Store", b"\0")
    return archive


@pytest.mark.slow
def test_it_trains_as_the_folder_does_resumes_and_leaves_no_copy(baseline, tmp_path):
    archive = packed(DATA / "subject", tmp_path / "My photos.zip", "My photos/{}")
    flags = f"--instance_data_dir '{archive}' --resume_from_checkpoint latest "
    (tmp_path / "temp").mkdir()
    environment = os.environ | {"TMPDIR": str(tmp_path / "temp")}
    result = launch(tmp_path / "out", flags + "--max_train_steps 1", PYTHON, env=environment)
    assert "data: 5 photos" in result.stdout and not list((tmp_path / "temp").rglob("*.png"))
    train(tmp_path / "out", flags)
    assert_same(baseline(""), tmp_path / "out")


def contents(job):
    photos = [*job.photos, *job.data.class_photos, *(example.view.photo for example in job.validation.held_out)]
    return [(each.digest, each.caption, each.subject.prompt, each.mask and each.mask.digest) for each in photos]


@pytest.mark.parametrize(
    ("flags", "folder", "inside"),
    [
        ("--instance_data_dir {}", "subject", "{}"),
        ("--instance_data_dir {}", "subject", "top\\{}"),
        ("--dataset_name {}", "subject", "set/{}"),
        ("--mask_dir {}", "masks", "masks/{}"),
        ("--validation_data_dir {}", "held_out", "{}"),
        (prior("{}"), "held_out", "class/{}"),
        ("""--concepts_list '[{{"instance_prompt": "zwx", "instance_data_dir": "{}"}}]'""", "subject", "{}"),
    ],
)
def test_each_flag_for_a_folder_takes_one(flags, folder, inside, tmp_path):
    archive = packed(DATA / folder, tmp_path / "a.zip", inside)
    as_zip, as_folder = (checked_job(words(tmp_path / "out", flags.format(each))) for each in (archive, DATA / folder))
    assert contents(as_zip) == contents(as_folder)


@pytest.mark.parametrize("inside", ["{}", "img/{}"])
def test_sd_scripts_layout_keeps_its_one_subjects_folder(inside, tmp_path):
    shutil.copytree(DATA / "subject", tmp_path / "img" / "2_sks ball")
    archive = packed(tmp_path / "img", tmp_path / "a.zip", inside)
    job = checked_job(words(tmp_path / "out", f"--train_data_dir {archive}"))
    assert [(photo.subject.prompt, photo.subject.repeats) for photo in job.photos] == [("sks ball", 2)] * 5


@pytest.mark.parametrize(
    ("name", "size", "message"),
    [("../../out.png", 1, "leads out of it"), ("{}/out.png", 1, "leads out of it"), ("a.bmp", 2**29, "20 times")],
)
def test_nothing_is_unpacked_outside_or_beyond_the_limits(name, size, message, tmp_path, monkeypatch):
    (tmp_path / "temp").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "temp"))
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as file:
        file.writestr(name.format(tmp_path), bytes(size))
    with pytest.raises(trainer.UserError, match=f"a.zip .*{message}"):
        checked_job(words(tmp_path / "run", f"--instance_data_dir {tmp_path / 'a.zip'}"))
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["a.zip"]


def test_one_that_is_cut_short_or_lacks_class_images_is_refused(tmp_path):
    archive = packed(DATA / "held_out", tmp_path / "a.zip")
    with pytest.raises(trainer.UserError, match="lacks 2 images, and is a ZIP"):
        checked_job(words(tmp_path / "out", prior(archive, 5)))
    os.truncate(archive, 500)
    with pytest.raises(trainer.UserError, match="Cannot unpack .*a.zip"):
        checked_job(words(tmp_path / "out", f"--instance_data_dir {archive}"))
