"""Placement, memory and reads, as the simulated device sees them. Run with: pytest --simulated tests/simulated"""

import json
import logging
import re
import sys
import warnings

import bitsandbytes
import diffusers
import numpy as np
import psutil
import pytest
import real_shapes
import tiny
import torch
import transformers
from matplotlib import cbook
from PIL import Image
from runs import (
    DATA,
    KOHYA,
    LINEAR,
    ROOT,
    SAMPLES,
    assert_same,
    each,
    lora,
    metrics,
    pairs,
    prior,
    program_of_the_card,
    train,
    trainer,
)
from safetensors.torch import load_file
from simulated_device import METER, without_values

from dreambooth_tools.cli.captioner import QUESTIONS, Captioner
from dreambooth_tools.memory.swapping import move_model
from dreambooth_tools.reports.snippet import usage_snippet
from dreambooth_tools.sampling.scores import Embedder
from dreambooth_tools.utils.basics import DTYPES
from dreambooth_tools.utils.devices import release_memory

pytestmark = [
    pytest.mark.skipif("not config.getoption('--simulated')", reason="needs pytest --simulated"),
    pytest.mark.usefixtures("no_plot", "empty_device"),
]
GIB = 2**30
ROWS = {"sd": "SD 1", "sdxl": "SDXL", "sd3": "SD 3", "flux": "FLUX.1", "z_image": "Z-Image", "klein": "FLUX.2 klein"}
ROWS |= {"qwen_image": "Qwen-Image", "deepfloyd": "DeepFloyd IF I ", "deepfloyd2": "DeepFloyd IF II"}
ROWS |= {"flux2": "FLUX.2 dev", "chroma": "Chroma", "krea2": "Krea 2", "kontext": "FLUX.1 Kontext"}
ROWS |= {"qwen_edit": "Qwen-Image-Edit ", "qwen_edit_plus": "Qwen-Image-Edit "}
ROWS |= {"qwen21": "Qwen-Image 2.1", "anima": "Anima", "flux3": "FLUX.3", "wan": "Wan 2.1"}


def documented(name):
    """The flags that docs/reference/families.md starts a family with."""
    return (
        re.search(rf"^\| {ROWS[name]}.*?`(--.*?)`", (ROOT / "docs" / "reference" / "families.md").read_text(), re.M)[1]
        + " "
    )


def size_of(part):
    return sum(path.stat().st_size for path in (DATA / "base" / part).glob("*.safetensors"))


# The device itself


def test_the_device_refuses_what_cuda_refuses():
    here = torch.ones(3, device="sim")
    for mistake in (lambda: here + torch.ones(3), lambda: torch.ones(3)[here.long()], here.numpy):
        with pytest.raises((RuntimeError, TypeError), match="device"):
            mistake()
    with pytest.raises(RuntimeError, match="generator"):
        torch.randn(3, device="sim", generator=torch.Generator())
    with pytest.raises(RuntimeError, match="dtype"):
        here[None].half() @ here[:, None]
    with pytest.raises(RuntimeError, match="mask of dtype"):
        torch.nn.functional.scaled_dot_product_attention(*[here.half().view(1, 1, 1, 3)] * 3, here[None, :1])
    assert (here * torch.tensor(2.0))[torch.tensor([0])].tolist() == [2]


@pytest.mark.parametrize("read", [int, bool, torch.Tensor.tolist, torch.Tensor.nonzero, lambda x: x.to("cpu")])
def test_the_device_counts_each_way_to_read(read):
    read(torch.ones(1, device="sim"))
    assert METER.reads.total() == 1


def test_the_device_keeps_the_conjugates_that_a_rotary_embeddings_gradient_needs():
    def results(device):
        x, turn = torch.tensor([[1.0, 2.0]], device=device, requires_grad=True), torch.tensor([1 + 3j]).to(device)
        torch.view_as_real(torch.view_as_complex(x) * turn)[0, 1].backward()
        return x.grad.tolist(), turn.conj().cpu().tolist(), (turn.conj().imag + 1).tolist()

    assert results("sim") == results("cpu") == ([[3, 1]], [1 - 3j], [-2])


