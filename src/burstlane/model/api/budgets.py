"""These are the API's replies about budgets and the queue, and what people are told of them."""

from decimal import Decimal

from typing_extensions import TypedDict

from burstlane.model.units import HOUR, format_duration

# An alert is raised as each of these percentages of a budget is spent.
THRESHOLDS = (75, 90, 100)
_BASES = {
    "estimates": "going by the estimates",
    "guess": "a guess, as some work ahead of it has no `duration` or has outrun it",
    "cluster": "if the cluster's own queue lets it",
    "budget": "when the budget starts afresh, unless it is raised before",
}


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


def percent_to_warn_of(budget: BudgetView) -> int | None:
    """Return the percentage of a budget that is spent, if it has reached the first threshold."""
    if budget["budget"] is None or not (spent := Decimal(budget["spent"])):
        return None
    limit = Decimal(budget["budget"])
    percent = int(100 * spent / limit) if limit else 100
    return percent if percent >= THRESHOLDS[0] else None


def is_heading_over(budget: BudgetView) -> bool:
    return budget["budget"] is not None and Decimal(budget["forecast"]) > Decimal(budget["budget"])


def queue_sentence(queue: QueueView) -> str:
    """Say where a workload stands in the queue, and when it is expected to start."""
    place, wait_s = (
        f"Place {queue['place']} of {queue['waiting']} in the queue.",
        queue["expected_wait_s"],
    )
    if wait_s is None:
        unsure = "the cluster's own queue decides" if queue["basis"] == "cluster" else "see below"
        return f"{place} No start can be foreseen: {unsure}."
    if queue["basis"] == "guess" and wait_s >= 1:
        unit_s = HOUR if wait_s >= HOUR else 600 if wait_s >= 600 else 60
        wait_s = max(round(wait_s / unit_s), 1) * unit_s
    when = f"in about {format_duration(wait_s)}" if wait_s >= 1 else "at any moment"
    return f"{place} Expected to start at {queue['pool']} {when}, {_BASES[queue['basis']]}."
