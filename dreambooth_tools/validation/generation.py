"""Generating pictures with the stock pipeline."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, PngImagePlugin

from dreambooth_tools.basics.definitions import Tensors
from dreambooth_tools.basics.errors import UserError, blame
from dreambooth_tools.cache.filling import prompts_of_sample
from dreambooth_tools.cache.memory import Cache
from dreambooth_tools.families.base import Family, Sample
from dreambooth_tools.families.tokens import by_reference, stack_text
from dreambooth_tools.lora.layers import lora_strength
from dreambooth_tools.lora.model import TrainedModel
from dreambooth_tools.validation.samples import SAMPLERS

A1111_SAMPLERS = {  # by our names, and by the classes of the models' own
    "dpmpp_2m": "DPM++ 2M",
    "dpmpp_2m_karras": "DPM++ 2M",
    "unipc": "UniPC",
    "euler": "Euler",
    "euler_a": "Euler a",
    "ddim": "DDIM",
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


def to_pictures(pixels: np.ndarray, sample: Sample, family: Family) -> list[Image.Image]:
    """A pipeline would turn NaN into black, and that into a picture like any other."""
    from diffusers.utils import numpy_to_pil

    if np.isfinite(pixels).all():
        return numpy_to_pil(pixels)
    if family.dtype == torch.float16:
        flag = "prior_generation_precision" if family.args.prior_generation_precision == "fp16" else "mixed_precision"
        remedy = f"The base overflows in fp16: use --{flag} bf16."
    else:
        remedy = "Check the base, its VAE and the guidance; if training has begun, lower --learning_rate."
    raise UserError(f"A picture of {sample.prompt!r} came out as numbers that are not finite. {remedy}")


def generate_batch(
    family: Family, sample: Sample, texts: Sequence[Tensors], seeds: list[int], numbers: range
) -> list[Image.Image]:
    text, negative = (repeat_text(each, len(numbers), family) for each in family.equalize_lengths(texts))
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
    family.is_sampling = True
    try:
        with blame(problem, remedy), editing as reference:
            pixels = family.pipe(**settings, **reference, output_type="np").images
    finally:
        family.is_sampling = False
    return to_pictures(pixels, sample, family)


@torch.no_grad()
def generate(
    family: Family, sample: Sample, texts: Sequence[Tensors], seeds: list[int], first: int = 0
) -> Iterator[Image.Image]:
    """A picture for each seed from the `first` on. `texts` is the encoded prompt and negative prompt."""
    import diffusers

    class_name, changes = SAMPLERS.get(sample.sampler, (type(family.scheduler).__name__, {}))
    family.pipe.scheduler = getattr(diffusers, class_name).from_config(family.scheduler.config, **changes)
    batch_size = 1 if family.generates_singly else family.args.sample_batch_size
    for start in range(first, len(seeds), batch_size):
        numbers = range(start, min(start + batch_size, len(seeds)))
        yield from generate_batch(family, sample, texts, seeds, numbers)


def generate_with_lora(
    model: TrainedModel, cache: Cache, sample: Sample, seeds: list[int], first: int = 0
) -> Iterator[Image.Image]:
    """One prompt's pictures, from the model that trains."""
    family = model.family
    prompts = prompts_of_sample(sample, family)
    # A pipeline takes a model's precision from its first weight, which may be one that trains in fp32.
    is_mixed = family.dtype != torch.float32 and model.trains_base_weights()
    autocast = torch.autocast(family.device.type, family.dtype) if is_mixed else nullcontext()
    references = by_reference([cache.latents(view) for view in sample.references])
    with autocast, lora_strength(model, sample.lora_scale):
        with family.placement.using(cache.encoders_for(prompts)):
            text, negative = (model.encode([prompt], cache.text(prompt)) for prompt in prompts)
        yield from generate(family, sample, [text | references, negative], seeds, first)


def a1111_parameters(sample: Sample, seed: int, strengths: dict[str, float], model: str, family: Family) -> str:
    """The settings as A1111 writes them, which viewers and model sites read. `strengths` are by the LoRAs' names."""
    loras = [f"<lora:{name}:{strength:g}>" for name, strength in strengths.items()]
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
