"""The library's flags, gathered from the modules that read them, and the opening of --help."""

import operator
from typing import Any

from dreambooth_tools.cache import memory
from dreambooth_tools.data import (
    buckets,
    caption_texts,
    captions,
    class_images,
    layouts,
    listing,
    pairing,
    photos,
    tables,
    tags,
)
from dreambooth_tools.families import catalog
from dreambooth_tools.loading import encoder_files, memory_options, pipeline, quantization, scheduler
from dreambooth_tools.lora import export, init_lora, layers, model, reading, training_adapter
from dreambooth_tools.optimisation import joint, loss_options, optimizers, schedules
from dreambooth_tools.options import config, hub
from dreambooth_tools.options.parser import Conditions, Parser
from dreambooth_tools.options.types import COUNT
from dreambooth_tools.reports import upload
from dreambooth_tools.run import exports, passes, state, steps
from dreambooth_tools.setup import captioner, preset
from dreambooth_tools.sources import configs
from dreambooth_tools.speed import blocks, budget, placement, tuned_layers
from dreambooth_tools.validation import held_out, prior, samples, scores, validator

USAGE = "accelerate launch train_dreambooth_lora.py [--config FILE] [flags]"
QUICK_START = """\
Teach a diffusion model a subject from a few photos, and save it as a LoRA. For example:

  accelerate launch train_dreambooth_lora.py --preset subject \\
    --pretrained_model_name_or_path stable-diffusion-v1-5/stable-diffusion-v1-5 \\
    --instance_data_dir photos --instance_prompt "a photo of sks dog" \\
    --class_prompt "a photo of dog" --output_dir dog

The flags that most people need:

  --preset subject                  Good settings for this base and this GPU; or person, or style
  --pretrained_model_name_or_path   The base: a Hub id, a folder or a .safetensors file
  --instance_data_dir               The folder or ZIP of photos
  --instance_prompt                 Names the subject with a rare word
  --class_prompt                    Names its class, which is then kept as it was
  --output_dir                      Where the LoRA is written
  --max_train_steps                 How long to train
  --learning_rate                   How fast
  --rank                            The size of the LoRA
  --validation_prompt               A prompt for samples during training
  --gpu_memory_gb                   How much GPU memory to use, or auto
  --resume_from_checkpoint latest   Go on after a stop

All flags follow. A switch --x is turned off by --no_x."""

# Within a section of --help, the flags follow this order.
MODULES_WITH_FLAGS = (
    config,
    preset,
    hub,
    configs,
    pipeline,
    encoder_files,
    training_adapter,
    scheduler,
    catalog,
    layouts,
    tables,
    captions,
    caption_texts,
    captioner,
    photos,
    listing,
    tags,
    buckets,
    pairing,
    prior,
    class_images,
    layers,
    init_lora,
    reading,
    model,
    state,
    loss_options,
    optimizers,
    schedules,
    validator,
    samples,
    held_out,
    scores,
    export,
    exports,
    upload,
    budget,
    memory_options,
    steps,
    passes,
    placement,
    quantization,
    memory,
    blocks,
    tuned_layers,
    joint,
)
UNSUPPORTED = {
    "do_edm_style_training": "EDM training",
    "enable_npu_flash_attention": "NPU attention",
    "fsdp_text_encoder": "FSDP",
}


def add_unsupported_flags(parser: Parser) -> None:
    """Flags of diffusers' scripts for other families, so that a pasted command gets an answer about each."""
    add = parser.section("Not supported")
    no_fp8: Conditions = {"here: the arithmetic stays in the run's precision. --quantize saves memory": lambda _: True}
    no_remote: Conditions = {
        "here: no prompt leaves the machine. --gpu_memory_gb auto fits the encoder": lambda _: True
    }
    add("--do_fp8_training", bool, False, "Accepted, so that diffusers' commands run.", idle=no_fp8)
    add("--remote_text_encoder", bool, False, "Accepted, so that diffusers' commands run.", idle=no_remote)

    def refuse(name: str, kind: Any, text: str, remedy: str) -> None:
        refused: Conditions = {f"is not supported. {remedy}": operator.attrgetter(name)}
        add(f"--{name}", kind, False if kind is bool else None, text, refused=refused)

    for name, feature in UNSUPPORTED.items():
        refuse(name, bool, f"{feature} is not supported.", "Remove it")
    compare = "dreambooth-compare OUTPUT_DIR --pretrained_model_name_or_path THAT_MODEL"
    refuse(
        "validation_model_path",
        str,
        "A run samples on its own base; dreambooth-compare takes another.",
        f"Remove it, add --export_steps auto, and afterwards run: {compare}",
    )
    refuse(
        "validation_num_inference_steps",
        COUNT,
        "The steps on that other base.",
        "For the run's own base, give --validation_inference_steps",
    )


def add_library_flags(parser: Parser) -> None:
    for module in MODULES_WITH_FLAGS:
        module.add_flags(parser)
    add_unsupported_flags(parser)
