"""A run's encoded prompts and crops, which are made before it starts so that the encoders can leave the GPU."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dreambooth_tools.cache.disk import CacheKey, DiskCache
from dreambooth_tools.data.views import Example, Instruction, PromptKey, View
from dreambooth_tools.models.families.base import Family
from dreambooth_tools.models.families.common import Sample, by_reference
from dreambooth_tools.utils.basics import GIB, Tensors, threaded_map, unique
from dreambooth_tools.utils.console import counted, note, progress_bar, warn
from dreambooth_tools.utils.devices import to_device
from dreambooth_tools.utils.errors import UserError
from dreambooth_tools.utils.flags import AMOUNT, Conditions, Options, path_text, section

LoadedImages = dict[View, Any]  # each an entry from the disk cache, or else the pixels and the mask
EncodeExtras = Callable[[Family, View, Tensor], Tensors]  # the script's `encode_extras`
OWN_NAMES = ("mean", "std", "mask")  # of a crop's entry. Any other is an extra input

NO_CACHE: Conditions = {"with --no_cache_latents": lambda args: not CacheOptions.of(args).caches_text}
cache_flag = section("Speed and memory", resume="accept")


@dataclass(frozen=True)
class CacheOptions(Options):
    cache_latents: bool = cache_flag(
        bool, True, "Encode each crop and prompt once, and take the encoders off the GPU."
    )
    cache_budget_gb: float = cache_flag(
        AMOUNT, 4.0, "GiB of main memory for encoded crops and prompts. The rest is encoded anew.", idle=NO_CACHE
    )
    disk_cache_dir: str | None = cache_flag(
        path_text,
        None,
        "A folder that keeps encoded crops and prompts between runs, which may share it.",
        idle=NO_CACHE,
    )
    pre_compute_text_embeddings: bool = False
    dataloader_num_workers: int = 0
    full_finetune: bool = False

    @property
    def caches_text(self) -> bool:
        return self.cache_latents or self.pre_compute_text_embeddings


class Cache:
    """Keeps encoded prompts and crops in main memory up to a budget, and on disk if asked. It encodes what it lacks.

    Each is encoded alone, so that it does not depend on its neighbours and a cached run equals an uncached one.
    """

    def __init__(
        self,
        family: Family,
        encode_prompt: Callable[[Family, PromptKey], Tensors],
        encode_extras: EncodeExtras = lambda *_: {},
        options: CacheOptions | None = None,
    ) -> None:
        self.family = family
        self.options = options or CacheOptions.of(family.args)
        self.encode_prompt = encode_prompt
        self.encode_extras = encode_extras
        self.entries: dict[CacheKey, Tensors] = {}
        self.free_bytes = self.options.cache_budget_gb * GIB
        self.frozen_encoders = [name for name in family.encoder_names if name not in family.live_encoders()]
        folder = self.options.disk_cache_dir
        self.disk = DiskCache(folder, family, encode_prompt, [self.encode_view, encode_extras]) if folder else None
        self.on_disk: set[CacheKey] = set()
        self.still_needed: list[str] = []  # the encoders that the steps need, since some of their work is not cached
        self.largest_examples: list[Example] = []  # of each size, the one that takes the most memory; small to large
        self.clips: list[Tensor] = []  # the latents of the base's own, for motion preservation

    def __contains__(self, key: CacheKey) -> bool:
        return key in self.entries or key in self.on_disk

    def keep(self, key: CacheKey, entry: Tensors) -> bool:
        """Store an entry. False if it found no room, in main memory or on disk."""
        if self.disk and key not in self.on_disk and self.disk.write(key, entry):
            self.on_disk.add(key)
        self.free_bytes -= sum(value.nbytes for value in entry.values())
        if self.free_bytes >= 0:
            self.entries[key] = {name: value.to("cpu", copy=True) for name, value in entry.items()}
        return key in self

    def get(self, key: CacheKey) -> Tensors:
        """The stored entry, or nothing."""
        if key in self.entries:
            return self.entries[key]
        if self.disk and key in self.on_disk:
            return self.disk.read(key)
        return {}

    def missing(self, keys: Iterable[Any]) -> list[Any]:
        """Take in what earlier runs have left on disk, and return the keys that remain to be encoded."""
        keys = [key for key in keys if key not in self]
        if self.disk:
            with progress_bar("Reading the cache", keys, delay=2) as bar:
                for key in bar:
                    entry = self.disk.read(key)
                    if entry:
                        self.on_disk.add(key)
                        self.keep(key, entry)
        return [key for key in keys if key not in self]

    # ---- Prompts

    def text(self, prompt: PromptKey) -> Tensors:
        """A prompt as the frozen encoders give it, on the device."""
        text = self.get(prompt)
        if not text and self.frozen_encoders:
            text = self.encode_prompt(self.family, prompt)
        # The lengths stay behind, since the host would have to read them back.
        return {
            name: value if name == "lengths" else to_device(value, self.family.device) for name, value in text.items()
        }

    def encoders_for(self, prompts: Iterable[PromptKey]) -> list[str]:
        """The components that must be on the device to give these prompts: none if they are cached."""
        if not self.frozen_encoders or all(prompt in self for prompt in prompts):
            return []
        return self.family.encoder_names

    # ---- Crops

    @torch.no_grad()
    def encode_view(self, view: View, pixels: Tensor, mask: Tensor | None) -> Tensors:
        """A crop's latent distribution, its mask at that size, and any extra inputs."""
        family = self.family
        with family.placement.using(family.vae_names):
            dtype = family.pipe.vae.dtype if family.vae_names else torch.float32
            mean, std = family.encode_image(pixels[None].to(family.device, dtype))
        size = mean.shape[-2], mean.shape[-1]
        weights = torch.ones(size) if mask is None else F.adaptive_avg_pool2d(mask, size)
        # A mean of 1 keeps the loss on its usual scale. The floor limits the weight of a tiny subject.
        weights = weights.view(*[1] * (mean.ndim - 2), *size) / weights.mean().clamp(min=0.05)

        extras = self.encode_extras(family, view, pixels[None])
        for name, value in extras.items():
            if name in OWN_NAMES or name.startswith("reference") or value.shape[:1] != (1,):
                raise UserError(f"`encode_extras` gives {name!r}. Give it another name, and a batch axis of length 1.")
        return {"mean": mean, "std": std, "mask": weights} | extras

    def load_view(self, view: View) -> tuple[Tensor, Tensor | None]:
        return view.load(self.family.options.image_interpolation_mode)

    def latents(self, view: View) -> Tensor:
        """One crop's most likely latents."""
        entry = self.get(view) or self.encode_view(view, *self.load_view(view))
        return entry["mean"]

    def encode_views(self, views: Iterable[View]) -> bool:
        """Encode and keep crops. False once one finds no room."""
        views = sorted(views, key=lambda view: view.photo.name)
        if not views:
            return True
        images = threaded_map(self.load_view, views, self.options.dataloader_num_workers)
        with (
            self.family.placement.using(self.family.vae_names),
            progress_bar("Encoding images", views, leave=False) as bar,
        ):
            for view, (pixels, mask) in zip(bar, images, strict=True):
                if not self.keep(view, self.encode_view(view, pixels, mask)):
                    return False
        return True

    # ---- Batches

    def load_missing(self, examples: list[Example]) -> tuple[list[Example], LoadedImages]:
        """The examples, and what main memory lacks of their crops. Loader threads do this."""
        images: LoadedImages = {}
        for example in examples:
            for view in (example.view, *example.view.references):
                if view not in self.entries and view not in images:
                    images[view] = self.get(view) or self.load_view(view)
        return examples, images

    def gather(self, examples: list[Example], images: LoadedImages) -> tuple[Tensors, Tensors]:
        """The examples' encoded crops and their text, on the device. What is not cached is encoded now."""
        family = self.family
        prompts = [family.prompt_key(example.prompt, example.view.references) for example in examples]
        unencoded = {view: image for view, image in images.items() if isinstance(image, tuple)}
        vae = family.vae_names if unencoded else []
        encoders = self.encoders_for(prompts)
        with family.placement.room_for([*vae, *encoders]):
            with family.placement.using(vae):
                fresh = images | {view: self.encode_view(view, *image) for view, image in unencoded.items()}
            with family.placement.using(encoders):
                texts = {prompt: self.text(prompt) for prompt in unique(prompts)}

        def entry(view: View) -> Tensors:
            return fresh.get(view) or self.entries[view]

        def batched(views: Sequence[View], name: str) -> Tensor:
            return torch.cat([to_device(entry(view)[name], family.device) for view in views])

        views = [example.view for example in examples]
        references = [batched(column, "mean") for column in zip(*(view.references for view in views), strict=True)]
        text = family.batch_text([texts[prompt] for prompt in prompts]) | by_reference(references)
        encoded = {name: batched(views, name) for name in entry(views[0])}
        clips = [to_device(self.clips[each.clip], family.device) for each in examples if each.clip is not None]
        if clips:
            mean = torch.cat(clips)
            encoded |= {"mean": mean, "std": torch.zeros_like(mean), "mask": torch.ones_like(mean[:, :1])}
        return encoded, text | {name: value for name, value in encoded.items() if name not in OWN_NAMES}


