"""Write a caption beside each photo that has none: the subject's prompt, then what should not be learnt with it.

    dreambooth-caption --instance_data_dir photos --instance_prompt "a photo of sks dog"

A vision-language model is asked for the pose, the place and the light. It is never asked what the subject looks like,
since what a caption describes is not learnt as part of the trigger.
"""

import argparse
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image

import train_dreambooth_lora as trainer

from . import _command

# Each question, the words that its answer is made to begin with, and how the rest of the answer enters the caption.
_QUESTIONS = (
    ("What is the {noun} doing?", "The {noun} is", "{}"),
    ("What is in the background?", "In the background there is", "with {} in the background"),
    ("What kind of light is there in this photo?", "The photo is lit by", "lit by {}"),
)
_SIDE = 512  # enough for a pose and a place, and one tile of the default model


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = _command.Parser(__doc__)
    add = parser.add_argument
    add("--instance_data_dir", type=trainer.path_text, required=True, help="Folder of the subject's photos.")
    add("--instance_prompt", required=True, help="Names the subject, as in training. Each caption begins with it.")
    add("--model", default="HuggingFaceTB/SmolVLM-Instruct", help="Hub id or folder. Default: %(default)s.")
    add("--cache_dir", type=trainer.path_text, help="Where downloaded models are kept.")
    args = parser.parse_args(argv)
    if not args.instance_prompt.strip() or not trainer._is_text(args.instance_prompt):
        raise trainer.UserError("--instance_prompt is empty, or not valid text. Give one like 'a photo of sks dog'.")
    return args


class _Captioner:
    """A vision-language model that answers `_QUESTIONS`."""

    def __init__(self, name: str, cache_dir: str | None) -> None:
        device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
        trainer._check_kernels(device)
        dtype = trainer.DTYPES.get(trainer._best_precision(trainer.Family, device), torch.float32)
        with trainer.blame(f"Cannot load --model {name}", "Give the Hub id or folder of a vision-language model."):
            self.processor = transformers.AutoProcessor.from_pretrained(name, cache_dir=cache_dir)
            kind = transformers.AutoModelForImageTextToText
            self.model = kind.from_pretrained(name, dtype=dtype, cache_dir=cache_dir).to(device)
        if hasattr(self.processor.image_processor, "do_image_splitting"):  # it would enlarge a photo into 17 tiles
            self.processor.image_processor.do_image_splitting = False

    def answer(self, image: Image.Image, question: str, opening: str) -> str:
        """How the model goes on after the opening. That keeps even a small one to the point."""
        chat: Any = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
        prompt = self.processor.apply_chat_template(chat, add_generation_prompt=True)
        prompt += opening if prompt[-1].isspace() else f" {opening}"
        inputs = self.processor(text=prompt, images=[image], return_tensors="pt").to(
            self.model.device, self.model.dtype
        )
        tokens = self.model.generate(**inputs, max_new_tokens=20, do_sample=False)
        return self.processor.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)

    def __call__(self, image: Image.Image, noun: str) -> list[str]:
        """The clauses of a caption. The noun tells the model which thing is the subject."""
        clauses = []
        for question, opening, form in _QUESTIONS:
            if clause := _first_clause(self.answer(image, question.format(noun=noun), opening.format(noun=noun))):
                clauses.append(form.format(clause))
        return clauses


def _first_clause(text: str) -> str:
    """An answer up to where it would wander off."""
    return " ".join(re.split(r"[.,;:!?\n(]|\b(?:with|which|that|and the|and it)\b", text)[0].split())


def _uncaptioned(folder: Path) -> tuple[dict[Path, trainer.Photo], int]:
    """The photos that the trainer would find without a caption, by the file that is to hold it, and how many have."""
    photos = trainer.folder_photos(folder, "--instance_data_dir", trainer._completed(argparse.Namespace()))
    namesakes = Counter(trainer.loose(Path(photo.name).with_suffix("")) for photo in photos)
    wanted = {}
    for photo in trainer.measure([photo for photo in photos if not photo.caption]):
        is_alone = namesakes[trainer.loose(Path(photo.name).with_suffix(""))] == 1
        path = Path(photo.name).with_suffix(".txt") if is_alone else Path(f"{photo.name}.txt")
        if path.exists():
            trainer.warn(f"{path} is empty, and stays as it is. Delete it to have it written.")
        else:
            wanted[path] = photo
    return wanted, sum(bool(photo.caption) for photo in photos)


def main(args: argparse.Namespace) -> None:
    wanted, had_one = _uncaptioned(Path(args.instance_data_dir))
    if wanted:
        captioner = _Captioner(args.model, args.cache_dir)
        noun = trainer.Subject(args.instance_prompt).trigger.partition(" ")[2] or "main subject"  # "dog", of "sks dog"
        for path, photo in trainer.progress_bar("Captions", wanted.items()):
            (image := trainer.load_image(photo, _SIDE).copy()).thumbnail((_SIDE, _SIDE))
            caption = ", ".join([" ".join(args.instance_prompt.split()), *captioner(image, noun)])
            if not path.exists():  # it may have been written meanwhile
                trainer.write_file(path, caption + "\n")
                trainer.say(f"{path}: {caption}")
    advice = " Read them, and remove any word for the subject's own looks." if wanted else ""
    trainer.say(f"{len(wanted)} captions were written, and {had_one} photos had one already.{advice}")


def cli() -> None:
    _command.run(lambda: main(parse_args()), "Give a smaller --model, such as HuggingFaceTB/SmolVLM-500M-Instruct.")


if __name__ == "__main__":
    cli()
