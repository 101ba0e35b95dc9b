"""The trigger reaches the text encoder in every example that is meant to have it."""

import re
import shutil

import pytest
from huggingface_hub import ModelCard
from hypothesis import given, settings
from hypothesis import strategies as st
from runs import (
    DATA,
    PROMPT,
    SAMPLES,
    assert_same,
    batches_of,
    checked_job,
    data_options,
    differ,
    noted,
    options,
    prior,
    train,
    trainer,
    words,
)

from dreambooth_tools.data.images import Photo
from dreambooth_tools.data.options import DataOptions
from dreambooth_tools.data.subjects import Subject, without_subjects
from dreambooth_tools.data.training_set import find_photos, with_prompts

pytestmark = pytest.mark.usefixtures("no_plot")
PRESERVING = options("--train_batch_size 1 --output_preservation_weight 1 --class_prompt any")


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
    ("prompt", "flags", "caption", "expected"),
    [
        ("a photo of dog sks", "", "a dog on a sofa", "dog sks, {}"),
        ("a photo of my cat Tom", "", "a cat on a sofa", "cat Tom, {}"),
        ("a photo of my cat Tom", "--trigger Tom", "a cat on a sofa", "Tom, {}"),
        ("a photo of a cat", "--trigger Tom", "tom's bed", "{}"),
        ("ein Foto von Maria", "", "ein Foto im Garten", "ein Foto von Maria, {}"),
        ("a cute ohwx dog", "", "a cute puppy", "cute ohwx dog, {}"),
        ("an icon in the style of TOK", "", "an icon of a key", "icon in the style of TOK, {}"),
        ("an icon in the style of TOK", "--class_prompt icon", "a key, tok style", "{}"),
        ("a photo of Rexford dog", "", "rexford at home", "Rexford dog, {}"),
        ("a photo of Rexford dog", "--class_prompt dog", "rexford at home", "{}"),
        ("sks狗的照片", "--class_prompt 狗的照片", "沙滩上的sks狗", "{}"),
        ("猫のタマの写真", "--class_prompt 猫の写真", "ソファの上の猫", "猫のタマの写真, {}"),
        ("Mu\u0308ller", "", "M\xfcller im Park", "{}"),
    ],
)
def test_a_caption_that_lacks_any_of_its_words_gets_it(prompt, flags, caption, expected, photos):
    flags = caption_all(photos, caption) + f"--instance_prompt '{prompt}' {flags}"
    assert find_photos(data_options(flags))[0].caption == expected.format(caption)


def examples_of(subject, caption):
    """A photo's prompt, and the one that preserves its class."""
    (photo,) = with_prompts([Photo("a.png", caption, size=(32, 32))], subject, DataOptions.of(PRESERVING))
    example, preserving = trainer.DreamBoothDataset(PRESERVING, [photo], [], [(32, 32)]).batch(0)
    return example.prompt, preserving.prompt


@pytest.mark.parametrize(
    ("prompt", "class_prompt", "caption", "expected"),
    [
        ("a painting in sks style", "a picture", "a painting of a boat, sks style", "a picture"),
        ("sks style", "a picture", "a sks style boat", "a picture"),
        ("a headshot of ohwx woman", "a person", "ohwx woman in a park", "a person"),
        ("a headshot of ohwx woman", "a person", "a headshot of ohwx woman, smiling", "a person, smiling"),
        ("a photo of my dog Rex", "a photo of dog", "Rex on a sofa", "dog on a sofa"),
        ("a photo of my dog Rex", "a photo of dog", "a dog on grass", "dog, a dog on grass"),
        ("猫のタマの写真", "猫の写真", "ソファの上のタマ", "猫の写真"),
        ("철수 사진", "남자 사진", "철수가 공원에 있다", "남자 사진"),
    ],
)
def test_the_class_takes_its_place_cleanly_or_the_bare_class_prompt_is_used(prompt, class_prompt, caption, expected):
    assert examples_of(Subject(prompt, class_prompt=class_prompt), caption)[1] == expected


FILLER = ["a", "the", "of", "in", "my", "photo", "style"]
SPACED = [
    *FILLER,
    "sks",
    "Tom",
    "TOK",
    "cat",
    "woman",
    "headshot",
    "von",
    "Foto",
    "Müller",
    "Мария",
    "p3rs0n",
    "desks",
]
UNSPACED = list("猫犬のタマ写真上แมว")


@st.composite
def prompts_and_captions(draw):
    """A prompt, a class prompt and a caption, each with the set of its words, which is known from how it was made."""
    is_spaced = draw(st.booleans())
    words = st.sampled_from(SPACED if is_spaced else [*UNSPACED, " sks "])
    texts = []
    for longest, gaps in ((6, [" "]), (3, [" "]), (9, [" ", " ", ", ", "-", ". "])):
        own = draw(st.lists(words, min_size=1, max_size=longest))
        text = "".join(word + (draw(st.sampled_from(gaps)) if is_spaced else "") for word in own)
        texts.append((" ".join(text.split()).strip(", "), {word.strip().casefold() for word in own}))
    if draw(st.booleans()):  # as most captions do, it holds the prompt
        texts[2] = (f"{texts[0][0]}, {texts[2][0]}", texts[0][1] | texts[2][1])
    return texts


