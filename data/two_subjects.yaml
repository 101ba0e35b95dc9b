# For --concepts_list: two balls in the same two colours, which one run must keep apart.
- instance_prompt: a photo of sks ball
  instance_data_dir: data/subject
- instance_prompt: a photo of zwx ball
  instance_data_dir: data/second_subject
