"""The command that writes captions."""

import os
import shutil
import subprocess

import pytest
from matplotlib import cbook
from PIL import Image
from runs import (
    DATA,
    PROMPT,
    PYTHON,
    ROOT,
    assert_same,
    checked_job,
    data_options,
    snapshot,
    train,
    trainer,
    words,
)

from dreambooth_tools import caption
from dreambooth_tools.cli.captioner import Captioner
from dreambooth_tools.data.training_set import find_photos
from dreambooth_tools.utils.files import remove_unpacked

SMALL_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
MEDIUM_MODEL = "HuggingFaceTB/SmolVLM-500M-Instruct"
PORTRAIT = cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)
ANSWERS = {
    "The ball is": " rolling on a path, and it is purple.",
    "In the background there is": " a café with\n red walls",
    "The photo is lit by": ".",
}
WRITTEN = "a photo of sks ball, rolling on a path, with a café in the background"


def write(folder, *more):
    caption.main(caption.parse_args(["--instance_data_dir", str(folder), "--instance_prompt", PROMPT, *more]))


def captions_in(folder):
    photos = find_photos(data_options(f"--instance_data_dir {folder} --class_prompt ball"))
    return {os.path.relpath(photo.name, folder): photo.caption for photo in photos}


def script_answers(monkeypatch, answers, chance_of_yes=1.0):
    """A real model gives other words, which the last tests judge. What is made of them does not depend on that."""
    monkeypatch.setattr(Captioner, "__init__", lambda *_: None)
    monkeypatch.setattr(Captioner, "answer", lambda _, image, question, opening: answers[opening])
    monkeypatch.setattr(Captioner, "chance_of_yes", lambda *_: chance_of_yes)


@pytest.mark.parametrize(
    ("preset", "answers", "chance", "expected"),
    [
        ("subject", {"The photo is lit by": " the sun."}, 0.6, ""),
        ("person", {"The ball is wearing": " a red coat."}, 0.6, ""),
        (
            "person",
            {"The ball is wearing": " a red coat.", "The ball is": " touching her long hair."},
            1,
            "wearing a red coat, with a café in the background",
        ),
        (
            "style",
            {"The main thing is": " an oil painting of a boat.", "In the background there is": " a sketched hill"},
            1,
            "a boat",
        ),
    ],
)
def test_no_caption_has_a_place_that_is_not_seen_a_face_or_a_medium(
    preset, answers, chance, expected, photos, monkeypatch
):
    script_answers(monkeypatch, ANSWERS | answers, chance)
    write(photos, "--preset", preset)
    assert captions_in(photos)["0.png"] == f"{PROMPT}, {expected}".rstrip(", ")


@pytest.mark.parametrize(
    ("denied", "expected"), [("alive", f"{PROMPT}, with a café in the background"), ("surroundings", PROMPT)]
)
def test_a_pose_needs_a_living_subject_and_more_than_a_close_up(denied, expected, photos, monkeypatch):
    script_answers(monkeypatch, ANSWERS)
    monkeypatch.setattr(Captioner, "chance_of_yes", lambda _, image, question: float(denied not in question))
    write(photos)
    assert captions_in(photos)["0.png"] == expected


def test_the_trainer_captions_as_the_command_does_and_then_trains(photos, tmp_path, monkeypatch, no_plot):
    script_answers(monkeypatch, ANSWERS)
    (photos / "0.txt").write_text("sks as it was")
    by_command = shutil.copytree(photos, tmp_path / "copy")
    write(by_command)
    train(tmp_path / "a", f"--instance_data_dir {by_command}")
    before = snapshot(photos)
    train(tmp_path / "b", f"--instance_data_dir {photos} --caption_missing --dry_run")
    assert snapshot(photos) == before
    train(tmp_path / "b", f"--instance_data_dir {photos} --caption_missing")
    assert captions_in(photos) == captions_in(by_command) and captions_in(photos)["1.png"] == WRITTEN
    assert_same(tmp_path / "a", tmp_path / "b")


