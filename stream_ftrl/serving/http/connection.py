"""One client's connection: Uvicorn's protocol, with deadlines, and with no upgrades."""

import asyncio
import resource
import socket
from collections import OrderedDict
from typing import Any, ClassVar

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from stream_ftrl.errors import SettingsError

STALL_SECONDS, IDLE_SECONDS = 10.0, 75
_PROGRESS_BYTES = 2**14  # of a body, which earn it more time
_MOST_HEAD_BYTES = 2**20


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        cause = str(error.strerror).partition(" (while attempting")[0]
        raise SettingsError(
            f"cannot serve on {host}:{port}: {cause}. Change --host or --port."
        ) from None
    # Connections inherit it. An answer is two writes, and the second would wait 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class Connection(HttpToolsProtocol):
    _deadlines: ClassVar[OrderedDict["Connection", asyncio.TimerHandle]] = OrderedDict()
    """Of all connections. The first has gone longest without progress."""

    _answering: RequestResponseCycle | None = None
    _in_head = _in_request = False
    _received = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._allow(STALL_SECONDS)
        # A newcomer, who may be a health check, must always find a descriptor.
        if 0 < resource.getrlimit(resource.RLIMIT_NOFILE)[0] * 3 // 4 < len(self._deadlines):
            next(iter(self._deadlines))._drop()

    def connection_lost(self, exc: Exception | None) -> None:
        self._forget()
        if self._answering:  # Uvicorn tells only the last of several pipelined requests
            self._answering.disconnected = True
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        self._received += len(data)
        try:
            while data:
                data = self._parse(data)
        except httptools.HttpParserError:
            self.send_400_response("Invalid HTTP request received.")
        else:
            if self._in_head and self._received > _MOST_HEAD_BYTES:
                self.send_400_response("The headers are too large.")
            elif self._in_request and not self._in_head and self._received >= _PROGRESS_BYTES:
                self._received = 0
                self._allow(STALL_SECONDS)

    def _parse(self, data: bytes) -> bytes:
        """Returns what is still to be parsed.

        The parser skips the body of a request that offers an upgrade, as Java's client does to h2c.
        So a new parser gets the same request without the offer.
        """
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            if not self._should_upgrade():  # a CONNECT, which the routes refuse
                return b""
            version = self.parser.get_http_version().encode()
            lines = [b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, version)]
            lines += [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
            self.parser = httptools.HttpRequestParser(self)
            self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as Uvicorn's
            return b"\r\n".join([*lines, b"", data[upgrade.args[0] :]])
        return b""

    def _should_upgrade(self) -> bool:
        """While this holds, Uvicorn starts no request."""
        return any(name == b"upgrade" for name, _ in self.headers)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._in_head, self._in_request, self._received = True, True, 0
        if not self.cycle or self.cycle.response_complete:
            self._allow(STALL_SECONDS)

    def on_headers_complete(self) -> None:
        self._in_head = False
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._in_request = False
        super().on_message_complete()

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._answering = cycle
        super()._start_asgi_task(cycle, app)

    def on_response_complete(self) -> None:
        self._allow(STALL_SECONDS)
        super().on_response_complete()

    def _allow(self, seconds: float, last: bool = False) -> None:
        self._forget()
        self._deadlines[self] = self.loop.call_later(seconds, self._drop if last else self._expire)

    def _expire(self) -> None:
        answered = self.cycle and self.cycle.response_complete
        if answered and not (self._in_request or self.transport.get_write_buffer_size()):
            self._allow(IDLE_SECONDS - STALL_SECONDS, last=True)
        else:
            self._drop()

    def _drop(self) -> None:
        self._forget()
        self.transport.abort()  # `close` would wait for the client to read

    def _forget(self) -> None:
        if deadline := self._deadlines.pop(self, None):
            deadline.cancel()
