"""Distilled bases, and the frozen LoRA that is on only while they train."""

import json
import shutil
from pathlib import Path

import pytest
import real_shapes
from PIL import Image
from runs import (
    DATA,
    LINEAR,
    LORA,
    SAMPLES,
    assert_same,
    checked_job,
    differ,
    evaluation,
    metrics,
    options,
    source_of,
    stock,
    train,
    trainer,
    words,
)

from dreambooth_tools.evaluate import choose_samples
from dreambooth_tools.models.families.z_image import ZImage

pytestmark = pytest.mark.usefixtures("no_plot")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "layers"), [("flux", "to_q,proj_mlp,x_embedder"), ("z_image", "to_v,w2"), ("sd", "to_k,conv1,conv")]
)
def test_it_trains_as_on_the_merged_base_and_samples_as_on_the_bare_one(name, layers, tiny_model, tmp_path):
    flags = f"--pretrained_model_name_or_path {tiny_model(name)} --resolution 16 "
    train(tmp_path / "helper", flags + f"--lora_layers {layers} --rank 2 --lora_alpha 6 --learning_rate 0.05")
    pipe = stock(tiny_model(name))
    pipe.load_lora_weights(tmp_path / "helper", weight_name=LORA)
    pipe.fuse_lora()
    pipe.unload_lora_weights()
    pipe.save_pretrained(tmp_path / "fused")
    flags += LINEAR + SAMPLES + "--class_prompt ball --output_preservation_weight 1 --gradient_checkpointing "
    flags += f"--validation_data_dir {DATA / 'held_out'} "
    train(tmp_path / "bare", flags)
    train(tmp_path / "merged", flags + f"--pretrained_model_name_or_path {tmp_path / 'fused'}")
    train(tmp_path / "helped", flags + f"--training_adapter {tmp_path / 'helper' / LORA} --blocks_to_swap 2")
    assert_same(tmp_path / "merged", tmp_path / "helped", 2e-5)  # so the file holds nothing of the helper
    assert differ(tmp_path / "bare", tmp_path / "helped")
    assert metrics(tmp_path / "helped")[0] == pytest.approx(metrics(tmp_path / "merged")[0], rel=1e-4)
    bare, merged, helped = (
        (tmp_path / run / "samples/step-000000-prompt-0-0.png").read_bytes() for run in ("bare", "merged", "helped")
    )
    assert helped == bare != merged


@pytest.mark.slow
def test_it_is_found_on_the_hub_and_a_run_with_it_resumes(hub, tmp_path):
    helper = hub.repos["someone/helper"] = train(tmp_path / "helper", "--learning_rate 0.05").folder
    (helper / "more").mkdir()
    names = ["v2.safetensors", "more/v2.safetensors"]
    for name in names:
        shutil.copy(helper / LORA, helper / name)
    train(tmp_path / "a", f"--training_adapter {tmp_path / 'helper'} --checkpointing_steps 1")
    for adapter in ("someone/helper v2.safetensors", "someone/helper/more/v2.safetensors", "someone/helper"):
        train(tmp_path / "b", f"--training_adapter {adapter} --resume_from_checkpoint {tmp_path / 'a/checkpoint-1'}")
        assert_same(tmp_path / "a", tmp_path / "b")
    assert hub.downloaded == [f"someone/helper/{name}" for name in (*names, LORA)]


def test_one_that_cannot_serve_is_refused_before_the_base_loads(tiny_model, tmp_path, request):
    train(tmp_path / "encoder", "--train_text_encoder")
    request.getfixturevalue("no_model")
    for flags, message in {
        "--training_adapter helper.safetensors": "Cannot find --training_adapter helper.safetensors",
        f"--training_adapter {tmp_path / 'encoder'}": "plain LoRA of the denoiser alone",
        f"--training_adapter {tmp_path / 'encoder'} --pretrained_model_name_or_path {tiny_model('flux')}": "a Flux",
    }.items():
        with pytest.raises(trainer.UserError, match=message):
            train(tmp_path / "out", flags)


