"""Puts a task's real options before the deadline policy, and warns of deadlines in doubt."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from burstlane.economics.interruptions import best_interval
from burstlane.model.config.config import Config
from burstlane.model.fleet import Offer
from burstlane.model.units import HOUR
from burstlane.policy.eligibility.pools import Eligibility, OfferFit
from burstlane.policy.eligibility.scheduling_class import SchedulingClass
from burstlane.policy.money.estimates import checkpoint_egress, transfer_to, work_left
from burstlane.policy.money.learning import boot_time, market_of, zone_of
from burstlane.policy.scheduler.candidates import Candidate, Request
from burstlane.policy.scheduler.openings import soonest_opening
from burstlane.policy.scheduler.snapshot import Snapshot
from burstlane.policy.spot.deadline import Situation, SpotOption, choose
from burstlane.policy.spot.table import STEP_H
from burstlane.policy.state.records import Attempt

# Spot with one of these obstacles may open up, so it can be worth waiting for.
_PASSING = (None, "set-aside", "cap", "cap-kept", "team-quota", "quota-kept")

TOO_LITTLE_TIME = "It is expected to miss its deadline: more work is left than time."
_OVER_BUDGET = (
    "Its deadline is not assured: the team's budget does not cover finishing on on-demand. "
    "Raise the budget, or allow more time."
)
_KEPT_HOME = {
    "residency": "It is expected to miss its deadline: home is busy and its tier keeps it there.",
    None: "It is expected to miss its deadline: home is busy and it can't burst. See `why`.",
}
_NO_NODES = "It is expected to miss its deadline: no node can be had in time. See `why`."


def choose_burst(
    draft: Snapshot, ask: Request, bursts: Sequence[Candidate], running: Attempt | None = None
) -> tuple[Candidate | None, str]:
    """The place that the task should have, or None to wait, and why. It may be `running`'s own."""
    here = draft.state.nodes[running.slots[0].node].offer.key if running else None
    options, places = {}, []
    for it in bursts:
        if it.fit and (it.fit.offer.key == here or it.market != "spot" or it.obstacle in _PASSING):
            options[it.fit.offer.key] = it
            places.append(_place(draft, ask, it, it.fit.offer, it.fit.per_node, here))
    scale, times = ask.route.time_scale, timing(draft, ask)
    at_risk = unsaved = at_risk_s(draft, ask)
    if running and running.checkpointed_at:
        unsaved = draft.now - running.checkpointed_at
    situation = Situation(
        now=draft.now * scale,
        work_s=times.work_s * scale,
        time_left_s=times.time_left_s * scale,
        changeover_s=times.changeover_s * scale,
        poll_s=poll_s(draft, ask) * scale,
        at_risk_s=at_risk * scale,
        unsaved_s=unsaved * scale,
        running=here,
        time_scale=scale,
    )
    choice = choose(situation, places)
    if choice.place is None:
        steady = options[here] if here else _last_resort(bursts)
        # The others may go first, but only while it could wait for them all and still be in time.
        rivals_s = rivals_need_s(draft, ask, steady.fit) if steady and steady.fit else 0
        if rivals_s and rivals_s > times.spare_s - poll_s(draft, ask):
            return steady, "Other work needs the same cap or quota, so it does not wait for spot."
        return None, choice.reason
    chosen = options[choice.place.name]
    if not running and not chosen.is_at_hand:
        # A node that is up already needs no boot, and can't be refused.
        ready = (it for it in bursts if it.slots and not it.obstacle and it.market == chosen.market)
        chosen = min(ready, key=lambda it: it.cost, default=chosen)
    return chosen, choice.reason


def _place(
    draft: Snapshot, ask: Request, it: Candidate, offer: Offer, per_node: int, here: str | None
) -> SpotOption:
    return SpotOption(
        name=offer.key,
        market=offer.market,
        price=offer.price * ask.demand.nodes / min(per_node, ask.bursting),
        egress=it.transfer.cost + checkpoint_egress(draft.config, ask.workload, ask.task, it.pool),
        region=offer.pool,
        belief=market_of(draft.state, offer.pool).belief(zone_of(offer), draft.now),
        refused=it.obstacle is not None and offer.key != here,
    )


