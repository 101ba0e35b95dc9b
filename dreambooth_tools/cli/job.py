"""Settling the options, and finding every mistake that can be found without the model. Nothing is written yet."""

import copy
import os
import secrets
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import accelerate
import torch

from dreambooth_tools import __version__
from dreambooth_tools.adapters.adapter import AdapterOptions, adaptable_layers, check_layer_endings
from dreambooth_tools.adapters.reading import (
    EXTRA_PARAMETERS,
    default_training_adapter,
    lora_file,
    options_of_lora,
    read_init_lora,
    read_training_adapter,
)
from dreambooth_tools.cli.captioner import CaptionerOptions, caption_missing
from dreambooth_tools.cli.defaults import (
    SAMPLING_FLAGS,
    USUAL_SEQUENCE_LENGTH,
    in_working_precision,
    warn_of_foreign_flags,
    with_family_defaults,
)
from dreambooth_tools.cli.masker import MaskerOptions, make_missing_masks
from dreambooth_tools.cli.migrations import hash_differences, is_old, migrate_options, migrate_photos, with_migrated
from dreambooth_tools.cli.preset import most_tokens, with_preset
from dreambooth_tools.data.images import Photo
from dreambooth_tools.data.listing import concept_folders, is_inline
from dreambooth_tools.data.masks import with_masks
from dreambooth_tools.data.options import DataOptions
from dreambooth_tools.data.pairing import find_pairs
from dreambooth_tools.data.training_set import TrainingSet
from dreambooth_tools.data.views import make_buckets, note_large_crops
from dreambooth_tools.memory.plan import can_limit_memory
from dreambooth_tools.models.comfyui import find_parts
from dreambooth_tools.models.families.base import Family
from dreambooth_tools.models.loading import check_loading
from dreambooth_tools.models.machine import check_machine
from dreambooth_tools.models.options import ModelOptions
from dreambooth_tools.models.source import USUAL_STEPS, ModelSource
from dreambooth_tools.reports.live import live_status
from dreambooth_tools.sampling.samples import SamplingOptions
from dreambooth_tools.sampling.scores import ScoreOptions
from dreambooth_tools.training.checkpoints import (
    Difference,
    Resumption,
    find_checkpoint,
    has_same_base,
    inventory_differences,
)
from dreambooth_tools.training.folder import OutputOptions, RunFolder
from dreambooth_tools.training.optimizers import OptimizerOptions, OptimizerSpec, make_optimizer_specs
from dreambooth_tools.training.run import Hooks
from dreambooth_tools.training.schedules import Plan, ScheduleOptions, default_warmup
from dreambooth_tools.training.state import Checkpoint, Findings, Identity, Progress
from dreambooth_tools.training.stopping import unseen_photos
from dreambooth_tools.training.trackers import chosen_trackers, hyperparameters, tracking
from dreambooth_tools.training.validation import Validation
from dreambooth_tools.utils import patches
from dreambooth_tools.utils.basics import Size, Tensors, hash_of, split_commas
from dreambooth_tools.utils.console import keep_as_said, note, say, warn
from dreambooth_tools.utils.devices import check_kernels, release_memory
from dreambooth_tools.utils.errors import UserError, as_user_error
from dreambooth_tools.utils.hub import public_name
from dreambooth_tools.utils.parser import Args, Parser, make_options
from dreambooth_tools.utils.process import set_up_libraries

FOUND_FROM_THE_BASE = ("prediction_type", "training_adapter")  # of the values that a run settles for itself
FROM_INIT_LORA = {"rank", "lora_layers", "train_text_encoder", "text_encoder_lora_layers", "use_dora"}
FROM_INIT_LORA |= {"adapter", "lokr_factor", "lokr_full_rank"}


