"""The Python that uses a run's result in diffusers, in the run's precision, size and steps."""

import inspect
import re
from collections.abc import Callable
from dataclasses import replace

import torch

from dreambooth_tools.models.families.base import Family
from dreambooth_tools.models.families.modular import Modular
from dreambooth_tools.models.options import VAE_OPTION
from dreambooth_tools.models.quantization import quantization_config, quantization_of
from dreambooth_tools.models.scaled_weights import count_scaled
from dreambooth_tools.models.source import ModelSource
from dreambooth_tools.sampling.samples import parse_samples, reference_settings
from dreambooth_tools.training.run import Run
from dreambooth_tools.utils import patches
from dreambooth_tools.utils.basics import GIB
from dreambooth_tools.utils.hub import hub_file, names_a_file

SpellPath = Callable[[str], str]  # how the path of an input is written: as it is, or for other people to read
# These are imported if the program uses them.
FURTHER_MODULES = ("dreambooth_tools.models.loading", "huggingface_hub", "re", "safetensors.torch", "transformers")


def diffusers_call(function: str, first: str, options: dict[str, object]) -> str:
    """Python for a call of diffusers. The values are Python too."""
    names = {"torch_dtype": patches.dtype_keyword()} if "Pipeline." in function else {}
    arguments = [first, *(f"{names.get(key, key)}={value}" for key, value in options.items())]
    return f"diffusers.{function}({', '.join(arguments)})"


def local_path(name: str, spell: SpellPath) -> str:
    """Python for the path of a file, which is fetched if it is on the Hub."""
    address = hub_file(name)
    return f"huggingface_hub.hf_hub_download(**{address})" if address else repr(spell(name))


def needs_our_loader(source: ModelSource) -> bool:
    """Whether diffusers cannot read some of the base's files as the run did."""
    has_vae_file = names_a_file(source.options.pretrained_vae_model_name_or_path or "")
    if source.is_single_file:
        if count_scaled(source.file.tensors) or issubclass(source.family, Modular) or source.family.has_fp32_vae:
            return True
        has_vae_file = has_vae_file or "vae" in source.components_in_file
    return bool(source.encoder_files) or (has_vae_file and source.index["vae"][1] != "AutoencoderKL")


def loading_with_our_loader(source: ModelSource, dtype: torch.dtype, spell: SpellPath) -> list[str]:
    options = source.options
    paths = ["single_file_config", *source.family.encoder_flags.values(), VAE_OPTION, "tokenizer_name"]
    paths += ["bnb_quantization_config_path", "high_noise_model"]
    flags = {name: spell(getattr(options, name)) for name in paths if getattr(options, name)}
    others = ["revision", "variant", "text_encoder_out_layers", *([] if options.stores_int8 else ["quantize"])]
    flags |= {name: getattr(options, name) for name in others if getattr(options, name)}
    arguments = [repr(spell(source.name)), str(dtype), *(f"{name}={value!r}" for name, value in flags.items())]
    return [f"pipe = dreambooth_tools.models.loading.load_base({', '.join(arguments)})"]


def loading_other_parts(run: Run, dtype: torch.dtype, spell: SpellPath) -> dict[str, list[str]]:
    """For each component that a flag has replaced, Python that loads it into a variable of its name."""
    source = run.family.source
    parts = {}
    if source.options.tokenizer_name:
        parts["tokenizer"] = [
            f"tokenizer = transformers.AutoTokenizer.from_pretrained({spell(source.options.tokenizer_name)!r})"
        ]
    vae = source.options.pretrained_vae_model_name_or_path
    if not vae:
        return parts
    if not names_a_file(vae):
        parts["vae"] = [
            "vae = " + diffusers_call("AutoModel.from_pretrained", repr(spell(vae)), {"torch_dtype": dtype})
        ]
    else:
        options = {"config": repr(spell(source.repository)), "subfolder": repr("vae"), "torch_dtype": dtype}
        parts["vae"] = ["vae = " + diffusers_call("AutoencoderKL.from_single_file", local_path(vae, spell), options)]
    return parts


