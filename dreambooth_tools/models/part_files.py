"""Text encoders and VAEs in files of their own, under the names that ComfyUI and their makers give their tensors."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch

from dreambooth_tools.models.options import ModelOptions
from dreambooth_tools.models.scaled_weights import decoded, described
from dreambooth_tools.models.weight_files import COMPONENT_PREFIXES, open_weights, weight_files
from dreambooth_tools.utils.basics import Tensors
from dreambooth_tools.utils.console import format_first_few
from dreambooth_tools.utils.errors import UserError, as_user_error

# What ComfyUI, and one version of transformers or another, put before the name of an encoder's tensor.
WRAPPERS = r"^((text_encoders|cond_stage_model)\.\w+\.)?(transformer\.)?((text_|language_)?model\.)*"
UNREAD = ("vision_tower.", "multi_modal_projector.")  # Mistral's. FLUX.2 shows it no picture
TIED_TO = {"encoder.embed_tokens.weight": "shared.weight", "lm_head.weight": "embed_tokens.weight"}
QWEN_EYES = "visual."  # only these tell Qwen3-VL from Qwen3


def own_share(tensors: Tensors, flag: str) -> Tensors:
    """Of a file that holds a whole model, one encoder's tensors. A model with a language model has no other."""
    starts = ("text_encoders.", "cond_stage_model.") if flag == "text_encoder" else f"text_encoders.{flag}."
    return {key: value for key, value in tensors.items() if key.startswith(starts)}


def open_shards(path: str, flag: str, options: ModelOptions) -> tuple[Tensors, dict[str, str]]:
    """A file, or all the shards of a folder or of which it is one, as other trainers take an encoder."""
    in_folder = weight_files(Path(path, "text_encoder")) or weight_files(Path(path))
    path = str(in_folder[0]) if in_folder else path
    tensors, header = open_weights(path, f"--{flag}", options)
    shard = re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.safetensors", path)
    if shard:
        for number in range(1, int(shard[2]) + 1):
            tensors |= open_weights(f"{shard[1]}-{number:05}-of-{shard[2]}.safetensors", f"--{flag}", options)[0]
    return own_share(tensors, flag) or tensors, header


def bare_names(tensors: Tensors) -> Tensors:
    return {re.sub(WRAPPERS, "", key): value for key, value in tensors.items()}


@dataclass(frozen=True)
class EncoderFile:
    path: str
    flag: str
    component: str
    tensors: Tensors  # as `described` gives them
    is_the_base: bool = False

    @classmethod
    def open(cls, path: str, flag: str, component: str, options: ModelOptions) -> Self:
        return cls(path, flag, component, described(*open_shards(path, flag, options), f"--{flag} {path}"))

    @cached_property
    def depth(self) -> int:
        """The layers of a language model. ComfyUI's Mistral ends with the last that FLUX.2 reads."""
        numbers = (re.match(r"layers\.(\d+)", name) for name in bare_names(self.tensors))
        return max((int(number[1]) + 1 for number in numbers if number), default=0)

    def for_model(self, model: Any, stored: Tensors, deepest_read: int | None) -> Tensors:
        """Its tensors under the names of a placeholder, whose zeros stand in for the layers that are never read."""
        stored = bare_names(stored)
        state = model.state_dict()
        is_cut_short = deepest_read and deepest_read <= self.depth < model.config.get_text_config().num_hidden_layers
        tensors = {}
        missing = []
        for key, blank in state.items():
            name = re.sub(WRAPPERS, "", key)
            name = TIED_TO.get(name, name)
            layer = re.match(r"layers\.(\d+)", name)
            is_past_the_end = is_cut_short and (int(layer[1]) >= self.depth if layer else name == "norm.weight")
            found = stored.get(name, blank if is_past_the_end or name.startswith(UNREAD) else None)
            if found is None and (self.flag, name) == ("clip_l", "text_projection.weight"):  # SD 3 has none there
                found = torch.eye(*blank.shape)
            if found is not None and found.shape == blank.shape:
                tensors[key] = found
            else:
                missing.append(name)

        problem = f"it lacks, at their sizes, {format_first_few(missing)}" if missing else ""
        if any(name.startswith(QWEN_EYES) for name in stored.keys() - bare_names(state).keys()) and not missing:
            problem = "it is of a model that sees pictures too"
        if problem and self.is_the_base:
            raise UserError(
                f"The {self.component} in {self.path} is not whole: {problem}. Give its own file to --{self.flag}."
            )
        if problem:
            problem = f"--{self.flag} {self.path} is not this base's {self.component}: {problem}"
            raise UserError(f"{problem}. Give that encoder's file, or remove the flag to take the base's own.")
        return tensors

    def load(self, placeholder: Any, deepest_read: int | None, dtype: torch.dtype, options: ModelOptions) -> Any:
        stored = decoded(*open_shards(self.path, self.flag, options), self.path, dtype, options.decoding_folder)
        tensors = self.for_model(placeholder, stored, deepest_read)
        with as_user_error(f"Cannot load --{self.flag}", "Remove it, to take the base's own encoder."):
            return type(placeholder).from_pretrained(None, config=placeholder.config, state_dict=tensors, dtype=dtype)


