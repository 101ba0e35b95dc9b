"""A crop of a photo, and a training example made of one."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from dreambooth_tools.basics.definitions import Size
from dreambooth_tools.data.buckets import covering_size, size_of_that_area
from dreambooth_tools.data.images import Photo, load_image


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
        return pixels, self.crop(mask, Image.Resampling.BILINEAR)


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
