"""The `doctor` command tests an installation, and says who has to mend what."""

import argparse
import os
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal

from burstlane.cli import embedded
from burstlane.cli.commands.admin.doctor.probes import Probes
from burstlane.cli.commands.admin.doctor.report import DoctorReport
from burstlane.cli.output import note, print_json
from burstlane.client import Client
from burstlane.client._api import Api
from burstlane.model.api.doctor import GROUPS, CheckView, ExamView, ProbePool, finding
from burstlane.model.app_folder import AppFolder
from burstlane.model.errors import InputError, near_miss
from burstlane.model.units import parse_duration
from burstlane.operations.doctor.checks import timed

_FIRST_SURVEY_S = 15
# A lease is an hour by default, and a spot node's is drawn at up to twice its price.
_MOST_HOURS = 3
# With one of these failed, a node would cost money and get nowhere.
_WAY_HOME = ("bridge", "tls", "list")


def doctor_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "-c",
        "--config",
        metavar="FILE",
        help="the config to start the server with, if it is not running",
    )
    add("-y", "--yes", action="store_true", help="rent one node in each burst pool without asking")
    add(
        "--no-jobs",
        action="store_true",
        help="run only the checks that start no job and rent nothing",
    )
    add("--pool", action="append", help="run jobs only in this pool; may be repeated")
    add("--team", help="the team that submits and pays for the test jobs (default: the first team)")
    add("--other-user", metavar="NAME", help="on Slurm, the Unix user of the second team's job")
    add("--timeout", default="15m", help="how long to wait for each test job (default: 15m)")
    add("--show-ids", action="store_true", help="leave account ids and addresses in the report")


def doctor(args: argparse.Namespace) -> int:
    """Run the checks and print the report. A server that was started only for this is stopped."""
    if not 1 <= (timeout_s := parse_duration(args.timeout)) <= 86_400:
        raise InputError("--timeout is from 1s to 1d.")
    home = embedded.own_home()
    ours = not os.environ.get("BURSTLANE_URL") and not embedded.is_up(home)
    if args.config and not ours:
        note("A server is running, so its config is what is tested. `burstlane up -c` loads one.")
    elif args.config:
        embedded.start(home, embedded.config_file(home, args.config))
    client = embedded.connect_or_start()
    with client:
        try:
            report = _run(client, args, timeout_s)
        finally:
            if ours and embedded.is_up(home):
                _stop_if_idle(client, home)
    report = report if args.show_ids else report.redacted()
    print_json(report.as_json()) if args.json else report.print()
    return 0 if report.passed else 1


def _stop_if_idle(client: Client, home: AppFolder) -> None:
    """Stop the server unless work or a node is live, even if `doctor` was interrupted.

    With no server, a node would bill until its lease ends.
    """
    if client.workloads() or client.nodes():
        note("The server stays up, as work or a rented node is live. `burstlane down` stops it.")
    else:
        embedded.stop(home, cancel=False)
        note("Stopped the server again.")


def _run(client: Client, args: argparse.Namespace, timeout_s: float) -> DoctorReport:
    """Run the server's own checks and then the probe jobs, and gather what they find."""
    api = Api(client)
    exam = _examine(api)
    for noun, requested, known in (
        ("pool", args.pool or (), [pool["name"] for pool in exam["pools"]]),
        ("team that can submit", [args.team] if args.team else (), exam["teams"]),
    ):
        for name in set(requested) - set(known):
            raise InputError(f"There is no {noun} named {name!r}. {near_miss(name, known)}")
    probed: list[CheckView] = []
    boot_logs: dict[str, str] = {}
    try:
        probed.extend(timed(_probe(client, exam, args, timeout_s, boot_logs)))
    finally:  # What was found before an interruption still counts.
        failed = api.post("/doctor/results", probed)
    findings = [*exam["findings"], *probed, _check_audit_chain(api)]
    seen = {found["detail"][:500] for found in findings if found["level"] == "failure"}
    for key, detail in failed.items():
        pool, _, check = key.partition("/")
        if detail not in seen and check != "bridge":
            fix = "Mend it, and run `burstlane doctor --yes` so that it is tested again."
            findings.append(finding(check, pool, "failure", f"From an earlier run: {detail}", fix))
    findings.sort(key=lambda found: (GROUPS.index(found["group"]), found["pool"] or ""))
    closed = sorted({key.partition("/")[0] for key in failed})
    return DoctorReport(findings, closed, exam["setup"], boot_logs)


