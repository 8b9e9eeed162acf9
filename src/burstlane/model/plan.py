"""A plan is what `decide` returns. It is applied to the state like any other event."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from burstlane.model.fleet import Market, Offer
from burstlane.model.reasons import Decision
from burstlane.model.wire.nodes import StopReason


class Slot(NamedTuple):
    """A slot is what one member of an attempt holds on its node.

    It is stored as a list, so a new field goes last and has a default.
    """

    node: str
    devices: tuple[int, ...]
    millicpus: int
    memory: int
    disk: int


class Staging(NamedTuple):
    """A staging says how an attempt gets a dataset. `given` is the dataset itself, or its view.

    It is stored as a list, so a new field goes last and has a default.
    """

    asked: str
    given: str
    source: str | None  # the pool to copy from, if this one has no copy of its own
    size: int = 0  # bytes still to move
    cost: int = 0
    seconds: float = 0


@dataclass(frozen=True, slots=True)
class Start:
    """Run a task in these slots, as soon as all their nodes have joined.

    If the task is running elsewhere, this is a move: that attempt is then stopped first.
    """

    task: str
    pool: str
    market: Market
    slots: tuple[Slot, ...]
    expected_end: float
    stagings: tuple[Staging, ...] = ()
    egress_cost: int = 0
    decision: Decision | None = None


@dataclass(frozen=True, slots=True)
class Enqueue:
    """Wait in a shared pool's own queue. The slots name no node: the engine will pick them."""

    task: str
    pool: str
    slots: tuple[Slot, ...]
    like: str  # a node of the kind that the slots were cut for
    seconds: float
    stagings: tuple[Staging, ...] = ()
    egress_cost: int = 0


@dataclass(frozen=True, slots=True)
class Stop:
    """Stop an attempt, and give it `grace_s` seconds to save its work."""

    attempt: str
    reason: StopReason
    grace_s: float


@dataclass(frozen=True, slots=True)
class Rent:
    """Rent the nodes of a whole gang, at the cost of the team that owns `task`."""

    nodes: tuple[str, ...]
    offer: Offer
    task: str
    lease_end: float
    drain_s: float


@dataclass(frozen=True, slots=True)
class Release:
    """Take no more work on the node, and return it once it is empty."""

    node: str
    reason: str


Action = Start | Enqueue | Stop | Rent | Release


@dataclass(frozen=True, slots=True)
class Renewal:
    """A renewal gives a lease its new end, which is the old one if the budget had nothing left."""

    node: str
    lease_end: float
    drain_s: float
    renew_at: float


@dataclass(frozen=True, slots=True)
class Waiting:
    """This says why the workloads of one sub-queue wait."""

    line: Hashable
    verdicts: Hashable
    decisions: dict[str, Decision]


@dataclass(frozen=True, slots=True)
class Room:
    """What a paused task needs in order to finish on on-demand nodes. No other work may take it."""

    pool: str
    gpus: int
    """Its nodes' GPUs, which count against the pool's cap."""
    cpu_nodes: int
    """Its nodes, if they have no GPUs. Those have a cap of their own."""
    quota_gpus: int
    price: int
    """The most that its nodes cost in an hour."""
    fixed_cost: int
    """What their boot and its transfers cost."""


@dataclass(frozen=True, slots=True)
class Clearing:
    """Keep these owned nodes for a task, and pause the attempts on them once all have saved."""

    task: str
    nodes: tuple[str, ...]
    victims: tuple[str, ...]
    save_by: float
    """If some have committed no new save by then, none is paused."""
    rooms: tuple[tuple[str, Room], ...]
    """The room that is kept for each victim, by its task."""


@dataclass(slots=True)
class Plan:
    """A plan holds all that one decision wants done, and what it has to report."""

    at: float
    actions: list[Action] = field(default_factory=list)
    renewals: list[Renewal] = field(default_factory=list)
    waiting: list[Waiting] = field(default_factory=list)
    # Running attempts that were looked at, and when to look again.
    reviews: list[tuple[str, float]] = field(default_factory=list)
    warnings: list[tuple[str, str]] = field(default_factory=list)  # by workload
    # Each alert has a key, a kind, a message, and what it is about.
    alerts: tuple[tuple[str, str, str, dict[str, str | None]], ...] = ()
    # Capacity is being kept idle in each of these owned pools, for the task named with it.
    kept_for: tuple[tuple[str, str], ...] = ()
    # The clearings that begin, and the tasks whose clearings are over.
    clearings: tuple[Clearing, ...] = ()
    cleared: tuple[str, ...] = ()
    # The tasks that are stopped for a pause, each with the room that is kept for it.
    paused: tuple[tuple[str, Room], ...] = ()
    # For each size of task and need for which no pause paid, this is when to look for one again.
    next_looks: tuple[tuple[tuple[str, str], float], ...] = ()
    # The next decision is due then, if nothing else happens first.
    wake_at: float | None = None
