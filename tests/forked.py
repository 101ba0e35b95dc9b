"""Real processes that start at once: each is forked from a server that has imported torch and diffusers.

Whatever the libraries read as they are imported, such as HF_ENDPOINT or PYTHONPATH, needs `runs.launch` instead.
"""

import gc
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys

from runs import ROOT, free_port

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        "diffusers.pipelines.stable_diffusion.pipeline_stable_diffusion",
        "diffusers.training_utils",
        "dreambooth_tools.cli.flags",
        "matplotlib.figure",
    ]
)


def become_python(words, log, environment, folder):
    """Do what `python SCRIPT ...` or `python -c CODE ...` does in a terminal of its own."""
    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # tests in the background hand down one that is ignored
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    gc.freeze()
    if words[0] == "-c":
        sys.argv = ["-c", *words[2:]]
        exec(words[1], {"__name__": "__main__"})
    else:
        sys.argv = words
        runpy.run_path(words[0], run_name="__main__")


class Forked:
    """As much of `subprocess.Popen` as the tests use. Both streams go to the file `log`."""

    def __init__(self, words, log, environment=None, folder=ROOT):
        arguments = [str(word) for word in words], log, dict(os.environ) | (environment or {}), folder
        log.touch()
        self.process = CONTEXT.Process(target=become_python, args=arguments)
        self.process.start()
        self.pid = self.process.pid

    def poll(self):
        return self.process.exitcode

    def wait(self, timeout=300):
        self.process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired("a forked process", timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def two_processes(words, log):
    """The two workers that torchrun would start."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    return [Forked(words, log, shared | {"RANK": rank, "LOCAL_RANK": rank}) for rank in "01"]


def finish(processes, log):
    """Wait for processes that should end well, and return what they printed."""
    try:
        for process in processes:
            assert process.wait() == 0, log.read_text()
    finally:
        for process in processes:
            process.kill()
    return log.read_text()
