"""This module runs a real S3 server on loopback (SeaweedFS), and a link to it that can be cut."""

import json
import shutil
import socket
import subprocess
import tempfile
import threading
import time
import uuid
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

from tests.support.parts import REPOSITORY, missing

BUCKET = "burstlane-test"
_KEY, _SECRET = "test-key", "test-secret"
_START_S = 120


def weed_program():
    installed = REPOSITORY / ".tools/seaweedfs/bin/weed"
    return str(installed) if installed.exists() else shutil.which("weed")


def s3_environment(port):
    """With credentials given, the client never asks a metadata service for any."""
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ALLOW_HTTP": "true",
        "AWS_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": _KEY,
        "AWS_SECRET_ACCESS_KEY": _SECRET,
    }


@contextmanager
def running_s3(parent=None):
    """Yield the port of a server on which BUCKET can be written."""
    with tempfile.TemporaryDirectory(prefix="s3-", dir=parent) as name:
        folder = Path(name)
        identity = {
            "name": "test",
            "credentials": [{"accessKey": _KEY, "secretKey": _SECRET}],
            "actions": ["Admin", "Read", "Write", "List"],
        }
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        listeners = [
            f"{service}.{port}"
            for service in ("master", "volume", "filer", "s3")
            for port in ("port", "port.grpc")
        ]
        ports = dict(zip(listeners, _free_ports(len(listeners)), strict=True))
        options = {
            "dir": folder,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.peers": "none",
            "master.volumeSizeLimitMB": 1024,
            "volume.max": 200,
            "filer.localSocket": folder / "filer.sock",
            "s3": "true",
            "s3.config": folder / "s3.json",
            "s3.localSocket": folder / "s3.sock",
            "s3.port.iceberg": 0,
            **ports,
        }
        command = [weed_program(), "server", *(f"-{key}={value}" for key, value in options.items())]
        with (folder / "log").open("wb") as log:
            server = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder)
        try:
            _wait_until_writable(server, ports["s3.port"], folder / "log")
            yield ports["s3.port"]
        finally:
            server.kill()
            server.wait()
            for port in ports.values():  # It makes these whatever it is told.
                for leftover in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                    leftover.unlink(missing_ok=True)


@pytest.fixture(scope="session")
def s3_port():
    if not weed_program():
        missing("SeaweedFS (scripts/install-test-tools.sh installs it)")
    with running_s3() as port:
        yield port


@pytest.fixture
def s3_location(s3_port, monkeypatch):
    """Provide an empty location, with the environment set for this process and its children."""
    for name, value in s3_environment(s3_port).items():
        monkeypatch.setenv(name, value)
    return f"s3://{BUCKET}/{uuid.uuid4().hex}"


class CuttableLink:
    """This link relays a loopback port, and drops every connection once `allowance` bytes have
    passed.
    """

    def __init__(self, port):
        self.allowance = float("inf")
        self._upstream = ("127.0.0.1", port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                server = socket.create_connection(self._upstream)
                for ends in ((client, server), (server, client)):
                    threading.Thread(target=self._relay, args=ends, daemon=True).start()

    def _relay(self, source, target):
        with source:
            with suppress(OSError):
                while (data := source.recv(65536)) and self.allowance > 0:
                    self.allowance -= len(data)
                    target.sendall(data)
            for end in (source, target):
                with suppress(OSError):
                    end.shutdown(socket.SHUT_RDWR)


def _free_ports(count):
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in held]


def _wait_until_writable(server, port, log):
    from obstore.exceptions import BaseError
    from obstore.store import S3Store

    client = S3Store(
        BUCKET,
        endpoint=f"http://127.0.0.1:{port}",
        region="us-east-1",
        access_key_id=_KEY,
        secret_access_key=_SECRET,
        client_options={"allow_http": True},
        retry_config={"max_retries": 0},
    )
    deadline = time.monotonic() + _START_S
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(BaseError, OSError):
            client.put("ready", b"ready")  # An administrator's first write makes the bucket.
            return
        time.sleep(0.2)
    raise RuntimeError(f"SeaweedFS did not start:\n{log.read_text()[-3000:]}")
