"""These fronts make the real S3 server name a region, as S3 does and that server does not."""

import http.client
import threading
from contextlib import ExitStack, closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def listening(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@contextmanager
def naming_regions(port, *regions):
    """Yield an endpoint for each region."""
    with ExitStack() as stack:
        yield {region: stack.enter_context(listening(_front(port, region))) for region in regions}


def _front(port, region):
    class Front(BaseHTTPRequestHandler):
        def relay(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            with closing(http.client.HTTPConnection("127.0.0.1", port)) as upstream:
                upstream.request(self.command, self.path, body, dict(self.headers))
                reply = upstream.getresponse()
                self.send_response_only(reply.status)
                for name, value in [*reply.getheaders(), ("x-amz-bucket-region", region)]:
                    if name.lower() != "transfer-encoding":
                        self.send_header(name, value)
                self.end_headers()
                self.wfile.write(reply.read())

        do_GET = do_PUT = do_HEAD = do_POST = do_DELETE = relay

    return Front
