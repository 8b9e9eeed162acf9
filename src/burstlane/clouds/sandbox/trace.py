"""This module reads a record of when spot instances could be had in each zone, and at what price.

A trace is a folder with availability.csv and, optionally, prices.csv and meta.json. Times are
seconds from its start. Past its end each zone's record repeats, so a run can outlast it.
"""

import json
import re
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from burstlane.clouds.data_files import read_file
from burstlane.formats.tabular.exported_text import decode
from burstlane.formats.tabular.named_rows import Row, read_rows
from burstlane.model.errors import InputError, NotFoundError, near_miss

__all__ = ["SpotTrace", "read_trace"]


@dataclass(frozen=True)
class _Steps:
    """`values[i]` holds from `starts[i]` to the next start, and the last until `end`."""

    starts: Sequence[float]
    values: Sequence[float]
    end: float

    def wrapped(self, t: float) -> float:
        return self.starts[0] + (t - self.starts[0]) % (self.end - self.starts[0])

    def at(self, t: float) -> float:
        return self.values[max(bisect_right(self.starts, t) - 1, 0)]


@dataclass(frozen=True)
class _Zone:
    """This holds what a trace has recorded of one zone."""

    available: _Steps
    up_starts: Sequence[float]
    down_starts: Sequence[float]
    spot_prices: _Steps | None
    facts: Mapping[str, Any]  # its entry in meta.json

    def next_among(self, starts: Sequence[float], t: float) -> float | None:
        if not starts:
            return None
        within = self.available.wrapped(t)
        span = self.available.end - self.available.starts[0]
        # Whole laps, not `t - within`, whose rounding could land just short of the change.
        laps = round((t - within) / span)
        following = bisect_right(starts, within)
        if following == len(starts):
            following, laps = 0, laps + 1
        return starts[following] + laps * span


class SpotTrace:
    """A trace says when each zone had spot machines, and at what price."""

    def __init__(
        self, name: str, instance_type: str, min_instances: int, zones: Mapping[str, _Zone]
    ) -> None:
        self.name = name
        self.instance_type = instance_type  # as meta.json describes it; empty without one
        self.min_instances = min_instances  # how many must be available for a zone to be up
        self.zones = tuple(zones)
        self.length_s = max(zone.available.end for zone in zones.values())
        self._zones = zones

    def region(self, zone: str) -> str:
        """Return the zone's region from meta.json, or else the zone's name without its last
        letter.
        """
        lettered = re.match(r"(.*?\d)-?[a-z](?:_|$)", zone)
        return str(self._zone(zone).facts.get("region") or (lettered[1] if lettered else zone))

    def recorded_s(self, zone: str) -> float:
        """Return the time at which the zone's record ends, and starts to repeat."""
        return self._zone(zone).available.end

    def available(self, zone: str, t: float) -> int:
        steps = self._zone(zone).available
        return int(steps.at(steps.wrapped(t)))

    def is_up(self, zone: str, t: float) -> bool:
        return self.available(zone, t) >= self.min_instances

    def next_down(self, zone: str, t: float) -> float | None:
        """Return the first time at or after `t` when the zone is not up, or None if it
        always is.
        """
        record = self._zone(zone)
        return record.next_among(record.down_starts, t) if self.is_up(zone, t) else t

    def next_up(self, zone: str, t: float) -> float | None:
        """Return the first time at or after `t` when the zone is up, or None if it never is."""
        record = self._zone(zone)
        return t if self.is_up(zone, t) else record.next_among(record.up_starts, t)

    def spot_price(self, zone: str, t: float) -> float | None:
        """Return the US dollars for an instance-hour, from prices.csv or else from meta.json."""
        record = self._zone(zone)
        if record.spot_prices is None:
            return record.facts.get("spot_usd_per_hour")
        return record.spot_prices.at(record.available.wrapped(t))

    def on_demand_price(self, zone: str) -> float | None:
        return self._zone(zone).facts.get("on_demand_usd_per_hour")

    def _zone(self, zone: str) -> _Zone:
        if zone not in self._zones:
            raise NotFoundError(
                f"The spot trace {self.name} has no zone {zone!r}. {near_miss(zone, self.zones)}"
            )
        return self._zones[zone]


