"""These are stand-ins on loopback for the clouds' metadata services."""

import json
import threading
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer

from burstlane.bridge.script import cloud_orders
from burstlane.clouds.registry import provider_of


@contextmanager
def metadata_service(answer):
    """Yield a URL. `answer(method, path, headers)` gives (status, text), or None to hang up."""

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            if reply := answer(self.command, self.path, self.headers):
                self.send_response(reply[0])
                self.end_headers()
                self.wfile.write(reply[1].encode())

        do_GET = do_PUT = do_POST = do_DELETE = respond

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def aws_service(refusals, begun=lambda: True):
    """Play AWS's service.

    Once `begun()`, it refuses that many polls, and then gives a notice to a token that it has not
    refused.
    """
    log, valid, issued = [], set(), []

    def answer(method, path, headers):
        if (method, path) == ("PUT", "/latest/api/token"):
            if "X-aws-ec2-metadata-token-ttl-seconds" not in headers:
                return 400, ""
            issued.append(token := f"token-{len(issued)}")
            valid.add(token)
            return 200, token
        if path != "/latest/meta-data/spot/instance-action" or not begun():
            return 404, ""
        if len(log) < refusals or headers["X-aws-ec2-metadata-token"] not in valid:
            valid.clear()
            log.append(401)
            return 401, ""
        log.append(200)
        moment = datetime.now(UTC) + timedelta(minutes=2)
        return 200, json.dumps({"action": "terminate", "time": f"{moment:%Y-%m-%dT%H:%M:%SZ}"})

    with metadata_service(answer) as url:
        yield url, log


def orders_on(cloud):
    """Return what a node on this cloud is told about it at enrolment."""
    return cloud_orders(provider_of(cloud))
