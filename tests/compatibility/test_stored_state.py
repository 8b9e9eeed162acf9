"""A database with a fact on every topic, as each release wrote it, opens whole in this one."""

import json
import tarfile

import pytest

from burstlane.clouds.cloud import Machine
from burstlane.db import queries
from burstlane.db.backup import restore_backup
from burstlane.db.codec import encode_fact
from burstlane.db.location import locate
from burstlane.model.app_folder import AppFolder
from burstlane.policy.state.topics import BY_STORED_NAME
from tests.compatibility.storing_state import CONFIG, STORED_STATES, what_users_see
from tests.compatibility.test_stored import holds
from tests.support.clusters import ClusterSimulation
from tests.support.policy import HOUR


@pytest.fixture(params=sorted(STORED_STATES.glob("*.tar.xz")), ids=lambda path: path.name)
def expected(request, tmp_path):
    with tarfile.open(request.param) as tar:
        tar.extraction_filter = getattr(tarfile, "data_filter", None)  # Since Python 3.11.4
        tar.extractall(tmp_path)
    return json.loads((tmp_path / "expected.json").read_text())


class Reopened(ClusterSimulation):
    """The installation at the moment when it was stored."""

    def __init__(self, folder, expected):
        self._elapsed = expected["elapsed"]
        super().__init__(folder, **CONFIG)

    def connect(self):
        self.clock.elapsed = self._elapsed
        return super().connect()


def stored_facts(world):
    """Return each topic's facts as JSON, once they have been read as the type that it declares."""
    found = {}
    with world.database.reading() as connection:
        for name, topic in BY_STORED_NAME.items():
            values = queries.facts_on(connection, topic)
            found[name] = {
                key: json.loads(encode_fact(topic, value)) for key, value in values.items()
            }
    return found


def test_the_first_release_left_a_fact_on_each_of_its_topics():
    with tarfile.open(STORED_STATES / "0.1.0.tar.xz") as tar:
        facts = json.load(tar.extractfile("./expected.json"))["facts"]
    assert len(facts) == 31 and all(facts.values())


def test_every_fact_and_record_is_read_back(expected, tmp_path):
    world = Reopened(tmp_path, expected)
    state = world.controller.state

    assert holds(stored_facts(world), expected["facts"])
    # What a reload forgets, such as refusals, is forgotten at a start too.
    kept = expected["facts"].keys() - {"set_aside", "join_failures", "spot_alerts"}
    for topic in kept:
        declared = BY_STORED_NAME[topic]
        in_memory = {
            key: json.loads(encode_fact(declared, value))
            for key, value in state.facts[declared].values.items()
        }
        assert holds(in_memory, expected["facts"][topic]), topic
    assert sorted(state.nodes) == sorted(expected["nodes"])
    assert state.tickets["queued.0"].request.slots[0].devices == (0,)
    assert [node.shape.gpus for node in state.fleet.owned["home"]] == [2]
    assert state.fleet.places["s3://bucket"].country == "GB"
    zones = state.spot.market("london").zones.values()
    assert sum(zone.total.interruptions for zone in zones) == 12
    assert holds(what_users_see(world), expected["seen"])
    assert world.booked() == expected["booked"]


def test_its_rented_nodes_keep_their_work_and_its_unread_events_are_applied(expected, tmp_path):
    world = Reopened(tmp_path, expected)
    [steady] = world.controller.state.attempts.of_workload("steady")
    node = world.controller.state.nodes[steady.slots[0].node]
    lease_end = node.lease_end
    world.cloud.vms[node.id] = Machine(
        node.id, node.id, node.tags, node.offer.price, node.rented_at
    )
    world.cloud.offers_of[node.id] = node.offer.key

    world.run(HOUR, tick=300)

    assert world.workload("stuck").state == "cancelled"
    assert [attempt.phase for attempt in world.attempts("steady")] == ["running"]
    assert world.controller.state.nodes[node.id].lease_end > lease_end
    assert world.booked() > expected["booked"]
    assert holds(what_users_see(world)[0], expected["seen"][0])  # The closed month stands.


def test_its_backup_loads(expected, tmp_path):
    restore_backup(locate(AppFolder(str(tmp_path))), tmp_path / "backup.jsonl.gz", replace=True)
    world = Reopened(tmp_path, expected)

    del expected["facts"]["counters"]  # A restore skips ahead, so that no name is used twice.
    assert holds(stored_facts(world), expected["facts"])
    assert holds(what_users_see(world), expected["seen"])
