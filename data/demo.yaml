# The demo: teach the miniature base a purple ball with a yellow stripe. Run it from the repository's root.
pretrained_model_name_or_path: data/base
instance_data_dir: data/subject
instance_prompt: a photo of sks ball
output_dir: demo-output
seed: 0
resolution: 32

# A model this small needs a higher rank and rate than a real one.
rank: 16
learning_rate: 3e-3
train_text_encoder: true

# See docs/scores.md: longer runs lose new places, and the average steadies the likeness.
max_train_steps: 200
ema_decay: 0.98

with_prior_preservation: true
class_prompt: a photo of ball
class_data_dir: demo-output/class
class_guidance_scale: 2
sample_batch_size: 20

validation_data_dir: data/held_out
validation_prompt:
  - a photo of sks ball
  - a photo of sks ball in the snow
  - a photo of ball
num_validation_images: 2
validation_guidance_scale: 2
validation_steps: 50
