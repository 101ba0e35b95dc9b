"""The JSON that kohya_ss's interface saves, as the keys that it would hand to sd-scripts."""

import math
import re
from pathlib import Path
from typing import Any

from dreambooth_tools.convert.sd_scripts_data import Keys
from dreambooth_tools.convert.sd_scripts_keys import TABLE
from dreambooth_tools.convert.translation import is_on
from dreambooth_tools.utils.errors import UserError
from dreambooth_tools.utils.flags import REAL
from dreambooth_tools.utils.parser import name_of, split_flags, values_of

RENAMED = {"optimizer": "optimizer_type", "max_resolution": "resolution", "lora_network_weights": "network_weights"}
BLOCKS = "down_lr_weight mid_lr_weight up_lr_weight block_dims block_alphas conv_block_dims conv_block_alphas "
SHARED = "rank_dropout module_dropout loraplus_lr_ratio loraplus_unet_lr_ratio loraplus_text_encoder_lr_ratio "
OF_FLUX = """img_attn_dim img_mlp_dim img_mod_dim single_dim txt_attn_dim txt_mlp_dim txt_mod_dim single_mod_dim
    in_dims train_double_block_indices train_single_block_indices train_t5xxl """
OF_LYCORIS = "conv_dim conv_alpha use_tucker dora_wd use_scalar train_norm "
TYPES = {  # LoRA_type: (the module, the keys that go into its network_args). The interface saves all keys for any type
    "Standard": ("networks.lora", BLOCKS + SHARED),
    "Kohya LoCon": ("networks.lora", BLOCKS + SHARED + "conv_dim conv_alpha"),
    "Flux1": ("networks.lora_flux", OF_FLUX + SHARED),
    "Anima": ("networks.lora_anima", "rank_dropout module_dropout"),
    "LoCon": ("lycoris.kohya", OF_LYCORIS + SHARED),
    "LyCORIS/LoCon": ("lycoris.kohya", OF_LYCORIS + SHARED),
    "LyCORIS/LoKr": ("lycoris.kohya", OF_LYCORIS + SHARED + "factor decompose_both"),
}
NOISE = {  # noise_offset_type: the keys that then count
    "Original": ("noise_offset", "noise_offset_random_strength", "adaptive_noise_scale"),
    "Multires": ("multires_noise_iterations", "multires_noise_discount"),
}
ONLY_OF_SD3 = ("weighting_scheme", "logit_mean", "logit_std", "mode_scale")
NEVER_PASSED = ("train_text_encoder", "stop_text_encoder_training", "network_module", "network_args", "text_encoder")
COUNTED_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp")


def is_its_file(tree: Keys) -> bool:
    return "LoRA_type" in tree or "max_resolution" in tree


def number(tree: Keys, key: str, default: float = 0) -> float:
    """Its numbers may be text, and an empty one is unset."""
    return REAL(str(tree[key])) if is_on(tree.get(key)) else default


def words_in(text: Any) -> list[str]:
    """As a shell splits them, but that a backslash is part of a path."""
    return [word.replace('"', "") for word in re.findall(r'(?:"[^"]*"|[^\s"])+', str(text or ""))]


def network_keys(tree: Keys, path: Path) -> Keys:
    kind = tree.get("LoRA_type", "Standard" if "network_dim" in tree else None)  # its oldest files have no type
    if kind is None:
        remedy = "Give the TOML that it writes for that run, or a JSON from its LoRA tab."
        raise UserError(f"{path} is from a tab of kohya_ss that trains no LoRA. {remedy}")
    if kind not in TYPES:
        raise UserError(f"{path}: LoRA_type {kind} is not trained here. Choose among {', '.join(TYPES)}.")
    module, names = TYPES[kind]
    arguments = [f"{name}={tree[name]}" for name in names.split() if is_on(tree.get(name))]
    if module == "lycoris.kohya":
        arguments.append(f"preset={tree.get('LyCORIS_preset') or 'full'}")
    if kind == "LyCORIS/LoKr":
        arguments.append("algo=lokr")
    if kind == "Flux1" and is_on(tree.get("split_mode")):
        arguments.append("train_blocks=single")
    return {"network_module": module, "network_args": arguments}


def rate_keys(tree: Keys) -> Keys:
    """A rate of 0 switches its part off, unless both are 0."""
    denoiser, encoders = number(tree, "unet_lr"), number(tree, "text_encoder_lr")
    return {
        "unet_lr": denoiser or None,
        "text_encoder_lr": encoders or None,
        "network_train_unet_only": bool(denoiser and not encoders),
        "network_train_text_encoder_only": bool(encoders and not denoiser),
        "lr_warmup_steps": int(number(tree, "lr_warmup_steps")) or min(number(tree, "lr_warmup") / 100, 0.999),
        "lr_scheduler_num_cycles": number(tree, "lr_scheduler_num_cycles", number(tree, "epoch", 1)),
    }


def steps_of_epochs(tree: Keys) -> int:
    """As the interface counts them from the folders, where no number of steps is given."""
    folders = Path(str(tree.get("train_data_dir") or "")).expanduser().glob("[0-9]*/")
    repeats = {folder: folder.name.partition("_")[0] for folder in folders}
    pictures = sum(
        int(count) * sum(file.suffix.lower() in COUNTED_SUFFIXES for file in folder.iterdir())
        for folder, count in repeats.items()
        if count.isdecimal()
    )
    per_step = number(tree, "train_batch_size", 1) * number(tree, "gradient_accumulation_steps", 1)
    return math.ceil(pictures / per_step * number(tree, "epoch", 1) * (2 if tree.get("reg_data_dir") else 1))


def as_sd_scripts(tree: Keys, path: Path, own: Keys) -> Keys:
    """`own` are our flags on the command line, which may name other folders."""
    is_sd3 = is_on(tree.get("sd3_checkbox"))
    keys = {RENAMED.get(key, key): value for key, value in tree.items() if value != ""}
    keys |= {key.removeprefix("sd3_"): value for key, value in tree.items() if is_sd3 and key.startswith("sd3_")}
    is_anima = is_on(tree.get("anima_checkbox"))
    keys |= {key.removeprefix("anima_"): value for key, value in tree.items() if is_anima and key.startswith("anima_")}
    unused = [name for kind, names in NOISE.items() for name in names if kind != tree.get("noise_offset_type", kind)]
    unused += [*NEVER_PASSED, *(["t5xxl_max_token_length"] if is_sd3 or is_anima else ONLY_OF_SD3)]
    keys = {key: value for key, value in keys.items() if key in TABLE.keys and key not in unused}
    keys |= network_keys(tree, path) | rate_keys(tree)
    keys["seed"] = number(tree, "seed") or None
    for key in ("optimizer_args", "lr_scheduler_args"):
        keys[key] = words_in(tree.get(key))
    lines = [line.strip() for line in str(tree.get("sample_prompts") or "").splitlines()]
    keys["sample_prompts"] = [line for line in lines if line and not line.startswith("#")]
    if not (number(tree, "max_train_steps") or tree.get("dataset_config")):
        folders = {key: own[key] for key in ("train_data_dir", "reg_data_dir") if key in own}
        keys["max_train_steps"] = steps_of_epochs(tree | folders)
        if not keys["max_train_steps"] and not number(tree, "max_train_epochs"):
            keys["max_train_epochs"] = number(tree, "epoch", 1)
    for group in split_flags(words_in(tree.get("additional_parameters"))):
        values = values_of(group)
        is_a_list = name_of(group).endswith("_args") or len(values) > 1
        keys[name_of(group)] = values if is_a_list else values[0] if values else True
    return keys
