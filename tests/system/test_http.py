"""The one helper for outgoing HTTP, against a server on loopback."""

import socket
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import urlsplit

import pytest

from burstlane.system import http


class Echo(BaseHTTPRequestHandler):
    """Answers with the request's target, its Host header and its body. `/old` redirects."""

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response(302 if self.path == "/old" else 200)
        self.send_header("Location", "/new")
        self.end_headers()
        self.wfile.write(f"{self.path} {self.headers['Host']} ".encode() + body)

    do_POST = do_GET


@pytest.fixture
def url(monkeypatch):
    for name in ("http_proxy", "HTTP_PROXY", "no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    with HTTPServer(("127.0.0.1", 0), Echo) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def dead_url():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{unused.getsockname()[1]}"


def test_send_carries_the_query_and_body_and_cuts_a_long_reply(url):
    reply = http.send("POST", f"{url}/a?b=c", body="hello", timeout_s=30)
    assert (reply.status, reply.text) == (200, f"/a?b=c {urlsplit(url).netloc} hello")
    assert http.send("GET", f"{url}/abc", timeout_s=30, max_bytes=2).body == b"/a"


def test_send_follows_no_redirect_and_uses_no_proxy(url, dead_url, monkeypatch):
    monkeypatch.setenv("http_proxy", dead_url)
    reply = http.send("GET", f"{url}/old", timeout_s=30)
    assert (reply.status, reply.headers["location"]) == (302, "/new")


def test_fetch_follows_a_redirect_unless_told_not_to(url):
    assert http.fetch(f"{url}/old", timeout_s=30).startswith(b"/new ")
    with pytest.raises(http.StatusError) as refused:
        http.fetch(f"{url}/old", timeout_s=30, follow_redirects=False)
    assert refused.value.status == 302


def test_fetch_uses_the_environments_proxy_unless_told_not_to(url, dead_url, monkeypatch):
    monkeypatch.setenv("http_proxy", url)
    assert http.fetch(f"{dead_url}/a", timeout_s=30).startswith(f"{dead_url}/a ".encode())
    with pytest.raises(ConnectionRefusedError):
        http.fetch(f"{dead_url}/a", timeout_s=30, use_proxy=False)


def test_a_dialled_connection_still_names_the_urls_host(url, dead_url):
    def dial(_host, _port):
        return socket.create_connection(("127.0.0.1", urlsplit(url).port))

    with closing(http.connect(dead_url, 30, dial=dial)) as connection:
        assert http.exchange(connection, "GET", "/").text == f"/ {urlsplit(dead_url).netloc} "


@pytest.mark.parametrize("bad", ["http://127.0.0.1:port", "http://127.0.0.1:99999", "http://[::1"])
def test_a_url_that_cannot_be_used_is_a_request_error(bad):
    with pytest.raises(http.REQUEST_ERRORS):
        http.connect(bad, 30)


def test_the_first_server_that_answers_is_used_and_each_failure_is_kept(url, dead_url):
    def status_of(server):
        return http.send("GET", server, timeout_s=30).status

    assert http.first_answer([dead_url, url], status_of) == 200
    with pytest.raises(http.AllServersFailedError) as failed:
        http.first_answer([dead_url, dead_url], status_of)
    assert [type(error) for error in failed.value.errors] == [ConnectionRefusedError] * 2
