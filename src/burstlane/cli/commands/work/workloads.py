"""`ps`, `why`, `logs`, `wait`, `cancel` and `outputs` act on workloads that were submitted."""

from __future__ import annotations

import io
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from burstlane.cli.commands.work.cluster_jobs import cancel_jobs, print_jobs, slurm_job
from burstlane.cli.commands.work.follow import LogPrinter, ending, follow
from burstlane.cli.commands.work.runs import best_task
from burstlane.cli.output import note, note_rehearsal, plain, print_json, print_table
from burstlane.client import Client, InputError
from burstlane.client._cluster_jobs import ClusterJobs
from burstlane.model.api.budgets import queue_sentence
from burstlane.model.api.workloads import shown_state
from burstlane.model.money import format_money
from burstlane.model.units import format_duration, parse_duration

if TYPE_CHECKING:
    from burstlane.model.api.workloads import DecisionView, WorkloadView

_MAX_TASKS_NAMED = 10


def ps_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "jobs", metavar="JOB", nargs="*", help="list only the Slurm jobs with these ids"
    )
    parser.add_argument(
        "-a", "--all", action="store_true", help="also list the workloads that have ended"
    )
    parser.add_argument(
        "-w", "--watch", action="store_true", help="keep the list up to date until Ctrl-C"
    )


def ps(args: Namespace) -> None:
    client = Client()
    if args.watch:
        from burstlane.cli.commands.work.watch import keep_showing

        keep_showing(lambda: _list_workloads(client, args), as_json=args.json)
    _list_workloads(client, args)


def _list_workloads(client: Client, args: Namespace) -> None:
    """Print the table of `ps`. A cluster's user who has no token gets their own Slurm jobs."""
    cluster = ClusterJobs()
    if args.jobs or cluster.uses_munge:
        return print_jobs(list(map(cluster.get, args.jobs)) or cluster.own(), as_json=args.json)
    workloads = client.workloads(ended_too=args.all)
    if args.json:
        return print_json(workloads)
    if not workloads:
        return print(
            "Nothing yet." if args.all else "Nothing is running. `ps --all` shows the rest."
        )
    info, has_pods = client.server(), any(map(_pod, workloads))
    print_table(
        ("ID", "NAME", "TEAM", "STATE", "DONE", "WHERE", *["POD"] * has_pods, "COST", "NOTE"),
        (
            (
                *(workload["id"], workload["name"], workload["team"], shown_state(workload)),
                _progress(workload),
                where(workload) or None,
                *[_pod(workload)] * has_pods,
                format_money(workload["cost"], info["currency"]),
                _note(workload),
            )
            for workload in workloads
        ),
    )
    return note_rehearsal(info["rehearsal_pools"])


def _pod(workload: WorkloadView) -> str | None:
    """Return a workload's first pod and how many more it has, or its last if none runs."""
    live = [attempt for attempt in workload["attempts"] if not attempt["ended"]]
    pods = [pod for attempt in live or workload["attempts"][-1:] for pod in attempt.get("pods", ())]
    return f"{pods[0]} +{len(pods) - 1}" if len(pods) > 1 else next(iter(pods), None)


def _progress(workload: WorkloadView) -> str | None:
    if replicas := workload["replicas"]:
        return None if workload["ended"] else f"{replicas['ready']}/{replicas['wanted']} ready"
    done = f"{workload['tasks_succeeded']}/{workload['tasks']}"
    others = {"failed": workload["tasks_failed"], "waiting": workload["tasks_waiting"]}
    counts = [f"{count} {word}" for word, count in others.items() if count]
    return ", ".join([done, *counts]) if workload["tasks"] > 1 else done


def _note(workload: WorkloadView) -> str:
    """Return the text for a workload's NOTE column."""
    warning = " ".join(f"warning: {text}" for text in workload["warnings"][-1:])
    # A service's live alert says more than where its last replica went.
    words = workload["replicas"] and not workload["ended"] and warning
    return " ".join(filter(None, [workload["url"], words or workload["message"] or warning]))


def where(workload: WorkloadView) -> str:
    """Return the pools and markets where a workload runs, or where it ran if it has ended."""
    attempts = [
        attempt for attempt in workload["attempts"] if workload["ended"] or not attempt["ended"]
    ]
    places = (
        attempt["pool"] + ("" if attempt["market"] == "owned" else f" {attempt['market']}")
        for attempt in attempts
    )
    return ", ".join(dict.fromkeys(places))


