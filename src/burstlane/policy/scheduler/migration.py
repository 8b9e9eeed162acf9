"""Moves rented work: home, back to spot, or to a cheaper zone.

A move is a start of the task's next attempt, which holds its capacity and waits. The running
attempt is stopped only once the new nodes are up, so a launch that is refused costs it nothing.
Only work that checkpoints is moved once it runs.
"""

import math
from bisect import bisect_right
from collections.abc import Iterator

from burstlane.model.fleet import Offer
from burstlane.model.money import charge
from burstlane.model.plan import Start, Stop
from burstlane.model.units import HOUR
from burstlane.policy.eligibility.wait_terms import WaitTerms
from burstlane.policy.money.estimates import (
    RemainingWork,
    checkpoint_egress,
    seconds_on_spot,
    work_left,
    work_left_now,
)
from burstlane.policy.money.fair_share import weighted_use
from burstlane.policy.money.node_statistics import boot_time, interruption_rate
from burstlane.policy.money.restarts import restart_time
from burstlane.policy.scheduler.candidates import burst_candidates, home_candidates
from burstlane.policy.scheduler.deadlines import (
    TOO_LITTLE_TIME,
    choose_for_deadline,
    poll_s,
    restart_s,
    timing,
)
from burstlane.policy.scheduler.openings import plainly_taken
from burstlane.policy.scheduler.patience import is_overdue
from burstlane.policy.scheduler.placement import place
from burstlane.policy.scheduler.request import Candidate, Request
from burstlane.policy.scheduler.selection import Selection, select
from burstlane.policy.scheduler.snapshot import Snapshot
from burstlane.policy.state.queue import lateness_of
from burstlane.policy.state.records import Attempt, Task
from burstlane.policy.state.view import StateView

# A move must leave this many times its own length still to run, and at least this long.
_RESTARTS_LEFT, _LEAST_LEFT_S = 2, 20.0
# Where delay has a price, coming home must save this many restarts, as it may be paused again.
_SAVING_IN_RESTARTS = 5
# Without a deadline, another rented place must be this much cheaper, all costs counted.
_LEAST_SAVING = 0.1


def cancel_pending_bursts(snapshot: Snapshot, explained: bool) -> None:
    """Start work at home instead, if its rented nodes still boot and home has capacity left."""
    state = snapshot.state
    for name in _pending_bursts_that_may_fit(snapshot):
        attempt = state.attempts[name]
        if state.attempts.predecessor(attempt):
            continue  # This is a move, and it can still come home from its new place.
        task = state.tasks[attempt.task]
        if task.id in state.tickets and state.tickets[task.id].withdrawing:
            continue  # Its nodes are ready.
        request = _request(state, task, work_left(state, state.workloads[task.workload], task))
        if any(home.obstacle is None for home in home_candidates(snapshot, request)):
            selection = select(snapshot, request, thorough=explained)
            if selection.choice:
                snapshot.plan.actions.append(Stop(name, "moved", 0))
                place(snapshot, request, selection, explained)


def _pending_bursts_that_may_fit(snapshot: Snapshot) -> Iterator[str]:
    """Yield the attempts whose nodes still boot, except those for which home has no room."""
    hopeful = []
    for (homes, nodes), names in snapshot.state.attempts.pending_bursts.items():
        if not plainly_taken(snapshot, homes, nodes):
            hopeful += [(name, homes, nodes) for name in names]
    for name, homes, nodes in sorted(hopeful):
        if not plainly_taken(snapshot, homes, nodes):  # Earlier ones may have filled it.
            yield name


def bring_home_before_the_queue(snapshot: Snapshot, explained: bool) -> None:
    """Give free owned capacity to rented work first, if all that waits does so to save rent.

    A task that chooses to wait costs less each hour than one that is rented for.
    """
    sub_queues = snapshot.state.queue.sub_queues.values()
    if not sub_queues or snapshot.released or snapshot.state.rules.lending:
        return
    needs = snapshot.state.attempts.repatriation_candidates
    if all(plainly_taken(snapshot, homes, nodes) for homes, nodes in needs):
        return
    for sub_queue in sub_queues:
        if not sub_queue.terms or is_overdue(snapshot, sub_queue, sub_queue.entries[0].task):
            return
    first_turn = min(sub_queue.entries[0].lateness for sub_queue in sub_queues)
    bring_running_work_home(snapshot, explained, ahead_of=first_turn)


