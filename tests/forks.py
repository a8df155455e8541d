"""Starts the command as a fork of a process that has loaded its modules and kernels already.

Forks share one seed for `hash`, and end without shutting the interpreter down. Tests to which that
matters, or the environment at start-up, are marked `new_interpreter`.
"""

import multiprocessing
import os
import signal
import sys
from pathlib import Path
from typing import ClassVar
from unittest.mock import patch

_CONTEXT = multiprocessing.get_context("forkserver")
_IMPORTED = "cli", "config.loading", "trainer.assembly", "tools.passes", "join.workers.worker"
_CONTEXT.set_forkserver_preload(
    [*(f"stream_ftrl.{module}" for module in _IMPORTED), "tests.preloaded"]
)


class Fork:
    """As much of `subprocess.Popen` as the tests use."""

    patches: ClassVar = {}
    """Values that the forks have, by their dotted names."""

    def __init__(self, arguments, stdout, stderr):
        self._process = _CONTEXT.Process(
            target=_run, args=(arguments, stdout.name, stderr.name, dict(os.environ), self.patches)
        )
        self._process.start()

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        assert self.poll() is not None, "the process did not end"
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self._process.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _run(arguments, stdout, stderr, environment, patches):
    from stream_ftrl.cli import main

    for path, stream in ((stdout, sys.stdout), (stderr, sys.stderr)):
        with Path(path).open("a") as file:
            os.dup2(file.fileno(), stream.fileno())
    os.environ.clear()
    os.environ.update(environment)
    for name, value in patches.items():
        patch(name, value).start()
    sys.argv[1:] = arguments
    main()
