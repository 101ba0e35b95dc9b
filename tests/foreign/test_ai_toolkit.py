"""ai-toolkit's jobs give the runs of their twins in our own flags."""

import json
import shutil

import pytest
import yaml
from runs import DATA, assert_same, checked_job, run_words, trainer
from safetensors.torch import load_file

pytestmark = pytest.mark.usefixtures("no_plot")
JOB = """
job: extension
config:
  name: ball
  process:
    - type: sd_trainer
      training_folder: output
      device: cuda:0
      trigger_word: sks ball
      network: {type: lora, linear: 8, linear_alpha: 4}
      save: {dtype: float32, save_every: 250}
      datasets:
        - {folder_path: ball, caption_ext: txt, caption_dropout_rate: 0.3, resolution: [32], controls: []}
      train: {batch_size: 2, steps: 3, lr: 2e-3, ema_config: {use_ema: true, ema_decay: 0.9}, noise_offset: 0.0}
      model: {name_or_path: base, quantize: false}
      sample: {width: 16, height: 16, prompts: ["[trigger] on a table --seed 3"], neg: "", sample_steps: 1}
meta: {name: "[name]"}
"""
TWIN = """--pretrained_model_name_or_path base --instance_data_dir ball --caption_dropout 0.3 --resolution 32 --rank 8
--lora_alpha 4 --train_batch_size 2 --max_train_steps 3 --learning_rate 2e-3 --ema_decay 0.9 --adam_epsilon 1e-6
--lora_layers to_q,to_k,to_v,to_out.0,ff.net.0.proj,ff.net.2,proj_in,proj_out --seed 0 --output_dir ours"""


@pytest.fixture
def job(tmp_path, monkeypatch):
    """Writes the job with some changes, and gives the flags that name it."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(DATA / "base", "base")
    shutil.copytree(DATA / "subject", "ball")
    (tmp_path / "ball" / "0.txt").write_text("on the grass")

    def write(file="job.yaml", **changes):
        tree = yaml.safe_load(JOB)
        (process,) = tree["config"]["process"]
        for name, value in changes.items():
            process[name] = process[name] | value if isinstance(value, dict) else value
        (tmp_path / file).write_text(json.dumps(tree, indent="\t") if "json" in file else yaml.safe_dump(tree))
        return ["--config", file, "--report_to", "none"]

    return write


def test_a_job_trains_as_its_twin_and_resumes_by_itself(job, capsys):
    run = run_words([*job(), "--seed", 0, "--output_name", "pytorch_lora_weights"])
    printed = capsys.readouterr().out
    assert "is for ai-toolkit, and here means:" in printed and "has no effect" not in printed
    run_words([*TWIN.split(), "--instance_prompt", "sks ball"])
    assert_same("output/ball", "ours")
    (sample,) = run.progress.validations[-1]["samples"]
    assert (sample["prompt"], sample["seed"], sample["guidance_scale"]) == ("sks ball on a table", 3, 7)
    run_words(job(train={"steps": 4}))
    assert "at step 3" in capsys.readouterr().out and load_file("output/ball/ball.safetensors")


def test_a_transformer_has_that_trainers_alpha_times_and_guidance(job, tiny_model):
    args = trainer.parse_args(job("job.json", model={"name_or_path": str(tiny_model("flux")), "is_flux": True}))
    assert (args.lora_alpha, args.weighting_scheme, args.timestep_shift, args.guidance_scale) == (
        8,
        "logit_normal",
        1,
        1,
    )
    only = {"network_kwargs": {"only_if_contains": ["transformer.layers.0."]}}
    args = trainer.parse_args(job(model={"name_or_path": str(tiny_model("z_image"))}, network=only))
    assert (args.lora_blocks, args.validation_guidance_scale) == (["layers.0"], 6)


def test_a_job_of_edits_has_each_folders_references(job, tiny_model):
    shutil.copytree("ball", "other")
    before = [str(DATA / "second_subject"), str(DATA / "masks")]
    datasets = [{"folder_path": "ball", "control_path": before}, {"folder_path": "other", "control_path": before[0]}]
    samples = [{"prompt": "edit", "ctrl_img_1": "ball/0.png", "ctrl_img_2": "ball/1.png"}, {"prompt": "plain"}]
    model = {"name_or_path": str(tiny_model("klein"))}
    found = checked_job(job(datasets=datasets, model=model, sample={"samples": samples}, train={"steps": 9}))
    assert [len(photo.references) for photo in found.photos] == [2] * 5 + [1] * 5
    assert [len(sample.references) for sample in found.validation.samples] == [2]


def test_without_a_trigger_the_captions_stay_as_they_are_and_a_trigger_stays_text(job, tmp_path):
    with pytest.raises(trainer.UserError, match="neither a caption nor a prompt for ball/3.png, ball/4.png"):
        checked_job(job(trigger_word=None))
    datasets = [{"folder_path": "ball", "default_caption": "a ball"}]
    assert checked_job(job(trigger_word=None, datasets=datasets)).photos[0].caption == "on the grass"
    (tmp_path / "job.yaml").write_text(JOB.replace("sks ball", "007"))
    assert trainer.parse_args(["--config", "job.yaml"]).instance_prompt == "007"


def test_all_that_cannot_be_honoured_is_named_at_once(job):
    train = {"optimizer": "automagic", "content_or_style": "style", "do_cfg": False, "noise_multiplier": 1.0}
    with pytest.raises(trainer.UserError) as error:
        trainer.parse_args(job(network={"type": "lokr"}, train=train))
    assert str(error.value).startswith("3 things")
    assert all(name in str(error.value) for name in ("network.type lokr", "automagic", "train.content_or_style"))
