"""From batches to forward and backward passes, each under the memory options for its size."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dreambooth_tools.basics.definitions import Args
from dreambooth_tools.basics.sequences import threaded_map
from dreambooth_tools.cache.filling import count_pixels
from dreambooth_tools.cache.memory import LoadedImages
from dreambooth_tools.data.images import Photo
from dreambooth_tools.data.views import Example
from dreambooth_tools.loading.memory_options import relax_memory_options
from dreambooth_tools.options.parser import Parser
from dreambooth_tools.options.rules import without
from dreambooth_tools.options.types import BATCH_SIZE
from dreambooth_tools.options.values import with_values
from dreambooth_tools.run.state import Run


def add_flags(parser: Parser) -> None:
    add = parser.section("Speed and memory", resume="accept")
    add("--batch_splits", BATCH_SIZE, 1, "Passes that each batch is split into. The result stays the same.")
    add(
        "--joint_preservation",
        bool,
        None,
        "Preserve the class within the photos' own pass. Default: where the fitting swaps, and has room.",
        idle=without("output_preservation_weight"),
    )


class StepKind(NamedTuple):
    """What the time and the memory of a step depend on."""

    largest: Example  # the cache's largest example of about that size
    preserves_class: bool


@dataclass
class Pass:
    """One forward and backward pass."""

    examples: list[Example]
    memory_options: dict[str, Any]  # where they depart from the run's
    passes_in_step: int = 0
    images: LoadedImages = field(default_factory=dict)


def smallest_batch(photos: Sequence[Photo], args: Args) -> int:
    """The number of examples that every batch has."""
    all_have_class_images = all(photo.subject.classes for photo in photos)
    return args.train_batch_size * (2 if all_have_class_images and not args.alternate_class_images else 1)


def kind_of(batch: list[Example], run: Run) -> StepKind:
    area = count_pixels(batch[0].view)
    sizes = run.cache.largest_examples or batch[:1]
    largest = next((each for each in sizes if count_pixels(each.view) >= area), sizes[-1])
    return StepKind(largest, batch[-1].preserves_class)


def split_into_passes(batch: list[Example], args: Args) -> list[list[Example]]:
    """Output preservation has passes of its own, so that it takes no more memory, unless it joins the photos'."""
    splits = args.batch_splits
    own = [example for example in batch if not example.preserves_class]
    preserving = [example for example in batch if example.preserves_class]
    if args.joint_preservation:
        passes = [own[first::splits] + preserving[first::splits] for first in range(splits)]
    else:
        passes = [examples[first::splits] for examples in (own, preserving) for first in range(splits)]
    return [examples for examples in passes if examples]


def plan_passes(run: Run, batches: Iterator[list[Example]]) -> Iterator[Pass]:
    while step := list(itertools.islice(batches, run.args.gradient_accumulation_steps)):
        passes = []
        for batch in step:
            options = run.options_by_kind.get(kind_of(batch, run), {})
            passes += [Pass(part, options) for part in split_into_passes(batch, with_values(run.args, options))]
        for each in passes:
            yield Pass(each.examples, each.memory_options, passes_in_step=len(passes))


def load_passes(run: Run, batches: Iterable[list[Example]]) -> Iterator[Pass]:
    """The batches' passes, each with the pixels that the cache lacks."""

    def load(each: Pass) -> Pass:
        _, each.images = run.cache.load_missing(each.examples)
        return each

    return threaded_map(load, plan_passes(run, iter(batches)), run.args.dataloader_num_workers)


class Passes(Iterator[Pass]):
    """Those of this process, from where the run stands to its end."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.restart()

    def restart(self) -> None:
        """Plan them anew from the start of the step, under the memory options as they now are."""
        run = self.run
        self.stream = load_passes(run, run.dataset.remaining_batches(run.progress, run.plan, run.accelerator))

    def __next__(self) -> Pass:
        return next(self.stream)


def next_step(run: Run, passes: Iterator[Pass]) -> Iterator[tuple[list[Example], LoadedImages]]:
    """The passes of one step. Their number varies, so accelerate is told it anew."""
    first = next(passes)
    run.accelerator.gradient_accumulation_steps = first.passes_in_step
    run.accelerator.step = 0
    for each in itertools.chain([first], itertools.islice(passes, first.passes_in_step - 1)):
        relax_memory_options(run.family, each.memory_options)
        yield each.examples, each.images
