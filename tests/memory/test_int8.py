"""--quantize int8, on the CPU. tests/simulated/test_job.py has it on a device."""

import copy
import functools
import shutil
from pathlib import Path

import int8_cost
import peft
import pytest
import torch
from forked import finish, two_processes
from runs import (
    DATA,
    LINEAR,
    SAMPLES,
    SCRIPT,
    assert_same,
    each,
    lora,
    train,
    trainer,
    watch_gradients,
    words,
)
from torch._dynamo.utils import counters

from dreambooth_tools.memory.fused import fuse_lora_layers
from dreambooth_tools.memory.int8 import Int8Linear, quantize_layer
from dreambooth_tools.models.quantization import layers_to_quantize

pytestmark = pytest.mark.usefixtures("no_plot", "on_cpu")
CPU = torch.device("cpu")
INT8 = " --quantize int8 "
FAMILIES = ["sd", "sdxl", "sd3", "flux", "z_image", "qwen_image", "klein", "flux2", "chroma", "krea2"]


def error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def uneven_layer(dtype=torch.float32):
    """Its output channels differ in size a thousandfold, which one scale for all would not survive."""
    torch.manual_seed(0)
    layer = torch.nn.Linear(64, 40).requires_grad_(False)
    layer.weight *= torch.logspace(-2, 1, 40)[:, None]
    return layer.to(dtype)


@pytest.mark.oldest
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("rows", [1, 16, 17, 50])
def test_each_channel_and_each_token_is_within_rounding_in_both_passes(rows, dtype):
    plain = uneven_layer(dtype)
    plain.bias.zero_()
    quantize_layer(layer := copy.deepcopy(plain), CPU)
    x = (torch.randn(1, rows, 64) * torch.logspace(-1, 1, rows)[:, None]).to(dtype).requires_grad_()
    grad = torch.randn(1, rows, 40).to(dtype)
    y = layer(x)
    (grad_x,) = torch.autograd.grad(y, x, grad)
    expected = x.double() @ plain.weight.double().T
    assert layer.weight.dtype == torch.int8 and y.dtype == grad_x.dtype == dtype
    sizes = plain.weight.double().norm(dim=1) * x.double().norm(dim=2, keepdim=True) / 8
    assert ((y - expected) / sizes).abs().max() < 0.05
    assert error(grad_x, grad.double() @ plain.weight.double()) < 0.02


def test_an_overflow_stays_one_and_zeros_stay_zero():
    quantize_layer(layer := uneven_layer(), CPU)
    x = torch.zeros(20, 64)
    x[1, 0] = torch.inf
    y = layer(x)
    assert torch.equal(y[0], layer.bias) and not y[1].isfinite().any() and y[2:].isfinite().all()


def test_a_bias_can_train():
    quantize_layer(layer := uneven_layer(), CPU)
    layer.bias.requires_grad_(True)
    layer(torch.randn(20, 64)).sum().backward()
    assert torch.equal(layer.bias.grad, torch.full([40], 20.0))


def test_a_fused_adapter_gives_pefts_gradients():
    quantize_layer(layer := uneven_layer(torch.float64), CPU)
    config = peft.LoraConfig(r=4, target_modules=["0"], init_lora_weights=False)
    plain = peft.inject_adapter_in_model(config, torch.nn.Sequential(layer)).double()
    fuse_lora_layers(tuned := copy.deepcopy(plain), torch.float64)
    x, results = torch.randn(2, 10, 64, dtype=torch.float64, requires_grad=True), []
    for model in (plain, tuned):
        y, trained = model(x), [weight for weight in model.parameters() if weight.requires_grad]
        results.append([y, *torch.autograd.grad(y.square().sum(), [x, *trained])])
    torch.testing.assert_close(*results, rtol=1e-6, atol=1e-6)
    assert "FusedLoRA" in str(tuned(x).grad_fn.next_functions)


