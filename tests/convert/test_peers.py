"""Fifteen jobs train here what their own trainers would train: answers.json has those trainers' answers."""

import json
import math
import re
from collections import Counter, defaultdict
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
import yaml
from original_layouts import in_one_file
from PIL import Image
from runs import batches_of, checked_job, replace_everywhere, trainer

from dreambooth_tools.adapters.adapter import AdapterOptions

JOBS = yaml.safe_load(Path(__file__).with_name("jobs.yaml").read_text())
REPOSITORIES = {"flux": "black-forest-labs/FLUX.1-dev", "z_image": "Tongyi-MAI/Z-Image"}
PICTURES = """img/10_sks dog/a.png, img/10_sks dog/b.jpg, img/10_sks dog/cover.png, img/10_sks dog/scan.tif,
    img/10_sks dog/rejected/r.png, img/3_zwx cat/a_start.png, img/3_zwx cat/a_end.png, reg/1_dog/0.png,
    reg/1_dog/1.png, flat/a.png, flat/b.jpg, flat/bare.png, flat/test/c.png, flat/_controls/a.png"""
TEXTS = {
    "img/10_sks dog/a.txt": "a dog, red ||| wet\nsecond line",
    "img/10_sks dog/a.caption": "in the {snow|rain}",
    "img/10_sks dog/metadata.csv": "file_name,text\nb.jpg,from a table",
    "flat/a.txt": "the toy on {grass|sand}",
    "flat/b.txt": "p3r5on at night\nin the rain",
    "flat/b.caption": "unread",
    "flat/test/c.txt": "a toy, below",
}
QUANTILES = [0.1, 0.3, 0.5, 0.7, 0.9]


def lay_out():
    for number, name in enumerate(re.split(r",\s+", PICTURES)):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (1100, 1650 if name.endswith("jpg") else 1100), (number * 15, 90, 9)).save(name)
    for name, text in TEXTS.items():
        Path(name).write_text(text)


def as_toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {as_toml(item)}" for key, item in value.items()) + "}"
    return f"[{', '.join(map(as_toml, value))}]" if isinstance(value, list) else json.dumps(value)


def write_job(job, base):
    """The name of its config."""
    keys = dict(job["keys"])
    if job["trainer"] == "ai-toolkit":
        keys["model"] = keys["model"] | {"name_or_path": base}
        Path("job.yaml").write_text(yaml.safe_dump({"config": {"name": "job", "process": [keys]}}))
        return "job.yaml"
    keys["dit" if job["trainer"] == "musubi-tuner" else "pretrained_model_name_or_path"] = base
    files = {"job.toml": keys}
    if "dataset" in job:
        keys["dataset_config"], files["dataset.toml"] = "dataset.toml", job["dataset"]
    for name, tree in files.items():
        Path(name).write_text("\n".join(f"{key} = {as_toml(value)}" for key, value in tree.items()))
    return "job.toml"


def pictures_and_texts(job):
    """The share of the examples that each picture has at each size, and all the texts of each."""
    dataset = trainer.DreamBoothDataset(job.args, job.photos, job.data.class_photos, job.buckets)
    examples = [example for batch in batches_of(dataset, 3000) for example in batch]
    shares, texts = Counter(), defaultdict(set)
    for example in examples:
        side = 256 * round(math.sqrt(math.prod(example.view.size)) / 256)
        shares[f"{example.view.photo.name} {side}"] += 1 / len(examples)
        texts[example.view.photo.name].add(example.prompt)
    return dict(shares), {name: sorted(own) for name, own in texts.items()}


def layers_by_kind(job, has_our_names):
    """How many layers of each kind and rank the denoiser's LoRA has, by the original model's names."""
    denoiser = job.source.blank_denoiser
    settings = AdapterOptions.of(job.args).ranks_and_alphas()
    ranks = {}
    for layer in trainer.find_targets(denoiser, job.args, job.family):
        name = (layer if has_our_names else job.family.original_name(layer, denoiser)).replace(".", "_")
        ranks[name] = settings["rank_pattern"].get(layer.rpartition(".")[2], settings["r"])
    return dict(Counter(f"{re.sub(r'_[0-9]+', '_N', name)} {rank}" for name, rank in ranks.items()))


def share_of_noise(job, folder):
    """Its quantiles, for a square at the job's largest resolution."""
    family = object.__new__(job.family)  # without its weights
    kind = diffusers.FlowMatchEulerDiscreteScheduler if family.flow_matching else diffusers.DDPMScheduler
    family.scheduler, family.device = kind.from_pretrained(folder, subfolder="scheduler"), torch.device("cpu")
    objective = (trainer.FlowMatching if family.flow_matching else trainer.DDPM)(job.args, family)
    side = round(math.sqrt(max(map(math.prod, job.buckets))) / 8)
    return [objective.time_for(each, side, side) / (1 if family.flow_matching else 1000) for each in QUANTILES]


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("name", JOBS)
def test_a_job_trains_what_its_trainer_would(name, real_size, hub, tmp_path, monkeypatch):
    theirs, source = json.loads(Path(__file__).with_name("answers.json").read_text())[name], JOBS[name]
    monkeypatch.chdir(tmp_path)
    replace_everywhere(monkeypatch, "check_machine", lambda *_: None)  # this one cannot hold these bases
    lay_out()
    base = folder = real_size(source["base"])
    if "file" in source:
        hub.repos[REPOSITORIES[source["base"]]] = folder
        base = in_one_file(source["base"], Path(source["file"]))
    job = checked_job(["--config", write_job(source, str(base))])

    assert job.plan.steps == theirs["steps"] and not job.training_adapter
    shares, texts = pictures_and_texts(job)
    assert shares == pytest.approx(theirs["pictures"], abs=0.01)
    assert texts == theirs["texts"]
    has_our_names = source["base"] == "sd15" or (source["base"], source["trainer"]) == ("z_image", "musubi-tuner")
    assert layers_by_kind(job, has_our_names) == theirs["layers"]
    assert job.args.train_text_encoder == theirs["trains_text_encoder"]
    spec = job.optimizer_specs["denoiser"]
    rates = {step: spec.settings["lr"] * spec.schedule(int(step)) for step in theirs["rates"]}
    assert rates == pytest.approx(theirs["rates"], rel=1e-3, abs=1e-10)
    assert np.abs(np.subtract(share_of_noise(job, folder), theirs["noise"])).max() < 0.025
