"""metrics.jsonl."""

import json
from typing import Any

from dreambooth_tools.basics import manifest
from dreambooth_tools.basics.errors import side_job
from dreambooth_tools.run.state import Progress, Run
from dreambooth_tools.run.trackers import log_values


def metric_lines(progress: Progress) -> list[dict[str, Any]]:
    """The logged steps, each once, with the scores of its validation."""
    lines = {line["step"]: line for line in progress.metrics}
    for record in progress.validations:
        step = record["step"]
        if record["scores"]:
            lines[step] = lines.get(step, {"step": step}) | record["scores"]
    return [lines[step] for step in sorted(lines)]


def metrics_text(progress: Progress) -> str:
    """What metrics.jsonl holds."""
    return "".join(json.dumps(line) + "\n" for line in metric_lines(progress))


def write_metrics(run: Run) -> None:
    manifest.write(run.folder, "metrics.jsonl", metrics_text(run.progress))


def log_step(run: Run, metrics: dict[str, Any]) -> None:
    """Add a step's metrics to the run's record, to the file and to the trackers."""
    run.progress.metrics.append(metrics)
    with side_job("Writing metrics.jsonl"), (run.folder / "metrics.jsonl").open("ab") as file:
        file.write(json.dumps(metrics).encode() + b"\n")
    values = {name: value for name, value in metrics.items() if name != "step" and value is not None}
    log_values(run.accelerator, values, run.progress.step)
