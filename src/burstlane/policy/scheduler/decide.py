"""`decide(state, now)`: what to start, stop, rent and release. It changes nothing itself."""

import math
from bisect import bisect_right
from collections.abc import Container, Sequence

from burstlane.model.calendar import month_of
from burstlane.model.plan import Plan, Start, Stop, Waiting
from burstlane.model.reasons import Decision
from burstlane.policy.eligibility.payers import EVERYONE
from burstlane.policy.money.estimates import RemainingWork, work_left
from burstlane.policy.scheduler.backfill import HELD_BACK, held_back, hold_for, passed
from burstlane.policy.scheduler.candidates import Request, home_candidates
from burstlane.policy.scheduler.cluster_queues import give_up_on_overdue, hand_out_tickets
from burstlane.policy.scheduler.deadlines import hold_last_resort
from burstlane.policy.scheduler.explain import explain
from burstlane.policy.scheduler.leases import review_busy_nodes
from burstlane.policy.scheduler.lowered_caps import shed_nodes_over_caps
from burstlane.policy.scheduler.migration import come_home, review_attempts
from burstlane.policy.scheduler.preemption import clear_the_way, note_wants, recall_loans
from burstlane.policy.scheduler.queue_order import Head, may_fit_at_home, still_waits, turns
from burstlane.policy.scheduler.selection import Selection, place, select
from burstlane.policy.scheduler.snapshot import Snapshot
from burstlane.policy.state.cluster_state import ClusterState
from burstlane.policy.state.queue import QueueEntry, SubQueue

# Obstacles that a shorter or longer task in the same line might not meet, and how far to look.
_DEPENDS_ON_LENGTH = {"budget", "unprotected", "slow-transfer"}
_LOOK_AHEAD = 64
_LAST = 2**62


def decide(state: ClusterState, now: float, *, explained: bool = True) -> Plan:
    """A replay that shows nobody the reasons can save the time with `explained=False`.

    Apply the plan, and decide again while `state.settled_until` is None.
    """
    if state.settled_until is not None and now < state.settled_until:
        return Plan(now, wake_at=state.settled_until if state.settled_until < math.inf else None)
    draft = Snapshot(state, now)
    for name in sorted(state.doomed):
        attempt = state.attempts[name]
        grace_s = state.workloads[attempt.workload].job.spec.grace
        draft.plan.actions.append(Stop(name, attempt.stop_reason or "cancelled", grace_s))
    review_busy_nodes(draft)
    if state.nodes:
        shed_nodes_over_caps(draft)
    blocked = _place_queue(draft, explained) if state.queue.lines else []
    if state.lending:
        recall_loans(draft)
    if state.shared:
        hand_out_tickets(draft, _ask)
        give_up_on_overdue(draft)
    if state.homeward and not draft.released:
        _take_home_instead(draft, explained)
    if state.away and not draft.released:
        come_home(draft, explained)
    if state.attempt_reviews and state.attempt_reviews[0][0] <= now:
        review_attempts(draft, explained)
    if state.idle_nodes:
        _release_idle_nodes(draft, blocked)
    if explained:
        for line, position, ask, weighing in blocked:
            _explain_line(draft, line, position, ask, weighing)
    for _, at in draft.plan.reviews:
        draft.wake(at)
    if state.attempt_reviews:
        draft.wake(next((at for at, _ in state.attempt_reviews if at > now), now))
    return draft.plan


_Blocked = tuple[SubQueue, int, Request, Selection]


