"""Searches by replay for the floor and the `delay_cost` that cost least together.

The demand curve gives the first floor. On each floor, the price of delay is lowered until jobs wait
as much as `max_delay` allows. Replays are what takes the time, so each is aimed with the last ones.
"""

import math
from dataclasses import replace

from burstlane.planner.options import FleetOption, OptionResult
from burstlane.planner.replay.parallel import Replayer

# Prices are tried from a ladder of round numbers, which has these rungs in each power of ten.
_RUNGS = (1, 1.5, 2, 3, 5, 7)
_TENFOLD = len(_RUNGS)
# The ladder reaches this far on each side of the price of a rented GPU-hour.
_REACH = 3 * _TENFOLD
# Until two replays have measured it, a rung up is taken to cut the delay by about a fifth.
_ASSUMED_SLOPE = -0.22
_NEAR_ENOUGH = 0.85  # A delay of this share of what is allowed ends the search on a floor.
_FLOOR_STEP = 0.15
# To compare floors before their prices are tuned, twice the delay is taken to save a sixth of the
# rent. That is trusted up to this factor in the delay.
_RENT_ELASTICITY, _MOST_RATIO = 0.25, 4
# Of options whose costs are this close, the one with the least waiting is chosen.
_SAME_COST = 0.005


def rung_of(price: float) -> int:
    """Return the place on the ladder of the round price that is nearest to this one."""
    return round(math.log10(price) * _TENFOLD)


def price_at(rung: int) -> float:
    power, step = divmod(rung, _TENFOLD)
    return float(f"{_RUNGS[step]}e{power}")


