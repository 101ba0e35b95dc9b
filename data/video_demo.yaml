# The demo on the Wan miniature: five stills in, and the ball moves. Run it from the repository's root.
pretrained_model_name_or_path: data/video_base
instance_data_dir: data/subject
instance_prompt: a photo of sks ball
class_prompt: a photo of ball
output_dir: video-output
preset: subject
seed: 0

# What so small a model needs. It was pretrained on clips of 9 frames, with 24 tokens of text.
learning_rate: 1.5e-3
max_train_steps: 600
max_sequence_length: 24
validation_frames: 9
motion_clip_frames: 9
validation_guidance_scale: 2

# As in demo.yaml.
subject_score_model: none
validation_data_dir: data/held_out
validation_prompt:
  - a photo of sks ball in the snow
  - a photo of sks ball at night
