"""The files that ComfyUI's users have: in 8 bits, under other names, in its folders, and without a token."""

import json
import shutil
from pathlib import Path

import hub_layouts
import pytest
import real_shapes
import torch
from original_layouts import comfy_encoder, comfy_files, fused_flux3, in_one_file, save_comfyui_folder, save_tensors
from runs import (
    LORA,
    PROMPT,
    SAMPLES,
    assert_same,
    checked_job,
    each,
    names_of_the_card,
    noted,
    options,
    replace_everywhere,
    source_of,
    stock,
    train,
    trainer,
    words,
)
from safetensors.torch import load_file

from dreambooth_tools import lora as lora_command
from dreambooth_tools.models.gated import GATED, Part
from dreambooth_tools.models.loading import load_base, load_pipeline
from dreambooth_tools.models.machine import BaseFiles
from dreambooth_tools.models.published import published_model

pytestmark = pytest.mark.usefixtures("no_plot", "on_cpu")
WITH_A_LANGUAGE_MODEL = ("z_image", "qwen_image", "klein", "flux2", "krea2", "qwen21", "anima", "flux3", "wan")
REGULAR_HADAMARD = torch.tensor([[1.0, 1, 1, -1], [1, 1, -1, 1], [1, -1, 1, 1], [-1, 1, 1, 1]])  # ConvRot's paper
BASE = "--pretrained_model_name_or_path"


def on(file, config):
    return f"{BASE} {file} --single_file_config {config} "


def as_mark(settings):
    return torch.tensor(list(json.dumps(settings).encode()), dtype=torch.uint8)


