"""Pipelines with the real models' shapes and no trained weights. They cost what the real ones do to run.

    python tools/real_shapes.py NAME FOLDER

writes one with all weights zero, in sparse files that take no room, for `simulated_device.py --no_values`.
"""

import argparse
import json
import string
from collections.abc import Callable
from pathlib import Path
from typing import Any

import accelerate
import diffusers
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

Make = Callable[..., Any]  # calls a model's class, on the wanted device and in the wanted precision
SHARD_BYTES = 5 * 10**9
BETAS = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "steps_offset": 1}
UNCHECKED = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
CHAT = "{% for m in messages %}<u>{{ m.content }}</u>{% endfor %}{% if not enable_thinking %}<n>{% endif %}"
PARTS_CHAT = "{% for m in messages %}<u>{{ m.content[0].text }}</u>{% endfor %}"
QWEN3_CHAT = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content if m.content is string else m.content[0].text }}"
    "<|im_end|>\n{% endfor %}"
)
QWEN_MARKS = {"vision_start_token_id": 257, "vision_end_token_id": 258, "image_token_id": 259, "video_token_id": 260}
WAN22_VAE = {"is_residual": True, "in_channels": 12, "out_channels": 12, "patch_size": 2, "scale_factor_spatial": 16}
SDXL_UNET = {
    "sample_size": 128,
    "block_out_channels": (320, 640, 1280),
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
    "transformer_layers_per_block": (1, 2, 10),
    "attention_head_dim": (5, 10, 20),
    "cross_attention_dim": 2048,
    "use_linear_projection": True,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 256,
    "projection_class_embeddings_input_dim": 2816,
}
IF_UNET = {  # not from its config, which is gated, but of its kind and its published 4.3 billion parameters
    "sample_size": 64,
    "in_channels": 3,
    "out_channels": 6,
    "block_out_channels": (704, 1408, 2112, 2816),
    "layers_per_block": 3,
    "down_block_types": ("ResnetDownsampleBlock2D", *["SimpleCrossAttnDownBlock2D"] * 3),
    "mid_block_type": "UNetMidBlock2DSimpleCrossAttn",
    "up_block_types": (*["SimpleCrossAttnUpBlock2D"] * 3, "ResnetUpsampleBlock2D"),
    "resnet_time_scale_shift": "scale_shift",
    "attention_head_dim": 64,
    "cross_attention_dim": 2816,
    "encoder_hid_dim": 4096,
    "addition_embed_type": "text",
}


def clip_tokenizer() -> Any:
    demo = Path(__file__).parent.parent / "data" / "base" / "tokenizer"
    return transformers.CLIPTokenizer.from_pretrained(demo, model_max_length=77)


def t5_tokenizer() -> Any:
    pieces = ["<pad>", "</s>", "<unk>", "▁", *string.ascii_letters]
    return transformers.T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0)


def qwen_tokenizer(*special: str) -> Any:
    vocab = {token: index for index, token in enumerate(["<|endoftext|>", *sorted(ByteLevel.alphabet())])}
    return transformers.Qwen2Tokenizer(vocab=vocab, merges=[], chat_template=CHAT, extra_special_tokens=list(special))


def mistral_processor() -> Any:
    parts = transformers.PixtralImageProcessor(), qwen_tokenizer("[IMG]", "[IMG_BREAK]", "[IMG_END]")
    return transformers.PixtralProcessor(*parts, chat_template=PARTS_CHAT)


def qwen_processor(**options: Any) -> Any:
    """Its four marks have the ids of `QWEN_MARKS`."""
    tokenizer = qwen_tokenizer("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>")
    parts = transformers.Qwen2VLImageProcessor(**options), tokenizer, transformers.Qwen2VLVideoProcessor()
    return transformers.Qwen2VLProcessor(*parts)


def qwen3_processor(min_pixels: int = 256**2) -> Any:
    """Qwen3-VL's, with the same marks. Its template takes a message as text, and as a list of parts."""
    tokenizer = qwen_tokenizer("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>")
    tokenizer.model_max_length = 262144
    sizes = {"shortest_edge": min_pixels, "longest_edge": 4096**2}
    pictures = transformers.Qwen2VLImageProcessor(patch_size=16, size=sizes)
    return transformers.Qwen3VLProcessor(pictures, tokenizer, transformers.Qwen3VLVideoProcessor(), QWEN3_CHAT)


