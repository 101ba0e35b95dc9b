"""Loading a base on the CPU: from its pipeline's folder, from one file, or from parts in files of their own."""

import inspect
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from dreambooth_tools.data.images import Photo
from dreambooth_tools.data.views import View
from dreambooth_tools.memory.checkpointing import repeated_blocks
from dreambooth_tools.memory.plan import MemoryLog
from dreambooth_tools.memory.swapping import BlockSwapper
from dreambooth_tools.models.families import BUILT_IN_FAMILIES
from dreambooth_tools.models.families.base import Family
from dreambooth_tools.models.families.modular import Modular
from dreambooth_tools.models.machine import BaseFiles
from dreambooth_tools.models.options import VAE_OPTION, ModelOptions
from dreambooth_tools.models.part_files import convert_newer_vae
from dreambooth_tools.models.quantization import check_quantization, quantization_config, quantizing_to_int8
from dreambooth_tools.models.scaled_weights import decoded
from dreambooth_tools.models.source import ModelSource
from dreambooth_tools.models.weight_files import (
    BASE_FLAG,
    check_is_a_base,
    denoiser_tensors,
    inspect_file,
    open_weights,
    share_of,
)
from dreambooth_tools.utils import patches
from dreambooth_tools.utils.basics import TEXT_PARTS, Tensors
from dreambooth_tools.utils.console import format_first_few, note, say
from dreambooth_tools.utils.errors import UserError, as_user_error, require
from dreambooth_tools.utils.hub import names_a_file
from dreambooth_tools.utils.parser import Args

VAE_FLAG = f"--{VAE_OPTION}"
XFORMERS_FLAG = "--enable_xformers_memory_efficient_attention"


def check_loading(source: ModelSource, device: torch.device) -> None:
    """Refuse the options for loading that cannot work, before the base is downloaded."""
    options = source.options
    count = len(repeated_blocks(source.blank_denoiser)) if options.blocks_to_swap else 0
    if options.blocks_to_swap > count:
        raise UserError(f"--blocks_to_swap is over the {count} blocks that this base can swap. Lower it.")
    check_quantization(source, device)
    vae = options.pretrained_vae_model_name_or_path
    if vae and names_a_file(vae):
        open_weights(vae, VAE_FLAG, options)
    for name in source.encoder_files:
        source.encoder_tensors(name)
    if source.is_single_file:
        source.family.config_in_file(source.file.tensors)
        for file in set(source.denoiser_files.values()) - {source.name}:
            check_is_a_base(file, inspect_file(file, options).tensors)
    if source.repository != source.origin:
        BaseFiles(source, None).explain_failure()
    if options.enable_xformers_memory_efficient_attention:
        require("xformers", "xformers", XFORMERS_FLAG)


# ---- Components in single files. diffusers converts them, and they are checked to be whole


def convert_clip(model_class: Any, tensors: Tensors, config: str, **options: Any) -> nn.Module:
    from diffusers.loaders.single_file_utils import create_diffusers_clip_model_from_ldm

    older_names = r"^(cond_stage_model\.transformer\.)(?!text_model\.)"  # as transformers once saved CLIP
    tensors = {re.sub(older_names, r"\1text_model.", key): value for key, value in tensors.items()}
    return create_diffusers_clip_model_from_ldm(model_class, tensors, config=config, **options)


def convert_conditioner(model_class: Any, tensors: Tensors, config: str, dtype: torch.dtype) -> nn.Module:
    """Anima's, whose names diffusers has kept."""
    model = model_class.from_config(model_class.load_config(config))
    model.load_state_dict({key: value for key, value in tensors.items() if key in model.state_dict()})
    return nn.Module.to(model.eval(), dtype)


def convert_with_diffusers(model_class: Any, tensors: Tensors, config: str, **options: Any) -> nn.Module:
    with patches.quantizing_a_single_file():
        model = model_class.from_single_file(dict(tensors), config=config, **options)
    patches.restore_fp32_layers(model)
    return model


def check_weight_count(tensors: Tensors, model: nn.Module) -> None:
    """diffusers would drop a guidance embedding or a block that the config lacks."""
    in_file = sum(tensor.numel() for tensor in tensors.values())
    needed = sum(tensor.numel() for tensor in model.state_dict().values())
    if not needed <= in_file < 1.0001 * needed:
        raise ValueError(f"it has {in_file:,} weights, and the config asks for {needed:,}")


