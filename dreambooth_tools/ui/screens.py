"""What each screen shows. All of it follows from the working folder, so that two tabs agree."""

import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dreambooth_tools.status import STOP_FILE
from dreambooth_tools.ui.jobs import Queue, error_in, progress_in, warnings_in
from dreambooth_tools.ui.layout import BEST, Layout
from dreambooth_tools.ui.runs import RunView, prompt_of
from dreambooth_tools.ui.shown import CURVES, Shelf, curve, html
from dreambooth_tools.ui.workspace import COMPARISON, GENERATED, Workspace
from dreambooth_tools.utils.errors import UserError

PHOTOS_ON_A_PAGE = 20
PICTURES_SHOWN = 12
Screen = dict[Any, dict[str, Any]]  # the properties of some components


def filled(content: str) -> dict[str, Any]:
    return {"value": content and f'<div class="filled">{content}</div>'}


def said(text: str = "", is_mistake: bool = False) -> dict[str, Any]:
    return filled(html("message", text, is_mistake))


def job_line(queue: Queue, kind: str, target: Path) -> dict[str, Any]:
    job = queue.find(kind, target)
    lines = queue.log(job) if job and job.state != "waiting" else []
    return filled(html("job_line", job, progress_in(lines), error_in(lines), warnings_in(lines)))


