"""Each tuned path gives the gradients of the plain one. How fast they are is the benchmark's business."""

import copy
import functools

import peft
import pytest
import torch
from diffusers.models.activations import GEGLU
from runs import LINEAR, assert_same, train, trainer
from torch._dynamo.utils import counters

from dreambooth_tools.memory.fused import fuse_lora_layers, use_lean_layers

pytestmark = pytest.mark.usefixtures("no_plot")


def forward_and_backward(layer, x):
    """The output with the input's gradient, and the shapes of what the layer kept in between."""
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.shape) or tensor, lambda t: t):
        y = layer(x)
    return (y, *torch.autograd.grad(y, x, torch.randn(y.shape, generator=torch.manual_seed(1)).to(y))), kept


@pytest.mark.parametrize("autocast", [False, True])
def test_frozen_convolution(autocast):
    shape = 2, 8, 5, 7
    torch.manual_seed(0)
    plain = torch.nn.Conv2d(shape[1], shape[1] + 8, 3, padding=1).requires_grad_(False)
    use_lean_layers(tuned := copy.deepcopy(plain))
    x = torch.randn(shape, requires_grad=True)
    with torch.autocast("cpu", enabled=autocast):
        (expected, plain_kept), (actual, tuned_kept) = (forward_and_backward(layer, x) for layer in (plain, tuned))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0.02 if autocast else 1e-4)
    assert x.shape in plain_kept and x.shape not in tuned_kept


@pytest.mark.parametrize("build", [lambda: GEGLU(8, 8), lambda: torch.nn.Conv2d(8, 4, 1)])
def test_lean_layers_keep_less_and_give_the_same_gradient(build):
    plain = build().requires_grad_(False)
    use_lean_layers(tuned := copy.deepcopy(plain))
    x = torch.randn(2, 8, 8, 8, requires_grad=True)
    (expected, plain_kept), (actual, tuned_kept) = (forward_and_backward(layer, x) for layer in (plain, tuned))
    torch.testing.assert_close(actual, expected)
    assert len(tuned_kept) < len(plain_kept)


class Layers(torch.nn.Module):
    """Two adapted layers that share an input, and one whose input needs no gradient."""

    def __init__(self):
        super().__init__()
        self.first, self.q, self.k = torch.nn.Linear(8, 16), torch.nn.Linear(16, 8), torch.nn.Linear(16, 8, bias=False)
        self.output_scale_factor = 1.0

    def forward(self, x):
        hidden = self.first(x)
        return self.q(hidden) * self.k(hidden) / self.output_scale_factor


@pytest.mark.oldest
@pytest.mark.parametrize("alpha", [4, 6])
def test_fused_adapters_give_pefts_gradients(alpha):
    """In float64, which leaves no room for rounding to hide a wrong term."""
    config = peft.LoraConfig(r=4, lora_alpha=alpha, target_modules=["first", "q", "k"], init_lora_weights=False)
    plain = peft.inject_adapter_in_model(config, Layers().double())
    fuse_lora_layers(tuned := copy.deepcopy(plain), torch.float64)
    x, results = torch.randn(2, 3, 8, dtype=torch.float64), []
    for model in (plain, tuned):
        y, trained = model(x), [weight for weight in model.parameters() if weight.requires_grad]
        results.append([y, *torch.autograd.grad(y.square().sum(), trained)])
    torch.testing.assert_close(*results, rtol=1e-12, atol=1e-12)
    assert "FusedLoRA" in str(tuned.q(tuned.first(x)).grad_fn.next_functions)
    assert [type(model(x).grad_fn).__name__ for model in (plain, tuned)] == ["DivBackward0", "MulBackward0"]
    with trainer.lora_strength(plain, 0), trainer.lora_strength(tuned, 0):
        torch.testing.assert_close(tuned(x), plain(x))


@pytest.mark.slow
@pytest.mark.skipif("config.getoption('--simulated')", reason="nothing compiles for it")
@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_compile_has_no_break_no_recompilation_and_the_same_result(backend, tiny_model, tmp_path, monkeypatch):
    # The eager back end traces as inductor does, and generates no kernels. Inductor does.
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


@pytest.mark.slow
@pytest.mark.skipif("config.getoption('--simulated')", reason="nothing compiles for it")
def test_the_compile_mode_reaches_torch_and_swapped_blocks_compile(tiny_model, tmp_path, monkeypatch):
    modes, real = set(), torch.compile
    # The modes choose CUDA graphs and tuned kernels, which a CPU lacks. `make gpu-check` runs the graphs.
    monkeypatch.setattr(torch, "compile", lambda f, mode, **more: modes.add(mode) or real(f, backend="eager", **more))
    flags = LINEAR + f"--pretrained_model_name_or_path {tiny_model('sd3')} "
    train(tmp_path / "a", flags)
    for name, more in {"b": "reduce-overhead", "c": "max-autotune-no-cudagraphs --blocks_to_swap 1"}.items():
        train(tmp_path / name, flags + f"--compile --compile_mode {more}")
        assert_same(tmp_path / "a", tmp_path / name, 1e-5)
    assert modes == {"reduce-overhead", "max-autotune-no-cudagraphs"}
