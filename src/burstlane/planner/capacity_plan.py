"""Holds a plan's replayed options, and the recommendation that follows from them."""

from dataclasses import dataclass
from functools import cached_property

from burstlane.planner.confidence import Score, Sensitivity, hold_out, sensitivities
from burstlane.planner.history import History
from burstlane.planner.options import OptionResult, prices_delay
from burstlane.planner.search import Search


@dataclass(frozen=True, eq=False)
class CapacityPlan:
    """The replayed options, and the recommendation that follows from them."""

    history: History
    search: Search
    results: tuple[OptionResult, ...]
    # This is the cheapest floor with bursting, of those that rest on nothing unconfirmed.
    bursting: OptionResult
    # This is the smallest fleet that rents nothing and whose p95 wait is no longer.
    at_home: OptionResult
    # This is the same for the mean wait, if that takes notably fewer GPUs.
    at_home_by_mean: OptionResult | None
    # These are the floor of `bursting` again, with other prices of delay and with fixed waits.
    other_prices: tuple[OptionResult, ...]
    fixed_waits: tuple[OptionResult, ...]

    def result(self, name: str) -> OptionResult | None:
        return next((result for result in self.results if result.option.name == name), None)

    def floor(self, *, spot: bool) -> OptionResult:
        """Return the floor with bursting on that market."""
        name = "floor-spot" if spot else "floor-on-demand"
        return next(result for result in self.results if result.option.name == name)

    @property
    def prices_delay(self) -> bool:
        return prices_delay(self.bursting.option, self.search)

    @property
    def delay_cost(self) -> float | None:
        """The price of delay for work that has none of its own, as found or as stated."""
        return self.search.given.profile.delay_cost or self.bursting.option.delay_cost

    @property
    def matching_fixed_wait(self) -> OptionResult | None:
        """The fixed wait whose delay is nearest to that of the floor with bursting."""
        return min(
            (result for result in self.fixed_waits if result.option.max_wait_s),
            key=lambda result: abs(result.outcome.delay - self.bursting.outcome.delay),
            default=None,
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
        if self.search.steady or self.nobody_should_burst:
            return False
        if outcome.unfinished_jobs or not outcome.rent:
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
        replayed = {spot: self.floor(spot=spot) for spot in (False, True)}
        return sensitivities(self.search, self.at_home.option.owned, replayed, spot=self.on_spot)
