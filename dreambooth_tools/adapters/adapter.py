"""The adapter: which layers get one, and what peft has made of them.

Nothing here goes by the options once the adapter is added, so a script may give each layer any rank or strength.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dreambooth_tools.utils import patches
from dreambooth_tools.utils.basics import Tensors, split_commas, unique
from dreambooth_tools.utils.errors import UserError
from dreambooth_tools.utils.flags import (
    NO_LORA,
    NO_TEXT_ENCODER,
    POSITIVE,
    WHOLE,
    Conditions,
    path_text,
    section,
    together_with,
    unless,
    up_to,
)
from dreambooth_tools.utils.hub import HubOptions

CLIP_TARGETS = ["q_proj", "k_proj", "v_proj", "out_proj"]
RESNET_LAYERS = ("conv1", "conv2", "conv_shortcut", "time_emb_proj", "conv")  # a UNet's, outside its transformers

# The settings of a LoraConfig that a file for diffusers and ComfyUI can stand for, or that leave the layers alone.
EXPORTED_SETTINGS = {"r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "lora_dropout"}
EXPORTED_SETTINGS |= {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"}
EXPORTED_SETTINGS |= {"base_model_name_or_path", "revision", "task_type", "inference_mode", "runtime_config"}
PLAIN_STARTS = (True, False, "gaussian", "orthogonal")  # of init_lora_weights. Others change the base's weights
OWN_EXPORT = "For such an adapter, change `export_files` too."


def has_bad_encoder_layers(names: list[str] | None) -> bool:
    """diffusers loads no others into a text encoder, and none without attention."""
    if not names:
        return False
    attention = set(split_commas(names)) - {"fc1", "fc2", "text_projection"}
    return not attention or not attention <= set(CLIP_TARGETS)


def writes_over_base(output_dir: str, base_name: str) -> bool:
    output = Path(output_dir).resolve()
    base = Path(base_name).resolve()
    return output.is_relative_to(base) or (base.parent == output and base.is_dir())


NO_DENOISER_LORA: Conditions = {"with --no_train_unet": lambda args: not args.train_unet} | NO_LORA
BAD_ENCODER_LAYERS: Conditions = {
    "takes one or more of q_proj, k_proj, v_proj and out_proj, and perhaps fc1 and fc2. Mend it": lambda args: (
        has_bad_encoder_layers(args.text_encoder_lora_layers)
    )
}
OVERWRITES_BASE: Conditions = {
    "could overwrite its base. Choose another --output_dir": lambda args: (
        args.full_finetune and writes_over_base(args.output_dir, args.pretrained_model_name_or_path)
    )
}
NO_LORA_IS_READ: Conditions = {
    "without --init_lora or --training_adapter": lambda args: not (args.init_lora or args.training_adapter)
}
NO_LOKR = unless("adapter", "lokr")
LOKR_ON_BITSANDBYTES: Conditions = {
    "lokr cannot be added to bitsandbytes' weights. Use --quantize int8_weight_only": lambda args: (
        args.adapter == "lokr" and args.quantize in ("4bit", "8bit")
    )
}
NO_RANK = NO_LORA | together_with("lokr_full_rank")
adapter_flag = section("What trains", resume="refuse")


@dataclass(frozen=True)
class AdapterOptions(HubOptions):
    adapter: str = adapter_flag(
        ["lora", "lokr"],
        "lora",
        "The kind of adapter: a LoRA, or a LoKr, whose change is a Kronecker product and whose file is smaller.",
        excludes=["full_finetune", "use_dora", "lora_dropout", "bnb_quantization_config_path"],
        refused=LOKR_ON_BITSANDBYTES,
    )
    lokr_factor: int | None = adapter_flag(
        up_to(4096),
        None,
        "The most rows and columns of a LoKr's small factor. A lower one gives more weights. Default: the balanced.",
        idle=NO_LOKR,
    )
    lokr_full_rank: bool = adapter_flag(
        bool, False, "Keep a LoKr's large factor whole, so that --rank and --lora_alpha do not count.", idle=NO_LOKR
    )
    lora_alpha: float = adapter_flag(
        POSITIVE, None, "The LoRA is scaled by alpha / rank. Default: the rank.", idle=NO_RANK
    )
    lora_layers: list[str] | None = adapter_flag(
        list,
        None,
        "The denoiser's layers that get a LoRA, by the ends of their names, as in to_q,to_v. Default: the family's.",
        idle=NO_DENOISER_LORA,
    )
    lora_blocks: list[str] | None = adapter_flag(
        list, None, "Give a LoRA only to these blocks: numbers, or names such as up_blocks.1.", idle=NO_DENOISER_LORA
    )
    text_encoder_lora_layers: list[str] | None = adapter_flag(
        list,
        None,
        "The text encoders' layers that get a LoRA. Default: q_proj,k_proj,v_proj,out_proj.",
        refused=BAD_ENCODER_LAYERS,
        idle=NO_TEXT_ENCODER | NO_LORA,
    )
    conv_rank: int | None = adapter_flag(
        up_to(4096),
        None,
        "The rank in a UNet's residual blocks and samplers, as in LoCon.",
        needs=["lora_layers"],
        excludes=["lokr_full_rank"],
    )
    conv_alpha: float | None = adapter_flag(
        POSITIVE, None, "The alpha of the layers that have --conv_rank. Default: that rank.", needs=["conv_rank"]
    )
    conv_rank_3x3: bool = adapter_flag(
        bool, False, "Give --conv_rank to the 3x3 convolutions alone, as other trainers do.", needs=["conv_rank"]
    )
    use_dora: bool = adapter_flag(bool, False, "Also learn each layer's magnitude (DoRA).", excludes=["full_finetune"])
    train_unet: bool = adapter_flag(
        bool, True, "Train the denoiser: the UNet or transformer.", needs=["train_text_encoder"]
    )
    full_finetune: bool = adapter_flag(
        bool, False, "Train the base model's own weights, and save a whole pipeline.", refused=OVERWRITES_BASE
    )
    init_lora: str | None = adapter_flag(
        path_text,
        None,
        "Start from an existing LoRA, with its rank and layers: a file, or the folder of a run.",
        excludes=["full_finetune"],
        resume="report",
    )
    init_step: int = adapter_flag(
        WHOLE,
        0,
        "The steps that --init_lora has had. The run's length and schedule count on from there.",
        needs=["init_lora"],
        resume="report",
    )
    allow_partial_lora: bool = adapter_flag(
        bool,
        False,
        "Use a LoRA even if some of its weights have to be left out.",
        idle=NO_LORA_IS_READ,
        resume="accept",
    )
    training_adapter: list[str] | None = section("Model")(
        list,
        None,
        "A frozen LoRA that is on only in training: a file, a Hub id and a file, or none. Default: the model's.",
        type=path_text,
        metavar="PATH",
    )
    rank: int = 4
    tuned_layers: bool = True
    output_name: str = "pytorch_lora_weights"
    train_text_encoder: bool = False
    pre_compute_text_embeddings: bool = False

    def ranks_and_alphas(self) -> dict[str, Any]:
        """As the arguments of peft's LoraConfig."""
        layers = ("conv1", "conv2", "conv", "conv_in", "conv_out") if self.conv_rank_3x3 else RESNET_LAYERS
        return {
            "r": self.rank,
            "lora_alpha": self.lora_alpha,
            "rank_pattern": dict.fromkeys(layers, self.conv_rank) if self.conv_rank else {},
            "alpha_pattern": dict.fromkeys(layers, self.conv_alpha or self.conv_rank) if self.conv_rank else {},
        }


