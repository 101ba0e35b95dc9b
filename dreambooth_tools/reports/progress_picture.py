"""progress.png: the photos, the samples by step, and the curves."""

import math
import textwrap
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from dreambooth_tools.basics import manifest
from dreambooth_tools.basics.earlier_releases import PICTURE_MARK
from dreambooth_tools.basics.errors import UserError
from dreambooth_tools.basics.sequences import pick_evenly
from dreambooth_tools.data.images import Photo, load_image
from dreambooth_tools.options.rules import has_pairs
from dreambooth_tools.reports.lettering import lettering
from dreambooth_tools.reports.verdict import verdict
from dreambooth_tools.run.metrics import metric_lines
from dreambooth_tools.run.state import Progress, Run
from dreambooth_tools.validation.validator import Validation

MOST_ROWS = 6
MOST_COLUMNS = 9
MOST_LINES = 6  # of a prompt, at the usual size


def load_if_readable(photo: Photo) -> Image.Image | None:
    """A photo or a sample may be gone, or never have come along with a checkpoint."""
    with suppress(UserError):
        return load_image(photo, 128)
    return None


def show_picture(axes: Any, image: Image.Image | None, frame: str = "") -> None:
    """One cell of a contact sheet, perhaps with a frame of some colour."""
    axes.set(xticks=[], yticks=[], frame_on=bool(frame))
    for spine in axes.spines.values():
        spine.set(color=frame or "none", linewidth=4)
    if image:
        small = image.copy()
        small.thumbnail((256, 256))
        axes.imshow(small)


def score_labels(scores: dict[str, float]) -> list[str]:
    """The scores over all subjects, in short."""
    return [f"{name.removesuffix('_score')} {value:.3f}" for name, value in scores.items() if "/" not in name]


def plot_photos(figure: Any, run: Run) -> None:
    photos = pick_evenly(run.dataset.photos, 6)
    is_edit = has_pairs(run.args)
    if is_edit:
        photos = [each for photo in pick_evenly(photos, 4) for each in (*photo.references, photo)]
    cells = figure.subplots(1, len(photos), squeeze=False)[0]
    cells[0].set_ylabel("photos", rotation=0, ha="right", va="center")
    for axes, photo in zip(cells, photos, strict=True):
        show_picture(axes, load_if_readable(photo))
        if is_edit:
            axes.set_title("after" if photo.references else "before", fontsize=9)


def plot_validation(column: Any, rows: list[int], record: dict[str, Any], run: Run) -> None:
    """One validation's samples, headed by its scores."""
    is_best = record == run.progress.best
    title = f"step {record['step']}"
    frame = ""
    if is_best:
        title += " (best)"
        frame = "tab:green"
    if record["memorised"]:
        title += " (memorised)"
        frame = frame or "tab:red"
    heading = "\n".join([title, *score_labels(record["scores"])])
    column[0].set_title(heading, fontsize=9, fontweight="bold" if is_best else None)
    for axes, row in zip(column, rows, strict=True):
        image = None
        if row < len(record["samples"]):
            image = load_if_readable(Photo(str(run.folder / record["samples"][row]["file"])))
        show_picture(axes, image, frame)


def plot_samples(figure: Any, records: list[dict[str, Any]], run: Run) -> None:
    """A column for each validation, and a row for each sample, which in editing opens with its reference."""
    samples = records[-1]["samples"]
    rows = pick_evenly(range(len(samples)), MOST_ROWS)
    reference_columns = 1 if "reference" in samples[0] else 0
    grid = figure.subplots(len(rows), reference_columns + len(records), squeeze=False)
    for column, record in zip(grid.T[reference_columns:], records, strict=True):
        plot_validation(column, rows, record, run)
    for axes, row in zip(grid[:, 0], rows, strict=True):
        sample = samples[row]
        label = sample["prompt"]
        if sample["lora_scale"] != 1:
            label += f" (LoRA x {sample['lora_scale']:g})"
        lines, options = lettering(label, 20)
        if len(lines) > MOST_LINES:  # wider lines of smaller letters, in the same room
            growth = math.sqrt(1.2 * len(lines) / MOST_LINES)
            lines, options = lettering(label, round(20 * growth))
            options["fontsize"] = 10 / growth
        axes.set_ylabel("\n".join(lines), rotation=0, ha="right", va="center", **options)
        if reference_columns and "reference" in sample:
            image = load_if_readable(Photo(sample["reference"]))
            show_picture(axes, image and ImageOps.fit(image, (sample["width"], sample["height"])))
            grid[0, 0].set_title("reference", fontsize=9)


def plot_loss(axes: Any, progress: Progress) -> None:
    """A running mean, since one step's loss says more of its timestep than of the weights."""
    losses = {line["step"]: line["loss"] for line in progress.metrics if "loss" in line}
    first_step = progress.step + 1 - len(progress.losses)
    losses.update(enumerate(progress.losses, start=first_step))
    steps = sorted(losses)
    width = max(1, len(steps) // 8)
    means: Any = np.convolve([losses[step] for step in steps], np.ones(width) / width, "valid") if steps else []
    middles = steps[width // 2 :][: len(means)]
    label = f"loss, mean of {width}" if width > 1 else "loss"
    axes.plot(middles, means, "-" if len(means) > 1 else "o", label=label)


def plot_curves(figure: Any, progress: Progress, yardstick: float | None) -> None:
    """The loss, the held-out loss and the scores, with the best step marked."""
    lines = metric_lines(progress)
    panels = [["val_loss"], ["subject_score", "copy_score", "class_score"], ["context_score"], ["prompt_score"]]
    panels = [names for names in panels if any(names[0] in line for line in lines)]
    all_axes = figure.subplots(1, 1 + len(panels), squeeze=False)[0]
    plot_loss(all_axes[0], progress)
    for axes, names in zip(all_axes[1:], panels, strict=True):
        for name in names:
            scored = [line for line in lines if name in line]
            if not scored:
                continue
            axes.plot(
                [line["step"] for line in scored], [line[name] for line in scored], "o-", label=name, markersize=4
            )
        if "subject_score" in names and yardstick:
            axes.axhline(yardstick, color="grey", linestyle=":", label="photos")
    for axes in all_axes:
        if progress.best:
            axes.axvline(progress.best["step"], color="tab:green", linestyle="--", label="best")
        axes.set_xlabel("step")
        axes.legend(fontsize=8)


def draw_progress(run: Run, validation: Validation) -> None:
    from matplotlib.figure import Figure

    progress = run.progress
    sampled = [record for record in progress.validations if record["samples"]]
    shown = pick_evenly(sampled, MOST_COLUMNS)
    records = [record for record in sampled if record in shown or record == progress.best]
    heights = [1.6, 2.6]  # in inches, of the photos and the curves
    if records:
        heights.insert(1, 0.7 + 1.3 * min(MOST_ROWS, len(records[-1]["samples"])))
    figure = Figure(figsize=(max(9, 2 + 1.35 * len(records)), sum(heights) + 0.4), layout="constrained")
    figure.suptitle(textwrap.fill(verdict(progress) or f"Step {progress.step} of {run.plan.steps}", 100))
    parts = figure.subfigures(len(heights), 1, height_ratios=heights, squeeze=False)[:, 0]
    plot_photos(parts[0], run)
    if records:
        plot_samples(parts[1], records, run)
    plot_curves(parts[-1], progress, validation.scorer.yardstick if validation.scorer else None)
    with manifest.writing(run.folder, "progress.png") as temporary:
        figure.savefig(temporary, format="png", dpi=100, metadata={"Software": PICTURE_MARK})
