"""Draw a sheet of a run's steps by strengths, with their scores. Nothing in the run's folder changes.

    dreambooth-compare dog --prompt "a photo of sks dog on the moon" --strengths 0.7 1

The base and the way of sampling are the run's. These flags of the trainer change them:
"""

import argparse
import json
import os
import tempfile
import textwrap
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import safetensors.torch
import torch
from PIL import Image

import train_dreambooth_lora as trainer

from . import _command
from ._sheet import Cell, is_sheet, save_sheet

_TRAINER_FLAGS = (
    "pretrained_model_name_or_path revision variant single_file_config pretrained_vae_model_name_or_path cache_dir "
    "instance_data_dir subject_score_model prompt_score_model class_prompt num_validation_images sample_batch_size "
    "validation_negative_prompt validation_sampler validation_inference_steps validation_guidance_scale "
    "validation_height validation_width validation_seed validation_image validation_images mixed_precision "
    "gpu_memory_gb quantize"
)
_MOST_STEPS = 8  # that are drawn unless some are named


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    """This command's options, with the trainer's that were given in `overrides`."""
    parser = _command.Parser(__doc__ + textwrap.fill(" ".join(f"--{name}" for name in _TRAINER_FLAGS.split()), 119))
    add = parser.add_argument
    add("run", type=trainer.path_text, help="The run's --output_dir.")
    add("--prompt", action="append", help="Repeatable, and as a --validation_prompt. Default: the run's.")
    add(
        "--steps", type=trainer.WHOLE, nargs="+", help=f"0 is the base. Default: that, and up to {_MOST_STEPS} others."
    )
    add("--strengths", type=trainer.REAL, nargs="+", default=[0.7, 1.0], help="Default: 0.7 1.")
    add("--output", type=trainer.path_text, help="The sheet's PNG file. Default: RUN-comparison.png, beside the run.")
    args, rest = parser.parse_known_args(argv)
    args.overrides = trainer.build_parser().parse_given(rest)
    if others := sorted(args.overrides.keys() - set(_TRAINER_FLAGS.split())):
        raise trainer.UserError(f"--{others[0]} has no part in a comparison. Remove it, or see --help.")
    return args


def _was_distilled(family: type[trainer.Family], of_the_run: argparse.Namespace) -> bool:
    try:
        return bool(family._distillation(of_the_run))
    except trainer.UserError:  # the run's base is gone, which is one reason to name another
        return False


def _move_to_another_base(
    args: argparse.Namespace, of_the_run: argparse.Namespace, overrides: dict[str, object]
) -> None:
    """Leave behind what belongs to the run's base. A distilled one, such as Krea 2 Turbo, samples in its own way."""
    vars(args).update({"revision": None, "variant": None, "prediction_type": None} | overrides)
    family = trainer.find_family(args)
    if distilled := family._distillation(args):
        steps, guidance = distilled.steps, distilled.guidance
    elif _was_distilled(family, of_the_run):
        steps, guidance = trainer.build_parser().defaults["validation_inference_steps"], family.guidance
    else:
        return
    vars(args).update({"validation_inference_steps": steps, "validation_guidance_scale": guidance} | overrides)
    way = f"in {args.validation_inference_steps} steps at guidance {args.validation_guidance_scale:g}"
    trainer.say(f"This base is {'' if distilled else 'not '}distilled, and is sampled {way}.")


def _check_editing(args: argparse.Namespace, family: type[trainer.Family]) -> None:
    if args.validation_image and family._references == "none":
        raise trainer.UserError(f"A {family.pipeline} cannot edit a --validation_image. Choose another base.")
    if (trainer._has_pairs(args) or family._references == "required") and not args.validation_image:
        raise trainer.UserError("An edit is sampled on a picture. Give one with --validation_image.")
    if trainer._has_pairs(args) and (args.subject_score_model or args.prompt_score_model):
        raise trainer.UserError("The scores mean nothing for an edit. Remove the flag that names their model.")
    if family._has_processor:
        trainer.require("torchvision", "torchvision", f"A {family.pipeline}")