def modular(family: str, **components: Any) -> Any:
    """A modular pipeline of these components, without any prompt upsampler."""
    blocks = getattr(diffusers, f"{family}AutoBlocks")()
    if "prompt_upsampler" in blocks.sub_blocks:
        blocks.sub_blocks.pop("prompt_upsampler")
    pipe = blocks.init_pipeline()
    pipe.register_components(**components)
    return pipe


def save_index(pipe: Any, folder: Path, repository: str | None = None) -> None:
    """A modular one says in which repository each component lies."""
    pipe.save_config(folder)
    if isinstance(pipe, diffusers.ModularPipeline):
        index = json.loads((folder / pipe.config_name).read_text())
        for name in pipe.pretrained_component_names:
            place = {"pretrained_model_name_or_path": repository or str(folder), "subfolder": name}
            index[name][2] |= place | {"type_hint": index[name][:2]}
        (folder / pipe.config_name).write_text(json.dumps(index))


def stored_components(pipe: Any) -> dict[str, Any]:
    """Those that have a folder. A modular pipeline makes the others from its blocks' settings."""
    names = getattr(pipe, "pretrained_component_names", pipe.components)
    return {name: pipe.components[name] for name in names}


def clip_l(make: Make, kind: Any = transformers.CLIPTextModel) -> Any:
    shape = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12, "projection_dim": 768}
    return make(kind, transformers.CLIPTextConfig(**shape))


def clip_g(make: Make) -> Any:
    shape = {"hidden_size": 1280, "intermediate_size": 5120, "num_hidden_layers": 32, "num_attention_heads": 20}
    return make(transformers.CLIPTextModelWithProjection, transformers.CLIPTextConfig(projection_dim=1280, **shape))


def qwen3(width: int, inner: int) -> Any:
    return transformers.Qwen3Config(
        hidden_size=width, intermediate_size=inner, num_hidden_layers=36, num_key_value_heads=8
    )


def t5_xxl(make: Make) -> Any:
    shape = {"d_model": 4096, "d_ff": 10240, "num_layers": 24, "num_heads": 64, "feed_forward_proj": "gated-gelu"}
    return make(transformers.T5EncoderModel, transformers.T5Config(**shape))


def vae(make: Make, **options: Any) -> Any:
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    widths = {"block_out_channels": (128, 256, 512, 512), "layers_per_block": 2}
    return make(diffusers.AutoencoderKL, **blocks, **widths, **options)


def sd15(make: Make, resolution: int = 512) -> Any:
    unet = make(diffusers.UNet2DConditionModel, sample_size=resolution // 8, cross_attention_dim=768)
    parts = vae(make, sample_size=resolution), clip_l(make), clip_tokenizer(), unet
    return diffusers.StableDiffusionPipeline(
        *parts, diffusers.PNDMScheduler(skip_prk_steps=True, **BETAS), **UNCHECKED
    )


def sdxl(make: Make) -> Any:
    text = clip_l(make), clip_g(make), clip_tokenizer(), clip_tokenizer()
    unet, scheduler = make(diffusers.UNet2DConditionModel, **SDXL_UNET), diffusers.EulerDiscreteScheduler(**BETAS)
    return diffusers.StableDiffusionXLPipeline(vae(make), *text, unet, scheduler, add_watermarker=False)


def flux(make: Make) -> Any:
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True)
    autoencoder = vae(make, latent_channels=16, shift_factor=0.1159, scaling_factor=0.3611)
    text = clip_l(make), clip_tokenizer(), t5_xxl(make), t5_tokenizer()
    transformer = make(diffusers.FluxTransformer2DModel, guidance_embeds=True)
    return diffusers.FluxPipeline(scheduler, autoencoder, *text, transformer)


def sd35(make: Make) -> Any:
    """The large one."""
    shape = {"num_layers": 38, "num_attention_heads": 38, "caption_projection_dim": 2432, "pos_embed_max_size": 192}
    transformer = make(diffusers.SD3Transformer2DModel, qk_norm="rms_norm", **shape)
    autoencoder = vae(make, latent_channels=16, shift_factor=0.0609, scaling_factor=1.5305)
    clips = clip_l(make, transformers.CLIPTextModelWithProjection), clip_tokenizer(), clip_g(make), clip_tokenizer()
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    return diffusers.StableDiffusion3Pipeline(
        transformer, scheduler, autoencoder, *clips, t5_xxl(make), t5_tokenizer()
    )


