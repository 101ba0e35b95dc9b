"""Starting and ending a command, and leaving the process fit for another run, as a notebook needs."""

import importlib.metadata
import logging
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, wraps
from typing import Any

import torch
from packaging.version import Version

from dreambooth_tools.utils import patches
from dreambooth_tools.utils.basics import P, T
from dreambooth_tools.utils.console import notes, tolerant_console
from dreambooth_tools.utils.devices import release_memory, use_expandable_segments
from dreambooth_tools.utils.errors import (
    SeveralErrors,
    UserError,
    error_chain,
    failed_efforts,
    has_no_engine,
    is_out_of_device_memory,
    is_out_of_memory,
    shows_tracebacks,
)

# As in requirements.txt, for a single-file script that pip never saw.
OLDEST_VERSIONS = {
    "accelerate": "1.14.0",
    "diffusers": "0.39.0",
    "huggingface_hub": "1.27.0",
    "peft": "0.20.0",
    "Pillow": "11.3.0",
    "safetensors": "0.8.0",
    "torch": "2.8.0",
    "transformers": "5.15.0",
}
IGNORED_WARNINGS = (
    "`(broadcast_buffers|FluxPosEmbed)` is deprecated",
    "MatMul8bitLt: inputs will",
    "The `local_dir_use_symlinks` argument is deprecated",  # diffusers passes it, whatever the caller does
    r"\s*(Found GPU\d|.* with CUDA capability)",  # `check_kernels` says that in one line
)
ONLY_WHILE_SLOW = {"leave": False, "delay": 2}  # for a progress bar
at_end_of_run = ExitStack()  # undoes what a run has set for the whole process
before_sudden_exit: list[Callable[[], None]] = []  # called when a signal has been dealt with, and no block will unwind


def once_a_run(function: Callable[P, T]) -> Callable[P, T]:
    """Remember the Hub's answers until the run ends. Where packets are dropped, each question waits ten seconds."""
    remembering: Any = cache(function)

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        at_end_of_run.callback(remembering.cache_clear)
        return remembering(*args, **kwargs)

    return wrapper


def check_versions() -> None:
    """Name the libraries that are missing or too old."""
    problems = []
    requirements = []
    for package, oldest in OLDEST_VERSIONS.items():
        try:
            installed = importlib.metadata.version(package)
            if Version(Version(installed).base_version) >= Version(oldest):
                continue
            problems.append(f"{package} {installed} is too old")
        except importlib.metadata.PackageNotFoundError:
            problems.append(f"{package} is not installed")
        requirements.append(f'"{package}>={oldest}"')
    if problems:
        raise UserError(f"For this script, {' and '.join(problems)}. Run: pip install {' '.join(requirements)}")


def set_up_libraries() -> None:
    """Check the libraries' versions, and keep them quiet and from fetching native code that nobody has asked for."""
    check_versions()
    import diffusers
    import transformers

    use_expandable_segments()
    for message in IGNORED_WARNINGS:
        warnings.filterwarnings("ignore", message)
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # an 8-bit layer would log each of its casts
    logging.getLogger("diffusers.modular_pipelines").setLevel(logging.CRITICAL)  # it logs each error that it raises
    wants_kernels = os.environ.setdefault("USE_HUB_KERNELS", "NO").upper() in ("1", "ON", "YES", "TRUE")
    transformers.logging.set_verbosity_error()
    diffusers.logging.set_verbosity_error()
    transformers.logging.set_tqdm_hook(lambda bar, items, options: bar(*items, **options | ONLY_WHILE_SLOW))
    if not wants_kernels:
        with patches.hidden_package("kernels"), suppress(Exception):  # `require` reports it, if a flag needs it
            importlib.import_module("bitsandbytes")  # on some CPUs its import fetches a kernel, whatever is set


def repeatable(function: Callable[P, T]) -> Callable[P, T]:
    """Have a run restore the process's settings, and free the device if it fails."""

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        matmul_precision = torch.get_float32_matmul_precision()
        failed_efforts.clear()
        notes.clear()
        try:
            with tolerant_console():
                return function(*args, **kwargs)
        except BaseException as error:
            is_expected = isinstance(error, UserError | KeyboardInterrupt) or is_out_of_memory(error)
            if is_expected and not shows_tracebacks():
                drop_tracebacks(error)
                release_memory()
            raise
        finally:
            torch.set_float32_matmul_precision(matmul_precision)
            at_end_of_run.close()

    return wrapper


def drop_tracebacks(error: BaseException) -> None:
    """A notebook keeps the last traceback, whose frames would keep the model on the device. Text does not."""
    if is_out_of_memory(error):
        error.add_note("It ran out here:\n" + "".join(traceback.format_tb(error.__traceback__)))
    for cause in error_chain(error):
        cause.__traceback__ = None


def line_for(error: Exception, device_remedy: str, main_memory_remedy: str) -> str | None:
    """What to tell the user after a mistake, or when memory has run out. None for a fault in code."""
    if has_no_engine(error):
        causes = "The GPU is full, or this build of torch has no such kernel for it"
        return f"{error}. {causes}. Close other programs that use the GPU, or install another torch."
    if is_out_of_device_memory(error):
        return f"out of memory. {getattr(error, 'remedy', device_remedy)}"
    if isinstance(error, SeveralErrors):
        return str(error)
    if is_out_of_memory(error):
        return f"out of main memory. {main_memory_remedy}"
    if isinstance(error, UserError | OSError):
        return " ".join(str(error).splitlines())
    return None


@contextmanager
def errors_in_one_line(device_remedy: str, main_memory_remedy: str) -> Iterator[None]:
    """End a command with one line and no traceback, after a user's mistake or when memory has run out."""
    try:
        yield
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except Exception as error:
        line = line_for(error, device_remedy, main_memory_remedy)
        if line is None:
            raise
        if shows_tracebacks():
            traceback.print_exc()
        sys.exit(f"Error: {line}")


def run_command(command: Callable[[], object], memory_remedy: str) -> None:
    """Run one of the side commands as the trainer is run."""
    with errors_in_one_line(memory_remedy, memory_remedy):
        repeatable(command)()
