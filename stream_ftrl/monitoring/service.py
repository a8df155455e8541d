"""What every long-running command needs of its process: signals, and a status to show."""

import logging
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from stream_ftrl.clock import Timer
from stream_ftrl.config.settings import Settings
from stream_ftrl.monitoring import logs
from stream_ftrl.monitoring.server import serve
from stream_ftrl.monitoring.status import Phase, Status

log = logging.getLogger(__name__)

STOP_SECONDS = 100
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class StatusHolder:
    """Holds the newest status, for other threads to read."""

    def __init__(self, settings: Settings, role: str, logged: bool = True) -> None:
        self.status = Status(settings=settings, role=role)
        self._progress_line = Timer(settings.logs.interval) if logged else None

    def enter(self, phase: Phase) -> None:
        self.status = replace(self.status, phase=phase)

    def show(self, status: Status) -> None:
        if self.status.phase is Phase.STOPPING:  # there is no way back
            status = replace(status, phase=Phase.STOPPING)
        if status.phase != self.status.phase and self._progress_line:
            trouble = status.phase in (Phase.HOLDING, Phase.DISCONNECTED, Phase.SKIPPING)
            log.log(
                logging.WARNING if trouble else logging.INFO,
                "%s: %s",
                status.phase,
                status.phase.meaning,
            )
        self.status = status
        if self._progress_line and self._progress_line.due():
            logs.log_progress(status)


@contextmanager
def service(settings: Settings, role: str) -> Iterator[tuple[StatusHolder, threading.Event]]:
    """Logs, metrics and signals for a command that runs until it is stopped."""
    logs.configure(settings.logs)
    holder = StatusHolder(settings, role)
    with stop_on_signals() as stop, serve(settings.metrics, lambda: holder.status):
        yield holder, stop
    log.info("stopped cleanly")


@contextmanager
def stop_on_signals() -> Iterator[threading.Event]:
    """The first signal asks for a clean stop, and a second ends the process.

    The handler only sets a flag: raising inside a read would lose that batch.
    """
    stop = threading.Event()

    def give_up() -> None:
        log.error("not stopped after %ds, so ending at once. Nothing is lost.", STOP_SECONDS)
        os._exit(1)

    deadline = threading.Timer(STOP_SECONDS, give_up)
    deadline.daemon = True

    def handle(number: int, _frame: object) -> None:
        if stop.is_set():
            os._exit(128 + number)  # as PID 1, the process would ignore the default action
        stop.set()
        deadline.start()

    before = [signal.signal(number, handle) for number in _SIGNALS]
    try:
        yield stop
    finally:
        deadline.cancel()
        for number, handler in zip(_SIGNALS, before, strict=True):
            signal.signal(number, handler)
