"""Settles the figures that a plan rests on, and records where each came from."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np

from burstlane.clouds.catalog.price_files import ListPrice
from burstlane.clouds.sandbox.trace import SpotTrace
from burstlane.model.errors import InputError
from burstlane.model.tiers import BY_COUNTRY
from burstlane.planner.history import Curve, History
from burstlane.planner.prices import SourcedValue, settle_prices
from burstlane.planner.settings import SETTINGS
from burstlane.planner.stated_assumptions import Grouping, StatedAssumptions

# Two ways to say one thing. A later statement's way replaces an earlier one's.
_ALTERNATIVES = (("spot_price", "spot_discount"), ("owned_price", "fleet_cost"))
# Work that should not wait for long gets this `max_wait`, unless one is stated.
_SHORT_WAIT_S = 600.0
_REQUESTS_WAIT = SourcedValue(0.0, "the history: requests can't queue")
REQUESTS = "requests"  # This is the name of the group that a history's requests make up.


@dataclass(frozen=True)
class Profile:
    """What a history can't show about a team's work. None means that nobody has said."""

    max_wait: float
    delay_cost: float | None = None
    checkpoint: bool | None = None
    latency: str | None = None
    tier: str | None = None
    data_size: int | None = None
    cloud_copy: bool | None = None
    output_size: int | None = None


@dataclass(frozen=True)
class Assumptions:
    """Everything that a plan assumes, with a field for each setting of the same name.

    Prices are for a GPU-hour, and times are in seconds.
    """

    currency: str
    gpu: str
    on_demand_price: float
    spot_price: float
    owned_price: float
    egress_price: float
    gpus_per_node: int
    boot_time: float
    idle_timeout: float
    bandwidth: float
    interruption_rate: float
    checkpoint_time: float
    restart_time: float
    seed: int
    min_saving: float
    max_delay: float
    growth: float
    profile: Profile  # It applies to every group that has none of its own.
    fleet: int | None = None
    max_gpus: int | None = None
    country: str | None = None
    cloud_country: str | None = None
    by: Grouping = "team"
    profiles: Mapping[str, Profile] = field(default_factory=dict)
    trace: SpotTrace | None = None
    trace_zones: tuple[str, ...] = ()
    spot_availability: float = 1.0
    known: Mapping[str, SourcedValue] = field(default_factory=dict)
    # These are the values that hold for single groups, by the group's name.
    known_of: Mapping[str, Mapping[str, SourcedValue]] = field(default_factory=dict)

    @property
    def spot_discount(self) -> float:
        return 1 - self.spot_price / self.on_demand_price

    def listing(self) -> list[dict[str, Any]]:
        """Return each assumption with its source and the flag that changes it.

        Those for all the work come first, and have no `group`.
        """
        return [
            {
                "key": key,
                "group": group,
                "label": setting.label + (f", for {group}" if group else ""),
                "value": known[key].value,
                "text": setting.kind.show(known[key].value, self.currency),
                "source": known[key].source,
                "flag": "--assume" if group else setting.flag,
            }
            for group, known in [(None, self.known), *self.known_of.items()]
            for key, setting in SETTINGS.items()
            if key in known
        ]


def assume(
    history: History,
    statements: Sequence[StatedAssumptions] = (),
    *,
    by: Grouping | None = None,
    prices: Sequence[ListPrice] | None = None,
    trace: SpotTrace | None = None,
) -> Assumptions:
    """Start from the defaults, apply what the history shows, and then each statement in turn."""
    known = {
        key: SourcedValue(setting.kind.parse(setting.default, "USD"), setting.source)
        for key, setting in SETTINGS.items()
        if setting.default is not None
    }
    if history.series is not None and history.series.capacity is not None:
        latest = round(history.series.capacity.levels[-1])
        known["fleet"] = SourcedValue(latest, "the history's last capacity")
    if history.kind == "requests":
        known["max_wait"] = _REQUESTS_WAIT
    elif history.kind == "series":
        known["max_wait"] = SourcedValue(_SHORT_WAIT_S, "the history: it has no single jobs")
    zones = _zones(trace) if trace else ()
    if trace is not None:
        known |= _measured(trace, zones)
    currencies = {
        statement.values["currency"]: statement.source
        for statement in statements
        if "currency" in statement.values
    }
    if len(currencies) > 1:
        said = " and ".join(f"{source} says {code}" for code, source in currencies.items())
        raise InputError(f"The currency is not clear: {said}. Use one throughout.")
    for statement in statements:
        _apply(statement, known)
    if "fleet" not in known and any(statement.has_unsized_pool for statement in statements):
        known["fleet"] = _fleet_in(history, known["gpus_per_node"].value)
    _settle_country(known, statements)
    grouped = next((statement for statement in reversed(statements) if statement.by), None)
    if grouped and by and by != grouped.by:
        raise InputError(f"{grouped.source} lists {grouped.by}s, so leave out `--by {by}`.")
    known_of = _known_of_groups(history, grouped)
    _shorten_default_waits(known, known_of)
    settle_prices(known, _commonest_model(history), prices)

    values = _values(known)
    profile = Profile(**_fields_of(Profile, values))
    return Assumptions(
        **_fields_of(Assumptions, values),
        profile=profile,
        by=(grouped and grouped.by) or by or _natural_grouping(history),
        profiles={name: replace(profile, **_values(own)) for name, own in known_of.items()},
        trace=trace,
        trace_zones=zones,
        known=known,
        known_of=known_of,
    )


def _values(known: Mapping[str, SourcedValue]) -> dict[str, Any]:
    return {key: entry.value for key, entry in known.items()}


def _known_of_groups(
    history: History, grouped: StatedAssumptions | None
) -> dict[str, dict[str, SourcedValue]]:
    """Return the values that hold for single groups, by the group's name."""
    known_of: dict[str, dict[str, SourcedValue]] = {}
    if grouped:
        for name, own in grouped.groups.items():
            known_of[name] = {
                key: SourcedValue(value, grouped.source, stated=True) for key, value in own.items()
            }
    has_requests = history.traffic and history.requests_per_gpu and history.traffic.rate.hours > 0
    if has_requests and history.kind != "requests":
        known_of.setdefault(REQUESTS, {}).setdefault("max_wait", _REQUESTS_WAIT)
    return known_of