def loading_a_modular_pipeline(family: Modular, base: str, parts: list[str], options: dict[str, object]) -> list[str]:
    """`options` are those of its components."""
    lines = [f"blocks = diffusers.{family.pipe.default_blocks_name}()"]
    lines += [f"blocks.sub_blocks.pop({name!r})" for name in family.unused_parts]
    revision = f", revision={options['revision']}" if "revision" in options else ""
    lines.append(f"pipe = diffusers.{family.pipeline}(blocks, {base}{revision})")
    lines += [f"pipe.update_components({name}={name})" for name in parts]
    names = {"torch_dtype": patches.dtype_keyword()}
    arguments = [f"{names.get(key, key)}={value}" for key, value in options.items()]
    return [*lines, f"pipe.load_components({', '.join(arguments)})"]


def loading_a_pipeline(run: Run, parts: list[str], dtype: torch.dtype, spell: SpellPath) -> list[str]:
    family = run.family
    source = family.source
    lines = []
    options: dict[str, object] = {
        key: repr(getattr(source.options, key)) for key in ("revision", "variant") if getattr(source.options, key)
    }
    options["torch_dtype"] = {"default": dtype, "vae": torch.float32} if family.has_fp32_vae else dtype
    quantization = quantization_config(source.options, family.dtype)
    settings = quantization.to_diff_dict() if quantization else {}
    settings = {key: value for key, value in settings.items() if not key.startswith("_")}
    if isinstance(family, Modular):
        if quantization:
            options["quantization_config"] = f"{{'transformer': diffusers.BitsAndBytesConfig(**{settings})}}"
        return loading_a_modular_pipeline(family, repr(spell(source.name)), parts, options)
    options |= {name: name for name in parts}
    if quantization:
        backend = f"bitsandbytes_{quantization_of(source.options)}"
        arguments = f"{backend!r}, {settings}, {list(family.denoiser_names())}"
        lines.append(f"quantized = diffusers.PipelineQuantizationConfig({arguments})")
        options["quantization_config"] = "quantized"
    base = repr(spell(source.name))
    lines.append("pipe = " + diffusers_call(f"{family.pipeline}.from_pretrained", base, options))
    return lines


def loading_a_single_file(run: Run, parts: list[str], dtype: torch.dtype, spell: SpellPath) -> list[str]:
    family = run.family
    source = family.source
    lines = []
    file = local_path(source.name, spell)
    repository = repr(spell(source.repository))
    in_file = source.components_in_file
    options: dict[str, object] = {name: name for name in parts} | {"torch_dtype": dtype}
    if "text_encoder" in in_file:
        if "vae" not in in_file + parts:
            settings = {"subfolder": repr("vae"), "torch_dtype": dtype}
            lines.append("vae = " + diffusers_call("AutoencoderKL.from_pretrained", repository, settings))
            options["vae"] = "vae"
        lines.append(
            "pipe = " + diffusers_call(f"{family.pipeline}.from_single_file", file, {"config": repository} | options)
        )
        return lines
    if "vae" in in_file and "vae" not in parts:
        settings = {"config": repository, "subfolder": repr("vae"), "torch_dtype": dtype}
        lines.append("vae = " + diffusers_call("AutoencoderKL.from_single_file", file, settings))
        options["vae"] = "vae"
    name = family.denoiser_name
    settings = {"config": repository, "subfolder": repr(name), "torch_dtype": dtype} | family.config_in_file(
        source.file.tensors
    )
    lines.append(f"{name} = " + diffusers_call(f"{type(family.denoiser).__name__}.from_single_file", file, settings))
    lines.append("pipe = " + diffusers_call(f"{family.pipeline}.from_pretrained", repository, {name: name} | options))
    return lines


def setting_the_scheduler(family: Family) -> str:
    keys = ("prediction_type", "rescale_betas_zero_snr", "timestep_spacing")
    config = family.scheduler.config
    options: dict[str, object] = {key: repr(config[key]) for key in keys if config.get(key)}
    function = f"{type(family.scheduler).__name__}.from_config"
    return "pipe.scheduler = " + diffusers_call(function, "pipe.scheduler.config", options)


