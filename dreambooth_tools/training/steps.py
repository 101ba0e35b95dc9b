"""What the loop needs around its arithmetic: the prepared model, a record of each step, and a save on a signal."""

import json
import math
import os
import shlex
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, Self

import accelerate
import torch
from torch import Tensor, nn

from dreambooth_tools.memory.fused import has_edited_layer
from dreambooth_tools.training.run import Run
from dreambooth_tools.training.trackers import close_trackers, log_values
from dreambooth_tools.utils import patches
from dreambooth_tools.utils.console import format_first_few, say
from dreambooth_tools.utils.devices import release_memory
from dreambooth_tools.utils.errors import UserError, best_effort
from dreambooth_tools.utils.files import remove_unpacked
from dreambooth_tools.utils.process import before_sudden_exit


class SaveOnSignal:
    """Saves the last whole step on SIGTERM, SIGHUP, Ctrl-C or a crash.

    SIGKILL may follow in less time than a step takes, and Python runs no handler during a backward pass. So a thread
    hears of the signal through the wake-up socket, and saves at once: weights change only under the run's lock.
    Without `exits`, as in a notebook, Ctrl-C is the usual KeyboardInterrupt, and the save is made on its way out.
    On a device that takes operators from one thread only, the main thread saves, between two of its operators.
    """

    SINGLE_THREADED = ("mps",)  # two threads' operators crash it (PyTorch's issue 197805)

    def __init__(self, run: Run, save_checkpoint: Callable[[Run], Path], exits: bool) -> None:
        self.run = run
        self.save_checkpoint = save_checkpoint
        self.exits = exits
        self.received = 0  # the first signal's number
        self.was_interrupted = False
        self.saves_in_a_thread = run.accelerator.device.type not in self.SINGLE_THREADED
        self.earlier_handlers: dict[signal.Signals, Any] = {}
        self.fatal_signals = {signal.SIGTERM}
        if exits:
            self.fatal_signals.add(signal.SIGINT)
        if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as nohup leaves it
            self.fatal_signals.add(signal.SIGHUP)

    def __enter__(self) -> Self:
        if threading.current_thread() is not threading.main_thread():  # the only one that gets signals
            return self
        self.reader, self.writer = socket.socketpair()
        self.writer.setblocking(False)
        self.earlier_wakeup = signal.set_wakeup_fd(self.writer.fileno())
        for signum in {signal.SIGINT, *self.fatal_signals}:
            self.earlier_handlers[signum] = signal.signal(signum, self.handle)
        self.listener = threading.Thread(target=self.listen, daemon=True)
        self.listener.start()
        return self

    def handle(self, signum: int, frame: object) -> None:
        """Raise an interrupt, unless it is the first and would tear a step, a save or the processes apart."""
        is_updating = patches.is_held_by_this_thread(self.run.lock)
        if signum not in self.fatal_signals:
            may_wait = not self.was_interrupted and (is_updating or self.run.accelerator.num_processes > 1)
            self.was_interrupted = True
            if not may_wait:
                raise KeyboardInterrupt
            self.received = self.received or signum  # for the next step to find
        elif not self.saves_in_a_thread:
            self.received = self.received or signum
            if not is_updating:
                self.stop()

    def listen(self) -> None:
        """In a thread of its own: act on the first signal that ends the process, and on a second Ctrl-C."""
        heard: list[int] = []
        with self.reader:
            for (signum,) in iter(partial(self.reader.recv, 1), b""):
                if signum not in self.fatal_signals:
                    continue
                if signum == signal.SIGINT and signum in heard:
                    os._exit(128 + signum)
                if not heard:
                    self.received = signum
                if not heard and self.saves_in_a_thread:
                    # The others work on and pass the word: were they to leave, the main GPU would hang waiting.
                    delay = 0 if self.run.accelerator.is_main_process else 25
                    threading.Timer(delay, self.stop).start()
                heard.append(signum)

    def save(self) -> None:
        """Save, if there is anything to save, and say so."""
        run = self.run
        if not (run.accelerator.is_main_process and run.progress.step and run.may_be_saved):
            return
        try:
            saved = run.output.last_state(run.progress.step)
            if not saved.exists():
                saved = self.save_checkpoint(run)
            say(f"Stopped. Saved {saved}; go on with --resume_from_checkpoint latest.")
            if run.output.names.lora in run.model.exported_names:
                say(f"If it looks good, finish it here with: dreambooth-lora finish {shlex.quote(str(run.folder))}")
        except UserError as error:
            say(f"Stopped, and could not save: {error}")

    def stop(self) -> NoReturn:
        """Save and leave, from any thread; or raise the interrupt that had to wait."""
        if not self.exits and self.received not in self.fatal_signals:
            raise KeyboardInterrupt
        exit_code = 128 + (self.received or signal.SIGTERM)
        self.run.is_stopping = True
        with self.run.lock:
            try:
                self.save()
                close_trackers(self.run.accelerator, exit_code)
                for last_words in before_sudden_exit:
                    last_words()
                if self.run.accelerator.is_main_process:
                    self.run.output.remove_lock()
            finally:
                remove_unpacked()
                os._exit(exit_code)

    def restore_handlers(self) -> None:
        if not self.earlier_handlers:
            return
        for signum, handler in self.earlier_handlers.items():
            signal.signal(signum, signal.SIG_DFL if handler is None else handler)
        signal.set_wakeup_fd(self.earlier_wakeup)
        self.writer.close()
        self.listener.join()

    def __exit__(self, error_type: type[BaseException] | None, *error: object) -> None:
        try:
            if self.received in self.fatal_signals:
                self.stop()
            if error_type or self.received:
                with self.run.lock:
                    self.save()
        finally:
            self.restore_handlers()
        if self.received and not error_type:
            raise KeyboardInterrupt


