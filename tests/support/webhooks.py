"""This is a web server on loopback that keeps what is posted to it."""

import threading
from collections import namedtuple
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

Request = namedtuple("Request", "headers body")


class Handler(BaseHTTPRequestHandler):
    """This handler keeps each request, and gives the receiver's next answer."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.requests.append(Request(self.headers, body))
        status, headers = self.server.answers.pop(0) if self.server.answers else (200, {})
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def receiver():
    """It gives its `answers`, each a status and headers, and after those 200."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.requests, server.answers = (
            f"http://127.0.0.1:{server.server_port}/",
            [],
            [],
        )
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