def _examine(api: Api) -> ExamView:
    """Have the server run its own checks, first waiting for it to hear from its clusters."""
    deadline = time.monotonic() + _FIRST_SURVEY_S
    while True:
        exam: ExamView = api.post("/doctor/exam")
        early = any("not answered yet" in found["detail"] for found in exam["findings"])
        if not early or time.monotonic() > deadline:
            return exam
        time.sleep(1)


def _probe(
    client: Client,
    exam: ExamView,
    args: argparse.Namespace,
    timeout_s: float,
    boot_logs: dict[str, str],
) -> Iterator[CheckView]:
    """Run the checks that take a job. The log of a node that fails is added to `boot_logs`."""
    if not exam["teams"]:
        fix = "Set `mode: enforce` on one team."
        yield finding("job", None, "skipped", "Every team is only observed.", fix)
        return
    probes = Probes(client, exam, args.team or exam["teams"][0], timeout_s, boot_logs)
    for team in (name for name in exam["teams"] if name in exam["quotas"]):
        yield probes.quota(team, exam["quotas"][team])
    if len(exam["teams"]) > 1 and not exam["quotas"]:
        detail = "No team has a quota, so one can take every GPU."
        yield finding("team-quota", None, "warning", detail, "Set each team's `gpu_quota`.")
    failures = [found for found in exam["findings"] if found["level"] == "failure"]
    broken = {failure["pool"] for failure in failures}
    at_home = [found["check"] for found in failures if found["pool"] is None]
    for pool in exam["pools"]:
        name, check = pool["name"], "node" if pool["rented"] else "job"
        needed = (*_WAY_HOME, "store") if pool["bridged"] else ("store",)
        stranded = [failed for failed in at_home if failed in needed]
        if args.no_jobs or (args.pool and name not in args.pool):
            yield finding(check, name, "skipped", "No job was run, as you requested.")
        elif name in broken or (pool["rented"] and pool["price"] is None):
            detail = "No job was run, as the pool has failed a check or has nothing on offer."
            yield finding(check, name, "skipped", detail, "Mend that first.")
        elif pool["real"] and stranded:
            detail = f"No node was rented, as the {stranded[0]} check has failed."
            yield finding(check, name, "skipped", detail, "Mend that first.")
        elif pool["real"] and not (args.yes or _agrees(pool, exam["currency"])):
            detail = "No node was rented, as that costs money."
            yield finding(check, name, "skipped", detail, "Run `burstlane doctor --yes`.")
        else:
            note(f"Trying pool {name}{', which takes some minutes' if pool['real'] else ''}...")
            yield from probes.job(pool, _most_cost(pool))
            if not pool["rented"]:
                yield probes.isolation(pool, args.other_user)


def _most_cost(pool: ProbePool) -> str:
    """Return the `max_cost` of a probe in this pool."""
    return f"{max(Decimal(pool['price'] or 0) * _MOST_HOURS, Decimal(1)):.2f}"


def _agrees(pool: ProbePool, currency: str) -> bool:
    """Ask the user whether a node may be rented. Without a terminal the answer is no."""
    if not sys.stdin.isatty():
        return False
    note(
        f"Rent one node in {pool['name']} for a few minutes, at about {pool['price']} {currency} "
        f"an hour and for at most {_most_cost(pool)} in all? [y/N]"
    )
    with suppress(EOFError):
        return input().strip().lower() in ("y", "yes")
    return False


def _check_audit_chain(api: Api) -> CheckView:
    verdict = api.get("/audit/verify")
    if verdict["intact"]:
        return finding("audit", None, "ok", "The audit log's hash chain is intact.")
    fix = "`burstlane audit verify` shows where. Compare it with a backup."
    return finding("audit", None, "failure", "The audit log has been altered.", fix)
