"""Each family against its stock pipeline, on tiny random weights."""

import inspect
from dataclasses import replace

import diffusers
import numpy as np
import pytest
import tiny
import torch
from PIL import Image
from real_shapes import SDXL_UNET
from runs import (
    DATA,
    KOHYA,
    LINEAR,
    LORA,
    PROMPT,
    SAMPLES,
    assert_same,
    drawn_by,
    each,
    loaded_family,
    lora,
    metrics,
    options,
    prior,
    run_words,
    source_of,
    stock,
    train,
    trainer,
)
from safetensors.torch import load_file

from dreambooth_tools.data.images import Photo
from dreambooth_tools.models.families.anima import Anima
from dreambooth_tools.models.families.common import stack_text
from dreambooth_tools.models.families.flux import Chroma, Flux, Flux2, Flux2Klein
from dreambooth_tools.models.families.flux3 import Flux3
from dreambooth_tools.models.families.qwen import Krea2, QwenImage
from dreambooth_tools.models.families.qwen21 import QwenImage21
from dreambooth_tools.models.families.sd3 import StableDiffusion3
from dreambooth_tools.models.families.stable_diffusion import StableDiffusionXL
from dreambooth_tools.models.families.wan import Wan
from dreambooth_tools.models.families.z_image import ZImage
from dreambooth_tools.utils.basics import DTYPES

pytestmark = pytest.mark.usefixtures("no_plot")
families = pytest.mark.parametrize("name", tiny.PIPELINES)
HEIGHT, WIDTH = 32, 64
VIEW = trainer.View(Photo("", size=(HEIGHT, WIDTH)), (HEIGHT, WIDTH), 0, 0, False)
SMALL_PICTURE = DATA / "subject" / "0.png"
FLATTENED = {"klein": 8, "flux2": 8, "flux3": 8, "qwen21": 16}  # the pixels of a token's side
PACKED = ("flux", "qwen_image", "chroma", "krea2")


def flags_for(name, folder, text_encoder=True):
    flags = f" --pretrained_model_name_or_path {folder} "
    flags += " --train_text_encoder " * (text_encoder and name in tiny.WITH_CLIP)
    return flags + f" --validation_images {SMALL_PICTURE} " * (name == "deepfloyd2")


def load(folder, flags=""):
    flags = f"--pretrained_model_name_or_path {folder} {flags}"
    kind = source_of(options(flags)).family
    return loaded_family(options(flags, kind), kind)


def stock_picture(pipe, name, size=(32, 32), **more):
    extra = {"image": Image.open(SMALL_PICTURE)} if name == "deepfloyd2" else {}
    extra |= {"negative_prompt": ""} if name == "qwen_image" else {}
    settings = {"height": size[0], "width": size[1], "num_inference_steps": 2, "generator": torch.manual_seed(0)}
    return drawn_by(pipe, prompt=PROMPT, **settings, **extra | more)


