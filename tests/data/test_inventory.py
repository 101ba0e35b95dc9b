"""Each file's role comes from the strongest evidence, and a doubt names the pattern that settles it."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw, PngImagePlugin
from runs import DATA, PROMPT, checked_job, data_options, noted, trainer, words

from dreambooth_tools.data.training_set import TrainingSet

FIVE = [f"{number}.png" for number in range(5)]


def add(folder, files):
    """A picture for each name that has no text."""
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if text is None:
            Image.open(DATA / "second_subject" / "0.png").save(folder / name)
        else:
            (folder / name).write_text(text)


def further_photos(folder, flags=""):
    """The photos that are trained on, other than the five that the folder began with."""
    data = TrainingSet.read(data_options(f"--instance_data_dir {folder} {flags}"))
    assert set(data.roles) == {path for path in folder.rglob("*") if path.is_file()}
    return sorted({Path(photo.name).relative_to(folder).as_posix() for photo in data.photos} - set(FIVE))


def advised(flag, folder):
    """The flag with its patterns, as the refusal has them."""
    with pytest.raises(trainer.UserError) as error:
        further_photos(folder)
    return re.search(rf"({flag} .*?) (to take|to leave)", str(error.value))[1]


@pytest.mark.parametrize("name", ["cover.png", "test/a.png", "reg/a.png", "samples/a.png", "0_mask.png"])
def test_a_caption_with_the_trigger_beats_any_name(name, photos):
    add(photos, {name: None, name.replace(".png", ".txt"): f"{PROMPT} on a sofa"})
    assert further_photos(photos) == [name]
    assert further_photos(photos, f"--exclude {name}") == []


@pytest.mark.parametrize("name", ["cover.png", "test/a [1].png", "reg/a.png", "samples/a.png"])
def test_a_caption_without_it_and_a_name_leave_a_doubt_which_the_advised_pattern_settles(name, photos):
    add(photos, {name: None, name.replace(".png", ".txt"): "a ball on a sofa"})
    assert further_photos(photos, advised("--include", photos)) == [name]
    assert further_photos(photos, advised("--exclude", photos)) == []


def test_sd_scripts_class_images_and_a_generators_records_are_no_photos_despite_their_texts(photos):
    record = f"{PROMPT}\nSteps: 20, Sampler: Euler a, CFG scale: 7"
    add(
        photos,
        {"reg/1_ball/a.png": None, "reg/1_ball/a.txt": "a ball", "outputs/b.png": None, "outputs/b.txt": record},
    )
    assert further_photos(photos) == []


def test_the_nearest_pattern_decides_and_one_that_matches_nothing_is_refused(photos, monkeypatch):
    add(photos, dict.fromkeys(["test/a.png", "test/b.png", "Trip/c.png", "Trip/d_depth.png", "Trip/day/e.png"]))
    flags = "--include test/ trip/day --exclude test/b.png ./TRIP '*_depth.png'"
    assert further_photos(photos, flags) == ["Trip/day/e.png", "test/a.png"]
    assert "left out: 3 pictures, by --exclude" in noted()
    monkeypatch.chdir(photos.parent)
    assert further_photos(photos, "--exclude photos/Trip") == []  # as a shell completes it
    for pattern in ("tset", photos.parent.name):  # a folder above the photos is not among them
        with pytest.raises(trainer.UserError, match=f"--exclude {pattern} matches nothing"):
            further_photos(photos, f"--exclude {pattern}")


def test_a_flag_beats_what_a_picture_says_of_itself(photos):
    text = PngImagePlugin.PngInfo()
    text.add_text("lora_scale", "1.0")
    Image.new("RGB", (32, 32)).save(photos / "drawn.png", pnginfo=text)
    assert [further_photos(photos, flags) for flags in ("", "--include drawn.png")] == [[], ["drawn.png"]]


@pytest.mark.parametrize("folders", [("DCIM/100_FUJI", "DCIM/101_FUJI"), ("1_front", "2_side"), ("1_ball pit", "2_b")])
def test_numbered_folders_hold_one_subject(folders, photos):
    add(photos, {f"{folder}/a.png": None for folder in folders})
    assert len(further_photos(photos)) == 2


def test_only_a_folder_that_lacks_the_trigger_beside_one_that_has_it_is_asked_about(photos):
    add(photos, dict.fromkeys(["10_sks ball/a.png", *(f"10_zwx ball/{name}" for name in FIVE)]))
    assert shlex.split(advised("--exclude", photos)) == ["--exclude", f"{photos}/10_zwx ball/*.png"]
    assert further_photos(photos, advised("--exclude", photos)) == ["10_sks ball/a.png"]


@pytest.mark.parametrize(
    "files",
    [
        {"IMG_1-Edit.jpg": None, "IMG_1.NEF": "raw"},
        {"export/DSC7_DxO.jpg": None, "raw/DSC7.ARW": "raw"},
        {"a.jpg": None, "a.jpg.dop": 'Sidecar = {\nDate = "2026-01-01",\nSoftware = "DxO PhotoLab",\n}'},
        {"a.jpg": None, "a.arp": "WhiteBalance=Camera"},
        {"a.jpg": None, "a.md5": "d41d8cd98f00b204e9800998ecf8427e  a.jpg"},
        {"a.jpg": None, "trigger word.txt": "sks ball"},
        {"a.jpg": None, "Einkaufsliste 2.txt": "Milch und Brot"},
    ],
    ids=lambda files: list(files)[1],
)
def test_what_lies_beside_photos_is_counted_and_stops_nothing(files, photos):
    add(photos, files)
    photo, other = files
    assert further_photos(photos) == [photo] and re.search(f"left out: 1 (text )?file.*{other}", noted())


@pytest.mark.parametrize(
    "files",
    [
        {"captions/3.txt": "on a sofa"},
        {"IMG_7.txt": "on a sofa", "IMG_8.txt": "on a bed"},
        {"beach.png": None, "baech.txt": "on the sand"},
        {"all.txt": "0.png: sks ball on a sofa"},
        {"only.NEF": "raw"},
    ],
    ids=lambda files: list(files)[-1],
)
def test_a_caption_or_a_photo_that_would_be_lost_is_still_asked_about(files, photos):
    add(photos, files)
    assert further_photos(photos, advised("--exclude", photos)) == [name for name in files if files[name] is None]


def test_a_photo_of_somebody_in_a_mask_is_a_photo_and_a_grey_one_is_asked_about(photos):
    add(photos, dict.fromkeys(["anna.jpg", "anna mask.jpg"]))
    assert further_photos(photos) == ["anna mask.jpg", "anna.jpg"]
    Image.open(photos / "anna.jpg").convert("L").save(photos / "anna mask.jpg")
    assert further_photos(photos, advised("--include", photos)) == ["anna mask.jpg", "anna.jpg"]


@pytest.mark.parametrize(
    ("result", "reference"),
    [("{}_nachher", "{}_vorher"), ("{}b", "{}a"), ("neu-{}", "alt-{}"), ("x{}", "x{} roh"), ("fertig/{}", "roh/{}")],
)
def test_twins_with_captions_on_one_half_are_asked_about_whatever_their_words(result, reference, tmp_path):
    for number in (10, 11, 12):
        own, other = result.format(number), reference.format(number)
        add(tmp_path, {f"{own}.png": None, f"{other}.png": None, f"{own}.txt": "make it night"})
    with pytest.raises(trainer.UserError, match="halves of pairs.* --reference_dir") as error:
        further_photos(tmp_path)
    assert ("--pair_endings vorher,nachher" in str(error.value)) == ("vorher" in reference)
    assert len(further_photos(tmp_path, advised("--include", tmp_path))) == 6
    assert len(further_photos(tmp_path, advised("--exclude", tmp_path))) == 3


def draw_lines(folder, seeds, side=512):
    folder.mkdir()
    for seed in seeds:
        picture = Image.new("RGB", (side, side), "white")
        ImageDraw.Draw(picture).line(np.random.default_rng(seed).integers(0, side, 8).tolist(), "black", 1)
        picture.save(folder / f"{seed}.png")


def test_other_line_drawings_are_no_copies_but_a_smaller_one_is(tmp_path):
    draw_lines(tmp_path / "photos", range(5))
    draw_lines(tmp_path / "held", range(5, 8))
    line = words(
        tmp_path / "out", f"--instance_data_dir {tmp_path / 'photos'} --validation_data_dir {tmp_path / 'held'}"
    )
    assert len(checked_job(line).validation.held_out) == 3
    Image.open(tmp_path / "photos" / "0.png").resize((256, 256)).save(tmp_path / "held" / "small.jpg", quality=90)
    with pytest.raises(trainer.UserError, match="trained on too: [^,]*small.jpg. .* --include .*small.jpg"):
        checked_job(line)
    assert len(checked_job([*line, "--include", "small.jpg"]).validation.held_out) == 4


@pytest.mark.parametrize(
    ("colours", "flags", "behind"),
    [(["white"], "", -1), (["red"], "", 1), (["white", "black"], "", 0), (["white"], "--background white", 1)],
)
def test_a_logo_on_transparency_gets_a_background_that_it_shows_on(colours, flags, behind, tmp_path):
    logo = Image.new("RGBA", (64, 64), (255, 255, 255, 0))
    for index, colour in enumerate(colours):
        logo.paste(colour, (8 + 28 * index, 16, 28 + 28 * index, 48))
    logo.save(tmp_path / "logo.png")
    Image.new("RGB", (64, 64), "white").save(tmp_path / "plain.png")
    first, plain = TrainingSet.read(data_options(f"--instance_data_dir {tmp_path} {flags}")).photos
    assert trainer.View.at(first, (32, 32)).load("box")[0][:, 0, 0].tolist() == pytest.approx([behind] * 3, abs=0.01)
    assert trainer.View.at(plain, (32, 32)).load("box")[0].min() == 1
    assert ("a dark --background for 1 transparent picture" in noted()) == (behind != 1)


def test_photos_that_are_mostly_cropped_off_are_counted(photos, tmp_path):
    Image.new("RGB", (384, 64), "teal").save(photos / "wide.png")
    shutil.copy(photos / "wide.png", photos / "wider.png")
    checked_job(words(tmp_path / "out", f"--instance_data_dir {photos} --use_aspect_ratio_buckets"))
    assert f"left out: up to 67% of 2 photos, cropped off to fit: {photos / 'wide.png'}" in noted()