def _shorten_default_waits(
    known: dict[str, SourcedValue], known_of: dict[str, dict[str, SourcedValue]]
) -> None:
    """Give latency-sensitive work a short `max_wait`, unless one is stated for it."""
    if known["max_wait"].stated or known["max_wait"].value <= _SHORT_WAIT_S:
        return
    for own in (known, *known_of.values()):
        is_sensitive = "latency" in own and own["latency"].value == "sensitive"
        if is_sensitive and (own is known or "max_wait" not in own):
            own["max_wait"] = SourcedValue(_SHORT_WAIT_S, "default for latency-sensitive work")


def _fleet_in(history: History, gpus_per_node: int) -> SourcedValue:
    """Return the fewest whole nodes that can have held the history's work as it ran."""
    gpus = math.ceil(history.demand.peak / gpus_per_node) * gpus_per_node
    return SourcedValue(gpus, "the most that the history held at once, in whole nodes")


def _apply(statement: StatedAssumptions, known: dict[str, SourcedValue]) -> None:
    """Copy a statement's values into `known`, in place of any earlier ones that they contradict."""
    for keys in _ALTERNATIVES:
        stated = [key for key in keys if key in statement.values]
        if len(stated) > 1:
            raise InputError(
                f"`{keys[0]}` and `{keys[1]}` are both in {statement.source}. Keep one."
            )
        for key in keys if stated else ():
            known.pop(key, None)
    for key, value in statement.values.items():
        known[key] = SourcedValue(value, statement.source, stated=True)


def _settle_country(
    known: dict[str, SourcedValue], statements: Sequence[StatedAssumptions]
) -> None:
    """Check or infer the country of the owned GPUs from the tiers that were stated.

    The work has run at home, so home has to lie inside each of its tiers.
    """
    tiers = {own.get("tier") for statement in statements for own in statement.groups.values()}
    tiers.add(known["tier"].value if "tier" in known else None)
    for tier, allowed in BY_COUNTRY.items():
        if tier not in tiers:
            continue
        if len(allowed.countries) == 1:
            known.setdefault(
                "country", SourcedValue(allowed.countries[0], f"{tier} work runs there")
            )
        country = known["country"].value if "country" in known else None
        if country not in allowed.countries:
            where = f"are in {country}" if country else "have no stated country"
            raise InputError(
                f"Some work is {tier}, but the owned GPUs {where}, so it could run nowhere. "
                "Say where they are with --country, or correct the tier."
            )


def _fields_of(kind: type, values: Mapping[str, Any]) -> dict[str, Any]:
    return {column.name: values[column.name] for column in fields(kind) if column.name in values}


def _zones(trace: SpotTrace) -> tuple[str, ...]:
    """Return the zones of the trace's first region, since a pool lies in a single region."""
    return tuple(zone for zone in trace.zones if trace.region(zone) == trace.region(trace.zones[0]))


def _measured(trace: SpotTrace, zones: Sequence[str]) -> dict[str, SourcedValue]:
    """Return how often a zone goes down while it is up, and how much of the time any is up."""
    spells = [spell for zone in zones for spell in _up_spells(trace, zone)]
    starts, ends = np.array(spells).reshape(-1, 2).T
    zones_up = Curve.of_intervals(starts, ends, np.ones(len(spells)))
    rate = (ends < trace.length_s).sum() / zones_up.hours if spells else 0
    share = zones_up.widths[zones_up.levels > 0].sum() / trace.length_s
    source = f"the spot trace {trace.name}, {trace.region(zones[0])}"
    return {
        "interruption_rate": SourcedValue(round(float(rate), 4), source),
        "spot_availability": SourcedValue(float(share), source),
    }


def _up_spells(trace: SpotTrace, zone: str) -> Iterator[tuple[float, float]]:
    """Yield the start and end of each period in which the zone had spot capacity."""
    start = trace.next_up(zone, 0)
    while start is not None and start < trace.length_s:
        end = trace.next_down(zone, start)
        yield start, trace.length_s if end is None else min(end, trace.length_s)
        start = None if end is None else trace.next_up(zone, end)


def _commonest_model(history: History) -> str:
    """Return the GPU model that did the most work, or an empty string if none is named."""
    jobs = history.jobs
    if jobs is None:
        return history.series.gpu_model if history.series else ""
    work = jobs.gpus * jobs.duration
    named = sorted(set(jobs.gpu_model) - {""})
    return max(named, key=lambda model: work[jobs.gpu_model == model].sum(), default="")


def _natural_grouping(history: History) -> Grouping:
    """Group by team, unless the history has only one team and does name types of work."""
    jobs = history.jobs
    has_only_types = jobs is not None and any(jobs.workload_type) and len(set(jobs.team)) == 1
    return "type" if has_only_types else "team"
