"""A statement charges a month's whole cost to the teams. This module also closes months.

A closed month never changes. Whatever the books hold for it beyond what has been charged is a
correction in the first open month after it. That is worked out when a statement is read, so a
charge that is booked while the month is being closed can be neither lost nor counted twice.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import astuple, dataclass, replace
from decimal import Decimal
from typing import Any, NamedTuple

from sqlalchemy import Connection, select

from burstlane.books.allocation import RULES, apportion, idle_weights
from burstlane.books.costs import as_strings, hours
from burstlane.books.reader import Books, is_cost, part_of
from burstlane.db import tables
from burstlane.db.books import audit_log
from burstlane.db.books.postings import UNALLOCATED, Key, Sums, Totals
from burstlane.db.upserts import insert_if_new
from burstlane.model.api.books import LineView, StatementView
from burstlane.model.api.workloads import timestamp
from burstlane.model.calendar import month_bounds
from burstlane.model.errors import InputError
from burstlane.model.money import decimal_string, format_money

EXCHANGE, SHARED_IDLE, DISCOUNT, SHARED_COST = "exchange", "shared-idle", "discount", "shared-cost"
# These are settled once, when the month is closed. Every other part follows the ledger.
_SETTLED = (SHARED_IDLE, DISCOUNT, SHARED_COST)
ADJUSTMENTS = (EXCHANGE, *_SETTLED)
_CLOSINGS = tables.closings.c


class StatementLine(NamedTuple):
    """A line charges one team for one part. `corrects` names a closed month that it belongs to."""

    team: str
    pool: str
    market: str
    part: str
    corrects: str = ""
    amount: int = 0
    gpu_s: float = 0


class Invoice(NamedTuple):
    """Only the clouds' invoices know these figures. Amounts are in millionths."""

    usd_rate: Decimal | None = None
    discount: int = 0
    shared: int = 0


@dataclass(frozen=True)
class Statement:
    """A statement holds a month's lines, and the rule and rate that they were made with."""

    month: str
    lines: list[StatementLine]
    rule: str
    time_zone: str
    usd_rate: Decimal | None = None
    closed_at: float | None = None


def statement_of(books: Books, month: str) -> Statement:
    """Return a month's statement, closed or current, with only the lines that `books` may show."""
    statement = _closed(books.connection, month) or _drawn_up(
        books.unrestricted(), month, Invoice()
    )
    return replace(statement, lines=[line for line in statement.lines if books.sees(line.team)])


def days_of(books: Books, month: str) -> Totals:
    """Return a month's costs by day, without corrections and adjustments."""
    query = select(_CLOSINGS.days).where(_CLOSINGS.month == month)
    if frozen := books.connection.execute(query).scalar():
        days = {Key(*key): Sums(*sums) for key, sums in json.loads(frozen)}
    else:
        days = books.totals(month, month, daily=True)
    return {key: sums for key, sums in days.items() if is_cost(key) and books.sees(key.team)}


class Closing(NamedTuple):
    """This is all that is frozen when a month is closed."""

    statement: Statement
    days: Totals


def prepare_closing(books: Books, month: str, invoice: Invoice) -> Closing:
    """Check that a month can be closed, and draw up its final statement."""
    config = books.config
    if books.now < month_bounds(month, config.time_zone)[1]:
        raise InputError(f"{month} is not over yet in {config.time_zone}. Close it once it is.")
    if _closed(books.connection, month):
        raise _closed_already(month)
    if invoice.usd_rate is not None and config.currency == "USD":
        raise InputError("The books are in USD, so there is nothing to exchange. Give no rate.")
    statement = _drawn_up(books, month, invoice)
    if not statement.lines:
        raise InputError(f"Nothing is booked in {month}, so there is nothing to close.")
    return Closing(statement, days_of(books, month))


def close(connection: Connection, closing: Closing, now: float, actor: str) -> None:
    """Store a month's final statement and record that in the audit log, unless it is closed."""
    statement, month = closing.statement, closing.statement.month
    rate = None if statement.usd_rate is None else str(statement.usd_rate)
    row = {"month": month, "at": now, "usd_rate": rate, "rule": statement.rule}
    row |= {"time_zone": statement.time_zone, "lines": json.dumps(statement.lines)}
    row["days"] = json.dumps([(key, astuple(sums)) for key, sums in closing.days.items()])
    if not connection.execute(insert_if_new(tables.closings, connection.dialect.name), row).first():
        raise _closed_already(month)
    amounts = Counter[str]()
    for line in statement.lines:
        amounts["total"] += line.amount
        amounts[line.part] += line.amount
    details: dict[str, Any] = {"month": month, "usd_rate": rate} | as_strings(amounts)
    audit_log.record(connection, "close", f"{month} closed", at=now, actor=actor, details=details)


def statement_view(statement: Statement, currency: str) -> StatementView:
    """Describe a statement for the API, with each team's total."""
    by_team = Counter[str]()
    for line in statement.lines:
        by_team[line.team] += line.amount
    total, unallocated = by_team.total(), by_team.pop(UNALLOCATED, 0)
    return StatementView(
        currency=currency,
        month=statement.month,
        closed=timestamp(statement.closed_at),
        usd_rate=None if statement.usd_rate is None else str(statement.usd_rate),
        rule=RULES[statement.rule],
        total=decimal_string(total),
        unallocated=decimal_string(unallocated),
        by_team=as_strings(by_team),
        lines=[
            LineView(
                team=line.team or None,
                pool=line.pool or None,
                market=line.market or None,
                part=line.part,
                corrects=line.corrects or None,
                gpu_hours=hours(line.gpu_s),
                amount=decimal_string(line.amount),
            )
            for line in statement.lines
        ],
    )


