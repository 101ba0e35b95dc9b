"""Every use of another library's private names, and every patch of its classes or modules.

Each says why no public call will do. tests/utils/test_patches.py fails when a library changes under one of them.
"""

import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial, wraps
from typing import Any
from unittest import mock

import accelerate
import torch
from torch import Tensor, nn

from dreambooth_tools.utils.console import format_first_few
from dreambooth_tools.utils.errors import UserError, as_user_error

# ---- Python


def is_held_by_this_thread(lock: Any) -> bool:
    """A signal handler must know if it has interrupted the holder of an RLock, which has no public way to ask."""
    return lock._is_owned()


@contextmanager
def hidden_package(package: str) -> Iterator[None]:
    """Have a package seem not to be installed, for a library that has no switch to leave it alone."""
    modules: dict[str, Any] = sys.modules
    imported = modules.get(package)
    modules[package] = None
    try:
        yield
    finally:
        del modules[package]
        if imported:
            modules[package] = imported


# ---- torch


def lerp_each(tensors: list[Tensor], targets: list[Tensor], weight: float) -> None:
    """`Tensor.lerp_` on many tensors in one kernel. torch has this under a private name only."""
    torch._foreach_lerp_(tensors, targets, weight)


def multiply_each(tensors: list[Tensor], factors: list[float]) -> list[Tensor]:
    """Many products in one kernel, likewise."""
    return list(torch._foreach_mul(tensors, factors))


def integer_product(left: Tensor, right: Tensor) -> Tensor:
    """The int32 product of two int8 matrices, likewise. A GPU's `mm` takes no integers."""
    return torch._int_mm(left, right)


def hooks_of(layer: nn.Module) -> list[Callable[..., Any]]:
    """The hooks on one layer, which torch lists under private names only."""
    kinds = (layer._forward_pre_hooks, layer._forward_hooks, layer._backward_pre_hooks, layer._backward_hooks)
    return [hook for kind in kinds for hook in kind.values()]


def set_recompile_limit(limit: int) -> None:
    """torch.compile gives up after 8 shapes, and torch 2.8 has no public setting for that."""
    torch._dynamo.config.recompile_limit = limit


def set_allocator(settings: str) -> None:
    """Once CUDA has started, as it may have in a notebook, torch no longer reads its allocator's variable."""
    setter = getattr(torch._C, "_accelerator_setAllocatorSettings", None) or torch.cuda.memory._set_allocator_settings
    setter(settings)


def exclude_from_ddp(model: nn.Module, names: set[str]) -> None:
    """DDP refuses a model whose tensors are on two devices, unless this private call has told it to ignore them."""
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, names)


def cast_parameters_at_use(layer: Any, dtype: torch.dtype) -> None:
    """Have a layer work in half precision on casts of its fp32 weights. Autocast does so for some layers only.

    torch's parametrizations would rename the weights, and so change the keys of checkpoints.
    """
    forward = layer.forward

    def cast_forward(*args: Any, **kwargs: Any) -> Any:
        originals = layer._parameters
        layer._parameters = {name: None if value is None else value.to(dtype) for name, value in originals.items()}
        try:
            return forward(*args, **kwargs)
        finally:
            layer._parameters = originals

    layer.forward = cast_forward


def repeating_first_output(denoiser: Any) -> AbstractContextManager[Any]:
    """Have a denoiser return its first output again and again, so that a trial of a pipeline costs one step.

    A forward hook cannot skip the computation.
    """
    forward = denoiser.forward
    outputs: list[Any] = []

    @wraps(forward)  # FLUX.3's blocks read its signature
    def repeat(*args: Any, **kwargs: Any) -> Any:
        if not outputs:
            outputs.append(forward(*args, **kwargs))
        return outputs[0]

    return mock.patch.object(denoiser, "forward", repeat)


# ---- accelerate


def reset_accelerate() -> None:
    """accelerate keeps its settings for the whole process, and would refuse a second run in another precision."""
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


def under_autocast(model: nn.Module, accelerator: Any) -> AbstractContextManager[Any]:
    """Wrap a model's `forward` as `accelerator.prepare` will. That call cannot be undone, and starts DDP too."""
    return mock.patch.object(model, "forward", accelerator.autocast()(model.forward))


# ---- peft


