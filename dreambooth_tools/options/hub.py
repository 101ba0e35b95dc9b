"""What every download needs."""

from pathlib import Path
from typing import Any

import huggingface_hub

from dreambooth_tools.basics.definitions import Args
from dreambooth_tools.options.parser import Parser
from dreambooth_tools.options.types import path_text


def add_flags(parser: Parser) -> None:
    add = parser.section("Model")
    add("--cache_dir", path_text, None, "Where downloaded models and data sets are kept.", resume="accept")


def hub_options(args: Args) -> dict[str, Any]:
    return {"token": args.hub_token, "cache_dir": args.cache_dir}


def cache_folder(args: Args) -> Path:
    """Where downloads go."""
    return Path(args.cache_dir or huggingface_hub.constants.HF_HUB_CACHE).absolute()
