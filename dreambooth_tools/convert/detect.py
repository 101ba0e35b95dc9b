"""From a command line and its config, whoever's they are, to this trainer's options."""

import json
import re
import sys
import textwrap
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from dreambooth_tools.convert import ai_toolkit, kohya_ss, sd_scripts
from dreambooth_tools.convert.sd_scripts_data import read_toml, without_sections
from dreambooth_tools.convert.sd_scripts_keys import AMBIGUOUS, THEIR_FORMS, THEIRS_BESIDE
from dreambooth_tools.convert.translation import BASE, Translation, by_name, check_backslashes
from dreambooth_tools.models.families.base import Family
from dreambooth_tools.utils.basics import unique
from dreambooth_tools.utils.console import Note, say
from dreambooth_tools.utils.errors import SeveralErrors, UserError, as_user_error
from dreambooth_tools.utils.files import read_text, to_yaml
from dreambooth_tools.utils.parser import (
    MAX_CONFIG_BYTES,
    Args,
    Parser,
    make_options,
    name_of,
    parse_pairs,
    read_config,
    refuse_all,
    split_flags,
    values_of,
)

ADVICE = {  # for the flags of yet other trainers
    "lr": "Did you mean --learning_rate?",
    "lora_rank": "Did you mean --rank?",
    "assistant_lora_path": "Did you mean --training_adapter?",
    "use_lora": "It is not needed here. Remove it.",
}
ONETRAINERS_KEYS = {"training_method", "model_type", "base_model_name"}
REPLACES = by_name(  # a flag on the command line, and the further options of a job that it stands in for
    {
        "resolution resolutions": ["resolution", "resolutions", "aspect_ratio_buckets"],
        "max_train_steps num_train_epochs": ["max_train_steps", "num_train_epochs"],
        "validation_steps validation_epochs": ["validation_steps", "validation_epochs"],
        "lora_layers": ["lora_blocks"],
    }
)


def sort_flags(parser: Parser, groups: list[list[str]]) -> tuple[list[list[str]], dict[str, Any], list[str]]:
    """Our flags; sd-scripts' as its keys; and what is ambiguous among those."""
    only_theirs = sd_scripts.TABLE.keys - parser.flags.keys() - {"datasets"}
    names = {name_of(group) for group in groups}
    ours = []
    theirs: dict[str, Any] = {}
    problems = []
    for group in groups:
        name = name_of(group)
        values = values_of(group)
        if name == "concepts_list" and is_toml(Path(" ".join(values))):
            name = "dataset_config"
        has_their_form = name in THEIR_FORMS and re.fullmatch(THEIR_FORMS[name], " ".join(values))
        is_theirs = name in only_theirs or has_their_form or names.intersection(THEIRS_BESIDE.get(name, ()))
        if group[0].startswith("--") and is_theirs:
            if name == "dataset_config" and name in theirs:
                problems.append(f"--{name} is given twice, and {theirs[name]} would be dropped. Make one of the two.")
            theirs[name] = values[0] if len(values) == 1 else values or True
        elif name in AMBIGUOUS and names & (only_theirs - {"sample_prompts"} | {"config_file"}):
            problems.append(f"--{name} is ambiguous among sd-scripts' flags. {AMBIGUOUS[name]}.")
        else:
            ours.append([group[0].replace("--config_file", "--config"), *group[1:]])
    return ours, theirs, problems


def is_replaced(name: str, job: Translation) -> list[str]:
    """The flags on the command line that take the place of an option of the job."""
    flags = job.parser.flags
    found = []
    for own, value in job.own.items():
        clashes = value and job.options[name] and (own in flags[name].excludes or name in flags[own].excludes)
        if own == name or name in REPLACES.get(own, ()) or clashes:
            found.append(own)
    return found


