"""The model card, in the Hub's format. It is written from what a checkpoint stores, and so needs no model."""

import re
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import huggingface_hub

from dreambooth_tools.data.options import DataOptions
from dreambooth_tools.reports.snippet import usage_snippet
from dreambooth_tools.training.folder import RunFolder, read_state, states_in
from dreambooth_tools.training.run import Run
from dreambooth_tools.training.state import Progress
from dreambooth_tools.training.validation import verdict
from dreambooth_tools.utils.basics import MIB
from dreambooth_tools.utils.console import notes
from dreambooth_tools.utils.errors import UserError, as_user_error, best_effort
from dreambooth_tools.utils.files import escape_invalid, read_text, to_yaml
from dreambooth_tools.utils.hub import HubOptions, hub_id, names_a_file, public_name
from dreambooth_tools.utils.manifest import CARD_MARK, read_header
from dreambooth_tools.utils.parser import Args

REPOSITORY = "<owner/repository>"  # stands for it in a stored program
LICENCE_KEYS = ("license", "license_name", "license_link")
SETTINGS = {  # of those in a LoRA's header
    "ss_optimizer": "Optimizer",
    "ss_learning_rate": "Learning rate",
    "ss_text_encoder_lr": "Learning rate of the text encoder",
    "ss_lr_scheduler": "Schedule",
    "ss_total_batch_size": "Batch size",
    "ss_resolution": "Resolution",
    "ss_mixed_precision": "Mixed precision",
    "ss_seed": "Seed",
}


@dataclass
class CardFacts:
    """What only a loaded run knows. Each text is there in two forms: for this machine, and without its paths."""

    prompts: list[str] = field(default_factory=list)
    photos: int = 0
    programs: dict[str, str] = field(default_factory=dict)
    notes: dict[str, list[str]] = field(default_factory=dict)
    paths: list[str] = field(default_factory=list)  # which the flags name, and no shared card may


def prepare_card(run: Run) -> None:
    """Work those facts out, for the run's checkpoints to store."""
    facts = CardFacts(run.model.prompts, len(run.dataset.photos))
    facts.notes = {"local": [str(note) for note in notes], "shared": [note.text for note in notes]}
    values = [getattr(run.args, name) for name, flag in run.args.declared_flags.items() if flag.is_path]
    facts.paths = [*map(str, run.output.inputs), *(value for value in values if isinstance(value, str))]
    with best_effort("Writing the model card"):
        facts.programs["local"] = usage_snippet(run, str(run.folder), str)
        facts.programs["shared"] = usage_snippet(run, REPOSITORY, public_name)
    run.findings.card = asdict(facts)


@dataclass
class Result:
    """One step of a run, with its files by the names that they have at the top of the run's folder."""

    output: RunFolder
    options: dict[str, Any]
    progress: Progress
    facts: CardFacts
    step: int
    files: dict[str, Path]

    @classmethod
    def of_run(cls, run: Run) -> Self:
        prepare_card(run)  # with the notes since
        files = {name: run.folder / name for name in run.result_names}
        facts = CardFacts(**run.findings.card)
        return cls(run.output, vars(run.args), run.progress, facts, run.result_step, files)

    @classmethod
    def stored_in(cls, output: RunFolder, step: int | None = None) -> Self:
        """That of a finished or a stopped run: by default its best step, or else its latest."""
        states = states_in(output.path)
        if not states:
            raise UserError(f"{output.path} has no checkpoint and no last-step folder. Wait for one, or restore it.")
        with as_user_error(f"Cannot read {states[-1][1]}", "Restore it, or remove it."):
            state = read_state(states[-1][1])
            options = state["options"]
            progress = Progress(**state["progress"])
        facts = CardFacts(**options.get("card", {}))
        if not options["full_finetune"]:
            step = output.best_step() if step is None else step
            return cls(output, options, progress, facts, step, output.files_of_step(step))
        if step not in (None, progress.step) or not state.get("results"):
            remedy = "Resume it with --max_train_steps at the step that you want."
            raise UserError(f"{output.path} is a --full_finetune, which has a model only where it has ended. {remedy}")
        files = {name: output.path / name for name in state["results"]}
        return cls(output, options, progress, facts, progress.step, files)

    @cached_property
    def header(self) -> dict[str, str]:
        return read_header(self.files[self.output.names.lora]) if self.output.names.lora in self.files else {}

    @property
    def file_for_comfyui(self) -> str | None:
        names = self.output.names
        return next((name for name in (names.kohya, names.lora) if name in self.files), None)

    @property
    def clips(self) -> list[str]:
        name = self.output.clip_of(self.step)
        return [name] if (self.output.path / name).is_file() else []

    def samples(self, step: int | None = None) -> list[dict[str, Any]]:
        """Those of one step, or of all, that are still in the folder samples."""
        records = [record for record in self.progress.validations if step in (None, record["step"])]
        samples = [sample for record in records for sample in record["samples"]]
        own = [sample for sample in samples if re.fullmatch(r"samples/[\w-]+\.png", sample["file"])]
        return [sample for sample in own if (self.output.path / sample["file"]).is_file()]


