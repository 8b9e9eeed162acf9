"""A node's calls fail over to another server, also to one that it heard of after it booted."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

from burstlane.supervisor.network.calls import SERVERS_HEADER, call


@contextmanager
def server(number, status=200, names=""):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(status)
            self.send_header(SERVERS_HEADER, names)
            self.end_headers()
            self.wfile.write(b"%d" % number)

    with HTTPServer(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, args=[0.01]).start()
        try:
            yield listener, f"http://127.0.0.1:{listener.server_port}"
        finally:
            listener.shutdown()


def test_a_server_whose_database_is_away_is_passed_over():
    with server(1, status=503) as (_, first), server(2) as (_, second):
        contact = {"url": first, "others": [second], "token": "a", "address_file": None}
        assert call(contact, "/", {}) == 2


def test_a_node_finds_a_server_that_it_heard_of_only_after_it_booted():
    with server(2) as (_, later), server(1, names=later) as (first, url):
        contact = {"url": url, "token": "b", "address_file": None}
        assert call(contact, "/", {}) == 1
        first.RequestHandlerClass.do_POST = lambda self: None  # It hangs up on everyone.
        assert call(contact, "/", {}) == 2
