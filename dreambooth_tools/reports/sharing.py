"""The model card, in the Hub's format, and --push_to_hub."""

import glob
import re
from contextlib import AbstractContextManager
from pathlib import Path, PureWindowsPath
from typing import Any

import huggingface_hub

from dreambooth_tools.reports.snippet import SpellPath, usage_snippet
from dreambooth_tools.training.folder import OutputOptions
from dreambooth_tools.training.run import Run
from dreambooth_tools.training.validation import verdict
from dreambooth_tools.utils import manifest
from dreambooth_tools.utils.basics import MIB
from dreambooth_tools.utils.console import notes, say
from dreambooth_tools.utils.errors import UserError, as_user_error, best_effort
from dreambooth_tools.utils.files import escape_invalid, read_text, to_yaml
from dreambooth_tools.utils.hub import hub_id, public_name
from dreambooth_tools.utils.manifest import CARD_MARK


def code_block(text: str, language: str) -> str:
    """A Markdown code block that no text can break out of."""
    longest = max((len(backticks) for backticks in re.findall("`+", text)), default=0)
    fence = "`" * max(3, longest + 1)
    return f"{fence}{language}\n{text}\n{fence}"


def programs_for_kohya(options: OutputOptions) -> str:
    if options.use_dora:
        return "ComfyUI (A1111 has another kind of DoRA)"
    return "ComfyUI and A1111" if options.output_kohya_format else "ComfyUI"


def closing_notes(run: Run) -> list[str]:
    """Which of the files to take."""
    lines = []
    if run.output.named_copy:
        lines.append(f"For {programs_for_kohya(run.output.options)}, take the file that is named like this run.")
    elif run.output.names.kohya in run.model.exported_names:
        lines.append(f"For {programs_for_kohya(run.output.options)}, take the file with _kohya in its name.")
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
    options = run.output.options
    spell: SpellPath = public_name if is_shared else str
    prompts = run.model.prompts
    step = run.best_step or run.progress.step
    samples = [sample for record in run.progress.validations if record["step"] == step for sample in record["samples"]]
    tags = ["image-to-image" if run.data.options.has_pairs else "text-to-image", "diffusers", "dreambooth"]
    if not options.full_finetune:
        tags.append("lora")
    metadata = huggingface_hub.ModelCardData(
        base_model=hub_id(run.family.source.name),  # the Hub refuses a local path
        library_name="diffusers",
        tags=tags,
        instance_prompt=", ".join(prompts),
        widget=[{"text": sample["prompt"], "output": {"url": sample["file"]}} for sample in samples],
    )
    noun = "prompts" if len(prompts) > 1 else "prompt"
    paragraphs = [
        f"---\n{to_yaml(metadata.to_dict())}---\n{CARD_MARK}",
        "# DreamBooth fine-tune" if options.full_finetune else "# DreamBooth LoRA",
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
    if run.output.options.full_finetune:
        text = re.sub(r"(?<=Pipeline\.from_pretrained\()'[^']*'", lambda _: repr(repo_id), text)
    text = re.sub(r"(?<=load_lora_weights\()('[^']*'|\"[^\"]*\")", lambda _: repr(repo_id), text)
    values = [getattr(run.args, name) for name, flag in run.args.declared_flags.items() if flag.is_path]
    known = {str(path) for path in (*run.output.inputs, run.folder.resolve(), Path.cwd(), Path.home())}
    known |= {value for value in values if isinstance(value, str) and not hub_id(value)}
    for path in sorted((path for path in known if len(Path(path).parts) > 1), key=len, reverse=True):
        name = "~" if Path(path) == Path.home() else public_name(path)
        for spelling in (path, repr(path)[1:-1]):
            text = re.sub(rf"(?<![\w/.-]){re.escape(spelling)}(?![\w-])", name.replace("\\", ""), text)

    def bare_name(match: re.Match[str]) -> str:
        is_local = match[0][0] != "/" or Path(*Path(match[0]).parts[:2]).exists()
        return PureWindowsPath(match[0]).name if is_local else match[0]

    return re.sub(r"""(?<![\w/:.<~-])(?:/[\w.-]+/|~/|[A-Za-z]:\\)[^\s'"`)>]*""", bare_name, text)


# ---- Uploading


def using_the_hub(options: OutputOptions) -> AbstractContextManager[None]:
    """Report a failure of the Hub as the user's to mend."""
    return as_user_error(
        "--push_to_hub failed",
        f"Check --hub_model_id, and that HF_TOKEN may write. Any result stays in {options.output_dir}.",
    )


def visibility_of(repo_id: str, options: OutputOptions) -> str:
    with using_the_hub(options):
        return "private" if huggingface_hub.model_info(repo_id, token=options.hub_token).private else "public"


def create_repo(options: OutputOptions, accelerator: Any) -> str | None:
    """Make the repository before training, so that a bad token costs no time. One that exists keeps its visibility."""
    if not (options.push_to_hub and accelerator.is_main_process):
        return None
    name = options.hub_model_id or Path(options.output_dir).resolve().name
    with using_the_hub(options):
        url = huggingface_hub.create_repo(name, private=not options.hub_public, exist_ok=True, token=options.hub_token)
        huggingface_hub.auth_check(url.repo_id, token=options.hub_token, write=True)  # that passes a read-only token
    visibility = visibility_of(url.repo_id, options)
    if visibility == "private" and options.hub_public:
        remedy = "Make it public in its settings, or remove --hub_public."
        raise UserError(f"{url.repo_id} exists and is private. {remedy}")
    if visibility == "public" and not (
        options.hub_public or options.hub_model_id
    ):  # the folder's name may match by chance
        remedy = "Add --hub_public to upload there, or name another with --hub_model_id."
        raise UserError(f"{url.repo_id} exists and is public. {remedy}")
    say(f"The result will be uploaded to {url.repo_id}, which is {visibility}.")
    return url.repo_id


def upload_patterns(run: Run) -> list[str]:
    """The model and the samples. progress.png stays behind, because it shows the user's photos."""
    names = [*run.result_names, *run.output.named_copy]
    if run.progress.best:
        names += [f"best/{name}" for name in run.result_names]
    for record in run.progress.validations:
        names += [sample["file"] for sample in record["samples"]]
    return [glob.escape(name) + ("/*" if (run.folder / name).is_dir() else "") for name in names]


def push_to_hub(run: Run, repo_id: str) -> None:
    """Upload those files, and a model card that names the repository and none of the user's paths."""
    card = None
    with best_effort("Writing the model card"):
        edited = edited_card(run)
        card = without_local_paths(edited, run, repo_id) if edited else model_card(run, repo_id, is_shared=True)
        if edited:
            say(f"Your edited {run.folder / 'README.md'} goes up as the model card, without your paths.")
    visibility = visibility_of(repo_id, run.output.options)
    commit: dict[str, Any] = {
        "repo_id": repo_id,
        "token": run.output.options.hub_token,
        "commit_message": f"Train for {run.progress.step} steps",
    }
    with using_the_hub(run.output.options):
        huggingface_hub.upload_folder(folder_path=run.folder, allow_patterns=upload_patterns(run), **commit)
        if card:
            huggingface_hub.upload_file(path_or_fileobj=card.encode(), path_in_repo="README.md", **commit)
    say(f"Uploaded to {huggingface_hub.constants.ENDPOINT}/{repo_id}, which is {visibility}.")
