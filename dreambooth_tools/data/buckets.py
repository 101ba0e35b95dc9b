"""The sizes that photos are cropped to."""

import math
from collections.abc import Sequence

from dreambooth_tools.basics.definitions import Args, Size
from dreambooth_tools.basics.errors import UserError, blame
from dreambooth_tools.basics.notes import counted, note
from dreambooth_tools.data.images import Photo
from dreambooth_tools.options.parser import Conditions, Parser
from dreambooth_tools.options.rules import training_resolutions
from dreambooth_tools.options.types import IMAGE_SIDE, WHOLE, image_sides, up_to

ASPECT_RATIOS = [1, 4 / 5, 5 / 4, 3 / 4, 4 / 3, 2 / 3, 3 / 2, 9 / 16, 16 / 9, 1 / 2, 2]


def add_flags(parser: Parser) -> None:
    add = parser.section("Photos and captions")
    add(
        "--resolutions",
        list,
        None,
        "Several resolutions, such as 512,768,1024. Samples take the largest.",
        type=image_sides,
        excludes=["resolution", "aspect_ratio_buckets"],
    )
    one_size: Conditions = {"without several --resolutions": lambda args: len(training_resolutions(args)) == 1}
    add(
        "--lower_resolution_repeats",
        up_to(4),
        1,
        "Train each resolution this many times as often as the next larger.",
        idle=one_size,
    )
    add("--final_resolution_steps", WHOLE, 0, "Steps at the end that train only the largest.", idle=one_size)
    add("--use_aspect_ratio_buckets", bool, False, "Keep the photos' shapes, at the area of --resolution.")
    add("--aspect_ratio_buckets", str, None, "Your own buckets, as 'height,width;height,width'. Turns them on.")


def parse_buckets(text: str, multiple: int) -> list[Size]:
    buckets = []
    with blame("Cannot read --aspect_ratio_buckets", "Write it as 'height,width;height,width'."):
        for pair in text.strip("; ").split(";"):
            height, width = pair.split(",")
            buckets.append((IMAGE_SIDE(height), IMAGE_SIDE(width)))
    if any(height % multiple or width % multiple for height, width in buckets):
        raise UserError(f"--aspect_ratio_buckets: this model needs multiples of {multiple}. Round each side.")
    return buckets


def make_buckets(args: Args, multiple: int) -> list[Size]:
    """The user's buckets, or each resolution's square, or its shapes from 1:2 to 2:1."""
    if args.aspect_ratio_buckets:
        return parse_buckets(args.aspect_ratio_buckets, multiple)

    def side(resolution: int, ratio: float) -> int:
        return max(1, round(resolution * math.sqrt(ratio) / multiple)) * multiple

    ratios = ASPECT_RATIOS if args.use_aspect_ratio_buckets else [1]
    buckets = []
    for resolution in training_resolutions(args):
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


def buckets_for(photo: Photo, buckets: Sequence[Size], args: Args) -> list[Size]:
    """A photo's bucket at each resolution. In place of one that it is too small for, it gets the next lower."""
    per_resolution = len(buckets) // len(training_resolutions(args))
    sizes = []
    for start in range(0, len(buckets), per_resolution):
        sizes.append(nearest_bucket(photo.size, buckets[start : start + per_resolution]))
    if photo.subject.resolution:
        return [sizes[training_resolutions(args).index(photo.subject.resolution)]]
    filled = [size for size in sizes if covering_size(photo.size, size)[0] <= 1.1 * photo.size[0]]
    fallback = filled[0] if filled else sizes[-1]
    return [size if size in filled else fallback for size in sizes]


def note_large_crops(photos: Sequence[Photo], buckets: Sequence[Size], args: Args) -> None:
    lost = {}
    for photo in photos:
        bucket = buckets_for(photo, buckets, args)[0]
        lost[photo.name] = 1 - math.prod(bucket) / math.prod(covering_size(photo.size, bucket))
    names = [name for name, share in lost.items() if share > 0.45]  # 16:9 loses less to a square
    if names:
        note(f"left out: up to {max(lost.values()):.0%} of {counted(names, 'photo')}, cropped off to fit", names)
