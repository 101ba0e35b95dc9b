"""The base, with any of a run's LoRAs."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from PIL import Image

from dreambooth_tools.basics import patches
from dreambooth_tools.basics.definitions import Tensors
from dreambooth_tools.basics.errors import UserError, blame
from dreambooth_tools.basics.sequences import unique
from dreambooth_tools.cache.filling import Workload, count_spare_tokens, prompts_of_sample
from dreambooth_tools.cache.memory import Cache
from dreambooth_tools.data.views import PromptKey
from dreambooth_tools.families.base import Family, Sample
from dreambooth_tools.finished.options import folder_of_run, read_run_options
from dreambooth_tools.fitting.recovery import until_it_fits
from dreambooth_tools.fitting.search import SAMPLING, MemorySearch
from dreambooth_tools.loading.memory_options import set_swapping
from dreambooth_tools.lora.export import export_key
from dreambooth_tools.lora.init_lora import adapted_layers, load_init_lora
from dreambooth_tools.lora.layers import ranks_and_alphas
from dreambooth_tools.lora.model import TrainedModel
from dreambooth_tools.run.paths import exported_steps, states_in
from dreambooth_tools.speed.budget import memory_budget
from dreambooth_tools.validation.generation import generate_with_lora
from dreambooth_tools.validation.samples import seeds_of


def saved_steps(run: Path, output_name: str) -> dict[int, Path]:
    """A run's LoRAs, by the step in their headers."""
    paths = [path for path in exported_steps(run) if path.stem.rpartition("-")[0] == output_name]
    for folder in (run / "best", *(state for _, state in states_in(run)), run):
        paths.append(folder / f"{output_name}.safetensors")
    found = {}
    for path in filter(Path.is_file, paths):
        with blame(f"Cannot read {path}", "Restore it, or remove it."), safetensors.safe_open(path, "pt") as file:
            step = json.loads(file.metadata()["training_info"])["step"]
        found[step] = path
    if not found:
        raise UserError(f"{run} holds no LoRA yet. Wait for a checkpoint, or train with --export_steps.")
    return dict(sorted(found.items()))


def best_lora(run: Path) -> Path:
    """The file of a run's best step, or else of its latest. Given a folder within a run, the file in that."""
    output_name = read_run_options(run).output_name
    if folder_of_run(run) != run and (run / f"{output_name}.safetensors").is_file():
        return run / f"{output_name}.safetensors"
    best = run / "best" / f"{output_name}.safetensors"
    return best if best.is_file() else list(saved_steps(run, output_name).values())[-1]


@torch.no_grad()
def encode_frozen(family: Family, prompt: PromptKey) -> Tensors:
    with family.placement.using(family.encoder_names):
        return family.encode_key(prompt)


class LoraSampler:
    """Generates with adapters of the shape of `any_lora`, on as much of the device as there is."""

    def __init__(self, family: Family, any_lora: Tensors, samples: list[Sample]) -> None:
        self.family = family
        self.args = family.args
        self.model = TrainedModel(self.args, family, prompts=[])
        self.add_adapters_like(any_lora)
        self.model.collect_trainable()
        self.model.eval()
        self.components = [family.denoiser_name, *self.model.encoder_names]
        self.args.tokenizer_max_length = self.args.tokenizer_max_length or family.longest_prompt()
        set_swapping(family)
        self.cache = Cache(family, encode_frozen)
        with family.memory.phase("encoding"):
            self.fill_cache(samples)
        if memory_budget(self.args, family.device):
            largest = max(samples, key=lambda sample: sample.height * sample.width)
            MemorySearch(family, None, {SAMPLING: partial(self.probe, largest)}).choose()
        family.placement.to_device(self.components)

    def add_adapters_like(self, lora: Tensors) -> None:
        from peft import LoraConfig

        in_denoiser, in_encoders = adapted_layers(lora, type(self.family))
        for name in self.model.trained_names:
            component: Any = self.model.get_submodule(name)
            targets = sorted(in_encoders if name in self.model.encoder_names else in_denoiser)
            with blame("The LoRA has other layers than this base", "Check --pretrained_model_name_or_path."):
                config = LoraConfig(
                    **ranks_and_alphas(self.args),
                    use_dora=self.args.use_dora,
                    target_modules=targets,
                )
                component.add_adapter(config)

    def fill_cache(self, samples: list[Sample]) -> None:
        prompts = unique(prompt for sample in samples for prompt in prompts_of_sample(sample, self.family))
        count_spare_tokens(Workload(prompts=set(prompts)), self.family)
        if self.cache.frozen_encoders:
            with self.family.placement.using(self.family.encoder_names):
                for prompt in prompts:
                    self.cache.keep(prompt, encode_frozen(self.family, prompt))
        self.cache.encode_views(unique(view for sample in samples for view in sample.references))

    @torch.no_grad()
    def probe(self, sample: Sample) -> None:
        with self.family.placement.using(self.components), patches.repeating_first_output(self.family.denoiser):
            next(generate_with_lora(self.model, self.cache, sample, seeds_of(sample, self.args)))

    def load(self, path: Path) -> None:
        tensors = safetensors.torch.load_file(path)
        if tensors.keys() != {export_key(name) for name in self.model.trainable()}:
            raise UserError(f"{path} has other layers than config.yaml gives on this base. Check both.")
        load_init_lora(self.model, tensors)

    @torch.no_grad()
    def generate(self, sample: Sample) -> Iterator[Image.Image]:
        """A sample's pictures, from the seeds that the run's own samples have."""
        seeds = seeds_of(sample, self.args)
        done = 0

        def next_batch() -> list[Image.Image]:
            self.family.placement.to_device(self.components)
            end = done + self.args.sample_batch_size
            return list(generate_with_lora(self.model, self.cache, sample, seeds[:end], first=done))

        while done < len(seeds):
            images = until_it_fits(self.family, None, SAMPLING, next_batch)
            done += len(images)
            yield from images