def z_image(make: Make) -> Any:
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    autoencoder = vae(make, latent_channels=16, shift_factor=0.1159, scaling_factor=0.3611)
    text = make(transformers.Qwen3Model, qwen3(2560, 9728)), qwen_tokenizer()
    return diffusers.ZImagePipeline(scheduler, autoencoder, *text, make(diffusers.ZImageTransformer2DModel))


def klein(make: Make) -> Any:
    """The one of 9 billion parameters."""
    shape = {"num_single_layers": 24, "num_attention_heads": 32, "joint_attention_dim": 12288}
    transformer = make(diffusers.Flux2Transformer2DModel, guidance_embeds=False, **shape)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    text = make(transformers.Qwen3ForCausalLM, qwen3(4096, 12288)), qwen_tokenizer()
    return diffusers.Flux2KleinPipeline(scheduler, make(diffusers.AutoencoderKLFlux2), *text, transformer)


def qwen_image(make: Make) -> Any:
    language = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "num_attention_heads": 28}
    rope = {"rope_type": "default", "mrope_section": [16, 24, 24], "rope_theta": 1e6}
    config = transformers.Qwen2_5_VLConfig(
        text_config=language | {"num_key_value_heads": 4, "rope_parameters": rope},
        vision_config={"hidden_size": 1280, "out_hidden_size": 3584},
        **QWEN_MARKS,
    )
    text = make(transformers.Qwen2_5_VLForConditionalGeneration, config), qwen_tokenizer()
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(
        use_dynamic_shifting=True, max_image_seq_len=8192, max_shift=0.9
    )
    transformer = make(diffusers.QwenImageTransformer2DModel)
    return diffusers.QwenImagePipeline(scheduler, make(diffusers.AutoencoderKLQwenImage), *text, transformer)


def flux2(make: Make) -> Any:
    language = {"model_type": "mistral", "hidden_size": 5120, "intermediate_size": 32768, "num_hidden_layers": 40}
    config = transformers.Mistral3Config(text_config=language | {"head_dim": 128, "vocab_size": 131072})
    text = make(transformers.Mistral3ForConditionalGeneration, config), mistral_processor()
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    transformer = make(diffusers.Flux2Transformer2DModel)
    return diffusers.Flux2Pipeline(scheduler, make(diffusers.AutoencoderKLFlux2), *text, transformer)


def chroma(make: Make) -> Any:
    autoencoder = vae(make, latent_channels=16, shift_factor=0.1159, scaling_factor=0.3611)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    transformer = make(diffusers.ChromaTransformer2DModel)
    return diffusers.ChromaPipeline(scheduler, autoencoder, t5_xxl(make), t5_tokenizer(), transformer)


def qwen3_vl_4b() -> Any:
    language = {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "num_key_value_heads": 8}
    vision = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "out_hidden_size": 2560}
    return transformers.Qwen3VLConfig(text_config=language, vision_config=vision, tie_word_embeddings=True)


def krea2(make: Make) -> Any:
    text = make(transformers.Qwen3VLModel, qwen3_vl_4b())
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, max_image_seq_len=6400)
    transformer = make(diffusers.Krea2Transformer2DModel)
    return diffusers.Krea2Pipeline(
        scheduler, make(diffusers.AutoencoderKLQwenImage), text, qwen_tokenizer(), transformer
    )


def qwen21(make: Make) -> Any:
    language = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_key_value_heads": 8}
    config = transformers.Qwen3VLConfig(text_config=language, vision_config={"out_hidden_size": 4096}, **QWEN_MARKS)
    text = make(transformers.Qwen3VLForConditionalGeneration, config), qwen3_processor()
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(
        use_dynamic_shifting=True, max_image_seq_len=8192, max_shift=0.9
    )
    transformer = make(diffusers.QwenImage21Transformer2DModel)
    return diffusers.QwenImage21Pipeline(scheduler, make(diffusers.AutoencoderKLQwenImage21), *text, transformer)


