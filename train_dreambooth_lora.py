#!/usr/bin/env python
"""Teach a diffusion model a subject from a few photos (DreamBooth), and save what it learnt as a LoRA.

    accelerate launch train_dreambooth_lora.py --instance_data_dir photos --instance_prompt "a photo of sks dog" \\
        --pretrained_model_name_or_path stable-diffusion-v1-5/stable-diffusion-v1-5 --preset subject
    python train_dreambooth_lora.py --config lora-dreambooth-model/config.yaml --resume_from_checkpoint latest

This file is the recipe, and the package dreambooth_tools holds the parts that a recipe leaves alone. One rule ties
them together: a training example (photo, crop, prompt, time, noise) is a pure function of the seed and its position in
the run. That is why a resume is exact, why sampling cannot disturb training, and why the cache knows what to encode.

    To change                            Edit                                  In the section
    the loss                             compute_loss                          The algorithm
    what trains, or more in the loop     the hooks                             The algorithm
    a model family                       a subclass of Family, FAMILIES        The algorithm
    a flag                               build_parser                          Options
    what a step sees                     DreamBoothDataset, collate_fn         Data
    how a prompt is encoded              encode_prompt                         Data
    another input, cached for each crop  encode_extras                         Data
    the time, the noise or its weight    DDPM, FlowMatching                    Objectives
    the adapter, or its layers           add_adapters, find_targets            Adapter
    the files that are exported          export_files, loading_the_result      Adapter
    which checkpoints are kept           save_checkpoint                       Checkpoints and validation
    validation, or which step is best    log_validation, merit                 Checkpoints and validation
    when a run stops early               has_levelled_off                      Checkpoints and validation
"""

from __future__ import annotations

import argparse
import itertools
import json
import math
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import NormalDist, fmean
from typing import Any, Self

try:
    import dreambooth_tools  # noqa: F401
except ModuleNotFoundError:
    sys.exit("Error: This script needs the package dreambooth_tools. Run `pip install .` in the script's repository.")

import psutil
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from dreambooth_tools import adapters, convert, data, memory, reports, training, utils
from dreambooth_tools.adapters import TrainedModel, lora_strength, serialize
from dreambooth_tools.cache import Cache, LoadedImages, fill_cache, find_workload
from dreambooth_tools.cli import Job, building, check_job, check_machine_for, check_unseen_photos, flags
from dreambooth_tools.data import DataOptions, Example, Photo, PromptKey, Subject, View
from dreambooth_tools.models import BUILT_IN_FAMILIES, Family, Sample, StableDiffusion  # noqa: F401
from dreambooth_tools.training import (  # noqa: F401
    CHECKPOINT_FORMAT,
    LossOptions,
    Plan,
    Progress,
    Run,
    Validation,
    load_checkpoint,
    mean_of_each,
    per_example,
    read_checkpoint,
)
from dreambooth_tools.utils import (
    Args,
    Parser,
    Size,
    Tensors,
    UserError,
    hash_of,
    progress_bar,
    release_memory,
    uniform,
)
from dreambooth_tools.utils.flags import AMOUNT, COUNT, FRACTION, POSITIVE, REAL, SHARE, WHOLE, path_text, up_to

# =====================================================================================================================
# The algorithm
# =====================================================================================================================

FAMILIES: list[type[Family]] = list(BUILT_IN_FAMILIES)


def compute_loss(model: nn.Module, objective: Objective, batch: Batch) -> Tensor:
    """Each example's loss, as (batch,): DreamBooth's equation 2 (Ruiz et al. 2023).

    Class images are examples like any other, which the caller weighs. For a term of your own, the options are in
    `batch.args` and the base model in `batch.family`, and whatever you put in `batch.metrics` is logged.
    """
    # DDPM:           noisy = sqrt(a) latents + sqrt(1 - a) noise,  and the target is the noise or the velocity.
    # Flow matching:  noisy = (1 - time) latents + time noise,      and the target is noise - latents.
    noisy, target, weight = objective.add_noise(batch.latents, batch.noise, batch.time)
    prediction = model(noisy, batch.time, batch.text, batch.examples)  # shaped like the latents, and in fp32
    error = LossOptions.of(batch.args).error_of(prediction - target, batch.time, objective)  # by default, its square
    return weight * mean_of_each(batch.mask * error)


def preservation_loss(model: nn.Module, objective: Objective, batch: Batch) -> Tensor:
    """How far the LoRA moves the prediction for the class. The batch is the photos', under their class's prompt."""
    noisy, _, _ = objective.add_noise(batch.latents, batch.noise, batch.time)
    with torch.no_grad(), lora_strength(model, 0):
        base_prediction = model(noisy, batch.time, batch.text, batch.examples)
    prediction = model(noisy, batch.time, batch.text, batch.examples)
    losses = mean_of_each((prediction - base_prediction) ** 2)
    batch.metrics["preservation_loss"] = losses
    return losses


def motion_loss(model: nn.Module, objective: Objective, batch: Batch) -> Tensor:
    """How far the LoRA alters the amount of change from frame to frame. What it is that moves, it is free to learn.

    The batch is of the base's own clips, as (batch, channels, frames, height, width), under the photos' prompts.
    """
    noisy, _, _ = objective.add_noise(batch.latents, batch.noise, batch.time)

    def predicted_motion() -> Tensor:
        clips = objective.predict_clean(noisy, model(noisy, batch.time, batch.text, batch.examples), batch.time)
        return (clips.diff(dim=2).square().mean(dim=1) + 1e-6).sqrt()

    with torch.no_grad(), lora_strength(model, 0):
        base_motion = predicted_motion()
    lost = base_motion - predicted_motion()
    losses = mean_of_each(F.leaky_relu(lost, 0.3) ** 2)  # a gain counts less, since the subject may have more contrast
    batch.metrics["motion_loss"] = losses
    return losses


def pass_losses(model: nn.Module, objective: Objective, batch: Batch) -> Tensor:
    """Each example's loss. Those that preserve the class have a pass of their own, or come last in the photos'."""
    if batch.examples[0].clip is not None:
        return motion_loss(model, objective, batch)
    count = sum(not example.preserves_class for example in batch.examples)
    if count == len(batch.examples):
        return compute_loss(model, objective, batch)
    if count == 0:
        return preservation_loss(model, objective, batch)
    return training.in_one_forward_pass(
        model,
        lambda shared: compute_loss(shared, objective, batch[:count]),
        lambda shared: preservation_loss(shared, objective, batch[count:]),
    )