def test_the_device_follows_cudas_autocast():
    x = torch.ones(2, 2, device="sim")
    with torch.autocast("sim", torch.float16):
        assert (x @ x).dtype == torch.float16
        assert torch.nn.functional.layer_norm(x.half(), [2]).dtype == x.half().softmax(0).dtype == torch.float32


def test_the_device_leaves_diffusers_its_check_of_a_4bit_model_in_main_memory():
    settings = diffusers.BitsAndBytesConfig(load_in_4bit=True)
    with pytest.raises(ValueError, match="dispatched on the CPU"):
        diffusers.UNet2DConditionModel.from_pretrained(
            DATA / "base" / "unet", quantization_config=settings, device_map={"": "cpu"}
        )


def test_the_device_counts_bytes_alike_with_and_without_values():
    def peak():
        METER.reset()
        x = torch.ones(1, 2, 1024, 32).to("sim").requires_grad_()
        torch.nn.functional.scaled_dot_product_attention(x, x, x).sum().backward()
        return METER.peak - start, METER.copied_in

    start, size = METER.held, 2 * 1024 * 32 * 4
    with without_values():
        counted = peak()
    assert peak() == counted and counted[1] == size and 3 * size < counted[0] < 8 * size  # the scores would be 32
    assert METER.held == start


def test_a_valueless_tensors_copy_is_counted_but_takes_no_main_memory():
    process, counted = psutil.Process(), METER.valueless_on_host
    with without_values():
        on_device = torch.ones(2**13, device="sim").expand(2**12, -1)
        before = process.memory_info().rss
        copies = [on_device.cpu() for _ in range(8)]  # 1 GiB
    assert process.memory_info().rss - before < GIB / 16 and not copies[-1].any()
    assert METER.valueless_on_host == counted + GIB
    copies.clear()
    assert METER.valueless_on_host == counted


# The trainer on it


@each(tiny.PIPELINES | tiny.EDITORS, quick=["z_image"])
def test_each_familys_documented_command(name, tiny_model, tmp_path):
    flags = documented(name) + SAMPLES + f"--pretrained_model_name_or_path {tiny_model(name)} --resolution 16 "
    flags += f"--validation_images {DATA / 'subject' / '0.png'} " * (name == "deepfloyd2")
    flags += "--train_text_encoder " * (name in tiny.WITH_CLIP)
    flags += pairs(DATA / "subject" / "0.png") * (name not in tiny.PIPELINES)
    run = train(tmp_path, flags + "--num_validation_images 1 --max_train_steps 3 --learning_rate 1e-2")
    assert {weight.device.type for weight in run.family.denoiser.parameters()} == {"sim"}
    assert DTYPES[run.args.mixed_precision] in {weight.dtype for weight in run.family.denoiser.parameters()}
    assert {weight.dtype for weight in run.weights.live().values()} == {torch.float32}
    assert any(value.any() for key, value in lora(tmp_path).items() if "lora_B" in key)
    before, after = (np.asarray(Image.open(path)) for path in sorted(tmp_path.glob("samples/*")))
    assert before.std() > 1 and not np.array_equal(before, after)


@pytest.mark.slow
@pytest.mark.oldest
def test_a_run_with_everything_on_equals_the_cpus(tiny_model, tmp_path, request):
    flags = LINEAR + SAMPLES + f"--subject_score_model {tiny_model('dino')} --prompt_score_model {tiny_model('clip')} "
    flags += (
        f"--train_text_encoder --ema_decay 0.5 --mask_dir {DATA / 'masks'} --validation_data_dir {DATA / 'masks'} "
    )
    flags += "--snr_gamma 5 --offload " + prior(tmp_path / "class", 2)
    run = train(tmp_path / "device", flags)
    assert METER.held < size_of("unet") + size_of("text_encoder") + 5 * sum(
        x.nbytes for x in lora(run.folder).values()
    )
    request.getfixturevalue("on_cpu")
    METER.reset()
    train(tmp_path / "cpu", flags)
    assert METER.copied_in == 0
    assert_same(tmp_path / "device", tmp_path / "cpu", 1e-5)
    for name in ("loss", "val_loss", "subject_score", "prompt_score"):
        assert metrics(tmp_path / "device")[-1][name] == pytest.approx(metrics(tmp_path / "cpu")[-1][name], abs=1e-3)


