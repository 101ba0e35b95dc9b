"""Going on when the GPU fills up after all, as when a browser takes some of it or the allocator leaves gaps."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from dreambooth_tools.basics.console import say
from dreambooth_tools.basics.definitions import Args, T
from dreambooth_tools.basics.devices import release_memory
from dreambooth_tools.basics.errors import is_out_of_device_memory
from dreambooth_tools.families.base import Family
from dreambooth_tools.fitting.search import SAMPLING, STEP, MemorySearch, as_flags, memory_options
from dreambooth_tools.loading.memory_options import relax_memory_options
from dreambooth_tools.run.passes import Passes
from dreambooth_tools.run.state import Run


def more_frugal(family: Family, run: Run | None, phase: str) -> dict[str, Any] | None:
    """The values that save more memory for the least time. None if every option is used up."""
    if run and phase == STEP and family.relaxed_options:  # first, this kind of step goes back to the run's own
        for kind, changes in run.options_by_kind.items():
            if changes == family.relaxed_options:
                run.options_by_kind[kind] = {}
        return {}
    if phase == STEP and family.args.joint_preservation:
        return {"joint_preservation": False}
    for option in reversed(memory_options(family, run)):
        if phase in option.phases and option.choices[1:]:
            return option.choices[max(1, len(option.choices) // 4)]  # each failure costs a step, so not the very next
    return None


def until_it_fits(
    family: Family, run: Run | None, phase: str, work: Callable[[], T], may_repeat: Callable[[], bool] = lambda: True
) -> T:
    """Do some work, and do it again with more frugal options whenever it runs out of memory."""
    settings: dict[str, Any] | None = None
    while True:
        try:
            if settings is not None:
                release_memory()  # only now, since the error's traceback held the activations
                relax_memory_options(family, {})
                MemorySearch(family, run, {}).apply(settings)
            result = work()
            break
        except RuntimeError as error:
            settings = more_frugal(family, run, phase) if is_out_of_device_memory(error) and may_repeat() else None
            if settings is None:
                raise
    if settings is not None:
        flags = " ".join(as_flags(family.args, with_sampling=phase == SAMPLING)) or "no memory options"
        say(f"The GPU ran out of memory in {phase}, which was done again. The run goes on with: {flags}")
    return result


def sampling_that_fits(run: Run, work: Callable[[], T]) -> T:
    """For work that changes nothing: samples, or the loss on held-out photos."""
    return until_it_fits(run.family, run, SAMPLING, work)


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

    return until_it_fits(run.family, run, STEP, attempt, may_repeat)


@contextmanager
def advice_on_memory(args: Args) -> Iterator[None]:
    """A run that has fitted itself to the GPU must not advise that."""
    try:
        yield
    except RuntimeError as error:
        if args.gpu_memory_gb and is_out_of_device_memory(error):
            others = "Close other programs that use the GPU, or lower --gpu_memory_gb or --resolution"
            vars(error)["remedy"] = f"{others}, and go on with --resume_from_checkpoint latest."
        raise
