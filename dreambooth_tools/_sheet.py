"""The picture of a comparison: for each prompt, a column for each step and a row for each strength."""

import textwrap
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

import train_dreambooth_lora as trainer

_MARK = "dreambooth-compare"
_INCHES = 2.2  # a cell's width


@dataclass
class Cell:
    """One prompt's pictures at one step and strength."""

    step: int
    sample: trainer.Sample
    images: list[Image.Image]
    scores: dict[str, float]
    is_memorised: bool


def is_sheet(path: Path) -> bool:
    return trainer._png_text(path).get("Software") == _MARK


def _mosaic(images: list[Image.Image]) -> np.ndarray:
    """The pictures, two to a row."""
    tiles = [np.asarray(image) for image in images]
    if len(tiles) == 1:
        return tiles[0]
    tiles += [np.full_like(tiles[0], 255)] * (len(tiles) % 2)
    return np.vstack([np.hstack(pair) for pair in zip(tiles[::2], tiles[1::2], strict=True)])


def _columns(cells: list[Cell]) -> int:
    """One for each step, after one for the reference of an edit."""
    return len({cell.step for cell in cells}) + bool(cells[0].sample.reference)


def _plot_prompt(figure: Any, cells: list[Cell], strengths: list[float]) -> None:
    steps = sorted({cell.step for cell in cells})
    grid = figure.subplots(len(strengths), _columns(cells), squeeze=False)
    if reference := cells[0].sample.reference:
        grid[0, 0].set_title("reference", fontsize=10)
        for axes in grid[:, 0]:
            axes.imshow((reference.load("lanczos")[0].permute(1, 2, 0) + 1) / 2)
            trainer.show_picture(axes, None)
    figure.suptitle(textwrap.fill(cells[0].sample.prompt, 26 * len(steps)), fontweight="bold", parse_math=False)
    for row, strength in zip(grid, strengths, strict=True):
        row[0].set_ylabel(f"strength {strength:g}")
        for axes, step in zip(row[-len(steps) :], steps, strict=True):
            (cell,) = (
                each for each in cells if each.step == step and (not step or each.sample.lora_scale == strength)
            )
            axes.imshow(_mosaic(cell.images))
            trainer.show_picture(axes, None, "tab:red" if cell.is_memorised else "")
            scores = [f"{name.removesuffix('_score')} {x:.3f}" for name, x in cell.scores.items() if "/" not in name]
            axes.set_xlabel(textwrap.fill(", ".join(scores + ["memorised"] * cell.is_memorised), 28), fontsize=8)
    for axes, step in zip(grid[0, -len(steps) :], steps, strict=True):
        axes.set_title(f"step {step}" if step else "the base", fontsize=10)


def save_sheet(path: Path, cells: list[Cell], strengths: list[float], yardstick: float | None) -> None:
    """Write the sheet. `yardstick` is the photos' score against each other."""
    prompts: dict[trainer.Sample, list[Cell]] = {}
    for cell in cells:
        prompts.setdefault(replace(cell.sample, lora_scale=1.0), []).append(cell)
    shapes = [_mosaic(group[0].images).shape for group in prompts.values()]
    heights = [0.6 + len(strengths) * (_INCHES * height / width + 0.4) for height, width, _ in shapes]
    width = 0.4 + _INCHES * _columns(cells)
    figure = Figure(figsize=(width, sum(heights) + 0.3), layout="constrained")
    parts = figure.subfigures(len(prompts), 1, height_ratios=heights, squeeze=False)[:, 0]
    for part, group in zip(parts, prompts.values(), strict=True):
        _plot_prompt(part, group, strengths)
    if yardstick:
        figure.supxlabel(f"The photos score {yardstick:.3f} against each other.", fontsize=8)
    dpi = float(np.clip(shapes[0][1] / _INCHES, 100, 300))  # up to 660 pixels a cell
    with (
        trainer.written_aside(path) as aside,
        warnings.catch_warnings(action="ignore"),
    ):  # of letters that the font lacks
        figure.savefig(aside, format="png", dpi=dpi, metadata={"Software": _MARK})
