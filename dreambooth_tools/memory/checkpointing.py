"""The blocks that a model repeats, and gradient checkpointing that redoes only what the backward pass reads.

Two things are left out. A modulation layer turns the time into one row of scales, which costs nothing to keep, so its
large weight need not come back to the device. And a block's last product is often only added to its output.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint as checkpoint_activations

from dreambooth_tools.memory.fused import has_edited_layer
from dreambooth_tools.memory.int8 import Int8Linear
from dreambooth_tools.utils import patches

# The autograd nodes whose gradient does not depend on the values that went in.
BLIND_NODES = {
    f"{name}Backward0"
    for name in ("Add", "View", "UnsafeView", "Unsqueeze", "Slice", "SplitWithSizes", "Cat", "Clone", "ToCopy")
}


def repeated_blocks(model: nn.Module, with_resnets: bool = False) -> list[nn.Module]:
    """A model's blocks, in the order that they run. A UNet's are its transformer blocks."""
    class_names = patches.block_class_names(model)
    if with_resnets:
        class_names.add("ResnetBlock2D")
    out_of_order = {"txt_mode_blocks": -1, "up_blocks": 1}  # FLUX.3's and a UNet's do not run as they are built
    children = sorted(model.named_children(), key=lambda child: out_of_order.get(child[0], 0))
    blocks = []
    for _, child in children:
        for module in child.modules():
            if isinstance(module, nn.ModuleList):
                blocks += [block for block in module if type(block).__name__ in class_names]
    return blocks


def spread_evenly(blocks: list[nn.Module], count: int) -> list[nn.Module]:
    """Some of the blocks, far apart so that a copy has time, and such that a higher count only adds to them."""
    order = sorted(range(len(blocks)), key=lambda index: index * 0.618034 % 1)  # steps of the golden ratio
    return [blocks[index] for index in sorted(order[:count])]


def frozen_bytes(models: Iterable[nn.Module]) -> int:
    return sum(weight.nbytes for model in models for weight in model.parameters() if not weight.requires_grad)


def compile_blocks(denoiser: nn.Module, mode: str) -> None:
    """Compile each block in place. Like blocks share their code, so it starts sooner, and no key changes."""
    patches.set_recompile_limit(256)  # a UNet's blocks come in many shapes, and buckets multiply them
    dynamic = False if hasattr(denoiser, "down_blocks") else None  # a transformer's prompts may differ in length
    for block in repeated_blocks(denoiser, with_resnets=True):
        block.compile(dynamic=dynamic, mode=mode)


def mark_modulation_layers(denoiser: nn.Module, names: Sequence[str]) -> None:
    """Mark the layers that have these names within their blocks, unless they train or have an adapter."""
    for block in repeated_blocks(denoiser):
        for name, layer in block.named_modules():
            is_plain = name in names and type(layer) in (nn.Linear, Int8Linear)
            if is_plain and not any(weight.requires_grad for weight in layer.parameters()):
                vars(layer)["is_modulation"] = True


def modulation_layers(block: nn.Module) -> list[Any]:
    return [layer for layer in block.modules() if vars(layer).get("is_modulation")]


def reused_layers(block: nn.Module) -> list[Any] | None:
    """While a block is recomputed, the layers that do not run again. None in the forward pass."""
    return vars(block).get("reused_layers")


def nodes_of(value: Any) -> list[Any]:
    """The autograd nodes that made a tensor, or the tensors in nested tuples."""
    if isinstance(value, list | tuple):
        return [node for item in value for node in nodes_of(item)]
    return [value.grad_fn] if isinstance(value, Tensor) and value.grad_fn else []


def unread_layers(inputs: Any, outputs: Any) -> list[nn.Module]:
    """The layers under a `FusedLoRA` whose output reaches only the block's, and through nothing that reads it."""
    outside = set(nodes_of(inputs))
    pending = [(node, False) for node in nodes_of(outputs)]
    seen = set()
    while pending:
        node, is_read = pending.pop()
        if node in outside or (node, is_read) in seen:
            continue
        seen.add((node, is_read))
        sources = [source for source, _ in node.next_functions if source]
        is_by_a_constant = node.name() == "MulBackward0" and len(sources) == 1
        is_blind = node.name() in BLIND_NODES or is_by_a_constant
        pending += [(source, is_read or not is_blind) for source in sources]
    fused = [(node.fused_layer, is_read) for node, is_read in seen if hasattr(node, "fused_layer")]
    read = {layer for layer, is_read in fused if is_read}
    return [layer for layer, _ in fused if layer not in read]


@contextmanager
def with_attribute(modules: Iterable[nn.Module], name: str, value: Any) -> Iterator[None]:
    """Give modules an attribute for a while, in front of any that they have."""
    before = {module: vars(module).get(name) for module in modules}
    for module in before:
        vars(module)[name] = value
    try:
        yield
    finally:
        for module, earlier in before.items():
            del vars(module)[name]
            if earlier is not None:
                vars(module)[name] = earlier


class CheckpointedCall:
    """One call of a block. torch calls this first in the forward pass, and again to recompute."""

    def __init__(self, block: nn.Module) -> None:
        self.block = block
        self.kept: dict[nn.Module, list[Tensor]] = {}  # the outputs of its modulation layers
        self.unread: list[nn.Module] | None = None

    def keep(self, layer: nn.Module, _: object, output: Tensor) -> None:
        self.kept.setdefault(layer, []).append(output)

    def forward(self, inputs: tuple[Any, ...]) -> Any:
        with ExitStack() as stack:
            for layer in modulation_layers(self.block):
                stack.enter_context(layer.register_forward_hook(self.keep, prepend=True))
            outputs = self.block(*inputs)
        self.kept = {layer: kept for layer, kept in self.kept.items() if not nodes_of(kept)}
        known = vars(self.block).setdefault("unread_layers", {})
        kind = tuple(bool(nodes_of(each)) for each in inputs)  # what is read depends on what needs a gradient
        if kind not in known:
            known[kind] = unread_layers(inputs, outputs)
        self.unread = [] if has_edited_layer(self.block) else known[kind]  # a hook may read any output
        return outputs

    def __call__(self, *inputs: Any) -> Any:
        if self.unread is None:
            return self.forward(inputs)
        with ExitStack() as stack:
            stack.enter_context(with_attribute([self.block], "reused_layers", list(self.kept)))
            stack.enter_context(with_attribute(self.unread, "is_unread", True))
            for layer, outputs in self.kept.items():
                remaining = iter(outputs)
                stack.enter_context(with_attribute([layer], "forward", lambda _, kept=remaining: next(kept)))
            return self.block(*inputs)


def checkpoint_block(block: nn.Module, *inputs: Any) -> Any:
    return checkpoint_activations(CheckpointedCall(block), *inputs, use_reentrant=False)
