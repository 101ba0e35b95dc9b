"""The keys of sd-scripts, and of kohya_ss and musubi-tuner, which use its names. `sd_scripts` adds the rules."""

from dreambooth_tools.convert.translation import Table, by_name

SAME = """
    pretrained_model_name_or_path clip_l clip_g t5xxl text_encoder output_dir output_name seed mixed_precision
    gradient_accumulation_steps gradient_checkpointing max_grad_norm prior_loss_weight noise_offset
    adaptive_noise_scale multires_noise_iterations multires_noise_discount zero_terminal_snr loss_type huber_schedule
    huber_scale shuffle_caption keep_tokens secondary_separator caption_tag_dropout_rate caption_prefix caption_suffix
    compile guidance_scale
"""
RENAMED = {
    "dit": "pretrained_model_name_or_path",
    "vae ae": "pretrained_vae_model_name_or_path",
    "network_weights": "init_lora",
    "text_encoder1": "t5xxl",
    "text_encoder2": "clip_l",
    "qwen3": "text_encoder",
    "dit_high_noise": "high_noise_model",
    "network_args.dora_wd": "use_dora",
    "scale_weight_norms": "max_lora_norm",
    "lr_scheduler_num_cycles": "lr_num_cycles",
    "lr_scheduler_power": "lr_power",
    "min_snr_gamma": "snr_gamma",
    "huber_c": "huber_threshold",
    "enable_bucket": "use_aspect_ratio_buckets",
    "flip_aug": "random_flip",
    "caption_dropout_rate": "caption_dropout",
    "save_every_n_epochs": "export_epochs",
    "log_with": "report_to",
    "huggingface_token": "hub_token",
    "torch_compile": "compile",
}
NEEDLESS = """
    v2 sdxl fp8_base sdpa xformers flash_attn sage_attn split_attn mem_eff_attn dynamo_backend
    no_half_vae lowram highvram blocks_to_swap split_mode cpu_offload_checkpointing fused_backward_pass fp8_scaled
    fp8_vl fp8_llm fp8_base_unet disable_mmap_load_safetensors t5xxl_device t5xxl_dtype tokenizer_cache_dir
    cache_latents cache_latents_to_disk cache_text_encoder_outputs cache_text_encoder_outputs_to_disk cache_info
    cache_directory skip_cache_check vae_batch_size text_encoder_batch_size max_data_loader_n_workers
    persistent_data_loader_workers ddp_timeout ddp_gradient_as_bucket_view ddp_static_graph save_model_as
    use_safetensors save_state save_state_on_train_end save_clip save_t5xxl no_metadata training_comment
    metadata_title metadata_author metadata_description metadata_license metadata_tags metadata_usage_hint
    metadata_thumbnail metadata_merged_from metadata_trigger_phrase metadata_preprocessor logging_dir log_prefix
    log_tracker_name log_tracker_config log_config wandb_run_name wandb_api_key console_log_level console_log_file
    console_log_simple async_upload huggingface_repo_type token_warmup_min validation_seed validate_every_n_steps
    validate_every_n_epochs max_validation_steps ip_noise_gamma_random_strength lr_scheduler_timescale
    lr_decay_steps network_args.verbose network_args.split_qkv network_args.bypass_mode
    network_args.block_lr_zero_threshold network_args.disable_conv_cp
    zero_stage offload_optimizer_device offload_optimizer_nvme_path offload_param_device offload_param_nvme_path
    zero3_init_flag zero3_save_16bit_model fp16_master_weights_and_gradients deepspeed flash3 compile_backend
    compile_mode compile_dynamic compile_fullgraph compile_cache_size_limit cuda_allow_tf32 cuda_cudnn_benchmark
    dynamo_mode dynamo_fullgraph dynamo_dynamic gradient_checkpointing_cpu_offload use_pinned_memory_for_block_swap
    block_swap_h2d_only block_swap_ring_size img_in_txt_in_offloading disable_numpy_memmap num_timestep_buckets
    metadata_reso metadata_arch vae_dtype use_32bit_attention fp8_t5 fp8_text_encoder turbo_dit_cache num_layers
    mem_eff_save fused_optimizer_groups blockwise_fused_optimizers diffusers_xformers
    attn_mode vae_chunk_size vae_disable_cache vae_tiling qwen_image_vae_2d unsloth_offload_checkpointing
    dit_dtype text_encoder_dtype llm_adapter_lr offload_inactive_dit vae_cache_cpu force_v2_1_time_embedding
"""
DIFFERENT = {
    "min_bucket_reso max_bucket_reso bucket_reso_steps": "buckets are 11 shapes from 1:2 to 2:1",
    "bucket_no_upscale": "a small photo is enlarged to its bucket",
    "resize_interpolation": "photos are resized with --image_interpolation_mode",
    "full_fp16 full_bf16": "the LoRA trains in fp32",
    "apply_t5_attn_mask apply_lg_attn_mask": "prompts are encoded as the pipeline encodes them",
    "debiased_estimation_loss v_pred_like_loss": "the loss is not weighed by it. min_snr_gamma weighs in a like way",
    "ip_noise_gamma": "the noise is not perturbed",
    "network_args.rank_dropout network_args.module_dropout network_args.rank_dropout_scale": "it drops nothing",
    "clip_l_dropout_rate clip_g_dropout_rate t5_dropout_rate": "no encoder's output is dropped",
    "pos_emb_random_crop_rate enable_scaled_pos_embed": "positions are embedded as the pipeline embeds them",
    "preserve_distribution_shape": "the timesteps are squeezed into their range, and not cut off at its ends",
    "no_resize_control control_resolution": "a reference has about the area of its result",
    "turbo_dit": "the samples are of the base that is trained",
    "network_args.use_cp network_args.use_tucker": "a convolution gets a plain LoRA",
    "llm_adapter_path t5_tokenizer_path t5": "it comes from the base's file or its pipeline",
    "noise_offset_random_strength": "the offset always has its full strength",
    "save_last_n_epochs save_last_n_steps save_last_n_epochs_state save_last_n_steps_state": "all saves are kept",
    "save_n_epoch_ratio": "saves follow --export_epochs",
    "save_state_to_huggingface huggingface_path_in_repo": "only the result is uploaded, at the repository's top",
}
WITHOUT = "the job would train without it"
REFUSED = {
    "color_aug face_crop_aug_range": "the photos would not be varied in that way",
    "alpha_mask": "transparent parts would be learnt too, unless you put a copy of the cut-outs in --mask_dir",
    "caption_dropout_every_n_epochs": "no epoch would drop its captions. caption_dropout_rate drops some in each",
    "caption_separator": "tags would be split at commas",
    "weighted_captions": "brackets in a caption would be text, and no weights",
    "token_warmup_step": "all tags would be there from the first step",
    "validation_split": "every photo would be trained on. To hold some out, put them in --validation_data_dir",
    "initial_epoch initial_step skip_until_initial_step resume_from_huggingface": "it would start at --init_step",
    "self_attn_lr cross_attn_lr mlp_lr mod_lr": "all layers would have one rate",
    "video_directory video_jsonl_file one_frame": "only photos are trained on",
    "debug_dataset output_config show_timesteps": "the job would train. --dry_run shows what it would do",
    "network_multiplier dataset_class controlnet_model_name_or_path custom_attributes block_lr train_inpainting "
    "multiple_target remove_first_image_from_target": WITHOUT,
}
NEUTRAL = {
    "caption_separator": ",",
    "network_multiplier initial_epoch base_weights_multiplier": 1,
    "max_timestep": 1000,
}
LITERAL = """
    seed max_grad_norm prior_loss_weight guidance_scale multires_noise_discount unet_lr text_encoder_lr network_alpha
    learning_rate_te learning_rate_te1 learning_rate_te2 weighting_scheme output_name
    network_args.train_double_block_indices network_args.train_single_block_indices
"""
TABLE = Table(
    trainer="sd-scripts",
    renamed={name: name for name in SAME.split()} | by_name(RENAMED),
    needless=NEEDLESS.split(),
    different=by_name(DIFFERENT),
    refused=by_name(REFUSED),
    neutral=by_name(NEUTRAL),
    literal=LITERAL.split(),
)

