"""Start the page in the browser, which goes from photos to a picture with no flags.

    dreambooth-ui my-runs

It listens on this machine only. With any other --host, or with --share, it asks for a password: the one in
DREAMBOOTH_UI_PASSWORD, or else a new one, which it prints. Runs go on when the page is closed or its server ends.
"""

import argparse
import importlib.util
import os
import secrets
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import filelock
import yaml

from dreambooth_tools.ui.bases import BASES, Base
from dreambooth_tools.ui.form import Form
from dreambooth_tools.ui.workspace import HOME, Workspace
from dreambooth_tools.utils.basics import GIB, MIB
from dreambooth_tools.utils.console import say
from dreambooth_tools.utils.errors import UserError, as_user_error, require
from dreambooth_tools.utils.files import read_text
from dreambooth_tools.utils.flags import path_text, up_to
from dreambooth_tools.utils.parser import Parser
from dreambooth_tools.utils.process import errors_in_one_line, set_up_libraries

PASSWORD_VARIABLE = "DREAMBOOTH_UI_PASSWORD"
SHORTEST_PASSWORD = 12
LOOPBACK = ("127.0.0.1", "localhost", "::1")
MOST_UPLOADED = 2 * GIB  # in one file
# The page loads nothing from elsewhere, and no other page may put it in a frame.
POLICY = b"default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:; frame-ancestors 'none'; form-action 'self'"


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("folder", type=path_text, nargs="?", default=".", help="The working folder, for the runs. Default: this one.")
    add("--host", default=LOOPBACK[0], help="The address to listen on. Default: %(default)s.")
    add("--port", type=up_to(65535), help="Default: the first that is free, from 7860 up.")
    add("--share", action="store_true", help="Also make a link through gradio's relay, as Colab needs.")
    add("--script", type=path_text, help="Your own copy of train_dreambooth_lora.py, for the page to train with.")
    add("--offer", type=path_text, help="A YAML file of base models and photos to offer, like data/offer.yaml.")
    return parser.parse_args(argv)


def is_from_elsewhere(scope: dict[str, Any], has_password: bool) -> bool:
    """Whether a request comes from another site's page, by the headers that a browser sets and no page can."""
    headers = {name.decode(): value.decode(errors="replace") for name, value in scope["headers"]}
    host = headers.get("host", "")
    if not has_password and urlsplit(f"//{host}").hostname not in LOOPBACK:  # a site may point its own name here
        return True
    if headers.get("sec-fetch-dest") == "document" and (scope.get("method"), scope["path"]) == ("GET", "/"):
        return False  # a link to the page
    if "sec-fetch-site" in headers:
        return headers["sec-fetch-site"] not in ("same-origin", "none")
    return "origin" in headers and urlsplit(headers["origin"]).netloc != host


class OwnPageOnly:
    """ASGI middleware that refuses other sites' requests."""

    def __init__(self, app: Any, has_password: bool) -> None:
        self.app = app
        self.has_password = has_password

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        from starlette.responses import PlainTextResponse

        async def send_with_policy(message: dict[str, Any]) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", []), (b"content-security-policy", POLICY)]
            await send(message)

        app = self.app
        if scope["type"] != "lifespan" and is_from_elsewhere(scope, self.has_password):
            remedy = f"Behind a proxy, start dreambooth-ui with {PASSWORD_VARIABLE} set."
            app = PlainTextResponse(f"Only the page itself may ask this, under its own address. {remedy}", 403)
        await app(scope, receive, send_with_policy)


def choose_password(args: argparse.Namespace) -> str | None:
    password = os.environ.pop(PASSWORD_VARIABLE, None)  # no job needs it
    if password is not None and len(password) < SHORTEST_PASSWORD:
        raise UserError(f"{PASSWORD_VARIABLE} is too short. Give {SHORTEST_PASSWORD} characters or more, or unset it.")
    if password is None and (args.share or args.host not in LOOPBACK):
        password = secrets.token_urlsafe(12)
        say(f"The page's password is {password}")
    return password


