"""Editing: each family with a reference against its stock pipeline, and that the reference is what is learnt from."""

import importlib
import shlex
from dataclasses import replace

import diffusers
import numpy as np
import pytest
import tiny
import torch
from PIL import Image
from runs import (
    DATA,
    LINEAR,
    LORA,
    PROMPT,
    SAMPLES,
    as_opaque,
    assert_same,
    differ,
    drawn_by,
    each,
    metrics,
    pairs,
    replace_everywhere,
    stock,
    train,
    trainer,
)
from safetensors.torch import load_file
from test_families import FLATTENED, load

from dreambooth_tools import compare, generate
from dreambooth_tools.cache.encoded import Cache
from dreambooth_tools.data.images import Photo, measure
from dreambooth_tools.data.views import Example
from dreambooth_tools.reports.snippet import usage_snippet

editors = pytest.mark.parametrize("name", tiny.EDITORS)
HEIGHT, WIDTH = 64, 96  # FLUX.2 takes no smaller reference, and Qwen-Image-Edit rounds to 32


@pytest.fixture
def before(tmp_path):
    Image.open(DATA / "second_subject" / "0.png").resize((WIDTH, HEIGHT)).save(path := tmp_path / "before.png")
    return path


@pytest.fixture
def small_references(monkeypatch):
    """Have Qwen's pipelines take a reference at the tests' area where they would take a million pixels.

    Their own function still gives the sides. Only the area differs, for the trainer and the stock pipeline alike.
    """
    for kind in (diffusers.QwenImageEditPipeline, diffusers.QwenImageEditPlusPipeline):
        module = importlib.import_module(kind.__module__)

        def dimensions(area, ratio, real=module.calculate_dimensions):
            return real(HEIGHT * WIDTH if area == 1024**2 else 32 * 64, ratio)

        monkeypatch.setattr(module, "calculate_dimensions", dimensions)