def drop_replaced(job: Translation) -> None:
    """Our flags override a file and the defaults. Against one of their flags, nothing tells which is meant."""
    meant = {*job.table.renamed.values(), "rank", "lora_alpha", "optimizer", "concepts_list", "instance_data_dir"}
    for name, value in list(job.options.items()):
        key = job.sources[name]
        others = is_replaced(name, job)
        if others and key in job.typed and name in meant and job.own[others[0]] != value:
            job.problems.append(f"--{key} contradicts --{others[0]}. Remove one.")
        if others:
            job.overridden.append(name)
            del job.options[name]


def drop_idle(job: Translation) -> None:
    """A job's files hold the settings of features that are off, and of other families."""
    args = job.args
    if not job.found_family:
        return
    foreign = job.source.foreign_flags
    given = {name for name, value in vars(args).items() if value}
    for name in list(job.options):
        flag = job.parser.flags[name]
        is_unmet = name in ("adaptive_noise_scale", "conv_rank") and not given.issuperset(flag.needs)
        if name in foreign or flag.idle_cases(args) or is_unmet:
            job.idle += [job.sources[name]] if job.sources[name] in job.table.renamed else []
            del job.options[name]


def report(job: Translation, origin: str) -> None:
    flags = job.parser.flags
    shown = {name: value for name, value in job.options.items() if value != flags[name].default}
    shown.pop("hub_token", None)
    lines = [f"{origin} for {job.trainer}, and here means:", textwrap.indent(to_yaml(shown), "  ").rstrip()]
    lines += [f"  {line}" for line in job.difference_lines]
    for title, keys in (
        ("not needed here", [key for key in job.keys if key in job.table.needless]),
        ("overridden by the command line", job.overridden),
        ("without effect in this job", [key for key in unique(job.idle) if key in job.given]),
        (f"ignored, as {job.trainer} does not know them", job.unknown_keys),
    ):
        lines += [f"  {title}: {', '.join(keys)}"] if keys else []
    say("\n".join(lines))


def read_our_config(path: Path, parser: Parser) -> dict[str, Any]:
    pairs = list(without_sections(read_toml(path)).items()) if is_toml(path) else read_config(path)
    return parse_pairs(parser, [(key, as_text(value)) for key, value in pairs], f"--config {path}")


def as_text(value: Any) -> Any:
    if isinstance(value, list):
        return [as_text(item) for item in value]
    return str(value) if isinstance(value, int | float) else value


def is_toml(path: Path) -> bool:
    return path.suffix.lower() == ".toml"


def read_json_object(path: Path) -> dict[str, Any]:
    """Nothing for any other file, whose mistakes our own reader names."""
    with suppress(ValueError, RecursionError):
        tree = json.loads(read_text(path, MAX_CONFIG_BYTES))
        return tree if isinstance(tree, dict) else {}
    return {}


def read_their_keys(path: Path, parser: Parser, own: dict[str, Any]) -> dict[str, Any]:
    """sd-scripts' keys. Nothing for another file, or for a TOML that has our flags and none of its."""
    if is_toml(path):
        keys = without_sections(read_toml(path))
        known = sd_scripts.TABLE.keys
        is_ours = keys.keys() & (parser.flags.keys() - known) and not keys.keys() & (known - parser.flags.keys())
        return {} if is_ours else keys
    tree = read_json_object(path)
    if len(tree.keys() & ONETRAINERS_KEYS) > 1:
        remedy = (
            "Give its base and its photos as flags, with --preset subject. Its LoRAs, masks and pairs do serve here."
        )
        raise SeveralErrors(f"--config {path} is OneTrainer's, whose configs are not read.\n{remedy}")
    if not kohya_ss.is_its_file(tree):
        return {}
    check_backslashes({key: value for key, value in tree.items() if key != "sample_prompts"}, path)
    with as_user_error(f"Cannot read --config {path}, which is kohya_ss's", "Mend that value, or save it there anew."):
        return kohya_ss.as_sd_scripts(tree, path, own)


def config_paths(names: Sequence[str]) -> list[Path]:
    """sd-scripts lets one leave the suffix out."""
    return [
        Path(f"{name}.toml" if not Path(name).exists() and Path(f"{name}.toml").exists() else name) for name in names
    ]


