"""tensorboard, wandb, and accelerate's other trackers. None of them can end a run."""

import importlib
import os
import re
import secrets
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import accelerate
import numpy as np
from PIL import Image

from dreambooth_tools.basics.definitions import Args
from dreambooth_tools.basics.errors import UserError, blame, side_job
from dreambooth_tools.basics.sequences import split_commas
from dreambooth_tools.data.layouts import is_inline, read_concepts
from dreambooth_tools.options.values import flags_of, recorded_options
from dreambooth_tools.run.checkpoints import Checkpoint
from dreambooth_tools.run.paths import states_in
from dreambooth_tools.sources.addresses import public_name


def chosen_trackers(args: Args) -> list[str]:
    """The trackers of --report_to. accelerate would drop one that is not installed without a word."""
    names = [name for name in split_commas([args.report_to.lower()]) if name != "none"]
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
    flags = flags_of(args)
    values = {}
    for name, value in recorded_options(args).items():
        if name == "concepts_list" and value and is_inline(value):
            value = [subject.prompt for subject in read_concepts(args)]
        elif name == "validation_prompt" and value:
            value = [re.sub(r"(?i)\s--ci\s.*?(?=\s--[a-z]+\s|$)", "", prompt) for prompt in value]
        elif value and name in flags and flags[name].is_path:
            value = [public_name(path) for path in value] if isinstance(value, list) else public_name(value)
        values[name] = value if isinstance(value, int | float | str) else str(value)
    return values


def wandb_run_id(args: Args, checkpoint: Checkpoint | None) -> str:
    """A run that goes on where it stopped is the same run in wandb. One that branches off is a new one."""
    if checkpoint and checkpoint.is_in(args.output_dir) and "wandb_run_id" in checkpoint.options:
        goes_back = any(step > checkpoint.progress.step for step, _ in states_in(Path(args.output_dir)))
        if not goes_back:  # wandb takes no step twice
            return checkpoint.options["wandb_run_id"]
    return secrets.token_hex(4)


def open_trackers(accelerator: Any, args: Args, checkpoint: Checkpoint | None) -> None:
    """Start the trackers, with the options as their hyperparameters."""
    logs = Path(args.output_dir, args.logging_dir)
    with blame(f"Cannot write in --output_dir {args.output_dir}", "Choose a folder that you may write in."):
        logs.mkdir(parents=True, exist_ok=True)
    # wandb would upload the command line, the working folder and the console, with their paths and any token.
    wandb = {"dir": str(logs), "settings": {"x_disable_meta": True, "disable_git": True, "console": "off"}}
    if "wandb" in chosen_trackers(args) and "WANDB_RUN_ID" not in os.environ:
        args.wandb_run_id = wandb_run_id(args, checkpoint)  # checkpoints keep it among the options
        wandb |= {"id": args.wandb_run_id, "resume": "allow"}
    with blame(f"Cannot start --report_to {args.report_to}", "Log in to it, or set WANDB_MODE=offline."):
        accelerator.init_trackers("dreambooth-lora", hyperparameters(args), init_kwargs={"wandb": wandb})


def close_trackers(accelerator: Any, exit_code: int = 0) -> None:
    """Flush and close the trackers. Unlike `end_training`, this waits for no other process."""
    while accelerator.trackers:
        tracker = accelerator.trackers.pop()
        with side_job(f"The tracker {tracker.name}"):
            if tracker.name == "wandb" and accelerator.is_main_process:
                tracker.run.finish(exit_code=exit_code)  # accelerate would report every run as finished
            else:
                tracker.finish()


@contextmanager
def tracking(accelerator: Any, args: Args, checkpoint: Checkpoint | None) -> Iterator[None]:
    """Keep the trackers open for a run, and tell them how it ended."""
    open_trackers(accelerator, args, checkpoint)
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
        with side_job(f"The tracker {tracker.name}"):
            tracker.log(values, step=step)


def log_images(accelerator: Any, images: list[Image.Image], captions: list[str], step: int) -> None:
    """Send samples to tensorboard and wandb. Other trackers get the numbers alone."""
    if not images:
        return
    for tracker in accelerator.trackers:
        with side_job(f"The tracker {tracker.name}"):
            if tracker.name == "tensorboard":
                box = (0, 0, max(image.width for image in images), max(image.height for image in images))
                padded = np.stack([np.asarray(image.crop(box)) for image in images])
                tracker.log_images({"validation": padded}, step=step, dataformats="NHWC")
            elif tracker.name == "wandb":
                wandb = importlib.import_module("wandb")
                pictures = [wandb.Image(image, caption=text) for image, text in zip(images, captions, strict=True)]
                tracker.log({"validation": pictures}, step=step)
