"""Goes through the queue in order, and places every task that can start.

The tasks of a sub-queue need the same things, so one that has to wait usually speaks for all those
behind it. That keeps a pass short, however long the queue is.
"""

import math
from collections.abc import Collection, Container
from dataclasses import dataclass

from burstlane.model.calendar import month_of
from burstlane.model.plan import Waiting
from burstlane.model.reasons import Decision
from burstlane.policy.money.estimates import work_left
from burstlane.policy.scheduler import obstacles
from burstlane.policy.scheduler.backfill import count_against_holds, hold_for, note_held_back
from burstlane.policy.scheduler.checks import is_paused_to_its_limit
from burstlane.policy.scheduler.deadlines import reserve_last_resort
from burstlane.policy.scheduler.explain import explain
from burstlane.policy.scheduler.openings import plainly_full
from burstlane.policy.scheduler.patience import pass_over_patient, take_out_of_backlog
from burstlane.policy.scheduler.pausing import pause_in_place_of_renting, wait_for_clearing
from burstlane.policy.scheduler.placement import place
from burstlane.policy.scheduler.preemption import note_wanted_quota, preempt_for
from burstlane.policy.scheduler.queue_order import Head, plainly_waits, visiting_order
from burstlane.policy.scheduler.refusals import (
    LOOK_AHEAD,
    Refused,
    next_workload,
    refusal_of,
    skip_like_refused,
)
from burstlane.policy.scheduler.request import Request, request_at, request_of_queued
from burstlane.policy.scheduler.selection import Selection, awaits_cleared_nodes, select
from burstlane.policy.scheduler.snapshot import Snapshot
from burstlane.policy.scheduler.standings import Followers
from burstlane.policy.state.queue import SubQueue

# With no more sub-queues than this, it is quicker to visit them all.
_FEW_SUB_QUEUES = 16


@dataclass(slots=True)
class Blocked:
    """The first task of a sub-queue that could not be placed, and what stood in its way."""

    sub_queue: SubQueue
    position: int
    request: Request
    selection: Selection
    impatient: "Blocked | None" = None
    """If that task is content to wait, the first behind it that should have burst and could not."""

    @property
    def most_pressing(self) -> "Blocked":
        return self.impatient or self


def place_queued_tasks(snapshot: Snapshot, explained: bool) -> list[Blocked]:
    """Place the tasks that can start, and return where each sub-queue was first blocked.

    Most of a replay's events change nothing for tasks that choose to wait. So if a pass leaves all
    of them content, and they still have no room at home, the next takes over what it found.
    """
    state, plan = snapshot.state, snapshot.plan
    # Fair share changes the order as time passes, and a clearing changes the work that waits.
    is_changing = state.rules.fair_share or state.pauses.clearings
    if explained or is_changing or not state.rules.prices_waits:
        return _serve_queue(snapshot, explained)
    calm, sub_queues = state.queue.calm, state.queue.sub_queues.values()
    if snapshot.now < calm.until and all(
        _only_its_wait_matters(snapshot, sub_queue) for sub_queue in sub_queues
    ):
        snapshot.backlogs, snapshot.backlog_s = calm.backlogs.copy(), calm.backlog_s
        snapshot.wake(calm.until)
        return []

    wake_at, plan.wake_at, actions = plan.wake_at, None, len(plan.actions)
    blocked = _serve_queue(snapshot, explained)
    calm.until = -math.inf
    # A new copy of a dataset changes what waiting saves.
    is_steady = all(each.terms and not each.terms.moves_data for each in sub_queues)
    if is_steady and not blocked and len(plan.actions) == actions:
        calm.until = plan.wake_at or math.inf
        calm.backlogs, calm.backlog_s = snapshot.backlogs.copy(), snapshot.backlog_s
    if wake_at:
        snapshot.wake(wake_at)
    return blocked


