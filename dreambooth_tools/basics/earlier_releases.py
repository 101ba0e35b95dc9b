"""Recognising a run's files in a folder without a manifest."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import yaml

from dreambooth_tools.basics.definitions import MIB
from dreambooth_tools.basics.errors import UserError
from dreambooth_tools.basics.files import read_png_text, read_start, read_text

SIGNATURE = "train_dreambooth_lora.py"  # in the header of each file of tensors
CARD_MARK = "<!-- Written by train_dreambooth_lora.py, which replaces this file on its next run. -->"
# What a PNG's "Software" says: of a comparison sheet, and of any other picture that holds no settings.
SHEET_MARK = "dreambooth-compare"
PICTURE_MARK = "train-dreambooth-lora"
CONFIG_NAMES = ("config.yaml", "run_config.yaml", "run_config_2.yaml")


def read_run_config(path: Path) -> dict[str, Any]:
    """The options in a file, if a run wrote it. Unlike a config that a person writes, that has every flag."""
    with suppress(UserError, yaml.YAMLError, ValueError, RecursionError):
        options = yaml.safe_load(read_text(path, MIB))
        if isinstance(options, dict) and len(options) > 100 and "instance_prompt" in options:
            return options
    return {}


def has_signature(path: Path) -> bool:
    """Whether the header of a safetensors file says that this script wrote it."""
    with suppress(OSError, safetensors.SafetensorError):
        with safetensors.safe_open(path, "pt") as file:
            header = file.metadata() or {}
        is_format_1 = re.fullmatch(r'{"step": \d+}', header.get("training_info", ""))  # it has no signature
        return header.get("written_by") == SIGNATURE or bool(is_format_1)
    return False


def is_generated_picture(path: Path) -> bool:
    """Whether a PNG holds the settings that samples and class images are saved with."""
    return "lora_scale" in read_png_text(path)


def looks_like_ours(path: Path) -> bool:
    """Whether a file or folder that has one of a run's names has that content too."""
    with suppress(OSError):
        if path.suffix == ".safetensors":
            return has_signature(path)
        if path.suffix == ".md":
            return CARD_MARK.encode() in read_start(path, MIB)
        if path.suffix == ".yaml":
            return bool(read_run_config(path))
        if path.suffix == ".png" and path.name != "progress.png":
            return is_generated_picture(path)
        return is_plausible_beside_a_run(path)
    return False


def is_plausible_beside_a_run(path: Path) -> bool:
    """For files without a mark: whether they look right, and stand beside a run's config, model card or LoRA."""
    folder = path.parent
    configs = [read_run_config(folder / name) for name in CONFIG_NAMES]
    marked = [folder / "README.md", folder / "model_card.md", *folder.glob("*.safetensors")]
    if not any(configs) and not any(looks_like_ours(other) for other in marked):
        return False
    if path.name == "progress.png":
        return read_png_text(path).get("Software", "").startswith(("Matplotlib", PICTURE_MARK))
    if path.name == "metrics.jsonl":
        return read_start(path, 8) in (b"", b'{"step":')
    if path.is_dir() or path.name == "model_index.json":  # the parts of a pipeline
        return any(config.get("full_finetune") for config in configs)
    return True
