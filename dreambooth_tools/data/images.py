"""Decoding an image so that it looks as it does in a viewer."""

import hashlib
import io
import os
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image, ImageCms, ImageColor, ImageFilter, ImageOps

from dreambooth_tools.data.subjects import Subject
from dreambooth_tools.utils.basics import Size, threaded_map, unique
from dreambooth_tools.utils.console import counted, note, progress_bar
from dreambooth_tools.utils.errors import UserError, as_user_error, require
from dreambooth_tools.utils.files import read_start, sha256

MAX_PIXELS = 250_000_000  # above the 200 million of the largest phone sensors
HEIC_SUFFIXES = {".heic", ".heif", ".hif"}
IMAGE_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".tif", ".tiff", ".bmp", ".gif", *HEIC_SUFFIXES}
NO_PHOTO_SUFFIXES = {".txt", ".caption", ".npz", ".bak", ".orig", ".tmp", ".part", ".crdownload", ".thm", ".lrv"}
BACKGROUNDS = ("white", "black", "grey")
HEIC_START = rb"(?s).{4}ftyp(he[ivx]|m[is]f1)"
IMAGE_START = rb"(?s)\xff\xd8\xff|\x89PNG|RIFF.{4}WEBP|GIF8[79]a|.{4}ftyp(he[ivx]|m[is]f1|avif)"


@dataclass(frozen=True, eq=False)
class Photo:
    """An image that can be opened again, and what is known of it."""

    name: str  # its path, or its place in a data set
    caption: str = ""
    opener: Callable[[], IO[bytes] | str] | None = None  # for an image that is no file
    size: Size = (0, 0)  # as a viewer shows it
    mask: "Photo | None" = None
    digest: str = ""  # of its bytes
    subject: Subject = Subject("")  # a mask or a reference has the empty one
    references: tuple["Photo", ...] = ()  # the pictures that it is an edit of
    lines_up: bool = True  # of a reference: whether it is cropped as its photo is, or else seen whole
    floor: float = 0.0  # of a mask: the weight of what is black in it
    background: str = "white"  # what shows through where it is transparent
    marked_captions: tuple[str, ...] = ()  # if it has several, or any holds marks; see `tags`

    def source(self) -> IO[bytes] | str:
        return self.opener() if self.opener else self.name


def subjects_of(photos: Iterable[Photo]) -> list[Subject]:
    return unique(photo.subject for photo in photos)


def open_image(photo: Photo) -> Image.Image:
    """By its content. Phones and messengers give a HEIC picture any suffix."""
    source = photo.source()
    start = read_start(Path(source), 12) if isinstance(source, str) else source.read(12)
    if re.match(HEIC_START, start):
        require("pillow_heif", "pillow-heif", photo.name).register_heif_opener()
    return Image.open(source)


def is_image(path: Path) -> bool:
    """By its suffix or, if that says nothing, by its first bytes."""
    suffix = path.suffix.lower()
    if suffix in IMAGE_SUFFIXES or suffix in NO_PHOTO_SUFFIXES or suffix.endswith("~"):
        return suffix in IMAGE_SUFFIXES
    with suppress(OSError):
        return path.is_file() and bool(re.match(IMAGE_START, read_start(path, 12)))
    return False


def decode(photo: Photo, side: int) -> tuple[Image.Image, Size]:
    """The upright image, shrunk cheaply while its short side stays above `side`, and its full size."""
    Image.MAX_IMAGE_PIXELS = None  # MAX_PIXELS takes its place
    with as_user_error(f"Cannot decode {photo.name}", "Replace the image or remove it."), open_image(photo) as file:
        if file.width * file.height > MAX_PIXELS:
            raise UserError(f"{photo.name} has over {MAX_PIXELS // 10**6} million pixels. Save a smaller copy.")
        short, long = sorted(file.size)
        file.draft(None, (side, side))  # JPEG decodes at 1/2, 1/4 or 1/8 scale for nearly nothing
        image = ImageOps.exif_transpose(file)
    full_size = (long, short) if image.height > image.width else (short, long)
    return image, full_size


def is_animated(path: Path) -> bool:
    """A camera's JPEG or TIFF may hold several pictures too, which are no frames."""
    with suppress(OSError, Image.DecompressionBombError), Image.open(path) as image:
        return image.format in ("GIF", "WEBP", "PNG", "AVIF") and getattr(image, "is_animated", False)
    return False


