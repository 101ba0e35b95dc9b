"""The keys of sd-scripts, and of kohya_ss and musubi-tuner, which use its names. `sd_scripts` adds the rules."""

from dreambooth_tools.foreign.translation import Table, by_name

SAME = """
    pretrained_model_name_or_path clip_l clip_g t5xxl output_dir output_name seed mixed_precision guidance_scale
    gradient_accumulation_steps gradient_checkpointing max_grad_norm prior_loss_weight noise_offset
    adaptive_noise_scale multires_noise_iterations multires_noise_discount min_timestep max_timestep zero_terminal_snr
    loss_type huber_schedule huber_scale shuffle_caption keep_tokens keep_tokens_separator secondary_separator
    caption_tag_dropout_rate caption_prefix caption_suffix caption_extension
"""
RENAMED = {
    "dit": "pretrained_model_name_or_path",
    "vae ae": "pretrained_vae_model_name_or_path",
    "network_weights": "init_lora",
    "network_dropout network_args.dropout": "lora_dropout",
    "network_args.dora_wd": "use_dora",
    "network_args.loraplus_lr_ratio network_args.loraplus_unet_lr_ratio": "lora_plus_ratio",
    "network_args.loraplus_text_encoder_lr_ratio": "text_encoder_lora_plus_ratio",
    "scale_weight_norms": "max_lora_norm",
    "lr_scheduler_num_cycles": "lr_num_cycles",
    "lr_scheduler_power": "lr_power",
    "min_snr_gamma": "snr_gamma",
    "huber_c": "huber_threshold",
    "t5xxl_max_token_length": "max_sequence_length",
    "enable_bucket": "use_aspect_ratio_buckets",
    "flip_aug": "random_flip",
    "caption_dropout_rate": "caption_dropout",
    "caption_extention": "caption_extension",
    "save_every_n_epochs": "export_epochs",
    "resume": "resume_from_checkpoint",
    "log_with": "report_to",
    "huggingface_token": "hub_token",
    "torch_compile": "compile",
}
NEEDLESS = """
    v2 sdxl model_type model_version sdpa xformers flash_attn sage_attn split_attn mem_eff_attn dynamo_backend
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
    lr_decay_steps multiple_target network_args.verbose network_args.split_qkv network_args.bypass_mode
    network_args.factor network_args.block_lr_zero_threshold network_args.disable_conv_cp base_weights_multiplier
    lr_scheduler_min_lr_ratio
"""
DIFFERENT = {
    "min_bucket_reso max_bucket_reso bucket_reso_steps": "buckets are 11 shapes from 1:2 to 2:1",
    "bucket_no_upscale": "a small photo is enlarged to its bucket",
    "resize_interpolation": "photos are resized with --image_interpolation_mode",
    "full_fp16 full_bf16": "the LoRA trains in fp32",
    "apply_t5_attn_mask apply_lg_attn_mask": "prompts are encoded as the pipeline encodes them",
    "weighted_captions": "brackets in a caption are text, and no weights",
    "network_args.use_cp network_args.use_tucker": "a convolution gets a plain LoRA",
    "text_encoder": "the encoder comes from the base's pipeline",
    "noise_offset_random_strength": "the offset always has its full strength",
    "save_last_n_epochs save_last_n_steps save_last_n_epochs_state save_last_n_steps_state": "all saves are kept",
    "save_n_epoch_ratio": "saves follow --export_epochs",
    "save_state_to_huggingface huggingface_path_in_repo": "only the result is uploaded, at the repository's top",
}
REMOVE = "Remove it, to train without it"
REFUSED = {
    "color_aug face_crop_aug_range": "Remove it, or prepare the photos so",
    "alpha_mask": "Put a copy of the cut-outs in --mask_dir",
    "caption_dropout_every_n_epochs": "Give caption_dropout_rate",
    "caption_separator": "Separate the tags with commas",
    "validation_split": "Put some photos in --validation_data_dir",
    "base_weights": "Give one such LoRA to --training_adapter, or merge it into the base",
    "debiased_estimation_loss v_pred_like_loss": "Remove it. min_snr_gamma weighs the times in a like way",
    "initial_epoch initial_step skip_until_initial_step resume_from_huggingface": "Go on with network_weights",
    "debug_dataset output_config": "Remove it. --dry_run shows what a run would do",
    "ip_noise_gamma token_warmup_step network_multiplier dataset_class deepspeed controlnet_model_name_or_path "
    "clip_l_dropout_rate clip_g_dropout_rate t5_dropout_rate pos_emb_random_crop_rate enable_scaled_pos_embed": REMOVE,
}
NEUTRAL = {
    "caption_separator": ",",
    "network_multiplier initial_epoch": 1,
    "max_timestep": 1000,
}
LITERAL = """
    seed max_grad_norm prior_loss_weight guidance_scale multires_noise_discount unet_lr text_encoder_lr network_alpha
    weighting_scheme output_name network_args.train_double_block_indices network_args.train_single_block_indices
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
OVERRULED_BY = {
    "learning_rate": "unet_lr",
    "max_train_steps": "max_train_epochs",
    "weighting_scheme": "timestep_sampling",
}
