"""Generating pictures with the stock pipeline: for validation, for class images, and for the side commands."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from PIL import Image, PngImagePlugin
from torch import Tensor

from dreambooth_tools.adapters.adapter import lora_strength
from dreambooth_tools.adapters.model import TrainedModel
from dreambooth_tools.cache.encoded import Cache, CacheOptions, Workload, count_spare_tokens, prompts_of_sample
from dreambooth_tools.data.class_images import class_image_settings, number_of
from dreambooth_tools.data.options import DataOptions
from dreambooth_tools.data.training_set import TrainingSet
from dreambooth_tools.data.views import PromptKey
from dreambooth_tools.memory.search import SAMPLING, MemorySearch, until_it_fits
from dreambooth_tools.models.families.base import Family
from dreambooth_tools.models.families.common import Sample, by_reference, stack_text
from dreambooth_tools.sampling.samples import SAMPLERS
from dreambooth_tools.utils import patches
from dreambooth_tools.utils.basics import Tensors, hash_of, unique
from dreambooth_tools.utils.console import progress_bar
from dreambooth_tools.utils.errors import as_user_error
from dreambooth_tools.utils.files import atomic_write

A1111_SAMPLERS = {  # by our names, and by the classes of the models' own
    "dpmpp_2m": "DPM++ 2M",
    "dpmpp_2m_karras": "DPM++ 2M",
    "unipc": "UniPC",
    "euler": "Euler",
    "euler_a": "Euler a",
    "ddim": "DDIM",
    "UniPCMultistepScheduler": "UniPC",
    "DDIMScheduler": "DDIM",
    "DDPMScheduler": "DDPM",
    "PNDMScheduler": "PLMS",
    "EulerDiscreteScheduler": "Euler",
    "FlowMatchEulerDiscreteScheduler": "Euler",
}
A1111_SCHEDULES = {"dpmpp_2m": "Uniform", "dpmpp_2m_karras": "Karras"}  # without one, A1111 takes Karras


def repeat_text(text: Tensors, count: int, family: Family) -> Tensors:
    """An encoded prompt for a batch of pictures, on the device and in the model's precision."""
    batch = {}
    for name, value in stack_text([text] * count).items():
        value = value.to(family.device)
        batch[name] = value.to(family.dtype) if value.is_floating_point() else value
    return batch


@torch.no_grad()
def encode_frozen(family: Family, prompt: PromptKey) -> Tensors:
    with family.placement.using(family.encoder_names):
        return family.encode_key(prompt)


