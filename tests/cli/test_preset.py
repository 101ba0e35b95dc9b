"""--preset subject."""

import re
import shlex
from collections import Counter
from types import SimpleNamespace

import pytest
import tiny
import torch
import yaml
from runs import (
    DATA,
    KOHYA,
    PROMPT,
    assert_same,
    batches_of,
    checked_job,
    loaded_family,
    prior,
    program_of_the_card,
    run_words,
    source_of,
    trainer,
    with_last_folders,
)

from dreambooth_tools.cli.preset import Preset
from dreambooth_tools.models.families.flux import Flux
from dreambooth_tools.models.families.qwen import QwenImage, QwenImageEditPlus
from dreambooth_tools.models.families.z_image import ZImage
from dreambooth_tools.utils.devices import best_precision

pytestmark = pytest.mark.usefixtures("no_plot")
FLOW = f"--pretrained_model_name_or_path {DATA / 'flow_base'} "
QUICK = "--max_train_steps 4 --validation_inference_steps 1 --num_validation_images 1 "


def line(output, flags=""):
    given = f"--pretrained_model_name_or_path {DATA / 'base'} --instance_data_dir {DATA / 'subject'} --report_to none"
    given = shlex.split(f"--preset subject {given} --instance_prompt '{PROMPT}' {flags}")
    return with_last_folders([*given, "--output_dir", output])


def settled(output, flags=""):
    """The options of a run that is about to load."""
    return checked_job(line(output, flags)).args


def test_one_flag_trains_samples_scores_and_keeps_each_step(hub, tmp_path, capsys):
    flags = "--max_train_steps 16 --validation_inference_steps 1 --class_prompt 'a photo of ball'"
    run = run_words(line(tmp_path, flags))
    output = capsys.readouterr().out
    assert not re.search("has no effect|Note:", output)
    opening = [text for text in output.partition("Steps:")[0].split("\n") if "\r" not in text]
    assert len(opening) <= 17 and "5 photos (3 with captions)" in output and "adamw(lr=0.0001" in output
    assert "in 1 steps at guidance 7.5" in output
    run_words(line(tmp_path / "dry", flags + " --dry_run"))
    printed = yaml.safe_load(re.search(r"--preset subject sets:\n((?:  .*\n)+)", capsys.readouterr().out)[1])
    config = yaml.safe_load((tmp_path / "config.yaml").read_text())
    assert printed.items() <= config.items() and "preset" not in config and "max_train_steps" not in printed
    assert (config["rank"], config["resolution"], config["output_preservation_weight"]) == (16, 32, 1)
    assert [record["step"] for record in run.progress.validations] == list(range(0, 17, 4))
    assert run.progress.validations[0]["samples"][0]["prompt"] == "a photo of sks ball in the snow"
    assert len(list(tmp_path.glob(f"steps/{tmp_path.name}-*"))) == 8 and list(tmp_path.glob("best/*"))
    for_comfyui = tmp_path / "steps" / f"{tmp_path.name}-000016.safetensors"
    assert for_comfyui.read_bytes() == (tmp_path / "last-step-16" / KOHYA).read_bytes()


def test_without_the_hub_it_goes_on_unscored(tmp_path, capsys):
    run = run_words(line(tmp_path, QUICK + f"--cache_dir {tmp_path / 'empty'}"))
    assert capsys.readouterr().out.count("left out: the scores") == 1
    assert run.progress.step == 4 and run.args.subject_score_model is None and list(tmp_path.glob("samples/*"))
    with pytest.raises(trainer.UserError, match="Cannot load --subject_score_model"):
        settled(tmp_path, "--subject_score_model someone/absent")


