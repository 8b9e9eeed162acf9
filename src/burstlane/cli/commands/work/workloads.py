"""`ps`, `why`, `logs`, `wait`, `cancel` and `outputs`."""

from __future__ import annotations

import io
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from burstlane.cli.commands.cost.budgets import queue_sentence
from burstlane.cli.commands.work.follow import LogPrinter, ending, follow
from burstlane.cli.output import note, note_rehearsal, plain, print_json, print_table
from burstlane.client import Client, InputError
from burstlane.model.money import format_money
from burstlane.model.units import parse_duration

if TYPE_CHECKING:
    from burstlane.model.api.workloads import DecisionView, WorkloadView

_MAX_TASKS_NAMED = 10


def ps_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("-a", "--all", action="store_true", help="also those that have ended")
    parser.add_argument("-w", "--watch", action="store_true", help="keep it up to date")


def ps(args: Namespace) -> None:
    client = Client()
    if args.watch:
        from burstlane.cli.commands.work.watch import keep_showing

        keep_showing(lambda: _list_workloads(client, args), as_json=args.json)
    _list_workloads(client, args)


def _list_workloads(client: Client, args: Namespace) -> None:
    workloads = client.workloads(ended_too=args.all)
    if args.json:
        return print_json(workloads)
    if not workloads:
        return print(
            "Nothing yet." if args.all else "Nothing is running. `ps --all` shows the rest."
        )
    info = client.server()
    print_table(
        ("ID", "NAME", "TEAM", "STATE", "DONE", "WHERE", "COST", "NOTE"),
        (
            (
                *(it["id"], it["name"], it["team"], it["state"]),
                _progress(it),
                where(it) or None,
                format_money(it["cost"], info["currency"]),
                _note(it),
            )
            for it in workloads
        ),
    )
    return note_rehearsal(info["rehearsal_pools"])


def _progress(workload: WorkloadView) -> str | None:
    if replicas := workload["replicas"]:
        return None if workload["ended"] else f"{replicas['ready']}/{replicas['wanted']} ready"
    return f"{workload['tasks_succeeded']}/{workload['tasks']}"


def _note(workload: WorkloadView) -> str:
    warning = " ".join(f"warning: {it}" for it in workload["warnings"][-1:])
    # A service's standing alert says more than where its last replica went.
    words = workload["replicas"] and not workload["ended"] and warning
    return " ".join(filter(None, [workload["url"], words or workload["message"] or warning]))


def where(workload: WorkloadView) -> str:
    """Where it runs now, or else where it has run."""
    attempts = [it for it in workload["attempts"] if workload["ended"] or not it["ended"]]
    places = (
        it["pool"] + ("" if it["market"] == "owned" else f" {it['market']}") for it in attempts
    )
    return ", ".join(dict.fromkeys(places))


def why_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="a workload's name or id")


def why(args: Namespace) -> None:
    client = Client()
    decision = client.why(args.name)
    if args.json:
        return print_json(decision)
    print_decision(decision)
    return note_rehearsal(client.server()["rehearsal_pools"])


def print_decision(decision: DecisionView) -> None:
    print(plain(f"{decision['name']}: {decision['summary']}"))
    if queue := decision.get("queue"):
        print(queue_sentence(queue))
    if decision["options"]:
        print(f"Lane {decision['lane']}; tier {', '.join(decision['tiers']) or 'open'}.\n")
        print_table(
            ("POOL", "MARKET", "TYPE", "VERDICT", "REASON", "EXPECTED COST", "DETAIL"),
            (
                (
                    *(it["pool"], it["market"], it["type"], it["verdict"], it["reason"]),
                    it["expected_cost"] and format_money(it["expected_cost"], decision["currency"]),
                    it["detail"],
                )
                for it in decision["options"]
            ),
        )
    for warning in decision["warnings"]:
        print(plain(f"warning: {warning}"))


def logs_arguments(parser: ArgumentParser) -> None:
    why_arguments(parser)
    parser.add_argument("-f", "--follow", action="store_true", help="go on until it has ended")
    parser.add_argument("--task", type=int, metavar="N", help="one shard or trial alone")


