"""What every long-running command needs of its process: signals, and a status to show."""

import logging
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from typing import Any
from urllib.parse import urlsplit

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.exposition import choose_encoder

from stream_ftrl.clock import Timer
from stream_ftrl.config.settings import MetricsSettings, Settings
from stream_ftrl.errors import SettingsError
from stream_ftrl.metrics import logs
from stream_ftrl.metrics.catalogue import CATALOGUE, StatusCollector
from stream_ftrl.metrics.status import Phase, Status

log = logging.getLogger(__name__)

# MERGED: The HTTP endpoints: /metrics, /healthz and /readyz.


@contextmanager
def serve(settings: MetricsSettings, status: Callable[[], Status]) -> Iterator[int | None]:
    """Answer from a background thread. Yields the port, or None if the settings ask for none."""
    if settings.port is None:
        yield None
        return

    registry = CollectorRegistry()
    registry.register(StatusCollector(CATALOGUE, status))
    ProcessCollector(registry=registry)
    try:
        kind = _IPv6Server if ":" in settings.host else ThreadingHTTPServer
        server = kind((settings.host, settings.port), partial(_Handler, registry, status))
    except OSError as error:
        raise SettingsError(
            f"cannot serve metrics on {settings.host}:{settings.port}: {error.strerror}. "
            "Change metrics.host or metrics.port (0 takes any free port)."
        ) from None

    with server:
        Thread(target=server.serve_forever, args=(0.1,), name="metrics", daemon=True).start()
        host = f"[{settings.host}]" if kind is _IPv6Server else settings.host
        log.info("serving http://%s:%d/metrics", host, server.server_port)
        try:
            yield server.server_port
        finally:
            server.shutdown()


class _IPv6Server(ThreadingHTTPServer):
    address_family = socket.AF_INET6


class _Handler(BaseHTTPRequestHandler):
    timeout = 30  # a client that sends nothing must not keep its thread

    def __init__(self, registry: CollectorRegistry, status: Callable[[], Status], *request: Any):
        self._registry = registry
        self._status = status
        super().__init__(*request)

    def do_GET(self) -> None:
        status = self._status()
        state = f"{status.phase if status.alive else 'stuck'}\n".encode()
        match urlsplit(self.path).path:
            case "/metrics":
                encode, content_type = choose_encoder(self.headers.get("Accept", ""))
                self._answer(True, encode(self._registry), content_type)
            case "/healthz":
                self._answer(status.alive, state)
            case "/readyz":
                self._answer(status.ready, state)
            case _:
                self.send_error(HTTPStatus.NOT_FOUND, explain="Try /metrics, /healthz or /readyz")

    def _answer(self, good: bool, body: bytes, content_type: str = "text/plain") -> None:
        self.send_response(HTTPStatus.OK if good else HTTPStatus.SERVICE_UNAVAILABLE)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """Probes come every few seconds and would drown the log."""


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
