# Jobs of other trainers, on the photos that test_peers.py lays out. `base` is a model of tools/real_shapes.py.
# answers.json has what each trainer's own classes made of these: see docs/evidence.md.
sd-folders:
  trainer: sd-scripts
  base: sd15
  keys: {train_data_dir: img, resolution: "512", network_module: networks.lora, max_train_epochs: 2, learning_rate: 1.0e-4}
sd-class-images:
  trainer: sd-scripts
  base: sd15
  keys:
    {train_data_dir: img, reg_data_dir: reg, resolution: "512", caption_extension: .txt, network_module: networks.lora,
     network_dim: 8, network_args: [conv_dim=2], max_train_epochs: 3, train_batch_size: 2, unet_lr: 2.0e-4,
     lr_scheduler: cosine_with_min_lr, lr_scheduler_min_lr_ratio: 0.1, lr_warmup_steps: 0.1, min_timestep: 100}
sdxl-three-resolutions:
  trainer: sd-scripts
  base: sdxl
  keys:
    {network_module: networks.lora, network_train_unet_only: true, max_train_epochs: 4, learning_rate: 1.0e-4,
     lr_scheduler_type: CosineAnnealingLR, lr_scheduler_args: [T_max=30, eta_min=1e-5], dataset_repeats: 2}
  dataset:
    general: {enable_bucket: true, max_bucket_reso: 2048, caption_extension: .txt, enable_wildcard: true}
    datasets:
      - {resolution: 512, subsets: [{image_dir: flat, num_repeats: 3, class_tokens: small}, {image_dir: flat}]}
      - {resolution: 768, subsets: [{image_dir: flat, class_tokens: middle}]}
      - {resolution: 1024, subsets: [{image_dir: flat}, {image_dir: reg/1_dog, num_repeats: 0}]}
flux-in-one-file:
  trainer: sd-scripts
  base: flux
  file: flux1-dev.safetensors
  keys:
    {train_data_dir: img, resolution: "768", caption_extension: .txt, caption_dropout_rate: 0.2, max_train_steps: 90,
     network_module: networks.lora_flux, network_args: ["train_double_block_indices=0,2-3"], learning_rate: 1.0e-4,
     timestep_sampling: flux_shift, model_prediction_type: raw, min_timestep: 300, max_timestep: 800, noise_offset: 0.05,
     lr_scheduler: cosine_with_restarts, lr_scheduler_num_cycles: 2, lr_warmup_steps: 10}
sd3-times:
  trainer: sd-scripts
  base: sd35
  keys:
    {train_data_dir: img, resolution: "1024", caption_extension: .txt, caption_prefix: "new,", network_module: networks.lora_sd3,
     network_train_unet_only: true, weighting_scheme: logit_normal, logit_mean: 0.8, training_shift: 2.0, max_timestep: 900,
     lr_scheduler: polynomial, lr_scheduler_power: 2, learning_rate: 1.0e-4}

z-image-in-one-file:
  trainer: musubi-tuner
  base: z_image
  file: z_image_bf16.safetensors
  keys: {network_module: networks.lora_zimage, max_train_epochs: 5, learning_rate: 1.0e-4, noise_offset: 0.1}
  dataset: {general: {caption_extension: .txt}, datasets: [{image_directory: flat, num_repeats: 2}]}
z-image-flux-shift:
  trainer: musubi-tuner
  base: z_image
  keys:
    {network_module: networks.lora_zimage, network_args: ["exclude_patterns=['.*feed_forward.*']"], network_dim: 32,
     timestep_sampling: flux_shift, max_train_steps: 50, lr_scheduler: constant_with_warmup, lr_warmup_steps: 20}
  dataset: {datasets: [{image_directory: flat, caption_extension: .txt, resolution: [512, 512], enable_bucket: true}]}
qwen-two-sizes:
  trainer: musubi-tuner
  base: qwen_image
  keys:
    {network_module: networks.lora_qwen_image, max_train_epochs: 2, timestep_sampling: shift, discrete_flow_shift: 2.2,
     min_timestep: 200, learning_rate: 5.0e-5, lr_scheduler: cosine}
  dataset:
    general: {caption_extension: .txt, enable_bucket: true}
    datasets:
      - {image_directory: flat, resolution: [512, 512], num_repeats: 4, cache_directory: small}
      - {image_directory: flat, resolution: [1024, 1024], cache_directory: large}
klein-shift:
  trainer: musubi-tuner
  base: klein
  keys: {network_module: networks.lora_flux_2, model_version: klein-base-9b, timestep_sampling: flux2_shift, lr_scheduler: linear}
  dataset: {datasets: [{image_directory: flat, caption_extension: .txt, resolution: [768, 768]}]}
krea-range:
  trainer: musubi-tuner
  base: krea2
  keys: {network_module: networks.lora_krea2, weighting_scheme: logit_normal, logit_mean: 0.5, max_timestep: 600}
  dataset: {datasets: [{image_directory: "img/10_sks dog", caption_extension: .caption, resolution: [1024, 1024]}]}

toolkit-flux:
  trainer: ai-toolkit
  base: flux
  keys:
    trigger_word: p3r5on
    network: {type: lora, linear: 16}
    datasets: [{folder_path: flat, caption_ext: txt, caption_dropout_rate: 0.2, resolution: [512, 768, 1024]}]
    train: {steps: 200, lr: 1.0e-4, noise_scheduler: flowmatch}
    model: {is_flux: true, quantize: true}
toolkit-z-image:
  trainer: ai-toolkit
  base: z_image
  file: z_image_bf16.safetensors
  keys:
    network: {type: lora, linear: 32, conv: 16}
    datasets: [{folder_path: flat, default_caption: a toy, resolution: [512]}, {folder_path: img/3_zwx cat, num_repeats: 2, resolution: [768, 1024]}]
    train: {steps: 100, lr: 1.0e-4, noise_scheduler: flowmatch, timestep_type: weighted, lr_scheduler: cosine, lr_scheduler_params: {eta_min: 2.0e-5, T_max: 10}}
    model: {arch: zimage}
toolkit-qwen:
  trainer: ai-toolkit
  base: qwen_image
  keys:
    trigger_word: the toy
    network: {type: lora, linear: 8, network_kwargs: {ignore_if_contains: [_mod]}}
    datasets: [{folder_path: flat, resolution: 768}, {folder_path: reg/1_dog, is_reg: true, default_caption: a dog, resolution: 768}]
    train: {steps: 60, lr: 2.0e-4, noise_scheduler: flowmatch, timestep_type: shift, lr_scheduler: constant_with_warmup, lr_scheduler_params: {num_warmup_steps: 20}}
    model: {arch: qwen_image}
toolkit-sdxl:
  trainer: ai-toolkit
  base: sdxl
  keys:
    trigger_word: sks
    network: {type: lora, linear: 8, conv: 4}
    datasets: [{folder_path: "img/10_sks dog", caption_ext: caption, resolution: 1024}]
    train: {steps: 80, lr: 1.0e-4, min_denoising_steps: 200, lr_scheduler: linear, lr_scheduler_params: {start_factor: 1.0, end_factor: 0.25}}
    model: {is_xl: true}
toolkit-all-of-flux:
  trainer: ai-toolkit
  base: flux
  keys:
    network: {type: lora, linear: 4, transformer_only: false}
    datasets: [{folder_path: flat, resolution: 512}]
    train: {steps: 40, lr: 1.0e-4, noise_scheduler: flowmatch, linear_timesteps: true}
    model: {is_flux: true}
