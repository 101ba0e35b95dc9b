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
    the time, the noise or its weight    DDPM, FlowMatching                    Objectives
    the adapter, or its layers           add_adapters, find_targets            Adapter
    the files that are exported          export_files, loading_the_result      Adapter
    which checkpoints are kept           save_checkpoint                       Checkpoints and validation
    validation, or which step is best    log_validation, merit                 Checkpoints and validation
"""

from __future__ import annotations

import itertools
import json
import math
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import NormalDist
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

from dreambooth_tools.basics import devices, process
from dreambooth_tools.basics.console import bars_on_stdout, progress_bar, say
from dreambooth_tools.basics.definitions import DTYPES, MIB, Args, Size, Tensors
from dreambooth_tools.basics.devices import release_memory
from dreambooth_tools.basics.errors import UserError
from dreambooth_tools.basics.notes import say_notes
from dreambooth_tools.basics.seeds import hash_of, shuffled, uniform
from dreambooth_tools.basics.sequences import split_commas
from dreambooth_tools.cache import filling
from dreambooth_tools.cache.memory import Cache, LoadedImages
from dreambooth_tools.data import buckets, tags
from dreambooth_tools.data.images import Photo, subjects_of
from dreambooth_tools.data.photos import trigger_prompts
from dreambooth_tools.data.subjects import Subject, without_subjects
from dreambooth_tools.data.views import Example, PromptKey, View
from dreambooth_tools.families.base import Family, Sample  # noqa: F401
from dreambooth_tools.families.catalog import BUILT_IN_FAMILIES
from dreambooth_tools.families.stable_diffusion import StableDiffusion  # noqa: F401
from dreambooth_tools.fitting import fit, recovery
from dreambooth_tools.foreign import door
from dreambooth_tools.loading import machine
from dreambooth_tools.lora import export, kohya, layers
from dreambooth_tools.lora.export import serialize
from dreambooth_tools.lora.layers import lora_strength
from dreambooth_tools.lora.model import TrainedModel
from dreambooth_tools.optimisation import joint, loss_options, optimizers, schedules
from dreambooth_tools.optimisation.plan import Plan
from dreambooth_tools.options import rules, types, values
from dreambooth_tools.options.parser import Parser
from dreambooth_tools.options.types import AMOUNT, COUNT, FRACTION, POSITIVE, REAL, SHARE, WHOLE, path_text
from dreambooth_tools.reports import reporting, upload
from dreambooth_tools.run import checkpoints, exports, folder, steps, trackers
from dreambooth_tools.run.checkpoints import CHECKPOINT_FORMAT, load_checkpoint, read_checkpoint  # noqa: F401
from dreambooth_tools.run.passes import Pass, Passes, next_step
from dreambooth_tools.run.signals import SaveOnSignal
from dreambooth_tools.run.state import Progress, Recipe, Run, Weights
from dreambooth_tools.setup import building, flags, long_captions, summary
from dreambooth_tools.setup.job import Job, check_job, check_unseen_photos
from dreambooth_tools.speed.editing import editable_weights
from dreambooth_tools.speed.joint_pass import in_one_forward_pass
from dreambooth_tools.validation import ranking
from dreambooth_tools.validation.validator import Validation

# =====================================================================================================================
# The algorithm
# =====================================================================================================================

FAMILIES: list[type[Family]] = list(BUILT_IN_FAMILIES)


def compute_loss(model: nn.Module, objective: Objective, batch: Batch) -> Tensor:
    """Each example's loss, as (batch,): DreamBooth's equation 2 (Ruiz et al. 2023).

    Class images are examples like any other, which the caller weighs. For a term of your own, the options are in
    `batch.args`, and whatever you put in `batch.metrics` is logged.
    """
    # DDPM:           noisy = sqrt(a) latents + sqrt(1 - a) noise,  and the target is the noise or the velocity.
    # Flow matching:  noisy = (1 - time) latents + time noise,      and the target is noise - latents.
    noisy, target, weight = objective.add_noise(batch.latents, batch.noise, batch.time)
    prediction = model(noisy, batch.time, batch.text, batch.examples)  # (batch, channels, height, width), in fp32
    error = batch.mask * loss_options.error_of(prediction - target, batch, objective)  # by default, its square
    return weight * error.mean(dim=(1, 2, 3))


def preservation_loss(model: nn.Module, objective: Objective, batch: Batch) -> Tensor:
    """How far the LoRA moves the prediction for the class. The batch is the photos', under their class's prompt."""
    noisy, _, _ = objective.add_noise(batch.latents, batch.noise, batch.time)
    with torch.no_grad(), lora_strength(model, 0):
        base_prediction = model(noisy, batch.time, batch.text, batch.examples)
    prediction = model(noisy, batch.time, batch.text, batch.examples)
    losses = ((prediction - base_prediction) ** 2).mean(dim=(1, 2, 3))
    batch.metrics["preservation_loss"] = losses
    return losses


def pass_losses(model: nn.Module, objective: Objective, batch: Batch) -> Tensor:
    """Each example's loss. Those that preserve the class have a pass of their own, or come last in the photos'."""
    count = sum(not example.preserves_class for example in batch.examples)
    if count == len(batch.examples):
        return compute_loss(model, objective, batch)
    if count == 0:
        return preservation_loss(model, objective, batch)
    return in_one_forward_pass(
        model,
        lambda shared: compute_loss(shared, objective, batch[:count]),
        lambda shared: preservation_loss(shared, objective, batch[count:]),
    )


def train_step(run: Run, model: nn.Module, passes: Iterator[Pass], log: steps.StepLog) -> dict[str, Any]:
    """Run forward and backward over one step's micro-batches, clip, and update the weights. Returns the metrics."""
    args = run.args
    accelerator = run.accelerator
    optimizer = run.optimizer
    photos = args.train_batch_size * args.gradient_accumulation_steps

    for examples, images in next_step(run, passes):
        batch = collate_fn(examples, images, run.cache, run.objective)
        torch.manual_seed(hash_of(examples[0].seed, "dropout"))
        photos_per_pass = photos / accelerator.gradient_accumulation_steps
        with accelerator.accumulate(model):  # the processes share their gradients on the last pass only
            losses = pass_losses(model, run.objective, batch) / photos_per_pass
            loss = (losses * batch.weight).sum()  # the photos' mean, plus the weighted mean of each other kind
            accelerator.backward(loss)
        log.add(batch, losses)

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
        with editable_weights(run.model, run.family.placement):
            after_step(run, metrics)
    return metrics