# ---- The names of layers


def name_ending(layer: str, count: int) -> str:
    """The last words of a layer's name, each with the numbers that follow it: to_out.0."""
    return ".".join(re.split(r"\.(?=[A-Za-z_])", layer)[-count:])


def layers_ending_in(layers: Sequence[str], ending: str) -> list[str]:
    return [name for name in layers if f".{name}".endswith(f".{ending}")]


def adaptable_layers(model: nn.Module) -> list[str]:
    return [name for name, module in model.named_modules() if isinstance(module, nn.Linear | nn.Conv2d)]


def check_layer_endings(layers: Sequence[str], endings: Sequence[str], flag: str = "--lora_layers") -> None:
    """Refuse a name in that flag that matches nothing."""
    unmatched = [ending for ending in endings if not layers_ending_in(layers, ending)]
    if unmatched:
        known = sorted({name_ending(layer, 1) for layer in layers})
        problem = f"{flag} {', '.join(unmatched)} matches no linear or convolution layer"
        raise UserError(f"{problem}. Try {', '.join(known)}.")


def check_blocks(layers: Sequence[str], targets: Sequence[str], blocks: Sequence[str]) -> None:
    """Refuse a name in --lora_blocks that holds none of the target layers."""
    for block in blocks:
        if any(target.startswith(f"{block}.") for target in targets):
            continue
        if layers_ending_in(layers, block):
            raise UserError(f"--lora_blocks {block} names layers, not a block. Give it to --lora_layers.")
        known = sorted({".".join(target.split(".")[:2]) for target in targets})
        raise UserError(f"--lora_blocks {block} holds none of the target layers. Try {', '.join(known)}.")


