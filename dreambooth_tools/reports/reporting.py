"""What is written and said after each validation, and at the end of a run."""

import platform
import shlex
import shutil
import subprocess
import sys
import textwrap
from dataclasses import replace
from typing import Any

from dreambooth_tools.models.families import BUILT_IN_FAMILIES
from dreambooth_tools.reports.card import Result, model_card, programs_for_kohya
from dreambooth_tools.reports.figures import draw_progress
from dreambooth_tools.reports.sharing import push_to_hub
from dreambooth_tools.reports.snippet import usage_snippet
from dreambooth_tools.sampling.clips import as_short_clip, save_clip
from dreambooth_tools.status import Status
from dreambooth_tools.training.checkpoints import update_states
from dreambooth_tools.training.exports import export_best, export_lora, export_named_copy, keep_step, write_best
from dreambooth_tools.training.folder import RunFolder
from dreambooth_tools.training.run import Run
from dreambooth_tools.training.stopping import why_it_ended
from dreambooth_tools.training.trackers import log_images, log_values
from dreambooth_tools.training.validation import Picture, Validation, scores_in_words, verdict
from dreambooth_tools.utils.console import say, say_notes, warn
from dreambooth_tools.utils.errors import UserError, best_effort


def update_progress_picture(run: Run, validation: Validation) -> None:
    with best_effort("Drawing progress.png"):
        draw_progress(run, validation)


def keep_unscored_step(run: Run) -> None:
    """It may be the best one, which dreambooth-compare can tell later."""
    text = f"left out: step {run.progress.step}, from the choice of the best, since it could not be scored"
    if not run.output.options.full_finetune:
        keep_step(run)
        text += ". Its LoRA is in the folder steps"
    run.progress.note(text)
    say_notes()


def store_validation(run: Run, record: dict[str, Any], pictures: list[Picture]) -> None:
    """Bring this step's checkpoint, best/, metrics.jsonl and the trackers up to date with a validation."""
    if record["unscored"] and record["step"]:
        keep_unscored_step(run)
    if run.model.adapter.changed_scales():  # as under a schedule of alpha
        record["adapter_scales"] = run.model.adapter.changed_scales()
    update_states(run)
    if run.progress.best is record:
        export_best(run)
    with best_effort("Writing metrics.jsonl"):
        run.output.write("metrics.jsonl", run.progress.metrics_text())
    log_values(run.accelerator, record["scores"], record["step"])
    images = [picture.image for picture in pictures]
    log_images(run.accelerator, images, [picture.sample.prompt for picture in pictures], record["step"])


def show_validation(run: Run, validation: Validation, record: dict[str, Any]) -> None:
    step = record["step"]
    if record["scores"]:
        numbers = ", ".join(f"{name} {value:.4f}" for name, value in record["scores"].items())
        words = scores_in_words(record, run.progress, validation.scorer.yardstick if validation.scorer else None)
        say(f"Step {step}: {numbers}. {words}".strip())
    if record["memorised"] and step:
        warn(f"At step {step} the samples are close copies of the photos: the run has begun to memorise.")
    update_progress_picture(run, validation)


def draw_clip(run: Run, validation: Validation) -> None:
    """One, of the first prompt and with the result's weights, since it costs as much as all its frames and more."""
    frames = run.sampling.frames
    if frames == 1 or not validation.samples or run.sampling.skip_final_inference:
        return
    sample = as_short_clip(validation.samples[0], frames, run.family)
    seed = validation.seeds_for(0)[0]
    say(f"Generating a clip of {frames} frames")
    run.model.eval()
    with best_effort("Generating the clip"), run.weights.averaged(run.lock, run.best_weights()):
        (strip,) = run.sampler.generate(sample, [seed])
        with run.output.writing(run.output.clip_of(run.result_step)) as temporary:
            save_clip(temporary, strip, sample, run.family, sample.prompt)


def write_reports(run: Run, validation: Validation) -> None:
    """Bring the result up to date with the last validation, and write progress.png and the model card."""
    if not run.accelerator.is_main_process:
        return
    with run.lock:
        if run.has_stale_best:
            write_best(run)
        if run.best_step:
            export_lora(run)
        export_named_copy(run)
        update_progress_picture(run, validation)
    draw_clip(run, validation)
    with run.lock, best_effort("Writing the model card"):
        card = model_card(Result.of_run(run), has_named_copy=bool(run.output.named_copy))
        run.output.write(run.output.model_card_path.name, card)