def logs(args: Namespace) -> None:
    client, kept = Client(), io.BytesIO()
    workload = client.workload(args.name)
    if args.task is not None and not 0 <= args.task < workload["tasks"]:
        raise InputError(f"{workload['name']} has tasks 0 to {workload['tasks'] - 1}. Choose one.")
    printer = LogPrinter(client, kept if args.json else sys.stdout.buffer, args.task)
    if args.follow:
        follow(client, workload["id"], printer, set())
    else:
        printer.print_new(workload)
        printer.finish()
    if args.json:
        print_json({"id": workload["id"], "text": kept.getvalue().decode(errors="replace")})


def wait_arguments(parser: ArgumentParser) -> None:
    why_arguments(parser)
    parser.add_argument("--timeout", metavar="DURATION", help="give up after, say, 10m")


def wait(args: Namespace) -> int:
    workload = Client().wait(args.name, parse_duration(args.timeout) if args.timeout else None)
    if args.json:
        print_json(workload)
    else:
        print(ending(workload))
    return 0 if workload["state"] == "succeeded" else 1


def cancel_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("names", metavar="NAME", nargs="+", help="a workload's name or id")


def cancel(args: Namespace) -> int:
    client = Client()
    found = [client.workload(name) for name in args.names]
    ids = [workload["id"] for workload in found]
    workloads = [client.cancel(name) for name in ids]
    if args.json:
        print_json({**workloads[-1], "ids": ids})
    for it in () if args.json else workloads:
        print(ending(it) if it["ended"] else f"{it['name']} is stopping.")
    by_name = [one for name, one in zip(args.names, found, strict=True) if name != one["id"]]
    going_on = [one for one in client.workloads() if one["id"] not in ids] if by_name else []
    missed = False
    for named in by_name:
        if others := " ".join(one["id"] for one in going_on if one["name"] == named["name"]):
            note(
                f"Older work that is also named {named['name']} is still running or queued. "
                f"To stop it: burstlane cancel {others}"
            )
            missed = missed or bool(named["ended"])
    return int(missed)


def outputs_arguments(parser: ArgumentParser) -> None:
    why_arguments(parser)
    parser.add_argument("folder", nargs="?", metavar="FOLDER", help="by default ./outputs/NAME")


def outputs(args: Namespace) -> None:
    from burstlane.client._outputs import describe, unused_name
    from burstlane.storage.downloads import RECORD

    client = Client()
    workload = client.workload(args.name)
    name = workload["name"]
    folder = Path(args.folder or Path("outputs", name)).absolute()
    # With no record there, whose files these are can't be known.
    is_unknown = folder.is_dir() and any(folder.iterdir()) and not (folder / RECORD).exists()
    if is_unknown and not args.folder:
        note(f"What was in {folder} is now in {folder.rename(unused_name(folder, 'earlier'))}.")
    download = client.download(workload["id"], folder)
    if download.set_aside:
        note(f"The files of another run were moved to {download.set_aside}.")
    if not workload["ended"]:
        note(f"{name} is still {workload['state']}. These are the files that it has saved so far.")
    problems = [(task, words) for task in download.tasks if (words := describe(task))]
    problems = [(task, words) for task, words in problems if task["state"] != "running"]
    for task, words in problems[:_MAX_TASKS_NAMED]:
        whose = f"Task {task['task']} of {name}" if task["folder"] else name
        note(plain(f"{whose} {words}, so its files are not a whole result."))
    if len(problems) > _MAX_TASKS_NAMED:
        note(f"Nor are those of {len(problems) - _MAX_TASKS_NAMED:,} more tasks.")
    if args.json:
        about = {"files": download.files, "tasks": download.tasks}
        print_json({"id": workload["id"], "path": str(folder)} | about)
    elif download.files:
        paths = (f"{folder}/{file}".encode(errors="replace").decode() for file in download.files)
        print("\n".join(map(plain, paths)))
    else:
        print("No outputs. A job leaves them in its folder, or in $BURSTLANE_OUTPUT_DIR.")
