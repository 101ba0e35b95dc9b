"""A base model before it is loaded: where it is, what it consists of, its family, and what it predicts."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import accelerate
import huggingface_hub
import torch
from packaging.version import Version

from dreambooth_tools.models.gated import GATED, stand_in
from dreambooth_tools.models.options import EXPERTS, ModelOptions
from dreambooth_tools.models.part_files import EncoderFile, own_share
from dreambooth_tools.models.published import (
    DISTILLED_FLUX3,
    expert_named,
    models_of,
    other_experts_file,
    published_model,
)
from dreambooth_tools.models.weight_files import (
    BASE_FLAG,
    COMPONENT_PREFIXES,
    WeightFile,
    check_is_a_base,
    fingerprint_of_weights,
    has_component,
    header_says_velocity,
    inspect_file,
    open_weights,
    share_of,
    yaml_says_velocity,
)
from dreambooth_tools.utils.basics import Tensors, hash_of
from dreambooth_tools.utils.console import format_first_few
from dreambooth_tools.utils.errors import UserError, as_user_error, require
from dreambooth_tools.utils.files import read_start
from dreambooth_tools.utils.flags import lower_case
from dreambooth_tools.utils.hub import (
    Place,
    downloaded,
    hub_file,
    hub_id,
    local_file,
    model_names,
    names_a_file,
    snapshot_in,
    still_published,
)
from dreambooth_tools.utils.parser import MAX_CONFIG_BYTES

if TYPE_CHECKING:
    from dreambooth_tools.models.families.base import Family
    from dreambooth_tools.models.families.common import Distillation


INDEX = "model_index.json"
MODULAR_INDEX = "modular_model_index.json"
SCHEDULER_CONFIG = "scheduler/scheduler_config.json"

USUAL_STEPS = 25


class ModelSource:
    """It works each fact out when that is first asked for, and reads no weights but for the fingerprint."""

    def __init__(self, options: ModelOptions, families: Sequence[type[Family]]) -> None:
        self.options = options
        self.families = families
        self.name = snapshot_in(options.pretrained_model_name_or_path)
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
            remedy += f" If {self.options.single_file_config or 'its repository'} {if_gated}"
        else:
            remedy = f"Check the path or Hub id, --revision and --variant. If it {if_gated}"
        return as_user_error(f"Cannot load {BASE_FLAG} {self.name}", remedy)

    # ---- Where it is

    @cached_property
    def file(self) -> WeightFile:
        """The base, if it is one file."""
        return inspect_file(self.name, self.options)

    @cached_property
    def is_a_whole_unet_model(self) -> bool:
        """Whether it is one file of SD or SDXL, with its text encoders."""
        return (
            self.is_single_file
            and has_component(self.file.tensors, "text_encoder")
            and not models_of(self.file.tensors)
        )

    @cached_property
    def origin(self) -> str:
        """The folder or Hub id of its pipeline, as the user has named it or as a single file tells."""
        if not self.is_single_file:
            return local_file(self.name, BASE_FLAG, self.options)
        if self.options.single_file_config:
            return snapshot_in(self.options.single_file_config)
        if self.is_a_whole_unet_model:
            from diffusers.loaders.single_file_utils import fetch_diffusers_config

            return still_published(fetch_diffusers_config(self.file.tensors)["pretrained_model_name_or_path"])
        check_is_a_base(self.name, self.file.tensors)
        model = published_model(self.name, self.file.tensors)
        if not model:
            remedy = "Give --single_file_config the folder or Hub id of its family, for the other parts."
            raise UserError(
                f"{self.name} is no whole SD or SDXL model, and no transformer that is known here. {remedy}"
            )
        return model

    @cached_property
    def repository(self) -> str:
        """The folder or Hub id with the configs, and with whatever no file replaces."""
        if self.is_single_file and self.origin in GATED and not Path(self.origin).is_dir():
            try:
                self.find_index(self.origin)
            except UserError:
                with suppress(OSError):  # then the refusal itself is reported
                    return str(stand_in(self.origin, self.options))
        return self.origin

    @property
    def revision(self) -> str | None:
        return None if self.is_single_file else self.options.revision

    def find_index(self, repository: str) -> Path:
        """A local copy of an ordinary pipeline's index, or else of a modular one's."""
        options = self.options
        if Path(repository).is_dir():
            paths = [Path(repository, name) for name in (INDEX, MODULAR_INDEX)]
            return next((path for path in paths if path.exists()), paths[0])
        fetch = partial(downloaded, repository, revision=self.revision, token=options.hub_token)
        with self.loading():
            try:
                return fetch(filename=INDEX, cache_dir=options.cache_folder)
            except huggingface_hub.errors.EntryNotFoundError:
                with suppress(huggingface_hub.errors.EntryNotFoundError):
                    return fetch(filename=MODULAR_INDEX, cache_dir=options.cache_folder)
                raise

    @cached_property
    def index_file(self) -> Path:
        return self.find_index(self.repository)

    @property
    def commit(self) -> str | None:
        """The repository's present one. Given that, the Hub's client asks for no file that it already has."""
        return None if Path(self.repository).is_dir() else self.index_file.parent.name

    @property
    def hub_keywords(self) -> dict[str, Any]:
        """The arguments that fetch from the repository."""
        return self.options.hub_keywords | {"revision": self.commit}

    def place(self, folder: str = "") -> Place:
        return Place(self.repository, folder, self.commit, self.options)

    # ---- Its components

    def read_json(self, name: str) -> dict[str, Any]:
        with self.loading():
            return dict(json.loads(read_start(self.place().small_file(name), MAX_CONFIG_BYTES)))

    @cached_property
    def index(self) -> dict[str, Any]:
        """The pipeline's. A modular one's entries have a third value, which says where the component lies."""
        require("diffusers.pipelines.pipeline_utils", "diffusers", "Loading a base")  # a broken package is named first
        files = sorted(Path(self.repository).glob("*.safetensors"))
        if files and not self.index_file.exists():
            remedy = f"If its model is one file, name that: {format_first_few(files)}."
            raise UserError(f"{self.repository} has no {INDEX}. {remedy}")
        index = self.read_json(self.index_file.name)
        known = [family.pipeline for family in self.families]
        if index.get("_class_name") not in known:
            with suppress(UserError):  # it may have both
                modular = self.read_json(MODULAR_INDEX)
                index = modular if modular.get("_class_name") in known else index
        for entry in index.values():
            if isinstance(entry, list) and entry and isinstance(entry[-1], dict) and not entry[0]:
                has_place = entry[-1].get("pretrained_model_name_or_path") or entry[-1].get("repo")
                entry[:2] = (has_place and entry[-1].get("type_hint")) or (None, None)
        return index

    @property
    def component_names(self) -> list[str]:
        """The components that the index lists and does not leave empty, and that the family has a use for."""
        entries = {name: entry for name, entry in self.index.items() if isinstance(entry, list) and entry}
        names = [name for name, entry in entries.items() if isinstance(entry[0], str)]
        return [name for name in names if not name.startswith(self.family.unused_parts)]

    def place_of(self, component: str) -> Place:
        """A modular index may name another repository. A copy of it that has the folder itself goes by that."""
        entry = self.index[component]
        if len(entry) < 3:
            return self.place(component)
        own = self.place(entry[2].get("subfolder") or "")
        other = entry[2].get("pretrained_model_name_or_path") or entry[2].get("repo") or self.repository
        if other.casefold() == self.repository.casefold() or (own.folder and own.file_names()):
            return own
        return Place(other, own.folder, entry[2].get("revision"), self.options)

    def class_of(self, component: str) -> Any:
        import diffusers
        import transformers

        library, class_name = self.index[component][:2]
        return getattr(transformers if library == "transformers" else diffusers, class_name)

    def class_and_config_folder(self, component: str) -> tuple[Any, str]:
        """A component's class, and a local folder with its config."""
        with self.loading():
            return self.class_of(component), str(self.place_of(component).small_file("config.json").parent)

    def load_component(self, component: str, **options: Any) -> Any:
        with self.loading():
            place = self.place_of(component)
            return self.class_of(component).from_pretrained(place.repository, **place.keywords, **options)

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
        denoiser = self.family.denoiser_name
        others = COMPONENT_PREFIXES if denoiser == "unet" else ("vae", "text_conditioner")
        return [denoiser, *(name for name in others if share_of(name, self.file.tensors))]

    @cached_property
    def denoiser_files(self) -> dict[str, str]:
        """Of a base in one file: that one, or for Wan 2.2 the file of each expert."""
        if not self.family.other_denoisers:
            return {self.family.denoiser_name: self.name}
        expert = expert_named(self.name)
        if self.options.high_noise_model and expert != "high":
            return {EXPERTS["high"]: self.options.high_noise_model, EXPERTS["low"]: self.name}
        other = other_experts_file(self.name)
        if self.options.high_noise_model or not (expert and (hub_file(other) or Path(other).is_file())):
            remedy = f"Give {BASE_FLAG} the low-noise one, and --high_noise_model the other."
            raise UserError(f"Wan 2.2 is two files, and {self.name} does not lead to both. {remedy}")
        return {name: self.name if each == expert else other for each, name in EXPERTS.items()}

    @cached_property
    def encoder_files(self) -> dict[str, EncoderFile]:
        """By their components: the files that are given, or else the base's own if it holds one."""
        files = {}
        for name, flag in self.family.encoder_flags.items():
            own = own_share(self.file.tensors, flag) if self.is_single_file and not self.is_a_whole_unet_model else {}
            path = getattr(self.options, flag)
            if path:
                files[name] = EncoderFile.open(path, flag, name, self.options)
            elif len(own) > 2:  # a stub has one or two
                files[name] = EncoderFile(self.name, flag, name, own, is_the_base=True)
        return files

    @property
    def deepest_layer_read(self) -> int | None:
        """Of a language model whose layers the options choose."""
        layers = self.options.text_encoder_out_layers or self.family.defaults.get("text_encoder_out_layers")
        return max(layers) if layers and "text_encoder_out_layers" in self.family.flags else None

    def encoder_tensors(self, component: str) -> Tensors:
        """The shapes and types in an encoder's file, once they are known to make all of it."""
        file = self.encoder_files[component]
        placeholder = self.placeholder(component, self.options.dtype)
        return file.for_model(placeholder, file.tensors, self.deepest_layer_read)

    # ---- What it is

    def pipeline_name(self) -> str:
        """That of a whole SD or SDXL model in one file, or else the one in the index."""
        if self.is_single_file:
            check_is_a_base(self.name, self.file.tensors)
        if self.is_a_whole_unet_model:
            is_xl = has_component(self.file.tensors, "text_encoder_2")
            return "StableDiffusionXLPipeline" if is_xl else "StableDiffusionPipeline"
        if self.origin == DISTILLED_FLUX3 or self.index.get("_class_name") == "Flux3DistilledModularPipeline":
            remedy = f"Train on {DISTILLED_FLUX3}-base, whose LoRAs load there too."
            raise UserError(f"{self.name} is FLUX.3's distilled model, which is not supported. {remedy}")
        if "EDM" in str(self.index.get("scheduler")):
            raise UserError(f"{self.repository} is an EDM model, which is not supported. Choose another base.")
        return str(self.index.get("_class_name"))

    @cached_property
    def family(self) -> type[Family]:
        """Of two families for one pipeline, the later is taken."""
        name = self.pipeline_name()
        by_pipeline = {each.pipeline: each for each in self.families if each.pipeline != name or each.fits(self)}
        if name not in by_pipeline:
            kind = f"an inpainting model ({name})" if re.search("Inpaint|Fill", name) else f"a {name}"
            raise UnknownFamily(
                f"{self.repository} is {kind}, which is not supported. Choose a base among {', '.join(by_pipeline)}."
            )
        by_pipeline[name].check_diffusers()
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
            return self.index.get("_resolutions") or self.family.native_resolutions(self.denoiser_config)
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
        if self.is_single_file and not self.is_a_whole_unet_model:
            names += model_names(self.origin)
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
            (INDEX, r'"_name_or_path": *"([^"]+)'),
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