def named(name, folder, tiny_model, tmp_path):
    """The flags of a tiny base in a folder of that name. One called "marked" has is_distilled in its index."""
    base = shutil.copytree(tiny_model(name), tmp_path / folder)
    if folder == "marked":
        index = json.loads((base / "model_index.json").read_text())
        (base / "model_index.json").write_text(json.dumps(index | {"is_distilled": True}))
    return f"--pretrained_model_name_or_path {base} --resolution 16 --max_train_steps 1 "


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "folder", "file", "steps"),
    [
        ("z_image", "Z-Image-Turbo", "zimage_turbo_training_adapter/zimage_turbo_training_adapter_v2.safetensors", 9),
        ("flux", "FLUX.1-schnell", f"FLUX.1-schnell-training-adapter/{LORA}", 4),
        ("krea2", "marked", "krea2_turbo_training_adapter/krea2_turbo_training_adapter_v1.safetensors", 8),
    ],
)
def test_a_distilled_base_gets_its_adapter_and_its_own_sampling(name, folder, file, steps, tiny_model, hub, tmp_path):
    flags = named(name, folder, tiny_model, tmp_path)
    for more in ("", "--preset subject"):
        with pytest.raises(
            trainer.UserError, match="Cannot find --training_adapter ostris/.* To train bare, give it none"
        ):
            train(tmp_path / "out", flags + more)
    helper = train(tmp_path / "helper", flags + "--training_adapter none --learning_rate 0.05").folder
    (helper / LORA).rename(helper / Path(file).name)
    hub.repos[f"ostris/{Path(file).parent}"] = helper
    flags += "--validation_prompt a --num_validation_images 1 --with_prior_preservation --class_prompt ball "
    flags += f"--class_data_dir {tmp_path / 'class'} --num_class_images 1 "
    train(tmp_path / "out", flags)
    train(tmp_path / "told", flags + f"--training_adapter {helper / Path(file).name}")
    train(tmp_path / "bare", flags + "--training_adapter none")
    assert_same(tmp_path / "out", tmp_path / "told")
    assert differ(tmp_path / "out", tmp_path / "bare")

    for picture in (tmp_path / "class" / "class-00000.png", *tmp_path.glob("out/samples/*")):
        assert (Image.open(picture).text["steps"], Image.open(picture).text["guidance_scale"]) == (str(steps), "0.0")
    card = (tmp_path / "out" / "README.md").read_text()
    assert f"num_inference_steps={steps}, guidance_scale=0" in card and "added: --training_adapter ostris/" in card
    again = checked_job(["--config", tmp_path / "out" / "config.yaml", "--output_dir", tmp_path / "again"])
    assert again.training_adapter and again.args.validation_inference_steps == steps
    (sample,) = choose_samples(["a"], None, evaluation(tmp_path / folder, "unread")[1])
    assert (sample.steps, sample.guidance_scale) == (steps, 0)


def test_one_without_a_known_adapter_is_refused_with_both_ways_on(tiny_model, tmp_path):
    flags = named("klein", "marked", tiny_model, tmp_path)
    with pytest.raises(trainer.UserError, match="'base' in its name.* or add --training_adapter none"):
        checked_job(words(tmp_path / "out", flags))
    args = checked_job(words(tmp_path / "out", flags + "--training_adapter none")).args
    assert (args.class_inference_steps, args.class_guidance_scale) == (4, 1)


@pytest.mark.parametrize(
    ("name", "folder", "is_distilled"),
    [
        ("z_image", "Z-Image-De-Turbo", False),
        ("z_image", "z-image-turbo-trials/Z-Image", False),
        ("z_image", "models--Tongyi-MAI--Z-Image-Turbo/snapshots/0123", True),
        ("flux", "FLUX.1-dev", False),
        ("flux", "renamed", True),
    ],
)
def test_which_bases_are_distilled(name, folder, is_distilled, tiny_model, tmp_path):
    flags = named(name, folder, tiny_model, tmp_path) + "--training_adapter none"
    if folder == "renamed":  # schnell's config
        config = tmp_path / folder / "transformer" / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | {"guidance_embeds": False}))
    assert (checked_job(words(tmp_path / "out", flags)).args.validation_inference_steps < 25) == is_distilled


TURBO = "Tongyi-MAI/Z-Image-Turbo"


@pytest.mark.parametrize(
    ("file", "text", "flags", "is_distilled"),
    [
        ("README.md", f"# Fast\n\npipe = ZImagePipeline.from_pretrained(\n    '{TURBO}',\n)", "", True),
        ("README.md", f"---\nbase_model:\n- {TURBO}\n---\n# My mix", "", True),
        ("README.md", f"# Z-Image\n\nIts sibling {TURBO} is faster.", "", False),
        ("README.md", f"---\nbase_model: {TURBO}\n---\n# Z-Image-De-Turbo", "", False),
        (".git/config", f'[remote "origin"]\n\turl = https://huggingface.co/{TURBO}', "", True),
        ("README.md", f"# {TURBO}", "--no_distilled", False),
        ("README.md", "", "--distilled", True),
    ],
)
def test_a_renamed_z_image_is_told_by_what_it_says_of_itself(file, text, flags, is_distilled, tiny_model, tmp_path):
    flags = named("z_image", "copy", tiny_model, tmp_path) + "--training_adapter none " + flags
    (tmp_path / "copy" / file).parent.mkdir(exist_ok=True)
    (tmp_path / "copy" / file).write_text(text)
    assert (checked_job(words(tmp_path / "out", flags)).args.validation_inference_steps == 9) == is_distilled


def test_a_z_image_that_says_nothing_of_itself_is_a_question(tmp_path):
    base = real_shapes.save_sparse_base("z_image_turbo", tmp_path / "copy")
    flags = f"--pretrained_model_name_or_path {base} "
    with pytest.raises(trainer.UserError, match="--training_adapter ostris/zimage_turbo"):
        checked_job(words(tmp_path / "out", flags))
    index = json.loads((base / "model_index.json").read_text())
    (base / "model_index.json").write_text(json.dumps(index | {"_name_or_path": None}))
    with pytest.raises(trainer.UserError, match="whether it is Z-Image Turbo. Add --distilled .* --no_distilled"):
        checked_job(words(tmp_path / "out", flags))
    for answer in (True, False):
        args = options(flags + f"--distilled {answer}", ZImage)
        ZImage.check_options(args, source_of(args))
        assert bool(source_of(args).distillation) == answer
