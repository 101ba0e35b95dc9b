"""A run's files are known by the list that it keeps, and not by their content."""

import shutil

import pytest
from runs import LORA, SAMPLES, snapshot, train, trainer

from dreambooth_tools.utils import manifest


def test_only_a_listed_file_that_is_as_it_was_written_is_ours(tmp_path):
    for name in ("README.md", "samples/a\nb.png", "best/a.json", "metrics.jsonl"):
        manifest.write(tmp_path, name, "ours")
        assert manifest.is_ours(tmp_path / name)
    (tmp_path / "README.md").write_text("mine")  # of the same length
    assert not manifest.is_ours(tmp_path / "README.md")
    for name in ("README.md", "best/mine.json", "metrics.jsonl", "other.json"):
        (tmp_path / name).write_text("the user's")
    ours = {path.name for path in tmp_path.iterdir() if manifest.is_ours(path)}
    assert ours == {"metrics.jsonl"}  # which grows


def test_a_kill_before_the_rename_leaves_the_earlier_file_listed(tmp_path):
    manifest.write(tmp_path, "a.json", "first")
    (tmp_path / "temporary").write_text("the second")
    manifest.add(tmp_path, "a.json", tmp_path / "temporary")
    assert manifest.is_ours(tmp_path / "a.json")


@pytest.mark.slow
def test_a_run_lists_all_that_it_writes_and_so_does_the_folder_that_it_is_moved_to(tmp_path):
    flags = SAMPLES + "--export_steps 2 --resolution 16"
    for _ in range(2):
        train(tmp_path, flags)
    for folder in (tmp_path, tmp_path / "earlier-run-1"):
        names = [name for name in snapshot(folder) if not name.startswith(("earlier-run", "last-step"))]
        listing = (folder / manifest.NAME).read_text()
        assert len(names) == 13 and [name for name in names if f'"{name}"' not in listing] == []


def test_a_lora_that_the_user_has_put_in_place_of_the_runs_stays(tmp_path, baseline, no_plot):
    train(tmp_path, "--rank 1 --resolution 16")
    shutil.copy(baseline("") / LORA, tmp_path)  # its header says that this script wrote it
    with pytest.raises(trainer.UserError, match=f"{LORA}, which this script did not write"):
        train(tmp_path)


def test_an_edited_model_card_and_a_config_of_the_users_stay(tmp_path, baseline, no_plot):
    shutil.copytree(baseline(""), tmp_path, dirs_exist_ok=True)
    with (tmp_path / "README.md").open("a") as file:
        file.write("My notes.")
    (tmp_path / "config.yaml").write_text("rank: 8")
    train(tmp_path)
    assert (tmp_path / "README.md").read_text().endswith("My notes.") and (tmp_path / "model_card.md").exists()
    assert (tmp_path / "config.yaml").read_text() == "rank: 8"


def test_a_folder_without_a_manifest_resumes_and_gets_one(tmp_path, baseline, no_plot):
    shutil.copytree(baseline(SAMPLES), tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns(manifest.NAME))
    (tmp_path / "notes.txt").write_text("mine")
    run = train(tmp_path, SAMPLES + "--resume_from_checkpoint latest --max_train_steps 3")
    assert [record["step"] for record in run.progress.validations] == [0, 2, 3]
    assert all(manifest.is_ours(path) for path in tmp_path.glob("samples/*"))
    assert (tmp_path / manifest.NAME).exists() and not manifest.is_ours(tmp_path / "notes.txt")
