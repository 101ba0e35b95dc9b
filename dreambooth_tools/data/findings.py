"""What is worth saying about a photo before it is trained on. No finding leaves one out: that is the user's choice."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from PIL import Image, ImageFilter, ImageOps
from torch import Tensor

from dreambooth_tools.data.images import Photo, load_image, subjects_of
from dreambooth_tools.data.options import SizeOptions
from dreambooth_tools.data.views import MOST_CROPPED, MOST_ENLARGED, buckets_for, covering_size, share_cropped_off
from dreambooth_tools.utils.basics import Size, threaded_map
from dreambooth_tools.utils.console import as_shown, counted, note, progress_bar

SAME_THING = 0.3  # a cosine of DINOv2-small
SAME_PICTURE = 0.96  # another, which two views of one thing can reach too. So their thumbnails must also agree:
SAME_COLOURS = 0.95  # their correlation
BLUR_SIDE = 512
DIRECTIONS = 16
BLURRED = 0.53  # the share of their steepness that a photo's steepest edges keep, when it is blurred once more

Kind = Literal["stray", "copy", "blur", "small", "cropped"]
NOUNS: dict[Kind, str] = {"stray": "stray photo", "copy": "duplicate", "blur": "blurred photo"}


@dataclass(frozen=True)
class Finding:
    photo: Photo
    kind: Kind
    words: str


def thumbnail_of(photo: Photo) -> np.ndarray:
    """As it is and mirrored, each with a mean of 0 and a length of 1."""
    small = np.asarray(load_image(photo, 256).resize((8, 8), Image.Resampling.BOX), dtype=float)
    rows = np.stack([small.flatten(), small[:, ::-1].flatten()]) - small.mean()
    return rows / max(float(np.linalg.norm(rows[0])), 1e-9)


def find_copies(photos: Sequence[Photo], cosines: Tensor) -> dict[int, int]:
    """For each photo that repeats an earlier one, the index of the first of their kind."""
    pairs = (cosines > SAME_PICTURE).tril(diagonal=-1).nonzero().tolist()
    thumbnails = {index: thumbnail_of(photos[index]) for index in sorted({index for pair in pairs for index in pair})}
    first_of: dict[int, int] = {}
    for later, earlier in pairs:
        is_same_file = photos[later].digest == photos[earlier].digest
        if is_same_file or (thumbnails[later] @ thumbnails[earlier][0]).max() > SAME_COLOURS:
            first_of.setdefault(later, first_of.get(earlier, earlier))
    return first_of


def largest_group(cosines: Tensor, counts: Tensor) -> Tensor:
    """Which photos are joined by a chain of like ones to the most others. All, unless that is over half of them."""
    is_alike = cosines > SAME_THING
    unplaced = torch.ones_like(counts)
    while unplaced.any():
        group = is_alike[unplaced.int().argmax()]
        while not torch.equal(grown := is_alike[group].any(dim=0), group):
            group = grown
        if 2 * counts[group].sum() > counts.sum():
            return group
        unplaced &= ~group
    return torch.ones_like(counts)


def compare_photos(photos: Sequence[Photo], vectors: Tensor, share_a_subject: bool) -> list[Finding]:
    """The copies and the strays among each subject's photos. A style's or an edit's pictures may show anything."""
    findings = []
    for subject in subjects_of(photos):
        is_own = [photo.subject == subject for photo in photos]
        own = [photo for photo in photos if photo.subject == subject]
        cosines = (vectors[is_own] @ vectors[is_own].T).fill_diagonal_(1)
        copies = find_copies(own, cosines)
        belongs = largest_group(cosines, counts=torch.tensor([index not in copies for index in range(len(own))]))
        for index, photo in enumerate(own):
            if share_a_subject and not belongs[index]:
                findings.append(Finding(photo, "stray", "shows something other than the rest of the photos"))
            if index in copies:
                findings.append(Finding(photo, "copy", f"is nearly the same as {as_shown(own[copies[index]].name)}"))
    return findings


def blur_of(photo: Photo) -> float:
    """Near 1 if no edge is sharp in some direction. Only the steepest count, so a soft background does no harm."""
    image = load_image(photo, BLUR_SIDE // 2).convert("L")
    if min(image.size) > BLUR_SIDE:
        image = ImageOps.cover(image, (BLUR_SIDE, BLUR_SIDE), Image.Resampling.LANCZOS)
    if min(image.size) < 8:
        return 0.0
    softer = image.filter(ImageFilter.GaussianBlur(1.5))
    slopes = np.stack([np.gradient(np.asarray(each, dtype=np.float32)) for each in (image, softer)])
    shares = [0.0]
    for angle in np.linspace(0, np.pi, DIRECTIONS, endpoint=False):  # a shaken camera blurs along one direction
        own, soft = np.abs(math.sin(angle) * slopes[:, 0] + math.cos(angle) * slopes[:, 1]).reshape(2, -1)
        steepest = own >= np.quantile(own[::3], 0.998)
        if own[steepest].sum():
            shares.append(float(soft[steepest].sum() / own[steepest].sum()))
    return max(shares)


def find_blur(photos: Sequence[Photo]) -> list[Finding]:
    with progress_bar("Checking sharpness", threaded_map(blur_of, photos, 4), total=len(photos), delay=2) as bar:
        blurs = dict(zip(photos, bar, strict=True))
    return [Finding(photo, "blur", "is blurred") for photo, blur in blurs.items() if blur > BLURRED]


def find_bad_sizes(photos: Sequence[Photo], buckets: Sequence[Size], options: SizeOptions) -> list[Finding]:
    findings = []
    for photo in photos:
        bucket = buckets_for(photo, buckets, options)[0]
        if covering_size(photo.size, bucket)[0] > MOST_ENLARGED * photo.size[0]:
            sizes = f"{photo.size[1]} x {photo.size[0]} px, and is enlarged to cover {bucket[1]} x {bucket[0]}"
            findings.append(Finding(photo, "small", f"is too small: it has {sizes}"))
        lost = share_cropped_off(photo.size, bucket)
        if lost > MOST_CROPPED:
            findings.append(Finding(photo, "cropped", f"loses {lost:.0%} to the crop"))
    return findings


def note_findings(findings: Sequence[Finding]) -> None:
    """In one line. The sizes have lines of their own in every run."""
    by_noun = {noun: [each for each in findings if each.kind == kind] for kind, noun in NOUNS.items()}
    counts = [counted(own, noun) for noun, own in by_noun.items() if own]
    if counts:
        names = [own[0].photo.name for own in by_noun.values() if own]
        names += [each.photo.name for own in by_noun.values() for each in own[1:]]
        note(f"found: {', '.join(counts)}. All train, and dreambooth-check shows them", names)