def load_from_file(component: str, file: str, flag: str, source: ModelSource, **options: Any) -> nn.Module:
    """One component, from a file of its own or from the base's."""
    import diffusers

    dtype = options["torch_dtype"]
    tensors, header = open_weights(file, flag, source.options)
    tensors = decoded(share_of(component, tensors) or tensors, header, file, dtype, source.options.decoding_folder)
    model_class, config = source.class_and_config_folder(component)
    remedy = f"Check that the file is whole, and that {source.origin} is of the same family and size."
    with as_user_error(f"The {component} in {file} did not load whole", remedy):
        if component.startswith("text_encoder"):
            model = convert_clip(model_class, tensors, config, **options)
        elif component == "text_conditioner":
            model = convert_conditioner(model_class, tensors, config, dtype)
        elif component != "vae":
            tensors = denoiser_tensors(tensors)
            check_weight_count(tensors, source.blank_denoiser)
            model = convert_with_diffusers(model_class, tensors, config, **options)
        elif model_class is diffusers.AutoencoderKL:
            model = convert_with_diffusers(model_class, tensors, config, **options)
        else:
            model = convert_newer_vae(model_class, tensors, config, dtype)
        missing = [name for name, weight in model.named_parameters() if weight.is_meta]
        if missing:
            raise ValueError(f"it lacks {format_first_few(missing)}")
    return model


def load_other_vae(name: str, source: ModelSource, dtype: torch.dtype) -> nn.Module:
    import diffusers

    if names_a_file(name):
        return load_from_file("vae", name, VAE_FLAG, source, torch_dtype=dtype)
    hub = source.options.hub_keywords
    with (
        as_user_error(f"Cannot load {VAE_FLAG} {name}", "Check the path or Hub id."),
        patches.refusing_missing_tensors(),
    ):
        config = diffusers.AutoencoderKL.load_config(name, **hub)
        return getattr(diffusers, config["_class_name"]).from_pretrained(name, torch_dtype=dtype, **hub)


# ---- The pipeline


def load_modular(
    source: ModelSource,
    family: type[Modular],
    ready: dict[str, Any],
    dtypes: dict[str, torch.dtype],
    quantization: Any,
) -> Any:
    """diffusers' own `load_components` would leave out, with a warning, each component that fails to load."""
    import diffusers

    pipe = family.pipeline_around(ready)
    for name in source.component_names:
        if name in ready or name not in pipe.components:
            continue
        options: dict[str, Any] = {}
        if issubclass(source.class_of(name), nn.Module):
            keyword = "torch_dtype" if issubclass(source.class_of(name), diffusers.ModelMixin) else "dtype"
            options[keyword] = dtypes.get(name, dtypes["default"])
            options["variant"] = None if source.is_single_file else source.options.variant or None
        if quantization and name == family.denoiser_name:
            options["quantization_config"] = quantization
        pipe.register_components(**{name: source.load_component(name, **options)})
    if pipe.null_component_names:
        raise ValueError(f"its index lacks {', '.join(pipe.null_component_names)}")
    return pipe


