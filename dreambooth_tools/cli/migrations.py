"""Going on from a checkpoint of formats 1 to 3, which read the photos by other rules and stored only hashes of them.

The migration finds ordinary flags under which today's rules give those photos and prompts. Later checkpoints keep the
flags, so the run's own command still resumes it. Nothing else knows that a run is old.
"""

import glob
import itertools
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from dreambooth_tools.adapters.reading import NO_ADAPTER
from dreambooth_tools.cli.defaults import SAMPLING_FLAGS
from dreambooth_tools.data.held_out import HeldOutCopies, held_out_photos
from dreambooth_tools.data.images import IMAGE_SUFFIXES, Photo, subjects_of
from dreambooth_tools.data.inventory import OUTPUT_FOLDERS, Inventory, mask_role
from dreambooth_tools.data.listing import find_subjects, images_in, is_our_picture, is_sheet, list_files
from dreambooth_tools.data.options import DataOptions
from dreambooth_tools.data.subjects import FILLER_WORDS, Subject, mentions, without_subjects
from dreambooth_tools.data.tags import arrange_tags, captions_of, count_variants, split_kept_tags, without_marks
from dreambooth_tools.data.training_set import TrainingSet, read_photos
from dreambooth_tools.models.source import SCHEDULER_CONFIG, ModelSource
from dreambooth_tools.training.checkpoints import OTHER_CLASS, OTHER_MASKS, OTHER_PHOTOS, Difference
from dreambooth_tools.training.state import Checkpoint
from dreambooth_tools.utils.basics import hash_of, unique
from dreambooth_tools.utils.console import format_first_few, note, without_notes
from dreambooth_tools.utils.errors import UserError
from dreambooth_tools.utils.parser import Args

Flags = dict[str, Any]
HASHES = {"photos": OTHER_PHOTOS, "contents": OTHER_PHOTOS, "masks": OTHER_MASKS, "classes": OTHER_CLASS}
RARE_WORD = re.compile(r"(?i:[b-df-hj-np-tv-xz]{2,}|ohwx)|[A-Z]{2,}|(?=.*[A-Za-z]).*[0-9].*")  # as format 3 had it


def is_old(checkpoint: Checkpoint | None) -> bool:
    return checkpoint is not None and "inventory" not in checkpoint.identity


def began_in_first_release(checkpoint: Checkpoint) -> bool:
    """Formats 1 and 2 lack this key, and format 3 has it set for a run that began in those."""
    return checkpoint.options.get("earlier_rules", True)


def with_migrated(args: Args, checkpoint: Checkpoint, flags: Flags) -> Args:
    """The options with these flags, unless the user has since given one another value than the run began with."""
    replaced = checkpoint.options.setdefault("migrated_values", {})
    for name, value in flags.items():
        replaced.setdefault(name, {"was": checkpoint.options.get(name, getattr(args, name)), "is": value})
    checkpoint.options |= flags  # so that none counts as a change
    chosen = {name for name in args.given_flags() & flags.keys() if getattr(args, name) != replaced[name]["was"]}
    return args.with_given({name: value for name, value in flags.items() if name not in chosen})


# ---- What follows from the checkpoint's options


def defaults_of_first_release(options: Flags, source: ModelSource) -> Flags:
    """Those that have changed since. They count as values that the run has found for itself."""
    family = source.family
    decay_steps = options.get("lr_decay_steps")
    values: Flags = {
        "lr_warmup_steps": decay_steps // 50 if decay_steps else 500,
        "prepend_trigger": False,
        "reuse_class_images": True,
        "training_adapter": NO_ADAPTER,
        "class_inference_steps": 25,
        "validation_inference_steps": 25,
    }
    if family.clip_names and not family.flow_matching:
        values["tokenizer_max_length"] = source.read_json("tokenizer/tokenizer_config.json")["model_max_length"]
    if source.is_single_file and not family.flow_matching:
        usual = source.read_json(SCHEDULER_CONFIG).get("prediction_type", "epsilon")
        values["prediction_type"] = next(iter(source.recorded_predictions.values()), usual)
    return values | {name: options[name] for name in (*values, *SAMPLING_FLAGS) if options.get(name) is not None}


def flags_of_first_release(options: Flags, data: DataOptions) -> Flags:
    """It read a caption's file as plain text, and let pass what is now refused."""
    flags = {"keep_doubtful_pictures": True, "caption_lines": "join", "caption_wildcards": False}
    flags |= {"keep_tokens_separator": "", "secondary_separator": "", "allow_unfinished_warmup": True}
    if not data.reg_data_dir:
        flags["with_prior_preservation"] = any(subject.classes for subject in find_subjects(data))
    if data.has_pairs:
        flags["crop_references"] = True
    if options.get("training_adapter") not in (None, NO_ADAPTER):
        flags["allow_partial_lora"] = True
    for rate, prefix in (("learning_rate", ""), ("text_encoder_lr", "text_encoder_")):
        finds_its_rate = re.search("prodigy|dadapt", options.get(f"{prefix}optimizer") or options["optimizer"])
        if finds_its_rate and (options.get(rate) or 1) < 0.1:
            arguments = [*(options.get(f"{prefix}optimizer_args") or []), f"lr={options[rate]}"]
            flags |= {rate: None, f"{prefix}optimizer_args": arguments}
    return flags


