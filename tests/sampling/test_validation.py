"""Samples, the held-out loss, scores and the best step."""

import re
import runpy

import diffusers
import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from runs import (
    DATA,
    KOHYA,
    LORA,
    PROMPT,
    SAMPLES,
    assert_same,
    evaluated_pictures,
    evaluated_pipeline,
    metrics,
    options,
    step_of,
    train,
    trainer,
)

from dreambooth_tools.data.options import DataOptions
from dreambooth_tools.data.training_set import find_photos
from dreambooth_tools.evaluate import without_identifier
from dreambooth_tools.sampling.samples import SAMPLERS
from dreambooth_tools.sampling.scores import Embedder, ScoreOptions, Scorer, mean_scores
from dreambooth_tools.training.state import Progress
from dreambooth_tools.training.validation import scores_in_words

HELD_OUT = f" --validation_data_dir {DATA / 'held_out'} "


def sampled_steps(output):
    return sorted({int(path.name.split("-")[1]) for path in output.glob("samples/*.png")})


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("flags", "steps"),
    [
        (SAMPLES + "--validation_epochs 1", [0, 3, 6, 7]),
        (SAMPLES + "--validation_steps 5 --skip_final_inference", [0, 5]),
        ("--final_validation_prompt a --validation_inference_steps 2" + HELD_OUT, [7]),
    ],
)
def test_when_samples_are_drawn(flags, steps, tmp_path, no_plot):
    train(tmp_path, flags + " --max_train_steps 7")
    assert sampled_steps(tmp_path) == steps


def test_a_sample_holds_the_settings_that_draw_it_again(tmp_path, no_plot):
    flags = "--validation_sampler euler --validation_guidance_scale 3 --validation_width 48 --validation_seed 70 "
    flags += "--validation_seed_walk --validation_prompt '狗 ball --m 0.5 --n red box' --train_text_encoder "
    train(tmp_path, SAMPLES + flags + "--learning_rate 0.02 --ema_decay 0.5")
    sample = Image.open(tmp_path / "samples" / "step-000002-prompt-1-1.png")
    expected = {
        "prompt": "狗 ball",
        "negative_prompt": "red box",
        "lora_scale": "0.5",
        "seed": "73",
        "sampler": "euler",
    }
    assert expected.items() <= sample.text.items()
    pipe = diffusers.DiffusionPipeline.from_pretrained(DATA / "base")
    pipe.scheduler = diffusers.EulerDiscreteScheduler.from_config(pipe.scheduler.config)
    pipe.load_lora_weights(tmp_path, adapter_name="ours")
    pipe.set_adapters("ours", 0.5)
    again = pipe("狗 ball", 32, 48, 2, guidance_scale=3, negative_prompt="red box", generator=torch.manual_seed(73))
    np.testing.assert_allclose(np.asarray(again.images[0]), np.asarray(sample, dtype=float), atol=1)


STOCK_SAMPLERS = {
    "dpmpp_2m": (diffusers.DPMSolverMultistepScheduler, {}),
    "dpmpp_2m_karras": (diffusers.DPMSolverMultistepScheduler, {"use_karras_sigmas": True}),
    "unipc": (diffusers.UniPCMultistepScheduler, {}),
    "euler": (diffusers.EulerDiscreteScheduler, {}),
    "euler_a": (diffusers.EulerAncestralDiscreteScheduler, {}),
    "ddim": (diffusers.DDIMScheduler, {"clip_sample": False}),
}


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_strength_0_draws_what_the_stock_base_draws_under_each_sampler(sampler, tmp_path, no_plot):
    flags = f"--final_validation_prompt '{PROMPT} --m 0' --validation_sampler {sampler} --num_validation_images 1 "
    train(tmp_path, flags + "--validation_inference_steps 4 --use_dora --learning_rate 0.05 --max_train_steps 1")
    pipe, (kind, changes) = diffusers.DiffusionPipeline.from_pretrained(DATA / "base"), STOCK_SAMPLERS[sampler]
    pipe.scheduler = kind.from_config(pipe.scheduler.config, **changes)
    expected = pipe(PROMPT, 32, 32, 4, generator=torch.manual_seed(0)).images[0]
    (sample,) = map(Image.open, tmp_path.glob("samples/*"))
    np.testing.assert_allclose(np.asarray(sample), np.asarray(expected, dtype=float), atol=1)


