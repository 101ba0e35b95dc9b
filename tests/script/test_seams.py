"""A researcher's change takes effect, or fails aloud."""

import argparse
import json

import pytest
import torch
import yaml
from peft import LoKrConfig
from runs import DATA, LINEAR, LORA, PROMPT, SAMPLES, SCRIPT, assert_same, metrics, run_words, train, trainer, words
from safetensors.torch import load_file

from dreambooth_tools.memory.fused import FrozenConv2d
from dreambooth_tools.utils import basics
from dreambooth_tools.utils.errors import as_user_error

pytestmark = pytest.mark.usefixtures("no_plot")


def unfreezing(monkeypatch, choose, **apart):
    """Unfreeze some parameters of the pipeline in the hook, and return their first values by name."""
    start = {}

    def hook(model):
        parts = {
            name: part for name, part in model.family.pipe.components.items() if isinstance(part, torch.nn.Module)
        }
        chosen = {name: value for name, value in torch.nn.ModuleDict(parts).named_parameters() if choose(name)}
        start.update({name: value.requires_grad_().detach().float().clone() for name, value in chosen.items()})
        if apart:
            model.optimise_apart("own", chosen.values(), **apart)

    monkeypatch.setattr(trainer, "add_trainable_parameters", hook)
    return start


@pytest.mark.parametrize("precision", ["no", "bf16"])
def test_unfrozen_convolution_biases_all_move(precision, tmp_path, monkeypatch):
    start = unfreezing(monkeypatch, lambda name: name.startswith("unet") and "conv" in name and "bias" in name)
    train(tmp_path, f"--mixed_precision {precision} --resolution 16 --adam_weight_decay 0" + SAMPLES)
    saved = load_file(tmp_path / "extra_parameters.safetensors")
    assert saved.keys() == start.keys() and len(start) > 20
    assert [name for name in start if torch.equal(saved[name], start[name])] == []


def test_without_the_tuned_layers_torch_func_works_and_the_result_is_the_same(tmp_path):
    flags = LINEAR + "--lora_layers to_q,conv1 "
    tuned, plain = train(tmp_path / "a", flags), train(tmp_path / "b", flags + "--no_tuned_layers")
    assert_same(tmp_path / "a", tmp_path / "b", 1e-6)
    assert isinstance(tuned.family.denoiser.conv_out, FrozenConv2d)
    assert all("dreambooth" not in type(layer).__module__ for layer in plain.family.denoiser.modules())
    batch = trainer.collate_fn(plain.dataset.batch(0), {}, plain.cache, plain.objective)

    def total(noisy):
        return plain.model(noisy, batch.time, batch.text, batch.examples).sum()

    noisy = batch.noise.requires_grad_()
    torch.testing.assert_close(torch.func.grad(total)(noisy), torch.autograd.grad(total(noisy), noisy)[0])


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("name", "table", "flags"),
    [
        ("sd", "text_encoder.embeddings.token_embedding.weight", "--mixed_precision bf16"),
        ("sdxl", "text_encoder_2.text_model.embeddings.token_embedding.weight", ""),
        ("flux", "text_encoder_2.shared.weight", "--train_text_encoder"),
    ],
)
def test_unfrozen_token_embeddings_train_at_their_own_rate_and_resume(
    name, table, flags, tiny_model, tmp_path, monkeypatch
):
    start = unfreezing(monkeypatch, table.__eq__, lr=0.25, weight_decay=0.0, eps=1e-20)
    flags += f" --pretrained_model_name_or_path {tiny_model(name)} --resolution 16 --checkpointing_steps 1" + SAMPLES
    train(tmp_path / "a", flags)
    first = load_file(tmp_path / "a" / "checkpoint-1" / "extra_parameters.safetensors")[table]
    moved = (first - start[table]).abs()  # Adam's first step is its rate
    assert moved.max().item() == pytest.approx(0.25, rel=1e-3) and 0 < moved.any(dim=1).sum() < 40
    assert metrics(tmp_path / "a")[-1]["own_lr"] == 0.25 > metrics(tmp_path / "a")[-1]["lr"]
    train(tmp_path / "b", flags + f"--resume_from_checkpoint {tmp_path / 'a' / 'checkpoint-1'}")
    assert_same(tmp_path / "a", tmp_path / "b")


def test_what_cannot_train_is_refused(tmp_path, monkeypatch):
    unfreezing(monkeypatch, lambda name: name.startswith("vae"))
    with pytest.raises(trainer.UserError, match="VAE cannot train"):
        train(tmp_path)
    unfreezing(monkeypatch, lambda name: False)
    monkeypatch.setattr(trainer, "before_training", lambda run: run.family.denoiser.conv_in.requires_grad_())
    with pytest.raises(trainer.UserError, match="too late.*conv_in.*add_trainable_parameters"):
        train(tmp_path)


