"""Where a workload stands in the queue, and when it should start. Worked out when `why` asks.

The work ahead of it is laid out on home's GPUs in the order of its turns, by the estimates. GPUs
are taken as one pool, and work that has yet to be submitted can't be foreseen.
"""

import math
from collections.abc import Iterable, Iterator
from heapq import heapify, heappop, heappush
from typing import Literal, NamedTuple

from burstlane.model.calendar import month_of
from burstlane.model.plan import Slot
from burstlane.policy.eligibility.pools import Eligibility
from burstlane.policy.money.estimates import work_left
from burstlane.policy.scheduler.candidates import Candidate, Request
from burstlane.policy.scheduler.openings import soonest_opening
from burstlane.policy.scheduler.queue_order import turns
from burstlane.policy.scheduler.selection import select
from burstlane.policy.scheduler.snapshot import Snapshot
from burstlane.policy.state.cluster_state import ClusterState
from burstlane.policy.state.queue import QueueEntry, SubQueue
from burstlane.policy.state.records import Attempt

Basis = Literal["estimates", "guess", "cluster", "budget", "unknown"]
# The most tasks that are laid out. Beyond that the place is given as at least this.
MAX_AHEAD = 20_000
_AMPLE = 10**12


class QueueForecast(NamedTuple):
    """`place` counts from 1, among the `waiting` tasks that could use any of its pools."""

    place: int
    waiting: int
    start_at: float | None
    pool: str | None
    basis: Basis


class _Timeline:
    """When each part of some capacity comes free."""

    def __init__(self, total: int, ends: Iterable[tuple[float, int]], now: float) -> None:
        self._free = [(max(end, now), amount) for end, amount in ends if amount]
        owed = max(sum(amount for _, amount in self._free) - total, 0)
        self._free.append((now, total + owed - sum(amount for _, amount in self._free)))
        heapify(self._free)
        self.take(owed, math.inf)

    def opening(self, amount: int) -> float:
        for at, free in sorted(self._free):
            if (amount := amount - free) <= 0:
                return at
        return math.inf

    def take(self, amount: int, seconds: float, latest: float = math.inf) -> float:
        """Books it and returns its start, unless that would be after `latest`."""
        taken, lacking = [], amount
        while lacking > 0 and self._free:
            taken.append(heappop(self._free))
            lacking -= taken[-1][1]
        start = math.inf if lacking > 0 else taken[-1][0] if taken else 0
        if start > latest or start == math.inf:
            back = taken
        else:
            back = [(start + seconds, amount), (start, -lacking)]
        for it in back:
            if it[1]:
                heappush(self._free, it)
        return start


def forecast_start(state: ClusterState, workload: str, now: float) -> QueueForecast | None:
    """For its first task that waits. None if none does."""
    waiting = state.workloads.get(workload)
    tasks = state.tasks_of(waiting) if waiting else ()
    task = next((it for it in tasks if it.id in state.queue), None)
    if waiting is None or task is None:
        return None
    draft, line = Snapshot(state, now), state.queue.line_of(task.id)
    ask = Request(waiting, task, line.demand, line.route, work_left(state, waiting, task))
    candidates = select(draft, ask, thorough=True).candidates
    # Its own line shares a pool with none if a reload has left it no pool at all.
    pools = _pools(line.route)
    rivals = [
        other
        for other in state.queue.lines.values()
        if other is line or _pools(other.route) & pools
    ]
    ahead = list(_ahead(Snapshot(state, now), rivals, workload))
    layout = _Layout(draft, ask)
    for place, its_line in ahead:
        layout.add(place, its_line)
    start_at, pool, basis = min(
        (layout.start(it) for it in candidates), key=lambda it: it[0], default=_NEVER
    )
    total = sum(len(it.places) for it in rivals)
    if start_at == math.inf:
        shared = any(it.pool in state.shared for it in candidates)
        return QueueForecast(len(ahead) + 1, total, None, None, "cluster" if shared else "unknown")
    return QueueForecast(len(ahead) + 1, total, max(start_at, now), pool, basis)


_Start = tuple[float, str | None, Basis]
_NEVER: _Start = (math.inf, None, "unknown")
_PASSING = (None, "cap", "cap-kept", "team-quota", "quota-kept", "budget")


