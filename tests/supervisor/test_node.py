"""The node's supervisor, between stand-ins for the server and for a cloud's metadata service."""

import json
import time

import pytest

from burstlane.supervisor.node import NodeSupervisor
from burstlane.system.json_files import read_json
from tests.support.metadata import metadata_service, orders_on

NOTICES = {
    "/latest/api/token": "token",
    "/latest/meta-data/spot/instance-action": '{"action": "terminate", "time": "soon"}',
    "/computeMetadata/v1/instance/preempted": "TRUE",
    "/metadata/instance/compute/name": "n1",
    "/metadata/scheduledevents": json.dumps(
        {"Events": [{"EventType": "Preempt", "Resources": ["n1"], "NotBefore": "soon"}]}
    ),
}


def supervisor_of(folder, url, lease_s, *more):
    contact = {"url": url, "token": "t", "address_file": None}
    boot = {"node": "n1", "contact": contact, "attempts_dir": str(folder), "join": ""}
    return NodeSupervisor(boot | {"lease_end": time.time() + lease_s, "drain_s": 100}, *more)


def answer(method, path, headers):
    if path == "/v1/nodes/n1/sync":
        return 200, json.dumps({"lease_end": 4e9, "drain_s": 100, "seal": True})
    return 200, NOTICES[path.partition("?")[0]]


@pytest.mark.parametrize(("cloud", "notice_s"), [("aws", 120), ("gcp", 30), ("azure", 30)])
def test_a_clouds_notice_drains_the_node_within_that_notice(cloud, notice_s, tmp_path):
    heard = []
    with metadata_service(answer) as url:
        supervisor = supervisor_of(tmp_path, url, 3600, heard.append)
        supervisor.watch(orders_on(cloud), url, pytest.fail)
        assert supervisor.run() == "reclaimed"
    reason, grace_s = read_json(tmp_path / "draining")
    assert reason == "reclaimed" and 0 < grace_s < notice_s
    assert heard[0] == {"lease_end": 4e9, "drain_s": 100, "seal": True}


def test_with_no_server_the_drain_leaves_time_to_delete_the_machine(tmp_path):
    with metadata_service(lambda *_: None) as url:
        assert supervisor_of(tmp_path, url, 100, print, 0.5).run() == "lease"
    assert 0 < read_json(tmp_path / "draining")[1] < 50