def loading_the_model(run: Run, location: str, spell: SpellPath) -> list[str]:
    """Python that loads the base as the run had it, and the result."""
    family = run.family
    source = family.source
    dtype = source.options.compute_dtype
    if source.options.full_finetune and isinstance(family, Modular):
        options = {"pretrained_model_name_or_path": repr(location), "torch_dtype": dtype}
        return loading_a_modular_pipeline(family, repr(location), [], options)
    if source.options.full_finetune:
        return [
            "pipe = " + diffusers_call(f"{family.pipeline}.from_pretrained", repr(location), {"torch_dtype": dtype})
        ]
    if needs_our_loader(source):
        lines = loading_with_our_loader(source, dtype, spell)
    else:
        loading_the_base = loading_a_single_file if source.is_single_file else loading_a_pipeline
        parts = loading_other_parts(run, dtype, spell)
        lines = [line for part in parts.values() for line in part]
        lines += loading_the_base(run, list(parts), dtype, spell)
    if not family.flow_matching and (
        source.options.prediction_type or source.options.zero_terminal_snr or source.is_single_file
    ):
        lines.append(setting_the_scheduler(family))
    return lines + run.hooks.loading_the_result(run, location)


def placing(family: Family) -> list[str]:
    """Python that brings the pipeline to the GPU: all at once, or a large one a component at a time."""
    device = family.device.type
    if device == "cpu":
        return []
    if not (family.memory.chosen.offload or family.weight_bytes > 8 * GIB):
        return [f"pipe.to({device!r})"]
    if not isinstance(family, Modular):
        return [f"pipe.enable_model_cpu_offload(device={device!r})"]
    return [
        "manager = diffusers.ComponentsManager()",
        "for name, component in pipe.components.items():",
        "    manager.add(name, component)",
        f"manager.enable_auto_cpu_offload(device={device!r})",
    ]


def generating(run: Run, spell: SpellPath) -> list[str]:
    family = run.family
    settings = reference_settings(run.sampling.first_references)
    sample = parse_samples([settings], run.sampling, type(family), run.hooks.view_class)[0]
    sample = replace(sample, frames=run.sampling.frames)
    options = {
        "height": sample.height,
        "width": sample.width,
        "num_inference_steps": sample.steps,
        family.guidance_name: sample.guidance_scale,
        **family.call_options(sample),
    }
    lines = []
    usual = {name: each.default for name, each in inspect.signature(family.pipe.__call__).parameters.items()}
    if isinstance(family, Modular):
        usual = family.pipe.default_call_parameters
        guidance = options.pop(family.guidance_name)
        lines.append(f"pipe.update_components(guider=pipe.guider.new(guidance_scale={guidance}))")
    if "max_sequence_length" in usual and "max_sequence_length" in family.flags:
        length = family.options.max_sequence_length
        options["max_sequence_length"] = None if length == usual["max_sequence_length"] else length
    arguments = [f"prompt={run.model.prompts[0]!r}"]
    arguments += [f"{key}={value!r}".removesuffix(".0") for key, value in options.items() if value is not None]
    if family.enlarges:
        small = spell(family.options.validation_images[0]) if family.options.validation_images else "small.png"
        arguments.append(f"image=diffusers.utils.load_image({small!r})")
    if run.data.options.has_pairs:
        sizes = {spell(view.photo.name): view.size for view in sample.references}
        sizes = sizes or {"before.png": (sample.height, sample.width)}
        pictures = [f"diffusers.utils.load_image({name!r}).resize({size[::-1]})" for name, size in sizes.items()]
        lines.append(f"before = {pictures[0]}" if len(pictures) == 1 else f"before = [{', '.join(pictures)}]")
        arguments.append("image=before")
    if family.frames_per_second:
        lines.append(f"first, *rest = pipe({', '.join(arguments)}, output_type='pil').frames[0]")
        timing = f"duration={round(1000 / family.frames_per_second)}, loop=0"
        return [*lines, f"first.save('subject.webp', save_all=True, append_images=rest, {timing})"]
    lines.append(f"picture = pipe({', '.join(arguments)}).images[0]")
    lines.append("picture.save('subject.png')")
    return lines


def usage_snippet(run: Run, location: str, spell: SpellPath) -> str:
    """A whole program, for the result at `location`: a folder or a Hub id."""
    loading = loading_the_model(run, location, spell)
    further = [name for name in FURTHER_MODULES if any(re.search(rf"[ ({{]{name}\.\w", line) for line in loading)]
    lines = [*(f"import {name}" for name in ("diffusers", "torch", *further)), "", *loading]
    return "\n".join(lines + placing(run.family) + generating(run, spell))
