"""Make a sheet of a run's steps by strengths, with their scores. Nothing in the run's folder changes.

    dreambooth-compare dog --prompt "a photo of sks dog on the moon" --strengths 0.7 1

The base model and the way of sampling are the run's. These flags of the trainer change them:
"""

import argparse
import itertools
import os
import tempfile
import textwrap
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import safetensors.torch
from PIL import Image

from dreambooth_tools.cli.finished import OVERRIDABLE_FLAGS, SamplingJob, families_from, parse_with_overrides
from dreambooth_tools.data.listing import find_subjects, is_sheet
from dreambooth_tools.data.training_set import find_photos
from dreambooth_tools.data.views import View
from dreambooth_tools.models.families.common import Sample
from dreambooth_tools.reports.figures import Cell, save_sheet
from dreambooth_tools.sampling.samples import check_sides, fill_in_triggers, parse_samples, seeds_of
from dreambooth_tools.sampling.scores import ScoreOptions, Scorer, mean_scores
from dreambooth_tools.training.folder import RunFolder
from dreambooth_tools.utils.basics import pick_evenly, unique
from dreambooth_tools.utils.console import progress_bar, say, say_notes, warn
from dreambooth_tools.utils.errors import UserError, as_user_error
from dreambooth_tools.utils.files import is_valid_text
from dreambooth_tools.utils.flags import REAL, WHOLE, path_text
from dreambooth_tools.utils.parser import Parser
from dreambooth_tools.utils.process import run_command, set_up_libraries

MOST_STEPS = 8  # that are shown unless some are named


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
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


def choose_samples(prompts: list[str] | None, job: SamplingJob) -> list[Sample]:
    """The prompts with their settings, each for every subject that [trigger] may stand for."""
    usual = job.data.instance_prompt if job.data.has_pairs else "a photo of [trigger]"
    texts = prompts or job.options.validation_prompt or [job.options.final_validation_prompt or usual or ""]
    if texts == [""] and not prompts:
        raise UserError("The run has no prompt to sample. Give one with --prompt.")
    if not all(is_valid_text(text) for text in texts):
        raise UserError("--prompt is not valid text. Check the encoding of the terminal or the script.")
    samples = parse_samples(fill_in_triggers(texts, find_subjects(job.data)), job.options, job.family, View)
    if prompts and any(sample.lora_scale != 1 for sample in samples):
        raise UserError("' --m' in --prompt would contradict the sheet's rows. Give --strengths instead.")
    check_sides(samples, job.family)
    return unique(replace(sample, lora_scale=1.0) for sample in samples)


def load_scorer(job: SamplingJob, samples: list[Sample]) -> Scorer | None:
    """The scorer. Without its model or the photos there is none, unless one of its flags was given."""
    if job.data.has_pairs:
        return None
    try:
        return Scorer(
            ScoreOptions.of(job.args), find_photos(job.data), job.device, [sample.prompt for sample in samples]
        )
    except UserError as error:
        if job.overrides.keys() & {"subject_score_model", "prompt_score_model", "instance_data_dir"}:
            raise
        warn(f"The sheet goes unscored. {error}")
        return None


def check_sheet_path(options: argparse.Namespace, run: Path) -> Path:
    path = Path(options.output or f"{run.resolve()}-comparison.png")
    if path.suffix.lower() != ".png" or (os.path.lexists(path) and not is_sheet(path)):
        raise UserError(f"{path} is no PNG's name, or is taken by what is no sheet. Choose another --output.")
    with as_user_error(f"Cannot write {path}", "Choose another --output."):
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    return path


def make_cell(images: list[Image.Image], scorer: Scorer | None, step: int, sample: Sample) -> Cell:
    if not scorer:
        return Cell(step, sample, images, scores={}, is_memorised=False)
    scores = mean_scores(scorer([sample.prompt] * len(images), images, base_vectors={}))
    return Cell(step, sample, images, scores, scorer.is_memorised(scores))


def main(options: argparse.Namespace) -> list[Cell]:
    """Make and save the sheet, and return its cells."""
    set_up_libraries()
    run = RunFolder.find(Path(options.run))
    job = SamplingJob.of_run(run, options.overrides, families_from(options.family))
    saved = run.saved_loras()
    steps = choose_steps(saved, options.steps)
    samples = choose_samples(options.prompt, job)
    strengths = unique(options.strengths)
    output = check_sheet_path(options, run.path)

    job.start()
    job.check_extra_parameters(run.path)
    scorer = load_scorer(job, samples)
    for line in scorer.summary if scorer else []:
        say(f"Scores: {line}.")
    latest = safetensors.torch.load_file(saved[max(saved)])
    model, sampler = job.load(latest, samples)
    say_notes()
    scales = {step: strengths if step else [0.0] for step in steps}
    cells = []
    with progress_bar("Cells", total=len(samples) * sum(len(row) for row in scales.values())) as bar:
        for step in steps:
            if step:
                lora = safetensors.torch.load_file(saved[step])
                if lora.keys() != latest.keys():
                    raise UserError(f"{saved[step]} has other layers than {saved[max(saved)]}. Remove one of the two.")
                model.load_lora(lora)
            for sample, scale in itertools.product(samples, scales[step]):
                scaled = replace(sample, lora_scale=scale)
                images = list(sampler.generate(scaled, seeds_of(sample, job.options)))
                cells.append(make_cell(images, scorer, step, scaled))
                bar.update()
    save_sheet(output, cells, strengths, scorer.yardstick if scorer else None)
    say(f"The sheet is {output}.")
    return cells


def cli() -> None:
    run_command(lambda: main(parse_args()), "Try a lower --gpu_memory_gb, or a smaller --validation_width.")


if __name__ == "__main__":
    cli()
