"""The order in which the queue is visited. Each line offers one task at a time."""

from collections.abc import Callable, Iterator
from heapq import heapify, heappop, heappush
from typing import Any

from burstlane.policy.money.fair_share import standing
from burstlane.policy.scheduler.openings import plainly_full
from burstlane.policy.scheduler.snapshot import Snapshot
from burstlane.policy.state.queue import QueueEntry, SubQueue, lateness_of

# A task's place, its position in its line, and the line.
Head = tuple[QueueEntry, int, SubQueue]
# The heads, which are false once none is left, and how to take the next and to offer another.
Turns = tuple[Any, Callable[[Any], Head], Callable[[Any, Head], None]]

# In place of a team: tasks for which room is being kept idle. Their turn has come, and stays.
_KEPT = ""


def turns(draft: Snapshot, heads: list[Head]) -> Turns:
    """By priority, then by fair share among teams, then by age."""
    if draft.state.fair and len(heads) > 1:
        return _FairHeads(draft, heads), _FairHeads.pop, _FairHeads.push
    heapify(heads)
    return heads, heappop, heappush


class _FairHeads:
    def __init__(self, draft: Snapshot, heads: list[Head]) -> None:
        self._draft = draft
        self._kept = set(draft.state.kept_for.values.values())
        self._by_team: dict[str, list[tuple[int, Head]]] = {}
        self._standings: dict[str, tuple[int, float]] = {}
        for head in heads:
            self.push(head)

    def __bool__(self) -> bool:
        return bool(self._by_team)

    def push(self, head: Head) -> None:
        place, _, line = head
        lateness, team = place.lateness, self._draft.config.teams.get(line.demand.team)
        if team and line.demand.kind != "service":
            lateness = max(lateness, lateness_of(team.max_priority))
        name = _KEPT if place.task in self._kept else line.demand.team
        heappush(self._by_team.setdefault(name, []), (lateness, head))

    def pop(self) -> Head:
        team = min(self._by_team, key=self._rank)
        _, head = heappop(self._by_team[team])
        if not self._by_team[team]:
            del self._by_team[team]
        return head

    def _rank(self, team: str) -> tuple[int, float, float, int]:
        lateness, (place, _, _) = self._by_team[team][0]
        draft, gpus = self._draft, self._draft.team_gpus(team)
        known = self._standings.get(team)
        if known is None or known[0] != gpus:
            value = -1 if team == _KEPT else standing(draft.state, team, draft.now, gpus)
            known = self._standings[team] = gpus, value
        return lateness, known[1], place.ready_at, place.sequence


# Telling at a glance what has to go on waiting, as most work does at most decisions.


def still_waits(draft: Snapshot, line: SubQueue, position: int) -> bool:
    """If true, the draft is left as weighing the task would have left it. If false, weigh it."""
    route, nodes = line.route, line.demand.nodes
    if line.has_deadline or not route.homes or not plainly_full(draft, route.homes, nodes):
        return False
    if line.demand.baseline or draft.state.lending:
        return False  # it may displace other work
    home, patient_until = route.homes[0], line.places[position].ready_at + route.lane.max_wait
    if draft.now < patient_until:
        ends = draft.ends(home.pool)
        if route.fits and ends and ends[-1][0] > patient_until:
            return False  # home may not open in time, and then it bursts at once
        draft.wake(patient_until)
        return True
    team = draft.config.teams.get(line.demand.team)
    if route.fits or (team and team.gpu_quota is not None):
        return False
    draft.blockers.setdefault(home.pool, (home, nodes, line.places[position].task))
    return True


def may_fit_at_home(draft: Snapshot) -> Iterator[str]:
    """Attempts whose nodes still boot, less those for which the draft plainly has no room."""
    hopeful = []
    for (homes, nodes), names in draft.state.homeward.items():
        if not plainly_full(draft, homes, nodes):
            hopeful += [(name, homes, nodes) for name in names]
    for name, homes, nodes in sorted(hopeful):
        if not plainly_full(draft, homes, nodes):
            yield name
