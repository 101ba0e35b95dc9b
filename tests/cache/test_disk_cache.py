"""The cache that outlasts a run."""

import os
import shutil
from collections import Counter

import pytest
import torch
from PIL import Image
from runs import DATA, SAMPLES, assert_same, differ, replace_everywhere, snapshot, train, trainer
from safetensors.torch import load_file, save_file

from dreambooth_tools.models.loading import load_pipeline
from dreambooth_tools.utils.files import write_file

pytestmark = pytest.mark.usefixtures("no_plot")
WHOLE = "--train_batch_size 5 --max_train_steps 1 --center_crop "


@pytest.fixture
def work(tmp_path, monkeypatch):
    """Train with the cache, and give the calls of each encoder and the components that were loaded."""

    def measure(flags="", output="out"):
        calls, loaded, load = Counter(), set(), load_pipeline

        def watched(*given):
            pipe = load(*given)
            parts = {name: part for name, part in pipe.components.items() if isinstance(part, torch.nn.Module)}
            loaded.update(name for name, part in parts.items() if 0 not in next(part.parameters()).stride())
            return pipe

        with (
            monkeypatch.context() as patch,
            torch.nn.modules.module.register_module_forward_pre_hook(
                lambda layer, _: calls.update([type(layer).__name__])
            ),
        ):
            replace_everywhere(patch, "load_pipeline", watched)
            train(tmp_path / output, WHOLE + f"--disk_cache_dir {tmp_path / 'cache'} {flags}")
        return calls["CLIPTextModel"], calls["Encoder"], loaded

    return measure


@pytest.mark.slow
@pytest.mark.oldest
def test_a_second_run_encodes_and_loads_only_what_has_changed(work, photos, tmp_path):
    flags = f"--instance_data_dir {photos} "
    assert work(flags, "a") == (1, 5, {"unet", "text_encoder", "vae"})
    assert work(flags, "b") == (0, 0, {"unet", "vae"})
    train(tmp_path / "plain", WHOLE + flags)
    for output in "ab":
        assert_same(tmp_path / "plain", tmp_path / output)
    (photos / "0.txt").write_text("sks ball at night")
    (photos / "4.png").rename(photos / "renamed.png")
    assert work(flags) == (1, 0, {"unet", "text_encoder", "vae"})
    Image.new("RGB", (32, 32), "teal").save(photos / "1.png")
    assert work(flags) == (0, 1, {"unet", "vae"})
    assert work(flags + SAMPLES) == (1, 0, {"unet", "text_encoder", "vae"})  # the negative prompt


@pytest.mark.slow
def test_each_setting_that_changes_an_entry_misses(work):
    work()
    for flags, expected in {
        "--clip_skip 1": (4, 0),
        "--tokenizer_max_length 12": (4, 0),
        "--resolution 16": (0, 5),
        "--image_interpolation_mode nearest": (0, 5),
        f"--mask_dir {DATA / 'masks'}": (0, 5),
        "--mixed_precision bf16": (4, 5),
        "--rank 2 --learning_rate 1 --seed 3": (0, 0),
    }.items():
        assert work(flags)[:2] == expected, flags


def test_another_model_or_other_code_misses(work, tmp_path, monkeypatch):
    base = shutil.copytree(DATA / "base", tmp_path / "base")
    flags = f"--pretrained_model_name_or_path {base} "
    work(flags, "a")
    weights = next(base.glob("vae/*.safetensors"))
    times = weights.stat().st_atime_ns, weights.stat().st_mtime_ns
    save_file({key: value * 1.01 for key, value in load_file(weights).items()}, weights, {"format": "pt"})
    os.utime(weights, ns=times)
    assert work(flags, "b")[:2] == (0, 5) and differ(tmp_path / "a", tmp_path / "b")
    replace_everywhere(monkeypatch, "to_mask", lambda image: image)
    assert work(flags)[:2] == (0, 5)


def test_a_damaged_entry_is_made_again(work, tmp_path):
    work(output="a")
    first, second, third, fourth, *_ = sorted((tmp_path / "cache").iterdir())
    first.write_bytes(first.read_bytes()[:-9])
    second.write_bytes(second.read_bytes()[:-4] + b"\x01\x02\x03\x04")
    third.write_bytes(fourth.read_bytes())
    assert sum(work(output="b")[:2]) == 3 and sum(work()[:2]) == 0
    assert_same(tmp_path / "a", tmp_path / "b")


