"""The `cost` command shows spending, statements and unit costs, and reconciles and closes
months.
"""

import re
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from burstlane.cli.output import note, note_rehearsal, plain, print_json, print_table
from burstlane.client import InputError
from burstlane.client._api import Api
from burstlane.formats.tabular.spreadsheets import (
    QUANTITIES,
    STATEMENT_COLUMNS,
    focus_csv,
    money_csv,
    statement_rows,
)
from burstlane.model.api.books import DIMENSIONS, CostView, StatementView
from burstlane.model.api.charges import steps_to_statement
from burstlane.model.errors import near_miss
from burstlane.model.money import format_money

# The options that each form takes, besides --json.
_OPTIONS = {
    None: {"month", "team", "by", "limit", "format"},
    "statement": {"month", "team", "format"},
    "units": {"month", "team", "workload", "per", "format"},
    "keys": {"month", "team", "format"},
    "reconcile": {"month", "tolerance"},
    "close": {"usd_rate", "discount", "shared", "dry_run", "format"},
}
_MAX_ROWS = 100_000


def cost_arguments(parser: ArgumentParser) -> None:
    """Add the options of all forms of `cost`. `_OPTIONS` says which form takes which."""
    parser.usage = (
        "burstlane cost [statement [MONTH] | units | keys | reconcile FILE... | close MONTH] "
        "[options]"
    )
    # Without this, an option between the two words would hide the second.
    parser.parse_args = parser.parse_intermixed_args  # type: ignore[method-assign]
    add = parser.add_argument
    add(
        "what",
        nargs="?",
        choices=[*filter(None, _OPTIONS)],
        help="`statement` shows each team's charge, `units` the cost of a request or task, "
        "`keys` what each calling key has used, "
        "`reconcile` compares a cloud's bill with the ledger, and `close` makes a month "
        "final (default: show who spent what)",
    )
    add(
        "values",
        nargs="*",
        metavar="MONTH or FILE",
        help="a month such as 2026-01; for `reconcile`, the clouds' bills in the FOCUS format",
    )
    add("--month", metavar="YYYY-MM", help="the month to show, or `all` (default: this month)")
    add("--team", help="show only this team's costs")
    add("--by", metavar="A,B", help=f"break the costs down by any of {', '.join(DIMENSIONS)}")
    add(
        "--limit",
        type=int,
        help="with --by: show this many rows, and sum up the rest in one (default: 1000)",
    )
    add(
        "--format",
        choices=("table", "csv", "focus"),
        help="how to print it; `focus` prints the statement as FOCUS 1.2 (default: table)",
    )
    add("--workload", metavar="NAME", help="for `units`: count only the workloads with this name")
    add(
        "--per",
        choices=("day", "month"),
        help="for `units`: the period that each row covers (default: month)",
    )
    add(
        "--tolerance",
        metavar="PERCENT",
        help="for `reconcile`: ignore differences up to this share (default: 1%%)",
    )
    add("--usd-rate", metavar="RATE", help="for `close`: what one US dollar cost on the invoice")
    add(
        "--discount",
        metavar="AMOUNT",
        help="for `close`: the total of the invoices' discounts and credits",
    )
    add(
        "--shared",
        metavar="AMOUNT",
        help="for `close`: the total of the invoices' other costs, such as support and tax",
    )
    add(
        "--dry-run",
        action="store_true",
        default=None,
        help="for `close`: show the statement, but leave the month open",
    )


def cost(args: Namespace) -> int | None:
    """Check that the options suit the form of `cost` that was given, and run that form."""
    for option in sorted(set.union(*_OPTIONS.values()) - _OPTIONS[args.what]):
        if getattr(args, option) is not None:
            form = f"cost {args.what or ''}".strip()
            raise InputError(f"`{form}` takes no --{option.replace('_', '-')}. Leave it out.")
    if args.what != "reconcile" and args.values:
        if len(args.values) > 1 or args.month:
            raise InputError("Give one month, such as 2026-01.")
        args.month = args.values[0]
    if args.format == "focus" and (args.what in ("units", "keys", "close") or args.by):
        raise InputError("FOCUS is a month's statement. Use `burstlane cost --format focus`.")
    _check_month(args.month, or_all=args.what in (None, "units", "keys") and args.format != "focus")
    forms: dict[str | None, Callable[[Namespace], int | None]] = {
        None: _breakdown if args.by or args.format == "csv" else _showback,
        "statement": _statement,
        "units": _units,
        "keys": _keys,
        "reconcile": _reconcile,
        "close": _close,
        "focus": _focus,
    }
    return forms["focus" if args.format == "focus" else args.what](args)


