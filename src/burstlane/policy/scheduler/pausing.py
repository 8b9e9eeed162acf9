"""Pauses jobs that checkpoint, where that costs less than renting for, or delaying, other work.

A pause has three steps. The nodes are claimed, and the jobs on them are asked to save. Once every
one has committed a save, they are stopped and go back to the queue, where they wait or burst like
any task. When they have gone, the task that the nodes were cleared for starts there.

All along, room to rent is kept for each job, so that its pause ends within its lane's `max_wait`.
"""

import math
from collections.abc import Iterable
from functools import cache

from burstlane.model.money import charge
from burstlane.model.plan import Clearing, Room, Stop
from burstlane.model.units import HOUR
from burstlane.policy.eligibility.pools import OwnedFit
from burstlane.policy.eligibility.wait_terms import WaitTerms
from burstlane.policy.money.fair_share import weighted_use
from burstlane.policy.money.funds import TimedRate
from burstlane.policy.money.kept_rooms import money_for, room_on
from burstlane.policy.money.restarts import restart_time
from burstlane.policy.scheduler import obstacles
from burstlane.policy.scheduler.candidates import burst_candidates, home_candidates
from burstlane.policy.scheduler.links import uses_a_link
from burstlane.policy.scheduler.migration import may_move, request_of_running
from burstlane.policy.scheduler.patience import take_out_of_backlog
from burstlane.policy.scheduler.pause_prices import (
    SAVE_WITHIN_S,
    NodeOption,
    cheapest_options,
    cost_of_standing_still,
    cost_per_second_away,
    horizon_s,
    victims_by_node,
)
from burstlane.policy.scheduler.placement import place
from burstlane.policy.scheduler.request import Request, request_of_queued
from burstlane.policy.scheduler.selection import Selection
from burstlane.policy.scheduler.snapshot import Snapshot, Victim
from burstlane.policy.state.queue import lateness_of
from burstlane.policy.state.records import Attempt

# After a search that finds no pause worth making, like needs wait for the next of these ticks. A
# task that can't come home later is worth a search more often.
_LOOK_EVERY_S, _LOOK_EVERY_S_IF_FINAL = 1800, 300
# Nodes stay claimed for this long after the jobs on them should have stopped.
_STOP_MARGIN_S = 120
# This is the need of a task that is about to burst, and so will not be there for a later search.
_BURST = "burst"


# Finding pauses that pay.


def pause_in_place_of_renting(snapshot: Snapshot, request: Request, selection: Selection) -> None:
    """Clear nodes for a task that would burst. If that pays, the selection waits for them."""
    weighing, choice = selection.weighing, selection.choice
    if not weighing or not choice or not choice.fit or choice.is_at_hand or request.has_deadline:
        return
    terms = snapshot.state.rules.wait_terms(request.scheduling_class)
    if terms is None or snapshot.now + SAVE_WITHIN_S / terms.time_scale >= weighing.limit:
        return
    seconds = snapshot.state.queue.waits[request.task.id].seconds
    for_s = min(seconds, horizon_s(request.eligibility.time_scale))
    gain = terms.rent * for_s / HOUR
    if not terms.resumable:  # Once it has burst, it stays out to its end.
        gain += terms.saving * (seconds - for_s) / HOUR
    gain += cost_of_standing_still(terms, choice.fit.offer.boot_s)
    # A search that fails for one priority or team says nothing of another, and this is a last try.
    team = request.team if snapshot.state.rules.fair_share else ""
    need = f"{_BURST}/{request.workload.job.spec.priority}/{team}"
    if _clear_nodes(snapshot, request, terms, need, gain, for_s):
        wait_for_clearing(selection)


def wait_for_clearing(selection: Selection) -> None:
    selection.choice, selection.reason, selection.preempting = None, None, True
    for candidate in selection.candidates:
        if candidate.home and candidate.has_effect("preemption-helps"):
            candidate.obstacle = obstacles.PREEMPTING


