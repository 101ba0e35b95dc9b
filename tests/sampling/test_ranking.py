"""The choice of the best step, on scores whose truth is known."""

import random

import pytest
from runs import trainer

from dreambooth_tools.sampling.scores import mean_scores
from dreambooth_tools.training.state import Progress
from dreambooth_tools.training.validation import rank, verdict


def ranked(steps, rng, noise=0.03):
    """A run whose steps truly have these (likeness, following, leak), as six and two noisy samples show them."""
    progress = Progress()
    luck = [rng.gauss(0, 0.1) for _ in range(8)]  # a seed's own, which is the same at every step
    for step, (likeness, following, leak) in enumerate(steps):
        values = [own + rng.gauss(0, noise) for own in luck]
        scores = [{"subject_score": likeness + value, "context_score": following} for value in values[:6]]
        scores += [{"class_score": leak + value} for value in values[6:]]
        samples = [
            {"prompt": "", "file": f"{step}-prompt-{index}", "scores": each} for index, each in enumerate(scores)
        ]
        record = {"step": step, "scores": mean_scores(scores), "samples": samples, "memorised": False}
        record |= rank(record, progress, trainer.merit)
        progress.validations.append(record)
        progress.best = record if record["leads"] else progress.best
    return progress


BASE, LEARNT = (0.3, 0.2, 0.3), (0.6, 0.2, 0.3)


@pytest.mark.parametrize(
    ("steps", "best", "advice"),
    [
        ([BASE] * 9, 8, "No step's subject_score is clearly better than the base's"),
        ([BASE] + [(0.2, 0.2, 0.3), (0.0, 0.2, 0.3)] * 4, 8, "No step's subject_score is clearly better"),
        ([BASE] + [LEARNT] * 8, 8, "no earlier one is clearly better"),
        ([BASE] * 7 + [LEARNT, (0.8, 0.2, 0.3)], 8, "training longer may help"),
        ([BASE] + [LEARNT] * 5 + [(0.4, 0.2, 0.3)] * 3, 5, "a shorter run would do"),
        ([BASE] + [LEARNT] * 5 + [(0.65, 0.0, 0.3)] * 3, 5, "a shorter run would do"),  # it ignores the prompt
        ([BASE] + [LEARNT] * 5 + [(0.65, 0.2, 0.6)] * 3, 5, "a shorter run would do"),  # it leaks
    ],
)
def test_three_runs_in_four_choose_the_true_best_and_say_why(steps, best, advice):
    runs = [ranked(steps, random.Random(seed)) for seed in range(100)]
    assert sum(run.best["step"] == best and advice in verdict(run) for run in runs) >= 75


def test_a_slow_decline_is_noticed_though_no_step_is_clearly_worse_than_the_one_before():
    steps = [BASE] + [(0.7 - 0.03 * step, 0.2, 0.3) for step in range(8)]
    assert sum(ranked(steps, random.Random(seed)).best["step"] < 8 for seed in range(100)) >= 95
