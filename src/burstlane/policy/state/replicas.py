"""Reading the replicas of a service or a worker. Each is a task with at most one attempt."""

from collections import defaultdict
from typing import NamedTuple

from burstlane.policy.state.cluster_state import ClusterState
from burstlane.policy.state.records import Attempt, Task, Workload
from burstlane.policy.state.replica_records import Scaling

# How long a replica has to stay up before it counts as evidence that its version works.
SOUND_AFTER_S = 10


class ReplicaStatus(NamedTuple):
    task: Task
    attempt: Attempt | None

    @property
    def ready(self) -> bool:
        return self.attempt is not None and self.attempt.ready_at is not None

    @property
    def leaving(self) -> bool:
        told = self.attempt is not None and (self.attempt.leaving or self.attempt.stop_reason)
        return bool(told) or self.task.retired_at is not None

    @property
    def market(self) -> str | None:
        return self.attempt.market if self.attempt else None

    @property
    def at_home(self) -> bool:
        """Or bound for it."""
        return self.task.role == "baseline" or self.market == "owned"

    def ready_for(self, seconds: float, now: float) -> bool:
        since = self.attempt.ready_at if self.attempt else None
        return since is not None and now - since >= seconds


def scaling_of(workload: Workload) -> Scaling:
    assert workload.scaling is not None
    return workload.scaling


def replicas_of(state: ClusterState, workload: Workload) -> list[ReplicaStatus]:
    attempts = {it.task: it for it in state.attempts_of.get(workload.job.id, {}).values()}
    return [ReplicaStatus(state.tasks[it], attempts.get(it)) for it in scaling_of(workload).tasks]


def staying(state: ClusterState, *versions: Workload) -> list[ReplicaStatus]:
    return [it for version in versions for it in replicas_of(state, version) if not it.leaving]


def families(state: ClusterState) -> dict[str, list[Workload]]:
    """The live versions of each service and worker, oldest first, by lineage."""
    found = defaultdict(list)
    for workload in sorted(state.standing.values(), key=lambda it: it.sequence):
        found[scaling_of(workload).lineage].append(workload)
    return found


def family_of(state: ClusterState, workload: Workload) -> list[Workload]:
    lineage = scaling_of(workload).lineage
    found = (it for it in state.standing.values() if scaling_of(it).lineage == lineage)
    return sorted(found, key=lambda it: it.sequence)


def in_force(family: list[Workload]) -> list[Workload]:
    """Less those that are ending, or wait for an earlier stage. The last one's file rules."""
    return [it for it in family if scaling_of(it).ending is None and not it.blocked_on]


def head_count(state: ClusterState, family: list[Workload]) -> tuple[int, int]:
    """How many are ready, and how many are on their way. One that has no place is neither."""
    ours, own = staying(state, *family), scaling_of((in_force(family) or family)[-1]).own or ()
    ready = sum(it.ready for it in ours) + sum(it.healthy is True for it in own)
    coming = sum(bool(it.attempt) and not it.ready for it in ours)
    return ready, coming + sum(it.healthy is None for it in own)
