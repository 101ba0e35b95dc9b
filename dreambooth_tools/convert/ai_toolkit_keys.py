"""The keys of ai-toolkit, by their paths within its process. `ai_toolkit` adds the rules."""

from dreambooth_tools.convert.translation import Table, by_name


def within(**sections: str) -> list[str]:
    """The names of each section, with its own in front."""
    return [f"{section}.{name}" for section, names in sections.items() for name in names.split()]


RENAMED = {
    "model.name_or_path": "pretrained_model_name_or_path",
    "model.vae_path": "pretrained_vae_model_name_or_path",
    "model.assistant_lora_path": "training_adapter",
    "model.compile": "compile",
    "network.pretrained_lora_path": "init_lora",
    "datasets.shuffle_tokens": "shuffle_caption",
    "datasets.flip_x": "random_flip",
    "train.noise_offset": "noise_offset",
    "train.max_grad_norm": "max_grad_norm",
    "train.gradient_checkpointing": "gradient_checkpointing",
    "train.reg_weight": "prior_loss_weight",
    "training_seed": "seed",
    "sample.neg": "validation_negative_prompt",
    "sample.walk_seed": "validation_seed_walk",
    "sample.network_multiplier": "validation_lora_scale",
    "logging.log_every": "logging_steps",
}
NEEDLESS = ["device", "sqlite_db_path", "performance_log_every", "log_dir"] + within(
    model="""quantize is_flux is_xl is_v2 is_v3 is_ssd is_vega dtype low_vram quantize_te qtype qtype_te
        text_encoder_bits vae_device vae_dtype te_device te_dtype auto_memory layer_offloading split_model_over_gpus
        layer_offloading_transformer_percent layer_offloading_text_encoder_percent block_compile compile_mode
        compile_fullgraph compile_dynamic cache_size_limit latent_space_version only_if_contains ignore_if_contains
        refiner_start_at quantize_kwargs""",
    network="old_lokr_format split_multistage_loras layer_offloading",
    datasets="""type cache_latents cache_latents_to_disk cache_tensors_to_disk num_workers
        prefetch_factor fast_image_size shrink_video_to_frames fps do_i2v bucket_tolerance full_size_control_images
        auto_frame_count do_audio audio_normalize audio_preserve_pitch cache_latents_num_workers debug
        load_image_when_caching_latents""",
    train="""noise_scheduler xformers sdp attention_backend skip_first_sample
        force_first_sample train_refiner blank_prompt_preservation_multiplier
        differential_guidance_scale guidance_loss_target inverted_mask_prior_multiplier audio_loss_multiplier
        paramiter_swapping_factor refiner_lr embedding_lr adapter_lr single_item_batching cfg_scale max_cfg_scale
        guidance_loss_schedule unconditional_prompt next_sample_timesteps max_loss_debug""",
    save="save_format",
    sample="sampler sample_start_step format fps",
    logging="verbose use_ui_logger project_name run_name",
)
DIFFERENT = {
    "model.attn_masking": "prompts are encoded as the pipeline encodes them",
    "model.inference_lora_path sample.guidance_rescale sample.do_cfg_norm": "the samples are generated without it",
    "model.model_kwargs.match_target_res": "a reference has about the area of its result",
}
REFINEMENTS = within(  # of the noise and the loss
    train="""content_or_style loss_target snr_gamma learnable_snr_gos weight_jitter noise_multiplier
        target_noise_multiplier random_noise_multiplier random_noise_shift latent_multiplier noisy_latent_multiplier
        pred_scaler do_cfg do_random_cfg do_guidance_loss do_differential_guidance do_prior_divergence do_fft_loss
        t0_loss_target blank_prompt_preservation inverted_mask_prior match_noise_norm dynamic_noise_offset
        standardize_latents correct_pred_norm blended_blur_noise force_consistent_noise optimal_noise_pairing_samples
        do_signal_amplification do_batch_noise_correction do_signal_correction_noise max_loss validation_config
        ema_config.use_feedback ema_config.param_multiplier adaptive_scaling_factor target_norm_std
        do_blank_stabilization num_train_timesteps diffusion_feature_extractor_path latent_feature_extractor_path""",
    network="network_kwargs.rank_dropout network_kwargs.module_dropout",
    datasets="loss_multiplier prior_reg",
)
UNSUPPORTED = ["embedding", "adapter", "decorator", "guidance"] + within(
    model="lora_path refiner_name_or_path te_name_or_path unet_path use_flux_cfg model_paths unconditional_lora_path",
    network="""all_layers network_kwargs.attn_only network_kwargs.parameter_threshold network_kwargs.full_if_contains
        network_kwargs.full_train_in_out network_kwargs.block_dims""",
    datasets="""controls flip_y augments augmentations random_scale scale random_triggers replacements inpaint_path
        clip_image_path unconditional_path alpha_mask invert_mask poi use_short_captions num_frames batch_size
        control_from_same_folder standardize_images""",
    train="""train_turbo img_multiplier prompt_dropout_prob prompt_saturation_chance negative_prompt
        short_and_long_captions merge_network_on_save do_paramiter_swapping adapter_assist_name_or_path
        standardize_images""",
)
AT_ONE = within(
    datasets="scale loss_multiplier num_frames",
    train="""noise_multiplier target_noise_multiplier img_multiplier latent_multiplier noisy_latent_multiplier
        pred_scaler optimal_noise_pairing_samples ema_config.param_multiplier reg_weight""",
)
NEUTRAL = {"train.content_or_style": "balanced", "train.loss_target": "noise", "train.num_train_timesteps": 1000}
LITERAL = ["name", "trigger_word", "training_seed"] + within(
    train="train_unet max_grad_norm start_step diff_output_preservation_class",
    model="model_kwargs.train_high_noise model_kwargs.train_low_noise",
    network="transformer_only lokr_full_rank",
    datasets="buckets",
    sample="seed guidance_scale sample_every",
    save="hf_private",
)
TABLE = Table(
    trainer="ai-toolkit",
    renamed=RENAMED,
    needless=NEEDLESS,
    different=by_name(DIFFERENT) | dict.fromkeys(REFINEMENTS, "the job trains without it"),
    refused=dict.fromkeys(UNSUPPORTED, "the job would train without it"),
    neutral=dict.fromkeys(AT_ONE, 1) | NEUTRAL,
    literal=LITERAL,
)
