"""A sealed node reaches its buckets through this relay.

A firewall can't admit one bucket: its addresses change, and it shares them with everybody's. So
jobs hand their signed requests to this relay, which is root's and passes the seal. It sends them on
only if their URL lies in one of the installation's own buckets.
"""

import shutil
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import unquote, urlsplit

from burstlane.bridge.firewall import RELAY_MARK
from burstlane.storage.backends.servers import trusting
from burstlane.system import http

# Fixed, so that running jobs find it again if the node's supervisor is restarted.
_PORT = 751
_TIMEOUT_S = 120
_BLOCK_BYTES = 2**20
_NOT_PASSED_ON = {"host", "connection", "transfer-encoding"}


def start_bucket_relay(buckets: Sequence[str], port: int = _PORT) -> str:
    """Relay to these buckets' URLs, on threads of its own, and return its `host:port`."""
    server = ThreadingHTTPServer(("127.0.0.1", port), partial(_Relay, buckets))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"127.0.0.1:{server.server_port}"


def lies_in(url: str, buckets: Sequence[str]) -> bool:
    """Say whether a URL lies inside one of the buckets, with no `..` to lead out of it."""
    place = url.partition("?")[0]
    leaves = ".." in unquote(place).replace("\\", "/").split("/")
    return not leaves and any(f"{place}/".startswith(f"{bucket}/") for bucket in buckets)


class _Relay(BaseHTTPRequestHandler):
    """Takes requests as an HTTP proxy does, with the whole URL in the first line."""

    def __init__(self, buckets: Sequence[str], *arguments: Any) -> None:
        self._buckets = buckets
        super().__init__(*arguments)

    def relay(self) -> None:
        """Pass a request on to its bucket and stream the reply back, or refuse it."""
        if not lies_in(self.path, self._buckets):
            return self.send_error(HTTPStatus.FORBIDDEN, "This is none of the pools' buckets")
        url = urlsplit(self.path)
        headers = {
            name: value
            for name, value in self.headers.items()
            if name.lower() not in _NOT_PASSED_ON
        }
        try:
            connection = http.connect(self.path, _TIMEOUT_S, trust=trusting(None), dial=_dial)
            target = http.target_of(self.path)
            body = self._body() if "Content-Length" in self.headers else None
            connection.request(self.command, target, body, headers | {"Host": url.netloc})
            reply = connection.getresponse()
        except (*http.REQUEST_ERRORS, ValueError):
            return self.send_error(HTTPStatus.BAD_GATEWAY, "The bucket does not answer")
        with closing(connection):
            self.send_response_only(reply.status)
            for name, value in reply.getheaders():
                if name.lower() not in _NOT_PASSED_ON:
                    self.send_header(name, value)
            self.end_headers()
            return shutil.copyfileobj(reply, self.wfile, _BLOCK_BYTES)

    do_GET = do_HEAD = do_PUT = do_POST = relay

    def log_message(self, *_: Any) -> None:
        """Log nothing, as a signed URL has no place in a log."""

    def _body(self) -> Iterator[bytes]:
        left = int(self.headers["Content-Length"])
        while left > 0:
            if not (block := self.rfile.read(min(left, _BLOCK_BYTES))):
                raise ConnectionAbortedError
            left -= len(block)
            yield block


def _dial(host: str, port: int) -> socket.socket:
    """Open a connection whose packets carry the mark that the firewall lets through."""
    marked = socket.socket()
    marked.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, RELAY_MARK)
    marked.settimeout(_TIMEOUT_S)
    marked.connect((host, port))
    return marked
