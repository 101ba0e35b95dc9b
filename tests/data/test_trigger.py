"""The trigger reaches the text encoder in every example that is meant to have it."""

import pytest
from huggingface_hub import ModelCard
from runs import DATA, assert_same, batches_of, checked_job, differ, noted, options, train, trainer, words

from dreambooth_tools.data.photos import find_photos

pytestmark = pytest.mark.usefixtures("no_plot")


def caption_all(photos, caption):
    for number in range(5):
        (photos / f"{number}.txt").write_text(caption)
    return f"--instance_data_dir {photos} "


def prompts_of(run):
    return {example.prompt for batch in batches_of(run.dataset, 100) for example in batch}


def test_captions_without_it_train_as_those_that_have_it(photos, tmp_path):
    flags = caption_all(photos, "on the grass")
    train(tmp_path / "sks", flags)
    train(tmp_path / "zwx", flags + "--instance_prompt 'a photo of zwx ball'")
    train(tmp_path / "by hand", caption_all(photos, "sks ball, on the grass"))
    assert differ(tmp_path / "sks", tmp_path / "zwx")
    assert_same(tmp_path / "sks", tmp_path / "by hand")


def test_a_card_names_no_trigger_that_no_example_had(photos, tmp_path):
    train(tmp_path / "out", caption_all(photos, "on the grass") + "--no_prepend_trigger")
    assert ModelCard.load(tmp_path / "out" / "README.md").data.instance_prompt == "on the grass"


@pytest.mark.parametrize(
    ("prompt", "caption", "expected"),
    [
        ("a photo of dog sks", "a dog on a sofa", "dog sks, a dog on a sofa"),
        ("a cute ohwx dog", "a cute puppy", "cute ohwx dog, a cute puppy"),
        ("an icon in the style of TOK", "an icon of a key", "icon in the style of TOK, an icon of a key"),
        ("an icon in the style of TOK", "a key, tok style", "a key, tok style"),
        ("a photo of Rexford dog", "a dog", "Rexford dog, a dog"),
        ("a photo of Rexford dog", "rexford at home", "rexford at home"),
        ("sks狗的照片", "沙滩上的sks狗", "沙滩上的sks狗"),
    ],
)
def test_it_is_the_rare_word_that_counts_wherever_it_stands(prompt, caption, expected, photos):
    flags = caption_all(photos, caption) + f"--instance_prompt '{prompt}'"
    assert find_photos(options(flags))[0].caption == expected


def test_a_held_out_caption_gets_it_too(photos, tmp_path):
    flags = caption_all(photos, "at night") + f"--validation_data_dir {photos} --instance_data_dir {DATA / 'held_out'}"
    assert checked_job(words(tmp_path / "out", flags)).validation.held_out[0].prompt == "sks ball, at night"


def test_dropping_tags_never_drops_it(photos, tmp_path):
    flags = caption_all(photos, "red, a sks ball, blue") + "--caption_tag_dropout_rate 0.7 --shuffle_caption"
    prompts = prompts_of(train(tmp_path / "out", flags))
    assert "a sks ball" in prompts and len(prompts) > 3 and all("sks" in prompt for prompt in prompts)


@pytest.mark.parametrize("flags", ["--tokenizer_max_length 20", "--shuffle_caption --tokenizer_max_length 20", ""])
def test_no_limit_cuts_it_off(flags, photos, tmp_path):
    flags = caption_all(photos, "red, blue, " * 20 + "sks ball") + flags
    run = train(tmp_path / "sks", flags)
    assert "the end of" in noted() and all(prompt.startswith("sks ball, ") for prompt in prompts_of(run))
    caption_all(photos, "red, blue, " * 20 + "zwx ball")
    train(tmp_path / "zwx", flags + " --instance_prompt 'zwx ball'")
    assert differ(tmp_path / "sks", tmp_path / "zwx")


def test_a_caption_is_read_beyond_one_window_and_a_resume_reads_it_alike(photos, tmp_path):
    flags = caption_all(photos, "sks " + "red " * 25 + "ball") + "--resume_from_checkpoint latest "
    train(tmp_path / "a", flags)
    assert "added: --tokenizer_max_length 54" in (said := noted()) and "the end of" not in said
    train(tmp_path / "a", flags + "--max_train_steps 3")
    assert "changed" not in noted()
    train(tmp_path / "b", flags + "--max_train_steps 3 --tokenizer_max_length 54")
    train(tmp_path / "c", flags + "--max_train_steps 3 --tokenizer_max_length 20")
    assert_same(tmp_path / "a", tmp_path / "b")
    assert differ(tmp_path / "a", tmp_path / "c")


def test_an_instance_prompt_that_loses_it_is_refused(photos, tmp_path):
    with pytest.raises(trainer.UserError, match="cuts the trigger off .* Shorten that prompt, or raise"):
        train(tmp_path / "out", f"--instance_data_dir {photos} --tokenizer_max_length 4")
