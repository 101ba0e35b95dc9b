"""Names of models and files: local paths, Hub ids, and the addresses of files on the Hub."""

import os
import re
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import huggingface_hub

from dreambooth_tools.utils.errors import UserError, as_user_error
from dreambooth_tools.utils.flags import Options, path_text, section
from dreambooth_tools.utils.process import once_a_run


@dataclass(frozen=True)
class HubOptions(Options):
    """What every download needs."""

    cache_dir: str | None = section("Model")(
        path_text, None, "The folder that keeps downloaded models and data sets.", resume="accept"
    )
    hub_token: str | None = field(default=None, repr=False)

    @property
    def hub_keywords(self) -> dict[str, Any]:
        return {"token": self.hub_token, "cache_dir": self.cache_dir}

    @property
    def cache_folder(self) -> Path:
        """Where downloads go."""
        return Path(self.cache_dir or huggingface_hub.constants.HF_HUB_CACHE).absolute()


def names_a_file(name: str) -> bool:
    """Whether a path or an address is that of one file of weights, and not of a pipeline."""
    return bool(re.search(r"(?i)\.(safetensors|sft|ckpt|pth?|bin|gguf)(\?.*)?$", name)) and not os.path.isdir(name)


def still_published(repo_id: str) -> str:
    """Stability has withdrawn its repositories of SD 2, which diffusers still names. A community keeps copies."""
    return re.sub("^stabilityai/(?=stable-diffusion-2)", "sd2-community/", repo_id)


def hub_file(address: str) -> dict[str, Any] | None:
    """The repository, revision and name of a model's file, from the address of its page or of its download."""
    try:
        uri = huggingface_hub.parse_hf_uri(address, endpoint=huggingface_hub.constants.ENDPOINT)
    except ValueError:
        return hub_file(address.replace("www.", "", 1)) if re.match(r"(https?://)?www\.", address) else None
    if uri.type != "model" or not uri.path_in_repo:
        return None
    return {"repo_id": uri.id, "revision": uri.revision, "filename": uri.path_in_repo}


def fetching(address: str, flag: str) -> AbstractContextManager[None]:
    remedy = "Check the address. If it is gated, accept its terms and set HF_TOKEN."
    return as_user_error(f"Cannot fetch {flag} {address}", remedy)


@once_a_run
def downloaded(repo_id: str, filename: str, revision: str | None, token: str | None, cache_dir: Path) -> Path:
    return Path(
        huggingface_hub.hf_hub_download(repo_id, filename, revision=revision, token=token, cache_dir=cache_dir)
    )


def local_file(name: str, flag: str, options: HubOptions) -> str:
    """A path as it is, or the downloaded copy of a file on the Hub."""
    file = hub_file(name)
    if file:
        with fetching(name, flag):
            return str(downloaded(**file, token=options.hub_token, cache_dir=options.cache_folder))
    if re.match("https?://", name):
        remedy = "Download the file and give its path, or give a Hub id such as owner/name."
        raise UserError(f"{flag} {name} is not the address of a file on the Hub. {remedy}")
    return name


@once_a_run
def files_on_the_hub(repo_id: str, revision: str | None, token: str | None, cache_dir: Path) -> list[str]:
    """Without a connection to the Hub, those that were downloaded."""
    with suppress(Exception):  # the Hub's client has many kinds for it
        return huggingface_hub.list_repo_files(repo_id, revision=revision, token=token)
    folder = Path(snapshot_in(str(cache_dir / f"models--{repo_id.replace('/', '--')}"), revision))
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


@dataclass(frozen=True)
class Place:
    """A folder within a repository, which is on the Hub or is a local folder."""

    repository: str
    folder: str
    revision: str | None
    options: HubOptions

    @property
    def is_local(self) -> bool:
        return Path(self.repository).is_dir()

    @property
    def keywords(self) -> dict[str, Any]:
        """For `from_pretrained`."""
        return self.options.hub_keywords | {"revision": self.revision, "subfolder": self.folder}

    def path_of(self, name: str) -> str:
        """Of one of its files, within the repository."""
        return Path(self.folder, name).as_posix()

    def small_file(self, name: str) -> Path:
        """A local copy of one of its files."""
        if self.is_local:
            return Path(self.repository, self.folder, name)
        keywords = self.options.hub_keywords | {"revision": self.revision}
        return Path(huggingface_hub.hf_hub_download(self.repository, self.path_of(name), **keywords))

    def file_names(self) -> list[str]:
        if self.is_local:
            return sorted(path.name for path in Path(self.repository, self.folder).glob("*") if path.is_file())
        paths = files_on_the_hub(self.repository, self.revision, self.options.hub_token, self.options.cache_folder)
        return [Path(path).name for path in paths if Path(path).parent == Path(self.folder)]


def snapshot_in(name: str, revision: str | None = None) -> str:
    """For a repository's folder in the Hub's cache, the folder of its files. Any other name stays as it is."""
    snapshots = sorted(Path(name).glob("snapshots/*/")) if os.path.isdir(name) else []
    if not snapshots:
        return name
    commit = revision
    with suppress(OSError):
        commit = Path(name, "refs", revision or "main").read_text().strip()
    named = [path for path in snapshots if path.name == commit] or snapshots
    if len(named) > 1:
        raise UserError(f"{name} holds several versions, and none is its main one. Give one, such as {named[0]}.")
    return str(named[0])


def hub_id(name: str) -> str | None:
    """The repository that a model's id or a file's address names. None for a local path."""
    file = hub_file(name)
    if file:
        return file["repo_id"]
    looks_like_an_id = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) and not names_a_file(name)
    return name if looks_like_an_id and not os.path.exists(name) else None


def model_names(name: str) -> list[str]:
    """What a model is called: its repository and its file, or its own file or folder, but none that it lies in."""
    file = hub_file(name)
    if file:
        return [Path(file["filename"]).name, file["repo_id"]]
    paths = [Path(os.path.abspath(name)), Path(name).resolve()]
    in_hub_cache = [part for path in paths for part in path.parts if part.startswith("models--")]
    return [path.name for path in paths] + in_hub_cache


def public_name(name: str) -> str:
    """A model or a file as others may be told of it: its place on the Hub, or else its name without the path."""
    if hub_id(name):
        return name.partition("?")[0]
    path = Path(os.path.abspath(name))
    return path.parent.parent.name.rpartition("--")[2] if path.parent.name == "snapshots" else path.name