def has_word(text, word):
    return word in text if word in UNSPACED else word in re.split(r"[^\w]|[猫犬のタマ写真上แมว]", text.casefold())


@settings(max_examples=400)
@given(prompts_and_captions())
def test_every_example_has_all_its_words_and_no_prompt_of_the_class_has_any(texts):
    (prompt, of_prompt), (class_prompt, of_class), (caption, of_caption) = texts
    words = of_prompt - of_class - set(FILLER)
    subject = Subject(prompt, class_prompt=class_prompt)
    trained, preserving = examples_of(subject, caption)
    assert all(has_word(trained, word) for word in words)
    assert trained.endswith(caption) and (trained == caption) == (words <= of_caption)
    for text in (preserving, without_subjects(caption, [subject])):  # the second is what prompt_score reads
        assert not [word for word in words if has_word(text, word)]


def test_no_class_image_or_sample_with_one_of_its_words_stands_for_the_class(tiny_model, tmp_path, capsys):
    classes = shutil.copytree(DATA / "held_out", tmp_path / "class")
    for number, text in enumerate(["a headshot of a ball", "a red ball", "a blue ball"]):
        (classes / f"{number}.txt").write_text(text)
    flags = prior(classes) + f"--instance_prompt 'a headshot of sks ball' --subject_score_model {tiny_model('dino')} "
    flags += SAMPLES + "--validation_prompt 'a headshot of sks ball' --validate_class --num_validation_images 1"
    run = train(tmp_path / "out", flags)
    assert [photo.caption for photo in run.dataset.class_photos] == ["a photo of ball", "a red ball", "a blue ball"]
    scores = {each["prompt"]: set(each["scores"]) for each in run.progress.validations[-1]["samples"]}
    assert scores[PROMPT] == set() and scores["a photo of ball"] == {"class_score"}
    assert f"only some words of the trigger, and are not scored: {PROMPT!r}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--instance_prompt 'a close-up photo of sks dog'", "a close-up photo of sks dog in the snow"),
        ("--instance_prompt 'ein Foto von Maria.'", "ein Foto von Maria in the snow"),
        ("--instance_prompt 'sks dog'", "a photo of sks dog in the snow"),
        (
            "--instance_prompt 'a headshot of ohwx woman' --preset person",
            "a headshot of ohwx woman in the snow, close-up",
        ),
    ],
)
def test_the_presets_samples_read_well(flags, expected, tmp_path):
    job = checked_job(words(tmp_path, f"--preset subject --subject_score_model none --max_train_steps 9 {flags}"))
    assert job.validation.samples[0].prompt == expected


def test_the_summary_shows_a_prompt_of_each_kind_as_the_encoder_gets_it(photos, tmp_path, capsys, monkeypatch):
    encoded, encode = set(), trainer.encode_prompt
    monkeypatch.setattr(trainer, "encode_prompt", lambda family, text: encoded.add(text) or encode(family, text))
    flags = caption_all(photos, "on the grass") + SAMPLES + "--output_preservation_weight 1 --bare_prompt_share 0.5 "
    train(tmp_path / "out", flags + "--class_prompt 'a photo of ball' --validate_class --max_train_steps 3")
    shown = dict(re.findall(r"(?m)^    ([a-z ]+): '(.*)'$", capsys.readouterr().out))
    assert shown["a caption"] == "sks ball, on the grass" and shown["keeping the class"] == "ball, on the grass"
    assert len(shown) == 5 and set(shown.values()) <= encoded


def test_a_held_out_caption_gets_it_too(photos, tmp_path):
    flags = caption_all(photos, "at night") + f"--validation_data_dir {photos} --instance_data_dir {DATA / 'held_out'}"
    assert checked_job(words(tmp_path / "out", flags)).validation.held_out[0].prompt == "sks ball, at night"


def test_dropping_tags_never_drops_it(photos, tmp_path):
    flags = caption_all(photos, "red, a sks ball, blue") + "--caption_tag_dropout_rate 0.7 --shuffle_caption"
    prompts = prompts_of(train(tmp_path / "out", flags))
    assert "a sks ball" in prompts and len(prompts) > 3 and all("sks" in prompt for prompt in prompts)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("flags", ["--tokenizer_max_length 20", "--shuffle_caption --tokenizer_max_length 20", ""])
def test_no_limit_cuts_it_off(flags, photos, tmp_path):
    flags = caption_all(photos, "red, blue, " * 20 + "sks ball") + flags
    run = train(tmp_path / "sks", flags)
    assert "the end of" in noted() and all(prompt.startswith("sks ball, ") for prompt in prompts_of(run))
    caption_all(photos, "red, blue, " * 20 + "zwx ball")
    train(tmp_path / "zwx", flags + " --instance_prompt 'zwx ball'")
    assert differ(tmp_path / "sks", tmp_path / "zwx")


@pytest.mark.slow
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
    with pytest.raises(trainer.UserError, match="cuts the trigger off .* Shorten that prompt, name .* or raise"):
        train(tmp_path / "out", f"--instance_data_dir {photos} --tokenizer_max_length 4")