@contextmanager
def adapters_disabled(model: nn.Module) -> Iterator[None]:
    """Switch a model's adapters off. `enable_adapters` would freeze them too, and frozen tensors get offloaded."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    layers: list[Any] = [layer for layer in model.modules() if isinstance(layer, BaseTunerLayer)]
    try:
        for layer in layers:
            layer._disable_adapters = True
            if not layer.disable_adapters:  # the preservation loss would be 0
                raise RuntimeError("This version of peft cannot switch adapters off. Update dreambooth_tools.")
        yield
    finally:
        for layer in layers:
            layer._disable_adapters = False


def tolerate_old_torchao() -> None:
    """peft 0.20 adds no LoRA beside an old torchao, and Colab has that pair."""
    from peft import import_utils

    try:
        import_utils.is_torchao_available()
    except ImportError:
        with hidden_package("torchao"):
            import_utils.is_torchao_available()  # it remembers the answer


def ignoring_unknown_lora_settings() -> AbstractContextManager[Any]:
    """A newer peft writes settings into a LoRA's header that an older one refuses, even those that are off."""
    from peft import LoraConfig

    known = inspect.signature(LoraConfig).parameters

    def make_config(**settings: Any) -> Any:
        return LoraConfig(**{name: value for name, value in settings.items() if name in known or value})

    return mock.patch("peft.LoraConfig", make_config)


# ---- diffusers and transformers: models


def block_class_names(model: Any) -> set[str]:
    """The classes of the blocks that a model repeats, which it declares in private attributes only."""
    return set(getattr(model, "_repeated_blocks", None) or model._no_split_modules or [])


def restore_fp32_layers(model: Any) -> None:
    """From a single file, diffusers casts even the layers that the model says must stay in fp32."""
    kept = model._keep_in_fp32_modules or ()
    for name, weight in model.named_parameters():
        if weight.is_floating_point() and any(part in kept for part in name.split(".")):
            weight.data = weight.float()


def passing_mask_to_checkpointed_blocks(denoiser: Any, mask: Tensor) -> AbstractContextManager[Any]:
    """Under gradient checkpointing, diffusers calls Chroma's single blocks without their attention mask."""
    checkpoint = denoiser._gradient_checkpointing_func

    def with_mask(block: nn.Module, *inputs: Any) -> Any:
        if len(inputs) == 3:
            return checkpoint(block, *inputs, mask)
        return checkpoint(block, *inputs)

    return mock.patch.object(denoiser, "_gradient_checkpointing_func", with_mask)


@contextmanager
def refusing_missing_tensors() -> Iterator[None]:
    """Have `from_pretrained` fail where it would leave weights at random. A pipeline drops its models' reports."""
    import diffusers
    import transformers

    def checked(load: Any, model_class: type, folder: str, *args: Any, **kwargs: Any) -> Any:
        place = f"{folder}/{kwargs['subfolder']}" if kwargs.get("subfolder") else folder
        problem = f"The component {place} did not load whole"
        remedy = "Download it again, or convert it anew."
        kwargs["output_loading_info"] = True
        with as_user_error(problem, f"{remedy} If its files have a variant's name, check --variant."):
            model, report = load(model_class, folder, *args, **kwargs)
        missing = sorted(report["missing_keys"])
        if missing:
            names = format_first_few(missing)
            raise UserError(f"{problem}: {len(missing)} of its tensors are missing ({names}). {remedy}")
        return model

    with ExitStack() as stack:
        for base in (diffusers.ModelMixin, transformers.PreTrainedModel):
            replacement = classmethod(partial(checked, base.from_pretrained.__func__))
            stack.enter_context(mock.patch.object(base, "from_pretrained", replacement))
        yield


def count_copied_weights(model: Any, tensors: dict[str, Tensor]) -> int:
    """How many weights of a single file diffusers' converter copies. No public call runs the converter alone."""
    from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES

    if tensors.keys() >= model.state_dict().keys():
        return 0
    originals = {key: torch.empty(value.shape, device="meta") for key, value in tensors.items()}
    convert = SINGLE_FILE_LOADABLE_CLASSES[type(model).__name__]["checkpoint_mapping_fn"]
    converted = convert(checkpoint=dict(originals), config=model.config)
    known = {id(value) for value in originals.values()}
    return sum(each.numel() for each in converted.values() if id(each) not in known and id(each._base) not in known)


def dtype_keyword() -> str:
    """What diffusers calls a pipeline's precision. Older versions take `dtype` without a word, and load fp32."""
    from diffusers.utils import deprecation_utils

    return "dtype" if hasattr(deprecation_utils, "_resolve_dtype") else "torch_dtype"


