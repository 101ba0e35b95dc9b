"""Families that diffusers has only as modular pipelines: a row of blocks, over components that they share."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch import Tensor

from dreambooth_tools.models.families.base import Family
from dreambooth_tools.models.families.common import Sample

ENCODING_BLOCKS = ("text_encoder", "vae_encoder")


def without_progress_bars(blocks: Any) -> Any:
    """A pipeline's own call for that reaches only its outermost blocks."""
    if hasattr(blocks, "progress_bar"):
        blocks.set_progress_bar_config(disable=True)
    for block in blocks.sub_blocks.values():
        without_progress_bars(block)
    return blocks


class Modular(Family):
    """`pipe` has all the blocks but the unused ones. Pictures are drawn by those that follow the encoders."""

    @classmethod
    def blocks_without(cls, names: tuple[str, ...]) -> Any:
        import diffusers

        blocks = getattr(diffusers, getattr(diffusers, cls.pipeline).default_blocks_name)()
        for name in names:
            blocks.sub_blocks.pop(name, None)  # a pipeline that takes no picture has no vae_encoder
        return blocks

    @classmethod
    def pipeline_around(cls, components: dict[str, Any]) -> Any:
        import diffusers

        pipe = getattr(diffusers, cls.pipeline)(blocks=cls.blocks_without(cls.unused_parts))
        pipe.register_components(**components)
        return pipe

    def drawing_blocks(self) -> Any:
        """They begin at the encoded prompts."""
        return self.blocks_without(self.unused_parts + ENCODING_BLOCKS)

    def call_pipeline(self, settings: dict[str, Any]) -> np.ndarray:
        """The guidance is a component's setting here, and no argument."""
        settings = dict(settings)
        guider = self.pipe.guider.new(guidance_scale=settings.pop(self.guidance_name))
        pipe = type(self.pipe)(blocks=without_progress_bars(self.drawing_blocks()))
        pipe.register_components(**{name: getattr(self.pipe, name) for name in pipe.components} | {"guider": guider})
        return pipe(**settings, output_type="np", output="images")

    @contextmanager
    def editing(self, latents: list[Tensor], sample: Sample) -> Iterator[dict[str, Any]]:
        yield {"image_cond_latents": latents}
