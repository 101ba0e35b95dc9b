"""The blocks that a model repeats. They are the unit of compiling, gradient checkpointing and swapping."""

from collections.abc import Iterable

from torch import nn

from dreambooth_tools.basics import patches
from dreambooth_tools.options.parser import Conditions, Parser
from dreambooth_tools.options.rules import uses_cuda_graphs


def add_flags(parser: Parser) -> None:
    add = parser.section("Speed and memory")
    modes = ["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"]
    graphs_cannot_swap: Conditions = {
        "uses CUDA graphs, which need every block in its place. Remove it, or --blocks_to_swap": lambda args: (
            uses_cuda_graphs(args) and args.blocks_to_swap
        )
    }
    add("--compile", bool, False, "Compile the denoiser's blocks with torch.compile.")
    add(
        "--compile_mode",
        modes,
        "default",
        "torch's mode. The second and third use CUDA graphs.",
        needs=["compile"],
        refused=graphs_cannot_swap,
    )


def repeated_blocks(model: nn.Module, with_resnets: bool = False) -> list[nn.Module]:
    """A model's blocks, in the order that they run. A UNet's are its transformer blocks."""
    class_names = patches.block_class_names(model)
    if with_resnets:
        class_names.add("ResnetBlock2D")
    children = sorted(model.named_children(), key=lambda child: child[0] == "up_blocks")  # built before mid_block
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
