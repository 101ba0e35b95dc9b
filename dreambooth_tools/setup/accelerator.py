"""Starting accelerate."""

import os
from datetime import timedelta
from pathlib import Path
from typing import Any

import accelerate
import torch

from dreambooth_tools.basics import patches
from dreambooth_tools.basics.definitions import Args
from dreambooth_tools.basics.devices import check_kernels, release_memory
from dreambooth_tools.basics.errors import UserError, blame
from dreambooth_tools.basics.process import check_versions, set_up_libraries
from dreambooth_tools.run.trackers import chosen_trackers


def start_accelerator(args: Args) -> Any:
    """Join the other processes, and set up the libraries."""
    check_versions()
    set_up_libraries()
    release_memory()  # that of an earlier run in this process
    patches.reset_accelerate()
    if args.local_rank >= 0:
        os.environ.setdefault("LOCAL_RANK", str(args.local_rank))
    with blame("Cannot start accelerate", "Check --mixed_precision and the output of `accelerate env`."):
        accelerator = accelerate.Accelerator(
            gradient_accumulation_steps=args.gradient_accumulation_steps,
            mixed_precision=args.mixed_precision,
            log_with=chosen_trackers(args) or None,
            project_dir=Path(args.output_dir, args.logging_dir),
            kwargs_handlers=[
                accelerate.DistributedDataParallelKwargs(broadcast_buffers=False),
                accelerate.InitProcessGroupKwargs(timeout=timedelta(hours=2)),  # the others wait while one validates
            ],
        )
    check_kernels(accelerator.device)
    if int(os.environ.get("WORLD_SIZE", 1)) > accelerator.num_processes:
        raise UserError("The launched processes are not connected. On the CPU, set ACCELERATE_USE_CPU=true.")
    if accelerator.distributed_type in ("DEEPSPEED", "FSDP", "MEGATRON_LM") or accelerator.mixed_precision == "fp8":
        raise UserError("DeepSpeed, FSDP, Megatron and FP8 are not supported. Turn them off with `accelerate config`.")
    if accelerator.mixed_precision != "no":
        args.mixed_precision = accelerator.mixed_precision  # so that config.yaml holds what the launcher chose
    if args.allow_tf32 and accelerator.device.type == "cuda":
        torch.set_float32_matmul_precision("high")
    return accelerator
