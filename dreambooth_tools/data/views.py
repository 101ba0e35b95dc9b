"""The sizes that photos are cropped to, a crop of a photo, and a training example made of one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from dreambooth_tools.data.images import Photo, load_image
from dreambooth_tools.data.options import SizeOptions
from dreambooth_tools.utils.basics import Size
from dreambooth_tools.utils.console import counted, note
from dreambooth_tools.utils.errors import UserError, as_user_error
from dreambooth_tools.utils.flags import IMAGE_SIDE

ASPECT_RATIOS = [1, 4 / 5, 5 / 4, 3 / 4, 4 / 3, 2 / 3, 3 / 2, 9 / 16, 16 / 9, 1 / 2, 2]
MOST_ENLARGED = 1.1  # a photo that needs more is too small for a bucket
MOST_CROPPED = 0.45  # the share of a photo that may be lost without a word. 16:9 loses less to a square


def parse_buckets(text: str, multiple: int) -> list[Size]:
    buckets = []
    with as_user_error("Cannot read --aspect_ratio_buckets", "Write it as 'height,width;height,width'."):
        for pair in text.strip("; ").split(";"):
            height, width = pair.split(",")
            buckets.append((IMAGE_SIDE(height), IMAGE_SIDE(width)))
    if any(height % multiple or width % multiple for height, width in buckets):
        raise UserError(f"--aspect_ratio_buckets: this model needs multiples of {multiple}. Round each side.")
    return buckets


def make_buckets(options: SizeOptions, multiple: int) -> list[Size]:
    """The user's buckets, or each resolution's square, or its shapes from 1:2 to 2:1."""
    if options.aspect_ratio_buckets:
        return parse_buckets(options.aspect_ratio_buckets, multiple)

    def side(resolution: int, ratio: float) -> int:
        return max(1, round(resolution * math.sqrt(ratio) / multiple)) * multiple

    ratios = ASPECT_RATIOS if options.use_aspect_ratio_buckets else [1]
    buckets = []
    for resolution in options.training_resolutions:
        buckets += [(side(resolution, ratio), side(resolution, 1 / ratio)) for ratio in ratios]
    return buckets


def nearest_bucket(size: Size, buckets: Sequence[Size]) -> Size:
    """The bucket that crops the least away."""
    return min(buckets, key=lambda bucket: abs(math.log(bucket[0] * size[1] / (bucket[1] * size[0]))))


def has_same_shape(size: Size, other: Size) -> bool:
    return math.isclose(size[0] / size[1], other[0] / other[1], rel_tol=0.02)


def size_of_that_area(size: Size, bucket: Size) -> Size:
    """A picture's own shape at about a bucket's area, in sides that every editing model takes."""
    if has_same_shape(size, bucket):
        return bucket
    scale = math.sqrt(math.prod(bucket) / math.prod(size))
    height, width = (16 * max(1, round(side * scale / 16)) for side in size)
    return height, width


def covering_size(size: Size, bucket: Size) -> Size:
    """The least size, in a photo's own shape, that covers a bucket."""
    scale = max(bucket[0] / size[0], bucket[1] / size[1])
    return round(size[0] * scale), round(size[1] * scale)


def share_cropped_off(size: Size, bucket: Size) -> float:
    return 1 - math.prod(bucket) / math.prod(covering_size(size, bucket))


def buckets_for(photo: Photo, buckets: Sequence[Size], options: SizeOptions) -> list[Size]:
    """A photo's bucket at each resolution. In place of one that it is too small for, it gets the next lower."""
    per_resolution = len(buckets) // len(options.training_resolutions)
    sizes = []
    for start in range(0, len(buckets), per_resolution):
        sizes.append(nearest_bucket(photo.size, buckets[start : start + per_resolution]))
    if photo.subject.resolution:
        return [sizes[options.training_resolutions.index(photo.subject.resolution)]]
    filled = [size for size in sizes if covering_size(photo.size, size)[0] <= MOST_ENLARGED * photo.size[0]]
    fallback = filled[0] if filled else sizes[-1]
    return [size if size in filled else fallback for size in sizes]


