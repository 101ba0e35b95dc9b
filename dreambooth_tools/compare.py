"""Make a sheet of a run's steps by strengths, or of several runs on the same seeds. No run's folder changes.

    dreambooth-compare dog --prompt "a photo of sks dog on the moon" --strengths 0.7 1
    dreambooth-compare dog dog-rank-4

The base model and the way of sampling are the first run's. These flags of the trainer change them:
"""

import argparse
import itertools
import textwrap
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from dreambooth_tools.cli.finished import (
    OVERRIDABLE_FLAGS,
    SamplingJob,
    check_sheet_path,
    families_from,
    parse_with_overrides,
)
from dreambooth_tools.data.listing import find_subjects
from dreambooth_tools.data.training_set import find_photos
from dreambooth_tools.data.views import View
from dreambooth_tools.models.families.base import Family
from dreambooth_tools.models.families.common import Sample
from dreambooth_tools.reports.figures import Cell, save_sheet
from dreambooth_tools.sampling.samples import check_sides, fill_in_triggers, parse_samples, seeds_of
from dreambooth_tools.sampling.scores import ScoreOptions, Scorer, mean_scores
from dreambooth_tools.training.folder import RunFolder
from dreambooth_tools.utils.basics import pick_evenly, unique
from dreambooth_tools.utils.console import progress_bar, say, say_notes, warn
from dreambooth_tools.utils.devices import release_memory
from dreambooth_tools.utils.errors import UserError
from dreambooth_tools.utils.files import is_valid_text
from dreambooth_tools.utils.flags import REAL, WHOLE, path_text
from dreambooth_tools.utils.parser import Parser
from dreambooth_tools.utils.process import run_command, set_up_libraries

MOST_STEPS = 8  # that are shown unless some are named
# What a later run takes from the first, if their bases are of one family. In any case it takes the seeds.
WAY_OF_SAMPLING = (
    "validation_negative_prompt",
    "validation_sampler",
    "validation_inference_steps",
    "validation_guidance_scale",
)


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    """This command's options, with the trainer's that were given in `overrides`."""
    parser = Parser(__doc__ + textwrap.fill(" ".join(f"--{name}" for name in OVERRIDABLE_FLAGS), 119))
    add = parser.add_argument
    add("runs", type=path_text, nargs="+", metavar="RUN", help="The --output_dir of each run.")
    add("--prompt", action="append", help="Repeatable, and as a --validation_prompt. Default: the run's.")
    steps = f"0 is the base. Default: that, and up to {MOST_STEPS} others of one run, or the best of each of several."
    add("--steps", type=WHOLE, nargs="+", help=steps)
    add("--strengths", type=REAL, nargs="+", default=[0.7, 1.0], help="Default: 0.7 1.")
    add("--output", type=path_text, help="The sheet's PNG file. Default: RUN-comparison.png, beside the run.")
    return parse_with_overrides(parser, argv, OVERRIDABLE_FLAGS, "a comparison")


def choose_steps(runs: list[RunFolder], wanted: list[int] | None) -> list[list[int]]:
    """For each run. The first shows the base."""
    saved = [list(run.saved_loras()) for run in runs]
    if not wanted:
        first, *others = [[run.best_step()] for run in runs] if runs[1:] else [pick_evenly(saved[0], MOST_STEPS)]
        return [[0, *first], *others]
    kept = sorted({0}.union(*saved))
    for step in wanted:
        if step not in kept:
            raise UserError(f"--steps {step} was not kept. Choose from {' '.join(map(str, kept))}.")
    saved[0].append(0)
    for run, own in zip(runs, saved, strict=True):
        if set(own).isdisjoint(wanted):
            raise UserError(f"{run.path} has kept none of --steps. Add one of {' '.join(map(str, sorted(own)))}.")
    return [sorted(set(own) & set(wanted)) for own in saved]


