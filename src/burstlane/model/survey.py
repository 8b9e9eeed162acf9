"""A survey is all that an engine sees of its cluster at one moment."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from burstlane.model.fleet import OwnedNode
from burstlane.model.gpus import NO_GPUS, Gpus
from burstlane.model.native import BurstTerms, NativeUse
from burstlane.model.wire.nodes import StopReason


@dataclass(frozen=True, slots=True)
class MemberState:
    """This is the state of one node's part of a run. It is `running` once it holds resources.

    `ended` means that it certainly runs no more, or that the engine has given its node up. The
    supervisor's own exit report, where there is one, outranks the cause given here.
    """

    state: Literal["queued", "running", "ended"]
    node: str | None = None
    # This says why it is queued, in the engine's words.
    detail: str = ""
    code: int | None = None
    # The user's failure, in plain words: out of memory, a bad image. It is not restarted.
    error: str | None = None
    # The node's failure (`lost`, `preempted`), which restarts; or `timeout`.
    stopped: StopReason | None = None
    # The supervisor's reports, from an engine that can read its spool.
    reports: tuple[dict[str, Any], ...] = ()
    # For an adopted job on the pool's own nodes, these are the cluster's times for its run.
    started_at: float | None = None
    ended_at: float | None = None
    # On Kubernetes this is its pod, as `namespace/name`.
    pod: str | None = field(default=None, compare=False)


@dataclass(frozen=True, slots=True)
class RentedNode:
    """The cluster has a node with this installation's mark. It may be in any state."""

    ready: bool
    gpus: int


class Packing(NamedTuple):
    """This is one way to hold a job: so many nodes, with these resources on each."""

    nodes: int
    gpus: Gpus
    millicpus: int
    memory: int


@dataclass(frozen=True, slots=True)
class NativeJob:
    """A native job is a live one that was submitted straight to the engine.

    Its resources are given for each node.
    """

    # The id is never used again for another job, and is enough for the engine to find this one.
    id: str
    name: str
    state: Literal["held", "queued", "running"]
    submitted_at: float
    user: str | None = None
    # The team that its account or namespace maps to.
    team: str | None = None
    nodes: int = 1
    gpus: Gpus = NO_GPUS
    millicpus: int = 1000
    memory: int = 0
    time_limit_s: float | None = None
    # None unless its owner marked it for adoption. Then the workload keys given with the mark,
    # as written: {"datasets": "claims,notes", "checkpoint": "auto"}.
    keys: dict[str, str] | None = None
    # An engine that judges its jobs itself gives these for each that is marked or opted in.
    terms: BurstTerms | None = None
    # Jobs with the same group, such as the tasks of an array, become one workload.
    group: str | None = None
    # This says why nothing may be rented for it just now.
    stays_home: str | None = None
    # This is False while the cluster has yet to say why the job waits.
    judged: bool = True
    # This is the key of the run that it has been started as, if any.
    run: str | None = None
    # This says why the engine refuses its mark.
    refusal: str | None = None
    # If its parts may share nodes, these are the ways to hold it on fewer and larger ones.
    packings: tuple[Packing, ...] = ()
    # Its pods hold this many GPUs. That is fewer than its nodes have if they fill them unevenly.
    total_gpus: int | None = None


@dataclass(frozen=True, slots=True)
class Survey:
    """A survey lists a pool's nodes, our runs, our rented nodes and other people's jobs."""

    # The pool's own nodes, those that are down included. Never a rented one.
    nodes: tuple[OwnedNode, ...]
    # Each run's key has a state for each rank. A run that the engine does not know is left out.
    runs: dict[str, tuple[MemberState, ...]] = field(default_factory=dict)
    rented: dict[str, RentedNode] = field(default_factory=dict)
    # Other people's jobs in this pool, and marked jobs until they end, released or not.
    jobs: tuple[NativeJob, ...] = ()
    # What other people's work holds now, and what it held lately. With None, it is worked out from
    # the `jobs` that run.
    uses: tuple[NativeUse, ...] | None = None