def test_val_loss_depends_on_the_weights_alone(tmp_path, no_plot):
    train(tmp_path / "a", HELD_OUT)
    flags = f"--init_lora {tmp_path / 'a'} --seed 9 --lora_dropout 0.5 --noise_offset 1 --snr_gamma 1 --random_flip"
    train(tmp_path / "b", HELD_OUT + flags + " --train_batch_size 3 --no_cache_latents")
    assert metrics(tmp_path / "a")[0]["val_loss"] != metrics(tmp_path / "a")[-1]["val_loss"]
    assert metrics(tmp_path / "a")[-1]["val_loss"] == metrics(tmp_path / "b")[0]["val_loss"]


def embeddings(folder, paths):
    pixels = transformers.AutoImageProcessor.from_pretrained(folder)(
        [Image.open(path) for path in paths], return_tensors="pt"
    )
    return torch.nn.functional.normalize(transformers.AutoModel.from_pretrained(folder)(**pixels).pooler_output)


@pytest.mark.slow
def test_scores_against_the_models_used_directly(tiny_model, tmp_path, capsys):
    dino, clip = tiny_model("dino"), tiny_model("clip")
    flags = f"--subject_score_model {dino} --prompt_score_model {clip} --class_prompt 'a ball' "
    train(tmp_path / "a", SAMPLES + flags + "--validation_prompt '$a^$ 狗 --m 0' --lora_dropout 0.1")
    train(tmp_path / "b", "--lora_dropout 0.1")
    assert_same(tmp_path / "a", tmp_path / "b")
    paths = sorted(tmp_path.glob("a/samples/step-000002-prompt-0-*"))
    samples, photos = embeddings(dino, paths), embeddings(dino, sorted(DATA.glob("subject/*.png")))
    inputs = transformers.CLIPProcessor.from_pretrained(clip)(
        list(map(Image.open, paths)), ["a ball"], return_tensors="pt"
    )
    output = transformers.CLIPModel.from_pretrained(clip)(**inputs)
    expected = {
        "subject_score": (samples @ photos.T).mean(),
        "copy_score": (samples @ photos.T).amax(1).mean(),
        "prompt_score": (output.image_embeds @ output.text_embeds.T).mean(),
    }
    first, last = metrics(tmp_path / "a")
    assert [last[name] for name in expected] == pytest.approx([value.item() for value in expected.values()], abs=1e-5)
    assert set(first) == {"step", *expected}
    assert f"photos score {((photos @ photos.T).sum().item() - 5) / 20:.3f}" in capsys.readouterr().out
    assert (np.asarray(Image.open(tmp_path / "a" / "progress.png"))[..., :3] == (170, 40, 200)).all(
        axis=2
    ).sum() > 5000


def test_copies_of_the_photos_count_as_memorised(tiny_model):
    args = options(f"--subject_score_model {tiny_model('dino')}")
    photos = find_photos(DataOptions.of(args))
    scorer = Scorer(ScoreOptions.of(args), photos, torch.device("cpu"), [PROMPT])
    copies, others = ([Image.open(path) for path in DATA.glob(f"{name}/*.png")] for name in ("subject", "masks"))
    others = [image.convert("RGB") for image in others]
    scores = [mean_scores(scorer([PROMPT] * len(images), images, {})) for images in (copies, others)]
    assert [scorer.is_memorised(each) for each in scores] == [True, False]


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("subject", "copy", "best"),
    [
        ([0.1, 0.2, 0.6, 0.5], [0, 0, 0, 0], 2),
        ([0.9, 0.2, 0.6, 0.5], [0, 0, 0, 0], 3),
        ([0.1, 0.2, 0.6, 0.9], [0, 0, 1, 1], 1),
        ([0.1, 0.2, 0.6, 0.5], [0, 1, 1, 1], 2),
    ],
)
def test_the_best_step(subject, copy, best, tiny_model, tmp_path, monkeypatch, capsys, no_plot):
    scores = iter({"subject_score": a, "copy_score": b} for a, b in zip(subject, copy, strict=True))
    # A real scorer's numbers cannot be chosen. Other tests check them; this one checks what is made of them.
    monkeypatch.setattr(Scorer, "__call__", lambda *_, **__: [next(scores)] * 2)
    flags = f"--subject_score_model {tiny_model('dino')} --validation_steps 1 --checkpointing_steps 1" + SAMPLES
    train(tmp_path, flags)
    train(tmp_path, flags + "--max_train_steps 3 --resume_from_checkpoint latest")
    assert_same(tmp_path / "best", tmp_path / f"checkpoint-{best}")
    assert (tmp_path / "best" / KOHYA).exists()
    output = capsys.readouterr().out
    verdict = f"best step is {best}, with a subject_score" if subject[0] < 0.9 else "so the latest, 3, is kept"
    assert verdict in output and verdict in (tmp_path / "README.md").read_text()
    assert f"The result is {tmp_path / 'pytorch_lora_weights.safetensors'}." in output and step_of(tmp_path) == best
    assert ("begun to memorise" in output) == any(copy)


