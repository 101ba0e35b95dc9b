"""The files that loading a base takes, and the main memory that they will need. Only their headers are read."""

import re
from contextlib import suppress
from pathlib import Path

import huggingface_hub
import torch

from dreambooth_tools.basics import patches
from dreambooth_tools.basics.definitions import DTYPES, Args, Tensors
from dreambooth_tools.basics.errors import UserError
from dreambooth_tools.basics.process import once_a_run
from dreambooth_tools.families.base import Family
from dreambooth_tools.loading.encoder_files import encoder_files, encoder_tensors
from dreambooth_tools.loading.single_file import components_in_file
from dreambooth_tools.options.hub import cache_folder
from dreambooth_tools.options.rules import is_single_file
from dreambooth_tools.sources.configs import (
    blame_model,
    component_names,
    pinned_source,
    pipeline_file,
    pipeline_source,
    placeholder_model,
)
from dreambooth_tools.sources.weight_files import (
    COMPONENT_PREFIXES,
    WeightFile,
    denoiser_tensors,
    inspect_local,
    inspect_remote,
    inspect_single_file,
)

# The main memory that a weight takes. NF4 has an fp32 scale for each 64, and int8 is mapped from a temporary file.
QUANTIZED_BYTES = {"4bit": 0.5 + 4 / 64, "8bit": 1.0, "int8": 0.0}


@once_a_run
def files_on_the_hub(repo_id: str, commit: str, token: str | None, cache_dir: Path) -> list[str]:
    with suppress(Exception):  # the Hub's client has many kinds for it
        return huggingface_hub.list_repo_files(repo_id, revision=commit, token=token)
    return []


def pipeline_file_names(source: str, commit: str | None, args: Args) -> list[str]:
    """The files in a pipeline's folders. Without a connection to the Hub, those that were downloaded."""
    names = [] if Path(source).is_dir() else files_on_the_hub(source, commit or "", args.hub_token, cache_folder(args))
    folder = pipeline_file(args, "model_index.json").parent
    return names or [path.relative_to(folder).as_posix() for path in folder.glob("*/*") if path.is_file()]


def weight_file_names(names: list[str], component: str, variant: str | None) -> list[str]:
    """A component's files in one variant, or in none. As in diffusers, a pickle is taken only for want of others."""
    mark = re.escape(f".{variant}" if variant else "")
    shard = r"-\d+(-of-\d+)?"
    stem = rf"{component}/(diffusion_pytorch_|pytorch_)?model({mark}({shard})?|{shard}{mark})"
    safe = [name for name in names if re.fullmatch(rf"{stem}\.safetensors", name)]
    return safe or [name for name in names if re.fullmatch(rf"{stem}\.bin", name)]


def variants_of(names: list[str], component: str) -> list[str]:
    matches = (re.fullmatch(rf"{component}/[^.]+\.(\w+)(-\d+-of-\d+)?\.(safetensors|bin)", name) for name in names)
    return sorted({match[1] for match in matches if match})


