"""The records that a service or a worker has in addition to those of a job."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import field
from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from burstlane.policy.scaling.terms import Memory
from burstlane.policy.scaling.workers import WorkerMemory
from burstlane.policy.state.phases import Ending
from burstlane.policy.state.read_only import record

# A `baseline` replica may only run on owned capacity. A `stager` may only be rented: it goes
# ahead of a scheduled spike, to leave the weights in the burst pool. A `warm` one is rented too,
# and stays whatever the load.
Role = Literal["baseline", "stager", "warm"]


class Reading(NamedTuple):
    """One of a scaler's signals. A value of None is unknown."""

    name: str
    unit: Literal["", "s", "%"]
    value: float | None
    limit: float | None = None


class OwnReplica(NamedTuple):
    """A replica that the team runs itself. Its health is unknown until a gateway has tried it."""

    id: str
    url: str
    pool: str
    healthy: bool | None = None


def own_replicas(lineage: str, urls: Iterable[str], pool: str) -> tuple[OwnReplica, ...]:
    """Return a record for each URL, with an id that is the same in every version of the service."""
    return tuple(
        OwnReplica(f"{lineage}.own-{hashlib.sha256(url.encode()).hexdigest()[:8]}", url, pool)
        for url in urls
    )


@record
class Scaling:
    """How many replicas one version of a service or a worker should have, and how they fare."""

    lineage: str
    """The first version's id. Later versions keep it, so gateways see one service throughout."""
    wanted: int
    """How many replicas there should be, including the team's own."""
    reason: str = ""
    scaled_at: float = 0
    memory: Memory = field(default_factory=Memory)
    worker_memory: WorkerMemory = field(default_factory=WorkerMemory)
    fill: int | None = None
    """How many requests at a time a gateway should give one replica before it uses the next."""
    busy_at: float = 0
    """When it last had a request."""
    tasks_done: int = 0
    task_seconds: float = 0
    readings: tuple[Reading, ...] = ()

    # All versions share the fields above. Those below are this version's own.

    alerts: Mapping[str, str] = field(default_factory=dict)
    """The messages of the alerts that have not been cleared, by subject."""
    tasks: Sequence[str] = field(default_factory=list)
    tasks_made: int = 0
    own: tuple[OwnReplica, ...] | None = ()
    """The team's own replicas. This is None until its Deployment has been read."""
    loads_s: tuple[float, ...] = ()
    """The latest times from a replica's launch to its first good health check."""
    reclaimed_at: float | None = None
    repatriated_at: Annotated[float, Field(alias="homing_at")] = 0
    """When a replica was last started at home in place of a rented one."""

    proven: bool = False
    """Whether a replica of this version has stayed healthy."""
    failures: int = 0
    """How many times in a row its replicas have failed."""
    failed_at: float = 0
    retry_at: float = 0
    stable_when_capacity_was_freed: Annotated[int | None, Field(alias="room_made_at")] = None
    """How many new replicas were stable when an update last stopped an old one to place another."""
    ending: Ending | None = None
    """How the workload ends once its replicas are gone."""
