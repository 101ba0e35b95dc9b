"""What differs between model families."""

from dreambooth_tools.models.families.anima import Anima
from dreambooth_tools.models.families.base import Family
from dreambooth_tools.models.families.deepfloyd import DeepFloydIF, DeepFloydIFStage2
from dreambooth_tools.models.families.flux import Chroma, Flux, Flux2, Flux2Klein, FluxKontext
from dreambooth_tools.models.families.flux3 import Flux3
from dreambooth_tools.models.families.qwen import Krea2, QwenImage, QwenImageEdit, QwenImageEditPlus
from dreambooth_tools.models.families.qwen21 import QwenImage21
from dreambooth_tools.models.families.sd3 import StableDiffusion3
from dreambooth_tools.models.families.stable_diffusion import StableDiffusion, StableDiffusionXL
from dreambooth_tools.models.families.wan import Wan, Wan5B, Wan22
from dreambooth_tools.models.families.z_image import ZImage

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
    QwenImage21,
    Anima,
    Flux3,
    Wan22,
    Wan5B,
    Wan,
)
