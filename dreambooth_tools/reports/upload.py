"""--push_to_hub."""

import glob
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import huggingface_hub

from dreambooth_tools.basics.console import say
from dreambooth_tools.basics.definitions import Args
from dreambooth_tools.basics.errors import UserError, blame, side_job
from dreambooth_tools.options.parser import Parser
from dreambooth_tools.options.rules import without
from dreambooth_tools.reports.model_card import edited_card, model_card, without_local_paths
from dreambooth_tools.run.paths import named_copy, result_names
from dreambooth_tools.run.state import Run


def add_flags(parser: Parser) -> None:
    add = parser.section("Output", resume="accept")
    add("--hub_public", bool, False, "Upload to a repository that anyone can see.", idle=without("push_to_hub"))


def blame_hub(args: Args) -> AbstractContextManager[None]:
    """Report a failure of the Hub as the user's to mend."""
    return blame(
        "--push_to_hub failed",
        f"Check --hub_model_id, and that HF_TOKEN may write. Any result stays in {args.output_dir}.",
    )


def visibility_of(repo_id: str, args: Args) -> str:
    with blame_hub(args):
        return "private" if huggingface_hub.model_info(repo_id, token=args.hub_token).private else "public"


def create_repo(args: Args, accelerator: Any) -> str | None:
    """Make the repository before training, so that a bad token costs no time. One that exists keeps its visibility."""
    if not (args.push_to_hub and accelerator.is_main_process):
        return None
    name = args.hub_model_id or Path(args.output_dir).resolve().name
    with blame_hub(args):
        url = huggingface_hub.create_repo(name, private=not args.hub_public, exist_ok=True, token=args.hub_token)
        huggingface_hub.auth_check(url.repo_id, token=args.hub_token, write=True)  # that passes a read-only token
    visibility = visibility_of(url.repo_id, args)
    if visibility == "private" and args.hub_public:
        remedy = "Make it public in its settings, or remove --hub_public."
        raise UserError(f"{url.repo_id} exists and is private. {remedy}")
    if visibility == "public" and not (args.hub_public or args.hub_model_id):  # the folder's name may match by chance
        remedy = "Add --hub_public to upload there, or name another with --hub_model_id."
        raise UserError(f"{url.repo_id} exists and is public. {remedy}")
    say(f"The result will be uploaded to {url.repo_id}, which is {visibility}.")
    return url.repo_id


def upload_patterns(run: Run) -> list[str]:
    """The model and the samples. progress.png stays behind, because it shows the user's photos."""
    names = [*result_names(run), *named_copy(run.args)]
    if run.progress.best:
        names += [f"best/{name}" for name in result_names(run)]
    for record in run.progress.validations:
        names += [sample["file"] for sample in record["samples"]]
    return [glob.escape(name) + ("/*" if (run.folder / name).is_dir() else "") for name in names]


def push_to_hub(run: Run, repo_id: str) -> None:
    """Upload those files, and a model card that names the repository and none of the user's paths."""
    card = None
    with side_job("Writing the model card"):
        edited = edited_card(run)
        card = without_local_paths(edited, run, repo_id) if edited else model_card(run, repo_id, is_shared=True)
        if edited:
            say(f"Your edited {run.folder / 'README.md'} goes up as the model card, without your paths.")
    visibility = visibility_of(repo_id, run.args)
    commit = {
        "repo_id": repo_id,
        "token": run.args.hub_token,
        "commit_message": f"Train for {run.progress.step} steps",
    }
    with blame_hub(run.args):
        huggingface_hub.upload_folder(folder_path=run.folder, allow_patterns=upload_patterns(run), **commit)
        if card:
            huggingface_hub.upload_file(path_or_fileobj=card.encode(), path_in_repo="README.md", **commit)
    say(f"Uploaded to {huggingface_hub.constants.ENDPOINT}/{repo_id}, which is {visibility}.")
