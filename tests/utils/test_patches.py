"""Each patch of another library does its job, and fails here when the library changes under it."""

import inspect
import json
import shutil
import sys
import threading
import warnings

import accelerate
import diffusers
import peft
import pytest
import tiny
import torch
import transformers
from runs import DATA, trainer
from safetensors.torch import load_file, save_file
from torch import nn

from dreambooth_tools.utils import patches

pytestmark = pytest.mark.oldest


def test_a_lock_knows_its_holder():
    lock, seen = threading.RLock(), []
    with lock:
        thread = threading.Thread(target=lambda: seen.append(patches.is_held_by_this_thread(lock)))
        thread.start()
        thread.join()
        seen.append(patches.is_held_by_this_thread(lock))
    assert [*seen, patches.is_held_by_this_thread(lock)] == [False, True, False]


def test_a_hidden_package_returns():
    with patches.hidden_package("json"), pytest.raises(ImportError):
        __import__("json")
    assert sys.modules["json"] is json


def test_arithmetic_on_many_tensors():
    tensors = [torch.tensor(1.0), torch.tensor(2.0)]
    patches.lerp_each(tensors, patches.multiply_each(tensors, [3, 5]), 0.5)
    assert [tensor.item() for tensor in tensors] == [2, 6]


def test_the_recompile_limit_is_a_setting_that_torch_has():
    with torch._dynamo.config.patch(recompile_limit=8):  # which refuses a name that it does not know
        patches.set_recompile_limit(9)
        assert torch._dynamo.config.recompile_limit == 9


def test_the_allocator_takes_a_setting_and_refuses_nonsense():
    patches.set_allocator("expandable_segments:False")
    with pytest.raises((RuntimeError, ValueError)):
        patches.set_allocator("expandable_segments:perhaps")


def test_a_pipeline_loads_in_the_precision_that_the_keyword_gives_without_a_warning():
    with warnings.catch_warnings(record=True, action="always") as warned:
        pipe = diffusers.DiffusionPipeline.from_pretrained(DATA / "base", **{patches.dtype_keyword(): torch.bfloat16})
    assert pipe.unet.dtype == torch.bfloat16 and not [each for each in warned if "dtype" in str(each.message)]


def test_ddp_reads_the_names_that_it_is_to_ignore():
    model = nn.Linear(1, 1)
    patches.exclude_from_ddp(model, {"bias"})
    (attribute,) = (name for name, value in vars(model).items() if isinstance(value, set) and value == {"bias"})
    assert attribute in inspect.getsource(nn.parallel.DistributedDataParallel.__init__)


def test_a_layer_works_on_casts_and_keeps_its_fp32_weights():
    layer = nn.Embedding(2, 1)
    patches.cast_parameters_at_use(layer, torch.bfloat16)
    output = layer(torch.tensor([1]))
    output.sum().backward()
    assert output.dtype == torch.bfloat16 and layer.weight.grad.tolist() == [[0], [1]]
    assert layer.weight.dtype == torch.float32 and list(layer.state_dict()) == ["weight"]


def test_a_repeated_output_is_computed_once():
    layer = nn.Identity()
    with patches.repeating_first_output(layer):
        assert [layer(1), layer(2)] == [1, 1]
    assert layer(2) == 2


def test_accelerate_takes_another_precision_and_autocasts_for_a_while(on_cpu):
    for precision in ("no", "bf16"):
        patches.reset_accelerate()
        accelerator = accelerate.Accelerator(mixed_precision=precision)
    layer = nn.Linear(1, 1)
    with patches.under_autocast(layer, accelerator):
        assert layer(torch.ones(1)).dtype == torch.bfloat16
    assert layer(torch.ones(1)).dtype == torch.float32


@pytest.mark.parametrize("use_dora", [False, True])
def test_disabled_adapters_give_the_base_and_stay_trainable(use_dora):
    model, x = nn.Sequential(nn.Linear(2, 2)), torch.ones(1, 2)
    base = model(x)
    peft.inject_adapter_in_model(
        peft.LoraConfig(target_modules=["0"], init_lora_weights=False, use_dora=use_dora), model
    )
    with trainer.lora_strength(model, 0):
        assert torch.equal(model(x), base) and model[0].lora_A["default"].weight.requires_grad
    assert not torch.equal(model(x), base)


def test_a_peft_that_has_renamed_its_switch_is_never_trained_on(monkeypatch):
    model = peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["0"]), nn.Sequential(nn.Linear(2, 2)))
    monkeypatch.setattr(type(model[0]), "disable_adapters", property(lambda layer: False))
    with pytest.raises(RuntimeError, match="cannot switch adapters off"), trainer.lora_strength(model, 0):
        pass


def test_peft_remembers_what_it_found_of_torchao():
    patches.tolerate_old_torchao()
    assert peft.import_utils.is_torchao_available.cache_info().currsize == 1


def test_an_unknown_lora_setting_is_ignored_only_if_it_is_off():
    with patches.ignoring_unknown_lora_settings():
        assert peft.LoraConfig(r=3, from_the_future=None).r == 3
        with pytest.raises(TypeError):
            peft.LoraConfig(from_the_future=True)


@pytest.mark.parametrize("name", [name for name in tiny.PIPELINES if "deepfloyd" not in name])  # IF has only resnets
def test_each_denoiser_names_blocks_that_it_has(name, tiny_model):
    index = json.loads(next(tiny_model(name).glob("*model_index.json")).read_text())
    component = "unet" if "unet" in index else "transformer"
    denoiser = getattr(diffusers, index[component][1]).from_pretrained(tiny_model(name) / component)
    assert patches.block_class_names(denoiser) & {type(module).__name__ for module in denoiser.modules()}


