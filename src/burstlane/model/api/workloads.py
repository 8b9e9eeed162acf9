"""What the API answers and `--json` prints. Money is a decimal string; times are ISO 8601, UTC."""

from datetime import UTC, datetime
from typing import NotRequired

from typing_extensions import TypedDict

from burstlane.model.api.budgets import QueueView

ENDED_STATES = ("succeeded", "failed", "cancelled")


class AttemptView(TypedDict):
    id: str
    task: int
    number: int
    pool: str
    node: str
    nodes: list[str]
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


class ReplicasView(TypedDict):
    """The team's own replicas are counted too."""

    wanted: int
    ready: int
    min: int
    max: int
    reason: str


class WorkloadView(TypedDict):
    id: str
    sequence: int
    name: str
    kind: str
    team: str
    type: str
    state: str
    cost: str
    url: str | None
    replicas: ReplicasView | None  # a job has none
    submitted: str | None
    ended: str | None
    tasks: int
    tasks_succeeded: int
    exit_code: int | None
    message: str | None
    warnings: list[str]
    attempts: list[AttemptView]
    # The ids of the job that it runs again, and of the one whose checkpoints it started from.
    retry_of: str | None
    resumed_from: str | None
    # Not in a listing: a sentence for each of `logs`, `checkpoints` and `outputs` that is gone.
    expired: NotRequired[dict[str, str]]
    # Not in a listing: the tiers that bind its files, and the datasets that they may come from.
    tiers: NotRequired[list[str]]
    datasets: NotRequired[list[str]]


class OptionView(TypedDict):
    pool: str
    market: str
    verdict: str
    reason: str
    detail: str
    expected_cost: str | None
    type: str | None
    zone: str | None


class DecisionView(TypedDict):
    name: str
    at: str | None
    summary: str
    lane: str | None
    tiers: list[str]
    currency: str
    warnings: list[str]
    options: list[OptionView]
    queue: NotRequired[QueueView | None]  # in `why`, while a task waits


class OriginView(TypedDict):
    """Where a job's code and its workload file were sent from, if the caller may know."""

    id: str
    folder: str | None
    file: str | None


class SubmissionView(TypedDict):
    """`id` is the last of `ids`, which has one for each document in the file."""

    id: str
    ids: list[str]
    urls: list[str]  # of the services among them
    warnings: list[str]


class NodeView(TypedDict):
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
    price: str | None
    lease_end: str | None
    tags: dict[str, str]


class SpotZoneView(TypedDict):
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
    """A burst pool's spot market, as seen through our own nodes."""

    pool: str
    gpu_hours: float
    interruptions: int
    per_1000_gpu_hours: float | None
    assumed_rate: float
    alert: str | None
    zones: list[SpotZoneView]


class ServerView(TypedDict):
    version: str
    url: str
    pid: int
    currency: str
    config_file: str | None
    store: str
    # Pools whose nodes are local processes that cost nothing.
    rehearsal_pools: list[str]
    # Left out of any code that is sent from the server's own machine.
    private_paths: list[str]
    # Why each cluster that does not answer can't be used.
    pools_away: dict[str, str]
    # Set if submitters have to prove who they are: MUNGE's socket, or "" for its usual one.
    munge_socket: str | None
    warnings: list[str]


class PeerView(TypedDict):
    role: str  # leader, standby or silent
    url: str
    host: str
    pid: int
    version: str
    config: str  # a digest


class LookView(TypedDict):
    source: str  # a burst pool, or the store
    at: str | None
    error: str | None
    notes: list[str]


class RecoveryView(TypedDict):
    paused: bool
    backup_taken: str | None
    looks: list[LookView]


def timestamp(moment: float | None) -> str | None:
    if moment is None:
        return None
    return datetime.fromtimestamp(moment, UTC).isoformat(timespec="milliseconds")[:-6] + "Z"
