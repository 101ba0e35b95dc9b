"""Models under the tensor names of their original code, as model sites and ComfyUI have them."""

import re

import diffusers
import real_shapes
import torch
from safetensors.torch import save_file


def renamed(state, prefix, rules):
    result = {}
    for key, value in state.items():
        for pattern, replacement in rules:
            key = re.sub(pattern, replacement, key)
        result[prefix + key] = value
    return result


def original_unet(unet):
    n = unet.config.layers_per_block + 1
    rules = [
        (
            r"^down_blocks.(\d).(resnets|attentions).(\d)",
            lambda m: f"input_blocks.{int(m[1]) * n + int(m[3]) + 1}.{int(m[2][0] == 'a')}",
        ),
        (
            r"^up_blocks.(\d).(resnets|attentions).(\d)",
            lambda m: f"output_blocks.{int(m[1]) * n + int(m[3])}.{int(m[2][0] == 'a')}",
        ),
        (r"^down_blocks.0.downsamplers.0.conv", f"input_blocks.{n}.0.op"),
        (r"^up_blocks.0.upsamplers.0", f"output_blocks.{n - 1}.2"),
        (r"^mid_block.(resnets|attentions).(\d)", lambda m: f"middle_block.{1 if m[1][0] == 'a' else 2 * int(m[2])}"),
        (
            r"^(time|add)_embedding.linear_(\d)",
            lambda m: f"{'time_embed' if m[1] == 'time' else 'label_emb.0'}.{2 * int(m[2]) - 2}",
        ),
        (r"^conv_in", "input_blocks.0.0"),
        (r"^conv_norm_out", "out.0"),
        (r"^conv_out", "out.2"),
        (r"(_blocks?(\.\d)+)(?<!transformer_blocks\.\d)\.norm1", r"\1.in_layers.0"),
        (r"(_blocks?(\.\d)+)(?<!transformer_blocks\.\d)\.norm2", r"\1.out_layers.0"),
        ("conv1", "in_layers.2"),
        ("conv2", "out_layers.3"),
        ("time_emb_proj", "emb_layers.1"),
        ("conv_shortcut", "skip_connection"),
    ]
    return renamed(unet.state_dict(), "model.diffusion_model.", rules)


def original_vae(vae):
    rules = [
        (r"up_blocks.(\d)", lambda m: f"up.{2 - int(m[1])}"),
        ("down_blocks", "down"),
        (r"mid_block.resnets.(\d)", lambda m: f"mid.block_{int(m[1]) + 1}"),
        ("mid_block.attentions.0", "mid.attn_1"),
        ("resnets", "block"),
        ("samplers.0", "sample"),
        ("conv_norm_out", "norm_out"),
        ("group_norm", "norm"),
        ("to_out.0", "proj_out"),
        ("to_([qkv])", r"\1"),
    ]
    state = renamed(vae.state_dict(), "first_stage_model.", rules)
    return {key: value[..., None, None] if value.ndim == 2 else value for key, value in state.items()}


def open_clip(encoder):
    state = encoder.state_dict()
    for key in [key for key in state if "q_proj" in key]:
        state[key.replace("q_proj.", "in_proj_")] = torch.cat([state.pop(key.replace("q_", f"{x}_")) for x in "qkv"])
    state["text_projection"] = state.pop("text_projection.weight").T
    rules = [
        (r"text_model.(embeddings.)?", ""),
        ("position_embedding.weight", "positional_embedding"),
        ("final_layer_norm", "ln_final"),
        ("encoder.layers", "transformer.resblocks"),
        ("layer_norm", "ln_"),
        ("self_attn", "attn"),
        ("fc1", "c_fc"),
        ("fc2", "c_proj"),
    ]
    return renamed(state, "conditioner.embedders.1.model.", rules)


def save_single_file(folder, path, markers=()):
    """The pipeline in the layout that model sites hand out."""
    pipe = diffusers.DiffusionPipeline.from_pretrained(folder)
    xl = hasattr(pipe, "text_encoder_2")
    prefix = ("conditioner.embedders.0" if xl else "cond_stage_model") + ".transformer.text_model."
    state = original_unet(pipe.unet) | original_vae(pipe.vae) | renamed(pipe.text_encoder.state_dict(), prefix, [])
    state |= (open_clip(pipe.text_encoder_2) if xl else {}) | {marker: torch.zeros(0) for marker in markers}
    save_file({key: value.contiguous() for key, value in state.items()}, path)
    return f"--pretrained_model_name_or_path {path} --single_file_config {folder} "


def comfy_z_image(state):
    state = dict(state)
    for key in [key for key in state if ".to_q." in key]:
        state[key.replace("to_q", "qkv")] = torch.cat([state.pop(key.replace("to_q", f"to_{x}")) for x in "qkv"])
    return renamed(state, "", [(r"all_(\w+)\.2-1", r"\1"), ("to_out.0", "out"), (r"norm_([qk])\.", r"\1_norm.")])


