"""A small Schema Registry on loopback. A schema's GUID is its id, as a UUID.

A reference's version is its id too. `answers` has a status and a body for chosen paths, which may
end in `?subject=NAME`, and `failure` replaces every other answer.
"""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit
from uuid import UUID


class Registry(BaseHTTPRequestHandler):
    def do_POST(self):
        schema = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.schemas.append(schema)
        number = len(self.server.schemas)
        ids = {"id": number, "guid": str(UUID(int=number))}
        self._answer(200, {**schema, **ids, "version": 1, "subject": "s"})

    def do_GET(self):
        url = urlsplit(self.path)
        self.server.requests.append(unquote(self.path))
        number = url.path.rpartition("/")[2]
        subject = parse_qs(url.query).get("subject", [""])[0]
        path = unquote(url.path)
        answers = self.server.answers
        chosen = answers.get(f"{path}?subject={subject}") or answers.get(path)
        if "/guids/" in self.path:
            number = str(UUID(number).int)
        if chosen:
            self._answer(*chosen)
        elif isinstance(self.server.failure, list):
            self._answer(*(self.server.failure.pop() or [200, self.server.schemas[0]]))
        elif self.server.failure:
            self._answer(self.server.failure, {"error_code": 1, "message": "failed"})
        elif number.isdigit() and 0 < int(number) <= len(self.server.schemas):
            self._answer(200, self.server.schemas[int(number) - 1])
        elif "/ids/" in self.path and int(number) >= 2**31:  # Confluent's route takes an int
            self._answer(404, {"error_code": 404, "message": "HTTP 404 Not Found"})
        else:
            self._answer(404, {"error_code": 40403, "message": "not found"})

    def _answer(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    def log_message(self, *_):
        pass


@contextmanager
def running_registry():
    with ThreadingHTTPServer(("127.0.0.1", 0), Registry) as server:
        server.schemas, server.failure = [], None
        server.answers, server.requests = {}, []
        server.properties = {"url": f"http://127.0.0.1:{server.server_port}"}
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()