def code_block(text: str, language: str) -> str:
    """A Markdown code block that no text can break out of."""
    longest = max((len(backticks) for backticks in re.findall("`+", text)), default=0)
    fence = "`" * max(3, longest + 1)
    return f"{fence}{language}\n{text}\n{fence}"


def as_markdown(text: object) -> str:
    """Text that shows as it is, on one line."""
    return re.sub(r"([\\`*_\[\]<>|#&~])", r"\\\1", escape_invalid(" ".join(str(text).split())))


def licence_of(base: str, options: HubOptions) -> dict[str, str]:
    """What the base's own model card says, if it has one that can be had."""
    repository = hub_id(base)
    with suppress(Exception):  # the Hub's client has many kinds
        card = huggingface_hub.hf_hub_download(repository, "README.md", **options.hub_keywords) if repository else None
        data = huggingface_hub.ModelCard(read_text(Path(card or Path(base, "README.md")), MIB)).data.to_dict()
        licence = {key: data[key] for key in LICENCE_KEYS if isinstance(data.get(key), str)}
        link = licence.pop("license_link", "")
        if repository and link and not link.startswith("https://"):  # a file of that repository
            link = f"https://huggingface.co/{repository}/blob/main/{link}"
        return licence | ({"license_link": link} if link.startswith("https://") else {})
    return {}


def programs_for_kohya(options: Any) -> str:
    if options.use_dora:
        return "ComfyUI (A1111 has another kind of DoRA)"
    return "ComfyUI and A1111" if options.output_kohya_format else "ComfyUI"


def comfyui_section(result: Result, has_named_copy: bool) -> list[str]:
    if not result.file_for_comfyui:
        return []
    name = result.output.name_of_copy if has_named_copy else result.file_for_comfyui
    programs = programs_for_kohya(Args(**result.options))
    steps = (
        "Add a Load LoRA node after the base model's loader, choose the file at a strength of 1, and prompt as above."
    )
    names = result.output.names
    if names.second != names.lora:
        name = f"{names.second} and {names.lora}"
        steps = "Add a Load LoRA node after each expert's loader, with the file of its name at a strength of 1."
    return ["## Use it in ComfyUI", f"For {programs}, put {as_markdown(name)} into the folder of LoRAs. {steps}"]


def diffusers_section(result: Result, repo_id: str | None) -> list[str]:
    program = result.facts.programs.get("shared" if repo_id else "local")
    location = repo_id or str(result.output.path)
    if not program and result.header:  # an earlier release has stored none
        base = result.options["pretrained_model_name_or_path"]
        lines = [f"pipe.load_lora_weights({location!r}, weight_name={result.output.names.lora!r})"]
        if hub_id(base) and not names_a_file(base):
            lines[:0] = ["import diffusers", "", f"pipe = diffusers.DiffusionPipeline.from_pretrained({base!r})"]
        program = "\n".join(lines)
    if not program:
        return []
    return ["## Use it in diffusers", code_block(program.replace(repr(REPOSITORY), repr(location)), "python")]