class _Layout:
    """Home, the team's quota and the burst pools' caps, as the work ahead would leave them."""

    def __init__(self, draft: Snapshot, ask: Request) -> None:
        state, now = draft.state, draft.now
        self._draft, self._ask, self._guessed = draft, ask, False
        self._by_gpus = any(wish.number for wish in ask.demand.gpus)
        self._pools: dict[str, _Timeline] = {}
        for pool in _pools(ask.route):
            nodes = [it for it in state.fleet.owned.get(pool, ()) if it.up]
            if self._by_gpus:
                total = sum(len(it.devices) - it.others.gpus for it in nodes)
            else:
                total = sum(it.shape.millicpus - it.others.millicpus for it in nodes)
            if not draft.config.pools[pool].owned:
                total = (draft.config.pools[pool].max_gpus or 0) if self._by_gpus else _AMPLE
            ours = (it for it in state.attempts.values() if it.pool == pool)
            ends = [(self._end(it), self._size(it.slots)) for it in ours]
            self._pools[pool] = _Timeline(total, ends, now)
        team = draft.config.teams.get(ask.demand.team)
        quota = team.gpu_quota if team and team.gpu_quota is not None else _AMPLE
        ours = (
            it
            for it in state.attempts.values()
            if quota < _AMPLE and state.demands[it.workload].team == ask.demand.team
        )
        needs = ask.demand.nodes * min(wish.number for wish in ask.demand.gpus)
        self._quota = _Timeline(max(quota, needs), [(self._end(it), it.gpus) for it in ours], now)

    def add(self, place: QueueEntry, line: SubQueue) -> None:
        state, demand, route = self._draft.state, line.demand, line.route
        task = state.tasks[place.task]
        work = work_left(state, state.workloads[task.workload], task)
        seconds = math.inf if demand.kind == "service" else work.seconds
        self._guessed |= not work.known and seconds < math.inf
        patient_until = max(place.ready_at + route.lane.max_wait, self._draft.now)
        options = [
            (it.pool, it.resources, patient_until if route.fits else math.inf) for it in route.homes
        ]
        options += [(it.offer.pool, it.resources, math.inf) for it in route.fits[:1]]
        for pool, take, latest in options:
            amount = (take.gpus if self._by_gpus else take.millicpus) * demand.nodes
            if pool not in self._pools or self._pools[pool].take(amount, seconds, latest) <= latest:
                if demand.team == self._ask.demand.team:
                    self._quota.take(take.gpus * demand.nodes, seconds)
                return

    def start(self, it: Candidate) -> _Start:
        draft, ask, nodes = self._draft, self._ask, self._ask.demand.nodes
        basis: Basis = "guess" if self._guessed else "estimates"
        at = self._quota.opening(it.gpus_each * nodes) if it.gpus_each else draft.now
        if it.home and it.obstacle not in ("engine-away", "slow-transfer", "link"):
            amount = (
                it.home.resources.gpus if self._by_gpus else it.home.resources.millicpus
            ) * nodes
            # Free GPUs may lie on the wrong nodes.
            at = max(
                at, self._pools[it.pool].opening(amount), soonest_opening(draft, [it.home], nodes)
            )
            at = draft.now if it.obstacle == "clearing" else at
            basis = "cluster" if it.pool in draft.state.shared else basis
        elif it.fit and it.obstacle in _PASSING:
            patient_until = (ask.workload.ready_at or 0) + ask.route.lane.max_wait
            opening = self._pools[it.pool].opening(it.gpus_each * nodes) if it.gpus_each else 0
            basis = basis if max(at, opening) > max(draft.now, patient_until) else "estimates"
            at = max(at, opening, patient_until if ask.route.homes else 0, draft.now)
            at += it.fit.offer.boot_s
        else:
            return _NEVER
        if short := it.shortfall:
            if short.limit.scope.workload or short.needs > short.limit.amount:
                return _NEVER
            at, basis = max(at, month_of(draft.now, draft.config.time_zone)[1]), "budget"
        return at, it.pool, basis

    def _end(self, attempt: Attempt) -> float:
        if self._draft.state.demands[attempt.workload].kind == "service":
            return math.inf
        self._guessed |= not attempt.estimated or attempt.expected_end < self._draft.now
        return attempt.expected_end

    def _size(self, slots: tuple[Slot, ...]) -> int:
        return len(slots) * (len(slots[0].devices) if self._by_gpus else slots[0].millicpus)


def _ahead(
    draft: Snapshot, lines: list[SubQueue], workload: str
) -> Iterator[tuple[QueueEntry, SubQueue]]:
    heads, pop, push = turns(draft, [(line.places[0], 0, line) for line in lines])
    for _ in range(MAX_AHEAD):
        place, position, line = pop(heads)
        if draft.state.tasks[place.task].workload == workload:
            return
        yield place, line
        gpus = tuple(range(min(wish.number for wish in line.demand.gpus)))
        draft.count_gpus(line.demand.team, (Slot("", gpus, 0, 0, 0),) * line.demand.nodes)
        if position + 1 < len(line.places):
            push(heads, (line.places[position + 1], position + 1, line))


def _pools(route: Eligibility) -> set[str]:
    return {*(it.pool for it in route.homes), *(it.offer.pool for it in route.fits)}