def hold_last_resort(draft: Snapshot, ask: Request, candidates: Sequence[Candidate]) -> None:
    """While a task waits for spot, work behind it may not spend the money that it needs."""
    if it := _last_resort(candidates):
        draft.funds.take(ask.payer, it.rates, it.lump)


def _last_resort(candidates: Sequence[Candidate]) -> Candidate | None:
    steady = (it for it in candidates if it.market == "on-demand" and it.obstacle is None)
    return min(steady, key=lambda it: it.cost, default=None)


def doubt(
    draft: Snapshot, ask: Request, candidates: Sequence[Candidate], choice: Candidate | None
) -> str | None:
    """Why the deadline of a task in the queue may not be met. Margins play no part in this."""
    if not ask.work.known:
        return None
    work_s = ask.work.seconds * waves(draft, ask, at_home=True)
    start_by = deadline_of(ask) - work_s
    draft.wake(math.nextafter(start_by, math.inf))
    at_home = choice is not None and choice.home is not None
    steady = [it.obstacle for it in candidates if it.market == "on-demand"]
    if not at_home and "budget" in steady and None not in steady:
        return _OVER_BUDGET
    if choice:
        return TOO_LITTLE_TIME if draft.now > start_by else None
    if ask.route.fits:
        return _NO_NODES if draft.now > start_by else None
    if max(soonest_opening(draft, ask.route.homes, ask.demand.nodes), draft.now) <= start_by:
        return None
    tiered = any(option.reason == "residency" for option in ask.route.refusals)
    return _KEPT_HOME["residency" if tiered else None]


# How much time a task has before its deadline, and the margins that it is planned with.

# A start may be this much slower than the slowest seen lately.
_BOOT_MARGIN, _START_MARGIN_S = 0.5, 5.0
# A task is looked at once in each step of the policy's table, or this often before its deadline.
_LOOKS_A_DEADLINE = 50
_LEAST_POLL_S = 0.1


class Timing(NamedTuple):
    """Real seconds."""

    work_s: float  # with the margin for error
    changeover_s: float
    time_left_s: float  # less the margin for a slow start, and what its other tasks need

    @property
    def spare_s(self) -> float:
        return self.time_left_s - self.work_s - self.changeover_s


def deadline_of(ask: Request) -> float:
    job = ask.workload.job
    return job.submitted_at + (job.spec.deadline or math.inf)


def timing(draft: Snapshot, ask: Request) -> Timing:
    """For a task that could be rented for. It has to hold in the slowest of its pools."""
    work_s = ask.work.seconds + ask.work.margin_s
    boot_s = max(boot_time(draft.state, fit.offer) for fit in ask.route.fits)
    pools = {fit.offer.pool for fit in ask.route.fits}
    transfers = [transfer_to(draft.state, ask.demand, ask.route, pool) for pool in pools]
    changeover_s = boot_s + max(it.in_s for it in transfers) + restart_s(ask)
    kept_s = _BOOT_MARGIN * boot_s + _START_MARGIN_S + max(it.out_s for it in transfers)
    if (later_waves := waves(draft, ask, at_home=False) - 1) > 0:
        whole_s = draft.state.duration(ask.workload) or ask.work.seconds
        kept_s += later_waves * (whole_s + ask.work.margin_s + _START_MARGIN_S)
    return Timing(work_s, changeover_s, deadline_of(ask) - draft.now - kept_s)


def restart_s(ask: Request) -> float:
    """Saving a checkpoint and loading it again. What is only assumed shrinks with played time."""
    if not ask.demand.checkpoints:
        return 0.0
    scale = ask.route.time_scale
    return (ask.workload.checkpoint_stall_s or ask.work.stall_s / scale) + ask.work.reload_s / scale


def at_risk_s(draft: Snapshot, ask: Request) -> float:
    """The most work that a reclaim without notice can undo."""
    interval = ask.demand.checkpoint
    if interval == "auto":
        pools = {fit.offer.pool for fit in ask.route.fits}
        rate = min(draft.config.pools[pool].interruption_rate for pool in pools)
        interval = best_interval(rate * ask.demand.nodes, ask.work.stall_s)
    if isinstance(interval, str):
        return ask.work.seconds
    return min(max(interval, ask.task.longest_unsaved_s), ask.work.seconds)


