"""Weighs the rent that waiting for home should save against the delay that it should add.

A task in a lane with a `delay_cost` waits for as long as the saving is the greater. The delay is
the time that it has waited, since a wait is likely to last as long again, plus the time for which
the other waiting work would fill home. Nothing is remembered: each decision weighs afresh.
"""

import math
from bisect import bisect_left
from collections.abc import Iterable
from typing import NamedTuple

from burstlane.model.units import HOUR
from burstlane.policy.eligibility.pools import Eligibility
from burstlane.policy.eligibility.scheduling_class import SchedulingClass
from burstlane.policy.eligibility.wait_terms import WaitTerms
from burstlane.policy.money.estimates import transfer_to
from burstlane.policy.scheduler.openings import soonest_opening
from burstlane.policy.scheduler.request import Request
from burstlane.policy.scheduler.snapshot import Snapshot
from burstlane.policy.state.queue import QueueEntry, SubQueue, Wait

# Work that is ahead of a task has to start first, so it counts this many more times than the rest.
_AHEAD_COUNTS_AGAIN = 2.0


class Weighing(NamedTuple):
    """Both sides of one task's wait. Money is in millionths."""

    saving: float
    delay: float
    until: float
    """When the delay will outweigh the saving, if the other waiting work stays as it is."""
    latest: float
    """When it will, even if no other work waits by then."""
    limit: float
    """When the lane's `max_wait` is over. Neither of the other times is later."""


def longest_wait_s(terms: WaitTerms, seconds: float) -> float:
    """Return how long this much work would wait, if no other work waited and no data moved."""
    return min(terms.saving * seconds / terms.delay_cost, terms.max_wait)


def weigh(snapshot: Snapshot, task: str) -> Weighing | None:
    """Weigh a queued task's wait. Return None if it is not queued, or its wait has no price."""
    queue = snapshot.state.queue
    sub_queue = queue.sub_queue_of(task) if task in queue else None
    if sub_queue is None or sub_queue.terms is None:
        return None
    wait, backlog_s = queue.waits[task], snapshot.backlog_s.get(task)
    return _weigh(snapshot, sub_queue, sub_queue.terms, wait, backlog_s, wait.seconds)


def weigh_request(snapshot: Snapshot, request: Request) -> Weighing | None:
    """Weigh a task's wait, also if it is only being tried out and so is in no queue."""
    state, workload = snapshot.state, request.workload
    if request.task.id in state.queue:
        return weigh(snapshot, request.task.id)
    if (terms := state.rules.wait_terms(request.scheduling_class)) is None:
        return None
    wait = Wait(state.likely_duration(workload), workload.ready_at or snapshot.now)
    return _weigh(snapshot, request, terms, wait, None, 0)


def _weigh(
    snapshot: Snapshot,
    like: SubQueue | Request,
    terms: WaitTerms,
    wait: Wait,
    backlog_s: float | None,
    queued_s: float,
) -> Weighing:
    """Weigh a wait. `queued_s` is the task's own part of the waiting work."""
    since, max_wait = wait.since, terms.max_wait
    worth_s = _worth_s(snapshot, like, terms, wait.seconds)
    if backlog_s is None:
        others_s = _backlogs(snapshot).get(terms.competes_for, 0) - queued_s / terms.at_once
        backlog_s = terms.backlog_weight * max(others_s, 0)
    return Weighing(
        saving=worth_s * terms.delay_cost / HOUR,
        delay=(max(snapshot.now - since, 0) + backlog_s) * terms.delay_cost / HOUR,
        until=since + min(worth_s - backlog_s, max_wait),
        latest=since + min(worth_s, max_wait),
        limit=since + max_wait,
    )


def pass_over_patient(snapshot: Snapshot, sub_queue: SubQueue, position: int) -> int:
    """Leave the tasks from `position` on waiting, and return the first that should not wait."""
    entries = sub_queue.entries
    impatient = _first_impatient(snapshot, sub_queue, entries[position:] if position else entries)
    return bisect_left(entries, impatient) if impatient else len(entries)


def impatient_among(snapshot: Snapshot, alike: list[SubQueue]) -> list[SubQueue]:
    """Leave these sub-queues of one class waiting, but return any that should not wait."""
    entries, found = (entry for sub_queue in alike for entry in sub_queue.entries), {}
    while impatient := _first_impatient(snapshot, alike[0], entries):
        sub_queue = snapshot.state.queue.sub_queue_of(impatient.task)
        found[id(sub_queue)] = sub_queue
    return list(found.values())


