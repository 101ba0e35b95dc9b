"""Trials of a step and of sampling that leave no trace: to fit a run into the GPU, and to find what cannot work."""

import importlib.util
import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dreambooth_tools.data.views import Example
from dreambooth_tools.memory.fused import has_edited_layer
from dreambooth_tools.memory.int8 import multiplies_in_int8
from dreambooth_tools.memory.placement import tensors_in
from dreambooth_tools.memory.plan import Changes, MemoryPlan, StepNeeds
from dreambooth_tools.memory.search import (
    SAMPLING,
    STEP,
    MemoryOption,
    MemorySearch,
    StepSearch,
    swapping_choices,
    until_it_fits,
)
from dreambooth_tools.memory.swapping import swapped_bytes
from dreambooth_tools.models.families.base import Family
from dreambooth_tools.models.quantization import quantization_of
from dreambooth_tools.training.passes import Passes, StepKind, kind_of, own_batches, split_into_passes
from dreambooth_tools.training.run import Run
from dreambooth_tools.training.stopping import earliest_end
from dreambooth_tools.training.validation import Validation
from dreambooth_tools.utils import patches
from dreambooth_tools.utils.basics import GIB, T
from dreambooth_tools.utils.console import format_first_few, progress_bar, say
from dreambooth_tools.utils.errors import UserError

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
    return StepKind(examples[-1], run.options.preserves)


def probe_step(run: Run, backward_pass: BackwardPass, kind: StepKind, whole: bool = False) -> None:
    """The largest passes of a batch, or the `whole` of it, beside all that the loop will hold."""
    options = run.options
    memory = run.family.memory.options_with(run.family.memory.relaxed)
    batch = [kind.largest] * options.train_batch_size
    if any(photo.subject.classes for photo in run.dataset.photos):
        batch += [replace(kind.largest, is_class=True)] * options.train_batch_size
    if kind.preserves and options.output_preservation_weight:
        batch += [replace(kind.largest, preserves_class=True)] * options.train_batch_size
    if kind.preserves and options.motion_preservation_weight:
        batch.append(replace(kind.largest, clip=0))
    passes = split_into_passes(batch, memory)
    if not whole:
        passes = list({(each[0].preserves_class, each[0].clip): each for each in reversed(passes)}.values())
    holds_gradients = options.gradient_accumulation_steps * memory.batch_splits > 1  # those of the earlier passes
    with reserving_optimizer_memory(run, extra_copies=int(holds_gradients)):
        try:
            with patches.under_autocast(run.model.train(), run.accelerator):
                for examples in passes:
                    backward_pass(run, examples)
        finally:
            run.model.eval().zero_grad()


def has_samples_ahead(run: Run) -> bool:
    return run.accelerator.is_main_process and run.sampling.generates_samples and run.progress.step < run.plan.steps


def probe_sampling(run: Run, validation: Validation) -> None:
    """One batch of samples of each size and length, so that what cannot work costs no training."""
    kinds = {(each.height, each.width, each.steps, each.guidance_scale): each for each in validation.samples}
    for sample in kinds.values() if has_samples_ahead(run) else ():
        images = run.sampler.probe(sample, run.sampling.num_validation_images)
        if validation.scorer and run.family.memory.given.gpu_memory_gb:  # its model needs room too
            validation.scorer([sample.prompt] * len(images), images, base_vectors={})


# ---- Memory options for each kind of step. The chosen ones are for the largest, and a smaller one has room to spare


def joining_pays(plan: MemoryPlan, joint: Changes, apart: Changes) -> bool:
    """A block comes in five times for passes apart, and three times for a joint one, which has to swap more."""
    return 3 * plan.bytes_swapped(joint) < 5 * plan.bytes_swapped(apart)


def may_join(run: Run) -> bool:
    plan = run.family.memory
    is_open = run.options.output_preservation_weight and plan.chosen.joint_preservation is None
    is_same_result = not (run.options.lora_dropout or has_edited_layer(run.model))  # dropout would drop other inputs
    return bool(is_open and plan.bytes_swapped({}) and is_same_result)


def make_room_to_join(plan: MemoryPlan, search: MemorySearch, swapping: MemoryOption) -> None:
    """Swap as much more as the largest step needs for a joint pass, if that pays. The others then give it back."""
    choices = [choice for choice in swapping_choices(plan) if joining_pays(plan, choice, apart={})]
    choice = choices[0]
    plan.choose({"joint_preservation": True})
    with search.within_the_margin():
        if search.fits(choices[-1], [STEP]):
            choice = search.fastest_that_fits(MemoryOption({STEP}, choices))
    plan.apply(choice | {"joint_preservation": None})
    swapping.choices += choices[1 : choices.index(choice) + 1]


