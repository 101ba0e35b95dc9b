"""Writing booru tags, which anime base models were trained on, with a tagger that timm or transformers loads."""

import csv
import io
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import torch
from PIL import Image, ImageOps

from dreambooth_tools.utils.basics import MIB
from dreambooth_tools.utils.devices import usual_device
from dreambooth_tools.utils.errors import UserError, as_user_error, require
from dreambooth_tools.utils.files import read_text

DEFAULT_TAGGER = "SmilingWolf/wd-vit-tagger-v3"
TAGS_FILE = "selected_tags.csv"
GENERAL = "0"  # the category of tags that are neither a rating nor a character's name


def model_file(name: str, file: str, cache_dir: str | None) -> Path:
    if Path(name).is_dir():
        return Path(name, file)
    return Path(huggingface_hub.hf_hub_download(name, file, cache_dir=cache_dir))


def classifier_config(name: str, cache_dir: str | None) -> dict[str, Any] | None:
    """The config of a model that classifies pictures. None for any other, or for one that cannot be had."""
    with suppress(Exception):  # the Hub's client has many kinds, and loading the model reports them
        config = json.loads(read_text(model_file(name, "config.json", cache_dir), 16 * MIB))
        if "pretrained_cfg" in config or "ForImageClassification" in str(config.get("architectures")):
            return config
    return None


def as_words(tag: str) -> str:
    """Prompts have spaces for underscores, except in a face such as ^_^."""
    return tag.replace("_", " ") if re.search(r"[^\W_]{2}", tag) else tag


class Tagger:
    """A WD tagger in timm's layout, or a classifier of transformers that gives a picture several labels."""

    def __init__(self, name: str, flag: str, cache_dir: str | None, threshold: float) -> None:
        self.threshold = threshold
        self.device = usual_device()
        self.processor: Any = None
        config = classifier_config(name, cache_dir)
        problem = f"Cannot load {flag} {name}"
        remedy = f"Give the Hub id or folder of a tagger, such as {DEFAULT_TAGGER}."
        if config is None:
            raise UserError(f"{problem}: it cannot be fetched, or is no tagger. {remedy}")
        timm = require("timm", "timm", f"{flag} {name}") if "pretrained_cfg" in config else None
        with as_user_error(problem, remedy):
            if timm:
                self.load_with_timm(timm, name, cache_dir)
            else:
                self.load_with_transformers(name, cache_dir)
        self.model.to(self.device).eval()

    def load_with_timm(self, timm: Any, name: str, cache_dir: str | None) -> None:
        rows = list(csv.DictReader(io.StringIO(read_text(model_file(name, TAGS_FILE, cache_dir), 16 * MIB))))
        self.tags = {index: row["name"] for index, row in enumerate(rows) if row["category"] == GENERAL}
        place = f"local-dir:{name}" if Path(name).is_dir() else f"hf-hub:{name}"
        self.model = timm.create_model(place, pretrained=True, cache_dir=cache_dir)
        if self.model.num_classes != len(rows):
            raise ValueError(f"it has {self.model.num_classes} outputs, and {len(rows)} tags in {TAGS_FILE}")

    def load_with_transformers(self, name: str, cache_dir: str | None) -> None:
        import transformers
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        self.model = transformers.AutoModelForImageClassification.from_pretrained(
            name, dtype=torch.float32, cache_dir=cache_dir
        )
        if self.model.config.problem_type != "multi_label_classification":
            raise ValueError("it gives a picture only one label")
        self.processor = AutoImageProcessor.from_pretrained(name, cache_dir=cache_dir, trust_remote_code=False)
        labels = self.model.config.id2label
        self.tags = {index: tag for index, tag in labels.items() if not re.match("(rating|character):", tag)}

    @torch.no_grad()
    def chances(self, image: Image.Image) -> torch.Tensor:
        if self.processor:
            return self.model(**self.processor(image, return_tensors="pt").to(self.device)).logits[0].sigmoid()
        # The WD taggers were trained on pictures that are padded with white, in the order blue, green, red.
        settings = self.model.pretrained_cfg
        square = ImageOps.pad(image, settings["input_size"][1:], Image.Resampling.BICUBIC, "white")
        pixels = (np.asarray(square)[..., ::-1] / 255 - settings["mean"]) / settings["std"]
        return self.model(torch.from_numpy(pixels).permute(2, 0, 1)[None].float().to(self.device))[0].sigmoid()

    def __call__(self, image: Image.Image) -> list[str]:
        """The surest first."""
        chances = self.chances(image).tolist()
        found = [index for index in self.tags if chances[index] >= self.threshold]
        return [as_words(self.tags[index]) for index in sorted(found, key=lambda index: -chances[index])]
