"""The model card, in the Hub's format."""

import re

import huggingface_hub

from dreambooth_tools.basics.definitions import Args
from dreambooth_tools.basics.earlier_releases import CARD_MARK
from dreambooth_tools.basics.files import escape_invalid, to_yaml
from dreambooth_tools.basics.notes import notes
from dreambooth_tools.lora.export import file_names
from dreambooth_tools.options.rules import has_pairs
from dreambooth_tools.reports.snippet import SpellPath, usage_snippet
from dreambooth_tools.reports.verdict import verdict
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
    if file_names(run.args).kohya in run.model.exported_names:
        lines.append(f"For {programs_for_kohya(run.args)}, take the file with _kohya in its name.")
    if run.progress.best:
        where = "" if run.args.full_finetune else " Its LoRA is in the folder best."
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
    samples = run.progress.validations[-1]["samples"] if run.progress.validations else []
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
