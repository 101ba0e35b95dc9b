"""sd-scripts' TOML files, and the rules for the keys about photos and captions."""

import json
import math
import tomllib
from pathlib import Path
from typing import Any

from dreambooth_tools.convert import common_rules as common
from dreambooth_tools.convert.sd_scripts_keys import TABLE
from dreambooth_tools.convert.translation import Translation, as_list, check_backslashes, is_on
from dreambooth_tools.utils.basics import unique
from dreambooth_tools.utils.errors import as_user_error
from dreambooth_tools.utils.files import read_text
from dreambooth_tools.utils.flags import IMAGE_SIDE, REAL
from dreambooth_tools.utils.parser import MAX_CONFIG_BYTES

Keys = dict[str, Any]
MUSUBI = "musubi-tuner"
OF_A_FOLDER = {
    *("image_dir", "num_repeats", "class_tokens", "is_reg", "conditioning_data_dir", "metadata_file"),
    *("resolution", "batch_size", "dataset_number"),
    *("image_directory", "control_directory", "image_jsonl_file"),  # musubi-tuner's
}


def read_toml(path: Path) -> Keys:
    text = read_text(path, MAX_CONFIG_BYTES)
    with as_user_error(f"Cannot parse {path}", "Mend it. A path with backslashes goes in 'single quotes'."):
        tree = dict(json.loads(text)) if path.suffix.lower() == ".json" else tomllib.loads(text)
    check_backslashes(tree, path)
    return tree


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
    with as_user_error("Cannot read dataset_config", "Give it [[datasets]], each with [[datasets.subsets]]."):
        for number, dataset in enumerate(as_list(tree["datasets"])):
            outer = dict(tree.get("general", {})) | dict(dataset) | {"dataset_number": number}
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
        shared[key] = common.agreed(job, key, values)
    if "dataset_config" in job.typed:
        job.typed.add("datasets")
    inherited = {"caption_extension": keys["caption_extension"]} if keys.get("caption_extension") else {}
    return keys | shared | {"datasets": [inherited | subset for subset in subsets]}


def with_network_args(keys: Keys) -> Keys:
    """Each name=value of network_args as a key of its own."""
    pairs = [str(word).partition("=") for word in as_list(keys.pop("network_args", None)) if word]
    return keys | {f"network_args.{name.strip()}": value.strip("\"' ") for name, _, value in pairs}


def size_of(value: Any) -> tuple[int, int]:
    """The width and the height."""
    sides = [IMAGE_SIDE(str(side).strip()) for side in (value if isinstance(value, list) else str(value).split(","))]
    width, height = sides * 2 if len(sides) == 1 else sides
    return width, height


def shape_of(subset: Keys, job: Translation) -> tuple[int, int] | None:
    value = subset.get("resolution") or job.get("resolution", [960, 544] if job.trainer == MUSUBI else None)
    return size_of(value) if value else None


def has_own_buckets(job: Translation, shapes: list[tuple[int, int]]) -> bool:
    return not job.chosen("use_aspect_ratio_buckets") and any(width != height for width, height in shapes)


@TABLE.rule("resolution train_batch_size", "`--resolution`, `--resolutions` or one bucket; the batch is 1")
def sizes(job: Translation) -> None:
    subsets = [subset for subset in job.get("datasets") or [{}] if not is_on(subset.get("is_reg"))]
    given = [subset.get("batch_size") or job.get("train_batch_size", 1) for subset in subsets]
    batches = {REAL(str(batch)) for batch in given if batch}
    job.set("train_batch_size", min(batches, default=None), "train_batch_size")
    if len(batches) > 1 and "train_batch_size" not in job.own:
        job.deviate("batch_size", "every folder would be trained in the smallest batch, and an epoch have more steps")
    if max(batches, default=1) > 1 and job.is_whole and job.chosen("use_aspect_ratio_buckets"):
        job.differ("enable_bucket", "every batch is full, so an epoch shows each photo as often, in fewer steps")
    shapes = unique(filter(None, (shape_of(subset, job) for subset in subsets)))
    if not has_own_buckets(job, shapes):
        common.set_resolutions(job, "resolution", [math.sqrt(width * height) for width, height in shapes])
        return
    buckets = [f"{common.whole_side(job, height)},{common.whole_side(job, width)}" for width, height in shapes]
    job.set("aspect_ratio_buckets", ";".join(buckets), "resolution")
    if len(shapes) > 1:
        job.deviate("resolution", "each photo would get the nearest of all the data sets' shapes")


def used_subsets(job: Translation) -> list[Keys]:
    """Data sets are joined end to end. Within one, a folder counts once, and not at all without a repeat."""
    by_place: dict[object, Keys] = {}
    for subset in job.get("datasets") or []:
        repeats = subset.get("num_repeats", job.get("dataset_repeats", 1))
        place = subset["dataset_number"], subset.get("metadata_file") or subset.get("image_dir")
        if repeats is None or is_on(repeats):
            by_place.setdefault(place, subset | {"num_repeats": repeats})
    return list(by_place.values())