def train_step(run: Run, model: nn.Module, passes: Iterator[training.Pass], log: training.StepLog) -> dict[str, Any]:
    """Run forward and backward over one step's micro-batches, clip, and update the weights. Returns the metrics."""
    args = run.args
    accelerator = run.accelerator
    optimizer = run.optimizer
    photos = args.train_batch_size * args.gradient_accumulation_steps

    for examples, images in training.next_step(run, passes):
        batch = collate_fn(examples, images, run.cache, run.objective)
        torch.manual_seed(hash_of(examples[0].seed, "dropout"))
        photos_per_pass = photos / accelerator.gradient_accumulation_steps
        with accelerator.accumulate(model):  # the processes share their gradients on the last pass only
            losses = pass_losses(model, run.objective, batch) / photos_per_pass
            loss = (losses * batch.weight).sum()  # the photos' mean, plus the weighted mean of each other kind
            accelerator.backward(loss)
        log.add(batch, losses)

    training.share_other_gradients(run)  # of what a hook has added
    optimizer.scaler.unscale_(optimizer)  # the scaler does nothing outside fp16
    grad_norm = nn.utils.clip_grad_norm_(run.weights.parameters.values(), args.max_grad_norm or math.inf)
    metrics = log.read(grad_norm)  # the step's one wait for the GPU
    has_overflowed = metrics["grad_norm"] is None

    with log.atomic_update(metrics):  # a save on a signal waits for the end of this block
        rates = optimizer.set_rates(run.progress.step)
        if not has_overflowed:
            optimizer.step()
        optimizer.scaler.update()
        optimizer.zero_grad()
        run.progress.step += 1
        run.progress.position += run.plan.photos_per_step
        run.weights.update_average(run.progress.step)
        metrics |= log.rates_and_time(rates)
        with memory.editable_weights(run.model, run.family.placement):
            after_step(run, metrics)
    return metrics


def train(run: Run, validation: Validation, signals: training.SaveOnSignal) -> None:
    """The loop over optimizer steps. An epoch is only a count of them."""
    model = training.prepare_model(run)
    passes = training.Passes(run)
    with memory.editable_weights(run.model, run.family.placement):  # wherever the memory options have put them
        before_training(run)
    training.check_nothing_was_unfrozen(run)

    def one_step() -> dict[str, Any]:
        log = training.StepLog(run, signals, validation.is_scored(run.progress.step + 1))
        return train_step(run, model, passes, log)

    label = "Steps (at most)" if run.plan.may_end_early else "Steps"
    with progress_bar(label, initial=run.progress.step, total=run.plan.steps, mininterval=0, miniters=1) as bar:
        while run.progress.step < run.plan.steps:
            training.export_step(run, validation.is_due(run.progress.step))
            log_validation(run, validation)
            if training.shorten_if_learnt(run, validation, has_levelled_off):  # under --early_stopping
                passes.restart()
                bar.total = run.plan.steps
                bar.set_description_str("Steps")
            metrics = training.step_that_fits(run, passes, one_step)  # redone more frugally if the GPU fills up
            bar.set_postfix(loss=f"{metrics['loss']:.4f}", lr=f"{metrics['lr']:.2e}", refresh=False)
            bar.update()
            if run.progress.step % run.args.checkpointing_steps == 0:
                training.save_on_main_process(save_checkpoint, run)

    training.save_on_main_process(training.export_result, run)  # before the last samples, which may find no room
    training.export_step(run, validation.is_due(run.progress.step))
    log_validation(run, validation)


def build_run(job: Job) -> Run:
    """Load the base model, add the LoRA, encode the prompts and photos, and restore a checkpoint."""
    args = job.args
    family = building.load_base(job)  # which also generates the missing class images
    objective = FlowMatching(args, family) if family.flow_matching else DDPM(args, family)

    model = TrainedModel(family, data.trigger_prompts(job.photos))
    add_adapters(model, args)
    building.finish_model(model, job)

    photos = building.fit_captions(job.data, family)
    dataset = DreamBoothDataset(args, photos, building.all_class_photos(job), job.buckets)
    process = job.accelerator.process_index
    batches = dataset.remaining_batches(job.progress, job.plan, process, job.accelerator.num_processes)
    workload = find_workload(family, batches, dataset.all_prompts(), may_change=job.plan.may_end_early)
    building.describe_prompts(workload.examples, job)
    cache = Cache(family, encode_prompt, encode_extras)
    clips = training.plan_clips(photos, family)  # for motion preservation. Trial passes need only their shape
    cache.clips = [family.blank_clip(clip) for clip in clips]
    fill_cache(cache, workload, job.validation.held_out, job.validation.samples + clips, precompute_prompts)

    run = building.make_run(job, model, dataset, objective, cache)
    utils.say_notes()
    training.fit_run(run, job.validation, trial_pass)  # chooses what swaps and what is recomputed
    if job.checkpoint:
        load_checkpoint(job.checkpoint, run)
    training.try_sampling(run, job.validation, trial_pass)
    training.generate_clips(run, clips)
    return run


def trial_pass(run: Run, examples: list[Example]) -> None:
    """One forward and backward pass, for --gpu_memory_gb and --dry_run to measure. Its gradients are discarded."""
    batch = collate_fn(*run.cache.load_missing(examples), run.cache, run.objective)
    pass_losses(run.model, run.objective, batch).sum().backward()


def run_job(job: Job, is_command: bool) -> Run:
    """Train, and write the results into the output folder."""
    accelerator = job.accelerator
    with job.occupying_folder(), memory.advice_on_memory(job.args.gpu_memory_gb):
        repo_id = reports.create_repo(job.output.options, accelerator)
        with job.tracking():
            building.describe_job(job)
            run = build_run(job)
            training.take_over_folder(run, job.has_ended)
            reports.prepare_card(run)
            with training.SaveOnSignal(run, save_checkpoint, exits=is_command) as signals:
                with TorchTracemalloc(accelerator.device) as usage:
                    train(run, job.validation, signals)
                utils.say(usage.report())
                reports.write_reports(run, job.validation)
                accelerator.wait_for_everyone()
            reports.finish(run, repo_id)  # uploads, and says how to use the result
    return run


@utils.repeatable
@utils.bars_on_stdout()
def main(args: argparse.Namespace, is_command: bool = False) -> Run:
    """Train with these options. Ctrl-C saves, and then raises KeyboardInterrupt or, in the command, exits."""
    hooks = training.Hooks(
        families=FAMILIES,
        view_class=View,
        run_class=Run,
        memory_meter=TorchTracemalloc,
        before_load=before_load,
        add_trainable_parameters=add_trainable_parameters,
        find_targets=find_targets,
        export_files=export_files,
        loading_the_result=loading_the_result,
        read_checkpoint=read_checkpoint,
    )
    job = check_job(build_parser().reparse(args), hooks)  # finds every mistake that needs no model
    check_unseen_photos(job, DreamBoothDataset(job.args, job.photos, [], job.buckets))
    if is_command:
        building.freeze_imports(job)

    if job.is_finished:
        building.say_nothing_to_do(job)
        if is_command:
            job.accelerator.end_training()
            sys.exit(0)
        run = build_run(job)  # a program still gets the finished run
    else:
        check_machine_for(job)  # before the base model is downloaded
        if job.args.dry_run:
            building.describe_job(job)
            run = build_run(job)
            training.dry_run(run, job.validation, trial_pass)
        else:
            run = run_job(job, is_command)
    job.accelerator.end_training()
    return run


