"""Make the demo's files in data/: pretrain the three miniature pipelines, and draw the pictures that they learn.

python tools/make_demo.py            # everything
python tools/make_demo.py pictures   # or unet, transformer or wan
"""

import argparse
import random
from pathlib import Path

import demo_transformer
import demo_unet
import demo_wan
import demo_world as world
import torch
from diffusers import AutoencoderKL

SEED = 0
PARTS = ("pictures", "unet", "transformer", "wan")


def draw_subject(data: Path, rng: random.Random) -> None:
    """Five pictures to train on, with masks and some captions, three to hold out, and a second subject."""
    for folder, count in (("subject", 5), ("held_out", 3), ("second_subject", 5)):
        thing, identifier = (world.SECOND_SUBJECT, "zwx") if folder == "second_subject" else (world.SUBJECT, "sks")
        for index in range(count):
            place = world.SUBJECT_PLACES[index % len(world.SUBJECT_PLACES)]
            picture, mask = world.draw(thing, place, rng)
            path = data / folder / f"{index}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            picture.save(path)
            if index < len(world.SUBJECT_PLACES):  # the others take the bare instance prompt
                path.with_suffix(".txt").write_text(f"a photo of {identifier} ball {place}\n")
            if folder == "subject":
                (data / "masks").mkdir(exist_ok=True)
                mask.save(data / "masks" / path.name)


def draw_large_subject(data: Path, rng: random.Random) -> None:
    """The subject again, at the larger of the transformer's two sizes."""
    folder = data / "large" / "subject"
    folder.mkdir(parents=True, exist_ok=True)
    for index in range(5):
        place = world.SUBJECT_PLACES[index % len(world.SUBJECT_PLACES)]
        picture, _ = world.draw(world.SUBJECT, place, rng, world.LARGE_SIZE)
        picture.save(folder / f"{index}.png")


def draw_style(data: Path, rng: random.Random) -> None:
    """Outlined balls and boxes, with captions of what they show. Cones are kept out, to see the style carry over."""
    folder = data / "large" / "style"
    folder.mkdir(parents=True, exist_ok=True)
    for index, colour in enumerate(["red", "blue", "orange", "teal", "pink", "purple"]):
        thing = world.Thing(world.SHAPES[index % 2], colour, None, colour)
        place = world.SUBJECT_PLACES[index % len(world.SUBJECT_PLACES)]
        world.draw_outlined(thing, place, rng, world.LARGE_SIZE).save(folder / f"{index}.png")
        (folder / f"{index}.txt").write_text(f"a {colour} {thing.shape} {place}\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", nargs="?", choices=PARTS, help="Make this alone. Default: all.")
    parser.add_argument("--output_dir", type=Path, default=Path(__file__).parent.parent / "data")
    args = parser.parse_args()
    parts = [args.part] if args.part else PARTS
    if "pictures" in parts:
        for draw in (draw_subject, draw_large_subject, draw_style):
            draw(args.output_dir, random.Random(SEED))
    if "unet" in parts:
        torch.manual_seed(SEED)
        demo_unet.pretrain(random.Random(SEED)).save_pretrained(args.output_dir / "base")
    if "transformer" in parts:
        torch.manual_seed(SEED)
        vae = AutoencoderKL.from_pretrained(args.output_dir / "base" / "vae")
        demo_transformer.pretrain(vae, random.Random(SEED)).save_pretrained(args.output_dir / "flow_base")
    if "wan" in parts:
        torch.manual_seed(SEED)
        demo_wan.pretrain(random.Random(SEED)).save_pretrained(args.output_dir / "video_base")


if __name__ == "__main__":
    main()
