"""What dreambooth-check says of real photos, and how many planted faults it finds.

    python tools/planted_photos.py dreambooth/dataset

The folder has a subfolder of photos for each subject, as in github.com/google/dreambooth. Every photo is tried as a
stray among each other subject's. Each other fault is made of each subject's first two photos, and planted alone.
"""

import argparse
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageEnhance, ImageFilter, ImageOps

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from dreambooth_tools.data.findings import Kind, compare_photos, find_bad_sizes, find_blur  # noqa: E402
from dreambooth_tools.data.images import Photo, load_image  # noqa: E402
from dreambooth_tools.data.options import DataOptions  # noqa: E402
from dreambooth_tools.data.training_set import find_photos  # noqa: E402
from dreambooth_tools.sampling.scores import DEFAULT_SUBJECT_MODEL, Embedder  # noqa: E402
from dreambooth_tools.utils.devices import usual_device  # noqa: E402

SIDE = 1024  # of a photo that gets a fault
SQUARE = [(512, 512)]


def shaken(image: Image.Image, length: int, angle: float) -> Image.Image:
    moves = np.arange(length)[:, None] - length / 2
    shifts = (moves * (np.sin(angle), np.cos(angle))).round().astype(int)
    padded = np.pad(np.asarray(image, np.float32), [(length, length), (length, length), (0, 0)], mode="edge")
    total = sum(padded[length + y :][: image.height, length + x :][:, : image.width] for y, x in shifts)
    return Image.fromarray(np.uint8(total / length))


ANGLES = np.random.default_rng(0)
FAULTS: dict[str, tuple[Kind, Callable[[Image.Image], Image.Image]]] = {
    "A copy at half the size": ("copy", lambda image: image.reduce(2)),
    "A copy that is 15% brighter": ("copy", lambda image: ImageEnhance.Brightness(image).enhance(1.15)),
    "A burst's next frame, moved by 1%": ("copy", lambda image: image.crop((10, 10, *image.size))),
    "A burst's next frame, moved by 3%": ("copy", lambda image: image.crop((30, 30, *image.size))),
    "Out of focus, by 4 px of 1,024": ("blur", lambda image: image.filter(ImageFilter.GaussianBlur(4))),
    "Shaken, by 28 px of 1,024": ("blur", lambda image: shaken(image, 28, ANGLES.uniform(0, np.pi))),
    "Shaken, by 16 px of 1,024": ("blur", lambda image: shaken(image, 16, ANGLES.uniform(0, np.pi))),
    "Too small, at 200 px": ("small", lambda image: ImageOps.cover(image, (200, 200))),
    "A strip of 1 to 3": ("cropped", lambda image: ImageOps.fit(image, (1536, 512))),
}


def photos_in(folder: Path) -> list[Photo]:
    return find_photos(DataOptions(instance_data_dir=str(folder), instance_prompt="sks thing", resolution=64))


class Checker:
    def __init__(self) -> None:
        self.dino = Embedder(DEFAULT_SUBJECT_MODEL, usual_device())
        self.vectors: dict[str, torch.Tensor] = {}

    def compared(self, photos: list[Photo]) -> list[tuple[str, Kind]]:
        for photo in photos:
            if photo.digest not in self.vectors:
                self.vectors[photo.digest] = self.dino.images([load_image(photo, 256)])[0]
        vectors = torch.stack([self.vectors[photo.digest] for photo in photos])
        of_one_subject = [replace(photo, subject=photos[0].subject) for photo in photos]
        return [(found.photo.name, found.kind) for found in compare_photos(of_one_subject, vectors, True)]

    def finds(self, kind: Kind, planted: Photo, among: list[Photo]) -> bool:
        if kind in ("stray", "copy"):
            return (planted.name, kind) in self.compared([*among, planted])
        findings = find_blur([planted]) if kind == "blur" else find_bad_sizes([planted], SQUARE, DataOptions())
        return kind in [found.kind for found in findings]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    subjects = [photos_in(path) for path in sorted(parser.parse_args().folder.iterdir()) if path.is_dir()]
    checker = Checker()
    real = [photo for own in subjects for photo in own]
    kinds = Counter(kind for own in subjects for _, kind in checker.compared(own))
    kinds.update(found.kind for found in find_blur(real) + find_bad_sizes(real, SQUARE, DataOptions()))
    print(f"Findings among the {len(real)} real photos of {len(subjects)} subjects: {dict(kinds)}")

    results: dict[str, list[bool]] = defaultdict(list)
    for own in subjects:
        results["Another subject's photo"] += [checker.finds("stray", each, own) for each in real if each not in own]
        for photo in own[:2]:
            image = ImageOps.cover(load_image(photo, SIDE), (SIDE, SIDE), Image.Resampling.LANCZOS)
            for name, (kind, spoil) in FAULTS.items():
                with tempfile.TemporaryDirectory() as folder:
                    spoil(image).save(Path(folder, "planted.jpg"), quality=90)
                    results[name].append(checker.finds(kind, photos_in(Path(folder))[0], own))
    for name, found in results.items():
        print(f"| {name} | {len(found)} | {np.mean(found):.0%} |")


if __name__ == "__main__":
    main()
