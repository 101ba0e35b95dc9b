"""Telling one base from another, wherever it lies and whichever of its variants a run loads."""

from pathlib import Path

from dreambooth_tools.basics.definitions import MIB, Args
from dreambooth_tools.basics.files import read_start
from dreambooth_tools.basics.seeds import hash_of
from dreambooth_tools.sources.addresses import hub_file, hub_id
from dreambooth_tools.sources.weight_files import BASE_FLAG, open_weights

COMPONENTS = ("unet", "transformer", "text_encoder*")  # another VAE, such as one that suits fp16, makes no other base


def sample_of_file(path: Path, args: Args) -> list[object]:
    """A few values of each tensor. Reading all of a model would take minutes."""
    if path.suffix == ".bin":
        return [path.stat().st_size, hash_of(read_start(path, 16 * MIB))]
    tensors, _ = open_weights(str(path), BASE_FLAG, args)
    return [(key, tensor.flatten()[:8].float().tolist()) for key, tensor in tensors.items()]


def weight_files(component: Path) -> list[Path]:
    """A component's files of one kind: safetensors before pickles, and the plain ones before a variant's."""
    for suffix in (".safetensors", ".bin"):
        files = sorted(component.glob(f"[!.]*{suffix}"))
        if files:
            return [path for path in files if "." not in path.stem] or files
    return []


def base_fingerprint(args: Args) -> int:
    """Of a base on the Hub, its place there. Of a local one, its weights."""
    base = args.pretrained_model_name_or_path
    repository = hub_id(base)
    if repository:
        file = hub_file(base) or {"filename": None, "revision": args.revision}
        return hash_of(repository.casefold(), file["filename"], file["revision"] or "main")
    path = Path(base)
    folders = sorted(folder for pattern in COMPONENTS for folder in path.glob(pattern))
    files = [path] if path.is_file() else [file for folder in folders for file in weight_files(folder)]
    return hash_of(sorted(repr(value) for file in files for value in sample_of_file(file, args)))
