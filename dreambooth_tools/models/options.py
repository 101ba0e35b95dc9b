"""The flags that say which base is loaded, from which files, and in what precision."""

from dataclasses import dataclass
from pathlib import Path

import torch

from dreambooth_tools.utils.basics import DTYPES
from dreambooth_tools.utils.flags import Conditions, path_text, section, unless
from dreambooth_tools.utils.hub import HubOptions, names_a_file

VAE_OPTION = "pretrained_vae_model_name_or_path"
EXPERTS = {"high": "transformer", "low": "transformer_2"}  # Wan 2.2's components
INT8 = ("int8_weight_only", "int8")  # the choices of --quantize that need no bitsandbytes

LOCAL_MODEL: Conditions = {"on a local model": lambda args: Path(args.pretrained_model_name_or_path).exists()}
SINGLE_FILE: Conditions = {"on a .safetensors base": lambda args: names_a_file(args.pretrained_model_name_or_path)}
NO_SINGLE_FILE: Conditions = {
    "unless the base is a .safetensors file": lambda args: not names_a_file(args.pretrained_model_name_or_path)
}

model_flag = section("Model")
quantizing_flag = section("Speed and memory", resume="tolerate")


@dataclass(frozen=True)
class ModelOptions(HubOptions):
    single_file_config: str | None = model_flag(
        path_text,
        None,
        "The folder or Hub id with the configs and parts that a base in one file lacks. Default: as the file tells.",
        idle=NO_SINGLE_FILE,
        resume="tolerate",
    )
    pretrained_vae_model_name_or_path: str | None = model_flag(path_text, None, "Another VAE: Hub id, folder or file.")
    clip_l: str | None = model_flag(path_text, None, "A .safetensors file in place of the base model's CLIP-L.")
    clip_g: str | None = model_flag(path_text, None, "A .safetensors file in place of the base model's CLIP-G.")
    t5xxl: str | None = model_flag(path_text, None, "A .safetensors file in place of the base model's T5.")
    text_encoder: str | None = model_flag(
        path_text, None, "A .safetensors file in place of the base model's language model, such as Qwen3 or UMT5."
    )
    find_parts: bool = model_flag(
        bool,
        True,
        "For a base in a ComfyUI models folder, take the text encoders and the VAE that lie there.",
        idle=NO_SINGLE_FILE,
        resume="accept",
    )
    high_noise_model: str | None = model_flag(
        path_text,
        None,
        "Wan 2.2's other file, if the base is its low-noise one. Default: the one beside it, by their names.",
        idle=NO_SINGLE_FILE,
    )
    experts: str | None = model_flag(
        ["both", "high", "low"],
        None,
        "Which of Wan 2.2's experts train: that of high noise, of low noise, or both. Default: both.",
        resume="refuse",
    )
    prediction_type: str | None = model_flag(
        ["epsilon", "v_prediction"], None, "What the base model predicts. Default: as its files or its output tell."
    )
    zero_terminal_snr: bool = model_flag(bool, False, "The base model ends in pure noise, whatever its files say.")
    distilled: bool | None = model_flag(bool, None, "Whether a Z-Image model is Turbo. Default: as its files tell.")
    quantize: str | None = quantizing_flag(
        ["int8_weight_only", "int8", "4bit", "8bit"],
        None,
        "Quantize the frozen denoiser to save VRAM. int8 multiplies in 8 bits too, for speed under --compile.",
        excludes=["full_finetune", "bnb_quantization_config_path"],
    )
    int8_rotation: bool = quantizing_flag(
        bool,
        True,
        "Rotate each layer's inputs before --quantize int8 rounds them, so that a few large ones spoil no others.",
        idle=unless("quantize", "int8"),
    )
    bnb_quantization_config_path: str | None = quantizing_flag(
        path_text,
        None,
        "A JSON file of BitsAndBytesConfig's arguments, in place of --quantize.",
        excludes=["full_finetune"],
    )
    pretrained_model_name_or_path: str = ""
    revision: str | None = None
    variant: str | None = None
    tokenizer_name: str | None = None
    mixed_precision: str | None = None
    prior_generation_precision: str | None = None
    enable_xformers_memory_efficient_attention: bool = False
    full_finetune: bool = False
    use_dora: bool = False
    blocks_to_swap: int = 0
    text_encoder_out_layers: list[int] | None = None

    @property
    def stores_int8(self) -> bool:
        """Whether the denoiser is quantized as it loads, and not by bitsandbytes."""
        return self.quantize in INT8

    @property
    def decoding_folder(self) -> Path | None:
        """Where scaled weights are decoded into a temporary file, if quantizing is meant to spare main memory."""
        return self.cache_folder if self.quantize or self.bnb_quantization_config_path else None

    @property
    def compute_dtype(self) -> torch.dtype:
        return DTYPES.get(self.mixed_precision or "no", torch.float32)

    @property
    def dtype(self) -> torch.dtype:
        """The precision that the base is loaded in."""
        return torch.float32 if self.full_finetune else self.compute_dtype

    @property
    def class_image_dtype(self) -> torch.dtype:
        if self.prior_generation_precision:
            return DTYPES.get(self.prior_generation_precision, torch.float32)
        return self.dtype
