"""Loading a base's pipeline, on the CPU."""

from collections.abc import Collection
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from dreambooth_tools.basics import patches
from dreambooth_tools.basics.console import say
from dreambooth_tools.basics.definitions import DTYPES, Args
from dreambooth_tools.basics.errors import UserError, blame, require
from dreambooth_tools.families.base import Family
from dreambooth_tools.loading.base_files import BaseFiles
from dreambooth_tools.loading.encoder_files import encoder_files, encoder_tensors, load_encoder
from dreambooth_tools.loading.int8_weights import quantizing_to_int8
from dreambooth_tools.loading.memory_options import check_blocks_to_swap, set_swapping
from dreambooth_tools.loading.prediction import settle_prediction
from dreambooth_tools.loading.quantization import check_quantization, quantization_config
from dreambooth_tools.loading.scheduler import correct_scheduler
from dreambooth_tools.loading.single_file import components_in_file, load_from_file
from dreambooth_tools.options.hub import hub_options
from dreambooth_tools.options.parser import Parser
from dreambooth_tools.options.rules import is_single_file, names_a_file
from dreambooth_tools.options.types import path_text
from dreambooth_tools.sources.configs import blame_model, pinned_source, placeholder_model, read_index
from dreambooth_tools.sources.weight_files import BASE_FLAG, inspect_single_file, open_weights
from dreambooth_tools.speed.budget import MemoryLog

VAE_FLAG = "--pretrained_vae_model_name_or_path"
XFORMERS_FLAG = "--enable_xformers_memory_efficient_attention"


def add_flags(parser: Parser) -> None:
    add = parser.section("Model")
    add("--pretrained_vae_model_name_or_path", path_text, None, "Another VAE: Hub id, folder or file.")


def check_loading(args: Args, family: type[Family], device: torch.device) -> None:
    """Refuse the options for loading that cannot work, before the base is downloaded."""
    check_blocks_to_swap(args, family)
    check_quantization(args, family, device)
    if names_a_file(args.pretrained_vae_model_name_or_path or ""):
        open_weights(args.pretrained_vae_model_name_or_path, VAE_FLAG, args)
    for name in encoder_files(args, family):
        encoder_tensors(name, args, family)
    if is_single_file(args):
        family.config_in_file(inspect_single_file(args).tensors)
    if args.enable_xformers_memory_efficient_attention:
        require("xformers", "xformers", XFORMERS_FLAG)


def loading_dtypes(args: Args) -> tuple[torch.dtype, torch.dtype]:
    """The precision that the base is loaded in to train, and to generate class images."""
    dtype = torch.float32 if args.full_finetune else DTYPES.get(args.mixed_precision, torch.float32)
    if args.prior_generation_precision:
        return dtype, DTYPES.get(args.prior_generation_precision, torch.float32)
    return dtype, dtype


def load_other_vae(args: Args, dtype: torch.dtype) -> nn.Module:
    import diffusers

    name = args.pretrained_vae_model_name_or_path
    if names_a_file(name):
        tensors, _ = open_weights(name, VAE_FLAG, args)
        return load_from_file("vae", tensors, name, args, torch_dtype=dtype)
    with blame(f"Cannot load {VAE_FLAG} {name}", "Check the path or Hub id."), patches.refusing_missing_tensors():
        config = diffusers.AutoencoderKL.load_config(name, **hub_options(args))
        vae_class = getattr(diffusers, config["_class_name"])
        return vae_class.from_pretrained(name, torch_dtype=dtype, **hub_options(args))