@pytest.mark.oldest
@families
def test_predict_equals_what_the_stock_pipeline_hands_its_scheduler(name, tiny_model):
    pipe, family, seen = stock(tiny_model(name)), load(tiny_model(name)), []
    if name in ("sd", "sdxl"):  # a sampler that does not rescale its input
        pipe.scheduler = diffusers.DDIMScheduler.from_config(pipe.scheduler.config)
    step = pipe.scheduler.step
    pipe.scheduler.step = lambda *given, **more: seen.append(given) or step(*given, **more)
    unguided = {"guidance_scale": {"flux": 3.5, "flux2": 3.5, "flux3": 1, "anima": 1}.get(name, 0)}
    unguided = {"true_cfg_scale": 1} if "qwen" in name else unguided
    if name == "deepfloyd2":  # training shows it the noisy input twice, labelled with the timestep
        pipe.unet.register_forward_pre_hook(
            lambda _, x, more: ((x[0][:, :3].repeat(1, 2, 1, 1), x[1]), more | {"class_labels": x[1][None]}),
            with_kwargs=True,
        )
    stock_picture(pipe, name, (HEIGHT, WIDTH), **unguided)
    expected, time, noisy = seen[-1 if family.flow_matching else 0]
    if name in PACKED:
        expected, noisy = (diffusers.FluxPipeline._unpack_latents(x, HEIGHT, WIDTH, 4) for x in (expected, noisy))
    elif name in FLATTENED:
        grid = HEIGHT // FLATTENED[name], WIDTH // FLATTENED[name]
        expected, noisy = (x.transpose(1, 2).reshape(1, -1, *grid) for x in (expected, noisy))
    elif name in ("anima", "wan"):
        expected, noisy = expected.squeeze(2), noisy.squeeze(2)
    # A longer prompt in the same batch must not change the answer.
    text = stack_text(
        [family.encode_prompt(prompt) for prompt in (PROMPT, PROMPT + " on the grass, in the light of a low sun")]
    )
    time = time.repeat(2) / 1000 if family.flow_matching else time.repeat(2)
    actual = family.predict(noisy.repeat(2, 1, 1, 1), time, text, [VIEW, VIEW])
    torch.testing.assert_close(actual[:1], expected[:, : noisy.shape[1]], atol=2e-4, rtol=1e-4)
    assert not torch.allclose(actual[0], actual[1])


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("name", [name for name in tiny.PIPELINES if "deepfloyd" not in name])
def test_the_stock_pipeline_turns_our_latents_back_into_the_vaes(name, tiny_model):
    pipe, family, decoded = stock(tiny_model(name)), load(tiny_model(name)), []
    pixels = torch.rand(1, 3, HEIGHT, WIDTH, generator=torch.manual_seed(0)) * 2 - 1
    mean, std = family.encode_image(pixels)
    given = torch.cat([pixels, torch.ones(1, 1, HEIGHT, WIDTH)], dim=1) if name == "qwen21" else pixels
    posterior = pipe.vae.encode(given[:, :, None] if "z_dim" in pipe.vae.config else given).latent_dist
    picture = family.decode(mean.requires_grad_())
    torch.testing.assert_close(
        picture, pipe.vae.decode(posterior.mean).sample[:, :3].reshape_as(pixels), atol=1e-4, rtol=0
    )
    assert torch.autograd.grad(picture.sum(), mean)[0].any()
    mean = mean.detach()
    latents = mean + std
    if name in PACKED:
        latents = diffusers.FluxPipeline._pack_latents(latents, *latents.shape)
    elif name in FLATTENED:
        latents = latents.flatten(2).transpose(1, 2)
    elif name in ("anima", "wan"):
        latents = latents.unsqueeze(2)
    decode = pipe.vae.decode
    pipe.vae.decode = lambda z, **more: decoded.append(z) or decode(z, **more)
    pipe.scheduler.step = lambda *_, **__: (latents,)
    stock_picture(pipe, name, (HEIGHT, WIDTH))
    expected = posterior.mean if name in ("z_image", *FLATTENED) else posterior.mean + posterior.std
    torch.testing.assert_close(decoded[0], expected, atol=1e-5, rtol=1e-4)


@each(tiny.PIPELINES, quick=["sdxl", "flux"])
def test_the_loss_falls_and_each_exported_file_draws_what_the_live_model_drew(name, tiny_model, tmp_path):
    flags = flags_for(name, tiny_model(name)) + SAMPLES + f"--validation_data_dir {DATA / 'held_out'} --lora_alpha 12 "
    flags += "--lora_dropout 0.1 --max_train_steps 12 --learning_rate 5e-3 --text_encoder_lr 5e-3 "
    run = train(tmp_path, flags + "--validation_sampler model --num_validation_images 1")
    assert metrics(tmp_path)[-1]["val_loss"] < metrics(tmp_path)[0]["val_loss"]
    before, after = (np.asarray(Image.open(path), dtype=float) for path in sorted(tmp_path.glob("samples/*")))
    assert np.abs(stock_picture(stock(tiny_model(name)), name) - before).max() <= 1
    assert np.abs(after - before).max() > (3 if name == "qwen21" else 5)
    starts = {"diffusion_model"} if name in ("anima", "flux3", "wan") else set(run.model.trained_names)
    assert {key.split(".")[0] for key in lora(tmp_path)} == starts
    # Several processes need a gradient for each default adapter of the denoiser.
    denoiser = run.optimizer.optimizers["denoiser"]
    assert len(denoiser.state) == len(denoiser.param_groups[0]["params"])
    assert (tmp_path / KOHYA).exists() == (name in ("sd", "sdxl"))
    # Given as a dict, a file comes without its header, which is how ComfyUI reads it.
    files = [(tmp_path, file.name) for file in tmp_path.glob("*.safetensors")]
    for source, weight_name in (*files, (load_file(tmp_path / LORA), None)):
        pipe = stock(tiny_model(name))
        pipe.load_lora_weights(source, weight_name=weight_name)
        assert np.abs(stock_picture(pipe, name) - after).max() <= 1


