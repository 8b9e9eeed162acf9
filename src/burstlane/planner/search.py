"""Searches the demand curve for a floor, once it is known which groups have to stay home."""

from dataclasses import dataclass
from functools import cached_property

from burstlane.planner.assumptions import Assumptions
from burstlane.planner.checks import Assessment, assess
from burstlane.planner.closed_form import GpuHourRates, cheapest_floor, monthly_cost
from burstlane.planner.duration import NEARLY_ALL, DurationCurve
from burstlane.planner.no_bursting import fleet_with_short_waits, is_steady
from burstlane.planner.rates import rates_for
from burstlane.planner.work import JobColumns

# GPUs are bought by the node, so a floor is rounded to nodes where that adds no more than this.
_ROUNDING_ALLOWANCE = 0.002


@dataclass(frozen=True, eq=False)
class Search:
    """The work and the assumptions, with the floors and rates that follow from them."""

    work: JobColumns
    given: Assumptions

    @cached_property
    def curve(self) -> DurationCurve:
        return DurationCurve.of(self.work.demand)

    @cached_property
    def steady(self) -> bool:
        return is_steady(self.work, self.work.everyone, self.curve)

    @cached_property
    def longest_wait_s(self) -> float:
        """The longest that any job should wait, if it can burst."""
        return max(group.profile.max_wait for group in self.work.groups) + self.given.boot_time

    @cached_property
    def assessments(self) -> list[Assessment]:
        return [assess(self.work, group, self.given) for group in range(len(self.work.groups))]

    @cached_property
    def confined(self) -> frozenset[int]:
        """Return the groups that are not allowed to burst."""
        return frozenset(
            group for group, assessment in enumerate(self.assessments) if assessment.confined
        )

    @cached_property
    def kept_home(self) -> frozenset[int]:
        """Return the groups that failed a check, and so stay home while the others burst.

        If that is all of them, only the confined stay: the options then show what bursting would
        have cost, and the verdict says not to.
        """
        failed = frozenset(
            group for group, assessment in enumerate(self.assessments) if assessment.objections
        )
        return self.confined if len(failed) == len(self.assessments) else failed

    @cached_property
    def least_floor(self) -> int:
        """Return the fewest GPUs for the work that stays home and what the cap leaves over."""
        # Work that merely gains nothing by bursting lets a rare spike queue.
        least = max(
            self.capacity_for(self.confined), fleet_with_short_waits(self.work, self.kept_home)
        )
        if self.given.max_gpus is None:
            return least
        return max(least, self.curve.fleet_for(NEARLY_ALL) - self.given.max_gpus)

    def capacity_for(self, groups: frozenset[int]) -> int:
        """Return the number of GPUs with which those groups need not burst."""
        peak = round(self.work.demand_of(groups).peak)
        return max(peak, self.work.least_fleet(groups))

    def rates(self, *, spot: bool, given: Assumptions | None = None) -> GpuHourRates:
        """Return the rates for the groups that burst, under other assumptions if any are given."""
        bursting = self.work.everyone - self.kept_home
        return rates_for(self.work, bursting, given or self.given, spot=spot)

    def floor(self, *, spot: bool) -> int:
        """Return the floor that is cheapest on the demand curve."""
        return self.floor_on(self.curve, self.rates(spot=spot), self.least_floor)

    def floor_on(self, curve: DurationCurve, rates: GpuHourRates, least: int) -> int:
        """Return a curve's cheapest floor, in whole nodes where that costs next to nothing."""
        best, node = cheapest_floor(curve, rates, least), self.given.gpus_per_node
        limit = monthly_cost(curve, best, rates) * (1 + _ROUNDING_ALLOWANCE)
        for whole_nodes in (best + -best % node, best - best % node):
            allowed = least <= whole_nodes <= curve.peak
            if allowed and monthly_cost(curve, whole_nodes, rates) <= limit:
                return whole_nodes
        return best
