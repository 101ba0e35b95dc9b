"""Judge a LoRA of the Wan miniature by its clips: is the subject there, is the class kept, and does it still move?

python tools/demo_motion.py video-output
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import demo_world as world
import numpy as np
import torch
from demo_judge import CLASS_PROMPT, DATA, PROMPT, place_of, shows_subject
from demo_wan import TEXT_LENGTH
from diffusers import WanPipeline
from PIL import Image

Clip = Sequence[Image.Image]
GUIDANCE = 2
STANDS_OUT = 70  # how far a pixel of the object is from the colours of its place


def centre_of_object(frame: Image.Image, place: str) -> np.ndarray:
    """Of the pixels that are neither the sky, nor the ground, nor a blend of the two."""
    blends = np.linspace(*world.PLACES[place], num=9)
    distances = np.linalg.norm(np.asarray(frame, dtype=float)[:, :, None] - blends, axis=3).min(axis=2)
    return np.argwhere(distances > STANDS_OUT).mean(axis=0) if distances.max() > STANDS_OUT else np.full(2, np.nan)


def distance_moved(clip: Clip) -> float:
    """In pixels, from the first frame to the last. An object that is in only one of them has not moved."""
    place = place_of(clip[0])
    return float(np.nan_to_num(np.linalg.norm(centre_of_object(clip[-1], place) - centre_of_object(clip[0], place))))


def has_subject(clip: Clip) -> bool:
    """In most of its frames."""
    return 2 * sum(map(shows_subject, clip)) > len(clip)


def draw_clips(prompts: Sequence[str], lora: Path | None, count: int = 48) -> list[list[Clip]]:
    """Clips for each prompt from the stock pipeline, with fixed seeds."""
    pipe = WanPipeline.from_pretrained(DATA / "video_base")
    pipe.set_progress_bar_config(disable=True)
    if lora:
        pipe.load_lora_weights(lora, weight_name="pytorch_lora_weights.safetensors")
    shape = {"height": world.SIZE, "width": world.SIZE, "num_frames": world.FRAMES, "max_sequence_length": TEXT_LENGTH}
    options = {"num_videos_per_prompt": count, "num_inference_steps": 15, "guidance_scale": GUIDANCE}
    return [
        pipe(prompt, generator=torch.Generator().manual_seed(1000), output_type="pil", **shape, **options).frames
        for prompt in prompts
    ]


def base_motion() -> float:
    """The mean distance of the base's own objects, under the subject's prompt."""
    return fmean(map(distance_moved, draw_clips([PROMPT], None)[0]))


def judge_clips(lora: Path, usual_motion: float) -> list[float]:
    """Percentages: the subject on request, its leak into the class, and its motion as a share of the base's."""
    subject, classes = draw_clips([PROMPT, CLASS_PROMPT], lora)
    motion = fmean(map(distance_moved, subject)) / usual_motion
    return [100 * share for share in (fmean(map(has_subject, subject)), fmean(map(has_subject, classes)), motion)]


def save_rows(loras: Sequence[Path], path: Path) -> None:
    """One animation, with a row of the first eight clips for the base and for each LoRA."""
    clips = np.array(
        [[list(map(np.asarray, clip)) for clip in draw_clips([PROMPT], each)[0][:8]] for each in (None, *loras)]
    )
    framed = np.pad(clips, [(0, 0)] * 3 + [(1, 1)] * 2 + [(0, 0)], constant_values=255)
    frames = [np.vstack([np.hstack(row) for row in moment]) for moment in np.moveaxis(framed, 2, 0)]
    first, *rest = (Image.fromarray(frame.repeat(2, axis=0).repeat(2, axis=1)) for frame in frames)
    first.save(path, save_all=True, append_images=rest, duration=125, loop=0, quality=90)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("loras", type=Path, nargs="+", help="Output folders of runs on data/video_base.")
    parser.add_argument("--clips", type=Path, help="A WebP file, for some clips of each.")
    args = parser.parse_args()
    if args.clips:
        save_rows(args.loras, args.clips)
    usual = base_motion()
    print(f"The base's objects move {usual:.1f} px.")
    for lora in args.loras:
        print("{}: subject {:.0f}%, leak {:.0f}%, motion kept {:.0f}%".format(lora, *judge_clips(lora, usual)))
