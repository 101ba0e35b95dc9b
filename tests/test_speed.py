"""Each tuned path gives the gradients of the plain one. How fast they are is the benchmark's business."""

import copy
import functools

import pytest
import torch
from diffusers.models.activations import GEGLU
from runs import LINEAR, assert_same, train, trainer
from torch._dynamo.utils import counters

pytestmark = pytest.mark.usefixtures("no_plot")


def forward_and_backward(layer, x):
    """The output with the input's gradient, and the shapes of what the layer kept in between."""
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.shape) or tensor, lambda t: t):
        y = layer(x)
    return (y, *torch.autograd.grad(y, x, torch.randn(y.shape, generator=torch.manual_seed(1)).to(y))), kept


@pytest.mark.parametrize(
    ("shape", "winograd", "autocast"),
    [
        ((2, 256, 16, 36), True, False),
        ((1, 256, 30, 38), False, False),
        ((2, 8, 5, 7), False, False),
        ((2, 256, 16, 36), False, True),
    ],
)
def test_frozen_convolution(shape, winograd, autocast):
    torch.manual_seed(0)
    plain = torch.nn.Conv2d(shape[1], shape[1] + 8, 3, padding=1).requires_grad_(False)
    trainer.use_lean_layers(tuned := copy.deepcopy(plain))
    x = torch.randn(shape, requires_grad=True)
    with torch.autocast("cpu", enabled=autocast):
        assert trainer.suits_winograd(x, plain.weight) == winograd
        (expected, plain_kept), (actual, tuned_kept) = (forward_and_backward(layer, x) for layer in (plain, tuned))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0.02 if autocast else 1e-4)
    assert x.shape in plain_kept and x.shape not in tuned_kept


@pytest.mark.parametrize("build", [lambda: GEGLU(8, 8), lambda: torch.nn.Conv2d(8, 4, 1)])
def test_lean_layers_keep_less_and_give_the_same_gradient(build):
    plain = build().requires_grad_(False)
    trainer.use_lean_layers(tuned := copy.deepcopy(plain))
    x = torch.randn(2, 8, 8, 8, requires_grad=True)
    (expected, plain_kept), (actual, tuned_kept) = (forward_and_backward(layer, x) for layer in (plain, tuned))
    torch.testing.assert_close(actual, expected)
    assert len(tuned_kept) < len(plain_kept)


@pytest.mark.skipif("config.getoption('--simulated')", reason="nothing compiles for it")
@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compile_has_no_break_no_recompilation_and_the_same_result(backend, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    torch.compiler.reset()
    graphs, flags = [], LINEAR + f"--pretrained_model_name_or_path {tiny_model('sd')} --max_train_steps 4 "
    train(tmp_path / "a", flags)
    counters.clear()
    monkeypatch.setattr(trainer, "after_step", lambda *_: graphs.append(counters["stats"]["unique_graphs"]))
    train(
        tmp_path / "b", flags + "--compile --validation_prompt a --validation_steps 2 --validation_inference_steps 2"
    )
    assert graphs[0] > 0 and len(set(graphs)) == 1
    assert not counters["graph_break"]
    assert_same(tmp_path / "a", tmp_path / "b", 1e-5)
