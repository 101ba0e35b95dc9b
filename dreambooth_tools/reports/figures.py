"""The pictures that tell about a run: progress.png, and the sheet of dreambooth-compare."""

import math
import textwrap
import unicodedata
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from dreambooth_tools.data.images import Photo, load_image
from dreambooth_tools.models.families.common import Sample
from dreambooth_tools.training.run import Run
from dreambooth_tools.training.state import Progress
from dreambooth_tools.training.validation import Validation, verdict
from dreambooth_tools.utils.basics import pick_evenly, unique
from dreambooth_tools.utils.errors import UserError
from dreambooth_tools.utils.files import atomic_write
from dreambooth_tools.utils.manifest import PICTURE_MARK, SHEET_MARK

MAIN_FONT = "DejaVu Sans"  # it comes with matplotlib

MOST_ROWS = 6
MOST_COLUMNS = 9
MOST_LINES = 6  # of a prompt, at the usual size

CELL_INCHES = 2.2  # a cell's width
LINE_INCHES = 0.22  # the height of a line of a prompt

# ---- A user's text in a figure: whole, and with no letter shown as a box


def has_letter(font_file: str, letter: str) -> bool:
    from matplotlib import font_manager

    with suppress(OSError, RuntimeError):  # a damaged font, or one of bitmaps
        font = font_manager.get_font(font_file)
        return font.scalable and "Last Resort" not in font.family_name and bool(font.get_char_index(ord(letter)))
    return False


@cache
def installed_fonts() -> list[str]:
    """matplotlib's own list is made once, and lacks the fonts that were installed since."""
    from matplotlib import font_manager

    return sorted(font_manager.findSystemFonts(), key=lambda path: (len(path), path))


@cache
def font_for(letter: str) -> str | None:
    """The family of a font that has this letter."""
    from matplotlib import font_manager

    if letter.isspace() or has_letter(font_manager.findfont(MAIN_FONT), letter):
        return MAIN_FONT
    for path in installed_fonts():
        if has_letter(path, letter):
            with suppress(OSError, RuntimeError):
                font_manager.fontManager.addfont(path)
                return font_manager.get_font(path).family_name
    return None


def width_of(text: str) -> int:
    """In columns, of which a letter such as 犬 takes two."""
    return sum(2 if unicodedata.east_asian_width(letter) in ("W", "F") else 1 for letter in text)


def wrap(text: str, columns: int) -> list[str]:
    """Break a text between its words, or within one that is too long."""
    lines = [""]
    for word in text.split():
        if lines[-1] and width_of(f"{lines[-1]} {word}") > columns:
            lines.append("")
        for letter in f" {word}" if lines[-1] else word:
            if width_of(lines[-1] + letter) > columns:
                lines.append("")
            lines[-1] += letter
    return lines


def lettering(text: str, columns: int) -> tuple[list[str], dict[str, Any]]:
    """A text's lines, and the options with which matplotlib shows them. A letter that no font has is escaped."""
    shown = "".join(letter if font_for(letter) else ascii(letter)[1:-1] for letter in text)
    families = sorted({font_for(letter) or MAIN_FONT for letter in text} - {MAIN_FONT})
    return wrap(shown, columns), {"fontfamily": [MAIN_FONT, *families], "parse_math": False}


# ---- progress.png: the photos, the samples by step, and the curves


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
    is_edit = run.data.options.has_pairs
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
    lines = progress.metric_lines()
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
    with run.output.writing("progress.png") as temporary:
        figure.savefig(temporary, format="png", dpi=100, metadata={"Software": PICTURE_MARK})


# ---- A comparison: for each prompt, a column for each step and a row for each strength


@dataclass
class Cell:
    """One prompt's pictures at one step and strength of one run."""

    run: str
    step: int
    prompt_number: int  # runs fill in their own triggers, so the texts of one number may differ
    sample: Sample
    images: list[Image.Image]
    scores: dict[str, float]
    is_memorised: bool


