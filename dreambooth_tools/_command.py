"""How each of these jobs starts and ends as a command."""

import argparse
import signal
import sys
from collections.abc import Callable

import train_dreambooth_lora as trainer


def run(job: Callable[[], object], if_out_of_memory: str) -> None:
    """Do a job. A mistake ends it with one line, as it does the trainer."""
    try:
        trainer._check_versions()
        trainer._set_up_libraries()
        trainer._repeatable(job)()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except Exception as error:
        is_out_of_memory = trainer._is_out_of_memory(error)
        if trainer._shows_tracebacks() or not (is_out_of_memory or isinstance(error, trainer.UserError | OSError)):
            raise
        line = f"out of memory. {if_out_of_memory}" if is_out_of_memory else " ".join(str(error).splitlines())
        sys.exit(f"Error: {line}")


class Parser(trainer.Parser):
    """The trainer's way with mistakes, for a command of other flags."""

    def __init__(self, about: str | None) -> None:
        super().__init__()
        self.usage, self.description = None, about
        self.formatter_class = argparse.RawDescriptionHelpFormatter
