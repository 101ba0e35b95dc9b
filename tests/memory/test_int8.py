"""--quantize int8, on the CPU. tests/simulated/test_job.py has it on a device."""

import copy
import functools
import json
import shutil
from pathlib import Path
from unittest import mock

import int8_cost
import int8_traffic
import peft
import pytest
import torch
from forked import finish, two_processes
from runs import (
    LINEAR,
    SAMPLES,
    SCRIPT,
    assert_same,
    differ,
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
FAMILIES += ["qwen21", "anima", "flux3", "wan"]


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
@pytest.mark.parametrize(
    ("rows", "way"), [(1, "int8"), (16, "int8"), (17, "int8"), (50, "unrotated"), (50, "weight only")]
)
def test_each_channel_and_each_token_is_within_rounding_in_both_passes(rows, way, dtype):
    plain = uneven_layer(dtype)
    plain.bias.zero_()
    quantize_layer(layer := copy.deepcopy(plain), CPU, **int8_cost.WAYS[way])
    x = (torch.randn(1, rows, 64) * torch.logspace(-1, 1, rows)[:, None]).to(dtype).requires_grad_()
    grad = torch.randn(1, rows, 40).to(dtype)
    y = layer(x)
    (grad_x,) = torch.autograd.grad(y, x, grad)
    expected = x.double() @ plain.weight.double().T
    assert layer.weight.dtype == torch.int8 and y.dtype == grad_x.dtype == dtype
    sizes = plain.weight.double().norm(dim=1) * x.double().norm(dim=2, keepdim=True) / 8
    assert ((y - expected) / sizes).abs().max() < 0.05
    assert error(grad_x, grad.double() @ plain.weight.double()) < 0.02


@pytest.mark.parametrize("width", [1024, 320, 48])
def test_the_rotation_keeps_the_other_inputs_beside_one_that_is_256_times_as_large(width):
    torch.manual_seed(0)
    plain = torch.nn.Linear(width, 64, bias=False).requires_grad_(False)
    x = torch.randn(64, width)
    expected = plain(x)
    x[:, 0] *= 256
    plain.weight[:, 0] /= 256
    errors = {}
    for way, options in int8_cost.WAYS.items():
        quantize_layer(layer := copy.deepcopy(plain), CPU, **options)
        errors[way] = error(layer(x), expected)
    assert errors["unrotated"] > 0.3 and errors["int8"] < {1024: 0.08, 320: 0.15, 48: 0.3}[width]


def test_weights_alone_are_multiplied_in_floating_point(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "_int_mm", mock.Mock(side_effect=RuntimeError("as on a Mac")))
    gradients = watch_gradients(monkeypatch)
    train(tmp_path / "plain", "--max_train_steps 1")
    run = train(tmp_path / "stored", "--max_train_steps 1 --quantize int8_weight_only")
    assert any(weight.dtype == torch.int8 for weight in run.family.denoiser.parameters())
    assert 0 < error(gradients[1], gradients[0]) < 0.05
    with pytest.raises(trainer.UserError, match="Use --quantize int8_weight_only"):
        train(tmp_path / "multiplied", INT8)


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


@pytest.mark.parametrize("way", int8_cost.WAYS)
def test_a_fused_adapter_gives_pefts_gradients(way):
    quantize_layer(layer := uneven_layer(torch.float64), CPU, **int8_cost.WAYS[way])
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


@pytest.mark.evaluation
def test_a_loras_gradient_through_wide_blocks_survives_an_outlier_of_256_times(tmp_path):
    base = int8_cost.save_wide_flux(tmp_path)
    assert int8_cost.cosine(base, 256, "unrotated") < 0.95 and int8_cost.cosine(base, 256) >= 0.98


@pytest.mark.evaluation
@pytest.mark.skipif("config.getoption('--simulated')", reason="nothing compiles for it")
def test_compiled_its_rounding_and_its_scaling_are_one_kernel_each():
    x = torch.randn(512, 512, dtype=torch.bfloat16, requires_grad=True)
    layer = int8_traffic.make_layer("int8", 512)
    kernels, traffic = int8_traffic.compiled(layer, x)
    # Each pass rotates, rounds, multiplies and scales. One more builds the rotation, and one transposes the weight.
    assert kernels == 10 and traffic < int8_traffic.uncompiled(layer, x)[1] / 2.5


@pytest.mark.slow
@pytest.mark.skipif("config.getoption('--simulated')", reason="nothing compiles for it")
def test_compiled_no_weight_is_kept_in_floating_point_for_the_backward_pass():
    saved = []
    torch.compiler.reset()
    layer = torch.compile(int8_traffic.make_layer("int8_weight_only", 64), backend="aot_eager_decomp_partition")
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        layer(torch.randn(20, 64, dtype=torch.bfloat16, requires_grad=True))
    assert [each.dtype for each in saved if each.numel() == 64 * 64] == [torch.int8]


@pytest.mark.slow
def test_a_run_that_began_without_the_rotation_resumes_without_it(tmp_path):
    flags = INT8 + "--checkpointing_steps 1 --max_train_steps 3 "
    train(tmp_path / "then", flags + "--no_int8_rotation")
    path = tmp_path / "then" / "checkpoint-1" / "state.json"
    state = json.loads(path.read_text())
    del state["options"]["int8_rotation"]
    path.write_text(json.dumps(state))
    train(tmp_path / "now", flags + f"--resume_from_checkpoint {path.parent}")
    train(tmp_path / "again", flags + f"--resume_from_checkpoint {tmp_path / 'now' / 'checkpoint-2'}")
    train(tmp_path / "new", flags)
    assert_same(tmp_path / "then", tmp_path / "now")
    assert_same(tmp_path / "then", tmp_path / "again")
    assert differ(tmp_path / "then", tmp_path / "new")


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
