"""What a machine must have for a base, checked before the base is downloaded."""

import math
import mmap
import os
import platform
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from dreambooth_tools.basics.console import warn
from dreambooth_tools.basics.definitions import DTYPES, GIB, Args
from dreambooth_tools.basics.devices import why_no_gpu
from dreambooth_tools.basics.errors import ADD_SWAP, UserError, advisory
from dreambooth_tools.families.base import Family
from dreambooth_tools.loading.base_files import BaseFiles
from dreambooth_tools.loading.int8_weights import int8_bytes
from dreambooth_tools.loading.pipeline import loading_dtypes
from dreambooth_tools.loading.quantization import quantization_of
from dreambooth_tools.options.hub import cache_folder
from dreambooth_tools.options.rules import is_single_file

CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")


def text_of(path: Path) -> str:
    """Containers offer only some of these files: gVisor has no memory.stat."""
    with suppress(OSError, ValueError):
        return path.read_text().strip()
    return ""


def cgroup_folders() -> Iterator[Path]:
    """The control groups that may limit this process's memory, in either of Linux's two versions of them."""
    for controllers, name in re.findall(r"(?m)^\d+:([^:\n]*):(.*)", text_of(OWN_CGROUPS)):
        if controllers in ("", "memory"):
            own = Path(name.lstrip("/"))
            for folder in (own, *own.parents):
                yield CGROUPS / controllers / folder


def cgroup_limit(*paths: Path) -> float:
    """The bytes in the first of these files that sets a limit."""
    for path in paths:
        text = text_of(path)
        if text.isdigit():
            return int(text)
    return math.inf


def free_main_memory() -> float:
    """The bytes that this process can yet take before Linux kills it: within any container's limit, and with swap."""
    swap = psutil.swap_memory().free
    free: float = psutil.virtual_memory().available + swap
    for folder in cgroup_folders():
        limit = cgroup_limit(folder / "memory.max", folder / "memory.limit_in_bytes")
        limit += min(swap, cgroup_limit(folder / "memory.swap.max"))
        limit = min(limit, cgroup_limit(folder / "memory.memsw.limit_in_bytes"))
        if limit < math.inf:
            usage = dict(re.findall(r"(\w+) (\d+)", text_of(folder / "memory.stat")))
            free = min(free, limit - int(usage.get("anon") or usage.get("total_rss") or 0))  # cached files give way
    return free


def leaner_options(files: BaseFiles, args: Args, device: torch.device) -> dict[str, float]:
    """Flags that change how the base is loaded, each with the main memory that it would then take."""
    if args.full_finetune:
        return {}
    quantization = quantization_of(args)
    precisions = ["bf16", "fp16"] if files.family.works_in_fp16 else ["bf16"]
    needs = {f"--mixed_precision {name}": files.private_bytes(DTYPES[name], quantization) for name in precisions}
    if "fp16" in precisions and not (args.variant or is_single_file(args)):
        halves = BaseFiles(args, files.family, "fp16")
        if halves.has_variant:
            needs["--mixed_precision fp16 --variant fp16"] = halves.private_bytes(torch.float16, quantization)
    for name in precisions:
        if quantization:
            needs[f"--mixed_precision {name} and no quantizing"] = files.private_bytes(DTYPES[name])
        for other in ("int8", "4bit") if device.type != "cpu" else ():
            needs[f"--mixed_precision {name} --quantize {other}"] = files.private_bytes(DTYPES[name], other)
    return needs


def local_processes() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def loads_only_in_int8(args: Args, family: type[Family], dtype: torch.dtype) -> bool:
    """Whether `check_main_memory` would refuse the base as it is, and not under --quantize int8."""
    if platform.system() != "Linux":
        return False
    with advisory("Checking this machine"):
        files = BaseFiles(args, family, args.variant)
        room = free_main_memory() / local_processes()
        return files.private_bytes(dtype, "int8") <= room < files.private_bytes(dtype)
    return False


def check_main_memory(files: BaseFiles, args: Args, device: torch.device, dtype: torch.dtype) -> None:
    """Refuse a base whose loading Linux would end without a word. Windows and macOS enlarge their swap instead."""
    if platform.system() != "Linux":
        return
    processes = local_processes()
    needed = processes * files.private_bytes(dtype, quantization_of(args))
    free = max(0, free_main_memory())
    if needed <= free:
        return
    fitting = []
    for flags, size in leaner_options(files, args, device).items():
        if processes * size <= 0.9 * free:
            fitting.append(f"{flags} ({processes * size / GIB:.3g} GiB)")
    remedy = f"What would fit: {', or '.join(fitting)}" if fitting else "Add memory or swap, or take a smaller model"
    way = f"in {str(dtype).removeprefix('torch.')}"
    if processes > 1:
        way += f" in {processes} processes"
    problem = f"Loading {args.pretrained_model_name_or_path} {way} takes {needed / GIB:.3g} GiB of main memory"
    raise UserError(f"{problem}, and {free / GIB:.3g} GiB is free. {remedy}.")


def check_mapping(files: BaseFiles, args: Args, dtype: torch.dtype) -> None:
    """Ask the system for a mapping as large as the weights will need. Linux judges each file alone."""
    size = max((file.size for file in files.files), default=1)
    if platform.system() == "Windows" and not quantization_of(args):  # it reserves room for all, mapped or not
        weights = sum(tensor.numel() for tensors in files.components.values() for tensor in tensors.values())
        size = max(size, weights * dtype.itemsize)
    try:
        mmap.mmap(-1, size).close()
    except OSError:
        problem = f"{args.pretrained_model_name_or_path} needs {size / GIB:.3g} GiB of main memory and swap"
        raise UserError(f"{problem} to be mapped, which the system refuses. {ADD_SWAP}") from None


def check_disk(files: BaseFiles, args: Args) -> None:
    """Refuse a download that has no room. The Hub's client would only warn, file by file."""
    folder = cache_folder(args)
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    free = shutil.disk_usage(existing).free
    needed = files.bytes_to_download()
    quantized = local_processes() * int8_bytes(args, files.family) if args.quantize == "int8" else 0
    if needed + quantized > free:
        problem = f"{args.pretrained_model_name_or_path} has {needed / GIB:.3g} GiB yet to download"
        if quantized:
            problem += f", --quantize int8 needs a temporary file of {quantized / GIB:.3g} GiB"
        remedy = "Make room, or give --cache_dir a folder on another disk."
        raise UserError(f"{problem}, and {folder} has {free / GIB:.3g} GiB free. {remedy}")


@advisory("Checking this machine")
def check_machine(args: Args, family: type[Family], device: torch.device, generates: bool = False) -> None:
    """Say what this machine lacks for the base, from the headers of its files. It may `generate` class images."""
    files = BaseFiles(args, family, args.variant)
    if device.type == "cpu" and sum(file.size for file in files.files) > GIB:
        warn(f"This model is about to train on the CPU, which takes hours or days. {why_no_gpu()}")
    if args.disk_cache_dir and any(Path(args.disk_cache_dir).glob("*.entry")):  # then only the denoiser may be loaded
        files.components = {family.denoiser_name: files.components.get(family.denoiser_name, {})}
    dtype, class_image_dtype = loading_dtypes(args)
    check_main_memory(files, args, device, dtype)
    if class_image_dtype != dtype and generates:
        check_main_memory(files, args, device, class_image_dtype)
    check_mapping(files, args, dtype)
    check_disk(files, args)
