"""The live things that `State` holds. Each is one database row."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from burstlane.model.events import Submission
from burstlane.model.fleet import Market, Offer
from burstlane.model.plan import Enqueue, Slot, Staging
from burstlane.model.reasons import Decision
from burstlane.model.wire.nodes import StopReason
from burstlane.policy.state.meters import Meter
from burstlane.policy.state.replica_records import Role, Scaling

Ending = Literal["succeeded", "failed", "cancelled"]
WorkloadState = Literal["queued", "starting", "running"] | Ending
Outcome = Literal["succeeded", "failed"] | StopReason


@dataclass(slots=True)
class Workload:
    job: Submission
    sequence: int
    state: WorkloadState = "queued"
    blocked_on: tuple[str, ...] = ()
    ready_at: float | None = None
    ended_at: float | None = None
    cancelling: bool = False
    # How many of its tasks have ended in each way.
    ended_tasks: dict[Ending, int] = field(default_factory=dict)
    exit_code: int | None = None
    message: str | None = None
    warnings: tuple[str, ...] = ()
    cost: int = 0
    # Measured by the checkpoint library.
    checkpoint_stall_s: float | None = None
    checkpoint_size: int | None = None
    scaling: Scaling | None = None  # a job has none
    decision: Decision | None = None
    # It has yet to be given its copy of the checkpoints that it starts from.
    awaits_checkpoints: bool = False

    @property
    def blocked(self) -> bool:
        """Whether its tasks are kept out of the queue."""
        return bool(self.blocked_on) or self.awaits_checkpoints


@dataclass(slots=True)
class Task:
    id: str
    workload: str
    index: int
    ending: Ending | None = None
    attempts: int = 0
    failures: int = 0
    # Work that is safe in a checkpoint.
    saved_s: float = 0
    # Interruptions in a row after which nothing new had been saved.
    barren_reclaims: int = 0
    barren_losses: int = 0
    # A node's lease has ended under it, perhaps before it had begun there.
    outran_a_lease: bool = False
    # Its checkpoints may hold these datasets, so a view of them no longer frees it to leave.
    datasets_seen: tuple[str, ...] = ()
    # Where its checkpoint was last written.
    last_pool: str | None = None
    # Its measured pace, and the steps left after its last checkpoint.
    step_s: float | None = None
    steps_left: int | None = None
    longest_unsaved_s: float = 0  # between two of its checkpoints
    moves: int = 0
    # It was stopped for a move and left no checkpoint, so it is not moved again.
    saves_nothing: bool = False
    # For a replica: where it may run, when it was asked for, and since when it is being removed.
    role: Role | None = None
    asked_at: float = 0
    retired_at: float | None = None


@dataclass(frozen=True, slots=True)
class Exit:
    code: int | None
    stopped: StopReason | None
    error: str | None
    output_files: int | None = None  # how many it stored, if it said

    @property
    def clean(self) -> bool:
        return self.code == 0 and self.stopped is None and self.error is None


@dataclass(slots=True)
class Attempt:
    """`waiting` holds slots on nodes that still boot; withdrawn then, it leaves no trace."""

    id: str
    task: str
    workload: str
    number: int
    pool: str
    market: Market
    slots: tuple[Slot, ...]
    # Per hour: the chargeback rate at home, or its share of the rented nodes.
    price: int
    expected_end: float
    estimated: bool
    stagings: tuple[Staging, ...] = ()
    # Transfers that are reserved, and not yet booked.
    ingress_cost: int = 0
    egress_cost: int = 0
    reason: str | None = None
    phase: Literal["waiting", "starting", "running", "stopping", "ended"] = "waiting"
    started_at: float | None = None
    running_at: float | None = None
    ended_at: float | None = None
    node_gone_at: float | None = None
    checkpointed_at: float | None = None
    step: int | None = None
    total_steps: int | None = None
    first_checkpoint: tuple[float, int] | None = None  # when, and at which step
    checkpoints: tuple[tuple[float, int | None], ...] = ()  # likewise, a sample for the timeline
    review_at: float | None = None
    # For a move: shown by `why` once the nodes are up and it really happens.
    decision: Decision | None = None
    stop_reason: StopReason | None = None
    grace_s: float = 0
    exits: dict[int, Exit] = field(default_factory=dict)
    outcome: Outcome | None = None
    # The key of the ticket that it began as.
    ticket: str | None = None
    # Its own at home, with how far it is booked; otherwise those of its nodes that have gone.
    meters: tuple[Meter, ...] = ()
    booked_until: float = 0
    # For a replica: since when it can work, where it answers, and whether it is on its way out.
    ready_at: float | None = None
    url: str | None = None
    leaving: bool = False
    busy: bool = False  # a worker, when it last reported
    tasks_done: int = 0
    task_seconds: float = 0

    @property
    def gpus(self) -> int:
        return len(self.slots[0].devices) * len(self.slots)


@dataclass(slots=True)
class Ticket:
    """A task's place in a shared pool's own queue."""

    key: str
    number: int  # of the attempt that it would become
    team: str
    adopted: str | None
    request: Enqueue
    # If there seemed to be room: the time by which the engine should have started it.
    due_at: float | None = None
    withdrawing: bool = False
    # Why it waits, in the engine's words.
    detail: str = ""

    @property
    def attempt(self) -> str:
        return f"{self.request.task}.{self.number}"

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Ticket":
        request = data["request"]
        slots = tuple(Slot(node, tuple(ids), *rest) for node, ids, *rest in request["slots"])
        stagings = tuple(Staging(*it) for it in request["stagings"])
        request = replace(Enqueue(**request), slots=slots, stagings=stagings)
        return replace(cls(**data), request=request)


@dataclass(slots=True)
class Node:
    """A rented node. It holds its share of cap and budget from `launching` until `gone`."""

    id: str
    offer: Offer
    team: str
    gang: tuple[str, ...]
    tags: dict[str, str]
    rented_at: float
    lease_end: float
    drain_s: float
    renew_at: float
    booked_until: float
    idle_since: float
    phase: Literal["launching", "booting", "ready", "releasing", "gone"] = "launching"
    machine: str | None = None
    joined: bool = False
    watched: bool = False  # counts as held in what is learnt of the spot market
    # Why it takes no more work.
    closed: str | None = None
    meter: Meter | None = None
    # Whether it was rented for a service, and the workload and `max_cost` that it counts against.
    serves: bool = False
    capped: tuple[str, int] | None = None
    ended_at: float | None = None
    cost: int = 0

    @property
    def leaving(self) -> bool:
        """Losing one attempt closes a node, but the others on it keep their lease."""
        return self.closed is not None and self.closed != "lost"

    @property
    def drain_at(self) -> float:
        return self.lease_end - self.drain_s