def _first_impatient(
    snapshot: Snapshot, like: SubQueue, entries: Iterable[QueueEntry]
) -> QueueEntry | None:
    """Return the first of these tasks that should not wait, if any. This is a quick `weigh`.

    Those before it count as work ahead of every task that the decision weighs later. A replay
    spends more time here than anywhere else, so the loop calls nothing.
    """
    terms, queue, now = like.terms, snapshot.state.queue, snapshot.now
    assert terms
    waits, newcomers, max_wait = queue.waits, queue.newcomers, terms.max_wait
    per_work_s, weight = terms.saving / terms.delay_cost, terms.backlog_weight
    fixed_s = _worth_s(snapshot, like, terms, 0) if terms.moves_data else 0.0
    backlogs, backlog_by_task = snapshot.backlogs or _backlogs(snapshot), snapshot.backlog_s
    counted_s, at_once = backlogs[terms.competes_for], float(terms.at_once)
    wake_at, impatient = math.inf, None
    for entry in entries:
        task = entry.task
        wait = waits[task]
        own_s = wait.seconds / at_once
        backlog_s = weight * (counted_s - own_s) if counted_s > own_s else 0.0
        backlog_by_task[task] = backlog_s
        worth_s = per_work_s * wait.seconds + fixed_s - backlog_s
        until = wait.since + (worth_s if worth_s < max_wait else max_wait)
        if now >= until or (
            task in newcomers
            and is_hopeless(snapshot, like, wait.since + min(worth_s + backlog_s, max_wait))
        ):
            impatient = entry
            break
        if until < wake_at:
            wake_at = until
        counted_s += _AHEAD_COUNTS_AGAIN * own_s
    backlogs[terms.competes_for] = counted_s
    snapshot.wake(wake_at)
    return impatient


def is_overdue(snapshot: Snapshot, sub_queue: SubQueue, task: str) -> bool:
    """Return whether a task has stayed in the queue past the latest time for it to burst."""
    terms, queue = sub_queue.terms, snapshot.state.queue
    if terms is None or (terms.rent and task in queue.newcomers):
        return False
    wait = queue.waits[task]
    worth_s = _worth_s(snapshot, sub_queue, terms, wait.seconds)
    return snapshot.now >= wait.since + (worth_s if worth_s < terms.max_wait else terms.max_wait)


def take_out_of_backlog(snapshot: Snapshot, sub_queue: SubQueue, task: str) -> None:
    """Note that the plan starts a queued task, so that later ones do not wait for it."""
    if terms := sub_queue.terms:
        seconds = snapshot.state.queue.waits[task].seconds
        _backlogs(snapshot)[terms.competes_for] -= seconds / terms.at_once


def is_hopeless(snapshot: Snapshot, like: SubQueue | Request, latest: float) -> bool:
    """Return whether the estimates show that home will not open for such a task by `latest`.

    That is slow to find out, so it is asked only as a task joins the queue. A task that
    checkpoints gains from any wait, since the end of its work can still be done at home.
    """
    homes, scheduling_class = like.eligibility.homes, like.scheduling_class
    ends = snapshot.ends(homes[0].pool)
    if scheduling_class.resumable or (len(homes) == 1 and ends and ends[-1][0] <= latest):
        return False
    return soonest_opening(snapshot, homes, scheduling_class.nodes, latest) == math.inf


def _worth_s(
    snapshot: Snapshot, like: SubQueue | Request, terms: WaitTerms, seconds: float
) -> float:
    """Return the delay that costs as much as this much work saves by running at home."""
    worth_s = terms.saving / terms.delay_cost * seconds
    if terms.moves_data:
        cost = transfer_cost(snapshot, like.scheduling_class, like.eligibility)
        worth_s += cost * HOUR / terms.delay_cost
    return worth_s


def _backlogs(snapshot: Snapshot) -> dict[tuple[str, bool], float]:
    """Return for how many seconds the waiting work would fill each home."""
    backlogs = snapshot.backlogs
    if not backlogs:
        for sub_queue in snapshot.state.queue.sub_queues.values():
            if terms := sub_queue.terms:
                before_s = backlogs.get(terms.competes_for, 0)
                backlogs[terms.competes_for] = before_s + sub_queue.waiting_work_s / terms.at_once
    return backlogs


def transfer_cost(
    snapshot: Snapshot, scheduling_class: SchedulingClass, eligibility: Eligibility
) -> int:
    """Return the least that moving a task's data to and from a rented node would cost."""
    pools = {fit.offer.pool for fit in eligibility.fits}
    transfers = (transfer_to(snapshot.state, scheduling_class, eligibility, pool) for pool in pools)
    return min((transfer.cost for transfer in transfers), default=0)