def test_a_scorer_is_on_the_device_only_while_it_works(tiny_model):
    embedder, start = Embedder(tiny_model("dino"), torch.device("sim")), METER.held
    embedder.images([Image.open(DATA / "subject" / "0.png")])
    assert METER.peak - start > embedder.model.num_parameters() * 4 and METER.held == start


@pytest.mark.evaluation
def test_a_real_captioner_describes_a_photo_on_the_device(real_model):
    captioner = Captioner(real_model("HuggingFaceTB/SmolVLM-500M-Instruct"), "--model", None)
    assert (captioner.model.device.type, captioner.model.dtype) == ("sim", torch.bfloat16)
    portrait = Image.open(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))
    clothes = captioner(portrait, QUESTIONS["person"], "woman")[0]
    assert any(word in clothes for word in ("uniform", "blazer", "jacket")), clothes


@pytest.mark.slow
def test_fp16_skips_the_steps_that_overflow_and_resumes_exactly(tmp_path, monkeypatch):
    compute_loss = trainer.compute_loss
    monkeypatch.setattr(trainer, "compute_loss", lambda *given: 400 * compute_loss(*given))
    flags = "--mixed_precision fp16 --resolution 16 --max_train_steps 12 --checkpointing_steps 10 --logging_steps 1 "
    run = train(tmp_path / "a", flags)
    skipped = sum(line["grad_norm"] is None for line in metrics(tmp_path / "a"))
    assert 0 < skipped < 12 and run.optimizer.scaler.get_scale() == 2 ** (16 - skipped)
    assert {int(state["step"]) for state in run.optimizer.optimizers["denoiser"].state.values()} == {12 - skipped}
    train(tmp_path / "b", flags + f"--resume_from_checkpoint {tmp_path / 'a' / 'checkpoint-10'}")
    assert_same(tmp_path / "a", tmp_path / "b")


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("flags", ["--gradient_accumulation_steps 2 --ema_decay 0.9", "--mixed_precision fp16"])
def test_a_step_reads_from_the_device_once(flags, per_step, tmp_path):
    train(tmp_path, flags + " --max_train_steps 3 --train_text_encoder")
    assert per_step("reads") == [1, 1]


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("flags", ["--offload", "--offload --no_cache_latents", ""])
def test_what_is_on_the_device_together(flags, held_at, tmp_path):
    train(tmp_path / "out", SAMPLES + prior(tmp_path / "class", 1) + "--resolution 8 --train_batch_size 1 " + flags)
    unet, encoder, vae = map(size_of, ("unet", "text_encoder", "vae"))
    assert 0.9 * encoder < min(held_at["CLIPTextModel"]) and max(held_at["CLIPTextModel"]) < unet
    assert 0.9 * vae < min(held_at["Encoder"]) and max(held_at["Encoder"]) < unet
    assert (max(held_at["Decoder"]) < unet) == ("--offload" in flags)
    assert 0.9 * unet < min(held_at["UNet2DConditionModel"]) < unet + min(encoder, vae) / 2


@pytest.mark.slow
def test_offload_never_moves_what_trains(tmp_path, monkeypatch):
    """DDP hooks each parameter's gradient accumulator, which a parameter loses when it changes device."""
    accumulators, fired = [], []

    def hook_as_ddp_does(run):
        for parameter in run.weights.parameters.values():
            accumulators.append(torch.autograd.graph.get_gradient_edge(parameter).node)
            accumulators[-1].register_hook(lambda *_: fired.append(1))

    monkeypatch.setattr(trainer, "before_training", hook_as_ddp_does)
    flags = "--offload --no_cache_latents --gradient_accumulation_steps 2 --validation_prompt 'a --m 0' "
    train(tmp_path, flags + SAMPLES + "--resolution 16")
    assert len(fired) == 2 * 2 * len(accumulators) > 0