@dataclass
class Job:
    """What is known of a run before its model loads."""

    args: Args  # with every default filled in, and frozen
    config: dict[str, Any]  # the options as the user gave them
    hooks: Hooks
    accelerator: Any
    source: ModelSource
    data: TrainingSet  # before any class images are generated
    buckets: list[Size]
    plan: Plan
    optimizer_specs: dict[str, OptimizerSpec]
    validation: Validation
    output: RunFolder
    init_lora: Tensors
    training_adapter: Tensors
    checkpoint: Checkpoint | None
    identity: Identity
    findings: Findings
    progress: Progress  # the checkpoint's, or that of a new run
    has_ended: bool  # whether the checkpoint is of the last step, and its files would be written as they were
    is_finished: bool  # whether this very run has nothing left to do in this folder

    @property
    def family(self) -> type[Family]:
        return self.source.family

    @property
    def photos(self) -> list[Photo]:
        return self.data.photos

    @contextmanager
    def occupying_folder(self) -> Iterator[None]:
        """Keep other runs out of the output folder, and keep this run's status in it."""
        is_main_process = self.accelerator.is_main_process
        status = live_status(self.output.path, self.progress, self.validation) if is_main_process else nullcontext()
        with self.output.locked(is_main_process), status:
            yield

    def tracking(self) -> AbstractContextManager[None]:
        return tracking(self.accelerator, self.output, hyperparameters(self.args), self.findings)


def start_accelerator(args: Args) -> Any:
    """Join the other processes, and set up the libraries."""
    set_up_libraries()
    release_memory()  # that of an earlier run in this process
    patches.reset_accelerate()
    if args.local_rank >= 0:
        os.environ.setdefault("LOCAL_RANK", str(args.local_rank))
    with as_user_error("Cannot start accelerate", "Check --mixed_precision and the output of `accelerate env`."):
        accelerator = accelerate.Accelerator(
            gradient_accumulation_steps=args.gradient_accumulation_steps,
            mixed_precision=args.mixed_precision,
            log_with=chosen_trackers(args.report_to) or None,
            project_dir=Path(args.output_dir, args.logging_dir),
            kwargs_handlers=[
                accelerate.DistributedDataParallelKwargs(broadcast_buffers=False),
                accelerate.InitProcessGroupKwargs(timeout=timedelta(hours=2)),  # the others wait while one validates
            ],
        )
    check_kernels(accelerator.device)
    if int(os.environ.get("WORLD_SIZE", 1)) > accelerator.num_processes:
        raise UserError("The launched processes are not connected. On the CPU, set ACCELERATE_USE_CPU=true.")
    if accelerator.distributed_type in ("DEEPSPEED", "FSDP", "MEGATRON_LM") or accelerator.mixed_precision == "fp8":
        raise UserError("DeepSpeed, FSDP, Megatron and FP8 are not supported. Turn them off with `accelerate config`.")

    if args.allow_tf32 and accelerator.device.type == "cuda":
        torch.set_float32_matmul_precision("high")
    return accelerator


def in_launchers_precision(args: Args, accelerator: Any) -> Args:
    """So that config.yaml holds what the launcher chose."""
    precision = accelerator.mixed_precision
    return args if precision == "no" else args.with_values({"mixed_precision": precision})


def input_paths(args: Args, resumes: bool) -> dict[Path, str]:
    """The files and folders that a run reads, each with its flag. A checkpoint is not one: it is there to rotate."""
    left_out = {"output_dir", "logging_dir", "resume_from_checkpoint", "init_lora"}
    inputs = {Path(folder).resolve(): "concepts_list" for folder in concept_folders(DataOptions.of(args))}
    for name, flag in args.declared_flags.items():
        value = getattr(args, name)
        if not (value and flag.is_path) or name in left_out or (name == "concepts_list" and is_inline(value)):
            continue
        if name == "config":
            value = [path for path in value if not Path(path).with_name("state.json").exists()]
        if name == "training_adapter":
            value = "/".join(value)
        for path in value if isinstance(value, list) else [value]:
            inputs[Path(path).resolve()] = name
    if args.init_lora and not resumes:
        with suppress(UserError):  # it may be gone by now
            file = lora_file(args.init_lora, "--init_lora", AdapterOptions.of(args))
            for path in (file, file.with_name(EXTRA_PARAMETERS), Path(args.init_lora, file.name)):
                if path.exists():
                    inputs[path.resolve()] = "init_lora"
    return inputs


