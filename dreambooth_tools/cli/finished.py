"""What the commands that generate share: the options of a finished run or of a base alone, and a sampler for them."""

import argparse
import os
import runpy
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any, Self

from dreambooth_tools.adapters.adapter import AdapterOptions
from dreambooth_tools.adapters.layouts import PEFT_CONFIG
from dreambooth_tools.adapters.model import TrainedModel
from dreambooth_tools.adapters.reading import (
    EXTRA_PARAMETERS,
    adapted_layers,
    as_lora,
    leave_out_weights,
    lora_file,
    read_whole_lora,
)
from dreambooth_tools.cli.defaults import in_working_precision, warn_of_foreign_flags, with_family_defaults
from dreambooth_tools.cli.flags import LIBRARY_OPTIONS, add_library_flags
from dreambooth_tools.cli.job import in_launchers_precision, start_accelerator
from dreambooth_tools.data.listing import is_sheet
from dreambooth_tools.data.options import DataOptions
from dreambooth_tools.memory.plan import MemoryLog, can_limit_memory, gpu_meter
from dreambooth_tools.models.comfyui import find_parts
from dreambooth_tools.models.families import BUILT_IN_FAMILIES
from dreambooth_tools.models.families.base import Family
from dreambooth_tools.models.families.common import Sample
from dreambooth_tools.models.loading import load_family
from dreambooth_tools.models.machine import check_machine, prefers_fp16_files
from dreambooth_tools.models.options import ModelOptions
from dreambooth_tools.models.source import ModelSource, UnknownFamily
from dreambooth_tools.models.weight_files import open_weights
from dreambooth_tools.sampling.sampler import Sampler
from dreambooth_tools.sampling.samples import SamplingOptions
from dreambooth_tools.sampling.scores import DEFAULT_SUBJECT_MODEL, ScoreOptions
from dreambooth_tools.training.folder import RunFolder, configs_in, read_state, states_in
from dreambooth_tools.utils import manifest
from dreambooth_tools.utils.basics import Tensors
from dreambooth_tools.utils.console import say, warn
from dreambooth_tools.utils.devices import best_precision, usual_device
from dreambooth_tools.utils.errors import UserError, as_user_error, require
from dreambooth_tools.utils.flags import BATCH_SIZE, path_text, up_to
from dreambooth_tools.utils.hub import local_file
from dreambooth_tools.utils.manifest import read_run_config
from dreambooth_tools.utils.parser import Args, Parser, make_options, parse_pairs, read_config

# The trainer's flags that may be given anew.
LOADING_FLAGS = (
    "pretrained_model_name_or_path",
    "revision",
    "variant",
    "single_file_config",
    "pretrained_vae_model_name_or_path",
    "clip_l",
    "clip_g",
    "t5xxl",
    "text_encoder",
    "find_parts",
    "high_noise_model",
    "prediction_type",
    "zero_terminal_snr",
    "clip_skip",
    "max_sequence_length",
    "distilled",
    "cache_dir",
    "mixed_precision",
    "gpu_memory_gb",
    "quantize",
    "sample_batch_size",
    "allow_partial_lora",
)
OVERRIDABLE_FLAGS = (
    *LOADING_FLAGS,
    "instance_data_dir",
    "subject_score_model",
    "prompt_score_model",
    "class_prompt",
    "num_validation_images",
    "validation_negative_prompt",
    "validation_sampler",
    "validation_inference_steps",
    "validation_guidance_scale",
    "validation_height",
    "validation_width",
    "validation_seed",
    "validation_image",
    "validation_images",
)
FOR_SAMPLING = {
    "hub_token": None,
    "report_to": "none",
    "validation_lora_scale": 1.0,
    "prior_generation_precision": None,
    "gradient_accumulation_steps": 1,
    "local_rank": -1,
    "allow_tf32": False,
}
FAMILY_HELP = "A Python file of yours that defines the base model's Family. It is run, as an import would run it."


