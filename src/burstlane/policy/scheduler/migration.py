"""Moving work that runs and checkpoints: home, back to spot, or to a cheaper zone.

A move is a start of the task's next attempt, which holds its room and waits. The running attempt
is stopped only once the new nodes are up, so a launch that is refused costs it nothing.
"""

from bisect import bisect_right

from burstlane.model.money import charge
from burstlane.model.plan import Start, Stop
from burstlane.policy.money.estimates import checkpoint_egress, seconds_on_spot, work_left_now
from burstlane.policy.money.learning import boot_time, interruption_rate
from burstlane.policy.scheduler.candidates import (
    Candidate,
    Request,
    burst_candidates,
    home_candidates,
)
from burstlane.policy.scheduler.deadlines import (
    TOO_LITTLE_TIME,
    choose_burst,
    deadline_of,
    poll_s,
    restart_s,
    timing,
)
from burstlane.policy.scheduler.explain import explain
from burstlane.policy.scheduler.openings import plainly_full
from burstlane.policy.scheduler.selection import Selection, place
from burstlane.policy.scheduler.snapshot import Snapshot
from burstlane.policy.state.records import Attempt

# A move must leave this many times its own length still to run, and at least this long.
_RESTARTS_LEFT, _LEAST_LEFT_S = 2, 20.0
# Without a deadline, another rented place must be this much cheaper, all costs counted.
_LEAST_SAVING = 0.1


def come_home(draft: Snapshot, explained: bool) -> None:
    """Runs after the queue has had its pick of home. The dearest work comes first."""
    state, hopeful = draft.state, []
    for (homes, nodes), attempts in state.away.items():
        if not plainly_full(draft, homes, nodes):
            hopeful += [(it, homes) for it in attempts.values() if _alone(draft, it)]
    for attempt, homes in sorted(hopeful, key=lambda it: (-it[0].price, it[0].id)):
        if plainly_full(draft, homes, len(attempt.slots)) or not _may_move(draft, attempt):
            continue
        ask = _ask(draft, attempt)
        if not _has_long_to_go(ask, restart_s(ask)):
            continue
        candidates = home_candidates(draft, ask)
        worthwhile = [it for it in candidates if _home_pays(draft, ask, attempt, it)]
        if home := min(worthwhile, key=lambda it: it.cost, default=None):
            reason = "Owned GPUs have freed up, and returning its node saves more than the move."
            if explained:
                candidates += burst_candidates(draft, ask)
            _move(draft, ask, Selection(candidates, home, "move", reason=reason), explained)


def review_attempts(draft: Snapshot, explained: bool) -> None:
    """Look again at running work that has a deadline, or could have a cheaper node."""
    state = draft.state
    due = bisect_right(state.attempt_reviews, (draft.now, "\uffff"))
    for _, name in state.attempt_reviews[:due]:
        attempt = state.attempts[name]
        ask = _ask(draft, attempt)
        if ask.work.known and draft.now + ask.work.seconds > deadline_of(ask):
            draft.warn(ask.workload, TOO_LITTLE_TIME)
        if attempt.market != "owned" and ask.route.fits and _may_move(draft, attempt):
            _review(draft, ask, attempt, explained)
        draft.plan.reviews.append((name, draft.now + poll_s(draft, ask)))


