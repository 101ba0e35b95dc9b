"""The flags that say what a run trains on."""

import re
from argparse import ArgumentTypeError
from dataclasses import dataclass

from dreambooth_tools.data.images import BACKGROUNDS
from dreambooth_tools.data.subjects import words_of
from dreambooth_tools.utils.basics import split_commas, unique
from dreambooth_tools.utils.flags import (
    AMOUNT,
    SAMPLING_STEPS,
    SHARE,
    WHOLE,
    Conditions,
    image_sides,
    path_pattern,
    path_text,
    section,
    together_with,
    up_to,
    without,
)
from dreambooth_tools.utils.hub import HubOptions

READINGS = {
    "each": "each line is a caption, and they take turns",
    "tags": "each line is a tag of one caption",
    "join": "the lines are one caption",
    "first": "only the first line is the caption",
}

KEEP_FLAG = "--keep_doubtful_pictures"
PLAIN_SUFFIXES = {"top": {".jpg", ".jpeg", ".png", ".webp", ".bmp"}, "all": {".jpg", ".jpeg", ".png", ".webp"}}
PICTURE_FLAGS = ["instance_data_dir", "train_data_dir", "dataset_name", "validation_data_dir", "mask_dir"]
PICTURE_FLAGS += ["class_data_dir", "reg_data_dir", "reference_dir", "validation_reference_dir"]
CAPTION_SUFFIXES = (".txt", ".caption")
CLASS_FLAGS = ["with_prior_preservation", "reg_data_dir"]

NO_GENERATED_CLASS_IMAGES = without("with_prior_preservation") | together_with("reg_data_dir")
NO_GENERATED_CLASS_IMAGES["with --no_generate_class_images"] = lambda args: not args.generate_class_images
ONE_SIZE: Conditions = {
    "without several --resolutions": lambda args: len(SizeOptions.of(args).training_resolutions) == 1
}
FIXED_TAGS: Conditions = {
    "without --shuffle_caption or --caption_tag_dropout_rate": lambda args: not DataOptions.of(args).varies_tags
}
NOTHING_TO_MASK: Conditions = {
    "needs a subject that all the photos show, which a style or an edit lacks. Remove it": lambda args: (
        args.mask_missing and (args.preset == "style" or DataOptions.of(args).has_pairs)
    )
}
HELD_OUT_PAIRS_LACK_REFERENCES: Conditions = {
    "is required for held-out pairs. Give it their references, named like them": lambda args: (
        args.validation_data_dir
        and DataOptions.of(args).has_pairs
        and not (args.validation_reference_dir or args.pair_endings)
    )
}

photo_flag = section("Photos and captions")
source_flag = section("Photos and captions", resume="tolerate")  # the photos that it gives are compared instead
class_flag = section("Keeping the class", idle=NO_GENERATED_CLASS_IMAGES)
editing_flag = section("Editing")
PATHS = {"type": path_text, "metavar": "PATH"}
PATTERNS = {"type": path_pattern, "metavar": "PATTERN"}


def suffix_text(text: str) -> str:
    return "." + text.strip().lstrip(".").lower()


def endings_text(text: str) -> str:
    """The value of --pair_endings, without the marks that set an ending off."""
    before, _, after = (part.strip("-_. ").lower() for part in text.partition(","))
    if not re.fullmatch(r"\w+,\w*", f"{before},{after}") or before == after:
        raise ArgumentTypeError(f"expected the references' ending and the results', like start,end, not {text!r}")
    return f"{before},{after}"


@dataclass(frozen=True)
class SizeOptions(HubOptions):
    """The sizes that pictures have, in training and in sampling."""

    resolutions: list[str] | None = photo_flag(
        list,
        None,
        "Train at several resolutions, such as 512,768,1024. Samples take the largest.",
        type=image_sides,
        excludes=["resolution", "aspect_ratio_buckets"],
    )
    lower_resolution_repeats: int = photo_flag(
        up_to(4), 1, "Train each resolution this many times as often as the next larger one.", idle=ONE_SIZE
    )
    final_resolution_steps: int = photo_flag(
        WHOLE,
        0,
        "Train only at the largest resolution for this many last steps, or fewer after an early stop.",
        idle=ONE_SIZE,
    )
    use_aspect_ratio_buckets: bool = photo_flag(bool, False, "Keep each photo's shape, at the area of --resolution.")
    aspect_ratio_buckets: str | None = photo_flag(str, None, "Your own buckets, as 'height,width;height,width'.")
    resolution: int = 512

    @property
    def training_resolutions(self) -> list[int]:
        """The sides that the run trains at, the largest first."""
        if not self.resolutions:
            return [self.resolution]
        return sorted({int(side) for side in split_commas(self.resolutions)}, reverse=True)