def test_without_a_scorer_the_held_out_loss_chooses(tmp_path, monkeypatch, no_plot):
    losses = iter(
        [[5, 6, 7], [3, 4.1, 5], [1, 2, 3.1], [1.2, 1.9, 3.1], [4, 5, 6.1]]
    )  # the fourth is within the noise
    monkeypatch.setattr(trainer, "held_out_losses", lambda *_: next(losses))
    train(tmp_path, HELD_OUT + "--validation_steps 1 --max_train_steps 4")
    assert step_of(tmp_path / "best") == 3


def test_the_class_is_sampled_and_scored_apart_and_so_is_following_the_prompt(tiny_model, tmp_path, no_plot):
    dino = tiny_model("dino")
    flags = f"--subject_score_model {dino} --class_prompt 'a ball' --validate_class --learning_rate 0.05 "
    train(tmp_path, SAMPLES + flags + "--validation_prompt 'sks ball at night'")

    def vectors(step, prompt):
        return embeddings(dino, sorted(tmp_path.glob(f"samples/step-{step:06d}-prompt-{prompt}-*")))

    photos = embeddings(dino, sorted(DATA.glob("subject/*.png")))
    contexts = [vectors(2, own) @ (vectors(0, own).mean(0) - vectors(0, 1 - own).mean(0)) for own in (0, 1)]
    expected = {
        "subject_score": (torch.cat([vectors(2, 0), vectors(2, 1)]) @ photos.T).mean().item(),
        "class_score": (vectors(2, 2) @ photos.T).mean().item(),
        "context_score": torch.cat(contexts).mean().item(),
    }
    assert {name: metrics(tmp_path)[-1][name] for name in expected} == pytest.approx(expected, abs=1e-5)
    assert Image.open(tmp_path / "samples" / "step-000002-prompt-2-0.png").text["prompt"] == "a ball"


@pytest.mark.evaluation
def test_a_real_siglip_scores_prompts_as_its_own_forward_pass_does(real_model):
    folder = real_model("google/siglip-base-patch16-224")
    texts = ["a purple ball with a yellow stripe", "a white circle on a black background"]
    images = [Image.open(DATA / part / "0.png").convert("RGB") for part in ("subject", "masks")]
    embedder = Embedder(folder, torch.device("cpu"), texts=True)
    cosines = embedder.images(images) @ embedder.texts(texts).T
    inputs = transformers.AutoProcessor.from_pretrained(folder)(
        images, texts, padding="max_length", return_tensors="pt"
    )
    output = embedder.model(**inputs)
    torch.testing.assert_close(cosines, output.image_embeds @ output.text_embeds.T, atol=1e-4, rtol=0)
    assert cosines.argmax(dim=1).tolist() == [0, 1]


def test_the_style_score_goes_by_how_a_picture_looks_and_not_by_where_things_are(tiny_model):
    args = options(f"--subject_score_model {tiny_model('dino')} --likeness style")
    photos = find_photos(DataOptions.of(args))
    scorer = Scorer(ScoreOptions.of(args), photos, torch.device("cpu"), [PROMPT])
    photo = Image.open(photos[0].name)
    upside_down, inverted = scorer([PROMPT] * 2, [photo.rotate(180), photo.point(lambda value: 255 - value)], {})
    assert upside_down["subject_score"] > inverted["subject_score"]