@pytest.mark.oldest
@each(FAMILIES, quick=["flux"])
def test_each_family_trains_and_samples_near_its_plain_gradient(name, tiny_model, tmp_path, monkeypatch):
    gradients = watch_gradients(monkeypatch)
    flags = f"--pretrained_model_name_or_path {tiny_model(name)} --max_train_steps 1 " + SAMPLES
    plain = train(tmp_path / "plain", flags).family.denoiser
    denoiser = train(tmp_path / "int8", flags + INT8).family.denoiser
    expected = {name for name in layers_to_quantize(plain) if "lora_" not in name}
    assert expected and {name for name, layer in denoiser.named_modules() if type(layer) is Int8Linear} == expected
    assert 0 < error(gradients[1], gradients[0]) < 0.1
    assert lora(tmp_path / "int8").keys() == lora(tmp_path / "plain").keys()


@pytest.mark.slow
def test_outliers_cost_some_of_the_cosine():
    plain, with_outliers = (int8_cost.cosine(DATA / "flow_base", 32, factor) for factor in (1, 64))
    assert 0.3 < with_outliers < plain and plain > 0.99


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="reads Linux's list of mappings")
def test_the_weights_are_in_a_file_that_leaves_no_trace(tmp_path):
    run = train(tmp_path / "out", INT8 + f"--cache_dir {tmp_path / 'cache'}")
    (line,) = (line for line in Path("/proc/self/maps").read_text().splitlines() if str(tmp_path / "cache") in line)
    mapped = range(*(int(address, 16) for address in line.split()[0].split("-")))
    weights = [weight for weight in run.family.denoiser.parameters() if weight.dtype == torch.int8]
    assert weights and all(weight.data_ptr() in mapped for weight in weights)
    assert not list((tmp_path / "cache").iterdir())


@pytest.mark.oldest
@pytest.mark.slow
def test_a_single_file_checkpointing_and_a_resume_change_no_bit(tiny_model, tmp_path):
    base = shutil.copytree(tiny_model("flux"), tmp_path / "base")
    flags = INT8 + f"--pretrained_model_name_or_path {base} --mixed_precision bf16 --checkpointing_steps 1 "
    train(tmp_path / "plain", flags)
    file = (
        f"--pretrained_model_name_or_path {next(base.glob('transformer/*.safetensors'))} --single_file_config {base}"
    )
    resume = f"--resume_from_checkpoint {tmp_path / 'plain' / 'checkpoint-1'}"
    for number, more in enumerate([file, "--gradient_checkpointing", resume]):
        train(tmp_path / str(number), flags + more)
        assert_same(tmp_path / "plain", tmp_path / str(number))


@pytest.mark.slow
def test_two_processes_that_preserve_on_some_steps_equal_one(tmp_path):
    flags = LINEAR + INT8 + "--max_train_steps 4 --class_prompt ball --output_preservation_weight 1 "
    flags += "--output_preservation_interval 2 "
    train(tmp_path / "one", flags)
    for name, more in {"apart": "", "joint": "--joint_preservation"}.items():
        command = [SCRIPT, *words(tmp_path / name, flags + f"--train_batch_size 1 {more}")]
        finish(two_processes(command, tmp_path / "log"), tmp_path / "log")
        first, second = (
            torch.cat([value.flatten() for key, value in sorted(lora(tmp_path / each).items()) if "lora_B" in key])
            for each in ("one", name)
        )
        assert error(second, first) < 0.05  # a value that rounds the other way moves by a whole step of int8


@pytest.mark.slow
@pytest.mark.skipif("config.getoption('--simulated')", reason="nothing compiles for it")
def test_it_compiles_without_a_break(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    torch.compiler.reset()
    flags = LINEAR + INT8 + f"--pretrained_model_name_or_path {tiny_model('sd3')} --gradient_checkpointing "
    train(tmp_path / "a", flags)
    counters.clear()
    train(tmp_path / "b", flags + "--compile")
    assert counters["stats"]["unique_graphs"] and not counters["graph_break"]
    assert_same(tmp_path / "a", tmp_path / "b", 1e-5)


def test_what_cannot_be_had_in_int8_is_refused(tiny_model, tmp_path, no_model):
    with pytest.raises(trainer.UserError, match="A DoRA cannot train on --quantize int8"):
        train(tmp_path, INT8 + "--use_dora")
    with pytest.raises(trainer.UserError, match="no transformer blocks"):
        train(tmp_path, INT8 + f"--pretrained_model_name_or_path {tiny_model('deepfloyd')}")
