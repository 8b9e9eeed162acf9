"""These tests check how long a launch waits, against a cluster's objects at set times."""

import json
import time
from dataclasses import replace
from datetime import UTC, datetime
from types import SimpleNamespace
from unittest.mock import Mock, create_autospec

import pytest

from burstlane.clouds.cloud import LaunchRefusedError
from burstlane.clouds.gangs import LaunchPendingError
from burstlane.engines.kubernetes import marks
from burstlane.engines.kubernetes.objects import read_job, read_node, read_pod
from burstlane.managed.claims import RECORD, Claim, ClaimRecord, holds_node_s
from burstlane.managed.holdings import ClusterNode, Holding, Holdings
from burstlane.managed.launches import GangLaunch
from burstlane.managed.lifetimes import Lifetimes
from burstlane.managed.node_jobs import NodeJobs
from tests.managed.test_managed_pools import GKE, ZONE, config_with

POOL = config_with(cloud=GKE).pools["cloud"]
PINS = POOL.pins("g2-standard-8", "spot", "any")
GPU = "nvidia.com/gpu"
NODE = read_node({"metadata": {"name": "a", "labels": PINS | {ZONE: "europe-west2-a"}}}, GPU)


def ago(seconds):
    return f"{datetime.fromtimestamp(time.time() - seconds, UTC):%Y-%m-%dT%H:%M:%SZ}"


def holding(name, claimed_s, listed_s=None, bound_s=None):
    """Return a claim whose Job, Node and pod's binding are that many seconds old."""
    metadata = {"name": name, "namespace": "n", "uid": name, "creationTimestamp": ago(claimed_s)}
    metadata["labels"] = {marks.OWNER: "ours"}
    spec, status, placed = {"containers": [{"name": "main"}]}, {"phase": "Pending"}, {}
    if bound_s is not None:
        spec["nodeName"] = name
        status["conditions"] = [
            {"type": "PodScheduled", "status": "True", "lastTransitionTime": ago(bound_s)}
        ]
        placed = {"host": name, "host_uid": "uid", "started_at": time.time() - listed_s}
    record = ClaimRecord(name, {}, "spot", 7, PINS, [1, 8000, 0, 0], 2e9, 40, **placed)
    pod = read_pod({"metadata": metadata, "spec": spec, "status": status}, GPU)
    return Holding(Claim(read_job({"metadata": metadata, "spec": {}}), record), pod)


def advance(gang, *answers, wanted=True):
    """Try the launch once. `answers` are the reasons of the autoscaler's events, oldest first."""
    held = {member.claim.record.node: member for member in gang}
    cluster = create_autospec(Holdings, instance=True)
    cluster.read.return_value = held
    cluster.node_now.return_value = ClusterNode(NODE, "uid", 0)
    cluster.release.side_effect = lambda member, **_: member.claim
    cluster.events_about.return_value = [
        {"reason": reason, "message": "", "metadata": {"creationTimestamp": ago(60 - index)}}
        for index, reason in enumerate(answers)
    ]
    lease_end = time.time() + 3600 if wanted else 0
    boots = [{"node": name, "lease_end": lease_end, "drain_s": 40} for name in held]
    GangLaunch(SimpleNamespace(boots=boots, tags={"team": "a"}), POOL, cluster, None).advance(held)


def test_a_gangs_wait_leaves_out_the_time_in_which_its_first_node_installs_its_driver():
    with pytest.raises(LaunchPendingError):
        advance([holding("a", 400, listed_s=300, bound_s=2), holding("b", 400)])
    with pytest.raises(LaunchRefusedError, match="only 1 of the gang's 2 nodes came in 3m"):
        advance([holding("a", 500, listed_s=400, bound_s=190), holding("b", 500)])


def test_an_unwanted_node_that_is_on_its_way_is_awaited_and_booked():
    with pytest.raises(LaunchPendingError):
        advance([holding("a", 70)], "TriggeredScaleUp", wanted=False)
    with pytest.raises(LaunchRefusedError, match="no longer needs it") as refusal:
        advance([holding("a", 200, listed_s=90, bound_s=1)], "TriggeredScaleUp", wanted=False)
    (machine,) = refusal.value.undone
    assert machine.price == 7
    assert machine.started_at == pytest.approx(time.time() - 90, abs=30)


@pytest.mark.parametrize(
    ("ages", "answers"),
    [
        ([(70,)], []),
        ([(70,)], ["TriggeredScaleUp", "FailedScaleUp"]),
        ([(550,)], ["TriggeredScaleUp"]),
        ([(400, 300, 190), (400,)], ["TriggeredScaleUp"]),
    ],
)
def test_an_unwanted_claim_is_withdrawn_when_no_node_is_due(ages, answers):
    gang = [holding(name, *age) for name, age in zip("ab", ages, strict=False)]
    with pytest.raises(LaunchRefusedError, match="no longer needs it") as refusal:
        advance(gang, *answers, wanted=False)
    assert refusal.value.cause == "expired"


def test_a_node_that_came_and_went_while_the_server_was_away_is_booked():
    claim, hold_s = holding("a", 9000).claim, holds_node_s(POOL)
    made = NodeJobs(POOL, marks.Marks("0", "cloud")).claim(claim.record, ("a",))
    assert f"sleep {hold_s} " in made["spec"]["template"]["spec"]["containers"][0]["command"][-1]
    complete = {"type": "Complete", "status": "True", "lastTransitionTime": ago(7000)}
    job = replace(claim.job, status={"conditions": [complete]})
    held = {"a": Holding(Claim(job, claim.record))}

    def store(_path, changes):
        record = ClaimRecord(**json.loads(changes["metadata"]["annotations"][RECORD]))
        held["a"] = Holding(Claim(job, record))

    cluster = Holdings(POOL, marks.Marks("0", "cloud"))
    cluster.api, cluster.read = Mock(patch=store, items=lambda *_: []), held.copy
    boots = [{"node": "a", "lease_end": time.time() - 5400, "drain_s": 40}]
    launch = GangLaunch(SimpleNamespace(boots=boots, tags={"team": "a"}), POOL, cluster, None)
    with pytest.raises(LaunchRefusedError, match="while the server was away") as refusal:
        launch.advance(cluster.read())

    assert [machine.price for machine in refusal.value.undone] == [7]
    machine = Lifetimes(POOL, cluster, "ours").machine(held["a"], held, {})
    assert machine.ended_at - machine.started_at == hold_s + 600


def test_a_node_whose_claim_has_failed_is_still_lost_with_its_link():
    claim = holding("a", 500, listed_s=400, bound_s=300).claim
    failed = {"type": "Failed", "status": "True", "reason": "BackoffLimitExceeded"}
    member = Holding(Claim(replace(claim.job, status={"conditions": [failed]}), claim.record))
    nodes = {"a": ClusterNode(NODE, "uid", 0)}
    assert Lifetimes(POOL, None, "ours").machine(member, {"a": member}, nodes).leaving == "lost"
