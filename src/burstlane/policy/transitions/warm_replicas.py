"""Keeps a service's `warm` replicas: rented ones that are ready before a spike needs them.

They are leased, budgeted and booked like any other rented replica.
"""

from dataclasses import replace

from burstlane.policy.scaling.terms import Signals
from burstlane.policy.state.records import Workload
from burstlane.policy.state.replicas import ReplicaStatus, scaling_of, staying
from burstlane.policy.state.state import State
from burstlane.policy.transitions import replicas


def keep_warm(state: State, version: Workload, now: float) -> None:
    """Add any warm replicas that are lacking."""
    if version.job.spec.warm and now >= scaling_of(version).retry_at:
        for _ in range(version.job.spec.warm - len(_warm(state, version))):
            replicas.add(state, version, "warm", now)


def others_needed(state: State, version: Workload, count: int, baseline: int) -> int:
    """Return how many of `count` replicas have to run beside the warm ones.

    No warm replica stands in for the `baseline`, which leaves out those that the team runs itself.
    """
    spec = version.job.spec
    if not spec.warm:
        return count
    ready, placed = _ready_and_placed(state, version)
    own = sum(replica.healthy is not False for replica in scaling_of(version).own or ())
    others = min(count - ready, spec.most_replicas - own - placed)
    return max(others, min(count, baseline), 0)


def without_warm(state: State, version: Workload, signals: Signals) -> Signals:
    """Return the signals with the warm replicas left out of the count."""
    ready, placed = _ready_and_placed(state, version)
    return replace(signals, ready=signals.ready - ready, starting=signals.starting - placed + ready)


def _warm(state: State, version: Workload) -> list[ReplicaStatus]:
    return [replica for replica in staying(state, version) if replica.task.role == "warm"]


def _ready_and_placed(state: State, version: Workload) -> tuple[int, int]:
    warm = _warm(state, version)
    return sum(one.ready for one in warm), sum(bool(one.attempt) for one in warm)
