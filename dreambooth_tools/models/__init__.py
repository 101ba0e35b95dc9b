"""Base models: finding out what one is, loading it, and what differs between the families."""

from dreambooth_tools.models.families import BUILT_IN_FAMILIES
from dreambooth_tools.models.families.base import Family
from dreambooth_tools.models.families.common import Sample
from dreambooth_tools.models.families.stable_diffusion import StableDiffusion
