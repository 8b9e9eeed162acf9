"""Tests how sure a plan is, on data that it has not seen and under other assumptions."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from burstlane.planner.assumptions import Assumptions
from burstlane.planner.closed_form import HOURS_PER_MONTH, GpuHourRates, monthly_cost
from burstlane.planner.duration import NEARLY_ALL, DurationCurve
from burstlane.planner.options import OptionResult
from burstlane.planner.search import Search

_SEEN_SHARE = 2 / 3
_DISCOUNT_STEP = 0.15
_RATE_STEP = 4


@dataclass(frozen=True)
class Score:
    """A floor chosen beforehand, against the best one in hindsight. Costs are monthly."""

    floor: int
    cost: float
    best_floor: int
    best_cost: float
    home_cost: float  # This is the cost of owning enough not to burst.

    @classmethod
    def of(
        cls, curve: DurationCurve, rates: GpuHourRates, floor: int, best: int, home: float
    ) -> "Score":
        costs = monthly_cost(curve, floor, rates), monthly_cost(curve, best, rates)
        return cls(floor, costs[0], best, costs[1], home * rates.owned * HOURS_PER_MONTH)

    def anchored(self, floor: int, factor: float, least: int) -> "Score":
        """Return the score moved to the floor that replays chose, and scaled to their costs."""
        best = max(self.best_floor + floor - self.floor, min(least, self.best_floor))
        return Score(floor, self.cost * factor, best, self.best_cost * factor, self.home_cost)

    @property
    def regret(self) -> float:
        """Return how much more the chosen floor costs than the best, as a share of the best."""
        return max(self.cost / self.best_cost - 1, 0.0) if self.best_cost else 0.0

    @property
    def saving(self) -> float:
        return 1 - self.cost / self.home_cost if self.home_cost else 0.0


@dataclass(frozen=True)
class Sensitivity:
    """How the planned floor does when one assumption is changed."""

    scenario: str
    spot: bool
    score: Score


def hold_out(search: Search, *, spot: bool) -> Score:
    """Choose a floor on the first two thirds of the history, and score it on the last third."""
    demand, rates = search.work.demand, search.rates(spot=spot)
    split = demand.start + demand.span_s * _SEEN_SHARE
    seen = DurationCurve.of(demand.between(demand.start, split))
    unseen = DurationCurve.of(demand.between(split, demand.end))
    floor, best = (search.floor_on(curve, rates, search.least_floor) for curve in (seen, unseen))
    return Score.of(unseen, rates, floor, best, unseen.fleet_for(NEARLY_ALL))


def sensitivities(
    search: Search, home: int, replayed: Mapping[bool, OptionResult], *, spot: bool
) -> list[Sensitivity]:
    """Keep the planned floor, and change one assumption at a time.

    `home` is the fleet that would do without bursting, and `replayed` has each floor's
    result, by whether it is on spot. What matters only on spot is tried on that floor.
    """
    floors = {on_spot: search.floor(spot=on_spot) for on_spot in (False, True)}
    added = {
        on_spot: replayed[on_spot].cost
        / monthly_cost(search.curve, floor, search.rates(spot=on_spot))
        for on_spot, floor in floors.items()
    }
    found = []
    for scenario, on_spot, changed, growth in _scenarios(search.given, spot):
        curve, rates = search.curve.scaled(growth), search.rates(spot=on_spot, given=changed)
        least = round(search.least_floor * growth)
        best = search.floor_on(curve, rates, least)
        score = Score.of(curve, rates, floors[on_spot], best, home * growth)
        score = score.anchored(replayed[on_spot].option.owned, added[on_spot], least)
        found.append(Sensitivity(scenario, on_spot, score))
    return found


def _scenarios(given: Assumptions, spot: bool) -> Iterator[tuple[str, bool, Assumptions, float]]:
    """Yield each change to try: its name, whether on spot, its assumptions and its growth."""
    yield "As assumed", spot, given, 1
    yield f"Demand grows by {given.growth:.0%}", spot, given, 1 + given.growth
    yield f"Demand falls by {1 - 1 / (1 + given.growth):.0%}", spot, given, 1 / (1 + given.growth)
    for word, factor in (("less", 0.75), ("more", 1.25)):
        changed = replace(given, owned_price=given.owned_price * factor)
        yield f"Owning costs 25% {word}", spot, changed, 1
    if not spot:
        yield "On spot, as assumed", True, given, 1
    for step in (-_DISCOUNT_STEP, _DISCOUNT_STEP):
        discount = min(max(given.spot_discount + step, 0.0), 0.95)
        changed = replace(given, spot_price=given.on_demand_price * (1 - discount))
        yield f"The spot discount is {discount:.0%}", True, changed, 1
    # With no interruptions assumed there is nothing to scale, so the range starts above zero.
    base = given.interruption_rate or 0.06
    for rate in (base / _RATE_STEP, base * _RATE_STEP):
        changed = replace(given, interruption_rate=rate)
        yield f"Interruptions at {rate:.2g} a node-hour", True, changed, 1