def like_the_first(
    run: RunFolder, first: SamplingJob, overrides: dict[str, Any], families: Sequence[type[Family]]
) -> SamplingJob:
    """A later run's job, with the first's prompts and seeds, so that only the weights differ."""
    sampling = first.options
    shared: dict[str, Any] = {
        "validation_seed": sampling.seed if sampling.validation_seed is None else sampling.validation_seed
    }
    for name in ("validation_prompt", "final_validation_prompt", "num_validation_images", "validation_image"):
        shared[name] = getattr(sampling, name)
    job = SamplingJob.of_run(run, shared | overrides, families)
    if job.family is not first.family or job.source.distillation != first.source.distillation:
        return job
    shared |= {name: getattr(sampling, name) for name in WAY_OF_SAMPLING if name not in first.source.foreign_flags}
    if not sampling.validation_image:
        shared["validation_height"] = sampling.validation_height or sampling.resolution
        shared["validation_width"] = sampling.validation_width or sampling.resolution
    return SamplingJob.of_run(run, shared | overrides, families)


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


def draw_run(
    run: RunFolder, job: SamplingJob, steps: list[int], samples: list[Sample], strengths: list[float]
) -> tuple[list[Cell], float | None]:
    """One run's cells, and its photos' score against each other."""
    saved = run.saved_loras()
    job.start()
    scorer = load_scorer(job, samples)
    for line in scorer.summary if scorer else []:
        say(f"Scores of {run.path}: {line}.")
    latest = job.read_lora(saved[max(saved)], "the run's")
    model, sampler = job.load(latest, samples)
    say_notes()
    scales = {step: strengths if step else [0.0] for step in steps}
    cells = []
    with progress_bar("Cells", total=len(samples) * sum(len(row) for row in scales.values())) as bar:
        for step in steps:
            if step:
                lora = job.read_lora(saved[step], "the run's")
                if lora.keys() != latest.keys():
                    raise UserError(f"{saved[step]} has other layers than {saved[max(saved)]}. Remove one of the two.")
                model.load_lora(lora)
            for (number, sample), scale in itertools.product(enumerate(samples), scales[step]):
                scaled = replace(sample, lora_scale=scale)
                images = list(sampler.generate(scaled, seeds_of(sample, job.options)))
                scores = mean_scores(scorer([sample.prompt] * len(images), images, base_vectors={})) if scorer else {}
                is_memorised = bool(scorer and scorer.is_memorised(scores))
                cells.append(Cell(str(run.path), step, number, scaled, images, scores, is_memorised))
                bar.update()
    return cells, scorer.yardstick if scorer else None


def main(options: argparse.Namespace) -> list[Cell]:
    """Make and save the sheet, and return its cells."""
    set_up_libraries()
    runs = [RunFolder.find(Path(name)) for name in unique(options.runs)]
    families = families_from(options.family)
    jobs = [SamplingJob.of_run(runs[0], options.overrides, families)]
    jobs += [like_the_first(run, jobs[0], options.overrides, families) for run in runs[1:]]
    steps = choose_steps(runs, options.steps)
    samples = [choose_samples(options.prompt, job) for job in jobs]
    if len({len(own) for own in samples}) > 1:
        raise UserError("The runs have different numbers of subjects. Give --prompt, with the triggers written out.")
    for run, job in zip(runs, jobs, strict=True):
        job.check_extra_parameters(run.path)
    strengths = unique(options.strengths)
    output = Path(options.output or f"{runs[0].path.resolve()}-comparison.png")
    check_sheet_path(output)

    cells = []
    yardsticks = []
    for run, job, own_steps, own_samples in zip(runs, jobs, steps, samples, strict=True):
        own_cells, yardstick = draw_run(run, job, own_steps, own_samples, strengths)
        cells += own_cells
        yardsticks.append(yardstick)
        release_memory()
    save_sheet(output, cells, strengths, yardsticks[0] if len(set(yardsticks)) == 1 else None)
    say(f"The sheet is {output}.")
    return cells


def cli() -> None:
    run_command(lambda: main(parse_args()), "Try a lower --gpu_memory_gb, or a smaller --validation_width.")


if __name__ == "__main__":
    cli()
