"""What a model family is."""

import importlib
import inspect
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from dreambooth_tools.data.images import Photo
from dreambooth_tools.data.options import DataOptions
from dreambooth_tools.data.training_set import TrainingSet
from dreambooth_tools.data.views import PromptKey, View
from dreambooth_tools.memory.fused import use_lean_layers
from dreambooth_tools.memory.placement import Placement
from dreambooth_tools.memory.plan import MemoryLog, MemoryOptions, MemoryPlan
from dreambooth_tools.models.families.common import (
    CFG_FLAGS,
    EDITING_FLAGS,
    FLOW_FLAGS,
    QKVO,
    Distillation,
    FamilyOptions,
    Rules,
    Sample,
    count_tokens,
    has_trainable,
    stack_text,
)
from dreambooth_tools.models.source import ModelSource
from dreambooth_tools.models.weight_files import check_channels
from dreambooth_tools.utils import patches
from dreambooth_tools.utils.basics import TEXT_PARTS, Tensors
from dreambooth_tools.utils.console import format_first_few, say, warn
from dreambooth_tools.utils.errors import UserError, require
from dreambooth_tools.utils.parser import Args


class Family:
    """A loaded pipeline, and all that differs between model families.

    A subclass states its facts, and overrides `encode_prompt`, `predict` and, if need be, `encode_image`, `decode`,
    `sample_kwargs` and `draw`. Like the script's hooks it has all of the run's `args`, and so any flag of its own.

    Text is a dict of tensors with a batch axis, named as the pipeline's `__call__` names them. The text that `predict`
    gets also holds what the script's `encode_extras` gives, and in editing the references' latents: see `pictures_of`.
    """

    # The model
    pipeline: ClassVar[str]  # the class named in model_index.json
    flow_matching: ClassVar[bool] = True
    denoiser_name: ClassVar[str] = "transformer"
    other_denoisers: ClassVar[tuple[str, ...]] = ()  # of the same shape, each for timesteps of its own
    frames_per_second: ClassVar[int] = 0  # of a model that makes videos
    has_fp32_vae: ClassVar[bool] = False  # whatever the precision of the rest
    multiple: ClassVar[int] = 16  # of each side of a picture
    works_in_fp16: ClassVar[bool] = True
    left_out: ClassVar[dict[str, Any]] = {}  # safety checkers and watermarks would spoil the class images
    unused_parts: ClassVar[tuple[str, ...]] = ()  # how the names begin of components that are never even downloaded
    references: ClassVar[Literal["none", "optional", "required"]] = "none"  # pictures that it edits
    takes_several_references: ClassVar[bool] = False
    enlarges: ClassVar[bool] = False  # whether it samples by enlarging a given picture
    has_processor: ClassVar[bool] = False  # for pictures, or anything else that needs torchvision
    takes_tokenizer: ClassVar[bool] = True  # whether --tokenizer_name can replace its own
    encoder_flags: ClassVar[dict[str, str]] = {}  # the flag that names each text encoder's own file
    sequence_tokenizer: ClassVar[str] = "tokenizer"  # the one whose tokens --max_sequence_length counts
    text_width_key: ClassVar[str | None] = None  # the key of the denoiser's config for the width of the text
    clip_layer: ClassVar[int] = 2  # the one that is read without --clip_skip, counted from the end as in A1111
    latents_per_patch: ClassVar[int | None] = None  # latent pixels that the denoiser takes side by side
    is_host_bound: ClassVar[bool] = False  # whether one picture leaves a GPU idle, so that a batch comes cheap
    modulation: ClassVar[tuple[str, ...]] = ()  # within a block, the large layers that turn the time into its scales

    # The adapter
    targets: ClassVar[tuple[str, ...]] = QKVO
    preset_targets: ClassVar[tuple[str, ...]] = ()  # the rest of the attention and feed-forward layers
    blocks: ClassVar[str] = "transformer_blocks"  # what a number in --lora_blocks counts
    reference_stream: ClassVar[str] = ""  # in the names of the layers that only references pass through
    clip_names: ClassVar[tuple[str, ...]] = ()  # the encoders that the stock loader takes a LoRA for
    original_names: ClassVar[Rules] = ()
    shared_layers: ClassVar[str] = ""  # where ComfyUI needs the original names: the layers that diffusers reads so too
    training_adapter: ClassVar[tuple[str, ...]] = ()  # as the flag takes it, for a base that plain training degrades
    kohya_prefixes: ClassVar[dict[str, str]] = {}

    # Options
    flags: ClassVar[set[str]] = FLOW_FLAGS | CFG_FLAGS  # of the flags that only some families read
    defaults: ClassVar[dict[str, Any]] = {}
    preset: ClassVar[dict[str, Any]] = {}  # where --preset departs from the other families
    adamw: ClassVar[dict[str, float]] = {"lr": 1e-4, "weight_decay": 1e-4}
    adamw_for_text: ClassVar[dict[str, float]] = {"lr": 5e-6, "weight_decay": 1e-3}
    default_rank: ClassVar[int | None] = None  # that of diffusers' script for this family, if not the flag's
    fork_alpha: ClassVar[int | None] = 4  # the default in diffusers' script for this family, if not the rank

    # Sampling
    guidance: ClassVar[float] = 4.0  # the pipeline's own default
    no_guidance: ClassVar[float] = 1.0  # what its scale counts from
    guidance_name: ClassVar[str] = "guidance_scale"
    generates_singly: ClassVar[bool] = False  # whether its pipeline refuses a batch

    def __init__(self, pipe: Any, source: ModelSource, args: Args, dtype: torch.dtype, log: MemoryLog) -> None:
        self.pipe = pipe
        self.source = source
        self.args = args
        self.options = FamilyOptions.of(args)
        self.device = log.device
        self.dtype = dtype
        self.denoiser = getattr(pipe, self.denoiser_name)
        self.scheduler = pipe.scheduler  # the model's own; sampling swaps others in
        self.is_sampling = False  # which switches --training_adapter off
        self.placement = Placement(pipe, self.denoiser_name, self.device)
        self.memory = MemoryPlan(MemoryOptions.of(args), self.placement, log, self.live_encoders)
        self.found: dict[str, Any] = {}  # the values of open flags that only the loaded base can tell
        self.as_loaded: dict[str, tuple[int, int]] = {}  # under --disk_cache_dir, digests of the parts that encode

        models = {name: part for name, part in pipe.components.items() if isinstance(part, nn.Module)}
        self.encoder_names = [name for name in models if name.startswith(TEXT_PARTS)]
        self.vae_names = [name for name in models if name == "vae"]
        self.weight_bytes = sum(weight.nbytes for model in models.values() for weight in model.parameters())
        for name, model in models.items():
            self.prepare_component(name)
            if getattr(model, "is_quantized", False):  # in 8 bits, bitsandbytes loads straight onto the device
                self.placement.offload([name])
        patches.set_execution_device(pipe, self.device)

    def prepare_component(self, name: str) -> None:
        """Freeze a component that has been loaded, and tune it."""
        model = getattr(self.pipe, name).requires_grad_(False)
        if self.memory.given.tuned_layers:
            use_lean_layers(model)
        if name in self.vae_names:
            model.enable_slicing()
            with suppress(ValueError):  # it bears only on a loss that decodes, and some VAEs have none
                model.enable_gradient_checkpointing()
            model.decode = partial(self.decode_latents, model.decode)

    # ---- Which model it is

    @classmethod
    def fits(cls, source: ModelSource) -> bool:
        """Whether a base of its pipeline is of this family, where several share one."""
        return True

    @classmethod
    def native_resolutions(cls, config: dict[str, Any]) -> list[int]:
        """The sizes in pixels that a transformer of this config was made for."""
        return [512, 768, 1024]

    @classmethod
    def denoiser_names(cls) -> tuple[str, ...]:
        return (cls.denoiser_name, *cls.other_denoisers)

    @classmethod
    def trained_denoisers(cls, args: Args) -> list[str]:
        return [cls.denoiser_name]

    @property
    def denoisers(self) -> list[Any]:
        return [self.denoiser, *(getattr(self.pipe, name) for name in self.other_denoisers)]

    @property
    def tokenizer_names(self) -> list[str]:
        present = [name for name, part in self.pipe.components.items() if part is not None]
        return [name for name in present if "tokenizer" in name or name == "processor"]

    def start_step(self, step: int) -> None:
        """Called before each step of training, counted from 0."""

    def time_in_step(self, time_at: Callable[[float], float], quantile: float) -> float:
        """An example's time. `time_at` is the objective's, for a uniform number."""
        return time_at(quantile)

    # ---- Checks

    @classmethod
    def check_diffusers(cls) -> None:
        import diffusers

        if cls.pipeline not in dir(diffusers):
            problem = f"diffusers {diffusers.__version__} is too old for a {cls.pipeline}"
            raise UserError(f"{problem}. Run: pip install --upgrade diffusers")

    @classmethod
    def check_options(cls, args: Args, source: ModelSource) -> None:
        """Refuse what this family cannot do, before anything is loaded. `args` is as the user gave it."""
        changed = args.changed_flags()
        if cls.references == "none" and changed & EDITING_FLAGS:
            flag = min(changed & EDITING_FLAGS)
            remedy = "Remove it, or train on FLUX.1 Kontext, FLUX.2, FLUX.3, Qwen-Image-Edit or Qwen-Image 2.1."
            raise UserError(f"--{flag} is for editing, which a {cls.pipeline} cannot do. {remedy}")
        if cls.references == "required" and not DataOptions.of(args).has_pairs:
            raise UserError(f"A {cls.pipeline} only edits. Give it pairs, by --reference_dir or --cond_image_column.")
        if cls.has_processor:
            require("torchvision", "torchvision", f"A {cls.pipeline}")
        for flag in ("resolution", "draft_resolution", "validation_height", "validation_width"):
            if (getattr(args, flag) or 0) % cls.multiple:
                raise UserError(f"--{flag} must be a multiple of {cls.multiple} for a {cls.pipeline}. Round it.")
        if args.resolutions and any(side % cls.multiple for side in DataOptions.of(args).training_resolutions):
            raise UserError(f"--resolutions must be multiples of {cls.multiple} for a {cls.pipeline}. Round them.")
        if args.tokenizer_name and not cls.takes_tokenizer:
            raise UserError(f"A {cls.pipeline} has a processor in the place of a tokenizer. Remove --tokenizer_name.")
        if args.train_text_encoder and not cls.clip_names:
            raise UserError(f"A {cls.pipeline} cannot load a text encoder's LoRA. Remove --train_text_encoder.")

        if cls.generates_singly and "sample_batch_size" in changed and args.sample_batch_size > 1:
            warn(f"--sample_batch_size has no effect on a {cls.pipeline}, which generates one picture at a time.")
        if cls.fork_alpha not in (None, args.rank) and args.lora_alpha is None:
            case = "Only if this command was tuned for diffusers' script for this family"
            say(f"Note: alpha is the rank, as is usual. {case}, --lora_alpha {cls.fork_alpha} keeps its scale.")

    @classmethod
    def check_references(cls, references: Sequence[Photo]) -> None:
        names = format_first_few([reference.name for reference in references])
        if references and cls.references == "none":
            raise UserError(f"A {cls.pipeline} cannot edit a picture: {names}. Remove it, or choose another base.")
        if len(references) > 1 and not cls.takes_several_references:
            remedy = "Keep one, or choose FLUX.2, or Qwen-Image-Edit from 2509 on."
            raise UserError(f"A {cls.pipeline} takes only one reference for a picture, and not {names}. {remedy}")

    @classmethod
    def check_data(cls, data: TrainingSet) -> None:
        for photo in data.photos:
            cls.check_references(photo.references)

    @classmethod
    def config_in_file(cls, tensors: Tensors) -> dict[str, Any]:
        """What a denoiser's own file says of its config."""
        return {}

    @classmethod
    def distillation(cls, source: ModelSource) -> Distillation | None:
        """What is known of the base, if it is known to be distilled."""
        return None

    def check_base(self) -> None:
        """Refuse what only the loaded base can rule out."""
        for name in self.tokenizer_names:
            part = getattr(self.pipe, name)
            tokenizer = getattr(part, "tokenizer", part)  # a processor holds one
            if len(tokenizer) <= len(tokenizer.all_special_tokens):
                remedy = "Restore its files in the base, or check --tokenizer_name."
                raise UserError(f"The {name} has no vocabulary. {remedy}")
        if self.latents_per_patch:
            vae_channels = self.pipe.vae.config.get("z_dim") or self.pipe.vae.config.latent_channels
            wanted_channels = self.denoiser.config.in_channels / self.latents_per_patch
            if self.source.options.pretrained_vae_model_name_or_path and wanted_channels != vae_channels:
                problem = f"The base takes {wanted_channels:g} channels where the VAE gives {vae_channels}"
                raise UserError(f"{problem}. Give --pretrained_vae_model_name_or_path its own VAE, or remove that.")
            check_channels(wanted_channels, vae_channels)
        for key, width in self.text_widths().items():
            wanted = self.denoiser.config[key]
            if wanted != width:
                problem = f"The {self.denoiser_name}'s {key} is {wanted}, but its text encoders give {width}"
                raise UserError(f"{problem}. {self.remedy_for_text_width(wanted)}.")
        encoder = self.pipe.text_encoder.config
        if self.options.clip_skip and self.options.clip_skip >= encoder.num_hidden_layers:
            raise UserError(f"--clip_skip must be below the encoder's {encoder.num_hidden_layers} layers. Lower it.")
        if "guidance_scale" in self.args.changed_flags() and not self.denoiser.config.get("guidance_embeds"):
            warn("--guidance_scale has no effect on a base without a guidance embedding.")

    def remedy_for_text_width(self, wanted: int) -> str:
        return "Give a base whose parts belong together"

    def text_widths(self) -> dict[str, int]:
        """What the encoders give, by the key of the denoiser's config that must equal it."""
        if not self.text_width_key:
            return {}
        last_encoder = getattr(self.pipe, max(self.encoder_names))
        return {self.text_width_key: last_encoder.config.get_text_config().hidden_size}

    # ---- Text

    def encode_prompt(self, prompt: str) -> Tensors:
        """One prompt, as inference would encode it."""
        raise NotImplementedError

    def prompt_key(self, prompt: str, references: tuple[View, ...]) -> PromptKey:
        """All that the encoding of a prompt depends on."""
        return prompt

    def encode_key(self, key: Any) -> Tensors:
        """Encode what `prompt_key` has given."""
        return self.encode_prompt(key)

    def encode_with_trained_clip(self, prompts: list[str], frozen: Tensors) -> Tensors:
        """A batch of prompts, with gradients. `frozen` is their cached encoding, if some encoder does not train."""
        return self.batch_text([self.encode_prompt(prompt) for prompt in prompts])

    def batch_text(self, texts: Sequence[Tensors]) -> Tensors:
        """Encoded prompts as a batch."""
        return stack_text(self.equalize_lengths(texts))

    def equalize_lengths(self, texts: Sequence[Tensors]) -> Sequence[Tensors]:
        """Give encoded prompts one length, if the family cannot take them padded with zeros."""
        return texts

    def tokenize(self, prompts: list[str]) -> Any:
        """Padded token ids and their mask, on the device."""
        length = self.options.tokenizer_max_length
        tokens = self.pipe.tokenizer(
            prompts, padding="max_length", max_length=length, truncation=True, return_tensors="pt"
        )
        return tokens.to(self.device)

    def spare_tokens(self, prompt: str) -> int:
        """How many more tokens the prompt could have; negative if it is truncated."""
        limit = self.options.tokenizer_max_length or self.pipe.tokenizer.model_max_length
        return limit - count_tokens(self.pipe.tokenizer, prompt)

    def longest_prompt(self) -> int | None:
        """The --tokenizer_max_length that takes in the most of a long caption, if that costs a short one nothing."""
        return None

    def read_long_prompts(self) -> None:
        """Take in as much of a prompt as costs a short one nothing, unless the user has chosen a length."""
        if not self.options.tokenizer_max_length and self.longest_prompt():
            self.found["tokenizer_max_length"] = self.longest_prompt()
            self.options = replace(self.options, tokenizer_max_length=self.longest_prompt())

    def live_encoders(self) -> list[str]:
        """The encoders that run at every step, since something in one of them trains. The CLIPs run together."""
        trained = {name for name in self.encoder_names if has_trainable(getattr(self.pipe, name))}
        if not trained.issubset(self.clip_names):
            return list(self.encoder_names)
        if trained or self.options.train_text_encoder:
            return list(self.clip_names)
        return []

    # ---- Pictures

    def latent_statistics(self, latents: Tensor) -> tuple[Tensor | float, Tensor | float]:
        """The shift and the scale that normalise the VAE's latents."""
        config = self.pipe.vae.config
        if config.get("latents_mean") and config.get("latents_std"):
            shape = (1, -1, *[1] * (latents.ndim - 2))
            mean, std = (latents.new_tensor(each).view(shape) for each in (config.latents_mean, config.latents_std))
            return mean, config.scaling_factor / std
        return config.get("shift_factor") or 0.0, config.scaling_factor

    def encode_image(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and deviation of the normalised latents, each (batch, channels, ..., height, width)."""
        posterior = self.pipe.vae.encode(pixels).latent_dist
        shift, scale = self.latent_statistics(posterior.mean)
        return (posterior.mean.float() - shift) * scale, posterior.std.float() * scale

    def decode(self, latents: Tensor) -> Tensor:
        """The inverse of `encode_image`: pixels from about -1 to 1, in fp32. Gradients pass through it."""
        shift, scale = self.latent_statistics(latents)
        return self.pipe.vae.decode(latents / scale + shift).sample.float()

    def decode_latents(self, decode: Callable[..., Any], latents: Tensor, **options: Any) -> Any:
        """Wraps the VAE's `decode`, since pipelines neither fetch the VAE nor cast to its precision."""
        if latents.requires_grad and "vae" not in self.placement.on_device:
            self.placement.to_device(["vae"])  # it stays, since the backward pass reads its weights
        with self.placement.using(["vae"]), torch.autocast(self.device.type, enabled=False):
            return decode(latents.to(self.device, self.pipe.vae.dtype), **options)

    def predict(self, noisy: Tensor, time: Tensor, text: Tensors, views: Sequence[View]) -> Tensor:
        """The denoiser's output, shaped like `noisy`. Under flow matching, time is the share of noise."""
        raise NotImplementedError

    def blank_text(self, count: int) -> Tensors:
        """Zeros in the place of encoded prompts, from a family whose files may not say what they predict."""
        raise NotImplementedError

    # ---- Sampling

    def pipeline_module(self) -> Any:
        """The pipeline's module, for its helper functions."""
        import diffusers

        return importlib.import_module(getattr(diffusers, self.pipeline).__module__)

    def shift_mu(self, height: int, width: int) -> float:
        """The `mu` that the pipeline gives its scheduler for latents of this size."""
        keys = ("base_image_seq_len", "max_image_seq_len", "base_shift", "max_shift")
        settings = [self.scheduler.config[key] for key in keys]
        return self.pipeline_module().calculate_shift(height * width // 4, *settings)

    def resolution_shift(self, height: int, width: int) -> float:
        """The shift of the times that sampling applies for latents of this size, beyond any static one."""
        if not self.scheduler.config.get("use_dynamic_shifting"):
            return 1.0
        mu = self.shift_mu(height, width)
        return mu if self.scheduler.config.get("time_shift_type") == "linear" else math.exp(mu)

    def sample_kwargs(self, text: Tensors, negative: Tensors, sample: Sample, numbers: range) -> dict[str, Any]:
        """The pipeline's arguments for a batch of pictures, other than size, steps and generators."""
        negatives = {f"negative_{name}": value for name, value in negative.items()}
        return {**text, **negatives, self.guidance_name: sample.guidance_scale}

    def call_pipeline(self, settings: dict[str, Any]) -> np.ndarray:
        """Pixels from 0 to 1, as (batch, height, width, 3)."""
        return self.pipe(**settings, output_type="np").images

    def draw(self, settings: dict[str, Any], sample: Sample) -> list[Image.Image]:
        """Call the pipeline for a batch of pictures. Every sample, score and class image comes through here."""
        from diffusers.utils import numpy_to_pil

        pixels = self.call_pipeline(settings)
        if not np.isfinite(pixels).all():  # a pipeline would turn NaN into black, and that into a picture
            raise self.not_finite(sample)
        return numpy_to_pil(pixels)

    def draw_latents(self, settings: dict[str, Any], sample: Sample) -> Tensor:
        """The same without the VAE, as training has them. Only a video model needs it."""
        raise NotImplementedError

    def blank_clip(self, sample: Sample) -> Tensor:
        """Zeros in the shape of those."""
        raise NotImplementedError

    def not_finite(self, sample: Sample) -> UserError:
        remedy = "Check the base, its VAE and the guidance; if training has begun, lower --learning_rate."
        if self.dtype == torch.float16:
            is_for_class_images = self.source.options.prior_generation_precision == "fp16"
            flag = "prior_generation_precision" if is_for_class_images else "mixed_precision"
            remedy = f"The base overflows in fp16: use --{flag} bf16."
        return UserError(f"A picture of {sample.prompt!r} came out as numbers that are not finite. {remedy}")

    def call_options(self, sample: Sample) -> dict[str, Any]:
        """What a user's own call needs, beside size, steps and guidance, to generate as the run does."""
        return {}

    @contextmanager
    def editing(self, latents: list[Tensor], sample: Sample) -> Iterator[dict[str, Any]]:
        """Hand the pipeline the references' latents as training has them, and yield its further arguments."""
        blank = Image.new("RGB", (64, 64))  # never encoded, and of the least size that FLUX.2 takes
        with patches.with_reference_latents(self.pipe, latents):
            yield {"image": [blank] * len(latents) if self.takes_several_references else blank}

    # ---- The LoRA's layers, and the file for ComfyUI and A1111

    @classmethod
    def is_idle(cls, layer: str, args: Args) -> bool:
        """Whether nothing in this run passes through a layer. An earlier LoRA keeps such layers, as they are."""
        is_for_references = cls.reference_stream and cls.reference_stream in layer
        return bool(is_for_references and not (DataOptions.of(args).has_pairs or getattr(args, "init_lora", None)))

    @classmethod
    def pipeline_around(cls, components: dict[str, Any]) -> Any:
        """A pipeline that has only these components, which is enough to load a LoRA."""
        import diffusers

        pipeline_class = getattr(diffusers, cls.pipeline)
        parameters = inspect.signature(pipeline_class).parameters.values()
        absent = {parameter.name: None for parameter in parameters if parameter.default is parameter.empty}
        return pipeline_class(**absent | cls.left_out | components)

    @classmethod
    def original_name(cls, layer: str, denoiser: Any) -> str:
        """A layer's name in the model's original code."""
        for pattern, replacement in cls.original_names:
            layer = re.sub(pattern, replacement, layer)
        return layer

    @classmethod
    def kohya_name(cls, path: str, denoiser: Any) -> str:
        """`path` is a component's name, and that of a layer within it."""
        component, layer = path.split(".", 1)
        if cls.shared_layers:
            return f"diffusion_model.{cls.original_name(layer, denoiser)}"
        if not cls.kohya_prefixes:  # ComfyUI knows these layers as diffusers names them
            return path
        return f"{cls.kohya_prefixes[component]}_{layer.replace('.', '_')}"

    @classmethod
    def kohya_header(cls, denoiser: Any, predicts_velocity: bool) -> dict[str, str]:
        """What tells A1111 which models the LoRA is for."""
        return {}

    def a1111_settings(self, sample: Sample) -> dict[str, float]:
        """Its CFG scale counts from 1, and Forge has a field of its own for the guidance that a model embeds."""
        is_guided = "validation_negative_prompt" in self.flags
        settings = {"CFG scale": max(1, sample.guidance_scale + 1 - self.no_guidance) if is_guided else 1}
        if self.denoiser.config.get("guidance_embeds"):
            settings["Distilled CFG Scale"] = sample.guidance_scale
        if self.options.clip_skip:
            settings["Clip skip"] = self.clip_layer + self.options.clip_skip
        return settings
