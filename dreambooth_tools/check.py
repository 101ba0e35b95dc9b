"""Check photos before training on them. No base model is needed, and nothing in their folder changes.

    dreambooth-check --instance_data_dir photos --instance_prompt "a photo of sks dog"

check.png shows every photo as it will be trained. The command names the photos that show something else, nearly repeat
another, are blurred, are too small, or are mostly cropped away. It takes the trainer's flags for the photos.
"""

import glob
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from dreambooth_tools.cli.finished import check_sheet_path
from dreambooth_tools.cli.masker import MaskerOptions, make_missing_masks
from dreambooth_tools.cli.preset import PRESETS
from dreambooth_tools.data.findings import Finding, compare_photos, find_bad_sizes, find_blur
from dreambooth_tools.data.images import Photo, decode, load_image
from dreambooth_tools.data.listing import find_subjects, images_in, list_files
from dreambooth_tools.data.masks import with_masks
from dreambooth_tools.data.options import DataOptions
from dreambooth_tools.data.pairing import find_pairs
from dreambooth_tools.data.training_set import find_photos
from dreambooth_tools.data.views import View, buckets_for, make_buckets
from dreambooth_tools.reports.photo_sheet import save_photo_sheet
from dreambooth_tools.sampling.scores import DEFAULT_SUBJECT_MODEL, NO_MODEL, Embedder
from dreambooth_tools.utils.console import as_shown, counted, progress_bar, say, say_notes, warn, without_notes
from dreambooth_tools.utils.devices import usual_device
from dreambooth_tools.utils.errors import UserError, as_user_error
from dreambooth_tools.utils.files import write_file
from dreambooth_tools.utils.flags import IMAGE_SIDE, path_text
from dreambooth_tools.utils.parser import Args, Parser, make_options
from dreambooth_tools.utils.process import run_command, set_up_libraries

MULTIPLE = 16  # of a bucket's sides, for most base models
PHOTO_SOURCES = ("instance_data_dir", "concepts_list", "train_data_dir", "dataset_name")
DATA_SECTIONS = ("Photos and captions", "Editing")
NOT_SHOWN = {"check_photos", "lower_resolution_repeats", "final_resolution_steps", "validation_reference_dir"}


def build_parser() -> Parser:
    parser = Parser(__doc__)
    add = parser.section("The photos")
    add("--instance_data_dir", path_text, None, "The folder or ZIP of the subject's photos.")
    add("--instance_prompt", str, None, "Names the subject with a trigger word.")
    add("--class_prompt", str, None, "Names the class. The trigger words are those that this prompt lacks.")
    add("--preset", PRESETS, None, "Crop as a preset does. A style's pictures need not show one thing.")
    add("--resolution", IMAGE_SIDE, 512, "The training size in pixels.")
    add(
        "--center_crop",
        bool,
        False,
        "Crop at the centre. Without this, the sheet shows the middle of the random crops.",
    )
    add("--output", path_text, "check.png", "The sheet's file. It replaces only an earlier sheet.")
    add("--findings", path_text, None, "A new JSON file for what was found, by each photo's path.")
    add("--subject_score_model", path_text, DEFAULT_SUBJECT_MODEL, "The DINO that compares the photos, or none.")
    parser.add_options(DataOptions, lambda name, title: title in (*DATA_SECTIONS, "Model") and name not in NOT_SHOWN)
    parser.add_options(MaskerOptions, lambda name, _: name == "mask_model")
    return parser


def parse_args(argv: Sequence[str] | None = None) -> Args:
    parser = build_parser()
    given = vars(parser.parse_args(argv))
    args = make_options(vars(DataOptions()) | parser.defaults | given, parser, given)
    if sum(bool(getattr(args, name)) for name in PHOTO_SOURCES) != 1:
        raise UserError(f"Name the photos with one of {', '.join(f'--{name}' for name in PHOTO_SOURCES)}.")
    if args.mask_missing and not args.mask_dir:
        raise UserError("--mask_missing needs a folder for the masks. Add --mask_dir.")
    problems = args.broken_rules(given)
    if problems:
        raise UserError(problems[0])
    return args


def data_options(args: Args) -> DataOptions:
    options = DataOptions.of(args)
    if args.preset and "use_aspect_ratio_buckets" not in args.given_flags():
        options = replace(options, use_aspect_ratio_buckets=not args.aspect_ratio_buckets)
    if not (args.instance_prompt or options.lists_subjects or "uncaptioned_photos" in args.given_flags()):
        options = replace(options, uncaptioned_photos="empty")
    return options