def cli() -> None:
    """The command: a mistake ends it with one line and no traceback."""
    others = "--gradient_checkpointing, or a lower --train_batch_size, --sample_batch_size or --resolution."
    with utils.errors_in_one_line(f"Try --gpu_memory_gb auto, {others}", f"Try a lower --cache_budget_gb, {others}"):
        main(parse_args(), is_command=True)


# The hooks. Fill them in, or replace them from a program of your own that imports this file and calls `cli`.


def add_flags(parser: Parser) -> None:
    """Hook: declare flags of your own, as `build_parser` does. They are checked and recorded like any other."""


def before_load(args: Args) -> None:
    """Hook: the options are complete, and nothing is loaded. Only here can they change, as if the user had."""


def add_trainable_parameters(model: TrainedModel) -> None:
    """Hook: attach or unfreeze parameters, in the denoiser or in any text encoder of `model.family.pipe`.

    Whatever then requires a gradient is optimised, saved and resumed. `model.optimise_apart` gives it its own rate.
    """


def before_training(run: Run) -> None:
    """Hook: everything is built or restored, and the loop is about to start."""


def after_step(run: Run, metrics: dict[str, float]) -> None:
    """Hook: the optimizer has stepped. What is added to `metrics` is logged. Be quick: a save on a signal waits."""


# =====================================================================================================================
# Options
# =====================================================================================================================


def parse_args(argv: Sequence[str] | None = None) -> Args:
    """The defaults, overridden by --config, overridden by the command line. Either may be another trainer's."""
    return convert.parse_options(build_parser(), argv, FAMILIES)


