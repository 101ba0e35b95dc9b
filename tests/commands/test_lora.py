"""dreambooth-lora. Each verb is checked against the change that diffusers' own loader makes to the base's weights."""

import json
import re
import shlex
import shutil

import diffusers
import pytest
import real_shapes
import torch
from original_layouts import comfy_z_image, flux_shapes, save_single_file
from runs import DATA, KOHYA, LORA, SAMPLES, each, header, snapshot, step_of, stock, train, trainer
from safetensors.torch import load_file, save_file

from dreambooth_tools import lora as command
from dreambooth_tools.adapters.shapes import PUBLISHED, source_for

pytestmark = pytest.mark.usefixtures("no_plot")
BASE = "--pretrained_model_name_or_path"
FAST = " --learning_rate 0.02 "
FIRST = FAST + "--rank 6 --lora_alpha 3 --train_text_encoder --export_steps 1"
SECOND = FAST + "--rank 3 --lora_layers to_q,net.2,conv1 --conv_rank 2 --seed 1"


def run(line):
    command.main(command.parse_args(shlex.split(line)))


def weights_of(pipe):
    parts = {name: part for name, part in pipe.components.items() if isinstance(part, torch.nn.Module)}
    return {f"{name}.{key}": value.clone() for name, part in parts.items() for key, value in part.state_dict().items()}


def difference(after, before):
    return {key: after[key] - value for key, value in before.items() if not torch.equal(after[key], value)}


def change_by(file, base=DATA / "base", strength=1.0):
    pipe = stock(base)
    before = weights_of(pipe)
    pipe.load_lora_weights(file.parent, weight_name=file.name)
    pipe.fuse_lora(lora_scale=strength)
    pipe.unload_lora_weights()
    return difference(weights_of(pipe), before)


def assert_close(actual, expected, tolerance=2e-6):
    assert expected
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


def best_of_rank(change, rank):
    left, values, right = torch.linalg.svd(change.flatten(1).double(), full_matrices=False)
    return (left[:, :rank] * values[:rank] @ right[:rank]).float().view_as(change)


def squared(changes):
    return sum(change.square().sum().item() for change in changes.values())


def as_foreign(file, folder):
    """Out of its run, and without the header that tells its base."""
    save_file(load_file(file), folder / f"foreign-{file.name}")
    return folder / f"foreign-{file.name}"


@pytest.fixture(scope="module")
def first(baseline):
    return baseline(FIRST), change_by(baseline(FIRST) / LORA)


def test_inspect_says_what_it_is_and_what_a_lower_rank_would_lose(first, tmp_path, capsys, no_model):
    folder, change = first
    for given in (folder, shutil.copy(folder / KOHYA, tmp_path)):
        run(f"inspect {given}")
        printed = capsys.readouterr().out
        facts = dict(line.split(": ", 1) for line in printed.splitlines() if ": " in line)
        assert (facts["Family"], facts["Rank"], facts["Step"]) == ("StableDiffusion", "6", "2")
        assert (facts["Trigger"], facts["Learning rate"], facts["Photos"]) == ("a photo of sks ball", "0.02", "5")
        assert facts["Layout"].startswith("diffusers" if given == folder else "kohya")
        assert sum(map(int, re.findall(r"(\d+) in the", facts["Layers"]))) == len(change)
        lost = 1 - squared({key: best_of_rank(value, 2) for key, value in change.items()}) / squared(change)
        assert float(facts["  rank 2"].rstrip("%")) == pytest.approx(100 * lost, abs=0.06)


