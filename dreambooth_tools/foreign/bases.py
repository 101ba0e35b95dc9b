"""Which published model a transformer's file is. Other trainers take that file alone.

Its tensors tell the architecture, but not a base from its Turbo. That takes the job's keys or the file's name.
"""

import re
from collections.abc import Sequence

from dreambooth_tools.basics.definitions import Args, Tensors
from dreambooth_tools.basics.errors import UserError
from dreambooth_tools.families.base import DE_DISTILLED
from dreambooth_tools.sources.addresses import model_names
from dreambooth_tools.sources.configs import pipeline_source
from dreambooth_tools.sources.weight_files import denoiser_tensors, has_component, inspect_single_file

KLEIN_4B_WIDTH = 3072


def flux_models(tensors: Tensors) -> dict[str, str]:
    if not any(re.match("guidance_in|time_text_embed.guidance", key) for key in tensors):
        return {"": "black-forest-labs/FLUX.1-schnell"}
    return {"kontext": "black-forest-labs/FLUX.1-Kontext-dev", "": "black-forest-labs/FLUX.1-dev"}


def flux2_models(tensors: Tensors) -> dict[str, str]:
    if any(re.match("guidance_in|time_guidance_embed.guidance", key) for key in tensors):
        return {"": "black-forest-labs/FLUX.2-dev"}
    width = next(value.shape[-1] for key, value in tensors.items() if key.startswith("double_stream_modulation_img"))
    size = "4B" if width == KLEIN_4B_WIDTH else "9B"
    return {"base": f"black-forest-labs/FLUX.2-klein-base-{size}", "klein": f"black-forest-labs/FLUX.2-klein-{size}"}


def models_of(tensors: Tensors) -> dict[str, str]:
    """The published models of a file's architecture, each under a pattern for the words that name it."""

    def has(start: str) -> bool:
        return any(re.match(start, key) for key in tensors)

    if has("cap_embedder"):
        base = "Tongyi-MAI/Z-Image"
        return {DE_DISTILLED: base, "turbo": f"{base}-Turbo", "z.?image|base": base}
    if has("txtfusion|text_fusion"):
        return {"turbo": "krea/Krea-2-Turbo", "raw|base": "krea/Krea-2-Raw"}
    if has(r"transformer_blocks\.0\.img_mod"):
        edit = "Qwen/Qwen-Image-Edit"
        edits = {"2511": f"{edit}-2511", "2509|plus": f"{edit}-2509", "edit": edit}
        return {"layered": "Qwen/Qwen-Image-Layered"} | edits | {"original|qwen.?image": "Qwen/Qwen-Image"}
    if has("distilled_guidance_layer"):
        return {"": "lodestones/Chroma1-HD"}
    if has("double_stream_modulation_img"):
        return flux2_models(tensors)
    return flux_models(tensors) if has("double_blocks|single_transformer_blocks") else {}


def pipeline_of_file(args: Args, words: Sequence[str]) -> str | None:
    """The Hub id with the file's configs. `words` are what the job's keys say, the most exact first."""
    base = args.pretrained_model_name_or_path
    stored = inspect_single_file(args).tensors
    if has_component(stored, "text_encoder"):
        return None
    tensors = denoiser_tensors(stored)
    if any(key.startswith("joint_blocks.") for key in tensors):  # each SD 3 has a size of its own
        return pipeline_source(args)[0]
    models = models_of(tensors)
    exact, *rough = words or [""]
    for text in filter(None, [exact, " ".join([*rough, *model_names(base)])]):
        for pattern, model in models.items():
            if re.search(pattern, text, re.IGNORECASE):
                return model
    if models:
        choices = " or ".join(dict.fromkeys(models.values()))
        raise UserError(
            f"Neither the job nor the name of {base} tells its model. Give --single_file_config {choices}."
        )
    return None