def train(run: Run, validation: Validation, signals: SaveOnSignal) -> None:
    """The loop over optimizer steps. An epoch is only a count of them."""
    model = steps.prepare_model(run)
    passes = Passes(run)
    with editable_weights(run.model, run.family.placement):  # wherever the memory options have put them
        before_training(run)
    steps.check_nothing_was_unfrozen(run)

    def one_step() -> dict[str, Any]:
        return train_step(run, model, passes, steps.StepLog(run, signals, validation.is_scored(run.progress.step + 1)))

    with progress_bar("Steps", initial=run.progress.step, total=run.plan.steps, mininterval=0, miniters=1) as bar:
        for step in range(run.progress.step + 1, run.plan.steps + 1):
            exports.export_step(run, validation.is_due(run.progress.step))
            log_validation(run, validation)
            metrics = recovery.step_that_fits(run, passes, one_step)  # redone more frugally if the GPU fills up
            bar.set_postfix(loss=f"{metrics['loss']:.4f}", lr=f"{metrics['lr']:.2e}", refresh=False)
            bar.update()
            if step % run.args.checkpointing_steps == 0:
                steps.save_on_main_process(save_checkpoint, run)

    steps.save_on_main_process(exports.export_result, run)  # before the last samples, which may run out of memory
    exports.export_step(run, validation.is_due(run.progress.step))
    log_validation(run, validation)


def build_run(job: Job) -> Run:
    """Load the base, add the LoRA, encode the prompts and photos, and restore a checkpoint."""
    args = job.args
    family = building.load_base(job)  # which also generates the missing class images
    objective = FlowMatching(args, family) if family.flow_matching else DDPM(args, family)

    model = TrainedModel(args, family, trigger_prompts(job.photos))
    add_adapters(model, args)
    building.finish_model(model, job)

    photos = long_captions.fit_captions(job.photos, family)
    dataset = DreamBoothDataset(args, photos, building.all_class_photos(job), job.buckets)
    batches = dataset.remaining_batches(job.progress, job.plan, job.accelerator)
    workload = filling.find_workload(family, batches, dataset.all_prompts())
    summary.describe_prompts(workload.examples, job)
    cache = Cache(family, encode_prompt)
    filling.fill_cache(cache, workload, job.validation.held_out, job.validation.samples, precompute_prompts)

    building.place_model(model)
    run = Run(
        args=args,
        config=job.config,
        recipe=job.recipe,
        accelerator=job.accelerator,
        plan=job.plan,
        dataset=dataset,
        objective=objective,
        cache=cache,
        model=model,
        weights=Weights(model.trainable(), args.ema_decay),
        optimizer=joint.make_joint_optimizer(model, job.optimizer_specs, job.plan, job.accelerator),
        progress=job.progress,
        identity=job.identity,
    )
    say_notes()
    fit.fit_run(run, job.validation, trial_pass)
    if job.checkpoint:
        load_checkpoint(job.checkpoint, run)
    fit.try_sampling(run, job.validation)
    return run


