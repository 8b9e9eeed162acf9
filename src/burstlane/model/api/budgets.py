"""What the API says of budgets and of the queue. Money is a decimal string."""

from typing_extensions import TypedDict


class BudgetView(TypedDict):
    team: str | None  # None: the whole installation
    budget: str | None
    kept_for_services: str
    enforced: bool
    spent: str
    # Leases, earmarks and transfers that fall in this month.
    reserved: str
    left: str | None
    left_for_jobs: str | None
    forecast: str
    per_hour: str
    gpus: int
    gpu_quota: int | None


class CapView(TypedDict):
    """A running workload with a `max_cost`."""

    id: str
    name: str
    team: str
    max_cost: str
    spent: str
    reserved: str


class BudgetsView(TypedDict):
    currency: str
    month: str
    time_zone: str
    installation: BudgetView | None  # only for those who may see every team
    teams: list[BudgetView]
    workloads: list[CapView]


class QueueView(TypedDict):
    """Of a workload's first waiting task, among those that could use any of its pools."""

    place: int
    waiting: int
    expected_start: str | None
    expected_wait_s: float | None
    pool: str | None
    # estimates; guess (some work gave no duration); cluster (its own queue decides); budget (it
    # waits for the next month); unknown.
    basis: str