def quantized(tensors, kind):
    """A file's tensors and header in one of ComfyUI's formats, and the weights that they stand for."""
    stored, meant, layers = dict(tensors), dict(tensors), {}
    for key, weight in tensors.items():
        if weight.ndim != 2 or not key.endswith(".weight") or weight.shape[1] % 16 or "embed" in key:
            continue
        layer, rotation = key.removesuffix(".weight"), torch.eye(weight.shape[1])
        settings = {"format": "int8_tensorwise" if "int8" in kind else "float8_e4m3fn"}
        if kind == "rotated int8":
            rotation = torch.block_diag(*[torch.kron(REGULAR_HADAMARD, REGULAR_HADAMARD) / 4] * (len(rotation) // 16))
            settings |= {"convrot": True, "convrot_groupsize": 16}
        if "int8" in kind:
            scale = (weight @ rotation.T).abs().amax(dim=1, keepdim=True) / 127
            stored[key] = (weight @ rotation.T / scale).round().to(torch.int8)
        else:
            scale = weight.abs().max() / 448
            stored[key] = (weight / scale).to(torch.float8_e4m3fn)
        meant[key] = stored[key].float() * scale @ rotation
        assert (meant[key] - weight).norm() < 0.05 * weight.norm()
        if kind == "scaled FP8":
            stored |= {f"{layer}.scale_weight": scale, f"{layer}.scale_input": torch.ones(())}
        else:
            stored |= {f"{layer}.weight_scale": scale, f"{layer}.input_scale": torch.ones(())}
            stored |= {} if kind == "FP8 in the header" else {f"{layer}.comfy_quant": as_mark(settings)}
        layers[layer] = settings
    stored |= {"scaled_fp8": torch.zeros(0, dtype=torch.float8_e4m3fn)} if kind == "scaled FP8" else {}
    header = {"_quantization_metadata": json.dumps({"layers": layers})} if kind == "FP8 in the header" else None
    return stored, header, meant


def assert_same_weights(pipe, other, **tolerance):
    for name, part in other.components.items():
        if isinstance(part, torch.nn.Module):
            ours, theirs = (each.state_dict() for each in (getattr(pipe, name), part))
            names = [key for key in theirs if "lm_head" not in key]  # which no pipeline reads
            torch.testing.assert_close([ours[key] for key in names], [theirs[key] for key in names], **tolerance)


# Formats


@pytest.mark.oldest
@pytest.mark.parametrize("kind", ["scaled FP8", "marked FP8", "FP8 in the header", "int8", "rotated int8"])
def test_each_format_loads_as_the_weights_that_it_stands_for(kind, tiny_model, tmp_path):
    base = tiny_model("z_image")
    for folder, tensors in comfy_files("z_image", stock(base)).items():
        stored, header, meant = quantized(tensors, kind)
        save_tensors(stored, tmp_path / f"{folder}.safetensors", header)
        save_tensors(meant, tmp_path / f"{folder}-meant.safetensors")
    ours, expected = (
        load_base(
            f"{tmp_path}/diffusion_models{end}.safetensors",
            torch.float32,
            single_file_config=str(base),
            text_encoder=f"{tmp_path}/text_encoders{end}.safetensors",
        )
        for end in ("", "-meant")
    )
    assert_same_weights(ours, expected, atol=1e-6, rtol=0)
    with pytest.raises(AssertionError):
        assert_same_weights(ours, stock(base), atol=1e-6, rtol=0)


def test_flux3_loads_from_the_int8_file_whose_projections_are_fused(tiny_model, tmp_path):
    base = tiny_model("flux3")
    stored, _, meant = quantized(fused_flux3(stock(base)), "rotated int8")
    file = save_tensors(stored, tmp_path / "int8.safetensors")
    attention = load_base(str(file), torch.float32, single_file_config=str(base)).transformer.txt_mode_blocks[0].attn
    loaded = torch.cat([attention.to_q.weight, attention.to_k.weight, attention.to_v.weight])
    assert stored["txt_mode_blocks.0.qkv.weight"].dtype == torch.int8
    torch.testing.assert_close(loaded, meant["txt_mode_blocks.0.qkv.weight"], atol=1e-6, rtol=0)


def test_torchaos_weights_are_refused_by_name(tiny_model, tmp_path, no_model):
    layer = {"_weight_qdata": torch.zeros(4, 4, dtype=torch.float8_e4m3fn), "_weight_scale": torch.ones(4, 1)}
    file = save_tensors({f"layers.0.{key}": value for key, value in layer.items()}, tmp_path / "a.safetensors")
    with pytest.raises(trainer.UserError, match="is quantized already, by torchao. Give the model's bf16"):
        train(tmp_path / "out", on(file, tiny_model("z_image")))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"comfy_quant": as_mark({"format": "nvfp4"})}, "is stored in nvfp4, which does not train here. Give the"),
        ({"weight": torch.zeros(4, 4, dtype=torch.uint8)}, "is stored in 4 bits"),
        ({"weight_scale": torch.ones(4, 2)}, "in scaled blocks"),
        ({"comfy_quant": as_mark({"convrot": True})}, "is rotated in blocks of 256"),
        ({"comfy_quant": torch.zeros(3, dtype=torch.uint8)}, "Cannot tell how .* is quantized"),
    ],
)
def test_another_format_is_refused_by_name(changes, message, tiny_model, tmp_path, no_model):
    layer = {"weight": torch.zeros(4, 4, dtype=torch.int8), "weight_scale": torch.ones(())} | changes
    file = save_tensors({f"layers.0.{key}": value for key, value in layer.items()}, tmp_path / "a.safetensors")
    for flags in (on(file, tiny_model("z_image")), f"{BASE} {tiny_model('z_image')} --text_encoder {file}"):
        with pytest.raises(trainer.UserError, match=message):
            train(tmp_path / "out", flags)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="reads Linux's list of mappings")
@pytest.mark.parametrize("flags", ["", "--quantize int8_weight_only"])
def test_decoding_takes_the_main_memory_that_the_check_promises(flags, tmp_path):
    base = hub_layouts.save("qwen_image", tmp_path / "base")
    for folder, tensors in comfy_files("qwen_image", stock(base)).items():
        stored = quantized({key: value.float() for key, value in tensors.items()}, "rotated int8")[0]
        stored = {key: value.bfloat16() if value.is_floating_point() else value for key, value in stored.items()}
        save_tensors(stored, tmp_path / f"{folder}.safetensors")
    flags += f" --text_encoder {tmp_path}/text_encoders.safetensors --cache_dir {tmp_path}/cache "
    flags += on(tmp_path / "diffusion_models.safetensors", base)
    source = source_of(options(flags, source_of(options(flags)).family))
    pipe = load_pipeline(source, torch.bfloat16, {})

    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if str(tmp_path) in line]
    mapped = [range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in lines]
    weights = [*pipe.transformer.parameters(), *pipe.text_encoder.parameters()]
    private = sum(weight.nbytes for weight in weights if not any(weight.data_ptr() in span for span in mapped))
    assert BaseFiles(source, None).private_bytes(torch.bfloat16, source.options.quantize) == private
    assert (private == 0) == bool(source.options.quantize)


# The folder