def pause_for_others(snapshot: Snapshot) -> None:
    """Clear nodes for the tasks that still wait or run on rented nodes, where that pays."""
    state, now = snapshot.state, snapshot.now
    for sub_queue in state.queue.sub_queues.values():
        terms = sub_queue.terms
        if terms is None or not _is_time_to_look(snapshot, terms, "waiting"):
            continue
        busy = snapshot.started_tasks() | snapshot.being_cleared
        task = next((entry.task for entry in sub_queue.entries if entry.task not in busy), None)
        if task is not None:
            wait = state.queue.waits[task]
            for_s = min(wait.seconds, horizon_s(terms.time_scale))
            gain = cost_per_second_away(terms, wait.seconds, wait.since, now) * for_s
            _clear_nodes(snapshot, request_of_queued(snapshot, task), terms, "waiting", gain, for_s)
    for attempts in state.attempts.repatriation_candidates.values():
        oldest = next(iter(attempts.values()))
        terms = state.rules.wait_terms(state.workloads.scheduling_classes[oldest.workload])
        if terms and _is_time_to_look(snapshot, terms, "rented"):
            _pause_for_rented(snapshot, list(attempts.values()))
            _look_later(snapshot, terms, "rented")


def _pause_for_rented(snapshot: Snapshot, attempts: list[Attempt]) -> None:
    """Clear nodes for the one of these like attempts that has the longest to go."""
    state, now = snapshot.state, snapshot.now
    left_s, _, attempt = max(
        (state.likely_left(attempt, now), attempt.id, attempt) for attempt in attempts
    )
    if attempt.task in snapshot.being_cleared or not may_move(snapshot, attempt):
        return
    request = request_of_running(snapshot, attempt)
    terms, scale = state.rules.wait_terms(request.scheduling_class), request.eligibility.time_scale
    if terms and not request.has_deadline and request.workload.job.spec.pausable:
        for_s = min(left_s, horizon_s(scale))
        restart_s = restart_time(state, request.workload, request.task, scale)
        gain = attempt.price * for_s / HOUR - cost_of_standing_still(terms, restart_s)
        _clear_nodes(snapshot, request, terms, "rented", gain, for_s)


def _clear_nodes(
    snapshot: Snapshot, request: Request, terms: WaitTerms, need: str, gain: float, for_s: float
) -> bool:
    """Begin the cheapest clearing for the task if it costs less than `gain`, and say if it did."""
    if not _is_time_to_look(snapshot, terms, need):
        return False
    # No job frees one GPU for less than that GPU's rent, if its delay costs as much.
    is_futile = terms.gpus == 1 and terms.resumable and terms.delay_cost >= terms.rent
    for candidate in home_candidates(snapshot, request) if gain > 0 and not is_futile else ():
        if not candidate.home or candidate.obstacle is not obstacles.FULL:
            continue
        options = _options(snapshot, request, candidate.home, for_s)
        victims = {victim.attempt.id: victim for option in options for victim in option.victims}
        cost = sum(option.cost for option in options) + candidate.cost
        if victims and cost < gain and (rooms := _keep_rooms(snapshot, victims.values())):
            nodes, save_by = tuple(option.node for option in options), snapshot.now + SAVE_WITHIN_S
            _begin(snapshot, Clearing(request.task.id, nodes, tuple(victims), save_by, rooms))
            return True
    _look_later(snapshot, terms, need)
    return False


def _options(
    snapshot: Snapshot, request: Request, home: OwnedFit, for_s: float
) -> list[NodeOption]:
    """Return the cheapest nodes to clear, of those whose jobs have no better claim."""
    if not snapshot.victims:
        snapshot.victims.update(victims_by_node(snapshot))
    stopped = snapshot.stopped_attempts() | snapshot.asked_to_save

    @cache
    def gives_way(team: str, priority: int) -> bool:
        return _has_no_better_claim(snapshot, team, priority, request)

    occupants = {
        node: [
            (victim, slot)
            for victim, slot in pairs
            if gives_way(victim.team, victim.priority) and victim.attempt.id not in stopped
        ]
        for node, pairs in snapshot.victims.items()
    }
    return cheapest_options(snapshot, home, request.nodes, occupants, for_s)