def bring_running_work_home(
    snapshot: Snapshot, explained: bool, ahead_of: int | None = None
) -> None:
    """Move rented work to the owned capacity that the queue has left, the most expensive first.

    With `ahead_of`, the queue has not had its turn, and this is the `lateness` of its first task.
    """
    state, hopeful = snapshot.state, []
    for (homes, nodes), attempts in state.attempts.repatriation_candidates.items():
        if not plainly_taken(snapshot, homes, nodes):
            hopeful += [
                (attempt, homes) for attempt in attempts.values() if _is_alone(snapshot, attempt)
            ]
    for attempt, homes in sorted(hopeful, key=lambda pair: (-pair[0].price, pair[0].id)):
        if plainly_taken(snapshot, homes, len(attempt.slots)) or attempt.phase != "running":
            continue
        terms = state.rules.wait_terms(state.workloads.scheduling_classes[attempt.workload])
        if terms and not _outweighs_its_delay(snapshot, attempt, terms):
            continue
        if ahead_of is not None and not (terms and _has_its_turn(snapshot, attempt, ahead_of)):
            continue
        if not may_move(snapshot, attempt):
            continue
        request = request_of_running(snapshot, attempt)
        if terms and not request.has_deadline:  # Its estimate is revised for its age.
            seconds = state.likely_left(attempt, snapshot.now)
            request.work = request.work._replace(seconds=seconds, overdue=False)
        if not _has_long_to_go(request, restart_s(request)):
            continue
        candidates = home_candidates(snapshot, request)
        worthwhile = [home for home in candidates if _home_pays(snapshot, request, attempt, home)]
        if cheapest := min(worthwhile, key=lambda home: home.cost, default=None):
            reason = "Owned GPUs have freed up, and returning its node saves more than the move."
            if explained:
                candidates += burst_candidates(snapshot, request)
            selection = Selection(candidates, cheapest, trigger="move", reason=reason)
            place(snapshot, request, selection, explained)


def _has_its_turn(snapshot: Snapshot, attempt: Attempt, first_turn: int) -> bool:
    """Return whether priority and fair share put no waiting task before this attempt."""
    state, job = snapshot.state, snapshot.state.workloads[attempt.workload].job
    if lateness_of(job.spec.priority) > first_turn:
        return False
    if not state.rules.fair_share:
        return True

    def rank(name: str, lateness: int) -> tuple[int, float]:
        if team := snapshot.config.teams.get(name):
            lateness = max(lateness, lateness_of(team.max_priority))
        return lateness, weighted_use(state, name, snapshot.now, snapshot.team_gpus(name))

    own_rank = rank(job.team, lateness_of(job.spec.priority))
    return all(
        own_rank <= rank(sub_queue.scheduling_class.team, sub_queue.entries[0].lateness)
        for sub_queue in state.queue.sub_queues.values()
    )


def _outweighs_its_delay(snapshot: Snapshot, attempt: Attempt, terms: WaitTerms) -> bool:
    """Return whether coming home should save clearly more than the restart and its delay cost."""
    state = snapshot.state
    workload, task = state.workloads[attempt.workload], state.tasks[attempt.task]
    restart_cost = restart_time(state, workload, task, terms.time_scale) * (
        terms.delay_cost + attempt.price
    )
    saving = attempt.price * state.likely_left(attempt, snapshot.now)
    return workload.job.spec.pausable and saving > _SAVING_IN_RESTARTS * restart_cost


