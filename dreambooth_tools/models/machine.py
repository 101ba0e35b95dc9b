"""The files that loading a base takes, and what a machine must have for them. Only their headers are read."""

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

from dreambooth_tools.models.options import INT8, VAE_OPTION
from dreambooth_tools.models.quantization import int8_bytes, quantization_of
from dreambooth_tools.models.scaled_weights import SCALED, count_scaled
from dreambooth_tools.models.source import ModelSource
from dreambooth_tools.models.weight_files import (
    WeightFile,
    denoiser_tensors,
    inspect_file,
    inspect_local,
    inspect_remote,
    share_of,
)
from dreambooth_tools.utils import patches
from dreambooth_tools.utils.basics import DTYPES, GIB, TEXT_PARTS, Tensors
from dreambooth_tools.utils.console import warn
from dreambooth_tools.utils.devices import why_no_gpu
from dreambooth_tools.utils.errors import ADD_SWAP, UserError, advisory

# The main memory that a weight takes. NF4 has an fp32 scale for each 64, and int8 is mapped from a temporary file.
QUANTIZED_BYTES = {"4bit": 0.5 + 4 / 64, "8bit": 1.0} | dict.fromkeys(INT8, 0.0)

CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")


def weight_file_names(names: list[str], variant: str | None) -> list[str]:
    """A component's files in one variant, or in none. As in diffusers, a pickle is taken only for want of others."""
    mark = re.escape(f".{variant}" if variant else "")
    shard = r"-\d+(-of-\d+)?"
    stem = rf"(diffusion_pytorch_|pytorch_)?model({mark}({shard})?|{shard}{mark})"
    safe = [name for name in names if re.fullmatch(rf"{stem}\.safetensors", name)]
    return safe or [name for name in names if re.fullmatch(rf"{stem}\.bin", name)]


def variants_of(names: list[str]) -> list[str]:
    matches = (re.fullmatch(r"[^.]+\.(\w+)(-\d+-of-\d+)?\.(safetensors|bin)", name) for name in names)
    return sorted({match[1] for match in matches if match})