def _place_queue(draft: Snapshot, explained: bool) -> list[_Blocked]:
    """Visit the lines' heads in turn. Returns where each line came to a halt."""
    first = [(line.places[0], 0, line) for line in draft.state.queue.lines.values()]
    if not draft.state.lending:
        return list(_visit(draft, first, explained, ()).values())
    draft.borrowing = False
    blocked = _visit(draft, first, explained, ())
    draft.borrowing, borrowers = True, []
    for _, _, ask, weighing in blocked.values():
        note_wants(draft, ask, weighing)
    if not any(_could_borrow(draft, ask, weighing) for _, _, ask, weighing in blocked.values()):
        return list(blocked.values())
    for key, (line, position, ask, weighing) in list(blocked.items()):
        team = draft.config.teams.get(name := ask.demand.team)
        if team and team.borrow and any(it.obstacle == "team-quota" for it in weighing.candidates):
            if name in draft.quota_holds and draft.quota_holds[name].task == ask.task.id:
                del draft.quota_holds[name]
            borrowers.append((line.places[position], position, line))
            del blocked[key]
    started = {it.task for it in draft.plan.actions if isinstance(it, Start)}
    return list((blocked | _visit(draft, borrowers, explained, started)).values())


def _could_borrow(draft: Snapshot, ask: Request, weighing: Selection) -> bool:
    over_quota = {it.gpus_each for it in weighing.candidates if it.obstacle == "team-quota"}
    return any(draft.within_quota(ask.demand, gpus, ask.own_gpus) for gpus in over_quota)


def _visit(
    draft: Snapshot, first: list[Head], explained: bool, started: Container[str]
) -> dict[int, _Blocked]:
    heads, pop, push = turns(draft, first)
    blocked: dict[int, _Blocked] = {}
    refused: dict[int, list[RemainingWork | None]] = {}  # by line
    while heads:
        head, position, line = pop(heads)
        if not explained and still_waits(draft, line, position):
            continue
        following = position + 1
        if refused and _is_like_one_refused(draft, head, refused.get(id(line), ())):
            refused[id(line)].append(None)
            if len(refused[id(line)]) > _LOOK_AHEAD:
                continue
            following = bisect_right(line.places, head._replace(position=_LAST))
        elif head.task not in started:
            ask = _ask(draft, line, position)
            weighing = select(draft, ask, thorough=explained)
            if ask.demand.baseline or not draft.borrowing:
                clear_the_way(draft, ask, weighing)
            if weighing.choice:
                decision = explain(draft, ask, weighing, acted_on=True) if explained else None
                place(draft, ask, weighing.choice, decision)
                if draft.quota_holds or draft.cap_holds:
                    passed(draft, ask, weighing.choice)
            else:
                blocked.setdefault(id(line), (line, position, ask, weighing))
                plain = not (weighing.clearing or ask.task.attempts or line.has_deadline)
                refused.setdefault(id(line), []).append(ask.work if plain else None)
                if not _wait(draft, ask, weighing) or len(refused[id(line)]) > _LOOK_AHEAD:
                    continue
                if not weighing.clearing:
                    # The rest of this workload is about as long, so go on to the next one.
                    following = bisect_right(line.places, head._replace(position=_LAST))
        if following < len(line.places):
            push(heads, (line.places[following], following, line))
    return blocked


def _is_like_one_refused(
    draft: Snapshot, place: QueueEntry, refused: Sequence[RemainingWork | None]
) -> bool:
    state = draft.state
    if not refused or (task := state.tasks[place.task]).attempts:
        return False
    return work_left(state, state.workloads[task.workload], task) in refused


def _wait(draft: Snapshot, ask: Request, weighing: Selection) -> bool:
    """Keeps what the task will need. True if those behind it in its line might fare better."""
    if weighing.clearing:
        return True
    hold_for(draft, ask, weighing)
    if weighing.reason:
        hold_last_resort(draft, ask, weighing.candidates)
    obstacles = {it.obstacle for it in weighing.candidates}
    if "budget" in obstacles:
        draft.wake(month_of(draft.now, draft.config.time_zone)[1])
    if not obstacles.isdisjoint(HELD_BACK) and held_back(draft, ask, weighing):
        return True
    return bool(weighing.urge) and not obstacles.isdisjoint(_DEPENDS_ON_LENGTH)