# ---- Filling it


@dataclass
class Workload:
    """What a run will encode."""

    prompts: set[PromptKey] = field(default_factory=set)
    views: dict[View, None] = field(default_factory=dict)  # an ordered set
    examples: list[Example] = field(default_factory=list)  # one for each prompt and crop
    has_all_prompts: bool = True
    has_all_views: bool = True

    def add(self, example: Example, family: Family) -> bool:
        """Take in an example. False if it brings nothing new."""
        references = example.view.references
        prompt = family.prompt_key(example.prompt, references)
        if prompt in self.prompts and example.view in self.views:
            return False
        self.prompts.add(prompt)
        self.views |= dict.fromkeys([example.view, *references])
        return True


def find_workload(
    family: Family, batches: Iterable[list[Example]], all_prompts: set[str], may_change: bool = False
) -> Workload:
    """Read a run's batches, but a long run's only until nothing new comes. `all_prompts` then makes up the rest.

    It does so too if the batches `may_change`, as when early stopping brings the last stage forward.
    """
    workload = Workload(has_all_views=not may_change)
    since_new = 0
    for example in itertools.chain.from_iterable(batches):
        since_new += 1
        if workload.add(example, family):
            workload.examples.append(example)
            since_new = 0
        elif since_new > 20_000 + 5 * len(workload.examples):
            workload.has_all_views = False
            break
    if not workload.has_all_views:
        workload.has_all_prompts = not any(isinstance(prompt, Instruction) for prompt in workload.prompts)
        if workload.has_all_prompts:  # an instruction is encoded anew for each crop
            workload.prompts.update(all_prompts)
    return workload


