"""Holds nodes, quota and cap for work that has waited its turn, so that later work can't starve it.

Later work may still backfill: it starts if it should end before the hold is needed, or if it fits
beside the work that the hold is for.
"""

import math
from functools import partial

from burstlane.model.plan import Rent, Start
from burstlane.policy.eligibility.traits import traits_of
from burstlane.policy.scheduler import obstacles
from burstlane.policy.scheduler.openings import LONGEST_HOLD_S, next_opening
from burstlane.policy.scheduler.request import Candidate, Request
from burstlane.policy.scheduler.selection import Selection
from burstlane.policy.scheduler.snapshot import Hold, Snapshot
from burstlane.policy.state import topics
from burstlane.policy.state.records import Attempt


def hold_for(snapshot: Snapshot, request: Request, selection: Selection) -> None:
    """Hold what a task that found no place is waiting for, once its wait for home is over.

    Each pool, quota and cap is held only for the first task of the queue that needs it.
    """
    if request.eligibility.homes and snapshot.now < selection.waits_until:
        return
    candidates = selection.candidates
    for candidate in candidates:
        if candidate.home and candidate.obstacle is obstacles.FULL:
            held_for = (candidate.home, request.nodes, request.task.id)
            snapshot.held_for.setdefault(candidate.pool, held_for)
            candidates = [candidate]  # It waits for this home, so only that needs quota held.
            break
    for candidate in candidates:
        if _earns_a_hold(snapshot, request, candidate):
            _hold_quota(snapshot, request, candidate)
            _hold_cap(snapshot, request, candidate)
            return


def note_held_back(snapshot: Snapshot, request: Request, selection: Selection) -> bool:
    """Note that only a hold kept the task waiting, and return whether a shorter one might pass.

    Under fair share, the plan records whom the idle nodes are for, so that it keeps its turn.
    """
    state, openings = snapshot.state, [0.0]
    for candidate in selection.candidates:
        pool = candidate.pool
        if candidate.obstacle is obstacles.NODES_HELD and pool in snapshot.node_holds:
            openings.append(snapshot.node_holds[pool][0])
            _, _, task = snapshot.held_for[pool]
            if state.rules.fair_share and state.facts[topics.KEPT_FOR].get(pool) != task:
                snapshot.plan.kept_for += ((pool, task),)
        elif candidate.obstacle is obstacles.QUOTA_HELD:
            openings.append(snapshot.quota_holds[request.team].opens_at)
        elif candidate.obstacle is obstacles.CAP_HELD:
            openings.append(snapshot.cap_holds[pool].opens_at)
    return max(openings) > snapshot.now


def count_against_holds(snapshot: Snapshot, request: Request, choice: Candidate) -> None:
    """Take a started task's GPUs from what the holds have to spare, if it will outlast them."""
    rented_gpus = choice.fit.offer.shape.gpus if choice.fit else 0
    for hold, gpus in (
        (snapshot.quota_holds.get(request.team), choice.gpus_each),
        (snapshot.cap_holds.get(choice.pool), rented_gpus),
    ):
        if hold and not (request.work.known and choice.expected_end <= hold.opens_at):
            hold.taken += gpus * request.nodes


def _earns_a_hold(snapshot: Snapshot, request: Request, candidate: Candidate) -> bool:
    """Return whether holding quota or cap would bring the task's start on this candidate nearer."""
    # A single GPU comes free all at once, and the task is then first in turn for it.
    if candidate.gpus_each * request.nodes < 2 or not candidate.has_effect("earns-a-hold"):
        return False
    if not candidate.fit:
        return True
    return not snapshot.funds.shortfall(request.payer, candidate.rates, candidate.fixed_cost)


def _hold_quota(snapshot: Snapshot, request: Request, candidate: Candidate) -> None:
    """Hold the team's quota for the task, unless it has none or that is held already."""
    name, gpus = request.team, candidate.gpus_each * request.nodes
    team = snapshot.config.teams.get(name)
    if not team or team.gpu_quota is None or name in snapshot.quota_holds:
        return
    # Count only on what is lent now, or the team's other work would wait for the lenders too.
    loan = min(team.borrow, snapshot.idle_quota(except_team=name)) if gpus > team.gpu_quota else 0
    for_others = team.gpu_quota + loan - gpus
    opening = partial(_quota_opening, snapshot, request, candidate, for_others)
    snapshot.quota_holds[name] = Hold(request.task.id, opening)