def waves(draft: Snapshot, ask: Request, *, at_home: bool) -> int:
    """How many rounds the workload's unfinished tasks take, with every cap to themselves."""
    tasks = ask.workload.job.spec.task_count - sum(ask.workload.ended_tasks.values())
    return rounds(draft.config, ask.demand, ask.route, tasks, at_home=at_home)


def rounds(
    config: Config, demand: SchedulingClass, route: Eligibility, tasks: int, *, at_home: bool
) -> int:
    if tasks <= 1:
        return 1
    by_pool: dict[str, int] = {}
    for fit in route.fits:
        pool, gpus = config.pools[fit.offer.pool], fit.offer.shape.gpus
        nodes = (pool.max_gpus or 0) // gpus if gpus else pool.max_cpu_nodes
        at_once = nodes // demand.nodes * fit.per_node
        by_pool[fit.offer.pool] = max(by_pool.get(fit.offer.pool, 0), at_once)
    at_once = sum(by_pool.values()) + at_home * sum(home.at_once for home in route.homes)
    team = config.teams.get(demand.team)
    if team and team.gpu_quota and (gpus := min(it.number for it in demand.gpus) * demand.nodes):
        at_once = min(at_once, team.gpu_quota // gpus)
    return math.ceil(tasks / max(at_once, 1))


def poll_s(draft: Snapshot, ask: Request) -> float:
    """How soon to look at the task again."""
    often_s = (ask.workload.job.spec.deadline or math.inf) / _LOOKS_A_DEADLINE
    return max(min(STEP_H * HOUR / ask.route.time_scale, often_s), _LEAST_POLL_S)


# Whether a task may idle for spot while other work in the queue needs the same cap or quota.


class _Claim(NamedTuple):
    """On a cap or a quota: the share of it that is in use, and the share that one task takes."""

    limit: tuple[str, str]
    in_use: float
    share: float


def rivals_need_s(draft: Snapshot, ask: Request, fit: OfferFit) -> float:
    """How long the other queued work would fill a limit that can't hold everybody at once."""
    if not draft.crowds:
        _tally_queue(draft)
    need_s = 0.0
    for limit, in_use, _ in _claims(draft, ask.demand, fit):
        crowd = draft.crowds.get(limit, {})
        if in_use + sum(share for share, _ in crowd.values()) > 1 + 1e-9:
            others = [it for name, it in crowd.items() if name != ask.task.workload]
            # Side by side where they fit, but never quicker than the longest of them.
            together_s = sum(share * seconds for share, seconds in others)
            need_s = max(need_s, together_s, *(seconds for _, seconds in others))
    return need_s


def _tally_queue(draft: Snapshot) -> None:
    state = draft.state
    for line in state.queue.lines.values():
        smallest = {
            it.offer.pool: it for it in sorted(line.route.fits, key=lambda it: -it.per_node)
        }
        claims = {
            it.limit: it for fit in smallest.values() for it in _claims(draft, line.demand, fit)
        }
        for place in line.places if claims else ():
            task = state.tasks[place.task]
            work = work_left(state, state.workloads[task.workload], task)
            seconds = work.seconds + work.margin_s if work.known else math.inf
            for limit, _, share in claims.values():
                crowd = draft.crowds.setdefault(limit, {})
                crowd[task.workload] = (crowd.get(task.workload, (0, 0))[0] + share, seconds)


def _claims(draft: Snapshot, demand: SchedulingClass, fit: OfferFit) -> Iterator[_Claim]:
    name, gpus = fit.offer.pool, fit.offer.shape.gpus
    pool, state = draft.config.pools[name], draft.state
    if gpus and pool.max_gpus:
        share = demand.nodes * gpus / pool.max_gpus
        yield _Claim(("gpus", name), state.rented_gpus[name] / pool.max_gpus, share)
    elif not gpus and pool.max_cpu_nodes:
        in_use = state.rented_cpu_nodes[name] / pool.max_cpu_nodes
        yield _Claim(("cpu nodes", name), in_use, demand.nodes / pool.max_cpu_nodes)
    team = draft.config.teams.get(demand.team)
    if gpus and team and (most := team.most_gpus(may_borrow=demand.checkpoints)):
        share = demand.nodes * fit.resources.gpus / most
        yield _Claim(("quota", demand.team), state.team_gpus[demand.team] / most, share)
