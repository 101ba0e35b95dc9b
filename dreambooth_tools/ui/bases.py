"""The base models that the page lists, and whether each suits this machine."""

from dataclasses import dataclass, field
from typing import Self

import psutil
import torch

from dreambooth_tools.utils.basics import GIB
from dreambooth_tools.utils.devices import shares_main_memory, usual_device

SOLD_AS = 1.12  # a card or a machine of 16 GB offers less than 16 GiB


@dataclass(frozen=True)
class Machine:
    name: str
    vram: float  # in GiB; 0 without a GPU
    main_memory: float

    @classmethod
    def find(cls) -> Self:
        """This asks for the GPU's properties alone, which takes none of its memory."""
        device = usual_device()
        backend = torch.get_device_module(device)
        main_memory = psutil.virtual_memory().total / GIB
        if device.type == "cpu":
            return cls("no GPU", 0, main_memory)
        if shares_main_memory(device):
            return cls("a Mac's GPU", backend.recommended_max_memory() / GIB, main_memory)
        properties = backend.get_device_properties(0)
        return cls(properties.name, properties.total_memory / GIB, main_memory)

    def __str__(self) -> str:
        gpu = f"{self.name} with {self.vram:.0f} GB" if self.vram else self.name
        return f"This machine has {gpu}, and {self.main_memory:.0f} GB of main memory."


@dataclass(frozen=True)
class Base:
    title: str
    model: str
    vram: int = 0  # in GB, as in docs/models.md
    main_memory: int = 0
    smallest_side: int = 512  # of a photo that is not enlarged much
    flags: list[str] = field(default_factory=list)  # which an offered base may need

    def lack_in(self, machine: Machine) -> str:
        if self.vram and not machine.vram:
            return "needs a GPU"
        if self.vram > SOLD_AS * machine.vram:
            return f"needs {self.vram} GB of VRAM"
        if self.main_memory > SOLD_AS * machine.main_memory:
            return f"wants {self.main_memory} GB of main memory"
        return ""

    def label(self, machine: Machine) -> str:
        return f"{self.title}: {self.lack_in(machine) or 'suits this machine'}"


# The first that suits the machine is chosen at the start, so those that need no login come first.
BASES = [
    Base("Z-Image", "Tongyi-MAI/Z-Image", 8, 32),
    Base("SDXL", "stabilityai/stable-diffusion-xl-base-1.0", 8, 12),
    Base("Stable Diffusion 1.5", "stable-diffusion-v1-5/stable-diffusion-v1-5", 8, 12),
    Base("FLUX.2 klein 4B", "black-forest-labs/FLUX.2-klein-base-4B", 8, 32),
    Base("Chroma", "lodestones/Chroma1-HD", 8, 32),
    Base("Qwen-Image", "Qwen/Qwen-Image", 8, 48),
    Base("FLUX.1 dev", "black-forest-labs/FLUX.1-dev", 8, 32),
    Base("FLUX.2 dev", "black-forest-labs/FLUX.2-dev", 16, 64),
    Base("Krea 2", "krea/Krea-2-Raw", 8, 32),
    Base("Anima", "circlestone-labs/Anima-Base-v1.0-Diffusers", 8, 12),
    Base("Qwen-Image 2.1", "Qwen/Qwen-Image-2.1", 8, 32),
    Base("FLUX.3 klein", "black-forest-labs/flux-3-image-klein-base", 8, 32),
    Base("Wan 2.1 1.3B, for video", "Wan-AI/Wan2.1-T2V-1.3B-Diffusers", 8, 32),
    Base("Wan 2.2 A14B, for video", "Wan-AI/Wan2.2-T2V-A14B-Diffusers", 12, 96),
    Base("Stable Diffusion 3.5 Medium", "stabilityai/stable-diffusion-3.5-medium", 8, 32),
]
