"""The server's side of a boot. The nodes are rented in a simulation, and then treated as AWS's."""

import os
import re
import subprocess
from dataclasses import replace

import pytest
import trustme

from burstlane.bridge.reach import reach_of
from burstlane.bridge.script import MAX_SCRIPT_BYTES, BootFacts, boot_script
from burstlane.clouds.registry import provider_of
from burstlane.control.act import enrolment, neighbours
from burstlane.control.act.orders import launch_for
from burstlane.control.context import ServerContext
from burstlane.control.credentials import scoped_token
from burstlane.db import enrolments, queries
from burstlane.db.enrolments import BridgeReport
from burstlane.model import events
from burstlane.model.config.config import Config, parse_config
from burstlane.model.errors import BurstlaneError, InputError
from burstlane.model.events import Submission
from burstlane.model.fleet import Fleet, Offer, Shape
from burstlane.model.gpus import Gpus
from burstlane.model.roles import ForbiddenError
from burstlane.model.workload.spec import WorkloadSpec
from burstlane.operations.doctor.bridge_health import health
from burstlane.policy.eligibility.pools import eligibility_for
from burstlane.policy.eligibility.scheduling_class import scheduling_class_of
from tests.support.policy import burst, home
from tests.support.simulated import Simulation

CA = trustme.CA().cert_pem.bytes().decode()
CONTACT = {"url": "https://10.0.0.5:8750", "token": "t", "address_file": None, "ca": CA}
KEYS = [letter * 42 + "A=" for letter in "BCD"]
WIREGUARD = "{endpoint: 198.51.100.1, home: 10.0.0.0/24}"


def config_with(bridge=WIREGUARD, slurm="{controller: 10.0.0.6}", server="{store: /s}"):
    london = "{cloud: aws, region: eu-west-2, joins: home, max_gpus: 8}"
    pools = f"{{home: {{engine: slurm, slurm: {slurm}}}, london: {london}}}"
    return parse_config(f"pools: {pools}\nbridge: {bridge}\nserver: {server}", "burstlane.yaml")


class Booting(Simulation):
    def __init__(self, folder):
        super().__init__(folder, pools={"home": home(gpus=0), "london": burst(boot_time=60)})
        self.cloud.never_joins = True
        self.submit("open")
        self.submit("secret", tier="uk-only")
        self.run()
        with self.database.reading() as connection:
            by_job = {node.tags["job"]: node for node in queries.live_nodes(connection)}
        self.node, self.restricted = by_job["open"], by_job["secret"]

    def grant(self, node=None, config=None, contact=CONTACT):
        return enrolment.grant(self.database, config or config_with(), node or self.node, contact)

    def enrol(self, node, claim, key, after_s=0):
        with self.database.reading() as connection:
            enrolment.waiting_node(connection, node.id, self.clock.now() + after_s, claim)
        enrolment.spend(self.database, node, claim, key)

    def orders(self, config=None):
        report = BridgeReport(KEYS[2], self.clock.now(), {})
        return enrolment.orders_for_bridge(self.database, config or config_with(), CONTACT, report)

    def row(self, node):
        with self.database.reading() as connection:
            return enrolments.find(connection, node.id)


@pytest.fixture
def world(tmp_path):
    return Booting(tmp_path)


def test_a_retried_launch_has_the_same_script_whatever_has_changed(world):
    first = world.grant()
    renewed = replace(world.node, lease_end=world.node.lease_end + 3600)
    moved = CONTACT | {"url": "http://10.0.0.9:1"}
    assert world.grant(renewed, config_with("{endpoint: other.example.org}"), moved) == first
    context = ServerContext(world.database, world.home, "http://127.0.0.1:1")
    assert launch_for(context, config_with(), [renewed]).boots[0]["script"] == first


def test_the_script_holds_the_boot_token_and_no_other_secret(world):
    script = world.grant(config=config_with("{endpoint: 198.51.100.1, setup: echo hunter2}"))
    token = scoped_token(world.database.secret, f"boot/{world.node.id}")
    assert set(re.findall(r"\b[0-9a-f]{32,}\b", script)) == {token}
    assert "hunter2" not in script
    assert token not in world.grant(world.restricted)


def test_a_token_works_for_one_machine_which_may_ask_again(world):
    world.grant()
    for _ in range(2):
        world.enrol(world.node, "first", KEYS[0])
    for claim, key in (("second", KEYS[0]), ("second", KEYS[1]), ("first", KEYS[1])):
        with pytest.raises(ForbiddenError, match="has been used"):
            world.enrol(world.node, claim, key)
    with pytest.raises(ForbiddenError, match="has been used"):  # Both passed the first check.
        enrolment.spend(world.database, world.node, "second", KEYS[1])
    assert sum("spent its boot token" in entry for entry in world.audit()) == 1


