"""These tests cover what an attempt does while the server, or a store, is away."""

import json
import os
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler

import pytest

from burstlane.model.wire.nodes import STORE_ACCESS
from burstlane.storage.backends import signed
from burstlane.storage.backends.folder import FolderStore
from burstlane.storage.backends.signed import STORE_FAILED, SignedStore, without_loopback
from burstlane.storage.logs import MAX_READ_BYTES, LogWriter, times_key
from burstlane.storage.store import StorageError
from burstlane.supervisor.attempt.log_shipper import LogShipper
from tests.support.buckets import listening
from tests.support.snapshots import Member


def access_to(url):
    contact = {"url": url, "token": "t", "address_file": None}
    return {"root": "/store", "scope": "files/a/b/c", "contact": contact, "direct": False}


@contextmanager
def answering(*statuses):
    """Run a server that gives these answers in turn. None hangs up."""
    answers = iter(statuses)

    class Server(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            if status := next(answers):
                self.send_response_only(status)
                self.end_headers()
                self.wfile.write(b'{"exists": true, "error": "the disk is full"}')

    with listening(Server) as url:
        yield SignedStore(access_to(url))


def test_a_call_outwaits_any_outage_of_the_server_but_not_a_failing_store(monkeypatch, caplog):
    monkeypatch.setattr(signed, "PATIENCE_S", 0)

    with answering(None, 503, 200) as store:
        assert store.exists("a")
    assert caplog.text.count("Waiting for a server") == 1
    with answering(STORE_FAILED) as store, pytest.raises(StorageError, match="disk is full"):
        store.exists("a")


def test_commands_that_can_never_reach_the_server_are_told_so_at_once():
    near, far = (
        json.dumps(access_to(f"http://{host}:9")) for host in ("127.0.0.1", "server.invalid")
    )

    assert without_loopback({}) == without_loopback({STORE_ACCESS: far}) == {}
    hidden = json.loads(without_loopback({STORE_ACCESS: near})[STORE_ACCESS])
    with pytest.raises(StorageError, match="--host"):
        SignedStore(hidden).get("a")


def test_a_command_goes_on_printing_while_its_log_can_not_be_written(tmp_path):
    is_back, printed = threading.Event(), os.urandom(3 * MAX_READ_BYTES)

    class Away(FolderStore):
        def put(self, key, data):
            assert is_back.wait(30), "the command was held up"
            super().put(key, data)

    shipper = LogShipper(LogWriter(store := Away(tmp_path), "log"))
    with os.fdopen(shipper.pipe, "wb", closefd=False) as pipe:
        pipe.write(printed)
    is_back.set()
    shipper.close()

    keys = [entry.key for entry in store.list("log") if not entry.key.startswith(times_key("log"))]
    segments = [store.get(key) for key in keys]
    assert b"".join(segments) == printed and max(map(len, segments)) <= MAX_READ_BYTES


def test_a_store_that_fails_does_not_send_a_job_back_to_an_older_checkpoint(tmp_path):
    class Failing(FolderStore):
        def get(self, key):
            if (data := super().get(key)) == b"newest":
                raise StorageError("the bucket does not answer")
            return data

    store = Failing(tmp_path / "store")
    first = Member(store, tmp_path, 1)
    for text in ("old", "newest"):
        first.save({"checkpoint/model": text})

    with pytest.raises(StorageError, match="does not answer"):
        Member(store, tmp_path, 2)


def test_many_reads_take_one_signing_call_a_batch_and_share_one_connection():
    calls, callers = [], set()

    class ServerAndBucket(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self):
            calls.append(asked := json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            others = {key: [f"{url}/{key}", {}] for key in asked["others"]}
            answer = {"url": f"{url}/{asked['key']}", "headers": {}, "others": others}
            self.reply(json.dumps(answer | {"has_buckets": True}).encode())

        def do_GET(self):
            self.reply(self.path.encode())

        def reply(self, body):
            callers.add(self.client_address)
            # The last one hangs up, so that no thread is left waiting on the connection.
            self.close_connection = self.path == "/chunks/199"
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))

    keys = [f"chunks/{number}" for number in range(200)]
    with listening(ServerAndBucket) as url:
        store = SignedStore(access_to(url))
        store.expect_reads(keys)
        assert [store.get(key) for key in keys] == [f"/{key}".encode() for key in keys]

    assert (len(calls), len(callers)) == (2, 1)
