"""The server's side of links, with a program in place of `ssh` that never gets through."""

import threading
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

from burstlane.clouds.access import Addresses
from burstlane.control.act import direct_links, enrolment
from burstlane.control.act.direct_links import DirectLinks
from burstlane.db import queries
from burstlane.direct import admission, link
from burstlane.direct.keys import Keys
from burstlane.model.app_folder import AppFolder
from burstlane.model.events import NodeNeverJoined
from tests.bridge.test_enrolment import CONTACT, Booting
from tests.direct.test_pools import AWS, LOCAL, config_of
from tests.support.live import until
from tests.support.metadata import metadata_service

SSH = """#!/bin/sh
printf '%s\\n' "$@" >{folder}/.words && mv {folder}/.words {folder}/words
for word; do
    case $word in -oUserKnownHostsFile=*) cp "${{word#*=}}" {folder}/.hosts ;; esac
done
mv {folder}/.hosts {folder}/hosts
echo 'ssh: connect to host port 22: Connection timed out' >&2
exit 255
"""


class Cloud:
    """Stands in for a cloud's access to nodes, and records what it is told to do."""

    def __init__(self):
        self.admitted, self.terminated = [], []

    def addresses(self, machine):
        return Addresses("127.0.0.9", "127.0.0.8")

    def admit(self, sources):
        self.admitted.append(sources)

    def console(self, machine):
        return "Kernel panic"

    def terminate(self, machine):
        self.terminated.append(machine)


@pytest.fixture
def site(tmp_path, monkeypatch):
    """One live node of a direct pool. `start(**keys)` sets the server's links going."""
    (tmp_path / "ssh").write_text(SSH.format(folder=tmp_path))
    (tmp_path / "ssh").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:/usr/bin:/bin")
    monkeypatch.setattr(link, "_RETRY_S", 0.02)
    monkeypatch.setattr(direct_links, "_UPDATE_EVERY_S", 0.02)
    monkeypatch.setattr(direct_links, "_ASK_AGAIN_S", 0.1)
    monkeypatch.setattr(admission, "_LOOK_UP_EVERY_S", 0)
    (tmp_path / "server").mkdir()
    world = Booting(tmp_path / "server")
    node = replace(world.node, lease_end=time.time() + 3600, rented_at=time.time())
    site = SimpleNamespace(node=node, live=True, leads=True, cloud=Cloud(), told=[], address="")
    site.packed = threading.Event()
    site.keys, site.home, site.folder = (
        Keys(world.database.secret),
        AppFolder(str(tmp_path)),
        tmp_path,
    )
    monkeypatch.setattr(queries, "live_nodes", lambda _: [site.node] if site.live else [])
    monkeypatch.setattr(queries, "find_node", lambda *_: site.node)

    def start(ssh=(), **keys):
        config = config_of(home=LOCAL, london=AWS | keys | {"ssh": dict(ssh, address_url=url)})
        site.script = enrolment.grant(world.database, config, site.node, CONTACT)
        adapters = SimpleNamespace(
            fleet=SimpleNamespace(config=config), clouds={"london": site.cloud}
        )
        about = (lambda: adapters, lambda: site.leads, site.told.extend, site.packed.set)
        site.links = DirectLinks(world.database, site.home, link.HomeSocket(), *about)
        site.links.start()

    site.start, site.address = start, "203.0.113.7"
    with metadata_service(lambda *_: (200, f"{site.address}\n")) as url:
        yield site
        site.links.stop()


def last_try(site, what):
    until((site.folder / what).exists)
    return (site.folder / what).read_text()


def test_what_a_node_will_download_is_packed_while_it_boots(site):
    site.start()
    assert site.packed.wait(60)


def test_port_22_follows_the_servers_address(site):
    site.start(ssh={"sources": ["198.51.100.0/24"]})
    until(lambda: site.cloud.admitted)
    site.address = "203.0.113.8"
    until(lambda: len(site.cloud.admitted) == 2)
    assert site.cloud.admitted == [
        ["198.51.100.0/24", "203.0.113.7/32"],
        ["198.51.100.0/24", "203.0.113.8/32"],
    ]


def test_the_key_in_the_user_data_is_trusted_only_until_the_node_has_started(site):
    site.start()
    first, lasting = site.keys.first_host_key(site.node.id), site.keys.host_key(site.node.id)
    assert last_try(site, "hosts") == f"node {lasting.public}\nnode {first.public}\n"
    assert "-oStrictHostKeyChecking=yes" in last_try(site, "words").split()
    site.node = replace(site.node, joined=True)
    until(lambda: last_try(site, "hosts") == f"node {lasting.public}\n")
    assert "10.0.0.5" not in site.script, "a direct node is not told where home is"


def test_a_proxy_command_gets_the_machine_and_the_private_address(site):
    site.start(ssh={"proxy_command": "tunnel --to {machine} --in {region} %p {other}"})
    words = last_try(site, "words").splitlines()
    assert f"-oProxyCommand=tunnel --to {site.node.machine} --in eu-west-2 %p {{other}}" in words
    assert words[-2] == "127.0.0.8"
    assert site.cloud.admitted == []


def test_a_node_that_ssh_never_reaches_is_given_up_with_the_cause_and_its_log(site, monkeypatch):
    site.node = replace(site.node, rented_at=time.time() - 60)
    log = site.home.boot_logs / f"{site.node.id}.log"
    monkeypatch.setattr(direct_links, "_ASK_AGAIN_S", 3600)  # Until a first try has failed.
    site.start(join_timeout=1)
    until(log.exists)
    monkeypatch.setattr(direct_links, "_ASK_AGAIN_S", 0.1)
    until(lambda: site.told)
    assert isinstance(site.told[0], NodeNeverJoined)
    assert "Connection timed out" in site.told[0].detail
    site.live = False
    until(lambda: "Kernel panic" in log.read_text())
    assert log.read_text().count("Connection timed out") == 1


def test_a_silent_node_is_deleted_though_its_lease_is_renewed(site, monkeypatch):
    monkeypatch.setattr(direct_links, "_SURELY_OVER_S", 0)
    site.node = replace(site.node, joined=True, lease_end=time.time() + 1)
    site.start()
    last_try(site, "words")
    site.node = replace(site.node, lease_end=time.time() + 3600)
    until(lambda: site.cloud.terminated)
    assert site.cloud.terminated[0] == site.node.machine


def test_a_standby_opens_no_link_but_shows_gateways_the_way(site):
    site.node, site.leads = replace(site.node, joined=True), False
    site.start()
    way = until(lambda: site.links.for_gateway(site.node.id))
    assert (way["address"], way["user"]) == ("127.0.0.9", "burstlane-gateway")
    assert way["key"] != site.keys.server.private
    assert not (site.folder / "words").exists()
    assert site.cloud.admitted == []