def count_spare_tokens(workload: Workload, family: Family) -> dict[str, int]:
    """Each prompt's spare tokens, with a note of those that are truncated."""
    texts = sorted({prompt if isinstance(prompt, str) else prompt.prompt for prompt in workload.prompts})
    spare = {text: family.spare_tokens(text) for text in texts}
    truncated = [repr(text[:60] + "...") for text in texts if spare[text] < 0]
    if truncated:
        note(f"left out: the end of {counted(truncated, 'prompt')}, beyond what the text encoder reads", truncated)
    return spare


def largest_examples(workload: Workload, spare_tokens: dict[str, int]) -> list[Example]:
    """For each group of crops of about one area, the largest under the longest prompt."""
    examples = sorted(workload.examples, key=lambda each: (-each.view.pixel_count, spare_tokens[each.prompt]))
    has_instructions = any(isinstance(prompt, Instruction) for prompt in workload.prompts)
    longest = min(spare_tokens, key=lambda prompt: spare_tokens[prompt])
    largest: list[Example] = []
    for example in examples:
        if not largest or example.view.pixel_count < 0.7 * largest[0].view.pixel_count:
            prompt = example.prompt if has_instructions else longest  # then only this pair is cached
            largest.insert(0, Example(example.view, prompt, seed=0))
    return largest


def fill_text(cache: Cache, workload: Workload, encode_prompts: Callable[[Cache, list[PromptKey]], bool]) -> None:
    family = cache.family
    if not (cache.frozen_encoders and cache.options.caches_text):
        cache.still_needed += cache.frozen_encoders
        return
    missing = cache.missing(sorted(workload.prompts, key=str))
    with family.placement.using(family.encoder_names if missing else []):  # so that they are dropped where they are
        if missing and not encode_prompts(cache, missing):
            cache.still_needed += cache.frozen_encoders
        elif workload.has_all_prompts and cache.free_bytes >= 0 and not cache.options.full_finetune:
            # An entry that is only on disk may yet be lost, and a full fine-tune saves the whole pipeline.
            family.placement.drop(cache.frozen_encoders)


def fill_latents(cache: Cache, workload: Workload) -> None:
    """The VAE is small, and stays in main memory for the samples and for a loss that decodes."""
    family = cache.family
    if not cache.options.cache_latents:
        cache.still_needed += family.vae_names
        return
    missing = cache.missing(workload.views)
    with family.placement.using(family.vae_names if missing else []):
        if not cache.encode_views(missing):
            cache.still_needed += family.vae_names


def prompts_of_sample(sample: Sample, family: Family) -> list[PromptKey]:
    return [family.prompt_key(prompt, sample.references) for prompt in (sample.prompt, sample.negative_prompt)]


def fill_cache(
    cache: Cache,
    workload: Workload,
    held_out: list[Example],
    samples: list[Sample],
    encode_prompts: Callable[[Cache, list[PromptKey]], bool],
) -> None:
    """Encode a workload and what validation needs."""
    family = cache.family
    for example in held_out:
        workload.add(example, family)
    for sample in samples:
        workload.prompts.update(prompts_of_sample(sample, family))
        workload.views |= dict.fromkeys(sample.references)
    spare_tokens = count_spare_tokens(workload, family)
    if workload.examples:
        cache.largest_examples = largest_examples(workload, spare_tokens)

    with family.memory.log.phase("encoding prompts"):
        fill_text(cache, workload, encode_prompts)
    with family.memory.log.phase("encoding pictures"):
        fill_latents(cache, workload)
    if cache.free_bytes < 0 and cache.still_needed:
        warn(f"The cache has filled --cache_budget_gb {cache.options.cache_budget_gb:g}. The rest is encoded anew.")
    if not (family.memory.chosen.offload or family.memory.budget):
        family.placement.to_device(cache.still_needed)
