"""Write a caption beside each photo that has none: the subject's prompt, then what should not be learnt with it.

    dreambooth-caption --instance_data_dir photos --instance_prompt "a photo of sks dog"

A vision-language model is asked for the pose, the place and the light. It is never asked what the subject looks like,
since what a caption describes is not learnt as part of the trigger.
"""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from dreambooth_tools.basics.console import progress_bar, say, warn
from dreambooth_tools.basics.definitions import DTYPES, Args
from dreambooth_tools.basics.devices import best_precision, check_kernels
from dreambooth_tools.basics.errors import UserError, blame
from dreambooth_tools.basics.files import is_valid_text, path_key, write_file
from dreambooth_tools.basics.notes import say_notes
from dreambooth_tools.basics.process import check_versions, run_command, set_up_libraries
from dreambooth_tools.data.doubts import KEEP_FLAG
from dreambooth_tools.data.folders import folder_photos
from dreambooth_tools.data.images import Photo, load_image, measure
from dreambooth_tools.data.subjects import Subject
from dreambooth_tools.options.parser import Parser
from dreambooth_tools.options.types import path_text

# Each question, the words that its answer is made to begin with, and how the rest of the answer enters the caption.
QUESTIONS = (
    ("What is the {noun} doing?", "The {noun} is", "{}"),
    ("What is in the background?", "In the background there is", "with {} in the background"),
    ("What kind of light is there in this photo?", "The photo is lit by", "lit by {}"),
)
SIDE = 512  # enough for a pose and a place, and one tile of the default model


def parse_args(argv: Sequence[str] | None = None) -> Args:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("--instance_data_dir", type=path_text, required=True, help="Folder of the subject's photos.")
    add("--instance_prompt", required=True, help="Names the subject, as in training. Each caption begins with it.")
    add("--model", default="HuggingFaceTB/SmolVLM-Instruct", help="Hub id or folder. Default: %(default)s.")
    add(KEEP_FLAG, action="store_true", help="Caption the pictures that this flag of the trainer keeps, too.")
    add("--cache_dir", type=path_text, help="Where downloaded models are kept.")
    args = parser.parse_args(argv)
    if not args.instance_prompt.strip() or not is_valid_text(args.instance_prompt):
        raise UserError("--instance_prompt is empty, or not valid text. Give one like 'a photo of sks dog'.")
    return args


def first_clause(text: str) -> str:
    """An answer up to where it would wander off."""
    clause = re.split(r"[.,;:!?\n(]|\b(?:with|which|that|and the|and it)\b", text)[0]
    return " ".join(clause.split())


class Captioner:
    """A vision-language model that answers `QUESTIONS`."""

    def __init__(self, name: str, cache_dir: str | None) -> None:
        import transformers

        device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
        check_kernels(device)
        dtype = DTYPES.get(best_precision(device, works_in_fp16=True), torch.float32)
        with blame(f"Cannot load --model {name}", "Give the Hub id or folder of a vision-language model."):
            self.processor = transformers.AutoProcessor.from_pretrained(name, cache_dir=cache_dir)
            model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=dtype, cache_dir=cache_dir)
            self.model = model.to(device)
        if hasattr(self.processor.image_processor, "do_image_splitting"):  # it would enlarge a photo into 17 tiles
            self.processor.image_processor.do_image_splitting = False

    def answer(self, image: Image.Image, question: str, opening: str) -> str:
        """How the model goes on after the opening. That keeps even a small one to the point."""
        chat: Any = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
        prompt = self.processor.apply_chat_template(chat, add_generation_prompt=True)
        prompt += opening if prompt[-1].isspace() else f" {opening}"
        inputs = self.processor(text=prompt, images=[image], return_tensors="pt")
        inputs = inputs.to(self.model.device, self.model.dtype)
        tokens = self.model.generate(**inputs, max_new_tokens=20, do_sample=False)
        return self.processor.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)

    def __call__(self, image: Image.Image, noun: str) -> list[str]:
        """The clauses of a caption. The noun tells the model which thing is the subject."""
        clauses = []
        for question, opening, form in QUESTIONS:
            clause = first_clause(self.answer(image, question.format(noun=noun), opening.format(noun=noun)))
            if clause:
                clauses.append(form.format(clause))
        return clauses


def files_to_write(photos: list[Photo]) -> dict[Path, Photo]:
    """The photos that have no caption, by the file that is to hold it."""
    stems = Counter(path_key(Path(photo.name).with_suffix("")) for photo in photos)
    wanted = {}
    for photo in measure([photo for photo in photos if not photo.caption]):
        shares_its_stem = stems[path_key(Path(photo.name).with_suffix(""))] > 1
        path = Path(f"{photo.name}.txt") if shares_its_stem else Path(photo.name).with_suffix(".txt")
        if path.exists():
            warn(f"{path} is empty, and stays as it is. Delete it to have it written.")
        else:
            wanted[path] = photo
    return wanted


def main(args: Args) -> None:
    check_versions()
    set_up_libraries()
    as_in_training = Args(image_column="image", caption_column=None, concepts_list=None, **vars(args))
    photos = folder_photos(Path(args.instance_data_dir), "--instance_data_dir", as_in_training)
    say_notes()
    wanted = files_to_write(photos)
    if wanted:
        captioner = Captioner(args.model, args.cache_dir)
        prompt = " ".join(args.instance_prompt.split())
        noun = Subject(prompt).trigger.partition(" ")[2] or "main subject"  # "dog", of "sks dog"
        for path, photo in progress_bar("Captions", wanted.items()):
            image = load_image(photo, SIDE).copy()
            image.thumbnail((SIDE, SIDE))
            caption = ", ".join([prompt, *captioner(image, noun)])
            if not path.exists():  # it may have been written meanwhile
                write_file(path, caption + "\n")
                say(f"{path}: {caption}")
    captioned = [photo for photo in photos if photo.caption]
    advice = " Read them, and remove any word for the subject's own looks." if wanted else ""
    say(f"{len(wanted)} captions were written, and {len(captioned)} photos had one already.{advice}")


def cli() -> None:
    run_command(lambda: main(parse_args()), "Give a smaller --model, such as HuggingFaceTB/SmolVLM-500M-Instruct.")


if __name__ == "__main__":
    cli()