@each(tiny.PIPELINES, quick=["sdxl", "flux", "deepfloyd"])
def test_prior_captions_buckets_cache_and_resume_agree(name, tiny_model, tmp_path):
    classes = DATA / "held_out" if name == "deepfloyd2" else tmp_path / "class"
    flags = flags_for(name, tiny_model(name)) + prior(classes) + "--aspect_ratio_buckets '32,64;64,32' --random_flip "
    flags += "--caption_dropout 0.3 --lora_dropout 0.1 --max_train_steps 3 --checkpointing_steps 2 "
    train(tmp_path / "a", flags)
    resumed = f"--resume_from_checkpoint {tmp_path / 'a' / 'checkpoint-2'} "
    train(tmp_path / "b", flags + resumed + "--no_cache_latents --offload --gradient_checkpointing")
    assert_same(tmp_path / "a", tmp_path / "b")


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("name", tiny.WITH_CLIP)
def test_half_precision_keeps_fp32_adapters_in_the_encoders_too(name, tiny_model, tmp_path):
    precision = "bf16" if name in ("sd", "flux") else "fp16"  # test_device.py has every family in its usual one
    flags = flags_for(name, tiny_model(name)) + SAMPLES + f"--mixed_precision {precision} --train_batch_size 1"
    run = train(tmp_path, flags + " --num_validation_images 1 --resolution 16 --max_train_steps 3")
    assert {value.dtype for value in run.weights.live().values()} == {torch.float32}
    assert next(run.family.denoiser.parameters()).dtype == DTYPES[precision]
    assert any(value.any() for key, value in lora(tmp_path).items() if key.startswith("text_") and "lora_B" in key)


@pytest.mark.parametrize("name", ["sd3", "flux"])
def test_t5_leaves_while_clip_trains(name, tiny_model, tmp_path):
    run = train(tmp_path, flags_for(name, tiny_model(name)) + LINEAR)
    assert getattr(run.family.pipe, run.family.encoder_names[-1]) is None
    assert any(value.any() for key, value in lora(tmp_path).items() if key.startswith("text_") and "lora_B" in key)


@families
def test_the_stock_loader_takes_the_components_that_we_train(name, tiny_model):
    family = load(tiny_model(name))
    loadable = set(family.pipe._lora_loadable_modules) - {"text_conditioner", "transformer_2"}
    loadable -= {"text_encoder"} if "deepfloyd" in name or name == "chroma" else set()
    assert {family.denoiser_name, *family.clip_names} == loadable
    assert family.spare_tokens(PROMPT) > 0 > family.spare_tokens("xq " * (90_000 if name == "qwen21" else 300))


def test_sdxl_is_told_the_size_and_the_crop(tiny_model):
    family, seen = load(tiny_model("sdxl")), []
    family.denoiser.register_forward_pre_hook(lambda _, x, more: seen.append(more), with_kwargs=True)
    view = replace(VIEW, photo=Photo("", size=(900, 600)), top=7)
    family.predict(torch.zeros(1, 4, 8, 12), torch.tensor([5]), family.encode_prompt(PROMPT), [view])
    expected = family.pipe._get_add_time_ids((900, 600), (7, 0), (HEIGHT, WIDTH), torch.float32, 16)
    assert torch.equal(seen[0]["added_cond_kwargs"]["time_ids"], expected)


