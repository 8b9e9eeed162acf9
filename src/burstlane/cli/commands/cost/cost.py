"""`cost`: showback, statements, unit costs, and checking and closing a month."""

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
from burstlane.model.errors import near_miss
from burstlane.model.money import format_money

# The options that each form takes, besides --json.
_OPTIONS = {
    None: {"month", "team", "by", "limit", "format"},
    "statement": {"month", "team", "format"},
    "units": {"month", "team", "workload", "per", "format"},
    "reconcile": {"month", "tolerance"},
    "close": {"usd_rate", "discount", "shared", "dry_run", "format"},
}
_MAX_ROWS = 100_000


def cost_arguments(parser: ArgumentParser) -> None:
    parser.usage = (
        "burstlane cost [statement [MONTH] | units | reconcile FILE... | close MONTH] [options]"
    )
    # Without this, an option between the two words would hide the second.
    parser.parse_args = parser.parse_intermixed_args  # type: ignore[method-assign]
    add = parser.add_argument
    add("what", nargs="?", choices=[*filter(None, _OPTIONS)], help="by default, who spent what")
    add("values", nargs="*", metavar="MONTH or FILE", help="a month, or a cloud's FOCUS bill")
    add("--month", metavar="YYYY-MM", help="or `all`; by default this month")
    add("--team", help="only this team's")
    add("--by", metavar="A,B", help=f"break it down by {', '.join(DIMENSIONS)}")
    add("--limit", type=int, help="with --by: rows before `(the rest)`; 1000 by default")
    add("--format", choices=("table", "csv", "focus"), help="focus: the statement as FOCUS 1.2")
    add("--workload", metavar="NAME", help="units: only the runs of this name")
    add("--per", choices=("day", "month"), help="units: the period; a month by default")
    add("--tolerance", metavar="PERCENT", help="reconcile: what is no difference; 1%% by default")
    add("--usd-rate", metavar="RATE", help="close: the invoice's price of one US dollar")
    add("--discount", metavar="AMOUNT", help="close: the invoices' discounts and credits")
    add("--shared", metavar="AMOUNT", help="close: their other costs, such as support and tax")
    add("--dry-run", action="store_true", default=None, help="close: only show the statement")


def cost(args: Namespace) -> int | None:
    for option in sorted(set.union(*_OPTIONS.values()) - _OPTIONS[args.what]):
        if getattr(args, option) is not None:
            form = f"cost {args.what or ''}".strip()
            raise InputError(f"`{form}` takes no --{option.replace('_', '-')}. Leave it out.")
    if args.what != "reconcile" and args.values:
        if len(args.values) > 1 or args.month:
            raise InputError("Give one month, such as 2026-01.")
        args.month = args.values[0]
    if args.format == "focus" and (args.what in ("units", "close") or args.by):
        raise InputError("FOCUS is a month's statement. Use `burstlane cost --format focus`.")
    _check_month(args.month, or_all=args.what in (None, "units") and args.format != "focus")
    forms: dict[str | None, Callable[[Namespace], int | None]] = {
        None: _breakdown if args.by or args.format == "csv" else _showback,
        "statement": _statement,
        "units": _units,
        "reconcile": _reconcile,
        "close": _close,
        "focus": _focus,
    }
    return forms["focus" if args.format == "focus" else args.what](args)


def print_cost(report: CostView) -> None:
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
    api = Api()
    report: CostView = api.get("/cost", month=args.month, team=args.team)
    if args.json:
        return print_json(report)
    print_cost(report)
    currency, savings = report["currency"], report["savings"]
    if float(report["owned_unused"]):
        print(
            f"Owned GPUs that were idle or ran others' work cost another "
            f"{format_money(report['owned_unused'], currency)}: see `burstlane cost statement`."
        )
    if float(savings["on_demand"]):
        on_demand, paid = (
            format_money(it, currency) for it in (savings["on_demand"], savings["paid"])
        )
        saved = format_money(savings["saved"].lstrip("-"), currency)
        outcome = f"{saved} more" if savings["saved"].startswith("-") else f"{saved} saved"
        print(f"All on-demand: {on_demand}, against {paid} paid. {outcome}.")
        note(f"Method: {savings['method']}")
    return note_rehearsal(api.get("/server")["rehearsal_pools"])