def _name_argument(parser: ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="a workload's name or id")


def why_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="a workload's name or id, or a Slurm job's id")


def why(args: Namespace) -> None:
    if job := slurm_job(args.name):
        return print_json(job["decision"]) if args.json else print_decision(job["decision"])
    client = Client()
    decision = client.why(args.name)
    if args.json:
        return print_json(decision)
    print_decision(decision)
    return note_rehearsal(client.server()["rehearsal_pools"])


def print_decision(decision: DecisionView) -> None:
    """Print a decision's summary, the place in the queue, and the verdict on each option."""
    print(plain(f"{decision['name']}: {decision['summary']}"))
    if queue := decision.get("queue"):
        print(queue_sentence(queue))
    if decision["options"]:
        print(f"Lane {decision['lane']}; tier {', '.join(decision['tiers']) or 'open'}.\n")
        print_table(
            ("POOL", "MARKET", "TYPE", "VERDICT", "REASON", "EXPECTED COST", "DETAIL"),
            (
                (
                    *(
                        option["pool"],
                        option["market"],
                        option["type"],
                        option["verdict"],
                        option["reason"],
                    ),
                    option["expected_cost"]
                    and format_money(option["expected_cost"], decision["currency"]),
                    option["detail"],
                )
                for option in decision["options"]
            ),
        )
    for start in decision.get("starts", ()):
        phases = start["start_phases"].items()
        spent = ", ".join(f"{phase} {format_duration(seconds)}" for phase, seconds in phases)
        print(plain(f"Replica {start['task']} started in {start['pool']}: {spent}."))
    if advice := decision.get("start_advice"):
        print(advice)
    for warning in decision["warnings"]:
        print(plain(f"warning: {warning}"))


def logs_arguments(parser: ArgumentParser) -> None:
    _name_argument(parser)
    parser.add_argument(
        "-f", "--follow", action="store_true", help="keep printing until the workload has ended"
    )
    parser.add_argument(
        "--task", type=int, metavar="N", help="show only this shard or trial, counted from 0"
    )
    parser.add_argument(
        "--attempt", type=int, metavar="N", help="show only this attempt, counted from 1"
    )
    parser.add_argument(
        "-n", "--tail", type=int, metavar="N", help="show the last N lines of each task and node"
    )
    parser.add_argument(
        "-t", "--times", action="store_true", help="begin each line with its time, in your zone"
    )


def logs(args: Namespace) -> None:
    """Print a workload's log so far, or follow it to the workload's end."""
    client, kept = Client(), io.BytesIO()
    workload = client.workload(args.name)
    if args.task is not None and not 0 <= args.task < workload["tasks"]:
        raise InputError(f"{workload['name']} has tasks 0 to {workload['tasks'] - 1}. Choose one.")
    made = max((attempt["number"] for attempt in workload["attempts"]), default=0)
    if args.attempt is not None and (args.attempt < 1 or (args.attempt > made and not args.follow)):
        raise InputError(f"{workload['name']} has had {made} attempts, counted from 1. Choose one.")
    shown = {"attempt": args.attempt, "tail": args.tail, "times": args.times}
    out = kept if args.json else sys.stdout.buffer
    printer = LogPrinter(client, out, args.task, marks=not args.json, **shown)
    if args.follow:
        follow(client, workload["id"], printer, set())
    else:
        printer.print_new(workload)
        printer.finish()
    if args.json:
        print_json({"id": workload["id"], "text": kept.getvalue().decode(errors="replace")})


def wait_arguments(parser: ArgumentParser) -> None:
    _name_argument(parser)
    parser.add_argument(
        "--timeout", metavar="DURATION", help="give up after this long, such as 10m"
    )


def wait(args: Namespace) -> int:
    workload = Client().wait(args.name, parse_duration(args.timeout) if args.timeout else None)
    if args.json:
        print_json(workload)
    else:
        print(ending(workload))
    return 0 if workload["state"] == "succeeded" else 1


