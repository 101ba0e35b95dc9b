"""sd-scripts' TOML files: the main one, and that of the data set."""

import json
import tomllib
from pathlib import Path
from typing import Any

from dreambooth_tools.basics.errors import blame
from dreambooth_tools.basics.files import read_text
from dreambooth_tools.foreign.common_rules import agreed
from dreambooth_tools.foreign.translation import Translation, as_list, is_on
from dreambooth_tools.options.config import MAX_CONFIG_BYTES

Keys = dict[str, Any]
OF_A_FOLDER = {
    *("image_dir", "num_repeats", "class_tokens", "is_reg", "conditioning_data_dir", "metadata_file"),
    *("resolution", "batch_size"),
    *("image_directory", "control_directory", "image_jsonl_file"),  # musubi-tuner's
}


def read_toml(path: Path) -> Keys:
    text = read_text(path, MAX_CONFIG_BYTES)
    with blame(f"Cannot parse {path}", "Mend it. A path with backslashes goes in 'single quotes'."):
        return dict(json.loads(text)) if path.suffix.lower() == ".json" else tomllib.loads(text)


def without_sections(tree: Keys) -> Keys:
    """Their names mean nothing."""
    keys: Keys = {}
    for name, value in tree.items():
        keys |= value if isinstance(value, dict) else {name: value}
    return keys


def read_subsets(keys: Keys) -> list[Keys]:
    """Each folder with its settings, of which the inner override the outer. musubi-tuner's have no subsets."""
    tree = read_toml(Path(keys["dataset_config"]).expanduser()) if keys.get("dataset_config") else keys
    subsets = []
    with blame("Cannot read dataset_config", "Give it [[datasets]], each with [[datasets.subsets]]."):
        for dataset in as_list(tree["datasets"]):
            outer = dict(tree.get("general", {})) | dict(dataset)
            subsets += [outer | dict(subset) for subset in as_list(outer.pop("subsets", [{}]))]
    return subsets


def with_dataset(job: Translation, keys: Keys) -> Keys:
    """The main file's keys under those that the data set's folders share, with the folders as `datasets`."""
    if not (keys.get("dataset_config") or keys.get("datasets")):
        return keys
    subsets = read_subsets(keys)
    of_subjects = [keys | subset for subset in subsets if not is_on(subset.get("is_reg"))] or [keys]
    shared = {}
    for key in sorted({key for subset in subsets for key in subset} - OF_A_FOLDER):
        values = [subset.get(key) for subset in of_subjects]
        if key == "caption_extension":  # the usual two are read anyway
            values = [value for value in values if value not in (None, ".txt", ".caption")]
        shared[key] = agreed(job, key, values)
    if "dataset_config" in job.typed:
        job.typed.add("datasets")
    return keys | shared | {"datasets": subsets}


def with_network_args(keys: Keys) -> Keys:
    """Each name=value of network_args as a key of its own."""
    pairs = [str(word).partition("=") for word in as_list(keys.pop("network_args", None)) if word]
    return keys | {f"network_args.{name.strip()}": value.strip("\"' ") for name, _, value in pairs}
