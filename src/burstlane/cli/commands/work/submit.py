"""`submit`, `run` and `retry` send work to the server."""

from __future__ import annotations

import os
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from burstlane.cli.commands.work import inline
from burstlane.cli.commands.work.follow import LogPrinter, ending, follow, standard_output
from burstlane.cli.commands.work.workloads import print_decision
from burstlane.cli.embedded import connect_or_start
from burstlane.cli.output import note, note_rehearsal, print_json
from burstlane.client import Client
from burstlane.client._api import Api
from burstlane.model.units import format_size
from burstlane.storage.text_files import read_text

if TYPE_CHECKING:
    from burstlane.model.api.workloads import SubmissionView


def submit_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "file",
        nargs="?",
        metavar="FILE",
        help="a workload file or an sbatch script; its folder is sent with it",
    )
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="show where it could run and what that would cost, but submit nothing",
    )
    parser.add_argument(
        "--idempotency-key",
        metavar="KEY",
        help="a key of your choice; submitting again with it makes no second workload",
    )
    parser.add_argument(
        "--resume-from", metavar="NAME", help="start from the checkpoints of this earlier job"
    )
    inline.add_arguments(parser)


run_arguments = submit_arguments


def submit(args: Namespace) -> None:
    _, accepted = _submit_or_dry_run(args)
    if accepted and args.json:
        print_json(accepted)
    elif accepted:
        print("\n".join(accepted["ids"]))


def run(args: Namespace) -> int:
    """Submit workloads, follow each to its end, and return the exit code of the first
    that fails.
    """
    client, accepted = _submit_or_dry_run(args)
    if accepted is None:
        return 0
    already_shown, code = {f"warning: {warning}" for warning in accepted["warnings"]}, 0
    try:
        for name in accepted["ids"]:
            workload = follow(
                client, name, LogPrinter(client, standard_output(args.json)), already_shown
            )
            note(ending(workload))
            if workload["state"] != "succeeded":
                code = code or workload["exit_code"] or 1
    except KeyboardInterrupt:
        note(f"\nIt keeps running. To stop it: burstlane cancel {' '.join(accepted['ids'])}")
        raise
    if args.json:
        print_json({**workload, "ids": accepted["ids"]})
    return code


def retry_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="the name or id of the job to run again")
    parser.add_argument(
        "--failed", action="store_true", help="run only the tasks that did not succeed"
    )
    parser.add_argument(
        "--fresh", action="store_true", help="start over, without the checkpoints that the job made"
    )


def retry(args: Namespace) -> None:
    accepted = Client().retry(args.name, failed=args.failed, fresh=args.fresh)
    for warning in accepted["warnings"]:
        note(f"warning: {warning}")
    if args.json:
        print_json(accepted)
    else:
        print(accepted["id"])


def _submit_or_dry_run(args: Namespace) -> tuple[Client, SubmissionView | None]:
    """Submit the workload, or only print the decision on it for `--dry-run`.

    Return the client and the server's reply, which is None after a dry run.
    """
    given = inline.workload_from(args)
    if given is None:
        read_text(Path(args.file))  # A missing file should not start a server.
    client = connect_or_start()
    if sys.stderr.isatty():
        Api(client).report_uploads(_show_upload)
    rehearsal_pools = client.server()["rehearsal_pools"]
    accepted, folder = None, "." if given else None
    if args.dry_run:
        decisions = client.dry_run(given or args.file, folder=folder, resume_from=args.resume_from)
        if args.json:
            print_json({"id": None, **decisions[-1], "workloads": decisions})
        for decision in () if args.json else decisions:
            print_decision(decision)
    else:
        key = os.urandom(16).hex() if args.idempotency_key is None else args.idempotency_key
        try:
            accepted = client.submit(
                given or args.file, folder=folder, idempotency_key=key, resume_from=args.resume_from
            )
        except KeyboardInterrupt:
            note(f"\nIt may have been accepted. To be sure, repeat with --idempotency-key {key}")
            raise
        for warning in accepted["warnings"]:
            note(f"warning: {warning}")
        for url in accepted["urls"]:
            note(f"It answers at {url}. Requests are held until a replica is ready.")
    note_rehearsal(rehearsal_pools)
    return client, accepted


def _show_upload(sent: int, size: int) -> None:
    line = f"Uploading {format_size(size)}: {sent / size:.0%}" if sent < size else ""
    print(f"\r{line:<30}\r", end="", file=sys.stderr, flush=True)
