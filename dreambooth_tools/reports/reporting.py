"""What is written and said after each validation, and at the end of a run."""

import platform
import shlex
import shutil
import subprocess
import sys
import textwrap
from typing import Any

from dreambooth_tools.basics import manifest
from dreambooth_tools.basics.console import say, warn
from dreambooth_tools.basics.errors import side_job
from dreambooth_tools.basics.notes import say_notes
from dreambooth_tools.families.catalog import BUILT_IN_FAMILIES
from dreambooth_tools.lora.export import file_names
from dreambooth_tools.options.rules import has_pairs
from dreambooth_tools.reports.model_card import model_card, programs_for_kohya
from dreambooth_tools.reports.progress_picture import draw_progress
from dreambooth_tools.reports.snippet import usage_snippet
from dreambooth_tools.reports.upload import push_to_hub
from dreambooth_tools.reports.verdict import verdict
from dreambooth_tools.run.checkpoints import update_states
from dreambooth_tools.run.exports import export_best, export_chosen_lora, export_named_copy, keep_step, write_best
from dreambooth_tools.run.metrics import write_metrics
from dreambooth_tools.run.paths import last_state_path, model_card_path, named_copy, result_names
from dreambooth_tools.run.state import Run
from dreambooth_tools.run.trackers import log_images, log_values
from dreambooth_tools.validation.samples import first_references
from dreambooth_tools.validation.validator import Picture, Validation


def update_progress_picture(run: Run, validation: Validation) -> None:
    with side_job("Drawing progress.png"):
        draw_progress(run, validation)


def keep_unscored_step(run: Run) -> None:
    """It may be the best one, which dreambooth-compare can tell later."""
    text = f"left out: step {run.progress.step}, from the choice of the best, since it could not be scored"
    if not run.args.full_finetune:
        keep_step(run)
        text += ". Its LoRA is in the folder steps"
    run.progress.note(text)
    say_notes()


def store_validation(run: Run, record: dict[str, Any], pictures: list[Picture]) -> None:
    """Bring this step's checkpoint, best/, metrics.jsonl and the trackers up to date with a validation."""
    if record["unscored"] and record["step"]:
        keep_unscored_step(run)
    update_states(run)
    if run.progress.best is record:
        export_best(run)
    with side_job("Writing metrics.jsonl"):
        write_metrics(run)
    log_values(run.accelerator, record["scores"], record["step"])
    images = [picture.image for picture in pictures]
    log_images(run.accelerator, images, [picture.sample.prompt for picture in pictures], record["step"])


def show_validation(run: Run, validation: Validation, record: dict[str, Any]) -> None:
    step = record["step"]
    if record["scores"]:
        say(f"Step {step}: " + ", ".join(f"{name} {value:.4f}" for name, value in record["scores"].items()))
    if record["memorised"] and step:
        warn(f"At step {step} the samples are close copies of the photos: the run has begun to memorise.")
    update_progress_picture(run, validation)


def write_reports(run: Run, validation: Validation) -> None:
    """Bring the result up to date with the last validation, and write progress.png and the model card."""
    if not run.accelerator.is_main_process:
        return
    with run.lock:
        if run.has_stale_best:
            write_best(run)
        if run.best_step:
            export_chosen_lora(run)
        export_named_copy(run)
        update_progress_picture(run, validation)
        with side_job("Writing the model card"):
            card = model_card(run, str(run.folder), is_shared=False)
            manifest.write(run.folder, model_card_path(run.folder).name, card)


def generating_command(run: Run) -> str | None:
    """The command that generates with the result, unless only the run's own program can load that."""
    args = run.args
    names = file_names(args)
    exported = set(run.model.exported_names)
    is_plain_lora = names.lora in exported and exported <= {names.lora, names.kohya, names.config}
    if not is_plain_lora or type(run.family) not in BUILT_IN_FAMILIES:
        return None
    words = ["dreambooth-generate"]
    if not shutil.which(words[0]):  # in a clone, where the package is not installed
        words = [sys.executable, "-m", "dreambooth_tools.generate"]
    words += [str(run.folder), run.model.prompts[0]]
    pictures = first_references(args) or (args.validation_images or ["before.png"])[:1]
    if has_pairs(args) or "validation_images" in run.family.flags:
        words += ["--reference", *pictures]
    return subprocess.list2cmdline(words) if platform.system() == "Windows" else shlex.join(words)


def say_how_to_use(run: Run) -> None:
    names = file_names(run.args)
    folder = run.folder
    result = folder / names.lora if names.lora in run.model.exported_names else folder
    say(f"\nDone. The result is {result}.")
    if run.progress.best:
        say(verdict(run.progress))
    if run.best_step not in (None, run.progress.step):
        say(f"The result is step {run.best_step}. The last step's LoRA is in {last_state_path(run)}.")
    for_comfyui = [run.folder / name for name in named_copy(run.args)] + [folder / names.kohya]
    for_comfyui = [path for path in for_comfyui if path.exists()]
    if for_comfyui:
        say(f"For {programs_for_kohya(run.args)}, take {for_comfyui[0]}.")
    command = generating_command(run)
    if command:
        say(f"To generate with it:\n\n    {command}\n")
    with side_job("Writing the model card"):  # whose snippet this is
        say(f"In Python:\n\n{textwrap.indent(usage_snippet(run, str(folder), str), '    ')}\n")
    if run.args.export_steps or run.args.export_epochs:
        say(f"The LoRAs of earlier steps: {run.folder / 'steps'}")
    sampled = [record for record in run.progress.validations if record["samples"]]
    content = "Before and after" if len(sampled) > 1 else "The loss curve"
    say(f"{content}: {run.folder / 'progress.png'}")


def finish(run: Run, repo_id: str | None) -> None:
    """Upload, and only then note that nothing is left to do, so that the same command tries a failed upload again."""
    if repo_id:
        push_to_hub(run, repo_id)
    if run.accelerator.is_main_process:
        update_states(run, [name for name in result_names(run) if (run.folder / name).exists()])
    say_how_to_use(run)