def test_the_layers_that_a_model_keeps_in_fp32_are_restored():
    model = diffusers.UNet2DConditionModel.from_pretrained(DATA / "base" / "unet", torch_dtype=torch.float16)
    assert "_keep_in_fp32_modules" in inspect.getsource(diffusers.ModelMixin.from_pretrained)
    model._keep_in_fp32_modules = ["conv_in"]
    patches.restore_fp32_layers(model)
    assert (model.conv_in.weight.dtype, model.conv_out.weight.dtype) == (torch.float32, torch.float16)


def test_a_checkpointed_chroma_keeps_its_mask(tiny_model):
    pipe = diffusers.DiffusionPipeline.from_pretrained(tiny_model("chroma"))
    embeds, ids, text_mask, *_ = pipe.encode_prompt("a", do_classifier_free_guidance=False, max_sequence_length=8)
    mask = nn.functional.pad(text_mask, (0, 4), value=1)
    inputs = {"hidden_states": torch.ones(1, 4, 16), "encoder_hidden_states": embeds, "timestep": torch.ones(1)}
    inputs |= {"txt_ids": ids, "img_ids": torch.zeros(4, 3), "attention_mask": mask}
    expected = pipe.transformer(**inputs).sample
    pipe.transformer.enable_gradient_checkpointing()
    with patches.passing_mask_to_checkpointed_blocks(pipe.transformer, mask):
        assert torch.equal(pipe.transformer(**inputs).sample, expected)


@pytest.mark.parametrize("component", ["unet", "text_encoder"])
def test_a_pipeline_with_a_missing_tensor_is_refused(component, tmp_path):
    base = shutil.copytree(DATA / "base", tmp_path / "base")
    (file,) = base.glob(f"{component}/*.safetensors")
    save_file(dict(list(load_file(DATA / file.relative_to(tmp_path)).items())[1:]), file, {"format": "pt"})
    with pytest.raises(trainer.UserError, match="1 of its tensors are missing"), patches.refusing_missing_tensors():
        diffusers.DiffusionPipeline.from_pretrained(base)
    assert transformers.PreTrainedModel.from_pretrained.__name__ == "from_pretrained"


def test_a_single_file_counts_as_unquantized():
    with patches.quantizing_a_single_file():
        config = diffusers.BitsAndBytesConfig(load_in_4bit=True)
        assert not diffusers.quantizers.DiffusersAutoQuantizer.from_config(config).pre_quantized


def test_a_4bit_weight_is_quantized_and_rests_in_main_memory():
    import bitsandbytes

    model = nn.Sequential(bitsandbytes.nn.Linear4bit(64, 64, device="meta"))
    with patches.quantizing_in_main_memory():
        config = diffusers.BitsAndBytesConfig(load_in_4bit=True)
        quantizer = diffusers.quantizers.DiffusersAutoQuantizer.from_config(config, pre_quantized=False)
        assert quantizer.update_device_map(None) == {"": "cpu"}
        quantizer.create_quantized_param(model, torch.randn(64, 64), "0.weight", "meta", {})
    assert model[0].weight.is_cpu and model[0].weight.nbytes == 64 * 64 // 2


def test_a_pipeline_works_on_the_device_that_it_is_told():
    pipe = diffusers.DiffusionPipeline.from_pretrained(DATA / "base")
    patches.set_execution_device(pipe, torch.device("meta"))
    with pytest.raises((RuntimeError, NotImplementedError), match="(?i)meta"):
        pipe("a", num_inference_steps=1)


def test_clip_alone_gives_what_the_whole_encoding_does(tiny_model):
    pipe = diffusers.DiffusionPipeline.from_pretrained(tiny_model("flux"))
    _, pooled, _ = pipe.encode_prompt("a ball", max_sequence_length=8)
    assert torch.equal(patches.clip_prompt_embeds(pipe, ["a ball"]), pooled)


def test_a_caption_is_cleaned_as_if_does(tiny_model):
    pipe = diffusers.DiffusionPipeline.from_pretrained(tiny_model("deepfloyd"))
    assert patches.clean_caption(pipe, " A Ball ") == ["a ball"]


@pytest.mark.parametrize("name", ["FluxKontext", "Flux2", "Flux2Klein", "QwenImageEdit", "QwenImageEditPlus"])
def test_each_editing_pipeline_encodes_its_reference_by_the_patched_method(name):
    """test_editing.py checks the pictures that come of it."""
    pipeline = getattr(diffusers, f"{name}Pipeline")
    assert "self._encode_vae_image(image=" in inspect.getsource(pipeline)
    with patches.with_reference_latents(pipeline, [["first"], ["second"]]):
        assert [pipeline._encode_vae_image(image=None, generator=None) for _ in range(2)] == [["first"], ["second"]]


@pytest.mark.parametrize("name", ["QwenImageEditPipeline", "QwenImageEditPlusPipeline"])
def test_qwen_takes_a_references_size_from_the_patched_function(name):
    pipeline = getattr(diffusers, name)
    module = sys.modules[pipeline.__module__]
    usual = module.calculate_dimensions(1024, 1)
    assert "calculate_dimensions(" in inspect.getsource(pipeline.__call__)
    with patches.with_reference_sizes(module, [(16, 32), (48, 16)]):
        assert module.calculate_dimensions(1024, 3) == (48, 16, *usual[2:])