def note_large_crops(photos: Sequence[Photo], buckets: Sequence[Size], options: SizeOptions) -> None:
    lost = {}
    for photo in photos:
        bucket = buckets_for(photo, buckets, options)[0]
        lost[photo.name] = share_cropped_off(photo.size, bucket)
    names = [name for name, share in lost.items() if share > MOST_CROPPED]
    if names:
        note(f"left out: up to {max(lost.values()):.0%} of {counted(names, 'photo')}, cropped off to fit", names)


@dataclass(frozen=True)
class View:
    """One crop of a photo, after it is resized to cover `size` and perhaps mirrored. It keys the latent cache."""

    photo: Photo
    size: Size
    top: int
    left: int
    flip: bool
    is_whole: bool = field(default=False, kw_only=True)  # then it is only resized

    @classmethod
    def at(cls, photo: Photo, size: Size, share: float = 0.5, flip: bool = False) -> Self:
        """The crop that lies `share` of the way along the side that has room to spare."""
        spare_height, spare_width = spare_room(photo, size)
        top = int(share * (spare_height + 1))
        left = int(share * (spare_width + 1))
        return cls(photo, size, top, left, flip)

    def of_reference(self, reference: Photo) -> Self:
        """The same crop of a reference, or all of it if the two do not line up. It shares the flip."""
        if not reference.lines_up:
            size = size_of_that_area(reference.size, self.size)
            return replace(self, photo=reference, size=size, top=0, left=0, is_whole=True)
        own_height, own_width = spare_room(self.photo, self.size)
        down = self.top / own_height if own_height else 0.5
        across = self.left / own_width if own_width else 0.5
        spare_height, spare_width = spare_room(reference, self.size)
        return replace(self, photo=reference, top=round(down * spare_height), left=round(across * spare_width))

    @property
    def references(self) -> tuple[Self, ...]:
        return tuple(self.of_reference(reference) for reference in self.photo.references)

    @property
    def shapes(self) -> tuple[Size, ...]:
        """Its size and those of its references. Views can share a batch if these are equal."""
        return tuple(view.size for view in (self, *self.references))

    @property
    def pixel_count(self) -> int:
        """With those of its references."""
        return sum(math.prod(size) for size in self.shapes)

    def crop(self, image: Image.Image, resampling: Image.Resampling) -> Tensor:
        """This view of the photo or its mask, as (channels, height, width) in [0, 1]."""
        height, width = self.size
        full_height, full_width = self.size if self.is_whole else covering_size(self.photo.size, self.size)
        box = (
            self.left * image.width / full_width,
            self.top * image.height / full_height,
            (self.left + width) * image.width / full_width,
            (self.top + height) * image.height / full_height,
        )
        if self.flip:
            image = ImageOps.mirror(image)
        pixels = np.atleast_3d(np.array(image.resize((width, height), resampling, box)))
        return torch.from_numpy(pixels).permute(2, 0, 1).contiguous() / 255

    def load(self, interpolation: str) -> tuple[Tensor, Tensor | None]:
        """The pixels in [-1, 1], and the mask if the photo has one."""
        image = load_image(self.photo, max(self.size))
        pixels = self.crop(image, Image.Resampling[interpolation.upper()]) * 2 - 1
        if not self.photo.mask:
            return pixels, None
        mask = load_image(self.photo.mask, max(self.size), is_mask=True)
        floor = self.photo.mask.floor
        return pixels, floor + (1 - floor) * self.crop(mask, Image.Resampling.BILINEAR)


def spare_room(photo: Photo, size: Size) -> Size:
    """By how many pixels a photo is higher and wider than a crop, once it is resized to cover that."""
    height, width = covering_size(photo.size, size)
    return height - size[0], width - size[1]


@dataclass(frozen=True)
class Instruction:
    """A prompt for an encoder that sees the references too. It takes the prompt's place as a key of the cache."""

    references: tuple[View, ...]
    prompt: str


PromptKey = str | Instruction


@dataclass(frozen=True)
class Example:
    """All that decides one term of the loss."""

    view: View
    prompt: str
    seed: int  # of its timestep and noise
    weight: float = 1.0
    is_class: bool = False
    preserves_class: bool = False  # then it repeats a photo's example under the class's prompt
    clip: int | None = None  # then it keeps the motion, and this clip of the base's takes the photo's place

    @property
    def preserves(self) -> bool:
        return self.preserves_class or self.clip is not None
