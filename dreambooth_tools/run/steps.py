"""What the training loop needs around its arithmetic: the prepared model, and a record of each step."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from dreambooth_tools.basics import patches
from dreambooth_tools.basics.console import format_first_few
from dreambooth_tools.basics.devices import release_memory
from dreambooth_tools.basics.errors import UserError
from dreambooth_tools.options.parser import Parser
from dreambooth_tools.options.types import COUNT
from dreambooth_tools.run.metrics import log_step
from dreambooth_tools.run.signals import SaveOnSignal
from dreambooth_tools.run.state import Run


def add_flags(parser: Parser) -> None:
    add = parser.section("Output", resume="accept")
    add("--logging_steps", COUNT, 10, "Steps between lines of metrics.")


def prepare_model(run: Run) -> nn.Module:
    """The model under autocast and, with several processes, under DDP."""
    model = run.model
    # A layer may get no gradient: SDXL never reads its first encoder's last layer, for one.
    may_have_unused = model.encoder_names or run.args.lora_layers or model.trains_base_weights()
    run.accelerator.ddp_handler.find_unused_parameters = bool(may_have_unused)
    # Each process may keep other frozen weights in main memory.
    tensors = [*model.named_parameters(), *model.named_buffers()]
    patches.exclude_from_ddp(model, {name for name, tensor in tensors if not tensor.requires_grad})
    return run.accelerator.prepare(model.train(), device_placement=[False])


def check_nothing_was_unfrozen(run: Run) -> None:
    """A parameter that is unfrozen once the optimizer exists would never move."""
    late = sorted(run.model.trainable().keys() - run.weights.parameters.keys())
    if late:
        raise UserError(f"Unfrozen too late to train: {format_first_few(late)}. Do that in add_trainable_parameters.")


def check_divergence(run: Run, loss: float, grad_norm: float) -> None:
    """Stop a run that has diverged. Under fp16 an overflow only skips the step, while the scale can still shrink."""
    scaler = run.optimizer.scaler
    if math.isfinite(loss) and (math.isfinite(grad_norm) or scaler.get_scale() > 1):
        return
    run.may_be_saved = False
    problem = f"Training diverged at step {run.progress.step + 1}: the loss or its gradient is not finite"
    remedy = "Lower --learning_rate, or use --mixed_precision bf16" if scaler.is_enabled() else "Lower --learning_rate"
    raise UserError(f"{problem}. {remedy}.")


class StepLog:
    """Gathers a step's numbers on the device, so that the host waits for the device only once in a step."""

    def __init__(self, run: Run, signals: SaveOnSignal, is_scored: bool) -> None:
        self.run = run
        self.signals = signals
        self.is_scored = is_scored  # then the step is logged, whatever --logging_steps says
        self.started = time.perf_counter()
        self.losses: list[Tensor] = []  # of each pass: the total, the photos' and the class images'
        self.terms: dict[str, list[Tensor]] = {}  # what the loss function has logged

    def add(self, batch: Any, losses: Tensor) -> None:
        """Take in one pass: the script's Batch, and each example's loss."""
        losses = losses.detach()
        for name, value in batch.metrics.items():
            mean = torch.as_tensor(value, device=losses.device).detach().float().mean()
            self.terms.setdefault(name, []).append(mean)
        total = (losses * batch.weight).sum()
        own = slice(sum(not example.preserves_class for example in batch.examples))
        instance = torch.where(batch.is_class[own], 0, losses[own]).sum()
        prior = torch.where(batch.is_class[own], losses[own], 0).sum()
        self.losses.append(torch.stack([total, instance, prior]))

    def read(self, grad_norm: Tensor) -> dict[str, Any]:
        """The step's metrics, over all processes. One that is not finite is None.

        This also tells every process of a signal that any of them got, and stops a run that has diverged.
        """
        run = self.run
        total, instance, prior = torch.stack(self.losses).mean(dim=0)
        values = {"loss": total}
        if run.dataset.class_photos or run.args.output_preservation_weight:
            values["instance_loss"] = instance
        if run.dataset.class_photos:
            values["prior_loss"] = prior
        values["grad_norm"] = grad_norm
        values["signal"] = torch.full_like(grad_norm, self.signals.received)
        for name in sorted(self.terms):
            values[name] = torch.stack(self.terms[name]).mean()

        numbers = run.accelerator.reduce(torch.stack(list(values.values())), "mean").tolist()
        metrics = dict(zip(values, numbers, strict=True))
        if metrics.pop("signal"):
            self.signals.stop()
        check_divergence(run, metrics["loss"], metrics["grad_norm"])
        finite = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        return {"step": run.progress.step + 1} | finite

    def rates_and_time(self, rates: dict[str, float]) -> dict[str, float]:
        """The first part's rate, the step's time, and the rates of the parts other than the denoiser."""
        metrics = {"lr": next(iter(rates.values())), "seconds": round(time.perf_counter() - self.started, 4)}
        return metrics | {f"{part}_lr": rate for part, rate in rates.items() if part != "denoiser"}

    @contextmanager
    def atomic_update(self, metrics: dict[str, Any]) -> Iterator[None]:
        """Change the weights and the record together, so that a signal finds the one step or the other."""
        run = self.run
        with run.lock:
            run.may_be_saved = False
            yield
            run.progress.losses.append(float(f"{metrics['loss']:.5g}"))
            run.may_be_saved = True
            step = run.progress.step
            is_logged = step % run.args.logging_steps == 0 or step == run.plan.steps or self.is_scored
            if is_logged and run.accelerator.is_main_process:
                log_step(run, metrics)


def save_on_main_process(save: Callable[[Run], object], run: Run) -> None:
    """Have the first process save something, while no signal can save beside it."""
    if run.accelerator.is_main_process:
        with run.lock:
            save(run)
        release_memory()
