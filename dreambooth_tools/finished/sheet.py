"""The picture of a comparison: for each prompt, a column for each step and a row for each strength."""

import textwrap
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from dreambooth_tools.basics.earlier_releases import SHEET_MARK
from dreambooth_tools.basics.files import atomic_write
from dreambooth_tools.families.base import Sample
from dreambooth_tools.reports.lettering import lettering
from dreambooth_tools.reports.progress_picture import score_labels, show_picture

CELL_INCHES = 2.2  # a cell's width
LINE_INCHES = 0.22  # the height of a line of a prompt


@dataclass
class Cell:
    """One prompt's pictures at one step and strength."""

    step: int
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


def count_columns(cells: list[Cell]) -> int:
    """One for each step, after one for the reference of an edit."""
    return len({cell.step for cell in cells}) + bool(cells[0].sample.references)


def title_of(cells: list[Cell]) -> tuple[list[str], dict[str, Any]]:
    """The prompt, in lines that fit the sheet even if they are all capitals."""
    return lettering(cells[0].sample.prompt, 17 * count_columns(cells))


def plot_cell(axes: Any, cell: Cell) -> None:
    axes.imshow(mosaic(cell.images))
    show_picture(axes, None, "tab:red" if cell.is_memorised else "")
    labels = score_labels(cell.scores)
    if cell.is_memorised:
        labels.append("memorised")
    axes.set_xlabel(textwrap.fill(", ".join(labels), 28), fontsize=8)


def plot_prompt(figure: Any, cells: list[Cell], strengths: list[float]) -> None:
    steps = sorted({cell.step for cell in cells})
    grid = figure.subplots(len(strengths), count_columns(cells), squeeze=False)
    lines, options = title_of(cells)
    figure.suptitle("\n".join(lines), **options)
    for reference in cells[0].sample.references[:1]:
        pixels, _ = reference.load("lanczos")
        grid[0, 0].set_title("reference", fontsize=10)
        for axes in grid[:, 0]:
            axes.imshow((pixels.permute(1, 2, 0) + 1) / 2)
            show_picture(axes, None)
    by_place = {(cell.step, cell.sample.lora_scale): cell for cell in cells}
    for row, strength in zip(grid, strengths, strict=True):
        row[0].set_ylabel(f"strength {strength:g}")
        for axes, step in zip(row[-len(steps) :], steps, strict=True):
            plot_cell(axes, by_place[step, strength if step else 0.0])
    for axes, step in zip(grid[0, -len(steps) :], steps, strict=True):
        axes.set_title(f"step {step}" if step else "the base", fontsize=10)


def save_sheet(path: Path, cells: list[Cell], strengths: list[float], yardstick: float | None) -> None:
    """Write the sheet. `yardstick` is the photos' score against each other."""
    from matplotlib.figure import Figure

    by_prompt: dict[Sample, list[Cell]] = {}
    for cell in cells:
        by_prompt.setdefault(replace(cell.sample, lora_scale=1.0), []).append(cell)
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
