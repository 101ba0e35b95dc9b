"""The steps from a job to a run, which the script's `build_run` takes in turn, and the opening summary."""

import gc
import itertools
import json
import os
import platform
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from dreambooth_tools.adapters.export import try_export
from dreambooth_tools.adapters.model import TrainedModel
from dreambooth_tools.adapters.reading import add_training_adapter
from dreambooth_tools.adapters.shapes import HEADER_KEY, shapes_of
from dreambooth_tools.cache.disk import record_encoders
from dreambooth_tools.cache.encoded import Cache
from dreambooth_tools.cli.job import Job
from dreambooth_tools.data.images import Photo
from dreambooth_tools.data.options import DataOptions
from dreambooth_tools.data.subjects import WORD, Subject, words_of
from dreambooth_tools.data.tags import captions_of, split_kept_tags, without_marks
from dreambooth_tools.data.training_set import TrainingSet, any_caption, trigger_prompts, with_trigger_in_front
from dreambooth_tools.data.views import Example
from dreambooth_tools.memory.checkpointing import compile_blocks, mark_modulation_layers
from dreambooth_tools.memory.fused import fuse_lora_layers
from dreambooth_tools.memory.plan import MemoryLog, MemoryOptions
from dreambooth_tools.models.families.base import Family
from dreambooth_tools.models.loading import load_family
from dreambooth_tools.sampling.sampler import generate_class_images
from dreambooth_tools.training.joint import make_joint_optimizer
from dreambooth_tools.training.optimizers import OptimizerOptions
from dreambooth_tools.training.run import LoopOptions, Run
from dreambooth_tools.training.state import Weights
from dreambooth_tools.training.stopping import earliest_end, how_to_go_on
from dreambooth_tools.training.validation import Validation
from dreambooth_tools.utils.basics import TEXT_PARTS, split_commas, unique
from dreambooth_tools.utils.console import as_shown, counted, format_first_few, note, say, say_notes
from dreambooth_tools.utils.devices import release_memory
from dreambooth_tools.utils.errors import UserError

MOST_FOLDERS = 30


def freeze_imports(job: Job) -> None:
    """Keep the imported modules out of garbage collections, each of which would take half a second to walk them.

    Nothing that exists by now is ever collected, so this is for a command, and not for a notebook.
    """
    import diffusers

    getattr(diffusers, job.family.pipeline)
    gc.freeze()


def does_something(hook: Callable[..., None]) -> bool:
    """False for a hook that is still the script's empty one."""
    code = getattr(hook, "__code__", None)
    return code is None or bool(code.co_names or code.co_freevars)


def postponed_components(job: Job) -> list[str]:
    """The encoders whose work the disk cache may hold, and which are therefore loaded only once they are needed."""
    hook_may_read_them = does_something(job.hooks.add_trainable_parameters)
    if not job.args.disk_cache_dir or job.args.full_finetune or hook_may_read_them:
        return []
    trained = job.family.clip_names if job.args.train_text_encoder else ()
    return [name for name in job.source.component_names if name.startswith(TEXT_PARTS) and name not in trained]


def load_base(job: Job) -> Family:
    """Load the base, and have it generate this process's share of the missing class images."""
    accelerator = job.accelerator
    memory = MemoryOptions.of(job.args)
    log = MemoryLog(job.hooks.memory_meter if memory.dry_run or memory.gpu_memory_gb else None, accelerator.device)
    options = job.source.options
    missing = list(job.data.missing_class_images)
    paths = missing[accelerator.process_index :: accelerator.num_processes]
    accelerator.wait_for_everyone()  # all have counted before any generates

    load = partial(load_family, job.source, job.args, log=log, postponed=postponed_components(job))
    family = load(options.class_image_dtype if paths else options.dtype)
    if paths:
        generate_class_images(family, job.data, paths, job.args.seed)
    if family.dtype != options.dtype:  # a cast would leave the weights rounded
        del family
        release_memory()
        family = load(options.dtype)
    accelerator.wait_for_everyone()
    if not (memory.dry_run or all(path.exists() for path in missing)):
        raise UserError("Some class images were generated on another machine. Put --class_data_dir on a shared disk.")

    if job.args.disk_cache_dir:
        record_encoders(family)
    describe_prediction(family, job.findings.settled_values | family.found)
    return family


