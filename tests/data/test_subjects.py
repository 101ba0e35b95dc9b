"""Several subjects in one run: from a list, or in sd-scripts' layout."""

import json
import random
import shutil
from collections import Counter

import pytest
import torch
import yaml
from huggingface_hub import ModelCard
from PIL import Image
from runs import (
    DATA,
    KOHYA,
    LORA,
    assert_same,
    batches_of,
    checked_job,
    header,
    options,
    snapshot,
    train,
    trainer,
    words,
)

from dreambooth_tools.data.options import DataOptions
from dreambooth_tools.data.subjects import without_subjects
from dreambooth_tools.data.training_set import find_photos
from dreambooth_tools.sampling.scores import ScoreOptions, Scorer, mean_scores

pytestmark = pytest.mark.usefixtures("no_plot")


def fill(folder, count=2, caption=None):
    folder.mkdir(parents=True)
    for number in range(count):
        noise = random.Random(f"{folder.name} {number}").randbytes(32 * 32 * 3)
        Image.frombytes("RGB", (32, 32), noise).save(folder / f"{number}.png")
        if caption:
            (folder / f"{number}.txt").write_text(caption)


@pytest.fixture
def project(tmp_path):
    """The flags for two subjects and their classes, as sd-scripts has them."""
    fill(tmp_path / "img" / "10_ohwx dog")
    fill(tmp_path / "img" / "2_zwx toy")
    fill(tmp_path / "reg" / "1_dog", caption="a grey dog")
    fill(tmp_path / "reg" / "1_toy")
    return f"--train_data_dir {tmp_path / 'img'} --reg_data_dir {tmp_path / 'reg'} "


def listed(folder, concepts, name="concepts.json", encoding="utf-8"):
    (folder / name).write_text(concepts if isinstance(concepts, str) else json.dumps(concepts), encoding)
    return f"--concepts_list {folder / name} "


def concepts_of(folder):
    return [
        {"instance_prompt": "ohwx dog", "instance_data_dir": str(folder / "img" / "10_ohwx dog"), "repeats": 10},
        {"instance_prompt": "zwx toy", "instance_data_dir": str(folder / "img" / "2_zwx toy"), "repeats": 2},
    ]


def pairs(dataset, steps):
    """How often each prompt comes with each class prompt."""
    examples = [example for batch in batches_of(dataset, steps) for example in batch]
    following = zip(examples, [*examples[1:], examples[0]], strict=True)
    return Counter((one.prompt, two.prompt if two.is_class else None) for one, two in following if not one.is_class)


def test_sd_scripts_layout(project, tmp_path, capsys):
    before = snapshot(tmp_path / "reg")
    run = train(tmp_path / "out", project + "--num_train_epochs 1 --train_batch_size 8")
    assert run.plan.steps == 3
    assert pairs(run.dataset, 3) == {("ohwx dog", "a grey dog"): 20, ("zwx toy", "toy"): 4}
    assert snapshot(tmp_path / "reg") == before
    output = capsys.readouterr().out
    assert (
        f"2 x 10 in {tmp_path / 'img' / '10_ohwx dog'}, of 'ohwx dog', beside {tmp_path / 'reg' / '1_dog'}" in output
    )
    assert "Warning" not in output
    card = ModelCard.load(tmp_path / "out" / "README.md")
    assert card.data.instance_prompt == "ohwx dog, zwx toy" and "```text\nzwx toy\n```" in card.text
    for file in (LORA, KOHYA):
        assert header(tmp_path / "out" / file)["modelspec.trigger_phrase"] == "ohwx dog, zwx toy"
        assert list(json.loads(header(tmp_path / "out" / file)["ss_tag_frequency"])["subject"]) == [
            "ohwx dog",
            "zwx toy",
        ]