def sampling_parser() -> Parser:
    """The library's flags, and those of the script's that may be given anew."""
    parser = Parser()
    add = parser.section("The script's")
    add("--pretrained_model_name_or_path", path_text, None, "")
    add("--revision", str, None, "")
    add("--variant", str, None, "")
    add("--instance_data_dir", path_text, None, "")
    add("--class_prompt", str, None, "")
    add("--num_validation_images", up_to(1000), 4, "")
    add("--sample_batch_size", BATCH_SIZE, 4, "")
    add("--validation_images", list, None, "", type=path_text)
    add("--mixed_precision", ["no", "fp16", "bf16"], None, "")
    add_library_flags(parser)
    return parser


def parse_with_overrides(
    parser: Parser, argv: Sequence[str] | None, allowed: Sequence[str], purpose: str
) -> argparse.Namespace:
    """A command's own options, with those of the trainer's that were given in `overrides`."""
    parser.add_argument("--family", type=path_text, action="append", metavar="FILE", help=FAMILY_HELP)
    args, rest = parser.parse_known_args(argv)
    for word in rest:
        name = word.partition("=")[0]
        if name.startswith("--") and name.removeprefix("--") not in allowed:
            raise UserError(f"{name} has no part in {purpose}. Remove it, or see --help.")
    args.overrides = sampling_parser().parse_given(rest)
    return args


def families_from(programs: Sequence[str] | None) -> list[type[Family]]:
    """The built-in families, and those that some programs define. A run never names one: its folder runs no code."""
    families = list(BUILT_IN_FAMILIES)
    for program in programs or []:
        if not os.path.isfile(program):
            raise UserError(f"--family {program} is not a file. Give the Python file that defines the family.")
        sys.path.append(os.getcwd())  # a clone's script is found there, as under `python -m`
        names = runpy.run_path(program, run_name=Path(program).stem)
        own = [each for each in names.values() if isinstance(each, type) and issubclass(each, Family)]
        own = [each for each in own if each not in families and hasattr(each, "pipeline")]
        if not own:
            raise UserError(f"--family {program} defines no subclass of Family. Give the file that does.")
        families += own
    return families


def working_folder(run: Path, output_dir: str) -> Path | None:
    """Where the run was started: as far above it as its own relative name says, or else as its state records."""
    parts = Path(output_dir).parts
    here = run.resolve()
    if not Path(output_dir).is_absolute() and here.parts[len(here.parts) - len(parts) :] == parts:
        return Path(*here.parts[: len(here.parts) - len(parts)])
    for state in [run, *(folder for _, folder in reversed(states_in(run)))]:
        with suppress(OSError, ValueError, KeyError):
            return Path(read_state(state)["working_folder"])
    return None


def with_paths_of_the_run(args: Args, run: Path) -> Args:
    """Relative paths in a config mean what they meant in the folder that the run was started in."""
    start = working_folder(run, args.output_dir)
    if not start or start == Path.cwd():
        return args

    def found(name: str) -> str:
        return str(start / name) if os.path.exists(start / name) else name

    names = [name for name, flag in args.declared_flags.items() if flag.is_path] + ["tokenizer_name", "class_data_dir"]
    values = {name: getattr(args, name) for name in names if getattr(args, name)}
    paths = {name: list(map(found, own)) if isinstance(own, list) else found(own) for name, own in values.items()}
    return args.with_values(paths)


def read_run_options(run: Path) -> Args:
    """The options in a run's newest config."""
    config = max(configs_in(run), key=os.path.getmtime)
    parser = sampling_parser()
    of_the_script = {name: value for name, value in read_run_config(config).items() if name not in parser.flags}
    pairs = [(name, value) for name, value in read_config(config) if name in parser.flags]
    args = make_options(of_the_script | parser.defaults | parse_pairs(parser, pairs, str(config)), parser)
    if args.full_finetune:
        raise UserError(f"{run} is a --full_finetune, and has no LoRA. Its samples are in progress.png.")
    args = with_paths_of_the_run(args, run)
    return args.with_values(FOR_SAMPLING | {"gpu_memory_gb": args.gpu_memory_gb or "auto", "output_dir": str(run)})


def is_a_run(path: Path) -> bool:
    return path.is_dir() and not (path / PEFT_CONFIG).exists()