def _serve_queue(snapshot: Snapshot, explained: bool) -> list[Blocked]:
    """Go through the queue once, or twice if teams may borrow quota.

    That way every team is served within its own quota before any of it is lent.
    """
    sub_queues: Collection[SubQueue] = snapshot.state.queue.sub_queues.values()
    followers: Followers | None = None
    if len(sub_queues) > _FEW_SUB_QUEUES and not snapshot.state.rules.lending:
        followers = Followers(snapshot, explained)
        sub_queues = followers.leaders
    heads = [(sub_queue.entries[0], 0, sub_queue) for sub_queue in sub_queues]
    if not snapshot.state.rules.lending:
        return list(_one_pass(snapshot, heads, explained, snapshot.moved_in, followers).values())

    snapshot.borrowing = False
    blocked = _one_pass(snapshot, heads, explained, snapshot.moved_in)
    snapshot.borrowing = True
    for halt in blocked.values():
        note_wanted_quota(snapshot, halt.request, halt.selection)
    if any(_could_borrow(snapshot, halt) for halt in blocked.values()):
        borrowers = _reopen_for_borrowing(snapshot, blocked)
        blocked |= _one_pass(snapshot, borrowers, explained, snapshot.started_tasks())
    return list(blocked.values())


def place_paused_tasks(snapshot: Snapshot, blocked: list[Blocked], explained: bool) -> None:
    """Visit the paused tasks of the sub-queues that met a limit, since room is kept for them.

    A sub-queue whose first blocked task starts is taken out of `blocked`.
    """
    queue = snapshot.state.queue
    halts = {id(halt.sub_queue): halt for halt in blocked if _has_met_a_limit(halt.most_pressing)}
    if not halts:
        return
    waiting = snapshot.state.pauses.rooms.keys() - snapshot.started_tasks()
    paused = [task for task in waiting if task in queue and id(queue.sub_queue_of(task)) in halts]
    requests = [request_of_queued(snapshot, task) for task in paused]
    requests.sort(key=lambda request: (snapshot.state.delayed_since(request.task), request.task.id))
    for request in requests:
        selection = select(snapshot, request, thorough=explained)
        if not selection.choice and is_paused_to_its_limit(snapshot, request):
            # After a cap or a budget is lowered, the rooms may no longer all fit. They must not
            # keep each other out.
            with snapshot.rooms_lifted(snapshot.rooms):
                selection = select(snapshot, request, thorough=explained)
        if selection.choice and not awaits_cleared_nodes(snapshot, request, selection):
            place(snapshot, request, selection, explained)
            blocked[:] = [halt for halt in blocked if halt.request.task is not request.task]
            halt = halts[id(queue.sub_queue_of(request.task.id))]
            if halt.most_pressing.request.task is request.task:
                halt.impatient = None


def _has_met_a_limit(halt: Blocked) -> bool:
    """Return whether more than a full home kept a task waiting."""
    selection = halt.selection
    if selection.preempting:
        return False
    quotas = (obstacles.TEAM_QUOTA, obstacles.QUOTA_HELD)
    return bool(selection.trigger) or any(each.obstacle in quotas for each in selection.candidates)