def preset_of(values: Flags) -> str | None:
    """Format 3 has a preset's values, and not its name. None if the user has overridden those that tell."""
    if "likeness" in values:
        return "style"
    if "random_flip" in values:
        return "person"
    return "subject" if str(values.get("validation_prompt")).startswith("['a photo of") else None


def migrate_options(args: Args, checkpoint: Checkpoint | None, source: ModelSource) -> Args:
    """The options with the flags that an earlier migration has found, or else those that need no photos."""
    if not checkpoint:
        return args
    options = checkpoint.options
    flags = {name: change["is"] for name, change in options.get("migrated_values", {}).items()}
    if is_old(checkpoint) and options.get("preset_values"):
        checkpoint.identity["preset"] = preset_of(options["preset_values"])
    if is_old(checkpoint) and "distilled" in source.family.flags and not options.get("training_adapter"):
        flags["distilled"] = False
    if options.get("quantize") == "int8" and "int8_rotation" not in options:
        flags["int8_rotation"] = False
    if is_old(checkpoint) and began_in_first_release(checkpoint):
        settled = defaults_of_first_release(options, source)
        options |= settled | {"settled_values": settled}
        flags |= flags_of_first_release(options, DataOptions.of(args))
    return with_migrated(args, checkpoint, flags) if flags else args


# ---- What only the photos can tell


def hash_differences(data: TrainingSet, checkpoint: Checkpoint, options: DataOptions) -> list[Difference]:
    photos = data.photos
    contents: list[object] = [photo.digest for photo in photos]
    contents += [reference.digest for photo in photos for reference in photo.references]
    contents += [photo.marked_captions for photo in photos if photo.marked_captions]
    contents += [(photo.subject.prompt, photo.subject.repeats) for photo in photos if options.lists_subjects]
    own = [(photo.digest, photo.caption) for photo in data.class_photos if not is_our_picture(Path(photo.name))]
    keeps_class = options.output_preservation_weight or options.with_prior_preservation
    hashes = {
        "photos": hash_of([(photo.size, photo.caption) for photo in photos]),
        "contents": hash_of(contents),
        "masks": hash_of([photo.mask and photo.mask.digest for photo in photos]),
        "classes": hash_of([subject.class_prompt for subject in subjects_of(photos) if keeps_class], own),
    }
    changed = [name for name, value in hashes.items() if checkpoint.identity.get(name, value) != value]
    return unique(Difference(HASHES[name]) for name in changed)


def identifier(subject: Subject) -> str:
    """The first word that is neither filler nor the class's, which those releases replaced by the class."""
    others = FILLER_WORDS.union(re.findall(r"\w+", (subject.class_prompt or "").casefold()))
    return next((word for word in re.findall(r"\w+", subject.prompt.casefold()) if word not in others), "")


def earlier_trigger(subject: Subject, checkpoint: Checkpoint) -> str:
    """The words that those releases looked for in a caption."""
    words = [word for word in re.findall("[A-Za-z0-9]+", subject.prompt) if RARE_WORD.fullmatch(word)]
    rare = [word for word in words if not (mentions(subject.class_prompt or "", word) or word.lower() in FILLER_WORDS)]
    return " ".join(rare) if rare and not began_in_first_release(checkpoint) else identifier(subject)


def other_prompts(
    photo: Photo, subjects: list[Subject], checkpoint: Checkpoint, options: DataOptions
) -> Iterator[str]:
    """The hashes cover neither the tags that may be dropped nor the prompts that preserve the class."""
    subject = replace(photo.subject, given_trigger=earlier_trigger(photo.subject, checkpoint))
    as_then = replace(options, prepend_trigger=checkpoint.options["prepend_trigger"])
    if began_in_first_release(checkpoint):  # it kept a trigger in front, and no other
        kept, _, _ = split_kept_tags(photo.caption, subject, as_then)
        as_then = replace(options, prepend_trigger=False, keep_tokens=len(kept))
    prompts = {photo.subject.prompt} if checkpoint.options.get("bare_prompt_share") or not photo.caption else set()
    for variant in range(count_variants([photo], options)) if photo.caption else ():
        prompt = arrange_tags(photo, variant, options, key=())
        prompts.add(prompt)
        if arrange_tags(replace(photo, subject=subject), variant, as_then, key=()) != prompt:
            yield f"other tags of {photo.name} are spared from dropout and shuffling"
    for prompt in sorted(prompts) if options.output_preservation_weight else ():
        general = prompt
        for each in sorted([photo.subject, *subjects], key=lambda each: not mentions(prompt, each.description)):
            general = replace(each, given_trigger=identifier(each)).as_its_class(general)
        now = without_subjects(prompt, [photo.subject, *subjects])
        bare = photo.subject.class_prompt or ""
        then, now = (bare if each == prompt.strip(", ") else each for each in (general, now))
        if then != now:
            yield f"the class was preserved under {then!r}, and would now be under {now!r}"


