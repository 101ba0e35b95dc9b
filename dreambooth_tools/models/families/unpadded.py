"""Prompts whose length is part of their meaning, so that no padding may make a batch of them."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from dreambooth_tools.data.views import View
from dreambooth_tools.models.families.base import Family
from dreambooth_tools.models.families.common import Sample
from dreambooth_tools.utils.basics import Tensors


def with_length(embeds: Tensor) -> Tensors:
    return {"prompt_embeds": embeds, "lengths": torch.tensor([[embeds.shape[1]]])}


class Unpadded(Family):
    """A batch of unequal prompts is predicted a row at a time. `encode_prompt` gives its text `with_length`."""

    by_token: ClassVar[tuple[str, ...]] = ("prompt_embeds",)  # the text's tensors that have an entry for each token

    def batch_text(self, texts: Sequence[Tensors]) -> Tensors:
        batch = super().batch_text(texts)
        if len({text["prompt_embeds"].shape[1] for text in texts if text}) == 1:
            batch.pop("lengths", None)  # reading them would wait for the device
        return batch

    def predict_alike(self, noisy: Tensor, time: Tensor, text: Tensors) -> Tensor:
        """`predict`, for prompts of one length."""
        raise NotImplementedError

    def predict(self, noisy: Tensor, time: Tensor, text: Tensors, views: Sequence[View]) -> Tensor:
        if "lengths" not in text:
            return self.predict_alike(noisy, time, text)
        outputs = []
        for row, length in enumerate(text["lengths"].flatten().tolist()):
            own = {name: value[row, None] for name, value in text.items()}
            own |= {name: own[name][:, :length] for name in self.by_token}
            outputs.append(self.predict_alike(noisy[row, None], time[row, None], own))
        return torch.cat(outputs)

    def sample_kwargs(self, text: Tensors, negative: Tensors, sample: Sample, numbers: range) -> dict[str, Any]:
        settings = super().sample_kwargs(text, negative, sample, numbers)
        return {name: value for name, value in settings.items() if not name.endswith("lengths")}