def to_8_bit_grey(image: Image.Image) -> Image.Image:
    """Scale a 16-bit or floating-point image. `convert` would clip it."""
    values = np.asarray(image, dtype=np.float32)
    scale = 255 if image.mode == "F" else 1 / 257
    grey = np.clip(values * scale, 0, 255).round()
    grey = np.where(values == image.info.get("transparency"), 255, grey)
    return Image.fromarray(grey.astype(np.uint8))


def to_srgb(image: Image.Image, background: str = "white") -> Image.Image:
    """The image as a viewer shows it on a plain page: 8 bits, sRGB, nothing transparent."""
    profile = image.info.get("icc_profile")
    if image.mode == "F" or image.mode.startswith("I"):
        image = to_8_bit_grey(image)
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    if image.mode in ("1", "LA"):
        image = image.convert("L")
    elif image.mode not in ("RGB", "L", "CMYK"):
        image = image.convert("RGBA").convert("RGB")
    if profile:
        with suppress(ImageCms.PyCMSError):  # viewers ignore a broken profile too
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    image = image.convert("RGB")
    if alpha:
        return Image.composite(image, Image.new("RGB", image.size, background), alpha)
    return image


def to_mask(image: Image.Image) -> Image.Image:
    """A mask's weights: the opacity of a cut-out, otherwise the brightness."""
    if image.has_transparency_data:
        alpha = image.convert("RGBA").getchannel("A")
        if np.asarray(alpha).min() < 255:
            return alpha
    return to_srgb(image).convert("L")


def likeness_to_a_mask(path: Path) -> str:
    """It is "clear" for a cut-out or black and white, "unclear" for greys or flat pure colours, or else "none"."""
    image, _ = decode(Photo(str(path)), 64)
    pixels = np.asarray(ImageOps.contain(image.convert("RGBA"), (256, 256), Image.Resampling.NEAREST))
    colours = pixels[..., :3].reshape(-1, 3)
    is_grey = np.ptp(colours, axis=1).max() < 16
    is_pure = ((colours < 16) | (colours > 239)).all(axis=1)
    is_flat = np.sort(np.unique(colours, axis=0, return_counts=True)[1])[-4:].sum() > 0.95 * len(colours)
    if pixels[..., 3].min() < 255 or (is_grey and (is_flat or is_pure.mean() > 0.5)):
        return "clear"
    return "unclear" if is_grey or (is_flat and is_pure.any()) else "none"


def visible_background(image: Image.Image) -> str:
    """The first background that most of a transparent picture's outline shows on. A white logo has none on white."""
    if not image.has_transparency_data:
        return "white"
    small = ImageOps.contain(image.convert("RGBA"), (512, 512), Image.Resampling.BOX)
    alpha = np.asarray(small.getchannel("A"))
    least_nearby = np.asarray(small.getchannel("A").filter(ImageFilter.MinFilter(3)))
    outline = np.asarray(small, dtype=int)[(alpha > alpha.max() / 2) & (least_nearby <= alpha.max() / 2), :3]
    hidden = {name: (np.abs(outline - ImageColor.getrgb(name)).max(axis=1) < 32).sum() for name in BACKGROUNDS}
    return min(BACKGROUNDS, key=lambda name: max(hidden[name], len(outline) / 4))


@lru_cache(maxsize=4)  # the crops of one photo are encoded in a row
def load_image(photo: Photo, side: int, is_mask: bool = False) -> Image.Image:
    """The photo as a viewer shows it, at no less than twice `side`, which leaves the last resize its quality."""
    image, _ = decode(photo, 2 * side)
    image = to_mask(image) if is_mask else to_srgb(image, photo.background)
    return image.reduce(max(1, min(image.size) // (2 * side)))


def measured(photo: Photo, background: str) -> Photo:
    image, size = decode(photo, 64)
    source = photo.source()
    digest = sha256(Path(source)) if isinstance(source, str) else hashlib.sha256(source.read()).hexdigest()
    background = visible_background(image) if background == "auto" else background
    return replace(photo, size=size, digest=digest, background=background)


def measure(photos: Sequence[Photo], background: str = "auto") -> list[Photo]:
    """The photos with their sizes. Each is decoded to its end, so a truncated one is found before the model loads."""
    results = threaded_map(partial(measured, background=background), photos, workers=min(4, os.cpu_count() or 1))
    with progress_bar("Checking images", results, total=len(photos), delay=2) as bar:
        photos = list(bar)
    names = [photo.name for photo in photos if background == "auto" and photo.background != "white"]
    if names:
        note(f"assumed: a dark --background for {counted(names, 'transparent picture')}, faint on white", names)
    return photos