def build_parser() -> Parser:
    """The flags of diffusers' script and those that this file reads. The library's packages declare the others.

    Each is add(flag, type or choices, default, help, rules), and `Flag` explains the rules. A default of None often
    means that it depends on the model family or on other flags.
    """
    parser = Parser(flags.QUICK_START, flags.USAGE)

    add = parser.section("Model")
    add(
        "--pretrained_model_name_or_path",
        path_text,
        None,
        "The base model: a Hub id, a folder, or the path or Hub address of a .safetensors file.",
        refused=flags.BASE_IS_MISSING,
        resume="tolerate",
    )
    add("--revision", str, None, "The base model's branch, tag or commit.", idle=flags.LOCAL_MODEL, resume="tolerate")
    add(
        "--variant",
        str,
        None,
        "The base model's files, such as fp16; '' for the plain ones.",
        idle=flags.SINGLE_FILE,
        resume="tolerate",
    )
    add("--tokenizer_name", path_text, None, "A tokenizer to use in place of the base model's first.")
    add("--tokenizer_max_length", up_to(8192), None, "A prompt's length in tokens: 77, or up to 225 for SD.")
    add("--text_encoder_use_attention_mask", bool, False, "Hide padding from the text encoder (SD; IF always does).")
    add("--class_labels_conditioning", ["timesteps"], None, "What IF stage II gets as labels; always the timesteps.")

    add = parser.section("Photos and captions")
    filters = [mode.name.lower() for mode in Image.Resampling]
    add(
        "--instance_data_dir",
        path_text,
        None,
        "The folder or ZIP of the subject's photos.",
        excludes=flags.OTHER_PHOTO_SOURCES,
        refused=flags.PHOTOS_ARE_MISSING,
        resume="tolerate",
    )
    add(
        "--instance_prompt",
        str,
        None,
        "Names the subject with a trigger word, or names the edit. It is the caption of the photos that have none.",
        refused=flags.PROMPT_IS_MISSING,
        idle=flags.SUBJECTS_ARE_LISTED,
    )
    add("--resolution", flags.IMAGE_SIDE, None, "The training size in pixels. Default: 512, or 1024 for SDXL.")
    add("--center_crop", bool, False, "Crop each photo at its centre, and not at random.")
    add(
        "--crop_variants",
        up_to(1000),
        8,
        "How many different random crops each photo has.",
        idle=flags.together_with("center_crop"),
    )
    add("--random_flip", bool, False, "Mirror half of the training examples.")
    add("--caption_dropout", SHARE, 0.0, "The share of the subject's examples that get an empty prompt.")
    add("--bare_prompt_share", SHARE, 0.0, "The share of examples that get --instance_prompt for their caption.")
    add("--image_interpolation_mode", filters, "lanczos", "The filter that resizes the photos.")

    add = parser.section("Keeping the class")
    add("--class_prompt", str, None, "Names the class, such as 'a photo of dog'.", idle=flags.NO_USE_FOR_CLASS)
    add(
        "--output_preservation_weight",
        AMOUNT,
        0.0,
        "Keep the class as the base model draws it, without class images, at this weight. Try 1.",
        needs=[flags.NEEDS_CLASS_PROMPT],
        excludes=["full_finetune"],
    )
    add(
        "--motion_preservation_weight",
        AMOUNT,
        0.0,
        "Keep a video model's motion, on a few short clips that the base generates, at this weight. Try 10.",
        excludes=["full_finetune"],
    )
    add(
        "--output_preservation_interval",
        up_to(100),
        1,
        "Run output and motion preservation on every Nth step only, at N times the weight.",
        idle=flags.NO_PRESERVATION,
    )
    add(
        "--with_prior_preservation",
        bool,
        False,
        "Train on class (regularization) images too, so that the class stays as it was.",
        needs=[flags.NEEDS_CLASS_FOLDER, flags.NEEDS_CLASS_PROMPT],
    )
    no_prior = flags.without("with_prior_preservation")
    add(
        "--class_data_dir",
        path_text,
        None,
        "The folder of class images. Missing ones are generated.",
        idle=no_prior,
        resume="tolerate",
    )
    add("--prior_loss_weight", AMOUNT, 1.0, "The weight of the loss on class images.", idle=flags.NO_CLASS_IMAGES)
    add = parser.section("Keeping the class", idle=flags.NO_GENERATED_CLASS_IMAGES)
    add("--num_class_images", up_to(100_000), 100, "How many class images to train on, for each class.")
    add(
        "--prior_generation_precision",
        ["no", *utils.DTYPES],
        None,
        "The precision for class images. Default: the run's.",
        resume="tolerate",
    )

    add = parser.section("What trains")
    add(
        "--rank",
        up_to(4096),
        4,
        "The LoRA's rank (16 for Qwen-Image 2.1, 32 for Krea 2).",
        idle=flags.NO_RANK,
        resume="refuse",
    )
    add("--lora_dropout", FRACTION, 0.0, "Dropout on the LoRA's input.", idle=flags.NO_LORA)
    add("--train_text_encoder", bool, False, "Train the CLIP text encoders too.", resume="refuse")

    add = parser.section("Length and batch")
    has_steps = flags.together_with("max_train_steps")
    add("--seed", flags.SEED, None, "The run's random seed. Default: a new one, which is printed and saved.")
    add("--max_train_steps", COUNT, None, "The run's length in optimizer steps. Default: 500.", resume="accept")
    add("--num_train_epochs", COUNT, None, "The run's length in epochs.", idle=has_steps, resume="accept")
    add("--train_batch_size", flags.BATCH_SIZE, 4, "The batch size: photos per process and forward pass.")
    add("--gradient_accumulation_steps", flags.BATCH_SIZE, 1, "How many batches make one optimizer step.")

    add = parser.section("Loss")
    schemes = ["none", "logit_normal", "mode", "sigma_sqrt", "cosmap"]
    no_logit_normal = flags.unless("weighting_scheme", "logit_normal")
    add("--noise_offset", AMOUNT, 0.0, "Extra noise per channel, for very dark and bright pictures. Try 0.05.")
    add("--snr_gamma", POSITIVE, None, "Weigh the loss by Min-SNR, for SD, SDXL and IF. Try 5.")
    add(
        "--weighting_scheme",
        schemes,
        None,
        "How flow models' timesteps are drawn or weighed. Default: none, or logit_normal for SD 3.",
    )
    add(
        "--logit_mean", REAL, 0.0, "The mean of logit_normal timesteps. Higher means less noise.", idle=no_logit_normal
    )
    add("--logit_std", POSITIVE, 1.0, "The standard deviation of logit_normal timesteps.", idle=no_logit_normal)
    add(
        "--mode_scale",
        REAL,
        1.29,
        "The scale of --weighting_scheme mode.",
        idle=flags.unless("weighting_scheme", "mode"),
    )
    add("--precondition_outputs", bool, None, "Take the flow loss on the clean image. Default: on for SD3.")
    add(
        "--timestep_shift",
        flags.or_auto(POSITIVE),
        None,
        "Above 1, a flow model trains on noisier timesteps; auto follows the size. Default: its static shift, or 1.",
    )
    add(
        "--low_noise_share",
        FRACTION,
        0.0,
        "Lower a flow model's shift until at least this share of its timesteps is below 500. For faces, try 0.35.",
        excludes=["min_timestep"],
    )

    add = parser.section("Optimizer")
    add(
        "--learning_rate",
        POSITIVE,
        None,
        "The learning rate. Default for AdamW: 1e-4, but 5e-4 for SD and IF, and 3e-4 for Krea 2.",
    )
    add("--scale_lr", bool, False, "Multiply the learning rates by batch size, accumulation and processes.")
    add("--use_8bit_adam", bool, False, "Short for --optimizer adamw8bit.", refused=flags.OTHER_OPTIMIZER)
    add("--adam_beta1", FRACTION, None, "The optimizer's first beta. AdamW's default: 0.9.")
    add("--adam_beta2", FRACTION, None, "The optimizer's second beta. AdamW's default: 0.999.")
    add("--adam_epsilon", POSITIVE, None, "The optimizer's epsilon. AdamW's: 1e-8.", idle=flags.NO_EPSILON)
    add("--adam_weight_decay", AMOUNT, None, "The weight decay. Default for AdamW: 1e-4, or 1e-2 for SD and IF.")
    add("--max_grad_norm", AMOUNT, 1.0, "Clip the gradients' joint norm to this; 0 turns clipping off.")

    add = parser.section("Schedule")
    no_restarts = flags.unless("lr_scheduler", "cosine_with_restarts")
    add("--lr_scheduler", flags.SCHEDULES, "constant", "The schedule of the learning rate.")
    add(
        "--lr_warmup_steps",
        WHOLE,
        None,
        "The learning rate's warm-up in steps. Default: a tenth of the run, up to 500; or 1/50 of --lr_decay_steps.",
        idle=flags.NO_WARMUP,
    )
    add("--lr_num_cycles", flags.or_auto(COUNT), 1, "Cycles of cosine_with_restarts, or auto.", idle=no_restarts)
    add(
        "--lr_power",
        POSITIVE,
        1.0,
        "The polynomial schedule's power.",
        idle=flags.unless("lr_scheduler", "polynomial"),
    )

    add = parser.section("Validation", resume="accept")
    no_epochs = flags.NO_VALIDATION | flags.together_with("validation_steps")
    add(
        "--validation_prompt",
        list,
        None,
        "A prompt for samples during training. It is repeatable, and may end in settings such as ' --n blurry'.",
        nargs=1,
        resume="rescore",
    )
    add("--num_validation_images", up_to(1000), 4, "Samples to draw of each prompt.", idle=flags.NO_SAMPLES)
    add("--validation_epochs", COUNT, 50, "Validate every so many epochs.", idle=no_epochs)
    add(
        "--validation_images",
        list,
        None,
        "Pictures for IF stage II to enlarge.",
        type=path_text,
        idle=flags.NO_SAMPLES,
    )
    add("--sample_batch_size", flags.BATCH_SIZE, 4, "Pictures to draw at once.", idle=flags.NOTHING_GENERATED)

    add = parser.section("Output", resume="accept")
    no_upload = flags.without("push_to_hub")
    add("--output_dir", path_text, "lora-dreambooth-model", "The folder that the LoRA and all else is written to.")
    add("--checkpointing_steps", COUNT, 500, "Save a checkpoint every so many steps.")
    add("--checkpoints_total_limit", COUNT, None, "How many checkpoints to keep. Default: all.")
    add(
        "--resume_from_checkpoint",
        path_text,
        None,
        "Go on from a checkpoint: its name or path, or latest.",
        resume="unrecorded",
    )
    add("--logging_dir", path_text, "logs", "The trackers' folder, within --output_dir.")
    add("--report_to", str, "tensorboard", "The trackers to log to, such as tensorboard,wandb; or all, or none.")
    add(
        "--push_to_hub",
        bool,
        False,
        "Upload the LoRA, its model card and the samples. A new repository is private.",
        resume="deliver",
    )
    add(
        "--hub_model_id",
        str,
        None,
        "The Hub repository to upload to. Default: the name of --output_dir.",
        idle=no_upload,
        resume="deliver",
    )
    add(
        "--hub_token",
        str,
        None,
        "A Hub token. Prefer HF_TOKEN: a failed launch prints its command line.",
        resume="unrecorded",
    )

    add = parser.section("Speed and memory", resume="tolerate")
    add("--mixed_precision", ["no", "fp16", "bf16"], None, "The precision to train in. Default: accelerate's.")
    add("--allow_tf32", bool, False, "Allow TF32 matrix products on NVIDIA GPUs.", idle=flags.NO_NVIDIA_GPU)
    add("--enable_xformers_memory_efficient_attention", bool, False, "Use xformers in place of torch's attention.")
    add = parser.section("Speed and memory", resume="accept")
    add("--gradient_checkpointing", bool, False, "Recompute activations in the backward pass, to save VRAM.")
    add(
        "--pre_compute_text_embeddings",
        bool,
        False,
        "Cache the prompts even under --no_cache_latents.",
        excludes=["train_text_encoder"],
    )
    add("--dataloader_num_workers", WHOLE, 0, "Threads that decode photos ahead of their use.")
    add("--local_rank", flags.PROCESS_RANK, -1, "The process's rank, which old launchers set.")

    flags.add_library_flags(parser)
    parser.keep_for_help_all()
    add_flags(parser)
    return parser


