"""LoKr: training one, and reading other trainers'. The expected change is ComfyUI's rule, written out here."""

import shlex

import numpy as np
import peft
import pytest
import torch
from PIL import Image
from runs import KOHYA, LINEAR, LORA, PROMPT, SAMPLES, each, lora, names_of_the_card, stock, train, trainer
from safetensors.torch import load_file, save_file

from dreambooth_tools import compare, generate
from dreambooth_tools import lora as command

pytestmark = pytest.mark.usefixtures("no_plot")
BASE = "--pretrained_model_name_or_path"
LOKR = " --adapter lokr --rank 2 --lora_alpha 6 --learning_rate 0.05 "


def as_comfyui_has_it(tensors, name):
    """The small factor by the large. Alpha is divided by a factor's rank, and counts only if one has a rank."""
    own = {key.removeprefix(f"{name}."): value.float() for key, value in tensors.items() if key.startswith(f"{name}.")}
    factors, rank = [], None
    for factor in ("lokr_w1", "lokr_w2"):
        if factor not in own:
            rank = len(own[f"{factor}_b"])
        factors.append(own[factor] if factor in own else own[f"{factor}_a"] @ own[f"{factor}_b"])
    small, large = factors
    small = small[..., None, None] if large.ndim == 4 else small
    return torch.kron(small, large) * (own["alpha"] / rank if rank and "alpha" in own else 1)


def generated(lokr, flags, folder):
    line = [
        str(lokr),
        PROMPT,
        *shlex.split(f"--seed 0 --steps 2 --width 16 --height 16 --output_dir {folder} {flags}"),
    ]
    return np.asarray(Image.open(generate.main(generate.parse_args(line))[0]), float)


@pytest.mark.oldest
@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("sdxl", "--train_text_encoder --lora_layers to_q,conv1,conv_shortcut --conv_rank 1"),
        ("sd", "--lokr_full_rank --lokr_factor 2 --lora_layers to_v,conv2"),
        ("flux", "--train_text_encoder"),
        *((name, "") for name in ("sd3", "z_image", "qwen_image", "klein", "chroma", "krea2")),
    ],
)
def test_the_files_the_card_and_the_commands_give_the_live_change(name, flags, tiny_model, tmp_path, monkeypatch):
    flags += f" {BASE} {tiny_model(name)} --resolution 16 --num_validation_images 1"
    run = train(tmp_path / "run", LOKR + SAMPLES + flags)
    tensors = load_file(run.folder / (KOHYA if name in ("sd", "sdxl") else LORA))
    with monkeypatch.context() as patch:
        pipe = names_of_the_card(run.folder, patch)["pipe"]
    for path, layer in run.model.adapter.layers.items():
        live = layer.get_delta_weight("default").detach().cpu()
        key = run.family.kohya_name(run.model.adapter.key_of(path), run.family.denoiser)
        torch.testing.assert_close(as_comfyui_has_it(tensors, key).view_as(live), live)
        component, within = path.split(".", 1)
        merged = getattr(pipe, component).get_submodule(within).weight
        torch.testing.assert_close(merged.cpu(), layer.base_layer.weight.cpu() + live)
    assert any(layer.get_delta_weight("default").any() for layer in run.model.adapter.layers.values())

    before, sample = (np.asarray(Image.open(path), float) for path in sorted(run.folder.glob("samples/*")))
    assert np.abs(generated(run.folder, "", tmp_path) - sample).max() <= 1 < np.abs(before - sample).max()
    cells = compare.main(
        compare.parse_args(f"{run.folder} --steps 2 --strengths 1 --subject_score_model none".split())
    )
    assert np.abs(np.asarray(cells[0].images[0]) - sample).max() <= 1


