"""tensorboard, wandb, and accelerate's other trackers. None of them can end a run."""

import importlib
import os
import re
import secrets
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import accelerate
import numpy as np
from PIL import Image

from dreambooth_tools.data.listing import is_inline, read_concepts
from dreambooth_tools.data.options import DataOptions
from dreambooth_tools.training.folder import RunFolder, states_in
from dreambooth_tools.training.state import Findings
from dreambooth_tools.utils.basics import split_commas
from dreambooth_tools.utils.errors import UserError, as_user_error, best_effort
from dreambooth_tools.utils.hub import public_name
from dreambooth_tools.utils.parser import Args


def chosen_trackers(report_to: str) -> list[str]:
    """The trackers of --report_to. accelerate would drop one that is not installed without a word."""
    names = [name for name in split_commas([report_to.lower()]) if name != "none"]
    known = accelerate.tracking.LOGGER_TYPE_TO_CLASS
    installed = [str(name) for name in accelerate.tracking.get_available_trackers()]
    for name in names:
        if name == "all" or name in installed:
            continue
        if name not in known:
            raise UserError(f"--report_to {name} is not a tracker. Choose from {', '.join(known)}, all and none.")
        raise UserError(f"--report_to {name} is not installed. Install it with: pip install {name}")
    return installed if "all" in names else names


def hyperparameters(args: Args) -> dict[str, Any]:
    """The options as trackers take them, and without the user's paths."""
    flags = args.declared_flags
    values = {}
    for name, value in args.recorded_options().items():
        if name == "concepts_list" and value and is_inline(value):
            value = [subject.prompt for subject in read_concepts(DataOptions.of(args))]
        elif name == "validation_prompt" and value:
            value = [re.sub(r"(?i)\s--ci\s.*?(?=\s--[a-z]+\s|$)", "", prompt) for prompt in value]
        elif value and name in flags and flags[name].is_path:
            value = [public_name(path) for path in value] if isinstance(value, list) else public_name(value)
        values[name] = value if isinstance(value, int | float | str) else str(value)
    return values


def wandb_run_id(output: RunFolder) -> str:
    """A run that goes on where it stopped is the same run in wandb. One that branches off is a new one."""
    earlier = output.checkpoint.options.get("wandb_run_id") if output.checkpoint and output.start >= 0 else None
    goes_back = any(step > output.start for step, _ in states_in(output.path))  # wandb takes no step twice
    return earlier if earlier and not goes_back else secrets.token_hex(4)


def open_trackers(accelerator: Any, output: RunFolder, settings: dict[str, Any], findings: Findings) -> None:
    """Start the trackers, with `settings` as their hyperparameters."""
    report_to = output.options.report_to
    logs = output.path / output.options.logging_dir
    with as_user_error(f"Cannot write in --output_dir {output.path}", "Choose a folder that you may write in."):
        logs.mkdir(parents=True, exist_ok=True)
    # wandb would upload the command line, the working folder and the console, with their paths and any token.
    wandb = {"dir": str(logs), "settings": {"x_disable_meta": True, "disable_git": True, "console": "off"}}
    if "wandb" in chosen_trackers(report_to) and "WANDB_RUN_ID" not in os.environ:
        findings.wandb_run_id = wandb_run_id(output)
        wandb |= {"id": findings.wandb_run_id, "resume": "allow"}
    with as_user_error(f"Cannot start --report_to {report_to}", "Log in to it, or set WANDB_MODE=offline."):
        accelerator.init_trackers("dreambooth-lora", settings, init_kwargs={"wandb": wandb})


def close_trackers(accelerator: Any, exit_code: int = 0) -> None:
    """Flush and close the trackers. Unlike `end_training`, this waits for no other process."""
    while accelerator.trackers:
        tracker = accelerator.trackers.pop()
        with best_effort(f"The tracker {tracker.name}"):
            if tracker.name == "wandb" and accelerator.is_main_process:
                tracker.run.finish(exit_code=exit_code)  # accelerate would report every run as finished
            else:
                tracker.finish()


@contextmanager
def tracking(accelerator: Any, output: RunFolder, settings: dict[str, Any], findings: Findings) -> Iterator[None]:
    """Keep the trackers open for a run, and tell them how it ended."""
    open_trackers(accelerator, output, settings, findings)
    exit_code = 1
    try:
        yield
        exit_code = 0
    except KeyboardInterrupt:
        exit_code = 128 + signal.SIGINT
        raise
    finally:
        close_trackers(accelerator, exit_code)


def log_values(accelerator: Any, values: dict[str, Any], step: int) -> None:
    for tracker in accelerator.trackers:
        with best_effort(f"The tracker {tracker.name}"):
            tracker.log(values, step=step)


def log_images(accelerator: Any, images: list[Image.Image], captions: list[str], step: int) -> None:
    """Send samples to tensorboard and wandb. Other trackers get the numbers alone."""
    if not images:
        return
    for tracker in accelerator.trackers:
        with best_effort(f"The tracker {tracker.name}"):
            if tracker.name == "tensorboard":
                box = (0, 0, max(image.width for image in images), max(image.height for image in images))
                padded = np.stack([np.asarray(image.crop(box)) for image in images])
                tracker.log_images({"validation": padded}, step=step, dataformats="NHWC")
            elif tracker.name == "wandb":
                wandb = importlib.import_module("wandb")
                pictures = [wandb.Image(image, caption=text) for image, text in zip(images, captions, strict=True)]
                tracker.log({"validation": pictures}, step=step)