def _ask(draft: Snapshot, line: SubQueue, position: int) -> Request:
    state, place = draft.state, line.places[position]
    task = state.tasks[place.task]
    workload = state.workloads[task.workload]
    waited_since = max(draft.now - line.route.lane.max_wait, place.ready_at)
    bursting = (
        bisect_right(line.places, QueueEntry(place.lateness, waited_since, _LAST, 0, "")) - position
    )
    work = work_left(state, workload, task)
    ask = Request(
        workload, task, line.demand, line.route, work, len(line.places) - position, bursting
    )
    if ticket := state.tickets.get(task.id):
        ask.own_gpus = sum(len(slot.devices) for slot in ticket.request.slots)
    return ask


def _take_home_instead(draft: Snapshot, explained: bool) -> None:
    """Work whose nodes still boot goes home if room has opened that nothing in the queue took."""
    state = draft.state
    for name in may_fit_at_home(draft):
        if state.predecessor(state.attempts[name]):
            continue  # a move; it can still come home from its new place
        task = state.tasks[state.attempts[name].task]
        if task.id in state.tickets and state.tickets[task.id].withdrawing:
            continue  # its nodes are ready
        workload, demand = state.workloads[task.workload], state.demand(task)
        ask = Request(workload, task, demand, state.route(demand), work_left(state, workload, task))
        if any(it.obstacle is None for it in home_candidates(draft, ask)):
            weighing = select(draft, ask, thorough=explained)
            if weighing.choice:
                draft.plan.actions.append(Stop(name, "moved", 0))
                decision = explain(draft, ask, weighing, acted_on=True) if explained else None
                place(draft, ask, weighing.choice, decision)


def _release_idle_nodes(draft: Snapshot, blocked: list[_Blocked]) -> None:
    """After the idle timeout, or sooner if their cap or budget is what keeps other work waiting."""
    state = draft.state
    if not blocked and not (state.reviews and state.reviews[0][0] <= draft.now):
        return
    taken = {s.node for it in draft.plan.actions if isinstance(it, Start) for s in it.slots}
    halted = [
        (ask, it) for _, _, ask, weighing in blocked if weighing.urge for it in weighing.candidates
    ]
    pools = {it.pool for _, it in halted if it.obstacle in ("cap", "clearing")}
    short = (it.shortfall.limit.scope for _, it in halted if it.shortfall)
    teams = {scope.team for scope in short if not scope.workload}
    due = state.reviews[: bisect_right(state.reviews, (draft.now, "\uffff"))]
    overdue = {name for _, name in due}
    for name in sorted(state.idle_nodes if pools or teams else overdue & state.idle_nodes.keys()):
        node = state.nodes[name]
        if name in taken or name in draft.released:
            continue
        if name in overdue:
            draft.release(name, "idle")
        elif node.offer.pool in pools or node.team in teams or EVERYONE in teams:
            draft.release(name, "idle, and in the way")


def _explain_line(
    draft: Snapshot, line: SubQueue, position: int, head: Request, weighing: Selection
) -> None:
    """Every workload in the line when its head's verdicts change; otherwise only newcomers."""
    state = draft.state
    decision = explain(draft, head, weighing, acted_on=False)
    started = {it.task for it in draft.plan.actions if isinstance(it, Start)}
    tasks = line.unexplained
    if decision.verdicts != line.verdicts:
        tasks = {state.tasks[it.task].workload: it.task for it in reversed(line.places[position:])}
    decisions: dict[str, Decision] = {}
    by_length = {head.work: decision}
    for name, task in tasks.items():
        if task in started:
            continue
        work = work_left(state, state.workloads[name], state.tasks[task])
        if work not in by_length:
            ask = Request(state.workloads[name], state.tasks[task], line.demand, line.route, work)
            by_length[work] = explain(draft, ask, select(draft, ask, thorough=True), acted_on=False)
        decisions[name] = by_length[work]
    if decisions:
        draft.plan.waiting.append(Waiting(line.key, decision.verdicts, decisions))