class BaseFiles:
    """A base's files of weights, in a variant or in none, and each component's tensors."""

    def __init__(self, source: ModelSource, variant: str | None) -> None:
        self.source = source
        self.family = source.family
        self.files: list[WeightFile] = []
        self.components: dict[str, Tensors] = {}
        self.copied = 0  # the weights that diffusers' converter copies, as it splits a single file's fused layers
        self.has_variant = True  # whether every component has it
        self.variants: set[str] = set()  # that any has
        self.absent: dict[str, list[str]] = {}  # the components that have no weights, with the variants that they have
        self.scaled = count_scaled(source.file.tensors) if source.is_single_file else 0  # the weights that are decoded
        for name, file in source.encoder_files.items():
            self.components[name] = source.encoder_tensors(name)
            self.scaled += 0 if file.is_the_base else count_scaled(file.tensors)
        if source.is_single_file:
            self.add_single_file(source.file)
            for name in self.family.other_denoisers:
                self.add_other_expert(name)
        self.add_pipeline_files(None if source.is_single_file else variant)

    def add_single_file(self, file: WeightFile) -> None:
        self.files.append(file)
        denoiser, *others = self.source.components_in_file
        self.components[denoiser] = denoiser_tensors(file.tensors)
        with suppress(Exception):  # a file that cannot be converted is reported as it loads
            self.copied = patches.count_copied_weights(self.source.blank_denoiser, self.components[denoiser])
        for component in others:
            self.components.setdefault(component, share_of(component, file.tensors))

    def add_other_expert(self, name: str) -> None:
        (path,) = set(self.source.denoiser_files.values()) - {self.source.name}
        file = inspect_file(path, self.source.options)
        self.files.append(file)
        self.components[name] = denoiser_tensors(file.tensors)
        self.scaled += count_scaled(file.tensors)

    def add_pipeline_files(self, variant: str | None) -> None:
        source = self.source
        replaced = set(self.components)
        if source.options.pretrained_vae_model_name_or_path:
            replaced.add("vae")
        with_weights = (self.family.denoiser_name, *TEXT_PARTS, "vae")
        with source.loading():
            for component in source.component_names:
                if component in replaced or not component.startswith(with_weights):
                    continue
                place = source.place_of(component)
                names = place.file_names()
                own = weight_file_names(names, variant)
                if not own:
                    self.has_variant = False
                    own = weight_file_names(names, None)
                self.variants.update(variants_of(names))
                if not own:
                    self.absent[component] = variants_of(names)
                for name in own:
                    if place.is_local:
                        file = inspect_local(place.small_file(name), source.options)
                    else:
                        file = inspect_remote(source.options, place.repository, place.path_of(name), place.revision)
                    self.files.append(file)
                    self.components.setdefault(component, {}).update(file.tensors)

    def explain_failure(self) -> None:
        """Name the flag that would let a base load, if its files show one."""
        name = self.source.repository
        variant = self.source.options.variant
        if variant and variant not in self.variants and not self.source.is_single_file:
            others = f", or give it {' or '.join(sorted(self.variants))}" if self.variants else ""
            raise UserError(f"{name} has no files of --variant {variant}. Remove that flag{others}.")
        flags = self.family.encoder_flags | {"vae": VAE_OPTION}
        for component, variants in self.absent.items():
            if variants and not self.source.is_single_file:
                raise UserError(f"{name} has its {component} only as a variant. Add --variant {variants[0]}.")
            if component in flags and name != self.source.origin:
                problem = f"No file gives the {component}, and the Hub does not hand out {self.source.origin}"
                raise UserError(
                    f"{problem}. Give its file to --{flags[component]}, or accept its terms and set HF_TOKEN."
                )
            if component in flags:
                raise UserError(f"{name} has no weights of its {component}. Give their file to --{flags[component]}.")

    def bytes_to_download(self) -> int:
        return sum(file.size for file in self.files if not file.is_downloaded)

    def large_bf16_encoders(self) -> list[str]:
        """Beside a denoiser in int8 these stay in bf16, since a cast to fp16 would fill main memory after all."""
        names = [name for name in self.components if name.startswith("text_encoder")]
        large = [name for name in names if name not in self.family.clip_names]
        return [name for name in large if any(each.dtype == torch.bfloat16 for each in self.components[name].values())]

    def private_bytes(self, dtype: torch.dtype, quantization: str | None = None) -> float:
        """The main memory of the weights that are cast or quantized. The others stay mapped from their files."""
        uncast = self.large_bf16_encoders() if dtype == torch.float16 and quantization in INT8 else []
        denoiser = self.components.get(self.family.denoiser_name, {})
        is_cast = any(tensor.ndim == 2 and tensor.dtype not in (dtype, SCALED) for tensor in denoiser.values())
        total = 0.0 if is_cast and not quantization else self.copied * dtype.itemsize  # or those count below
        total += 0 if quantization else self.scaled * dtype.itemsize  # or they are decoded into a temporary file
        for component in self.components.keys() - uncast:
            for key, tensor in self.components[component].items():
                keeps_fp32 = dtype == torch.float16 and (component == "vae" or ".wo." in key)  # T5 keeps that layer so
                keeps_fp32 = keeps_fp32 or (component == "vae" and self.family.has_fp32_vae)
                wanted = torch.float32 if keeps_fp32 else dtype
                if quantization and component in self.family.denoiser_names() and tensor.ndim == 2:
                    total += tensor.numel() * QUANTIZED_BYTES[quantization]
                elif tensor.dtype == SCALED:
                    total += tensor.numel() * wanted.itemsize if wanted != dtype else 0
                elif tensor.is_floating_point() and tensor.dtype != wanted:
                    total += tensor.numel() * wanted.itemsize
        return total


def prefers_fp16_files(source: ModelSource, precision: str) -> bool:
    """Whether every component has an fp16 variant, and that saves main memory, or else some of the download."""
    if precision not in DTYPES or source.is_single_file:
        return False

    def cost(files: BaseFiles) -> tuple[float, int]:
        return files.private_bytes(DTYPES[precision]), files.bytes_to_download()

    halves = BaseFiles(source, "fp16")
    if not halves.has_variant:
        return False
    plain = BaseFiles(source, None)
    return not plain.has_variant or cost(halves) < cost(plain)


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


def leaner_options(files: BaseFiles, device: torch.device) -> dict[str, float]:
    """Flags that change how the base is loaded, each with the main memory that it would then take."""
    options = files.source.options
    if options.full_finetune:
        return {}
    quantization = quantization_of(options)
    precisions = ["bf16", "fp16"] if files.family.works_in_fp16 else ["bf16"]
    needs = {f"--mixed_precision {name}": files.private_bytes(DTYPES[name], quantization) for name in precisions}
    if "fp16" in precisions and not (options.variant or files.source.is_single_file):
        halves = BaseFiles(files.source, "fp16")
        if halves.has_variant:
            needs["--mixed_precision fp16 --variant fp16"] = halves.private_bytes(torch.float16, quantization)
    for name in precisions:
        if quantization:
            needs[f"--mixed_precision {name} and no quantizing"] = files.private_bytes(DTYPES[name])
        for other in ("int8_weight_only", "4bit") if device.type != "cpu" else ():
            needs[f"--mixed_precision {name} --quantize {other}"] = files.private_bytes(DTYPES[name], other)
    return needs