class Settling:
    """Lays the preset, the hook's changes, --init_lora and the family's defaults around the user's options.

    `given` grows with each stage, and is what config.yaml records.
    """

    def __init__(self, given: Args, hooks: Hooks) -> None:
        self.hooks = hooks
        self.findings = Findings()
        self.accelerator = start_accelerator(given)
        self.given = in_launchers_precision(given, self.accelerator)
        self.known_source = ModelSource(ModelOptions.of(self.given), hooks.families)
        self.checkpoint: Checkpoint | None = None

    @property
    def source(self) -> ModelSource:
        """The base, as the options now name it."""
        self.known_source = self.known_source.with_options(ModelOptions.of(self.given))
        return self.known_source

    def find_checkpoint(self) -> None:
        given = self.given
        self.checkpoint = find_checkpoint(
            given.resume_from_checkpoint, Path(given.output_dir), self.hooks.read_checkpoint
        )
        self.given = migrate_options(given, self.checkpoint, self.source)

    def find_parts(self) -> None:
        """A run from before that search goes on with the parts that it had."""
        earlier = self.checkpoint.options if self.checkpoint else {}
        if not earlier or "find_parts" in earlier:
            self.given = self.given.with_given(find_parts(self.source, earlier))

    def with_seed(self, random_seed: int) -> Args:
        """The options with a seed: the user's, the checkpoint's, or else the random one."""
        if self.given.seed is not None:
            return self.given
        return self.given.with_values({"seed": self.checkpoint.options["seed"] if self.checkpoint else random_seed})

    def apply_preset(self) -> None:
        """Pairs are looked for first, since the preset has other values for them."""
        family = self.source.family
        self.given = in_working_precision(self.given, family, self.accelerator.device)
        self.given = self.given.with_given(
            find_pairs(DataOptions.of(self.given), can_edit=family.references != "none")
        )
        self.given.check_rules()
        given, self.findings.preset_values = with_preset(
            self.given, self.source, self.checkpoint, self.accelerator.device
        )
        if family.default_rank and not (given.init_lora or given.full_finetune or "rank" in given.given_flags()):
            given = given.with_values({"rank": family.default_rank})
        if family.other_denoisers and not given.experts:  # config.yaml records it, since it names the files
            given = given.with_values({"experts": "both"})
        self.given = given

    def apply_hook(self, random_seed: int) -> None:
        """Call `before_load`, and go on as if the user had given what it has changed."""
        before = vars(with_family_defaults(self.with_seed(random_seed), self.source))
        args = Args(**copy.deepcopy(before))
        self.hooks.before_load(args)
        changes = {name: value for name, value in vars(args).items() if name not in before or value != before[name]}
        if "rank" in changes:
            changes["lora_alpha"] = args.lora_alpha  # it stays what the hook saw, and does not follow the rank
        if changes:
            self.given = self.given.own_parser.reparse(self.given.with_given(changes))
            if "output_dir" in changes or "resume_from_checkpoint" in changes:
                self.find_checkpoint()
            self.given = in_working_precision(self.given, self.source.family, self.accelerator.device)
        if changes or self.given.mixed_precision not in (None, self.accelerator.mixed_precision):
            self.accelerator = start_accelerator(self.given)
            self.given = in_launchers_precision(self.given, self.accelerator)

    def read_init_lora(self) -> Tensors:
        """Take the rank and layers of --init_lora, unless they are given. A resume needs no file."""
        if not self.given.init_lora:
            return {}
        tensors = {} if self.checkpoint else read_init_lora(self.source, AdapterOptions.of(self.given))
        found = self.checkpoint.options if self.checkpoint else options_of_lora(tensors, self.source)
        unset = FROM_INIT_LORA - self.given.given_flags()
        self.given = self.given.with_values({name: value for name, value in found.items() if name in unset})
        if tensors and self.given.rank < found.get("rank", 0):
            problem = f"--rank {self.given.rank} cannot hold --init_lora, whose rank is {found['rank']}"
            raise UserError(f"{problem}. Leave it out.")
        self.given.check_rules()
        return tensors

    def with_defaults(self) -> Args:
        """Refuse what this family or this device cannot do, and return the options with the family's defaults."""
        given = self.given
        source = self.source
        family = source.family
        device = self.accelerator.device
        family.check_options(given, source)
        if (given.lora_layers or given.lora_blocks) and given.train_unet and not given.full_finetune:
            self.hooks.find_targets(source.blank_denoiser, given, family)
        if given.text_encoder_lora_layers and given.train_text_encoder and not given.init_lora:
            known = [layer for name in family.clip_names for layer in adaptable_layers(source.placeholder(name))]
            check_layer_endings(known, split_commas(given.text_encoder_lora_layers), "--text_encoder_lora_layers")
        check_loading(source, device)

        warn_of_foreign_flags(given.changed_flags(), source)
        args = with_family_defaults(given, source)
        as_usual = {name for name in SAMPLING_FLAGS if getattr(given, name) == USUAL_STEPS}  # as in a stored config
        args.warn_of_idle_flags(given.changed_flags() - as_usual)
        if args.gpu_memory_gb and not can_limit_memory(device):
            warn(f"--gpu_memory_gb has no effect on {device.type}, which has no memory of its own to limit.")
        return args

    def settled_values(self, is_same_base: bool) -> dict[str, Any]:
        """What the checkpoint's run had found for itself and the user leaves open, and a distilled base's adapter."""
        stored = self.checkpoint.options.get("settled_values", {}) if self.checkpoint else {}
        of_another_base = () if is_same_base else FOUND_FROM_THE_BASE
        values = {
            name: value
            for name, value in stored.items()
            if getattr(self.given, name) is None and name not in of_another_base
        }
        adapter = default_training_adapter(self.source, values.get("training_adapter", self.given.training_adapter))
        return values | ({"training_adapter": adapter} if adapter else {})

    def read_data(self, args: Args) -> tuple[Args, TrainingSet]:
        """The photos, and the options with any flags that an older checkpoint needs to find its own."""
        checkpoint = self.checkpoint
        if args.mask_missing and not args.mask_dir:
            args = args.with_values({"mask_dir": str(Path(args.output_dir, "masks"))})
        vae = self.given.pretrained_vae_model_name_or_path
        generator = hash_of(self.source.fingerprint, self.given.prediction_type, vae and public_name(vae))
        declines = "with_prior_preservation" in args.given_flags()
        options = DataOptions.of(args, generator_key=f"{generator:016x}", declines_class_images=declines)
        options = replace(options, leaves_out_clips=bool(self.source.family.frames_per_second))

        if checkpoint and is_old(checkpoint):
            flags = migrate_photos(options, checkpoint)
            self.given, args = (with_migrated(each, checkpoint, flags) for each in (self.given, args))
            options = DataOptions.of(args, generator_key=options.generator_key, declines_class_images=declines)
        if args.caption_missing and checkpoint and not checkpoint.options.get("caption_missing"):
            remedy = "Remove it, or start a new run without --resume_from_checkpoint."
            raise UserError(
                f"--caption_missing would change the captions that {checkpoint.folder} began with. {remedy}"
            )
        if args.caption_missing:
            if self.accelerator.is_main_process and not args.dry_run:
                caption_missing(CaptionerOptions.of(args), options)
            self.accelerator.wait_for_everyone()

        data = TrainingSet.read(options)
        self.source.family.check_data(data)
        if args.mask_missing and not args.dry_run:
            if self.accelerator.is_main_process:
                make_missing_masks(data.photos, options, MaskerOptions.of(args))
            self.accelerator.wait_for_everyone()
            data = replace(data, photos=with_masks(data.photos, options))
        examples = args.train_batch_size * data.examples_per_photo
        if args.batch_splits > examples:
            raise UserError(f"--batch_splits is over the {examples} pictures of a batch. Lower it.")
        return args, data

    def with_room_for_captions(self, args: Args, data: TrainingSet) -> Args:
        """The preset's shorter text holds only if every caption fits into it. A resume keeps what it began with."""
        values = self.findings.preset_values
        is_stored = self.checkpoint and "max_sequence_length" in self.checkpoint.options.get("preset_values", {})
        if is_stored or values.get("max_sequence_length") != args.max_sequence_length:
            return args
        if most_tokens(args, data, self.source) <= args.max_sequence_length:
            return args
        longer = {"max_sequence_length": USUAL_SEQUENCE_LENGTH}
        note(f"changed: to --max_sequence_length {USUAL_SEQUENCE_LENGTH}, since some prompts are long")
        values |= longer
        self.given = self.given.with_values(longer)
        return args.with_values(longer)


