"""What leaves the machine: who can see it, and that it holds no path of the user's."""

import os
import re
import shutil
import signal

import diffusers
import pytest
import wandb
from forked import Forked
from original_layouts import save_single_file
from runs import DATA, LORA, SAMPLES, SCRIPT, pairs, train, trainer, wait_for, words
from wandb.proto.wandb_internal_pb2 import Record

pytestmark = pytest.mark.usefixtures("no_plot")
BASE = "--pretrained_model_name_or_path "
LATEST = " --resume_from_checkpoint latest "
SECRET = "anna-smith"


@pytest.mark.oldest
@pytest.mark.parametrize(("flags", "visibility"), [("", "private"), ("--hub_public", "public")])
def test_a_new_repository_is_private_unless_a_flag_says_otherwise(flags, visibility, hub, tmp_path, capsys):
    train(tmp_path / "out", f"--push_to_hub {flags}")
    assert hub.is_private == {"someone/out": visibility == "private"} and LORA in hub.files
    assert f"Uploaded to {hub.url}/someone/out, which is {visibility}." in capsys.readouterr().out


def test_a_repository_that_exists_keeps_its_visibility_and_is_never_public_by_chance(hub, tmp_path, capsys):
    hub.is_private |= {"someone/out": False, "someone/hidden": True}
    with pytest.raises(trainer.UserError, match="someone/out exists and is public. Add --hub_public"):
        train(tmp_path / "out", "--push_to_hub")
    with pytest.raises(trainer.UserError, match="someone/hidden exists and is private"):
        train(tmp_path / "out", "--push_to_hub --hub_model_id someone/hidden --hub_public")
    assert not hub.files and not (tmp_path / "out" / LORA).exists()
    train(tmp_path / "out", "--push_to_hub --hub_model_id someone/out")
    assert "/someone/out, which is public." in capsys.readouterr().out


@pytest.fixture
def home(tmp_path):
    (tmp_path / SECRET).mkdir()
    return tmp_path / SECRET


def flags_of(mode, home, hub, tiny_model):
    """Each way in which a path could reach a file, with every input below the user's home."""
    picture = shutil.copy(DATA / "subject" / "0.png", home / "picture.png")
    name = {"editing": "kontext", "enlarging": "deepfloyd2", "transformer": "flux"}.get(mode, "sdxl")
    base = hub.repos["someone/base"] = shutil.copytree(tiny_model(name), home / "base")
    if mode == "single file":
        return save_single_file(base, home / "base.safetensors") + "--train_text_encoder"
    if mode == "transformer":
        return BASE + f"{next(base.glob('transformer/*.safetensors'))} --single_file_config {base}"
    if "cached" in mode:  # the Hub's cache lies in the home too
        source = f"someone/base --cache_dir {home / 'cache'} --train_text_encoder "
        return BASE + source + "--full_finetune" * ("fine-tune" in mode)
    more = {
        "folder": f"--train_text_encoder --export_steps 1 --validation_data_dir {DATA / 'held_out'}",
        "fine-tune": f"--full_finetune --pretrained_vae_model_name_or_path {base / 'vae'}",
        "editing": pairs(picture),
        "enlarging": f"--validation_images {picture}",
    }
    return BASE + f"{base} {more[mode]}"


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    "mode",
    ["folder", "single file", "transformer", "cached", "fine-tune", "cached fine-tune", "editing", "enlarging"],
)
def test_no_file_that_is_uploaded_or_handed_on_holds_a_path(mode, home, hub, tiny_model):
    flags = flags_of(mode, home, hub, tiny_model) + SAMPLES + "--resolution 16 --push_to_hub --checkpointing_steps 2"
    output = train(home / "out", flags).folder
    own_records = ("README.md", "config.yaml", "state.json")
    files = {path: path.read_bytes() for path in output.rglob("*") if path.is_file() and path.name not in own_records}
    assert len(hub.files) > 4 and "README.md" in hub.files
    assert not [name for name, content in (files | hub.files).items() if SECRET.encode() in content]
    if "fine-tune" in mode:
        assert diffusers.DiffusionPipeline.from_pretrained(output).tokenizer("a ball").input_ids


def wandb_records(folder):
    """Each offline run's records. A .wandb file is a log in LevelDB's format, whose blocks have 32 KiB."""
    for path in sorted(folder.glob("logs/wandb/offline-run-*/*.wandb"), key=os.path.getmtime):
        data, start, pending, records = path.read_bytes(), 7, b"", []
        while start + 7 <= len(data):
            if 2**15 - start % 2**15 < 7:
                start += 2**15 - start % 2**15
            size, kind = int.from_bytes(data[start + 4 : start + 6], "little"), data[start + 6]
            pending += data[start + 7 : start + 7 + size]
            start += 7 + size
            if kind in (1, 4):  # a whole record, or its last piece
                records.append(Record.FromString(pending))
                pending = b""
        yield records


def endings(folder):
    """Each run's id and exit code."""
    return [
        (
            {each.run.run_id for each in run if each.HasField("run")}.pop(),
            [each.exit.exit_code for each in run if each.HasField("exit")],
        )
        for run in wandb_records(folder)
    ]


@pytest.mark.slow
@pytest.mark.oldest
def test_wandb_gets_how_a_run_ended_the_same_run_on_a_resume_and_no_path(home, monkeypatch, request):
    request.addfinalizer(wandb.teardown)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    monkeypatch.chdir(home)
    flags = BASE + f"{shutil.copytree(DATA / 'base', home / 'base')} --report_to wandb --max_train_steps 3 "
    faults = {1: ZeroDivisionError, 2: KeyboardInterrupt}
    log_validation = trainer.log_validation

    def fail_once(run, validation):
        if run.progress.step in faults:
            raise faults.pop(run.progress.step)
        log_validation(run, validation)

    monkeypatch.setattr(trainer, "log_validation", fail_once)
    for fault in list(faults.values()):
        with pytest.raises(fault):
            train(home / "out", flags + LATEST)
    train(home / "out", flags + LATEST)
    train(home / "out", flags + "--resume_from_checkpoint checkpoint-1")
    ids, codes = zip(*endings(home / "out"), strict=True)
    assert codes == ([1], [130], [0], [0]) and ids[0] == ids[1] == ids[2] != ids[3]
    sent = "".join(str(record) for run in wandb_records(home / "out") for record in run)
    sent += "".join(path.read_text() for path in home.glob("out/logs/wandb/offline-run-*/files/*.*"))
    assert "learning_rate" in sent and not re.findall(f".*{SECRET}.*", sent)


@pytest.mark.slow
def test_wandb_hears_of_sigterm(tmp_path):
    flags = "--report_to wandb --max_train_steps 3000 --logging_steps 1"
    process = Forked([SCRIPT, *words(tmp_path, flags)], tmp_path / "log")
    try:
        wait_for(lambda: any(path.stat().st_size for path in tmp_path.glob("metrics.jsonl")), process)
    finally:
        process.terminate()
    process.wait()
    assert [codes for _, codes in endings(tmp_path)] == [[128 + signal.SIGTERM]]
