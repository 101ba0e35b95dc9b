"""Settling the options, and finding every mistake that can be found without the model. Nothing is written yet."""

import copy
import secrets
from dataclasses import dataclass
from typing import Any

import accelerate
import torch

from dreambooth_tools import __version__
from dreambooth_tools.basics.console import say, warn
from dreambooth_tools.basics.definitions import Args, Size, Tensors
from dreambooth_tools.basics.errors import UserError
from dreambooth_tools.basics.notes import keep_as_said, note
from dreambooth_tools.basics.seeds import hash_of
from dreambooth_tools.basics.sequences import split_commas
from dreambooth_tools.data.buckets import make_buckets, note_large_crops
from dreambooth_tools.data.images import Photo
from dreambooth_tools.data.pairing import find_pairs
from dreambooth_tools.data.training_set import TrainingSet
from dreambooth_tools.families.base import Family
from dreambooth_tools.loading.detection import (
    SAMPLING_FLAGS,
    USUAL_STEPS,
    find_family,
    in_working_precision,
    warn_of_foreign_flags,
    with_family_defaults,
)
from dreambooth_tools.loading.pipeline import check_loading
from dreambooth_tools.lora.init_lora import with_init_lora
from dreambooth_tools.lora.layers import adaptable_layers, check_layer_endings
from dreambooth_tools.lora.training_adapter import choose_training_adapter, read_training_adapter
from dreambooth_tools.optimisation.optimizers import OptimizerSpec, make_optimizer_specs
from dreambooth_tools.optimisation.plan import Plan
from dreambooth_tools.optimisation.schedules import default_warmup
from dreambooth_tools.options.values import (
    changed_flags,
    check_args,
    flags_of,
    given_flags,
    make_options,
    notes_of,
    parser_of,
    recorded_options,
    reparse_options,
    settle,
    warn_of_idle_flags,
    with_given,
    with_values,
)
from dreambooth_tools.run.checkpoints import Checkpoint
from dreambooth_tools.run.folder import check_folder, expected_results
from dreambooth_tools.run.identity import Difference, Identity, inventory_differences
from dreambooth_tools.run.passes import smallest_batch
from dreambooth_tools.run.resuming import (
    check_resume,
    find_checkpoint,
    has_same_base,
    identity_of_base,
    is_finished,
    job_differences,
    with_settled_values,
)
from dreambooth_tools.run.state import Progress, Recipe
from dreambooth_tools.setup import migrations
from dreambooth_tools.setup.accelerator import start_accelerator
from dreambooth_tools.setup.captioner import caption_missing
from dreambooth_tools.setup.preset import with_preset
from dreambooth_tools.sources.addresses import public_name
from dreambooth_tools.sources.configs import placeholder_model
from dreambooth_tools.speed.budget import memory_budget
from dreambooth_tools.validation.validator import Validation


@dataclass
class Job:
    """What is known of a run before its model loads."""

    args: Args  # with every default filled in
    config: dict[str, Any]  # the options as the user gave them
    recipe: Recipe
    accelerator: Any
    family: type[Family]
    data: TrainingSet  # before any class images are generated
    buckets: list[Size]
    plan: Plan
    optimizer_specs: dict[str, OptimizerSpec]
    validation: Validation
    init_lora: Tensors
    training_adapter: Tensors
    checkpoint: Checkpoint | None
    identity: Identity
    progress: Progress  # the checkpoint's, or that of a new run
    is_finished: bool  # whether this very run has ended in this folder

    @property
    def photos(self) -> list[Photo]:
        return self.data.photos

    @property
    def class_photos(self) -> list[Photo]:
        return self.data.class_photos


def with_seed(args: Args, checkpoint: Checkpoint | None, random_seed: int) -> Args:
    """The options with a seed: the user's, the checkpoint's, or else the random one."""
    if args.seed is not None:
        return args
    return with_values(args, {"seed": checkpoint.options["seed"] if checkpoint else random_seed})


def with_found_pairs(args: Args, family: type[Family]) -> Args:
    """The options, which say so if the photos are pairs."""
    args = with_given(args, find_pairs(args, can_edit=family.references != "none"))
    check_args(args)
    return args


def with_family_rank(args: Args, family: type[Family]) -> Args:
    if not family.default_rank or args.init_lora or args.full_finetune or "rank" in given_flags(args):
        return args
    return with_values(args, {"rank": family.default_rank})


