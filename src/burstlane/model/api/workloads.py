"""These are the API's replies about workloads, nodes and servers."""

from collections.abc import Iterable
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any, NotRequired

from typing_extensions import TypedDict

from burstlane.model.api.budgets import QueueView
from burstlane.model.api.runs import QuoteView, ScheduleView

ENDED_STATES = ("succeeded", "failed", "cancelled")


class AttemptView(TypedDict):
    """An attempt is one run of one task."""

    id: str
    task: int
    number: int
    pool: str
    node: str
    nodes: list[str]
    pods: list[str]  # on Kubernetes, each as namespace/name
    market: str
    gpus: int  # on all its nodes together
    devices: list[int]
    state: str
    started: str | None
    ended: str | None
    exit_code: int | None
    step: int | None
    checkpointed: str | None
    reason: str | None
    # This is the share of the measured time in which its GPUs worked, if any was measured.
    gpu_use: NotRequired[float]
    # For a replica: the seconds of each phase of its start. `weights` and `packages` overlap.
    start_phases: NotRequired[dict[str, float]]


class ReplicasView(TypedDict):
    """This counts a workload's replicas, including those that the team runs itself."""

    wanted: int
    ready: int
    min: int
    max: int
    reason: str
    start_advice: str | None  # which phase of a start to shorten, and how


class WorkloadView(TypedDict):
    """This shows a workload with its progress and its attempts."""

    id: str
    sequence: int
    name: str
    kind: str
    team: str
    type: str
    state: str
    stopping: bool  # whether it has been cancelled, and has yet to end
    cost: str
    url: str | None
    replicas: ReplicasView | None  # a job has none
    submitted: str | None
    ended: str | None
    tasks: int
    tasks_succeeded: int
    tasks_failed: int
    tasks_waiting: int  # those that have neither ended nor a started attempt
    exit_code: int | None
    message: str | None
    warnings: list[str]
    attempts: list[AttemptView]
    # The ids of the job that it runs again, and of the one whose checkpoints it started from.
    retry_of: str | None
    resumed_from: str | None
    # A listing leaves out the keys below. This one has a sentence for each part that has expired.
    expired: NotRequired[dict[str, str]]
    # These tiers bind its files, which may have been made from these datasets.
    tiers: NotRequired[list[str]]
    datasets: NotRequired[list[str]]


class OptionView(TypedDict):
    """This gives the verdict on running a workload in one pool on one market."""

    pool: str
    market: str
    verdict: str
    reason: str
    detail: str
    expected_cost: str | None
    type: str | None
    zone: str | None


class DecisionView(TypedDict):
    """This explains where a workload was placed, or why it waits."""

    name: str
    at: str | None
    summary: str
    lane: str | None
    tiers: list[str]
    currency: str
    warnings: list[str]
    options: list[OptionView]
    queue: NotRequired[QueueView | None]  # in `why`, while a task waits
    # In `why`, for a service or a worker: its latest replicas, and the phase to shorten.
    starts: NotRequired[list[AttemptView]]
    start_advice: NotRequired[str | None]
    quote: NotRequired[QuoteView]  # in a dry run of a job; `options` price only its first task


class OriginView(TypedDict):
    """This says where a job's code and workload file were sent from, if the caller may know."""

    id: str
    folder: str | None
    file: str | None
    overrides: dict[str, Any]  # the keys that options set


class SubmissionView(TypedDict):
    """This answers a submission. `ids` has an id for each document, and `id` is the last."""

    id: str
    ids: list[str]
    urls: list[str]  # of the services among them
    warnings: list[str]
    # A file with `cron` makes this and no workload yet. `id` is then the schedule's name.
    schedule: NotRequired[ScheduleView]


class NodeView(TypedDict):
    """This shows an owned or rented node, and how much of it is in use."""

    id: str
    pool: str
    market: str
    state: str
    type: str | None
    zone: str | None
    team: str | None
    gpus: int
    gpus_in_use: int
    gpu_model: str | None
    price: str | None  # for an hour, as last heard of from its cloud
    disk_price: str | None  # for an hour, on top of `price`
    lease_end: str | None
    tags: dict[str, str]


class SpotZoneView(TypedDict):
    """This shows how spot nodes of one type have fared in one zone."""

    type: str
    zone: str
    launches: int
    refusals: int
    gpu_hours: float
    interruptions: int
    per_1000_gpu_hours: float | None
    # What decisions go by: interruptions per node-hour, and the share of time with capacity.
    expected_rate: float
    availability: float


class SpotView(TypedDict):
    """This shows a burst pool's spot market, as seen through our own nodes."""

    pool: str
    gpu_hours: float
    interruptions: int
    per_1000_gpu_hours: float | None
    assumed_rate: float
    alert: str | None
    zones: list[SpotZoneView]


class ServerView(TypedDict):
    """This describes the server that answers."""

    version: str
    url: str
    pid: int
    currency: str
    config_file: str | None
    store: str
    # Pools whose nodes are local processes that cost nothing.
    rehearsal_pools: list[str]
    # These are left out of any code that is sent from the server's own machine.
    private_paths: list[str]
    # Why each cluster that does not answer can't be used.
    pools_away: dict[str, str]
    # This is set if submitters have to prove who they are: MUNGE's socket, or "" for its usual one.
    munge_socket: str | None
    warnings: list[str]


class PeerView(TypedDict):
    """This describes one of the installation's servers."""

    role: str  # leader, standby or silent
    url: str
    host: str
    pid: int
    version: str
    config: str  # a digest


class LookView(TypedDict):
    """This says when a burst pool or the store was compared with the records after a restore."""

    source: str  # a burst pool, or the store
    at: str | None
    error: str | None
    notes: list[str]


class RecoveryView(TypedDict):
    """This says whether a restored installation is still paused, and what it has compared."""

    paused: bool
    backup_taken: str | None
    looks: list[LookView]


def timestamp(moment: float | None) -> str | None:
    """Format seconds since the epoch as the API does: ISO 8601 in UTC, to the millisecond."""
    if moment is None:
        return None
    return datetime.fromtimestamp(moment, UTC).isoformat(timespec="milliseconds")[:-6] + "Z"


def shown_state(workload: WorkloadView) -> str:
    """Return a workload's state as people are shown it, which includes `stopping`."""
    return "stopping" if workload.get("stopping") else workload["state"]


def hourly_burn(nodes: Iterable[NodeView]) -> str:
    """Return what these nodes and their disks cost in an hour, at the prices in force."""
    prices = (price for node in nodes for price in (node["price"], node["disk_price"]) if price)
    return str(sum(map(Decimal, prices), Decimal("0.00")))
