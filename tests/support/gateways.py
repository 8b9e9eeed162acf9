"""This module has a real gateway on a thread, a control plane that a test steers, and replicas to
put behind it.
"""

import asyncio
import copy
import http.client
import json
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from burstlane.gateway.cache import Cache
from burstlane.gateway.serve import Gateway, GatewaySettings
from burstlane.gateway.server_sync import GatewayLocation
from burstlane.model.wire.gateway import token_digest
from burstlane.model.wire.gateway_checks import checked_report
from burstlane.policy.scaling.gauges import Gauges

TOKEN = "a-token-for-every-team"
PATIENCE_S = 60


def until(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)
    return found


def closed_port():
    """Return a socket that is bound but not listening. Keep it, so nobody else takes its port."""
    held = socket.socket()
    held.bind(("127.0.0.1", 0))
    return held, f"http://127.0.0.1:{held.getsockname()[1]}"


class Control:
    """This is the server's side of the sync, with the production `Gauges`."""

    def __init__(self):
        self.gauges, self.lock = Gauges(), threading.Lock()
        self.routes, self.usage, self.reports = {}, {}, []
        self.callers = {token_digest(TOKEN): {"teams": None, "expires": None}}
        self.away = False

    def serve(self, *replicas, name="chat", **route):
        listed = [replica if isinstance(replica, dict) else replica.entry() for replica in replicas]
        usual = {"id": f"id-{name}", "name": name, "team": "nlp", "public": True}
        with self.lock:
            self.routes[name] = usual | {"replicas": listed} | route

    def table(self):
        table = copy.deepcopy({"routes": list(self.routes.values()), "callers": self.callers})
        return table | {"version": token_digest(json.dumps(table))}

    def __call__(self, report):
        if self.away:
            raise ConnectionRefusedError("The server is away.")
        report = checked_report(json.loads(json.dumps(report)))
        with self.lock:
            self.reports.append(report)
            self.usage |= {batch["key"]: batch for batch in report["usage"]}
            self.gauges.add(report, time.monotonic())
            return self.gauges.reply(report, self.table(), time.monotonic())

    def used(self, what):
        with self.lock:
            return sum(line[what] for batch in self.usage.values() for line in batch["lines"])


class Running:
    """This is a real gateway that runs on a thread."""

    def __init__(self, control, folder, *, place=None, loop=asyncio.new_event_loop, **settings):
        self.control, self.errors = control, []
        listener = socket.create_server(("127.0.0.1", 0))
        self.port = listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        place = place or GatewayLocation(country="GB")
        cache = Cache(folder, server="", place=repr(place))
        ready = threading.Event()

        async def main():
            self.loop = asyncio.get_running_loop()
            self.loop.set_exception_handler(lambda _, context: self.errors.append(context))
            self.gateway = Gateway(
                listener, GatewaySettings(self.url, place, **settings), control, cache
            )
            await self.gateway.start()
            ready.set()
            await self.gateway.run()

        def run():
            with asyncio.Runner(loop_factory=loop) as runner:
                runner.run(main())

        self.thread = threading.Thread(target=run, daemon=True)
        self.thread.start()
        assert ready.wait(PATIENCE_S)

    def serve(self, *replicas, **route):
        self.control.serve(*replicas, **route)
        self.catch_up()

    def catch_up(self):
        until(lambda: self.gateway.proxy.version == self.control.table()["version"])

    def service(self, name="chat"):
        return self.gateway.proxy.services[name.encode()]

    def send(self, method="GET", path="/chat/", body=None, headers=None):
        """Return the connection, with the reply yet to be read."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE_S)
        connection.request(method, path, body, headers or {})
        return connection

    def ask(self, *request, **more):
        return reply_on(self.send(*request, **more))

    def raw(self, data=b""):
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=PATIENCE_S)
        connection.sendall(data)
        return connection

    def stop(self):
        self.loop.call_soon_threadsafe(self.gateway.stop)

    def close(self):
        if self.thread.is_alive():
            self.loop.call_soon_threadsafe(lambda: (self.gateway.stop(), self.gateway.stop()))
            self.thread.join(PATIENCE_S)
        assert not self.thread.is_alive()
        assert not self.errors


def reply_on(connection):
    """Return the reply, with its `body` read, and its `json` if it is that."""
    try:
        reply = connection.getresponse()
        reply.body = reply.read()
    finally:
        connection.close()
    if reply.body and "json" in reply.getheader("Content-Type", ""):
        reply.json = json.loads(reply.body) if not reply.getheader("Content-Encoding") else None
    return reply


def read_all(connection):
    with connection:
        return b"".join(iter(lambda: connection.recv(65536), b""))


class Replica(ThreadingHTTPServer):
    """This replica describes each request back.

    `/held` and `/stream` wait for `go`, and `script` replaces every answer.
    """

    request_queue_size = 256

    def __init__(self, name, *, home=True, script=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.name, self.home, self.script = name, home, script
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.seen, self.health, self.metrics = [], 200, ""
        self.go = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def entry(self, **more):
        pool = "home" if self.home else "london"
        usual = {"id": self.name, "url": self.url, "pool": pool, "home": self.home}
        return usual | {"state": "ready"} | more

    def handle_error(self, request, client_address):
        pass  # The gateway hangs up on purpose.

    def close(self):
        self.go.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    """This handler answers for a `Replica`."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        replica = self.server
        if self.path == "/health":
            return self.reply(replica.health, b"")
        if self.path == "/metrics":
            return self.reply(200, replica.metrics.encode(), "text/plain")
        self.body = self.read_body()
        replica.seen.append(self)
        if replica.script:
            return replica.script(self)
        if self.path == "/stream":
            return self.stream()
        if self.path == "/held":
            replica.go.wait(PATIENCE_S)
        told = {"replica": replica.name, "method": self.command, "path": self.path}
        told |= {"headers": dict(self.headers), "body": self.body.decode()}
        return self.reply(200, json.dumps(told).encode())

    do_GET = do_POST = do_PUT = do_DELETE = do_PATCH = do_HEAD = do_OPTIONS = answer

    def read_body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers["Content-Length"] or 0))
        parts = []
        while size := int(self.rfile.readline(), 16):
            parts.append(self.rfile.read(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(parts)

    def reply(self, status, body, kind="application/json", **headers):
        self.send_response(status)
        for name, value in {"Content-Type": kind, "Content-Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def stream(self):
        self.begin_stream()
        self.event({"choices": [{"index": 0, "delta": {"content": "first"}}], "usage": None})
        self.server.go.wait(PATIENCE_S)
        self.event({"choices": [{"index": 0, "delta": {"content": "last"}}], "usage": None})
        self.event({"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 2}})
        self.wfile.write(b"e\r\ndata: [DONE]\n\n\r\n0\r\n\r\n")

    def begin_stream(self):
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()

    def event(self, data):
        line = f"data: {json.dumps(data)}\n\n".encode()
        self.wfile.write(b"%x\r\n%b\r\n" % (len(line), line))

    def hang_up(self):
        self.close_connection = True

    def log_message(self, *_):
        pass
