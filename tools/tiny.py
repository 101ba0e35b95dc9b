"""Builders of tiny random pipelines and scorers, each with the real classes of its family."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import diffusers as d
import torch
import transformers as t
from real_shapes import (
    BETAS,
    QWEN_MARKS,
    UNCHECKED,
    clip_tokenizer,
    mistral_processor,
    modular,
    qwen3_processor,
    qwen_processor,
    qwen_tokenizer,
    t5_tokenizer,
    unipc,
)

LAYERS = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 3, "num_attention_heads": 2}


def clip_config(width: int = 16) -> Any:
    ids = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    return t.CLIPTextConfig(vocab_size=700, projection_dim=16, **ids, **LAYERS | {"hidden_size": width})


def t5(width: int = 32) -> Any:
    return t.T5EncoderModel(t.T5Config(vocab_size=64, d_model=width, d_kv=8, d_ff=16, num_layers=1, num_heads=2))


def qwen3_config(**changes: Any) -> Any:
    return t.Qwen3Config(vocab_size=300, num_key_value_heads=2, head_dim=8, **LAYERS | changes)


def vae(kind: Any = d.AutoencoderKL, **options: Any) -> Any:
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 3, "up_block_types": ["UpDecoderBlock2D"] * 3}
    return kind(
        block_out_channels=[8] * 3, layers_per_block=1, norm_num_groups=4, latent_channels=4, **blocks, **options
    )


def unet(**options: Any) -> Any:
    shape = {
        "sample_size": 8,
        "block_out_channels": (16, 32),
        "layers_per_block": 1,
        "norm_num_groups": 8,
        "attention_head_dim": 2,
        "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
        "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
    }
    return d.UNet2DConditionModel(**shape | options)


def sd(**scheduler: Any) -> Any:
    parts = (vae(), t.CLIPTextModel(clip_config()), clip_tokenizer(), unet(cross_attention_dim=16))
    return d.StableDiffusionPipeline(*parts, d.PNDMScheduler(skip_prk_steps=True, **BETAS, **scheduler), **UNCHECKED)


def deepfloyd_parts(**options: Any) -> Any:
    denoiser = unet(
        out_channels=6,
        down_block_types=("ResnetDownsampleBlock2D", "SimpleCrossAttnDownBlock2D"),
        mid_block_type="UNetMidBlock2DSimpleCrossAttn",
        up_block_types=("SimpleCrossAttnUpBlock2D", "ResnetUpsampleBlock2D"),
        attention_head_dim=16,
        cross_attention_dim=16,
        encoder_hid_dim=32,
        addition_embed_type="text",
        addition_embed_type_num_heads=2,
        **options,
    )
    scheduler = d.DDPMScheduler(beta_schedule="squaredcos_cap_v2", variance_type="learned_range", thresholding=True)
    parts = {"tokenizer": t5_tokenizer(), "text_encoder": t5(), "unet": denoiser, "scheduler": scheduler}
    return parts | UNCHECKED | {"watermarker": None}


def deepfloyd() -> Any:
    return d.IFPipeline(**deepfloyd_parts(in_channels=3))


def deepfloyd2() -> Any:
    parts = deepfloyd_parts(in_channels=6, class_embed_type="timestep")
    return d.IFSuperResolutionPipeline(image_noising_scheduler=d.DDPMScheduler(), **parts)


def sdxl() -> Any:
    denoiser = unet(
        layers_per_block=2,
        cross_attention_dim=40,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=4,
        projection_class_embeddings_input_dim=6 * 4 + 16,
    )
    encoders = t.CLIPTextModel(clip_config()), t.CLIPTextModelWithProjection(clip_config(24))
    tokenizers = clip_tokenizer(), clip_tokenizer()
    autoencoder = vae(latents_mean=[0.1, -0.2, 0.3, 0.0], latents_std=[1.5, 0.7, 1.1, 2.0])  # as some fine-tunes have
    return d.StableDiffusionXLPipeline(
        autoencoder, *encoders, *tokenizers, denoiser, d.EulerDiscreteScheduler(**BETAS)
    )


def sd3() -> Any:
    denoiser = d.SD3Transformer2DModel(
        sample_size=8,
        in_channels=4,
        out_channels=4,
        num_layers=2,
        attention_head_dim=8,
        num_attention_heads=2,
        joint_attention_dim=40,
        caption_projection_dim=16,
        pooled_projection_dim=32,
        dual_attention_layers=(0,),
        qk_norm="rms_norm",
    )
    clips = [part for _ in range(2) for part in (t.CLIPTextModelWithProjection(clip_config()), clip_tokenizer())]
    scheduler = d.FlowMatchEulerDiscreteScheduler(shift=3.0)
    return d.StableDiffusion3Pipeline(denoiser, scheduler, vae(shift_factor=0.1), *clips, t5(40), t5_tokenizer())


FLUX_SHAPE = {"in_channels": 16, "num_layers": 2, "attention_head_dim": 16, "num_attention_heads": 2}


def flux() -> Any:
    denoiser = d.FluxTransformer2DModel(
        num_single_layers=1,
        joint_attention_dim=32,
        pooled_projection_dim=16,
        guidance_embeds=True,
        axes_dims_rope=(4, 4, 8),
        **FLUX_SHAPE,
    )
    encoders = t.CLIPTextModel(clip_config()), clip_tokenizer(), t5(), t5_tokenizer()
    scheduler = d.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True)
    return d.FluxPipeline(scheduler, vae(shift_factor=0.1), *encoders, denoiser)


def z_image() -> Any:
    denoiser = d.ZImageTransformer2DModel(
        in_channels=4,
        dim=32,
        n_layers=2,
        n_refiner_layers=1,
        n_heads=2,
        n_kv_heads=2,
        cap_feat_dim=16,
        axes_dims=[8, 4, 4],
        axes_lens=[640, 32, 32],
    )
    for token in (denoiser.x_pad_token, denoiser.cap_pad_token):
        torch.nn.init.normal_(token)
    scheduler = d.FlowMatchEulerDiscreteScheduler(shift=3.0)
    return d.ZImagePipeline(scheduler, vae(shift_factor=0.1), t.Qwen3Model(qwen3_config()), qwen_tokenizer(), denoiser)


def video_vae() -> Any:
    return d.AutoencoderKLQwenImage(
        base_dim=8,
        z_dim=4,
        dim_mult=[1, 1, 2],
        num_res_blocks=1,
        temperal_downsample=[False, True],
        latents_mean=[0.1, -0.2, 0.3, 0.0],
        latents_std=[1.5, 0.7, 1.1, 2.0],
    )


def qwen_image(**options: Any) -> Any:
    denoiser = d.QwenImageTransformer2DModel(
        out_channels=4, joint_attention_dim=16, axes_dims_rope=(8, 4, 4), **FLUX_SHAPE | options
    )
    autoencoder = video_vae()
    rope = {"rope_type": "default", "mrope_section": [1, 1, 2], "rope_theta": 1e4}
    config = t.Qwen2_5_VLConfig(
        text_config=LAYERS | {"vocab_size": 300, "num_key_value_heads": 2, "rope_parameters": rope},
        vision_config={"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 16},
        **QWEN_MARKS,
    )
    scheduler = d.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    encoder = t.Qwen2_5_VLForConditionalGeneration(config)
    return d.QwenImagePipeline(scheduler, autoencoder, encoder, qwen_tokenizer(), denoiser)


def klein(guidance_embeds: bool = False) -> Any:
    denoiser = d.Flux2Transformer2DModel(
        num_single_layers=2,
        joint_attention_dim=48,
        timestep_guidance_channels=32,
        axes_dims_rope=(4, 4, 4, 4),
        guidance_embeds=guidance_embeds,
        **FLUX_SHAPE,
    )
    autoencoder = vae(d.AutoencoderKLFlux2)
    autoencoder.bn.running_mean.normal_(std=0.2)
    autoencoder.bn.running_var.uniform_(0.5, 2)
    encoder = t.Qwen3ForCausalLM(qwen3_config(num_hidden_layers=28))
    scheduler = d.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    return d.Flux2KleinPipeline(scheduler, autoencoder, encoder, qwen_tokenizer(), denoiser)


def flux2() -> Any:
    language = LAYERS | {"model_type": "mistral", "num_hidden_layers": 30, "num_key_value_heads": 2, "vocab_size": 300}
    vision = LAYERS | {"model_type": "pixtral", "num_hidden_layers": 1, "image_size": 32}
    encoder = t.Mistral3ForConditionalGeneration(t.Mistral3Config(text_config=language, vision_config=vision))
    text = {"text_encoder": encoder, "tokenizer": mistral_processor()}
    return d.Flux2Pipeline(**klein(guidance_embeds=True).components | text)


def chroma() -> Any:
    approximator = {"approximator_num_channels": 8, "approximator_hidden_dim": 16, "approximator_layers": 1}
    denoiser = d.ChromaTransformer2DModel(
        num_single_layers=2, joint_attention_dim=32, axes_dims_rope=(4, 4, 8), **approximator, **FLUX_SHAPE
    )
    scheduler = d.FlowMatchEulerDiscreteScheduler(shift=3.0)
    return d.ChromaPipeline(scheduler, vae(shift_factor=0.1), t5(), t5_tokenizer(), denoiser)


def qwen3_vl_config(layers: int = 3) -> Any:
    rope = {"rope_type": "default", "mrope_section": [1, 1, 2], "rope_theta": 1e4}
    language = {"vocab_size": 300, "num_key_value_heads": 2, "head_dim": 8, "rope_parameters": rope}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 16}
    return t.Qwen3VLConfig(
        text_config=LAYERS | language | {"num_hidden_layers": layers}, vision_config=vision, **QWEN_MARKS
    )


def krea2() -> Any:
    text = {"text_hidden_dim": 16, "num_text_layers": 3, "text_intermediate_size": 24}
    text |= {"text_num_attention_heads": 2, "text_num_key_value_heads": 1}
    denoiser = d.Krea2Transformer2DModel(
        num_key_value_heads=1,
        intermediate_size=48,
        timestep_embed_dim=16,
        axes_dims_rope=(4, 6, 6),
        **text,
        **FLUX_SHAPE,
    )
    scheduler = d.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, max_image_seq_len=6400)
    return d.Krea2Pipeline(
        scheduler, video_vae(), t.Qwen3VLModel(qwen3_vl_config()), qwen_tokenizer(), denoiser, (1, 2, 3)
    )


def qwen21() -> Any:
    denoiser = d.QwenImage21Transformer2DModel(
        out_channels=4, context_in_dim=16, axes_dims_rope=(4, 6, 6), **FLUX_SHAPE | {"in_channels": 4}
    )
    statistics = {key: video_vae().config[key] for key in ("latents_mean", "latents_std")}
    autoencoder = d.AutoencoderKLQwenImage21(
        base_dim=8, decoder_base_dim=8, z_dim=4, dim_mult=[1, 1, 2, 2, 2], num_res_blocks=1, **statistics
    )
    autoencoder.decoder.conv_out.bias.data[3] = 1  # nearly opaque, as a trained one draws
    scheduler = d.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    encoder = t.Qwen3VLForConditionalGeneration(qwen3_vl_config())
    return d.QwenImage21Pipeline(scheduler, autoencoder, encoder, qwen3_processor(min_pixels=32**2), denoiser)


def anima() -> Any:
    text = {"text_embed_dim": 16, "adaln_lora_dim": 8, "extra_pos_embed_type": None, "rope_scale": (1.0, 4.0, 4.0)}
    return modular(
        "Anima",
        text_encoder=t.Qwen3Model(qwen3_config()),
        tokenizer=qwen_tokenizer(),
        t5_tokenizer=t5_tokenizer(),
        text_conditioner=d.AnimaTextConditioner(16, 16, 16, num_layers=1, num_attention_heads=2, target_vocab_size=64),
        transformer=d.CosmosTransformer3DModel(out_channels=4, **text, **FLUX_SHAPE | {"in_channels": 4}),
        vae=video_vae(),
        scheduler=d.FlowMatchEulerDiscreteScheduler(shift=3.0),
    )


def flux3() -> Any:
    shape = {"cond_in_channels": 16, "joint_attention_dim": 8 * 16, "axes_dims_rope": (4, 4, 4, 4)}
    return modular(
        "Flux3",
        text_encoder=t.Qwen3VLForConditionalGeneration(qwen3_vl_config(layers=33)),
        tokenizer=qwen3_processor(),
        transformer=d.Flux3Transformer2DModel(num_single_layers=2, timestep_channels=32, **shape, **FLUX_SHAPE),
        vae=klein().vae,
    )


def wan_transformer() -> Any:
    shape = {
        "in_channels": 4,
        "out_channels": 4,
        "text_dim": 16,
        "freq_dim": 16,
        "ffn_dim": 48,
        "rope_max_seq_len": 64,
    }
    return d.WanTransformer3DModel(**FLUX_SHAPE | shape)


def wan(**options: Any) -> Any:
    keys = ("base_dim", "z_dim", "dim_mult", "num_res_blocks", "latents_mean", "latents_std")
    shape = {key: video_vae().config[key] for key in keys}
    autoencoder = d.AutoencoderKLWan(**shape | {"temperal_downsample": [True, True], "scale_factor_spatial": 4})
    encoder = t.UMT5EncoderModel(t.UMT5Config(vocab_size=64, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2))
    return d.WanPipeline(t5_tokenizer(), encoder, autoencoder, unipc(), wan_transformer(), **options)


def wan22() -> Any:
    return wan(transformer_2=wan_transformer(), boundary_ratio=0.875)


def kontext() -> Any:
    return d.FluxKontextPipeline(**flux().components)


def qwen_edit() -> Any:
    return d.QwenImageEditPipeline(processor=qwen_processor(max_pixels=112**2), **qwen_image().components)


def qwen_edit_plus() -> Any:
    parts = qwen_image(zero_cond_t=True).components
    return d.QwenImageEditPlusPipeline(processor=qwen_processor(max_pixels=112**2), **parts)


def sana() -> Any:
    """For examples/sana.py; the script itself does not know it."""
    heads = {
        "num_attention_heads": 2,
        "attention_head_dim": 8,
        "num_cross_attention_heads": 2,
        "cross_attention_head_dim": 8,
    }
    denoiser = d.SanaTransformer2DModel(
        4, 8, num_layers=1, cross_attention_dim=16, caption_channels=16, timestep_scale=0.5, **heads
    )
    halves = {"block_out_channels": (8, 8, 8), "layers_per_block": (1, 1, 1), "qkv_multiscales": ((), (), ())}
    shape = {f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in halves.items()}
    encoder = t.Gemma2Model(
        t.Gemma2Config(vocab_size=300, num_key_value_heads=2, head_dim=8, **LAYERS | {"num_hidden_layers": 1})
    )
    autoencoder = d.AutoencoderDC(latent_channels=4, scaling_factor=0.4, **shape)
    return d.SanaPipeline(
        qwen_tokenizer(), encoder, autoencoder, denoiser, d.FlowMatchEulerDiscreteScheduler(shift=3.0)
    )


PIPELINES: dict[str, Callable[[], Any]] = {
    build.__name__: build
    for build in (
        sd,
        deepfloyd,
        deepfloyd2,
        sdxl,
        sd3,
        flux,
        z_image,
        qwen_image,
        klein,
        flux2,
        chroma,
        krea2,
        qwen21,
        anima,
        flux3,
        wan,
    )
}
EDITORS: dict[str, Callable[[], Any]] = {
    build.__name__: build for build in (kontext, klein, flux2, qwen_edit, qwen_edit_plus, qwen21, flux3)
}
WITH_EXPERTS = {"wan22": wan22}  # which writes two files
WITH_CLIP = ("sd", "sdxl", "sd3", "flux")


def save_scorer(name: str, folder: Path) -> None:
    """A DINO or a CLIP with its processor."""
    vision = LAYERS | {"image_size": 32, "patch_size": 8}
    t.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32}).save_pretrained(folder)
    if name == "dino":
        t.Dinov2Model(t.Dinov2Config(**vision)).save_pretrained(folder)
    else:
        t.CLIPModel(t.CLIPConfig(text_config=clip_config().to_dict(), vision_config=vision)).save_pretrained(folder)
        clip_tokenizer().save_pretrained(folder)


def sam() -> t.Sam2Model:
    """SAM 2, for pictures of 128 px."""
    widths = [8, 16, 32, 64]
    backbone = {"hidden_size": 8, "image_size": [128, 128], "embed_dim_per_stage": widths}
    backbone |= {"blocks_per_stage": [1, 1, 1, 1], "global_attention_blocks": [], "window_size_per_stage": [4] * 4}
    vision = {
        "backbone_config": t.Sam2HieraDetConfig(**backbone),
        "backbone_channel_list": widths[::-1],
        "fpn_hidden_size": 32,
    }
    config = t.Sam2Config(
        vision_config=vision | {"fpn_hidden_size": 32, "backbone_feature_sizes": [[32, 32], [16, 16], [8, 8]]},
        prompt_encoder_config={"hidden_size": 32, "image_size": 128},
        mask_decoder_config={"hidden_size": 32, "mlp_dim": 32, "num_attention_heads": 2, "iou_head_hidden_dim": 8},
    )
    return t.Sam2Model(config)


def save(name: str, folder: Path) -> None:
    """Write the pipeline, the scorer or the masker of this name."""
    torch.manual_seed(0)
    if build := (PIPELINES | EDITORS | WITH_EXPERTS).get(name):
        build().save_pretrained(str(folder))
    elif name == "sam":
        sam().save_pretrained(folder)
    else:
        save_scorer(name, folder)
