"""Give a finished LoRA the three figures of the DreamBooth paper: DINO, CLIP-I and CLIP-T.

    dreambooth-evaluate --model stable-diffusion-v1-5/stable-diffusion-v1-5 --lora lora-dreambooth-model \\
        --photos photos --prompts prompts.txt --identifier sks

The base model is fitted to the GPU. These flags of the trainer change how it is loaded:
"""

import argparse
import re
import sys
import textwrap
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

import huggingface_hub
from PIL import Image, PngImagePlugin

from dreambooth_tools.adapters.layouts import PEFT_CONFIG
from dreambooth_tools.adapters.reading import lora_file
from dreambooth_tools.cli.finished import LOADING_FLAGS, SamplingJob, families_from, parse_with_overrides
from dreambooth_tools.data.images import Photo, load_image
from dreambooth_tools.data.listing import all_files, images_in, is_our_picture
from dreambooth_tools.data.subjects import whole_word_pattern
from dreambooth_tools.data.views import View
from dreambooth_tools.models.families.common import Sample
from dreambooth_tools.sampling.samples import check_sides, parse_samples
from dreambooth_tools.sampling.scores import Embedder
from dreambooth_tools.utils.basics import DTYPES, MIB
from dreambooth_tools.utils.console import progress_bar, say_notes
from dreambooth_tools.utils.errors import UserError, as_user_error
from dreambooth_tools.utils.files import as_folder, atomic_write, read_text
from dreambooth_tools.utils.flags import COUNT, WHOLE
from dreambooth_tools.utils.hub import fetching, hub_id
from dreambooth_tools.utils.manifest import PICTURE_MARK
from dreambooth_tools.utils.parser import Parser
from dreambooth_tools.utils.process import run_command, set_up_libraries

OWN_FLAGS = ("pretrained_model_name_or_path", "mixed_precision")  # here they are --model and --dtype
TRAINERS_FLAGS = [name for name in (*LOADING_FLAGS, "validation_height", "validation_width") if name not in OWN_FLAGS]
PAPERS_STEPS = 50


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = Parser(__doc__ + textwrap.fill(" ".join(f"--{name}" for name in TRAINERS_FLAGS), 119))
    add = parser.add_argument
    add("--model", required=True, help="The base model: Hub id, folder or file.")
    add("--lora", required=True, help="The LoRA: file, folder or Hub id.")
    add("--photos", type=Path, required=True, help="Folder or ZIP of the subject's photos.")
    add("--prompts", type=Path, required=True, help="Text file with a prompt to a line.")
    add("--identifier", required=True, help="The trigger word, which is left out of the prompts for CLIP-T.")
    add("--dino", default="facebook/dino-vits16", help="The model for DINO. Default: the paper's, %(default)s.")
    add(
        "--clip", default="openai/clip-vit-base-patch32", help="The model for CLIP-I and CLIP-T. Default: %(default)s."
    )
    add("--images_per_prompt", type=COUNT, default=4, help="Pictures to draw of each prompt. Default: 4.")
    add("--steps", type=COUNT, help="Sampling steps. Default: 50, or a distilled base's.")
    add("--seed", type=WHOLE, default=0, help="The seed of the first picture. Default: 0.")
    add("--dtype", choices=DTYPES, default="fp32", help="The precision of the base model. Default: fp32.")
    add("--output_dir", type=Path, help="Keep the pictures here.")
    return parse_with_overrides(parser, argv, TRAINERS_FLAGS, "an evaluation")


def find_lora(name: str, job: SamplingJob) -> Path:
    if hub_id(name) == name:
        with fetching(name, "--lora"):
            patterns = {"allow_patterns": ["*.safetensors", PEFT_CONFIG], "ignore_patterns": "*/*"}
            name = huggingface_hub.snapshot_download(name, **patterns, **job.adapter.hub_keywords)
    return lora_file(name, "--lora", job.adapter)


