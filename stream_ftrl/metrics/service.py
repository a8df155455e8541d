"""What every long-running command needs of its process: logs, HTTP endpoints and a clean stop.

The command's loop puts each new `Status` into a `StatusHolder`. The threads of prometheus_client's
server read it from there to answer /metrics, /healthz and /readyz. A signal only sets an event,
which the loop looks at between batches.
"""

import logging
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from wsgiref.simple_server import WSGIRequestHandler
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from prometheus_client import CollectorRegistry, ProcessCollector, make_wsgi_app, start_wsgi_server

from stream_ftrl.clock import SYSTEM_CLOCK, Clock, Timer
from stream_ftrl.config.settings import MetricsSettings, Settings
from stream_ftrl.errors import SettingsError
from stream_ftrl.metrics import health, logs
from stream_ftrl.metrics.catalogue import CATALOGUE
from stream_ftrl.metrics.collector import StatusCollector
from stream_ftrl.metrics.status import Phase, Status

log = logging.getLogger(__name__)

STOP_SECONDS = 100  # that a clean stop may take
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class StatusHolder:
    """Holds the newest status, for other threads to read."""

    def __init__(
        self, settings: Settings, role: str, logged: bool = True, clock: Clock = SYSTEM_CLOCK
    ) -> None:
        self.status = _with_troubles(Status(settings=settings, role=role, clock=clock))
        self._progress_line = Timer(settings.logs.interval, clock) if logged else None

    def enter(self, phase: Phase) -> None:
        """Change the phase, and keep the rest of the status."""
        self.status = _with_troubles(replace(self.status, phase=phase))

    def show(self, status: Status) -> None:
        """Replace the status. Log a change of phase, and the progress line if it is due."""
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
        self.status = _with_troubles(replace(status, troubles=self.status.troubles))
        if self._progress_line and self._progress_line.due():
            logs.log_progress(self.status)


def _with_troubles(status: Status) -> Status:
    return replace(status, troubles=health.review(status))


@contextmanager
def service(settings: Settings, role: str) -> Iterator[tuple[StatusHolder, threading.Event]]:
    """Set up logs, endpoints and signals for a command that runs until it is stopped.

    Yields the holder of its status, and the event that asks it to stop.
    """
    logs.configure(settings.logs)
    holder = StatusHolder(settings, role)
    with stop_on_signals() as stop, serve(settings.metrics, lambda: holder.status):
        yield holder, stop
    log.info("stopped cleanly")


@contextmanager
def stop_on_signals() -> Iterator[threading.Event]:
    """Yield an event that the first SIGINT or SIGTERM sets.

    A second signal ends the process, and so does a stop that takes `STOP_SECONDS`. The handler
    only sets a flag, since raising inside a read would lose that batch.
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


@contextmanager
def serve(settings: MetricsSettings, status: Callable[[], Status]) -> Iterator[int | None]:
    """Answer /metrics, /healthz and /readyz from background threads.

    Yields the port, or None if the settings ask for none.
    """
    if settings.port is None:
        yield None
        return

    registry = CollectorRegistry()
    registry.register(StatusCollector(CATALOGUE, status))
    ProcessCollector(registry=registry)
    application = _application(registry, status)
    is_ipv6 = ":" in settings.host
    try:
        # A name stands for its IPv4 address. The library might take ::1 for localhost.
        address = settings.host if is_ipv6 else socket.gethostbyname(settings.host)
        server, _ = start_wsgi_server(settings.port, address, registry)
    except OSError as error:
        raise SettingsError(
            f"cannot serve metrics on {settings.host}:{settings.port}: {error.strerror}. "
            "Change metrics.host or metrics.port (0 takes any free port)."
        ) from None

    with server:
        server.set_app(application)
        server.RequestHandlerClass = _HandlerWithTimeout
        host = f"[{settings.host}]" if is_ipv6 else settings.host
        log.info("serving http://%s:%d/metrics", host, server.server_port)
        try:
            yield server.server_port
        finally:
            with suppress(OSError):  # this wakes its thread, which would sleep for half a second
                server.socket.shutdown(socket.SHUT_RDWR)
            server.shutdown()


def _application(registry: CollectorRegistry, status: Callable[[], Status]) -> WSGIApplication:
    """Return the library's /metrics page with the two health checks beside it."""
    metrics_page: WSGIApplication = make_wsgi_app(registry, disable_compression=True)

    def answer(request: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        path = request["PATH_INFO"]
        if path == "/metrics":
            return metrics_page(request, start_response)
        current = status()
        checks = {"/healthz": current.alive, "/readyz": current.ready}
        if path in checks:
            code = "200 OK" if checks[path] else "503 Service Unavailable"
            text = current.phase if current.alive else "stuck"
        else:
            code = "404 Not Found"
            text = "Try /metrics, /healthz or /readyz"
        start_response(code, [("Content-Type", "text/plain")])
        return [f"{text}\n".encode()]

    return answer


class _HandlerWithTimeout(WSGIRequestHandler):
    """Drops a client that sends nothing. Under the library's handler it would keep its thread."""

    timeout = 30

    def handle(self) -> None:
        with suppress(TimeoutError):
            super().handle()

    def log_message(self, format: str, *args: object) -> None:
        """Log nothing: health checks come every few seconds, and would drown the log."""