def test_encoders_are_dropped_where_they_are(tmp_path):
    train(tmp_path, "--resolution 16 --rank 1 --mixed_precision bf16")  # once cast, they have no file to go back to
    assert METER.copied_in > (size_of("unet") + size_of("text_encoder")) / 2
    beside_the_vae = METER.copied_out - size_of("vae") / 2  # which is kept, for a loss that decodes
    assert beside_the_vae < size_of("text_encoder") / 2  # less than it takes in bf16


@pytest.mark.quick_cases(1)
@pytest.mark.oldest
@pytest.mark.parametrize("flags", ["--offload --no_cache_latents", "--gpu_memory_gb 0.05"])
def test_frozen_weights_leave_the_device_for_their_file_and_not_for_a_copy(flags, tmp_path):
    train(tmp_path, SAMPLES + "--resolution 16 --rank 1 --num_validation_images 1 " + flags)
    assert METER.copied_in > 2 * size_of("unet") and METER.copied_out < size_of("unet") / 10


@pytest.mark.parametrize("change", [lambda data: data.mul_(2), torch.Tensor.double, torch.Tensor.flatten])
def test_a_frozen_weight_that_was_changed_on_the_device_leaves_it_changed(change):
    vae = diffusers.AutoencoderKL.from_pretrained(DATA / "base" / "vae").requires_grad_(False)
    weight = vae.encoder.conv_in.weight
    expected = change(weight.clone())
    move_model(vae, "sim")
    weight.data = change(weight.data)  # as peft does when it merges a LoRA
    move_model(vae, "cpu")
    torch.testing.assert_close(weight.data, expected, rtol=0, atol=0)