# The oldest diffusers cannot be the judge of kohya's layout: it loads nobody's such file for a text encoder.
@pytest.mark.parametrize("name", [pytest.param(LORA, marks=pytest.mark.oldest), KOHYA])
def test_resize_gives_the_best_lora_of_that_rank_in_the_same_layout(name, first, tmp_path, capsys):
    folder, change = first
    run(f"resize {folder / name} --rank 2 --output {tmp_path / 'small.safetensors'}")
    expected = {key: best_of_rank(value, 2) for key, value in change.items()}
    assert_close(change_by(tmp_path / "small.safetensors"), expected, 2e-5)
    assert load_file(tmp_path / "small.safetensors").keys() == load_file(folder / name).keys()
    assert f"loses {1 - squared(expected) / squared(change):.1%} of the change" in capsys.readouterr().out
    assert header(tmp_path / "small.safetensors")["modelspec.trigger_phrase"] == "a photo of sks ball"


def test_resize_finds_the_least_rank_for_a_share_and_needs_no_base(first, tmp_path):
    folder, change = first
    shares = [squared({key: best_of_rank(value, rank) for key, value in change.items()}) for rank in (2, 3)]
    keep = sum(shares) / 2 / squared(change)
    file = as_foreign(folder / KOHYA, tmp_path)
    run(f"resize {file} --keep {keep} --dtype fp16 --output {tmp_path / 'a.safetensors'}")
    downs = [value for key, value in load_file(tmp_path / "a.safetensors").items() if "lora_down" in key]
    assert {(len(value), value.dtype) for value in downs} == {(3, torch.float16)}
    run(f"resize {folder} --dtype bf16 --output {tmp_path / 'b.safetensors'}")
    torch.testing.assert_close(
        load_file(tmp_path / "b.safetensors"),
        {key: value.bfloat16() for key, value in load_file(folder / LORA).items()},
    )


@pytest.mark.parametrize("layout", [pytest.param("diffusers", marks=pytest.mark.oldest), "comfyui"])
def test_merge_is_exactly_the_sum_across_layouts_and_ranks(layout, first, baseline, tmp_path):
    folder, change = first
    other = change_by(baseline(SECOND) / LORA)
    files = f"{shutil.copy(folder / LORA, tmp_path)} {as_foreign(baseline(SECOND) / KOHYA, tmp_path)}"
    run(f"merge {files} --strengths 1 -0.5 --to {layout} --output {tmp_path / 'sum.safetensors'}")
    expected = {key: change.get(key, 0) - 0.5 * other.get(key, 0) for key in change | other}
    assert_close(change_by(tmp_path / "sum.safetensors"), expected)
    assert any(key.startswith("lora_unet_") for key in load_file(tmp_path / "sum.safetensors")) == (
        layout == "comfyui"
    )


@each(["sdxl", "sd", "flux", "z_image"], quick=["sdxl"])
def test_convert_keeps_the_change_both_ways(name, tiny_model, tmp_path):
    flags = f"{BASE} {tiny_model(name)} --resolution 16 --lora_alpha 2 {FAST}" + "--train_text_encoder" * (
        name != "z_image"
    )
    folder = train(tmp_path / "run", flags).folder
    run(f"convert {shutil.copy(folder / LORA, tmp_path)} --to comfyui --output {tmp_path / 'c.safetensors'}")
    run(f"convert {tmp_path / 'c.safetensors'} --to diffusers --output {tmp_path / 'd.safetensors'}")
    own = folder / (KOHYA if name.startswith("sd") else LORA)
    assert load_file(tmp_path / "c.safetensors").keys() == load_file(own).keys()
    assert header(tmp_path / "c.safetensors").get("ss_base_model_version") == header(own).get("ss_base_model_version")
    assert_close(change_by(tmp_path / "d.safetensors", tiny_model(name)), change_by(folder / LORA, tiny_model(name)))


