"""The `budgets` command shows how each budget stands."""

from argparse import ArgumentParser, Namespace
from decimal import Decimal

from burstlane.cli.output import print_json, print_table
from burstlane.client._api import Api
from burstlane.model.api.budgets import BudgetsView, BudgetView, is_heading_over, percent_to_warn_of
from burstlane.model.money import format_money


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
        ("TEAM", "BUDGET", "SPENT", "RESERVED", "LEFT", "FORECAST", "PER HOUR", "GPUS", "NOTE"),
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


def _row(budget: BudgetView, currency: str) -> tuple[str | None, ...]:
    """Return the cells of one budget's row."""
    amounts = (
        budget["budget"],
        budget["spent"],
        budget["reserved"],
        budget["left"],
        budget["forecast"],
        budget["per_hour"],
    )
    gpus = (
        f"{budget['gpus']}"
        if budget["gpu_quota"] is None
        else f"{budget['gpus']} of {budget['gpu_quota']}"
    )
    notes = [f"{percent}% spent"] if (percent := percent_to_warn_of(budget)) else []
    if is_heading_over(budget):
        notes.append("heading over")
    if budget["budget"] is not None and not budget["enforced"]:
        notes.append("alerts only")
    if Decimal(budget["kept_for_services"]) and budget["left_for_jobs"]:
        notes.append(f"{format_money(budget['left_for_jobs'], currency)} left for jobs")
    shown = (amount and format_money(amount, currency) for amount in amounts)
    return (budget["team"] or "(all teams)", *shown, gpus, ", ".join(notes))
