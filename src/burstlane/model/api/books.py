"""These are the API's replies about the books, the alerts and the audit log."""

from typing import Any

from typing_extensions import TypedDict

from burstlane.model.api.use import GpuHoursView

# What costs can be broken down by.
DIMENSIONS = ("team", "user", "workload", "type", "pool", "market", "part", "day", "month")


class CostView(TypedDict):
    """This is what teams ran up. `total` is `owned` plus `burst`, and also the sum of `parts`.

    `burst` is the sum of `used`, `idle`, `storage` and `transfer`. `idle` includes `boot`.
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
    # For each observed team, this sums up what enforcing would have done.
    if_enforced: dict[str, "IfEnforcedView"]
    gpu_hours_by_team: dict[str, GpuHoursView]


class IfEnforcedView(TypedDict):
    """These observed jobs would have burst, at this cost, and started this much sooner in all."""

    jobs: int
    cost: str
    wait_saved_hours: float
    # These others would have stayed at home, because the team's budget was spent.
    over_budget: int


class SavingsView(TypedDict):
    """This compares what was paid with what the same work would have cost on demand."""

    on_demand: str
    paid: str
    saved: str
    saved_by_spot: str  # of the rented nodes alone
    # Owned work with no on-demand price to compare it with. It is in neither figure.
    not_compared: str
    method: str


class SliceView(TypedDict):
    """This is one row of a breakdown. `keys` has its value in each dimension that was requested."""

    keys: dict[str, str | None]
    cost: str
    gpu_hours: float
    cpu_hours: float
    storage_gb_hours: float
    transfer_gb: float


class LineView(TypedDict):
    """This is one line of a monthly statement."""

    team: str | None  # None: unallocated
    pool: str | None
    market: str | None
    part: str
    corrects: str | None  # the closed month that it belongs to
    gpu_hours: float
    amount: str


class StatementView(TypedDict):
    """This is a month's statement.

    The teams' amounts and `unallocated` come to `total` exactly, as do the lines.
    """

    currency: str
    month: str
    closed: str | None
    usd_rate: str | None
    rule: str
    total: str
    unallocated: str
    by_team: dict[str, str]
    lines: list[LineView]


class KeyCostView(TypedDict):
    """This is what one calling key used of one service in a month, and its share of the cost."""

    period: str
    team: str
    service: str
    key: str | None  # its name and id; None stands for all callers that had no key
    requests: int
    tokens: int
    busy_seconds: float  # on replicas
    cost: str


class UnitCostView(TypedDict):
    """This is what one unit of work, such as a request or a task, cost in one period and place."""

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
    """This is what the ledger has for one rented node in one month."""

    node: str
    machine: str | None
    team: str
    job_id: str | None
    pool: str
    cloud: str | None
    amount: str
    dollars: str | None


class RentalsView(TypedDict):
    """This lists a month's rented nodes, to be compared with a cloud's bill."""

    installation: str
    currency: str
    time_zone: str
    month: str
    rentals: list[RentalView]


class FindingView(TypedDict):
    """A finding points to waste or risk, with a figure and what to do about it."""

    kind: str
    subject: str
    team: str | None
    figure: float
    unit: str
    at_stake: str | None  # what it has cost, or would save in 30 days
    message: str
    action: str


class DeliveryView(TypedDict):
    """This says how far an alert's delivery to one channel has got."""

    channel: str
    state: str  # delivered, pending or abandoned
    tries: int
    error: str | None


class AlertView(TypedDict):
    """This is an alert with its deliveries."""

    id: int
    key: str
    at: str | None
    kind: str
    team: str | None
    message: str
    details: dict[str, Any] | None
    deliveries: list[DeliveryView]


class AuditView(TypedDict):
    """This is one row of the audit log. `previous` is the hash of the row before it."""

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
    """This says whether the audit log's hash chain is intact, and if not, what is wrong."""

    intact: bool
    rows: int
    head: str
    problems: list[str]


class PlaceView(TypedDict):
    """This is one place where a dataset, or something made from it, has been."""

    dataset: str  # the one asked for, or a view of it
    tier: str | None  # that dataset's own, unless it has left the config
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
    """This lists every place where a dataset has been."""

    dataset: str
    tier: str | None
    places: list[PlaceView]
