"""The model card, in the Hub's format."""

import re

import huggingface_hub

from dreambooth_tools.basics.earlier_releases import CARD_MARK
from dreambooth_tools.basics.files import to_yaml
from dreambooth_tools.lora.export import file_names
from dreambooth_tools.options.rules import has_pairs
from dreambooth_tools.reports.snippet import SpellPath, usage_snippet
from dreambooth_tools.reports.verdict import verdict
from dreambooth_tools.run.state import Run
from dreambooth_tools.sources.addresses import hub_id


def code_block(text: str, language: str) -> str:
    """A Markdown code block that no text can break out of."""
    longest = max((len(backticks) for backticks in re.findall("`+", text)), default=0)
    fence = "`" * max(3, longest + 1)
    return f"{fence}{language}\n{text}\n{fence}"


def closing_notes(run: Run) -> list[str]:
    """What the model card and the closing lines both say of the files."""
    notes = []
    if file_names(run.args).kohya in run.model.exported_names:
        notes.append("For ComfyUI and A1111, take the file with _kohya in its name.")
    if run.progress.best:
        where = "" if run.args.full_finetune else " Its LoRA is in the folder best."
        notes.append(verdict(run.progress) + where)
    return notes


def model_card(run: Run, location: str, spell: SpellPath) -> str:
    args = run.args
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
    ]
    return "\n\n".join(paragraph for paragraph in paragraphs if paragraph) + "\n"
