"""The command that draws a sheet of steps by strengths."""

import shlex
import shutil

import diffusers
import numpy as np
import pytest
import tiny
import torch
from PIL import Image
from runs import DATA, PROMPT, SAMPLES, each, metrics, snapshot, stock, train, trainer

from dreambooth_tools import compare

pytestmark = pytest.mark.usefixtures("no_plot")


def sheet(folder, flags=""):
    cells = compare.main(compare.parse_args([str(folder), *shlex.split(flags)]))
    return {(cell.step, cell.sample.lora_scale, cell.sample.prompt): cell for cell in cells}


def distance(first, second):
    return np.abs(np.asarray(first, float) - np.asarray(second, float)).max()


@pytest.fixture
def run(baseline, tiny_model, tmp_path):
    flags = (
        SAMPLES + "--max_train_steps 4 --export_steps 2 --checkpointing_steps 3 --validation_steps 2 --lora_alpha 2 "
    )
    flags += f"--learning_rate 2e-2 --train_text_encoder --subject_score_model {tiny_model('dino')}"
    return shutil.copytree(baseline(flags), tmp_path / "run")


@pytest.mark.oldest
def test_the_cells_are_the_runs_samples_and_scores_and_the_run_stays_as_it_is(run, tmp_path):
    before, cells = snapshot(run), sheet(run)
    assert list(cells) == [(0, 0, PROMPT), *((step, scale, PROMPT) for step in (2, 3, 4) for scale in (0.7, 1))]
    for line in (line for line in metrics(run) if "subject_score" in line):
        cell = cells[line["step"], 1 if line["step"] else 0, PROMPT]
        assert distance(cell.images[1], Image.open(run / f"samples/step-{line['step']:06d}-prompt-0-1.png")) <= 1
        assert cell.scores["subject_score"] == pytest.approx(line["subject_score"], abs=1e-4)
    assert snapshot(run) == before and Image.open(tmp_path / "run-comparison.png").width > 4 * 200


def test_a_strength_is_that_of_the_stock_pipeline(run):
    flags = "--prompt '[trigger] at night --d 5' --steps 2 --strengths 0.4 1 --validation_sampler model"
    cells = sheet(run, flags + " --validation_inference_steps 3")
    pipe = stock(DATA / "base")
    pipe.load_lora_weights(run / "steps", weight_name="pytorch_lora_weights-000002.safetensors", adapter_name="mine")
    pipe.set_adapters("mine", 0.4)
    (expected,) = pipe("sks ball at night", 32, 32, 3, generator=torch.Generator().manual_seed(5)).images
    weak, full = (cells[2, scale, "sks ball at night"].images[0] for scale in (0.4, 1))
    assert distance(weak, expected) <= 1 < distance(full, expected)


@each([name for name in tiny.PIPELINES if name != "sd"], quick=["sd3", "deepfloyd2"])
def test_each_family_is_drawn_as_its_run_drew_it(name, tiny_model, photos, tmp_path, capsys):
    flags = f"--pretrained_model_name_or_path {tiny_model(name)} --resolution 16 --learning_rate 0.05 " + SAMPLES
    flags += f"--validation_images {photos / '0.png'} --cache_dir {tmp_path / 'empty'} --num_validation_images 1"
    train(tmp_path / "run", flags)
    cells = sheet(tmp_path / "run", "--strengths 1")
    sample = Image.open(tmp_path / "run/samples/step-000002-prompt-0-0.png")
    assert distance(cells[2, 1, PROMPT].images[0], sample) <= 1 < distance(cells[0, 0, PROMPT].images[0], sample)
    assert "The sheet goes unscored" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trained", "drawn", "steps", "guidance"), [("raw", "turbo", 8, 0), ("turbo", "raw", 25, 4.5)]
)
def test_a_lora_is_drawn_on_the_other_krea_as_that_one_samples(trained, drawn, steps, guidance, tiny_model, tmp_path):
    bases = {"raw": tiny_model("krea2"), "turbo": tmp_path / "turbo"}
    torch.manual_seed(1)
    diffusers.Krea2Pipeline(
        **tiny.krea2().components, text_encoder_select_layers=(1, 2, 3), is_distilled=True
    ).save_pretrained(bases["turbo"])
    flags = f"--pretrained_model_name_or_path {bases[trained]} --resolution 16 --learning_rate 0.05 " + SAMPLES
    train(tmp_path / "run", flags + "--validation_guidance_scale 1 --num_validation_images 1 --training_adapter none")
    cells = sheet(tmp_path / "run", f"--pretrained_model_name_or_path {bases[drawn]} --strengths 1")
    pipe = stock(bases[drawn])
    pipe.load_lora_weights(tmp_path / "run", weight_name="pytorch_lora_weights.safetensors")
    (expected,) = pipe(PROMPT, None, 16, 16, steps, guidance_scale=guidance, generator=torch.manual_seed(0)).images
    assert distance(cells[2, 1, PROMPT].images[0], expected) <= 1 < distance(cells[0, 0, PROMPT].images[0], expected)


@pytest.mark.slow
def test_a_base_that_has_moved_is_sampled_as_the_run_did(tiny_model, tmp_path):
    base = shutil.copytree(tiny_model("krea2"), tmp_path / "before")
    train(tmp_path / "run", f"--pretrained_model_name_or_path {base} --resolution 16 " + SAMPLES)
    cells = sheet(tmp_path / "run", f"--pretrained_model_name_or_path {base.rename(tmp_path / 'after')} --steps 0")
    assert cells[0, 0, PROMPT].sample.steps == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--steps 1", "--steps 1 was not kept. Choose from 0 2 3 4."),
        ("--learning_rate 1", "--learning_rate has no part"),
        ("--prompt 'a --m 0.5'", "--strengths"),
        ("--prompt 'a --w 20'", "multiples of 8"),
        ("--output {run}/samples/step-000002-prompt-0-0.png", "Choose another --output"),
        ("--output sheet.jpg", "Choose another --output"),
        ("--subject_score_model someone/absent", "Cannot load --subject_score_model"),
    ],
)
def test_a_mistake_is_found_before_the_base_loads(flags, message, run, request):
    request.getfixturevalue("no_model")
    with pytest.raises(trainer.UserError, match=message):
        sheet(run, flags.format(run=run))


def test_a_folder_that_is_no_run_ends_the_command_in_one_line(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["dreambooth-compare", str(tmp_path / "empty")])
    with pytest.raises(SystemExit, match="^Error: .* holds no config.yaml"):
        compare.cli()


def test_several_runs_are_drawn_on_the_first_ones_seeds_and_settings(run, baseline, tmp_path):
    other = shutil.copytree(baseline("--learning_rate 2e-2 --rank 2 --seed 5"), tmp_path / "other")
    cells = compare.main(compare.parse_args([str(run), str(other), "--strengths", "1", "--steps", "0", "2"]))
    assert [(cell.run, cell.step) for cell in cells] == [(str(run), 0), (str(run), 2), (str(other), 2)]
    pipe = stock(DATA / "base")
    pipe.scheduler = diffusers.DPMSolverMultistepScheduler.from_config(pipe.scheduler.config)
    pipe.load_lora_weights(other, weight_name="pytorch_lora_weights.safetensors")
    (expected,) = pipe(PROMPT, 32, 32, 2, generator=torch.Generator().manual_seed(1)).images
    assert distance(cells[2].images[1], expected) <= 1 < distance(cells[1].images[1], expected)
