"""A run of release 0.2 goes on with the photos and prompts that it began with, or stops and says what differs.

Each stored folder has that release's checkpoint at step 2, and in ended/ the LoRA that it made by step 12.
"""

import shutil
from pathlib import Path

import pytest
from PIL import Image
from runs import DATA, ROOT, assert_same, differ, noted, run_words, snapshot, trainer

pytestmark = pytest.mark.usefixtures("no_plot")
STORED = ROOT / "tests" / "stored"
TEXTS = {
    "guessed": {"cover.txt": "sks ball on a cover", "0.txt": "sks ball in the snow\nit lies on the grass"},
    "named": {"0.txt": "a ball on a sofa"},  # under "a photo of my ball Tom"
    "preserved": {"0.txt": "a painting of a boat, sks style"},  # under "a painting in sks style"
}


def lay_out(name):
    """In the working folder, the files that a stored run was trained on."""
    photos = shutil.copytree(DATA / "subject", Path("photos"), ignore=shutil.ignore_patterns("*.txt"))
    Path("base").symlink_to(DATA / "base")
    for file, text in TEXTS[name].items():
        (photos / file).write_text(text)
    if name == "guessed":
        shutil.copy(DATA / "second_subject" / "0.png", photos / "cover.png")
        logo = Image.new("RGBA", (32, 32))
        logo.paste((250, 250, 250), (8, 8, 24, 24))
        logo.save(photos / "logo.tif")  # uncompressed, so that every Pillow writes the same bytes


@pytest.fixture
def resuming(tmp_path, monkeypatch):
    def command(name):
        monkeypatch.chdir(tmp_path)
        lay_out(name)
        stored = STORED / f"format-3-{name}"
        shutil.copytree(stored, "out/checkpoint-2", ignore=shutil.ignore_patterns("ended"))
        return ["--config", stored / "config.yaml", "--output_dir", "out", "--resume_from_checkpoint", "latest"]

    return command


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flags"), [("guessed", "--caption_lines, --exclude, --background"), ("named", "--trigger")]
)
def test_ordinary_flags_give_it_the_lora_that_its_release_made(name, flags, resuming):
    command, ended = resuming(name), STORED / f"format-3-{name}" / "ended"
    run_words([*command, "--max_train_steps", 4])
    said = noted()
    assert f"added: {flags}, to go on as the run began" in said and "changed" not in said
    run_words(command)  # now from a checkpoint of today's format
    assert_same(ended, "out", 1e-5)
    run_words(["--config", "out/config.yaml", "--output_dir", "again"])
    assert_same(ended, "again", 1e-5)
    run_words([*command[:2], "--output_dir", "new"])
    assert differ("out", "new")  # so today's rules do read these files otherwise


def test_where_no_flag_can_it_stops_and_its_lora_starts_a_new_run(resuming):
    command = resuming("preserved")
    before = snapshot("out")
    with pytest.raises(trainer.UserError, match=r"preserved under '[^']*sks style', and would now.* --init_lora"):
        run_words(command)
    assert snapshot("out") == before
    run_words([*command[:2], "--output_dir", "new", "--init_lora", "out/checkpoint-2", "--learning_rate", 1e-12])
    assert_same("out/checkpoint-2", "new", 1e-6)
