"""These tests open more connections than the server has capacity for."""

import json
import resource
import socket
import subprocess
import sys
from contextlib import ExitStack
from urllib.parse import urlsplit

import psutil
import pytest

from burstlane.server.connection_limits import ConnectionLimiter
from tests.support.live import Live, until
from tests.support.policy import burst, home

# The server's own limit on open files, which it can't raise.
LIMITED = """
import resource, runpy
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
runpy.run_module("burstlane", run_name="__main__")
"""


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--tls-auto"]])
def test_idle_connections_shut_out_neither_people_nor_nodes(tmp_path, flags):
    live = Live(tmp_path)
    config = tmp_path / "burstlane.yaml"
    config.write_text(json.dumps({"pools": {"home": home(gpus=0), "london": burst()}}))
    command = [sys.executable, "-c", LIMITED, "up", "-c", config, "--json", *flags]
    with ExitStack() as held:
        held.callback(live.close)
        started = subprocess.run(command, env=live.env, capture_output=True, check=True)
        server = psutil.Process(json.loads(started.stdout)["pid"])
        assert server.rlimit(resource.RLIMIT_NOFILE) == (256, 256)
        address = ("127.0.0.1", urlsplit(live.client.server()["url"]).port)
        for _ in range(600):
            held.enter_context(socket.create_connection(address, 30))

        live.submit("job", "echo served", gpus=1)
        live.wait("job")

        assert live.log("job") == "served\n"
        until(lambda: len(server.net_connections()) <= 130)


class Guest:
    """This stands in for one client's connection."""

    def __init__(self, limiter, activity):
        self._activity, self.is_connected = activity, True
        limiter.admit(self)

    def activity(self):
        return self._activity

    def hang_up(self):
        self.is_connected = False


def test_slow_requests_leave_room_for_newcomers_and_a_nodes_call_is_never_cut():
    limiter = ConnectionLimiter(lambda: 16)
    nodes = [Guest(limiter, "node") for _ in range(2)]
    slow = [Guest(limiter, "busy") for _ in range(100)]
    newcomers = [Guest(limiter, "idle") for _ in range(2)]

    assert all(guest.is_connected for guest in (*nodes, *newcomers))
    assert [guest.is_connected for guest in slow] == [False] * 88 + [True] * 12


def test_a_server_that_is_full_of_nodes_turns_the_newcomer_away():
    limiter = ConnectionLimiter(lambda: 16)
    guests = [Guest(limiter, "node") for _ in range(17)]

    assert [guest.is_connected for guest in guests] == [True] * 16 + [False]