def all_class_photos(job: Job) -> list[Photo]:
    """The class images, now that the missing ones have been generated."""
    data = job.data
    if job.args.dry_run:  # it has generated none, so a photo takes their place
        classes = unique(data.missing_class_images.values())
        return data.class_photos + [replace(data.photos[0], subject=its_class, caption="") for its_class in classes]
    return data.with_class_images().class_photos if data.missing_class_images else data.class_photos


def header_of(job: Job) -> dict[str, str]:
    """The settings under the names that A1111 and Civitai read, and the shapes of the base's layers."""
    args = job.args
    first, *_ = job.optimizer_specs.values()
    rates = {part: spec.settings.get("lr") for part, spec in job.optimizer_specs.items()}
    settings = {
        "ss_optimizer": first.name,
        "ss_learning_rate": first.settings.get("lr"),
        "ss_unet_lr": rates.get("denoiser"),
        "ss_text_encoder_lr": rates.get("text_encoder"),
        "ss_lr_scheduler": first.schedule.name,
        "ss_total_batch_size": job.plan.photos_per_step,
        "ss_resolution": (args.resolution, args.resolution),
        "ss_num_train_images": len(job.photos),
        "ss_mixed_precision": args.mixed_precision,
        "ss_noise_offset": args.noise_offset or None,
        "ss_min_snr_gamma": args.snr_gamma,
        "ss_seed": args.seed,
    }
    with suppress(OSError, UserError):  # a base without its encoders' configs trains all the same
        settings[HEADER_KEY] = json.dumps(shapes_of(job.source))
    if args.share_caption_tags:
        texts = [without_marks(captions_of(photo)[0]) or photo.subject.prompt for photo in job.photos]
        tags = Counter(tag for text in texts for tag in split_commas([text]))
        settings["ss_tag_frequency"] = json.dumps({"subject": Counter(trigger_prompts(job.photos)) | tags})
    return {key: str(value) for key, value in settings.items() if value is not None}


def finish_model(model: TrainedModel, job: Job) -> None:
    """With the adapters in place: call the hook, load --init_lora, try the export, and apply the speed options."""
    family = model.family
    plan = family.memory
    options = plan.given
    add_training_adapter(family, job.training_adapter)
    job.hooks.add_trainable_parameters(model)
    model.collect_trainable()
    model.load_lora(job.init_lora)
    model.header = header_of(job)
    if not options.full_finetune:
        model.exported_names = try_export(model, job.hooks.export_files)

    if options.tuned_layers and not (options.compile or model.encoder_names):
        mark_modulation_layers(family.denoiser, family.modulation)
    plan.set_swapping()
    plan.set_checkpointing(options)
    for denoiser in family.denoisers:
        if options.compile:
            compile_blocks(denoiser, options.compile_mode)
        elif options.tuned_layers:
            fuse_lora_layers(denoiser, family.dtype)
    if options.uses_cuda_graphs:
        for parameter in model.trainable().values():
            parameter.register_hook(torch.clone)  # a graph's next replay overwrites the gradient that it has given


def place_model(model: TrainedModel) -> None:
    """Bring the model to the device. Under a budget only what trains comes now, since the whole may not fit."""
    device = model.family.device
    if not model.family.memory.budget:
        model.place_on_device()
        return
    for parameter in model.trainable().values():
        parameter.data = parameter.to(device)


def make_run(job: Job, model: TrainedModel, dataset: Any, objective: Any, cache: Cache) -> Run:
    """Place the model, and give it its optimizer. `dataset` and `objective` are the script's."""
    place_model(model)
    options = LoopOptions.of(job.args)
    job.findings.settled_values |= model.family.found
    return job.hooks.run_class(
        args=job.args,
        options=options,
        config=job.config,
        hooks=job.hooks,
        accelerator=job.accelerator,
        plan=job.plan,
        output=job.output,
        data=job.data,
        sampling=job.validation.options,
        dataset=dataset,
        objective=objective,
        cache=cache,
        model=model,
        weights=Weights(model.trainable(), options.ema_decay),
        optimizer=make_joint_optimizer(
            model, job.optimizer_specs, OptimizerOptions.of(job.args), job.plan, job.accelerator
        ),
        progress=job.progress,
        identity=job.identity,
        findings=job.findings,
    )


