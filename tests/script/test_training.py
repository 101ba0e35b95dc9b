"""The loop and its caches: what must not change the result, the hooks, and full fine-tuning."""

import copy
import gc
import time

import diffusers
import pytest
import torch
import yaml
from runs import (
    DATA,
    LINEAR,
    SAMPLES,
    assert_same,
    checkpoints,
    differ,
    metrics,
    prior,
    run_words,
    train,
    trainer,
    words,
)
from safetensors.torch import load_file

from dreambooth_tools.utils.devices import release_memory

pytestmark = pytest.mark.usefixtures("no_plot")
CROPS = " --aspect_ratio_buckets 16,32 --random_flip --max_train_steps 4 "


def test_batch_4_equals_accumulation_4(tmp_path):
    flags = LINEAR + prior(DATA / "held_out") + "--train_text_encoder --max_train_steps 3 "
    train(tmp_path / "a", flags + "--train_batch_size 4")
    train(tmp_path / "b", flags + "--train_batch_size 1 --gradient_accumulation_steps 4")
    assert_same(tmp_path / "a", tmp_path / "b", 1e-5)
    assert metrics(tmp_path / "a")[0]["loss"] == pytest.approx(metrics(tmp_path / "b")[0]["loss"], rel=1e-4)


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    "flags",
    [
        "--no_cache_latents",
        "--no_cache_latents --pre_compute_text_embeddings --dataloader_num_workers 2",
        "--cache_budget_gb 0.00002",
        "--gradient_checkpointing",
        SAMPLES + f"--validation_steps 1 --validation_prompt 'a --m 0' --validation_data_dir {DATA / 'held_out'}",
    ],
)
def test_these_change_no_bit(flags, baseline, tmp_path):
    train(tmp_path / "b", CROPS + "--lora_dropout 0.2 " + flags)
    assert_same(baseline(CROPS + "--lora_dropout 0.2"), tmp_path / "b")


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    "flags",
    ["--seed 1", "--lora_dropout 0.5", "--max_grad_norm 1e-4", "--center_crop", "--image_interpolation_mode nearest"],
)
def test_these_do_change_the_result(flags, baseline, tmp_path):
    train(tmp_path / "b", "--aspect_ratio_buckets 16,24 " + flags)
    assert differ(baseline("--aspect_ratio_buckets 16,24"), tmp_path / "b")


def test_only_what_is_used_is_encoded_once_and_alone_and_then_the_encoders_go(tmp_path, monkeypatch):
    calls, used = [], []
    for method in ("encode_prompt", "encode_image"):
        real = getattr(trainer.StableDiffusion, method)
        monkeypatch.setattr(
            trainer.StableDiffusion, method, lambda self, x, real=real: calls.append(x) or real(self, x)
        )
    collate = trainer.collate_fn
    monkeypatch.setattr(
        trainer, "collate_fn", lambda examples, *rest: used.extend(examples) or collate(examples, *rest)
    )
    run = train(tmp_path, CROPS + "--max_train_steps 12 --crop_variants 2")
    views = {example.view for example in used}
    assert sorted(call for call in calls if isinstance(call, str)) == sorted({example.prompt for example in used})
    assert [len(call) for call in calls if not isinstance(call, str)] == [1] * len(views)
    assert 5 < len(views) < 20
    assert run.family.pipe.text_encoder is None and run.family.placement.on_device == {"unet"}


def test_the_cache_keeps_to_its_budget(tmp_path, capsys):
    run = train(tmp_path, CROPS + "--cache_budget_gb 0.000018")
    assert 0 < sum(value.nbytes for entry in run.cache.entries.values() for value in entry.values()) <= 18e-6 * 2**30
    assert "--cache_budget_gb" in capsys.readouterr().out


def test_config_yaml_repeats_an_unseeded_run(tmp_path):
    argv = words(tmp_path / "a", "--lora_dropout 0.1 --hub_token hf_secret --resume_from_checkpoint latest")
    del argv[argv.index("--seed") : argv.index("--seed") + 2]
    run_words(argv)
    config = yaml.safe_load((tmp_path / "a" / "config.yaml").read_text())
    unrecorded = {"hub_token", "resume_from_checkpoint", "config", "dry_run", "preset", "accept_differences"}
    assert set(trainer.build_parser().defaults) - set(config) == unrecorded
    assert isinstance(config["seed"], int) and config["lora_alpha"] is config["learning_rate"] is None
    run_words(["--config", tmp_path / "a" / "config.yaml", "--output_dir", tmp_path / "b"])
    assert_same(tmp_path / "a", tmp_path / "b")


def test_every_tenth_step_and_the_last_are_logged(tmp_path):
    train(tmp_path, "--max_train_steps 12")
    assert [line["step"] for line in metrics(tmp_path)] == [10, 12]
    assert set(metrics(tmp_path)[0]) == {"step", "loss", "lr", "grad_norm", "seconds"}