def choose_job(options: argparse.Namespace) -> SamplingJob:
    overrides = {
        "pretrained_model_name_or_path": options.model,
        "mixed_precision": "no" if options.dtype == "fp32" else options.dtype,
        "num_validation_images": options.images_per_prompt,
    }
    return SamplingJob.of_base(overrides | options.overrides, families_from(options.family))


def choose_samples(prompts: list[str], steps: int | None, job: SamplingJob) -> list[Sample]:
    """The model's own scheduler and guidance, in the paper's steps unless the base is known to be distilled."""
    (usual,) = parse_samples([""], job.options, job.family, View)
    check_sides([usual], job.family)
    steps = steps or (usual.steps if job.source.distillation else PAPERS_STEPS)
    return [replace(usual, prompt=prompt, sampler="model", steps=steps) for prompt in prompts]


def generate_pictures(prompts: list[str], options: argparse.Namespace, job: SamplingJob) -> list[Image.Image]:
    """Each prompt's pictures in a row. Every picture has a seed of its own."""
    samples = choose_samples(prompts, options.steps, job)
    _, sampler = job.load(job.read_lora(find_lora(options.lora, job), "--lora"), samples)
    say_notes()
    mark = PngImagePlugin.PngInfo()
    mark.add_text("Software", PICTURE_MARK)

    images: list[Image.Image] = []
    for sample in progress_bar("Prompts", samples):
        first = options.seed + len(images)
        for image in sampler.generate(sample, range(first, first + options.images_per_prompt)):
            if options.output_dir:
                with atomic_write(options.output_dir / f"{len(images):04d}.png") as temporary:
                    image.save(temporary, "PNG", pnginfo=mark)
            images.append(image)
    sampler.family.memory.reset()  # the scorers have use for the device
    return images


def without_identifier(prompt: str, identifier: str) -> str:
    """The text for CLIP-T, whatever the identifier's case and the marks around it."""
    text = re.sub(whole_word_pattern(identifier.strip()), "", prompt, flags=re.IGNORECASE)
    text = re.sub(r"\s+([,.;:!?])", r"\1", " ".join(text.split()))
    return re.sub(r",+", ",", text).strip(", ")


def evaluate(options: argparse.Namespace) -> dict[str, float]:
    """Mean cosines: of pictures and photos under DINO and under CLIP, and of pictures and their prompts."""
    set_up_libraries()
    prompts = [line for line in read_text(options.prompts, MIB).splitlines() if line.strip()]
    paths = images_in(all_files(as_folder(str(options.photos)), "--photos", left_out=[]))
    photos = [load_image(Photo(str(path)), 256) for path in paths if not is_our_picture(path)]
    if not prompts or not photos:
        raise UserError("--prompts or --photos is empty. Give at least one of each.")
    job = choose_job(options)
    job.start()
    with as_user_error("Cannot load --dino or --clip", "Check their Hub ids or folders."):
        dino = Embedder(options.dino, job.device, **job.adapter.hub_keywords)
        clip = Embedder(options.clip, job.device, texts=True, **job.adapter.hub_keywords)

    images = generate_pictures(prompts, options, job)
    texts = [
        without_identifier(each, options.identifier) for each in prompts for _ in range(options.images_per_prompt)
    ]
    clip_vectors = clip.images(images)
    return {
        "DINO": (dino.images(images) @ dino.images(photos).T).mean().item(),
        "CLIP-I": (clip_vectors @ clip.images(photos).T).mean().item(),
        "CLIP-T": (clip_vectors * clip.texts(texts)).sum(dim=1).mean().item(),
    }


def main() -> None:
    options = parse_args()
    with redirect_stdout(sys.stderr):  # stdout is for the three figures
        figures = evaluate(options)
    for name, value in figures.items():
        print(f"{name:7}{value:.3f}")


def cli() -> None:
    run_command(main, "Try a lower --gpu_memory_gb, or --dtype bf16.")


if __name__ == "__main__":
    cli()