def _hold_cap(snapshot: Snapshot, request: Request, candidate: Candidate) -> None:
    pool = candidate.pool
    if candidate.fit and candidate.obstacle is obstacles.CAP and pool not in snapshot.cap_holds:
        cap = snapshot.config.burst_pool(pool).max_gpus
        for_others = cap - candidate.fit.offer.shape.gpus * request.nodes
        opening = partial(_cap_opening, snapshot, pool, for_others)
        snapshot.cap_holds[pool] = Hold(request.task.id, opening)


def _quota_opening(
    snapshot: Snapshot, request: Request, candidate: Candidate, for_others: int
) -> tuple[float, int]:
    """Return when the team's quota, and home if it waits there, should let the task start."""
    state, team = snapshot.state, request.team
    ends = [(_end(snapshot, attempt), attempt.gpus) for attempt in snapshot.attempts_of(team)]
    ends += [
        (_planned_end(snapshot, action), len(action.slots) * len(action.slots[0].devices))
        for action in snapshot.plan.actions
        if isinstance(action, Start)
        and state.scheduling_class(state.tasks[action.task]).team == team
    ]
    at_home = next_opening(snapshot, candidate.home, request.nodes) if candidate.home else None
    return _opening(snapshot, for_others, ends, not_before=at_home[0] if at_home else 0)


def _cap_opening(snapshot: Snapshot, pool: str, for_others: int) -> tuple[float, int]:
    """Return when enough of the pool's nodes should have emptied to let the task start."""
    state, actions, ends = snapshot.state, snapshot.plan.actions, []
    for name, node in state.nodes.items():
        if node.offer.pool == pool and node.offer.shape.gpus:
            attempts = state.nodes.attempts_on[name].values()
            empty_at = max((_end(snapshot, attempt) for attempt in attempts), default=0)
            ends.append((empty_at, node.offer.shape.gpus))
    starts = {action.task: action for action in actions if isinstance(action, Start)}
    ends += [
        (_planned_end(snapshot, starts[action.task]), action.offer.shape.gpus * len(action.nodes))
        for action in actions
        if isinstance(action, Rent) and action.offer.pool == pool
    ]
    return _opening(snapshot, for_others, ends, not_before=0)


def _opening(
    snapshot: Snapshot, for_others: int, ends: list[tuple[float, int]], *, not_before: float
) -> tuple[float, int]:
    """Return when the waiting task can start, and how many GPUs will be to spare beside it.

    `ends` says when each piece of other work frees its GPUs, and `for_others` is how many they may
    still have when the task starts. If that may be never, the time is infinite, and all may pass.
    """
    opens_at, in_use = not_before, sum(gpus for _, gpus in ends)
    for end, gpus in sorted(ends):
        if in_use <= for_others:
            break
        opens_at, in_use = max(opens_at, end), in_use - gpus
    if for_others < 0 or opens_at > snapshot.now + LONGEST_HOLD_S:
        return math.inf, 0
    # Work with no estimate may last, so it is not taken to end.
    return opens_at, for_others - sum(gpus for end, gpus in ends if end > opens_at or not end)


def _end(snapshot: Snapshot, attempt: Attempt) -> float:
    """Return when the attempt should end, or 0 if it could end at any moment."""
    if snapshot.state.workloads.scheduling_classes[attempt.workload].traits.never_ends:
        return math.inf
    return attempt.expected_end if attempt.estimated and attempt.expected_end > snapshot.now else 0


def _planned_end(snapshot: Snapshot, start: Start) -> float:
    """Return when a task that this plan starts should end, or 0 if there is no estimate."""
    workload = snapshot.state.workloads[snapshot.state.tasks[start.task].workload]
    if traits_of(workload.job.spec).never_ends:
        return math.inf
    return start.expected_end if snapshot.state.duration(workload) else 0
