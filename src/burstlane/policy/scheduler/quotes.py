"""Works out what all of a job's tasks should cost, for a dry run.

It deals the tasks out in order. Each takes an owned place if one frees up within its wait for home,
and otherwise whichever place is free first. Other work in the queue is not counted.
"""

import heapq
import math
from dataclasses import replace
from typing import NamedTuple

from burstlane.model.events import Submission
from burstlane.model.money import charge
from burstlane.policy.eligibility.scheduling_class import copies_per_node
from burstlane.policy.money.metering import home_price
from burstlane.policy.scheduler import obstacles
from burstlane.policy.scheduler.admission import first_request
from burstlane.policy.scheduler.patience import weigh_request
from burstlane.policy.scheduler.request import Candidate, Request
from burstlane.policy.scheduler.selection import Selection, select
from burstlane.policy.scheduler.snapshot import Snapshot
from burstlane.policy.state.view import StateView

# These pass with time, or with a larger budget, and the job's price is wanted all the same.
_PASSING = (None, obstacles.CAP, obstacles.BUDGET, obstacles.TEAM_QUOTA)


class JobQuote(NamedTuple):
    """What a whole job should cost, in millionths of the currency."""

    billed: int
    """What it adds to a bill: rented nodes and transfers."""
    charged: int
    """What its team is charged for owned nodes."""
    rented_tasks: int
    if_all_rented: int | None
    task_seconds: float
    is_duration_known: bool


def quote(state: StateView, job: Submission, now: float) -> JobQuote:
    """Return the expected cost of the job if it were submitted now."""
    snapshot, request = Snapshot(state, now), first_request(state, job, now)
    selection = select(snapshot, request, thorough=True)
    homes = [candidate for candidate in selection.candidates if candidate.home]
    burst, tasks, work = _best_burst(selection), job.spec.task_count, request.work
    places = _rented_places(snapshot, request, burst) if burst else 0
    # What the budget can't pay for waits for home, if there is one.
    affordable = 0 if burst and homes and burst.obstacle is obstacles.BUDGET else places
    waits_until = now + _patience_s(snapshot, request)
    at_home, rented = _deal(snapshot, request, homes, affordable, waits_until)
    billed = charged = 0
    for home, count in zip(homes, at_home, strict=True):
        assert home.home
        needs = home.home.resources
        price = home_price(snapshot.config, home.pool, needs.gpus, needs.millicpus)
        charged += count * charge(price * request.nodes, work.seconds)
        billed += count and home.cost + (count - 1) * home.transfer.egress_cost
    all_rented = None
    if burst:
        billed += _rented_cost(request, burst, rented, places)
        all_rented = _rented_cost(request, burst, tasks, places)
    return JobQuote(billed, charged, rented, all_rented, work.seconds, work.known)


def _best_burst(selection: Selection) -> Candidate | None:
    if selection.choice and selection.choice.fit:
        return selection.choice
    usable = (other for other in selection.candidates if other.fit and other.obstacle in _PASSING)
    return min(usable, key=lambda other: (other.obstacle is not None, other.cost), default=None)


def _patience_s(snapshot: Snapshot, request: Request) -> float:
    """Return for how long a task would wait for home, and not be rented for."""
    lane, deadline = request.eligibility.lane, request.workload.job.spec.deadline
    limits = [lane.max_wait, (deadline or math.inf) - request.work.seconds]
    if weighing := weigh_request(snapshot, request):
        limits.append(weighing.latest - snapshot.now)
    return min(limits)