@each(WITH_A_LANGUAGE_MODEL, quick=["anima", "flux3"])
def test_a_base_in_comfyuis_folder_trains_as_its_pipeline_does(name, tiny_model, tmp_path, monkeypatch, capsys):
    configs = shutil.copytree(tiny_model(name), tmp_path / "configs", ignore=shutil.ignore_patterns("*.safetensors"))
    file = save_comfyui_folder(name, stock(tiny_model(name)), models := tmp_path / "models")
    save_tensors(comfy_encoder(stock(tiny_model("chroma")).text_encoder), models / "clip" / "t5.safetensors")
    save_tensors({"other": torch.zeros(4)}, models / "vae" / "other.safetensors")
    (models / "text_encoders" / "downloading.safetensors").write_text("cut short")
    flags = SAMPLES + "--training_adapter none --num_validation_images 1 " + "--validation_frames 5 " * (name == "wan")
    train(tmp_path / "files", flags + on(file, configs))
    printed = capsys.readouterr().out
    assert f"found: --text_encoder {models}/text_encoders/mine" in printed and f"{models}/vae/mine" in printed
    train(tmp_path / "folder", flags + f"{BASE} {tiny_model(name)}")
    assert_same(tmp_path / "files", tmp_path / "folder", 1e-7)
    printed = "first" if name == "wan" else "picture"
    ours, theirs = (names_of_the_card(tmp_path / run, monkeypatch)[printed] for run in ("files", "folder"))
    assert ours.tobytes() == theirs.tobytes()


def test_of_two_that_would_do_it_asks_and_a_resume_keeps_its_own(tiny_model, tmp_path):
    base = tiny_model("z_image")
    file = save_comfyui_folder("z_image", stock(base), models := tmp_path / "models")
    flags = on(file, base) + "--checkpointing_steps 1 "
    (models / "text_encoders" / "link.safetensors").symlink_to(models / "text_encoders" / "mine.safetensors")
    first = train(tmp_path / "run", flags).args.text_encoder

    other = save_tensors(quantized(load_file(first), "int8")[0], models / "text_encoders" / "more" / "8.safetensors")
    with pytest.raises(
        trainer.UserError, match=f"would do for a part of the base. Add --text_encoder {first} or {other}"
    ):
        train(tmp_path / "new", flags)
    assert (
        train(tmp_path / "run", flags + "--max_train_steps 3 --resume_from_checkpoint latest").args.text_encoder
        == first
    )
    assert checked_job(words(tmp_path / "new", flags + f"--text_encoder {other}")).args.text_encoder == str(other)
    assert checked_job(words(tmp_path / "new", flags + "--no_find_parts")).args.text_encoder is None


def test_qwen3_is_told_from_qwen3_vl_whose_text_has_its_shapes(tiny_model, tmp_path, no_model):
    files = {name: tmp_path / f"{name}.safetensors" for name in ("z_image", "krea2")}
    for name, file in files.items():
        save_tensors(comfy_encoder(stock(tiny_model(name)).text_encoder), file)
    for name, other, cause in (("z_image", "krea2", "sees pictures too"), ("krea2", "z_image", "lacks.*visual")):
        with pytest.raises(trainer.UserError, match=f"is not this base's text_encoder: .*{cause}"):
            train(tmp_path / "out", f"{BASE} {tiny_model(name)} --text_encoder {files[other]}")


def test_an_encoder_may_end_with_the_last_layer_that_is_read(tiny_model, tmp_path):
    """As ComfyUI's Mistral does. transformers would put the final norm on that layer's output."""
    pipe = stock(tiny_model("klein"))
    state = comfy_encoder(pipe.text_encoder)
    cut = {key: value for key, value in state.items() if not key.startswith(("model.layers.27", "model.norm"))}
    file = save_tensors(cut, tmp_path / "cut.safetensors")
    ours = load_base(str(tiny_model("klein")), torch.float32, text_encoder=str(file))
    torch.testing.assert_close(ours.encode_prompt(PROMPT)[0], pipe.encode_prompt(PROMPT)[0])
    with pytest.raises(trainer.UserError, match="it lacks, at their sizes, layers.27"):
        train(tmp_path / "out", f"{BASE} {tiny_model('klein')} --text_encoder {file} --text_encoder_out_layers 1 2 28")


