"""Make a sheet of a run's steps by strengths, with their scores. Nothing in the run's folder changes.

    dreambooth-compare dog --prompt "a photo of sks dog on the moon" --strengths 0.7 1

The base and the way of sampling are the run's. These flags of the trainer change them:
"""

import itertools
import os
import tempfile
import textwrap
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from dreambooth_tools.basics.console import progress_bar, say, warn
from dreambooth_tools.basics.definitions import Args
from dreambooth_tools.basics.errors import UserError, blame
from dreambooth_tools.basics.files import is_valid_text
from dreambooth_tools.basics.notes import say_notes
from dreambooth_tools.basics.process import check_versions, run_command, set_up_libraries
from dreambooth_tools.basics.sequences import pick_evenly, unique
from dreambooth_tools.data.layouts import find_subjects
from dreambooth_tools.data.listing import is_sheet
from dreambooth_tools.data.photos import find_photos
from dreambooth_tools.data.views import View
from dreambooth_tools.families.base import Family, Sample
from dreambooth_tools.finished.loading import check_extra_parameters, load_sampler, start_sampling
from dreambooth_tools.finished.options import (
    OVERRIDABLE_FLAGS,
    folder_of_run,
    parse_with_overrides,
    sampling_options,
)
from dreambooth_tools.finished.sampler import LoraSampler, saved_steps
from dreambooth_tools.finished.sheet import Cell, save_sheet
from dreambooth_tools.options.parser import Parser
from dreambooth_tools.options.rules import has_pairs
from dreambooth_tools.options.types import REAL, WHOLE, path_text
from dreambooth_tools.validation.samples import check_sides, fill_in_triggers, parse_samples
from dreambooth_tools.validation.scores import Scorer, mean_scores

MOST_STEPS = 8  # that are shown unless some are named


def parse_args(argv: Sequence[str] | None = None) -> Args:
    """This command's options, with the trainer's that were given in `overrides`."""
    parser = Parser(__doc__ + textwrap.fill(" ".join(f"--{name}" for name in OVERRIDABLE_FLAGS), 119))
    add = parser.add_argument
    add("run", type=path_text, help="The run's --output_dir.")
    add("--prompt", action="append", help="Repeatable, and as a --validation_prompt. Default: the run's.")
    add("--steps", type=WHOLE, nargs="+", help=f"0 is the base. Default: that, and up to {MOST_STEPS} others.")
    add("--strengths", type=REAL, nargs="+", default=[0.7, 1.0], help="Default: 0.7 1.")
    add("--output", type=path_text, help="The sheet's PNG file. Default: RUN-comparison.png, beside the run.")
    return parse_with_overrides(parser, argv, OVERRIDABLE_FLAGS, "a comparison")


def choose_steps(saved: dict[int, Path], wanted: list[int] | None) -> list[int]:
    if not wanted:
        return [0, *pick_evenly(list(saved), MOST_STEPS)]
    for step in wanted:
        if step and step not in saved:
            raise UserError(f"--steps {step} was not kept. Choose from 0 {' '.join(str(kept) for kept in saved)}.")
    return sorted(set(wanted))


def choose_samples(prompts: list[str] | None, args: Args, family: type[Family]) -> list[Sample]:
    """The prompts with their settings, each for every subject that [trigger] may stand for."""
    usual = args.instance_prompt if has_pairs(args) else "a photo of [trigger]"
    texts = prompts or args.validation_prompt or [args.final_validation_prompt or usual]
    if None in texts:
        raise UserError("The run has no prompt to sample. Give one with --prompt.")
    if not all(is_valid_text(text) for text in texts):
        raise UserError("--prompt is not valid text. Check the encoding of the terminal or the script.")
    samples = parse_samples(fill_in_triggers(texts, find_subjects(args)), args, family, View)
    if prompts and any(sample.lora_scale != 1 for sample in samples):
        raise UserError("' --m' in --prompt would contradict the sheet's rows. Give --strengths instead.")
    check_sides(samples, family)
    return unique(replace(sample, lora_scale=1.0) for sample in samples)


def load_scorer(args: Args, device: torch.device, samples: list[Sample], overrides: dict[str, Any]) -> Scorer | None:
    """The scorer. Without its model or the photos there is none, unless one of its flags was given."""
    if has_pairs(args):
        return None
    try:
        return Scorer(args, find_photos(args), device, [sample.prompt for sample in samples])
    except UserError as error:
        if overrides.keys() & {"subject_score_model", "prompt_score_model", "instance_data_dir"}:
            raise
        warn(f"The sheet goes unscored. {error}")
        return None


def check_sheet_path(options: Args, run: Path) -> Path:
    path = Path(options.output or f"{run.resolve()}-comparison.png")
    if path.suffix.lower() != ".png" or (os.path.lexists(path) and not is_sheet(path)):
        raise UserError(f"{path} is no PNG's name, or is taken by what is no sheet. Choose another --output.")
    with blame(f"Cannot write {path}", "Choose another --output."):
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    return path


def make_cell(sampler: LoraSampler, scorer: Scorer | None, step: int, sample: Sample) -> Cell:
    images = list(sampler.generate(sample))
    if not scorer:
        return Cell(step, sample, images, scores={}, is_memorised=False)
    scores = mean_scores(scorer([sample.prompt] * len(images), images, base_vectors={}))
    return Cell(step, sample, images, scores, scorer.is_memorised(scores))


def main(options: Args) -> list[Cell]:
    """Make and save the sheet, and return its cells."""
    check_versions()
    set_up_libraries()
    run = folder_of_run(Path(options.run))
    args, family_class = sampling_options(run, options.overrides)
    saved = saved_steps(run, args.output_name)
    steps = choose_steps(saved, options.steps)
    samples = choose_samples(options.prompt, args, family_class)
    strengths = unique(options.strengths)
    output = check_sheet_path(options, run)
    args, device = start_sampling(args, family_class, options.overrides)
    check_extra_parameters(run, args)
    scorer = load_scorer(args, device, samples, options.overrides)
    sampler = load_sampler(args, family_class, device, safetensors.torch.load_file(saved[max(saved)]), samples)

    say_notes()
    scales = {step: strengths if step else [0.0] for step in steps}
    cells = []
    with progress_bar("Cells", total=len(samples) * sum(len(row) for row in scales.values())) as bar:
        for step in steps:
            if step:
                sampler.load(saved[step])
            for sample, scale in itertools.product(samples, scales[step]):
                cells.append(make_cell(sampler, scorer, step, replace(sample, lora_scale=scale)))
                bar.update()
    save_sheet(output, cells, strengths, scorer.yardstick if scorer else None)
    say(f"The sheet is {output}.")
    return cells


def cli() -> None:
    run_command(lambda: main(parse_args()), "Try a lower --gpu_memory_gb, or a smaller --validation_width.")


if __name__ == "__main__":
    cli()
