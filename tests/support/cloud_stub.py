"""The stand-ins for Google Cloud, Azure and the price APIs share this JSON server on loopback."""

import gc
import json
import os
import re
import socket
import threading
import traceback
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock
from urllib.parse import parse_qsl, unquote, urlsplit

from burstlane.clouds import gangs
from burstlane.model.config.config import Config

PAGE = 2


@dataclass
class Call:
    """This is one request that a stand-in has received."""

    method: str
    path: str
    query: dict
    headers: object
    body: object
    permissions: set = field(default_factory=set)  # what the cloud would ask of the caller's role
    reply_headers: dict = field(default_factory=dict)
    status: int = 200


class Refusal(Exception):
    """A route or a test raises this to have the stand-in answer with an error."""

    def __init__(self, status, code, message="See the documentation."):
        self.status, self.code, self.message = status, code, message


def route(method, pattern, *permissions):
    def mark(handle):
        handle.route = (method, re.compile(pattern, re.IGNORECASE), permissions)
        return handle

    return mark


def now():
    return datetime.now(UTC).isoformat(timespec="milliseconds")


class Stub:
    """A method marked with `route` gets the call and the pattern's groups, and returns JSON."""

    url = ""

    def __init__(self):
        self._lock = threading.RLock()
        self._routes = [
            name for name in dir(type(self)) if hasattr(getattr(type(self), name), "route")
        ]
        self.bugs = []
        self.reset()

    def reset(self):
        self.calls = []
        self.on_call = lambda call: None  # may raise Refusal
        self.after_call = lambda call: None  # the same, once it has taken effect

    def sent(self, method, part=""):
        return [call for call in self.calls if call.method == method and part in call.path]

    def admit(self, call):
        pass

    def error_body(self, refusal):
        return {"error": {"code": refusal.code, "message": refusal.message}}

    def answer(self, call):
        with self._lock:
            self.calls.append(call)
            try:
                self.admit(call)
                self.on_call(call)
                reply = self._dispatch(call)
                self.after_call(call)
                return reply
            except Refusal as refusal:
                call.status = refusal.status
                return self.error_body(refusal)
            except Exception:
                self.bugs.append(traceback.format_exc())
                call.status = 500
                return self.error_body(Refusal(500, "StubError", self.bugs[-1][-300:]))

    def _dispatch(self, call):
        for handle in (getattr(self, name) for name in self._routes):
            method, pattern, permissions = handle.route
            if method == call.method and (found := pattern.fullmatch(call.path)):
                call.permissions |= set(permissions)
                return handle(call, *found.groups())
        raise AssertionError(f"no route for {call.method} {call.path}")


class Account(Stub):
    """An account adds the faults of the contract suite, and a pool on the account."""

    pool = "london"

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "prices.csv").write_text(self.PRICES)
        super().__init__()

    def reset(self):
        super().reset()
        self.late = False  # whether operations stay open, and their machines unseen, until `settle`
        self.reservations = {}  # by name, as `reserve` makes them
        self._stock, self._quota, self._throttled, self._denied = None, 1000, False, False

    def config(self, **keys):
        london = {"endpoint": self.url, "poll_interval": 0, "joins": "home", "max_gpus": 8}
        pools = {"home": {"engine": "slurm", "country": "GB"}}
        pools[self.pool] = london | self.pool_keys() | keys
        prices = {"api": False, "file": str(self.folder / "prices.csv")}
        return Config.model_validate({"prices": prices, "pools": pools})

    def direct_keys(self):
        return {"joins": None}

    def sell_out(self, after=0):
        self._stock = after

    def limit_quota(self, machines):
        self._quota = machines

    def throttle(self, on):
        self._throttled = on

    def deny(self, on):
        self._denied = on

    def take_stock(self):
        if self._stock == 0:
            return False
        self._stock = self._stock and self._stock - 1
        return True


class _Handler(BaseHTTPRequestHandler):
    """This handler passes each request to the stand-in's routes."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle_any(self):
        sent, url = self.rfile.read(int(self.headers["Content-Length"] or 0)), urlsplit(self.path)
        body = json.loads(sent) if sent and "json" in self.headers["Content-Type"] else sent
        query = dict(parse_qsl(url.query))
        call = Call(self.command, unquote(url.path), query, self.headers, body)
        reply = self.server.stub.answer(call)
        data = b"" if reply is None else json.dumps(reply).encode()
        data = reply.encode() if isinstance(reply, str) else data
        self.send_response(call.status)
        headers = {"Content-Type": "application/json", "Content-Length": len(data)}
        for name, value in (headers | call.reply_headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = handle_any

    def log_message(self, *arguments):
        pass


class _Server(ThreadingHTTPServer):
    """This server starts without looking up a name, and ignores clients that hang up."""

    def server_bind(self):  # The usual one looks its own name up.
        self.socket.bind(self.server_address)
        self.server_port = self.socket.getsockname()[1]

    def handle_error(self, request, address):
        pass  # A client that crashed, on purpose.


@contextmanager
def loopback_only():
    """No name but loopback's is even looked up. Yields the others that were asked for."""
    asked, real = [], socket.getaddrinfo

    def look_up(host, *rest, **options):
        if host not in ("127.0.0.1", "localhost"):
            asked.append(host)
            raise socket.gaierror(f"{host} is not on loopback")
        return real(host, *rest, **options)

    with (
        mock.patch.object(socket, "getaddrinfo", look_up),
        mock.patch.dict(os.environ, {"no_proxy": "*"}),
        # Or it reads the whole environment twice for each of the thousands of calls.
        mock.patch("requests.sessions.get_environ_proxies", lambda *_, **__: {}),
    ):
        yield asked


@contextmanager
def serving(stub, tls=None):
    server = _Server(("127.0.0.1", 0), _Handler)
    server.stub = stub
    gc.freeze()  # An SDK is a million objects, which each full collection would visit.
    if tls:
        server.socket = tls.wrap_socket(server.socket, True, do_handshake_on_connect=False)
    stub.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    try:
        with loopback_only() as asked, mock.patch.object(gangs, "_PAUSES_S", (0, 0, 0)):
            yield stub
    finally:
        server.shutdown()
        server.server_close()
    assert not stub.bugs, stub.bugs[0]
    assert not asked


def set_only(prefixes, variables):
    """Set these variables and remove the developer's own.

    Use it inside `serving`, which undoes that.
    """
    for name in [variable for variable in os.environ if variable.startswith(prefixes)]:
        del os.environ[name]
    os.environ.update(variables)