def trial_pass(run: Run, examples: list[Example]) -> None:
    """One forward and backward pass, for --gpu_memory_gb and --dry_run to measure. Its gradients are discarded."""
    batch = collate_fn(*run.cache.load_missing(examples), run.cache, run.objective)
    pass_losses(run.model, run.objective, batch).sum().backward()


def run_job(job: Job, is_command: bool) -> Run:
    """Train, and write the results into the output folder."""
    args = job.args
    accelerator = job.accelerator
    with folder.locked_folder(args.output_dir, accelerator), recovery.advice_on_memory(args):
        repo_id = upload.create_repo(args, accelerator)
        with trackers.tracking(accelerator, args, job.checkpoint):
            summary.describe_job(job)
            run = build_run(job)
            folder.take_over_folder(run, job.checkpoint)
            with SaveOnSignal(run, save_checkpoint, exits=is_command) as signals:
                with TorchTracemalloc(accelerator.device) as memory:
                    train(run, job.validation, signals)
                say(memory.report())
                reporting.write_reports(run, job.validation)
                accelerator.wait_for_everyone()
            reporting.finish(run, repo_id)  # uploads, and says how to use the result
    return run


@process.repeatable
@bars_on_stdout()
def main(args: Args, is_command: bool = False) -> Run:
    """Train with these options. Ctrl-C saves, and then raises KeyboardInterrupt or, in the command, exits."""
    recipe = Recipe(
        families=FAMILIES,
        view_class=View,
        memory_meter=TorchTracemalloc,
        before_load=before_load,
        add_trainable_parameters=add_trainable_parameters,
        find_targets=find_targets,
        export_files=export_files,
        loading_the_result=loading_the_result,
        read_checkpoint=read_checkpoint,
    )
    job = check_job(values.reparse_options(build_parser(), args), recipe)  # finds every mistake that needs no model
    check_unseen_photos(job, DreamBoothDataset(job.args, job.photos, [], job.buckets))
    if is_command:
        building.freeze_imports(job)

    if job.is_finished:
        summary.say_nothing_to_do(job)
        if is_command:
            job.accelerator.end_training()
            sys.exit(0)
        run = build_run(job)  # a program still gets the finished run
    else:
        # Before the base is downloaded.
        machine.check_machine(job.args, job.family, job.accelerator.device, bool(job.data.missing_class_images))
        if job.args.dry_run:
            summary.describe_job(job)
            run = build_run(job)
            fit.dry_run(run, trial_pass)
        else:
            run = run_job(job, is_command)
    job.accelerator.end_training()
    return run


def cli() -> None:
    """The command: a mistake ends it with one line and no traceback."""
    others = "--gradient_checkpointing, or a lower --train_batch_size, --sample_batch_size or --resolution."
    with process.errors_in_one_line(f"Try --gpu_memory_gb auto, {others}", f"Try a lower --cache_budget_gb, {others}"):
        main(parse_args(), is_command=True)


# The hooks. Fill them in, or replace them from a program of your own that imports this file and calls `cli`.


def add_flags(parser: Parser) -> None:
    """Hook: declare flags of your own, as `build_parser` does. They are checked and recorded like any other."""


def before_load(args: Args) -> None:
    """Hook: the options are complete, and nothing is loaded. What is changed counts as if the user had given it."""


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
    return door.parse_options(build_parser(), argv, FAMILIES)


