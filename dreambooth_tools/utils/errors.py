"""A user's mistake ends in one line. A bug in code ends in a traceback."""

import importlib
import os
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from dreambooth_tools.utils.console import warn

TRACEBACK_VARIABLE = "DREAMBOOTH_TRACEBACK"  # set this variable to 1 to see the traceback behind a UserError
ADD_SWAP = "Add swap (on Windows, enlarge the page file), or give the model as a pipeline with smaller files."
failed_efforts: set[str] = set()  # in this run


class UserError(Exception):
    """A mistake that the user can mend. It is printed as one line: the file or flag, and the remedy."""


class SeveralErrors(UserError):
    """Several mistakes at once, with a line for each."""


def error_chain(error: BaseException | None) -> list[BaseException]:
    """An error and its causes, the innermost last."""
    chain: list[BaseException] = []
    while error and error not in chain:
        chain.append(error)
        context = None if error.__suppress_context__ else error.__context__
        error = error.__cause__ or context
    return chain


def one_line(error: BaseException) -> str:
    text = " ".join(str(error).split())[:300]
    is_a_bare_key = isinstance(error, KeyError) and " " not in text
    return f"it lacks an entry called {text}" if is_a_bare_key else text


def broken_package(error: BaseException) -> str | None:
    """The package that was being imported when an error arose, if any was."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__) if frame.f_code.co_name == "<module>"]
    if not frames:
        return None
    missing = error.name if isinstance(error, ImportError) else None
    module = missing or frames[-1].f_globals["__name__"]
    return module.partition(".")[0]


def is_a_bug(error: BaseException) -> bool:
    """Whether an error is a slip in code, such as a mistyped name, and not a problem with the user's input."""
    if isinstance(error, NameError):
        return True
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if not frames or not isinstance(error, AttributeError | TypeError):
        return False
    module = frames[-1].f_globals
    is_in_library = module.get("__name__", "").startswith("dreambooth_tools.")
    is_in_script = module.get("UserError") is UserError  # a copy of the script may have any name
    return is_in_library or is_in_script


def has_no_engine(error: BaseException) -> bool:
    """cuDNN hides why each of its kernels failed: for want of memory, or because this build has none for the GPU."""
    return isinstance(error, RuntimeError) and "unable to find an engine to execute" in str(error)


def is_out_of_device_memory(error: BaseException) -> bool:
    """Only torch's own allocator has an error class for it. CUDA, cuBLAS, cuDNN and MPS say it in words."""
    if isinstance(error, torch.OutOfMemoryError) or has_no_engine(error):
        return True
    pattern = "out of memory|_STATUS_ALLOC_FAILED|cuDNN error: CUDNN_STATUS_NOT_SUPPORTED"
    return isinstance(error, RuntimeError) and bool(re.search(pattern, str(error)))


def is_out_of_memory(error: BaseException) -> bool:
    """On the device or in main memory."""
    if isinstance(error, MemoryError) or is_out_of_device_memory(error):
        return True
    return isinstance(error, RuntimeError) and bool(re.search("DefaultCPUAllocator|bad_alloc", str(error)))


def is_a_refused_mapping(error: BaseException) -> bool:
    """Linux maps no file that is larger than main memory and swap together, and Windows none beyond its page file."""
    return bool(re.search(r"unable to mmap.*\(12\)|(os error|error code:?) <?1455", str(error)))


def shows_tracebacks() -> bool:
    return os.environ.get(TRACEBACK_VARIABLE, "0") not in ("", "0")


@contextmanager
def as_user_error(problem: str, remedy: str) -> Iterator[None]:
    """Turn whatever a library raises over the user's input into a UserError that shows the innermost cause."""
    try:
        yield
    except Exception as error:
        if isinstance(error, UserError) or is_out_of_memory(error) or is_a_bug(error):
            raise
        chain = error_chain(error)
        reason = one_line(error)
        cause = one_line(chain[-1])
        package = broken_package(chain[-1])
        if package:
            problem = f"The package {package} cannot be imported"
            reason = cause
            remedy = f"Install a {package} that fits torch {torch.__version__}, or uninstall it if it is optional."
        elif any(is_a_refused_mapping(link) for link in chain):
            reason = "it is too large to map into main memory and swap"
            remedy = ADD_SWAP
        elif cause not in reason:
            reason += f" Cause: {cause}"
        raise UserError(f"{problem} ({reason}). {remedy}") from error


@contextmanager
def best_effort(name: str) -> Iterator[None]:
    """Work that the weights do not depend on. If it fails, there is one warning, and the run goes on."""
    try:
        yield
    except Exception as error:
        if name in failed_efforts:
            return
        failed_efforts.add(name)
        warn(f"{name} failed ({one_line(error) or type(error).__name__}). The run goes on.")
        if is_a_bug(error) or shows_tracebacks():
            traceback.print_exc()


@contextmanager
def advisory(name: str) -> Iterator[None]:
    """A check that only foresees trouble. What it finds ends the run, but its own failure does not."""
    found = None
    with best_effort(name):
        try:
            yield
        except UserError as error:
            found = error
    if found:
        raise found


def require(module: str, package: str, purpose: str) -> Any:
    """Import an optional package, or say how to install it."""
    with as_user_error(f"{purpose} needs {package}", f"Install it with: pip install {package}"):
        return importlib.import_module(module)
