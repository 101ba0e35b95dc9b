"""Upload one step of a finished or stopped run to the Hub, with its samples and its model card. No model is loaded.

    dreambooth-publish dog --hub_model_id me/rex

A new repository is private. The photos, the captions, progress.png and the paths on this machine are never uploaded.
"""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from dreambooth_tools.reports.card import Result
from dreambooth_tools.reports.sharing import open_repo, push_to_hub
from dreambooth_tools.training.folder import RunFolder
from dreambooth_tools.utils.console import say
from dreambooth_tools.utils.flags import COUNT, path_text
from dreambooth_tools.utils.parser import Parser
from dreambooth_tools.utils.process import run_command, set_up_libraries


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("run", type=path_text, help="The run's --output_dir.")
    add("--step", type=COUNT, help="The step to upload. Default: the best, or else the latest.")
    add("--hub_model_id", help="The repository. Default: the name of the run's folder.")
    add("--hub_public", action="store_true", help="Upload to a repository that anyone can see.")
    add("--hub_token", help="A token that may write. Default: HF_TOKEN.")
    return parser.parse_args(argv)


def main(args: argparse.Namespace) -> str:
    """Returns the repository's id."""
    set_up_libraries()
    stored = RunFolder.find(Path(args.run))
    hub = {name: getattr(args, name) for name in ("hub_model_id", "hub_public", "hub_token")}
    result = Result.stored_in(
        RunFolder(replace(stored.options, push_to_hub=False, output_named_copy=True, **hub)), args.step
    )
    if result.samples() and not result.samples(result.step):
        sampled = " ".join(str(record["step"]) for record in result.progress.validations if record["step"])
        say(f"Step {result.step} has no samples, so the card has no gallery. The steps with samples: {sampled}.")
    repo_id = open_repo(result.output.options)
    push_to_hub(result, repo_id)
    return repo_id


def cli() -> None:
    run_command(lambda: main(parse_args()), "Close other programs.")


if __name__ == "__main__":
    cli()