def build_parser() -> Parser:
    """The flags of diffusers' script and those that this file reads. The library's modules declare the others.

    Each is add(flag, type or choices, default, help, rules), and `Flag` explains the rules. A default of None often
    means that it depends on the model family or on other flags.
    """
    parser = Parser(flags.QUICK_START, flags.USAGE)

    add = parser.section("Model")
    add(
        "--pretrained_model_name_or_path",
        path_text,
        None,
        "Hub id, folder, or .safetensors path or Hub address.",
        refused=rules.required("pretrained_model_name_or_path"),
    )
    add("--revision", str, None, "Branch, tag or commit of a Hub model.", idle=rules.LOCAL_MODEL)
    add("--variant", str, None, "Variant of the weights, such as fp16; '' for the plain ones.", idle=rules.SINGLE_FILE)
    add("--tokenizer_name", path_text, None, "A tokenizer to use in place of the model's first.")
    add("--tokenizer_max_length", types.up_to(8192), None, "Prompt length in tokens: 77; up to 225 for SD and SDXL.")
    add("--text_encoder_use_attention_mask", bool, False, "Hide padding from the text encoder (SD; IF always does).")
    add("--class_labels_conditioning", ["timesteps"], None, "What IF stage II gets as labels; always the timesteps.")

    add = parser.section("Photos and captions")
    filters = [mode.name.lower() for mode in Image.Resampling]
    add(
        "--instance_data_dir",
        path_text,
        None,
        "Folder or ZIP of the subject's photos.",
        excludes=rules.OTHER_PHOTO_SOURCES,
        refused=rules.PHOTOS_ARE_MISSING,
    )
    add(
        "--instance_prompt",
        str,
        None,
        "Names the subject or the edit, and captions the photos that have none.",
        refused=rules.PROMPT_IS_MISSING,
        idle=rules.SUBJECTS_ARE_LISTED,
    )
    add("--resolution", types.IMAGE_SIDE, None, "Side of the training crops. Default: 1024 for SDXL, otherwise 512.")
    add("--center_crop", bool, False, "Crop at the centre, not at random.")
    add(
        "--crop_variants", types.up_to(1000), 8, "Random crops of each photo.", idle=rules.together_with("center_crop")
    )
    add("--random_flip", bool, False, "Mirror half of the examples.")
    add("--caption_dropout", SHARE, 0.0, "Share of the subject's examples that get an empty prompt.")
    add("--bare_prompt_share", SHARE, 0.0, "Share of the subject's examples that get its prompt, and not a caption.")
    add("--image_interpolation_mode", filters, "lanczos", "Resize filter.")

    add = parser.section("Keeping the class")
    add("--class_prompt", str, None, "Names the class, such as 'a photo of dog'.", idle=rules.NO_USE_FOR_CLASS)
    add(
        "--output_preservation_weight",
        AMOUNT,
        0.0,
        "Hold the class to the base's prediction, with no images. Try 1.",
        needs=[rules.NEEDS_CLASS_PROMPT],
        excludes=["full_finetune"],
    )
    add(
        "--output_preservation_interval",
        types.up_to(100),
        1,
        "Do that on every Nth step only, at N times the weight.",
        idle=rules.without("output_preservation_weight"),
    )
    add(
        "--with_prior_preservation",
        bool,
        False,
        "Train on class images too, so that the class stays as it was.",
        needs=[rules.NEEDS_CLASS_FOLDER, rules.NEEDS_CLASS_PROMPT],
    )
    no_prior = rules.without("with_prior_preservation")
    add("--class_data_dir", path_text, None, "Folder of class images. Missing ones are generated.", idle=no_prior)
    add("--prior_loss_weight", AMOUNT, 1.0, "Weight of the loss on class images.", idle=rules.NO_CLASS_IMAGES)
    add = parser.section("Keeping the class", idle=rules.NO_GENERATED_CLASS_IMAGES)
    add("--num_class_images", types.up_to(100_000), 100, "Class images to train on, for each class.")
    add("--prior_generation_precision", ["no", *DTYPES], None, "Precision for class images. Default: the run's.")

    add = parser.section("What trains")
    add("--rank", types.up_to(4096), 4, "Rank of the LoRA; Krea 2 takes 32.", idle=rules.NO_LORA, resume="refuse")
    add("--lora_dropout", FRACTION, 0.0, "Dropout on the LoRA's input.", idle=rules.NO_LORA)
    add("--train_text_encoder", bool, False, "Train the CLIP text encoders.", resume="refuse")

    add = parser.section("Length and batch")
    has_steps = rules.together_with("max_train_steps")
    add("--seed", types.SEED, None, "Default: a random one, which is printed and saved.")
    add("--max_train_steps", COUNT, None, "Optimizer steps. Default: 500, unless epochs are given.", resume="accept")
    add("--num_train_epochs", COUNT, None, "Passes over the images.", idle=has_steps, resume="accept")
    add("--train_batch_size", types.BATCH_SIZE, 4, "Photos per process and forward pass.")
    add("--gradient_accumulation_steps", types.BATCH_SIZE, 1, "Forward passes per optimizer step.")

    add = parser.section("Loss")
    schemes = ["none", "logit_normal", "mode", "sigma_sqrt", "cosmap"]
    no_logit_normal = rules.unless("weighting_scheme", "logit_normal")
    add("--noise_offset", AMOUNT, 0.0, "Extra noise per channel, for very dark and bright pictures. Try 0.05.")
    add("--snr_gamma", POSITIVE, None, "Min-SNR weighting (SD, SDXL, IF). Try 5.")
    add("--weighting_scheme", schemes, None, "For flow matching. Default: logit_normal for SD3, otherwise none.")
    add("--logit_mean", REAL, 0.0, "Mean of logit_normal. Higher means less noise.", idle=no_logit_normal)
    add("--logit_std", POSITIVE, 1.0, "Deviation of logit_normal.", idle=no_logit_normal)
    add("--mode_scale", REAL, 1.29, "Scale of the mode scheme.", idle=rules.unless("weighting_scheme", "mode"))
    add("--precondition_outputs", bool, None, "Take the flow loss on the clean image. Default: on for SD3.")
    add(
        "--timestep_shift",
        types.or_auto(POSITIVE),
        None,
        "Above 1 favours noisy times; auto is what the pipeline takes for each size. Default: the static shift, or 1.",
    )

    add = parser.section("Optimizer")
    add("--learning_rate", POSITIVE, None, "AdamW's default: 5e-4 for SD and IF, 3e-4 for Krea 2, otherwise 1e-4.")
    add("--scale_lr", bool, False, "Multiply the rates by batch size, accumulation and processes.")
    add("--use_8bit_adam", bool, False, "The same as --optimizer adamw8bit.", refused=optimizers.OTHER_OPTIMIZER)
    add("--adam_beta1", FRACTION, None, "First beta. AdamW's default: 0.9.")
    add("--adam_beta2", FRACTION, None, "Second beta. AdamW's default: 0.999.")
    add("--adam_epsilon", POSITIVE, None, "Epsilon. AdamW's default: 1e-8.", idle=optimizers.NO_EPSILON)
    add("--adam_weight_decay", AMOUNT, None, "AdamW's default: 1e-2 for SD and IF, otherwise 1e-4.")
    add("--max_grad_norm", AMOUNT, 1.0, "Clip the gradients' joint norm to this; 0 turns clipping off.")

    add = parser.section("Schedule")
    no_restarts = rules.unless("lr_scheduler", "cosine_with_restarts")
    add("--lr_scheduler", schedules.SCHEDULES, "constant", "Schedule of the rate, over the optimizer steps.")
    add(
        "--lr_warmup_steps",
        WHOLE,
        None,
        "Default: a tenth of the run, up to 500; or 1/50 of --lr_decay_steps.",
        idle=rules.NO_WARMUP,
    )
    add("--lr_num_cycles", types.or_auto(COUNT), 1, "Cycles of cosine_with_restarts, or auto.", idle=no_restarts)
    add("--lr_power", POSITIVE, 1.0, "Power of polynomial.", idle=rules.unless("lr_scheduler", "polynomial"))

    add = parser.section("Validation", resume="accept")
    no_epochs = rules.NO_VALIDATION | rules.together_with("validation_steps")
    add(
        "--validation_prompt",
        list,
        None,
        "Repeatable. May end in ' --n negative' and more.",
        nargs=1,
        resume="rescore",
    )
    add("--num_validation_images", types.up_to(1000), 4, "Samples per prompt.", idle=rules.NO_SAMPLES)
    add("--validation_epochs", COUNT, 50, "Epochs between validations.", idle=no_epochs)
    add(
        "--validation_images",
        list,
        None,
        "Pictures for IF stage II to enlarge.",
        type=path_text,
        idle=rules.NO_SAMPLES,
    )
    add("--sample_batch_size", types.BATCH_SIZE, 4, "Pictures generated at once.", idle=rules.NOTHING_GENERATED)

    add = parser.section("Output", resume="accept")
    no_upload = rules.without("push_to_hub")
    add("--output_dir", path_text, "lora-dreambooth-model", "Where everything is written.")
    add("--checkpointing_steps", COUNT, 500, "Steps between checkpoints.")
    add("--checkpoints_total_limit", COUNT, None, "Checkpoints to keep. Default: all.")
    add("--resume_from_checkpoint", path_text, None, "A checkpoint's name or path, or latest.", resume="unrecorded")
    add("--logging_dir", path_text, "logs", "The trackers' folder, within --output_dir.")
    add("--report_to", str, "tensorboard", "Trackers, with commas between: tensorboard, wandb; or all, or none.")
    add("--push_to_hub", bool, False, "Upload the LoRA, its model card and the samples. A new repository is private.")
    add("--hub_model_id", str, None, "Repository to upload to. Default: the name of --output_dir.", idle=no_upload)
    add("--hub_token", str, None, "Prefer HF_TOKEN: a failed launch prints its command line.", resume="unrecorded")

    add = parser.section("Speed and memory")
    add("--mixed_precision", ["no", "fp16", "bf16"], None, "Default: as accelerate is configured.")
    add("--allow_tf32", bool, False, "Allow TF32 matrix products on NVIDIA GPUs.", idle=rules.NO_NVIDIA_GPU)
    add("--enable_xformers_memory_efficient_attention", bool, False, "Use xformers in place of torch's attention.")
    add = parser.section("Speed and memory", resume="accept")
    add("--gradient_checkpointing", bool, False, "Recompute activations in the backward pass, to save memory.")
    add(
        "--pre_compute_text_embeddings",
        bool,
        False,
        "Cache the prompts even under --no_cache_latents.",
        excludes=["train_text_encoder"],
    )
    add("--dataloader_num_workers", WHOLE, 0, "Threads that decode photos ahead of their use.")
    add("--local_rank", types.PROCESS_RANK, -1, "Set by old launchers; LOCAL_RANK overrides it.")

    flags.add_library_flags(parser)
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
        self.photos = photos
        self.class_photos = class_photos
        self.subjects = subjects_of(photos)

        # The indices of each subject's class images, each as often as it is repeated.
        self.class_members: dict[Subject, list[int]] = {subject: [] for subject in self.subjects}
        for subject, (index, photo) in itertools.product(self.subjects, enumerate(class_photos)):
            if photo.subject in subject.classes:
                self.class_members[subject].extend([index] * photo.subject.repeats)

        resolutions = len(rules.training_resolutions(args))
        self.turns = self.round_of_turns(sizes, [args.lower_resolution_repeats**rank for rank in range(resolutions)])
        self.final_turns = self.round_of_turns(sizes, [1])

    def round_of_turns(self, sizes: list[Size], repeats: list[int]) -> list[Turn]:
        """A round of batches, which favours no photo. `repeats` is for each resolution, from the largest down."""
        groups: dict[object, Bucket] = {}
        for index, photo in enumerate(self.photos):
            for size, count in zip(buckets.buckets_for(photo, sizes, self.args), repeats, strict=False):
                bucket = groups.setdefault((View.at(photo, size).shapes, count), Bucket(size, [], count))
                bucket.members += [index] * self.args.repeats * photo.subject.repeats
        return [(bucket, turn) for bucket in groups.values() for turn in range(len(bucket.members) * bucket.repeats)]

    def pick(self, count: int, position: int, stream: object) -> int:
        """The item at a position of a stream that is shuffled anew in each epoch."""
        epoch, offset = divmod(position, count)
        return shuffled(count, self.args.seed, stream, epoch)[offset]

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

        variant = tags.variant_for(photo, position // len(self.photos), hash_of(*key, "tags"), args)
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
        return tags.arrange_tags(photo, variant, self.args, key=(self.args.seed, is_class, index))

    def class_prompt(self, photo: Photo, prompt: str) -> str:
        """A photo's prompt with the class in the subject's place, for output preservation. It has no trigger word."""
        general = without_subjects(prompt, [photo.subject, *self.subjects])
        if general == prompt.strip(", "):  # it names no subject, so it is itself being trained
            return photo.subject.class_prompt or ""
        return general

    def preservation_example(self, example: Example) -> Example:
        """The same crop, time and noise, under the class's prompt. Its weight makes up for the steps without one."""
        prompt = self.class_prompt(example.view.photo, example.prompt)
        weight = self.args.output_preservation_weight * self.args.output_preservation_interval
        return replace(example, prompt=prompt, weight=weight, preserves_class=True)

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
        return examples

    def remaining_batches(self, progress: Progress, plan: Plan, accelerator: Any) -> Iterator[list[Example]]:
        """This process's share of the batches from here to the end of the run."""
        args = self.args
        start = progress.position
        for step in range(progress.step + 1, plan.steps + 1):
            preserves_class = step % args.output_preservation_interval == 0
            is_final = step > plan.steps - args.final_resolution_steps
            positions = range(start, start + plan.photos_per_step, args.train_batch_size)
            for position in positions[accelerator.process_index :: accelerator.num_processes]:
                yield self.batch(position, preserves_class, is_final)
            start += plan.photos_per_step

    def all_prompts(self) -> set[str]:
        """Every prompt that the stream can give, however long the run."""
        prompts = {""} if self.args.caption_dropout else set()
        for variant in range(tags.count_variants(self.photos + self.class_photos, self.args)):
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
    mask: Tensor  # (batch, 1, height, width), with a mean of 1 in each row
    weight: Tensor
    is_class: Tensor
    text: Tensors  # from the frozen encoders, unless they all train; in editing, with the references' latents
    args: Args = field(repr=False)  # the run's options, for a loss that needs them
    metrics: Tensors = field(default_factory=dict)  # the mean of whatever a loss puts here is logged

    def __getitem__(self, rows: slice) -> Batch:
        parts: Any = {name: value[rows] for name, value in vars(self).items() if isinstance(value, Tensor | list)}
        text = {name: value[rows] for name, value in self.text.items()}
        return replace(self, text=text, **parts)


def collate_fn(examples: list[Example], images: LoadedImages, cache: Cache, objective: Objective) -> Batch:
    """Make a batch of the examples, and sample each one's latent, noise and time from its own seed."""
    to_device = partial(devices.to_device, device=cache.family.device)
    encoded, text = cache.gather(examples, images)
    channels, height, width = encoded["mean"].shape[1:]
    generators = [torch.Generator().manual_seed(example.seed) for example in examples]

    def normal(*shape: int) -> Tensor:
        return to_device(torch.stack([torch.randn(shape, generator=generator) for generator in generators]))

    latents = encoded["mean"] + encoded["std"] * normal(channels, height, width)
    noise = normal(channels, height, width) + loss_options.noise_offsets(latents, cache.args) * normal(channels, 1, 1)
    times = [objective.time_for(uniform(example.seed, "time"), height, width) for example in examples]
    return Batch(
        examples=examples,
        latents=latents,
        noise=loss_options.with_coarse_layers(noise, generators, cache.args),
        time=to_device(torch.tensor(times)),
        mask=encoded["mask"],
        weight=to_device(torch.tensor([example.weight for example in examples])),
        is_class=to_device(torch.tensor([example.is_class for example in examples])),
        text=text,
        args=cache.args,
    )


@torch.no_grad()
def encode_prompt(family: Family, prompt: PromptKey) -> Tensors:
    """Run the frozen text encoders on one prompt, as the family's pipeline does at inference.

    Every prompt of a step or a sample comes through here, cached or not. An encoder that trains runs again at each
    step, within `TrainedModel.forward`.
    """
    with family.placement.using(family.encoder_names):
        return family.encode_key(prompt)


def precompute_prompts(cache: Cache, prompts: list[PromptKey]) -> bool:
    """Encode each prompt once before training, so that the encoders can leave. False if the cache runs out of room."""
    with progress_bar("Encoding prompts", prompts) as bar:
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
        return self.time_at(loss_options.within_range(quantile, self.args))

    def add_noise(self, clean: Tensor, noise: Tensor, time: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The noisy input, the target, and each example's weight."""
        alpha = self.alphas[time]
        signal = alpha.sqrt().view(-1, 1, 1, 1)
        sigma = (1 - alpha).sqrt().view(-1, 1, 1, 1)
        noisy = signal * clean + sigma * noise
        if self.prediction_type == "v_prediction":
            return noisy, signal * noise - sigma * clean, self.loss_weight(alpha)
        return noisy, noise, self.loss_weight(alpha)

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
            self.shift = 1.0 if config.get("use_dynamic_shifting") else config.get("shift", 1.0)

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
        time = self.time_at(quantile)
        if self.args.timestep_shift == "auto":
            time = shift_time(time, self.family.resolution_shift(height, width))
        return loss_options.within_range(time, self.args)

    def add_noise(self, clean: Tensor, noise: Tensor, time: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The noisy input, the target, and each example's weight."""
        weight = torch.ones_like(time)
        if self.args.weighting_scheme == "sigma_sqrt":
            weight = time**-2
        elif self.args.weighting_scheme == "cosmap":
            weight = 2 / (math.pi * (time**2 + (1 - time) ** 2))
        if self.args.precondition_outputs:  # the error in the clean image is s times the error in the velocity
            weight = weight * time**2
        noisy = torch.lerp(clean, noise, time.view(-1, 1, 1, 1))
        return noisy, noise - clean, weight


Objective = DDPM | FlowMatching

# =====================================================================================================================
# Adapter
# =====================================================================================================================


def find_targets(denoiser: nn.Module, args: Args, family: type[Family]) -> list[str]:
    """The full names of the denoiser's layers that get a LoRA. A name of the user's must match something."""
    names = layers.adaptable_layers(denoiser)
    endings = split_commas(args.lora_layers)
    layers.check_layer_endings(names, endings)
    targets = sorted({name for ending in endings or family.targets for name in layers.layers_ending_in(names, ending)})

    blocks = [f"{family.blocks}.{block}" if block.isdigit() else block for block in split_commas(args.lora_blocks)]
    if not blocks:
        return targets
    layers.check_blocks(names, targets, blocks)
    return [name for name in targets if any(name.startswith(f"{block}.") for block in blocks)]


def add_adapters(model: TrainedModel, args: Args) -> None:
    """Give each trained component its LoRA, or unfreeze it."""
    from peft import LoraConfig

    torch.manual_seed(hash_of(args.seed, "adapters"))
    for name in model.trained_names:
        component: Any = model.get_submodule(name)
        if args.full_finetune:
            component.requires_grad_(True)
            continue
        if name in model.encoder_names:
            targets = split_commas(args.text_encoder_lora_layers) or layers.CLIP_TARGETS
        else:
            targets = find_targets(component, args, type(model.family))
        config = LoraConfig(
            **layers.ranks_and_alphas(args),
            lora_dropout=args.lora_dropout,
            use_dora=args.use_dora,
            target_modules=targets,
            init_lora_weights="gaussian",
        )
        component.add_adapter(config)


def export_files(model: TrainedModel, weights: Tensors, step: int) -> dict[str, bytes]:
    """The content of each file that holds the result, by name."""
    args = model.args
    names = export.file_names(args)
    header = export.common_header(model, step)
    lora = {name: value for name, value in weights.items() if layers.is_lora(name)}
    extra = {name: value for name, value in weights.items() if name not in lora}  # what a hook has unfrozen
    export.check_has_lora(model, lora)

    # alpha / rank is multiplied in, so that the file is right in a reader that ignores its header.
    scaled = {export.export_key(name): value * export.export_scale(name, args) for name, value in lora.items()}
    files = {
        names.lora: serialize(scaled, header | export.diffusers_header(model), args),
        names.config: json.dumps(model.lora_configs(), indent=2).encode(),
    }
    if args.output_kohya_format:
        tensors = kohya.kohya_tensors(lora, model.family)
        files[names.kohya] = serialize(tensors, header | kohya.kohya_header(model.family), args)
    if extra:
        files[names.extra] = serialize(extra, header, args)
    return files


def loading_the_result(run: Run, location: str) -> list[str]:
    """Python that adds what `export_files` wrote to `pipe`, for the model card and the closing lines."""
    return [f"pipe.load_lora_weights({location!r}, weight_name={export.file_names(run.args).lora!r})"]


# =====================================================================================================================
# Checkpoints and validation
# =====================================================================================================================

HELD_OUT_QUANTILES = (0.1, 0.3, 0.5, 0.7, 0.9)  # of the times at which val_loss is taken


def save_checkpoint(run: Run) -> Path:
    """Write checkpoint-<step>, and only once it is whole delete those beyond --checkpoints_total_limit."""
    path = run.folder / f"checkpoint-{run.progress.step}"
    if path.exists():
        return path
    checkpoints.write_state(run, path, with_lora=not run.args.full_finetune)
    limit = run.args.checkpoints_total_limit
    if limit:
        for oldest in checkpoints.own_checkpoints(run.folder)[:-limit]:
            checkpoints.delete_state(oldest, run.args)
    return path


def held_out_losses(run: Run, examples: list[Example]) -> list[float]:
    """The plain errors at fixed crops, times and noise, so that they depend on the weights alone."""
    errors = []
    with progress_bar("Held-out loss", examples, leave=False, delay=2) as bar:
        for example in bar:
            batch = collate_fn(*run.cache.load_missing([example]), run.cache, run.objective)
            height, width = batch.latents.shape[2:]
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


def log_validation(run: Run, validation: Validation) -> None:
    """If it is due, sample and score the weights so far, and keep them if they are the best yet."""
    progress = run.progress
    is_done = progress.validations and progress.validations[-1]["step"] == progress.step  # before a resume
    if is_done or not (run.accelerator.is_main_process and validation.is_due(progress.step)):
        return

    run.model.eval()
    with torch.no_grad(), torch.compiler.set_stance("force_eager"), run.weights.averaged(run.lock):
        held_out = validation.held_out
        losses = recovery.sampling_that_fits(run, lambda: held_out_losses(run, held_out)) if held_out else []
        pictures = recovery.sampling_that_fits(run, lambda: validation.generate_samples(run))
    run.model.train()
    record = validation.make_record(progress, losses, pictures)
    record |= ranking.rank(record, progress, merit)

    with run.lock:
        progress.validations.append(record)
        if record["leads"]:  # no earlier step beats it by more than the noise
            progress.best = record
            if not run.args.full_finetune:
                run.weights.keep_as_best()
        reporting.store_validation(run, record, pictures)
    reporting.show_validation(run, validation, record)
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
        elif devices.shares_main_memory(device):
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
            before, end, peak = (round(usage[moment] / MIB) for moment in ("before", "end", "peak"))
            lines.append(
                f"{name} memory (MiB): {before} before training, {end - before} consumed at the end, "
                f"{peak - before} peak over the start, {peak} total peak."
            )
        return "\n".join(lines)


if __name__ == "__main__":
    cli()
