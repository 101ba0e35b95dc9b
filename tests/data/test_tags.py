"""Triggers in captions, captions of tags, and prompts that are longer than one window."""

import pytest
import torch
from runs import (
    SAMPLES,
    assert_same,
    batches_of,
    data_options,
    differ,
    each,
    loaded_family,
    noted,
    options,
    prior,
    train,
    trainer,
)

from dreambooth_tools.data.options import DataOptions
from dreambooth_tools.data.training_set import find_photos
from dreambooth_tools.models.families.stable_diffusion import StableDiffusionXL

pytestmark = pytest.mark.usefixtures("no_plot")
TAGS = ["sks ball", "on the grass", "red", "blue", "teal", "pink"]


def captions(photos, flags=""):
    return [photo.caption for photo in find_photos(data_options(f"--instance_data_dir {photos} {flags}"))]


def prompts(photos, flags, steps=400):
    args = options(f"--instance_data_dir {photos} {flags}")
    dataset = trainer.DreamBoothDataset(args, find_photos(DataOptions.of(args)), [], [(32, 32)])
    return [example.prompt for batch in batches_of(dataset, steps) for example in batch], dataset


@pytest.fixture
def tagged(photos):
    for number in range(5):
        (photos / f"{number}.txt").write_text(",".join(TAGS) + ", ")
    return photos


def test_dot_caption_files_and_the_trigger(photos):
    texts = ["[trigger] on a sofa", "a photo of [Trigger] ball, red", "desks", "[trigger] ballet"]
    for number, text in enumerate(texts):
        (photos / f"{number}.caption").write_text(text)
    expected = ["sks ball on a sofa", "a photo of sks ball, red", "desks", "sks ball ballet", ""]
    assert captions(photos, "--no_prepend_trigger") == expected
    assert f"1 caption without the trigger 'sks ball': {photos / '2.png'}" in noted()
    expected[2] = "sks ball, desks"
    assert captions(photos) == expected
    assert f"in front of 1 caption without it: {photos / '2.png'}" in noted()
    assert captions(photos, r"--instance_prompt '\1 \g'")[0] == r"\1 \g on a sofa"
    (photos / "0.txt").write_text("sks")
    assert captions(photos)[0] == "sks ball, sks" and "of two captions" in noted()


def test_class_images_may_have_captions(tmp_path):
    train(tmp_path / "a", prior(tmp_path / "class", 2))
    (tmp_path / "class" / "class-00001.txt").write_text("a red ball")
    run = train(tmp_path / "b", prior(tmp_path / "class", 2))
    assert {example.prompt for example in run.dataset.batch(0) if example.is_class} == {
        "a photo of ball",
        "a red ball",
    }


def test_shuffling_keeps_every_tag_and_the_first_ones_in_place(tagged):
    seen, dataset = prompts(tagged, "--shuffle_caption --keep_tokens 2 --caption_variants 4")
    assert all(tags[:2] == TAGS[:2] and sorted(tags) == sorted(TAGS) for tags in (text.split(", ") for text in seen))
    assert set(seen) == dataset.all_prompts() and 10 < len(set(seen)) <= 5 * 4
    assert [example.prompt for example in dataset.batch(600)] == seen[600:602]


def test_tags_are_dropped_at_the_rate(tagged):
    seen, _ = prompts(tagged, "--caption_tag_dropout_rate 0.3 --keep_tokens 1 --caption_variants 1000")
    rows = [text.split(", ") for text in seen]
    assert all(tags == [tag for tag in TAGS if tag in tags] and tags[0] == TAGS[0] for tags in rows)
    assert sum(len(tags) - 1 for tags in rows) / (5 * len(rows)) == pytest.approx(0.7, abs=0.03)


def test_a_prepended_trigger_stays_first(tagged):
    seen, _ = prompts(
        tagged, "--instance_prompt zwx --prepend_trigger --shuffle_caption --caption_tag_dropout_rate 0.5"
    )
    assert {text.split(", ")[0] for text in seen} == {"zwx"}


def test_shuffled_tags_resume_and_cache_exactly(tagged, tmp_path):
    flags = f"--instance_data_dir {tagged} --shuffle_caption --caption_tag_dropout_rate 0.2 "
    flags += "--resume_from_checkpoint latest "
    train(tmp_path / "a", flags + "--max_train_steps 4 --no_cache_latents")
    train(tmp_path / "b", flags)
    train(tmp_path / "b", flags + "--max_train_steps 4")
    assert_same(tmp_path / "a", tmp_path / "b")


def loaded(name, tiny_model, flags):
    kind = {"sd": trainer.StableDiffusion, "sdxl": StableDiffusionXL}[name]
    args = options(f"--pretrained_model_name_or_path {tiny_model(name)} {flags}", kind)
    return loaded_family(args, kind)


@pytest.mark.oldest
@pytest.mark.parametrize("name", ["sd", "sdxl"])
def test_a_long_prompt_is_its_windows_as_the_stock_pipeline_encodes_each(name, tiny_model):
    family = loaded(name, tiny_model, "--tokenizer_max_length 225")
    pieces = ["a " * 75, "b " * 75, "c " * 10]
    assert len(family.pipe.tokenizer(pieces[0]).input_ids) == 77
    stock = [
        family.pipe.encode_prompt(
            prompt=piece, device="cpu", num_images_per_prompt=1, do_classifier_free_guidance=False
        )
        for piece in pieces
    ]
    ours = family.encode_prompt("".join(pieces))
    torch.testing.assert_close(ours["prompt_embeds"], torch.cat([each[0] for each in stock], dim=1))
    torch.testing.assert_close(family.encode_prompt(pieces[2])["prompt_embeds"], stock[2][0])
    if name == "sdxl":
        torch.testing.assert_close(ours["pooled_prompt_embeds"], stock[0][2])
    assert family.spare_tokens("a " * 225) == 0 == family.spare_tokens("a " * 226) + 1
    assert family.encode_prompt("a " * 300)["prompt_embeds"].shape[1] == 3 * 77


def test_a_prompts_prediction_does_not_depend_on_the_length_of_its_neighbours(tiny_model):
    family = loaded("sd", tiny_model, "--tokenizer_max_length 225")
    texts = [family.encode_prompt("a b " * count) for count in (5, 50, 100)]
    noisy, time = torch.randn(3, 4, 8, 8), torch.tensor([500] * 3)
    alone = [family.predict(noisy[[row]], time[:1], text, []) for row, text in enumerate(texts)]
    torch.testing.assert_close(family.predict(noisy, time, family.batch_text(texts), []), torch.cat(alone))


@pytest.mark.parametrize("more", ["", "--train_text_encoder"])
@each(["sd", "sdxl"], quick=["sd"])
def test_the_end_of_a_long_caption_is_trained_on(name, more, tiny_model, photos, tmp_path, capsys):
    flags = f"--pretrained_model_name_or_path {tiny_model(name)} --instance_data_dir {photos} {more} "
    flags += "--tokenizer_max_length 225 --train_batch_size 5 --max_train_steps 1 "
    for end, samples in (("b", ""), ("c", SAMPLES + f"--validation_prompt '{'a ' * 99}'")):
        (photos / "0.txt").write_text("sks " + "a " * 160 + end)
        train(tmp_path / end, flags + samples)
    assert differ(tmp_path / "b", tmp_path / "c") and "cuts" not in capsys.readouterr().out