def read_photos(options: DataOptions) -> tuple[DataOptions, list[Photo]]:
    options = replace(options, **find_pairs(options, can_edit=True))
    if options.prepend_trigger is None:
        options = replace(options, prepend_trigger=not options.has_pairs)
    return options, find_photos(options)


def unreadable_pictures(options: DataOptions) -> list[str]:
    """As patterns for --exclude. Each is named."""
    patterns = []
    for subject in [subject for subject in find_subjects(options) if subject.root.is_dir()]:
        for path in images_in(list_files(subject.root, subject.flag, options)):
            try:
                decode(Photo(str(path)), 64)
            except UserError:
                say(f"{as_shown(path)} cannot be decoded.")
                patterns.append(glob.escape(path.relative_to(subject.root).as_posix()))
    return patterns


def read_in_any_case(options: DataOptions) -> tuple[DataOptions, list[Photo]]:
    """What would stop a run is a finding too, if the other photos can be shown without it."""
    try:
        return read_photos(options)
    except UserError as refusal:
        with suppress(UserError):
            exclude = [*(options.exclude or []), *unreadable_pictures(options)]
            result = read_photos(replace(options, keep_doubtful_pictures=True, exclude=exclude))
            say(f"A run would stop here: {refusal}")
            return result
        raise


def compare_contents(photos: list[Photo], args: Args, options: DataOptions) -> list[Finding]:
    name = args.subject_score_model
    if name == NO_MODEL:
        return []
    try:
        with as_user_error(f"Cannot load --subject_score_model {name}", "Give a DINO model's Hub id or folder."):
            dino = Embedder(name, usual_device(), **options.hub_keywords)
    except UserError as error:
        if "subject_score_model" in args.given_flags():
            raise
        warn(f"Strays and copies are not looked for. {error}")
        return []
    with progress_bar("Comparing", photos, delay=2) as bar:
        vectors = dino.images(load_image(photo, 256) for photo in bar)
    return compare_photos(photos, vectors, share_a_subject=args.preset != "style" and not options.has_pairs)


def check_output(path: Path, options: DataOptions) -> None:
    with without_notes():
        folders = [subject.root for subject in find_subjects(options) if subject.folder and subject.root.is_dir()]
    if any(path.resolve().is_relative_to(folder.resolve()) for folder in folders):
        raise UserError(f"{path} would lie among the photos. Give --output a file in another folder.")
    check_sheet_path(path)


def main(args: Args) -> list[Finding]:
    """Print the findings, write the sheet, and return the findings."""
    set_up_libraries()
    options = data_options(args)
    output = Path(args.output)
    check_output(output, options)
    if args.findings and Path(args.findings).exists():
        raise UserError(f"--findings {args.findings} exists, and would be replaced. Remove it, or give another name.")
    options, photos = read_in_any_case(options)
    if options.mask_missing:
        made = make_missing_masks(photos, options, MaskerOptions.of(args))
        photos = with_masks(photos, options)
        say(f"{made} masks were made in {options.mask_dir}, and {len(photos) - made} photos had one already.")
    say_notes()

    buckets = make_buckets(options, MULTIPLE)
    findings = compare_contents(photos, args, options) + find_blur(photos) + find_bad_sizes(photos, buckets, options)
    words: dict[Photo, list[str]] = {photo: [] for photo in photos}
    for finding in findings:
        words[finding.photo].append(finding.words)
    noted = [photo for photo in photos if words[photo]]
    for photo in noted:
        say(f"{as_shown(photo.name)} {', and '.join(words[photo])}.")
    if args.findings:
        write_file(Path(args.findings), json.dumps({as_shown(photo.name): words[photo] for photo in noted}, indent=2))
    save_photo_sheet(
        output, {View.at(photo, buckets_for(photo, buckets, options)[0]): words[photo] for photo in photos}
    )
    advice = " All of them train unless you remove them or give them to --exclude." if noted else ""
    say(f"Of {counted(photos, 'photo')}, {len(noted)} had findings.{advice} The sheet is {output}.")
    return findings


def cli() -> None:
    run_command(lambda: main(parse_args()), "Close other programs, or hide the GPU with CUDA_VISIBLE_DEVICES=.")


if __name__ == "__main__":
    cli()
