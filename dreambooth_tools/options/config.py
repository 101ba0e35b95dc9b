"""Options in YAML and JSON files. Scalars stay text, so that each flag decides what `1e-4` or `no` is."""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from dreambooth_tools.basics.definitions import MIB
from dreambooth_tools.basics.errors import UserError, blame
from dreambooth_tools.basics.files import read_text
from dreambooth_tools.options.parser import Parser, refuse_all, split_flags
from dreambooth_tools.options.types import path_text

MAX_CONFIG_BYTES = MIB


def add_flags(parser: Parser) -> None:
    add = parser.section("Model", resume="unrecorded")
    text = "YAML or JSON keyed by flag name, or another trainer's config. A later one overrides it, and so do flags."
    add("--config", list, None, text, type=path_text, action="append", nargs=None, metavar="PATH")
    text = "Train another trainer's job although these of its keys would give other photos, text, layers or length."
    add("--accept_differences", list, None, text, metavar="KEY")


def unwrap_yaml(node: yaml.Node | None, depth: int) -> Any:
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag.endswith(":null") else node.value
    if isinstance(node, yaml.MappingNode) and depth < 2:
        return tuple((unwrap_yaml(key, 3), unwrap_yaml(value, depth + 1)) for key, value in node.value)
    if isinstance(node, yaml.SequenceNode) and depth < 3:
        return [unwrap_yaml(item, depth + 1) for item in node.value]
    return {}  # nested too deeply, which `parse_pairs` refuses


def parse_json(text: str) -> Any:
    return json.loads(text, object_pairs_hook=tuple, parse_float=str, parse_int=str)


def read_tree(path: Path, flag: str, json_form: str, yaml_form: str) -> Any:
    """A JSON or YAML file, two levels deep. A mapping is a tuple of pairs, so that a repeated key can be found."""
    text = read_text(path, MAX_CONFIG_BYTES)
    if path.suffix.lower() == ".json":
        remedy = f"Write {json_form}, with no comments or trailing commas, and with each backslash doubled."
        with blame(f"Cannot parse {flag} {path}", remedy):
            return parse_json(text)
    with blame(f"Cannot parse {flag} {path}", f"Write {yaml_form}; quote text that has a colon."):
        return unwrap_yaml(yaml.compose(text, yaml.SafeLoader), depth=0)


def flag_name(key: object) -> str:
    """The flag that a key means, whatever its case, dashes and spaces."""
    return re.sub(r"[-\s]", "_", str(key).strip().lstrip("-").lower())


def read_config(path: Path) -> list[tuple[str, Any]]:
    """The (flag, value) pairs of a config."""
    pairs = read_tree(path, "--config", "one JSON object", "a 'flag: value' to a line")
    if not isinstance(pairs, tuple):
        raise UserError(f"--config {path} holds no options. Write one 'flag: value' to a line.")
    return [(flag_name(key), value) for key, value in pairs]


def parse_pairs(parser: Parser, pairs: list[tuple[str, Any]], where: str) -> dict[str, Any]:
    """The options that a file sets, checked by the same parser as the command line."""
    words: list[str] = []
    problems = []
    seen: dict[str, Any] = {}
    for key, value in pairs:
        takes_list = key in parser.flags and parser.flags[key].is_list
        items = value if isinstance(value, list) and takes_list else [value]
        if not all(isinstance(item, str | bool | float | None) for item in items):
            remedy = "Give it a flat list." if takes_list else "Give it one plain value."
            if f"{key}s" in parser.flags and parser.flags[f"{key}s"].is_list:
                remedy = f"Give it one plain value, or give several to --{key}s."
            problems.append(
                f"the value of {key} is nested. {remedy if key in parser.flags else parser.advice_for(key)}"
            )
        elif key == "config" or seen.setdefault(key, value) is not value:
            problems.append(f"{key} is given twice. Keep one.")
        elif value is not None or key not in parser.flags:
            words += [f"--{key}={item}" for item in items]
    values, unread = parser.read_flags(split_flags(words))
    refuse_all([f"{where}: {problem}" for problem in problems + unread])
    return values
