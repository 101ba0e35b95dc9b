"""The best step, in words."""

from dreambooth_tools.run.state import Progress
from dreambooth_tools.validation.ranking import measure_of


def verdict(progress: Progress) -> str:
    """Which step is best, and what to do about it. Like the choice, the advice goes by what is beyond the noise."""
    best = progress.best
    if not best:
        return ""
    measure = measure_of(best)
    latest = progress.validations[-1]
    choice = f"The best step is {best['step']}, with a {measure} of {best['scores'][measure]:.3f}."
    if best["memorised"]:
        advice = "Its samples copy the photos: train shorter or at a lower rate."
    elif measure not in latest["scores"]:
        advice = "The latest step was not scored, and may be better."
    elif latest["memorised"]:
        advice = "Later steps copy the photos, so a shorter run would do."
    elif best["step"] != latest["step"]:
        advice = "The latest step is worse, so a shorter run would do."
    elif not any(record.get("learnt", record["step"]) for record in progress.validations):
        choice = f"No step's {measure} is clearly better than the base's, so the latest, {best['step']}, is kept."
        advice = "Go by the samples."
    elif best.get("rises"):
        advice = "It is the latest and still improves, so training longer may help."
    else:
        advice = "It is the latest, and no earlier one is clearly better."
    return f"{choice} {advice}"