def was_left_out(path: Path, inventory: Inventory, checkpoint: Checkpoint) -> bool:
    """Those releases went by a picture's name, whatever its caption said."""
    is_a_sample = inventory.lies_in(path, OUTPUT_FOLDERS) and path not in inventory.listed
    role = mask_role(path, inventory.stems)
    return bool(
        inventory.side_purpose(path)
        or (role and role.kind != "photo")
        or (not checkpoint.options.get("keep_doubtful_pictures") and (is_a_sample or is_our_picture(path)))
        or (began_in_first_release(checkpoint) and path.suffix.lower() not in IMAGE_SUFFIXES)
    )


def choices_and_risks(checkpoint: Checkpoint, options: DataOptions) -> tuple[list[list[Flags]], list[str]]:
    """For each rule that has changed and bears on these files: the flags to try, and what it reads otherwise."""
    patterns: dict[str, list[str]] = {"exclude": [], "include": []}
    triggers: list[Flags] = [{}]
    lines: list[Flags] = [{}]
    risks = []
    for subject in find_subjects(options):
        if subject.root.is_dir() and images_in(list_files(subject.root, subject.flag, options)):
            inventory = Inventory(subject, options)
            photos = inventory.having("photo")
            taken = [path for path in photos if was_left_out(path, inventory, checkpoint)]
            taken = taken if taken != photos else []
            sheets = [path for path in inventory.pictures if began_in_first_release(checkpoint) and is_sheet(path)]
            uncaptioned = [path for path in photos if not inventory.texts[path] and path not in taken]
            for flag, paths in (("exclude", taken), ("include", sheets or uncaptioned)):
                patterns[flag] += [glob.escape(path.relative_to(subject.root).as_posix()) for path in paths]
            risks += [f"{path} was left out, and is now a photo" for path in taken]
        with suppress(UserError):
            for photo in read_photos(subject, replace(options, keep_doubtful_pictures=True), {}):
                if ("\n" in photo.caption and options.caption_lines == "auto") or re.search(r'{".*\|', photo.caption):
                    lines = [{}, *({"caption_lines": reading} for reading in ("each", "join", "tags"))]
                    risks.append(f"the lines in the caption of {photo.name} may have been read otherwise")
                words = earlier_trigger(subject, checkpoint)
                text = subject.with_trigger(photo.caption)
                if text and subject.is_named_in(text) != all(mentions(text, word) for word in words.split()):
                    risks += [f"the caption of {photo.name} now lacks a word of the trigger"] * options.prepend_trigger
                triggers = [{}, {"trigger": words}, {"prepend_trigger": False}]
    unread: list[Flags] = [{}, {"caption_column": "none"}] if began_in_first_release(checkpoint) else [{}]
    excluded = [{"exclude": patterns["exclude"]}, {}] if patterns["exclude"] else [{}]
    included = [{}, {"include": patterns["include"]}] if patterns["include"] else [{}]
    return [included, unread, triggers, lines, excluded], risks


def flags_for_its_photos(checkpoint: Checkpoint, options: DataOptions) -> Flags:
    """None are needed, or found, where the user has changed the photos and no rule bears on them."""
    choices, risks = choices_and_risks(checkpoint, options)
    for combination in itertools.product(*choices):
        flags = {name: value for choice in combination for name, value in choice.items()}
        trial = replace(options, **flags)
        with suppress(UserError):
            data = TrainingSet.read(trial)
            changes = [difference.text for difference in hash_differences(data, checkpoint, trial)]
            if OTHER_PHOTOS in changes:
                continue
            others = [text for photo in data.photos for text in other_prompts(photo, data.subjects, checkpoint, trial)]
            replaced = [each for each in data.class_photos if captions_of(each) == (each.subject.prompt,)]
            if OTHER_CLASS in changes and replaced:
                others.append(f"the caption of the class image {replaced[0].name} has a word of the trigger")
            if not others:
                is_faint = any(
                    each.background != "white" for photo in data.photos for each in (photo, *photo.references)
                )
                return flags | ({"background": "white"} if is_faint else {})
            risks = others + risks
    if not risks:
        return {}
    problem = (
        f"{checkpoint.folder} is of an earlier release, and no flag gives the photos and prompts that it began with"
    )
    remedy = f"To train on under today's rules, start a new run with --init_lora {checkpoint.folder}."
    raise UserError(f"{problem}: {format_first_few([without_marks(risk) for risk in unique(risks)])}. {remedy}")


def migrate_photos(options: DataOptions, checkpoint: Checkpoint) -> Flags:
    """The flags that give an old run its photos and prompts, and no held-out photos that are trained on."""
    with without_notes():
        flags = flags_for_its_photos(checkpoint, options)
        try:
            if began_in_first_release(checkpoint) and options.validation_data_dir:
                trial = replace(options, **flags)
                held_out_photos(trial, TrainingSet.read(trial).photos)
        except HeldOutCopies:
            flags |= {"validation_data_dir": None, "validation_reference_dir": None}
    if flags:
        note(f"added: {', '.join(f'--{name}' for name in flags)}, to go on as the run began", list(flags.values()))
    return flags
