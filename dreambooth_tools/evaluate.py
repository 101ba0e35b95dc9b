"""Give a finished LoRA the three figures of the DreamBooth paper: DINO, CLIP-I and CLIP-T.

dreambooth-evaluate --model stable-diffusion-v1-5/stable-diffusion-v1-5 --lora lora-dreambooth-model \\
    --photos photos --prompts prompts.txt --identifier sks
"""

from pathlib import Path
from typing import Any

import accelerate
import huggingface_hub
import numpy as np
import torch
from PIL import Image, PngImagePlugin

from dreambooth_tools.basics import patches
from dreambooth_tools.basics.archives import as_folder
from dreambooth_tools.basics.console import progress_bar
from dreambooth_tools.basics.definitions import DTYPES, MIB, Args
from dreambooth_tools.basics.earlier_releases import PICTURE_MARK
from dreambooth_tools.basics.errors import UserError, blame
from dreambooth_tools.basics.files import atomic_write, read_text
from dreambooth_tools.basics.process import check_versions, run_command, set_up_libraries
from dreambooth_tools.data.images import Photo, load_image
from dreambooth_tools.data.listing import all_files, images_in, is_our_picture
from dreambooth_tools.families.base import Family
from dreambooth_tools.families.catalog import BUILT_IN_FAMILIES
from dreambooth_tools.finished.options import sampling_parser
from dreambooth_tools.lora.init_lora import lora_file
from dreambooth_tools.lora.kohya import with_true_magnitudes
from dreambooth_tools.lora.merging import at_one_rank
from dreambooth_tools.lora.peft_settings import PEFT_CONFIG
from dreambooth_tools.lora.reading import read_lora
from dreambooth_tools.options.parser import Parser
from dreambooth_tools.options.types import COUNT, WHOLE
from dreambooth_tools.options.values import make_options
from dreambooth_tools.sources.addresses import blame_fetching, hub_id
from dreambooth_tools.validation.embedder import Embedder


def parse_args() -> Args:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("--model", required=True, help="The base: Hub id or folder.")
    add("--lora", required=True, help="The LoRA: file, folder or Hub id.")
    add("--photos", type=Path, required=True, help="Folder or ZIP of the subject's photos.")
    add("--prompts", type=Path, required=True, help="Text file with a prompt to a line.")
    add("--identifier", required=True, help="The trigger word, which is left out of the prompts for CLIP-T.")
    add("--dino", default="facebook/dino-vits16", help="Default: the paper's, %(default)s.")
    add("--clip", default="openai/clip-vit-base-patch32", help="Default: %(default)s.")
    add("--images_per_prompt", type=COUNT, default=4)
    add("--steps", type=COUNT, help="Sampling steps. Default: 50, or a distilled base's.")
    add("--seed", type=WHOLE, default=0)
    add("--dtype", choices=DTYPES, default="fp32", help="Precision of the base.")
    add("--output_dir", type=Path, help="Keep the pictures here.")
    return parser.parse_args()


def options_of_base(args: Args) -> Args:
    """The trainer's options, with --model for the base."""
    parser = sampling_parser()
    base = {"pretrained_model_name_or_path": args.model, "hub_token": None}
    return make_options(parser.defaults | base, parser)


def built_in_family(pipeline: str) -> type[Family] | None:
    return next((family for family in BUILT_IN_FAMILIES if family.pipeline == pipeline), None)


def sampling_settings(args: Args, pipeline: str) -> dict[str, float]:
    """The pipeline's own guidance in 50 steps, unless the base is known to be distilled."""
    family = built_in_family(pipeline)
    distillation = family.distillation(options_of_base(args)) if family else None
    if family and distillation:
        return {"num_inference_steps": args.steps or distillation.steps, family.guidance_name: distillation.guidance}
    return {"num_inference_steps": args.steps or 50}


def key_in_pipeline(key: str, pipe: Any) -> str:
    """diffusers 0.39 finds no layer under `text_model` in the CLIP classes that have dropped that level."""
    component = getattr(pipe, key.partition(".")[0])
    return key if hasattr(component, "text_model") else key.replace(".text_model.", ".")


