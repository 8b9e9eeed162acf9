"""The part of the state that answers what the config and the fleet allow."""

from typing import Final

from burstlane.model.fleet import Fleet
from burstlane.policy.eligibility.payers import Limit, Payer, budgets_in, limits_of
from burstlane.policy.eligibility.pools import Eligibility, eligibility_for
from burstlane.policy.eligibility.scheduling_class import SchedulingClass
from burstlane.policy.eligibility.wait_terms import WaitTerms, wait_terms

_MAX_CACHED_CLASSES = 10_000


class FleetRules:
    """Caches what follows from one config and its fleet. It is replaced when either changes."""

    def __init__(self, fleet: Fleet) -> None:
        config = fleet.config
        self.shared_pools: Final = frozenset(
            name for name, pool in config.pools.items() if pool.shared
        )
        """The owned pools whose cluster also runs other people's work."""
        self.budgets: Final = budgets_in(config)
        self.lending: Final = any(team.borrow for team in config.teams.values())
        """Whether any team may borrow another's quota."""
        self.fair_share: Final = config.fair_share.enabled and len(config.teams) > 1
        """Whether the queue is ordered by the teams' recent use."""
        self.prices_waits: Final = any(lane.delay_cost is not None for lane in config.lanes)
        """Whether any lane has a `delay_cost`."""
        self._fleet = fleet
        self._wait_terms: dict[SchedulingClass, WaitTerms | None] = {}
        self._eligibility: dict[SchedulingClass, Eligibility] = {}
        self._limits: dict[Payer, tuple[Limit, ...]] = {}

    def eligibility(self, scheduling_class: SchedulingClass) -> Eligibility:
        """Return the owned nodes and the offers on which this class of work may run."""
        if (eligibility := self._eligibility.get(scheduling_class)) is None:
            if len(self._eligibility) >= _MAX_CACHED_CLASSES:
                self._eligibility.clear()
            eligibility = eligibility_for(self._fleet, scheduling_class)
            if scheduling_class.traits.long_running and eligibility.lane.delay_cost is not None:
                # Work with no end has no saving to weigh, and the lane's limit is far too long.
                unpriced = {"max_wait": 0, "delay_cost": None}
                eligibility.lane = eligibility.lane.model_copy(update=unpriced)
            self._eligibility[scheduling_class] = eligibility
        return eligibility

    def wait_terms(self, scheduling_class: SchedulingClass) -> WaitTerms | None:
        """Return the prices that this class's waits are weighed with, if they are weighed."""
        if not self.prices_waits:
            return None
        try:
            return self._wait_terms[scheduling_class]
        except KeyError:
            if len(self._wait_terms) >= _MAX_CACHED_CLASSES:
                self._wait_terms.clear()
            terms = wait_terms(scheduling_class, self.eligibility(scheduling_class))
            self._wait_terms[scheduling_class] = terms
            return terms

    def limits(self, payer: Payer) -> tuple[Limit, ...]:
        """Return the budgets and the cost cap that the payer's spending counts against."""
        if payer.capped:  # Such a payer is a single workload, so the cache would grow for ever.
            return limits_of(self._fleet.config, payer)
        if (limits := self._limits.get(payer)) is None:
            limits = self._limits[payer] = limits_of(self._fleet.config, payer)
        return limits

    def follow(self, fleet: Fleet) -> None:
        """Use a fleet that differs only in how busy its clusters are, and keep the caches."""
        self._fleet = fleet
