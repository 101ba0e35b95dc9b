"""What the page shows, as HTML in which every name, caption and prompt is escaped."""

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2
import pandas

from dreambooth_tools.data.images import Photo, decode, to_srgb
from dreambooth_tools.ui.album import link_or_copy
from dreambooth_tools.utils.basics import threaded_map
from dreambooth_tools.utils.errors import UserError
from dreambooth_tools.utils.files import atomic_write, escape_invalid

THUMBNAIL_SIDE = 384
MOST_POINTS = 100  # of a curve
CURVES = {
    "Likeness to the photos": {"subject_score": "the subject", "class_score": "others of its kind"},
    "Loss": {"loss": "the photos", "val_loss": "held-out photos"},
}


def duration(seconds: float) -> str:
    minutes = round(seconds / 60)
    if minutes >= 90:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min" if seconds >= 60 else f"{max(5, 5 * round(seconds / 5))} s"


templates = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=jinja2.StrictUndefined
)
templates.filters["duration"] = duration


def html(part: str, *values: Any) -> str:
    """One of the macros of parts.html."""
    return escape_invalid(str(getattr(templates.get_template("parts.html").module, part)(*values))).strip()


def curve(metrics: Sequence[dict[str, Any]], names: dict[str, str]) -> pandas.DataFrame:
    """One step's loss is mostly noise, so each point of it is the mean of those near it."""
    tables = []
    for name, title in names.items():
        points = [(line["step"], line[name]) for line in metrics if line.get(name) is not None]
        table = pandas.DataFrame(points, columns=["step", "value"])
        if name == "loss":
            table["value"] = table["value"].rolling(max(1, len(table) // 8), center=True, min_periods=1).mean()
        tables.append(table[:: max(1, len(table) // MOST_POINTS)].assign(of=title))
    return pandas.concat([table for table in tables if len(table) > 1] or [tables[0][:0]])


class Shelf:
    """The one folder that the server gives files from. A file is put there when the page shows it, and no other is."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def place_of(self, path: Path, name: str) -> Path:
        facts = path.stat()
        key = repr((os.fsencode(path), facts.st_ino, facts.st_mtime_ns, facts.st_size)).encode()
        return self.folder / hashlib.sha256(key).hexdigest()[:32] / name

    def address_of(self, place: Path) -> str:
        return f"gradio_api/file={quote(place.as_posix())}"

    def whole(self, path: Path, name: str | None = None) -> str:
        """The address of a run's file. It is empty if that has just been moved, or is a link that leads elsewhere."""
        with suppress(OSError):
            place = self.place_of(path, escape_invalid(name or path.name))
            if not (place.exists() or path.is_symlink()):
                link_or_copy(path, place)
            return self.address_of(place) if place.exists() else ""
        return ""

    def thumbnail(self, path: Path) -> str:
        """Upright, in sRGB, and without the place and the time that a camera records. Empty if it cannot be read."""
        with suppress(OSError, UserError):
            place = self.place_of(path, "small.webp")
            if not place.exists():
                image = to_srgb(decode(Photo(str(path)), THUMBNAIL_SIDE)[0])
                image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
                image.info.clear()
                with atomic_write(place) as temporary:
                    image.save(temporary, "WEBP", quality=90, lossless=max(image.size) < 100, method=1)
            return self.address_of(place)
        return ""

    def thumbnails(self, paths: Sequence[Path]) -> dict[Path, str]:
        return dict(zip(paths, threaded_map(self.thumbnail, paths, 4), strict=True))

    def pictures(self, prompts: Sequence[tuple[Path, str]]) -> list[dict[str, str]]:
        small = self.thumbnails([path for path, _ in prompts])
        pictures = [{"small": small[path], "whole": self.whole(path), "prompt": text} for path, text in prompts]
        for picture in pictures:
            if picture["whole"].endswith(".webp"):  # a clip, of which a thumbnail would be one frame
                picture["small"] = picture["whole"]
        return [picture for picture in pictures if picture["small"] and picture["whole"]]
