"""Plans for a task's deadline: how much time it has, where it should run, and when to warn.

The choice between spot, on-demand and waiting is made by `spot.deadline`. This module describes
the task's real candidates to it, and keeps the task from waiting where that would be unsafe.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from burstlane.economics.interruptions import best_interval
from burstlane.model.config.config import Config
from burstlane.model.units import HOUR
from burstlane.policy.eligibility.pools import Eligibility, OfferFit
from burstlane.policy.eligibility.scheduling_class import SchedulingClass
from burstlane.policy.money.estimates import checkpoint_egress, transfer_to, work_left
from burstlane.policy.money.node_statistics import boot_time, zone_of
from burstlane.policy.scheduler import obstacles
from burstlane.policy.scheduler.openings import soonest_opening
from burstlane.policy.scheduler.request import Candidate, Request
from burstlane.policy.scheduler.snapshot import Snapshot
from burstlane.policy.spot.deadline import Situation, SpotOption, choose
from burstlane.policy.spot.table import STEP_H
from burstlane.policy.state.records import Attempt

# A start may be this much slower than the slowest seen lately.
_BOOT_MARGIN, _START_MARGIN_S = 0.5, 5.0
# A task is looked at once in each step of the policy's table, or this often before its deadline.
_LOOKS_A_DEADLINE = 50
_LEAST_POLL_S = 0.1

TOO_LITTLE_TIME = "It is expected to miss its deadline: more work is left than time."
_OVER_BUDGET = (
    "Its deadline is not assured: the team's budget does not cover finishing on on-demand. "
    "Raise the budget, or allow more time."
)
_KEPT_HOME_BY_TIER = (
    "It is expected to miss its deadline: home is busy and its tier keeps it there."
)
_KEPT_HOME = "It is expected to miss its deadline: home is busy and it can't burst. See `why`."
_NO_NODES = "It is expected to miss its deadline: no node can be had in time. See `why`."


# How much time a task has.


class Timing(NamedTuple):
    """The times that a deadline is planned with, in real seconds."""

    work_s: float
    """The work that is left, with a margin for error."""
    changeover_s: float
    """How long it takes from asking for a node to making progress on it."""
    time_left_s: float
    """The time until the deadline, less a margin for a slow start and what later tasks need."""

    @property
    def spare_s(self) -> float:
        """Return how long the task could stay idle and still finish on on-demand."""
        return self.time_left_s - self.work_s - self.changeover_s


def timing(snapshot: Snapshot, request: Request) -> Timing:
    """Return the timing of a task that is eligible for an offer. It holds in its slowest pool."""
    state, eligibility, work = snapshot.state, request.eligibility, request.work
    boot_s = max(boot_time(state, fit.offer) for fit in eligibility.fits)
    pools = {fit.offer.pool for fit in eligibility.fits}
    transfers = [transfer_to(state, request.scheduling_class, eligibility, pool) for pool in pools]
    copy_in_s = max(transfer.in_s for transfer in transfers)
    copy_out_s = max(transfer.out_s for transfer in transfers)
    kept_s = _BOOT_MARGIN * boot_s + _START_MARGIN_S + copy_out_s
    if (later_rounds := _rounds_left(snapshot, request, at_home=False) - 1) > 0:
        whole_s = state.duration(request.workload) or work.seconds
        kept_s += later_rounds * (whole_s + work.margin_s + _START_MARGIN_S)
    return Timing(
        work_s=work.seconds + work.margin_s,
        changeover_s=boot_s + copy_in_s + restart_s(request),
        time_left_s=request.deadline_at - snapshot.now - kept_s,
    )


def restart_s(request: Request) -> float:
    """Return how long it takes to save a checkpoint and load it again.

    In a sandbox that plays time faster, the parts that are assumed and not measured shrink too.
    """
    if not request.scheduling_class.checkpoints:
        return 0.0
    scale, work = request.eligibility.time_scale, request.work
    return (request.workload.checkpoint_stall_s or work.stall_s / scale) + work.reload_s / scale


def at_risk_s(snapshot: Snapshot, request: Request) -> float:
    """Return the most work that a reclaim without notice can undo."""
    interval = request.scheduling_class.checkpoint
    if interval == "auto":
        pools = {fit.offer.pool for fit in request.eligibility.fits}
        rate = min(snapshot.config.burst_pool(pool).interruption_rate for pool in pools)
        interval = best_interval(rate * request.nodes, request.work.stall_s)
    if isinstance(interval, str):  # It does not checkpoint at intervals.
        return request.work.seconds
    return min(max(interval, request.task.longest_unsaved_s), request.work.seconds)


def poll_s(request: Request) -> float:
    """Return how soon the task should be looked at again."""
    often_s = (request.workload.job.spec.deadline or math.inf) / _LOOKS_A_DEADLINE
    return max(min(STEP_H * HOUR / request.eligibility.time_scale, often_s), _LEAST_POLL_S)


def rounds(
    config: Config,
    scheduling_class: SchedulingClass,
    eligibility: Eligibility,
    tasks: int,
    *,
    at_home: bool,
) -> int:
    """Return in how many rounds this many tasks can run, if they have every cap to themselves.

    With `at_home`, the owned pools count as well as the rented ones.
    """
    if tasks <= 1:
        return 1
    by_pool: dict[str, int] = {}
    for fit in eligibility.fits:
        pool, gpus = config.burst_pool(fit.offer.pool), fit.offer.shape.gpus
        nodes = pool.max_gpus // gpus if gpus else pool.max_cpu_nodes
        at_once = nodes // scheduling_class.nodes * fit.per_node
        by_pool[fit.offer.pool] = max(by_pool.get(fit.offer.pool, 0), at_once)
    at_once = sum(by_pool.values()) + at_home * sum(home.at_once for home in eligibility.homes)
    team = config.teams.get(scheduling_class.team)
    if team and team.gpu_quota and (gpus := scheduling_class.least_gpus * scheduling_class.nodes):
        at_once = min(at_once, team.gpu_quota // gpus)
    return math.ceil(tasks / max(at_once, 1))


def _rounds_left(snapshot: Snapshot, request: Request, *, at_home: bool) -> int:
    workload = request.workload
    tasks = workload.job.spec.task_count - sum(workload.ended_tasks.values())
    count = rounds(
        snapshot.config, request.scheduling_class, request.eligibility, tasks, at_home=at_home
    )
    return max(count, math.ceil(tasks / (workload.job.spec.max_parallel or math.inf)))


# Where it should run.


def choose_for_deadline(
    snapshot: Snapshot,
    request: Request,
    bursts: Sequence[Candidate],
    running: Attempt | None = None,
) -> tuple[Candidate | None, str]:
    """Return the candidate that the task should have, or None to wait, and the reason in words.

    If the task is `running`, the answer may be the candidate for the offer that it is on.
    """
    # 1. Describe the candidates. Refused spot is kept if it may open up, and so be worth a wait.
    current = snapshot.state.nodes[running.slots[0].node].offer.key if running else None
    by_offer, options = {}, []
    for burst in bursts:
        may_open = burst.market != "spot" or not burst.obstacle or burst.has_effect("transient")
        if burst.fit and (may_open or burst.fit.offer.key == current):
            by_offer[burst.fit.offer.key] = burst
            options.append(_spot_option(snapshot, request, burst, burst.fit, current))

    # 2. Ask the deadline policy.
    times = timing(snapshot, request)
    choice = choose(_situation(snapshot, request, times, running, current), options)

    # 3. It may let other work go first only while it could wait for all of that and be in time.
    if choice.place is None:
        safe = by_offer[current] if current else _last_resort(bursts)
        rivals_s = _time_rivals_need(snapshot, request, safe.fit) if safe and safe.fit else 0
        if rivals_s and rivals_s > times.spare_s - poll_s(request):
            return safe, "Other work needs the same cap or quota, so it does not wait for spot."
        return None, choice.reason

    # 4. Prefer a node of that market that is up already: it needs no boot, and can't be refused.
    chosen = by_offer[choice.place.name]
    if not running and not chosen.is_at_hand:
        already_up = (
            burst
            for burst in bursts
            if burst.slots and not burst.obstacle and burst.market == chosen.market
        )
        chosen = min(already_up, key=lambda burst: burst.cost, default=chosen)
    return chosen, choice.reason


def _situation(
    snapshot: Snapshot,
    request: Request,
    times: Timing,
    running: Attempt | None,
    current: str | None,
) -> Situation:
    """Describe the task's times on the market's clock, which a sandbox may play faster."""
    scale = request.eligibility.time_scale
    at_risk = unsaved = at_risk_s(snapshot, request)
    if running and running.checkpointed_at:
        unsaved = snapshot.now - running.checkpointed_at
    return Situation(
        now=snapshot.now * scale,
        work_s=times.work_s * scale,
        time_left_s=times.time_left_s * scale,
        changeover_s=times.changeover_s * scale,
        poll_s=poll_s(request) * scale,
        at_risk_s=at_risk * scale,
        unsaved_s=unsaved * scale,
        running=current,
        time_scale=scale,
    )


def _spot_option(
    snapshot: Snapshot, request: Request, burst: Candidate, fit: OfferFit, current: str | None
) -> SpotOption:
    """Describe a candidate to the deadline policy. `current` is the offer that the task is on."""
    offer = fit.offer
    fetch = checkpoint_egress(snapshot.config, request.workload, request.task, burst.pool)
    return SpotOption(
        name=offer.key,
        market=offer.market,
        price=offer.price * request.nodes / min(fit.per_node, request.bursting),
        egress=burst.transfer.cost + fetch,
        region=offer.pool,
        belief=snapshot.state.spot.market(offer.pool).belief(zone_of(offer), snapshot.now),
        refused=burst.obstacle is not None and offer.key != current,
    )


def reserve_last_resort(
    snapshot: Snapshot, request: Request, candidates: Sequence[Candidate]
) -> None:
    """Keep later work from spending what a task that waits for spot would need on on-demand."""
    if last_resort := _last_resort(candidates):
        snapshot.funds.reserve(request.payer, last_resort.rates, last_resort.fixed_cost)


def _last_resort(candidates: Sequence[Candidate]) -> Candidate | None:
    """Return the cheapest on-demand candidate that is not refused."""
    on_demand = (
        candidate
        for candidate in candidates
        if candidate.market == "on-demand" and candidate.obstacle is None
    )
    return min(on_demand, key=lambda candidate: candidate.cost, default=None)


# When to warn.


def deadline_warning(
    snapshot: Snapshot, request: Request, candidates: Sequence[Candidate], choice: Candidate | None
) -> str | None:
    """Return why a queued task may miss its deadline, or None. Margins play no part in this."""
    if not request.work.known:
        return None
    eligibility = request.eligibility
    work_s = request.work.seconds * _rounds_left(snapshot, request, at_home=True)
    start_by = request.deadline_at - work_s
    snapshot.wake(math.nextafter(start_by, math.inf))

    goes_home = choice is not None and choice.home is not None
    on_demand = [candidate.obstacle for candidate in candidates if candidate.market == "on-demand"]
    if not goes_home and obstacles.BUDGET in on_demand and None not in on_demand:
        return _OVER_BUDGET
    if choice:
        return TOO_LITTLE_TIME if snapshot.now > start_by else None
    if eligibility.fits:
        return _NO_NODES if snapshot.now > start_by else None
    if max(soonest_opening(snapshot, eligibility.homes, request.nodes), snapshot.now) <= start_by:
        return None
    return _KEPT_HOME_BY_TIER if eligibility.is_limited_by_tier else _KEPT_HOME


# Whether it may wait for spot while other queued work needs the same cap or quota.


class _LimitShare(NamedTuple):
    """How much of one cap or quota is in use, and how much of it one task takes, both as shares."""

    limit: tuple[str, str]
    in_use: float
    share: float


def _time_rivals_need(snapshot: Snapshot, request: Request, fit: OfferFit) -> float:
    """Return how long other queued work would fill a limit that can't hold everybody at once."""
    if not snapshot.queued_shares:
        _tally_queued_shares(snapshot)
    need_s = 0.0
    for limit, in_use, _ in _limit_shares(snapshot, request.scheduling_class, fit):
        queued = snapshot.queued_shares.get(limit, {})
        if in_use + sum(share for share, _ in queued.values()) > 1 + 1e-9:
            rivals = [rival for name, rival in queued.items() if name != request.task.workload]
            # They run side by side where they fit, but never quicker than the longest of them.
            together_s = sum(share * seconds for share, seconds in rivals)
            need_s = max(need_s, together_s, *(seconds for _, seconds in rivals))
    return need_s


