"""Lets one visit stand for many workloads with deadlines that wait for the same reasons.

Each such workload has a sub-queue to itself. A visit leaves a standing on it, which says what was
in its way and until when its own times change nothing. Of the sub-queues with like standings, only
the first is visited. The rest follow it, and get their own visits once it fares differently.

A standing is a cache: a decision is the same without it, only slower.
"""

from collections.abc import Hashable

from burstlane.policy.scheduler import obstacles
from burstlane.policy.scheduler.openings import soonest_opening
from burstlane.policy.scheduler.patience import impatient_among
from burstlane.policy.scheduler.request import Request, may_use_spot
from burstlane.policy.scheduler.selection import Selection
from burstlane.policy.scheduler.snapshot import Snapshot
from burstlane.policy.state import topics
from burstlane.policy.state.queue import QueueEntry, Standing, SubQueue

# These stop every task of a scheduling class alike, whatever its length and its deadline.
_THE_SAME_FOR_ALL = frozenset(
    {
        obstacles.FULL,
        obstacles.CLUSTER_QUEUE,
        obstacles.ENGINE_UNREACHABLE,
        obstacles.TEAM_QUOTA,
        obstacles.CAP,
        obstacles.NO_CHECKPOINT,
        obstacles.NO_PROGRESS,
        obstacles.OFFER_UNAVAILABLE,
        obstacles.NODES_NEVER_JOIN,
    }
)
# A standing holds while boots take at most twice as long as now, and this much longer.
_BOOT_SLACK_S = 60


class Followers:
    """The sub-queues that one pass over the queue may leave unvisited, and their leaders."""

    def __init__(self, snapshot: Snapshot, explained: bool) -> None:
        self._snapshot = snapshot
        self.leaders: list[SubQueue] = []
        """The sub-queues that have to be visited."""
        self._behind: dict[int, list[SubQueue]] = {}  # by the leader's `id()`, last first
        self._awaiting_an_opening: list[list[SubQueue]] = []

        state, now = snapshot.state, snapshot.now
        boot_s, copies = _slowest_boot(snapshot), len(state.facts[topics.COPIES].values)
        groups: dict[Hashable, list[SubQueue]] = {}
        for sub_queue in state.queue.sub_queues.values():
            standing = sub_queue.standing
            if (
                standing is not None
                and now < standing.until
                and boot_s <= standing.slowest_boot_s
                and copies == standing.copies
                and standing.task == sub_queue.entries[0].task
                and standing.task not in state.tickets
                and not (explained and sub_queue.unexplained)
                and (not standing.learns or state.duration(standing.learns) == standing.duration_s)
            ):
                groups.setdefault(standing.situation, []).append(sub_queue)
            else:
                self.leaders.append(sub_queue)
        for group in groups.values():
            group.sort(key=lambda sub_queue: sub_queue.entries[0], reverse=True)
            self.leaders.append(leader := group.pop())
            self._behind[id(leader)] = group

    def after_start(self, sub_queue: SubQueue, entry: QueueEntry) -> list[SubQueue]:
        """Return the sub-queues to visit now that the plan has started this task."""
        visits = []
        sub_queue.standing = None
        if rest := self._behind.pop(id(sub_queue), None):  # The next may start too, and leads.
            visits.append(rest.pop())
            self._behind[id(visits[0])] = rest
        for group in self._awaiting_an_opening:  # Home may now open later.
            visits += self._take_too_late(group, after=entry)
        return visits

    def after_wait(
        self, sub_queue: SubQueue, request: Request, selection: Selection, wake_at: float
    ) -> list[SubQueue]:
        """Return the sub-queues to visit now that this one's head has to wait.

        `wake_at` is the soonest time for which its visit has asked for another decision.
        """
        rest, snapshot = self._behind.pop(id(sub_queue), []), self._snapshot
        if not _note_standing(snapshot, sub_queue, request, selection, wake_at) or not rest:
            return rest
        snapshot.wake(min(map(_until, rest)))
        visits = []
        if sub_queue.standing and sub_queue.standing.needs_an_opening:
            visits = self._take_too_late(rest, after=sub_queue.entries[0])
            self._awaiting_an_opening.append(rest)
        if rest and sub_queue.terms:
            impatient = impatient_among(snapshot, rest[::-1])
            _take_out(rest, impatient)
            visits += impatient
        return visits

    def _take_too_late(self, group: list[SubQueue], after: QueueEntry) -> list[SubQueue]:
        """Take out and return those still to have their turn for which home opens too late."""
        if not group:
            return []
        homes, nodes = group[0].eligibility.homes, group[0].scheduling_class.nodes
        opens_at = soonest_opening(self._snapshot, homes, nodes)
        late = [each for each in group if _until(each) < opens_at and each.entries[0] > after]
        _take_out(group, late)
        return late


def _take_out(group: list[SubQueue], taken: list[SubQueue]) -> None:
    if identities := set(map(id, taken)):
        group[:] = [sub_queue for sub_queue in group if id(sub_queue) not in identities]


def _until(sub_queue: SubQueue) -> float:
    return sub_queue.standing.until if sub_queue.standing else 0


def _note_standing(
    snapshot: Snapshot, sub_queue: SubQueue, request: Request, selection: Selection, wake_at: float
) -> bool:
    """Leave a standing on a sub-queue whose head waits, and return whether it is as before."""
    before, sub_queue.standing = sub_queue.standing, None
    if not _may_stand_for_others(snapshot, request, selection):
        return False
    workload, weighing = request.workload, selection.weighing
    if request.eligibility.fits:
        by_estimates = not weighing or selection.waits_until < weighing.latest
        needs_an_opening = by_estimates and not selection.trigger
    else:
        needs_an_opening = not selection.warning
    situation = (
        id(request.eligibility),
        workload.job.spec.priority,
        selection.trigger is None,
        snapshot.now < selection.waits_until,
        needs_an_opening,
        may_use_spot(request.scheduling_class, request.work),
        *(candidate.obstacle for candidate in selection.candidates),
    )
    slowest_boot_s = 2 * _slowest_boot(snapshot) + _BOOT_SLACK_S
    sub_queue.standing = Standing(
        situation=situation,
        task=request.task.id,
        until=wake_at - 2 * slowest_boot_s,
        needs_an_opening=needs_an_opening,
        slowest_boot_s=slowest_boot_s,
        copies=len(snapshot.state.facts[topics.COPIES].values),
        learns=None if workload.job.spec.duration else workload,
        duration_s=snapshot.state.duration(workload),
    )
    return before is not None and before.situation == situation


def _may_stand_for_others(snapshot: Snapshot, request: Request, selection: Selection) -> bool:
    """Return whether what keeps the task waiting would keep any task of its class waiting."""
    workload, candidates = request.workload, selection.candidates
    if selection.preempting or workload.job.spec.max_cost is not None or request.own_gpus:
        return False
    if selection.warning and selection.warning not in workload.warnings:
        return False
    if not selection.trigger:
        if any(candidate.is_prepaid for candidate in candidates):
            return False
        candidates = [candidate for candidate in candidates if candidate.home]
    in_the_way = {candidate.obstacle for candidate in candidates}
    if selection.trigger and obstacles.FULL not in in_the_way:
        # Whether a cap is then held for it depends on whether the budget covers its length.
        return in_the_way <= _THE_SAME_FOR_ALL and not snapshot.state.rules.limits(request.payer)
    return in_the_way <= _THE_SAME_FOR_ALL


def _slowest_boot(snapshot: Snapshot) -> float:
    return max(snapshot.state.facts[topics.BOOT_TIMES].values.values(), default=0)
