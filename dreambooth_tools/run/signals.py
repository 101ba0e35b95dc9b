"""Saving when a run is told to stop."""

import os
import signal
import socket
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, Self

from dreambooth_tools.basics import patches
from dreambooth_tools.basics.archives import remove_unpacked
from dreambooth_tools.basics.console import say
from dreambooth_tools.basics.errors import UserError
from dreambooth_tools.run.folder import unlock
from dreambooth_tools.run.paths import LOCK_FILE, last_state_path
from dreambooth_tools.run.state import Run
from dreambooth_tools.run.trackers import close_trackers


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
            saved = last_state_path(run)
            if not saved.exists():
                saved = self.save_checkpoint(run)
            say(f"Stopped. Saved {saved}; go on with --resume_from_checkpoint latest.")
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
                if self.run.accelerator.is_main_process:
                    unlock(self.run.folder / LOCK_FILE)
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
