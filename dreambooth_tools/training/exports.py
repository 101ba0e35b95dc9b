"""Writing the trained model into the output folder: at the end, at the best step, and along the way."""

import json
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch import nn

from dreambooth_tools.models.families.modular import Modular
from dreambooth_tools.models.source import INDEX, MODULAR_INDEX
from dreambooth_tools.training.checkpoints import write_last_state
from dreambooth_tools.training.run import Run
from dreambooth_tools.training.state import check_finite
from dreambooth_tools.utils import manifest
from dreambooth_tools.utils.basics import DTYPES, Tensors
from dreambooth_tools.utils.errors import best_effort
from dreambooth_tools.utils.files import PARTIAL, atomic_write, has_content, remove, with_retries


def export_lora(run: Run, prefix: str = "") -> None:
    """Write the files of the best step, or else of this one. All are whole on disk before the first takes its name."""
    with ExitStack() as stack:
        for name, content in run.best_files().items():
            if has_content(run.folder / (prefix + name), content) and manifest.is_ours(run.folder / (prefix + name)):
                continue
            temporary = stack.enter_context(run.output.writing(prefix + name))
            temporary.write_bytes(content)
            subfolder, separator, _ = name.partition("/")
            if separator:
                manifest.add(run.folder, prefix + subfolder, temporary.parent)


def write_best(run: Run) -> None:
    if run.best_step:
        run.has_stale_best = True
        export_lora(run, prefix="best/")
        run.has_stale_best = False


def export_best(run: Run) -> None:
    """If this fails, the run goes on, and does not end well before it has succeeded."""
    with best_effort("Exporting the best step"):
        write_best(run)


def keep_step(run: Run) -> None:
    """Write this step's LoRA into steps/."""
    step = run.progress.step
    with run.lock, best_effort("Exporting to steps/"):
        files = run.current_files()
        for name, content in files.items():
            stem = run.output.stem_in_steps(name, has_kohya=run.output.names.kohya in files)
            numbered = f"steps/{stem}-{step:06d}.safetensors"
            if name.endswith(".safetensors") and not (run.folder / numbered).exists():
                run.output.write(numbered, content)


def export_step(run: Run, is_validated: bool) -> None:
    """Keep this step's LoRA in steps/, if --export_steps or --export_epochs says so. The last step always counts."""
    step = run.progress.step
    epochs = run.output.options.export_epochs
    intervals = [
        each for each in (run.output.options.export_steps, epochs and epochs * run.plan.steps_per_epoch) if each
    ]
    if not (step and intervals and run.accelerator.is_main_process):
        return
    is_due = any(is_validated if isinstance(interval, str) else step % interval == 0 for interval in intervals)
    if is_due or step == run.plan.steps:
        keep_step(run)


def export_named_copy(run: Run) -> None:
    names = run.output.names
    sources = [name for name in (names.kohya, names.lora) if name in run.model.exported_names]
    for name in run.output.named_copy if sources else []:
        run.output.write(name, (run.folder / sources[0]).read_bytes())


def remove_local_paths(folder: Path) -> None:
    """Take out of a saved pipeline's configs the paths that its components were loaded from."""

    def without_paths(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        return {key: value for key, value in pairs if not key.endswith(("name_or_path", "_file"))}

    for path in [folder / INDEX, *folder.glob("*/*config.json")]:
        config = json.loads(path.read_bytes(), object_pairs_hook=without_paths)
        path.write_bytes(json.dumps(config, indent=2).encode())


def add_ordinary_index(folder: Path) -> None:
    """Give a modular pipeline the index that marks a folder as whole, and have its own index name no local path."""
    modular = json.loads((folder / MODULAR_INDEX).read_bytes())
    entries = {name: entry for name, entry in modular.items() if isinstance(entry, list)}
    for *_, place in entries.values():
        place["pretrained_model_name_or_path"] = "."
    (folder / MODULAR_INDEX).write_text(json.dumps(modular, indent=2))
    (folder / INDEX).write_text(json.dumps(modular | {name: entry[:2] for name, entry in entries.items()}))


def export_pipeline(run: Run) -> None:
    """Write the fine-tuned pipeline. Its index comes last, so a folder that has one is whole."""
    pipe = run.family.pipe
    pipe.scheduler = run.family.scheduler
    dtype = DTYPES[run.output.options.save_dtype]

    def cast(model: nn.Module, state: Tensors, *_: object) -> None:  # what is saved, and never the live weights
        state.update({key: value.to("cpu", dtype) for key, value in state.items() if value.is_floating_point()})

    staging = run.folder / f"{PARTIAL}pipeline"
    with ExitStack() as hooks, atomic_write(staging) as temporary:
        for component in pipe.components.values():
            if isinstance(component, nn.Module):
                hooks.enter_context(component.register_state_dict_post_hook(cast))
        pipe.save_pretrained(str(temporary))
        if isinstance(run.family, Modular):
            add_ordinary_index(temporary)
        remove_local_paths(temporary)
    for path in sorted(staging.iterdir(), key=lambda path: path.name == INDEX):
        manifest.add(run.folder, path.name, path)
        with_retries(path.rename, run.folder / path.name)
    remove(staging)


def export_result(run: Run) -> None:
    """At the last step: the state and the result. Neither needs the other."""
    check_finite(run.weights.exported(), run.progress.step)
    write_last_state(run)
    if not run.output.options.full_finetune:
        export_lora(run)
    elif not (run.folder / INDEX).exists():  # or the run has ended before, and is only being uploaded
        with run.weights.averaged(run.lock):
            export_pipeline(run)


def take_over_folder(run: Run, has_ended: bool) -> None:
    """Bring the output folder to the state of the step that the run starts from."""
    run.accelerator.wait_for_everyone()  # all have read the checkpoint before any file moves
    if run.accelerator.is_main_process:
        run.output.check(run.result_names, run.plan.steps, run.sampling.generates_samples)
        run.output.take_over(run.result_names, run.progress, run.config, has_ended)
        export_best(run)
