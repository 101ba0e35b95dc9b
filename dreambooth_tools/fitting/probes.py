"""Memory probes: trials of a step or of sampling that leave no trace."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from dreambooth_tools.basics import patches
from dreambooth_tools.basics.definitions import Tensors
from dreambooth_tools.data.views import Example
from dreambooth_tools.families.base import Family, Sample
from dreambooth_tools.options.rules import generates_samples
from dreambooth_tools.options.values import with_values
from dreambooth_tools.run.passes import StepKind, split_into_passes
from dreambooth_tools.run.state import Run
from dreambooth_tools.validation.generation import generate, generate_with_lora
from dreambooth_tools.validation.validator import Validation

OPTIMIZER_STATES = {"adamw": 2, "adamw8bit": 1, "lion": 1, "dadaptation": 3}  # in copies of what trains; others, 4
BackwardPass = Callable[[Run, list[Example]], None]  # the script's forward and backward pass over some examples


@contextmanager
def reserving_optimizer_memory(run: Run, extra_copies: int = 0) -> Iterator[None]:
    """Hold as much memory as the optimizer's state and DDP's buckets will take."""
    copies = extra_copies + max(OPTIMIZER_STATES.get(spec.name, 4) for spec in run.optimizer.specs.values())
    if run.accelerator.num_processes > 1:
        copies += 1
    reserved = [torch.empty_like(weight) for weight in run.weights.parameters.values() for _ in range(copies)]
    yield
    reserved.clear()


def largest_kind(run: Run) -> StepKind:
    examples = run.cache.largest_examples or run.dataset.batch(0)[:1]
    return StepKind(examples[-1], preserves_class=bool(run.args.output_preservation_weight))


def probe_step(run: Run, backward_pass: BackwardPass, kind: StepKind, whole: bool = False) -> None:
    """The largest passes of a batch, or the `whole` of it, beside all that the loop will hold."""
    args = with_values(run.args, run.family.relaxed_options)
    batch = [kind.largest] * args.train_batch_size
    if any(photo.subject.classes for photo in run.dataset.photos):
        batch += [replace(kind.largest, is_class=True)] * args.train_batch_size
    if kind.preserves_class:
        batch += [replace(kind.largest, preserves_class=True)] * args.train_batch_size
    passes = split_into_passes(batch, args)
    if not whole:
        passes = list({examples[0].preserves_class: examples for examples in reversed(passes)}.values())
    holds_gradients = args.gradient_accumulation_steps * args.batch_splits > 1  # those of the earlier passes
    with reserving_optimizer_memory(run, extra_copies=int(holds_gradients)):
        try:
            with patches.under_autocast(run.model.train(), run.accelerator):
                for examples in passes:
                    backward_pass(run, examples)
        finally:
            run.model.eval().zero_grad()


def probe_sampling(run: Run, validation: Validation) -> None:
    """One batch of samples of each size and length, so that what cannot work costs no training."""
    args = run.args
    if not generates_samples(args) or run.progress.step >= run.plan.steps:
        return
    seeds = list(range(min(args.num_validation_images, args.sample_batch_size)))
    kinds = {(each.height, each.width, each.steps, each.guidance_scale): each for each in validation.samples}
    for sample in kinds.values():
        with (
            torch.no_grad(),
            torch.compiler.set_stance("force_eager"),
            patches.repeating_first_output(run.family.denoiser),
        ):
            images = list(generate_with_lora(run.model, run.cache, sample, seeds))
        if validation.scorer and args.gpu_memory_gb:  # its model needs room too
            validation.scorer([sample.prompt] * len(images), images, base_vectors={})


def probe_class_images(family: Family, sample: Sample, texts: list[Tensors]) -> None:
    seeds = list(range(min(family.args.sample_batch_size, family.args.num_class_images)))
    with family.placement.using([family.denoiser_name]), patches.repeating_first_output(family.denoiser):
        list(generate(family, sample, texts, seeds))
