"""ai-toolkit's jobs give the runs of their twins in our own flags."""

import json
import shutil

import pytest
import yaml
from runs import DATA, assert_same, checked_job, noted, replace_everywhere, run_words, trainer
from safetensors.torch import load_file, save_file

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
TWIN = """--pretrained_model_name_or_path base --instance_data_dir ball --bare_prompt_share 0.3 --resolution 32
--rank 8 --lora_alpha 4 --train_batch_size 2 --max_train_steps 3 --learning_rate 2e-3 --ema_decay 0.9
--lora_layers to_q,to_k,to_v,to_out.0,ff.net.0.proj,ff.net.2,proj_in,proj_out --seed 0 --output_dir ours
--adam_epsilon 1e-6 --tokenizer_max_length 77"""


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
    run_words([*TWIN.split(), "--instance_prompt", "sks ball", "--trigger_separator", ""])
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
    assert checked_job(job(datasets=datasets, model=model, trigger_word=None)).photos[4].caption == ""


def test_without_a_trigger_the_captions_stay_as_they_are_and_a_trigger_stays_text(job, tmp_path):
    assert checked_job(job(trigger_word=None)).args.caption_dropout == 0.3
    assert "an empty prompt for 2 photos without a caption: ball/3.png, ball/4.png" in noted()
    datasets = [{"folder_path": "ball", "default_caption": "a ball"}]
    assert checked_job(job(trigger_word=None, datasets=datasets)).photos[0].caption == "on the grass"
    (tmp_path / "job.yaml").write_text(JOB.replace("sks ball", "007"))
    assert trainer.parse_args(["--config", "job.yaml"]).instance_prompt == "007"


def test_all_that_cannot_be_honoured_is_named_at_once(job):
    train = {"optimizer": "automagic", "prompt_dropout_prob": 0.1, "do_cfg": False, "noise_multiplier": 1.0}
    with pytest.raises(trainer.UserError) as error:
        trainer.parse_args(job(network={"type": "lorm"}, train=train))
    _, *lines, last = str(error.value).splitlines()
    assert [line.split()[0] for line in lines] == ["network.type", "train.prompt_dropout_prob", "train.optimizer"]
    assert last.endswith("--accept_differences train.prompt_dropout_prob")
    accepted = [*job(train=train), "--accept_differences", "train.prompt_dropout_prob", "--optimizer", "adamw"]
    assert trainer.parse_args(accepted).optimizer == "adamw"
    with pytest.raises(trainer.UserError, match="--accept_differences train.lr names no difference"):
        trainer.parse_args([*job(), "--accept_differences", "train.lr"])


@pytest.mark.slow
def test_a_job_goes_on_from_its_newest_save_at_that_step(job, tmp_path, capsys):
    flags = ["--seed", 0, "--output_name", "pytorch_lora_weights"]
    train = {"steps": 6, "lr_scheduler": "cosine"}
    whole = run_words([*job(train=train), *flags, "--output_dir", "whole", "--logging_steps", 1])
    (tmp_path / "output" / "ball").mkdir(parents=True)
    lora = load_file("whole/pytorch_lora_weights_kohya.safetensors")
    for step, tensors in ((4, lora), (2, {key: 0 * value for key, value in lora.items()})):
        save_file(tensors, f"output/ball/ball_{step:09d}.safetensors", {"training_info": json.dumps({"step": step})})
    run = run_words([*job(train=train | {"lr": 2e-12}), *flags, "--logging_steps", 1])
    assert "started: from the LoRA ball_000000004.safetensors at step 4" in capsys.readouterr().out
    assert_same("whole", "output/ball", 1e-6)
    rates = [{line["step"]: line["lr"] for line in each.progress.metrics if "lr" in line} for each in (run, whole)]
    assert rates[0] == pytest.approx({step: 1e-9 * rates[1][step] for step in (5, 6)}, rel=1e-6, abs=0)
    assert run_words([*job(train=train | {"steps": 7}), *flags]).progress.step == 7  # now from its own state
    assert "started: from the LoRA" in (run.folder / "README.md").read_text()


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"train": {"unet_lr": 0.5, "optimizer": "adamw8"}}, {"learning_rate": 2e-3, "adam_weight_decay": 0}),
        ({"train": {"unload_text_encoder": True}}, {"bare_prompt_share": 1}),
        ({"train": {"unload_text_encoder": True, "cache_text_embeddings": True}}, {"bare_prompt_share": 0.3}),
        ({"datasets": [{"folder_path": "ball", "keep_tokens": 1, "shuffle_tokens": True}]}, {"keep_tokens": 0}),
        ({"datasets": [{"folder_path": "ball", "caption_type": "tags"}]}, {"caption_extension": ".tags"}),
    ],
)
def test_a_key_keeps_its_meaning(changes, expected, job):
    args = trainer.parse_args(job(**changes))
    assert {name: getattr(args, name) for name in expected} == expected


def test_a_base_in_8_bits_is_swapped_instead_and_one_without_an_adapter_gets_none(job, tiny_model, monkeypatch):
    replace_everywhere(monkeypatch, "has_gpu", lambda: True)  # only the translation runs
    base = shutil.copytree(tiny_model("z_image"), "Z-Image-Turbo")
    args = trainer.parse_args(job(model={"name_or_path": base, "quantize": True}))
    assert (args.quantize, args.gpu_memory_gb, args.training_adapter) == (None, "auto", ["none"])


@pytest.mark.parametrize(
    ("network", "parts"), [({}, {"w1", "w2"}), ({"lokr_full_rank": False, "linear": 1}, {"w1", "w2_a", "w2_b"})]
)
def test_a_lokr_job_trains_a_lokr_that_is_of_full_rank_unless_it_says_otherwise(network, parts, job):
    run = run_words(job(network={"type": "lokr", "lokr_factor": 4} | network))
    tensors = load_file(run.folder / run.output.names.kohya)
    assert {key.partition(".lokr_")[2] for key in tensors if "to_q.lokr_" in key} == parts
    assert {value.shape for key, value in tensors.items() if key.endswith("to_q.lokr_w1")} == {(4, 4)}


@pytest.mark.parametrize(("name", "count"), [("qwen21", 2 * 7), ("anima", 2 * 16), ("flux3", 6 * 6), ("wan", 2 * 10)])
def test_the_newest_families_get_every_layer_of_their_blocks_and_no_adapter(name, count, job, tiny_model):
    run = run_words(job(model={"name_or_path": str(tiny_model(name)), "arch": name}, sample={"prompts": []}))
    assert len(run.model.adapter.layers) == count and run.args.training_adapter in (None, ["none"])


def test_a_job_for_wan_22_names_its_experts_their_turns_and_its_clip(job, tiny_model):
    model = {"name_or_path": str(tiny_model("wan22")), "model_kwargs": {"train_high_noise": False}}
    args = trainer.parse_args(job(model=model, train={"switch_boundary_every": 5}, sample={"num_frames": 40}))
    assert (args.experts, args.expert_steps, args.validation_frames) == ("low", 5, 37)