def test_the_evaluation_tool(tiny_model, tmp_path, monkeypatch, capsys, no_plot):
    train(tmp_path)
    capsys.readouterr()
    (tmp_path / "prompts.txt").write_text(f"{PROMPT} in the snow\n\n{PROMPT} at night\n")
    flags = (
        f"--model {DATA / 'base'} --lora {tmp_path} --photos {DATA / 'subject'} --prompts {tmp_path / 'prompts.txt'} "
    )
    flags += f"--identifier sks --dino {tiny_model('dino')} --clip {tiny_model('clip')} --steps 2 "
    flags += f"--output_dir {tmp_path / 'e'}"
    monkeypatch.setattr("sys.argv", ["evaluate.py", *flags.split()])
    runpy.run_module("dreambooth_tools.evaluate", run_name="__main__")
    figures = {name: float(value) for name, value in map(str.split, capsys.readouterr().out.splitlines())}
    samples, photos = (
        embeddings(tiny_model("dino"), paths) for paths in (tmp_path.glob("e/*"), DATA.glob("subject/*.png"))
    )
    assert (len(samples), list(figures)) == (8, ["DINO", "CLIP-I", "CLIP-T"])
    assert figures["DINO"] == pytest.approx((samples @ photos.T).mean().item(), abs=1e-3)


@pytest.mark.oldest
def test_evaluating_takes_a_lora_from_the_hub_as_from_its_folder(hub, tmp_path, no_plot):
    train(tmp_path / "run", "--train_text_encoder --output_name rex --learning_rate 0.1")
    hub.repos["someone/rex"] = tmp_path / "run"
    pictures = []
    for lora in ("someone/rex", str(tmp_path / "run")):
        pictures += evaluated_pictures(DATA / "base", lora, PROMPT)
    pipe = diffusers.DiffusionPipeline.from_pretrained(DATA / "base")
    pipe.load_lora_weights(tmp_path / "run", weight_name="rex.safetensors")
    (stock,) = pipe(PROMPT, num_inference_steps=2, generator=torch.manual_seed(0)).images
    assert [picture.tobytes() for picture in pictures] == [stock.tobytes()] * 2


def weight_changes(pipe):
    adapted = {name: part for name, part in pipe.components.items() if hasattr(part, "peft_config")}
    models = torch.nn.ModuleDict(adapted)
    layers = {name: layer for name, layer in models.named_modules() if hasattr(layer, "lora_A")}
    return {name: layer.get_delta_weight(*layer.active_adapters) for name, layer in layers.items()}


@pytest.mark.oldest
@pytest.mark.parametrize("name", ["sd", "sdxl"])
def test_evaluating_takes_the_encoders_layers_from_a_kohya_file(name, tiny_model, tmp_path, no_plot):
    base = tiny_model(name)
    flags = "--train_text_encoder --learning_rate 0.1 --rank 4 --lora_alpha 2 --resolution 16"
    train(tmp_path, f"{flags} --pretrained_model_name_or_path {base}")
    scored, stock = evaluated_pipeline(base, tmp_path / KOHYA), diffusers.DiffusionPipeline.from_pretrained(base)
    stock.load_lora_weights(tmp_path, weight_name=LORA)
    expected = weight_changes(stock)
    assert any(change.any() for layer, change in expected.items() if layer.startswith("text_encoder."))
    torch.testing.assert_close(weight_changes(scored), expected)


@pytest.mark.parametrize(
    ("prompt", "text"),
    [
        ("sks, a dog on the moon", "a dog on the moon"),
        ("a photo of sks, in the snow", "a photo of, in the snow"),
        ("a dog, SKS, by two desks.", "a dog, by two desks."),
        ("a sks dog", "a dog"),
    ],
)
def test_clip_t_never_reads_the_identifier(prompt, text):
    assert without_identifier(prompt, "sks") == text


@pytest.mark.parametrize(
    ("scores", "words"),
    [
        ({"subject_score": 0.7, "class_score": 0.25}, "The likeness is good: 83% of the way .* The class is kept."),
        ({"subject_score": 0.5, "class_score": 0.6}, "is partial: 50% .* The class is turning into the subject."),
        ({"subject_score": 0.1}, "is poor: 0% of the way from the base model to the photos.$"),
        ({"val_loss": 0.1}, "The held-out loss is below the base model's."),
    ],
)
def test_scores_are_put_into_words(scores, words):
    base = {"step": 0, "scores": {"subject_score": 0.2, "class_score": 0.2, "val_loss": 0.2}}
    record = {"step": 9, "scores": scores, "learnt": True}
    assert re.search(words, scores_in_words(record, Progress(validations=[base, record]), yardstick=0.8))