class Sampler:
    """Draws with the model as it stands, on as much of the device as there is. Without a model, it draws the base."""

    def __init__(self, family: Family, cache: Cache, model: TrainedModel | None = None) -> None:
        self.family = family
        self.cache = cache
        self.model = model

    @classmethod
    def for_samples(cls, family: Family, samples: list[Sample], count: int, model: TrainedModel | None = None) -> Self:
        """Outside training: encode these samples, and fit the largest into the budget, `count` pictures at most."""
        plan = family.memory
        plan.set_swapping()
        sampler = cls(family, Cache(family, encode_frozen, options=CacheOptions()), model)
        with plan.log.phase("encoding"):
            sampler.encode(samples)
        live_encoders = model.encoder_names if model else []
        plan.place = lambda: family.placement.to_device([family.placement.denoiser_name, *live_encoders])

        probe = partial(sampler.probe, max(samples, key=lambda sample: sample.height * sample.width), count)
        if plan.budget:
            MemorySearch(plan, {SAMPLING: probe}).choose()
        until_it_fits(plan, SAMPLING, plan.place)
        if plan.given.dry_run and not plan.budget:
            with plan.log.phase(SAMPLING):
                probe()
        return sampler

    def encode(self, samples: list[Sample]) -> None:
        family = self.family
        prompts = unique(prompt for sample in samples for prompt in prompts_of_sample(sample, family))
        count_spare_tokens(Workload(prompts=set(prompts)), family)
        if self.cache.frozen_encoders or not self.model:
            with family.placement.using(family.encoder_names):
                for prompt in prompts:
                    self.cache.keep(prompt, encode_frozen(family, prompt))
        self.cache.encode_views(unique(view for sample in samples for view in sample.references))

    def texts(self, sample: Sample) -> list[Tensors]:
        """The encoded prompt, with the latents of its references, and the encoded negative prompt."""
        cache = self.cache
        prompts = prompts_of_sample(sample, self.family)
        references = by_reference([cache.latents(view) for view in sample.references])
        with self.family.placement.using(cache.encoders_for(prompts)):
            text, negative = (
                self.model.encode([prompt], cache.text(prompt)) if self.model else cache.text(prompt)
                for prompt in prompts
            )
        return [text | references, negative]

    @contextmanager
    def sampling(self, sample: Sample) -> Iterator[None]:
        """Give the pipeline the sample's scheduler and the LoRA its strength, and switch a training adapter off."""
        import diffusers

        family = self.family
        class_name, changes = SAMPLERS.get(sample.sampler, (type(family.scheduler).__name__, {}))
        family.pipe.scheduler = getattr(diffusers, class_name).from_config(family.scheduler.config, **changes)
        with ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            if self.model:
                stack.enter_context(lora_strength(self.model, sample.lora_scale))
            # A pipeline takes a model's precision from its first weight, which may be one that trains in fp32.
            if self.model and family.dtype != torch.float32 and not self.model.is_only_lora():
                stack.enter_context(torch.autocast(family.device.type, family.dtype))
            stack.callback(setattr, family, "is_sampling", False)
            family.is_sampling = True
            yield

    def draw_batch(self, sample: Sample, seeds: Sequence[int], first: int) -> list[Image.Image]:
        """As many pictures as are drawn at once, from the `first` of the seeds on."""
        family = self.family
        size = 1 if family.generates_singly or sample.frames > 1 else family.memory.chosen.sample_batch_size
        with self.ready_to_draw(sample, seeds, range(first, min(first + size, len(seeds)))) as settings:
            return family.draw(settings, sample)

    def draw_latents(self, sample: Sample, seed: int) -> Tensor:
        with self.ready_to_draw(sample, [seed], range(1)) as settings:
            return self.family.draw_latents(settings, sample)

    @contextmanager
    def ready_to_draw(self, sample: Sample, seeds: Sequence[int], numbers: range) -> Iterator[dict[str, Any]]:
        """Yields the pipeline's arguments for some of the seeds."""
        family = self.family
        with self.sampling(sample):
            texts = family.equalize_lengths(self.texts(sample))
            text, negative = (repeat_text(each, len(numbers), family) for each in texts)
            latents = [text.pop(name) for name in by_reference(sample.references)]
            editing: Any = family.editing(latents, sample) if latents else nullcontext({})
            settings = family.sample_kwargs(text, negative, sample, numbers)
            settings["height"] = sample.height
            settings["width"] = sample.width
            settings["num_inference_steps"] = sample.steps
            settings["generator"] = [torch.Generator().manual_seed(seeds[index]) for index in numbers]

            sampler = type(family.pipe.scheduler).__name__
            problem = f"Cannot generate {sample.width} x {sample.height} px in {sample.steps} steps of {sampler}"
            remedy = "Change that with --validation_width, --validation_inference_steps or their like."
            with as_user_error(problem, remedy), editing as references:
                yield settings | references

    def generate(self, sample: Sample, seeds: Sequence[int]) -> Iterator[Image.Image]:
        """A picture for each seed. A batch that finds no room is drawn again with more frugal options."""
        done = 0
        while done < len(seeds):
            images = until_it_fits(self.family.memory, SAMPLING, partial(self.draw_batch, sample, seeds, done))
            done += len(images)
            yield from images

    def probe(self, sample: Sample, count: int) -> list[Image.Image]:
        """The first batch of `count` pictures, in all of its memory and at the cost of one step."""
        with ExitStack() as stack:
            for denoiser in self.family.denoisers:
                stack.enter_context(patches.repeating_first_output(denoiser))
            return self.draw_batch(sample, range(count), first=0)


