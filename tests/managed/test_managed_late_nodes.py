"""These tests check which nodes are booked to a withdrawn claim, and for how long."""

import time
from dataclasses import replace
from unittest.mock import Mock

import pytest

from burstlane.engines.kubernetes import marks
from burstlane.engines.kubernetes.objects import PodResources
from burstlane.managed import cloud, lifetimes
from burstlane.managed.holdings import ClusterNode, Holdings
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


def node(age_s, **labels):
    return ClusterNode(replace(NODE, labels=NODE.labels | labels), "uid", time.time() - age_s)


def cluster_with(nodes, answers=("TriggeredScaleUp",), about=("a", "b")):
    events = [
        {"reason": reason, "involvedObject": {"name": f"{name}-x7k2p"}, "lastTimestamp": ago(9 - n)}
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
    [{"answers": ()}, {"answers": ("TriggeredScaleUp", "FailedScaleUp")}, {"about": ("b",)}],
)
def test_no_node_is_booked_that_the_autoscaler_did_not_agree_to_bring(said):
    (record,) = records(cluster_with([node(100)], **said), withdrawn())
    assert (record.host, record.is_awaited) == (None, False)


def test_a_node_that_comes_long_afterwards_is_somebody_elses():
    member = withdrawn(claimed_s=AWAITED_S + 900, withdrawn_s=AWAITED_S + 300)
    (record,) = records(cluster_with([node(100)]), member)
    assert (record.host, record.is_awaited) == (None, False)


@pytest.mark.parametrize(("pod_age_s", "booked_s"), [(150, 0), (50, 60)])
def test_a_late_node_is_booked_until_others_take_it_and_not_at_all_if_they_waited_for_it(
    pod_age_s, booked_s, monkeypatch
):
    monkeypatch.setattr(lifetimes, "_LOOK_FOR_OTHERS_S", 0)
    cluster = cluster_with([late := node(100)])
    theirs = replace(holding("c", pod_age_s).claim_pod, owner=None, requests=PodResources(1))
    cluster.arrivals_on = lambda _: {late.created_at + 60: [theirs]}
    held = with_late_nodes(POOL, cluster, {"a": withdrawn()})
    machine = lifetimes.Lifetimes(POOL, cluster, "ours").machine(held["a"], held, cluster.nodes())
    assert machine.ended_at - machine.started_at == pytest.approx(booked_s)


def test_an_ended_claim_is_kept_while_its_node_could_pass_for_a_late_one(tmp_path, monkeypatch):
    monkeypatch.setattr(cloud, "_ENDED_KEPT_S", -1)
    cluster = cluster_with([node(100)])
    held = {
        "a": withdrawn(),
        "b": with_record(holding("b", 200, listed_s=100, bound_s=50), ended_at=time.time()),
        "c": with_record(holding("c", 2000, 1900, 1900), host_uid="old", ended_at=time.time()),
    }
    cluster.read = held.copy
    monkeypatch.setattr(cloud, "Holdings", lambda *_: cluster)
    cloud.ManagedCloud("cloud", config_with(cloud=GKE), tmp_path, "0").machines()
    assert [call.args[0].rpartition("/")[2] for call in cluster.api.delete.mock_calls] == ["c"]