def load_pipeline(args: Args, family: type[Family], dtype: torch.dtype, ready: dict[str, Any]) -> Any:
    """The pipeline of the components that are `ready`, the user's own, those of a single file, and the base's."""
    import diffusers
    import transformers

    vae_dtype = torch.float32 if dtype == torch.float16 else dtype  # SDXL's overflows in fp16
    dtypes = {"default": dtype, "vae": vae_dtype}
    if dtype == torch.float16 and args.quantize == "int8":
        dtypes |= dict.fromkeys(BaseFiles(args, family, args.variant).large_bf16_encoders(), torch.bfloat16)
    components = dict(ready)
    if args.tokenizer_name and "tokenizer" not in ready:
        with blame(f"Cannot load --tokenizer_name {args.tokenizer_name}", "Check the path or Hub id."):
            components["tokenizer"] = transformers.AutoTokenizer.from_pretrained(
                args.tokenizer_name, **hub_options(args)
            )
    if args.pretrained_vae_model_name_or_path and "vae" not in ready:
        components["vae"] = load_other_vae(args, vae_dtype)
    for name in encoder_files(args, family).keys() - ready.keys():
        components[name] = load_encoder(name, args, family, dtypes.get(name, dtype))

    quantization = quantization_config(args, dtype)
    if quantization and quantization.load_in_4bit:
        quantization.llm_int8_enable_fp32_cpu_offload = True  # or diffusers refuses a model that rests in main memory

    source, options = pinned_source(args)
    if is_single_file(args):
        file = args.pretrained_model_name_or_path
        tensors, _ = open_weights(file, BASE_FLAG, args)
        for name in components_in_file(tensors, family):
            settings: dict[str, Any] = {"torch_dtype": dtypes.get(name, dtype)}
            if quantization and name == family.denoiser_name:
                settings["quantization_config"] = quantization
            if name == family.denoiser_name:
                settings |= family.config_in_file(tensors)
            if name not in components:
                with patches.quantizing_in_main_memory():
                    components[name] = load_from_file(name, tensors, file, args, **settings)
        others = [name for name in read_index(args) if name.startswith(("vae", "text_encoder"))]
        others = [name for name in others if name not in components]
        if others:
            say(f"  from {source}: {', '.join(others)}")
    else:
        options["variant"] = args.variant or None
        if quantization:
            mapping = {family.denoiser_name: quantization}
            options["quantization_config"] = diffusers.PipelineQuantizationConfig(quant_mapping=mapping)

    options |= family.left_out | components | {patches.dtype_keyword(): dtypes}
    try:
        with blame_model(args), patches.refusing_missing_tensors(), patches.quantizing_in_main_memory():
            return getattr(diffusers, family.pipeline).from_pretrained(source, **options)
    except UserError:
        BaseFiles(args, family, args.variant).explain_failure(args)
        raise


def load_on_demand(family: Family, names: set[str]) -> None:
    """Put components in the place of their placeholders, since the disk cache lacks some of their work."""
    ready = {name: part for name, part in family.pipe.components.items() if name not in names}
    loaded = load_pipeline(family.args, type(family), family.dtype, ready)
    family.pipe.register_modules(**{name: getattr(loaded, name) for name in names})
    family.placement.unloaded -= names
    for name in names:
        family.prepare_component(name)
    set_swapping(family)


def load_family(
    args: Args, family_class: type[Family], dtype: torch.dtype, memory: MemoryLog, postponed: Collection[str] = ()
) -> Family:
    """Load the base, and refuse what only it can rule out. The `postponed` components load at their first use."""
    quantizing = quantizing_to_int8(args, family_class) if args.quantize == "int8" else nullcontext()
    with memory.phase("loading"), quantizing:
        placeholders = {name: placeholder_model(args, name, dtype) for name in postponed}
        pipe = load_pipeline(args, family_class, dtype, placeholders)
    pipe.set_progress_bar_config(disable=True)
    correct_scheduler(pipe, args)
    family = family_class(pipe, args, memory.device, dtype)
    family.memory = memory
    family.placement.unloaded = set(postponed)
    family.placement.load = partial(load_on_demand, family)
    family.check_base()
    settle_prediction(family)
    if args.enable_xformers_memory_efficient_attention:
        with blame(f"Cannot use {XFORMERS_FLAG}", "Remove it; torch's is as lean."):
            family.denoiser.enable_xformers_memory_efficient_attention()
    return family