def print_cost(report: CostView) -> None:
    """Print each team's spending, and what the total consists of."""

    def money(amount: str | None) -> str | None:
        return amount and format_money(amount, report["currency"])

    rows = [
        (team, *map(money, (total, report["burst_by_team"][team], report["budgets"].get(team))))
        for team, total in report["by_team"].items()
    ]
    everyone = ("all teams", money(report["total"]), money(report["burst"]), None)
    print_table(
        (f"TEAM ({report['month']})", "TOTAL", "BURST", "MONTHLY BUDGET"), [*rows, everyone]
    )
    disks = f"{money(report['storage'])} disks, " if float(report["storage"]) else ""
    print(
        f"Owned {money(report['owned'])}. Burst: {money(report['used'])} used, "
        f"{money(report['idle'])} booting or idle, {disks}{money(report['transfer'])} transfer."
    )
    if float(lost := report["parts"].get("recomputed", "0")):
        print(f"Of all that, {money(lost)} went on work that was lost and done again.")


def _showback(args: Namespace) -> None:
    """Print who spent what, and how that compares with renting it all on demand."""
    api = Api()
    report: CostView = api.get("/cost", month=args.month, team=args.team)
    if args.json:
        return print_json(report)
    print_cost(report)
    currency, savings = report["currency"], report["savings"]
    if args.month != "all":
        _print_steps(report, api.get("/cost/statement", month=report["month"], team=args.team))
    elif float(report["owned_unused"]):
        print(
            f"Owned GPUs that were idle or ran others' work cost another "
            f"{format_money(report['owned_unused'], currency)}: see `burstlane cost statement`."
        )
    if float(savings["on_demand"]):
        on_demand, paid = (
            format_money(amount, currency) for amount in (savings["on_demand"], savings["paid"])
        )
        saved = format_money(savings["saved"].lstrip("-"), currency)
        outcome = f"{saved} more" if savings["saved"].startswith("-") else f"{saved} saved"
        print(f"All on-demand: {on_demand}, against {paid} paid. {outcome}.")
        note(f"Method: {savings['method']}")
    for team, would in report["if_enforced"].items():
        spent = f" {would['over_budget']:,} more would have waited for budget." * bool(
            would["over_budget"]
        )
        print(
            f"If {team} were enforced, {would['jobs']:,} of its jobs would have burst for "
            f"{format_money(would['cost'], currency)}, and waited "
            f"{would['wait_saved_hours']:,.1f} hours less in all.{spent}"
        )
    _print_gpu_hours(report)
    return note_rehearsal(api.get("/server")["rehearsal_pools"])


def _print_steps(report: CostView, statement: StatementView) -> None:
    """Print what the statement adds to the total of the teams' work, or takes off it."""
    if steps := steps_to_statement(report, statement):
        rows = [*steps.items(), ("In all, as in `burstlane cost statement`", statement["total"])]
        for label, amount in rows:
            print(f"{label}: {format_money(amount, report['currency'])}.")


def _print_gpu_hours(report: CostView) -> None:
    """Print how much of the GPU time that each team held it really used."""
    rows = [
        [team, f"{gpu_hours['allocated']:,.2f}", f"{measured:,.2f}"]
        + ([f"{busy:,.2f}", f"{busy / measured:.0%}"] if measured else ["-", "-"])
        for team, gpu_hours in report["gpu_hours_by_team"].items()
        for measured, busy in [(gpu_hours["measured"], gpu_hours["busy"])]
    ]
    if rows:
        print()
        print_table(("GPU-HOURS", "ALLOCATED", "MEASURED", "BUSY", "OF MEASURED"), rows)


def _breakdown(args: Namespace) -> None:
    """Print the costs, broken down by the dimensions in `--by`."""
    by = re.split(r"[,\s]+", (args.by or "team,type,pool,market,part").strip(", ").lower())
    by = list(dict.fromkeys(by))
    for name in (name for name in by if name not in DIMENSIONS):
        raise InputError(
            f"Costs can't be broken down by {name[:40]!r}. {near_miss(name, DIMENSIONS)}"
        )
    if args.limit is not None and not 1 <= args.limit <= _MAX_ROWS:
        raise InputError(f"--limit is from 1 to {_MAX_ROWS:,}.")
    api, filters = Api(), {"month": args.month, "team": args.team, "limit": args.limit}
    slices = api.get("/cost/breakdown", by=",".join(by), **filters)
    if args.json:
        return print_json(slices)
    keys = [*by, *["name"] * ("workload" in by)]
    rows = [cost_slice["keys"] | cost_slice for cost_slice in slices]
    return _show(args, api.get("/server")["currency"], [*keys, *QUANTITIES], ["cost"], rows)


def _statement(args: Namespace) -> None:
    _print_statement(args, Api().get("/cost/statement", month=args.month, team=args.team))


def _print_statement(args: Namespace, statement: StatementView) -> None:
    """Print a statement's lines, then each team's charge and whether the month is closed."""
    if args.json:
        return print_json(statement)
    _show(args, statement["currency"], STATEMENT_COLUMNS, ["amount"], statement_rows(statement))
    if args.format == "csv":
        return None
    totals = [
        *statement["by_team"].items(),
        ("(unallocated)", statement["unallocated"]),
        ("total", statement["total"]),
    ]
    print()
    print_table(
        ("TEAM", "CHARGE"),
        ((team, format_money(amount, statement["currency"])) for team, amount in totals),
    )
    rate = (
        f", at {statement['usd_rate']} {statement['currency']} to the dollar"
        if statement["usd_rate"]
        else ""
    )
    state = (
        f"closed on {statement['closed'][:10]}"
        if statement["closed"]
        else "open, so this may still change"
    )
    return print(f"\n{statement['month']} is {state}{rate}.\n{statement['rule']}")