def _drawn_up(books: Books, month: str, invoice: Invoice) -> Statement:
    """Make a month's statement from the ledger, the shared costs and the corrections."""
    config = books.config
    lines = _metered(books.totals(month, month), invoice.usd_rate)
    lines += [*_shared_idle(books, lines), *_invoiced(lines, invoice, config.currency)]
    lines += _corrections(books, month)
    rule = config.books.share_owned
    return Statement(month, _netted(lines), rule, config.time_zone, invoice.usd_rate)


def _metered(found: Totals, usd_rate: Decimal | None) -> list[StatementLine]:
    """Return the lines for what the ledger holds, and for the difference that `usd_rate` makes."""
    lines = []
    for key, sums in found.items():
        if is_cost(key):
            about = (key.team, key.pool, key.market)
            lines.append(StatementLine(*about, part_of(key), "", sums.amount, sums.gpu_s))
            if usd_rate is not None and sums.dollars:
                lines.append(
                    StatementLine(
                        *about, EXCHANGE, "", round(sums.dollars * usd_rate) - sums.amount
                    )
                )
    return _netted(lines)


def _shared_idle(books: Books, lines: list[StatementLine]) -> Iterator[StatementLine]:
    """Yield the lines that move owned pools' idle time from unallocated to the teams."""
    used: defaultdict[str, defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
    for line in lines:
        if line.market == "owned" and line.part != "owned-idle":
            used[line.pool][line.team] += line.gpu_s
    for idle in (line for line in lines if line.part == "owned-idle"):
        yield StatementLine(UNALLOCATED, idle.pool, "owned", SHARED_IDLE, "", -idle.amount)
        weights = idle_weights(books.config, used[idle.pool])
        for team, share in apportion(idle.amount, weights).items():
            yield StatementLine(team, idle.pool, "owned", SHARED_IDLE, "", share)


def _invoiced(
    lines: list[StatementLine], invoice: Invoice, currency: str
) -> Iterator[StatementLine]:
    """Share the invoices' discounts and other costs by what each team spent in the clouds."""
    burst = Counter[str]()
    for line in lines:
        burst[line.team] += line.amount if line.market != "owned" else 0
    if invoice.discount > max(most := burst.total() + invoice.shared, 0):
        raise InputError(
            f"The discount is more than the {format_money(decimal_string(most), currency)} that "
            "the clouds cost that month. Check the amount and the month."
        )
    for part, amount in ((DISCOUNT, -invoice.discount), (SHARED_COST, invoice.shared)):
        for team, share in apportion(amount, burst).items():
            yield StatementLine(team, "", "", part, "", share)


def _corrections(books: Books, month: str) -> Iterator[StatementLine]:
    """Yield what has changed in the unbroken run of closed months before this one."""
    charged: list[StatementLine] = []
    while earlier := _closed(books.connection, month := _month_before(month)):
        own = [line for line in earlier.lines if not line.corrects and line.part not in _SETTLED]
        before = own + [line for line in charged if line.corrects == month]
        now = _metered(books.totals(month, month), earlier.usd_rate)
        undone = [line._replace(amount=-line.amount, gpu_s=-line.gpu_s) for line in before]
        # A stray millionth from rounding is carried too, so that the months add up exactly.
        yield from _netted(line._replace(corrects=month) for line in (*now, *undone))
        charged += [line for line in earlier.lines if line.corrects]


def _netted(lines: Iterable[StatementLine]) -> list[StatementLine]:
    """Sum the lines of each subject, drop those that come to nothing, and put unallocated last."""
    net: dict[tuple[Any, ...], StatementLine] = {}
    for line in lines:
        if before := net.get(line[:5]):
            line = line._replace(
                amount=before.amount + line.amount, gpu_s=before.gpu_s + line.gpu_s
            )
        net[line[:5]] = line
    filled = (line for line in net.values() if line.amount or abs(line.gpu_s) > 0.01)
    return sorted(
        filled, key=lambda line: (not line.team, line.team, line.corrects, not line.pool, line[1:4])
    )


def _closed(connection: Connection, month: str) -> Statement | None:
    columns = [column for column in tables.closings.c if column.name != "days"]
    row = connection.execute(select(*columns).where(_CLOSINGS.month == month)).first()
    if row is None:
        return None
    lines = [StatementLine(*values) for values in json.loads(row.lines)]
    rate = Decimal(row.usd_rate) if row.usd_rate else None
    return Statement(row.month, lines, row.rule, row.time_zone, rate, row.at)


def _month_before(month: str) -> str:
    year, number = divmod(int(month[:4]) * 12 + int(month[5:]) - 2, 12)
    return f"{year:04d}-{number + 1:02d}"


def _closed_already(month: str) -> InputError:
    return InputError(
        f"{month} is closed already. Late charges are corrections in the next open month."
    )
