"""Two loss functions that share one forward pass of the model, so that a swapped block comes in once for both."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from dreambooth_tools.basics.definitions import Tensors

Inputs = tuple[Tensor, Tensor, Tensors, list[Any]]  # of the trained model: noisy, time, text and examples
Loss = Callable[[nn.Module], Tensor]


def adapter_state(model: nn.Module) -> object:
    """What `lora_strength` changes."""
    layer: Any = next((layer for layer in model.modules() if hasattr(layer, "lora_A")), None)
    return layer and (layer.disable_adapters, dict(layer.scaling))


class Diverted(nn.Module):
    """Stands for a model. The first call that trains it as it is goes to `divert`, and any other to the model."""

    def __init__(self, model: nn.Module, divert: Callable[[Inputs], Tensor]) -> None:
        super().__init__()
        self.model = model
        self.divert: Callable[[Inputs], Tensor] | None = divert
        self.state = adapter_state(model)

    def __getattr__(self, name: str) -> Any:
        model = super().__getattr__("model")
        return model if name == "model" else getattr(model, name)

    def forward(self, noisy: Tensor, time: Tensor, text: Tensors, examples: list[Any]) -> Tensor:
        divert = self.divert
        if not (divert and torch.is_grad_enabled() and adapter_state(self.model) == self.state):
            return self.model(noisy, time, text, examples)
        self.divert = None
        return divert((noisy, time, text, examples))


def row_shapes(inputs: Inputs) -> object:
    noisy, _, text, _ = inputs
    return noisy.shape[1:], {name: value.shape[1:] for name, value in text.items()}


def joined(first: Inputs, second: Inputs) -> Inputs:
    text = {name: torch.cat([value, second[2][name]]) for name, value in first[2].items()}
    return torch.cat([first[0], second[0]]), torch.cat([first[1], second[1]]), text, first[3] + second[3]


def in_one_forward_pass(model: nn.Module, first_loss: Loss, second_loss: Loss) -> Tensor:
    """The two losses, one after the other. Each is written as if it had the model to itself.

    When the second calls the model, the first runs, and its own call takes the second's examples along.
    """
    first_losses: list[Tensor] = []

    def run_first(second: Inputs) -> Tensor:
        predictions: list[Tensor] = []

        def run_both(first: Inputs) -> Tensor:
            if row_shapes(first) != row_shapes(second):
                return model(*first)
            own, others = model(*joined(first, second)).split([len(first[0]), len(second[0])])
            predictions.append(others.clone())
            return own.clone()  # a loss may change it in place

        first_losses.append(first_loss(Diverted(model, run_both)))
        return predictions[0] if predictions else model(*second)

    second_losses = second_loss(Diverted(model, run_first))
    return torch.cat([first_losses[0] if first_losses else first_loss(model), second_losses])
