"""Which published model a transformer's file is.

Its tensors tell its architecture, but not a base from its Turbo: that takes the user's word, or a name.
"""

import re
from collections.abc import Sequence
from pathlib import Path

from dreambooth_tools.models.weight_files import MARK_OF_2511, denoiser_tensors
from dreambooth_tools.utils.basics import Tensors
from dreambooth_tools.utils.errors import UserError
from dreambooth_tools.utils.hub import model_names

DE_DISTILLED = r"(?<![a-z])(de|un)[-_ .]?(turbo|distil)"  # in the name of a model whose distillation was undone
EXPERT = r"(?<![a-z])(high|low)(?=noise|[^a-z]|$)"
BFL = "black-forest-labs"
SD3 = "stabilityai/stable-diffusion-3"
DISTILLED_FLUX3 = f"{BFL}/flux-3-image-klein"
KLEIN_4B_WIDTH = 3072


def has(start: str, tensors: Tensors) -> bool:
    return any(re.match(start, key) for key in tensors)


def flux_models(tensors: Tensors) -> dict[str, str]:
    if not has("guidance_in|time_text_embed.guidance", tensors):
        return {"": f"{BFL}/FLUX.1-schnell"}
    return {"kontext": f"{BFL}/FLUX.1-Kontext-dev", "": f"{BFL}/FLUX.1-dev"}


def flux2_models(tensors: Tensors) -> dict[str, str]:
    if has("guidance_in|time_guidance_embed.guidance", tensors):
        return {"": f"{BFL}/FLUX.2-dev"}
    width = next(value.shape[-1] for key, value in tensors.items() if key.startswith("double_stream_modulation_img"))
    size = "4B" if width == KLEIN_4B_WIDTH else "9B"
    return {"base": f"{BFL}/FLUX.2-klein-base-{size}", "klein": f"{BFL}/FLUX.2-klein-{size}"}


def sd3_models(tensors: Tensors) -> dict[str, str]:
    if has(r"joint_blocks\.37\.", tensors):
        return {"": f"{SD3}.5-large"}
    return {"": f"{SD3}.5-medium" if has(r"joint_blocks\.0\.x_block\.attn2", tensors) else f"{SD3}-medium-diffusers"}


def qwen_models(stored: Tensors) -> dict[str, str]:
    edit = "Qwen/Qwen-Image-Edit"
    if any(key.endswith(MARK_OF_2511) for key in stored):
        return {"": f"{edit}-2511"}
    edits = {"2511": f"{edit}-2511", "2509|plus": f"{edit}-2509", "edit": edit}
    return {"layered": "Qwen/Qwen-Image-Layered"} | edits | {"original|qwen.?image": "Qwen/Qwen-Image"}


def wan_models(tensors: Tensors) -> dict[str, str]:
    width, channels, *_ = tensors["patch_embedding.weight"].shape
    if channels not in (16, 48) or has("img_emb|vace_|condition_embedder.image", tensors):
        problem = "The base is a Wan that starts from a picture or a video, and cannot learn from photos"
        raise UserError(f"{problem}. Train on the text-to-video model of its size, whose LoRAs load there too.")
    sizes = {1536: "Wan-AI/Wan2.1-T2V-1.3B-Diffusers", 3072: "Wan-AI/Wan2.2-TI2V-5B-Diffusers"}
    if width in sizes:
        return {"": sizes[width]}
    return {
        rf"a14b|2[._]?2|{EXPERT}": "Wan-AI/Wan2.2-T2V-A14B-Diffusers",
        r"2[._]?1|t2[vi]-14b": "Wan-AI/Wan2.1-T2V-14B-Diffusers",
    }


def expert_named(path: str) -> str | None:
    """High or low. Only its name tells the file of one of Wan 2.2's experts from the other's."""
    named = {word.lower() for word in re.findall(EXPERT, Path(path).name, re.IGNORECASE)}
    return named.pop() if len(named) == 1 else None


def other_experts_file(path: str) -> str:
    """The path or address that the other expert's file would have."""
    others = {"high": "low", "low": "high"}
    others |= {case(one): case(other) for one, other in others.items() for case in (str.upper, str.title)}
    name = Path(path).name
    return path.removesuffix(name) + re.sub(
        EXPERT, lambda word: others.get(word[1], word[1]), name, flags=re.IGNORECASE
    )


def models_of(stored: Tensors) -> dict[str, str]:
    """The published transformers of a file's architecture, each under a pattern for the words that name it."""
    tensors = denoiser_tensors(stored)
    if has("cap_embedder", tensors):
        base = "Tongyi-MAI/Z-Image"
        return {DE_DISTILLED: base, "turbo": f"{base}-Turbo", "z.?image|base": base}
    if has("txtfusion|text_fusion", tensors):
        return {"turbo": "krea/Krea-2-Turbo", "raw|base": "krea/Krea-2-Raw"}
    if has(r"transformer_blocks\.0\.img_mod", tensors):
        return qwen_models(stored)
    if has(r"txt_in\.text_norm", tensors):
        return {"": "Qwen/Qwen-Image-2.1"}
    if has(r".*llm_adapter\.", stored):
        return {"": "circlestone-labs/Anima-Base-v1.0-Diffusers"}
    if has("txt_mode_blocks", tensors):
        is_distilled = has("ref_time_in|target_timestep_embedder", tensors)
        return {"": DISTILLED_FLUX3 if is_distilled else f"{DISTILLED_FLUX3}-base"}
    if has("distilled_guidance_layer", tensors):
        return {"": "lodestones/Chroma1-HD"}
    if has("double_stream_modulation_img", tensors):
        return flux2_models(tensors)
    if has(r"patch_embedding\.weight", tensors):
        return wan_models(tensors)
    if has("joint_blocks", tensors):
        return sd3_models(tensors)
    return flux_models(tensors) if has("double_blocks|single_transformer_blocks", tensors) else {}


def published_model(file: str, stored: Tensors, words: Sequence[str] = ()) -> str | None:
    """The Hub id with a transformer's configs. `words` are what a job's keys say of it, the most exact first."""
    models = models_of(stored)
    exact, *rough = words or [""]
    for text in filter(None, [exact, " ".join([*rough, *model_names(file)])]):
        for pattern, model in models.items():
            if re.search(pattern, text, re.IGNORECASE):
                return model
    if models:
        choices = " or ".join(dict.fromkeys(models.values()))
        raise UserError(f"Nothing tells which model {file} is. Give --single_file_config {choices}.")
    return None
