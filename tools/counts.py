"""Run a training script on the simulated device, without values, and print what it asked of the device as JSON.

    python tools/counts.py [--whole] SCRIPT FLAG...

A step is what lies between the optimizer's first two updates. A kernel is an operator that is not a view, and its
traffic is the bytes that it reads and writes. The optimizer and the clipping are left out: a GPU fuses them.
The script is stopped after that step, unless --whole is given.
"""

import ctypes
import json
import os
import platform
import runpy
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import psutil
import simulated_device
import torch
from simulated_device import METER
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

LAUNCH_NOTHING = ("empty", "new_empty", "detach", "_unsafe_view", "lift_fresh", "_record_", "_has_", "promote_types")
GIB = 2**30


class Work(TorchDispatchMode):
    """Counts the operators on the device's tensors."""

    def __init__(self, is_counted: Callable[[Any], bool] = simulated_device.is_on_device) -> None:
        super().__init__()
        self.is_counted = is_counted
        self.kernels: Counter[str] = Counter()
        self.traffic, self.is_paused = 0, False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = op(*args, **(kwargs or {})), op.overloadpacket.__name__
        tensors = [leaf for leaf in tree_leaves((args, kwargs, result)) if self.is_counted(leaf)]
        if tensors and not (self.is_paused or op.is_view or name.startswith(LAUNCH_NOTHING)):
            self.kernels[name] += 1
            self.traffic += sum(tensor.nbytes for tensor in tensors)
        return result


def private_gib() -> float:
    memory = psutil.Process().memory_info()
    return (memory.rss - getattr(memory, "shared", 0) + METER.valueless_on_host) / GIB


def watch_main_memory(figures: dict[str, Any]) -> None:
    """Keep the peak of what the process holds that is no file's, which the system cannot take back."""
    figures["private GiB"] = 0
    while True:
        if private_gib() > figures["private GiB"] and platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)  # a real copy from the device would reuse what has been freed
        figures["private GiB"] = max(figures["private GiB"], private_gib())
        time.sleep(0.05)


def load_transformers_in_bf16() -> None:
    """diffusers' scripts load one in fp32 and cast it afterwards, which takes 44 GiB of main memory for FLUX.

    The weights end in bf16 either way, so the counts of a step are the same.
    """
    from diffusers import ModelMixin

    load = ModelMixin.from_pretrained.__func__

    def in_bf16(kind: type, *args: Any, **kwargs: Any) -> Any:
        is_unsaid = kwargs.get("subfolder") == "transformer" and not (kwargs.get("dtype") or kwargs.get("torch_dtype"))
        return load(kind, *args, **kwargs | ({"torch_dtype": torch.bfloat16} if is_unsaid else {}))

    ModelMixin.from_pretrained = classmethod(in_bf16)


def main() -> None:
    is_whole, work, figures = sys.argv[1:2] == ["--whole"], Work(), dict[str, Any]()
    sys.argv = sys.argv[2 if is_whole else 1 :]
    if not sys.argv or sys.argv[0].startswith("-"):
        sys.exit(__doc__)
    clip = torch.nn.utils.clip_grad_norm_

    def clip_uncounted(*args: Any, **kwargs: Any) -> Any:
        work.is_paused = True
        return clip(*args, **kwargs)

    def end(*_: object) -> None:
        if "kernels" in figures and not figures["kernels"]:
            work.__exit__(None, None, None)
            figures.update({"kernels": work.kernels.total(), "GB": work.traffic / 1e9, "reads": METER.reads.total()})
            figures.update({"step GiB": METER.peak / GIB, "copied GiB": METER.copied_in / GIB})
            figures.update({"copied out GiB": METER.copied_out / GIB, "most": work.kernels.most_common(12)})
            if not is_whole:
                print(f"\n{json.dumps(figures)}", flush=True)  # below the progress bar
                os._exit(0)

    def begin(optimizer: torch.optim.Optimizer, *_: object) -> None:
        is_the_models = simulated_device.is_on_device(optimizer.param_groups[0]["params"][0])  # and no trial's
        if is_the_models and "kernels" not in figures:
            figures["kernels"], work.is_paused = 0, False
            METER.reset()
            work.__enter__()

    simulated_device.install()
    load_transformers_in_bf16()
    METER.has_values, torch.nn.utils.clip_grad_norm_ = False, clip_uncounted
    register_optimizer_step_pre_hook(end)
    register_optimizer_step_post_hook(begin)
    threading.Thread(target=watch_main_memory, args=(figures,), daemon=True).start()
    runpy.run_path(sys.argv[0], run_name="__main__")
    print(json.dumps(figures | {"peak GiB": METER.highest / GIB}))


if __name__ == "__main__":
    main()