def local_processes() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def loads_only_in_int8(source: ModelSource, variant: str | None, dtype: torch.dtype) -> bool:
    """Whether `check_main_memory` would refuse the base as it is, and not with its denoiser in int8."""
    if platform.system() != "Linux":
        return False
    with advisory("Checking this machine"):
        files = BaseFiles(source, variant)
        room = free_main_memory() / local_processes()
        return files.private_bytes(dtype, "int8") <= room < files.private_bytes(dtype)
    return False


def check_main_memory(files: BaseFiles, device: torch.device, dtype: torch.dtype) -> None:
    """Refuse a base whose loading Linux would end without a word. Windows and macOS enlarge their swap instead."""
    options = files.source.options
    if platform.system() != "Linux":
        return
    processes = local_processes()
    needed = processes * files.private_bytes(dtype, quantization_of(options))
    free = max(0, free_main_memory())
    if needed <= free:
        return
    fitting = []
    for flags, size in leaner_options(files, device).items():
        if processes * size <= 0.9 * free:
            fitting.append(f"{flags} ({processes * size / GIB:.3g} GiB)")
    remedy = f"What would fit: {', or '.join(fitting)}" if fitting else "Add memory or swap, or take a smaller model"
    way = f"in {str(dtype).removeprefix('torch.')}"
    if processes > 1:
        way += f" in {processes} processes"
    problem = f"Loading {files.source.name} {way} takes {needed / GIB:.3g} GiB of main memory"
    raise UserError(f"{problem}, and {free / GIB:.3g} GiB is free. {remedy}.")


def check_mapping(files: BaseFiles, dtype: torch.dtype) -> None:
    """Ask the system for a mapping as large as the weights will need. Linux judges each file alone."""
    options = files.source.options
    size = max((file.size for file in files.files), default=1)
    if platform.system() == "Windows" and not quantization_of(options):  # it reserves room for all, mapped or not
        weights = sum(tensor.numel() for tensors in files.components.values() for tensor in tensors.values())
        size = max(size, weights * dtype.itemsize)
    try:
        mmap.mmap(-1, size).close()
    except OSError:
        problem = f"{files.source.name} needs {size / GIB:.3g} GiB of main memory and swap"
        raise UserError(f"{problem} to be mapped, which the system refuses. {ADD_SWAP}") from None


def check_disk(files: BaseFiles) -> None:
    """Refuse a download that has no room. The Hub's client would only warn, file by file."""
    options = files.source.options
    folder = options.cache_folder
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    free = shutil.disk_usage(existing).free
    needed = files.bytes_to_download()
    quantized = local_processes() * int8_bytes(files.source) if options.stores_int8 else 0
    if options.decoding_folder:
        quantized += local_processes() * files.scaled * options.dtype.itemsize
    if needed + quantized > free:
        problem = f"{files.source.name} has {needed / GIB:.3g} GiB yet to download"
        if quantized:
            problem += f", --quantize {quantization_of(options)} needs a temporary file of {quantized / GIB:.3g} GiB"
        remedy = "Make room, or give --cache_dir a folder on another disk."
        raise UserError(f"{problem}, and {folder} has {free / GIB:.3g} GiB free. {remedy}")


@advisory("Checking this machine")
def check_machine(source: ModelSource, device: torch.device, generates: bool = False, is_cached: bool = False) -> None:
    """Say what this machine lacks for the base, from the headers of its files.

    The run may `generate` class images. If its encoding `is_cached` on disk, only the denoiser may be loaded.
    """
    files = BaseFiles(source, source.options.variant)
    if device.type == "cpu" and sum(file.size for file in files.files) > GIB:
        warn(f"This model is about to train on the CPU, which takes hours or days. {why_no_gpu()}")
    if is_cached:
        files.components = {name: files.components.get(name, {}) for name in source.family.denoiser_names()}
    dtype = source.options.dtype
    class_image_dtype = source.options.class_image_dtype
    check_main_memory(files, device, dtype)
    if class_image_dtype != dtype and generates:
        check_main_memory(files, device, class_image_dtype)
    check_mapping(files, dtype)
    check_disk(files)