# ---- Class images


def class_sample(prompt: str, family: Family, options: DataOptions) -> Sample:
    """No validation flag bears on a class image, since it is training data."""
    return Sample(
        prompt=prompt,
        negative_prompt="",
        lora_scale=0.0,
        sampler=family.defaults.get("validation_sampler", "model"),
        steps=options.class_inference_steps,
        guidance_scale=options.class_guidance_scale,
        height=options.resolution,
        width=options.resolution,
    )


def generate_class_images(family: Family, data: TrainingSet, paths: list[Path], seed: int) -> None:
    """Have the untouched base draw some of the missing class images, under memory options of their own."""
    classes = data.missing_class_images
    samples = {classes[path].prompt: class_sample(classes[path].prompt, family, data.options) for path in paths}
    sampler = Sampler.for_samples(family, list(samples.values()), data.options.num_class_images)
    last_number = max(map(number_of, classes))  # of any process, for `first_free_number`

    for prompt, sample in samples.items() if not family.memory.given.dry_run else ():
        settings = class_image_settings(prompt, data.options) | {"last_number": last_number}
        seeds = {path: hash_of(seed, path.name) for path in paths if classes[path].prompt == prompt}
        with progress_bar("Class images", seeds) as bar:
            for path, image in zip(bar, sampler.generate(sample, list(seeds.values())), strict=True):
                with atomic_write(path) as temporary:
                    save_png(temporary, image, sample, seeds[path], **settings)

    family.memory.reset()  # a hook may yet unfreeze some of the weights that swap
    peaks = family.memory.log.peaks
    peaks.pop("encoding", None)
    if SAMPLING in peaks:
        peaks["class images"] = peaks.pop(SAMPLING)


# ---- Saving a picture


class UsedLora(NamedTuple):
    name: str
    strength: float
    short_hash: str  # by which a model site links a picture to it


def a1111_parameters(sample: Sample, seed: int, used: Sequence[UsedLora], model: str, family: Family) -> str:
    """The settings as A1111 writes them, which viewers and model sites read."""
    loras = [f"<lora:{lora.name}:{lora.strength:g}>" for lora in used]
    hashes = ", ".join(f"{re.sub('[:,]', '', lora.name)}: {lora.short_hash}" for lora in used)
    lines = [" ".join([sample.prompt, *loras])]
    if sample.negative_prompt:
        lines.append(f"Negative prompt: {sample.negative_prompt}")
    sampler = type(family.scheduler).__name__ if sample.sampler == "model" else sample.sampler
    fields = {
        "Steps": sample.steps,
        "Sampler": A1111_SAMPLERS.get(sampler, sampler),
        **({"Schedule type": A1111_SCHEDULES[sampler]} if sampler in A1111_SCHEDULES else {}),
        **{name: f"{value:g}" for name, value in family.a1111_settings(sample).items()},
        "Seed": seed,
        "Size": f"{sample.width}x{sample.height}",
        "Model": json.dumps(model, ensure_ascii=False) if re.search('[,:"\n]', model) else model,
        "RNG": "CPU",
        "Lora hashes": json.dumps(hashes, ensure_ascii=False),
    }
    return "\n".join([*lines, ", ".join(f"{name}: {value}" for name, value in fields.items())])


def save_png(path: Path, image: Image.Image, sample: Sample, seed: int, **more: Any) -> None:
    """Write a picture with its prompt and settings as text."""
    settings = sample.record() | {"seed": seed} | more
    settings |= by_reference([Path(view.photo.name).name for view in sample.references])  # no path is shared
    info = PngImagePlugin.PngInfo()
    for key, value in settings.items():
        info.add_text(key, str(value))
    image.save(path, "PNG", pnginfo=info)