def read_trace(folder: str | Path) -> SpotTrace:
    """Read the trace in a folder. The path of its availability.csv will do too."""
    path = Path(folder).expanduser()
    file = path if path.is_file() else path / "availability.csv"
    if path.is_dir() and not file.exists():
        inside = sorted(found.parent.name for found in path.glob("*/availability.csv"))
        fix = f"Name one of its folders: {', '.join(inside)}." if inside else "Check the path."
        raise InputError(f"{path} is not a spot trace: it has no availability.csv. {fix}")
    counts = _read_steps(file, "available", Row.count)
    if not counts:
        raise InputError(f"{file} has no rows. Add some as zone,start_s,end_s,available.")
    prices_file = file.with_name("prices.csv")
    has_prices = prices_file.exists()
    prices = _read_steps(prices_file, "spot_usd_per_hour", _price) if has_prices else {}
    meta = _read_meta(file.with_name("meta.json"))
    least = int(meta.get("min_instances") or 1)
    zones = {}
    for zone, steps in counts.items():
        pairs = list(zip(steps.starts, steps.values, strict=True))
        ups = [start for start, count in pairs if count >= least]
        downs = [start for start, count in pairs if count < least]
        zones[zone] = _Zone(steps, ups, downs, prices.get(zone), meta["zones"].get(zone, {}))
    name = str(meta.get("family") or file.resolve().parent.name)
    return SpotTrace(name, str(meta.get("instance_type") or ""), least, zones)


def _price(row: Row, column: str) -> float:
    if not (price := row.number(column)):
        raise row.error("the price is 0. No instance is free: give its price.")
    return float(price)


def _read_steps(
    file: Path, column: str, value_of: Callable[[Row, str], float]
) -> dict[str, _Steps]:
    """Read a CSV file of time spans, and return one column's values over time for each zone."""
    spans: dict[str, list[tuple[float, float, Row]]] = {}
    for row in read_rows(read_file(file), str(file), ("zone", "start_s", "end_s", column)):
        start, end = float(row.number("start_s")), float(row.number("end_s"))
        if end <= start:
            raise row.error(f"it ends at {end:.10g}, not after its start. Correct `end_s`.")
        spans.setdefault(row.text("zone"), []).append((start, end, row))
    steps = {}
    for zone, rows in spans.items():
        rows.sort(key=lambda span: span[0])
        reached = rows[0][0]
        for start, end, row in rows:
            if start != reached:
                raise row.error(
                    f"it starts at {start:.10g}, but {zone}'s row before ends at {reached:.10g}. "
                    "A zone's rows must meet, with no gap or overlap."
                )
            reached = end
        values = [value_of(row, column) for _, _, row in rows]
        steps[zone] = _Steps([start for start, _, _ in rows], values, reached)
    return steps


def _read_meta(file: Path) -> dict[str, Any]:
    """Read and check a trace's meta.json, which may be absent."""
    if not file.exists():
        return {"zones": {}}
    text = decode(read_file(file), str(file))
    try:
        meta = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not JSON: {error}. Correct it, or remove it.") from None
    zones = meta.setdefault("zones", {}) if isinstance(meta, dict) else None
    if not isinstance(zones, dict) or not all(isinstance(zone, dict) for zone in zones.values()):
        raise InputError(f'{file} must be an object like {{"zones": {{"a": {{"region": "r"}}}}}}.')
    amounts = [("min_instances", meta.get("min_instances"))] + [
        (f"zones.{zone}.{key}", facts.get(key))
        for zone, facts in zones.items()
        for key in ("spot_usd_per_hour", "on_demand_usd_per_hour")
    ]
    for key, amount in amounts:
        if amount is not None and not (type(amount) in (int, float) and 0 < amount < 1e9):
            raise InputError(f"{file}: `{key}` is {amount!r}. Give a number above 0.")
    return dict(meta)
