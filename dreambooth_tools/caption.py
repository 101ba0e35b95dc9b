"""Write a caption beside each photo that has none: the subject's prompt, then what should not be learnt with it.

    dreambooth-caption --instance_data_dir photos --instance_prompt "a photo of sks dog"

A vision-language model is asked for what should be free to change, such as the pose, the place and the light.
"""

from collections.abc import Sequence
from dataclasses import replace

from dreambooth_tools.basics.console import say
from dreambooth_tools.basics.definitions import Args
from dreambooth_tools.basics.errors import UserError
from dreambooth_tools.basics.files import is_valid_text
from dreambooth_tools.basics.notes import say_notes
from dreambooth_tools.basics.process import check_versions, run_command, set_up_libraries
from dreambooth_tools.data.captions import suffix_text
from dreambooth_tools.data.inventory import Inventory
from dreambooth_tools.data.layouts import with_given_trigger
from dreambooth_tools.data.listing import KEEP_FLAG, check_patterns
from dreambooth_tools.data.subjects import Subject
from dreambooth_tools.options.parser import Parser
from dreambooth_tools.options.types import path_pattern, path_text
from dreambooth_tools.setup.captioner import DEFAULT_MODEL, QUESTIONS, write_captions


def parse_args(argv: Sequence[str] | None = None) -> Args:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("--instance_data_dir", type=path_text, required=True, help="Folder or ZIP of the subject's photos.")
    add("--instance_prompt", required=True, help="Names the subject, as in training. Each caption begins with it.")
    add("--trigger", help="The trigger words within that prompt, as in training.")
    add("--preset", choices=QUESTIONS, default="subject", help="What is to be learnt. Default: %(default)s.")
    add("--model", default=DEFAULT_MODEL, help="Hub id or folder. Default: %(default)s.")
    add("--caption_extension", type=suffix_text, help="Suffix of the captions' files, if not .txt or .caption.")
    for flag, verb in (("--include", "Caption"), ("--exclude", "Pass over")):
        add(
            flag, type=path_pattern, nargs="+", action="extend", help=f"{verb} these files or folders, as in training."
        )
    add(KEEP_FLAG, action="store_true", help="Caption the pictures that this flag of the trainer keeps, too.")
    add("--cache_dir", type=path_text, help="Where downloaded models are kept.")
    args = parser.parse_args(argv)
    if not args.instance_prompt.strip() or not is_valid_text(args.instance_prompt):
        raise UserError("--instance_prompt is empty, or not valid text. Give one like 'a photo of sks dog'.")
    return args


def main(args: Args) -> None:
    check_versions()
    set_up_libraries()
    unset = dict.fromkeys(["caption_column", "caption_missing", "concepts_list", "pair_endings"])
    as_in_training = Args(
        image_column="image", photo_search="auto", uncaptioned_photos="prompt", **unset, **vars(args)
    )
    subject = with_given_trigger(Subject(args.instance_prompt, args.instance_data_dir), args.trigger)
    photos = [replace(photo, subject=subject) for photo in Inventory(subject, as_in_training).photos()]
    check_patterns(as_in_training)
    say_notes()
    written = write_captions(photos, args.model, "--model", args)
    captioned = [photo for photo in photos if photo.caption]
    advice = " Read them, and remove any word for the subject's own looks." if written else ""
    say(f"{written} captions were written, and {len(captioned)} photos had one already.{advice}")


def cli() -> None:
    run_command(lambda: main(parse_args()), "Give a smaller --model, such as HuggingFaceTB/SmolVLM-500M-Instruct.")


if __name__ == "__main__":
    cli()
