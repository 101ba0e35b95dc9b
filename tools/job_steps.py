"""A job's mean step from one step of each kind, for the tools that count or time a job without running it all."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

import train_dreambooth_lora as trainer
from dreambooth_tools.training.passes import StepKind, kind_of, load_passes, own_batches
from dreambooth_tools.training.steps import SaveOnSignal, StepLog, prepare_model

Step = Callable[[], object]


class Measured(Exception):  # noqa: N818
    """Ends a run whose steps have been measured."""


def kinds_of_steps(run: trainer.Run, signals: SaveOnSignal) -> tuple[list[StepKind], dict[StepKind, Step]]:
    """The kind of each step of a run without accumulation, and for each kind a function that trains one such step."""
    model = prepare_model(run)
    batches = list(own_batches(run))
    kinds = [kind_of(batch, run) for batch in batches]

    def step(batch: list[trainer.Example]) -> object:
        return trainer.train_step(run, model, load_passes(run, [batch]), StepLog(run, signals, is_scored=False))

    return kinds, {kind: partial(step, batch) for kind, batch in zip(kinds, batches, strict=True)}


@contextmanager
def in_place_of_the_loop(measure: Callable[..., Any]) -> Iterator[list[Any]]:
    """Have a run call `measure` as it would `train`, and end there. The list then holds what that returned."""
    results: list[Any] = []

    def train(run: trainer.Run, *others: Any) -> None:
        results.append(measure(run, *others))
        run.may_be_saved = False
        raise Measured

    try:
        with mock.patch.object(trainer, "train", train):
            yield results
    except Measured:
        pass