def export_key(name: str) -> str:
    """A parameter's key in the LoRA file."""
    name = re.sub(r"(\.lokr_\w+)\.default$", r"\1", name.replace(".default.weight", ".weight"))
    if name.startswith("text_encoder"):  # ComfyUI and A1111 need the `text_model` that some CLIP classes have dropped
        return re.sub(r"^(\w+)\.(text_model\.)?", r"\1.text_model.", name)
    return name.replace("lora_magnitude_vector.weight", "lora_magnitude_vector")


# ---- The live layers


def peft_layers(model: nn.Module) -> dict[str, Any]:
    from peft.tuners.tuners_utils import BaseTunerLayer

    return {path: layer for path, layer in model.named_modules() if isinstance(layer, BaseTunerLayer)}


@contextmanager
def lora_strength(model: nn.Module, scale: float) -> Iterator[None]:
    """Scale the adapters for a while. At 0 they are switched off, which takes DoRA's magnitudes out too."""
    if scale in (0, 1):
        with patches.adapters_disabled(model) if scale == 0 else nullcontext():
            yield
        return
    before = {layer: layer.scaling for layer in peft_layers(model).values() if hasattr(layer, "scaling")}
    if not before:
        raise UserError("This adapter has no strength to scale. Use a strength of 0 or 1.")
    outermost = [layer for layer in before if "resting_scaling" not in vars(layer)]
    try:
        for layer in outermost:
            layer.resting_scaling = layer.scaling  # for a save on a signal, which may come at any moment
        for layer, scaling in before.items():
            layer.scaling = {name: scale * value for name, value in scaling.items()}
        yield
    finally:
        for layer, scaling in before.items():
            layer.scaling = scaling
        for layer in outermost:
            vars(layer).pop("resting_scaling", None)