class Screens:
    def __init__(self, ui: Layout, workspace: Workspace, shelf: Shelf, offered: Sequence[dict[str, str]]) -> None:
        self.ui = ui
        self.workspace = workspace
        self.album = workspace.album
        self.shelf = shelf
        self.offered = offered

    def photos_screen(self, page: int) -> Screen:
        ui = self.ui
        album = self.album
        findings = album.findings()
        names = sorted(album.names(), key=lambda name: name not in findings)
        left_out = album.left_out()
        pages = math.ceil(len(names) / PHOTOS_ON_A_PAGE)
        page = max(0, min(page, pages - 1))
        own = names[page * PHOTOS_ON_A_PAGE :][:PHOTOS_ON_A_PAGE]
        small = self.shelf.thumbnails([album.folder / name for name in own])
        cards = [
            {"name": name, "small": small[album.folder / name], "caption": album.caption(name)}
            | {"is_used": name not in left_out, "findings": findings.get(name, [])}
            for name in own
        ]
        uncaptioned = len(album.uncaptioned())
        counts = len(names), len(album.used()), uncaptioned, len(findings.keys() & names)
        return {
            ui.album_column: {"visible": bool(names)},
            ui.offers: filled(html("offers", self.offered) if self.offered and not names else ""),
            ui.album_summary: filled(html("album_summary", *counts, album.findings_file.exists())),
            ui.cards: filled(html("album", cards, page, pages)),
            ui.checking: job_line(self.workspace.cpu_queue, "check", album.folder),
            ui.captioning: job_line(self.workspace.queue, "caption", album.folder),
            ui.write_captions: {"visible": bool(uncaptioned)},
        }

    def run_screen(self, run: RunView) -> Screen:
        ui = self.ui
        state = run.state
        has_halted = state in ("stopped", "failed")
        may_change = bool(state == "failed" and run.job and run.job.settings)
        is_stopping = (run.folder / STOP_FILE).exists()
        samples = {step: self.shelf.pictures(own) for step, own in run.samples().items()}
        metrics = run.metrics()
        tables = {title: curve(metrics, names) for title, names in CURVES.items()}
        return {
            ui.status: filled(html("status", run, is_stopping, warnings_in(run.log))),
            ui.to_result: {"visible": state == "finished" and bool(run.kept_steps)},
            ui.change: {"visible": may_change},
            ui.go_on: {"visible": has_halted, "variant": "secondary" if may_change else "primary"}
            | {"value": "Try again" if state == "failed" else "Continue"},
            ui.finish: {"visible": has_halted and bool(run.saved_step)},
            ui.stop: {"visible": run.is_active, "interactive": not is_stopping},
            ui.longer: {"visible": state == "finished"},
            ui.last_step: {"value": round(1.5 * run.status.step) if state == "finished" else None},
            ui.samples: filled(html("samples", samples, run.best_step, run.status.scores_in_words)),
            ui.log_box: {"visible": bool(run.log)},
            ui.log: {"value": "\n".join(run.log)},
        } | {ui.curves[title]: {"value": table, "visible": len(table) > 0} for title, table in tables.items()}

    def step_of(self, run: RunView, chosen: object) -> int:
        if not run.kept_steps:
            raise UserError(f"{run.name} has kept no LoRA yet. Wait for its first samples.")
        return next((step for step in run.kept_steps if str(step) == chosen), run.best_step or run.kept_steps[-1])

    def download_part(self, run: RunView, step: int) -> str:
        files = run.output.files_of_step(step)
        names = run.output.names
        file = files.get(names.kohya, files[names.lora])
        stem = run.folder.name if step == self.step_of(run, BEST) else f"{run.folder.name}-{step:06d}"
        offered = {f"{stem}.safetensors": file}
        if run.output.options.experts:
            main = {expert: files[name] for expert, name in run.output.options.main_names.items()}
            offered = {
                f"{stem}_{expert}_noise.safetensors": files.get(names.kohya, own) for expert, own in main.items()
            }
        links = [(self.shelf.whole(path, name), name, path.stat().st_size / 1e6) for name, path in offered.items()]
        other = self.shelf.whole(files[names.lora], names.lora) if names.kohya in files else ""
        return html("download", links, run.config.get("instance_prompt"), other)

    def result_screen(self, run: RunView, chosen: object, runs: dict[str, RunView]) -> Screen:
        ui = self.ui
        first = f"The {'best' if run.best_step else 'latest'}, step {self.step_of(run, BEST)}"
        steps = [(first, BEST), *((f"Step {step}", str(step)) for step in reversed(run.kept_steps))]
        paths = sorted(run.folder.glob(f"{GENERATED}/[0-9]*"), reverse=True)[:PICTURES_SHOWN]
        pictures = self.shelf.pictures([(path, prompt_of(path)) for path in paths])
        sheet = self.shelf.whole(run.folder / COMPARISON)
        return {
            ui.result_title: filled(html("title", run)),
            ui.step: {"choices": steps} | ({} if chosen in (BEST, *map(str, run.kept_steps)) else {"value": BEST}),
            ui.download: filled(self.download_part(run, self.step_of(run, chosen))),
            ui.generating: job_line(self.workspace.queue, "generate", run.folder),
            ui.generated: filled(html("pictures", pictures) if pictures else ""),
            ui.rivals: {"choices": sorted(runs.keys() - {run.name})},
            ui.comparing: job_line(self.workspace.queue, "compare", run.folder),
            ui.sheet: filled(html("sheet", sheet) if sheet else ""),
        }

    def screen(self, chosen: str, page: int, step: object) -> Screen:
        ui = self.ui
        queue = self.workspace.queue
        runs = self.workspace.runs()
        jobs = queue.jobs("running") + queue.jobs("waiting")
        of_jobs = {job.target for job in jobs if job.kind == "train"}
        others = [run for run in runs.values() if run.state == "running" and str(run.folder) not in of_jobs]
        listed = [(run, time.strftime("%d %b %Y", time.localtime(run.changed_at))) for run in runs.values()]
        run = runs.get(chosen) or next(iter(runs.values()), None)
        screen = self.photos_screen(page) | {
            ui.activity: filled(html("activity", jobs, others)),
            ui.runs: filled(html("runs", listed)),
            ui.runs_tab: {"visible": bool(runs)},
            ui.run_tab: {"visible": bool(runs)},
            ui.result_tab: {"visible": bool(run and run.kept_steps)},
        }
        if run:
            screen |= self.run_screen(run)
        if run and run.name != chosen:
            screen[ui.chosen] = {"value": run.name}
        return screen | (self.result_screen(run, step, runs) if run and run.kept_steps else {})
