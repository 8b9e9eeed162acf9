"""These tests cover what a pod's status is taken to mean, and whose fault that is."""

import pytest

from burstlane.engines.engine import Run
from burstlane.engines.kubernetes import cluster
from burstlane.engines.kubernetes.cluster import Stopwatches
from burstlane.engines.kubernetes.outcomes import Outcomes
from burstlane.model.survey import MemberState
from tests.support.kubernetes_objects import conditions, config, job, node, pod, snapshot


class Looks:
    """This class makes surveys of one run, on a clock that the test moves."""

    def __init__(self, monkeypatch):
        self.now, self.warning, self.stopwatches = 0, "", Stopwatches()
        monkeypatch.setattr(cluster, "time", self)

    def monotonic(self):
        return self.now

    def at(self, now, *pods, nodes=None, size=1, pinned=(), of=None):
        self.now = now
        self.stopwatches.next_look()
        seen = snapshot([node("a")] if nodes is None else nodes, pods)
        settings = config().pools["home"].kubernetes
        outcomes = Outcomes(seen, settings, self.stopwatches, lambda _: self.warning)
        states = outcomes.of_run(Run("k", "default", size, pinned), of or job(), pods)
        return states if size > 1 else states[0]


@pytest.fixture
def looks(monkeypatch):
    return Looks(monkeypatch)


def ours(status=None, **more):
    return pod(run="k", status=status, **more)


def exited(code, how="Error", words="", name="main", **status):
    end = {"exitCode": code, "reason": how, "message": words}
    containers = [{"name": name, "state": {"terminated": end}}]
    return {"phase": "Failed" if code else "Succeeded", "containerStatuses": containers} | status


def after_its_copier(code, began):
    """Return a pod whose command could not be started at second 5, beside an ordinary copier."""
    status = exited(128, "StartError", "no such file")
    status["containerStatuses"] += exited(code, words="full", name="supervisor")[
        "containerStatuses"
    ]
    main, copier = (one["state"]["terminated"] for one in status["containerStatuses"])
    main["finishedAt"], copier["startedAt"] = (f"2026-01-01T00:00:0{at}Z" for at in (5, began))
    return status


def waiting(reason, message=""):
    state = {"waiting": {"reason": reason, "message": message}}
    return {"phase": "Pending", "containerStatuses": [{"image": "x:1", "state": state}]}


def unschedulable(message):
    scheduled = {"type": "PodScheduled", "status": "False", "message": message}
    return {"phase": "Pending", "conditions": [scheduled]}


@pytest.mark.parametrize(
    ("status", "code", "error"),
    [
        (exited(0), 0, ""),
        (exited(3), 3, ""),
        (exited(137, "OOMKilled"), 137, "out of memory"),
        (exited(1, words="Traceback\nOSError: full\n"), 1, "OSError: full"),
        (exited(128, "StartError", "exec format error"), None, "could not start: exec format"),
        (exited(1, name="supervisor", words="no space"), None, "not copied: no space"),
        (after_its_copier(1, began=4), None, "not copied: full"),
        (after_its_copier(0, began=5), None, "could not start: no such file"),
        (exited(137, reason="Evicted", message="usage exceeds the total limit"), None, "of disk"),
        (waiting("InvalidImageName", "bad reference"), None, "bad image 'x:1': bad reference"),
        (waiting("ErrImagePull", "x:1: not found"), None, "bad image"),
    ],
)
def test_the_users_failure_is_told_and_not_restarted(looks, status, code, error):
    state = looks.at(0, ours(status))
    assert (state.state, state.stopped, state.code) == ("ended", None, code)
    assert error in state.error if error else state.error is None


@pytest.mark.parametrize(
    ("status", "stopped"),
    [
        (exited(137, reason="Evicted", message="The node was low on memory"), "preempted"),
        (exited(1, conditions=conditions(DisruptionTarget=True)), "preempted"),
        (exited(143, words="burstlane: nothing was run"), "preempted"),
        (exited(137, reason="Terminated"), "lost"),
        (exited(255, "Unknown"), "lost"),
        (after_its_copier(0, began=9), "lost"),
        (exited(137, "ContainerStatusUnknown"), "lost"),
        ({"phase": "Failed", "reason": "UnexpectedAdmissionError"}, "lost"),
    ],
)
def test_the_nodes_failure_restarts(looks, status, stopped):
    assert looks.at(0, ours(status)) == MemberState("ended", "a", stopped=stopped)


def test_a_pod_that_is_being_deleted_runs_until_it_has_ended(looks):
    assert looks.at(0, ours(deleting=True)).state == "running"
    assert looks.at(1, ours(exited(137), deleting=True)).stopped == "preempted"


def test_a_registry_outage_is_waited_for_but_not_for_ever(looks):
    assert looks.at(0, ours(waiting("ErrImagePull", "i/o timeout"))).state == "running"
    assert looks.at(299, ours(waiting("ImagePullBackOff"))).state == "running"
    assert "bad image" in looks.at(300, ours(waiting("ImagePullBackOff"))).error


def test_a_slow_download_is_no_failure_but_a_volume_that_never_mounts_is(looks):
    status = waiting("ContainerCreating")
    stuck = ours(status | {"conditions": conditions(PodReadyToStartContainers=False)})
    looks.at(0, stuck)
    assert looks.at(3000, stuck).state == "running"
    looks.warning = "MountVolume.SetUp failed"
    assert "MountVolume" in looks.at(3001, stuck).error


def test_a_claim_that_never_appears_fails_the_attempt(looks):
    stuck = ours(unschedulable('0/2 nodes: persistentvolumeclaim "data" not found.'), on=None)
    assert looks.at(0, stuck).state == "queued"
    assert "Create it in burstlane-default" in looks.at(300, stuck).error


def test_a_node_is_given_up_only_after_being_seen_down_for_the_timeout(looks):
    down = [node("a", ready=False)]
    assert looks.at(0, ours(), nodes=down).state == "running"
    looks.stopwatches.next_look()  # A survey that failed.
    assert looks.at(600, ours(), nodes=down).state == "running"
    assert looks.at(659, ours(), nodes=down).state == "running"
    assert looks.at(660, ours(), nodes=down) == MemberState("ended", "a", stopped="lost")


def test_half_a_gang_does_not_hold_its_nodes_for_ever(looks):
    pods = ours(), ours(unschedulable("full"), on=None, rank=1)
    assert [member.state for member in looks.at(0, *pods, size=2)] == ["running", "queued"]
    assert [member.stopped for member in looks.at(900, *pods, size=2)] == [None, "preempted"]


def test_peers_ended_by_the_job_controller_do_not_hide_the_users_failure(looks):
    failed = job(status={"conditions": conditions(FailureTarget=True)})
    first, second = looks.at(0, ours(exited(137, "OOMKilled"), rank=1), size=2, of=failed)
    assert (first.stopped, second.code) == ("peer", 137)


def test_rented_nodes_go_by_burstlanes_names_and_are_not_waited_for_once_gone(looks):
    rented = [node("ip-10-0-0-9", {"burstlane/node": "London-1"})]
    running = looks.at(0, ours(on="ip-10-0-0-9"), nodes=rented, pinned=("London-1",))
    assert running == MemberState("running", "London-1")
    assert looks.at(1, ours(unschedulable(""), on=None), pinned=("London-1",)).stopped == "lost"
