"""A checkpointed block redoes only what the backward pass reads."""

import peft
import pytest
import torch
from job_counts import Arithmetic
from runs import assert_same, each, train

from dreambooth_tools.memory.checkpointing import checkpoint_block
from dreambooth_tools.memory.fused import fuse_lora_layers

pytestmark = pytest.mark.usefixtures("no_plot")
ROWS = 6
WIDTH = 8


class Block(torch.nn.Module):
    def __init__(self, ending):
        super().__init__()
        self.modulation, self.first, self.last = (torch.nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.ending = ending

    def forward(self, x, time):
        gate = self.modulation(time)
        return x + self.ending(self.last(self.first(x * gate).tanh()), gate)


class Model(torch.nn.Module):
    def __init__(self, ending):
        super().__init__()
        self.block = Block(ending)

    def forward(self, call, *inputs):
        return call(self.block, *inputs)


def plain_checkpoint(block, *inputs):
    return torch.utils.checkpoint.checkpoint(block, *inputs, use_reentrant=False)


@pytest.mark.oldest
@pytest.mark.parametrize(
    ("ending", "time_trains", "skips_last"),
    [
        (lambda y, gate: gate * y, False, True),
        (lambda y, gate: gate * y, True, False),  # the gate's gradient reads it
        (lambda y, gate: gate * torch.nn.functional.rms_norm(y, [WIDTH]), False, False),
        (lambda y, gate: y + y.sin(), False, False),  # one of its two uses reads it
        (lambda y, gate: y * y, False, False),
    ],
)
def test_the_gradients_are_the_same_and_exactly_the_unread_products_are_saved(ending, time_trains, skips_last):
    config = peft.LoraConfig(r=2, target_modules=["first", "last"], init_lora_weights=False)
    model = peft.inject_adapter_in_model(config, Model(ending).double())
    fuse_lora_layers(model, torch.float64)
    model.block.modulation.is_modulation = True
    x = torch.randn(1, ROWS, WIDTH, dtype=torch.float64, requires_grad=True)
    time = torch.randn(1, WIDTH, dtype=torch.float64, requires_grad=time_trains)
    wanted = [tensor for tensor in (x, time, *model.parameters()) if tensor.requires_grad]
    gradients, operations = [], []
    for call in (plain_checkpoint, checkpoint_block):
        loss = model(call, x, time).square().sum()
        with Arithmetic() as work:
            gradients.append(torch.autograd.grad(loss, wanted, retain_graph=True))
        operations.append(work.total)
    torch.testing.assert_close(*gradients, rtol=0, atol=0)
    torch.testing.assert_close(torch.autograd.grad(loss, wanted), gradients[0], rtol=0, atol=0)  # and a second time
    last = 2 * ROWS * WIDTH * (WIDTH + 2)  # the layer, and the second half of its adapter
    assert operations[0] - operations[1] == last * skips_last + 2 * WIDTH * WIDTH * (not time_trains)


@each(
    ["flux", "sd3", "qwen_image", "z_image", "klein", "flux2", "chroma", "krea2", "sdxl", "qwen21", "anima", "flux3"],
    quick=["flux"],
)
def test_no_bit_of_a_familys_lora_changes(name, tiny_model, tmp_path):
    flags = f"--pretrained_model_name_or_path {tiny_model(name)} --resolution 16 --mixed_precision bf16 "
    flags += "--preset subject --num_validation_images 1 --validation_inference_steps 1 --subject_score_model none "
    train(tmp_path / "a", flags)
    denoiser = train(tmp_path / "b", flags + "--gradient_checkpointing").family.denoiser
    assert_same(tmp_path / "a", tmp_path / "b")
    skips = any(layers for block in denoiser.modules() for layers in vars(block).get("unread_layers", {}).values())
    assert skips == (name not in ("z_image", "krea2"))  # the one ends in a norm, and the other's gates train