def read_given(
    parser: Parser, words: Sequence[str], families: Sequence[type[Family]]
) -> tuple[dict[str, Any], list[Note], list[str]]:
    """The options that the command line and its configs set, the notes on those, and all that is wrong with them."""
    groups, theirs, problems = sort_flags(parser, split_flags(words))
    own, unknown = parser.read_flags(groups)
    problems += unknown
    below: dict[str, Any] = {}  # our configs, up to another trainer's
    above: dict[str, Any] = {}  # those after it, which count as the command line does
    keys: dict[str, Any] = {}
    processes = []
    foreign = []
    for path in config_paths(own.get("config", [])):
        own_keys = read_their_keys(path, parser, own)
        process = None if is_toml(path) else ai_toolkit.read_job(path)
        if own_keys or process:
            keys |= own_keys
            processes += [process] if process else []
            foreign.append(str(path))
        else:
            (above if foreign else below).update(read_our_config(path, parser))
    if processes and len(foreign) > 1:
        raise UserError(f"--config {' and '.join(foreign)} are separate jobs. Give one, and any changes as flags.")
    own = above | own
    origin = f"--config {' with '.join(foreign)} is"
    notes = []
    if processes:
        job = Translation(ai_toolkit.TABLE, parser, families, own, is_whole=True)
        job.lay_over(below)
        ai_toolkit.translate(job, processes[0])
        below = finish(job, origin, problems)
        notes += job.notes()
    if keys or theirs:
        is_whole = "network_module" in keys | theirs or bool(keys and "datasets" not in keys)  # not a data set alone
        job = Translation(sd_scripts.TABLE, parser, families, own, is_whole)
        job.typed = set(theirs)
        job.lay_over(below)
        sd_scripts.translate(job, keys | theirs)
        below = finish(job, origin if keys else "This command is in part", problems)
        notes += job.notes()
    elif own.get("accept_differences") and not processes:
        problems.append("--accept_differences is for another trainer's job. Remove it.")
    return below | own, notes, problems


def finish(job: Translation, origin: str, problems: list[str]) -> dict[str, Any]:
    """A job's options, which are printed unless there are problems. Its own are added to those."""
    drop_replaced(job)
    if job.is_whole:
        drop_idle(job)
    problems[:0] = job.causes
    problems += job.problems
    accepted = job.own.get("accept_differences") or []
    if job.unaccepted:
        keys = " ".join(unique([*accepted, *job.unaccepted]))
        problems[-1] += f"\nTo accept what would differ, add --accept_differences {keys}"
    differing = {key for keys in job.differences.values() for key in keys}
    for key in sorted(set(accepted) - differing) if not problems else ():
        problems.append(f"--accept_differences {key} names no difference of this job. Remove it.")
    if not problems:
        report(job, origin)
    return job.options


def parse_options(parser: Parser, argv: Sequence[str] | None, families: Sequence[type[Family]]) -> Args:
    """The defaults, overridden by --config, overridden by the command line."""
    table = sd_scripts.TABLE
    parser.advice = ADVICE | {key: f"Did you mean --{flag}?" for key, flag in table.renamed.items()}
    for rule in table.rules:  # where its meaning opens with a flag for each of its first keys
        meanings = [re.match(r"`--(\w+)`", part.strip()) for part in rule.meaning.split(";")]
        parser.advice |= {
            key: f"Did you mean --{flag[1]}?"
            for key, flag in zip(rule.keys, meanings, strict=False)
            if flag and key not in parser.flags
        }
    for key in table.keys - parser.advice.keys() - parser.flags.keys():
        parser.advice[key] = f"That is sd-scripts' name. Give --{key} on the command line, or use that trainer's TOML."
    given, notes, problems = read_given(parser, sys.argv[1:] if argv is None else argv, families)
    args = make_options(parser.defaults | given, parser, given, notes)
    if problems and given.get(BASE):
        problems += args.broken_rules([name for name in given if parser.flags[name].refused])
    refuse_all(problems)
    args.check_rules()
    return args