def test_past_a_full_cache_the_denoiser_moves_once_a_batch(per_step, tmp_path):
    train(tmp_path, "--offload --cache_budget_gb 0 --train_batch_size 5 --max_train_steps 3 --resolution 16")
    everything = size_of("unet") + size_of("text_encoder") + size_of("vae")
    assert per_step("in") == per_step("in")[:1] * 2 == pytest.approx([everything] * 2, rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("bits", ["4bit", "8bit", "file"])
def test_a_quantized_base_leaves_the_device_whole_and_quietly(bits, held_at, tmp_path, caplog):
    (tmp_path / "bnb.json").write_text(json.dumps({"load_in_4bit": True, "bnb_4bit_use_double_quant": True}))
    flag = f"--bnb_quantization_config_path {tmp_path / 'bnb.json'}" if bits == "file" else f"--quantize {bits}"
    flags = SAMPLES + "--max_train_steps 1 --num_validation_images 1 --offload --mixed_precision bf16 --resolution 16 "
    train(tmp_path / "plain", flags)
    plain = held_at.pop("Decoder")
    release_memory()
    with warnings.catch_warnings(record=True) as warned, caplog.at_level(logging.WARNING):
        run = train(tmp_path / "quantized", flags + flag)
    assert held_at["Decoder"] == pytest.approx(plain, abs=4096)
    assert "MatMul8bitLt" not in caplog.text + str([each.message for each in warned])
    kind = bitsandbytes.nn.Linear8bitLt if bits == "8bit" else bitsandbytes.nn.Linear4bit
    assert isinstance(run.family.denoiser.mid_block.attentions[0].transformer_blocks[0].attn1.to_q.base_layer, kind)
    expected = metrics(tmp_path / "plain")[0]["loss"]
    assert metrics(tmp_path / "quantized")[0]["loss"] == pytest.approx(expected, rel=0.3)


@pytest.mark.slow
@pytest.mark.oldest
def test_gradient_checkpointing_lowers_the_peak(tmp_path, monkeypatch):
    rises = []
    monkeypatch.setattr(trainer, "before_training", lambda _: (METER.reset(), rises.append(-METER.held)))
    monkeypatch.setattr(trainer, "after_step", lambda *_: rises.append(rises.pop() + METER.peak))
    for flags in ("", "--gradient_checkpointing", "--no_train_unet", "--no_train_unet --gradient_checkpointing"):
        train(tmp_path, "--max_train_steps 1 --train_text_encoder " + flags)
        release_memory()
    assert rises[1] < 0.6 * rises[0] and rises[3] < 0.6 * rises[2]


@pytest.mark.skipif(not hasattr(transformers.PreTrainedModel, "kernels_mode"), reason="older ones fetch on request")
@pytest.mark.parametrize("asked", [False, True])
def test_no_kernel_is_fetched_unless_the_user_asks(asked, tmp_path, monkeypatch):
    fetched = []
    # The real one would fetch native code. Whether it is called is all that counts here.
    monkeypatch.setattr(transformers.modeling_utils, "kernelize", lambda *given, **_: fetched.append(1))
    monkeypatch.setenv("USE_HUB_KERNELS", "YES")
    if not asked:
        monkeypatch.delenv("USE_HUB_KERNELS")
    train(tmp_path, "--train_text_encoder --max_train_steps 1 --resolution 8")
    assert bool(fetched) == asked


def test_on_mps_sdxl_decodes_in_fp32(tiny_model, tmp_path, monkeypatch):
    # Only the pipeline is told that this is a Mac, since its own branch for that is what would round the VAE.
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: sys._getframe(1).f_code.co_name == "__call__")
    flags = f"--pretrained_model_name_or_path {tiny_model('sdxl')} --mixed_precision fp16 --resolution 16 "
    run = train(tmp_path, flags + SAMPLES + "--max_train_steps 1")
    stored = diffusers.AutoencoderKL.from_pretrained(tiny_model("sdxl"), subfolder="vae")
    torch.testing.assert_close(run.family.pipe.vae.state_dict(), stored.state_dict(), rtol=0, atol=0)


@pytest.mark.quick_cases(1)
@pytest.mark.oldest
@pytest.mark.parametrize("flags", ["--mixed_precision bf16", "--mixed_precision fp16 --quantize 4bit --offload"])
def test_the_printed_snippet_draws_as_the_run_did(flags, tiny_model, tmp_path, monkeypatch):
    flags += f" --pretrained_model_name_or_path {tiny_model('flux')} --validation_width 48 --max_train_steps 1"
    run, names = train(tmp_path, flags + " --validation_inference_steps 3"), {}
    monkeypatch.chdir(tmp_path)
    exec(program_of_the_card(tmp_path), names)
    pipe = names["pipe"]
    assert (pipe.text_encoder.dtype, pipe.num_timesteps, names["picture"].size) == (run.family.dtype, 3, (48, 32))
    assert getattr(pipe.transformer, "is_quantized", False) == ("4bit" in flags)
    assert hasattr(pipe.text_encoder, "_hf_hook") == ("--offload" in flags)
    assert pipe._execution_device.type == "sim"


def test_after_running_out_of_memory_the_device_is_free_for_another_run(tmp_path, monkeypatch):
    monkeypatch.setattr(METER, "capacity", 4 * size_of("unet"))
    monkeypatch.setattr("dreambooth_tools.memory.search.more_frugal", lambda *_: None)  # as if all were on
    with pytest.raises(torch.OutOfMemoryError) as kept:  # as a notebook keeps the last error
        train(tmp_path, "--train_batch_size 16 --mixed_precision no --center_crop")
    assert METER.held < 20_000 and "compute_loss" in kept.value.__notes__[0]
    assert train(tmp_path, "--train_batch_size 1 --mixed_precision bf16").progress.step == 2


# At real sizes, without values