def test_a_published_model_is_known_by_a_strangers_layers_alone(tmp_path, capsys):
    torch.manual_seed(0)
    tensors = {}
    for layer in ("double_blocks.18.img_attn.qkv", "single_blocks.37.linear2"):
        outputs, inputs = flux_shapes()[f"{layer}.weight"]
        key = "lora_unet_" + layer.replace(".", "_")
        tensors |= {
            f"{key}.lora_down.weight": torch.randn(2, inputs),
            f"{key}.lora_up.weight": torch.randn(outputs, 2),
        }
        tensors[f"{key}.alpha"] = torch.tensor(1.0)
    save_file(tensors, tmp_path / "rex.safetensors", {"ss_tag_frequency": json.dumps({"a": {"rex\x1b": 3}})})
    run(f"inspect {tmp_path / 'rex.safetensors'}")
    assert re.search("Family: FLUX.1.*tags: rex \n", capsys.readouterr().out, re.DOTALL)
    run(f"convert {tmp_path / 'rex.safetensors'} --to diffusers --output {tmp_path / 'out.safetensors'}")
    up = load_file(tmp_path / "out.safetensors")["transformer.transformer_blocks.18.attn.to_k.lora_B.weight"]
    assert torch.equal(up, tensors["lora_unet_double_blocks_18_img_attn_qkv.lora_up.weight"][3072:6144] / 2)


@pytest.mark.evaluation
@pytest.mark.parametrize(
    ("name", "title"),
    {"sd15": "Stable Diffusion 1", "sdxl": "SDXL", "sd35": "SD 3.5 Large", "klein": "FLUX.2 klein 9B"}.items(),
)
def test_the_published_shapes_are_those_of_the_real_models(name, title, tmp_path):
    source = source_for(PUBLISHED[title], tmp_path, trainer.FAMILIES)
    real = real_shapes.random_pipeline(name, "meta", torch.bfloat16)
    for part in (source.family.denoiser_name, *source.family.clip_names):
        own, theirs = (
            {key: value.shape for key, value in model.named_parameters() if value.ndim > 1 and "embed" not in key}
            for model in (source.placeholder(part), getattr(real, part))
        )
        assert own == theirs


@pytest.mark.oldest
def test_bake_writes_a_pipeline_for_a_pipeline(first, tmp_path):
    folder, _ = first
    before = snapshot(DATA / "base")
    run(f"bake {folder} --step 1 --strength 0.5 --output {tmp_path / 'baked'}")
    baked, base = (weights_of(stock(each)) for each in (tmp_path / "baked", DATA / "base"))
    expected = change_by(folder / "steps" / "pytorch_lora_weights-000001.safetensors", strength=0.5)
    stored = load_file(next(DATA.glob("base/unet/*.safetensors")))
    assert_close(difference(baked, base), expected, 2e-6 if next(iter(stored.values())).itemsize == 4 else 2e-3)
    assert snapshot(DATA / "base") == before and snapshot(tmp_path / "baked").keys() == before.keys()


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(("flags", "name"), [("", KOHYA), ("--use_dora", LORA), ("--use_dora", KOHYA)])
def test_bake_writes_one_file_for_one_file(flags, name, tiny_model, tmp_path):
    base = tiny_model("sdxl")
    flags += (
        f" {BASE} {base} --resolution 16 --train_text_encoder --text_encoder_lora_layers q_proj,v_proj,out_proj,fc1"
    )
    folder = train(tmp_path / "run", flags + FAST + "--lora_layers to_k,proj_in,conv1").folder
    save_single_file(base, tmp_path / "base.safetensors")
    file = shutil.copy(folder / name, tmp_path)
    run(f"bake {file} {BASE} {tmp_path / 'base.safetensors'} --output {tmp_path / 'baked.safetensors'}")
    pipe = stock(base)
    pipe.load_lora_weights(folder, weight_name=LORA)
    pipe.fuse_lora()
    pipe.unload_lora_weights()
    pipe.save_pretrained(tmp_path / "fused")
    save_single_file(tmp_path / "fused", tmp_path / "expected.safetensors")
    assert_close(load_file(tmp_path / "baked.safetensors"), load_file(tmp_path / "expected.safetensors"))


