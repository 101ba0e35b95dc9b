"""The layers of a LoRA's base, without its weights: from the configs in its header, or from a published model's.

Either is written out as a pipeline of configs alone, for which a `ModelSource` gives placeholders.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from dreambooth_tools.models.families.base import Family
from dreambooth_tools.models.options import ModelOptions
from dreambooth_tools.models.source import ModelSource

HEADER_KEY = "base_configs"
Shapes = dict[str, Any]  # "pipeline", and for each component that takes a LoRA its class and its config

CLIP_KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "projection_dim")
CLIP_L = dict(zip(CLIP_KEYS, (768, 3072, 12, 12, 768), strict=True))
CLIP_H = dict(zip(CLIP_KEYS, (1024, 4096, 23, 16, 1024), strict=True))
CLIP_G = dict(zip(CLIP_KEYS, (1280, 5120, 32, 20, 1280), strict=True))
CLIP = "CLIPTextModel"
PROJECTING_CLIP = "CLIPTextModelWithProjection"
UNET = "UNet2DConditionModel"
SDXL_UNET = {
    "block_out_channels": (320, 640, 1280),
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
    "transformer_layers_per_block": (1, 2, 10),
    "attention_head_dim": (5, 10, 20),
    "cross_attention_dim": 2048,
    "use_linear_projection": True,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 256,
    "projection_class_embeddings_input_dim": 2816,
}


def transformer(name: str, pipeline: str | None = None, **config: Any) -> Shapes:
    return {"pipeline": f"{pipeline or name}Pipeline", "transformer": (f"{name}Transformer2DModel", config)}


def sd3(layers: int, **config: Any) -> Shapes:
    config |= {"num_layers": layers, "num_attention_heads": layers, "caption_projection_dim": 64 * layers}
    encoders = {"text_encoder": (PROJECTING_CLIP, CLIP_L), "text_encoder_2": (PROJECTING_CLIP, CLIP_G)}
    return transformer("SD3", "StableDiffusion3", **config) | encoders


def klein(layers: int, single_layers: int, heads: int, text_width: int) -> Shapes:
    config = {"num_layers": layers, "num_single_layers": single_layers, "num_attention_heads": heads}
    return transformer("Flux2", "Flux2Klein", joint_attention_dim=text_width, guidance_embeds=False, **config)


def wan(heads: int, layers: int, inner: int, channels: int = 16) -> Shapes:
    config = {"num_attention_heads": heads, "num_layers": layers, "ffn_dim": inner}
    config |= {"in_channels": channels, "out_channels": channels}
    return {"pipeline": "WanPipeline", "transformer": ("WanTransformer3DModel", config)}


PUBLISHED: dict[str, Shapes] = {  # where they depart from their classes' defaults
    "Stable Diffusion 1": {
        "pipeline": "StableDiffusionPipeline",
        "unet": (UNET, {"cross_attention_dim": 768}),
        "text_encoder": (CLIP, CLIP_L),
    },
    "Stable Diffusion 2": {
        "pipeline": "StableDiffusionPipeline",
        "unet": (UNET, {"cross_attention_dim": 1024, "use_linear_projection": True}),
        "text_encoder": (CLIP, CLIP_H),
    },
    "SDXL": {
        "pipeline": "StableDiffusionXLPipeline",
        "unet": (UNET, SDXL_UNET),
        "text_encoder": (CLIP, CLIP_L),
        "text_encoder_2": (PROJECTING_CLIP, CLIP_G),
    },
    "FLUX.1, or Kontext or Chroma": transformer("Flux", guidance_embeds=True) | {"text_encoder": (CLIP, CLIP_L)},
    "Chroma": transformer("Chroma"),
    "Z-Image": transformer("ZImage"),
    "Qwen-Image": transformer("QwenImage"),
    "FLUX.2 klein 4B": klein(5, 20, 24, 7680),
    "FLUX.2 klein 9B": klein(8, 24, 32, 12288),
    "FLUX.2 dev": transformer("Flux2"),
    "Krea 2": transformer("Krea2"),
    "Qwen-Image 2.1": transformer("QwenImage21"),
    "FLUX.3 klein": transformer("Flux3", "Flux3Modular"),
    "Anima": {
        "pipeline": "AnimaModularPipeline",
        "transformer": ("CosmosTransformer3DModel", {"num_attention_heads": 16, "extra_pos_embed_type": None}),
    },
    "Wan 2.1 1.3B": wan(12, 30, 8960),
    "Wan 2.2 5B": wan(24, 30, 14336, channels=48),
    "Wan 2.1 14B, or an expert of Wan 2.2": wan(40, 40, 13824),
    "SD 3 or 3.5 Medium": sd3(24, dual_attention_layers=list(range(13))),
    "SD 3.5 Large": sd3(38),
}


def without_private_keys(component: str, config: dict[str, Any]) -> dict[str, Any]:
    """Such keys hold a path of the user's. In a stranger's file, they could have transformers fetch code."""
    if component.startswith("text_encoder"):
        return {key: int(config[key]) for key in CLIP_KEYS}
    return {key: value for key, value in config.items() if not key.startswith("_") and key != "quantization_config"}


def shapes_of(source: ModelSource) -> Shapes:
    shapes: Shapes = {"pipeline": source.family.pipeline}
    for name in (source.family.denoiser_name, *source.family.clip_names):
        kind, folder = source.class_and_config_folder(name)
        config = kind.config_class.from_pretrained(folder).to_dict() if name in source.family.clip_names else None
        shapes[name] = (kind.__name__, without_private_keys(name, config or source.component_config(name)))
    return shapes


def source_for(shapes: Shapes, folder: Path, families: Sequence[type[Family]]) -> ModelSource:
    """Write the configs into a new folder."""
    family = {each.pipeline: each for each in families}[shapes["pipeline"]]
    index: dict[str, Any] = {"_class_name": family.pipeline}
    for name in (family.denoiser_name, *family.clip_names):
        kind, config = shapes[name]
        index[name] = ["transformers" if name in family.clip_names else "diffusers", kind]
        if name in family.clip_names and kind not in (CLIP, PROJECTING_CLIP):
            raise ValueError(f"its {name} is no CLIP")
        (folder / name).mkdir(parents=True)
        (folder / name / "config.json").write_text(json.dumps(without_private_keys(name, config)))
    (folder / "model_index.json").write_text(json.dumps(index))
    return ModelSource(ModelOptions(pretrained_model_name_or_path=str(folder)), families)


def title_of(pipeline: str) -> str:
    return pipeline.removesuffix("Pipeline").removesuffix("Modular")


def known_shapes(header: dict[str, str]) -> Iterator[tuple[str, Shapes]]:
    """Each with its name, and those in a LoRA's header first."""
    with suppress(KeyError, ValueError, TypeError):
        own = json.loads(header[HEADER_KEY])
        yield title_of(own["pipeline"]), own
    yield from PUBLISHED.items()