def train_at_real_size(name, folder, flags):
    base = real_shapes.save_sparse_base(name, folder / "base")
    with without_values():
        return train(folder / "out", f"--pretrained_model_name_or_path {base} --max_train_steps 1 {flags}")


@pytest.mark.slow
def test_a_quantized_flux_waits_off_the_device_while_t5_works(held_at, tmp_path):
    run = train_at_real_size("flux", tmp_path, documented("flux") + "--resolution 512")
    assert 8.8 * GIB < max(held_at["T5EncoderModel"]) < 9.3 * GIB
    assert 5.5 * GIB < METER.peak < 8 * GIB  # since training began
    assert METER.copied_out < 7 * GIB  # the transformer as it is quantized, and not T5
    assert "enable_model_cpu_offload" in usage_snippet(run, "", str)


@pytest.mark.slow
def test_deepfloyds_documented_command_fits_12_gib(tmp_path, monkeypatch):
    monkeypatch.setattr(METER, "capacity", 11.5 * GIB)
    flags = documented("deepfloyd") + "--final_validation_prompt a --validation_inference_steps 1"
    assert train_at_real_size("deepfloyd", tmp_path, flags).family.denoiser.num_parameters() > 4.3e9
    assert len(list(tmp_path.glob("out/samples/*"))) == 4


def test_a_transformer_in_one_file_is_quantized_as_its_folder_is(tiny_model, tmp_path):
    folder, flags = tiny_model("flux"), "--quantize 4bit --mixed_precision bf16 --pretrained_model_name_or_path "
    train(tmp_path / "a", flags + str(folder))
    run = train(
        tmp_path / "b", flags + f"{next(folder.glob('transformer/*.safetensors'))} --single_file_config {folder}"
    )
    assert_same(tmp_path / "a", tmp_path / "b")
    assert any(isinstance(layer, bitsandbytes.nn.Linear4bit) for layer in run.family.denoiser.modules())


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["--quantize 4bit --blocks_to_swap 2", "--quantize 8bit"])
def test_a_dora_on_a_quantized_base_is_exported_for_comfyui(flags, tiny_model, tmp_path):
    train(tmp_path, f"--pretrained_model_name_or_path {tiny_model('flux')} --use_dora --mixed_precision bf16 {flags}")
    tensors = load_file(tmp_path / KOHYA)
    for key, magnitude in lora(tmp_path).items():
        if "magnitude" in key:  # two small steps have hardly changed a norm
            rescaled = tensors[key.replace("lora_magnitude_vector", "dora_scale")].flatten()
            torch.testing.assert_close(rescaled, magnitude, rtol=0.01, atol=0)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    "flags",
    [
        "--mixed_precision bf16 --blocks_to_swap 1 --gradient_checkpointing",
        "--mixed_precision fp16 --lokr_full_rank --train_text_encoder",
        "--mixed_precision bf16 --quantize int8",
    ],
)
def test_a_lokr_trains_and_samples_on_the_device(flags, tiny_model, tmp_path):
    train(tmp_path, f"--pretrained_model_name_or_path {tiny_model('flux')} --adapter lokr {SAMPLES} {flags}")
    factors = lora(tmp_path)
    assert all(value.isfinite().all() for value in factors.values())
    assert np.mean([value.any() for value in factors.values()]) > 0.9


def test_masks_are_made_on_the_device_which_is_then_free(photos, tiny_model, tmp_path, held_at):
    flags = f"--instance_data_dir {photos} --subject_score_model {tiny_model('dino')} "
    train(tmp_path / "out", flags + f"--mask_missing --mask_model {tiny_model('sam')}")
    assert len(list((tmp_path / "out" / "masks").iterdir())) == 5 and held_at["Sam2Model"][0] > 0
    with_masker = held_at.pop("UNet2DConditionModel")[0]
    release_memory()
    METER.held = 0
    train(tmp_path / "again", flags + f"--mask_dir {tmp_path / 'out' / 'masks'}")
    assert with_masker == held_at["UNet2DConditionModel"][0]