def _options_of(run: Path, overrides: dict[str, object]) -> tuple[argparse.Namespace, type[trainer.Family]]:
    """The run's options for sampling alone, and its family."""
    if not (configs := [run / name for name in trainer._CONFIG_NAMES if trainer._earlier_config(run / name)]):
        raise trainer.UserError(f"{run} holds no config.yaml of a run. Give the run's --output_dir.")
    parser, config = trainer.build_parser(), max(configs, key=os.path.getmtime)
    pairs = [pair for pair in trainer.read_config(config) if pair[0] in parser.defaults]
    values = trainer._parse_pairs(parser, pairs, str(config))
    if values.get("full_finetune"):
        raise trainer.UserError(f"{run} is a --full_finetune, and has no LoRA. Its samples are in progress.png.")
    values |= {"report_to": "none", "disk_cache_dir": None, "cache_latents": True, "validation_lora_scale": 1.0}
    values |= {"gpu_memory_gb": values.get("gpu_memory_gb") or "auto", "output_dir": str(run)}
    given = argparse.Namespace(**parser.defaults | values | overrides)
    if not trainer._has_pairs(given):
        given.subject_score_model = given.subject_score_model or "facebook/dinov2-small"
    if "pretrained_model_name_or_path" in overrides:
        _move_to_another_base(given, argparse.Namespace(**parser.defaults | values), overrides)
    family = trainer.find_family(given)
    _check_editing(given, family)
    for name in sorted(trainer._foreign_flags(family) & overrides.keys()):
        trainer.warn(f"--{name} has no effect on a {family.pipeline}.")
    return trainer._with_defaults(given, family), family


def _saved_steps(run: Path, name: str) -> dict[int, Path]:
    """The run's LoRAs, by the step in their headers."""
    kept = [path for path in trainer._exported_steps(run) if path.stem.rpartition("-")[0] == name]
    folders = [run / "best", *trainer.checkpoints_in(run).values(), run]
    found = {}
    for path in filter(Path.is_file, [*kept, *(folder / f"{name}.safetensors" for folder in folders)]):
        with (
            trainer.blame(f"Cannot read {path}", "Restore it, or remove it."),
            safetensors.safe_open(path, "pt") as file,
        ):
            found[json.loads(file.metadata()["training_info"])["step"]] = path
    return dict(sorted(found.items()))


def _chosen_steps(saved: dict[int, Path], wanted: list[int] | None, run: Path) -> list[int]:
    if not saved:
        raise trainer.UserError(f"{run} holds no LoRA yet. Wait for a checkpoint, or train with --export_steps.")
    if absent := sorted(set(wanted or []) - {0, *saved}):
        raise trainer.UserError(f"--steps {absent[0]} was not kept. Choose from 0 {' '.join(map(str, saved))}.")
    return sorted(set(wanted or [0, *trainer.evenly(list(saved), _MOST_STEPS)]))


def _samples(
    prompts: list[str] | None, args: argparse.Namespace, family: type[trainer.Family]
) -> list[trainer.Sample]:
    """The prompts with their settings, each for every subject that [trigger] may stand for."""
    usual = args.instance_prompt if trainer._has_pairs(args) else "a photo of [trigger]"
    if None in (texts := prompts or args.validation_prompt or [args.final_validation_prompt or usual]):
        raise trainer.UserError("The run has no prompt to draw. Give one with --prompt.")
    if not all(map(trainer._is_text, texts)):
        raise trainer.UserError("--prompt is not valid text. Check the encoding of the terminal or the script.")
    filled = [subject._filled(text) for text in texts for subject in trainer._subjects(args)]
    samples = trainer._samples_of(filled, args, family)
    if prompts and any(sample.lora_scale != 1 for sample in samples):
        raise trainer.UserError("' --m' in --prompt would contradict the sheet's rows. Give --strengths instead.")
    if any(sample.height % family.multiple or sample.width % family.multiple for sample in samples):
        raise trainer.UserError(
            f"A {family.pipeline} draws sides that are multiples of {family.multiple}. Round them."
        )
    return list(dict.fromkeys(replace(sample, lora_scale=1.0) for sample in samples))


def _scorer(args: argparse.Namespace, device: torch.device, is_asked_for: bool) -> trainer.Scorer | None:
    """The scorer. Without its model or the photos there is none, unless one of its flags was given."""
    if trainer._has_pairs(args):
        return None
    try:
        return trainer.Scorer(args, trainer.find_photos(args), device)
    except trainer.UserError as error:
        if is_asked_for:
            raise
        trainer.warn(f"The sheet goes unscored. {error}")
        return None


