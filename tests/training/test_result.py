"""One result: where a run has a best step, that is the step which everything hands over."""

import json
import shutil
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from huggingface_hub import ModelCard
from PIL import Image
from runs import DATA, KOHYA, LORA, SAMPLES, assert_same, checked_job, noted, snapshot, step_of, train, trainer, words

from dreambooth_tools import generate
from dreambooth_tools.adapters.adapter import AdapterOptions
from dreambooth_tools.adapters.reading import lora_file
from dreambooth_tools.utils import manifest

pytestmark = pytest.mark.usefixtures("no_plot")
LATEST = " --resume_from_checkpoint latest "
SCORED = SAMPLES + f"--validation_data_dir {DATA / 'held_out'} --validation_steps 1 --learning_rate 0.02 "


@pytest.fixture(autouse=True)
def best_at_step_1(monkeypatch):
    monkeypatch.setattr(trainer, "held_out_losses", lambda run, _: [{0: 3, 1: 1}.get(run.progress.step, 2)])


def test_the_folder_the_card_the_hub_and_the_commands_have_the_best_step(hub, tmp_path, capsys):
    run = train(tmp_path / "dog", SCORED + "--push_to_hub --output_named_copy --export_steps 1").folder
    assert (step_of(run), step_of(run / "last-step-2")) == (1, 2)
    assert f"The result is step 1. The last step's LoRA is in {run / 'last-step-2'}." in capsys.readouterr().out
    one_step = [run / LORA, run / "best" / LORA, run / "steps" / "pytorch_lora_weights-000001.safetensors"]
    assert {path.read_bytes() for path in one_step} == {hub.files[LORA]}  # and so one checksum
    assert hub.files["dog.safetensors"] == (run / "best" / KOHYA).read_bytes()
    for text in ((run / "README.md").read_text(), hub.files["README.md"].decode()):
        assert {each["output"]["url"][:19] for each in ModelCard(text).data.widget} == {"samples/step-000001"}

    pipe = diffusers.DiffusionPipeline.from_pretrained(DATA / "base")
    pipe.scheduler = diffusers.DPMSolverMultistepScheduler.from_config(pipe.scheduler.config)
    pipe.load_lora_weights(run)
    (stock,) = pipe("a photo of sks ball", num_inference_steps=2, generator=torch.manual_seed(0)).images
    best = Image.open(run / "samples" / "step-000001-prompt-0-0.png")
    assert np.abs(np.asarray(stock, float) - np.asarray(best)).max() <= 1

    shutil.copy(run / "last-step-2" / LORA, run)  # as an earlier release left it
    assert lora_file(str(run), "--lora", AdapterOptions()) == run / "best" / LORA


def test_under_its_own_name_too_and_a_longer_run_goes_on_from_the_last_step(baseline, tmp_path):
    train(tmp_path / "dog", SCORED + "--output_name dog")
    assert (tmp_path / "dog" / "dog.safetensors").read_bytes() == (tmp_path / "dog/best/dog.safetensors").read_bytes()
    train(tmp_path / "dog", SCORED + LATEST + "--max_train_steps 3")
    assert_same(tmp_path / "dog" / "last-step-3", baseline("--learning_rate 0.02 --max_train_steps 3"))
    assert step_of(tmp_path / "dog") == 1
    assert (tmp_path / "dog" / "earlier-run-1" / "last-step-2" / "dog.safetensors").exists()


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("name", ["desktop.ini", "Thumbs.db", "notes.txt"])
def test_a_stray_file_in_best_stops_no_resume_and_stays(name, tmp_path):
    train(tmp_path, SCORED)
    (tmp_path / "best" / name).write_text("mine")
    for flags in (LATEST + "--max_train_steps 3", ""):
        train(tmp_path, SCORED + flags)
    assert step_of(tmp_path / "best") == 1 and (tmp_path / "best" / name).exists()


@pytest.mark.parametrize("flags", [SCORED, "--full_finetune"])
def test_publishing_a_finished_run_moves_and_rewrites_nothing(flags, hub, tmp_path):
    train(tmp_path / "out", flags)
    before = {name: version for name, version in snapshot(tmp_path).items() if not name.endswith("state.json")}
    train(tmp_path / "out", flags + LATEST + "--push_to_hub")
    assert before.items() <= snapshot(tmp_path).items() and not list(tmp_path.glob("out/earlier-run-*"))
    assert LORA in hub.files or "model_index.json" in hub.files


@pytest.mark.parametrize("is_rewritten", [False, True])
def test_an_edited_card_goes_up_without_local_paths(is_rewritten, hub, tmp_path):
    home = tmp_path / "anna smith"
    photos = shutil.copytree(DATA / "subject", home / "photos")
    (photos / "diary.pdf").write_text("")
    base = shutil.copytree(DATA / "base", home / "b")
    flags = f"--instance_data_dir '{photos}' --pretrained_model_name_or_path '{base}' "
    card = train(home / "out", flags).folder / "README.md"
    own = f"\nMy ball, from {photos}/0.png and /tmp/secret/x.png. "
    own += "See https://example.org/a/b and/or C:\\Users\\anna\\y.png\n"
    card.write_text(own if is_rewritten else card.read_text() + own)
    edited = card.read_bytes()
    train(home / "out", flags + LATEST + "--push_to_hub --max_train_steps 3")
    sent = hub.files["README.md"].decode()
    assert "My ball, from photos/0.png and x.png. See https://example.org/a/b and/or y.png" in sent
    assert not [word for word in ("anna", "secret", "diary") if word in sent] and card.read_bytes() == edited
    assert is_rewritten or "load_lora_weights('someone/out'" in sent


