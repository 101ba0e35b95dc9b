"""What is kept of each step: its LoRA under --export_steps, and its loss."""

import json
from types import SimpleNamespace

import pytest
import tiny
import torch
from matplotlib.figure import Figure
from runs import DATA, KOHYA, LORA, PROMPT, SAMPLES, each, header, lora, metrics, snapshot, train, trainer
from safetensors.torch import load_file

from dreambooth_tools.adapters.export import common_header
from dreambooth_tools.reports.figures import plot_curves

pytestmark = pytest.mark.usefixtures("no_plot")


def kept(output):
    return sorted(path.name for path in (output / "steps").iterdir())


def test_each_kept_step_is_what_a_run_of_that_length_gives(tmp_path):
    flags = "--ema_decay 0.5 --lora_alpha 2 "
    train(tmp_path / "long", flags + "--max_train_steps 5 --export_steps 2 --output_name rex")
    assert kept(tmp_path / "long") == [
        f"rex{kind}-00000{step}.safetensors" for kind in ("", "_kohya") for step in "245"
    ]
    train(tmp_path / "short", flags)
    torch.testing.assert_close(load_file(tmp_path / "long/steps/rex-000002.safetensors"), lora(tmp_path / "short"))
    assert json.loads(header(tmp_path / "long/steps/rex_kohya-000004.safetensors")["training_info"]) == {"step": 4}


def test_a_resume_keeps_the_earlier_steps_and_sets_the_later_aside(tmp_path):
    flags = SAMPLES + "--export_steps auto --validation_steps 2 --no_output_kohya_format --output_name rex "
    train(tmp_path, flags + "--max_train_steps 6 --checkpointing_steps 4")
    (tmp_path / "steps/rex-000004.safetensors").unlink()  # as if it was killed just before
    (tmp_path / "steps/mine-000009.safetensors").write_text("mine")
    before = snapshot(tmp_path / "steps")
    train(tmp_path, flags + "--max_train_steps 5 --resume_from_checkpoint checkpoint-4")
    assert kept(tmp_path) == ["mine-000009.safetensors", *(f"rex-00000{step}.safetensors" for step in "245")]
    assert kept(tmp_path / "earlier-run-1") == ["rex-000006.safetensors"]
    assert snapshot(tmp_path / "steps")["rex-000002.safetensors"] == before["rex-000002.safetensors"]
    with pytest.raises(trainer.UserError, match="mine-000009.safetensors, which this script did not write"):
        train(tmp_path, flags + "--output_name mine")


@each(tiny.PIPELINES, quick=["sdxl", "klein"])
def test_every_header_names_the_trigger_and_the_base_but_no_path(name, tiny_model, tmp_path):
    train(tmp_path, f"--pretrained_model_name_or_path {tiny_model(name)} --resolution 16 --max_train_steps 1")
    for found in (header(tmp_path / file) for file in (LORA, KOHYA) if file == LORA or name in ("sd", "sdxl")):
        assert (found["modelspec.trigger_phrase"], found["base_model"], found["ss_sd_model_name"]) == (
            PROMPT,
            name,
            name,
        )
        assert str(tiny_model(name)) not in str(found)


@pytest.mark.parametrize("base", ["someone/model", "https://huggingface.co/someone/model/blob/main/x.safetensors"])
def test_a_base_on_the_hub_is_named_by_its_id(base):
    model = SimpleNamespace(family=SimpleNamespace(source=SimpleNamespace(name=base)), prompts=[], header={})
    assert common_header(model, 0)["base_model"] == "someone/model"


@pytest.mark.slow
def test_the_curve_is_a_running_mean_of_every_step_across_a_resume(tmp_path):
    flags = f"--instance_data_dir {DATA / 'masks'} --resolution 16 --resume_from_checkpoint latest "
    train(tmp_path / "each", flags + "--max_train_steps 24 --logging_steps 1")
    losses = [line["loss"] for line in metrics(tmp_path / "each")]
    train(tmp_path / "few", flags + "--max_train_steps 7")
    plot_curves(figure := Figure(), train(tmp_path / "few", flags + "--max_train_steps 24").progress, None)
    steps, means = figure.axes[0].lines[0].get_data()
    assert list(steps) == list(range(2, 24))
    assert list(means) == pytest.approx([sum(losses[step - 2 : step + 1]) / 3 for step in steps], rel=1e-3)