def _tally_queued_shares(snapshot: Snapshot) -> None:
    """Fill in each queued workload's share of every cap and quota, and the length of its tasks."""
    state = snapshot.state
    for sub_queue in state.queue.sub_queues.values():
        largest_first = sorted(sub_queue.eligibility.fits, key=lambda fit: -fit.per_node)
        smallest_by_pool = {fit.offer.pool: fit for fit in largest_first}
        shares = {
            limit: share
            for fit in smallest_by_pool.values()
            for limit, _, share in _limit_shares(snapshot, sub_queue.scheduling_class, fit)
        }
        for entry in sub_queue.entries if shares else ():
            task = state.tasks[entry.task]
            work = work_left(state, state.workloads[task.workload], task)
            seconds = work.seconds + work.margin_s if work.known else math.inf
            for limit, share in shares.items():
                queued = snapshot.queued_shares.setdefault(limit, {})
                queued[task.workload] = (queued.get(task.workload, (0, 0))[0] + share, seconds)


def _limit_shares(
    snapshot: Snapshot, scheduling_class: SchedulingClass, fit: OfferFit
) -> Iterator[_LimitShare]:
    """Yield the pool's cap and the team's quota, as one task on this offer would draw on them."""
    name, gpus, nodes = fit.offer.pool, fit.offer.shape.gpus, scheduling_class.nodes
    pool, state = snapshot.config.burst_pool(name), snapshot.state
    if gpus and pool.max_gpus:
        in_use = state.nodes.gpus_by_pool[name] / pool.max_gpus
        yield _LimitShare(("gpus", name), in_use, nodes * gpus / pool.max_gpus)
    elif not gpus and pool.max_cpu_nodes:
        in_use = state.nodes.cpu_nodes_by_pool[name] / pool.max_cpu_nodes
        yield _LimitShare(("cpu nodes", name), in_use, nodes / pool.max_cpu_nodes)
    team = snapshot.config.teams.get(scheduling_class.team)
    if gpus and team and (most := team.most_gpus(may_borrow=scheduling_class.checkpoints)):
        in_use = state.attempts.gpus_by_team[scheduling_class.team] / most
        yield _LimitShare(
            ("quota", scheduling_class.team), in_use, nodes * fit.resources.gpus / most
        )