def test_a_list_trains_as_the_layout_does_and_resumes(project, tmp_path):
    train(tmp_path / "a", project + "--max_train_steps 4")
    concepts = concepts_of(tmp_path)
    for concept, kind in zip(concepts, ["dog", "toy"], strict=True):
        concept |= {"class_prompt": kind, "class_data_dir": str(tmp_path / "reg" / f"1_{kind}")}
    flags = listed(tmp_path, yaml.safe_dump(concepts).replace("\n", "\r\n"), "list.yml", "utf-16")
    flags += "--with_prior_preservation --num_class_images 2 --resume_from_checkpoint latest "
    train(tmp_path / "b", flags)
    train(tmp_path / "b", flags + "--max_train_steps 4")
    assert_same(tmp_path / "a", tmp_path / "b")
    concepts[1]["instance_prompt"] = "abc toy"
    listed(tmp_path, yaml.safe_dump(concepts), "list.yml")
    with pytest.raises(trainer.UserError, match="is the end of a run on other"):
        train(tmp_path / "b", flags + "--max_train_steps 5")


def test_a_list_of_one_subject_keeps_the_stream_of_the_flags(tmp_path, baseline):
    concept = {"Instance Prompt": " a photo of\xa0sks ball\n", "instance_data_dir": str(DATA / "subject")}
    train(tmp_path / "out", listed(tmp_path, [concept]))
    assert_same(baseline(""), tmp_path / "out")


def test_each_class_is_drawn_from_its_own_prompt(project, tmp_path, capsys):
    fill(tmp_path / "third")
    concepts = [*concepts_of(tmp_path), {"instance_prompt": "qux", "instance_data_dir": str(tmp_path / "third")}]
    for concept, kind in zip(concepts, ["ball", "box"], strict=False):
        concept |= {"class_prompt": f"a {kind}", "class_data_dir": str(tmp_path / kind)}
    flags = listed(tmp_path, concepts)
    assert not train(tmp_path / "a", flags).dataset.class_photos and not (tmp_path / "box").exists()
    assert "class_data_dir in --concepts_list has no effect without --with_prior" in capsys.readouterr().out
    run = train(tmp_path / "b", flags + "--with_prior_preservation --num_class_images 2 --class_inference_steps 2")
    for kind in ("ball", "box"):
        assert [Image.open(path).info["prompt"] for path in (tmp_path / kind).iterdir()] == [f"a {kind}"] * 2
    assert pairs(run.dataset, 13) == {("ohwx dog", "a ball"): 20, ("zwx toy", "a box"): 4, ("qux", None): 2}
    assert "without a folder of class images needs none: 'qux'" in capsys.readouterr().out
    with pytest.raises(trainer.UserError, match="Add --with_prior_preservation .* or --no_with_prior_preservation"):
        train(tmp_path / "c", flags)
    assert not checked_job(words(tmp_path / "c", flags + "--no_with_prior_preservation")).data.class_photos
    with pytest.raises(trainer.UserError, match="--with_prior_preservation finds no folder"):
        train(tmp_path / "c", listed(tmp_path, concepts_of(tmp_path)) + "--with_prior_preservation")


def test_a_class_that_no_prompt_names_serves_those_without_one_and_strays_are_named(project, tmp_path, capsys):
    (tmp_path / "reg" / "1_toy").rename(tmp_path / "reg" / "1_plaything")
    fill(tmp_path / "img" / "later")
    fill(tmp_path / "img" / "0_off")
    run = train(tmp_path / "out", project)
    assert set(pairs(run.dataset, 12)) == {("ohwx dog", "a grey dog"), ("zwx toy", "plaything")}
    assert f"{tmp_path / 'img' / '0_off'}, {tmp_path / 'img' / 'later'}\n" in capsys.readouterr().out


def test_each_subject_is_scored_against_its_own_photos(project, tmp_path, tiny_model):
    args = options(project + f"--subject_score_model {tiny_model('dino')} --prompt_score_model {tiny_model('clip')}")
    photos = find_photos(DataOptions.of(args))
    prompts = ["ohwx dog on grass", "a zwx", "a dog"]
    scorer = Scorer(ScoreOptions.of(args), photos, torch.device("cpu"), prompts)
    images = [Image.open(photos[0].name), Image.open(DATA / "subject" / "0.png"), Image.open(DATA / "masks" / "0.png")]
    scores = mean_scores(scorer(prompts, [image.convert("RGB") for image in images], {}))
    toys = [Image.open(photo.name) for photo in photos[2:]]
    likeness = (scorer.dino.images(images[1:2]) @ scorer.dino.images(toys).T).mean().item()
    assert scores["subject_score/zwx toy"] == pytest.approx(likeness, abs=1e-5)
    assert scores["copy_score/ohwx dog"] == pytest.approx(1) and scorer.is_memorised(scores)
    assert scores["subject_score"] == pytest.approx((likeness + scores["subject_score/ohwx dog"]) / 2, abs=1e-5)
    assert without_subjects("ohwx dog and zwx toy", scorer.subjects) == "dog and toy"


