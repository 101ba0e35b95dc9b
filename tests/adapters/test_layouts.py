"""Other trainers' LoRAs, each against the change that the file makes to the weights."""

import re

import diffusers
import numpy as np
import pytest
import torch
from diffusers.loaders import single_file_utils
from original_layouts import original_unet
from PIL import Image
from runs import LINEAR, LORA, assert_same, each, evaluated_pictures, train, trainer
from safetensors.torch import save_file
from test_init_lora import STILL, changes

from dreambooth_tools import generate

pytestmark = pytest.mark.usefixtures("no_plot")
QKV = ["to_q", "to_k", "to_v"]
ADDED = ["add_q_proj", "add_k_proj", "add_v_proj"]
BLOCK, SINGLE = "transformer_blocks.0.", "single_transformer_blocks.0."
CHROMA = {  # each original layer, with diffusers' for its rows. A minus marks one whose halves are swapped
    "double_blocks.0.img_attn.qkv": [f"{BLOCK}attn.{name}" for name in QKV],
    "double_blocks.0.txt_attn.qkv": [f"{BLOCK}attn.{name}" for name in ADDED],
    "double_blocks.0.img_attn.proj": [f"{BLOCK}attn.to_out.0"],
    "double_blocks.0.txt_attn.proj": [f"{BLOCK}attn.to_add_out"],
    "double_blocks.0.img_mlp.0": [f"{BLOCK}ff.net.0.proj"],
    "double_blocks.0.txt_mlp.2": [f"{BLOCK}ff_context.net.2"],
    "single_blocks.0.linear1": [*(f"{SINGLE}attn.{name}" for name in QKV), f"{SINGLE}proj_mlp"],
    "single_blocks.0.linear2": [f"{SINGLE}proj_out"],
    "img_in": ["x_embedder"],
    "txt_in": ["context_embedder"],
    "final_layer.linear": ["proj_out"],
}
ORIGINALS = {
    "chroma": CHROMA,
    "flux": CHROMA
    | {
        "double_blocks.0.img_mod.lin": [f"{BLOCK}norm1.linear"],
        "double_blocks.0.txt_mod.lin": [f"{BLOCK}norm1_context.linear"],
        "single_blocks.0.modulation.lin": [f"{SINGLE}norm.linear"],
        "vector_in.out_layer": ["time_text_embed.text_embedder.linear_2"],
        "final_layer.adaLN_modulation.1": ["-norm_out.linear"],
    },
    "sd3": {
        "joint_blocks.0.x_block.attn.qkv": [f"{BLOCK}attn.{name}" for name in QKV],
        "joint_blocks.0.context_block.attn.qkv": [f"{BLOCK}attn.{name}" for name in ADDED],
        "joint_blocks.0.context_block.attn.proj": [f"{BLOCK}attn.to_add_out"],
        "joint_blocks.0.x_block.mlp.fc1": [f"{BLOCK}ff.net.0.proj"],
        "joint_blocks.0.context_block.adaLN_modulation.1": [f"{BLOCK}norm1_context.linear"],
        "joint_blocks.1.context_block.adaLN_modulation.1": ["-transformer_blocks.1.norm1_context.linear"],
        "t_embedder.mlp.2": ["time_text_embed.timestep_embedder.linear_2"],
    },
    "z_image": {
        "layers.0.attention.qkv": [f"layers.0.attention.{name}" for name in QKV],
        "layers.0.attention.out": ["layers.0.attention.to_out.0"],
        "layers.0.feed_forward.w2": ["layers.0.feed_forward.w2"],
    },
    "klein": {
        "double_blocks.0.txt_attn.qkv": [f"{BLOCK}attn.{name}" for name in ADDED],
        "double_blocks.0.img_mlp.0": [f"{BLOCK}ff.linear_in"],
        "single_blocks.0.linear1": [f"{SINGLE}attn.to_qkv_mlp_proj"],
        "single_blocks.0.linear2": [f"{SINGLE}attn.to_out"],
        "single_stream_modulation.lin": ["single_stream_modulation.linear"],
    },
    "krea2": {"blocks.0.attn.wk": [f"{BLOCK}attn.to_k"], "blocks.0.mlp.up": [f"{BLOCK}ff.up"], "first": ["img_in"]},
    "qwen_image": {f"{BLOCK}img_mod.1": [f"{BLOCK}img_mod.1"], f"{BLOCK}attn.to_q": [f"{BLOCK}attn.to_q"]},
}
KOHYA_ENDINGS = ("lora_down.weight", "lora_up.weight", "alpha")
LAYOUTS = {  # the key before the ending, from the original's path or from diffusers'; and the endings
    "kohya": (lambda path: "lora_unet_" + path.replace(".", "_"), True, KOHYA_ENDINGS),
    "comfyui": (lambda path: f"diffusion_model.{path}", True, ("lora_A.weight", "lora_B.weight", "alpha")),
    "legacy": (lambda path: "lora_transformer_" + path.replace(".", "_"), False, KOHYA_ENDINGS),
    "later legacy": (lambda path: f"transformer.{path}", False, KOHYA_ENDINGS),
    "diffsynth": (lambda path: path, False, ("lora_A.default.weight", "lora_B.default.weight")),
}