@pytest.mark.slow
def test_a_later_preset_alters_no_stored_run(hub, tmp_path, monkeypatch, capsys):
    flags = QUICK + "--checkpointing_steps 2 --validation_prompt a "
    run_words(line(tmp_path / "a", flags))
    values = Preset.values
    later = {"rank": 8, "learning_rate": 0.1, "noise_offset": 1.0}
    monkeypatch.setattr(Preset, "values", lambda preset: values(preset) | later)
    run_words(["--config", tmp_path / "a" / "config.yaml", "--output_dir", tmp_path / "b"])
    run_words(line(tmp_path / "c", flags + f"--resume_from_checkpoint {tmp_path / 'a' / 'checkpoint-2'}"))
    for other in "bc":
        assert_same(tmp_path / "a", tmp_path / other)
    assert "changed:" not in capsys.readouterr().out
    assert settled(tmp_path / "d").rank == 8


@pytest.mark.quick_cases(4)
@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", {"max_train_steps": 1000, "train_batch_size": 2, "learning_rate": 1.4e-4, "checkpointing_steps": 250}),
        (FLOW, {"max_train_steps": 2000, "validation_steps": 200, "export_steps": 200, "ema_decay": 0.99}),
        (FLOW + "--no_early_stopping", {"validation_steps": 500, "export_steps": 250, "ema_decay": 0.996}),
        ("--subject_score_model none", {"early_stopping": False, "validation_steps": 250}),
        ("--lr_scheduler constant_with_warmup", {"early_stopping": True, "validation_steps": 100}),
        ("--lr_scheduler cosine", {"early_stopping": False, "train_batch_size": 2, "output_preservation_weight": 0}),
        ("--max_train_steps 2000", {"early_stopping": False, "train_batch_size": 1, "learning_rate": 1e-4}),
        ("--learning_rate 1e-4", {"early_stopping": True, "train_batch_size": 1, "max_train_steps": 2000}),
        ("--lora_dropout 0.1", {"train_batch_size": 1}),
        ("--train_batch_size 4 --rank 4 --no_use_aspect_ratio_buckets", {"train_batch_size": 4, "lora_alpha": 4}),
        ("--config {config} --rank 32", {"train_batch_size": 4, "lora_alpha": 32, "use_aspect_ratio_buckets": False}),
        ("--num_train_epochs 80", {"max_train_steps": None, "validation_epochs": 20, "export_steps": "auto"}),
        ("--validation_epochs 7", {"validation_steps": None, "export_steps": "auto"}),
        ("--validation_steps 30 --resolutions 16,32", {"export_steps": 30, "resolution": 32}),
        ("--final_validation_prompt a", {"validation_prompt": None, "validation_steps": None}),
        ("--optimizer prodigy", {"learning_rate": None, "train_text_encoder": True, "text_encoder_lr_scale": 0.25}),
        ("--optimizer prodigy --train_text_encoder --text_encoder_optimizer lion", {"text_encoder_lr_scale": None}),
        ("--class_prompt ball", {"output_preservation_interval": 4, "draft_inference_steps": 15}),
        ("--validation_inference_steps 30", {"draft_inference_steps": None}),
        (FLOW, {"lower_resolution_repeats": 2, "final_resolution_steps": 200, "draft_resolution": 32}),
        (FLOW + "--validation_width 64", {"draft_resolution": None}),
        (FLOW + "--resolution 48", {"lower_resolution_repeats": 1, "draft_resolution": None}),
        ("--optimizer_args lr=0.01", {"learning_rate": None}),
        ("--no_train_unet --train_text_encoder", {"lora_layers": None}),
        (prior("{classes}"), {"output_preservation_weight": 0, "train_batch_size": 1}),
    ],
)
def test_it_lies_under_what_is_given_and_never_in_its_way(flags, expected, hub, tmp_path, capsys):
    (tmp_path / "mine.yaml").write_text("train_batch_size: 4\nrank: 8\nuse_aspect_ratio_buckets: false")
    args = settled(tmp_path / "out", flags.format(config=tmp_path / "mine.yaml", classes=tmp_path / "class"))
    assert {name: getattr(args, name) for name in expected} == expected
    assert "has no effect" not in capsys.readouterr().out