class Adapter:
    """The adapter that trains in a model, of any of peft's kinds. Build it before any weight has moved."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        found: dict[str, dict[str, str]] = {}  # by each adapter's name: its parameters' names, each with its layer
        all_layers = peft_layers(model)
        for path, layer in all_layers.items():
            for name, _ in layer.named_parameters():
                part, _, rest = name.partition(".")
                if part in layer.adapter_layer_names:
                    found.setdefault(rest.partition(".")[0], {})[f"{path}.{name}"] = path
        self.names = [name for name in found if any(model.get_parameter(each).requires_grad for each in found[name])]
        self.name = self.names[0] if self.names else "default"

        self.layer_of = {name: path for adapter in self.names for name, path in found[adapter].items()}
        self.layers = {path: all_layers[path] for path in self.layer_of.values()}
        self.parameters = {name: model.get_parameter(name) for name in self.layer_of}  # the frozen ones too
        self.is_lora = all(hasattr(layer, "lora_A") for layer in self.layers.values())
        # The factors that each layer's change is proportional to: lora_B, or in another kind the one that starts at 0.
        self.up_names = {
            name
            for name, value in self.parameters.items()
            if (".lora_B." in name if self.is_lora else not value.any())
        }
        self.first_scales = self.scales()

    def key_of(self, name: str) -> str:
        """A parameter's key in the LoRA file."""
        return export_key(name.replace(f".{self.name}.weight", ".default.weight"))

    def scales(self) -> dict[str, float]:
        """What each layer's change is multiplied by: alpha / rank, or whatever else peft or a script has made it."""
        scales = {}
        for path, layer in self.layers.items():
            scaling = vars(layer).get("resting_scaling") or getattr(layer, "scaling", {})
            scales[path] = float(scaling.get(self.name, 1.0))
        return scales

    def configs(self) -> dict[str, Any]:
        """peft's config of each component that has the adapter."""
        components = unique(path.partition(".")[0] for path in self.layers)
        return {name: getattr(self.model.get_submodule(name), "peft_config", {}).get(self.name) for name in components}

    def check_is_plain_lora(self) -> None:
        """Refuse an adapter that a LoRA file could not stand for."""
        from peft import LoraConfig

        if len(self.names) > 1:
            raise UserError(f"The adapters {' and '.join(self.names)} all train, and a file holds one. {OWN_EXPORT}")
        usual = vars(LoraConfig())
        for component, config in self.configs().items():
            if not isinstance(config, LoraConfig):
                raise UserError(
                    f"The {component} has no LoRA to export. For another adapter, change `export_files` too."
                )
            for key, value in vars(config).items():
                is_plain_start = key == "init_lora_weights" and value in PLAIN_STARTS
                if value != usual.get(key, value) and key not in EXPORTED_SETTINGS and not is_plain_start:
                    raise UserError(f"A LoRA file cannot hold the {component}'s {key}={value!r}. {OWN_EXPORT}")
        for name, path in self.layer_of.items():
            if not re.fullmatch(rf"\.lora_(A|B|magnitude_vector)\.{re.escape(self.name)}\.weight", name[len(path) :]):
                raise UserError(f"A LoRA file has no place for {name}. {OWN_EXPORT}")

    def split(self, weights: Tensors, is_lokr: bool = False) -> tuple[Tensors, Tensors]:
        """Trained weights as the whole LoRA, with any half that is frozen, and as the rest, which a hook has added."""
        if not is_lokr:
            self.check_is_plain_lora()
        lora = {name: weights.get(name, parameter.data) for name, parameter in self.parameters.items()}
        return lora, {name: value for name, value in weights.items() if name not in lora}

    def scaled(self, lora: Tensors) -> Tensors:
        """Under the file's keys, and with the strengths multiplied in, so that a reader may ignore the header."""
        scales = self.scales()
        factors = {name: scales[self.layer_of[name]] for name in self.up_names}
        return {self.key_of(name): value * factors.get(name, 1.0) for name, value in lora.items()}

    def as_they_were(self, weights: Tensors, earlier_scales: dict[str, float]) -> Tensors:
        """Weights that give, at the present strengths, what they gave at the first or at some `earlier_scales`."""
        then = self.first_scales | earlier_scales
        now = self.scales()
        changed = [
            name
            for name in self.up_names & weights.keys()
            if now[self.layer_of[name]] not in (0, then[self.layer_of[name]])
        ]
        return weights | {
            name: weights[name] * then[self.layer_of[name]] / now[self.layer_of[name]] for name in changed
        }

    def changed_scales(self) -> dict[str, float]:
        return {path: scale for path, scale in self.scales().items() if scale != self.first_scales[path]}

    def check_has_factors(self, flag: str) -> None:
        from peft.tuners.lycoris_utils import LycorisLayer

        are_products = all(isinstance(layer, LycorisLayer) for layer in self.layers.values()) or self.is_lora
        if not (
            self.layers and are_products and {self.layer_of[name] for name in self.up_names} == self.layers.keys()
        ):
            raise UserError(f"--{flag} is for an adapter that is a product, such as LoRA, LoKr or LoHa. Remove it.")

    def norm_of_change(self, path: str, factors: list[Tensor], scale: float) -> Tensor:
        """The squared norm of B A is the sum of (B'B) * (A A'), so a LoRA's change itself is never formed."""
        if not self.is_lora:
            return self.layers[path].get_delta_weight(self.name).norm()
        device = next(factor.device for factor in factors if factor.requires_grad)
        down, up = (factor.flatten(1).to(device, torch.float32) for factor in factors)
        return scale * ((up.T @ up) * (down @ down.T)).sum().clamp(min=0).sqrt()

    @torch.no_grad()
    def limit_norms(self, limit: float) -> None:
        """Scale down each layer's change whose norm is above the limit."""
        scales = self.scales()
        for name in sorted(self.up_names):
            path = self.layer_of[name]
            names = [name.replace(".lora_B.", ".lora_A."), name] if self.is_lora else [name]
            factors: list[Tensor] = [self.parameters[each] for each in names]
            trained = [factor for factor in factors if factor.requires_grad]
            if trained:
                share = (limit / self.norm_of_change(path, factors, scales[path])).clamp(max=1)
                for factor in trained:
                    factor.mul_(share.sqrt() if len(trained) == 2 else share)
