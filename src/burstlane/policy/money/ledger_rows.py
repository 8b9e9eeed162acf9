"""Cuts a meter's time into ledger rows that add up to its cost exactly."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import pairwise

from burstlane.model.calendar import months_between
from burstlane.model.config.config import Config
from burstlane.policy.state.journal import LedgerEntry, Part
from burstlane.policy.state.meters import Meter, Span
from burstlane.policy.state.records import Attempt, Node

# Less GPU or CPU time than this is an error of rounding.
_NEGLIGIBLE_S = 1e-3


def unbooked(
    config: Config, nodes: Iterable[Node], attempts: Iterable[Attempt], now: float
) -> list[LedgerEntry]:
    """Return rows for what these live records have run up since they were last booked."""
    zone, rows = config.time_zone, []
    for node in nodes:
        if node.phase != "launching":
            meter = node.meter or new_meter(node)
            rows += entries(meter, node.booked_until, min(now, node.lease_end), now, zone)
    for attempt in attempts:
        if attempt.market == "owned" and attempt.meters and attempt.ended_at is None:
            rows += entries(attempt.meters[0], attempt.booked_until, now, now, zone)
    return rows


def new_meter(node: Node, on_demand_price: int = 0) -> Meter:
    """Return a meter that starts where the node's booked time ends."""
    offer, shape = node.offer, node.offer.shape
    return Meter(
        node.team,
        offer.pool,
        offer.market,
        shape.gpus,
        shape.millicpus,
        ((node.booked_until, offer.price),),
        node.id,
        offer.type,
        offer.zone,
        shape.disk,
        offer.disk_price,
        on_demand_price,
        priced_until=node.booked_until,
    )


def entries(meter: Meter, start: float, end: float, at: float, zone: str) -> list[LedgerEntry]:
    """Return the rows for this time, cut at the end of each month and at each change of price."""
    rows = []
    for month, since, until in months_between(start, end, zone):
        about = (meter.team, meter.pool, meter.market)
        blank = LedgerEntry(
            at,
            month,
            "rental" if meter.node else "owned",
            *about,
            node=meter.node,
            instance=meter.instance,
            zone=meter.zone,
        )
        changes = [moment for moment, _ in meter.prices[1:] if since < moment < until]
        for first, last in pairwise((since, *changes, until)):
            rows += _at_one_price(meter, replace(blank, price=meter.price_at(first)), first, last)
        if amount := meter.cost_at(meter.disk_price, since, until):
            disk = replace(blank, kind="storage", part="disk", size=meter.disk, amount=amount)
            rows.append(replace(disk, price=meter.disk_price, start=since, seconds=until - since))
    return rows


def corrections(wrong: list[LedgerEntry], right: list[LedgerEntry]) -> list[LedgerEntry]:
    """Return the rows that turn one account of some time into another account of the same time."""
    net = {_identity(row): row for row in right}
    for row in wrong:
        key = _identity(row)
        new = net.get(key) or replace(row, amount=0, gpu_s=0, cpu_s=0, on_demand=0)
        net[key] = replace(
            new,
            amount=new.amount - row.amount,
            gpu_s=new.gpu_s - row.gpu_s,
            cpu_s=new.cpu_s - row.cpu_s,
            on_demand=new.on_demand - row.on_demand,
        )
    return [row for row in net.values() if row.amount or _has_quantity(row)]


def _at_one_price(meter: Meter, blank: LedgerEntry, start: float, end: float) -> list[LedgerEntry]:
    """Split a time with one price into rows for attempts and for a node's boot and idle time."""
    rows = [
        _row(meter, blank, part, since, until, span)
        for span in meter.spans
        for part, since, until in _parts(span, start, end)
    ]
    if meter.node is None:
        return rows
    ready_at = min(math.inf if meter.ready_at is None else meter.ready_at, end)
    booting = [_row(meter, blank, "boot", start, ready_at)] if start < ready_at else []
    if ready_at == end:
        return booting
    whole = _row(meter, blank, "idle", max(start, ready_at), end)
    idle = replace(
        whole,
        amount=whole.amount - sum(row.amount for row in rows),
        gpu_s=whole.gpu_s - sum(row.gpu_s for row in rows),
        cpu_s=whole.cpu_s - sum(row.cpu_s for row in rows),
        on_demand=whole.on_demand - sum(row.on_demand for row in rows),
    )
    if rows and abs(idle.gpu_s if meter.gpus else idle.cpu_s) < _NEGLIGIBLE_S:
        # The node was full, so the odd millionth belongs to its work.
        last = rows[-1]
        amount, on_demand = last.amount + idle.amount, last.on_demand + idle.on_demand
        return [*booting, *rows[:-1], replace(last, amount=amount, on_demand=on_demand)]
    return [*booting, *rows, idle]


def _parts(span: Span, start: float, end: float) -> Iterator[tuple[Part, float, float]]:
    """Yield the parts of the span in this time: the work that was kept, and what was lost."""
    start, end = max(start, span.start), end if span.end is None else min(end, span.end)
    lost_from = end if span.lost_from is None else min(max(span.lost_from, start), end)
    if start < lost_from:
        yield "work", start, lost_from
    if start <= lost_from < end:
        yield "recomputed", lost_from, end


def _row(
    meter: Meter, blank: LedgerEntry, part: Part, start: float, end: float, span: Span | None = None
) -> LedgerEntry:
    """Return the row for one span's share of this time, or for the whole meter if none is given."""
    amount = meter.cost(start, end) if span is None else meter.cost_of(span, start, end)
    on_demand = amount if meter.node else 0
    if meter.on_demand_price:
        on_demand = meter.cost_at(meter.on_demand_price, start, end)
        on_demand = on_demand if span is None else meter.share(span, on_demand)
    holder = span or meter
    return replace(
        blank,
        part=part,
        amount=amount,
        on_demand=on_demand,
        start=start,
        seconds=end - start,
        gpus=holder.gpus,
        gpu_s=holder.gpus * (end - start),
        cpu_s=holder.millicpus / 1000 * (end - start),
        workload=span.workload if span else None,
        attempt=span.attempt if span else None,
        type=span.type if span else None,
    )


def _identity(row: LedgerEntry) -> tuple[object, ...]:
    """Return what two rows have in common if they are accounts of the same thing."""
    return row.part, row.attempt, row.start, row.seconds, row.price


def _has_quantity(row: LedgerEntry) -> bool:
    return max(abs(row.gpu_s), abs(row.cpu_s)) >= _NEGLIGIBLE_S
