"""What the gateway adds to a request, beside a direct call and nginx.

    python benchmarks/gateway.py [--seconds 5] [--streams 1000] [--routing]

It runs the real `burstlane gateway`, checking a token and counting usage, before a replica that
answers at once. Each proxy serves from a single thread, so it has one core at most. nginx is
left out if it is not installed (Debian: `apt install nginx-light`).
"""

import argparse
import asyncio
import json
import multiprocessing
import os
import resource
import select
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httptools
import psutil
import uvloop

from burstlane.model.wire.gateway import token_digest

TOKEN = "for-this-benchmark-only"
CALLERS = 64
PROMPT = json.dumps({"model": "m", "messages": [{"role": "user", "content": "word " * 100}]})
USAGE = {"prompt_tokens": 100, "completion_tokens": 100}
BODY = json.dumps({"choices": [{"message": {"content": "word " * 100}}], "usage": USAGE}).encode()
REPLY = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%b"
STREAM = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
EVENT = b'data: {"choices": [{"index": 0, "delta": {"content": "word"}}], "usage": null}\n\n'
EVENTS_PER_S = 10
NGINX = """
daemon off; master_process off; pid {folder}/nginx.pid; error_log stderr;
events {{ worker_connections 30000; }}
http {{
  access_log off; keepalive_requests 100000000;
  client_body_temp_path {folder}/1; proxy_temp_path {folder}/2; fastcgi_temp_path {folder}/3;
  uwsgi_temp_path {folder}/4; scgi_temp_path {folder}/5;
  upstream replica {{ server 127.0.0.1:{replica}; keepalive 128; keepalive_requests 100000000; }}
  server {{
    listen 127.0.0.1:{port} backlog=4096;
    location /chat/ {{
      proxy_pass http://replica/; proxy_http_version 1.1;
      proxy_set_header Connection ""; proxy_buffering off;
    }}
  }}
}}
"""


def request(path, body=PROMPT):
    """A path that starts with a slash is not below the service's own."""
    return (
        f"POST {path if path[0] == '/' else f'/chat/{path}'} HTTP/1.1\r\nHost: x\r\n"
        f"Authorization: Bearer {TOKEN}\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    ).encode()


def conversation(size):
    """A body of about this many bytes, with `model` last, where OpenAI's client puts it."""
    message = {"role": "user", "content": 'He said "word". ' * 12}
    return json.dumps({"messages": [message] * (size // 248), "model": "m"})


class Replica(asyncio.Protocol):
    streams: set = set()  # noqa: RUF012

    def __init__(self):
        self.data_received = httptools.HttpRequestParser(self).feed_data

    def connection_made(self, transport):
        self.transport = transport

    def on_url(self, url):
        self.url = url

    def on_message_complete(self):
        if self.url.endswith(b"stream"):
            self.transport.write(STREAM)
            self.streams.add(self.transport)
        else:
            self.transport.write(REPLY % (len(BODY), BODY))

    def connection_lost(self, _):
        self.streams.discard(self.transport)


async def be_replica(listener):
    await asyncio.get_running_loop().create_server(Replica, sock=listener, backlog=4096)
    while True:
        await asyncio.sleep(1 / EVENTS_PER_S)
        for transport in Replica.streams:
            transport.write(b"%x\r\n%b\r\n" % (len(EVENT), EVENT))


class Caller(asyncio.Protocol):
    """Asks again as soon as it is answered."""

    def __init__(self, asking):
        self.asking, self.answers, self.wrong, self.bytes = asking, 0, 0, 0
        self.parser = httptools.HttpResponseParser(self)
        self.data_received = self.parser.feed_data

    def connection_made(self, transport):
        self.transport = transport
        transport.write(self.asking)

    def on_headers_complete(self):
        self.wrong += self.parser.get_status_code() != 200

    def on_body(self, data):
        self.bytes += len(data)

    def on_message_complete(self):
        self.answers += 1
        self.transport.write(self.asking)


async def load(port, asking, count, seconds, process):
    """Answers and events a second, the proxy's CPU seconds a second, and its memory in MB."""
    connect = asyncio.get_running_loop().create_connection
    opening = (connect(lambda: Caller(asking), "127.0.0.1", port) for _ in range(count))
    callers = [caller for _, caller in await asyncio.gather(*opening)]
    async with asyncio.timeout(120):
        while not all(caller.bytes for caller in callers):
            await asyncio.sleep(0.05)

    def totals():
        cpu = sum(process.cpu_times()[:2]) if process else 0
        events = sum(caller.bytes for caller in callers) / len(EVENT)
        return time.perf_counter(), sum(caller.answers for caller in callers), events, cpu

    before = totals()
    await asyncio.sleep(seconds)
    elapsed, *done = (new - old for new, old in zip(totals(), before, strict=True))
    memory = process.memory_info().rss / 1e6 if process else 0
    if any(caller.wrong or caller.transport.is_closing() for caller in callers):
        sys.exit("A request failed, so the figures mean nothing.")
    for caller in callers:
        caller.transport.abort()
    return *(count / elapsed for count in done), memory


def latencies(ports, seconds, requests=None):
    """One request at a time, to each in turn, so that the machine's moods hit all alike."""
    asking, taken = request("v1/chat/completions"), {name: [] for name in ports}
    links = {
        name: socket.create_connection(("127.0.0.1", port), 60) for name, port in ports.items()
    }
    end = time.monotonic() + seconds
    while time.monotonic() < end or min(map(len, taken.values())) < 100:
        for name, link in links.items():
            began, reply = time.perf_counter(), b""
            link.sendall(requests[name] if requests else asking)
            while not reply.endswith(BODY):
                reply += link.recv(65536) or sys.exit(f"{name} hung up after {reply!r}")
                if not reply.startswith(b"HTTP/1.1 200"):
                    sys.exit(f"{name} answered {reply!r}")
            taken[name].append((time.perf_counter() - began) * 1000)
    for link in links.values():
        link.close()
    return {name: statistics.quantiles(times, n=100) for name, times in taken.items()}


def serve_routes(replica_port):
    """Stands in for the server, which is not on a request's path."""
    replica = {"id": "r", "url": f"http://127.0.0.1:{replica_port}", "pool": "home", "home": True}
    route = {"id": "s", "name": "chat", "team": "t", "public": False, "concurrency": 20_000}
    route["models"] = ["m"]
    route["replicas"] = [replica | {"state": "ready"}]
    callers = {token_digest(TOKEN): {"teams": None, "expires": None}}

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            report = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            table = {"version": "1", "routes": [route], "callers": callers}
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"table": None if report["table"] else table}).encode())

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}"


