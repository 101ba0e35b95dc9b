"""dreambooth-check, and the preset's line about the same things."""

import json
import re
import shlex
import shutil

import numpy as np
import pytest
import torch
from matplotlib import cbook
from PIL import Image, ImageEnhance, ImageFilter, ImageOps
from runs import DATA, PROMPT, SAMPLES, snapshot, train, trainer

from dreambooth_tools import check
from dreambooth_tools.data.findings import largest_group
from dreambooth_tools.sampling.scores import DEFAULT_SUBJECT_MODEL

pytestmark = pytest.mark.usefixtures("no_plot")
PORTRAIT = cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)
UNCOMPARED = " --subject_score_model none "


@pytest.fixture
def checked(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def findings(folder, flags):
        found = check.main(check.parse_args(["--instance_data_dir", str(folder), *shlex.split(flags)]))
        return sorted((finding.photo.name.rpartition("/")[2], finding.kind) for finding in found)

    return findings


@pytest.fixture
def roll(tmp_path):
    """Four views of one person, a burst's second frame, a blurred shot, and a picture of something else."""
    folder = tmp_path / "roll"
    folder.mkdir()
    portrait = Image.open(PORTRAIT)
    boxes = [(0, 0, 512, 512), (110, 20, 430, 340), (60, 100, 460, 500), (0, 88, 512, 600)]
    for index, box in enumerate(boxes):
        portrait.crop(box).rotate(12 * index).save(folder / f"{index}.jpg")
    ImageEnhance.Brightness(portrait.crop((3, 2, 512, 512))).enhance(1.05).save(folder / "burst.jpg")
    ImageOps.mirror(portrait.crop((40, 0, 480, 440))).filter(ImageFilter.GaussianBlur(3)).save(folder / "soft.jpg")
    squares = np.random.default_rng(0).integers(0, 255, (16, 16, 3), np.uint8)
    Image.fromarray(squares).resize((512, 512), Image.Resampling.NEAREST).save(folder / "tiles.png")
    return folder


@pytest.mark.slow
def test_it_names_only_the_stray_the_copy_and_the_blurred_shot(roll, checked, real_model, capsys):
    flags = f"--instance_prompt sks --resolution 256 --subject_score_model {real_model(DEFAULT_SUBJECT_MODEL)} "
    before = snapshot(roll)
    assert checked(roll, flags) == [("burst.jpg", "copy"), ("soft.jpg", "blur"), ("tiles.png", "stray")]
    output = capsys.readouterr().out
    assert re.search(r"burst.jpg is nearly the same as \S*0.jpg", output) and "1.jpg" not in output
    assert snapshot(roll) == before
    assert ("tiles.png", "stray") not in checked(roll, flags + "--preset style")


@pytest.mark.slow
def test_a_run_says_the_same_trains_on_all_and_keeps_them_out_of_its_yardstick(roll, real_model, tmp_path, capsys):
    def trained(name, flags):
        scored = f"{SAMPLES} --instance_data_dir {roll} --subject_score_model {real_model(DEFAULT_SUBJECT_MODEL)} "
        run = train(tmp_path / name, scored + flags)
        output = capsys.readouterr().out
        return len(run.dataset.photos), float(re.search(r"(0\.\d+) against each other", output)[1]), output

    count, yardstick, output = trained("checked", "--check_photos")
    assert count == 7 and "found: 1 stray photo, 1 duplicate, 1 blurred photo" in output
    assert yardstick == trained("clean", "--exclude burst.jpg tiles.png")[1] > trained("unchecked", "")[1]


@pytest.mark.parametrize(
    ("groups", "copies", "strays"),
    [("aaab", "", "...x"), ("baaab", "", "x...x"), ("aabb", "", "...."), ("abc", "", "..."), ("aabbb", "34", "..xxx")],
)
def test_a_stray_needs_a_majority_against_it_in_which_a_burst_counts_once(groups, copies, strays):
    cosines = torch.tensor([[float(first == second) for first in groups] for second in groups])
    counts = torch.tensor([str(index) not in copies for index in range(len(groups))])
    assert "".join("." if belongs else "x" for belongs in largest_group(cosines, counts)) == strays


def test_sizes_are_judged_by_the_crop_that_would_be_trained(checked, tmp_path):
    (folder := tmp_path / "shapes").mkdir()
    portrait = Image.open(PORTRAIT)
    portrait.save(folder / "fine.jpg")
    portrait.reduce(6).save(folder / "small.jpg")
    Image.fromarray(np.hstack([portrait] * 3)).save(folder / "wide.jpg")
    flags = UNCOMPARED + "--resolution 256 "
    assert checked(folder, flags) == [("small.jpg", "small"), ("wide.jpg", "cropped")]
    assert checked(folder, flags + "--preset subject") == [("small.jpg", "small")]


def test_the_sheet_shows_the_crop_under_its_mask_and_frames_a_finding(checked, tmp_path):
    def pixels_of(colour):
        return (np.abs(np.asarray(Image.open("check.png").convert("RGB"), int) - colour).max(axis=2) <= 2).sum()

    for name in ("photo", "mask"):
        (tmp_path / name).mkdir()
    photo = Image.new("RGB", (768, 256), (0, 0, 255))
    photo.paste((0, 200, 0), (248, 0, 520, 256))
    photo.save("photo/a.png")
    mask = Image.new("L", photo.size)
    mask.paste(255, (0, 0, 768, 64))
    mask.save("mask/a.png")
    checked("photo", UNCOMPARED + "--resolution 256 --mask_dir mask")
    assert pixels_of((0, 0, 255)) == 0 and pixels_of((214, 39, 40)) > 4 * 4 * 256
    assert (pixels_of((0, 200, 0)), pixels_of((0, 50, 0))) == pytest.approx((64 * 256, 192 * 256), rel=0.03)


def test_what_would_stop_a_run_is_reported_and_the_rest_is_shown(photos, checked, capsys):
    (photos / "broken.jpg").write_bytes(b"no picture")
    assert checked(photos, UNCOMPARED + f"--resolution 32 --instance_prompt '{PROMPT}'") == []
    output = capsys.readouterr().out
    assert "broken.jpg cannot be decoded" in output and "A run would stop here" in output and "Of 5 photos" in output


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--output photos/check.png", "would lie among the photos"),
        ("--output mine.png", "mine.png"),
        ("--mask_missing", "Add --mask_dir"),
        ("--train_data_dir photos", "Name the photos with one of"),
        ("--subject_score_model ./absent", "Cannot load --subject_score_model"),
    ],
)
def test_a_mistake_gets_one_line_and_changes_nothing(flags, message, photos, checked, tmp_path):
    shutil.copy(DATA / "subject" / "0.png", "mine.png")
    before = snapshot(tmp_path)
    with pytest.raises(trainer.UserError, match=message):
        checked(photos, UNCOMPARED + flags)
    assert snapshot(tmp_path) == before


def test_the_findings_can_be_had_as_json_and_replace_no_file(checked, photos, tmp_path):
    Image.open(PORTRAIT).crop((0, 0, 512, 100)).save(photos / "strip.png")
    flags = UNCOMPARED + "--resolution 32 --findings found.json"
    checked(photos, flags)
    assert json.loads((tmp_path / "found.json").read_text()) == {str(photos / "strip.png"): ["loses 80% to the crop"]}
    with pytest.raises(trainer.UserError, match="--findings found.json exists"):
        checked(photos, flags)