def generating_command(run: Run) -> str | None:
    """The command that generates with the result, unless only the run's own program can load that."""
    names = run.output.names
    exported = set(run.model.exported_names)
    is_plain_lora = names.lora in exported and exported <= set(names) - {names.extra}
    if not is_plain_lora:
        return None
    words = ["dreambooth-generate"]
    if not shutil.which(words[0]):  # in a clone, where the package is not installed
        words = [sys.executable, "-m", "dreambooth_tools.generate"]
    words += [str(run.folder), run.model.prompts[0]]
    if type(run.family) not in BUILT_IN_FAMILIES:
        program = getattr(sys.modules.get(type(run.family).__module__), "__file__", None)
        if not program:  # it was defined in a notebook
            return None
        words += ["--family", str(program)]
    pictures = run.sampling.first_references or (run.family.options.validation_images or ["before.png"])[:1]
    if run.data.options.has_pairs or run.family.enlarges:
        words += ["--reference", *pictures]
    return subprocess.list2cmdline(words) if platform.system() == "Windows" else shlex.join(words)


def say_how_to_use(run: Run) -> None:
    names = run.output.names
    folder = run.folder
    result = folder / names.lora if names.lora in run.model.exported_names else folder
    other_expert = (
        f" and {folder / names.second}" if names.second in set(run.model.exported_names) - {names.lora} else ""
    )
    say(f"\nDone. The result is {result}{other_expert}.")
    if run.plan.patience:
        say(why_it_ended(run.plan))
    if run.progress.best:
        say(verdict(run.progress))
    if run.best_step not in (None, run.progress.step):
        last = run.output.last_state(run.progress.step)
        say(f"The result is step {run.best_step}. The last step's LoRA is in {last}.")
    for_comfyui = [run.folder / name for name in run.output.named_copy] + [folder / names.kohya]
    for_comfyui = [path for path in for_comfyui if path.exists()]
    if for_comfyui:
        say(f"For {programs_for_kohya(run.output.options)}, take {for_comfyui[0]}.")
    command = generating_command(run)
    if command:
        say(f"To generate with it:\n\n    {command}\n")
    with best_effort("Writing the model card"):  # whose snippet this is
        say(f"In Python:\n\n{textwrap.indent(usage_snippet(run, str(folder), str), '    ')}\n")
    if run.output.options.export_steps or run.output.options.export_epochs:
        say(f"The LoRAs of earlier steps: {run.folder / 'steps'}")
    clip = folder / run.output.clip_of(run.result_step)
    if clip.exists():
        say(f"A clip, which a browser plays: {clip}")
    sampled = [record for record in run.progress.validations if record["samples"]]
    content = "Before and after" if len(sampled) > 1 else "The loss curve"
    say(f"{content}: {run.folder / 'progress.png'}")


def finish(run: Run, repo_id: str | None) -> None:
    """Upload, and only then note that nothing is left to do, so that the same command tries a failed upload again."""
    if repo_id:
        push_to_hub(Result.of_run(run), repo_id)
    if run.accelerator.is_main_process:
        update_states(run, [name for name in run.result_names if (run.folder / name).exists()])
    say_how_to_use(run)


def finish_stopped_run(output: RunFolder) -> None:
    """Write the result of a run as it stands, from its saved files. A resume can still go on from there."""
    with output.locked():
        result = Result.stored_in(output)
        files = dict(result.files) if not output.options.full_finetune else {}
        if result.file_for_comfyui and output.name_of_copy not in output.names and not output.options.experts:
            files[output.name_of_copy] = files[result.file_for_comfyui]
        for path in (output.path / name for name in files):
            if path.exists() and not output.may_replace(path):
                raise UserError(f"Finishing would replace {path}, which this script did not write. Move it.")
        for name, path in files.items():
            output.write(name, path.read_bytes())
        output.write(output.model_card_path.name, model_card(result, has_named_copy=output.name_of_copy in files))
        status = Status.read(output.path) or Status()
        replace(status, state="finished", step=result.progress.step, phase="", error="").write(output.path)
    which = "its best" if result.progress.best else "its latest"
    say(f"Finished {output.path}, which had {result.progress.step} steps. The result is step {result.step}, {which}.")
    if output.name_of_copy in files:
        say(f"For ComfyUI, take {output.path / output.name_of_copy}. The model card is {output.model_card_path}.")