@dataclass(frozen=True)
class DataOptions(SizeOptions):
    # Where the photos are
    concepts_list: str | None = source_flag(
        path_text,
        None,
        "A JSON or YAML list of subjects, each with its folder, prompt and class: the file, or the JSON itself.",
        excludes=["dataset_name", "train_data_dir"],
    )
    train_data_dir: str | None = source_flag(
        path_text, None, "A folder of subjects in sd-scripts' layout, as in '10_ohwx dog'.", excludes=["dataset_name"]
    )
    dataset_name: str | None = source_flag(path_text, None, "A data set of the datasets library: Hub id or folder.")
    dataset_config_name: str | None = photo_flag(
        str, None, "The configuration of --dataset_name to load.", idle=without("dataset_name")
    )
    include: list[str] | None = source_flag(
        list, None, "Take these files or folders for photos, whatever they look like.", **PATTERNS
    )
    exclude: list[str] | None = source_flag(
        list, None, "Leave out these files or folders, such as rejected or '*_depth.png'.", **PATTERNS
    )
    photo_search: str = source_flag(
        ["auto", *PLAIN_SUFFIXES],
        "auto",
        "How photos are found: by the evidence (auto), every picture directly in the folder (top), or below it too.",
    )
    keep_doubtful_pictures: bool = source_flag(
        bool, False, "Train on pictures that look like samples or by-products, or that would be refused."
    )
    mask_dir: str | None = source_flag(path_text, None, "A folder of masks named like the photos. White is learnt.")
    mask_missing: bool = source_flag(
        bool,
        False,
        "First make a mask of the subject for each photo that has none, in --mask_dir or else in the run's folder.",
        refused=NOTHING_TO_MASK,
    )
    mask_floor: float | None = photo_flag(
        SHARE, None, "The weight of what is black in a mask. Default: 0.1 for a mask that was made, and else 0."
    )
    check_photos: bool = section("Photos and captions", resume="tolerate")(
        bool, False, "Say which photos are strays, duplicates or blurred, and score samples without the first two."
    )
    repeats: int = photo_flag(
        up_to(10_000), 1, "How often each photo counts in an epoch, times its subject's repeats."
    )
    background: str = photo_flag(
        ["auto", *BACKGROUNDS], "auto", "The colour behind transparency. auto is white, unless that hides the picture."
    )

    # The trigger and the captions
    trigger: str | None = photo_flag(
        str,
        None,
        "The trigger words. Default: all the words of --instance_prompt that --class_prompt lacks.",
        refused={"has no word. Give it one, such as sks": lambda args: args.trigger and not words_of(args.trigger)},
    )
    prepend_trigger: bool = source_flag(
        bool, None, "Put the trigger in front of each caption that lacks it. Default: on, except for pairs."
    )
    trigger_separator: str = source_flag(str, ",", "The mark between a trigger that is put in front and the caption.")
    uncaptioned_photos: str = source_flag(
        ["prompt", "empty", "skip"],
        "prompt",
        "A photo without a caption gets its subject's prompt; or an empty one if there is none; or is left out.",
    )
    image_column: str = photo_flag(str, "image", "The column of a data set that holds the images or their names.")
    caption_column: str | None = photo_flag(str, None, "The column of captions in a data set or metadata; or none.")
    caption_extension: str | None = photo_flag(
        suffix_text, None, "The caption files' suffix, if not .txt or .caption."
    )
    caption_lines: str = photo_flag(["auto", *READINGS], "auto", "How a caption file of several lines is read.")
    caption_wildcards: bool = photo_flag(bool, True, "Read {red|blue} in a caption as choices that take turns.")
    caption_prefix: str | None = photo_flag(str, None, "Text to put before each caption.")
    caption_suffix: str | None = photo_flag(str, None, "Text to put after each caption.")
    keep_tokens_separator: str = photo_flag(
        str, "|||", "A caption's tags before this mark stay first, and its tags after a second one stay last."
    )
    secondary_separator: str = photo_flag(str, ";;;", "A mark that joins tags to be shuffled and dropped together.")
    shuffle_caption: bool = photo_flag(bool, False, "Shuffle the tags of a caption, which commas separate.")
    caption_tag_dropout_rate: float = photo_flag(SHARE, 0.0, "The chance that a caption's tag is left out.")
    keep_tokens: int = photo_flag(WHOLE, 0, "Never shuffle or drop this many tags at the start.", idle=FIXED_TAGS)
    caption_variants: int = photo_flag(
        up_to(1000), 16, "How many arrangements of its tags a caption has.", idle=FIXED_TAGS
    )

    # Class images
    reg_data_dir: str | None = class_flag(
        path_text,
        None,
        "A folder of regularization images in sd-scripts' layout, as in '1_dog'. None are generated.",
        excludes=["class_data_dir"],
        idle={},
        resume="tolerate",
    )
    alternate_class_images: bool = class_flag(
        bool,
        False,
        "Class images take turns with the photos, in batches of their own. An epoch then has twice the steps.",
        needs=["with_prior_preservation or reg_data_dir"],
        excludes=["output_preservation_interval"],
        idle={},
    )
    generate_class_images: bool = class_flag(
        bool,
        True,
        "Generate the class images that are missing. Without this, all that are there are used.",
        idle=without("with_prior_preservation") | together_with("reg_data_dir"),
    )
    reuse_class_images: bool = class_flag(bool, None, "Use class images generated for another prompt, base or size.")
    class_inference_steps: int = class_flag(
        SAMPLING_STEPS, None, "Sampling steps of a class image. Default: 25, or those of a distilled base model."
    )
    class_guidance_scale: float = class_flag(AMOUNT, None, "Guidance of a class image. Default: the base model's.")

    # Pairs for editing, and held-out photos
    reference_dir: list[str] | None = editing_flag(
        list,
        None,
        "A folder of the pictures from before the edit, named like the photos. Repeat it for several references.",
        excludes=["cond_image_column", *CLASS_FLAGS],
        resume="tolerate",
        **PATHS,
    )
    cond_image_column: list[str] | None = editing_flag(
        list,
        None,
        "The column of a data set or a listing that holds the pictures from before the edit. Repeatable.",
        needs=["dataset_name or instance_data_dir"],
        excludes=CLASS_FLAGS,
    )
    pair_endings: str | None = editing_flag(
        endings_text,
        None,
        "For pairs in one folder, how the names of the references and the results end, as in before,after.",
        metavar="TEXT",
        excludes=["reference_dir", "cond_image_column", *CLASS_FLAGS],
    )
    crop_references: bool = editing_flag(bool, False, "Crop a reference of another shape, and do not show it whole.")
    paired_concepts: bool = editing_flag(
        bool,
        False,
        "The subjects of --concepts_list each name a reference_dir. The run finds that out by itself.",
        needs=["concepts_list"],
        excludes=["reference_dir", "pair_endings", *CLASS_FLAGS],
    )
    validation_data_dir: str | None = section("Validation")(
        path_text, None, "A folder of held-out photos, on which val_loss is measured.", resume="rescore"
    )
    validation_reference_dir: list[str] | None = editing_flag(
        list,
        None,
        "The folders of references for the held-out photos of --validation_data_dir.",
        needs=["validation_data_dir"],
        refused=HELD_OUT_PAIRS_LACK_REFERENCES,
        resume="rescore",
        **PATHS,
    )

    instance_data_dir: str | None = None
    instance_prompt: str | None = None
    class_prompt: str | None = None
    class_data_dir: str | None = None
    with_prior_preservation: bool = False
    num_class_images: int = 100
    output_preservation_weight: float = 0.0
    caption_missing: bool = False
    output_dir: str | None = None
    disk_cache_dir: str | None = None

    # These are no flags.
    leaves_out_clips: bool = False  # whether an animation is a clip, as to a video model, and not its first frame
    declines_class_images: bool = False  # whether the user has given --no_with_prior_preservation
    generator_key: str | None = None  # names the model that generates class images

    @property
    def lists_subjects(self) -> bool:
        """Whether the subjects bring their own prompts."""
        return bool(self.concepts_list or self.train_data_dir)

    @property
    def has_pairs(self) -> bool:
        """Whether each photo is the result of editing a reference."""
        return bool(self.reference_dir or self.cond_image_column or self.pair_endings or self.paired_concepts)

    @property
    def generates_class_images(self) -> bool:
        """Whether the class images that are missing are generated."""
        return self.with_prior_preservation and self.generate_class_images and not self.reg_data_dir

    @property
    def varies_tags(self) -> bool:
        return bool(self.shuffle_caption or self.caption_tag_dropout_rate)

    @property
    def caption_suffixes(self) -> list[str]:
        if self.photo_search != "auto":
            return [self.caption_extension or CAPTION_SUFFIXES[0]]
        return unique(filter(None, [self.caption_extension, *CAPTION_SUFFIXES]))
