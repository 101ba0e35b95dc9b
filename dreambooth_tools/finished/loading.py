"""From a finished run's options to a sampler on this machine."""

from pathlib import Path
from typing import Any

import torch

from dreambooth_tools.basics.console import warn
from dreambooth_tools.basics.definitions import DTYPES, Args, Tensors
from dreambooth_tools.families.base import Family, Sample
from dreambooth_tools.finished.sampler import LoraSampler
from dreambooth_tools.loading.detection import in_working_precision
from dreambooth_tools.loading.machine import check_machine
from dreambooth_tools.loading.pipeline import load_family
from dreambooth_tools.lora.export import EXTRA_PARAMETERS
from dreambooth_tools.lora.reading import leave_out_weights
from dreambooth_tools.setup.accelerator import start_accelerator
from dreambooth_tools.sources.weight_files import open_weights
from dreambooth_tools.speed.budget import MemoryLog, can_limit_memory, gpu_meter


def start_sampling(args: Args, family: type[Family], overrides: dict[str, Any]) -> tuple[Args, torch.device]:
    """Find the device, and check that the base can be loaded for it."""
    device = start_accelerator(args).device
    args = in_working_precision(args, family, device)
    if "gpu_memory_gb" in overrides and not can_limit_memory(device):
        warn(f"--gpu_memory_gb has no effect on {device.type}.")
    check_machine(args, family, device)
    return args, device


def check_extra_parameters(folder: Path, args: Args) -> None:
    path = folder / EXTRA_PARAMETERS
    if path.exists():
        keys = list(open_weights(str(path), "the run's", args)[0])
        problem = f"Only the run's own hook can place the weights in {path}"
        leave_out_weights(keys, problem, "Use the program in the run's model card", args)


def load_sampler(
    args: Args, family_class: type[Family], device: torch.device, any_lora: Tensors, samples: list[Sample]
) -> LoraSampler:
    dtype = DTYPES.get(args.mixed_precision, torch.float32)
    family = load_family(args, family_class, dtype, MemoryLog(gpu_meter, device))
    return LoraSampler(family, any_lora, samples)
