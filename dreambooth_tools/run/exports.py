"""Writing the trained model into the output folder: at the end, at the best step, and along the way."""

import json
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch import nn

from dreambooth_tools.basics import manifest
from dreambooth_tools.basics.definitions import DTYPES, Tensors
from dreambooth_tools.basics.errors import side_job
from dreambooth_tools.basics.files import PARTIAL, atomic_write, has_content, remove, with_retries
from dreambooth_tools.lora.export import file_names
from dreambooth_tools.options.parser import Conditions, Parser
from dreambooth_tools.options.rules import validates
from dreambooth_tools.options.types import COUNT, or_auto
from dreambooth_tools.run.checkpoints import write_last_state
from dreambooth_tools.run.paths import named_copy
from dreambooth_tools.run.state import Run, check_finite


def add_flags(parser: Parser) -> None:
    add = parser.section("Output", resume="accept")
    no_validation: Conditions = {
        "with nothing to validate": lambda args: args.export_steps == "auto" and not validates(args)
    }
    add(
        "--export_steps",
        or_auto(COUNT),
        None,
        "Steps between the LoRAs that are kept in steps/; auto keeps one at each validation.",
        excludes=["full_finetune"],
        idle=no_validation,
    )
    add("--export_epochs", COUNT, None, "Epochs between those, besides.", excludes=["full_finetune"])
    add(
        "--output_named_copy",
        bool,
        False,
        "Also write the result's file for ComfyUI under the name of --output_dir.",
        excludes=["full_finetune"],
    )


def export_lora(run: Run, weights: Tensors, step: int, prefix: str = "") -> None:
    """Write the script's files. All are whole on disk before the first takes its name."""
    with ExitStack() as stack:
        for name, content in run.recipe.export_files(run.model, weights, step).items():
            if has_content(run.folder / (prefix + name), content) and manifest.is_ours(run.folder / (prefix + name)):
                continue
            temporary = stack.enter_context(manifest.writing(run.folder, prefix + name))
            temporary.write_bytes(content)
            subfolder, separator, _ = name.partition("/")
            if separator:
                manifest.add(run.folder, prefix + subfolder, temporary.parent)


def write_best(run: Run) -> None:
    if run.best_step:
        run.has_stale_best = True
        export_lora(run, run.weights.best, run.best_step, prefix="best/")
        run.has_stale_best = False


def export_best(run: Run) -> None:
    """If this fails, the run goes on, and does not end well before it has succeeded."""
    with side_job("Exporting the best step"):
        write_best(run)


def keep_step(run: Run) -> None:
    """Write this step's LoRA into steps/."""
    step = run.progress.step
    with run.lock, side_job("Exporting to steps/"):
        for name, content in run.recipe.export_files(run.model, run.weights.exported(), step).items():
            numbered = f"steps/{Path(name).stem}-{step:06d}.safetensors"
            if name.endswith(".safetensors") and not (run.folder / numbered).exists():
                manifest.write(run.folder, numbered, content)


def export_step(run: Run, is_validated: bool) -> None:
    """Keep this step's LoRA in steps/, if --export_steps or --export_epochs says so. The last step always counts."""
    step = run.progress.step
    epochs = run.args.export_epochs
    intervals = [each for each in (run.args.export_steps, epochs and epochs * run.plan.steps_per_epoch) if each]
    if not (step and intervals and run.accelerator.is_main_process):
        return
    is_due = any(is_validated if interval == "auto" else step % interval == 0 for interval in intervals)
    if is_due or step == run.plan.steps:
        keep_step(run)


def export_chosen_lora(run: Run) -> None:
    """The files at the top of the folder are those of the best step, or of the last if the run has no best."""
    if run.best_step:
        export_lora(run, run.weights.best, run.best_step)
    else:
        export_lora(run, run.weights.exported(), run.progress.step)


def export_named_copy(run: Run) -> None:
    names = file_names(run.args)
    sources = [name for name in (names.kohya, names.lora) if name in run.model.exported_names]
    for name in named_copy(run.args) if sources else []:
        manifest.write(run.folder, name, (run.folder / sources[0]).read_bytes())


def remove_local_paths(folder: Path) -> None:
    """Take out of a saved pipeline's configs the paths that its components were loaded from."""

    def without_paths(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        return {key: value for key, value in pairs if not key.endswith(("name_or_path", "_file"))}

    for path in [folder / "model_index.json", *folder.glob("*/*config.json")]:
        config = json.loads(path.read_bytes(), object_pairs_hook=without_paths)
        path.write_bytes(json.dumps(config, indent=2).encode())


def export_pipeline(run: Run) -> None:
    """Write the fine-tuned pipeline. Its index comes last, so a folder that has one is whole."""
    pipe = run.family.pipe
    pipe.scheduler = run.family.scheduler
    dtype = DTYPES[run.args.save_dtype]

    def cast(model: nn.Module, state: Tensors, *_: object) -> None:  # what is saved, and never the live weights
        state.update({key: value.to("cpu", dtype) for key, value in state.items() if value.is_floating_point()})

    staging = run.folder / f"{PARTIAL}pipeline"
    with ExitStack() as hooks, atomic_write(staging) as temporary:
        for component in pipe.components.values():
            if isinstance(component, nn.Module):
                hooks.enter_context(component.register_state_dict_post_hook(cast))
        pipe.save_pretrained(temporary)
        remove_local_paths(temporary)
    for path in sorted(staging.iterdir(), key=lambda path: path.name == "model_index.json"):
        manifest.add(run.folder, path.name, path)
        with_retries(path.rename, run.folder / path.name)
    remove(staging)


def export_result(run: Run) -> None:
    """At the last step: the state and the result. Neither needs the other."""
    check_finite(run.weights.exported(), run.progress.step)
    write_last_state(run)
    if not run.args.full_finetune:
        export_chosen_lora(run)
    elif not (run.folder / "model_index.json").exists():  # or the run has ended before, and is only being uploaded
        with run.weights.averaged(run.lock):
            export_pipeline(run)
