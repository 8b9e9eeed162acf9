"""Searches by replay for the smallest fleet that rents nothing and keeps waits short enough."""

import math
from collections.abc import Callable

from burstlane.planner.options import OptionResult, Outcome, own_and_queue
from burstlane.planner.replay.parallel import Replayer

_FIRST_STEP = 0.08
# A long history's fleet is found to within this share, and any other to the GPU.
_TOLERANCE = 0.02
# After this many guesses between two fleets, halving is the surer way.
_AIMED_TRIES = 3
# A fleet can wait less than a slightly larger one, since jobs pack differently. So these shares
# below the answer are tried too.
_LOOK_BELOW = (0.01, 0.02, 0.04)


def smallest_fleet(
    replayer: Replayer, will_do: Callable[[Outcome], bool], wait_share: Callable[[Outcome], float]
) -> OptionResult:
    """Return the smallest fleet found whose outcome will do. Fleets replayed before count too.

    `wait_share` gives an outcome's wait as a share of the wait allowed. It only aims the search.
    """
    search, work = replayer.search, replayer.search.work
    # A fleet below the mean of demand would never catch up.
    least = max(work.least_fleet(work.everyone), math.ceil(search.curve.mean - 1e-6), 1)
    # Jobs pack imperfectly, so even the peak may not be enough. Twice the peak is.
    most = 2 * search.capacity_for(work.everyone)

    def passes(gpus: int) -> bool:
        outcome = replayer.result(own_and_queue(gpus)).outcome
        return gpus >= most or (not outcome.unfinished_jobs and will_do(outcome))

    def share_at(gpus: int) -> float:
        return wait_share(replayer.result(own_and_queue(gpus)).outcome)

    known = replayer.fleets_asked_for()
    enough = min(filter(passes, known), default=0)
    step = _FIRST_STEP
    while not enough:
        known.append(min(math.ceil(max(least, *known) * (1 + step)), most))
        enough, step = known[-1] if passes(known[-1]) else 0, 2 * step
    while True:
        known = replayer.fleets_asked_for()
        enough = _bisect(passes, enough, known, least, share_at if work.is_long else None)
        shares = () if work.is_long else _LOOK_BELOW
        below = [gpus for share in shares if (gpus := int(enough * (1 - share))) >= least]
        replayer.results(map(own_and_queue, below))
        if not (smaller := min(filter(passes, below), default=0)):
            return replayer.result(own_and_queue(enough))
        enough = smaller


def _bisect(
    passes: Callable[[int], bool],
    enough: int,
    known: list[int],
    least: int,
    share_at: Callable[[int], float] | None,
) -> int:
    """Return a fleet that passes, and is next to one that does not.

    It steps down from `enough` by ever more, since fleets with long queues are slow to replay.
    Given each fleet's share of the wait allowed, it is rough, and aims between those it has tried.
    """
    too_few = max([least - 1, *(gpus for gpus in known if gpus < enough)])
    step, aims = _FIRST_STEP, _AIMED_TRIES
    while enough - too_few > max(enough * _TOLERANCE if share_at else 0, 1):
        gpus = min(max(int(enough * (1 - step)), (too_few + enough) // 2), enough - 1)
        if share_at and aims and too_few >= least and 0 < share_at(enough) <= 1 < share_at(too_few):
            gpus, aims = _aim(too_few, enough, share_at), aims - 1
        if passes(gpus):
            enough, step = gpus, 2 * step
        else:
            too_few = gpus
    return enough


def _aim(too_few: int, enough: int, share_at: Callable[[int], float]) -> int:
    """Return the fleet between these that should just do, as waits fall about exponentially."""
    over, under = math.log(share_at(too_few)), math.log(share_at(enough))
    gpus = math.ceil(too_few + (enough - too_few) * over / (over - under))
    # A fleet that is within the tolerance of either would say no more than one at its edge.
    margin = max(int(too_few * _TOLERANCE), 1)
    return sorted((too_few + margin, gpus, enough - margin))[1]
