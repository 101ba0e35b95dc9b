# The demo: teach the miniature base a purple ball with a yellow stripe. Run it from the repository's root.
preset: subject
pretrained_model_name_or_path: data/base
instance_data_dir: data/subject
instance_prompt: a photo of sks ball
class_prompt: a photo of ball
output_dir: demo-output
seed: 0

# A model this small needs a higher rate, fewer steps and less guidance than a real one.
learning_rate: 3e-3
max_train_steps: 600
validation_guidance_scale: 2

# The scorer would have to be downloaded, so held-out photos choose the best step.
subject_score_model: none
validation_data_dir: data/held_out

# It knows five places, of which the photos show the other three.
validation_prompt:
  - a photo of sks ball in the snow
  - a photo of sks ball at night
