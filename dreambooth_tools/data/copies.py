"""Finding the photos among pictures that must be others, even where they were resized or saved anew."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from dreambooth_tools.data.images import Photo, load_image

SIDE = 32
TOLERANCE = 4  # the root mean square difference of two such thumbnails, in levels of grey


def thumbnail(photo: Photo) -> np.ndarray:
    small = load_image(photo, SIDE).convert("L").resize((SIDE, SIDE), Image.Resampling.BOX)
    return np.asarray(small, dtype=np.float32).flatten()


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
