"""Weighs the rent that waiting for home should save against the delay that it should add.

A task in a lane with a `delay_cost` waits for as long as the saving is the greater. The delay is
the time that it has waited, since a wait is likely to last as long again, plus the time for which
the other waiting work would fill home. Nothing is remembered: each decision weighs afresh.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from burstlane.model.units import HOUR
from burstlane.policy.eligibility.pools import Eligibility
from burstlane.policy.eligibility.scheduling_class import SchedulingClass
from burstlane.policy.eligibility.wait_terms import WaitTerms
from burstlane.policy.money.estimates import transfer_to
from burstlane.policy.scheduler import delay_constants
from burstlane.policy.scheduler.openings import soonest_opening
from burstlane.policy.scheduler.request import Request
from burstlane.policy.scheduler.snapshot import Snapshot
from burstlane.policy.state.queue import SubQueue, Wait

# Work that is ahead of a task has to start first, so it counts this many more times than the rest.
_AHEAD_COUNTS_AGAIN = 2
# Waiting work keeps a task that checkpoints out of home for far less long, as it can be paused.
_RESUMABLE_BACKLOG_SHARE = 0.025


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


def saving_per_hour(terms: WaitTerms) -> float:
    """Return what each hour of a task's work should save if the task waits for home."""
    half_at = delay_constants.HALF_SAVING_GPUS
    if terms.resumable:
        half_at = delay_constants.RESUMABLE_HALF_SAVING_GPUS
    return terms.rent * terms.gpus / (terms.gpus + half_at)


def longest_wait_s(terms: WaitTerms, seconds: float, max_wait: float) -> float:
    """Return how long this much work would wait, if no other work waited and no data moved."""
    return min(saving_per_hour(terms) * seconds / terms.delay_cost, max_wait)


def weigh(snapshot: Snapshot, task: str) -> Weighing | None:
    """Weigh a queued task's wait. Return None if it is not queued, or its wait has no price."""
    queue = snapshot.state.queue
    sub_queue = queue.sub_queue_of(task) if task in queue else None
    if sub_queue is None or sub_queue.terms is None:
        return None
    wait, backlog_s = sub_queue.waits[task], snapshot.backlog_s.get(task)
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
    seconds, since = wait
    per_work_s, fixed_s, weight = _exchange_rates(snapshot, like, terms)
    worth_s, max_wait = per_work_s * seconds + fixed_s, like.eligibility.lane.max_wait
    if backlog_s is None:
        others_s = _backlogs(snapshot).get(terms.competes_for, 0) - queued_s / terms.at_once
        backlog_s = weight * max(others_s, 0)
    return Weighing(
        saving=worth_s * terms.delay_cost / HOUR,
        delay=(max(snapshot.now - since, 0) + backlog_s) * terms.delay_cost / HOUR,
        until=since + min(worth_s - backlog_s, max_wait),
        latest=since + min(worth_s, max_wait),
        limit=since + max_wait,
    )


def pass_over_patient(snapshot: Snapshot, sub_queue: SubQueue, position: int) -> int:
    """Leave the tasks from `position` on waiting, and return the first that should not wait."""
    entries, waits = sub_queue.entries, sub_queue.waits
    tasks = ((at, entries[at].task, waits) for at in range(position, len(entries)))
    return next(_impatient(snapshot, sub_queue, tasks), len(entries))


def impatient_among(snapshot: Snapshot, alike: list[SubQueue]) -> list[SubQueue]:
    """Leave these sub-queues of one class waiting, but return any that should not wait."""
    tasks = (
        (number, entry.task, sub_queue.waits)
        for number, sub_queue in enumerate(alike)
        for entry in sub_queue.entries
    )
    return [alike[number] for number in dict.fromkeys(_impatient(snapshot, alike[0], tasks))]


def _impatient(
    snapshot: Snapshot, like: SubQueue, tasks: Iterable[tuple[int, str, Mapping[str, Wait]]]
) -> Iterator[int]:
    """Yield the number that comes with each task that should not wait. This is a quick `weigh`.

    The others count as work ahead of every task that the decision weighs later.
    """
    terms, now = like.terms, snapshot.now
    assert terms
    newcomers, max_wait = snapshot.state.queue.newcomers, like.eligibility.lane.max_wait
    per_work_s, fixed_s, weight = _exchange_rates(snapshot, like, terms)
    backlogs, backlog_by_task, wake_at = _backlogs(snapshot), snapshot.backlog_s, math.inf
    counted_s, at_once = backlogs[terms.competes_for], terms.at_once
    for number, task, waits in tasks:
        seconds, since = waits[task]
        own_s = seconds / at_once
        backlog_s = backlog_by_task[task] = weight * (counted_s - own_s) if counted_s > own_s else 0
        worth_s = per_work_s * seconds + fixed_s - backlog_s
        until = since + (worth_s if worth_s < max_wait else max_wait)
        if now >= until or (
            task in newcomers
            and is_hopeless(snapshot, like, since + min(worth_s + backlog_s, max_wait))
        ):
            backlogs[terms.competes_for] = counted_s
            snapshot.wake(wake_at)
            yield number
        else:
            wake_at = until if until < wake_at else wake_at
            counted_s += _AHEAD_COUNTS_AGAIN * own_s
    backlogs[terms.competes_for] = counted_s
    snapshot.wake(wake_at)


def is_overdue(snapshot: Snapshot, sub_queue: SubQueue, task: str) -> bool:
    """Return whether a task has stayed in the queue past the latest time for it to burst."""
    terms = sub_queue.terms
    if terms is None or (terms.rent and task in snapshot.state.queue.newcomers):
        return False
    seconds, since = sub_queue.waits[task]
    per_work_s, fixed_s, _ = _exchange_rates(snapshot, sub_queue, terms)
    max_wait = sub_queue.eligibility.lane.max_wait
    return snapshot.now >= since + min(per_work_s * seconds + fixed_s, max_wait)


def take_out_of_backlog(snapshot: Snapshot, sub_queue: SubQueue, task: str) -> None:
    """Note that the plan starts a queued task, so that later ones do not wait for it."""
    if terms := sub_queue.terms:
        _backlogs(snapshot)[terms.competes_for] -= sub_queue.waits[task].seconds / terms.at_once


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


def _exchange_rates(
    snapshot: Snapshot, like: SubQueue | Request, terms: WaitTerms
) -> tuple[float, float, float]:
    """Return what a second of work, the transfers and a second of backlog are worth as delay."""
    weight = delay_constants.BACKLOG_WEIGHT * (_RESUMABLE_BACKLOG_SHARE if terms.resumable else 1)
    fixed_s = transfer_cost(snapshot, like.scheduling_class, like.eligibility) * HOUR
    return saving_per_hour(terms) / terms.delay_cost, fixed_s / terms.delay_cost, weight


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
    if not scheduling_class.datasets and not scheduling_class.output_size:
        return 0
    pools = {fit.offer.pool for fit in eligibility.fits}
    transfers = (transfer_to(snapshot.state, scheduling_class, eligibility, pool) for pool in pools)
    return min((transfer.cost for transfer in transfers), default=0)
