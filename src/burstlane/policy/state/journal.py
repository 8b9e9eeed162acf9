"""What has changed in `State` since it was last written down."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar

from burstlane.model.served import Served
from burstlane.policy.state.records import Attempt, Node, Task, Workload

Value = TypeVar("Value")


LedgerKind = Literal["allocate", "release", "rental", "storage", "owned", "transfer"]
Part = Literal[
    "",
    "work",
    "recomputed",  # lost with an interruption, and so done twice
    "boot",
    "idle",
    "unknown",  # of a machine that had no record
    "observed",  # jobs that burstlane only watches
    "disk",
    "dataset",
    "checkpoint",
    "outputs",
    "logs",
]


@dataclass(frozen=True, slots=True)
class LedgerEntry:
    """Amounts add up to the bill. `allocate` and `release` rows mark the moments and cost nothing.

    A row covers `seconds` from `start`, within one month and at one price. Rows never change:
    late news adds others, whose amounts and quantities may be negative.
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
    size: int = 0  # bytes moved, or of a disk
    price: int = 0  # per hour, of the whole node or owned attempt
    on_demand: int = 0  # what a rental's amount would have been on that market
    type: str | None = None  # of the workload
    instance: str | None = None
    zone: str | None = None


@dataclass(frozen=True, slots=True)
class AuditEntry:
    at: float
    action: str
    message: str
    team: str | None = None
    workload: str | None = None
    pool: str | None = None
    node: str | None = None
    details: dict[str, Any] | None = None
    # Where these are left out, the log says burstlane, and the pool's place.
    actor: str | None = None
    region: str | None = None
    country: str | None = None


@dataclass(frozen=True, slots=True)
class AlertEntry:
    """Raised once for its key, until the key is cleared."""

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
    accepted: list[Workload] = field(default_factory=list)
    workloads: dict[str, Workload] = field(default_factory=dict)
    tasks: dict[str, Task] = field(default_factory=dict)
    # None stands for an attempt that was withdrawn.
    attempts: dict[str, Attempt | None] = field(default_factory=dict)
    nodes: dict[str, Node] = field(default_factory=dict)
    ledger: list[LedgerEntry] = field(default_factory=list)
    audit: list[AuditEntry] = field(default_factory=list)
    alerts: list[AlertEntry] = field(default_factory=list)
    served: list[Served] = field(default_factory=list)
    # By topic and key. None stands for a fact that was forgotten.
    facts: dict[tuple[str, str], Any] = field(default_factory=dict)


class Facts(Generic[Value]):
    """Small JSON values on one topic that outlive the records that they came from."""

    def __init__(self, limit: int | None = None) -> None:
        self.values: dict[str, Value] = {}
        self.changed: set[str] = set()
        self.journalled = True
        self._limit = limit

    def get(self, key: str) -> Value | None:
        return self.values.get(key)

    def set(self, key: str, value: Value) -> None:
        self.values.pop(key, None)
        self.values[key] = value
        if self.journalled:
            self.changed.add(key)
        if self._limit is not None and len(self.values) > self._limit:
            self.forget(next(iter(self.values)))

    def add(self: "Facts[int]", key: str, more: int) -> None:
        if more:
            self.set(key, self.values.get(key, 0) + more)

    def forget(self, key: str) -> None:
        if self.values.pop(key, None) is not None and self.journalled:
            self.changed.add(key)

    def take_changes(self) -> Iterator[tuple[str, Value | None]]:
        while self.changed:
            key = self.changed.pop()
            yield key, self.values.get(key)