def earlier_options(checkpoint: Checkpoint, parser: Parser, source: ModelSource) -> dict[str, Any]:
    """A checkpoint's options. A flag that is newer than the checkpoint was at its default."""
    earlier = make_options(parser.defaults | checkpoint.options, parser)
    options = vars(with_family_defaults(earlier, source)) | checkpoint.options
    lists = [name for name, flag in parser.flags.items() if flag.is_list]  # some took one value in an earlier release
    return options | {name: [options[name]] for name in lists if isinstance(options[name], str)}


def differences_from(
    checkpoint: Checkpoint, identity: Identity, data: TrainingSet, is_same_base: bool
) -> list[Difference]:
    """In what the checkpoint's job is another than this one."""
    differences = []
    if checkpoint.options["instance_prompt"] != data.options.instance_prompt:
        differences.append(Difference("another --instance_prompt"))
    if checkpoint.identity.get("preset") not in (None, identity["preset"]):
        differences.append(Difference("another --preset", f"it was {checkpoint.identity['preset']}"))
    if not is_same_base:
        differences.append(Difference("another base"))
    if is_old(checkpoint):
        return differences + hash_differences(data, checkpoint, data.options)
    return differences + inventory_differences(checkpoint.identity["inventory"], identity["inventory"], data.options)


