"""Makes a plan from a history, in four steps of replays."""

from burstlane.model.config.config import Config
from burstlane.model.units import HOUR
from burstlane.planner.assumptions import Assumptions
from burstlane.planner.capacity_plan import CapacityPlan
from burstlane.planner.fleet_search import smallest_fleet
from burstlane.planner.floor_search import FloorSearch, cheapest, price_at, rung_of
from burstlane.planner.history import History
from burstlane.planner.no_bursting import fleet_with_short_waits
from burstlane.planner.options import (
    FleetOption,
    OptionResult,
    Outcome,
    floor_option,
    given_options,
    own_and_queue,
    prices_delay,
    with_fixed_wait,
)
from burstlane.planner.progress import Watcher
from burstlane.planner.replay.parallel import Errand, Replayer
from burstlane.planner.search import Search
from burstlane.planner.work import work_of

_ROUND_WAITS_S = (
    *(minutes * 60 for minutes in (1, 2, 5, 10, 15, 20, 30, 45, 90)),
    *(hours * HOUR for hours in (1, 2, 3, 4, 6, 8, 12, 18, 24, 48, 96)),
)
# Where delay has no price, these waits are shown beside the stated one.
_OTHER_WAITS_S = (0.0, HOUR, 8 * HOUR)
# Waits that differ by less than this are the same.
_SAME_WAIT_S = 1
# A fixed wait whose delay is within this factor of the plan's needs no second try.
_NEAR_ENOUGH = 1.25
# A fleet with this many times the delay allowed does not wait as little, whatever its p95.
_FAR_MORE = 2
# The search starts by pricing an hour of delay at this many rented GPU-hours.
_FIRST_PRICE = 2
# A second rival is worth a search, and a mention, only if this share of the first would do.
_NOTABLY_SMALLER = 0.95


def make_plan(
    history: History,
    given: Assumptions,
    config: Config | None = None,
    watcher: Watcher | None = None,
) -> CapacityPlan:
    """Plan for a history. `config` is replayed beside the other options."""
    search, watcher = Search(work_of(history, given), given), watcher or Watcher()
    work, others = search.work, given_options(search, config)
    spot = any(group.profile.checkpoint for group in work.groups)
    with Replayer(search, watcher) as replayer:
        # 1. The demand curve's floor and fleet give a first answer.
        watcher.step(1, work)
        # Renting everything is slow to replay, so it is kept for step 3, which leaves a core free.
        replayer.when_idle(option for option in others if not option.cloud_only)
        first = floor_option(search, spot=spot, delay_cost=_first_price(search, spot=spot))
        guessed_fleet = own_and_queue(fleet_with_short_waits(work, work.everyone))
        watcher.first_answer(*replayer.results([first, guessed_fleet]))

        # 2. The floor and the price of delay are searched on the market that the work can use.
        watcher.step(2, work)
        floor_search = FloorSearch(replayer, first)
        on_spot = None
        if work.is_long and not spot:
            # This replay takes as long as five others, so it can't wait for the search to end.
            on_spot = _on_other_market(search, floor_search.second_guess())
            replayer.when_idle([on_spot])
        bursting = floor_search.run()
        floors = [bursting.option, on_spot or _on_other_market(search, bursting.option)]
        floors.sort(key=lambda option: option.market == "spot")
        replayer.when_idle(floors)
        if spot:
            bursting = cheapest(replayer.results(floors), given.max_delay)

        # 3. The saving is against the smallest fleet that waits as little.
        watcher.step(3, work)
        prices = floor_search.other_prices(bursting.option)
        replayer.when_idle([*prices, *others])
        fixed_waits: dict[float, OptionResult] = {}
        if bursting.option.owned and history.kind != "requests":
            replayer.meanwhile(_try_fixed_waits(search, bursting, fixed_waits))
        at_home = _fleet_that_waits_as_little(replayer, bursting, guessed_fleet)
        by_mean = _fleet_with_the_same_mean_wait(replayer, bursting, at_home)
        if by_mean:
            # That search tried smaller fleets, one of which may do by the p95 too.
            at_home = _fleet_that_waits_as_little(replayer, bursting, guessed_fleet)
            by_mean = by_mean if by_mean.option.owned < at_home.option.owned else None

        # 4. Other ways to wait are tried on the same floor.
        watcher.step(4, work)
        replayer.finish_errands()
        fleets = [option for option in others if not (option.market or option.config)]
        rival = next((fleet for fleet in fleets if fleet == at_home.option), at_home.option)
        options = [*fleets, *([] if rival in fleets else [rival])]
        options += [option for option in others if option.market]
        options += [*floors, *(option for option in others if option.config)]
        results = replayer.results(options)
        by_name = {result.option.name: result for result in results}
        return CapacityPlan(
            history,
            search,
            tuple(results),
            bursting=by_name[bursting.option.name],
            at_home=by_name[rival.name],
            at_home_by_mean=by_mean,
            other_prices=tuple(replayer.results(prices)),
            fixed_waits=tuple(fixed_waits[wait_s] for wait_s in sorted(fixed_waits)),
        )


