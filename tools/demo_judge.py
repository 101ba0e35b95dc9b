"""A judge of the demo's pictures that counts colours. It shares nothing with the trainer or with any model.

python tools/demo_judge.py demo-output
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import demo_world as world
import numpy as np
import torch
from diffusers import DiffusionPipeline
from PIL import Image


class Miniature(NamedTuple):
    base: Path
    pictures: Path
    size: int
    guidance: float
    rate: float


DATA = Path(__file__).parent.parent / "data"
MINIATURES = {  # More guidance bends the shapes. Z-Image's counts from 0, so the two are the same
    "unet": Miniature(DATA / "base", DATA, world.SIZE, guidance=2, rate=3e-3),
    "transformer": Miniature(DATA / "flow_base", DATA / "large", world.LARGE_SIZE, guidance=1, rate=1.5e-3),
}
PROMPT, CLASS_PROMPT = "a photo of sks ball", "a photo of ball"
SECOND_PROMPT = "a photo of zwx ball"
STYLE_PROMPT, CONE = "sks style", "a red cone on the grass"
NEW_PLACES = ("in the snow", "at night")
PALETTE = np.array([*world.COLOURS.values(), *(colour for pair in world.PLACES.values() for colour in pair)])


def where(colour: str, image: Image.Image) -> np.ndarray:
    """The pixels that are nearest to one of the world's colours."""
    nearest = np.linalg.norm(np.asarray(image, dtype=float)[:, :, None] - PALETTE, axis=3).argmin(axis=2)
    return nearest == list(world.COLOURS).index(colour)


def colours(image: Image.Image) -> tuple[np.ndarray, np.ndarray]:
    """Where a picture is purple, and where it is yellow."""
    return where("purple", image), where("yellow", image)


def shows_subject(image: Image.Image) -> bool:
    """True for a yellow band with purple above it and below it."""
    body, band = colours(image)
    if band.sum() < 24 or band.sum() > 2 * body.sum():
        return False
    middle = round(np.nonzero(band)[0].mean())
    return bool(body[:middle].sum() >= 24 and body[middle:].sum() >= 24)


def shows_second_subject(image: Image.Image) -> bool:
    """True for a purple dot with yellow on all four sides."""
    dot, body = colours(image)
    if not 12 <= dot.sum() <= body.sum() / 2:
        return False
    row, column = (round(places.mean()) for places in np.nonzero(dot))
    sides = (body[:row, column], body[row:, column], body[row, :column], body[row, column:])
    return bool(dot[row, column] and all(side.any() for side in sides))


def place_of(image: Image.Image) -> str:
    """The place whose sky and ground are nearest to the top and bottom rows."""
    pixels = np.asarray(image, dtype=float)
    seen = np.stack([pixels[:2].mean(axis=(0, 1)), pixels[-2:].mean(axis=(0, 1))])
    return min(world.PLACES, key=lambda place: np.linalg.norm(seen - world.PLACES[place]).item())


def shows_style(image: Image.Image) -> bool:
    """True for a red object that, in most of its rows and columns, has a dark line just outside either end."""
    red = where("red", image)
    dark = np.asarray(image).max(axis=2) < 90
    is_lined = []
    for body, ink in [*zip(red, dark, strict=True), *zip(red.T, dark.T, strict=True)]:
        (inside,) = np.nonzero(body)
        if len(inside) >= 3:
            is_lined += [ink[max(0, inside[0] - 3) : inside[0]].any(), ink[inside[-1] + 1 : inside[-1] + 4].any()]
    return bool(is_lined) and bool(np.mean(is_lined) > 0.5)


def shows_cone(image: Image.Image) -> bool:
    """True for a red object whose lowest third is much wider than its highest."""
    widths = where("red", image).sum(axis=1)
    if np.count_nonzero(widths) < 6:
        return False
    top, _, bottom = np.array_split(widths[widths > 0], 3)
    return bool(bottom.mean() > 1.5 * top.mean())


def draw(
    prompts: Sequence[str],
    lora: Path | None,
    count: int = 48,
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
    miniature: str = "unet",
) -> list[list[Image.Image]]:
    """Pictures for each prompt from the stock pipeline, with fixed seeds, at the size that the judge counts in."""
    base, _, size, guidance, _ = MINIATURES[miniature]
    pipe = DiffusionPipeline.from_pretrained(base, torch_dtype=dtype).to(device)
    pipe.set_progress_bar_config(disable=True)
    if lora:
        pipe.load_lora_weights(lora, weight_name="pytorch_lora_weights.safetensors")
    options = {"num_images_per_prompt": count, "num_inference_steps": 15, "guidance_scale": guidance}
    pictures = []
    for text in prompts:
        generator = torch.Generator().manual_seed(1000)
        images = pipe(text, height=size, width=size, generator=generator, **options).images
        pictures.append([image.resize((world.SIZE, world.SIZE), Image.Resampling.BOX) for image in images])
    return pictures


def subject_share(images: Sequence[Image.Image], place: str | None = None) -> float:
    """The share of pictures that show the subject, and in that place if one is given."""
    return sum(shows_subject(image) and place in (None, place_of(image)) for image in images) / len(images)


def judge(lora: Path, miniature: str = "unet") -> list[float]:
    """Percentages: the subject on request, its leak into the class, and the subject in places it was never seen in."""
    prompts = [PROMPT, CLASS_PROMPT, *(f"{PROMPT} {place}" for place in NEW_PLACES)]
    subject, classes, *elsewhere = draw(prompts, lora, miniature=miniature)
    moved = np.mean([subject_share(images, place) for images, place in zip(elsewhere, NEW_PLACES, strict=True)])
    return [100 * share for share in (subject_share(subject), subject_share(classes), float(moved))]


def judge_style(lora: Path) -> list[float]:
    """Percentages: cones in the style, though its pictures have none; and the style on cones without its trigger."""
    styled, plain = draw([f"{STYLE_PROMPT}, {CONE}", CONE], lora, miniature="transformer")
    cones = [shows_style(image) and shows_cone(image) for image in styled]
    return [100 * float(np.mean(cones)), 100 * float(np.mean([shows_style(image) for image in plain]))]


def judge_two(lora: Path) -> dict[str, list[float]]:
    """For each trigger and the plain class, the percentages of pictures that show the first subject and the second."""
    prompts, tests = [PROMPT, SECOND_PROMPT, CLASS_PROMPT], (shows_subject, shows_second_subject)
    drawn = zip(prompts, draw(prompts, lora), strict=True)
    return {prompt: [100 * sum(map(test, images)) / len(images) for test in tests] for prompt, images in drawn}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("lora", type=Path, help="The output folder of a run on the demo's base.")
    parser.add_argument("--two_subjects", action="store_true", help="Judge a run on data/two_subjects.yaml.")
    parser.add_argument("--miniature", choices=MINIATURES, default="unet", help="The run's base.")
    args = parser.parse_args()
    if args.two_subjects:
        for prompt, (first, second) in judge_two(args.lora).items():
            print(f"{prompt}: the first subject {first:.0f}%, the second {second:.0f}%")
    else:
        print(
            "Subject {:.0f}%, leak into the class {:.0f}%, in a new place {:.0f}%".format(
                *judge(args.lora, args.miniature)
            )
        )
