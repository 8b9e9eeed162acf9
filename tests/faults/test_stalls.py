"""These tests use clients that stop sending, or stop reading."""

import hashlib
import http.client
import json
import select
import time
from contextlib import ExitStack, suppress

import psutil
import pytest

from tests.support.live import until
from tests.support.memory import peak_bytes
from tests.support.policy import home
from tests.support.sockets import head, refusal_on, sent

pytestmark = pytest.mark.slow

OUTPUT_BYTES = 200_000_000
JOB = json.dumps({"text": "name: stalled\nrun: 'true'"}).encode()


@pytest.fixture(scope="module", autouse=True)
def _impatient(server):
    server.up(pools={"home": home(gpus=0)}, limits={"stall_timeout": "2s"})


def is_connected(server, connection):
    ours = connection.getsockname()
    return any(
        open_socket.raddr == ours for open_socket in psutil.Process(server.pid).net_connections()
    )


def test_requests_that_never_end_are_told_so_and_hold_up_nobody(server):
    whole = head(server, "POST /v1/workloads", len(JOB)) + JOB
    # Of each, more than the API has threads.
    heads, bodies, mute = (
        [sent(server, part) for _ in range(50)] for part in (whole[:20], whole[:-1], b"")
    )
    server.wait(server.submit("meanwhile", "true"))
    for part, connections in (("head", heads), ("body", bodies)):
        for status, message in map(refusal_on, connections):
            assert status == 408 and f"{part} did not arrive in 2s" in message
    for connection in mute:
        with connection:
            assert connection.recv(1) == b""
    assert "stalled" not in [
        workload["name"] for workload in server.client.workloads(ended_too=True)
    ]


def test_headers_that_trickle_in_are_cut_off(server):
    connection = sent(server, b"GET / HTTP/1.1\r\n")
    with suppress(ConnectionError):
        until(
            lambda: select.select([connection], [], [], 0.2)[0] or not connection.send(b"A: b\r\n")
        )
    assert refusal_on(connection)[0] == 408


def test_an_upload_that_is_slow_but_moves_is_taken(server):
    body = b"a few bytes, one at a time"
    line = f"PUT /v1/code/{hashlib.sha256(body).hexdigest()}"
    with sent(server, head(server, line, len(body))) as connection:
        for byte in body:
            time.sleep(0.12)
            connection.send(bytes([byte]))
        assert connection.recv(12) == b"HTTP/1.1 204"


def test_readers_that_stall_hold_little_and_are_dropped(server, tmp_path):
    server.wait(server.submit("large", f"truncate -s {OUTPUT_BYTES} $BURSTLANE_OUTPUT_DIR/zeros"))
    status, download = f"/proc/{server.pid}/status", "GET /v1/workloads/large/outputs/zeros"
    before = peak_bytes(status)
    with ExitStack() as stack:
        readers = [stack.enter_context(sent(server, head(server, download))) for _ in range(5)]
        assert all(reader.recv(12) == b"HTTP/1.1 200" for reader in readers)
        until(lambda: not any(is_connected(server, reader) for reader in readers))
    assert peak_bytes(status) < before + len(readers) * 25e6

    # One that only pauses, each time for less than the limit, gets it all.
    with sent(server, head(server, download)) as slow, http.client.HTTPResponse(slow) as reply:
        reply.begin()
        sizes = [time.sleep(0.15) or len(chunk) for chunk in iter(lambda: reply.read(10**7), b"")]
    assert sum(sizes) == OUTPUT_BYTES
