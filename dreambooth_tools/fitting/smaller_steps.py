"""Memory options for each kind of step. The run's own are for its largest, and a smaller one has room to spare."""

from functools import partial
from typing import Any

from dreambooth_tools.basics.console import progress_bar
from dreambooth_tools.data.views import Example
from dreambooth_tools.fitting.probes import BackwardPass, probe_step
from dreambooth_tools.fitting.search import STEP, MemoryOption, MemorySearch, swapping_choices
from dreambooth_tools.loading.memory_options import denoiser_plan, relax_memory_options
from dreambooth_tools.options.values import with_values
from dreambooth_tools.run.passes import StepKind
from dreambooth_tools.run.state import Run
from dreambooth_tools.speed.swapping import swapped_bytes


class StepSearch(MemorySearch):
    """Starts from the run's options, and gives up as much of each as one kind of step allows."""

    def __init__(self, run: Run, backward_pass: BackwardPass, kind: StepKind) -> None:
        super().__init__(run.family, run, {STEP: partial(probe_step, run, backward_pass, kind)})
        self.changes: dict[str, Any] = {}

    def apply(self, settings: dict[str, Any]) -> None:
        relax_memory_options(self.family, self.changes | settings)

    def relax(self, options: list[MemoryOption], start: dict[str, Any]) -> dict[str, Any] | None:
        """The values that depart from the run's. None if the step does not even fit with those of `start`."""
        self.changes = dict(start)
        if not self.fits({}, [STEP]):
            return None
        for option in options:
            choice = self.fastest_that_fits(option)
            self.changes |= choice
            if choice != option.choices[0]:  # it has used up the room, and each further probe takes a step's time
                break
        return {name: value for name, value in self.changes.items() if value != getattr(self.args, name)}


def bytes_swapped(run: Run, changes: dict[str, Any]) -> int:
    args = with_values(run.args, changes)
    return swapped_bytes(denoiser_plan(run.family, args.blocks_to_swap, args.swap_modulation))


def joining_pays(run: Run, joint: dict[str, Any], apart: dict[str, Any]) -> bool:
    """A block comes in five times for passes apart, and three times for a joint one, which has to swap more."""
    return 3 * bytes_swapped(run, joint) < 5 * bytes_swapped(run, apart)


def may_join(run: Run) -> bool:
    args = run.args
    is_open = args.output_preservation_weight and args.joint_preservation is None
    return bool(is_open and bytes_swapped(run, {}) and not args.lora_dropout)  # it would drop other inputs


def make_room_to_join(run: Run, search: MemorySearch, swapping: MemoryOption) -> None:
    """Swap as much more as the largest step needs for a joint pass, if that pays. The others then give it back."""
    choices = [choice for choice in swapping_choices(run.family) if joining_pays(run, choice, apart={})]
    choice = choices[0]
    run.args.joint_preservation = True
    with search.within_the_margin():
        if search.fits(choices[-1], [STEP]):
            choice = search.fastest_that_fits(MemoryOption({STEP}, choices))
    search.apply(choice | {"joint_preservation": None})
    swapping.choices += choices[1 : choices.index(choice) + 1]


def fit_size(run: Run, backward_pass: BackwardPass, example: Example, options: list[MemoryOption]) -> None:
    """Choose the options of the steps of one size, with and without preservation."""
    args = run.args

    def relax(preserves_class: bool, **start: Any) -> dict[str, Any] | None:
        search = StepSearch(run, backward_pass, StepKind(example, preserves_class))
        with search.within_the_margin():
            return search.relax(options, start)

    always_preserves = bool(args.output_preservation_weight) and args.output_preservation_interval == 1
    apart = relax(always_preserves) or {}
    run.options_by_kind[StepKind(example, always_preserves)] = apart
    if not args.output_preservation_weight:
        return
    joint = relax(True, joint_preservation=True) if may_join(run) and bytes_swapped(run, apart) else None
    if joint and joining_pays(run, joint, apart):
        run.options_by_kind[StepKind(example, True)] = joint
    elif not always_preserves:
        run.options_by_kind[StepKind(example, True)] = relax(True) or {}


def fit_smaller_steps(run: Run, backward_pass: BackwardPass, search: MemorySearch, chosen: list[MemoryOption]) -> None:
    """Fill in `run.options_by_kind`. `chosen` is what the run's own search has returned."""
    sizes = run.cache.largest_examples
    peaks = dict(run.family.memory.peaks)
    if may_join(run):
        make_room_to_join(run, search, next(each for each in chosen if "blocks_to_swap" in each.choices[0]))
    else:
        sizes = sizes[:-1]
    options = [
        each for each in chosen if STEP in each.phases and each.choices[1:] and "offload" not in each.choices[0]
    ]
    for example in progress_bar("Fitting each size", sizes if options or may_join(run) else [], leave=False, delay=2):
        fit_size(run, backward_pass, example, options)
    relax_memory_options(run.family, {})
    run.family.memory.peaks = peaks