def test_the_factored_product_is_pefts_and_a_resume_changes_no_bit(tmp_path):
    flags = LOKR + LINEAR + "--checkpointing_steps 1 --max_train_steps 3 --lora_plus_ratio 2 --max_lora_norm 1e-4 "
    train(tmp_path / "a", flags)
    train(tmp_path / "b", flags + "--no_tuned_layers")
    train(tmp_path / "c", flags + f"--resume_from_checkpoint {tmp_path / 'a' / 'checkpoint-1'}")
    torch.testing.assert_close(lora(tmp_path / "a"), lora(tmp_path / "b"), rtol=1e-3, atol=1e-7)
    torch.testing.assert_close(lora(tmp_path / "a"), lora(tmp_path / "c"), rtol=0, atol=0)
    layers = {key.rpartition(".")[0] for key in lora(tmp_path / "a")}
    assert 0.5e-4 < max(as_comfyui_has_it(lora(tmp_path / "a"), layer).norm() for layer in layers) <= 1.001e-4


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", "--lokr_factor 4", "--lokr_full_rank"])
def test_a_run_starts_from_a_lokr_with_its_shapes(flags, tmp_path):
    train(tmp_path / "a", LOKR + flags)
    run = train(tmp_path / "b", f"--init_lora {tmp_path / 'a' / KOHYA} --learning_rate 1e-12 --adam_weight_decay 0")
    assert run.args.adapter == "lokr"
    torch.testing.assert_close(lora(tmp_path / "b"), lora(tmp_path / "a"))


@pytest.mark.parametrize("flags", ["--use_dora", "--lora_dropout 0.1", "--full_finetune", "--quantize 4bit"])
def test_what_a_lokr_cannot_have_is_refused(flags, tmp_path, no_model):
    with pytest.raises(trainer.UserError, match="--adapter"):
        train(tmp_path, LOKR + flags)


@each(["fused", "peft"], quick=["fused"])
def test_a_strangers_lokr_is_drawn_baked_merged_and_resized(name, tiny_model, tmp_path):
    torch.manual_seed(0)
    base = tiny_model("flux")
    pipe = stock(base)
    before = {key: value.clone() for key, value in pipe.transformer.state_dict().items()}
    file = tmp_path / "rex.safetensors"
    if name == "peft":  # whose alpha counts even where both factors are whole
        config = peft.LoKrConfig(r=8, alpha=16, target_modules=["to_q", "to_v"], init_weights=False)
        model = peft.get_peft_model(pipe.transformer, config)
        model.save_pretrained(file := tmp_path / "rex")
        model.merge_and_unload()
    else:  # the rows of q, k and v end within a block of the product
        key = "diffusion_model.double_blocks.1.img_attn.qkv"
        shapes = {"w1_a": (4, 2), "w1_b": (2, 4), "w2_a": (24, 2), "w2_b": (2, 8)}
        tensors = {f"{key}.lokr_{part}": torch.randn(shape) for part, shape in shapes.items()}
        tensors[f"{key}.alpha"] = torch.tensor(3.0)
        save_file(tensors, file)
        attention = pipe.transformer.transformer_blocks[1].attn
        for letter, change in zip("qkv", as_comfyui_has_it(tensors, key).chunk(3), strict=True):
            getattr(attention, f"to_{letter}").weight.data += change
    expected = pipe.transformer.state_dict()

    (picture,) = pipe(PROMPT, None, height=16, width=16, num_inference_steps=2, generator=torch.manual_seed(0)).images
    drawn, without = (generated(file, f"{BASE} {base} --strength {strength}", tmp_path) for strength in (1, 0))
    assert np.abs(drawn - np.asarray(picture)).max() <= 1 < np.abs(drawn - without).max()

    for line in (
        f"bake {file} --output {tmp_path / 'baked'}",
        f"merge {file} {file} --strengths 2 -1",
        f"resize {file} --keep 1",
    ):
        output = tmp_path / f"{line[:5]}.safetensors"
        command.main(
            command.parse_args(shlex.split(f"{line} {BASE} {base}" + f" --output {output}" * ("bake" not in line)))
        )
        pipe = stock(tmp_path / "baked" if "bake" in line else base)
        if "bake" not in line:
            pipe.load_lora_weights(tmp_path, weight_name=output.name)
            pipe.fuse_lora()
            pipe.unload_lora_weights()
        torch.testing.assert_close(pipe.transformer.state_dict(), expected)
    assert any(not torch.equal(value, expected[key]) for key, value in before.items())


@pytest.mark.slow
def test_a_lokr_converts_between_the_layouts(tmp_path):
    train(tmp_path / "run", LOKR + "--train_text_encoder")
    for source, layout, wanted in ((LORA, "comfyui", KOHYA), (KOHYA, "diffusers", LORA)):
        output = tmp_path / f"{layout}.safetensors"
        command.main(
            command.parse_args(f"convert {tmp_path / 'run' / source} --to {layout} --output {output}".split())
        )
        torch.testing.assert_close(load_file(output), load_file(tmp_path / "run" / wanted))
