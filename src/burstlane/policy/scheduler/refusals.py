"""Skips the waiting tasks that would plainly be refused, as an earlier one of their kind was."""

import math
from bisect import bisect_right
from typing import NamedTuple

from burstlane.model.calendar import month_of
from burstlane.model.units import HOUR
from burstlane.policy.money.estimates import RemainingWork, work_left
from burstlane.policy.scheduler import obstacles
from burstlane.policy.scheduler.request import LAST, Candidate, Request
from burstlane.policy.scheduler.selection import Selection
from burstlane.policy.scheduler.snapshot import Snapshot
from burstlane.policy.state.queue import SubQueue

# A pass gives up on a sub-queue after this many of its workloads have had to wait.
LOOK_AHEAD = 64

# A longer task might not meet these. Any other obstacle that stops a task stops a longer one too.
_EASIER_WHEN_LONGER = (None, obstacles.SLOW_TRANSFER, obstacles.GANG_ON_SPOT)


class RefusedWork(NamedTuple):
    """A new task with this much work would have to wait, and so would any of `from_s` or longer."""

    work: RemainingWork
    from_s: float


# For each workload of a sub-queue that had to wait, this holds what that says about others.
Refused = list[RefusedWork | None]


def next_workload(sub_queue: SubQueue, position: int) -> int:
    """Return the position after the last task of the workload that is at `position`."""
    return bisect_right(sub_queue.entries, sub_queue.entries[position]._replace(position=LAST))


def refusal_of(snapshot: Snapshot, request: Request, selection: Selection) -> RefusedWork | None:
    """Return what a task's refusal says about new tasks in its sub-queue, if anything."""
    if selection.preempting or request.task.attempts or request.has_deadline:
        return None
    work, candidates = request.work, selection.candidates
    if not work.known or any(each.obstacle in _EASIER_WHEN_LONGER for each in candidates):
        return RefusedWork(work, math.inf)
    if selection.weighing:  # A task of another length may pause other work.
        return RefusedWork(work, work.seconds)
    lengths = (_refused_from_s(snapshot, request, each) for each in candidates)
    return RefusedWork(work, min(max(lengths, default=math.inf), work.seconds))


def _refused_from_s(snapshot: Snapshot, request: Request, candidate: Candidate) -> float:
    """Return a length from which on a task is sure to be refused here, as this one was."""
    obstacle, fit, shortfall = candidate.obstacle, candidate.fit, candidate.shortfall
    if obstacle is obstacles.FULL:
        return 0.0
    if obstacle is not obstacles.BUDGET or not fit or not shortfall:
        return math.inf
    price = fit.offer.most_per_hour * request.nodes
    rented = snapshot.rented_capacity(request.payer, fit.offer)
    if not price or (rented and rented.find(fit.resources, 1)):
        return math.inf
    # New nodes cost at least their price for the work's own length, within one month's budget.
    seconds = max(shortfall.left, 0) / price * HOUR + 1
    month, month_ends_at = month_of(snapshot.now, snapshot.config.time_zone)
    is_this_month = shortfall.month == month and snapshot.now + seconds < month_ends_at
    return seconds if is_this_month else math.inf


def skip_like_refused(
    snapshot: Snapshot, sub_queue: SubQueue, position: int, refused: Refused
) -> int:
    """Return the next position whose task would not plainly be refused as an earlier one was."""
    state, entries = snapshot.state, sub_queue.entries
    refusals = [refusal for refusal in refused if refusal]
    shortest_s = min((refusal.from_s for refusal in refusals), default=math.inf)
    while position < len(entries) and len(refused) <= LOOK_AHEAD:
        task = state.tasks[entries[position].task]
        workload = state.workloads[task.workload]
        if task.attempts:
            return position
        if (workload.job.spec.duration or 0) < shortest_s:
            work = work_left(state, workload, task)
            if all(work != refusal.work for refusal in refusals):
                return position
        refused.append(None)
        is_alone = workload.job.spec.task_count == 1 and not workload.scaling
        position = position + 1 if is_alone else next_workload(sub_queue, position)
    return len(entries)