def _review(draft: Snapshot, ask: Request, attempt: Attempt, explained: bool) -> None:
    offer = draft.state.nodes[attempt.slots[0].node].offer
    move_s = boot_time(draft.state, offer) + restart_s(ask)
    stayed_s = draft.now - (attempt.running_at or draft.now)
    if stayed_s < move_s or not _has_long_to_go(ask, move_s):
        return
    bursts = burst_candidates(draft, ask)
    here = next((it for it in bursts if it.fit and it.fit.offer.key == offer.key), None)
    if here is None:
        return
    if ask.workload.job.spec.deadline is not None and ask.work.known:
        choice, reason = choose_burst(draft, ask, bursts, attempt)
    elif stayed_s >= 4 * move_s * 2 ** min(ask.task.moves, 8):  # so a flickering zone can't lure it
        choice = _cheaper_place(draft, ask, attempt, bursts) or here
        reason = "It saves more than the restart and the checkpoint's egress."
    else:
        return
    if choice is here:
        return
    weighing = Selection([*home_candidates(draft, ask), *bursts], choice, "move", reason=reason)
    if choice:
        _move(draft, ask, weighing, explained)
    else:
        draft.plan.actions.append(Stop(attempt.id, "moved", ask.workload.job.spec.grace))


def _cheaper_place(
    draft: Snapshot, ask: Request, attempt: Attempt, bursts: list[Candidate]
) -> Candidate | None:
    offer, seconds = draft.state.nodes[attempt.slots[0].node].offer, ask.work.seconds
    if offer.market == "spot":
        rate = interruption_rate(draft.state, offer)
        seconds = seconds_on_spot(ask.demand, ask.work, rate, offer.boot_s)
    staying = charge(offer.price * ask.demand.nodes, seconds)
    restart = charge(offer.price * ask.demand.nodes, restart_s(ask))
    cheaper = (it for it in bursts if it.fit and it.fit.offer.price < offer.price)
    best = min((it for it in cheaper if not it.obstacle), key=lambda it: it.cost, default=None)
    return best if best and best.cost + restart < (1 - _LEAST_SAVING) * staying else None


def _home_pays(draft: Snapshot, ask: Request, attempt: Attempt, home: Candidate) -> bool:
    move_s = restart_s(ask) + home.transfer.in_s
    if home.obstacle or not _has_long_to_go(ask, move_s):
        return False
    if ask.workload.job.spec.deadline is not None and ask.work.known and ask.route.fits:
        times = timing(draft, ask)
        if times.time_left_s - times.work_s < move_s:
            return False
    price = sum(draft.state.nodes[slot.node].offer.price for slot in attempt.slots)
    egress = checkpoint_egress(draft.config, ask.workload, ask.task, home.pool)
    saved = charge(price, ask.work.seconds - move_s) + attempt.egress_cost
    return saved > egress + home.transfer.cost


def _has_long_to_go(ask: Request, move_s: float) -> bool:
    least_s = max(_RESTARTS_LEFT * move_s, _LEAST_LEFT_S / ask.route.time_scale)
    return ask.work.seconds > least_s and not ask.work.overdue


def _alone(draft: Snapshot, attempt: Attempt) -> bool:
    """A node that has to stay for other work goes on costing the same."""
    return all(len(draft.state.attempts_on.get(slot.node, ())) == 1 for slot in attempt.slots)


def _may_move(draft: Snapshot, attempt: Attempt) -> bool:
    state = draft.state
    if attempt.phase != "running" or attempt.stop_reason or attempt.exits:
        return False
    task, nodes = state.tasks[attempt.task], {slot.node for slot in attempt.slots}
    return (
        state.demands[attempt.workload].checkpoints
        and not task.saves_nothing
        and _alone(draft, attempt)
        and nodes.isdisjoint(draft.released)
        and state.successor(attempt) is None
        and not any(
            it.task == task.id or any(slot.node in nodes for slot in it.slots)
            for it in draft.plan.actions
            if isinstance(it, Start)
        )
    )


def _ask(draft: Snapshot, attempt: Attempt) -> Request:
    state = draft.state
    task = state.tasks[attempt.task]
    demand, work = state.demand(task), work_left_now(state, attempt, draft.now)
    return Request(state.workloads[task.workload], task, demand, state.route(demand), work)


def _move(draft: Snapshot, ask: Request, weighing: Selection, explained: bool) -> None:
    assert weighing.choice
    decision = explain(draft, ask, weighing, acted_on=True) if explained else None
    place(draft, ask, weighing.choice, decision)
