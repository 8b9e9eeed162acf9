"""What the API answers about the books, the alerts and the audit log. See also `views`."""

from typing import Any

from typing_extensions import TypedDict

# What costs can be broken down by.
DIMENSIONS = ("team", "workload", "type", "pool", "market", "part", "day", "month")


class CostView(TypedDict):
    """What teams ran up. `total` is `owned` plus `burst`, and also the sum of `parts`.

    `burst` is `used`, `idle`, `storage` and `transfer`; `idle` includes `boot`.
    """

    currency: str
    month: str
    total: str
    owned: str
    burst: str
    used: str
    idle: str
    boot: str
    storage: str
    transfer: str
    parts: dict[str, str]
    by_team: dict[str, str]
    burst_by_team: dict[str, str]
    by_pool: dict[str, str]
    by_market: dict[str, str]
    by_type: dict[str, str]
    budgets: dict[str, str]
    # Owned GPUs that were idle or ran others' work. Not in `total`; a statement shares it out.
    owned_unused: str
    savings: "SavingsView"


class SavingsView(TypedDict):
    on_demand: str
    paid: str
    saved: str
    saved_by_spot: str  # of the rented nodes alone
    # Owned work with no on-demand price to compare it with. It is in neither figure.
    not_compared: str
    method: str


class SliceView(TypedDict):
    """One row of a breakdown. `keys` has a value for each thing that it was broken down by."""

    keys: dict[str, str | None]
    cost: str
    gpu_hours: float
    cpu_hours: float
    storage_gb_hours: float
    transfer_gb: float


class LineView(TypedDict):
    team: str | None  # None: unallocated
    pool: str | None
    market: str | None
    part: str
    corrects: str | None  # the closed month that it belongs to
    gpu_hours: float
    amount: str


class StatementView(TypedDict):
    """The teams' amounts and `unallocated` come to `total` exactly, as do the lines."""

    currency: str
    month: str
    closed: str | None
    usd_rate: str | None
    rule: str
    total: str
    unallocated: str
    by_team: dict[str, str]
    lines: list[LineView]


class UnitCostView(TypedDict):
    period: str
    team: str
    type: str
    name: str | None  # of the service or worker, or the workload that was asked for
    place: str  # home or burst
    unit: str
    count: float  # of units
    cost: str
    unit_cost: str
    with_overhead: str  # per unit, with a share of boot, idle, storage and transfer


class RentalView(TypedDict):
    """What the ledger has for one rented node in one month."""

    node: str
    machine: str | None
    team: str
    job_id: str | None
    pool: str
    cloud: str | None
    amount: str
    dollars: str | None


class RentalsView(TypedDict):
    installation: str
    currency: str
    time_zone: str
    month: str
    rentals: list[RentalView]


class FindingView(TypedDict):
    kind: str
    subject: str
    team: str | None
    figure: float
    unit: str
    at_stake: str | None  # what it has cost, or would save in 30 days
    message: str
    action: str


class DeliveryView(TypedDict):
    channel: str
    state: str  # delivered, pending or abandoned
    tries: int
    error: str | None


class AlertView(TypedDict):
    id: int
    key: str
    at: str | None
    kind: str
    team: str | None
    message: str
    details: dict[str, Any] | None
    deliveries: list[DeliveryView]


class AuditView(TypedDict):
    id: int
    at: str | None
    action: str
    message: str
    actor: str
    team: str | None
    workload: str | None
    pool: str | None
    node: str | None
    region: str | None
    country: str | None
    details: dict[str, Any] | None
    previous: str
    hash: str


class VerdictView(TypedDict):
    intact: bool
    rows: int
    head: str
    problems: list[str]


class PlaceView(TypedDict):
    dataset: str  # the one asked for, or a view of it
    form: str  # copy, staged, read, derived or stored
    pool: str | None
    region: str | None
    country: str | None
    on_prem: bool
    path: str | None
    team: str | None
    first: str | None
    last: str | None
    times: int
    last_workload: str | None
    inside: bool  # the tier that binds it today
    remove: str | None  # what to remove, if something is left there outside it


class ResidencyView(TypedDict):
    dataset: str
    tier: str | None
    places: list[PlaceView]