def test_a_projects_own_readme_never_goes_up(hub, tmp_path):
    (tmp_path / "README.md").write_text("Our secret plans")
    train(tmp_path, "--push_to_hub")
    assert b"secret" not in hub.files["README.md"]


def test_a_token_that_may_only_read_is_found_before_training(hub, tmp_path, no_model):
    hub.is_private["someone/out"], hub.is_read_only = True, True
    with pytest.raises(trainer.UserError, match="HF_TOKEN may write"):
        train(tmp_path / "out", "--push_to_hub")


def test_the_manifest_is_read_a_few_times_however_many_files_there_are(baseline, tmp_path, monkeypatch):
    output = shutil.copytree(baseline(""), tmp_path / "out")
    for number in range(200):
        manifest.write(output, f"samples/step-{number:06d}-prompt-0-0.png", "sample")
    reads, read = [], manifest.read_start
    monkeypatch.setattr(manifest, "read_start", lambda path, limit: reads.append(path.name) or read(path, limit))
    train(output, SAMPLES)
    assert len(list(output.glob("earlier-run-1/samples/*"))) == 200 and reads.count(manifest.NAME) < 10


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(("output", "inner"), [("runs/dog", "best"), ("{}/dog", ""), ("dog", "last-step-2")])
def test_generating_takes_a_folder_within_a_run_and_finds_a_relative_base(output, inner, tmp_path, monkeypatch):
    shutil.copytree(DATA / "base", tmp_path / "project" / "models" / "base")
    monkeypatch.chdir(tmp_path / "project")
    run = train(output.format(tmp_path), SCORED + "--pretrained_model_name_or_path models/base").folder.resolve()
    monkeypatch.chdir(tmp_path)
    (path,) = generate.main(generate.parse_args([str(run / inner), "a photo of sks ball", "--seed", "0"]))
    sample = Image.open(run / "samples" / f"step-00000{2 if 'last' in inner else 1}-prompt-0-0.png")
    assert np.abs(np.asarray(Image.open(path), float) - np.asarray(sample)).max() <= 1


PRESET = "--preset subject --subject_score_model none --validation_inference_steps 1 --num_validation_images 1 "


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("by_its_config", [False, True])
def test_what_follows_from_the_length_follows_a_new_one(by_its_config, tmp_path):
    flags = PRESET + "--class_prompt ball --validation_prompt sks --resolution 16 "
    train(tmp_path / "out", flags + "--max_train_steps 2")
    longer = words(tmp_path / "out", flags) if not by_its_config else ["--config", tmp_path / "out" / "config.yaml"]
    args = checked_job([*longer, *LATEST.split(), "--max_train_steps", 80]).args
    assert (args.export_steps, args.validation_steps, args.ema_decay) == (10, 20, 0.9)
    assert args.output_preservation_interval == 4
    assert checked_job([*longer, *LATEST.split(), "--max_train_steps", 80, "--export_steps", 7]).args.export_steps == 7


def test_another_preset_or_a_base_that_predicts_something_else_is_another_job(baseline, tmp_path, capsys):
    output = shutil.copytree(baseline(PRESET + "--validation_prompt sks"), tmp_path / "out")
    flags = PRESET + "--validation_prompt sks" + LATEST
    checked_job(words(output, flags))
    assert "Nothing to do" in capsys.readouterr().out
    with pytest.raises(trainer.UserError, match=r"run on another --preset \(it was subject\)"):
        checked_job(words(output, flags + "--preset style"))
    config = Path(shutil.copytree(DATA / "base", tmp_path / "base"), "scheduler", "scheduler_config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"prediction_type": "epsilon"}))
    with pytest.raises(trainer.UserError, match="run on another base"):
        checked_job(words(output, flags + f"--pretrained_model_name_or_path {tmp_path / 'base'}"))


def test_added_photos_are_called_photos(baseline, tmp_path):
    output = shutil.copytree(baseline(""), tmp_path / "out")
    photos = shutil.copytree(DATA / "subject", tmp_path / "photos")
    for name in ("0.png", "1.png"):
        shutil.copy(DATA / "held_out" / name, photos / f"new-{name}")
    noted()
    checked_job(
        words(output, f"--instance_data_dir {photos} --resume_from_checkpoint last-step-2 --max_train_steps 9")
    )
    said = noted()
    assert "other photos or captions, at step 2: 2 photos added, such as new-0.png" in said and "masks" not in said


def test_the_summary_and_the_card_say_that_a_run_began_from_a_lora(baseline, tmp_path, capsys):
    first = baseline("") / LORA
    train(tmp_path, f"--init_lora {first}")
    assert f"started: from the LoRA {LORA}" in capsys.readouterr().out
    train(tmp_path, LATEST + "--max_train_steps 3")
    assert f"started: from the LoRA {LORA}" in (tmp_path / "README.md").read_text()
    with pytest.raises(trainer.UserError, match="--init_lora is given twice"):
        trainer.parse_args([*words(tmp_path), "--init_lora", "a", "--init_lora", "b"])
