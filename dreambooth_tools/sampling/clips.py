"""Clips, as animated WebP files, which every browser plays. A family draws one as a strip of film."""

import math
from dataclasses import replace
from pathlib import Path

from PIL import ExifTags, Image

from dreambooth_tools.models.families.base import Family
from dreambooth_tools.models.families.common import Sample

UNICODE = b"UNICODE\0"  # how a comment in EXIF names its encoding
LARGEST_SIDE = 512  # of a square with the area of a run's own clip
SMALL_SIDE = 100  # compression would smear so small a picture


def as_short_clip(sample: Sample, frames: int, family: Family) -> Sample:
    """A run's own clip is of a sample's prompt and shape, and small enough to cost little."""
    scale = min(1.0, LARGEST_SIDE / math.sqrt(sample.height * sample.width))
    height, width = (
        max(1, round(scale * side / family.multiple)) * family.multiple for side in (sample.height, sample.width)
    )
    return replace(sample, frames=frames, height=height, width=width)


def save_clip(path: Path, strip: Image.Image, sample: Sample, family: Family, text: str) -> None:
    """With a text of its settings, where A1111 keeps that in a WebP."""
    tops = range(0, strip.height, sample.height)
    first, *rest = (strip.crop((0, top, strip.width, top + sample.height)) for top in tops)
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.UserComment] = UNICODE + text.encode("utf-16-be")
    timing = {"duration": round(1000 / family.frames_per_second), "loop": 0}
    quality = {"quality": 90, "lossless": max(first.size) < SMALL_SIDE}
    first.save(path, "WEBP", save_all=True, append_images=rest, exif=exif, **timing, **quality)


def text_of_clip(path: Path) -> str:
    with Image.open(path) as clip:
        comment = clip.getexif().get_ifd(ExifTags.IFD.Exif).get(ExifTags.Base.UserComment, b"")
    return comment.removeprefix(UNICODE).decode("utf-16-be", errors="replace")
