"""The sheet of dreambooth-check: every photo as it will be trained, with what has been found about it."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from dreambooth_tools.data.images import load_image
from dreambooth_tools.data.views import View
from dreambooth_tools.reports.figures import lettering
from dreambooth_tools.utils.basics import threaded_map
from dreambooth_tools.utils.console import as_shown, progress_bar
from dreambooth_tools.utils.files import atomic_write
from dreambooth_tools.utils.manifest import SHEET_MARK

DPI = 100
GAP = 12  # pixels between two cells
LINE = 13  # the height of a line of text
LETTER = 6.3  # and the mean width of a letter
MOST_PROMPT_LINES = 4
MARK_COLOUR = (214, 39, 40)


def picture_of(view: View, side: int) -> Image.Image:
    """The crop, darkened as far as its mask keeps it from being learnt."""
    photo = view.photo
    scale = side / max(view.size)
    small = View.at(photo, (round(view.size[0] * scale), round(view.size[1] * scale)))
    pixels = small.crop(load_image(photo, side), Image.Resampling.LANCZOS)
    if photo.mask:
        mask = small.crop(load_image(photo.mask, side, is_mask=True), Image.Resampling.BILINEAR)
        pixels *= 0.25 + 0.75 * (photo.mask.floor + (1 - photo.mask.floor) * mask)  # so that all stays visible
    return Image.fromarray((255 * pixels).byte().permute(1, 2, 0).numpy())


def texts_of(view: View, findings: list[str], columns: int) -> list[tuple[list[str], dict[str, Any]]]:
    """The name, the findings and the prompt, each as its lines and how they are shown."""
    photo = view.photo
    name, name_style = lettering(Path(as_shown(photo.name)).name, columns)
    found, found_style = lettering(", and ".join(findings), columns)
    prompt, prompt_style = lettering(photo.caption or photo.subject.prompt or "(no prompt)", columns)
    if len(prompt) > MOST_PROMPT_LINES:
        prompt = [*prompt[: MOST_PROMPT_LINES - 1], "..."]
    texts = [(name, name_style | {"color": "dimgrey"}), (prompt, prompt_style)]
    if findings:
        texts.insert(1, (found, found_style | {"color": "tab:red"}))
    return texts


def save_photo_sheet(path: Path, findings: dict[View, list[str]]) -> None:
    """The pictures are pasted, since a pair of axes for each would take minutes for a large set."""
    from matplotlib.figure import Figure

    views = list(findings)
    side = 256 if len(views) <= 200 else 160
    columns = min(len(views), max(5, math.ceil(math.sqrt(len(views)))))
    texts = [texts_of(view, findings[view], int(side / LETTER)) for view in views]
    cell_width = side + GAP
    cell_height = side + 2 * GAP + LINE * max(sum(len(lines) for lines, _ in own) for own in texts)
    width = GAP + columns * cell_width
    height = GAP + math.ceil(len(views) / columns) * cell_height

    canvas = Image.new("RGB", (width, height), "white")
    figure = Figure(figsize=(width / DPI, height / DPI), dpi=DPI)
    pictures = threaded_map(lambda view: picture_of(view, side), views, workers=4)
    for index, picture in enumerate(progress_bar("Drawing the sheet", pictures, total=len(views), delay=2)):
        row, column = divmod(index, columns)
        left = GAP + column * cell_width
        top = GAP + row * cell_height + side
        border = 4 if findings[views[index]] else 0
        canvas.paste(ImageOps.expand(picture, border, MARK_COLOUR), (left - border, top - picture.height - border))
        top += GAP // 2
        for lines, style in texts[index]:
            figure.text(left / width, 1 - top / height, "\n".join(lines), va="top", fontsize=7.5, **style)
            top += LINE * len(lines)
    figure.figimage(np.asarray(canvas), zorder=-1)
    with atomic_write(path) as temporary:
        figure.savefig(temporary, format="png", dpi=DPI, metadata={"Software": SHEET_MARK})