# =====================================================================================================================
# Data
# =====================================================================================================================


@dataclass
class Bucket:
    """Photos that can share a batch."""

    size: Size
    members: list[int]  # the indices of its photos, each as often as it is repeated
    repeats: int  # how often a round of batches goes through them


Turn = tuple[Bucket, int]  # a batch's bucket, and which of that bucket's batches in a round it is


class DreamBoothDataset:
    """An endless stream of examples that can be entered at any position. Epochs run on, so every batch is full."""

    def __init__(self, args: Args, photos: list[Photo], class_photos: list[Photo], sizes: list[Size]) -> None:
        self.args = args
        self.options = DataOptions.of(args)  # for the library's functions
        self.photos = photos
        self.class_photos = class_photos
        self.subjects = data.subjects_of(photos)

        # The indices of each subject's class images, each as often as it is repeated.
        self.class_members: dict[Subject, list[int]] = {subject: [] for subject in self.subjects}
        for subject, (index, photo) in itertools.product(self.subjects, enumerate(class_photos)):
            if photo.subject in subject.classes:
                self.class_members[subject].extend([index] * photo.subject.repeats)

        resolutions = len(self.options.training_resolutions)
        self.turns = self.round_of_turns(sizes, [args.lower_resolution_repeats**rank for rank in range(resolutions)])
        self.final_turns = self.round_of_turns(sizes, [1])

    def round_of_turns(self, sizes: list[Size], repeats: list[int]) -> list[Turn]:
        """A round of batches, which favours no photo. `repeats` is for each resolution, from the largest down."""
        groups: dict[object, Bucket] = {}
        for index, photo in enumerate(self.photos):
            for size, count in zip(data.buckets_for(photo, sizes, self.options), repeats, strict=False):
                bucket = groups.setdefault((View.at(photo, size).shapes, count), Bucket(size, [], count))
                bucket.members += [index] * self.args.repeats * photo.subject.repeats
        return [(bucket, turn) for bucket in groups.values() for turn in range(len(bucket.members) * bucket.repeats)]

    def pick(self, count: int, position: int, stream: object) -> int:
        """The item at a position of a stream that is shuffled anew in each epoch."""
        epoch, offset = divmod(position, count)
        return utils.shuffled(count, self.args.seed, stream, epoch)[offset]

    def example(self, index: int, size: Size, position: int, is_class: bool) -> Example:
        """Choose the crop, flip and prompt for one use of a photo."""
        args = self.args
        key = (args.seed, is_class, position)
        photo = self.class_photos[index] if is_class else self.photos[index]

        # A photo has a few fixed crops, so that the cache can hold them all. Each lies in its own stretch of it.
        crop = hash_of(*key, "crop") % args.crop_variants
        offset = (crop + uniform(args.seed, is_class, index, crop, "offset")) / args.crop_variants
        flip = args.random_flip and uniform(*key, "flip") < 0.5
        view = View.at(photo, size, 0.5 if args.center_crop else offset, flip)

        variant = data.variant_for(photo, position // len(self.photos), hash_of(*key, "tags"), self.options)
        prompt = self.prompt(index, is_class, variant)
        if is_class:
            return Example(view, prompt, hash_of(*key), args.prior_loss_weight, is_class=True)
        if uniform(*key, "bare") < args.bare_prompt_share:  # people prompt with that, whatever the captions say
            prompt = photo.subject.prompt or prompt
        if uniform(*key, "caption") < args.caption_dropout:
            prompt = ""
        return Example(view, prompt, hash_of(*key))

    def prompt(self, index: int, is_class: bool, variant: int) -> str:
        """One of a photo's captions, in one of the few arrangements of its tags, or else its subject's prompt."""
        photo = self.class_photos[index] if is_class else self.photos[index]
        if not photo.caption:
            return photo.subject.prompt
        return data.arrange_tags(photo, variant, self.options, key=(self.args.seed, is_class, index))

    def class_prompt(self, photo: Photo, prompt: str) -> str:
        """A photo's prompt with the class in the subject's place, for output preservation. It has no trigger word."""
        general = data.without_subjects(prompt, [photo.subject, *self.subjects])
        if general == prompt.strip(", "):  # it names no subject, so it is itself being trained
            return photo.subject.class_prompt or ""
        return general

    def preservation_example(self, example: Example) -> Example:
        """The same crop, time and noise, under the class's prompt. Its weight makes up for the steps without one."""
        prompt = self.class_prompt(example.view.photo, example.prompt)
        weight = self.args.output_preservation_weight * self.args.output_preservation_interval
        return replace(example, prompt=prompt, weight=weight, preserves_class=True)

    def motion_example(self, example: Example) -> Example:
        """One of the base's clips under a photo's prompt. It stands for the whole batch, since a clip costs much."""
        args = self.args
        seed = hash_of(example.seed, "clip")
        weight = args.motion_preservation_weight * args.output_preservation_interval * args.train_batch_size
        return replace(example, seed=seed, weight=weight, clip=seed % args.motion_clips)

    def batch(self, position: int, preserves_class: bool = True, is_final: bool = False) -> list[Example]:
        """The batch that starts at a position: photos from one bucket, each with an image of its class."""
        batch_size = self.args.train_batch_size
        turns = self.final_turns if is_final else self.turns
        batch_number, remainder = divmod(position, batch_size)
        is_class_turn = False
        if self.args.alternate_class_images:  # a batch of photos, and then one of their class images
            is_class_turn = batch_number % 2 == 1
            batch_number //= 2
            position = batch_number * batch_size + remainder
        round_number, slot = divmod(batch_number, len(turns))
        if turns[0][0] is not turns[-1][0]:  # there are several buckets
            slot = self.pick(len(turns), batch_number, "turns")
        bucket, turn = turns[slot]
        turns_so_far = round_number * len(bucket.members) * bucket.repeats + turn
        start = turns_so_far * batch_size + remainder  # within this bucket's own stream

        examples = []
        for offset in range(batch_size):
            index = bucket.members[self.pick(len(bucket.members), start + offset, bucket.size)]
            examples.append(self.example(index, bucket.size, position + offset, is_class=False))
            class_members = self.class_members[self.photos[index].subject]
            if class_members:
                class_index = class_members[self.pick(len(class_members), position + offset, "class")]
                examples.append(self.example(class_index, bucket.size, position + offset, is_class=True))
        if self.args.alternate_class_images:
            examples = [example for example in examples if example.is_class == is_class_turn] or examples
        if self.args.output_preservation_weight and preserves_class:
            examples += [self.preservation_example(example) for example in examples if not example.is_class]
        if self.args.motion_preservation_weight and preserves_class and not examples[0].is_class:
            examples.append(self.motion_example(examples[0]))
        return examples

    def remaining_batches(
        self, progress: Progress, plan: Plan, process: int = 0, processes: int = 1
    ) -> Iterator[list[Example]]:
        """One process's share of the batches from here to the end of the run."""
        args = self.args
        start = progress.position
        for step in range(progress.step + 1, plan.steps + 1):
            preserves_class = step % args.output_preservation_interval == 0
            is_final = step > plan.steps - plan.final_steps
            positions = range(start, start + plan.photos_per_step, args.train_batch_size)
            for position in positions[process::processes]:
                yield self.batch(position, preserves_class, is_final)
            start += plan.photos_per_step

    def all_prompts(self) -> set[str]:
        """Every prompt that the stream can give, however long the run."""
        prompts = {""} if self.args.caption_dropout else set()
        for variant in range(data.count_variants(self.photos + self.class_photos, self.options)):
            for index, photo in enumerate(self.photos):
                prompt = self.prompt(index, is_class=False, variant=variant)
                prompts.add(prompt)
                if self.args.bare_prompt_share:
                    prompts.add(photo.subject.prompt or prompt)
                if self.args.output_preservation_weight:
                    prompts |= {self.class_prompt(photo, prompt), self.class_prompt(photo, "")}
            for index in range(len(self.class_photos)):
                prompts.add(self.prompt(index, is_class=True, variant=variant))
        return prompts


@dataclass
class Batch:
    """A batch on the device. Each tensor has a row per example."""

    examples: list[Example]
    latents: Tensor
    noise: Tensor
    time: Tensor
    mask: Tensor  # like the latents but of one channel, with a mean of 1 in each row
    weight: Tensor
    is_class: Tensor
    text: Tensors  # from the frozen encoders; with the references' latents, and what `encode_extras` gives
    args: Args = field(repr=False)  # the run's options
    family: Family = field(repr=False)  # the base model, whose `decode` turns latents into pixels
    metrics: Tensors = field(default_factory=dict)  # the mean of whatever a loss puts here is logged

    def __getitem__(self, rows: slice) -> Batch:
        parts: Any = {name: value[rows] for name, value in vars(self).items() if isinstance(value, Tensor | list)}
        text = {name: value[rows] for name, value in self.text.items()}
        return replace(self, text=text, **parts)


def collate_fn(examples: list[Example], images: LoadedImages, cache: Cache, objective: Objective) -> Batch:
    """Make a batch of the examples, and sample each one's latent, noise and time from its own seed."""
    family = cache.family
    options = LossOptions.of(family.args)
    to_device = partial(utils.to_device, device=family.device)
    encoded, text = cache.gather(examples, images)
    channels, *sides = encoded["mean"].shape[1:]  # the last two are the height and the width
    generators = [torch.Generator().manual_seed(example.seed) for example in examples]

    def normal(*shape: int) -> Tensor:
        return to_device(torch.stack([torch.randn(shape, generator=generator) for generator in generators]))

    latents = encoded["mean"] + encoded["std"] * normal(channels, *sides)
    noise = normal(channels, *sides) + options.noise_offsets(latents) * normal(channels, *[1] * len(sides))
    quantiles = [uniform(example.seed, "time") for example in examples]
    times = [family.time_in_step(lambda at: objective.time_for(at, *sides[-2:]), each) for each in quantiles]
    return Batch(
        examples=examples,
        latents=latents,
        noise=options.with_coarse_layers(noise, generators),
        time=to_device(torch.tensor(times)),
        mask=encoded["mask"],
        weight=to_device(torch.tensor([example.weight for example in examples])),
        is_class=to_device(torch.tensor([example.is_class for example in examples])),
        text=text,
        args=family.args,
        family=family,
    )


@torch.no_grad()
def encode_prompt(family: Family, prompt: PromptKey) -> Tensors:
    """Run the frozen text encoders on one prompt, as the family's pipeline does at inference.

    Every prompt of a step or a sample comes through here, cached or not. An encoder that trains runs again at each
    step, within `TrainedModel.forward`.
    """
    with family.placement.using(family.encoder_names):
        return family.encode_key(prompt)


def encode_extras(family: Family, view: View, pixels: Tensor) -> Tensors:
    """Hook: further inputs for one crop, such as its depth map. They are cached with its latents.

    `pixels` is a batch of one, from -1 to 1, in main memory. Each tensor that is returned has a batch axis of one too,
    and reaches the loss and `Family.predict` under its name in `text`.
    """
    return {}


def precompute_prompts(cache: Cache, prompts: list[PromptKey]) -> bool:
    """Encode each prompt once before training, so that the encoders can leave. False if the cache runs out of room."""
    with progress_bar("Encoding prompts", prompts, leave=False) as bar:
        for prompt in bar:
            embeddings = encode_prompt(cache.family, prompt)
            if not cache.keep(prompt, embeddings):
                return False
    return True


# =====================================================================================================================
# Objectives
# =====================================================================================================================


class DDPM:
    """noisy = sqrt(a) x + sqrt(1 - a) noise, at integer times (Ho et al. 2020)."""

    def __init__(self, args: Args, family: Family) -> None:
        from diffusers import DDPMScheduler

        self.args = args
        self.prediction_type = family.scheduler.config.get("prediction_type", "epsilon")
        if self.prediction_type not in ("epsilon", "v_prediction"):
            raise UserError(f"The base predicts {self.prediction_type!r}, which is not supported. Choose another.")
        self.alphas = DDPMScheduler.from_config(family.scheduler.config).alphas_cumprod.to(family.device)

    def time_at(self, quantile: float) -> float:
        """The time that a uniform number in [0, 1) stands for."""
        return int(quantile * len(self.alphas))

    def time_for(self, quantile: float, height: int, width: int) -> float:
        """The same, for latents of this size and within the range that is trained."""
        return self.time_at(LossOptions.of(self.args).within_range(quantile))

    def add_noise(self, clean: Tensor, noise: Tensor, time: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The noisy input, the target, and each example's weight."""
        alpha = self.alphas[time]
        signal = per_example(alpha.sqrt(), clean)
        sigma = per_example((1 - alpha).sqrt(), clean)
        noisy = signal * clean + sigma * noise
        if self.prediction_type == "v_prediction":
            return noisy, signal * noise - sigma * clean, self.loss_weight(alpha)
        return noisy, noise, self.loss_weight(alpha)

    def predict_clean(self, noisy: Tensor, prediction: Tensor, time: Tensor) -> Tensor:
        """The clean latents that a prediction stands for. Under much noise they are a blur."""
        alpha = per_example(self.alphas[time], noisy)
        if self.prediction_type == "v_prediction":
            return alpha.sqrt() * noisy - (1 - alpha).sqrt() * prediction
        return (noisy - (1 - alpha).sqrt() * prediction) / alpha.sqrt()

    def loss_weight(self, alpha: Tensor) -> Tensor:
        """Min-SNR (Hang et al. 2023), in a form that stays finite where the SNR is zero."""
        if not self.args.snr_gamma:
            return torch.ones_like(alpha)
        snr = alpha / (1 - alpha)
        if self.prediction_type == "v_prediction":
            return snr.clamp(max=self.args.snr_gamma) / (snr + 1)
        return (self.args.snr_gamma / snr).clamp(max=1)


def shift_time(time: float, shift: float) -> float:
    """A shift above 1 moves a time towards pure noise (Esser et al. 2024, equation 23)."""
    return shift * time / (1 + (shift - 1) * time)


class FlowMatching:
    """noisy = (1 - s) x + s noise, and the target is noise - x (Esser et al. 2024)."""

    def __init__(self, args: Args, family: Family) -> None:
        self.args = args
        self.family = family
        config = family.scheduler.config
        self.shift = args.timestep_shift
        if self.shift in (None, "auto"):
            self.shift = (
                1.0 if config.get("use_dynamic_shifting") else config.get("shift", config.get("flow_shift", 1))
            )

    def time_at(self, quantile: float) -> float:
        """The share of noise that a uniform number in [0, 1) stands for."""
        args = self.args
        time = quantile
        if args.weighting_scheme == "logit_normal":  # the mean is negated, as in diffusers' scripts
            logit = NormalDist(-args.logit_mean, args.logit_std).inv_cdf(max(quantile, 1e-12))
            time = (1 + math.tanh(logit / 2)) / 2  # the sigmoid
        elif args.weighting_scheme == "mode":
            time = quantile + args.mode_scale * (math.cos(math.pi * quantile / 2) ** 2 - 1 + quantile)
        return shift_time(min(max(time, 1e-3), 1.0), self.shift)

    def time_for(self, quantile: float, height: int, width: int) -> float:
        """Under --timestep_shift auto, larger latents get noisier times, as they do in sampling."""
        shift = self.family.resolution_shift(height, width) if self.args.timestep_shift == "auto" else 1.0
        if self.args.low_noise_share:  # no more than the shift that takes that quantile to a time of 0.5
            shift = min(shift, 1 / self.time_at(self.args.low_noise_share) - 1)
        time = shift_time(self.time_at(quantile), shift)
        return LossOptions.of(self.args).within_range(time)

    def add_noise(self, clean: Tensor, noise: Tensor, time: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The noisy input, the target, and each example's weight."""
        weight = torch.ones_like(time)
        if self.args.weighting_scheme == "sigma_sqrt":
            weight = time**-2
        elif self.args.weighting_scheme == "cosmap":
            weight = 2 / (math.pi * (time**2 + (1 - time) ** 2))
        if self.args.precondition_outputs:  # the error in the clean image is s times the error in the velocity
            weight = weight * time**2
        noisy = torch.lerp(clean, noise, per_example(time, clean))
        return noisy, noise - clean, weight

    def predict_clean(self, noisy: Tensor, prediction: Tensor, time: Tensor) -> Tensor:
        """The clean latents that a prediction stands for. Under much noise they are a blur."""
        return noisy - per_example(time, noisy) * prediction


Objective = DDPM | FlowMatching

# =====================================================================================================================
# Adapter
# =====================================================================================================================


def find_targets(denoiser: nn.Module, args: Args, family: type[Family]) -> list[str]:
    """The full names of the denoiser's layers that get a LoRA. A name of the user's must match something."""
    names = [name for name in adapters.adaptable_layers(denoiser) if not family.is_idle(name, args)]
    endings = utils.split_commas(args.lora_layers)
    adapters.check_layer_endings(names, endings)
    targets = sorted(
        {name for ending in endings or family.targets for name in adapters.layers_ending_in(names, ending)}
    )

    blocks = [
        f"{family.blocks}.{block}" if block.isdigit() else block for block in utils.split_commas(args.lora_blocks)
    ]
    if not blocks:
        return targets
    adapters.check_blocks(names, targets, blocks)
    return [name for name in targets if any(name.startswith(f"{block}.") for block in blocks)]


def add_adapters(model: TrainedModel, args: Args) -> None:
    """Give each trained component its LoRA, or unfreeze it. The export reads ranks and strengths from the layers."""
    from peft import LoraConfig

    torch.manual_seed(hash_of(args.seed, "adapters"))
    for name in model.trained_names:
        component: Any = model.get_submodule(name)
        if args.full_finetune:
            component.requires_grad_(True)
            continue
        if name in model.encoder_names:
            targets = utils.split_commas(args.text_encoder_lora_layers) or adapters.CLIP_TARGETS
        else:
            targets = find_targets(component, args, type(model.family))
        if args.adapter == "lokr":
            adapters.add_lokr(component, targets, model.options)
            continue
        config = LoraConfig(
            **model.options.ranks_and_alphas(),
            lora_dropout=args.lora_dropout,
            use_dora=args.use_dora,
            target_modules=targets,
            init_lora_weights="gaussian",
        )
        component.add_adapter(config)


def export_files(model: TrainedModel, weights: Tensors, step: int) -> dict[str, bytes]:
    """The content of each file that holds the result, by name."""
    args = model.args
    options = adapters.ExportOptions.of(args)
    names = options.file_names
    header = adapters.common_header(model, step)
    lora, extra = model.adapter.split(weights, args.adapter == "lokr")  # `extra` is what a hook has added

    files = {}
    for name, tensors, own_header in adapters.main_files(lora, model):  # one, or one for each of Wan 2.2's experts
        files[name] = serialize(tensors, header | own_header, args)
    files[names.config] = json.dumps(model.lora_configs(), indent=2).encode()
    if adapters.has_kohya_file(model):
        tensors = adapters.kohya_tensors(lora, model)
        files[names.kohya] = serialize(tensors, header | adapters.kohya_header(model, options), args)
    if extra:
        files[names.extra] = serialize(extra, header, args)
    return files


def loading_the_result(run: Run, location: str) -> list[str]:
    """Python that adds what `export_files` wrote to `pipe`, for the model card and the closing lines."""
    if run.args.adapter == "lokr":
        return adapters.loading_a_lokr(location, run.output.options, is_local=location == str(run.folder))
    return adapters.loading_a_lora(location, run.output.options)


# =====================================================================================================================
# Checkpoints and validation
# =====================================================================================================================

HELD_OUT_QUANTILES = (0.1, 0.3, 0.5, 0.7, 0.9)  # of the times at which val_loss is taken


def save_checkpoint(run: Run) -> Path:
    """Write checkpoint-<step>, and only once it is whole delete those beyond --checkpoints_total_limit."""
    path = run.folder / f"checkpoint-{run.progress.step}"
    if path.exists():
        return path
    training.write_state(run, path, with_lora=not run.args.full_finetune)
    limit = run.args.checkpoints_total_limit
    if limit:
        for oldest in run.output.own_checkpoints()[:-limit]:
            run.output.delete_state(oldest)
    return path


def held_out_losses(run: Run, examples: list[Example]) -> list[float]:
    """The plain errors at fixed crops, times and noise, so that they depend on the weights alone."""
    errors = []
    with progress_bar("Held-out loss", examples, leave=False, delay=2) as bar:
        for example in bar:
            batch = collate_fn(*run.cache.load_missing([example]), run.cache, run.objective)
            height, width = batch.latents.shape[-2:]
            generator = torch.Generator().manual_seed(example.seed)
            for quantile in HELD_OUT_QUANTILES:
                noise = torch.randn(batch.noise.shape, generator=generator).to(batch.noise)
                time = batch.time.new_full([1], run.objective.time_for(quantile, height, width))
                noisy, target, _ = run.objective.add_noise(batch.latents, noise, time)
                errors.append(F.mse_loss(run.model(noisy, time, batch.text, batch.examples), target))
    losses = torch.stack(errors).tolist()
    if not math.isfinite(sum(losses)):
        problem = f"Training diverged: val_loss is not finite at step {run.progress.step}"
        raise UserError(f"{problem}. Lower --learning_rate.")
    return losses


def merit(scores: dict[str, float]) -> float:
    """What a sample says for its step: the subject is there, the prompt is followed, and the class has not turned."""
    follows_prompt = scores.get("context_score", 0)
    if "prompt_score" in scores:
        follows_prompt = 2.5 * scores["prompt_score"]  # which stretches it as CLIPScore does (Hessel et al. 2021)
    return scores.get("subject_score", 0) + follows_prompt - scores.get("class_score", 0)


def has_levelled_off(curve: dict[int, float], yardstick: float, patience: int) -> bool:
    """The rule of --early_stopping. `curve` has a subject's score after each number of examples, the base's first.

    The yardstick is the photos' score against each other. A pause far below that is often followed by another rise, so
    the lower the likeness, the longer it must have been level.
    """
    examples = list(curve)
    base, *scores = curve.values()
    for count in range(2, len(scores)):  # the last so many validations. One alone is too noisy
        recent = fmean(scores[-count:])
        is_level = recent < max(scores[:-count]) + 0.02
        level_for = examples[-1] - examples[-1 - count]
        risen = min((recent - base) / (yardstick - base), 2 / 3)  # two thirds of the way is a good likeness
        if is_level and risen >= 0.4 and level_for >= patience * (2 / 3 / risen):
            return True
    return False


def log_validation(run: Run, validation: Validation) -> None:
    """If it is due, sample and score the weights so far, and keep them if they are the best yet."""
    progress = run.progress
    is_done = progress.validations and progress.validations[-1]["step"] == progress.step  # before a resume
    if is_done or not (run.accelerator.is_main_process and validation.is_due(progress.step)):
        return

    run.model.eval()
    with torch.no_grad(), torch.compiler.set_stance("force_eager"), run.weights.averaged(run.lock):
        held_out = validation.held_out
        measure = partial(held_out_losses, run, held_out)
        losses = memory.until_it_fits(run.family.memory, memory.SAMPLING, measure) if held_out else []
        pictures = validation.generate_samples(run)
    run.model.train()
    record = validation.make_record(progress, losses, pictures)
    record |= training.rank(record, progress, merit)

    with run.lock:
        progress.validations.append(record)
        if record["leads"]:  # no earlier step beats it by more than the noise
            progress.best = record
            if not run.args.full_finetune:
                run.weights.keep_as_best()
        reports.store_validation(run, record, pictures)
    reports.show_validation(run, validation, record)
    release_memory()


# =====================================================================================================================
# Memory
# =====================================================================================================================


class TorchTracemalloc:
    """Measures a block's memory. `usage` has, for GPU and CPU, the bytes before it, at its end, and at its peak."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.backend = torch.get_device_module(device)
        self.backend_keeps_peak = device.type != "cpu" and hasattr(self.backend, "max_memory_allocated")
        self.done = threading.Event()
        this_process = psutil.Process()
        self.gauges: dict[str, Callable[[], int]] = {"CPU": lambda: this_process.memory_info().rss}
        if self.backend_keeps_peak:
            self.gauges["GPU"] = partial(self.backend.memory_allocated, device)
        elif utils.shares_main_memory(device):
            self.gauges["GPU"] = self.backend.current_allocated_memory

    def __enter__(self) -> Self:
        release_memory()
        if self.backend_keeps_peak:
            self.backend.reset_peak_memory_stats(self.device)
        self.usage = {name: dict.fromkeys(("before", "end", "peak"), gauge()) for name, gauge in self.gauges.items()}
        self.watcher = threading.Thread(target=self.watch, daemon=True)
        self.watcher.start()
        return self

    def read(self) -> None:
        for name, usage in self.usage.items():
            usage["end"] = self.gauges[name]()
            usage["peak"] = max(usage["peak"], usage["end"])

    def watch(self) -> None:
        """Read twenty times a second, asleep in between: a busy loop would take the GIL from training."""
        while not self.done.wait(0.05):
            self.read()

    def __exit__(self, *error: object) -> None:
        self.done.set()
        self.watcher.join()
        self.read()
        if self.backend_keeps_peak:
            self.usage["GPU"]["peak"] = self.backend.max_memory_allocated(self.device)

    def report(self) -> str:
        """A line for each kind of memory."""
        lines = [] if "GPU" in self.usage else ["GPU memory: none used."]
        for name, usage in self.usage.items():
            before, end, peak = (round(usage[moment] / utils.MIB) for moment in ("before", "end", "peak"))
            lines.append(
                f"{name} memory (MiB): {before} before training, {end - before} consumed at the end, "
                f"{peak - before} peak over the start, {peak} total peak."
            )
        return "\n".join(lines)


if __name__ == "__main__":
    cli()