def load_pipeline(source: ModelSource, dtype: torch.dtype, ready: dict[str, Any]) -> Any:
    """The pipeline of the components that are `ready`, the user's own, those of a single file, and the base's."""
    import diffusers
    import transformers

    options = source.options
    family = source.family
    vae_dtype = torch.float32 if dtype == torch.float16 or family.has_fp32_vae else dtype  # SDXL's overflows in fp16
    dtypes = {"default": dtype, "vae": vae_dtype}
    if dtype == torch.float16 and options.stores_int8:
        dtypes |= dict.fromkeys(BaseFiles(source, options.variant).large_bf16_encoders(), torch.bfloat16)

    components = dict(ready)
    tokenizer = options.tokenizer_name
    if tokenizer and "tokenizer" not in ready:
        with as_user_error(f"Cannot load --tokenizer_name {tokenizer}", "Check the path or Hub id."):
            components["tokenizer"] = transformers.AutoTokenizer.from_pretrained(tokenizer, **options.hub_keywords)
    if options.pretrained_vae_model_name_or_path and "vae" not in ready:
        components["vae"] = load_other_vae(options.pretrained_vae_model_name_or_path, source, vae_dtype)
    for name in source.encoder_files.keys() - ready.keys():
        own_dtype = dtypes.get(name, dtype)
        placeholder = source.placeholder(name, own_dtype)
        components[name] = source.encoder_files[name].load(placeholder, source.deepest_layer_read, own_dtype, options)

    quantization = quantization_config(options, dtype)
    if quantization and quantization.load_in_4bit:
        quantization.llm_int8_enable_fp32_cpu_offload = True  # or diffusers refuses a model that rests in main memory
    keywords = source.hub_keywords
    if source.is_single_file:
        files = dict.fromkeys(source.components_in_file, source.name) | source.denoiser_files
        for name, file in files.items():
            settings: dict[str, Any] = {"torch_dtype": dtypes.get(name, dtype)}
            if quantization and name in source.denoiser_files:
                settings["quantization_config"] = quantization
            if name == family.denoiser_name:
                settings |= family.config_in_file(source.file.tensors)
            if name not in components:
                with patches.quantizing_in_main_memory():
                    components[name] = load_from_file(name, file, BASE_FLAG, source, **settings)
        others = [
            name for name in source.component_names if name.startswith(("vae", *TEXT_PARTS)) and name not in components
        ]
        if others:
            say(f"  from {source.repository}: {', '.join(others)}")
    else:
        keywords["variant"] = options.variant or None
        if quantization:
            mapping = dict.fromkeys(family.denoiser_names(), quantization)
            keywords["quantization_config"] = diffusers.PipelineQuantizationConfig(quant_mapping=mapping)

    keywords |= family.left_out | components | {patches.dtype_keyword(): dtypes}
    try:
        with source.loading(), patches.refusing_missing_tensors(), patches.quantizing_in_main_memory():
            if issubclass(family, Modular):
                return load_modular(source, family, components, dtypes, quantization)
            return getattr(diffusers, family.pipeline).from_pretrained(source.repository, **keywords)
    except UserError:
        BaseFiles(source, options.variant).explain_failure()
        raise


def load_base(name: str, dtype: torch.dtype, **flags: Any) -> Any:
    """diffusers' pipeline, from files that diffusers cannot read. The keywords are the trainer's flags."""
    source = ModelSource(ModelOptions(pretrained_model_name_or_path=name, **flags), BUILT_IN_FAMILIES)
    pipe = load_pipeline(source, dtype, {})
    if getattr(pipe, "vae", None) and not source.family.has_fp32_vae:
        nn.Module.to(pipe.vae, dtype)
    return pipe


def load_on_demand(family: Family, names: set[str]) -> None:
    """Put components in the place of their placeholders, since the disk cache lacks some of their work."""
    ready = {name: part for name, part in family.pipe.components.items() if name not in names}
    loaded = load_pipeline(family.source, family.dtype, ready)
    family.placement.replace({name: getattr(loaded, name) for name in names})
    family.placement.unloaded -= names
    for name in names:
        family.prepare_component(name)
    family.memory.set_swapping()


# ---- What the base predicts


def corrected_scheduler(scheduler: Any, source: ModelSource, prediction_type: str | None) -> Any:
    """The scheduler with what a single file says of itself, and with what is known otherwise."""
    import diffusers

    changes = {}
    if source.is_single_file and "prediction_type" in scheduler.config:
        changes = source.scheduler_settings_in_file(with_prediction=not prediction_type)
    if prediction_type:
        changes["prediction_type"] = prediction_type
    ends_in_noise = changes.get("rescale_betas_zero_snr") or scheduler.config.get("rescale_betas_zero_snr")
    if ends_in_noise or source.options.zero_terminal_snr:
        changes |= {"rescale_betas_zero_snr": True, "timestep_spacing": "trailing"}
    if not changes:
        return scheduler
    scheduler_class = type(scheduler)
    if changes.keys() - inspect.signature(scheduler_class).parameters.keys():
        scheduler_class = diffusers.EulerDiscreteScheduler  # PNDM, the usual one of SD 1, has no zero terminal SNR
    return scheduler_class.from_config(scheduler.config, **changes)


@contextmanager
def denoiser_on_device(family: Family) -> Iterator[None]:
    """No memory options have been chosen yet, so a run that will have some takes the least memory."""
    options = family.memory.given
    blocks = repeated_blocks(family.denoiser) if options.gpu_memory_gb or options.blocks_to_swap else []
    swapper = BlockSwapper(dict.fromkeys(blocks, "whole"), family.device, prefetches=False)
    try:
        with family.placement.using([family.denoiser_name]):
            yield
    finally:
        swapper.close()


