"""What the page's buttons do. An action changes the working folder, and `refresh` shows whatever that now holds."""

import hashlib
import json
import os
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

import gradio as gr

from dreambooth_tools.ui.form import OWN_BASE, TOKEN, Mistakes, Settings, as_typed
from dreambooth_tools.ui.layout import BEST, Layout
from dreambooth_tools.ui.runs import RunView
from dreambooth_tools.ui.screens import Screen, Screens, said
from dreambooth_tools.ui.shown import Shelf
from dreambooth_tools.ui.workspace import Workspace
from dreambooth_tools.utils.errors import UserError

SECONDS_BETWEEN_LOOKS = 1.5
QUIETLY: dict[str, Any] = {"show_progress": "hidden", "api_visibility": "private"}
Inputs = dict[Any, Any]  # the values of the components that an action reads
Action = Callable[[Inputs], Screen | None]


def as_updates(screen: Screen) -> dict[Any, Any]:
    return {component: gr.update(**properties) for component, properties in screen.items()}


class Page:
    def __init__(self, workspace: Workspace, cache: Path, offered: Sequence[dict[str, str]]) -> None:
        self.workspace = workspace
        self.offered = offered
        self.lock = threading.RLock()  # the library keeps its notes in one place, and two tabs may press Start
        with gr.Blocks(title="DreamBooth LoRA trainer", analytics_enabled=False) as self.blocks:
            self.ui = ui = Layout(workspace.form.bases.values(), workspace.root)
            self.screens = Screens(ui, workspace, Shelf(cache), offered)
            self.fields = {each.name: getattr(ui, each.name) for each in fields(Settings)}
            named = [*vars(ui).values(), *ui.mistakes.values(), *ui.curves.values()]
            self.outputs = [each for each in named if isinstance(each, gr.blocks.Block)]
            self.connect()

    def connect(self) -> None:
        ui = self.ui
        form = list(self.fields.values())
        self.on(self.blocks.load, self.open_page, ui.photos_said)
        self.show_after(gr.Timer(SECONDS_BETWEEN_LOOKS).tick)
        self.show_after(ui.step.input)
        clicks = [each.click for each in (ui.activity, ui.offers, ui.cards, ui.runs)]
        self.on(clicks, self.act, ui.photos_said, *form, mode="multiple")

        reading = "Reading the photos..."
        self.on(ui.upload.upload, self.add_files, ui.photos_said, ui.upload, *form, busy=reading)
        naming = [ui.folder.submit, ui.add_folder.click]
        self.on(naming, self.add_folder, ui.photos_said, ui.folder, *form, busy=reading)
        self.on(ui.kind.input, self.check_photos, ui.photos_said, *form)
        self.on(ui.write_captions.click, self.write_captions, ui.photos_said, ui.caption_model, *form)
        self.on(ui.clear.click, lambda _: {ui.clearing: {"visible": True}}, ui.photos_said)
        self.on(ui.keep.click, lambda _: {ui.clearing: {"visible": False}}, ui.photos_said)
        self.on(ui.really_clear.click, self.clear_photos, ui.photos_said)
        self.on(ui.to_settings.click, self.to_settings, ui.photos_said, *form)

        changes = [ui.settings_tab.select, *(each.change for each in form)]
        self.on(changes, self.check, ui.mistakes["flags"], *form, mode="always_last")
        self.on(ui.load_config.upload, self.load_config, ui.mistakes["config"], ui.load_config, *form)
        self.on(ui.drop_config.click, self.drop_config, ui.mistakes["config"], *form)
        self.on(ui.start.click, self.start, ui.mistakes["name"], *form, busy="Looking up the base model...")

        self.on(ui.stop.click, lambda inputs: self.workspace.stop(self.run(inputs)), ui.run_said)
        self.on(ui.go_on.click, lambda inputs: self.workspace.go_on(self.run(inputs)), ui.run_said)
        self.on(ui.train_longer.click, self.train_longer, ui.run_said, ui.last_step)
        self.on(ui.finish.click, self.finish, ui.run_said)
        self.on(ui.change.click, self.change_settings, ui.run_said)
        self.on(ui.to_result.click, lambda _: self.go_to("result"), ui.run_said)

        self.on([ui.prompt.submit, ui.draw.click], self.generate, ui.result_said, ui.step, ui.prompt, ui.strength)
        self.on(ui.compare.click, self.compare, ui.result_said, ui.rivals)
        hub = [ui.step, ui.repository, ui.is_public, ui.token]
        self.on(ui.publish.click, self.publish, ui.published, *hub, busy="Uploading...")

    def on(self, events: Any, action: Action, place: Any, *inputs: Any, mode: str = "once", busy: str = "") -> None:
        """Have events run an action, and then refresh. `place` shows `busy` meanwhile, and then any mistake."""

        def handle(values: Inputs, event: gr.EventData) -> Iterator[dict[Any, Any]]:
            if busy:
                yield as_updates({place: said(busy)})
            try:
                screen = {place: said()} | (action(values | {"event": event}) or {})
            except UserError as error:
                screen = {place: said(TOKEN.sub("...", str(error)), is_mistake=True)}
            yield as_updates(screen)

        handled = gr.on(events, handle, {self.ui.chosen, *inputs}, self.outputs, trigger_mode=mode, **QUIETLY)
        self.show_after(handled.then)

    def show_after(self, event: Any) -> None:
        inputs = {self.ui.chosen, self.ui.page, self.ui.step, self.ui.shown}
        # Unprocessed, since a server that has been restarted does not know the steps that this tab was offered.
        event(self.refresh, inputs, self.outputs, preprocess=False, concurrency_id="refresh", **QUIETLY)

    def refresh(self, inputs: Inputs) -> dict[Any, Any]:
        """Send only what has changed, so that nothing moves under a person's hands."""
        ui = self.ui
        self.workspace.queue.wake()
        self.workspace.cpu_queue.wake()
        shown = inputs[ui.shown]
        changed = {}
        try:
            screen = self.screens.screen(inputs[ui.chosen], int(inputs[ui.page] or 0), inputs[ui.step])
        except (FileNotFoundError, UserError):  # a run has just moved a file, and the next look will find it
            screen = {}
        for component, properties in screen.items():
            digest = hashlib.sha256(json.dumps(properties, default=lambda table: table.to_csv()).encode()).digest()
            if shown.get(id(component)) != digest:
                shown[id(component)] = digest
                changed[component] = properties
        return as_updates(changed) | {ui.shown: shown}

    # ---- What several actions share

    def settings(self, inputs: Inputs) -> Settings:
        return Settings(**{name: inputs[component] or "" for name, component in self.fields.items()})

    def run(self, inputs: Inputs) -> RunView:
        return self.workspace.run(inputs[self.ui.chosen])

    def go_to(self, tab: str) -> Screen:
        return {self.ui.tabs: {"selected": tab}}

    def open_run(self, run: RunView) -> Screen:
        ui = self.ui
        screen: Screen = {ui.chosen: {"value": run.name}, ui.step: {"value": BEST}, ui.run_tab: {"visible": True}}
        screen |= {each: {"value": ""} for each in (ui.run_said, ui.result_said, ui.published, ui.repository)}
        screen[ui.rivals] = {"value": []}
        return screen | self.go_to("run")

    def form_screen(self, settings: Settings, mistakes: Mistakes, with_values: bool = False) -> Screen:
        ui = self.ui
        form = self.workspace.form
        self.workspace.store(settings)
        try:
            command = TOKEN.sub("...", as_typed(form.command(form.words(settings, bool(self.workspace.album.used())))))
        except UserError:
            command = "It is shown once the flags can be read."
        screen = {each: said(TOKEN.sub("...", mistakes.get(name, "")), True) for name, each in ui.mistakes.items()}
        screen |= {
            ui.command: {"value": command},
            ui.name: {"placeholder": form.name_for(replace(settings, name=""))},
            ui.noun_column: {"visible": settings.kind != "style"},
            ui.own_base: {"visible": settings.base == OWN_BASE},
            ui.drop_config: {"visible": bool(settings.config), "value": f"Remove {Path(settings.config).name}"},
        }
        if mistakes.keys() & {"flags", "config"} or (with_values and (settings.flags or settings.config)):
            screen[ui.more] = {"open": True}
        for name, value in asdict(settings).items() if with_values else ():
            screen[self.fields[name]] = screen.get(self.fields[name], {}) | {"value": value}
        return screen

    def fill_in(self, settings: Settings) -> Screen:
        if settings.base not in self.workspace.form.bases:  # as after a start without --offer
            settings = replace(settings, base=OWN_BASE, own_base=settings.model)
        with self.lock:
            return self.form_screen(settings, self.workspace.mistakes(settings), with_values=True)

    # ---- The actions

    def open_page(self, _: Inputs) -> Screen:
        """On the run that is at work, if there is one."""
        screen = self.fill_in(self.workspace.stored_settings() or Settings(base=self.ui.first_base))
        active = [run for run in self.workspace.runs().values() if run.is_active]
        return screen | (self.open_run(active[0]) if active else {})

    def act(self, inputs: Inputs) -> Screen | None:
        """One of page.js's events."""
        event = inputs["event"]
        if event.act == "edit":
            self.workspace.album.edit(event.name, getattr(event, "caption", None), getattr(event, "used", None))
        elif event.act == "cancel" and re.fullmatch(r"\w+-\w+", event.name):
            self.workspace.queue.cancel(event.name)
        elif event.act == "page":
            return {self.ui.page: {"value": int(event.name)}}
        elif event.act == "open":
            return self.open_run(self.workspace.run(event.name))
        elif event.act == "offer":
            photos = self.offered[int(event.name)]
            settings = replace(self.settings(inputs), kind=photos.get("kind", "subject"), noun=photos.get("noun", ""))
            return self.fill_in(settings) | self.add(settings, lambda album: album.add_folder(Path(photos["folder"])))
        return None

    def add(self, settings: Settings, adding: Callable[[Any], list[str]]) -> Screen:
        screen: Screen = {self.ui.upload: {"value": None}}
        try:
            with self.lock:
                lines = adding(self.workspace.album)
        except UserError as error:
            return screen | {self.ui.photos_said: said(str(error), is_mistake=True)}
        self.workspace.check_photos(settings)
        return screen | {self.ui.photos_said: said("\n".join(lines)), self.ui.folder: {"value": ""}}

    def add_files(self, inputs: Inputs) -> Screen:
        files = [Path(name) for name in inputs[self.ui.upload] or []]
        screen = self.add(self.settings(inputs), lambda album: album.add_files(files))
        for file in files:
            file.unlink(missing_ok=True)
        return screen

    def add_folder(self, inputs: Inputs) -> Screen:
        name = os.path.expanduser(inputs[self.ui.folder].strip().strip('"'))
        if not name:
            raise UserError("Write the path of a folder or a ZIP, and then add it.")
        return self.add(self.settings(inputs), lambda album: album.add_folder(Path(name)))

    def check_photos(self, inputs: Inputs) -> None:
        self.workspace.check_photos(self.settings(inputs))

    def to_settings(self, inputs: Inputs) -> Screen:
        return self.check(inputs) | self.go_to("settings")

    def write_captions(self, inputs: Inputs) -> None:
        self.workspace.write_captions(self.settings(inputs), inputs[self.ui.caption_model])

    def clear_photos(self, _: Inputs) -> Screen:
        self.workspace.clear_photos()
        return {self.ui.clearing: {"visible": False}}

    def check(self, inputs: Inputs) -> Screen:
        """For as long as the form is as it was for a run that has failed, that failure is among its mistakes."""
        settings = self.settings(inputs)
        run = self.workspace.runs().get(inputs[self.ui.chosen])
        with self.lock:
            mistakes = self.workspace.mistakes(settings)
        if run and run.error and run.job and run.job.settings == asdict(replace(settings, name=run.name)):
            mistakes.setdefault(settings.field_of(run.error), run.error)
        return self.form_screen(settings, mistakes)

    def load_config(self, inputs: Inputs) -> Screen:
        """The fields that would override the config are emptied. One that the person fills in again does so."""
        config = self.workspace.keep_config(Path(inputs[self.ui.load_config]))
        return self.fill_in(replace(self.settings(inputs), config=config, trigger="", noun="", base=OWN_BASE))

    def drop_config(self, inputs: Inputs) -> Screen:
        return self.fill_in(replace(self.settings(inputs), config=""))

    def start(self, inputs: Inputs) -> Screen:
        settings = self.settings(inputs)
        with self.lock:
            mistakes = self.workspace.mistakes(settings, is_final=True)
            if mistakes:
                return self.form_screen(settings, mistakes)
            name = self.workspace.start(settings)
            return self.fill_in(replace(settings, name="")) | self.open_run(self.workspace.run(name))

    def change_settings(self, inputs: Inputs) -> Screen:
        """Back to the form as it was for a run that has failed. One that had begun keeps its name for itself."""
        run = self.run(inputs)
        stored: Any = run.job.settings if run.job else {}
        settings = Settings(**stored | ({"name": ""} if run.config_file else {}))
        return self.fill_in(settings) | self.go_to("settings")

    def train_longer(self, inputs: Inputs) -> None:
        self.workspace.go_on(self.run(inputs), int(inputs[self.ui.last_step] or 0))

    def finish(self, inputs: Inputs) -> Screen:
        with self.lock:
            self.workspace.finish(self.run(inputs))
        return self.go_to("result")

    def generate(self, inputs: Inputs) -> None:
        ui = self.ui
        run = self.run(inputs)
        step = self.screens.step_of(run, inputs[ui.step])
        self.workspace.generate(run, step, inputs[ui.prompt], inputs[ui.strength])

    def compare(self, inputs: Inputs) -> None:
        self.workspace.compare(self.run(inputs), inputs[self.ui.rivals] or [])

    def publish(self, inputs: Inputs) -> Screen:
        ui = self.ui
        run = self.run(inputs)
        step = self.screens.step_of(run, inputs[ui.step])
        line = self.workspace.publish(run, step, inputs[ui.repository], inputs[ui.is_public], inputs[ui.token])
        return {ui.published: said(line), ui.token: {"value": ""}}