# Keys that a trainer takes, and reads only for some families.
OF_UNETS = """
    noise_offset noise_offset_random_strength adaptive_noise_scale multires_noise_iterations multires_noise_discount
    min_snr_gamma scale_v_pred_loss_like_noise_pred v_pred_like_loss debiased_estimation_loss v_parameterization
    zero_terminal_snr clip_skip max_token_length
"""
OF_FLUX = " ae timestep_sampling sigmoid_scale model_prediction_type discrete_flow_shift guidance_scale "
OF_SD3 = """
    clip_g training_shift apply_lg_attn_mask clip_l_dropout_rate clip_g_dropout_rate t5_dropout_rate
    pos_emb_random_crop_rate enable_scaled_pos_embed
"""
OF_BOTH = " clip_l t5xxl t5xxl_max_token_length apply_t5_attn_mask weighting_scheme logit_mean logit_std mode_scale "
NOT_OF_ANIMA = """
    ae clip_l t5xxl t5xxl_max_token_length apply_t5_attn_mask model_prediction_type guidance_scale min_timestep
    max_timestep
"""
NOT_OF_MUSUBI = """
    unet_lr text_encoder_lr network_train_text_encoder_only use_8bit_adam use_lion_optimizer train_batch_size loss_type
    huber_schedule huber_c huber_scale ip_noise_gamma masked_loss shuffle_caption keep_tokens keep_tokens_separator
    secondary_separator enable_wildcard caption_prefix caption_suffix caption_dropout_rate caption_tag_dropout_rate
    color_aug flip_aug random_crop weighted_captions dataset_repeats model_prediction_type guidance_scale
    t5xxl_max_token_length apply_t5_attn_mask
"""
OF_LYCORIS = """
    network_args.algo network_args.preset network_args.dora_wd network_args.dropout network_args.factor
    network_args.full_matrix network_args.decompose_both
"""
UNREAD = {
    "The modules networks.lora*": OF_LYCORIS.split(),
    "sd-scripts on SD and SDXL": (OF_FLUX + OF_SD3 + OF_BOTH).split(),
    "sd-scripts on FLUX.1 and Chroma": (OF_UNETS + OF_SD3 + "min_timestep max_timestep").split(),
    "sd-scripts on Anima": (OF_UNETS + OF_SD3 + NOT_OF_ANIMA).split(),
    "sd-scripts on SD 3": (OF_UNETS + OF_FLUX + "ip_noise_gamma").split(),
    "musubi-tuner": (OF_UNETS + OF_SD3 + NOT_OF_MUSUBI).split(),
}

