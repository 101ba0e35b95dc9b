"""DINO and CLIP, as models that turn pictures or texts into unit vectors."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from dreambooth_tools.basics.definitions import T
from dreambooth_tools.speed.moving import move_model

CHUNK_SIZE = 8


class Embedder:
    """One such model. It is on the device only while it works."""

    def __init__(self, name: str, device: torch.device, texts: bool = False, **hub: Any) -> None:
        import transformers

        # Under its short name, transformers 5.15 hands this out only where torchvision is installed.
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        self.device = device
        self.model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32, **hub).requires_grad_(False)
        self.processor = AutoImageProcessor.from_pretrained(name, **hub)
        self.has_text = hasattr(self.model, "get_text_features")
        if texts and not self.has_text:
            raise ValueError("it is not a CLIP model")
        self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name, **hub) if texts else None

    def embed(self, items: Iterable[T], features: Callable[[list[T]], Tensor]) -> Tensor:
        """Run `features` over the items, a few at a time."""
        stream = iter(items)
        vectors = []
        move_model(self.model, self.device)
        try:
            while chunk := list(itertools.islice(stream, CHUNK_SIZE)):
                vectors.append(features(chunk).cpu())
        finally:
            move_model(self.model, "cpu")
        return F.normalize(torch.cat(vectors), dim=1)

    def image_features(self, images: list[Image.Image]) -> Tensor:
        """CLIP's image embedding, or else the class token."""
        pixels = self.processor(images, return_tensors="pt").pixel_values.to(self.device)
        if self.has_text:
            return self.model.get_image_features(pixels).pooler_output
        return self.model(pixels).last_hidden_state[:, 0]

    def text_features(self, texts: list[str]) -> Tensor:
        tokens = self.tokenizer(texts, padding=True, truncation=True, return_tensors="pt").to(self.device)
        return self.model.get_text_features(tokens.input_ids, tokens.attention_mask).pooler_output

    def images(self, images: Iterable[Image.Image]) -> Tensor:
        return self.embed(images, self.image_features)

    def texts(self, texts: Iterable[str]) -> Tensor:
        return self.embed(texts, self.text_features)