def anima(make: Make) -> Any:
    language = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28, "num_attention_heads": 16}
    shape = {"num_attention_heads": 16, "rope_scale": (1.0, 4.0, 4.0), "extra_pos_embed_type": None}
    return modular(
        "Anima",
        text_encoder=make(transformers.Qwen3Model, transformers.Qwen3Config(num_key_value_heads=8, **language)),
        tokenizer=qwen_tokenizer(),
        t5_tokenizer=t5_tokenizer(),
        text_conditioner=make(diffusers.AnimaTextConditioner),
        transformer=make(diffusers.CosmosTransformer3DModel, **shape),
        vae=make(diffusers.AutoencoderKLQwenImage),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
    )


def flux3(make: Make) -> Any:
    return modular(
        "Flux3",
        text_encoder=make(transformers.Qwen3VLForConditionalGeneration, qwen3_vl_4b()),
        tokenizer=qwen3_processor(),
        transformer=make(diffusers.Flux3Transformer2DModel),
        vae=make(diffusers.AutoencoderKLFlux2),
    )


def unipc(shift: float = 3.0) -> Any:
    return diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=shift)


def wan_around(make: Make, autoencoder: Any, *denoisers: Any, **options: Any) -> Any:
    shape = {"d_model": 4096, "d_ff": 10240, "num_layers": 24, "num_heads": 64, "vocab_size": 256384}
    encoder = make(transformers.UMT5EncoderModel, transformers.UMT5Config(**shape))
    return diffusers.WanPipeline(t5_tokenizer(), encoder, autoencoder, unipc(), *denoisers, **options)


def wan_small(make: Make) -> Any:
    """Wan 2.1 of 1.3 billion parameters."""
    transformer = make(diffusers.WanTransformer3DModel, num_attention_heads=12, num_layers=30, ffn_dim=8960)
    return wan_around(make, make(diffusers.AutoencoderKLWan), transformer)


def wan(make: Make) -> Any:
    return wan_around(make, make(diffusers.AutoencoderKLWan), make(diffusers.WanTransformer3DModel))


def wan_5b(make: Make) -> Any:
    widths = {"base_dim": 160, "decoder_base_dim": 256, "z_dim": 48, "latents_mean": [0] * 48, "latents_std": [1] * 48}
    shape = {"num_attention_heads": 24, "num_layers": 30, "ffn_dim": 14336, "in_channels": 48, "out_channels": 48}
    autoencoder = make(diffusers.AutoencoderKLWan, **WAN22_VAE, **widths)
    return wan_around(make, autoencoder, make(diffusers.WanTransformer3DModel, **shape), expand_timesteps=True)


def wan22(make: Make) -> Any:
    experts = (make(diffusers.WanTransformer3DModel) for _ in range(2))
    return wan_around(make, make(diffusers.AutoencoderKLWan), *experts, boundary_ratio=0.875)


def kontext(make: Make) -> Any:
    return diffusers.FluxKontextPipeline(**flux(make).components)


def qwen_edit(make: Make) -> Any:
    return diffusers.QwenImageEditPipeline(processor=qwen_processor(max_pixels=3584**2), **qwen_image(make).components)


def deepfloyd(make: Make) -> Any:
    scheduler = diffusers.DDPMScheduler(beta_schedule="squaredcos_cap_v2", variance_type="learned_range")
    unet = make(diffusers.UNet2DConditionModel, **IF_UNET)
    return diffusers.IFPipeline(t5_tokenizer(), t5_xxl(make), unet, scheduler, watermarker=None, **UNCHECKED)


BUILDERS: tuple[Callable[..., Any], ...] = (
    sd15,
    sdxl,
    sd35,
    flux,
    z_image,
    klein,
    qwen_image,
    flux2,
    chroma,
    krea2,
    kontext,
    qwen_edit,
    deepfloyd,
    qwen21,
    anima,
    flux3,
    wan_small,
    wan,
    wan_5b,
    wan22,
)
PIPELINES: dict[str, Callable[..., Any]] = {build.__name__: build for build in BUILDERS} | {"z_image_turbo": z_image}
# The parts that are not published in bf16. Of SD 1.5 and SDXL these are the fp16 variants, which the preset takes.
STORED_AS = {
    "sd15": dict.fromkeys(["unet", "vae", "text_encoder"], torch.float16),
    "sdxl": dict.fromkeys(["unet", "vae", "text_encoder", "text_encoder_2"], torch.float16),
    "sd35": dict.fromkeys(["text_encoder", "text_encoder_2", "text_encoder_3"], torch.float16),
    "z_image_turbo": {"transformer": torch.float32},
    "flux2": {"vae": torch.float32},
    "flux3": {"vae": torch.float32},
}
# Wan's transformers are published in fp32. Those of 14B are in bf16 here, as in ComfyUI: a cast takes 27 GiB for each.
STORED_AS |= dict.fromkeys(["wan_small", "wan_5b"], dict.fromkeys(["vae", "transformer"], torch.float32))
STORED_AS |= {name: {"vae": torch.float32} for name in ("wan", "wan22")}