def with_wan_names(vae, rules_of_levels):
    places = {"norm1": 0, "conv1": 2, "norm2": 3, "conv2": 6}
    rules = [
        (r"\.(norm1|conv1|norm2|conv2)\.", lambda m: f".residual.{places[m[1]]}."),
        (r"mid_block.resnets.(\d)", lambda m: f"middle.{2 * int(m[1])}"),
        ("mid_block.attentions.0", "middle.1"),
        *rules_of_levels,
        ("conv_shortcut", "shortcut"),
        ("norm_out", "head.0"),
        ("conv_out", "head.2"),
        ("conv_in|^quant_conv", "conv1"),
        ("post_quant_conv", "conv2"),
    ]
    return renamed(vae.state_dict(), "", rules)


def wan_vae(vae):
    """Qwen-Image's VAE, which is Wan's."""
    level = vae.config.num_res_blocks + 2
    rules = [
        ("down_blocks", "downsamples"),
        (r"up_blocks.(\d).resnets.(\d)", lambda m: f"upsamples.{level * int(m[1]) + int(m[2])}"),
        (r"up_blocks.(\d).upsamplers.0", lambda m: f"upsamples.{level * int(m[1]) + level - 1}"),
    ]
    return with_wan_names(vae, rules)


def flux_shapes():
    """FLUX.1 dev's transformer as its makers publish it."""
    layers = {"img_in": (3072, 64), "txt_in": (3072, 4096), "final_layer.linear": (64, 3072)}
    layers["final_layer.adaLN_modulation.1"] = (6144, 3072)
    for name, width in {"time_in": 256, "guidance_in": 256, "vector_in": 768}.items():
        layers |= {f"{name}.in_layer": (3072, width), f"{name}.out_layer": (3072, 3072)}
    norms = [f"single_blocks.{block}.norm" for block in range(38)]
    for block in (f"single_blocks.{block}" for block in range(38)):
        layers |= {f"{block}.linear1": (21504, 3072), f"{block}.linear2": (3072, 15360)}
        layers[f"{block}.modulation.lin"] = (9216, 3072)
    for half in (f"double_blocks.{block}.{kind}" for block in range(19) for kind in ("img", "txt")):
        layers |= {f"{half}_attn.qkv": (9216, 3072), f"{half}_attn.proj": (3072, 3072)}
        layers |= {f"{half}_mlp.0": (12288, 3072), f"{half}_mlp.2": (3072, 12288), f"{half}_mod.lin": (18432, 3072)}
        norms.append(f"{half}_attn.norm")
    shapes = {f"{name}.weight": shape for name, shape in layers.items()}
    shapes |= {f"{name}.bias": shape[:1] for name, shape in layers.items()}
    shapes |= {f"{name}.{kind}_norm.scale": (128,) for name in norms for kind in ("query", "key")}
    return shapes


def in_one_file(name, path):
    """FLUX.1's or Z-Image's transformer at its real size, as a header and a hole."""
    if name == "flux":
        tensors = {key: torch.empty(shape, device="meta") for key, shape in flux_shapes().items()}
    else:
        tensors = comfy_z_image(real_shapes.random_pipeline(name, "meta", torch.bfloat16).transformer.state_dict())
    real_shapes.save_hole({key: value.bfloat16() for key, value in tensors.items()}, path)
    return path


def wan22_vae(vae):
    """Qwen-Image 2.1's, whose levels hold their blocks. Its convolutions are stored with an axis of time."""
    count = vae.config.num_res_blocks
    rules = [
        (r"(up|down)_blocks.(\d).resnets", r"\1samples.\2.\1samples"),
        (r"down_blocks.(\d).downsampler", rf"downsamples.\1.downsamples.{count}"),
        (r"up_blocks.(\d).upsampler", rf"upsamples.\1.upsamples.{count + 1}"),
    ]
    state = with_wan_names(vae, rules)
    return {
        key: value.unsqueeze(2) if value.ndim == 4 and "residual" in key else value for key, value in state.items()
    }


def flux2_vae(vae):
    """As its makers publish it."""
    state = {key.removeprefix("first_stage_model."): value for key, value in original_vae(vae).items()}
    return renamed(state, "", [("^quant_conv", "encoder.quant_conv"), ("^post_quant", "decoder.post_quant")])


def comfy_qwen21(pipe):
    state = pipe.transformer.state_dict()
    for key in [key for key in state if "gate_layer" in key]:
        state[key.replace("gate_layer", "gate_up")] = torch.cat(
            [state.pop(key), state.pop(key.replace("gate_layer", "proj"))]
        )
    return state