def test_it_follows_the_lora_that_it_starts_from(hub, baseline, tmp_path):
    args = settled(tmp_path, f"--init_lora {baseline('--rank 2')}")
    assert (args.rank, args.lora_layers, args.train_batch_size) == (2, None, 2)


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("name", tiny.PIPELINES)
def test_each_family_adapts_all_attention_and_feed_forward_layers(name, hub, tiny_model, tmp_path, capsys):
    bare = " --training_adapter none" * (name == "qwen21")
    args = settled(tmp_path, f"--pretrained_model_name_or_path {tiny_model(name)}{bare}")
    assert not re.search("has no effect|Note:", capsys.readouterr().out)
    family = source_of(args).family
    denoiser = getattr(tiny.PIPELINES[name](), family.denoiser_name)
    inside = r"\.(attn\d?|attention|ffn?|ff_context|feed_forward|(img|txt)_mlp)\.|^single.*\.proj_"
    inside += r"|attentions\.\d\.(to|add)_"
    linear = [key for key, layer in denoiser.named_modules() if isinstance(layer, torch.nn.Linear)]
    assert set(trainer.find_targets(denoiser, args, family)) - {"proj_out"} == {
        key
        for key in linear
        if re.search(inside, key) or name == "krea2"  # whose authors advise every layer
        if "image_cond" not in key
    }
    assert args.max_sequence_length == (256 if name in ("flux", "sd3") else 512)
    assert args.guidance_scale == (1 if name in ("flux", "flux2") else 3.5)
    assert args.resolution == (1024 if family.flow_matching else 8 if "deepfloyd" in name else 32)


@pytest.mark.parametrize(
    ("family", "capability", "expected"),
    [
        (Flux, 8, "bf16"),
        (Flux, 7, "fp16"),
        (ZImage, 7, "bf16"),
        (QwenImage, 7, "bf16"),
        (QwenImageEditPlus, 7, "bf16"),
    ],
)
def test_the_precision_is_what_the_gpu_has(family, capability, expected, monkeypatch):
    # What a GPU tells torch's own `is_bf16_supported`. A T4 can hold bf16 tensors, and emulates their arithmetic.
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(major=capability))
    monkeypatch.setattr(torch.cuda, "_check_bf16_tensor_supported", lambda _: True)
    assert best_precision(torch.device("cuda"), family.works_in_fp16) == expected
    assert best_precision(torch.device("cpu"), family.works_in_fp16) == "no"


@pytest.mark.parametrize(
    ("family", "macos", "expected"),
    [(Flux, 14, "bf16"), (Flux, 13, "fp16"), (ZImage, 13, "no")],
)
def test_a_mac_has_bf16_from_macos_14_on(family, macos, expected, monkeypatch):
    # The system's version, which is all that accelerate's own check of bf16 reads there.
    monkeypatch.setattr(torch.backends.mps, "is_macos_or_newer", lambda major, minor: macos >= major)
    assert best_precision(torch.device("mps"), family.works_in_fp16) == expected


def test_half_of_the_examples_have_the_bare_prompts_whatever_the_captions_say(hub, photos, tmp_path):
    for number in range(5):
        (photos / f"{number}.txt").write_text("sks ball on the grass")
    job = checked_job(
        line(tmp_path / "out", f"--instance_data_dir {photos} --class_prompt 'a photo of ball' --seed 0 {QUICK}")
    )
    dataset = trainer.DreamBoothDataset(job.args, job.photos, [], job.buckets)
    counts = Counter(example.prompt for batch in batches_of(dataset, 400) for example in batch)
    assert counts.keys() == {PROMPT, "a photo of ball", "sks ball on the grass", "ball on the grass"}
    assert 170 < counts[PROMPT] < 230 and 35 < counts["a photo of ball"] < 65 and counts.total() == 500
    assert dataset.all_prompts() == counts.keys()
    assert job.validation.samples[-1].prompt == "a photo of ball"


