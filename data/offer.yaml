# What `make ui` offers. Paths count from this file's folder, for which {folder} stands among the flags.
# The miniatures need the values that demo.yaml explains, and their drawings are too small for the usual scorer.
bases:
  - title: Miniature SD
    model: base
    smallest_side: 32
    flags: >-
      --learning_rate 3e-3 --max_train_steps 600 --validation_guidance_scale 2
      --subject_score_model none --validation_data_dir {folder}/held_out
      --validation_prompt "a photo of [trigger] in the snow" --validation_prompt "a photo of [trigger] at night"
  - title: Miniature Z-Image
    model: flow_base
    smallest_side: 32
    flags: >-
      --learning_rate 1.5e-3 --max_train_steps 600 --validation_guidance_scale 1
      --subject_score_model none --validation_data_dir {folder}/held_out
      --validation_prompt "a photo of [trigger] in the snow" --validation_prompt "a photo of [trigger] at night"
  - title: Miniature Wan, for video
    model: video_base
    smallest_side: 32
    flags: >-
      --learning_rate 1.5e-3 --max_train_steps 600 --validation_guidance_scale 2
      --max_sequence_length 24 --validation_frames 9 --motion_clip_frames 9
      --subject_score_model none --validation_data_dir {folder}/held_out
      --validation_prompt "a photo of [trigger] in the snow" --validation_prompt "a photo of [trigger] at night"
photos:
  - title: a striped ball
    folder: subject
    kind: subject
    noun: ball
