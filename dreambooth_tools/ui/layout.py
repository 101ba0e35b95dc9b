"""The page's components, screen by screen."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import gradio as gr

from dreambooth_tools.cli.captioner import DEFAULT_MODEL
from dreambooth_tools.ui.album import MOST_PHOTOS
from dreambooth_tools.ui.bases import Base, Machine
from dreambooth_tools.ui.form import KINDS, OWN_BASE
from dreambooth_tools.ui.shown import CURVES, html

HERE = Path(__file__).parent
LOOK: dict[str, Any] = {
    "theme": gr.themes.Default(
        primary_hue="indigo", font=["system-ui", "sans-serif"], font_mono=["ui-monospace", "monospace"]
    ).set(
        button_primary_background_fill="*primary_600",
        button_primary_background_fill_hover="*primary_700",
        body_text_color_subdued="*neutral_500",
        block_title_text_color="*neutral_800",
    ),
    "css_paths": HERE / "page.css",
}
BEST = "best"  # in the list of a run's steps


def part(*classes: str) -> Any:
    """A place for one of the macros of parts.html. It takes no room while it is empty."""
    script = (HERE / "page.js").read_text()
    return gr.HTML(js_on_load=script, apply_default_css=False, elem_classes=["part", *classes])


def hint(text: str) -> None:
    gr.HTML(html("hint", text), apply_default_css=False)


class Layout:
    """To be made within a `gr.Blocks`."""

    def __init__(self, bases: Iterable[Base], root: Path) -> None:
        gr.HTML("<h1>DreamBooth LoRA trainer</h1>", apply_default_css=False)
        self.activity = part()
        with gr.Tabs(overflow_behavior="wrap") as self.tabs:
            with gr.Tab("Photos", id="photos"):
                self.lay_out_photos()
            with gr.Tab("Settings", id="settings") as self.settings_tab:
                self.lay_out_settings(bases, root)
            with gr.Tab("Training", id="run", visible=False) as self.run_tab:
                self.lay_out_run()
            with gr.Tab("Result", id="result", visible=False) as self.result_tab:
                self.lay_out_result()
            with gr.Tab("All runs", id="runs", visible=False) as self.runs_tab:
                self.runs = part()
        self.chosen = gr.Textbox(visible="hidden")  # the name of the run that this tab shows
        self.page = gr.Number(0, visible="hidden")
        self.shown = gr.State({})  # a digest of what each component of this tab was last sent

    def lay_out_photos(self) -> None:
        choices = [(title, kind) for kind, title in KINDS.items()]
        self.kind = gr.Radio(choices, value="subject", label="What should the model learn?")
        limits = f"Three to ten photos are enough. The limits are {MOST_PHOTOS:,} photos, and 2 GB for a file."
        hint(limits)
        self.upload = gr.File(label="Photos or a ZIP, with any captions", file_count="multiple", height=170)
        with gr.Accordion("Or name a folder", open=False):
            self.folder = gr.Textbox(label="The folder's path", info="On the machine that trains.", max_lines=1)
            self.add_folder = gr.Button("Add that folder", size="md")
        self.offers = part()
        self.photos_said = part()
        with gr.Column(visible=False) as self.album_column:
            self.album_summary = part()
            self.checking = part()
            self.cards = part()
            self.captioning = part()
            with gr.Row():
                self.write_captions = gr.Button("Write the missing captions", size="md")
                self.clear = gr.Button("Start over with other photos", size="md")
            with gr.Row(visible=False) as self.clearing:
                self.really_clear = gr.Button("Remove these photos and captions", variant="stop", size="md")
                self.keep = gr.Button("Keep them", size="md")
            self.to_settings = gr.Button("Next: settings", variant="primary")

    def lay_out_settings(self, bases: Iterable[Base], root: Path) -> None:
        self.mistakes = {"photos": part()}
        with gr.Row():
            with gr.Column(min_width=240):
                self.trigger = gr.Textbox(label="Trigger word", info="You will write it in prompts.", max_lines=1)
                self.mistakes["trigger"] = part()
            with gr.Column(min_width=240) as self.noun_column:
                info = "What it is, such as dog or woman. Others of its kind stay as they are."
                self.noun = gr.Textbox(label="Class", info=info, max_lines=1)
                self.mistakes["noun"] = part()
        machine = Machine.find()
        bases = sorted(bases, key=lambda base: bool(base.lack_in(machine)))
        self.first_base = OWN_BASE if bases[0].lack_in(machine) else bases[0].model
        choices = [*((base.label(machine), base.model) for base in bases), ("Another model", OWN_BASE)]
        self.base = gr.Dropdown(choices, label="Base model", info=str(machine), filterable=False)
        self.own_base = gr.Textbox(label="Its Hub id, folder or .safetensors file", max_lines=1, visible=False)
        self.mistakes["base"] = part()
        self.name = gr.Textbox(label="Name", info="It names the run's folder and the LoRA's file.", max_lines=1)
        self.mistakes["name"] = part()
        with gr.Accordion("More flags, or another trainer's config", open=False) as self.more:
            self.flags = gr.Textbox(label="More flags", placeholder="--rank 32", lines=2, elem_id="flags")
            self.mistakes["flags"] = part()
            with gr.Row():
                self.load_config = gr.UploadButton("Load a config", size="md")
                self.drop_config = gr.Button("Remove the config", size="md", visible=False)
            self.mistakes["config"] = part()
            self.caption_model = gr.Textbox(label="The model that writes captions", placeholder=DEFAULT_MODEL)
        self.config = gr.Textbox(visible="hidden")
        self.start = gr.Button("Start training", variant="primary")
        info = f"It runs in {root}, and the run gets its own copy of the photos."
        self.command = gr.Textbox(label="The command", interactive=False, buttons=["copy"], elem_id="command")
        hint(info)

    def lay_out_run(self) -> None:
        self.status = part()
        with gr.Row():
            self.to_result = gr.Button("Next: the result", variant="primary", visible=False)
            self.change = gr.Button("Change the settings", variant="primary", visible=False)
            self.go_on = gr.Button("Continue", visible=False)
            self.finish = gr.Button("Finish here", visible=False)
            self.stop = gr.Button("Stop", visible=False)
        with gr.Accordion("Train longer", open=False, visible=False) as self.longer:
            self.last_step = gr.Number(label="Up to step", precision=0)
            self.train_longer = gr.Button("Train up to that step", size="md")
        self.run_said = part()
        self.samples = part()
        with gr.Row():
            options = {
                "x": "step",
                "y": "value",
                "color": "of",
                "color_title": " ",
                "min_width": 300,
                "visible": False,
            }
            self.curves = {title: gr.LinePlot(label=title, y_title=" ", **options) for title in CURVES}
        with gr.Accordion("What the run has printed", open=False, visible=False) as self.log_box:
            self.log = gr.Textbox(show_label=False, interactive=False, max_lines=16, container=False, elem_id="log")

    def lay_out_result(self) -> None:
        self.result_title = part()
        self.step = gr.Dropdown([BEST], value=BEST, label="Step", filterable=False)
        self.download = part()
        self.prompt = gr.Textbox(label="Try a prompt", info="[trigger] stands for your subject.", max_lines=1)
        self.strength = gr.Slider(0, 1.5, 1, step=0.05, label="Strength of the LoRA", buttons=[])
        self.draw = gr.Button("Try the prompt", size="md")
        self.result_said = part()
        self.generating = part()
        self.generated = part("generated")
        with gr.Accordion("Compare", open=False):
            info = "With none, the sheet compares this run's own steps."
            self.rivals = gr.Dropdown([], multiselect=True, label="Other runs", info=info, allow_custom_value=True)
            self.compare = gr.Button("Make the sheet", size="md")
            self.comparing = part()
            self.sheet = part()
        with gr.Accordion("Publish on the Hugging Face Hub", open=False):
            info = "It gets this step's LoRA, its samples and a model card, but never your photos."
            self.repository = gr.Textbox(label="Repository", placeholder="me/my-lora", info=info, max_lines=1)
            info = "It is used once and not kept. Leave it empty if this machine is logged in."
            self.token = gr.Textbox(label="A token that may write", type="password", info=info)
            self.is_public = gr.Checkbox(label="Let anyone see it")
            self.publish = gr.Button("Publish", size="md")
            self.published = part()
