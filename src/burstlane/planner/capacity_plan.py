"""Makes a plan from a history: it searches the demand curve, replays a few options, and chooses."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from burstlane.model.config.config import Config
from burstlane.model.units import HOUR
from burstlane.planner.assumptions import Assumptions
from burstlane.planner.closed_form import HOURS_PER_MONTH
from burstlane.planner.confidence import Score, Sensitivity, hold_out, sensitivities
from burstlane.planner.history import History
from burstlane.planner.no_bursting import is_steady
from burstlane.planner.options import FleetOption, Outcome, options_for, with_other_waits
from burstlane.planner.replay.parallel import replay_all
from burstlane.planner.search import Search
from burstlane.planner.work import work_of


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


@dataclass(frozen=True, eq=False)
class CapacityPlan:
    """The replayed options, and the recommendation that follows from them."""

    history: History
    search: Search
    results: tuple[OptionResult, ...]
    # These are one of the floors again, with other waits before bursting.
    other_waits: tuple[OptionResult, ...]

    def result(self, name: str) -> OptionResult | None:
        return next((result for result in self.results if result.option.name == name), None)

    @cached_property
    def steady(self) -> bool:
        return is_steady(self.search.work, self.search.work.everyone, self.search.curve)

    @cached_property
    def tolerated_wait_s(self) -> float:
        """Return a bursting job's longest wait, which a fleet that never bursts must match."""
        longest = max(group.profile.max_wait for group in self.search.work.groups)
        return longest + self.search.given.boot_time

    @cached_property
    def at_home(self) -> OptionResult:
        """Return the cheapest way to do without bursting, of those whose waits are tolerable."""
        fleets = [
            result for result in self.results if not (result.option.market or result.option.config)
        ]
        peak = next(result for result in fleets if result.option.name == "own-peak")
        # Where bursting can't keep to the tolerated wait either, like is compared with like.
        bursts = self.bursting.outcome
        allowed_s = max(self.tolerated_wait_s, bursts.wait_p95_s if bursts.rent else 0)

        def will_do(result: OptionResult) -> bool:
            prompt = result.outcome.wait_p95_s <= allowed_s
            # Steady work is not to burst, so a rare spike queues if owning for it is expensive.
            thrifty = result.cost <= peak.cost * (1 - self.search.given.min_saving)
            patient = self.steady and result.option.name == "own-and-queue" and thrifty
            return result is peak or ((prompt or patient) and not result.outcome.unfinished_jobs)

        return min(filter(will_do, fleets), key=lambda result: result.cost)

    @property
    def floors(self) -> list[OptionResult]:
        return [result for result in self.results if result.option.name.startswith("floor-")]

    @cached_property
    def bursting(self) -> OptionResult:
        """Return the cheapest floor with bursting, of those that rest on nothing unconfirmed."""
        return min(
            self.floors,
            key=lambda result: (result.option.what_if, result.outcome.unfinished_jobs, result.cost),
        )

    @property
    def saving(self) -> float:
        """Return what bursting saves, as a share of the cost of doing without."""
        return 1 - self.bursting.cost / self.at_home.cost

    @property
    def nobody_should_burst(self) -> bool:
        return all(assessment.objections for assessment in self.search.assessments)

    @property
    def should_burst(self) -> bool:
        outcome = self.bursting.outcome
        if self.steady or self.nobody_should_burst or outcome.unfinished_jobs or not outcome.rent:
            return False
        return self.saving >= self.search.given.min_saving

    @property
    def recommended(self) -> OptionResult:
        return self.bursting if self.should_burst else self.at_home

    @property
    def on_spot(self) -> bool:
        return self.bursting.option.market == "spot"

    @cached_property
    def hold_out(self) -> Score:
        return hold_out(self.search, spot=self.on_spot)

    @cached_property
    def sensitivities(self) -> list[Sensitivity]:
        replayed = {result.option.market == "spot": result.cost for result in self.floors}
        return sensitivities(self.search, self.at_home.option.owned, replayed, spot=self.on_spot)


def make_plan(
    history: History,
    given: Assumptions,
    config: Config | None = None,
    progress: Callable[[float], None] | None = None,
) -> CapacityPlan:
    """Plan for a history. `config` is replayed beside the other options.

    `progress` is called now and then with the share that is done.
    """
    search = Search(work_of(history, given), given)
    options = options_for(search, config)
    spot = any(group.profile.checkpoint for group in search.work.groups)
    likely = next(
        option for option in options if option.name == ("floor-spot" if spot else "floor-on-demand")
    )
    can_wait = likely.owned and history.kind != "requests"
    others = with_other_waits(likely, given.profile.max_wait) if can_wait else []
    outcomes = replay_all(search.work, given, [*options, *others], progress)
    return CapacityPlan(
        history,
        search,
        tuple(OptionResult.of(option, outcomes[option], search) for option in options),
        tuple(OptionResult.of(option, outcomes[option], search) for option in others),
    )
