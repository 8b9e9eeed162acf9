"""Goes through the queue in order, and places every task that can start.

The tasks of a sub-queue need the same things, so one that has to wait usually speaks for all those
behind it. That keeps a pass short, however long the queue is.
"""

from bisect import bisect_right
from collections.abc import Container
from dataclasses import dataclass

from burstlane.model.calendar import month_of
from burstlane.model.plan import Waiting
from burstlane.model.reasons import Decision
from burstlane.policy.money.estimates import RemainingWork, work_left
from burstlane.policy.scheduler import obstacles
from burstlane.policy.scheduler.backfill import count_against_holds, hold_for, note_held_back
from burstlane.policy.scheduler.deadlines import reserve_last_resort
from burstlane.policy.scheduler.explain import explain
from burstlane.policy.scheduler.openings import plainly_full
from burstlane.policy.scheduler.patience import pass_over_patient, take_out_of_backlog
from burstlane.policy.scheduler.pausing import pause_in_place_of_renting, wait_for_clearing
from burstlane.policy.scheduler.placement import place
from burstlane.policy.scheduler.preemption import note_wanted_quota, preempt_for
from burstlane.policy.scheduler.queue_order import Head, plainly_waits, visiting_order
from burstlane.policy.scheduler.request import LAST, Request, request_at
from burstlane.policy.scheduler.selection import Selection, select
from burstlane.policy.scheduler.snapshot import Snapshot
from burstlane.policy.state.queue import SubQueue

# A pass gives up on a sub-queue after this many of its workloads have had to wait.
_LOOK_AHEAD = 64
# A task that reaches one of these does not wait even for nodes that are being cleared for it.
_LIMITS = ("waited", "deadline")

# For each task of a sub-queue that had to wait, this holds its remaining work, or None if its
# refusal says nothing about other tasks of the same length.
_Refused = list[RemainingWork | None]


@dataclass(slots=True)
class Blocked:
    """The first task of a sub-queue that could not be placed, and what stood in its way."""

    sub_queue: SubQueue
    position: int
    request: Request
    selection: Selection


def place_queued_tasks(snapshot: Snapshot, explained: bool) -> list[Blocked]:
    """Place the tasks that can start, and return where each sub-queue was first blocked.

    If teams may borrow quota, there are two passes, so that every team is served within its own
    quota before any of it is lent.
    """
    heads = [
        (sub_queue.entries[0], 0, sub_queue)
        for sub_queue in snapshot.state.queue.sub_queues.values()
    ]
    if not snapshot.state.rules.lending:
        return list(_one_pass(snapshot, heads, explained, started=snapshot.moved_in).values())

    snapshot.borrowing = False
    blocked = _one_pass(snapshot, heads, explained, started=snapshot.moved_in)
    snapshot.borrowing = True
    for halt in blocked.values():
        note_wanted_quota(snapshot, halt.request, halt.selection)
    if any(_could_borrow(snapshot, halt) for halt in blocked.values()):
        borrowers = _reopen_for_borrowing(snapshot, blocked)
        blocked |= _one_pass(snapshot, borrowers, explained, started=snapshot.started_tasks())
    return list(blocked.values())


def _one_pass(
    snapshot: Snapshot, first_heads: list[Head], explained: bool, *, started: Container[str]
) -> dict[int, Blocked]:
    """Visit tasks in the queue's order, beginning at these heads and skipping those `started`.

    Each sub-queue offers one task at a time, and offers another only if that one might fare
    better. Return the first blocked task of each sub-queue, by the sub-queue's `id()`.
    """
    heads, pop, push = visiting_order(snapshot, first_heads)
    blocked: dict[int, Blocked] = {}
    refused: dict[int, _Refused] = {}
    shut_out: set[int] = set()  # Home has turned a task of these sub-queues away.
    while heads:
        entry, position, sub_queue = pop(heads)
        key = id(sub_queue)
        if sub_queue.terms:
            if key in shut_out or (not explained and _only_its_wait_matters(snapshot, sub_queue)):
                position = pass_over_patient(snapshot, sub_queue, position)
                if position == len(sub_queue.entries):
                    continue
                entry = sub_queue.entries[position]
        elif not explained and plainly_waits(snapshot, sub_queue, position):
            continue

        if key in refused and _is_like_one_refused(snapshot, entry.task, refused[key]):
            # It would be refused for the same reasons, so it is not worth selecting for.
            refused[key].append(None)
            following = _next_workload(sub_queue, position)
        elif entry.task in started:
            following = position + 1
        else:
            request = request_at(snapshot, sub_queue, position)
            selection = _try_to_place(snapshot, request, explained)
            if selection.choice:
                take_out_of_backlog(snapshot, sub_queue, entry.task)
                following = position + 1
            else:
                halt = Blocked(sub_queue, position, request, selection)
                blocked.setdefault(key, halt)
                following = _leave_waiting(snapshot, halt)
                if selection.weighing and not (selection.trigger or selection.preempting):
                    # It is content to wait, but a shorter task behind it may not be.
                    following = _after_a_patient_task(snapshot, halt, following, shut_out)
                else:
                    refused.setdefault(key, []).append(_work_if_typical(halt))

        if following < len(sub_queue.entries) and len(refused.get(key, ())) <= _LOOK_AHEAD:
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
    if may_backfill_at < min(len(sub_queue.entries), _LOOK_AHEAD):
        return halt.position + 1
    shut_out.add(id(sub_queue))
    return max(pass_over_patient(snapshot, sub_queue, halt.position), halt.position + 1)


def _try_to_place(snapshot: Snapshot, request: Request, explained: bool) -> Selection:
    """Select a place for the task and start it there, or preempt other work if it may."""
    selection = select(snapshot, request, thorough=explained)
    if request.task.id in snapshot.being_cleared:
        if not (selection.choice and selection.choice.home) and selection.trigger not in _LIMITS:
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
        return _next_workload(halt.sub_queue, halt.position)
    return len(halt.sub_queue.entries)


def _next_workload(sub_queue: SubQueue, position: int) -> int:
    """Return the position after the last task of the workload that is at `position`."""
    return bisect_right(sub_queue.entries, sub_queue.entries[position]._replace(position=LAST))


def _work_if_typical(halt: Blocked) -> RemainingWork | None:
    """Return the task's remaining work, if a new task of that length would be blocked too."""
    if halt.selection.preempting or halt.request.task.attempts or halt.sub_queue.has_deadline:
        return None
    return halt.request.work


def _is_like_one_refused(snapshot: Snapshot, task_id: str, refused: _Refused) -> bool:
    state = snapshot.state
    task = state.tasks[task_id]
    return not task.attempts and work_left(state, state.workloads[task.workload], task) in refused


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
    by_length = {(halt.request.work, sub_queue.waits.get(halt.request.task.id)): decision}
    for name, task_id in first_tasks.items():
        if task_id in started:
            continue
        workload, task = state.workloads[name], state.tasks[task_id]
        work = work_left(state, workload, task)
        length = work, sub_queue.waits.get(task_id)
        if length not in by_length:
            request = Request(
                workload, task, sub_queue.scheduling_class, sub_queue.eligibility, work
            )
            selection = select(snapshot, request, thorough=True)
            by_length[length] = explain(snapshot, request, selection, acted_on=False)
        by_workload[name] = by_length[length]
    if by_workload:
        snapshot.plan.waiting.append(Waiting(sub_queue.key, decision.verdicts, by_workload))
