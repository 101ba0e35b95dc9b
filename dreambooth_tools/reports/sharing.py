"""Uploading a run's result, for --push_to_hub and dreambooth-publish."""

import re
from contextlib import AbstractContextManager
from pathlib import Path, PureWindowsPath
from typing import Any

import huggingface_hub

from dreambooth_tools.reports.card import Result, model_card
from dreambooth_tools.training.folder import OutputOptions
from dreambooth_tools.utils import manifest
from dreambooth_tools.utils.basics import MIB
from dreambooth_tools.utils.console import say
from dreambooth_tools.utils.errors import UserError, as_user_error, best_effort
from dreambooth_tools.utils.files import read_text
from dreambooth_tools.utils.hub import hub_id, public_name
from dreambooth_tools.utils.manifest import CARD_MARK


def edited_card(folder: Path) -> str | None:
    """The text of a README.md that the user has made of a run's card. Any other may be a project's, and private."""
    path = folder / "README.md"
    if not path.is_file() or manifest.is_ours(path):
        return None
    text = read_text(path, MIB)
    return text if CARD_MARK in text or manifest.cards_in(folder) else None


def without_local_paths(text: str, result: Result, repo_id: str) -> str:
    """An edited card as it may be shared: with the repository for the folder, and with bare names for other paths."""
    text = re.sub(r"(?m)^((?:left out|assumed|added|chosen|changed|ignored|found): .*?): .*", r"\1", text)  # the notes
    if result.output.options.full_finetune:
        text = re.sub(r"(?<=Pipeline\.from_pretrained\()'[^']*'", lambda _: repr(repo_id), text)
    text = re.sub(r"(?<=load_lora_weights\()('[^']*'|\"[^\"]*\")", lambda _: repr(repo_id), text)
    known = {str(path) for path in (*result.output.inputs, result.output.path.resolve(), Path.cwd(), Path.home())}
    known |= {path for path in result.facts.paths if not hub_id(path)}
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
        "--push_to_hub failed" if options.push_to_hub else "The upload failed",
        f"Check --hub_model_id, and that HF_TOKEN may write. Any result stays in {options.output_dir}.",
    )


def visibility_of(repo_id: str, options: OutputOptions) -> str:
    with using_the_hub(options):
        return "private" if huggingface_hub.model_info(repo_id, token=options.hub_token).private else "public"


def create_repo(options: OutputOptions, accelerator: Any) -> str | None:
    """Make the repository before training, so that a bad token costs no time."""
    return open_repo(options) if options.push_to_hub and accelerator.is_main_process else None


def open_repo(options: OutputOptions) -> str:
    """Make the repository, or check the one that exists, which keeps its visibility."""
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


def files_to_upload(result: Result) -> dict[str, Path]:
    """The model and the samples, by their names there. progress.png stays behind, since it shows the user's photos."""
    output = result.output
    files = dict(result.files)
    if result.file_for_comfyui:
        files |= dict.fromkeys(output.named_copy, result.files[result.file_for_comfyui])
    if result.progress.best:
        files |= {f"best/{name}": output.path / "best" / name for name in result.files}
    files |= {sample["file"]: output.path / sample["file"] for sample in result.samples()}
    files |= {name: output.path / name for name in result.clips}
    for name, folder in [(name, path) for name, path in files.items() if path.is_dir()]:
        files |= {f"{name}/{path.relative_to(folder).as_posix()}": path for path in sorted(folder.rglob("*"))}
    return {name: path for name, path in files.items() if path.is_file()}


def push_to_hub(result: Result, repo_id: str) -> None:
    """Upload those files, and a model card that names the repository and none of the user's paths."""
    output = result.output
    contents: dict[str, Path | bytes] = dict(files_to_upload(result))
    with best_effort("Writing the model card"):
        edited = edited_card(output.path)
        if edited:
            say(f"Your edited {output.path / 'README.md'} goes up as the model card, without your paths.")
            contents["README.md"] = without_local_paths(edited, result, repo_id).encode()
        else:
            contents["README.md"] = model_card(result, bool(output.named_copy), repo_id).encode()
    visibility = visibility_of(repo_id, output.options)
    with using_the_hub(output.options):
        operations = [huggingface_hub.CommitOperationAdd(name, content) for name, content in contents.items()]
        message = f"Train for {result.progress.step} steps, and take step {result.step}"
        huggingface_hub.create_commit(repo_id, operations, commit_message=message, token=output.options.hub_token)
    say(f"Uploaded to {huggingface_hub.constants.ENDPOINT}/{repo_id}, which is {visibility}.")
