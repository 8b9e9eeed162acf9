"""This module turns ledger rows into sums by day, for booked and for still running costs alike.

Owned GPUs cost the same used or not. Their whole cost is posted as `idle`, and each use moves its
part out of there, so the parts always come to the whole.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from typing import NamedTuple

from burstlane.model.calendar import day_of, months_between, shares_by_day
from burstlane.model.config.config import Config
from burstlane.model.fleet import Fleet
from burstlane.model.money import charge, to_micros
from burstlane.policy.state.journal import LedgerEntry

UNALLOCATED = ""
_MOMENTS = ("allocate", "release")


class Key(NamedTuple):
    """A key says what a sum is for. A field that is not known, or does not apply, is empty."""

    period: str  # a day or a month
    team: str
    pool: str = ""
    market: str = ""
    kind: str = ""  # a ledger row's; or `capacity`, `served`, `runs`
    part: str = ""
    type: str = ""
    service: str = ""  # the name of a service or worker
    provider: str = ""
    region: str = ""
    workload: str = ""


@dataclass(slots=True)
class Sums:
    """These are the amounts that are added up under one key. Money is in millionths."""

    amount: int = 0
    dollars: int = 0  # what a cloud's dollar prices came to, before `usd_rate`
    on_demand: int = 0  # what the same would have cost on on-demand nodes
    compared: int = 0  # the part of `amount` that `on_demand` stands against
    runs: int = 0
    run_cost: int = 0  # the whole cost of the runs that ended, whenever it was booked
    tasks: int = 0
    requests: int = 0
    tokens: int = 0
    gpu_s: float = 0.0
    cpu_s: float = 0.0
    byte_s: float = 0.0  # of disks
    bytes: float = 0.0  # moved

    def add(self, other: "Sums") -> None:
        for name in MEASURES:
            setattr(self, name, getattr(self, name) + getattr(other, name))

    def negated(self) -> "Sums":
        return Sums(*(-getattr(self, name) for name in MEASURES))

    def between(self, before: float, after: float) -> "Sums":
        """Return the slice between two fractions of the whole. Adjoining slices add up exactly."""

        def part(whole: int) -> int:
            return (whole if after == 1 else round(whole * after)) - round(whole * before)

        whole = [part(getattr(self, name)) for name in WHOLE_MEASURES]
        rest = [getattr(self, name) * (after - before) for name in MEASURES[len(whole) :]]
        return Sums(*whole, *rest)


MEASURES = tuple(field.name for field in fields(Sums))
WHOLE_MEASURES = tuple(field.name for field in fields(Sums) if field.type is int)

Totals = dict[Key, Sums]


class Capacity(NamedTuple):
    """This is an owned pool's size and price since some moment. Prices are for a GPU-hour."""

    pool: str
    since: float
    gpus: int
    others: int
    price: int
    on_demand: int  # 0 if no burst pool offers its model