def review_attempts(snapshot: Snapshot, explained: bool) -> None:
    """Look again at running work that has a deadline, or could have a cheaper node."""
    state = snapshot.state
    due = bisect_right(state.attempts.reviews, (snapshot.now, "\uffff"))
    for _, name in state.attempts.reviews[:due]:
        attempt = state.attempts[name]
        request = request_of_running(snapshot, attempt)
        if request.work.known and snapshot.now + request.work.seconds > request.deadline_at:
            snapshot.warn(request.workload, TOO_LITTLE_TIME)
        if attempt.market != "owned" and request.eligibility.fits:
            in_company = _may_leave_its_neighbours(snapshot, attempt)
            if may_move(snapshot, attempt, in_company=in_company):
                _consider_other_offers(snapshot, request, attempt, explained)
        snapshot.plan.reviews.append((name, snapshot.now + poll_s(request)))


def _may_leave_its_neighbours(snapshot: Snapshot, attempt: Attempt) -> bool:
    """Return whether all the jobs on its on-demand nodes could go to spot, one after another.

    Otherwise each would keep the others there, as none saves anything by leaving first.
    """
    state = snapshot.state
    if attempt.market == "spot" or not state.rules.prices_waits:
        return False

    def could_go(other: Attempt) -> bool:
        scheduling_class = state.scheduling_class(state.tasks[other.task])
        if not scheduling_class.resumable or not state.rules.wait_terms(scheduling_class):
            return False
        fits = state.rules.eligibility(scheduling_class).fits
        takes_spot = not scheduling_class.off_spot and any(
            fit.offer.market == "spot" for fit in fits
        )
        return takes_spot and state.workloads[other.workload].job.spec.deadline is None

    on_nodes = (state.nodes.attempts_on.get(slot.node, {}).values() for slot in attempt.slots)
    return all(could_go(other) for others in on_nodes for other in others)


def _consider_other_offers(
    snapshot: Snapshot, request: Request, attempt: Attempt, explained: bool
) -> None:
    """Move a rented attempt to a better offer, or stop it if it should wait for spot."""
    offer = snapshot.state.nodes[attempt.slots[0].node].offer
    move_s = boot_time(snapshot.state, offer) + restart_s(request)
    stayed_s = snapshot.now - (attempt.running_at or snapshot.now)
    if stayed_s < move_s or not _has_long_to_go(request, move_s):
        return
    bursts = burst_candidates(snapshot, request)
    here = next((burst for burst in bursts if burst.fit and burst.fit.offer.key == offer.key), None)
    if here is None:
        return

    # Each move doubles the stay before the next, so that a flickering zone can't lure it.
    has_stayed_enough = stayed_s >= 4 * move_s * 2 ** min(request.task.moves, 8)
    if request.has_deadline and request.work.known:
        choice, reason = choose_for_deadline(snapshot, request, bursts, attempt)
    else:
        is_alone = _is_alone(snapshot, attempt)
        price = offer.price * request.nodes if is_alone else attempt.price
        open_now = bursts
        if not (is_alone and has_stayed_enough):
            open_now = _spot_that_lasts(snapshot, request, offer, price, bursts)
        choice = _cheaper_offer(snapshot, request, offer, price, open_now) or here
        reason = "It saves more than the restart and the checkpoint's egress."
    if choice is here:
        return

    candidates = [*home_candidates(snapshot, request), *bursts]
    if choice:
        selection = Selection(candidates, choice, trigger="move", reason=reason)
        place(snapshot, request, selection, explained)
    else:
        snapshot.plan.actions.append(Stop(attempt.id, "moved", request.workload.job.spec.grace))


def _spot_that_lasts(
    snapshot: Snapshot, request: Request, current: Offer, price: int, bursts: list[Candidate]
) -> list[Candidate]:
    """Return the spot candidates whose likely time until a reclaim pays for going there and back.

    That can be weighed only where delay has a price. Without it, a long job that has moved a few
    times would stay on on-demand for days.
    """
    state, lasting = snapshot.state, []
    terms = state.rules.wait_terms(request.scheduling_class)
    if terms is None or current.market == "spot":
        return []
    move_s = boot_time(state, current) + restart_s(request)
    round_trip = charge(price + terms.delay_cost, 2 * move_s)
    for burst in bursts:
        if burst.fit and burst.market == "spot":
            rate = interruption_rate(state, burst.fit.offer) * request.nodes
            stay_s = min(request.work.seconds, HOUR / rate if rate else math.inf)
            if charge(price - burst.fit.offer.price * request.nodes, stay_s) > round_trip:
                lasting.append(burst)
    return lasting


