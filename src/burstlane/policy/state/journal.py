"""The journal, which holds what has changed in the state since it was last written down."""

from dataclasses import dataclass, field
from typing import Any, Literal

from burstlane.model.measurement import Measurement
from burstlane.model.served import Served
from burstlane.policy.state.records import Attempt, Node, Task, Workload

LedgerKind = Literal["allocate", "release", "rental", "storage", "owned", "transfer"]
Part = Literal[
    "",
    "work",
    "recomputed",  # This work was lost with an interruption, and so is done twice.
    "boot",
    "idle",
    "unknown",  # The machine had no record.
    "observed",  # burstlane only watches these jobs.
    "disk",
    "dataset",
    "checkpoint",
    "outputs",
    "logs",
]


@dataclass(frozen=True, slots=True)
class LedgerEntry:
    """A row of the ledger. The amounts of all rows add up to the bill.

    A row covers `seconds` from `start`, within one month and at one price. `allocate` and `release`
    rows only mark a moment, and cost nothing. Rows never change: late news adds other rows, whose
    amounts and quantities may be negative.
    """

    at: float
    month: str
    kind: LedgerKind
    team: str
    pool: str
    market: str
    amount: int = 0
    seconds: float = 0
    gpus: int = 0
    workload: str | None = None
    attempt: str | None = None
    node: str | None = None
    part: Part = ""
    start: float | None = None
    gpu_s: float = 0
    cpu_s: float = 0
    size: int = 0
    """The bytes that were moved, or the size of the disk."""
    price: int = 0
    """The price per hour of the whole node, or of the whole attempt on owned nodes."""
    on_demand: int = 0
    """What a rental's amount would have been on the on-demand market."""
    type: str | None = None
    """The workload's type."""
    instance: str | None = None
    zone: str | None = None


@dataclass(frozen=True, slots=True)
class AuditEntry:
    """A row of the audit log. By default the actor is burstlane, and the place is the pool's."""

    at: float
    action: str
    message: str
    team: str | None = None
    workload: str | None = None
    pool: str | None = None
    node: str | None = None
    details: dict[str, Any] | None = None
    actor: str | None = None
    region: str | None = None
    country: str | None = None


@dataclass(frozen=True, slots=True)
class AlertEntry:
    """An alert to be sent. No other is raised with the same key until that key is cleared."""

    at: float
    key: str
    kind: str
    message: str
    team: str | None = None
    workload: str | None = None
    pool: str | None = None
    details: dict[str, Any] | None = None


@dataclass(slots=True)
class Journal:
    """The changes that one transaction has to write: records by id, and new rows of the logs."""

    accepted: list[Workload] = field(default_factory=list)
    workloads: dict[str, Workload] = field(default_factory=dict)
    tasks: dict[str, Task] = field(default_factory=dict)
    attempts: dict[str, Attempt | None] = field(default_factory=dict)
    """None stands for an attempt that was withdrawn."""
    nodes: dict[str, Node] = field(default_factory=dict)
    ledger: list[LedgerEntry] = field(default_factory=list)
    audit: list[AuditEntry] = field(default_factory=list)
    alerts: list[AlertEntry] = field(default_factory=list)
    served: list[Served] = field(default_factory=list)
    measurements: list[Measurement] = field(default_factory=list)
    facts: dict[tuple[str, str], Any] = field(default_factory=dict)
    """The facts by their topic's stored name and their key. None stands for a forgotten one."""


class Recorder:
    """Holds the open journal, in which every part of the state notes its own changes."""

    def __init__(self) -> None:
        self.journal = Journal()

    def take(self) -> Journal:
        """Return the open journal, and begin an empty one."""
        journal, self.journal = self.journal, Journal()
        return journal
