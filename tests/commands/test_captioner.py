"""The command that writes captions."""

import os
import subprocess

import huggingface_hub
import pytest
from PIL import Image
from runs import PROMPT, PYTHON, ROOT, options, snapshot, trainer

from dreambooth_tools import caption
from dreambooth_tools.data.photos import find_photos

SMALL_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
ANSWERS = {
    "The ball is": " rolling on a path, and it is purple.",
    "In the background there is": " a café with\n red walls",
    "The photo is lit by": ".",
}
WRITTEN = "a photo of sks ball, rolling on a path, with a café in the background"


def write(folder, *more):
    caption.main(caption.parse_args(["--instance_data_dir", str(folder), "--instance_prompt", PROMPT, *more]))


def captions_in(folder):
    photos = find_photos(options(f"--instance_data_dir {folder}"))
    return {os.path.relpath(photo.name, folder): photo.caption for photo in photos}


def test_only_photos_without_a_caption_get_one_and_the_trainer_reads_it(photos, monkeypatch, capsys):
    # A real model gives other words, which the last test judges. Which files are written does not depend on them.
    monkeypatch.setattr(caption.Captioner, "__init__", lambda *_: None)
    monkeypatch.setattr(caption.Captioner, "answer", lambda _, image, question, opening: ANSWERS[opening])
    (photos / "0.TXT").write_text("sks in a file", encoding="utf-16")
    (photos / "1.caption").write_text("sks for sd-scripts")
    (photos / "metadata.csv").write_text("file_name,text\n2.png,sks in a table\n")
    (photos / "3.txt").write_text("")
    (photos / "reg").mkdir()
    for name in ("4.jpg", "4-masklabel.png", "reg/other.png", "5.webp"):
        Image.new("RGB", (32, 32), "white").save(photos / name)
    before = snapshot(photos)
    write(photos)
    after = snapshot(photos)
    assert before.items() <= after.items() and after.keys() - before.keys() == {"4.png.txt", "4.jpg.txt", "5.txt"}
    assert captions_in(photos) == {
        "0.png": "sks in a file",
        "1.png": "sks for sd-scripts",
        "2.png": "sks in a table",
        "3.png": "",
        **dict.fromkeys(["4.jpg", "4.png", "5.webp"], WRITTEN),
    }
    assert "3.txt is empty" in capsys.readouterr().out
    monkeypatch.undo()
    write(photos, "--model", "someone/absent")  # with nothing to do, no model is loaded
    assert snapshot(photos) == after


def test_a_mistake_writes_nothing(photos):
    before = snapshot(photos)
    with pytest.raises(trainer.UserError, match="Cannot load --model someone/absent"):
        write(photos, "--model", "someone/absent")
    with pytest.raises(trainer.UserError, match="is not a folder"):
        write(photos / "absent")
    assert snapshot(photos) == before


@pytest.mark.slow
def test_a_real_model_tells_the_background(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    try:
        model = huggingface_hub.snapshot_download(SMALL_MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    except OSError:
        pytest.skip(f"needs {SMALL_MODEL} from the Hub")
    for colour in ("green", "blue"):
        picture = Image.new("RGB", (256, 256), colour)
        picture.paste("white", (100, 100, 160, 160))
        picture.save(tmp_path / f"{colour}.png")
    flags = ["--instance_data_dir", tmp_path, "--instance_prompt", "sks square", "--model", model]
    result = subprocess.run(
        [*PYTHON, "-m", "dreambooth_tools.caption", *flags], cwd=ROOT, capture_output=True, text=True
    )
    assert result.returncode == 0 and "Captions: 100%" in result.stderr
    for colour in ("green", "blue"):
        text = (tmp_path / f"{colour}.txt").read_text()
        assert text.startswith("sks square, ") and colour in text
