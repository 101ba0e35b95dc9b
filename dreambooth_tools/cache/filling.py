"""Encoding what a run will use before it starts, and dropping the encoders that it then has no need of."""

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from dreambooth_tools.basics.console import warn
from dreambooth_tools.basics.notes import counted, note
from dreambooth_tools.cache.memory import Cache, caches_text
from dreambooth_tools.data.views import Example, Instruction, PromptKey, View
from dreambooth_tools.families.base import Family, Sample
from dreambooth_tools.speed.budget import memory_budget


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


def find_workload(family: Family, batches: Iterable[list[Example]], all_prompts: set[str]) -> Workload:
    """Read a run's batches, but a long run's only until nothing new comes. `all_prompts` then makes up the rest."""
    workload = Workload()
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


def count_pixels(view: View) -> int:
    return sum(math.prod(size) for size in view.shapes)


def largest_examples(workload: Workload, spare_tokens: dict[str, int]) -> list[Example]:
    """For each group of crops of about one area, the largest under the longest prompt."""
    examples = sorted(workload.examples, key=lambda each: (-count_pixels(each.view), spare_tokens[each.prompt]))
    has_instructions = any(isinstance(prompt, Instruction) for prompt in workload.prompts)
    longest = min(spare_tokens, key=lambda prompt: spare_tokens[prompt])
    largest: list[Example] = []
    for example in examples:
        if not largest or count_pixels(example.view) < 0.7 * count_pixels(largest[0].view):
            prompt = example.prompt if has_instructions else longest  # then only this pair is cached
            largest.insert(0, Example(example.view, prompt, seed=0))
    return largest


def may_drop_encoders(cache: Cache) -> bool:
    """An entry that is only on disk may yet be lost, and a full fine-tune saves the whole pipeline."""
    return cache.free_bytes >= 0 and not cache.args.full_finetune


def fill_text(cache: Cache, workload: Workload, encode_prompts: Callable[[Cache, list[PromptKey]], bool]) -> None:
    family = cache.family
    if not (cache.frozen_encoders and caches_text(cache.args)):
        cache.still_needed += cache.frozen_encoders
        return
    missing = cache.missing(sorted(workload.prompts, key=str))
    with family.placement.using(family.encoder_names if missing else []):  # so that they are dropped where they are
        if missing and not encode_prompts(cache, missing):
            cache.still_needed += cache.frozen_encoders
        elif workload.has_all_prompts and may_drop_encoders(cache):
            family.placement.drop(cache.frozen_encoders)


def fill_latents(cache: Cache, workload: Workload, decodes: bool) -> None:
    family = cache.family
    if not cache.args.cache_latents:
        cache.still_needed += family.vae_names
        return
    missing = cache.missing(workload.views)
    with family.placement.using(family.vae_names if missing else []):
        if not cache.encode_views(missing):
            cache.still_needed += family.vae_names
        elif workload.has_all_views and may_drop_encoders(cache) and not decodes:
            family.placement.drop(family.vae_names)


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
    args = cache.args
    for example in held_out:
        workload.add(example, family)
    for sample in samples:
        workload.prompts.update(prompts_of_sample(sample, family))
        workload.views |= dict.fromkeys(sample.references)
    spare_tokens = count_spare_tokens(workload, family)
    if workload.examples:
        cache.largest_examples = largest_examples(workload, spare_tokens)

    with family.memory.phase("encoding prompts"):
        fill_text(cache, workload, encode_prompts)
    with family.memory.phase("encoding pictures"):
        fill_latents(cache, workload, decodes=bool(samples))
    if cache.free_bytes < 0 and cache.still_needed:
        warn(f"The cache has filled --cache_budget_gb {args.cache_budget_gb:g}. The rest is encoded on the fly.")
    if not args.offload and not memory_budget(args, family.device):
        family.placement.to_device(cache.still_needed)
