"""The live records that the state holds. Each is one row in the database.

A field is stored under its own name or its alias, and a new field needs a default. To change a
record, use its table's `edit` method, and see `editors` for the fields that this opens.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Final, Literal

from pydantic import Field

from burstlane.model.events import Submission
from burstlane.model.fleet import Market, Offer
from burstlane.model.plan import Enqueue, Room, Slot, Staging
from burstlane.model.reasons import Decision
from burstlane.model.wire.nodes import StopReason
from burstlane.policy.state.meters import Meter
from burstlane.policy.state.phases import AttemptPhase, Ending, NodePhase, WorkloadState
from burstlane.policy.state.read_only import record
from burstlane.policy.state.replica_records import Role, Scaling

Outcome = Literal["succeeded", "failed"] | StopReason

# `Node.closed` is text for people to read. These are the values that the policy also acts on.
CLOSED_AS_LOST: Final = "lost"
CLOSED_BY_LEASE: Final = "lease"
CLOSED_BY_RECLAIM: Final = "reclaimed"


@record
class Workload:
    """A job, a service or a worker, with its progress. `job` is what was submitted."""

    job: Submission
    sequence: int
    state: WorkloadState = "queued"
    blocked_on: tuple[str, ...] = ()
    """The ids of the earlier stages that it still waits for."""
    ready_at: float | None = None
    """Since when it counts as waiting in the queue."""
    ended_at: float | None = None
    cancelling: bool = False
    ended_tasks: Mapping[Ending, int] = field(default_factory=dict)
    """How many of its tasks have ended in each way."""
    exit_code: int | None = None
    message: str | None = None
    warnings: tuple[str, ...] = ()
    cost: int = 0
    checkpoint_stall_s: float | None = None
    """For how long a save holds the work up, as the checkpoint library has measured it."""
    checkpoint_size: int | None = None
    scaling: Scaling | None = None
    """Only a long-running workload has this."""
    decision: Decision | None = None
    awaits_checkpoints: bool = False
    """Whether it has yet to be given its copy of the checkpoints that it starts from."""
    first_held_task: int | None = None
    """Under `max_parallel`, the tasks from this index on are kept out of the queue."""
    dropped_trials: int = 0
    """How many of its cancelled tasks were trials that someone cancelled one by one."""

    def holds_back(self, index: int) -> bool:
        """Return whether `max_parallel` keeps the task with this index out of the queue."""
        return self.first_held_task is not None and index >= self.first_held_task

    tasks_at_home: int = 0
    """How many of its tasks their cluster runs by itself."""

    @property
    def blocked(self) -> bool:
        """Return whether its tasks are kept out of the queue."""
        return bool(self.blocked_on) or self.awaits_checkpoints


@record
class Task:
    """One shard of a job, or one replica of a service or a worker. Attempts run it."""

    id: str
    workload: str
    index: int
    ending: Ending | None = None
    attempts: int = 0
    failures: int = 0
    saved_s: float = 0
    """The seconds of work that are safe in a checkpoint."""
    reclaims_without_progress: Annotated[int, Field(alias="barren_reclaims")] = 0
    """How many spot interruptions in a row have come with nothing new saved."""
    losses_without_progress: Annotated[int, Field(alias="barren_losses")] = 0
    """How many lost nodes, preemptions and expired leases in a row have come with nothing saved."""
    outran_a_lease: bool = False
    """Whether a node's lease has ended under it, perhaps before it had begun there."""
    datasets_seen: tuple[str, ...] = ()
    """Its checkpoints may hold these datasets, so a view of them does not free it to leave."""
    last_pool: str | None = None
    """The pool in which its checkpoint was last written."""
    step_s: float | None = None
    """The measured seconds per step."""
    steps_left: int | None = None
    """How many steps were left at its last checkpoint."""
    longest_unsaved_s: float = 0
    """The longest time between two of its checkpoints."""
    restart_s: float | None = None
    """The measured seconds from the start of an attempt until it is back at its saved step."""
    moves: int = 0
    saves_nothing: bool = False
    """Whether it was stopped for a move and left no checkpoint. If so, it is not moved again."""
    kept_room: Room | None = None
    """What is kept for it from its pause until it is home again."""
    role: Role | None = None
    """What limits where a replica may run."""
    asked_at: float = 0
    """When a replica was requested."""
    retired_at: float | None = None
    """Since when a replica is being removed."""
    cancelling: bool = False
    """Whether it alone has been cancelled, and its attempt has yet to stop."""
    stays_home: str | None = None
    """Why nothing may be rented for a native job just now."""
    runs_at_home: bool = False
    """Whether its cluster has started it by itself. It then has no attempt, and does not queue."""