def _breakdown(args: Namespace) -> None:
    by = re.split(r"[,\s]+", (args.by or "team,type,pool,market,part").strip(", ").lower())
    by = list(dict.fromkeys(by))
    for name in (name for name in by if name not in DIMENSIONS):
        raise InputError(
            f"Costs can't be broken down by {name[:40]!r}. {near_miss(name, DIMENSIONS)}"
        )
    if args.limit is not None and not 1 <= args.limit <= _MAX_ROWS:
        raise InputError(f"--limit is from 1 to {_MAX_ROWS:,}.")
    api, asked = Api(), {"month": args.month, "team": args.team, "limit": args.limit}
    slices = api.get("/cost/breakdown", by=",".join(by), **asked)
    if args.json:
        return print_json(slices)
    keys = [*by, *["name"] * ("workload" in by)]
    rows = [it["keys"] | it for it in slices]
    return _show(args, api.get("/server")["currency"], [*keys, *QUANTITIES], ["cost"], rows)


def _statement(args: Namespace) -> None:
    _print_statement(args, Api().get("/cost/statement", month=args.month, team=args.team))


def _print_statement(args: Namespace, it: StatementView) -> None:
    if args.json:
        return print_json(it)
    _show(args, it["currency"], STATEMENT_COLUMNS, ["amount"], statement_rows(it))
    if args.format == "csv":
        return None
    totals = [*it["by_team"].items(), ("(unallocated)", it["unallocated"]), ("total", it["total"])]
    print()
    print_table(("TEAM", "CHARGE"), ((a, format_money(b, it["currency"])) for a, b in totals))
    rate = f", at {it['usd_rate']} {it['currency']} to the dollar" if it["usd_rate"] else ""
    state = f"closed on {it['closed'][:10]}" if it["closed"] else "open, so this may still change"
    return print(f"\n{it['month']} is {state}{rate}.\n{it['rule']}")


def _focus(args: Namespace) -> None:
    rows = Api().get("/cost/focus", month=args.month, team=args.team)
    if args.json:
        return print_json(rows)
    sys.stdout.write(focus_csv(rows))
    return None


def _units(args: Namespace) -> None:
    api, asked = Api(), {"team": args.team, "workload": args.workload, "per": args.per}
    rows = api.get("/cost/units", month=args.month, **asked)
    if args.json:
        return print_json(rows)
    columns = ["period", "team", "type", "name", "place", "unit", "count"]
    amounts = ["cost", "unit_cost", "with_overhead"]
    return _show(args, api.get("/server")["currency"], columns, amounts, rows)


def _reconcile(args: Namespace) -> int:
    from burstlane.books.bills import read_bill
    from burstlane.books.reconciling import reconcile

    if not args.values:
        raise InputError("Name the cloud's FOCUS bill: `burstlane cost reconcile FILE`.")
    if not re.fullmatch(r"[0-9]{1,2}(\.[0-9]{1,6})?%?", tolerance := args.tolerance or "1"):
        raise InputError(f"--tolerance {tolerance[:20]!r} is not a percentage. Write 2%, or 0.")
    files = {Path(it).resolve(): Path(it) for it in args.values}.values()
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
        rows = [{found["by"]: it["tag"], "owner": it["team"], **it} for it in differences]
        amounts = ["ledger", "billed", "difference"]
        _show(args, currency, [found["by"], "owner", "problem"], amounts, rows)
    ledger, billed = (format_money(it, currency) for it in (found["ledger"], found["billed"]))
    print(
        f"{found['month']}, by {found['by']}: {found['matching']} match and {len(differences)} "
        f"differ. The ledger has {ledger}, and the bill {billed}."
    )
    if aside := [f"{format_money(it, currency)} {why}" for why, it in found["set_aside"].items()]:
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
    header = [*columns, *amounts]
    if args.format == "csv":
        sys.stdout.write(money_csv(header, rows, currency))
    elif not rows:
        print("Nothing is booked for that.")
    else:
        print_table(
            [name.upper().replace("_", " ") for name in header],
            (
                [_number(row[it]) for it in columns]
                + [format_money(row[it], currency) for it in amounts]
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