class Postings:
    """Postings gather sums in `by_day`.

    `services` has the names of services and workers, by workload id.
    """

    def __init__(self, fleet: Fleet, services: Mapping[str, str]) -> None:
        self.by_day: defaultdict[Key, Sums] = defaultdict(Sums)
        self._fleet, self._services = fleet, services
        self._config, self._zone = fleet.config, fleet.config.time_zone

    def add_ledger(self, entries: Iterable[LedgerEntry]) -> None:
        for entry in entries:
            if entry.kind not in _MOMENTS:
                self._add_entry(entry)

    def add_capacity(self, capacity: Capacity, until: float) -> None:
        """Post an owned pool's whole cost up to `until`, as idle or as other people's use."""
        for month, start, end in months_between(capacity.since, until, self._zone):
            seconds = end - start
            whole, others = (
                charge(capacity.price * gpus, seconds) for gpus in (capacity.gpus, capacity.others)
            )
            idle = Sums(whole - others, gpu_s=(capacity.gpus - capacity.others) * seconds)
            idle.compared = idle.amount if capacity.on_demand else 0
            self._spread(self._unused(month, capacity.pool, "idle"), idle, start, seconds)
            if capacity.others:
                theirs = Sums(others, gpu_s=capacity.others * seconds)
                self._spread(self._unused(month, capacity.pool, "others"), theirs, start, seconds)

    def add_count(self, at: float, key: Key, sums: Sums) -> None:
        """Post counts, such as of requests, to the day of `at`."""
        service = self._services.get(key.workload, "")
        self.by_day[key._replace(period=day_of(at, self._zone)[0], service=service)].add(sums)

    def capacity_now(self, pool: str, now: float) -> Capacity:
        nodes = self._fleet.owned.get(pool, ())
        gpus = sum(node.shape.gpus for node in nodes)
        others = sum(min(node.others.gpus, node.shape.gpus) for node in nodes)
        settings = self._config.pools[pool]
        price = to_micros(settings.gpu_hour_cost) if settings.owned else 0
        return Capacity(pool, now, gpus, others, price, self._rental_prices.get(pool, 0))

    def _add_entry(self, entry: LedgerEntry) -> None:
        """Post one ledger row, spread over the days that it covers."""
        workload, part = entry.workload or "", entry.part or "work"
        what = (entry.kind, part, entry.type or "", self._services.get(workload, ""))
        where = provider_and_region(self._config, entry.pool)
        key = Key(entry.month, entry.team, entry.pool, entry.market, *what, *where, workload)
        start = entry.at if entry.start is None else entry.start
        seconds = 0 if entry.start is None else entry.seconds
        sums = Sums(entry.amount, dollars_of(self._config, entry), gpu_s=entry.gpu_s)
        sums.cpu_s = entry.cpu_s
        if entry.kind == "owned":
            self._value_owned(entry, sums, start, seconds)
        else:
            listed = entry.kind == "rental" and entry.part != "unknown"
            sums.on_demand, sums.compared = (
                entry.on_demand if listed else entry.amount,
                entry.amount,
            )
            sign = -1 if entry.amount < 0 or entry.size < 0 else 1
            sums.byte_s = sign * abs(entry.size) * entry.seconds * (entry.kind == "storage")
            sums.bytes = sign * abs(entry.size) * (entry.kind == "transfer")
        self._spread(key, sums, start, seconds)

    def _value_owned(self, entry: LedgerEntry, sums: Sums, start: float, seconds: float) -> None:
        """Move a use of owned GPUs out of the pool's unused cost.

        `sums` also gets what the same use would have cost on rented nodes.
        """
        if not entry.gpu_s:
            return  # Work without GPUs is charged on top of the pool's cost.
        rental, pool = self._rental_prices.get(entry.pool, 0), self._config.pools.get(entry.pool)
        taken = Sums(-entry.amount, gpu_s=-entry.gpu_s)
        if observed := entry.part == "observed":
            # Surveys count it among others' work, and its amount may include jobs without GPUs.
            price = to_micros(pool.gpu_hour_cost) if pool and pool.owned else 0
            taken.amount = -min(entry.amount, charge(price, entry.gpu_s))
        if rental:
            sums.on_demand, sums.compared = charge(rental, entry.gpu_s), -taken.amount
            taken.compared = 0 if observed else taken.amount
        key = self._unused(entry.month, entry.pool, "others" if observed else "idle")
        self._spread(key, taken, start, seconds)

    def _unused(self, month: str, pool: str, part: str) -> Key:
        """Return the key for a part of an owned pool's cost that no team is charged."""
        where = provider_and_region(self._config, pool)
        return Key(month, UNALLOCATED, pool, "owned", "capacity", part, "", "", *where)

    def _spread(self, key: Key, sums: Sums, start: float, seconds: float) -> None:
        """Share the sums among the days that the period covers, in proportion to time."""
        for day, before, after in shares_by_day(start, seconds, self._zone):
            # The ledger's month stands, even if the time zone has been changed since.
            day = day if day.startswith(key.period) else f"{key.period}-01"
            part = sums if (before, after) == (0, 1) else sums.between(before, after)
            self.by_day[key._replace(period=day)].add(part)

    @cached_property
    def _rental_prices(self) -> dict[str, int]:
        """Return for each owned pool the lowest on-demand price of a GPU of its own model."""
        cheapest: dict[str | None, int] = {}
        for offer in (offer for offers in self._fleet.offers.values() for offer in offers):
            if offer.is_list_on_demand and offer.shape.gpus:
                price, model = offer.price // offer.shape.gpus, offer.shape.gpu_model
                cheapest[model] = min(price, cheapest.get(model, price))
        return {
            pool: min(
                (cheapest.get(node.shape.gpu_model, 0) for node in nodes if node.shape.gpus),
                default=0,
            )
            for pool, nodes in self._fleet.owned.items()
        }


def provider_and_region(config: Config, pool: str) -> tuple[str, str]:
    """Return a pool's cloud, or `owned`, and its region, or its country if it has none."""
    place = config.pools.get(pool)
    if place is None:
        return "", ""
    return "owned" if place.owned else place.vendor, place.region or place.country or ""


def dollars_of(config: Config, entry: LedgerEntry) -> int:
    """Return what a ledger row came to in a cloud's own dollar prices.

    It is 0 for what the config prices in its own currency: owned pools, the sandbox and transfers.
    """
    pool = config.pools.get(entry.pool)
    if entry.kind not in ("rental", "storage") or not pool or not pool.is_real_cloud:
        return 0
    return round(entry.amount / (1 if config.currency == "USD" else config.usd_rate or 1))