def fit_size(run: Run, backward_pass: BackwardPass, example: Example, options: list[MemoryOption]) -> None:
    """Choose the options of the steps of one size, with and without preservation."""
    plan = run.family.memory

    def relax(preserves: bool, **start: Any) -> Changes | None:
        probe = partial(probe_step, run, backward_pass, StepKind(example, preserves))
        return StepSearch(plan, probe).relax(options, start)

    preserves = run.options.preserves
    always_preserves = preserves and run.options.output_preservation_interval == 1
    apart = relax(always_preserves) or {}
    plan.by_kind[StepKind(example, always_preserves)] = apart
    if not preserves:
        return
    joint = relax(True, joint_preservation=True) if may_join(run) and plan.bytes_swapped(apart) else None
    if joint and joining_pays(plan, joint, apart):
        plan.by_kind[StepKind(example, True)] = joint
    elif not always_preserves:
        plan.by_kind[StepKind(example, True)] = relax(True) or {}


def fit_smaller_steps(run: Run, backward_pass: BackwardPass, search: MemorySearch, chosen: list[MemoryOption]) -> None:
    """Fill in the plan's `by_kind`. `chosen` is what the run's own search has returned."""
    plan = run.family.memory
    sizes = run.cache.largest_examples
    peaks = dict(plan.log.peaks)
    if may_join(run):
        make_room_to_join(plan, search, next(each for each in chosen if "blocks_to_swap" in each.choices[0]))
    else:
        sizes = sizes[:-1]
    options = [
        each for each in chosen if STEP in each.phases and each.choices[1:] and "offload" not in each.choices[0]
    ]
    for example in progress_bar("Fitting each size", sizes if options or may_join(run) else [], leave=False, delay=2):
        fit_size(run, backward_pass, example, options)
    plan.relax({})
    plan.log.peaks = peaks


# ---- Before the first step


def say_memory_options(plan: MemoryPlan) -> None:
    flags = plan.chosen.as_flags(with_sampling=plan.chosen.sample_batch_size < plan.given.sample_batch_size)
    say(f"  fitted into {plan.budget / GIB:.3g} GiB with: {flags}")
    if plan.swapper:
        say(f"  {swapped_bytes(plan.swapper.plan) / GIB:.3g} GiB of weights wait in main memory")


def advise_on_int8(family: Family) -> None:
    """A GeForce card multiplies much faster in int8. Uncompiled, rounding and scaling take all of that back."""
    options = family.source.options
    if family.device.type == "cpu":
        return
    if options.quantize == "int8" and not family.memory.given.compile:
        say("  --quantize int8 is fast only with --compile. To save memory alone, take --quantize int8_weight_only")
    if family.denoiser_name == "unet" or quantization_of(options) or options.use_dora or options.full_finetune:
        return
    is_geforce = family.device.type == "cuda" and "GeForce" in torch.cuda.get_device_name(family.device)
    if is_geforce and importlib.util.find_spec("triton") and multiplies_in_int8(family.device):
        say("  --quantize int8 --compile may be faster on this GPU, at the price of some rounding")
    elif family.memory.swapper:
        say("  --quantize int8_weight_only would swap less, at the price of some rounding")


def fit_run(run: Run, validation: Validation, backward_pass: BackwardPass) -> None:
    """Bring the model to the device. Under --gpu_memory_gb, first choose the memory options, and say which."""
    plan = run.family.memory
    examples = run.options.train_batch_size * run.data.examples_per_photo
    splittable = 1 if run.options.lora_dropout else examples  # a split batch would drop other inputs
    plan.step = StepNeeds(run.cache.still_needed, splittable, run.family.is_host_bound)
    plan.place = run.model.place_on_device

    def probe_sampling_mid_run() -> None:
        with reserving_optimizer_memory(run):
            probe_sampling(run, validation)

    if plan.budget:
        probes: dict[str, Callable[[], object]] = {}
        if run.progress.step < run.plan.steps:
            probes[STEP] = partial(probe_step, run, backward_pass, largest_kind(run))
        if run.accelerator.is_main_process and run.sampling.generates_samples:
            probes[SAMPLING] = probe_sampling_mid_run
        search = MemorySearch(plan, probes)
        chosen = search.choose()
        if STEP in probes:
            fit_smaller_steps(run, backward_pass, search, chosen)
        say_memory_options(plan)
    advise_on_int8(run.family)


class UsedParameters(TorchFunctionMode):
    """Notes which of some parameters take part in a computation. A move, or a look at a shape, does not count."""

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.names = {id(parameter): name for name, parameter in parameters.items()}
        self.used: set[str] = set()
        self.is_watching = True

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        name = getattr(function, "__name__", "")
        if name == "__get__":
            name = getattr(function, "__self__", function).__name__
        outputs = tensors_in(result)
        is_a_move = name in ("data", "grad", "cpu") or (name == "to" and result.dtype == args[0].dtype)
        if self.is_watching and outputs and not is_a_move:
            inputs = [tensor for value in (*args, *(kwargs or {}).values()) for tensor in tensors_in(value)]
            self.used.update(self.names[id(tensor)] for tensor in inputs if id(tensor) in self.names)
        return result


