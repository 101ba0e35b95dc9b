"""Distilled bases, and the frozen LoRA that is on only while they train."""

import json
import shutil

import diffusers
import pytest
from runs import DATA, LINEAR, LORA, SAMPLES, assert_same, checked_job, differ, metrics, train, trainer, words

pytestmark = pytest.mark.usefixtures("no_plot")


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("name", "layers"), [("flux", "to_q,proj_mlp,x_embedder"), ("z_image", "to_v,w2"), ("sd", "to_k,conv1,conv")]
)
def test_it_trains_as_on_the_merged_base_and_samples_as_on_the_bare_one(name, layers, tiny_model, tmp_path):
    flags = f"--pretrained_model_name_or_path {tiny_model(name)} --resolution 16 "
    train(tmp_path / "helper", flags + f"--lora_layers {layers} --rank 2 --lora_alpha 6 --learning_rate 0.05")
    pipe = diffusers.DiffusionPipeline.from_pretrained(tiny_model(name))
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


@pytest.mark.parametrize(
    ("name", "folder", "remedy", "steps"),
    [
        ("flux", "FLUX.1-schnell", "ostris/FLUX.1-schnell-training-adapter", 4),
        ("z_image", "Z-Image-Turbo", "zimage_turbo_training_adapter_v2.safetensors", 9),
        ("klein", "anything", "'base' in its name", 4),
        ("krea2", "anything", "ostris/krea2_turbo_training_adapter", 8),
        ("z_image", "Z-Image-De-Turbo", None, 25),
        ("flux", "FLUX.1-dev", None, 25),
    ],
)
def test_a_distilled_base_that_trains_bare_is_warned_of(name, folder, remedy, steps, tiny_model, tmp_path, capsys):
    base = shutil.copytree(tiny_model(name), tmp_path / folder)
    if folder == "anything":
        index = json.loads((base / "model_index.json").read_text())
        (base / "model_index.json").write_text(json.dumps(index | {"is_distilled": True}))
    flags = f"--pretrained_model_name_or_path {base} --resolution 16 --max_train_steps 1 "
    job = checked_job(words(tmp_path / "a", flags + "--preset subject --validation_prompt a"))
    warnings = [line for line in capsys.readouterr().out.splitlines() if "few-step sampling" in line]
    assert [remedy in line for line in warnings] == ([True] if remedy else [])
    assert job.args.validation_inference_steps == steps
    job.family.check_options(trainer.parse_args(words(tmp_path / "b", flags + "--training_adapter some/adapter")))
    assert "few-step sampling" not in capsys.readouterr().out
