"""The HTTP endpoints: /metrics, /healthz and /readyz."""

import logging
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from typing import Any
from urllib.parse import urlsplit

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.exposition import choose_encoder

from stream_ftrl.config.monitoring import MetricsSettings
from stream_ftrl.errors import SettingsError
from stream_ftrl.monitoring.catalogue import CATALOGUE
from stream_ftrl.monitoring.metric import StatusCollector
from stream_ftrl.monitoring.status import Status

log = logging.getLogger(__name__)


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