def test_a_token_expires_with_the_time_to_join_or_the_lease(world):
    world.grant()
    with pytest.raises(ForbiddenError, match="expired"):
        world.enrol(world.node, "late", KEYS[0], after_s=960)
    world.enrol(world.node, "in time", KEYS[0], after_s=959)
    brief = replace(world.restricted, lease_end=world.clock.now() + 100, drain_s=20)
    assert f"DEADLINE={world.clock.now() + 80:.0f}\n" in world.grant(brief)


def test_a_node_can_not_take_anothers_key(world):
    world.grant(), world.grant(world.restricted)
    world.enrol(world.node, "first", KEYS[0])
    with pytest.raises(ForbiddenError, match="Another node has this key"):
        world.enrol(world.restricted, "second", KEYS[0])


def test_a_key_is_let_in_from_enrolment_until_release(world):
    world.grant()
    assert (world.orders()["peers"], world.orders()["enrol_at"]) == ([], [("10.0.0.5", 8750)])
    world.enrol(world.node, "first", KEYS[0])
    (peer,) = world.orders()["peers"]
    assert peer["key"] == KEYS[0] and config_with().bridge.is_node(peer["address"])
    world.tell(events.NodeJoined, world.node.id)
    world.run()
    assert (world.orders()["peers"], world.orders()["enrol_at"]) == ([peer], [])
    world.tell(events.CancelRequested, "open")
    world.run(400)
    assert world.orders()["peers"] == []
    with pytest.raises(ForbiddenError, match="released"):
        world.enrol(world.node, "first", KEYS[0])
    world.grant(world.restricted)
    assert world.row(world.node) is None


def test_restricted_work_waits_until_its_node_is_sealed(world):
    world.grant(), world.grant(world.restricted)
    assert world.row(world.restricted).seal_wanted and not world.row(world.node).seal_wanted
    with pytest.raises(BurstlaneError, match="yet to shut out the internet"):
        enrolment.require_sealed(world.database, [world.node.id])
    assert world.row(world.node).seal_wanted
    with world.database.writing() as connection:
        enrolments.change(connection, world.node.id, sealed=True)
    enrolment.require_sealed(world.database, [world.node.id])


@pytest.mark.parametrize(
    ("contact", "words"),
    [
        (CONTACT | {"others": ["http://10.0.0.6:1"]}, "need TLS"),
        ({"url": CONTACT["url"]}, "a CA to pin"),
        (CONTACT | {"url": "https://127.0.0.1:1"}, "can't reach"),
        (CONTACT | {"url": "https://198.51.100.1:1"}, "the bridge's own addresses"),
        (CONTACT | {"ca": CA * 20}, "the limit is 15,000"),
    ],
)
def test_nothing_is_launched_that_could_not_come_home(world, contact, words):
    with pytest.raises(InputError, match=words):
        world.grant(contact=contact)


def test_the_largest_ca_fits_and_every_value_stays_text():
    odd = "https://a/$(touch x)'`id`"
    facts = BootFacts(
        "n" * 90, provider_of("azure"), "0" * 64, 2e9, (odd,) * 3, "A" * 8000, "h" * 100 + ":1"
    )
    script = boot_script(facts)
    assert len(script) <= MAX_SCRIPT_BYTES
    assert subprocess.run(["sh", "-n"], input=script, text=True).returncode == 0
    assignments = script.partition("\nPATH=")[0]
    shown = subprocess.check_output(["sh", "-c", f'{assignments}\necho "$SERVERS"'], text=True)
    assert shown.strip() == " ".join(facts.servers)


def test_the_list_has_the_server_engine_dns_pods_stores_and_additions():
    bridge = "{endpoint: 198.51.100.1, home: 10.0.0.0/24, dns: 10.0.0.2, pod_network: 10.8.0.0/16,"
    bridge += " allow: ['10.0.0.0/28:8472/udp'], internet: [pypi.example.org:443]}"
    endpoints = "{AWS_ENDPOINT_URL: 'http://10.0.0.8:9000', X_ENDPOINT: 'https://203.0.113.9'}"
    config = config_with(bridge, server=f"{{store: 's3://b', store_env: {endpoints}}}")
    reach = reach_of(config, [CONTACT["url"]])
    assert {tuple(opening.values()) for opening in reach["at_home"]} == {
        ("10.0.0.5", (8750, 8750), "tcp"),
        ("10.0.0.6", (6817, 6817), "tcp"),
        ("10.0.0.2/32", (53, 53), "tcp"),
        ("10.0.0.2/32", (53, 53), "udp"),
        ("10.8.0.0/16", None, "tcp"),
        ("10.0.0.8", (9000, 9000), "tcp"),
        ("10.0.0.0/28", (8472, 8472), "udp"),
    }
    hosts = {opening["host"] for opening in reach["internet"]}
    assert hosts == {"pypi.example.org", "203.0.113.9", "198.51.100.1"}


