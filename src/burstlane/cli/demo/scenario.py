"""This module builds the demo's config and workloads, from made-up prices or from real ones."""

import re
import shlex
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from burstlane.clouds.catalog.price_files import ListPrice, read_prices
from burstlane.clouds.sandbox.trace import SpotTrace, read_trace
from burstlane.model.errors import InputError
from burstlane.model.units import format_duration

STEPS = 1500
TRAIN_S = 20
# A real spell of spot availability is played in this long, so that it ends in mid-training.
_SPELL_S = 12
_MAX_SPELLS = 200
_MIN_CPUS_PER_GPU = 4
_MADE_UP = {"type": "a100x1", "gpus": "A100:1", "cpus": 8, "on_demand": "3.00", "spot": "1.00"}


@dataclass
class DemoSetup:
    """This holds the sandbox's offers and spot trace, and the lines that say where they
    are from.
    """

    offers: list[dict[str, Any]] = field(default_factory=lambda: [_MADE_UP])
    largest: int = 1
    trace_keys: dict[str, Any] = field(default_factory=dict)
    sources: list[str] = field(default_factory=list)

    def config(self, *, with_trace: bool) -> dict[str, Any]:
        home = {"engine": "local", "on_prem": True, "gpus": 1, "cpus": 4, "gpu_hour_cost": "0.90"}
        cloud = {"cloud": "sandbox", "joins": "home", "max_gpus": 4 * self.largest}
        cloud |= {"boot_time": "2s", "idle_timeout": "2s", "offers": self.offers}
        return {
            "pools": {"home": home, "cloud": cloud | (self.trace_keys if with_trace else {})},
            "lanes": [{"name": "default", "pools": ["home", "cloud"], "max_wait": "5s"}],
            "datasets": {"claims": {"tier": "on-prem"}},
            "teams": {"research": {"budget": 1000}, "risk": {"budget": 1000}},
        }


def workloads() -> list[dict[str, Any]]:
    """Return the demo's four jobs."""

    def job(name: str, steps: int, seconds: int, more: str = "", **keys: object) -> dict[str, Any]:
        run = f"{shlex.quote(sys.executable)} train.py --steps {steps} --seconds {seconds}{more}"
        # With one thread, sums come out in one order and the weights can be compared bit by bit.
        env = dict.fromkeys(
            ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"), 1
        )
        plain = {"team": "research", "gpus": 1, "datasets": [], "duration": f"{seconds + 1}s"}
        return {"name": name, "run": run, "env": env, **plain, **keys}

    return [
        job("reference", STEPS, TRAIN_S, checkpoint="1s"),
        job("train", STEPS, TRAIN_S, checkpoint="1s"),
        job("sweep", 300, 4, ' --lr "$lr"', type="sweep", sweep={"lr": [0.002, 0.01, 0.05]}),
        job("claims", 300, 3, team="risk", datasets=["claims"]),
    ]


def choose_setting(prices: str | None, spot_trace: str | None) -> DemoSetup:
    """Build the demo's setup from a price file and a spot trace, where they are given."""
    setting, trace, zone = DemoSetup(), None, None
    if spot_trace:
        trace = read_trace(spot_trace)
        zone, start_s, length_s = _typical_spell(trace)
        path = str(Path(spot_trace).expanduser().absolute())
        played = {"spot_trace": {"path": path, "start": start_s}, "time_scale": length_s / _SPELL_S}
        setting.trace_keys = played | {"zones": [zone]}
        setting.sources.append(
            f"Spot: the trace {trace.name}, zone {zone}, from a typical spell of "
            f"{format_duration(length_s)}, played {length_s / _SPELL_S:.0f} times as fast."
        )
    if prices:
        listed = _one_market(read_prices(prices), trace, zone, prices)
        setting.offers, setting.largest = (
            [_offer(price) for price in listed],
            max(price.gpus for price in listed),
        )
        first = listed[0]
        setting.sources.append(
            f"Prices: {first.cloud} {first.region}, {first.gpu_model} instances, such as "
            f"{first.type} at ${first.on_demand:.2f} an hour and ${first.spot:.2f} on spot."
        )
    return setting


def _typical_spell(trace: SpotTrace) -> tuple[str, float, float]:
    """Return the zone, start and length of the median stretch for which spot stays available."""
    spells = []
    for zone in trace.zones:
        at = 0.0
        for _ in range(_MAX_SPELLS):
            start = trace.next_up(zone, at)
            end = None if start is None else trace.next_down(zone, start)
            if start is None or end is None or start >= trace.length_s:
                break
            spells.append((end - start, zone, start))
            at = end
    if not spells:
        raise InputError(
            f"In {trace.name}, spot never comes and goes. Use a trace in which it does."
        )
    length_s, zone, start = sorted(spells)[len(spells) // 2]
    return zone, start, length_s


def _one_market(
    prices: list[ListPrice], trace: SpotTrace | None, zone: str | None, file: str
) -> list[ListPrice]:
    """Return the prices of one GPU model in one region: the trace's own, or else the cheapest."""
    usable = [
        price
        for price in prices
        if price.on_demand and price.spot and price.spot < price.on_demand
        if (price.cpus or 0) >= _MIN_CPUS_PER_GPU * price.gpus
    ]
    if not usable:
        raise InputError(
            f"{file} has no instance with both an on-demand and a lower spot price, and at least "
            f"{_MIN_CPUS_PER_GPU} `vcpus` a GPU. Add one."
        )
    traced = re.split(r"[^A-Z0-9]+", f"{trace.instance_type} {zone}".upper()) if trace else []
    region = trace.region(zone) if trace and zone else None
    usable.sort(
        key=lambda price: (
            price.gpu_model.upper() not in traced,
            price.region != region,
            price.spot,
        )
    )
    market = (usable[0].cloud, usable[0].region, usable[0].gpu_model)
    return [price for price in usable if (price.cloud, price.region, price.gpu_model) == market][
        :100
    ]


def _offer(price: ListPrice) -> dict[str, Any]:
    return {
        "type": re.sub(r"[^A-Za-z0-9._-]+", "-", price.type),
        "gpus": f"{price.gpu_model}:{price.gpus}",
        "cpus": price.cpus,
        "memory": price.memory_gib and f"{price.memory_gib}GiB",
        "on_demand": str(price.on_demand),
        "spot": str(price.spot),
    }
