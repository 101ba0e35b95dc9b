"""Give a finished LoRA the three figures of the DreamBooth paper: DINO, CLIP-I and CLIP-T.

dreambooth-evaluate --model stable-diffusion-v1-5/stable-diffusion-v1-5 --lora lora-dreambooth-model \\
    --photos photos --prompts prompts.txt --identifier sks
"""

import argparse
from pathlib import Path

import diffusers
import torch
from accelerate import PartialState
from PIL import Image

import train_dreambooth_lora as trainer

from . import _command


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--model", required=True, help="The base: Hub id or folder.")
    add("--lora", required=True, help="The LoRA: file, folder or Hub id.")
    add("--photos", type=Path, required=True, help="Folder of the subject's photos.")
    add("--prompts", type=Path, required=True, help="Text file with a prompt to a line.")
    add("--identifier", required=True, help="The trigger word, which is left out of the prompts for CLIP-T.")
    add("--dino", default="facebook/dino-vits16", help="Default: the paper's, %(default)s.")
    add("--clip", default="openai/clip-vit-base-patch32", help="Default: %(default)s.")
    add("--images_per_prompt", type=trainer.COUNT, default=4)
    add("--steps", type=trainer.COUNT, default=50, help="Sampling steps.")
    add("--seed", type=trainer.WHOLE, default=0)
    add("--dtype", choices=trainer.DTYPES, default="fp32", help="Precision of the base.")
    add("--output_dir", type=Path, help="Keep the pictures here.")
    return parser.parse_args()


def draw(prompts: list[str], args: argparse.Namespace, device: torch.device) -> list[Image.Image]:
    """A picture for each entry, from the stock pipeline."""
    with trainer.blame(f"Cannot load --model {args.model} with --lora {args.lora}", "Check both."):
        pipe = diffusers.DiffusionPipeline.from_pretrained(args.model, torch_dtype=trainer.DTYPES[args.dtype])
        pipe.load_lora_weights(args.lora)
    pipe.to(device).set_progress_bar_config(disable=True)
    if hasattr(pipe, "safety_checker"):
        pipe.safety_checker = None  # a blacked-out picture would be scored as one
    images = []
    for number, prompt in enumerate(trainer.progress_bar("Pictures", prompts)):
        generator = torch.Generator().manual_seed(args.seed + number)
        images += pipe(prompt=prompt, num_inference_steps=args.steps, generator=generator).images
        if args.output_dir:
            with trainer.written_aside(args.output_dir / f"{number:04d}.png") as path:
                images[-1].save(path, "PNG")
    return images


def evaluate(args: argparse.Namespace) -> dict[str, float]:
    """Mean cosines: of pictures and photos under DINO and under CLIP, and of pictures and their prompts."""
    trainer._set_up_libraries()
    device = PartialState().device
    lines = filter(str.strip, trainer.read_text(args.prompts, trainer.MIB).splitlines())
    prompts = [line for line in lines for _ in range(args.images_per_prompt)]
    paths = trainer.images_in(trainer.list_files(args.photos, "--photos"))
    photos = [trainer.load_image(trainer.Photo(str(path)), 256) for path in paths]
    if not prompts or not photos:
        raise trainer.UserError("--prompts or --photos is empty. Give at least one of each.")
    with trainer.blame("Cannot load --dino or --clip", "Check their Hub ids or folders."):
        dino, clip = trainer.Embedder(args.dino, device), trainer.Embedder(args.clip, device, texts=True)
    images = draw(prompts, args, device)
    texts = [" ".join(word for word in prompt.split() if word != args.identifier) for prompt in prompts]
    seen = clip.images(images)
    return {
        "DINO": (dino.images(images) @ dino.images(photos).T).mean().item(),
        "CLIP-I": (seen @ clip.images(photos).T).mean().item(),
        "CLIP-T": (seen * clip.texts(texts)).sum(dim=1).mean().item(),
    }


def main() -> None:
    for name, value in evaluate(parse_args()).items():
        print(f"{name:7}{value:.3f}")


def cli() -> None:
    _command.run(main, "Try --dtype bf16.")


if __name__ == "__main__":
    cli()