def check_samples_use_what_trains(run: Run, validation: Validation, backward_pass: BackwardPass) -> None:
    """Samples, scores and the best step mean nothing if the prediction has a layer that the pipeline never calls.

    A parameter that only the loss reads, such as a learnt weighting, has no part in a picture, and may stay unused.
    """
    plan = run.family.memory
    with UsedParameters(run.model.beside_the_adapter()) as in_samples:
        until_it_fits(plan, SAMPLING, partial(run.sampler.probe, validation.samples[0], 1))
    others = {name: value for name, value in run.model.beside_the_adapter().items() if name not in in_samples.used}
    if not others:
        return
    in_prediction = UsedParameters(others)
    in_prediction.is_watching = False
    with (
        in_prediction,
        torch.compiler.set_stance("force_eager"),
        run.model.register_forward_pre_hook(lambda *_: setattr(in_prediction, "is_watching", True)),
        run.model.register_forward_hook(lambda *_: setattr(in_prediction, "is_watching", False)),
    ):
        until_it_fits(plan, STEP, partial(probe_step, run, backward_pass, StepKind(largest_kind(run).largest, False)))
    if in_prediction.used:
        problem = f"The samples would be drawn without {format_first_few(sorted(in_prediction.used))}, which trains"
        remedy = (
            f"Override `draw` in {type(run.family).__name__} to use it there too, or remove the validation prompts."
        )
        raise UserError(f"{problem}. {remedy}")


def try_sampling(run: Run, validation: Validation, backward_pass: BackwardPass) -> None:
    """Probe the sampling before the first step, unless the search for the memory options has."""
    plan = run.family.memory
    if run.accelerator.is_main_process and SAMPLING not in plan.log.peaks:
        with plan.log.phase(SAMPLING):
            until_it_fits(plan, SAMPLING, partial(probe_sampling, run, validation))
    if has_samples_ahead(run) and run.model.beside_the_adapter() and not run.model.options.full_finetune:
        check_samples_use_what_trains(run, validation, backward_pass)


def time_batch(run: Run, backward_pass: BackwardPass, kind: StepKind) -> float:
    backend = torch.get_device_module(run.family.device)
    run.family.memory.relax(run.family.memory.by_kind.get(kind, {}))
    for _ in range(3 if run.family.memory.given.uses_cuda_graphs else 2):  # the first chooses kernels, and compiles
        backend.synchronize()
        started = time.perf_counter()
        probe_step(run, backward_pass, kind, whole=True)
    backend.synchronize()
    return time.perf_counter() - started


def dry_run(run: Run, validation: Validation, backward_pass: BackwardPass) -> None:
    """Time each kind of step, and say what the run needs."""
    plan = run.family.memory
    batches = own_batches(run)
    kinds = Counter(kind_of(batch, run) for batch in itertools.islice(batches, 10_000)) or Counter([largest_kind(run)])
    with plan.log.phase(STEP):
        total = sum(count * time_batch(run, backward_pass, kind) for kind, count in kinds.items())
    seconds = total / kinds.total() * run.options.gradient_accumulation_steps

    say(f"\n{'Peak memory, GiB':<20}{'GPU':>8}{'main':>8}")
    for phase, peak in plan.log.peaks.items():
        if phase != SAMPLING or run.sampling.generates_samples:
            say(f"{phase:<20}{peak.get('GPU', 0) / GIB:>8.2f}{peak['CPU'] / GIB:>8.2f}")
    for kind, changes in plan.by_kind.items():
        if changes:
            height, width = kind.largest.view.size
            step = f"{width} x {height} px{', with preservation' if kind.preserves else ''}"
            say(f"A step at {step} has: {plan.options_with(changes).as_flags()}")
    steps = run.plan.steps - run.progress.step
    length = timedelta(seconds=round(steps * seconds))
    say(f"A step takes {seconds:.3g} s, so {steps} steps take about {length}, apart from sampling.")
    fewest = earliest_end(validation) - run.progress.step
    if 0 < fewest < steps:
        say(f"Early stopping may end it after {fewest} steps, or about {timedelta(seconds=round(fewest * seconds))}.")
    say(f"This was --dry_run: nothing in {run.folder} has changed.")


# ---- Redoing a step that did not fit after all


def step_that_fits(run: Run, passes: Passes, train_step: Callable[[], T]) -> T:
    """A step can be redone until it changes a weight. Several processes could not agree on that, and save and stop."""
    is_repeated = False

    def attempt() -> T:
        nonlocal is_repeated
        if is_repeated:
            passes.restart()
            scaler = run.optimizer.scaler
            scaler.scale(torch.zeros((), device=run.family.device))
            scaler.update(scaler.get_scale())  # so that it forgets having unscaled those gradients
        is_repeated = True
        return train_step()

    def may_repeat() -> bool:
        run.optimizer.zero_grad()
        return run.may_be_saved and run.accelerator.num_processes == 1

    return until_it_fits(run.family.memory, STEP, attempt, may_repeat)