def as_latents(tokens, name):
    if name in FLATTENED:
        return tokens.transpose(1, 2).reshape(1, -1, HEIGHT // FLATTENED[name], WIDTH // FLATTENED[name])
    return diffusers.FluxPipeline._unpack_latents(tokens, HEIGHT, WIDTH, 4)


def stock_edit(pipe, name, path, **more):
    settings = {"height": HEIGHT, "width": WIDTH, "num_inference_steps": 2, "generator": torch.manual_seed(0)}
    settings |= {"max_area": HEIGHT * WIDTH, "_auto_resize": False} if name == "kontext" else {}
    settings |= {"negative_prompt": ""} if "qwen" in name else {}
    settings |= {"output_resolution": round((HEIGHT * WIDTH) ** 0.5)} if name == "qwen21" else {}
    return drawn_by(pipe, prompt=PROMPT, **settings | {"image": Image.open(path)} | more)


@pytest.mark.quick_cases(2)
@editors
def test_predict_equals_the_stock_pipelines_with_a_reference(name, tiny_model, before, small_references):
    pipe, family, seen = stock(tiny_model(name)), load(tiny_model(name)), []
    step = pipe.scheduler.step
    pipe.scheduler.step = lambda *given, **more: seen.append(given) or step(*given, **more)
    unguided = {"true_cfg_scale": 1} if "qwen" in name else {"guidance_scale": {"klein": 0, "flux3": 1}.get(name, 3.5)}
    stock_edit(pipe, name, before, **unguided)
    expected, time, noisy = seen[-1]
    expected, noisy = as_latents(expected, name), as_latents(noisy, name)
    size, examples = (HEIGHT, WIDTH), []
    for reference, prompt in ((before, PROMPT), (before, PROMPT + " at night"), (DATA / "subject/1.png", PROMPT)):
        (reference,) = measure([Photo(str(reference))])
        photo = Photo(str(DATA / "subject/0.png"), size=(32, 32), references=(reference,))
        examples.append(Example(trainer.View.at(photo, size), prompt, seed=0))
    cache, objective = Cache(family, trainer.encode_prompt), trainer.FlowMatching(family.args, family)
    batch = trainer.collate_fn(*cache.load_missing(examples), cache, objective)
    actual = trainer.TrainedModel(family, [])(noisy.repeat(3, 1, 1, 1), time.repeat(3) / 1000, batch.text, examples)
    torch.testing.assert_close(actual[:1], expected, atol=2e-5, rtol=1e-5)
    assert min((actual[0] - other).abs().max() for other in actual[1:]) > 2e-4


@each(tiny.EDITORS, quick=["klein"])
def test_references_of_their_own_shapes_enter_as_in_the_stock_pipeline(
    name, tiny_model, before, small_references, tmp_path, no_plot
):
    """A tall reference for a wide picture, and then a second one where the pipeline takes it."""
    Image.open(DATA / "subject" / "1.png").resize((HEIGHT, WIDTH)).save(tall := tmp_path / "tall.png")
    paths = [tall] if name in ("kontext", "qwen_edit") else [tall, before]
    pipe, family, seen = stock(tiny_model(name)), load(tiny_model(name)), []
    step = pipe.scheduler.step
    pipe.scheduler.step = lambda *given, **more: seen.append(given) or step(*given, **more)
    images = [Image.open(path) for path in paths]
    unguided = {"true_cfg_scale": 1} if "qwen" in name else {"guidance_scale": {"klein": 0, "flux3": 1}.get(name, 3.5)}
    picture = stock_edit(pipe, name, tall, image=images if paths[1:] else images[0], **unguided)
    expected, time, noisy = seen[-1]
    references = tuple(replace(photo, lines_up=False) for photo in measure([Photo(str(path)) for path in paths]))
    photo = Photo(str(DATA / "subject/0.png"), size=(32, 32), references=references)
    examples = [Example(trainer.View.at(photo, (HEIGHT, WIDTH)), PROMPT, seed=0)]
    cache, objective = Cache(family, trainer.encode_prompt), trainer.FlowMatching(family.args, family)
    text = trainer.collate_fn(*cache.load_missing(examples), cache, objective).text
    actual = trainer.TrainedModel(family, [])(as_latents(noisy, name), time[None] / 1000, text, examples)
    torch.testing.assert_close(actual, as_latents(expected, name), atol=2e-5, rtol=1e-5)

    run = train(tmp_path / "run", f"--pretrained_model_name_or_path {tiny_model(name)} {pairs()} --max_train_steps 1")
    flags = f"--strength 0 --seed 0 --steps 2 --height {HEIGHT} --width {WIDTH} --output_dir {tmp_path} "
    flags += f"--guidance {max(unguided.values())} --reference {shlex.join(map(str, paths))}"
    (path,) = generate.main(generate.parse_args([str(run.folder), PROMPT, *shlex.split(flags)]))
    assert np.abs(np.asarray(Image.open(path)) - picture).max() <= 1


@each(tiny.EDITORS, quick=["kontext"])
def test_the_export_the_comparison_and_the_card_edit_as_the_live_model_did(
    name, tiny_model, before, small_references, tmp_path, monkeypatch, no_plot
):
    flags = (
        f"--pretrained_model_name_or_path {tiny_model(name)} {pairs(before)} --aspect_ratio_buckets {HEIGHT},{WIDTH}"
    )
    run = train(tmp_path / "run", flags + SAMPLES + "--learning_rate 3e-2 --lora_alpha 12 --train_batch_size 1")
    base, _, live, other = (np.asarray(Image.open(path), float) for path in sorted(tmp_path.glob("run/samples/*")))
    pipe = stock(tiny_model(name))
    assert np.abs(stock_edit(pipe, name, before) - base).max() <= 1 < np.abs(live - base).max()
    pipe.load_lora_weights(load_file(run.folder / LORA))
    assert np.abs(stock_edit(pipe, name, before) - live).max() <= 1
    cells = compare.main(compare.parse_args([str(run.folder), "--strengths", "1"]))
    assert np.abs(np.asarray(cells[-1].images[1]) - other).max() <= 1 and not cells[-1].scores
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    snippet = usage_snippet(run, "run", str).replace("pipe(prompt", "pipe(generator=torch.manual_seed(0), prompt")
    exec(snippet, names := {})
    assert np.abs(as_opaque(names["picture"]) - live).max() <= 1


@pytest.mark.quick_cases(1)
@each(tiny.EDITORS, quick=["kontext", "qwen_edit"])
def test_caches_memory_options_and_a_resume_agree(name, tiny_model, tmp_path, no_plot):
    flags = f"--pretrained_model_name_or_path {tiny_model(name)} {pairs()} --aspect_ratio_buckets 16,32 --random_flip "
    flags += "--caption_dropout 0.4 --max_train_steps 3 --checkpointing_steps 2 --crop_variants 2 "
    flags += "--class_prompt ball --output_preservation_weight 1 " + "--train_text_encoder " * (name == "kontext")
    train(tmp_path / "a", flags + f"--disk_cache_dir {tmp_path / 'cache'}")
    resumed = f"--resume_from_checkpoint {tmp_path / 'a' / 'checkpoint-2'} "
    train(tmp_path / "b", flags + resumed + "--no_cache_latents --offload --gradient_checkpointing")
    assert_same(tmp_path / "a", tmp_path / "b")


@pytest.mark.slow
def test_the_disk_cache_keeps_a_prompt_apart_for_each_reference(tiny_model, tmp_path, monkeypatch, no_plot):
    flags = f"--pretrained_model_name_or_path {tiny_model('qwen_edit_plus')} --resolution 16 " + LINEAR
    cached = f" --disk_cache_dir {tmp_path / 'cache'} "
    other = f"--reference_dir {DATA / 'masks'}"
    train(tmp_path / "a", flags + pairs() + cached)
    train(tmp_path / "b", flags + other + cached)
    train(tmp_path / "c", flags + other)
    assert_same(tmp_path / "b", tmp_path / "c")
    assert differ(tmp_path / "a", tmp_path / "b")
    replace_everywhere(monkeypatch, "load_on_demand", lambda *_: pytest.fail("an encoder was loaded"))
    train(tmp_path / "d", flags + pairs() + cached)
    assert_same(tmp_path / "a", tmp_path / "d")


def test_qwens_encoder_sees_the_reference_at_its_pipelines_own_size(tiny_model, before):
    class Seen(Exception):
        pass

    def note(*_, image, **__):
        raise Seen(np.asarray(image).squeeze())

    for name in ("qwen_edit", "qwen_edit_plus"):
        family, seen = load(tiny_model(name)), []
        family.pipe.encode_prompt = note
        for call in (family.encode_prompt, lambda prompt, image, pipe=family.pipe: pipe(image, prompt)):
            with pytest.raises(Seen) as caught:
                call(PROMPT, Image.open(before))
            seen.append(caught.value.args[0])
        assert np.array_equal(*seen) and len(seen[0]) == {"qwen_edit": 832, "qwen_edit_plus": 320}[name]


COLOURS = {"red": (200, 40, 50), "sky": (150, 205, 250), "night": (20, 20, 70)}  # which the demo's VAE can hold
EDITED = {"red": "sky", "sky": "night", "night": "red"}


@pytest.mark.evaluation
def test_a_tiny_model_learns_what_only_the_reference_tells(tmp_path):
    """One instruction and one seed for three pairs: without the reference, all three samples would be the same."""
    torch.manual_seed(0)
    vae = diffusers.AutoencoderKL.from_pretrained(DATA / "base" / "vae", shift_factor=0.0)
    diffusers.FluxKontextPipeline(**tiny.flux().components | {"vae": vae}).save_pretrained(tmp_path / "base")
    for folder, colour_of in (("before", dict(zip(COLOURS, COLOURS, strict=True))), ("after", EDITED)):
        (tmp_path / folder).mkdir()
        for name, colour in colour_of.items():
            Image.new("RGB", (32, 32), COLOURS[colour]).save(tmp_path / folder / f"{name}.png")
    references = sorted((tmp_path / "before").iterdir())
    flags = f"--pretrained_model_name_or_path {tmp_path / 'base'} --instance_data_dir {tmp_path / 'after'} "
    flags += f"--reference_dir {tmp_path / 'before'} --validation_image {shlex.join(map(str, references))} "
    (tmp_path / "held").mkdir()
    for name, colour in EDITED.items():
        Image.new("RGB", (32, 32), tuple(abs(value - 9) for value in COLOURS[colour])).save(
            tmp_path / f"held/{name}.png"
        )
    flags += f"--validation_data_dir {tmp_path / 'held'} --validation_reference_dir {tmp_path / 'before'} "
    flags += "--lora_layers to_q,to_k,to_v,to_out.0,net.0.proj,net.2,x_embedder,proj_out,linear --rank 16 "
    flags += "--resolution 16 --max_sequence_length 4 --train_batch_size 6 --learning_rate 1e-2 --timestep_shift 5 "
    flags += "--max_train_steps 200 --lr_scheduler linear --lr_warmup_steps 0 --validation_steps 100 "
    run = train(tmp_path / "run", flags + SAMPLES + "--validation_inference_steps 8 --sample_batch_size 2")
    for sample in run.progress.validations[-1]["samples"]:
        mean = np.asarray(Image.open(run.folder / sample["file"])).mean(axis=(0, 1))
        wanted = COLOURS[EDITED[Image.open(run.folder / sample["file"]).info["reference"].removesuffix(".png")]]
        assert np.abs(mean - wanted).max() < 50
    assert (
        run.progress.best["step"] == 200
        and metrics(run.folder)[-1]["val_loss"] < metrics(run.folder)[0]["val_loss"] / 2
    )
    sheet = np.asarray(Image.open(run.folder / "progress.png").convert("RGB"))
    beside_the_samples = sheet[len(sheet) // 4 : -len(sheet) // 4, : sheet.shape[1] // 2]
    assert all((beside_the_samples == colour).all(axis=2).sum() > 5000 for colour in COLOURS.values())