def load_lora(pipe: Any, args: Args) -> None:
    """Hand --lora to diffusers in a form of which its loader drops nothing."""
    base = options_of_base(args)
    name = args.lora
    if hub_id(name) == name:
        with blame_fetching(name, "--lora"):
            wanted = ["*.safetensors", PEFT_CONFIG]
            name = huggingface_hub.snapshot_download(name, allow_patterns=wanted, ignore_patterns="*/*")
    file = lora_file(name, "--lora", base)
    family = built_in_family(type(pipe).__name__)
    if family:
        lora = at_one_rank(with_true_magnitudes(read_lora(file, "--lora", base, family), pipe))
        pipe.load_lora_weights({key_in_pipeline(key, pipe): value for key, value in lora.items()})
    else:
        pipe.load_lora_weights(file.parent, weight_name=file.name)


def generate_pictures(prompts: list[str], args: Args, device: torch.device) -> list[Image.Image]:
    """A picture for each entry, from the stock pipeline."""
    import diffusers

    with blame(f"Cannot load --model {args.model} with --lora {args.lora}", "Check both."):
        pipe = diffusers.DiffusionPipeline.from_pretrained(args.model, **{patches.dtype_keyword(): DTYPES[args.dtype]})
        load_lora(pipe, args)
    pipe.to(device).set_progress_bar_config(disable=True)
    if hasattr(pipe, "safety_checker"):
        pipe.safety_checker = None  # a blacked-out picture would be scored as one
    settings = sampling_settings(args, type(pipe).__name__)
    mark = PngImagePlugin.PngInfo()
    mark.add_text("Software", PICTURE_MARK)
    images = []
    for index, prompt in enumerate(progress_bar("Pictures", prompts)):
        generator = torch.Generator().manual_seed(args.seed + index)
        pixels = pipe(prompt=prompt, generator=generator, output_type="np", **settings).images
        if not np.isfinite(pixels).all():
            raise UserError(f"A picture of {prompt!r} came out as numbers that are not finite. Try --dtype bf16.")
        images += diffusers.utils.numpy_to_pil(pixels)
        if args.output_dir:
            with atomic_write(args.output_dir / f"{index:04d}.png") as temporary:
                images[-1].save(temporary, "PNG", pnginfo=mark)
    return images


def evaluate(args: Args) -> dict[str, float]:
    """Mean cosines: of pictures and photos under DINO and under CLIP, and of pictures and their prompts."""
    check_versions()
    set_up_libraries()
    device = accelerate.PartialState().device
    lines = [line for line in read_text(args.prompts, MIB).splitlines() if line.strip()]
    prompts = [line for line in lines for _ in range(args.images_per_prompt)]
    paths = images_in(all_files(as_folder(str(args.photos)), "--photos", left_out=[]))
    photos = [load_image(Photo(str(path)), 256) for path in paths if not is_our_picture(path)]
    if not prompts or not photos:
        raise UserError("--prompts or --photos is empty. Give at least one of each.")
    with blame("Cannot load --dino or --clip", "Check their Hub ids or folders."):
        dino = Embedder(args.dino, device)
        clip = Embedder(args.clip, device, texts=True)
    images = generate_pictures(prompts, args, device)
    texts = [" ".join(word for word in prompt.split() if word != args.identifier) for prompt in prompts]
    clip_vectors = clip.images(images)
    return {
        "DINO": (dino.images(images) @ dino.images(photos).T).mean().item(),
        "CLIP-I": (clip_vectors @ clip.images(photos).T).mean().item(),
        "CLIP-T": (clip_vectors * clip.texts(texts)).sum(dim=1).mean().item(),
    }


def main() -> None:
    for name, value in evaluate(parse_args()).items():
        print(f"{name:7}{value:.3f}")


def cli() -> None:
    run_command(main, "Try --dtype bf16.")


if __name__ == "__main__":
    cli()