# Names that both trainers have, on the command line.
AMBIGUOUS = {
    "clip_skip": "Write --a1111_clip_skip, which counts as sd-scripts does: its 2 is --clip_skip 1 here",
    "lr_decay_steps": "Remove it: here it is the length of the whole schedule, and there that of its end",
    "validation_seed": "Remove it: here it seeds the samples, and there it splits the photos",
}
THEIR_FORMS = {  # values that only they take
    "resolution": r"\d+ *, *\d+",
    "lr_warmup_steps": r"0?\.\d*[1-9]\d*",
    "text_encoder_lr": r"0(\.0*)?|\S+( \S+)+",
    "weighting_scheme": "uniform",
    "lr_scheduler": "adafactor.*|cosine_with_min_lr|inverse_sqrt|warmup_stable_decay",
}
IN_THEIR_COMMAND = """
    noise_offset adaptive_noise_scale multires_noise_iterations multires_noise_discount zero_terminal_snr min_timestep
    max_timestep weighting_scheme logit_mean logit_std guidance_scale keep_tokens_separator
"""
THEIRS_BESIDE = {
    name: {"network_module"} for name in IN_THEIR_COMMAND.split()
}  # beside these, a flag has their meaning
THEIRS_BESIDE["weighting_scheme"].add("timestep_sampling")
THEIRS_BESIDE |= {"learning_rate": {"unet_lr"}, "max_train_steps": {"max_train_epochs"}}
