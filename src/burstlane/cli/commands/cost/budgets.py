"""This module has the `budgets` command, and words the line of `why` about the queue."""

from argparse import ArgumentParser, Namespace
from decimal import Decimal
from typing import TYPE_CHECKING

from burstlane.cli.output import print_json, print_table
from burstlane.client._api import Api
from burstlane.model.money import format_money
from burstlane.model.units import format_duration

if TYPE_CHECKING:
    from burstlane.model.api.budgets import BudgetsView, BudgetView, QueueView

_BASES = {
    "estimates": "going by the estimates",
    "guess": "a guess, as some work ahead of it has no `duration` or has outrun it",
    "cluster": "if the cluster's own queue lets it",
    "budget": "when the budget starts afresh, unless it is raised before",
}


def budgets_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--team", help="show only this team's budget")


def budgets(args: Namespace) -> None:
    """Print a table of the budgets, and one of the running workloads that have a `max_cost`."""
    report: BudgetsView = Api().get("/budgets", team=args.team)
    if args.json:
        return print_json(report)
    currency, whole = report["currency"], report["installation"]
    print(f"Burst spend in {report['month']} ({report['time_zone']})\n")
    print_table(
        ("TEAM", "BUDGET", "SPENT", "RESERVED", "LEFT", "FORECAST", "GPUS", "NOTE"),
        (_row(budget, currency) for budget in [*report["teams"], *([whole] if whole else [])]),
    )
    if report["workloads"]:
        print()
        print_table(
            ("WORKLOAD", "TEAM", "MAX COST", "SPENT", "RESERVED"),
            (
                (
                    *(workload["name"], workload["team"]),
                    *(
                        format_money(amount, currency)
                        for amount in (
                            workload["max_cost"],
                            workload["spent"],
                            workload["reserved"],
                        )
                    ),
                )
                for workload in report["workloads"]
            ),
        )
    return None


def queue_sentence(queue: "QueueView") -> str:
    """Say where a workload stands in the queue, and when it is expected to start."""
    place, wait_s = (
        f"Place {queue['place']} of {queue['waiting']} in the queue.",
        queue["expected_wait_s"],
    )
    if wait_s is None:
        unsure = "the cluster's own queue decides" if queue["basis"] == "cluster" else "see below"
        return f"{place} No start can be foreseen: {unsure}."
    when = f"in about {format_duration(wait_s)}" if wait_s >= 1 else "at any moment"
    return f"{place} Expected to start at {queue['pool']} {when}, {_BASES[queue['basis']]}."


def _row(budget: "BudgetView", currency: str) -> tuple[str | None, ...]:
    """Return the cells of one budget's row."""
    amounts = (
        budget["budget"],
        budget["spent"],
        budget["reserved"],
        budget["left"],
        budget["forecast"],
    )
    gpus = (
        f"{budget['gpus']}"
        if budget["gpu_quota"] is None
        else f"{budget['gpus']} of {budget['gpu_quota']}"
    )
    notes = []
    if budget["budget"] is not None and Decimal(budget["forecast"]) > Decimal(budget["budget"]):
        notes.append("heading over")
    if budget["budget"] is not None and not budget["enforced"]:
        notes.append("alerts only")
    if Decimal(budget["kept_for_services"]) and budget["left_for_jobs"]:
        notes.append(f"{format_money(budget['left_for_jobs'], currency)} left for jobs")
    shown = (amount and format_money(amount, currency) for amount in amounts)
    return (budget["team"] or "(all teams)", *shown, gpus, ", ".join(notes))
