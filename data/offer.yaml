# What `make ui` offers. Paths count from this file's folder.
bases:
  - title: Miniature of Stable Diffusion
    model: base
    smallest_side: 32
    flags: >-
      --learning_rate 3e-3 --max_train_steps 600 --validation_guidance_scale 2
      --validation_prompt "a photo of [trigger] in the snow" --validation_prompt "a photo of [trigger] at night"
  - title: Miniature of Z-Image
    model: flow_base
    smallest_side: 32
    flags: >-
      --learning_rate 1.5e-3 --max_train_steps 600 --validation_guidance_scale 1
      --validation_prompt "a photo of [trigger] in the snow" --validation_prompt "a photo of [trigger] at night"
photos:
  - title: a striped ball
    folder: subject
    kind: subject
    noun: ball
  - title: a dotted ball
    folder: second_subject
    kind: subject
    noun: ball