def random_pipeline(name: str, device: torch.device | str, dtype: torch.dtype, **options: Any) -> Any:
    """A pipeline whose random weights are made where they will be used."""

    def make(kind: Any, *config: Any, **shape: Any) -> Any:
        torch.set_default_dtype(dtype)
        try:
            with torch.device(device):
                return kind(*config, **shape).eval()
        finally:
            torch.set_default_dtype(torch.float32)

    return PIPELINES[name](make, **options)


def weightless_pipeline(name: str, dtype: torch.dtype) -> Any:
    """A pipeline with its buffers, whose weights are on the meta device."""
    with accelerate.init_empty_weights(include_buffers=False):
        return random_pipeline(name, "cpu", dtype)


def fill_in_main_memory(model: torch.nn.Module, device: torch.device) -> None:
    """Give a weightless model random weights. Each is made on the device, which need not hold them all."""
    for layer in model.modules():
        for name, weight in list(layer.named_parameters(recurse=False)):
            values = torch.empty(weight.shape, dtype=weight.dtype, device=device)
            values.normal_(mean=1 if name == "weight" and weight.ndim == 1 else 0, std=0.02)
            setattr(layer, name, torch.nn.Parameter(values.cpu()))


def save_hole(weights: dict[str, torch.Tensor], path: Path) -> None:
    """A safetensors file of zeros that is a header and a hole."""
    entries, end = {}, 0
    for name, weight in weights.items():
        entries[name] = {
            "dtype": {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}[weight.dtype],
            "shape": weight.shape,
            "data_offsets": [end, end := end + weight.nbytes],
        }
    header = json.dumps({"__metadata__": {"format": "pt"}} | entries).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + end)


def save_zeros(model: torch.nn.Module, path: Path, dtype: torch.dtype) -> None:
    """A model's weights as zeros, in shards as on the Hub: a system refuses to map a file over its memory."""
    buffers = {name: value for name, value in model.named_buffers() if name in model.state_dict()}
    shards: dict[int, dict[str, torch.Tensor]] = {}
    size = 0
    for name, weight in (dict(model.named_parameters()) | buffers).items():
        shards.setdefault(size // SHARD_BYTES, {})[name] = weight.to(dtype)
        size += dtype.itemsize * weight.numel()
    files: dict[str, str] = {}
    for number, weights in shards.items():
        shard = path.with_stem(f"{path.stem}-{number + 1:05d}-of-{len(shards):05d}") if len(shards) > 1 else path
        save_hole(weights, shard)
        files |= dict.fromkeys(weights, shard.name)
    if len(shards) > 1:
        Path(f"{path}.index.json").write_text(json.dumps({"metadata": {"total_size": size}, "weight_map": files}))


def save_sparse_base(name: str, folder: Path) -> Path:
    """Write a pipeline of zeros in diffusers' layout, and in the types that it is published in."""
    pipe = random_pipeline(name, "meta", torch.bfloat16)
    pipe.register_to_config(_name_or_path=name)  # so that Z-Image is told from its Turbo, whatever the folder's name
    save_index(pipe, folder)
    for title, part in stored_components(pipe).items():
        dtype = STORED_AS.get(name, {}).get(title, torch.bfloat16)
        if isinstance(part, diffusers.ModelMixin):
            part.save_config(folder / title)
            save_zeros(part, folder / title / "diffusion_pytorch_model.safetensors", dtype)
        elif isinstance(part, transformers.PreTrainedModel):
            part.config.architectures = [type(part).__name__]
            part.config.save_pretrained(folder / title)
            save_zeros(part, folder / title / "model.safetensors", dtype)
        elif part is not None:
            part.save_pretrained(folder / title)
    return folder


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", choices=PIPELINES)
    parser.add_argument("folder", type=Path)
    save_sparse_base(**vars(parser.parse_args()))