def test_what_before_load_sets_is_applied_and_recorded(tmp_path, monkeypatch):
    changes = {"gradient_accumulation_steps": 4, "mixed_precision": "bf16", "output_dir": str(tmp_path / "b")}
    flags = LINEAR + "--resolution 16 --train_batch_size 1 "
    train(tmp_path / "a", flags + "--gradient_accumulation_steps 4 --mixed_precision bf16")
    monkeypatch.setattr(trainer, "before_load", lambda args: vars(args).update(changes))
    train(tmp_path / "unused", flags)
    assert_same(tmp_path / "a", tmp_path / "b")
    assert changes.items() <= yaml.safe_load((tmp_path / "b" / "config.yaml").read_text()).items()
    assert not (tmp_path / "unused").exists()
    changes["rank"] = 0
    with pytest.raises(trainer.UserError, match="--rank"):
        train(tmp_path / "unused", flags)


@pytest.mark.parametrize("change", ["adapter", "no files", "no tensors"])
def test_an_export_that_would_be_empty_fails_before_the_first_step(change, tmp_path, monkeypatch):
    name, replacement = {
        "adapter": ("add_adapters", lambda model, _: model.unet.add_adapter(LoKrConfig(target_modules=["to_q"]))),
        "no files": ("export_files", lambda *_: {}),
        "no tensors": ("export_files", lambda model, *_: {LORA: trainer.serialize({}, {}, model.args)}),
    }[change]
    monkeypatch.setattr(trainer, name, replacement)
    monkeypatch.setattr(trainer, "compute_loss", lambda *_: pytest.fail("it trained"))
    with pytest.raises(trainer.UserError, match="export_files"):
        train(tmp_path)
    assert not list(tmp_path.rglob("*.safetensors"))


def test_a_typo_in_a_copy_of_the_script_shows_its_traceback(tmp_path, monkeypatch):
    right, typo = "[names.config] = json.dumps(", "[names.config] = json.dumps(step and step.typo or "
    assert SCRIPT.read_text().count(right) == 1
    monkeypatch.setattr("sys.argv", ["script", *words(tmp_path)])
    with pytest.raises(AttributeError, match="typo"):
        exec(SCRIPT.read_text().replace(right, typo), {"__name__": "__main__"})


@pytest.mark.parametrize("source", ["library", "script", "elsewhere"])
def test_a_slip_in_our_code_is_never_blamed_on_the_user(source):
    module = {"library": vars(basics), "script": vars(trainer), "elsewhere": vars(json)}[source]
    with (
        pytest.raises(trainer.UserError if source == "elsewhere" else AttributeError),
        as_user_error("Cannot", "Mend it."),
    ):
        eval("None.typo", dict(module))


@pytest.mark.parametrize("variable", ["", "1"])
def test_a_variable_shows_the_traceback_behind_a_users_error(variable, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("DREAMBOOTH_TRACEBACK", variable)
    monkeypatch.setattr("sys.argv", ["script", *words(tmp_path, "--init_lora nowhere")])
    with pytest.raises(SystemExit, match="Error: Cannot read --init_lora"):
        trainer.cli()
    assert ("in read_init_lora" in capsys.readouterr().err) == bool(variable)


def test_options_built_by_hand_take_the_defaults(tmp_path):
    given = {"pretrained_model_name_or_path": DATA / "base", "instance_data_dir": DATA / "subject", "seed": 0}
    given |= {"instance_prompt": PROMPT, "resolution": 32, "max_train_steps": 2, "train_batch_size": 2}
    with pytest.raises(trainer.UserError, match="args.learning_rte is not an option.* Set args.learning_rate"):
        trainer.main(argparse.Namespace(**given, output_dir=tmp_path / "a", learning_rte=1))
    assert trainer.main(argparse.Namespace(**given, output_dir=tmp_path / "a", my_own=3)).args.my_own == 3
    run_words(["--config", tmp_path / "a" / "config.yaml", "--output_dir", tmp_path / "b"])
    train(tmp_path / "c")
    assert_same(tmp_path / "a", tmp_path / "b")
    assert_same(tmp_path / "a", tmp_path / "c")


def test_a_new_flag_has_the_rules_that_it_declares_whatever_its_name(tmp_path, monkeypatch, capsys):
    def add_flags(parser):
        add = parser.section("Mine")
        add("--huber_c", trainer.POSITIVE, 0.1, "", idle={"at rank 8": lambda args: args.rank == 8})
        add("--output_width", trainer.COUNT, 1, "", resume="refuse", needs=["huber_c"], excludes=["use_dora"])

    train(tmp_path, "--checkpointing_steps 1")
    assert "huber_c" not in json.loads((tmp_path / "checkpoint-1" / "state.json").read_text())["options"]
    monkeypatch.setattr(trainer, "add_flags", add_flags)
    resumed = "--resume_from_checkpoint checkpoint-1 --save_dtype bf16 "
    train(tmp_path, resumed)
    assert "changed:" not in capsys.readouterr().out
    train(tmp_path, resumed + "--huber_c 0.5")
    assert "changed: --huber_c, at step 1: from 0.1 to 0.5" in capsys.readouterr().out
    for flags, message in [
        (resumed + "--huber_c 1 --output_width 2", "--output_width is 2, but .* was trained with 1"),
        ("--output_width 2", "--output_width needs --huber_c"),
        ("--huber_c 1 --output_width 2 --use_dora", "--output_width and --use_dora cannot"),
    ]:
        with pytest.raises(trainer.UserError, match=message):
            train(tmp_path, flags)
    train(tmp_path, "--huber_c 1 --rank 8")
    assert "--huber_c has no effect at rank 8" in capsys.readouterr().out
