"""A person reaches an attempt whose tunnel ends at the other of two servers behind one address."""

import asyncio
import socket
from contextlib import closing

import pytest

from burstlane.client import Client
from burstlane.db import servers
from burstlane.db.database import Database
from burstlane.server.inside.peers import PeerAddress, Peers
from burstlane.supervisor.network.ports import free_port
from burstlane.supervisor.network.relay import Relay
from tests.support.inside import look_around, serve_echo
from tests.support.policy import home
from tests.support.servers import Servers

pytestmark = pytest.mark.postgres


def test_either_server_lets_a_person_in(tmp_path, postgres_url, monkeypatch):
    pair, ports = Servers(tmp_path, postgres_url), [free_port("127.0.0.1") for _ in range(2)]
    pair.configure(pools={"home": home(gpus=0)})
    listener = socket.create_server(("127.0.0.1", 0))
    shared = f"https://127.0.0.1:{listener.getsockname()[1]}"
    # This balancer sends everybody to the first server, as one that sticks to a node's address may.
    balancer = Relay(listener, lambda: socket.create_connection(("127.0.0.1", ports[0])), 100)
    authority = pair.home / "tls/ca.crt"
    monkeypatch.setenv("BURSTLANE_CA_FILE", str(authority))
    with closing(pair), closing(balancer):
        for port in ports:
            token = pair.add("--port", port, "--tls-auto", "--advertise", shared).token
        second = f"https://127.0.0.1:{ports[1]}"
        pair.client = Client(second, token)
        pair.env |= {"BURSTLANE_URL": second, "BURSTLANE_TOKEN": token}
        pair.env["BURSTLANE_CA_FILE"] = str(authority)
        look_around(pair, "dev", serve_echo(pair, "dev"))

        async def call_by(*urls):
            """Ask for the member's tunnel as a third server would that has only these addresses."""
            with closing(Database(postgres_url)) as database:
                peers = Peers(database, servers.Server("third", "", None, "", 0, "", ""))
                addresses = [PeerAddress(url, ca=authority.read_text()) for url in urls]
                if end := await peers.call(addresses, (pair.attempts("dev")[0]["id"], 0)):
                    end.abort()
                return bool(end)

        with socket.socket() as unused:
            unused.bind(("127.0.0.1", 0))
            out_of_reach = f"https://127.0.0.1:{unused.getsockname()[1]}"
            assert not asyncio.run(call_by(out_of_reach, second))
            assert asyncio.run(call_by(out_of_reach, second, shared))
        pair.client.cancel("dev")
        pair.wait("dev", "cancelled")
