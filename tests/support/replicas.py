"""This module has a real, small replica for services' tests, and calls it through the gateway."""

import urllib.request

from tests.support.live import until

# It dies at once on SIGTERM, so a reply survives only if it was drained first.
APP = """
import http.server, os, time
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        if self.path == "/metrics":
            self.wfile.write(b"vllm:num_requests_waiting 0\\nvllm:num_requests_running 0\\n")
            return
        self.wfile.write(os.environ.get("BURSTLANE_POOL", "own").encode() + b"\\n")
        if self.path.startswith("/until/"):
            while not os.path.exists(self.path.removeprefix("/until")):
                time.sleep(0.05)
            self.wfile.write(b"the end\\n")
    def log_message(self, *_):
        pass
address = os.environ["BURSTLANE_HOST"], int(os.environ["PORT"])
http.server.ThreadingHTTPServer.request_queue_size = 100
http.server.ThreadingHTTPServer(address, Handler).serve_forever()
"""


def submit_service(live, name, python="python", **spec):
    spec = {"kind": "service", "health": "/up"} | spec
    return live.submit(name, f"{python} app.py", {"app.py": APP}, **spec)


def opener(live, name):
    """Open a path of the service. It goes on working while the server is down."""
    url, token = live.client.workload(name)["url"], (live.home / "token").read_text().strip()
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    direct.addheaders = [("Authorization", f"Bearer {token}")]
    return lambda path="/": direct.open(url + path, timeout=180)


def wait_for_replicas(live, name, count, timeout=180):
    def counted():
        workload = live.client.workload(name)
        assert workload["ended"] is None, (workload["message"], live.log(name))
        return workload["replicas"]["ready"] == count

    until(counted, timeout)