@torch.no_grad()
def shares_of_noise(family: Family) -> list[float]:
    """How much of the noise the output holds, on an empty picture: at the noisiest time, and where half is noise."""
    from diffusers import DDPMScheduler

    alphas = DDPMScheduler.from_config(family.scheduler.config).alphas_cumprod
    times = torch.tensor([len(alphas) - 1, int((alphas - 0.5).abs().argmin())])
    config = family.denoiser.config
    side = min(config.sample_size, 64)
    noise = torch.randn((2, config.in_channels, side, side), generator=torch.Generator().manual_seed(0))
    noise -= noise.mean(dim=(2, 3), keepdim=True)  # a model would read a picture's colour into that
    noisy = (1 - alphas[times]).sqrt().view(-1, 1, 1, 1) * noise
    size = (side * family.pipe.vae_scale_factor,) * 2
    views = [View.at(Photo("", size=size), size)] * 2
    with denoiser_on_device(family):
        output = family.predict(
            noisy.to(family.device, family.dtype), times.to(family.device), family.blank_text(2), views
        )
    projections = (output.float().cpu() * noise).mean(dim=(1, 2, 3))
    return (projections / noise.square().mean(dim=(1, 2, 3))).tolist()


def measure_prediction(family: Family) -> str | None:
    """The prediction type, or None if the output fits neither.

    Of pure noise, a model that predicts the noise returns nearly all. The velocity is sqrt(a) noise - sqrt(1 - a) x,
    which holds nearly none there, and more as the noise recedes.
    """
    at_the_end, midway = shares_of_noise(family)
    if 0.8 < at_the_end < 1.2:
        return "epsilon"
    if abs(at_the_end) < 0.3 and midway > max(at_the_end, 0.15):
        return "v_prediction"
    return None


def settle_prediction(family: Family) -> None:
    """Measure what a single file predicts, unless the user has said so or its records agree."""
    source = family.source
    if family.flow_matching or source.options.prediction_type or not source.is_single_file:
        return
    recorded = source.recorded_predictions
    if len(set(recorded.values())) == 1:
        return
    measured = measure_prediction(family)
    if measured:
        family.found["prediction_type"] = measured
        family.scheduler = family.pipe.scheduler = corrected_scheduler(family.scheduler, source, measured)
        return
    base = source.name
    remedy = "Give --prediction_type epsilon (usual up to 512 px, and for SDXL) or --prediction_type v_prediction."
    if recorded:
        raise UserError(f"The records of {base} ({', '.join(recorded)}) disagree on what it predicts. {remedy}")
    is_sd2 = any(key.startswith("cond_stage_model.model.") for key in source.file.tensors)
    if is_sd2:  # both kinds are common, under one config
        raise UserError(f"Neither the SD 2 file {base} nor its output tells what it predicts. {remedy}")
    usual = family.scheduler.config.get("prediction_type", "epsilon")
    note(f"assumed: the base predicts {usual}, as its pipeline's config says. Neither its file nor its output tells")


def load_family(
    source: ModelSource, args: Args, dtype: torch.dtype, log: MemoryLog, postponed: Collection[str] = ()
) -> Family:
    """Load the base, and refuse what only it can rule out. The `postponed` components load at their first use."""
    with log.phase("loading"), quantizing_to_int8(source) if source.options.stores_int8 else nullcontext():
        pipe = load_pipeline(source, dtype, {name: source.placeholder(name, dtype) for name in postponed})
    pipe.set_progress_bar_config(disable=True)
    pipe.scheduler = corrected_scheduler(pipe.scheduler, source, source.options.prediction_type)

    family = source.family(pipe, source, args, dtype, log)
    family.placement.unloaded = set(postponed)
    family.placement.load = partial(load_on_demand, family)
    family.check_base()
    settle_prediction(family)
    if source.options.enable_xformers_memory_efficient_attention:
        with as_user_error(f"Cannot use {XFORMERS_FLAG}", "Remove it; torch's is as lean."):
            for denoiser in family.denoisers:
                denoiser.enable_xformers_memory_efficient_attention()
    return family
