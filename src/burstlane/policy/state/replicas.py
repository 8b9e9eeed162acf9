"""Reads the replicas of services and workers. A replica is a task with at most one attempt.

Each submission of a service or a worker is a version. The live versions of one are its family.
"""

from collections import defaultdict
from typing import NamedTuple

from burstlane.policy.state.records import Attempt, Task, Workload
from burstlane.policy.state.replica_records import Scaling
from burstlane.policy.state.view import StateView

# How long a replica has to stay up before it counts as evidence that its version works.
STABLE_AFTER_S = 10


class ReplicaStatus(NamedTuple):
    """A replica's task, with its attempt if it has been placed."""

    task: Task
    attempt: Attempt | None

    @property
    def ready(self) -> bool:
        return self.attempt is not None and self.attempt.ready_at is not None

    @property
    def leaving(self) -> bool:
        """Return whether it is being removed, has to stop, or has said that it is shutting down."""
        told = self.attempt is not None and (self.attempt.leaving or self.attempt.stop_reason)
        return bool(told) or self.task.retired_at is not None

    @property
    def market(self) -> str | None:
        return self.attempt.market if self.attempt else None

    @property
    def at_home(self) -> bool:
        """Return whether it runs on owned nodes, or waits for them and may go nowhere else."""
        return self.task.role == "baseline" or self.market == "owned"

    def ready_for(self, seconds: float, now: float) -> bool:
        """Return whether it has been ready for at least this long."""
        since = self.attempt.ready_at if self.attempt else None
        return since is not None and now - since >= seconds


def scaling_of(workload: Workload) -> Scaling:
    """Return the scaling of a workload that is known to be long-running."""
    assert workload.scaling is not None
    return workload.scaling


def replicas_of(state: StateView, workload: Workload) -> list[ReplicaStatus]:
    """Return all replicas of one version, including those that are leaving."""
    attempts = {attempt.task: attempt for attempt in state.attempts.of_workload(workload.job.id)}
    return [
        ReplicaStatus(state.tasks[name], attempts.get(name)) for name in scaling_of(workload).tasks
    ]


def staying(state: StateView, *versions: Workload) -> list[ReplicaStatus]:
    """Return the replicas of these versions that are not leaving."""
    return [
        replica
        for version in versions
        for replica in replicas_of(state, version)
        if not replica.leaving
    ]


def scaled_replicas(state: StateView, version: Workload) -> list[ReplicaStatus]:
    """Return the staying replicas that come and go with the load, which a warm one does not."""
    return [replica for replica in staying(state, version) if replica.task.role != "warm"]


def families(state: StateView) -> dict[str, list[Workload]]:
    """Return the live versions of each service and worker, oldest first, by lineage."""
    by_lineage = defaultdict(list)
    for version in sorted(state.workloads.long_running.values(), key=_sequence):
        by_lineage[scaling_of(version).lineage].append(version)
    return by_lineage


def family_of(state: StateView, workload: Workload) -> list[Workload]:
    """Return the live versions of this service or worker, oldest first."""
    lineage, versions = scaling_of(workload).lineage, state.workloads.long_running.values()
    family = [version for version in versions if scaling_of(version).lineage == lineage]
    return sorted(family, key=_sequence)


def in_force(family: list[Workload]) -> list[Workload]:
    """Return the versions that are not ending and do not wait for an earlier stage.

    The last of them is the head, whose file sets the rules for the whole family.
    """
    return [
        version
        for version in family
        if scaling_of(version).ending is None and not version.blocked_on
    ]


def head_count(state: StateView, family: list[Workload]) -> tuple[int, int]:
    """Return how many replicas are ready and how many are starting. An unplaced one is neither."""
    ours = staying(state, *family)
    own = scaling_of((in_force(family) or family)[-1]).own or ()
    ready = sum(replica.ready for replica in ours)
    ready += sum(replica.healthy is True for replica in own)
    starting = sum(bool(replica.attempt) and not replica.ready for replica in ours)
    starting += sum(replica.healthy is None for replica in own)
    return ready, starting


def _sequence(workload: Workload) -> int:
    return workload.sequence