def mosaic(images: list[Image.Image]) -> np.ndarray:
    """The pictures, two to a row."""
    tiles = [np.asarray(image) for image in images]
    if len(tiles) == 1:
        return tiles[0]
    if len(tiles) % 2:
        tiles.append(np.full_like(tiles[0], 255))
    return np.vstack([np.hstack(pair) for pair in zip(tiles[::2], tiles[1::2], strict=True)])


def columns_of(cells: list[Cell]) -> list[tuple[str, int]]:
    return unique((cell.run, cell.step) for cell in cells)


def count_columns(cells: list[Cell]) -> int:
    """One for each step of each run, after one for the reference of an edit."""
    return len(columns_of(cells)) + bool(cells[0].sample.references)


def title_of(cells: list[Cell]) -> tuple[list[str], dict[str, Any]]:
    """The prompt, in lines that fit the sheet even if they are all capitals."""
    return lettering(" / ".join(unique(cell.sample.prompt for cell in cells)), 17 * count_columns(cells))


def plot_cell(axes: Any, cell: Cell) -> None:
    axes.imshow(mosaic(cell.images))
    show_picture(axes, None, "tab:red" if cell.is_memorised else "")
    labels = score_labels(cell.scores)
    if cell.is_memorised:
        labels.append("memorised")
    axes.set_xlabel(textwrap.fill(", ".join(labels), 28), fontsize=8)


def plot_prompt(figure: Any, cells: list[Cell], strengths: list[float]) -> None:
    columns = columns_of(cells)
    grid = figure.subplots(len(strengths), count_columns(cells), squeeze=False)
    lines, options = title_of(cells)
    figure.suptitle("\n".join(lines), **options)
    for reference in cells[0].sample.references[:1]:
        pixels, _ = reference.load("lanczos")
        grid[0, 0].set_title("reference", fontsize=10)
        for axes in grid[:, 0]:
            axes.imshow((pixels.permute(1, 2, 0) + 1) / 2)
            show_picture(axes, None)
    by_place = {(cell.run, cell.step, cell.sample.lora_scale): cell for cell in cells}
    for row, strength in zip(grid, strengths, strict=True):
        row[0].set_ylabel(f"strength {strength:g}")
        for axes, (run, step) in zip(row[-len(columns) :], columns, strict=True):
            plot_cell(axes, by_place[run, step, strength if step else 0.0])
    has_several_runs = len({run for run, _ in columns}) > 1
    for axes, (run, step) in zip(grid[0, -len(columns) :], columns, strict=True):
        whose = f"{Path(*Path(run).parts[-2:])}, " if has_several_runs else ""
        lines, options = lettering(f"{whose}step {step}" if step else "the base", 26)
        axes.set_title("\n".join(lines), fontsize=10, **options)


def save_sheet(path: Path, cells: list[Cell], strengths: list[float], yardstick: float | None) -> None:
    """Write the sheet. `yardstick` is the photos' score against each other."""
    from matplotlib.figure import Figure

    by_prompt: dict[int, list[Cell]] = {}
    for cell in cells:
        by_prompt.setdefault(cell.prompt_number, []).append(cell)
    shapes = [mosaic(group[0].images).shape for group in by_prompt.values()]
    heights = []
    for group, (height, width, _) in zip(by_prompt.values(), shapes, strict=True):
        lines, _ = title_of(group)
        heights.append(0.4 + LINE_INCHES * len(lines) + len(strengths) * (CELL_INCHES * height / width + 0.4))
    figure = Figure(figsize=(0.4 + CELL_INCHES * count_columns(cells), sum(heights) + 0.3), layout="constrained")
    parts = figure.subfigures(len(by_prompt), 1, height_ratios=heights, squeeze=False)[:, 0]
    for part, group in zip(parts, by_prompt.values(), strict=True):
        plot_prompt(part, group, strengths)
    if yardstick:
        figure.supxlabel(f"The photos score {yardstick:.3f} against each other.", fontsize=8)
    dpi = float(np.clip(shapes[0][1] / CELL_INCHES, 100, 300))  # up to 660 pixels a cell
    with atomic_write(path) as temporary:
        figure.savefig(temporary, format="png", dpi=dpi, metadata={"Software": SHEET_MARK})