# ---- The VAEs that diffusers loads from no single file


def sizes_of(tensors: Tensors) -> list[int]:
    """What a VAE is under any names. Counters are left out."""
    return sorted(value.numel() for value in tensors.values() if value.numel() > 1)


def with_wan_names_undone(tensors: Tensors, config: Any) -> Tensors:
    """The VAEs of Wan and Qwen-Image. Since Wan 2.2, the blocks of a level lie within it, and its resampler last."""
    blocks = config.num_res_blocks
    residual = {"0": "norm1", "2": "conv1", "3": "norm2", "6": "conv2"}

    def nested(match: re.Match[str]) -> str:
        is_block = int(match[3]) < blocks + (match[1] == "up")
        return f"{match[1]}_blocks.{match[2]}." + (f"resnets.{match[3]}." if is_block else f"{match[1]}sampler.")

    def in_a_row(match: re.Match[str]) -> str:
        level, place = divmod(int(match[1]), blocks + 2)
        return f"up_blocks.{level}." + (f"resnets.{place}." if place <= blocks else "upsamplers.0.")

    rules: list[tuple[str, Any]] = [
        (r"^conv1\.", "quant_conv."),
        (r"^conv2\.", "post_quant_conv."),
        (r"coder\.conv1\.", "coder.conv_in."),
        (r"head\.0\.", "norm_out."),
        (r"head\.2\.", "conv_out."),
        (r"middle\.1\.", "mid_block.attentions.0."),
        (r"middle\.([02])\.", lambda match: f"mid_block.resnets.{int(match[1]) // 2}."),
        (r"(up|down)samples\.(\d+)\.\1samples\.(\d+)\.", nested),
        (r"upsamples\.(\d+)\.", in_a_row),
        (r"downsamples\.", "down_blocks."),
        (r"residual\.(\d)\.", lambda match: f"{residual[match[1]]}."),
        (r"\.shortcut\.", ".conv_shortcut."),
    ]
    renamed = {}
    for key, value in tensors.items():
        for pattern, replacement in rules:
            key = re.sub(pattern, replacement, key)
        renamed[key] = value
    return renamed


def convert_newer_vae(model_class: Any, tensors: Tensors, config: str, dtype: torch.dtype) -> Any:
    from diffusers.loaders.single_file_utils import convert_ldm_vae_checkpoint

    prefixes = "|".join(map(re.escape, COMPONENT_PREFIXES["vae"]))
    tensors = {re.sub(f"^({prefixes})", "", key): value for key, value in tensors.items()}
    model = model_class.from_config(model_class.load_config(config))
    if "decoder.middle.0.residual.0.gamma" in tensors:
        tensors = with_wan_names_undone(tensors, model.config)
    elif any(key.startswith("encoder.down.") for key in tensors):  # FLUX.2's, as its makers publish it
        tensors = {re.sub(r"^\w+coder\.(?=(post_)?quant_conv)", "", key): value for key, value in tensors.items()}
        statistics = {key: value for key, value in tensors.items() if key.startswith("bn.")}
        tensors = convert_ldm_vae_checkpoint(tensors, model.config) | statistics
    for key, weight in model.state_dict().items():  # a convolution for one frame may be stored with an axis of time
        if key in tensors and tensors[key].squeeze().shape == weight.squeeze().shape:
            tensors[key] = tensors[key].reshape(weight.shape)
    model.load_state_dict(tensors)
    return torch.nn.Module.to(model.eval(), dtype)