def test_past_the_budget_the_disk_serves_each_step_even_if_it_is_emptied(work, tmp_path, monkeypatch, capsys):
    flags = "--max_train_steps 3 --dataloader_num_workers 1 "
    train(tmp_path / "plain", WHOLE + flags)
    assert work(flags + "--cache_budget_gb 0", "a")[:2] == (4, 5)
    assert "on the fly" not in capsys.readouterr().out
    monkeypatch.setattr(trainer, "after_step", lambda *_: shutil.rmtree(tmp_path / "cache", ignore_errors=True))
    assert work(flags + "--cache_budget_gb 0", "b")[0] > 0
    for output in "ab":
        assert_same(tmp_path / "plain", tmp_path / output)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("sd3", "--train_text_encoder"),
        ("z_image", ""),
        ("qwen_image", ""),
        ("klein", ""),
        ("deepfloyd", ""),
    ],
)
def test_the_families_train_alike_from_the_disk(name, more, work, tiny_model, tmp_path):
    flags = f"--pretrained_model_name_or_path {tiny_model(name)} --resolution 16 {more}"
    train(tmp_path / "plain", WHOLE + flags)
    work(flags)
    assert work(flags, "again")[2] - {"unet", "transformer", "vae"} == (
        {"text_encoder", "text_encoder_2"} if more else set()
    )
    assert_same(tmp_path / "plain", tmp_path / "again")


def test_a_hook_finds_real_encoders_and_a_full_disk_ends_no_run(work, tmp_path, monkeypatch, capsys):
    work(output="a")
    sums = []

    def look(model):
        sums.append(model.family.pipe.text_encoder.get_input_embeddings().weight.sum())

    with monkeypatch.context() as patch:
        patch.setattr(trainer, "add_trainable_parameters", lambda model: look(model))  # its own code names nothing
        assert work()[:2] == (0, 0) and sums[0] != 0
    shutil.rmtree(tmp_path / "cache")
    write = write_file
    replace_everywhere(
        monkeypatch, "write_file", lambda path, data: write(path / "\0" if "cache" in path.parts else path, data)
    )
    work(output="b")
    assert capsys.readouterr().out.count("Writing to --disk_cache_dir failed") == 1
    assert_same(tmp_path / "a", tmp_path / "b")


def test_a_dry_run_on_the_cpu_makes_no_folder(tmp_path, capsys, on_cpu):
    train(tmp_path / "out", SAMPLES + "--dry_run --gpu_memory_gb 8")
    assert not snapshot(tmp_path) and not (tmp_path / "out").exists()
    output = capsys.readouterr().out
    assert "--gpu_memory_gb has no effect on cpu" in output and "A step takes" in output


def swap_two_rows(model):
    weight = next(value for value in model.parameters() if value.ndim > 1 and len(value) < 100).data
    weight[[0, 1]] = weight[[1, 0]]


EDITS = {
    "weights": lambda pipe: swap_two_rows(pipe.text_encoder),
    "forward hook": lambda pipe: pipe.text_encoder.final_layer_norm.register_forward_hook(lambda *given: -given[2]),
    "vae": lambda pipe: swap_two_rows(pipe.vae),
    "tokenizer": lambda pipe: pipe.tokenizer.add_tokens(["sks"]) and pipe.text_encoder.resize_token_embeddings(999),
}


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("edit", EDITS)
def test_the_key_follows_what_a_hook_has_made_of_an_encoder(edit, work, baseline, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(trainer, "add_trainable_parameters", lambda model: EDITS[edit](model.family.pipe))
        work("", "edited")
        train(tmp_path / "edited, uncached", WHOLE)
    work("", "plain")
    assert_same(baseline(WHOLE), tmp_path / "plain")
    monkeypatch.setattr(trainer, "add_trainable_parameters", lambda model: EDITS[edit](model.family.pipe))
    encoded = work("", "edited again")[:2]
    assert encoded == (0, 0) or edit == "forward hook"
    for output in ("edited", "edited again"):
        assert_same(tmp_path / "edited, uncached", tmp_path / output)
    assert differ(tmp_path / "edited", tmp_path / "plain")


def test_an_edit_of_an_encoder_that_is_not_loaded_is_refused(work, monkeypatch):
    add_adapters = trainer.add_adapters

    def and_edit(model, args):
        add_adapters(model, args)
        weight = model.family.pipe.text_encoder.final_layer_norm.weight
        weight.data = weight + 1

    monkeypatch.setattr(trainer, "add_adapters", and_edit)
    with pytest.raises(trainer.UserError, match="text_encoder was edited .* Edit it in `add_trainable_parameters`"):
        work()


def decorated(prompt):
    return prompt + ENDING


def encode_decorated(family, prompt):
    return ENCODE_PROMPT(family, decorated(prompt))


ENCODE_PROMPT, ENDING = trainer.encode_prompt, " at night"


@pytest.mark.slow
def test_the_key_follows_the_functions_and_constants_that_encoding_uses(work, photos, monkeypatch):
    flags = f"--instance_data_dir {photos}"
    monkeypatch.setattr(trainer, "encode_prompt", encode_decorated)
    assert [work(flags)[0], work(flags)[0]] == [1, 0]
    monkeypatch.setitem(globals(), "ENDING", " in the snow")
    assert work(flags)[0] == 1
    monkeypatch.setitem(globals(), "decorated", lambda prompt: ENDING + prompt)
    assert work(flags)[0] == 1
