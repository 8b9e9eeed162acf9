"""Defines the options that are replayed, and what a replay measures."""

from dataclasses import dataclass, field, replace
from typing import Literal

from burstlane.model.config.config import Config
from burstlane.model.units import HOUR
from burstlane.planner import wording
from burstlane.planner.closed_form import HOURS_PER_MONTH
from burstlane.planner.owned_pools import owned_gpus
from burstlane.planner.rates import nobody_says_if_jobs_checkpoint
from burstlane.planner.search import Search
from burstlane.planner.waiting import SizeWaits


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
    max_wait_s: float | None = None  # With this fixed wait, delay has no price.
    delay_cost: float | None = None  # It is for the groups that state none of their own.
    what_if: bool = field(default=False, compare=False)  # It rests on an unconfirmed assumption.
    config: Config | None = field(default=None, hash=False)  # This is the user's own policy.


@dataclass(frozen=True)
class Outcome:
    """What a replay measured, over the whole history. Money is in the plan's currency.

    A job's wait is its time in the queue, also after a pause or a reclaim, with that for nodes to
    boot, for data to be copied and for checkpoints to be loaded.
    """

    rent: float
    egress: float
    wait_p50_s: float
    wait_p95_s: float
    wait_mean_s: float
    delay: float  # This is the sum of the waits, as a share of the sum of the jobs' lengths.
    waits_by_size: tuple[SizeWaits, ...]
    waiting_cost: float  # It counts only the groups that state a `delay_cost`.
    share_rented: float  # This is the share of jobs that ran on a rented node.
    interruptions: int
    lost_gpu_hours: float
    rented_gpu_hours: float
    peak_rented_gpus: int
    unfinished_jobs: int  # These jobs fit nowhere, or a budget or a quota never let them through.
    busiest_month: dict[str, float]  # This is each team's highest burst spend in a month.


@dataclass(frozen=True)
class OptionResult:
    """An option that has been replayed and priced. Its costs are monthly."""

    option: FleetOption
    outcome: Outcome
    months: float  # This is the length of the history.
    owned_cost: float
    unit_cost: float  # This is the cost of a GPU-hour of work.

    @classmethod
    def of(cls, option: FleetOption, outcome: Outcome, search: Search) -> "OptionResult":
        hours = search.work.demand.span_s / HOUR
        work_hours, price = float(search.work.gpu_hours.sum()), search.given.owned_price
        owned_hours = option.owned * hours
        if not outcome.rent:
            # A fleet too small for the work is paid for until its queue has drained.
            owned_hours = max(owned_hours, work_hours)
        unit_cost = (owned_hours * price + outcome.rent + outcome.egress) / work_hours
        owned_cost = option.owned * price * HOURS_PER_MONTH
        return cls(option, outcome, hours / HOURS_PER_MONTH, owned_cost, unit_cost)

    @property
    def burst_cost(self) -> float:
        return (self.outcome.rent + self.outcome.egress) / self.months

    @property
    def cost(self) -> float:
        return self.owned_cost + self.burst_cost

    @property
    def cost_with_waiting(self) -> float:
        return self.cost + self.outcome.waiting_cost / self.months


def given_options(search: Search, config: Config | None = None) -> list[FleetOption]:
    """Return the options that need no search. With a config, the user's own policy is one."""
    work, given = search.work, search.given
    options = [FleetOption("today", "Today's fleet", given.fleet)] if given.fleet else []
    options.append(FleetOption("own-peak", "Own the peak", search.capacity_for(work.everyone)))
    confined = search.capacity_for(search.confined)
    label = "All on-demand" + (", where allowed" if confined else "")
    options.append(
        FleetOption("all-on-demand", label, confined, "on-demand", search.confined, cloud_only=True)
    )
    if config is not None:
        owned = sum(owned_gpus(config, given.fleet).values())
        options.append(FleetOption("config", "Your config", owned, config=config))
    return options


def own_and_queue(gpus: int) -> FleetOption:
    return FleetOption("own-and-queue", "Own, and queue", gpus)


def floor_option(search: Search, *, spot: bool, delay_cost: float | None = None) -> FleetOption:
    """Return the option that owns the demand curve's floor for a market, and rents the rest."""
    market: Literal["on-demand", "spot"] = "spot" if spot else "on-demand"
    return FleetOption(
        f"floor-{market}",
        "Floor + spot with fallback" if spot else "Floor + on-demand",
        search.floor(spot=spot),
        market,
        search.kept_home,
        delay_cost=delay_cost,
        what_if=spot and nobody_says_if_jobs_checkpoint(search.work),
    )


def with_fixed_wait(option: FleetOption, wait_s: float) -> FleetOption:
    """Return a copy of an option in which every job waits that long before it bursts."""
    label = f"A fixed wait of {wording.time(wait_s)}" if wait_s else "Bursting at once"
    return replace(option, label=label, max_wait_s=wait_s, delay_cost=None)


def prices_delay(option: FleetOption, search: Search) -> bool:
    """Return whether any lane of an option has a `delay_cost`."""
    stated = any(group.profile.delay_cost for group in search.work.groups)
    return option.max_wait_s is None and (stated or option.delay_cost is not None)
