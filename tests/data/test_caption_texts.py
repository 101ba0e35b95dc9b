"""Captions as other trainers and taggers write them. One that is not used is lost."""

import json
import shutil

import pillow_heif
import pytest
from PIL import Image
from runs import PROMPT, batches_of, data_options, launch, noted, options, trainer

from dreambooth_tools.data.options import DataOptions
from dreambooth_tools.data.training_set import find_photos


def prompts_of_the_first(photos, text, flags="", epochs=12):
    """The prompts that the first photo is trained under, in their order."""
    (photos / "0.txt").write_text(text)
    args = options(f"--instance_data_dir {photos} --train_batch_size 1 --trigger sks {flags}")
    dataset = trainer.DreamBoothDataset(args, find_photos(DataOptions.of(args)), [], [(32, 32)])
    prompts = [each.prompt for (each,) in batches_of(dataset, 5 * epochs) if each.view.photo is dataset.photos[0]]
    assert set(prompts) <= dataset.all_prompts()
    return prompts


@pytest.mark.parametrize(
    ("text", "expected", "reading"),
    [
        ("sks ball, red, wet\na photo of sks ball\n", ["sks ball, red, wet", "a photo of sks ball"], "each"),
        ("sks ball in snow\r\nit lies on the grass", ["sks ball in snow it lies on the grass"], "join"),
        ("A sks ball.\nIt is red.\nIt is wet.", ["A sks ball. It is red. It is wet."], "join"),
        ("Subject: sks ball\nPose: lying", ["Subject: sks ball Pose: lying"], "join"),
        (
            "sks 一个红色的球在草地上\n雪地里的 sks 球和一棵树",
            ["sks 一个红色的球在草地上", "雪地里的 sks 球和一棵树"],
            "each",
        ),
        ("sks ball\nred\non grass,\n", ["sks ball, red, on grass"], "tags"),
        ("A sks ball lies on the\ngrass in the sun", ["A sks ball lies on the grass in the sun"], "join"),
        ("A sks ball lies there.\n\nThe sun is out.", ["A sks ball lies there. The sun is out."], "join"),
    ],
)
def test_lines(text, expected, reading, photos):
    assert prompts_of_the_first(photos, text, epochs=4) == (expected * 4)[:4]
    assert f"(--caption_lines {reading})" in noted()


def test_the_reading_can_be_chosen_and_wildcards_take_turns(photos):
    assert set(prompts_of_the_first(photos, "sks\nred", "--caption_lines first")) == {"sks"}
    assert set(prompts_of_the_first(photos, "sks {a|b} {c} {{d|e}}")) == {"sks a {c} {d|e}", "sks b {c} {d|e}"}
    assert prompts_of_the_first(photos, "ball", "--caption_prefix sks --caption_suffix ,new")[0] == "sks ball ,new"


def test_separators_fix_and_tie_tags_and_are_never_trained_as_words(photos):
    text = "sks ball, red ||| a, b;;;c ||| last"
    shuffled = set(prompts_of_the_first(photos, text, "--shuffle_caption"))
    assert shuffled == {"sks ball, red, a, b, c, last", "sks ball, red, b, c, a, last"}
    assert "||| is a comma" in noted()
    assert set(prompts_of_the_first(photos, text)) == {"sks ball, red, a, b, c, last"}
    assert prompts_of_the_first(photos, "sks ## a", "--keep_tokens_separator ##")[0] == "sks, a"


def captions(photos, flags=""):
    return [photo.caption for photo in find_photos(data_options(f"--instance_data_dir {photos} {flags}"))]


def test_another_suffix_is_read_on_request_and_otherwise_stops_the_run(photos):
    (photos / "1.xmp").write_text("<x:xmpmeta/>")
    (photos / "README.txt").write_text("Photos of my ball")
    assert captions(photos) == [""] * 5
    (photos / "0.tags").write_text(f"{PROMPT}, red")
    with pytest.raises(trainer.UserError, match="would go unused: .*0.tags. Add --caption_extension .tags"):
        captions(photos)
    assert captions(photos, "--caption_extension TAGS")[0] == f"{PROMPT}, red"


def test_captions_that_match_no_photo_stop_the_run_unless_each_photo_has_one(photos):
    (photos / "IMG_400.txt").write_text(PROMPT)
    with pytest.raises(trainer.UserError, match="match no photo: .*IMG_400.txt"):
        captions(photos)
    for number in range(5):
        shutil.copy(photos / "IMG_400.txt", photos / f"{number}.txt")
    assert captions(photos) == [PROMPT] * 5 and "left out: 1 text file" in noted()


@pytest.mark.slow
def test_a_picture_is_opened_by_its_content(photos, tmp_path):
    pillow_heif.from_pillow(Image.open(photos / "0.png")).save(photos / "phone.heic")
    (photos / "phone.heic").rename(photos / "phone.jpg")
    (photos / "1.png").rename(photos / "1.jpg_large")
    shutil.copy(photos / "2.png", photos / "2.png.bak")
    result = launch(tmp_path / "out", f"--instance_data_dir {photos} --dry_run")  # a process that has opened no HEIC
    assert result.returncode == 0 and "6 photos" in result.stdout, result.stderr


@pytest.mark.parametrize(
    "rest",
    [
        "\nNegative prompt: blurry,\nlowres\nSteps: 20, Sampler: Euler a, CFG scale: 7, Seed: 1",
        " <lora:old:0.8>\r\nSteps: 20, Sampler: Euler a, CFG scale: 7",
    ],
)
def test_a1111s_record_gives_its_prompt_alone(rest, photos):
    assert set(prompts_of_the_first(photos, f"sks ball, red{rest}")) == {"sks ball, red"}


@pytest.mark.parametrize("indent", [None, 2])
def test_a_caption_in_json_is_text(indent, photos):
    text = json.dumps({"subject": "sks ball", "style": "warm|soft"}, indent=indent)
    assert set(prompts_of_the_first(photos, text)) == {" ".join(text.split())}
    assert set(prompts_of_the_first(photos, "sks {a|b}", "--no_caption_wildcards")) == {"sks {a|b}"}