def changes_by_hook(given: Args, family: type[Family], recipe: Recipe) -> dict[str, Any]:
    """Call `before_load`, and return what it has changed."""
    before = vars(with_family_defaults(given, family, recipe.families))
    args = Args(**copy.deepcopy(before))
    recipe.before_load(args)
    changes = {name: value for name, value in vars(args).items() if name not in before or value != before[name]}
    if "rank" in changes:
        changes["lora_alpha"] = args.lora_alpha  # it stays what the hook saw, and does not follow the rank
    return changes


def check_options_for(family: type[Family], given: Args, recipe: Recipe, device: torch.device) -> Args:
    """Refuse what this family or this device cannot do. Returns the options with the family's defaults."""
    family.check_options(given)
    if (given.lora_layers or given.lora_blocks) and given.train_unet and not given.full_finetune:
        recipe.find_targets(placeholder_model(given, family.denoiser_name), given, family)
    if given.text_encoder_lora_layers and given.train_text_encoder and not given.init_lora:
        known = [layer for name in family.clip_names for layer in adaptable_layers(placeholder_model(given, name))]
        check_layer_endings(known, split_commas(given.text_encoder_lora_layers), "--text_encoder_lora_layers")
    check_loading(given, family, device)
    warn_of_foreign_flags(changed_flags(given), family, recipe.families, given)
    args = with_family_defaults(given, family, recipe.families)
    as_usual = {name for name in SAMPLING_FLAGS if getattr(given, name) == USUAL_STEPS}  # as in a stored config.yaml
    warn_of_idle_flags(changed_flags(given) - as_usual, args)
    if args.gpu_memory_gb and not memory_budget(args, device):
        warn(f"--gpu_memory_gb has no effect on {device.type}, which has no memory of its own to limit.")
    return args


def generator_key(given: Args, base: int) -> str:
    """Names the model that generates class images, whatever its precision, and without the user's paths."""
    vae = given.pretrained_vae_model_name_or_path
    return f"{hash_of(base, given.prediction_type, vae and public_name(vae)):016x}"


def earlier_options(checkpoint: Checkpoint, args: Args, family: type[Family], recipe: Recipe) -> dict[str, Any]:
    """A checkpoint's options. A flag that is newer than the checkpoint was at its default."""
    parser = parser_of(args)
    earlier = make_options(parser.defaults | checkpoint.options, parser)
    options = vars(with_family_defaults(earlier, family, recipe.families)) | checkpoint.options
    lists = [name for name, flag in parser.flags.items() if flag.is_list]  # some took one value in an earlier release
    return options | {name: [options[name]] for name in lists if isinstance(options[name], str)}


def read_data(args: Args, family: type[Family], checkpoint: Checkpoint | None, accelerator: Any) -> TrainingSet:
    if args.caption_missing and checkpoint and not checkpoint.options.get("caption_missing"):
        remedy = "Remove it, or start a new run without --resume_from_checkpoint."
        raise UserError(f"--caption_missing would change the captions that {checkpoint.folder} began with. {remedy}")
    if args.caption_missing:
        caption_missing(args, accelerator)
    data = TrainingSet.read(args)
    family.check_data(data)
    if args.batch_splits > smallest_batch(data.photos, args):
        raise UserError(
            f"--batch_splits is over the {smallest_batch(data.photos, args)} pictures of a batch. Lower it."
        )
    return data