@pytest.mark.slow
def test_bake_fills_a_transformers_fused_layers_and_refuses_what_would_lose_the_lora(tiny_model, tmp_path, capsys):
    folder = train(
        tmp_path / "run", f"{BASE} {tiny_model('z_image')} --resolution 16 --lora_layers to_k,w2" + FAST
    ).folder
    state = stock(tiny_model("z_image")).transformer.state_dict()
    change = change_by(folder / LORA, tiny_model("z_image"))
    expected = comfy_z_image({key: value + change.get(f"transformer.{key}", 0) for key, value in state.items()})
    line = f"bake {folder} {BASE} {tmp_path / 'z.safetensors'} --output {tmp_path / 'baked.safetensors'} --overwrite"

    save_file(comfy_z_image(state), tmp_path / "z.safetensors", {"modelspec.hash_sha256": "0x1", "name": "zé"})
    run(line)
    assert_close(load_file(tmp_path / "baked.safetensors"), expected)
    assert header(tmp_path / "baked.safetensors") == {"name": "zé"}
    save_file(
        {key: value.to(torch.float8_e4m3fn) for key, value in comfy_z_image(state).items()}, tmp_path / "z.safetensors"
    )
    with pytest.raises(trainer.UserError, match="rounding would lose the LoRA"):
        run(line)
    save_file(
        {key: value for key, value in comfy_z_image(state).items() if "w2" not in key}, tmp_path / "z.safetensors"
    )
    with pytest.raises(trainer.UserError, match="lacks . layers that the LoRA changes"):
        run(line)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (
            "resize {run} --rank 2 --output {run}/pytorch_lora_weights.safetensors",
            "exists. Choose another, or add --over",
        ),
        ("resize {run} --output {new}", "give --rank, --keep or --dtype"),
        ("resize {run} --rank 2 --output small.pt", "must end in .safetensors"),
        ("resize {run} --rank 2 --step 7 --output {new}", "was not kept. Choose from 1 2"),
        ("resize {dora} --rank 2 --output {new}", "is a DoRA"),
        ("merge {run} {dora} --output {new}", "is a DoRA"),
        ("convert {dora} --to comfyui --output {new}", "Take the other file of its run"),
        ("merge {run} {run} --strengths 1 --output {new}", "has 1 number for 2 LoRAs"),
        ("bake {run} --output {run}", "a folder is never replaced"),
        (f"bake {{run}} --output {DATA / 'base' / 'baked'}", "would change the base itself"),
        (f"inspect {{run}} {BASE} {DATA / 'subject'}", "model_index.json"),
        ("inspect {run}/config.yaml", "Cannot read the LoRA"),
    ],
)
def test_a_mistake_gets_one_line_and_changes_nothing(line, message, first, baseline, tmp_path):
    before = snapshot(first[0])
    with pytest.raises(trainer.UserError, match=message):
        run(line.format(run=first[0], dora=baseline("--use_dora"), new=tmp_path / "new.safetensors"))
    assert snapshot(first[0]) == before and not list(tmp_path.iterdir())


def test_a_stopped_run_is_finished_where_it_stands_and_can_still_go_on(baseline, tmp_path, monkeypatch, capsys):
    def interrupt(run, _):
        if run.progress.step == 3:
            monkeypatch.setattr(trainer, "log_validation", log_validation)
            raise KeyboardInterrupt
        log_validation(run, _)

    log_validation = trainer.log_validation
    monkeypatch.setattr(trainer, "log_validation", interrupt)
    flags = FAST + "--max_train_steps 4 "
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "my dog", flags + SAMPLES + "--validation_steps 2")
    with monkeypatch.context() as patch:
        patch.setattr(diffusers.DiffusionPipeline, "from_pretrained", None)
        run(re.search("finish it here with: dreambooth-lora (.*)", capsys.readouterr().out)[1])
    folder = tmp_path / "my dog"
    assert step_of(folder) == 3 and (folder / "my dog.safetensors").read_bytes() == (folder / KOHYA).read_bytes()
    assert f"load_lora_weights({str(folder)!r}" in (folder / "README.md").read_text()
    train(folder, flags + "--resume_from_checkpoint latest")
    assert_close(load_file(folder / LORA), load_file(baseline(flags) / LORA), 0)