def _one_pass(
    snapshot: Snapshot,
    first_heads: list[Head],
    explained: bool,
    started: Container[str],
    followers: Followers | None = None,
) -> dict[int, Blocked]:
    """Visit tasks in the queue's order, beginning at these heads and skipping those `started`.

    Each sub-queue offers one task at a time, and offers another only if that one might fare
    better. Return the first blocked task of each sub-queue, by the sub-queue's `id()`.
    """
    heads, pop, push = visiting_order(snapshot, first_heads)
    blocked: dict[int, Blocked] = {}
    refused: dict[int, Refused] = {}
    shut_out: set[int] = set()  # Home has turned a task of these sub-queues away.
    being_cleared = snapshot.being_cleared
    while heads:
        entry, position, sub_queue = pop(heads)
        key = id(sub_queue)
        if sub_queue.terms:
            # A task that has nodes, or is about to, is not waiting work ahead of the others.
            is_plain = not (explained or entry.task in being_cleared or entry.task in started)
            if key in shut_out or (is_plain and _only_its_wait_matters(snapshot, sub_queue)):
                impatient = pass_over_patient(snapshot, sub_queue, position)
                if impatient == len(sub_queue.entries):
                    continue
                if impatient > position:
                    shut_out.add(key)
                position, entry = impatient, sub_queue.entries[impatient]
        elif not explained and plainly_waits(snapshot, sub_queue, position):
            continue

        if key in refused:
            position = skip_like_refused(snapshot, sub_queue, position, refused[key])
            if position == len(sub_queue.entries):
                continue
            entry = sub_queue.entries[position]

        if entry.task in started:
            following = position + 1
        else:
            # A standing holds until the soonest wake-up that its own visit asks for.
            wake_at, snapshot.plan.wake_at = snapshot.plan.wake_at, None
            request, is_first = request_at(snapshot, sub_queue, position), key not in blocked
            selection = _try_to_place(snapshot, request, explained)
            visits: Collection[SubQueue] = ()
            if selection.choice:
                following = position + 1
                if sub_queue.terms:
                    take_out_of_backlog(snapshot, sub_queue, entry.task)
                if followers:
                    visits = followers.after_start(sub_queue, entry)
            else:
                halt = Blocked(sub_queue, position, request, selection)
                first = blocked.setdefault(key, halt)
                if selection.trigger and not first.most_pressing.selection.trigger:
                    first.impatient = halt
                following = _leave_waiting(snapshot, halt)
                if selection.weighing and not (selection.trigger or selection.preempting):
                    # It is content to wait, but a shorter task behind it may not be.
                    following = _after_a_patient_task(snapshot, halt, following, shut_out)
                else:
                    refused.setdefault(key, []).append(refusal_of(snapshot, request, selection))
                if followers and is_first and sub_queue.has_deadline:
                    own_wake_at = snapshot.plan.wake_at or math.inf
                    visits = followers.after_wait(sub_queue, request, selection, own_wake_at)
            for other in visits:
                push(heads, (other.entries[0], 0, other))
            if wake_at:
                snapshot.wake(wake_at)

        if following < len(sub_queue.entries) and len(refused.get(key, ())) <= LOOK_AHEAD:
            push(heads, (sub_queue.entries[following], following, sub_queue))
    return blocked


def _only_its_wait_matters(snapshot: Snapshot, sub_queue: SubQueue) -> bool:
    """Return whether a visit to a task that is content to wait would plainly change nothing."""
    if sub_queue.has_deadline or snapshot.state.rules.lending:
        return False
    if sub_queue.terms and sub_queue.terms.has_reservation:
        return False
    return plainly_full(snapshot, sub_queue.eligibility.homes, sub_queue.scheduling_class.nodes)


def _after_a_patient_task(
    snapshot: Snapshot, halt: Blocked, may_backfill_at: int, shut_out: set[int]
) -> int:
    """Count a task as left waiting, and return the next position that is worth a visit."""
    sub_queue = halt.sub_queue
    if may_backfill_at < min(len(sub_queue.entries), LOOK_AHEAD):
        return halt.position + 1
    shut_out.add(id(sub_queue))
    return max(pass_over_patient(snapshot, sub_queue, halt.position), halt.position + 1)


def _try_to_place(snapshot: Snapshot, request: Request, explained: bool) -> Selection:
    """Select a place for the task and start it there, or preempt other work if it may."""
    selection = select(snapshot, request, thorough=explained)
    if request.task.id in snapshot.being_cleared:
        if awaits_cleared_nodes(snapshot, request, selection):
            wait_for_clearing(selection)
    elif request.scheduling_class.baseline or not snapshot.borrowing:
        preempt_for(snapshot, request, selection)
    if selection.weighing and snapshot.state.pauses.pausable:
        pause_in_place_of_renting(snapshot, request, selection)
    if selection.choice:
        place(snapshot, request, selection, explained)
        if snapshot.quota_holds or snapshot.cap_holds:
            count_against_holds(snapshot, request, selection.choice)
    return selection


