"""Lists the few options that are worth replaying, and holds what a replay measures."""

from dataclasses import dataclass, field, replace
from typing import Literal

from burstlane.model.config.config import Config
from burstlane.model.config.pools import LocalPool
from burstlane.model.units import HOUR
from burstlane.planner import wording
from burstlane.planner.no_bursting import fleet_with_short_waits
from burstlane.planner.rates import nobody_says_if_jobs_checkpoint
from burstlane.planner.search import Search

_OTHER_WAITS_S = (1 * HOUR, 8 * HOUR, 0.0)


@dataclass(frozen=True)
class FleetOption:
    """A number of GPUs to own, and a way to rent the rest.

    Two options that differ only in name are equal, and are replayed once.
    """

    name: str = field(compare=False)
    label: str = field(compare=False)
    owned: int
    market: Literal["on-demand", "spot"] | None = None  # With None, it rents nothing.
    kept_home: frozenset[int] = frozenset()  # These groups never burst.
    cloud_only: bool = False  # The other groups never use the owned GPUs.
    max_wait_s: float | None = None  # It replaces each group's own wait.
    what_if: bool = field(default=False, compare=False)  # It rests on an unconfirmed assumption.
    config: Config | None = field(default=None, hash=False)  # This is the user's own policy.


@dataclass(frozen=True)
class Outcome:
    """What a replay measured, over the whole history. Money is in the plan's currency."""

    rent: float
    egress: float
    wait_p50_s: float
    wait_p95_s: float
    interruptions: int
    lost_gpu_hours: float
    rented_gpu_hours: float
    peak_rented_gpus: int
    unfinished_jobs: int  # These jobs fit nowhere, or a budget or a quota never let them through.
    busiest_month: dict[str, float]  # This is each team's highest burst spend in a month.


def options_for(search: Search, config: Config | None = None) -> list[FleetOption]:
    """Return the options to replay. With a config, the user's own policy is one of them."""
    work, given = search.work, search.given
    options = [FleetOption("today", "Today's fleet", given.fleet)] if given.fleet else []
    peak = search.capacity_for(work.everyone)
    options.append(FleetOption("own-peak", "Own the peak", peak))
    if (fewer := fleet_with_short_waits(work, work.everyone)) < peak:
        options.append(FleetOption("own-and-queue", "Own less, and queue", fewer))
    confined = search.capacity_for(search.confined)
    label = "All on-demand" + (", where allowed" if confined else "")
    options += [
        FleetOption(
            "all-on-demand", label, confined, "on-demand", search.confined, cloud_only=True
        ),
        FleetOption(
            "floor-on-demand",
            "Floor + on-demand",
            search.floor(spot=False),
            "on-demand",
            search.kept_home,
        ),
        FleetOption(
            "floor-spot",
            "Floor + spot with fallback",
            search.floor(spot=True),
            "spot",
            search.kept_home,
            what_if=nobody_says_if_jobs_checkpoint(search.work),
        ),
    ]
    if config is not None:
        local = config.pools_of(LocalPool).values()
        owned = sum(pool.nodes * pool.gpus.number for pool in local if pool.gpus)
        options.append(FleetOption("config", "Your config", owned, config=config))
    return options


def with_other_waits(option: FleetOption, usual_wait_s: float) -> list[FleetOption]:
    """Return copies of an option in which work waits more, or less, before it bursts."""
    waits = [wait_s for wait_s in _OTHER_WAITS_S if wait_s != usual_wait_s][:2]
    return [
        replace(option, label=f"{option.label}, after {wording.time(wait_s)}", max_wait_s=wait_s)
        for wait_s in sorted(waits)
    ]