def random_file(denoiser, layers, name_of, endings):
    """A LoRA in which each layer has its own rank and alpha, and the change that it makes to each of diffusers'."""
    tensors, expected = {}, {}
    generator = torch.manual_seed(0)
    for index, (path, targets) in enumerate(layers.items()):
        shapes = [denoiser.get_submodule(target.lstrip("-")).weight.shape for target in targets]
        rank, alpha = 2 + index % 3, 1.0 + index
        down = torch.randn(rank, *shapes[0][1:], generator=generator)
        up = torch.randn(sum(shape[0] for shape in shapes), rank, *[1] * (down.ndim - 2), generator=generator)
        tensors |= zip(
            (f"{name_of(path)}.{ending}" for ending in endings), (down, up, torch.tensor(alpha)), strict=False
        )
        change = up.flatten(1) @ down.flatten(1) * (alpha / rank if "alpha" in endings else 1)
        for target, shape, rows in zip(targets, shapes, change.split([shape[0] for shape in shapes]), strict=True):
            expected[target.lstrip("-")] = (torch.cat(rows.chunk(2)[::-1]) if target[0] == "-" else rows).view(shape)
    return tensors, expected


def assert_starts_with(tensors, expected, base, folder):
    save_file(tensors, file := folder / "theirs.safetensors")
    train(folder / "out", STILL + f"--pretrained_model_name_or_path {base} --resolution 16 --init_lora {file}")
    found = {name.partition(".")[2]: change for name, change in changes(base, folder / "out" / LORA).items()}
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("layout", LAYOUTS)
@each(ORIGINALS, quick=["flux"])
def test_each_layer_starts_with_the_change_that_the_file_makes(name, layout, tiny_model, tmp_path):
    name_of, is_original, endings = LAYOUTS[layout]
    layers = ORIGINALS[name]
    if not is_original:
        layers = {target.lstrip("-"): [target.lstrip("-")] for targets in layers.values() for target in targets}
    denoiser = diffusers.DiffusionPipeline.from_pretrained(tiny_model(name)).transformer
    assert_starts_with(*random_file(denoiser, layers, name_of, endings), tiny_model(name), tmp_path)


@pytest.mark.parametrize(("name", "converter"), [("z_image", "z_image"), ("klein", "flux2")])
def test_those_names_are_the_ones_that_diffusers_converts_a_base_from(name, converter):
    convert = getattr(single_file_utils, f"convert_{converter}_transformer_checkpoint_to_diffusers")
    for path, targets in ORIGINALS[name].items():
        assert list(convert({f"{path}.weight": torch.zeros(6, 1)})) == [f"{target}.weight" for target in targets]


@each(["sd", "sdxl"], quick=["sdxl"])
def test_a_unet_under_its_original_names(name, tiny_model, tmp_path):
    unet = diffusers.DiffusionPipeline.from_pretrained(tiny_model(name)).unet
    names = zip(original_unet(unet), unet.state_dict().items(), strict=True)
    layers = {theirs[6:-7]: [ours[:-7]] for theirs, (ours, weight) in names if weight.ndim > 1}
    layers = {path: targets for path, targets in layers.items() if re.search(r"_blocks\.[1-3]\.", path)}
    tensors, expected = random_file(unet, layers, lambda path: path, LAYOUTS["comfyui"][2])
    assert_starts_with(tensors, expected, tiny_model(name), tmp_path)


def test_a_file_that_cannot_be_taken_gets_a_reason_in_words(tiny_model, tmp_path, no_model):
    flags = f"--pretrained_model_name_or_path {tiny_model('flux')} --init_lora {tmp_path / 'a.safetensors'}"
    pair = {"lora_down.weight": torch.ones(2, 7), "lora_up.weight": torch.ones(5, 2)}
    for layer, reason in (("lora_unet_img_in", "has 7 inputs and 5 outputs"), ("other", "none of its tensors is a")):
        save_file({f"{layer}.{ending}": value for ending, value in pair.items()}, tmp_path / "a.safetensors")
        with pytest.raises(trainer.UserError, match=reason):
            train(tmp_path / "out", flags)


def test_the_training_adapter_and_generating_take_the_same_layouts(tiny_model, tmp_path):
    """Each against a base into which the file's change is merged."""
    pipe = diffusers.DiffusionPipeline.from_pretrained(tiny_model("flux"))
    tensors, expected = random_file(pipe.transformer, ORIGINALS["flux"], LAYOUTS["kohya"][0], KOHYA_ENDINGS)
    tensors = {key: value / 100 if "up" in key else value for key, value in tensors.items()}
    save_file(tensors, file := tmp_path / "theirs.safetensors")
    for name, change in expected.items():
        pipe.transformer.get_submodule(name).weight.data += change / 100
    pipe.save_pretrained(tmp_path / "merged")
    flags = LINEAR + "--resolution 16 --pretrained_model_name_or_path "
    train(tmp_path / "a", flags + f"{tiny_model('flux')} --training_adapter {file}")
    train(tmp_path / "b", flags + str(tmp_path / "merged"))
    assert_same(tmp_path / "a", tmp_path / "b", 1e-5)

    flags = f"--width 16 --height 16 --steps 2 --seed 0 --output_dir {tmp_path} --pretrained_model_name_or_path"
    (path,) = generate.main(generate.parse_args([str(file), "a", *flags.split(), str(tiny_model("flux"))]))
    (stock,) = pipe("a", height=16, width=16, num_inference_steps=2, generator=torch.manual_seed(0)).images
    assert np.abs(np.asarray(Image.open(path), float) - np.asarray(stock)).max() <= 1

    (scored,) = evaluated_pictures(tiny_model("flux"), file, "a", "--validation_height 16 --validation_width 16")
    assert np.abs(np.asarray(scored, float) - np.asarray(stock)).max() <= 1