def log_step(run: Run, metrics: dict[str, Any]) -> None:
    """Add a step's metrics to the run's record, to the file and to the trackers."""
    run.progress.metrics.append(metrics)
    with best_effort("Writing metrics.jsonl"), (run.folder / "metrics.jsonl").open("ab") as file:
        file.write(json.dumps(metrics).encode() + b"\n")
    values = {name: value for name, value in metrics.items() if name != "step" and value is not None}
    log_values(run.accelerator, values, run.progress.step)


def prepare_model(run: Run) -> nn.Module:
    """The model under autocast and, with several processes, under DDP."""
    model = run.model
    # A layer may get no gradient: SDXL never reads its first encoder's last layer, for one.
    has_usual_layers = all(layer.endswith(run.family.targets) for layer in model.adapter.layers)
    has_usual_layers = has_usual_layers and not (run.family.reference_stream or run.family.other_denoisers)
    is_usual = has_usual_layers and model.is_only_lora() and not (model.encoder_names or has_edited_layer(model))
    run.accelerator.ddp_handler.find_unused_parameters = not is_usual

    if run.accelerator.num_processes > 1 and model.adapter.names:
        run.shared_apart = model.beside_the_adapter()  # a loss may call those outside `forward`, which DDP refuses
    for parameter in run.shared_apart.values():
        accelerate.utils.broadcast(parameter.data)
    # Each process may keep other frozen weights in main memory.
    frozen = {name for name, tensor in (*model.named_parameters(), *model.named_buffers()) if not tensor.requires_grad}
    patches.exclude_from_ddp(model, frozen | run.shared_apart.keys())
    return run.accelerator.prepare(model.train(), device_placement=[False])


def share_other_gradients(run: Run) -> None:
    """Average over the processes the gradients that DDP has not seen."""
    for parameter in run.shared_apart.values():
        gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        parameter.grad = run.accelerator.reduce(gradient, "mean")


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
        own = slice(sum(not example.preserves for example in batch.examples))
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
        if run.dataset.class_photos or run.options.preserves:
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
            is_logged = step % run.options.logging_steps == 0 or step == run.plan.steps or self.is_scored
            if is_logged and run.accelerator.is_main_process:
                log_step(run, metrics)


def save_on_main_process(save: Callable[[Run], object], run: Run) -> None:
    """Have the first process save something, while no signal can save beside it."""
    if run.accelerator.is_main_process:
        with run.lock:
            save(run)
        release_memory()