def test_clip_skip_equals_an_encoder_cut_short(tiny_model):
    pipe = stock(tiny_model("sd"))
    del pipe.text_encoder.encoder.layers[-1]
    expected = pipe.encode_prompt(PROMPT, "cpu", 1, False)[0]
    torch.testing.assert_close(
        load(tiny_model("sd"), "--clip_skip 1").encode_prompt(PROMPT)["prompt_embeds"], expected
    )


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    ("name", "flags", "settings"),
    [
        ("sdxl", "--clip_skip 1", {"clip_skip": 1}),
        ("sd3", "--clip_skip 1 --max_sequence_length 20", {"clip_skip": 1, "max_sequence_length": 20}),
        ("flux", "--guidance_scale 1.5 --max_sequence_length 20", {"guidance_scale": 1.5, "max_sequence_length": 20}),
        ("klein", "--text_encoder_out_layers 1 2 3", {"text_encoder_out_layers": (1, 2, 3)}),
        ("flux2", "--text_encoder_out_layers 1 2 3 --guidance_scale 1", {"text_encoder_out_layers": (1, 2, 3)}),
        ("flux3", "--max_sequence_length 30", {"max_sequence_length": 30}),
        ("flux3", "--text_encoder_out_layers 1 2 3 4 5 6 7 8", {"text_encoder_out_layers": range(1, 9)}),
        ("anima", "--max_sequence_length 5", {"max_sequence_length": 5}),
        ("wan", "--max_sequence_length 20", {"max_sequence_length": 20}),
        ("chroma", "--max_sequence_length 20", {"max_sequence_length": 20}),
        ("qwen_image", "--max_sequence_length 5", {"max_sequence_length": 5, "true_cfg_scale": 1}),
    ],
)
def test_a_familys_flags_reach_the_denoiser_as_the_pipelines_arguments_do(name, flags, settings, tiny_model):
    pipe, family, inputs = stock(tiny_model(name)), load(tiny_model(name), flags), []

    def note(denoiser, given, more):
        inputs.append(inspect.signature(denoiser.forward).bind(*given, **more).arguments)

    for denoiser in (getattr(pipe, family.denoiser_name), family.denoiser):
        denoiser.register_forward_pre_hook(note, with_kwargs=True)
    stock_picture(pipe, name, **{"guidance_scale": 1} | settings)
    latents = family.encode_image(torch.zeros(1, 3, 32, 32))[0]
    family.predict(latents, torch.tensor([1.0]), family.encode_prompt(PROMPT), [VIEW])
    for key in ("encoder_hidden_states", "guidance"):
        torch.testing.assert_close(inputs[-1].get(key), inputs[0].get(key))


def test_length_and_attention_mask_flags_reach_the_encoder(tiny_model):
    pipe = stock(tiny_model("sd"))
    pipe.tokenizer.model_max_length, pipe.text_encoder.config.use_attention_mask = 30, True
    family = load(tiny_model("sd"), "--tokenizer_max_length 30 --text_encoder_use_attention_mask")
    expected = pipe.encode_prompt(PROMPT, "cpu", 1, False)[0]
    torch.testing.assert_close(family.encode_prompt(PROMPT)["prompt_embeds"], expected)


def test_chromas_mask_weighs_the_padding_down_as_the_pipelines_does_and_hides_none(tiny_model):
    family, noisy, time = load(tiny_model("chroma")), torch.ones(1, 4, 4, 4), torch.tensor([0.5])
    text = family.encode_prompt(PROMPT)
    other = text | {"prompt_embeds": text["prompt_embeds"] * text["prompt_attention_mask"][..., None]}
    assert not torch.allclose(family.predict(noisy, time, text, [VIEW]), family.predict(noisy, time, other, [VIEW]))


