"""A pipeline's index and its components' configs."""

import json
import re
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

import accelerate
import huggingface_hub
import torch

from dreambooth_tools.basics.console import format_first_few
from dreambooth_tools.basics.definitions import Args
from dreambooth_tools.basics.errors import UserError, blame, require
from dreambooth_tools.basics.files import read_start
from dreambooth_tools.options.config import MAX_CONFIG_BYTES
from dreambooth_tools.options.hub import cache_folder, hub_options
from dreambooth_tools.options.parser import Conditions, Parser
from dreambooth_tools.options.rules import is_single_file
from dreambooth_tools.options.types import path_text
from dreambooth_tools.sources.addresses import downloaded, local_file, model_names, still_published
from dreambooth_tools.sources.weight_files import BASE_FLAG, inspect_single_file, open_weights

SCHEDULER_CONFIG = "scheduler/scheduler_config.json"


def add_flags(parser: Parser) -> None:
    add = parser.section("Model")
    no_single_file: Conditions = {"unless the base is a .safetensors file": lambda args: not is_single_file(args)}
    add(
        "--single_file_config",
        path_text,
        None,
        "Folder or Hub id with the configs and parts that a file lacks.",
        idle=no_single_file,
    )


def blame_model(args: Args) -> AbstractContextManager[None]:
    """Report a failure to load the base as the user's to mend."""
    source = args.single_file_config or args.pretrained_model_name_or_path
    if still_published(source) != source:
        remedy = f"{source} has been withdrawn. Give its copy, {still_published(source)}."
    elif is_single_file(args):
        remedy = "Give --single_file_config a folder or Hub id of the same family, with the parts that the file lacks."
        if args.single_file_config:
            remedy += f" If {source} is gated, accept its terms and set HF_TOKEN."
    else:
        remedy = (
            "Check the path or Hub id, --revision and --variant. If it is gated, accept its terms and set HF_TOKEN."
        )
    return blame(f"Cannot load {BASE_FLAG} {args.pretrained_model_name_or_path}", remedy)


def pipeline_source(args: Args) -> tuple[str, dict[str, Any]]:
    """The folder or Hub id with the configs and whatever no file replaces, and the options that fetch from it."""
    if not is_single_file(args):
        source = local_file(args.pretrained_model_name_or_path, BASE_FLAG, args)
        return source, hub_options(args) | {"revision": args.revision}
    if args.single_file_config:
        return args.single_file_config, hub_options(args)
    from diffusers.loaders.single_file_utils import fetch_diffusers_config

    guess = fetch_diffusers_config(inspect_single_file(args).tensors)
    return still_published(guess["pretrained_model_name_or_path"]), hub_options(args)


def pinned_source(args: Args) -> tuple[str, dict[str, Any]]:
    """The same, at the Hub's present commit. The Hub's client then asks for no file that it already has."""
    source, options = pipeline_source(args)
    if Path(source).is_dir():
        return source, options
    with blame_model(args):
        index = downloaded(source, "model_index.json", options.get("revision"), args.hub_token, cache_folder(args))
    return source, options | {"revision": index.parent.name}


def pipeline_file(args: Args, name: str) -> Path:
    """A local copy of one of the pipeline's small files."""
    source, options = pinned_source(args)
    if Path(source).is_dir():
        return Path(source, name)
    return Path(huggingface_hub.hf_hub_download(source, name, **options))


def read_json(args: Args, name: str) -> dict[str, Any]:
    with blame_model(args):
        return dict(json.loads(read_start(pipeline_file(args, name), MAX_CONFIG_BYTES)))


def read_index(args: Args) -> dict[str, Any]:
    """The pipeline's model_index.json."""
    require("diffusers.pipelines.pipeline_utils", "diffusers", "Loading a base")  # a broken package is named first
    source, _ = pipeline_source(args)
    files = sorted(Path(source).glob("*.safetensors"))
    if files and not Path(source, "model_index.json").exists():
        remedy = f"If its model is one file, name that: {format_first_few(files)}."
        raise UserError(f"{source} has no model_index.json. {remedy}")
    return read_json(args, "model_index.json")


def component_names(args: Args) -> list[str]:
    """The components that the pipeline's index lists and does not leave empty."""
    return [name for name, entry in read_index(args).items() if isinstance(entry, list) and entry[0]]


def class_and_config_folder(args: Args, component: str) -> tuple[Any, str]:
    """A component's class, and a local folder with its config."""
    import diffusers
    import transformers

    with blame_model(args):
        library, class_name = read_index(args)[component]
        folder = pipeline_file(args, f"{component}/config.json").parent
        module = transformers if library == "transformers" else diffusers
        return getattr(module, class_name), str(folder)


def component_config(args: Args, component: str) -> dict[str, Any]:
    """The config of one of diffusers' components."""
    model_class, folder = class_and_config_folder(args, component)
    with blame_model(args):
        return model_class.load_config(folder)


def placeholder_model(args: Args, component: str, dtype: torch.dtype = torch.float32) -> Any:
    """A component of the right shapes that takes no memory. Unlike meta tensors, its weights can be read: as zeros."""
    import transformers

    model_class, folder = class_and_config_folder(args, component)
    with blame_model(args), accelerate.init_empty_weights():
        if issubclass(model_class, transformers.PreTrainedModel):
            model = model_class(model_class.config_class.from_pretrained(folder))
        else:
            model = model_class.from_config(model_class.load_config(folder))
    zeros = {name: torch.zeros((), dtype=dtype).expand(weight.shape) for name, weight in model.named_parameters()}
    model.load_state_dict(zeros, strict=False, assign=True)
    return model.requires_grad_(False)


def is_called(args: Args, pattern: str) -> bool:
    """Whether the base's name matches, or that of the pipeline which a single file is given."""
    names = model_names(args.pretrained_model_name_or_path)
    if is_single_file(args) and args.single_file_config:
        names += model_names(args.single_file_config)
    return any(re.search(pattern, name, re.IGNORECASE) for name in names)


def own_names(args: Args, denoiser: str) -> list[str]:
    """What a local copy says that it is, or was made from: in its header, its configs, its card or its git remote."""
    base = Path(args.pretrained_model_name_or_path)
    if base.is_file():
        _, header = open_weights(str(base), BASE_FLAG, args)
        return [header[key] for key in ("modelspec.title", "modelspec.architecture", "name") if key in header]
    places = [
        ("model_index.json", r'"_name_or_path": *"([^"]+)'),
        (f"{denoiser}/config.json", rf'"_name_or_path": *"([^"]+?)(?:/{denoiser})?"'),
        ("README.md", r"""(?m)^base_model:[-\s"']*([^\s"']+)"""),
        ("README.md", r"(?m)^# (.+)"),  # the first of each counts, since a card names its siblings further down
        ("README.md", r"""from_pretrained\(\s*["']([^"']+)"""),
        (".git/config", r"url *= *\S*/(\S+)"),
    ]
    names = []
    for name, pattern in places:
        with suppress(OSError):
            names += re.findall(pattern, read_start(base / name, MAX_CONFIG_BYTES).decode(errors="replace"))[:1]
    return [each for name in names for each in (model_names(name) if Path(name).is_absolute() else [name])]
