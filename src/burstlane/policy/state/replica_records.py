"""What a service or a worker has beyond a job's record."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from burstlane.policy.scaling.terms import Memory
from burstlane.policy.scaling.workers import WorkerMemory

# A `baseline` replica may only run on owned capacity. A `stager` may only be rented: it goes
# ahead of a known event, to leave the weights in the burst pool.
Role = Literal["baseline", "stager"]


class Reading(NamedTuple):
    """One of a scaler's signals. A value of None is unknown."""

    name: str
    unit: Literal["", "s", "%"]
    value: float | None
    limit: float | None = None


class OwnReplica(NamedTuple):
    """One that the team runs itself."""

    id: str
    url: str
    pool: str
    healthy: bool | None = None  # unknown until a gateway has tried it


def own_replicas(lineage: str, urls: Iterable[str], pool: str) -> tuple[OwnReplica, ...]:
    return tuple(
        OwnReplica(f"{lineage}.own-{hashlib.sha256(url.encode()).hexdigest()[:8]}", url, pool)
        for url in urls
    )


@dataclass(slots=True)
class Scaling:
    # The first version's id. Later versions keep it, so that gateways see one service throughout.
    lineage: str
    wanted: int  # the team's own replicas included
    reason: str = ""
    scaled_at: float = 0
    memory: Memory = field(default_factory=Memory)
    worker_memory: WorkerMemory = field(default_factory=WorkerMemory)
    fill: int | None = None
    busy_at: float = 0  # when it last had a request
    tasks_done: int = 0
    task_seconds: float = 0
    readings: tuple[Reading, ...] = ()

    # The rest is this version's own.
    alerts: dict[str, str] = field(default_factory=dict)  # those that stand, by subject
    tasks: list[str] = field(default_factory=list)
    tasks_made: int = 0
    own: tuple[OwnReplica, ...] | None = ()  # None until the Deployment has been read
    # The latest times from a replica's launch to its first good health check.
    loads_s: tuple[float, ...] = ()
    reclaimed_at: float | None = None
    homing_at: float = 0  # when one was last started at home in place of a rented one

    proven: bool = False  # a replica of this version has stayed healthy
    failures: int = 0  # in a row
    failed_at: float = 0
    retry_at: float = 0
    # In an update: how many replicas were sound when an old one was last stopped to make room.
    room_made_at: int | None = None
    # How it ends once its replicas are gone.
    ending: Literal["succeeded", "failed", "cancelled"] | None = None

    def share_with(self, other: "Scaling") -> None:
        """What is known of the load holds for every version."""
        other.wanted, other.reason, other.scaled_at = self.wanted, self.reason, self.scaled_at
        other.memory, other.worker_memory = self.memory, self.worker_memory
        other.fill, other.busy_at, other.readings = self.fill, self.busy_at, self.readings
        other.tasks_done, other.task_seconds = self.tasks_done, self.task_seconds
