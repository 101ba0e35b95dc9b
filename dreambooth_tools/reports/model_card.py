"""The model card, in the Hub's format."""

import re
from pathlib import Path, PureWindowsPath

import huggingface_hub

from dreambooth_tools.basics import manifest
from dreambooth_tools.basics.definitions import MIB, Args
from dreambooth_tools.basics.earlier_releases import CARD_MARK
from dreambooth_tools.basics.files import escape_invalid, read_text, to_yaml
from dreambooth_tools.basics.notes import notes
from dreambooth_tools.lora.export import file_names
from dreambooth_tools.options.rules import has_pairs
from dreambooth_tools.options.values import flags_of
from dreambooth_tools.reports.snippet import SpellPath, usage_snippet
from dreambooth_tools.reports.verdict import verdict
from dreambooth_tools.run.paths import input_paths, named_copy
from dreambooth_tools.run.state import Run
from dreambooth_tools.sources.addresses import hub_id, public_name


def code_block(text: str, language: str) -> str:
    """A Markdown code block that no text can break out of."""
    longest = max((len(backticks) for backticks in re.findall("`+", text)), default=0)
    fence = "`" * max(3, longest + 1)
    return f"{fence}{language}\n{text}\n{fence}"


def programs_for_kohya(args: Args) -> str:
    if args.use_dora:
        return "ComfyUI (A1111 has another kind of DoRA)"
    return "ComfyUI and A1111" if args.output_kohya_format else "ComfyUI"


def closing_notes(run: Run) -> list[str]:
    """Which of the files to take."""
    lines = []
    if named_copy(run.args):
        lines.append(f"For {programs_for_kohya(run.args)}, take the file that is named like this run.")
    elif file_names(run.args).kohya in run.model.exported_names:
        lines.append(f"For {programs_for_kohya(run.args)}, take the file with _kohya in its name.")
    if run.progress.best:
        where = f" The files and the samples here are of step {run.best_step or run.progress.step}."
        lines.append(verdict(run.progress) + where)
    return lines


def notes_section(run: Run, is_shared: bool) -> list[str]:
    """What this launch and the earlier ones have left out or assumed."""
    texts = {note.text for note in notes}
    lines = [text for text in run.progress.notes if text not in texts]
    lines += [note.text if is_shared else str(note) for note in notes]
    return ["## Left out or assumed", code_block(escape_invalid("\n".join(lines)), "text")] if lines else []


def model_card(run: Run, location: str, is_shared: bool) -> str:
    """One that is shared names none of the user's paths."""
    args = run.args
    spell: SpellPath = public_name if is_shared else str
    prompts = run.model.prompts
    step = run.best_step or run.progress.step
    samples = [sample for record in run.progress.validations if record["step"] == step for sample in record["samples"]]
    tags = ["image-to-image" if has_pairs(args) else "text-to-image", "diffusers", "dreambooth"]
    if not args.full_finetune:
        tags.append("lora")
    metadata = huggingface_hub.ModelCardData(
        base_model=hub_id(args.pretrained_model_name_or_path),  # the Hub refuses a local path
        library_name="diffusers",
        tags=tags,
        instance_prompt=", ".join(prompts),
        widget=[{"text": sample["prompt"], "output": {"url": sample["file"]}} for sample in samples],
    )
    noun = "prompts" if len(prompts) > 1 else "prompt"
    paragraphs = [
        f"---\n{to_yaml(metadata.to_dict())}---\n{CARD_MARK}",
        "# DreamBooth fine-tune" if args.full_finetune else "# DreamBooth LoRA",
        f"Trained for {run.progress.step} steps on {len(run.dataset.photos)} photos. The trigger {noun}:",
        *(code_block(prompt, "text") for prompt in prompts),
        " ".join(f"![sample]({sample['file']})" for sample in samples),
        "## Use",
        code_block(usage_snippet(run, location, spell), "python"),
        *closing_notes(run),
        *notes_section(run, is_shared),
    ]
    return "\n\n".join(paragraph for paragraph in paragraphs if paragraph) + "\n"


def edited_card(run: Run) -> str | None:
    """The text of a README.md that the user has made of a run's card. Any other may be a project's, and private."""
    path = run.folder / "README.md"
    if not path.is_file() or manifest.is_ours(path):
        return None
    text = read_text(path, MIB)
    return text if CARD_MARK in text or manifest.cards_in(run.folder) else None


def without_local_paths(text: str, run: Run, repo_id: str) -> str:
    """An edited card as it may be shared: with the repository for the folder, and with bare names for other paths."""
    text = re.sub(r"(?m)^((?:left out|assumed|added|chosen|changed|ignored|found): .*?): .*", r"\1", text)  # the notes
    if run.args.full_finetune:
        text = re.sub(r"(?<=Pipeline\.from_pretrained\()'[^']*'", lambda _: repr(repo_id), text)
    text = re.sub(r"(?<=load_lora_weights\()('[^']*'|\"[^\"]*\")", lambda _: repr(repo_id), text)
    values = [getattr(run.args, name) for name, flag in flags_of(run.args).items() if flag.is_path]
    known = {str(path) for path in (*input_paths(run.args), run.folder.resolve(), Path.cwd(), Path.home())}
    known |= {value for value in values if isinstance(value, str) and not hub_id(value)}
    for path in sorted((path for path in known if len(Path(path).parts) > 1), key=len, reverse=True):
        name = "~" if Path(path) == Path.home() else public_name(path)
        for spelling in (path, repr(path)[1:-1]):
            text = re.sub(rf"(?<![\w/.-]){re.escape(spelling)}(?![\w-])", name.replace("\\", ""), text)

    def bare_name(match: re.Match[str]) -> str:
        is_local = match[0][0] != "/" or Path(*Path(match[0]).parts[:2]).exists()
        return PureWindowsPath(match[0]).name if is_local else match[0]

    return re.sub(r"""(?<![\w/:.<~-])(?:/[\w.-]+/|~/|[A-Za-z]:\\)[^\s'"`)>]*""", bare_name, text)
