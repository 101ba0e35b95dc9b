"""--adapter lokr: each layer's change is the Kronecker product of two small matrices (Yeh et al. 2023)."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dreambooth_tools.adapters.adapter import AdapterOptions, peft_layers
from dreambooth_tools.adapters.changes import Rows
from dreambooth_tools.utils.basics import Tensors

NAME = "default"  # of peft's adapter
FULL_RANK = 10**6  # at which peft keeps each factor whole


def factored_forward(layer: Any, rows: Rows | None, x: Tensor, *more: Any, **keywords: Any) -> Tensor:
    """peft forms the whole change at every call, and keeps it for the backward pass. This applies its factors."""
    output = layer.base_layer(x, *more, **keywords)
    if layer.disable_adapters:
        return output
    small = layer.lokr_w1[NAME] * layer.scaling[NAME]
    large = [layer.lokr_w2[NAME]] if NAME in layer.lokr_w2 else [layer.lokr_w2_b[NAME], layer.lokr_w2_a[NAME]]
    groups = x.to(output.dtype).unflatten(-1, (small.shape[1], -1))
    for factor in large:
        groups = F.linear(groups, factor.to(output.dtype))
    change = F.linear(groups.mT, small.to(output.dtype)).mT.flatten(-2)
    return output + (rows.of(change, dim=-1) if rows else change)


def use_factors(layer: Any, rows: Rows | None = None) -> None:
    if isinstance(layer.base_layer, nn.Linear):
        layer.forward = partial(factored_forward, layer, rows)


def add_lokr(component: Any, targets: Sequence[str], options: AdapterOptions) -> None:
    """As LyCORIS has it: the large factor starts at zero, and alpha counts only where that factor has a rank."""
    from peft import LoKrConfig

    sizes = {"r": FULL_RANK} if options.lokr_full_rank else options.ranks_and_alphas()
    sizes["alpha"] = sizes.pop("lora_alpha", FULL_RANK)
    factor = options.lokr_factor or -1
    component.add_adapter(LoKrConfig(**sizes, decompose_factor=factor, target_modules=targets, init_weights="lycoris"))
    for layer in peft_layers(component).values():
        if NAME in layer.lokr_w2:
            layer.scaling[NAME] = 1.0
        if options.tuned_layers:
            use_factors(layer)


def add_lokr_like(component: Any, layers: dict[str, Tensors]) -> None:
    """For sampling: add layers whose factors have the shapes of a file's. `layers` has each one's, by its name."""
    from peft import LoKrConfig

    component.add_adapter(LoKrConfig(r=1, alpha=1, target_modules=list(layers)))
    for path, layer in peft_layers(component).items():
        parts = dict(layers[path.removeprefix("text_model.")])
        rows = parts.pop("rows", None)
        for name in layer.adapter_layer_names:
            getattr(layer, name).clear()
        for name, value in parts.items():
            start = torch.zeros_like(value) if name in ("w2", "w2_b") else value.clone()
            getattr(layer, f"lokr_{name}")[NAME] = nn.Parameter(start)
        use_factors(layer, None if rows is None else Rows(*rows.tolist()))


def options_of_lokr(layers: dict[str, Tensors]) -> dict[str, Any]:
    """The options that would have given these layers' factors their shapes, as far as any do."""
    from peft.tuners.lokr.layer import factorization

    splits = {(len(parts["w1"]), len(parts["w2" if "w2" in parts else "w2_a"])) for parts in layers.values()}
    is_balanced = all(factorization(small * large) == (small, large) for small, large in splits)
    ranks = [len(parts["w2_b"]) for parts in layers.values() if "w2_b" in parts]
    values: dict[str, Any] = {"adapter": "lokr", "lokr_factor": None if is_balanced else max(splits)[0]}
    return values | ({"rank": max(ranks)} if ranks else {"lokr_full_rank": True})