def settings_section(result: Result) -> list[str]:
    options = result.options
    settings = {"Base model": public_name(options["pretrained_model_name_or_path"]), "Step": result.step}
    if not (options["full_finetune"] or options.get("lokr_full_rank")):
        settings |= {"Rank": options["rank"], "Alpha": options["lora_alpha"]}
    for key, name in SETTINGS.items():
        settings[name] = result.header.get(key) or options.get(key.removeprefix("ss_"))
    rows = [f"| {name} | {as_markdown(value)} |" for name, value in settings.items() if value is not None]
    lines = ["## Settings", "\n".join(["| Setting | Value |", "| --- | --- |", *rows])]
    if result.progress.best:
        lines.append(f"{verdict(result.progress)} The files and the samples here are of step {result.step}.")
    return lines


def licence_section(licence: dict[str, str]) -> list[str]:
    name = licence.get("license_name") or licence.get("license")
    if not name:
        return ["## Licence", "The base model's licence applies to this model too. Read it on the base model's page."]
    return ["## Licence", f"The base model is under the licence {as_markdown(name)}, which applies to this model too."]


def notes_section(result: Result, is_shared: bool) -> list[str]:
    """What this launch and the earlier ones have left out or assumed."""
    stored = result.facts.notes
    lines = [text for text in result.progress.notes if text not in stored.get("shared", [])]
    lines += stored.get("shared" if is_shared else "local", [])
    return ["## Left out or assumed", code_block(escape_invalid("\n".join(lines)), "text")] if lines else []


def model_card(result: Result, has_named_copy: bool, repo_id: str | None = None) -> str:
    """One for a repository names none of the user's paths."""
    options = result.options
    base = options["pretrained_model_name_or_path"]
    prompts = result.facts.prompts or [
        result.header.get("modelspec.trigger_phrase") or options["instance_prompt"] or ""
    ]
    samples = result.samples(result.step)
    licence = licence_of(base, result.output.options)
    is_an_edit = DataOptions.of(Args(**options)).has_pairs
    medium = "video" if options.get("validation_frames") else "image"
    tags = [f"{'image' if is_an_edit else 'text'}-to-{medium}", "diffusers", "dreambooth"]
    kind = "fine-tune"
    if not options["full_finetune"]:
        kind = "LoKr" if options.get("adapter") == "lokr" else "LoRA"
        tags += ["lora", "template:diffusion-lora"]
    metadata = huggingface_hub.ModelCardData(
        base_model=hub_id(base),  # the Hub refuses a local path
        library_name="diffusers",
        tags=tags,
        instance_prompt=", ".join(prompts),
        widget=[{"text": sample["prompt"], "output": {"url": sample["file"]}} for sample in samples],
        **licence,
    )
    name = repo_id.rpartition("/")[2] if repo_id else result.output.path.resolve().name
    photos = f" on {result.facts.photos} photos" if result.facts.photos else ""
    paragraphs = [
        f"---\n{to_yaml(metadata.to_dict())}---\n{CARD_MARK}",
        f"# {as_markdown(name)}: a DreamBooth {kind} of {as_markdown(public_name(base))}",
        f"Trained for {result.progress.step} steps{photos}. The trigger {'prompts' if prompts[1:] else 'prompt'}:",
        *(code_block(prompt, "text") for prompt in prompts),
        *(f"![a clip]({name})" for name in result.clips),
        " ".join(f"![sample]({sample['file']})" for sample in samples),
        *comfyui_section(result, has_named_copy),
        *diffusers_section(result, repo_id),
        *settings_section(result),
        *licence_section(licence),
        *notes_section(result, is_shared=bool(repo_id)),
    ]
    return "\n\n".join(paragraph for paragraph in paragraphs if paragraph) + "\n"
