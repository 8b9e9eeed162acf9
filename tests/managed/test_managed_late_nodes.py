"""These tests check which nodes are booked to a claim that needs them no more, and for how long."""

import json
import time
from dataclasses import replace
from unittest.mock import Mock

import pytest

from burstlane.engines.kubernetes import marks
from burstlane.engines.kubernetes.objects import PodResources
from burstlane.managed import claims, cloud, lifetimes
from burstlane.managed.claims import Claim, ClaimRecord
from burstlane.managed.holdings import ClusterNode, Holding, Holdings
from burstlane.managed.late_nodes import AWAITED_S, with_late_nodes
from tests.managed.test_managed_launches import NODE, POOL, ago, holding
from tests.managed.test_managed_pools import GKE, config_with


def withdrawn(name="a", claimed_s=900, withdrawn_s=300):
    member, at = holding(name, claimed_s), time.time() - withdrawn_s
    ended = {"released_at": at, "ended_at": at, "is_awaited": True, "disk_price": 2}
    return with_record(member, **ended)


def with_record(member, **changes):
    claim = replace(member.claim, record=replace(member.claim.record, **changes))
    return replace(member, claim=claim)


def node(age_s, uid="uid", **labels):
    listed = replace(NODE, name="a" if uid == "uid" else uid, labels=NODE.labels | labels)
    return ClusterNode(listed, uid, time.time() - age_s)


def cluster_with(nodes, answers=("TriggeredScaleUp",), about=("a", "b"), message=""):
    events = [
        {"reason": reason, "involvedObject": {"name": f"{name}-x7k2p"}, "lastTimestamp": ago(9 - n)}
        | {"message": message}
        for n, reason in enumerate(answers)
        for name in about
    ]
    cluster = Holdings(POOL, marks.Marks("0", "cloud"))
    cluster.api = Mock(items=lambda path, _: events if "events" in path else [])
    cluster.nodes = lambda: {found.node.name: found for found in nodes}
    return cluster


def records(cluster, *members):
    held = {member.claim.record.node: member for member in members}
    return [member.claim.record for member in with_late_nodes(POOL, cluster, held).values()]


def test_a_node_that_came_and_went_between_two_looks_is_booked_for_its_life():
    cluster, late = cluster_with([]), node(100)
    cluster._note_deletion(late)
    held = with_late_nodes(POOL, cluster, {"a": withdrawn()})
    machine = lifetimes.Lifetimes(POOL, cluster, "ours").machine(held["a"], held, {})
    assert (machine.came_late, machine.price) == (True, 9)
    assert (machine.started_at, machine.ended_at) == (late.created_at, cluster.deleted_at("uid"))


def test_one_node_goes_to_the_oldest_of_the_withdrawn_claims():
    found = records(cluster_with([node(100)]), withdrawn("b", 800), withdrawn("a", 900))
    assert [(one.host, one.is_awaited) for one in found] == [(None, True), ("a", False)]


@pytest.mark.parametrize(
    ("age_s", "labels", "others"),
    [
        (1000, {}, []),
        (100, {"cloud.google.com/gke-spot": "false"}, []),
        (100, {}, [holding("b", 200)]),
        (100, {}, [holding("b", 200, listed_s=100, bound_s=50)]),
    ],
    ids=["older than the claim", "another market", "a claim waits for it", "a claim has it"],
)
def test_a_claim_goes_on_waiting_past_a_node_that_is_not_its_own(age_s, labels, others):
    record, *_ = records(cluster_with([node(age_s, **labels)]), withdrawn(), *others)
    assert (record.host, record.is_awaited) == (None, True)


@pytest.mark.parametrize(
    "said",
    [
        {"answers": ()},
        {"answers": ("TriggeredScaleUp", "FailedScaleUp")},
        {"about": ("b",)},
        {"message": "Pod should schedule on: nodeclaim/gpu-x7, node/another"},
    ],
)
def test_no_node_is_booked_that_the_autoscaler_did_not_agree_to_bring(said):
    (record,) = records(cluster_with([node(100)], **said), withdrawn())
    assert (record.host, record.is_awaited) == (None, False)


def test_a_node_that_comes_long_afterwards_is_somebody_elses():
    member = withdrawn(claimed_s=AWAITED_S + 900, withdrawn_s=AWAITED_S + 300)
    (record,) = records(cluster_with([node(100)]), member)
    assert (record.host, record.is_awaited) == (None, False)


def written(cluster, job):
    """Return the holdings that the latest change to a claim's Job has recorded."""
    annotations = cluster.api.patch.call_args.args[1]["metadata"]["annotations"]
    found = (ClaimRecord(**json.loads(text)) for text in annotations.values())
    return {record.node: Holding(Claim(job, record)) for record in found}


