"""Keeping room, quota and cap for work that has waited its turn, so that none can starve it.

Later work may pass if it is expected to end before the room would open, or fits beside it.
"""

import math
from functools import partial

from burstlane.model.plan import Rent, Start
from burstlane.policy.scheduler.candidates import Candidate, Request
from burstlane.policy.scheduler.openings import LONGEST_HOLD_S, next_opening
from burstlane.policy.scheduler.selection import Selection
from burstlane.policy.scheduler.snapshot import Hold, Snapshot
from burstlane.policy.state.records import Attempt

HELD_BACK = frozenset(("held", "quota-kept", "cap-kept"))


def held_back(draft: Snapshot, ask: Request, weighing: Selection) -> bool:
    """The task had room, but for a hold. True if a shorter one might pass."""
    openings = [0.0]
    for it in weighing.candidates:
        if it.obstacle == "held" and it.pool in draft.holds:
            openings.append(draft.holds[it.pool][0])
            kept = (it.pool, draft.blockers[it.pool][2])
            if draft.state.fair and draft.state.kept_for.get(it.pool) != kept[1]:
                draft.plan.kept_for += (kept,)
        elif it.obstacle == "quota-kept":
            openings.append(draft.quota_holds[ask.demand.team].opens_at)
        elif it.obstacle == "cap-kept":
            openings.append(draft.cap_holds[it.pool].opens_at)
    return max(openings) > draft.now


def passed(draft: Snapshot, ask: Request, it: Candidate) -> None:
    """Work that will outlast a hold uses up what it had to spare."""
    rented = it.fit.offer.shape.gpus if it.fit else 0
    holds = (draft.quota_holds.get(ask.demand.team), draft.cap_holds.get(it.pool))
    for hold, gpus in zip(holds, (it.gpus_each, rented), strict=True):
        if hold and not (ask.work.known and it.expected_end <= hold.opens_at):
            hold.taken += gpus * ask.demand.nodes


def hold_for(draft: Snapshot, ask: Request, weighing: Selection) -> None:
    """The task has found no place."""
    if ask.route.homes and draft.now < weighing.patient_until:
        return
    full = next((it for it in weighing.candidates if it.home and it.obstacle == "full"), None)
    if full and full.home and full.pool not in draft.blockers:
        draft.blockers[full.pool] = (full.home, ask.demand.nodes, ask.task.id)
    for it in [full] if full else weighing.candidates:
        gpus = it.gpus_each * ask.demand.nodes
        if gpus < 2 or it.obstacle not in ("full", "team-quota", "cap"):
            continue  # A single GPU comes free all at once, and its turn is first.
        if it.fit and draft.funds.shortfall(ask.payer, it.rates, it.lump):
            continue
        name, team = ask.demand.team, draft.config.teams.get(ask.demand.team)
        if team and team.gpu_quota is not None and name not in draft.quota_holds:
            # Only what is on offer now, or the team's other work would wait for the lenders too.
            loan = min(team.borrow, draft.idle_quota(but=name)) if gpus > team.gpu_quota else 0
            room = team.gpu_quota + loan - gpus
            draft.quota_holds[name] = Hold(ask.task.id, partial(_quota, draft, ask, it, room))
        if it.fit and it.obstacle == "cap" and it.pool not in draft.cap_holds:
            cap = draft.config.pools[it.pool].max_gpus or 0
            room = cap - it.fit.offer.shape.gpus * ask.demand.nodes
            draft.cap_holds[it.pool] = Hold(ask.task.id, partial(_cap, draft, it.pool, room))
        return


def _quota(draft: Snapshot, ask: Request, it: Candidate, room: int) -> tuple[float, int]:
    state, name = draft.state, ask.demand.team
    ends = [(_end(draft, each), each.gpus) for each in draft.attempts_of(name)]
    ends += [
        (_planned_end(draft, each), len(each.slots) * len(each.slots[0].devices))
        for each in draft.plan.actions
        if isinstance(each, Start) and state.demand(state.tasks[each.task]).team == name
    ]
    opening = next_opening(draft, it.home, ask.demand.nodes) if it.home else None
    return _opening(draft, room, ends, opening[0] if opening else 0)


def _cap(draft: Snapshot, pool: str, room: int) -> tuple[float, int]:
    state = draft.state
    ends = [
        (max((_end(draft, each) for each in state.attempts_on[name].values()), default=0), gpus)
        for name, node in state.nodes.items()
        if node.offer.pool == pool and (gpus := node.offer.shape.gpus)
    ]
    starts = {each.task: each for each in draft.plan.actions if isinstance(each, Start)}
    ends += [
        (_planned_end(draft, starts[each.task]), each.offer.shape.gpus * len(each.nodes))
        for each in draft.plan.actions
        if isinstance(each, Rent) and each.offer.pool == pool
    ]
    return _opening(draft, room, ends, 0)


def _opening(
    draft: Snapshot, room: int, ends: list[tuple[float, int]], not_before: float
) -> tuple[float, int]:
    """`room` is what others may still hold when it starts. If that may be never, all may pass."""
    opens_at, held = not_before, sum(gpus for _, gpus in ends)
    for end, gpus in sorted(ends):
        if held <= room:
            break
        opens_at, held = max(opens_at, end), held - gpus
    if room < 0 or opens_at > draft.now + LONGEST_HOLD_S:
        return math.inf, 0
    # Work with no estimate may last, so it is not taken to end.
    return opens_at, room - sum(gpus for end, gpus in ends if end > opens_at or not end)


def _end(draft: Snapshot, attempt: Attempt) -> float:
    """0 if it could end at any moment."""
    if draft.state.demands[attempt.workload].kind == "service":
        return math.inf
    return attempt.expected_end if attempt.estimated and attempt.expected_end > draft.now else 0


def _planned_end(draft: Snapshot, start: Start) -> float:
    workload = draft.state.workloads[draft.state.tasks[start.task].workload]
    if workload.job.spec.kind == "service":
        return math.inf
    return start.expected_end if draft.state.duration(workload) else 0