@pytest.mark.parametrize(
    ("flags", "prompts", "expected"),
    [
        (
            "--preset person --instance_prompt 'a photo of ohwx woman'",
            ["a close-up portrait photo of ohwx woman in the snow", "a photo of a person"],
            {"random_flip": False, "output_preservation_weight": 1, "bare_prompt_share": 0.5, "early_stopping": False},
        ),
        (
            "--preset person --class_prompt 'a photo of woman' --validation_prompt sks",
            ["sks", "a photo of woman"],
            {"class_prompt": "a photo of woman"},
        ),
        (
            "--preset style --instance_prompt 'sks style'",
            ["sks style, a lighthouse", "a lighthouse"],
            {"likeness": "style", "output_preservation_weight": 1, "bare_prompt_share": 0, "early_stopping": False},
        ),
    ],
)
def test_a_person_and_a_style_have_their_own_samples_class_and_score(flags, prompts, expected, hub, tmp_path, capsys):
    job = checked_job(line(tmp_path, flags))
    assert [job.validation.samples[index].prompt for index in (0, -1)] == prompts
    assert {name: vars(job.args)[name] for name in expected} == expected
    assert "Warning" not in capsys.readouterr().out


def test_more_photos_than_steps_keep_a_batch_of_one(hub, tmp_path, monkeypatch):
    monkeypatch.setattr("dreambooth_tools.cli.preset.PRESET_EXAMPLES", 8)
    args = settled(tmp_path)
    assert (args.train_batch_size, args.max_train_steps) == (1, 8)


def test_flux_gets_256_tokens_where_every_caption_fits(tiny_model, photos, tmp_path, capsys):
    flags = f"--pretrained_model_name_or_path {tiny_model('flux')} --instance_data_dir {photos} --resolution 16 "
    flags += QUICK + "--subject_score_model none --max_train_steps 1 --validation_prompt a "
    tokenizer = tiny.t5_tokenizer()
    captions = {len(tokenizer(text).input_ids): text for text in (f"{PROMPT} {'x' * count}" for count in range(300))}
    (photos / "0.txt").write_text(captions[256])
    run = run_words(line(tmp_path / "fits", flags))
    assert run.cache.text("a")["prompt_embeds"].shape[1] == 256
    assert "max_sequence_length=256" in capsys.readouterr().out
    assert "max_sequence_length=256" in program_of_the_card(tmp_path / "fits")
    assert settled(tmp_path / "out", flags + f"--validation_prompt '{captions[257]}'").max_sequence_length == 512

    (photos / "0.txt").write_text(captions[257])
    run = run_words(line(tmp_path / "long", flags))
    assert run.cache.text("a")["prompt_embeds"].shape[1] == run.config["max_sequence_length"] == 512
    assert "max_sequence_length" not in program_of_the_card(tmp_path / "long").partition("## ")[0]
    assert settled(tmp_path / "out", flags + "--max_sequence_length 256").max_sequence_length == 256


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("name", ["flux", "sd3", "z_image", "qwen_image", "klein", "flux2", "chroma", "krea2"])
def test_a_person_has_three_tenths_of_its_timesteps_below_500(name, tiny_model, tmp_path):
    flags = f"--pretrained_model_name_or_path {tiny_model(name)} --subject_score_model none --resolution 32 "
    shares = {}
    for preset in ("person", "subject"):
        args = settled(tmp_path, flags + f"--preset {preset}")
        objective = trainer.FlowMatching(args, loaded_family(args, None))
        quantiles = [(count + 0.5) / 200 for count in range(200)]
        times = [[objective.time_for(quantile, side, side) for quantile in quantiles] for side in (64, 96, 128)]
        shares[preset] = [sum(time < 0.5 for time in own) / 200 for own in times]
    assert shares["person"] == pytest.approx([max(0.35, share) for share in shares["subject"]], abs=0.006)
    assert settled(tmp_path, flags + "--preset person --timestep_shift 3").low_noise_share == 0
