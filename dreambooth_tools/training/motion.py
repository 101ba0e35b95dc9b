"""The base's own clips, on which a run on photos keeps a video model's motion. They stay in main memory."""

from dataclasses import replace
from functools import partial

from dreambooth_tools.data.images import Photo
from dreambooth_tools.memory.search import SAMPLING, until_it_fits
from dreambooth_tools.models.families.base import Family
from dreambooth_tools.models.families.common import Sample
from dreambooth_tools.training.run import LoopOptions, Run
from dreambooth_tools.utils.basics import hash_of
from dreambooth_tools.utils.console import counted, progress_bar, say

SIDE = 256
INFERENCE_STEPS = 15


def plan_clips(photos: list[Photo], family: Family) -> list[Sample]:
    """They are of the subjects' prompts, for which the base shows anything of that kind."""
    options = LoopOptions.of(family.args)
    if not options.motion_preservation_weight:
        return []
    side = min(SIDE, *family.source.native_resolutions)
    sample = Sample(
        prompt="",
        negative_prompt="",
        lora_scale=0.0,
        sampler="model",
        steps=INFERENCE_STEPS,
        guidance_scale=family.source.usual_sampling[1],
        height=side,
        width=side,
        frames=options.motion_clip_frames,
    )
    chosen = [photos[number * len(photos) // options.motion_clips] for number in range(options.motion_clips)]
    return [replace(sample, prompt=photo.subject.prompt or photo.caption) for photo in chosen]


def generate_clips(run: Run, clips: list[Sample]) -> None:
    """Fill in the cache's blank clips. Every process makes the same ones, and so does a resumed run."""
    if not clips or run.family.memory.given.dry_run or run.progress.step >= run.plan.steps:
        return
    size = f"{clips[0].frames} frames at {clips[0].width} px"
    say(f"  keeping the motion: on {counted(clips, 'clip')} by the base, of {size}")
    run.model.eval()
    for number, clip in enumerate(progress_bar("The base's clips", clips, leave=False, delay=2)):
        seed = hash_of(run.args.seed, "clip", number)
        latents = until_it_fits(run.family.memory, SAMPLING, partial(run.sampler.draw_latents, clip, seed))
        run.cache.clips[number].copy_(latents)
