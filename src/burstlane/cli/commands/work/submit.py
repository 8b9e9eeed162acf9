"""`submit`, `run` and `retry` send work to the server."""

from __future__ import annotations

import os
import re
import signal
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from burstlane.cli.commands.work import inline
from burstlane.cli.commands.work.follow import LogPrinter, ending, follow, standard_output
from burstlane.cli.commands.work.quotes import quote_sentences, total_cost
from burstlane.cli.commands.work.runs import next_run
from burstlane.cli.commands.work.workloads import print_decision
from burstlane.cli.embedded import connect_or_start
from burstlane.cli.output import note, note_rehearsal, print_json
from burstlane.client import Client
from burstlane.client._api import Api
from burstlane.model.money import format_money
from burstlane.model.units import format_size
from burstlane.storage.text_files import read_text

if TYPE_CHECKING:
    from burstlane.model.api.workloads import SubmissionView

_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def submit_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "file",
        nargs="?",
        metavar="FILE",
        help="a workload file, whose folder is sent; or an sbatch script, which runs in this one",
    )
    parser.add_argument(
        "arguments",
        nargs="*",
        metavar="ARGUMENT",
        help="an argument of the sbatch script; put any that begin with - after `--`",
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


def run_arguments(parser: ArgumentParser) -> None:
    submit_arguments(parser)
    parser.add_argument(
        "--cancel-on-exit",
        action="store_true",
        help="cancel the work if this command is interrupted or fails, as when CI stops it",
    )


def submit(args: Namespace) -> None:
    _, accepted = _submit_or_dry_run(args)
    if accepted and args.json:
        print_json(accepted)
    elif accepted and (schedule := accepted.get("schedule")):
        print(f"{schedule['name']} is scheduled. Its next run is at {next_run(schedule)}.")
    elif accepted:
        print("\n".join(accepted["ids"]))


def run(args: Namespace) -> int:
    """Submit workloads, follow each to its end, and return the exit code of the first
    that fails.
    """
    with _interrupted_by_signals() if args.cancel_on_exit else nullcontext():
        client, accepted = _submit_or_dry_run(args, at_once=True)
        if accepted is None:
            return 0
        try:
            return _follow_all(client, accepted, args)
        except BaseException as error:
            if args.cancel_on_exit:
                _cancel_all(client, accepted["ids"])
            elif isinstance(error, KeyboardInterrupt):
                note(
                    f"\nIt keeps running. To stop it: burstlane cancel {' '.join(accepted['ids'])}"
                )
            raise


@contextmanager
def _interrupted_by_signals() -> Iterator[None]:
    """Treat the signals with which CI ends a step as Ctrl-C, even where the shell ignores that."""
    before = {number: signal.signal(number, signal.default_int_handler) for number in _ENDING}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _cancel_all(client: Client, ids: list[str]) -> None:
    """Cancel the workloads, the last first so that no stage starts meanwhile."""
    for number in _ENDING:  # A runner that sends a second signal must not cut this short.
        signal.signal(number, signal.SIG_IGN)
    for name in reversed(ids):
        client.cancel(name)
    note(f"\nCancelled: {' '.join(ids)}")


def _follow_all(client: Client, accepted: SubmissionView, args: Namespace) -> int:
    already_shown, code = {f"warning: {warning}" for warning in accepted["warnings"]}, 0
    for name in accepted["ids"]:
        printer = LogPrinter(client, standard_output(args.json))
        workload = follow(client, name, printer, already_shown)
        note(ending(workload))
        if workload["state"] != "succeeded":
            code = code or workload["exit_code"] or 1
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


def _submit_or_dry_run(
    args: Namespace, *, at_once: bool = False
) -> tuple[Client, SubmissionView | None]:
    """Submit the workload, or only print the decision on it for `--dry-run`.

    Return the client and the server's reply, which is None after a dry run. With `at_once`, a
    file that has `cron` is run now, and sets no schedule.
    """
    given, overrides = inline.workload_from(args)
    text = "" if given else read_text(Path(args.file))  # A missing file should not start a server.
    if at_once and (
        re.search(r"(?m)(^|[{,])\s*[\"']?cron[\"']?\s*:", text) or "cron" in (given or overrides)
    ):
        note("It runs once, now. To set its schedule, use `burstlane submit`.")
        overrides["cron"] = None
    options: dict[str, Any] = {"resume_from": args.resume_from, "overrides": overrides}
    client = connect_or_start()
    if sys.stderr.isatty():
        Api(client).report_uploads(_show_upload)
    rehearsal_pools = client.server()["rehearsal_pools"]
    accepted, folder = None, "." if given else None
    if args.dry_run:
        decisions = client.dry_run(given or args.file, folder=folder, **options)
        if args.json:
            whole = {"workloads": decisions, "total_cost": total_cost(decisions)}
            print_json({"id": None, **decisions[-1], **whole})
        for decision in () if args.json else decisions:
            print_decision(decision)
            if quote := decision.get("quote"):
                print(quote_sentences(quote, decision["currency"]))
        if not args.json and sum("quote" in decision for decision in decisions) > 1:
            total = format_money(total_cost(decisions), decisions[0]["currency"])
            print(f"\nThe file's jobs together should cost {total}.")
    else:
        key = os.urandom(16).hex() if args.idempotency_key is None else args.idempotency_key
        hand_in = partial(
            client.submit, given or args.file, folder=folder, idempotency_key=key, **options
        )
        try:
            accepted = hand_in()
        except KeyboardInterrupt:
            if at_once and args.cancel_on_exit:
                # It may have been accepted, and only the same key tells as what.
                _cancel_all(client, hand_in()["ids"])
                raise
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
