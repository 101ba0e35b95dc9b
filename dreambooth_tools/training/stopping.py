"""--early_stopping: ending a run once its samples are like the photos, and become no more so."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import accelerate

from dreambooth_tools.data.images import Photo
from dreambooth_tools.training.run import Run
from dreambooth_tools.training.schedules import Plan
from dreambooth_tools.training.state import Progress
from dreambooth_tools.training.validation import USUAL_SPREAD, Validation
from dreambooth_tools.utils.console import say

StoppingRule = Callable[[dict[int, float], float, int], bool]  # the script's `has_levelled_off`


def earliest_end(validation: Validation) -> int:
    """The step at which the run ends if its first validation already has all the likeness that it will get."""
    plan = validation.plan
    if not (plan.may_end_early and validation.scorer and validation.scorer.has_all_yardsticks):
        return plan.steps
    level_validations = max(2, math.ceil(plan.patience / (plan.photos_per_step * validation.interval)))
    return replace(plan, levelled_at=(1 + level_validations) * validation.interval).steps


def has_learnt(progress: Progress, validation: Validation, rule: StoppingRule) -> bool:
    """Whether the rule holds for every subject at this step. Scores that tell nothing never end a run."""
    scorer = validation.scorer
    plan = validation.plan
    if not (scorer and scorer.has_all_yardsticks) or progress.ranked_from:
        return False
    if not any(record.get("learnt") for record in progress.validations):  # any rise is within the samples' noise
        return False
    for trigger, yardstick in scorer.yardsticks.items():
        name = f"subject_score/{trigger}" if len(scorer.yardsticks) > 1 else "subject_score"
        scores = {
            record["step"]: record["scores"][name] for record in progress.validations if name in record["scores"]
        }
        if 0 not in scores or progress.step not in scores or yardstick - scores[0] <= USUAL_SPREAD:
            return False
        curve = {step * plan.photos_per_step: score for step, score in scores.items()}
        if not rule(curve, yardstick, plan.patience):
            return False
    return True


def unseen_photos(dataset: Any, plan: Plan) -> list[Photo]:
    """The photos that a run of this length never trains on. `dataset` is the script's."""
    unseen = dict.fromkeys(dataset.photos)
    for batch in dataset.remaining_batches(Progress(), plan):
        for example in batch:
            unseen.pop(example.view.photo, None)
        if not unseen:
            break
    return list(unseen)


def shorten_if_learnt(run: Run, validation: Validation, rule: StoppingRule) -> bool:
    """After a validation, bring the run's end forward if it has learnt. True if so, on every process."""
    plan = run.plan
    step = run.progress.step
    shorter = replace(plan, levelled_at=step)
    if not (step and plan.may_end_early and validation.is_due(step) and shorter.steps < plan.steps):
        return False
    is_done = has_learnt(run.progress, validation, rule) and not unseen_photos(run.dataset, shorter)
    (is_done,) = accelerate.utils.broadcast_object_list([is_done])  # only the first process has the scores
    if is_done:
        with run.lock:
            plan.levelled_at = run.progress.levelled_at = step
        size = " at the largest resolution" if plan.final_steps else ""
        say(f"The likeness has levelled off, so the run ends after {plan.steps - step} more steps{size}.")
    return is_done


def how_to_go_on(plan: Plan) -> str:
    if plan.levelled_at:
        return "To go on, add --no_early_stopping --resume_from_checkpoint latest to the command."
    return "To go on, raise --max_train_steps, with --resume_from_checkpoint latest."


def why_it_ended(plan: Plan) -> str:
    """For the closing lines of a run under --early_stopping."""
    if plan.levelled_at:
        reason = f"the likeness had risen, and had levelled off by step {plan.levelled_at}"
        return f"It stopped at step {plan.steps} of at most {plan.most_steps}, since {reason}. {how_to_go_on(plan)}"
    reason = "the scores never showed a likeness that had clearly risen and levelled off"
    return f"It ran all {plan.steps} steps, since {reason}. {how_to_go_on(plan)}"