def _leave_waiting(snapshot: Snapshot, halt: Blocked) -> int:
    """Hold what a blocked task will need, and return the next position that is worth a visit.

    That is the end of the sub-queue if no task behind this one could fare better.
    """
    request, selection = halt.request, halt.selection
    if selection.preempting:
        return halt.position + 1  # The next task may need other work preempted too.

    hold_for(snapshot, request, selection)
    if selection.reason:
        reserve_last_resort(snapshot, request, selection.candidates)

    effects: set[obstacles.Effect] = set()
    for candidate in selection.candidates:
        if candidate.obstacle:
            effects.update(candidate.obstacle.effects)
        if candidate.obstacle is obstacles.BUDGET:  # Budgets start afresh with the month.
            snapshot.wake(month_of(snapshot.now, snapshot.config.time_zone)[1])

    could_backfill = "held-back" in effects and note_held_back(snapshot, request, selection)
    if could_backfill or (selection.trigger and "depends-on-length" in effects):
        # The rest of this workload is about as long, so go on to the next one.
        return next_workload(halt.sub_queue, halt.position)
    return len(halt.sub_queue.entries)


def _could_borrow(snapshot: Snapshot, halt: Blocked) -> bool:
    """Return whether borrowing would lift the quota that blocked this task."""
    request = halt.request
    return any(
        snapshot.within_quota(request.scheduling_class, candidate.gpus_each, request.own_gpus)
        for candidate in halt.selection.candidates
        if candidate.obstacle is obstacles.TEAM_QUOTA
    )


def _reopen_for_borrowing(snapshot: Snapshot, blocked: dict[int, Blocked]) -> list[Head]:
    """Take the tasks that may borrow out of `blocked`, and return them as a second pass's heads."""
    heads = []
    for key, halt in list(blocked.items()):
        name, candidates = halt.request.team, halt.selection.candidates
        team = snapshot.config.teams.get(name)
        is_over_quota = any(candidate.obstacle is obstacles.TEAM_QUOTA for candidate in candidates)
        if team and team.borrow and is_over_quota:
            hold = snapshot.quota_holds.get(name)
            if hold and hold.task == halt.request.task.id:
                del snapshot.quota_holds[name]  # Its own hold must not keep it waiting.
            heads.append((halt.sub_queue.entries[halt.position], halt.position, halt.sub_queue))
            del blocked[key]
    return heads


def explain_waiting(snapshot: Snapshot, halt: Blocked) -> None:
    """Add to the plan why the workloads of a blocked sub-queue wait.

    All of them are explained when the verdicts for its head change, and otherwise only newcomers.
    """
    state, sub_queue = snapshot.state, halt.sub_queue
    decision = explain(snapshot, halt.request, halt.selection, acted_on=False)
    first_tasks = sub_queue.unexplained
    if decision.verdicts != sub_queue.verdicts:
        waiting = reversed(sub_queue.entries[halt.position :])
        first_tasks = {state.tasks[entry.task].workload: entry.task for entry in waiting}

    started = snapshot.started_tasks()
    by_workload: dict[str, Decision] = {}
    # Tasks of one length share an explanation, if they have waited as long where that has a price.
    by_length = {(halt.request.work, state.queue.waits.get(halt.request.task.id)): decision}
    for name, task_id in first_tasks.items():
        if task_id in started:
            continue
        workload, task = state.workloads[name], state.tasks[task_id]
        work = work_left(state, workload, task)
        length = work, state.queue.waits.get(task_id)
        if length not in by_length:
            request = Request(
                workload, task, sub_queue.scheduling_class, sub_queue.eligibility, work
            )
            selection = select(snapshot, request, thorough=True)
            by_length[length] = explain(snapshot, request, selection, acted_on=False)
        by_workload[name] = by_length[length]
    if by_workload:
        snapshot.plan.waiting.append(Waiting(sub_queue.key, decision.verdicts, by_workload))