def read_offer(file: str | None) -> tuple[list[Base], list[dict[str, str]]]:
    if not file:
        return [], []
    folder = Path(file).resolve().parent
    with as_user_error(f"Cannot read --offer {file}", "Write it like data/offer.yaml."):
        offer = yaml.safe_load(read_text(Path(file), MIB))
        bases = []
        for each in offer.get("bases", []):
            flags = [word.replace("{folder}", str(folder)) for word in shlex.split(each.get("flags", ""))]
            bases.append(Base(**each | {"model": str(folder / each["model"]), "flags": flags}))
        return bases, [each | {"folder": str(folder / each["folder"])} for each in offer.get("photos", [])]


def find_script(given: str | None) -> Path:
    installed = importlib.util.find_spec("train_dreambooth_lora")
    script = given or (installed and installed.origin)
    if not (script and os.path.isfile(script)):
        raise UserError(f"Cannot find the script {given or 'train_dreambooth_lora.py'}. Give its path to --script.")
    return Path(script).resolve()


def serve(args: argparse.Namespace, workspace: Workspace, offered: list[dict[str, str]], password: str | None) -> None:
    from starlette.middleware import Middleware

    from dreambooth_tools.ui.layout import LOOK
    from dreambooth_tools.ui.page import Page

    def is_right(_: str, given: str) -> bool:
        return secrets.compare_digest(given.encode(), (password or "").encode())

    page = Page(workspace, Path(os.environ["GRADIO_TEMP_DIR"]), offered)
    with as_user_error(f"Cannot listen on {args.host}", "Give another --port or --host."):
        _, address, link = page.blocks.launch(
            server_name=f"[{args.host}]" if ":" in args.host else args.host,
            server_port=args.port,
            share=args.share,
            auth=is_right if password else None,
            auth_message="Any user name will do.",
            app_kwargs={"middleware": [Middleware(OwnPageOnly, has_password=bool(password))]},
            max_file_size=MOST_UPLOADED,
            footer_links=[],
            run_history=False,
            enable_monitoring=False,
            mcp_server=False,
            ssr_mode=False,
            prevent_thread_lock=True,
            quiet=True,
            **LOOK,
        )
    if args.share and not link:
        raise UserError("--share got no link from gradio's relay. Check the network, or reach the page through SSH.")
    say(f"The page is at {link or address}, and its runs are in {workspace.root}.")
    say("Ctrl-C ends the page, but no run.")
    page.blocks.block_thread()


def main(args: argparse.Namespace) -> None:
    root = Path(args.folder).resolve()
    cache = root / HOME / "cache"
    for name in [name for name in os.environ if name.startswith("GRADIO_")]:  # they could open more than is meant
        del os.environ[name]
    os.environ.update(GRADIO_ANALYTICS_ENABLED="False", GRADIO_TEMP_DIR=str(cache), HF_HUB_DISABLE_TELEMETRY="1")
    require("gradio", '".[ui]"', "The page")
    set_up_libraries()
    password = choose_password(args)
    bases, offered = read_offer(args.offer)
    form = Form(find_script(args.script), [*bases, *BASES])
    with as_user_error(f"Cannot write in {root}", "Give a working folder that you may write in."):
        cache.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    os.chdir(root)  # as the jobs have it, so that a relative path means the same to both
    try:
        with filelock.FileLock(cache.parent / "page.lock", timeout=0):
            shutil.rmtree(cache, ignore_errors=True)
            serve(args, Workspace(root, form), offered, password)
    except filelock.Timeout:
        raise UserError(f"Another dreambooth-ui serves {root}. Open that page, or give another folder.") from None


def cli() -> None:
    with errors_in_one_line("Close other programs.", "Close other programs."):
        main(parse_args())


if __name__ == "__main__":
    cli()
