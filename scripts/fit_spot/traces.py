"""Reads the families of spot traces, tick by tick, and says which it leaves out of the fit."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from burstlane.clouds.sandbox.trace import SpotTrace, read_trace
from burstlane.model.errors import InputError
from burstlane.model.units import HOUR
from burstlane.policy.spot.table import STEP_H
from scripts.fit_spot.replay import PRIOR, watch

# These are the prices of a p3.2xlarge in "Can't Be Late". They stand in where a trace has none.
ON_DEMAND_PRICE, SPOT_PRICE = 3.06, 0.9731
# The longest deadline that the fit draws has to fit in every zone's record.
SHORTEST_RECORD_H = 180


@dataclass
class RecordedZone:
    """One zone's record. Each array has an entry for each tick."""

    name: str
    region: str
    on_demand: float
    up: np.ndarray
    prices: np.ndarray
    beliefs: np.ndarray
    states: np.ndarray


@dataclass
class Family:
    """The zones that were recorded together."""

    name: str
    tick_s: int
    zones: list[RecordedZone]
    has_choice: bool  # A job can move among its zones.


def read_families(data: Path) -> tuple[list[Family], list[str]]:
    """Return the families in a folder, and a sentence for each thing that is left out."""
    families, left_out = [], []
    for folder in sorted(path.parent for path in data.glob("*/availability.csv")):
        trace, meta_file = read_trace(folder), folder / "meta.json"
        meta = json.loads(meta_file.read_bytes()) if meta_file.exists() else {}
        if reason := _why_unfit(meta):
            left_out.append(f"{folder.name}: {reason}.")
            continue
        zones = []
        for name in trace.zones:
            if trace.recorded_s(name) < SHORTEST_RECORD_H * HOUR:
                left_out.append(f"{folder.name}, {name}: it covers under {SHORTEST_RECORD_H} h.")
            else:
                zones.append(_by_ticks(trace, name, meta["tick_s"]))
        if not zones:
            continue
        has_choice = meta.get("interchangeable_zones", True) and len(zones) > 1
        if not has_choice:
            left_out.append(f"{folder.name}, for several zones only: a job can't move within it.")
        families.append(Family(folder.name, meta["tick_s"], zones, has_choice))
    if not families:
        found = " ".join(left_out) or "None of its folders has an availability.csv."
        raise InputError(f"{data} has no trace to fit to. {found} Name another with --data.")
    return families, left_out


def _why_unfit(meta: dict) -> str | None:
    tick_s, longest_s = meta.get("tick_s"), round(STEP_H * HOUR)
    if "variant_of" in meta:
        return f"it is another form of {meta['variant_of']}"
    if type(tick_s) is not int or not 0 < tick_s <= longest_s:
        return f"its meta.json needs a `tick_s` from 1 to {longest_s}"
    return None


def _by_ticks(trace: SpotTrace, name: str, tick_s: int) -> RecordedZone:
    moments = range(0, int(trace.recorded_s(name)), tick_s)
    on_demand = trace.on_demand_price(name) or ON_DEMAND_PRICE
    assumed_price = on_demand / (ON_DEMAND_PRICE / SPOT_PRICE)
    up = np.array([trace.is_up(name, moment) for moment in moments])
    prices = np.array([trace.spot_price(name, moment) or assumed_price for moment in moments])
    return RecordedZone(name, trace.region(name), on_demand, up, prices, *watch(up, tick_s, PRIOR))