def _has_no_better_claim(snapshot: Snapshot, team: str, priority: int, request: Request) -> bool:
    """Return whether priority and fair share would not put this team's job before the task."""
    own_priority = request.workload.job.spec.priority
    if priority > own_priority:
        return False
    if team == request.team or not snapshot.state.rules.fair_share:
        return True
    teams = snapshot.config.teams
    counted, own_counted = (
        lateness_of(min(value, teams[name].max_priority) if name in teams else value)
        for name, value in ((team, priority), (request.team, own_priority))
    )
    if counted != own_counted:
        return counted > own_counted
    use, own_use = (
        weighted_use(snapshot.state, name, snapshot.now, snapshot.team_gpus(name))
        for name in (team, request.team)
    )
    return use >= own_use


def _keep_rooms(snapshot: Snapshot, victims: Iterable[Victim]) -> tuple[tuple[str, Room], ...]:
    """Keep room to rent for all of these jobs or for none, and return it by task."""
    rooms: dict[str, Room] = {}
    for victim in victims:
        if (room := _room_for(snapshot, victim.attempt)) is None:
            for task in rooms:
                snapshot.rooms.give_up(task)
            return ()
        rooms[victim.attempt.task] = room
        snapshot.keep_room(victim.attempt.task, room)
    return tuple(rooms.items())


def _room_for(snapshot: Snapshot, attempt: Attempt) -> Room | None:
    """Return the cheapest room that can be kept for a running job, should home not open again.

    Spot, a reservation's nodes and a link's bandwidth can't be kept, so none of them will do.
    """
    request = request_of_running(snapshot, attempt)
    request.own_gpus, work, nodes = attempt.gpus, request.work, request.nodes
    has_limits = bool(snapshot.state.rules.limits(request.payer))
    if has_limits and (not work.known or work.overdue):
        return None  # Nobody knows how much money it needs.
    end = snapshot.now + request.eligibility.lane.max_wait + work.seconds + work.margin_s
    rooms = []
    for burst in burst_candidates(snapshot, request):
        if not burst.fit or burst.obstacle:
            continue
        offer, transfer = burst.fit.offer, burst.transfer
        idle_s = offer.boot_s + transfer.in_s + transfer.out_s
        fixed_cost = burst.fixed_cost + charge(offer.most_per_hour * nodes, idle_s)
        if (room := room_on(offer, nodes, burst.gpus_each, fixed_cost)) is None:
            continue
        # The money has to be there in any month in which it might run.
        months = [TimedRate(0, snapshot.now, end + idle_s)]
        if has_limits and snapshot.funds.shortfall(request.payer, months, money_for(room, work)):
            continue
        if snapshot.within_cap(offer, nodes) and not uses_a_link(snapshot.config, request, burst):
            rooms.append(room)
    return min(rooms, key=lambda room: money_for(room, work), default=None)


def _begin(snapshot: Snapshot, clearing: Clearing) -> None:
    snapshot.plan.clearings += (clearing,)
    snapshot.asked_to_save.update(clearing.victims)
    _claim(snapshot, clearing)
    snapshot.wake(clearing.save_by)


def _is_time_to_look(snapshot: Snapshot, terms: WaitTerms, need: str) -> bool:
    key = terms.size_class, need
    at = snapshot.next_looks.get(key) or snapshot.state.pauses.next_looks.get(key, 0)
    if not need.startswith(_BURST):
        snapshot.wake(at)
    return snapshot.now >= at