# ---- Captions that are longer than the text encoder reads. Only the loaded tokenizer can tell


def reaches_encoder(text: str, subject: Subject, family: Family) -> bool:
    """Whether the trigger stands in the part of a text that the encoder reads."""
    lacking = subject.trigger_words
    for word in WORD.finditer(text):
        lacking -= words_of(word[0])
        if not lacking:
            return family.spare_tokens(text[: word.end()]) >= 0
    return False


def may_lose_trigger(caption: str, subject: Subject, family: Family, options: DataOptions) -> bool:
    """Whether the trigger can fall beyond the limit, in any arrangement of a caption."""
    text = caption or subject.prompt
    if family.spare_tokens(without_marks(text)) >= 0:
        return False
    if caption and options.varies_tags:
        text = ", ".join(split_kept_tags(text, subject, options)[0])
    return not reaches_encoder(without_marks(text), subject, family)


def fit_captions(data: TrainingSet, family: Family) -> list[Photo]:
    """Have the encoder read as much of the captions as it can, and the trigger in any case."""
    photos = data.photos
    options = data.options
    texts = [without_marks(caption) or photo.subject.prompt for photo in photos for caption in captions_of(photo)]
    is_too_long = any(family.spare_tokens(text) < 0 for text in texts)
    if is_too_long:
        family.read_long_prompts()
    if "tokenizer_max_length" in family.found:
        note(f"added: --tokenizer_max_length {family.options.tokenizer_max_length}, since some captions are long")
    if not (is_too_long and options.prepend_trigger):
        return photos

    is_at_risk = partial(may_lose_trigger, family=family, options=options)
    at_risk = [photo for photo in photos if any_caption(photo, is_at_risk)]
    moved = {photo: with_trigger_in_front(photo, is_at_risk, options) for photo in at_risk}
    for photo, with_trigger in moved.items():
        if not photo.caption or any_caption(with_trigger, is_at_risk):
            problem = f"The text encoder's limit cuts the trigger off {photo.subject.prompt!r}"
            remedy = "Shorten that prompt, name its trigger words with --trigger"
            raise UserError(f"{problem}. {remedy}, or raise --tokenizer_max_length or --max_sequence_length.")
    if moved:
        names = [photo.name for photo in moved]
        note(f"added: the trigger, in front of {counted(names, 'long caption')} that could lose it", names)
    return [moved.get(photo, photo) for photo in photos]


# ---- The opening summary


def describe_folders(photos: Sequence[Photo], options: DataOptions) -> None:
    """Count the photos by folder, so that one that does not belong stands out. A single folder needs no line."""
    groups: dict[tuple[object, Subject], list[Photo]] = {}
    for photo in photos:
        folder = options.dataset_name if photo.opener else Path(photo.name).parent
        groups.setdefault((folder, photo.subject), []).append(photo)
    for (place, subject), members in itertools.islice(groups.items(), MOST_FOLDERS):
        repeats = subject.repeats * options.repeats
        count = f"{len(members)} x {repeats}" if repeats > 1 else len(members)
        facts = [f"{count} in {as_shown(place)}"]
        masked = [photo for photo in members if photo.mask]
        if masked:
            facts.append(f"{len(masked)} masked")
        if options.lists_subjects:
            facts.append(f"of {subject.prompt!r}")
        if subject.classes:
            facts.append(f"beside {', '.join(its_class.folder for its_class in subject.classes)}")
        is_the_given_one = len(groups) == 1 and place in (subject.root, options.dataset_name)
        if facts[1:] or repeats > 1 or not is_the_given_one:
            say(f"    {', '.join(facts)}")
    if len(groups) > MOST_FOLDERS:
        say(f"    and the rest in {len(groups) - MOST_FOLDERS} more folders")