def folder_of(subset: Keys, job: Translation) -> Keys:
    shape = None if job.chosen("aspect_ratio_buckets") else shape_of(subset, job)
    return {
        "instance_prompt": subset.get("class_tokens"),
        "instance_data_dir": subset.get("image_dir") or subset.get("image_directory"),
        "repeats": subset["num_repeats"],
        "resolution": shape and common.whole_side(job, math.sqrt(math.prod(shape))),
        "metadata_file": subset.get("metadata_file"),
        "mask_dir": subset.get("conditioning_data_dir") if job.is_on("masked_loss") else None,
        "reference_dir": subset.get("control_directory"),
        "is_reg": is_on(subset.get("is_reg")),
    }


@TABLE.rule(
    "dataset_config datasets masked_loss dataset_repeats",
    "`--concepts_list`, with an entry for each folder of each data set; or the flags of one subject",
)
def subsets(job: Translation) -> None:
    if not job.is_whole:  # or that rule has run
        sizes(job)
    used = used_subsets(job)
    if not used and (job.get("in_json") or not job.is_whole):
        job.take("dataset_repeats", "repeats")
    elif not used:
        job.idle.append("dataset_repeats")
    elif used[0].get("image_jsonl_file") and len(used) == 1:
        job.set("dataset_name", used[0]["image_jsonl_file"], "datasets")
        job.set("repeats", used[0]["num_repeats"], "datasets")
    elif not all(subset.get("image_dir") or subset.get("image_directory") for subset in used):
        job.refuse_job("datasets", "Only folders of photos are trained on: give each an image_dir or image_directory")
    else:
        common.set_subjects(job, "datasets", [folder_of(subset, job) for subset in used])
    with_classes = {subset["dataset_number"] for subset in used if is_on(subset.get("is_reg"))}
    if with_classes and with_classes != {subset["dataset_number"] for subset in used}:
        job.deviate("is_reg", "the photos of every data set would take turns with class images")


@TABLE.rule("train_data_dir reg_data_dir", "The same")
def counted_folders(job: Translation) -> None:
    for key in ("train_data_dir", "reg_data_dir"):
        if job.get("dataset_config") or job.get("datasets") or job.get("in_json"):
            job.idle += [key] if key in job.keys and not job.get("in_json") else []
        else:
            job.take(key, key)
    if job.is_whole and job.chosen("reg_data_dir"):
        job.set("alternate_class_images", True, "reg_data_dir")


@TABLE.rule("in_json conditioning_data_dir", "A subject's `metadata_file`; `--mask_dir`, under `masked_loss`")
def one_folder(job: Translation) -> None:
    if job.is_on("masked_loss"):
        job.take("conditioning_data_dir", "mask_dir")
    else:
        job.idle.append("conditioning_data_dir")
    if job.get("in_json") and not job.get("datasets"):
        folder = job.own.pop("train_data_dir", job.get("train_data_dir"))
        common.set_subjects(job, "in_json", [{"instance_data_dir": folder, "metadata_file": job.get("in_json")}])


def has_own_captions(subset: Keys, extension: str) -> bool:
    """Whether a folder of class images would get other captions by the subjects' suffix than by its own."""
    own = subset.get("caption_extension") or ".caption"
    folder = Path(str(subset.get("image_dir")))
    return own != extension and any(any(folder.glob(f"*{each}")) for each in (own, extension))


@TABLE.rule(
    "caption_extension caption_extention",
    "`--caption_extension`: `.caption`, and no other; `--photo_search top`. musubi-tuner skips uncaptioned photos",
)
def files(job: Translation) -> None:
    extension = job.keys.get("caption_extention") or job.get("caption_extension", ".caption")
    job.set("caption_extension", extension, "caption_extension")
    used = used_subsets(job)
    if not (used or job.is_whole) or job.chosen("instance_data_dir") != job.options.get("instance_data_dir"):
        return  # the user has named a folder of their own
    is_listed = job.get("in_json") or (used and all(subset.get("metadata_file") for subset in used))
    skips = is_listed or job.trainer == MUSUBI
    common.set_folder_rules(job, "datasets", "all" if is_listed else "top", "skip" if skips else "empty")
    classes = [subset for subset in used if is_on(subset.get("is_reg"))]
    if any(has_own_captions(subset, extension or ".txt") for subset in classes):
        job.deviate("caption_extension", "the class images' captions would be read under the subjects' suffix")
    for key in ("caption_prefix", "caption_suffix"):
        if job.get(key) and (job.chosen("reg_data_dir") or any(subset.get(key, True) for subset in classes)):
            job.deviate(key, "it would not be added to the class images' captions")


@TABLE.rule(
    "random_crop enable_wildcard keep_tokens_separator",
    "Without them, `--center_crop`, `--caption_lines first` (`join` for musubi-tuner) and `--no_caption_wildcards`",
)
def crops_and_captions(job: Translation) -> None:
    if job.chosen("shuffle_caption") or job.chosen("caption_tag_dropout_rate") or not job.is_whole:
        job.take("keep_tokens_separator", "keep_tokens_separator")
    else:
        job.idle.append("keep_tokens_separator")
    if job.is_whole:
        job.set("center_crop", not job.is_on("random_crop"), "random_crop")
        job.set("prepend_trigger", False, "class_tokens")
        job.set("caption_lines", "join" if job.trainer == MUSUBI else "first", "enable_wildcard")
        common.set_plain_text(job, "enable_wildcard")
    if job.is_on("enable_wildcard"):
        job.set("caption_lines", "each", "enable_wildcard")
        job.set("caption_wildcards", True, "enable_wildcard")