def run_around(file: Path) -> RunFolder | None:
    """The run that wrote a file, if the file still lies in its folder."""
    folder = manifest.output_folder_of(file)
    with suppress(UserError):
        if file.is_file() and configs_in(folder) and (manifest.is_ours(file) or manifest.is_saved_state(folder)):
            return RunFolder.find(folder)
    return None


def find_lora(name: str, flag: str, options: AdapterOptions, step: int | None = None) -> tuple[str, Path]:
    """What a LoRA is called, and its file: of a run, that of its best step or of the one that is given."""
    path = Path(local_file(name, flag, options))
    if step and not is_a_run(path):
        raise UserError(f"--step chooses among the steps of a run, and {name} is none. Remove it.")
    if not path.is_dir():
        with as_user_error(f"Cannot read {flag} {name}", "Check the path."):
            path.stat()
        return path.stem, path
    if not (is_a_run(path) and (configs_in(path) or configs_in(path.resolve().parent))):
        return path.resolve().name, lora_file(str(path), flag, options)
    run = RunFolder.find(path)
    is_within_a_run = not configs_in(path) or (path / "state.json").exists()
    if is_within_a_run and not step and (path / run.names.lora).is_file():
        return run.path.resolve().name, path / run.names.lora
    return run.path.resolve().name, run.files_of_step(step or run.best_step())[run.names.lora]


def check_sheet_path(path: Path) -> None:
    if path.suffix.lower() != ".png" or (os.path.lexists(path) and not is_sheet(path)):
        raise UserError(f"{path} is no PNG's name, or is taken by what is no sheet. Choose another --output.")
    with as_user_error(f"Cannot write {path}", "Choose another --output."):
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()


def with_base(args: Args, families: Sequence[type[Family]]) -> ModelSource:
    source = ModelSource(ModelOptions.of(args), families)
    try:
        source.family  # noqa: B018
    except UnknownFamily as error:
        raise UserError(f"{error} For a family of your own, give its Python file to --family.") from None
    return source