@pytest.mark.parametrize("given", ["text_encoder/model-00001-of-*", "text_encoder", "."])
def test_an_encoder_in_shards_is_taken_whole(given, tmp_path):
    base = hub_layouts.save("z_image", tmp_path / "base")
    path = next(base.glob(given)) if "*" in given else base / given
    ours = load_base(str(base), torch.bfloat16, text_encoder=str(path))
    assert_same_weights(ours, stock(base, torch_dtype=torch.bfloat16))


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("name", ["anima", "flux3", "qwen21", "wan"])
def test_the_file_names_the_layers_as_the_bases_own_file_does_and_bakes_into_it(name, tiny_model, tmp_path):
    """ComfyUI's map for Anima, FLUX.3 and Wan is `diffusion_model.` and the name of each weight in its model."""
    file = save_comfyui_folder(name, stock(tiny_model(name)), tmp_path / "models")
    run = train(tmp_path / "run", f"{BASE} {tiny_model(name)} --preset subject --learning_rate 1e-2 " + SAMPLES)
    if name != "qwen21":  # for which it takes diffusers' names
        weights = {f"diffusion_model.{key.removeprefix('net.')}": value for key, value in load_file(file).items()}
        for key, value in load_file(run.folder / LORA).items():
            layer, half = key.split(".lora_")
            axis = int(half == "A.weight")
            assert weights[f"{layer}.weight"].shape[axis] == value.shape[axis]
    baked = tmp_path / "baked.safetensors"
    lora_command.main(
        lora_command.parse_args(f"bake {run.folder / LORA} --output {baked} {on(file, tiny_model(name))}".split())
    )
    pipe = stock(tiny_model(name))
    pipe.load_lora_weights(load_file(run.folder / LORA))
    pipe.fuse_lora()
    pipe.unload_lora_weights()
    assert_same_weights(load_base(str(baked), torch.float32, single_file_config=str(tiny_model(name))), pipe)


def test_a_fused_flux3_trains_as_its_pipeline_does_and_takes_the_lora_baked_in(tiny_model, tmp_path):
    base = tiny_model("flux3")
    pipe = stock(base)
    file = save_tensors(fused_flux3(pipe), tmp_path / "fused.safetensors")
    train(tmp_path / "file", on(file, base) + "--learning_rate 1e-2")
    train(tmp_path / "folder", f"{BASE} {base} --learning_rate 1e-2")
    assert_same(tmp_path / "file", tmp_path / "folder", 1e-7)

    baked = tmp_path / "baked.safetensors"
    lora_command.main(lora_command.parse_args(f"bake {tmp_path / 'file'} --output {baked} {on(file, base)}".split()))
    pipe.load_lora_weights(load_file(tmp_path / "file" / LORA))
    pipe.fuse_lora()
    pipe.unload_lora_weights()
    torch.testing.assert_close(load_file(baked), fused_flux3(pipe))


def test_layers_that_diffusers_reads_under_no_original_name_give_two_files(tiny_model, tmp_path):
    flags = f"{BASE} {tiny_model('flux3')} --lora_layers to_q,context_embedder --learning_rate 1e-2"
    train(tmp_path, flags)
    pipe = stock(tiny_model("flux3"))
    pipe.load_lora_weights(tmp_path / LORA)
    assert pipe.transformer.context_embedder.lora_B["default_0"].weight.any()
    assert "diffusion_model.txt_in.lora_up.weight" in load_file(tmp_path / "pytorch_lora_weights_kohya.safetensors")


# Which model it is, and its configs


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("qwen21", "Qwen/Qwen-Image-2.1"),
        ("anima", "circlestone-labs/Anima-Base-v1.0-Diffusers"),
        ("flux3", "black-forest-labs/flux-3-image-klein-base"),
        ("flux2", "black-forest-labs/FLUX.2-dev"),
    ],
)
def test_a_file_tells_its_model_under_any_name(name, model, tiny_model):
    assert published_model("x.safetensors", comfy_files(name, stock(tiny_model(name)))["diffusion_models"]) == model


def test_flux3s_distilled_model_is_answered_with_its_base(tmp_path):
    marks = {"txt_mode_blocks.0.q_proj.weight": torch.zeros(1), "ref_time_in.in_layer.weight": torch.zeros(1)}
    with pytest.raises(
        trainer.UserError, match="distilled model, .* Train on black-forest-labs/flux-3-image-klein-base"
    ):
        train(tmp_path / "out", f"{BASE} {save_tensors(marks, tmp_path / 'x.safetensors')}")


