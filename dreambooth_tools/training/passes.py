"""From batches to forward and backward passes, each under the memory options for its size."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dreambooth_tools.cache.encoded import LoadedImages
from dreambooth_tools.data.views import Example
from dreambooth_tools.memory.fused import has_edited_layer
from dreambooth_tools.memory.plan import MemoryOptions
from dreambooth_tools.training.run import Run
from dreambooth_tools.utils.basics import Tensors, threaded_map

Inputs = tuple[Tensor, Tensor, Tensors, list[Any]]  # of the trained model: noisy, time, text and examples
Loss = Callable[[nn.Module], Tensor]


class StepKind(NamedTuple):
    """What the time and the memory of a step depend on."""

    largest: Example  # the cache's largest example of about that size
    preserves: bool


@dataclass
class Pass:
    """One forward and backward pass."""

    examples: list[Example]
    memory_options: dict[str, Any]  # where they depart from the run's
    passes_in_step: int = 0
    images: LoadedImages = field(default_factory=dict)


def own_batches(run: Run) -> Iterator[list[Example]]:
    """This process's batches, from where the run stands to its end."""
    accelerator = run.accelerator
    return run.dataset.remaining_batches(run.progress, run.plan, accelerator.process_index, accelerator.num_processes)


def kind_of(batch: list[Example], run: Run) -> StepKind:
    area = batch[0].view.pixel_count
    sizes = run.cache.largest_examples or batch[:1]
    largest = next((each for each in sizes if each.view.pixel_count >= area), sizes[-1])
    return StepKind(largest, batch[-1].preserves)


def split_into_passes(batch: list[Example], options: MemoryOptions) -> list[list[Example]]:
    """Output preservation has passes of its own, so that it takes no more memory, unless it joins the photos'."""
    splits = options.batch_splits
    own = [example for example in batch if not example.preserves]
    preserving = [example for example in batch if example.preserves_class]
    if options.joint_preservation:
        passes = [own[first::splits] + preserving[first::splits] for first in range(splits)]
    else:
        passes = [examples[first::splits] for examples in (own, preserving) for first in range(splits)]
    clips = [example for example in batch if example.clip is not None]
    return [examples for examples in (*passes, clips) if examples]


def plan_passes(run: Run, batches: Iterator[list[Example]]) -> Iterator[Pass]:
    plan = run.family.memory
    while step := list(itertools.islice(batches, run.options.gradient_accumulation_steps)):
        passes = []
        for batch in step:
            changes = plan.by_kind.get(kind_of(batch, run), {})
            passes += [Pass(part, changes) for part in split_into_passes(batch, plan.options_with(changes))]
        for each in passes:
            yield Pass(each.examples, each.memory_options, passes_in_step=len(passes))


def load_passes(run: Run, batches: Iterable[list[Example]]) -> Iterator[Pass]:
    """The batches' passes, each with the pixels that the cache lacks."""

    def load(each: Pass) -> Pass:
        _, each.images = run.cache.load_missing(each.examples)
        return each

    return threaded_map(load, plan_passes(run, iter(batches)), run.cache.options.dataloader_num_workers)


class Passes(Iterator[Pass]):
    """Those of this process, from where the run stands to its end."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.restart()

    def restart(self) -> None:
        """Plan them anew from the start of the step, under the memory options as they now are."""
        run = self.run
        self.stream = load_passes(run, own_batches(run))

    def __next__(self) -> Pass:
        return next(self.stream)


def next_step(run: Run, passes: Iterator[Pass]) -> Iterator[tuple[list[Example], LoadedImages]]:
    """The passes of one step. Their number varies, so accelerate is told it anew."""
    first = next(passes)
    run.family.start_step(run.progress.step)
    run.accelerator.gradient_accumulation_steps = first.passes_in_step
    run.accelerator.step = 0
    for each in itertools.chain([first], itertools.islice(passes, first.passes_in_step - 1)):
        run.family.memory.relax(each.memory_options)
        yield each.examples, each.images


# ---- Two loss functions that share one forward pass of the model, so that a swapped block comes in once for both


def adapter_state(model: nn.Module) -> object:
    """What `lora_strength` changes."""
    layer: Any = next((layer for layer in model.modules() if hasattr(layer, "adapter_layer_names")), None)
    return layer and (layer.disable_adapters, dict(getattr(layer, "scaling", {})))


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


def joined_inputs(first: Inputs, second: Inputs) -> Inputs:
    text = {name: torch.cat([value, second[2][name]]) for name, value in first[2].items()}
    return torch.cat([first[0], second[0]]), torch.cat([first[1], second[1]]), text, first[3] + second[3]


def in_one_forward_pass(model: nn.Module, first_loss: Loss, second_loss: Loss) -> Tensor:
    """The two losses, one after the other. Each is written as if it had the model to itself.

    When the second calls the model, the first runs, and its own call takes the second's examples along.
    """
    if has_edited_layer(model):  # a hook may count on the rows of the batch that its loss has
        return torch.cat([first_loss(model), second_loss(model)])
    first_losses: list[Tensor] = []

    def run_first(second: Inputs) -> Tensor:
        predictions: list[Tensor] = []

        def run_both(first: Inputs) -> Tensor:
            if row_shapes(first) != row_shapes(second):
                return model(*first)
            own, others = model(*joined_inputs(first, second)).split([len(first[0]), len(second[0])])
            predictions.append(others.clone())
            return own.clone()  # a loss may change it in place

        first_losses.append(first_loss(Diverted(model, run_both)))
        return predictions[0] if predictions else model(*second)

    second_losses = second_loss(Diverted(model, run_first))
    return torch.cat([first_losses[0] if first_losses else first_loss(model), second_losses])