def first_progress(options: AdapterOptions, plan: Plan) -> Progress:
    """That of a new run, which may count on from the steps of --init_lora."""
    if not options.init_lora:
        return Progress()
    step = options.init_step
    if step >= plan.steps:
        problem = f"{options.init_lora} has had {step} steps, and the run has {plan.steps}"
        raise UserError(f"{problem}. To go on, raise --max_train_steps.")
    progress = Progress(step=step, position=step * plan.photos_per_step)
    at_step = f" at step {step}" if step else ""
    progress.note(f"started: from the LoRA {public_name(options.init_lora)}{at_step}, by --init_lora")
    return progress


def check_job(given: Args, hooks: Hooks) -> Job:
    """Settle the options, freeze them, and build each object that needs no model."""
    say(f"train-dreambooth-lora {__version__}: checking the base and the photos")  # before the slow imports
    keep_as_said(given.translation_notes)
    settling = Settling(given, hooks)
    settling.find_checkpoint()
    settling.find_parts()
    settling.apply_preset()
    (random_seed,) = accelerate.utils.broadcast_object_list([secrets.randbits(32)])
    settling.apply_hook(random_seed)
    init_lora = settling.read_init_lora()
    accelerator = settling.accelerator
    checkpoint = settling.checkpoint
    if (
        settling.given.disk_cache_dir
        and settling.given.seed is None
        and not (settling.given.center_crop or checkpoint)
    ):
        warn("The crops follow the seed. Give --seed, for the next run to find them in --disk_cache_dir.")
    settling.given = settling.with_seed(random_seed)

    args = settling.with_defaults()
    is_same_base = checkpoint is None or has_same_base(checkpoint, settling.source)
    findings = settling.findings
    findings.settled_values = settling.settled_values(is_same_base)
    args, data = settling.read_data(args.with_values(findings.settled_values))
    args = settling.with_room_for_captions(args, data)
    findings.migrated_values = checkpoint.options.get("migrated_values", {}) if checkpoint else {}
    plan = Plan.of(ScheduleOptions.of(args), data.images_per_epoch, accelerator.num_processes)
    if checkpoint:  # an end that has been brought forward holds for as long as the flag does
        plan.levelled_at = checkpoint.progress.levelled_at if args.early_stopping else None
        checkpoint.progress.levelled_at = plan.levelled_at
    if args.lr_warmup_steps is None:  # so that it stays as it is when the run is made longer
        findings.settled_values["lr_warmup_steps"] = default_warmup(ScheduleOptions.of(args), plan)
    args = args.with_values(findings.settled_values).as_frozen()

    source = settling.source.with_options(ModelOptions.of(args))
    family = source.family
    buckets = make_buckets(data.options, family.multiple)
    note_large_crops(data.photos, buckets, data.options)
    preset = args.preset or (checkpoint.identity.get("preset") if checkpoint else None)
    identity = source.identity() | {"preset": preset, "inventory": data.inventory()}
    output = RunFolder(OutputOptions.of(args), input_paths(args, resumes=bool(checkpoint)), checkpoint)
    resume = checkpoint and Resumption(checkpoint, earlier_options(checkpoint, args.own_parser, source), args, plan)
    if resume:
        resume.check(differences_from(resume.checkpoint, identity, data, is_same_base))
    progress = checkpoint.progress if checkpoint else first_progress(AdapterOptions.of(args), plan)

    optimizer_specs = make_optimizer_specs(OptimizerOptions.of(args), family, plan)
    sampling = SamplingOptions.of(args)
    validation = Validation(sampling, ScoreOptions.of(args), data, family, plan, hooks.view_class, accelerator)
    if accelerator.is_main_process:
        output.check(output.expected_results(validation.has_best_step), plan.steps, sampling.generates_samples)
    return Job(
        args=args,
        # config.yaml must parse, so it leaves out a program's own values.
        config={
            name: value for name, value in settling.given.recorded_options().items() if name in args.declared_flags
        },
        hooks=hooks,
        accelerator=accelerator,
        source=source,
        data=data,
        buckets=buckets,
        plan=plan,
        optimizer_specs=optimizer_specs,
        validation=validation,
        output=output,
        init_lora=init_lora,
        training_adapter=read_training_adapter(source, AdapterOptions.of(args)),
        checkpoint=checkpoint,
        identity=identity,
        findings=findings,
        progress=progress,
        has_ended=bool(resume and resume.has_ended),
        is_finished=bool(resume and resume.is_finished(output)),
    )


def check_unseen_photos(job: Job, dataset: Any) -> None:
    """Only a length that the user has chosen may leave photos out. `dataset` is the script's."""
    unseen = unseen_photos(dataset, job.plan)
    if not unseen:
        return
    args = job.args
    is_the_presets = job.findings.preset_values.get("max_train_steps") == job.plan.steps
    if not job.checkpoint and (is_the_presets or not (args.max_train_steps or args.num_train_epochs)):
        problem = f"The default of {job.plan.steps} steps never sees {len(unseen)} of the {len(job.photos)} photos"
        raise UserError(f"{problem}. Choose a length, with --num_train_epochs or --max_train_steps.")
    names = [photo.name for photo in unseen]
    note(f"left out: {len(unseen)} of the {len(job.photos)} photos, which the run is too short to see", names)


def check_machine_for(job: Job) -> None:
    """Say what this machine lacks, before the base is downloaded."""
    cache = job.args.disk_cache_dir
    is_cached = bool(cache and any(Path(cache).glob("*.entry")))
    check_machine(job.source, job.accelerator.device, bool(job.data.missing_class_images), is_cached)
