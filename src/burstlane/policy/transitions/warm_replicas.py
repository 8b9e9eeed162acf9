"""Keeps a service's `warm` replicas: rented ones that are ready before a spike needs them.

They are leased, budgeted and booked like any other rented replica.
"""

from burstlane.policy.state.records import Workload
from burstlane.policy.state.replicas import scaling_of, staying
from burstlane.policy.state.state import State
from burstlane.policy.transitions import replicas


def keep_warm(state: State, version: Workload, count: int, now: float) -> int:
    """Add any warm replicas that are lacking, and return how many of `count` others have to be."""
    spec = version.job.spec
    if not spec.warm:
        return count
    warm = [replica for replica in staying(state, version) if replica.task.role == "warm"]
    for _ in range(spec.warm - len(warm) if now >= scaling_of(version).retry_at else 0):
        replicas.add(state, version, "warm", now)
    ready, placed = sum(one.ready for one in warm), sum(bool(one.attempt) for one in warm)
    others = min(count - ready, spec.most_replicas - placed)
    return max(others, min(count, spec.least_replicas), 0)