@dataclass(frozen=True, slots=True)
class Exit:
    """How one member of an attempt ended."""

    code: int | None
    stopped: StopReason | None
    error: str | None
    output_files: int | None = None
    """How many files it stored, if it said."""

    @property
    def clean(self) -> bool:
        return self.code == 0 and self.stopped is None and self.error is None


@record
class Attempt:
    """One run of a task, with one slot on each of its nodes.

    While it is `waiting`, it holds slots on nodes that may still be booting. If it is withdrawn in
    that phase, it leaves no trace.
    """

    id: str
    task: str
    workload: str
    number: int
    pool: str
    market: Market
    slots: tuple[Slot, ...]
    price: int
    """Its price per hour: the chargeback rate at home, or its share of the rented nodes."""
    expected_end: float
    estimated: bool
    """Whether `expected_end` rests on a known duration."""
    stagings: tuple[Staging, ...] = ()
    ingress_cost: int = 0
    """The money that is reserved for transfers in, and not yet booked."""
    egress_cost: int = 0
    """The money that is reserved for transfers out, and not yet booked."""
    reason: str | None = None
    phase: AttemptPhase = "waiting"
    started_at: float | None = None
    running_at: float | None = None
    ended_at: float | None = None
    node_gone_at: float | None = None
    checkpointed_at: float | None = None
    save_asked_at: float | None = None
    """When it was asked to save for a pause, if it has committed no save since."""
    step: int | None = None
    total_steps: int | None = None
    pods: tuple[str, ...] = ()
    """On Kubernetes, the pods in which it last ran, each as `namespace/name`."""
    first_checkpoint: tuple[float, int] | None = None
    """When it first saved, and at which step."""
    checkpoints: tuple[tuple[float, int | None], ...] = ()
    """The times and steps of a sample of its saves, for the timeline."""
    review_at: float | None = None
    decision: Decision | None = None
    """The decision behind a move. `why` shows it once the nodes are up and the move happens."""
    stop_reason: StopReason | None = None
    grace_s: float = 0
    exits: Mapping[int, Exit] = field(default_factory=dict)
    """How each member ended, by rank."""
    outcome: Outcome | None = None
    ticket: str | None = None
    """The key of the ticket that it began as."""
    meters: tuple[Meter, ...] = ()
    """At home this is its own meter. Elsewhere these are the meters of its nodes that are gone."""
    booked_until: float = 0
    """How far its own meter has been booked."""
    node_cost: int | None = None
    """What its time on its nodes has added to its workload's cost, once it has ended."""
    ready_at: float | None = None
    """Since when a replica can work."""
    start_phases: tuple[tuple[str, float], ...] = ()
    """The seconds that each phase of a replica's start took, up to its command."""
    url: str | None = None
    """Where a service's replica answers."""
    gated: bool = False
    """Whether that is its supervisor's gate, which admits only gateways."""
    leaving: bool = False
    """Whether a replica has said that it is shutting down."""
    busy: bool = False
    """Whether a worker had a queue item when it last reported."""
    tasks_done: int = 0
    task_seconds: float = 0

    @property
    def gpus(self) -> int:
        return len(self.slots[0].devices) * len(self.slots)


@dataclass(frozen=True, slots=True)
class Ticket:
    """A task's place in a shared pool's own queue."""

    key: str
    number: int
    """The number of the attempt that it would become."""
    team: str
    adopted: str | None
    request: Enqueue
    due_at: float | None = None
    """The time by which the engine should have started it, if there seemed to be capacity."""
    withdrawing: bool = False
    detail: str = ""
    """Why it waits, in the engine's words."""

    @property
    def attempt(self) -> str:
        return f"{self.request.task}.{self.number}"


@record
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
    phase: NodePhase = "launching"
    machine: str | None = None
    joined: bool = False
    watched: bool = False
    """Whether it counts as held in what is learnt about the spot market."""
    closed: str | None = None
    """Why it takes no more work."""
    meter: Meter | None = None
    serves: bool = False
    """Whether it was rented for a service."""
    capped: tuple[str, int] | None = None
    """The workload that it counts against, and that workload's `max_cost`."""
    ended_at: float | None = None
    cost: int = 0

    @property
    def leaving(self) -> bool:
        """Return whether its lease is left to run out.

        Losing one attempt closes a node, but the others on it keep their lease.
        """
        return self.closed is not None and self.closed != CLOSED_AS_LOST

    @property
    def drain_at(self) -> float:
        return self.lease_end - self.drain_s
