"""The families that the library knows, and the flags that only some of them read."""

from dreambooth_tools.families.base import Family
from dreambooth_tools.families.deepfloyd import DeepFloydIF, DeepFloydIFStage2
from dreambooth_tools.families.flux import Chroma, Flux, FluxKontext
from dreambooth_tools.families.flux2 import Flux2, Flux2Klein
from dreambooth_tools.families.qwen import Krea2, QwenImage, QwenImageEdit, QwenImageEditPlus
from dreambooth_tools.families.sd3 import StableDiffusion3
from dreambooth_tools.families.stable_diffusion import StableDiffusion, StableDiffusionXL
from dreambooth_tools.families.z_image import ZImage
from dreambooth_tools.options.parser import Parser
from dreambooth_tools.options.types import AMOUNT, WHOLE, up_to

BUILT_IN_FAMILIES: tuple[type[Family], ...] = (
    StableDiffusion,
    DeepFloydIF,
    DeepFloydIFStage2,
    StableDiffusionXL,
    StableDiffusion3,
    Flux,
    ZImage,
    QwenImage,
    Flux2Klein,
    Flux2,
    Chroma,
    Krea2,
    FluxKontext,
    QwenImageEdit,
    QwenImageEditPlus,
)


def add_flags(parser: Parser) -> None:
    add = parser.section("Model")
    add("--distilled", bool, None, "Whether a Z-Image base is Turbo. Default: as its files or its name say.")
    add("--clip_skip", WHOLE, None, "CLIP layers to skip, as diffusers counts: 1 here is 2 in A1111.")
    add("--max_sequence_length", up_to(8192), None, "Prompt length in tokens (flow models). Default: the pipeline's.")
    add(
        "--text_encoder_out_layers",
        list,
        None,
        "Layers that FLUX.2 reads. Default: 10 20 30; klein 9 18 27.",
        type=WHOLE,
    )
    add("--guidance_scale", AMOUNT, 3.5, "Guidance that a distilled FLUX is told of while it trains.")
    add("--vae_encode_mode", ["mode", "sample"], "mode", "Whether Kontext's targets are the VAE's mode or a sample.")