def cancel_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "names", metavar="NAME", nargs="+", help="a workload's name or id, or a Slurm job's id"
    )
    parser.add_argument(
        "--task",
        type=int,
        action="append",
        metavar="N",
        help="stop only this trial or shard, counted from 0; may be repeated",
    )


def cancel(args: Namespace) -> int:
    """Cancel workloads, and point out older live ones that have the same name.

    The exit code is 1 if a name meant a workload that had already ended while such an older one
    goes on, since the user's work was then not stopped.
    """
    if args.task:
        return _cancel_tasks(Client(), args)
    client, jobs = Client(), {name: slurm_job(name) for name in args.names}
    args.names = [name for name, job in jobs.items() if job is None]
    found = [client.workload(name) for name in args.names]
    if slurm_jobs := list(filter(None, jobs.values())):
        cancel_jobs(slurm_jobs, as_json=args.json, quiet=args.json and bool(found))
    if not found:
        return 0
    ids = [workload["id"] for workload in found]
    # A service's name stands for all its versions, and an id for only one.
    workloads = [
        client.cancel(name if workload["replicas"] else workload["id"])
        for name, workload in zip(args.names, found, strict=True)
    ]
    if args.json:
        print_json({**workloads[-1], "ids": ids})
    for name, workload in () if args.json else zip(args.names, workloads, strict=True):
        what = f"Version {name} of " if workload["replicas"] and name == workload["id"] else ""
        print(ending(workload) if workload["ended"] else f"{what}{workload['name']} is stopping.")
    by_name = [
        workload for name, workload in zip(args.names, found, strict=True) if name != workload["id"]
    ]
    going_on = (
        [workload for workload in client.workloads() if workload["id"] not in ids]
        if by_name
        else []
    )
    missed = False
    for named in by_name:
        alike = (other for other in going_on if other["name"] == named["name"])
        if others := " ".join(other["id"] for other in alike if not _are_versions(other, named)):
            note(
                f"Older work that is also named {named['name']} is still running or queued. "
                f"To stop it: burstlane cancel {others}"
            )
            missed = missed or bool(named["ended"])
    return int(missed)


def _are_versions(one: WorkloadView, other: WorkloadView) -> bool:
    return bool(one["replicas"]) and (one["team"], one["kind"]) == (other["team"], other["kind"])


def _cancel_tasks(client: Client, args: Namespace) -> int:
    if len(args.names) > 1:
        raise InputError("--task goes with one job. Name one.")
    job = client.workload(args.names[0])
    if not all(0 <= task < job["tasks"] for task in args.task):
        raise InputError(f"{job['name']} has tasks 0 to {job['tasks'] - 1}. Choose among them.")
    rows = [client.cancel_task(job["id"], task) for task in args.task]
    if args.json:
        print_json({"id": job["id"], "tasks": rows})
    for row in () if args.json else rows:
        has_ended = row["state"] in ("succeeded", "failed", "cancelled")
        print(
            f"Task {row['task']} of {job['name']} {row['state'] if has_ended else 'is stopping'}."
        )
    return 0


def outputs_arguments(parser: ArgumentParser) -> None:
    _name_argument(parser)
    parser.add_argument(
        "folder",
        nargs="?",
        metavar="FOLDER",
        help="where to put the files (default: ./outputs/NAME)",
    )
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--task", type=int, metavar="N", help="fetch only this trial or shard")
    for word in ("lowest", "highest"):
        which.add_argument(
            f"--{word}", metavar="METRIC", help=f"fetch only the trial with the {word} such number"
        )


def outputs(args: Namespace) -> None:
    """Download a workload's outputs, and say which tasks' files are not a whole result."""
    from burstlane.client._outputs import describe, unused_name
    from burstlane.storage.downloads import RECORD

    client = Client()
    workload = client.workload(args.name)
    name = workload["name"]
    only = best_task(client, workload["id"], args) if args.lowest or args.highest else args.task
    folder = Path(args.folder or Path("outputs", name)).absolute()
    # With no record there, whose files these are can't be known.
    is_unknown = folder.is_dir() and any(folder.iterdir()) and not (folder / RECORD).exists()
    if is_unknown and not args.folder:
        note(f"What was in {folder} is now in {folder.rename(unused_name(folder, 'earlier'))}.")
    download = client.download(workload["id"], folder, task=only)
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