def describe_data(data: TrainingSet) -> None:
    options = data.options
    captioned = [photo for photo in data.photos if photo.caption]
    text = f"{len(data.photos)} {'pairs' if options.has_pairs else 'photos'} ({len(captioned)} with captions)"
    class_images = len(data.class_photos) + len(data.missing_class_images)
    if class_images:
        text += f" and {class_images} class images"
    say(f"  data: {text}, at {options.aspect_ratio_buckets or format_first_few(options.training_resolutions)} px")
    describe_folders(data.photos, options)


def describe_samples(validation: Validation) -> None:
    samples = validation.samples
    if not samples:
        return
    ways = unique(f"{sample.steps} steps at guidance {sample.guidance_scale:g}" for sample in samples)
    when = f"every {validation.interval} steps" if validation.options.validation_prompt else "at the end"
    pictures = f"{validation.options.num_validation_images} of each of {counted(samples, 'prompt')}"
    say(f"  samples: {pictures}, {when}, in {format_first_few(ways)}")
    for line in validation.scorer.summary if validation.scorer else []:
        say(f"  scores: {line}")


def describe_job(job: Job) -> None:
    args = job.args
    accelerator = job.accelerator
    method = "all weights" if args.full_finetune else f"a LoRA of rank {args.rank} and alpha {args.lora_alpha:g}"
    if args.adapter == "lokr":
        method = "a LoKr of full rank" if args.lokr_full_rank else method.replace("LoRA", "LoKr")
    prompts = ", ".join(repr(prompt) for prompt in trigger_prompts(job.photos))
    preset = (
        f" and --preset {args.preset}, whose values are in config.yaml" if args.preset and not args.dry_run else ""
    )
    say(f"Training {method} for {prompts}, with seed {args.seed}{preset}")
    say(f"  base: {args.pretrained_model_name_or_path} ({job.family.pipeline})")
    describe_data(job.data)
    length = f"{job.plan.steps}, {job.plan.steps_per_epoch} to an epoch"
    if earliest_end(job.validation) < job.plan.steps:
        length = f"until the likeness levels off, from {earliest_end(job.validation)} to {length}"
    batch = f"batch {args.train_batch_size} x accumulation {args.gradient_accumulation_steps}"
    device = f"device: {accelerator.device.type}, mixed precision: {accelerator.mixed_precision}"
    say(f"  steps: {length}; {batch} x processes {accelerator.num_processes}; {device}")
    if platform.system() == "Windows" and "ACCELERATE_DYNAMO_BACKEND" in os.environ:  # which the launcher sets
        say("  On Windows the launcher kills the run at Ctrl-C. To have it save first, start it with python instead.")
    for part, spec in job.optimizer_specs.items():
        settings = ", ".join(f"{key}={value}" for key, value in spec.settings.items())
        warmup = f", {spec.schedule.warmup:g} steps of warm-up" if spec.schedule.warmup else ""
        say(f"  {part}: {spec.name}({settings}), {spec.schedule.name} schedule{warmup}")
    if args.experts:
        turns = f"both, in turns of {args.expert_steps} steps" if args.experts == "both" else f"{args.experts} noise"
        say(f"  experts: {turns}")
    describe_samples(job.validation)
    if args.clip_skip:
        in_a1111 = job.family.clip_layer + args.clip_skip
        say(f"  --clip_skip {args.clip_skip} is diffusers' count: it is {in_a1111} in sd-scripts and A1111")
    say_notes()


def describe_prediction(family: Family, found: dict[str, Any]) -> None:
    """Only what is not the usual of its kind of model."""
    config = family.scheduler.config
    if "prediction_type" in found:
        note(f"found: the base predicts {found['prediction_type']}, by its output. Its file does not tell")
    prediction = config.get("prediction_type", "epsilon")
    if config.get("rescale_betas_zero_snr"):
        prediction += ", with zero terminal SNR"
    if not family.flow_matching and (prediction != "epsilon" or family.source.is_single_file):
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
        f"  prompts, with the trigger words {', '.join(words)}:"
        if words and not job.data.options.has_pairs
        else "  prompts:"
    )
    for kind, prompt in prompts.items():
        say(f"    {kind}: {prompt!r}")


def say_nothing_to_do(job: Job) -> None:
    finished = f"{job.args.output_dir} holds this run, finished at step {job.plan.steps}"
    say(f"Nothing to do: {finished}. {how_to_go_on(job.plan)}")
