"""`trials`, `show` and `schedules` tell how a sweep did, what a run was, and what recurs."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from burstlane.cli.output import note, plain, print_json, print_table
from burstlane.client import Client, InputError
from burstlane.model.api.runs import record_lines
from burstlane.model.errors import near_miss
from burstlane.model.money import format_money
from burstlane.model.units import format_duration

if TYPE_CHECKING:
    from burstlane.model.api.runs import ScheduleView, TrialsView, TrialView

_MAX_METRICS_SHOWN = 8
_MAX_PROBLEMS_SHOWN = 10


def trials_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="a job's name or id")
    order = parser.add_mutually_exclusive_group()
    for word in ("lowest", "highest"):
        order.add_argument(
            f"--{word}", metavar="METRIC", help=f"list first the trial with the {word} such number"
        )


def trials(args: Namespace) -> None:
    table = Client().trials(args.name)
    metric = args.lowest or args.highest
    rows = table["trials"] = ranked(table, args) if metric else table["trials"]
    if args.json:
        return print_json(table)
    variables = list(dict.fromkeys(name for row in rows for name in row["values"]))
    reported = (name for row in rows for name in row["metrics"])
    metrics = list(dict.fromkeys([*filter(None, [metric]), *reported]))
    shown, has_shards = metrics[:_MAX_METRICS_SHOWN], rows[0]["shard"] is not None
    print_table(
        ("TASK", *variables, *["SHARD"] * has_shards, "STATE", "TIME", "COST", *shown),
        (
            (
                row["task"],
                *map(row["values"].get, variables),
                *[row["shard"]] * has_shards,
                row["state"],
                format_duration(row["seconds"]) if row["attempts"] else None,
                format_money(row["cost"], table["currency"]),
                *(
                    f"{row['metrics'][name]:.6g}" if name in row["metrics"] else None
                    for name in shown
                ),
            )
            for row in rows
        ),
    )
    for row in [row for row in rows if row["problem"]][:_MAX_PROBLEMS_SHOWN]:
        note(plain(f"Task {row['task']}: {row['problem']}."))
    if len(metrics) > len(shown):
        note(f"--json has {len(metrics) - len(shown)} more numbers.")
    return None


def ranked(table: TrialsView, args: Namespace) -> list[TrialView]:
    """Sort by the metric that `--lowest` or `--highest` names. Trials without it come last."""
    metric, sign = (args.lowest, 1) if args.lowest else (args.highest, -1)
    known = {name for row in table["trials"] for name in row["metrics"]}
    if metric not in known:
        hint = near_miss(metric, known) if known else "Have each write it in a metrics.json."
        raise InputError(plain(f"No trial of {table['name']} has reported {metric!r}. {hint}"))
    return sorted(
        table["trials"],
        key=lambda row: (metric not in row["metrics"], sign * row["metrics"].get(metric, 0)),
    )


def best_task(client: Client, name: str, args: Namespace) -> int:
    """Return the best of the trials that succeeded, and say which it is."""
    table, metric = client.trials(name), args.lowest or args.highest
    for row in ranked(table, args):
        if row["state"] == "succeeded" and metric in row["metrics"]:
            values = "".join(f", {key}={value}" for key, value in row["values"].items())
            note(
                plain(
                    f"Task {row['task']} is the best: {metric} {row['metrics'][metric]:g}{values}."
                )
            )
            return row["task"]
    raise InputError(
        f"No trial of {table['name']} that reported {metric!r} has succeeded. Name one with --task."
    )


def show_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="a workload's name or id")


def show(args: Namespace) -> None:
    record = Client().record(args.name)
    if args.json:
        return print_json(record)
    for label, texts in record_lines(record).items():
        for index, text in enumerate(texts):
            print(f"{'' if index else label:<14}{plain(text)}")
    return None


def schedules_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--remove", metavar="NAME", help="remove this schedule; a run that has begun goes on"
    )
    parser.add_argument("--team", metavar="TEAM", help="only this team's schedules")


def schedules(args: Namespace) -> None:
    client = Client()
    if args.remove:
        removed = client.remove_schedule(args.remove, team=args.team)
        return print_json(removed) if args.json else print(f"{removed['name']} is removed.")
    listed = [row for row in client.schedules() if args.team in (None, row["team"])]
    if args.json:
        return print_json(listed)
    if not listed:
        return print("Nothing recurs. Submit a job that has `cron`.")
    return print_table(
        ("NAME", "TEAM", "CRON", "NEXT", "OWNER", "LAST RUN", "NOTE"),
        (
            (
                *(row["name"], row["team"], row["cron"], next_run(row), row["owner"]),
                *(row["last_run"][-1] if row["last_run"] else None, row["note"] or ""),
            )
            for row in listed
        ),
    )


def next_run(schedule: ScheduleView) -> str:
    """Return a schedule's next time as a clock in its own time zone shows it."""
    from datetime import datetime
    from zoneinfo import ZoneInfo

    if schedule["next"] is None:
        return "stopped"
    moment = datetime.fromisoformat(schedule["next"]).astimezone(ZoneInfo(schedule["time_zone"]))
    return moment.strftime("%Y-%m-%d %H:%M %Z")