def original_anima(pipe):
    """With its conditioner inside."""
    rules = [
        ("transformer_blocks", "blocks"),
        (r"norm(\d).linear_", lambda m: f"adaln_modulation_{['self_attn', 'cross_attn', 'mlp'][int(m[1]) - 1]}."),
        ("attn1", "self_attn"),
        ("attn2", "cross_attn"),
        ("to_out.0", "output_proj"),
        ("to_([qkv])", r"\1_proj"),
        ("norm_([qk])", r"\1_norm"),
        ("ff.net.0.proj", "mlp.layer1"),
        ("ff.net.2", "mlp.layer2"),
        ("time_embed.t_embedder", "t_embedder.1"),
        ("time_embed.norm", "t_embedding_norm"),
        ("patch_embed.proj", "x_embedder.proj.1"),
        ("norm_out.linear_", "final_layer.adaln_modulation."),
        ("^proj_out", "final_layer.linear"),
    ]
    conditioner = renamed(pipe.text_conditioner.state_dict(), "net.llm_adapter.", [])
    return renamed(pipe.transformer.state_dict(), "net.", rules) | conditioner


def original_flux3(pipe):
    state = pipe.transformer.state_dict()
    state["norm_out.linear.weight"] = torch.cat(state["norm_out.linear.weight"].chunk(2)[::-1])
    rules = [
        ("^mode_blocks", "content_mode_blocks"),
        ("single_transformer_blocks", "single_blocks"),
        ("attn.to_out.0", "attn_out"),
        ("attn.to_([qkv])", r"\1_proj"),
        ("attn.norm_q.weight", "norm.query_norm.scale"),
        ("attn.norm_k.weight", "norm.key_norm.scale"),
        ("ff.linear_", "mlp_"),
        ("x_embedders", "emb_in"),
        ("context_embedder", "txt_in"),
        ("timestep_embedder.linear_1", "time_in.in_layer"),
        ("timestep_embedder.linear_2", "time_in.out_layer"),
        ("norm_out.linear", "final_layer.image.adaLN_modulation.1"),
        (r"\.linear\.", ".lin."),
        ("proj_out", "final_layer.image.linear"),
    ]
    return renamed(state, "", rules)


def fused_flux3(pipe):
    """As in the files for ComfyUI, where a block has one weight for query, key and value, and names its kernel."""
    state = original_flux3(pipe)
    for block in [key.removesuffix("q_proj.weight") for key in state if key.endswith("q_proj.weight")]:
        state[f"{block}qkv.weight"] = torch.cat([state.pop(f"{block}{letter}_proj.weight") for letter in "qkv"])
        state[f"{block}comfy_attention.config"] = torch.zeros(35, dtype=torch.uint8)
    return state


def original_wan(transformer):
    rules = [
        ("attn1", "self_attn"),
        ("attn2", "cross_attn"),
        ("to_out.0", "o"),
        ("to_([qkv])", r"\1"),
        ("net.0.proj", "0"),
        ("net.2", "2"),
        ("norm2", "norm3"),
        (r"condition_embedder.(\w+)_embedder.linear_(\d)", lambda m: f"{m[1]}_embedding.{2 * int(m[2]) - 2}"),
        ("condition_embedder.time_proj", "time_projection.1"),
        ("^scale_shift_table", "head.modulation"),
        ("scale_shift_table", "modulation"),
        ("proj_out", "head.head"),
    ]
    return renamed(transformer.state_dict(), "", rules)


def comfy_encoder(encoder):
    """A language model with its layers under `model.`, its eyes beside them, and no head. A T5 keeps its names."""
    if hasattr(encoder, "shared"):
        return {key: value for key, value in encoder.state_dict().items() if "embed_tokens" not in key}
    rules = [(r"^(model\.)?(language_model\.)?", "model."), (r"^model\.(?=visual|vision_tower|multi_modal)", "")]
    return renamed({key: value for key, value in encoder.state_dict().items() if "lm_head" not in key}, "", rules)


def comfy_files(name, pipe):
    """The tensors of a family's files, by their folders in ComfyUI."""
    denoisers = {"qwen21": comfy_qwen21, "anima": original_anima, "flux3": original_flux3}
    denoisers["wan"] = lambda pipe: original_wan(pipe.transformer)
    denoiser = denoisers[name](pipe) if name in denoisers else pipe.transformer.state_dict()
    vaes = {"QwenImage": wan_vae, "Wan": wan_vae, "QwenImage21": wan22_vae, "Flux2": flux2_vae, "": original_vae}
    vae = vaes[type(pipe.vae).__name__.removeprefix("AutoencoderKL")](pipe.vae)
    return {
        "diffusion_models": comfy_z_image(denoiser) if name == "z_image" else denoiser,
        "text_encoders": comfy_encoder(pipe.text_encoder),
        "vae": {key.removeprefix("first_stage_model."): value for key, value in vae.items()},
    }


def save_tensors(tensors, path, header=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({key: value.detach().contiguous().clone() for key, value in tensors.items()}, path, header)
    return path


def save_comfyui_folder(name, pipe, models):
    """Returns the base's file."""
    for folder, tensors in comfy_files(name, pipe).items():
        save_tensors(tensors, models / folder / "mine.safetensors")
    return models / "diffusion_models" / "mine.safetensors"
