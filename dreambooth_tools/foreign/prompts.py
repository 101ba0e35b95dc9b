"""Other trainers' sample prompts, as ours."""

import json
import re
import tomllib
from pathlib import Path
from typing import Any

from dreambooth_tools.basics.errors import blame
from dreambooth_tools.basics.files import read_text
from dreambooth_tools.foreign.common_rules import whole_side
from dreambooth_tools.foreign.translation import Translation, as_list, by_name
from dreambooth_tools.options.config import MAX_CONFIG_BYTES
from dreambooth_tools.options.rules import has_pairs
from dreambooth_tools.options.types import REAL

SETTINGS = by_name(
    {
        "w width": "w",
        "h height": "h",
        "d seed": "d",
        "s steps sample_steps": "s",
        "n neg negative_prompt": "n",
        "m network_multiplier": "m",
        "l cfg scale cfg_scale": "l",
        "g guidance_scale": "g",
        "ci control_image_path ctrl_img ctrl_img_1 ctrl_img_2 ctrl_img_3": "ci",
    }
)


def read_prompt_file(path: Path) -> list[Any]:
    """A prompt to a line; or TOML or JSON, in which a prompt may be a mapping of its settings."""
    text = read_text(path, MAX_CONFIG_BYTES)
    with blame(f"Cannot parse {path}", "Mend it, or write a prompt to a line in a .txt file."):
        if path.suffix.lower() == ".toml":
            shared = dict(tomllib.loads(text)["prompt"])
            return [shared | entry for entry in shared.pop("subset", [{}])]
        if path.suffix.lower() == ".json":
            return as_list(json.loads(text))
    lines = [line.strip() for line in text.split("\n")]
    return [line for line in lines if line and not line.startswith("#")]


def settings_of(entry: Any) -> tuple[str, list[tuple[str, Any]]]:
    fields = dict(entry) if isinstance(entry, dict) else {"prompt": entry}
    text, *rest = re.split(r"\s--(\w+)(?=\s|$)", str(fields.pop("prompt", None) or ""))
    pairs = [(name, item) for name, value in fields.items() for item in as_list(value)]
    return text.strip(), pairs + [(name, value.strip()) for name, value in zip(rest[::2], rest[1::2], strict=True)]


def our_guidance(job: Translation, value: Any) -> float:
    """Theirs counts from 1 on every model."""
    return max(0, REAL(str(value)) - (1 - job.family.no_guidance))


def our_prompt(job: Translation, key: str, entry: Any) -> str:
    text, pairs = settings_of(entry)
    settings: dict[str, Any] = {}
    for name, value in pairs:
        letter = SETTINGS.get(name.lower())
        if value == "" or value is False:
            continue
        if not letter:
            job.differ(key, f"the setting {name} of a prompt is left out")
        elif letter == "ci":
            text += f" --ci {value}"
        elif letter in "wh":
            settings[letter] = whole_side(job, REAL(str(value)))
        elif letter != "d" or REAL(str(value)) >= 0:  # -1 asks for any seed
            settings[letter] = our_guidance(job, value) if letter in "lg" else value
    return text + "".join(f" --{letter} {value}" for letter, value in settings.items())


def set_prompts(job: Translation, key: str, entries: list[Any]) -> None:
    prompts = [our_prompt(job, key, entry) for entry in entries]
    if not prompts and key in job.typed:
        job.refuse(key, "Write a prompt in its file")
    if has_pairs(job.args) and not job.chosen("validation_image"):
        edits = [prompt for prompt in prompts if " --ci " in prompt]
        if edits != prompts:
            job.differ(key, "a prompt without a picture to edit is not sampled")
        prompts = edits
    job.set("validation_prompt", prompts, key)
    if job.is_whole:
        job.set("num_validation_images", 1, key)
