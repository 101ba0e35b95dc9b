"""What the models' original code calls diffusers' layers. Other trainers' LoRAs have those names.

Each rule is a pattern and its replacement, and all are applied in order. Layers that get one name are fused there.
"""

Rules = tuple[tuple[str, str], ...]

FINAL_LAYER: Rules = (
    (r"^proj_out$", "final_layer.linear"),
    (r"^norm_out.linear$", "final_layer.adaLN_modulation.1"),
)
FLUX: Rules = (  # both FLUX.1 and FLUX.2
    (r"^(single_\w+.\d+).(attn.to_[qkv]|proj_mlp|attn.to_qkv_mlp_proj)$", r"\1.linear1"),
    (r"^(single_\w+.\d+).(proj_out|attn.to_out)$", r"\1.linear2"),
    (r"^single_transformer_blocks", "single_blocks"),
    (r"^transformer_blocks", "double_blocks"),
    (r"norm.linear$", "modulation.lin"),
    (r"attn.to_[qkv]$", "img_attn.qkv"),
    (r"attn.add_[qkv]_proj$", "txt_attn.qkv"),
    (r"attn.to_out.0$", "img_attn.proj"),
    (r"attn.to_add_out$", "txt_attn.proj"),
    (r"\.ff\.", ".img_mlp."),
    (r"\.ff_context\.", ".txt_mlp."),
    (r"(net.0.proj|linear_in)$", "0"),
    (r"(net.2|linear_out)$", "2"),
    (r"norm1.linear$", "img_mod.lin"),
    (r"norm1_context.linear$", "txt_mod.lin"),
    (r"^x_embedder$", "img_in"),
    (r"^context_embedder$", "txt_in"),
    (r"^time_\w+.timestep_embedder", "time_in"),
    (r"^time_\w+.guidance_embedder", "guidance_in"),
    (r"^time_\w+.text_embedder", "vector_in"),
    (r"linear_1$", "in_layer"),
    (r"linear_2$", "out_layer"),
    (r"(_stream_modulation\w*).linear$", r"\1.lin"),
    *FINAL_LAYER,
)
SD3: Rules = (
    (
        r"^transformer_blocks.(\d+).(attn.add_|attn.to_add|ff_context|norm1_context)",
        r"joint_blocks.\1.context_block.\2",
    ),
    (r"^transformer_blocks.(\d+)", r"joint_blocks.\1.x_block"),
    (r"(to_[qkv]|add_[qkv]_proj)$", "qkv"),
    (r"(to_out.0|to_add_out)$", "proj"),
    (r"ff(_context)?.net.0.proj$", "mlp.fc1"),
    (r"ff(_context)?.net.2$", "mlp.fc2"),
    (r"norm1(_context)?.linear$", "adaLN_modulation.1"),
    (r"^pos_embed", "x_embedder"),
    (r"^time_text_embed.timestep_embedder", "t_embedder.mlp"),
    (r"^time_text_embed.text_embedder", "y_embedder.mlp"),
    (r"linear_1$", "0"),
    (r"linear_2$", "2"),
    *FINAL_LAYER,
)
Z_IMAGE: Rules = (
    (r"to_[qkv]$", "qkv"),
    (r"to_out.0$", "out"),
    (r"^all_(x_embedder|final_layer).2-1", r"\1"),
)
KREA2: Rules = (
    (r"^transformer_blocks", "blocks"),
    (r"^text_fusion", "txtfusion"),
    (r"to_([qkv])$", r"w\1"),
    (r"to_out.0$", "wo"),
    (r"to_gate$", "gate"),
    (r"\.ff\.", ".mlp."),
    (r"^img_in$", "first"),
    (r"^final_layer", "last"),
    (r"^time_embed.linear_1$", "tmlp.0"),
    (r"^time_embed.linear_2$", "tmlp.2"),
    (r"^time_mod_proj$", "tproj.1"),
    (r"^txt_in.linear_1$", "txtmlp.1"),
    (r"^txt_in.linear_2$", "txtmlp.3"),
)
