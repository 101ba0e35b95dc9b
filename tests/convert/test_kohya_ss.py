"""The JSON that kohya_ss's interface saves gives the options of the TOML that it would write."""

import json
import shutil
import sys

import pytest
from runs import DATA, run_words, trainer

pytestmark = pytest.mark.usefixtures("no_plot")
SAVED = {
    "LoRA_type": "Standard",
    "pretrained_model_name_or_path": str(DATA / "base"),
    "train_data_dir": "img",
    "max_resolution": "32,32",
    "caption_extension": ".txt",
    "train_batch_size": "2",
    "seed": 0,
    "reg_data_dir": "",
    "epoch": 3,
    "max_train_steps": 0,
    "max_train_epochs": "",
    "lr_scheduler": "cosine",
    "lr_warmup": 20,
    "optimizer": "AdamW",
    "optimizer_args": '"weight_decay=0.1" betas=0.9,0.99',
    "lr_scheduler_num_cycles": "",
    "learning_rate": "0.001",
    "unet_lr": 0.002,
    "text_encoder_lr": 0,
    "network_dim": 8,
    "network_alpha": 4.0,
    "conv_dim": 32,
    "factor": -1,
    "train_on_input": True,
    "model_list": "custom",
    "discrete_flow_shift": 3,
    "noise_offset_type": "Multires",
    "noise_offset": 0.1,
    "multires_noise_iterations": 6,
    "stop_text_encoder_training": 5,
    "sample_prompts": "# a note\nsks ball --s 1\n\na ball --s 1",
    "sample_every_n_steps": 50,
    "additional_parameters": '--max_grad_norm=0 --caption_prefix "a photo," --flip_aug',
}
WRITTEN = f"""pretrained_model_name_or_path = '{DATA / "base"}'
train_data_dir = "img"
resolution = "32,32"
caption_extension = ".txt"
train_batch_size = 2
max_train_steps = 15
lr_scheduler = "cosine"
lr_warmup_steps = 0.2
optimizer_args = ["weight_decay=0.1", "betas=0.9,0.99"]
unet_lr = 0.002
network_train_unet_only = true
network_module = "networks.lora"
network_dim = 8
network_alpha = 4
multires_noise_iterations = 6
sample_prompts = "prompts.txt"
sample_every_n_steps = 50
max_grad_norm = 0
caption_prefix = "a photo,"
flip_aug = true
"""


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(DATA / "subject", "img/2_sks ball")

    def write(**changes):
        tree = {key: value for key, value in (SAVED | changes).items() if value is not None}
        (tmp_path / "saved.json").write_text(json.dumps(tree, indent=2))
        return ["--config", "saved.json"]

    return write


def test_it_is_the_toml_that_the_interface_would_write_and_trains(saved, tmp_path):
    (tmp_path / "written.toml").write_text(WRITTEN)
    (tmp_path / "prompts.txt").write_text(SAVED["sample_prompts"])
    ours, theirs = (vars(trainer.parse_args(each)) | {"config": 0} for each in (saved(), ["--config", "written.toml"]))
    assert ours == theirs
    assert run_words([*saved(), "--max_train_steps", 2]).progress.step == 2


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"LoRA_type": "Kohya LoCon", "conv_alpha": 2}, {"conv_rank": 32, "conv_alpha": 2}),
        ({"LoRA_type": None, "optimizer": None, "use_8bit_adam": True}, {"rank": 8, "optimizer": "adamw8bit"}),
        ({"unet_lr": 0}, {"learning_rate": 0.001, "train_text_encoder": True, "train_unet": True}),
        ({"unet_lr": "0", "text_encoder_lr": "1e-5"}, {"train_unet": False, "train_text_encoder": True}),
        ({"max_train_epochs": 2, "lr_warmup_steps": 7}, {"num_train_epochs": 2, "lr_warmup_steps": 7}),
        ({"reg_data_dir": "reg", "additional_parameters": ""}, {"max_train_steps": 30}),
        ({"lora_network_weights": "old.safetensors"}, {"init_lora": "old.safetensors"}),
        ({"lr_scheduler": "cosine_with_restarts"}, {"lr_num_cycles": 3}),
    ],
)
def test_a_field_keeps_its_meaning(changes, expected, saved):
    args = trainer.parse_args(saved(**changes))
    assert {name: getattr(args, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"LoRA_type": "LyCORIS/LoHa"}, "LoRA_type LyCORIS/LoHa is not trained"), ({"unet_lr": "fast"}, "'fast'")],
)
def test_another_kind_of_network_or_a_bad_number_is_one_line(changes, message, saved):
    with pytest.raises(trainer.UserError, match=message) as error:
        trainer.parse_args(saved(**changes))
    assert len(str(error.value)) < 200


def test_onetrainers_json_is_refused_in_two_lines(tmp_path, monkeypatch):
    tree = {"training_method": "LORA", "model_type": "FLUX_DEV_1", "base_model_name": "a/b", "unet": {"train": True}}
    (tmp_path / "its.json").write_text(json.dumps(tree))
    monkeypatch.setattr(sys, "argv", ["train", "--config", str(tmp_path / "its.json")])
    with pytest.raises(SystemExit, match="is OneTrainer's") as stop:
        trainer.cli()
    assert len(str(stop.value).splitlines()) == 2


def test_a_lokr_keeps_its_factor(saved):
    args = trainer.parse_args(saved(LoRA_type="LyCORIS/LoKr", factor=6))
    assert (args.adapter, args.lokr_factor) == ("lokr", 6)


def test_its_tab_for_anima_has_keys_of_its_own(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(DATA / "subject", "img/1_sks ball")
    encoder = str(tiny_model("anima") / "text_encoder" / "model.safetensors")
    own = {"LoRA_type": "Anima", "anima_checkbox": True, "pretrained_model_name_or_path": str(tiny_model("anima"))}
    own |= {"anima_qwen3": encoder, "anima_timestep_sampling": "shift", "anima_discrete_flow_shift": 2.5}
    (tmp_path / "anima.json").write_text(json.dumps(SAVED | own | {"timestep_sampling": "sigma"}))
    args = trainer.parse_args(["--config", "anima.json"])
    assert (args.text_encoder, args.weighting_scheme, args.timestep_shift) == (encoder, "logit_normal", 2.5)
