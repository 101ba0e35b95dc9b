"""What differs between CPUs, NVIDIA GPUs and Macs."""

import os
import platform
import re
import shutil
from pathlib import Path

import accelerate
import torch
from packaging.version import Version
from torch import Tensor

from dreambooth_tools.utils import patches
from dreambooth_tools.utils.errors import UserError


def has_gpu() -> bool:
    """Whether there is a GPU of any make."""
    return torch.accelerator.is_available()


def usual_device() -> torch.device:
    """The GPU if there is one, for work that comes before accelerate has started or does without it."""
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def shares_main_memory(device: torch.device) -> bool:
    """A Mac's GPU has no memory of its own, but a share of main memory that macOS recommends."""
    return hasattr(torch.get_device_module(device), "recommended_max_memory")


def use_expandable_segments() -> None:
    """CUDA's allocator leaves gaps where sizes vary, unless its segments can grow. Only Linux proper has that."""
    variables = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
    is_supported = (
        torch.version.cuda and platform.system() == "Linux" and "microsoft" not in platform.release().lower()
    )
    if not is_supported or any(name in os.environ for name in variables):
        return
    setting = "expandable_segments:True"
    os.environ[variables[0] if Version(torch.__version__).release >= (2, 10) else variables[1]] = setting
    if torch.cuda.is_initialized():
        patches.set_allocator(setting)


def release_memory() -> None:
    """Give back what is no longer used, on the device and in main memory."""
    accelerate.utils.memory.clear_device_cache(garbage_collection=True)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy without making the CPU wait for a GPU."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def best_precision(device: torch.device, works_in_fp16: bool) -> str:
    """bf16 where the device has it, or else the fastest precision that the model works in."""
    if device.type == "cpu":
        return "no"
    backend = torch.get_device_module(device)
    if device.type == "mps":
        has_native_bf16 = has_bf16 = torch.backends.mps.is_macos_or_newer(14, 0)
    elif hasattr(backend, "is_bf16_supported"):
        has_native_bf16 = backend.is_bf16_supported(including_emulation=False)
        has_bf16 = backend.is_bf16_supported(including_emulation=True)
    else:
        has_native_bf16 = has_bf16 = True
    if works_in_fp16 and not has_native_bf16:
        return "fp16"
    return "bf16" if has_bf16 else "no"


def torch_install_command(build: str) -> str:
    return f"pip install --force-reinstall torch torchvision --index-url https://download.pytorch.org/whl/{build}"


def why_no_gpu() -> str:
    """The likely reason that a run is on the CPU, and the remedy."""
    if has_gpu():
        return "torch sees a GPU, so accelerate was told not to use it: check --cpu and `accelerate config`."
    has_driver = shutil.which("nvidia-smi") or Path("/proc/driver/nvidia/version").exists()
    if not has_driver:
        return "No GPU was found. In Colab, choose one under Runtime > Change runtime type."
    if not torch.version.cuda:
        problem = f"There is an NVIDIA GPU, but torch {torch.__version__} is built without CUDA"
        return f"{problem}. Run: {torch_install_command('cu130')}"
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None:
        return f"There is an NVIDIA GPU, but CUDA_VISIBLE_DEVICES={visible!r} may hide it. Unset that."
    return f"There is an NVIDIA GPU, but its driver may be too old for torch's CUDA {torch.version.cuda}. Update it."


def check_kernels(device: torch.device) -> None:
    """Refuse an NVIDIA GPU that this build of torch has no code for. torch only warns, and fails at its first use."""
    if device.type != "cuda" or not torch.version.cuda:
        return
    major, minor = torch.cuda.get_device_capability(device)
    capability = 10 * major + minor
    builds = re.findall(r"(\w+)_(\d+)", " ".join(torch.cuda.get_arch_list()))
    if not builds:
        return
    for kind, number in builds:
        # Machine code ("sm") runs on later GPUs of its own generation, and PTX ("compute") on every later GPU.
        is_same_generation = int(number) // 10 == major
        if int(number) <= capability and (kind != "sm" or is_same_generation):
            return
    if capability < 50:
        remedy = "No current build has. Use a newer GPU."
    else:
        remedy = f"Run: {torch_install_command('cu126' if capability < 75 else 'cu130')}"
    gpu = f"{torch.cuda.get_device_name(device)} (compute capability {major}.{minor})"
    raise UserError(f"torch {torch.__version__} has no kernels for the {gpu}. {remedy}")