class BaseFiles:
    """A base's files of weights, in a variant or in none, and each component's tensors."""

    def __init__(self, args: Args, family: type[Family], variant: str | None) -> None:
        self.family = family
        self.files: list[WeightFile] = []
        self.components: dict[str, Tensors] = {}
        self.copied = 0  # the weights that diffusers' converter copies, as it splits a single file's fused layers
        self.has_variant = True  # whether every component has it
        self.variants: set[str] = set()  # that any has
        self.absent: dict[str, list[str]] = {}  # the components that have no weights, with the variants that they have
        for name in encoder_files(args, family):
            self.components[name] = encoder_tensors(name, args, family)
        if is_single_file(args):
            self.add_single_file(inspect_single_file(args), args)
        self.add_pipeline_files(args, None if is_single_file(args) else variant)

    def add_single_file(self, file: WeightFile, args: Args) -> None:
        self.files.append(file)
        denoiser, *others = components_in_file(file.tensors, self.family)
        self.components[denoiser] = denoiser_tensors(file.tensors)
        with suppress(Exception):  # a file that cannot be converted is reported as it loads
            self.copied = patches.count_copied_weights(placeholder_model(args, denoiser), self.components[denoiser])
        for component in others:
            prefixes = COMPONENT_PREFIXES[component]
            self.components[component] = {
                key: value for key, value in file.tensors.items() if key.startswith(prefixes)
            }

    def add_pipeline_files(self, args: Args, variant: str | None) -> None:
        source, options = pinned_source(args)
        revision = options.get("revision")
        replaced = set(self.components)
        if args.pretrained_vae_model_name_or_path:
            replaced.add("vae")
        with blame_model(args):
            names = pipeline_file_names(source, revision, args)
            for component in component_names(args):
                if component in replaced or not component.startswith(
                    (self.family.denoiser_name, "text_encoder", "vae")
                ):
                    continue
                own = weight_file_names(names, component, variant)
                if not own:
                    self.has_variant = False
                    own = weight_file_names(names, component, None)
                self.variants.update(variants_of(names, component))
                if not own:
                    self.absent[component] = variants_of(names, component)
                for name in own:
                    if Path(source).is_dir():
                        file = inspect_local(Path(source, name), args)
                    else:
                        file = inspect_remote(args, source, name, revision)
                    self.files.append(file)
                    self.components.setdefault(component, {}).update(file.tensors)

    def explain_failure(self, args: Args) -> None:
        """Name the flag that would let a base load, if its files show one."""
        source, _ = pipeline_source(args)
        if args.variant and args.variant not in self.variants and not is_single_file(args):
            others = f", or give it {' or '.join(sorted(self.variants))}" if self.variants else ""
            raise UserError(f"{source} has no files of --variant {args.variant}. Remove that flag{others}.")
        flags = self.family.encoder_flags | {"vae": "pretrained_vae_model_name_or_path"}
        for component, variants in self.absent.items():
            if variants and not is_single_file(args):
                raise UserError(f"{source} has its {component} only as a variant. Add --variant {variants[0]}.")
            if component in flags:
                raise UserError(
                    f"{source} has no weights of its {component}. Give their file to --{flags[component]}."
                )

    def bytes_to_download(self) -> int:
        return sum(file.size for file in self.files if not file.is_downloaded)

    def large_bf16_encoders(self) -> list[str]:
        """Under --quantize int8 these stay in bf16, since a cast to fp16 would fill main memory after all."""
        names = [name for name in self.components if name.startswith("text_encoder")]
        large = [name for name in names if name not in self.family.clip_names]
        return [name for name in large if any(each.dtype == torch.bfloat16 for each in self.components[name].values())]

    def private_bytes(self, dtype: torch.dtype, quantization: str | None = None) -> float:
        """The main memory of the weights that are cast or quantized. The others stay mapped from their files."""
        uncast = self.large_bf16_encoders() if dtype == torch.float16 and quantization == "int8" else []
        denoiser = self.components.get(self.family.denoiser_name, {})
        is_cast = any(tensor.ndim == 2 and tensor.dtype != dtype for tensor in denoiser.values())
        total = 0.0 if is_cast and not quantization else self.copied * dtype.itemsize  # or those count below
        for component in self.components.keys() - uncast:
            for key, tensor in self.components[component].items():
                keeps_fp32 = dtype == torch.float16 and (component == "vae" or ".wo." in key)  # T5 keeps that layer so
                wanted = torch.float32 if keeps_fp32 else dtype
                if quantization and component == self.family.denoiser_name and tensor.ndim == 2:
                    total += tensor.numel() * QUANTIZED_BYTES[quantization]
                elif tensor.is_floating_point() and tensor.dtype != wanted:
                    total += tensor.numel() * wanted.itemsize
        return total


def prefers_fp16_files(args: Args, family: type[Family], precision: str) -> bool:
    """Whether every component has an fp16 variant, and that saves main memory, or else some of the download."""
    if precision not in DTYPES or is_single_file(args):
        return False

    def cost(files: BaseFiles) -> tuple[float, int]:
        return files.private_bytes(DTYPES[precision]), files.bytes_to_download()

    halves = BaseFiles(args, family, "fp16")
    if not halves.has_variant:
        return False
    plain = BaseFiles(args, family, None)
    return not plain.has_variant or cost(halves) < cost(plain)
