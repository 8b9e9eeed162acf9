"""These are the API's replies about budgets and the queue."""

from typing_extensions import TypedDict


class BudgetView(TypedDict):
    """This shows how much of a budget is spent, reserved and left this month."""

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
    """This shows how much of its `max_cost` a running workload has used."""

    id: str
    name: str
    team: str
    max_cost: str
    spent: str
    reserved: str


class BudgetsView(TypedDict):
    """This lists the budgets and cost caps that the caller may see."""

    currency: str
    month: str
    time_zone: str
    installation: BudgetView | None  # only for those who may see every team
    teams: list[BudgetView]
    workloads: list[CapView]


class QueueView(TypedDict):
    """This says where a workload's first waiting task stands in the queue, and when it may start.

    Only tasks that could use one of the same pools are counted.
    """

    place: int
    waiting: int
    expected_start: str | None
    expected_wait_s: float | None
    pool: str | None
    # estimates; guess (some work gave no duration); cluster (its own queue decides); budget (it
    # waits for the next month); unknown.
    basis: str
