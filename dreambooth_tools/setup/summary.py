"""The lines with which a run says what it will do."""

import itertools
import os
import platform
from collections.abc import Sequence
from pathlib import Path

from dreambooth_tools.basics.archives import as_shown
from dreambooth_tools.basics.console import format_first_few, say
from dreambooth_tools.basics.definitions import Args
from dreambooth_tools.basics.notes import note, say_notes
from dreambooth_tools.data.images import Photo
from dreambooth_tools.data.photos import trigger_prompts
from dreambooth_tools.data.subjects import Subject
from dreambooth_tools.data.views import Example
from dreambooth_tools.families.base import Family
from dreambooth_tools.options.rules import has_pairs, lists_subjects, training_resolutions
from dreambooth_tools.setup.job import Job

MOST_FOLDERS = 30


def describe_folders(photos: Sequence[Photo], args: Args) -> None:
    """Count the photos by folder, so that one that does not belong stands out."""
    groups: dict[tuple[object, Subject], list[Photo]] = {}
    for photo in photos:
        folder = args.dataset_name if photo.opener else Path(photo.name).parent
        groups.setdefault((folder, photo.subject), []).append(photo)
    for (folder, subject), members in itertools.islice(groups.items(), MOST_FOLDERS):
        repeats = subject.repeats * args.repeats
        count = f"{len(members)} x {repeats}" if repeats > 1 else len(members)
        facts = [f"{count} in {as_shown(folder)}"]
        masked = [photo for photo in members if photo.mask]
        if masked:
            facts.append(f"{len(masked)} masked")
        if lists_subjects(args):
            facts.append(f"of {subject.prompt!r}")
        if subject.classes:
            facts.append(f"beside {', '.join(its_class.folder for its_class in subject.classes)}")
        say(f"    {', '.join(facts)}")
    if len(groups) > MOST_FOLDERS:
        say(f"    and the rest in {len(groups) - MOST_FOLDERS} more folders")


def describe_data(job: Job) -> None:
    args = job.args
    captioned = [photo for photo in job.photos if photo.caption]
    data = f"{len(job.photos)} {'pairs' if has_pairs(args) else 'photos'} ({len(captioned)} with captions)"
    class_images = len(job.class_photos) + len(job.data.missing_class_images)
    if class_images:
        data += f" and {class_images} class images"
    sizes = args.aspect_ratio_buckets or format_first_few(training_resolutions(args))
    say(f"  data: {data}, at {sizes} px")
    describe_folders(job.photos, args)


def describe_job(job: Job) -> None:
    args = job.args
    accelerator = job.accelerator
    method = "all weights" if args.full_finetune else f"a LoRA of rank {args.rank} and alpha {args.lora_alpha:g}"
    prompts = ", ".join(repr(prompt) for prompt in trigger_prompts(job.photos))
    say(f"Training {method} for {prompts}, with seed {args.seed}")
    say(f"  base: {args.pretrained_model_name_or_path} ({job.family.pipeline})")
    describe_data(job)
    length = f"{job.plan.steps}, {job.plan.steps_per_epoch} to an epoch"
    batch = f"batch {args.train_batch_size} x accumulation {args.gradient_accumulation_steps}"
    say(f"  steps: {length}; {batch} x processes {accelerator.num_processes}")
    say(f"  device: {accelerator.device.type}, mixed precision: {accelerator.mixed_precision}")
    if platform.system() == "Windows" and "ACCELERATE_DYNAMO_BACKEND" in os.environ:  # which the launcher sets
        say("  On Windows the launcher kills the run at Ctrl-C. To have it save first, start it with python instead.")
    for part, spec in job.optimizer_specs.items():
        settings = ", ".join(f"{key}={value}" for key, value in spec.settings.items())
        warmup = f", {spec.schedule.warmup:g} steps of warm-up" if spec.schedule.warmup else ""
        say(f"  {part}: {spec.name}({settings}), {spec.schedule.name} schedule{warmup}")
    if args.clip_skip:
        in_a1111 = job.family.clip_layer + args.clip_skip
        say(f"  --clip_skip {args.clip_skip} is diffusers' count: it is {in_a1111} in sd-scripts and A1111")
    say_notes()


def describe_prediction(family: Family) -> None:
    config = family.scheduler.config
    prediction = "the flow's velocity" if family.flow_matching else config.get("prediction_type", "epsilon")
    if config.get("rescale_betas_zero_snr"):
        prediction += ", with zero terminal SNR"
    if "prediction_type" in family.args.settled_values:
        note(f"found: the base predicts {family.args.prediction_type}, by its output. Its file does not tell")
    say(f"  predicts: {prediction}")


def describe_prompts(examples: Sequence[Example], job: Job) -> None:
    """One prompt of each kind, as the text encoder will get it. The run will train on `examples`."""
    prompts: dict[str, str] = {}
    for example in sorted(examples, key=lambda each: each.prompt == each.view.photo.subject.class_prompt):
        photo = example.view.photo
        if example.preserves_class:
            prompts.setdefault("keeping the class", example.prompt)
        elif example.is_class:
            prompts.setdefault("a class image", example.prompt)
        elif example.prompt:
            prompts.setdefault(
                "the bare prompt" if example.prompt == photo.subject.prompt else "a caption", example.prompt
            )
    for example in job.validation.held_out[:1]:
        prompts["a held-out photo"] = example.prompt
    for sample in job.validation.samples:
        is_class = any(sample.prompt == subject.class_prompt for subject in job.data.subjects)
        prompts.setdefault("a sample of the class" if is_class else "a sample", sample.prompt)
    words = sorted({word for subject in job.data.subjects for word in subject.trigger_words})
    say(
        f"  prompts, with the trigger words {', '.join(words)}:" if words and not has_pairs(job.args) else "  prompts:"
    )
    for kind, prompt in prompts.items():
        say(f"    {kind}: {prompt!r}")


def say_nothing_to_do(job: Job) -> None:
    finished = f"{job.args.output_dir} holds this run, finished at step {job.plan.steps}"
    say(f"Nothing to do: {finished}. To go on, raise --max_train_steps.")
