"""DINO, CLIP and their like, as models that turn pictures or texts into unit vectors."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from dreambooth_tools.basics.definitions import T
from dreambooth_tools.basics.process import once_a_run
from dreambooth_tools.speed.moving import move_model

CHUNK_SIZE = 8


@once_a_run
def load_model(name: str, **hub: Any) -> tuple[Any, Any]:
    """A model and its image processor. The preset tries whether they can be had before the scorer takes them."""
    import transformers

    # Under its short name, transformers 5.15 hands this out only where torchvision is installed.
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32, **hub).requires_grad_(False)
    return model, AutoImageProcessor.from_pretrained(name, **hub)


class Embedder:
    """One such model. It is on the device only while it works."""

    def __init__(self, name: str, device: torch.device, texts: bool = False, **hub: Any) -> None:
        import transformers

        self.device = torch.device("cpu")
        self.model, self.processor = load_model(name, **hub)
        self.has_text = hasattr(self.model, "get_text_features")
        if texts and not self.has_text:
            raise ValueError("it is not a model of both images and text")
        self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name, **hub) if texts else None
        if texts:  # so that one which cannot serve fails now
            F.cosine_similarity(self.images([Image.new("RGB", (64, 64))]), self.texts(["a"]))
        self.device = device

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
        return torch.cat(vectors)

    def pixels(self, images: list[Image.Image]) -> Any:
        return self.processor(images, return_tensors="pt").to(self.device)

    def image_features(self, images: list[Image.Image]) -> Tensor:
        """The embedding that is compared with text, or else the class token."""
        if self.has_text:
            return self.model.get_image_features(**self.pixels(images)).pooler_output
        return self.model(**self.pixels(images)).last_hidden_state[:, 0]

    def content_and_style_features(self, images: list[Image.Image]) -> Tensor:
        """As (pictures, 2, width). A style is the mean of an early layer's patches, wherever each of them lies."""
        output = self.model(**self.pixels(images), output_hidden_states=True)
        early = output.hidden_states[1 + len(output.hidden_states) // 6]
        return torch.stack([output.last_hidden_state[:, 0], early[:, 1:].mean(dim=1)], dim=1)

    def text_features(self, texts: list[str]) -> Tensor:
        """Padded to the full length, since SigLIP reads its last position."""
        positions = getattr(self.model.config.get_text_config(), "max_position_embeddings", 512)
        length = min(self.tokenizer.model_max_length, positions)
        tokens = self.tokenizer(texts, padding="max_length", max_length=length, truncation=True, return_tensors="pt")
        return self.model.get_text_features(**tokens.to(self.device)).pooler_output

    def images(self, images: Iterable[Image.Image]) -> Tensor:
        return F.normalize(self.embed(images, self.image_features), dim=1)

    def contents_and_styles(self, images: Iterable[Image.Image]) -> tuple[Tensor, Tensor]:
        vectors = F.normalize(self.embed(images, self.content_and_style_features), dim=2)
        return vectors[:, 0], vectors[:, 1]

    def texts(self, texts: Iterable[str]) -> Tensor:
        return F.normalize(self.embed(texts, self.text_features), dim=1)