def _first_price(search: Search, *, spot: bool) -> float | None:
    """Return the price of delay to start from, or None if there is none to look for."""
    profiles = [group.profile for group in search.work.groups]
    is_open = any(profile.max_wait and profile.delay_cost is None for profile in profiles)
    # Sampled demand does not say how many jobs a wait would hold up.
    if not is_open or not search.work.has_real_jobs:
        return None
    return price_at(rung_of(_FIRST_PRICE * search.rates(spot=spot).burst))


def _on_other_market(search: Search, chosen: FleetOption) -> FleetOption:
    """Return the other market's floor, at a price of delay that makes jobs about as patient."""
    spot = chosen.market != "spot"
    ratio = search.rates(spot=spot).burst / search.rates(spot=not spot).burst
    price = chosen.delay_cost and price_at(rung_of(chosen.delay_cost * ratio))
    return floor_option(search, spot=spot, delay_cost=price)


def _fleet_that_waits_as_little(
    replayer: Replayer, bursting: OptionResult, guessed: FleetOption
) -> OptionResult:
    """Return the smallest fleet that rents nothing, and whose p95 wait is no longer."""
    search, given = replayer.search, replayer.search.given

    def will_do(outcome: Outcome) -> bool:
        if outcome.wait_p95_s > bursting.outcome.wait_p95_s + _SAME_WAIT_S:
            return False
        if not bursting.outcome.rent:
            # A floor that rents nothing may have any queue, so it is no standard by itself.
            return outcome.wait_p95_s <= search.longest_wait_s and outcome.delay <= given.max_delay
        return outcome.delay <= _FAR_MORE * max(bursting.outcome.delay, given.max_delay)

    def wait_share(outcome: Outcome) -> float:
        return outcome.wait_p95_s / (bursting.outcome.wait_p95_s + _SAME_WAIT_S)

    smallest = smallest_fleet(replayer, will_do, wait_share)
    peak = own_and_queue(search.capacity_for(search.work.everyone))
    # Steady work is not to burst, so a rare spike queues if owning for it is expensive.
    if search.steady and guessed.owned <= peak.owned * (1 - given.min_saving):
        return min(smallest, replayer.result(guessed), key=_owned)
    return smallest


def _fleet_with_the_same_mean_wait(
    replayer: Replayer, bursting: OptionResult, at_home: OptionResult
) -> OptionResult | None:
    """Return the smallest fleet whose mean wait is no longer, if it is well below `at_home`.

    A plan can put its waiting on fewer than 1 job in 20, where the p95 does not see it.
    """

    def will_do(outcome: Outcome) -> bool:
        return outcome.wait_mean_s <= bursting.outcome.wait_mean_s and not outcome.unfinished_jobs

    if replayer.search.steady or not bursting.outcome.rent or not will_do(at_home.outcome):
        return None
    fewer = own_and_queue(int(at_home.option.owned * _NOTABLY_SMALLER))
    if not fewer.owned or not will_do(replayer.result(fewer).outcome):
        return None
    allowed_s = max(bursting.outcome.wait_mean_s, _SAME_WAIT_S)
    return smallest_fleet(replayer, will_do, lambda outcome: outcome.wait_mean_s / allowed_s)


def _try_fixed_waits(
    search: Search, bursting: OptionResult, results: dict[float, OptionResult]
) -> Errand:
    """Fill in the floor's results by fixed wait, from none to one that delays jobs as much."""
    option, limit_s = bursting.option, search.given.profile.max_wait
    if not prices_delay(option, search):
        for wait_s in sorted({limit_s, *_OTHER_WAITS_S}):
            results[wait_s] = yield with_fixed_wait(option, wait_s)
        return
    results[0] = at_once = yield with_fixed_wait(option, 0)
    base_s = at_once.outcome.wait_mean_s
    wanted_s = max(bursting.outcome.wait_mean_s - base_s, 1)
    # At first, each job that burst at once is taken to sit out the whole wait.
    wait_s = wanted_s / max(at_once.outcome.share_rented, 0.01)
    for _ in range(2):
        wait_s = min(limit_s, _round_wait(wait_s))
        results[wait_s] = yield with_fixed_wait(option, wait_s)
        shortfall = wanted_s / max(results[wait_s].outcome.wait_mean_s - base_s, 1)
        if 1 / _NEAR_ENOUGH < shortfall < _NEAR_ENOUGH:
            break
        wait_s *= shortfall


def _round_wait(seconds: float) -> float:
    return min(_ROUND_WAITS_S, key=lambda wait_s: max(wait_s / seconds, seconds / wait_s))


def _owned(result: OptionResult) -> int:
    return result.option.owned
