"""What a base predicts. diffusers does not read what a single file says of that."""

import inspect
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from dreambooth_tools.basics.definitions import Args
from dreambooth_tools.basics.errors import UserError, blame
from dreambooth_tools.basics.files import read_text
from dreambooth_tools.options.config import MAX_CONFIG_BYTES
from dreambooth_tools.options.parser import Parser
from dreambooth_tools.options.rules import is_single_file
from dreambooth_tools.options.types import lower_case
from dreambooth_tools.options.values import with_values
from dreambooth_tools.sources.addresses import local_file
from dreambooth_tools.sources.configs import SCHEDULER_CONFIG, read_json
from dreambooth_tools.sources.weight_files import BASE_FLAG, open_weights


def add_flags(parser: Parser) -> None:
    add = parser.section("Model")
    add("--prediction_type", ["epsilon", "v_prediction"], None, "What the model predicts. Default: as it says.")
    add("--zero_terminal_snr", bool, False, "The base ends in pure noise, though its files do not say so.")


def original_config_path(args: Args) -> Path | None:
    """The YAML file beside a single file, where A1111 looks for its original config."""
    for suffix in (".yaml", ".yml"):
        name = re.sub(r"\.\w+(\?.*)?$", suffix, args.pretrained_model_name_or_path)
        with suppress(UserError):  # most files on the Hub have none
            path = Path(local_file(name, BASE_FLAG, args))
            if path.is_file():
                return path
    return None


def yaml_says_velocity(args: Args) -> bool | None:
    path = original_config_path(args)
    if not path:
        return None
    with blame(f"Cannot parse {path}", "Mend it, or say what the base predicts with --prediction_type."):
        config = yaml.safe_load(read_text(path, MAX_CONFIG_BYTES))
    with suppress(KeyError, TypeError, AttributeError):  # then it is some other tool's file
        model = config["model"]["params"]
        if "denoiser_config" in model and "parameterization" not in model:  # SDXL's form
            return "VScaling" in model["denoiser_config"]["params"]["scaling_config"]["target"]
        return model.get("parameterization") == "v"
    return None


def header_says_velocity(header: dict[str, str]) -> bool | None:
    for key in ("modelspec.prediction_type", "ss_v_parameterization", "modelspec.architecture"):
        value = header.get(key, "")
        if re.search("^v|^true|v2-768-v", value):
            return True
        if re.search("^eps|^false|v2-512", value):
            return False
    return None


def recorded_predictions(args: Args) -> dict[str, str]:
    """What a single file predicts, by each record that says so: the most deliberate first."""
    tensors, header = open_weights(args.pretrained_model_name_or_path, BASE_FLAG, args)
    says_velocity = {
        "its v_pred marker": True if "v_pred" in tensors else None,
        "its YAML file": yaml_says_velocity(args),
        "its header": header_says_velocity({key: lower_case(value) for key, value in header.items()}),
    }
    kinds = {True: "v_prediction", False: "epsilon"}
    return {source: kinds[answer] for source, answer in says_velocity.items() if answer is not None}


def settings_in_file(args: Args) -> dict[str, Any]:
    """The scheduler's settings that a single file records in its markers, its header or its YAML file."""
    tensors, header = open_weights(args.pretrained_model_name_or_path, BASE_FLAG, args)
    settings: dict[str, Any] = {}
    if "ztsnr" in tensors or lower_case(header.get("ss_zero_terminal_snr", "")) == "true":
        settings["rescale_betas_zero_snr"] = True
    recorded = [] if args.prediction_type else list(recorded_predictions(args).values())
    if recorded:
        settings["prediction_type"] = recorded[0]
    return settings


def recorded_prediction(args: Args) -> list[object] | None:
    """What a local base's files say that it predicts. Two bases may differ in nothing else."""
    if not Path(args.pretrained_model_name_or_path).exists():
        return None
    settings = {}
    with suppress(UserError):  # loading it reports that
        is_file = is_single_file(args)
        settings = (
            settings_in_file(with_values(args, {"prediction_type": None}))
            if is_file
            else read_json(args, SCHEDULER_CONFIG)
        )
    return [settings.get("prediction_type"), bool(settings.get("rescale_betas_zero_snr"))]


def correct_scheduler(pipe: Any, args: Args) -> None:
    """Apply --prediction_type and what a single file says of itself."""
    import diffusers

    changes = {}
    if is_single_file(args) and "prediction_type" in pipe.scheduler.config:
        changes = settings_in_file(args)
    if args.prediction_type:
        changes["prediction_type"] = args.prediction_type
    ends_in_noise = changes.get("rescale_betas_zero_snr") or pipe.scheduler.config.get("rescale_betas_zero_snr")
    if ends_in_noise or args.zero_terminal_snr:
        changes |= {"rescale_betas_zero_snr": True, "timestep_spacing": "trailing"}
    if not changes:
        return
    scheduler_class = type(pipe.scheduler)
    if changes.keys() - inspect.signature(scheduler_class).parameters.keys():
        scheduler_class = diffusers.EulerDiscreteScheduler  # PNDM, the usual one of SD 1, has no zero terminal SNR
    pipe.scheduler = scheduler_class.from_config(pipe.scheduler.config, **changes)