def check_job(given: Args, recipe: Recipe) -> Job:
    """Lay the preset, the hook's changes, --init_lora and the family's defaults around the user's options."""
    say(f"train-dreambooth-lora {__version__}: checking the base and the photos")  # before the slow imports
    keep_as_said(notes_of(given))
    accelerator = start_accelerator(given)
    checkpoint = find_checkpoint(given, recipe.read_checkpoint)
    family = find_family(given, recipe.families)
    given = migrations.migrate_options(given, checkpoint, family)
    given = in_working_precision(given, family, accelerator.device)
    given = with_found_pairs(given, family)
    given = with_preset(given, family, checkpoint, accelerator.device)
    given = with_family_rank(given, family)

    (random_seed,) = accelerate.utils.broadcast_object_list([secrets.randbits(32)])
    changes = changes_by_hook(with_seed(given, checkpoint, random_seed), family, recipe)
    if changes:  # go on as if the user had given them
        given = reparse_options(parser_of(given), with_given(given, changes))
        family = find_family(given, recipe.families)
        if "output_dir" in changes or "resume_from_checkpoint" in changes:
            checkpoint = find_checkpoint(given, recipe.read_checkpoint)
            given = migrations.migrate_options(given, checkpoint, family)
        given = in_working_precision(given, family, accelerator.device)
    if changes or given.mixed_precision not in (None, accelerator.mixed_precision):
        accelerator = start_accelerator(given)

    given, init_lora = with_init_lora(given, family, checkpoint.options if checkpoint else None)
    if given.disk_cache_dir and given.seed is None and not (given.center_crop or checkpoint):
        warn("The crops follow the seed. Give --seed, for the next run to find them in --disk_cache_dir.")
    given = with_seed(given, checkpoint, random_seed)
    args = check_options_for(family, given, recipe, accelerator.device)
    identity = identity_of_base(args)
    identity["preset"] = args.preset or (checkpoint.identity.get("preset") if checkpoint else None)
    is_same_base = checkpoint is None or has_same_base(checkpoint, identity, args)
    args = with_settled_values(args, given, checkpoint, is_same_base)
    args.generator_key = generator_key(given, identity["base"])
    choose_training_adapter(args, family)

    buckets = make_buckets(args, family.multiple)
    if checkpoint and migrations.is_old(checkpoint):
        flags = migrations.migrate_photos(args, checkpoint)
        given, args = (migrations.with_migrated(each, checkpoint, flags) for each in (given, args))
    data = read_data(args, family, checkpoint, accelerator)
    photos = data.photos
    note_large_crops(photos, buckets, args)
    identity["inventory"] = data.inventory()
    plan = Plan.of(args, sum(photo.subject.repeats for photo in photos), accelerator.num_processes)
    if args.lr_warmup_steps is None:  # so that it stays as it is when the run is made longer
        settle(args, "lr_warmup_steps", default_warmup(args, plan))
    has_ended = False
    if checkpoint:
        earlier = earlier_options(checkpoint, args, family, recipe)
        differences = job_differences(checkpoint, identity, args) + (
            [] if is_same_base else [Difference("another base")]
        )
        if migrations.is_old(checkpoint):
            differences += migrations.hash_differences(data, checkpoint, args)
        else:
            differences += inventory_differences(checkpoint.identity["inventory"], identity["inventory"], args)
        check_resume(checkpoint, earlier, args, plan, differences)
        has_ended = is_finished(checkpoint, earlier, args, plan)
    progress = checkpoint.progress if checkpoint else Progress()
    if args.init_lora and not checkpoint:
        if args.init_step >= plan.steps:
            problem = f"{args.init_lora} has had {args.init_step} steps, and the run has {plan.steps}"
            raise UserError(f"{problem}. To go on, raise --max_train_steps.")
        progress = Progress(step=args.init_step, position=args.init_step * plan.photos_per_step)
        at_step = f" at step {args.init_step}" if args.init_step else ""
        progress.note(f"started: from the LoRA {public_name(args.init_lora)}{at_step}, by --init_lora")
    optimizer_specs = make_optimizer_specs(args, family, plan)
    validation = Validation(args, family, plan, photos, recipe.view_class, accelerator)
    if accelerator.is_main_process:
        check_folder(args, expected_results(args), checkpoint, plan)
    return Job(
        args=args,
        # config.yaml must parse, so it leaves out a program's own values.
        config={name: value for name, value in recorded_options(given).items() if name in flags_of(given)},
        recipe=recipe,
        accelerator=accelerator,
        family=family,
        data=data,
        buckets=buckets,
        plan=plan,
        optimizer_specs=optimizer_specs,
        validation=validation,
        init_lora=init_lora,
        training_adapter=read_training_adapter(args, family),
        checkpoint=checkpoint,
        identity=identity,
        progress=progress,
        is_finished=has_ended,
    )


def check_unseen_photos(job: Job, dataset: Any) -> None:
    """Only a length that the user has chosen may leave photos out. `dataset` is the script's."""
    unseen = dict.fromkeys(job.photos)
    all_processes = Args(process_index=0, num_processes=1)
    for batch in dataset.remaining_batches(Progress(), job.plan, all_processes):
        for example in batch:
            unseen.pop(example.view.photo, None)
        if not unseen:
            return
    args = job.args
    is_the_presets = getattr(args, "preset_values", {}).get("max_train_steps") == job.plan.steps
    if not job.checkpoint and (is_the_presets or not (args.max_train_steps or args.num_train_epochs)):
        problem = f"The default of {job.plan.steps} steps never sees {len(unseen)} of the {len(job.photos)} photos"
        raise UserError(f"{problem}. Choose a length, with --num_train_epochs or --max_train_steps.")
    names = [photo.name for photo in unseen]
    note(f"left out: {len(unseen)} of the {len(job.photos)} photos, which the run is too short to see", names)
