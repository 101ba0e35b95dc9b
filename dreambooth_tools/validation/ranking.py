"""Which step is best. A few samples say little, so a difference counts only if it is beyond their noise."""

import math
from collections.abc import Callable
from statistics import fmean
from typing import Any

from dreambooth_tools.run.state import Progress

Record = dict[str, Any]  # one validation
Merit = Callable[[dict[str, float]], float]  # of one sample's scores
USUAL_SPREAD = 0.05  # of one sample's difference between two steps, where too few samples tell


def is_beyond_noise(groups: list[list[float]], spread: float) -> bool:
    """Whether the sum of the groups' means is above zero by more than chance would have it, as in a paired t-test."""
    groups = [group for group in groups if group]
    freedom = sum(len(group) - 1 for group in groups)
    factor = 2.0
    if freedom:
        spread = math.sqrt(sum((value - fmean(group)) ** 2 for group in groups for value in group) / freedom)
        factor += 4 / freedom  # near Student's, for a chance of 1 in 40
    error = spread * math.sqrt(sum(1 / len(group) for group in groups))
    return sum(fmean(group) for group in groups) > factor * error


def scored_samples(record: Record) -> dict[tuple[str, str], dict[str, float]]:
    """Each sample's scores, by what makes it the same sample at another step: its prompt and its seed."""
    samples = [sample for sample in record["samples"] if sample.get("scores")]
    return {(sample["prompt"], sample["file"].partition("-prompt-")[2]): sample["scores"] for sample in samples}


def has_more(merit: Merit, record: Record, other: Record) -> bool:
    """Whether one step's samples have more merit than another's. Those of the subject and the class weigh alike."""
    own = scored_samples(record)
    others = scored_samples(other)
    pairs = [(own[key], others[key]) for key in own if key in others]
    pairs = pairs or [(record["scores"], other["scores"])]  # the earlier formats have only the means
    groups: dict[bool, list[float]] = {True: [], False: []}
    for scores, other_scores in pairs:
        shared = scores.keys() & other_scores.keys()
        first, second = ({name: each[name] for name in shared} for each in (scores, other_scores))
        groups["subject_score" in shared].append(merit(first) - merit(second))
    return is_beyond_noise(list(groups.values()), USUAL_SPREAD)


def has_lower_loss(record: Record, other: Record) -> bool:
    own = record.get("losses", [])
    others = other.get("losses", [])
    if not own or len(own) != len(others):  # the earlier formats have only the mean
        own = [record["scores"]["val_loss"]]
        others = [other["scores"]["val_loss"]]
    return is_beyond_noise([[theirs - ours for ours, theirs in zip(own, others, strict=True)]], spread=0)


def measure_of(record: Record) -> str | None:
    """What a step is ranked by."""
    return next((name for name in ("subject_score", "val_loss") if name in record["scores"]), None)


def beats(record: Record, other: Record, merit: Merit) -> bool:
    """A step with scores beats one without, and one that does not memorise beats one that does."""
    measures = measure_of(record), measure_of(other)
    if measures == ("val_loss", "val_loss"):
        return has_lower_loss(record, other)
    if measures != ("subject_score", "subject_score"):
        return measures[0] == "subject_score"
    if record["memorised"] != other["memorised"]:
        return other["memorised"]
    return has_more(merit, record, other)


def is_above_base(record: Record, base: Record | None) -> bool:
    if base is None or measure_of(base) != measure_of(record):
        return True
    if measure_of(record) == "val_loss":
        return has_lower_loss(record, base)
    return has_more(lambda scores: scores.get("subject_score", 0), record, base)


def rank(record: Record, progress: Progress, merit: Merit) -> dict[str, bool]:
    """How a new step stands to the earlier ones.

    It `leads` unless one of them beats it, and only one that has `learnt`, by scoring above the base, can. So where
    the scores tell nothing, the latest step leads. It `rises` if it beats the one before.
    """
    if record["step"] == 0 or not measure_of(record):
        return {"leads": False, "learnt": False, "rises": False}
    earlier = [each for each in progress.validations if each["step"] >= progress.ranked_from and measure_of(each)]
    base = next((each for each in earlier if each["step"] == 0), None)
    rivals = [each for each in earlier if each["step"] and each.get("learnt", True)]
    is_beaten = any(beats(rival, record, merit) for rival in rivals)
    best_has_scores = progress.best is not None and "subject_score" in progress.best["scores"]
    lacks_scores = best_has_scores and "subject_score" not in record["scores"]
    return {
        "leads": not is_beaten and not lacks_scores,
        "learnt": is_above_base(record, base),
        "rises": bool(earlier) and beats(record, earlier[-1], merit),
    }