def _focus(args: Namespace) -> None:
    rows = Api().get("/cost/focus", month=args.month, team=args.team)
    if args.json:
        return print_json(rows)
    sys.stdout.write(focus_csv(rows))
    return None


def _units(args: Namespace) -> None:
    api, filters = Api(), {"team": args.team, "workload": args.workload, "per": args.per}
    rows = api.get("/cost/units", month=args.month, **filters)
    if args.json:
        return print_json(rows)
    columns = ["period", "team", "type", "name", "place", "unit", "count"]
    amounts = ["cost", "unit_cost", "with_overhead"]
    return _show(args, api.get("/server")["currency"], columns, amounts, rows)


def _keys(args: Namespace) -> None:
    api = Api()
    rows = api.get("/cost/keys", month=args.month, team=args.team)
    if args.json:
        return print_json(rows)
    columns = ["period", "team", "service", "key", "requests", "tokens", "busy_seconds"]
    return _show(args, api.get("/server")["currency"], columns, ["cost"], rows)


def _reconcile(args: Namespace) -> int:
    """Compare the clouds' bills with the ledger. The exit code is 1 if they differ."""
    from burstlane.books.bills import read_bill
    from burstlane.books.reconciliation import reconcile

    if not args.values:
        raise InputError("Name the cloud's FOCUS bill: `burstlane cost reconcile FILE`.")
    if not re.fullmatch(r"[0-9]{1,2}(\.[0-9]{1,6})?%?", tolerance := args.tolerance or "1"):
        raise InputError(f"--tolerance {tolerance[:20]!r} is not a percentage. Write 2%, or 0.")
    files = {Path(name).resolve(): Path(name) for name in args.values}.values()
    api = Api()
    found = reconcile(
        (charge for file in files for charge in read_bill(file)),
        lambda month: api.get("/cost/rentals", month=month),
        args.month,
        float(tolerance.rstrip("%")) / 100,
    )
    differences, currency = found["differences"], found["currency"]
    if args.json:
        print_json(found)
        return int(bool(differences))
    if differences:
        rows = [
            {found["by"]: difference["tag"], "owner": difference["team"], **difference}
            for difference in differences
        ]
        amounts = ["ledger", "billed", "difference"]
        _show(args, currency, [found["by"], "owner", "problem"], amounts, rows)
    ledger, billed = (
        format_money(amount, currency) for amount in (found["ledger"], found["billed"])
    )
    print(
        f"{found['month']}, by {found['by']}: {found['matching']} match and {len(differences)} "
        f"differ. The ledger has {ledger}, and the bill {billed}."
    )
    if aside := [
        f"{format_money(amount, currency)} {why}" for why, amount in found["set_aside"].items()
    ]:
        print(plain(f"Not compared: {', '.join(aside)}."))
    return int(bool(differences))


def _close(args: Namespace) -> None:
    if not args.month:
        raise InputError("Name the month: `burstlane cost close 2026-01`.")
    rate = args.usd_rate
    if rate is not None and not (re.fullmatch(r"[0-9]{0,6}\.?[0-9]{1,12}", rate) and float(rate)):
        raise InputError(f"--usd-rate {rate[:20]!r} is not a rate. Write it like 0.79.")
    request = {"month": args.month, "usd_rate": rate, "dry_run": bool(args.dry_run)}
    request |= {"discount": args.discount or "0", "shared": args.shared or "0"}
    _print_statement(args, Api().post("/cost/close", request))


def _show(
    args: Namespace,
    currency: str,
    columns: Sequence[str],
    amounts: Sequence[str],
    rows: Sequence[Any],
) -> None:
    """Print rows as a table or as CSV. `amounts` names the columns that hold money."""
    header = [*columns, *amounts]
    if args.format == "csv":
        sys.stdout.write(money_csv(header, rows, currency))
    elif not rows:
        print("Nothing is booked for that.")
    else:
        print_table(
            [name.upper().replace("_", " ") for name in header],
            (
                [_number(row[column]) for column in columns]
                + [format_money(row[column], currency) for column in amounts]
                for row in rows
            ),
        )


def _number(value: object) -> object:
    if not isinstance(value, float):
        return value
    return f"{value:,.0f}" if value.is_integer() else f"{value:,.{2 if abs(value) >= 1 else 4}f}"


def _check_month(month: str | None, *, or_all: bool) -> None:
    if month == "all" and not or_all:
        raise InputError("This is for one month. Name it, such as 2026-01.")
    if month not in (None, "all") and not re.fullmatch(r"2[0-9]{3}-(0[1-9]|1[0-2])", month or ""):
        hint = ", or `all`" * or_all
        raise InputError(f"{(month or '')[:20]!r} is not a month. Write 2026-01{hint}.")