@pytest.mark.parametrize(
    ("bridge", "words"),
    [
        ("{endpoint: 'https://gw'}", "not a place"),
        ("{endpoint: 10.0.0.0/8}", "not one host"),
        ("{endpoint: gw, allow: ['nfs:0']}", "ports run from 1"),
        ("{endpoint: gw, allow: ['nfs; flush ruleset']}", "not a place"),
        ("{endpoint: gw, allow: ['10.0.0.256:1']}", "not an IPv4 network"),
        ("{endpoint: gw, home: 10.0.0.5/24}", "or 10.0.0.0/24"),
        ("{endpoint: gw, home: 10.251.1.0/24}", "Choose another `network`"),
        ("{endpoint: gw, network: 8.8.0.0/16}", "one private network"),
        ("{allow: ['nfs:2049']}", "List its networks"),
        ("{sources: 10.0.0.1}", "only for WireGuard"),
    ],
)
def test_a_bad_bridge_is_refused_with_its_key(bridge, words):
    with pytest.raises(InputError, match=f"bridge.*{re.escape(words)}"):
        config_with(bridge)


def test_health_names_each_fault_and_its_fix(world):
    def faults(config, contact=CONTACT, after_s=0):
        found = health(world.database, config, contact, world.clock.now() + after_s)
        assert all(finding.fix for finding in found if finding.level != "ok")
        return {(finding.check, finding.level) for finding in found if finding.level != "ok"}

    assert faults(config_with()) == {("bridge", "failure")}
    world.orders()
    assert faults(config_with()) == set()
    assert faults(config_with(), after_s=31) == {("bridge", "failure")}
    assert faults(config_with(slurm="{}")) == {("engine", "failure")}
    plain = {"url": "http://10.0.0.5:1"}
    assert faults(config_with("{}"), plain) == {("server", "failure"), ("list", "warning")}
    assert health(world.database, world.config, plain, 0) == []


@pytest.mark.parametrize(
    ("url", "problem"),
    [("http://10.0.0.5:8750", "unencrypted. Start"), ("https://127.0.0.1:8750", "can't reach")],
)
def test_over_the_operators_own_link_too_a_node_needs_tls_and_a_way_home(
    world, monkeypatch, url, problem
):
    for name in [variable for variable in os.environ if variable.startswith("AWS_ENDPOINT_URL")]:
        monkeypatch.delenv(name)
    with pytest.raises(InputError, match=problem):
        world.grant(config=config_with("{}"), contact=CONTACT | {"url": url})
    assert world.grant(config=config_with("{}"))


def joining(engine="kubernetes"):
    london = {"cloud": "aws", "region": "eu-west-2", "max_gpus": 8, "joins": "home"}
    pools = {"home": {"engine": engine}, "london": london}
    return Config.model_validate({"pools": pools, "bridge": {"endpoint": "198.51.100.1"}})


def test_a_gang_may_rent_nodes_that_join_kubernetes_over_wireguard():
    config, shape = joining(), Shape.of(Gpus(1, "A10G"), None, 8, 10**10, 10**11)
    offers = {"london": (Offer("london", "g5.2xlarge", "a", "on-demand", 1, shape, 0),)}
    spec = WorkloadSpec.model_validate({"run": "true", "gpus": 1, "name": "a", "nodes": 2})
    job = Submission("a", "a", next(iter(config.team_names)), spec, 0)
    assert eligibility_for(Fleet(config, {"home": ()}, offers), scheduling_class_of(job)).fits


def test_a_node_hears_only_of_its_own_teams_nodes_in_its_pool(world):
    config, first, second = joining(), world.node, world.restricted
    for node, key in zip((first, second), KEYS, strict=False):
        world.grant(node)
        world.enrol(node, node.id, key)
    assert neighbours.neighbours_of(world.database, config, first) == []
    with world.database.writing() as connection:
        enrolments.save_cloud_endpoint(connection, second.id, "10.0.1.7:4000")
        enrolments.save_cloud_endpoint(connection, "long-gone", "10.0.1.8:4000")
        assert enrolments.bridge_report(connection) is None
        enrolments.forget_gone(connection)
        assert enrolments.cloud_endpoints(connection).keys() == {second.id}
    assert neighbours.neighbours_of(world.database, config, first) == [
        {"key": KEYS[1], "address": world.row(second).address, "endpoint": "10.0.1.7:4000"}
    ]
    assert neighbours.neighbours_of(world.database, config, second) == []
    assert neighbours.neighbours_of(world.database, config, replace(first, team="other")) == []
    assert neighbours.neighbours_of(world.database, joining("slurm"), first) == []


@pytest.mark.parametrize("text", ["", "10.0.0.1", "10.0.0.1:0", "host:80", "10.0.0.1:80 remove"])
def test_an_endpoint_is_an_address_and_a_port(text):
    with pytest.raises(ValueError):
        neighbours.checked_endpoint(text)