def test_samples_held_out_photos_and_masks_know_their_subject(project, tmp_path):
    for path in shutil.copytree(tmp_path / "img", tmp_path / "held").glob("*/*.png"):
        Image.new("RGB", (32, 32), "white").save(path)
    shutil.copytree(tmp_path / "img", tmp_path / "masks")
    flags = project + f"--validation_data_dir {tmp_path / 'held'} --mask_dir {tmp_path / 'masks'} "
    job = checked_job(words(tmp_path / "out", flags + "--validation_prompt '[trigger] at night'"))
    assert [sample.prompt for sample in job.validation.samples] == ["ohwx dog at night", "zwx toy at night"]
    assert [example.prompt for example in job.validation.held_out] == ["ohwx dog"] * 2 + ["zwx toy"] * 2
    assert [photo.mask.name for photo in job.photos] == [
        photo.name.replace("/img/", "/masks/") for photo in job.photos
    ]
    shutil.copytree(tmp_path / "held" / "10_ohwx dog", tmp_path / "held" / "other")
    with pytest.raises(trainer.UserError, match="which subject .*other/0.png shows"):
        train(tmp_path / "out", flags)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"instance_prompt": " "}, "neither a caption nor a prompt for .*zwx toy/0.png"),
        ({"instance_dir": "x"}, "subject 2, has the key instance_dir"),
        ({"repeats": 0}, "subject 2: .*--repeats: expected a whole number"),
        ({"repeats": [1]}, "subject 2: the value of repeats is nested"),
        ({"instance_data_dir": "nowhere"}, "instance_data_dir nowhere is not a folder"),
        ({"class_data_dir": "x"}, "subject 2, has no class_prompt"),
        ({"class_data_dir": "dogs", "class_prompt": "toy"}, "folder of the class 'dog' too"),
        ({"class_data_dir": "img/10_ohwx dog", "class_prompt": "toy"}, "folder of the subject's photos"),
        ("[]", "is not a list of subjects"),
        ('[{"instance_data_dir": "C:\\dogs"}]', "each backslash doubled"),
    ],
)
def test_a_bad_list_is_named(change, message, project, tmp_path, no_model, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = concepts_of(tmp_path)
    first |= {"class_data_dir": "dogs", "class_prompt": "dog"}
    flags = listed(tmp_path, change if isinstance(change, str) else [first, second | change])
    with pytest.raises(trainer.UserError, match=message):
        train(tmp_path / "out", flags + "--with_prior_preservation")


def test_a_wrong_folder_is_pointed_to_the_right_one(project, tmp_path, no_model):
    (tmp_path / "empty" / "1_dog").mkdir(parents=True)
    for flags, message in {
        f"--train_data_dir {tmp_path}": f"holds no folder named like .* {tmp_path / 'img'}",
        f"--train_data_dir {DATA / 'subject'}": "plain folder of images to --instance_data_dir",
        f"{project} --reg_data_dir {DATA / 'subject'}": "plain folder of images to --class_data_dir",
        f"{project} --reg_data_dir {tmp_path / 'empty'}": "none are generated into --reg_data_dir",
        f"{project} --repeats 5000": "repeated over 10,000 times",
    }.items():
        with pytest.raises(trainer.UserError, match=message):
            train(tmp_path / "out", flags)


def test_a_listed_folder_is_an_input_that_never_moves(tmp_path, no_model):
    fill(tmp_path / "samples")
    flags = listed(tmp_path, [{"instance_prompt": "sks", "instance_data_dir": str(tmp_path / "samples")}])
    with pytest.raises(trainer.UserError, match="which --concepts_list reads"):
        train(tmp_path, flags + "--validation_prompt sks")
