"""The cache of one run."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dreambooth_tools.basics.console import progress_bar
from dreambooth_tools.basics.definitions import GIB, Args, Tensors
from dreambooth_tools.basics.devices import to_device
from dreambooth_tools.basics.sequences import threaded_map, unique
from dreambooth_tools.cache.disk import CacheKey, DiskCache
from dreambooth_tools.data.views import Example, PromptKey, View
from dreambooth_tools.families.base import Family
from dreambooth_tools.families.tokens import by_reference
from dreambooth_tools.options.parser import Conditions, Parser
from dreambooth_tools.options.types import AMOUNT, path_text

LoadedImages = dict[View, Any]  # each an entry from the disk cache, or else the pixels and the mask


def add_flags(parser: Parser) -> None:
    add = parser.section("Speed and memory", resume="accept")
    no_cache: Conditions = {"with --no_cache_latents": lambda args: not caches_text(args)}
    add("--cache_latents", bool, True, "Encode each crop and prompt once, then take the encoders off the device.")
    add(
        "--cache_budget_gb",
        AMOUNT,
        4.0,
        "Main memory for that cache. The rest is on disk, or encoded on the fly.",
        idle=no_cache,
    )
    add(
        "--disk_cache_dir",
        path_text,
        None,
        "Keep that cache between runs too. Any number of them may share it.",
        idle=no_cache,
    )


def caches_text(args: Args) -> bool:
    return args.cache_latents or args.pre_compute_text_embeddings


class Cache:
    """Keeps encoded prompts and crops in main memory up to a budget, and on disk if asked. It encodes what it lacks.

    Each is encoded alone, so that it does not depend on its neighbours and a cached run equals an uncached one.
    """

    def __init__(self, family: Family, encode_prompt: Callable[[Family, PromptKey], Tensors]) -> None:
        self.family = family
        self.args = family.args
        self.encode_prompt = encode_prompt
        self.entries: dict[CacheKey, Tensors] = {}
        self.free_bytes = self.args.cache_budget_gb * GIB
        self.frozen_encoders = [name for name in family.encoder_names if name not in family.live_encoders()]
        self.disk = DiskCache(family, encode_prompt, self.encode_view) if self.args.disk_cache_dir else None
        self.on_disk: set[CacheKey] = set()
        self.still_needed: list[str] = []  # the encoders that the steps need, since some of their work is not cached
        self.largest_examples: list[Example] = []  # of each size, the one that takes the most memory; small to large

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
    def encode_view(self, pixels: Tensor, mask: Tensor | None) -> Tensors:
        """A crop's latent distribution, and its mask at that size."""
        family = self.family
        with family.placement.using(family.vae_names):
            dtype = family.pipe.vae.dtype if family.vae_names else torch.float32
            mean, std = family.encode_image(pixels[None].to(family.device, dtype))
        size = mean.shape[2], mean.shape[3]
        weights = torch.ones(1, 1, *size) if mask is None else F.adaptive_avg_pool2d(mask[None], size)
        # A mean of 1 keeps the loss on its usual scale. The floor limits the weight of a tiny subject.
        return {"mean": mean, "std": std, "mask": weights / weights.mean().clamp(min=0.05)}

    def load_view(self, view: View) -> tuple[Tensor, Tensor | None]:
        return view.load(self.args.image_interpolation_mode)

    def latents(self, view: View) -> Tensor:
        """One crop's most likely latents."""
        entry = self.get(view) or self.encode_view(*self.load_view(view))
        return entry["mean"]

    def encode_views(self, views: Iterable[View]) -> bool:
        """Encode and keep crops. False once one finds no room."""
        views = sorted(views, key=lambda view: view.photo.name)
        if not views:
            return True
        images = threaded_map(self.load_view, views, self.args.dataloader_num_workers)
        with self.family.placement.using(self.family.vae_names), progress_bar("Encoding images", views) as bar:
            for view, (pixels, mask) in zip(bar, images, strict=True):
                if not self.keep(view, self.encode_view(pixels, mask)):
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
                fresh = images | {view: self.encode_view(*image) for view, image in unencoded.items()}
            with family.placement.using(encoders):
                texts = {prompt: self.text(prompt) for prompt in unique(prompts)}

        def entry(view: View) -> Tensors:
            return fresh.get(view) or self.entries[view]

        def batched(views: Sequence[View], name: str) -> Tensor:
            return torch.cat([to_device(entry(view)[name], family.device) for view in views])

        views = [example.view for example in examples]
        references = [batched(column, "mean") for column in zip(*(view.references for view in views), strict=True)]
        text = family.batch_text([texts[prompt] for prompt in prompts]) | by_reference(references)
        return {name: batched(views, name) for name in entry(views[0])}, text
