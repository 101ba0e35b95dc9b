"""What the parts of gpu_check.py share: a run on the device, and its distance from another."""

import shlex
import tempfile
import traceback
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch

import train_dreambooth_lora as trainer

PROMPT, CLASS_PROMPT = "a photo of sks ball", "a photo of ball"


class Skipped(Exception):
    """This machine cannot run the part."""


@dataclass(frozen=True)
class Setting:
    """Where and how the parts run."""

    folder: Path
    logs: Path
    simulated: bool
    small: bool


Result = tuple[bool, str]  # whether the part passed, and its figures


def device() -> torch.device:
    return torch.accelerator.current_accelerator() or torch.device("cpu")


def described(error: Exception) -> str:
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {str(error)[:400]} ({Path(place.filename).name}:{place.lineno})"


def train(flags: str, setting: Setting) -> trainer.Run:
    """One run, into a folder of its own."""
    output = tempfile.mkdtemp(dir=setting.folder)
    words = [*shlex.split(flags), "--output_dir", output, "--report_to", "none"]
    with mock.patch(
        "dreambooth_tools.reports.reporting.draw_progress"
    ):  # matplotlib's work, which never touches the device
        return trainer.main(trainer.parse_args(words))


def learnt(run: trainer.Run) -> torch.Tensor:
    """The half of the LoRA that starts from zero, as one vector."""
    return torch.cat([value.flatten().cpu() for name, value in run.weights.live().items() if "lora_B" in name])


def distance(run: trainer.Run, expected: torch.Tensor) -> float:
    return ((learnt(run) - expected).norm() / expected.norm()).item()


def agrees(run: trainer.Run, expected: torch.Tensor, limit: float) -> Result:
    error = distance(run, expected)
    return error <= limit, f"the LoRA differs by {error:.1e} of its size (limit {limit:g})"
