"""Write a caption beside each photo that has none: the subject's prompt, then what should not be learnt with it.

    dreambooth-caption --instance_data_dir photos --instance_prompt "a photo of sks dog"

A vision-language model is asked for what should be free to change, such as the pose, the place and the light.
With --tags, a tagger writes booru tags instead.
"""

import argparse
from collections.abc import Sequence
from dataclasses import replace

from dreambooth_tools.cli.captioner import DEFAULT_MODEL, QUESTIONS, CaptionerOptions, write_captions
from dreambooth_tools.cli.tagger import DEFAULT_TAGGER
from dreambooth_tools.data.inventory import Inventory
from dreambooth_tools.data.listing import check_patterns, with_given_trigger
from dreambooth_tools.data.options import KEEP_FLAG, DataOptions, suffix_text
from dreambooth_tools.data.subjects import Subject
from dreambooth_tools.utils.console import say, say_notes
from dreambooth_tools.utils.errors import UserError
from dreambooth_tools.utils.files import is_valid_text
from dreambooth_tools.utils.flags import SHARE, path_pattern, path_text
from dreambooth_tools.utils.parser import Parser
from dreambooth_tools.utils.process import run_command, set_up_libraries


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("--instance_data_dir", type=path_text, required=True, help="Folder or ZIP of the subject's photos.")
    add("--instance_prompt", required=True, help="Names the subject, as in training. Each caption begins with it.")
    add("--trigger", help="The trigger words within that prompt, as in training.")
    add("--preset", choices=QUESTIONS, default="subject", help="What is to be learnt. Default: %(default)s.")
    add("--model", default=DEFAULT_MODEL, help="Hub id or folder. Default: %(default)s.")
    add("--tags", action="store_true", help=f"Write booru tags, for an anime model. Its default: {DEFAULT_TAGGER}.")
    add(
        "--tag_threshold",
        type=SHARE,
        default=CaptionerOptions.tag_threshold,
        help="How sure a tagger must be of a tag. Default: %(default)s.",
    )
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


def main(args: argparse.Namespace) -> None:
    set_up_libraries()
    options = DataOptions.of(args)
    subject = with_given_trigger(Subject(args.instance_prompt, args.instance_data_dir), args.trigger)
    photos = [replace(photo, subject=subject) for photo in Inventory(subject, options).photos()]
    check_patterns(options)
    say_notes()
    captioning = CaptionerOptions.of(args, caption_model=args.model, caption_tags=args.tags)
    written = write_captions(photos, captioning, "--model", options)
    captioned = [photo for photo in photos if photo.caption]
    advice = " Read them, and remove any word for the subject's own looks." if written else ""
    say(f"{written} captions were written, and {len(captioned)} photos had one already.{advice}")


def cli() -> None:
    run_command(lambda: main(parse_args()), "Give a smaller --model, such as HuggingFaceTB/SmolVLM-500M-Instruct.")


if __name__ == "__main__":
    cli()
