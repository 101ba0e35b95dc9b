"""The names in an output folder, and the inputs that a run must never move or replace."""

import re
from contextlib import suppress
from pathlib import Path

from dreambooth_tools.basics import manifest
from dreambooth_tools.basics.definitions import Args
from dreambooth_tools.basics.earlier_releases import CONFIG_NAMES
from dreambooth_tools.basics.errors import UserError
from dreambooth_tools.data.layouts import concept_folders, is_inline
from dreambooth_tools.lora.export import EXTRA_PARAMETERS, file_names
from dreambooth_tools.lora.init_lora import lora_file
from dreambooth_tools.options.values import flags_of
from dreambooth_tools.run.state import Run

LAST_STEP = "last-step"  # with a number, the folder of the state at a run's end. The rotation leaves it alone
LOCK_FILE = ".train_dreambooth_lora.lock"


def numbered_folders(folder: Path, stem: str) -> dict[int, Path]:
    """The folders called <stem>-<number>, by rising number."""
    found = {}
    for path in folder.glob(f"{stem}-*"):
        match = re.fullmatch(rf"{stem}-(0|[1-9][0-9]*)", path.name)
        if match and path.is_dir():
            found[int(match[1])] = path
    return dict(sorted(found.items()))


def checkpoints_in(folder: Path) -> dict[int, Path]:
    """The folders called checkpoint-<number>, by rising step."""
    return numbered_folders(folder, "checkpoint")


def states_in(folder: Path) -> list[tuple[int, Path]]:
    """All that a run could go on from, with its step. The latest comes last."""
    return sorted([*checkpoints_in(folder).items(), *numbered_folders(folder, LAST_STEP).items()])


def last_state_path(run: Run) -> Path:
    return run.folder / f"{LAST_STEP}-{run.progress.step}"


def exported_steps(folder: Path) -> dict[Path, int]:
    """The files of --export_steps in an output folder, each with its step."""
    steps = {}
    for path in sorted(folder.glob("steps/*")):
        match = re.fullmatch(r"[^.].*-(\d{6,})\.\w+", path.name)
        if match:
            steps[path] = int(match[1])
    return steps


def input_paths(args: Args, resumes: bool = False) -> dict[Path, str]:
    """The files and folders that a run reads, each with its flag. A checkpoint is not one: it is there to rotate."""
    left_out = {"output_dir", "logging_dir", "resume_from_checkpoint", "init_lora"}
    inputs = {Path(folder).resolve(): "concepts_list" for folder in concept_folders(args)}
    for name, flag in flags_of(args).items():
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
            file = lora_file(args.init_lora, "--init_lora", args)
            for path in (file, file.with_name(EXTRA_PARAMETERS), Path(args.init_lora, file.name)):
                if path.exists():
                    inputs[path.resolve()] = "init_lora"
    return inputs


def input_within(path: Path, inputs: dict[Path, str]) -> str | None:
    """The flag of an input that is this file, or lies in this folder."""
    path = path.resolve()
    for given, flag in inputs.items():
        if given.is_relative_to(path):
            return flag
    return None


def model_card_path(folder: Path) -> Path:
    """README.md, unless that is somebody else's."""
    readme = folder / "README.md"
    return readme if not readme.exists() or manifest.is_ours(readme) else folder / "model_card.md"


def config_path(args: Args) -> Path:
    """config.yaml, unless that is somebody else's or this run's input."""
    inputs = input_paths(args)
    for name in CONFIG_NAMES:
        path = Path(args.output_dir, name)
        if not path.exists() or (manifest.is_ours(path) and not input_within(path, inputs)):
            break
    return path


def named_copy(args: Args) -> list[str]:
    """The name of the copy that tells this run's LoRA from others in one folder, if it writes one."""
    name = f"{Path(args.output_dir).resolve().name}.safetensors"
    return [name] if args.output_named_copy and name not in file_names(args) else []


def result_names(run: Run) -> list[str]:
    """The names in the output folder that hold the trained model."""
    if not run.args.full_finetune:
        return run.model.exported_names
    components = [name for name, part in run.family.pipe.components.items() if part is not None]
    return [*components, "model_index.json"]
