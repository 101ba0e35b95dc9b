"""dreambooth-publish, the model card, and what a file's header tells others."""

import hashlib
import json
import shlex
import shutil

import huggingface_hub
import pytest
from runs import DATA, KOHYA, LORA, PROMPT, ROOT, SAMPLES, header, snapshot, step_of, train, trainer
from safetensors.torch import load_file, save

from dreambooth_tools import publish

pytestmark = pytest.mark.usefixtures("no_plot")
STEPS = SAMPLES + "--max_train_steps 3 --export_steps 1 --validation_steps 1 --learning_rate 0.003 --rank 2 "


def upload(run, flags=""):
    publish.main(publish.parse_args([str(run), *shlex.split(flags)]))


def card_on(hub):
    return huggingface_hub.ModelCard(hub.files["README.md"].decode())


@pytest.mark.parametrize("names", ["", "--output_named_steps"])
def test_any_step_goes_up_with_its_card_and_without_a_model(names, hub, tmp_path, request):
    base = shutil.copytree(DATA / "base", tmp_path / "anna-smith" / "base")
    (base / "README.md").write_text("---\nlicense: other\nlicense_name: ball-1.0\n---\n")
    run = train(base.parent / "rex", f"{STEPS} {names} --pretrained_model_name_or_path {base}").folder
    before = snapshot(run)
    request.getfixturevalue("no_model")
    upload(run, "--step 2")
    stems = ("rex_diffusers", "rex") if names else ("pytorch_lora_weights", "pytorch_lora_weights_kohya")
    diffusers_file, comfyui_file = ((run / "steps" / f"{stem}-000002.safetensors").read_bytes() for stem in stems)
    assert hub.files[LORA] == diffusers_file and hub.files["rex.safetensors"] == hub.files[KOHYA] == comfyui_file
    assert hub.is_private == {"someone/rex": True} and snapshot(run) == before
    assert not [name for name, content in hub.files.items() if b"anna-smith" in content or "progress" in name]

    card = card_on(hub)
    gallery = [entry["output"]["url"] for entry in card.data.widget]
    assert gallery == [f"samples/step-000002-prompt-0-{index}.png" for index in (0, 1)]
    assert set(gallery) <= hub.files.keys() and "template:diffusion-lora" in card.data.tags
    assert (card.data.license, card.data.license_name, card.data.instance_prompt) == ("other", "ball-1.0", PROMPT)
    for text in ("# rex: a DreamBooth LoRA of base", "| Step | 2 |", "| Rank | 2 |", "| Learning rate | 0.003 |"):
        assert text in card.text
    assert "put rex.safetensors into" in card.text and "load_lora_weights('someone/rex'" in card.text


def test_it_uploads_what_push_to_hub_does(hub, tmp_path):
    run = train(tmp_path / "rex", STEPS + "--push_to_hub --output_named_copy").folder
    pushed = dict(hub.files)
    hub.files.clear()
    upload(run)
    assert hub.files == pushed


def test_a_stopped_run_goes_up_at_its_latest_step(hub, tmp_path, monkeypatch):
    def interrupt(run, _):
        if run.progress.step == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(trainer, "log_validation", interrupt)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "rex", "--max_train_steps 5")
    upload(tmp_path / "rex", "--hub_public")
    assert hub.files[LORA] == (tmp_path / "rex" / "checkpoint-2" / LORA).read_bytes()
    assert hub.is_private == {"someone/rex": False} and "load_lora_weights('someone/rex'" in card_on(hub).text


@pytest.mark.parametrize("stored", ["format-1", "format-2", "format-3"])
def test_a_run_of_an_earlier_release_goes_up(stored, hub, tmp_path):
    source = ROOT / "tests" / "stored" / stored
    shutil.copytree(source, tmp_path / "rex" / f"checkpoint-{step_of(source)}")
    shutil.copy(source / "config.yaml", tmp_path / "rex")
    upload(tmp_path / "rex")
    assert hub.files[LORA] == (source / LORA).read_bytes()
    assert "load_lora_weights('someone/rex'" in card_on(hub).text


def test_a_mistake_uploads_nothing(baseline, hub, tmp_path):
    run = shutil.copytree(baseline(STEPS), tmp_path / "rex")
    with pytest.raises(trainer.UserError, match="Step 7 of .* was not kept. Choose from 1 2 3"):
        upload(run, "--step 7")
    assert not hub.is_private
    hub.is_private["someone/rex"] = False
    with pytest.raises(trainer.UserError, match="someone/rex exists and is public"):
        upload(run)
    assert not hub.files


def test_a_header_has_the_settings_and_the_hash_of_the_tensors_alone(baseline):
    file = baseline(STEPS) / KOHYA
    bare = save(load_file(file))
    digest = hashlib.sha256(bare[8 + int.from_bytes(bare[:8], "little") :]).hexdigest()
    expected = {"sshs_model_hash": digest, "modelspec.hash_sha256": f"0x{digest}", "ss_learning_rate": "0.003"}
    expected |= {"ss_steps": "3", "ss_num_train_images": "5", "ss_resolution": "(32, 32)", "ss_optimizer": "adamw"}
    assert expected.items() <= header(file).items()


def test_the_captions_reach_a_header_only_on_request(photos, hub, tmp_path):
    for index in (0, 1):
        (photos / f"{index}.txt").write_text(f"{PROMPT}, at grandma's, number {index}")
    train(tmp_path / "private", f"--instance_data_dir {photos} --push_to_hub")
    assert not [name for name, content in hub.files.items() if b"grandma" in content]
    train(tmp_path / "shared", f"--instance_data_dir {photos} --share_caption_tags")
    tags = json.loads(header(tmp_path / "shared" / KOHYA)["ss_tag_frequency"])["subject"]
    assert tags == {PROMPT: 5, "at grandma's": 2, "number 0": 1, "number 1": 1}
