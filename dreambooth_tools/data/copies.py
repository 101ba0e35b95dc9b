"""Finding the photos among pictures that must be others, even where they were resized or saved anew."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from dreambooth_tools.data.images import Photo, load_image

SIDE = 32
TOLERANCE = 6  # root mean square, of 255. Smaller JPEGs of a photo differ by up to 4, and other photos by over 12


def thumbnail(photo: Photo) -> np.ndarray:
    """The picture in grey, since JPEG blurs the colours; and its mean colour, as often as there are pixels."""
    small = load_image(photo, SIDE).resize((SIDE, SIDE), Image.Resampling.BOX)
    grey = np.asarray(small.convert("L"), dtype=np.float32).flatten()
    return np.concatenate([grey, np.resize(np.asarray(small).mean(axis=(0, 1)), SIDE * SIDE)])


def exact_copies(pictures: Sequence[Photo], photos: Sequence[Photo]) -> list[Photo]:
    digests = {photo.digest for photo in photos}
    return [picture for picture in pictures if picture.digest in digests]


def near_copies(pictures: Sequence[Photo], photos: Sequence[Photo]) -> list[Photo]:
    originals = np.stack([thumbnail(photo) for photo in photos])
    copies = []
    for picture in pictures:
        distances = np.sqrt(np.square(originals - thumbnail(picture)).mean(axis=1))
        if distances.min() < TOLERANCE:
            copies.append(picture)
    return copies
