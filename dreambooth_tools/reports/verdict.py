"""The best step, in words."""

from dreambooth_tools.run.state import Progress


def verdict(progress: Progress) -> str:
    """Which step is best, why, and what to do about it."""
    best = progress.best
    if not best:
        return ""
    scores = best["scores"]
    latest = progress.validations[-1]
    measure = "subject_score" if "subject_score" in scores else "val_loss"
    if measure == "subject_score":
        reason = f"the highest subject_score ({scores['subject_score']:.3f})"
        if not best["memorised"] and any(record["memorised"] for record in progress.validations):
            reason += " of those that do not memorise"
    else:
        reason = f"the lowest val_loss ({scores['val_loss']:.4f})"
    if best["memorised"]:
        advice = "Every step memorises: train shorter or at a lower rate."
    elif best["step"] == latest["step"]:
        advice = "It is the latest, so training longer may help."
    elif measure not in latest["scores"]:
        advice = "The latest step was not scored, and may be better."
    else:
        advice = "Later steps were no better, so a shorter run would do."
    return f"The best step is {best['step']}, with {reason}. {advice}"