def _cheaper_offer(
    snapshot: Snapshot, request: Request, offer: Offer, price: int, bursts: list[Candidate]
) -> Candidate | None:
    """Return the candidate that would finish the work for clearly less than staying, if any.

    `price` is what staying on `offer` costs in an hour.
    """
    seconds = request.work.seconds
    if offer.market == "spot":
        rate = interruption_rate(snapshot.state, offer)
        seconds = seconds_on_spot(request.scheduling_class, request.work, rate, offer.boot_s)
    cost_of_staying = charge(price, seconds)
    cost_of_restart = charge(price, restart_s(request))
    cheaper = (
        burst
        for burst in bursts
        if burst.fit and burst.fit.offer.price < offer.price and not burst.obstacle
    )
    best = min(cheaper, key=lambda burst: burst.cost, default=None)
    if best and best.cost + cost_of_restart < (1 - _LEAST_SAVING) * cost_of_staying:
        return best
    return None


def _home_pays(snapshot: Snapshot, request: Request, attempt: Attempt, home: Candidate) -> bool:
    """Return whether moving to this home saves more than it costs, and keeps any deadline."""
    move_s = restart_s(request) + home.transfer.in_s
    if home.obstacle or not _has_long_to_go(request, move_s):
        return False
    if request.has_deadline and request.work.known and request.eligibility.fits:
        times = timing(snapshot, request)
        if times.time_left_s - times.work_s < move_s:
            return False
    price = sum(snapshot.state.nodes[slot.node].offer.price for slot in attempt.slots)
    egress = checkpoint_egress(snapshot.config, request.workload, request.task, home.pool)
    saved = charge(price, request.work.seconds - move_s) + attempt.egress_cost
    return saved > egress + home.transfer.cost


def _has_long_to_go(request: Request, move_s: float) -> bool:
    least_s = max(_RESTARTS_LEFT * move_s, _LEAST_LEFT_S / request.eligibility.time_scale)
    return request.work.seconds > least_s and not request.work.overdue


def _is_alone(snapshot: Snapshot, attempt: Attempt) -> bool:
    """Return whether it has its nodes to itself. A node that stays for others saves nothing."""
    return all(
        len(snapshot.state.nodes.attempts_on.get(slot.node, ())) == 1 for slot in attempt.slots
    )


def may_move(snapshot: Snapshot, attempt: Attempt, *, in_company: bool = False) -> bool:
    """Return whether it runs, can resume elsewhere, and has no part in another move or start.

    Without `in_company`, it also has to have its nodes to itself.
    """
    state = snapshot.state
    if attempt.phase != "running" or attempt.stop_reason or attempt.exits:
        return False
    task, nodes = state.tasks[attempt.task], {slot.node for slot in attempt.slots}
    return (
        state.workloads.scheduling_classes[attempt.workload].checkpoints
        and not task.saves_nothing
        # A node may have ended before its engine has said that the attempt is lost.
        and all(node in state.nodes for node in nodes)
        and (in_company or _is_alone(snapshot, attempt))
        and nodes.isdisjoint(snapshot.released)
        and state.attempts.successor(attempt) is None
        and not any(
            action.task == task.id or any(slot.node in nodes for slot in action.slots)
            for action in snapshot.plan.actions
            if isinstance(action, Start)
        )
    )


def request_of_running(snapshot: Snapshot, attempt: Attempt) -> Request:
    state = snapshot.state
    return _request(state, state.tasks[attempt.task], work_left_now(state, attempt, snapshot.now))


def _request(state: StateView, task: Task, work: RemainingWork) -> Request:
    scheduling_class = state.scheduling_class(task)
    eligibility = state.rules.eligibility(scheduling_class)
    return Request(state.workloads[task.workload], task, scheduling_class, eligibility, work)
