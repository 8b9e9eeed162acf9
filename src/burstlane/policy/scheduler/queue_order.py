"""Says in which order queued tasks are visited, and which of them need no visit at all."""

from collections.abc import Callable
from heapq import heapify, heappop, heappush
from typing import Any

from burstlane.policy.money.fair_share import weighted_use
from burstlane.policy.scheduler.openings import plainly_full
from burstlane.policy.scheduler.patience import is_overdue
from burstlane.policy.scheduler.snapshot import Snapshot
from burstlane.policy.state import topics
from burstlane.policy.state.queue import QueueEntry, SubQueue, lateness_of

# A head is the task that a sub-queue offers next: its entry, its position, and the sub-queue.
Head = tuple[QueueEntry, int, SubQueue]
_Order = tuple[Any, Callable[[Any], Head], Callable[[Any, Head], None]]

# In place of the time at which a task became ready, this sorts after every real one.
_AFTER_ANY_AGE = 1e15
# This stands in for a team, for tasks that nodes are being held idle for. Their turn has come, and
# a change in their team's share must not take it away.
_HELD_FOR = ""


def visiting_order(snapshot: Snapshot, heads: list[Head]) -> _Order:
    """Order the heads by priority, then by fair share among teams, and then by age.

    Return a container, which is false once it is empty, and the functions that pop the next head
    from it and push another. Without fair share these are a list and `heapq`'s own functions,
    because wrapping them in a class slows every replay.
    """
    if snapshot.state.rules.prices_waits and len(heads) > 1:
        return _order_with_priced_waits(snapshot, heads)
    return _order_by_turn(snapshot, heads)


def _order_with_priced_waits(snapshot: Snapshot, heads: list[Head]) -> _Order:
    """Order the heads so that, among those that may still wait, the largest goes first.

    Only a large task can use a large opening, and smaller ones fill what it leaves. A task that
    should have burst and could not goes by its age again, so none is passed over for ever.
    """

    def in_turn(head: Head) -> Head:
        entry, position, sub_queue = head
        terms = sub_queue.terms
        if terms is None or is_overdue(snapshot, sub_queue, entry.task):
            return head
        turn = QueueEntry(entry[0], _AFTER_ANY_AGE - terms.gpus, entry[2], entry[3], entry[4])
        return turn, position, sub_queue

    ordered, pop, push = _order_by_turn(snapshot, [in_turn(head) for head in heads])
    return ordered, pop, lambda ordered, head: push(ordered, in_turn(head))


def _order_by_turn(snapshot: Snapshot, heads: list[Head]) -> _Order:
    if snapshot.state.rules.fair_share and len(heads) > 1:
        return _FairHeads(snapshot, heads), _FairHeads.pop, _FairHeads.push
    heapify(heads)
    return heads, heappop, heappush


class _FairHeads:
    """A heap of heads for each team. Teams are ranked afresh as the plan gives them GPUs."""

    def __init__(self, snapshot: Snapshot, heads: list[Head]) -> None:
        self._snapshot = snapshot
        self._held_for = set(snapshot.state.facts[topics.KEPT_FOR].values.values())
        self._by_team: dict[str, list[tuple[int, Head]]] = {}
        # Each team's fair-share rank is cached with the GPU count that it was worked out for.
        self._ranks: dict[str, tuple[int, float]] = {}
        for head in heads:
            self.push(head)

    def __bool__(self) -> bool:
        return bool(self._by_team)

    def push(self, head: Head) -> None:
        """Add a head. Against other teams, batch work counts at most its team's `max_priority`."""
        entry, _, sub_queue = head
        scheduling_class, lateness = sub_queue.scheduling_class, entry.lateness
        team = self._snapshot.config.teams.get(scheduling_class.team)
        if team and not scheduling_class.traits.serves:
            lateness = max(lateness, lateness_of(team.max_priority))
        name = _HELD_FOR if entry.task in self._held_for else scheduling_class.team
        heappush(self._by_team.setdefault(name, []), (lateness, head))

    def pop(self) -> Head:
        team = min(self._by_team, key=self._sort_key)
        _, head = heappop(self._by_team[team])
        if not self._by_team[team]:
            del self._by_team[team]
        return head

    def _sort_key(self, team: str) -> tuple[int, float, float, int]:
        lateness, (entry, _, _) = self._by_team[team][0]
        snapshot, gpus = self._snapshot, self._snapshot.team_gpus(team)
        cached = self._ranks.get(team)
        if cached is None or cached[0] != gpus:
            rank = (
                -1 if team == _HELD_FOR else weighted_use(snapshot.state, team, snapshot.now, gpus)
            )
            cached = self._ranks[team] = gpus, rank
        return lateness, cached[1], entry.ready_at, entry.sequence


def plainly_waits(snapshot: Snapshot, sub_queue: SubQueue, position: int) -> bool:
    """Return True if a glance shows that the task has to go on waiting, as most tasks do.

    This is the fast path of a replay. When it returns True, it has left the snapshot just as a
    full visit would have. False promises nothing, and the task then gets a full visit.
    """
    scheduling_class, eligibility = sub_queue.scheduling_class, sub_queue.eligibility
    homes, nodes = eligibility.homes, scheduling_class.nodes
    if sub_queue.has_deadline or sub_queue.terms or not homes:
        return False
    if not plainly_full(snapshot, homes, nodes):
        return False
    if scheduling_class.baseline or snapshot.state.rules.lending:
        return False  # It may preempt other work.

    # Home is full. Until the lane's wait is over, the task waits for it.
    home, entry = homes[0], sub_queue.entries[position]
    wait_ends_at = entry.ready_at + eligibility.lane.max_wait
    if snapshot.now < wait_ends_at:
        ends = snapshot.ends(home.pool)
        if eligibility.fits and ends and ends[-1][0] > wait_ends_at:
            return False  # Home may not open in time, and then it bursts at once.
        snapshot.wake(wait_ends_at)
        return True

    # The wait is over. If it can't burst and has no quota to hold, nodes are held for it.
    team = snapshot.config.teams.get(scheduling_class.team)
    if eligibility.fits or (team and team.gpu_quota is not None):
        return False
    snapshot.held_for.setdefault(home.pool, (home, nodes, entry.task))
    return True
