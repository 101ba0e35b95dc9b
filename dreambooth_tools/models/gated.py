"""A stand-in for a gated repository's configs, so that a base whose weights are all local needs no token.

Such a model's tokenizers, encoders and VAE are those of open models, and diffusers knows its denoiser's shape.
"""

import json
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub

from dreambooth_tools.models.published import BFL, SD3
from dreambooth_tools.utils.basics import hash_of
from dreambooth_tools.utils.hub import HubOptions


class Part(NamedTuple):
    """A component's class, the open repository and folder that lend its small files, and what its config changes."""

    library: str
    kind: str
    repository: str = ""
    folder: str = ""
    changes: dict[str, Any] = {}  # noqa: RUF012


SDXL = "stabilityai/stable-diffusion-xl-base-1.0"
CHROMA = "lodestones/Chroma1-HD"
KLEIN = f"{BFL}/FLUX.2-klein-base-4B"
QWEN3_VL = "Qwen/Qwen3-VL-4B-Instruct"
MISTRAL = "mistralai/Mistral-Small-3.1-24B-Instruct-2503"
TOKENIZER_FILES = ("*token*.json", "vocab.json", "merges.txt", "spiece.model", "chat_template.*", "*processor_config*")
CLIP_TOKENIZER = Part("transformers", "CLIPTokenizer", SDXL, "tokenizer")
T5 = Part("transformers", "T5EncoderModel", CHROMA, "text_encoder")
T5_TOKENIZER = Part("transformers", "T5Tokenizer", CHROMA, "tokenizer")
FLUX_VAE = Part("diffusers", "AutoencoderKL", CHROMA, "vae")
FLUX2_VAE = Part("diffusers", "AutoencoderKLFlux2", KLEIN, "vae")


def euler(**config: Any) -> Part:
    return Part("diffusers", "FlowMatchEulerDiscreteScheduler", changes=config)


def transformer(name: str, **config: Any) -> Part:
    return Part("diffusers", f"{name}Transformer2DModel", changes=config)


def flux(pipeline: str, is_dev: bool) -> dict[str, Any]:
    return {
        "_class_name": pipeline,
        "transformer": transformer("Flux", guidance_embeds=is_dev),
        "scheduler": euler(shift=3.0, use_dynamic_shifting=True) if is_dev else euler(shift=1.0),
        "text_encoder": Part("transformers", "CLIPTextModel", SDXL, "text_encoder"),
        "tokenizer": CLIP_TOKENIZER,
        "text_encoder_2": T5,
        "tokenizer_2": T5_TOKENIZER,
        "vae": FLUX_VAE,
    }


def sd3(layers: int, **config: Any) -> dict[str, Any]:
    config |= {"num_layers": layers, "num_attention_heads": layers, "caption_projection_dim": 64 * layers}
    return {
        "_class_name": "StableDiffusion3Pipeline",
        "transformer": transformer("SD3", **{"pos_embed_max_size": 192} | config),
        "scheduler": euler(shift=3.0),
        "text_encoder": Part("transformers", "CLIPTextModelWithProjection", SDXL, "text_encoder"),
        "tokenizer": CLIP_TOKENIZER,
        "text_encoder_2": Part("transformers", "CLIPTextModelWithProjection", SDXL, "text_encoder_2"),
        "tokenizer_2": Part("transformers", "CLIPTokenizer", SDXL, "tokenizer_2"),
        "text_encoder_3": T5,
        "tokenizer_3": T5_TOKENIZER,
        "vae": Part("diffusers", "AutoencoderKL", CHROMA, "vae", {"scaling_factor": 1.5305, "shift_factor": 0.0609}),
    }


def flux2(pipeline: str, denoiser: Part, text_encoder: Part, tokenizer: Part) -> dict[str, Any]:
    parts = {"transformer": denoiser, "text_encoder": text_encoder, "tokenizer": tokenizer, "vae": FLUX2_VAE}
    return {"_class_name": pipeline, "scheduler": euler(shift=3.0, use_dynamic_shifting=True)} | parts