class SamplingJob:
    """A base and a way of sampling, checked before the base loads. `overrides` are the trainer's flags, given anew."""

    def __init__(self, args: Args, overrides: dict[str, Any], families: Sequence[type[Family]]) -> None:
        source = with_base(args, families)
        self.family = source.family
        if "pretrained_model_name_or_path" in overrides:  # a run's own config has what was found for it
            args = args.with_values(find_parts(source, {}))
        self.device = usual_device()
        args = self.with_picture_checked(args)
        warn_of_foreign_flags(overrides, source)
        self.args = with_family_defaults(args.with_values({"experts": None}), source).as_frozen()  # both draw
        self.overrides = overrides
        self.source = source.with_options(ModelOptions.of(self.args))
        self.options = SamplingOptions.of(self.args)
        self.data = DataOptions.of(self.args)
        self.adapter = AdapterOptions.of(self.args)

    @classmethod
    def of_run(cls, run: RunFolder, overrides: dict[str, Any], families: Sequence[type[Family]]) -> Self:
        """With the run's base and its way of sampling, unless the user has changed them."""
        of_the_run = read_run_options(run.path)
        args = of_the_run.with_values(overrides)
        if "pretrained_model_name_or_path" in overrides:  # what belongs to the run's base stays behind
            args = args.with_values(dict.fromkeys(["revision", "variant", "prediction_type", "distilled"]) | overrides)
            source = with_base(args, families)
            was_distilled = False
            with suppress(UserError):  # the run's base may be gone, which is one reason to name another
                was_distilled = bool(source.with_options(ModelOptions.of(of_the_run)).distillation)
            if source.distillation or was_distilled:  # such as Krea 2 Turbo, which samples in its own way
                steps, guidance = source.usual_sampling
                args = args.with_values(
                    {"validation_inference_steps": steps, "validation_guidance_scale": guidance} | overrides
                )
                way = f"in {args.validation_inference_steps} steps at guidance {args.validation_guidance_scale:g}"
                say(f"This base is {'distilled' if source.distillation else 'not distilled'}, and is sampled {way}.")
        if not (DataOptions.of(args).has_pairs or args.subject_score_model):
            args = args.with_values({"subject_score_model": DEFAULT_SUBJECT_MODEL})
        return cls(args, overrides, families)

    @classmethod
    def of_base(cls, overrides: dict[str, Any], families: Sequence[type[Family]]) -> Self:
        """For a base alone: its own size, and the precision and files that the preset would take."""
        parser = sampling_parser()
        defaults = {each.name: each.default for options in LIBRARY_OPTIONS for each in fields(options)}
        args = make_options(defaults | parser.defaults | FOR_SAMPLING | {"gpu_memory_gb": "auto"} | overrides, parser)
        source = with_base(args, families)
        precision = args.mixed_precision or best_precision(usual_device(), source.family.works_in_fp16)
        sides = (args.validation_width, args.validation_height)
        values = {
            "mixed_precision": precision,
            "variant": "fp16" if args.variant is None and prefers_fp16_files(source, precision) else args.variant,
            "resolution": max(sides if all(sides) else source.native_resolutions),
            "use_aspect_ratio_buckets": True,  # so that an edit keeps the shape of its reference
        }
        return cls(args.with_values(values), overrides, families)

    def with_picture_checked(self, args: Args) -> Args:
        """The options, if the base gets the picture that it needs and no other."""
        family = self.family
        flags = "--validation_image (--reference, for dreambooth-generate)"
        if family.enlarges:
            pictures = args.validation_image or args.validation_images
            if not pictures:
                raise UserError(f"A {family.pipeline} enlarges a picture. Give one with {flags}.")
            args = args.with_values({"validation_images": pictures, "validation_image": None})
        if args.validation_image and family.references == "none":
            raise UserError(f"A {family.pipeline} cannot edit a picture. Remove {flags}, or choose another base.")
        has_pairs = DataOptions.of(args).has_pairs
        if (has_pairs or family.references == "required") and not SamplingOptions.of(args).has_pictures_to_edit:
            raise UserError(f"An edit is sampled on a picture. Give one with {flags}.")
        if has_pairs and (ScoreOptions.of(args).subject_model or args.prompt_score_model):
            raise UserError("The scores mean nothing for an edit. Remove the flag that names their model.")
        if family.has_processor:
            require("torchvision", "torchvision", f"A {family.pipeline}")
        return args

    def start(self) -> None:
        """Find the device, and check that the base can be loaded for it."""
        accelerator = start_accelerator(self.args)
        self.device = accelerator.device
        args = in_working_precision(in_launchers_precision(self.args, accelerator), self.family, self.device)
        self.args = args.as_frozen()
        self.source = self.source.with_options(ModelOptions.of(args))
        if "gpu_memory_gb" in self.overrides and not can_limit_memory(self.device):
            warn(f"--gpu_memory_gb has no effect on {self.device.type}.")
        check_machine(self.source, self.device)

    def check_extra_parameters(self, folder: Path) -> None:
        path = folder / EXTRA_PARAMETERS
        if path.exists():
            keys = list(open_weights(str(path), "the run's", self.adapter)[0])
            problem = f"Only the run's own hook can place the weights in {path}"
            leave_out_weights(keys, problem, "Use the program in the run's model card", self.adapter)

    def read_lora(self, file: Path, flag: str) -> Tensors:
        """A file that mixes the two kinds is drawn as a LoRA."""
        lora = read_whole_lora(file, flag, self.source, self.adapter)
        return as_lora(lora, self.source) if any(".lora_A." in key for key in lora) else lora

    def load(self, lora: Tensors, samples: list[Sample]) -> tuple[TrainedModel, Sampler]:
        """The base with a LoRA, fitted to the device for these samples. The model takes other LoRAs of that shape."""
        in_denoiser, in_encoders = adapted_layers(lora, self.family)
        args = self.args.with_values({"train_unet": bool(in_denoiser), "train_text_encoder": bool(in_encoders)})
        family = load_family(
            self.source, args.as_frozen(), self.source.options.dtype, MemoryLog(gpu_meter, self.device)
        )
        family.read_long_prompts()
        model = TrainedModel(family, prompts=[])
        model.add_lora_like(lora)
        model.load_lora(lora)
        return model, Sampler.for_samples(family, samples, self.options.num_validation_images, model.eval())