def _look_later(snapshot: Snapshot, terms: WaitTerms, need: str) -> None:
    """Put off the next search. All fall on the same ticks, so they share one list of victims."""
    every_s = (_LOOK_EVERY_S if terms.resumable else _LOOK_EVERY_S_IF_FINAL) / terms.time_scale
    at = (math.floor(snapshot.now / every_s + 1e-6) + 1) * every_s
    snapshot.next_looks[terms.size_class, need] = at
    snapshot.plan.next_looks = tuple(snapshot.next_looks.items())
    if not need.startswith(_BURST):
        snapshot.wake(at)


# Seeing them through.


def follow_up_clearings(snapshot: Snapshot, explained: bool) -> None:
    """Take each clearing a step further, or give it up. Those that go on keep their nodes."""
    state, emptied = snapshot.state, []
    for clearing in state.pauses.clearings.values():
        there = [state.attempts[name] for name in clearing.victims if name in state.attempts]
        if there and _goes_on(snapshot, clearing, there):
            _claim(snapshot, clearing)
            continue
        snapshot.plan.cleared += (clearing.task,)
        for task, room in clearing.rooms:
            if task not in state.pauses.rooms and (task, room) not in snapshot.plan.paused:
                snapshot.rooms.give_up(task)
        if not there:
            emptied.append(clearing)
    for clearing in emptied:
        _claim(snapshot, clearing)  # So that those before it do not take its nodes.
    for clearing in emptied:
        snapshot.being_cleared.remove(clearing.task)
        for node in clearing.nodes:
            snapshot.claims.pop(node, None)
        _move_in(snapshot, clearing.task, explained)


def _goes_on(snapshot: Snapshot, clearing: Clearing, there: list[Attempt]) -> bool:
    """Stop the jobs once all have saved, and return whether the nodes are still worth keeping."""
    state, now = snapshot.state, snapshot.now
    if clearing.task not in state.queue and _request_for(snapshot, clearing.task) is None:
        return False
    staying = [attempt for attempt in there if attempt.stop_reason is None]
    if any(attempt.save_asked_at is not None for attempt in staying):
        snapshot.wake(clearing.save_by)
        return now < clearing.save_by
    graces = {attempt.id: state.workloads[attempt.workload].job.spec.grace for attempt in there}
    for attempt in staying:
        snapshot.preempted.add(attempt.id)
        snapshot.plan.paused += ((attempt.task, dict(clearing.rooms)[attempt.task]),)
        snapshot.plan.actions.append(Stop(attempt.id, "displaced", graces[attempt.id]))
    give_up_at = clearing.save_by + max(graces.values()) + _STOP_MARGIN_S
    snapshot.wake(give_up_at)
    return now < give_up_at


def _claim(snapshot: Snapshot, clearing: Clearing) -> None:
    snapshot.being_cleared.add(clearing.task)
    for node in clearing.nodes:
        snapshot.claims.setdefault(node, [])


def _request_for(snapshot: Snapshot, task: str) -> Request | None:
    """Return the request of a task that waits or runs on rented nodes, and otherwise None."""
    state = snapshot.state
    if task in state.queue:
        return request_of_queued(snapshot, task)
    if task not in state.tasks:
        return None
    attempt = state.attempts.get(f"{task}.{state.tasks[task].attempts}")
    if attempt and attempt.market != "owned" and may_move(snapshot, attempt):
        return request_of_running(snapshot, attempt)
    return None


def _move_in(snapshot: Snapshot, task: str, explained: bool) -> None:
    """Start the task on the nodes that were cleared for it, if nothing else keeps it off them."""
    request = _request_for(snapshot, task)
    if request is None:
        return
    candidates = home_candidates(snapshot, request)
    choice = next((home for home in candidates if home.obstacle is None), None)
    if choice is None:
        return
    if explained:
        candidates += burst_candidates(snapshot, request)
    selection, queue = Selection(candidates, choice), snapshot.state.queue
    if task in queue:
        take_out_of_backlog(snapshot, queue.sub_queue_of(task), task)
        snapshot.moved_in.add(task)
    else:
        selection.trigger = "move"
        selection.reason = "Pausing other work there costs less than its rent."
    place(snapshot, request, selection, explained)