class FloorSearch:
    """The floors and prices that have been replayed on one market, and the best of them."""

    def __init__(self, replayer: Replayer, first: FleetOption) -> None:
        self._replayer, self._search, self._first = replayer, replayer.search, first
        self._middle = rung_of(first.delay_cost or 1)
        self._tried: list[OptionResult] = []

    def run(self) -> OptionResult:
        """Return the cheapest floor and price that were found."""
        if self._search.work.is_long:
            self._tune_the_likeliest_floor()
        else:
            self._tune_each_floor()
        self._drop_useless_waiting()
        return self._best()

    def second_guess(self) -> FleetOption:
        """Return the first floor at the price that its first replay points to."""
        if not self._tried:
            self._try({self._first.owned: self._middle})
        rung = self._next_rung(self._first.owned)
        return self._first if rung is None else replace(self._first, delay_cost=price_at(rung))

    def other_prices(self, option: FleetOption) -> list[FleetOption]:
        """Return the option's floor at each price tried, with at least one on each side.

        A long history makes do with the prices that were tried, if there are any others.
        """
        if option.delay_cost is None or not option.owned:
            return []
        rung = rung_of(option.delay_cost)
        same_floor = replace(option, delay_cost=None)
        rungs = {
            _rung(result)
            for result in self._tried
            if replace(result.option, delay_cost=None) == same_floor
        }
        has_enough = self._search.work.is_long and len(rungs) > 1
        for side in () if has_enough else (-1, 1):
            if not any((other - rung) * side >= _TENFOLD // 2 for other in rungs):
                rungs.add(rung + side * _TENFOLD // 2)
        return [replace(option, delay_cost=price_at(other)) for other in sorted(rungs - {rung})]

    def _tune_each_floor(self) -> None:
        self._tune({self._first.owned: self._middle}, tries=5)
        for _ in range(3):
            best = self._best()
            self._tune(self._untried_neighbours(best.option), tries=3)
            if self._best() is best:
                break

    def _tune_the_likeliest_floor(self) -> None:
        """Replay the first floor and its neighbours once each, and go on only with one of them."""
        self._try(self._untried_neighbours(self.second_guess()))
        floor = min(self._tried, key=self._likely_cost).option.owned
        # A replay that keeps to the delay allowed is worth more tries than a cheaper one is.
        allowed = self._search.given.max_delay
        for tries in range(4):
            is_kept = self._best().option.owned == floor and self._best().outcome.delay <= allowed
            if (rung := self._next_rung(floor)) is None or (is_kept and tries >= 2):
                break
            self._try({floor: rung})

    def _likely_cost(self, result: OptionResult) -> tuple[int, float]:
        """Rank a floor by the jobs that it can't run, and then by its cost at the delay allowed."""
        outcome, more_rent = result.outcome, 0.0
        if result.option.delay_cost is not None and result.option.owned:
            ratio = max(outcome.delay, 1e-9) / max(self._search.given.max_delay, 1e-9)
            more_rent = min(max(ratio, 1 / _MOST_RATIO), _MOST_RATIO) ** _RENT_ELASTICITY - 1
        return outcome.unfinished_jobs, result.cost_with_waiting + more_rent * result.burst_cost

    def _best(self) -> OptionResult:
        return cheapest(self._tried, self._search.given.max_delay)

    def _try(self, rungs: dict[int, int]) -> None:
        """Replay each of these floors at its rung of the ladder."""
        is_priced = self._first.delay_cost is not None
        self._tried += self._replayer.results(
            replace(self._first, owned=floor, delay_cost=price_at(rung) if is_priced else None)
            for floor, rung in rungs.items()
        )

    def _tune(self, rungs: dict[int, int], tries: int) -> None:
        """Find each floor's price, starting from its rung. The floors are replayed side by side."""
        for _ in range(tries):
            self._try(rungs)
            following = {floor: self._next_rung(floor) for floor in rungs}
            rungs = {floor: rung for floor, rung in following.items() if rung is not None}

    def _next_rung(self, floor: int) -> int | None:
        """Return the rung to try next on a floor, or None if no other is worth a replay."""
        if self._first.delay_cost is None or not floor:
            return None
        allowed = self._search.given.max_delay
        delays = {
            _rung(result): max(result.outcome.delay, 1e-9)
            for result in self._tried
            if result.option.owned == floor
        }
        if any(_NEAR_ENOUGH * allowed <= delay <= allowed for delay in delays.values()):
            return None
        # The answer lies above each rung that waits too much, and below each other one.
        lowest = max(
            (rung + 1 for rung, delay in delays.items() if delay > allowed),
            default=max(self._middle - _REACH, rung_of(0.001)),
        )
        highest = min(
            (rung - 1 for rung, delay in delays.items() if delay <= allowed),
            default=self._middle + _REACH,
        )
        if lowest > highest:
            return None
        misses = {rung: math.log(delay / max(allowed, 1e-9)) for rung, delay in delays.items()}
        nearest, *others = sorted(misses, key=lambda rung: abs(misses[rung]))
        slope = _ASSUMED_SLOPE
        if others:
            slope = min((misses[others[0]] - misses[nearest]) / (others[0] - nearest), slope / 4)
        return min(max(math.ceil(nearest - misses[nearest] / slope), lowest), highest)

    def _untried_neighbours(self, option: FleetOption) -> dict[int, int]:
        """Return the floors a step below and above an option's, each with the rung to start at."""
        search, node = self._search, self._search.given.gpus_per_node
        unit = node if option.owned >= node else 1
        step = max(round(option.owned * _FLOOR_STEP / unit), 1) * unit
        base, rung = round(option.owned / unit) * unit, rung_of(option.delay_cost or 1)
        tried = {result.option.owned for result in self._tried}
        # A smaller floor has longer queues, and so needs a higher price to delay jobs as little.
        starts = {max(base - step, search.least_floor): rung + 1, base + step: rung - 1}
        return {
            floor: start
            for floor, start in starts.items()
            if floor <= search.curve.peak and all(abs(floor - old) > step / 2 for old in tried)
        }

    def _drop_useless_waiting(self) -> None:
        """Raise the price tenfold for as long as that costs nothing and shortens the waits."""
        while (best := self._best()).option.delay_cost and best.option.owned:
            rung, floor = _rung(best) + _TENFOLD, best.option.owned
            # A higher price that has been tried and passed over shows that this waiting pays.
            pays = any(
                other.option.owned == floor and _rung(other) > _rung(best) for other in self._tried
            )
            if pays or rung > self._middle + _REACH:
                return
            self._try({floor: rung})
            if self._best() is best:
                return


def cheapest(results: list[OptionResult], max_delay: float) -> OptionResult:
    """Return the cheapest of the results that run the most jobs and keep to the delay allowed.

    Waiting counts as a cost where its price was stated. The first of equal results wins.
    """
    fewest = min(result.outcome.unfinished_jobs for result in results)
    results = [result for result in results if result.outcome.unfinished_jobs == fewest]
    if results[0].option.delay_cost is not None:
        least = min(result.outcome.delay for result in results)
        # Boots, or work that can't burst, may take more than is allowed at any price.
        allowed = max_delay if least <= max_delay else least * 1.1
        results = [result for result in results if result.outcome.delay <= allowed]
    limit = min(result.cost_with_waiting for result in results) * (1 + _SAME_COST)
    return min(
        (result for result in results if result.cost_with_waiting <= limit),
        key=lambda result: (round(result.outcome.delay, 3), round(result.cost, 2)),
    )


def _rung(result: OptionResult) -> int:
    return rung_of(result.option.delay_cost or 1)