def after_each_loaded_tensor(callback: Callable[[nn.Module, str], None]) -> AbstractContextManager[Any]:
    """Call back as diffusers puts each tensor into a model. It takes no quantizer that it has not registered."""
    from diffusers.models import model_loading_utils

    put = model_loading_utils.set_module_tensor_to_device

    def put_and_call_back(model: nn.Module, name: str, *args: Any, **kwargs: Any) -> None:
        put(model, name, *args, **kwargs)
        callback(model, name)

    return mock.patch.object(model_loading_utils, "set_module_tensor_to_device", put_and_call_back)


def quantizing_a_single_file() -> AbstractContextManager[Any]:
    """Given a quantization config, `from_single_file` takes the file for one that is quantized already."""
    import diffusers

    quantizers = diffusers.quantizers.DiffusersAutoQuantizer
    return mock.patch.object(quantizers, "from_config", partial(quantizers.from_config, pre_quantized=False))


def quantizing_in_main_memory() -> AbstractContextManager[Any]:
    """Have each 4-bit weight visit the GPU only to be quantized. diffusers would gather the whole model there."""
    from diffusers.quantizers.bitsandbytes import BnB4BitDiffusersQuantizer as Quantizer

    create = Quantizer.create_quantized_param
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"

    def visit(quantizer: Any, model: nn.Module, value: Tensor, name: str, _: Any, *args: Any, **kwargs: Any) -> None:
        create(quantizer, model, value, name, device, *args, **kwargs)
        weight = model.get_parameter(name)
        weight.data = weight.to("cpu")

    return mock.patch.multiple(Quantizer, create_quantized_param=visit, update_device_map=lambda *_: {"": "cpu"})


# ---- diffusers: pipelines


def set_execution_device(pipe: Any, device: torch.device) -> None:
    """A pipeline works where its first component is, which may be waiting in main memory."""
    pipe.__class__ = type(type(pipe).__name__, (type(pipe),), {"_execution_device": device})


def clip_prompt_embeds(pipe: Any, prompts: list[str], **options: Any) -> Any:
    """Run a CLIP encoder of SD3 or FLUX alone. The public `encode_prompt` runs T5 too, at every step."""
    return pipe._get_clip_prompt_embeds(prompts, **options)


def flux3_prompt_embeds(pipe: Any, prompt: str, **options: Any) -> Any:
    """Encode one prompt as FLUX.3's block does. The block itself encodes a negative prompt too, at every call."""
    from diffusers.modular_pipelines.flux3.encoders import Flux3TextEncoderStep

    return Flux3TextEncoderStep._get_qwen3_vl_prompt_embeds(pipe.text_encoder, pipe.tokenizer, prompt, **options)


def with_encoded_prompts(pipe: Any, encoded: Sequence[tuple[Any, ...]]) -> AbstractContextManager[Any]:
    """Qwen-Image 2.1's pipeline takes no encoded prompt beside a picture, having no argument for its slots."""
    return mock.patch.object(pipe, "encode_prompt", side_effect=encoded)


def clean_caption(pipe: Any, prompt: str) -> list[str]:
    """Clean a prompt as IF's pipeline does. The public `encode_prompt` has no option for the length."""
    import diffusers

    can_clean = diffusers.utils.is_bs4_available() and diffusers.utils.is_ftfy_available()
    return pipe._text_preprocessing(prompt, clean_caption=can_clean)


def with_reference_latents(pipe: Any, latents: Sequence[Tensor]) -> AbstractContextManager[Any]:
    """Give an editing pipeline the references' cached latents. It would resize the pictures, and need the VAE."""
    return mock.patch.object(pipe, "_encode_vae_image", side_effect=[each[:1] for each in latents])


def with_reference_sizes(pipeline_module: Any, sizes: Sequence[tuple[int, int]]) -> AbstractContextManager[Any]:
    """Qwen-Image-Edit's pipelines enlarge each reference to about 1024 px, and have no option against that."""
    rest = pipeline_module.calculate_dimensions(1, 1)[2:]  # one of the two pipelines returns a third value
    by_ratio = {width / height: (width, height, *rest) for width, height in sizes}
    return mock.patch.object(pipeline_module, "calculate_dimensions", lambda _, ratio: by_ratio[ratio])