def test_krea_caches_no_padding_and_has_its_scripts_rank_and_rate(tiny_model, tmp_path):
    flags = f"--pretrained_model_name_or_path {tiny_model('krea2')} --resolution 16 "
    run = train(tmp_path / "a", flags)
    assert (run.args.rank, run.args.lora_alpha, metrics(run.folder)[0]["lr"]) == (32, 32, 3e-4)
    assert run.cache.text(PROMPT)["prompt_embeds_mask"].all()
    run_words(["--config", tmp_path / "a" / "config.yaml", "--output_dir", tmp_path / "b"])
    assert_same(tmp_path / "a", tmp_path / "b")
    assert train(tmp_path / "c", flags + "--rank 4").args.rank == 4


@pytest.mark.slow
def test_kreas_norms_stay_in_fp32_when_it_comes_from_one_file(tiny_model, tmp_path):
    base, flags = tiny_model("krea2"), "--resolution 16 --mixed_precision bf16 --pretrained_model_name_or_path "
    file = base / "transformer" / "diffusion_pytorch_model.safetensors"
    runs = (
        train(tmp_path / "a", f"{flags} {base}"),
        train(tmp_path / "b", f"{flags} {file} --single_file_config {base}"),
    )
    folder, single = ({name: x.dtype for name, x in run.family.denoiser.named_parameters()} for run in runs)
    assert single == folder and folder["transformer_blocks.0.norm1.weight"] == torch.float32
    assert_same(tmp_path / "a", tmp_path / "b")


def test_the_later_forks_own_flags_are_answered_by_name(capsys):
    with pytest.raises(trainer.UserError, match="--validation_model_path is not supported.* dreambooth-compare"):
        options("--validation_model_path turbo")
    assert options("--validation_num_inference_steps 8").validation_inference_steps == 8
    options("--remote_text_encoder").warn_of_idle_flags({"remote_text_encoder"})
    assert "--remote_text_encoder has no effect here" in capsys.readouterr().out


KLEIN_4B = {"num_layers": 5, "num_single_layers": 20, "num_attention_heads": 24, "guidance_embeds": False}


@pytest.mark.parametrize(
    ("family", "model", "shape", "layers"),
    [
        (trainer.StableDiffusion, "UNet2DConditionModel", {"cross_attention_dim": 768}, 16 * 2 * 4),
        (StableDiffusionXL, "UNet2DConditionModel", SDXL_UNET, 70 * 2 * 4),
        (StableDiffusion3, "SD3Transformer2DModel", {"num_layers": 24}, 24 * 8 - 1),
        (Flux, "FluxTransformer2DModel", {}, 19 * 12 + 38 * 3),
        (ZImage, "ZImageTransformer2DModel", {}, (30 + 2 + 2) * 4),
        (QwenImage, "QwenImageTransformer2DModel", {}, 60 * 4),
        (Flux2Klein, "Flux2Transformer2DModel", KLEIN_4B, 5 * 4 + 20 * 2),
        (Flux2Klein, "Flux2Transformer2DModel", {"num_layers": 8, "num_single_layers": 24}, 8 * 4 + 24 * 2),
        (Flux2, "Flux2Transformer2DModel", {}, 8 * 4 + 48 * 2),
        (Chroma, "ChromaTransformer2DModel", {}, 19 * 12 + 38 * 4),
        (Krea2, "Krea2Transformer2DModel", {}, (28 + 4) * 7 + 8),
        (QwenImage21, "QwenImage21Transformer2DModel", {}, 32 * 4),
        (Anima, "CosmosTransformer3DModel", {"num_attention_heads": 16}, 28 * 2 * 4),
        (Flux3, "Flux3Transformer2DModel", {}, (5 + 5 + 28) * 6),  # none for the references, without pairs
        (Wan, "WanTransformer3DModel", {}, 40 * 2 * 4),
    ],
)
def test_default_targets_at_real_size(family, model, shape, layers):
    with torch.device("meta"):
        denoiser = getattr(diffusers, model)(**shape)
    assert len(trainer.find_targets(denoiser, options("", family), family)) == layers
