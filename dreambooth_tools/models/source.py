"""A base model before it is loaded: where it is, what it consists of, its family, and what it predicts."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import accelerate
import huggingface_hub
import torch
from packaging.version import Version

from dreambooth_tools.models.weight_files import (
    BASE_FLAG,
    COMFYUI_PREFIX,
    COMPONENT_PREFIXES,
    SCALED_FP8,
    USE_UNQUANTIZED,
    WeightFile,
    check_is_a_base,
    fingerprint_of_weights,
    has_component,
    header_says_velocity,
    inspect_file,
    open_weights,
    own_share,
    yaml_says_velocity,
)
from dreambooth_tools.utils.basics import DTYPES, Tensors, hash_of
from dreambooth_tools.utils.console import format_first_few
from dreambooth_tools.utils.errors import UserError, as_user_error, require
from dreambooth_tools.utils.files import read_start
from dreambooth_tools.utils.flags import Conditions, lower_case, path_text, section, unless
from dreambooth_tools.utils.hub import (
    HubOptions,
    downloaded,
    hub_file,
    hub_id,
    local_file,
    model_names,
    names_a_file,
    still_published,
)
from dreambooth_tools.utils.parser import MAX_CONFIG_BYTES

if TYPE_CHECKING:
    from dreambooth_tools.models.families.base import Family
    from dreambooth_tools.models.families.common import Distillation


SCHEDULER_CONFIG = "scheduler/scheduler_config.json"

USUAL_STEPS = 25
INT8 = ("int8_weight_only", "int8")  # the choices of --quantize that need no bitsandbytes

LOCAL_MODEL: Conditions = {"on a local model": lambda args: Path(args.pretrained_model_name_or_path).exists()}
SINGLE_FILE: Conditions = {"on a .safetensors base": lambda args: names_a_file(args.pretrained_model_name_or_path)}
NO_SINGLE_FILE: Conditions = {
    "unless the base is a .safetensors file": lambda args: not names_a_file(args.pretrained_model_name_or_path)
}

model_flag = section("Model")
quantizing_flag = section("Speed and memory", resume="tolerate")


@dataclass(frozen=True)
class ModelOptions(HubOptions):
    single_file_config: str | None = model_flag(
        path_text,
        None,
        "The folder or Hub id with the configs and the parts that a base model in one file lacks.",
        idle=NO_SINGLE_FILE,
        resume="tolerate",
    )
    pretrained_vae_model_name_or_path: str | None = model_flag(path_text, None, "Another VAE: Hub id, folder or file.")
    clip_l: str | None = model_flag(path_text, None, "A .safetensors file in place of the base model's CLIP-L.")
    clip_g: str | None = model_flag(path_text, None, "A .safetensors file in place of the base model's CLIP-G.")
    t5xxl: str | None = model_flag(path_text, None, "A .safetensors file in place of the base model's T5.")
    prediction_type: str | None = model_flag(
        ["epsilon", "v_prediction"], None, "What the base model predicts. Default: as its files or its output tell."
    )
    zero_terminal_snr: bool = model_flag(bool, False, "The base model ends in pure noise, whatever its files say.")
    distilled: bool | None = model_flag(bool, None, "Whether a Z-Image model is Turbo. Default: as its files tell.")
    quantize: str | None = quantizing_flag(
        ["int8_weight_only", "int8", "4bit", "8bit"],
        None,
        "Quantize the frozen denoiser to save VRAM. int8 multiplies in 8 bits too, for speed under --compile.",
        excludes=["full_finetune", "bnb_quantization_config_path"],
    )
    int8_rotation: bool = quantizing_flag(
        bool,
        True,
        "Rotate each layer's inputs before --quantize int8 rounds them, so that a few large ones spoil no others.",
        idle=unless("quantize", "int8"),
    )
    bnb_quantization_config_path: str | None = quantizing_flag(
        path_text,
        None,
        "A JSON file of BitsAndBytesConfig's arguments, in place of --quantize.",
        excludes=["full_finetune"],
    )
    pretrained_model_name_or_path: str = ""
    revision: str | None = None
    variant: str | None = None
    tokenizer_name: str | None = None
    mixed_precision: str | None = None
    prior_generation_precision: str | None = None
    enable_xformers_memory_efficient_attention: bool = False
    full_finetune: bool = False
    use_dora: bool = False
    blocks_to_swap: int = 0

    @property
    def stores_int8(self) -> bool:
        """Whether the denoiser is quantized as it loads, and not by bitsandbytes."""
        return self.quantize in INT8

    @property
    def compute_dtype(self) -> torch.dtype:
        return DTYPES.get(self.mixed_precision or "no", torch.float32)

    @property
    def dtype(self) -> torch.dtype:
        """The precision that the base is loaded in."""
        return torch.float32 if self.full_finetune else self.compute_dtype

    @property
    def class_image_dtype(self) -> torch.dtype:
        if self.prior_generation_precision:
            return DTYPES.get(self.prior_generation_precision, torch.float32)
        return self.dtype


class ModelSource:
    """It works each fact out when that is first asked for, and reads no weights but for the fingerprint."""

    def __init__(self, options: ModelOptions, families: Sequence[type[Family]]) -> None:
        self.options = options
        self.families = families
        self.name = options.pretrained_model_name_or_path
        self.is_single_file = names_a_file(self.name)

    def with_options(self, options: ModelOptions) -> ModelSource:
        return self if options == self.options else ModelSource(options, self.families)

    def loading(self) -> AbstractContextManager[None]:
        """Report a failure to load the base as the user's to mend."""
        source = self.options.single_file_config or self.name
        if_gated = "is gated, accept its terms and set HF_TOKEN."
        if still_published(source) != source:
            remedy = f"{source} has been withdrawn. Give its copy, {still_published(source)}."
        elif self.is_single_file:
            remedy = (
                "Give --single_file_config a folder or Hub id of the same family, with the parts that the file lacks."
            )
            if self.options.single_file_config:
                remedy += f" If {source} {if_gated}"
        else:
            remedy = f"Check the path or Hub id, --revision and --variant. If it {if_gated}"
        return as_user_error(f"Cannot load {BASE_FLAG} {self.name}", remedy)

    # ---- Where it is

    @cached_property
    def file(self) -> WeightFile:
        """The base, if it is one file."""
        return inspect_file(self.name, self.options)

    @cached_property
    def repository(self) -> str:
        """The folder or Hub id with the configs, and with whatever no file replaces."""
        if not self.is_single_file:
            return local_file(self.name, BASE_FLAG, self.options)
        if self.options.single_file_config:
            return self.options.single_file_config
        from diffusers.loaders.single_file_utils import fetch_diffusers_config

        return still_published(fetch_diffusers_config(self.file.tensors)["pretrained_model_name_or_path"])

    @property
    def revision(self) -> str | None:
        return None if self.is_single_file else self.options.revision

    @cached_property
    def commit(self) -> str | None:
        """The repository's present one. Given that, the Hub's client asks for no file that it already has."""
        if Path(self.repository).is_dir():
            return None
        options = self.options
        with self.loading():
            index = downloaded(
                self.repository, "model_index.json", self.revision, options.hub_token, options.cache_folder
            )
        return index.parent.name

    @property
    def hub_keywords(self) -> dict[str, Any]:
        """The arguments that fetch from the repository."""
        return self.options.hub_keywords | {"revision": self.commit}

    def pipeline_file(self, name: str) -> Path:
        """A local copy of one of the pipeline's small files."""
        if Path(self.repository).is_dir():
            return Path(self.repository, name)
        return Path(huggingface_hub.hf_hub_download(self.repository, name, **self.hub_keywords))

    # ---- Its components

    def read_json(self, name: str) -> dict[str, Any]:
        with self.loading():
            return dict(json.loads(read_start(self.pipeline_file(name), MAX_CONFIG_BYTES)))

    @cached_property
    def index(self) -> dict[str, Any]:
        """The pipeline's model_index.json."""
        require("diffusers.pipelines.pipeline_utils", "diffusers", "Loading a base")  # a broken package is named first
        files = sorted(Path(self.repository).glob("*.safetensors"))
        if files and not Path(self.repository, "model_index.json").exists():
            remedy = f"If its model is one file, name that: {format_first_few(files)}."
            raise UserError(f"{self.repository} has no model_index.json. {remedy}")
        return self.read_json("model_index.json")

    @property
    def component_names(self) -> list[str]:
        """The components that the index lists and does not leave empty."""
        return [name for name, entry in self.index.items() if isinstance(entry, list) and entry[0]]

    def class_and_config_folder(self, component: str) -> tuple[Any, str]:
        """A component's class, and a local folder with its config."""
        import diffusers
        import transformers

        with self.loading():
            library, class_name = self.index[component]
            folder = self.pipeline_file(f"{component}/config.json").parent
            return getattr(transformers if library == "transformers" else diffusers, class_name), str(folder)

    def load_tokenizer(self, component: str) -> Any:
        import transformers

        with self.loading():
            kind = getattr(transformers, self.index[component][1])
            return kind.from_pretrained(self.repository, subfolder=component, **self.hub_keywords)

    def component_config(self, component: str) -> dict[str, Any]:
        """The config of one of diffusers' components."""
        model_class, folder = self.class_and_config_folder(component)
        with self.loading():
            return model_class.load_config(folder)

    @cached_property
    def denoiser_config(self) -> dict[str, Any]:
        return self.component_config(self.family.denoiser_name)

    def placeholder(self, component: str, dtype: torch.dtype = torch.float32) -> Any:
        """A component of the right shapes that takes no memory. Unlike meta tensors, its weights read as zeros."""
        import transformers

        model_class, folder = self.class_and_config_folder(component)
        with self.loading(), accelerate.init_empty_weights():
            if issubclass(model_class, transformers.PreTrainedModel):
                model = model_class(model_class.config_class.from_pretrained(folder))
            else:
                model = model_class.from_config(model_class.load_config(folder))
        zeros = {name: torch.zeros((), dtype=dtype).expand(weight.shape) for name, weight in model.named_parameters()}
        model.load_state_dict(zeros, strict=False, assign=True)
        return model.requires_grad_(False)

    @cached_property
    def blank_denoiser(self) -> Any:
        """A placeholder for looking at, which must not be changed."""
        return self.placeholder(self.family.denoiser_name)

    @property
    def components_in_file(self) -> list[str]:
        """Those that a base in one file gives, the denoiser first. A transformer's encoders are in `encoder_files`."""
        family = self.family
        if family.denoiser_name == "unet":
            return ["unet", *(name for name in COMPONENT_PREFIXES if has_component(self.file.tensors, name))]
        has_vae = family.encoder_flags and has_component(self.file.tensors, "vae")  # diffusers converts no later one's
        return [family.denoiser_name, "vae"] if has_vae else [family.denoiser_name]

    @cached_property
    def encoder_files(self) -> dict[str, str]:
        """By their components: the files that are given, or else the base's own if it holds one unquantized."""
        files = {}
        for name, flag in self.family.encoder_flags.items():
            own = own_share(self.file.tensors, flag) if self.is_single_file else {}
            is_in_base = len(own) > 2 and not any(re.search(SCALED_FP8, key) for key in own)  # a stub has one or two
            files[name] = getattr(self.options, flag) or (self.name if is_in_base else None)
        return {name: file for name, file in files.items() if file}

    def encoder_tensors(self, component: str, needs_values: bool = False) -> Tensors:
        """An encoder file's tensors under the encoder's own names, once they are known to make all of it."""
        flag = self.family.encoder_flags[component]
        file = self.encoder_files[component]
        is_the_base = file == self.name
        if is_the_base and not needs_values:
            stored = self.file.tensors
        else:
            stored, _ = open_weights(file, f"--{flag}", self.options)
        stored = own_share(stored, flag) or stored
        if any(re.search(SCALED_FP8, key) for key in stored):
            raise UserError(f"--{flag} {file} is scaled FP8 or the like. {USE_UNQUANTIZED}.")
        stored = {re.sub(COMFYUI_PREFIX, "", key).removeprefix("text_model."): stored[key] for key in stored}

        tensors = {}
        missing = []
        for name, weight in self.placeholder(component).state_dict().items():
            own_name = "shared.weight" if name == "encoder.embed_tokens.weight" else name.removeprefix("text_model.")
            found = stored.get(own_name)
            if found is None and (flag, name) == ("clip_l", "text_projection.weight"):  # SD 3 has none there
                found = torch.eye(*weight.shape)
            if found is not None and found.shape == weight.shape:
                tensors[name] = found
            else:
                missing.append(own_name)
        names = format_first_few(missing)
        if missing and is_the_base:
            raise UserError(f"The {component} in {file} lacks {names}. Give its own file to --{flag}.")
        if missing:
            problem = f"--{flag} {file} is not this base's {component}: it lacks, at their sizes, {names}"
            raise UserError(f"{problem}. Give that encoder's file, or remove the flag to take the base's own.")
        return tensors

    # ---- What it is

    def pipeline_name(self) -> str:
        """That of a whole SD or SDXL model in one file, or else the one in the index."""
        if self.is_single_file:
            tensors = self.file.tensors
            check_is_a_base(self.name, tensors)
            if has_component(tensors, "text_encoder"):
                is_xl = has_component(tensors, "text_encoder_2")
                return "StableDiffusionXLPipeline" if is_xl else "StableDiffusionPipeline"
            if not self.options.single_file_config:
                remedy = "Give --single_file_config the folder or Hub id of its family, for the other parts."
                raise UserError(
                    f"{self.name} is not a whole SD or SDXL model; it may be a transformer alone. {remedy}"
                )
        if "EDM" in str(self.index.get("scheduler")):
            raise UserError(f"{self.repository} is an EDM model, which is not supported. Choose another base.")
        return str(self.index.get("_class_name"))

    @cached_property
    def family(self) -> type[Family]:
        """Of two families for one pipeline, the later is taken."""
        by_pipeline = {family.pipeline: family for family in self.families}
        name = self.pipeline_name()
        if name not in by_pipeline:
            kind = f"an inpainting model ({name})" if re.search("Inpaint|Fill", name) else f"a {name}"
            raise UnknownFamily(
                f"{self.repository} is {kind}, which is not supported. Choose a base among {', '.join(by_pipeline)}."
            )
        return by_pipeline[name]

    @property
    def foreign_flags(self) -> set[str]:
        """The flags that only other families read."""
        own = self.family.flags | ({"output_kohya_format"} if self.options.use_dora else set())
        return {flag for other in self.families for flag in other.flags} - own

    @cached_property
    def distillation(self) -> Distillation | None:
        return self.family.distillation(self)

    @property
    def usual_sampling(self) -> tuple[int, float]:
        """The steps and the guidance that it generates with."""
        if self.distillation:
            return self.distillation.steps, self.distillation.guidance
        return USUAL_STEPS, self.family.guidance

    @cached_property
    def native_resolutions(self) -> list[int]:
        """The sizes in pixels that it was made for. A transformer's configs do not say, but its index may."""
        if self.family.denoiser_name != "unet":
            return self.index.get("_resolutions", [512, 768, 1024])
        side = self.denoiser_config["sample_size"]
        if "vae" not in self.index:
            return [side]
        if Version(self.denoiser_config.get("_diffusers_version", "1")) < Version("0.9"):
            side = max(side, 64)  # misstated, as the pipeline knows too
        halvings = len(self.component_config("vae")["block_out_channels"]) - 1
        return [side * 2**halvings]

    def is_called(self, pattern: str) -> bool:
        """Whether its name matches, or that of the pipeline which a single file is given."""
        names = model_names(self.name)
        if self.is_single_file and self.options.single_file_config:
            names += model_names(self.options.single_file_config)
        return any(re.search(pattern, name, re.IGNORECASE) for name in names)

    @cached_property
    def own_names(self) -> list[str]:
        """What a local copy says that it is, or was made from: in its header, configs, card or git remote."""
        base = Path(self.name)
        if base.is_file():
            _, header = open_weights(self.name, BASE_FLAG, self.options)
            return [header[key] for key in ("modelspec.title", "modelspec.architecture", "name") if key in header]
        denoiser = self.family.denoiser_name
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

    @cached_property
    def fingerprint(self) -> int:
        """Of a base on the Hub, its place there. Of a local one, its weights."""
        repository = hub_id(self.name)
        if not repository:
            return fingerprint_of_weights(Path(self.name), self.options)
        file = hub_file(self.name) or {"filename": None, "revision": self.options.revision}
        return hash_of(repository.casefold(), file["filename"], file["revision"] or "main")

    # ---- What it predicts

    @cached_property
    def recorded_predictions(self) -> dict[str, str]:
        """What a single file predicts, by each record that says so: the most deliberate first."""
        tensors, header = open_weights(self.name, BASE_FLAG, self.options)
        says_velocity = {
            "its v_pred marker": True if "v_pred" in tensors else None,
            "its YAML file": yaml_says_velocity(self.name, self.options),
            "its header": header_says_velocity({key: lower_case(value) for key, value in header.items()}),
        }
        kinds = {True: "v_prediction", False: "epsilon"}
        return {record: kinds[answer] for record, answer in says_velocity.items() if answer is not None}

    def scheduler_settings_in_file(self, with_prediction: bool) -> dict[str, Any]:
        """Those that a single file records in its markers, its header or its YAML file."""
        tensors, header = open_weights(self.name, BASE_FLAG, self.options)
        settings: dict[str, Any] = {}
        if "ztsnr" in tensors or lower_case(header.get("ss_zero_terminal_snr", "")) == "true":
            settings["rescale_betas_zero_snr"] = True
        if with_prediction and self.recorded_predictions:
            settings["prediction_type"] = next(iter(self.recorded_predictions.values()))
        return settings

    def identity(self) -> dict[str, Any]:
        """What a checkpoint stores of it. Two local bases may differ in nothing but what they predict."""
        if not Path(self.name).exists():
            return {"base": self.fingerprint, "predicts": None}
        settings = {}
        with suppress(UserError):  # loading it reports that
            settings = (
                self.scheduler_settings_in_file(True) if self.is_single_file else self.read_json(SCHEDULER_CONFIG)
            )
        predicts = [settings.get("prediction_type"), bool(settings.get("rescale_betas_zero_snr"))]
        return {"base": self.fingerprint, "predicts": predicts}


class UnknownFamily(UserError):
    """No family has the base's pipeline. A side command adds how to give it one."""