@pytest.mark.parametrize("flags", ["--lora_alpha 1e30", "--lora_plus_ratio 1e45 --max_train_steps 1"])
def test_a_run_that_diverges_saves_nothing_that_is_not_finite(flags, tmp_path):
    with pytest.raises(trainer.UserError, match="diverged.*--learning_rate"):
        train(tmp_path, "--max_train_steps 9 --checkpointing_steps 1 " + flags)
    assert not list(tmp_path.glob("*.safetensors"))
    assert all(
        value.isfinite().all() for path in tmp_path.rglob("*.safetensors") for value in load_file(path).values()
    )


def test_the_hooks(tmp_path, monkeypatch):
    calls, compute_loss = [], trainer.compute_loss
    monkeypatch.setattr(trainer, "before_load", lambda args: setattr(args, "max_train_steps", 3))
    monkeypatch.setattr(
        trainer, "add_trainable_parameters", lambda m: setattr(m, "knob", torch.nn.Parameter(torch.ones(1)))
    )
    monkeypatch.setattr(trainer, "before_training", lambda run: calls.append(run.progress.step))
    monkeypatch.setattr(trainer, "after_step", lambda run, line: line.update(knob=run.model.knob.item()))
    monkeypatch.setattr(trainer, "compute_loss", lambda model, *rest: compute_loss(model, *rest) + model.knob)
    train(tmp_path, "--checkpointing_steps 2")
    knob = metrics(tmp_path)[-1]["knob"]
    assert knob == pytest.approx(1 - 3 * 5e-4, abs=1e-4)
    train(tmp_path, "--resume_from_checkpoint checkpoint-2")
    assert calls == [0, 2]
    assert load_file(tmp_path / "extra_parameters.safetensors")["knob"].item() == knob


def test_the_average_is_a_weighted_mean_of_the_steps_and_is_exported(tmp_path, monkeypatch):
    steps = []
    monkeypatch.setattr(trainer, "after_step", lambda run, _: steps.append(copy.deepcopy(run.weights.live())))
    train(tmp_path, "--ema_decay 0.5 --max_train_steps 3 --learning_rate 1e-2")
    exported = load_file(tmp_path / "pytorch_lora_weights.safetensors")
    for name in steps[0]:
        expected = (steps[0][name] + 2 * steps[1][name] + 4 * steps[2][name]) / 7
        torch.testing.assert_close(exported[name.replace(".default", "")], expected.cpu())


def test_full_finetune_leaves_a_pipeline_and_resumes(tmp_path):
    flags = (
        "--full_finetune --train_text_encoder --max_train_steps 3 --checkpointing_steps 2 --ema_decay 0.5" + SAMPLES
    )
    run = train(tmp_path, flags)
    first, base = (diffusers.DiffusionPipeline.from_pretrained(path) for path in (tmp_path, DATA / "base"))
    torch.testing.assert_close(first.unet.conv_in.weight, run.weights.average["unet.conv_in.weight"], rtol=0, atol=0)
    assert not torch.equal(first.unet.conv_in.weight, base.unet.conv_in.weight)
    assert not torch.equal(first.text_encoder.final_layer_norm.bias, base.text_encoder.final_layer_norm.bias)
    assert type(first.scheduler) is type(base.scheduler)
    train(tmp_path, flags + "--resume_from_checkpoint checkpoint-2")
    second = diffusers.DiffusionPipeline.from_pretrained(tmp_path)
    torch.testing.assert_close(first.unet.state_dict(), second.unet.state_dict(), rtol=0, atol=0)
    assert checkpoints(tmp_path) == ["checkpoint-2"]


def test_samples_and_saves_leave_no_tensor_behind(tmp_path, monkeypatch):
    def held(*_):
        sizes.append(sum(item.nbytes for item in gc.get_objects() if type(item) is torch.Tensor))

    sizes = []
    monkeypatch.setattr(trainer, "after_step", held)
    train(tmp_path, SAMPLES + "--max_train_steps 5 --validation_steps 1 --checkpointing_steps 1")
    assert sizes[1] == sizes[4] > 0


def test_tracemalloc_sees_a_peak_that_is_gone_by_the_end():
    with trainer.TorchTracemalloc(torch.device("cpu")) as memory:
        usage, block = memory.usage["CPU"], torch.ones(200 * 2**20, dtype=torch.uint8)
        for _ in range(3000):
            if usage["peak"] < usage["before"] + 190 * 2**20:
                time.sleep(0.01)
        del block
        release_memory()
    assert (usage["peak"] - usage["before"]) / 2**20 == pytest.approx(200, abs=30)
    assert (usage["end"] - usage["before"]) / 2**20 == pytest.approx(0, abs=30)
    assert "total peak" in memory.report()
