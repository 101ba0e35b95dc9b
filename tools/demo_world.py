"""The drawn world of the demo: one coloured object in one place, with a caption that tells part of the truth."""

import random
import string
from dataclasses import dataclass

from PIL import Image, ImageDraw, ImageFilter

SIZE = 32
LARGE_SIZE = 48  # which only the transformer knows
FRAMES = 9
TRAVEL = (0.25, 0.35)  # how far an object moves in a clip, as a share of the side
OVERSAMPLE = 4  # drawn larger and reduced, for smooth edges
SHAPES = ("ball", "box", "cone")
MARKS = ("stripe", "dot")
COLOURS = {
    "red": (220, 35, 35),
    "blue": (30, 80, 235),
    "purple": (170, 40, 200),
    "yellow": (255, 230, 0),
    "orange": (255, 130, 0),
    "teal": (0, 175, 165),
    "black": (15, 15, 15),
    "pink": (255, 150, 190),
}
PLACES = {  # phrase: (sky, ground)
    "on the grass": ((150, 205, 250), (70, 165, 60)),
    "on the beach": ((95, 170, 215), (225, 205, 165)),
    "in the desert": ((245, 205, 170), (160, 105, 60)),
    "in the snow": ((170, 178, 190), (248, 248, 252)),
    "at night": ((18, 22, 75), (45, 60, 70)),
}
# Snow and night are kept out of the subject's pictures, to show that it can be drawn somewhere new.
SUBJECT_PLACES = ("on the grass", "on the beach", "in the desert")
WORDS = ["a", "photo", "of", "with", *SHAPES, *MARKS, *COLOURS, *" ".join(PLACES).split()]


@dataclass(frozen=True)
class Thing:
    shape: str
    colour: str
    mark: str | None
    mark_colour: str


SUBJECT = Thing("ball", "purple", "stripe", "yellow")
SECOND_SUBJECT = Thing("ball", "yellow", "dot", "purple")  # of the same class and colours, so the two are easily mixed


def random_thing(rng: random.Random) -> Thing:
    """Any object but one that wears the subject's two colours together."""
    while True:
        colour, mark_colour = rng.sample(list(COLOURS), 2)
        if {colour, mark_colour} != {SUBJECT.colour, SUBJECT.mark_colour}:
            return Thing(rng.choice(SHAPES), colour, rng.choice([*MARKS, None]), mark_colour)


def silhouette(shape: str, x: float, y: float, radius: float, side: int) -> Image.Image:
    """The object's outline, filled white on black."""
    mask = Image.new("L", (side, side))
    pen = ImageDraw.Draw(mask)
    left, top, right, bottom = x - radius, y - radius, x + radius, y + radius
    if shape == "ball":
        pen.ellipse((left, top, right, bottom), fill=255)
    elif shape == "box":
        pen.rectangle((left, top, right, bottom), fill=255)
    else:
        pen.polygon([(x, top), (right, bottom), (left, bottom)], fill=255)
    return mask


def draw(
    thing: Thing, place: str, rng: random.Random, size: int = SIZE, shift: float = 0.0
) -> tuple[Image.Image, Image.Image]:
    """A picture of the object at a random size and spot, moved right by a share of the side, and the object's mask."""
    side = size * OVERSAMPLE
    sky, ground = PLACES[place]
    scene = Image.new("RGB", (side, side), sky)
    ImageDraw.Draw(scene).rectangle((0, side * rng.uniform(0.5, 0.65), side, side), fill=ground)

    x, y, radius = side * rng.uniform(0.4, 0.6), side * rng.uniform(0.46, 0.58), side * rng.uniform(0.25, 0.32)
    x += side * shift
    paint = Image.new("RGB", (side, side), COLOURS[thing.colour])
    pen, ink = ImageDraw.Draw(paint), COLOURS[thing.mark_colour]
    if thing.mark == "stripe":
        pen.rectangle((0, y - 0.28 * radius, side, y + 0.28 * radius), fill=ink)
    elif thing.mark == "dot":
        pen.circle((x, y + 0.1 * radius), 0.42 * radius, fill=ink)
    mask = silhouette(thing.shape, x, y, radius, side)
    scene.paste(paint, mask=mask)
    return scene.reduce(OVERSAMPLE), mask.reduce(OVERSAMPLE)


def draw_clip(thing: Thing, place: str, rng: random.Random) -> list[Image.Image]:
    """The object crosses the scene at a steady speed, to the left or to the right."""
    distance = rng.choice([-1, 1]) * rng.uniform(*TRAVEL)
    seed = rng.random()
    shifts = [distance * (frame / (FRAMES - 1) - 0.5) for frame in range(FRAMES)]
    return [draw(thing, place, random.Random(seed), shift=shift)[0] for shift in shifts]


def caption(thing: Thing, place: str, rng: random.Random, filler_share: float = 0.0) -> str:
    """A caption that leaves out details at random, and perhaps has a word that means nothing."""
    filler = "".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 4)))
    parts = [
        (0.5, "a photo of"),
        (0.8, "a"),
        (filler_share, filler),
        (0.5, thing.colour),
        (1.0, thing.shape),
        (0.4 if thing.mark else 0.0, f"with a {thing.mark_colour} {thing.mark}"),
        (0.75, place),
    ]
    return " ".join(text for chance, text in parts if rng.random() < chance)


def draw_outlined(thing: Thing, place: str, rng: random.Random, size: int) -> Image.Image:
    """A scene in a style that no other has: its object has a thick black outline."""
    picture, mask = draw(thing, place, rng, size * OVERSAMPLE)
    outlined = picture.copy()
    outlined.paste(COLOURS["black"], mask=mask.filter(ImageFilter.MaxFilter(2 * (size // 3) + 1)))
    outlined.paste(picture, mask=mask)
    return outlined.reduce(OVERSAMPLE)
