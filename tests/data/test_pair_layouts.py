"""Pairs as other trainers lay them out give the run of two plain folders."""

import json
import shutil
from pathlib import Path

import pytest
from PIL import Image
from runs import DATA, assert_same, checked_job, noted, run_words, trainer, words

pytestmark = pytest.mark.usefixtures("no_plot")
SOURCES = (DATA / "subject", DATA / "second_subject", DATA / "masks")  # the results, and two references


@pytest.fixture
def command(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    usual = "--resolution 16 --max_sequence_length 40 --seed 0 --max_train_steps 2 --train_batch_size 2"
    return lambda flags, base="klein": f"--pretrained_model_name_or_path {tiny_model(base)} {usual} {flags}".split()


def lay_out(*patterns, caption=None):
    """Three pairs, with the result and each reference under a pattern of its own."""
    for number in range(3):
        for source, pattern in zip(SOURCES, patterns, strict=False):
            Path(pattern.format(number)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source / f"{number}.png", pattern.format(number))
        if caption:
            Path(caption.format(number)).write_text(f"edit {number}")


def contents(job):
    return [(photo.digest, photo.caption, [each.digest for each in photo.references]) for photo in job.photos]


def twin(command, references):
    lay_out("after/{}.png", "before/{}.png", "second/{}.png", caption="after/{}.txt")
    return command("--instance_data_dir after --reference_dir before" + " --reference_dir second" * (references - 1))


def test_start_and_end_in_one_folder_train_as_two_folders_do(command):
    lay_out("pairs/{}_end.png", "pairs/{}_start.png", caption="pairs/{}.txt")
    run_words(command("--instance_data_dir pairs --output_dir a"))
    run_words([*twin(command, 1), "--output_dir", "b"])
    assert_same("a", "b")


@pytest.mark.parametrize(
    ("patterns", "caption", "flags"),
    [
        (["p/{}_end.png", "p/{}_start.png", "p/{}_start2.png"], "p/{}.txt", ""),
        (["p/{}.png", "p/{}-condlabel.png"], "p/{}.txt", ""),
        (["p/{}-After.png", "p/{}-Before.png"], "p/{}-After.txt", "--pair_endings _before,_after"),
        (["p/{}.png", "c/{}_0000.png", "c/{}_0001.png"], "p/{}.txt", "--reference_dir c"),
    ],
)
def test_pairs_by_their_names(patterns, caption, flags, command):
    lay_out(*patterns, caption=caption)
    expected = checked_job(twin(command, len(patterns) - 1))
    assert contents(checked_job(command(f"--instance_data_dir p {flags}"))) == contents(expected)


@pytest.mark.parametrize(
    ("name", "row", "flags"),
    [
        ("metadata.csv", None, "--dataset_name set --cond_image_column edit_image --caption_column prompt"),
        ("metadata.csv", None, "--instance_data_dir set"),
        ("metadata.json", {"image": "new/#.png", "kontext_images": ["a/#.png", "b/#.png"]}, "--dataset_name set"),
        (
            "x.jsonl",
            {"image_path": "set/new/#.png", "control_path_1": "set/b/#.png", "control_path_0": "set/a/#.png"},
            "--dataset_name set/x.jsonl",
        ),
    ],
)
def test_pairs_by_a_listing(name, row, flags, command):
    lay_out("set/new/{}.png", "set/a/{}.png", "set/b/{}.png")
    line = json.dumps(row | {"prompt": "edit #"}) if row else "new/#.png,edit #,a\\#.png"
    lines = [line.replace("#", str(number)) for number in range(3)]
    text = f"[{','.join(lines)}]" if name.endswith(".json") else "\n".join(lines)
    Path("set", name).write_text(text if row else "image,prompt,edit_image\n" + text)
    with pytest.raises(trainer.UserError, match="listing has references|is for editing"):
        checked_job(command(flags, "flux"))
    found = checked_job(command(flags))
    assert bool(row) != ("left out: 3 pictures, not in the listing" in noted())
    assert contents(found) == contents(checked_job(twin(command, 2 if row else 1)))


@pytest.mark.parametrize(
    ("patterns", "base"),
    [
        (["p/{}_output.png", "p/{}_input.png"], "klein"),
        (["p/target/{}.png", "p/source/{}.png"], "klein"),
        (["p/{}_end.png", "p/{}_start.png"], "flux"),
    ],
)
def test_names_that_only_suggest_pairs_stop_the_run(patterns, base, command):
    lay_out(*patterns)
    flags = command("--instance_data_dir p --instance_prompt sks", base)
    with pytest.raises(trainer.UserError, match="named like pairs: .* --reference_dir"):
        checked_job(flags)
    assert len(checked_job([*flags, "--keep_doubtful_pictures"]).photos) == 6


def test_half_a_pair_and_a_second_reference_that_the_base_cannot_take_are_refused(command):
    with pytest.raises(trainer.UserError, match="takes only one reference for a picture, and not before/0.png, sec"):
        checked_job([*twin(command, 2), *command("", "kontext")])
    lay_out("p/{}_end.png", "p/{}_start.png", caption="p/{}.txt")
    Path("p/2_start.png").unlink()
    with pytest.raises(trainer.UserError, match="belong to no pair: p/2_end.png"):
        checked_job(command("--instance_data_dir p"))


def test_references_of_other_shapes_are_seen_whole_and_batched_apart(command):
    flags = twin(command, 1)
    wide = Image.new("RGB", (104, 32), "white")
    wide.paste("black", (0, 0, 13, 32))
    wide.paste("black", (0, 30, 104, 32))
    wide.save("before/0.png")
    run = run_words([*flags, "--resolution", 32, "--max_train_steps", 3])
    (view,) = trainer.View.at(run.dataset.photos[0], (32, 32)).references
    pixels, _ = view.load("box")
    assert pixels.shape == (3, 16, 64) and pixels[:, :-1, 8:].min() == 1
    assert pixels[..., :8].max() == pixels[:, -1].max() == -1


@pytest.mark.parametrize("flag", ["instance_data_dir", "class_data_dir", "mask_dir", "validation_data_dir"])
def test_a_folders_flag_that_is_given_twice_is_refused(flag):
    with pytest.raises(trainer.UserError, match=f"--{flag} is given twice, and a would be dropped"):
        trainer.parse_args([*words("out", f"--{flag} a"), f"--{flag}", "b"])
