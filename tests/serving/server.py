"""`serve` in a process of its own."""

import json
import socket
import subprocess
from contextlib import contextmanager
from http.client import HTTPConnection

from tests.harness import Process


class Server(Process):
    @property
    def address(self):
        return self.says(r"serving http://(\S+)/v1/rank")[1]

    def post(self, path, body, **headers):
        connection = HTTPConnection(self.address, timeout=60)
        connection.request(
            "POST", path, json.dumps(body) if isinstance(body, dict) else body, headers
        )
        with connection.getresponse() as response:
            answer = response.status, json.load(response)
        connection.close()
        return answer

    def curl(self, words):
        """Runs a command from the docs, with this server in the place of the default one."""
        words = [word.replace("localhost:8080", self.address) for word in words]
        assert words[0] == "curl" and any(word.startswith(self.address) for word in words)
        return json.loads(subprocess.check_output(words, timeout=120))

    def begin(self, length):
        """A request whose body is still to come."""
        host, port = self.address.split(":")
        connection = socket.create_connection((host, int(port)), 30)
        connection.sendall(
            b"POST /v1/predict HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n" % length
        )
        return connection


@contextmanager
def serving(directory, *arguments):
    server = Server(["serve", "--port", 0, *arguments], directory / "server.log")
    try:
        yield server
    finally:
        server.child.terminate()  # so that it ends its workers
        server.child.wait(60)