def krea2(is_distilled: bool) -> dict[str, Any]:
    return {
        "_class_name": "Krea2Pipeline",
        "is_distilled": is_distilled,
        "transformer": transformer("Krea2"),
        "scheduler": euler(use_dynamic_shifting=True, max_image_seq_len=6400),
        "text_encoder": Part("transformers", "Qwen3VLModel", QWEN3_VL),
        "tokenizer": Part("transformers", "Qwen2Tokenizer", QWEN3_VL),
        "vae": Part("diffusers", "AutoencoderKLQwenImage", "Qwen/Qwen-Image", "vae"),
    }


KLEIN_9B = flux2(
    "Flux2KleinPipeline",
    transformer(
        "Flux2", num_single_layers=24, num_attention_heads=32, joint_attention_dim=12288, guidance_embeds=False
    ),
    Part("transformers", "Qwen3ForCausalLM", "Qwen/Qwen3-8B"),
    Part("transformers", "Qwen2Tokenizer", KLEIN, "tokenizer"),
)
GATED: dict[str, dict[str, Any]] = {  # the index of each
    f"{BFL}/FLUX.1-dev": flux("FluxPipeline", is_dev=True),
    f"{BFL}/FLUX.1-schnell": flux("FluxPipeline", is_dev=False),
    f"{BFL}/FLUX.1-Kontext-dev": flux("FluxKontextPipeline", is_dev=True),
    f"{SD3}-medium-diffusers": sd3(24),
    f"{SD3}.5-medium": sd3(24, qk_norm="rms_norm", dual_attention_layers=list(range(13)), pos_embed_max_size=384),
    f"{SD3}.5-large": sd3(38, qk_norm="rms_norm"),
    f"{BFL}/FLUX.2-klein-base-9B": KLEIN_9B,
    f"{BFL}/FLUX.2-klein-9B": KLEIN_9B | {"is_distilled": True},
    f"{BFL}/FLUX.2-dev": flux2(
        "Flux2Pipeline",
        transformer("Flux2"),
        Part("transformers", "Mistral3ForConditionalGeneration", MISTRAL),
        Part("transformers", "PixtralProcessor", MISTRAL),
    ),
    f"{BFL}/flux-3-image-klein-base": {
        "_class_name": "Flux3ModularPipeline",
        "transformer": transformer("Flux3"),
        "text_encoder": Part("transformers", "Qwen3VLForConditionalGeneration", QWEN3_VL),
        "tokenizer": Part("transformers", "Qwen3VLProcessor", QWEN3_VL),
        "vae": FLUX2_VAE,
    },
    "krea/Krea-2-Raw": krea2(is_distilled=False),
    "krea/Krea-2-Turbo": krea2(is_distilled=True),
}


def write_part(name: str, part: Part, folder: Path, options: HubOptions) -> None:
    folder.mkdir()
    is_tokenizer = name.startswith("tokenizer")
    config = folder / ("scheduler_config.json" if name == "scheduler" else "config.json")
    if part.repository:
        names = TOKENIZER_FILES if is_tokenizer else (config.name,)
        patterns = [Path(part.folder, each).as_posix() for each in names]
        lender = huggingface_hub.snapshot_download(part.repository, allow_patterns=patterns, **options.hub_keywords)
        for file in (file for pattern in patterns for file in Path(lender).glob(pattern)):
            shutil.copyfile(file, folder / file.name)
    if not is_tokenizer:
        lent = json.loads(config.read_bytes()) if part.repository else {"_class_name": part.kind}
        config.write_text(json.dumps(lent | part.changes))


def stand_in(model: str, options: HubOptions) -> Path:
    """A folder with all of a gated model's pipeline but its weights. It is made once, in the Hub's cache."""
    index = GATED[model]
    folder = options.cache_folder / "dreambooth-configs" / f"{hash_of(index):016x}" / model.partition("/")[2]
    if folder.exists():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        draft = Path(scratch, folder.name)
        draft.mkdir()
        parts = {name: part for name, part in index.items() if isinstance(part, Part)}
        for name, part in parts.items():
            write_part(name, part, draft / name, options)
        entries = {name: [part.library, part.kind] for name, part in parts.items()}
        (draft / "model_index.json").write_text(json.dumps(index | entries))
        with suppress(OSError):  # another process may have been faster
            draft.rename(folder)
    return folder