def start(stack, command_for, env=None):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    child = stack.enter_context(
        subprocess.Popen(command_for(port), env=env, stdout=subprocess.DEVNULL)
    )
    stack.callback(child.terminate)
    while child.poll() is None:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return port, psutil.Process(child.pid)
        time.sleep(0.05)
    return sys.exit(f"{child.args[0]} did not start.")


def compare_routing(port, process, seconds):
    """Send one body by the service's path and by its model, and then a huge one by its model."""
    body = conversation(4000)
    requests = {"by path": request("v1/x", body), "by model": request("/v1/x", body)}
    taken = latencies(dict.fromkeys(requests, port), seconds, requests)
    print(f"Routing a request of {len(body):,} bytes:")
    for name, asking in requests.items():
        median, added = taken[name][49], taken[name][49] - taken["by path"][49]
        rate, _, cpu, _ = uvloop.run(load(port, asking, CALLERS, seconds, process))
        cost = f"{rate:,.0f} requests/s, {cpu / rate * 1e6:.0f} µs of CPU each"
        print(f"  {name}: median {median:.3f} ms ({added:+.3f}), {cost}")
    huge, sizes = request("/v1/x", conversation(99_500_000)), [process.memory_info().rss]
    with socket.create_connection(("127.0.0.1", port), 120) as link:
        threading.Thread(target=link.sendall, args=[huge], daemon=True).start()
        while not select.select([link], [], [], 0.005)[0]:
            sizes.append(process.memory_info().rss)
        if not link.recv(65536).startswith(b"HTTP/1.1 200"):
            sys.exit("The huge request failed.")
    print(f"  A body of {len(huge) / 1e6:.0f} MB adds {(max(sizes) - sizes[0]) / 1e6:.1f} MB.")
    print("Targets: at most 0.2 ms added, half the requests a second, bounded memory.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument("--streams", type=int, default=1000)
    parser.add_argument("--routing", action="store_true", help="compare only ways of routing")
    args = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
        direct = listener.getsockname()[1]
        replica = multiprocessing.get_context("fork").Process(
            target=lambda: uvloop.run(be_replica(listener))
        )
        replica.start()
        stack.callback(replica.terminate)
        ways = {"direct": (direct, None)}
        if nginx := shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin"):

            def nginx_command(port):
                text = NGINX.format(folder=folder, port=port, replica=direct)
                (folder / "nginx.conf").write_text(text)
                return [nginx, "-e", "stderr", "-c", str(folder / "nginx.conf")]

            ways["nginx"] = start(stack, nginx_command)
        env = {"BURSTLANE_URL": serve_routes(direct), "BURSTLANE_HOME": str(folder / "home")}
        ways["burstlane"] = start(
            stack,
            lambda port: [sys.executable, "-m", "burstlane", "gateway", f"--port={port}"],
            os.environ | env | {"BURSTLANE_TOKEN": TOKEN},
        )

        if args.routing:
            compare_routing(*ways["burstlane"], args.seconds)
            return
        taken = latencies({name: port for name, (port, _) in ways.items()}, args.seconds)
        for name, (port, process) in ways.items():
            median, added = taken[name][49], taken[name][49] - taken["direct"][49]
            print(f"{name}: median {median:.3f} ms ({added:+.3f}), p99 {taken[name][98]:.3f} ms")
            rate, _, cpu, _ = uvloop.run(
                load(port, request("v1/x"), CALLERS, args.seconds, process)
            )
            cost = f", {cpu / rate * 1e6:.0f} µs of CPU each" if process else ""
            print(f"  {CALLERS} callers: {rate:,.0f} requests/s{cost}")
            _, events, cpu, mb = uvloop.run(
                load(port, request("stream"), args.streams, args.seconds, process)
            )
            cost = f", {cpu:.0%} of a core, {mb:.0f} MB" if process else ""
            print(f"  {args.streams:,} open streams: {events:,.0f} events/s{cost}", flush=True)
    print("Targets: at most 1.5 ms added, 2,000 requests/s, 1,000 streams in 200 MB.")


if __name__ == "__main__":
    main()