def _rented_places(snapshot: Snapshot, request: Request, burst: Candidate) -> int:
    """Return how many of the job's tasks the burst pool's cap lets run at once."""
    assert burst.fit
    pool, gpus = snapshot.config.burst_pool(burst.pool), burst.fit.offer.shape.gpus
    nodes = pool.max_gpus // gpus if gpus else pool.max_cpu_nodes
    at_once = max(nodes // request.nodes * burst.fit.per_node, 1)
    return min(at_once, _most_at_once(snapshot, request))


def _most_at_once(snapshot: Snapshot, request: Request) -> int:
    """Return how many tasks the job's `max_parallel` and its team's quota let run at once."""
    spec, team = request.workload.job.spec, snapshot.config.teams.get(request.team)
    most = min(spec.task_count, spec.max_parallel or spec.task_count)
    quota = team.most_gpus(may_borrow=request.scheduling_class.checkpoints) if team else None
    gpus = request.scheduling_class.least_gpus * request.nodes
    return max(min(most, quota // gpus), 1) if quota is not None and gpus else most


def _deal(
    snapshot: Snapshot,
    request: Request,
    homes: list[Candidate],
    rented_places: int,
    waits_until: float,
) -> tuple[list[int], int]:
    """Return how many tasks each home takes, and how many are rented."""
    now, seconds, tasks = snapshot.now, request.work.seconds, request.workload.job.spec.task_count
    owned = sorted(
        (free_at, index)
        for index, home in enumerate(homes)
        for free_at in _openings(snapshot, request, home)[:tasks]
    )
    rented = [now] * rented_places
    turns = [now] * _most_at_once(snapshot, request)
    at_home, rented_tasks = [0] * len(homes), 0
    for _ in range(tasks if owned or rented else 0):
        home_start = max(owned[0][0], turns[0]) if owned else math.inf
        rented_start = max(rented[0], turns[0]) if rented else math.inf
        if owned and home_start <= max(rented_start, waits_until):
            start = home_start
            at_home[owned[0][1]] += 1
            heapq.heapreplace(owned, (home_start + seconds, owned[0][1]))
        else:
            start, rented_tasks = rented_start, rented_tasks + 1
            heapq.heapreplace(rented, rented_start + seconds)
        heapq.heapreplace(turns, start + seconds)
    return at_home, rented_tasks


def _openings(snapshot: Snapshot, request: Request, candidate: Candidate) -> list[float]:
    """Return when each of a home's places for such a task should be free, the soonest first."""
    home, now = candidate.home, snapshot.now
    assert home
    free = 0
    for room in () if candidate.obstacle else snapshot.home_capacity(home).free.values():
        left = replace(
            home.shape,
            gpus=len(room.devices),
            millicpus=room.millicpus,
            memory=room.memory,
            disk=room.disk,
        )
        free += copies_per_node(home.resources, left)
    free = min(free // request.nodes, home.at_once)
    running = (other for other in snapshot.state.attempts.values() if other.pool == home.pool)
    ends = sorted(other.expected_end for other in running if other.expected_end > now)
    # Where nobody knows when a place frees up, what holds it is taken to be as long as this task.
    ends, busy = ends or [now + request.work.seconds], home.at_once - free
    return [now] * free + [ends[place * len(ends) // busy] for place in range(busy)]


def _rented_cost(request: Request, burst: Candidate, tasks: int, places: int) -> int:
    """Return the cost of this many tasks, which share nodes' boots and copies of their data."""
    assert burst.fit
    if not tasks:
        return 0
    fit, transfer = burst.fit, burst.transfer
    price = (fit.offer.price + fit.offer.disk_price) * request.nodes
    sharing = fit.per_node if burst.slots else min(fit.per_node, request.bursting)
    boot_s = 0 if burst.slots else fit.offer.boot_s
    # This is what a whole node costs for one round of tasks, with its restarts on spot.
    one_round = (burst.cost - burst.fixed_cost) * sharing - charge(price, boot_s + transfer.in_s)
    copies = sum(staging.cost for staging in transfer.stagings)
    one_start = charge(price, fit.offer.boot_s + transfer.in_s) + transfer.inputs_cost
    gangs = math.ceil(min(tasks, places) / fit.per_node)
    rounds = math.ceil(tasks / min(fit.per_node, places))
    return copies + gangs * one_start + rounds * max(one_round, 0) + tasks * transfer.egress_cost