def taken_by_others(cluster, pod_age_s, monkeypatch, phase="Running"):
    """Return the late node as a machine, once somebody else's pod has come to it after 60 s."""
    monkeypatch.setattr(lifetimes, "_LOOK_FOR_OTHERS_S", 0)
    pod = holding("c", pod_age_s).claim_pod
    theirs = replace(pod, owner=None, requests=PodResources(1), phase=phase)
    cluster.arrivals_on = lambda _: {cluster.nodes()["a"].created_at + 60: [theirs]}
    held = with_late_nodes(POOL, cluster, {"a": withdrawn()})
    return lifetimes.Lifetimes(POOL, cluster, "ours").machine(held["a"], held, cluster.nodes())


def test_a_late_node_is_booked_until_others_take_it(monkeypatch):
    machine = taken_by_others(cluster_with([node(100)]), 50, monkeypatch)
    assert machine.ended_at - machine.started_at == pytest.approx(60)


@pytest.mark.parametrize("phase", ["Running", "Succeeded"])
def test_a_node_that_others_waited_for_is_not_booked_and_the_next_one_is(phase, monkeypatch):
    cluster = cluster_with([node(100), ours := node(90, "next")])
    machine = taken_by_others(cluster, 150, monkeypatch, phase)
    assert (machine.came_late, machine.price) == (False, 0)
    (record,) = records(cluster, *written(cluster, withdrawn().claim.job).values())
    assert (record.host, record.started_at) == ("next", ours.created_at)


def placed_on(host, cluster):
    """Return the holdings of a claim that waited for 200 s, and got this node 100 s ago."""
    member = holding("a", 300)
    cluster.node_now = lambda name: host if name == "a" else None
    cluster.place(member.claim, holding("a", 300, 0, bound_s=100).claim_pod, {"a": member})
    return written(cluster, member.claim.job)


def test_the_node_that_was_ordered_for_a_claim_which_got_another_is_booked_once():
    cluster = cluster_with([freed := node(5000), ordered := node(80, "ordered"), node(70, "third")])
    held = with_late_nodes(POOL, cluster, placed_on(freed, cluster))
    assert with_late_nodes(POOL, cluster, held) == held
    assert [one.claim.record.host for one in held.values()] == ["a", "ordered"]

    cluster._note_deletion(ordered)
    cluster.api.patch.reset_mock()
    machine = lifetimes.Lifetimes(POOL, cluster, "ours").machine(held["a-surplus"], held, {})
    assert (machine.id, machine.came_late, machine.price) == ("a-surplus", True, 7)
    assert (machine.started_at, machine.ended_at) == (
        ordered.created_at,
        cluster.deleted_at("ordered"),
    )
    # Its end leaves the claim's pod, and the record of the node that is in use, as they are.
    ((_, changes),) = (call.args for call in cluster.api.patch.mock_calls)
    assert list(changes["metadata"]["annotations"]) == [claims.SURPLUS]


@pytest.mark.parametrize(
    ("age_s", "answers"),
    [(150, ["TriggeredScaleUp"]), (5000, [])],
    ids=["its own node came", "none was ordered"],
)
def test_a_claim_has_no_second_node_unless_one_is_due(age_s, answers):
    cluster = cluster_with([host := node(age_s), node(80, "theirs")], answers)
    found = records(cluster, *placed_on(host, cluster).values())
    assert [record.host for record in found if record.host or record.is_awaited] == ["a"]


def deleted_claims(cluster, held, folder, monkeypatch):
    monkeypatch.setattr(cloud, "_ENDED_KEPT_S", -1)
    cluster.read = held.copy
    monkeypatch.setattr(cloud, "Holdings", lambda *_: cluster)
    cloud.ManagedCloud("cloud", config_with(cloud=GKE), folder, "0").machines()
    return [call.args[0].rpartition("/")[2] for call in cluster.api.delete.mock_calls]


@pytest.mark.parametrize(
    ("ended", "awaited", "deleted"), [(True, True, []), (False, False, []), (True, False, ["a"])]
)
def test_a_claim_is_kept_until_both_its_records_are_done_with(
    ended, awaited, deleted, tmp_path, monkeypatch
):
    cluster = cluster_with([host := node(5000)])
    held = placed_on(host, cluster)
    held["a"] = with_record(held["a"], ended_at=time.time() if ended else None)
    held["a-surplus"] = with_record(held["a-surplus"], is_awaited=awaited)
    assert deleted_claims(cluster, held, tmp_path, monkeypatch) == deleted


def test_an_ended_claim_is_kept_while_its_node_could_pass_for_a_late_one(tmp_path, monkeypatch):
    cluster = cluster_with([node(100)])
    held = {
        "a": withdrawn(),
        "b": with_record(holding("b", 200, listed_s=100, bound_s=50), ended_at=time.time()),
        "c": with_record(holding("c", 2000, 1900, 1900), host_uid="old", ended_at=time.time()),
    }
    assert deleted_claims(cluster, held, tmp_path, monkeypatch) == ["c"]
