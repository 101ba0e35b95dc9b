"""Families that diffusers has only as modular pipelines, and the commands of its scripts for the newest ones."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from runs import LORA, SAMPLES, as_opaque, assert_same, checked_job, each, lora, pairs, stock, train, trainer, words

from dreambooth_tools.reports.snippet import usage_snippet

pytestmark = pytest.mark.usefixtures("no_plot", "on_cpu")
BASE = "--pretrained_model_name_or_path"
INDEX = "modular_model_index.json"


def printed_picture(run):
    snippet = usage_snippet(run, str(run.folder), str)
    exec(snippet.replace("pipe(prompt", "pipe(generator=torch.manual_seed(0), prompt"), names := {})
    return as_opaque(names["picture"])


def test_a_component_comes_from_the_repository_that_the_index_names(tiny_model, hub, tmp_path):
    base = shutil.copytree(tiny_model("flux3"), tmp_path / "base")
    hub.repos["someone/encoder"] = (base / "text_encoder").rename(tmp_path / "encoder")
    for file in (base / "tokenizer").iterdir():
        file.rename(tmp_path / "encoder" / file.name)
    index = json.loads((base / INDEX).read_text())
    for name in ("text_encoder", "tokenizer"):
        place = {"pretrained_model_name_or_path": "someone/encoder", "subfolder": "", "type_hint": index[name][:2]}
        index[name] = [None, None, index[name][2] | place]  # as diffusers saves one that it has not loaded
    (base / INDEX).write_text(json.dumps(index))
    train(tmp_path / "a", f"{BASE} {base}")
    train(tmp_path / "b", f"{BASE} {tiny_model('flux3')}")
    assert_same(tmp_path / "a", tmp_path / "b")
    assert "someone/encoder/model.safetensors" in hub.downloaded


def test_a_component_that_does_not_load_stops_the_run(tiny_model, tmp_path):
    base = shutil.copytree(tiny_model("anima"), tmp_path / "base")
    (base / "text_conditioner" / "diffusion_pytorch_model.safetensors").unlink()
    with pytest.raises(trainer.UserError, match="text_conditioner"):
        train(tmp_path / "out", f"{BASE} {base}")


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("name", ["anima", "flux3"])
@pytest.mark.parametrize("flags", ["", "--adapter lokr", "--use_dora", "--full_finetune"])
def test_the_printed_program_draws_what_the_run_drew(name, flags, tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags += (
        f" {BASE} {tiny_model(name)} --learning_rate 3e-2 --validation_guidance_scale 2 --num_validation_images 1 "
    )
    run = train(tmp_path / "run", SAMPLES + flags)
    before, after = (np.asarray(Image.open(path), float) for path in sorted(tmp_path.glob("run/samples/*")))
    assert np.abs(printed_picture(run) - after).max() <= 1 < np.abs(after - before).max()
    if "full" in flags:
        assert str(tmp_path) not in (run.folder / INDEX).read_text()
        assert train(tmp_path / "next", f"{BASE} {run.folder}").family.pipeline == run.family.pipeline


@each(["anima", "flux3"], quick=["anima"])
def test_the_disk_cache_spares_the_encoders_until_a_new_prompt_needs_them(name, tiny_model, tmp_path):
    flags = f"{BASE} {tiny_model(name)} --disk_cache_dir {tmp_path / 'cache'} "
    train(tmp_path / "a", flags)
    run = train(tmp_path / "b", flags)
    assert run.family.placement.unloaded == set(run.family.encoder_names)
    train(tmp_path / "c", flags + SAMPLES + "--validation_prompt 'a new one'")
    assert_same(tmp_path / "a", tmp_path / "b")
    assert_same(tmp_path / "a", tmp_path / "c")


def test_flux3s_stream_for_references_gets_a_lora_only_with_pairs(tiny_model, tmp_path):
    for name, flags in {"photos": "", "pairs": pairs()}.items():
        train(tmp_path / name, f"{BASE} {tiny_model('flux3')} --learning_rate 1e-2 {flags}")
        ups = [value for key, value in lora(tmp_path / name).items() if "image_cond" in key and "lora_B" in key]
        assert len(ups) == (12 if flags else 0) and all(map(torch.any, ups))
    pipe = stock(tiny_model("flux3"))
    pipe.load_lora_weights(tmp_path / "pairs" / LORA)
    assert pipe.transformer.mode_blocks["image_cond"][0].attn.to_q.lora_B["default_0"].weight.any()


def test_qwen_21_refuses_a_reference_that_its_encoder_would_resize(tiny_model, tmp_path):
    base = shutil.copytree(tiny_model("qwen21"), tmp_path / "base")
    config = base / "processor" / "processor_config.json"
    config.write_text(config.read_text().replace('"shortest_edge": 1024', '"shortest_edge": 65536'))
    with pytest.raises(trainer.UserError, match="edits pictures of 256 to 4096 px"):
        train(tmp_path / "out", f"{BASE} {base} --training_adapter none {pairs()}")


FORKS_FLAGS = """--mixed_precision=bf16 --resolution=64 --use_aspect_ratio_buckets --train_batch_size=1 --cache_latents
    --gradient_checkpointing --optimizer=adamW --learning_rate=1e-4 --lr_scheduler=constant --lr_warmup_steps=0
    --validation_prompt=cat --validation_epochs=25 --offload --caption_dropout=0.1 --upcast_before_saving
    --skip_final_inference --weighting_scheme=none """


@pytest.mark.parametrize(
    ("name", "flags", "rank", "steps"),
    [("qwen21", "--validation_num_inference_steps=40", 16, 40), ("flux3", "--max_sequence_length=8", 4, 25)],
)
def test_the_flags_of_diffusers_own_scripts_all_count(name, flags, rank, steps, tiny_model, tmp_path, capsys):
    args = checked_job(words(tmp_path, f"{BASE} {tiny_model(name)} {FORKS_FLAGS} {flags}")).args
    assert (args.rank, args.lora_alpha, args.validation_inference_steps) == (rank, rank, steps)
    assert "no effect" not in capsys.readouterr().out
