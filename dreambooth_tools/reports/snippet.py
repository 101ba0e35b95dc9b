"""The Python that uses a run's result in diffusers, in the run's precision, size and steps."""

import inspect
import re
from collections.abc import Callable

import torch

from dreambooth_tools.models.families.base import Family
from dreambooth_tools.models.quantization import quantization_config, quantization_of
from dreambooth_tools.models.weight_files import COMFYUI_PREFIX, open_weights, own_share
from dreambooth_tools.sampling.samples import parse_samples, reference_settings
from dreambooth_tools.training.run import Run
from dreambooth_tools.utils import patches
from dreambooth_tools.utils.basics import GIB
from dreambooth_tools.utils.hub import hub_file, names_a_file

SpellPath = Callable[[str], str]  # how the path of an input is written: as it is, or for other people to read
FURTHER_MODULES = ("huggingface_hub", "re", "safetensors.torch", "transformers")  # imported if the program uses them


def diffusers_call(function: str, first: str, options: dict[str, object]) -> str:
    """Python for a call of diffusers. The values are Python too."""
    names = {"torch_dtype": patches.dtype_keyword()} if "Pipeline." in function else {}
    arguments = [first, *(f"{names.get(key, key)}={value}" for key, value in options.items())]
    return f"diffusers.{function}({', '.join(arguments)})"


def local_path(name: str, spell: SpellPath) -> str:
    """Python for the path of a file, which is fetched if it is on the Hub."""
    address = hub_file(name)
    return f"huggingface_hub.hf_hub_download(**{address})" if address else repr(spell(name))


def loading_an_encoder(name: str, file: str, run: Run, dtype: torch.dtype, spell: SpellPath) -> list[str]:
    """Python that loads a text encoder from a file of its own."""
    source = run.family.source
    encoder = source.placeholder(name)
    flag = run.family.encoder_flags[name]
    stored, _ = open_weights(file, f"--{flag}", source.options)
    lines = [f"tensors = safetensors.torch.load_file({local_path(file, spell)})"]
    if own_share(stored, flag):
        stored = own_share(stored, flag)
        lines.append(f"tensors = {{key: tensors[key] for key in tensors if key.startswith('text_encoders.{flag}.')}}")
    if any(re.sub(COMFYUI_PREFIX, "", key) != key for key in stored):
        lines.append(f'tensors = {{re.sub(r"{COMFYUI_PREFIX}", "", key): tensors[key] for key in tensors}}')
    if hasattr(encoder, "text_projection") and not any("text_projection" in key for key in stored):
        sides = (encoder.config.projection_dim, encoder.config.hidden_size)
        lines.append(f"tensors['text_projection.weight'] = torch.eye{sides}")
    revision = f", revision={source.revision!r}" if source.revision else ""
    config = f"transformers.{type(encoder.config).__name__}"
    lines.append(f"config = {config}.from_pretrained({spell(source.repository)!r}, subfolder={name!r}{revision})")
    model = f"transformers.{type(encoder).__name__}"
    lines.append(f"{name} = {model}.from_pretrained(None, config=config, state_dict=tensors, dtype={dtype})")
    return lines


def loading_other_parts(run: Run, dtype: torch.dtype, spell: SpellPath) -> dict[str, list[str]]:
    """For each component that a flag has replaced, Python that loads it into a variable of its name."""
    source = run.family.source
    files = source.encoder_files
    parts = {name: loading_an_encoder(name, file, run, dtype, spell) for name, file in files.items()}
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
    elif source.index["vae"][1] == "AutoencoderKL":  # diffusers reads no other kind from a file
        options = {"config": repr(spell(source.repository)), "subfolder": repr("vae"), "torch_dtype": dtype}
        parts["vae"] = ["vae = " + diffusers_call("AutoencoderKL.from_single_file", local_path(vae, spell), options)]
    return parts


def loading_a_pipeline(run: Run, parts: list[str], dtype: torch.dtype, spell: SpellPath) -> list[str]:
    family = run.family
    source = family.source
    lines = []
    options: dict[str, object] = {
        key: repr(getattr(source.options, key)) for key in ("revision", "variant") if getattr(source.options, key)
    }
    options |= {name: name for name in parts}
    options["torch_dtype"] = dtype
    quantization = quantization_config(source.options, family.dtype)
    if quantization:
        backend = f"bitsandbytes_{quantization_of(source.options)}"
        settings = {key: value for key, value in quantization.to_diff_dict().items() if not key.startswith("_")}
        arguments = f"{backend!r}, {settings}, {family.denoiser_name!r}"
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
    if source.options.full_finetune:
        return [
            "pipe = " + diffusers_call(f"{family.pipeline}.from_pretrained", repr(location), {"torch_dtype": dtype})
        ]
    loading_the_base = loading_a_single_file if source.is_single_file else loading_a_pipeline
    parts = loading_other_parts(run, dtype, spell)
    lines = [line for part in parts.values() for line in part]
    lines += loading_the_base(run, list(parts), dtype, spell)
    if not family.flow_matching and (
        source.options.prediction_type or source.options.zero_terminal_snr or source.is_single_file
    ):
        lines.append(setting_the_scheduler(family))
    return lines + run.hooks.loading_the_result(run, location)


def generating(run: Run, spell: SpellPath) -> list[str]:
    family = run.family
    settings = reference_settings(run.sampling.first_references)
    sample = parse_samples([settings], run.sampling, type(family), run.hooks.view_class)[0]
    options = {
        "height": sample.height,
        "width": sample.width,
        "num_inference_steps": sample.steps,
        family.guidance_name: sample.guidance_scale,
        **family.call_options(sample),
    }
    usual_length = inspect.signature(family.pipe.__call__).parameters.get("max_sequence_length")
    if usual_length and "max_sequence_length" in family.flags:
        length = family.options.max_sequence_length
        options["max_sequence_length"] = None if length == usual_length.default else length
    lines = []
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
    lines.append(f"picture = pipe({', '.join(arguments)}).images[0]")
    lines.append("picture.save('subject.png')")
    return lines


def usage_snippet(run: Run, location: str, spell: SpellPath) -> str:
    """A whole program, for the result at `location`: a folder or a Hub id."""
    loading = loading_the_model(run, location, spell)
    further = [name for name in FURTHER_MODULES if any(re.search(rf"[ ({{]{name}\.\w", line) for line in loading)]
    lines = [*(f"import {name}" for name in ("diffusers", "torch", *further)), "", *loading]
    device = run.family.device.type
    if device != "cpu":
        is_large = run.family.memory.chosen.offload or run.family.weight_bytes > 8 * GIB
        lines.append(f"pipe.enable_model_cpu_offload(device={device!r})" if is_large else f"pipe.to({device!r})")
    return "\n".join(lines + generating(run, spell))
