"""Connections that offer an upgrade or stall, on both event loops."""

import resource
import socket
import threading
from contextlib import ExitStack, suppress
from http.client import HTTPResponse

import pytest
import uvicorn
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from stream_ftrl.errors import SettingsError
from stream_ftrl.serving.http import connection
from stream_ftrl.serving.http.connection import Connection, listen
from tests.harness import until

POST = b"POST / HTTP/1.1\r\nHost: a\r\n"
VALID = POST + b"Content-Length: 2\r\n\r\nhi"
OFFER = POST + b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AA\r\n"
LARGE = b"GET /large HTTP/1.1\r\n\r\n"


async def echo(scope, receive, send):
    with suppress(ClientDisconnect):
        body = bytes(2**25) if scope["path"] == "/large" else await Request(scope, receive).body()
        await Response(body)(scope, receive, send)


class Echo:
    def __init__(self, server, address, stack):
        self.connections, self._address, self._stack = (
            server.server_state.connections,
            address,
            stack,
        )

    def send(self, data):
        client = self._stack.enter_context(socket.create_connection(self._address, 30))
        client.sendall(data)
        return client


def answer(client):
    with HTTPResponse(client) as response:
        response.begin()
        return response.read()


@pytest.fixture(params=["uvloop", "asyncio"])
def server(request, caplog):
    config = uvicorn.Config(
        echo, http=Connection, loop=request.param, ws="none", lifespan="off", log_config=None
    )
    running, listener = uvicorn.Server(config), listen("127.0.0.1", 0)
    thread = threading.Thread(target=running.run, args=[[listener]])
    with ExitStack() as stack:
        served = Echo(running, listener.getsockname(), stack)
        thread.start()
        yield served
    running.should_exit = True
    thread.join()
    assert not [each for each in caplog.get_records("call") if each.levelname == "ERROR"]


@pytest.mark.parametrize(
    "rest",
    [b"Content-Length: 2\r\n\r\nhi", b"Transfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\n\r\n"],
)
def test_an_upgrade_is_ignored_wherever_the_request_is_cut(server, rest):
    client, request = server.send(b""), OFFER + rest
    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for cut in range(len(request)):
        client.sendall(request[:cut])
        assert answer(server.send(VALID)) == b"hi"  # so the first part has been read alone
        client.sendall(request[cut:])
        assert answer(client) == b"hi"


def test_connections_that_stall_are_closed_and_idle_ones_are_kept(server, monkeypatch):
    monkeypatch.setattr(connection, "STALL_SECONDS", 0.5)
    idle, again = server.send(VALID), server.send(VALID)
    assert answer(idle) == answer(again) == b"hi"
    again.sendall(b"PO")
    for data in b"", POST, VALID[:-1], OFFER + b"Content-Length: 2\r\n\r\n", LARGE, LARGE * 3:
        server.send(data)
    dripping = server.send(POST + b"Name: ")
    with pytest.raises(ConnectionError):
        until(lambda: dripping.sendall(b"a"), 10)
    until(lambda: len(server.connections) == 1, 10)
    idle.sendall(VALID)
    assert answer(idle) == b"hi"


def test_empty_lines_do_not_keep_an_idle_connection(server, monkeypatch):
    monkeypatch.setattr(connection, "STALL_SECONDS", 0.2)
    monkeypatch.setattr(connection, "IDLE_SECONDS", 0.4)
    client = server.send(VALID)
    assert answer(client) == b"hi"
    with pytest.raises(ConnectionError):
        until(lambda: client.sendall(b"\r\n"), 10)


def test_endless_headers_are_refused(server):
    with pytest.raises(ConnectionError):
        server.send(POST + b"Name: " + b"a" * 2**25)


def test_the_longest_stalled_are_dropped_when_descriptors_run_out(server, monkeypatch):
    monkeypatch.setattr(connection, "STALL_SECONDS", 600)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (8, 8))
    stalled = [server.send(b"") for _ in range(20)]
    assert answer(server.send(VALID)) == b"hi"
    assert stalled[0].recv(1) == b""
    until(lambda: len(server.connections) == 6, 10)


def test_answers_are_not_held_back_for_an_ack(server):
    assert answer(server.send(VALID)) == b"hi"
    accepted = next(iter(server.connections)).transport.get_extra_info("socket")
    assert accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


def test_a_port_that_is_taken_names_the_flag():
    with listen("127.0.0.1", 0) as first:
        port = first.getsockname()[1]
        with pytest.raises(SettingsError, match=rf":{port}: Address already in use\. .*--port"):
            listen("127.0.0.1", port)
