"""This module copies what the state knows of one pool's native jobs, for a survey's thread."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple, TypeVar

from burstlane.model.reasons import Decision
from burstlane.policy.state import topics
from burstlane.policy.state.view import StateView
from burstlane.policy.transitions.native_jobs import CANCELLED, LEFT_ALONE

Value = TypeVar("Value")


class KnownTask(NamedTuple):
    """This is the live task that stands for one native job."""

    id: str
    workload: str
    request: str
    decision: Decision | None
    stays_home: str | None
    runs_at_home: bool
    # Whether it has an attempt that an engine has been told of, or a place in the cluster's queue.
    launched: bool
    ticketed: bool
    # This is why its attempt was placed where it was, if it has one.
    placed: str | None


class KnownJobs(NamedTuple):
    """This is a copy of what the state knows of one pool's native jobs, by their native ids."""

    # This says whether the job's workload is live, or None if the job was left alone.
    adoptions: dict[str, bool | None]
    # These jobs are to be ended, because their workloads were cancelled.
    cancelled: set[str]
    # Only the jobs of an engine that judges them have these.
    tasks: dict[str, KnownTask]
    # This says why jobs stay at home, by `name_key` or `workload_key`.
    kept_home: dict[str, str]
    gpus_by_team: dict[str, int]
    booked_until: float | None
    would_burst: set[str]


def known_jobs(state: StateView, pool: str) -> KnownJobs:
    def of_pool(values: Mapping[str, Value]) -> Iterator[tuple[str, Value]]:
        prefix = f"{pool}/"
        return ((key[len(prefix) :], values[key]) for key in values if key.startswith(prefix))

    facts = state.facts
    adopted = dict(of_pool(facts[topics.ADOPTIONS].values))
    return KnownJobs(
        {
            job: None if workload == LEFT_ALONE else workload in state.workloads
            for job, workload in adopted.items()
        },
        {job for job, workload in adopted.items() if workload == CANCELLED},
        {job: task for name in set(adopted.values()) for job, task in _tasks_of(state, name)},
        {key: words for key, (_, words) in facts[topics.KEPT_HOME].values.items()},
        {team: gpus for team, (_, gpus, _) in of_pool(facts[topics.USAGE].values)},
        facts[topics.NATIVE_BOOKED_UNTIL].get(pool),
        {job for job, _ in of_pool(facts[topics.WOULD_BURST].values)},
    )


def _tasks_of(state: StateView, name: str) -> Iterator[tuple[str, KnownTask]]:
    workload = state.workloads.get(name)
    if workload is None or (native := workload.job.native) is None:
        return
    for index, job in enumerate(native.ids):
        if task := state.tasks.get(f"{name}.{index}"):
            standing = (workload.decision, task.stays_home, task.runs_at_home)
            busy = (f"{task.id}.{task.attempts}" in state.attempts, task.id in state.tickets)
            attempts = (state.attempts.get(f"{task.id}.{task.attempts + step}") for step in (1, 0))
            placed = next((attempt.reason for attempt in attempts if attempt), None)
            yield job, KnownTask(task.id, name, native.request, *standing, *busy, placed)