def test_only_photos_without_a_caption_get_one_and_the_trainer_reads_it(photos, monkeypatch, capsys):
    script_answers(monkeypatch, ANSWERS)
    (photos / "0.TXT").write_text("sks in a file", encoding="utf-16")
    (photos / "1.caption").write_text("sks for sd-scripts")
    (photos / "metadata.csv").write_text("file_name,text\n2.png,sks in a table\n")
    (photos / "3.txt").write_text("")
    (photos / "reg").mkdir()
    for name in ("4.jpg", "4-masklabel.png", "reg/other.png", "5.webp"):
        Image.new("RGB", (32, 32), "white").save(photos / name)
    before = snapshot(photos)
    write(photos)
    after = snapshot(photos)
    assert before.items() <= after.items() and after.keys() - before.keys() == {"4.png.txt", "4.jpg.txt", "5.txt"}
    assert captions_in(photos) == {
        "0.png": "sks in a file",
        "1.png": "sks for sd-scripts",
        "2.png": "sks in a table",
        "3.png": "",
        **dict.fromkeys(["4.jpg", "4.png", "5.webp"], WRITTEN),
    }
    assert "3.txt is empty" in capsys.readouterr().out
    monkeypatch.undo()
    write(photos, "--model", "someone/absent")  # with nothing to do, no model is loaded
    assert snapshot(photos) == after


def test_a_mistake_writes_nothing(photos):
    before = snapshot(photos)
    with pytest.raises(trainer.UserError, match="Cannot load --model someone/absent"):
        write(photos, "--model", "someone/absent")
    with pytest.raises(trainer.UserError, match="is not a folder"):
        write(photos / "absent")
    assert snapshot(photos) == before


@pytest.mark.evaluation
@pytest.mark.parametrize("name", [SMALL_MODEL, MEDIUM_MODEL])
def test_a_real_model_makes_up_nothing_for_a_close_up(name, real_model, tmp_path):
    Image.open(PORTRAIT).crop((190, 150, 330, 290)).resize((512, 512)).save(tmp_path / "face.png")
    write(tmp_path, "--model", real_model(name), "--preset", "person", "--instance_prompt", "ohwx woman")
    assert (tmp_path / "face.txt").read_text() == "[trigger]\n"


@pytest.mark.evaluation
def test_a_real_model_describes_a_photo_and_makes_up_nothing_for_a_drawing(real_model, tmp_path):
    model = real_model(MEDIUM_MODEL)
    shutil.copy(DATA / "subject" / "0.png", tmp_path / "drawing.png")
    shutil.copy(PORTRAIT, tmp_path / "photo.jpg")
    flags = ["--instance_data_dir", tmp_path, "--instance_prompt", "sks ball", "--model", model]
    (tmp_path / "photo.txt").write_text("not yet")
    result = subprocess.run(
        [*PYTHON, "-m", "dreambooth_tools.caption", *flags], cwd=ROOT, capture_output=True, text=True
    )
    assert result.returncode == 0 and "Captions: 100%" in result.stderr
    assert (tmp_path / "drawing.txt").read_text() == "[trigger]\n"
    (tmp_path / "photo.txt").unlink()
    write(tmp_path, "--model", model, "--preset", "person", "--instance_prompt", "ohwx woman")
    text = (tmp_path / "photo.txt").read_text()
    assert text.startswith("[trigger], wearing ") and any(word in text for word in ("uniform", "blazer", "jacket")), (
        text
    )


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", "{}"),
        ("--caption_prefix new, --caption_suffix ,last", "new, {} ,last"),
        ("--caption_extension tags --caption_column text", "{}"),
        ("--no_prepend_trigger --caption_lines first", "{}"),
    ],
)
def test_written_captions_serve_another_trigger_and_any_flag(flags, expected, photos, tmp_path, monkeypatch):
    script_answers(monkeypatch, ANSWERS)
    flags = f"--instance_data_dir {photos} --caption_missing {flags} "
    first = checked_job(words(tmp_path / "out", flags))
    second = checked_job(words(tmp_path / "out", flags + "--instance_prompt 'a photo of zwx ball'"))
    assert {photo.caption for photo in first.photos} == {expected.format(WRITTEN)}
    assert {photo.caption for photo in second.photos} == {expected.format(WRITTEN.replace("sks", "zwx"))}


def test_the_captions_of_a_zip_are_kept_beside_it(photos, tmp_path, monkeypatch):
    script_answers(monkeypatch, ANSWERS)
    archive = shutil.make_archive(tmp_path / "dog", "zip", tmp_path, "photos")
    write(archive)
    remove_unpacked()  # as the end of the process does
    (tmp_path / "dog-captions" / "photos" / "0.txt").write_text("sks ball, edited")
    found = [photo.caption for photo in find_photos(data_options(f"--instance_data_dir {archive}"))]
    assert found == ["sks ball, edited", *[WRITTEN] * 4]