class _Sampler:
    """The base, with room for a LoRA of the run's shape, on as much of the device as there is."""

    def __init__(self, args: argparse.Namespace, family: trainer.Family, samples: list[trainer.Sample]) -> None:
        self.args, self.model = args, trainer.TrainedModel(args, family)
        trainer.add_adapters(self.model, args)
        self.model._take_in_what_trains()
        self.model.eval()
        self.at_work = [family.denoiser_name, *self.model.encoder_names]
        trainer._set_swapping(family)
        self.cache = trainer.Cache(args, family)
        with trainer._phase("encoding", args, family.device, family._peaks):
            self.cache.fill_text({text for sample in samples for text in trainer._texts_of(sample, family)})
            self.cache.fill_latents(sample.reference for sample in samples if sample.reference)
        if trainer._budget(args, family.device):
            largest = max(samples, key=lambda sample: sample.height * sample.width)
            trainer._Fitting(family, None, {"sampling": lambda: self.rehearse(largest)})()
        family.place(self.at_work, True)

    def rehearse(self, sample: trainer.Sample) -> None:
        with self.model.family.using(self.at_work), trainer._answering_once(self.model.family.denoiser):
            self.draw(sample)

    def load(self, path: Path) -> None:
        tensors = safetensors.torch.load_file(path)
        if tensors.keys() != set(map(trainer.export_name, self.model.trainable())):
            raise trainer.UserError(f"{path} has other layers than config.yaml gives on this base. Check both.")
        trainer.load_init_lora(self.model, tensors, self.args)

    @torch.no_grad()
    def draw(self, sample: trainer.Sample) -> list[Image.Image]:
        """The same seeds as the run's own samples have."""
        first = next(seed for seed in (sample.seed, self.args.validation_seed, self.args.seed) if seed is not None)
        seeds = list(range(first, first + self.args.num_validation_images))
        return list(trainer._draw(self.model, self.cache, sample, seeds))


def _sheet_path(options: argparse.Namespace) -> Path:
    path = Path(options.output or f"{Path(options.run).resolve()}-comparison.png")
    if path.suffix.lower() != ".png" or (os.path.lexists(path) and not is_sheet(path)):
        raise trainer.UserError(f"{path} is no PNG's name, or is taken by what is no sheet. Choose another --output.")
    with trainer.blame(f"Cannot write {path}", "Choose another --output."):
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    return path


def main(options: argparse.Namespace) -> list[Cell]:
    """Draw and save the sheet, and return its cells."""
    run, strengths = Path(options.run), list(dict.fromkeys(options.strengths))
    args, kind = _options_of(run, options.overrides)
    saved = _saved_steps(run, args.output_name)
    steps, samples = _chosen_steps(saved, options.steps, run), _samples(options.prompt, args, kind)
    output, device = _sheet_path(options), trainer.start_accelerator(args).device
    if (run / trainer._EXTRA).exists():
        trainer.warn(f"{run / trainer._EXTRA} is left out, since only the run's own hook can place it.")
    if "gpu_memory_gb" in options.overrides and not trainer._can_limit(device):
        trainer.warn(f"--gpu_memory_gb has no effect on {device.type}.")
    trainer._check_machine(args, kind, device, draws_classes=False)
    scorer = _scorer(args, device, any(name.endswith(("_score_model", "_dir")) for name in options.overrides))
    family = trainer.load_family(args, kind, device, trainer.DTYPES.get(args.mixed_precision, torch.float32))
    sampler, cells = _Sampler(args, family, samples), []
    scales = {step: strengths if step else [0.0] for step in steps}
    with trainer.progress_bar("Cells", total=len(samples) * sum(map(len, scales.values()))) as bar:
        for step in steps:
            if step:
                sampler.load(saved[step])
            for sample in (replace(sample, lora_scale=scale) for sample in samples for scale in scales[step]):
                images = sampler.draw(sample)
                scores = scorer([sample.prompt] * len(images), images) if scorer else {}
                cells.append(Cell(step, sample, images, scores, bool(scorer and scorer._is_memorised(scores))))
                bar.update()
    save_sheet(output, cells, strengths, scorer.yardstick if scorer else None)
    trainer.say(f"The sheet is {output}.")
    return cells


def cli() -> None:
    _command.run(lambda: main(parse_args()), "Try a lower --gpu_memory_gb, or a smaller --validation_width.")


if __name__ == "__main__":
    cli()