@pytest.fixture
def lenders(hub, real_size):
    """The open repositories, at their real shapes. The mock Hub answers for any other as for a gated one."""
    hub.repos["stabilityai/stable-diffusion-xl-base-1.0"] = real_size("sdxl")
    hub.repos["lodestones/Chroma1-HD"] = real_size("chroma")
    return hub


@pytest.mark.slow
def test_flux_with_all_its_weights_local_needs_no_token(lenders, real_size, tmp_path, monkeypatch):
    replace_everywhere(monkeypatch, "check_machine", lambda *_: None)  # this one cannot hold that base
    for folder in ("diffusion_models", "text_encoders", "vae"):
        (tmp_path / folder).mkdir()
    file = in_one_file("flux", tmp_path / "diffusion_models" / "mine.safetensors")
    pipe = real_shapes.random_pipeline("flux", "meta", torch.bfloat16)
    real_shapes.save_hole(pipe.text_encoder.state_dict(), tmp_path / "text_encoders" / "a.safetensors")
    real_shapes.save_hole(pipe.vae.state_dict(), tmp_path / "vae" / "ae.safetensors")
    line = words(tmp_path / "out", f"{BASE} {file}")
    with pytest.raises(trainer.UserError, match="FLUX.1-dev. Give its file to --t5xxl, or accept its terms"):
        checked_job(line)
    real_shapes.save_hole(pipe.text_encoder_2.state_dict(), tmp_path / "text_encoders" / "b.safetensors")
    job = checked_job(line)
    assert (Path(job.args.clip_l).stem, Path(job.args.t5xxl).stem) == ("a", "b") and "found: --t5xxl" in noted()
    loaded = load_pipeline(job.source, torch.bfloat16, {"transformer": job.source.blank_denoiser})
    assert loaded.scheduler.config.use_dynamic_shifting and loaded.tokenizer_2(PROMPT).input_ids
    assert not [name for name in lenders.downloaded if name.endswith(".safetensors")]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "name"),
    [
        ("black-forest-labs/FLUX.1-Kontext-dev", "kontext"),
        ("stabilityai/stable-diffusion-3.5-large", "sd35"),
        ("black-forest-labs/FLUX.2-klein-base-9B", "klein"),
        ("black-forest-labs/FLUX.2-dev", "flux2"),
        ("black-forest-labs/flux-3-image-klein-base", "flux3"),
        ("krea/Krea-2-Raw", "krea2"),
    ],
)
def test_a_stand_in_has_the_parts_of_its_model(model, name, hub, real_size, tmp_path):
    """Here each lender has the model's own small files, where the stand-in looks for them."""
    for component, part in GATED[model].items():
        if isinstance(part, Part) and part.repository:
            hub.repos[part.repository] = tmp_path / part.repository
            shutil.copytree(
                real_size(name) / component,
                tmp_path / part.repository / part.folder,
                ignore=shutil.ignore_patterns("*.safetensors"),
                dirs_exist_ok=True,
            )
    file = save_tensors({"weight": torch.zeros(1)}, tmp_path / "x.safetensors")
    ours, real = (source_of(options(on(file, config))) for config in (model, real_size(name)))
    assert ours.family is real.family and set(ours.component_names) == set(real.component_names)
    for component in real.component_names:
        if "tokenizer" in component:
            assert type(ours.load_component(component)) is type(real.load_component(component))
        elif component == "scheduler":
            assert ours.load_component(component).config.use_dynamic_shifting == (name != "sd35")
        else:
            shapes = [
                {key: each.shape for key, each in source.placeholder(component).state_dict().items()}
                for source in (ours, real)
            ]
            assert shapes[0] == shapes[1]


@pytest.mark.parametrize("name", ["z_image", "anima"])
def test_a_repositorys_folder_in_the_hubs_cache_is_a_base(name, tiny_model, tmp_path):
    folder = tmp_path / "models--someone--my-base"
    shutil.copytree(tiny_model(name), folder / "snapshots" / "bb")
    (folder / "snapshots" / "aa").mkdir()
    with pytest.raises(trainer.UserError, match="holds several versions"):
        train(tmp_path / "a", f"{BASE} {folder}")
    (folder / "refs").mkdir()
    (folder / "refs" / "main").write_text("bb")
    assert train(tmp_path / "a", f"{BASE} {folder}").family.source.name.endswith("snapshots/bb")
    train(tmp_path / "b", f"{BASE} {tiny_model(name)}")
    assert_same(tmp_path / "a", tmp_path / "b")
